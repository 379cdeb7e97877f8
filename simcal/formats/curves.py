"""Curves from tables: rates, spreads, discount factors or amounts, with their maturities down or across."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import re
from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np
import pandas as pd

from simcal.errors import InputError
from simcal.files import PathLike
from simcal.formats.cells import MISSING, TENOR, Spelling, listed, tenor_of, words, years_of
from simcal.formats.column import RATE_SIZES, SPREAD_SIZES, TIME_UNITS, Column, stacked
from simcal.formats.layout import Layout, TableOptions, how_to_pick, titled
from simcal.formats.table import Table, has_title, read_table

Maturity = str | float | datetime.date

_MATURITIES = (
    "maturity maturities tenor tenors term maturity_date ex_date expiry years time t ttm months days "
)
_MATURITIES += "pillar end_date time_to_maturity tenor_years maturity_years tenor_months tenor_days"
_DATES = "date as_of as_of_date valuation_date curve_date observation_date trade_date"
# The words in a title that show what a column holds. The first kind that has one counts.
_KINDS = {
    "recovery": "recovery",
    "upfront": "upfront puf",
    "coupon": "coupon running",
    "probability": "survival probability pd",
    "hazard rate": "hazard intensity",
    "rate": "rate rates yield yields zero ois swap",
    "discount factor": "df discount discounts discountfactor",
    "spread": "spread spreads cds",
    "amount": "amount dividend dividends",
}
# The other kinds of title under which each kind is found, as a dividend yield is under "dividend".
_ALIKE = {
    "rate": ("spread", "hazard rate", "amount", "coupon"),
    "spread": ("rate", "coupon"),
    "amount": ("rate",),
    "discount factor": ("probability",),
}
_PLAIN = "value"  # the series of the titles that are only a tenor
_TERMS = ("recovery", "coupon")
_TITLE = re.compile(rf"(.*?)((?:{TENOR.pattern})+|\d+(?:[.,]\d+)?|\bO/?N\b)(?![a-z\d])(.*)", re.IGNORECASE)
# Rates of 10% to 15% that stay within 30% of each other for five years are decimals. Those of 0.1% to 0.15%
# would rise by more.
_HIGH_RATE, _FLAT, _LONG = 0.15, 0.7, 5.0


def read_curve(
    path: PathLike, *, column: str | None = None, **options: Unpack[TableOptions]
) -> dict[Maturity, float]:
    """Read a curve, and return its values as decimals by maturity: a tenor such as "6M", years or a date.

    `row` picks a date or a name, and `column` one of several columns of values. `unit` is "%", "bp" or
    "decimal". It is needed where neither the file nor the size of the values settles it. `columns` may name
    the `maturity` and the `value`. docs/tables.md has the layouts and options.
    """
    return CurveTable(path, column, options).values()


class CurveTable:
    """The rows of one curve, with a maturity on each. In a table of several dates, `today` picks one."""

    def __init__(
        self,
        path: PathLike,
        column: str | None,
        options: Mapping[str, Any],
        today: datetime.date | None = None,
    ) -> None:
        layout = Layout.of(options, ("maturity", "value", "date", "upfront", *_TERMS), "value")
        table = read_table(path, _is_header, "a row of titles, such as tenor,rate", layout=layout)
        self.column, self.source = column, table.source
        down = _maturities_down(table)
        dates = table.find(_DATES)
        if today and dates and layout.row is None and not (down and down.title == dates.title):
            table = _of_day(table, dates, today, down)
            down = _maturities_down(table)
        if down is None and len(table) > 1:
            raise InputError(f"{path} has {len(table):,} curves: {how_to_pick(table.columns)}")
        titles = {} if down else _tenor_titles([each.title for each in table.columns])
        self.series = {series for series, _ in titles.values()}
        """Where the tenors stand across: what else their titles say."""
        self.table, down = (table, down) if down else _tenors_down(table, titles)
        self.maturities = _maturities(down)
        self.others = [each for each in self.table.columns if each.title != down.title]
        self.numeric = [each for each in self.others if each.title and each.is_numeric and not _is_time(each)]

    def holds(self, kind: str) -> bool:
        """Return whether a column is named or titled as this kind, such as "recovery"."""
        return any(_kind(each) == kind for each in self.numeric)

    @property
    def quotes_upfronts(self) -> bool:
        """Whether CDS are quoted by upfront: in the column that the user chose, or for want of spreads."""
        if self.column is not None or "value" in self.table.layout.columns:
            return _kind(self._column("")) == "upfront"
        return "upfront" in self.table.layout.columns or (self.holds("upfront") and not self.holds("spread"))

    def values(self, kind: str = "") -> dict[Maturity, float]:
        """Return the values by maturity. `kind` is the one of _KINDS that the caller needs, if it knows."""
        column = self._column(kind)
        if not kind:
            kind = _kind(column) or "spread" * self.holds("recovery")
            # A dividend is cash by ex-date, and a yield by tenor.
            kind = "rate" if kind == "amount" and not isinstance(self.maturities[0], datetime.date) else kind
        # A table of many curves leaves a cell empty where one of them has no quote.
        gaps = MISSING if self.series else {""} if len(self.numeric) > 1 else set()
        given = column.map(lambda cell: cell.lower() not in gaps, bool)
        column, maturities = column[given if given.any() else ~given], self.maturities[given]
        column.require(np.isfinite(column.numbers()), "is not a number")
        if kind == "amount":  # a special dividend may share its date with the regular one
            return pd.Series(column.numbers()).groupby(maturities, sort=False).sum().to_dict()
        if len(set(maturities)) < len(maturities):
            raise InputError(f"{self.source} has a maturity more than once: {how_to_pick(self.others)}")
        if kind in ("discount factor", "probability"):
            values = column.numbers()
            column.require(values <= 3, f'is no {kind}: if it is in percent, give `unit` as "%"')
        elif kind == "recovery":
            values = column.rates(column.plausible_units({"decimal": (0, 1), "%": (1, 100)}))
        else:
            units = column.plausible_units(SPREAD_SIZES if kind in ("spread", "coupon") else RATE_SIZES)
            name = "" if kind not in ("upfront", "coupon") or column.name == "value" else kind
            how = f'`unit` as {{{{"{name}": "{{}}"}}}}' if name else '`unit` as "{}"'
            values = column.rates(["decimal"] if _is_high_and_flat(column, maturities, units) else units, how)
        # 2.9 / 100 is not quite 0.029.
        return {when: float(f"{value:.15g}") for when, value in zip(maturities, values, strict=True)}

    def _column(self, kind: str) -> Column:
        """Return the column that the user chose, or else the only one that can hold this kind."""
        is_term = kind in _TERMS or (kind == "upfront" and self.holds(kind))
        found = [each for each in self.table.columns if each.name == "value"]
        if self.column is not None and not is_term:
            titles = [each.title for each in self.numeric]
            if not (found := [self.numeric[i] for i in titled(str(self.column), titles)]):
                raise InputError(f"{self.source} has no column {self.column!r}: give one of {listed(titles)}")
        elif is_term or not found:
            found = [each for each in self.numeric if is_term or _kind(each) not in _TERMS] or self.numeric
            found = [each for each in found if kind and _kind(each) == kind] or found
            if self.series and not is_term:
                found = [each for each in found if each.title in self.series] or found
                found = [each for each in found if each.title == _PLAIN] or found
            found = [each for each in found if "mid" in words(each.title)] or found
        if len(found) != 1:
            options = f": give `column` as one of {listed(each.title for each in found)}" if found else ""
            raise InputError(f"{self.source} needs one column of values, and has {len(found)}{options}")
        own = _kind(found[0])
        if kind and own not in ("", kind, *_ALIKE.get(kind, ())):
            raise InputError(
                f"{self.source}: the column {found[0].title!r} holds {own} values, where {kind} values are "
                "needed: use the key that goes with it, give another `column`, or correct the title"
            )
        column = self.table.layout.decoded(own, found[0]) if own in (*_TERMS, "upfront") else found[0]
        return column if kind in _TERMS else self.table.layout.decoded("value", column)


def _kind(column: Column) -> str:
    if column.name in _KINDS:
        return column.name
    found = set(words(column.title))
    if found >= {"zero", "coupon"} or found >= {"coupon", "equivalent"}:
        return "rate"
    if "discount" in found and not found & {"factor", "factors"} and not _are_factors(column):
        return "rate"  # of a discount curve, or of a bill
    return next((kind for kind, marks in _KINDS.items() if found & {*marks.split()}), "")


def _are_factors(column: Column) -> bool:
    with contextlib.suppress(InputError):
        return 0.5 < np.nan_to_num(column.numbers()).max() < 1.2
    return False


def _is_time(column: Column) -> bool:
    return column.name in ("maturity", "date") or (
        not column.name and has_title([column.title], f"{_MATURITIES} {_DATES}")
    )


def _is_header(row: list[str]) -> int:
    if len(row) < 2 or any(map(Spelling.is_written_date, row[:2])):
        return 0
    if has_title(row, _MATURITIES):
        return 4
    has_values = any(re.fullmatch(r"[\d\W]*\d[\d\W]*", cell) for cell in row)
    if len(_tenor_titles(row)) > 1 and not (has_values and re.match(r"\W*\d", row[0])):
        return 1 if has_values and not (has_title(row[:1], _DATES) or not row[0]) else 3
    return 0 if has_values or not any(row[1:]) else 2 + has_title(row, _DATES)


def _tenor_titles(titles: list[str]) -> dict[int, tuple[str, str]]:
    """Return the series and the maturity in each title that has one, such as "1 Mo", "Spread5y" or "0.5"."""
    found = {i: match for i, title in enumerate(titles) if (match := _TITLE.fullmatch(title))}
    # FRED's DGS10 is ten years, as its neighbour DGS1MO shows. Rate1 and Rate2 are no maturities.
    timed = {match[1] for match in found.values() if tenor_of(match[2])}
    return {
        i: (
            f"{match[1]} {match.groups()[-1]}".strip(" _-") or _PLAIN,
            match[2] + "Y" * bool(match[1] and not tenor_of(match[2])),
        )
        for i, match in found.items()
        if match[1] in timed or match[0] == match[2]
    }


def _maturities_down(table: Table) -> Column | None:
    """Return the column of maturities, or None if they stand across the titles."""
    if (found := table.find(_MATURITIES)) is not None:
        return found
    if len(_tenor_titles([each.title for each in table.columns])) > 1:
        return None
    found = next((each for each in table.columns if all(map(tenor_of, each.cells))), None) or table.find(
        _DATES
    )
    if found is None:
        raise InputError(
            f"{table.source} needs a column of maturities, or tenors as titles: give `columns`, as in "
            f'{{"maturity": "TITLE"}}; its header is {table.header}'
        )
    return found


def _of_day(table: Table, dates: Column, today: datetime.date, down: Column | None) -> Table:
    """Return day 0's rows. Dates that change with each maturity are the maturities' own."""
    if down and 1 < len(set(dates.cells)) == len(set(down.cells)) == len(table):
        return table
    if not (rows := dates.holds(str(today))).any():
        raise InputError(
            f"{table.source} has no curve of day 0, {today}: to use another, {how_to_pick([dates])}"
        )
    return table[rows]


def _tenors_down(table: Table, titles: dict[int, tuple[str, str]]) -> tuple[Table, Column]:
    """Turn one row with tenors across into a row for each tenor. Its other cells are repeated."""
    tenors = list(dict.fromkeys(tenor for _, tenor in titles.values()))
    cells = {title: table.columns[i] for i, title in titles.items()}
    if len(cells) < len(titles):
        raise InputError(f"{table.source} has a maturity twice in its header, {table.header}: remove one")
    blank = table.columns[0].holding("", "maturity")
    columns = [
        stacked([cells.get((series, tenor), blank) for tenor in tenors], series)
        for series in dict.fromkeys(series for series, _ in titles.values())
    ]
    columns += [stacked([each] * len(tenors)) for i, each in enumerate(table.columns) if i not in titles]
    maturities = table.layout.decoded("maturity", stacked([blank.holding(tenor) for tenor in tenors]))
    return dataclasses.replace(table, columns=columns), maturities


def _maturities(column: Column) -> np.ndarray:
    """Return each cell as a tenor, a date or years. Bare numbers are in the column's unit."""
    unit = column.unit if column.unit in TIME_UNITS else ""

    def maturity(cell: str) -> Maturity:
        if tenor := tenor_of(cell):
            return tenor
        if date := (not unit or Spelling.is_written_date(cell)) and column.spelling.date(cell):
            return date
        if not re.fullmatch(r"[\d\s.,eE+-]+", cell):
            raise InputError("is not a date, a tenor such as 3M, or a number of years")
        count = column.spelling.number(cell) * (column.scale or 1)
        if unit in ("", "years"):
            return count
        return tenor_of(f"{count:f}{unit}") or count

    found = column.map(maturity)
    column.require(np.array([each == each for each in found]), "is not a maturity")
    counts = {each for each in found if isinstance(each, float) and each.is_integer()}
    if not unit and column.scale in (None, 1) and len(counts) == len(set(found)):
        # A curve in years has a point at 5 or 10, and one in months ends on a whole year.
        last, is_every_month = max(counts), len(counts - {0}) == max(counts) and max(counts) % 12 == 0
        if last > 100 or (last > 5 and (is_every_month or not counts & {5, 10})):
            column.refuse(
                found.argmax(), 'may be years, months or days: give `unit`, as in {"maturity": "months"}'
            )
    return found


def _is_high_and_flat(column: Column, maturities: np.ndarray, units: list[str]) -> bool:
    if units != ["decimal", "%"] or any(isinstance(each, datetime.date) for each in maturities):
        return False
    values = column.numbers()
    last = max(
        years_of(each, column.spelling, None) if isinstance(each, str) else each for each in maturities
    )
    return (
        last >= _LONG
        and len(values) > 1
        and _FLAT * values.max() <= values.min() <= values.max() <= _HIGH_RATE
    )
