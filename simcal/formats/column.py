"""One column of a table: its cells as text, read as numbers or dates in the unit that is stated for them."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from simcal.errors import InputError
from simcal.formats.cells import MISSING, PER_UNIT, TWO_WAYS, Spelling, unit_in_cell, words

TIME_UNITS = ("days", "weeks", "months", "years")
UNITS = (*PER_UNIT, *TIME_UNITS)
# The sizes, as written, at which the largest of some rates is plausible in each unit. Decimals end at 100%.
# A curve in percent that stays under 0.1% cannot be told from an ordinary one in decimals, and is far rarer.
# In basis points, only a known credit spread may be under 10. tests/formats/test_curves.py tries markets from
# 0.1% to 50%.
RATE_SIZES = {"decimal": (-1.0, 1.0), "%": (0.1, 60.0), "bp": (10.0, 10_000.0)}
SPREAD_SIZES = RATE_SIZES | {"bp": (3.0, 10_000.0)}
_USUAL_GAPS = [*MISSING, *map(str.upper, MISSING)]
_NEGATIVE_WEIGHT = 5  # a rate of -2% is about as rare as one of 10%


@dataclass(frozen=True, eq=False)
class Column:
    """Cells as text, with the row of each for messages."""

    source: str
    title: str
    cells: np.ndarray
    rows: np.ndarray
    spelling: Spelling
    above: tuple[str, ...] = ()
    """The cells above the title, the nearest first."""
    name: str = ""
    """What the user's `columns` call it."""
    scale: float | None = None
    """A factor on the numbers, from the user or a vendor's layout."""
    given_unit: str = ""
    """One of UNITS, from the user or a vendor's layout."""

    def holding(self, cells: Any, title: str | None = None) -> Column:
        """Return a column of other cells, or of one cell on every row. Under a new title it has no unit."""
        filled = np.empty(len(self.cells), object)
        filled[:] = cells
        if title in (None, self.title):
            return dataclasses.replace(self, cells=filled)
        return Column(self.source, title or "", filled, self.rows, self.spelling)

    def __getitem__(self, index: Any) -> Column:
        return dataclasses.replace(self, cells=self.cells[index], rows=self.rows[index])

    def refuse(self, position: Any, problem: str) -> NoReturn:
        cell = repr(self.cells[position][:60]) if self.cells[position] else "(an empty cell)"
        raise InputError(
            f"{self.source}, row {self.rows[position]}: {self.title[:60]} {cell} {problem}"
        ) from None

    def require(self, good: np.ndarray, problem: str) -> None:
        """Refuse the first cell that is not `good`, naming its row and the `problem`."""
        if not good.all():
            self.refuse(good.argmin(), problem)

    def map(self, read: Callable[[str], Any], dtype: Any = object) -> np.ndarray:
        """Apply `read` to each distinct cell, and add the row to its errors."""
        codes, distinct = pd.factorize(self.cells)
        values = np.empty(len(distinct), dtype)
        for i, cell in enumerate(distinct):
            try:
                values[i] = read(cell)
            except InputError as error:
                self.refuse((codes == i).argmax(), str(error))
        return values[codes]

    @property
    def is_numeric(self) -> bool:
        """Whether any cell looks like a number, which tells a column of values from one of remarks."""
        return any(
            re.match(r"\W*\d", cell) and not self.spelling.is_written_date(cell) for cell in self.cells
        )

    @property
    def is_dated(self) -> bool:
        """Whether the first cell that is filled is written as a date."""
        return self.spelling.is_written_date(next(filter(None, self.cells), ""))

    @property
    def unit(self) -> str:
        """The unit of the bare numbers as the user or the title states it, or an empty text."""
        return self.given_unit or unit_in_title(self.title)

    @property
    def titled_percent(self) -> bool:
        return self.unit == "%"

    def in_unit(self, unit: str) -> Column:
        """Return the column with the user's unit, which neither its title nor a cell may contradict."""
        if (own := unit_in_title(self.title)) and own != unit and (own in PER_UNIT) == (unit in PER_UNIT):
            raise InputError(
                f"{self.source}: the title {self.title[:60]!r} says {own}, but `unit` says {unit}: "
                "leave out `unit`, or correct the title"
            )
        agrees = self.map(lambda cell: unit_in_cell(cell) in ("", unit), bool)
        self.require(agrees, f"is not in the `unit` that is given, {unit}: leave out `unit`")
        return dataclasses.replace(self, given_unit=unit)

    def numbers(self) -> np.ndarray:
        """Read the cells as numbers, with NaN where missing. Percentages become decimals."""
        if self.scale:
            return dataclasses.replace(self, scale=None).numbers() * self.scale
        # BP in a title may be a name, so only `rates` takes it for a unit.
        if (per := PER_UNIT.get(self.given_unit or "%" * self.titled_percent, 1)) != 1:
            return self.map(lambda c: self.spelling.number(c) / (1 if unit_in_cell(c) else per), float)
        with contextlib.suppress(ValueError):
            is_gap = pd.Series(self.cells, dtype=object).isin(_USUAL_GAPS)
            values = np.where(is_gap, "nan", self.cells).astype(float)
            if not np.isinf(values).any():
                # Only whole thousandths can have been written with a thousands point.
                small = np.flatnonzero((abs(values) >= 1) & (abs(values) < 1000))
                unsure = [i for i in small[values[small].round(3) == values[small]] if "." in self.cells[i]]
                unsure = [i for i in unsure if re.fullmatch(TWO_WAYS, self.cells[i])]
                values[unsure] = self[unsure].map(self.spelling.number, float)
                return values
        return self.map(self.spelling.number, float)

    def plausible_units(self, sizes: dict[str, tuple[float, float]] = RATE_SIZES) -> list[str]:
        """Return the units that rates may be in: the stated one, or those that their size allows."""
        if self.unit in PER_UNIT:
            return [self.unit]
        values, signs = self.numbers(), self.map(unit_in_cell)
        is_bare = (signs == "") & np.isfinite(values) & (values != 0)
        if not is_bare.any() or self.scale not in (None, 1):
            return ["decimal"]
        size = max(values[is_bare].max(), -_NEGATIVE_WEIGHT * values[is_bare].min())
        found = [unit for unit, (low, high) in sizes.items() if low < size <= high]
        # Beside cells that show their unit, a bare number may have lost its sign.
        return list(dict.fromkeys([*found, *filter(None, signs)]))

    def rates(self, units: Sequence[str], how: str = '`unit` as "{}"') -> np.ndarray:
        """Read the cells as decimals, if `units` leaves one reading. `how` shows the user how to give one."""
        if len(units) == 1:
            return dataclasses.replace(self, given_unit=units[0]).numbers()
        bare = np.where(self.map(unit_in_cell) == "", np.nan_to_num(self.numbers()), 0)
        value = bare[position := abs(bare).argmax()]
        readings = " or ".join(f"{100 * value / PER_UNIT[unit]:.4g}%" for unit in units)
        options = " or ".join(how.format(unit) for unit in units or PER_UNIT)
        self.refuse(
            position, f"{f'may mean {readings}' if units else 'is too large for a rate'}: give {options}"
        )

    def dates(self) -> np.ndarray:
        """Read the cells as datetime64[D]. Every cell must hold a date."""
        dates = self.map(self.spelling.date, "datetime64[D]")
        self.require(~np.isnat(dates), "is not a date: write it as YYYY-MM-DD")
        return dates

    def holds(self, wanted: str) -> np.ndarray:
        """Return where the cells are the `wanted` word in any letter case, or the same date or number."""
        same = self.map(lambda cell: cell.casefold() == wanted.casefold(), bool)
        if re.fullmatch(r"\d{4}-\d\d-\d\d", wanted) and self.is_dated:
            with contextlib.suppress(ValueError):
                day = datetime.date.fromisoformat(wanted)
                self.spelling.learn_order(self.cells, day)
            return same | self.map(lambda cell: str(self.spelling.date(cell)) == wanted, bool)
        with contextlib.suppress(ValueError):
            return same | (float(wanted) == self.numbers())
        return same


def unit_in_title(title: str) -> str:
    """Return the unit that a title such as "Rate (%)", "SpreadBps" or "tenor in months" states, or ""."""
    if re.search("%|percent|pct", title.lower()):
        return "%"
    found = words(title)
    # A title that starts with BP names the company.
    if {"bp", "bps"} & {*found[title.startswith("BP") :]} or "basispoint" in "".join(found):
        return "bp"
    stated = re.search("decimal|day|week|month|year", title.lower())
    return next(unit for unit in UNITS if unit.startswith(stated[0])) if stated else ""


def stacked(parts: Sequence[Column], title: str | None = None) -> Column:
    """Join columns end to end."""
    cells, rows = np.concatenate([p.cells for p in parts]), np.concatenate([p.rows for p in parts])
    return dataclasses.replace(parts[0], title=title or parts[0].title, cells=cells, rows=rows)
