"""Expiries and strikes in all the ways that they are quoted."""

import datetime
import math
import re

import numpy as np

from simcal.errors import InputError
from simcal.formats.cells import MISSING, Spelling, key, years_of
from simcal.formats.column import TIME_UNITS, Column
from simcal.market.grid import MAX_EXPIRY

_SIDES = dict.fromkeys(["c", "call", "calls", "ce", "ca"], 1.0)
_SIDES |= dict.fromkeys(["p", "put", "puts", "pe", "pa"], -1.0)
_AT_THE_MONEY = {
    "atm": "atm",
    "atmvol": "atm",
    "atmf": "atm forward",
    "atmatmfwd": "atm forward",
    "atms": "atm spot",
    "atmatmspot": "atm spot",
    "dns": "atm delta-neutral",
    "atmdns": "atm delta-neutral",
}
_SPREADS = dict.fromkeys(["rr", "riskreversal"], "risk reversal")
_SPREADS |= dict.fromkeys(["bf", "fly", "butterfly", "str", "strangle"], "butterfly")
_DELTA = re.compile(r"([a-z]*?)(\d\d?)(?:delta|d)?([a-z]*)")
_ORE_BASES = {
    "spot": "spot",
    "fwd": "forward",
    "paspot": "spot-premium-adjusted",
    "pafwd": "forward-premium-adjusted",
}
_ORE_DELTA = re.compile(r"(ATM/AtmDeltaNeutral/)?DEL/((?:pa)?(?:spot|fwd))(?(1)|/(call|put)/(.+))", re.I)
_ORE_MONEYNESS = re.compile(r"MNY/(spot|fwd)/(.+)", re.IGNORECASE)


def expiries(column: Column, name: str, today: datetime.date | None, notes: list[str]) -> np.ndarray:
    """Read a column of expiries as years.

    `name` is the kind of column, and its title may give a unit, as in "Expiry (months)".
    """
    stated = next((each for each in (column.unit, name) if each in TIME_UNITS), "")
    unit = stated[:1] or "y"
    years = column.map(lambda cell: years_of(cell, column.spelling, today, unit), float) * (column.scale or 1)
    advice = 'for days or months, write 30D or 6M, or give `unit`, as in {"expiry": "months"} (--unit)'
    column.require(years <= MAX_EXPIRY, f"is not within {MAX_EXPIRY:g} years: {advice}")
    if not stated and not column.scale and all(re.fullmatch(r"\d\d?([.,]0)?", cell) for cell in column.cells):
        if years.max() > 10 or years.min() > 5:
            column.refuse(years.argmax(), f"may be years, months or days: write 12Y for years; {advice}")
        notes.append("Expiries are read as years.")
    return years


def sides(column: Column) -> np.ndarray:
    """Read option types as 1 for a call, -1 for a put, and 0 where none is stated."""

    def side(cell: str) -> float:
        if signed := re.fullmatch(r"([+-]?1)([.,]0*)?", cell):
            return float(signed[1])
        return 0 if cell.lower() in MISSING else _SIDES.get(key(cell), math.nan)

    found = column.map(side, float)
    advice = 'for other codes give `codes`, as in {"type": {1: "put", 2: "call"}} (--code type:1=put)'
    column.require(np.isfinite(found), f"must be call or put (C or P, 1 or -1): {advice}")
    return found


def _label(cell: str, spelling: Spelling, kind: str) -> tuple[str, float, str]:
    """Read a strike's cell as its kind, its value, and its delta convention if it names one.

    A put's delta is negative.
    """
    if not re.search("[a-df-zA-DF-Z]", cell):
        return "moneyness" if "%" in cell and kind in ("strike", "label") else kind, spelling.number(cell), ""
    if key(cell) in _AT_THE_MONEY:
        return _AT_THE_MONEY[key(cell)], 1.0, ""
    if not re.search("[.,]", cell) and (match := _DELTA.fullmatch(key(cell))):
        word, delta = match[1] + match[3], int(match[2]) / 100
        if word in _SPREADS or word in _SIDES:
            return _SPREADS.get(word, "delta"), _SIDES.get(word, 1) * delta, ""
    if match := _ORE_MONEYNESS.fullmatch(cell):
        return "spot " * (match[1].lower() == "spot") + "moneyness", spelling.number(match[2]), ""
    if match := _ORE_DELTA.fullmatch(cell):
        value = 1.0 if match[1] else _SIDES[key(match[3])] * abs(spelling.number(match[4]))
        return "atm delta-neutral" if match[1] else "delta", value, _ORE_BASES[match[2].lower()]
    raise InputError("is not a strike, a share such as 90%, ATM, or a delta such as 25P, 25RR or 25BF")


def strike_labels(column: Column, name: str, side: np.ndarray, level: float | None) -> dict[str, np.ndarray]:
    """Read strikes as the `kind`, `strike` and `basis` of a `Chain`'s rows.

    `level` is the spot or a forward, if one is known.
    """
    basis = name.removesuffix("_delta") if name.endswith("_delta") else ""
    name = "delta" if basis else "moneyness" if name == "strike" and column.titled_percent else name
    name = name.replace("_", " ")
    labels = column.map(lambda cell: _label(cell, column.spelling, name))
    kinds, values, bases = (np.array(each, object) for each in zip(*labels, strict=True))
    values = values.astype(float)
    column.require(np.isfinite(values), "is not a number")
    bare = ~column.map(lambda cell: bool(re.search("[%a-df-zA-DF-Z]", cell)), bool)
    values[bare] *= column.scale or 1
    if name == "label" and bare.any():
        kinds[bare] = name = _meaning(column[bare], values[bare], level)
    if bare.any() and name in ("delta", "moneyness", "spot moneyness"):
        in_percent = abs(values[bare]).max() > 1 if name == "delta" else np.median(values[bare]) > 10
        values[bare] /= 100 if in_percent else 1
        values[bare & (side < 0) & (values > 0) & (name == "delta")] *= -1
    is_delta = kinds == "delta"
    column.require(~is_delta | ((values != 0) & (abs(values) < 1)), "must be a delta between 0 and 1 in size")
    column.require(is_delta | np.isin(kinds, ["log moneyness", "z"]) | (values > 0), "must be above 0")
    return {"kind": kinds, "strike": values, "basis": np.where(bases == "", basis, bases)}


def _meaning(column: Column, values: np.ndarray, level: float | None) -> str:
    """Decide whether the bare numbers along a matrix are strikes or moneyness, or refuse them."""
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
