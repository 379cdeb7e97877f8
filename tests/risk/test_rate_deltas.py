"""Rate deltas at the nodes, against closed forms and against new runs on bumped curves."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm

import simcal as sc
from simcal.pricing.regression.batches import Wants
from simcal.state.moves import Move
from simcal.state.snapshot import Factors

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
    contract = sc.Asian("contract", expiry=1.5, fixings=[1.499, 1.5], strike=105, option="call")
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


def rate_deltas_at_the_end(valuation):
    block = valuation.block(8)
    for step in valuation.scenario.steps(8):
        block.step(step)
    return block.greeks(rates=True).rate_delta.sum(axis=-1)


@pytest.mark.slow
def test_a_regressed_rate_delta_is_that_of_nested_monte_carlo_and_needs_none(monkeypatch):
    note = sc.Autocallable("note", expiry=2, fixings=4, coupon=0.04, protection_level=0.7, quantity=100)

    def at_nodes(**pricing):
        book = sc.Portfolio([note], integration="end-of-period", pricing=sc.Pricing(**pricing))
        valuation = sc.Valuation(book, sc.Scenario(FLAT, [0.1, 0.3], market=MARKET))
        return rate_deltas_at_the_end(valuation)

    nested = at_nodes(pilot_paths=0, inner_paths=2**15)
    monkeypatch.delattr("simcal.pricing.regression.contract_state.simulated_parts")
    assert np.sqrt(np.mean((at_nodes() - nested) ** 2) / np.mean(nested**2)) < 0.1


def relative_error(found, exact):
    return np.sqrt(np.mean((found - exact) ** 2) / np.mean(exact**2))


def american_put(spots, rate, years, steps=600):
    up, discount = np.exp(0.2 * np.sqrt(years / steps)), np.exp(-rate * years / steps)
    chance, values = (1 / discount - 1 / up) / (up - 1 / up), np.zeros((steps + 2, 1))
    for step in range(steps, -1, -1):
        exercise = 100 - spots * up ** np.arange(-step, step + 1, 2)[:, None]
        values = np.maximum(discount * (chance * values[1:] + (1 - chance) * values[:-1]), exercise)
    return values[0]


@pytest.mark.slow
@pytest.mark.parametrize(("model", "tolerance"), [(None, 0.02), (EURO, 0.1)])
def test_an_american_puts_rate_delta_is_a_trees(model, tolerance):
    book = sc.Portfolio([sc.American("put", expiry=1, strike=100, option="put")])
    market = sc.Market(rate=0.04, rate_model=model)
    run = sc.simulate(FLAT, [0, 0.25], 32, market=market, portfolio=book)
    run = run[["spot", "value", "rate_delta"]].compute()
    for date, left in enumerate((1, 0.75)):
        spots, found = run.spot.values[:, date], run.rate_delta.values[:, date, 0].sum(axis=-1)
        exact = (american_put(spots, 0.042, left) - american_put(spots, 0.038, left)) / 0.004
        alive = run.value.values[:, date, 0] != 0
        assert alive.sum() > 20
        assert not found[~alive].any()
        assert relative_error(found[alive], exact[alive]) < tolerance


class WideBumps(sc.Measure):
    """The reference: a difference over 100 bp each way, which has little noise at a barrier."""

    def __init__(self, currencies):
        self.currencies = currencies

    def wants(self, setup):
        return Wants(rate_rows=frozenset([0]))

    def at(self, date):
        def value(currency, bump):
            shift = Factors(date.time + np.array([0.0, 1.0]), np.array([[0.0], [-bump]]))
            return date.revalue(Move(rates={currency: shift}))

        if date.time > 0.2:
            self.found = np.moveaxis(
                [(value(n, 0.01) - value(n, -0.01)) / 0.02 for n in self.currencies], -1, 0
            )
        return {"unused": date.discount}


def regressed_and_nested(trade, scenario):
    def valuation(measures=(), **pricing):
        pricing = sc.Pricing(inner_steps_per_year=4, **pricing)
        book = sc.Portfolio([trade], integration="end-of-period", pricing=pricing)
        return sc.Valuation(book, scenario, measures=measures)

    reference = WideBumps(list(scenario.currencies))
    valuation([reference], pilot_paths=0, inner_paths=2**16).run(8)
    return rate_deltas_at_the_end(valuation()), reference.found


@pytest.mark.slow
@pytest.mark.parametrize("model", [None, EURO])
def test_a_barriers_rate_delta_is_that_of_nested_monte_carlo(model):
    call = sc.Barrier("call", expiry=3, fixings=12, barrier=150, kind="up-and-out", strike=100, option="call")
    scenario = sc.Scenario(FLAT, [0.1, 0.3], market=sc.Market(rate=0.03, rate_model=model))
    assert relative_error(*regressed_and_nested(call, scenario)) < 0.12


@pytest.mark.slow
@pytest.mark.parametrize("basket", ["worst", "average"])
def test_each_currency_moves_its_own_underlyings_in_a_basket(basket):
    put = sc.European(
        "put", underlying=["A", "B"], basket=basket, currency="EUR", expiry=1, strike=1, option="put"
    )
    markets = {
        "A": sc.Market(rate=0.03, currency="EUR"),
        "B": sc.Market(rate=0.04, currency="USD"),
        "USDEUR": dataclasses.replace(USDEUR, rate_model=None, foreign_rate_model=None),
    }
    scenario = sc.Scenario(
        dict.fromkeys(markets, FLAT), [0.3], market=markets, correlation=0.5 + 0.5 * np.eye(3), currency="EUR"
    )
    assert relative_error(*regressed_and_nested(put, scenario)) < 0.05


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
