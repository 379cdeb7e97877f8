"""Hazards that follow an underlying, jumps at default and the first to default, against plain simulations."""

import dataclasses
import functools

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import ndtr
from scipy.stats import norm, qmc

import simcal as sc

VOL, RATE, HAZARD, EXPIRY = 0.25, 0.03, 0.05, 2.0
WORLD, MARKET = sc.Heston(VOL**2, 1, VOL**2, 0, 0), sc.Market(rate=RATE)
PUT = sc.European("put", expiry=EXPIRY, strike=100, option="put")
PLAIN = sc.Credit(hazard=HAZARD, recovery=0.4)


def book(trade=PUT, collateral=None, credit=PLAIN, **dependence):
    return sc.Portfolio(
        [trade], [sc.NettingSet("default", dataclasses.replace(credit, **dependence), collateral)]
    )


def valuation(portfolio, world=WORLD, times=(1, EXPIRY)):
    return sc.Valuation(portfolio, sc.Scenario(world, times, market=MARKET, steps_per_year=24))


def put(spot, time):
    deviation, strike = VOL * np.sqrt(EXPIRY - time), 100 * np.exp(-RATE * (EXPIRY - time))
    d = np.log(strike / spot) / deviation + deviation / 2
    return np.exp(-RATE * time) * (strike * norm.cdf(d) - spot * norm.cdf(d - deviation))


def simulated_cva(elasticity, jump, margined=False, paths=40_000, steps=40):
    """Defaults fall in the middle of each step, and each step's hazard is scaled to keep survival."""
    rng, length = np.random.default_rng(1), EXPIRY / steps
    spot, alive, cva = np.full(paths, 100.0), np.ones(paths), 0.0
    for i in range(steps):
        move, normals = length if i else length / 2, rng.standard_normal(paths // 2)
        spot *= np.exp((RATE - VOL**2 / 2) * move + VOL * np.sqrt(move) * np.append(normals, -normals))
        shape, target = (spot / 100) ** elasticity, np.exp(-HAZARD * length * (i + 1))
        level = brentq(
            lambda c, *a: (a[0] * np.exp(-c * a[1])).mean() - a[2], 0, 0.1, (alive, shape, target), 1e-8
        )
        later, time = alive * np.exp(-level * shape), (i + 0.5) * length
        before = spot * (alive * later) ** (jump / 2)
        loss = put(before * (1 + jump), time) - (put(before, time) if margined else 0)
        cva, alive = cva + 0.6 * ((alive - later) * loss).mean(), later
    return cva


@pytest.mark.slow
@pytest.mark.parametrize(
    ("elasticity", "jump", "margined"), [(-3, 0, 0), (2, 0, 0), (-2, -0.3, 0), (0, -0.3, 1)]
)
def test_a_puts_cva_matches_a_plain_simulation(elasticity, jump, margined):
    collateral = sc.Collateral(margin_period_days=0) if margined else None
    found = valuation(book(PUT, collateral, elasticity=elasticity, jump=jump)).run(8192).cva[0]
    assert found == pytest.approx(simulated_cva(elasticity, jump, margined), rel=0.02)


def margined_cva(value, terms, jump):
    """Draws the default time, the spot then, and the spot at the close-out. `value` is discounted."""
    draws = qmc.Sobol(3, seed=1).random(2**15).T
    time, (first, second) = EXPIRY * draws[0], norm.ppf(draws[1:])
    period = np.minimum(terms.margin_period_days / 365, EXPIRY - time - 1e-9)
    spot = 100 * np.exp((RATE - VOL**2 / 2 - jump * HAZARD) * time + VOL * np.sqrt(time) * first)
    later = spot * (1 + jump) * np.exp((RATE - VOL**2 / 2) * period + VOL * np.sqrt(period) * second)
    claim = value(later, time + period) * (terms.flows != "paid" or time + period < EXPIRY - 1e-8)
    held = value(spot, time) - value(spot, time).clip(0, terms.threshold * np.exp(-RATE * time))
    return 0.6 * HAZARD * EXPIRY * np.mean(np.exp(-HAZARD * time) * (claim - held).clip(0))


def sold_forward(spot, time):
    return 100 * np.exp(-RATE * EXPIRY) - spot * np.exp(-RATE * time)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trade", "value", "terms", "jump"),
    [
        (PUT, put, {}, -0.05),
        (PUT, put, {"threshold": 8}, 0.2),
        (PUT, put, {"flows": "paid"}, -0.2),
        (sc.Forward("forward", expiry=EXPIRY, strike=100, quantity=-1), sold_forward, {}, -0.05),
    ],
)
def test_the_margin_period_follows_the_jump(trade, value, terms, jump):
    terms = sc.Collateral(own_threshold=0, **terms)
    found = valuation(book(trade, terms, jump=jump)).run(2048).cva[0]
    assert found == pytest.approx(margined_cva(value, terms, jump), rel=0.01)


@functools.cache
def no_touch_cva(expiry, barrier, jump, looks=63, paths=40_000):
    """Steps from look to look. What is left after the jump is a continuous barrier, shifted for them."""
    rng, step, mu, cva = np.random.default_rng(1), expiry / looks, RATE - VOL**2 / 2, 0.0
    logs, alive = np.full(paths, np.log(100 / barrier)), np.ones(paths)
    for time in step * (np.arange(looks) + 0.5):
        moves = mu * step / 2 + VOL * np.sqrt(step / 2) * rng.standard_normal((2, paths))
        after = logs + moves[0] + np.log1p(jump) - jump * HAZARD * time
        gap, left = (after + 0.5826 * VOL * np.sqrt(step)).clip(0), expiry - time
        up, down = (ndtr((mu * left + sign * gap) / (VOL * np.sqrt(left))) for sign in (1, -1))
        stays = alive * (up - np.exp(-2 * mu * gap / VOL**2) * down)
        cva += 0.6 * HAZARD * step * np.exp(-HAZARD * time - RATE * expiry) * stays.mean()
        logs += moves.sum(axis=0)
        alive *= logs > 0
    return cva


@pytest.mark.slow
@pytest.mark.parametrize(
    ("expiry", "barrier", "jump", "threshold"),
    [(1, 80, -0.3, None), (1, 80, -0.3, 1e9), (1, 80, -0.9, None), (0.1, 93, -0.1, None)],
)
def test_a_jump_through_a_barrier_leaves_only_the_exposure_that_survives(expiry, barrier, jump, threshold):
    """A bought trade's close-out amount has its value as its mean, so a margin period changes nothing."""
    terms = threshold and sc.Collateral(threshold=threshold)
    touch = sc.Touch("no-touch", expiry=expiry, fixings=63, kind="down-and-out", barrier=barrier)
    found = valuation(book(touch, terms, jump=jump), times=[expiry]).run(4096).cva[0]
    assert found == pytest.approx(no_touch_cva(expiry, barrier, jump), rel=0.025, abs=1e-6)


def test_no_dependence_gives_the_plain_cva():
    plain = valuation(book()).run(1024)
    assert valuation(book(underlying="underlying")).run(1024).cva == plain.cva
    faint = valuation(book(elasticity=-1e-7, jump=-1e-7)).run(1024)
    assert faint.cva == pytest.approx(plain.cva, rel=1e-5)
    np.testing.assert_array_equal(valuation(book(elasticity=-3, jump=-0.5)).run(1024).epe, plain.epe)


@pytest.mark.slow
def test_survival_is_kept_on_other_paths():
    """A bond's discounted value is constant, so its CVA gives the probability of default."""
    credit = sc.Credit(hazard=sc.Curve([1, 5], [0.02, 0.08]), recovery=0)
    rough = sc.RoughBergomi(xi=0.05, eta=1.9, rho=-0.8, hurst=0.1)
    bond = sc.Leg("bond", expiry=5, fixed_rate=0, exchange="final", quantity=np.exp(5 * RATE))
    run = valuation(book(bond, credit=credit, elasticity=-2), rough, [5])
    defaults = run.exposure(run.sums(range(2**16, 2**16 + 2**15))).cva[0]
    assert 1 - defaults == pytest.approx(credit.survival(5), rel=1e-3)


def test_hosts_fit_hazards_on_their_own_paths():
    times, portfolio = np.arange(25) / 12, book(elasticity=-3, jump=-0.2)
    portfolio = dataclasses.replace(portfolio, integration="end-of-period")
    own = sc.simulate(WORLD, times, 4096, market=MARKET, portfolio=portfolio, steps_per_year=12)
    own = own[["spot", "implied_vol", "cva"]].compute()
    hosted = sc.evaluate(own[["spot", "implied_vol"]], portfolio=portfolio, market=MARKET)
    np.testing.assert_allclose(hosted.cva, own.cva, rtol=0.005)
    with pytest.raises(sc.InputError, match="fit_hazards"):
        sc.Host(portfolio, times, market=MARKET, today=own.implied_vol[0, 0].values).block(16)


def test_a_devaluation_at_default_hits_collateral_in_that_currency():
    """A euro bond is fully margined in lira, which lose 40% at default."""
    market = sc.Market(spot=0.03, rate=0.0, dividend=0.2, currency="EUR", foreign="TRY")
    bond = sc.Leg("bond", expiry=2, fixed_rate=0, exchange="final")
    portfolio = book(bond, sc.Collateral(currency="TRY", margin_period_days=0), jump=-0.4)
    found = sc.Valuation(portfolio, sc.Scenario(WORLD, [2], market=market, steps_per_year=12)).run(64)
    assert found.cva[0] == pytest.approx(0.6 * 0.4 * (1 - PLAIN.survival(2)), rel=1e-6)


def test_a_spot_bump_leaves_survival_alone():
    bond = sc.Leg("bond", expiry=2, fixed_rate=0, exchange="final")
    assert abs(sc.cva_sensitivities(valuation(book(bond, elasticity=-2)), 64).delta).max() < 1e-9


def test_only_the_first_default_counts():
    bonds = [
        sc.Leg(name, expiry=5, fixed_rate=0, exchange="final", quantity=sign, netting_set=name)
        for name, sign in (("lent", 1), ("borrowed", -1))
    ]
    sets, own = [sc.NettingSet(each.id, PLAIN) for each in bonds], sc.Credit(hazard=0.1, recovery=0.25)
    found = valuation(sc.Portfolio(bonds, sets, own_credit=own, first_to_default=True), times=[5]).run(64)
    either = np.exp(-5 * RATE) * -np.expm1(-0.15 * 5)
    np.testing.assert_allclose(
        [found.cva[0], found.dva[1]], [0.6 * either / 3, 0.75 * either * 2 / 3], rtol=1e-4
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: book(jump=-30), "-0.3 is a fall"),
        (lambda: valuation(book(elasticity=-1, underlying="SPX")), "underlying of the counterparty"),
        (lambda: sc.Portfolio([PUT], own_credit=dataclasses.replace(PLAIN, jump=-0.1)), "own_credit"),
    ],
)
def test_bad_dependence_names_its_cause(make, message):
    with pytest.raises(sc.InputError, match=message):
        make()
