import contextlib
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from quote_writers import WRITERS, black, market

import simcal as sc


def assert_is(quotes, m, vol=1e-7, forward=1e-4):
    calls = m[m.sign > 0]
    np.testing.assert_allclose(quotes.expiry, calls.years, atol=1e-5)
    np.testing.assert_allclose(quotes.strike, calls.strike)
    np.testing.assert_allclose(quotes.forward, calls.forward, atol=forward, rtol=0)
    np.testing.assert_allclose(quotes.vol, calls.vol, atol=vol, rtol=0)


MARKETS = st.builds(
    market,
    spot=st.sampled_from([50.0, 400.0, 5000.0]),
    # At a few bp, prices cannot say whether they are American, and the forward is open by as little.
    rate=st.integers(-1, 8).map(lambda percent: percent / 100),
    dividend=st.integers(0, 4).map(lambda percent: percent / 100),
    level=st.floats(0.2, 0.6),
    skew=st.floats(-0.3, 0.1),
)


@pytest.mark.slow
@pytest.mark.parametrize("layout", WRITERS)
@given(MARKETS)
@settings(max_examples=4, phases=[Phase.generate])
def test_each_layout_gives_back_the_market(read, layout, m):
    assert_is(read(WRITERS[layout](m)), m, vol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("layout", WRITERS)
@given(MARKETS, st.sampled_from([100, 1000]))
@settings(max_examples=2, phases=[Phase.generate])
def test_another_unit_gives_the_same_vols_or_an_error(read, layout, m, factor):
    for name in ("strike", "price"):
        for scale in (factor, 1 / factor):
            with contextlib.suppress(sc.InputError):
                quotes = read(WRITERS[layout](m.assign(**{name: m[name] * scale})))
                assert_is(quotes, m, vol=1e-6)


@pytest.mark.parametrize("options", [{"rate": 0.04}, {"exercise": "american"}, {"spot": 5e5, "dividend": 0}])
def test_no_option_passes_a_wrong_unit(read, options):
    with pytest.raises(sc.InputError, match=r"falls by 0\.0097"):
        read(WRITERS["prices"](market().eval("strike = 100 * strike")), **options)


@pytest.mark.slow
@pytest.mark.parametrize("rate", [0.0, 0.06])
def test_another_rate_does_not_make_prices_american(read, rate):
    assert "read as European" in repr(read(WRITERS["yfinance"](market()), rate=rate))


def test_a_wrong_spot_or_date_is_caught(read):
    with pytest.raises(sc.InputError, match=r"at 0\.126 years is 5015\.\d+, far from the spot of 500"):
        read(WRITERS["prices"](market()), spot=500)
    with pytest.raises(sc.InputError, match="but the vol column has"):
        read(WRITERS["yfinance"](market()), date="2023-03-04")


@pytest.mark.slow
def test_the_users_titles(read, tmp_path):
    m = market()
    table = pd.DataFrame({"Laufzeit": m.days, "Basis": 100 * m.strike, "Art": m.cp, "Kurs": m.price, "K": 1})
    with pytest.raises(
        sc.InputError, match=r"needs a column for the vol or price.*header is Laufzeit, Basis"
    ):
        sc.read_quotes(table)
    columns = {"days": "laufzeit", "strike": "Basis / 100", "type": "Art", "price": "Kurs"}
    assert_is(sc.read_quotes(table, columns=columns), m)
    table.set_index("Laufzeit").to_parquet(path := tmp_path / "quotes.parquet")
    assert_is(sc.read_quotes(path, columns=columns), m)
    with pytest.raises(sc.InputError, match="no column 'Preis' for price; its header is Laufzeit"):
        sc.read_quotes(table, columns=columns | {"price": "Preis"})
    wide = m.pivot(index=["years", "strike"], columns="cp", values="price")
    assert_is(sc.read_quotes(wide, columns={"call_price": "C", "put_price": "P"}), m)


def test_optionmetrics_with_its_strikes_already_divided(read):
    text = WRITERS["OptionMetrics"](market()).replace("000.0,", ",")
    with pytest.raises(sc.InputError, match='"strike=TITLE" reads it as it stands'):
        read(text)
    assert_is(read(text, columns={"strike": "strike_price"}), market())


def test_a_chain_without_its_expiry(read):
    m = market().query("days == 46")
    text = WRITERS["NSE chain"](m).replace("DTE", "OI")
    with pytest.raises(sc.InputError, match=r"needs a column for the expiry.*`expiry` \(--expiry\)"):
        read(text)
    assert_is(read(text, date="2024-03-04", expiry="19-Apr-2024"), m)


def test_the_open_and_the_close_are_two_expiries(read):
    close = market().query("days == 46")
    at_open = close.assign(years=close.years - 6.5 / 24 / 365)
    at_open["forward"] = 5000 * np.exp(0.025 * at_open.years)
    terms = (at_open[name] for name in ("forward", "strike", "vol", "years", "sign"))
    at_open["price"] = black(*terms) * np.exp(-0.04 * at_open.years)
    weekly = WRITERS["yfinance"](close).replace("IDX", "SPXW").split("\n", 1)[1]
    assert_is(read(WRITERS["yfinance"](at_open).replace("IDX", "SPX") + weekly), pd.concat([at_open, close]))


@pytest.mark.parametrize(
    ("title", "value", "strike"),
    [
        ("Moneyness (K/S)", 0.9, 90),
        ("Strike (% of spot)", 90, 90),
        ("Strike (% fwd)", 90, 99),
        ("Moneyness (log)", 0, 110),
    ],
)
def test_a_bracket_counts(read, title, value, strike):
    assert read(f"T,spot,forward,{title},vol\n1,100,110,{value},0.2").strike == pytest.approx([strike])


def test_a_moneyness_that_is_upside_down_is_not_read(read):
    with pytest.raises(sc.InputError, match="needs a column for the strike"):
        read("T,spot,Moneyness (S/K),vol\n1,100,0.9,0.2")


WORDS = "strike Bid type T delta forward P ATM 25RR 25BF 1Y 0 1 -1 1e308 1e-320 20% 1,234 nan 99999Y /"
SAMPLES = [writer(market()) for writer in WRITERS.values()]
SAMPLES += [
    "T,10P,ATM,90%\n1,.2,.2,.2\n2,.2,.2,.2",
    ",ATM,,25D RR,,25D BF,\n" + ",Bid,Ask" * 3 + "\n1M,9,10,-2,-1,0,1",
]
SAMPLES += [
    "".join(f"20240304 FX_OPTION/RATE_LNVOL/EUR/USD/1Y/{each}\n" for each in ("ATM .1", "25RR 0", "25BF .01"))
]


@st.composite
def damaged(draw):
    lines = draw(st.sampled_from(SAMPLES)).split("\n")
    parts = re.split(r"([, /\n])", "\n".join(lines[: draw(st.integers(2, 16))]))
    for _ in range(draw(st.integers(1, 4))):
        new = st.sampled_from(["", '"', *WORDS.split()]) | st.sampled_from(parts) | st.text(max_size=3)
        parts[draw(st.integers(0, len(parts) - 1))] = draw(new)
    return "".join(parts)


OPTIONS = [
    {},
    {"underlying": "IDX"},
    {"date": "2024-03-04", "spot": 5000, "rate": 0.03},
    {"exercise": "american"},
]


@pytest.mark.slow
@given(damaged() | st.text(), st.sampled_from(OPTIONS))
@settings(max_examples=200)
def test_any_text_gives_quotes_or_a_clear_error(read, text, options):
    with contextlib.suppress(sc.InputError):
        quotes = read(text, **options)
        assert np.isfinite([quotes.vol, quotes.strike, quotes.forward, quotes.expiry]).all()


USUAL = """cboe_datashop.csv cboe_download.csv cboe_download_2019.dat deribit.csv deribit_forward_renamed.csv
optionmetrics.csv optionsdx.csv prices_with_forward.csv moneyness_of_spot.csv literal_percent.xlsx
nse_bhavcopy.csv bloomberg_monitor.xlsx side_table.xlsx encoding_cp1252.csv encoding_utf16.csv
titles_pbid.csv encoding_gbk.csv old_workbook.xls table.parquet"""
LACKING = {
    "titles_prices_signed_type.csv": {"spot": 5000},
    "rate_in_percent.csv": {"rate": 0.04, "dividend": 0.015},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*USUAL.split(), *LACKING])
def test_the_shared_files_of_the_usual_market(shared, name):
    assert_is(sc.read_quotes(shared / "quote_files" / name, **LACKING.get(name, {})), market(), 2e-4, 0.05)


@pytest.mark.slow
def test_the_other_shared_files(shared):
    def read(name, count, **options):
        quotes = sc.read_quotes(shared / "quote_files" / name, **options)
        assert len(quotes) == count
        return quotes

    for quotes in (
        read("bloomberg_matrix.xlsx", 21),
        read("matrix_date_is_expiry.xlsx", 21),
        read("matrix_spot_relative.csv", 15),
        read("nse_chain.csv", 7, date="2024-03-04", expiry="2024-04-19"),
        read("titles_logmoneyness.csv", 21, spot=5000, rate=0.04, dividend=0.015),
    ):
        np.testing.assert_allclose(quotes.vol, 0.2 - 0.25 * np.log(quotes.strike / 5000), atol=2e-4)
        np.testing.assert_allclose(quotes.forward, 5000 * np.exp(0.025 * quotes.expiry), atol=0.05)
    np.testing.assert_allclose(read("itm_twin_without_bid.csv", 20).vol, 0.2, atol=2e-4)
    np.testing.assert_allclose(read("am_and_pm_settled.csv", 10).vol, 0.15, atol=2e-4)
    american = read("american_stock.csv", 48)
    np.testing.assert_allclose(np.unique(american.forward), [102.5, 104.82, 108.79], atol=0.05)
    np.testing.assert_allclose(american.vol, 0.28, atol=1e-3)  # half a cent is 12 bp on the cheapest
    assert read("ore_delta_neutral.txt", 3).strike[1] == pytest.approx(5000 * np.exp(0.02))
    expected = [10.8, 10, 9.8, 11.45, 10.5, 10.25, 12.1, 11, 10.7]
    np.testing.assert_allclose(100 * read("fx_rr_bf.csv", 9).vol, expected)
