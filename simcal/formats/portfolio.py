"""Trades from a CSV or Excel file, or from the rows of a scenario file."""

import dataclasses
import datetime
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from simcal.errors import InputError, one_of
from simcal.formats.cells import MISSING, Spelling, key
from simcal.formats.quote_axes import years_of
from simcal.formats.table import PathLike, read_table
from simcal.trades.exotics import BARRIER_KINDS
from simcal.trades.netting import NettingSet
from simcal.trades.portfolio import MAX_TRADES, TRADE_TYPES, Portfolio, make_trade
from simcal.trades.trades import Trade

_ALIASES = {
    "id": "trade trade_id name",
    "type": "trade_type product",
    "expiry": "maturity expiration expiry_date maturity_date",
    "start": "start_date",
    "quantity": "qty notional",
    "option": "option_type call_put put_call",
    "kind": "barrier_type",
    "netting_set": "netting_set_id",
    "direction": "side buy_sell long_short",
}
_FIELDS = {key(field.name): field.name for kind in TRADE_TYPES.values() for field in dataclasses.fields(kind)}
_FIELDS |= {key(title): name for name, titles in _ALIASES.items() for title in (name, *titles.split())}
# Any other column is refused, since a misspelt "quantity" would otherwise be a quantity of 1.
_REMARKS = re.compile("(remark|comment|note|description|book|desk|trader|portfolio)s?")
_NAMES = ("id", "underlying", "netting_set")
_FLAGS = dict.fromkeys(["true", "yes", "y", "1"], True) | dict.fromkeys(["false", "no", "n", "0"], False)
_WORDS: dict[str, dict[str, Any]] = {
    "type": {key(name): name for name in TRADE_TYPES},
    "option": {"c": "call", "p": "put"},
    "kind": {key(word): kind for kind in BARRIER_KINDS for word in (kind, kind.replace("and", ""))},
    "average": {},
    "exercise": {},
    "direction": {},
    "knocked": _FLAGS,
    "memory": _FLAGS,
}
_SIGNS = {"buy": 1, "long": 1, "sell": -1, "short": -1}


def read_portfolio(
    path: PathLike, netting_sets: Sequence[NettingSet] = (), *, sheet: str | None = None, **settings: Any
) -> Portfolio:
    """A portfolio from a table with a trade on each row. `settings` are the keywords of `Portfolio`.

    The columns are `id`, `type` and the fields of the trade classes; an empty cell takes the default.
    A list, such as fixings, is one cell with spaces between its items.
    """
    trades = read_trades(path, sheet=sheet, netting_sets=[each.id for each in netting_sets])
    return Portfolio(trades, netting_sets, **settings)


def read_trades(path: PathLike, *, sheet: str | None = None, **context: Any) -> list[Trade]:
    """The trades in a file. `context` holds the keywords of `trades_from_rows`."""
    table = read_table(
        path,
        lambda row: {"type", "id"} <= (found := {_FIELDS.get(key(title)) for title in row}) or len(found) > 3,
        "the columns id, type, expiry and the fields of each type",
        sheet=sheet,
    )
    if len(table) > MAX_TRADES:
        raise InputError(f"{path} has {len(table):,} trades; the limit is {MAX_TRADES:,}")
    has_id = any(_FIELDS.get(key(column.title)) == "id" for column in table.columns)
    columns = [column for column in table.columns if column.title or not has_id]
    rows = {
        f"{path}, row {row}": [
            (c.title, c.cells[i] + "%" * (c.titled_percent and c.cells[i][-1:].isdigit())) for c in columns
        ]
        for i, row in enumerate(table.columns[0].rows)
    }
    return _trades(rows, table.columns[0].spelling, **context)


def trades_from_rows(
    rows: Iterable[Mapping[str, Any]],
    source: str = "trades",
    *,
    today: datetime.date | None = None,
    underlyings: Collection[str] = (),
    netting_sets: Collection[str] = (),
) -> list[Trade]:
    """Trades from mappings of field to value, where text is read like a file's cell.

    A row that does not suit day 0, or the names of the `underlyings` and `netting_sets`, is refused.

    >>> trades_from_rows([{"id": "a", "Type": "Put", "expiry": "6M", "strike": 90}])[0].option
    'put'
    """
    labelled = {f"{source}, row {i}": list(row.items()) for i, row in enumerate(rows, 1)}
    texts = [value for row in labelled.values() for _, value in row if isinstance(value, str)]
    return _trades(labelled, Spelling([texts]), today, underlyings, netting_sets)


def _trades(
    rows: Mapping[str, list[tuple[str, Any]]],
    spelling: Spelling,
    today: datetime.date | None = None,
    underlyings: Collection[str] = (),
    netting_sets: Collection[str] = (),
) -> list[Trade]:
    trades, places, spelled = [], dict[str, str](), dict[tuple[str, str], str]()
    known = {"underlying": underlyings, "netting_set": netting_sets}
    for place, row in rows.items():
        try:
            fields = _fields(row, spelling, today)
            for name in known.keys() & fields:
                # Two spellings of a netting set would silently not net.
                same = [each for each in known[name] if each.casefold() == fields[name].casefold()]
                fields[name] = same[0] if len(same) == 1 else fields[name]
                first = spelled.setdefault((name, fields[name].casefold()), fields[name])
                if not same and first != fields[name]:
                    raise InputError(f"{name} {fields[name]!r} differs only in case from {first!r}")
            trade = _trade(fields)
            if underlyings and (trade.underlying is not None or len(underlyings) > 1):
                one_of("underlying", trade.underlying, underlyings)
            if netting_sets:
                one_of("netting_set", trade.netting_set, netting_sets)
            if today or underlyings:
                trade.dated(today)
            if places.setdefault(trade.id, place) != place:
                raise InputError(f"the id {trade.id!r} is taken by {places[trade.id].rsplit(', ', 1)[1]}")
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        trades.append(trade)
    return trades


def _trade(fields: dict[str, Any]) -> Trade:
    if "type" not in fields:
        raise InputError(f"a trade needs a type: one of {', '.join(TRADE_TYPES)}")
    kind = str(fields.pop("type"))
    if kind in ("call", "put") and fields.setdefault("option", kind) == kind:
        kind = "european"
    sign = _SIGNS[one_of("direction", fields["direction"], _SIGNS)] if "direction" in fields else None
    trade = make_trade(kind, **{name: value for name, value in fields.items() if name != "direction"})
    if sign and trade.quantity < 0:
        raise InputError("a trade with a direction needs a positive quantity")
    return dataclasses.replace(trade, quantity=-trade.quantity) if sign == -1 else trade


def _fields(row: list[tuple[str, Any]], spelling: Spelling, today: datetime.date | None) -> dict[str, Any]:
    fields, shares = {}, list[str]()
    for title, value in row:
        name = _FIELDS.get(key(title))
        is_text = isinstance(value, str)
        if is_text and (value == "" or (value.lower() in MISSING and name not in _NAMES)):
            if name == "quantity":
                raise InputError("the quantity is missing")
        elif name is None:
            if not (title.startswith("#") or _REMARKS.fullmatch(key(title))):
                fields[title] = value  # for make_trade to refuse
        elif name in fields:
            raise InputError(f"{name} is given twice, the second time as {title!r}")
        elif name in _NAMES:
            fields[name] = str(value)
        else:
            try:
                fields[name] = _value(name, value, spelling, today)
            except InputError as error:
                raise InputError(f"{name} {str(value)[:60]!r} {error}") from None
            shares += [name] * (is_text and "%" in value and name in ("strike", "barrier"))
    if shares and fields.get("type") not in ("forward_start", "variance_swap"):
        raise InputError(f"{shares[0]} must be a level of the underlying, not a percentage")
    return fields


def _value(name: str, value: Any, spelling: Spelling, today: datetime.date | None) -> Any:
    if not isinstance(value, str | list):
        return value
    if name == "fixings" and re.fullmatch(r"\d{1,4}([.,]0)?", str(value)):
        return int(spelling.number(str(value)))
    if name in ("fixings", "past_fixings"):
        items = _items(value, spelling) if isinstance(value, str) else value
        return [_value("start" if name == "fixings" else "strike", item, spelling, today) for item in items]
    if isinstance(value, list):
        raise InputError("must be one value, not a list")
    if name in _WORDS:
        return _WORDS[name].get(key(value), value.lower())
    if name in ("expiry", "start"):
        return spelling.date(value) or years_of(value, spelling, today)
    return spelling.number(value)


def _items(cell: str, spelling: Spelling) -> list[str]:
    if re.search("[;|]", cell) or re.search("[A-Za-z]{3} ", cell):
        items = re.split("[;|]", cell.strip("[]"))
    else:
        items = re.split(r",?\s+", cell.strip("[]"), flags=re.ASCII)  # a no-break space marks thousands
    if spelling.commas and any(re.search(r"\d,\d", item) for item in items):
        raise InputError("may be one number or several: put spaces between the items, and no commas in them")
    return [item.strip() for item in items if item.strip()]
