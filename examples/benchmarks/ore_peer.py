"""Runs ORE's exposure simulation on one thread, in a flat euro market. It needs the `ore` extra.

With shares, these are lognormal and the rate is fixed. With no shares, the rate follows Hull-White.
"""

import itertools
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
from ore_peer_trades import RATE_INDEX, TODAY, listed, portfolio, xml

RATE, SPOT, VOL, CORRELATION, HAZARD, RECOVERY = 0.03, 100.0, 0.2, 0.5, 0.02, 0.4
REVERSION, RATE_VOL = 0.03, 0.01
TRAINING_PATHS, REGRESSION_ORDER = 10_000, 4  # of ORE's American Monte Carlo
ZERO_QUOTES = [f"ZERO/RATE/EUR/EUR1D/A365/{years}Y" for years in (1, 40)]
HAZARD_QUOTE, RECOVERY_QUOTE = "HAZARD_RATE/RATE/BANK/SR/EUR/30Y", "RECOVERY_RATE/RATE/BANK/SR/EUR"
SPOT_QUOTE, VOL_QUOTE = "EQUITY/PRICE/{}/EUR", "EQUITY_OPTION/RATE_LNVOL/{}/EUR/10Y/ATMF"
EVERY_DAY = {"DayCounter": "A365", "Calendar": "NullCalendar"}
# ORE has global state, so each run is a process.
TIMED_RUN = """import ORE, time
parameters = ORE.Parameters()
parameters.fromFile("ore.xml")
app, start = ORE.OREApp(parameters, False), time.process_time()
app.run()
print(time.process_time() - start)"""


def parameters(tag, **values):
    return xml(tag, *(xml(f'Parameter name="{name}"', value) for name, value in values.items()))


def quotes(shares):
    found = {HAZARD_QUOTE: HAZARD, RECOVERY_QUOTE: RECOVERY} | dict.fromkeys(ZERO_QUOTES, RATE)
    for name in shares:
        found |= {SPOT_QUOTE.format(name): SPOT, VOL_QUOTE.format(name): VOL}
    for a, b in itertools.combinations(shares, 2):
        found[f"CORRELATION/RATE/EQ-{a}/EQ-{b}/1Y/ATM"] = CORRELATION
    return "".join(f"{TODAY} {name} {value}\n" for name, value in found.items())


def conventions():
    cds = {"SettlementDays": 0, "Frequency": "Quarterly", "PaymentConvention": "U", "Rule": "CDS"}
    zero = {"TenorBased": "true", "Compounding": "Continuous", "TenorCalendar": "NullCalendar"}
    index = {"SettlementDays": 0, "BusinessDayConvention": "U", "EndOfMonth": "false"}
    return xml(
        "Conventions",
        xml("CDS", Id="cds", **cds, **EVERY_DAY, SettlesAccrual="true", PaysAtDefaultTime="true"),
        xml("Zero", Id="zero", DayCounter="A365", **zero),
        xml("IborIndex", Id=RATE_INDEX, FixingCalendar="NullCalendar", DayCounter="A365", **index),
    )


def curve_configuration(shares):
    def curve(tag, name, **fields):
        return xml(tag, CurveId=name, CurveDescription="", **fields)

    euro, in_euros = {"Currency": "EUR", "DiscountCurve": ""}, {"Currency": "EUR", **EVERY_DAY}
    zeros = xml("Direct", Type="Zero", Quotes=listed("Quote", ZERO_QUOTES), Conventions="zero")
    credit = {"Type": "HazardRate", "RecoveryRate": RECOVERY_QUOTE, "Quotes": xml("Quote", HAZARD_QUOTE)}
    forward = {"ForecastingCurve": "EUR1D", "Type": "NoDividends", "Quotes": "", **in_euros}
    pair = {"CorrelationType": "Generic", "Dimension": "Constant", "QuoteType": "RATE", **EVERY_DAY}
    pair |= {"Extrapolation": "true", "BusinessDayConvention": "U", "OptionTenors": "1Y"}
    return xml(
        "CurveConfiguration",
        YieldCurves=curve("YieldCurve", "EUR1D", **euro, YieldCurveDayCounter="A365", Segments=zeros),
        DefaultCurves=curve("DefaultCurve", "BANK", **euro, **credit, DayCounter="A365", Conventions="cds"),
        EquityCurves="".join(
            curve("EquityCurve", name, SpotQuote=SPOT_QUOTE.format(name), **forward) for name in shares
        ),
        EquityVolatilities="".join(
            curve("EquityVolatility", name, Constant=xml("Quote", VOL_QUOTE.format(name)), **in_euros)
            for name in shares
        ),
        Correlations="".join(
            curve("Correlation", a + b, Index1=f"EQ-{a}", Index2=f"EQ-{b}", **pair)
            for a, b in itertools.combinations(shares, 2)
        ),
    )


def todays_market(shares):
    def section(title, tag, curves):
        return xml(f'{title} id="default"', *(xml(f'{tag}="{name}"', each) for name, each in curves.items()))

    vols = {name: f"EquityVolatility/EUR/{name}" for name in shares}
    pairs = {f"EQ-{a}&amp;EQ-{b}": f"Correlation/{a}{b}" for a, b in itertools.combinations(shares, 2)}
    return xml(
        "TodaysMarket",
        xml('Configuration id="default"'),
        section("DiscountingCurves", "DiscountingCurve currency", {"EUR": "Yield/EUR/EUR1D"}),
        section("IndexForwardingCurves", "Index name", {} if shares else {RATE_INDEX: "Yield/EUR/EUR1D"}),
        section("EquityCurves", "EquityCurve name", {name: f"Equity/EUR/{name}" for name in shares}),
        section("EquityVolatilities", "EquityVolatility name", vols),
        section("Correlations", "Correlation name", pairs),
        section("DefaultCurves", "DefaultCurve name", {"BANK": "Default/EUR/BANK"}),
    )


def scenario_model(shares, engine):
    def constant(tag, value, **fields):
        return xml(tag, Calibrate="N", ParamType="Constant", TimeGrid="", InitialValue=value, **fields)

    rate = xml(
        'LGM ccy="EUR"',
        constant("Volatility", 1e-7 if shares else RATE_VOL, VolatilityType="HullWhite"),
        constant("Reversion", REVERSION, ReversionType="HullWhite"),
        CalibrationType="None",
        ParameterTransformation="<ShiftHorizon>0</ShiftHorizon><Scaling>1</Scaling>",
    )
    given = {"Currency": "EUR", "CalibrationType": "None", "CalibrationOptions": "<Expiries/><Strikes/>"}
    return xml(
        "CrossAssetModel",
        Discretization="Euler" if engine == "graph" else "Exact",
        DomesticCcy="EUR",
        Currencies=xml("Currency", "EUR"),
        Equities=listed("Equity", shares),
        BootstrapTolerance=1e-4,
        InterestRateModels=rate,
        ForeignExchangeModels="",
        EquityModels="".join(
            xml(f'CrossAssetLGM name="{name}"', constant("Sigma", VOL), **given) for name in shares
        ),
        InstantaneousCorrelations="".join(
            xml(f'Correlation factor1="EQ:{a}" factor2="EQ:{b}"', CORRELATION)
            for a, b in itertools.combinations(shares, 2)
        ),
    )


def simulated_market(shares, engine):
    tenors = ",".join(f"{365 * years}D" for years in ((1, 5) if shares else range(1, 11)))
    names, euro, parts = listed("Name", shares), xml("Currency", "EUR"), []
    if shares:
        vols = {"Simulate": "false", "ReactionToTimeDecay": "ForwardVariance", "Expiries": "1Y,5Y"}
        parts.append(xml("Equities", SimulateDividendYield="false", Names=names, DividendTenors="1Y"))
        parts.append(xml("EquityVolatilities", Names=names, **vols))
    if engine == "graph":
        credit = {
            "SimulateSurvivalProbabilities": "true",
            "Calendars": xml('Calendar name=""', "NullCalendar"),
        }
        parts.append(xml("DefaultCurves", Names=xml("Name", "BANK"), Tenors=tenors, **credit))
    return xml(
        "Market",
        *parts,
        BaseCurrency="EUR",
        Currencies=euro,
        Indices="" if shares else xml("Index", RATE_INDEX),
        YieldCurves=xml("Configuration", Tenors=tenors, Interpolation="LogLinear", Extrapolation="Y"),
        AggregationScenarioDataCurrencies=euro,
        AggregationScenarioDataIndices="",
    )


def pricing_engines():
    """Return the files of the classic engines and of those for American Monte Carlo or the graph."""

    def product(kind, model, engine, of_model=None, **of_engine):
        settings = (
            parameters("ModelParameters", **of_model or {}),
            parameters("EngineParameters", **of_engine),
        )
        return xml(f'Product type="{kind}"', *settings, Model=model, Engine=engine)

    def script(model, paths):
        of_model = {"Model": model, "BaseCcy": "EUR", "EnforceBaseCcy": "false", "GridCoarsening": ""}
        of_model |= {"FullDynamicFx": "true", "FullDynamicIr": "true", "IrReversion": REVERSION}
        of_engine = {"Engine": "MC", "Samples": paths, "RegressionOrder": REGRESSION_ORDER, "UseCG": "false"}
        of_engine |= {"TimeStepsPerYear": 1, "Interactive": "false", "BootstrapTolerance": 1}
        return product("ScriptedTrade", "Generic", "Generic", of_model, **of_engine)

    training = {
        "Training.Sequence": "MersenneTwisterAntithetic",
        "Training.Seed": 42,
        "Training.Samples": TRAINING_PATHS,
        "Training.BasisFunction": "Monomial",
        "Training.BasisFunctionOrder": REGRESSION_ORDER,
        "Pricing.Sequence": "SobolBrownianBridge",
        "Pricing.Seed": 17,
        "Pricing.Samples": 0,
        "BrownianBridgeOrdering": "Steps",
        "SobolDirectionIntegers": "JoeKuoD7",
        "MinObsDate": "true",
    }
    classic = (
        product("EquityOption", "BlackScholesMerton", "AnalyticEuropeanEngine"),
        product("Swap", "DiscountedCashflows", "DiscountingSwapEngine"),
        script("BlackScholes", 1000),
    )
    regressed = product("Swap", "CrossAssetModel", "AMCCG", **training), script("GaussianCam", TRAINING_PATHS)
    # The model's builder asks for swaption vols that it never uses.
    fallbacks = parameters("GlobalParameters", AllowModelFallbacks="true")
    return [xml("PricingEngines", *products, fallbacks) for products in (classic, regressed)]


def analytics(engine, by_trade):
    simulation = {"simulationConfigFile": "simulation", "pricingEnginesFile": "pricingEnginesFile"}
    if engine != "classic":
        simulation |= {"amc": "Y", "amcTradeTypes": "Swap,ScriptedTrade", "amcPricingEnginesFile": "amc"}
    if engine == "graph":
        simulation |= {"amcCg": "CubeGeneration", "amcCgPricingEnginesFile": "amc"}
        simulation |= {"xvaCgRegressionOrder": REGRESSION_ORDER}
    xva = {"csaFile": "csa", "quantile": 0.975, "cva": "Y", "calculationType": "NoLag"}
    xva |= {"exposureProfiles": "Y", "exposureProfilesByTrade": "Y" if by_trade else "N"}
    both = {"active": "Y", "baseCurrency": "EUR"}
    return xml(
        "Analytics",
        parameters('Analytic type="simulation"', **both, **simulation, observationModel="Disable"),
        parameters('Analytic type="xva"', **both, **xva),
    )


def project(trades, shares, engine, days, paths):
    """Return the text of each input file, by its name."""
    classic, regressed = pricing_engines()
    named_in_setup = {
        "marketDataFile": quotes(shares),
        # A swap's first coupon fixes on day 0, at the curve's own forward.
        "fixingDataFile": "" if shares else f"{TODAY} {RATE_INDEX} {math.expm1(RATE)}\n",
        "conventionsFile": conventions(),
        "curveConfigFile": curve_configuration(shares),
        "marketConfigFile": todays_market(shares),
        "pricingEnginesFile": classic,
        "portfolioFile": portfolio(trades),
    }
    setup = {"asofDate": TODAY, "inputPath": ".", "outputPath": "out", "logFile": "log.txt", "logMask": 7}
    setup |= {"nThreads": 1, "observationModel": "Disable", "allowModelBuilderFallbacks": "true"}
    markets = "lgmcalibration", "fxcalibration", "eqcalibration", "pricing", "simulation", "sensitivity"
    sampling = {"Sequence": "SobolBrownianBridge", "Scenario": "Simple", "Seed": 42, "Samples": paths}
    grid = {"Grid": ",".join(f"{day}D" for day in days), "Calendar": "NullCalendar", "DayCounter": "A365F"}
    world = scenario_model(shares, engine), simulated_market(shares, engine)
    return named_in_setup | {
        "amc": regressed,
        "simulation": xml("Simulation", xml("Parameters", **grid, **sampling), *world),
        "csa": xml("NettingSetDefinitions", xml("NettingSet", NettingSetId="NS", ActiveCSAFlag="false")),
        "ore.xml": xml(
            "ORE",
            parameters("Setup", **setup, **{name: name for name in named_in_setup}),
            parameters("Markets", **dict.fromkeys(markets, "default")),
            analytics(engine, by_trade=len(trades) <= 3),
        ),
    }


def run(trades, shares, engine, days, paths):
    """Return ORE's processor time in seconds, without its start-up, and the netting set's exposure report.

    `engine` is "classic", "amc" for American Monte Carlo, or "graph" for the computation graph.
    """
    with tempfile.TemporaryDirectory() as folder:
        for name, text in project(trades, shares, engine, days, paths).items():
            Path(folder, name).write_text(text)
        one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
        printed = subprocess.check_output([sys.executable, "-c", TIMED_RUN], cwd=folder, env=one_thread)
        # ORE logs a trade that it cannot value, and goes on without it.
        log = Path(folder, "out/log.txt").read_text().splitlines()
        faults = [line for line in log if line.startswith(("ALERT", "ERROR", "CRITICAL"))]
        if faults := [line for line in faults if "Using a fallback" not in line]:
            raise RuntimeError("\n".join(faults))
        return float(printed.split()[-1]), pd.read_csv(Path(folder, "out/exposure_nettingset_NS.csv"))
