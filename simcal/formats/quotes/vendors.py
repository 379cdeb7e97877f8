"""The vendors' layouts of option quotes, each recognised by its titles."""

import dataclasses
import itertools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from simcal.errors import InputError
from simcal.formats.cells import letters
from simcal.formats.column import Column
from simcal.formats.quotes.titles import Columns
from simcal.formats.table import Table


class Vendor(NamedTuple):
    """A vendor's layout. `titles` replace the usual ones, by the names in TITLES.

    `adapt` changes the named columns in place. Besides the names in TITLES it may set these:

    skip        why a row is left out, or nothing
    in_coins    anything, where prices are undiscounted shares of the forward
    futures     anything, where the forwards are the prices of futures
    us_listed   anything, where an expiry on a Saturday stands for the trading day before it
    """

    name: str
    marks: str
    """Titles that the header must have, with | between alternatives."""
    titles: dict[str, str]
    adapt: Callable[[Table, Columns], None] = lambda table, columns: None

    def wrote(self, header: list[str]) -> bool:
        found = {*map(letters, header)}
        return all(found & {*map(letters, mark.split("|"))} for mark in self.marks.split())


def groups_of(column: Column, pattern: str) -> pd.DataFrame:
    """Extract the groups of `pattern` from each cell. All are empty where it does not match."""
    return pd.Series(column.cells, dtype=object).str.extract(f"^{pattern}$", re.IGNORECASE).fillna("")


def _cboe_download(table: Table, columns: Columns) -> None:
    """Read the spot and the time from above Cboe's header, and old contracts from their descriptions.

    Before 2019 the strike was only in the description.
    """
    contract, above = columns["contract"], [row for row in table.around[0] if any(row)]
    old = groups_of(
        contract, r"\d\d \w+ (?P<k>[\d.]+) \((?P<root>[A-Z]+\d?)(\d\d)(\d\d)([A-X])[\d.]+(?P<venue>-\w)?\)"
    )
    if (old.k != "").all():
        code = old[4].map(lambda letter: ord(letter.upper()) - ord("A"))  # A to L are calls, M to X puts
        month, side = (code % 12 + 1).map("{:02}".format), (code // 12).map({0: "C", 1: "P"})
        columns["contract"] = contract.holding(old.root + old[2] + month + old[3] + side + "0")
        columns["strike"] = contract.holding(old.k, "strike")
        is_local = (old.venue != "") & (old.venue == "").any()
        columns["skip"] = contract.holding(np.where(is_local, "one exchange's quote, beside the best", ""))
    for first, second in itertools.pairwise(above):
        spot = re.fullmatch(r"(?:Last: *)?(\d[\d.,]*)", "".join(first[1:2]), re.IGNORECASE)
        written = re.match(r"(?:Date: *)?(.*?\d{4})", " ".join(second), re.IGNORECASE)
        if spot and written:
            columns["stated_spot"] = contract.holding(spot[1], "the spot above the header,")
            if date := contract.holding(written[1])[:1].map(contract.spelling.date)[0]:
                # A download at the weekend holds Friday's close.
                columns["stated_date"] = contract.holding(str(np.busday_offset(date, 0, "backward")))


def _optionmetrics(table: Table, columns: Columns) -> None:
    if columns["strike"].scale is None:
        columns["strike"] = dataclasses.replace(columns["strike"], scale=1e-3)
    columns["us_listed"] = columns["strike"].holding("yes", "us_listed")
    if (special := table.find("ss_flag")) is not None:
        is_standard = special.map(lambda cell: cell in ("", "0", "0.0"), bool)
        columns["skip"] = special.holding(np.where(is_standard, "", "adjusted or mini contract"))


def _j_quants(table: Table, columns: Columns) -> None:
    """Translate the Japan Exchange's codes: 1 for a put, 2 for a call, and rates in percent."""
    sides = columns["type"]
    columns["type"] = sides.holding(sides.map(lambda cell: {"1": "put", "2": "call"}.get(cell, cell)))
    columns["exercise"] = sides.holding("european")
    _rates_in_percent(table, columns)


def _nse_bhavcopy(table: Table, columns: Columns) -> None:
    """Skip NSE's futures and untraded options, and take the forwards from the futures.

    A future has no option type, and a contract that did not trade has a model's price.
    """
    is_future = np.isin(columns["type"].map(str.upper), ["", "XX"])
    volume = table.find("TtlTradgVol contracts")
    is_idle = volume.numbers() == 0 if volume and len(volume.cells) == len(is_future) else False
    columns["skip"] = columns["type"].holding(
        np.where(is_future, "not an option", np.where(is_idle, "not traded", ""))
    )
    is_american = np.isin(columns["type"].map(str.upper), ["CA", "PA"])
    columns["exercise"] = columns["type"].holding(np.where(is_american, "american", "european"))
    if "forward" not in columns and (traded := is_future & ~np.array(is_idle)).any():
        contract = [columns[name].cells for name in ("date", "underlying", "expiry") if name in columns]
        prices = pd.Series(columns["price"].cells, dtype=object).where(traded)
        columns["forward"] = columns["price"].holding(prices.groupby(contract).transform("first").fillna(""))
        columns["futures"] = columns["type"].holding("yes")


def _rates_in_percent(table: Table, columns: Columns) -> None:
    for name in columns.keys() & {"rate", "dividend"}:
        columns[name] = dataclasses.replace(columns[name], given_unit=columns[name].unit or "%")


def _bloomberg_monitor(table: Table, columns: Columns) -> None:
    """Read contracts from tickers such as SPX 4/19/24 C4400, and day 0 from the count of days.

    A row such as "19-Apr-24 (46d); ..." heads each expiry.
    """
    ticker = columns["contract"]
    found = groups_of(ticker, r"(\w+)(?: [A-Z]{2})? (\d\d?/\d\d?/\d\d) ([CP])[\d.,]+(?: \w+)?")
    expiry = pd.to_datetime(found[1], format="%m/%d/%y", errors="coerce")
    ticker.require(
        (expiry.notna() | (columns["strike"].cells == "")).to_numpy(),
        "is not a ticker such as SPX 4/19/24 C4400",
    )
    columns["contract"] = ticker.holding(
        (found[0] + expiry.dt.strftime("%y%m%d") + found[2] + "0").fillna("")
    )
    columns["type"] = ticker.holding(found[2])
    days = pd.to_numeric(groups_of(ticker, r"[^(]*\((\d{1,5}) ?[a-z]\).*")[0], errors="coerce")
    for date in (expiry.shift(-1) - pd.to_timedelta(days, "D")).dropna()[:1]:
        columns["stated_date"] = ticker.holding(str(date.date()))


def _instant(cell: str) -> Any:
    """Parse milliseconds since 1970, or a time with or without its zone, as UTC."""
    if re.fullmatch(r"\d{13}(\.0)?", cell):
        return np.datetime64(int(float(cell)), "ms")
    return pd.to_datetime(cell, utc=True, errors="coerce", format="ISO8601").tz_localize(None).to_datetime64()


def _deribit(table: Table, columns: Columns) -> None:
    """Read contracts from Deribit's names, such as BTC-19APR24-60000-C.

    They expire at 08:00 UTC. Those on a pair are priced in cash, and the others in coins.
    """
    name = columns.pop("contract")
    found = groups_of(name, r"(\w+)-(\d\d?[A-Z]{3}\d\d)-([\dd]+)-([CP])")
    expiry = pd.to_datetime(found[1], format="%d%b%y", errors="coerce")
    columns |= {
        "underlying": name.holding(found[0]),
        "expiry": name.holding(expiry.dt.strftime("%Y-%m-%d").fillna(""), "the expiry"),
        "strike": name.holding(found[2].str.replace("d", ".")),
        "type": name.holding(found[3]),
        "exercise": name.holding("european"),
        "in_coins": name.holding(np.where(found[0].str.contains("_"), "", "yes")),
    }
    if "forward" in columns and not any(cell[:1].isdigit() for cell in columns["forward"].cells):
        del columns["forward"]  # `underlying` may also name the future
    if "date" in columns:
        times = pd.Series(columns["date"].map(_instant, "datetime64[ms]"))
        columns["date"].require(
            times.between("1900", "2200").to_numpy(), "is not a time: write it as YYYY-MM-DD HH:MM"
        )
        columns["time"] = name.holding(times.astype("int64").astype(str), "the time")
        columns["date"] = columns["date"].holding(times.dt.strftime("%Y-%m-%d"))
        left = expiry + pd.Timedelta(hours=8) - times.groupby(times.dt.date).transform("max")
        columns["years"] = name.holding((left / pd.Timedelta(days=365)).map("{:.12f}".format), "years")
    elif "years" not in columns:
        raise InputError(
            f"{table.source} has no time of day, from which Deribit's options run to 08:00 UTC: give it "
            'as in `columns` {"date": "=2024-03-04 20:00"} (--column), or name a column that has it'
        )


VENDORS = (
    Vendor(
        "Cboe's download",
        "calls puts last_sale",
        {"contract": "calls puts", "expiry": "", "vol": "iv", "price": "last_sale"},
        _cboe_download,
    ),
    Vendor(
        "Cboe DataShop",
        "underlying_symbol root expiration bid_1545|bid_eod",
        {
            "bid_price": "bid_1545 bid_eod",
            "ask_price": "ask_1545 ask_eod",
            "vol": "implied_volatility_1545",
            "spot": "active_underlying_price_1545 underlying_bid_1545 underlying_bid_eod spot",
        },
    ),
    Vendor(
        "OptionMetrics",
        "exdate cp_flag strike_price best_bid",
        {"underlying": "ticker secid", "contract": "symbol", "strike": "strike_price"},
        _optionmetrics,
    ),
    Vendor("OptionsDX", "quote_date expire_date c_bid p_bid", {"expiry": "expire_date"}),
    Vendor(
        "NSE's bhavcopy",
        "XpryDt|expiry_dt StrkPric|strike_pr OptnTp|option_typ",
        {
            "date": "TradDt timestamp",
            "underlying": "TckrSymb symbol",
            "expiry": "XpryDt expiry_dt",
            "strike": "StrkPric strike_pr",
            "type": "OptnTp option_typ",
            "price": "ClsPric close",
            "spot": "UndrlygPric spot",
        },
        _nse_bhavcopy,
    ),
    Vendor(
        "NSE's option chain",
        "chng_in_oi ltp strike|strike_price",
        {"price": "ltp", "bid_price": "bid bid_price", "ask_price": "ask ask_price"},
    ),
    Vendor(
        "Bloomberg's surface",
        "exp_date impl_fwd|imp_fwd|implied_forward risk_free|impl_yld",
        {"date": "act_date date", "rate": "risk_free", "dividend": "impl_yld"},
        _rates_in_percent,
    ),
    Vendor(
        "Bloomberg's option monitor",
        "ticker strike bid ask ivm|vim",
        {"contract": "ticker", "vol": "ivm vim"},
        _bloomberg_monitor,
    ),
    Vendor(
        "Deribit",
        "instrument_name index_price|mark_iv|underlying_index",
        {
            "contract": "instrument_name",
            "date": "timestamp creation_timestamp date",
            "forward": "underlying_price futures_price forward underlying",
            "spot": "index_price estimated_delivery_price spot",
            "years": "time_to_maturity",
            "underlying": "",
        },
        _deribit,
    ),
    Vendor(
        "J-Quants",
        "PutCallDivision SettlementPrice StrikePrice",
        {"type": "PutCallDivision", "expiry": "SpecialQuotationDay expiry LastTradingDay"},
        _j_quants,
    ),
    Vendor("yfinance", "contractSymbol lastTradeDate", {}),
)
