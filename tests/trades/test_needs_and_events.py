"""Trades say what they need and when their risk changes, and a run needs to know no more of their types."""

import dataclasses

import numpy as np
import pytest

import simcal as sc
from simcal.trades.events import Event

CALL = {"expiry": 1.0, "strike": 100, "option": "call"}


@pytest.mark.parametrize(
    ("trade", "expected"),
    [
        (sc.Forward("a", expiry=1.0, strike=9), "one_vol one_payment"),
        (sc.European("a", **CALL, premium=1, premium_date=0.5), "vols one_vol"),
        (sc.Digital("a", **CALL, currency="USD"), "vols quanto one_payment"),
        (sc.VarianceSwap("a", expiry=1.0, strike=0.2), "vols one_payment"),
        (sc.VarianceSwap("a", expiry=1.0, strike=0.2, cap=0.5), "vols model"),
        (sc.Pricer("a", expiry=1.0, price=id, payoff=id), "vols fit python one_payment"),
        (sc.Contract("a", expiry=1.0, script=id), "vols model python"),
        (sc.Swap("a", expiry=1.0, fixed_rate=0.01, currency="USD"), "bonds"),
        (sc.CrossCurrencySwap("a", expiry=1.0, foreign="USD", fx_rate=1), "bonds other_currencies"),
    ],
)
def test_needs(trade, expected):
    needs = trade.dated(None).needs._asdict()
    assert {name for name, needed in needs.items() if needed} - {"formula"} == set(expected.split())


def test_sparse_fixings_are_events_and_daily_ones_are_not():
    quarterly, daily = (sc.Asian("a", **CALL, fixings=count).dated(None).events for count in (4, 250))
    assert sorted(each[:2] for each in quarterly) == [(0.25, 0.5), (0.5, 0.5), (0.75, 0.5), (1, 1)]
    assert daily == [Event(1.0, 1.0, expires=True)]


def test_a_new_type_of_trade_gets_dates_at_its_own_events():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Announced(sc.European):
        @property
        def events(self):
            return [*super().events, Event(111 / 365, 1.0)]

    def days(kind):
        portfolio = sc.Portfolio([kind("a", **CALL)], [sc.NettingSet("default", collateral=sc.Collateral())])
        scenario = sc.Scenario(sc.Heston(0.04, 1, 0.04, 0, 0), [1], market=sc.Market(rate=0))
        return set(np.round(365 * sc.Valuation(portfolio, scenario).times, 6))

    assert days(Announced) - days(sc.European) == {97, 111, 125}
