"""The market one margin period after a date, moved to any revaluation point, and the trades' values there."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from simcal.market.grid import Grid
from simcal.pricing.date import Date
from simcal.pricing.setup import Setup
from simcal.risk.margin import var_margin
from simcal.risk.margin.joint_points import JointPoints
from simcal.risk.margin.var_margin import BENDS, VOL_MOVES
from simcal.state.later import LaterUnderlying, SmileMoves, later_market, standing
from simcal.state.moves import Later, Move, Underlyings
from simcal.state.snapshot import Factors, Snapshot

_MATURITIES = np.append(0, np.geomspace(0.25, 64, 17))  # the years at which a rate's move is given


class Draws(NamedTuple):
    """How one underlying may move over the margin period."""

    points: var_margin.RevaluationPoints
    joint: JointPoints
    smiles: SmileMoves
    extreme_detours: np.ndarray
    """(draw,): those that stand for the draws' paths at a barrier that is watched daily."""


class CloseOut:
    """The close-out date of a `date`, for the trades in the mask `rows`, which the `moves` cover."""

    def __init__(
        self, setup: Setup, date: Date, period: float, rows: np.ndarray, moves: Mapping[str, Draws]
    ) -> None:
        self._setup, self._date, self.rows, self._moves = setup, date, rows, moves
        self._now, timeline = date.market, setup.timeline
        self.time = float(timeline.dates[timeline.index(date.time + period)])
        self._grids, self.joint = date.grids(rows), {name: each.joint for name, each in moves.items()}
        self._underlyings = {
            name: LaterUnderlying(self._now.underlyings[name], self.time, moves[name].smiles)
            for name in moves
        }
        self.centre_fits = self._fitted(0)
        moved = self.at(0, self.centre_fits, list(moves))
        self._centre = {grid: {**each, **moved[grid]} for grid, each in self.centre_fits.items()}

    def _fitted(self, move: int) -> Underlyings:
        moved = {name: standing(each, self.time) for name, each in self._now.underlyings.items()} | {
            name: each.with_vols(self._moves[name].points.vols[move], BENDS[move])
            for name, each in self._underlyings.items()
        }
        models = self._date.models.following(later_market(self._now, self.time, moved, {}))
        return {grid: models.market(grid).underlyings for grid in self._grids}

    def points(self) -> Iterator[tuple[int, Underlyings]]:
        """Yield each point, with the snapshots that have its vols and their fits."""
        for move in range(len(BENDS)):
            fitted = self._fitted(move) if move else self.centre_fits
            yield from ((point, fitted) for point in np.flatnonzero(move == VOL_MOVES).tolist())

    def at(self, point: int, fitted: Underlyings, names: list[str], side: float = 0.0) -> Underlyings:
        """Move some of the snapshots `fitted` to a point's spots, with a detour of `side` deviations."""

        def moved(name: str, snapshot: Snapshot) -> Snapshot:
            own = self._moves[name].points
            detour = side and side * own.detours[point]
            return self._underlyings[name].with_spot(snapshot, own.spots[point], own.spot_variance, detour)

        names = [name for name in names if name in self._moves]
        return {grid: {name: moved(name, each[name]) for name in names} for grid, each in fitted.items()}

    def jointly_at(
        self, point: int, levels: list[Underlyings], places: Mapping[str, JointPoints], detoured: bool
    ) -> Underlyings:
        """Return snapshots on a point of their `places`, from those fitted on each of the vols' `levels`."""

        def moved(name: str, grid: Grid) -> Snapshot:
            spot, level, detour = (each[point] for each in places[name])
            variance = self._moves[name].points.spot_variance
            return self._underlyings[name].with_spot(
                levels[level][grid][name], spot, variance, detour * detoured
            )

        return {grid: {name: moved(name, grid) for name in places} for grid in self._centre}

    def rate_shift(self, currency: str | None, deviations: float) -> dict[str | None, Factors]:
        """Return what multiplies the bonds when a Hull-White state moves by x: exp(-B x)."""
        currencies, times = self._setup.source.currencies, np.array([self._now.time, self.time])
        model = currencies[currency].model
        assert model
        before, after = model.state_variance(times)
        variance = max(after - before * np.exp(-2 * model.reversion * (times[1] - times[0])), 0.0)
        slopes = model.loading(_MATURITIES)[:, None] * np.sqrt(variance)
        shift = Factors(self.time + _MATURITIES, -slopes * deviations)
        return dict.fromkeys([currency, *[None] * (currency == currencies.base)], shift)

    def claims(
        self,
        moved: Underlyings,
        rows: np.ndarray | None = None,
        shifts: Mapping[str | None, Factors] | None = None,
    ) -> np.ndarray:
        """Return (trade, path): the values and the payments since the date, discounted to that date.

        What is not `moved` is at the centre. If `rows` are given, no others need be valued.
        """
        chosen = self.rows if rows is None else rows
        underlyings = {grid: {**centre, **moved.get(grid, {})} for grid, centre in self._centre.items()}
        return self._date.revalue(Move(later=Later(self.time, underlyings), rates=shifts or {}), chosen)
