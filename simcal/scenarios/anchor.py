"""Carries what a scenario model misses of today's surface to the surfaces of its nodes.

An anchored vol is the node's own times the ratio, on day 0, of the market's vol to the model's at the same
strike and calendar expiry. On a grid, the ratio is smoothed more as time passes: a ripple in today's quotes
is no part of a later market, and would give a calm node butterfly arbitrage.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from simcal.kernels.dense import gather, scatter
from simcal.kernels.jit import helper, kernel
from simcal.kernels.simd import LANES, Pack, View, blank_rows, lanewise, span, when
from simcal.market.grid import MAX_EXPIRY, Grid
from simcal.market.surface import VolSurface
from simcal.models.base import Model
from simcal.scenarios.rate_variance import RateVariance
from simcal.scenarios.targets import Targets

_STEP = 0.1
_Z = _STEP * np.arange(-40, 18)  # where the ratio is tabulated, in today's z; it is flat beyond
_FORWARD = float(-_Z[0] / _STEP)  # its place in the table
_BLUR = 0.8  # in z, times the fourth root of the share of an expiry's life that has passed


class Anchor:
    """`model` is the one that is compared with `surface`. A bumped scenario keeps the unbumped anchor."""

    def __init__(self, surface: VolSurface, model: Model, rates: RateVariance | None = None) -> None:
        self.targets, self.priced = Targets(surface, model, rates), rates or model
        """Gives the model's vols on day 0, with what stochastic rates add."""
        self.surface, self.model, quotes = surface, model, surface.quotes
        z = quotes.padded(quotes.log_strike) / np.sqrt(surface.total_variance(quotes.expiries, 0.0))[:, None]
        self._quoted = np.nanmin(z, axis=1), np.nanmax(z, axis=1)
        self._tables: dict[tuple[float, Grid], tuple[np.ndarray, np.ndarray]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Anchor, (self.surface, self.model, self.targets.rates)

    def _ratios(self, expiries: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Today's ATM deviations, and the ratios at `z`. Past the quoted strikes the ratio stays as it is."""
        units, quoted = np.sqrt(self.surface.total_variance(expiries, 0.0)), self.surface.quotes.expiries
        moneyness = np.exp(units * np.clip(z, *(np.interp(expiries, quoted, end) for end in self._quoted)))
        market_vols = self.surface.implied_vol(expiries, moneyness)
        return units, market_vols / self.priced.implied_vol(expiries, moneyness)

    def _table(self, time: float, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
        """Return the table's step in log strike, and the ratios at `_Z`, for the expiries after `time`."""
        if (time, grid) not in self._tables:
            expiries = np.minimum(time + grid.arrays[0], MAX_EXPIRY)[:, None]
            units, ratios = self._ratios(expiries, _Z)
            distances = (_Z[:, None] - _Z) / (_BLUR * (time / expiries[..., None]) ** 0.25)
            # A model has no vol at a strike that it cannot reach.
            bells = np.exp(-0.5 * np.minimum(distances**2, 1000)) * np.isfinite(ratios)[:, None]
            smooth = (bells * np.nan_to_num(ratios)[:, None]).sum(axis=2) / bells.sum(axis=2)
            self._tables[time, grid] = units[:, 0] * _STEP, smooth
        return self._tables[time, grid]

    def _today(self, grid: Grid) -> np.ndarray:
        """Return the anchored surface on day 0: the market's, continued past its quotes by the last ratio."""
        expiries = grid.arrays[0][:, None]
        units, ratios = self._ratios(expiries, np.zeros(1))
        k = grid.log_strikes(np.broadcast_to(ratios * self.priced.implied_vol(expiries, 1.0), grid.shape))
        vols = self._ratios(expiries, k / units)[1] * self.priced.implied_vol(expiries, np.exp(k))
        return np.where(np.isfinite(vols), vols, self.surface.implied_vol(expiries, np.exp(k)))

    def carried(self, vols: np.ndarray, grid: Grid, time: float, log_moves: np.ndarray) -> np.ndarray:
        """Anchor the model's `vols` (path, expiry, strike). `log_moves` are ln(spot / day-0 forward)."""
        if time == 0:  # exactly the market's, but for what a bump has added to the model
            return (vols * (self._today(grid) / self.priced.surface(grid))).astype(np.float32)
        (expiries, strikes, atm), (steps, ratios) = grid.arrays, self._table(time, grid)
        given = (
            vols.reshape(len(vols), -1),
            log_moves[:, None],
            strikes[0],
            np.sqrt(expiries),
            1 / steps,
            ratios,
        )
        return _carry(atm, *(np.ascontiguousarray(each, np.float32) for each in given)).reshape(vols.shape)


@lanewise
def _centre(moves: View, per_step: Pack, places: View, row: Pack) -> None:
    """Set places[row] to where each node's own forward lies in the table."""
    places[row, 0:] = moves[0, 0:] * per_step + _FORWARD


@lanewise
def _restate(
    smile: View, strikes: View, atm: Pack, moves: View, root: Pack, per_step: Pack, places: View, out: View
) -> None:
    """Find the model's vols at the anchored strikes, and their places in the table.

    The last row of `places` holds the ratio at the money. On a z grid it stretches the strikes, whose vols
    then come from a parabola through the grid's three nearest, continued linearly.
    """
    count = strikes.shape[0]
    stretch = (atm >= 0).select(places[count, 0:], 1)
    unit = per_step * (atm >= 0).select(smile[atm.at_least(0), 0:] * stretch * root, 1)
    for j in span(count):
        places[j, 0:] = moves[0, 0:] * per_step + _FORWARD + strikes[j] * unit
        out[j, 0:] = smile[j, 0:]
        with when((atm >= 0) & (count > 2)):
            middle = j.at_least(1).at_most(count - 2)
            a, b, c = (strikes[middle + i] for i in (-1, 0, 1))
            vols = [smile[middle + i, 0:] for i in (-1, 0, 1)]
            before, after = (vols[1] - vols[0]) * (1 / (b - a)), (vols[2] - vols[1]) * (1 / (c - b))
            z, bend = strikes[j] * stretch, (after - before) * (1 / (c - a))
            inside = z.at_least(a).at_most(c)
            vol = vols[1] + (inside - b) * (before + bend * (inside - a))
            out[j, 0:] = (vol + (before + bend * (2 * inside - a - b)) * (z - inside)).at_least(0.5 * vol)


@helper
def _look_up(ratios: np.ndarray, places: np.ndarray) -> None:
    """Replace each place in the table by the ratio there."""
    flat, last = places.reshape(-1), np.float32(len(ratios) - 1.001)
    for i in range(len(flat)):
        place = min(flat[i], last) if flat[i] > 0 else np.float32(0)
        below = np.uint32(place)
        flat[i] = ratios[below] + (place - np.float32(below)) * (ratios[below + np.uint32(1)] - ratios[below])


@lanewise
def _scale(vols: View, ratios: View) -> None:
    for j in span(vols.shape[0]):
        vols[j, 0:] *= ratios[j, 0:]


@kernel
def _carry(
    atm: int,
    vols: np.ndarray,
    log_moves: np.ndarray,
    strikes: np.ndarray,
    roots: np.ndarray,
    per_steps: np.ndarray,
    ratios: np.ndarray,
) -> np.ndarray:
    """Anchor float32 `vols` (path, expiry x strike). The other arrays after `strikes` are by expiry."""
    out, count = np.empty_like(vols), len(strikes)
    own, anchored = blank_rows(vols.shape[1]), blank_rows(vols.shape[1])
    moves, places = blank_rows(1), blank_rows(count + 1)
    for first in range(0, len(vols), LANES):
        gather(vols, first, own)
        gather(log_moves, first, moves)
        for expiry in range(len(roots)):
            smile, target = own[expiry * count :], anchored[expiry * count : (expiry + 1) * count]
            _centre(moves, per_steps[expiry], places, count)
            _look_up(ratios[expiry], places[count:])
            _restate(smile, strikes, atm, moves, roots[expiry], per_steps[expiry], places, target)
            _look_up(ratios[expiry], places[:count])
            _scale(target, places)
        scatter(anchored, out, first)
    return out
