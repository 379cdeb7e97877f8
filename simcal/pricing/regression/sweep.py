"""The backward sweep, which fits contracts' regressions from their last dates back to day 0.

On each regression date it asks a list of targets for their labels, regresses them on one factorisation,
and hands each target its regressions. Contracts on the same underlyings go back in step, and share inner
paths.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from simcal.pricing.regression.bootstrap import Bootstrap
from simcal.pricing.regression.labels import Designer, Step
from simcal.pricing.regression.prepared import PreparedContract, Regressions
from simcal.pricing.regression.rate_slopes import RateSlopes, Slopes
from simcal.pricing.regression.sharing import Lenders
from simcal.pricing.regression.targets import FittedValues, Target, new_design
from simcal.pricing.regression.training_points import TrainingPoints
from simcal.pricing.regression.training_set import TrainingSet
from simcal.pricing.regression.vega import VegaRegressions, VegaTimings, vega_design
from simcal.state.pilot import Pilot

_TOGETHER = 16  # trades that go back in step; more would hold more memory (benchmarks/portfolio_bank.py)
_KEPT_BYTES = 31 * 2**20  # just under the most that glibc takes note of


Contracts = Sequence[PreparedContract]
Placing = Callable[[Step], Step]
"""It may move a step to the training points of another date."""


def _on_own_points(step: Step) -> Step:
    return step


class Task(NamedTuple):
    """What a sweep is to fit for one contract."""

    contract: TrainingSet
    values: Regressions
    """The contract's value, which all labels rest on. It is given, or one of the targets fills it in."""
    design: Designer
    targets: Sequence[Target]
    placed: Placing = _on_own_points


def sweep(tasks: Sequence[Task], also_used: Sequence[TrainingPoints] = ()) -> None:
    """Fit some `tasks` that share training points. `also_used` are further points of their targets."""
    sides = tasks[0].contract.sides
    # The C library hands freed memory back to the system, beyond twice the largest array that it has seen
    # freed. Without this one, each date's arrays would come as fresh pages, for a tenth of the time.
    np.empty(_KEPT_BYTES, np.uint8)
    for time in sides[0].times[::-1]:
        for points in (*sides, *also_used):
            points.forget()
        for contract, values, design, targets, placed in tasks:
            for date, later, sample in contract.back_to(time):
                step = placed(Step(contract, date, later, sample, values, design))
                for target in targets:
                    if labels := target.labels(step):
                        target.keep(step, step.fit(labels))


def training_sets(
    contracts: Contracts, pilot: Pilot, roles: np.ndarray, paths: int | None = None
) -> Iterator[dict[int, TrainingSet]]:
    """Yield groups of regressed contracts, by number, that can go back in step.

    `roles` (contract, date) gives the `DateRole` of the pilot's dates. FIXED and ADDED ones get regressions.
    """
    needs = [[(name, each.program.trade.end) for name in each.basket.assets] for each in contracts]
    alike = defaultdict(list)
    for i, each in enumerate(contracts):
        if each.is_regressed:
            alike[each.jumps is None, *(id(pilot.tracks[need]) for need in needs[i])].append(i)
    for group in alike.values():
        first, until = contracts[group[0]], max(contracts[i].program.times[-1] for i in group)
        count = (paths or first.pricing.pilot_paths) * (1 if first.jumps is None else 2)  # half of them jump
        shared = first.basket, until, count, first.seed
        tracks = [[side[need] for need in needs[group[0]]] for side in (pilot.tracks, pilot.shifted) if side]
        sides = [TrainingPoints.lay_out(pilot, each, *shared) for each in tracks]
        for together in (group[i : i + _TOGETHER] for i in range(0, len(group), _TOGETHER)):
            yield {i: TrainingSet(contracts[i], sides, pilot.dates, roles[i]) for i in together}


def _fit(
    contracts: Contracts,
    pilot: Pilot,
    roles: np.ndarray,
    design: Designer,
    values: Sequence[FittedValues],
    more: Sequence[Sequence[Target]],
    placing: Callable[[], Placing] = Lenders,
) -> None:
    """Fit each contract's value, and then on each date `more` targets of that contract."""
    for group in training_sets(contracts, pilot, roles):
        sweep(
            [
                Task(each, values[i].regressions, design, [values[i], *more[i]], placing())
                for i, each in group.items()
            ]
        )


def fit_values(contracts: Contracts, pilot: Pilot, roles: np.ndarray) -> list[FittedValues | None]:
    """Fit each contract's value, in pairs if the pilot has `shifted` tracks. One not regressed gets None."""
    values = [FittedValues() for _ in contracts]
    more = [
        [Bootstrap(fit.regressions)] * each.with_errors for each, fit in zip(contracts, values, strict=True)
    ]
    _fit(contracts, pilot, roles, new_design, values, more)
    return [each if each.regressions else None for each in values]


def fit_vega(contracts: Contracts, pilot: Pilot, roles: np.ndarray) -> list[VegaRegressions]:
    """Fit how each contract's value moves with the vols, from a pilot with `shifted` tracks."""
    values, timings = [FittedValues() for _ in contracts], [VegaTimings() for _ in contracts]
    _fit(contracts, pilot, roles, vega_design, values, [[each] for each in timings], lambda: _on_own_points)
    return [VegaRegressions(a.regressions, b.regressions) for a, b in zip(values, timings, strict=True)]


def fit_rate_slopes(contracts: Contracts, pilot: Pilot, roles: np.ndarray) -> list[Slopes]:
    """Fit how each contract's value moves with the interest rate and the growth rates."""
    values, targets = [FittedValues() for _ in contracts], [RateSlopes() for _ in contracts]
    _fit(contracts, pilot, roles, new_design, values, [[each] for each in targets])
    return [each.slopes for each in targets]
