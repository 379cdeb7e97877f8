"""Contracts' values through the whole chain, against QuantLib, quadrature and what must hold for any
contract."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import fftconvolve
from scipy.stats import norm

import simcal as sc
from simcal.simulation.steps import planner_of
from simcal.state.moves import Move

BLACK, HESTON = sc.Heston(0.04, 1, 0.04, 0, 0), sc.Heston(0.04, 1.5, 0.05, 0.5, -0.7)
ROUGH = sc.RoughBergomi(xi=0.04, eta=1.9, rho=-0.9, hurst=0.07)
MARKET = sc.Market(rate=0.05, dividend=0.01)
QUARTERS = np.arange(1, 5) / 4


def valuation(trades, world=BLACK, calibrator=None, collateral=None, times=QUARTERS, pricing=None, **options):
    sets = [sc.NettingSet("default", None, collateral)]
    book = sc.Portfolio(trades, sets, pricing=pricing or sc.Pricing())
    return sc.Valuation(book, sc.Scenario(world, times, **{"market": MARKET} | options), calibrator)


def node_values(prepared, paths):
    """Each date's step and values (trade, path)."""
    block = prepared.block(paths)
    drivers = {name: prepared.recalibration(name) for name in prepared.scenario.names if prepared.calibrator}
    for step in prepared.scenario.steps(paths):
        fits = {name: driver.step(step[name].implied_vol) for name, driver in drivers.items()}
        yield step, np.array(block.step(step, fits).values, float)


def assert_near(prepared, expected):
    value, error = prepared.day0.value, prepared.day0.value_error
    assert (abs(value - expected) <= np.maximum(0.003 * np.abs(expected), 2 * error)).all(), value / expected
    assert (error < 0.01 * value).all()


class QuantLib:
    def __init__(self):
        ql = self.ql = pytest.importorskip("QuantLib")
        self.today = ql.Settings.instance().evaluationDate = ql.Date(2, 1, 2023)
        days, spot = ql.Actual365Fixed(), ql.QuoteHandle(ql.SimpleQuote(100))
        rate, dividend = (
            ql.YieldTermStructureHandle(ql.FlatForward(self.today, r, days)) for r in (0.05, 0.01)
        )
        vol = ql.BlackVolTermStructureHandle(ql.BlackConstantVol(self.today, ql.NullCalendar(), 0.2, days))
        self.black = ql.BlackScholesMertonProcess(spot, dividend, rate, vol)
        self.heston = ql.HestonModel(ql.HestonProcess(rate, dividend, spot, 0.04, 1.5, 0.05, 0.5, -0.7))
        self.european = ql.EuropeanExercise(self.today + 365)
        self.american = ql.AmericanExercise(self.today, self.today + 365)

    def payoff(self, option, strike):
        return self.ql.PlainVanillaPayoff(1 if option == "call" else -1, strike)

    @staticmethod
    def value(instrument, engine):
        instrument.setPricingEngine(engine)
        return instrument.NPV()


@pytest.fixture
def peer():
    return QuantLib()


@pytest.mark.slow
def test_americans_and_bermudans_under_heston(peer):
    ql, terms = peer.ql, [("put", 100), ("put", 115), ("call", 100)]
    trades = [sc.American(f"{option}{k}", expiry=1, strike=k, option=option) for option, k in terms]
    options = [ql.VanillaOption(peer.payoff(*each), peer.american) for each in terms]
    trades.append(sc.Bermudan("bermudan", expiry=1, fixings=5, strike=105, option="put"))
    dates = ql.BermudanExercise([peer.today + 73 * i for i in range(1, 6)])
    options.append(ql.VanillaOption(peer.payoff("put", 105), dates))
    expected = np.array([peer.value(o, ql.FdHestonVanillaEngine(peer.heston, 150, 200, 50)) for o in options])
    prepared = valuation(trades, HESTON)
    assert_near(prepared, expected)
    # Exercise along the run's own paths collects that value, and so the vols move between its dates.
    found = prepared.run(16_384)
    assert (abs(found.drift[:, -1]) < 0.005 * expected + 3 * found.errors["drift"][:, -1]).all()


@pytest.mark.slow
def test_continuous_and_double_barriers_rebates_and_touches(peer):
    ql, trades, expected = peer.ql, [], []
    for kind, theirs, option, level, rebate in (
        ("up-and-out", ql.Barrier.UpOut, "call", 125, 0),
        ("down-and-out", ql.Barrier.DownOut, "call", 92, 2),
        ("down-and-in", ql.Barrier.DownIn, "put", 80, 1),
    ):
        terms = {"strike": 100, "option": option, "barrier": level, "rebate": rebate}
        trades.append(sc.Barrier(kind, expiry=1, kind=kind, continuous=True, **terms))
        contract = ql.BarrierOption(theirs, level, rebate, peer.payoff(option, 100), peer.european)
        expected.append(peer.value(contract, ql.AnalyticBarrierEngine(peer.black)))
    terms = {"barrier": 80, "upper_barrier": 135, "kind": "double-out", "continuous": True}
    trades.append(sc.Barrier("double", expiry=1, strike=100, option="call", **terms))
    contract = ql.DoubleBarrierOption(
        ql.DoubleBarrier.KnockOut, 80, 135, 0, peer.payoff("call", 100), peer.european
    )
    expected.append(peer.value(contract, ql.AnalyticDoubleBarrierEngine(peer.black)))
    trades.append(
        sc.Touch("touch", expiry=1, barrier=115, kind="up-and-in", continuous=True, pay_at_hit=True)
    )
    contract = ql.VanillaOption(ql.CashOrNothingPayoff(1, 115, 1), peer.american)
    expected.append(peer.value(contract, ql.AnalyticDigitalAmericanEngine(peer.black)))
    assert_near(valuation(trades), np.array(expected))


def test_worst_and_best_of_two_against_stulz(peer):
    ql, trades, expected = peer.ql, [], []
    for basket, theirs in (("worst", ql.MinBasketPayoff), ("best", ql.MaxBasketPayoff)):
        for option in ("call", "put"):
            terms = {"underlying": ["a", "b"], "basket": basket, "option": option}
            trades.append(sc.European(basket + option, expiry=1, strike=1, quantity=100, **terms))
            contract = ql.BasketOption(theirs(peer.payoff(option, 100)), peer.european)
            expected.append(peer.value(contract, ql.StulzEngine(peer.black, peer.black, 0.5)))
    assert_near(
        valuation(trades, {"a": BLACK, "b": BLACK}, correlation=[[1, 0.5], [0.5, 1]]), np.array(expected)
    )


@pytest.mark.slow
def test_a_hosts_worst_of_has_the_scenarios_value():
    terms = {"underlying": ["a", "b"], "basket": "worst", "option": "put"}
    book, matrix = sc.Portfolio([sc.European("w", expiry=0.5, strike=1, **terms)]), [[1, 0.5], [0.5, 1]]
    markets, today = dict.fromkeys("ab", MARKET), dict.fromkeys("ab", BLACK.surface())
    host = sc.Host(
        book, [0.5], market=markets, today=today, calibrator=sc.DirectNet(sc.Heston), correlation=matrix
    )
    own = valuation(book.trades, {"a": BLACK, "b": BLACK}, correlation=matrix)
    assert host.day0.value == pytest.approx(own.day0.value, rel=0.01)


def test_day_0s_regression_follows_the_spot():
    call = {"expiry": 1.5, "strike": 105, "option": "call"}
    prepared = valuation(
        [sc.European("e", **call), sc.Asian("a", fixings=[1.499, 1.5], **call)],
        HESTON,
        sc.DirectNet(sc.Heston),
    )
    today = planner_of(prepared).plan().today()
    for factor in (0.95, 1, 1.01):
        values = today.revalue(Move(spots={"underlying": factor}))
        assert values[1] == pytest.approx(values[0], rel=0.004)


def test_a_few_days_of_state_count():
    trades, days = (
        [sc.Asian("a", expiry=5 / 365, fixings=5, strike=100, option="call")],
        np.array([2, 4]) / 365,
    )
    regressed, plain = (valuation(trades, times=days, pricing=sc.Pricing(pilot_paths=n)) for n in (2048, 0))
    assert regressed.day0.value == pytest.approx(plain.day0.value, rel=0.005)


def test_a_marks_gap_stays_on_paths_where_a_live_option_is_worthless():
    terms = {"expiry": 1, "fixings": 4, "strike": 120, "option": "call"}
    found = valuation([sc.Asian("marked", mark=3, **terms), sc.Asian("plain", **terms)]).run(512).trade_value
    assert found[0] - found[1] == pytest.approx((3 - found[1, 0]) * np.linspace(1, 0, 5), rel=1e-4, abs=1e-6)


@pytest.mark.slow
def test_barriers_agree_with_the_surfaces_europeans_in_a_rough_world():
    put = {"expiry": 1, "strike": 100, "option": "put"}
    trades = [
        sc.European("european", **put),
        sc.Barrier("in", barrier=80, kind="down-and-in", fixings=26, **put),
        sc.Barrier("out", barrier=80, kind="down-and-out", fixings=26, **put),
        sc.Barrier("always in", barrier=100, kind="down-and-in", fixings=1, **put),
        sc.Barrier("never out", barrier=100, kind="up-and-out", fixings=1, **put),
    ]
    prepared = valuation(trades, ROUGH, sc.DirectNet(sc.Heston))
    for values in (prepared.day0.value, *(values for _, values in node_values(prepared, 200))):
        european, knock_in, knock_out, *same = values
        assert knock_in + knock_out == pytest.approx(european, rel=1e-3, abs=1e-4)
        assert np.array(same) == pytest.approx(np.array([european] * 2), rel=2e-3, abs=1e-3)


@pytest.mark.slow
def test_a_daily_barriers_first_margin_period_against_quadrature():
    spacing, days = 5e-4, np.arange(1, 253) / 252
    logs = np.arange(-4000, 4001) * spacing
    alive = 1 - np.clip((logs - np.log(1.2)) / spacing + 0.5, 0, 1)

    def exact(time):
        value, later = np.maximum(100 * np.expm1(logs), 0), days[days > time]
        for step in np.diff(later, prepend=time)[::-1]:
            reach = int(1.4 * step**0.5 / spacing) + 2
            density = norm.pdf(-np.arange(-reach, reach + 1) * spacing, -0.02 * step, 0.2 * step**0.5)
            value = fftconvolve(np.pad(value * alive, reach, "edge"), density / density.sum(), "valid")
        return value

    trade = sc.Barrier("b", expiry=1, strike=100, barrier=120, kind="up-and-out", option="call")
    close_out, today = 14 / 365, exact(0)[4000]
    later = exact(close_out)
    for seed in range(2):
        prepared = valuation(
            [trade], collateral=sc.Collateral(), times=[close_out], market=sc.Market(rate=0), seed=seed
        )
        scenario = sc.Scenario(BLACK, [close_out], market=sc.Market(rate=0), seed=seed, fixings=days[:9])
        step, found = next(scenario.steps(4096)), prepared.run(4096)
        value = np.interp(np.log(step.spot / 100), logs, later) * (step["underlying"].fixings.max(1) < 120)
        claim = np.maximum(value - today, 0)
        assert found.epe[0, 0] == pytest.approx(claim.mean(), rel=0.05)
        assert found.pfe[0, 0] == pytest.approx(np.quantile(claim, 0.975), rel=0.05)


def test_a_principal_does_not_hide_a_range_accruals_coupon():
    def payoff(spots):
        return 100 + 10 * ((spots[:, 1:] > 90) & (spots[:, 1:] < 110)).mean(1)

    months, market = np.arange(1, 13) / 12, sc.Market(rate=0)
    prepared = valuation([sc.Payoff("n", expiry=1, fixings=12, payoff=payoff)], times=[0.72], market=market)
    step = next(sc.Scenario(BLACK, [0.72], market=market, fixings=months).steps(2000))
    deviations, past = 0.2 * np.sqrt(months[8:] - 0.72), step["underlying"].fixings
    low, high = (norm.cdf(np.log(step.spot[:, None] / k) / deviations - deviations / 2) for k in (90, 110))
    exact = 100 + 10 * (((past > 90) & (past < 110)).sum(1) + (low - high).sum(1)) / 12
    values = next(values for step, values in node_values(prepared, 2000) if step.time == 0.72)
    assert np.sqrt(np.mean((values[0] - exact) ** 2)) < 0.02


def test_a_payoff_that_needs_real_numbers_is_simulated_at_each_node():
    terms = {"expiry": 0.25, "fixings": 2}
    trades = [
        sc.Payoff("sorted", payoff=lambda s: np.sort(s, axis=1)[:, -1], **terms),
        sc.Payoff("traced", payoff=lambda s: s.max(axis=1), **terms),
    ]
    prepared = valuation(trades, times=[0.2, 0.25])
    found = prepared.run(64)
    assert found.trade_value[0] == pytest.approx(found.trade_value[1], rel=1e-3)
    assert found.counts["inner_simulation"] >= 64


def test_a_lag_discounts_and_an_exercised_option_is_gone():
    put = {"expiry": 1, "fixings": 4, "strike": 130, "option": "put"}
    trades = [sc.Bermudan("prompt", **put), sc.Bermudan("late", payment_lag_days=36.5, **put)]
    prepared = valuation(trades, times=[0.3, 0.4, 1.2])
    assert prepared.day0.value[1] / prepared.day0.value[0] == pytest.approx(np.exp(-0.005), rel=1e-4)
    values = {step.time: values for step, values in node_values(prepared, 500)}
    exercised = values[0.3][0] == 0
    assert 0.5 < exercised.mean() < 1
    assert (values[0.3][1, exercised] > 5).all()
    assert not values[0.4][:, exercised].any()


def test_values_do_not_depend_on_blocks_or_on_pickling():
    note = sc.ReverseConvertible(
        "note", expiry=1, fixings=4, coupon=0.03, protection_level=0.8, issuer_call=True
    )
    prepared = valuation([note], HESTON, pricing=sc.Pricing(pilot_paths=256))
    copy = pickle.loads(pickle.dumps(prepared))
    whole, part = (
        np.array([values for _, values in dates])
        for dates in (node_values(prepared, 100), node_values(copy, range(37, 60)))
    )
    assert part.any()
    assert np.array_equal(whole[..., 37:60], part)


@st.composite
def scripts(draw):
    """A note with a coupon, a knock-out and a running extreme, as a function of the rights that it gives."""
    level, barrier = draw(st.floats(85, 115)), draw(st.floats(105, 150))
    pick, share = draw(st.sampled_from([np.maximum, np.minimum])), draw(st.floats(-1, 1))
    redemption = draw(st.floats(0, 6))

    def with_right(right):
        def script(c):
            extreme = c.spot(c.start)
            for date in c.dates:
                spot = c.spot(date)
                extreme = pick(extreme, spot)
                c.pay(date, 2 * (spot > level))
                c.end(spot > barrier)
                if right and date < c.expiry:
                    getattr(c, right)(date, redemption)
            c.pay(c.expiry, share * abs(extreme - spot))

        return script

    return with_right


@pytest.mark.slow
@settings(max_examples=6, deadline=None, derandomize=True)
@given(scripts(), st.integers(2, 6), st.floats(-1e6, 1e6))
def test_any_contract_is_a_martingale_linear_in_quantity_and_raised_by_a_holders_right(
    script, fixings, quantity
):
    terms = {"expiry": 0.9, "fixings": fixings}
    trades = [
        sc.Contract(str(r), script=script(r), **terms) for r in (None, "holder_may_end", "issuer_may_end")
    ]
    trades.append(sc.Contract("many", script=script(None), quantity=quantity, **terms))
    prepared = valuation(trades, HESTON, pricing=sc.Pricing(pilot_paths=1024))
    (plain, held, issued, many), error = prepared.day0.value, 2 * prepared.day0.value_error[:3].sum()
    assert issued - error <= plain <= held + error
    assert many == pytest.approx(quantity * plain, rel=1e-6, abs=1e-9)
    found = prepared.run(4096)
    assert (abs(found.drift[:3]) <= 4.5 * found.errors["drift"][:3] + 0.01).all()


@pytest.mark.slow
def test_a_regressions_errors_at_lone_training_points_do_not_grow_from_date_to_date():
    """At a vol of 80%, this seed's backward sweep meets variances far beyond those of all other points."""
    swap = sc.VarianceSwap("capped", expiry=3, fixings=156, strike=1e-4, cap=2.0, quantity=100)
    scenario = sc.Scenario(sc.RoughBergomi(0.64, 1.5, -0.5, 0.1), [0.75, 1.5, 3], market=sc.Market(rate=0.03))
    regressed, simulated = (
        sc.Valuation(sc.Portfolio([swap], pricing=pricing), scenario).day0.value[0]
        for pricing in (sc.Pricing(), sc.Pricing(pilot_paths=0, inner_paths=32))
    )
    assert regressed == pytest.approx(simulated, rel=0.015)
