"""The one reader of tables, and the writer of CSV for spreadsheets."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from simcal.errors import InputError
from simcal.formats.cells import TWO_WAYS, Spelling, key
from simcal.formats.sheets import (
    MAX_BYTES,
    IsHeader,
    PathLike,
    Rows,
    Sheet,
    header_index,
    read_bytes,
    sheets_of,
)

MAX_BULK_BYTES = 10**9
"""For cubes and training sets."""
_TOTAL = re.compile(r"(?:.{1,40} |sub-?)?(?:totals?|sum|summe|gesamt)(?:\W.{0,40})?", re.IGNORECASE)
_BYTES_PER_BYTE = 9  # of memory while a table is read: two copies of the text, and the cells
# Where a spreadsheet would see a formula. Set to another separator, it starts a cell in the middle of a name.
_CELL_START, _FORMULA = r"(?:^|(?<=[;\t\r\n]))", r"(?=['\s\"]{0,99}[=+\-@])"


@dataclass(frozen=True, eq=False)
class Column:
    """Cells as text, with the row of each for messages."""

    source: str
    title: str
    cells: np.ndarray
    rows: np.ndarray
    spelling: Spelling
    above: str = ""
    """The cell above the title."""
    scale: float | None = None
    """A factor on the numbers, where the user or a vendor's layout has settled their unit."""

    def holding(self, cells: Any, title: str | None = None) -> Column:
        """A column of other cells, or of one cell on every row."""
        filled = np.empty(len(self.cells), object)
        filled[:] = cells
        return dataclasses.replace(self, cells=filled, title=self.title if title is None else title)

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
        """`read` of each distinct cell, with the row added to its errors."""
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
        return any(re.match(r"\W*\d", cell) for cell in self.cells)

    @property
    def titled_percent(self) -> bool:
        return bool(re.search("%|percent|pct", self.title.lower()))

    def numbers(self) -> np.ndarray:
        """NaN where missing. A percent sign, in the cell or the title, divides by 100."""
        if self.scale:
            return dataclasses.replace(self, scale=None).numbers() * self.scale
        if self.titled_percent:
            return self.map(lambda cell: self.spelling.number(cell) / (1 if "%" in cell else 100), float)
        with contextlib.suppress(ValueError):
            values = np.where(self.cells == "", "nan", self.cells).astype(float)
            if not np.isinf(values).any():
                # Only whole thousandths can have been written with a thousands point.
                small = np.flatnonzero((abs(values) >= 1) & (abs(values) < 1000))
                unsure = [i for i in small[values[small].round(3) == values[small]] if "." in self.cells[i]]
                unsure = [i for i in unsure if re.fullmatch(TWO_WAYS, self.cells[i])]
                values[unsure] = self[unsure].map(self.spelling.number, float)
                return values
        return self.map(self.spelling.number, float)

    def dates(self) -> np.ndarray:
        """As datetime64[D]. Every cell must hold one."""
        dates = self.map(self.spelling.date, "datetime64[D]")
        self.require(~np.isnat(dates), "is not a date: write it as YYYY-MM-DD")
        return dates


@dataclass(frozen=True, eq=False)
class Table:
    source: str
    columns: list[Column]
    around: list[Rows] = dataclasses.field(default_factory=list)
    """The rows above the header, then the top rows of each sheet that holds no table."""

    def __len__(self) -> int:
        return len(self.columns[0].cells)

    def __getitem__(self, index: Any) -> Table:
        return Table(self.source, [column[index] for column in self.columns], self.around)

    def find(self, names: str) -> Column | None:
        """The column with the first of the space-separated `names` that the table has."""
        keys = [key(column.title) for column in self.columns]
        for name in map(key, names.split()):
            if keys.count(name) > 1:
                raise InputError(
                    f"{self.source} has two columns named {self.columns[keys.index(name)].title!r}"
                )
            if name in keys:
                return self.columns[keys.index(name)]
        return None

    def need(self, names: str) -> Column:
        if (column := self.find(names)) is None:
            titles = listed(column.title for column in self.columns)
            raise InputError(f"{self.source} needs a column named {names.split()[0]!r}; it has {titles}")
        return column


def read_table(
    path: PathLike, is_header: IsHeader, wanted: str, *, limit: int = MAX_BYTES, sheet: str | None = None
) -> Table:
    """The table below the first row that `is_header` accepts. `wanted` describes that row in messages."""
    tables = find_tables(read_bytes(path, limit), str(path), is_header, lambda _: wanted, limit, sheet)
    return only_table(tables, str(path))


def only_table(tables: dict[str, Table], source: str) -> Table:
    if len(tables) > 1:
        raise InputError(f"{source} has a table on each of the sheets {list(tables)}: give `sheet` (--sheet)")
    return next(iter(tables.values()))


def find_tables(
    data: bytes | pd.DataFrame,
    source: str,
    is_header: IsHeader,
    missing: Callable[[list[str]], str],
    limit: int = MAX_BYTES,
    sheet: str | None = None,
) -> dict[str, Table]:
    """The tables of a file, by sheet. `missing` says what a row lacks to be a header."""
    if len(data) > MAX_BYTES:
        from simcal.simulation.sizes import check_memory

        check_memory(_BYTES_PER_BYTE * len(data), f"reading {source}", "split the file")
    sheets = sheets_of(data, source, is_header, limit)
    if sheet is not None and sheet not in sheets and "" not in sheets:
        raise InputError(f"{source} has no sheet {sheet!r}, only {list(sheets)}")
    starts = {name: header_index(each.top, is_header) for name, each in sheets.items()}
    others = [sheets[name].top for name, start in starts.items() if start is None]
    chosen = [name for name in sheets if sheet in (None, name) or not name]
    if found := {name: start for name in chosen if (start := starts[name]) is not None}:
        return {name: _table(sheets[name], start, source, others) for name, start in found.items()}
    rows = [row for name in chosen for row in sheets[name].top if any(row)]
    if not rows:
        raise InputError(f"{source} is empty")
    header = max(rows, key=lambda row: sum(bool(re.match(r"\W*[^\W\d]", cell)) for cell in row))
    raise InputError(f"{source} needs {missing(header)}; its header is {listed(header)}")


def listed(titles: Iterable[str]) -> str:
    shown = [title[:30] for title in titles if title]
    return ", ".join(shown[:40]) + ", ..." * (len(shown) > 40)


def _table(sheet: Sheet, start: int, source: str, others: list[Rows]) -> Table:
    """The table whose header is row `start`, without blank rows, comments, repeated headers and totals."""
    columns = [_cleaned(cells) for cells in sheet.columns(start)]
    filled = np.array([column != "" for column in columns])
    keep = filled.max(axis=0)
    for i in np.flatnonzero(filled[0] & (filled.sum(axis=0) == 1)):
        keep[i] = not columns[0][i].startswith("#")
    repeats = np.sum([(column == column[0]) & bool(column[0]) for column in columns], axis=0)
    is_header = (2 * repeats > filled.sum(axis=0)) & (repeats >= min(2, repeats[0]))
    is_header[0] = True
    for i in np.flatnonzero(is_header[1:] & ~keep[:-1])[:1]:
        raise InputError(f"{source}, row {start + i + 2} starts a second table: keep one on each sheet")
    keep &= ~is_header  # files that were joined repeat their header
    keep[_totals(columns, filled, keep)] = False
    if not keep.any():
        raise InputError(f"{source} has no rows below its header")
    rows = start + 1 + np.arange(len(keep))
    if sheet.separator:
        for i in np.flatnonzero(filled[len(sheet.top[start]) :].any(axis=0))[:1]:
            raise InputError(f"{source}, row {rows[i]} has more cells than the header")
    above = dict(enumerate(next(filter(any, reversed(sheet.top[:start])), [])))
    spelling = Spelling(columns, sheet.separator == ",")
    return Table(
        source,
        [
            Column(source, cells[0], cells[keep], rows[keep], spelling, above.get(i, ""))
            for i, cells in enumerate(columns)
            if filled[i].any()
        ],
        [sheet.top[:start], *others],
    )


def _totals(columns: list[np.ndarray], filled: np.ndarray, keep: np.ndarray) -> list[int]:
    """Rows of numbers after a word like "Total".

    It might be a name, so the row must lack a cell that all others have, or stand under dates or tenors.
    """
    rows, first = [], filled.argmax(axis=0)
    for i in np.unique(first[keep]):
        words = {cell for cell in set(columns[i]) if _TOTAL.fullmatch(cell)}
        rows += (
            np.flatnonzero(keep & (first == i) & np.isin(columns[i], list(words))).tolist() if words else []
        )
    rows = [i for i in rows if not any(re.search("[a-df-zA-DF-Z]", c[i]) for c in columns[first[i] + 1 :])]
    others = keep.copy()
    others[rows] = False
    always = filled[:, others].all(axis=1) & others.any()
    is_dated = {
        i: others.any() and all(cell[:1].isdigit() for cell in set(columns[i][others]))
        for i in {*first[rows]}
    }
    return [i for i in rows if is_dated[first[i]] or not filled[always, i].all()]


def _cleaned(cells: np.ndarray) -> np.ndarray:
    """Without outer spaces, or the apostrophe that `write_csv` puts before a formula."""
    stripped = np.fromiter(map(str.strip, cells), object, len(cells))
    if "'" not in (text := "".join(stripped)) and text.isascii():
        return stripped
    guard = re.compile(f"{_CELL_START}'{_FORMULA}")
    return np.array([unicodedata.normalize("NFC", guard.sub("", cell)) for cell in stripped], object)


def _as_text(value: Any) -> Any:
    return re.sub(_CELL_START + _FORMULA, "'", value) if isinstance(value, str) else value


def write_csv(frame: pd.DataFrame, path: PathLike, **options: Any) -> None:
    """Write the columns of `frame`. `options` go to `DataFrame.to_csv`.

    Text that a spreadsheet would run as a formula gets an apostrophe, which the readers take off again.
    """
    safe = frame.copy(deep=False)
    for title in frame.select_dtypes(exclude=["number", "bool", "datetime"]):
        safe[title] = frame[title].map(_as_text)
    safe.rename(columns=_as_text).to_csv(path, index=False, lineterminator="\n", **options)
