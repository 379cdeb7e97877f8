"""Option quotes from tables, vendors' files and ORE's market data."""

import contextlib
import dataclasses
import datetime
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from simcal.errors import InputError
from simcal.formats.cells import MISSING, letters
from simcal.formats.quotes import rows as quote_rows
from simcal.formats.quotes.layouts import table_columns
from simcal.formats.quotes.ore import ORE_QUOTE, ore_columns
from simcal.formats.quotes.titles import EXPIRIES, STRIKES, VALUES, Columns, choices
from simcal.formats.sheets import PathLike, as_cell, is_text, read_bytes, text_of
from simcal.market.american import CashDividends
from simcal.market.chain import Chain, Conventions
from simcal.market.curves import Curve, Market
from simcal.market.dates import as_date
from simcal.market.quotes import Quotes

# The roots of US index options, which are European, with the endings of their weekly and other series.
_INDEX_ROOT = re.compile(r"^(SPX|NDX|RUT|VIX|XSP|DJX|XEO|XND|MRUT|MXEA|MXEF)(?:W|P|PM|Q)?$")
_EXERCISES = {"a": "american", "american": "american", "e": "european", "european": "european"}


def read_quotes(
    path: PathLike | pd.DataFrame,
    *,
    columns: Mapping[str, str] | None = None,
    date: datetime.date | str | None = None,
    underlying: str | None = None,
    expiry: datetime.date | str | float | None = None,
    spot: float | None = None,
    rate: float | Curve | None = None,
    dividend: float | Curve | None = None,
    cash_dividends: Any = (),
    exercise: str | None = None,
    delta: str | None = None,
    atm: str | None = None,
    butterfly: str | None = None,
    sheet: str | None = None,
) -> Quotes:
    """Read one underlying's quotes on one date, as European implied vols. docs/quotes.md lists the layouts.

    `columns` maps names such as "strike" to the table's own titles. `date` and `underlying` pick among
    several in the file; `date` and `expiry` supply what it lacks. `spot`, `rate` and `dividend` (continuous
    decimals) replace the file's. A forward that the file states, or that put-call parity implies, is kept,
    and `market()` moves it with the spot. `exercise` is "european" or "american", and `delta`, `atm` and
    `butterfly` are the conventions of quotes by delta. `cash_dividends` are as in `Market`. The result counts
    what was left out and notes what was assumed: print it.
    """
    Market(100 if spot is None else spot, rate or 0.0, dividend or 0.0)  # checks the three
    source = "the DataFrame" if isinstance(path, pd.DataFrame) else str(path)
    data, notes = path if isinstance(path, pd.DataFrame) else read_bytes(path), list[str]()
    with np.errstate(all="ignore"):
        if isinstance(data, bytes) and is_text(data) and ORE_QUOTE.search(text := text_of(data, source)):
            found = ore_columns(text, source, underlying)
        else:
            found = table_columns(data, source, sheet, choices(columns or {}), as_cell(expiry) or None, notes)
        found, underlying = _one_underlying(_with_skips(found), underlying)
        found, today = _one_date(found, None if date is None else as_date(date), notes)
        # None if the user gave no spot, and otherwise the file's, or 0.
        replaced, spot = spot and _own_spot(found), spot or quote_rows.spot_of(found)
        given = {"rate": rate, "dividend": dividend}
        curves = quote_rows.curves_of(found, today, spot)
        curves |= {name: Curve.of(name, each, -50, 50) for name, each in given.items() if each is not None}
        skips = found["skip"].cells
        if not (skips == "").any():
            raise InputError(f"{source} has no option quotes" + f" on {today}" * bool(today))
        found = _rows(found, skips == "")
        rows = quote_rows.rows_of(found, today, spot, curves, notes)
        stated = {"exercise": exercise, "delta": delta, "atm": atm, "butterfly": butterfly}
        if cash_dividends and spot is None:
            raise InputError(f"{source} has no spot, which cash dividends need: give `spot` (--spot)")
        paid = Market(spot or 100, date=today, cash_dividends=cash_dividends).cash_dividends
        cash = CashDividends(*np.reshape(paid, (-1, 2)).T.copy())
        chain = Chain(rows, spot, _conventions(found, rows, underlying, stated), cash)
        if "unit" not in found:  # in ORE's files, the other rows are spots and curves
            chain.left_out = {str(k): int(n) for k, n in pd.Series(skips[skips != ""]).value_counts().items()}
        try:
            chain.to_vols()
        except InputError as error:
            raise InputError(f"{source}: {error}") from None
    quotes = Quotes(
        **{n: chain.rows[n].to_numpy() for n in ("expiry", "strike", "forward", "bid", "ask", "discount")},
        vol=chain.rows.mid.to_numpy(),
        spot=chain.spot,
        date=today,
        underlying=underlying,
        left_out=chain.left_out,
        notes=(*notes, *chain.notes),
        cash_dividends=paid,
    )
    if (
        replaced is None
        or chain.forwards_follow_spot
        or (paid and not replaced)
        or (quoted := quotes.spot_of_forwards(replaced, spot)) == spot
    ):
        return quotes
    note = f"The forwards were quoted at a spot of {quoted:.6g}: in the market they move with the one given."
    return dataclasses.replace(quotes, quoted_spot=quoted, notes=(*quotes.notes, note))


def _own_spot(found: Columns) -> float:
    """The file's spot, or 0 if it has none that can be read."""
    try:
        return quote_rows.spot_of(found) or 0.0
    except InputError:
        return 0.0


def _rows(columns: Columns, keep: np.ndarray) -> Columns:
    return {name: column[keep] for name, column in columns.items()}


def _with_skips(columns: Columns) -> Columns:
    """With the column `skip`, which says why a row is no option on the underlying itself."""
    strike = next(columns[name] for name in (*STRIKES, "label") if name in columns)
    skips = columns.get("skip", strike.holding("")).cells
    is_blank = np.all([columns[name].cells == "" for name in columns.keys() & {*EXPIRIES, *VALUES}], axis=0)
    skips = np.where(
        is_blank | strike.map(lambda cell: cell.lower() in MISSING, bool), "not an option", skips
    )
    if "root" in columns:
        # After a split or a merger, a contract gets a digit on its root and delivers something else.
        roots = columns["root"].map(lambda root: _INDEX_ROOT.sub(r"\1", root))
        plain = columns["root"].holding(roots).map(lambda root: root.rstrip("0123456789"))
        is_adjusted = (plain != roots) & pd.Series(plain).isin(set(roots)).to_numpy()
        skips = np.where(is_adjusted & (skips == ""), "adjusted or mini contract", skips)
        if "underlying" not in columns and len(set(plain[skips == ""])) > 1:
            columns["underlying"] = columns["root"].holding(plain)
    for name in columns.keys() & {"date", "underlying"}:  # these may stand only on the first row of a group
        cells = pd.Series(columns[name].cells, dtype=object)
        columns[name] = columns[name].holding(cells.mask(cells == "").ffill().bfill().fillna(""))
    return columns | {"skip": strike.holding(skips)}


def _pick(columns: Columns, name: str, values: np.ndarray, wanted: Any, shown: Any) -> Columns:
    """The rows with the wanted value, or with the only one."""
    distinct, first = np.unique(values, return_index=True)
    if (len(distinct) > 1) if wanted is None else (wanted not in distinct):
        options = ", ".join(str(each)[:30] for each in shown[first[:20]]) + ", ..." * (len(first) > 20)
        problem = f"more than one {name}" if wanted is None else f"no quotes for the {name} {wanted}"
        raise InputError(
            f"{columns[name].source} has {problem}: give `{name}` (--{name}) as one of {options}"
        )
    return _rows(columns, values == (distinct[0] if wanted is None else wanted))


def _one_underlying(columns: Columns, wanted: str | None) -> tuple[Columns, str | None]:
    if "underlying" not in columns or not (names := columns["underlying"].cells).any():
        return columns, wanted
    if len(names) > 1 and len(set(names)) == len(names) and wanted not in names and "unit" not in columns:
        return columns, wanted  # these name the contracts

    def plain(name: str) -> str:
        return re.sub("[/^]", "", name.upper())

    columns = _pick(columns, "underlying", columns["underlying"].map(plain), wanted and plain(wanted), names)
    if currency := columns.get("currency"):
        currency.require(
            currency.cells == currency.cells[0], f"is not {currency.cells[0]}: quanto is not modelled"
        )
    return columns, columns["underlying"].cells[0] or wanted


def _one_date(
    columns: Columns, wanted: datetime.date | None, notes: list[str]
) -> tuple[Columns, datetime.date | None]:
    if "date" in columns and columns["date"].cells.any():
        dates = columns["date"].dates()
        if len(set(dates)) > 1 and "expiry" not in columns and (start := _start(columns, "date")):
            notes.append("The column of dates is read as the expiries.")
            return columns, wanted or start
        columns = _pick(columns, "date", dates, wanted and np.datetime64(wanted), dates)
        return columns, wanted or dates[0].item()
    if wanted is None and "stated_date" in columns:
        wanted = columns["stated_date"][:1].dates()[0].item()
        notes.append(f"The date, {wanted}, is taken from outside the table.")
    if wanted is None and "last_trade" in columns and (traded := columns["last_trade"].cells != "").any():
        wanted = columns["last_trade"][traded].dates().max().item()
        notes.append(f"The date is that of the latest trade, {wanted}.")
    return columns, wanted or _start(columns, "expiry")


def _start(columns: Columns, name: str) -> datetime.date | None:
    """Day 0, if the dates under `name` less a column of years or days all give the same one."""
    for unit, lengths in (("years", (365, 365.25)), ("days", (1,))):
        if name in columns and unit in columns:
            with contextlib.suppress(InputError):  # the dates are not needed, so they need not be readable
                dates, times = columns[name].dates().astype(int), columns[unit].numbers()
                for start in (dates - length * times for length in lengths):
                    if (abs(start - start[0].round()) < 0.05).all() and 0 < start[0] < 8e4:
                        return np.datetime64(round(start[0]), "D").item()
    return None


def _conventions(
    columns: Columns, rows: pd.DataFrame, underlying: str | None, stated: dict[str, Any]
) -> Conventions:
    """The user's, or else the file's, or else those of the market that the quotes come from."""
    usual = Conventions()
    if "fx" in columns and columns["fx"].cells.any():
        usual = Conventions(atm="delta-neutral", butterfly="broker", spot_deltas_until=2.01)
    elif rows.kind.isin(["risk reversal", "butterfly"]).any():
        # The premium is paid in the first currency, unless the second is the dollar.
        is_adjusted = bool(re.fullmatch("[a-z]{3}(?!usd)[a-z]{3}", letters(underlying or "")))
        usual = Conventions(atm="delta-neutral", spot_deltas_until=1.01, premium_adjusted=is_adjusted)
    elif (column := columns.get("exercise")) and column.cells.any() and not stated["exercise"]:
        styles = column.map(lambda cell: _EXERCISES.get(letters(cell), ""))
        column.require(styles != "", "must be American or European (A or E)")
        column.require(styles == styles[0], "differs from the first row's: keep one kind")
        usual = Conventions(exercise=styles[0])
    elif "root" in columns:
        is_index = bool(_INDEX_ROOT.fullmatch(columns["root"].cells[0]))
        usual = Conventions(exercise="european" if is_index else None, likely_american=True)
    words: dict[str, Any] = {name: str(each).lower() for name, each in stated.items() if each}
    return dataclasses.replace(usual, **words)
