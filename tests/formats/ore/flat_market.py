"""One market with flat vols and rates, in which both ORE's wheel and simcal value a portfolio on day 0.

Each currency has a driver of its own. So all FX rates have one vol, and two that share a currency have a
correlation of a half.
"""

import datetime
import itertools

import numpy as np
import pandas as pd
from ore_inputs import parameters, run_ore, xml

import simcal as sc

TODAY = datetime.date(2025, 2, 10)
RATES = {"USD": 0.04, "EUR": 0.025, "GBP": 0.045, "JPY": 0.01, "CAD": 0.03, "SEK": 0.02, "HKD": 0.035}
IN_DOLLARS = {"USD": 1, "EUR": 1.18, "GBP": 1.26, "JPY": 1 / 104, "CAD": 1 / 1.3, "SEK": 0.116, "HKD": 0.128}
FX_VOL, EQUITY_VOL, DIVIDEND, EQUITY_CORRELATION = 0.1, 0.25, 0.015, 0.6
PAST = pd.bdate_range("2023-07-01", TODAY - datetime.timedelta(1))
_CURVE = {"CurveDescription": "", "DayCounter": "A365", "Calendar": "NullCalendar"}
_ENGINES = """
FxForward DiscountedCashflows DiscountingFxForwardEngine
EquityForward DiscountedCashflows DiscountingEquityForwardEngine
Swap DiscountedCashflows DiscountingSwapEngine
{}Option MODEL AnalyticEuropeanEngine
{}OptionEuropeanCS MODEL AnalyticCashSettledEuropeanEngine
{}OptionAmerican MODEL FdBlackScholesVanillaEngine
{}DigitalOption MODEL AnalyticEuropeanEngine
{}BarrierOption MODEL AnalyticBarrierEngine
{}DoubleBarrierOption MODEL AnalyticDoubleBarrierEngine
{}TouchOption MODEL AnalyticDigitalAmericanEngine
{}DoubleTouchOption GarmanKohlhagen AnalyticDoubleBarrierBinaryEngine
{}VarianceSwap BlackScholesMerton ReplicatingVarianceSwapEngine
{}AsianOptionArithmeticPrice ScriptedTrade ScriptedTrade
{}AsianOptionArithmeticStrike ScriptedTrade ScriptedTrade
EquityAsianOptionGeometricPrice BlackScholesMerton AnalyticDiscreteGeometricAPEngine
QuantoEquityOption BlackScholes AnalyticEuropeanEngine
EquityEuropeanCompositeOption BlackScholes AnalyticEuropeanEngine
FxDigitalBarrierOption GarmanKohlhagen FdBlackScholesBarrierEngine
EquityCliquetOption BlackScholes MCScript
ScriptedTrade Generic Generic
"""


def closes(spot):
    """A past that ends near today's spot, and stays within 2% of it."""
    return pd.Series(spot * (1 + 0.02 * np.sin(np.arange(len(PAST), 0, -1) / 3)), PAST)


def _fx(foreign, domestic):
    return IN_DOLLARS[foreign] / IN_DOLLARS[domestic]


def _fx_correlation(first, second):
    loadings = [np.array([(c == pair[0]) - (c == pair[1]) for c in RATES]) for pair in (first, second)]
    return loadings[0] @ loadings[1] / 2


def _engines(samples):
    settings = {"Scheme": "Douglas", "TimeGridPerYear": 400, "XGrid": 400, "DampingSteps": 2, "Engine": "MC"}
    settings |= {"Samples": samples, "RegressionOrder": 2, "TimeStepsPerYear": 1, "Interactive": "false"}
    settings |= {"BootstrapTolerance": 1, "ScriptedLibraryOverride": "false", "ProcessType": "Discrete"}
    model = {"Model": "BlackScholes", "BaseCcy": "USD", "EnforceBaseCcy": "false", "GridCoarsening": ""}
    model |= {"FullDynamicFx": "true", "FullDynamicIr": "false", "Calibration": "ATM", "FXSource": "GENERIC"}
    lines = {
        line.format(asset).replace("MODEL", name)
        for line in _ENGINES.strip().split("\n")
        for asset, name in (("Equity", "BlackScholesMerton"), ("Fx", "GarmanKohlhagen"))
    }
    return "".join(
        xml(
            f'Product type="{kind}"',
            parameters("ModelParameters", **model),
            parameters(
                "EngineParameters", **({"Scheme": "GaussLobatto"} if "Variance" in kind else settings)
            ),
            Model=name,
            Engine=engine,
        )
        for kind, name, engine in map(str.split, sorted(lines))
    )


def ore_files(portfolio, equities, samples):
    """ORE's inputs for the text of a `portfolio`. `equities` maps names to their currency and spot."""
    quotes, fixings, curves, todays = {}, {}, [], []

    def curve(kind, config, spec, use, **fields):
        curves.append((kind, xml(config, CurveId=spec.split("/")[-1], **_CURVE, **fields)))
        todays.extend((group, xml(entry, spec)) for group, entry in use.items())

    for c, rate in RATES.items():
        quotes |= (zeros := {f"ZERO/RATE/{c}/{c}/A365/{term}": rate for term in ("1Y", "40Y")})
        listed = "".join(xml("Quote", each) for each in zeros)
        segments = xml("Direct", Type="Zero", Quotes=listed, Conventions="zero")
        use = {"DiscountingCurves": f'DiscountingCurve currency="{c}"'}
        use |= {"IndexForwardingCurves": 'Index name="EUR-EURIBOR-3M"'} if c == "EUR" else {}
        curve(
            "YieldCurves",
            "YieldCurve",
            f"Yield/{c}/{c}",
            use,
            Currency=c,
            DiscountCurve="",
            Segments=segments,
        )
        if c != "USD":
            quotes[f"FX/RATE/{c}/USD"] = IN_DOLLARS[c]
            todays.append(("FxSpots", xml(f'FxSpot pair="{c}USD"', f"FX/{c}/USD")))
    hazard, recovery = "HAZARD_RATE/RATE/X/SR/USD/30Y", "RECOVERY_RATE/RATE/X/SR/USD"
    quotes |= {hazard: 0.02, recovery: 0.4}
    credit = {
        "Type": "HazardRate",
        "RecoveryRate": recovery,
        "Quotes": xml("Quote", hazard),
        "Conventions": "cds",
    }
    use = {"DefaultCurves": 'DefaultCurve name="X"'}
    curve("DefaultCurves", "DefaultCurve", "Default/USD/X", use, Currency="USD", DiscountCurve="", **credit)
    # Today's forward, since simcal takes that for a period that is under way.
    days = PAST[~PAST.strftime("%m-%d").isin(["12-25", "12-26", "01-01", "05-01", "03-29", "04-01"])]
    fixings["EUR-EURIBOR-3M"] = pd.Series(np.expm1(RATES["EUR"] * 91 / 365) * 360 / 91, days)
    pairs = [pair[::-1] for pair in itertools.combinations(RATES, 2)]
    for a, b in pairs:
        quotes[f"FX_OPTION/RATE_LNVOL/{a}/{b}/10Y/ATM"] = FX_VOL
        use = {"FxVolatilities": f'FxVolatility pair="{a}{b}"'}
        vol = {"Dimension": "ATM", "Expiries": "10Y", "FXSpotID": f"FX/{a}/{b}"}
        curve("FXVolatilities", "FXVolatility", f"FXVolatility/{a}/{b}/{a}{b}", use, **vol)
    for a, b in itertools.permutations(RATES, 2):
        if (index := f"TR20H-{a}-{b}") in portfolio:
            fixings[f"FX-{index}"] = closes(_fx(*(usual := _usual_pair(a, b)))) ** (
                1 if usual == (a, b) else -1
            )
    for name, (c, spot) in equities.items():
        price, vol = f"EQUITY/PRICE/{name}/{c}", f"EQUITY_OPTION/RATE_LNVOL/{name}/{c}/10Y/ATMF"
        quotes |= {price: spot, vol: EQUITY_VOL, (paid := f"EQUITY_DIVIDEND/RATE/{name}/{c}/30Y"): DIVIDEND}
        fixings[f"EQ-{name}"] = closes(spot)
        terms = {
            "ForecastingCurve": c,
            "Type": "DividendYield",
            "SpotQuote": price,
            "Quotes": xml("Quote", paid),
        }
        use = {"EquityCurves": f'EquityCurve name="{name}"'}
        curve("EquityCurves", "EquityCurve", f"Equity/{c}/{name}", use, Currency=c, **terms)
        use = {"EquityVolatilities": f'EquityVolatility name="{name}"'}
        spec = f"EquityVolatility/{c}/{name}"
        curve("EquityVolatilities", "EquityVolatility", spec, use, Currency=c, Constant=xml("Quote", vol))
    correlations = {
        (f"EQ-{a}", f"EQ-{b}"): EQUITY_CORRELATION for a, b in itertools.combinations(equities, 2)
    }
    correlations |= {(f"EQ-{name}", "FX-GENERIC-EUR-USD"): 0 for name in equities}
    for two in itertools.combinations(pairs, 2):
        correlations[tuple(f"FX-GENERIC-{a}-{b}" for a, b in two)] = _fx_correlation(*two)
    for i, ((a, b), value) in enumerate(correlations.items()):
        quotes[f"CORRELATION/RATE/{a}/{b}/1Y/ATM"] = value
        terms = {
            "CorrelationType": "Generic",
            "Dimension": "Constant",
            "QuoteType": "RATE",
            "Extrapolation": "true",
        }
        terms |= {"BusinessDayConvention": "U", "OptionTenors": "1Y", "Index1": a, "Index2": b}
        use = {"Correlations": f'Correlation name="{a}&amp;{b}"'}
        curve("Correlations", "Correlation", f"Correlation/{i}", use, **terms)

    def grouped(items, label=""):
        groups = dict.fromkeys(group for group, _ in items)
        return [xml(group + label, *(text for each, text in items if each == group)) for group in groups]

    zero = {
        "TenorBased": "true",
        "DayCounter": "A365",
        "Compounding": "Continuous",
        "TenorCalendar": "NullCalendar",
    }
    cds = {"SettlementDays": 0, "Calendar": "TARGET", "Frequency": "Quarterly", "PaymentConvention": "F"}
    cds |= {"Rule": "CDS", "DayCounter": "A365", "SettlesAccrual": "true", "PaysAtDefaultTime": "true"}
    fx = {"SpotDays": 0, "PointsFactor": 1, "AdvanceCalendar": "NullCalendar"}
    files = {
        "marketDataFile": "".join(f"{TODAY} {key} {value}\n" for key, value in quotes.items()),
        "fixingDataFile": "".join(
            f"{day.date()} {name} {value}\n" for name, past in fixings.items() for day, value in past.items()
        ),
        "conventionsFile": xml(
            "Conventions",
            xml("Zero", Id="zero", **zero),
            xml("CDS", Id="cds", **cds),
            *(xml("FX", Id=f"{a}-{b}-FX", SourceCurrency=a, TargetCurrency=b, **fx) for a, b in pairs),
        ),
        "curveConfigFile": xml("CurveConfiguration", *grouped(curves)),
        "marketConfigFile": xml(
            "TodaysMarket", xml('Configuration id="default"'), *grouped(todays, ' id="default"')
        ),
        "pricingEnginesFile": xml("PricingEngines", _engines(samples)),
        "portfolioFile": portfolio,
    }
    setup = {"asofDate": TODAY, "inputPath": ".", "outputPath": ".", "logFile": "log.txt", "logMask": 7}
    setup |= {"continueOnError": "true", "buildFailedTrades": "false", "implyTodaysFixings": "Y"}
    npv = parameters('Analytic type="npv"', active="Y", baseCurrency="USD", outputFileName="npv.csv")
    setup = parameters("Setup", **setup, **{name: name for name in files})
    return files | {
        "ore.xml": xml("ORE", setup, parameters("Markets", pricing="default"), xml("Analytics", npv))
    }


def ores_values(folder, portfolio, equities, samples):
    """Each trade's value in dollars. One that ORE cannot value is missing."""
    run_ore(folder, ore_files(portfolio, equities, samples))
    return pd.read_csv(folder / "npv.csv", index_col=0)["NPV(Base)"].dropna()


def _usual_pair(*codes):
    return tuple(sorted(codes, key=["EUR", "GBP", "USD", "CAD", "SEK", "HKD", "JPY"].index))


def markets(equities, pairs):
    """simcal's markets for these equities, and for FX rates such as EURUSD."""
    found = {
        name: sc.Market(spot, RATES[c], DIVIDEND, date=TODAY, currency=c)
        for name, (c, spot) in equities.items()
    }
    for a, b in ((name[:3], name[3:]) for name in pairs):
        found[a + b] = sc.Market(_fx(a, b), RATES[b], RATES[a], date=TODAY, currency=b, foreign=a)
    return found


def simcals_values(read, market, **pricing):
    """The value in dollars, and its error, of each of ORE's trades in `read`. The market needs no dollar."""
    trades = [trade for parts in read.values() for trade in parts]
    past = pd.DataFrame({name: closes(each.spot) for name, each in market.items()})
    trades = sc.roll(trades, past, market).trades
    vols = {name: FX_VOL if each.foreign else EQUITY_VOL for name, each in market.items()}
    pairs = [each.foreign and (each.foreign, each.currency) for each in market.values()]
    correlation = [
        [_fx_correlation(a, b) if a and b else EQUITY_CORRELATION * (a == b) for a in pairs] for b in pairs
    ]
    correlation = np.where(np.eye(len(pairs)), 1, correlation)
    models = {name: sc.Heston(vol**2, 1, vol**2, 0, 0) for name, vol in vols.items()}
    scenario = sc.Scenario(models, [1 / 365], market=market, correlation=correlation)
    found = pd.DataFrame(0.0, index=list(read), columns=["value", "error"])
    if trades:
        day0 = sc.Valuation(sc.Portfolio(trades, pricing=sc.Pricing(**pricing)), scenario).day0
        in_dollars = IN_DOLLARS[next(iter(market.values())).currency]
        origins = {trade.id: id for id, parts in read.items() for trade in parts}
        for trade, value, error in zip(trades, day0.value, day0.value_error, strict=True):
            found.loc[origins[trade.id]] += in_dollars * np.array([value, error])
    return found
