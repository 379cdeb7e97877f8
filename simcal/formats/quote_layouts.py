"""Every layout of a quote file, brought to a long table with one quote a row."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np

from simcal.errors import InputError
from simcal.formats.cells import key
from simcal.formats.table import Column, PathLike, Table, parse_table, read_bytes, text_of

# The titles that each column may have. Of several in one file, the first here wins.
TITLES = {
    "date": "date quote_date as_of as_of_date valuation_date pricing_date data_date trade_date",
    "underlying": "underlying underlying_symbol ticker symbol name",
    "years": "texp t ttm tte tau years time_to_expiry time_to_maturity year_fraction expiry_years",
    "expiry": "expiry expiration expiry_date expiration_date exp_date exdate maturity maturity_date "
    "tenor term",
    "days": "days dte days_to_expiry days_to_expiration days_to_maturity expiry_days",
    "strike": "strike strike_price k strike_pct",
    "moneyness": "moneyness forward_moneyness k/f moneyness_pct",
    "spot moneyness": "spot_moneyness k/s",
    "log moneyness": "log_moneyness log_strike",
    "delta": "delta forward_delta",
    "spot delta": "spot_delta",
    "type": "type option_type call_put put_call cp cp_flag right call_or_put",
    "contract": "contract_symbol",
    "vol": "vol implied_vol implied_volatility impl_volatility iv volatility mid_vol mid_iv vol_mid "
    "iv_mid sigma vol_pct iv_pct implied_vol_pct",
    "bid vol": "bid_vol bid_iv vol_bid iv_bid bid_implied_vol",
    "ask vol": "ask_vol ask_iv vol_ask iv_ask ask_implied_vol",
    "price": "price mid_price option_price premium mark settlement last_price last",
    "bid price": "bid_price price_bid best_bid",
    "ask price": "ask_price price_ask best_offer best_ask",
    "bid": "bid",
    "ask": "ask offer",
    "mid": "mid",
    "spot": "spot spot_price underlying_price underlying_last s s0",
    "forward": "forward fwd forward_price implied_forward imp_fwd f",
    "rate": "rate r interest_rate risk_free_rate zero_rate rate_pct",
    "dividend": "dividend dividend_yield div_yield div q foreign_rate dividend_pct",
    "discount": "discount discount_factor df",
    "last trade": "last_trade_date",
}
EXPIRIES = ("years", "expiry", "days")
STRIKES = ("strike", "moneyness", "spot moneyness", "log moneyness", "delta", "spot delta")
VALUES = ("vol", "bid vol", "price", "bid price", "bid", "mid")
_NAMES = {key(title): name for name, titles in TITLES.items() for title in titles.split()}
_WANTED = (
    "columns for the expiry, the strike and a vol or price, or a matrix with expiries down and strikes across"
)
_LABEL = re.compile(r"[+-]?\d.{0,24}|atmf?|[a-z]{3,9} \d\d?,? \d{4}", re.IGNORECASE)
_DATED = re.compile(r"(\d+ ?[dwmy])+|\d{8}|.*\d[-/. ]\w+[-/. ]\d.*|.* \d{4}", re.IGNORECASE)
_ORE_QUOTE = re.compile(rb"EQUITY_OPTION/(RATE_LNVOL|PRICE)/", re.IGNORECASE)

Columns = dict[str, Column]


def read_columns(path: PathLike, sheet: str | None, notes: list[str]) -> Columns:
    """The columns of a quote file, by the names in TITLES."""
    data = read_bytes(path)
    if not data.startswith(b"PK") and _ORE_QUOTE.search(data):
        return _from_ore(data, str(path))
    table = parse_table(data, str(path), _is_header, _WANTED, sheet=sheet)
    columns = {name: column for name, titles in TITLES.items() if (column := table.find(titles))}
    if not (columns.keys() & EXPIRIES or "contract" in columns) or not columns.keys() & STRIKES:
        return _from_matrix(table, columns, notes)
    if "contract" in columns:
        columns = _from_symbols(columns["contract"]) | columns
    if not columns.keys() & VALUES:
        columns = _calls_beside_puts(table, columns)
    return columns


def _is_header(row: list[str]) -> bool:
    names = {_NAMES.get(key(title)) for title in row}
    if names & {*EXPIRIES, "contract"} and names & {*STRIKES}:
        return True
    labels = [i for i, title in enumerate(row) if _LABEL.fullmatch(title)]
    if len(labels) < 2 or labels[0] == 0:
        return False
    corner = [title for title in row[: labels[0]] if title]
    return not corner or any(_axes(title) for title in corner)


def _axes(corner: str) -> list[str]:
    """What a title such as "expiry / strike" names."""
    known = (*EXPIRIES, *STRIKES)
    parts = [corner] if _NAMES.get(key(corner)) in known else re.split(r"[/\\|]| x | by | vs\.? ", corner)
    return [name for part in parts if (name := _NAMES.get(key(part), "")) in known]


def _stacked(parts: Sequence[Column], title: str) -> Column:
    cells, rows = np.concatenate([p.cells for p in parts]), np.concatenate([p.rows for p in parts])
    return dataclasses.replace(parts[0], title=title, cells=cells, rows=rows)


def _filled(like: Column, text: str) -> Column:
    return dataclasses.replace(like, cells=np.full(len(like.cells), text, object))


def _from_matrix(table: Table, columns: Columns, notes: list[str]) -> Columns:
    body = [column for column in table.columns if _LABEL.fullmatch(column.title)]
    others = [column for column in table.columns if not _LABEL.fullmatch(column.title)]
    side = next((c for c in others if _axes(c.title)), None) or next((c for c in others if not c.title), None)
    if side is None or not body:
        raise InputError(f"{table.source} needs {_WANTED}")
    for column in others:
        if (
            column.title
            and column is not side
            and key(column.title) not in _NAMES
            and column.cells[0][:1].isdigit()
        ):
            raise InputError(f"{table.source}: the title {column.title[:60]!r} is not a strike or an expiry")
    axes = _axes(side.title)
    across = all(_DATED.fullmatch(column.title) for column in body)
    if not across and not all(map(_DATED.fullmatch, side.cells)):
        across = bool(axes) and axes[0] in STRIKES
    expiry = next((name for name in axes if name in EXPIRIES), "expiry")
    strike = next((name for name in axes if name in STRIKES), "label")
    top, down = (expiry, strike) if across else (strike, expiry)
    notes.append(f"Read as a matrix of vols with expiries {'across' if across else 'down'}.")
    beside = {name: column for name, column in columns.items() if column is not side}
    return {name: _stacked([column] * len(body), column.title) for name, column in beside.items()} | {
        down: _stacked([side] * len(body), side.title if len(axes) == 1 else down),
        top: _stacked([_filled(side, column.title) for column in body], top.replace("label", "strike")),
        "vol": _stacked(body, "vol"),
    }


def _calls_beside_puts(table: Table, columns: Columns) -> Columns:
    """A chain with titles such as call_bid and put_bid."""
    sides: dict[str, Columns] = {"call": {}, "put": {}}
    for side, found in sides.items():
        for column in table.columns:
            if side in (title := key(column.title)):
                name = _NAMES.get(title.replace(side, "") or "price", "")
                name = {"bid": "bid price", "ask": "ask price", "mid": "price"}.get(name, name)
                if name.endswith(("vol", "price")):
                    found.setdefault(name, column)
    sides = {side: found for side, found in sides.items() if found}
    names = set.intersection(*map(set, sides.values())) if sides else set()
    if not names & {*VALUES}:
        titles = ", ".join(column.title[:30] for column in table.columns[:30])
        raise InputError(f"{table.source} needs a column named vol or price, or bid and ask; it has {titles}")
    values = {name: _stacked([found[name] for found in sides.values()], name) for name in names}
    kind = _stacked([_filled(table.columns[0], side) for side in sides], "type")
    return {n: _stacked([c] * len(sides), c.title) for n, c in columns.items()} | values | {"type": kind}


def _from_symbols(symbols: Column) -> Columns:
    """The expiry and type in OCC symbols such as SPXW240119C04500000."""
    parts = [re.fullmatch(r"(.{1,8}?) *(\d{6})([CP])\d{8}", cell, re.IGNORECASE) for cell in symbols.cells]
    if not all(parts):
        return {}
    cells = np.array([(f"20{match[2]}", match[3]) for match in parts if match], object)
    return {
        name: dataclasses.replace(symbols, cells=cells[:, i]) for i, name in enumerate(("expiry", "type"))
    }


def _from_ore(data: bytes, source: str) -> Columns:
    """The equity lines of an ORE market data file. Spots, forwards and dividends are rows with no strike."""
    names = ("date", "underlying", "currency", "expiry", "strike", "type")
    kinds = {
        "EQUITY/PRICE": "spot",
        "EQUITY_FWD/PRICE": "forward pillar",
        "EQUITY_DIVIDEND/RATE": "dividend pillar",
        "EQUITY_OPTION/RATE_LNVOL": "vol",
        "EQUITY_OPTION/PRICE": "price",
    }
    records, rows = [], []
    with text_of(data, source) as text:
        for row, line in enumerate(text, 1):
            if "EQUITY" not in line.upper() or line.lstrip().startswith("#"):
                continue
            fields = re.split(r"[\s,;]+", line.replace('"', "").strip().rstrip(",;"), maxsplit=2)
            parts = next((field for field in fields if "EQUITY" in field.upper()), "").split("/")
            if not (kind := kinds.get("/".join(parts[:2]).upper())):
                continue
            if len(fields) < 3 or len(parts) < {"spot": 4, "vol": 6, "price": 6}.get(kind, 5):
                raise InputError(f"{source}, row {row} must hold a date, a whole key and a value")
            side = parts.pop() if parts[-1].upper() in ("C", "P") else ""
            strike = re.sub("^ATM$", "ATM/AtmSpot", "/".join(parts[5:]), flags=re.IGNORECASE)
            values = [fields[2] * (kind == name) for name in kinds.values()]
            records.append([fields[0], *parts[2:4], "".join(parts[4:5]), strike, side, *values])
            rows.append(row)
    if not records:
        raise InputError(f"{source} has no EQUITY_OPTION quote on a line of a date, a key and a value")
    table = Table.of(source, [*names, *kinds.values()], list(zip(*records, strict=True)), rows)
    return {column.title: column for column in table.columns}
