"""Smiles on the paths of a host that has lognormal spots alone."""

import itertools
import pickle

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import simcal as sc

pytestmark = pytest.mark.slow
HESTON, MARKET = sc.Heston(0.04, 1.5, 0.04, 0.5, -0.7), sc.Market(100, 0.03)
TIMES = np.arange(1, 7) / 12
MARGINED = [sc.NettingSet("default", sc.Credit(hazard=0.02, recovery=0.4), sc.Collateral())]
PUT = sc.European("put", expiry=0.45, strike=95, option="put")
RATES = sc.HullWhite(0.1, 0.015)


def lognormal(paths, vol=0.3, times=TIMES):
    steps = np.diff(times, prepend=0)
    moves = vol * np.sqrt(steps) * np.random.default_rng(1).standard_normal((paths, len(times)))
    spots = 100 * np.exp(np.cumsum(moves + (0.03 - vol**2 / 2) * steps, axis=1))
    return xr.Dataset({"spot": (("path", "time"), spots)}, {"time": times})


def flat(vol):
    return sc.Bergomi(xi=vol**2, eta=0, rho=0, beta=0)


def two_currencies(models, **options):
    """A share in dollars and the euro's price in dollars, for a bank that counts in euros."""
    markets = {
        "EURUSD": sc.Market(1.1, 0.04, 0.02, currency="USD", foreign="EUR", **models),
        "S": sc.Market(100, 0.04, currency="USD"),
    }
    return {"market": markets, "currency": "EUR", **options}


KNOWN = {"rate_model": RATES, "foreign_rate_model": sc.HullWhite(0.03, 0.01)}
WITH_RATES = {("USD", "S"): 0.4, ("EUR", "EURUSD"): -0.3}
DRIVERS = [[1, 0.5], [0.5, 1]]


@pytest.fixture(scope="module")
def global_host():
    options = two_currencies(KNOWN, driver_correlation=DRIVERS, rate_correlation=WITH_RATES, seed=9)
    run = sc.simulate({"EURUSD": flat(0.15), "S": flat(0.3)}, np.arange(1, 9) / 4, 4096, **options)
    return run[["spot", "discount", "bonds"]].compute()


def test_the_hosts_own_model_gives_its_spots_back():
    host = lognormal(40)
    run = sc.evaluate(host, model=flat(0.3), market=MARKET, host_vol=0.3)
    np.testing.assert_allclose(run.spot, host.spot, rtol=2e-5)


def test_the_models_spots_pay_its_smile_and_follow_the_host():
    host = lognormal(20_000)
    spots = sc.evaluate(host, model=HESTON, market=MARKET).spot.values
    shares = spots[:, -1:] / MARKET.forward(0.5)
    payoffs = np.maximum(np.array([0.75, 1, 1.15]) - shares, 0)
    misses = payoffs.mean(axis=0) - HESTON.price(0.5, [0.75, 1, 1.15], call=False)
    assert (abs(misses) < 3 * payoffs.std(axis=0) / np.sqrt(len(spots))).all()
    assert np.corrcoef(np.log(spots[:, 0]), np.log(host.spot[:, 0]))[0, 1] > 0.95


def test_exposure_is_that_of_simcals_own_paths():
    barrier = sc.Barrier("b", expiry=0.5, strike=100, option="put", barrier=85, kind="down-and-in")
    book = {"portfolio": sc.Portfolio([PUT, barrier], MARGINED), "market": MARKET}
    names = ["cva", "cva_error", "peak_pfe", "drift", "drift_error"]
    own = sc.simulate(HESTON, TIMES[1::2], 8192, **book)[names].compute()
    driven = sc.evaluate(lognormal(8192), model=HESTON, times=TIMES[1::2], **book)[names].compute()
    assert abs(driven.cva - own.cva) < 3 * np.hypot(driven.cva_error, own.cva_error) < 0.1 * own.cva
    np.testing.assert_allclose(driven.peak_pfe, own.peak_pfe, rtol=0.1)
    assert (abs(driven.drift) <= 3.5 * driven.drift_error).all()


def test_rates_and_an_underlying_without_a_model_are_kept(global_host):
    class Bond(sc.Measure):
        def at(self, date):
            bond = date.market.currencies["USD"].discount(date.time + 5)
            return {"bond": bond + 0 * date.discount}

    run = sc.evaluate(global_host, model={"S": HESTON}, measures=[Bond()], **two_currencies({}))
    run = run[["spot", "discount", "bond"]].compute()
    np.testing.assert_allclose(run.discount, global_host.discount, rtol=1e-12)
    np.testing.assert_allclose(run.spot[..., 0], global_host.spot[..., 0], rtol=1e-12)
    np.testing.assert_allclose(run.bond, global_host.bonds.sel(currency="USD", tenor=5).mean("path"), 1e-7)
    in_euros = (run.spot[:, -1, 1] / run.spot[:, -1, 0] * run.discount[:, -1]).values
    assert abs(in_euros.mean() - 100 / 1.1) < 3 * in_euros.std() / 64


@pytest.mark.parametrize("stated", [False, True])
def test_a_foreign_share_keeps_its_quanto_drift(global_host, stated):
    known = {"host_vol": {"EURUSD": 0.15, "S": 0.3}, "correlation": DRIVERS, "rate_correlation": WITH_RATES}
    options = two_currencies(KNOWN, **known) if stated else two_currencies({})
    spots = sc.evaluate(global_host, model={"S": flat(0.3)}, **options).spot[:, -1, 1]
    gaps = np.log(spots / global_host.spot[:, -1, 1]).values
    # The drift is 0.045 in all.
    assert abs(gaps.mean()) < 0.003
    assert gaps.std() < (0.001 if stated else 0.01)


def test_a_swap_moves_over_a_margin_period_that_the_host_lacks(global_host):
    swap = sc.Swap("swap", expiry=2, fixings=4, quantity=1e6, fixed_rate=0.04, currency="USD")
    book = {"portfolio": sc.Portfolio([swap], MARGINED)}
    options = two_currencies(KNOWN, driver_correlation=DRIVERS, rate_correlation=WITH_RATES)
    own = sc.simulate({"EURUSD": flat(0.15), "S": HESTON}, global_host.time, 4096, **options, **book)
    driven = sc.evaluate(global_host, model={"S": HESTON}, **two_currencies({}), **book)
    np.testing.assert_allclose(driven.cva, own.cva, rtol=0.04)


def test_another_numeraire_gives_the_same_prices():
    """The host's paths drift, and its discount factors hold the density that makes up for that."""
    host, tilt = lognormal(20_000), 0.5
    motion = (np.log(host.spot / 100) - (0.03 - 0.045) * host.time) / 0.3
    host["spot"] = host.spot * np.exp(0.3 * tilt * host.time)
    host["discount"] = np.exp(-0.03 * host.time - tilt * motion - 0.5 * tilt**2 * host.time).T
    host["bonds"] = xr.ones_like(host.spot) * xr.DataArray(np.exp([-0.03]), {"tenor": [1.0]})
    run = sc.evaluate(host, model=HESTON, market=MARKET)
    deflated = (run.spot * run.discount)[:, -1].values
    assert abs(deflated.mean() - 100) < 3 * deflated.std() / np.sqrt(len(deflated)) < 1


@pytest.fixture(scope="module")
def stepped():
    trades = [PUT, sc.Asian("asian", expiry=0.5, fixings=9, strike=100, option="call")]
    book = sc.Portfolio(trades, MARGINED, pricing=sc.Pricing(pilot_paths=128))
    host = sc.Host(book, TIMES[1::2], market=MARKET, model=HESTON, host_vol=0.3, extra_times=TIMES)
    whole = sc.evaluate(
        lognormal(70), model=HESTON, market=MARKET, host_vol=0.3, portfolio=book, times=TIMES[1::2]
    )
    return pickle.loads(pickle.dumps(host)), whole[["cva", "pfe", "spot"]].compute()


@given(cuts=st.sets(st.integers(1, 69), max_size=3), order=st.randoms())
@settings(max_examples=5, deadline=None, derandomize=True)
def test_blocks_in_any_order_give_the_bits_of_a_dataset(stepped, cuts, order):
    (host, whole), spots, edges, parts = stepped, lognormal(70).spot.values, [0, *sorted(cuts), 70], []
    for first, last in order.sample(list(itertools.pairwise(edges)), len(edges) - 1):
        block = host.block(range(first, last))
        for date in range(len(host.times)):
            block.step(spots[first:last, date])
        assert (block.spots["underlying"] == whole.spot.values[first:last, -1]).all()
        parts.append(block.sums())
    found = host.exposure(sum(parts[1:], parts[0]))
    assert (found.cva == whole.cva.values).all()
    assert (found.pfe == whole.pfe.values).all()


def test_day_0_may_be_among_the_hosts_dates():
    host, book = (
        lognormal(64),
        {"portfolio": sc.Portfolio([PUT], MARGINED), "model": HESTON, "market": MARKET},
    )
    with_today = host.reindex(time=[0, *TIMES], fill_value=100.0)
    assert sc.evaluate(with_today, **book).cva.values == sc.evaluate(host, **book).cva.values


def heavy_tailed():
    host = lognormal(4000)
    return host.assign(spot=100 * (host.spot / 100) ** xr.DataArray(np.tile([0.3, 2], 2000), dims="path"))


@pytest.mark.parametrize(
    ("host", "options", "message"),
    [
        (lognormal(500), {"host_vol": 0.2}, r"1.5.? times as wide"),
        (lognormal(500), {"host_vol": 20}, "0.2 is 20%"),
        (lognormal(500), {"market": sc.Market(50, 0.03)}, "give the market the host's day-0 spot"),
        (lognormal(4000), {"host_vol": 0.3, "market": sc.Market(100, 0.03, 0.08)}, "lie above its market's"),
        (lognormal(8), {}, "too few"),
        (lognormal(64, vol=0), {}, "not random"),
        (heavy_tailed(), {}, "kurtosis"),
        (lognormal(64), {"times": [1]}, "reach the last output date"),
        (lognormal(64), {"model": sc.Heston}, "with its parameters"),
        (lognormal(64), {"model": {}, "portfolio": sc.Portfolio([PUT])}, "needs the vols of underlying"),
        (lognormal(64).assign(forwards=1), {}, "would not match"),
        (lognormal(64).assign(discount=lambda x: (100 / x.spot) ** 0.1), {}, "needs their `bonds`"),
    ],
)
def test_what_cannot_drive_a_model_is_refused(host, options, message):
    with pytest.raises(sc.InputError, match=message):
        sc.evaluate(host, **{"model": HESTON, "market": MARKET} | options).spot.compute()


def test_a_wrong_correlation_is_refused(global_host):
    with pytest.raises(sc.InputError, match=r"have the correlation 0.[45]"):
        sc.evaluate(global_host, model=HESTON, **two_currencies({}, correlation=np.eye(2))).spot.compute()


def test_fixings_are_bridged_for_a_host_with_its_own_surfaces():
    """The squared daily returns add up to the host's variance, and each block draws the same ones."""
    host, grid = lognormal(4000), sc.Grid.of("default")
    vols = xr.DataArray(np.full(grid.shape, 0.3), {"expiry": list(grid.expiries), "z": list(grid.strikes)})
    host = host.assign(implied_vol=xr.ones_like(host.spot) * vols, day0_implied_vol=vols)
    book = sc.Portfolio([sc.VarianceSwap("v", expiry=0.5, strike=0.3)])
    whole, parts = (
        sc.evaluate(host, portfolio=book, market=MARKET, chunk_size=n).value.values for n in (4000, 1500)
    )
    last = whole[:, -2, 0]
    assert abs(last.mean()) < 3 * last.std() / np.sqrt(4000)
    paid = sc.evaluate(
        host, portfolio=sc.Portfolio([sc.VarianceSwap("v", expiry=0.5, strike=0.2)]), market=MARKET
    )
    assert last.std() < 0.5 * float(paid.value[:, -2, 0].mean())
    assert (whole == parts).all()


def test_the_spots_follow_the_hosts_rates_as_on_simcals_own_paths(global_host):
    def correlation(spots, bonds):
        logs = np.log(spots[..., 1]), -np.log(bonds.sel(currency="USD", tenor=5))
        return float(xr.corr(*((each - each.mean("path")).diff("time") for each in logs)))

    options = two_currencies(KNOWN, driver_correlation=DRIVERS, rate_correlation=WITH_RATES)
    own = sc.simulate({"EURUSD": flat(0.15), "S": HESTON}, global_host.time, 4096, **options)
    own, driven = (
        own[["spot", "bonds"]].compute(),
        sc.evaluate(global_host, model={"S": HESTON}, **two_currencies({})),
    )
    found = correlation(driven.spot.compute(), global_host.bonds)
    assert found == pytest.approx(correlation(own.spot, own.bonds), abs=0.02)
    assert found > 0.3
