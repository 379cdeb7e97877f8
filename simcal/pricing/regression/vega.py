"""The design and the target of a sweep whose regressions know how a contract's value moves with the vols.

The nodes' models lie on a thin sheet, and a shift of all vols leads off it, so the value's own regression has
no slope to trust there. Here each training point has a partner: the same spots and state under the model that
was fitted to the shifted surface, on the same inner normals. One regression fits the pairs' means and, with
more weight, their differences, in which most noise cancels (after Huge and Savine's differential learning).

It also finds when the vega lies. With G(u) the vega that is left at time u, and M the mean of its integral
over the trade's remaining life, the *vega horizon* is 2 M / G. For a European that is its remaining life.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from simcal.kernels.simd import LANES
from simcal.pricing.regression.description import VOL
from simcal.pricing.regression.labels import Arrival, Step
from simcal.pricing.regression.prepared import Regressions
from simcal.pricing.regression.targets import new_design
from simcal.pricing.regression.value_function import Design, Regression
from simcal.trades.program import CASH, OPTION, VANILLA

# examples/benchmarks/portfolio_greeks.py checks these against nested Monte Carlo.
_VOL_FACTORS = 4  # combinations of features; a fifth varies with little but the shift, and biases the slope
_LOW_VOL = 0.3  # of the median vol, below which a point's weight stops rising, so that none decides the fit
_TIMING_LANES = 2  # inner paths from each point, which are enough for a horizon


class VegaRegressions(NamedTuple):
    """The regressions that give one trade's vega, and the expiry at which it counts."""

    values: Regressions
    """Only their differences between a node's model and its shifted one are used."""
    timings: Regressions
    """Their parts are G, M, and the vega of an option that is held on every path, which G leaves out."""


def vega_design(step: Step) -> Design:
    """Give low vols more weight, since shifts are in proportion to the vols and a vega is per unit of vol."""
    design = new_design(step, _VOL_FACTORS)
    vols = design.descriptions[0][VOL]
    calm = 1 / np.maximum(vols / np.median(vols), np.float32(_LOW_VOL)) ** 2
    return design._replace(weights=design.weights * (calm / calm.mean()))


class VegaTimings:
    """The target that is G and M for each combination of the conditions, and then the held option's vega.

    M = E[M on the next date] + (G + E[G on the next date]) x the years to that date / 2.
    """

    def __init__(self) -> None:
        self.regressions: Regressions = {}

    def labels(self, step: Step) -> list[np.ndarray]:
        contract, (own, shifted) = step.contract, step.labels
        shifts = contract.sides[1].vol_shifts(step.date.time, contract.count)
        vegas = (shifted.means - own.means) * (shifts.mean(axis=0) / (shifts**2).mean(axis=0))
        held = np.zeros(contract.count, np.float32)
        if (vanilla := contract.program.vanilla) and vanilla.quantity:
            held, vegas = vanilla.held * vegas[-1], vegas[CASH:-1:2] + vanilla.quantity * vegas[OPTION:-1:2]
        half_step, rows = np.float32((step.later.time - step.date.time) / 2), []
        for i, vega in enumerate(vegas):
            later_vega, later_integral = self._later(step, own.arrivals[i]) if own.arrivals else (0, 0)
            rows += [vega, later_integral + half_step * (vega + later_vega)]
        return [np.tile(np.array([*rows, held], np.float32), 2)]

    def _later(self, step: Step, arrival: Arrival) -> np.ndarray:
        """Return the means of G and M on the next date, as (2, point)."""
        *paths, survival = (each[..., :: LANES // _TIMING_LANES].copy() for each in arrival[:4])
        parts = self.regressions[step.later].parts(*paths)[:VANILLA] * survival
        return (parts[:, ::2] + parts[:, 1::2]) / _TIMING_LANES

    def keep(self, step: Step, fitted: list[Regression]) -> None:
        self.regressions[step.date] = fitted[0]._replace(signs=np.zeros(VANILLA + 1, np.int64))


def vega_horizon(timing: np.ndarray, soonest: float, remaining: float) -> np.ndarray:
    """Return (2 M + held vega x remaining) / (G + held vega) from a timing's parts, in years from now.

    No vol before the next fixing or after the last one matters by itself, so it is kept between those.
    """
    vega, integral, held = timing
    total = vega + held
    years = np.full(len(total), remaining)
    np.divide(2 * integral + held * remaining, total, years, where=total != 0)
    return years.clip(soonest, remaining)
