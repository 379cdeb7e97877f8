"""Every layout of a quote file, brought to a long table with one quote a row."""

import contextlib
import dataclasses
import re

import numpy as np
import pandas as pd

from simcal.errors import InputError
from simcal.formats.cells import key, letters
from simcal.formats.column import Column, stacked
from simcal.formats.layout import Layout
from simcal.formats.quotes.titles import (
    EXPIRIES,
    STRIKES,
    VALUES,
    Columns,
    named_columns,
    names_in,
    usual_role,
)
from simcal.formats.quotes.vendors import VENDORS, Vendor, groups_of
from simcal.formats.table import Table, find_tables, only_table

_LABEL = re.compile(r"[+-]?\d.{0,24}|atm.{0,4}|dns|(rr|bf|fly).?\d.{0,3}|[a-z]{3,9} \d\d?,? \d{4}", re.I)
_DATED = re.compile(r"(\d+ ?[dwmy])+|o/?n|\d{8}|.*\d[-/. ]\w+[-/. ]\d.*|.* \d{4}", re.IGNORECASE)
_DATE_IN_TEXT = re.compile(
    r"(?<!\d)(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](?:\d\d?|[A-Za-z]{3,9})[-/. ]\d\d(?:\d\d)?"
    r"|[A-Za-z]{3,9} \d\d?,? \d{4})(?!\d)"
)
_PARTS = {"mid": "vol", "bid": "bid_vol", "ask": "ask_vol"}
_NO_VENDOR = Vendor("", "", {})
_LACKS = {
    (*STRIKES, "label", "contract"): "a column for the strike (--column strike=TITLE)",
    VALUES: "a column for the vol or price, or for the bid and ask (--column vol=TITLE)",
    (*EXPIRIES, "contract"): "a column for the expiry (--column expiry=TITLE) or, if all rows have one, "
    "`expiry` (--expiry) and `date` (--date)",
}


def table_columns(
    data: bytes | pd.DataFrame, source: str, layout: Layout, expiry: str | None, notes: list[str]
) -> Columns:
    """Find the quote table in a file, and return its columns by the names in TITLES."""

    def is_header(row: list[str]) -> int:
        if any(each.wrote(row) for each in VENDORS):
            return 3
        names = names_in(row)
        if names & {*STRIKES, "contract"} and (names & {*EXPIRIES, *VALUES} or (expiry and len(row) > 1)):
            return 2 + bool(names & {*VALUES})
        return _is_matrix(row, names)

    def missing(row: list[str]) -> str:
        return _lacking(names_in(row) | ({"expiry"} if expiry else set()))

    tables = find_tables(data, source, is_header, missing, layout)
    by_part = {_PARTS.get(key(name)): table for name, table in tables.items()}
    if len(by_part) < 2 or None in by_part:
        by_part = {"vol": only_table(tables, source)}
    table = by_part.get("vol") or next(iter(by_part.values()))
    header = [column.title for column in table.columns]
    vendor = next((each for each in VENDORS if each.wrote(header)), _NO_VENDOR)
    notes += [f"The layout is that of {vendor.name}."] * bool(vendor.name)
    columns = named_columns(table, vendor.titles)
    if not columns.keys() & {*EXPIRIES, "contract"} and (headings := _expiries_in_headings(table)):
        columns = named_columns(dataclasses.replace(table, columns=[*table.columns, headings]), vendor.titles)
    if "root" in columns and not columns["root"].cells.any():
        del columns["root"]
    try:
        vendor.adapt(table, columns)
    except KeyError as name:
        raise InputError(f"{source} looks like {vendor.name}, but has no column for {name}") from None
    has_quote_a_row = columns.keys() & {*STRIKES, "contract"} and columns.keys() & VALUES
    if not has_quote_a_row and _is_matrix(header, {*columns}):
        columns = _from_matrices({str(name): each for name, each in by_part.items()}, columns, notes)
    else:
        only_table(tables, source)
    columns = _from_symbols(columns) | columns
    columns.pop("contract", None)
    like = next(iter(columns.values()), table.columns[0])
    if expiry and not columns.keys() & EXPIRIES:
        columns["expiry"] = like.holding(expiry, "`expiry`")
    if lacks := _lacking({*columns}):
        raise InputError(f"{source} needs {lacks}; its header is {table.header}")
    stated = _stated_outside(table, like)
    if "last_trade" in columns and not stated.keys() & {"stated_date"}:
        stated |= _constant_date(table, like)
    return stated | columns


def _expiries_in_headings(table: Table) -> Column | None:
    """Return the expiry of each row, where a row of its own with one date in it heads each group of rows."""
    cells = np.array([column.cells for column in table.columns if not column.title.startswith("`")])
    is_heading = (cells != "").sum(axis=0) == 1
    dates = [{*_DATE_IN_TEXT.findall("".join(row))} for row in cells.T[is_heading]]
    if not is_heading[0] or any(len(each) != 1 for each in dates):
        return None
    found = np.array([each.pop() for each in dates], object)[np.cumsum(is_heading) - 1]
    return table.columns[0].holding(np.where(is_heading, "", found), "expiry")


def _constant_date(table: Table, like: Column) -> Columns:
    """Return day 0, if one date stands on every row under a title that is not known, as "Effective Date"."""
    found = {
        column.cells[0]: column.title
        for column in table.columns
        if column.is_dated and len(set(column.cells)) == 1 and not (column.name or usual_role(column.title))
        if not re.search("ex|matur|settl|last|first|list|div|earn|deliver", column.title.lower())
    }
    return {"stated_date": like.holding(*found.popitem())} if len(found) == 1 else {}


def _lacking(names: set[str]) -> str:
    return ", and ".join(advice for group, advice in _LACKS.items() if not names & {*group})


def _is_matrix(row: list[str], names: set[str]) -> bool:
    """Tell whether a header lists strikes or expiries after a corner. `names` are its titles' roles."""
    labels = [i for i, title in enumerate(row) if _LABEL.fullmatch(title)]
    if len(labels) < 2 or (labels[0] == 0 and not names & {*EXPIRIES}):
        return False
    corner = [title for title in row[: labels[0]] if title]
    return not corner or any(map(_axes, corner)) or bool(names & {*EXPIRIES})


def _axes(corner: str) -> list[str]:
    """List the axes that a corner title such as "expiry / strike" names."""
    titles = [corner] if usual_role(corner) else re.split(r"[/\\|]| x | by | vs\.? ", corner, maxsplit=1)
    return [role.name for role in map(usual_role, titles) if role and role.name in (*EXPIRIES, *STRIKES)]


def _from_matrices(tables: dict[str, Table], beside: Columns, notes: list[str]) -> Columns:
    """Merge the matrices of mids, bids and asks into one long table.

    They may have a sheet each, or stand under each label in a second row of titles.
    """
    first = tables.get("vol") or next(iter(tables.values()))
    second_row = [letters(c.cells[0]) if _LABEL.fullmatch(c.title or "0") else "" for c in first.columns]
    if {*second_row} & {*_PARTS} and {*second_row} <= {*_PARTS, "spread", ""}:
        titles = pd.Series([column.title or None for column in first.columns], dtype=object).ffill()
        under = [
            (part, dataclasses.replace(column, title=title if part else column.title)[1:])
            for part, column, title in zip(second_row, first.columns, titles.fillna(""), strict=True)
        ]
        tables = {
            name: dataclasses.replace(first, columns=[column for each, column in under if each in ("", part)])
            for part, name in _PARTS.items()
            if part in second_row
        }
        beside = {name: column[1:] for name, column in beside.items()}
    found = {name: _from_matrix(table, beside, name) for name, table in tables.items()}
    columns = next(iter(found.values()))
    for name, other in found.items():
        for axis in other.keys() & {"label", *STRIKES, *EXPIRIES}:
            if axis not in columns or not np.array_equal(other[axis].cells, columns[axis].cells):
                raise InputError(f"{first.source} has other expiries or strikes for bids, asks and mids")
        columns[name] = other[name]
    notes.append("Read as a matrix of vols.")
    return columns


def _from_matrix(table: Table, beside: Columns, value: str) -> Columns:
    """Unroll one matrix into a long table, with its cells named `value` and the columns `beside` repeated."""
    body = [column for column in table.columns if _LABEL.fullmatch(column.title)]
    others = [column for column in table.columns if not _LABEL.fullmatch(column.title)]
    corners = sorted((column for column in others if _axes(column.title)), key=lambda c: -len(_axes(c.title)))
    side = next(
        iter(corners or [beside[n] for n in EXPIRIES if n in beside] or [c for c in others if not c.title]),
        None,
    )
    if side is None or not body or not len(side.cells):
        raise InputError(f"{table.source} needs expiries beside its matrix; its header is {table.header}")
    start, end = table.columns.index(body[0]), table.columns.index(body[-1])
    known = {letters(column.title) for column in beside.values()}
    for i, column in enumerate(table.columns):
        is_stray = (
            column in others and column is not side and letters(column.title) not in known and column.title
        )
        if is_stray and start - 1 <= i <= end + 1 and column.cells[0][:1].isdigit():
            raise InputError(f"{table.source}: the title {column.title[:60]!r} is not a strike or an expiry")
    if any(len(column.cells) != len(side.cells) for column in beside.values()):
        raise InputError(f"{table.source} has other expiries or strikes for bids, asks and mids")
    axes = _axes(side.title)
    across = all(_DATED.fullmatch(column.title) for column in body)
    if not across and not all(map(_DATED.fullmatch, side.cells)):
        across = bool(axes) and axes[0] in STRIKES
    expiry = next((name for name in axes if name in EXPIRIES), "expiry")
    strike = next((name for name in axes if name in STRIKES), "label")
    top, down = (expiry, strike) if across else (strike, expiry)
    columns = {
        n: c for n, c in beside.items() if n not in (*VALUES, *STRIKES, "own_vol") and c.title != side.title
    }
    if across or down in beside or not columns.keys() & EXPIRIES:
        titled = dataclasses.replace(side, title=side.title if len(axes) == 1 else down)
        columns.setdefault(down, table.layout.decoded(down, titled))
    return {name: stacked([column] * len(body)) for name, column in columns.items()} | {
        top: table.layout.decoded(
            top, stacked([side.holding(c.title, top.replace("label", "strike")) for c in body])
        ),
        value: table.layout.decoded("vol", stacked(body, "vol")),
    }


def _from_symbols(columns: Columns) -> Columns:
    """Split OCC symbols such as SPXW240119C04500000 into their root, expiry, type and strike."""
    for name in ("contract", "underlying"):
        if name not in columns:
            continue
        symbols = columns[name]
        found = groups_of(symbols, r"(?:O:)?(\w{1,8}?) *(\d{6})([CP])([\d.]{1,8})")
        if (found[0] != "").any() and ((found[0] == "") == (symbols.cells == "")).all():
            cells = {"root": found[0].str.upper(), "expiry": "20" + found[1], "type": found[2]}
            if (found[3].str.len() == 8).all():
                cells["strike"] = found[3] + "e-3"
            del columns[name]
            return {each: symbols.holding(values) for each, values in cells.items()}
    return {}


def _stated_outside(table: Table, like: Column) -> Columns:
    """Find day 0 and the spot after or under their labels, above the table or on another sheet."""
    found: dict[str, set[str]] = {"date": set(), "spot": set()}
    for rows in table.around:
        cells = {(i, j): cell for i, row in enumerate(rows) for j, cell in enumerate(row[:100])}
        for (i, j), cell in cells.items():
            label, _, rest = cell.partition(":")
            if (role := usual_role(label)) and role.name in found and len(key(label)) > 2:
                below = "" if cells.get((i + 2, j)) else cells.get((i + 1, j), "")
                for value in (rest.strip(), cells.get((i, j + 1), ""), below):
                    if _is_a(role.name, value, like):
                        found[role.name].add(value)
                        break
    return {
        f"stated_{name}": like.holding(values.pop(), f"the {name} outside the table,")
        for name, values in found.items()
        if len(values) == 1
    }


def _is_a(name: str, cell: str, like: Column) -> bool:
    with contextlib.suppress(InputError):
        return bool(like.spelling.date(cell)) if name == "date" else like.spelling.number(cell) > 0
    return cell[:1].isdigit()  # it reads two ways, which is an error only if it is needed
