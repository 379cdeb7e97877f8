"""What a release wrote opens whole in every later one. Add files for a new format; never replace these."""

import math
import tarfile
from pathlib import Path

import numpy as np
import pytest

import simcal as sc

HERE = Path(__file__).parent


def test_run_format_1(tmp_path):
    with tarfile.open(HERE / "run-format-1.tar.gz") as archive:
        for member in (each for each in archive if each.isfile()):
            (tmp_path / member.name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
    run = sc.open_run(tmp_path).compute()
    assert len(run) == 60
    assert (run.spot[3, 1], run.params[0, 0, 1]) == (102.80876121734464, 1.5030535459518433)
    assert run.cva.item() == 0.07825318942688154
    assert "0.078" in sc.write_report(tmp_path, tmp_path / "report.html").read_text("utf-8")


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
