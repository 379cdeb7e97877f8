import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import simcal as sc
from simcal.trades.catalogue import make_trade
from simcal.trades.program import Program

CALL = {"expiry": 1, "strike": 100, "option": "call"}
NOTE = {"expiry": 1, "fixings": 4, "coupon": 0.02, "protection_level": 0.7, "coupon_level": 0.8}
PAIR, PAIRS = ["a", "b"], [[100, 50], [110, 40], [70, 55], [90, 60], [95, 35]]
TOUCH = {"expiry": 1, "fixings": 4, "barrier": 75}
GEARED = {"expiry": 1, "fixings": 4, "strike": 85}
FUNDING = np.expm1(0.01) + 0.0025
PATH = [100, 110, 70, 90, 95]  # on day 0 and each quarter


def payments(trade, path, stops=(1.0,)):
    """What is paid in each quarter with a payment date, on one path with a spot (or several) each quarter."""
    path, quarters = np.array(path, np.float32).reshape(5, -1), np.arange(5) / 4
    names = trade.underlyings or ["only"]
    markets = {
        name: sc.Market(spot=float(spot), rate=0.04) for name, spot in zip(names, path[0], strict=True)
    }
    program = Program(trade.dated(None), markets)
    spots = path[quarters.searchsorted(program.fixing_times - 1e-9)].T[..., None].repeat(16, axis=2).copy()
    registers, out = np.zeros((program.registers, 16), np.float32), np.zeros((5, 16), np.float32)
    option = program.vanilla
    weights = np.array([1, option.quantity if option else 0, option.held if option else 0, 0], np.float32)
    rows, position = quarters.searchsorted(program.pay_times - 1e-9).clip(max=4), 0
    for stop in map(program.position_after, stops):
        table = weights[program.kinds]
        program.run(position, stop, registers, spots, 0, rows, table, out)
        position = stop
    return out[np.unique(rows[weights[program.kinds] != 0]), 0].tolist()


@pytest.mark.parametrize("stops", [(1.0,), (0.1, 0.25, 0.6, 2.0)])
@pytest.mark.parametrize(
    ("trade", "path", "expected"),
    [
        (sc.Forward("t", expiry=0.5, strike=90), PATH, [-20]),
        (sc.European("t", expiry=1, strike=100, option="put"), PATH, [5]),
        (sc.Digital("t", expiry=0.25, strike=100, option="call"), PATH, [1]),
        (sc.ForwardStart("t", start=0.5, expiry=1, strike=1.1, option="call"), PATH, [18]),
        (sc.Asian("t", expiry=1, fixings=4, strike=90, option="call"), PATH, [1.25]),
        (
            sc.Asian("t", expiry=1, fixings=[0.25, 0.5], strike=90, option="put", average="geometric"),
            PATH,
            [90 - 7700**0.5],
        ),
        (
            sc.Asian(
                "t", start=-0.75, expiry=0.25, fixings=4, strike=90, option="call", past_fixings=[80, 90]
            ),
            PATH,
            [5],
        ),
        (
            sc.Asian("t", expiry=1, fixings=[-0.5, 0.25], strike=90, option="call", past_fixings=[80]),
            PATH,
            [5],
        ),
        (sc.Cliquet("t", expiry=1, fixings=4, local_floor=-0.1, local_cap=0.2), PATH, [0.2 + 5 / 90]),
        (sc.Cliquet("t", expiry=0.5, fixings=2, global_floor=-0.15), PATH, [-0.15]),
        (
            sc.VarianceSwap("t", expiry=0.5, fixings=2, strike=0.5),
            PATH,
            [2 * (np.log(1.1) ** 2 + np.log(7 / 11) ** 2) - 0.25],
        ),
        (
            sc.VarianceSwap(
                "t", start=-0.25, expiry=0.25, fixings=2, strike=0, past_fixings=[110], periods_per_year=252
            ),
            PATH,
            [252 * np.log(1.1) ** 2],
        ),
        (
            sc.Barrier("t", expiry=1, fixings=4, strike=90, option="call", barrier=70, kind="down-and-in"),
            PATH,
            [5],
        ),
        (
            sc.Barrier("t", expiry=1, fixings=4, strike=90, option="call", barrier=70, kind="down-and-out"),
            PATH,
            [0],
        ),
        (
            sc.Barrier("t", expiry=1, fixings=4, strike=90, option="call", barrier=111, kind="up-and-out"),
            PATH,
            [5],
        ),
        (
            sc.Barrier(
                "t",
                expiry=1,
                fixings=4,
                strike=90,
                option="call",
                barrier=111,
                kind="up-and-in",
                knocked=True,
            ),
            PATH,
            [5],
        ),
        (sc.Autocallable("t", **NOTE), PATH, [1.02, 0, 0, 0]),
        (sc.Autocallable("t", **NOTE), [100, 90, 70, 85, 60], [0.02, 0, 0.02, 0.6]),
        (sc.Autocallable("t", **NOTE, memory=True), [100, 70, 70, 85, 75], [0, 0, 0.06, 1]),
        (
            sc.Autocallable("t", **NOTE | {"start": -0.5, "expiry": 0.5}, past_fixings=[120, 60]),
            PATH,
            [0.02, 7 / 12],
        ),
        (sc.Payoff("t", expiry=1, fixings=4, payoff=lambda s: s.max(1) - s[:, 0]), PATH, [10]),
        (sc.Payoff("t", expiry=1, fixings=4, payoff=lambda s: np.median(s, axis=1)), PATH, [95]),
        (sc.European("t", expiry=1, strike=1, option="put", underlying=PAIR, basket="worst"), PAIRS, [0.3]),
        (sc.Forward("t", expiry=0.75, strike=1, underlying=PAIR, basket="best"), PAIRS, [0.2]),
        (
            sc.Forward("t", start=0.25, expiry=0.5, strike=0, underlying=PAIR, basket="average"),
            PAIRS,
            [(7 / 11 + 55 / 40) / 2],
        ),
        (
            sc.Forward(
                "t",
                start=-1,
                expiry=1,
                strike=0,
                underlying=PAIR,
                basket="worst",
                past_fixings={"b": [35], "a": [190]},
            ),
            PAIRS,
            [0.5],
        ),
        (sc.Autocallable("t", **NOTE, underlying=PAIR, basket="worst"), PAIRS, [0.02, 0, 0.02, 1]),
        (
            sc.Autocallable(
                "t", **NOTE | {"coupon": [0.01, 0.02, 0.03, 0.04]}, call_level=[1.2, 1, 0.9, 0.8]
            ),
            PATH,
            [0.01, 0, 1.03, 0],
        ),
        (
            sc.Autocallable("t", **NOTE | {"protection_level": 0.75}, call_level=2, knock_in=[0.5]),
            PATH,
            [0.02, 0, 0.02, 0.97],
        ),
        (sc.Autocallable("t", **NOTE, call_level=2, knocked=True, knock_in=[1]), PATH, [0.02, 0, 0.02, 0.97]),
        (
            sc.Autocallable("t", **NOTE, funding_spread=0.01),
            [100, 90, 70, 85, 60],
            np.array([0.02, 0, 0.02, -0.4]) - FUNDING,
        ),
        (
            sc.ReverseConvertible(
                "t", expiry=1, fixings=2, coupon=0.05, protection_level=0.75, knock_in=[0.5], strike=0.98
            ),
            PATH,
            [0.05, 0.05 + 95 / 98],
        ),
        (
            sc.Barrier("t", **TOUCH, strike=90, option="call", kind="down-and-out", rebate=2),
            PATH,
            [0, 2, 0, 0],
        ),
        (
            sc.Barrier(
                "t", **TOUCH | {"barrier": 60}, strike=90, option="call", kind="down-and-in", rebate=2
            ),
            PATH,
            [2],
        ),
        (
            sc.Barrier("t", **TOUCH, start=-1, strike=90, option="call", kind="up-and-out", knocked=True),
            PATH,
            [],
        ),
        (sc.Touch("t", **TOUCH, kind="down-and-in"), PATH, [1]),
        (sc.Touch("t", **TOUCH, kind="down-and-in", pay_at_hit=True), PATH, [0, 1, 0, 0]),
        (sc.Touch("t", **TOUCH | {"barrier": 60}, upper_barrier=110, kind="double-out"), PATH, [0]),
        (sc.Touch("t", **TOUCH | {"barrier": 60}, upper_barrier=111, kind="double-out"), PATH, [1]),
        (sc.VarianceSwap("t", expiry=0.5, fixings=2, strike=0.2, cap=0.5), PATH, [0.21]),
        (sc.Accumulator("t", **GEARED, barrier=[120, 120, 120, 95]), PATH, [25, -30, 5, 0]),
        (sc.Tarf("t", **GEARED, target=28), PATH, [25, -30, 3, 0]),
        (sc.Tarf("t", **GEARED, target=28, last_gain="full"), PATH, [25, -30, 5, 0]),
        (
            sc.Contract(
                "t", expiry=1, underlying=PAIR, script=lambda c: c.pay(1, c.spot(1, "a") - 2 * c.spot(1, "b"))
            ),
            PAIRS,
            [25],
        ),
    ],
)
def test_payments_along_a_path_whatever_the_dates(trade, path, expected, stops):
    assert payments(trade, path, stops) == pytest.approx(expected, rel=2e-6, abs=1e-7)


LATE = {"start": -1, "expiry": -1 / 365, "payment_lag_days": 5}
UNHIT = {"barrier": 80, "kind": "down-and-out", "knocked": False}
SEASONED = {"start": -0.5, "expiry": 0.5, "fixings": [-0.25, 0.5], "coupon": 0, "protection_level": 0.7}
HIT = {"start": -0.25, "expiry": 0.25, "barrier": 100, "payment_lag_days": 2}


def in_place(spots):
    gain = spots[:, -1] - 100
    np.maximum(gain, 0, out=gain)
    return gain


def count_of_past(c):
    c.pay(c.expiry, (c.spot(c.start) > 90) + (2 * c.spot(c.dates[0]) > 90) - (c.spot(c.start) > 200))


@pytest.mark.parametrize(
    ("trade", "total"),
    [
        (
            sc.Autocallable("t", **LATE, fixings=1, past_fixings=[100, 50], coupon=0, protection_level=0.7),
            0.5,
        ),
        (sc.Autocallable("t", **SEASONED, past_fixings=[90, 60], knock_in=[0.5]), 1),
        (sc.Autocallable("t", **SEASONED, past_fixings=[90, 60], knock_in=[-0.25, 0.5]), 7 / 9),
        (sc.Touch("t", **HIT, fixings=2, kind="up-and-in", knocked=True, pay_at_hit=True), 0),
        (sc.Barrier("t", **HIT, fixings=2, kind="up-and-out", strike=90, option="call", rebate=5), 5),
        (
            sc.Barrier("t", **LATE, **UNHIT, strike=90, option="call", past_fixings=[97]),
            7,
        ),
        (sc.Payoff("t", expiry=1, fixings=4, payoff=lambda s: (s[:, -1] / 50).astype(int)), 1),
        (sc.Payoff("t", expiry=1, fixings=4, payoff=in_place), 0),
        (
            sc.Contract(
                "t", start=-0.5, expiry=0.5, fixings=[-0.25], past_fixings=[100, 60], script=count_of_past
            ),
            2,
        ),
    ],
)
def test_the_past_and_what_is_still_due(trade, total):
    assert sum(payments(trade, PATH)) == pytest.approx(total)


def test_daily_fixings_are_weekdays_or_252_a_year():
    today = sc.Market(date="2024-01-05").date  # a Friday
    by_date = sc.VarianceSwap("t", expiry="2024-01-15", strike=0.2).dated(today)
    assert by_date.fixing_times * 365 == pytest.approx([0, 3, 4, 5, 6, 7, 10])
    assert sc.VarianceSwap("t", expiry=1, strike=0.2).dated(None).fixing_times * 252 == pytest.approx(
        range(253)
    )


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        ("ladder", CALL, "type must be one of"),
        ("european", CALL | {"exercise": "bermudan"}, "early exercise"),
        ("european", CALL | {"underlying": PAIR}, "basket must be one of"),
        ("european", CALL | {"underlying": PAIR, "basket": "worst"}, "share of the start"),
        ("european", CALL | {"premium": 3}, "premium_date"),
        ("autocallable", NOTE | {"call_level": [1, 0.9]}, "call_level has 2 numbers, but there are 4"),
        ("touch", TOUCH | {"kind": "up-and-in", "continuous": True}, "at most 5 days apart"),
        ("touch", TOUCH | {"kind": "double-in"}, "upper_barrier"),
        ("cliquet", {"expiry": 1, "fixings": 2, "local_cap": 5}, "0.05 is 5%"),
        ("cliquet", {"expiry": 1, "fixings": 2, "global_cap": 20}, "0.05 is 5%"),
        ("european", CALL | {"barrier": 1}, "no field 'barrier'"),
        ("european", {"expiry": 1}, "needs strike and option"),
        ("european", CALL | {"strike": float("nan")}, "trade 't': strike"),
        ("european", CALL | {"expiry": "soon"}, "trade 't': expiry"),
        ("european", CALL | {"expiry": -1}, "trade 't': expiry"),
        ("european", CALL | {"expiry": "2030-01-01"}, "give the market a `date`"),
        ("asian", CALL, "needs fixings"),
        ("asian", CALL | {"fixings": [0.5, 2]}, "up to the expiry"),
        ("asian", CALL | {"fixings": 10**9}, "from 1 to 20,000"),
        (
            "asian",
            CALL | {"fixings": 4, "start": -1},
            "has 1 fixings before day 0, but its past_fixings has 0",
        ),
        ("forward_start", CALL | {"start": 0.5}, "share of the spot"),
        ("variance_swap", {"expiry": 1, "strike": 20}, "0.2 is 20%"),
        ("cliquet", {"expiry": 1, "fixings": 2, "local_floor": 0.1, "local_cap": 0}, "local_cap"),
        ("cliquet", {"expiry": 1, "fixings": 2, "local_floor": [0, 0.1], "local_cap": [0.2, 0]}, "local_cap"),
    ],
)
def test_bad_trades_are_refused_by_name(kind, fields, message):
    with pytest.raises(sc.InputError, match=message):
        Program(make_trade(kind, id="t", **fields).dated(None), {"only": sc.Market()})


def test_bad_portfolios_are_refused():
    trade = sc.Forward("t", expiry=1, strike=100)
    for build, message in (
        (lambda: sc.Portfolio([trade, trade]), "2 trades have the id 't'"),
        (lambda: sc.Portfolio([]), "number of trades"),
        (lambda: sc.Portfolio([trade], [sc.NettingSet("bank")]), "netting set of trade 't'"),
        (lambda: sc.Portfolio([trade], quantile=95), "quantile"),
        (lambda: sc.Credit(hazard=0.02, recovery=40), "recovery"),
        (lambda: sc.Collateral(margin_period_days=10 / 365), "days and not years"),
    ):
        with pytest.raises(sc.InputError, match=message):
            build()


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (lambda c: c.pay(1, max(c.spot(1) - 100, 0)), "np.maximum"),
        (lambda c: c.pay(1, math.log(c.spot(1))), "not those of `math`"),
        (lambda c: c.pay(0.5, c.spot(1)), "payment at 0.5 years depends on a fixing at 1"),
        (lambda c: c.pay(1, c.spot(0.3)), "not among its fixings"),
        (lambda c: c.pay(2, 1), "after its expiry"),
        (lambda c: c.end(c.spot(1)), "take conditions"),
        (lambda c: (c.pay(1, c.spot(1)), c.issuer_may_end(0.5, 5)), "in the order of time"),
        (lambda c: c.holder_may_end(0.5, c.spot(1)), "right at 0.5 years depends"),
    ],
)
def test_a_scripts_mistakes_are_named(script, message):
    with pytest.raises(sc.InputError, match=f"trade 't'.*{message}"):
        payments(sc.Contract("t", expiry=1, fixings=2, script=script), PATH)


@given(st.lists(st.integers(50, 150), min_size=5, max_size=5))
@pytest.mark.parametrize(
    "payoff",
    [
        lambda s: 100 + 10 * ((s[:, 1:] > 90) & (s[:, 1:] < 110)).mean(1),
        lambda s: np.where((s < 80).any(axis=1), np.clip(s[:, -1] / s[:, 0], 0.7, 1), 1),
        lambda s: np.sqrt((np.diff(np.log(s), axis=1) ** 2).sum(axis=1) + 1),
        lambda s: (np.maximum.accumulate(s, axis=1) - s).max(axis=1),
        lambda s: abs(s[:, 2] - s.min(1)) * (s[:, 1] != 100).astype(float) + s @ np.arange(5),
    ],
)
def test_a_numpy_payoff_becomes_a_contract_that_pays_the_same(payoff, path):
    trade = sc.Payoff("t", expiry=1, fixings=4, payoff=payoff)
    assert not Program(trade.dated(None), {"only": sc.Market()}).pauses
    assert payments(trade, path) == pytest.approx(payoff(np.array([path], float)), rel=1e-5)


def test_the_state_is_what_is_still_needed():
    trade = sc.Autocallable("t", **NOTE, memory=True, knock_in="daily").dated(None)
    program = Program(trade, {"only": sc.Market()})
    alive, conditions, numbers = program.state(program.position_after(0.6), 0.6)
    assert (alive >= 0, len(conditions), len(numbers)) == (
        True,
        1,
        1,
    )  # not called, knocked in, coupons missed
    assert program.registers < 16
