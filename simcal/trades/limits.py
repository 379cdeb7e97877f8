"""Tenor buckets, and the limits on PFE that are given by tenor."""

from __future__ import annotations

import datetime
import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from simcal.errors import InputError, number, whole_number
from simcal.market.dates import as_date, tenor, tenor_years, years

LATER = "later"
"""The label of the bucket that follows the last tenor, and has no end."""
MAX_BUCKETS = 200
End = float | str
"""The end of a bucket: years, a tenor such as "6M", a date as YYYY-MM-DD, or LATER."""


def checked_end(name: str, given: Any) -> End:
    if isinstance(given, Real):
        return LATER if given == math.inf else number(f"{name} in years", given, 0, 1000, above=True)
    if isinstance(given, str) and given.strip().lower() == LATER:
        return LATER
    if tenor(given):
        return str(given).strip().upper()
    try:
        return str(as_date(given))
    except InputError:
        raise InputError(f'{name} must be years, a tenor such as "6M", or a date, not {given!r}') from None


def checked_limits(whose: str, given: Any) -> tuple[tuple[End, float], ...]:
    """Return each bucket's end and limit. One number is the limit at all times."""
    if isinstance(given, Real):
        given = {LATER: given}
    try:
        pairs = [(end, size) for end, size in (given.items() if isinstance(given, Mapping) else given or ())]
    except (TypeError, ValueError):
        raise InputError(
            f'the limits of {whose} must be by tenor, as in {{"1Y": 5e6}}, not {given!r}'
        ) from None
    whole_number(f"the number of limits of {whose}", len(pairs), 0, MAX_BUCKETS)
    return tuple(
        (checked_end(f"a limit's tenor of {whose}", end), number(f"the {end} limit of {whose}", size, 0))
        for end, size in pairs
    )


def years_to(end: End, today: datetime.date | None) -> float:
    if end == LATER:
        return math.inf
    period = tenor(end)
    found = tenor_years(period, today) if period else years("the end of a bucket", end, today)
    return number(f"the end of the bucket {end}, in years from day 0,", found, 0, above=True)


class Buckets(NamedTuple):
    """Holds consecutive stretches of time. The first starts on day 0, and each includes both its ends."""

    labels: list[str]
    ends: np.ndarray
    places: dict[End, int]
    """The bucket that each of the given ends closes."""

    @classmethod
    def of(cls, ends: Iterable[End], today: datetime.date | None) -> Buckets:
        """Sort the distinct `ends`. A number of years gives way to its tenor, which counts the leap days."""
        given, labels, times = list(dict.fromkeys(ends)), dict[float, str](), {}
        tenors: dict[End, End] = {years_to(each, None): each for each in given if tenor(each)}
        for end in given:
            named = tenors.get(end, end)
            times[end] = years_to(named, today)
            labels.setdefault(times[end], named if isinstance(named, str) else f"{named:.10g}Y")
        whole_number("the number of PFE buckets", len(order := sorted(labels)), 0, MAX_BUCKETS)
        places = {end: order.index(time) for end, time in times.items()}
        return cls([labels[each] for each in order], np.array(order), places)

    def limits(self, whose: str, limits: Sequence[tuple[End, float]]) -> np.ndarray:
        """Return the limit in each bucket: 0 after the last tenor, and NaN if there are no `limits`."""
        found, start = np.full(len(self.ends), 0.0 if limits else np.nan), 0
        for place, size in sorted((self.places[end], size) for end, size in limits):
            if place < start:
                raise InputError(
                    f"{whose} has two limits up to {self.labels[place]}: give one for each tenor"
                )
            found[start : place + 1], start = size, place + 1
        return found
