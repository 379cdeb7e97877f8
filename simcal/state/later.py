"""A date's market as it may be one margin period later, for moves of the spots, the vols and the rates.

Without a move, the spots, the curves and the ATM variances are their own forwards. After the share f of the
period, a log spot has had f x its return + 2 sqrt(f (1 - f)) x its detour, and a rate sqrt(f) x its move. So
each fixing has the spread that it has on a Brownian path.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from simcal.kernels.jit import kernel
from simcal.market.curves import tenor_shares
from simcal.market.grid import Grid, at_the_money
from simcal.state.currencies import CurrencyState
from simcal.state.fits import surfaces_on
from simcal.state.market import MarketState
from simcal.state.smiles import path_sums
from simcal.state.snapshot import Factors, Snapshot

_LEAST_FORWARD = 0.02  # a forward variance's least share of the mean variance, where a surface has arbitrage
_COMPONENTS, _LEAST_SPREAD = 3, 1e-3  # of a log variance: smaller components hold only noise


def forward_variances(totals: np.ndarray, expiries: np.ndarray, lapse: float) -> np.ndarray:
    """Return the variance between expiries that `totals` (expiry, path) expect `lapse` years from now."""
    times, totals = np.append(0, expiries), np.vstack([0 * totals[0], totals])
    later = times + lapse
    i = times[1:-1].searchsorted(later)
    ahead = totals[i] + ((later - times[i]) / np.diff(times)[i])[:, None] * (totals[i + 1] - totals[i])
    least = _LEAST_FORWARD * totals[1:] * (np.diff(times) / expiries)[:, None]
    return np.maximum(np.diff(ahead, axis=0), least)


def atm_and_smiles(vols: np.ndarray, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Split surfaces on a grid into the ATM total variances (expiry, path), and ln(vol / ATM vol)."""
    atm = at_the_money(grid.log_strikes(vols), vols)
    return atm.T**2 * grid.times[:, None], np.log(vols / atm[..., None])


class SmileMoves(NamedTuple):
    """How ln(vol / ATM vol) on a `grid` moves with the principal components of the log ATM variances."""

    grid: Grid
    components: np.ndarray
    """(component, expiry)."""
    slopes: np.ndarray
    """(component + 2, expiry, strike): a constant comes first, and last a bend of one standard deviation."""

    @classmethod
    def fit(cls, grid: Grid, atm_moves: np.ndarray, smile_moves: np.ndarray) -> SmileMoves:
        """Fit by least squares, from draws (expiry, draw) and (draw, expiry, strike).

        The bend is the first principal component of what that leaves.
        """
        _, sizes, components = np.linalg.svd(atm_moves.T - atm_moves.mean(axis=1), full_matrices=False)
        components = components[sizes > _LEAST_SPREAD * np.sqrt(len(smile_moves))][:_COMPONENTS]
        scores = np.column_stack([np.ones(len(smile_moves)), atm_moves.T @ components.T])
        moves = np.nan_to_num(smile_moves).reshape(len(scores), -1)
        slopes = np.linalg.lstsq(scores, moves, rcond=None)[0]
        rest = moves - scores @ slopes
        variances, axes = np.linalg.eigh(rest.T @ rest / len(rest))
        bend = axes[:, -1] * np.copysign(np.sqrt(max(variances[-1], 0)), axes[:, -1].sum())
        slopes = np.vstack([slopes, bend])
        return cls(grid, components, slopes.reshape(-1, *grid.shape))

    def on(self, grid: Grid) -> np.ndarray:
        """Return `slopes` on another grid: flat beyond this one's points, and 0 on another kind of axis."""
        own, by_strike = self.grid, np.zeros((grid.shape[1], self.grid.shape[1]))
        if (grid.axis, grid.strikes) == (own.axis, own.strikes):
            by_strike = np.eye(grid.shape[1])
        elif grid.axis == own.axis:
            by_strike = tenor_shares(np.array(grid.strikes), own.strikes)
        by_expiry = np.einsum("ae,ces->cas", tenor_shares(grid.times, own.times), self.slopes)
        return np.einsum("cas,bs->cab", by_expiry, by_strike).astype(np.float32, "C")


class LaterUnderlying:
    """The snapshot `now` at the time `later`."""

    def __init__(self, now: Snapshot, later: float, smiles: SmileMoves) -> None:
        self.now, self.later, self._smiles = now, later, smiles
        self.deviation = np.sqrt(now.atm_variance(later))
        self.surface = functools.cache(lambda grid: now.nodes.surface(grid))  # type: ignore[union-attr]
        self.market_surface = functools.cache(lambda grid: surfaces_on(grid, now))
        self.smile_slopes = functools.cache(smiles.on)
        self._totals = atm_and_smiles(self.market_surface(smiles.grid), smiles.grid)[0]
        self._forwards = forward_variances(self._totals, smiles.grid.times, later - now.time)

    def with_vols(self, moves: np.ndarray, bend: float) -> Snapshot:
        """Multiply the ATM forward variances by exp(`moves`). The smiles follow, and `bend`."""
        now, logs = self.now, np.log((self._forwards * np.exp(moves)[:, None]).cumsum(axis=0) / self._totals)
        expiries = self._smiles.grid.times
        scales = Factors(np.array([0, *expiries, expiries[-1] + 1]), np.vstack([logs[:1], logs, logs[-1:]]))
        scores = [path_sums(each[:, None] * logs) for each in self._smiles.components]
        nodes: Any = _MovedNodes(
            self, scales, np.column_stack([*scores, np.full(len(now.paths), bend)]).astype(np.float32)
        )
        return dataclasses.replace(
            now,
            time=self.later,
            discount=now.discount.since(self.later),
            growth=now.growth.since(self.later),
            surfaces=functools.partial(nodes.market_surface, now.grid),
            nodes=now.nodes and nodes,
        )

    def with_spot(self, snapshot: Snapshot, move: float, variance: float, detour: float) -> Snapshot:
        """Apply a log return `move` and a `detour`, in deviations. All returns have this `variance`."""
        now = self.now

        def spots_at(times: np.ndarray) -> np.ndarray:
            shares = _shares(times, now.time, self.later)
            bends = 2 * np.sqrt(shares * (1 - shares))
            moves = shares * (move - 0.5 * variance * self.deviation) + bends * detour
            logs = now.growth.log(times) + moves * self.deviation
            return now.pure_spot * np.exp(logs) + now.dividends(times)

        return snapshot.changed(spot=spots_at(np.array([self.later]))[0], spots_at=spots_at)


class _MovedNodes:
    """Stands in for a scenario's nodes, with their ATM variances times `scales`, by years to expiry.

    `scores` (path, component) multiply the `SmileMoves.slopes` after the constant.
    """

    def __init__(self, underlying: LaterUnderlying, scales: Factors, scores: np.ndarray) -> None:
        self._underlying, self._scales, self._scores = underlying, scales, scores

    def __getattr__(self, name: str) -> Any:
        return getattr(self._underlying.now.nodes, name)

    def _scaled(self, vols: np.ndarray, grid: Grid) -> np.ndarray:
        levels = (0.5 * self._scales.log(grid.times)).astype(np.float32)
        logs = _log_factors(np.ascontiguousarray(levels.T), self._scores, self._underlying.smile_slopes(grid))
        return np.multiply(np.exp(logs, out=logs), vols, out=logs if vols.dtype == logs.dtype else None)

    def surface(self, grid: Grid) -> np.ndarray:
        return self._scaled(self._underlying.surface(grid), grid)

    def market_surface(self, grid: Grid) -> np.ndarray:
        return self._scaled(self._underlying.market_surface(grid), grid)

    def mean_variance(self, horizons: np.ndarray) -> np.ndarray:
        return self._underlying.now.nodes.mean_variance(horizons) * self._scales(horizons)  # type: ignore[union-attr]


@kernel
def _log_factors(levels: np.ndarray, scores: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """Return (path, expiry, strike): `levels` (path, expiry) + the constant + scores x the other slopes."""
    _, expiries, strikes = slopes.shape
    flat, logs = slopes.reshape(len(slopes), -1), np.empty((len(levels), expiries * strikes), np.float32)
    for path, row in enumerate(logs):
        for expiry in range(expiries):
            row[expiry * strikes : (expiry + 1) * strikes] = levels[path, expiry]
        for k, slope in enumerate(flat):
            score = scores[path, k - 1] if k else np.float32(1)
            for i in range(len(row)):
                row[i] += score * slope[i]
    return logs.reshape(len(levels), expiries, strikes)


def later_market(
    now: MarketState, later: float, underlyings: Mapping[str, Snapshot], shifts: Mapping[Any, Factors]
) -> MarketState:
    """Move a market along its forward curves. Rates that fix until `later` take part of the `shifts`."""
    currencies = {
        name: _later_currency(state, now.time, later, shifts.get(name))
        for name, state in now.currencies.items()
    }
    discount = now.discount * now.currencies[None].discount(later)
    return MarketState(now.index, later, now.paths, discount, underlyings, Counter(), currencies)


def standing(now: Snapshot, later: float) -> Snapshot:
    """Leave an underlying where it is, for trades that only share a valuer with those that are wanted."""
    return dataclasses.replace(now, time=later, spots_at=lambda times: np.tile(now.spot, (len(times), 1)))


def _later_currency(state: CurrencyState, time: float, later: float, shift: Factors | None) -> CurrencyState:
    curve = state.discount

    def log_bonds_at(times: np.ndarray, maturities: np.ndarray) -> np.ndarray:
        moves = np.sqrt(_shares(times, time, later)) * shift.log(later + maturities - times) if shift else 0
        return curve.log(maturities) - curve.log(times) + moves

    def log_account_at(times: np.ndarray) -> np.ndarray:
        return state.log_account_at(np.array([time])) - curve.log(times)

    return CurrencyState(curve.since(later), state.route, log_bonds_at, log_account_at)


def _shares(times: np.ndarray, start: float, end: float) -> np.ndarray:
    return ((times - start) / (end - start)).clip(0, 1)[:, None]
