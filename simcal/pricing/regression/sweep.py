"""Fits the regressions of some contracts, from their last dates back to day 0."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from simcal.pricing.regression.induction import Induction
from simcal.pricing.regression.prepared import PreparedContract, RegressionDate
from simcal.pricing.regression.rate_slopes import RateInduction, Slopes
from simcal.pricing.regression.training_points import Starts
from simcal.pricing.regression.value_function import Regression
from simcal.pricing.regression.vega import PairedInduction, VegaInduction, VegaRegressions
from simcal.pricing.valuer import DateRole
from simcal.state.pilot import Pilot

_TOGETHER = 16  # trades that go back in step and share inner paths


class FittedValues(NamedTuple):
    regressions: dict[RegressionDate, Regression]
    day0: np.ndarray
    residuals: np.ndarray


def fit_values(
    contracts: Sequence[PreparedContract], pilot: Pilot, roles: np.ndarray
) -> list[FittedValues | None]:
    found = _inductions(PairedInduction if pilot.shifted else Induction, contracts, pilot, roles)
    fits = {i: FittedValues(each.regressions, each.day0, each.residuals) for i, each in found}
    return [fits.get(i) for i in range(len(contracts))]


def fit_vega(contracts: Sequence[PreparedContract], pilot: Pilot, roles: np.ndarray) -> list[VegaRegressions]:
    found = _inductions(VegaInduction, contracts, pilot, roles)
    fits = {i: VegaRegressions(each.regressions, each.timings) for i, each in found}
    return [fits.get(i, VegaRegressions({}, {})) for i in range(len(contracts))]


def fit_rate_slopes(contracts: Sequence[PreparedContract], pilot: Pilot, roles: np.ndarray) -> list[Slopes]:
    fits = {i: each.slopes for i, each in _inductions(RateInduction, contracts, pilot, roles)}
    return [fits.get(i, {}) for i in range(len(contracts))]


def _inductions(
    kind: type[Induction],
    prepared: Sequence[PreparedContract],
    pilot: Pilot,
    own_dates: np.ndarray,
) -> Iterator[tuple[int, Any]]:
    """Each regressed trade's number and finished induction."""
    groups = defaultdict(list)
    also_valued = own_dates == DateRole.ADDED
    needs = [[(name, each.program.trade.end) for name in each.basket.names] for each in prepared]
    for i, each in enumerate(prepared):
        if each.is_regressed:
            groups[tuple(id(pilot.tracks[need]) for need in needs[i])].append(i)
    for group in groups.values():
        first, until = prepared[group[0]], max(prepared[i].program.times[-1] for i in group)
        shared = first.basket, until, first.pricing.pilot_paths, first.seed
        sides = [
            Starts(pilot, [tracks[need] for need in needs[group[0]]], *shared)
            for tracks in (pilot.tracks, pilot.shifted)
            if tracks
        ]
        for together in (group[i : i + _TOGETHER] for i in range(0, len(group), _TOGETHER)):
            inductions = {
                i: kind(
                    prepared[i].program,
                    sides,
                    pilot.dates[own_dates[i] == DateRole.FIXED],
                    pilot.dates[also_valued[i]],
                )
                for i in together
            }
            for time in sides[0].times[::-1]:
                for starts in sides:
                    starts.forget()
                for induction in inductions.values():
                    while induction.waiting and induction.waiting[-1].time >= time:
                        induction.fit_next()
            yield from inductions.items()
