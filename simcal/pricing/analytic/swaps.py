"""The valuer of legs and swaps. Each is a sparse row of weights on bonds and periods that the book shares.

A period that pays the growth G of an index from s to e at time p is worth, on a node's bonds P:

    P(s) P(p) / P(e)             before s, which is the bond P(s) if there is no payment lag
    G so far x P(p) / P(e)       from s to e, if the index accrues
    G P(p)                       once G is known
"""

from __future__ import annotations

import dataclasses
import datetime
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from simcal.errors import InputError
from simcal.kernels.jit import kernel
from simcal.market.curves import Market, tenor_shares
from simcal.pricing.valuer import Flow, MoveRegressions, Revaluation, Sheet, ValuerBlock, blank_sheet
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.market import MarketState
from simcal.state.snapshot import Factors
from simcal.trades.swaps import Cash, Legs

_CHUNK = 2**16  # bonds x paths that are priced at once, so that they stay in the cache
_START, _END, _PAY = range(3)


class Terms:
    """Weights of trades' `rows` on distinct `keys` (start, end, pay time), which are in order of start."""

    def __init__(self, parts: Sequence[tuple[Any, ...]]) -> None:
        """Each part has a row, then arrays of starts, ends, pay times and weights."""
        rows = np.repeat([part[0] for part in parts], [len(part[1]) for part in parts])
        *times, weights = (np.concatenate(each) for each in list(zip(*parts, strict=True))[1:])
        self.keys, columns = np.unique(np.column_stack(times), axis=0, return_inverse=True)
        width = rows.max(initial=0) + 1
        places, owners = np.unique(columns.ravel() * width + rows, return_inverse=True)
        self._columns, self._rows = np.divmod(places, width)
        self._weights = np.bincount(owners, weights, len(places))
        self._firsts = self._columns.searchsorted(np.arange(len(self.keys) + 1))

    def add(self, values: np.ndarray, columns: np.ndarray, prices: np.ndarray) -> None:
        """Add to the trades' `values` the `prices` (column, path or 1) of some keys."""
        _add_terms(values, self._rows, self._weights, self._firsts, columns, np.ascontiguousarray(prices))

    def add_slopes(
        self,
        totals: np.ndarray,
        places: np.ndarray,
        columns: np.ndarray,
        prices: np.ndarray,
        slopes: np.ndarray,
    ) -> None:
        """Add to `totals` (place, tenor, path) the `prices` times their log `slopes` (column, tenor)."""
        _add_slopes(totals, places[self._rows], self._weights, self._firsts, columns, prices, slopes)

    def ahead(self, curve: Factors, time: float, paths: int) -> Iterator[_Prices]:
        """Yield P(s) P(p) / P(e) for the keys that start after `time`."""
        first = int(self.keys[:, _START].searchsorted(time + SAME_TIME, "right"))
        for chunk in _chunks(first, len(self.keys), paths):
            starts, ends, pay_times = self.keys[chunk].T
            logs = curve.log(starts)
            if (lagged := ends != pay_times).any():
                logs[lagged] += curve.log(pay_times[lagged]) - curve.log(ends[lagged])
            bonds = [(starts, 1.0), (pay_times, 1.0 * lagged), (ends, -1.0 * lagged)]
            yield _Prices(self, np.arange(chunk.start, chunk.stop), np.exp(logs, out=logs), bonds)

    def flows(self, columns: np.ndarray, amounts: np.ndarray) -> list[Flow]:
        """Return what the trades receive, if these keys pay `amounts` (column, path)."""
        found: list[Flow] = []
        for column, amount in zip(columns, amounts, strict=True):
            held, time = slice(*self._firsts[column : column + 2]), float(self.keys[column, _PAY])
            rows = self._rows[held].tolist()
            found += map(Flow, rows, [time] * len(rows), self._weights[held, None] * amount)
        return found


@kernel
def _add_terms(
    values: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    firsts: np.ndarray,
    columns: np.ndarray,
    prices: np.ndarray,
) -> None:
    for i in range(len(columns)):
        price = prices[i]
        for term in range(firsts[columns[i]], firsts[columns[i] + 1]):
            row, weight = values[rows[term]], weights[term]
            if weight == 0:  # the periods of a floating leg cancel
                continue
            if len(price) < len(row):
                row += weight * price[0]
            else:
                for path in range(len(row)):
                    row[path] += weight * price[path]


@kernel
def _add_slopes(
    totals: np.ndarray,
    places: np.ndarray,
    weights: np.ndarray,
    firsts: np.ndarray,
    columns: np.ndarray,
    prices: np.ndarray,
    slopes: np.ndarray,
) -> None:
    for i in range(len(columns)):
        price = prices[i]
        for tenor in range(totals.shape[1]):
            for term in range(firsts[columns[i]], firsts[columns[i] + 1] if slopes[i, tenor] != 0 else 0):
                total, weight = totals[places[term], tenor], weights[term] * slopes[i, tenor]
                for path in range(len(total) if weight != 0 else 0):
                    total[path] += weight * price[path]


class _Prices(NamedTuple):
    """What some `columns` of `terms` are worth in their legs' currency."""

    terms: Terms
    columns: np.ndarray
    prices: np.ndarray
    """(column, path or 1)."""
    bonds: list[tuple[np.ndarray, Any]]
    """The maturities of the bonds that each price is proportional to, with their powers."""


class _Group(NamedTuple):
    """The legs in one `currency` of the trades in another, or the same."""

    currency: str | None
    into: str | None
    ahead: Terms
    """What is worth P(s) P(p) / P(e) until s."""
    cash: Terms
    periods: dict[tuple[str, str | None], Terms]
    """By the kind of index and its underlying."""


class SwapValuer:
    """This values dated `trades`, whose rows in the portfolio are `positions`, each in its own currency."""

    day0_outside = None

    def __init__(
        self,
        trades: Sequence[Legs],
        positions: Sequence[int],
        today: MarketState,
        markets: Mapping[str, Market],
        date: datetime.date | None,
    ) -> None:
        self.positions, self.markets = np.asarray(positions, np.int64), markets
        parts: dict[Any, dict[Any, list[Any]]] = defaultdict(lambda: defaultdict(list))
        for trade, row in zip(trades, self.positions.tolist(), strict=True):
            name = next(iter(trade.underlyings or markets), "")
            for leg in legs_of(trade, date, markets[name].spot if name else 0.0):
                found = parts[leg.currency, trade.currency]
                if isinstance(leg, Cash):
                    due = leg.times > SAME_TIME
                    found["cash"].append((row, *[leg.times[due]] * 3, leg.amounts[due]))
                else:
                    found[leg.index_name, name if leg.index_name == "equity" else None].append(
                        (row, *leg[2:])
                    )
                    ends, times = (np.where(leg.times == leg.ends, leg.starts, t) for t in leg[3:5])
                    found["ahead"].append((row, leg.starts, ends, times, leg.amounts))
        self.groups = []
        for (currency, into), found in parts.items():
            cash, ahead = found.pop("cash"), found.pop("ahead", [])
            periods = {key: Terms(each) for key, each in sorted(found.items())}
            self.groups.append(_Group(currency, into, Terms(cash + ahead), Terms(cash), periods))
        self.groups.sort(key=lambda group: str(group.currency))
        self._today, sheet = today, blank_sheet(self.positions)
        self.block(range(1)).write(today, sheet.values)
        self.day0 = sheet.values[self.positions, 0]

    def block(self, paths: range) -> SwapBlock:
        running = [
            [
                RunningPeriods(terms, index, group.currency, name, name and self.markets[name])
                for (index, name), terms in group.periods.items()
            ]
            for group in self.groups
        ]
        for each in itertools.chain(*running):
            each.advance(self._today, -1.0)
            each.spread(len(paths))
        return SwapBlock(self, running, len(paths), 0.0)


def legs_of(trade: Legs, date: datetime.date | None, spot: float) -> list[Any]:
    try:
        return trade.legs(date) + trade.returns(spot)
    except InputError as error:
        raise InputError(f"trade {trade.id!r}: {error}") from None


@dataclasses.dataclass(eq=False)
class RunningPeriods:
    """The periods of one index that have begun and are not paid, with the log of their growth on each path.

    While a period accrues, that lacks the log of the index on the current date.
    """

    terms: Terms
    _index: str
    _currency: str | None
    _name: Any
    _market: Any
    _columns: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0, np.int64))
    _logs: np.ndarray = dataclasses.field(default_factory=lambda: np.empty((0, 0)))
    _reinvested: float | np.ndarray = 0.0
    """The log of the shares that one share has become through cash dividends."""

    def branch(self) -> RunningPeriods:
        return dataclasses.replace(self, _logs=self._logs.copy())

    def _log_index(self, market: MarketState, since: float, times: np.ndarray, spots: Any = None) -> Any:
        if self._index == "overnight":
            return market.currencies[self._currency].log_account_at(times)
        snapshot = market.underlyings[self._name]
        logs = np.log(snapshot.spots_at(times) if spots is None else spots) + self._reinvested
        for time, amount in self._dividends(since, market.time):
            gain = np.log1p(amount / snapshot.spots_at(np.array([time])))
            logs = logs + gain * (times >= time - SAME_TIME)[:, None]
        return logs + self._market.curve("dividend").integral(times)[:, None]

    def _dividends(self, since: float, until: float) -> list[tuple[float, float]]:
        paid = self._market.cash_dividends
        return [(time, cash) for time, cash in paid if max(since, 0) + SAME_TIME < time <= until + SAME_TIME]

    def advance(self, market: MarketState, since: float) -> tuple[np.ndarray, np.ndarray]:
        """Move on from the date `since`. Return the columns that are paid by now, and their growth."""
        keys, now, count = self.terms.keys, market.time + SAME_TIME, len(market.paths)
        new = np.arange(*keys[:, _START].searchsorted([since + SAME_TIME, now], "right"))
        if len(new):
            starts, ends, _ = keys[new].T
            if self._index == "term":
                logs = -market.currencies[self._currency].log_bonds_at(starts, ends)
            else:
                logs = -self._log_index(market, since, starts)
            self._columns = np.append(self._columns, new)
            self._logs = np.vstack([self._logs.reshape(-1, count), np.broadcast_to(logs, (len(new), count))])
        _, ends, pay_times = keys[self._columns].T
        if self._index != "term" and (ended := (ends > since + SAME_TIME) & (ends <= now)).any():
            self._logs[ended] += self._log_index(market, since, ends[ended])
        for time, amount in self._dividends(since, market.time) if self._index == "equity" else ():
            spots = market.underlyings[self._name].spots_at(np.array([time]))
            self._reinvested = self._reinvested + np.log1p(amount / spots)
        paid = pay_times <= now
        found = self._columns[paid], np.exp(self._logs[paid])
        if paid.any():
            self._columns, self._logs = self._columns[~paid], self._logs[~paid]
        return found

    def spread(self, count: int) -> None:
        """Repeat day 0's one path for each of a block's."""
        self._logs = self._logs.repeat(count, axis=1)

    def prices(self, market: MarketState, paths: int) -> Iterator[_Prices]:
        curve, now = market.currencies[self._currency].discount, np.array([market.time])
        if self._index != "term" and len(self._columns):
            spots = market.underlyings[self._name].spot[None] if self._index == "equity" else None
            index = self._log_index(market, market.time, now, spots)
        for chunk in _chunks(0, len(self._columns), paths):
            _, ends, pay_times = self.terms.keys[self._columns[chunk]].T
            logs = self._logs[chunk] + curve.log(pay_times)
            accruing = (ends > market.time + SAME_TIME) & (self._index != "term")
            if accruing.any():
                logs[accruing] += index - curve.log(ends[accruing])
            bonds = [(pay_times, 1.0), (ends, -1.0 * accruing)]
            yield _Prices(self.terms, self._columns[chunk], np.exp(logs, out=logs), bonds)


def _chunks(first: int, stop: int, paths: int) -> list[slice]:
    size = max(_CHUNK // paths, 32)
    return [slice(start, min(start + size, stop)) for start in range(first, stop, size)]


class SwapBlock(ValuerBlock):
    def __init__(
        self, valuer: SwapValuer, running: list[list[RunningPeriods]], paths: int, time: float
    ) -> None:
        self._valuer, self._running, self._count, self._time = valuer, running, paths, time

    def branch(self, chosen: np.ndarray, regressions: MoveRegressions) -> SwapBlock:
        running = [[each.branch() for each in periods] for periods in self._running]
        return SwapBlock(self._valuer, running, self._count, self._time)

    def step(self, market: MarketState, sheet: Sheet) -> list[Flow]:
        flows: dict[tuple[int, float], Flow] = {}
        limits = np.add([self._time, market.time], SAME_TIME)
        for group, running in zip(self._valuer.groups, self._running, strict=True):
            due = np.arange(*group.cash.keys[:, _PAY].searchsorted(limits, "right"))
            paid = [(group.cash, due, np.ones((len(due), self._count)))]
            paid += [(each.terms, *each.advance(market, self._time)) for each in running]
            for terms, columns, amounts in paid:
                if not len(columns):
                    continue
                fx = market.fx(group.currency, group.into, terms.keys[columns, _PAY])
                for flow in terms.flows(columns, amounts * fx):
                    if (first := flows.setdefault(flow[:2], flow)) is not flow:
                        np.add(first.amount, flow.amount, out=first.amount)
        self._time = market.time
        self.write(market, sheet.values)
        return list(flows.values())

    def revalue(self, market: MarketState, sheet: Sheet, request: Revaluation) -> None:
        self.write(market, sheet.values)

    def write(self, market: MarketState, values: np.ndarray) -> None:
        values[self._valuer.positions] = 0
        for group, each in self._prices(market, values.shape[1]):
            fx = market.fx(group.currency, group.into)
            each.terms.add(values, each.columns, each.prices * fx if np.ndim(fx) else each.prices)

    def add_rate_deltas(
        self,
        market: MarketState,
        tenors: np.ndarray,
        places: np.ndarray,
        totals: Mapping[str | None, np.ndarray],
    ) -> None:
        """Add each trade's derivatives by the zero rates at `tenors`, in the base currency, to its place.

        `totals` are (place, tenor, path) by currency. A bond with y years to go has d ln P = -y x the tenor's
        share of y.
        """
        for group, each in self._prices(market, len(market.paths)):
            years = ((times - market.time, power) for times, power in each.bonds)
            slopes: Any = sum(-(power * y)[:, None] * tenor_shares(y, tenors) for y, power in years)
            prices = each.prices * (market.fx(group.currency) * np.ones(len(market.paths)))
            each.terms.add_slopes(totals[group.currency], places, each.columns, prices, slopes)

    def _prices(self, market: MarketState, paths: int) -> Iterator[tuple[_Group, _Prices]]:
        for group, running in zip(self._valuer.groups, self._running, strict=True):
            curve = market.currencies[group.currency].discount
            yield from ((group, each) for each in group.ahead.ahead(curve, market.time, paths))
            for periods in running:
                yield from ((group, each) for each in periods.prices(market, paths))
