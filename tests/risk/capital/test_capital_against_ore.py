"""Day-0 SA-CCR and BA-CVA against ORE's wheel, on the books where ORE follows the standard.

docs/capital.md lists where it does not. Two weeks are 2/52 of a year to ORE, so a year has 260 business days
here, and it has no floor under the effective maturity.
"""

import datetime
import math
import re

import pandas as pd
import pytest
from ore import flat_market
from ore.flat_market import EQUITY_VOL, FX_VOL, IN_DOLLARS, RATES, TODAY
from ore_inputs import margin_agreement, parameters, run_ore, xml

import simcal as sc

pytestmark = pytest.mark.slow
THRESHOLD, HELD = 3000, 500


def day(count):
    return TODAY + datetime.timedelta(count)


def side(quantity):
    return "Long" if quantity > 0 else "Short"


def option_data(quantity, option, days):
    terms = {"Style": "European", "Settlement": "Cash", "PayOffAtExpiry": "true"}
    terms |= {"ExerciseDates": xml("ExerciseDate", str(day(days)))}
    return xml("OptionData", LongShort=side(quantity), OptionType=option.title(), **terms)


def equity(name, quantity, strike, days, option=None):
    theirs = {"Name": name, "Currency": "USD", "Strike": strike, "Quantity": abs(quantity)}
    ours = {"underlying": name, "quantity": quantity, "strike": strike, "expiry": day(days)}
    if option:
        data = xml("EquityOptionData", option_data(quantity, option, days), **theirs)
        return "EquityOption", data, sc.European, ours | {"option": option}
    data = xml("EquityForwardData", LongShort=side(quantity), Maturity=day(days), **theirs)
    return "EquityForward", data, sc.Forward, ours


def fx(foreign, quantity, strike, days, option=None):
    legs = [(foreign, abs(quantity)), ("USD", abs(quantity) * strike)][:: 1 if option or quantity > 0 else -1]
    theirs = {
        f"{role}{part}": value
        for role, leg in zip(("Bought", "Sold"), legs, strict=True)
        for part, value in zip(("Currency", "Amount"), leg, strict=True)
    }
    ours = {"underlying": foreign, "quantity": quantity, "strike": strike, "expiry": day(days)}
    if option:
        data = xml("FxOptionData", option_data(quantity, option, days), **theirs)
        return "FxOption", data, sc.European, ours | {"option": option}
    return "FxForward", xml("FxForwardData", ValueDate=day(days), **theirs), sc.Forward, ours


def swap(quantity, fixed_rate, days):
    """ORE starts a swap at its first payment, so the first period is one day."""
    ends = [day(each) for each in (1, *range(91, days + 1, 91))]
    dates = xml("Dates", Calendar="NullCalendar", Dates="".join(xml("Date", str(d)) for d in [TODAY, *ends]))
    common = {"Currency": "EUR", "DayCounter": "A360", "PaymentConvention": "U", "ScheduleData": dates}
    common |= {"Notionals": xml("Notional", str(abs(quantity))), "PaymentCalendar": "NullCalendar"}
    fixed = xml("FixedLegData", Rates=xml("Rate", str(fixed_rate)))
    floating = xml("FloatingLegData", Index="EUR-EURIBOR-3M", FixingDays=0)
    legs = [
        xml("LegData", data, LegType=kind, Payer=str(pays).lower(), **common)
        for kind, data, pays in (("Fixed", fixed, quantity > 0), ("Floating", floating, quantity < 0))
    ]
    ours = {"quantity": quantity, "fixed_rate": fixed_rate, "expiry": ends[-1], "fixings": ends}
    return "Swap", xml("SwapData", *legs), sc.Swap, ours | {"currency": "EUR", "day_count": "ACT/360"}


# ORE swaps an option's vol and expiry, so these expire after as many years as their supervisory vol.
BOOKS = {
    "equity forwards": [equity("A", 1000, 90, 700), equity("A", -300, 105, 200), equity("B", -900, 48, 500)],
    "equity options": [equity("A", 1000, 95, 438, "call"), equity("B", 3000, 60, 438, "put")],
    "a sold option": [equity("A", -1000, 110, 438, "put")],
    "fx forwards": [fx("EUR", 1e6, 1.17, 700), fx("EUR", -4e5, 1.175, 700), fx("GBP", -5e5, 1.25, 700)],
    "an fx option": [fx("EUR", 1e6, 1.175, 55, "call")],
    "swaps": [swap(1e7, 0.024, 3640), swap(-3e6, 0.025, 2548)],
}
BOOKS["all classes"] = BOOKS["equity forwards"] + BOOKS["fx forwards"] + BOOKS["swaps"]
SETS = {f"{name}{kind}": name for name in BOOKS for kind in ("", ", margined")}


def ores_reports(folder, sets):
    trades = [
        xml(f'Trade id="{id} {i}"', xml("Envelope", CounterParty=id, NettingSetId=id), data, TradeType=kind)
        for id, name in sets.items()
        for i, (kind, data, _, _) in enumerate(BOOKS[name])
    ]
    files = flat_market.ore_files(xml("Portfolio", *trades), {"A": ("USD", 100), "B": ("USD", 50)}, 1)
    weights = {"CreditQuality": "IG", "BaCvaRiskWeight": 0.05, "SaCcrRiskWeight": 1}
    parties = (xml("Counterparty", CounterpartyId=id, **weights) for id in sets)
    files["parties"] = xml("CounterpartyInformation", xml("Counterparties", *parties))
    agreements = (
        margin_agreement(id, THRESHOLD, HELD).replace(">EUR<", ">USD<")
        if id != name
        else xml("NettingSet", NettingSetId=id, ActiveCSAFlag="false")
        for id, name in sets.items()
    )
    files["csa"] = xml("NettingSetDefinitions", *agreements)
    balance = {"Currency": "USD", "InitialMargin": 0, "VariationMargin": 1000}
    balances = (xml("CollateralBalance", NettingSetId=id, **balance) for id in sets if id not in BOOKS)
    files["balances"] = xml("CollateralBalances", *balances)
    inputs = {"csaFile": "csa", "collateralBalancesFile": "balances", "simmVersion": 2.6, "version": 2.6}
    files["names"] = xml("SIMMNameMappings")  # without which it leaves out equity trades
    analytic = parameters('Analytic type="bacva"', active="Y", **inputs)
    analytic += parameters('Analytic type="saccr"', active="Y", nameMappingInputFile="names", **inputs)
    setup = parameters("Setup", counterpartyFile="parties", baseCurrency="USD").removesuffix("</Setup>")
    main = files["ore.xml"].replace("<Setup>", setup)
    run_ore(
        folder, files | {"ore.xml": re.sub("<Analytics>.*</Analytics>", xml("Analytics", analytic), main)}
    )
    saccr, bacva = (pd.read_csv(folder / f"{name}.csv") for name in ("saccr", "bacva"))
    return saccr[saccr.AssetClass == "All"].set_index("#NettingSet"), bacva


def our_figures(sets):
    dollar = {"currency": "USD", "rate": RATES["USD"], "date": TODAY}
    markets = {
        name: sc.Market(spot=spot, dividend=RATES["USD"], **dollar) for name, spot in (("A", 100), ("B", 50))
    }
    markets |= {
        c: sc.Market(spot=IN_DOLLARS[c], dividend=RATES[c], foreign=c, **dollar) for c in ("EUR", "GBP")
    }
    vols = dict(zip(markets, [EQUITY_VOL, EQUITY_VOL, FX_VOL, FX_VOL], strict=True))
    trades = [
        kind(f"{id} {i}", netting_set=id, **terms)
        for id, name in sets.items()
        for i, (_, _, kind, terms) in enumerate(BOOKS[name])
    ]
    agreement = sc.Collateral(threshold=THRESHOLD, independent_amount=HELD, balance=1000)
    terms = [sc.NettingSet(id, collateral=None if id in BOOKS else agreement) for id in sets]
    capital = sc.Capital(cva_risk_weight=0.05, supervisory={"business_days": 260, "least_maturity": 0})
    run = sc.simulate(
        {name: sc.Heston(vol**2, 1, vol**2, 0, 0) for name, vol in vols.items()},
        [0.01],
        8,
        market=markets,
        correlation=[[i == j for i in range(4)] for j in range(4)],
        portfolio=sc.Portfolio(trades, terms, capital=capital),
    )
    return run[["ead", "ba_cva", "total_ba_cva"]].isel(exposure_time=0).compute()


def both(folder, sets):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flat_market, "DIVIDEND", RATES["USD"])  # ORE sizes a share by its forward
        return our_figures(sets), *ores_reports(folder, sets)


def column(bacva, name):
    return bacva[bacva.Analytic == name].set_index("#Counterparty")["Value"]


def test_ead_and_ba_cva_are_ores_on_equity_and_fx(tmp_path):
    sets = {id: name for id, name in SETS.items() if name not in ("swaps", "all classes")}
    ours, saccr, bacva = both(tmp_path, sets)
    assert ours.ead.values == pytest.approx(saccr.EAD[list(sets)].values, rel=1e-3)
    assert ours.ba_cva.values == pytest.approx(0.65 * column(bacva, "sCVA")[list(sets)].values, rel=1e-3)
    assert ours.total_ba_cva == pytest.approx(column(bacva, "BA_CVA_CAPITAL")["All"], rel=1e-3)


def test_ead_is_ores_with_swaps_and_so_is_ba_cva_but_for_the_maturity(tmp_path):
    sets = {id: name for id, name in SETS.items() if name in ("swaps", "all classes")}
    ours, saccr, bacva = both(tmp_path, sets)
    assert ours.ead.values == pytest.approx(saccr.EAD[list(sets)].values, rel=1e-3)
    # ORE weighs the times of the coupons received, where CRE32.49 weighs the trades' ends by notional.
    by_notional, by_coupon = (10 * 3640 + 3 * 2548) / 13 / 365, column(bacva, "EffMaturity")["swaps"]
    scale = 0.65 * math.expm1(-0.05 * by_notional) / math.expm1(-0.05 * by_coupon)
    for id in ("swaps", "swaps, margined"):
        assert ours.ba_cva.sel(netting_set=id) == pytest.approx(scale * column(bacva, "sCVA")[id], rel=1e-3)
