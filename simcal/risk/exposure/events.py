"""Finds the days on which much of a netting set's risk changes at once, from its trades' terms alone.

A trade's risk is a rough vector of notionals, its *loadings*, on independent factors: an underlying's spot,
its gamma, and what is the trade's own. A set's risk is the length of their sum over the live trades. A *lump*
is a day on which trades fix or expire whose risk is a large share of the most that the set ever has.

No market enters, so a bumped or stressed run has the same dates. For that reason trades are compared only
with those in the same currency.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from simcal.market.dates import DAYS_PER_YEAR
from simcal.scenarios.timeline import SAME_TIME
from simcal.trades.barriers import Touch
from simcal.trades.exotics import Asian, Cliquet, ForwardStart
from simcal.trades.notes import Accumulator, Autocallable, Tarf
from simcal.trades.swaps import CrossCurrencySwap, Legs, TotalReturnSwap
from simcal.trades.trades import Scheduled, Trade
from simcal.trades.vanillas import Digital, Forward, Option, VarianceSwap

Loadings = dict[Hashable, float]
# By the number of trades. One of eight like trades has 0.35, and among many, two may meet by chance.
_LARGE_SHARES = (10, 40), (0.35, 0.6)
_HEDGED = 0.7  # a lump was a hedge if the set had less than this share of the risk that it leaves behind
_SPARSE = 10 / DAYS_PER_YEAR  # fixings that are closer than this change the risk gradually
_OWN_PART = 0.3  # of an option's notional, which no other option hedges
# The notional of shares that moves as much in two weeks as one unit of these.
_PER_DIGITAL, _PER_VARIANCE, _PER_SWAP_YEAR = 10.0, 5.0, 0.05
_ALL_OR_NOTHING, _STRIPS = Digital | Touch, Accumulator | Tarf
_ON_UNITS = Option | Forward | _STRIPS  # a quantity of these counts units of the underlying


class Booked(NamedTuple):
    """A dated trade, with the names of its underlyings and of its currency."""

    trade: Trade
    underlyings: tuple[str, ...]
    currency: str | None


class Lump(NamedTuple):
    time: float
    expires: bool
    """Whether a trade ends then. Otherwise some only fix."""
    linear: bool
    """Whether all its trades are forwards or swaps."""
    resets: bool
    """Whether a cliquet sets a new strike."""
    hedge: bool
    """Whether the set's risk rises as they end."""


class Survey(NamedTuple):
    """Of one netting set."""

    lumps: list[Lump]
    risks: dict[str | None, float]
    """By currency: the most that its trades ever have."""


def survey(booked: Sequence[Booked]) -> Survey:
    by_currency, found = defaultdict(list), Survey([], {})
    for each in booked:
        by_currency[each.currency].append(each)
    large_share = np.interp(len(booked), *_LARGE_SHARES)
    for currency, part in by_currency.items():
        trades, loadings = [each.trade for each in part], _loadings(part)
        around = _risks_around_expiries(trades, loadings)
        found.risks[currency] = highest = max(before for before, _ in around.values())
        for day, changes in _changes_by_day(trades).items():
            if _risk((loadings[each.row], each.share) for each in changes) > large_share * highest > 0:
                changing, (before, after) = [trades[each.row] for each in changes], around.get(day, (0, 0))
                lump = Lump(
                    time=max(each.time for each in changes),
                    expires=any(day_of(each.end) == day for each in changing),
                    linear=all(isinstance(each, Forward | Legs) for each in changing),
                    resets=any(isinstance(each, Cliquet) for each in changing),
                    hedge=before < _HEDGED * after,
                )
                found.lumps.append(lump)
    return found


def day_of(time: float) -> int:
    """The first whole day at or after a time."""
    return math.ceil((time - SAME_TIME) * DAYS_PER_YEAR)


def _risk(parts: Iterable[tuple[Loadings, float]]) -> float:
    """The length of a weighted sum of loadings."""
    net: Loadings = defaultdict(float)
    for loadings, weight in parts:
        for factor, size in loadings.items():
            net[factor] += weight * size
    return math.hypot(*net.values())


def _risks_around_expiries(
    trades: Sequence[Trade], loadings: Sequence[Loadings]
) -> dict[int, tuple[float, float]]:
    """By day of expiry, the set's risk just before and just after. Trades are added from the last back."""
    net: Loadings = defaultdict(float)
    found, days, square, risk = {}, [day_of(each.end) for each in trades], 0.0, 0.0
    for day, rows in itertools.groupby(
        sorted(range(len(days)), key=days.__getitem__, reverse=True), days.__getitem__
    ):
        for row in rows:
            for factor, size in loadings[row].items():
                square += size * (size + 2 * net[factor])
                net[factor] += size
        found[day] = math.sqrt(max(square, 0)), risk
        risk = found[day][0]
    return found


class _Change(NamedTuple):
    row: int
    time: float
    share: float
    """Of the trade's risk."""


def _changes_by_day(trades: Sequence[Trade]) -> dict[int, list[_Change]]:
    """The expiries and sparse fixings to come. A swap's rate risk runs off bit by bit, so it has none."""
    found = defaultdict(list)
    for row, trade in enumerate(trades):
        if trade.end <= SAME_TIME or _is_rate_risk(trade):
            continue
        found[day_of(trade.end)].append(_Change(row, trade.end, 1.0))
        if isinstance(trade, Scheduled) and not isinstance(trade, Legs):
            times = trade.schedule
            gaps = np.diff(times, prepend=-np.inf, append=np.inf)
            sparse = (np.minimum(gaps[:-1], gaps[1:]) >= _SPARSE) & (times > SAME_TIME) & (times < trade.end)
            share = min(2 / len(times), 1.0) if isinstance(trade, Asian | VarianceSwap | _STRIPS) else 1.0
            for time in times[sparse].tolist():
                found[day_of(time)].append(_Change(row, time, share))
    return found


def _is_rate_risk(trade: Trade) -> bool:
    if isinstance(trade, CrossCurrencySwap):
        return trade.exchange == "none"
    return isinstance(trade, Legs) and not isinstance(trade, TotalReturnSwap)


def _loadings(booked: Sequence[Booked]) -> list[Loadings]:
    """A trade whose terms give no notional, such as a user's contract, counts as the largest of the rest."""
    strikes = defaultdict(list)
    for trade, names, _ in booked:
        if strike := _strike_price(trade):
            strikes[names].append(strike)
    prices = {names: statistics.median(each) for names, each in strikes.items()}
    notionals = [_notional(trade, prices.get(names)) for trade, names, _ in booked]
    largest = max((abs(each) for each in notionals if each), default=1.0)
    found: list[Loadings] = []
    for row, ((trade, names, _), notional) in enumerate(zip(booked, notionals, strict=True)):
        size = math.copysign(largest, trade.quantity) if notional is None else notional
        if isinstance(trade, Option):
            delta = size / 2 if trade.option == "call" else -size / 2
            found.append({("spot", names): delta, ("gamma", names): size / 2, row: _OWN_PART * size})
        elif isinstance(trade, Forward | TotalReturnSwap):
            found.append({("spot", names): size})
        elif isinstance(trade, Legs):
            found.append({(type(trade).__name__, getattr(trade, "foreign", None)): size})
        else:
            found.append({(type(trade).__name__, names): size / math.sqrt(2), row: _OWN_PART * size})
    return found


def _strike_price(trade: Any) -> float | None:
    """The strike, where that is a price of the underlying."""
    if not isinstance(trade, _ON_UNITS) or trade.basket or isinstance(trade, ForwardStart):
        return None
    strike: Any = trade.strike
    return strike[0] if isinstance(strike, tuple) else strike


def _notional(trade: Trade, price: float | None) -> float | None:
    """Signed, or None if the terms do not tell. `price` is a typical strike on its underlying."""
    if isinstance(trade, _ALL_OR_NOTHING):
        return _PER_DIGITAL * trade.quantity
    if isinstance(trade, _ON_UNITS):
        units = trade.quantity * (len(trade.dates) / 2 if isinstance(trade, _STRIPS) else 1)
        return units if trade.basket else price and units * price
    if isinstance(trade, VarianceSwap):
        return _PER_VARIANCE * trade.quantity * trade.strike**2 or None
    if _is_rate_risk(trade):
        return _PER_SWAP_YEAR * trade.quantity * trade.end
    return trade.quantity if isinstance(trade, Legs | Autocallable | Cliquet) else None
