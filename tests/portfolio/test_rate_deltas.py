"""Rate deltas at the nodes, against closed forms and against new runs on bumped curves."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm

import simcal as sc

FLAT, MARKET = sc.Heston(0.04, 1, 0.04, 0, 0), sc.Market(rate=0.03)
CALL = sc.European("call", expiry=1.5, strike=105, option="call")
EURO, DOLLAR = sc.HullWhite(reversion=0.03, vol=0.01), sc.HullWhite(reversion=0.05, vol=0.012)
USDEUR = sc.Market(
    spot=0.9,
    currency="EUR",
    rate=0.03,
    rate_model=EURO,
    foreign="USD",
    dividend=0.04,
    foreign_rate_model=DOLLAR,
)


def apart(trades):
    return sc.Portfolio([dataclasses.replace(each, netting_set=each.id) for each in trades])


def black_rho(spot, left):
    d2 = (np.log(spot / 105) + 0.01 * left) / (0.2 * np.sqrt(left))
    return 105 * left * np.exp(-0.03 * left) * norm.cdf(d2)


def test_a_call_and_the_same_contract_have_black_scholes_rho_at_their_remaining_life():
    contract = sc.Asian("contract", expiry=1.5, fixings=1, strike=105, option="call")
    options = {"market": MARKET, "portfolio": apart([CALL, contract])}
    run = sc.simulate(FLAT, [0, 0.25, 1], 64, **options)
    alone, run = run.value.values, run[["spot", "value", "rate_delta"]].compute()
    assert run.rate_delta.dims == ("path", "time", "netting_set", "rate_tenor")
    exact = black_rho(run.spot.values, 1.5 - run.time.values)
    vanilla, regressed = run.rate_delta.sum("rate_tenor").transpose("netting_set", ...).values
    assert_allclose(vanilla, exact, rtol=0.001, atol=0.001)
    assert np.sqrt(np.mean((regressed - exact) ** 2) / np.mean(exact**2)) < 0.02
    assert_allclose(
        run.rate_delta.sel(time=0.25, rate_tenor=2, netting_set="call"), exact[:, 1] / 4, rtol=0.001
    )
    assert_array_equal(run.value, alone)
    cut = sc.simulate(FLAT, [0, 0.25, 1], 64, chunk_size=23, **options)
    assert_array_equal(cut.rate_delta, run.rate_delta)


def test_a_regressed_rate_delta_is_that_of_nested_monte_carlo_and_needs_none(monkeypatch):
    note = sc.Autocallable("note", expiry=2, fixings=4, coupon=0.04, protection_level=0.7, quantity=100)

    def at_nodes(**pricing):
        book = sc.Portfolio([note], integration="end-of-period", pricing=sc.Pricing(**pricing))
        valuation = sc.Valuation(book, sc.Scenario(FLAT, [0.1, 0.3], market=MARKET))
        return valuation.valued(8).greeks(rates=True).rate_delta.sum(axis=-1)

    nested = at_nodes(pilot_paths=0, inner_paths=2**15)
    monkeypatch.delattr("simcal.pricing.ledger.simulated_parts")
    assert np.sqrt(np.mean((at_nodes() - nested) ** 2) / np.mean(nested**2)) < 0.1


def test_legs_and_an_fx_forward_have_the_deltas_of_their_bonds_on_each_currencys_curve():
    trades = [
        sc.Leg("leg", expiry=4.5, fixings=1, fixed_rate=0.0, exchange="final", quantity=100, currency="USD"),
        sc.Forward("forward", expiry=4.5, strike=0.88, quantity=100),
    ]
    run = sc.simulate({"USDEUR": FLAT}, [0.5], 16, market=USDEUR, portfolio=apart(trades)).compute()
    run = run.isel(time=0, underlying=0)
    euros, dollars = (-400 * run.bonds.sel(tenor=4, currency=each).values for each in ("EUR", "USD"))
    dollars, halves = dollars * run.spot.values, run.rate_tenor.isin([3, 5]).values / 2
    expected = np.array([[0 * euros, -0.88 * euros], [dollars, dollars]]).transpose(2, 0, 1)
    assert_allclose(run.rate_delta, expected[..., None] * halves, rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize("tenor", [0.5, 2, 3])
def test_a_hosts_swaps_have_the_deltas_of_bumped_bonds(tenor):
    trades = [
        sc.Swap("term", expiry=4, fixings=8, fixed_rate=0.02, payment_lag_days=5),
        sc.Swap("overnight", expiry=3, fixings=3, fixed_rate=0.04, floating="overnight", payment_lag_days=2),
        sc.TotalReturnSwap("return", expiry=3, fixings=2, fixed_rate=0.03),
    ]
    years, today = np.arange(1, 1461) / 365, np.full((8, 9), 0.2)
    host = sc.Host(apart(trades), [0.2], market=MARKET, today=today, bond_tenors=years)
    hat = np.interp(years, [0.25, 0.5, 1, 2, 3, 5], np.equal([0.25, 0.5, 1, 2, 3, 5], tenor))

    def stepped(bump):
        block, bonds = host.block(1), np.exp(-(0.04 + bump * hat) * years)
        return block, block.step([103.0], today[None], bonds=bonds[None], discount=0.99).values[:, 0]

    found = stepped(0)[0].greeks(rates=True).rate_delta[0, 0, :, {0.5: 3, 2: 5, 3: 6}[tenor]]
    assert_allclose(found, (stepped(1e-5)[1] - stepped(-1e-5)[1]) / 2e-5, rtol=1e-3, atol=1e-4)
    assert abs(found).max() > 0.003


def test_a_premium_that_is_still_due_counts():
    trade = dataclasses.replace(CALL, premium=10, premium_date=1.5)
    found = sc.simulate(FLAT, [0, 1], 1, market=MARKET, portfolio=sc.Portfolio([trade])).rate_delta
    assert_allclose(found[0, 0].sum(), black_rho(100, 1.5) + 15 * np.exp(-0.045), rtol=0.001)
