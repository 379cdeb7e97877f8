"""What a run computes on one block of paths, and how the results are labelled."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from simcal.calibration.protocol import STATUS_ATTRS, Calibrator, Recalibration
from simcal.errors import whole_number
from simcal.market.dates import DAYS_PER_YEAR
from simcal.scenarios.scenario import MAX_PATHS, Scenario


class Variable(NamedTuple):
    """An array with a value at every node. `dims` are those after path and time."""

    dims: tuple[str, ...]
    dtype: type
    attrs: dict[str, Any]


class Job:
    """A scenario, a number of paths and what is done at each node. It travels to each worker once."""

    def __init__(
        self, scenario: Scenario, paths: int, calibrator: Calibrator | None = None, *, named: bool = False
    ) -> None:
        self.scenario, self.calibrator = scenario, calibrator
        self.paths = whole_number("paths", paths, 1, MAX_PATHS)
        grid = scenario.grid
        self._each = each = ("underlying",) if named else ()
        self._surface = surface = (*each, "expiry", grid.axis)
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
            "implied_vol": Variable(surface, np.float32, {}),
        }
        self.today = scenario.today()
        self.recalibrations: dict[str, Recalibration] = {}
        if calibrator is not None:
            for name in scenario.names:
                self.recalibrations[name] = Recalibration(calibrator, grid, self.today[name].implied_vol[0])
            self.coords["param"] = list(self.recalibrations[name].family.names)
            self.variables |= {
                "params": Variable((*each, "param"), np.float64, {}),
                "fit_error": Variable(each, np.float64, {"units": "vol"}),
                "status": Variable(each, np.uint8, STATUS_ATTRS),
            }

    def shape(self, name: str, paths: int) -> tuple[int, ...]:
        return paths, *(len(self.coords[dim]) for dim in ("time", *self.variables[name].dims))

    def bytes_per_path(self, names: Collection[str]) -> int:
        return sum(
            int(np.prod(self.shape(name, 1))) * np.dtype(self.variables[name].dtype).itemsize
            for name in names
        )

    def block(
        self, paths: range, wanted: Collection[str], each_date: Callable[[], None] = lambda: None
    ) -> dict[str, Any]:
        """The `wanted` variables. All stages run date by date, so only one date's surfaces are alive."""
        out: dict[str, Any] = {
            name: np.empty(self.shape(name, len(paths)), self.variables[name].dtype) for name in wanted
        }
        by_underlying = {name: array if self._each else array[:, :, None] for name, array in out.items()}
        fitted = [name for name in wanted if name in ("params", "fit_error", "status")]
        recalibrations = {name: copy.copy(each) for name, each in self.recalibrations.items() if fitted}
        for step in self.scenario.steps(paths):
            for i, (name, nodes) in enumerate(step.nodes.items()):
                fit = recalibrations[name].step(nodes.implied_vol) if recalibrations else None
                for variable, array in by_underlying.items():
                    array[:, step.index, i] = getattr(fit if variable in fitted else nodes, variable)
            each_date()
        return out

    def dataset(self, arrays: dict[str, Any]) -> xr.Dataset:
        """Label `arrays`, and add what does not depend on the path."""
        scenario = self.scenario
        run = xr.Dataset(coords=self.coords)
        run["time"].attrs["long_name"] = "years from day 0"
        run["expiry"].attrs["long_name"] = "years from the node's date"
        if scenario.date is not None:
            days = np.rint(scenario.times * DAYS_PER_YEAR).astype("timedelta64[D]")
            run.coords["date"] = "time", (np.datetime64(scenario.date) + days).astype("datetime64[ns]")
        for name, array in arrays.items():
            dims, _, attrs = self.variables[name]
            run[name] = ("path", "time", *dims), array, attrs
        run["discount"] = "time", scenario.discounts
        run["day0_spot"] = self._each, self._stacked([market.spot for market in scenario.markets.values()])
        if self.recalibrations:
            run["day0_vol"] = (
                self._surface,
                self._stacked([self.today[n].implied_vol[0] for n in scenario.names]),
            )
            for name in ("params", "fit_error", "status"):
                dims, _, attrs = self.variables[name]
                fits = [getattr(each.day0, name)[0] for each in self.recalibrations.values()]
                run[f"day0_{name}"] = dims, self._stacked(fits), attrs
        return run

    def _stacked(self, values: list[Any]) -> np.ndarray:
        return np.array(values if self._each else values[0])
