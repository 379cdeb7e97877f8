"""Running, storing and training nets. Training needs TensorFlow."""

import pickle
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
from typer.testing import CliRunner

import simcal as sc
from simcal.calibration.train import recovered
from simcal.calibration.training_sets import own_surfaces
from simcal.cli.main import app
from simcal.models.family import Family
from simcal.nets.paper import direct_widths, zca
from simcal.nets.storage import SHIPPED, net_hash

SMALL = sc.Grid([0.25, 1, 3], moneyness=[0.8, 0.9, 1, 1.1])
ROUGH = sc.RoughBergomi(0.04, 1.5, -0.7, 0.15)


@pytest.fixture
def keras():
    return pytest.importorskip("tensorflow").keras


def test_a_saved_net_comes_back_whole(tmp_path):
    net = sc.load_net(SHIPPED / "direct-heston-default.safetensors")
    sc.save_net(net, file := tmp_path / "net.safetensors")
    assert net_hash(sc.load_net(file)) == net_hash(net)
    vols = sc.Heston(0.04, 1.5, 0.06, 0.5, -0.7).surface()[None]
    fit = sc.DirectNet(sc.Heston, net=file, check=False).fit(vols, "default")
    assert sc.Heston(*fit.params[0]).surface() == pytest.approx(vols[0], abs=5e-4)
    with pytest.raises(sc.InputError, match="exists"):
        sc.save_net(net, file)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-9], "truncated"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "altered"),
        (lambda data: data.replace(b"heston", b"hestom"), "altered"),
        (lambda data: data.replace(b'"simcal_net":"1"', b'"simcal_net":"7"'), "has net format 7"),
        (lambda _: pickle.dumps(print), "not a simcal net"),
        (lambda _: safetensors.numpy.save({"x": np.zeros(1)}), "not a simcal net"),
    ],
)
def test_a_damaged_net_file_is_refused(tmp_path, damage, message):
    (tmp_path / "net").write_bytes(damage((SHIPPED / "direct-heston-default.safetensors").read_bytes()))
    with pytest.raises(sc.InputError, match=message):
        sc.load_net(tmp_path / "net")


def test_the_papers_direct_net_has_its_11274_weights():
    widths = [88, *direct_widths(88, 11)]
    assert sum((a + 1) * b for a, b in zip(widths, widths[1:], strict=False)) == 11_274  # noqa: RUF007


def test_zca_whitens_and_is_symmetric():
    rows = np.random.default_rng(0).random((500, 6)).cumsum(axis=1)
    matrix, offset = zca(rows)
    assert np.cov((rows @ matrix + offset).T) == pytest.approx(np.eye(6), abs=1e-9)
    assert matrix == pytest.approx(matrix.T)


@pytest.mark.slow
@pytest.mark.parametrize("activations", [("silu", "elu", "selu"), ("tanh",)])
def test_a_wrapped_keras_model_gives_its_own_outputs(keras, activations):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(19, name) for name in activations]
    model = keras.Sequential([keras.Input((72,)), *layers, keras.layers.Dropout(0.5), keras.layers.Dense(5)])
    vols = next(sc.Scenario(ROUGH, [1]).steps(37)).implied_vol

    def scaled(outputs):
        return np.array([0.04, 2, 0.04, 0.5, -0.5]) * np.exp(0.1 * np.asarray(outputs))

    calibrator = sc.KerasCalibrator(sc.Heston, model, before=np.log, after=scaled)
    assert isinstance(calibrator.net, sc.Network) == ("tanh" not in activations)
    fit = calibrator.fit(vols, sc.Grid.of("default"))
    assert fit.params == pytest.approx(scaled(model(np.log(vols.reshape(37, -1)))), rel=1e-5)


@pytest.mark.slow
def test_a_direct_net_for_a_users_grid_and_weights(keras, tmp_path):
    grid, file = sc.Grid([0.25, 1, 3], z=[-2, -1, 0, 1]), tmp_path / "net.safetensors"
    words = "train --expiries=0.25,1,3 --z=-2,-1,0,1 --weights vega --fix kappa=2"
    words += " --examples 1000 --steps 300 --out"
    result = CliRunner().invoke(app, [*words.split(), str(file)])
    assert "mean excess error" in result.stdout, result.exception
    vols, options = (
        next(sc.Scenario(ROUGH, [1], grid=grid).steps(200)).implied_vol,
        {"weights": "vega", "fixed": {"kappa": 2}},
    )
    fit, best = (
        sc.DirectNet(sc.Heston, net=file, **options).fit(vols, grid),
        sc.Solver(sc.Heston, **options).fit(vols, grid),
    )
    assert (fit.status == sc.Status.GOOD).mean() > 0.9
    assert (fit.fit_error - best.fit_error).mean() < 1e-4
    with pytest.raises(sc.InputError, match="trained for weights = vega"):
        sc.DirectNet(sc.Heston, net=file).fit(vols, grid)
    with pytest.raises(sc.InputError, match=r"trained with .*kappa"):
        sc.DirectNet(sc.Heston, net=file, weights="vega").fit(vols, grid)


@pytest.mark.slow
def test_training_is_seeded(keras):
    scenario = sc.Scenario(ROUGH, [0.5, 1])
    nets = [
        sc.train(sc.Heston, grid=SMALL, scenario=scenario, examples=200, steps=25, seed=seed)
        for seed in (1, 1, 2)
    ]
    assert net_hash(nets[0]) == net_hash(nets[1])
    assert (nets[0].matrices[1] != nets[2].matrices[1]).all()


def quick_rows(space, count):
    """`own_surfaces`, less the few that lie outside the surrogate's domain and would take Monte Carlo."""
    with mock.patch.object(Family, "reference_surfaces", return_value=np.nan):
        return own_surfaces(space, SMALL, count, np.random.default_rng(0))


@pytest.fixture(scope="module")
def training_and_fresh_rows():
    """Some of the fresh surfaces take Monte Carlo."""
    space = sc.Solver(sc.RoughBergomi).space(SMALL.expiries)
    return quick_rows(space, 2000), own_surfaces(space, SMALL, 200, np.random.default_rng(1))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["simcal", "paper"])
@pytest.mark.parametrize("kind", ["direct", "surrogate"])
def test_each_recipe_learns_from_files(keras, training_and_fresh_rows, tmp_path, kind, recipe):
    (params, vols), (fresh, surfaces) = training_and_fresh_rows
    titles = ",".join(f"maturity{t}_strike{k}" for t in SMALL.expiries for k in SMALL.strikes)
    files, out = [str(tmp_path / name) for name in ("params.csv", "vols.csv")], tmp_path / "net"
    np.savetxt(files[0], params[:, ::-1], delimiter=",", header="H,rho,nu,xi_0", comments="")
    np.savetxt(files[1], vols.reshape(len(vols), -1), delimiter=",", header=titles, comments="")
    words = f"train --model rough-bergomi --kind {kind} --recipe {recipe}"
    words += f" --steps {2500 if recipe == 'paper' else 300}"
    result = CliRunner().invoke(app, [*words.split(), "--files", *files, "--out", str(out)])
    assert result.exit_code == 0, result.exception
    net = sc.load_net(out)
    errors = (recovered(net, surfaces) - fresh) / np.ptp(params, axis=0)
    assert np.sqrt(np.mean(errors**2)) < 0.12  # guessing gives 0.29
    calibrator = (
        sc.DirectNet(sc.RoughBergomi, net=net) if kind == "direct" else sc.Solver(sc.RoughBergomi, pricer=out)
    )
    assert calibrator.fit(ROUGH.surface(SMALL)[None], SMALL).fit_error < (
        10e-4 if kind == "direct" else 30e-4
    )


@pytest.mark.slow
def test_a_net_learns_a_curve_from_few_rows_and_is_stored_whole(keras, tmp_path):
    space = sc.Solver(sc.RoughBergomi, curve="piecewise").space(SMALL.expiries)
    params, vols = quick_rows(space, 1200)
    net = sc.train(sc.RoughBergomi, grid=SMALL, curve="piecewise", data=(params[200:], vols[200:]), steps=300)
    sc.save_net(net, file := tmp_path / "net")
    found = recovered(sc.load_net(file), vols[:200])
    assert np.array_equal(found, recovered(net, vols[:200]))
    errors = (found - params[:200]) / np.ptp(params, axis=0)
    assert np.sqrt(np.mean(errors[:, :3] ** 2)) < 0.05  # of the pieces, where guessing gives 0.29


@pytest.mark.parametrize(("model", "curve"), [(sc.Heston, "flat"), (sc.LocalVol, "flat"), (sc.Bergomi, 2)])
def test_the_command_in_a_refusal_trains_for_that_job(model, curve, monkeypatch, tmp_path):
    grid, jobs = sc.Grid([0.25, 1, 2, 3], delta=[-0.25, 0.5, 0.25]), []
    net = sc.load_net(SHIPPED / "direct-heston-default.safetensors")
    with pytest.raises(sc.InputError, match="simcal train") as refusal:
        sc.DirectNet(model, curve=curve, net=net).fit(np.full((1, *grid.shape), 0.2), grid)
    monkeypatch.setattr(
        "simcal.calibration.train.train",
        lambda model, **job: jobs.append((model, job["curve"], job["grid"])) or net,
    )
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, str(refusal.value).partition("with: simcal ")[2])
    assert jobs == [(model, curve, grid)], result.output
