import numpy as np
import pytest

import simcal as sc
from simcal.trades.ledger import Ledger
from simcal.trades.portfolio import make_trade

CALL = {"expiry": 1, "strike": 100, "option": "call"}
NOTE = {"expiry": 1, "fixings": 4, "coupon": 0.02, "protection_level": 0.7, "coupon_level": 0.8}
PATH = [100, 110, 70, 90, 95]  # on day 0 and each quarter


def payments(trade, path, stops=(1.0,)):
    ledger, times, found = Ledger.on_day_0(trade.dated(None), path[0]), np.arange(1, 5) / 4, []
    for stop in stops:
        ledger, flows = ledger.advanced(stop, times, np.array(path[1:], float)[:, None])
        found += [float(np.squeeze(amount)) for _, amount in flows]
    return found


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
    ],
)
def test_payments_along_a_path_whatever_the_dates(trade, path, expected, stops):
    assert payments(trade, path, stops) == pytest.approx(expected)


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
        ("swaption", CALL, "type must be one of"),
        ("american", CALL, "early exercise"),
        ("european", CALL | {"exercise": "bermudan"}, "early exercise"),
        ("european", CALL | {"quanto": True}, "quanto"),
        ("european", CALL | {"cash_dividends": [1]}, "cash dividends"),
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
    ],
)
def test_bad_trades_are_refused_by_name(kind, fields, message):
    with pytest.raises(sc.InputError, match=message):
        Ledger.on_day_0(make_trade(kind, id="t", **fields).dated(None), 100.0)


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
