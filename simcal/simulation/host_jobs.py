"""The jobs that `evaluate` runs: each block reads its own paths of a host's arrays."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from simcal.lazy import lazy
from simcal.market.grid import Grid
from simcal.nets.storage import shipped_hashes
from simcal.pricing.date import Date
from simcal.pricing.regression.batches import Saved
from simcal.risk.exposure.wrong_way import SAMPLE_PATHS
from simcal.risk.measure import Measure
from simcal.scenarios.timeline import SAME_TIME
from simcal.simulation.block import Fill
from simcal.simulation.executor import Executor
from simcal.simulation.host import with_host_hazards
from simcal.simulation.host_close_outs import BridgedMarket, BridgedValues, CloseOuts, market_today
from simcal.simulation.host_dataset import (
    HostBook,
    Inputs,
    check_outputs,
    currencies_of,
    first_paths_of,
    sample_of,
    spots_and_rates,
    surface_inputs,
)
from simcal.simulation.host_trades import HostTrades
from simcal.simulation.job import Job, Variable
from simcal.simulation.layout import Layout
from simcal.simulation.plan import make_plan
from simcal.simulation.simulated import describe_measure
from simcal.simulation.store.recipe import plain
from simcal.state.driven_source import DrivenSource
from simcal.state.fits import surfaces_on
from simcal.state.market import Timeline
from simcal.state.recorded_source import RECORDED_TOLERANCE, RecordedSource
from simcal.state.source import Arrays
from simcal.trades.portfolio import FEWEST_PILOT_PATHS


class Handed(NamedTuple):
    """What `evaluate` was given. The `scenarios` have the dimension `underlying`, and times in years."""

    scenarios: xr.Dataset
    named: bool
    book: HostBook
    settings: Mapping[str, Any]
    """The other arguments, for a store's recipe."""


def _market_inputs(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the inputs that belong to the trades that the host values."""
    return {name: each for name, each in inputs.items() if not name.startswith("host_")}


class DatasetJob(Job):
    """A job whose blocks read their own paths of `inputs`, and of the trades that the host values.

    `prepare` lets go of the inputs, so that they do not travel with the job.
    """

    def __init__(self, layout: Layout, handed: Handed, inputs: Callable[[CloseOuts], Inputs]) -> None:
        scenarios, book = handed.scenarios, handed.book
        super().__init__(layout, scenarios.sizes.get("path", 1), handed.named)
        self._close_outs = CloseOuts(scenarios.time.values, self.setup.timeline.steps, self.setup.source.seed)
        self.inputs, self._today, self._pays = dict(inputs(self._close_outs)), book.today, book.pays
        self._host_times, self._settings = scenarios.time.values, handed.settings
        self._path_labels = scenarios.path.values if "path" in scenarios.coords else None
        self._bridged_values: BridgedValues | None = None
        if book.today:
            check_outputs(scenarios, self.times[self.times > SAME_TIME])
            self.inputs |= {
                name: xr.Variable(("path", "host_time", "trade"), each.data)
                for name, each in book.inputs.items()
            }
            if "discount" in scenarios:
                discount = spots_and_rates(scenarios)["discount"]
                self.inputs["host_discount"] = xr.Variable(("path", "host_time"), discount.data)

    def _bridge_values(self) -> None:
        """Prepare the host's values on the close-out dates that it lacks."""
        if not (self._today and self._close_outs):
            return
        book, sample, close_outs = self.setup.book, sample_of(self.inputs), self._close_outs
        rows = {trade.id: row for row, trade in enumerate(book.trades)}
        today, ends = (
            list(self._today.values()),
            book.portfolio.last_payments[[rows[id] for id in self._today]],
        )
        spots = self._spots(range(len(sample["host_value"])), sample)
        self._bridged_values = BridgedValues(close_outs, np.array(today), ends, sample, spots)
        pays = close_outs.merged(self._pays[None], [np.zeros_like(self._pays[:1])] * len(close_outs.gaps))
        self._host_times, self._pays = close_outs.times, self._bridged_values.paid_by_end(pays)[0]

    def _spots(self, paths: range, inputs: Arrays) -> np.ndarray:
        """Return the `spots` of `BridgedValues`."""
        raise NotImplementedError

    @lazy
    def recipe(self) -> dict[str, Any]:
        measures = [describe_measure(each) for each in self.layout.user_measures]
        return plain({**self._settings, "paths": self.paths, "nets": shipped_hashes(), "measures": measures})

    def input_bytes_per_path(self) -> int:
        return sum(each.nbytes for each in self.inputs.values()) // self.paths

    def prepare(self, saved: Saved | None = None, held_gaps: np.ndarray | None = None) -> None:
        self.inputs = {}
        super().prepare(saved, held_gaps)

    def dataset(self, arrays: Mapping[str, Any]) -> xr.Dataset:
        run, labels = super().dataset(arrays), self._path_labels
        return run if labels is None else run.assign_coords(path=labels[: run.sizes["path"]])

    def block(
        self,
        paths: range,
        wanted: Collection[str],
        inputs: Arrays | None = None,
        each_date: Callable[[], None] = lambda: None,
        measures: Sequence[Measure] = (),
        fill: Fill = lambda date: date,
    ) -> dict[str, Any]:
        inputs = inputs or {}
        if self._today:
            trades = HostTrades(self.setup.book, self._today, len(paths), "host_payment" in inputs)
            values = functools.cache(functools.partial(self._host_values, paths, inputs))
            fill = functools.partial(self._filled, trades, values, self._host_dates())
        return super().block(paths, wanted, self._market(paths, inputs), each_date, measures, fill)

    def _market(self, paths: range, inputs: Arrays) -> Arrays:
        """Return a block's inputs as the source reads them."""
        return _market_inputs(inputs)

    def _host_values(self, paths: range, inputs: Arrays) -> Arrays:
        if not self._bridged_values:
            return inputs
        found = self._bridged_values(paths, inputs, self._spots(paths, inputs))
        if (discount := inputs.get("host_discount")) is not None:
            # A missing date is always valued, and then has the market's own discount factor.
            unread = [np.full(len(paths), np.nan)] * len(self._close_outs.gaps)
            found["host_discount"] = self._close_outs.merged(discount, unread)
        return found

    def _host_dates(self) -> Iterator[tuple[int, float]]:
        return ((place, time) for place, time in enumerate(self._host_times.tolist()) if time > SAME_TIME)

    def _filled(
        self, trades: HostTrades, read: Callable[[], Arrays], ahead: Iterator[tuple[int, float]], date: Date
    ) -> Date:
        """Take in the host's dates up to this one, since those that are not valued have payments too."""
        for place, time in ahead if date.time > SAME_TIME and len(date.sheet.values) else ():
            inputs = read()
            is_now, values = time >= date.time - RECORDED_TOLERANCE, inputs["host_value"][:, place].T
            ids, discount = list(self._today), self.setup.source.curves.day0[None](time)
            payments = {
                ids[i]: inputs["host_payment"][:, place, i] for i in np.flatnonzero(self._pays[place])
            }
            discount = inputs["host_discount"][:, place] if "host_discount" in inputs else discount
            by_id = dict(zip(ids, values, strict=True))
            trades.take(date.time if is_now else time, date.discount if is_now else discount, by_id, payments)
            if is_now:
                break
        return trades(date)


class HostJob(DatasetJob):
    """A host with its own surfaces. `recorded` makes the layout's source again, with its first paths."""

    def __init__(
        self, layout: Layout, handed: Handed, recorded: Callable[..., RecordedSource], needs_spots: bool
    ) -> None:
        source, timeline, scenarios = layout.setup.source, layout.setup.timeline, handed.scenarios
        check_outputs(scenarios, timeline.outputs)
        inputs = functools.partial(surface_inputs, scenarios, source.grid, timeline, needs_spots)
        super().__init__(layout, handed, inputs)
        self._recorded, self._bridged_market = recorded, None
        self._output_steps = timeline.steps.searchsorted(timeline.outputs - SAME_TIME)
        if self._close_outs:
            assert isinstance(source, RecordedSource)
            shapes = {name: each.ndim for name, each in self.inputs.items()}
            today = market_today(source, currencies_of(scenarios), source.bond_tenors, shapes)
            sample = sample_of(_market_inputs(self.inputs))
            book = layout.setup.book.portfolio
            sets = zip(book.netting_sets, book.members, strict=True)
            ends = (book.last_payments[rows].max() for terms, rows in sets if terms.margin_period)
            self._bridged_market = BridgedMarket(
                self._close_outs, source, today, sample, max(ends, default=0.0)
            )
        if layout.exposure and "discount" in self.inputs:
            self.variables["discount"] = Variable((), np.float64, {})
        self._bridge_values()

    def _spots(self, paths: range, inputs: Arrays) -> np.ndarray:
        assert self._bridged_market
        return self._bridged_market.spots(paths, inputs)

    def _market(self, paths: range, inputs: Arrays) -> Arrays:
        if not self._bridged_market:
            return _market_inputs(inputs)
        steps = self._close_outs.times.searchsorted(self.setup.timeline.steps - RECORDED_TOLERANCE)
        found = self._bridged_market(paths, _market_inputs(inputs))
        return {name: each if name == "fixings" else each[:, steps] for name, each in found.items()}

    def prepare(self, saved: Saved | None = None, held_gaps: np.ndarray | None = None) -> None:
        inputs, layout, book = _market_inputs(self.inputs), self.layout, self.setup.book
        self.inputs = {}

        def first(count: int) -> Arrays:
            return self._market(range(count), first_paths_of(inputs, count))

        count = min(book.portfolio.pricing.pilot_paths, self.paths)
        source = self._recorded(
            first_paths=first(count) if book.modelled and count >= FEWEST_PILOT_PATHS else None
        )
        if layout.exposure and (names := layout.exposure.wrong_way.unfitted):
            if not self._bridged_market:
                inputs = {"spot": inputs["spot"]}
            spots = first(min(SAMPLE_PATHS, self.paths))["spot"]
            layout = with_host_hazards(layout, {name: spots[..., self.names.index(name)] for name in names})
        self._adopt(make_plan(layout, Executor(), saved=saved, pilot_source=source, held_gaps=held_gaps))

    def inputs_for(self, timeline: Timeline, inputs: Arrays) -> Arrays:
        if timeline is self.setup.timeline:
            return inputs
        return {"implied_vol": inputs["implied_vol"][:, self._output_steps]}

    def block(
        self,
        paths: range,
        wanted: Collection[str],
        inputs: Arrays | None = None,
        each_date: Callable[[], None] = lambda: None,
        measures: Sequence[Measure] = (),
        fill: Fill = lambda date: date,
    ) -> dict[str, Any]:
        """Hand back the host's own discount factors, for which no date needs to be stepped."""
        stepped = [name for name in wanted if name != "discount"]
        found = (
            super().block(paths, stepped, inputs, each_date, measures, fill) if stepped or measures else {}
        )
        if "discount" in wanted:
            given = self._close_outs.given if self._close_outs else self.setup.timeline.steps
            outputs = given.searchsorted(self.times - RECORDED_TOLERANCE)
            found["discount"] = (inputs or {})["discount"][:, outputs].astype(float)
        return found

    def dataset(self, arrays: Mapping[str, Any]) -> xr.Dataset:
        run = super().dataset(arrays)
        if self.layout.exposure and "discount" not in self.variables:
            run["discount"] = "time", self.setup.source.curves.day0[None](self.times)[:, 0]
        return run


class DrivenJob(DatasetJob):
    """A host whose returns drive a model. The model's spots and surfaces are among the variables."""

    def __init__(self, layout: Layout, handed: Handed) -> None:
        super().__init__(layout, handed, lambda _: spots_and_rates(handed.scenarios))
        grid = self.setup.source.grid
        self.coords |= {"expiry": list(grid.expiries), grid.axis: list(grid.strikes)}
        vols = self.reader(functools.partial(_vols, grid=grid))
        self.variables = {
            "spot": Variable(self.each, np.float64, {}, self.reader(_spot)),
            "implied_vol": Variable((*self.each, "expiry", grid.axis), np.float32, {}, vols),
            "discount": Variable((), np.float64, {}, operator.attrgetter("discount")),
        } | self.variables
        for name, own in self.setup.source.own_grids.items():
            axes = {f"expiry_{name}": list(own.expiries), f"{own.axis}_{name}": list(own.strikes)}
            vols = functools.partial(_vols, name=name, grid=own)
            self.variables[f"implied_vol_{name}"] = Variable(tuple(axes), np.float32, {}, vols)
            self.coords |= axes
        self._bridge_values()

    def _spots(self, paths: range, inputs: Arrays) -> np.ndarray:
        source, close_outs = self.setup.source, self._close_outs
        assert isinstance(source, DrivenSource)
        timeline = Timeline.of_outputs(close_outs.times[close_outs.times > SAME_TIME])
        markets = source.today(), *source.states(timeline, paths, source.markets, _market_inputs(inputs))
        spots = [[np.broadcast_to(x.spot, len(paths)) for x in each.underlyings.values()] for each in markets]
        places = timeline.dates.searchsorted(np.append(close_outs.dates, close_outs.missing) - SAME_TIME)
        return np.moveaxis(np.array(spots)[places], -1, 0)

    def dataset(self, arrays: Mapping[str, Any]) -> xr.Dataset:
        run, setup = super().dataset(arrays), self.setup
        run["day0_spot"] = self.on_day_0("spot", [market.spot for market in setup.source.markets.values()])
        if setup.calibration.calibrator is not None:
            surfaces = setup.calibration.surfaces_today
            run["day0_implied_vol"] = self.on_day_0("implied_vol", [surfaces[name] for name in self.names])
        return run


def _spot(date: Date, name: str) -> np.ndarray:
    return date.models.observed.underlyings[name].spot


def _vols(date: Date, name: str, grid: Grid) -> np.ndarray:
    return surfaces_on(grid, date.models.observed.underlyings[name])
