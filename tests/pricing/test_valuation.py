import dataclasses
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import simcal as sc
from simcal.simulation.steps import planner_of
from simcal.simulation.valuation import source_of

BANK = sc.Credit(hazard=0.03, recovery=0.4)
QUARTERS = np.arange(1, 5) / 4
SMALL = sc.Pricing(pilot_paths=256, inner_paths=32)
CALL = sc.European("call", expiry=1, strike=100, option="call")
ASIAN = sc.Asian("asian", expiry=1, fixings=4, strike=100, option="call")


@pytest.fixture(scope="module")
def valuation(heston, market, known, every_type):
    terms = sc.Collateral(threshold=3, minimum_transfer=1, independent_amount=0.5)
    funding = sc.Funding(borrowing=0.01, lending=0.005)
    sets = [sc.NettingSet("default", BANK, terms)]
    portfolio = sc.Portfolio(every_type, sets, own_credit=BANK, funding=funding, pricing=SMALL)
    return sc.Valuation(
        portfolio, sc.Scenario(heston, QUARTERS, market=market, steps_per_year=12), known(heston)
    )


@pytest.mark.slow
def test_the_same_bits_for_any_blocks_after_pickling(valuation):
    whole, twin = valuation.run(1500), pickle.loads(pickle.dumps(valuation))
    parts = [twin.sums(block, 1500) for block in (range(301, 1500), range(300, 301), range(300))]
    assert twin.exposure(parts[0] + parts[1] + parts[2]).to_dataset().identical(whole.to_dataset())


@pytest.mark.slow
def test_the_same_bits_when_threads_prepare(valuation, heston, market):
    scenario = sc.Scenario(heston, QUARTERS, market=market, steps_per_year=12)
    with ThreadPoolExecutor(2) as pool:
        threaded = sc.Valuation(valuation.portfolio, scenario, valuation.calibrator, map=pool.map)
    assert threaded.run(50).to_dataset().identical(valuation.run(50).to_dataset())


@pytest.mark.slow
def test_close_out_dates_are_added_and_other_steps_refused(valuation, heston, market):
    assert_allclose(valuation.scenario.times[valuation.outputs], QUARTERS)
    assert all(abs(valuation.scenario.times - time).min() < 1e-9 for time in np.arange(4) / 4 + 14 / 365)
    with pytest.raises(sc.InputError, match=r"step of valuation\.scenario"):
        valuation.block(5).step(next(sc.Scenario(heston, QUARTERS, market=market).steps(5)))


def test_day_0_may_be_an_output_date(heston, known):
    portfolio = sc.Portfolio([CALL, ASIAN], pricing=SMALL)
    runs = [sc.Valuation(portfolio, sc.Scenario(heston, t), known(heston)).run(50) for t in ([0, 0.5], [0.5])]
    assert_allclose(runs[0].epe[:, 0], runs[0].trade_value[:, 0].sum())
    assert_allclose(runs[0].epe, runs[1].epe, rtol=0.02)


def test_a_knocked_in_barrier_nets_against_the_vanilla(heston):
    knocked = sc.Barrier(
        "in", expiry=1, strike=100, option="call", barrier=80, kind="down-and-in", knocked=True, quantity=-1
    )
    found = sc.Valuation(sc.Portfolio([CALL, knocked], pricing=SMALL), sc.Scenario(heston, [0.5])).run(100)
    assert found.epe.max() + found.ene.max() < 1e-5


def last_step(valuation, paths):
    block = valuation.block(paths)
    for step in valuation.scenario.steps(paths):
        fit = valuation.calibrator and valuation.recalibration("underlying").step(step.implied_vol)
        date = block.step(step, fit and {"underlying": fit})
    return step, fit, date


@pytest.mark.parametrize("summary", [None, lambda spots: spots[:, 2]])
def test_a_payoff_may_depend_on_any_past_fixing(heston, summary):
    trade = sc.Payoff("p", expiry=1, fixings=8, payoff=lambda spots: spots[:, 2] - 100, summary=summary)
    scenario = sc.Scenario(heston, [0.9], steps_per_year=8)
    date = last_step(sc.Valuation(sc.Portfolio([trade], pricing=SMALL), scenario), 300)[2]
    assert_allclose(date.values[0], next(scenario.steps(300, at=[0.25])).spot - 100, atol=0.01)


def test_a_daily_asian_on_its_last_days_by_calendar_dates(heston):
    terms = {"expiry": "2025-01-02", "strike": 10, "option": "call", "past_fixings": [100] * 1500}
    trade = sc.Asian("a", fixings=[*np.linspace(-6, -0.01, 1500), "2025-01-02"], **terms)
    scenario = sc.Scenario(heston, ["2024-12-30"], market=sc.Market(date="2024-12-02"))
    found = sc.Valuation(sc.Portfolio([trade], pricing=SMALL), scenario).run(100)
    assert_allclose(found.epe, 90, rtol=1e-4)


def test_a_model_needs_a_grid_that_covers_its_trade(heston, known):
    long, longer = (sc.Portfolio([dataclasses.replace(ASIAN, expiry=t)], pricing=SMALL) for t in (3, 12))
    assert sc.Valuation(long, sc.Scenario(heston, [1]), known(heston)).day0.value > 0
    for portfolio, grid in ((longer, "default"), (long, sc.Grid([0.5, 1], z=[-1, 0, 1]))):
        with pytest.raises(sc.InputError, match=r"trade 'asian' runs for .* the grid's longest expiry"):
            sc.Valuation(portfolio, sc.Scenario(heston, [1], grid=grid), known(heston))
    too_far = sc.Pricer("p", expiry=1, price=lambda market: market.option(100, 5, "put"), payoff=abs)
    with pytest.raises(sc.InputError, match="reaches 2, not 5"):
        sc.Host(sc.Portfolio([too_far]), [1], market=sc.Market(), today=heston.surface())


def test_the_share_of_exposure_outside_a_hosts_grid():
    flat = sc.Heston(0.04, 1, 0.04, 0, 0)
    trades = [CALL, dataclasses.replace(CALL, id="deep", strike=10), sc.Forward("f", expiry=1, strike=90)]
    host = sc.Host(sc.Portfolio(trades), [0.05, 0.95], market=sc.Market(), today=flat.surface())
    block = host.block(5000)
    for step in sc.Scenario(flat, host.times).steps(5000):
        block.step(step.spot, step.implied_vol)
    found = host.exposure(block.sums())
    assert_allclose(found.outside_strikes[1:], [1, 0])
    assert_allclose(found.outside_expiries, [1 / 3, 1 / 3, 0], atol=0.01)
    assert 0.1 < found.outside_strikes[0] < 1 / 3
    assert found.outside_strikes[0] < found.total_outside_strikes < 1


@pytest.mark.parametrize(
    ("market", "times", "message"),
    [(None, [1], "explicit discount curve"), (sc.Market(rate=0), [0.5], "horizon that covers the trades")],
)
def test_xva_needs_a_curve_and_a_horizon(heston, market, times, message):
    with pytest.raises(sc.InputError, match=message):
        sc.Valuation(
            sc.Portfolio([CALL], [sc.NettingSet("default", BANK)]), sc.Scenario(heston, times, market=market)
        )


def test_unknown_underlyings_and_bad_pricers_are_named(heston):
    for trade, message in (
        (dataclasses.replace(CALL, underlying="SPX"), "underlying of trade 'call'"),
        (sc.Pricer("p", expiry=1, price=lambda market: np.nan, payoff=abs), "'p' needs one finite value"),
        (sc.Payoff("p", expiry=1, fixings=2, payoff=lambda spots: spots), "'p': payoff must give one number"),
    ):
        with pytest.raises(sc.InputError, match=message):
            sc.Valuation(sc.Portfolio([trade]), sc.Scenario(heston, [1]))


def test_vanillas_under_the_model_and_a_pricer_that_reads_it(heston, known):
    variance = sc.Pricer("v", expiry=1, price=lambda market: market.params["v0"], payoff=np.zeros_like)
    scenario = sc.Scenario(heston, [0.5])
    other = dataclasses.replace(heston, rho=0.0)
    portfolio = sc.Portfolio(
        [dataclasses.replace(CALL, strike=120), variance], pricing=sc.Pricing(vanillas="model")
    )
    valuation = sc.Valuation(portfolio, scenario, known(other))
    step, fit, date = last_step(valuation, 5)
    exact = [s * sc.Heston(*p).price(0.5, 120 / s) for s, p in zip(step.spot, fit.params, strict=True)]
    assert_allclose(date.values, [exact, fit.params[:, 0]], atol=0.01)


def hosted(valuation):
    scenario, today = valuation.scenario, valuation.scenario.today().implied_vol[0]
    market = scenario.markets["underlying"]
    options = {
        "calibrator": valuation.calibrator,
        "extra_times": planner_of(valuation).layout.exposure.netting.times,
    }
    return sc.Host(valuation.portfolio, QUARTERS, market=market, today=today, **options)


@pytest.mark.slow
def test_a_host_with_the_same_scenarios_gets_the_same_exposure(valuation):
    host = hosted(valuation)
    block, reused = host.block(400), np.empty(400)
    scenario = source_of(valuation).scenario.varied(fixings=valuation.scenario.fixing_times)
    for step in scenario.steps(400, at=host.times):
        reused[:], nodes = step.spot, step["underlying"]
        fixings = nodes.fixings[:, np.isin(nodes.fixing_times, host.fixings_before(block.date))]
        block.step(reused, step.implied_vol, discount=np.full(400, step.discount), fixings=fixings)
    found, expected = host.exposure(block.sums()), valuation.run(400)
    # The two fit their regressions on different pilots, and only the host is bound to a grid.
    for name in ("epe", "pfe", "cva", "basel_eepe"):
        assert_allclose(getattr(found, name), getattr(expected, name), rtol=0.05)
    assert_allclose(found.drift[0], expected.drift[0], atol=1e-4)


def test_a_hosts_own_rates(heston, known):
    trades = [
        sc.Forward("f", expiry=1.5, strike=100),
        dataclasses.replace(ASIAN, expiry=1.5, fixings=[1.499, 1.5]),
    ]
    pricing = sc.Pricing(pilot_paths=8192)  # at the furthest rates, the default's noise is about 1%
    portfolio = sc.Portfolio([*trades, dataclasses.replace(CALL, expiry=1.5)], pricing=pricing)
    host = sc.Host(
        portfolio, [0.5], market=sc.Market(dividend=0.01), today=heston.surface(), calibrator=known(heston)
    )
    rates, spot = np.linspace(0, 0.1, 200), np.full(200, 100.0)
    bonds, vols = np.exp(-np.outer(rates, host.grid.expiries)), np.tile(heston.surface(), (200, 1, 1))
    values = host.block(200).step(spot, vols, bonds=bonds).values
    assert_allclose(values[0], 100 * (np.exp(-0.01) - np.exp(-rates)))
    assert_allclose(values[1], values[2], rtol=0.01)
    values = host.block(200).step(spot, vols, bonds=bonds, forwards=100 / bonds).values
    assert_allclose(values[0], 100 * (1 - np.exp(-rates)), atol=1e-12)


def test_failed_nodes_keep_their_previous_fit_and_are_counted(heston, known):
    portfolio = sc.Portfolio([CALL, ASIAN], pricing=sc.Pricing(pilot_paths=0))
    host = sc.Host(
        portfolio, [0.25, 0.5], market=sc.Market(), today=heston.surface(), calibrator=known(heston)
    )
    surfaces = [np.tile(dataclasses.replace(heston, v0=v).surface(), (3, 1, 1)) for v in (0.04, 0.09)]
    spot, blocks = np.full(3, 100.0), (host.block(3), host.block(3))
    first, second = surfaces[0].copy(), surfaces[1].copy()
    first[1], first[2], second[:2] = surfaces[1][0], np.nan, np.nan
    for broken, stand_in in ((first, [0, 1, 0]), (second, [0, 1, 1])):
        intact = np.array([surfaces[i][0] for i in stand_in])
        assert_allclose(blocks[0].step(spot, broken).values, blocks[1].step(spot, intact).values, rtol=1e-3)
    assert blocks[0].fits["underlying"].status.tolist() == [
        sc.Status.FAILED,
        sc.Status.FAILED,
        sc.Status.GOOD,
    ]
    assert host.exposure(blocks[0].sums()).counts == {
        "previous_fit": 3,
        "filled_surface": 3,
        "inner_simulation": 6,
        "beyond_pilot": 0,
    }


@pytest.mark.slow
def test_a_hosts_mistakes_are_named(valuation, heston):
    block, spot, vols = hosted(valuation).block(2), np.ones(2), np.tile(heston.surface(), (2, 1, 1))
    for arguments, message in (
        ((spot[:1], vols), r"spot must be shaped \(2,\)"),
        ((-spot, vols), "spot must be finite and above 0"),
        ((spot, 100 * vols), "0.2 is 20%"),
    ):
        with pytest.raises(sc.InputError, match=message):
            block.step(*arguments)
    with pytest.raises(sc.InputError, match="needs a calibrator"):
        sc.Host(sc.Portfolio([ASIAN]), [1], market=sc.Market(), today=vols[0])


@pytest.mark.slow
def test_embedding_starts_no_thread_prints_nothing_and_imports_nothing_heavy():
    script = """
import sys, threading, numpy as np, simcal as sc
before = np.geterr(), np.random.get_state()[1].tolist()
trade = sc.Asian("a", expiry=1, fixings=2, strike=100, option="put")
scenario = sc.Scenario(sc.Heston(0.04, 1, 0.04, 0.3, 0), [0.5], steps_per_year=4)
sc.Valuation(sc.Portfolio([trade], pricing=sc.Pricing(pilot_paths=128)), scenario).run(9)
assert threading.active_count() == 1 and before == (np.geterr(), np.random.get_state()[1].tolist())
assert not {"tensorflow", "xarray", "pandas", "dask"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_a_step_whose_time_is_off_by_rounding_gives_the_same_values(heston, market):
    book = sc.Portfolio(
        [sc.Asian("asian", expiry=1, fixings=2, strike=100, option="call")],
        pricing=sc.Pricing(pilot_paths=128),
    )
    valuation = sc.Valuation(book, sc.Scenario(heston, [0.02], market=market))
    (step,) = valuation.scenario.steps(8)
    exact = valuation.block(8).step(step).values
    rounded = valuation.block(8).step(dataclasses.replace(step, time=step.time + 1e-12)).values
    assert exact.min() > 0
    np.testing.assert_allclose(rounded, exact, rtol=1e-6)
