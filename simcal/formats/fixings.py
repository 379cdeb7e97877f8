"""Past closes: a column for each underlying, a row for each close, a download, or ORE's lines."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Unpack

import numpy as np
import pandas as pd

from simcal.errors import InputError
from simcal.files import PathLike
from simcal.formats.cells import key, letters, listed
from simcal.formats.column import Column
from simcal.formats.layout import Layout, TableOptions
from simcal.formats.sheets import read_bytes, sheet_of_lines
from simcal.formats.table import Table, find_tables, has_title, only_table, table_of
from simcal.trades.closes import is_rate

_DATES = (
    "date fixing_date day observation_date trade_date trading_date as_of_date datetime timestamp time_period"
)
_NAMES = "underlying name ticker symbol index_name index_id"
_CLOSES = "fixing close closing_price close_price close/last px_last last last_price settle settlement spot "
_CLOSES += "price value fixing_value index_value"
# What a download shows beside the close.
_BESIDE = re.compile(r"(px)?(open|high|low|volume|vol|change|adj(usted)?close)(price)?")
_NEEDS = 'give `columns`, as in {"date": "TITLE", "fixing": "TITLE"}'
# ORE names an equity EQ-ACME and an FX rate FX-ECB-EUR-USD. Its other indices are mostly interest rates.
_ORE_PRICE = re.compile(r"(?:EQ|COMM)-(.+)|FX-.+-(\w{3}-\w{3})", re.IGNORECASE)
_ORE_TERM_RATE = re.compile(r"([A-Z]{3})-(?!CMS-).+-(\d+[WMY])", re.IGNORECASE)  # a CMS is a swap rate
_ORE_TITLES = ["date", "underlying", "fixing"]


def read_fixings(
    path: PathLike, underlying: str | None = None, **options: Unpack[TableOptions]
) -> pd.DataFrame:
    """Read closes, and return them with a row per date and a column per underlying.

    With `underlying` the result is one series under that name: the file's only one, or the one of that
    name. `columns` may name the `date`, `underlying` and `fixing`. See docs/tables.md.
    """
    layout = Layout.of(options, ("date", "underlying", "fixing"), "fixing")
    table, is_ore = _table(path, layout)
    if is_ore and len(prices := _named(table, _ORE_PRICE)):
        table = prices
    return _closes(table, path, underlying)


def _closes(table: Table, path: PathLike, underlying: str | None = None) -> pd.DataFrame:
    # Under titles in another language, several columns may be the open, the high and the low of one series.
    guesses = [
        each for each in table.columns if each.is_dated and (len(table.columns) == 2 or not each.title)
    ]
    dates = table.find(_DATES) or next(iter(guesses), None)
    if dates is None:
        raise InputError(f"{path} needs a column of dates: {_NEEDS}; its header is {table.header}")
    series = _series(table, dates)
    if underlying is not None and series:
        underlying = str(underlying)  # a ticker may be a number
        chosen = list(series) if len(series) == 1 else _meaning(underlying, series)
        if len(chosen) != 1:
            how = '`row` as "NAME"' if table.find(_NAMES) else '`columns` as {"fixing": "NAME"}'
            raise InputError(
                f"{path} does not show which series is {underlying}: give {how} with one of {listed(series)}"
            )
        series = {underlying: series[chosen[0]]}
    parts, is_filled = [], np.full(len(table), False)
    for rows, column in series.values():
        is_filled[rows] |= column.cells[rows] != ""  # a footnote has no date, and no close either
    days = np.full(len(table), np.datetime64("NaT", "D"))
    days[is_filled] = dates[is_filled].dates()
    for name, (rows, column) in series.items():
        closes = column[rows].numbers()
        column[rows].require(
            ~(closes <= 0) | is_rate(name),
            f"must be above 0. If this is no close, pick a series by `underlying`, or {_NEEDS}",
        )
        parts.append(pd.DataFrame({"date": days[rows], "underlying": name, "close": closes}))
    if not parts or (found := pd.concat(parts).dropna().drop_duplicates()).empty:
        raise InputError(f"{path} has no closes: {_NEEDS}; its header is {table.header}")
    for date, name, _ in found[found.duplicated(["date", "underlying"])].to_numpy()[:1]:
        raise InputError(
            f"{path} has two different fixings of {name} on {date:%Y-%m-%d}: keep one close a day. "
            'If a column tells them apart, give `columns` as {"underlying": "TITLE"}, '
            'or `row` as {"TITLE": "VALUE"}'
        )
    return found.pivot(index="date", columns="underlying", values="close")


def read_ore_fixings(paths: Sequence[PathLike]) -> pd.DataFrame:
    """Read the closes in files of ORE's lines, and the term rates: EUR-EURIBOR-6M is the roll's "EUR 6M".

    A day on which two indices of one currency and tenor differ is left out.
    """
    closes, rates = [], list[tuple[np.datetime64, str, float]]()
    for path in paths:
        table, is_ore = _table(path, Layout.of({}, tuple(_ORE_TITLES), "fixing"))
        if is_ore:
            if len(own := _named(table, _ORE_TERM_RATE)):
                short = (_ORE_TERM_RATE.sub(r"\1 \2", name).upper() for name in own.need(_NAMES).cells)
                rates += zip(own.need(_DATES).dates(), short, own.need(_CLOSES).numbers(), strict=True)
            if not len(table := _named(table, _ORE_PRICE)):
                continue  # rates may be negative, which closes may not
        closes.append(_closes(table, path))
    found = pd.DataFrame(rates, columns=_ORE_TITLES).drop_duplicates()
    found = found.drop_duplicates(["date", "underlying"], keep=False)
    by_day = found.pivot(index="date", columns="underlying", values="fixing")
    return functools.reduce(pd.DataFrame.combine_first, [*closes, by_day])


def under_names(closes: pd.DataFrame, underlyings: Collection[str]) -> pd.DataFrame:
    """Return the closes with each series under the one of the `underlyings` that it stands for."""
    if len(underlyings) == len(closes.columns) == 1 and has_title(closes.columns, _CLOSES):
        return closes.set_axis(list(underlyings), axis=1)
    found = {name: _meaning(name, closes.columns) for name in underlyings}
    for name in [name for name in underlyings if name.casefold() not in map(str.casefold, closes.columns)]:
        # ORE takes an FX index in either direction.
        turned = [x for x in _meaning(name[3:] + name[:3], closes.columns) if x.upper().startswith("FX-")]
        if len(turned) == 1 and not found[name] and name[3:] + name[:3] not in underlyings:
            closes = closes.assign(**{name: 1 / closes[turned[0]]})
    return closes.rename(
        columns={each[0]: name for name, each in found.items() if len(each) == 1 and each[0] not in found}
    )


def _meaning(underlying: str, names: Iterable[str]) -> list[str]:
    """Return the names that are the underlying's in any letter case, or else ORE's for it."""
    return [name for name in names if name.casefold() == underlying.casefold()] or [
        name
        for name in names
        if (ore := _ORE_PRICE.fullmatch(name)) and letters(ore[1] or ore[2]) == letters(underlying)
    ]


def _named(table: Table, pattern: re.Pattern[str]) -> Table:
    """Return those of ORE's lines whose index has a name of this pattern."""
    return table[table.need(_NAMES).map(lambda name: bool(pattern.fullmatch(name)), bool)]


def _table(path: PathLike, layout: Layout) -> tuple[Table, bool]:
    """Return the file's table, and whether it is made of ORE's lines."""
    data, source = read_bytes(path), str(path)
    if lines := sheet_of_lines(data, source, _ORE_TITLES):
        return table_of(lines, source, layout), True

    def is_header(row: list[str]) -> int:
        is_data = any(re.fullmatch(r"[\d\W]+", cell) and cell != "%" for cell in row[:2])
        return 0 if is_data or len(row) < 2 else 1 + 2 * has_title(row, _DATES) + has_title(row, _CLOSES)

    tables = find_tables(data, source, is_header, lambda _: "a row of titles, such as date,close", layout)
    return only_table(tables, source), False


def _series(table: Table, dates: Column) -> dict[str, tuple[np.ndarray, Column]]:
    """Return each series by its name, as some rows of a column."""
    closes, everywhere = table.find(_CLOSES), np.arange(len(table))
    if (names := table.find(_NAMES)) is not None:
        if closes is None:
            raise InputError(
                f"{table.source} needs a column of closes: {_NEEDS}; its header is {table.header}"
            )
        names.require((names.cells != "") | (closes.cells == ""), "is missing: give each row its underlying")
        groups = pd.Series(everywhere).groupby(names.map(str.casefold)).indices
        # A name in two letter cases is one series, under its usual spelling.
        return {pd.Series(names.cells[rows]).mode()[0]: (rows, closes) for rows in groups.values()}
    numeric = [each for each in table.columns if each.is_numeric and each.title != dates.title]
    beside = [each for each in numeric if _BESIDE.fullmatch(key(each.title))]
    # LOW, OPEN and SPOT are tickers too, so one such title does not make a file a download of one series.
    if closes and (closes.name or (beside and key(closes.title) != "spot")):
        return {closes.title: (everywhere, closes)}
    if not any(each.title for each in numeric):
        # yfinance writes the field and the ticker in two rows above the row that has only the title Date.
        is_close = {each: [key(cell) == "close" for cell in each.above[:2]] for each in numeric}
        return {
            each.above[marks.index(False)]: (everywhere, each)
            for each, marks in is_close.items()
            if sorted(marks) == [False, True]
        }
    if len(beside) > 2 or len(beside) == len(numeric) > 1:
        raise InputError(f"{table.source} needs a column of closes: {_NEEDS}; its header is {table.header}")
    titled = [table.layout.decoded("fixing", each) for each in numeric if each.title]
    if len({each.title for each in titled}) < len(titled):
        raise InputError(
            f"{table.source} has two columns with one title: rename one; they are {table.header}"
        )
    return {each.title: (everywhere, each) for each in titled}
