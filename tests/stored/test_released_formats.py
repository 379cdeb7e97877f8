"""What a release wrote opens whole in every later one. Add files for a new format; never replace these."""

import math
import tarfile
from pathlib import Path

import numpy as np
import pytest

import simcal as sc
from simcal.simulation.store.folder import StoredRows

HERE = Path(__file__).parent


def opened(name, folder):
    with tarfile.open(HERE / f"{name}.tar.gz") as archive:
        for member in (each for each in archive if each.isfile()):
            (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return sc.open_run(folder).compute()


@pytest.mark.slow
def test_run_format_1(tmp_path):
    run = opened("run-format-1", tmp_path)
    assert len(run) == 60
    assert (run.spot[3, 1], run.params[0, 0, 1]) == (102.80876121734464, 1.5030535459518433)
    assert run.cva.item() == 0.07825318942688154
    assert "0.078" in sc.write_report(tmp_path, tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("name", "cva"), [("run-format-1-of-0.2.0", 0.012339235487695653), ("run-format-2", 0.012515927770184917)]
)
def test_later_runs(tmp_path, name, cva):
    run = opened(name, tmp_path)
    assert (run.spot[3, 1], run.params[20, 0, 1], run.cva.item()) == (
        81.9714448066549,
        1.5020304918289185,
        cva,
    )


def test_netted_values_format_2(tmp_path):
    stored = StoredRows.of(opened("run-format-2", tmp_path))
    rows = stored.read(np.unique(stored.entries.row), range(32))
    assert (rows.shape, np.nansum(rows)) == ((57, 32), pytest.approx(9180.258914751292, rel=1e-12))


def test_a_run_with_simm_capital_and_limits(tmp_path):
    run = opened("run-format-2-with-simm-and-capital", tmp_path)
    figures = run.mva.item(), run.kva.item(), run.limit_usage.item()
    assert figures == (0.05769355520147311, 0.020542929068977443, 0.0025426542884966173)
    stored = StoredRows.of(run)
    rows = stored.read(np.unique(stored.entries.row), range(32))
    assert (rows.shape, np.nansum(rows)) == ((519, 32), pytest.approx(5527.6794478043175, rel=1e-12))


PUT = sc.European("put", expiry=1, strike=95, option="put")
HEDGE = sc.Forward("hedge", expiry=0.6, strike=100, quantity=0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "trades", "collateral"),
    [
        ("run-format-1", [PUT], None),
        ("run-format-1-of-0.2.0", [PUT, HEDGE], sc.Collateral(threshold=1)),
    ],
)
def test_what_if_compares_like_with_like_on_an_earlier_release(tmp_path, name, trades, collateral):
    run, new = opened(name, tmp_path), sc.European("new", expiry=1, strike=105, option="call")
    world = {
        "model": sc.Heston(0.04, 1.5, 0.06, 0.6, -0.7),
        "times": [0.5, 1],
        "market": sc.Market(rate=0.02),
    }
    terms = [sc.NettingSet("default", sc.Credit(hazard=0.02, recovery=0.4), collateral)]
    books = [
        {"portfolio": sc.Portfolio(each, terms), "calibrator": sc.DirectNet(sc.Heston)}
        for each in (trades, [*trades, new])
    ]
    with pytest.raises(sc.InputError, match=r"as simcal 0\.2\.0 valued it|holds another run"):
        sc.simulate(**world, paths=run.attrs["paths"], **books[0], store=tmp_path)
    expected = [sc.simulate(**world, paths=run.attrs["paths"], **each).cva.values[0] for each in books]
    assert sc.what_if(run, sc.Scenario(**world), [new], **books[0]).cva[:2, 0].values == pytest.approx(
        expected, rel=1e-12
    )
    with pytest.raises(sc.InputError, match="differs from this scenario in markets"):
        sc.what_if(run, sc.Scenario(**world | {"market": sc.Market(rate=0.03)}), [new], **books[0])


def test_net_format_1():
    net = sc.load_net(HERE / "net-format-1.safetensors")
    assert net.about == {"kind": "direct"}
    assert net([[2, 1]]).item() == pytest.approx(0.5 * 4 - math.expm1(-3) + 2, rel=1e-5)


def test_scenario_format_1():
    file = sc.read_scenario(HERE / "scenario-format-1.toml")
    assert (file.paths, file.keep, file.calibrator_name) == (16, ["spot", "params"], "solver")
    assert file.scenario.models["A"].xi == sc.Curve([1, 2], [0.04, 0.05])
    assert file.scenario.markets["A"].forward(1) == pytest.approx(50 * math.exp(0.015))
    assert file.scenario.models["B"].kappa == 2
    assert list(file.fits["B"].quotes.vol) == pytest.approx([0.24, 0.2, 0.175, 0.23, 0.205, 0.185])
    (terms,), (trade,) = file.portfolio.netting_sets, file.portfolio.trades
    assert (terms.collateral.own_threshold, terms.collateral.flows, trade.strike) == (math.inf, "paid", 95)
    assert terms.counterparty.survival(2) == pytest.approx(math.exp(-0.03))


def test_a_direct_net_trained_by_0_1_0_gives_the_parameters_that_it_gave_there():
    then, grid = np.load(HERE / "direct-net-format-1.npz"), sc.Grid([0.25, 1, 3], z=[-2, -1, 0, 1])
    options = {"net": HERE / "direct-net-format-1.safetensors", "weights": "vega", "fixed": {"kappa": 2}}
    fit = sc.DirectNet(sc.Heston, **options).fit(then["vols"], grid)
    assert fit.params[2:] == pytest.approx(then["params"][2:], rel=1e-5)
    # The first has a spike and the second a hole, so searches end them.
    assert fit.params[:2] == pytest.approx(then["params"][:2], rel=5e-3)
