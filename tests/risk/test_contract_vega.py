"""The vega of trades that need a model: its size, and the expiries that it is put at."""

import dataclasses
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm

import simcal as sc

FLAT, MARKET = sc.Heston(0.04, 1, 0.04, 0, 0), sc.Market(rate=0.03)
ROUGH, NET = sc.RoughBergomi(xi=0.04, eta=1.9, rho=-0.8, hurst=0.1), sc.DirectNet(sc.Heston)
# Near a flat surface the check sends many nodes to the solver, which is slow and not under test.
UNCHECKED_NET = sc.DirectNet(sc.Heston, check=False)
CALL = {"expiry": 1, "strike": 105, "option": "call"}
FINE = sc.Pricing(pilot_paths=8192)  # where the default's noise over seeds is as large as a test's bound


def stepped(trades, world, calibrator=NET, times=(0.25,), paths=64, pricing=None, **options):
    """The last date's spots by name, and its Greeks. Each trade has a netting set of its own."""
    trades = [dataclasses.replace(each, netting_set=each.id) for each in trades]
    book = sc.Portfolio(trades, integration="end-of-period", pricing=pricing or sc.Pricing())
    valuation = sc.Valuation(book, sc.Scenario(world, times, market=MARKET, **options), calibrator)
    block = valuation.block(paths, vega=True)
    for step in valuation.scenario.steps(paths):
        block.step(step)
    return {name: step[name].spot for name in step.nodes}, block.greeks()


def error(found, exact):
    return np.sqrt(np.mean((found - exact) ** 2) / np.mean(exact**2))


def slope(function, at):
    return (function(at * 1.0001) - function(at * 0.9999)) / (0.0002 * at)


def geometric_call(spot, vol, times):
    """On the geometric mean of the spots at some years from now, and paid at the last."""
    mean, variance = (0.03 - vol**2 / 2) * times.mean(), vol**2 * np.minimum.outer(times, times).mean()
    d2 = (np.log(spot / 105) + mean) / np.sqrt(variance)
    payoff = spot * np.exp(mean + variance / 2) * norm.cdf(d2 + np.sqrt(variance)) - 105 * norm.cdf(d2)
    return np.exp(-0.03 * times[-1]) * payoff


@pytest.mark.slow
@pytest.mark.parametrize("calibrator", [NET, sc.Frozen(sc.Heston)])
def test_contracts_have_their_black_scholes_greeks(calibrator):
    fixings = np.array([1.0]), np.array([0.5, 0.75, 1])
    trades = [sc.Asian(str(len(each)), fixings=list(each), average="geometric", **CALL) for each in fixings]
    spots, greeks = stepped(trades, FLAT, calibrator, pricing=FINE)
    (spot,) = spots.values()
    for i, left in enumerate(each - 0.25 for each in fixings):
        delta = slope(lambda x, left=left: geometric_call(x, 0.2, left), spot)
        vega = slope(lambda x, left=left: geometric_call(spot, x, left), 0.2)
        assert error(greeks.delta[:, 0, i], delta) < 0.005
        assert error(greeks.vega[:, 0, i].sum(axis=1), vega) < 0.015  # the inner paths' noise


@pytest.mark.slow
def test_an_american_puts_vega_is_a_trees():
    def tree(spots, vol, steps=600):
        up, discount = np.exp(vol * np.sqrt(0.75 / steps)), np.exp(-0.03 * 0.75 / steps)
        chance, values = (1 / discount - 1 / up) / (up - 1 / up), np.zeros((steps + 2, 1))
        for step in range(steps, -1, -1):
            exercise = 100 - spots * up ** np.arange(-step, step + 1, 2)[:, None]
            values = np.maximum(discount * (chance * values[1:] + (1 - chance) * values[:-1]), exercise)
        return values[0]

    spots, greeks = stepped([sc.American("put", expiry=1, strike=100, option="put")], FLAT)
    (spot,), alive = spots.values(), greeks.delta[:, 0, 0] != 0
    exact = (tree(spot, 0.205) - tree(spot, 0.195)) / 0.01
    assert alive.sum() > 48
    assert not greeks.vega[~alive].any()
    assert error(greeks.vega[alive, 0, 0].sum(axis=1), exact[alive]) < 0.02


@pytest.mark.slow
def test_vega_in_a_rough_world_is_that_of_nested_paths():
    trades = [
        sc.Barrier("barrier", fixings=4, barrier=85, kind="down-and-in", expiry=1, strike=100, option="put"),
        sc.Asian("Asian", fixings=4, **CALL),
    ]
    found, nested = (
        stepped(trades, ROUGH, paths=12, pricing=each)[1].vega.sum(axis=3)[:, 0].T
        for each in (sc.Pricing(), sc.Pricing(pilot_paths=0, inner_paths=2**14))
    )
    assert max(map(error, found, nested)) < 0.05


@pytest.mark.slow
def test_a_cliquets_vega_is_that_of_nested_paths():
    """Its caps and its floor pull opposite ways, so a small error in either shows."""
    cliquet = sc.Cliquet("cliquet", expiry=1.5, fixings=6, local_cap=0.05, global_floor=0, quantity=100)
    found, nested = (
        stepped([cliquet], ROUGH, times=(0.2, 0.4), paths=24, pricing=each)[1].vega.sum(axis=3)
        for each in (FINE, sc.Pricing(pilot_paths=0, inner_paths=2**14))
    )
    assert error(found, nested) < 0.12


@pytest.mark.slow
def test_an_american_puts_cva_has_a_trees_sensitivity_to_vol():
    def cva(vol, steps=2000):
        """Of a put that may be exercised on every twentieth step."""
        years = 0.35 / steps
        up, discount = np.exp(vol * np.sqrt(years)), np.exp(-0.04 * years)
        chance, found = (1 / discount - 1 / up) / (up - 1 / up), np.zeros((2, steps + 2))
        for step in range(steps, -1, -1):
            value, loss = discount * (chance * found[:, 1:] + (1 - chance) * found[:, :-1])
            exercise = 52 - 50 * up ** np.arange(-step, step + 1, 2)
            used = (exercise > value) & (step % 20 == 0 < step)
            loss += 0.6 * 0.02 * np.exp(-0.02 * step * years) * years * value
            found = np.where(used, [exercise, 0 * loss], [value, loss])
        return found[1, 0]

    put, bank = sc.American("put", expiry=0.35, strike=52, option="put"), sc.Credit(hazard=0.02, recovery=0.4)
    scenario = sc.Scenario(FLAT, [0.25, 0.5], market=sc.Market(spot=50, rate=0.04), seed=3)
    valuation = sc.Valuation(sc.Portfolio([put], [sc.NettingSet("default", bank)]), scenario, NET)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*beyond the net")  # some scattered surfaces are
        found = sc.cva_sensitivities(valuation, 2048, factors=["vol"]).vega
    assert found.item() == pytest.approx((cva(0.205) - cva(0.195)) / 0.01, rel=0.1)


@pytest.mark.slow
def test_each_underlying_of_a_basket_has_its_own_vega():
    names, matrix = ["A", "B"], np.array([[1, 0.5], [0.5, 1]])
    put = sc.European("put", underlying=names, basket="worst", expiry=1, strike=1, option="put")
    world = dict.fromkeys(names, FLAT)
    found, nested = (
        stepped([put], world, UNCHECKED_NET, paths=12, pricing=each, correlation=matrix)[1].vega.sum(3)
        for each in (sc.Pricing(), sc.Pricing(pilot_paths=0, inner_paths=2**13))
    )
    assert error(found, nested) < 0.04 < error(found[:, ::-1], nested) / 4


@pytest.mark.slow
def test_vega_lies_where_the_vols_matter():
    terms = {"expiry": 2, "fixings": 4, "coupon": 0.04}
    trades = [
        sc.Asian("nearly European", expiry=1.45, fixings=[1.449, 1.45], strike=100, option="call"),
        sc.Asian("average", expiry=2, fixings=24, strike=100, option="call"),
        sc.Touch("early", expiry=2, fixings=[0.85, 2], barrier=140, kind="up-and-out"),
        sc.Autocallable("never called", call_level=5, protection_level=0.8, **terms),
        sc.Autocallable("called", call_level=[0.8, 0.01, 0.01, 0.01], protection_level=0.8, **terms),
    ]
    _, greeks = stepped(trades, FLAT, UNCHECKED_NET, pricing=sc.Pricing(pilot_paths=512))
    vega = abs(greeks.vega[:, 0]).mean(axis=0)
    years = vega @ sc.Grid.of("default").times / vega.sum(axis=1)
    # An average's variance is the integral of (1 - t / T)^2, which gives T / 2.
    assert_allclose(years[[0, 1, 4]], [1.2, 1.75 / 2, 0.25], rtol=0.1)
    assert years[3] > 1.4


@pytest.mark.slow
def test_vega_depends_neither_on_chunks_nor_on_other_trades():
    asian = sc.Asian("asian", fixings=4, netting_set="own", **CALL)
    cliquet = sc.Cliquet("cliquet", expiry=1.5, fixings=3, local_cap=0.05, netting_set="other")
    small = sc.Pricing(pilot_paths=256)
    alone, beside = (
        sc.simulate(
            ROUGH,
            [0, 0.5],
            20,
            calibrator=NET,
            portfolio=sc.Portfolio(trades, pricing=small),
            chunk_size=size,
        ).vega.sel(netting_set="own")
        for trades, size in (([asian], 20), ([asian, cliquet], 7))
    )
    assert_array_equal(alone, beside)
    assert (alone.sum("expiry")[:, 0] > 10).all()


def test_a_host_gets_the_vega_of_its_own_surfaces():
    run = sc.simulate(FLAT, [0.25], 32, market=MARKET).compute()
    book = sc.Portfolio([sc.Asian("call", fixings=[0.999, 1], **CALL)], integration="end-of-period")
    spot, vols = run.spot.values[:, 0], run.implied_vol.values[:, 0]
    block = sc.Host(book, [0.25], market=MARKET, today=vols[0], calibrator=NET).block(32, vega=True)
    block.step(spot, vols + 0.1)
    exact = slope(lambda vol: geometric_call(spot, vol, np.array([0.75])), 0.3)
    assert error(block.greeks().vega[:, 0, 0].sum(axis=1), exact) < 0.03
