"""Trades from rows of cells, whether a table or a scenario file holds them."""

import dataclasses
import datetime
import functools
import re
import types
import typing
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from simcal.errors import InputError, number, one_of
from simcal.formats.bad_trades import BadTrade, TradeLog, described
from simcal.formats.cells import MISSING, Spelling, key, unit_in_cell, years_of
from simcal.formats.faults import Faults
from simcal.market.calendars import schedule
from simcal.market.dates import as_date, calendar_dates, years
from simcal.scenarios.timeline import MAX_HORIZON
from simcal.trades.barriers import BARRIER_KINDS
from simcal.trades.catalogue import TRADE_TYPES, make_trade
from simcal.trades.trades import Trade

_ALIASES = {
    "id": "trade trade_id deal deal_id name",
    "type": "trade_type product",
    "underlying": "underlyings",
    "expiry": "maturity expiration expiry_date maturity_date",
    "start": "start_date",
    "quantity": "qty notional",
    "option": "option_type call_put put_call",
    "kind": "barrier_type",
    "mark": "mtm npv",
    "netting_set": "netting_set_id",
    "counterparty": "counterparty_id cpty",
    "direction": "side buy_sell long_short",
}
FIELDS = {key(field.name): field.name for kind in TRADE_TYPES.values() for field in dataclasses.fields(kind)}
FIELDS |= {key(title): name for name, titles in _ALIASES.items() for title in (name, *titles.split())}
# Any other column is refused, since a misspelt "quantity" would otherwise be a quantity of 1.
_REMARKS = re.compile("(remark|comment|note|description|book|desk|trader|portfolio)s?")
_EVERY = re.compile(r"every +(\w+)(?: +(\S+))?", re.IGNORECASE)
_CHOICES = {
    f.name for kind in TRADE_TYPES.values() for f in dataclasses.fields(kind) if type(f.default) is str
}
_NAMES = ("id", "underlying", "netting_set", "counterparty")
_LEVELS = ("strike", "barrier", "upper_barrier")
FLAGS = dict.fromkeys(["true", "yes", "y", "1"], True) | dict.fromkeys(["false", "no", "n", "0"], False)
_WORDS: dict[str, dict[str, str]] = {
    "type": {key(name): name for name in TRADE_TYPES},
    "option": {"c": "call", "p": "put"},
    "kind": {key(word): kind for kind in BARRIER_KINDS for word in (kind, kind.replace("and", ""))},
    "basket": {"worstof": "worst", "bestof": "best"},
}
_SIGNS = {"buy": 1, "b": 1, "long": 1, "sell": -1, "s": -1, "short": -1}


class _FieldTypes(NamedTuple):
    """The types that a field's annotation allows: alone, and as the items of a list."""

    one: frozenset[Any]
    items: frozenset[Any] = frozenset()


def _alternatives(hint: Any) -> frozenset[Any]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return frozenset(typing.get_args(hint) if is_union else [hint])


@functools.cache
def _fields_of(name: str) -> dict[str, _FieldTypes]:
    """Find how each of a trade's fields is read from its annotations, so a new trade needs no code here."""
    kind = TRADE_TYPES[name]
    hints, found = typing.get_type_hints(kind), {}
    for field in dataclasses.fields(kind):
        options = _alternatives(hints[field.name])
        lists = [each for each in options if typing.get_origin(each) is Sequence]
        found[field.name] = _FieldTypes(
            options, _alternatives(typing.get_args(lists[0])[0]) if lists else frozenset()
        )
    return found


def trades_from_rows(
    rows: Iterable[Mapping[str, Any]],
    source: str = "trades",
    *,
    today: datetime.date | None = None,
    underlyings: Collection[str] = (),
    netting_sets: Collection[str] = (),
    may_have_expired: bool = False,
    log: TradeLog | None = None,
) -> list[Trade]:
    """Build trades from mappings of field to value, in which text is read like a file's cell.

    A row that does not suit day 0, or the names of the `underlyings` and `netting_sets`, is refused. With a
    `log`, such rows are noted there and left out.

    >>> trades_from_rows([{"id": "a", "Type": "Put", "expiry": "6M", "strike": 90}])[0].option
    'put'
    """
    rows = list(rows)
    texts = [value for row in rows for value in row.values() if isinstance(value, str)]
    book = TradeReader(source, Spelling([texts]), today, underlyings, netting_sets, may_have_expired, log)
    for line, row in enumerate(rows, 1):
        book.add(row.items(), line)
    return book.finished()


class TradeReader:
    """Turns the rows of a `source` into trades, and checks them against each other."""

    def __init__(
        self,
        source: str,
        spelling: Spelling,
        today: datetime.date | None = None,
        underlyings: Collection[str] = (),
        netting_sets: Collection[str] = (),
        may_have_expired: bool = False,
        log: TradeLog | None = None,
    ) -> None:
        self.source, self.spelling, self.today = source, spelling, today
        self.log, self._refuses_bad_trades = log or TradeLog(), log is None
        self.checks_dates = bool(today or underlyings) and not may_have_expired
        self.known = {"underlying": underlyings, "netting_set": netting_sets}
        self.trades: list[Trade] = []
        self.faults = Faults()
        self.rows_by_id: dict[str, int] = {}
        self.counterparties: dict[str, str] = {}
        self.spellings: dict[tuple[str, str], str] = {}
        self.read_text = functools.cache(self._read)
        self.regular_dates = functools.cache(self._regular_dates)
        self.name = functools.cache(self._name)

    def add(self, row: Iterable[tuple[str, Any]], line: int) -> None:
        row = list(row)
        try:
            cells = _cells(row)
            if "id" in cells and self.rows_by_id.setdefault(id := str(cells["id"]), line) != line:
                raise InputError(f"the id {id!r} is taken by row {self.rows_by_id[id]}")
            self._keep(self._trade(cells), line)
        except InputError as error:
            written = {FIELDS.get(key(title)): str(cell) for title, cell in row}
            home = written.get("netting_set") or written.get("counterparty", "")
            self.log.bad.append(BadTrade(written.get("id", ""), home, self.source, line, str(error)))

    def add_built(self, trade: Trade) -> None:
        """Take a trade from another reader under the names that are known, if it suits day 0."""
        try:
            self._keep(self._renamed(trade), None)
        except InputError as error:
            self.log.bad.append(BadTrade(trade.id, trade.netting_set, self.source, None, str(error)))

    def _renamed(self, trade: Trade) -> Trade:
        names = [self.name("underlying", each) for each in trade.underlyings]
        changes: dict[str, Any] = {"netting_set": self.name("netting_set", trade.netting_set)}
        if names != list(trade.underlyings):
            changes["underlying"] = names[0] if len(names) == 1 else names
        return dataclasses.replace(trade, **changes)

    def _keep(self, trade: Trade, line: int | None) -> None:
        if self.checks_dates:
            trade.dated(self.today).check_past()
        self.trades.append(trade)
        self.log.places[trade.id] = self.source, line

    def finished(self) -> list[Trade]:
        """Return the trades, or refuse all the faults. Those of single trades count only without a `log`."""
        self.faults.found += described(self.log.bad) if self._refuses_bad_trades else []
        self.faults.refuse()
        return self.trades

    def _trade(self, cells: dict[str, Any]) -> Trade:
        if "type" not in cells:
            raise InputError(f"a trade needs a type: one of {', '.join(TRADE_TYPES)}")
        kind, direction = _word("type", cells.pop("type")), cells.pop("direction", None)
        if kind in ("call", "put") and _word("option", cells.setdefault("option", kind)) == kind:
            kind = "european"
        takes = _fields_of(_choice("type", kind, TRADE_TYPES))
        is_basket = "basket" in cells
        fields = self._parties(cells, is_basket, TRADE_TYPES[kind].on_underlying)
        regular = {n: m for n in cells if n.endswith("fixings") and (m := _EVERY.fullmatch(str(cells[n])))}
        for name, cell in cells.items():
            if name in regular:
                continue
            try:
                read = self.read_text if isinstance(cell, str) else self._read
                fields[name] = read(name, cell, takes[name], is_basket) if name in takes else cell
            except InputError as error:
                raise InputError(f"{name} {str(cell)[:60]!r} {error}") from None
        for name, every in regular.items() if "expiry" in fields else ():
            fields[name] = self.regular_dates(fields.get("start", 0.0), fields["expiry"], *every.groups())
        for name in _LEVELS:
            if unit_in_cell(str(cells.get(name))) and not (is_basket or _has_relative_strike(kind)):
                raise InputError(f"{name} must be a level of the underlying, not a percentage")
        if direction is not None:
            sign = _SIGNS[_choice("direction", _word("direction", direction), _SIGNS)]
            quantity = number("with a direction, the quantity", fields.get("quantity", 1.0), 0)
            fields["quantity"] = sign * quantity
        return make_trade(kind, **fields)

    def _parties(self, cells: dict[str, Any], is_basket: bool, on_underlying: bool) -> dict[str, Any]:
        """Take the id, the underlyings and the netting set out of `cells`, and return them as fields."""
        fields: dict[str, Any] = {"id": str(cells.pop("id"))} if "id" in cells else {}
        counterparty = str(cells.pop("counterparty", ""))
        if (home := str(cells.pop("netting_set", counterparty))) or self.known["netting_set"]:
            fields["netting_set"] = home = self.name("netting_set", home or Trade.netting_set)
        if (
            counterparty
            and self.counterparties.setdefault(home, counterparty).casefold() != counterparty.casefold()
        ):
            raise InputError(
                f"the netting set {home!r} has two counterparties, "
                f"{self.counterparties[home]} and {counterparty}"
            )
        if (given := cells.pop("underlying", None)) is not None:
            if isinstance(given, str) and is_basket:
                given = re.split("[;|,+]" if re.search("[;|,+]", given) else " ", given.strip("[]"))
            parts = given if isinstance(given, list | tuple) else [given]
            names = [self.name("underlying", str(each).strip()) for each in parts if str(each).strip()]
            fields["underlying"] = names[0] if len(names) == 1 else names
        elif len(self.known["underlying"]) > 1 and on_underlying:
            one_of("underlying", None, self.known["underlying"])
        return fields

    def _name(self, field: str, written: str) -> str:
        """Spell a name as the scenario does, since two spellings of a netting set would not net."""
        if known := self.known[field]:
            same = [each for each in known if each.casefold() == written.casefold()]
            return one_of(field, same[0] if len(same) == 1 else written, known)
        if (first := self.spellings.setdefault((field, written.casefold()), written)) != written:
            raise InputError(f"{field} {written!r} differs only in case from {first!r}")
        return written

    def _regular_dates(self, start: Any, expiry: Any, every: str, calendar: str | None) -> tuple[Any, ...]:
        """List fixings `every` period after the start. The last is the expiry, even on a holiday."""
        if (today := self.today) is None and not all(isinstance(x, datetime.date) for x in (start, expiry)):
            raise InputError(f"fixings every {every} need day 0, or dates for the start and the expiry")
        today = today or start
        times = [
            number(name, years(name, x, today), -MAX_HORIZON, MAX_HORIZON)
            for name, x in (("start", start), ("expiry", expiry))
        ]
        first, last = map(as_date, calendar_dates(today, times))
        dates = schedule(first, last, every, calendar=calendar or "weekends")
        return (*(day for day in dates[:-1] if day < last), expiry)

    def _read(self, name: str, cell: Any, takes: _FieldTypes, is_basket: bool) -> Any:
        """Read one cell as the value of a field, which may be a list."""
        if isinstance(cell, str):
            if int in takes.one and re.fullmatch(r"\d{1,4}([.,]0)?", cell):
                return int(self.spelling.number(cell))
            if takes.items and (str not in takes.one or re.search(r"\d", cell)):
                cell = self._items(cell, is_basket and name == "past_fixings")
        if not isinstance(cell, list):
            return self._one(name, cell, takes.one)
        if not takes.items:
            raise InputError("must be one value, not a list")
        values = tuple(self._one(name, each, takes.items) for each in cell)
        return values[0] if len(values) == 1 and float in takes.one else values

    def _one(self, name: str, cell: Any, allowed: frozenset[Any]) -> Any:
        """Read a single value as the first of the `allowed` types that it can be."""
        if not isinstance(cell, str):
            return cell
        if datetime.date in allowed:
            return self.spelling.date(cell) or years_of(cell, self.spelling, self.today)
        if bool in allowed:
            return FLAGS.get(key(cell), cell)
        if str in allowed and not (float in allowed and re.search(r"\d", cell)):
            is_code = name in ("currency", "foreign")  # GBp is not GBP
            return (cell.upper() if cell.islower() else cell) if is_code else _word(name, cell)
        return self.spelling.number(cell)

    def _items(self, cell: str, has_groups: bool) -> list[str]:
        """Split a cell into the items of a list."""
        cell = cell.strip("[]").replace(" %", "%")
        if not has_groups and re.search("[;|]|[A-Za-z]{3} ", cell):
            items = re.split("[;|]", cell)
        else:
            items = re.split(r",?\s+|[;|]", cell, flags=re.ASCII)  # a no-break space marks thousands
        if self.spelling.commas and any(re.search(r"\d,\d", item) for item in items):
            raise InputError(
                "may be one number or several: put spaces between the items, and no commas in them"
            )
        return [item.strip() for item in items if item.strip()]


def is_remark(title: str) -> bool:
    return title.startswith("#") or bool(_REMARKS.fullmatch(key(title)))


def _cells(row: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Collect a row's filled cells by field. An unknown title is kept, for `make_trade` to refuse."""
    cells = {}
    for title, cell in row:
        name = FIELDS.get(key(title))
        if isinstance(cell, str) and _is_empty(name, cell):
            if name == "quantity":
                raise InputError("the quantity is missing")
        elif name in cells:
            raise InputError(f"{name} is given twice, the second time as {title!r}")
        elif name or not is_remark(title):
            cells[name or title] = cell
    return cells


def _is_empty(name: str | None, cell: str) -> bool:
    """Tell whether a cell is empty or marked as missing. NA may be a name, and "none" a choice."""
    is_meant = name in _NAMES or (name in _CHOICES and cell.lower() == "none")
    return not cell or (cell.lower() in MISSING and not is_meant)


def _word(name: str, cell: Any) -> str:
    """Spell a choice as simcal does, such as "call" for C."""
    return _WORDS.get(name, {}).get(key(str(cell)), str(cell).lower())


def _choice(name: str, word: str, allowed: Collection[str]) -> str:
    if word not in allowed:
        raise InputError(
            f"{name} must be one of {', '.join(allowed)}, not {word!r}. For the table's own words give "
            f'`codes`, as in {{"{name}": {{"{word}": "{next(iter(allowed))}"}}}}'
        )
    return word


def _has_relative_strike(kind: str) -> bool:
    is_rate = not TRADE_TYPES[kind].on_underlying
    return is_rate or kind == "variance_swap" or getattr(TRADE_TYPES[kind], "strike", None) == 1
