"""A portfolio on simcal's own scenarios."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from simcal.calibration.protocol import Calibrator, Fit
from simcal.errors import InputError, whole_number
from simcal.market.grid import Grid
from simcal.pricing.dynamics import Fixed, Restarted
from simcal.pricing.modelled import Modelled, is_open
from simcal.risk.exposure import Exposure
from simcal.risk.sums import Sums
from simcal.risk.tally import Values
from simcal.scenarios.scenario import MAX_PATHS, Scenario, Step, path_range
from simcal.scenarios.timeline import SAME_TIME
from simcal.simulation.block import Block, Observed
from simcal.simulation.plan import Plan, with_dates
from simcal.trades.portfolio import Portfolio

_BLOCK_VALUES = 2**19  # trades x paths in a block of a serial run


class Valuation(Plan):
    """A portfolio, prepared for a scenario whose `times` are the output dates. It is picklable.

    Step `valuation.scenario`, which also has the trades' fixings, the close-out dates, and the long grid if
    the default one is too short. Without a calibrator, the scenario model itself values the trades. The
    regressions of each date are fitted through `map`, which may be that of a thread pool. With
    `pilot=False`, call `fit_regressions` before the first block.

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
        super().__init__(
            portfolio, scenario.markets, scenario.times, scenario.grid, calibrator, scenario.seed
        )
        if self.uncovered() and self.grid == Grid.of("default"):
            self.grid = Grid.of("long")
        ends = [ledger.trade.end for ledger in self.ledgers if is_open(ledger) is not False]
        if calibrator is None and max(ends, default=0) > self.times[-1]:
            # Inner paths then follow the scenario's own steps, which must reach the last expiry.
            self.times = with_dates(self.times, np.array([max(ends)]))
        fixings = np.union1d(scenario.fixing_times, self.fixing_times)
        self.scenario = varied(scenario, times=self.times, fixings=fixings, grid=self.grid)
        self.value_today()
        if pilot:
            self.fit_regressions(map)

    def fit_regressions(self, map: Callable[..., Iterable[Any]] = map) -> None:
        """Run the pilot paths, and fit each date's regressions on them."""
        if self.portfolio.pricing.pilot_paths and any(is_open(each) is not False for each in self.ledgers):
            keys: list[tuple[int, str]] = []
            fitted = list(map(Modelled.fit, self._pilot(keys)))
            self.regressions = dict(zip(keys, fitted, strict=True))

    def value_today(self) -> None:
        scenario, today = self.scenario, self.scenario.today()
        worlds = {name: Fixed(model, scenario.steps_per_year) for name, model in scenario.models.items()}
        self._start({name: today[name].implied_vol[0] for name in scenario.names}, worlds)

    def _pilot(self, keys: list[tuple[int, str]]) -> Iterator[Modelled]:
        block = self.block(self.portfolio.pricing.pilot_paths)
        for step, fits in self._fitted_steps(block.paths):
            tasks = block.move(step.discount, block.observe(step, fits))[2]
            if not tasks and step.time > SAME_TIME:
                return
            keys += tasks
            yield from tasks.values()

    def _fitted_steps(self, paths: range) -> Iterator[tuple[Step, dict[str, Fit]]]:
        drivers = {name: self.recalibration(name) for name in self.modelled if self.calibrator is not None}
        for step in self.scenario.steps(paths):
            yield step, {name: driver.step(step[name].implied_vol) for name, driver in drivers.items()}

    def block(self, paths: int | range, run_paths: int | None = None) -> ScenarioBlock:
        """For a number of paths or a range of path numbers, out of `run_paths` in all if that is known."""
        return ScenarioBlock(self, path_range(paths), run_paths)

    def valued(self, paths: int | range, run_paths: int | None = None) -> ScenarioBlock:
        """A block after its last date, with a recalibration of its own."""
        block = self.block(paths, run_paths)
        for step, fits in self._fitted_steps(block.paths):
            block.step(step, fits)
        return block

    def sums(self, paths: int | range, run_paths: int | None = None) -> Sums:
        return self.valued(paths, run_paths).sums()

    def blocks(self, paths: int) -> list[range]:
        """Path numbers in ranges that suit this portfolio's size."""
        size = min(max(_BLOCK_VALUES // len(self.ledgers), 64), 8192)
        numbers = range(whole_number("paths", paths, 1, MAX_PATHS))
        return [numbers[first : first + size] for first in range(0, paths, size)]

    def run(self, paths: int) -> Exposure:
        """A whole run on one thread."""
        return self.exposure(
            functools.reduce(operator.add, (self.sums(b, paths) for b in self.blocks(paths)))
        )


class ScenarioBlock(Block):
    def step(self, step: Step, fits: Mapping[str, Fit] | None = None) -> Values:
        """Value the next step of the valuation's scenario. `fits` are by the name of the underlying."""
        return self._value(step.discount, self.observe(step, fits or {}))

    def observe(self, step: Step, fits: Mapping[str, Fit]) -> dict[str, Observed]:
        observed = {}
        for name in dict.fromkeys(self.plan.underlyings):
            nodes = step[name]
            complete = np.isin(self.plan.fixings_on(self.date), nodes.fixing_times).all()
            if (step.time, nodes.paths, nodes.scenario.grid, complete) != (
                self.time,
                self.paths,
                self.plan.grid,
                True,
            ):
                raise InputError(
                    f"this block needs the step of valuation.scenario at {self.time:g} on {self.paths}"
                )
            surfaces = functools.partial(getattr, nodes, "implied_vol")
            curves = self.plan.curves(name, step.time)
            observed[name] = Observed(
                nodes.spot,
                surfaces,
                nodes.fixing_times,
                nodes.fixings.T,
                curves,
                fits.get(name),
                Restarted(nodes),
            )
        return observed


def varied(scenario: Scenario, **changes: Any) -> Scenario:
    """A scenario with some of its arguments changed."""
    arguments: dict[str, Any] = {
        "model": scenario.models,
        "market": scenario.markets,
        "fixings": scenario.fixing_times,
    }
    arguments |= {
        name: getattr(scenario, name) for name in ("times", "seed", "correlation", "steps_per_year", "grid")
    }
    return Scenario(**arguments | changes)
