"""Finds the regressions of a slightly different market from those of the base market.

Rates, correlations and the scenario model's own curve are no features of a regression: they are built into
it. Where one of them moves, the value function V becomes V + C. On each date, from the last one back,

    C = the regression of (moved labels - V at the moved point) - (labels - V at the point),

where the moved labels rest on V + C on the next date. Both labels take the same training points and normals,
so C is small and has little noise. A few points then suffice, V's own terms serve, and all moves share one
solve.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simcal.pricing.regression import basis
from simcal.pricing.regression.bootstrap import corrected_errors
from simcal.pricing.regression.description import describe
from simcal.pricing.regression.labels import Labels, Step
from simcal.pricing.regression.prepared import PreparedContract, Regressions
from simcal.pricing.regression.sweep import Task, sweep, training_sets
from simcal.pricing.regression.targets import point_weights
from simcal.pricing.regression.training_points import TrainingPoints
from simcal.pricing.regression.value_function import Design, Regression, rate_discount
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.market import DateRole
from simcal.state.pilot import Pilot
from simcal.trades.program import Program

# examples/benchmarks/portfolio_sensitivities.py checks both against full revaluations.
PILOT_PATHS = 256  # paths; they give the fewest training points that a solve takes
_STIFFER = 30  # times the usual degrees in the penalty, since there are about as many terms as points


class Moved(NamedTuple):
    """One batch of contracts in a moved market. Their own regressions are not read."""

    contracts: Sequence[PreparedContract]
    until: float
    """From this time on, and not on day 0, the base market's regressions hold."""


def correct(
    contracts: Sequence[PreparedContract], moves: Sequence[Moved], pilot: Pilot, roles: np.ndarray
) -> list[list[Regressions]]:
    """Return the regressions of `contracts` in each moved market, by move and contract."""
    found = [[dict(each.regressions) for each in contracts] for _ in moves]
    # Each date that has a regression gets a correction.
    has = [np.isin(pilot.dates, [date.time for date in each.regressions]) for each in contracts]
    roles = np.where(roles == DateRole.FIXED, roles, np.where(has, DateRole.ADDED, DateRole.NONE))
    for group in training_sets(contracts, pilot, roles, PILOT_PATHS):
        first, tasks = min(group), []
        leads = (move.contracts[first] for move in moves)
        moved = [group[first].points.moved(each.basket, each.models) for each in leads]
        for i, contract in group.items():
            by_move = zip(moved, moves, found, strict=True)
            markets = [_Market(at, m.contracts[i].program, fits[i], m.until) for at, m, fits in by_move]
            tasks.append(Task(contract, contracts[i].regressions, _base_design, [_Corrections(markets)]))
        sweep(tasks, moved)
    return found


class _Market(NamedTuple):
    """One contract in one moved market. Its `values` start as the base market's."""

    points: TrainingPoints
    program: Program
    values: Regressions
    until: float


class _Corrections(NamedTuple):
    """The target that corrects one contract's values in some moved markets."""

    markets: list[_Market]

    def _moved(self, step: Step) -> list[_Market]:
        moved = [each for each in self.markets if step.date.time < max(each.until - SAME_TIME, SAME_TIME)]
        return moved if step.date in step.values else []

    def labels(self, step: Step) -> list[np.ndarray]:
        moved = [_residuals(step, each.points, step.simulate(*each[:3])) for each in self._moved(step)]
        return list(moved - _residuals(step, step.contract.points, step.labels[0])) if moved else []

    def keep(self, step: Step, fitted: list[Regression]) -> None:
        for market, each in zip(self._moved(step), fitted, strict=True):
            base = step.values[step.date]
            # The corrected regression holds where the moved points lie. On day 0 that is another model.
            before, after = (step.described(points)[1] for points in (step.contract.points, market.points))
            limits = base.limits + (after - before).mean(axis=-1)
            weights, errors = base.weights + each.weights, corrected_errors(step, *market[:3])
            market.values[step.date] = each._replace(weights=weights, limits=limits, errors=errors)


def _residuals(step: Step, points: TrainingPoints, labels: Labels) -> np.ndarray:
    """Return the labels of some points less the base market's regression."""
    (layout, terms, weights), described = step.values[step.date][:3], step.described(points)
    return labels.means / rate_discount(layout, described[2]) - basis.evaluate(
        layout, terms, weights, *described
    )


def _base_design(step: Step) -> Design:
    """Return the terms of the base market's regression, with a stiffer penalty."""
    base = step.values[step.date]
    description = describe(base.layout, *step.described(step.contract.points))
    degrees = base.terms.degrees(len(description))
    return Design(base, _STIFFER * degrees, [description], point_weights(description), np.float32(1))
