"""An American may be exercised today, and on either side of each ex-date."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import simcal as sc
from simcal.market.american import CashDividends, american_price

# The vol, the days to the expiry, the rate, the dividends by day, and the options.
CASES = {
    "large dividend at once": (0.25, 548, 0.02, {3: 10.0}, [("call", 70), ("call", 88)]),
    "quarterly": (0.3, 365, 0.05, {40: 1.5, 131: 1.5, 222: 1.5, 313: 1.5}, [("call", 90), ("put", 110)]),
    "yearly, deep in the money": (0.25, 1095, 0.04, {1: 4.0, 366: 4.0, 731: 4.0}, [("call", 70)]),
    "the day before the expiry": (0.44, 730, 0.065, {729: 4.4}, [("call", 112)]),
}


def quantlib(vol, days, rate, dividends, options):
    ql = pytest.importorskip("QuantLib")
    today = ql.Settings.instance().evaluationDate = ql.Date(3, 3, 2025)
    count, engines = ql.Actual365Fixed(), ql.FdBlackScholesVanillaEngine
    process = ql.BlackScholesProcess(
        ql.QuoteHandle(ql.SimpleQuote(100)),
        ql.YieldTermStructureHandle(ql.FlatForward(today, rate, count)),
        ql.BlackVolTermStructureHandle(ql.BlackConstantVol(today, ql.NullCalendar(), vol, count)),
    )
    cash = ql.DividendVector([today + day for day in dividends], list(dividends.values()))
    scheme = 2000, 250, 0, ql.FdmSchemeDesc.Douglas(), False, -ql.nullDouble(), engines.Escrowed
    for option, strike in options:
        payoff = ql.PlainVanillaPayoff(1 if option == "call" else -1, strike)
        american = ql.VanillaOption(payoff, ql.AmericanExercise(today, today + days))
        american.setPricingEngine(engines(process, cash, *scheme))
        yield american.NPV()


def valuation(trades, times, vol=0.2, **market):
    world = sc.Heston(vol**2, 1, vol**2, 0, 0)
    return sc.Valuation(sc.Portfolio(trades), sc.Scenario(world, times, market=sc.Market(**market)))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_trades_and_quotes_have_quantlibs_value_with_cash_dividends(case):
    vol, days, rate, dividends, options = CASES[case]
    expected, cash = list(quantlib(*CASES[case])), {day / 365: each for day, each in dividends.items()}
    trades = [sc.American(f"{side}{k}", expiry=days / 365, strike=k, option=side) for side, k in options]
    found = valuation(trades, [days / 365], vol, rate=rate, cash_dividends=cash)
    assert_allclose(found.day0.value, expected, rtol=0.001)
    run = found.run(2048)  # the paths' own exercise collects that value
    assert (abs(run.drift[:, -1]) < 3 * run.errors["drift"][:, -1] + 0.001 * found.day0.value).all()
    strikes, calls = [k for _, k in options], [side == "call" for side, _ in options]
    tree = CashDividends(np.array(list(cash)), np.array(list(cash.values())))
    assert_allclose(american_price(vol, 100, strikes, days / 365, rate, 0, calls, tree), expected, rtol=0.001)


@pytest.mark.slow
def test_no_node_is_below_what_exercise_pays():
    terms = {"expiry": 0.5, "option": "put", "fixings": 5}
    trades = [sc.American(str(k), strike=k, **terms) for k in (105, 200)]
    trades.append(sc.American("sold", strike=1.1, basket="worst", quantity=-100, **terms))
    trades.append(sc.American("later", strike=200, start=0.25, **terms))
    world, market = sc.Heston(0.04, 1, 0.04, 0.3, -0.5), sc.Market(rate=0.08)
    run = sc.simulate(world, [0, 0.03, 0.45], 512, market=market, portfolio=sc.Portfolio(trades))
    values, spots = (
        run.value.transpose("trade", "time", "path").values,
        run.spot.transpose("time", "path").values,
    )
    floors = np.maximum(np.array([105, 200, 110])[:, None, None] - spots, 0)
    sizes = abs(values[:3])
    assert (sizes[:, :2] >= floors[:, :2] - 1e-4).all()
    assert ((sizes[:, 2] >= floors[:, 2] - 1e-4) | (sizes[:, 2] == 0)).all()  # some have been exercised
    assert_allclose(values[1, :2], floors[1, :2], rtol=1e-6)
    assert values[3, 0, 0] < 96  # it may not be exercised yet


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.floats(0.1, 0.8), st.floats(40, 150), st.floats(0.001, 1), st.floats(0.1, 10), st.floats(0, 0.08))
def test_a_quoted_call_is_worth_at_least_the_one_that_expires_just_before_the_ex_date(
    vol, strike, ex_date, amount, rate
):
    held = amount * np.exp(-rate * ex_date)
    early = american_price(vol, 100 - held, strike - amount, ex_date, rate, 0, True)
    cash = CashDividends(np.array([ex_date]), np.array([amount]))
    assert american_price(vol, 100, strike, 1, rate, 0, True, cash) >= 0.998 * early - 0.005
