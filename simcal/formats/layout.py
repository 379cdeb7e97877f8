"""What the user says about a table. Quotes, trades, closes and curves all take the same options."""

from __future__ import annotations

import dataclasses
import datetime
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import numpy as np

from simcal.errors import InputError, number, one_of
from simcal.formats.cells import as_cell, letters, listed
from simcal.formats.column import UNITS, Column

_UNIT_WORDS = {"percent": "%", "pct": "%", "bps": "bp", "decimals": "decimal"}


class TableOptions(TypedDict, total=False):
    """The keywords that every reader of a table takes. docs/tables.md describes them."""

    sheet: str | None
    columns: Mapping[str, str] | None
    codes: Mapping[str, Mapping[Any, Any]] | None
    unit: str | Mapping[str, str] | None
    row: str | int | datetime.date | Mapping[str, Any] | None
    day_first: bool | None


class Choice(NamedTuple):
    """A column that the user names.

    A title that starts with = stands for that value on every row, and {row} in it for the row's number.
    """

    title: str
    scale: float = 1.0

    @property
    def is_constant(self) -> bool:
        return self.title.startswith("=")

    def constant(self, name: str, like: Column) -> Column:
        cells = [self.title[1:].strip().replace("{row}", str(row)) for row in like.rows]
        return Column(like.source, f"`{name}`", np.array(cells, object), like.rows, like.spelling, name=name)


@dataclass(frozen=True)
class Layout:
    """`TableOptions`, checked against the names that one reader knows."""

    sheet: str | None = None
    columns: Mapping[str, Choice] = dataclasses.field(default_factory=dict)
    codes: Mapping[str, Mapping[str, str]] = dataclasses.field(default_factory=dict)
    units: Mapping[str, str] = dataclasses.field(default_factory=dict)
    row: Any = None
    day_first: bool | None = None

    @classmethod
    def of(cls, options: Mapping[str, Any], names: Collection[str], main: str = "") -> Layout:
        """Check the user's `options`. `names` are the reader's, and a lone unit is that of `main`."""
        for option in options:
            one_of("an option of a table", option, TableOptions.__annotations__)

        def by_name(option: str, given: Any, example: str) -> dict[str, Any]:
            if not isinstance(given := {} if given is None else given, Mapping):
                raise InputError(f"{option} must go by name, as in {example}, not {given!r}")
            found = {re.sub("[- ]", "_", str(name).strip().lower()): each for name, each in given.items()}
            return {one_of(f"a name in `{option}`", name, names): each for name, each in found.items()}

        unit = options.get("unit")
        units = by_name("unit", {main: unit} if main and isinstance(unit, str) else unit, '{"rate": "%"}')
        codes = by_name("codes", options.get("codes"), '{"type": {1: "put", 2: "call"}}')
        columns = by_name("columns", options.get("columns"), '{"strike": "K"}')
        return cls(
            None if options.get("sheet") is None else str(options["sheet"]),
            {name: _choice(name, str(title).strip()) for name, title in columns.items()},
            {name: _meanings(name, each) for name, each in codes.items()},
            {name: _unit(each) for name, each in units.items()},
            options.get("row"),
            one_of("day_first", options.get("day_first"), (True, False, None)),
        )

    def names_in(self, titles: Sequence[str]) -> list[str]:
        """Return the user's names for which a row of `titles` has a column."""
        return [n for n, each in self.columns.items() if each.is_constant or titled(each.title, titles)]

    def named(self, columns: list[Column]) -> list[Column]:
        """Return the columns with the user's names and factors, followed by the user's constants."""
        titles, names = [column.title for column in columns], dict[int, list[str]]()
        for name, choice in self.columns.items():
            if not choice.is_constant and not titled(choice.title, titles):
                raise InputError(
                    f"{columns[0].source} has no column {choice.title!r} for {name}; "
                    f"its header is {listed(titles)}"
                )
            places = [] if choice.is_constant else titled(choice.title, titles)
            # A title that stands twice may be given two names, which go from left to right.
            sharing = [each for each, other in self.columns.items() if other.title == choice.title]
            for place in [places[sharing.index(name)]] if len(sharing) == len(places) else places:
                names.setdefault(place, []).append(name)
        found = [
            dataclasses.replace(column, name=name, scale=self.columns[name].scale) if name else column
            for place, column in enumerate(columns)
            for name in names.get(place, [""])
        ]
        return found + [
            choice.constant(name, columns[0]) for name, choice in self.columns.items() if choice.is_constant
        ]

    def decoded(self, name: str, column: Column) -> Column:
        """Return the column that holds `name`, with the user's codes and unit for that name applied."""
        if meanings := self.codes.get(name):
            column = column.holding(column.map(lambda cell: meanings.get(_code(cell), cell)))
        return column.in_unit(self.units[name]) if name in self.units else column

    def picked(self, columns: list[Column]) -> np.ndarray:
        """Return where the rows are those that `row` asks for."""
        source, keep = columns[0].source, np.full(len(columns[0].cells), True)
        if isinstance(self.row, Mapping):
            for title, wanted in self.row.items():
                places = titled(str(title), [column.title for column in columns])
                column = next((c for i, c in enumerate(columns) if i in places or c.name == title), None)
                if column is None:
                    raise InputError(
                        f"{source} has no column {title!r} to pick a `row` by; "
                        f"its header is {listed(each.title for each in columns)}"
                    )
                values = wanted if isinstance(wanted, list | tuple) and wanted else [wanted]
                found = keep & np.any([column.holds(as_cell(value)) for value in values], axis=0)
                if not found.any():
                    choices = listed(dict.fromkeys(column.cells[keep]))
                    raise InputError(f"{source} has no row with {title} {wanted}: give one of {choices}")
                keep = found
        elif type(self.row) is int:
            if not (keep := columns[0].rows == self.row).any():
                first, last = columns[0].rows[[0, -1]]
                raise InputError(f"{source} has no row {self.row}: its table has the rows {first} to {last}")
        elif self.row is not None:
            found_in = (column.holds(as_cell(self.row)) for column in columns)
            if not (keep := next(filter(np.any, found_in), ~keep)).any():
                raise InputError(f"{source} has no row with {self.row}: {how_to_pick(columns)}")
        return keep


def how_to_pick(columns: Iterable[Column]) -> str:
    """Return advice on `row`, with the dates and names that tell the rows apart."""
    varying = [each for each in columns if len(set(each.cells)) > 1]
    labels = [each for each in varying if each.is_dated or not each.is_numeric][:3] or varying[:1]
    if not labels:
        return "give `row` as a date or a name in the table, or as a row's number"
    example = ", ".join(f'"{each.title[:30]}": "{each.cells[0][:30]}"' for each in labels)
    return (
        f"give `row`, as in {{{example}}}. "
        f"{labels[0].title[:30] or 'The first column'} has {listed(dict.fromkeys(labels[0].cells), 8)}"
    )


def titled(title: str, titles: Sequence[str]) -> list[int]:
    """Return the places of `title` among `titles`: as it is written, or else without case and punctuation."""
    exact = [i for i, each in enumerate(titles) if each == title]
    return exact or [i for i, each in enumerate(titles) if letters(title) and letters(each) == letters(title)]


def _choice(name: str, title: str) -> Choice:
    """Split off the factor that a title may end in, as in "K / 1000"."""
    if title.startswith("=") or not (match := re.fullmatch(r"(.+?) *([*/]) *(\d+\.?\d*)", title)):
        return Choice(title)
    factor = number(f"the factor of {name}", float(match[3]), 1e-12, 1e12)
    return Choice(match[1], 1 / factor if match[2] == "/" else factor)


def _code(cell: Any) -> str:
    return re.sub(r"(?<=\d)[.,]0+$", "", as_cell(cell).strip().casefold())


def _meanings(name: str, given: Any) -> dict[str, str]:
    if not isinstance(given, Mapping):
        raise InputError(f'the codes of {name} must map cells to meanings, as in {{1: "put"}}, not {given!r}')
    return {_code(cell): as_cell(meaning) for cell, meaning in given.items()}


def _unit(given: Any) -> str:
    word = str(given).strip().lower()
    return one_of("a unit", _UNIT_WORDS.get(word, word), UNITS)
