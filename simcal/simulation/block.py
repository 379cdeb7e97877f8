"""The loop that every entry point runs: market, fits, values and measures, one date at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from simcal.calibration.protocol import Fit
from simcal.pricing.date import Date, ValuersBlock
from simcal.risk.measure import Measure, joined
from simcal.risk.sums import Sums
from simcal.simulation.plan import Plan, wants_of
from simcal.state.fits import Fits
from simcal.state.market import MarketState
from simcal.state.source import Arrays

Fill = Callable[[Date], Date]
"""It gives a date the values and payments of the trades that the plan does not value."""


class Block:
    """A plan's `measures` on one block of paths, out of `run_paths` in all if that is known."""

    def __init__(
        self,
        plan: Plan,
        paths: range,
        measures: Sequence[Measure],
        run_paths: int | None = None,
        *,
        fill: Fill = lambda date: date,
        fits: Fits | None = None,
    ) -> None:
        self.plan, self.paths, self._measures, self._fill = plan, paths, measures, fill
        self._fits, today = fits or Fits(plan.setup.calibration), plan.today()
        self._valuers = ValuersBlock(plan.valuers, today, paths)
        self.recorders = [measure.start(plan.setup, paths, run_paths) for measure in measures]
        self._record(today)

    def advance(self, observed: MarketState, given: Mapping[str, Fit] | None = None) -> Date:
        """Fit, value and measure the next date. Fits that are `given` stand in for the block's own."""
        # Regressions are kept by their exact time, which a source may give but for rounding.
        observed = replace(observed, time=float(self.plan.setup.timeline.dates[observed.index]))
        return self._record(self._valuers.step(self._fits.step(observed, given)))

    def advance_beside(self, other: Date) -> Date:
        """Value and measure the next date in the market that another block of these paths has fitted."""
        return self._record(self._valuers.step_beside(other))

    def _record(self, date: Date) -> Date:
        self.latest = self._fill(date)
        for recorder in self.recorders:
            recorder.add(self.latest)
        return self.latest

    def dates(self, inputs: Arrays | None = None) -> Iterator[Date]:
        """Advance through all of the source's dates."""
        setup = self.plan.setup
        names = setup.source.markets if wants_of(self._measures, setup).all_underlyings else setup.book.names
        return map(self.advance, setup.source.states(setup.timeline, self.paths, names, inputs or {}))

    def sums(self) -> Sums | None:
        """Return, after the last date, what merges with other blocks."""
        parts = [part for recorder in self.recorders if (part := recorder.sums())]
        return joined(parts, self.plan.identity) if parts else None

    def arrays(self) -> dict[str, np.ndarray]:
        """Return, after the last date, what is kept path by path."""
        return {name: array for recorder in self.recorders for name, array in recorder.arrays().items()}
