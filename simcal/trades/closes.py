"""A table of past closes and rate fixings, and which of its gaps may be filled."""

from __future__ import annotations

import datetime
import re
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from simcal.errors import InputError, floats
from simcal.market.calendars import rolled
from simcal.market.dates import DAYS_PER_YEAR, as_date

# Without a calendar, this many days after a close may be holidays, as in a Golden Week. At the end of the
# table it is a long weekend, so that a file that merely stops early does not pass.
_LONGEST_BREAK, _LONGEST_LAST_BREAK = 6, 4
_RATE_NAME = re.compile(r"([a-z]{3} )?(on|\d+[mwy])")


class Table(Protocol):
    """A dict, a DataFrame or a Series."""

    def items(self) -> Iterable[tuple[object, Any]]: ...


def name_key(name: object) -> str:
    """Return what is the same in all spellings of a series' name."""
    key = str(name).strip().casefold()
    spaced = re.sub(r"\b1y$", "12m", re.sub("[-_ ]+", " ", key))
    return spaced if _RATE_NAME.fullmatch(spaced) else key


def is_rate(name: object) -> bool:
    """Say whether a name is that of a floating rate, such as "EUR 6M" or "USD ON"."""
    return bool(_RATE_NAME.fullmatch(name_key(name)))


class Closes:
    """Past fixings by name, in days from day 0. A name is found in any letter case.

    `underlyings` are the names that the market has. Two of those stay apart even if they differ only in case.
    """

    def __init__(
        self,
        fixings: Table,
        today: datetime.date,
        underlyings: Iterable[str],
        calendars: str | Mapping[str, str] | None,
    ) -> None:
        self.today, self._underlyings = today, set(underlyings)
        self._columns: dict[str, list[tuple[object, Table]]] = {}
        for name, column in fixings.items():
            self._columns.setdefault(name_key(name), []).append((name, column))
        self._series: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._calendars = self._by_key(calendars or {})
        self.filled: dict[str, set[datetime.date]] = {}
        """The weekdays that took the previous fixing, though no calendar said that they were holidays."""

    def _by_key(self, calendars: str | Mapping[str, str]) -> dict[str, str]:
        if isinstance(calendars, str):
            calendars = dict.fromkeys(self._columns, calendars)
        known = {*self._columns, *map(name_key, self._underlyings)}
        for name, calendar in calendars.items():
            if name_key(name) not in known:
                raise InputError(f"`calendars` names {name!r}, which neither the market nor the fixings have")
            rolled([self.today], calendar)  # refuses a name that is no calendar
        return {name_key(name): calendar for name, calendar in calendars.items()}

    def __contains__(self, name: str) -> bool:
        return name_key(name) in self._columns

    def date(self, day: int) -> datetime.date:
        return self.today + datetime.timedelta(int(day))

    def series(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the increasing days that have a fixing, and those fixings."""
        if name not in self._series:
            found: dict[int, float] = {}
            for spelling, column in self._columns.get(name_key(name), ()):
                if spelling != name and spelling in self._underlyings:
                    continue
                pairs = list(column.items())
                values = floats(f"the fixings of {spelling}", [value for _, value in pairs])
                for (date, _), value in zip(pairs, values.tolist(), strict=True):
                    day = (as_date(date) - self.today).days
                    if not np.isnan(value) and found.setdefault(day, value) != value:
                        raise InputError(f"there are two different fixings of {name} on {self.date(day)}")
            days = sorted(found)
            self._series[name] = np.array(days, int), np.array([found[day] for day in days], float)
        return self._series[name]

    def spots(self, names: list[str], times: ArrayLike, daily: bool) -> np.ndarray:
        """Return fixings as (time, name). A `daily` schedule takes the previous fixing on a holiday."""
        wanted = np.round(np.multiply(times, DAYS_PER_YEAR)).astype(int)
        columns = [self._on_days(name, wanted, daily) for name in names if len(wanted)]
        return np.array(columns).T.reshape(len(wanted), len(names))

    def _on_days(self, name: str, wanted: np.ndarray, daily: bool) -> np.ndarray:
        days, values = self.series(name)
        latest = days.searchsorted(wanted, "right") - 1
        taken, advice = np.append(days, -(2**31))[latest], ""
        if not daily:
            lacking = wanted[taken < wanted]
        elif calendar := self._calendars.get(name_key(name)):
            needed, gaps = wanted.copy(), taken < wanted
            if gaps.any():
                last_open = rolled([self.date(day) for day in wanted[gaps]], calendar, "preceding")
                needed[gaps] = [(date - self.today).days for date in last_open]
            lacking, advice = needed[taken < needed], f", a business day of {calendar}"
        else:
            goes_on = (latest < len(days) - 1) | (taken >= -_LONGEST_LAST_BREAK)
            lacking = wanted[(taken < wanted) & ~(goes_on & (wanted - taken <= _LONGEST_BREAK))]
            if weekdays := {date for date in map(self.date, wanted[taken < wanted]) if date.weekday() < 5}:
                self.filled.setdefault(name, set()).update(weekdays)
        if len(lacking):
            raise InputError(f"the past fixings lack {name} on {self.date(lacking[0])}{advice}")
        return values[latest]
