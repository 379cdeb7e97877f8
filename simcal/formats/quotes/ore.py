"""The equity and FX options in a market data file of the Open Source Risk Engine (ORE)."""

import datetime
import re

import numpy as np

from simcal.errors import InputError
from simcal.formats.cells import Spelling, letters, years_of
from simcal.formats.quotes.titles import Columns
from simcal.formats.table import Column

ORE_QUOTE = re.compile(r"(EQUITY|FX)_OPTION/(RATE_LNVOL|PRICE)/", re.IGNORECASE)
# What each key holds, and how many parts it has at least.
_KEYS = {
    "EQUITY/PRICE": ("spot", 4),
    "EQUITY_FWD/PRICE": ("forward_pillar", 5),
    "EQUITY_DIVIDEND/RATE": ("dividend_pillar", 5),
    "EQUITY_OPTION/RATE_LNVOL": ("vol", 6),
    "EQUITY_OPTION/PRICE": ("price", 6),
    "FX/RATE": ("spot", 4),
    "FXFWD/RATE": ("points_pillar", 5),
    "FX_OPTION/RATE_LNVOL": ("vol", 6),
}
_KEY = re.compile(rf"\b({'|'.join(_KEYS)})/[^\s,;]*", re.IGNORECASE)
_MINOR = {"EUc": "EUR", "GBp": "GBP", "GBX": "GBP", "USc": "USD"}
_MINOR |= dict.fromkeys(["ILa", "ILA", "ILs", "ILX"], "ILS") | dict.fromkeys(["ZAc", "ZAC", "ZAX"], "ZAR")
# ORE takes the size of a forward point from its conventions file. These are the market's.
_POINT = dict.fromkeys(["USD", "EUR", "GBP", "CHF", "CAD", "AUD", "NZD", "SEK", "NOK", "DKK"], 1e-4)
_POINT["JPY"] = 1e-2
_NAMES = ("date", "underlying", "currency", "unit", "expiry", "strike", "type", "fx")
_VALUES = tuple(dict.fromkeys(name for name, _ in _KEYS.values()))


def ore_columns(text: str, source: str, wanted: str | None) -> Columns:
    """Read ORE's market data as the columns of a quote table.

    Spots and the pillars of curves are rows with no strike, and `unit` scales the levels on each row.
    """
    records = []
    for row, line in enumerate(text.replace('"', "").split("\n"), 1):
        if (found := _KEY.search(line)) and not line.lstrip().startswith("#"):
            date, value = (each.strip(" \t,;") for each in (line[: found.start()], line[found.end() :]))
            if not date or not value or found[0].count("/") + 1 < _KEYS[found[1].upper()][1]:
                raise InputError(f"{source}, row {row} must hold a date, a whole key and a value")
            if record := _record(found[0].split("/"), value):
                records.append({"date": date, "row": row} | record)
    options = [each for each in records if each.get("strike")]
    # Currency pairs are read where they are asked for, or where there are no equity options.
    is_fx = all(each["fx"] for each in options) or any(
        each["fx"] and letters(each["underlying"]) == letters(wanted or "") for each in options
    )
    quoted = {each["underlying"] for each in options if bool(each["fx"]) == is_fx}
    if not (records := [each for each in records if each["underlying"] in quoted]):
        raise InputError(f"{source} has no option quote on a line of a date, a key and a value")
    cells = {name: np.array([each.get(name, "") for each in records], object) for name in (*_NAMES, *_VALUES)}
    rows, spelling = np.array([each["row"] for each in records]), Spelling(list(cells.values()))
    return {name: Column(source, name, column, rows, spelling) for name, column in cells.items()}


def ore_years(expiries: Column, today: datetime.date | None) -> np.ndarray:
    """Return the years to each expiry. ORE's always have their unit, so a long one is no mistake."""
    return expiries.map(lambda cell: years_of(cell, expiries.spelling, today), float)


def _record(parts: list[str], value: str) -> dict | None:
    name, is_fx = _KEYS["/".join(parts[:2]).upper()][0], parts[0].upper().startswith("FX")
    currency, expiry = parts[3], "".join(parts[4:5])
    side = parts.pop() if parts[-1].upper() in ("C", "P") else "C" * (name == "price")
    strike, unit = "/".join(parts[5:]) * (name in ("vol", "price")), 0.01 if currency in _MINOR else 1.0
    if name == "points_pillar":
        if currency not in _POINT or expiry.upper() in ("ON", "TN", "SN"):
            return None
        unit = _POINT[currency]
    return {
        "underlying": parts[2] + currency * is_fx,
        "currency": _MINOR.get(currency, currency.upper()),
        "unit": str(unit),
        "expiry": expiry,
        "strike": "ATM/AtmSpot" if strike.upper() == "ATM" and not is_fx else strike,
        "type": side,
        "fx": "yes" * is_fx,
        name: value,
    }
