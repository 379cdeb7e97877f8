"""A backward induction that also finds how a contract's value moves with rates.

One period's rates hardly move a value, so a regression on starts with different rates loses their effect
among its own errors, and the more so the more periods there are. Here the slope D has a recursion of its own:

    D(t, x) = the slope of E[payments + discount x V(next knot, X)] by this period's rates alone
              + E[discount x D(next knot, X), where the trade goes on].

The first term is a difference on the same inner normals. V stays as it is there, so the bump can be as large
as the period needs. D is regressed on V's own terms, in the same solve.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simcal.pricing.regression.description import VOL
from simcal.pricing.regression.induction import Induction, Sample, tile_means
from simcal.pricing.regression.prepared import RegressionDate
from simcal.pricing.regression.training_points import Starts
from simcal.pricing.regression.value_function import Regression
from simcal.state.pilot import generator
from simcal.trades.program import Program

_DEVIATIONS = 0.2  # by which a bump moves a period's spots, so that enough inner paths cross a barrier
_MOST_LOG_DISCOUNT = 0.25  # that it may add up to the last payment
_SHARE_STEP = 0.01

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
        return self.parts + (self.slopes * (shifts - self.shifts).astype(float)[:, None]).sum(axis=0)


def basket_shares(
    regression: Regression, spots: np.ndarray, features: np.ndarray, registers: np.ndarray
) -> np.ndarray:
    """(underlying, part, path): each one's share of the growth slope, which is its share of the deltas."""
    steps = np.exp(_SHARE_STEP * np.eye(len(spots), dtype=np.float32))[..., None]
    higher, lower = (
        np.array([regression.parts(spots * step, features, registers) for step in each])
        for each in (steps, 1 / steps)
    )
    sizes = abs(higher - lower) + 1e-20
    return sizes / sizes.sum(axis=0)


class RateInduction(Induction):
    def __init__(self, program: Program, sides: Sequence[Starts], own: np.ndarray, other: np.ndarray) -> None:
        super().__init__(program, sides, own, other)
        units = np.eye(1 + len(program.names), dtype=np.float32)
        self._directions = [units[0], units[1:].sum(axis=0)] if program.trade.basket else list(units)
        self.slopes: Slopes = {}

    def _fit(self, knot: RegressionDate, blank: Regression, sample: Sample) -> Regression:
        bumps, (values,) = self._bumps(knot, sample), sample.labels
        start, labels = (self._starts, knot, self._states[knot], *self._nodes[knot]), [values]
        for i, direction in enumerate(self._directions):
            labels.append((self._labels(*start, direction[:, None] * bumps)[0] - values) / bumps)
            if later := self.slopes.get(self._later):
                means = [tile_means(each.worth(later[i])) for each in sample.arrivals if each]
                labels[-1] += self._outputs(means)
        weights = self.output_weights(sample.weights, sample.reached) * len(labels)
        own, *others = np.split(sample.solve(blank, np.concatenate(labels), weights), len(labels))
        self.slopes[knot] = [blank._replace(weights=each) for each in others]
        return blank._replace(weights=own)

    def _bumps(self, knot: RegressionDate, sample: Sample) -> np.ndarray:
        """One for each start. Their signs are random, so that the regression makes the difference central."""
        period, life = np.maximum(
            np.array([self._later.time, self.program.pay_times.max()]) - knot.time, 1e-4
        )
        sizes = np.minimum(_DEVIATIONS * sample.descriptions[0][VOL] / period**0.5, _MOST_LOG_DISCOUNT / life)
        return (sizes * generator(0, "rates", float(knot.time)).choice([-1, 1], len(sizes))).astype(
            np.float32
        )
