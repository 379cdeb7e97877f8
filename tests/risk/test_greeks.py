"""Greeks at the nodes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm

import simcal as sc

FLAT, MARKET = sc.Heston(0.04, 1, 0.04, 0, 0), sc.Market(rate=0.03)
CALL = sc.European("call", expiry=1.5, strike=105, option="call")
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


@pytest.mark.slow
def test_a_contract_has_the_greeks_of_the_same_vanilla_through_its_fit(heston):
    twin = sc.Asian("twin", expiry=1.5, fixings=[1.499, 1.5], strike=105, option="call", netting_set="twin")
    book, options = sc.Portfolio([CALL, twin], pricing=SMALL), {"market": MARKET}
    run = sc.simulate(heston, [0, 0.5], 64, portfolio=book, calibrator=sc.DirectNet(sc.Heston), **options)
    run = run[["delta", "vega"]].compute()
    for greek in (run.delta[:, 1:], run.vega.sum("expiry")):
        vanilla, contract = greek.values.T
        assert np.sqrt(np.mean((contract - vanilla) ** 2) / np.mean(vanilla**2)) < 0.03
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


def test_one_bump_gives_the_vega_by_expiry_that_a_bump_of_each_expiry_gives(heston):
    same = sc.Pricer(
        "same", expiry=1.5, price=lambda m: m.option(105, 1.5, "call"), payoff=np.abs, netting_set="pricer"
    )
    run = sc.simulate(heston, [0, 0.5], 16, market=MARKET, portfolio=sc.Portfolio([CALL, same]))
    once, each = run.vega.transpose("netting_set", ...).values
    assert_allclose(once, each, atol=0.002 * each.max())
    assert (once[:, 1, 3:5].mean(axis=0) > 5).all()


def test_delta_on_a_fixings_own_day_leaves_that_fixing_alone():
    put = sc.Asian("put", expiry=0.5, fixings=2, strike=100, option="put")
    run = sc.simulate(FLAT, [0.25], 64, market=MARKET, portfolio=sc.Portfolio([put]))
    run = run[["spot", "delta"]].compute().squeeze()
    # What is left is half a put, struck at 200 less the first fixing.
    exact = -0.5 * norm.cdf(-(np.log(run.spot / (200 - run.spot)) + 0.05 * 0.25) / 0.1)
    assert np.linalg.norm(run.delta - exact) < 0.02 * np.linalg.norm(exact)
