"""What a swap's or a contract's current periods have fixed, worked out from a table of past fixings."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping

import numpy as np

from simcal.errors import InputError, one_of
from simcal.market.calendars import year_fraction
from simcal.market.curves import Market
from simcal.market.dates import DAYS_PER_YEAR
from simcal.scenarios.timeline import SAME_TIME
from simcal.trades.closes import Closes
from simcal.trades.denomination import payment_currency
from simcal.trades.script import Period, RateProbe
from simcal.trades.swaps import Legs
from simcal.trades.trades import Trade, daily

# A fixing this far from today's short rate, and nearer to it when read as a percentage, has a doubtful unit.
_FAR_FROM_TODAY = 0.02
_DAYS_PER_MONTH = DAYS_PER_YEAR / 12


def past_resets(
    trade: Legs, closes: Closes, markets: Mapping[str, Market], base: str | None
) -> dict[str, list[float]]:
    """Return the fields that a dated swap lacks for its unpaid periods that began before day 0.

    A floating leg is left as it is if the table has no series for its rate.
    """
    found = {}
    for field, currency, starts, ends in trade.resets():
        begun = (starts < -SAME_TIME) & (ends + trade.payment_lag_days / DAYS_PER_YEAR > SAME_TIME)
        if np.size(getattr(trade, field)) or not begun.any():
            continue
        if field == "past_fixings":
            if not trade.composite:
                found[field] = _start_spots(trade, starts[begun], closes, markets)
            continue
        currency, prefix = (
            currency or payment_currency(trade, markets, base),
            field.removesuffix("current_rate"),
        )
        is_overnight = getattr(trade, f"{prefix}floating") == "overnight"
        tenor = "ON" if is_overnight else _tenor(float(np.median(ends - starts)))
        if (name := f"{currency or ''} {tenor}".strip()) not in closes:
            continue
        if is_overnight:
            day_count = getattr(trade, f"{prefix or 'floating_'}day_count", None) or trade.day_count
            periods = zip(starts[begun], np.minimum(ends[begun], 0), strict=True)
            found[field] = [_compounded(closes, name, *period, day_count) for period in periods]
        else:
            found[field] = closes.spots([name], starts[begun], daily=False)[:, 0].tolist()
        _check_unit(name, found[field][-1], currency, markets)
    return found


def fixed_periods(trade: Trade, markets: Mapping[str, Market]) -> list[Period]:
    """Return the floating periods in a dated trade's terms that its `current_rate` stands for."""
    if trade.stated_rates is None:
        return []
    # A composite's past fixings are in its own currency, so its past needs no FX rate.
    return RateProbe(dataclasses.replace(trade, composite=False), markets).periods


def past_rates(
    trade: Trade, periods: list[Period], closes: Closes, markets: Mapping[str, Market], base: str | None
) -> dict[str, list[float]]:
    """Return the `current_rate` of a dated note or contract, from its `fixed_periods`."""
    if not periods:
        return {}
    currency, rates = payment_currency(trade, markets, base), []
    if currency is None and any(each.currency for each in markets.values()):
        raise InputError(
            "its floating rate is the base currency's, and the markets name several: give the trade its "
            "`currency`, or give `roll` the base as `currency`"
        )
    for start, end, _ in periods:
        if (name := f"{currency or ''} {_tenor(end - start)}".strip()) not in closes:
            raise InputError(
                f"its floating rate fixed on {closes.date(round(start * DAYS_PER_YEAR))}, and the past "
                f"fixings have no series {name!r}: add that, or give the trade its current_rate"
            )
        rates.append(closes.spots([name], [start], daily=False).item())
        _check_unit(name, rates[-1], currency, markets)
    return {"current_rate": rates}


def _start_spots(
    trade: Legs, starts: np.ndarray, closes: Closes, markets: Mapping[str, Market]
) -> list[float]:
    name = one_of("its underlying", (trade.underlyings or list(markets))[0], markets)
    spots = closes.spots([name], starts, daily=False)[:, 0].tolist()
    if markets[name].cash_dividends or np.any(markets[name].curve("dividend").values):
        raise InputError(
            f"{name} pays dividends, which are part of its return and are not in its closes: give the trade "
            f"past_fixings, each the close ({', '.join(map(str, spots))}) lowered by the dividends "
            "reinvested since"
        )
    return spots


def _tenor(length: float) -> str:
    days = length * DAYS_PER_YEAR
    return f"{round(days / 7)}W" if days < 25 else f"{round(days / _DAYS_PER_MONTH)}M"


def _compounded(closes: Closes, name: str, start: float, end: float, day_count: str) -> float:
    """Return the simple rate that overnight fixings have compounded to. Each holds until the next one."""
    first, last = round(start * DAYS_PER_YEAR), round(end * DAYS_PER_YEAR)
    (opening,), *_ = closes.spots([name], [start, *daily(start, end, closes.today)[:-1]], daily=True)
    days, rates = closes.series(name)
    inside = (first < days) & (days < last)
    dates = [closes.date(day) for day in (first, *days[inside], last)]
    accruals = np.array([year_fraction(*pair, day_count) for pair in itertools.pairwise(dates)])
    return float((np.prod(1 + accruals * [opening, *rates[inside]]) - 1) / (accruals.sum() or 1))


def _check_unit(name: str, rate: float, currency: str | None, markets: Mapping[str, Market]) -> None:
    curves = [each.curve("rate") for each in markets.values() if each.currency in (currency, None)]
    curves += [each.curve("dividend") for each in markets.values() if currency and each.foreign == currency]
    today = float(curves[0](0.0)) if curves else 0.0
    if abs(rate - today) > max(_FAR_FROM_TODAY, abs(rate / 100 - today)):
        raise InputError(
            f"{name} fixed at {rate:.6g}, and today's rate is {today:.6g}: give its fixings as decimals "
            "(0.03 is 3%) or, if they are, give the trade its current_rate"
        )
