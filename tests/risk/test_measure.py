"""A user's own measure, through every way of running. tests/simulation/test_cluster.py has the cluster."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from stand_ins import HESTON, Smoother, fill_the_disk

import simcal as sc

OverLimit = runpy.run_path(Path(__file__).parents[2] / "examples" / "own_measure.py")["OverLimit"]
MARKET, TIMES, PATHS = sc.Market(rate=0.03), [0, 0.25, 0.5], 100
TRADES = [
    sc.European("put", expiry=0.4, strike=100, option="put", netting_set="b"),
    sc.Barrier("out", expiry=0.6, fixings=3, strike=90, option="call", barrier=110, kind="up-and-out"),
    sc.Forward("forward", expiry=0.6, strike=95),
]
SETS = [sc.NettingSet("default", collateral=sc.Collateral()), sc.NettingSet("b")]
BOOK = sc.Portfolio(TRADES, SETS, pricing=sc.Pricing(pilot_paths=128))
FIGURES = [name + suffix for name in ("breach", "excess", "vol_of_vol") for suffix in ("", "_error")]


class Giving(sc.Measure):
    def __init__(self, at):
        self.at = at


def simulate(measures=None, paths=PATHS, **options):
    options = {"calibrator": Smoother(), "portfolio": BOOK, "market": MARKET} | options
    return sc.simulate(HESTON, TIMES, paths, measures=measures or [OverLimit(5)], **options)


@pytest.fixture(scope="module")
def run():
    return simulate()[[*FIGURES, "value", "params", "spot", "implied_vol", "discount"]].compute()


def test_the_figures_are_means_over_the_runs_own_nodes(run):
    net = run.value.assign_coords(netting_set=("trade", ["b", "default", "default"]))
    net = net.groupby("netting_set").sum().sel(netting_set=run.netting_set)
    assert run.breach.dims == ("time", "netting_set")
    assert_allclose(run.breach, (net > 5).mean("path").transpose("time", ...))
    assert_allclose(run.excess, (run.discount * (net - 5).clip(0)).mean("path").transpose("time", ...))
    assert_allclose(run.vol_of_vol[1:], run.params.sel(param="sigma").mean("path")[1:])
    assert (run.excess_error[0] == 0).all()
    assert (run.excess_error[1] > 0).all()


@pytest.mark.slow
@pytest.mark.parametrize(("size", "paths"), [(1, 20), (33, PATHS)])
def test_chunks_change_no_bit(size, paths):
    cut, whole = (simulate(paths=paths, chunk_size=each)[FIGURES].compute() for each in (size, paths))
    xr.testing.assert_equal(cut, whole)


@pytest.mark.slow
def test_a_resume_changes_no_bit_and_another_measure_is_another_run(run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        fill_the_disk(patch, 12)
        with pytest.raises(sc.InputError, match="No space"):
            simulate(store=tmp_path, keep=[], chunk_size=10)
    assert (tmp_path / "blocks" / "sums.zst").exists()
    xr.testing.assert_equal(simulate(store=tmp_path, keep=[])[FIGURES].compute(), run[FIGURES])
    with pytest.raises(sc.InputError, match="differs in measures"):
        simulate([OverLimit(6)], store=tmp_path, keep=[])


def test_the_step_interface_gives_the_same_bits(run):
    valuation = sc.Valuation(
        BOOK, sc.Scenario(HESTON, TIMES, market=MARKET), Smoother(), measures=[OverLimit(5)]
    )
    block = valuation.block(range(40))
    for step in valuation.scenario.steps(40):
        block.step(step)
    exposure = valuation.exposure(block.sums() + valuation.sums(range(40, PATHS)))
    assert_array_equal(exposure.measures["excess"].mean, run.excess)
    assert_array_equal(exposure.to_dataset().excess_error, run.excess_error)


def test_a_host_and_evaluate_give_the_same_means(run):
    book, spot = (
        sc.Portfolio([sc.Forward("f", expiry=0.5, strike=95)]),
        Giving(lambda date: {"level": date.underlying().spot}),
    )
    options = {"market": MARKET, "calibrator": Smoother(), "measures": [OverLimit(5), spot]}
    lazy = sc.evaluate(run[["spot", "implied_vol"]], portfolio=book, **options)[["breach", "level"]].compute()
    host = sc.Host(book, TIMES, today=run.implied_vol[0, 0].values, **options)
    block = host.block(PATHS)
    for i in range(len(TIMES)):
        block.step(run.spot[:, i].values, run.implied_vol[:, i].values)
    assert_array_equal(host.exposure(block.sums()).measures["breach"].mean, lazy.breach)
    assert_allclose(lazy.level, run.spot.mean("path"))
    assert_allclose(lazy.breach[1, 0], (run.spot[:, 1] - 95 * np.exp(-0.03 * 0.25) > 5).mean())
    assert_array_equal(sc.evaluate(run[["spot", "implied_vol"]], measures=[spot]).level, lazy.level)


def test_a_run_without_trades_has_measures_too(run, tmp_path):
    call = Giving(lambda date: {"call": date.discount * date.underlying().option(100, 1.0, "call")})
    found = sc.simulate(HESTON, TIMES[1:], 2048, market=MARKET, measures=[call], store=tmp_path, keep=[])
    today = sc.Valuation(
        sc.Portfolio([sc.European("c", expiry=1, strike=100, option="call")]),
        sc.Scenario(HESTON, [1], market=MARKET),
    )
    assert_allclose(found.call, today.day0.value[0], rtol=0.01)


def test_a_trade_is_alive_until_it_is_knocked_out_or_has_paid():
    alive = simulate([Giving(lambda date: {"alive": date.alive})], calibrator=None).alive.compute()
    scenario = sc.Scenario(HESTON, TIMES, market=MARKET, fixings=[0.2, 0.4])
    fixings = np.hstack([step["underlying"].fixings for step in scenario.steps(PATHS)])
    assert alive.sel(trade="put").values.tolist() == [1, 1, 0]
    assert_allclose(alive.sel(trade="out"), [1, *(np.maximum.accumulate(fixings, axis=1) < 110).mean(axis=0)])


def test_axes_of_the_same_length_are_told_apart_or_asked_for():
    book = sc.Portfolio(TRADES[::2], SETS)
    nets, both = (
        Giving(lambda date: {"x": date.net_values}),
        Giving(lambda date: {"x": date.values, "y": date.net_values}),
    )
    assert simulate([nets], portfolio=book).x.dims == ("time", "netting_set")
    with pytest.raises(sc.InputError, match="over the trades or the netting sets"):
        simulate([both], portfolio=book)
    both.dims = {"x": ["trade"], "y": ["netting_set"]}
    assert simulate([both], portfolio=book).x.dims == ("time", "trade")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("measures", "message"),
    [
        ([sc.Measure()], "must define at"),
        ([OverLimit], "an instance"),
        ([OverLimit(1), OverLimit(2)], "would be called 'breach'"),
        ([Giving(lambda date: date.values)], "arrays by name"),
        ([Giving(lambda date: {"x": date.values.T})], "on its last axis"),
        ([Giving(lambda date: {"cva": date.discount})], "has a variable 'cva'"),
        ([Giving(lambda date: {"x": np.where(date.time, np.nan, date.discount)})], "not finite .* 0.25"),
        ([Giving(lambda date: {f"x{date.time}": date.discount})], "same names and shapes"),
    ],
)
def test_a_faulty_measure_is_named(measures, message):
    with pytest.raises(sc.InputError, match=message):
        simulate(measures).compute()
