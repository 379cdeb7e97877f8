"""The one reader of tables, from CSV or Excel, and the writer of CSV for spreadsheets."""

from __future__ import annotations

import contextlib
import csv
import dataclasses
import datetime
import gzip
import io
import itertools
import os
import re
import unicodedata
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from simcal.errors import InputError
from simcal.formats.cells import TWO_WAYS, Spelling, key

MAX_BYTES = 100 * 10**6
MAX_BULK_BYTES = 10**9
"""For cubes and training sets."""
MAX_COLUMNS = 25_000
MAX_TITLE_ROWS = 50
_BYTES_PER_BYTE = 7  # of memory while a table is read, as measured on a cube
_MAX_LINE = 2 * 10**6
# Where a spreadsheet would see a formula. Set to another separator, it starts a cell in the middle of a name.
_CELL_START, _FORMULA = r"(?:^|(?<=[;\t\r\n]))", r"(?=['\s\"]{0,99}[=+\-@])"

PathLike = str | os.PathLike[str]
IsHeader = Callable[[list[str]], bool]
# The header's row and width, the cells from there on, and whether commas separate them.
_Found = tuple[int, int, pd.DataFrame, bool]


@dataclass(frozen=True, eq=False)
class Column:
    """Cells as text, with the row of each for messages."""

    source: str
    title: str
    cells: np.ndarray
    rows: np.ndarray
    spelling: Spelling

    def __getitem__(self, index: Any) -> Column:
        return dataclasses.replace(self, cells=self.cells[index], rows=self.rows[index])

    def refuse(self, position: Any, problem: str) -> NoReturn:
        cell = repr(self.cells[position][:60]) if self.cells[position] else "(an empty cell)"
        raise InputError(
            f"{self.source}, row {self.rows[position]}: {self.title[:60]} {cell} {problem}"
        ) from None

    def require(self, good: np.ndarray, problem: str) -> None:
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
    def titled_percent(self) -> bool:
        return bool(re.search("%|percent|pct", self.title.lower()))

    def numbers(self) -> np.ndarray:
        """NaN where missing. A percent sign, in the cell or the title, divides by 100."""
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

    @classmethod
    def of(
        cls, source: str, titles: Sequence[str], cells: Sequence[Any], rows: Any, commas: bool = True
    ) -> Table:
        """From each column's cells."""
        arrays = [np.asarray(column, object) for column in cells]
        spelling, rows = Spelling([titles, *arrays], commas), np.asarray(rows)
        return cls(
            source, [Column(source, t, a, rows, spelling) for t, a in zip(titles, arrays, strict=True)]
        )

    def __len__(self) -> int:
        return len(self.columns[0].cells)

    def __getitem__(self, index: Any) -> Table:
        return Table(self.source, [column[index] for column in self.columns])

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
            titles = ", ".join(column.title[:30] for column in self.columns[:30])
            raise InputError(f"{self.source} needs a column named {names.split()[0]!r}; it has {titles}")
        return column


def read_table(
    path: PathLike, is_header: IsHeader, wanted: str, *, limit: int = MAX_BYTES, sheet: str | None = None
) -> Table:
    """The table below the first row that `is_header` accepts. `wanted` describes that row in messages."""
    return parse_table(read_bytes(path, limit), str(path), is_header, wanted, limit=limit, sheet=sheet)


def read_bytes(path: PathLike, limit: int = MAX_BYTES) -> bytes:
    try:
        _check_size(str(path), os.path.getsize(path), limit)
        with (gzip.open if Path(path).suffix.lower() == ".gz" else open)(path, "rb") as file:
            data = file.read(limit + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > limit:
        raise InputError(f"{path} unpacks to more than the limit of {limit / 1e6:,.0f} MB")
    return data


def _check_size(source: str, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(f"{source} takes {size / 1e6:,.0f} MB; the limit is {limit / 1e6:,.0f} MB")


@contextlib.contextmanager
def text_of(data: bytes, source: str) -> Iterator[io.TextIOWrapper]:
    advice = f'{source} is neither UTF-8 text nor a workbook: save it as "CSV UTF-8" or as .xlsx'
    if b"\0" in data:
        raise InputError(advice)
    try:
        yield io.TextIOWrapper(io.BytesIO(data), "utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(advice) from None


def parse_table(
    data: bytes,
    source: str,
    is_header: IsHeader,
    wanted: str,
    *,
    limit: int = MAX_BYTES,
    sheet: str | None = None,
) -> Table:
    if len(data) > MAX_BYTES:
        from simcal.simulation.sizes import check_memory

        check_memory(_BYTES_PER_BYTE * len(data), f"reading {source}", "split the file")
    if data.startswith(b"PK\x03\x04"):
        found = _from_workbook(data, source, is_header, limit, sheet)
    else:
        found = _from_text(data, source, is_header, limit)
    if found is None:
        raise InputError(f"{source} has no header in its first {MAX_TITLE_ROWS} rows: it needs {wanted}")
    header_row, width, frame, commas = found
    columns = [_cleaned(frame[name].to_numpy(object)) for name in frame]
    filled = np.array([column != "" for column in columns])
    keep = filled.max(axis=0)
    for i in np.flatnonzero(filled[0] & (filled.sum(axis=0) == 1)):
        keep[i] = not columns[0][i].startswith("#")
    keep[0] = False
    if not keep.any():
        raise InputError(f"{source} has no rows below its header")
    rows = header_row + np.arange(len(keep))
    for i in np.flatnonzero(filled[width:].any(axis=0))[:1]:
        raise InputError(f"{source}, row {rows[i]} has more cells than the header")
    used = [column for column, some in zip(columns, filled.max(axis=1), strict=True) if some]
    return Table.of(source, [c[0] for c in used], [c[keep] for c in used], rows[keep], commas)


def _cleaned(cells: np.ndarray) -> np.ndarray:
    """Without outer spaces, or the apostrophe that `write_csv` puts before a formula."""
    stripped = np.fromiter(map(str.strip, cells), object, len(cells))
    if "'" not in (text := "".join(stripped)) and text.isascii():
        return stripped
    guard = re.compile(f"{_CELL_START}'{_FORMULA}")
    return np.array([unicodedata.normalize("NFC", guard.sub("", cell)) for cell in stripped], object)


def _header_index(rows: Iterable[list[str]], is_header: IsHeader) -> int | None:
    for i, row in enumerate(itertools.islice(rows, MAX_TITLE_ROWS)):
        if len(row) <= MAX_COLUMNS and any(cells := [cell.strip() for cell in row]) and is_header(cells):
            return i
    return None


def _check_cells(source: str, rows: int, columns: int, limit: int) -> None:
    if columns > MAX_COLUMNS or rows * columns > limit // 4:
        raise InputError(
            f"{source} has {rows:,} rows or more of {columns:,} columns; "
            f"the limits are {limit // 4:,} cells and {MAX_COLUMNS:,} columns"
        )


def _from_text(data: bytes, source: str, is_header: IsHeader, limit: int) -> _Found | None:
    with text_of(data, source) as text:
        lines = text.read(_MAX_LINE).split("\n")[: 2 * MAX_TITLE_ROWS]
        try:
            # Commas come last, since files with the other separators hold decimal commas.
            splits = {s: [_split(line, s) for line in lines] for s in "\t;|,"}
            headers = {
                s: i for s, rows in splits.items() if (i := _header_index(rows, is_header)) is not None
            }
            if not headers:
                return None
            separator = min(headers, key=lambda s: (len(splits[s][headers[s]]) == 1, headers[s]))
            start = headers[separator]
            width = max(map(len, splits[separator][start:]))
            _check_cells(source, max(data.count(b"\n"), data.count(b"\r")), width, limit)
            text.seek(0)
            for _ in range(start):
                text.readline()
            frame = pd.read_csv(
                text,
                sep=separator,
                names=range(width),
                dtype=object,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
            )
        except (csv.Error, pd.errors.ParserError) as error:
            raise InputError(f"{source} is not a well-formed table: {str(error).strip()}") from None
    return start + 1, len(splits[separator][start]), frame, separator == ","


def _split(line: str, separator: str) -> list[str]:
    return (
        next(csv.reader([line], delimiter=separator, skipinitialspace=True)) if separator in line else [line]
    )


def _from_workbook(
    data: bytes, source: str, is_header: IsHeader, limit: int, sheet: str | None
) -> _Found | None:
    import openpyxl

    found = {}
    try:
        unpacked = sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist())
        _check_size(f"{source}, unpacked,", unpacked, limit)
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which do not matter
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            if sheet is not None and sheet not in book.sheetnames:
                raise InputError(f"{source} has no sheet {sheet!r}, only {book.sheetnames}")
            for page in book.worksheets if sheet is None else [book[sheet]]:
                if (start := _header_index(_sheet_rows(page, source, limit), is_header)) is not None:
                    found[page.title] = start + 1, list(_sheet_rows(page, source, limit))[start:]
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise InputError(f"{source} is not a readable .xlsx workbook: {error}") from None
    if len(found) > 1:
        raise InputError(
            f"{source} has a table on each of the sheets {list(found)}: keep one, or give `sheet`"
        )
    for header_row, rows in found.values():
        return header_row, MAX_COLUMNS, pd.DataFrame(rows, dtype=object).fillna(""), False
    return None


def _sheet_rows(page: Any, source: str, limit: int) -> Iterator[list[str]]:
    page.reset_dimensions()
    width = 1
    for count, row in enumerate(page.iter_rows(), 1):
        width = max(width, len(row))
        _check_cells(source, count, width, limit)
        yield [
            f"{as_cell(round(100 * cell.value, 12))}%"
            if isinstance(cell.value, int | float) and "%" in cell.number_format
            else as_cell(cell.value)
            for cell in row
        ]


def as_cell(value: Any) -> str:
    """A typed value as text that reads only one way."""
    if isinstance(value, datetime.date):
        return value.isoformat()[:10]
    text = "" if value is None else str(value)
    return text + "0" if isinstance(value, float) and re.fullmatch(TWO_WAYS, text) else text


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
