"""The one reader of tables, and the writer of CSV for spreadsheets."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from simcal.errors import InputError
from simcal.files import PathLike, whole_file
from simcal.formats.cells import Spelling, key, listed
from simcal.formats.column import Column
from simcal.formats.layout import Layout
from simcal.formats.sheets import MAX_BYTES, IsHeader, Rows, Sheet, find_header, read_bytes, sheets_of

_AS_IT_STANDS = Layout()
MAX_BULK_BYTES = 10**9
"""For cubes and training sets."""
_TOTAL = re.compile(r"(?:.{1,40} |sub-?)?(?:totals?|sum|summe|gesamt)(?:\W.{0,40})?", re.IGNORECASE)
_BYTES_PER_BYTE = 9  # of memory while a table is read: two copies of the text, and the cells
# Where a spreadsheet would see a formula. Set to another separator, it starts a cell in the middle of a name.
_CELL_START, _FORMULA = r"(?:^|(?<=[;\t\r\n]))", r"(?=['\s\"]{0,99}[=+\-@])"


@dataclass(frozen=True, eq=False)
class Table:
    """The columns below a header, with the rows that the user's `layout` picks."""

    source: str
    columns: list[Column]
    around: list[Rows] = dataclasses.field(default_factory=list)
    """The rows above the header, then the top rows of each sheet that holds no table."""
    layout: Layout = _AS_IT_STANDS

    def __len__(self) -> int:
        return len(self.columns[0].cells)

    def __getitem__(self, index: Any) -> Table:
        return dataclasses.replace(self, columns=[column[index] for column in self.columns])

    @property
    def header(self) -> str:
        """The titles, for a message."""
        return listed(column.title for column in self.columns)

    def find(self, names: str) -> Column | None:
        """Return the column that the user calls by the first of the space-separated `names`.

        Failing that, return the one with the first of them as its title, or None.
        """
        titles = names.split()
        candidates = [[each for each in self.columns if each.name == titles[0]]]
        candidates += [[c for c in self.columns if not c.name and key(c.title) == key(t)] for t in titles]
        for found in filter(None, candidates):
            if len(found) > 1:
                raise InputError(
                    f"{self.source} has two columns named {found[0].title!r}: rename one of them"
                )
            return self.layout.decoded(titles[0], found[0])
        return None

    def need(self, names: str) -> Column:
        if (column := self.find(names)) is None:
            raise InputError(f"{self.source} needs a column named {names.split()[0]!r}; it has {self.header}")
        return column


def has_title(row: Iterable[str], titles: str) -> bool:
    """Return whether a row has one of the space-separated `titles`."""
    return not {*map(key, titles.split())}.isdisjoint(map(key, row))


def read_table(
    path: PathLike,
    is_header: IsHeader,
    wanted: str,
    *,
    limit: int = MAX_BYTES,
    layout: Layout = _AS_IT_STANDS,
) -> Table:
    """Read the table below the row that `is_header` scores highest. `wanted` describes it in messages."""
    tables = find_tables(read_bytes(path, limit), str(path), is_header, lambda _: wanted, layout, limit)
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
    layout: Layout = _AS_IT_STANDS,
    limit: int = MAX_BYTES,
) -> dict[str, Table]:
    """Return the tables of a file, by sheet. `missing` says what a row lacks to be a header.

    Both functions see a row's titles followed by the user's names for them.
    """
    if len(data) > MAX_BYTES:
        from simcal.simulation.sizes import check_memory

        check_memory(_BYTES_PER_BYTE * len(data), f"reading {source}", "split the file")

    def score(row: list[str]) -> int:
        names = layout.names_in(row)
        # A row with the user's own titles beats any other.
        return (own := is_header([*row, *names])) and own + 10 * sum(
            not layout.columns[n].is_constant for n in names
        )

    sheets, sheet = sheets_of(data, source, score, limit), layout.sheet
    if sheet is not None and sheet not in sheets and "" not in sheets:
        raise InputError(f"{source} has no sheet {sheet!r}, only {list(sheets)}")
    headers = {name: find_header(each.top, score) for name, each in sheets.items()}
    chosen = [name for name in sheets if sheet in (None, name) or not name]
    if found := {name: header for name in chosen if (header := headers[name])}:
        others = [sheets[name].top for name, header in headers.items() if header is None]
        return {
            name: table_of(sheets[name], source, layout, header, others) for name, header in found.items()
        }
    rows = [row for name in chosen for row in sheets[name].top if any(row)]
    if not rows:
        raise InputError(f"{source} is empty")
    titles = max(rows, key=lambda row: sum(bool(re.match(r"\W*[^\W\d]", cell)) for cell in row))
    raise InputError(
        f"{source} needs {missing([*titles, *layout.names_in(titles)])}; its header is {listed(titles)}"
    )


def table_of(
    sheet: Sheet,
    source: str,
    layout: Layout,
    header: tuple[int, list[str]] | None = None,
    others: Iterable[Rows] = (),
) -> Table:
    """Return the table below a `header`, without blank rows, comments, repeated headers and totals."""
    start, titles = header or (0, sheet.top[0])
    columns = [_cleaned(cells) for cells in sheet.columns(start)]
    filled = np.array([column != "" for column in columns])
    keep = filled.max(axis=0)
    rows = start + sheet.first_row + np.arange(len(keep))
    for i in np.flatnonzero(filled[0] & (filled.sum(axis=0) == 1)):
        keep[i] = not columns[0][i].startswith("#")
    repeats = np.sum([(column == column[0]) & bool(column[0]) for column in columns], axis=0)
    is_header = (2 * repeats > filled.sum(axis=0)) & (repeats >= min(2, repeats[0]))
    is_header[0] = True
    for i in np.flatnonzero(is_header[1:] & ~keep[:-1])[:1]:
        raise InputError(f"{source}, row {rows[i + 1]} starts a second table: keep one on each sheet")
    keep &= ~is_header  # files that were joined repeat their header
    keep[_totals(columns, filled, keep)] = False
    if not keep.any():
        raise InputError(f"{source} has no rows below its header")
    if sheet.separator:
        for i in np.flatnonzero(filled[len(titles) :].any(axis=0))[:1]:
            raise InputError(
                f"{source}, row {rows[i]} has more cells than the header: give each column a title, and put "
                f"quotation marks around a cell that holds {sheet.separator!r}"
            )
    above = [dict(enumerate(row)) for row in reversed(sheet.top[:start]) if any(row)]
    spelling = Spelling(columns, sheet.separator == ",", layout.day_first)
    found = [
        Column(
            source,
            cells[0] or "".join(titles[i : i + 1]),
            cells[keep],
            rows[keep],
            spelling,
            tuple(row.get(i, "") for row in above),
        )
        for i, cells in enumerate(columns)
        if filled[i].any()
    ]
    table = Table(source, layout.named(found), [sheet.top[:start], *others], layout)
    return table if layout.row is None else table[layout.picked(table.columns)]


def _totals(columns: list[np.ndarray], filled: np.ndarray, keep: np.ndarray) -> list[int]:
    """Find the rows of totals: numbers after a word like "Total".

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
    """Strip cells of outer spaces, and of the apostrophe that `write_csv` puts before a formula."""
    stripped = np.fromiter(map(str.strip, cells), object, len(cells))
    if "'" not in (text := "".join(stripped)) and text.isascii():
        return stripped
    guard = re.compile(f"{_CELL_START}'{_FORMULA}")
    return np.array([unicodedata.normalize("NFC", guard.sub("", cell)) for cell in stripped], object)


def _as_text(value: Any) -> Any:
    return re.sub(_CELL_START + _FORMULA, "'", value) if isinstance(value, str) else value


def write_csv(frame: pd.DataFrame, path: PathLike, **options: Any) -> None:
    """Write the columns of `frame`, whole or not at all. `options` go to `DataFrame.to_csv`.

    Text that a spreadsheet would run as a formula gets an apostrophe, which the readers take off again.
    """
    safe = frame.copy(deep=False)
    for title in frame.select_dtypes(exclude=["number", "bool", "datetime"]):
        safe[title] = frame[title].map(_as_text)
    # A caller that appends holds the draft itself.
    with contextlib.nullcontext(path) if options.get("mode") == "a" else whole_file(path) as draft:
        safe.rename(columns=_as_text).to_csv(draft, index=False, lineterminator="\n", **options)
