import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from known_history import history, normals

import simcal as sc
from simcal.calibration.monitor import excess_errors
from simcal.calibration.training.direct_training import guided_examples
from simcal.calibration.training.market_surfaces import market_surfaces
from simcal.nets.storage import SHIPPED, shipped
from simcal.nets.training import silent

GRID = sc.Grid.of("default")
WORLDS = [
    sc.RoughBergomi(0.05, 2.1, -0.85, 0.09),
    sc.Bergomi(0.03, 2.4, -0.6, 3),
    sc.Heston(0.05, 2, 0.04, 0.7, -0.6),
]
FAMILIES = [(sc.Heston, "flat")] + [
    (kind, curve) for kind in (sc.RoughBergomi, sc.Bergomi) for curve in ("flat", "piecewise")
]


def nodes(world, count, grid=GRID):
    return np.concatenate(
        [step.implied_vol for step in sc.Scenario(world, [0.3, 1, 5], seed=9, grid=grid).steps(count)]
    )


@pytest.mark.slow
def test_the_heston_net_is_as_good_as_the_solver_on_rough_nodes():
    calibrator, vols = sc.DirectNet(sc.Heston), nodes(WORLDS[0], 300)
    fit = calibrator.fit(vols, GRID)
    excess = excess_errors(calibrator, vols, GRID, fit.params)
    assert excess["best_error"].mean() > 15
    assert excess["excess_error"].mean() <= 0.5
    assert np.percentile(excess["excess_error"], 99) <= 3
    assert (fit.status == sc.Status.REPAIRED).mean() < 0.005
    noisy = calibrator.fit(vols * np.random.default_rng(0).normal(1, 0.005, vols.shape), GRID)
    assert excess_errors(calibrator, vols, GRID, noisy.params)["excess_error"].mean() <= 1.5


@pytest.mark.slow
@pytest.mark.parametrize("grid", ["default", "long"])
@pytest.mark.parametrize(("model", "curve"), FAMILIES)
def test_every_shipped_net_on_every_models_nodes(model, curve, grid):
    calibrator, grid = sc.DirectNet(model, curve=curve), sc.Grid.of(grid)
    for world in WORLDS:
        fit = calibrator.fit(vols := nodes(world, 16, grid), grid)
        assert excess_errors(calibrator, vols, grid, fit.params, exact=False)["excess_error"].mean() <= 2
        assert (fit.status == sc.Status.REPAIRED).mean() < 0.2


@pytest.fixture(scope="module")
def real_world():
    return sc.Historical.fit(history(normals(1500, 1)))


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(file.stem for file in SHIPPED.glob("direct-*")))
def test_every_shipped_net_is_at_home_on_real_world_nodes(name, real_world):
    about = shipped(name).about
    net, grid = sc.DirectNet(sc.find_model(about["model"]), curve=about["curve"]), sc.Grid(**about["grid"])
    vols = nodes(real_world, 64, grid)
    fit, unchecked = (
        net.fit(vols, grid),
        sc.DirectNet(net.model, curve=net.curve, check=False).fit(vols, grid),
    )
    assert ((fit.status == sc.Status.REPAIRED) | (fit.params != unchecked.params).any(axis=1)).mean() <= 0.03
    excess = excess_errors(net, vols[::24], grid, fit.params[::24], exact=False)["excess_error"]
    assert excess.mean() <= (0.5 if net.model is sc.Bates else 0.2)


@pytest.mark.parametrize(
    "grid",
    ["long", "paper", sc.Grid(["1M", "1Y"], delta=[-0.1, -0.25, 0.5, 0.25])],
    ids=["z", "strike", "delta"],
)
def test_market_surfaces_are_seeded_and_skewed_on_any_grid(grid):
    grid = sc.Grid.of(grid)
    first, again = (market_surfaces(400, grid, np.random.default_rng(3)) for _ in range(2))
    assert np.array_equal(first, again)
    assert len(first) > 300
    vols = first.reshape(-1, *grid.shape)
    assert 0.15 < np.median(vols) < 0.3
    assert vols.min() > 0
    assert (vols[..., 0] > vols[..., grid.shape[1] // 2]).mean() > 0.95


def test_labels_from_a_nets_guesses_are_the_best_fits_even_if_some_guesses_are_wild():
    vols, space = nodes(WORLDS[0], 8), sc.Solver(sc.Heston).space(GRID.expiries)
    guesses = sc.DirectNet(sc.Heston, check=False).fit(vols, GRID).params * 1.01
    guesses[0], guesses[1] = np.nan, [4, 90, 1e-4, 40, 0.99]
    labels = guided_examples(vols.reshape(len(vols), -1), guesses, GRID, space, None, silent)
    best = sc.Solver(sc.Heston, starts=4).fit(labels.vols.reshape(vols.shape), GRID)
    assert labels.errors == pytest.approx(best.fit_error, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "world",
    [
        sc.Heston(0.04, 0.3, 0.04, 1.5, -0.7),
        sc.Heston(0.04, 0.3, 0.04, 1.5, 0.5),
        sc.Heston(0.19, 15.7, 0.075, 3.4, -0.51),
    ],
)
def test_no_poor_fit_to_an_extreme_heston_node_is_accepted(world):
    calibrator, vols = sc.DirectNet(sc.Heston), nodes(world, 100)
    excess = excess_errors(calibrator, vols, GRID, calibrator.fit(vols, GRID).params)["excess_error"]
    assert excess.max() < 10
    assert excess.mean() < 2


def test_shipped_nets_are_small():
    assert 0 < sum(file.stat().st_size for file in SHIPPED.iterdir()) < 8e6


def test_hostile_surfaces_are_repaired_or_fail_and_spoil_no_other():
    vols = np.repeat(nodes(WORLDS[0], 1)[:1], 10, axis=0)
    vols[1] = vols[1, :, ::-1]
    vols[2, 3, 2] *= 2
    vols[3, :, ::2] = np.nan
    vols[4, 2] *= 0.5
    vols[5] *= 100
    vols[6], vols[7, 0, 0], vols[8, 0, 0] = np.nan, -0.2, np.inf
    fit, best = sc.DirectNet(sc.Heston).fit(vols, GRID), sc.Solver(sc.Heston, starts=24).fit(vols, GRID)
    expected = ["GOOD", "REPAIRED", "REPAIRED", "GOOD", "REPAIRED", *["FAILED"] * 4, "GOOD"]
    assert [sc.Status(code).name for code in fit.status] == expected
    assert fit.fit_error[1:5] == pytest.approx(best.fit_error[1:5], rel=1e-3)
    assert np.isnan(fit.params[5:9]).all()
    assert (fit.params[0] == fit.params[9]).all()


@given(st.permutations(range(21)), st.integers(1, 21))
def test_a_result_does_not_depend_on_order_or_neighbours(order, count):
    vols, calibrator = nodes(WORLDS[0], 7), sc.DirectNet(sc.Heston)
    vols[::5, 2, 2] = np.nan
    for whole, part in zip(
        calibrator.fit(vols, GRID), calibrator.fit(vols[order[:count]], GRID), strict=True
    ):
        assert (whole[order[:count]] == part).all()


@pytest.mark.parametrize("options", [{"fixed": {"kappa": 0.7}}, {"bounds": {"rho": (-0.55, 0)}}])
def test_fixed_parameters_and_bounds_hold(options):
    vols = nodes(WORLDS[0], 5)
    fit, best = (kind(sc.Heston, **options).fit(vols, GRID) for kind in (sc.DirectNet, sc.Solver))
    held = 1 if "fixed" in options else 4
    assert (fit.params[:, held] == best.params[:, held]).all()
    assert fit.fit_error == pytest.approx(best.fit_error, abs=6e-4)


def test_without_its_check_the_net_says_so():
    fit = sc.DirectNet(sc.Heston, check=False).fit(nodes(WORLDS[0], 2), GRID)
    assert (fit.status == sc.Status.UNCHECKED).all()
    assert np.isnan(fit.fit_error).all()


def test_a_given_net_refuses_other_grids_and_weights_and_names_the_command():
    net = SHIPPED / "direct-heston-default.safetensors"
    with pytest.raises(
        sc.InputError, match=r"simcal train --model heston --expiries=0\.5,1 --z=-1,0,1 --out"
    ):
        sc.DirectNet(sc.Heston, net=net).fit(np.full((1, 2, 3), 0.2), sc.Grid([0.5, 1], z=[-1, 0, 1]))
    with pytest.raises(sc.InputError, match="simcal train --model heston --grid default --weights vega"):
        sc.DirectNet(sc.Heston, net=net, weights="vega").fit(nodes(WORLDS[0], 1), GRID)
    with pytest.raises(sc.InputError, match="trained for model = heston"):
        sc.DirectNet(sc.Bergomi, net=SHIPPED / "direct-heston-default.safetensors").fit(
            nodes(WORLDS[0], 1), GRID
        )


def test_the_backtest_tells_a_frozen_model_from_a_good_fit():
    reports = {}
    for calibrator in (sc.DirectNet(sc.Heston), sc.Frozen(sc.Heston)):
        run = sc.simulate(WORLDS[0], times=[0.5, 1], paths=200, seed=1, calibrator=calibrator)
        reports[type(calibrator)] = sc.backtest(run, calibrator, nodes=10)
    assert reports[sc.DirectNet].excess_error.dims == ("time",)
    assert (abs(reports[sc.DirectNet].excess_error) < 0.5).all()
    assert (reports[sc.Frozen].excess_error > 100).all()
