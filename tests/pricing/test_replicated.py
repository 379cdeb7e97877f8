"""A payoff has one value however it is booked, and a short trade's model knows its own expiry."""

import dataclasses
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import simcal as sc

ROUGH, MARKET = sc.RoughBergomi(0.04, 1.9, -0.9, 0.07), sc.Market(rate=0.03, dividend=0.01)
NET = sc.DirectNet(sc.Heston)
EARNINGS = sc.RoughBergomi(
    sc.Curve([29 / 365, 30 / 365, 2], [0.09, 0.09 + 0.08**2 * 365, 0.09]), 1, -0.5, 0.1
)


def today(trades, world=ROUGH, market=MARKET, **pricing):
    scenario = sc.Scenario(world, [max(trade.expiry for trade in trades)], market=market)
    return sc.Valuation(sc.Portfolio(trades, pricing=sc.Pricing(**pricing)), scenario, NET).day0.value


def fixings(world, times, paths=2**15):
    """The scenario's own spots (path, fixing), from day 0's on."""
    (step,) = sc.Scenario(world, times[-1:], market=MARKET, steps_per_year=round(50 / times[-1])).steps(paths)
    return np.column_stack([np.full(paths, 100), step["underlying"].spots_at(times).T])


def squares(c):
    logs = [np.log(c.spot(time)) for time in (c.start, *c.dates)]
    c.pay(c.expiry, sum((b - a) ** 2 for a, b in itertools.pairwise(logs)) / (c.expiry - c.start) - 0.1**2)


def twins(years, spot=100):
    """Pairs of a built-in trade, and a contract that pays the same."""
    put = {"expiry": years, "strike": spot * np.exp(-0.1 * np.sqrt(years)), "option": "put"}
    late = {"quantity": -3, "payment_lag_days": 30, **put}
    touch = {"expiry": years, "fixings": 1, "barrier": put["strike"]}
    daily, sparse = (
        {"expiry": years, "fixings": round(300 * years)},
        {"start": years / 5, "expiry": years, "fixings": 4},
    )
    seasoned = {
        "start": -0.6 * years,
        "expiry": years,
        "fixings": 4,
        "past_fixings": [1.1 * spot, 0.97 * spot],
    }
    return [
        (sc.European("x", **put), sc.Asian("x", fixings=1, **put)),
        (sc.European("x", **late), sc.Barrier("x", fixings=1, barrier=2 * spot, kind="up-and-out", **late)),
        (sc.Digital("x", **put), sc.Touch("x", kind="down-and-in", **touch)),
        *(
            (sc.VarianceSwap("x", strike=0.1, **each), sc.Contract("x", script=squares, **each))
            for each in (daily, sparse, seasoned)
        ),
    ]


def booked(pairs):
    trades = (trade for pair in pairs for trade in pair)
    return [dataclasses.replace(each, id=str(i), netting_set=f"{i:02}") for i, each in enumerate(trades)]


@pytest.mark.slow
@pytest.mark.parametrize("years", [2 / 365, 5])
def test_a_vanilla_written_as_a_contract_has_the_built_in_value(years):
    values = today(booked(twins(years)))
    assert_allclose(values[1::2], values[::2], rtol=1e-4)


@pytest.mark.slow
def test_on_spx_twins_agree_at_every_node_with_their_greeks(shared):
    quotes = sc.read_quotes(shared / "market" / "spx_implied_vol_20230215.csv")
    market = quotes.market(rate=0.045)
    book = sc.Portfolio(booked(twins(1, market.spot)))
    run = sc.simulate(ROUGH, [0, 0.3, 0.9, 1.05], 32, market=market, calibrator=NET, portfolio=book)
    run = run[["value", "delta", "vega"]].compute()
    figures = run.value, run.delta, run.vega.sum("expiry")
    for figure, axis, share in zip(
        figures, ("trade", "netting_set", "netting_set"), (1e-3, 5e-3, 0.03), strict=True
    ):
        rows = figure.transpose(axis, ...).values.reshape(len(book.trades), -1)
        assert (abs(rows[1::2] - rows[::2]).max(axis=1) <= share * abs(rows[::2]).max(axis=1)).all()


LEGS = st.tuples(
    st.sampled_from([0.5, 1.0]),
    st.sampled_from([70.0, 90.0, 100.0, 100.5, 125.0]),
    st.sampled_from(["call", "put"]),
    st.booleans(),
    st.sampled_from([-2.0, -1.0, 0.5, 1.0]),
)


@pytest.mark.slow
@settings(max_examples=12)
@given(st.lists(LEGS, min_size=1, max_size=5))
def test_any_sum_of_options_in_one_contract_is_worth_its_legs(legs):
    def script(c):
        for date in c.dates:
            total = 0.0
            for expiry, strike, option, is_digital, size in legs:
                gain = (c.performance(date) * 100 - strike) * (1 if option == "call" else -1)
                total += size * (expiry == date) * np.where(gain > 0, 1 if is_digital else abs(gain), 0)
            c.pay(date, total)

    trades = [
        (sc.Digital if is_digital else sc.European)(str(i), expiry=t, strike=k, option=option, quantity=size)
        for i, (t, k, option, is_digital, size) in enumerate(legs)
    ]
    values = today([sc.Contract("all", expiry=1, fixings=2, script=script), *trades], pilot_paths=0)
    assert values[0] == pytest.approx(values[1:].sum(), abs=1e-3)


@pytest.mark.slow
def test_only_the_rest_of_a_contract_is_left_to_the_model():
    def both(spots):
        return np.maximum(spots[:, 1:].mean(axis=1) - 100, 0) + 50 * (spots[:, -1] < 90)

    terms = {"expiry": 2, "fixings": 4}
    trades = [
        sc.Payoff("both", payoff=both, **terms),
        sc.Asian("asian", strike=100, option="call", **terms),
        sc.Digital("digital", expiry=2, strike=90, option="put", quantity=50),
    ]
    values = today(trades, pilot_paths=512)
    assert values[0] == pytest.approx(values[1] + values[2], rel=0.003)  # under Heston it is 3% more


@pytest.mark.slow
def test_a_principal_that_is_repaid_now_or_later_is_counted_once():
    note = sc.Autocallable("note", expiry=1, fixings=2, coupon=0, protection_level=0)
    assert today([note], market=sc.Market(), pilot_paths=512) == pytest.approx(1, abs=1e-3)


@pytest.mark.slow
def test_a_capped_variance_swap_runs_from_its_cap_to_the_plain_swap():
    terms, caps = {"expiry": 1, "fixings": 50, "strike": 0.01}, np.array([0.03, 0.2, 0.3, 0.5, 2])
    trades = [sc.VarianceSwap(str(cap), cap=cap, **terms) for cap in (None, *caps)]
    past = {"start": -0.5, "expiry": 0.5, "fixings": 4, "past_fixings": [100, 50], "strike": 0.01}
    plain, *capped, reached = today([*trades, sc.VarianceSwap("reached", cap=0.3, **past)])
    realised = (np.diff(np.log(fixings(ROUGH, np.arange(1, 51) / 50))) ** 2).sum(axis=1)
    paid = np.exp(-0.03) * (np.minimum(realised, caps[:, None] ** 2).mean(axis=1) - 1e-4)
    assert_allclose(capped, paid, rtol=0.025)
    assert capped[-1] == pytest.approx(plain, rel=0.005)
    assert reached == pytest.approx(np.exp(-0.015) * (0.09 - 1e-4), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "vol", "days"), [(ROUGH, 0.2, 14), (EARNINGS, 0.3, 28), (EARNINGS, 0.35, 49)]
)
def test_a_short_trade_is_worth_what_the_paths_pay(world, vol, days):
    years, width = days / 365, 100 * vol * np.sqrt(days / 365)
    terms = {"expiry": years, "fixings": 7}
    trades = [
        sc.Asian("asian", strike=100, option="put", **terms),
        sc.Touch("range", kind="double-out", barrier=100 - width, upper_barrier=100 + width, **terms),
    ]
    spots = fixings(world, years * np.arange(1, 8) / 7)[:, 1:]
    paid = np.mean([(100 - spots.mean(axis=1)).clip(0), (abs(spots - 100) < width).all(axis=1)], axis=1)
    assert_allclose(today(trades, world), np.exp(-0.03 * years) * paid, rtol=0.025)


@pytest.mark.slow
def test_a_short_trade_on_a_hosts_own_surfaces_is_worth_what_the_paths_pay():
    times = np.arange(1, 7) * 10 / 365
    grid = sc.Grid(["1W", "2W", "3W", "1M", "2M", "3M", "6M", 1, 2], z=np.arange(-5, 4) / 2)
    touch = sc.Touch("range", kind="double-out", barrier=92, upper_barrier=108, expiry=times[-1], fixings=6)
    paid = np.exp(-0.03 * times[-1]) * (abs(fixings(ROUGH, times)[:, 1:] - 100) < 8).all(axis=1).mean()
    vols = ROUGH.surface(grid)
    vols[5, 5] = np.nan  # an at-the-money vol that the short fit reads
    host = sc.Host(sc.Portfolio([touch]), times, market=MARKET, today=vols, grid=grid, calibrator=NET)
    assert host.day0.value[0] == pytest.approx(paid, rel=0.025)
    block = host.block(1024)
    for step in sc.Scenario(ROUGH, times[:2], market=MARKET, grid=grid).steps(1024):
        values = block.step(step.spot, step.implied_vol).values
    assert np.exp(-0.03 * times[1]) * values.mean() == pytest.approx(paid, rel=0.025)


def test_a_host_with_the_models_own_surfaces_keeps_the_exact_fit_for_a_short_trade(heston):
    asian = sc.Asian("asian", strike=97, option="put", expiry=14 / 365, fixings=2)
    book = sc.Portfolio([asian], pricing=sc.Pricing(pilot_paths=0))
    host = sc.Host(book, [0.04], market=MARKET, today=heston.surface(), calibrator=NET)
    assert_allclose(host.day0.value, today([asian], heston, pilot_paths=0), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "calibrator", [sc.DirectNet(sc.Heston), sc.DirectNet(sc.Heston, fixed={"rho": -0.5})]
)
def test_a_regressed_put_has_the_value_and_the_vegas_of_the_european_across_earnings(calibrator):
    world = sc.RoughBergomi(sc.Curve(np.array([4, 5, 730]) / 365, [0.04, 0.5, 0.04]), 1, -0.5, 0.1)
    put = {"expiry": 7 / 365, "strike": 100, "option": "put"}
    trades = [
        sc.European("put", netting_set="put", **put),
        sc.Asian("twin", fixings=np.array([6.999, 7]) / 365, netting_set="twin", **put),
    ]
    sets = [sc.NettingSet(each.id, sc.Credit(hazard=0.02, recovery=0.4)) for each in trades]
    book, times = sc.Portfolio(trades, sets), [2 / 365, 7 / 365]
    found = sc.cva_sensitivities(
        sc.Valuation(book, sc.Scenario(world, times, market=MARKET), calibrator), 128, vol_bump=0.01
    )
    assert found.vega[0, 1] == pytest.approx(found.vega[0, 0], rel=0.03)
    nodes = sc.simulate(world, times, 32, market=MARKET, calibrator=calibrator, portfolio=book).isel(time=0)
    value, vega = nodes.value.mean("path").values, nodes.vega.sum("expiry").mean("path").values.ravel()
    assert value[1] == pytest.approx(value[0], rel=0.02)
    assert vega[1] == pytest.approx(vega[0], rel=0.06)


@pytest.mark.slow
def test_a_call_and_a_put_on_variance_differ_by_the_swap():
    def option(side):
        def payoff(spots):
            return np.maximum(side * ((np.log(spots[:, 1:] / spots[:, :-1]) ** 2).sum(axis=1) - 0.05), 0)

        return sc.Payoff(str(side), expiry=1, fixings=12, payoff=payoff)

    swap = sc.VarianceSwap("swap", expiry=1, fixings=12, strike=np.sqrt(0.05))
    book, scenario = sc.Portfolio([option(1), option(-1), swap]), sc.Scenario(ROUGH, [1], market=MARKET)
    call, put, forward = sc.Valuation(book, scenario).day0.value
    assert call - put == pytest.approx(forward, abs=1e-6)
    realised = (np.diff(np.log(fixings(ROUGH, np.arange(1, 13) / 12))) ** 2).sum(axis=1)
    assert put == pytest.approx(np.exp(-0.03) * (0.05 - realised).clip(0).mean(), rel=0.015)
