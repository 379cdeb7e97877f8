"""A job on simcal's own scenarios."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from simcal.calibration.protocol import Calibrator
from simcal.errors import whole_number
from simcal.lazy import lazy
from simcal.nets.storage import shipped_hashes
from simcal.pricing.date import Date
from simcal.risk.measure import Measure
from simcal.scenarios.scenario import MAX_PATHS, Scenario
from simcal.simulation.job import Job, Variable
from simcal.simulation.layout import lay_out
from simcal.simulation.store.recipe import plain
from simcal.state.scenario_source import ScenarioSource
from simcal.trades.portfolio import Portfolio

BOND_TENORS = (0.25, 0.5, 1.0, 2.0, 3.0, 4.0, 5.0, 7.0, 10.0, 15.0, 20.0, 30.0)


class ScenarioJob(Job):
    """A run on a `Scenario`. The trades with the ids `unvalued` only give the book its dates.

    `horizon` is that of `ScenarioSource`.
    """

    def __init__(
        self,
        scenario: Scenario,
        paths: int,
        calibrator: Calibrator | None = None,
        portfolio: Portfolio | None = None,
        measures: Sequence[Measure] = (),
        *,
        named: bool = False,
        unvalued: Collection[str] = (),
        horizon: float = 0.0,
    ) -> None:
        paths = whole_number("paths", paths, 1, MAX_PATHS)
        layout = lay_out(
            ScenarioSource(scenario, horizon), portfolio, calibrator, measures, unvalued=unvalued
        )
        super().__init__(layout, paths, named)
        self.scenario, self.calibrator, self.portfolio, grid = scenario, calibrator, portfolio, scenario.grid
        self.coords |= {"expiry": list(grid.expiries), grid.axis: list(grid.strikes)}
        spot, variance, vols = (
            self.reader(functools.partial(_of_nodes, name)) for name in ("spot", "variance", "implied_vol")
        )
        self.variables = {
            "spot": Variable(self.each, np.float64, {}, spot),
            "forward": Variable(self.each, np.float64, {"long_name": "day-0 forward"}, self.reader(_forward)),
            "variance": Variable(self.each, np.float64, {"long_name": "instantaneous variance"}, variance),
            "implied_vol": Variable((*self.each, "expiry", grid.axis), np.float32, {}, vols),
        } | self.variables
        if any(each.model for each in scenario.currencies.values()):
            self._add_rates()

    def _add_rates(self) -> None:
        """Add each node's curves, under the names that `evaluate` takes."""
        names = list(self.scenario.currencies)
        each = ("currency",) if len(names) > 1 else ()
        bonds, accounts = functools.partial(_bonds, names), functools.partial(_accounts, names)
        self.coords |= {"tenor": list(BOND_TENORS), **dict.fromkeys(each, names)}
        self.variables["discount"] = Variable((), np.float64, {}, _discount)
        self.variables["bonds"] = Variable(
            (*each, "tenor"), np.float64, {"long_name": "node's discount factors"}, bonds
        )
        if each:
            self.variables["accounts"] = Variable(each, np.float64, {"long_name": "bank account"}, accounts)

    @lazy
    def recipe(self) -> dict[str, Any]:
        measures = [describe_measure(each) for each in self.layout.user_measures]
        recipe = recipe_of(self.scenario, self.paths, self.calibrator, self.portfolio)
        return recipe | ({"measures": measures} if measures else {})

    def dataset(self, arrays: Mapping[str, Any]) -> xr.Dataset:
        run = super().dataset(arrays).assign_attrs(recipe=json.dumps(self.recipe))
        run["expiry"].attrs["long_name"] = "years from the node's date"
        if "discount" not in self.variables:
            run["discount"] = "time", self.scenario.discounts
        if self.scenario.currency:
            run.attrs["currency"] = self.scenario.currency
        run["day0_spot"] = self.on_day_0("spot", [market.spot for market in self.scenario.markets.values()])
        if self.calibrator is not None:
            run["day0_implied_vol"] = self.on_day_0(
                "implied_vol", list(self.setup.calibration.surfaces_today.values())
            )
        return run

    def monitored(self, paths: int) -> xr.Dataset:
        """Return the back-test of the first `paths`, which are as good a sample as any."""
        from simcal.calibration.monitor import backtest

        sample = self.dataset(self.block(range(min(paths, self.paths)), ("implied_vol", "params")))
        return backtest(sample, self.calibrator, nodes=paths).drop_attrs(deep=False)


def recipe_of(
    scenario: Scenario, paths: int, calibrator: Calibrator | None, portfolio: Portfolio | None
) -> dict[str, Any]:
    names = ("models", "markets", "correlation", "times", "seed", "steps_per_year", "grid")
    settings = {
        name: getattr(scenario, name)
        for name in (*names, "driver_correlation", "vol_correlation", "currency", "rate_correlation")
    }
    settings |= {
        "paths": paths,
        "calibrator": calibrator,
        "portfolio": portfolio,
    }
    return plain(settings | {"nets": shipped_hashes()})


def describe_measure(measure: Measure) -> dict[str, Any]:
    """Describe a user's measure by its class, its attributes and a hash of its code, where that is known."""
    code = ""
    with contextlib.suppress(OSError, TypeError):
        code = hashlib.sha256(inspect.getsource(measure.at).encode()).hexdigest()[:16]
    return {"class": type(measure).__name__, "code": code, "attributes": plain(vars(measure))}


def _of_nodes(field: str, date: Date, name: str) -> np.ndarray:
    return getattr(date.models.observed.underlyings[name].nodes, field)


def _forward(date: Date, name: str) -> np.ndarray:
    return np.full(len(date.paths), _of_nodes("forward", date, name))


def _discount(date: Date) -> np.ndarray:
    return date.discount


def _bonds(names: list[str | None], date: Date) -> np.ndarray:
    currencies, maturities = date.models.observed.currencies, date.time + np.array(BOND_TENORS)
    return np.moveaxis(
        np.array(np.broadcast_arrays(*(currencies[n].discount(maturities) for n in names))), -1, 0
    )


def _accounts(names: list[str | None], date: Date) -> np.ndarray:
    logs = (date.models.observed.currencies[name].log_account_at(np.array([date.time]))[0] for name in names)
    return np.exp(np.transpose(np.broadcast_arrays(*logs)))
