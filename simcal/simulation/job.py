"""What a run computes on one block of paths, and how the results are labelled."""

from __future__ import annotations

import abc
import copy
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from simcal.calibration.protocol import STATUS_ATTRS, Calibrator, Fit, Recalibration
from simcal.market.dates import calendar_dates
from simcal.market.grid import Grid

if TYPE_CHECKING:
    import datetime

    from simcal.risk.sums import Sums

SUMS = "sums"
"""Asked of a block like a variable: its share of the exposure."""
PATH_CVA = "path_cva"
"""Asked together with SUMS: each path's CVA, as (netting set, path)."""
_BYTES_PER_VOL, _BYTES_PER_TRADE = 32, 160  # of a path, while a date is worked on
_BYTES_PER_TRADE_DATE = 320  # of a block's sums


class Variable(NamedTuple):
    """An array with a value at every node. `dims` are those after path and time."""

    dims: tuple[str, ...]
    dtype: type
    attrs: dict[str, Any]


class Date(NamedTuple):
    """One date of a block. `nodes` and `fits` are by underlying, and `values` is (trade, path)."""

    nodes: Mapping[str, Any]
    fits: Mapping[str, Fit]
    values: Any


class Job(abc.ABC):
    """What is done at each node, wherever the scenarios come from. It travels to each worker once.

    `today` maps each underlying to its day-0 surface, or None, and `named` adds the dimension `underlying`.
    `plan` is a prepared portfolio, whose dates may be more than the output `times`.
    """

    def __init__(
        self,
        paths: int,
        times: np.ndarray,
        date: datetime.date | None,
        grid: Grid,
        today: Mapping[str, Any],
        named: bool,
        calibrator: Calibrator | None,
        plan: Any,
    ) -> None:
        self.paths, self.times, self.date, self.grid = paths, times, date, grid
        self.today, self.calibrator, self.plan = today, calibrator, plan
        self.each = each = ("underlying",) if named else ()
        self.coords: dict[str, Any] = {"time": times, **({"underlying": list(today)} if named else {})}
        self.variables: dict[str, Variable] = {}
        self.constants: dict[str, np.ndarray] = {}
        """The variables that are the same on every path, as (time, underlying)."""
        self.recalibrations: dict[str, Recalibration] = {}
        if calibrator is not None:
            for name, vols in today.items():
                self.recalibrations[name] = (
                    plan.recalibration(name) if plan else Recalibration(calibrator, grid, vols)
                )
            family = self.recalibrations[name].family
            self.coords["param"] = list(family.names)
            self.variables |= {
                "params": Variable((*each, "param"), np.float64, family.attrs),
                "fit_error": Variable(each, np.float64, {"units": "vol"}),
                "status": Variable(each, np.uint8, STATUS_ATTRS),
            }
        if plan:
            self.coords["trade"] = [trade.id for trade in plan.portfolio.trades]
            self.variables["value"] = Variable(("trade",), np.float64, {"discounted": "no"})

    @abc.abstractmethod
    def prepare(self) -> None:
        """The slow work before the first block. It waits until the run is known to fit."""

    @abc.abstractmethod
    def dates(
        self, paths: range, fitting: bool, book: Any, inputs: Mapping[str, np.ndarray]
    ) -> Iterator[Date]:
        """Every date of a block. `book` is the plan's block, if values are wanted."""

    @property
    def outputs(self) -> list[str]:
        """What a block can be asked for."""
        return [*self.variables, *[SUMS] * bool(self.plan)]

    @property
    def usual(self) -> list[str]:
        """The variables whose size does not grow with the portfolio."""
        return [name for name in self.variables if name != "value"]

    def shape(self, name: str, paths: int) -> tuple[int, ...]:
        return paths, *(len(self.coords[dim]) for dim in ("time", *self.variables[name].dims))

    def bytes_per_path(self, names: Collection[str]) -> int:
        return sum(math.prod(self.shape(n, 1)) * np.dtype(self.variables[n].dtype).itemsize for n in names)

    def working_bytes_per_path(self) -> int:
        surfaces = _BYTES_PER_VOL * len(self.today) * math.prod(self.grid.shape)
        return surfaces + _BYTES_PER_TRADE * len(self.coords.get("trade", ()))

    def sums_bytes(self, paths: int) -> int:
        """The size of the merged sums of `paths`, with the tail that PFE needs."""
        if not self.plan:
            return 0
        portfolio = self.plan.portfolio
        tail = min(paths, math.ceil(self.paths * (1 - portfolio.quantile) + math.sqrt(self.paths)))
        per_date = _BYTES_PER_TRADE_DATE * len(portfolio.trades) + 8 * tail * len(portfolio.netting_sets)
        return per_date * len(self.plan.profile_times)

    def fresh_recalibrations(self) -> dict[str, Recalibration]:
        return {name: copy.copy(each) for name, each in self.recalibrations.items()}

    def block(
        self,
        paths: range,
        wanted: Collection[str],
        inputs: Mapping[str, np.ndarray] | None = None,
        each_date: Callable[[], None] = lambda: None,
    ) -> dict[str, Any]:
        """The `wanted` outputs. All stages run date by date, so only one date's surfaces are alive."""
        out: dict[str, Any] = {
            name: np.empty(self.shape(name, len(paths)), variable.dtype)
            for name, variable in self.variables.items()
            if name in wanted
        }
        by_underlying = {
            n: array if self.each else array[:, :, None] for n, array in out.items() if n != "value"
        }
        for name in self.constants.keys() & out:
            by_underlying.pop(name)[:] = self.constants[name]
        if self.constants.keys() >= set(wanted):
            return out
        book: Any = self.plan.block(paths, self.paths) if "value" in wanted or SUMS in wanted else None
        columns = {
            int(i): c for c, i in enumerate(self.plan.outputs if self.plan else range(len(self.times)))
        }
        fitting = any(name in Fit._fields for name in wanted)
        for index, date in enumerate(self.dates(paths, fitting, book, inputs or {})):
            if (column := columns.get(index)) is None:
                continue
            for name, array in by_underlying.items():
                for i, each in enumerate((date.fits if name in Fit._fields else date.nodes).values()):
                    array[:, column, i] = getattr(each, name)
            if "value" in out:
                out["value"][:, column] = date.values.T
            each_date()
        if PATH_CVA in wanted:
            out[PATH_CVA] = book.tally.by_path("cva")
        return out | ({SUMS: book.sums()} if SUMS in wanted else {})

    def exposure(self, sums: Sums) -> xr.Dataset:
        """From the merged sums of all blocks. Its dates start with day 0, unlike the run's `time`."""
        exposure = self.plan.exposure(sums).to_dataset()
        exposure = exposure.rename(time="exposure_time", discount="exposure_discount")
        return exposure.assign_attrs(paths=self.paths, exposure_variables=" ".join(exposure))

    def dataset(self, arrays: Mapping[str, Any]) -> xr.Dataset:
        """Label `arrays`, which start at path 0, and add what does not depend on the path."""
        paths = len(next(iter(arrays.values()))) if arrays else self.paths
        run = xr.Dataset(coords={"path": pd.RangeIndex(paths), **self.coords})
        run["time"].attrs["long_name"] = "years from day 0"
        if self.date is not None:
            run.coords["date"] = "time", calendar_dates(self.date, self.times)
            run.attrs["day0_date"] = str(self.date)
        for name, array in arrays.items():
            dims, _, attrs = self.variables[name]
            run[name] = ("path", "time", *dims), array, attrs
        if fits := [each.day0 for each in self.recalibrations.values() if each.day0]:
            for name in Fit._fields:
                run[f"day0_{name}"] = self.on_day_0(name, [getattr(fit, name)[0] for fit in fits])
        return run

    def on_day_0(self, name: str, by_underlying: list[Any]) -> xr.Variable:
        dims, _, attrs = self.variables[name]
        return xr.Variable(dims, np.array(by_underlying if self.each else by_underlying[0]), attrs)
