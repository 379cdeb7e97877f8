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

import numpy as np

from simcal.pricing.description import VOL
from simcal.pricing.induction import Induction, Knot, Sample, tile_means
from simcal.pricing.pilot import generator
from simcal.pricing.regression import Regression
from simcal.pricing.starts import Starts
from simcal.trades.program import Program

_DEVIATIONS = 0.2  # by which a bump moves a period's spots, so that enough inner paths cross a barrier
_MOST_LOG_DISCOUNT = 0.25  # that it may add up to the last payment


class RateInduction(Induction):
    """Each of its `directions` is a change of the interest rate, and then of each underlying's growth rate."""

    def __init__(
        self,
        program: Program,
        sides: Sequence[Starts],
        own: np.ndarray,
        other: np.ndarray,
        directions: np.ndarray,
    ) -> None:
        super().__init__(program, sides, own, other)
        self._directions = directions.astype(np.float32)
        self.slopes: list[dict[Knot, Regression]] = [{} for _ in directions]
        """For each direction, the derivatives of the value's parts."""

    def _fit(self, knot: Knot, blank: Regression, sample: Sample) -> Regression:
        bumps, (values,) = self._bumps(knot, sample), sample.labels
        start, labels = (self._starts, knot, self._states[knot], *self._nodes[knot]), [values]
        for direction, slopes in zip(self._directions, self.slopes, strict=True):
            labels.append((self._labels(*start, direction[:, None] * bumps)[0] - values) / bumps)
            if later := slopes.get(self._later):
                means = [tile_means(each.worth(later)) for each in sample.arrivals if each]
                labels[-1] += self._outputs(means)
        weights = self.output_weights(sample.weights, sample.reached) * len(labels)
        own, *others = np.split(sample.solve(blank, np.concatenate(labels), weights), len(labels))
        for slopes, each in zip(self.slopes, others, strict=True):
            slopes[knot] = blank._replace(weights=each)
        return blank._replace(weights=own)

    def _bumps(self, knot: Knot, sample: Sample) -> np.ndarray:
        """One for each start. Their signs are random, so that the regression makes the difference central."""
        period, life = np.maximum(np.array([self._later.time, self.program.pay_times.max()]) - knot.time, 1e-4)
        sizes = np.minimum(_DEVIATIONS * sample.descriptions[0][VOL] / period**0.5, _MOST_LOG_DISCOUNT / life)
        return (sizes * generator(0, "rates", float(knot.time)).choice([-1, 1], len(sizes))).astype(np.float32)
