"""A portfolio on simcal's own scenarios."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from simcal.calibration.protocol import Calibrator, Fit
from simcal.errors import InputError, whole_number
from simcal.lazy import lazy
from simcal.market.grid import Grid
from simcal.pricing.regression.batches import record_pilot
from simcal.pricing.valuer import MarketState
from simcal.risk.exposure.dates import default_dates
from simcal.risk.exposure.figures import Exposure
from simcal.risk.exposure.tally import Values
from simcal.risk.exposure.wrong_way import SAMPLE_PATHS
from simcal.risk.sums import Sums, merged
from simcal.scenarios.nodes import Step
from simcal.scenarios.scenario import MAX_PATHS, Scenario, path_range
from simcal.scenarios.timeline import SAME_TIME
from simcal.simulation.block import Block
from simcal.simulation.plan import Plan, by_pair
from simcal.state.pilot import Need, Pilot
from simcal.trades.portfolio import Portfolio

_BLOCK_VALUES = 2**22  # trades x paths in a block of a serial run
_FEWEST_PATHS, _MOST_PATHS = 128, 8192


class Valuation(Plan):
    """A portfolio, prepared for a scenario whose `times` are the output dates. It is picklable.

    Step `valuation.scenario`: it has the same paths, on all the dates that exposure needs. Without a
    calibrator, the scenario model itself values the trades. Regressions are fitted through `map`, which may
    be that of a thread pool. With `pilot=False` that waits for `fit_regressions`, or for the first block.

    >>> import simcal as sc
    >>> scenario = sc.Scenario(sc.Heston(0.04, 1.5, 0.04, 0, 0), [0.5, 1], market=sc.Market(rate=0.0))
    >>> portfolio = sc.Portfolio([sc.European("call", expiry=1, strike=100, option="call")])
    >>> Valuation(portfolio, scenario).run(1000).epe[0].round()
    array([8., 8., 0.])
    """

    def __init__(
        self,
        portfolio: Portfolio,
        scenario: Scenario,
        calibrator: Calibrator | None = None,
        *,
        map: Callable[..., Iterable[Any]] = map,
        pilot: bool = True,
    ) -> None:
        if not isinstance(scenario, Scenario):
            raise InputError(f"scenario must be a Scenario, not {scenario!r}")
        times, grid = scenario.times, scenario.grid
        extra = default_dates(np.append(0, times[times > SAME_TIME]))
        markets = scenario.markets, scenario.currencies
        super().__init__(
            portfolio, *markets, times, extra, grid, calibrator, scenario.seed, scenario.scrambles
        )
        self.given, self.correlations = scenario, scenario.driver_correlations
        keys = scenario.economy.keys
        self.return_correlations = {(a, b): scenario.economy.correlation(a, b) for a in keys for b in keys}
        self.return_correlations |= by_pair(scenario.names, scenario.return_correlation)
        self._calibrate(Grid.of("long") if grid == Grid.of("default") else grid)
        if names := self.wrong_way.unfitted:
            steps = scenario.steps(SAMPLE_PATHS, at=self.netting.times, names=sorted(names))
            due = (each for each in steps if abs(self.netting.times[1:] - each.time).min() <= SAME_TIME)
            self.wrong_way.fit({name: step[name].spot for name in names} for step in due)
        if pilot:
            self.fit_regressions(map)
            self.prepared  # noqa: B018 (checks the trades)

    @lazy
    def scenario(self) -> Scenario:
        return _OnMoreDates(self.given, self.times, self.source.all_fixing_times)

    def observed_today(self) -> MarketState:
        return self.source.of_step(self.given.today())

    def states(self, paths: range, times: np.ndarray, names: Iterable[str]) -> Iterator[MarketState]:
        """On the output dates and on `times`."""
        return map(self.source.of_step, self.given.steps(paths, at=times, names=names))

    def keeps_parameters(self, row: int) -> bool:
        if self.calibrator is None or getattr(self.calibrator, "keeps_start", False):
            return False
        return any(type(self.given.models[name]) is self.calibrator.model for name in self.underlyings[row])

    def scenario_to(self, time: float) -> Scenario:
        return self.given.varied(times=[time])

    def pilot(self, needs: set[Need], shifted: bool = False) -> Pilot:
        paths, names = range(self.portfolio.pricing.pilot_paths or 1), {name for name, _ in needs}
        return record_pilot(self, self.states(paths, self.netting.times[1:], names), needs, shifted)

    def _describe(self) -> Any:
        given = self.given
        return (
            self.seed,
            given.models,
            given.steps_per_year,
            given.grid,
            np.round(self.correlations, 9).tobytes(),
        )

    def block(self, paths: int | range, run_paths: int | None = None, *, vega: bool = False) -> ScenarioBlock:
        """For a number of paths or a range of path numbers, out of `run_paths` in all if that is known."""
        return ScenarioBlock(self, path_range(paths), run_paths, vega)

    def valued(self, paths: int | range, run_paths: int | None = None) -> ScenarioBlock:
        """A block after its last date."""
        block = self.block(paths, run_paths)
        for market in self.states(block.paths, self.times, self.names):
            block.advance(market)
        return block

    def sums(self, paths: int | range, run_paths: int | None = None) -> Sums:
        return self.valued(paths, run_paths).sums()

    def blocks(self, paths: int) -> list[range]:
        """Path numbers in ranges that suit this portfolio's size."""
        size = min(max(_BLOCK_VALUES // len(self.underlyings) // 64 * 64, _FEWEST_PATHS), _MOST_PATHS)
        starts = range(0, whole_number("paths", paths, 1, MAX_PATHS), size)
        return list(itertools.starmap(range, itertools.pairwise([*starts, paths])))

    def run(self, paths: int) -> Exposure:
        """A whole run on one thread."""
        return self.exposure(merged(self.sums(block, paths) for block in self.blocks(paths)))


class ScenarioBlock(Block):
    def step(self, step: Step, fits: Mapping[str, Fit] | None = None) -> Values:
        """Value the next step of the valuation's scenario.

        `fits` on the scenario's grid, by the name of the underlying, stand in for the block's own.
        """
        plan, nodes = self.plan, step[self.plan.names[0]]
        before = plan.times[self.date - 1] if self.date else 0
        on_time = max(abs(step.time - self.time), abs(nodes.previous_time - before)) <= SAME_TIME
        if not on_time or (nodes.paths, nodes.scenario.grid) != (self.paths, plan.grid):
            raise InputError(
                f"this block needs the step of valuation.scenario at {self.time:g} on {self.paths}"
            )
        return self.advance(plan.source.of_step(step, plan.names), (), fits)[0]


class _OnMoreDates(Scenario):
    """The paths of `base`, shown on more dates and fixings."""

    def __init__(self, base: Scenario, times: np.ndarray, fixing_times: np.ndarray) -> None:
        self.__dict__.update(base.__dict__)
        self._base, self.times = base, times
        self.discounts = self.markets[self.names[0]].discount(times)
        self.fixing_times = np.union1d(base.fixing_times, fixing_times[fixing_times > SAME_TIME])

    def _walk(self, until: float) -> Any:
        return self._base._walk(until)
