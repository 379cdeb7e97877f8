"""Caps, floors and swaptions against QuantLib, against swaps, and against what their paths pay."""

import contextlib
import dataclasses
import datetime
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from simm_calibration import calibration

import simcal as sc

WORLD, CURVE = sc.Heston(0.04, 1, 0.04, 0, 0), sc.Curve([2, 5, 40], [0.02, 0.03, 0.04])
RATES = sc.HullWhite(0.05, sc.Curve([1.5, 4], [0.012, 0.009]))
MARKET = sc.Market(rate=CURVE, rate_model=RATES)
SWAP = {"start": 0.7, "expiry": 3.7, "fixings": 3, "floating_fixings": 6, "fixed_rate": 0.028}
OVERNIGHT = {"floating": "overnight", "payment_lag_days": 2, "spread": 0.002}
OPTIONS = [
    sc.Cap("cap", expiry=3.3, fixings=6, strike=0.025),
    sc.Floor("floor", start=-0.3, expiry=2.7, strike=0.025, current_rate=0.015, quantity=-2, **OVERNIGHT),
    sc.Swaption("European", option="payer", **SWAP),
    sc.Swaption("Bermudan", option="receiver", exercise="bermudan", amortisation=[1, 0.8, 0.5], **SWAP),
    sc.Swaption("cash", option="payer", exercise=[0.6, 1.6], cash_settled=True, **SWAP, **OVERNIGHT),
]


def valuation(trades, market=MARKET, times=(0.5, 1, 2, 3, 4), **portfolio):
    scenario = sc.Scenario(WORLD, times, market=market, steps_per_year=12)
    return sc.Valuation(sc.Portfolio(trades, **portfolio), scenario)


def today(trades, market=MARKET):
    return valuation(trades, market, [0.01]).day0.value


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reversion", "vol", "start", "end", "strike"),
    [(0.05, 0.012, 1, 6, 0.035), (0.01, 0.008, 5, 30, 0.05), (0.3, 0.02, 2, 12, 0.02)],
)
def test_values_match_quantlib(reversion, vol, start, end, strike):
    ql = pytest.importorskip("QuantLib")
    day0 = ql.Settings.instance().evaluationDate = ql.Date(1, 1, 2030)
    count, calendar, dates = ql.Actual365Fixed(), ql.NullCalendar(), [day0 + 365 * i for i in range(end + 1)]
    curve = ql.YieldTermStructureHandle(
        ql.DiscountCurve(dates, np.exp(-CURVE.integral(range(end + 1))), count)
    )
    year, schedule = ql.Period(365, ql.Days), ql.Schedule(dates[start:], calendar, ql.Unadjusted)
    index = ql.IborIndex("rate", year, 0, ql.EURCurrency(), calendar, ql.Unadjusted, False, count, curve)
    model, leg = ql.HullWhite(curve, reversion, vol), ql.IborLeg([1], schedule, index, count)
    terms = {"start": start, "expiry": end}
    cases = [
        (ours(ours.__name__, strike=strike, **terms), theirs(leg, [strike]), ql.AnalyticCapFloorEngine(model))
        for ours, theirs in ((sc.Cap, ql.Cap), (sc.Floor, ql.Floor))
    ]
    styles = [
        ("european", ql.EuropeanExercise(dates[start]), ql.JamshidianSwaptionEngine(model)),
        ("bermudan", ql.BermudanExercise(dates[start:-1]), ql.Gaussian1dSwaptionEngine(
            ql.Gsr(curve, [], [ql.makeQuoteHandle(vol)], [ql.makeQuoteHandle(reversion)], end), 128, 8)),
    ]  # fmt: skip
    sides = ("payer", ql.Swap.Payer), ("receiver", ql.Swap.Receiver)
    for (option, side), (style, exercise, engine) in itertools.product(sides, styles):
        swap = ql.VanillaSwap(side, 1, schedule, strike, count, schedule, index, 0, count)
        ours = sc.Swaption(option + style, option=option, exercise=style, fixed_rate=strike, **terms)
        cases.append((ours, ql.Swaption(swap, exercise), engine))
    for _, theirs, engine in cases:
        theirs.setPricingEngine(engine)
    found = today([each[0] for each in cases], sc.Market(rate=CURVE, rate_model=sc.HullWhite(reversion, vol)))
    assert_allclose(found, [each[1].NPV() for each in cases], rtol=0.001)


@pytest.mark.slow
@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.floats(-0.02, 0.08), st.floats(-0.05, 2), st.floats(0, 0.03), st.booleans())
def test_options_add_up_to_their_swap_and_more_rights_are_worth_more(strike, reversion, vol, is_overnight):
    terms = {"start": 2, "expiry": 9, "fixings": 7} | (OVERNIGHT if is_overnight else {})
    styles = itertools.product(("european", "bermudan"), ("payer", "receiver"))
    trades = [sc.Swap("swap", fixed_rate=strike, **terms), sc.Cap("cap", strike=strike, **terms)]
    trades += [sc.Floor("floor", strike=strike, **terms)]
    trades += [sc.Swaption(a + b, exercise=a, option=b, fixed_rate=strike, **terms) for a, b in styles]
    swap, *found = today(trades, sc.Market(rate=CURVE, rate_model=sc.HullWhite(reversion, vol)))
    caps, europeans, bermudans = np.reshape(found, (3, 2))
    assert_allclose([caps[0] - caps[1], europeans[0] - europeans[1]], swap, atol=1e-9)
    assert (europeans > -1e-9).all()
    assert (bermudans > europeans - 1e-5).all()
    assert (caps > bermudans - 1e-5).all()


@pytest.mark.slow
def test_values_are_what_the_paths_pay_in_any_blocks():
    run = valuation(OPTIONS)
    found = run.run(4096)
    assert (abs(found.drift).max(axis=1) < 0.015 * abs(run.day0.value)).all()
    whole, parts = run.sums(range(40), 40), run.sums(range(39), 40) + run.sums(range(39, 40), 40)
    assert run.exposure(whole).to_dataset().identical(run.exposure(parts).to_dataset())


def values_and_deltas(trades, market=MARKET):
    trades = [dataclasses.replace(each, netting_set=each.id) for each in trades]
    book = sc.Portfolio(trades, [sc.NettingSet(each.id) for each in trades])
    run = sc.simulate(WORLD, [0, 0.7, 1.5], 32, market=market, portfolio=book, steps_per_year=12)
    return run[["value", "rate_delta"]].compute()


@pytest.mark.slow
def test_exercise_delivers_the_swap_where_it_is_worth_something():
    run = values_and_deltas([OPTIONS[2], sc.Swap("swap", **SWAP)]).sel(time=[0.7, 1.5])
    is_used = run.value.sel(trade="swap", time=0.7, drop=True) > 0
    assert 0 < is_used.sum() < 32
    for figures, axis in ((run.value, "trade"), (run.rate_delta, "netting_set")):
        assert_allclose(figures.isel({axis: 0}), figures.isel({axis: 1}) * is_used, atol=1e-6)


@pytest.mark.slow
def test_rate_deltas_match_bumps_of_the_curve():
    deltas = values_and_deltas(OPTIONS).rate_delta.isel(path=0, time=0).squeeze().values
    tenors, ends = [14 / 365, 1 / 12, 0.25, 0.5, 1, 2, 3, 5, 10, 15, 20, 30], np.arange(1, 400) / 100
    for tenor in (4, 5, 6):
        moves = 1e-5 * ends * np.interp(ends, tenors, np.eye(len(tenors))[tenor])
        curves = (sc.Curve(ends, np.diff(CURVE.integral(ends) + s * moves, prepend=0) * 100) for s in (1, -1))
        up, down = (today(OPTIONS, sc.Market(rate=each, rate_model=RATES)) for each in curves)
        assert_allclose(deltas[:, tenor], (up - down) / 2e-5, atol=0.005)


def test_simm_refuses_them_for_want_of_a_rate_vega(tmp_path):
    (file := tmp_path / "calibration.xml").write_text(calibration())
    terms = sc.NettingSet("default", collateral=sc.Collateral(initial_margin=sc.Simm(file)))
    with pytest.raises(sc.InputError, match="needs the rate vega of trade 'cap'"):
        valuation(OPTIONS, netting_sets=[terms]).run(1)


@pytest.mark.parametrize(
    ("script", "is_option"),
    [
        (lambda c: c.pay(2, np.maximum(c.interest(1, 2) - 0.03, 0)), True),
        (lambda c: (c.issuer_may_end(1, 1.0), c.pay(2, 1.04)), True),
        (lambda c: c.pay(2, np.maximum(c.performance(2) - 1, 0) - c.interest(1, 2)), False),
    ],
    ids=["caplet", "callable bond", "funded call"],
)
def test_simm_refuses_them_as_contracts_too(tmp_path, script, is_option):
    (file := tmp_path / "calibration.xml").write_text(calibration())
    terms = sc.NettingSet("default", collateral=sc.Collateral(initial_margin=sc.Simm(file)))
    book = sc.Portfolio([sc.Contract("own", expiry=2, fixings=2, script=script)], [terms])
    scenario = sc.Scenario(sc.Heston(0.04, 1, 0.04, 0, 0), [2], market=sc.Market(rate=0.03, rate_model=RATES))
    refusal = pytest.raises(sc.InputError, match="needs the rate vega of trade 'own'")
    with refusal if is_option else contextlib.nullcontext():
        sc.Valuation(book, scenario, sc.DirectNet(sc.Heston), pilot=False)


@pytest.mark.parametrize("rates", [RATES, None])
@pytest.mark.parametrize("maturity", [3, 11])
def test_simm_refuses_a_contract_on_long_rates(tmp_path, maturity, rates):
    (file := tmp_path / "calibration.xml").write_text(calibration())
    terms = sc.NettingSet("default", collateral=sc.Collateral(initial_margin=sc.Simm(file)))
    trade = sc.Contract("own", expiry=2, script=lambda c: c.pay(2, c.bond(1, maturity)))
    scenario = sc.Scenario(sc.Heston(0.04, 1, 0.04, 0, 0), [2], market=sc.Market(rate=0.03, rate_model=rates))
    refusal = pytest.raises(sc.InputError, match="'own' observes a rate to 11 years")
    with refusal if maturity > 3 else contextlib.nullcontext():
        sc.Valuation(sc.Portfolio([trade], [terms]), scenario, sc.DirectNet(sc.Heston), pilot=False)


def test_a_period_under_way_pays_on_its_fixing():
    cap = sc.Cap("cap", start=-0.25, expiry=0.25, fixings=1, strike=0.03, current_rate=0.05)
    assert today([cap]) == pytest.approx(0.5 * 0.02 * np.exp(-0.02 * 0.25))


def test_a_table_books_them(tmp_path):
    (tmp_path / "book.csv").write_text(
        "id,type,start,expiry,fixings,strike,fixed rate,option,exercise,cash settled,notional,side\n"
        "a,Floor,3M,5Y,19,2.5%,,,,,1000000,sell\n"
        "b,Swaption,2031-03-03,2036-03-03,5,,3.1%,Payer,Bermudan,no,1000000,buy\n"
        "c,Swaption,1Y,4Y,3,,0.03,receiver,1Y 2Y,yes,1000000,buy\n"
    )
    swap = {"start": datetime.date(2031, 3, 3), "expiry": datetime.date(2036, 3, 3), "fixings": 5}
    cash = {"start": 1, "expiry": 4, "fixings": 3, "exercise": [1, 2], "cash_settled": True}
    assert list(sc.read_portfolio(tmp_path / "book.csv").trades) == [
        sc.Floor("a", start=0.25, expiry=5, fixings=19, strike=0.025, quantity=-1e6),
        sc.Swaption("b", fixed_rate=0.031, option="payer", exercise="bermudan", quantity=1e6, **swap),
        sc.Swaption("c", fixed_rate=0.03, option="receiver", quantity=1e6, **cash),
    ]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"start": 0}, {}, "no exercise after day 0. Its `start` and `expiry` are those of its swap"),
        ({"exercise": [3]}, {}, "up to the start of the last fixed period"),
        ({"exercise": "american"}, {}, "european"),
        ({"exercise": "bermudan", "floating_fixings": 2}, {}, "no floating period starts"),
        ({}, {"market": sc.Market(rate=0.03)}, "give the market a `rate_model`"),
        ({}, {"capital": sc.Capital()}, "name the plain trades that stand for it"),
    ],
)
def test_what_cannot_be_valued_is_refused(changes, options, message):
    with pytest.raises(sc.InputError, match=message):
        valuation([dataclasses.replace(OPTIONS[2], **changes)], **options).run(1)
