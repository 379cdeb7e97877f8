"""Bad trades set aside, tables as files, and the analyses that start from a stored run."""

import json
import sys
from pathlib import Path

import pandas as pd
import pytest
import xarray as xr

import simcal as sc
from simcal.cli.main import main

pytestmark = pytest.mark.slow
SCENARIO = """
paths = 32
steps_per_year = 12
times = ["6M"]
underlyings.A.model = { name = "heston", v0 = 0.04, kappa = 1, theta = 0.04, sigma = 0, rho = 0 }
market = { spot = 100, rate = 0.02, date = 2025-01-08 }
stresses.crash.spot = -0.2
[portfolio]
file = "trades.csv"
fixings = "closes.csv"
netting_sets.N.counterparty = { cds = { 1Y = 0.012, 5Y = 0.02 }, recovery = 0.4 }
"""
GOOD = """id,type,expiry,strike,netting_set,start,fixings,option,mark
call,european,2025-06-02,100,N,,,call,6
forward,forward,2025-05-02,90,N,,,,
"""
BAD = """=typo,european,2025-06-02,1OO,N,,,call,
call,forward,2025-06-02,100,N,,,,
unfixed,asian,2025-06-02,100,N,2024-06-03,4,call,
too long,forward,2052-06-02,100,N,,,,
"""
NAMES = ["=typo", "call", "unfixed", "too long"]


@pytest.fixture(autouse=True)
def _desk(simcal):
    Path("desk.toml").write_text(SCENARIO)
    Path("trades.csv").write_text(GOOD)
    Path("closes.csv").write_text("date,A\n2025-01-06,99\n2025-01-07,101\n")


@pytest.fixture
def incomplete(monkeypatch, capsys):
    def command(line):
        monkeypatch.setattr(sys, "argv", ["simcal", *line.split()])
        with pytest.raises(SystemExit) as ending:
            main()
        assert ending.value.code == 3
        return capsys.readouterr().out

    return command


def test_one_refusal_lists_the_faults_of_reading_rolling_and_valuing_with_their_rows(simcal):
    Path("trades.csv").write_text(GOOD + BAD)
    for command in ("check", "run", "stress"):
        message = simcal(command, "desk.toml", fails=True)
        assert "4 faults" in message
        assert all(f"trades.csv, row {row}: " in message for row in (4, 5, 6, 7))
    Path("trades.csv").write_text(GOOD + "".join(f"{id},forward,2052-06-02,100,N,,,,\n" for id in "xy"))
    assert "rows 4 to 5: XVA needs a horizon" in simcal("run", "desk.toml", fails=True)


def test_bad_trades_are_left_out_and_named_in_every_output(simcal, incomplete):
    clean = json.loads(simcal("run", "desk.toml", "--set-aside", "--json"))
    Path("trades.csv").write_text(GOOD + BAD)
    facts = json.loads(incomplete("run desk.toml --set-aside --out run --json --csv out --parquet out"))
    assert "set_aside" not in clean
    assert facts["total"] == clean["total"]
    assert [(each["id"], each["row"]) for each in facts["set_aside"]] == list(
        zip(NAMES, range(4, 8), strict=True)
    )
    assert pd.read_parquet("out/run_set_aside.parquet")["id"].tolist() == NAMES
    assert "\n'=typo," in Path("out/run_set_aside.csv").read_text()
    Path("new.csv").write_text("id,type,expiry,strike,netting_set\ntoo long,forward,2025-06-02,100,N\n")
    quote = json.loads(incomplete("whatif run new.csv --json"))
    assert [each["id"] for each in quote["set_aside"]] == NAMES[:3]
    Path("quote.json").write_text(json.dumps(quote))
    simcal("report", "run", "--out", "report.html", "--include", "quote.json")
    page = Path("report.html").read_text()
    assert "1Y: 120, 5Y: 200" in page
    assert "running spread, bp" in page
    lines = [
        "check desk.toml --set-aside",
        "var desk.toml --set-aside --quantile 0.9",
        "stress run",
        "explain run run",
    ]
    for shown in (page, *map(incomplete, [*lines, "risk run --factors spot --out risk.csv"])):
        assert all(name in shown.partition("which no figure includes")[2] for name in NAMES)
    assert len(pd.read_csv("risk_set_aside.csv")) == 4

    # Once the book is mended, no output speaks of trades that are no longer left out.
    Path("trades.csv").write_text(GOOD)
    assert "differs in the trades set aside" in simcal("run", "desk.toml", "--out", "run", fails=True)
    assert "--overwrite" in simcal("run", "desk.toml", "--csv", "out", fails=True)
    simcal("run", "desk.toml", "--csv", "out", "--overwrite")
    assert not Path("out/run_set_aside.csv").exists()


@pytest.mark.parametrize(
    ("trades", "message"),
    [
        (GOOD.replace("mark", "marc") + BAD, "no trade has a field 'marc'"),
        (GOOD.partition("\n")[0] + "\n" + BAD.splitlines()[0], "row 2: strike"),
        (GOOD.partition("\n")[0] + "\n" + BAD.splitlines()[3], "row 2: trade 'too long'"),
    ],
)
def test_a_fault_of_the_file_or_of_every_trade_is_still_refused(trades, message):
    Path("trades.csv").write_text(trades)
    with pytest.raises(sc.InputError, match=message):
        sc.read_scenario("desk.toml", set_aside=True)


def test_the_tables_hold_the_runs_figures_with_calendar_dates(simcal):
    simcal("run", "desk.toml", "--out", "run", "--csv", "out", "--parquet", "out")
    found = sc.exposure_of(sc.open_run("run"))
    profile = pd.read_csv("out/run_by_netting_set_time.csv")
    assert profile["date"].tolist() == ["2025-01-08", "2025-07-08"]
    assert profile["epe"].tolist() == pytest.approx(found.epe[0].values, rel=1e-14)
    assert pd.read_parquet("out/run_totals.parquet")["total_cva"].item() == found.total_cva


def test_stress_and_explain_take_from_stored_runs_what_they_would_have_run():
    Path("later.toml").write_text(SCENARIO.replace("spot = 100", "spot = 104").replace("0.012", "0.015"))
    Path("trades.csv").write_text(GOOD.replace("call,6", "call,"))
    old, new = sc.read_scenario("desk.toml"), sc.read_scenario("later.toml")
    Path("trades.csv").write_text(GOOD)
    marked = sc.read_scenario("desk.toml")
    runs, labels = {"old_run": old.simulate("old"), "new_run": new.simulate("new")}, []

    def progress(label):
        labels.append(label)
        return lambda done, total: None

    xr.testing.assert_identical(sc.explain(old, new, **runs, progress=progress), sc.explain(old, new))
    assert labels == ["spot"]
    given = marked.scenario, 32, marked.sections.stresses
    table = sc.stress(*given, portfolio=marked.portfolio, run=marked.simulate("marked"), progress=progress)
    xr.testing.assert_identical(table, sc.stress(*given, portfolio=marked.portfolio))
    assert labels == ["spot", "crash"]
    with pytest.raises(sc.InputError, match="differs from this scenario in markets"):
        sc.explain(old, new, old_run=runs["new_run"])
    with pytest.raises(sc.InputError, match="has 32 paths"):
        sc.explain(old, new, 16, **runs)
