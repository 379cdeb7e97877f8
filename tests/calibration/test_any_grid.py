"""The direct net without training: other grids, holes, weights and options."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

import simcal as sc
from simcal.calibration.monitor import excess_errors

ROUGH, HESTON = sc.RoughBergomi(0.05, 2.1, -0.85, 0.09), sc.Heston(0.04, 1.5, 0.06, 0.5, -0.7)
DEFAULT = sc.Grid.of("default")
DELTA = sc.Grid(["1M", "3M", "6M", "1Y", "2Y", "5Y"], delta=[-0.1, -0.25, 0.5, 0.25, 0.1])
GRIDS = [
    DELTA,
    sc.Grid(["1W", "1M", "6M", "18M"], z=[-3, -1.2, -0.5, 0, 0.7, 2]),
    sc.Grid([0.1, 0.25, 1, 2, 4], moneyness=[0.7, 0.85, 0.97, 1.03, 1.1, 1.3]),
]


def nodes(grid, count=20, world=ROUGH, holes=0.1):
    steps = sc.Scenario(world, [0.3, 1, 5], seed=4, grid=grid).steps(count)
    vols = np.concatenate([step.implied_vol for step in steps])
    return np.where(np.random.default_rng(1).random(vols.shape) < holes, np.nan, vols)


def assert_best_fits(calibrator, vols, grid):
    fit = calibrator.fit(vols, grid)
    figures = excess_errors(calibrator, vols, grid, fit.params, exact=calibrator.model is sc.Heston)
    assert figures["excess_error"].mean() <= 0.5
    assert figures["excess_error"].max() <= 5
    return fit


@pytest.mark.slow
@pytest.mark.parametrize("weights", [None, "vega"])
@pytest.mark.parametrize("grid", GRIDS)
def test_any_grid_with_holes_gets_the_best_fit_without_the_solver(grid, weights):
    fit = assert_best_fits(sc.DirectNet(sc.Heston, weights=weights), nodes(grid), grid)
    assert (fit.status == sc.Status.REPAIRED).mean() < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (sc.Heston, {"weights": np.array([1, 1, 1, 0, 0, 0])[:, None]}),
        (sc.Heston, {"weights": "atm", "fixed": {"kappa": 1}, "bounds": {"rho": (-0.7, 0)}}),
        (sc.RoughBergomi, {"curve": "piecewise", "bounds": {"beta": (0, 3)}}),
        (sc.Bergomi, {"curve": 3}),
    ],
)
def test_options_need_no_training(model, options):
    assert_best_fits(sc.DirectNet(model, **options), nodes(DELTA, 4), DELTA)


@pytest.mark.slow
@pytest.mark.parametrize("grid", ["default", "paper"])
def test_heston_nodes_with_no_variance_left_need_no_fourier_pricer(grid, monkeypatch):
    grid = sc.Grid.of(grid)
    vols = nodes(grid, world=sc.Heston(0.04, 0.5, 0.04, 1, -0.9), holes=0)
    assert np.median(vols[:, 0, 5]) < 0.03
    calibrator = sc.DirectNet(sc.Heston)
    monkeypatch.setattr(calibrator._solver, "fit_from", pytest.fail)
    fit = calibrator.fit(vols, grid)
    assert excess_errors(calibrator, vols, grid, fit.params)["excess_error"].mean() <= 1.5


@given(st.permutations(range(21)), st.integers(1, 21))
def test_a_result_does_not_depend_on_order_or_neighbours(order, count):
    vols, calibrator = nodes(GRIDS[2], 7, holes=0.3), sc.DirectNet(sc.Heston, weights="vega")
    vols[::2, -1] = np.nan
    whole, part = calibrator.fit(vols, GRIDS[2]), calibrator.fit(vols[order[:count]], GRIDS[2])
    assert all(np.array_equal(a[order[:count]], b) for a, b in zip(whole, part, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [sc.DirectNet, sc.Solver, sc.LeastSquares])
def test_a_masked_vol_is_missing_whatever_lies_under_the_mask(kind):
    vols = nodes(DEFAULT, 1)
    masked = np.ma.masked_array(np.nan_to_num(vols, nan=0.9), np.isnan(vols))
    expected = kind(sc.Heston).fit(vols, DEFAULT).params
    assert (kind(sc.Heston).fit(masked, DEFAULT).params == expected).all()
    assert (sc.Recalibration(kind(sc.Heston)).step(masked).params == expected).all()
    assert (sc.Recalibration(kind(sc.Heston), today=masked[0]).day0.params == expected[0]).all()


@pytest.mark.parametrize("model", [HESTON, sc.Heston(0.001, 0.5, 0.04, 1, -0.9), sc.Heston(1, 1, 1, 1, 0.3)])
def test_a_surface_by_delta_has_those_black_deltas(model):
    vols, times = model.surface(DELTA), np.array([1, 3, 6, 12, 24, 60])[:, None] / 12
    strikes = np.exp(DELTA.log_strikes(vols))
    assert model.implied_vol(times, strikes) == pytest.approx(vols, abs=5e-5)
    deltas = norm.cdf((0.5 * vols**2 * times - np.log(strikes)) / (vols * np.sqrt(times)))
    assert deltas == pytest.approx(np.tile([0.9, 0.75, 0.5, 0.25, 0.1], (6, 1)))


def test_labelled_surfaces_by_tenor_and_call_delta():
    coords = {"expiry": ["1M", "3M", "6M", "1Y", "2Y", "5Y"], "delta": [0.1, 0.25, 0.5, 0.75, 0.9]}
    fit = sc.DirectNet(sc.Heston).calibrate(xr.DataArray(HESTON.surface(DELTA)[:, ::-1], coords))
    assert fit.params.values == pytest.approx(HESTON.params, rel=0.01)
    run = sc.simulate(HESTON, times=[1], paths=5, grid=DELTA, calibrator=sc.DirectNet(sc.Heston))
    assert run.params.sel(param="rho").values == pytest.approx(-0.7, abs=0.01)


def test_surfaces_that_cannot_be_fitted_fail_alone():
    vols = np.repeat(HESTON.surface(DELTA)[None], 6, axis=0)
    vols[1], vols[2, 1:], vols[2, 0, 0], vols[3, 0, 0], vols[4] = np.nan, np.nan, np.nan, -0.1, 100 * vols[4]
    calibrator = sc.DirectNet(sc.Heston)
    assert calibrator.fit(vols, DELTA).status.tolist() == [1, 4, 4, 4, 4, 1]
    assert calibrator.fit(vols[:0], DELTA).params.shape == (0, 5)


@pytest.mark.parametrize(
    ("expiries", "strikes", "message"),
    [
        (["1M", "soon"], {"z": [0]}, "or a tenor such as 2W or 3M, not 'soon'"),
        (["1Y", "12M"], {"z": [0]}, "strictly increasing"),
        ([1], {"delta": [25, 50]}, "between 0.0001 and 0.9999"),
        ([1], {"delta": [-0.25, -0.1, 0.25]}, "in order of strike"),
        ([1], {"delta": [0.5], "z": [0]}, "only one of them"),
    ],
)
def test_bad_grids_are_named(expiries, strikes, message):
    with pytest.raises(sc.InputError, match=message):
        sc.Grid(expiries, **strikes)


def test_a_slow_job_is_announced_once_with_its_cost():
    vols = nodes(DEFAULT, 7, holes=0) * np.random.default_rng(0).lognormal(0, 0.15, (21, *DEFAULT.shape))
    calibrator = sc.DirectNet(sc.Heston)
    with pytest.warns(
        UserWarning, match=r"100% .* go to the solver: expect about [\d,]+ s per million"
    ) as caught:
        first, second = calibrator.fit(vols, DEFAULT), calibrator.fit(vols, DEFAULT)
    assert len(caught) == 1
    assert (first.params == second.params).all()
