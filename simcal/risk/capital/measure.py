"""Capital as a measure: the charges on each output date, and their cost over the life of the book."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from simcal.kernels.simd import LANES64, padded
from simcal.pricing.date import Date
from simcal.pricing.regression.batches import Wants
from simcal.pricing.setup import Setup
from simcal.risk.capital.add_ons import INSTANTS, AddOns, Aggregation
from simcal.risk.capital.figures import ExposureWithCapital
from simcal.risk.capital.levels import Follower
from simcal.risk.capital.positions import Positions
from simcal.risk.capital.rules import Charges, Rules, Standing
from simcal.risk.exposure.columns import netted
from simcal.risk.exposure.figures import Exposure
from simcal.risk.exposure.netting import Members, Netting
from simcal.risk.margin.initial_margin import InitialMargin
from simcal.risk.measure import Measure, Recorder
from simcal.risk.sums import Sums, blank, mean_and_error, moments
from simcal.scenarios.timeline import SAME_TIME
from simcal.trades.capital import Capital

_TOTALS = {
    "capital by set": Charges._fields,
    "capital of the book": ("total_ba_cva", "total_capital"),
    "kva by set": ("kva",),
    "kva of the book": ("total_kva",),
}
"""The figures along the first axis of each of the sums."""
_BYTES_PER_ROW, _BYTES_PER_SET = 48, 320  # of a path: three dates' prices and levels, and a date's formulas


class CapitalBook:
    """Holds all about a book's `capital` that does not depend on the path."""

    def __init__(self, setup: Setup, netting: Netting, capital: Capital) -> None:
        book, portfolio, times = setup.book, setup.book.portfolio, netting.times
        self.netting, self.cost, self.rules = netting, capital.cost, Rules(portfolio, capital)
        self.positions = Positions(book, setup.source, capital)
        self.modelled = np.flatnonzero([trade.needs.model for trade in book.trades])
        """The rows of the trades that may end early."""
        life_rows = np.full(len(book.trades), len(self.modelled))
        life_rows[self.modelled] = range(len(self.modelled))
        self.aggregation = Aggregation(self.positions, capital.numbers, life_rows)
        trades, starts = np.concatenate(portfolio.members), np.cumsum([0, *map(len, portfolio.members)])
        self.members = Members(starts, trades, trades, portfolio.last_payments[trades])
        self.set_of = np.repeat(np.arange(len(starts) - 1), np.diff(starts))[trades.argsort()]
        self.stops = netting.stops

        table, self.spans = self.positions.table, np.tile([[np.inf], [-np.inf]], self.positions.rows)
        """(first or last, row): the dates between which some position reads each row of prices."""
        for rows in (table["row"], table["strike_row"]):
            np.minimum.at(self.spans[0], rows, times[(times.searchsorted(table["since"]) - 1).clip(0)])
            np.maximum.at(self.spans[1], rows, times[times[:-1].searchsorted(table["expiry"])])
        self.early_ends = np.array(
            [_mean_ends(book.trades[row].fixing_times, times) for row in self.modelled.tolist()]
        )
        """(modelled trade, interval): when a trade that ends in an interval does so, on average."""
        ends = np.minimum(times, self.stops[:, None])
        middles = (ends[:, 1:] + ends[:, :-1]) / 2
        self.survivals = np.ones_like(middles)
        """(set, interval): the chance that both sides live."""
        for group in netting.groups:
            own = np.arange(len(group.sets))[:, None]
            self.survivals[group.sets] = group.survivals(own, middles[group.sets]).prod(axis=0)

    @property
    def bytes_per_path(self) -> int:
        return _BYTES_PER_ROW * (self.positions.rows + len(self.modelled)) + _BYTES_PER_SET * len(self.stops)

    def blank_totals(self) -> dict[str, np.ndarray]:
        sets, outputs = len(self.stops), len(self.netting.outputs)
        shapes = zip(_TOTALS.items(), [(sets, outputs), (outputs,), (sets,), ()], strict=True)
        return {key: blank(len(names), *shape, self.netting.scrambles + 1) for (key, names), shape in shapes}

    def added_to(self, exposure: Exposure, sums: Sums | None) -> Exposure:
        """Return `exposure` with the capital in `sums`, or with zeros. An analysis's sums hold no capital."""
        if sums and not _TOTALS.keys() <= sums.totals.keys():
            return exposure
        totals, ranges = (sums.totals, sums.ranges) if sums else (self.blank_totals(), np.array([[0, 2]]))
        figures: dict[str, Any] = vars(exposure) | {"errors": dict(exposure.errors)}
        for key, names in _TOTALS.items():
            for name, mean, error in zip(names, *mean_and_error(totals[key], ranges), strict=True):
                known = np.nan if "kva" in name and self.cost is None else 1
                figures[name], figures["errors"][name] = mean * known, error * known
        return ExposureWithCapital(**figures)


def _mean_ends(fixings: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return the mean of the `fixings` in each interval, or its end where there is none or the last one."""
    places = times.searchsorted(fixings - SAME_TIME)
    counts, totals = (np.bincount(places, each, len(times) + 1)[1:-1] for each in (None, fixings))
    return np.where((counts > 0) & (times[1:] < fixings[-1] - SAME_TIME), totals / counts.clip(1), times[1:])


@dataclass(frozen=True, eq=False, repr=False)
class CapitalMeasure(Measure):
    book: CapitalBook
    margin: InitialMargin

    def wants(self, setup: Setup) -> Wants:
        return self.margin.wants(setup)

    def start(self, setup: Setup, paths: range, run_paths: int | None) -> Recorder:
        return _CapitalRecorder(self, setup, paths)


class _Node(NamedTuple):
    """Holds one shared default date. The rows of `prices`, `logs` and `lives` are padded to whole packs."""

    time: float
    discount: np.ndarray
    standing: Standing
    prices: np.ndarray
    logs: np.ndarray
    lives: np.ndarray
    """1 where each modelled trade is alive, with a last row for all other trades."""


class _CapitalRecorder(Recorder):
    _latest: _Node

    def __init__(self, measure: CapitalMeasure, setup: Setup, paths: range) -> None:
        self._book, self._margin, self._setup, self._paths = measure.book, measure.margin, setup, paths
        book, self._index, self._totals = measure.book, 0, measure.book.blank_totals()
        self._followers = [(Follower(level), rows) for level, rows in book.positions.levels.items()]
        self._next_fixings = np.array([each.next_time for each, _ in self._followers])
        self._paid = np.zeros((2, len(book.stops), len(paths)))
        """The discounted payments since the latest node, and the same times the years that each was owed."""
        self._kva, self._total_kva = np.zeros(self._paid.shape[1:]), np.zeros(len(paths))

    def add(self, date: Date) -> None:
        book, times = self._book, self._book.netting.times
        if self._index == len(times) or (self._index and date.time <= SAME_TIME):
            return
        for i in np.flatnonzero(self._next_fixings <= date.time + SAME_TIME):
            self._followers[i][0].see(date.models.observed)
            self._next_fixings[i] = self._followers[i][0].next_time
        for trade, time, amount in date.flows if book.cost else ():
            self._paid[0, book.set_of[trade]] += amount
            owed_until = min(time, book.stops[book.set_of[trade]])
            self._paid[1, book.set_of[trade]] += amount * (owed_until - self._latest.time)
        if date.time < times[self._index] - SAME_TIME:
            return
        node = self._node(date)
        if self._index and book.cost:
            self._add_cost(self._latest, node, book.cost)
        for column in np.flatnonzero(book.netting.outputs == self._index).tolist():
            self._add_charges(node, column)
        self._latest, self._index = node, self._index + 1

    def _node(self, date: Date) -> _Node:
        """Read a date. Day 0 has one path, which stands for all."""
        book, market, count = self._book, date.market, len(self._paths)
        prices, logs = np.zeros((2, book.positions.rows, padded(count, LANES64)))
        is_read = (book.spans[0] <= date.time + SAME_TIME) & (date.time <= book.spans[1] + SAME_TIME)
        for follower, rows in (each for each in self._followers if is_read[each[1].start]):
            prices[rows, :count], logs[rows, :count] = follower.read(market)
        lives = np.ones((len(book.modelled) + 1, prices.shape[1]))
        lives[:-1, :count] = date.sheet.alive[book.modelled]
        value = netted(np.require(date.sheet.values, float, ["C", "W"]), book.members, date.time - SAME_TIME)
        initial_margin = self._margin.exchanged(date)[0] if self._margin.positions else np.zeros(1)
        fx = self._setup.book.denominations.collateral_fx(market)
        standing = Standing(value, initial_margin, np.ones(1) if fx is None else fx[0])
        return _Node(date.time, date.discount, standing, prices, logs, lives)

    def _add_ons(self, start: float, stops: np.ndarray, *rows: np.ndarray) -> AddOns:
        found = self._book.aggregation.add_ons(start, stops, *rows)
        return AddOns(*(each[:, : len(self._paths)] for each in found))

    def _moments(self, values: object) -> np.ndarray:
        return moments(np.asarray(values), self._paths, self._book.netting.scrambles)

    def _add_charges(self, node: _Node, column: int) -> None:
        rules, stops = self._book.rules, self._book.stops
        add_ons = self._add_ons(node.time, np.full(len(stops), node.time), node.prices, node.logs, node.lives)
        is_running = node.time < stops[:, None] - SAME_TIME  # all collateral goes back then
        charges = np.array(rules.charges(node.standing, add_ons, is_day0=not column)) * is_running
        self._totals["capital by set"][:, :, column] = self._moments(charges)
        self._totals["capital of the book"][:, column] = self._moments(rules.of_book(*charges[-2:]))

    def _add_cost(self, early: _Node, late: _Node, cost: float) -> None:
        """Add cost x survival x discounted capital between two nodes, up to each set's last payment or break.

        Capital drops when a trade pays or ends, which the trapezoid rule alone would miss. So each position
        and each payment counts for its share of the interval. The add-on takes the mean of both markets. The
        value is taken from each end in turn, since their mean would vary too little.
        """
        book, interval = self._book, self._index - 1
        stops = np.clip(book.stops, early.time, late.time)
        years, lives = (stops - early.time)[:, None], late.lives.copy()
        if len(book.modelled):
            lasted = (book.early_ends[:, interval, None] - early.time) / (late.time - early.time)
            lives[:-1] += lasted * (early.lives[:-1] > late.lives[:-1])
        prices, logs = (early.prices + late.prices) / 2, (early.logs + late.logs) / 2
        add_ons = self._add_ons(early.time, stops, prices, logs, lives)
        add_ons = book.rules.within_cap(add_ons, book.stops[:, None] - early.time - years * INSTANTS)
        unpaid = self._paid[1] / np.maximum(years, SAME_TIME)
        has_ended = book.stops[:, None] <= late.time + SAME_TIME
        last_margin = np.where(has_ended, early.standing.initial_margin, late.standing.initial_margin)
        charges = np.zeros((2, *self._kva.shape))
        for node, owed, margin in (
            (early, unpaid - self._paid[0], early.standing.initial_margin),
            (late, unpaid, last_margin),
        ):
            value = node.standing.value + owed / node.discount
            found = book.rules.charges(Standing(value, margin, node.standing.collateral_fx), add_ons)
            charges += np.array([found.ba_cva, found.capital]) * (node.discount / 2)
        charges *= cost * years * book.survivals[:, interval, None]
        self._kva += charges[1]
        self._total_kva += book.rules.of_book(*charges)[1]
        self._paid.fill(0)

    def sums(self) -> Sums:
        kva = {"kva by set": self._moments([self._kva]), "kva of the book": self._moments([self._total_kva])}
        return Sums("", np.array([[self._paths.start, self._paths.stop]]), 0, self._totals | kva, {}, {})
