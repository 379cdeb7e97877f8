"""Figures over time do not rest on the output dates, and no trade feels another."""

import dataclasses
import math

import numpy as np
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import quad
from scipy.stats import norm

import simcal as sc
from simcal.risk.exposure.tally import ADJUSTMENTS, Tally, Values
from simcal.simulation.steps import planner_of

FLAT, MARKET, BANK = sc.Heston(0.04, 1, 0.04, 0, 0), sc.Market(rate=0.0), sc.Credit(hazard=0.02, recovery=0.4)
AGREEMENTS = {
    "none": None,
    "full": sc.Collateral(),
    "we post": sc.Collateral(threshold=math.inf, own_threshold=0),
    "they post": sc.Collateral(own_threshold=math.inf),
    "threshold": sc.Collateral(threshold=5),
    "paid": sc.Collateral(flows="paid"),
}


def run(trades, times, paths=4096, terms=None, **settings):
    sets = [sc.NettingSet("default", BANK, terms)]
    scenario = sc.Scenario(FLAT, times, market=MARKET, steps_per_year=12)
    return sc.Valuation(sc.Portfolio(trades, sets, **settings), scenario).run(paths)


def forward(expiry, **terms):
    return sc.Forward(f"forward {expiry}", expiry=expiry, strike=100, **terms)


@pytest.mark.parametrize(
    ("expiry", "times"), [(1 / 52, [1 / 12]), (1 / 12, [0.25]), (0.25, [1]), (0.3, [0.25, 0.5])]
)
def test_a_short_forward_has_its_closed_forms(expiry, times):
    def ee(time):
        return 100 * (2 * norm.cdf(0.1 * math.sqrt(time)) - 1)

    found = run([forward(expiry)], times, 8192)
    assert_allclose(found.cva, quad(lambda t: 0.012 * math.exp(-0.02 * t) * ee(t), 0, expiry)[0], rtol=0.005)
    assert_allclose(found.basel_eepe, quad(ee, 0, expiry)[0] / expiry, rtol=0.005)
    assert_allclose(
        found.peak_pfe, 100 * math.expm1(1.96 * 0.2 * math.sqrt(expiry) - 0.02 * expiry), rtol=0.05
    )


@pytest.fixture(scope="module")
def daily_values():
    """Of a forward for 200 days, simulated here."""
    moves = 0.2 / math.sqrt(365) * np.random.default_rng(0).standard_normal((200, 20_000))
    return np.vstack(
        [np.zeros(40_000), 100 * np.expm1(np.cumsum(np.hstack([moves, -moves]) - 0.02 / 365, axis=0))]
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in AGREEMENTS if name != "none"])
def test_a_margined_forward_matches_daily_margining_whatever_else_pays(daily_values, name):
    terms, days = AGREEMENTS[name], np.arange(201)
    claims = (
        daily_values[np.minimum(days + 14, 200)] * ((terms.flows == "withheld") | (days + 14 <= 200))[:, None]
    )
    exposures = np.maximum(claims - terms.required(daily_values), 0)
    if terms.flows == "paid":  # on the day of the jump, the trapezoid rule takes half of each side
        exposures[186] = (exposures[185] + exposures[187]) / 2
    ee = exposures.mean(axis=1)
    expected = 0.6 * -np.diff(BANK.survival(days / 365)) @ (ee[1:] + ee[:-1]) / 2
    dust = [forward((30 * i + 11) / 365, quantity=1e-9) for i in range(6)]
    for trades in ([], dust):
        found = run([forward(200 / 365), *trades], [0.6], terms=terms)
        assert_allclose(found.cva, expected, rtol=0.02)


def test_a_hedge_counts_for_as_long_as_both_legs_live():
    found = run([forward(50 / 365), forward(200 / 365, quantity=-1)], [0.6], terms=sc.Collateral())
    open_days = np.arange(0.5, 200)
    at_risk = np.clip(np.minimum(open_days + 14, 200) - np.maximum(open_days, 50), 0, None) / 365
    ee = 100 * (2 * norm.cdf(0.1 * np.sqrt(at_risk)) - 1)
    assert_allclose(found.cva, 0.012 / 365 * BANK.survival(open_days / 365) @ ee, rtol=0.02)


def test_end_of_period_adds_no_dates():
    found = run([forward(0.9)], [0.5, 1], 64, integration="end-of-period")
    assert_allclose(found.cva, 0.6 * -np.diff(BANK.survival(found.time)) @ found.epe[0, 1:])


books = st.lists(
    st.tuples(st.integers(1, 120), st.sampled_from([-2.0, -1.0, 1.0, 3.0]), st.booleans()),
    min_size=1,
    max_size=16,
)


@pytest.mark.slow
@settings(max_examples=8, deadline=None, phases=[Phase.explicit, Phase.generate])
@example([(28, 1.0, False), (42, -1.0, True), (14, 3.0, True)], AGREEMENTS["full"])
@given(books, st.sampled_from(list(AGREEMENTS.values())))
def test_shares_are_marginal_and_blocks_change_no_bit(rows, terms):
    trades = [
        (sc.European if option else sc.Forward)(
            str(i), expiry=days / 365, strike=97 + i, quantity=quantity, **{"option": "put"} if option else {}
        )
        for i, (days, quantity, option) in enumerate([(*rows[0][:2], False), *rows[1:]])
    ]
    options = {"own_credit": BANK, "funding": sc.Funding(borrowing=0.01, lending=0.003)}
    book = sc.Portfolio(trades, [sc.NettingSet("default", BANK, terms)], **options)
    scenario = sc.Scenario(FLAT, [0.1, 1 / 3], market=sc.Market(rate=0.03), steps_per_year=12)
    valuation = sc.Valuation(book, scenario)
    whole = valuation.run(70)
    parts = (
        valuation.sums(range(33, 70), 70) + valuation.sums(range(1), 70) + valuation.sums(range(1, 33), 70)
    )
    assert valuation.exposure(parts).to_dataset().identical(whole.to_dataset())
    assert whole.peak_pfe >= whole.pfe.max()
    if terms is None or not 0 < terms.threshold < math.inf:  # only then is exposure homogeneous in the trades
        grown = [dataclasses.replace(trades[0], quantity=trades[0].quantity * (1 + 1e-8)), *trades[1:]]
        more = sc.Valuation(dataclasses.replace(book, trades=grown), scenario).run(70)
        for name in ("cva", "dva", "fva"):
            marginal = (getattr(more, name) - getattr(whole, name))[0] / 1e-8
            assert getattr(whole, f"trade_{name}")[0] == pytest.approx(marginal, rel=1e-3, abs=1e-6)


def test_the_day_0_balance_counts_until_the_first_call():
    owed = sc.Forward("owed", expiry=1, strike=80)
    met, short = (run([owed], [1], 64, sc.Collateral(margin_period_days=0, balance=x)) for x in (None, 5))
    assert_allclose([met.epe[0, 0], short.epe[0, 0], short.collateral[0, 0]], [0, 15, 5], atol=1e-9)
    assert_allclose([short.peak_pfe[0], short.basel_eepe[0], short.cva[0]], [15, 15, 0], atol=1e-9)
    stuck = run([owed], [1 / 365, 1], 64, sc.Collateral(margin_period_days=0, balance=5, minimum_transfer=50))
    assert_allclose(stuck.collateral[0, :2], 5)


def test_a_premium_is_owed_until_it_is_paid_and_a_mark_runs_off():
    call = sc.European("call", expiry=1, strike=100, option="call")
    trades = [call, dataclasses.replace(call, id="late", premium=3, premium_date=0.6)]
    trades += [
        dataclasses.replace(call, id="marked", mark=9),
        dataclasses.replace(call, id="paid", premium=3, premium_date=-1),
    ]
    scenario = sc.Scenario(FLAT, [0.5, 0.75, 1], market=sc.Market(rate=0.05))
    found = sc.Valuation(sc.Portfolio(trades), scenario).run(64)
    plain, late, marked, paid = found.trade_value
    assert_allclose(late - plain, -3 * math.exp(-0.03) * np.array([1, 1, 0, 0]), atol=1e-9)
    assert_allclose(found.drift[1], found.drift[0], atol=1e-9)
    assert_allclose(marked - plain, (9 - plain[0]) * np.array([1, 0.5, 0.25, 0]), atol=1e-9)
    assert_allclose(found.mark_gap, [np.nan, np.nan, 9 - plain[0], np.nan])
    assert_array_equal(paid, plain)


@pytest.mark.slow
def test_errors_are_those_between_seeds():
    book = sc.Portfolio([forward(0.1)], [sc.NettingSet("default", BANK)])
    world = sc.Heston(0.04, 1.5, 0.04, 0.5, -0.7)
    runs = [
        sc.Valuation(book, sc.Scenario(world, [0.1], market=MARKET, seed=seed)).run(256) for seed in range(50)
    ]
    reported = math.sqrt(np.mean([each.errors["cva"] ** 2 for each in runs]))
    assert reported == pytest.approx(np.std([each.cva for each in runs], ddof=1), rel=0.3)


@pytest.mark.slow
def test_other_trades_change_no_value():
    terms = {"strike": 100, "option": "put"}
    own = [sc.Asian("asian", expiry=0.5, fixings=5, **terms), sc.European("put", expiry=0.4, **terms)]
    others = [
        sc.Asian("far", expiry=2.1, fixings=2, netting_set="other", **terms),
        forward(0.33, netting_set="other"),
    ]
    sets = [sc.NettingSet("default", BANK), sc.NettingSet("other", None, sc.Collateral(margin_period_days=9))]
    world, pricing = sc.RoughBergomi(xi=0.04, eta=1.9, rho=-0.9, hurst=0.1), sc.Pricing(pilot_paths=128)
    alone, together = (
        sc.simulate(
            world,
            [0.25, 0.5],
            48,
            market=MARKET,
            calibrator=sc.Solver(sc.Heston),
            portfolio=sc.Portfolio(trades, sets, pricing=pricing),
        )[["value", "params", "spot", "cva"]].compute()
        for trades in (own, [*others, *own[::-1]])
    )
    assert together.sel(trade=alone.trade, netting_set=["default"]).equals(alone)


@pytest.mark.slow
@pytest.mark.parametrize("integration", ["trapezoid", "end-of-period"])
def test_a_tally_by_path_only_gives_the_same_adjustments(integration):
    agreements = AGREEMENTS | {"transfer": sc.Collateral(minimum_transfer=2, margin_period_days=9)}
    trades = [
        sc.Forward(f"{name} {days}", expiry=days / 365, strike=100, quantity=quantity, netting_set=name)
        for name in agreements
        for days, quantity in ((20, 1), (45, -2), (110, 1))
    ]
    sets = [sc.NettingSet(name, BANK, terms) for name, terms in agreements.items()]
    options = {"own_credit": BANK, "funding": sc.Funding(borrowing=0.01, lending=0.003)}
    book = sc.Portfolio(trades, sets, integration=integration, **options)
    valuation = sc.Valuation(book, sc.Scenario(FLAT, [0.1, 1 / 3], market=sc.Market(rate=0.03)))
    netting = planner_of(valuation).layout.exposure.netting
    block, full, cheap = (
        valuation.block(50),
        Tally(netting, range(50)),
        Tally(netting, range(50), by_path_only=True),
    )
    today = Values(0.0, 1.0, valuation.day0.value[:, None].repeat(50, axis=1))
    for date in (today, *map(block.step, valuation.scenario.steps(50))):
        cheap.add(date)
        full.add(date)
    assert cheap.by_path("cva").any(axis=1).all()
    for name in ADJUSTMENTS:
        assert_array_equal(cheap.by_path(name), full.by_path(name))
    with pytest.raises(sc.InputError, match="keeps no sums"):
        cheap.sums()
