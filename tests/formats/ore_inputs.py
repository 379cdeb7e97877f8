"""Input files for ORE's wheel, and running it."""

import importlib.util
import subprocess
import sys

import pytest


def xml(tag, *children, **fields):
    inside = "".join([*(f"<{name}>{value}</{name}>" for name, value in fields.items()), *children])
    return f"<{tag}>{inside}</{tag.split()[0]}>"


def parameters(tag, **values):
    return xml(tag, *(xml(f'Parameter name="{name}"', str(value)) for name, value in values.items()))


def margin_agreement(name, threshold, held):
    details = xml(
        "CSADetails",
        xml("IndependentAmount", IndependentAmountHeld=held, IndependentAmountType="FIXED"),
        xml("MarginingFrequency", CallFrequency="1D", PostFrequency="1D"),
        xml("EligibleCollaterals", Currencies=xml("Currency", "EUR")),
        **{f"Threshold{side}": threshold for side in ("Pay", "Receive")},
        **{f"MinimumTransferAmount{side}": 0 for side in ("Pay", "Receive")},
        **{f"CollateralCompoundingSpread{side}": 0 for side in ("Pay", "Receive")},
        Bilateral="Bilateral",
        CSACurrency="EUR",
        Index="EUR-ESTER",
        MarginPeriodOfRisk="2W",
    )
    return xml("NettingSet", details, NettingSetId=name, ActiveCSAFlag="true")


def engine_inputs(trades, simulated=False):
    """The least that ORE's XVA analytic needs: a rate of 3%, a hazard rate of 2% and a recovery of 40%.

    Funding spreads are 2% and 1%. If `simulated`, ORE makes its own cube, under a margin agreement.
    """
    rates = {"EUR1D": 0.03, "borrowing": 0.05, "lending": 0.04}
    zeros = {name: f"ZERO/RATE/EUR/{name}/A365/10Y" for name in rates}
    hazard = "HAZARD_RATE/RATE/X/SR/EUR/10Y"
    recovery = "RECOVERY_RATE/RATE/X/SR/EUR"
    curve = {"CurveDescription": "", "Currency": "EUR", "DiscountCurve": "", "DayCounter": "A365"}
    segments = {
        name: xml("Direct", Type="Zero", Quotes=xml("Quote", zero), Conventions="zero")
        for name, zero in zeros.items()
    }
    cds = {"SettlementDays": 0, "Calendar": "TARGET", "Frequency": "Quarterly", "PaymentConvention": "F"}
    cds |= {"Rule": "CDS", "DayCounter": "A365", "SettlesAccrual": "true", "PaysAtDefaultTime": "true"}
    payment = xml("Cashflow", xml('Amount date="2030-01-15"', "1000000"))
    leg = xml("LegData", LegType="Cashflow", Payer="false", Currency="EUR", CashflowData=payment)
    engine = {"Model": "DiscountedCashflows", "ModelParameters": "", "EngineParameters": ""}
    fixed = {"Calibrate": "N", "ParamType": "Constant", "TimeGrid": "", "InitialValue": 0.01}
    lgm = xml(
        'LGM ccy="EUR"',
        xml("Volatility", VolatilityType="Hagan", **fixed),
        xml("Reversion", ReversionType="HullWhite", **fixed),
        xml("ParameterTransformation", ShiftHorizon=0, Scaling=1),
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
    market = xml(
        "Market",
        BaseCurrency="EUR",
        YieldCurves=xml("Configuration", Tenors="1Y,3Y,6Y"),
        Indices=xml("Index", "EUR-ESTER"),
        AggregationScenarioDataIndices=xml("Index", "EUR-ESTER"),
        **euro,
    )
    quotes = {hazard: 0.02, recovery: 0.4} | {zeros[name]: rate for name, rate in rates.items()}
    files = {
        "marketDataFile": "".join(f"20240115 {name} {value}\n" for name, value in quotes.items()),
        "fixingDataFile": "",
        "conventionsFile": xml(
            "Conventions",
            xml("Zero", Id="zero", TenorBased="true", DayCounter="A365", TenorCalendar="NullCalendar"),
            xml("CDS", Id="cds", **cds),
        ),
        "curveConfigFile": xml(
            "CurveConfiguration",
            YieldCurves="".join(
                xml("YieldCurve", CurveId=name, Segments=each, **curve) for name, each in segments.items()
            ),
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
            xml(
                'YieldCurves id="default"', *(xml(f'YieldCurve name="{n}"', f"Yield/EUR/{n}") for n in rates)
            ),
            xml('IndexForwardingCurves id="default"', xml('Index name="EUR-ESTER"', "Yield/EUR/EUR1D")),
            xml('DefaultCurves id="default"', xml('DefaultCurve name="X"', "Default/EUR/X")),
        ),
        "pricingEnginesFile": xml(
            "PricingEngines",
            xml('Product type="Swap"', Engine="DiscountingSwapEngine", **engine),
            parameters("GlobalParameters", AllowModelFallbacks="true"),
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
    setup = {
        "asofDate": "2024-01-15",
        "inputPath": ".",
        "outputPath": ".",
        "logFile": "log.txt",
        "allowModelBuilderFallbacks": "true",
    }
    xva = {"active": "Y", "csaFile": "csa", "cubeFile": "cube.csv", "scenarioFile": "scenariodata.csv"}
    xva |= {"baseCurrency": "EUR", "quantile": 0.95, "cva": "Y", "rawCubeOutputFile": "rawcube.csv"}
    xva |= dict.fromkeys(
        ["exposureProfiles", "exposureProfilesByTrade", "writeIndividualExposureReports"], "Y"
    )
    sets = (xml("NettingSet", NettingSetId=name, ActiveCSAFlag="false") for name in set(trades.values()))
    xva |= {"fva": "Y", "fvaBorrowingCurve": "borrowing", "fvaLendingCurve": "lending"}
    simulation, grid = {"active": "N", "scenarioGeneratorData": "grid.xml"}, ""
    if simulated:
        del xva["cubeFile"], xva["scenarioFile"]
        xva |= {"calculationType": "NoLag", "netCubeOutputFile": "netcube.csv"}
        sets = (margin_agreement(name, 2000, 500) for name in set(trades.values()))
        simulation = {"active": "Y", "pricingEnginesFile": "pricingEnginesFile", "baseCurrency": "EUR"}
        simulation |= {"cubeFile": "cube.csv", "aggregationScenarioDataFileName": "scenariodata.csv"}
        lag = {"CloseOutLag": "2W", "MporMode": "StickyDate"}
        dates = {"Grid": "6M,370D,372D,2Y,3Y,4Y", "Calendar": "NullCalendar"}
        grid = xml("Parameters", Sequence="MersenneTwister", Seed=1, Samples=50, **dates, **lag)
    return files | {
        "simulation": xml("Simulation", grid, model, market),
        "csa": xml("NettingSetDefinitions", *sets),
        "ore.xml": xml(
            "ORE",
            parameters("Setup", **setup, **{name: name for name in files}),
            parameters("Markets", simulation="default", pricing="default"),
            xml(
                "Analytics",
                parameters(
                    'Analytic type="simulation"',
                    **simulation,
                    simulationConfigFile="simulation",
                ),
                parameters('Analytic type="xva"', **xva),
            ),
        ),
    }


def run_ore(folder, files):
    """In a process of its own, since ORE has global state and its own copy of QuantLib."""
    if not importlib.util.find_spec("ORE"):
        pytest.skip("open-source-risk-engine is not installed")
    for name, text in files.items():
        (folder / name).write_text(text)
    script = "import ORE; p = ORE.Parameters(); p.fromFile('ore.xml'); ORE.OREApp(p).run()"
    subprocess.run([sys.executable, "-c", script], cwd=folder, check=True)
