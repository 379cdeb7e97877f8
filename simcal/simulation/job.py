"""What a run computes on one block of paths, and how the results are labelled."""

from __future__ import annotations

import copy
import functools
import hashlib
import json
import math
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from simcal.calibration.protocol import STATUS_ATTRS, Calibrator, Fit, Recalibration
from simcal.errors import whole_number
from simcal.market.dates import DAYS_PER_YEAR
from simcal.scenarios.scenario import MAX_PATHS, Scenario
from simcal.simulation.recipe import plain

if TYPE_CHECKING:
    from simcal.portfolio.portfolio import Portfolio
    from simcal.portfolio.sums import Sums

SUMS = "sums"
"""Asked of a block like a variable: its share of the exposure."""
_BYTES_PER_TRADE, _BYTES_PER_TRADE_DATE = 160, 320  # of a path while it is valued, and of a block's sums


class Variable(NamedTuple):
    """An array with a value at every node. `dims` are those after path and time."""

    dims: tuple[str, ...]
    dtype: type
    attrs: dict[str, Any]


class Job:
    """A scenario, a number of paths and what is done at each node. It travels to each worker once.

    `named` adds the dimension `underlying`.
    """

    def __init__(
        self,
        scenario: Scenario,
        paths: int,
        calibrator: Calibrator | None = None,
        portfolio: Portfolio | None = None,
        *,
        named: bool = False,
    ) -> None:
        self.paths = whole_number("paths", paths, 1, MAX_PATHS)
        self.given, self.scenario, self.calibrator, self.portfolio = scenario, scenario, calibrator, portfolio
        self.valuation: Any = None
        outputs: Any = range(len(scenario.times))
        if portfolio is not None:
            from simcal.portfolio.valuation import Valuation

            self.valuation = Valuation(portfolio, scenario, calibrator)
            self.scenario, outputs = self.valuation.scenario, self.valuation.outputs
        self._columns = {int(index): column for column, index in enumerate(outputs)}
        grid = self.scenario.grid
        self._each = each = ("underlying",) if named else ()
        self.coords: dict[str, Any] = {
            "path": pd.RangeIndex(self.paths),
            "time": scenario.times,
            **({"underlying": list(scenario.names)} if named else {}),
            "expiry": list(grid.expiries),
            grid.axis: list(grid.strikes),
        }
        self.variables = {
            "spot": Variable(each, np.float64, {}),
            "forward": Variable(each, np.float64, {"long_name": "day-0 forward"}),
            "variance": Variable(each, np.float64, {"long_name": "instantaneous variance"}),
            "implied_vol": Variable((*each, "expiry", grid.axis), np.float32, {}),
        }
        self.recalibrations: dict[str, Recalibration] = {}
        if calibrator is not None:
            for name, vols in self.day0_vols.items():
                self.recalibrations[name] = Recalibration(calibrator, grid, vols)
            self.coords["param"] = list(self.recalibrations[name].family.names)
            self.variables |= {
                "params": Variable((*each, "param"), np.float64, {}),
                "fit_error": Variable(each, np.float64, {"units": "vol"}),
                "status": Variable(each, np.uint8, STATUS_ATTRS),
            }
        if portfolio is not None:
            self.coords["trade"] = [trade.id for trade in portfolio.trades]
            self.variables["value"] = Variable(("trade",), np.float64, {"discounted": "no"})

    @property
    def outputs(self) -> list[str]:
        """What a block can be asked for."""
        return [*self.variables, *[SUMS] * (self.portfolio is not None)]

    @functools.cached_property
    def day0_vols(self) -> dict[str, np.ndarray]:
        return {name: nodes.implied_vol[0] for name, nodes in self.scenario.today().nodes.items()}

    def shape(self, name: str, paths: int) -> tuple[int, ...]:
        return paths, *(len(self.coords[dim]) for dim in ("time", *self.variables[name].dims))

    def bytes_per_path(self, names: Collection[str]) -> int:
        return sum(math.prod(self.shape(n, 1)) * np.dtype(self.variables[n].dtype).itemsize for n in names)

    def working_bytes_per_path(self) -> int:
        """A few copies of one date's surfaces and values, and the fixings since the date before."""
        scenario = self.scenario
        per_underlying = 32 * math.prod(scenario.grid.shape) + 16 * len(scenario.fixing_times)
        return len(scenario.names) * per_underlying + _BYTES_PER_TRADE * len(self.coords.get("trade", ()))

    def sums_bytes(self, paths: int) -> int:
        """The size of the merged sums of `paths`, with the tail that PFE needs."""
        if self.portfolio is None:
            return 0
        tail = min(paths, math.ceil(self.paths * (1 - self.portfolio.quantile) + math.sqrt(self.paths)))
        per_date = _BYTES_PER_TRADE_DATE * len(self.portfolio.trades) + 8 * tail * len(
            self.portfolio.netting_sets
        )
        return per_date * (len(self.coords["time"]) + 1)

    def block(
        self, paths: range, wanted: Collection[str], each_date: Callable[[], None] = lambda: None
    ) -> dict[str, Any]:
        """The `wanted` variables. All stages run date by date, so only one date's surfaces are alive."""
        out: dict[str, Any] = {
            name: np.empty(self.shape(name, len(paths)), self.variables[name].dtype)
            for name in wanted
            if name != SUMS
        }
        columns = {name: array if self._each else array[:, :, None] for name, array in out.items()}
        values = out["value"] if columns.pop("value", None) is not None else None
        book = self.valuation.block(paths, self.paths) if values is not None or SUMS in wanted else None
        fitting = book is not None or any(name in Fit._fields for name in wanted)
        recalibrations = {name: copy.copy(each) for name, each in self.recalibrations.items() if fitting}
        for step in self.scenario.steps(paths):
            fits = {name: each.step(step[name].implied_vol) for name, each in recalibrations.items()}
            valued = book and book.step(step, fits)
            if (column := self._columns.get(step.index)) is None:
                continue
            for variable, array in columns.items():
                for i, each in enumerate((fits if variable in Fit._fields else step.nodes).values()):
                    array[:, column, i] = getattr(each, variable)
            if values is not None:
                values[:, column] = valued.values.T
            each_date()
        return out | ({SUMS: book.sums()} if book and SUMS in wanted else {})

    def exposure(self, sums: Sums) -> xr.Dataset:
        """From the merged sums of all blocks. Its dates start with day 0, so they are not the run's `time`."""
        exposure = (
            self.valuation.exposure(sums).to_dataset().drop_vars("discount").rename(time="exposure_time")
        )
        return exposure.assign_attrs(paths=self.paths, exposure_variables=" ".join(exposure))

    @functools.cached_property
    def first_path(self) -> dict[str, Any]:
        """Everything on path 0, which also compiles what the run needs."""
        return self.block(range(1), self.outputs)

    def recipe(self) -> dict[str, Any]:
        names = ("models", "markets", "correlation", "times", "seed", "steps_per_year", "grid")
        settings = {name: getattr(self.given, name) for name in names}
        return plain(
            settings | {"paths": self.paths, "calibrator": self.calibrator, "portfolio": self.portfolio}
        )

    def fingerprint(self) -> str:
        """Of the first path, so that a changed plug-in, net or library is noticed even with the same recipe."""
        rounded = [self.first_path[name].astype(np.float32).tobytes() for name in self.variables]
        return hashlib.sha256(b"".join(rounded)).hexdigest()

    def dataset(self, arrays: Mapping[str, Any]) -> xr.Dataset:
        """Label `arrays`, and add what does not depend on the path."""
        scenario = self.given
        run = xr.Dataset(coords=self.coords, attrs={"recipe": json.dumps(self.recipe())})
        run["time"].attrs["long_name"] = "years from day 0"
        run["expiry"].attrs["long_name"] = "years from the node's date"
        if scenario.date is not None:
            days = np.rint(scenario.times * DAYS_PER_YEAR).astype("timedelta64[D]")
            run.coords["date"] = "time", (np.datetime64(scenario.date) + days).astype("datetime64[ns]")
            run.attrs["day0_date"] = str(scenario.date)
        for name, array in arrays.items():
            dims, _, attrs = self.variables[name]
            run[name] = ("path", "time", *dims), array, attrs
        run["discount"] = "time", scenario.discounts
        today: dict[str, list[Any]] = {"spot": [market.spot for market in scenario.markets.values()]}
        if self.recalibrations:
            today["implied_vol"] = list(self.day0_vols.values())
            for name in Fit._fields:
                today[name] = [getattr(each.day0, name)[0] for each in self.recalibrations.values()]
        for name, values in today.items():
            dims, _, attrs = self.variables[name]
            run[f"day0_{name}"] = dims, np.array(values if self._each else values[0]), attrs
        return run
