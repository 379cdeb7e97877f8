import datetime
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import simcal as sc

HESTON, ROUGH = sc.Heston(0.04, 1.5, 0.04, 0.5, -0.9), sc.RoughBergomi(0.04, 1.9, -0.9, 0.07)
worlds = st.one_of(
    st.builds(
        sc.Heston,
        st.floats(0.01, 0.1),
        st.floats(0, 5),
        st.floats(0.01, 0.1),
        st.floats(0, 1.5),
        st.floats(-1, 0),
    ),
    st.builds(
        sc.RoughBergomi,
        st.floats(0.01, 0.1),
        st.floats(0, 2.5),
        st.floats(-1, -0.6),
        st.floats(0.03, 0.5),
        st.floats(0, 3),
    ),
)


@pytest.mark.slow
@given(worlds)
def test_the_discounted_spot_is_a_martingale(model):
    market = sc.Market(50, sc.Curve([0.3, 1], [0.01, 0.05]), 0.02)
    steps = list(sc.Scenario(model, [0.2, 1], market=market, steps_per_year=50).steps(40_000))
    assert [step.time for step in steps] == [0.2, 1]
    for step in steps:
        gains = step.spot * step.discount * np.exp(0.02 * step.time)
        assert abs(gains.mean() - 50) < 4 * gains.std() / 200


@pytest.mark.slow
def test_times_are_hit_exactly():
    scenario = sc.Scenario(sc.RoughBergomi(0.04, 0, 0, 0.1), [0, 7 / 365, 0.1234], fixings=[0.05, 7 / 365])
    assert {7 / 365, 0.1234} < set(scenario.step_times)
    today, week, _ = scenario.steps(400_000)
    assert (today.spot == 100).all()
    assert np.log(week.spot).var() == pytest.approx(0.04 * 7 / 365, rel=0.007)  # five full steps give 4% more
    assert week["underlying"].fixings[:, 0] == pytest.approx(week.spot)


def test_dates_count_from_the_markets_date():
    scenario = sc.Scenario(
        HESTON, ["2024-01-08", datetime.date(2025, 1, 1)], market=sc.Market(date="2024-01-01")
    )
    assert scenario.times.tolist() == [7 / 365, 366 / 365]


@pytest.mark.parametrize("model", [HESTON, ROUGH])
@given(first=st.integers(0, 60), count=st.integers(1, 40))
def test_a_path_does_not_depend_on_its_block(model, first, count):
    scenario = sc.Scenario(model, [0.1, 0.5], seed=5)
    pairs = list(zip(scenario.steps(100), scenario.steps(range(first, first + count)), strict=True))
    assert len(pairs) == 2
    for whole, part in pairs:
        for name in ("spot", "variance", "implied_vol"):
            assert (getattr(whole, name)[first : first + count] == getattr(part, name)).all()


def test_a_market_has_the_quotes_forwards():
    quotes = sc.Quotes([0.1, 0.5, 2], 100, [101, 102, 109], 0.2, discount=[0.999, 0.99, 0.93], spot=100.5)
    assert quotes.market().forward(quotes.expiry) == pytest.approx(quotes.forward, rel=1e-12)
    assert quotes.market().discount(quotes.expiry) == pytest.approx(quotes.discount, rel=1e-12)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sc.Heston(0.04, 1, 0.04, 0.5, -1.2), "rho must be .* at least -1 and at most 1"),
        (lambda: sc.Heston(np.nan, 1, 0.04, 0.5, 0), "v0 must be a finite number"),
        (lambda: sc.RoughBergomi(0.04, 2, 0.3, 0.1), "not a martingale above 0"),
        (lambda: sc.RoughBergomi(0.04, 2, -0.3, 0.7), "hurst must be .* at most 0.5"),
        (lambda: sc.Bergomi(sc.Curve([1, 2], [0.04, -0.01]), 2, -0.3, 1), "each value of xi"),
        (lambda: sc.Market(rate=2), "0.02 is 2%"),
        (lambda: HESTON.implied_vol(1, -1), "moneyness"),
        (lambda: sc.Market(rate=sc.Curve.from_averages([1, 2], [2, 2.5])), "0.02 is 2%"),
        (lambda: HESTON.price(1, 0.9, call="put"), "call must be True"),
        (lambda: HESTON.implied_vol([1, 2], [1, 1, 1]), "shapes of expiry and moneyness"),
        (lambda: sc.Scenario(HESTON, np.array([7], "timedelta64[D]")), "in years"),
        (lambda: next(sc.Scenario(HESTON, [1]).steps(5))["underlying"].model(9), "from 0 to 4"),
        (lambda: sc.Grid([1], z=[-1, 1]), "must contain 0"),
        (lambda: sc.Scenario(HESTON, [1, 0.5]), "0.5 follows 1"),
        (lambda: sc.Scenario(HESTON, []), "non-empty"),
        (lambda: sc.Scenario(HESTON, ["2024-01-01"]), "needs day 0"),
        (lambda: sc.Scenario(HESTON, [1], grid="wide"), "'default', 'long', 'paper'"),
        (lambda: sc.Scenario(HESTON, [50], steps_per_year=10**6), "the limit is 200,000"),
        (lambda: sc.Scenario(dict.fromkeys("ab", HESTON), [1]), "need a correlation: one number"),
        (
            lambda: sc.Scenario(dict.fromkeys("abc", HESTON), [1], correlation=1.9 * np.eye(3) - 0.9),
            "not positive",
        ),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(sc.InputError, match=message):
        make()


def test_two_threads_compute_surfaces_at_the_same_time(monkeypatch):
    scenario, both_inside = sc.Scenario(HESTON, [1]), threading.Barrier(2, timeout=20)
    monkeypatch.setattr(scenario.processes["underlying"], "surfaces", lambda *_: both_inside.wait())
    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(lambda _: next(scenario.steps(1)).implied_vol, range(2))) == {0, 1}
