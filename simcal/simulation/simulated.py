"""A job on simcal's own scenarios."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import operator
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr

from simcal.calibration.protocol import Calibrator
from simcal.errors import whole_number
from simcal.lazy import lazy
from simcal.nets.storage import shipped_hashes
from simcal.pricing.regression.contracts import simulated_day0
from simcal.pricing.valuer import MarketState
from simcal.scenarios.scenario import MAX_PATHS, Scenario
from simcal.simulation.job import Job, Variable
from simcal.simulation.store.recipe import plain
from simcal.simulation.valuation import Valuation
from simcal.state.source import Source
from simcal.trades.portfolio import Portfolio

BOND_TENORS = (0.25, 0.5, 1.0, 2.0, 3.0, 4.0, 5.0, 7.0, 10.0, 15.0, 20.0, 30.0)


class _PartialValuation(Valuation):
    def __init__(self, unvalued: Collection[str], *arguments: Any) -> None:
        self.unvalued = frozenset(unvalued)
        super().__init__(*arguments, pilot=False)


class ScenarioJob(Job):
    """A run on the scenario `given`.

    The trades with the ids `unvalued` are worth 0. Such a job is for exposure alone, and steps only the
    underlyings that the other trades need.
    """

    def __init__(
        self,
        given: Scenario,
        paths: int,
        calibrator: Calibrator | None = None,
        portfolio: Portfolio | None = None,
        *,
        named: bool = False,
        unvalued: Collection[str] = (),
    ) -> None:
        paths, plan = whole_number("paths", paths, 1, MAX_PATHS), None
        if portfolio is not None:
            plan = _PartialValuation(unvalued, portfolio, given, calibrator)
        self.portfolio, self.given, self._source = (
            portfolio,
            given,
            Source(given.markets, given.grid, given.times, None, given.currencies),
        )
        grid, day0 = given.grid, given.today()
        names = plan.names if plan and unvalued else given.names
        today = {name: None if calibrator is None else day0[name].implied_vol[0] for name in names}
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
        if any(each.model for each in given.currencies.values()):
            self._add_rates()

    def _add_rates(self) -> None:
        """Each node's curves, under the names that `evaluate` takes."""
        names = list(self.given.currencies)
        each = ("currency",) if len(names) > 1 else ()
        self.coords |= {"tenor": list(BOND_TENORS), **dict.fromkeys(each, names)}
        self.variables["discount"] = Variable((), np.float64, {})
        self.variables["bonds"] = Variable(
            (*each, "tenor"), np.float64, {"long_name": "node's discount factors"}
        )
        self.readers = {
            "discount": operator.attrgetter("discount"),
            "bonds": functools.partial(_bonds, names),
        }
        if each:
            self.variables["accounts"] = Variable(each, np.float64, {"long_name": "bank account"})
            self.readers["accounts"] = functools.partial(_accounts, names)

    def states(self, paths: range, valuing: bool, inputs: Mapping[str, np.ndarray]) -> Iterator[MarketState]:
        if valuing:
            return self.plan.states(paths, self.plan.times, self.today)
        return map(self._source.of_step, self.given.steps(paths))

    @lazy
    def recipe(self) -> dict[str, Any]:
        return recipe_of(self.given, self.paths, self.calibrator, self.portfolio)

    def fingerprint(self) -> str:
        """Of the first path, so that a changed plug-in, net or library is noticed under the same recipe."""
        arrays = list(self.block(range(1), self.usual).values())
        if plan := self.plan:
            arrays += [valuer.day0 for _, valuer in plan.vanillas]
            # A recipe knows a user's function by its name alone.
            own = [each for each in plan.portfolio.trades if each.needs_model and _has_function(each)]
            light = dataclasses.replace(plan.portfolio.pricing, inner_paths=32)
            arrays.append(simulated_day0(own, plan.today(), plan.correlations, light, plan.seed))
        return hashlib.sha256(b"".join(array.astype(np.float32).tobytes() for array in arrays)).hexdigest()

    def dataset(self, arrays: Mapping[str, Any]) -> xr.Dataset:
        run = super().dataset(arrays).assign_attrs(recipe=json.dumps(self.recipe))
        run["expiry"].attrs["long_name"] = "years from the node's date"
        if "discount" not in self.variables:
            run["discount"] = "time", self.given.discounts
        if self.given.currency:
            run.attrs["currency"] = self.given.currency
        run["day0_spot"] = self.on_day_0("spot", [market.spot for market in self.given.markets.values()])
        if self.calibrator is not None:
            run["day0_implied_vol"] = self.on_day_0("implied_vol", list(self.today.values()))
        return run

    def monitored(self, paths: int) -> xr.Dataset:
        """The back-test of the first `paths`, which are as good a sample as any."""
        from simcal.calibration.monitor import backtest

        sample = self.dataset(self.block(range(min(paths, self.paths)), ("implied_vol", "params")))
        return backtest(sample, self.calibrator, nodes=paths).drop_attrs(deep=False)


def recipe_of(scenario: Scenario, paths: int, calibrator: Any, portfolio: Any) -> dict[str, Any]:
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


def _bonds(names: list[str | None], market: MarketState) -> np.ndarray:
    bonds = (market.currencies[name].discount(market.time + np.array(BOND_TENORS)) for name in names)
    found = np.moveaxis(np.array(np.broadcast_arrays(*bonds)), -1, 0)
    return found if len(names) > 1 else found[:, 0]


def _accounts(names: list[str | None], market: MarketState) -> np.ndarray:
    logs = (market.currencies[name].log_account_at(np.array([market.time]))[0] for name in names)
    return np.exp(np.transpose(np.broadcast_arrays(*logs)))


def _has_function(trade: Any) -> bool:
    own_class = not type(trade).__module__.startswith("simcal.")
    return own_class or any(callable(getattr(trade, name)) for name in trade.__dataclass_fields__)
