import importlib.util
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import simcal as sc
from simcal.formats.ore import write_reports
from simcal.formats.ore_cube import Cube, read_cube, write_cube, write_engine_cube

DATES = np.array(["2024-01-15", "2024-07-15", "2025-01-15", "2026-01-15"], "datetime64[D]")


def example(trades):
    values = np.random.default_rng(1).normal(1, 10, (len(trades), len(DATES), 25))
    values[:, 0] = values[:, 0, :1]
    return Cube(1e4 * values, DATES, trades)


def test_cubes_come_back_bit_for_bit_and_names_stay_text(tmp_path):
    cube = example({"../x,y": "@bank", "=1+1": "@bank", "NA": "fund"})
    write_cube(cube, path := tmp_path / "rawcube.csv")
    back = read_cube(path)
    assert (back.trades, back.dates.tolist()) == (cube.trades, DATES.tolist())
    np.testing.assert_array_equal(back.values, cube.values)
    write_reports(path, out := tmp_path / "out")
    np.testing.assert_array_equal(read_cube(out / "netcube.csv").values[0], cube.values[0] + cube.values[1])
    assert len(os.listdir(out)) == 7
    for file in (path, *out.iterdir()):
        cells = pd.read_csv(file, dtype=str, keep_default_na=False).stack()
        assert not cells.str.match("[=@]").any()
    assert pd.read_csv(out / "xva.csv")[["CVA", "BaselEPE"]].isna().all(axis=None)
    with pytest.raises(sc.InputError, match="exists"):
        write_reports(path, out)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda lines: lines[:-1], "incomplete: 1 ids, 4 dates and 25 samples need 76 rows, and it has 75"),
        (lambda lines: [*lines[:-1], lines[5]], "row 77: #Id 'a' has a second value"),
        (lambda lines: [*lines[:-1], lines[-1].replace("bank", "fund")], "netting set"),
        (lambda lines: [*lines[:-1], lines[-1].rsplit(",", 1)[0]], "row 77: Value"),
        (lambda lines: [lines[0], *lines[2:]], "row 2: Sample '1' must be 0 on day 0"),
    ],
)
def test_damaged_cubes(tmp_path, damage, message):
    write_cube(example({"a": "bank"}), path := tmp_path / "rawcube.csv")
    path.write_text("\n".join(damage(path.read_text().splitlines())))
    with pytest.raises(sc.InputError, match=message):
        read_cube(path)


@pytest.mark.parametrize("name", ["rawcube.csv", "netcube.csv"])
def test_ores_example(shared, tmp_path, name):
    profile, folder = "exposure_nettingset_CPTY_A.csv", shared / "ore"
    theirs = pd.read_csv(folder / profile)
    times = (pd.to_datetime(theirs.Date) - pd.Timestamp(theirs.Date[0])).dt.days[1:41] / 365
    rate = sc.Curve.from_averages(times, np.log(theirs.BaselEE / theirs.EPE)[1:41] / times)
    write_reports(folder / name, tmp_path, rate=rate)
    ours = pd.read_csv(tmp_path / profile)
    assert (list(ours), list(ours.Date)) == (list(theirs), list(theirs.Date))
    np.testing.assert_allclose(ours.Time, theirs.Time, atol=1e-6)
    for column in set(theirs.columns[3:]) - {"ExpectedCollateral"}:
        np.testing.assert_allclose(ours[column], theirs[column], rtol=0, atol=1e-6 * theirs.EPE.max())
    ours, theirs = pd.read_csv(tmp_path / "xva.csv"), pd.read_csv(folder / "xva.csv")
    assert list(ours) == list(theirs)
    basel = ["BaselEPE", "BaselEEPE"]
    np.testing.assert_allclose(ours[basel], theirs[basel][: 4 if name == "rawcube.csv" else 1], rtol=1e-6)


def test_a_runs_cube_gives_the_runs_exposure(tmp_path):
    market = sc.Market(rate=0.05, date="2024-01-15")
    book = sc.Portfolio([sc.Forward("a", expiry=3, strike=110, netting_set="bank")])
    model = sc.Heston(0.04, 1.5, 0.04, 0.5, -0.7)
    run = sc.simulate(model, DATES[1:], 100, market=market, portfolio=book).compute()
    cube = Cube.of_run(run)
    assert cube.dates.tolist() == DATES.tolist()
    found = write_reports(cube, tmp_path, quantile=book.quantile)
    np.testing.assert_allclose(found.epe, run.epe)
    np.testing.assert_allclose(found.pfe[:, 1:], run.pfe[:, 1:] * run.discount.values)


def xml(tag, *children, **fields):
    inside = "".join([*(f"<{name}>{value}</{name}>" for name, value in fields.items()), *children])
    return f"<{tag}>{inside}</{tag.split()[0]}>"


def parameters(tag, **values):
    return xml(tag, *(xml(f'Parameter name="{name}"', str(value)) for name, value in values.items()))


def engine_inputs(trades):
    """The least that ORE's XVA analytic needs: a rate of 3%, a hazard rate of 2% and a recovery of 40%."""
    zero, hazard = "ZERO/RATE/EUR/EUR1D/A365/10Y", "HAZARD_RATE/RATE/X/SR/EUR/10Y"
    recovery = "RECOVERY_RATE/RATE/X/SR/EUR"
    curve = {"CurveDescription": "", "Currency": "EUR", "DiscountCurve": "", "DayCounter": "A365"}
    segment = xml("Direct", Type="Zero", Quotes=xml("Quote", zero), Conventions="zero")
    cds = {"SettlementDays": 0, "Calendar": "TARGET", "Frequency": "Quarterly", "PaymentConvention": "F"}
    cds |= {"Rule": "CDS", "DayCounter": "A365", "SettlesAccrual": "true", "PaysAtDefaultTime": "true"}
    payment = xml("Cashflow", xml('Amount date="2030-01-15"', "1"))
    leg = xml("LegData", LegType="Cashflow", Payer="false", Currency="EUR", CashflowData=payment)
    engine = {"Model": "DiscountedCashflows", "ModelParameters": "", "EngineParameters": ""}
    fixed = {"Calibrate": "N", "ParamType": "Constant", "TimeGrid": "", "InitialValue": 0.01}
    lgm = xml(
        'LGM ccy="EUR"',
        xml("Volatility", VolatilityType="Hagan", **fixed),
        xml("Reversion", ReversionType="HullWhite", **fixed),
        CalibrationType="None",
    )
    euro = {"Currencies": xml("Currency", "EUR")}
    model = xml(
        "CrossAssetModel",
        DomesticCcy="EUR",
        BootstrapTolerance=1e-4,
        InterestRateModels=lgm,
        InstantaneousCorrelations="",
        **euro,
    )
    market = xml("Market", BaseCurrency="EUR", YieldCurves=xml("Configuration", Tenors="1Y"), **euro)
    files = {
        "marketDataFile": f"20240115 {zero} 0.03\n20240115 {hazard} 0.02\n20240115 {recovery} 0.4\n",
        "fixingDataFile": "",
        "conventionsFile": xml(
            "Conventions",
            xml("Zero", Id="zero", TenorBased="true", DayCounter="A365", TenorCalendar="NullCalendar"),
            xml("CDS", Id="cds", **cds),
        ),
        "curveConfigFile": xml(
            "CurveConfiguration",
            YieldCurves=xml("YieldCurve", CurveId="EUR1D", Segments=segment, **curve),
            DefaultCurves=xml(
                "DefaultCurve",
                xml("Quotes", Quote=hazard),
                CurveId="X",
                Type="HazardRate",
                RecoveryRate=recovery,
                Conventions="cds",
                **curve,
            ),
        ),
        "marketConfigFile": xml(
            "TodaysMarket",
            xml('Configuration id="default"'),
            xml('DiscountingCurves id="default"', xml('DiscountingCurve currency="EUR"', "Yield/EUR/EUR1D")),
            xml('DefaultCurves id="default"', xml('DefaultCurve name="X"', "Default/EUR/X")),
        ),
        "pricingEnginesFile": xml(
            "PricingEngines", xml('Product type="Swap"', Engine="DiscountingSwapEngine", **engine)
        ),
        "portfolioFile": xml(
            "Portfolio",
            *(
                xml(
                    f'Trade id="{id}"',
                    xml("Envelope", CounterParty="X", NettingSetId=name),
                    TradeType="Swap",
                    SwapData=leg,
                )
                for id, name in trades.items()
            ),
        ),
    }
    setup = {"asofDate": "2024-01-15", "inputPath": ".", "outputPath": ".", "logFile": "log.txt"}
    xva = {"active": "Y", "csaFile": "csa", "cubeFile": "cube.csv", "scenarioFile": "scenariodata.csv"}
    xva |= {"baseCurrency": "EUR", "quantile": 0.95, "cva": "Y", "rawCubeOutputFile": "rawcube.csv"}
    xva |= dict.fromkeys(
        ["exposureProfiles", "exposureProfilesByTrade", "writeIndividualExposureReports"], "Y"
    )
    sets = (xml("NettingSet", NettingSetId=name, ActiveCSAFlag="false") for name in set(trades.values()))
    return files | {
        "simulation": xml("Simulation", model, market),
        "csa": xml("NettingSetDefinitions", *sets),
        "ore.xml": xml(
            "ORE",
            parameters("Setup", **setup, **{name: name for name in files}),
            parameters("Markets", simulation="default", pricing="default"),
            xml(
                "Analytics",
                parameters(
                    'Analytic type="simulation"',
                    active="N",
                    scenarioGeneratorData="grid.xml",
                    simulationConfigFile="simulation",
                ),
                parameters('Analytic type="xva"', **xva),
            ),
        ),
    }


@pytest.mark.skipif(not importlib.util.find_spec("ORE"), reason="open-source-risk-engine is not installed")
def test_ore_itself_reads_a_cube_and_reports_the_same(tmp_path):
    cube = example({"b": "bank", "a": "bank", "c": "fund"})
    write_engine_cube(cube, tmp_path)
    for name, text in engine_inputs(cube.trades).items():
        (tmp_path / name).write_text(text)
    # In a process of its own, since ORE has global state and its own copy of QuantLib.
    script = "import ORE; p = ORE.Parameters(); p.fromFile('ore.xml'); ORE.OREApp(p).run()"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    held = read_cube(tmp_path / "rawcube.csv")
    assert held.trades == cube.trades
    np.testing.assert_allclose(held.values, cube.values[[1, 0, 2]], rtol=0, atol=5e-5)  # it prints 4 decimals
    write_reports(
        cube, out := tmp_path / "ours", rate=0.03, counterparty=sc.Credit(hazard=0.02, recovery=0.4)
    )
    for name in ("exposure_nettingset_bank.csv", "exposure_trade_a.csv", "xva.csv"):
        ours, theirs = pd.read_csv(out / name), pd.read_csv(tmp_path / name)
        assert list(ours) == list(theirs)
        figures = ["CVA", "BaselEPE", "BaselEEPE"] if name == "xva.csv" else ["EPE", "ENE", "PFE", "BaselEEE"]
        np.testing.assert_allclose(
            ours[figures], theirs[figures], rtol=0, atol=0.5 if "trade" in name else 0.02
        )
