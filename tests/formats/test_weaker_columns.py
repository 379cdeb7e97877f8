"""Where a quote file says a thing twice, or says it badly, the better source counts."""

import datetime
import json

import numpy as np
import pandas as pd
import pytest
from quote_writers import black, market
from test_quote_layouts import assert_is
from typer.testing import CliRunner

import simcal as sc
from simcal.cli.main import app


def prices(m, **more):
    table = {
        "expiry": m.expiry,
        "strike": m.strike,
        "type": m.cp,
        "bid": 0.999 * m.price,
        "ask": 1.001 * m.price,
    }
    return pd.DataFrame({"date": "2024-03-04"} | table | more)


def test_the_files_own_date_beats_a_late_trade():
    m = market()
    table = prices(m, last_trade_date=["2024-03-05"] + ["2024-03-04"] * (len(m) - 1))
    assert_is(sc.read_quotes(table.rename(columns={"date": "Business Day"})), m)


def test_prices_beat_a_vendors_vols_unless_they_are_old_trades():
    m = market()
    vols = {"spot": 5000, "iv_bid": m.vol + 0.01 * m.sign, "iv_ask": m.vol + 0.01 * m.sign}
    assert_is(sc.read_quotes(prices(m, **vols)), m)
    one = prices(m, **vols).drop(columns=["bid", "ask"])
    assert_is(sc.read_quotes(one.assign(settlement=m.price)), m)
    assert (sc.read_quotes(one.assign(last=m.price)).forward == 5000).all()


@pytest.mark.slow
def test_the_last_snapshot_counts_unless_another_is_picked():
    early, late = market(spot=4950.0).assign(strike=market().strike), market()
    early["price"] = black(early.forward, early.strike, early.vol, early.years, early.sign)
    table = pd.concat([prices(late, Zeit="1:00 PM"), prices(early, Zeit="9:30 AM")], ignore_index=True)
    with pytest.raises(sc.InputError, match="most contracts more than once"):
        sc.read_quotes(table)
    quotes = sc.read_quotes(table, columns={"time": "Zeit"})
    assert_is(quotes, late)
    assert quotes.left_out["an earlier snapshot of the day"] == len(early)
    assert sc.read_quotes(table, row={"Zeit": "9:30 am"}).forward[0] == pytest.approx(early.forward[0])
    assert_is(sc.read_quotes(table.assign(date="2024-03-04 " + table.pop("Zeit"))), late)


def test_rates_in_percent_below_one():
    m = market(rate=0.0035)
    vols = prices(m, spot=5000, rate=0.35).drop(columns=["bid", "ask"])
    expected = np.exp(-0.0035 * m.years.max())
    assert sc.read_quotes(vols.assign(vol=100 * m.vol)).discount[-1] == pytest.approx(expected)
    with pytest.raises(sc.InputError, match=r'35% or 0\.35%: give .*{"rate": "%"}'):
        sc.read_quotes(vols.assign(vol=m.vol))
    assert sc.read_quotes(vols.assign(vol=m.vol), unit={"rate": "%"}).discount[-1] == pytest.approx(expected)
    with pytest.raises(sc.InputError, match=r"would be 5\.00%, but its prices give 0\.05%"):
        sc.read_quotes(prices(market(rate=0.0005), rate=0.05))


def noisy_closes(m, seed=0):
    """Each option closed at its own time, when the forward was some 0.4% away."""
    forward = m.forward * (1 + 0.004 * np.random.default_rng(seed).standard_normal(len(m)))
    return m.assign(price=black(forward, m.strike, m.vol, m.years, m.sign) * np.exp(-m.rate * m.years))


@pytest.mark.slow
@pytest.mark.parametrize("strikes", [2, 3, 7])
@pytest.mark.parametrize("seed", range(3))
def test_noisy_prices_give_no_rate(seed, strikes):
    m = market(rate=0.06, dividend=0)
    m = noisy_closes(
        m[m.strike.isin(m.strike.unique()[-strikes - 2 : -2] if strikes < 7 else m.strike)], seed
    )
    with pytest.raises(sc.InputError, match="give `rate`"):
        sc.read_quotes(prices(m), exercise="european")
    assert sc.read_quotes(prices(m), exercise="european", rate=0.06).market(anchor=False).rate(1) == 0.06


def test_futures_stand_in_for_noisy_prices():
    m = market(rate=0.06, dividend=0)
    futures = m.groupby("expiry", as_index=False).first().assign(strike=0, cp="X", price=lambda f: f.forward)
    rows = pd.concat([futures, noisy_closes(m)])
    table = {"EXPIRY_DT": rows.expiry, "STRIKE_PR": rows.strike, "CLOSE": rows.price}
    table |= {"OPTION_TYP": rows.cp.map({"C": "CE", "P": "PE", "X": "XX"}), "TIMESTAMP": "04-MAR-2024"}
    quotes = sc.read_quotes(pd.DataFrame(table))
    np.testing.assert_allclose(quotes.discount, np.exp(-0.06 * quotes.expiry))
    np.testing.assert_allclose(quotes.forward, 5000 * np.exp(0.06 * quotes.expiry))


def test_a_short_chain_gives_vols_but_no_discount_curve():
    m = market().query("days == 46").assign(years=3 / 365, expiry="2024-03-07", vol=1.0, forward=5000)
    m["price"] = black(m.forward, m.strike, m.vol, m.years, m.sign).round(0)
    quotes = sc.read_quotes(prices(m.assign(price=m.price + np.arange(len(m)) % 3 / 4)), exercise="european")
    assert np.isnan(quotes.discount).all()
    assert not quotes.market(anchor=False).has_rate


@pytest.mark.parametrize(
    ("date", "exdate", "more", "days"),
    [
        ("2024-03-04", "2024-03-15", {"am_set_flag": 1}, 11 - 6.5 / 24),
        ("2012-03-05", "2012-03-17", {}, 11),
        ("2008-03-04", "2008-03-22", {"root": ""}, 16),  # the Friday is Good Friday
    ],
)
def test_optionmetrics_standard_contracts_and_their_last_day(date, exdate, more, days):
    rows = [
        {"date": date, "exdate": exdate, "cp_flag": cp, "strike_price": 1000 * strike, "ss_flag": flag}
        | dict.fromkeys(["best_bid", "best_offer"], black(100 + 3 * flag, strike, 0.2, days / 365, sign))
        | more
        for strike in range(98, 103)
        for cp, sign in (("C", 1), ("P", -1))
        for flag in (0, 1)
    ]
    quotes = sc.read_quotes(pd.DataFrame(rows), exercise="european")
    np.testing.assert_allclose([365 * quotes.expiry / days, quotes.vol / 0.2], 1, rtol=1e-6)
    assert quotes.left_out["adjusted or mini contract"] == 10


def test_deribit_runs_from_its_time_of_day():
    book = pd.DataFrame(
        {"instrument_name": ["BTC-6MAR24-60000-C"], "mark_iv": 60, "underlying_price": 60000},
    )
    with pytest.raises(sc.InputError, match="has no time of day"):
        sc.read_quotes(book, date="2024-03-04")
    for quotes in (
        sc.read_quotes(book.assign(creation_timestamp=1709582400000)),
        sc.read_quotes(book, columns={"date": "=2024-03-04 20:00"}),
    ):
        assert 365 * quotes.expiry[0] == pytest.approx(1.5)


def test_coded_types_and_the_order_of_day_and_month():
    m = market().query("days == 46")
    table = prices(m, date="3/4/2024", expiry="4/19/2024", type=(m.sign + 3) // 2)
    with pytest.raises(sc.InputError, match="give `codes`"):
        sc.read_quotes(table)
    assert_is(sc.read_quotes(table, codes={"type": {1: "put", 2: "call"}}), m)
    table = prices(m, date="3/4/2024", expiry="4/5/2024")
    for options in ({"date": "2024-03-04"}, {"day_first": False}):
        quotes = sc.read_quotes(table, exercise="european", **options)
        assert (quotes.date, round(365 * quotes.expiry[0])) == (datetime.date(2024, 3, 4), 32)


def test_two_rows_of_titles_and_expiries_in_headings(read):
    m, lines = market(), ["Puts,Basis,Calls", "Kurs,,Kurs"]
    for expiry, smile in m.groupby("expiry"):
        wide = smile.pivot(index="strike", columns="cp", values="price")
        lines += [f"Series of {expiry:%d %b %Y},,", *(f"{p},{k},{c}" for k, (c, p) in wide.iterrows())]
    assert_is(read("\n".join(lines), date="2024-03-04", columns={"strike": "Basis", "price": "Kurs"}), m)


def test_curves_keep_their_points_between_the_expiries(read):
    keys = {"/PRICE/X/USD": 100, "_FWD/PRICE/X/USD/2Y": 94, "_FWD/PRICE/X/USD/5Y": 100}
    keys |= {f"_OPTION/RATE_LNVOL/X/USD/{tenor}/ATMF": 0.2 for tenor in ("6M", "5Y")}
    rate = sc.zero_curve({"6M": 0.01, "2Y": 0.04, "5Y": 0.02}, "2016-02-05")
    text = "".join(f"20160205 EQUITY{key} {value}\n" for key, value in keys.items())
    found = read(text, rate=rate).market(anchor=False)
    assert (found.forward(731 / 365), found.rate) == (pytest.approx(94), rate)
    found = read("T,moneyness,vol\n0.5,1,0.2\n5,1,0.2", spot=100, rate=rate).market(anchor=False)
    assert found.forward(731 / 365) == pytest.approx(100 * np.exp(0.04 * 731 / 365))


@pytest.mark.slow
def test_the_command_takes_the_options_of_a_table(tmp_path):
    m = market(rate=0.0035)
    table = prices(m, date="3/4/2024", expiry=m.days, type=(m.sign + 3) // 2, rate=0.35, Boerse="A")
    pd.concat([table, table.assign(Boerse="B", bid=0)]).to_csv(path := tmp_path / "quotes.csv", index=False)
    options = (
        "--code type:1=put --code type:2=call --unit rate=% --unit expiry=days --row Boerse=A --month-first"
    )
    done = CliRunner().invoke(app, ["calibrate", str(path), "--json", "--all-quotes", *options.split()])
    fit = json.loads(done.stdout)
    assert (fit["date"], fit["quotes"]) == ("2024-03-04", 21)
    assert "the rate stays at 0.35%" in fit["curves"]
