"""Lays out a book's supervisory positions as columns, in the order in which SA-CCR adds them up."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple, get_type_hints

import numpy as np

from simcal.errors import InputError, one_of
from simcal.pricing.book import Book
from simcal.risk.capital.levels import Level
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.source import Source
from simcal.trades.capital import Capital
from simcal.trades.portfolio import Portfolio
from simcal.trades.supervisory import Position


class RiskClass(NamedTuple):
    """Holds what an underlying, a currency pair or a curve is to the supervisor."""

    hedging_set: tuple[str, ...]
    entity: str
    factor: float
    """The supervisory factor. It is negative for an FX rate that is quoted the other way round."""
    correlation: float = 1.0
    vol: float = 1.0


class Record(NamedTuple):
    """Holds a `Position` on one underlying, with its `RiskClass`, as numbers. Rows are those of the prices.

    Its adjusted notional is its amount times the larger of `on_price` x the price in its `row` and
    `on_strike` x the price in its `strike_row`, which is that of the strike's currency.
    """

    netting_set: int
    hedging_set: int
    entity: int
    expiry: float
    trade: int
    row: int
    strike_row: int
    on_price: float
    on_strike: float
    contract_strike: float
    """The strike, if amount x strike is the contract's notional, and otherwise 0."""
    amount: float
    notional_share: float
    schedule: int
    """Its position among the `schedules` of amounts that change, or -1."""
    side: int
    strike: float
    start: float
    since: float
    paid: float
    is_rate: bool
    factor: float
    correlation: float
    vol: float


class Positions:
    """Holds the positions of a `book` in `table`, and the `levels` whose prices they read."""

    def __init__(self, book: Book, source: Source, capital: Capital) -> None:
        self._source, self._capital, self._numbers = source, capital, capital.numbers
        for id in sorted(capital.equivalents.keys() - {trade.id for trade in book.trades}):
            raise InputError(f"the capital has equivalents for {id!r}, which is not in the portfolio")
        self._codes: dict[object, int] = {}
        equities = [name for name in source.markets if name not in source.currencies.pairs]
        for name in () if isinstance(capital.indices, bool) else capital.indices:
            one_of("each of the capital's indices", name, equities)
        self.levels: dict[Level, slice] = {}
        """Each one's rows among the prices."""
        self.rows, self._schedules = 0, list[tuple[np.ndarray, ...]]()
        records = [
            record
            for netting_set, members in enumerate(book.portfolio.members)
            for trade in members.tolist()
            for holder, row in _stand_ins(book, trade, source, capital)
            for record in self._records(netting_set, trade, holder, row)
        ]
        self.table = np.array(sorted(records), list(get_type_hints(Record).items()))
        breaks = np.array([terms.break_time(source.date) for terms in book.portfolio.netting_sets])
        # A mandatory break shortens a trade's maturity, and not the period of its rate (CRE52.31).
        self.table["paid"] = np.minimum(self.table["paid"], breaks[self.table["netting_set"]])
        longest = max((len(ends) for _, ends, _ in self._schedules), default=0)
        self.schedules = np.zeros((3, len(self._schedules), longest))
        """(start, end or share, schedule, period), padded with empty periods."""
        for i, each in enumerate(self._schedules):
            self.schedules[:, i, : len(each[0])] = each
        self._exponents = np.zeros((self.rows, len(source.markets)))
        """By row and underlying: how a level's forward follows theirs."""
        for level, rows in self.levels.items():
            powers = [1 / len(level.names)] * len(level.names) if level.basket else [1, *level.powers]
            for name, power in zip(() if level.average else level.names, powers, strict=False):
                self._exponents[rows, list(source.markets).index(name)] = power

    def log_forwards(self, rows: np.ndarray | slice, times: np.ndarray) -> np.ndarray:
        """Return the logarithms of some rows' day-0 forwards at `times`, but for a constant each."""
        forwards = np.column_stack([market.forward(times) for market in self._source.markets.values()])
        return (self._exponents[rows] * np.log(forwards)).sum(axis=1)

    def _first_row(self, level: Level) -> int:
        if level not in self.levels:
            self.levels[level] = slice(self.rows, self.rows + max(len(level.members), 1))
            self.rows = self.levels[level].stop
        return self.levels[level].start

    def _records(self, netting_set: int, trade: int, book: Book, row: int) -> Iterator[Record]:
        """Yield the positions that a `row` of a `book` of stand-ins gives to a `trade` of the portfolio."""
        currencies, id = self._source.currencies, book.trades[row].id
        try:
            book.trades[row].check_past()  # no valuer checks an equivalent
        except InputError as error:
            raise InputError(f"trade {id!r}: {error}") from None
        if (positions := book.trades[row].positions()) is None:
            raise InputError(
                f"capital needs the supervisory terms of trade {id!r}, which its own do not tell: name the "
                f"plain trades that stand for it, as in Capital(equivalents={{{id!r}: [European(...)]}})"
            )
        is_abroad = row in book.denominations.settled_abroad
        currency = currencies.of[book.underlyings[row][0]] if is_abroad else book.currency(row)
        for position in (each for each in positions if each.amount and each.expiry > SAME_TIME):
            level, classes, pair = self._risks(position, book, row, currency)
            # An FX contract counts its foreign leg, or else the larger one (CRE52.35).
            contract_strike = 0.0 if level.is_relative else position.strike
            on_price = not (pair and contract_strike and pair[0] == currencies.base)
            on_strike = contract_strike if pair and pair[1] != currencies.base else 0.0
            self._schedules += [position.periods] if position.periods else []
            for member, own in enumerate(classes):
                yield Record(
                    netting_set=netting_set,
                    hedging_set=self._codes.setdefault(own.hedging_set, len(self._codes)),
                    entity=self._codes.setdefault(own.entity, len(self._codes)),
                    expiry=position.expiry,
                    trade=trade,
                    row=self._first_row(level) + member,
                    strike_row=self._first_row(Level(currency)),
                    on_price=on_price,
                    on_strike=on_strike,
                    contract_strike=contract_strike,
                    amount=position.amount,
                    notional_share=position.notional_share,
                    schedule=len(self._schedules) - 1 if position.periods else -1,
                    side=position.side,
                    strike=position.strike,
                    start=level.times[0] if level.is_relative else position.start or 0.0,
                    since=position.since,
                    paid=position.paid,
                    is_rate=position.driver == "rate",
                    factor=own.factor,
                    correlation=own.correlation,
                    vol=own.vol,
                )

    def _risks(
        self, position: Position, book: Book, row: int, currency: str | None
    ) -> tuple[Level, list[RiskClass], tuple[str | None, str | None] | None]:
        """Return a position's level, its members' classes, and any foreign and domestic currency."""
        currencies = self._source.currencies
        if position.driver == "rate":
            return Level(currency), [RiskClass(("rate", str(currency)), "", self._numbers.rate_factor)], None
        if position.driver == "currency":
            pair = position.foreign, currency if position.strike else currencies.base
            return Level(position.foreign), [self._fx_class(*pair)] * (pair[0] != pair[1]), pair
        level = self._level(position, book, row, currency)
        classes = [self._class(name, position.driver == "variance") for name in level.members]
        return level, classes, currencies.pairs.get(level.names[0])

    def _level(self, position: Position, book: Book, row: int, currency: str | None) -> Level:
        trade, names = book.trades[row], book.underlyings[row]
        powers = trade.composite if isinstance(trade.composite, tuple) else ()
        level = Level(currency, names, powers, trade.basket)
        if position.driver == "variance":
            return level._replace(variance_until=position.expiry)
        if not (trade.basket or position.average or position.start is not None):
            return level
        start = trade.schedule[0] if position.start is None and trade.basket else position.start
        times = tuple(trade.schedule.tolist()) if position.average else (float(start or 0.0),)
        past: tuple[tuple[float, ...], ...] = ()
        if times[0] <= SAME_TIME:
            known = trade.known_fixings([self._source.markets[name].spot for name in names])
            past = tuple(
                tuple(float(known[i, t]) for i in range(len(names))) for t in times if t <= SAME_TIME
            )
        return level._replace(
            is_relative=start is not None,
            in_units=position.in_units and not trade.basket,
            average=position.average,
            times=times,
            past=past,
        )

    def _class(self, name: str, is_variance: bool) -> RiskClass:
        numbers, indices = self._numbers, self._capital.indices
        if name in self._source.currencies.pairs:
            found = self._fx_class(*self._source.currencies.pairs[name])
        elif indices is True or name in (indices or ()):
            found = RiskClass(
                ("equity",), name, numbers.index_factor, numbers.index_correlation, numbers.index_vol
            )
        else:
            terms = numbers.single_name_factor, numbers.single_name_correlation, numbers.single_name_vol
            found = RiskClass(("equity",), name, *terms)
        if not is_variance:
            return found
        factor = abs(found.factor) * numbers.volatility_scale
        return found._replace(hedging_set=(*found.hedging_set, "volatility"), factor=factor)

    def _fx_class(self, foreign: str | None, domestic: str | None) -> RiskClass:
        pair = sorted([str(foreign), str(domestic)])
        factor = math.copysign(self._numbers.fx_factor, 1 if pair[0] == foreign else -1)
        return RiskClass(("fx", *pair), "", factor, vol=self._numbers.fx_vol)


def _stand_ins(book: Book, row: int, source: Source, capital: Capital) -> list[tuple[Book, int]]:
    """Return the book and the row of each trade that gives its positions to one `row` of the real `book`."""
    id = book.trades[row].id
    if not (equivalents := capital.equivalents.get(id)):
        return [(book, row)] * (equivalents is None)
    named = [dataclasses.replace(each, id=f"equivalent {i} of {id}") for i, each in enumerate(equivalents, 1)]
    holder = Book(Portfolio(named), source)
    # They may read only what the run has for the real book.
    for name in (name for name in holder.fixing_times if name not in book.fixing_times):
        raise InputError(f"an equivalent of trade {id!r} needs {name}, which no trade of the portfolio does")
    for trade in holder.trades:
        own = [each for each in trade.positions() or () if each.driver == "level"]
        starts = [each.start or 0 for each in own] + [trade.schedule[0]] * bool(trade.basket)
        if any(each.average for each in own) or max(starts, default=0) > SAME_TIME:
            raise InputError(f"{trade.id} depends on fixings to come: use forwards, Europeans or swaps")
    return [(holder, each) for each in range(len(named))]
