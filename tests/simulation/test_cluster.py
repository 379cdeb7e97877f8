"""On a real local cluster of processes."""

import os
import runpy
import signal
import uuid
import warnings
from dataclasses import replace
from pathlib import Path

import dask
import numpy as np
import pytest
import xarray as xr
from distributed import Client, get_task_stream
from stand_ins import HESTON, TIMES, Smoother
from typer.testing import CliRunner

import simcal as sc
from simcal.cli.main import app
from simcal.pricing.regression import batches


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "set_as_default": False}
    with Client(n_workers=2, threads_per_worker=1, silence_logs=50, **options) as client:
        yield client


class Fatal(Smoother):
    """Kills the worker that it is in, once, on its fifth batch there."""

    def __init__(self, flag):
        super().__init__()
        self.flag, self.home = flag, os.getpid()

    def fit(self, vols, grid, start=None):
        if os.getpid() != self.home and self.fitted > 80 and not self.flag.exists():
            self.flag.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().fit(vols, grid, start)


class Traveller(Smoother):
    """Leaves a file each time that it is unpickled."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def __setstate__(self, state):
        self.__dict__ = state
        (self.folder / uuid.uuid4().hex).touch()


def simulate(calibrator, paths=640, chunk_size=16, **options):
    return sc.simulate(HESTON, TIMES, paths, calibrator=calibrator, chunk_size=chunk_size, **options)


@pytest.mark.slow
@pytest.mark.parametrize("stored", [False, True])
def test_a_killed_worker_changes_no_bit(client, tmp_path, stored):
    with client.as_current():
        run = simulate(Fatal(tmp_path / "killed"), store=tmp_path / "run.zarr" if stored else None).compute()
    assert (tmp_path / "killed").exists()
    xr.testing.assert_equal(
        run.drop_dims("calibrator", errors="ignore"), simulate(Smoother(), chunk_size=640)
    )


@pytest.mark.slow
def test_workers_write_the_chunks_of_a_store_that_they_reach(client, tmp_path, monkeypatch):
    """Each process has a `memory://` of its own, so there the caller must write them."""
    written, write = [], Path.write_bytes
    monkeypatch.setattr(Path, "write_bytes", lambda path, data: (written.append(path), write(path, data)))
    options = {"model": HESTON, "times": TIMES, "paths": 48, "chunk_size": 16}
    with client.as_current():
        runs = [
            sc.simulate(**options, store=store, keep=["spot"]) for store in (tmp_path, "memory://cluster")
        ]
    assert [path.name for path in written if "spot" in path.parts] == ["zarr.json"]
    for run in runs:
        xr.testing.assert_equal(run.spot, sc.simulate(**options).spot)


@pytest.mark.slow
@pytest.mark.parametrize("stored", [False, True])
def test_a_plug_in_does_not_travel_with_each_of_forty_tasks(client, tmp_path, stored):
    (arrivals := tmp_path / "arrivals").mkdir()
    with client.as_current():
        run = simulate(Traveller(arrivals), store=tmp_path / "run.zarr" if stored else None).compute()
    assert np.isfinite(run.params).all()
    assert 1 <= len(list(arrivals.iterdir())) <= 6  # the scheduler, the workers, and dask's own checks


@pytest.mark.slow
@pytest.mark.parametrize("calibrator", [sc.DirectNet, sc.Solver])
def test_real_calibrators_give_the_same_bits_on_any_scheduler(client, calibrator):
    rough = sc.RoughBergomi(xi=0.04, eta=1.9, rho=-0.9, hurst=0.07)

    def run(chunk_size, **scheduler):
        lazy = sc.simulate(rough, TIMES, 100, calibrator=calibrator(sc.Heston), chunk_size=chunk_size)
        return lazy.compute(**scheduler)

    whole = run(100, scheduler="sync")
    assert whole.params.notnull().all()
    xr.testing.assert_identical(run(1, scheduler="threads", num_workers=3), whole)
    xr.testing.assert_identical(run(37, scheduler=client), whole)


@pytest.mark.slow
def test_exposure_from_a_cluster_has_the_bits_of_one_thread(client, tmp_path):
    payoff = sc.Payoff("own", expiry=1, fixings=4, payoff=lambda spots: spots.max(axis=1))
    book = sc.Portfolio([payoff], pricing=sc.Pricing(pilot_paths=128, inner_paths=32))
    expected = sc.exposure_of(sc.simulate(HESTON, TIMES, 160, calibrator=Smoother(), portfolio=book))
    with client.as_current():
        for store in (None, tmp_path):
            xr.testing.assert_equal(
                sc.exposure_of(simulate(Smoother(), 160, portfolio=book, store=store)), expected
            )


@pytest.mark.slow
def test_a_users_measure_from_a_cluster_has_the_bits_of_one_thread(client):
    measure = runpy.run_path(Path(__file__).parents[2] / "examples" / "own_measure.py")["OverLimit"](5)
    asian = sc.Asian("asian", expiry=1, fixings=4, strike=100, option="put", netting_set="b")
    sets = [sc.NettingSet("default", collateral=sc.Collateral()), sc.NettingSet("b")]
    trades, small = [asian, sc.Forward("forward", expiry=0.6, strike=95)], sc.Pricing(pilot_paths=128)
    options = {"portfolio": sc.Portfolio(trades, sets, pricing=small), "measures": [measure]}
    names = [name + suffix for name in ("breach", "excess", "vol_of_vol") for suffix in ("", "_error")]
    expected = simulate(Smoother(), 100, 100, **options)[names].compute()
    with client.as_current():
        xr.testing.assert_equal(simulate(Smoother(), 100, 30, **options)[names].compute(), expected)


@pytest.mark.slow
def test_what_if_with_a_cluster_has_the_bits_of_one_thread(client, tmp_path):
    asian = sc.Asian("asian", expiry=1, fixings=4, strike=100, option="put")
    trades = [asian, sc.Forward("hedge", expiry=0.7, strike=100)]
    book = sc.Portfolio(trades, pricing=sc.Pricing(pilot_paths=128, inner_paths=32))

    def amended(store):
        run = sc.simulate(HESTON, TIMES, 640, portfolio=book, store=store)
        return sc.what_if(run, sc.Scenario(HESTON, TIMES), [replace(asian, strike=110)], portfolio=book)

    expected = amended(tmp_path / "here")
    with client.as_current():
        xr.testing.assert_identical(amended(tmp_path / "there"), expected)
    assert expected.revalued == []


@pytest.mark.slow
def test_the_command_uses_a_scheduler_by_its_address(client, tmp_path):
    model = 'name = "heston", v0 = 0.04, kappa = 1.5, theta = 0.04, sigma = 0.5, rho = -0.7'
    (tmp_path / "s.toml").write_text(f"paths = 64\nchunk_size = 16\ntimes = [1]\nmodel = {{ {model} }}")
    arguments = [
        "run",
        f"{tmp_path}/s.toml",
        f"--out={tmp_path}/run",
        f"--scheduler={client.scheduler.address}",
    ]
    with get_task_stream(client) as stream:
        assert CliRunner().invoke(app, arguments).exit_code == 0
    assert len(stream.data) >= 4
    xr.testing.assert_equal(sc.open_run(tmp_path / "run").spot, sc.simulate(HESTON, [1], 64).spot)


@pytest.mark.slow
def test_sensitivities_are_the_same_on_a_cluster(client):
    note = sc.Autocallable("note", expiry=0.5, fixings=2, coupon=0.02, protection_level=0.8)
    sets = [sc.NettingSet("default", sc.Credit(hazard=0.02, recovery=0.4))]
    book = sc.Portfolio([note], sets, pricing=sc.Pricing(pilot_paths=128, inner_paths=32))
    scenario = sc.Scenario(sc.RoughBergomi(0.04, 1.5, -0.7, 0.1), [0.5], market=sc.Market(rate=0.02))
    valuation = sc.Valuation(book, scenario, sc.DirectNet(sc.Heston), pilot=False)
    with client.as_current(), get_task_stream(client) as tasks:
        remote = sc.cva_sensitivities(valuation, 64, factors=()).table
    assert (
        len([each for each in tasks.data if "Packed" not in each["key"]]) >= 4
    )  # a pilot, a batch, 2 groups
    assert remote.equals(sc.cva_sensitivities(valuation, 64, factors=()).table)


@pytest.mark.slow
@pytest.mark.parametrize("stored", [False, True])
def test_workers_share_the_regressions_of_greeks_and_change_no_bit(client, tmp_path, monkeypatch, stored):
    calls = [sc.Asian(str(k), expiry=0.5, fixings=2, strike=k, option="call") for k in (95, 105)]
    book = {"portfolio": sc.Portfolio(calls, pricing=sc.Pricing(pilot_paths=256)), "chunk_size": 16}
    if stored:
        book |= {"store": tmp_path / "run.zarr", "keep": ["vega", "rate_delta"], "overwrite": True}

    def greeks():
        run = sc.simulate(HESTON, [0.2], 32, calibrator=sc.DirectNet(sc.Heston), **book)
        return run[["vega", "rate_delta"]].compute()

    with dask.config.set(scheduler="sync"):
        alone = greeks()
    assert alone.vega.sum("expiry").mean() > 10
    with client.as_current():
        xr.testing.assert_equal(greeks(), alone)
    shares, fit = [], batches.fit_vega
    monkeypatch.setattr(
        batches, "fit_vega", lambda contracts, *rest: shares.append(len(contracts)) or fit(contracts, *rest)
    )
    with dask.config.set(scheduler="threads", num_workers=2):
        xr.testing.assert_equal(greeks(), alone)
    assert shares == [1, 1]


@pytest.mark.slow
def test_pilot_paths_stay_on_the_workers(client):
    """They are larger than the limit set here, above which dask warns of a large graph."""
    put = sc.Asian("put", expiry=0.25, strike=100, option="put", fixings=2)
    book = {"portfolio": sc.Portfolio([put])}
    limit = {"distributed.admin.large-graph-warning-threshold": "100kB"}
    with client.as_current(), dask.config.set(limit), warnings.catch_warnings():
        warnings.filterwarnings("error", "Sending large graph")
        run = sc.simulate(HESTON, [0.1, 0.2], 32, **book)
    with dask.config.set(scheduler="sync"):
        xr.testing.assert_equal(run.trade_value, sc.simulate(HESTON, [0.1, 0.2], 32, **book).trade_value)
