"""Capital from a scenario file, in the summary and the JSON."""

import json
from pathlib import Path

import pytest
from small_scenario import SCENARIO

CAPITAL = """
[portfolio.capital]
Cost = "10%"
indices = true
risk_weight = { "[/b]:smile:" = "50%" }
supervisory.Alpha = 1
equivalents.put = [{ id = "a", type = "forward", expiry = 1, strike = 100, quantity = -1 }]
"""
BASE = SCENARIO.replace('calibrator.name = "solver"', "")


@pytest.mark.slow
def test_a_files_capital_is_in_the_json_and_the_summary(simcal):
    Path("small.toml").write_text(BASE + CAPITAL)
    facts = json.loads(simcal("run", "small.toml", "--out", "run", "--json"))
    total, (own,) = facts["total"], facts["netting_sets"].values()
    assert own["ead"] == pytest.approx(own["value"] + 0.2 * 100)
    assert total["capital"] == pytest.approx(0.08 * 0.5 * own["ead"] + own["ba_cva"])
    assert 0 < total["kva_error"] < total["kva"] < 0.1 * total["capital"]
    summary = simcal("run", "small.toml", "--out", "run")
    assert all(title in summary.partition("\n")[0] for title in ("KVA", "EAD", "BA-CVA"))
