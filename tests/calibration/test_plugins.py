import numpy as np
import pytest

import simcal as sc

GRID, ROUGH = sc.Grid.of("default"), sc.RoughBergomi(0.04, 1.9, -0.8, 0.1)


class Level:
    """A user's own calibrator, with no base class."""

    def __init__(self, model=sc.Heston):
        self.model = model

    def fit(self, vols, grid, start=None):
        params = np.tile([0.04, 2, 0.04, 0.5, -0.7], (len(vols), 1))
        params[:, 0] = vols[:, 0, grid.strikes.index(0)] ** 2
        return sc.measure_fit(sc.Heston, params, vols, grid)


@pytest.mark.parametrize("make", [sc.Solver, sc.DirectNet, sc.Frozen, sc.LeastSquares, Level])
def test_calibrators_conform(make):
    assert sc.check_calibrator(make(sc.Heston)) is None


def test_the_conformance_check_lists_what_is_broken():
    class Careless(Level):
        def fit(self, vols, grid, start=None):
            vols[:] = vols.mean(axis=0)
            params, fit_error, status = super().fit(vols, grid)
            return params, 0 * fit_error, status

    with pytest.raises(
        AssertionError, match=r"(?s)arguments unchanged.*repricing error.*other rows.*spoils no other"
    ):
        sc.check_calibrator(Careless())


def test_a_plug_in_is_found_through_its_entry_point(tmp_path, monkeypatch):
    (folder := tmp_path / "desk-1.0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: desk\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text(f"[simcal.calibrators]\nlevel = {__name__}:Level\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert isinstance(sc.find_calibrator("level", sc.Heston), Level)
    with pytest.raises(sc.InputError, match="'direct', 'solver', 'frozen', 'scipy', 'level', not 'other'"):
        sc.find_calibrator("other", sc.Heston)


def test_a_node_that_raises_fails_alone():
    class Brittle(Level):
        def fit(self, vols, grid, start=None):
            if (vols > 3).any():
                raise ZeroDivisionError
            return super().fit(vols, grid)

    fits, vols = sc.Recalibration(Brittle(), GRID, ROUGH.surface()), np.tile(1.1 * ROUGH.surface(), (5, 1, 1))
    vols[3] = 4
    assert fits.step(vols).status.tolist() == [1, 1, 1, sc.Status.FAILED, 1]
    assert (fits.latest[3] == fits.day0.params).all()
    assert fits.latest[2, 0] == pytest.approx(1.21 * fits.day0.params[0, 0])


def test_frozen_keeps_the_day_zero_fit():
    run = sc.simulate(ROUGH, times=[0.5, 1], paths=20, calibrator=sc.Frozen(sc.Heston))[
        ["params", "status"]
    ].compute()
    today = sc.Solver(sc.Heston).fit(ROUGH.surface()[None], GRID).params[0]
    assert run.params.values == pytest.approx(np.broadcast_to(today, (20, 2, 5)), rel=1e-2)
    assert (run.params == run.params[0, 0]).all()
    assert (run.status == sc.Status.FROZEN).all()
    assert sc.fitted_model(run.isel(path=3, time=1)).rho == run.params[0, 0, 4]


def test_scipy_runs_on_a_users_pricer():
    def pricer(params, expiry, moneyness):
        return np.sqrt(params[0]) + 0.1 * params[4] * np.log(moneyness) + 0 * expiry

    grid, held = sc.Grid.of("paper"), {"kappa": 1, "theta": 0.04, "sigma": 0.5}
    fit = sc.LeastSquares(sc.Heston, pricer=pricer, fixed=held).fit(0.3 - 0.04 * grid.arrays[1][None], grid)
    assert fit.params[0] == pytest.approx([0.09, 1, 0.04, 0.5, -0.4], rel=1e-5)


def test_a_plug_in_that_raises_on_no_surfaces_does_not_hang_an_empty_block():
    class Stacking(Level):
        def fit(self, vols, grid, start=None):
            return super().fit(np.stack(list(vols)), grid)

    fit = sc.Recalibration(Stacking(), GRID, ROUGH.surface()).step(np.empty((0, *GRID.shape)))
    assert [part.shape for part in fit] == [(0, 5), (0,), (0,)]


def test_a_fit_may_take_every_kappa_that_the_model_takes():
    model = sc.Heston(0.04, 400, 0.06, 5, -0.7)
    vols = model.surface()[None]
    assert sc.measure_fit(sc.Heston, model.params[None], vols, GRID).fit_error[0] < 2e-4
    fit = sc.Solver(sc.Heston, fixed={"kappa": 400}).fit(vols, GRID)
    assert fit.params[0] == pytest.approx(model.params, rel=1e-2)
