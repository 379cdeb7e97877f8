"""Hosts that lack close-out dates or surfaces, that have grids by underlying, or whose runs are stored."""

import dataclasses

import numpy as np
import pytest
import xarray as xr
from stand_ins import HESTON, Smoother, fill_the_disk

import simcal as sc

pytestmark = pytest.mark.slow
MARKET, GRID = sc.Market(100, 0.03), sc.Grid([0.1, 0.5, 1], z=[-2, -1, 0, 1, 2])
DATES = np.arange(4) * 30 / 365
TIMES = np.union1d(DATES, DATES + 14 / 365)
PUT = sc.European("put", expiry=1, strike=100, option="put")
HEDGE = sc.Forward("hedge", expiry=1, strike=98, quantity=0.4)
SETS = [sc.NettingSet("default", None, sc.Collateral(margin_period_days=14))]
BOOK = sc.Portfolio([PUT, HEDGE], SETS, integration="end-of-period")


@pytest.fixture(scope="module")
def host():
    run = sc.simulate(HESTON, TIMES, 2048, market=MARKET, grid=GRID)
    return run[["spot", "implied_vol"]].compute().drop_attrs()


@pytest.fixture
def monthly_bridges(monkeypatch):
    """Monthly dates are refused. They are the harder case for a bridge, and need few dates."""
    monkeypatch.setattr("simcal.simulation.host_close_outs._MOST_DAYS", 31)


def exposure(host, book=BOOK, **options):
    run = sc.evaluate(
        host, portfolio=book, market=MARKET, times=np.intersect1d(DATES[:-1], host.time), **options
    )
    return run[["epe", "ene", "pfe"]].compute().isel(netting_set=0)


def with_hedge(host, spots):
    value = (0.4 * (spots - 98 * np.exp(-0.03 * (1 - spots.time)))).expand_dims(trade=["hedge"])
    return host.assign(host_value=value, host_payment=0 * value)


def test_bridged_close_outs_give_the_exposure_of_simulated_ones(host, monthly_bridges):
    """The put is hedged, so its exposure comes from the vols' moves, and from their link to the spot."""
    bridged, true = exposure(host.sel(time=DATES)), exposure(host)
    np.testing.assert_allclose(bridged.epe[:2], true.epe[:2], rtol=0.06)
    assert bridged.epe[2].item() == pytest.approx(true.epe[2].item(), rel=0.2)  # it has no later month's move
    xr.testing.assert_identical(exposure(host.sel(time=DATES).chunk(path=700)), bridged)


def test_weekly_dates_are_bridged_by_default():
    dates = np.arange(8) * 8 / 365
    full = sc.simulate(HESTON, np.union1d(dates, dates + 14 / 365), 2048, market=MARKET, grid=GRID)
    full = full[["spot", "implied_vol"]].compute().drop_attrs()
    true, bridged = (
        sc.evaluate(each, portfolio=BOOK, market=MARKET, times=dates[:-2]).epe.values[0]
        for each in (full, full.sel(time=dates))
    )
    assert bridged.mean() == pytest.approx(true.mean(), rel=0.04)


def test_moving_vols_are_not_bridged_past_the_hosts_last_date(host, monthly_bridges):
    sparse = host.sel(time=DATES).isel(path=slice(128))
    with pytest.raises(sc.InputError, match=r"past their last date, 0\.2465.*a margin period before"):
        sc.evaluate(sparse, portfolio=BOOK, market=MARKET)
    ended = dataclasses.replace(BOOK, trades=[dataclasses.replace(PUT, expiry=DATES[-1])])
    assert sc.evaluate(sparse, portfolio=ended, market=MARKET).epe.values[0, -1] == 0


def test_a_hosts_own_hedge_follows_the_bridged_spots(host, monthly_bridges):
    sparse = host.sel(time=DATES)
    np.testing.assert_allclose(exposure(with_hedge(sparse, sparse.spot)).epe, exposure(sparse).epe, rtol=0.1)


def test_a_hosts_own_hedge_follows_a_models_close_out_spots():
    moves = np.random.default_rng(0).normal(0.0008, 0.057, (1024, 3)).cumsum(axis=1)
    host = xr.Dataset(
        {"spot": (("path", "time"), 100 * np.exp(np.pad(moves, [(0, 0), (1, 0)])))}, {"time": DATES}
    )
    split = with_hedge(host, sc.evaluate(host, model=HESTON, market=MARKET).spot.compute())
    found = exposure(split, model=HESTON)
    np.testing.assert_allclose(found.epe, exposure(host, model=HESTON).epe, rtol=0.1)
    xr.testing.assert_identical(exposure(split, model=HESTON, chunk_size=400), found)


def test_a_hosts_trade_that_ends_before_a_bridged_close_out_pays_by_then(host, monthly_bridges):
    """A sure 5 is due a week after a date. Its collateral is still held at the close-out, so we owe that."""
    sparse, end = host.sel(time=DATES).isel(path=slice(128)), DATES[1] + 7 / 365
    ones = xr.ones_like(sparse.spot).expand_dims(trade=["fee"])
    given = sparse.assign(
        host_value=5 * ones * (ones.time < end), host_payment=5 * ones * (ones.time == DATES[2])
    )
    for flows, owed in (("paid", 5), ("withheld", 0)):
        sets = [dataclasses.replace(SETS[0], collateral=sc.Collateral(margin_period_days=14, flows=flows))]
        found = exposure(
            given, dataclasses.replace(BOOK, trades=[sc.HostTrade("fee", expiry=end)], netting_sets=sets)
        )
        np.testing.assert_allclose(found.ene + found.epe, [0, owed, 0], atol=0.06)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: with_hedge(x, x.spot).drop_vars("host_payment"), "only if `host_payment`"),
        (lambda x: x.isel(path=slice(8)), "only on 128 paths or more"),
        (lambda x: x.isel(time=[0, 2]), "60 days apart"),
    ],
)
def test_close_outs_that_cannot_be_bridged_are_refused(host, monthly_bridges, change, message):
    sets = [dataclasses.replace(SETS[0], collateral=sc.Collateral(flows="paid"))]
    with pytest.raises(sc.InputError, match=f"lack the close-out date 0.038.*{message}"):
        exposure(change(host.sel(time=DATES)), dataclasses.replace(BOOK, netting_sets=sets))


def test_moving_vols_are_not_bridged_over_a_month(host):
    with pytest.raises(sc.InputError, match=r"30 days apart.*at most 10 days: give weekly dates"):
        exposure(host.sel(time=DATES))


def test_an_fx_rate_that_only_converts_needs_no_surface():
    share = sc.Market(100, 0.03, currency="USD")
    markets = {"share": share, "EURUSD": sc.Market(1.25, 0.03, 0.03, currency="USD", foreign="EUR")}
    today, put = HESTON.surface(GRID), dataclasses.replace(PUT, underlying="share", expiry=0.6)
    options = {"market": markets, "today": {"share": today}, "grid": GRID, "currency": "EUR"}
    block = sc.Host(sc.Portfolio([put]), [0.5, 0.75], **options).block(2)
    values = block.step({"share": [100, 100], "EURUSD": [1.0, 1.5]}, {"share": [today, today]}).values
    assert values[0, 0] == pytest.approx(1.5 * values[0, 1])
    assert values[0, 0] == pytest.approx(2.3, abs=0.2)
    last = block.step({"share": [90, 90], "EURUSD": [1.0, 1.5]}, {"share": [today, today]})
    assert all(np.isfinite(flow.amount).all() for flow in last.flows)
    with pytest.raises(sc.InputError, match="needs the vols of EURUSD: give that its day-0 surface"):
        sc.Host(sc.Portfolio([dataclasses.replace(put, underlying="EURUSD")]), [1], **options)


def test_each_underlying_has_its_surfaces_on_its_own_grid():
    by_delta, markets = sc.Grid([0.25, 1], delta=[-0.25, 0.5, 0.25]), dict.fromkeys("AB", MARKET)
    spots = 100 * np.exp(np.random.default_rng(0).normal(0.005, 0.14, (64, 1, 2)))
    host = xr.Dataset(
        {"spot": (("path", "time", "underlying"), spots)}, {"time": [0.5], "underlying": ["A", "B"]}
    )
    options = {
        "model": HESTON,
        "market": markets,
        "host_vol": dict.fromkeys("AB", 0.2),
        "correlation": np.eye(2),
    }
    run = sc.evaluate(host, grid={"A": GRID, "B": by_delta}, **options)
    for name, grid in (("A", GRID), ("B", by_delta)):
        alone = sc.evaluate(host, grid=grid, **options).implied_vol.sel(underlying=name)
        np.testing.assert_array_equal(run[f"implied_vol_{name}"], alone)
    assert run.implied_vol_B.dims == ("path", "time", "expiry_B", "delta_B")
    book = sc.Portfolio([dataclasses.replace(PUT, underlying="A")])
    (block := sc.Host(book, [0.5], grid={"B": by_delta}, **options).block(64)).step(
        dict(zip("AB", spots[:, 0].T, strict=True))
    )
    np.testing.assert_array_equal(block.implied_vol("B"), run.implied_vol_B[:, 0])


def test_a_hosts_run_is_stored_resumed_and_told_from_that_of_other_scenarios(host, tmp_path, monkeypatch):
    given = host.isel(path=slice(48)).assign_coords(path=np.arange(48) + 100)
    given = with_hedge(given, given.spot).assign(discount=np.exp(-0.03 * given.time) + 0 * given.spot)
    options = {"portfolio": BOOK, "market": MARKET, "times": DATES, "chunk_size": 16}
    stored = options | {"store": tmp_path / "run", "keep": ["value"]}
    with monkeypatch.context() as patch:
        fill_the_disk(patch, 7)
        with pytest.raises(sc.InputError, match="resumes"):
            sc.evaluate(given, **stored)
    run = sc.evaluate(given.chunk(path=20, time=3), **stored)
    xr.testing.assert_equal(run[list(run)], sc.evaluate(given, **options)[list(run)])
    np.testing.assert_array_equal(run.discount, given.discount.sel(time=DATES).transpose("path", ...))
    with pytest.raises(sc.InputError, match="differs in the host's scenarios"):
        sc.evaluate(given.assign(spot=given.spot.where(given.path < 147, 100)), **stored)


def test_a_contract_is_valued_with_fits_on_its_underlyings_grid():
    grids = []

    class Watched(Smoother):
        def fit(self, vols, grid, start=None):
            grids.extend([grid] * (len(vols) > 1))
            return super().fit(vols, grid, start)

    own, asian = (
        sc.Grid([0.5, 1], z=np.arange(-5, 2) / 2),
        sc.Asian("a", expiry=1, fixings=2, strike=100, option="put"),
    )
    book = sc.Portfolio([asian], pricing=sc.Pricing(pilot_paths=128))
    options = {"market": MARKET, "model": HESTON, "host_vol": 0.2, "calibrator": Watched()}
    sc.Host(book, [0.5], grid={"underlying": own}, **options)
    assert set(grids) == {own}


def test_a_host_whose_first_path_stands_still_is_stored(tmp_path):
    """The first point of a Sobol sequence gives such a path, as in ORE."""
    times, normals = np.arange(1, 49) / 250, np.random.default_rng(0).standard_normal((64, 48))
    normals[0] = 0
    spots = 100 * np.exp(0.01 * times + 0.2 * normals.cumsum(axis=1) / np.sqrt(250))
    host = xr.Dataset({"spot": (("path", "time"), spots)}, {"time": times})
    options = {"model": HESTON, "market": MARKET, "host_vol": 0.2, "times": times[-1:]}
    run = sc.evaluate(host, store=tmp_path, keep=["spot"], **options)
    np.testing.assert_array_equal(run.spot, sc.evaluate(host, **options).spot)
