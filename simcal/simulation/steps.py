"""What `Valuation` and `Host` share: a plan that an engine steps through a date at a time, in NumPy."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from simcal.calibration.protocol import Calibrator, Fit, Recalibration
from simcal.errors import InputError, one_of
from simcal.pricing.day0 import Day0
from simcal.pricing.regression.batches import Wants
from simcal.risk.exposure.figures import Exposure
from simcal.risk.exposure.measure import ExposureRecorder
from simcal.risk.exposure.tally import Values
from simcal.risk.greeks import Greeks, NodeGreeks
from simcal.risk.simm import Sensitivity
from simcal.risk.sums import Sums
from simcal.scenarios.timeline import SAME_TIME
from simcal.simulation.block import Block, Fill
from simcal.simulation.executor import Executor
from simcal.simulation.layout import Layout
from simcal.simulation.plan import Planner
from simcal.state.fits import OutputRecalibration
from simcal.state.market import MarketState
from simcal.trades.portfolio import Portfolio


class PreparedPortfolio:
    """What a `Valuation` and a `Host` have in common: a portfolio that is ready to be stepped."""

    def __init__(self, layout: Layout) -> None:
        if layout.exposure is None:
            raise InputError("portfolio must be a Portfolio, not None")
        self._planner, self._setup = Planner(layout), layout.setup

    def __repr__(self) -> str:
        book, outputs = self.portfolio, self._setup.timeline.outputs
        return (
            f"{type(self).__name__}({len(book.trades):,} trades in {len(book.netting_sets):,} netting "
            f"sets; {len(outputs)} output dates to {outputs[-1]:g} years, in {len(self.times)} steps)"
        )

    @property
    def portfolio(self) -> Portfolio:
        """The portfolio, with times in years and hazard rates for CDS spreads."""
        return self._setup.book.portfolio

    @property
    def calibrator(self) -> Calibrator | None:
        return self._setup.calibration.calibrator

    @property
    def times(self) -> np.ndarray:
        """The dates to step through: the output dates, those that integrals add, and the close-out dates."""
        return self._setup.timeline.steps

    @property
    def outputs(self) -> np.ndarray:
        """The positions of the output dates in `times`."""
        return self.times.searchsorted(self._setup.timeline.outputs - SAME_TIME)

    @property
    def day0(self) -> Day0:
        """Each trade's value today, with its error and its gaps to the market and to its mark."""
        return self._planner.plan().day0

    def fit_regressions(self, map: Callable[..., Iterable[Any]] = map) -> None:
        """Prepare the trades, if that has not been done. `map` may be that of a pool of threads."""
        self._planner.plan(executor=Executor(map)).blank_figures  # noqa: B018 (checks the measures)

    def recalibration(self, name: str) -> Recalibration:
        """Return a fresh one for a block that steps through `times`. It starts from the day-0 fit."""
        if self.calibrator is None:
            raise InputError("a recalibration needs a calibrator")
        source, calibration = self._setup.source, self._setup.calibration
        start = calibration.starts[one_of("underlying", name, source.markets), source.grid]
        return OutputRecalibration(start, map(calibration.is_output, self.times))

    def exposure(self, sums: Sums) -> Exposure:
        """Return the figures from the merged sums of all blocks."""
        return self._planner.plan().exposure(sums)


def planner_of(prepared: PreparedPortfolio) -> Planner:
    """Return the engine behind a `Valuation` or a `Host`, for simcal's own analyses."""
    return prepared._planner


def day0_simm_rows(prepared: PreparedPortfolio) -> dict[int, list[Sensitivity]]:
    """Return today's sensitivities of each netting set under SIMM, by its position."""
    plan = planner_of(prepared).plan()
    return plan.layout.exposure.margin.simm_rows(plan.today()) if plan.layout.exposure else {}


class SteppedBlock:
    """A portfolio on one block of paths. `date` counts the steps so far."""

    def __init__(
        self,
        planner: Planner,
        paths: range,
        run_paths: int | None,
        vega: bool,
        fill: Fill = lambda date: date,
    ) -> None:
        plan = planner.plan(Wants(frozenset(planner.layout.setup.book.modelled if vega else ())))
        self._planner, self._setup, self._vega = planner, plan.setup, vega
        self._block = Block(plan, paths, plan.layout.measures, run_paths, fill=fill)
        self.paths, self.date, self._times = paths, 0, plan.setup.timeline.steps

    def __repr__(self) -> str:
        dates = len(self._times)
        return f"{type(self).__name__}({self.paths}, after {self.date} of {dates} dates)"

    @property
    def time(self) -> float:
        """The date that the next step must be for."""
        if self.date == len(steps := self._times):
            raise InputError(f"this block has already had all of its {self.date} dates")
        return float(steps[self.date])

    def _advance(self, observed: MarketState, fits: Mapping[str, Fit] | None = None) -> Values:
        self._block.advance(observed, fits)
        return self._count_step()

    def _count_step(self) -> Values:
        self.date += 1
        exposure = self._block.recorders[0]
        assert isinstance(exposure, ExposureRecorder)
        return exposure.latest

    def greeks(self, rates: bool = False) -> Greeks:
        """Value the latest date again for its Greeks. With `rates` they include `rate_delta`."""
        names = ["delta", "gamma", *["vega"] * self._vega, *["rate_delta"] * rates]
        measure = NodeGreeks(self._planner.layout.bumps, names, len(self._setup.book.trades))
        regressions = self._planner.plan(measure.wants(self._setup)).valuers.regressions
        found = {
            name: np.moveaxis(np.broadcast_to(each, (*each.shape[:-1], len(self.paths))), -1, 0).copy()
            for name, each in measure.at(self._block.latest.distinct.changed(regressions=regressions)).items()
        }
        return Greeks(found["delta"], found["gamma"], found.get("vega"), found.get("rate_delta"))

    def sums(self) -> Sums:
        """Return, after the last date, this block's part of the exposure and of the measures."""
        sums = self._block.sums()
        assert sums
        return sums
