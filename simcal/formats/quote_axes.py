"""Expiries and strikes in all the ways that they are quoted."""

import datetime
import math
import re
from statistics import NormalDist

import numpy as np
import pandas as pd

from simcal.errors import InputError
from simcal.formats.cells import MISSING, Spelling, key
from simcal.formats.table import Column
from simcal.market.dates import DAYS_PER_YEAR
from simcal.market.grid import MAX_EXPIRY

_TENOR = re.compile(r"(\d{1,4}) ?(d|w|m|y)(?:ays?|eeks?|ks?|onths?|os?|ears?|rs?)? ?", re.IGNORECASE)
_PER_YEAR = {"d": DAYS_PER_YEAR, "w": DAYS_PER_YEAR / 7, "m": 12, "y": 1}
_SIDES = {"c": 1.0, "call": 1.0, "calls": 1.0, "p": -1.0, "put": -1.0, "puts": -1.0}
_AT_THE_MONEY = {
    "atm": "moneyness",
    "atmf": "moneyness",
    "atmatmfwd": "moneyness",
    "atmatmspot": "spot moneyness",
}
_DELTA = re.compile(r"(\d\d?)(?:d|delta)?(c|p|call|put)")
_ORE_STRIKE = re.compile(r"(?:MNY/(spot|fwd)|DEL/(spot|fwd)/(call|put))/([^/]+)", re.IGNORECASE)


def years_of(cell: str, spelling: Spelling, today: datetime.date | None, unit: str = "y") -> float:
    """A date, a tenor such as 3M or 1Y6M, or a number of `unit`, in years from `today` (Actual/365)."""
    if cell and not _TENOR.sub("", cell):
        counts = dict.fromkeys(_PER_YEAR, 0)
        for count, letter in _TENOR.findall(cell):
            counts[letter.lower()] += int(count)
        years = sum(count / _PER_YEAR[letter] for letter, count in counts.items())
        if today is None or years > MAX_EXPIRY:
            return years
        months, days = 12 * counts["y"] + counts["m"], 7 * counts["w"] + counts["d"]
        return (today + pd.DateOffset(months=months, days=days) - pd.Timestamp(today)).days / DAYS_PER_YEAR
    if date := spelling.date(cell):
        if today is None:
            raise InputError("is a date, so the quotes' own date is needed: give `date` (--date)")
        return (date - today).days / DAYS_PER_YEAR
    if not re.fullmatch(r"[\d\s.,eE+-]+", cell):
        raise InputError("is not a date, a tenor such as 3M, or a number of years")
    return spelling.number(cell) / _PER_YEAR[unit]


def expiries(column: Column, name: str, today: datetime.date | None, notes: list[str]) -> np.ndarray:
    """In years. `name` is the kind of column; its title may give a unit, as in "Expiry (months)"."""
    stated = re.search("day|week|month|year", f"{column.title.lower()} {name}")
    unit = stated[0][0] if stated else "y"
    years = column.map(lambda cell: years_of(cell, column.spelling, today, unit), float)
    advice = 'for days or months, write 30D or 6M, or title the column "days" or "expiry (months)"'
    column.require(years <= MAX_EXPIRY, f"is not within {MAX_EXPIRY:g} years: {advice}")
    if not stated and all(re.fullmatch(r"\d\d?([.,]0)?", cell) for cell in column.cells):
        if years.max() > 10 or years.min() > 5:
            column.refuse(years.argmax(), f"may be years, months or days: write 12Y for years; {advice}")
        notes.append("Expiries are read as years.")
    return years


def sides(column: Column) -> np.ndarray:
    """1 for a call, -1 for a put, and 0 where not stated."""
    found = column.map(lambda cell: 0 if cell.lower() in MISSING else _SIDES.get(key(cell), math.nan), float)
    column.require(np.isfinite(found), "must be call or put (C or P)")
    return found


def _label(cell: str, spelling: Spelling, kind: str) -> tuple[str, float]:
    """What a strike is given as, and its value. A put's delta is negative."""
    if key(cell) in _AT_THE_MONEY:
        return _AT_THE_MONEY[key(cell)], 1.0
    if not re.search("[.,]", cell) and (match := _DELTA.fullmatch(key(cell))):
        return kind if "delta" in kind else "delta", _SIDES[match[2]] * int(match[1]) / 100
    if match := _ORE_STRIKE.fullmatch(cell):
        basis, value = "spot " * ((match[1] or match[2]).lower() == "spot"), spelling.number(match[4])
        return (
            (basis + "moneyness", value)
            if match[1]
            else (basis + "delta", _SIDES[key(match[3])] * abs(value))
        )
    if re.match("(atm|del)/", cell, re.IGNORECASE):
        raise InputError("is not supported: premium-adjusted and delta-neutral strikes are not read")
    return "moneyness" if "%" in cell and kind in ("strike", "label") else kind, spelling.number(cell)


def strike_labels(
    column: Column, name: str, side: np.ndarray, level: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """The kind and value of each strike. `level` is the spot or a forward, if one is known."""
    name = "moneyness" if name == "strike" and column.titled_percent else name
    labels = column.map(lambda cell: _label(cell, column.spelling, name))
    kinds, values = np.array([kind for kind, _ in labels], object), np.array([value for _, value in labels])
    column.require(np.isfinite(values), "is not a number")
    bare = (kinds == name) & ~column.map(lambda cell: bool(re.search("[%a-df-zA-DF-Z]", cell)), bool)
    if name == "label" and bare.any():
        kinds[bare] = name = _meaning(column[bare], values[bare], level)
    if bare.any() and ("delta" in name or name in ("moneyness", "spot moneyness")):
        in_percent = abs(values[bare]).max() > 1 if "delta" in name else np.median(values[bare]) > 10
        values[bare] /= 100 if in_percent else 1
        values[bare & (side < 0) & (values > 0) & ("delta" in name)] *= -1
    is_delta = (kinds == "delta") | (kinds == "spot delta")
    column.require(~is_delta | ((values != 0) & (abs(values) < 1)), "must be a delta between 0 and 1 in size")
    column.require(is_delta | (kinds == "log moneyness") | (values > 0), "must be above 0")
    return kinds, values


def _meaning(column: Column, values: np.ndarray, level: float | None) -> str:
    """Whether the bare numbers along a matrix are strikes or moneyness."""
    is_near = level is not None and values.min() / 1.2 <= level <= values.max() * 1.2
    if is_near and not (1 in values and level != 1):
        return "strike"
    if not is_near and (1 in values or (100 in values and level is not None)):
        return "moneyness"
    column.refuse(
        0,
        'may be a strike, a moneyness or a delta: write "expiry/strike", "expiry/moneyness" or '
        '"expiry/delta" in the top left cell. Strikes need `spot` (--spot) or a forward column',
    )


def strikes(
    kinds: np.ndarray,
    values: np.ndarray,
    forward: np.ndarray,
    spot: float,
    discount: np.ndarray,
    deviation: np.ndarray,
) -> np.ndarray:
    """Absolute strikes, with NaN for a delta that no strike has. `deviation` is vol x sqrt(expiry)."""
    # A spot delta is the forward delta times the dividend discount factor.
    delta = abs(values) / np.where(kinds == "spot delta", forward * discount / spot, 1)
    on_delta = ((kinds == "delta") | (kinds == "spot delta")) & (delta < 1)
    upper = np.full(len(values), np.nan)
    upper[on_delta] = [NormalDist().inv_cdf(each) for each in delta[on_delta]]
    return np.select(
        [kinds == kind for kind in ("strike", "moneyness", "spot moneyness", "log moneyness")],
        [values, values * forward, values * spot, np.exp(values) * forward],
        forward * np.exp(deviation * (deviation / 2 - np.sign(values) * upper)),
    )
