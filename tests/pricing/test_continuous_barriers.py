"""A continuous barrier is hit where the path reaches it, and not by a jump or a dividend that falls short."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import simcal as sc

VOL, RATE, LIFE = 0.15, 0.03, 0.5


def survival(level, start, end, years, dividend=0.0):
    """The chance that a Brownian bridge of log spots does not reach `level` less a dividend to come."""
    gap, side = np.log((level - dividend) / 100), np.sign(level - 100)
    room = np.maximum(side * (gap - start), 0) * np.maximum(side * (gap - end), 0)
    return -np.expm1(-2 * room / (VOL**2 * np.maximum(years, 1e-12)))


def merton_touch(level, life, intensity, mean, vol, paths=500_000):
    """Exact: Brownian bridges between the jumps."""
    random, drift = np.random.default_rng(1), RATE - VOL**2 / 2 - intensity * np.expm1(mean + vol**2 / 2)
    x, left, alive = np.zeros(paths), np.full(paths, life), np.ones(paths)
    while left.any():
        wait = random.exponential(1 / intensity, paths)
        years = np.minimum(wait, left)
        end = x + drift * years + VOL * np.sqrt(years) * random.standard_normal(paths)
        alive *= survival(level, x, end, years)
        x, left = end + (wait < left) * random.normal(mean, vol, paths), left - years
    return np.exp(-RATE * life) * (1 - alive.mean())


def touch(level, life=LIFE):
    kind = "up-and-in" if level > 100 else "down-and-in"
    return sc.Touch(str(level), expiry=life, kind=kind, barrier=level, continuous=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("life", "levels", "jumps"), [(LIFE, [105, 80], (1, -0.15, 0.1)), (0.08, [103, 90], (4, -0.1, 0.05))]
)
def test_jumps_hit_only_what_they_reach(life, levels, jumps):
    world = sc.Bates(VOL**2, 1.5, VOL**2, 1e-4, 0, *jumps)
    book = sc.Portfolio([touch(level, life) for level in levels])
    valuation = sc.Valuation(book, sc.Scenario(world, [life], market=sc.Market(rate=RATE)))
    right, day0, run = [merton_touch(x, life, *jumps) for x in levels], valuation.day0, valuation.run(65_536)
    assert (abs(day0.value - right) < np.maximum(0.015 * day0.value, 3 * day0.value_error)).all()
    assert_allclose(day0.value + run.drift[:, -1], right, rtol=0.025)


@pytest.mark.slow
@pytest.mark.parametrize("level", [105, 85])
def test_a_cash_dividend_hits_only_what_it_reaches(level):
    amount, ex_date, paths, step = 8.0, 0.02, 200_000, LIFE / 25
    random, alive = np.random.default_rng(2), np.ones(paths)
    x = np.full(paths, np.log(1 - amount * np.exp(-RATE * ex_date) / 100))  # of the spot less the dividend
    for i in range(25):
        end = x + (RATE - VOL**2 / 2) * step + VOL * np.sqrt(step) * random.standard_normal(paths)
        alive *= survival(level, x, end, step, amount * (i == 0))
        x = end
    market = sc.Market(rate=RATE, cash_dividends={ex_date: amount})
    scenario = sc.Scenario(sc.Heston(VOL**2, 1.5, VOL**2, 0, 0), [LIFE], market=market)
    found = sc.Valuation(sc.Portfolio([touch(level)]), scenario).day0.value[0]
    assert found == pytest.approx(np.exp(-RATE * LIFE) * (1 - alive.mean()), rel=0.015)


def test_a_path_with_jumps_has_the_same_fixing_in_any_block_and_among_any_others():
    scenario = sc.Scenario(sc.Bates(0.04, 1.5, 0.04, 0.5, -0.7, 3, -0.1, 0.1), [1.0])

    def fixing(paths, *others):
        *_, step = scenario.steps(range(paths))
        return step["underlying"].spots_at([0.501, *others])[0, :16].tolist()

    assert fixing(16) == fixing(4096) == fixing(16, 0.1, 0.3)
