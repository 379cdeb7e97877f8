"""A reported standard error is the spread of its figure over seeds."""

import numpy as np
import pytest

import simcal as sc
from simcal.simulation.replicates import regression_error

BLACK = sc.Heston(0.04, 1, 0.04, 0, 0)
BARRIER = sc.Barrier("b", expiry=0.25, strike=100, option="call", barrier=112, kind="up-and-out", fixings=3)


def assert_believable(found):
    """`found` has a figure and its error for each seed."""
    figures, errors = np.moveaxis(np.array(found, float), 1, 0)
    ratios = figures.std(axis=0, ddof=1) / np.sqrt((errors**2).mean(axis=0))
    assert ((ratios > 0.6) & (ratios < 1.5)).all(), ratios


@pytest.mark.slow
def test_the_errors_of_pfe_and_drift_know_that_paths_are_quasi_random():
    book, found = sc.Portfolio([sc.Forward("forward", expiry=2, strike=100)]), []
    for seed in range(24):
        run = sc.Valuation(book, sc.Scenario(BLACK, [1 / 12], seed=seed)).run(4096)
        found.append([[x["pfe"][0, -1], x["drift"][0, -1]] for x in (vars(run), run.errors)])
    assert_believable(found)


@pytest.mark.slow
def test_the_error_of_a_one_day_value_at_risk_holds_the_regressions_noise():
    book, found = sc.Portfolio([BARRIER], pricing=sc.Pricing(pilot_paths=512)), []
    for seed in range(24):
        run = sc.value_at_risk(
            sc.Scenario(BLACK, [1], seed=seed), 8192, portfolio=book, days=1, quantile=0.95
        )
        found.append([[run.total_var, run.total_es], [run.total_var_error, run.total_es_error]])
    assert_believable(found)


@pytest.mark.slow
def test_the_error_of_a_stress_holds_the_regressions_noise():
    sets = [sc.NettingSet("default", sc.Credit(hazard=0.02, recovery=0.4))]
    book, found = sc.Portfolio([BARRIER], sets, pricing=sc.Pricing(pilot_paths=128)), []
    for seed in range(10):
        scenario = sc.Scenario(BLACK, [0.25], market=sc.Market(rate=0.03), seed=seed, steps_per_year=24)
        table = sc.stress(scenario, 8192, {"up": sc.Stress(spot=0.08)}, portfolio=book)
        found.append([table.cva_change[1], table.cva_change_error[1]])
    assert_believable(found)


def test_the_noise_of_single_paths_is_no_part_of_the_regressions_error():
    random = np.random.default_rng(0)
    changes = np.tile(random.normal(0, 2, (400, 16)), 64) + random.normal(0, 20, (400, 1024))
    assert np.sqrt(np.mean(regression_error(changes) ** 2)) == pytest.approx(2, rel=0.05)
