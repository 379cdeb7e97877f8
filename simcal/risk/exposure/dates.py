"""Chooses the default dates that exposure is integrated over: the shared ones, and each set's own.

The constants are heuristics. examples/benchmarks/portfolio_dates.py checks them against daily dates.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from simcal.market.dates import DAYS_PER_YEAR
from simcal.risk.exposure.events import Booked, RiskEvent, day_of, survey
from simcal.scenarios.timeline import SAME_TIME, merged
from simcal.trades.netting import Collateral, NettingSet
from simcal.trades.trades import Trade

BASEL_YEAR = 1.0
_EARLY_DATES = np.array([7, 14]) / DAYS_PER_YEAR
"""In years. Exposure changes fastest just after day 0."""
_NEAR = 2.1
"""An output date within this factor of an early date takes its place, so monthly dates add day 7 alone."""
_MONTH = 32 / DAYS_PER_YEAR
"""The longest gap in years: a month, with room for a month's end that was moved."""
_FAR = 36
"""From this many months on, gaps grow in proportion to time, since exposure changes ever more slowly."""
_DAYS_BEFORE_PERIOD = (7, 21)
"""Dates before the margin period that ends with an expiry, where an option's gamma starts to grow."""
_IN_PERIOD, _IN_PERIOD_OF_HEDGE = (0.2, 0.5), (0.9, 0.8)
"""Dates inside that period, as the share of it that is left. A hedge's end shows from the period's start."""
_DAYS_AFTER = (1, 3, 7)
"""Dates after an expiry, where exposure under a threshold starts afresh."""
_HOURS = 0.25
"""In days: the gap beside a jump or a square root of the exposure, where a whole day is too long."""
_JUMP_DATES = 10
"""The fewest dates in a large contract's life under a jump. tests/risk/test_wrong_way.py checks it."""
_CALL_STEPS = (2, 7, 14, 28)
"""The days between even dates. Each fits a margin period of 14 days, so close-outs add few dates."""
_NOTABLE_TRANSFER, _LARGE_TRANSFER = 0.002, 0.008
"""Minimum transfers as shares of a set's risk: a twentieth and a fifth of its move of 4% in two weeks."""


def default_dates(outputs: np.ndarray) -> np.ndarray:
    """Return `outputs`, which start at 0, with a few early dates and every long gap cut into equal parts.

    >>> (365 * default_dates(np.array([0, 90]) / 365)).round()
    array([ 0.,  7., 14., 39., 65., 90.])
    """
    early = [time for time in _EARLY_DATES if not ((outputs > time / _NEAR) & (outputs < time * _NEAR)).any()]
    dates = [np.union1d(outputs, [time for time in early if time < outputs[-1]])]
    for start, stop in itertools.pairwise(map(_months, dates[0])):
        dates.append(_years(np.linspace(start, stop, math.ceil(stop - start) + 1)[1:-1]))
    return np.sort(np.concatenate(dates))


def _months(time: float) -> float:
    """Return a time on a clock on which no gap may be longer than 1."""
    months = time / _MONTH
    return months if months <= _FAR else _FAR * (1 + math.log(months / _FAR))


def _years(clock: np.ndarray) -> np.ndarray:
    return _MONTH * np.where(clock <= _FAR, clock, _FAR * np.exp(clock / _FAR - 1))


class SetDates(NamedTuple):
    """Holds the default dates of one netting set."""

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
    """Return the `shared` dates, and those that a set with these trades needs besides.

    `base` is the run's currency. `available` tells which times the scenarios have.

    The bridge has the right law for one value, but under margin exposure depends on two, a period apart. So
    where the dates are close enough, exposure is averaged between them.
    """
    trades, agreement = [each.trade for each in booked], terms.collateral if terms.margin_period else None
    events, risks = survey(booked)
    has_jump = bool(terms.counterparty and terms.counterparty.jump)
    days = _days_for_jump(trades, events, shared) if has_jump else []
    # Only a date's own close-out tells how much of a jump's effect is paid within the margin period.
    pays_jump = has_jump and agreement is not None and agreement.flows == "paid"
    if pays_jump:
        period, payments = terms.margin_period, np.concatenate([each.payment_times for each in trades])
        days += [payments - lead - gap / DAYS_PER_YEAR for lead in (0, period) for gap in (0, 1)]
    events = _that_matter(events, margined=agreement is not None)
    days += [_days_around(event, agreement, trades, shared) for event in events]
    if agreement:
        risk, maturity = risks.get(agreement.currency or base), max(each.end for each in trades)
        has_events = not all(event.fixes_rates for event in events)  # a swap's value stays normal
        days.append(_call_days(agreement, risk, maturity, has_events))
    wanted = np.concatenate([np.empty(0), *days])
    complete = merged(shared, wanted[(wanted > SAME_TIME) & (wanted < shared[-1])])
    times = np.union1d(shared, complete[available(complete) & available(complete + terms.margin_period)])
    # The bridge takes paths that end early for typical ones, and those that are exercised are not.
    exercised = sum(each.exercisable for each in trades) > len(trades) / 4
    if agreement is None or not (len(wanted) or exercised):
        return SetDates(times, np.zeros(len(times) - 1, bool))
    has_its_dates = np.diff(complete.searchsorted(times)) == 1
    is_smooth = np.diff(_breaks(agreement, trades, events).searchsorted(times + SAME_TIME)) == 0
    spans_year_end = (times[:-1] < BASEL_YEAR - SAME_TIME) & (times[1:] > BASEL_YEAR + SAME_TIME)
    return SetDates(times, has_its_dates & (is_smooth | pays_jump) & ~spans_year_end)


def with_more_dates(dates: SetDates, more: np.ndarray, stop: float) -> SetDates:
    """Add the dates of a set's linked sets. The bridge serves from the gap on in which it ends, at `stop`."""
    times = merged(dates.times, more)
    averaged = dates.averaged[dates.times.searchsorted(times[1:]) - 1]
    return SetDates(times, averaged & (times[1:] < stop - SAME_TIME))


def _that_matter(events: list[RiskEvent], margined: bool) -> list[RiskEvent]:
    """Leave out the events that the bridge follows well on the shared dates."""
    if not margined:
        return [event for event in events if event.expires] if any(event.hedge for event in events) else []
    only_forwards = len(events) == 1 and events[0].linear and events[0].expires and not events[0].hedge
    return [] if only_forwards and events[0].time > 2 * _MONTH else events


def _days_around(
    event: RiskEvent, agreement: Collateral | None, trades: Sequence[Trade], shared: np.ndarray
) -> np.ndarray:
    """Return the dates around an event. They are whole days from its own, so that many sets share them."""
    following = shared[shared[:-1].searchsorted(event.time - SAME_TIME)]
    day = following * DAYS_PER_YEAR if abs(following - event.time) <= SAME_TIME else day_of(event.time)
    if agreement is None:
        return np.array([day / DAYS_PER_YEAR])
    period = math.floor(agreement.margin_period_days)
    days: list[float] = [0, -period]
    if event.expires and event.time <= _MONTH:
        days += [*range(-math.ceil(day), 0), _HOURS - day, -_HOURS]
    elif event.expires:
        days += [-round(share * period) for share in _IN_PERIOD + _IN_PERIOD_OF_HEDGE * event.hedge]
        nearest = abs(shared * DAYS_PER_YEAR - (day - period - np.array(_DAYS_BEFORE_PERIOD))[:, None]).min(
            axis=1
        )
        days += [
            -period - lead for lead, gap in zip(_DAYS_BEFORE_PERIOD, nearest, strict=True) if gap > lead / 4
        ]
    elif event.fixes_rates:
        days += [-round(share * period) for share in _IN_PERIOD]
    elif event.restrikes:
        days.append(-round(_IN_PERIOD_OF_HEDGE[-1] * period))
    if agreement.leaves_value:  # exposure jumps with the value
        goes_on = event.expires and any(each.end > event.time + SAME_TIME for each in trades)
        days += [-1, *_DAYS_AFTER * goes_on, *[-_HOURS] * event.hedge]
    if agreement.flows == "paid":  # and here with the claim, a period earlier
        days += [-period - 1, -1]
    return (day + np.array(days)) / DAYS_PER_YEAR


def _days_for_jump(trades: Sequence[Trade], events: list[RiskEvent], shared: np.ndarray) -> list[np.ndarray]:
    """Return dates up to the day before each large contract ends, since a jump reaches ever fewer fixings."""
    ends, found = {day_of(each.end) for each in trades if each.needs.model}, []
    for day in sorted({day_of(event.time) for event in events if event.expires} & ends):
        steps = _JUMP_DATES if (shared * DAYS_PER_YEAR < day).sum() < _JUMP_DATES else 1
        found.append(np.linspace(0, day - 1, steps + 1).round() / DAYS_PER_YEAR)
    return found


def _call_days(agreement: Collateral, risk: float | None, maturity: float, has_events: bool) -> np.ndarray:
    """Return even dates throughout, if the minimum transfer is large beside the set's `risk`.

    The balance then depends on the days between dates. Those are drawn as if the value were normal, which a
    few options are far from. Sets that last long get wider steps.
    """
    if not agreement.minimum_transfer or not (risk or has_events):
        return np.empty(0)
    size = agreement.minimum_transfer / risk if risk else _LARGE_TRANSFER
    if size < (_NOTABLE_TRANSFER if has_events else 2 * _LARGE_TRANSFER):
        return np.empty(0)
    widening = (not has_events or size <= _LARGE_TRANSFER) + (maturity > 2) + (maturity > 5)
    return np.arange(0, day_of(maturity), _CALL_STEPS[widening]) / DAYS_PER_YEAR


def _breaks(agreement: Collateral, trades: Sequence[Trade], events: Sequence[RiskEvent]) -> np.ndarray:
    """Return the times at which exposure jumps, or rises or falls as a square root, in order."""
    period, just_after = agreement.margin_period_days / DAYS_PER_YEAR, 2 * SAME_TIME
    payments = np.concatenate(
        [[each.premium_time for each in trades], *(each.payment_times for each in trades)]
    )
    breaks = [just_after, payments.max()]
    if agreement.flows == "paid":
        breaks += [*payments, *(payments - period)]
    elif agreement.leaves_value:
        breaks += [*payments]
    else:
        breaks += [event.time for event in events if event.expires]
        steps = np.concatenate([[], *(each.payment_times for each in trades if each.runs_off)])
        breaks += [*steps, *(steps - period)]
        breaks += [event.time - period + just_after for event in events if event.hedge]
    return np.sort(breaks)
