"""A second backward induction, whose regressions know how a contract's value moves with the vols.

The nodes' models lie on a thin sheet, and a shift of all vols leads off it, so the value's own regression has
no slope to trust there. Here each start has a partner: the same spots and state under the model that was
fitted to the shifted surface, on the same inner normals. One regression fits the pairs' means and, with more
weight, their differences, in which most noise cancels (after Huge and Savine's differential learning).

It also finds when the vega lies. With G(u) the vega that is left at time u, and M the mean of its integral
over the trade's remaining life, the *vega horizon* is 2 M / G. For a European that is its remaining life.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simcal.kernels.simd import LANES
from simcal.pricing.regression.description import VOL
from simcal.pricing.regression.induction import Arrival, Induction, Sample
from simcal.pricing.regression.prepared import RegressionDate
from simcal.pricing.regression.training_points import Starts
from simcal.pricing.regression.value_function import Regression
from simcal.trades.program import CASH, OPTION, VANILLA, Program

_DIFFERENCES = 16.0  # the weight of a pair's difference, where its mean has 1
_LOW_VOL = 0.3  # of the median, below which a start's weight stops rising
_TIMING_LANES = 2  # inner paths from each start, which are enough for a horizon


class VegaRegressions(NamedTuple):
    """Of one trade."""

    values: dict[RegressionDate, Regression]
    """Only their differences between a node's model and its shifted one are used."""
    timings: dict[RegressionDate, Regression]
    """Their parts are G, M, and the vega of an option that is held on every path, which G leaves out."""


class PairedInduction(Induction):
    """Its `sides` are the starts and their partners under other models."""

    def _fit(self, knot: RegressionDate, blank: Regression, sample: Sample) -> Regression:
        weights = self._pair_weights(sample.weights, sample)
        return blank._replace(weights=sample.solve(blank, np.hstack(sample.labels), weights, paired=True))

    def _pair_weights(self, weights: np.ndarray, sample: Sample) -> list[np.ndarray]:
        """By output, those of the pairs' means and then of their differences."""
        masks = [None if each is None else np.tile(each, 2) for each in sample.reached]
        return self.output_weights(np.concatenate([weights, weights * _DIFFERENCES]), masks)


class VegaInduction(PairedInduction):
    """Its partners' models are fitted to shifted vols."""

    _vol_factors = 4  # a fifth varies with little but the shift itself, and biases the slope

    def __init__(self, program: Program, sides: Sequence[Starts], own: np.ndarray, other: np.ndarray) -> None:
        super().__init__(program, sides, own, other)
        self.timings: dict[RegressionDate, Regression] = {}

    def _fit(self, knot: RegressionDate, blank: Regression, sample: Sample) -> Regression:
        vols = sample.descriptions[0][VOL]
        # Shifts are in proportion to the vols, and a vega is per unit of vol.
        calm = 1 / np.maximum(vols / np.median(vols), np.float32(_LOW_VOL)) ** 2
        calm /= calm.mean()
        by_output, stride = self._pair_weights(sample.weights * calm, sample), min(self._parts, VANILLA)
        # Outputs that share an array of weights share a solve.
        by_output += [by_output[stride * (i // 2)] for i in range(2 * len(sample.reached))] + by_output[-1:]
        timing = self._timing_labels(knot, sample)
        labels = np.hstack([np.concatenate([each, timing]) for each in sample.labels])
        fitted = sample.solve(blank, labels, by_output, paired=True)
        own = len(sample.labels[0])
        self.timings[knot] = blank._replace(weights=fitted[own:], signs=np.zeros(VANILLA + 1, np.int64))
        return blank._replace(weights=fitted[:own])

    def _timing_labels(self, knot: RegressionDate, sample: Sample) -> np.ndarray:
        """G and M for each combination of the conditions, and then the held option's vega.

        M = E[M at the next knot] + (G + E[G at the next knot]) x the years to that knot / 2.
        """
        shifts, vanilla = self._sides[1].vol_shifts(knot.time, self._count), self.program.vanilla
        slopes = (sample.labels[1] - sample.labels[0]) * (shifts.mean(axis=0) / (shifts**2).mean(axis=0))
        held = np.zeros(self._count, np.float32)
        if vanilla and self._parts > 1:
            held, slopes = (
                vanilla.held * slopes[-1],
                slopes[CASH:-1:2] + vanilla.quantity * slopes[OPTION:-1:2],
            )
        half_step, rows = np.float32((self._later.time - knot.time) / 2), []
        for vega, arrival in zip(slopes, sample.arrivals, strict=True):
            later_vega, later_integral = self._later_timing(arrival) if arrival else (0, 0)
            rows += [vega, later_integral + half_step * (vega + later_vega)]
        return np.array([*rows, held], np.float32)

    def _later_timing(self, arrival: Arrival) -> np.ndarray:
        """The means of G and M at the next knot: (2, start)."""
        spots, features, registers, survival = (
            np.ascontiguousarray(each[..., :: LANES // _TIMING_LANES]) for each in arrival[:4]
        )
        parts = self.timings[self._later].parts(spots, features, registers)[:VANILLA] * survival
        return (parts[:, ::2] + parts[:, 1::2]) / _TIMING_LANES


def vega_horizon(timing: np.ndarray, soonest: float, remaining: float) -> np.ndarray:
    """(2 M + held vega x remaining) / (G + held vega) from a timing's parts, in years from now.

    No vol before the next fixing or after the last one matters by itself, so it is kept between those.
    """
    vega, integral, held = timing
    total = vega + held
    years = np.divide(
        2 * integral + held * remaining, total, np.full(len(total), remaining), where=total != 0
    )
    return years.clip(soonest, remaining)
