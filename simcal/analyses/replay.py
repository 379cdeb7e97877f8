"""Finds netting sets' exposure from a store's rows, with new trades added and unwound ones taken out."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from simcal.calibration.protocol import Calibrator
from simcal.pricing.valuer import Flow
from simcal.risk.exposure.columns import add_rows
from simcal.risk.exposure.netting import Netting
from simcal.risk.exposure.tally import Tally, Values
from simcal.scenarios.scenario import Scenario
from simcal.scenarios.timeline import SAME_TIME
from simcal.simulation.block import Block
from simcal.simulation.simulated import ScenarioJob
from simcal.simulation.store.folder import StoredRows
from simcal.simulation.store.netted import DEFAULT_DATE, PAYMENT, REST, Entries
from simcal.trades.portfolio import Portfolio


class _Links:
    """Which row holds each of the trades `ids` of a `netting`. `entries` are of the `stored` portfolio."""

    def __init__(self, entries: Entries, stored: Portfolio, netting: Netting, ids: Collection[str]) -> None:
        trades, self.netting = netting.portfolio.trades, netting
        positions = {trade.id: i for i, trade in enumerate(stored.trades)}
        sets = {terms.id: i for i, terms in enumerate(stored.netting_sets)}
        self.trades = np.array([i for i, trade in enumerate(trades) if trade.id in ids])
        """Their positions in the netting."""
        self._homes = np.array([sets[trades[i].netting_set] for i in self.trades])
        self._places = np.full(len(stored.trades), -1)
        self._places[[positions[trades[i].id] for i in self.trades]] = range(len(self.trades))
        own = entries.where((entries.trade == REST) | (self._places[entries.trade] >= 0))
        own = own.where(np.lexsort((self._places[own.trade], own.time)))
        self._values, paid = own.where(own.kind != PAYMENT), own.where(own.kind == PAYMENT)
        self.payments = paid._replace(trade=self.trades[self._places[paid.trade]])
        """In order of time and then of the netting's trades."""
        self._sets, self._defaults = sets, entries.where(entries.kind == DEFAULT_DATE)

    def values_at(self, time: float) -> tuple[np.ndarray, np.ndarray]:
        """The live trades that have a row on this date, and those rows."""
        today = self._values.where(
            slice(*self._values.time.searchsorted([time - SAME_TIME, time + SAME_TIME]))
        )
        rest, apart = today.where(today.trade == REST), today.where(today.trade != REST)
        by_set = np.full(len(self._sets), -1)
        by_set[rest.netting_set] = rest.row
        rows = by_set[self._homes]
        rows[self._places[apart.trade]] = apart.row
        held = (rows >= 0) & (self.netting.ends[self.trades] > time - SAME_TIME)
        return self.trades[held], rows[held]

    def sets_on_other_dates(self) -> set[str]:
        """Those whose default dates in the netting, while these trades live, are not those of their rows."""
        netting, found = self.netting, set()
        for group in netting.groups:
            for id in (netting.portfolio.netting_sets[i].id for i in group.sets):
                end = netting.ends[self.trades[self._homes == self._sets[id]]].max() - SAME_TIME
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
    ) -> None:
        super().__init__(scenario, paths, calibrator, after, unvalued=kept)
        sets = {terms.id for terms in after.netting_sets}
        places = [i for i, terms in enumerate(stored.netting_sets) if terms.id in sets]
        entries = rows.entries.where(np.isin(rows.entries.netting_set, places))
        self._rows, (self._wanted, numbers) = rows, np.unique(entries.row, return_inverse=True)
        entries = entries._replace(row=numbers)
        self.kept = _Links(entries, stored, self.plan.netting, kept)
        before = [trade for trade in stored.trades if trade.netting_set in sets]
        self.unwinding: ScenarioJob | None = None
        """Values the trades that go, on the dates that they had."""
        if gone := {trade.id for trade in before if trade.id not in kept}:
            book = dataclasses.replace(stored, trades=before)
            self.unwinding = ScenarioJob(scenario, paths, calibrator, book, unvalued=kept)
            self._gone = _Links(entries, stored, self.unwinding.plan.netting, gone)

    def prepare(self, saved: Any = None) -> None:
        if not self.plan.is_prepared:
            super().prepare(saved)

    def working_bytes_per_path(self) -> int:
        return super().working_bytes_per_path() + 8 * len(self._wanted)

    def block(
        self,
        paths: range,
        wanted: Collection[str],
        inputs: Mapping[str, np.ndarray] | None = None,
        each_date: Callable[[], None] = lambda: None,
        tally: Tally | None = None,
    ) -> dict[str, Any]:
        rows = self._rows.read(self._wanted, paths)
        if self.unwinding:
            block = Block(self.unwinding.plan, paths, tally=_TakingOut(self._gone, paths, rows))
            for market in self.unwinding.states(paths, True, {}):
                block.advance(market)
        return super().block(paths, wanted, inputs, each_date, _Filling(self.kept, paths, self.paths, rows))


class _TakingOut(Tally):
    """Finds no exposure, but subtracts the linked trades' values and payments from one block's `rows`."""

    def __init__(self, links: _Links, paths: range, rows: np.ndarray) -> None:
        super().__init__(links.netting, paths, by_path_only=True)
        self._links, self._rows, paid = links, rows, links.payments
        self._payment_rows = dict(zip(zip(paid.trade, paid.time, strict=True), paid.row, strict=True))

    def add(self, today: Values) -> None:
        trades, rows = self._links.values_at(today.time)
        add_rows(self._rows, rows, -today.values[trades])
        for flow in today.flows:
            if flow.trade in self._links.trades:
                self._rows[self._payment_rows[flow.trade, flow.time]] -= flow.amount


class _Filling(Tally):
    """A tally that first gives each of one block's `rows` to one of the linked trades that it holds."""

    def __init__(self, links: _Links, paths: range, run_paths: int, rows: np.ndarray) -> None:
        super().__init__(links.netting, paths, run_paths)
        self._links, self._rows, self._linked = links, rows, set(links.trades.tolist())
        self._unpaid = links.payments.where(np.sort(np.unique(links.payments.row, return_index=True)[1]))

    def add(self, today: Values) -> None:
        trades, rows = self._links.values_at(today.time)
        rows, firsts = np.unique(rows, return_index=True)
        today.values[self._links.trades] = 0  # the rows hold their premiums and marks too
        today.values[trades[firsts]] = self._rows[rows]
        now = self._unpaid.time <= today.time + SAME_TIME
        paid, self._unpaid = self._unpaid.where(now), self._unpaid.where(~now)
        flows = [flow for flow in today.flows if flow.trade not in self._linked]
        flows += map(Flow, paid.trade.tolist(), paid.time.tolist(), self._rows[paid.row])
        super().add(dataclasses.replace(today, flows=flows))
