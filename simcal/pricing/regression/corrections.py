"""Regressions for a slightly different market, from those of the base market.

Rates, correlations and the scenario model's own curve are no features of a regression: they are built into
it. Where one of them moves, the value function V becomes V + C. At each knot, from the last one back,

    C = the regression of (moved labels - V at the moved start) - (labels - V at the start),

where the moved labels rest on V + C at the next knot. Both labels take the same starts and normals, so C is
small and has little noise. A few starts then suffice, V's own terms serve, and all moves share one solve.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simcal.models.dynamics import Dynamics
from simcal.pricing.regression import basis
from simcal.pricing.regression.description import ONE, describe
from simcal.pricing.regression.induction import Induction, start_weights
from simcal.pricing.regression.prepared import PreparedContract, RegressionDate
from simcal.pricing.regression.training_points import Starts
from simcal.pricing.regression.value_function import Regression, fit_weights, rate_discount
from simcal.pricing.valuer import DateRole
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.pilot import Pilot

PILOT_PATHS = 256
_STIFFER = 30  # times the usual degrees in the penalty, since there are about as many terms as starts


class Moved(NamedTuple):
    """One batch of contracts in a moved market. Their own regressions are not read."""

    contracts: Sequence[PreparedContract]
    until: float
    """From this time on, and not on day 0, the base market's regressions hold."""


class DescribedAs(Dynamics):
    """A moved model with the features of the `base` one, so that its nodes lie among the base's starts."""

    def __init__(self, moved: Dynamics, base: Dynamics) -> None:
        self._moved, self._base, self.drivers = moved, base, moved.drivers

    def advance(self, state: np.ndarray, times: np.ndarray, normals: np.ndarray, record: np.ndarray) -> None:
        self._moved.advance(state, times, normals, record)

    def mean_variance(self, state: np.ndarray, time: float, horizon: float) -> np.ndarray:
        return self._base.mean_variance(state, time, horizon)

    def shape(self, state: np.ndarray, time: float, horizon: float) -> list[np.ndarray]:
        return self._base.shape(state, time, horizon)


def correct(
    contracts: Sequence[PreparedContract],
    moves: Sequence[Moved],
    pilot: Pilot,
    roles: np.ndarray,
) -> list[list[dict[RegressionDate, Regression]]]:
    """Return the corrected regressions, by move and contract."""
    moves = [
        Moved(
            [
                new._replace(regressions=dict(old.regressions))
                for new, old in zip(each.contracts, contracts, strict=True)
            ],
            each.until,
        )
        for each in moves
    ]
    groups = defaultdict[tuple[int, ...], list[int]](list)
    for i, each in enumerate(contracts):
        if each.is_regressed:
            groups[tuple(id(pilot.tracks[name, each.program.trade.end]) for name in each.basket.names)] += [i]
    for group in groups.values():
        first, until = contracts[group[0]], max(contracts[i].program.times[-1] for i in group)
        tracks = [pilot.tracks[name, first.program.trade.end] for name in first.basket.names]
        starts = Starts(pilot, tracks, first.basket, until, PILOT_PATHS, first.seed)
        leads = [move.contracts[group[0]] for move in moves]
        moved_starts = [starts.moved(each.basket, each.models) for each in leads]
        corrections = []
        for i in group:
            others = np.array(sorted({knot.time for knot in contracts[i].regressions if not knot.decides}))
            chain = pilot.dates[roles[i] == DateRole.FIXED]
            base = _Correction(contracts[i].program, [starts], chain, others)
            base.regressions = contracts[i].regressions
            base.follow([move.contracts[i] for move in moves], moved_starts, [move.until for move in moves])
            corrections.append(base)
        for time in starts.times[::-1]:
            for kept in (starts, *moved_starts):
                kept.forget()
            for correction in corrections:
                while correction.waiting and correction.waiting[-1].time >= time:
                    correction.fit_next()
    return [[each.regressions for each in move.contracts] for move in moves]


class _Correction(Induction):
    """Goes back through one contract's knots in the base market, with a copy of itself for each move."""

    def follow(self, contracts: list[PreparedContract], starts: list[Starts], untils: list[float]) -> None:
        copies = [copy.copy(self) for _ in contracts]
        for each, contract, own in zip(copies, contracts, starts, strict=True):
            each.program, each._starts, each.regressions = contract.program, own, contract.regressions
        self._moves = list(zip(copies, untils, strict=True))

    def fit_next(self) -> None:
        knot = self.waiting.pop()
        moves = [each for each, until in self._moves if knot.time < max(until - SAME_TIME, SAME_TIME)]
        if moves and (regression := self.regressions.get(knot)):
            description, residuals, reached = self._residuals(knot, regression)
            for each in moves:
                each._later = self._later
            changes = np.concatenate([each._residuals(knot, regression)[1] - residuals for each in moves])
            weights = self.output_weights(start_weights(description), reached)
            degrees = _STIFFER * _degrees(regression)
            found = fit_weights(regression.terms, degrees, description, changes, weights * len(moves))
            for each, more in zip(moves, np.split(found, len(moves)), strict=True):
                each.regressions[knot] = regression._replace(weights=regression.weights + more)
        if knot in self._chain:
            self._later = knot

    def _residuals(self, knot: RegressionDate, regression: Regression) -> tuple[np.ndarray, np.ndarray, list]:
        """The starts' description, their labels less `regression`, and which starts each output can reach."""
        spots, registers = self._nodes[knot]
        features = self._starts.models(knot.time, self._count).features(self.program.times[-1] - knot.time)
        labels, reached, _ = self._labels(self._starts, knot, self._states[knot], spots, registers)
        layout, terms, weights = regression[:3]
        fitted = basis.evaluate(layout, terms, weights, spots, features, registers)
        residuals = labels / rate_discount(layout, registers) - fitted
        return describe(layout, spots, features, registers), residuals, reached


def _degrees(regression: Regression) -> np.ndarray:
    runs = regression.terms.runs.tolist()
    return np.array([degree * (first != ONE) for first, count, _ in runs for degree in range(1, count + 1)])
