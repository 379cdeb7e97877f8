"""A rough Bergomi world: small versions of the benchmarks, and pricing models other than Heston."""

import importlib
from pathlib import Path

import numpy as np
import pytest

import simcal as sc

ROUGH = sc.RoughBergomi(xi=0.04, eta=1.9, rho=-0.8, hurst=0.1)


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "benchmarks")
    return lambda name: importlib.import_module(f"portfolio_{name}")


@pytest.mark.slow
def test_against_nested_monte_carlo(benchmark):
    nested = benchmark("nested")
    trades = [
        each for each in nested.contracts(1) if each.id in ("autocallable", "down-and-in put", "Asian call")
    ]
    epe, pfe, *collateralised = abs(nested.errors(trades, {0.75: 1500}, 2048, seeds=1)).max(axis=(1, 2, 3))
    assert epe < 0.01
    assert pfe < 0.02
    assert max(collateralised) < 0.05


@pytest.mark.slow
def test_a_model_with_a_curve_values_a_cliquet_as_its_own_paths_do(every_type, market):
    """A regression of the second week does not hold in the first, and would put this value 10% off."""
    world, trades = sc.Bergomi(xi=0.04, eta=2, rho=-0.7, beta=2), [x for x in every_type if x.id == "cliquet"]
    found, simulated = (
        sc.Valuation(
            sc.Portfolio(trades, pricing=sc.Pricing(pilot_paths=paths)),
            sc.Scenario(world, [0.5, 1], market=market, steps_per_year=100, seed=5),
            sc.DirectNet(sc.Bergomi, curve="piecewise"),
        ).day0.value
        for paths in (1024, 0)
    )
    assert found == pytest.approx(simulated, rel=0.005)


@pytest.mark.slow
def test_the_direct_net_costs_little_against_the_solver(benchmark):
    calibrators = sc.DirectNet(sc.Heston), sc.Solver(sc.Heston, pricer="exact")
    table, _ = benchmark("calibrators").gaps(ROUGH, 1, 4, 1000, sc.Pricing(), calibrators)
    assert 0 < abs(table).max() < 0.003


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "calibrator"), [(ROUGH, None), (sc.Bergomi(xi=0.04, eta=2, rho=-0.7, beta=2), sc.Bergomi)]
)
def test_the_worlds_own_model_gives_martingales(world, calibrator, every_type, market):
    trades = [trade for trade in every_type if trade.id in ("european", "variance", "cliquet", "in")]
    portfolio = sc.Portfolio(trades, pricing=sc.Pricing(pilot_paths=512))
    scenario = sc.Scenario(world, [0.5, 1], market=market, steps_per_year=100, seed=2)
    solver = calibrator and sc.Solver(calibrator, curve="piecewise", fixed={"eta": 2, "rho": -0.7, "beta": 2})
    found = sc.Valuation(portfolio, scenario, solver).run(4000 if solver else 40_000)
    assert (abs(found.drift) <= 3.5 * found.errors["drift"]).all()
    assert np.max(found.errors["drift"]) < (0.3 if solver else 0.08)
