import dataclasses

import numpy as np
import pytest
import QuantLib as ql
from hypothesis import given, settings
from hypothesis import strategies as st

import simcal as sc
from simcal.models.family import Family

MODEL = sc.Bates(0.04, 1.5, 0.05, 0.5, -0.7, 0.5, -0.1, 0.15)
RANGES = [(0.005, 0.2), (0.1, 8), (0.01, 0.2), (0.05, 1.2), (-0.95, 0.5), (0.01, 5), (-0.3, 0.1), (0.01, 0.3)]


@pytest.mark.slow
@settings(max_examples=10)
@given(st.tuples(*(st.floats(*ends) for ends in RANGES)), st.sampled_from([7, 30, 365, 1825]))
def test_vols_against_quantlib(quantlib_vols, params, days):
    model, expiry = sc.Bates(*params), days / 365
    strikes = np.exp(np.linspace(-2.5, 1.5, 5) * model.implied_vol(expiry, 1) * np.sqrt(expiry))
    wanted = quantlib_vols(
        lambda *market: ql.BatesEngine(ql.BatesModel(ql.BatesProcess(*market, *params)), 1e-11, 10**6),
        days,
        strikes,
    )
    assert model.implied_vol(expiry, strikes) == pytest.approx(wanted, abs=0.02e-4)


def test_without_jumps_it_is_heston_in_the_far_wings():
    grid = sc.Grid([0.02, 1, 30], z=[-30, -8, 0, 4, 20])
    still = dataclasses.replace(MODEL, intensity=0)
    assert still.surface(grid) == pytest.approx(sc.Heston(*MODEL.params[:5]).surface(grid), abs=1e-7)


def test_jumps_of_one_size_against_mertons_series():
    from scipy.stats import poisson

    model, strikes, counts = (
        sc.Bates(0.0025, 1, 0.0025, 0, 0, 3, -0.2, 0),
        np.array([0.5, 0.9, 1.2]),
        np.arange(60)[:, None],
    )
    forwards = np.exp(-0.2 * counts - 3 * np.expm1(-0.2))
    wanted = (poisson.pmf(counts, 3) * sc.black_price(0.05, forwards, strikes, 1)).sum(axis=0)
    assert model.price(1, strikes) == pytest.approx(wanted, abs=1e-10)


@pytest.mark.slow
def test_paths_reprice_the_smile(smile_gaps):
    step = next(sc.Scenario(MODEL, [1 / 12], seed=1).steps(1_000_000))
    assert smile_gaps(MODEL, 1 / 12, step.spot / step.forward).max() < 15


@pytest.mark.slow
def test_inner_paths_have_their_own_jumps(smile_gaps, inner_spots):
    params = np.array([MODEL.params, [0.01, 2, 0.02, 0.3, -0.3, 15, 0.03, 0.02]])
    for row, spots in zip(
        params, inner_spots(Family(sc.Bates), params, np.linspace(2, 2.25, 8), 2**19), strict=True
    ):
        assert smile_gaps(sc.Bates(*row), 0.25, spots).max() < 15


def test_a_path_does_not_depend_on_its_block():
    scenario = sc.Scenario(dataclasses.replace(MODEL, intensity=20), [0.3, 1], seed=2)
    whole, part = (list(scenario.steps(paths))[-1].spot for paths in (100, range(37, 60)))
    assert (whole[37:60] == part).all()


@pytest.mark.parametrize("v0", [0.04, 30])
def test_node_surfaces_are_the_nodes_own(v0):
    grid = sc.Grid([0.05, 1], z=[-2.5, 0, 1.5])
    step = next(sc.Scenario(dataclasses.replace(MODEL, v0=v0), [0.1], seed=3, grid=grid).steps(6))
    exact = np.array([step["underlying"].model(row).surface(grid) for row in range(6)])
    assert step.implied_vol == pytest.approx(exact, rel=1e-4)


@pytest.mark.slow
def test_the_solver_recovers_the_parameters():
    assert sc.Solver(sc.Bates).fit(MODEL.surface()[None], "default").params[0] == pytest.approx(
        MODEL.params, rel=1e-4
    )


def test_bounds_hold_a_large_jump_on_a_calm_surface():
    vols = sc.Heston(0.0004, 1, 0.0004, 0.02, -0.5).surface()[None]
    fit = sc.Solver(sc.Bates, bounds={"jump_mean": (-0.5, -0.2)}).fit(vols, "default")
    assert fit.params[0, 6] == -0.2


def test_bad_parameters_are_refused():
    with pytest.raises(sc.InputError, match="intensity"):
        dataclasses.replace(MODEL, intensity=-1)
