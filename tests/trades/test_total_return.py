"""Quanto total return swaps, against their closed form under constant vols."""

import numpy as np
import pytest

import simcal as sc

VOL, FX_VOL, CORRELATION, EURO, DOLLAR, YIELD = 0.25, 0.15, -0.5, 0.02, 0.05, 0.015
TERMS = {"underlying": "S", "currency": "EUR", "quantity": 100}


def valuation(trades, correlation=CORRELATION, euro=EURO, **share):
    markets = {
        "S": sc.Market(100, DOLLAR, YIELD, currency="USD", **share),
        "X": sc.Market(0.9, euro, DOLLAR, currency="EUR", foreign="USD"),
    }
    models = {name: sc.Heston(vol**2, 1, vol**2, 0, 0) for name, vol in (("S", VOL), ("X", FX_VOL))}
    matrix = [[1, correlation], [correlation, 1]]
    scenario = sc.Scenario(
        models, [1, 2], market=markets, currency="EUR", correlation=matrix, steps_per_year=12
    )
    return sc.Valuation(sc.Portfolio(trades, pricing=sc.Pricing(inner_steps_per_year=12)), scenario)


@pytest.mark.slow
def test_a_seasoned_quanto_is_worth_its_periods_and_what_its_paths_pay():
    past = {"start": -0.25, "past_fixings": [95], "current_rate": 0.03, "payment_lag_days": 5}
    run = valuation([sc.TotalReturnSwap("swap", expiry=1.75, fixings=4, spread=0.01, **past, **TERMS)])
    ends, years = np.arange(0.25, 2, 0.5), np.array([0.25, 0.5, 0.5, 0.5])
    returns = np.exp((DOLLAR - CORRELATION * VOL * FX_VOL) * years) * [100 / 95, 1, 1, 1] - 1
    funding = np.array([0.03 / 2, *np.expm1(EURO * years[1:])]) + 0.01 / 2
    expected = 100 * np.exp(-EURO * (ends + 5 / 365)) @ (returns - funding)
    assert run.day0.value[0] == pytest.approx(expected, rel=0.005)
    assert abs(run.run(1024).drift).max() < 0.015 * expected


@pytest.mark.slow
def test_with_one_curve_and_no_correlation_a_quanto_is_the_plain_swap_with_its_cash_dividends():
    terms = {"expiry": 2, "fixings": 2, "fixed_rate": 0.01, "underlying": "S", "quantity": 100}
    trades = [sc.TotalReturnSwap(currency, currency=currency, **terms) for currency in ("EUR", "USD")]
    quanto, plain = valuation(trades, 0, DOLLAR, cash_dividends={0.4: 3, 1.0: 2, 1.6: 4}).day0.value
    assert quanto == pytest.approx(plain / 0.9, rel=0.005)


def test_a_quanto_on_an_overnight_rate_is_told_how_to_be_booked():
    with pytest.raises(sc.InputError, match="book the overnight rate as a Leg"):
        valuation([sc.TotalReturnSwap("swap", expiry=1, floating="overnight", **TERMS)]).run(1)
