import datetime
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from quote_writers import black, upper
from scipy.stats import norm

import simcal as sc

LONG = """date,expiry,spot,rate,strike,implied_vol
2024-01-15,2024-07-15,4000.5,0.03,3600,0.25
2024-01-15,2024-07-15,4000.5,0.03,4000,0.205
2024-01-15,2025-01-15,4000.5,0.03,3600,0.24
2024-01-15,2025-01-15,4000.5,0.03,4000,0.21
"""
MARKET = {"date": "2024-01-15", "spot": 4000.5, "rate": 0.03}
ORE = """# comment
20240115 EQUITY/PRICE/ABC/USD 100
20240115 EQUITY/PRICE/NO_OPTIONS/USD 7
20240115 EQUITY_DIVIDEND/RATE/ABC/USD/1Y 0.01
20240115 FX/RATE/EUR/USD 1.1
20240115 EQUITY_OPTION/RATE_LNVOL/ABC/USD/1Y/ATM 0.21
20240115 EQUITY_OPTION/RATE_LNVOL/ABC/USD/1Y/ATMF 0.2
20240115 EQUITY_OPTION/RATE_LNVOL/ABC/USD/1Y/MNY/Spot/0.8 0.26
20240115 EQUITY_OPTION/RATE_LNVOL/ABC/USD/2025-01-15/MNY/Fwd/1.2 0.18
20240115,EQUITY_OPTION/RATE_LNVOL/ABC/USD/1Y/DEL/Spot/Call/0.1,0.17
20240115 EQUITY_OPTION/PRICE/ABC/USD/20250115/90/P 3.5
20240115 EQUITY/PRICE/XYZ/EUR 50
20240115 EQUITY_FWD/PRICE/XYZ/EUR/6M 51
20240115 EQUITY_OPTION/RATE_LNVOL/XYZ/EUR/6M/55/C 0.3
"""


def assert_is_long(quotes):
    expiry = np.array([182, 182, 366, 366]) / 365
    np.testing.assert_allclose(quotes.expiry, expiry)
    np.testing.assert_allclose(quotes.strike, [3600, 4000, 3600, 4000])
    np.testing.assert_allclose(quotes.forward, 4000.5 * np.exp(0.03 * expiry))
    np.testing.assert_allclose(quotes.vol, [0.25, 0.205, 0.24, 0.21])
    assert (quotes.date, quotes.left_out) == (datetime.date(2024, 1, 15), {})


@pytest.mark.parametrize(
    "text",
    [
        LONG,
        LONG.replace("\n2024-01-15", "\n").replace("\n,", "\n2024-01-15,", 1),
        LONG.replace(",", ";").replace(".", ","),
        LONG.replace(",", ";").replace(".", ",").replace(";3600", ";3.600"),
        LONG.replace(",", "\t").upper(),
        "\ufeff" + LONG.replace("\n", "\r\n"),
        "Vols, mid; as of close\n\n" + LONG.replace("\n", "\n\n,,,,,\n"),
        re.sub(r"(\d{4})-(\d\d)-(\d\d)", r"\2/\3/\1", LONG),
        re.sub(r"(\d{4})-(\d\d)-(\d\d)", r"\3.\2.\1", LONG),
        LONG.replace("2024-07-15", "6M").replace("2025-01-15", "1 year"),
        re.sub(r",0\.(\d\d)(\d?)\n", r",\1.\2\n", LONG),
    ],
)
def test_spellings_of_one_table(read, text):
    assert_is_long(read(text))


@pytest.mark.parametrize(
    "text",
    [
        ",3600,4000\n6M,25,20.5\n1Y,24,21",
        "Surface\nstrike;2024-07-15;2025-01-15\n3600;0,25;0,24\n4000;0,205;0,21",
        "days / strike,3600,4000\n182,25%,20.5%\n366,24%,21%",
        "Expiry (days),Strike,Bid,Ask\n182,3600,.24,.26\n182,4000,.2,.21\n366,3600,.24,.24\n366,4000,.2,.22",
    ],
)
def test_other_layouts(read, text):
    assert_is_long(read(text, **MARKET))


def test_excel(tmp_path):
    (text := tmp_path / "quotes.csv").write_text(LONG)
    pd.read_csv(text, parse_dates=["date", "expiry"]).to_excel(book := tmp_path / "quotes.xlsx", startrow=2)
    assert_is_long(sc.read_quotes(book))


@pytest.mark.parametrize(
    "text",
    [
        "T,90%,ATM\n1,0.22,0.2",
        "expiry,0.9,1.0\n1,0.22,0.2",
        "T,moneyness,vol\n1,90,22\n1,100,20",
        f"T,log_moneyness,vol\n1,{np.log(0.9)},0.22\n1,0,0.2",
    ],
)
def test_moneyness_is_relative_to_the_forward(read, text):
    np.testing.assert_allclose(read(text, spot=50, rate=0.1).strike, 50 * np.exp(0.1) * np.array([0.9, 1]))


@pytest.mark.parametrize(
    "text",
    [
        "tenor,10P,25DC\n2Y,12,9",
        "T,delta,vol\n2,-0.1,0.12\n2,0.25,0.09",
        "T,delta,type,vol\n2,10,put,0.12\n2,25,call,0.09",
    ],
)
def test_strikes_have_the_quoted_deltas(read, text):
    quotes = read(text, spot=1.1, rate=0.03, dividend=0.01)
    delta = norm.cdf(upper(1.1 * np.exp(0.04), quotes.strike, np.array([0.12, 0.09]), 2))
    np.testing.assert_allclose(delta, [0.9, 0.25])


def chain(rate=0.05, half_spread=0.0):
    """Like yfinance's, on 2024-01-15, with a spot of 100 and a dividend yield of 2%."""
    rows = pd.MultiIndex.from_product([[4, 91, 366], np.arange(80, 121.0), [1, -1]]).to_frame(index=False)
    expiry, strike, sign = rows[0] / 365, rows[1], rows[2]
    forward, vol = 100 * np.exp((rate - 0.02) * expiry), 0.3 - 0.2 * np.log(strike / 100)
    price = black(forward, strike, vol, expiry, sign) * np.exp(-rate * expiry)
    return pd.DataFrame(
        {
            "lastTradeDate": "2024-01-15 20:59:00+00:00",
            "strike": strike,
            "lastPrice": price * 1.5,
            "bid": (price - half_spread).clip(0).round(2 if half_spread else 14),
            "ask": (price + half_spread).round(2 if half_spread else 14),
            "impliedVolatility": 1e-5,
            "option_type": sign.map({1: "call", -1: "put"}),
            "expiration": pd.Timestamp("2024-01-15") + pd.to_timedelta(rows[0], "D"),
        }
    )


@pytest.mark.slow
@given(st.floats(-0.01, 0.1))
@settings(max_examples=5)
def test_parity_gives_back_the_forwards_rates_and_vols(read, rate):
    quotes = read(chain(rate).to_csv()).select(z=(-4, 4))
    np.testing.assert_allclose(quotes.forward, 100 * np.exp((rate - 0.02) * quotes.expiry), rtol=1e-9)
    np.testing.assert_allclose(quotes.discount, np.exp(-rate * quotes.expiry), rtol=1e-9)
    np.testing.assert_allclose(quotes.vol, 0.3 - 0.2 * np.log(quotes.strike / 100), atol=1e-6)


def test_a_rounded_chain_with_stale_prices(read):
    table = chain(half_spread=0.05)
    table.loc[[40, 120, 200], ["bid", "ask"]] += 1.5
    quotes = read(table.to_csv())
    np.testing.assert_allclose(-np.log(quotes.discount) / quotes.expiry, 0.05, atol=0.002)
    np.testing.assert_allclose(quotes.forward, 100 * np.exp(0.03 * quotes.expiry), atol=0.005)
    assert quotes.left_out["no bid"] == (table.bid == 0).sum()
    assert len(quotes) + sum(quotes.left_out.values()) == len(table)
    assert "European" in repr(quotes)


@pytest.mark.slow
def test_other_chains_give_the_same(read):
    table = chain(half_spread=0.05)
    wide = table.pivot(index=["expiration", "strike"], columns="option_type", values=["bid", "ask"])
    wide.columns = [f"{kind} {side}" for side, kind in wide.columns]
    symbols = (
        "ABC" + table.expiration.dt.strftime("%y%m%d") + table.option_type.str[0].str.upper() + "00100000"
    )
    raw = table.drop(columns=["option_type", "expiration"]).assign(contractSymbol=symbols)
    for other in (wide, raw, table[["expiration", "strike", "option_type", "bid", "ask"]]):
        np.testing.assert_array_equal(read(other.to_csv(), date="2024-01-15").vol, read(table.to_csv()).vol)


def test_what_is_left_out_is_counted(read):
    rows = ["4200,C,200,210", "4300,C,0,150", "4400,C,110,100", "2600,C,1529.75,1529.75", "4500,C,5000,5001"]
    text = "T,strike,type,bid_price,ask_price\n0,4200,C,1,2\n" + "\n".join(
        f"{133 / 252},{row}" for row in rows
    )
    quotes = read(text, spot=4127.83, rate=0.01)
    reasons = ["expired", "no bid", "crossed", "below intrinsic", "above the price of any vol"]
    assert quotes.left_out == dict.fromkeys(reasons, 1)
    growth = np.exp(0.01 * 133 / 252)
    assert black(4127.83 * growth, 4200, quotes.vol[0], 133 / 252, 1) / growth == pytest.approx(205)


def test_ore_market_data(read):
    quotes, expiry = read(ORE, underlying="abc", rate=0.03), 366 / 365
    forward = 100 * np.exp(0.02 * expiry)
    np.testing.assert_allclose(quotes.strike[:5], [80, 90, 100, forward, 1.2 * forward])
    assert quotes.vol[[0, 2, 3, 4, 5]].tolist() == [0.26, 0.21, 0.2, 0.18, 0.17]
    assert black(forward, 90, quotes.vol[1], expiry, -1) * np.exp(-0.03 * expiry) == pytest.approx(3.5)
    delta = np.exp(-0.01 * expiry) * norm.cdf(upper(forward, quotes.strike[5], 0.17, expiry))
    assert delta == pytest.approx(0.1)
    assert read(ORE, underlying="XYZ").forward == pytest.approx([51])


def test_one_of_several_dates(read):
    both = LONG + LONG.split("\n", 1)[1].replace("2024-01-15", "2024-01-16")
    assert_is_long(read(both, date="2024-01-15"))
    with pytest.raises(sc.InputError, match=r"more than one date.*2024-01-15, 2024-01-16"):
        read(both)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ORE, "more than one underlying.*ABC, XYZ$"),
        ("date,expiry,strike,forward,vol\n03/04/2024,1Y,100,100,0.2", "row 2.*day or the month first"),
        ("expiry,strike,forward,vol\n2025-01-01,100,100,0.2", "give `date`"),
        ("expiry,strike,forward,vol\n30,100,100,0.2", "years, months or days"),
        ("T,strike,vol\n1,100,0.2", "give `spot`"),
        ("T,strike,spot,vol\n1,0.9,4000,0.2", "moneyness"),
        ("T,strike,spot,rate,vol\n1,100,100,0.3,0.2", "row 2: rate '0.3' may mean 30% or 0.3%"),
        ("T,strike,forward,vol\n1,100,100,3", "decimal or a percentage"),
        ("T,strike,forward,price\n1,100,100,3", "call or put"),
        ("T,strike,forward,bid,ask\n1,90,100,13,14\n1,120,100,2,3", "vols or prices"),
        ("T,strike,type,forward,mid\n1,80,P,100,.3\n1,90,P,100,.25", "vols or prices"),
        ("T,90,100,110\n1,.2,.2,.2", "a strike, a moneyness or a delta"),
        ("T,strike,forward,bid,ask\n1,100,100,0,0.2", "no usable quotes; left out 1: no bid"),
        ("T,90%,#DIV/0!,110%\n1,0.2,0.2,0.2", "'#DIV/0!' is not a strike"),
        ("expiry,strike,forward,vol\n7,100,100,0.2", "years, months or days"),
        ("T,strike,forward,vol\n1,100,100,0.2\n1,100,130,0.2", "not the forward on the expiry's other rows"),
    ],
)
def test_ambiguity_is_named(read, text, message):
    with pytest.raises(sc.InputError, match=message):
        read(text)


def test_the_market_files(shared):
    spx = sc.read_quotes(shared / "market" / "spx_implied_vol_20230215.csv")
    assert (spx.left_out, spx.date) == ({"no bid": 674}, datetime.date(2023, 2, 15))
    assert len(spx.select(expiries=(0.08, 2.1), z=(-2.5, 1.5))) == 2907
    dax = sc.read_quotes(shared / "market" / "dax_20020705.csv")
    assert (len(dax), dax.vol[0], dax.expiry[0]) == (104, 0.6625, 14 / 365)
    assert len(sc.read_quotes(shared / "ore" / "market_sp5_20160205.txt")) == 13
