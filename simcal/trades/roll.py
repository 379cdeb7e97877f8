"""The daily roll: brings a book up to day 0 from one table of past closes."""

from __future__ import annotations

import dataclasses
import datetime
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from simcal.errors import InputError, floats
from simcal.market.curves import Market
from simcal.market.dates import DAYS_PER_YEAR, as_date, years
from simcal.scenarios.timeline import SAME_TIME
from simcal.trades.barriers import Watched
from simcal.trades.notes import Autocallable
from simcal.trades.program import OPTION, Program
from simcal.trades.script import Script
from simcal.trades.trades import Contract, Scheduled, Trade

_LONGEST_BREAK = 6  # days without a close that a daily schedule takes for holidays


class Rolled(NamedTuple):
    trades: list[Trade]
    """Those that still pay something, with their past fixings and knock-ins."""
    events: dict[str, str]
    """By trade: "expired", "called", "knocked out" or "ended", and so left out; or "knocked in"."""


class _History:
    def __init__(self, fixings: Any, today: datetime.date) -> None:
        self.today, self._closes = today, {}
        for name, column in fixings.items():
            days = np.array([(as_date(date) - today).days for date in column.keys()], int)  # noqa: SIM118
            spots = floats(f"the fixings of {name}", [column[date] for date in column.keys()])  # noqa: SIM118
            order = [i for i in np.argsort(days) if not np.isnan(spots[i])]
            self._closes[name] = days[order], spots[order]

    def _date(self, day: int) -> datetime.date:
        return self.today + datetime.timedelta(int(day))

    def spots(self, names: list[str], times: Any, daily: bool) -> np.ndarray:
        """(time, underlying). A `daily` schedule takes the previous close on a holiday."""
        wanted, columns = np.round(np.multiply(times, DAYS_PER_YEAR)).astype(int), []
        for name in names if len(wanted) else ():
            days, spots = self._closes.get(name, (np.empty(0, int), np.empty(0)))
            latest = days.searchsorted(wanted, "right") - 1
            age = wanted - np.append(days, -(2**31))[latest]
            # A file that merely stops early must not pass for a holiday.
            goes_on = (latest < len(days) - 1) | (wanted - age >= -4)
            for day in wanted[(age > 0) & ~(daily & goes_on & (age <= _LONGEST_BREAK))][:1]:
                raise InputError(f"the past fixings lack {name} on {self._date(day)}")
            columns.append(spots[latest])
        return np.array(columns).T.reshape(len(wanted), len(names))


def roll(trades: Iterable[Trade], fixings: Any, market: Market | Mapping[str, Market]) -> Rolled:
    """Work out each trade's past from `fixings`, which maps underlyings to their closes by date.

    A DataFrame with a row per date does, as `read_fixings` gives it. Day 0 is the market's `date`. A trade
    that brings its own `past_fixings` keeps them. A right that a trade still in the book had is taken as
    unused.
    """
    if not isinstance(market, Mapping):
        if len(names := list(fixings.keys())) != 1:
            raise InputError(
                f"market must map each underlying to its Market, since there are fixings of {names}"
            )
        market = {names[0]: market}
    if (today := next((each.date for each in market.values() if each.date), None)) is None:
        raise InputError("past fixings need day 0: give the market a `date`")
    history, rolled = _History(fixings, today), Rolled([], {})
    for given in trades:
        last_payment = years("expiry", given.expiry, today) + given.payment_lag_days / DAYS_PER_YEAR
        if last_payment <= SAME_TIME:
            rolled.events[given.id] = "expired"
            continue
        trade = given.dated(today)
        if type(trade).terms is Trade.terms or trade.fixing_times[0] > -SAME_TIME <= float(trade.start):  # type: ignore[arg-type]
            rolled.trades.append(given)
            continue
        try:
            trade = dataclasses.replace(trade, **_past(given, trade, history, market))
        except InputError as error:
            raise InputError(f"trade {trade.id!r}: {error}") from None
        program = Program(trade, market)
        pays = (program.kinds <= OPTION).any() or (program.vanilla and program.vanilla.held)
        if pays or (trade.premium and float(trade.premium_date) > SAME_TIME):  # type: ignore[arg-type]
            rolled.trades.append(trade)
            if getattr(trade, "knocked", False) and getattr(trade, "knocks_in", True):
                rolled.events[trade.id] = "knocked in"
        elif trade.end <= SAME_TIME:
            rolled.events[trade.id] = "expired"
        else:
            knocked_out = isinstance(trade, Watched) and not trade.knocks_in
            rolled.events[trade.id] = (
                "called" if isinstance(trade, Autocallable) else "knocked out" if knocked_out else "ended"
            )
    return rolled


def _past(given: Any, trade: Any, history: _History, markets: Mapping[str, Market]) -> dict[str, Any]:
    """The fields `past_fixings` and, if there is a barrier, `knocked`, of the dated `trade`."""
    if trade.composite:
        return {}  # its fixings are in another currency than the closes, so it brings its own
    names = list(trade.underlyings) or list(markets)[:1]
    daily = isinstance(given, Scheduled) and given.fixings is None
    times = trade.schedule[trade.schedule < -SAME_TIME]
    found = {"past_fixings": trade.past_fixings or history.spots(names, times, daily)}
    if isinstance(trade, Autocallable) and trade.knock_in != "expiry":
        watched, daily = trade.knock_in, given.knock_in == "daily"
    elif isinstance(trade, Watched):
        watched = trade.fixings
        if daily:  # a continuous barrier has no fixings in the past
            watched = Scheduled(trade.id, expiry=given.expiry, start=given.start).dated(history.today).fixings
    else:
        return found
    past = [time for time in watched if trade.start < time < -SAME_TIME]  # type: ignore[union-attr]
    if trade.knocked or not past:
        return found
    relative = trade.basket or isinstance(trade, Autocallable)
    first = np.reshape(found["past_fixings"], (-1, len(names)))[:1] if relative else np.ones((1, 1))
    probe = Contract(
        trade.id,
        expiry=1.0,
        start=trade.start,
        fixings=past,
        underlying=names,
        basket=trade.basket,
        past_fixings=np.vstack([first, history.spots(names, past, daily)]),  # type: ignore[arg-type]
        script=print,
    )
    performances = np.array(list(map(Script(probe, markets).performance, past)))
    if isinstance(trade, Autocallable):
        return found | {"knocked": bool(performances.min() < trade.protection_level)}
    return found | {"knocked": bool(trade.is_hit(performances.min(), performances.max()))}
