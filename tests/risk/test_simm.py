"""SIMM against ORE's wheel. Every parameter here is made up."""

import numpy as np
import pandas as pd
import pytest
from ore_inputs import parameters, run_ore, xml
from scipy.stats import norm
from simm_calibration import calibration

import simcal as sc
from simcal.formats.crif import write_crif
from simcal.risk.simm import TENORS, Sensitivity
from simcal.simulation.block import Block
from simcal.simulation.steps import day0_simm_rows, planner_of


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "calibration.xml").write_text(calibration())
    return path


def random_rows(nodes):
    """Sizes run from below the concentration thresholds to well above them."""
    random, rows = np.random.default_rng(1), []
    sizes = np.geomspace(1e3, 1e7, nodes)

    def add(product, risk_type, qualifier, bucket="", tenors=("",), curve="", size=1):
        for tenor in tenors:
            amount = size * sizes * random.normal(size=nodes)
            rows.append(Sensitivity(product, risk_type, qualifier, bucket, tenor, curve, amount))

    for name, bucket in zip("ABCDEFG", ["1", "1", "5", "11", "12", "Residual", "Residual"], strict=True):
        add("Equity", "Risk_Equity", name, bucket)
        add("Equity", "Risk_EquityVol", name, bucket, ["2w", "3m", "5y"])
    for product in ("Equity", "RatesFX"):
        for currency, bucket in {"USD": "1", "EUR": "1", "JPY": "2", "BRL": "3", "THB": "3"}.items():
            add(product, "Risk_FX", currency)
            add(product, "Risk_IRCurve", currency, bucket, ["1m", "2y", "30y"], "OIS")
            add(product, "Risk_IRCurve", currency, bucket, ["2y", "10y"], "Libor3m")
            add(product, "Risk_XCcyBasis", currency)
            add(product, "Risk_IRVol", currency, "", ["6m", "10y"], size=100)
        for pair in ("EURUSD", "BRLUSD", "JPYTHB", "BRLTHB"):
            add(product, "Risk_FXVol", pair, "", ["1m", "1y"])
    return rows


def ores_margin(file, simm, rows, nodes):
    """(received or posted, node) in dollars, from a CRIF file with a portfolio for each node."""
    folder, currency = file.parent, simm.currency
    by_node = {f"node{i}": [row._replace(amount=row.amount[i]) for row in rows] for i in range(nodes)}
    write_crif(by_node, simm, folder / "crif.csv")
    setup = {"asofDate": "2024-01-15", "inputPath": ".", "outputPath": ".", "logFile": "log.txt"}
    setup |= {"marketDataFile": "market", "fixingDataFile": "", "marketConfigFile": "todays"}
    setup |= {"curveConfigFile": "curves"}
    analytic = {"active": "Y", "version": "made-up", "crif": "crif.csv", "simmCalibration": file.name}
    analytic |= {"calculationCurrency": currency, "resultCurrency": "USD", "mporDays": 10}
    analytics = xml("Analytics", parameters('Analytic type="simm"', **analytic))
    files = {
        "ore.xml": xml(
            "ORE", parameters("Setup", **setup), parameters("Markets", pricing="default"), analytics
        )
    }
    files |= {
        "market": "20240115 FX/RATE/USD/BRL 5\n",
        "todays": xml("TodaysMarket", xml('Configuration id="default"')),
    }
    run_ore(folder, files | {"curves": xml("CurveConfiguration")})
    report = pd.read_csv(folder / "simm.csv").query(
        "ProductClass == RiskClass == MarginType == 'All' and `#Portfolio` != 'All'"
    )
    theirs = report.pivot(index="SimmSide", columns="#Portfolio", values="InitialMargin")
    assert theirs.shape == (2, nodes)
    return theirs.loc[["Call", "Post"]].values


@pytest.mark.slow
@pytest.mark.parametrize(("currency", "usd"), [("USD", 1.0), ("BRL", 5.0)])
def test_margin_at_nodes_is_ores_on_the_same_crif(file, currency, usd):
    simm, rows = sc.Simm(file, currency=currency, usd=usd), random_rows(6)
    np.testing.assert_allclose(np.divide(simm.margin(rows), usd), ores_margin(file, simm, rows, 6), rtol=1e-7)


@pytest.mark.slow
def test_a_runs_margin_for_equity_fx_and_rates_is_ores_on_day_0_and_at_nodes(file):
    rates, model = sc.HullWhite(reversion=0.03, vol=0.01), sc.Heston(0.04, 1.5, 0.04, 0.5, -0.6)
    euro = {"rate": 0.02, "rate_model": rates, "currency": "EUR"}
    markets = {
        "EURUSD": sc.Market(
            spot=1.1, rate=0.04, rate_model=rates, currency="USD", foreign="EUR", dividend=0.02
        ),
        "A": sc.Market(**euro),
    }
    trades = [
        sc.European("put", underlying="A", expiry=2, strike=95, option="put", quantity=-1e6),
        sc.European("call", underlying="EURUSD", expiry=1.5, strike=1.1, option="call", quantity=1e8),
        sc.Swap("swap", expiry=7, fixings=7, fixed_rate=0.03, quantity=2e8, currency="EUR"),
        sc.CrossCurrencySwap("xccy", expiry=4, fixed_rate=0.04, quantity=1e8, foreign="EUR", fx_rate=1.1),
    ]
    simm = sc.Simm(file, buckets={"A": 5})
    terms = [sc.NettingSet("default", None, sc.Collateral(initial_margin=simm))]
    scenario = sc.Scenario(dict.fromkeys(markets, model), [0, 0.7], market=markets, correlation=np.eye(2))
    valuation = sc.Valuation(sc.Portfolio(trades, terms, integration="end-of-period"), scenario)
    block, plan = valuation.block(4), planner_of(valuation).plan()
    dates = Block(plan, range(4), []).dates()
    assert {0, 0.7} <= set(valuation.scenario.times)
    for step in valuation.scenario.steps(4):
        ours, date = block.step(step).initial_margin, next(dates).distinct
        if step.time in (0, 0.7):
            rows, nodes = plan.layout.exposure.margin.simm_rows(date)[0], 4 if step.time else 1
            np.testing.assert_allclose(ours[:, 0, :nodes], ores_margin(file, simm, rows, nodes), rtol=1e-7)
    equity, rest = ({row[1:3] for row in rows if row[0] == each} for each in ("Equity", "RatesFX"))
    both = {("Risk_IRCurve", "EUR"), ("Risk_FX", "EUR"), ("Risk_FX", "USD")}
    assert equity == both | {("Risk_Equity", "A"), ("Risk_EquityVol", "A")}
    assert rest == both | {("Risk_IRCurve", "USD"), ("Risk_FXVol", "EURUSD"), ("Risk_XCcyBasis", "EUR")}


@pytest.mark.parametrize(
    ("currency", "day_counts", "days"),
    [("USD", None, 360), ("JPY", None, 365), ("USD", {"usd": "act/365"}, 365)],
)
def test_a_par_swaps_crif_is_its_annuity_at_its_own_tenor(file, currency, day_counts, days):
    bonds = np.exp(-0.03 * np.arange(1, 11))
    annuity = bonds.sum() * 365 / days
    terms = {"fixed_rate": (1 - bonds[-1]) / annuity, "floating": "overnight", "day_count": f"ACT/{days}"}
    swap = sc.Swap("swap", expiry=10, fixings=10, quantity=1e6, **terms)
    simm = sc.Simm(file, currency=currency, usd=1, day_counts=day_counts)
    book = sc.Portfolio([swap], [sc.NettingSet("default", None, sc.Collateral(initial_margin=simm))])
    scenario = sc.Scenario(sc.Heston(0.04, 1, 0.04, 0, 0), [1], market=sc.Market(rate=0.03))
    margins = sc.write_day0_crif(sc.Valuation(book, scenario), file.with_name("crif.csv"))
    amounts = pd.read_csv(file.with_name("crif.csv")).set_index("Label1")["Amount"]
    np.testing.assert_allclose(amounts, 100 * annuity * (amounts.index == "10y"), atol=1e-6)
    weight = simm.parameters(
        "InterestRate/RiskWeights/Delta/Weight", "2" if currency == "JPY" else "1", "10y"
    )
    np.testing.assert_allclose(margins["default"], weight * 100 * annuity)


def test_one_delta_is_its_risk_weight_times_its_concentration(file):
    simm = sc.Simm(file)
    weight = simm.parameters("Equity/RiskWeights/Delta/Weight", "3")
    limit = 1e6 * simm.parameters("Equity/ConcentrationThresholds/Delta/Threshold", "3")
    received, posted = simm.margin(
        [Sensitivity("Equity", "Risk_Equity", "A", "3", "", "", [0, -10, 4 * limit])]
    )
    np.testing.assert_allclose([received, posted], [[0, 10 * weight, 8 * limit * weight]] * 2)


def test_greeks_become_rows_per_percent_on_simms_tenors(file):
    simm = sc.Simm(file, buckets={"A": 11})
    rows = simm.sensitivities("A", 500.0, [100, 200, 400], [0.01, 1, 4])
    assert {row.label1: row.amount for row in rows} == {"": 5, "2w": 1, "1y": 2, "3y": 2, "5y": 2}
    rows = simm.sensitivities("yen", 500.0, [100], [1], "EURJPY")
    assert {row.qualifier: row.amount for row in rows} == {"EUR": 5, "JPY": -5, "EURJPY": 1}
    with pytest.raises(sc.InputError, match="bucket of 'B'"):
        simm.sensitivities("B", 1, [1], [1])


def test_bad_input(file):
    row = Sensitivity("Equity", "Risk_EquityVol", "A", "3", "1y", "", 1.0)
    for change, message in [
        ({"bucket": "13"}, "bucket"),
        ({"label1": "4y"}, "tenor"),
        ({"risk_type": "Risk_CreditQ"}, "risk type"),
    ]:
        with pytest.raises(sc.InputError, match=message):
            sc.Simm(file).margin([row._replace(**change)])
    with pytest.raises(sc.InputError, match="give `usd`"):
        sc.Simm(file, currency="EUR")
    file.write_text(calibration().replace('Days="10"', 'Days="1"'))
    with pytest.raises(sc.InputError, match="no number at Equity/RiskWeights/Delta/Weight for bucket 3"):
        sc.Simm(file).margin([row])
    file.write_text(calibration()[:-9])
    with pytest.raises(sc.InputError, match="cannot read"):
        sc.Simm(file)


SCENARIO = """
paths = 32
times = [0.5, 1]
model = { name = "heston", v0 = 0.04, kappa = 1, theta = 0.04, sigma = 0, rho = 0 }
market = { rate = 0, currency = "EUR" }
underlying = "A"
[portfolio]
trades = [{ id = "call", type = "call", expiry = 1, strike = 100, quantity = 1000 }]
funding = { borrowing = 0.01, lending = 0 }
[portfolio.netting_sets.default.collateral]
initial_margin = { simm = "calibration.xml", buckets = { A = 11 }, currency = "EUR", usd = 0.9 }
"""


def test_a_runs_margin_and_crif_are_those_of_black_scholes_greeks(file):
    (path := file.with_name("scenario.toml")).write_text(SCENARIO)
    given = sc.read_scenario(path)
    margins = sc.write_day0_crif(sc.Valuation(given.portfolio, given.scenario), path.with_name("crif.csv"))
    amounts = pd.read_csv(path.with_name("crif.csv")).groupby("RiskType")["Amount"].sum()
    exact = 1000 * norm.cdf(0.1), 1000 * norm.pdf(0.1), 10 * norm.cdf(-0.1) * 365 / 360
    np.testing.assert_allclose(amounts, exact, rtol=0.005)
    run = given.simulate()[["initial_margin", "mva"]].compute()
    assert run.initial_margin[0, 0] == pytest.approx(margins["default"][0])
    assert margins["default"][0] > margins["default"][1]  # a bought option has curvature to receive
    assert 0.5 < run.mva.item() / (0.01 * margins["default"][1]) < 1.5
    path.write_text(SCENARIO.replace(', currency = "EUR", usd = 0.9', ""))
    with pytest.raises(sc.InputError, match="in USD, and the book in EUR"):
        sc.read_scenario(path).simulate()


@pytest.mark.parametrize("tenor", ["2w", "3m", "10y"])
def test_an_options_vega_lies_at_its_own_tenor_whatever_the_grid(file, tenor):
    put = sc.European("put", expiry=TENORS[tenor], strike=100, option="put")
    simm = sc.Simm(file, buckets={"underlying": 5})
    scenario = sc.Scenario(sc.Heston(0.04, 1, 0.04, 0, 0), [0.01], market=sc.Market(rate=0.0))
    margined, plain = (
        sc.Valuation(sc.Portfolio([put], [sc.NettingSet("default", None, terms)]), scenario)
        for terms in (sc.Collateral(initial_margin=simm), None)
    )
    vegas = {
        row.label1: row.amount[0] for row in day0_simm_rows(margined)[0] if row.risk_type == "Risk_EquityVol"
    }
    root = TENORS[tenor] ** 0.5
    assert vegas == {tenor: pytest.approx(norm.pdf(0.1 * root) * root, rel=0.005)}
    np.testing.assert_allclose(
        *(each.block(1, vega=True).greeks().vega for each in (margined, plain)), atol=1e-9
    )


def test_a_crif_file_has_one_currency(file):
    simms = {"a": sc.Simm(file), "b": sc.Simm(file, currency="BRL", usd=5)}
    book = sc.Portfolio(
        [sc.Swap(id, expiry=2, fixed_rate=0.03, netting_set=id) for id in simms],
        [sc.NettingSet(id, None, sc.Collateral(initial_margin=each)) for id, each in simms.items()],
    )
    scenario = sc.Scenario(sc.Heston(0.04, 1, 0.04, 0, 0), [1], market=sc.Market(rate=0.03))
    with pytest.raises(sc.InputError, match="one currency"):
        sc.write_day0_crif(sc.Valuation(book, scenario), file.with_name("crif.csv"))
