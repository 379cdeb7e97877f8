"""What a store keeps of each netting set, so that its exposure can be found again with other trades.

Exposure depends on a set's trades through their sum, but for those that pay between two default dates, which
it follows one by one. So on each of its dates a set has one row of values by path for each trade that pays
nearby, and one for all the rest. Each payment has a row too. Trades that pay once, at the same time, share
their rows. A row has no number on a path where none of its trades is alive, or where nothing is paid.

Capital must know where each trade has ended early, so in a run with capital those that can have rows of their
own on every default date. A set under SIMM has a further row for each of its risk factors on those dates.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from simcal.kernels.jit import kernel
from simcal.pricing.date import Date
from simcal.pricing.regression.batches import Wants
from simcal.pricing.setup import Setup
from simcal.risk.exposure.columns import add_rows
from simcal.risk.exposure.netting import Group, Netting
from simcal.risk.margin.initial_margin import InitialMargin
from simcal.risk.measure import Measure, Recorder
from simcal.risk.simm import Sensitivity
from simcal.scenarios.timeline import SAME_TIME
from simcal.simulation.store.pages import PageWriter
from simcal.simulation.store.simm_factors import SimmFactors
from simcal.trades.netting import NettingSet, VarMargin
from simcal.trades.portfolio import Portfolio

REST = -1
PAYMENT, DEFAULT_DATE, CLOSE_OUT, SENSITIVITY = range(4)
_SPARE_BITS = 52 - 23  # that float64 has over float32
_BYTES_PER_NUMBER, _ROWS_PER_PAYMENT = 3, 3  # roughly
_ROWS_PER_UNDERLYING, _RATE_ROWS = 3, 8  # roughly, of a set under SIMM on one date


class Entries(NamedTuple):
    """What the rows hold, as columns. It is the same for every block of paths."""

    kind: np.ndarray
    """A PAYMENT, a SENSITIVITY, or values on a DEFAULT_DATE or on one that is only a CLOSE_OUT."""
    time: np.ndarray
    netting_set: np.ndarray
    trade: np.ndarray
    """Its position in the portfolio, or -1 for all of the set's trades that have no entry on this date.

    For a sensitivity it is the number among the `SimmFactors`.
    """
    row: np.ndarray

    def where(self, chosen: np.ndarray | slice) -> Entries:
        return Entries(*(column[chosen] for column in self))


def is_recordable(terms: NettingSet) -> bool:
    """A `VarMargin` and a jump at default need the trades' values in other markets too."""
    has_jump = terms.counterparty and terms.counterparty.jump
    return not (has_jump or isinstance(terms.initial_margin, VarMargin))


def bytes_per_path(netting: Netting) -> int:
    """Return roughly the size of the rows."""
    portfolio, rows = netting.portfolio, 0
    leads, followed = _row_owners(portfolio) == np.arange(len(portfolio.trades)), _followed(portfolio)
    for group in netting.groups:
        dates = np.union1d(group.times, group.close_outs)
        for i, maturity in zip(group.sets, group.maturities, strict=True):
            if not is_recordable(portfolio.netting_sets[i]):
                continue
            members = portfolio.members[i][leads[portfolio.members[i]]]
            payments = np.array([len(portfolio.trades[each].schedule) for each in members])
            apart = np.minimum(_ROWS_PER_PAYMENT * payments, 2 * dates.searchsorted(netting.ends[members]))
            lives = group.times.searchsorted(netting.ends)
            rows += dates.searchsorted(maturity) + apart.sum() + lives[members[followed[members]]].sum()
            if portfolio.netting_sets[i].initial_margin:
                by_name = defaultdict[str, int](int)
                for row in portfolio.members[i]:
                    for name in portfolio.trades[row].underlyings or [""]:
                        by_name[name] = max(by_name[name], lives[row])
                rows += _ROWS_PER_UNDERLYING * sum(by_name.values()) + _RATE_ROWS * max(by_name.values())
    return _BYTES_PER_NUMBER * int(rows)


def _set_of(portfolio: Portfolio) -> np.ndarray:
    """Return the position of each trade's netting set."""
    places = {terms.id: i for i, terms in enumerate(portfolio.netting_sets)}
    return np.array([places[trade.netting_set] for trade in portfolio.trades])


def _followed(portfolio: Portfolio) -> np.ndarray:
    """Return a mask of the trades whose early ends capital follows."""
    return np.array([bool(portfolio.capital and trade.needs.model) for trade in portfolio.trades])


def _row_owners(portfolio: Portfolio) -> np.ndarray:
    """Return, for each trade, the first of those that share its rows."""
    firsts: dict[tuple[str, float], int] = {}
    return np.array(
        [
            firsts.setdefault((trade.netting_set, trade.pay_time), i)
            if trade.needs.one_payment and not is_followed
            else i
            for i, (trade, is_followed) in enumerate(zip(portfolio.trades, _followed(portfolio), strict=True))
        ]
    )


class _Window(NamedTuple):
    """One date of a group. Its rows keep apart the trades that pay after `start`, up to the date `stop`."""

    group: Group
    kind: int
    start: float
    stop: int


def _windows(netting: Netting) -> dict[int, list[_Window]]:
    """List them by position in `netting.dates`. A date serves the intervals on either side of it."""
    found = defaultdict(list)
    for group in netting.groups:
        defaults, close_outs = netting.dates.searchsorted(
            np.array([group.times, group.close_outs]) - SAME_TIME
        )
        served = defaultdict(list)
        for k in np.flatnonzero(group.times < group.maturities.max() + SAME_TIME).tolist():
            served[int(defaults[k])].append(k)
            served[int(close_outs[k])].append(k)
        for date, own in served.items():
            kind = DEFAULT_DATE if date in defaults[own] else CLOSE_OUT
            stop = int(close_outs[own[0] : own[-1] + 2].max())
            found[date].append(_Window(group, kind, group.times[max(own[0] - 1, 0)], stop))
    return found


class NettedRows(Measure):
    """It gives a block's file as the array "pages", and each column of its `Entries` as "entries.NAME"."""

    def __init__(self, netting: Netting) -> None:
        self._netting = netting

    def wants(self, setup: Setup) -> Wants:
        return Wants()

    def start(self, setup: Setup, paths: range, run_paths: int | None) -> Recorder:
        return _Rows(setup, self._netting, paths)


class _Rows(Recorder):
    def __init__(self, setup: Setup, netting: Netting, paths: range) -> None:
        self.netting, self._paths, self._latest = netting, paths, -1
        self._book, self._margin = setup.book, InitialMargin.of(setup, netting)
        self._factors = functools.cache(functools.partial(SimmFactors, setup.source))
        portfolio, self._windows = netting.portfolio, _windows(netting)
        self._set_of, self._row_owners = _set_of(portfolio), _row_owners(portfolio)
        self._wanted = np.array([is_recordable(terms) for terms in portfolio.netting_sets])[self._set_of]
        self._followed = _followed(portfolio)
        self._latest_payments = np.zeros(len(portfolio.trades))
        self._held = defaultdict[int, list[tuple[_Window, float, np.ndarray, np.ndarray]]](list)
        """By the date on which their windows stop."""
        self._pages, self._entries = PageWriter(len(paths)), list[Entries]()

    def add(self, today: Date) -> None:
        if (date := today.models.observed.index) == self._latest:  # day 0 as an output date
            return
        self._latest, sheet = date, today.sheet if date else today.sheet_on(self._paths)
        if flows := [flow for flow in today.flows if self._wanted[flow.trade]]:
            self._add_payments(*map(np.array, zip(*flows, strict=True)))
        for window in self._windows.get(date, ()):
            rows = window.group.members.trades if window.group.has_own_dates else slice(None)
            self._held[window.stop].append((window, today.time, sheet.values[rows], sheet.alive[rows]))
        for held in self._held.pop(date, ()):
            self._add_values(*held)
        for position, sensitivities in self._margin.simm_rows(today).items():
            if is_recordable(self.netting.portfolio.netting_sets[position]):
                self._add_sensitivities(position, today.time, sensitivities)

    def _add_sensitivities(self, position: int, time: float, sensitivities: list[Sensitivity]) -> None:
        """Give a row to each factor that the set's live trades may have, so that all blocks have the same."""
        portfolio = self.netting.portfolio
        members, factors = (
            portfolio.members[position],
            self._factors(portfolio.netting_sets[position].initial_margin.currency),
        )
        live = members[self.netting.ends[members] > time - SAME_TIME]
        numbers = factors.reached_by(name for row in live for name in self._book.reads[row])
        amounts = np.zeros((len(numbers), len(self._paths)))
        by_number = dict(zip(numbers.tolist(), amounts, strict=True))
        for number, amount in factors.amounts(sensitivities):
            by_number[number] += amount
        sets = np.full(len(numbers), position)
        rows = self._add_rows(sets, np.arange(len(numbers)), amounts, amounts != 0)
        dated = np.full(len(rows), SENSITIVITY), np.full(len(rows), time)
        self._entries.append(Entries(*dated, sets, numbers, rows))

    def _add_payments(self, trades: np.ndarray, times: np.ndarray, amounts: np.ndarray) -> None:
        np.maximum.at(self._latest_payments, trades, times)
        keys = np.column_stack([self._set_of[trades], self._row_owners[trades], times])
        distinct, places = np.unique(keys, axis=0, return_inverse=True)
        rows = self._add_rows(distinct[:, 0], places.ravel(), amounts, amounts != 0)
        self._entries.append(Entries(np.full(len(rows), PAYMENT), times, self._set_of[trades], trades, rows))

    def _add_values(self, window: _Window, time: float, values: np.ndarray, alive: np.ndarray) -> None:
        members = window.group.members
        live = self._wanted[members.trades] & (members.ends > time - SAME_TIME)
        trades, sources = members.trades[live], members.rows[live]
        if not len(trades):
            return
        apart = (self._latest_payments[trades] > window.start + SAME_TIME) & window.group.bridged
        apart |= self._followed[trades] & (window.kind == DEFAULT_DATE)
        sets, places = self._set_of[trades], np.full(len(values), -1)
        keys = sets * (len(self._set_of) + 1) + np.where(apart, self._row_owners[trades] + 1, 0)
        _, firsts, places[sources] = np.unique(keys, return_index=True, return_inverse=True)
        rows = self._add_rows(sets[firsts], places, values, alive)[sources]
        dated = np.full(len(trades), window.kind), np.full(len(trades), time)
        entries = Entries(*dated, sets, np.where(apart, trades, REST), rows)
        self._entries.append(entries.where(np.union1d(firsts, np.flatnonzero(apart))))

    def _add_rows(
        self, sets: np.ndarray, places: np.ndarray, amounts: np.ndarray, there: np.ndarray
    ) -> np.ndarray:
        """Add up `amounts` at their `places` into new rows of `sets`, and give the row that each went to."""
        rows, first = np.zeros((len(sets), amounts.shape[1])), self._pages.rows
        add_rows(rows, places, np.require(amounts, float, ["C", "W"]))
        self._pages.add(_rounded(rows, np.flatnonzero(np.diff(sets, prepend=-1, append=-1)), places, there))
        return first + places

    def arrays(self) -> dict[str, np.ndarray]:
        none = Entries(np.empty(0, int), np.empty(0), *np.empty((3, 0), int))
        columns = zip(Entries._fields, zip(none, *self._entries, strict=True), strict=True)
        entries = {f"entries.{name}": np.concatenate(parts) for name, parts in columns}
        return {"pages": np.frombuffer(self._pages.finish(), np.uint8), **entries}


@kernel
def _rounded(rows: np.ndarray, starts: np.ndarray, places: np.ndarray, there: np.ndarray) -> np.ndarray:
    """Return float32, without the bits that a set's largest row lacks on that path: they hardly compress.

    The rows of set s are `rows[starts[s] : starts[s + 1]]`. A row is NaN unless one of the amounts that were
    added at its place is `there`.
    """
    out, rounder = np.full(rows.shape, np.nan, np.float32), np.empty(rows.shape[1])
    for i in range(len(places)):
        for p in range(len(rounder) if places[i] >= 0 else 0):
            out[places[i], p] = 0 if there[i, p] else out[places[i], p]
    for s in range(len(starts) - 1):
        rounder.fill(0)
        for i in range(starts[s], starts[s + 1]):
            for p in range(len(rounder)):
                rounder[p] = max(rounder[p], abs(rows[i, p]) * 2.0**_SPARE_BITS)
        for i in range(starts[s], starts[s + 1]):
            for p in range(len(rounder)):
                out[i, p] += (rows[i, p] + rounder[p]) - rounder[p]
    return out
