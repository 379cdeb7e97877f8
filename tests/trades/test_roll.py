import dataclasses

import numpy as np
import pandas as pd
import pytest

import simcal as sc
from simcal.market.currencies import Currencies
from simcal.simulation.store.recipe import plain
from simcal.trades.program import Program
from simcal.trades.roll import aged

DAYS = pd.bdate_range("2024-01-02", "2024-06-28").drop("2024-03-29")  # Good Friday
CLOSES = pd.DataFrame({"A": 100.0, "B": 50.0}, DAYS)
CLOSES.loc["2024-02-15", "A"], CLOSES.loc["2024-04-02":, "A"], CLOSES.loc["2024-04-02":, "B"] = 60, 110, 45
MARKETS = {name: sc.Market(spot=spot, rate=0.03, date="2024-07-01") for name, spot in (("A", 110), ("B", 45))}
LIFE = {"start": "2024-01-02", "expiry": "2025-01-02"}
NOTE = LIFE | {"fixings": ["2024-04-02", "2024-10-02"], "coupon": 0.02, "protection_level": 0.7}
PUT = LIFE | {"strike": 100, "option": "put", "underlying": "A"}


def test_what_has_ended_is_left_out_and_named():
    trades = [
        sc.European("old", expiry="2024-06-21", strike=100, option="put", underlying="A"),
        sc.Autocallable("called", underlying="A", **NOTE),
        sc.Autocallable("worst", underlying=["A", "B"], basket="worst", knock_in="daily", **NOTE),
        sc.Barrier("out", barrier=70, kind="down-and-out", continuous=True, **PUT),
        sc.Barrier("in", barrier=70, kind="down-and-in", **PUT),
        sc.Barrier("missed", barrier=70, kind="down-and-out", fixings=["2024-04-02"], **PUT),
        sc.VarianceSwap("variance", strike=0.2, underlying="B", **LIFE),
    ]
    rolled = sc.roll(trades, CLOSES, MARKETS, calendars="NYSE")
    assert rolled.events == {
        "old": "expired",
        "called": "called",
        "worst": "knocked in",
        "out": "knocked out",
        "in": "knocked in",
    }
    worst, _, missed, variance = rolled.trades
    assert (worst.past_fixings, missed.knocked) == ((100, 50, 110, 45), False)
    assert np.sum(np.diff(np.log(variance.past_fixings)) ** 2) == pytest.approx(np.log(0.9) ** 2)


def test_barriers_without_a_start_and_within_their_lag():
    out = {"strike": 100, "option": "call", "underlying": "A", "barrier": 105, "kind": "up-and-out"}
    trades = [
        sc.Barrier("no start", expiry="2025-01-02", fixings=["2024-04-02", "2024-10-02"], **out),
        sc.Barrier("rebate due", **LIFE, fixings=["2024-06-28"], rebate=5, payment_lag_days=5, **out),
        sc.Barrier(
            "payoff due",
            start="2024-04-02",
            expiry="2024-06-28",
            payment_lag_days=5,
            **out | {"barrier": 120},
        ),
        sc.Barrier("both", start="2024-06-26", expiry="2024-06-28", payment_lag_days=5, rebate=3, **out),
    ]
    rolled = sc.roll(trades, CLOSES, MARKETS)
    assert rolled.events == {"no start": "knocked out"}
    scenario = sc.Scenario({"A": sc.Heston(0.04, 1, 0.04, 0, 0)}, [0.1], market=MARKETS["A"])
    assert sc.Valuation(sc.Portfolio(rolled.trades), scenario).day0.value == pytest.approx(
        [5, 10, 3], rel=1e-3
    )


def test_a_payment_that_is_still_due_keeps_its_value():
    late = sc.European(
        "late", expiry="2024-06-28", strike=100, option="call", underlying="A", payment_lag_days=5
    )
    world = sc.Heston(0.04, 1, 0.04, 0, 0)
    scenario = sc.Scenario(dict.fromkeys("AB", world), [0.1], market=MARKETS, correlation=np.eye(2))
    found = sc.Valuation(sc.Portfolio(sc.roll([late], CLOSES, MARKETS).trades), scenario).run(16)
    assert found.trade_value[0] == pytest.approx([10 * np.exp(-0.03 * 2 / 365), 0])


@pytest.mark.parametrize(
    ("trade", "closes", "date"),
    [
        (sc.Asian("t", fixings=["2024-03-29", "2024-10-02"], **PUT), CLOSES, "2024-03-29"),
        (sc.Barrier("t", barrier=50, kind="down-and-in", **PUT), CLOSES[:"2024-06-24"], "2024-06-25"),
        (sc.Barrier("t", barrier=50, kind="down-and-in", **PUT), CLOSES[["B"]], "2024-01-03"),
    ],
)
def test_a_missing_fixing_is_named(trade, closes, date):
    with pytest.raises(sc.InputError, match=f"trade 't': the past fixings lack A on {date}"):
        sc.roll([trade], closes, MARKETS)


OUT = {"barrier": 50, "kind": "down-and-out"}


@pytest.mark.parametrize(
    "trade",
    [
        sc.Barrier("t", **PUT, **OUT),
        sc.Barrier("t", **PUT | {"start": "2024-06-30"}, **OUT, continuous=True),
        sc.Barrier("t", **PUT | {"start": 0.0}, **OUT, fixings=["2024-04-02"]),
        sc.Touch("t", underlying="A", **LIFE, **OUT, continuous=True),
        sc.ReverseConvertible("t", underlying="B", past_fixings=[50, 45], **NOTE),
    ],
)
def test_a_barrier_that_was_watched_must_be_rolled_or_say_if_it_was_hit(trade):
    with pytest.raises(sc.InputError, match=r"'t': its barrier may have been hit .* `knocked`"):
        Program(trade.dated(MARKETS["A"].date), MARKETS)
    (rolled,), _ = sc.roll([trade], CLOSES, MARKETS, calendars="NYSE")
    assert rolled.knocked is False
    Program(rolled.dated(MARKETS["A"].date), MARKETS)


@pytest.mark.parametrize(
    "trade",
    [
        sc.Barrier("t", **PUT | {"start": "2024-07-01"}, **OUT, continuous=True),
        sc.Barrier("t", **PUT, **OUT, fixings=["2024-07-01"]),
        sc.Barrier("t", **PUT, **OUT, fixings=["2024-04-02"], past_fixings=[110]),
        sc.Autocallable("t", underlying="B", past_fixings=[50, 45], knock_in=NOTE["fixings"], **NOTE),
    ],
)
def test_a_barrier_with_no_unseen_past_need_not_say_today_or_once_aged(trade):
    Program(trade.dated(MARKETS["A"].date), MARKETS)
    later = {name: dataclasses.replace(each, date="2024-07-03") for name, each in MARKETS.items()}
    Program(aged(trade, later, Currencies(later, None), 2).dated(later["A"].date), later)
    assert plain(trade)["knocked"] is False  # as in the recipes of release 0.3.0


def test_wide_and_long_files_read_alike(tmp_path):
    CLOSES.to_csv(tmp_path / "wide.csv", index_label="Date")
    rows = CLOSES.rename_axis(index="Date", columns="Ticker").stack().rename("Close")
    rows.to_csv(tmp_path / "long.csv", sep=";", decimal=",")
    for name in ("wide.csv", "long.csv"):
        found = sc.read_fixings(tmp_path / name)
        assert (list(found), list(found.index)) == (["A", "B"], list(DAYS))
        assert np.array_equal(found, CLOSES)
    (tmp_path / "twice.csv").write_text("date,A\n2024-01-02,1\n2024-01-02,2\n")
    with pytest.raises(sc.InputError, match="two different fixings of A on 2024-01-02"):
        sc.read_fixings(tmp_path / "twice.csv")
