"""Calendar dates as year fractions, Actual/365."""

import datetime
from typing import Any

import numpy as np

from simcal.errors import InputError, floats

DAYS_PER_YEAR = 365


def as_date(value: Any) -> datetime.date:
    """A date, a timestamp or ISO text as a date."""
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[D]").item()
    if isinstance(value, datetime.date):
        return datetime.date(value.year, value.month, value.day)
    try:
        return datetime.date.fromisoformat(value)
    except (TypeError, ValueError):
        raise InputError(f"{value!r} is not a date: write it as YYYY-MM-DD") from None


def years(name: str, when: Any, today: datetime.date | None) -> np.ndarray:
    """Year fractions from `today`. `when` is a number, a date, or a list of either."""
    if isinstance(when, list | tuple):
        return floats(name, [years(name, item, today) for item in when])
    if np.asarray(when).dtype.kind not in "MOUS":
        return floats(name, when)
    if np.ndim(when):
        return years(name, list(when), today)
    try:
        date = as_date(when)
    except InputError:
        raise InputError(f"{name} must be in years or a date as YYYY-MM-DD, not {when!r}") from None
    if today is None:
        raise InputError(f"{name} has the date {date}, which needs day 0: give the market a `date`")
    return np.asarray((date - today).days / DAYS_PER_YEAR)
