"""ORE's scenario dump and its own cube, on a small project with a share and a second currency."""

import gzip

import flat_market
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from ore_inputs import parameters, run_ore, xml
from ore_trades import VANILLAS, each, portfolio

import simcal as sc
from simcal.formats.ore import read_ore_portfolio, read_ore_scenarios, write_ore_scenarios, write_reports
from simcal.formats.ore_cube import Cube, read_cube, write_engine_cube

SIMULATION = xml("Simulation", Market=xml("YieldCurves", xml("Configuration", Tenors="1Y, 2Y")))
DUMP = """#Date,Scenario,Numeraire,DiscountCurve/EUR/0,DiscountCurve/EUR/1,IndexCurve/X/0,EquitySpot/RIC:.A/0
2025-07-01,1,1.25,0.97,0.94,0.5,101
2026-01-01,1,2,0.96,0.93,0.6,102
2025-07-01,2,1.6,0.95,0.92,0.7,103
2026-01-01,2,4,0.94,0.91,0.8,104
"""
CUBE = Cube([[[1, 1], [0, 2.5]], [[3, 3], [4, 0.1]]], ["2025-01-01", "2025-07-01"], {"a": "N", "b": 'M "2"'})


def project(**simulation):
    """Two forwards, whose values on a path follow from its spots and curves."""
    book = portfolio(share=VANILLAS["forward"], euros=VANILLAS["fx_forward"])
    files = flat_market.ore_files(book, {"A": ("EUR", 100.0)}, 1)

    def constant(tag, value, **fields):
        return xml(tag, Calibrate="N", ParamType="Constant", TimeGrid="", InitialValue=value, **fields)

    fixed = {"CalibrationType": "None", "CalibrationOptions": "<Expiries/><Strikes/>"}
    lgm = xml(
        'LGM ccy="default"',
        constant("Volatility", 0.01, VolatilityType="HullWhite"),
        constant("Reversion", 0.03, ReversionType="HullWhite"),
        xml("ParameterTransformation", ShiftHorizon=0, Scaling=1),
        CalibrationType="None",
    )
    currencies = {"Currencies": each("Currency", ["USD", "EUR"])}
    model = xml(
        "CrossAssetModel",
        xml(
            "ForeignExchangeModels",
            xml('CrossCcyLGM foreignCcy="EUR"', constant("Sigma", 0.1), DomesticCcy="USD", **fixed),
        ),
        xml("EquityModels", xml('CrossAssetLGM name="A"', constant("Sigma", 0.25), Currency="EUR", **fixed)),
        **{"DomesticCcy": "USD", "Equities": xml("Equity", "A"), "BootstrapTolerance": 1e-4} | currencies,
        **{"InterestRateModels": lgm, "InstantaneousCorrelations": ""},
    )
    market = xml(
        "Market",
        xml("YieldCurves", xml("Configuration", Tenors="3M,1Y,2Y")),
        xml("FxRates", CurrencyPairs=xml("CurrencyPair", "EURUSD")),
        xml("Equities", Names=xml("Name", "A"), DividendTenors="1Y"),
        **{"BaseCurrency": "USD", "Indices": xml("Index", "EUR-EURIBOR-3M")} | currencies,
    )
    grid = {
        "Grid": "30D,44D,120D,182D,1Y",
        "CloseOutLag": "2W",
        "MporMode": "ActualDate",
        "Calendar": "NullCalendar",
    }
    grid = xml("Parameters", Sequence="MersenneTwister", Seed=1, Samples=20, **grid)
    simulation |= {"simulationConfigFile": "simulation", "pricingEnginesFile": "pricingEnginesFile"}
    analytics = parameters(
        'Analytic type="simulation"', active="Y", baseCurrency="USD", cubeFile="cube.csv.gz", **simulation
    )
    xva = {
        "csaFile": "csa",
        "baseCurrency": "USD",
        "rawCubeOutputFile": "rawcube.csv",
        "calculationType": "NoLag",
    }
    analytics += parameters('Analytic type="xva"', active="Y", **xva)
    setup = (
        files["ore.xml"].split("</Setup>")[0]
        + '<Parameter name="allowModelBuilderFallbacks">Y</Parameter></Setup>'
    )
    fallbacks = parameters("GlobalParameters", AllowModelFallbacks="true") + "</PricingEngines>"
    return files | {
        "simulation": xml("Simulation", grid, model, market),
        "csa": xml("NettingSetDefinitions", xml("NettingSet", NettingSetId="N", ActiveCSAFlag="false")),
        "pricingEnginesFile": files["pricingEnginesFile"].replace("</PricingEngines>", fallbacks),
        "ore.xml": setup
        + parameters("Markets", simulation="default")
        + xml("Analytics", analytics)
        + "</ORE>",
    }


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The folder of a run of ORE's, its scenarios and its cube."""
    run_ore(folder := tmp_path_factory.mktemp("ore"), project(scenariodump="dump.csv"))
    scenarios = read_ore_scenarios(folder / "dump.csv", folder / "simulation", flat_market.TODAY)
    return folder, scenarios, read_cube(folder / "cube.csv.gz", folder / "portfolioFile")


@pytest.fixture
def read_dump(tmp_path):
    def read_dump(text, simulation=SIMULATION):
        (tmp_path / "dump.csv").write_text(text)
        (tmp_path / "simulation.xml").write_text(simulation)
        return read_ore_scenarios(tmp_path / "dump.csv", tmp_path / "simulation.xml", "2025-01-01")

    return read_dump


@pytest.mark.slow
def test_ores_own_cube_equals_its_rawcube(run):
    folder, _, cube = run
    raw = read_cube(folder / "rawcube.csv")
    assert (cube.trades, cube.dates.tolist()) == (raw.trades, raw.dates.tolist())
    np.testing.assert_allclose(cube.values, raw.values, atol=1e-3)
    np.testing.assert_allclose(cube.close_outs, raw.close_outs, atol=1e-3)
    assert not cube.values[:, -1].any()  # ORE writes no rows for these
    with pytest.raises(sc.InputError, match="does not say which trades net"):
        write_reports(folder / "cube.csv.gz", folder / "reports")
    found = write_reports(folder / "cube.csv.gz", folder / "reports", portfolio=folder / "portfolioFile")
    np.testing.assert_allclose(found.epe[0], np.maximum(raw.values.sum(axis=0), 0).mean(axis=1), atol=0.01)


@pytest.mark.slow
def test_simcal_values_ores_scenarios_as_ore_does(run):
    folder, scenarios, cube = run
    market, grid = flat_market.markets({"A": ("EUR", 100.0)}, ["EURUSD"]), sc.Grid([0.25, 1], z=[-1, 0, 1])
    vols = xr.DataArray(np.full((2, 3), 0.2), {"expiry": list(grid.expiries), "z": [-1, 0, 1]})
    scenarios = scenarios.assign(
        implied_vol=vols * xr.ones_like(scenarios.spot),
        day0_implied_vol=vols.expand_dims(underlying=scenarios.underlying.values),
    )
    book = read_ore_portfolio(folder / "portfolioFile", market=market)
    ours = sc.evaluate(scenarios, portfolio=book, market=market, currency="USD", times=cube.dates[1:])
    values = (ours.value * ours.discount).sel(trade=list(cube.trades)).transpose("trade", "time", "path")
    np.testing.assert_allclose(values, cube.values[:, 1:], rtol=2e-3, atol=20)


@pytest.mark.slow
def test_ore_takes_scenarios_back_and_follows_changed_spots(run, tmp_path):
    _, scenarios, cube = run
    factors = xr.DataArray(
        [1.1 if name == "A" else 1 for name in scenarios.underlying.values], dims="underlying"
    )
    write_ore_scenarios(scenarios.assign(spot=factors * scenarios.spot), tmp_path / "changed.csv")
    run_ore(tmp_path, project(scenarioFile="changed.csv"))
    (euros, share), first = read_cube(tmp_path / "cube.csv.gz").values - cube.values, scenarios.isel(time=0)
    np.testing.assert_allclose(euros, 0, atol=0.1)
    shares = first.spot.prod("underlying") * first.discount * np.exp(-flat_market.DIVIDEND * 152 / 365)
    np.testing.assert_allclose(share[1], -1000 * 0.1 * shares, rtol=1e-3)


def test_a_dump_is_read_and_written(read_dump, tmp_path):
    found = read_dump(DUMP)
    assert found.spot.sel(underlying="RIC:.A").values.tolist() == [[101, 102], [103, 104]]
    assert found.discount.values.tolist() == [[0.8, 0.5], [0.625, 0.25]]
    assert found.bonds.sel(currency="EUR", tenor=2, time="2026-01-01").values.tolist() == [0.93, 0.91]
    write_ore_scenarios(found.transpose(), tmp_path / "back.csv")
    first = pd.read_csv(tmp_path / "dump.csv").rename(columns={"#Date": "Date"})
    pd.testing.assert_frame_equal(
        pd.read_csv(tmp_path / "back.csv"), first, check_like=True, check_dtype=False
    )
    with pytest.raises(sc.InputError, match=r"EquitySpot/RIC:\.A/0 are not all finite"):
        write_ore_scenarios(found.assign(spot=np.nan * found.spot), tmp_path / "back.csv")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (DUMP[:-2], "last line is cut off"),
        (DUMP[: DUMP.rindex("2026")], "one row for each of its 2 scenarios and 2 dates"),
        (DUMP.replace("0.6,", "#N/A,"), "row 3 has no number for IndexCurve/X/0"),
        (DUMP.replace("Numeraire", "N"), "needs the columns Date, Scenario, Numeraire"),
        (DUMP.replace("EUR/1", "EUR/2"), "do not have the 2 tenors"),
        (DUMP.replace("2025-07", "2024-07"), "not after day 0"),
    ],
)
def test_a_bad_dump_is_refused(read_dump, text, problem):
    with pytest.raises(sc.InputError, match=problem):
        read_dump(text)


def test_a_cube_for_ore_is_read_back_with_its_netting_sets(tmp_path):
    write_engine_cube(CUBE, tmp_path)
    (tmp_path / "cube.csv.gz").write_bytes(gzip.compress((tmp_path / "cube.csv").read_bytes()))
    for name in ("cube.csv", "cube.csv.gz"):
        cube = read_cube(tmp_path / name)
        assert (cube.trades, cube.close_outs) == (CUBE.trades, None)
        assert (cube.values == CUBE.values).all()
        assert (cube.dates == CUBE.dates).all()


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("0.1\n", "0.", "cut off"),
        ("1,0,0,0,3.0\n", "", "no row for day 0"),
        ("1,1,1,0", "1,1,2,0", "outside the sizes"),
        ("1,1,1,0", "1,1,0,0", "two values"),
        ("# b\n", "", "does not list 2 ids"),
        ("# depth", "# width", "lacks 'depth'"),
        ("samples    : 2", "samples    : 2000000000000", "use fewer samples"),
    ],
)
def test_a_damaged_cube_is_refused(tmp_path, old, new, problem):
    write_engine_cube(CUBE, tmp_path)
    (path := tmp_path / "cube.csv").write_text(path.read_text().replace(old, new))
    with pytest.raises(sc.InputError, match=problem):
        read_cube(path)
