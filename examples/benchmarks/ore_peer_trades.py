"""The trades that ORE values beside simcal, in ORE's XML. Time is days / 365, with no holidays or lags."""

import datetime

TODAY = datetime.date(2025, 1, 1)
MONTH_ENDS = [int(month * 365 / 12 + 0.5) for month in range(1, 121)]  # in days
SCRIPTED = ("autocall", "barrier", "asian")
RATE_INDEX = "EUR-FLAT-1Y"
# At fixing d, each script sets the deflated payment cf[d], `alive`, and perhaps a state st[d] to regress on.
FIXING_SCRIPTS = {
    "autocall": """p = {performance}; IF alive == 1 THEN
        IF p >= 1 THEN cf[d] = PAY(1000 * 102, F[d], F[d], C); alive = 0;
        ELSE IF d == SIZE(F) THEN IF p >= K THEN cf[d] = PAY(1000 * 100, F[d], F[d], C);
        ELSE cf[d] = PAY(1000 * 100 * p, F[d], F[d], C); END; END; END; END;""",
    "barrier": """IF U(F[d]) >= 150 THEN alive = 0; END;
        IF d == SIZE(F) THEN cf[d] = PAY(1000 * alive * max(U(F[d]) - K, 0), F[d], F[d], C); END;""",
    "asian": """p = p + U(F[d]) / SIZE(F); st[d] = p;
        IF d == SIZE(F) THEN cf[d] = PAY(1000 * max(p - K, 0), F[d], F[d], C); END;""",
}
VALUE_SCRIPT = """NUMBER i, d, a, s, p, alive, rest, cf[SIZE(F)], live[SIZE(F)], st[SIZE(F)]; alive = 1;
    FOR d IN (1, SIZE(F), 1) DO {fixing} live[d] = alive; Value = Value + cf[d]; END;"""
EXPOSURE_SCRIPT = """NUMBER _AMC_NPV[SIZE(_AMC_SimDates)];
    FOR i IN (1, SIZE(_AMC_SimDates), 1) DO rest = 0; a = 1; s = 0;
        FOR d IN (1, SIZE(F), 1) DO
            IF F[d] > _AMC_SimDates[i] THEN rest = rest + cf[d]; ELSE a = live[d]; s = st[d]; END;
        END;
        _AMC_NPV[i] = a * NPVMEM(rest, _AMC_SimDates[i], i, a == 1{state});
    END;"""


def xml(tag, *children, **fields):
    inside = [*(f"<{name}>{value}</{name}>" for name, value in fields.items()), *map(str, children)]
    return f"<{tag}>{''.join(inside)}</{tag.split()[0]}>"


def listed(tag, items):
    return "".join(xml(tag, item) for item in items)


def date(days):
    return TODAY + datetime.timedelta(days)


def schedule(days):
    dates = listed("Date", map(date, days))
    return xml("ScheduleData", xml("Dates", Calendar="NullCalendar", Convention="U", Dates=dates))


def european_terms(i):
    """Return the expiry in days, the strike, the kind and the quantity. Every third option is sold."""
    return MONTH_ENDS[59 - 7 * i % 49], 80 + 13 * i % 41, ("call", "put")[i % 2], (1000, 1000, -1000)[i % 3]


def swap_terms(i):
    """Return the fixed rate, and the notional. That is negative if the fixed rate is received."""
    return 0.025 + 0.0001 * (37 * i % 100), (1e6, 1e6, -1e6)[i % 3]


def scripted_terms(kind, i):
    """Return the fixings in days, and a note's protection level or an option's strike."""
    is_note = kind in ("autocall", "worstof")
    return (MONTH_ENDS[2:60:3], 0.7 + 0.002 * i) if is_note else (MONTH_ENDS[:60], 100 + 0.2 * i)


def european(days, strike, option, quantity):
    terms = xml(
        "OptionData",
        LongShort="Long" if quantity > 0 else "Short",
        OptionType=option.title(),
        Style="European",
        Settlement="Cash",
        PayOffAtExpiry="true",
        ExerciseDates=xml("ExerciseDate", date(days)),
    )
    data = xml("EquityOptionData", terms, Name="A", Currency="EUR", Strike=strike, Quantity=abs(quantity))
    return "EquityOption", data


def swap(fixed_rate, notional):
    """A ten-year swap with yearly periods."""

    def leg(kind, is_paid, **terms):
        return xml(
            "LegData",
            schedule(range(0, 3651, 365)),
            xml(f"{kind}LegData", **terms),
            LegType=kind,
            Payer=str(is_paid).lower(),
            Currency="EUR",
            Notionals=xml("Notional", abs(notional)),
            DayCounter="A365",
            PaymentConvention="U",
            PaymentCalendar="NullCalendar",
        )

    floating = {"Index": RATE_INDEX, "Spreads": xml("Spread", 0), "FixingDays": 0, "IsInArrears": "false"}
    fixed = leg("Fixed", notional > 0, Rates=xml("Rate", fixed_rate))
    return "Swap", xml("SwapData", fixed, leg("Floating", notional < 0, **floating))


def scripted(kind, i):
    indices, performance = {"U": "EQ-A"}, "U(F[d]) / 100.0"
    if kind == "worstof":
        indices |= {"V": "EQ-B", "W": "EQ-C"}
        performance = "min(U(F[d]), min(V(F[d]), W(F[d]))) / 100"
    fixing = FIXING_SCRIPTS["autocall" if kind == "worstof" else kind].format(performance=performance)
    value = VALUE_SCRIPT.format(fixing=fixing)
    exposure = value + EXPOSURE_SCRIPT.format(state=", s" if kind == "asian" else "")
    days, level = scripted_terms(kind, i)
    data = xml(
        "Data",
        xml("Event", schedule(days), Name="F"),
        xml("Number", Name="K", Value=level),
        xml("Currency", Name="C", Value="EUR"),
        *(xml("Index", Name=name, Value=index) for name, index in indices.items()),
    )
    scripts = (
        xml(tag, Code=f"<![CDATA[{code}]]>", NPV="Value")
        for tag, code in (("Script", value), ('Script purpose="AMC"', exposure))
    )
    return "ScriptedTrade", xml("ScriptedTradeData", *scripts, data)


def portfolio(trades):
    """Put trades, each given by its type and its data, into one netting set."""
    envelope = xml("Envelope", CounterParty="BANK", NettingSetId="NS")
    numbered = (
        xml(f'Trade id="t{i}"', envelope, data, TradeType=kind) for i, (kind, data) in enumerate(trades)
    )
    return xml("Portfolio", *numbered)
