"""Inner paths under fitted parameters reprice each lane's own model."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import simcal as sc
from simcal.kernels.simd import LANES
from simcal.models.family import Family

Sabr = runpy.run_path(str(Path(__file__).parents[2] / "examples/sabr.py"))["Sabr"]
TIMES = 3 + np.concatenate([[0, 0.003], np.arange(1, 27) / 52])  # uneven, and not from day 0


def stepped(dynamics, state):
    """Log spots after half a year, in antithetic pairs of tiles."""
    state = np.concatenate([state, state])
    normals = np.random.default_rng(0).standard_normal(
        (2, len(state) // 2, len(TIMES) - 1, LANES), np.float32
    )
    normals = np.concatenate([normals, -normals], axis=1)
    record = np.empty(normals.shape[1:], np.float32)
    dynamics.advance(state, TIMES, normals, record)
    assert (record[:, -1] == state[:, 0]).all()
    return state[:, 0].astype(float)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "params"),
    [
        (sc.Heston, [[0.04, 1.5, 0.06, 0.5, -0.7], [0.01, 12, 0.05, 2, -0.8], [0.09, 0, 0.04, 0, 0.3]]),
        (sc.RoughBergomi, [[0.04, 1.9, -0.9, 0.07], [0.06, 1.2, -0.4, 0.45]]),
        (sc.Bergomi, [[0.04, 2.5, -0.7, 3], [0.03, 1, -0.9, 0]]),
        (Sabr, [[0.2, 0.6, -0.6], [0.3, 0.3, 0.2]]),
    ],
)
def test_each_lane_reprices_its_own_smile(model, params):
    dynamics, state = Family(model).dynamics(np.tile(params, (160_000, 1)))
    logs, strikes = stepped(dynamics, state).reshape(-1, len(params)), np.array([0.85, 1, 1.1])
    for lane, row in enumerate(params):
        spots = np.exp(logs[:, lane])
        assert spots.mean() == pytest.approx(1, abs=1.5e-3)
        puts = np.maximum(strikes - spots[:, None] / spots.mean(), 0).mean(axis=0)
        vols = sc.implied_vol(puts, 1, strikes, 0.5, call=False)
        assert vols == pytest.approx(model(*row).implied_vol(0.5, strikes), abs=2e-3)
        if model is not Sabr:
            variance = -4 * (logs[:, lane].mean() - np.log(spots.mean()))
            assert dynamics.mean_variance(state, 3, 0.5)[0, lane] == pytest.approx(variance, rel=0.02)
    assert all(np.isfinite(feature).all() for feature in dynamics.shape(state, 3, 0.5))


@pytest.mark.parametrize("world", [sc.Heston(0.04, 1.5, 0.06, 0.5, -0.7), Sabr(0.2, 0.6, -0.6)])
def test_a_scenarios_own_dynamics_are_those_of_its_parameters(world):
    process, family = world.process(TIMES - 3), Family(type(world))
    fitted, state = family.dynamics(np.array([[getattr(world, name) for name in family.names]]))
    own = stepped(process.dynamics, process.start(1))
    assert own == pytest.approx(stepped(fitted, state), abs=1e-5)
    assert process.dynamics.mean_variance(process.start(1), 0, 2) == pytest.approx(
        fitted.mean_variance(state, 0, 2)
    )


def test_a_stepped_models_fair_variance_is_its_log_contracts():
    model, k = Sabr(0.2, 0.6, -0.6), np.linspace(-6, 3, 9001)
    replicated = 2 * np.trapezoid(model.price(1, np.exp(k), k > 0) * np.exp(-k), k)
    process = model.process(TIMES - 3)
    assert replicated > 1.1 * model.implied_vol(1, 1) ** 2
    assert process.mean_variance(process.start(1), 0, 1) == pytest.approx(replicated, rel=0.005)
