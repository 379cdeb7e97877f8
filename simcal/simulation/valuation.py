"""A portfolio on simcal's own scenarios."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from simcal.calibration.protocol import Calibrator, Fit
from simcal.errors import InputError, whole_number
from simcal.lazy import lazy
from simcal.risk.exposure.figures import Exposure
from simcal.risk.exposure.tally import Values
from simcal.risk.measure import Measure
from simcal.risk.sums import Sums, merged
from simcal.scenarios.nodes import Step
from simcal.scenarios.scenario import MAX_PATHS, Scenario, path_range
from simcal.scenarios.timeline import SAME_TIME
from simcal.scenarios.walk import Walk
from simcal.simulation.block import Block
from simcal.simulation.layout import lay_out
from simcal.simulation.plan import Planner
from simcal.simulation.steps import PreparedPortfolio, SteppedBlock
from simcal.state.scenario_source import ScenarioSource
from simcal.trades.portfolio import Portfolio

# These keep a date's arrays small without Python's cost per date showing: see sizes.py for dask's blocks.
_BLOCK_VALUES = 2**22  # trades x paths in a block of a serial run
_FEWEST_PATHS, _MOST_PATHS = 128, 8192


class Valuation(PreparedPortfolio):
    """A portfolio, prepared for a scenario whose `times` are the output dates. It is picklable.

    Step `valuation.scenario`: it has the same paths, on all the dates that exposure needs. Without a
    calibrator, the scenario model itself values the trades. Regressions are fitted through `map`, which may
    be that of a thread pool. With `pilot=False` that waits for `fit_regressions`, or for the first block.

    >>> import simcal as sc
    >>> scenario = sc.Scenario(sc.Heston(0.04, 1.5, 0.04, 0, 0), [0.5, 1], market=sc.Market(rate=0.0))
    >>> portfolio = sc.Portfolio([sc.European("call", expiry=1, strike=100, option="call")])
    >>> sc.Valuation(portfolio, scenario).run(1000).epe[0].round()
    array([8., 8., 0.])
    """

    def __init__(
        self,
        portfolio: Portfolio,
        scenario: Scenario,
        calibrator: Calibrator | None = None,
        *,
        measures: Sequence[Measure] = (),
        map: Callable[..., Iterable[Any]] = map,
        pilot: bool = True,
    ) -> None:
        self._source = ScenarioSource(scenario)
        super().__init__(lay_out(self._source, portfolio, calibrator, measures, every_date=True))
        if pilot:
            self.fit_regressions(map)

    @lazy
    def scenario(self) -> Scenario:
        """The same paths as the scenario that was given, on all of `times`."""
        return _OnMoreDates(self._source.scenario, self.times, self._setup.timeline.all_fixing_times)

    def block(self, paths: int | range, run_paths: int | None = None, *, vega: bool = False) -> ScenarioBlock:
        """Start a number of paths or a range of path numbers, out of `run_paths` in all if that is known."""
        return ScenarioBlock(self._planner, self._source, path_range(paths), run_paths, vega)

    def sums(self, paths: int | range, run_paths: int | None = None) -> Sums:
        """Step a block through all its dates, and return its sums."""
        plan = self._planner.plan()
        block = Block(plan, path_range(paths), plan.layout.measures, run_paths)
        for _ in block.dates():
            pass
        sums = block.sums()
        assert sums
        return sums

    def run(self, paths: int) -> Exposure:
        """Do a whole run on one thread."""
        size = min(max(_BLOCK_VALUES // len(self.portfolio.trades) // 64 * 64, _FEWEST_PATHS), _MOST_PATHS)
        starts = range(0, whole_number("paths", paths, 1, MAX_PATHS), size)
        blocks = itertools.starmap(range, itertools.pairwise([*starts, paths]))
        return self.exposure(merged(self.sums(block, paths) for block in blocks))


def source_of(valuation: Valuation) -> ScenarioSource:
    """Return the scenario that a valuation was given, for simcal's own analyses."""
    return valuation._source


class ScenarioBlock(SteppedBlock):
    """A portfolio on one block of a scenario's paths."""

    def __init__(
        self, planner: Planner, source: ScenarioSource, paths: range, run_paths: int | None, vega: bool
    ) -> None:
        super().__init__(planner, paths, run_paths, vega)
        self._source = source

    def step(self, step: Step, fits: Mapping[str, Fit] | None = None) -> Values:
        """Value the next step of the valuation's scenario.

        `fits` on the scenario's grid, by the name of the underlying, stand in for the block's own.
        """
        names, timeline = self._setup.book.names, self._setup.timeline
        nodes, before = step[names[0]], timeline.steps[self.date - 1] if self.date else 0
        on_time = max(abs(step.time - self.time), abs(nodes.previous_time - before)) <= SAME_TIME
        if not on_time or (nodes.paths, nodes.scenario.grid) != (self.paths, self._source.grid):
            raise InputError(
                f"this block needs the step of valuation.scenario at {self.time:g} on {self.paths}"
            )
        wanted = None if self._planner.layout.user_measures else names
        return self._advance(self._source.state(step, timeline, wanted), fits)


class _OnMoreDates(Scenario):
    """The paths of `base`, shown on more dates and fixings."""

    def __init__(self, base: Scenario, times: np.ndarray, fixing_times: np.ndarray) -> None:
        self.__dict__.update(base.__dict__)
        self._base, self.times = base, times
        self.discounts = self.markets[self.names[0]].discount(times)
        self.fixing_times = np.union1d(base.fixing_times, fixing_times[fixing_times > SAME_TIME])

    def _walk(self, until: float, pinned: bool = False) -> Walk:
        return self._base._walk(until, pinned)
