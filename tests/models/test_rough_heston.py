import dataclasses

import numpy as np
import pytest
import QuantLib as ql
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import gamma

import simcal as sc
from simcal.models.family import Family
from simcal.models.rough_heston.paths import exponentials

MODEL = sc.RoughHeston(0.04, 0.3, -0.7, 0.1)
Z = np.linspace(-2.5, 1.5, 5)


def mittag_leffler(alpha, beta, x):
    powers = np.arange(120)
    return (np.asarray(x)[..., None] ** powers / gamma(alpha * powers + beta)).sum(axis=-1)


def adams(v0, model):
    def engine(*market):
        process = ql.HestonProcess(*market, v0, max(model.kappa, 1e-9), 0.04, model.sigma, model.rho)
        return ql.AnalyticRoughHestonEngine(ql.RoughHestonModel(process, model.hurst), 128, 512)

    return engine


@pytest.mark.parametrize(
    ("hurst", "kappa", "days"), [(0.03, 0, 7), (0.03, 1, 1825), (0.1, 0.3, 91), (0.35, 2, 730)]
)
def test_vols_against_quantlib(quantlib_vols, hurst, kappa, days):
    model, expiry = dataclasses.replace(MODEL, hurst=hurst, kappa=kappa), days / 365
    strikes = np.exp(Z * model.implied_vol(expiry, 1) * np.sqrt(expiry))
    assert model.implied_vol(expiry, strikes) == pytest.approx(
        quantlib_vols(adams(0.04, model), days, strikes), abs=0.2e-4
    )


def test_a_curve_against_quantlibs_own_forward_variance(quantlib_vols):
    """With v0 = 0.02 and theta = 0.04, the forward variance is a Mittag-Leffler function."""
    ends = np.linspace(0, 1, 401)[1:] ** 2
    totals = 0.04 * ends - 0.02 * ends * mittag_leffler(0.6, 2, -1.5 * ends**0.6)
    model = dataclasses.replace(MODEL, xi=sc.Curve.from_averages(ends, totals / ends), kappa=1.5)
    strikes = np.exp(0.17 * Z)
    assert model.implied_vol(1, strikes) == pytest.approx(
        quantlib_vols(adams(0.02, model), 365, strikes), abs=0.2e-4
    )


@given(st.floats(0.002, 0.5), st.floats(0, 2), st.floats(-0.95, 0.8), st.floats(0, 8))
def test_at_one_half_it_is_heston(xi, sigma, rho, kappa):
    grid = sc.Grid([7 / 365, 0.5, 5], z=[-4, -2.5, 0, 1.5, 3])
    wanted = sc.Heston(xi, kappa, xi, sigma, rho).surface(grid)
    assert sc.RoughHeston(xi, sigma, rho, 0.5, kappa).surface(grid) == pytest.approx(wanted, rel=2e-4)


@given(st.floats(0.001, 0.5), st.floats(0, 2))
def test_the_exponentials_follow_the_kernel(hurst, kappa):
    (rates,), (weights,) = exponentials(np.array([hurst]), np.array([kappa]))
    alpha, times = hurst + 0.5, np.geomspace(1e-3, 2, 12)
    found = (weights * -np.expm1(-np.outer(times, rates)) / rates).sum(axis=1)
    assert found == pytest.approx(
        times**alpha * mittag_leffler(alpha, alpha + 1, -kappa * times**alpha), rel=3e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [MODEL, sc.RoughHeston(sc.Curve([0.05, 1], [0.03, 0.05]), 0.4, -0.9, 0.03, 1)]
)
def test_paths_reprice_the_smile(smile_gaps, model):
    step = next(sc.Scenario(model, [1 / 12], seed=1).steps(1_000_000))
    assert smile_gaps(model, 1 / 12, step.spot / step.forward).max() < 15


@pytest.mark.slow
def test_inner_paths_have_their_own_parameters(smile_gaps, inner_spots):
    family = Family(sc.RoughHeston, extra=("kappa",))
    params = np.array([[0.03, 0.3, -0.7, 0.1, 0], [0.04, 0.6, -0.3, 0.4, 3]])
    for row, spots in zip(params, inner_spots(family, params, np.linspace(2, 2.25, 20), 2**18), strict=True):
        assert smile_gaps(family.build(row), 0.25, spots).max() < 15


@pytest.mark.parametrize("xi", [0.005, 0.04])
def test_the_spot_loading_is_the_steps_covariance(xi):
    process = dataclasses.replace(MODEL, xi=xi).process(np.array([0, 0.004]))
    state, normals = (
        process.start(2**14),
        np.random.default_rng(0).standard_normal((2, 2**14, 1, 16), np.float32),
    )
    loading = process.spot_loading(state, 0)[0, 0]
    process.advance(state, range(1), *normals, 0, np.empty((2**14, 0, 16), np.float32))
    assert np.mean(state[:, 0] * normals[0, :, 0]) == pytest.approx(loading, rel=0.02)


def test_a_curve_that_the_variance_cannot_follow_is_refused():
    steep = dataclasses.replace(MODEL, xi=sc.Curve([0.5, 2], [0.09, 0.03]))
    with pytest.raises(sc.InputError, match="falls faster"):
        sc.Scenario(steep, [1.0])
    calm = next(sc.Scenario(dataclasses.replace(steep, sigma=0.05), [1.0]).steps(4096))
    assert calm.variance.mean() == pytest.approx(0.03, rel=0.02)
    with pytest.raises(sc.InputError, match="flat curve"):
        Family(sc.RoughHeston, (0.5, 2)).dynamics(np.array([[0.09, 0.03, 0.3, -0.7, 0.1]]))


@pytest.mark.slow
def test_node_surfaces_are_those_of_the_nodes_curves():
    step = next(sc.Scenario(dataclasses.replace(MODEL, kappa=0.3), [2.0], seed=3).steps(12))
    exact = np.array([step["underlying"].model(row).surface() for row in range(12)])
    assert exact[:, 0, 5].max() > 3 * exact[:, 0, 5].min()
    assert np.sqrt(np.mean((step.implied_vol - exact) ** 2)) < 3e-4


def test_strikes_beyond_the_surrogate_come_from_the_reference_pricer():
    step = next(sc.Scenario(MODEL, [1.0], seed=3, grid="paper").steps(3))
    exact = np.array([step["underlying"].model(row).surface("paper") for row in range(3)])
    assert step.implied_vol == pytest.approx(exact, rel=0.01)


@pytest.mark.slow
def test_the_solver_recovers_the_parameters():
    model = dataclasses.replace(MODEL, kappa=0.8)
    solver = sc.Solver(sc.RoughHeston, pricer="exact", bounds={"kappa": (0, 5)})
    assert solver.fit(model.surface()[None], "default").params[0] == pytest.approx(
        [0.04, 0.3, -0.7, 0.1, 0.8], rel=5e-3
    )
