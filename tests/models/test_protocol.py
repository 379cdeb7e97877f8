"""Models that users write."""

import dataclasses
from dataclasses import dataclass

import cloudpickle
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import poisson
from test_dynamics import Sabr

import simcal as sc
from simcal.models.family import Family

GRID = sc.Grid.of("default")
HESTON = sc.Heston(0.04, 1.5, 0.06, 0.5, -0.7)


@dataclass(frozen=True)
class Smile(sc.Model):
    level: float = sc.parameter(low=0.01, high=2.0, start=0.2)
    skew: float = sc.parameter(low=-1.0, high=1.0, start=0.0)

    def implied_vol(self, expiry, moneyness):
        return self.level * moneyness**self.skew


@pytest.mark.parametrize("model", [Sabr, Smile(0.3, -0.2), HESTON, sc.RoughBergomi(0.04, 1.5, -0.7, 0.15)])
def test_models_conform(model):
    assert sc.check_model(model) is None


def test_the_conformance_check_lists_what_is_broken():
    class Careless(Sabr):
        def implied_vol(self, expiry, moneyness):
            return Sabr(self.alpha, np.mean(self.nu), self.rho).implied_vol(expiry, moneyness)

        def step(self, dt, spot_normal, own_normal):
            return self.alpha * np.sqrt(dt) * spot_normal, {}

    with pytest.raises(AssertionError, match=r"(?s)each row's own vols.*martingale.*reprice its own smile"):
        sc.check_model(Careless(0.3, 0.8, -0.6))


@given(st.floats(0.05, 0.8), st.floats(0.1, 2), st.floats(-0.9, 0.9))
def test_sabr_parameters_come_back(alpha, nu, rho):
    fit = sc.Solver(Sabr).fit(Sabr(alpha, nu, rho).surface()[None], GRID)
    assert fit.params[0] == pytest.approx([alpha, nu, rho], abs=1e-5)


@pytest.mark.parametrize(
    "options", [{}, {"weights": "vega", "bounds": {"rho": (-0.5, 0)}}, {"fixed": {"nu": 1}}]
)
def test_a_users_model_gets_scipys_best_fit(options):
    vols = np.array([HESTON.surface(), 1.5 * HESTON.surface()])
    vols[0, 2, 1] = np.nan
    ours, theirs = (kind(Sabr, **options).fit(vols, GRID) for kind in (sc.Solver, sc.LeastSquares))
    assert ours.fit_error == pytest.approx(theirs.fit_error, rel=1e-5)
    assert sc.check_calibrator(sc.Solver(Sabr, **options)) is None


def test_fields_named_like_rough_bergomis_are_priced_by_their_own_formula():
    @dataclass(frozen=True)
    class RoughBergomi(sc.Model):
        xi: float = sc.parameter(0.001, 1, 0.04)
        eta: float = sc.parameter(0, 5, 1)
        rho: float = sc.parameter(-1, 0, -0.5)
        hurst: float = sc.parameter(0.02, 0.5, 0.1)

        def implied_vol(self, expiry, moneyness):
            return np.sqrt(self.xi) + 0.01 * self.eta * moneyness**self.rho * expiry**self.hurst

    vols = sc.RoughBergomi(0.04, 1.9, -0.8, 0.1).surface()
    run = sc.simulate(HESTON, times=[1], paths=2, calibrator=sc.Solver(RoughBergomi)).compute()
    assert type(sc.fitted_model(run.isel(path=0, time=0))) is RoughBergomi
    fit = sc.Solver(RoughBergomi).fit(vols[None], GRID)
    found = RoughBergomi(*fit.params[0]).implied_vol(GRID.arrays[0][:, None], np.exp(GRID.log_strikes(vols)))
    assert fit.fit_error[0] == pytest.approx(np.sqrt(np.mean((found - vols) ** 2)))
    with pytest.raises(sc.InputError, match="no direct net is shipped for RoughBergomi"):
        sc.DirectNet(RoughBergomi).fit(vols[None], GRID)


def test_a_subclass_that_changes_heston_gets_neither_its_paths_nor_its_pricers():
    class Shifted(sc.Heston):
        def implied_vol(self, expiry, moneyness):
            return super().implied_vol(expiry, moneyness) + 0.05

    model = Shifted(*HESTON.params)
    assert sc.Solver(Shifted).fit(model.surface()[None], GRID).params[0] == pytest.approx(HESTON.params, 1e-4)
    for paths in (lambda: sc.Scenario(model, [1]), lambda: Family(Shifted).dynamics(model.params[None])):
        with pytest.raises(sc.InputError, match="Shifted needs a method `step` of its own"):
            paths()


def test_a_stepped_scenario_has_each_nodes_own_surface_in_any_chunks():
    world = cloudpickle.loads(cloudpickle.dumps(Sabr(0.2, 0.6, -0.6)))
    scenario = sc.Scenario(world, [0.3, 1], seed=3, fixings=[0.5])
    whole, part = (list(scenario.steps(paths))[-1]["underlying"] for paths in (40, range(17, 22)))
    assert (whole.implied_vol[17:22] == part.implied_vol).all()
    assert (whole.fixings[17:22] == part.fixings).all()
    assert whole.model(5) == dataclasses.replace(world, alpha=whole.model(5).alpha)
    assert whole.implied_vol[5] == pytest.approx(whole.model(5).surface(), rel=1e-6)
    assert whole.variance[5] == pytest.approx(whole.model(5).alpha ** 2)


def test_a_model_is_found_through_its_entry_point(tmp_path, monkeypatch):
    (folder := tmp_path / "desk-1.0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: desk\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text(f"[simcal.models]\nsmile = {__name__}:Smile\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert (sc.find_model("Smile"), sc.find_model("rough_bergomi")) == (Smile, sc.RoughBergomi)
    with pytest.raises(sc.InputError, match=r"'heston', .*'smile', not 'other'"):
        sc.find_model("other")


def test_beta_is_fitted_on_request_with_more_parameters_than_a_pack_holds():
    expiries = np.linspace(0.3, 2, 16) ** 2
    grid = sc.Grid(expiries, z=[-2, -1, 0, 1])
    world = sc.RoughBergomi(sc.Curve(expiries, np.linspace(0.03, 0.06, 16)), 1.8, -0.7, 0.2, beta=0.6)
    fit = sc.Solver(sc.RoughBergomi, curve=16, bounds={"beta": (0, 12)}).fit(world.surface(grid)[None], grid)
    assert fit.params[0] == pytest.approx([*world.xi.values, 1.8, -0.7, 0.2, 0.6], rel=5e-3)


def test_mistakes_in_a_model_are_named():
    @dataclass(frozen=True)
    class Undeclared(sc.Model):
        level: float

    class Undecorated(sc.Model):
        level: float = sc.parameter(0, 1, 0.2)

    class Moves(Smile):
        def step(self, dt, spot_normal, own_normal):
            return spot_normal, {"vol": 1}

    for mistake, message in [
        (lambda: sc.Solver(Undeclared), "declare its field level as sc.parameter"),
        (lambda: sc.Solver(Undecorated), "needs the decorator"),
        (lambda: sc.Solver(Smile(0.2, 0)), "must be a class"),
        (lambda: sc.parameter(0, 1, 2), "start must be .* at most 1"),
        (lambda: Smile(0.2, 3), "skew must be .* at most 1"),
        (lambda: Undeclared(1).surface(), "needs a method implied_vol or characteristic_function"),
        (lambda: sc.Scenario(Moves(0.2, 0), [1]), "moves 'vol', which is not a field"),
    ]:
        with pytest.raises(sc.InputError, match=message):
            mistake()


@dataclass(frozen=True)
class Merton(sc.Model):
    vol: float = sc.parameter(0.01, 2, 0.2)
    intensity: float = sc.parameter(0, 5, 0.5)
    jump: float = sc.parameter(-0.5, 0.5, -0.1)

    def characteristic_function(self, u, expiry):
        def exponent(p):
            return 0.5 * (self.vol * p) ** 2 + self.intensity * (np.exp(p * self.jump + 0.005 * p * p) - 1)

        return np.exp(expiry * (exponent(1j * u) - 1j * u * exponent(1)))


def test_a_characteristic_function_stands_in_for_implied_vol():
    model, strikes, jumps = Merton(0.15, 0.8, -0.12), np.array([0.7, 1, 1.2]), np.arange(30)[:, None]
    # Merton's series: Black prices, given the number of jumps.
    forwards = np.exp(jumps * -0.115 - 0.8 * np.expm1(-0.115))
    calls = sc.black_price(np.sqrt(0.15**2 + 0.01 * jumps), forwards, strikes, 1)
    assert model.price(1, strikes) == pytest.approx((poisson.pmf(jumps, 0.8) * calls).sum(axis=0), abs=1e-9)
    assert sc.check_model(model, sc.Grid([0.25, 2], z=[-2, -1, 0, 1])) is None


@dataclass(frozen=True)
class OneAtATime(Smile):
    broadcasts = False

    def implied_vol(self, expiry, moneyness):
        return float(self.level) * moneyness ** float(self.skew)


@pytest.mark.slow
@pytest.mark.parametrize("model", [Smile, OneAtATime])
def test_a_trained_net_gives_the_solvers_fits(model, tmp_path):
    pytest.importorskip("tensorflow")
    grid, file = sc.Grid([0.25, 1], delta=[-0.25, 0.5, 0.25]), tmp_path / "net.safetensors"
    sc.save_net(net := sc.train(model, grid=grid, examples=600, steps=400), file)
    assert ("surrogate" in net.about) == (model is OneAtATime)
    vols = next(sc.Scenario(HESTON, [0.5], grid=grid).steps(40)).implied_vol
    vols[0, 0, 0] = np.nan
    fit, best = sc.DirectNet(model, net=file).fit(vols, grid), sc.Solver(model).fit(vols, grid)
    assert (sc.measure_fit(model, fit.params, vols, grid).fit_error - best.fit_error).mean() < 2e-4
    assert (fit.status == sc.Status.REPAIRED).mean() < 0.3
