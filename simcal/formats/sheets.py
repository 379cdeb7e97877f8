"""A file's bytes as sheets of text cells: delimited text, workbooks, Parquet and DataFrames."""

import contextlib
import csv
import gzip
import io
import itertools
import os
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import chardet
import numpy as np
import pandas as pd

from simcal.errors import InputError
from simcal.files import PathLike, user_path
from simcal.formats.cells import as_cell

MAX_BYTES = 100 * 10**6
MAX_COLUMNS = 25_000
MAX_TITLE_ROWS = 50
_MAX_LINE = 2 * 10**6
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252", "gb18030", "cp932")

# Formats that people take for tables, by how their files begin, each with what to do instead.
_AS_CSV = 'save the table as "CSV UTF-8" or as .xlsx'
_OTHER_FORMATS = {
    r"<(?=.*(?:fpml\.org|<FpML))": ("FpML", "book its trades in a table, or in ORE's portfolio XML"),
    r"<(?=.*schemas-microsoft-com:office:spreadsheet)": ("an XML spreadsheet of Excel 2003", _AS_CSV),
    r"<(?:!doctype html|html|table)": ("a web page", f"download the data itself, or {_AS_CSV}"),
    r"<(?:\?xml|!--|(?=.*</\w))": ("XML", _AS_CSV),
    r'\[?\s*\{\s*"|\[\s*\[': ("JSON", f"load it with pandas.read_json, and {_AS_CSV}"),
    r"%PDF-": ("a PDF", _AS_CSV),
    r"8=FIXT?\.": ("a log of FIX messages", _AS_CSV),
    r"version https://git-lfs": ("a pointer of Git LFS", "fetch the file itself with `git lfs pull`"),
    r"PK.*opendocument\.spreadsheet": ("an OpenDocument spreadsheet", _AS_CSV),
    r"\x89HDF|ARROW1|\x80[\x02-\x05]": ("an HDF5, Feather or pickle file", "write it as Parquet or CSV"),
}
_LINE = re.compile(r"(\d[\d./-]{7,9})[ \t,;]+([A-Za-z][^\s,;]*)[ \t,;]+([^\s;]+?)[ \t,;]*")

IsHeader = Callable[[list[str]], int]
Rows = list[list[str]]


class Sheet(NamedTuple):
    top: Rows
    """The first rows, among which the header is looked for."""
    columns: Callable[[int], list[np.ndarray]]
    """Reads all the cells from a row on."""
    separator: str = ""
    first_row: int = 1
    """The number by which messages call the first row."""


def read_bytes(path: PathLike, limit: int = MAX_BYTES) -> bytes:
    local = user_path(path)
    try:
        _check_size(str(path), os.path.getsize(local), limit)
        with (gzip.open if local.suffix.lower() == ".gz" else open)(local, "rb") as file:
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
    """Decode a file's bytes, with every kind of line end as a newline."""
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


def find_header(rows: Rows, is_header: IsHeader) -> tuple[int, list[str]] | None:
    """Return the place and the titles of the first of the rows that look most like a header.

    Where titles take two rows, an empty one takes the cell above it.
    """
    joined = [
        [cell or upper for cell, upper in itertools.zip_longest(row, above, fillvalue="")]
        if any(row)
        else row
        for above, row in zip([[], *rows], rows, strict=False)
    ]
    candidates = [*enumerate(rows), *(each for each in enumerate(joined) if each[1] != rows[each[0]])]
    scores = [len(row) <= MAX_COLUMNS and any(row) and is_header(row) for _, row in candidates]
    return candidates[scores.index(max(scores))] if any(scores) else None


def other_format(data: bytes) -> tuple[str, str] | None:
    """Return the name of a known format that holds no table, with advice, or None."""
    start = data[:20_000].replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n").decode("latin-1")
    return next((each for mark, each in _OTHER_FORMATS.items() if re.match(mark, start, re.I | re.S)), None)


def is_text(data: bytes) -> bool:
    return data[:4] not in _BINARY


def sheets_of(data: bytes | pd.DataFrame, source: str, is_header: IsHeader, limit: int) -> dict[str, Sheet]:
    """Read a file's sheets by name. A file that is not a workbook has one sheet, whose name is empty."""
    if isinstance(data, pd.DataFrame):
        return _frame(data)
    if other := other_format(data):
        raise InputError(f"{source} is {other[0]}, which simcal does not read as a table: {other[1]}")
    if is_text(data):
        return {"": _delimited(text_of(data, source), source, is_header, limit)}
    kind, read = _BINARY[data[:4]]
    with _reading(source, kind):
        return read(data, source, limit)


def sheet_of_lines(data: bytes, source: str, titles: list[str]) -> Sheet | None:
    """Return lines of a date, a name and a value, as ORE writes them, under `titles`. Else return None."""
    if not is_text(data) or other_format(data):
        return None
    rows = [titles]
    for line in map(str.strip, text_of(data, source).split("\n")):
        if found := _LINE.fullmatch(line):
            rows.append(list(found.groups()))
        elif not line.strip(",;") or line.startswith("#"):
            rows.append([""] * 3)
        elif any(map(any, rows[1:])):
            raise InputError(f"{source}, row {len(rows)} must hold a date, a name and a value")
        else:
            return None
    is_empty = not any(map(any, rows[1:]))
    return None if is_empty else Sheet([titles], lambda _: list(np.array(rows, object).T), first_row=0)


def _delimited(text: str, source: str, is_header: IsHeader, limit: int) -> Sheet:
    """Split text into cells, by the separator under which a header shows."""
    lines = text[:_MAX_LINE].split("\n")[: 2 * MAX_TITLE_ROWS]

    def split(line: str, separator: str) -> list[str]:
        cells = (
            next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            if separator in line
            else [line]
        )
        return [cell.strip() for cell in cells]

    def rank(separator: str) -> tuple[int, ...]:
        rows = splits[separator]
        if (header := find_header(rows[:MAX_TITLE_ROWS], is_header)) is None:
            return 2, -max(map(len, rows))
        return len(header[1]) == 1, -is_header(header[1]), header[0]

    def columns(start: int) -> list[np.ndarray]:
        width = max(map(len, splits[separator][start:]))
        _check_cells(source, text.count("\n"), width, limit)
        body = io.BytesIO(text[sum(map(len, lines[:start])) + start :].encode())
        options: dict[str, Any] = {"na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
        with _reading(source, "table"):
            frame = pd.read_csv(body, sep=separator, names=range(width), dtype=object, **options)
        found = [frame[name].to_numpy(object) for name in frame]
        if '"' in text and len(frame) < text.count("\n") + (not text.endswith("\n")) - start:
            _refuse_swallowed_rows(found, separator, f"{source}, row", start + 1)
        return found

    with _reading(source, "table"):
        # Commas come last, since files with the other separators hold decimal commas.
        splits = {each: [split(line, each) for line in lines] for each in "\t;|,"}
    separator = min(splits, key=rank)
    return Sheet(splits[separator][:MAX_TITLE_ROWS], columns, separator)


def _refuse_swallowed_rows(columns: list[np.ndarray], separator: str, place: str, first_row: int) -> None:
    """Refuse a cell of several lines that holds cells of its own, as two stray quotation marks make it."""
    for column in columns:
        for i, cell in enumerate(column):
            # In a remark, a space follows the comma.
            tight = cell.count(separator) - cell.count(separator + " ")
            if "\n" in cell and (tight > 1 or cell.count(separator) >= max(len(columns) - 1, 1)):
                raise InputError(
                    f"{place} {first_row + i}: a quotation mark before {cell.splitlines()[0][:30]!r} is "
                    f"closed only {cell.count(chr(10))} lines later, which would hide those rows: remove it, "
                    "or put the cell on one line"
                )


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
    if not any(name.endswith("workbook.xml") for name in archive.namelist()):
        raise InputError(f"{source} is a zip archive, but no .xlsx workbook: unpack it, or {_AS_CSV}")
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
