"""The target of a sweep that finds how a contract's value moves with rates.

One period's rates hardly move a value, so a regression on training points with different rates loses their
effect among its own errors, and the more so the more periods there are. So the slope D has its own recursion:

    D(t, x) = the slope of E[payments + discount x V(next date, X)] by this period's rates alone
              + E[discount x D(next date, X), where the trade goes on].

The first term is a difference on the same inner normals. V stays as it is there, so the bump can be as large
as the period needs. D is regressed on V's own terms, in the same solve.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from simcal.pricing.regression.description import VOL
from simcal.pricing.regression.labels import Step, as_outputs, tile_means
from simcal.pricing.regression.prepared import RegressionDate
from simcal.pricing.regression.value_function import Regression
from simcal.state.pilot import generator

# tests/risk/test_rate_deltas.py checks these against revaluations on bumped curves.
_DEVIATIONS = 0.2  # standard deviations that a bump moves the spots, so that enough paths cross a barrier
_MOST_LOG_DISCOUNT = 0.25  # the most that it moves the last payment's log discount, to stay nearly linear
_SHARE_STEP = 0.01  # the move of a log spot that gives its delta; a smaller one drowns in float32's rounding

Slopes = dict[RegressionDate, list[Regression]]
"""The derivatives of a value's parts by the interest rate, and then by each underlying's growth rate.

A basket has one for all its growth rates together, since its terms do not tell the underlyings apart.
"""


class RateLine(NamedTuple):
    """Some nodes' parts (part, path) on their own curves, with `slopes` by each of their rate `shifts`."""

    shifts: np.ndarray
    parts: np.ndarray
    slopes: np.ndarray

    def at(self, shifts: np.ndarray) -> np.ndarray:
        """Return the parts at other rate shifts."""
        return self.parts + (self.slopes * (shifts - self.shifts).astype(float)[:, None]).sum(axis=0)


def basket_shares(
    regression: Regression, spots: np.ndarray, features: np.ndarray, registers: np.ndarray
) -> np.ndarray:
    """Split a basket's growth slope among its underlyings as its deltas are: (underlying, part, path)."""
    steps = np.exp(_SHARE_STEP * np.eye(len(spots), dtype=np.float32))[..., None]
    changes = [regression.parts(spots * step, features, registers) for step in (*steps, *1 / steps)]
    sizes = abs(np.subtract(*np.split(np.array(changes), 2))) + 1e-20
    return sizes / sizes.sum(axis=0)


class RateSlopes:
    """The target that is a contract's `slopes`."""

    def __init__(self) -> None:
        self.slopes: Slopes = {}

    def labels(self, step: Step) -> list[np.ndarray]:
        program, (own,), bumps, labels = step.contract.program, step.labels, _bumps(step), []
        units = np.eye(1 + len(program.names), dtype=np.float32)
        for i, direction in enumerate([units[0], units[1:].sum(axis=0)] if program.trade.basket else units):
            bumped = step.simulate(step.contract.points, program, step.values, direction[:, None] * bumps)
            labels.append((bumped.means - own.means) / bumps)
            if later := self.slopes.get(step.later):
                ends = [each.discounted(later[i].parts(*each[:3])) for each in own.arrivals]
                labels[-1] += as_outputs([tile_means(each) for each in ends])
        return labels

    def keep(self, step: Step, fitted: list[Regression]) -> None:
        self.slopes[step.date] = fitted


def _bumps(step: Step) -> np.ndarray:
    """Return a bump for each point. Signs are random, so that the regression makes the difference central."""
    ends = np.array([step.later.time, step.contract.program.pay_times.max()])
    (period, life), vols = np.maximum(ends - step.date.time, 1e-4), step.design.descriptions[0][VOL]
    sizes = np.minimum(_DEVIATIONS * vols / period**0.5, _MOST_LOG_DISCOUNT / life)
    signs = generator(0, "rates", float(step.date.time)).choice([-1, 1], len(sizes))
    return (sizes * signs).astype(np.float32)
