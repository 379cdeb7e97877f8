"""A tenor means in Python what it means in a file."""

import datetime

import pytest
from stand_ins import HESTON

import simcal as sc
from simcal.formats.trade_rows import trades_from_rows


@pytest.mark.parametrize(("today", "years"), [(None, 1.5), (datetime.date(2027, 8, 31), 547 / 365)])
def test_a_tenor_is_counted_from_day_0(today, years):
    row = {"id": "a", "type": "asian", "option": "call", "strike": 100, "expiry": "18M", "fixings": "1Y 18m"}
    (read,) = trades_from_rows([row], today=today)
    typed = sc.Asian("a", option="call", strike=100, expiry="18M", fixings=["1Y", "18m"])
    assert typed.dated(today) == read.dated(today)
    assert typed.dated(today).expiry == years
    assert sc.Scenario(HESTON, ["1Y6M"], market=sc.Market(date=today)).times[0] == years
    assert sc.NettingSet("n", break_date="18M").break_time(today) == years
