"""Bates, rough Heston and local vol, as users meet them."""

import numpy as np
import pytest

import simcal as sc
from simcal.calibration.monitor import excess_errors
from simcal.models.family import Family

MODELS = [sc.Bates, sc.RoughHeston, sc.LocalVol]


@pytest.mark.parametrize("model", MODELS)
def test_the_protocol_is_kept(model):
    sc.check_model(model)
    assert sc.find_model(model.name) is model


@pytest.mark.parametrize("model", MODELS[:2])
def test_dates_between_the_steps_and_past_the_end(model):
    steps = list(sc.Scenario(Family(model).starting_model(), [1.0], seed=1).steps(4096, at=[0.7012, 1.3]))
    assert [step.spot.mean() / step.forward for step in steps] == pytest.approx([1] * len(steps), abs=0.01)
    assert all(np.isfinite(step.implied_vol).all() for step in steps)


@pytest.mark.slow
def test_refining_prices_as_the_surrogate_does():
    tf = pytest.importorskip("tensorflow")
    from simcal.calibration.training.refining import _vols

    grid = sc.Grid.of("default")
    space = sc.Solver(sc.Bates).space(grid.expiries)
    params = np.array([[0.04, 1.5, 0.05, 0.5, -0.7, 0.5, -0.1, 0.15], [0.01, 0.2, 0.1, 0.2, 0.3, 4, 0.02, 0]])
    wanted = space.family.surrogate_surfaces(params, grid).reshape(2, *grid.shape)
    columns = list(tf.constant(params.T[..., None], tf.float32))
    found = _vols(tf, space, grid, columns, tf.constant(grid.log_strikes(wanted), tf.float32))
    assert found.numpy() == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize("model", MODELS)
def test_the_surrogate_is_within_3_bp(model):
    grid = sc.Grid([1 / 12, 0.5, 2, 5], z=[-2.5, -1, 0, 0.7, 1.5])
    family = Family.of(model, None, grid.expiries)
    low, high = np.array([each.typical for each in family.parameters]).T
    params = np.random.default_rng(0).uniform(low, high, (40, len(low)))
    exact = family.reference_surfaces(params, grid)
    gaps = (family.surrogate_surfaces(params, grid).reshape(exact.shape) - exact) * np.minimum(
        1, 0.2 / exact[..., 2:3]
    )
    assert np.isnan(gaps).mean() < 0.03
    assert np.sqrt(np.nanmean(gaps**2)) < 3e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "grid"),
    [*((model, "default") for model in MODELS), (sc.LocalVol, "long"), (sc.RoughHeston, "long")],
)
def test_the_direct_net_is_near_the_best_fit(model, grid):
    scenario = sc.Scenario(sc.RoughBergomi(0.04, 1.9, -0.8, 0.1), [0.5, 3], seed=1, grid=grid)
    vols, net = np.concatenate([step.implied_vol for step in scenario.steps(2)]), sc.DirectNet(model)
    assert excess_errors(net, vols, scenario.grid, net.fit(vols, grid).params)["excess_error"].mean() < 1


@pytest.mark.parametrize(
    "model", [sc.Bates(0.04, 1.5, 0.05, 0.5, -0.7, 0.5, -0.1, 0.15), sc.RoughHeston(0.04, 0.3, -0.7, 0.1)]
)
def test_node_values_average_to_the_day_0_price(model):
    grid = sc.Grid([1.0], z=np.linspace(-10, 6, 65))
    step = next(sc.Scenario(model, [0.25], seed=1, grid=grid).steps(100_000))
    spots, vols = step.spot / step.spot.mean(), step.implied_vol[:, 0]
    for strike in (0.8, 1, 1.1):
        place = np.clip((np.log(strike / spots) / vols[:, 40] + 10) * 4, 0, 63.999)
        near = np.take_along_axis(vols, place.astype(int)[:, None] + np.arange(2), axis=1)
        values = sc.black_price(near[:, 0] + place % 1 * (near[:, 1] - near[:, 0]), spots, strike, 1)
        assert sc.implied_vol(values.mean(), 1, strike, 1.25) == pytest.approx(
            model.implied_vol(1.25, strike), abs=10e-4
        )
