"""The daily roll: brings a book up to day 0 from one table of past closes."""

from __future__ import annotations

import dataclasses
import datetime
import math
import warnings
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from simcal.errors import InputError, one_of
from simcal.market.currencies import Currencies
from simcal.market.curves import Market, currency_code, day0_of
from simcal.market.dates import DAYS_PER_YEAR, as_date, years
from simcal.scenarios.timeline import SAME_TIME
from simcal.trades.barriers import Watched
from simcal.trades.closes import Closes, Table, is_rate, name_key
from simcal.trades.contract import Contract
from simcal.trades.denomination import payment_currency
from simcal.trades.notes import Autocallable
from simcal.trades.past_resets import fixed_periods, past_rates, past_resets
from simcal.trades.program import OPTION, Program
from simcal.trades.rate_options import Swaption
from simcal.trades.script import Period, Script
from simcal.trades.seasoned import Knockable
from simcal.trades.swaps import Legs
from simcal.trades.trades import Scheduled, Trade
from simcal.trades.vanillas import Pricer

_DAILY_FIELDS = ("past_fixings", "knocked", "current_rate", "mark")


class _TradesAndEvents(NamedTuple):
    trades: list[Trade]
    """Those that still pay something, with their past fixings and knock-ins."""
    events: dict[str, str]
    """By trade: "expired", "called", "knocked out" or "ended", and so left out; or "knocked in"."""


class Rolled(_TradesAndEvents):
    """The result of `roll`. It unpacks as `trades, events`."""

    filled: Mapping[str, list[datetime.date]] = MappingProxyType({})
    """By underlying without a calendar: the weekdays without a close, which took the previous one."""


def roll(
    trades: Iterable[Trade],
    fixings: Table,
    market: Market | Mapping[str, Market],
    *,
    calendars: str | Mapping[str, str] | None = None,
    currency: str | None = None,
) -> Rolled:
    """Work out each trade's past from `fixings`, which maps underlyings to their closes by date.

    A DataFrame with a row per date does, as `read_fixings` gives it. Names such as "EUR 6M" and "USD ON" hold
    the fixings of floating rates. Day 0 is the market's `date`. A trade that brings its own `past_fixings` or
    `current_rate` keeps them. A right that a trade still in the book had is taken as unused.

    `calendars` is one calendar, or one for each underlying. A daily schedule takes the previous close on its
    holidays, and on no other day. Without one, any short gap is filled, and a warning lists those days.

    `currency` is the run's base currency. Where the markets name several, it tells the floating rate of a
    trade that has no currency of its own or of its underlyings.
    """
    trades = list(trades)
    if not isinstance(market, Mapping):
        market = {_only_underlying(trades, fixings): market}
    if (today := day0_of(market)) is None:
        raise InputError("past fixings need day 0: give the market a `date`")
    history, rolled = Closes(fixings, today, market, calendars), Rolled([], {})
    base = _base_currency(currency, market)
    for given in trades:
        if _is_paid(given, today):
            rolled.events[given.id] = "expired"
            continue
        trade: Any = given.dated(today)
        try:
            has_started = _has_started(trade)
            periods = [] if has_started else _periods_before_start(trade, market)
            if not (has_started or periods):
                rolled.trades.append(given)
                continue
            is_swap = isinstance(trade, Legs)
            past = (
                past_resets(trade, history, market, base) if is_swap else _past(given, trade, history, market)
            )
            if trade.stated_rates == [] and not trade.composite:
                periods = periods or fixed_periods(dataclasses.replace(trade, **past), market)
                past |= past_rates(trade, periods, history, market, base)
        except InputError as error:
            raise InputError(f"trade {trade.id!r}: {error}") from None
        trade = dataclasses.replace(trade, **past)
        if trade.composite or isinstance(trade, Pricer | Legs):
            rolled.trades.append(dataclasses.replace(given, **past))
            continue
        program = Program(trade, market)
        pays = (program.kinds <= OPTION).any() or (program.vanilla and program.vanilla.held)
        if pays or trade.premium_time > SAME_TIME:
            rolled.trades.append(dataclasses.replace(given, **past))
            if isinstance(trade, Knockable) and trade.knocked and getattr(trade, "knocks_in", True):
                rolled.events[trade.id] = "knocked in"
        elif trade.end <= SAME_TIME:
            rolled.events[trade.id] = "expired"
        else:
            knocked_out = isinstance(trade, Watched) and not trade.knocks_in
            rolled.events[trade.id] = (
                "called" if isinstance(trade, Autocallable) else "knocked out" if knocked_out else "ended"
            )
    rolled.filled = {name: sorted(dates) for name, dates in history.filled.items()}
    for name, dates in rolled.filled.items():
        warnings.warn(
            f"{name} has no fixing on {', '.join(map(str, dates))}, so the "
            "previous one was taken. If a day was no holiday, a barrier's hit may be hidden: add its fixing. "
            "With the underlying's calendar in `calendars`, only its holidays are filled",
            stacklevel=2,
        )
    return rolled


def has_past(trade: Any, markets: Mapping[str, Market]) -> bool:
    """Tell whether a dated trade started, was watched or fixed anything before day 0."""
    return _has_started(trade) or bool(_periods_before_start(trade, markets))


def _has_started(trade: Any) -> bool:
    first = trade.fixings[:1] if isinstance(trade, Watched) else trade.fixing_times[:1]  # type: ignore[index]
    return bool(min([*first, trade.start]) <= -SAME_TIME)


def _periods_before_start(trade: Trade, markets: Mapping[str, Market]) -> list[Period]:
    """Return the `fixed_periods` of a contract that is yet to start, if one of them began before day 0."""
    periods = fixed_periods(trade, markets) if markets.keys() >= {*trade.underlyings} else []
    return periods if any(each.is_past for each in periods) else []


def _base_currency(given: str | None, markets: Mapping[str, Market]) -> str | None:
    """Return the `given` one, or else the only one that the markets name. Among several, none is guessed."""
    named = sorted({code for each in markets.values() for code in (each.currency, each.foreign) if code})
    if given is not None:
        currency_code("currency", given)
        return one_of("currency", given, named) if all(x.currency for x in markets.values()) else given
    return named[0] if len(named) == 1 else None


def _only_underlying(trades: list[Trade], fixings: Table) -> str:
    """Return the name of the one underlying that has closes, as the trades spell it."""
    names = {name_key(name): str(name) for name, _ in fixings.items() if not is_rate(name)}
    if len(names) > 1:
        raise InputError(
            f"market must map each underlying to its Market, since there are fixings of {[*names.values()]}"
        )
    spelt = (name for trade in trades for name in trade.underlyings if name_key(name) in names or not names)
    return next(spelt, next(iter(names.values()), "underlying"))


def _is_paid(trade: Trade, today: datetime.date | None) -> bool:
    return bool(years("expiry", trade.expiry, today) + trade.payment_lag_days / DAYS_PER_YEAR <= SAME_TIME)


def struck(trade: Trade, markets: Mapping[str, Market], currencies: Currencies) -> Trade:
    """Return the trade with today's spots as its missing fixings to day 0, which no stress then moves."""
    dated: Any = trade.dated(day0_of(markets))
    if not trade.on_underlying:
        return trade
    names = [one_of(f"the underlying of trade {trade.id!r}", n, markets) for n in trade.underlyings]
    spots = [markets[name].spot for name in names or list(markets)[:1]]
    if trade.composite:
        route = currencies.route(
            currencies.of[(names or list(markets))[0]], trade.currency or currencies.base
        )
        spots = [spots[0] * math.prod(markets[pair].spot ** power for pair, power in route.items())]
    if isinstance(trade, Legs | Watched):  # a barrier keeps watching, and only its start is a fixing to keep
        due = int(dated.start <= SAME_TIME and bool(trade.basket or isinstance(trade, Legs)))
    else:
        due = int(dated.schedule.searchsorted(SAME_TIME))
    missing = due - len(trade.past_fixings) // len(spots)
    return (
        dataclasses.replace(trade, past_fixings=[*trade.past_fixings, *spots * missing])
        if missing > 0
        else trade
    )


def aged(trade: Trade, markets: Mapping[str, Market], currencies: Currencies, days: int) -> Trade | None:
    """Return the trade on the date of `markets`, had they stood still for `days`, or None once paid."""
    if _is_paid(trade, day0_of(markets)):
        return None
    if isinstance(trade, Swaption):
        return None if trade.has_lapsed(day0_of(markets)) else trade
    if isinstance(trade, Legs):
        return _reset(trade, markets, currencies, days)
    older = struck(trade, markets, currencies)
    if isinstance(older, Knockable):  # spots that stand still hit nothing new
        older = dataclasses.replace(older, knocked=bool(older.knocked))
    if trade.stated_rates is not None:
        older = dataclasses.replace(older, **_aged_rates(trade, older, markets, currencies, days))
    return older


def _aged_rates(
    trade: Trade, older: Trade, markets: Mapping[str, Market], currencies: Currencies, days: int
) -> dict[str, Any]:
    """Return the `current_rate` of the `older` note or contract. A new period fixes at today's rate."""
    today = as_date(day0_of(markets))
    then, now = struck(trade.dated(today - datetime.timedelta(days)), markets, currencies), older.dated(today)
    known = list(zip(fixed_periods(then, markets), trade.stated_rates or (), strict=False))
    currency = payment_currency(trade, markets, currencies.base)
    curve, lapse, rates = currencies[currency].rate, then.end - now.end, []
    for start, end, accrual in (each for each in fixed_periods(now, markets) if each.is_past or not lapse):
        then_period = start + lapse, end + lapse, accrual
        same = (rate for period, rate in known if np.allclose(period, then_period, rtol=0, atol=SAME_TIME))
        rates.append(next(same, float(np.expm1(curve.integral(end - start))) / accrual))
    return {"current_rate": rates}


def with_rates_of(trade: Trade, other: Trade) -> Trade:
    """Return one booking of a contract with another's past rates."""
    if len(trade.stated_rates or ()) != len(other.stated_rates or ()):
        return trade  # the fixings have ended only one of them, so their periods differ
    names = [field.name for field in dataclasses.fields(trade) if field.name.endswith("current_rate")]
    return dataclasses.replace(trade, **{name: getattr(other, name) for name in names}) if names else trade


def _reset(trade: Legs, markets: Mapping[str, Market], currencies: Currencies, days: int) -> Trade:
    """Fix the periods that began in the last `days` at today's rates and spot."""
    today, past = as_date(day0_of(markets)), {}
    dated: Any = trade.dated(today)
    lapse = years("expiry", trade.expiry, today - datetime.timedelta(days)) - dated.expiry  # 0 if undated
    for field, currency, starts, ends in dated.resets():
        if field == "past_fixings":
            figures = np.full(len(starts), markets[(trade.underlyings or list(markets))[0]].spot)
        else:
            curve = currencies[currency or payment_currency(trade, markets, currencies.base)].rate
            figures = np.expm1(curve.integral(ends - starts)) / (ends - starts)
        paid, known = ends + trade.payment_lag_days / DAYS_PER_YEAR, np.atleast_1d(getattr(trade, field))
        first, unpaid = paid.searchsorted([SAME_TIME - lapse, SAME_TIME], "right")
        figures[first : first + len(known)] = known
        past[field] = figures[unpaid : max(starts.searchsorted(-SAME_TIME), first + len(known))].tolist()
    return dataclasses.replace(trade, **past)


def same_contract(first: Trade, second: Trade) -> bool:
    """Tell whether two bookings differ at most in their past and their mark."""
    names = [field.name for field in dataclasses.fields(first) if not field.name.endswith(_DAILY_FIELDS)]
    return type(first) is type(second) and all(
        np.array_equal(getattr(first, name), getattr(second, name)) for name in names
    )


def _past(given: Any, trade: Any, history: Closes, markets: Mapping[str, Market]) -> dict[str, Any]:
    """Return the fields `past_fixings` and, if there is a barrier, `knocked`, of the dated `trade`."""
    if trade.composite:
        return {}  # its fixings are in another currency than the closes, so it brings its own
    names = list(trade.underlyings) or list(markets)[:1]
    daily = isinstance(given, Scheduled) and given.fixings is None
    times = trade.schedule[trade.schedule < -SAME_TIME]
    found: dict[str, Any] = {"past_fixings": trade.past_fixings or history.spots(names, times, daily)}
    watched: Any
    if isinstance(trade, Autocallable) and trade.knock_in != "expiry":
        watched, daily = trade.knock_in, given.knock_in == "daily"
    elif isinstance(trade, Watched):
        watched = trade.fixings
        if daily:  # a continuous barrier has no fixings in the past
            watched = given.days(history.today)
    else:
        return found
    relative = trade.basket or isinstance(trade, Autocallable)
    past = [time for time in watched if time < -SAME_TIME and (time > trade.start or not relative)]
    found["knocked"] = bool(trade.knocked)
    if trade.knocked or not past:
        return found
    rows, spots = np.reshape(found["past_fixings"], (-1, len(names))), history.spots(names, past, daily)
    probe = Contract(
        trade.id,
        expiry=1.0,
        start=trade.start if relative else past[0] - 1,
        fixings=past,
        underlying=names,
        basket=trade.basket,
        past_fixings=np.vstack([rows[:1] if relative else [[1.0]], spots]),  # type: ignore[arg-type]
        script=print,  # never run: only the levels are read
    )
    levels = np.array([float(each) for each in map(Script(probe, markets).performance, past)])
    if isinstance(trade, Autocallable):
        return found | {"knocked": bool(levels.min() < trade.protection_level)}
    hits = np.flatnonzero(trade.is_hit(levels, levels))
    if not len(hits) or past[hits[0]] + trade.pay_time - trade.end <= SAME_TIME:
        return found | {"knocked": bool(len(hits))}
    # What the hit pays is still due, so the trade keeps that one fixing.
    expired = past[hits[0]] < trade.end - SAME_TIME < -2 * SAME_TIME
    kept = [*rows[: bool(trade.basket)], spots[hits[0]], *rows[len(rows) - expired :]]
    return found | {"fixings": (past[hits[0]],), "continuous": False, "past_fixings": np.array(kept)}


def watching_from_tomorrow(trade: Trade, markets: Mapping[str, Market], moved: Mapping[str, Market]) -> Trade:
    """Return the trade without day 0's look at its barrier, if only the `moved` spots hit it.

    A hit on day 0 would count as paid already, and its rebate would be lost. It is hit at its next look.
    """
    if not isinstance(trade, Watched) or trade.composite:
        return trade
    dated = trade.dated(day0_of(markets))
    if not (today := [time for time in dated.dates if abs(time) <= SAME_TIME]):
        return trade
    before, after = (Script(dated, each).level(today[0]) for each in (markets, moved))
    if dated.is_hit(before, before) or not dated.is_hit(after, after):
        return trade
    return dataclasses.replace(
        dated, fixings=[time for time in dated.dates if time != today[0]] or [dated.end]
    )
