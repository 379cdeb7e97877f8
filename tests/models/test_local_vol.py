import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import simcal as sc
from simcal.models.family import Family

MODEL = sc.LocalVol(sc.Curve([0.1, 1, 2], [0.03, 0.06, 0.04]), 1.2, -0.7, 0.45)
models = st.builds(
    sc.LocalVol, st.floats(1e-3, 2), st.floats(0, 100), st.floats(-0.99, 0.99), st.floats(0, 1)
)


@given(models)
def test_every_surface_is_free_of_arbitrage(model):
    expiries = np.geomspace(0.01, 30, 15)[:, None]
    strikes = np.exp(np.linspace(-3, 3, 241) * np.minimum(np.sqrt(model.xi * expiries), 2))
    slopes = np.diff(model.price(expiries, strikes)) / np.diff(strikes)
    assert (np.diff(slopes) > -1e-9).all()
    assert (model.price(1.01 * expiries, strikes) > model.price(expiries, strikes) - 1e-14).all()
    assert (model.local_vol(expiries, strikes) > 0).all()


def test_the_local_vol_is_dupires_from_prices():
    times, strikes, h = np.array([[0.05], [0.6], [3]]), np.array([0.8, 1, 1.08]), 1e-4
    growth = (MODEL.price(times + h, strikes) - MODEL.price(times - h, strikes)) / (2 * h)
    density = (
        MODEL.price(times, strikes + h) - 2 * MODEL.price(times, strikes) + MODEL.price(times, strikes - h)
    ) / h**2
    assert MODEL.local_vol(times, strikes) == pytest.approx(np.sqrt(2 * growth / density) / strikes, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("expiry", "steps"), [(1 / 12, 4), (0.25, 13)])
def test_inner_paths_reprice_the_smile(smile_gaps, inner_spots, expiry, steps):
    family, params = (
        Family(sc.LocalVol, (0.1, 1, 2)),
        np.array([[0.03, 0.06, 0.04, 1.2, -0.7, 0.45], [0.02, 0.01, 0.01, 0.8, 0.3, 0.5]]),
    )
    for row, spots in zip(
        params, inner_spots(family, params, np.linspace(3, 3 + expiry, steps + 1), 2**19), strict=True
    ):
        assert smile_gaps(family.build(row), expiry, spots).max() < 15


def test_paths_keep_their_place_on_the_surface_between_calls():
    dynamics, whole = Family(sc.LocalVol, (0.1, 1)).dynamics(np.array([[0.03, 0.06, 1.2, -0.7, 0.45]]))
    parts, times = whole.copy(), np.linspace(0, 0.2, 11)
    normals = np.random.default_rng(0).standard_normal((2, 1, 10, 16), np.float32)
    dynamics.advance(whole, times, normals, np.empty_like(normals[0]))
    for first in (0, 5):
        parts[:, 0] = 0
        dynamics.advance(
            parts,
            times[first : first + 6],
            normals[:, :, first : first + 5].copy(),
            np.empty((1, 5, 16), np.float32),
        )
    assert (parts[:, 1:] == whole[:, 1:]).all()


@pytest.mark.slow
def test_a_fit_has_an_atm_variance_per_expiry():
    grid = sc.Grid([0.1, 1, 2], moneyness=[0.8, 0.9, 1, 1.1])
    fit = sc.Solver(sc.LocalVol).fit(MODEL.surface(grid)[None], grid)
    assert fit.params[0] == pytest.approx([0.03, 0.06, 0.04, 1.2, -0.7, 0.45], rel=1e-6)


def test_it_drives_no_scenario():
    with pytest.raises(sc.InputError, match="pricing model"):
        next(sc.Scenario(MODEL, [1.0]).steps(4))
