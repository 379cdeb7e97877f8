"""Finds netting sets' exposure from a store's rows, with new trades added and unwound ones taken out."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from simcal.analyses.change import Change
from simcal.analyses.stored import StoredRun
from simcal.calibration.protocol import Calibrator
from simcal.pricing.date import Date
from simcal.pricing.regression.batches import Wants
from simcal.pricing.setup import Setup
from simcal.pricing.valuer import Flow
from simcal.risk.exposure.columns import add_rows
from simcal.risk.measure import Measure, Recorder
from simcal.risk.simm import Sensitivity, Simm
from simcal.scenarios.scenario import Scenario
from simcal.scenarios.timeline import SAME_TIME
from simcal.simulation.block import Fill
from simcal.simulation.simulated import ScenarioJob
from simcal.simulation.store.folder import StoredRows
from simcal.simulation.store.netted import DEFAULT_DATE, PAYMENT, REST, SENSITIVITY, Entries
from simcal.simulation.store.simm_factors import SimmFactors
from simcal.state.source import Arrays
from simcal.trades.netting import NettingSet


class _Links:
    """The row that holds each of a job's trades with these `ids`. `entries` are of the `stored` run."""

    def __init__(self, entries: Entries, stored: StoredRun, job: ScenarioJob, ids: Collection[str]) -> None:
        assert job.layout.exposure
        trades, self.netting = job.setup.book.trades, job.layout.exposure.netting
        positions = {id: i for i, id in enumerate(stored.trades)}
        sets = {id: i for i, id in enumerate(stored.netting_sets)}
        self.trades = np.array([i for i, trade in enumerate(trades) if trade.id in ids])
        """Their positions in the netting."""
        self._set_of = np.array([sets[trades[i].netting_set] for i in self.trades])
        self._places = np.full(len(stored.trades), -1)
        self._places[[positions[trades[i].id] for i in self.trades]] = range(len(self.trades))
        own = entries.where(entries.kind != SENSITIVITY)
        own = own.where((own.trade == REST) | (self._places[own.trade] >= 0))
        own = own.where(np.lexsort((self._places[own.trade], own.time)))
        self._values, paid = own.where(own.kind != PAYMENT), own.where(own.kind == PAYMENT)
        self.payments = paid._replace(trade=self.trades[self._places[paid.trade]])
        """In order of time and then of the netting's trades."""
        self._sets, self._defaults = sets, entries.where(entries.kind == DEFAULT_DATE)
        self._margin, self._sensitivities = (
            job.layout.exposure.margin,
            entries.where(entries.kind == SENSITIVITY),
        )
        self._factors = functools.cache(functools.partial(SimmFactors, job.setup.source))

    def sensitivities(
        self, date: Date
    ) -> Iterator[tuple[Simm, SimmFactors, list[Sensitivity], dict[int, int]]]:
        """Yield, for each SIMM set that is due: its valued trades' own, and the row of each factor."""
        today = self._sensitivities.where(abs(self._sensitivities.time - date.time) <= SAME_TIME)
        for position, valued in self._margin.simm_rows(date).items():
            terms = self.netting.portfolio.netting_sets[position]
            own, simm = today.where(today.netting_set == self._sets.get(terms.id, -1)), terms.initial_margin
            if len(own.row):
                rows = dict(zip(own.trade.tolist(), own.row.tolist(), strict=True))
                yield simm, self._factors(simm.currency), valued, rows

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
                if not len(own := self.trades[self._set_of == self._sets.get(id, -1)]):
                    continue
                end = netting.ends[own].max() - SAME_TIME
                stored = np.unique(self._defaults.time[self._defaults.netting_set == self._sets[id]])
                stored, needed = stored[stored < end], group.times[group.times < end]
                if len(stored) != len(needed) or (abs(stored - needed) > SAME_TIME).any():
                    found.add(id)
        return found


class CapitalJob(ScenarioJob):
    """Finds the portfolio's capital too, which other analyses leave out."""

    def block(
        self,
        paths: range,
        wanted: Collection[str],
        inputs: Arrays | None = None,
        each_date: Callable[[], None] = lambda: None,
        measures: Sequence[Measure] = (),
        fill: Fill = lambda date: date,
    ) -> dict[str, Any]:
        layout = self.plan.layout
        capital = [each for each in layout.measures if each is not layout.exposure]
        return super().block(paths, wanted, inputs, each_date, [*measures, *capital], fill)


class ReplayJob(CapitalJob):
    """The netting sets that a `change` involves, after it. What the `served` ones keep is not valued.

    Each of those must keep a trade. Its figures are right, but not their shares by trade: one trade stands
    for all that share its row.
    """

    def __init__(
        self,
        scenario: Scenario,
        stored: StoredRun,
        calibrator: Calibrator | None,
        change: Change,
        served: Collection[str],
        rows: StoredRows,
        horizon: float,
    ) -> None:
        paths, kept = stored.paths, {each.id for each in change.kept if each.netting_set in served}
        after = change.after(change.involved)
        super().__init__(scenario, paths, calibrator, after, unvalued=kept, horizon=horizon)
        places = [i for i, id in enumerate(stored.netting_sets) if id in served]
        entries = rows.entries.where(np.isin(rows.entries.netting_set, places))
        self._rows, (self._wanted, numbers) = rows, np.unique(entries.row, return_inverse=True)
        entries = entries._replace(row=numbers)
        self.kept = _Links(entries, stored, self, kept)
        self.unwinding: ScenarioJob | None = None
        """This values the trades that go, on the dates that they had."""
        gone = {each.id for each in change.gone if each.netting_set in served}
        if gone and (book := change.before(change.involved)):
            terms = [each if each.id in served else _for_its_dates(each) for each in book.netting_sets]
            book = dataclasses.replace(book, netting_sets=terms, capital=None)
            others = {each.id for each in book.trades} - gone
            self.unwinding = ScenarioJob(scenario, paths, calibrator, book, unvalued=others)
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


def _for_its_dates(terms: NettingSet) -> NettingSet:
    """Return the terms of a set that is there only to give its dates to linked ones."""
    collateral = terms.collateral and dataclasses.replace(terms.collateral, initial_margin=None)
    return dataclasses.replace(terms, counterparty=None, collateral=collateral)


class _TakingOut(Measure, Recorder):
    """This subtracts the linked trades' values, payments and sensitivities from one block's `rows`."""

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
        for _, factors, valued, by_factor in self._links.sensitivities(date):
            for number, amount in factors.amounts(valued):
                self._rows[by_factor[number]] -= amount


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
        date = date.changed(
            flows=[*flows, *map(Flow, paid.trade.tolist(), paid.time.tolist(), self._rows[paid.row])]
        )
        # The date keeps these lists, and the margin is found from them.
        for simm, factors, valued, by_factor in self._links.sensitivities(date):
            held = ((number, self._rows[row, :paths]) for number, row in by_factor.items())
            valued += [factors.sensitivity(number, each, simm) for number, each in held if each.any()]
        return date
