"""A desk's limits from its tables, through a run, its store, the report and a what-if."""

import json
from pathlib import Path

import numpy as np
import pytest
from simm_calibration import calibration
from small_scenario import SCENARIO

import simcal as sc

FILES = {
    "desk.toml": """
paths = 64
chunk_size = 32
times = [0.25, 0.5]
underlying = "A"
model = { name = "heston", v0 = 0.04, kappa = 1, theta = 0.04, sigma = 0, rho = 0 }
market = { rate = 0.02, date = 2025-01-02 }
[portfolio]
file = "trades.csv"
counterparties = "firms.csv"
limits = "limits.csv"
agreements = { file = "agreements.csv", simm = { file = "simm.xml", buckets = { A = 11 } } }
funding = { borrowing = 0.01, lending = 0 }
pfe_buckets = ["1m"]
""",
    "firms.csv": "name,parent,hazard,recovery\nGroup,,,\nBank,Group,2%,40%\nFund,Group,3%,40%\n",
    "limits.csv": "counterparty,3M,6M\nGroup,100000,10\nFund,100000,\n",
    "agreements.csv": """netting set,counterparty,im model,im threshold,spread
B1,Bank,simm,2000,10bp
B2,Bank,simm,2000,
""",
    "trades.csv": """id,type,expiry,strike,quantity,netting set
a,forward,2025-06-02,100,100,B1
b,call,2025-05-02,100,100,B2
c,forward,2025-03-03,100,100,Fund
""",
    "new.csv": "id,type,expiry,strike,quantity,netting set\nd,forward,2025-06-02,100,300,B1\n",
}


@pytest.mark.slow
def test_limits_reach_every_output_and_a_what_if_moves_the_groups_other_set(simcal):
    for name, text in (FILES | {"simm.xml": calibration()}).items():
        Path(name).write_text(text)
    summary = simcal("run", "desk.toml", "--out", "run")
    assert "Limits breached: 1 of 6; Group up to 6M" in summary
    assert "ColVA" in summary
    facts, run = json.loads(simcal("run", "desk.toml", "--out", "run", "--json")), sc.open_run("run")
    (breach,) = facts["breaches"]
    stored = sc.exposure_of(run).sel(counterparty="Group", bucket="6M")
    assert (breach["usage"], breach["limit"]) == (stored.counterparty_bucket_pfe / 10, 10)
    assert np.datetime64(breach["date"]) == stored.counterparty_bucket_pfe_date.values
    assert facts["counterparties"]["Fund"] == {
        "parent": "Group",
        "peak_pfe": facts["netting_sets"]["Fund"]["peak_pfe"],
    }
    simcal("report", "run", "--out", "report.html")
    assert "%, breach" in Path("report.html").read_text("utf-8")

    change = json.loads(simcal("whatif", "run", "new.csv", "--json"))
    Path("trades.csv").write_text(FILES["trades.csv"] + FILES["new.csv"].split("\n")[1])
    rerun = sc.exposure_of(sc.read_scenario("desk.toml").simulate())
    assert change["coords"]["netting_set"]["data"] == ["B1", "B2"]
    before, after, _ = change["data_vars"]["mva"]["data"]
    np.testing.assert_allclose(after, rerun.mva.sel(netting_set=["B1", "B2"]), rtol=1e-6)  # of float32 rows
    assert after[1] > 1.1 * before[1]


@pytest.mark.slow
def test_limits_are_checked_in_the_real_world_where_there_is_one(simcal):
    typed = 'counterparties."[/b]:smile:".limits = { 1Y = 5 }\n[real_world]\ndrift = -0.5'
    Path("small.toml").write_text(SCENARIO.replace('calibrator.name = "solver"', "") + typed)
    (breach,) = json.loads(simcal("run", "small.toml", "--out", "run", "--json"))["breaches"]
    run = sc.open_run("run").load()
    assert breach["pfe"] == run.real_world_peak_pfe.item() > 1.1 * run.peak_pfe.item()
