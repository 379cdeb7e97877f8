"""Calendar dates and tenors as year fractions, Actual/365."""

import datetime
import re
from typing import Any

import numpy as np
from dateutil.relativedelta import relativedelta
from numpy.typing import ArrayLike

from simcal.errors import InputError, floats

DAYS_PER_YEAR = 365
_FIRST_YEAR, _LAST_YEAR = 1678, 2261  # results hold dates in nanoseconds, which end in April 2262
_TENOR = re.compile(r"(?:(\d{1,3})Y)?(?:(\d{1,4})M)?(?:(\d{1,4})W)?(?:(\d{1,5})D)?", re.IGNORECASE)


def as_date(value: Any) -> datetime.date:
    """Convert a date, a timestamp or ISO text to a date, and refuse anything else."""
    day = value.astype("datetime64[D]").item() if isinstance(value, np.datetime64) else value
    try:
        if not isinstance(day, datetime.date):
            day = datetime.date.fromisoformat(day)
        day = datetime.date(day.year, day.month, day.day)
    except (TypeError, ValueError):
        raise InputError(f"{value!r} is not a date: write it as YYYY-MM-DD") from None
    if not _FIRST_YEAR <= day.year <= _LAST_YEAR:
        raise InputError(f"the date {day} is outside the years {_FIRST_YEAR} to {_LAST_YEAR}")
    return day


def calendar_dates(today: datetime.date, times: ArrayLike) -> np.ndarray:
    """Convert years from `today` to the nearest dates, as datetime64[ns]."""
    days = np.datetime64(today) + np.rint(np.multiply(times, DAYS_PER_YEAR)).astype("timedelta64[D]")
    as_date(days.max())
    return days.astype("datetime64[ns]")


def time_text(time: float, today: datetime.date | None) -> str:
    """Write a time for a message: as a date if day 0 has one, and otherwise in years."""
    return str(calendar_dates(today, time).astype("datetime64[D]")) if today else f"{time:.10g} years"


def tenor(text: Any) -> relativedelta | None:
    """Parse a tenor such as 10D, 2W, 3M, 5Y or 1Y6M. Anything else gives None."""
    found = _TENOR.fullmatch(text.strip()) if isinstance(text, str) and text.strip() else None
    if not found:
        return None
    whole_years, months, weeks, days = map(int, found.groups("0"))
    return relativedelta(years=whole_years, months=months, weeks=weeks, days=days)


def tenor_years(period: relativedelta, today: datetime.date | None) -> float:
    """Return the years in a tenor that starts today. Without a date, a month is a twelfth of a year."""
    if today is None:
        return period.years + period.months / 12 + period.days / DAYS_PER_YEAR
    return (as_date(today + period) - today).days / DAYS_PER_YEAR


def basel_year(today: datetime.date | None) -> float:
    """Return the time at which Basel's first year ends.

    As in ORE, that is after a year and four days, rolled over a weekend.
    """
    if today is None:
        return 1 + 4 / DAYS_PER_YEAR
    end = as_date(np.busday_offset(today + relativedelta(years=1, days=4), 0, "following"))
    return (end - today).days / DAYS_PER_YEAR


def years(name: str, when: Any, today: datetime.date | None) -> np.ndarray:
    """Convert a number, a tenor, a date or a list of these to years from `today`."""
    if isinstance(when, list | tuple):
        return floats(name, [years(name, item, today) for item in when])
    if np.asarray(when).dtype.kind not in "MOUS":
        return floats(name, when)
    if np.ndim(when):
        return years(name, list(when), today)
    if isinstance(when, int):  # too large for NumPy
        return floats(name, when)
    if (period := tenor(when)) is not None:
        return np.asarray(tenor_years(period, today))
    try:
        date = as_date(when)
    except InputError as error:
        raise InputError(f"{name} must be in years or a date, or a tenor such as '6M': {error}") from None
    if today is None:
        raise InputError(f"{name} has the date {date}, which needs day 0: give the market a `date`")
    return np.asarray((date - today).days / DAYS_PER_YEAR)
