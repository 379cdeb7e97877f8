"""SIMM's exemptions and its basis row, against the CRIF that ORE's wheel makes of the same trades."""

import dataclasses
import datetime

import numpy as np
import pandas as pd
import pytest
from ore_inputs import parameters, run_ore, xml
from simm_calibration import calibration

import simcal as sc
from simcal.risk.simm import Sensitivity

TODAY, SPOT, RATES = datetime.date(2025, 2, 10), 1.1, {"USD": 0.04, "EUR": 0.025}
INDEX = {"USD": "USD-SOFR", "EUR": "EUR-ESTER"}
TENORS = "2W,1M,3M,6M,1Y,2Y,3Y,5Y,10Y,15Y,20Y,30Y"
DATES = [TODAY.replace(year=2025 + years) for years in range(6)]
SWAP = {"expiry": DATES[-1], "fixings": DATES[1:], "quantity": 1e8, "foreign": "EUR", "fx_rate": SPOT}
SWAP |= {
    "day_count": "ACT/360",
    "exchange": "final",
    "floating": "overnight",
    "foreign_floating": "overnight",
}
FORWARD = {"underlying": "EURUSD", "expiry": DATES[1], "strike": 1.12, "quantity": 1e8}
TRADES = [
    sc.CrossCurrencySwap("floating", **SWAP),
    sc.CrossCurrencySwap("fixed", fixed_rate=0.041, foreign_fixed_rate=0.025, **SWAP),
    sc.Forward("physical", **FORWARD),
    sc.Forward("cash", cash_settled=True, **FORWARD),
]


def ores_trade(trade):
    envelope = xml("Envelope", CounterParty="X", NettingSetId=trade.id)
    if isinstance(trade, sc.Forward):
        data = {"ValueDate": trade.expiry, "BoughtCurrency": "EUR", "BoughtAmount": trade.quantity}
        data |= {"SoldCurrency": "USD", "SoldAmount": trade.quantity * trade.strike}
        data = xml("FxForwardData", **data, Settlement=trade.id.title())
        return xml(f'Trade id="{trade.id}"', envelope, data, TradeType="FxForward")
    legs = []
    for currency, notional, rate in (
        ("USD", 1e8, trade.fixed_rate),
        ("EUR", 1e8 / SPOT, trade.foreign_fixed_rate),
    ):
        exchanges = xml("Exchanges", NotionalInitialExchange="false", NotionalFinalExchange="true")
        dates = xml("Dates", Calendar="NullCalendar", Dates="".join(xml("Date", str(each)) for each in DATES))
        coupons = xml("FloatingLegData", Index=INDEX[currency], IsInArrears="true", FixingDays=0)
        legs.append(
            xml(
                "LegData",
                xml("FixedLegData", Rates=xml("Rate", str(rate))) if rate else coupons,
                LegType="Fixed" if rate else "Floating",
                Payer=str(currency == "USD").lower(),
                Currency=currency,
                Notionals=xml("Notional", str(notional)) + exchanges,
                DayCounter="A360",
                PaymentConvention="U",
                ScheduleData=dates,
            )
        )
    return xml(f'Trade id="{trade.id}"', envelope, xml("SwapData", *legs), TradeType="Swap")


def shifts(tag, kind, convention, **more):
    conversion = xml(
        "ParConversion",
        Instruments=",".join([kind] * 12),
        SingleCurve="true",
        Conventions=xml(f'Convention id="{kind}"', convention),
        **more,
    )
    return xml(tag, conversion, ShiftType="Absolute", ShiftSize=0.0001, ShiftTenors=TENORS)


def ore_files(basis):
    """Flat curves. With `basis`, the euro's discount curve is quoted by basis swaps against the dollar."""
    quotes = {f"ZERO/RATE/{c}/{c}/A365/{t}": rate for c, rate in RATES.items() for t in ("1Y", "40Y")}
    curves, discounting, forwarding, conventions = [], [], [], []
    for c, index in INDEX.items():
        listed = "".join(xml("Quote", each) for each in quotes if c in each)
        segments = xml("Direct", Type="Zero", Quotes=listed, Conventions="zero")
        curves.append(
            xml("YieldCurve", CurveId=c, CurveDescription="", Currency=c, DiscountCurve="", Segments=segments)
        )
        discounting.append(xml(f'DiscountingCurve currency="{c}"', f"Yield/{c}/{c}"))
        forwarding.append(xml(f'Index name="{index}"', f"Yield/{c}/{c}"))
        conventions.append(xml("OIS", Id=c, SpotLag=0, Index=index, FixedDayCounter="A360"))
    basis_swap = {"SettlementDays": 0, "SettlementCalendar": "TARGET,US", "RollConvention": "MF"}
    basis_swap |= {
        "FlatIndex": "USD-SOFR",
        "SpreadIndex": "EUR-ESTER",
        "FlatTenor": "3M",
        "SpreadTenor": "3M",
    }
    zero = {"TenorBased": "true", "DayCounter": "A365", "Compounding": "Continuous"}
    conventions += [
        xml("Zero", Id="zero", TenorCalendar="NullCalendar", **zero),
        xml("FX", Id="EUR-USD-FX", SpotDays=0, SourceCurrency="EUR", TargetCurrency="USD", PointsFactor=1),
        xml("CrossCurrencyBasis", Id="basis", **basis_swap),
    ]
    engines = {
        "FxForward": "DiscountingFxForwardEngine",
        "CrossCurrencySwap": "DiscountingCrossCurrencySwapEngine",
    }
    blank = {"Model": "DiscountedCashflows", "ModelParameters": "", "EngineParameters": ""}
    files = {
        "marketDataFile": "".join(
            f"{TODAY} {k} {v}\n" for k, v in (quotes | {"FX/RATE/EUR/USD": SPOT}).items()
        ),
        "fixingDataFile": "",
        "conventionsFile": xml("Conventions", *conventions),
        "curveConfigFile": xml("CurveConfiguration", xml("YieldCurves", *curves)),
        "marketConfigFile": xml(
            "TodaysMarket",
            xml('Configuration id="default"'),
            xml('DiscountingCurves id="default"', *discounting),
            xml('IndexForwardingCurves id="default"', *forwarding),
            xml('FxSpots id="default"', xml('FxSpot pair="EURUSD"', "FX/EUR/USD")),
        ),
        "pricingEnginesFile": xml(
            "PricingEngines", *(xml(f'Product type="{k}"', Engine=v, **blank) for k, v in engines.items())
        ),
        "portfolioFile": xml("Portfolio", *map(ores_trade, TRADES)),
    }
    euro = ("XBS", "basis") if basis else ("OIS", "EUR")
    setup = {"asofDate": TODAY, "inputPath": ".", "outputPath": ".", "logFile": "log.txt", "logMask": 7}
    crif = {"active": "Y", "marketConfigFile": "simulation", "sensitivityConfigFile": "shifts"}
    crif |= {"baseCurrency": "USD", "simmVersion": "2.6", "crifOutputFile": "crif.csv"}
    return files | {
        "simulation": xml(
            "Simulation",
            xml(
                "Market",
                BaseCurrency="USD",
                Currencies=xml("Currency", "USD") + xml("Currency", "EUR"),
                YieldCurves=xml("Configuration", Tenors=TENORS, Interpolation="LinearZero"),
                Indices="".join(xml("Index", each) for each in INDEX.values()),
            ),
        ),
        "shifts": xml(
            "SensitivityAnalysis",
            DiscountCurves=shifts('DiscountCurve ccy="USD"', "OIS", "USD")
            + shifts('DiscountCurve ccy="EUR"', *euro),
            IndexCurves="".join(shifts(f'IndexCurve index="{v}"', "OIS", c) for c, v in INDEX.items()),
            FxSpots=xml('FxSpot ccypair="EURUSD"', ShiftType="Relative", ShiftSize=0.01),
            ComputeGamma="false",
            UseSpreadedTermStructures="true",
        ),
        "ore.xml": xml(
            "ORE",
            parameters("Setup", **setup, **{name: name for name in files}),
            parameters("Markets", pricing="default"),
            xml(
                "Analytics",
                parameters('Analytic type="npv"', active="Y", baseCurrency="USD"),
                parameters('Analytic type="crif"', **crif),
            ),
        ),
    }


def valuation_of(trades, simm, base="USD", times=(1,), **market):
    sets = [sc.NettingSet(each.id, None, sc.Collateral(initial_margin=simm)) for each in trades]
    book = sc.Portfolio([dataclasses.replace(each, netting_set=each.id) for each in trades], sets)
    market = sc.Market(SPOT, RATES["USD"], RATES["EUR"], date=TODAY, currency="USD", foreign="EUR", **market)
    models = {"EURUSD": sc.Heston(0.01, 1, 0.01, 0, 0)}
    return sc.Valuation(book, sc.Scenario(models, times, market=market, currency=base))


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "calibration.xml").write_text(calibration())
    return path


@pytest.mark.slow
def test_crif_and_margin_are_ores(file, tmp_path):
    simm, crifs = sc.Simm(file), []
    margins = sc.write_day0_crif(valuation_of(TRADES, simm), tmp_path / "ours.csv")
    for basis in (False, True):
        (folder := tmp_path / str(basis)).mkdir()
        run_ore(folder, ore_files(basis))
        crifs.append(folder / "crif.csv")
    assert "physical" not in crifs[0].read_text()
    assert margins["physical"] == (0, 0)
    for id in ("floating", "fixed", "cash"):
        ours, theirs, with_basis = (sc.read_crif(each, row=id) for each in (tmp_path / "ours.csv", *crifs))
        if id != "cash":
            # ORE's wheel adds the basis to the euro's other rows, where it is asked for.
            plain, both = (
                sum(row.amount for row in rows if row[1:3] == ("Risk_IRCurve", "EUR"))
                for rows in (theirs, with_basis)
            )
            theirs.append(Sensitivity("RatesFX", "Risk_XCcyBasis", "EUR", "", "", "", both - plain))
        table = pd.concat(
            [
                pd.DataFrame(rows).groupby(["risk_type", "qualifier", "label1"]).amount.sum()
                for rows in (ours, theirs)
            ],
            axis=1,
        )
        # The margin's own currency has no FX risk.
        for _, rows in table.fillna(0).drop(("Risk_FX", "USD", "")).groupby(level=[0, 1]):
            assert rows.sum().iloc[0] == pytest.approx(rows.sum().iloc[1], rel=0.01)
            # ORE's par swaps start two days later, which moves 2 / 365 + 2 / 182 of a row at one year.
            allowed = 0.02 if id == "cash" else 0.01
            np.testing.assert_allclose(*rows.values.T, atol=allowed * abs(rows.values).max())
        np.testing.assert_allclose(margins[id], simm.margin(theirs), rtol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("base", ["USD", "EUR"])
def test_an_exempt_swap_has_the_margin_of_its_coupons_at_every_node(file, base):
    terms = SWAP | {
        "start": 0.25,
        "currency": "USD",
        "fixed_rate": 0.04,
        "amortisation": [1, 1, 0.7, 0.7, 0.2],
    }
    swaps = [sc.CrossCurrencySwap(each, **terms | {"exchange": each}) for each in ("none", "final", "both")]
    margins = {}
    for exempt in (True, False):
        simm = sc.Simm(file, currency=base, usd=1, exempt_principal=exempt)
        model = sc.HullWhite(reversion=0.03, vol=0.01)
        valuation = valuation_of([*swaps, TRADES[2]], simm, base, [0.1, 2.5], foreign_rate_model=model)
        margins[exempt] = valuation.run(8).initial_margin
    np.testing.assert_allclose(margins[True][:3], margins[False][[0, 0, 0]], rtol=1e-6)
    assert (margins[False][1] > 2 * margins[False][0]).all()
    assert not margins[True][3].any()
    assert margins[False][3, 0] > 1e6


def test_an_exempt_forward_keeps_its_greeks(file):
    greeks = [valuation_of(TRADES[2:3], simm).block(1).greeks(rates=True) for simm in (sc.Simm(file), None)]
    assert greeks[0].delta.item() == pytest.approx(1e8 * np.exp(-RATES["EUR"]))
    np.testing.assert_allclose(*(each.rate_delta for each in greeks))
