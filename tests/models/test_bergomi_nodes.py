"""The short cuts to node surfaces: the polynomial, the continued wings, and the roughest models."""

import numpy as np
import pytest

import simcal as sc
from simcal.models.bergomi.model import BergomiFamily

EARNINGS = sc.Curve([0.2, 0.52, 0.53, 1, 3], [0.02, 0.04, 0.3, 0.03, 0.06])


@pytest.mark.slow
@pytest.mark.parametrize(
    "grid", ["default", "long", sc.Grid([0.005, 0.05, 0.4, 4], z=[-7, -1, 0, 1, 4.5]), sc.Grid([1], z=[0])]
)
@pytest.mark.parametrize(
    "model",
    [
        sc.RoughBergomi(0.04, 1.9, -0.9, 0.07),
        sc.RoughBergomi(EARNINGS, 2, -0.8, 0.15, 0.4),
        sc.Bergomi(0.04, 2.5, -0.7, 3),
    ],
)
def test_the_polynomial_stays_with_the_surrogate(model, grid):
    scenario = sc.Scenario(model, [0.5, 5], grid=grid, steps_per_year=100)
    near = abs(np.array(scenario.grid.strikes)) <= 2.5
    steps = list(scenario.steps(4000, at=[0.5333]))
    assert [step.time for step in steps] == [0.5, 0.5333, 5]
    for step in steps:
        nodes = step["underlying"]
        exact = nodes.process.surrogate_surfaces(nodes.state, nodes.step, 4000, scenario.grid)
        gaps = np.sqrt(np.mean(np.log(nodes.implied_vol / exact)[..., near] ** 2, axis=(1, 2)))
        assert 0 < np.sqrt(np.mean(gaps**2)) < 3e-4
        assert gaps.max() < 0.01


def test_a_polynomial_that_would_be_inaccurate_is_not_used():
    nodes = next(sc.Scenario(sc.RoughBergomi(0.04, 5, -0.7, 0.2), [3]).steps(50))["underlying"]
    exact = nodes.process.surrogate_surfaces(nodes.state, nodes.step, 50, nodes.scenario.grid)
    assert (nodes.implied_vol == exact).all()


@pytest.mark.parametrize(
    "model",
    [
        sc.RoughBergomi(0.04, 1.9, -0.9, 0.019),
        sc.RoughBergomi(0.04, 3, -0.7, 0.3),
        sc.RoughBergomi(0.04, 5, -0.9, 0.07),
        sc.Bergomi(0.04, 4.2, -0.7, 0),
    ],
)
@pytest.mark.parametrize("grid", ["default", "paper"])
def test_extreme_worlds_need_no_monte_carlo(model, grid, monkeypatch):
    monkeypatch.delattr(BergomiFamily, "monte_carlo")
    steps = list(sc.Scenario(model, [2, 10], grid=grid, steps_per_year=50).steps(100))
    assert [step.time for step in steps] == [2, 10]
    for step in steps:
        assert (step.implied_vol > 0).all()


def test_continued_wings_price_as_monte_carlo_does():
    grid = sc.Grid([0.1, 2], moneyness=[0.5, 0.9, 1.1, 1.5])
    nodes = next(sc.Scenario(sc.RoughBergomi(0.04, 3, -0.7, 0.3), [3], grid=grid).steps(20))["underlying"]
    row, points = np.argsort(nodes.mean_variance(0.1))[5], (grid.arrays[0][:, None], grid.strikes)
    assert nodes.mean_variance(0.1)[row] < 0.005**2  # which puts the outer strikes beyond z = -400 and 250
    exact = nodes.model(row).monte_carlo(*points).vol
    assert nodes.implied_vol[row] == pytest.approx(exact, rel=0.15)
    prices = [sc.black_price(vols, 1, points[1], points[0]) for vols in (nodes.implied_vol[row], exact)]
    assert prices[0] == pytest.approx(prices[1], abs=2e-5)


@pytest.mark.parametrize("hurst", [0.001, 0.01])
def test_the_roughest_models_match_monte_carlo(hurst):
    model, strikes = sc.RoughBergomi(0.04, 2.5, -0.9, hurst), [0.65, 0.85, 1, 1.25]
    gaps = model.implied_vol(1, strikes) - model.monte_carlo(1, strikes).vol
    assert 0 < abs(gaps).max() < 6e-4
