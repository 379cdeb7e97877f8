"""Carries what a scenario model misses of today's surface to the surfaces of its nodes.

An anchored vol is the node's own times the ratio, on day 0, of the market's vol to the model's at the same
strike and calendar expiry. On a grid, the ratio is smoothed more as time passes: a ripple in today's quotes
is no part of a later market, and would give a calm node butterfly arbitrage.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from simcal.kernels.jit import helper, kernel
from simcal.market.grid import MAX_EXPIRY, Grid
from simcal.market.surface import VolSurface
from simcal.models.base import Model

_STEP = 0.1
_Z = _STEP * np.arange(-40, 18)  # where the ratio is tabulated, in today's z; it is flat beyond
_BLUR = 0.8  # in z, times the fourth root of the share of an expiry's life that has passed


class Anchor:
    """`model` is the one that is compared with `surface`. A bumped scenario keeps the unbumped anchor."""

    def __init__(self, surface: VolSurface, model: Model, with_rates: Any = None) -> None:
        self.priced = with_rates or model
        """Gives the model's vols on day 0, with what stochastic rates add."""
        self.surface, self.model, quotes = surface, model, surface.quotes
        z = quotes.padded(quotes.log_strike) / np.sqrt(surface.total_variance(quotes.expiries, 0.0))[:, None]
        self._quoted = np.nanmin(z, axis=1), np.nanmax(z, axis=1)
        self._tables: dict[tuple[float, Grid], tuple[np.ndarray, np.ndarray]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Anchor, (self.surface, self.model, self.priced)

    def _ratios(self, expiries: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Today's ATM deviations, and the ratios at `z`. Past the quoted strikes the ratio stays as it is."""
        units, quoted = np.sqrt(self.surface.total_variance(expiries, 0.0)), self.surface.quotes.expiries
        moneyness = np.exp(units * np.clip(z, *(np.interp(expiries, quoted, end) for end in self._quoted)))
        return units, self.surface.implied_vol(expiries, moneyness) / self.priced.implied_vol(
            expiries, moneyness
        )

    def _table(self, time: float, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
        """For the grid's expiries after `time`: the table's step in log strike, and the ratios at `_Z`."""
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
        expiries = grid.arrays[0][:, None]
        units, ratios = self._ratios(expiries, np.zeros(1))
        k = grid.log_strikes(np.broadcast_to(ratios * self.priced.implied_vol(expiries, 1.0), grid.shape))
        vols = self._ratios(expiries, k / units)[1] * self.priced.implied_vol(expiries, np.exp(k))
        return np.where(np.isfinite(vols), vols, self.surface.implied_vol(expiries, np.exp(k)))

    def carried(self, vols: np.ndarray, grid: Grid, time: float, log_moves: np.ndarray) -> np.ndarray:
        """The model's `vols` (path, expiry, strike), anchored. `log_moves` are ln(spot / day-0 forward)."""
        if time == 0:  # exactly the market's, but for what a bump has added to the model
            return (vols * (self._today(grid) / self.priced.surface(grid))).astype(np.float32)
        expiries, strikes, atm = grid.arrays
        return _carry(vols, np.sqrt(expiries), strikes[0], atm, log_moves, *self._table(time, grid))


@helper
def _ratio(ratios: np.ndarray, steps_from_forward: float) -> float:
    place = min(max(steps_from_forward - _Z[0] / _STEP, 0.0), len(ratios) - 1.000001)
    i = int(place) if math.isfinite(place) else 0
    return ratios[i] + (place - i) * (ratios[i + 1] - ratios[i])


@helper
def _vol_at(smile: np.ndarray, strikes: np.ndarray, per_gap: np.ndarray, j: int, z: float) -> float:
    """On a parabola through the three strikes nearest to `z`, sought from j. Linear past the ends."""
    last = len(strikes) - 1
    while j < last and 2 * z > strikes[j] + strikes[j + 1]:
        j += 1
    while j > 0 and 2 * z < strikes[j] + strikes[j - 1]:
        j -= 1
    if last < 2:
        return smile[j]
    j = min(max(j, 1), last - 1)
    before, after = (smile[j] - smile[j - 1]) * per_gap[0, j], (smile[j + 1] - smile[j]) * per_gap[0, j + 1]
    bend, inside = (after - before) * per_gap[1, j], min(max(z, strikes[0]), strikes[last])
    slope = before + bend * (2 * inside - strikes[j] - strikes[j - 1])
    vol = smile[j] + (inside - strikes[j]) * (before + bend * (inside - strikes[j - 1]))
    return max(vol + slope * (z - inside), 0.5 * vol)


@kernel
def _carry(
    vols: np.ndarray,
    roots: np.ndarray,
    strikes: np.ndarray,
    atm: int,
    log_moves: np.ndarray,
    steps: np.ndarray,
    ratios: np.ndarray,
) -> np.ndarray:
    out, per_gap = np.empty_like(vols), np.zeros((2, len(strikes)))
    for j in range(1, len(strikes)):
        per_gap[0, j] = 1 / (strikes[j] - strikes[j - 1])
        per_gap[1, j] = 1 / (strikes[min(j + 1, len(strikes) - 1)] - strikes[j - 1])
    for expiry in range(len(roots)):
        table, per_step = ratios[expiry], 1 / steps[expiry]
        for path in range(len(vols)):
            smile, centre = vols[path, expiry], log_moves[path] * per_step
            # On a z grid the anchored ATM vol sets the strikes, so they are not quite the model's.
            stretch = _ratio(table, centre) if atm >= 0 else 1.0
            unit = per_step * (smile[atm] * stretch * roots[expiry] if atm >= 0 else 1.0)
            for j in range(len(strikes)):
                vol = _vol_at(smile, strikes, per_gap, j, strikes[j] * stretch)
                out[path, expiry, j] = vol * _ratio(table, centre + strikes[j] * unit)
    return out
