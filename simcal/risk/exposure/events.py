"""Finds a netting set's risk events: the days on which much of its risk changes at once.

Each trade states its `risk`, as amounts on independent factors, and its `events`. A set's risk is the length
of the sum of those amounts over its live trades. A day is a risk event if the trades that fix or expire on it
carry a large share of the most risk that the set ever has.

No market enters, so a bumped or stressed run has the same dates. For that reason trades are compared only
with those in the same currency. The constants are checked by examples/benchmarks/portfolio_dates.py.
"""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from simcal.market.dates import DAYS_PER_YEAR
from simcal.scenarios.timeline import SAME_TIME
from simcal.trades.trades import Trade

Amounts = dict[Hashable, float]
"""Risk by factor, as a signed notional of shares."""
_FEW_TRADES, _LARGE_AMONG_FEW = 10, 0.35
"""In a set of up to 10 trades, 35% of its risk is a large share. That is one of eight independent trades."""
_MANY_TRADES, _LARGE_AMONG_MANY = 40, 0.6
"""From 40 trades on it takes 60%, since two of them may expire on the same day by chance."""
_HEDGED = 0.7
"""Trades were a hedge if the set had less than this share of the risk that it has once they end."""


class Booked(NamedTuple):
    """Holds a dated trade, with the names of its underlyings and of its currency."""

    trade: Trade
    underlyings: tuple[str, ...]
    currency: str | None


class RiskEvent(NamedTuple):
    """Sums up the `Event`s of a set's trades on one day."""

    time: float
    expires: bool
    """A trade ends then. Otherwise some only fix."""
    linear: bool
    """None of the trades has optionality."""
    restrikes: bool
    """A trade sets a new strike."""
    hedge: bool
    """The set's risk rises as the trades end."""

    @property
    def fixes_rates(self) -> bool:
        """Whether it is only that swaps begin a period."""
        return self.linear and not self.expires


def survey(booked: Sequence[Booked]) -> tuple[list[RiskEvent], dict[str | None, float]]:
    """Return one netting set's risk events and, by currency, the most risk that it ever has."""
    by_currency, found, highest = defaultdict(list), [], {}
    for each in booked:
        by_currency[each.currency].append(each)
    large = np.interp(len(booked), (_FEW_TRADES, _MANY_TRADES), (_LARGE_AMONG_FEW, _LARGE_AMONG_MANY))
    for currency, part in by_currency.items():
        events, changing, expiring = defaultdict(list), _by_day(), _by_day()
        for (trade, _, _), amounts in zip(part, _amounts(part), strict=True):
            _add(expiring[day_of(trade.end)], amounts)
            for event in trade.events:
                events[day := day_of(event.time)].append(event)
                _add(changing[day], amounts, event.share)
        around = _risks_around_expiries(expiring)
        highest[currency] = max(before for before, _ in around.values())
        for day, amounts in changing.items():
            if math.hypot(*amounts.values()) > large * highest[currency] > 0:
                times, _, expires, linear, restrikes = zip(*events[day], strict=True)
                before, after = around.get(day, (0, 0))
                hedge = before < _HEDGED * after
                found.append(RiskEvent(max(times), any(expires), all(linear), any(restrikes), hedge))
    return found, highest


def day_of(time: float) -> int:
    """Return the first whole day at or after a time."""
    return math.ceil((time - SAME_TIME) * DAYS_PER_YEAR)


def _by_day() -> dict[int, Amounts]:
    return defaultdict(lambda: defaultdict(float))


def _add(total: Amounts, amounts: Amounts, weight: float = 1.0) -> None:
    for factor, size in amounts.items():
        total[factor] += weight * size


def _risks_around_expiries(expiring: dict[int, Amounts]) -> dict[int, tuple[float, float]]:
    """Return the set's risk just before and just after each day of expiry, by adding from the last back."""
    net: Amounts = defaultdict(float)
    found, square = {}, 0.0
    for day in sorted(expiring, reverse=True):
        more = sum(size * (size + 2 * net[factor]) for factor, size in expiring[day].items())
        found[day] = math.sqrt(max(square + more, 0)), math.sqrt(max(square, 0))
        square += more
        _add(net, expiring[day])
    return found


def _amounts(booked: Sequence[Booked]) -> Iterator[Amounts]:
    """Yield the trades' risks on one scale.

    A unit of an underlying is priced at the median of the strikes on it. A trade whose terms give no size,
    such as a user's contract, counts as the largest of the rest.
    """
    risks, strikes = [each.trade.risk for each in booked], defaultdict(list)
    for (trade, names, _), risk in zip(booked, risks, strict=True):
        if risk.strike and not trade.basket:
            strikes[names].append(risk.strike)
    prices = {names: statistics.median(each) for names, each in strikes.items()}
    sizes = [
        risk.size * prices.get(each.underlyings, math.nan) if risk.in_units else risk.size
        for each, risk in zip(booked, risks, strict=True)
    ]
    largest = max((abs(size) for size in sizes if abs(size) > 0), default=1.0)
    for (trade, names, _), risk, size in zip(booked, risks, sizes, strict=True):
        size = math.copysign(largest, trade.quantity) if math.isnan(size) else size
        amounts: Amounts = {trade.id: size * risk.unhedged}
        for factor, share in risk.factors.items():
            amounts[factor, names] = size * share
        yield amounts
