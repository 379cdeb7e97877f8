"""A job on simcal's own scenarios."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from simcal.calibration.protocol import Calibrator
from simcal.errors import whole_number
from simcal.nets.storage import shipped_hashes
from simcal.scenarios.scenario import MAX_PATHS, Scenario
from simcal.simulation.job import Date, Job, Variable
from simcal.simulation.recipe import plain
from simcal.simulation.workers import thread_pool

if TYPE_CHECKING:
    from simcal.trades.portfolio import Portfolio


class ScenarioJob(Job):
    """`scenario` is the one that is stepped: a portfolio adds fixings and close-out dates to that `given`."""

    def __init__(
        self,
        given: Scenario,
        paths: int,
        calibrator: Calibrator | None = None,
        portfolio: Portfolio | None = None,
        *,
        named: bool = False,
    ) -> None:
        paths, plan = whole_number("paths", paths, 1, MAX_PATHS), None
        if portfolio is not None:
            from simcal.simulation.valuation import Valuation

            plan = Valuation(portfolio, given, calibrator, pilot=False)
        self.portfolio = portfolio
        self.given, self.scenario = given, plan.scenario if plan else given
        grid, day0 = self.scenario.grid, self.scenario.today()
        today = {name: None if calibrator is None else day0[name].implied_vol[0] for name in given.names}
        super().__init__(paths, given.times, given.date, grid, today, named, calibrator, plan)
        self.coords |= {"expiry": list(grid.expiries), grid.axis: list(grid.strikes)}
        self.constants["forward"] = np.transpose(
            [each.forward(given.times) for each in given.markets.values()]
        )
        self.variables = {
            "spot": Variable(self.each, np.float64, {}),
            "forward": Variable(self.each, np.float64, {"long_name": "day-0 forward"}),
            "variance": Variable(self.each, np.float64, {"long_name": "instantaneous variance"}),
            "implied_vol": Variable((*self.each, "expiry", grid.axis), np.float32, {}),
        } | self.variables

    def prepare(self) -> None:
        if self.plan:
            with thread_pool() as pool:
                self.plan.fit_regressions(pool.map)

    def working_bytes_per_path(self) -> int:
        return super().working_bytes_per_path() + 16 * len(self.today) * len(self.scenario.fixing_times)

    def dates(
        self, paths: range, fitting: bool, book: Any, inputs: Mapping[str, np.ndarray]
    ) -> Iterator[Date]:
        needed = self.plan.modelled if book else ()
        drivers = {
            name: each for name, each in self.fresh_recalibrations().items() if fitting or name in needed
        }
        for step in self.scenario.steps(paths):
            fits = {name: driver.step(step[name].implied_vol) for name, driver in drivers.items()}
            yield Date(step.nodes, fits, book and book.step(step, fits).values)

    def recipe(self) -> dict[str, Any]:
        names = ("models", "markets", "correlation", "times", "seed", "steps_per_year", "grid")
        settings = {
            name: getattr(self.given, name) for name in (*names, "driver_correlation", "vol_correlation")
        }
        settings |= {
            "paths": self.paths,
            "calibrator": self.calibrator,
            "portfolio": self.portfolio,
        }
        return plain(settings | {"nets": shipped_hashes()})

    def fingerprint(self) -> str:
        """Of the first path, so that a changed plug-in, net or library is noticed under the same recipe."""
        arrays = self.block(range(1), self.variables).values()
        return hashlib.sha256(b"".join(array.astype(np.float32).tobytes() for array in arrays)).hexdigest()

    def dataset(self, arrays: Mapping[str, Any]) -> xr.Dataset:
        run = super().dataset(arrays).assign_attrs(recipe=json.dumps(self.recipe()))
        run["expiry"].attrs["long_name"] = "years from the node's date"
        run["discount"] = "time", self.given.discounts
        run["day0_spot"] = self.on_day_0("spot", [market.spot for market in self.given.markets.values()])
        if self.calibrator is not None:
            run["day0_implied_vol"] = self.on_day_0("implied_vol", list(self.today.values()))
        return run

    def monitored(self, paths: int) -> xr.Dataset:
        """The back-test of the first `paths`, which are as good a sample as any."""
        from simcal.calibration.monitor import backtest

        sample = self.dataset(self.block(range(min(paths, self.paths)), ("implied_vol", "params")))
        return backtest(sample, self.calibrator, nodes=paths).drop_attrs(deep=False)
