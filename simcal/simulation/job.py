"""What a run computes on one block of paths, and how the results are labelled."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from simcal.calibration.protocol import STATUS_ATTRS, Fit
from simcal.errors import InputError
from simcal.lazy import lazy
from simcal.market.dates import calendar_dates
from simcal.pricing.date import Date
from simcal.pricing.regression.batches import Saved, Wants, batches, fit_move_regressions
from simcal.pricing.regression.contracts import simulated_day0
from simcal.pricing.valuer import MoveRegressions
from simcal.pricing.valuers import analytic_valuers, payment_currency_view, traced_contracts
from simcal.risk.exposure.figures import Exposure
from simcal.risk.greeks import Greeks, NodeGreeks
from simcal.risk.measure import ByPath, Measure
from simcal.risk.rate_deltas import RATE_TENORS
from simcal.risk.sums import Sums
from simcal.simulation.block import Block, Fill
from simcal.simulation.executor import Executor
from simcal.simulation.layout import Layout
from simcal.simulation.plan import SERIAL, Plan, Planner, make_plan, wants_of
from simcal.simulation.results import xva_noise
from simcal.state.market import Timeline
from simcal.state.source import Arrays

SUMS = "sums"
"""Asked of a block like a variable: its share of the exposure and of the users' figures."""
_OF_THE_BOOK = ("value", *Greeks._fields)
Reader = Callable[[Date], np.ndarray]
"""It gives a variable on one date, with the paths first."""


class Variable(NamedTuple):
    """An array with a value at every node. `dims` are those after path and time. A Greek has no reader."""

    dims: tuple[str, ...]
    dtype: type
    attrs: dict[str, Any]
    read: Reader | None = None


class _Read(Measure):
    def __init__(self, readers: Mapping[str, Reader]) -> None:
        self._readers = readers

    def at(self, date: Date) -> dict[str, np.ndarray]:
        return {name: np.moveaxis(read(date), 0, -1) for name, read in self._readers.items()}


def by_underlying(read: Callable[[Date, str], np.ndarray], names: Sequence[str], date: Date) -> np.ndarray:
    arrays = [read(date, name) for name in names]
    return np.stack(arrays, axis=1) if len(arrays) > 1 else arrays[0]


def _fitted(field: str, date: Date, name: str) -> np.ndarray:
    return getattr(date.fit(name), field)


def _trade_values(date: Date) -> np.ndarray:
    return date.values.T


class Job:
    """A layout on so many `paths`, wherever its scenarios come from. It travels to each worker once.

    `named` adds the dimension `underlying` to the variables.
    """

    def __init__(self, layout: Layout, paths: int, named: bool) -> None:
        self.layout, self.paths, self.setup = layout, paths, layout.setup
        self._planner, self._market_planner = Planner(layout), Planner(layout.without_trades())
        source, book, calibration = layout.setup.source, layout.setup.book, layout.setup.calibration
        self.times, self.names = source.outputs, list(source.markets)
        self.each = each = ("underlying",) if named else ()
        self.coords: dict[str, Any] = {"time": self.times, **dict.fromkeys(each, self.names)}
        self.variables: dict[str, Variable] = {}
        if calibration.calibrator is not None:
            family = calibration.starts[self.names[0], source.grid].family
            params, errors, status = (self.reader(functools.partial(_fitted, field)) for field in Fit._fields)
            self.coords["param"] = list(family.names)
            self.variables |= {
                "params": Variable((*each, "param"), np.float64, family.attrs, params),
                "fit_error": Variable(each, np.float64, {"units": "vol"}, errors),
                "status": Variable(each, np.uint8, STATUS_ATTRS, status),
            }
        if book.trades:
            by_currency, attrs = ("currency",) if len(source.currencies) > 1 else (), {"discounted": "no"}
            self.coords |= {
                "trade": [trade.id for trade in book.trades],
                "netting_set": [terms.id for terms in book.portfolio.netting_sets],
                "expiry": list(source.grid.expiries),
                **{name: list(source.currencies) for name in by_currency},
                "rate_tenor": list(RATE_TENORS),
            }
            self.variables |= {
                "value": Variable(("trade",), np.float64, attrs, _trade_values),
                "delta": Variable((*each, "netting_set"), np.float64, attrs),
                "gamma": Variable((*each, "netting_set"), np.float64, attrs),
                "vega": Variable((*each, "netting_set", "expiry"), np.float64, attrs),
                "rate_delta": Variable((*by_currency, "netting_set", "rate_tenor"), np.float64, attrs),
            }

    def reader(self, read: Callable[[Date, str], np.ndarray]) -> Reader:
        """Return the reader of a variable that each underlying has."""
        return functools.partial(by_underlying, read, self.names)

    @property
    def plan(self) -> Plan:
        return self._planner.plan()

    def prepare(self, saved: Saved | None = None, held_gaps: np.ndarray | None = None) -> None:
        """Do the slow work before the first block, on the workers. Call it once the run is known to fit."""
        if not self._planner.has_plan:
            self._adopt(make_plan(self.layout, Executor(), saved=saved, held_gaps=held_gaps))

    def _adopt(self, plan: Plan) -> None:
        if plan.layout.measures:
            plan.identity  # noqa: B018 (made once, for all workers)
        taken = (
            {*self.variables, *self.dataset({}).variables, *self._exposure(plan, None).variables}
            if plan.blank_figures
            else set()
        )
        for name in (name for name in plan.blank_figures if {name, f"{name}_error"} & taken):
            raise InputError(
                f"the run has a variable {name!r} already: give the measure's figure another name"
            )
        self._planner = Planner(plan.layout, plan)

    @lazy
    def recipe(self) -> dict[str, Any]:
        """What the run is made from, as JSON. A store resumes only under the same recipe."""
        raise NotImplementedError

    def fingerprint(self, inputs: Arrays | None = None) -> str:
        """Digest the first path, so that a changed plug-in, net or library is noticed under one recipe."""
        arrays, setup = list(self.block(range(1), self.usual, inputs).values()), self.setup
        book = setup.book
        # A recipe knows a user's function by its name alone.
        if own := [row for row in book.valued if book.trades[row].needs.python]:
            arrays += [group.valuer.day0 for group in analytic_valuers(setup, own)]
            for batch in batches(setup, among=own):
                today = payment_currency_view(setup, batch)(setup.today())
                light = dataclasses.replace(book.portfolio.pricing, inner_paths=32)
                contracts = [each._replace(pricing=light) for each in traced_contracts(setup, batch, today)]
                arrays.append(simulated_day0(contracts, today))
        return hashlib.sha256(b"".join(array.astype(np.float32).tobytes() for array in arrays)).hexdigest()

    def wants(self, wanted: Collection[str]) -> Wants:
        """Return what some variables need beyond the plan."""
        return wants_of(self._node_measures(wanted), self.setup)

    def fit_share(self, share: tuple[Wants, int, int]) -> MoveRegressions:
        """Fit one of `count` shares of the further regressions, given (wants, number, count)."""
        wants, number, count = share
        rows = {row for batch in batches(self.setup, count)[number::count] for row in batch}
        return fit_move_regressions(self.setup, wants, self.plan.valuers.regressions, SERIAL, rows)

    def with_shares(self, shares: Iterable[MoveRegressions]) -> Job:
        """Take them in. Otherwise the first block of each process would fit them all, while others wait."""
        plan = functools.reduce(Plan.with_regressions, shares, self.plan)
        self._planner = Planner(plan.layout, plan)
        return self

    @property
    def outputs(self) -> list[str]:
        """What a block can be asked for."""
        return [*self.variables, *[SUMS] * bool(self.layout.measures)]

    @property
    def usual(self) -> list[str]:
        """The variables whose size does not grow with the portfolio."""
        return [name for name in self.variables if name not in _OF_THE_BOOK]

    def shape(self, name: str, paths: int) -> tuple[int, ...]:
        return paths, *(len(self.coords[dim]) for dim in ("time", *self.variables[name].dims))

    def bytes_per_path(self, names: Collection[str]) -> int:
        return sum(math.prod(self.shape(n, 1)) * np.dtype(self.variables[n].dtype).itemsize for n in names)

    def input_bytes_per_path(self) -> int:
        """Return the size of what a block reads besides the plan."""
        return 0

    def _node_measures(self, wanted: Collection[str]) -> list[Measure]:
        readers = {name: each.read for name, each in self.variables.items() if name in wanted and each.read}
        measures: list[Measure] = [_Read(readers)] * bool(readers)
        if greeks := [name for name in Greeks._fields if name in wanted]:
            measures.append(NodeGreeks(self.layout.bumps, greeks, len(self.setup.book.trades)))
        return [ByPath(each) for each in measures]

    def inputs_for(self, timeline: Timeline, inputs: Arrays) -> Arrays:
        """Return the part of a block's inputs that a run on `timeline` reads."""
        return inputs

    def block(
        self,
        paths: range,
        wanted: Collection[str],
        inputs: Arrays | None = None,
        each_date: Callable[[], None] = lambda: None,
        measures: Sequence[Measure] = (),
        fill: Fill = lambda date: date,
    ) -> dict[str, Any]:
        """Return the `wanted` outputs, and those of further `measures`.

        All stages run date by date, so only one date's surfaces are alive.
        """
        needs_book = measures or {*_OF_THE_BOOK, SUMS} & set(wanted)
        plan = (self._planner if needs_book else self._market_planner).plan(self.wants(wanted))
        chosen = [*plan.layout.measures * (SUMS in wanted), *measures, *self._node_measures(wanted)]
        block, timeline = Block(plan, paths, chosen, self.paths, fill=fill), plan.setup.timeline
        for date in block.dates(self.inputs_for(timeline, inputs or {})):
            if timeline.is_output(date.time):
                each_date()
        found: dict[str, Any] = block.arrays()
        for name in found.keys() & self.variables.keys():
            found[name] = (
                found[name]
                .astype(self.variables[name].dtype, copy=False)
                .reshape(self.shape(name, len(paths)))
            )
        return found | ({SUMS: sums} if (sums := block.sums()) else {})

    def results(self, sums: Sums | None) -> xr.Dataset:
        """Return the figures from the merged sums of all blocks, or else blank ones."""
        plan = self.plan
        found, skipped = (
            self._exposure(plan, sums),
            len(Timeline.of_outputs(self.times).dates) - len(self.times),
        )
        for name, (dims, mean, error) in (plan.figures(sums) if sums else plan.blank_figures).items():
            found[name], found[f"{name}_error"] = (
                (("time", *dims), each[skipped:]) for each in (mean, error)
            )
        return found

    def _exposure(self, plan: Plan, sums: Sums | None) -> xr.Dataset:
        """Return the exposure's variables. Their dates start with day 0, unlike `time`."""
        if not plan.layout.exposure:
            return xr.Dataset()
        blank = Exposure.blank(plan.layout.exposure.netting)
        blank = plan.layout.capital.added_to(blank, None) if plan.layout.capital else blank
        found = (plan.exposure(sums) if sums else blank).to_dataset(measures=False)
        found = found.rename(time="exposure_time", discount="exposure_discount")
        found = found.rename(date="exposure_date") if "date" in found.coords else found
        found = found.assign_attrs(paths=self.paths, exposure_variables=" ".join(map(str, found)))
        if (scrambles := self.setup.source.scrambles) > 1:
            found["xva_noise"] = xva_noise(sums, found.sizes["netting_set"], scrambles)
        return found

    def dataset(self, arrays: Mapping[str, Any]) -> xr.Dataset:
        """Label `arrays`, which start at path 0, and add what does not depend on the path."""
        paths, source = len(next(iter(arrays.values()))) if arrays else self.paths, self.setup.source
        run = xr.Dataset(coords={"path": pd.RangeIndex(paths), **self.coords})
        run["time"].attrs["long_name"] = "years from day 0"
        if source.date is not None:
            run.coords["date"] = "time", calendar_dates(source.date, self.times)
            run.attrs["day0_date"] = str(source.date)
        if self.layout.exposure and source.currencies.base:
            run.attrs["currency"] = source.currencies.base
        for name, array in arrays.items():
            run[name] = ("path", "time", *self.variables[name].dims), array, self.variables[name].attrs
        starts = (self.setup.calibration.starts.get((name, source.grid)) for name in source.markets)
        if len(fits := [each.day0 for each in starts if each and each.day0]) == len(self.names):
            for name in Fit._fields:
                run[f"day0_{name}"] = self.on_day_0(name, [getattr(fit, name)[0] for fit in fits])
        return run

    def on_day_0(self, name: str, by_underlying: list[Any]) -> xr.Variable:
        dims, _, attrs, _ = self.variables[name]
        return xr.Variable(dims, np.array(by_underlying if self.each else by_underlying[0]), attrs)
