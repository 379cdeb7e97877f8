"""Hull-White's formulas against QuantLib, its fit to swaptions, and the checks on currencies."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import simcal as sc
from simcal.market.currencies import Currencies
from simcal.market.rates import quadrature

CURVE = sc.Curve([2, 7, 30], [0.01, 0.04, 0.03])


@pytest.fixture
def quantlib():
    ql = pytest.importorskip("QuantLib")
    today = ql.Settings.instance().evaluationDate = ql.Date(1, 1, 2025)
    dates = [today + round(365 * time) for time in (0, *CURVE.times)]
    factors = np.exp(-CURVE.integral([0, *CURVE.times])).tolist()
    curve = ql.YieldTermStructureHandle(ql.DiscountCurve(dates, factors, ql.Actual365Fixed()))
    return ql, today, curve, ql.HullWhite(curve, 0.05, 0.012)


def test_bonds_match_quantlib(quantlib):
    ours, state = sc.HullWhite(0.05, 0.012), np.array([-0.02, 0.0, 0.03])
    bonds = np.exp(CURVE.integral(4) - CURVE.integral(15) + ours.log_bond_shift(4, 15, state))
    np.testing.assert_allclose(bonds, [quantlib[3].discountBond(4, 15, 0.04 + x) for x in state], rtol=1e-9)


def test_swaption_vols_match_quantlib(quantlib):
    ql, today, curve, model = quantlib
    days, none = ql.Actual365Fixed(), ql.NullCalendar()
    dates = ql.Schedule([today + 365 * year for year in range(3, 11)])
    index = ql.IborIndex(
        "", ql.Period(365, ql.Days), 0, ql.EURCurrency(), none, ql.Unadjusted, False, days, curve
    )
    bonds = np.exp(-CURVE.integral(np.arange(3, 11)))
    par = (bonds[0] - bonds[-1]) / bonds[1:].sum()
    swap = ql.VanillaSwap(ql.Swap.Payer, 1, dates, par, days, dates, index, 0, days)
    option = ql.Swaption(swap, ql.EuropeanExercise(dates[0]))
    option.setPricingEngine(ql.JamshidianSwaptionEngine(model))
    vol = option.NPV() / bonds[1:].sum() * np.sqrt(2 * np.pi / 3)
    assert sc.HullWhite(0.05, 0.012).swaption_vol(CURVE, 3, 7) == pytest.approx(vol, rel=1e-5)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.floats(-0.05, 1), st.lists(st.floats(0.003, 0.02), min_size=3, max_size=3))
def test_a_piecewise_vol_is_found_from_its_swaptions(reversion, vols):
    true = sc.HullWhite(reversion, sc.Curve([1, 3, 8], vols))
    quotes = {
        (expiry, years): true.swaption_vol(CURVE, expiry, years) for expiry in (1, 3, 8) for years in (2, 5)
    }
    np.testing.assert_allclose(
        sc.HullWhite.fit(quotes, CURVE, reversion=reversion).vol.values, vols, rtol=1e-6
    )
    times, weights = quadrature(0, 12, true)
    variance = weights @ (true.vol_curve(times) * np.exp(reversion * (times - 12))) ** 2
    assert true.state_variance(12) == pytest.approx(variance, rel=1e-10)


def test_a_vol_quoted_by_actual_360_reprices_in_quantlib(quantlib):
    ql, today, *_ = quantlib
    fitted = sc.HullWhite.fit(
        {("5Y", "5Y"): 0.01}, 0.04, reversion=0.03, piecewise=False, day_count="ACT/360"
    )
    flat = ql.YieldTermStructureHandle(ql.FlatForward(today, 0.04, ql.Actual365Fixed()))
    year, five, days = ql.Period("1Y"), ql.Period("5Y"), ql.Actual360()
    index = ql.IborIndex("", year, 0, ql.USDCurrency(), ql.NullCalendar(), ql.Unadjusted, False, days, flat)
    normal = ql.BlackCalibrationHelper.RelativePriceError, ql.nullDouble(), 1.0, ql.Normal
    swaption = ql.SwaptionHelper(five, five, ql.makeQuoteHandle(0.01), index, year, days, days, flat, *normal)
    swaption.setPricingEngine(ql.JamshidianSwaptionEngine(ql.HullWhite(flat, 0.03, fitted.vol)))
    assert swaption.modelValue() == pytest.approx(swaption.marketValue(), rel=3e-4)


def test_a_constant_vol_meets_the_quotes_on_average():
    model = sc.HullWhite.fit({("1Y", "9Y"): 0.009, ("5Y", "5Y"): 0.007}, 0.03, reversion=0, piecewise=False)
    assert model.swaption_vol(0.03, 1, 9) + model.swaption_vol(0.03, 5, 5) == pytest.approx(0.016)


def fx(currency, foreign, rate=0.03, dividend=0.04):
    return sc.Market(spot=1, rate=rate, dividend=dividend, currency=currency, foreign=foreign)


def test_crosses_follow_from_the_fx_rates():
    markets = {"USDJPY": fx("JPY", "USD", 0.01), "EURUSD": fx("USD", "EUR", 0.04, 0.03)}
    assert Currencies(markets, "EUR")["JPY"].route == (("EURUSD", -1), ("USDJPY", -1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sc.HullWhite(0.03, 1.0), "100 bp"),
        (lambda: sc.HullWhite.fit({(1, 5): 90}, 0.03, reversion=0.03), "normal vol"),
        (
            lambda: sc.HullWhite.fit({(1, 5): 0.02, (2, 5): 0.005}, 0.03, reversion=0),
            "at 2 years are too low",
        ),
        (lambda: sc.Market(rate_model=0.01), "HullWhite"),
        (lambda: sc.Market(foreign="USD"), "needs the `currency`"),
        (
            lambda: Currencies({"a": sc.Market(currency="EUR"), "b": sc.Market(currency="USD")}),
            "USD.*no FX rate",
        ),
        (
            lambda: Currencies({"a": fx("EUR", "USD"), "b": sc.Market(currency="USD")}),
            "different rates for USD",
        ),
        (lambda: Currencies({"a": fx("EUR", "USD"), "b": fx("USD", "EUR", 0.04, 0.03)}), "b is a cross"),
        (lambda: Currencies({"a": fx("EUR", "USD")}, "GBP"), "GBP has no curve"),
    ],
)
def test_bad_input_names_its_cause(make, message):
    with pytest.raises(sc.InputError, match=message):
        make()
