"""Anchored paths pay the prices of a market that their model misses. Heston's formula gives those prices."""

import dataclasses
import pickle

import numpy as np
import pytest
import xarray as xr

import simcal as sc

TRUTH = sc.Heston(0.04, 1.5, 0.06, 0.7, -0.7)
ROUGH = sc.RoughBergomi(0.06, 1.2, -0.45, 0.2)
EXPIRY = 0.4
MONEYNESS = np.array([0.75, 0.88, 1, 1.08, 1.14])


def quoted(truth=TRUTH, scale=1.0):
    expiries = np.array([[0.1], [0.25], [0.5]])
    moneyness = np.exp(np.linspace(-4, 2, 17) * truth.implied_vol(expiries, 1) * np.sqrt(expiries))
    vols = scale * truth.implied_vol(expiries, moneyness)
    return sc.Quotes(expiries, 100 * moneyness, 100, vols, spot=100).market(0.0)


@pytest.fixture(scope="module")
def market():
    return quoted()


def paid_vols(scenario, paths=2**16):
    step = next(scenario.steps(paths))
    gains = np.where(MONEYNESS > 1, 1, -1)[:, None] * (step.spot - 100 * MONEYNESS[:, None])
    prices = (gains.clip(0) * step.discount).mean(axis=1)
    return sc.implied_vol(prices, 100, 100 * MONEYNESS, step.time, MONEYNESS > 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "rates"),
    [
        (ROUGH, None),
        (ROUGH, sc.HullWhite(0.03, 0.05)),
        (sc.Heston(0.01, 1, 0.01, 0, 0), None),
        (sc.Bates(0.03, 2, 0.04, 0.4, -0.3, 0.3, -0.1, 0.1), None),
    ],
    ids=["rough", "rates", "half the vol", "jumps"],
)
def test_the_paths_pay_the_markets_vols(market, model, rates):
    market = dataclasses.replace(market, rate_model=rates)
    settings = {"rate_correlation": {("rate", "underlying"): 0.4} if rates else None}
    right = TRUTH.implied_vol(EXPIRY, MONEYNESS)
    assert abs(model.implied_vol(EXPIRY, MONEYNESS) - right).max() > 0.02
    found = paid_vols(sc.Scenario(model, [EXPIRY], market=market, **settings))
    np.testing.assert_allclose(found, right, atol=25e-4)


@pytest.mark.slow
def test_mean_values_stay_at_todays_prices_until_they_are_paid(market):
    trades = [
        sc.European("put", expiry=EXPIRY, strike=85, option="put"),
        sc.European("call", expiry=EXPIRY, strike=110, option="call"),
        sc.Digital("digital", expiry=EXPIRY, strike=90, option="put"),
        sc.VarianceSwap("variance", expiry=EXPIRY, strike=0),
    ]
    valuation = sc.Valuation(sc.Portfolio(trades), sc.Scenario(ROUGH, [0.1, 0.3, EXPIRY], market=market))
    assert abs(valuation.run(2**15).drift / valuation.day0.value[:, None]).max() < 0.025


@pytest.mark.slow
def test_inner_paths_are_levered_too(market):
    """Two fixings a day apart make nearly a European, which only inner paths value."""
    asian = sc.Asian("call", expiry=EXPIRY, fixings=[EXPIRY - 0.002, EXPIRY], strike=110, option="call")
    valuation = sc.Valuation(sc.Portfolio([asian]), sc.Scenario(ROUGH, [0.2], market=market))
    right = sc.black_price(TRUTH.implied_vol(EXPIRY, 1.1), 100, 110, EXPIRY, call=True)
    assert valuation.day0.value[0] == pytest.approx(right, rel=0.04)
    assert abs(valuation.run(4096).drift[0, -1]) < 0.04 * right


@pytest.mark.slow
def test_paths_that_a_hosts_returns_drive_pay_todays_prices(market):
    times, paths = np.array([0.1, 0.25, EXPIRY]), 16_384
    moves = np.random.default_rng(0).standard_normal((paths // 2, 3)) * np.sqrt(np.diff(times, prepend=0))
    spots = 100 * np.exp(0.2 * np.vstack([moves, -moves]).cumsum(axis=1) - 0.02 * times)
    host = xr.Dataset({"spot": (("path", "time"), spots)}, {"time": times})
    book = sc.Portfolio([sc.European("call", expiry=EXPIRY, strike=105, option="call")])
    run = sc.evaluate(host, model=ROUGH, market=market, portfolio=book, host_vol=0.2)
    right = sc.black_price(TRUTH.implied_vol(EXPIRY, 1.05), 100, 105, EXPIRY, call=True)
    assert float(run.value.sel(time=0.25).mean()) == pytest.approx(right, rel=0.03)


def test_a_model_that_meets_the_market_keeps_its_own_paths():
    market = quoted(flat := sc.Heston(0.04, 1, 0.04, 0, 0))
    anchored, plain = (
        next(sc.Scenario(flat, [0.1], market=each).steps(256)).spot
        for each in (market, dataclasses.replace(market, surface=None))
    )
    assert np.std(np.log(anchored / plain)) < 0.03 * np.std(np.log(plain))


def test_a_path_depends_on_neither_its_block_nor_other_dates_nor_pickling(market):
    scenario = sc.Scenario(ROUGH, [0.05, 0.1], market=market)
    *_, whole = scenario.steps(9000)
    *_, part = pickle.loads(pickle.dumps(scenario)).steps(range(8200, 8203), at=[0.0301, 0.07])
    assert (part.spot == whole.spot[8200:8203]).all()


def test_the_paths_move_smoothly_with_the_quotes(market):
    """Otherwise a sensitivity from new quotes would drown in the noise of the fit."""
    low, middle, high = (
        np.log(next(sc.Scenario(ROUGH, [0.1], market=each).steps(256)).spot)
        for each in (quoted(scale=0.999), market, quoted(scale=1.001))
    )
    assert np.std(high - 2 * middle + low) < 0.2 * np.std(high - low)
