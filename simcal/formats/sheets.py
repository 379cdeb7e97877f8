"""A file's bytes as sheets of text cells: delimited text, workbooks, Parquet and DataFrames."""

import contextlib
import csv
import datetime
import gzip
import io
import itertools
import os
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import chardet
import numpy as np
import pandas as pd

from simcal.errors import InputError
from simcal.formats.cells import TWO_WAYS

MAX_BYTES = 100 * 10**6
MAX_COLUMNS = 25_000
MAX_TITLE_ROWS = 50
_MAX_LINE = 2 * 10**6
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252", "gb18030", "cp932")

PathLike = str | os.PathLike[str]
IsHeader = Callable[[list[str]], int]
Rows = list[list[str]]


class Sheet(NamedTuple):
    top: Rows
    """The first rows, among which the header is looked for."""
    columns: Callable[[int], list[np.ndarray]]
    """Reads all the cells from a row on."""
    separator: str = ""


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


def _check_cells(source: str, rows: int, columns: int, limit: int) -> None:
    if columns > MAX_COLUMNS or rows * columns > limit // 4:
        raise InputError(
            f"{source} has {rows:,} rows or more of {columns:,} columns; "
            f"the limits are {limit // 4:,} cells and {MAX_COLUMNS:,} columns"
        )


def text_of(data: bytes, source: str) -> str:
    """With every kind of line end as a newline."""
    encoding = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise InputError(f'{source} is not text, a workbook or Parquet: save it as "CSV UTF-8" or as .xlsx')
    with _reading(source, "text file"):
        return io.TextIOWrapper(io.BytesIO(data), encoding).read()


@contextlib.contextmanager
def _reading(source: str, kind: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which do not matter
            yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # the libraries pass on whatever their zip, XML and binary parsers raise
        raise InputError(f"{source} is not a well-formed {kind}: {str(error).strip()}") from None


def header_index(rows: Rows, is_header: IsHeader) -> int | None:
    """The first of the rows that look most like a header."""
    scores = [len(row) <= MAX_COLUMNS and any(row) and is_header(row) for row in rows]
    return scores.index(max(scores)) if any(scores) else None


def is_text(data: bytes) -> bool:
    return data[:4] not in _BINARY


def sheets_of(data: bytes | pd.DataFrame, source: str, is_header: IsHeader, limit: int) -> dict[str, Sheet]:
    """By name. A file that is not a workbook has one sheet, named ""."""
    if isinstance(data, pd.DataFrame):
        return _frame(data)
    if is_text(data):
        return {"": _delimited(text_of(data, source), source, is_header, limit)}
    kind, read = _BINARY[data[:4]]
    with _reading(source, kind):
        return read(data, source, limit)


def _delimited(text: str, source: str, is_header: IsHeader, limit: int) -> Sheet:
    """The separator is the one that shows a header."""
    lines = text[:_MAX_LINE].split("\n")[: 2 * MAX_TITLE_ROWS]

    def split(line: str, separator: str) -> list[str]:
        cells = (
            next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            if separator in line
            else [line]
        )
        return [cell.strip() for cell in cells]

    def rank(separator: str) -> tuple[int, int]:
        rows = splits[separator]
        if (start := header_index(rows[:MAX_TITLE_ROWS], is_header)) is None:
            return 2, -max(map(len, rows))
        return len(rows[start]) == 1, start

    def columns(start: int) -> list[np.ndarray]:
        width = max(map(len, splits[separator][start:]))
        _check_cells(source, text.count("\n"), width, limit)
        body = io.BytesIO(text[sum(map(len, lines[:start])) + start :].encode())
        options: dict[str, Any] = {"na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
        with _reading(source, "table"):
            frame = pd.read_csv(body, sep=separator, names=range(width), dtype=object, **options)
        return [frame[name].to_numpy(object) for name in frame]

    with _reading(source, "table"):
        # Commas come last, since files with the other separators hold decimal commas.
        splits = {each: [split(line, each) for line in lines] for each in "\t;|,"}
    separator = min(splits, key=rank)
    return Sheet(splits[separator][:MAX_TITLE_ROWS], columns, separator)


def as_cell(value: Any, number_format: str = "") -> str:
    """A typed value as text that reads only one way."""
    if isinstance(value, str):
        return value
    if value is None or value is pd.NA or value is pd.NaT or (isinstance(value, float) and np.isnan(value)):
        return ""
    if isinstance(value, datetime.date):
        return value.isoformat().removesuffix("T00:00:00")
    if "%" in number_format and isinstance(value, int | float):
        # A sign in quotation marks or after a backslash is only text, and the number is shown as it is.
        is_scaled = "%" in re.sub(r'"[^"]*"|\\.', "", number_format)
        return as_cell(round(100 * value, 12) if is_scaled else value) + "%"
    text = str(value).removesuffix(".0")
    return text + "0" if re.fullmatch(TWO_WAYS, text) else text


def _frame(frame: pd.DataFrame) -> dict[str, Sheet]:
    levels = [frame.index.get_level_values(i) for i in range(frame.index.nlevels)]
    parts = [(each.name, each) for each in levels if not isinstance(each, pd.RangeIndex) or each.name]
    columns = [
        np.array([as_cell(title), *map(as_cell, values.tolist())], object)
        for title, values in (*parts, *frame.items())
    ]
    top = [
        [cell.strip() for cell in row]
        for row in zip(*(each[:MAX_TITLE_ROWS] for each in columns), strict=True)
    ]
    return {"": Sheet(top, lambda start: [each[start:] for each in columns])}


def _parquet(data: bytes, source: str, limit: int) -> dict[str, Sheet]:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(io.BytesIO(data))
    _check_cells(source, file.metadata.num_rows, file.metadata.num_columns, limit)
    return _frame(file.read().to_pandas())


def _sheet(rows: Callable[[], Iterable[list[str]]], source: str, limit: int) -> Sheet:
    def columns(start: int) -> list[np.ndarray]:
        found, width = [], 1
        with _reading(source, "workbook"):
            for row in rows():
                found.append(row)
                _check_cells(source, len(found), width := max(width, len(row)), limit)
        return [np.array(each, object) for each in itertools.zip_longest(*found[start:], fillvalue="")]

    return Sheet(
        [[cell.strip() for cell in row] for row in itertools.islice(rows(), MAX_TITLE_ROWS)], columns
    )


def _xlsx(data: bytes, source: str, limit: int) -> dict[str, Sheet]:
    import openpyxl

    archive = zipfile.ZipFile(io.BytesIO(data))
    _check_size(f"{source}, unpacked,", sum(member.file_size for member in archive.infolist()), limit)
    book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
    for name in archive.namelist():
        # openpyxl shows such a cell as empty. A formula whose saved value is an empty text has t="str".
        if found := "worksheets/" in name and _UNSAVED.search(archive.read(name)):
            raise InputError(
                f"{source} has a formula with no saved value in cell {found[1].decode()}: "
                "open the workbook in a spreadsheet program and save it again"
            )

    def sheet(page: Any) -> Sheet:
        page.reset_dimensions()
        return _sheet(
            lambda: ([as_cell(cell.value, cell.number_format or "") for cell in row] for row in page.rows),
            source,
            limit,
        )

    return {page.title: sheet(page) for page in book.worksheets}


def _xls(data: bytes, source: str, limit: int) -> dict[str, Sheet]:
    import xlrd

    book = xlrd.open_workbook(
        file_contents=data, formatting_info=True, ragged_rows=True, logfile=io.StringIO()
    )

    def text(cell: Any) -> str:
        if cell.ctype == xlrd.XL_CELL_DATE:
            return as_cell(xlrd.xldate_as_datetime(cell.value, book.datemode))
        if cell.ctype == xlrd.XL_CELL_ERROR:
            return xlrd.error_text_from_code[cell.value]
        style = book.format_map.get(book.xf_list[cell.xf_index].format_key)
        return as_cell(cell.value, (style and style.format_str) or "")

    def sheet(page: Any) -> Sheet:
        return _sheet(lambda: ([*map(text, row)] for row in page.get_rows()), source, limit)

    return {page.name: sheet(page) for page in book.sheets()}


_UNSAVED = re.compile(rb'<c r="(\w+)"(?![^<>]*t="str")[^<>]*><f(?:[^<>]*/>|[^<>]*>[^<]*</f>)(?!<v>[^<])')
_BINARY = {
    b"PK\x03\x04": ("workbook", _xlsx),
    b"\xd0\xcf\x11\xe0": ("workbook", _xls),
    b"PAR1": ("Parquet file", _parquet),
}
