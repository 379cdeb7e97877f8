import numpy as np
import pytest
import QuantLib as ql

import simcal as sc


@pytest.fixture(params=["2024-03-04", "2024-03-20", "2025-11-14"])
def today(request):
    with ql.SavedSettings():
        ql.Settings.instance().evaluationDate = day = ql.DateParser.parseISO(request.param)
        yield day


def in_quantlib(curve, today):
    """The curve's dates, and its values from day 0."""
    return [today, *(today + round(365 * time) for time in curve.times)], [curve.values[0], *curve.values]


def test_zero_rates_and_discount_factors_are_met():
    market = sc.Market(
        rate=sc.zero_curve({"2Y": 0.04, "2024-09-04": 0.03, 10: 0.05}, "2024-03-04", compounding="annual")
    )
    times = np.array([184 / 365, 2, 10])
    np.testing.assert_allclose(market.discount(times), np.array([1.03, 1.04, 1.05]) ** -times)
    market = sc.Market(rate=sc.discount_curve({0: 1, "6M": 0.98, "1Y6M": 0.9}))
    np.testing.assert_allclose(market.discount([0.5, 1, 1.5]), [0.98, np.sqrt(0.98 * 0.9), 0.9])


def test_flat_par_rates_are_annual_zero_rates():
    np.testing.assert_allclose(sc.swap_curve({1: 0.03, "5Y": 0.03, 30: 0.03}).values, np.log(1.03))


def test_swaps_are_at_par_in_quantlib(today):
    rates = {"3M": 0.039, "1Y": 0.035, "18M": 0.032, "5Y": 0.026, "30Y": 0.024}
    terms = {"day_count": "ACT/360", "calendar": "TARGET", "roll": "modified following", "lag": 2}
    curve = sc.swap_curve(rates, today.to_date(), **terms)
    handle = ql.YieldTermStructureHandle(ql.ForwardCurve(*in_quantlib(curve, today), ql.Actual365Fixed()))
    for tenor, rate in rates.items():
        swap = ql.MakeOIS(ql.Period(tenor), ql.Estr(handle), rate, settlementDays=2, endOfMonth=False)
        assert swap.fairRate() == pytest.approx(rate, abs=1e-10)


@pytest.mark.parametrize("level", [0.3, 1, 4])
def test_cds_reprice_in_quantlib(today, level):
    spreads = {"6M": 0.006, "1Y": 0.008, "3Y": 0.013, "5Y": 0.018, "10Y": 0.02}
    spreads = {tenor: level * spread for tenor, spread in spreads.items()}
    curve = sc.hazard_curve(spreads, 0.4, 0.04, today.to_date())
    hazards = ql.HazardRateCurve(*in_quantlib(curve, today), ql.Actual365Fixed())
    hazards.enableExtrapolation()
    rates = ql.YieldTermStructureHandle(ql.FlatForward(today, 0.04, ql.Actual365Fixed()))
    engine = ql.IsdaCdsEngine(ql.DefaultProbabilityTermStructureHandle(hazards), 0.4, rates)
    for tenor, spread in spreads.items():
        swap = ql.MakeCreditDefaultSwap(
            ql.Period(tenor),
            spread,
            pricingEngine=engine,
            dateGenerationRule=ql.DateGeneration.CDS2015,
        )
        assert swap.fairSpread() == pytest.approx(spread, abs=1e-5)


@pytest.mark.parametrize(
    ("coupon", "upfronts"), [(0.01, {"1Y": -0.006, "5Y": 0.012}), (0.05, {"1Y": 0.04, "5Y": 0.21})]
)
def test_cds_upfronts_reprice_in_quantlib(today, coupon, upfronts):
    curve = sc.hazard_curve(upfronts, 0.4, 0.04, today.to_date(), coupon=coupon)
    hazards = ql.HazardRateCurve(*in_quantlib(curve, today), ql.Actual365Fixed())
    hazards.enableExtrapolation()
    rates = ql.YieldTermStructureHandle(ql.FlatForward(today, 0.04, ql.Actual365Fixed()))
    engine = ql.IsdaCdsEngine(ql.DefaultProbabilityTermStructureHandle(hazards), 0.4, rates)
    for tenor, upfront in upfronts.items():
        terms = {"pricingEngine": engine, "dateGenerationRule": ql.DateGeneration.CDS2015}
        swap = ql.MakeCreditDefaultSwap(ql.Period(tenor), coupon, **terms)
        assert swap.fairUpfront() == pytest.approx(upfront, abs=2e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: sc.hazard_curve({"1Y": 0.05, "2Y": 0.01}, 0.4),
            "at 2Y implies a negative hazard rate after 1Y",
        ),
        (lambda: sc.hazard_curve({5: 120}, 0.4), "0.01 is 100 bp"),
        (lambda: sc.zero_curve({"1Y": 0.03, "12M": 0.031}), "the same maturity"),
        (lambda: sc.zero_curve({"2030-01-01": 0.03}), "needs day 0"),
        (lambda: sc.zero_curve([0.03]), "by maturity"),
        (lambda: sc.discount_curve({1: 97}), "discount factor at 1"),
        (lambda: sc.swap_curve({1: 0.01, 30: 0.01, 31: 0.9}), "implausible forward rate after 30"),
        (lambda: sc.swap_curve({1: 0.01}, lag=2), "needs day 0"),
    ],
)
def test_bad_quotes(call, message):
    with pytest.raises(sc.InputError, match=message):
        call()


def test_a_run_bootstraps_cds_spreads_in_its_own_market():
    spreads, market = {"1Y": 0.01, "2029-06-20": 0.03}, sc.Market(rate=0.08, date="2024-03-04")
    by_hand = sc.Credit(hazard=sc.hazard_curve(spreads, 0.4, 0.08, market.date), recovery=0.4)
    fixings = sc.schedule(market.date, "3Y", "6M", calendar="NYSE")
    trades = [sc.Forward(name, expiry=fixings[-1], strike=100, netting_set=name) for name in "ab"]
    sets = [sc.NettingSet("a", sc.Credit(cds=spreads, recovery=0.4)), sc.NettingSet("b", by_hand)]
    world = sc.Heston(0.04, 1.5, 0.04, 0.5, -0.7)
    cva = sc.simulate(world, fixings, 64, market=market, portfolio=sc.Portfolio(trades, sets)).cva.values
    assert cva[0] == cva[1] > 0
