"""Quantos, composites, cash dividends and floating legs, against closed forms and against what the run's own
paths pay."""

import numpy as np
import pytest

import simcal as sc

STOCK_VOL, FX_VOL, RHO, EUR, USD, YIELD = 0.25, 0.12, -0.5, 0.02, 0.05, 0.01


def flat(vol):
    return sc.Heston(vol**2, 1, vol**2, 0, 0)


def scenario(inverse=False, rates=False, years=2):
    """A dollar share seen from euros. The FX rate is in euros per dollar, or the `inverse`."""
    euro, dollar = (sc.HullWhite(0.03, 0.012), sc.HullWhite(0.05, 0.015)) if rates else (None, None)
    if inverse:
        fx = sc.Market(
            1.25, USD, EUR, currency="USD", foreign="EUR", rate_model=dollar, foreign_rate_model=euro
        )
    else:
        fx = sc.Market(
            0.8, EUR, USD, currency="EUR", foreign="USD", rate_model=euro, foreign_rate_model=dollar
        )
    rho, sign = (-RHO, -1) if inverse else (RHO, 1)
    pairs = {("EUR", "USD"): 0.5, ("USD", "S"): 0.3, ("EUR", "S"): 0.1, ("USD", "FX"): -0.3 * sign}
    return sc.Scenario(
        {"S": flat(STOCK_VOL), "FX": flat(FX_VOL)},
        [years / 2, years],
        market={"S": sc.Market(100, USD, YIELD, currency="USD", rate_model=dollar), "FX": fx},
        correlation=[[1, rho], [rho, 1]],
        currency="EUR",
        rate_correlation=pairs if rates else None,
        steps_per_year=24,
    )


def trades(years=2):
    call = {"underlying": "S", "currency": "EUR", "expiry": years, "option": "call"}
    return [
        sc.European("quanto", strike=100, **call),
        sc.Asian("regressed quanto", strike=100, fixings=[years - 0.001, years], **call),
        sc.European("composite", strike=80, composite=True, **call),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("inverse", [False, True])
def test_quantos_and_composites_against_blacks_formula(inverse):
    quanto = sc.black_price(STOCK_VOL, 100 * np.exp(2 * (USD - YIELD - RHO * STOCK_VOL * FX_VOL)), 100, 2)
    vol = np.sqrt(STOCK_VOL**2 + FX_VOL**2 + 2 * RHO * STOCK_VOL * FX_VOL)
    composite = sc.black_price(vol, 80 * np.exp(2 * (EUR - YIELD)), 80, 2)
    expected = np.exp(-2 * EUR) * np.array([quanto, quanto, composite])
    found = sc.Valuation(sc.Portfolio(trades()), scenario(inverse)).run(8192)
    assert found.trade_value[:, 0] == pytest.approx(expected, rel=0.003)
    assert (abs(found.drift[:, 1:]) < 0.01 * expected[:, None]).all()


@pytest.mark.slow
def test_with_stochastic_rates_the_paths_pay_the_day_0_values():
    swap = sc.Autocallable(
        "swap", underlying="S", expiry=5, fixings=5, coupon=0.08, protection_level=0.7, funding_spread=0.01
    )
    forward = sc.Forward("forward", underlying="S", currency="EUR", expiry=5, strike=0)
    found = sc.Valuation(sc.Portfolio([*trades(5)[:2], forward, swap]), scenario(rates=True, years=5)).run(
        32_768
    )
    slack = np.append(0.003 * found.trade_value[:3, 0], 0.001 * 0.8)
    assert (abs(found.drift) <= slack[:, None] + 3 * found.errors["drift"]).all(), (
        found.drift / slack[:, None]
    )


@pytest.mark.slow
@pytest.mark.parametrize("option", ["call", "put"])
def test_americans_with_cash_dividends_against_quantlibs_escrowed_model(option):
    ql = pytest.importorskip("QuantLib")
    today = ql.Settings.instance().evaluationDate = ql.Date(2, 1, 2023)
    rate, none = (
        ql.YieldTermStructureHandle(ql.FlatForward(today, r, ql.Actual365Fixed())) for r in (0.05, 0)
    )
    vol = ql.BlackVolTermStructureHandle(
        ql.BlackConstantVol(today, ql.NullCalendar(), 0.25, ql.Actual365Fixed())
    )
    process = ql.BlackScholesMertonProcess(ql.QuoteHandle(ql.SimpleQuote(100)), none, rate, vol)
    dividends = ql.DividendVector([today + 120, today + 300], [4.0, 4.0])
    contract = ql.VanillaOption(
        ql.PlainVanillaPayoff(1 if option == "call" else -1, 100), ql.AmericanExercise(today, today + 365)
    )
    scheme, escrowed = ql.FdmSchemeDesc.Douglas(), ql.FdBlackScholesVanillaEngine.Escrowed
    contract.setPricingEngine(
        ql.FdBlackScholesVanillaEngine(process, dividends, 730, 400, 0, scheme, False, -1e9, escrowed)
    )
    market = sc.Market(rate=0.05, cash_dividends={120 / 365: 4.0, 300 / 365: 4.0})
    book = sc.Portfolio([sc.American("a", expiry=1, strike=100, option=option)])
    found = sc.Valuation(book, sc.Scenario(flat(0.25), [0.5, 1], market=market)).run(8192)
    assert found.trade_value[0, 0] == pytest.approx(contract.NPV(), rel=0.003)
    assert abs(found.drift[0, -1]) < 0.003 * contract.NPV() + 3 * found.errors["drift"][0, -1]


def test_a_floating_leg_with_its_notional_is_worth_par_at_each_reset():
    def floater(c):
        for start, end in zip([c.start, *c.dates], c.dates, strict=False):
            c.pay(end, c.interest(start, end))
        c.pay(c.expiry, 1)

    market = sc.Market(rate=0.03, rate_model=sc.HullWhite(0.03, 0.01))
    book = sc.Portfolio([sc.Contract("floater", expiry=3, fixings=3, script=floater)])
    found = sc.Valuation(book, sc.Scenario(flat(0.2), [1, 2], market=market, steps_per_year=12)).run(2000)
    assert found.pfe[0] == pytest.approx(1, abs=0.001)
