import json
from pathlib import Path

import numpy as np
import pytest
from known_history import history, normals

import simcal as sc

PAST = history(normals(300, 1)).isel(z=slice(2, None, 2))
HEAD = "paths = 256\ntimes = [0.5, 1]\nmarket = { rate = 0.02 }\n"
MODEL = 'model = { name = "heston", v0 = 0.04, kappa = 1.5, theta = 0.06, sigma = 0.6, rho = -0.7 }\n'
BOOK = '[portfolio]\ntrades = [{ id = "call", type = "call", expiry = 1, strike = 100 }]\n'
CREDIT = "netting_sets.default.counterparty = { hazard = 0.02, recovery = 0.4 }\n"
CALL = sc.Portfolio([sc.European("call", expiry=1, strike=100, option="call")])


@pytest.fixture
def files(simcal):
    PAST.to_dataframe().to_csv("history.csv")
    Path("neutral.toml").write_text(HEAD + MODEL + BOOK + CREDIT)
    Path("both.toml").write_text(
        HEAD + MODEL + BOOK + CREDIT + '[real_world]\nhistory = "history.csv"\ndrift = 0.1'
    )


def peak_pfe(model):
    market = sc.Market(rate=0.02, drift=0.1)
    return sc.simulate(model, [0.5, 1], 256, market=market, portfolio=CALL).peak_pfe.values[0]


@pytest.mark.slow
def test_one_file_gives_risk_neutral_xva_and_real_world_pfe(simcal, files):
    neutral, both = (
        json.loads(simcal("run", f"{name}.toml", "--out", name, "--json")) for name in ("neutral", "both")
    )
    assert both["netting_sets"] == neutral["netting_sets"]
    world = sc.Historical.fit(PAST)
    assert both["real_world"]["default"]["peak_pfe"] == pytest.approx(peak_pfe(world), rel=1e-3)
    assert "In the real world" in simcal("run", "both.toml", "--out", "both")
    real = sc.Scenario(world, [1], market=sc.Market(rate=0.02, drift=0.1))
    assert json.loads(simcal("var", "both.toml", "--json"))["data_vars"]["total_var"][
        "data"
    ] == pytest.approx(sc.value_at_risk(real, 256, portfolio=CALL).total_var.item(), rel=1e-3)
    PAST.isel(date=slice(280)).to_dataframe().to_csv("history.csv")
    assert "real world" in simcal("run", "both.toml", "--out", "both", fails=True)


@pytest.mark.slow
def test_a_drift_alone_is_a_real_world(simcal):
    Path("drift.toml").write_text(HEAD + MODEL + BOOK + CREDIT + "[real_world]\ndrift = 0.1")
    run = sc.read_scenario("drift.toml").simulate()
    assert run.real_world_peak_pfe.values[0] == peak_pfe(sc.Heston(0.04, 1.5, 0.06, 0.6, -0.7))
    assert np.isfinite(run.cva)


def test_without_a_model_the_history_is_the_scenario(simcal, files):
    (2 * PAST[["spot"]]).to_dataframe().to_csv("closes.csv")
    tables = '[underlyings]\nA.real_world.history = "history.csv"\nB.real_world.closes = "closes.csv"'
    Path("fitted.toml").write_text(HEAD + tables)
    models = sc.Historical.fit({"A": sc.read_history("history.csv"), "B": sc.read_history("closes.csv")})
    models.save("world.json")
    Path("saved.toml").write_text(HEAD + 'real_world.model = "world.json"\n[underlyings.A]\n[underlyings.B]')
    for name in ("fitted", "saved"):
        assert sc.read_scenario(f"{name}.toml").scenario.models == models
    Path("xva.toml").write_text(HEAD + 'real_world.history = "history.csv"\n' + BOOK + CREDIT)
    assert "XVA is a price" in simcal("run", "xva.toml", fails=True)


def test_check_reads_the_real_world_too(simcal, files):
    PAST.isel(date=slice(50)).to_dataframe().to_csv("history.csv")
    assert "too short to fit" in simcal("check", "both.toml", fails=True)


@pytest.mark.slow
def test_the_backtest_goes_from_the_command_to_the_report(simcal, files):
    options = "--fit-until", "2001-12-15", "--every", "3", "--paths", "200"
    Path("test.json").write_text(
        simcal("backtest", "both.toml", "history.csv", *options, "--json", "--plot", "p.png")
    )
    expected = sc.backtest_history(
        PAST, portfolio=CALL, market=sc.Market(), model=sc.Heston, fit_until="2001-12-15", every=3, paths=200
    )
    found = json.loads(Path("test.json").read_text())["data_vars"]["width"]["data"]
    assert np.array(found) == pytest.approx(expected.width.values, rel=1e-3)
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")
    text = simcal("backtest", "both.toml", "history.csv", *options, "--standard", "--scenarios", "Historical")
    assert "short calendar spread" in text
    simcal("run", "both.toml", "--out", "run.zarr")
    simcal("report", "run.zarr", "--out", "report.html", "--include", "test.json")
    page = Path("report.html").read_text()
    assert all(part in page for part in ("Back-test on history", "risk-neutral, sticky-strike", "Real world"))
