"""Finds netting sets' exposure from a store's rows, with new trades added and unwound ones taken out."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from simcal.calibration.protocol import Calibrator
from simcal.pricing.date import Date
from simcal.pricing.regression.batches import Wants
from simcal.pricing.setup import Setup
from simcal.pricing.valuer import Flow
from simcal.risk.exposure.columns import add_rows
from simcal.risk.measure import Measure, Recorder
from simcal.scenarios.scenario import Scenario
from simcal.scenarios.timeline import SAME_TIME
from simcal.simulation.block import Fill
from simcal.simulation.simulated import ScenarioJob
from simcal.simulation.store.folder import StoredRows
from simcal.simulation.store.netted import DEFAULT_DATE, PAYMENT, REST, Entries
from simcal.state.source import Arrays
from simcal.trades.portfolio import Portfolio


class _Links:
    """The row that holds each of a job's trades with these `ids`. `entries` are of the `stored` book."""

    def __init__(self, entries: Entries, stored: Portfolio, job: ScenarioJob, ids: Collection[str]) -> None:
        assert job.layout.exposure
        trades, self.netting = job.setup.book.trades, job.layout.exposure.netting
        positions = {trade.id: i for i, trade in enumerate(stored.trades)}
        sets = {terms.id: i for i, terms in enumerate(stored.netting_sets)}
        self.trades = np.array([i for i, trade in enumerate(trades) if trade.id in ids])
        """Their positions in the netting."""
        self._set_of = np.array([sets[trades[i].netting_set] for i in self.trades])
        self._places = np.full(len(stored.trades), -1)
        self._places[[positions[trades[i].id] for i in self.trades]] = range(len(self.trades))
        own = entries.where((entries.trade == REST) | (self._places[entries.trade] >= 0))
        own = own.where(np.lexsort((self._places[own.trade], own.time)))
        self._values, paid = own.where(own.kind != PAYMENT), own.where(own.kind == PAYMENT)
        self.payments = paid._replace(trade=self.trades[self._places[paid.trade]])
        """In order of time and then of the netting's trades."""
        self._sets, self._defaults = sets, entries.where(entries.kind == DEFAULT_DATE)

    def values_at(self, time: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the live trades that have a row on this date, and those rows."""
        today = self._values.where(
            slice(*self._values.time.searchsorted([time - SAME_TIME, time + SAME_TIME]))
        )
        rest, apart = today.where(today.trade == REST), today.where(today.trade != REST)
        by_set = np.full(len(self._sets), -1)
        by_set[rest.netting_set] = rest.row
        rows = by_set[self._set_of]
        rows[self._places[apart.trade]] = apart.row
        held = (rows >= 0) & (self.netting.ends[self.trades] > time - SAME_TIME)
        return self.trades[held], rows[held]

    def sets_on_other_dates(self) -> set[str]:
        """Return those whose default dates, while these trades live, are not those of their rows."""
        netting, found = self.netting, set()
        for group in netting.groups:
            for id in (netting.portfolio.netting_sets[i].id for i in group.sets):
                end = netting.ends[self.trades[self._set_of == self._sets[id]]].max() - SAME_TIME
                stored = np.unique(self._defaults.time[self._defaults.netting_set == self._sets[id]])
                stored, needed = stored[stored < end], group.times[group.times < end]
                if len(stored) != len(needed) or (abs(stored - needed) > SAME_TIME).any():
                    found.add(id)
        return found


class ReplayJob(ScenarioJob):
    """The netting sets of `after`, whose trades `kept` are as in the `stored` portfolio and are not valued.

    Each set must keep one. Its figures are right, but not their shares by trade: one trade stands for all
    that share its row.
    """

    def __init__(
        self,
        scenario: Scenario,
        paths: int,
        calibrator: Calibrator | None,
        after: Portfolio,
        kept: Collection[str],
        stored: Portfolio,
        rows: StoredRows,
        horizon: float,
    ) -> None:
        super().__init__(scenario, paths, calibrator, after, unvalued=kept, horizon=horizon)
        sets = {terms.id for terms in after.netting_sets}
        places = [i for i, terms in enumerate(stored.netting_sets) if terms.id in sets]
        entries = rows.entries.where(np.isin(rows.entries.netting_set, places))
        self._rows, (self._wanted, numbers) = rows, np.unique(entries.row, return_inverse=True)
        entries = entries._replace(row=numbers)
        self.kept = _Links(entries, stored, self, kept)
        before = [trade for trade in stored.trades if trade.netting_set in sets]
        self.unwinding: ScenarioJob | None = None
        """This values the trades that go, on the dates that they had."""
        if gone := {trade.id for trade in before if trade.id not in kept}:
            book = dataclasses.replace(stored, trades=before, capital=None)
            self.unwinding = ScenarioJob(scenario, paths, calibrator, book, unvalued=kept)
            self._gone = _Links(entries, stored, self.unwinding, gone)

    def input_bytes_per_path(self) -> int:
        return 9 * len(self._wanted)

    def block(
        self,
        paths: range,
        wanted: Collection[str],
        inputs: Arrays | None = None,
        each_date: Callable[[], None] = lambda: None,
        measures: Sequence[Measure] = (),
        fill: Fill = lambda date: date,
    ) -> dict[str, Any]:
        rows = self._rows.read(self._wanted, paths)
        alive = ~np.isnan(rows)
        rows[~alive] = 0
        if self.unwinding:
            self.unwinding.block(paths, (), measures=[_TakingOut(self._gone, rows)])
        return super().block(paths, wanted, inputs, each_date, measures, _Filling(self.kept, rows, alive))


class _TakingOut(Measure, Recorder):
    """This subtracts the linked trades' values and payments from one block's `rows`."""

    def __init__(self, links: _Links, rows: np.ndarray) -> None:
        self._links, self._rows, self._time, paid = links, rows, -1.0, links.payments
        self._payment_rows = dict(zip(zip(paid.trade, paid.time, strict=True), paid.row, strict=True))

    def wants(self, setup: Setup) -> Wants:
        return Wants()

    def start(self, setup: Setup, paths: range, run_paths: int | None) -> Recorder:
        return self

    def add(self, date: Date) -> None:
        if date.time <= self._time + SAME_TIME:  # day 0 as an output date
            return
        self._time, (trades, rows) = date.time, self._links.values_at(date.time)
        add_rows(self._rows, rows, -date.values[trades] + np.zeros(self._rows.shape[1]))
        for flow in date.flows:
            if flow.trade in self._links.trades:
                self._rows[self._payment_rows[flow.trade, flow.time]] -= flow.amount


class _Filling:
    """This gives each of one block's `rows` to one of the linked trades that it holds."""

    def __init__(self, links: _Links, rows: np.ndarray, alive: np.ndarray) -> None:
        self._links, self._rows, self._alive, self._linked = links, rows, alive, set(links.trades.tolist())
        self._unpaid = links.payments.where(np.sort(np.unique(links.payments.row, return_index=True)[1]))

    def __call__(self, date: Date) -> Date:
        (trades, rows), sheet, paths = self._links.values_at(date.time), date.sheet, len(date.paths)
        rows, firsts = np.unique(rows, return_index=True)
        # The rows hold their premiums and marks too.
        sheet.values[self._links.trades], sheet.alive[self._links.trades] = 0, False
        sheet.values[trades[firsts]], sheet.alive[trades[firsts]] = (
            self._rows[rows, :paths],
            self._alive[rows, :paths],
        )
        now = self._unpaid.time <= date.time + SAME_TIME
        paid, self._unpaid = self._unpaid.where(now), self._unpaid.where(~now)
        flows = [flow for flow in date.flows if flow.trade not in self._linked]
        return date.changed(
            flows=[*flows, *map(Flow, paid.trade.tolist(), paid.time.tolist(), self._rows[paid.row])]
        )
