"""Greeks at the nodes, and the initial margin that follows from them."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import quad
from scipy.stats import norm

import simcal as sc

FLAT, MARKET = sc.Heston(0.04, 1, 0.04, 0, 0), sc.Market(rate=0.03)
CALL = sc.European("call", expiry=1.5, strike=105, option="call")
BANK, FUNDING = sc.Credit(hazard=0.02, recovery=0.4), sc.Funding(borrowing=0.01, lending=0)
MARGINED = sc.Collateral(initial_margin=sc.VarMargin(quantile=0.99))
SMALL = sc.Pricing()


def black_greeks(spot, left):
    d1 = (np.log(spot / 105) + 0.05 * left) / (0.2 * np.sqrt(left))
    return norm.cdf(d1), norm.pdf(d1) / (spot * 0.2 * np.sqrt(left)), spot * norm.pdf(d1) * np.sqrt(left)


def test_greeks_match_black_scholes():
    run = sc.simulate(FLAT, [0, 0.5, 1], 64, market=MARKET, portfolio=sc.Portfolio([CALL]))
    run = run[["spot", "delta", "gamma", "vega"]].compute().isel(netting_set=0)
    expected = black_greeks(run.spot.values, 1.5 - run.time.values)
    for found, exact in zip((run.delta, run.gamma, run.vega.sum("expiry")), expected, strict=True):
        assert_allclose(found, exact, rtol=0.005, atol=0.002 * exact.max())
    shares = run.vega.sel(time=0.5) / run.vega.sel(time=0.5).sum("expiry")
    assert_allclose(shares.sel(expiry=[0.9, 1.2]).mean("path"), [2 / 3, 1 / 3], atol=0.01)


def test_a_contract_has_the_greeks_of_the_same_vanilla_through_its_fit(heston):
    twin = sc.Asian("twin", expiry=1.5, fixings=1, strike=105, option="call", netting_set="twin")
    book, options = sc.Portfolio([CALL, twin], pricing=SMALL), {"market": MARKET}
    run = sc.simulate(heston, [0, 0.5], 64, portfolio=book, calibrator=sc.DirectNet(sc.Heston), **options)
    run = run[["delta", "vega"]].compute()
    for greek in (run.delta[:, 1:], run.vega.sum("expiry")):
        vanilla, contract = greek.values.T
        assert np.sqrt(np.mean((contract - vanilla) ** 2) / np.mean(vanilla**2)) < 0.06
    unfitted = sc.simulate(heston, [0.5], 16, portfolio=book, **options).vega.isnull().all(["path", "expiry"])
    assert unfitted.values.tolist() == [[False, True]]


def test_each_underlying_gets_its_own_greeks_whatever_the_chunks():
    trades = [
        sc.Forward("a", underlying="A", expiry=1, strike=100, quantity=2),
        sc.Forward("b", underlying="B", expiry=1, strike=100, quantity=-3),
        sc.Forward("c", underlying="B", expiry=1, strike=100, netting_set="other"),
    ]
    options = {"portfolio": sc.Portfolio(trades), "correlation": np.eye(2)}
    whole, cut = (
        sc.simulate({"A": FLAT, "B": FLAT}, [0.5], 20, chunk_size=size, **options).delta for size in (20, 7)
    )
    assert whole.dims == ("path", "time", "underlying", "netting_set")
    assert_allclose(whole, np.broadcast_to([[2, 0], [-3, 1]], whole.shape), atol=1e-9)
    assert_array_equal(whole, cut)


def test_a_forwards_margin_and_mva_have_their_closed_forms():
    sets = [sc.NettingSet("default", BANK, MARGINED)]
    book = sc.Portfolio([sc.Forward("f", expiry=1, strike=100)], sets, funding=FUNDING)
    found = sc.Valuation(book, sc.Scenario(FLAT, [0.5, 1], market=MARKET)).run(4096)
    size = 0.2 * np.sqrt(14 / 365)
    up, down = (np.expm1(side * norm.ppf(0.99) * size - size**2 / 2) for side in (1, -1))
    assert_allclose(found.initial_margin[0], [100 * up, 100 * np.exp(0.015) * up, 0], rtol=0.005)
    assert_allclose(found.mva, -100 * down * 0.01 * quad(lambda t: np.exp(-0.02 * t), 0, 1)[0], rtol=0.005)
    beyond = 100 * float(sc.black_price(0.2, 1, 1 + up, 14 / 365, True))
    assert (abs(found.epe[0, :2] - beyond) < 3 * found.errors["epe"][0, :2]).all()
    assert_allclose(found.cva, beyond * 0.6 * -np.expm1(-0.02), rtol=0.12)


def test_margin_covers_its_quantile_of_a_hedged_book_in_a_rough_world():
    world, strike = sc.RoughBergomi(xi=0.04, eta=1.9, rho=-0.8, hurst=0.1), 103
    options = [dataclasses.replace(CALL, id=kind, option=kind, strike=strike) for kind in ("call", "put")]
    book = sc.Portfolio(options, [sc.NettingSet("default", None, MARGINED)], integration="end-of-period")
    valuation = sc.Valuation(book, sc.Scenario(world, [0.25, 0.75], market=MARKET))
    block = valuation.block(4096)
    dates = [block.step(step) for step in valuation.scenario.steps(4096)]
    for at in valuation.outputs:
        before, after = (date.values.sum(axis=0) * date.discount for date in dates[at : at + 2])
        for side, margin in zip((1, -1), dates[at].initial_margin[:, 0], strict=True):
            assert 0.005 < np.mean(side * (after - before) > margin) < 0.02


def test_margin_is_refused_where_its_greeks_are_not_known(heston):
    asian = sc.Asian("asian", expiry=1, fixings=2, strike=100, option="call")
    for trade, message in (
        (asian, "needs a calibrator"),
        (sc.Swap("s", expiry=1, fixed_rate=0, fixings=1), "rate deltas"),
    ):
        with pytest.raises(sc.InputError, match=message):
            sc.Valuation(
                sc.Portfolio([trade], [sc.NettingSet("default", None, MARGINED)]),
                sc.Scenario(heston, [1], market=MARKET),
            )
    with pytest.raises(sc.InputError, match="margin_period_days must be above 0"):
        sc.Collateral(initial_margin=sc.VarMargin(), margin_period_days=0)
