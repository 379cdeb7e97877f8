"""Option quotes from tables, vendors' files and ORE's market data."""

import dataclasses
import datetime
import re
from collections.abc import Callable
from typing import Any, Unpack

import numpy as np
import pandas as pd

from simcal.errors import InputError
from simcal.files import PathLike
from simcal.formats.cells import as_cell, letters
from simcal.formats.layout import Layout, TableOptions
from simcal.formats.quotes import rows as quote_rows
from simcal.formats.quotes import selection
from simcal.formats.quotes.layouts import table_columns
from simcal.formats.quotes.ore import ORE_QUOTE, ore_columns
from simcal.formats.quotes.titles import NAMES, Columns
from simcal.formats.sheets import is_text, read_bytes, text_of
from simcal.market.american import CashDividends
from simcal.market.chain import Chain, Conventions
from simcal.market.curves import Curve, Market
from simcal.market.dates import as_date
from simcal.market.quotes import Quotes

_EXERCISES = {"a": "american", "american": "american", "e": "european", "european": "european"}


def read_quotes(
    path: PathLike | pd.DataFrame,
    *,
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
    **options: Unpack[TableOptions],
) -> Quotes:
    """Read one underlying's quotes on one date, as European implied vols. docs/quotes.md lists the layouts.

    `options`, such as `columns`, are those of every table. `date` and `underlying` pick among
    several in the file; `date` and `expiry` supply what it lacks. `spot`, `rate` and `dividend` (continuous
    decimals) replace the file's. A forward that the file states, or that put-call parity implies, is kept,
    and `market()` moves it with the spot. `exercise` is "european" or "american", and `delta`, `atm` and
    `butterfly` are the conventions of quotes by delta. `cash_dividends` are as in `Market`. The result counts
    what was left out and notes what was assumed: print it.
    """
    Market(100 if spot is None else spot, rate or 0.0, dividend or 0.0)  # checks the three
    layout, notes = Layout.of(options, NAMES), list[str]()
    found, underlying = columns_in(path, layout, underlying, as_cell(expiry) or None, notes)
    found, today = selection.one_date(found, None if date is None else as_date(date), notes)
    stated = {"exercise": exercise, "delta": delta, "atm": atm, "butterfly": butterfly}
    return quotes_on(today, found, underlying, stated, notes, spot, rate, dividend, lambda _: cash_dividends)


def columns_in(
    path: PathLike | pd.DataFrame,
    layout: Layout,
    underlying: str | None,
    expiry: str | None,
    notes: list[str],
) -> tuple[Columns, str | None]:
    """Return one underlying's rows of a file, on all its dates, and that underlying's name."""
    source = "the DataFrame" if isinstance(path, pd.DataFrame) else str(path)
    data = path if isinstance(path, pd.DataFrame) else read_bytes(path)
    with np.errstate(all="ignore"):
        if isinstance(data, bytes) and is_text(data) and ORE_QUOTE.search(text := text_of(data, source)):
            found = ore_columns(text, source, underlying)
        else:
            found = table_columns(data, source, layout, expiry, notes)
        return selection.one_underlying(selection.with_skips(found), underlying)


def quotes_on(
    today: datetime.date | None,
    found: Columns,
    underlying: str | None,
    stated: dict[str, Any],
    notes: list[str],
    spot: float | None,
    rate: float | Curve | None,
    dividend: float | Curve | None,
    dividends_to: Callable[[float], Any],
) -> Quotes:
    """Convert the rows of one date. `stated` holds the user's conventions, as `read_quotes` names them.

    `dividends_to` gives the cash dividends, which must reach the last expiry that it is given in years.
    """
    source = found["skip"].source
    with np.errstate(all="ignore"):
        found, earlier = selection.last_snapshot(found)
        # None if the user gave no spot, and otherwise the file's, or 0.
        replaced, spot = spot and _own_spot(found), spot or quote_rows.spot_of(found)
        curves = quote_rows.curves_of(found, today, spot) | given_curves(rate, dividend)
        skips = found["skip"].cells
        if not (skips == "").any():
            raise InputError(f"{source} has no option quotes" + f" on {today}" * bool(today))
        found = selection.rows_where(found, skips == "")
        rows = quote_rows.rows_of(found, today, spot, curves, notes)
        cash_dividends = dividends_to(float(rows.expiry.max()))
        if cash_dividends and spot is None:
            raise InputError(f"{source} has no spot, which cash dividends need: give `spot` (--spot)")
        paid = Market(spot or 100, date=today, cash_dividends=cash_dividends or ()).cash_dividends
        cash = CashDividends(*np.reshape(paid, (-1, 2)).T.copy())
        conventions = dataclasses.replace(
            conventions_of(found, rows, underlying, stated),
            forwards_are_futures="futures" in found,
            rate_has_no_unit=rate is None and "rate" in found and quote_rows.has_no_unit(found["rate"]),
        )
        chain = Chain(rows, spot, conventions, cash)
        if "unit" not in found:  # in ORE's files, the other rows are spots and curves
            chain.left_out = {str(k): int(n) for k, n in pd.Series(skips[skips != ""]).value_counts().items()}
        chain.left_out |= {"an earlier snapshot of the day": earlier} if earlier else {}
        try:
            chain.to_vols()
            chain.check_cash_dividends()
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
        rate=curves.get("rate"),
        growth=None if paid else _growth(curves, chain.forwards_follow_spot),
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


def given_curves(rate: float | Curve | None, dividend: float | Curve | None) -> dict[str, Curve]:
    """Return the user's curves by name."""
    given = {"rate": rate, "dividend": dividend}
    return {name: Curve.of(name, each, -50, 50) for name, each in given.items() if each is not None}


def _growth(curves: dict[str, Curve], forwards_follow_spot: bool) -> Curve | None:
    """Return the growth rate of the forward, if curves that have points of their own gave the forwards."""
    if "growth" in curves or not forwards_follow_spot:
        return curves.get("growth")
    rate, dividend = (curves.get(name, Curve([1], [0])) for name in ("rate", "dividend"))
    knots = sorted({time for each in (rate, dividend) if len(each.times) > 1 for time in each.times})
    return Curve(knots, rate(knots) - dividend(knots)) if knots else None


def _own_spot(found: Columns) -> float:
    """Return the file's spot, or 0 if it has none that can be read."""
    try:
        return quote_rows.spot_of(found) or 0.0
    except InputError:
        return 0.0


def conventions_of(
    columns: Columns, rows: pd.DataFrame, underlying: str | None, stated: dict[str, Any]
) -> Conventions:
    """Choose the quotes' conventions: the user's, or else the file's, or else their market's usual ones."""
    usual = Conventions()
    if "fx" in columns and columns["fx"].cells.any():
        # ORE's defaults: forward deltas from two years on, and wings of ATM plus the butterfly.
        usual = Conventions(atm="delta-neutral", spot_deltas_until=1.99)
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
        is_index = bool(selection.INDEX_ROOT.fullmatch(columns["root"].cells[0]))
        usual = Conventions(exercise="european" if is_index else None, likely_american=True)
    words: dict[str, Any] = {name: str(each).lower() for name, each in stated.items() if each}
    return dataclasses.replace(usual, **words)
