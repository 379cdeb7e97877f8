"""Trades from a table, or from ORE's portfolio XML."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from simcal.errors import InputError
from simcal.files import PathLike
from simcal.formats.bad_trades import BadTrade
from simcal.formats.cells import MISSING, Spelling, as_cell, key, listed
from simcal.formats.column import TIME_UNITS, Column
from simcal.formats.faults import Faults
from simcal.formats.layout import Layout, TableOptions, titled
from simcal.formats.sheets import other_format, read_bytes
from simcal.formats.table import Table, find_tables, only_table
from simcal.formats.trade_rows import FIELDS, TradeReader, is_remark
from simcal.market.curves import Market
from simcal.trades.netting import NettingSet
from simcal.trades.portfolio import MAX_TRADES, Portfolio
from simcal.trades.trades import Trade

_OTHER_UNIT = re.compile(r"[(\[].*(000|thousand|million|\b(k|m[mn]?)\b)", re.IGNORECASE)
_ONE_TIME = ("expiry", "start", "premium_date")
_END_OF_BARE_NUMBER = re.compile(r"(?<=\d)\.?(?![.,]?\d| ?%| ?bp)")


def read_portfolio(path: PathLike, netting_sets: Sequence[NettingSet] = (), **options: Any) -> Portfolio:
    """Read a portfolio from a table with a trade on each row. One error lists all the rows that are wrong.

    The columns are `id`, `type` and the fields of the trade classes; an empty cell takes the default.
    A list, such as fixings, is one cell with spaces between its items. `options` are those of every table
    (docs/tables.md), `ignore` with the titles of columns to leave out, and the keywords of `Portfolio`.

    The file may also be ORE's portfolio XML, whose FX trades need day 0's `market`.

    `netting_sets` give the credit and margin terms of the sets that the trades name.
    """
    reading = {
        name: options.pop(name)
        for name in (*TableOptions.__annotations__, "ignore", "market")
        if name in options
    }
    trades = read_trades(path, netting_sets=[each.id for each in netting_sets], **reading)
    return Portfolio(trades, netting_sets, **options)


def read_trades(
    path: PathLike,
    *,
    ignore: str | Sequence[str] = (),
    market: Market | Mapping[str, Market] | None = None,
    only: Collection[str] | None = None,
    **options: Any,
) -> list[Trade]:
    """Read the trades in a file. `options` are those of every table, and those of `trades_from_rows`.

    If `only` some netting sets are wanted, rows that name another may be skipped, which saves their time.
    """
    reading = {name: options.pop(name) for name in TableOptions.__annotations__ if name in options}
    layout, source = Layout.of(reading, list(dict.fromkeys(FIELDS.values()))), str(path)

    data = read_bytes(path)
    if (other := other_format(data)) and other[0] == "XML":
        if layout.row is not None:
            raise InputError(f"{path} is XML and no table, so `row` cannot pick its trades: leave that out")
        return _ore_trades(path, market, TradeReader(source, Spelling([]), **options))

    def is_header(row: list[str]) -> int:
        found = {FIELDS.get(key(title)) for title in row} - {None}
        return len(found) * (len(found) > 1)

    needs = (
        'the columns id, type, expiry and the fields of each type: name them as in `columns` {"id": "TITLE"}'
    )
    table = only_table(find_tables(data, source, is_header, lambda _: needs, layout), source)
    if len(table) > MAX_TRADES:
        raise InputError(f"{path} has {len(table):,} trades; the limit is {MAX_TRADES:,}")
    book = TradeReader(source, table.columns[0].spelling, **options)
    fields = _fields(
        table,
        [str(each) for each in ignore]
        if isinstance(ignore, list | tuple | set)
        else [str(ignore)] * bool(ignore),
        book.faults,
    )
    homes = dict(fields).get("netting_set", dict(fields).get("counterparty", [""] * len(table)))
    wanted = {"", *(each.casefold() for each in only or ())}
    for row, home, *values in zip(table.columns[0].rows, homes, *(cells for _, cells in fields), strict=True):
        if only is None or home.casefold() in wanted:
            book.add(zip((title for title, _ in fields), values, strict=True), int(row))
    return book.finished()


def _ore_trades(
    path: PathLike, market: Market | Mapping[str, Market] | None, book: TradeReader
) -> list[Trade]:
    """Read ORE's XML, and check its trades against the names and the date that the `book` knows."""
    from simcal.formats.ore import read_ore_trades

    found = read_ore_trades(path, market=market or None)
    book.log.bad += [BadTrade(id, "", book.source, None, reason) for id, reason in found.left_to_ore.items()]
    for trade in found.trades:
        book.add_built(trade)
    return book.finished()


def _fields(table: Table, ignore: Sequence[str], faults: Faults) -> list[tuple[str, np.ndarray]]:
    """Return the field and the cells of each column that counts. An unknown column is one of the `faults`."""
    titles, named = [column.title for column in table.columns], table.layout.columns
    ignored = {place for title in ignore for place in titled(title, titles)}
    has_id = "id" in named or any(FIELDS.get(key(title)) == "id" for title in titles)
    found, unknown = list[tuple[str, np.ndarray]](), []
    for place, column in enumerate(table.columns):
        name = column.name or FIELDS.get(key(column.title), "")
        # A value for every row must not silently replace a column that says otherwise.
        if name in named and named[name].is_constant and not column.name and place not in ignored:
            raise InputError(
                f"{table.source} has a column {column.title!r}, but `columns` gives every row's {name}: "
                "take that out, or `ignore` the column"
            )
        is_displaced = place in ignored or name in named or (has_id and not column.title)
        if not column.name and (is_displaced or not (name or holds_data(column))):
            continue
        if name:
            found.append((name, _with_units(table.layout.decoded(name, column), name)))
        else:
            unknown.append(column.title)
    if unknown:
        faults.found.append(
            f"{table.source}: no trade has a field {listed(map(repr, unknown))}. Name such a column, as in "
            f'`columns` {{"FIELD": "{unknown[0]}"}}, '
            f"or leave it out with `ignore` {json.dumps(unknown, ensure_ascii=False)}"
        )
    if lacking := [name for name in ("id", "type", "expiry") if name not in dict(found)]:
        faults.found.append(
            f"{table.source} has no column for {' or '.join(lacking)}: name it, as in `columns` "
            f'{{"{lacking[0]}": "TITLE"}}, or give every row\'s value, as in {{"type": "=european"}} or '
            '{"id": "=T{row}"}. '
            f"Its header is {table.header}"
        )
        faults.refuse()
    return found


def holds_data(column: Column) -> bool:
    """Return whether a column of an unknown title holds something other than remarks."""
    return not is_remark(column.title) and any(cell.lower() not in MISSING for cell in set(column.cells))


def refuse_other_unit(column: Column, name: str) -> None:
    """Refuse a title that speaks of thousands or millions, unless the user has named the column."""
    if _OTHER_UNIT.search(column.title) and not column.name:
        raise InputError(
            f"{column.source}: {column.title!r} is not in plain units: give its factor, as in `columns` "
            f'{{"{name}": "{column.title} * 1000"}}'
        )


def _with_units(column: Column, name: str) -> np.ndarray:
    """Return the cells with the column's factor applied, and its unit written after each bare number."""
    unit = column.unit
    if column.scale not in (None, 1):
        column = column.holding([as_cell(float(f"{each:.15g}")) for each in column.numbers()])
        unit = "" if unit == "%" or column.given_unit == "bp" else unit
    else:
        refuse_other_unit(column, name)
    if unit in ("%", "bp"):
        return column.map(lambda cell: _END_OF_BARE_NUMBER.sub(unit, cell))
    if unit not in TIME_UNITS[:-1] or unit[:-1] in name:
        return column.cells
    if name not in _ONE_TIME:
        raise InputError(
            f"{column.source}: take the {unit} out of {column.title!r}, and write tenors such as 6M"
        )
    return column.map(lambda cell: cell + unit[0].upper() * bool(re.fullmatch(r"\d{1,5}([.,]\d+)?", cell)))
