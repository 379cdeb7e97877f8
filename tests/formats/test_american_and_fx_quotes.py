import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from quote_writers import black

import simcal as sc
from simcal.market.american import american_price, american_vol

ql = pytest.importorskip("QuantLib")
CONVENTIONS = {
    "spot": ql.DeltaVolQuote.Spot,
    "forward": ql.DeltaVolQuote.Fwd,
    "spot-premium-adjusted": ql.DeltaVolQuote.PaSpot,
    "forward-premium-adjusted": ql.DeltaVolQuote.PaFwd,
}
FX = {"spot": 1.1, "rate": 0.05, "dividend": 0.02}
SMILES = "T,ATM,25D RR,25D BF,RR10,BF10\n0.25,10,-1,0.3,-2,1\n3,14,2,0.5,4,1.6\n"


def quantlib_american(vol, strike, days, rate, dividend, call, cash=None):
    today = ql.Settings.instance().evaluationDate
    curves = (
        ql.YieldTermStructureHandle(ql.FlatForward(today, x, ql.Actual365Fixed())) for x in (dividend, rate)
    )
    vols = ql.BlackVolTermStructureHandle(
        ql.BlackConstantVol(today, ql.NullCalendar(), vol, ql.Actual365Fixed())
    )
    process = ql.BlackScholesMertonProcess(ql.QuoteHandle(ql.SimpleQuote(100)), *curves, vols)
    payoff = ql.PlainVanillaPayoff(ql.Option.Call if call else ql.Option.Put, float(strike))
    option = ql.VanillaOption(payoff, ql.AmericanExercise(today, today + int(days)))
    option.setPricingEngine(ql.QdFpAmericanEngine(process, ql.QdFpAmericanEngine.accurateScheme()))
    if cash:
        paid = ql.DividendVector([today + day for day in cash], list(cash.values()))
        rest = 400, 200, 0, ql.FdmSchemeDesc.Douglas(), False, -ql.nullDouble()
        option.setPricingEngine(
            ql.FdBlackScholesVanillaEngine(process, paid, *rest, ql.FdBlackScholesVanillaEngine.Escrowed)
        )
    return option.NPV()


@given(
    st.floats(0.1, 1),
    st.floats(-0.5, 3),
    st.integers(2, 1100),
    st.integers(-1, 9),
    st.integers(0, 9),
    st.booleans(),
)
def test_american_vols_are_quantlibs(vol, z, days, rate, dividend, call):
    strike = 100 * np.exp((z if call else -z) * vol * np.sqrt(days / 365))
    price = quantlib_american(vol, strike, days, rate / 100, dividend / 100, call)
    assume(price > (100 - strike) * (1 if call else -1) + 0.01)  # a price with no time value has no vol
    found = american_vol(price, 100, strike, days / 365, rate / 100, dividend / 100, call)
    assert found == pytest.approx([vol], abs=5e-4)


def test_a_price_at_exercise_has_no_vol():
    assert american_price(0.2, 50, 100, 1, 0.05, 0, False) == pytest.approx([50], abs=1e-4)
    assert np.isnan(american_vol([50, 49, 101], 50, 100, 1, 0.05, 0, False)).all()


@pytest.mark.slow
@given(st.floats(0.02, 0.07), st.floats(0, 0.04), st.sampled_from([{}, {"spot": 100}]))
@settings(max_examples=4, phases=[Phase.generate])
def test_an_american_chain_shows_its_exercise_forwards_and_vols(rate, dividend, options):
    axes = [[30, 200, 600], range(70, 135, 5), [1, -1]]
    table = pd.MultiIndex.from_product(axes, names=["days", "strike", "type"]).to_frame(index=False)
    table["price"] = [
        quantlib_american(0.3 - 0.1 * np.log(strike / 100), strike, days, rate, dividend, side > 0)
        for days, strike, side in table.to_numpy()
    ]
    quotes = sc.read_quotes(table, **options)
    np.testing.assert_allclose(quotes.vol, 0.3 - 0.1 * np.log(quotes.strike / 100), atol=1e-4)
    np.testing.assert_allclose(quotes.forward, 100 * np.exp((rate - dividend) * quotes.expiry), atol=0.005)
    np.testing.assert_allclose(quotes.discount, np.exp(-rate * quotes.expiry), atol=2e-4)


@pytest.mark.slow
def test_an_american_chain_with_cash_dividends():
    cash = {40: 1.5, 131: 1.5, 222: 1.5}
    table = pd.MultiIndex.from_product([[45, 240], range(88, 116, 4), [1, -1]]).to_frame(index=False)
    table.columns = ["days", "strike", "type"]
    table["price"] = [
        quantlib_american(0.25, strike, days, 0.04, 0, side > 0, {d: x for d, x in cash.items() if d < days})
        for days, strike, side in table.to_numpy()
    ]
    dividends = {day / 365: amount for day, amount in cash.items()}
    quotes = sc.read_quotes(table, spot=100, cash_dividends=dividends)
    exact = sc.Market(100, 0.04, cash_dividends=dividends).forward(quotes.expiry)
    np.testing.assert_allclose(quotes.vol, 0.25, atol=5e-4)
    np.testing.assert_allclose(quotes.forward, exact, atol=0.02)
    market = quotes.market(anchor=False)
    np.testing.assert_allclose(market.forward(quotes.expiry), quotes.forward, rtol=1e-12)
    assert len(market.cash_dividends) == 3
    for options in ({}, {"exercise": "american"}):
        with pytest.raises(sc.InputError, match=r"cash dividend shortly before the expiry at 0\.123 years"):
            sc.read_quotes(table, spot=100, **options)


@pytest.mark.slow
def test_a_history_of_american_chains_needs_its_cash_dividends():
    table = pd.MultiIndex.from_product([[45], range(88, 116, 4), [1, -1]]).to_frame(index=False)
    table.columns = ["days", "strike", "type"]
    table["price"] = [
        quantlib_american(0.25, strike, days, 0.04, 0, side > 0, {40: 1.5})
        for days, strike, side in table.to_numpy()
    ]
    chains = pd.concat(table.assign(date=day, spot=100) for day in ("2024-01-02", "2024-04-02"))
    paid = {"2023-11-10": 1.5, "2024-02-11": 1.5, "2024-05-12": 1.5, "2040-01-02": 500}
    history = sc.read_history(chains, rate=0.04, cash_dividends=paid)
    np.testing.assert_allclose(history.implied_vol.sel(z=0), [[0.25], [0.25]], atol=5e-4)
    with pytest.raises(sc.InputError, match=r"on 2024-01-02.*show a cash dividend"):
        sc.read_history(chains, rate=0.04)
    with pytest.raises(sc.InputError, match="must map ex-dates"):
        sc.read_history(chains, cash_dividends=1.5)


def calculator(sign, convention, vol, expiry):
    kind = ql.Option.Call if sign > 0 else ql.Option.Put
    discounts = np.exp(-0.05 * expiry), np.exp(-0.02 * expiry)
    return ql.BlackDeltaCalculator(kind, CONVENTIONS[convention], 1.1, *discounts, vol * np.sqrt(expiry))


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_fx_strikes_are_quantlibs(read, convention):
    quotes = read(SMILES, delta=convention, **FX)
    np.testing.assert_allclose(100 * quotes.vol, [12, 10.8, 10, 9.8, 10, 13.6, 13.5, 14, 15.5, 17.6])
    for i, delta in enumerate([-0.1, -0.25, 0, 0.25, 0.1] * 2):
        exact = calculator(delta, convention, quotes.vol[i], quotes.expiry[i])
        strike = exact.strikeFromDelta(delta) if delta else exact.atmStrike(ql.DeltaVolQuote.AtmDeltaNeutral)
        assert quotes.strike[i] == pytest.approx(strike, rel=1e-8)


@pytest.mark.parametrize(("pair", "ending"), [("EURUSD", ""), ("USD/JPY", "-premium-adjusted")])
def test_the_markets_own_conventions(read, pair, ending):
    found = read(SMILES, underlying=pair, **FX).strike
    assert (found[:5] == read(SMILES, delta=f"spot{ending}", **FX).strike[:5]).all()
    assert (found[5:] == read(SMILES, delta=f"forward{ending}", **FX).strike[5:]).all()


def test_ores_fx_smile_prices_the_brokers_strangle(read):
    keys = [
        "FX/RATE/EUR/USD 1.1",
        f"FXFWD/RATE/EUR/USD/1Y {1.1e4 * np.expm1(0.03)}",
        "FXFWD/RATE/EUR/USD/ON 1",
    ]
    keys += [f"FX_OPTION/RATE_LNVOL/EUR/USD/1Y/{each}" for each in ("ATM 0.1", "25RR -0.03", "25BF 0.004")]
    quotes = read(
        "".join(f"20250115 {key}\n" for key in keys), rate=0.05, underlying="EUR/USD", butterfly="broker"
    )
    np.testing.assert_allclose(quotes.forward, 1.1 * np.exp(0.03))
    assert quotes.vol[2] - quotes.vol[0] == pytest.approx(-0.03)
    signs = np.array([-1, 1])
    strikes = np.array([calculator(sign, "spot", 0.104, 1).strikeFromDelta(0.25 * sign) for sign in signs])
    smile = np.polyval(np.polyfit(np.log(quotes.strike), quotes.vol, 2), np.log(strikes))
    by_smile, by_broker = (black(quotes.forward[0], strikes, vol, 1, signs).sum() for vol in (smile, 0.104))
    assert by_smile == pytest.approx(by_broker, rel=1e-7)
    assert abs(quotes.vol[[0, 2]].mean() - 0.104) > 2e-4


def test_a_risk_reversal_needs_its_butterfly(read):
    with pytest.raises(sc.InputError, match="one risk reversal and one butterfly"):
        read("T,ATM,25RR\n1,10,-1")
