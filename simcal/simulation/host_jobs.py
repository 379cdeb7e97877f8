"""The jobs that `evaluate` runs: each block reads its own paths of a host's arrays."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from simcal.pricing.date import Date
from simcal.pricing.regression.batches import Saved
from simcal.risk.exposure.wrong_way import SAMPLE_PATHS
from simcal.risk.measure import Measure
from simcal.scenarios.timeline import SAME_TIME
from simcal.simulation.block import Fill
from simcal.simulation.executor import Executor
from simcal.simulation.host import with_host_hazards
from simcal.simulation.host_dataset import (
    CLOSE_OUT_ADVICE,
    HostBook,
    Inputs,
    on_times,
    spots_and_rates,
)
from simcal.simulation.host_trades import HostTrades
from simcal.simulation.job import Job, Variable
from simcal.simulation.layout import Layout
from simcal.simulation.plan import make_plan
from simcal.state.market import Timeline
from simcal.state.recorded_source import RECORDED_TOLERANCE, RecordedSource
from simcal.state.source import Arrays
from simcal.trades.portfolio import FEWEST_PILOT_PATHS


def _market_inputs(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the inputs that belong to the trades that the host values."""
    return {name: each for name, each in inputs.items() if not name.startswith("host_")}


def first_paths_of(inputs: Inputs, count: int) -> Arrays:
    first = xr.Dataset(inputs).isel(path=slice(count)).compute()
    return {name: first[name].values for name in inputs}


class DatasetJob(Job):
    """A job whose blocks read their own paths of `inputs`, and of the trades that the host values.

    `prepare` lets go of the inputs, so that they do not travel with the job.
    """

    def __init__(
        self, layout: Layout, named: bool, scenarios: xr.Dataset, book: HostBook, inputs: Inputs
    ) -> None:
        super().__init__(layout, scenarios.sizes["path"], named)
        self.inputs, self._today, self._pays = dict(inputs), book.today, book.pays
        self._host_times = scenarios.time.values
        if book.today:
            on_times(scenarios, "time", self.setup.timeline.dates[1:], f"with host_value, {CLOSE_OUT_ADVICE}")
            self.inputs |= {
                name: xr.Variable(("path", "host_time", "trade"), each.data)
                for name, each in book.inputs.items()
            }
            if "discount" in scenarios:
                discount = spots_and_rates(scenarios)["discount"]
                self.inputs["host_discount"] = xr.Variable(("path", "host_time"), discount.data)

    def input_bytes_per_path(self) -> int:
        return sum(each.nbytes for each in self.inputs.values()) // self.paths

    def prepare(self, saved: Saved | None = None, held_gaps: np.ndarray | None = None) -> None:
        self.inputs = {}
        super().prepare(saved, held_gaps)

    def completed(self, run: xr.Dataset, inputs: Inputs) -> xr.Dataset:
        """Return the lazy `run` with what it takes from the host as it is."""
        return run

    def block(
        self,
        paths: range,
        wanted: Collection[str],
        inputs: Arrays | None = None,
        each_date: Callable[[], None] = lambda: None,
        measures: Sequence[Measure] = (),
        fill: Fill = lambda date: date,
    ) -> dict[str, Any]:
        own = _market_inputs(inputs or {})
        if self._today and inputs:
            trades = HostTrades(self.setup.book, self._today, len(paths), "host_payment" in inputs)
            fill = functools.partial(self._filled, trades, inputs, self._host_dates())
        return super().block(paths, wanted, own, each_date, measures, fill)

    def _host_dates(self) -> Iterator[tuple[int, float]]:
        return ((place, time) for place, time in enumerate(self._host_times.tolist()) if time > SAME_TIME)

    def _filled(
        self, trades: HostTrades, inputs: Arrays, ahead: Iterator[tuple[int, float]], date: Date
    ) -> Date:
        """Take in the host's dates up to this one, since those that are not valued have payments too."""
        for place, time in ahead if date.time > SAME_TIME and len(date.sheet.values) else ():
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
        self,
        layout: Layout,
        named: bool,
        scenarios: xr.Dataset,
        book: HostBook,
        inputs: Inputs,
        recorded: Callable[..., RecordedSource],
    ) -> None:
        super().__init__(layout, named, scenarios, book, inputs)
        self._recorded, timeline = recorded, layout.setup.timeline
        self._output_steps = timeline.steps.searchsorted(timeline.outputs - SAME_TIME)

    def prepare(self, saved: Saved | None = None, held_gaps: np.ndarray | None = None) -> None:
        inputs = _market_inputs(self.inputs)
        self.inputs, layout, book = {}, self.layout, self.setup.book
        count = min(book.portfolio.pricing.pilot_paths, self.paths)
        source = self._recorded(
            first_paths=first_paths_of(inputs, count)
            if book.modelled and count >= FEWEST_PILOT_PATHS
            else None
        )
        if layout.exposure and (names := layout.exposure.wrong_way.unfitted):
            spots = {name: inputs["spot"][:SAMPLE_PATHS, :, self.names.index(name)].values for name in names}
            layout = with_host_hazards(layout, spots)
        self._adopt(make_plan(layout, Executor(), saved=saved, pilot_source=source, held_gaps=held_gaps))

    def inputs_for(self, timeline: Timeline, inputs: Arrays) -> Arrays:
        if timeline is self.plan.setup.timeline:
            return inputs
        return {"implied_vol": inputs["implied_vol"][:, self._output_steps]}

    def completed(self, run: xr.Dataset, inputs: Inputs) -> xr.Dataset:
        if self.layout.exposure and "discount" in inputs:
            run["discount"] = inputs["discount"][:, self._output_steps]
        elif self.layout.exposure:
            run["discount"] = "time", self.setup.source.curves.day0[None](self.times)[:, 0]
        return run


class DrivenJob(DatasetJob):
    """A host whose returns drive a model. The model's spots and surfaces are among the variables."""

    def __init__(
        self, layout: Layout, named: bool, scenarios: xr.Dataset, book: HostBook, inputs: Inputs
    ) -> None:
        super().__init__(layout, named, scenarios, book, inputs)
        grid = self.setup.source.grid
        self.coords |= {"expiry": list(grid.expiries), grid.axis: list(grid.strikes)}
        self.variables = {
            "spot": Variable(self.each, np.float64, {}, self.reader(_spot)),
            "implied_vol": Variable((*self.each, "expiry", grid.axis), np.float32, {}, self.reader(_vols)),
            "discount": Variable((), np.float64, {}, operator.attrgetter("discount")),
        } | self.variables


def _spot(date: Date, name: str) -> np.ndarray:
    return date.models.observed.underlyings[name].spot


def _vols(date: Date, name: str) -> np.ndarray:
    return date.models.observed.underlyings[name].surfaces()
