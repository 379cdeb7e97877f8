"""A known market, written in each layout. Prices come from SciPy, not from simcal."""

import numpy as np
import pandas as pd
from scipy.stats import norm

TODAY = pd.Timestamp("2024-03-04")
SHARES = np.array([0.88, 0.92, 0.96, 1.0, 1.04, 1.08, 1.12])


def upper(forward, strike, vol, expiry):
    return np.log(forward / strike) / (vol * np.sqrt(expiry)) + vol * np.sqrt(expiry) / 2


def black(forward, strike, vol, expiry, sign):
    d = upper(forward, strike, vol, expiry)
    return sign * (forward * norm.cdf(sign * d) - strike * norm.cdf(sign * (d - vol * np.sqrt(expiry))))


def market(spot=5000.0, rate=0.04, dividend=0.015, level=0.2, skew=-0.25):
    axes = [[46, 200, 382], (SHARES * spot).round(), [1, -1]]
    m = pd.MultiIndex.from_product(axes, names=["days", "strike", "sign"]).to_frame(index=False)
    m = m.assign(spot=spot, rate=rate, dividend=dividend, years=m.days / 365)
    m["forward"] = spot * np.exp((rate - dividend) * m.years)
    m["vol"] = level + skew * np.log(m.strike / spot)
    m["price"] = black(m.forward, m.strike, m.vol, m.years, m.sign) * np.exp(-rate * m.years)
    return m.assign(expiry=TODAY + pd.to_timedelta(m.days, "D"), cp=m.sign.map({1: "C", -1: "P"}))


def _table(m, titles, **more):
    """`titles` alternates a title and the market's column for it."""
    m = m.assign(bid=0.999 * m.price, ask=1.001 * m.price, date=TODAY, name="IDX", pct=100 * m.vol, one=1)
    m["occ"] = "IDX" + m.expiry.dt.strftime("%y%m%d") + m.cp + (1000 * m.strike).map("{:08.0f}".format)
    m, words = m.assign(**more), titles.split("|")
    return m[words[1::2]].set_axis(words[::2], axis=1).reset_index(drop=True)


def _wide(m, left, right, **more):
    m = m.assign(**more)
    return pd.concat([_table(m[m.sign > 0], left), _table(m[m.sign < 0], right)], axis=1)


def _csv(table):
    return table.to_csv(index=False)


def _outside(m):
    return m[(m.strike >= m.forward) == (m.sign > 0)]


def _cboe(m):
    rest = "|Last Sale|one|Bid|bid|Ask|ask|Vol|one|IV|vol"
    table = _wide(m, f"Expiration Date|expiry|Calls|occ{rest}|Strike|strike", f"Puts|occ{rest}")
    return f'\nAn Index,Last: {m.spot[0]},Change: 1\n"Date: March 4, 2024 at 4:15 PM EST",Bid: 1\n' + _csv(
        table
    )


def _cboe_2011(m):
    month = (m.expiry.dt.month + 64 + 12 * (m.sign < 0)).map(chr)
    strike = m.strike.map("{:.2f}".format)
    text = (
        m.expiry.dt.strftime("%y %b ") + strike + m.expiry.dt.strftime(" (IDX%y%d") + month + strike + "-E)"
    )
    rest = "|text|Last Sale|one|Bid|bid|Ask|ask|Vol|one"
    return f"IDX (AN INDEX),{m.spot[0]},+1,\nMar 04 2024 @ 14:03 ET,\n" + _csv(
        _wide(m, f"Calls{rest}", f"Puts{rest}", text=text)
    )


def _monitor(m):
    ticker = "IDX " + m.expiry.dt.strftime("%m/%d/%y ") + m.cp + m.strike.astype(str)
    titles = "Ticker|ticker|Strike|strike|Bid|bid|Ask|ask|IVM|pct"
    return _csv(_wide(m, titles, titles, ticker=ticker)).replace("\n", "\n19-Apr-24 (46d) CSize 100\n", 1)


def _bloomberg_surface(m):
    rows = m.groupby("expiry").first().reset_index()
    titles = "Act Date|date|Spot|spot|Exp Date|expiry|Risk Free|r|Impl (Yld)|q|ImplFwd|forward"
    vols = m.pivot_table("vol", "expiry", "strike").reset_index(drop=True) * 100
    vols.columns = [f"{100 * strike / m.spot[0]:.8f}%" for strike in vols.columns]
    return _csv(_table(rows, titles, r=100 * rows.rate, q=100 * rows.dividend).join(vols))


def _deribit(m):
    name = "IDX-" + m.expiry.dt.strftime("%d%b%y-").str.upper() + m.strike.map("{:g}-".format) + m.cp
    titles = "instrument_name|name|timestamp|ms|underlying_price|forward|index_price|spot|mark_price|coins"
    coins = m.price * np.exp(m.rate * m.years) / m.forward
    return _csv(_table(m, titles, name=name, ms=1709539200000, coins=coins))


def _ore(m):
    """In pence, with the spot in pounds. A call's key has no /C."""
    keys = m.expiry.dt.strftime("20240304 EQUITY_OPTION/PRICE/IDX/GBp/%Y-%m-%d/") + (100 * m.strike).astype(
        str
    )
    lines = keys + m.cp.map({"C": " ", "P": "/P "}) + (100 * m.price).astype(str)
    return "\n".join([f"20240304 EQUITY/PRICE/IDX/GBP {m.spot[0]}", *lines])


def _long(titles, rows=lambda m: m, **more):
    return lambda m: _csv(_table(rows(m), titles, **more))


_CURVES = "date|date|expiry|expiry|spot|spot|rate|rate|dividend|dividend|strike|strike"
WRITERS = {
    "vols": _long(f"{_CURVES}|vol|vol"),
    "prices": _long("T|years|K|strike|type|sign|price|price"),
    "prices and forwards": _long("T|years|K|strike|type|cp|forward|forward|price|price"),
    "calls": _long(f"{_CURVES}|type|cp|price|price", lambda m: m[m.sign > 0]),
    "out of the money": _long(f"{_CURVES}|type|cp|price|price", _outside),
    "Cboe": _cboe,
    "Cboe 2011": _cboe_2011,
    "DataShop": _long(
        "underlying_symbol|name|quote_date|date|root|name|expiration|expiry|strike|strike|option_type|cp|"
        "bid_1545|bid|ask_1545|ask|active_underlying_price_1545|spot|implied_volatility_1545|vol"
    ),
    "OptionMetrics": _long(
        "secid|one|date|date|exdate|expiry|cp_flag|cp|strike_price|milli|best_bid|bid|best_offer|ask",
        milli=lambda m: 1000 * m.strike,
    ),
    "OptionsDX": lambda m: _csv(
        _wide(
            m,
            "[QUOTE_DATE]|date| [UNDERLYING_LAST]|spot| [EXPIRE_DATE]|expiry| [C_IV]|vol|"
            " [C_BID]|bid| [C_ASK]|ask",
            " [STRIKE]|strike| [P_BID]|bid| [P_ASK]|ask| [P_IV]|vol",
        )
    ),
    "bhavcopy": _long(
        "TradDt|date|TckrSymb|name|XpryDt|expiry|StrkPric|strike|OptnTp|ce|ClsPric|price|UndrlygPric|spot",
        ce=lambda m: m.cp + "E",
    ),
    "NSE chain": lambda m: (
        "CALLS,,PUTS\n"
        + _csv(
            _wide(
                m,
                "DTE|days|CHNG IN OI|one|IV|pct|LTP|one|BID|bid|ASK|ask",
                "STRIKE|strike|BID|bid|ASK|ask|LTP|one|IV|pct",
            )
        )
    ),
    "Bloomberg monitor": _monitor,
    "Bloomberg surface": _bloomberg_surface,
    "Deribit": _deribit,
    "yfinance": _long(
        "contractSymbol|occ|lastTradeDate|date|strike|strike|bid|bid|ask|ask|impliedVolatility|vol"
    ),
    "ORE": _ore,
}
