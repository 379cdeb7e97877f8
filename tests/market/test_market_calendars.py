"""Every calendar that is accepted against QuantLib's, and the end-of-month rule."""

import datetime
import re
from pathlib import Path

import holidays
import numpy as np
import pytest
import QuantLib as ql
from hypothesis import given, settings
from hypothesis import strategies as st

import simcal as sc

US = ql.UnitedStates
THEIRS = {
    "NYSE XNYS XNAS": US(US.NYSE), "US USA": US(US.Settlement), "SOFR": US(US.SOFR),
    "USGS XSIF": US(US.GovernmentBond), "USNY XFED": US(US.FederalReserve), "TARGET XECB": ql.TARGET(),
    "London GB UK GBR XLON": ql.UnitedKingdom(), "weekends": ql.WeekendsOnly(),
    "AT": ql.Austria(), "XWBO": ql.Austria(ql.Austria.Exchange),
    "AU": ql.Australia(), "XASX": ql.Australia(ql.Australia.ASX),
    "BR": ql.Brazil(), "BVMF": ql.Brazil(ql.Brazil.Exchange),
    "CA": ql.Canada(), "XTSE": ql.Canada(ql.Canada.TSX),
    "DE": ql.Germany(ql.Germany.Settlement), "XETR XFRA": ql.Germany(ql.Germany.Xetra),
    "FR": ql.France(), "XPAR": ql.France(ql.France.Exchange),
    "IT": ql.Italy(), "XMIL": ql.Italy(ql.Italy.Exchange),
    "KR": ql.SouthKorea(ql.SouthKorea.Settlement), "XKRX": ql.SouthKorea(ql.SouthKorea.KRX),
    "PL": ql.Poland(), "XWAR": ql.Poland(ql.Poland.WSE), "RO": ql.Romania(ql.Romania.Public),
    "CH XSWX": ql.Switzerland(), "CN XSHG XSHE": ql.China(), "CZ XPRA": ql.CzechRepublic(),
    "DK XCSE": ql.Denmark(), "FI XHEL": ql.Finland(), "HK XHKG": ql.HongKong(), "HU XBUD": ql.Hungary(),
    "IS XICE": ql.Iceland(), "JP XJPX": ql.Japan(), "MX XMEX": ql.Mexico(), "NO XOSL": ql.Norway(),
    "NZ XNZE": ql.NewZealand(), "SE XSTO": ql.Sweden(), "SG XSES": ql.Singapore(),
    "XBUE": ql.Argentina(), "XBOM XNSE": ql.India(), "XIST": ql.Turkey(), "XKLS": ql.Malaysia(),
    "XIDX": ql.Indonesia(), "XLJU": ql.Slovenia(), "XPHS": ql.Philippines(), "XSAU": ql.SaudiArabia(),
    "XBKK": ql.Thailand(), "XTAI": ql.Taiwan(), "XZAG": ql.Croatia(), "ZA XJSE": ql.SouthAfrica(),
}  # fmt: skip
BY_NAME = {name: calendar for names, calendar in THEIRS.items() for name in names.split()}
MANUAL = (Path(__file__).parents[2] / "docs" / "curves.md").read_text("utf-8")
LISTED = {
    name: (int(here), int(there))
    for names, here, there in re.findall(r"^\| ([A-Z, ]+) \| (\d+) \| (\d+) \|", MANUAL, re.M)
    for name in names.split(", ")
}
# Later releases of either library learn of new holidays, and settle estimated ones.
IS_AS_IN_MANUAL = f"`holidays` {holidays.__version__} and QuantLib {ql.__version__}" in MANUAL


def differences(name):
    """Return the days that only simcal closes, and those that only QuantLib does."""
    known_from = holidays.financial_holidays(name).start_year if re.fullmatch("X...", name) else 0
    first = datetime.date(max(known_from, 2020), 1, 2)
    ours = set(sc.schedule(first, "2030-12-31", "1D", calendar=name, roll="preceding"))
    theirs = BY_NAME[name].businessDayList(ql.Date.from_date(first) + 1, ql.Date(31, 12, 2030))
    theirs = {day.to_date() for day in theirs}
    return theirs - ours, ours - theirs


@pytest.mark.slow
@pytest.mark.parametrize("name", BY_NAME)
def test_business_days_are_quantlibs_but_for_those_in_the_manual(name):
    slack = 0 if IS_AS_IN_MANUAL else 10 if name in LISTED else 2
    assert list(map(len, differences(name))) == pytest.approx(LISTED.get(name, (0, 0)), abs=slack)


def test_a_country_is_accepted_only_if_it_is_compared():
    with pytest.raises(sc.InputError, match=r"not its business days.*SOFR, USGS, USNY.*XNSE") as refusal:
        sc.schedule("2024-01-01", "1Y", "1M", calendar="IN")
    countries, exchanges = re.search(
        "countries (.*), or one of the exchanges (.*);", str(refusal.value)
    ).groups()
    assert set(countries.split(", ")) <= BY_NAME.keys()
    assert not IS_AS_IN_MANUAL or all(name in BY_NAME or name in MANUAL for name in exchanges.split(", "))


NEAR_MONTH_ENDS = st.builds(
    lambda year, month, days: datetime.date(year, month, 1) - datetime.timedelta(days),
    *(st.integers(*limits) for limits in [(2021, 2030), (1, 12), (1, 6)]),
)
ROLLS = {"modified following": ql.ModifiedFollowing, "preceding": ql.Preceding}


@settings(max_examples=100)
@given(NEAR_MONTH_ENDS, st.sampled_from([1, 3, 6]), st.sampled_from(list(ROLLS)))
def test_the_end_of_month_rule_is_quantlibs(start, months, roll):
    first = ql.Date.from_date(start)
    theirs = (ql.TARGET().advance(first, months * i, ql.Months, ROLLS[roll], True) for i in range(1, 5))
    ours = sc.schedule(start, f"{4 * months}M", f"{months}M", calendar="TARGET", roll=roll, end_of_month=True)
    assert ours == tuple(day.to_date() for day in theirs)


@settings(max_examples=40)
@given(NEAR_MONTH_ENDS, st.sampled_from([("TARGET", ql.Estr), ("SOFR", ql.Sofr)]))
def test_swaps_that_start_near_a_months_end_reprice_in_quantlib(day, market):
    name, index = market
    today = BY_NAME[name].adjust(ql.Date.from_date(day) - 2, ql.Preceding)
    rates = {"1W": 0.039, "1M": 0.0395, "2M": 0.0388, "6M": 0.037, "1Y": 0.034, "18M": 0.031, "5Y": 0.027}
    terms = {"day_count": "ACT/360", "calendar": name, "roll": "modified following", "lag": 2}
    curve = sc.swap_curve(rates, today.to_date(), **terms)
    times = np.array([0, *curve.times])
    dates = [today + round(365 * time) for time in times.tolist()]
    with ql.SavedSettings():
        ql.Settings.instance().evaluationDate = today
        discounts = ql.DiscountCurve(dates, np.exp(-curve.integral(times)).tolist(), ql.Actual365Fixed())
        discounts.enableExtrapolation()
        overnight = index(ql.YieldTermStructureHandle(discounts))
        swaps = (ql.MakeOIS(ql.Period(tenor), overnight, 0.03, settlementDays=2) for tenor in rates)
        assert [swap.fairRate() for swap in swaps] == pytest.approx(list(rates.values()), abs=1e-9)
