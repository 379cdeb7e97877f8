import datetime
import tracemalloc

import dask
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from stand_ins import HESTON, TIMES, Smoother

import simcal as sc
from simcal.models.heston.model import HestonProcess


@pytest.fixture
def surfaces(monkeypatch):
    """The number of surfaces in each call that made some."""
    counts, original = [], HestonProcess.surfaces

    def counted(self, state, step, count, grid):
        counts.append(count)
        return original(self, state, step, count, grid)

    monkeypatch.setattr(HestonProcess, "surfaces", counted)
    return counts


def test_a_run_holds_the_steps_of_its_scenario():
    market = sc.Market(50, 0.03, 0.01, date=datetime.date(2024, 1, 1))
    run = sc.simulate(HESTON, TIMES, 40, seed=3, market=market, calibrator=Smoother(), chunk_size=16)
    assert run.implied_vol.dims == ("path", "time", "expiry", "z")
    assert run.params.chunks == ((16, 16, 8), (3,), (5,))
    run = run.compute()
    recalibration = sc.Recalibration(Smoother(), today=run.day0_implied_vol.values)
    for step in sc.Scenario(HESTON, TIMES, seed=3, market=market).steps(40):
        at = run.isel(time=step.index)
        for name in ("spot", "variance", "implied_vol"):
            np.testing.assert_array_equal(at[name], getattr(step, name))
        np.testing.assert_array_equal(at.params, recalibration.step(step.implied_vol).params)
        np.testing.assert_allclose(at.forward, 50 * np.exp(0.02 * step.time))
    np.testing.assert_allclose(run.day0_implied_vol, HESTON.surface(), atol=1e-5)
    assert run.day0_params.sel(param="v0") == float(run.day0_implied_vol[0, 5]) ** 2
    assert run.date[-1] == np.datetime64("2024-12-31")


def test_spots_compute_no_surface(surfaces):
    run = sc.simulate(HESTON, TIMES, 50, calibrator=Smoother())
    surfaces.clear()
    run[["spot", "forward", "variance"]].compute()
    assert not surfaces
    run.implied_vol.compute()
    assert surfaces


@pytest.mark.parametrize(
    "load",
    [
        lambda run: run.compute(),
        lambda run: run[["params", "implied_vol"]].persist().compute(),
        lambda run: run[["params", "status", "implied_vol"]].mean("path").compute(),
        lambda run: dask.compute(run.params.sel(param="v0"), run.implied_vol.max()),
    ],
)
def test_variables_selected_together_share_each_stage(surfaces, load):
    run = sc.simulate(HESTON, TIMES, 50, calibrator=(calibrator := Smoother()), chunk_size=20)
    with dask.config.set(scheduler="sync"):
        load(run)
    assert sum(surfaces) == calibrator.fitted == 1 + 50 * 3


def test_only_the_selected_chunks_are_computed(surfaces):
    sc.simulate(HESTON, TIMES, 1000, chunk_size=10).implied_vol[15].compute()
    assert surfaces == [10] * 3


def test_params_alone_do_not_hold_all_surfaces():
    run = sc.simulate(HESTON, np.arange(1, 101) / 100, 500, calibrator=Smoother(), chunk_size=500)
    tracemalloc.start()
    run.params.compute()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < run.implied_vol.nbytes / 2


@pytest.mark.slow
@given(st.integers(1, 70), st.integers(1, 60), st.sampled_from(["sync", "threads"]), st.integers(1, 4))
def test_bits_do_not_depend_on_chunks_workers_or_the_number_of_paths(chunk_size, paths, scheduler, workers):
    def run(paths, chunk_size):
        return sc.simulate(HESTON, TIMES, paths, seed=5, calibrator=Smoother(), chunk_size=chunk_size)

    whole = run(60, 60).isel(path=slice(paths)).compute(optimize_graph=False)
    xr.testing.assert_equal(run(paths, chunk_size).compute(scheduler=scheduler, num_workers=workers), whole)


def test_a_mapping_adds_an_underlying_dimension():
    models = {"A": HESTON, "B": sc.Heston(0.09, 1, 0.09, 0.3, -0.5)}
    run = sc.simulate(
        models, [0.02], 4000, driver_correlation=[[1, 0.8], [0.8, 1]], calibrator=Smoother()
    ).compute()
    assert run.params.dims == ("path", "time", "underlying", "param")
    assert np.corrcoef(np.log(run.spot[:, 0]).T)[0, 1] == pytest.approx(0.8, abs=0.03)
    np.testing.assert_allclose(run.day0_params.sel(param="v0"), [0.04, 0.09], atol=0.003)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"paths": 0}, "paths must be a whole number from 1"),
        ({"chunk_size": 0}, "chunk_size must be a whole number from 1"),
        ({"times": [1, 0.5]}, "times must be strictly increasing"),
        ({"grid": "wide"}, "grid must be one of 'default'"),
        ({"calibrator": sc.Heston}, "a calibrator is an object"),
        ({"paths": 10**9, "chunk_size": 10}, "iB.*limit of 200,000 chunks"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(sc.InputError, match=message):
        sc.simulate(**{"model": HESTON, "times": TIMES, "paths": 10, **options})


def test_a_run_too_large_for_memory_is_refused_but_can_be_sliced():
    run = sc.simulate(HESTON, np.arange(1, 121) / 120, 10**8, chunk_size=10**4)
    with pytest.raises(sc.InputError, match=r"implied_vol whole would need 6\.29 TiB of memory"):
        run[["implied_vol"]].compute()
    assert run.spot[-1].values.min() > 0
