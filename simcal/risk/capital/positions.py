"""Lays out a book's supervisory positions as columns, in the order in which SA-CCR adds them up."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from simcal.errors import InputError, one_of
from simcal.pricing.book import Book
from simcal.risk.capital.levels import Level
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.source import Source
from simcal.trades.capital import Capital
from simcal.trades.portfolio import Portfolio
from simcal.trades.supervisory import Position


class Class(NamedTuple):
    """Holds what an underlying, a currency pair or a curve is to the supervisor."""

    hedging_set: tuple[str, ...]
    entity: str
    factor: float
    """The supervisory factor. It is negative for an FX rate that is quoted against its hedging set's order."""
    correlation: float = 1.0
    vol: float = 1.0


_COLUMNS = np.dtype(
    [(name, int) for name in ("netting_set", "hedging_set", "entity", "trade", "row", "strike_row", "side")]
    + [(name, float) for name in ("expiry", "paid", "start", "since", "strike", "amount", "notional_share")]
    + [(name, float) for name in ("factor", "correlation", "vol", "on_price", "on_strike", "contract_strike")]
    + [("is_rate", bool), ("schedule", int)]
)
"""A position's adjusted notional is its amount times the larger of `on_price` x the price in its `row` and
`on_strike` x that in its `strike_row`. Its contractual notional is amount x `contract_strike` x the latter."""


class Positions:
    """Holds the positions of a `book` in `table`, and the `levels` whose prices they read."""

    def __init__(self, book: Book, source: Source, capital: Capital) -> None:
        self._source, self._capital, self._numbers = source, capital, capital.numbers
        self._today, self._codes = source.today(), dict[object, int]()
        for name in () if isinstance(capital.indices, bool) else capital.indices:
            one_of("each of the capital's indices", name, sorted(source.markets - source.currencies.pairs.keys()))
        self.levels: dict[Level, slice] = {}
        """Each one's rows among the prices."""
        self.rows, self._schedules = 0, list[tuple[np.ndarray, ...]]()
        places = {terms.id: i for i, terms in enumerate(book.portfolio.netting_sets)}
        records = [
            (places[book.trades[row].netting_set], *record)
            for row, holder, own_row in _stand_ins(book, source, capital)
            for record in self._records(row, holder, own_row)
        ]
        self.table = np.sort(np.array(records, _COLUMNS), order=["netting_set", "hedging_set", "entity", "expiry"])
        self.schedules = np.zeros((3, len(self._schedules), max((len(e[0]) for e in self._schedules), default=0)))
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
        forwards = [self._today.underlyings[name].forward(times) for name in self._source.markets]  # type: ignore[arg-type]
        return (self._exponents[rows] * np.log(np.hstack(forwards))).sum(axis=1)

    def _first_row(self, level: Level) -> int:
        if level not in self.levels:
            self.levels[level] = slice(self.rows, self.rows + max(len(level.members), 1))
            self.rows = self.levels[level].stop
        return self.levels[level].start

    def _records(self, trade_row: int, book: Book, row: int) -> Iterator[tuple[float, ...]]:
        """Yield the columns after `netting_set`, for the trade in a `row` of a `book` of stand-ins."""
        trade, currencies, positions = book.trades[row], self._source.currencies, book.trades[row].positions()
        if positions is None:
            raise InputError(
                f"capital needs the supervisory terms of trade {trade.id!r}, which its own do not tell: name "
                f"the plain trades that stand for it, as in Capital(equivalents={{{trade.id!r}: [European(...)]}})"
            )
        is_abroad = row in book.denominations.settled_abroad
        currency = currencies.of[book.underlyings[row][0]] if is_abroad else book.currency(row)
        for position in positions:
            strike, pair = max(position.strike, 0.0), None
            if not position.amount or position.expiry <= SAME_TIME:
                continue
            if position.driver == "rate":
                level, classes = Level(currency), [Class(("rate", str(currency)), "", self._numbers.rate_factor)]
            elif position.driver == "currency":
                pair = position.foreign, currency if strike else currencies.base
                level, classes = Level(position.foreign), [self._fx_class(*pair)] * (pair[0] != pair[1])
            else:
                level = self._level(position, book, row, currency)
                classes = [self._class(name, position.driver == "variance") for name in level.members]
                pair = currencies.pairs.get(level.names[0])
            # An FX contract counts its foreign leg, or else the larger one (CRE52.35).
            contract_strike = 0.0 if level.is_relative else strike
            on_price = not (pair and contract_strike and pair[0] == currencies.base)
            on_strike = contract_strike if pair and pair[1] != currencies.base else 0.0
            self._schedules += [position.periods] if position.periods else []
            schedule = len(self._schedules) - 1 if position.periods else -1
            for member, each in enumerate(classes):
                keys = (self._codes.setdefault(key, len(self._codes)) for key in each[:2])
                yield (
                    *(*keys, trade_row, self._first_row(level) + member, self._first_row(Level(currency))),
                    *(position.side, position.expiry, position.paid, level.times[0] if level.is_relative else position.start or 0.0),
                    *(position.since, strike, position.amount, position.notional_share, *each[2:]),
                    *(on_price, on_strike, contract_strike, position.driver == "rate", schedule),
                )

    def _level(self, position: Position, book: Book, row: int, currency: str | None) -> Level:
        trade, names = book.trades[row], book.underlyings[row]
        powers = trade.composite if isinstance(trade.composite, tuple) else ()
        level = Level(currency, names, powers, trade.basket)
        if position.driver == "variance":
            return level._replace(variance_until=position.expiry)
        if not (trade.basket or position.average or position.start is not None):
            return level
        # A basket is a share of its members' first fixings, and a later start divides that share again.
        start = trade.schedule[0] if position.start is None and trade.basket else position.start
        times = tuple(trade.schedule.tolist()) if position.average else (float(start or 0.0),)
        past: tuple[tuple[float, ...], ...] = ()
        if times[0] <= SAME_TIME:
            known = trade.known_fixings([self._today.underlyings[name].spot.item() for name in names])
            past = tuple(tuple(float(known[i, t]) for i in range(len(names))) for t in times if t <= SAME_TIME)
        return level._replace(
            is_relative=start is not None,
            in_units=position.in_units and not trade.basket,
            average=position.average,
            times=times,
            past=past,
        )

    def _class(self, name: str, is_variance: bool) -> Class:
        numbers, indices = self._numbers, self._capital.indices
        if name in self._source.currencies.pairs:
            found = self._fx_class(*self._source.currencies.pairs[name])
        elif indices is True or name in (indices or ()):
            found = Class(("equity",), name, numbers.index_factor, numbers.index_correlation, numbers.index_vol)
        else:
            terms = numbers.single_name_factor, numbers.single_name_correlation, numbers.single_name_vol
            found = Class(("equity",), name, *terms)
        if not is_variance:
            return found
        factor = abs(found.factor) * numbers.volatility_scale
        return found._replace(hedging_set=(*found.hedging_set, "volatility"), factor=factor)

    def _fx_class(self, foreign: str | None, domestic: str | None) -> Class:
        pair = sorted([str(foreign), str(domestic)])
        factor = math.copysign(self._numbers.fx_factor, 1 if pair[0] == foreign else -1)
        return Class(("fx", *pair), "", factor, vol=self._numbers.fx_vol)


def _stand_ins(book: Book, source: Source, capital: Capital) -> Iterator[tuple[int, Book, int]]:
    """Yield each trade's row, with the book and the row of each trade that gives its positions."""
    ids = {trade.id for trade in book.trades}
    for id in (id for id in capital.equivalents if id not in ids):
        raise InputError(f"the capital has equivalents for trade {id!r}, which is not in the portfolio")
    for row, trade in enumerate(book.trades):
        if trade.id not in capital.equivalents:
            yield row, book, row
        elif equivalents := capital.equivalents[trade.id]:
            holder = _book_of(equivalents, trade.id, book, source)
            yield from ((row, holder, own_row) for own_row in range(len(equivalents)))


def _book_of(equivalents: Sequence, id: str, book: Book, source: Source) -> Book:
    """Return a trade's equivalents as a book. They may read only what the run has for the real `book`."""
    named = [dataclasses.replace(each, id=f"equivalent {i} of {id}") for i, each in enumerate(equivalents, 1)]
    holder = Book(Portfolio(named), source)
    for name in (name for name in holder.fixing_times if name not in book.fixing_times):
        raise InputError(f"an equivalent of trade {id!r} needs {name}, which no trade of the portfolio does")
    for trade in holder.trades:
        starts = (each.start or 0 for each in trade.positions() or () if each.driver == "level")
        averages = any(each.average for each in trade.positions() or ())
        if averages or max(starts, default=0) > SAME_TIME or (trade.basket and trade.schedule[0] > SAME_TIME):
            raise InputError(f"{trade.id} depends on fixings to come: use forwards, Europeans or swaps")
    return holder
