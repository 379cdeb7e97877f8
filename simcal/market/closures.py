"""The days on which a market is closed, by the calendar's name. They come from the `holidays` package."""

from __future__ import annotations

import datetime
from typing import NamedTuple

import holidays
from dateutil.easter import easter
from dateutil.relativedelta import MO, relativedelta

from simcal.errors import InputError

_CHRISTMAS_EVE, _NEW_YEARS_EVE = relativedelta(month=12, day=24), relativedelta(month=12, day=31)
# These count from Easter Sunday.
_GOOD_FRIDAY, _DAY_AFTER_ASCENSION = relativedelta(days=-2), relativedelta(days=40)
_CARNIVAL_AND_CORPUS_CHRISTI = tuple(relativedelta(days=days) for days in (-48, -47, 60))


class _Source(NamedTuple):
    """A market or country of the `holidays` package, with what turns its holidays into a market's."""

    code: str
    region: str | None = None
    category: str = "public"
    also_closed: tuple[relativedelta, ...] = ()
    """Each is added to a year's Easter Sunday, so a month and a day simply replace Easter's."""


# Public holidays alone are not a country's business days: banks follow the main financial centre, and close
# on some other days. tests/market/test_market_calendars.py compares each of these with QuantLib.
_COUNTRIES = {
    **{code: _Source(code) for code in ("AT", "CZ", "FI", "FR", "HU", "IS", "IT", "PL", "RO", "US", "ZA")},
    "AU": _Source("AU", "NSW", "bank"),
    "BR": _Source("BR", also_closed=_CARNIVAL_AND_CORPUS_CHRISTI),
    "CA": _Source("CA", "ON", "government", (relativedelta(month=8, day=1, weekday=MO),)),
    "CH": _Source("CH", "ZH", also_closed=(relativedelta(month=1, day=2),)),
    "CN": _Source("XSHG"),
    "DE": _Source("DE", "HE", also_closed=(_CHRISTMAS_EVE,)),
    "DK": _Source(
        "DK",
        also_closed=(_DAY_AFTER_ASCENSION, relativedelta(month=6, day=5), _CHRISTMAS_EVE, _NEW_YEARS_EVE),
    ),
    "GB": _Source("XLON"),
    "HK": _Source("HK", category="optional"),
    "JP": _Source("XJPX"),
    "KR": _Source("KR", category="bank"),
    "MX": _Source("XMEX"),
    "NO": _Source("NO", also_closed=(_CHRISTMAS_EVE,)),
    "NZ": _Source("NZ", "WGN"),
    "SE": _Source("SE", category="de_facto"),
    "SG": _Source("SG"),
}
_MARKETS = {
    "LONDON": _Source("XLON"),
    "TARGET": _Source("XECB"),
    "XMIL": _Source("XMIL", also_closed=(relativedelta(month=8, day=15), _CHRISTMAS_EVE, _NEW_YEARS_EVE)),
    "SOFR": _Source("XSIF", also_closed=(_GOOD_FRIDAY,)),  # not fixed even when bonds trade for half a day
}


def closures(name: str, first_year: int, last_year: int, margin: int) -> tuple[list[datetime.date], set[int]]:
    """Return a calendar's holidays, with `margin` more years on each side, and its weekend (Monday is 0)."""
    source, years = _source(name), range(first_year - margin, last_year + margin + 1)
    if source.code in holidays.list_supported_financial():
        found = holidays.financial_holidays(source.code, years=years)
        weekend = set(found.weekend)
    else:
        categories = ("public", source.category)
        found = holidays.country_holidays(source.code, source.region, years, categories=categories)
        weekend = {5, 6}
    if first_year < found.start_year or last_year > found.end_year:
        raise InputError(f"the holidays of {name} are known from {found.start_year} to {found.end_year}")
    return [*found, *(easter(year) + day for year in years for day in source.also_closed)], weekend


def _source(name: str) -> _Source:
    if name in _MARKETS or name in holidays.list_supported_financial():
        return _MARKETS.get(name, _Source(name))
    cause = f"{name!r} is not a calendar"
    if name in holidays.list_supported_countries():
        if (country := holidays.country_holidays(name).country) in _COUNTRIES:  # so UK and GBR are GB
            return _COUNTRIES[country]
        cause = f"only the public holidays of {name} are known, and those are not its business days"
    exchanges = sorted(holidays.list_supported_financial(include_aliases=False))
    raise InputError(
        f"{cause}. Give weekends, NYSE, TARGET, London, SOFR, USGS, USNY, one of the countries "
        f"{', '.join(sorted(_COUNTRIES))}, or one of the exchanges {', '.join(exchanges)}; "
        "join several with +"
    )
