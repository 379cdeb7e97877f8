import dataclasses
import datetime

import numpy as np
import pandas as pd
import pytest
import QuantLib as ql
from hypothesis import given
from hypothesis import strategies as st

import simcal as sc

pytestmark = pytest.mark.filterwarnings("error")
MARKET = sc.Market(spot=101, rate=0.03, date="2024-03-01", currency="USD")
OPEN = sc.schedule("2024-01-01", "2024-02-29", "1D", calendar="NYSE")
CLOSES = dict.fromkeys(OPEN, 100.0)
LIFE = {"start": "2024-01-02", "expiry": "2025-01-02"}
PUT = sc.Barrier("p", strike=100, option="put", barrier=70, kind="down-and-in", underlying="SPX", **LIFE)
HALVES = LIFE | {"fixings": ["2024-07-02", "2025-01-02"]}


@given(st.sampled_from(OPEN[1:]))
def test_with_a_calendar_any_missing_business_day_is_refused(day):
    with pytest.raises(sc.InputError, match=f"lack SPX on {day}, a business day of NYSE"):
        sc.roll([PUT], {"SPX": CLOSES | {day: np.nan}}, MARKET, calendars={"spx": "NYSE"})


def test_without_a_calendar_the_filled_days_are_listed():
    with pytest.warns(UserWarning, match="SPX has no fixing on 2024-01-15, 2024-02-07, 2024-02-19, so"):
        rolled = sc.roll([PUT], {"SPX": CLOSES | {datetime.date(2024, 2, 7): np.nan}}, MARKET)
    assert list(map(str, rolled.filled["SPX"])) == ["2024-01-15", "2024-02-07", "2024-02-19"]


def test_a_close_under_another_letter_case_counts():
    closes = pd.DataFrame({"spx": {OPEN[9]: 65.0}, "SPX": CLOSES | {OPEN[9]: np.nan}})
    assert sc.roll([PUT], closes, MARKET, calendars="NYSE").events == {"p": "knocked in"}
    with pytest.raises(sc.InputError, match=f"two different fixings of SPX on {OPEN[9]}"):
        sc.roll([PUT], closes.fillna({"SPX": 100}), MARKET)
    apart = sc.roll([PUT], closes.fillna({"SPX": 100}), {"SPX": MARKET, "spx": MARKET}, calendars="NYSE")
    assert apart.events == {}


@pytest.mark.parametrize(
    ("calendars", "cause"), [({"SPY": "NYSE"}, "names 'SPY'"), ("NYC", "not a calendar")]
)
def test_a_mistyped_calendar_is_refused(calendars, cause):
    with pytest.raises(sc.InputError, match=cause):
        sc.roll([PUT], {"SPX": CLOSES}, MARKET, calendars=calendars)


def test_a_total_return_swap_takes_its_spot_and_its_rate():
    swap = sc.TotalReturnSwap("t", underlying="A", **HALVES)
    fixings = {"A": {"2024-01-02": 100.0}, "usd-6m": {"2024-01-02": 0.035, "2024-01-03": 0.04}}
    (found,), _ = sc.roll([swap], fixings, MARKET)
    assert (found.past_fixings, found.current_rate) == ((100,), (0.035,))
    paying = dataclasses.replace(MARKET, dividend=0.02)
    with pytest.raises(sc.InputError, match=r"pays dividends.*past_fixings.*100"):
        sc.roll([swap], fixings, paying)
    own = dataclasses.replace(swap, past_fixings=[99.7], current_rate=0.01)
    assert sc.roll([own], fixings, paying).trades == [own]


def test_each_floating_leg_takes_the_series_of_its_currency_and_tenor():
    terms = {"currency": "USD", "foreign": "EUR", "fx_rate": 1.1, "foreign_fixings": ["2025-01-02"]}
    trades = [sc.CrossCurrencySwap("x", **terms, **HALVES), sc.Swap("other", fixed_rate=0.03, **LIFE)]
    rates = {"USD 6M": 0.035, "USD 3M": 0.036, "EUR 1Y": -0.004, "EUR 6M": 0.01}
    (cross, other), _ = sc.roll(trades, {name: {"2024-01-02": rate} for name, rate in rates.items()}, MARKET)
    assert (cross.current_rate, cross.foreign_current_rate, other.current_rate) == ((0.035,), (-0.004,), ())


@pytest.mark.parametrize(("fixing", "today"), [(3.5, 0.03), (0.35, 0.003), (-0.4, -0.004)])
def test_rate_fixings_in_percent_are_refused(fixing, today):
    swap, market = sc.Swap("s", fixed_rate=0.03, **HALVES), sc.Market(rate=today, date="2024-03-01")
    with pytest.raises(sc.InputError, match="as decimals"):
        sc.roll([swap], {"6M": {"2024-01-02": fixing}}, market)


def test_overnight_fixings_compound_as_in_quantlib():
    days = sc.schedule("2024-01-01", "2024-02-29", "1D", calendar="SOFR")
    rates = dict(zip(days, np.random.default_rng(0).uniform(0.02, 0.05, len(days)), strict=True))
    swap = sc.Swap("s", fixed_rate=0.03, floating="overnight", floating_day_count="ACT/360", **HALVES)
    (found,), _ = sc.roll([swap], {"USD ON": rates}, MARKET, calendars="SOFR")
    index, today = ql.Sofr(), ql.Date(1, 3, 2024)
    with ql.SavedSettings():
        ql.Settings.instance().evaluationDate = today
        index.addFixings(list(map(ql.Date.from_date, rates)), list(rates.values()))
        theirs = ql.OvernightIndexedCoupon(today, 1, ql.Date(2, 1, 2024), today, index).rate()
        index.clearFixings()
    assert found.current_rate == pytest.approx([theirs], rel=1e-12)
