"""The report has each figure that `simcal run` prints, with each feature on in turn."""

import html
import json
import re
from pathlib import Path

import pytest
from small_scenario import SCENARIO

from simcal.report import html as page

SET = 'netting_sets."[/b]:smile:"'
MODEL = '{ name = "heston", v0 = 0.01, kappa = 2, theta = 0.01, sigma = 0.2, rho = -0.1 }'
BASE = SCENARIO.replace("solver", "direct").replace("chunk_size = 16", "")
FX = f"""currency = "EUR"
correlation = [[1, 0.2], [0.2, 1]]
currencies = {{ EUR.rate = 0.02, USD.rate = 0.04 }}
underlyings.A = {{ model = {MODEL}, market.currency = "USD" }}
underlyings.FX = {{ model = {MODEL}, market = {{ spot = 0.9, foreign = "USD" }} }}
"""
SEASONED = '{ id = "live", type = "barrier", option = "put", strike = 100, kind = "down-and-in", '
SEASONED += 'barrier = 99.5, start = 2024-12-27, expiry = 2025-12-31, netting_set = "[/b]:smile:" }'
CLOSES = "date,underlying,fixing\n2024-12-27,underlying,100\n2024-12-31,underlying,99\n2024-12-31,6M,-0.001\n"
FEATURES = {
    "a calibrator": BASE,
    "no book": BASE.partition("[portfolio]")[0],
    "no calibrator": BASE.replace('calibrator.name = "direct"', ""),
    "a back-test": "monitor = 1" + BASE,
    "a rate model": BASE.replace("rate = 0.02", "rate = 0.02, rate_model = { reversion = 0.03, vol = 0.01 }"),
    "currencies": FX
    + re.sub("model = .*|rate = 0.02, ", "", BASE).replace("strike = 100", 'strike = 100, underlying = "A"'),
    "own credit and funding": BASE
    + "own_credit = { hazard = 0.01, recovery = 0.4 }\nfunding = { borrowing = 0.01, lending = 0.005 }",
    "collateral": BASE + f"{SET}.collateral.threshold = 1",
    "initial margin": BASE
    + f"{SET}.collateral.initial_margin.quantile = 0.99\nfunding = {{ borrowing = 0.01, lending = 0 }}",
    "wrong-way risk": BASE.replace("recovery = 0.4", "recovery = 0.4, elasticity = -2"),
    "past closes": BASE.replace("[portfolio]", '[portfolio]\nfixings = "closes.csv"').replace(
        "trades = [",
        f"trades = [{SEASONED}, {SEASONED.replace('2025-12', '2024-12').replace('live', 'old')}, ",
    ),
    "a spread on collateral": BASE + f"{SET}.collateral = {{ spread = 0.002, haircut = 0.02 }}",
    "buckets": BASE + 'pfe_buckets = ["3M"]\npfe_quantiles = [0.9]',
    "limits": BASE + 'counterparties."[/b]:smile:".limits = { 3M = 1000, 1Y = 5 }',
    "capital": BASE + "capital.cost = 0.1",
    "a mark": BASE.replace("strike = 100", "strike = 100, mark = 50"),
}


def figures(text):
    return set(re.findall(r"-?\d+(?:[.,]\d+)*%?", text))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*has no fixing")
@pytest.mark.parametrize("feature", FEATURES)
def test_the_report_has_each_figure_and_check_of_the_summary(simcal, monkeypatch, feature):
    monkeypatch.setattr(page._Section, "draw", lambda *_, **__: None)  # pictures take most of the time
    Path("small.toml").write_text(FEATURES[feature])
    Path("closes.csv").write_text(CLOSES)
    summary = simcal("run", "small.toml", "--out", "run", "--verbose")
    simcal("report", "run", "--out", "a.html")
    report = html.unescape(re.sub("<[^>]*>", " ", Path("a.html").read_text("utf-8").partition("</style>")[2]))
    # Times have other units there, and the model's parameters other digits.
    summary = re.sub(r"nodes, in .*|a node takes .*|Scenario model.*", "", summary)
    assert figures(summary) - figures(report.partition('"recipe"')[0]) == set()
    assert len(figures(summary)) > 10
    checks = json.loads(simcal("run", "small.toml", "--out", "run", "--json"))["checks"]
    assert all(check["name"] in report and check["advice"] in report for check in checks)
    assert f"need attention: {sum(bool(check['advice']) for check in checks)} of {len(checks)}." in report


@pytest.mark.slow
def test_filled_closes_are_listed_and_with_a_calendar_refused(simcal):
    Path("closes.csv").write_text(CLOSES)
    Path("small.toml").write_text(text := FEATURES["past closes"])
    with pytest.warns(UserWarning, match="no fixing"):
        assert "closes of underlying: 2024-12-30, 2025-01-01." in simcal("run", "small.toml")
    Path("small.toml").write_text(text.replace("fixings =", 'calendars = "NYSE"\nfixings ='))
    assert "2024-12-30, a business day of NYSE" in simcal("run", "small.toml", fails=True)
