"""Business days, schedules and day counts. Holidays come from `closures`, and rolling from NumPy."""

import calendar as gregorian
import datetime
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from dateutil.relativedelta import relativedelta

from simcal.errors import InputError, one_of, whole_number
from simcal.market.dates import as_date, tenor

ROLLS = ("following", "modified following", "preceding", "modified preceding", "none")
DAY_COUNTS = ("ACT/365", "ACT/360", "ACT/ACT", "30/360", "30E/360")
_MARGIN = 2  # years of holidays around the dates, which covers any roll or lag
_MAX_LAG = 250


@functools.lru_cache(64)
def _business_days(names: str, first_year: int, last_year: int) -> np.busdaycalendar:
    closed: list[datetime.date] = []
    weekend: set[int] = set()
    for name in names.upper().replace(" ", "").split("+"):
        if name == "WEEKENDS":
            weekend |= {5, 6}
            continue
        from simcal.market.closures import closures  # `holidays` is slow to import

        dates, weekdays = closures(name, first_year, last_year, _MARGIN)
        closed += dates
        weekend |= weekdays
    return np.busdaycalendar([day not in weekend for day in range(7)], closed)


def rolled(
    dates: Sequence[datetime.date], calendar: str = "weekends", roll: str = "following", lag: int = 0
) -> list[datetime.date]:
    """Move each date to a business day by the rule `roll`, and then `lag` business days on."""
    days = _business_days(str(calendar), min(dates).year, max(dates).year)
    lag = whole_number("lag (in business days)", lag, -_MAX_LAG, _MAX_LAG)
    if one_of("roll", roll, ROLLS) == "none" and not lag:
        return list(dates)
    # From a closed day, the next business day is one day on.
    rule: Any = ("preceding" if lag > 0 else "following") if roll == "none" else roll.replace(" ", "")
    return np.busday_offset(np.array(dates, "datetime64[D]"), lag, rule, busdaycal=days).tolist()


def period(name: str, text: Any) -> relativedelta:
    if not (found := tenor(text)):
        raise InputError(f"{name} must be a tenor such as 1D, 2W, 3M or 1Y, not {text!r}")
    return found


def schedule(
    start: Any,
    end: Any,
    every: str,
    *,
    calendar: str = "weekends",
    roll: str = "modified following",
    lag: int = 0,
    stub: str = "first",
    end_of_month: bool = False,
) -> tuple[datetime.date, ...]:
    """Return the end dates of regular periods, for a trade's `fixings` or a run's `times`.

    The periods run from the date `start` to `end`, a date or a tenor. Each date moves to a business day of
    `calendar` by the rule `roll`, and then `lag` business days on. docs/curves.md lists the choices.

    `every="1D"` gives each business day. A period that does not fit is the `stub`, "first" or "last".
    With `end_of_month`, dates counted from a month's last business day are their months' last too.

    >>> [str(day) for day in schedule("2024-03-29", "9M", "3M", calendar="NYSE")]
    ['2024-06-28', '2024-09-30', '2024-12-30']
    """
    start, step = as_date(start), period("every", every)
    length = tenor(end)
    end = as_date(end if length is None else start + length)
    if end <= start:
        raise InputError(f"a schedule must end after its start on {start}, not on {end}")
    backward = one_of("stub", stub, ("first", "last")) == "first"
    if length is not None and _divides(step, length):
        backward = False  # from 31 August, a tenor may end on 28 February and lose the day of the month
    anchor, way = (end, -1) if backward else (start, 1)
    in_months = not step.days and not (length and length.days)
    to_month_end = (
        end_of_month and in_months and _ends_its_month(anchor if length is None else start, calendar)
    )
    snap = relativedelta(day=31 if to_month_end else None)
    if length is not None:
        end += snap
    dates, count = [end], 1
    while start < (day := anchor + step * (way * count) + snap) < end:
        dates.append(day)
        count += 1
    if step == relativedelta(days=1) and roll != "none":
        open_days = _business_days(str(calendar), start.year, end.year)
        dates = [day for day in dates if day == end or np.is_busday(day, busdaycal=open_days)]
    return tuple(sorted({day for day in rolled(dates, calendar, roll, lag) if day > start}))


def _ends_its_month(day: datetime.date, calendar: str) -> bool:
    """Say whether no business day of its month follows `day`."""
    return rolled([day + datetime.timedelta(1)], calendar)[0].month != day.month


def _divides(step: relativedelta, length: relativedelta) -> bool:
    """Tell whether both are whole months, and `length` is a multiple of `step`."""
    months, total = (12 * each.years + each.months for each in (step, length))
    return not (step.days or length.days or total % months)


def year_fraction(start: Any, end: Any, day_count: str = "ACT/365") -> float:
    """Return the years that accrue from the date `start` to the date `end`.

    `day_count` is "ACT/365", "ACT/360", "ACT/ACT" (ISDA's), "30/360" (the bond basis) or "30E/360" (the
    Eurobond basis).

    >>> year_fraction("2024-01-31", "2024-07-31", "30/360")
    0.5
    """
    start, end = as_date(start), as_date(end)
    day_count = one_of("day_count", str(day_count).upper(), DAY_COUNTS)
    if day_count == "ACT/ACT":
        first, last = (
            (day.timetuple().tm_yday - 1) / (365 + gregorian.isleap(day.year)) for day in (start, end)
        )
        return end.year - start.year + last - first
    if day_count.startswith("ACT"):
        return (end - start).days / int(day_count[-3:])
    last_day = min(end.day, 30) if day_count == "30E/360" or start.day >= 30 else end.day
    return end.year - start.year + (end.month - start.month) / 12 + (last_day - min(start.day, 30)) / 360
