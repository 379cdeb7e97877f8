import datetime

import numpy as np
import pytest
import QuantLib as ql
from hypothesis import given, settings
from hypothesis import strategies as st

import simcal as sc
from simcal.market import calendars, dates

CALENDARS = {
    "NYSE": ql.UnitedStates(ql.UnitedStates.NYSE),
    "TARGET": ql.TARGET(),
    "London": ql.UnitedKingdom(ql.UnitedKingdom.Exchange),
    "NYSE + TARGET": ql.JointCalendar(ql.UnitedStates(ql.UnitedStates.NYSE), ql.TARGET()),
}
ROLLS = [ql.Following, ql.ModifiedFollowing, ql.Preceding, ql.ModifiedPreceding, ql.Unadjusted]
DAYS = st.dates(datetime.date(2003, 1, 1), datetime.date(2060, 1, 1))


@pytest.mark.slow
@pytest.mark.parametrize("name", CALENDARS)
def test_business_days_are_quantlibs(name):
    theirs = CALENDARS[name].businessDayList(ql.Date(1, 1, 2003), ql.Date(30, 12, 2070))
    assert sc.schedule("2002-12-31", "2070-12-30", "1D", calendar=name) == tuple(d.to_date() for d in theirs)


@settings(max_examples=200)
@given(
    DAYS,
    st.integers(40, 2000),
    st.sampled_from(["2W", "1M", "3M", "1Y"]),
    st.sampled_from(list(CALENDARS)),
    st.integers(0, 4),
    st.booleans(),
)
def test_schedules_are_quantlibs(start, days, every, name, roll, backward):
    end = start + datetime.timedelta(days)
    rule = ql.DateGeneration.Backward if backward else ql.DateGeneration.Forward
    ends = map(ql.Date.from_date, (start, end))
    theirs = ql.Schedule(*ends, ql.Period(every), CALENDARS[name], ROLLS[roll], ROLLS[roll], rule, False)
    stub = "first" if backward else "last"
    ours = sc.schedule(start, end, every, calendar=name, roll=calendars.ROLLS[roll], stub=stub)
    assert ours == tuple(day.to_date() for day in list(theirs)[1:] if day.to_date() > start)


def test_month_ends_and_lags():
    def days(*args, **options):
        return [f"{day:%m-%d}" for day in sc.schedule(*args, **options)]

    assert days("2023-08-31", "6M", "3M", roll="none") == ["11-30", "02-29"]
    assert days("2023-02-28", "2M", "1M", roll="none", end_of_month=True) == ["03-31", "04-30"]
    assert days("2024-02-28", "1M", "1M", calendar="TARGET", lag=2) == ["04-03"]  # over Easter


@given(DAYS, DAYS)
def test_day_counts_are_quantlibs(start, end):
    start, end = sorted([start, end])
    theirs = [ql.Actual365Fixed(), ql.Actual360(), ql.ActualActual(ql.ActualActual.ISDA)]
    theirs += [ql.Thirty360(ql.Thirty360.BondBasis), ql.Thirty360(ql.Thirty360.European)]
    for first, last in [(start, end), (start.replace(month=1, day=31), end.replace(month=3, day=31))]:
        for name, counter in zip(calendars.DAY_COUNTS, theirs, strict=True):
            expected = counter.yearFraction(ql.Date.from_date(first), ql.Date.from_date(last))
            assert sc.year_fraction(first, last, name) == pytest.approx(expected, abs=1e-12)


def test_basels_year_is_rolled():
    assert dates.basel_year(datetime.date(2024, 1, 15)) * 365 == pytest.approx(371)  # Sunday 19th to Monday


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sc.schedule("2024-01-01", "1Y", "1M", calendar="Narnia"), "not a calendar"),
        (lambda: sc.schedule("2024-01-01", "100Y", "1Y", calendar="NYSE"), "known from"),
        (lambda: sc.schedule("2024-01-01", "1Y", "0M"), "every must be a tenor"),
        (lambda: sc.schedule("2024-01-01", "2023-01-01", "1M"), "must end after"),
        (lambda: sc.Market(date="2263-01-01"), "outside the years"),
        (lambda: dates.calendar_dates(datetime.date(2260, 1, 1), np.array([1.0, 5.0])), "outside the years"),
        (lambda: sc.Market(spot=10**400), "finite"),
        (lambda: dates.years("times", [10**400], None), "numbers"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(sc.InputError, match=message):
        call()
