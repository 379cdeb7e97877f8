import dataclasses
import tracemalloc

import dask
import numpy as np
import pytest
import xarray as xr
from stand_ins import HESTON, Smoother, fill_the_disk

import simcal as sc
from simcal.state.scenario_source import ScenarioSource

TIMES = [0.25, 0.5, 0.75, 1.0]
MARKET = sc.Market(100, 0.02)
CREDIT = sc.Credit(hazard=0.02, recovery=0.4)
PORTFOLIO = sc.Portfolio(
    [
        sc.European("call", expiry=1, strike=100, option="call", netting_set="plain"),
        sc.Forward("forward", expiry=0.6, strike=101, netting_set="margined"),
        sc.Asian("asian", expiry=1, strike=100, option="put", fixings=8, netting_set="margined"),
    ],
    [sc.NettingSet("plain", CREDIT), sc.NettingSet("margined", CREDIT, sc.Collateral(threshold=2))],
    pricing=sc.Pricing(pilot_paths=128, inner_paths=32),
)


def simulate(**options):
    settings = {"market": MARKET, "calibrator": Smoother(), "portfolio": PORTFOLIO, "chunk_size": 32}
    return sc.simulate(HESTON, TIMES, 200, **settings | options)


@pytest.fixture(scope="module")
def valuation():
    return sc.Valuation(PORTFOLIO, sc.Scenario(HESTON, TIMES, market=MARKET), Smoother())


@pytest.fixture(scope="module")
def run():
    return simulate().drop_vars(["delta", "gamma", "vega"]).compute()


@pytest.mark.slow
def test_exposure_has_the_bits_of_a_serial_run(run, valuation):
    xr.testing.assert_identical(sc.exposure_of(run), valuation.run(200).to_dataset())


@pytest.mark.slow
def test_values_give_the_exposure(run):
    call = run.value.sel(trade="call")
    np.testing.assert_allclose((call * run.discount).mean("path"), run.epe.sel(netting_set="plain")[1:])
    np.testing.assert_array_equal(np.sort(call, axis=0)[194], run.pfe.sel(netting_set="plain")[1:])


def test_chunks_and_selection_change_no_bit(run):
    other = simulate(chunk_size=200)
    xr.testing.assert_equal(other[["cva", "pfe"]].compute(scheduler="sync"), run[["cva", "pfe"]])
    xr.testing.assert_equal(other.params, run.params)


@pytest.mark.slow
def test_exposure_and_parameters_together_fit_each_node_once(valuation):
    lazy = simulate(calibrator=(calibrator := Smoother()))
    before = calibrator.fitted
    lazy[["params", "epe", "cva"]].compute(scheduler="sync")
    assert calibrator.fitted - before == 200 * sum(valuation.times <= 1)  # no trade needs a later fit


@pytest.mark.slow
def test_exposure_is_reduced_without_the_cube():
    trades = [sc.Forward(str(i), expiry=1, strike=90 + i) for i in range(10)]
    lazy = sc.simulate(HESTON, np.arange(1, 21) / 20, 20_000, portfolio=sc.Portfolio(trades), chunk_size=1000)
    lazy.value[0].compute()
    tracemalloc.start()
    lazy.epe.compute(scheduler="sync")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < lazy.value.nbytes / 4


@pytest.mark.slow
def test_a_resumed_store_keeps_the_exposure(run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        fill_the_disk(patch, 4)
        with pytest.raises(sc.InputError, match="No space"):
            simulate(store=tmp_path, keep=[])
    stored = simulate(store=tmp_path, keep=[])
    xr.testing.assert_equal(sc.exposure_of(stored), sc.exposure_of(run))
    assert not [name for name in stored if "path" in stored[name].dims]


@pytest.mark.slow
def test_a_resume_keeps_the_regressions_and_a_finished_store_needs_none(run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        fill_the_disk(patch, 8)
        with pytest.raises(sc.InputError, match="No space"):
            simulate(store=tmp_path, keep=["spot"])
    (tmp_path / "spot/c/0/0").write_bytes(b"")  # its block is computed again, and counted once
    monkeypatch.setattr(ScenarioSource, "pilot", lambda *_: pytest.fail("prepared again"))
    for _ in range(2):
        stored = simulate(store=tmp_path, keep=["spot"])
        xr.testing.assert_equal(sc.exposure_of(stored), sc.exposure_of(run))


def test_compare_takes_several_underlyings():
    trades = [sc.Forward(name, underlying=name, expiry=0.1, strike=100) for name in "ab"]
    scenario = sc.Scenario({"a": HESTON, "b": HESTON}, [0.1], market=MARKET, correlation=np.eye(2))
    table = sc.compare(
        scenario, 32, {"mine": Smoother()}, portfolio=sc.Portfolio(trades, [sc.NettingSet("default", CREDIT)])
    )
    assert table.cva[0] == table.cva[1] > 0


def test_a_run_that_cannot_fit_is_refused_before_the_pilot(tmp_path):
    calibrator = Smoother()
    with pytest.raises(sc.InputError, match="TiB of disk"):
        sc.simulate(
            HESTON,
            np.arange(1, 101) / 100,
            10**8,
            market=MARKET,
            calibrator=calibrator,
            portfolio=dataclasses.replace(PORTFOLIO, quantile=0.9999),
            store=tmp_path,
        )
    assert calibrator.fitted == 1


@pytest.mark.slow
def test_other_terms_are_another_run(tmp_path):
    vanilla = sc.Portfolio(PORTFOLIO.trades[:1])
    simulate(store=tmp_path, portfolio=vanilla)
    with pytest.raises(sc.InputError, match="differs in portfolio"):
        simulate(store=tmp_path, portfolio=dataclasses.replace(vanilla, quantile=0.99))


@pytest.mark.slow
def test_compare_gives_each_calibrators_own_figures(run):
    scenario = sc.Scenario(HESTON, TIMES, market=MARKET)
    table = sc.compare(scenario, 200, {"mine": Smoother()}, portfolio=PORTFOLIO)
    mine, own = table.sel(calibrator="mine"), table.sel(calibrator="scenario model")
    np.testing.assert_array_equal(mine.cva, run.cva)
    np.testing.assert_array_equal(mine.peak_pfe, run.peak_pfe)
    np.testing.assert_array_equal(own.cva, simulate(calibrator=None).cva)
    assert mine.fit_error == pytest.approx(float(run.fit_error.mean()))
    assert mine.seconds_per_step == 200 * mine.seconds_per_node > 0
    assert np.isnan(own.fit_error)


@pytest.fixture(scope="module")
def scenarios(valuation):
    """The same paths as `run`, as a host would hold them: with close-out dates, and fixings of their own."""
    steps = list(valuation.scenario.steps(200))
    grid = sc.Grid.of("default")
    return xr.Dataset(
        {
            "spot": (("time", "path"), [step.spot for step in steps]),
            "implied_vol": (("time", "path", "expiry", "z"), [step.implied_vol for step in steps]),
            "discount": ("time", [step.discount for step in steps]),
            "fixings": (("path", "fixing_time"), np.hstack([step["underlying"].fixings for step in steps])),
            "day0_implied_vol": (("expiry", "z"), valuation.scenario.today().implied_vol[0]),
        },
        {
            "time": valuation.times,
            "fixing_time": valuation.scenario.fixing_times,
            "expiry": list(grid.expiries),
            "z": list(grid.strikes),
        },
    )


@pytest.mark.slow
@pytest.mark.parametrize("chunks", [None, {"path": 50, "time": 3}])
def test_a_hosts_dataset_gives_the_results_of_the_same_paths(run, scenarios, chunks):
    given = scenarios.chunk(chunks) if chunks else scenarios
    hosted = sc.evaluate(given, calibrator=Smoother(), portfolio=PORTFOLIO, market=MARKET, times=TIMES)[
        ["params", "value", "epe", "pfe", "cva"]
    ].compute()
    xr.testing.assert_allclose(hosted.params, run.params, rtol=1e-6)
    for name in ("value", "epe", "pfe", "cva"):
        margined = {"netting_set": "margined"} if name != "value" else {"trade": ["forward", "asian"]}
        xr.testing.assert_allclose(hosted[name].sel(margined), run[name].sel(margined), rtol=1e-5, atol=1e-5)
        # The call is read from the host's grid, and in the run from the nodes themselves.
        xr.testing.assert_allclose(hosted[name], run[name], rtol=5e-3, atol=0.05 * (name == "value"))


def test_a_hosts_dataset_is_read_only_when_needed():
    lazy = sc.simulate(HESTON, TIMES, 64, chunk_size=16)
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("computed")):
        hosted = sc.evaluate(lazy, calibrator=Smoother())
    first = hosted.params.sel(param="v0", time=0.25)
    np.testing.assert_allclose(first, lazy.implied_vol[:, 0, 0, 5] ** 2)
    assert first.chunks == ((16,) * 4,)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda given: given.sel(time=TIMES), "lack the close-out date 0.038.*`fixings`"),
        (lambda given: given.isel(fixing_time=slice(1, None)), "lack the time 0.125.*fixings"),
        (lambda given: given.drop_vars("day0_implied_vol"), "surface at time 0"),
        (lambda given: given.drop_vars("spot"), "needs `spot`"),
        (lambda given: given.rename(path="sample"), "implied_vol must have the dimensions"),
    ],
)
def test_what_a_hosts_dataset_lacks_is_named(scenarios, change, message):
    with pytest.raises(sc.InputError, match=message):
        sc.evaluate(change(scenarios), calibrator=Smoother(), portfolio=PORTFOLIO, market=MARKET, times=TIMES)


@pytest.mark.parametrize(("threads", "paths", "chunks"), [(2, 2048, 2), (16, 2048, 2), (16, 4096, 4)])
def test_many_threads_cut_a_book_into_no_more_chunks_than_pay(threads, paths, chunks):
    book = sc.Portfolio([sc.Forward("forward", expiry=1, strike=100)])
    with dask.config.set(num_workers=threads):
        run = sc.simulate(
            sc.Heston(0.04, 1, 0.04, 0.5, -0.7), [1], paths, market=sc.Market(rate=0.02), portfolio=book
        )
    assert len(run.spot.chunks[0]) == chunks
