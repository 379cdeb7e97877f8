"""A netting set whose risk changes suddenly gets default dates of its own, and daily margin calls."""

import dataclasses
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import ndtr

import simcal as sc
from simcal.risk.exposure.tally import Tally, Values
from simcal.simulation.steps import planner_of

FLAT, MARKET, BANK = sc.Heston(0.04, 1, 0.04, 0, 0), sc.Market(rate=0.0), sc.Credit(hazard=0.02, recovery=0.4)
FULL, ONE_WAY = sc.Collateral(), sc.Collateral(own_threshold=math.inf)


def valuation(trades, terms, times=(0.6,), credit=BANK, **options):
    sets = [sc.NettingSet(name, credit, terms) for name in dict.fromkeys(each.netting_set for each in trades)]
    scenario = sc.Scenario(FLAT, times, market=MARKET, steps_per_year=12)
    return sc.Valuation(sc.Portfolio(trades, sets), scenario, **options)


def forward(days, quantity=1.0, **terms):
    return sc.Forward(f"forward {days}", expiry=days / 365, strike=100, quantity=quantity, **terms)


def call(days, quantity=1.0, kind=sc.European, **terms):
    return kind(f"call {days}", expiry=days / 365, strike=100, option="call", quantity=quantity, **terms)


def brute_force(trades, terms, per_day=1):
    """CVA, EEPE and peak PFE from Black's formula on paths simulated here, with daily margin calls.

    Defaults are at the ends of `per_day` steps a day, and the integrals take both sides of each jump.
    """
    steps, period = round(max(each.expiry for each in trades) * 365 * per_day), 14 * per_day
    moves = 0.2 / math.sqrt(365 * per_day) * np.random.default_rng(0).standard_normal((steps, 10_000))
    logs = np.cumsum(np.hstack([moves, -moves]) - 0.02 / 365 / per_day, axis=0)
    spots = 100 * np.exp(np.vstack([np.zeros(20_000), logs]))
    gains, paid = np.zeros_like(spots), np.zeros_like(spots)
    for trade in trades:
        end = round(trade.expiry * 365 * per_day)
        spot = spots[np.minimum(np.arange(steps + 1), end)]
        width = 0.2 * np.sqrt((end - np.arange(steps + 1)).clip(1e-12) / 365 / per_day)[:, None]
        unit = spot - 100
        if not isinstance(trade, sc.Forward):
            unit = ndtr(low := np.log(spot / 100) / width - width / 2)
        if isinstance(trade, sc.European):
            unit = spot * ndtr(low + width) - 100 * unit
        gains += trade.quantity * unit
        paid[end:] += trade.quantity * unit[-1]
    held, exposures = np.zeros(20_000), np.empty((2, steps, 20_000))
    for i in range(steps):
        for side, step in enumerate((i, i + 1)):  # after a step's payments, and before the next one's
            due = terms.required(gains[step] - paid[i])
            called = np.where(abs(due - held) >= terms.minimum_transfer, due, held)
            exposures[side, i] = gains[min(step + period, steps)] - paid[i] - called
            held = held if side else called
    ee = exposures.clip(0).mean(axis=2)
    cva = 0.6 * -np.diff(BANK.survival(np.arange(steps + 1) / 365 / per_day)) @ ee.mean(axis=0)
    eepe = np.maximum.accumulate(ee.T.ravel()).mean()
    return cva, eepe, np.quantile(exposures, 0.975, axis=2).max()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trades", "terms", "per_day"),
    [
        ([call(100, 20, sc.Digital)], FULL, 1),
        ([call(60, 2), forward(60, -1)], FULL, 1),
        ([forward(50), forward(100, -1)], ONE_WAY, 1),
        ([forward(5)], ONE_WAY, 8),
        ([forward(130)], sc.Collateral(minimum_transfer=1.5), 1),
        ([forward(130)], sc.Collateral(minimum_transfer=6), 1),
        ([call(80)], sc.Collateral(minimum_transfer=3, threshold=2), 1),
    ],
    ids=[
        "digital",
        "hedged call",
        "hedge expires",
        "five days",
        "transfer",
        "large transfer",
        "call's transfer",
    ],
)
def test_sets_with_risk_events_match_daily_margining_by_brute_force(trades, terms, per_day):
    found, (cva, eepe, peak) = valuation(trades, terms).run(16_384), brute_force(trades, terms, per_day)
    assert_allclose(found.cva, cva, rtol=0.02)
    assert_allclose(found.basel_eepe, eepe, rtol=0.03)
    assert_allclose(found.peak_pfe, peak, rtol=0.05)


@pytest.mark.slow
def test_an_exercised_option_has_the_exposure_of_close_dates():
    put = sc.American("put", expiry=0.5, strike=105, option="put")
    sparse, close = (valuation([put], FULL, times).run(4096) for times in ([0.5], np.arange(1, 92) / 182))
    assert_allclose(sparse.cva, close.cva, rtol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("credit", "terms"),
    [
        (dataclasses.replace(BANK, elasticity=4), sc.Collateral(threshold=3)),
        (dataclasses.replace(BANK, jump=0.1), FULL),
        (BANK, sc.Collateral(initial_margin=sc.VarMargin(0.8))),
    ],
    ids=["elasticity", "jump", "initial margin"],
)
def test_own_dates_have_wrong_way_risk_and_initial_margin(credit, terms):
    sparse, daily = (
        valuation([call(70)], terms, times, credit).run(2048) for times in ([0.2], np.arange(1, 74) / 365)
    )
    assert_allclose(sparse.cva, daily.cva, rtol=0.02)


@pytest.mark.slow
def test_own_dates_change_no_value_and_no_other_set():
    note = sc.Autocallable(
        "note", expiry=0.55, fixings=3, coupon=0.02, protection_level=0.9, issuer_call=True
    )
    terms = sc.Collateral(minimum_transfer=0.01)
    others = [call(days, netting_set=str(days)) for days in (9, 100, 173)]
    alone, together = (valuation(each, terms, [0.3, 0.6]) for each in ([note], [note, *others]))
    hidden = valuation([note, forward(210, 1e3)], terms, [0.3, 0.6])
    assert len(hidden.times) < len(alone.times) < len(together.times)
    first, second = alone.run(100).to_dataset(), together.run(100).to_dataset()
    names = ["epe", "pfe", "peak_pfe", "cva", "basel_eepe", "trade_cva"]
    assert second[names].sel(netting_set=["default"], trade=["note"]).equals(first[names])
    assert_array_equal(hidden.run(100).trade_value[0], first.trade_value[0])
    parts = together.sums(range(37, 100), 100) + together.sums(range(37), 100)
    assert together.exposure(parts).to_dataset().identical(second)


def test_only_sets_that_need_dates_get_any_and_they_share_whole_days():
    def dates(trades, terms):
        return valuation(trades, terms, [1], pilot=False).times

    random, year = np.random.default_rng(0), forward(365)
    days = random.choice(np.arange(20, 365), 50, replace=False) + 0.37
    diverse = [call(each, random.choice([-1, 1])) for each in days]
    swap = sc.Swap("swap", expiry=1, fixings=12, fixed_rate=0.01)
    for trades, terms in (
        (diverse, FULL),
        ([swap], FULL),
        (diverse[:1], None),
        ([call(99), call(200)], None),
    ):
        assert set(dates(trades, terms)) <= set(dates([year], terms))
    small_sets = [call(each, netting_set=str(each)) for each in random.uniform(33, 365, 500)]
    added = np.setdiff1d(dates(small_sets, FULL), dates([year], FULL)) * 365
    assert len(added) > 250
    assert_allclose(added, added.round(), atol=1e-6)


def test_a_tally_refuses_to_skip_a_date():
    tally = Tally(planner_of(valuation([call(100)], FULL)).layout.exposure.netting, range(1))
    tally.add(Values(0.0, 1.0, np.ones((1, 1))))
    with pytest.raises(sc.InputError, match="needs the values at time"):
        tally.add(Values(0.3, 1.0, np.ones((1, 1))))
