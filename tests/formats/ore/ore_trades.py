"""Trades in ORE's XML, one or more of each type that simcal reads. They suit the market of `flat_market`."""

from ore_inputs import xml

EQUITIES = {"A": ("EUR", 100.0), "B": ("EUR", 50.0), "C": ("USD", 100.0)}
EXPIRY = "2025-08-11"
SHARE = xml("Underlying", Type="Equity", Name="A")


def each(tag, items):
    return "".join(xml(tag, str(item)) for item in items)


def trade(kind, *children, **fields):
    return xml(f"{kind}Data", *children, **fields), kind


def portfolio(envelope=None, **trades):
    envelope = envelope or xml("Envelope", CounterParty="X", NettingSetId="N")
    listed = (xml(f'Trade id="{id}"', envelope, data, TradeType=kind) for id, (data, kind) in trades.items())
    return xml("Portfolio", *listed)


def option(side="Long", kind="Call", *children, **fields):
    usual = {"Style": "European", "Settlement": "Cash", "ExerciseDates": xml("ExerciseDate", EXPIRY)}
    return xml("OptionData", *children, LongShort=side, OptionType=kind, **usual | fields)


def premiums(*listed):
    paid = (xml("Premium", Amount=amount, Currency=currency, PayDate=day) for amount, currency, day in listed)
    return xml("Premiums", *paid)


def barrier(kind, *levels, **fields):
    return xml("BarrierData", Type=kind, Levels=each("Level", levels), **fields)


def barriers(*listed):
    return xml("Barriers", *listed)


def rules(tag, start, end, every, calendar="TARGET", **fields):
    usual = {"Tenor": every, "Calendar": calendar, "Convention": "F", "Rule": "Forward"}
    return xml(tag, xml("Rules", StartDate=start, EndDate=end, **usual | fields))


def dates(tag, *days):
    return xml(tag, xml("Dates", Dates=each("Date", days)))


def ranges(*listed):
    names = ("RangeFrom", "RangeTo", "Leverage", "StrikeAdjustment")
    rows = ({name: x for name, x in zip(names, row, strict=False) if x is not None} for row in listed)
    return xml("RangeBounds", *(xml("RangeBound", **row) for row in rows))


def index(name):
    return xml("Underlying", Type="FX", Name=f"TR20H-{name}")


def payoff(kind, side="Long"):
    return xml("OptionData", LongShort=side, PayoffType=kind)


CALL = {"Name": "A", "Currency": "EUR", "Strike": 95, "Quantity": 1000}
BUY_EUROS = {"BoughtCurrency": "EUR", "BoughtAmount": 1e6, "SoldCurrency": "USD", "SoldAmount": 1.15e6}
BUY_DOLLARS = {"BoughtCurrency": "USD", "BoughtAmount": 1.22e6, "SoldCurrency": "EUR", "SoldAmount": 1e6}
EURO_CASH = {
    "ForeignCurrency": "EUR",
    "DomesticCurrency": "USD",
    "PayoffCurrency": "USD",
    "PayoffAmount": 1e5,
}
DOLLAR_CASH = EURO_CASH | {"ForeignCurrency": "USD", "DomesticCurrency": "EUR", "PayoffCurrency": "EUR"}
SHARE_CASH = {"Name": "A", "PayoffCurrency": "EUR", "PayoffAmount": 1e5}
LATE = xml("PaymentData", xml("Rules", Lag=100, Calendar="US,TARGET", Convention="F"))
MONTHLY = "2024-12-10", EXPIRY, "1M"
LAG = {"SettlementLag": "2D", "SettlementCalendar": "TARGET"}
SWAP = {"StartDate": "2025-01-10", "EndDate": "2026-02-10", "LongShort": "Short", "Notional": 1000}
CLIQUET = {"Currency": "EUR", "Notional": 1e6, "LongShort": "Short", "SettlementDays": 5, "LocalCap": 0.08}
WORST_OF = (
    xml("Underlyings", SHARE, xml("Underlying", Type="Equity", Name="B")),
    xml("InitialPrices", each("InitialPrice", [105, 48])),
    rules("FloatingPeriodSchedule", "2025-02-12", "2026-02-12", "3M"),
    rules("FloatingPayDates", "2025-05-19", "2026-02-19", "3M"),
    xml("KnockOutLevels", each("KnockOutLevel", [1.1, 1.05, 1.0])),
    xml("FixedTriggerLevels", each("FixedTriggerLevel", [0.9] * 4)),
)
FLOATING = {"FloatingIndex": "EUR-EURIBOR-3M", "FloatingSpread": 0.01, "FloatingDayCountFraction": "A360"}
FLOATING |= {"Currency": "EUR", "Quantity": 1e6, "LongShort": "Long"}

# A surface prices these, so they have no Monte Carlo error.
VANILLAS = {
    "forward": trade("EquityForward", LongShort="Short", Maturity="11/08/2025", StrikeCurrency="EUR", **CALL),
    "late_forward": trade(
        "EquityForward", xml("SettlementData", Date="2026-01-15"), LongShort="Long", Maturity=EXPIRY, **CALL
    ),
    "put": trade("EquityOption", option("Short", "Put", premiums((900, "EUR", "2025-03-03"))), **CALL),
    "late_call": trade("EquityOption", option("Long", "Call", LATE), **CALL),
    "digital": trade("EquityDigitalOption", option("Short", "Put"), Strike=95, Quantity=2, **SHARE_CASH),
    "fx_forward": trade("FxForward", ValueDate=EXPIRY, **BUY_EUROS),
    "fx_forward_inverted": trade("FxForward", ValueDate=EXPIRY, **BUY_DOLLARS),
    "fx_forward_in_cash": trade(
        "FxForward",
        xml("SettlementData", Currency="EUR", FXIndex="FX-TR20H-EUR-USD", Date="2026-01-15"),
        ValueDate=EXPIRY,
        Settlement="Cash",
        **BUY_DOLLARS,
    ),
    "fx_swap": trade(
        "FxSwap",
        **{f"Near{name}": value for name, value in BUY_DOLLARS.items()},
        NearDate="2025-03-10",
        FarDate=EXPIRY,
        FarBoughtAmount=1e6,
        FarSoldAmount=1.3e6,
    ),
    "fx_put": trade(
        "FxOption",
        option("Short", "Put", premiums((5e3, "EUR", "2025-03-03"), (1e3, "USD", "2025-04-03"))),
        **BUY_EUROS,
    ),
    "fx_call_inverted": trade("FxOption", option(), **BUY_DOLLARS),
    "fx_digital_in_euros": trade(
        "FxDigitalOption", option(), Strike=1.2, **EURO_CASH | {"PayoffCurrency": "EUR"}
    ),
    "fx_digital_inverted": trade("FxDigitalOption", option(), Strike=0.86, **DOLLAR_CASH),
}
EXOTICS = {
    # ORE discounts this one on its equity's curve, and so is 0.75% lower.
    "quanto": trade("EquityOption", option(), **CALL | {"Name": "C", "StrikeCurrency": "USD"}),
    "composite": trade(
        "EquityOption", option(), **CALL | {"Name": "C", "Strike": 80, "StrikeCurrency": "EUR"}
    ),
    "american": trade("EquityOption", option("Long", "Put", Style="American"), **CALL | {"Strike": 115}),
    "fx_american_inverted": trade("FxOption", option(Style="American"), **BUY_DOLLARS),
    "rebate": trade("EquityBarrierOption", option("Short"), barrier("DownAndOut", 90, Rebate=4000), **CALL),
    "knocked_in": trade(
        "EquityBarrierOption",
        option(),
        barrier("DownAndIn", 99),
        **CALL | {"StartDate": "2025-01-02", "Calendar": "TARGET", "EQIndex": "EQ-A"},
    ),
    "fx_barrier_inverted": trade("FxBarrierOption", option(), barrier("DownAndOut", 0.81), **BUY_DOLLARS),
    "fx_double_inverted": trade(
        "FxDoubleBarrierOption", option(), barrier("KnockIn", 0.8, 0.88), **BUY_DOLLARS
    ),
    "expiry_barrier": trade(
        "EquityEuropeanBarrierOption", option(), barrier("UpAndIn", 110, Rebate=3000), **CALL
    ),
    "fx_expiry_inverted": trade("FxEuropeanBarrierOption", option(), barrier("UpAndIn", 0.85), **BUY_DOLLARS),
    "kiko": trade(
        "FxKIKOBarrierOption",
        option(),
        barriers(barrier("UpAndIn", 1.24), barrier("DownAndOut", 1.12)),
        **BUY_EUROS,
    ),
    "kiko_one_side": trade(
        "FxKIKOBarrierOption",
        option(),
        barriers(barrier("UpAndOut", 1.4), barrier("UpAndIn", 1.24)),
        **BUY_EUROS,
    ),
    "digital_barrier": trade(
        "FxDigitalBarrierOption", option(), barrier("DownAndOut", 1.13), Strike=1.17, **EURO_CASH
    ),
    "touch_at_hit": trade(
        "EquityTouchOption",
        option(PayOffAtExpiry="false"),
        barrier("UpAndIn", 110),
        EQIndex="EQ-A",
        Calendar="TARGET",
        **SHARE_CASH,
    ),
    "no_touch_inverted": trade("FxTouchOption", option("Short"), barrier("UpAndOut", 0.9), **DOLLAR_CASH),
    "double_touch": trade("EquityDoubleTouchOption", option(), barrier("KnockIn", 85, 120), **SHARE_CASH),
    "asian": trade(
        "EquityAsianOption",
        option("Long", "Call", premiums((900, "EUR", "2025-03-03")), PayoffType="Asian"),
        rules("ObservationDates", *MONTHLY),
        SHARE,
        **{"Currency": "EUR", "Strike": 95, "Quantity": 1000, "Settlement": "2025-09-30"},
    ),
    "average_strike_inverted": trade(
        "FxAsianOption",
        option("Short", "Put", PayoffType="AverageStrike"),
        rules("ObservationDates", *MONTHLY),
        index("USD-EUR"),
        **{"Currency": "EUR", "Strike": 1, "Quantity": 1e6},
    ),
    "variance": trade("EquityVarianceSwap", SHARE, Currency="EUR", Strike=0.1, Calendar="XNYS", **SWAP),
    "volatility": trade(
        "EquityVarianceSwap",
        SHARE,
        Currency="EUR",
        Strike=0.1,
        Calendar="XNYS",
        MomentType="Volatility",
        **SWAP,
    ),
    "cliquet": trade(
        "EquityCliquetOption",
        SHARE,
        rules("ScheduleData", *MONTHLY),
        OptionType="Call",
        Moneyness=1,
        LocalFloor=0,
        **CLIQUET,
    ),
    "put_cliquet": trade(
        "EquityCliquetOption",
        SHARE,
        rules("ScheduleData", *MONTHLY),
        OptionType="Put",
        Moneyness=1.05,
        GlobalFloor=0.1,
        **CLIQUET,
    ),
    "tarf_in_points": trade(
        "FxTaRF",
        index("EUR-USD"),
        payoff("TargetExact"),
        rules("ScheduleData", *MONTHLY),
        ranges((None, 1.1, 3), (1.1, None, 2)),
        barriers(barrier("CumulatedProfitCapPoints", 0.4)),
        **{"Currency": "USD", "FixingAmount": 1e5, "TargetPoints": 0.4, "Strike": 1.1} | LAG,
    ),
    "tarf_inverted": trade(
        "FxTaRF",
        index("USD-EUR"),
        payoff("TargetTruncated", "Short"),
        rules("ScheduleData", *MONTHLY),
        ranges((None, 0.9, -1), (0.92, None, -2, 0.02)),
        barriers(barrier("CumulatedProfitCap", 4e4), barrier("FixingCap", 7)),
        **{"Currency": "EUR", "FixingAmount": 1e5, "Strike": 0.9},
    ),
    "accumulator": trade(
        "EquityAccumulator",
        SHARE,
        payoff("Accumulator"),
        rules("ObservationDates", *MONTHLY),
        ranges((None, 80, 2), (80, None, 1)),
        barriers(barrier("UpAndOut", 110, Style="European"), barrier("FixingFloor", 4)),
        **{"Currency": "EUR", "FixingAmount": 10, "Strike": 80, "DailyFixingAmount": "true"} | LAG,
        StartDate="2024-11-11",
    ),
    "fx_decumulator_inverted": trade(
        "FxAccumulator",
        index("USD-EUR"),
        payoff("Decumulator"),
        rules("ObservationDates", *MONTHLY),
        ranges((None, None, 1)),
        barriers(barrier("DownAndOut", 0.8)),
        **{
            "Currency": "EUR",
            "FixingAmount": 1e5,
            "Strike": 0.9,
            "NakedOption": "true",
            "StartDate": "2024-11-11",
        },
    ),
    "period_decumulator": trade(
        "EquityAccumulator",
        SHARE,
        payoff("Decumulator"),
        rules("ObservationDates", "2025-01-27", EXPIRY, "1W"),
        dates("PricingDates", "2025-03-10", "2025-05-12", EXPIRY),
        ranges((None, 120, 1), (120, None, 2)),
        barriers(barrier("DownAndOut", 90), barrier("FixingFloor", 2)),
        **{"Currency": "EUR", "FixingAmount": 100, "Strike": 120} | LAG,
    ),
    "generic_knock_outs": trade(
        "EquityGenericBarrierOption",
        SHARE,
        option("Short", "Put", PayoffType="Vanilla"),
        barriers(
            rules("ScheduleData", *MONTHLY),
            barrier("DownAndOut", 80, Rebate=3000, RebatePayTime="atHit"),
            barrier("UpAndOut", 120, Rebate=1000),
        ),
        **{"PayCurrency": "EUR", "Quantity": 1000, "Strike": 105} | LAG,
    ),
    "generic_in_then_out": trade(
        "FxGenericBarrierOption",
        index("USD-EUR"),
        option(PayoffType="CashOrNothing"),
        barriers(
            rules("ScheduleData", "2025-03-11", EXPIRY, "1M"),
            barrier("DownAndIn", 0.83, Rebate=1e4),
            barrier("UpAndOut", 0.86, Rebate=1e4),
            xml("KikoType", "KoAfterKi"),
        ),
        xml("TransatlanticBarrier", barrier("DownAndOut", 0.8, Rebate=3e4)),
        **{"PayCurrency": "EUR", "Amount": 1e5, "SettlementDate": "2025-08-13"},
    ),
    "double_digital": trade(
        "DoubleDigitalOption",
        xml("Underlying1", Type="Equity", Name="A"),
        xml("Underlying2", Type="Equity", Name="B"),
        **{
            "Type1": "Put",
            "BinaryLevel1": 105,
            "Type2": "Collar",
            "BinaryLevel2": 40,
            "BinaryLevelUpper2": 55,
        },
        **{
            "Expiry": EXPIRY,
            "Settlement": "2025-08-13",
            "BinaryPayout": 1e5,
            "Position": "Short",
            "PayCcy": "EUR",
        },
    ),
    "worst_of": trade(
        "EquityWorstOfBasketSwap",
        *WORST_OF,
        **{"FixedRate": 0.08, "InitialFixedRate": 0.01, "KnockInLevel": 0.8, "Strike": 0.95} | FLOATING,
        **{"BermudanKnockIn": "false", "AccumulatingFixedCoupons": "true"},
    ),
}
