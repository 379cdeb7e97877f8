"""What a run computes on one block of paths, and how the results are labelled."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from simcal.calibration.protocol import STATUS_ATTRS, Calibrator, Fit
from simcal.market.dates import calendar_dates
from simcal.market.grid import Grid
from simcal.pricing.regression.batches import SLOPES, batches
from simcal.pricing.valuer import MarketState
from simcal.risk.exposure.figures import Exposure
from simcal.risk.exposure.tally import Tally
from simcal.risk.greeks import GREEKS
from simcal.risk.margin.revaluation import LOADS, joint_bytes
from simcal.risk.rate_deltas import RATE_TENORS
from simcal.risk.sums import Sums
from simcal.simulation.block import Block
from simcal.simulation.executor import mapped, worker_count
from simcal.state.fits import Calibration, Fits

if TYPE_CHECKING:
    import datetime

SUMS = "sums"
"""Asked of a block like a variable: its share of the exposure."""
PATH_CVA = "path_cva"
"""Asked together with SUMS: each path's CVA, as (netting set, path)."""
_OF_THE_BOOK = ("value", *GREEKS)
# Of a path, while a date is worked on.
_BYTES_PER_VOL, _BYTES_PER_TRADE, _BYTES_PER_SET, _BYTES_PER_FIXING = 32, 64, 400, 16
_BYTES_PER_TRADE_DATE, _BYTES_PER_SET_DATE = 192, 2048  # of a block's sums
_BYTES_PER_REGRESSION = 2**14


class Variable(NamedTuple):
    """An array with a value at every node. `dims` are those after path and time."""

    dims: tuple[str, ...]
    dtype: type
    attrs: dict[str, Any]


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
        self.readers: dict[str, Callable[[MarketState], Any]] = {}
        """For the variables that belong to no underlying: their values (path, ...) on a date."""
        self.calibration: Calibration = (
            plan.calibration if plan else Calibration.alone(calibrator, grid, times, today)
        )
        if calibrator is not None:
            family = self.calibration.starts[next(iter(today)), grid].family
            self.coords["param"] = list(family.names)
            self.variables |= {
                "params": Variable((*each, "param"), np.float64, family.attrs),
                "fit_error": Variable(each, np.float64, {"units": "vol"}),
                "status": Variable(each, np.uint8, STATUS_ATTRS),
            }
        if plan:
            plan.every_date = False
            self.coords["trade"] = [trade.id for trade in plan.portfolio.trades]
            self.variables["value"] = Variable(("trade",), np.float64, {"discounted": "no"})
            self.coords["netting_set"] = [terms.id for terms in plan.portfolio.netting_sets]
            self.coords["expiry"] = list(grid.expiries)
            by_currency = ("currency",) if len(plan.currencies) > 1 else ()
            self.coords |= {name: list(plan.currencies) for name in by_currency}
            self.coords["rate_tenor"] = list(RATE_TENORS)
            for name in GREEKS:
                dims = (*each, "netting_set", *["expiry"] * (name == "vega"))
                dims = (*by_currency, "netting_set", "rate_tenor") if name == "rate_delta" else dims
                self.variables[name] = Variable(dims, np.float64, {"discounted": "no"})

    def prepare(self, saved: Any = None) -> None:
        """The slow work before the first block, on the workers. It waits until the run is known to fit."""
        if self.plan:
            self.plan.prepare(lambda task, items: mapped(task, self.plan, items), worker_count(), saved)
            self.plan.identity, self.plan.slopes  # noqa: B018 (made once, for all workers)

    def fit_share(self, share: tuple[Collection[str], int, int]) -> dict[str, dict[int, Any]]:
        """For (variables, number, count), one of `count` shares of the regressions that their Greeks need."""
        wanted, number, count = share
        rows = [row for batch in batches(self.plan, count)[number::count] for row in batch]
        found = {greek: self.plan.fit_slopes(greek, rows) for greek in SLOPES if greek in wanted}
        return {greek: {row: each[row] for row in rows if row in each} for greek, each in found.items()}

    def with_shares(self, shares: Iterable[dict[str, dict[int, Any]]]) -> Job:
        """Otherwise the first block of each process would fit them all, while its other threads wait."""
        for share in shares:
            for greek, found in share.items():
                self.plan.slopes[greek].update(found)
        return self

    @abc.abstractmethod
    def states(self, paths: range, valuing: bool, inputs: Mapping[str, np.ndarray]) -> Iterator[MarketState]:
        """A block's market on each output date and, if `valuing`, on the plan's other dates."""

    @property
    def outputs(self) -> list[str]:
        """What a block can be asked for."""
        return [*self.variables, *[SUMS] * bool(self.plan)]

    @property
    def usual(self) -> list[str]:
        """The variables whose size does not grow with the portfolio."""
        return [name for name in self.variables if name not in _OF_THE_BOOK]

    def shape(self, name: str, paths: int) -> tuple[int, ...]:
        return paths, *(len(self.coords[dim]) for dim in ("time", *self.variables[name].dims))

    def bytes_per_path(self, names: Collection[str]) -> int:
        return sum(math.prod(self.shape(n, 1)) * np.dtype(self.variables[n].dtype).itemsize for n in names)

    def working_bytes_per_path(self) -> int:
        surfaces = _BYTES_PER_VOL * len(self.today) * math.prod(self.grid.shape)
        if not self.plan:
            return surfaces
        portfolio, source = self.plan.portfolio, self.plan.source
        surfaces += 4 * LOADS * sum(len(names) for *_, names in self.plan.margins.sets)
        if joint := joint_bytes(self.plan):  # with the surfaces of four more levels of the vols
            surfaces += joint + 4 * _BYTES_PER_VOL * len(self.today) * math.prod(self.grid.shape)
        if self.plan.margins.simm_trades:  # the Greeks
            greeks = (self.grid.shape[0] + 2) * len(self.today) + len(RATE_TENORS) * len(self.plan.currencies)
            surfaces += 32 * greeks * self.plan.bumps.home_count
        fixings = sum(np.diff(each.searchsorted(source.dates)).max() for each in source.fixing_times.values())
        # A margin period holds the values of every default date inside it.
        times, period = self.plan.netting.times, max(each.period for each in self.plan.netting.groups)
        held = (times.searchsorted(times + period) - np.arange(len(times))).max()
        trades = (_BYTES_PER_TRADE + 8 * max(held - 2, 0)) * len(portfolio.trades)
        return int(
            surfaces + trades + _BYTES_PER_SET * len(portfolio.netting_sets) + _BYTES_PER_FIXING * fixings
        )

    def sums_bytes(self, paths: int) -> int:
        """The size of the merged sums of `paths`, with the tails that PFE needs on dates and at payments."""
        if not self.plan:
            return 0
        portfolio, netting = self.plan.portfolio, self.plan.netting
        trades, sets = len(portfolio.trades), len(portfolio.netting_sets)
        tail = min(paths, math.ceil(self.paths * (1 - portfolio.quantile) + math.sqrt(self.paths)))
        payments = min(sum(len(each.schedule) for each in portfolio.trades), 12 * sets * len(netting.times))
        added = sum(len(each.sets) * (len(each.times) - len(netting.times)) for each in netting.groups)
        means = (_BYTES_PER_TRADE_DATE * trades + _BYTES_PER_SET_DATE * sets) * len(netting.outputs)
        return means + 8 * tail * (sets * len(netting.times) + payments + added)

    def prepared_bytes(self) -> int:
        """Roughly the size of the regressions, which every process holds."""
        trades = self.plan.portfolio.trades if self.plan else ()
        knots = 0
        for row in (row for row, trade in enumerate(trades) if trade.needs_model):
            group = self.plan.netting.groups[self.plan.netting.group_of[row]]
            knots += int(np.union1d(group.times, group.close_outs).searchsorted(trades[row].end)) + 1
        return _BYTES_PER_REGRESSION * knots

    def pilot_bytes(self) -> int:
        """Roughly the size of the pilot's record: a state on each date, for two fits of each underlying."""
        if not self.prepared_bytes():
            return 0
        return (
            128
            * self.plan.portfolio.pricing.pilot_paths
            * len(self.plan.netting.times)
            * len(self.plan.names)
        )

    def block(
        self,
        paths: range,
        wanted: Collection[str],
        inputs: Mapping[str, np.ndarray] | None = None,
        each_date: Callable[[], None] = lambda: None,
        tally: Tally | None = None,
    ) -> dict[str, Any]:
        """The `wanted` outputs. All stages run date by date, so only one date's surfaces are alive."""
        out: dict[str, Any] = {
            name: np.empty(self.shape(name, len(paths)), variable.dtype)
            for name, variable in self.variables.items()
            if name in wanted
        }
        by_underlying = {
            n: array if self.each else array[:, :, None]
            for n, array in out.items()
            if n not in _OF_THE_BOOK and n not in self.readers
        }
        for name in self.constants.keys() & out:
            by_underlying.pop(name)[:] = self.constants[name]
        if self.constants.keys() >= set(wanted):
            return out
        book: Any = (
            Block(self.plan, paths, self.paths, "vega" in wanted, tally=tally)
            if {*_OF_THE_BOOK, SUMS} & set(wanted)
            else None
        )
        fits, column = Fits(self.calibration), 0
        fitted = list(self.today) if any(name in Fit._fields for name in wanted) else []
        for market in self.states(paths, book is not None, inputs or {}):
            is_output = self.calibration.is_output(market.time)
            if book:
                date, models = book.advance(market, fitted * is_output)
            else:
                models = fits.step(market, fitted, valuing=False)
            for name, array in by_underlying.items() if is_output else ():
                for i, each in enumerate(self.today):
                    holder = (
                        models.fit((each, self.grid))
                        if name in Fit._fields
                        else market.underlyings[each].nodes
                    )
                    array[:, column, i] = getattr(holder, name)
            if is_output:
                if "value" in out:
                    out["value"][:, column] = date.values.T
                for name in out.keys() & GREEKS:
                    out[name][:, column] = book.greek(name).reshape(out[name][:, column].shape)
                for name in self.readers.keys() & out:
                    out[name][:, column] = self.readers[name](market)
                column += 1
                each_date()
        if PATH_CVA in wanted:
            out[PATH_CVA] = book.tally.by_path("cva")
        return out | ({SUMS: book.sums()} if SUMS in wanted else {})

    def exposure(self, sums: Sums | None) -> xr.Dataset:
        """From the merged sums of all blocks, or else blank. Its dates start with day 0, unlike `time`."""
        plan = self.plan
        exposure = (
            plan.exposure(sums) if sums else Exposure.blank(plan.portfolio, plan.profile_times)
        ).to_dataset()
        exposure = exposure.rename(time="exposure_time", discount="exposure_discount")
        return exposure.assign_attrs(paths=self.paths, exposure_variables=" ".join(map(str, exposure)))

    def dataset(self, arrays: Mapping[str, Any]) -> xr.Dataset:
        """Label `arrays`, which start at path 0, and add what does not depend on the path."""
        paths = len(next(iter(arrays.values()))) if arrays else self.paths
        run = xr.Dataset(coords={"path": pd.RangeIndex(paths), **self.coords})
        run["time"].attrs["long_name"] = "years from day 0"
        if self.date is not None:
            run.coords["date"] = "time", calendar_dates(self.date, self.times)
            run.attrs["day0_date"] = str(self.date)
        if self.plan and self.plan.currencies.base:
            run.attrs["currency"] = self.plan.currencies.base
        for name, array in arrays.items():
            dims, _, attrs = self.variables[name]
            run[name] = ("path", "time", *dims), array, attrs
        starts = self.calibration.starts
        if fits := [each.day0 for (_, grid), each in starts.items() if grid == self.grid and each.day0]:
            for name in Fit._fields:
                run[f"day0_{name}"] = self.on_day_0(name, [getattr(fit, name)[0] for fit in fits])
        return run

    def on_day_0(self, name: str, by_underlying: list[Any]) -> xr.Variable:
        dims, _, attrs = self.variables[name]
        return xr.Variable(dims, np.array(by_underlying if self.each else by_underlying[0]), attrs)
