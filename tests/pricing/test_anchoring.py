"""Scenarios that start from today's quotes."""

import dataclasses
import pickle

import numpy as np
import pytest

import simcal as sc
from simcal.calibration.quote_fit import fit_quotes
from simcal.pricing.analytic.vanillas import VanillaValuer
from simcal.pricing.valuer import Sheet
from simcal.state.market import Timeline
from simcal.state.scenario_source import ScenarioSource


def flat(vol):
    return sc.Heston(vol**2, 1, vol**2, 0, 0)


def quoted(model, expiries=(0.1, 0.25, 0.5, 1, 2, 3), count=15):
    expiries = np.array(expiries)[:, None]
    moneyness = np.exp(np.linspace(-3, 1.8, count) * model.implied_vol(expiries, 1) * np.sqrt(expiries))
    return sc.Quotes(expiries, 100 * moneyness, 100, model.implied_vol(expiries, moneyness), spot=100)


def state(step, scenario):
    return ScenarioSource(scenario).state(step, Timeline.of_outputs(scenario.times))


def options_on(quotes):
    columns = zip(
        quotes.expiry, quotes.strike, np.where(quotes.strike > quotes.forward, "call", "put"), strict=True
    )
    return [
        sc.European(str(i), expiry=t, strike=k, option=str(side)) for i, (t, k, side) in enumerate(columns)
    ]


@pytest.fixture(scope="module")
def spx(shared):
    quotes = sc.read_quotes(shared / "market" / "spx_implied_vol_20230215.csv")
    return fit_quotes(quotes, sc.RoughBergomi, rate=0.04)


@pytest.fixture(scope="module")
def dax(shared):
    return fit_quotes(sc.read_quotes(shared / "market" / "dax_20020705.csv"), sc.RoughBergomi)


@pytest.mark.slow
@pytest.mark.parametrize("grid", ["default", "paper"])
def test_a_wrong_level_is_carried_to_every_node(grid):
    market = quoted(flat(0.25)).market(0.0)
    scenario = pickle.loads(pickle.dumps(sc.Scenario(flat(0.2), [0.5], market=market, grid=grid)))
    for step in scenario.today(), next(scenario.steps(20)):
        np.testing.assert_allclose(step.implied_vol, 0.25, atol=1e-4)
        snapshot = state(step, scenario).underlyings["underlying"]
        np.testing.assert_allclose(snapshot.implied_vol(90, 1.5), 0.25, atol=1e-4)
        np.testing.assert_allclose(snapshot.total_variance(1.5), 0.25**2 * (1.5 - step.time), rtol=1e-3)
    bumped = scenario.varied(model=flat(0.22))
    np.testing.assert_allclose(bumped.today().implied_vol, 0.275, atol=1e-4)


def test_day_0_is_the_markets_for_every_type_and_nothing_jumps():
    truth, world = sc.Heston(0.04, 1.5, 0.06, 0.7, -0.7), sc.RoughBergomi(0.055, 1.4, -0.7, 0.2)
    market = quoted(truth).market(0.0)
    trades = [
        sc.European("put", expiry=1, strike=83, option="put"),
        sc.Digital("digital", expiry=0.5, strike=104, option="call"),
        sc.VarianceSwap("swap", expiry=2, strike=0),
        sc.Pricer("own", expiry=1, price=lambda m: m.option(83, 1, "put"), payoff=abs),
    ]
    scenario = sc.Scenario(world, [1 / 365], market=market)
    exact = sc.Valuation(sc.Portfolio(trades), sc.Scenario(truth, [1], market=sc.Market(rate=0.0))).day0.value
    valuer = VanillaValuer([each.dated(None) for each in trades], range(4), state(scenario.today(), scenario))
    np.testing.assert_allclose(valuer.day0, exact, rtol=0.006)
    step, values = next(scenario.steps(4096)), np.zeros((4, 4096))
    valuer.block(range(4096)).step(state(step, scenario), Sheet(values, values == 0))
    np.testing.assert_allclose(values.mean(axis=1), valuer.day0, rtol=0.003)
    np.testing.assert_allclose(values[3], values[0], rtol=1e-4)
    np.testing.assert_allclose(scenario.today().implied_vol[0], market.surface.surface(), atol=1e-5)
    assert np.sqrt(np.mean((step.implied_vol.mean(axis=0) - market.surface.surface()) ** 2)) < 15e-4


def test_the_default_fit_does_not_change_with_the_number_of_quotes():
    truth = sc.RoughBergomi(sc.Curve([0.5, 5], [0.03, 0.05]), 1.8, -0.7, 0.2, beta=0.6)
    for count in 71, 72:  # 497 and 504 quotes
        fit = fit_quotes(quoted(truth, (0.03, 0.1, 0.25, 0.5, 1, 3, 5), count), sc.RoughBergomi, anchor=False)
        assert len(fit.quotes.expiries) == 7
        assert fit.model.beta == pytest.approx(0.6, abs=0.03)
        assert fit.fit.fit_error < 2e-4
        assert sc.fitted_model(fit.fit) == fit.model
    assert fit_quotes(fit.chain, sc.RoughBergomi, anchor=False, fixed={"beta": 0}).model.beta == 0


@pytest.mark.slow
def test_the_spx_fit_leaves_little_to_carry(spx):
    near, model = spx.chain.select(z=(-2.5, 1.5)), spx.model
    errors = model.implied_vol(near.expiry, near.strike / near.forward) - near.vol
    for low, high, limit in (0, 0.08, 30e-4), (0.08, 2.1, 30e-4), (2.1, 5, 40e-4):
        assert np.sqrt(np.mean(errors[(near.expiry > low) & (near.expiry <= high)] ** 2)) < limit
    expiries = near.expiries
    np.testing.assert_allclose(
        model.implied_vol(expiries, 1), spx.market.surface.implied_vol(expiries, 1), rtol=0.015
    )
    assert np.quantile(next(sc.Scenario(model, [5]).steps(2048)).implied_vol[:, 3, 5], 0.05) > 0.06


@pytest.mark.slow
def test_spx_options_start_inside_their_spreads_and_stay_put_for_a_day(spx):
    quotes, scenario = spx.chain, sc.Scenario(spx.model, [1 / 365], market=spx.market)
    valuer = VanillaValuer(options_on(quotes), range(len(quotes)), state(scenario.today(), scenario))
    undiscounted = valuer.day0 / spx.market.discount(quotes.expiry)
    vols = sc.implied_vol(
        undiscounted, quotes.forward, quotes.strike, quotes.expiry, quotes.strike > quotes.forward
    )
    assert np.mean((quotes.bid <= vols) & (vols <= quotes.ask)) > 0.997
    step, values = next(scenario.steps(4096)), np.zeros((len(quotes), 4096), np.float32)
    valuer.block(range(4096)).step(state(step, scenario), Sheet(values, values == 0))
    drifts = abs(values.mean(axis=1, dtype=float) * step.discount / valuer.day0 - 1)
    lasting = quotes.expiry > 0.08
    assert drifts[lasting & (quotes.z > -4) & (quotes.z < 1)].max() < 0.005
    assert np.mean(drifts[lasting] < 0.005) > 0.96


@pytest.mark.slow
@pytest.mark.parametrize("name", ["spx", "dax"])
def test_anchored_surfaces_are_sound_and_familiar_to_the_direct_net(request, name):
    fit = request.getfixturevalue(name)
    scenario = sc.Scenario(fit.model, [1 / 365, 1 / 12, 0.5, 1, 2, 5], market=fit.market)
    vols = np.concatenate([step.implied_vol for step in scenario.steps(256)])
    assert np.any(sc.check_arbitrage(vols, scenario.grid), axis=(0, 2, 3)).mean() < 0.001
    assert np.mean(sc.DirectNet(sc.Heston).fit(vols, scenario.grid).status == sc.Status.REPAIRED) < 0.01


def test_with_cash_dividends_day_0_is_still_the_markets():
    quotes = quoted(sc.Heston(0.04, 1.5, 0.06, 0.7, -0.7))
    market = sc.Market(rate=0.02, surface=quotes.surface, cash_dividends={0.2: 2.0, 1.2: 2.0, 4: 8.0})
    moneyness, forwards = quotes.strike / 100, market.forward(quotes.expiry)
    trades = options_on(sc.Quotes(quotes.expiry, moneyness * forwards, forwards, quotes.vol))
    scenario = sc.Scenario(sc.RoughBergomi(0.07, 1.4, -0.7, 0.2), [3], market=market)
    prices = sc.Valuation(sc.Portfolio(trades), scenario).day0.value / market.discount(quotes.expiry)
    vols = sc.implied_vol(prices / forwards, 1, moneyness, quotes.expiry, moneyness > 1)
    np.testing.assert_allclose(vols, quotes.vol, atol=2e-4)
    snapshot = state(scenario.today(), scenario).underlyings["underlying"]
    assert snapshot.implied_vol(market.forward(1), 1) == pytest.approx(
        quotes.surface.implied_vol(1, 1), abs=2e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("correlation", [-0.3, 0.3])
def test_with_stochastic_rates_day_0_is_still_the_markets(spx, correlation):
    quotes = spx.chain
    market = dataclasses.replace(spx.market, currency="USD", rate_model=sc.HullWhite(0.03, 0.01))
    scenario = sc.Scenario(
        spx.model, [5], market={"underlying": market}, rate_correlation={("USD", "underlying"): correlation}
    )
    prices = sc.Valuation(sc.Portfolio(options_on(quotes)), scenario).day0.value / market.discount(
        quotes.expiry
    )
    vols = sc.implied_vol(
        prices, quotes.forward, quotes.strike, quotes.expiry, quotes.strike > quotes.forward
    )
    assert np.mean((quotes.bid <= vols) & (vols <= quotes.ask)) > 0.997


@pytest.mark.slow
@pytest.mark.parametrize("expiry", [1 / 12, 0.25])
def test_a_short_contract_has_the_skew_of_spx(spx, expiry):
    terms = {"expiry": expiry, "strike": spx.market.spot * np.exp(0.17 * expiry**0.5), "option": "call"}
    # Two fixings an hour apart pay what the European does, but vanillas do not replicate them.
    twins = [sc.Asian("Asian", fixings=[expiry - 1e-4, expiry], **terms), sc.European("European", **terms)]
    book = sc.Portfolio(twins, pricing=sc.Pricing(pilot_paths=0))
    asian, european = sc.Valuation(book, sc.Scenario(spx.model, [0.25], market=spx.market)).day0.value
    assert asian == pytest.approx(european, rel=0.03)
