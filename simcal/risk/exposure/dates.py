"""The default dates that exposure is integrated over: those of all netting sets, and each set's own."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from simcal.market.dates import DAYS_PER_YEAR
from simcal.risk.exposure.events import Booked, Lump, day_of, survey
from simcal.scenarios.timeline import SAME_TIME, merged
from simcal.trades.exotics import Bermudan
from simcal.trades.netting import Collateral, NettingSet
from simcal.trades.notes import Accumulator, Autocallable, Tarf
from simcal.trades.swaps import Legs
from simcal.trades.trades import Contract, Trade

BASEL_YEAR = 1.0
_LADDER = np.array([7, 14]) / DAYS_PER_YEAR  # exposure changes fastest at the start
_NEAR = 2.1  # an output date within this factor of a rung takes its place
_MONTH = 32 / DAYS_PER_YEAR  # with room for a month's end that was moved
_FAR = 36  # from this many months on, gaps grow in proportion to time
# A margined set's own dates around an expiry.
_BEFORE = (7, 21)  # days before the margin period that ends with it
_IN_PERIOD, _IN_PERIOD_OF_HEDGE = (0.2, 0.5), (0.9, 0.8)  # shares of that period that are left
_AFTER = (1, 3, 7)  # days
_HOURS = 0.25  # of a day, where even one day is too long to bridge
_CALL_STEPS = (2, 7, 14, 28)  # days, which keep a margin period of 14 on few dates
_NOTABLE_TRANSFER, _LARGE_TRANSFER = 0.002, 0.008  # shares of a set's risk, which moves by 4% in two weeks


def default_dates(outputs: np.ndarray) -> np.ndarray:
    """`outputs`, which start at 0, with a short ladder after day 0 and every long gap cut into equal parts.

    >>> (365 * default_dates(np.array([0, 90]) / 365)).round()
    array([ 0.,  7., 14., 39., 65., 90.])
    """
    rungs = [rung for rung in _LADDER if not ((outputs > rung / _NEAR) & (outputs < rung * _NEAR)).any()]
    knots = np.union1d(outputs, [rung for rung in rungs if rung < outputs[-1]])
    dates = [knots]
    for start, stop in itertools.pairwise(map(_months, knots)):
        dates.append(_years(np.linspace(start, stop, math.ceil(stop - start) + 1)[1:-1]))
    return np.sort(np.concatenate(dates))


def _months(time: float) -> float:
    """A clock on which no gap may be longer than 1."""
    months = time / _MONTH
    return months if months <= _FAR else _FAR * (1 + math.log(months / _FAR))


def _years(clock: np.ndarray) -> np.ndarray:
    return _MONTH * np.where(clock <= _FAR, clock, _FAR * np.exp(clock / _FAR - 1))


class SetDates(NamedTuple):
    """The default dates of one netting set."""

    times: np.ndarray
    averaged: np.ndarray
    """For each gap between them: whether the trapezoid rule serves there in place of the bridge."""


def set_dates(
    terms: NettingSet,
    booked: Sequence[Booked],
    base: str | None,
    shared: np.ndarray,
    available: Callable[[np.ndarray], np.ndarray],
) -> SetDates:
    """The `shared` dates, and those that a set with these trades needs besides.

    `base` is the run's currency. `available` tells which times the scenarios have.

    The bridge has the right law for one value, but under margin exposure depends on two, a period apart. So
    where the dates are close enough, exposure is averaged between them.
    """
    trades, agreement = [each.trade for each in booked], terms.collateral if terms.margin_period else None
    lumps, risks = survey(booked)
    lumps = _that_matter(lumps, margined=agreement is not None)
    days = [_days_around(lump, agreement, trades, shared) for lump in lumps]
    if agreement:
        risk, maturity = risks.get(agreement.currency or base), max(each.end for each in trades)
        days.append(_call_days(agreement, risk, maturity, lumpy=bool(lumps)))
    wanted = np.concatenate([np.empty(0), *days])
    complete = merged(shared, wanted[(wanted > SAME_TIME) & (wanted < shared[-1])])
    times = np.union1d(shared, complete[available(complete) & available(complete + terms.margin_period)])
    # The bridge takes paths that end early for typical ones, and those that are exercised are not.
    exercised = sum(isinstance(each, Bermudan) for each in trades) > len(trades) / 4
    if agreement is None or not (len(wanted) or exercised):
        return SetDates(times, np.zeros(len(times) - 1, bool))
    has_its_dates = np.diff(complete.searchsorted(times)) == 1
    is_smooth = np.diff(_breaks(agreement, trades, lumps).searchsorted(times + SAME_TIME)) == 0
    spans_year_end = (times[:-1] < BASEL_YEAR - SAME_TIME) & (times[1:] > BASEL_YEAR + SAME_TIME)
    return SetDates(times, has_its_dates & is_smooth & ~spans_year_end)


def _that_matter(lumps: list[Lump], margined: bool) -> list[Lump]:
    """Without those that the bridge follows well on the shared dates."""
    if not margined:
        return [lump for lump in lumps if lump.expires] if any(lump.hedge for lump in lumps) else []
    only_forwards = len(lumps) == 1 and lumps[0].linear and not lumps[0].hedge
    return [] if only_forwards and lumps[0].time > 2 * _MONTH else lumps


def _days_around(
    lump: Lump, agreement: Collateral | None, trades: Sequence[Trade], shared: np.ndarray
) -> np.ndarray:
    """Whole days from the lump's own day, so that any number of sets share few dates."""
    following = shared[shared[:-1].searchsorted(lump.time - SAME_TIME)]
    day = following * DAYS_PER_YEAR if abs(following - lump.time) <= SAME_TIME else day_of(lump.time)
    if agreement is None:
        return np.array([day / DAYS_PER_YEAR])
    period = math.floor(agreement.margin_period_days)
    days: list[float] = [0, -period]
    if lump.expires and lump.time <= _MONTH:
        days += [*range(-math.ceil(day), 0), _HOURS - day, -_HOURS]
    elif lump.expires:
        days += [-round(share * period) for share in _IN_PERIOD + _IN_PERIOD_OF_HEDGE * lump.hedge]
        nearest = abs(shared * DAYS_PER_YEAR - (day - period - np.array(_BEFORE))[:, None]).min(axis=1)
        days += [-period - rung for rung, gap in zip(_BEFORE, nearest, strict=True) if gap > rung / 4]
    elif lump.resets:
        days.append(-round(_IN_PERIOD_OF_HEDGE[-1] * period))
    if agreement.threshold or agreement.own_threshold:  # exposure jumps with the value
        goes_on = lump.expires and any(each.end > lump.time + SAME_TIME for each in trades)
        days += [-1, *_AFTER * goes_on, *[-_HOURS] * lump.hedge]
    if agreement.flows == "paid":  # and here with the claim, a period earlier
        days += [-period - 1, -1]
    return (day + np.array(days)) / DAYS_PER_YEAR


def _call_days(agreement: Collateral, risk: float | None, maturity: float, lumpy: bool) -> np.ndarray:
    """Even dates throughout, if the minimum transfer is large beside the set's `risk` in its currency.

    The balance then depends on the days between dates. Those are drawn as if the value were normal, which a
    few options are far from. Sets that last long get wider steps.
    """
    if not agreement.minimum_transfer or not (risk or lumpy):
        return np.empty(0)
    size = agreement.minimum_transfer / risk if risk else _LARGE_TRANSFER
    if size < (_NOTABLE_TRANSFER if lumpy else 2 * _LARGE_TRANSFER):
        return np.empty(0)
    widening = (not lumpy or size <= _LARGE_TRANSFER) + (maturity > 2) + (maturity > 5)
    return np.arange(0, day_of(maturity), _CALL_STEPS[widening]) / DAYS_PER_YEAR


def _breaks(agreement: Collateral, trades: Sequence[Trade], lumps: Sequence[Lump]) -> np.ndarray:
    """The times at which exposure jumps, or rises or falls as a square root, in order."""
    period, just_after = agreement.margin_period_days / DAYS_PER_YEAR, 2 * SAME_TIME
    payments = np.concatenate([_payment_times(each) for each in trades])
    breaks = [just_after, payments.max()]
    if agreement.flows == "paid":
        breaks += [*payments, *(payments - period)]
    elif agreement.threshold or agreement.own_threshold:
        breaks += [*payments]
    else:
        breaks += [lump.time for lump in lumps if lump.expires]
        breaks += [lump.time - period + just_after for lump in lumps if lump.hedge]
    return np.sort(breaks)


def _payment_times(trade: Trade) -> np.ndarray:
    """Those that are scheduled. An exercise or a rebate may come on any day."""
    times: Any = ()
    if isinstance(trade, Legs):
        times = trade.payment_times
    elif isinstance(trade, Autocallable | Accumulator | Tarf | Contract):
        times = trade.schedule + (trade.pay_time - trade.end)
    return np.append(times, [trade.pay_time, trade.premium_time])
