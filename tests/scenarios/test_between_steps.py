import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import simcal as sc
from simcal.scenarios import sobol

BLACK = sc.Heston(0.04, 1, 0.04, 0, 0)
HESTON, ROUGH = sc.Heston(0.04, 1.5, 0.04, 0.5, -0.9), sc.RoughBergomi(0.04, 1.9, -0.9, 0.07)
PAIR = sc.Scenario({"a": HESTON, "b": ROUGH}, [0.1, 0.5], correlation=[[1, 0.4], [0.4, 1]], steps_per_year=50)
some_times = st.lists(st.integers(0, 700).map(lambda day: day / 365), max_size=5)


def spots(scenario, paths, times, name="underlying", **more):
    """(time, path), from whichever nodes hold each time."""
    times, found = np.array(times), {}
    for step in scenario.steps(paths, **more):
        due = times[(times >= step[name].previous_time) & (times <= step.time)]
        found |= dict(zip(due, step[name].spots_at(due), strict=True))
    return np.array([found[time] for time in times])


@settings(max_examples=20)
@given(some_times, some_times, st.integers(0, 30))
def test_a_date_gets_the_same_whatever_else_is_asked_for(wanted, others, first):
    few = {step.time: step["b"] for step in PAIR.steps(range(first, 40), at=wanted, names=["b"])}
    many = {step.time: step["b"] for step in PAIR.steps(40, at=wanted + others)}
    for time, nodes in few.items():
        for name in ("spot", "variance"):
            assert (getattr(nodes, name) == getattr(many[time], name)[first:]).all()
        assert (nodes.mean_variance(0.3) == many[time].mean_variance(0.3)[first:]).all()
    as_fixings = spots(PAIR, 40, list(few), "b", at=[2])
    assert (as_fixings[:, first:] == [nodes.spot for nodes in few.values()]).all()


def test_fixings_change_no_path():
    plain, fixed = (sc.Scenario(ROUGH, [0.3, 1], fixings=times) for times in ((), [0.01234, 0.3, 0.77]))
    for one, other in zip(plain.steps(50), fixed.steps(50), strict=True):
        assert (one.spot == other.spot).all()
    assert other["underlying"].fixing_times.tolist() == [0.77]
    assert (one["underlying"].spots_at([0.77]) == other["underlying"].fixings.T).all()


@pytest.mark.slow
def test_daily_fixings_on_monthly_steps_are_brownian():
    scenario = sc.Scenario(
        dict.fromkeys("ab", BLACK), [2 / 12], correlation=[[1, 0.5], [0.5, 1]], steps_per_year=12
    )
    days = np.arange(61) / 365
    a, b = (np.diff(np.log(spots(scenario, 40_000, days, name)), axis=0) / (0.2 * 365**-0.5) for name in "ab")
    assert abs(np.cov(a, b) - np.kron(scenario.driver_correlations[0], np.eye(60))).max() < 0.03
    assert stats.kstest(b[17] + 0.1 * 365**-0.5, "norm").pvalue > 0.001


@pytest.mark.parametrize("model", [HESTON, ROUGH])
def test_between_steps_the_spot_is_a_martingale_and_the_variance_keeps_its_mean(model):
    steps = list(sc.Scenario(model, [0.25], steps_per_year=12).steps(2**17, at=[0.04, 0.14]))
    assert [step.time for step in steps] == [0.04, 0.14, 0.25]
    for step in steps:
        assert step.spot.mean() == pytest.approx(100, abs=0.02)
    steps = list(sc.Scenario(model, [0.25]).steps(2**17, at=[0.1, 0.1025, 0.3]))
    for now, later in itertools.pairwise(steps):
        gain = later.spot - now.spot
        for bet in (1, now.spot > 100):
            assert abs((bet * gain).mean()) < 4 * (bet * gain).std() / 2**8.5
        assert later["underlying"].mean_variance(0.1).mean() == pytest.approx(0.04, rel=0.01)


def test_times_outside_the_stretch_are_refused():
    with pytest.raises(sc.InputError, match=r"from year 0 to 0\.1 only"):
        next(PAIR.steps(3))["a"].spots_at([0.2])
    with pytest.raises(sc.InputError, match="at must hold times from 0"):
        PAIR.steps(3, at=[-1])


def test_each_scramble_is_a_sobol_net_of_exact_normals():
    normals = sobol.skeletons(3, range(16 * 256), 2, np.eye(2, dtype=np.float32)).transpose(3, 0, 2, 1)
    for points in stats.norm.cdf(normals.reshape(16, 256, 4).astype(float)):
        assert abs(np.sort(points, axis=0) * 256 - np.arange(256)[:, None] - 0.5).max() < 0.501
        assert np.histogram2d(*points.T[:2], bins=16, range=[[0, 1]] * 2)[0].std() < 0.1


def test_scrambles_give_honest_and_small_errors():
    def mean_calls(seed):
        step = next(sc.Scenario(BLACK, [1], seed=seed, steps_per_year=24).steps(2048))
        return np.maximum(step.spot - 100, 0).reshape(-1, sc.Scenario.scrambles).mean(axis=0)

    means = np.array([mean_calls(seed) for seed in range(100)])
    true_error = np.sqrt(np.mean((means.mean(axis=1) - sc.black_price(0.2, 100, 100, 1)) ** 2))
    assert np.sqrt(means.var(axis=1, ddof=1).mean() / 16) == pytest.approx(true_error, rel=0.25)
    assert true_error < 13.2 / 2048**0.5 / 4


def test_a_fixing_just_before_an_event_has_none_of_its_variance():
    """The step from 0.02 to 0.03 holds the fixing, and then an event."""
    xi = sc.Curve([0.026, 0.028, 1], [0.04, 2.0, 0.04])
    scenario = sc.Scenario(sc.RoughBergomi(xi, 0, -0.7, 0.1), [0.04], steps_per_year=100)
    times = np.array([0.025, 0.027, 0.029])
    assert np.log(spots(scenario, 8192, times)).var(axis=1) == pytest.approx(xi.integral(times), rel=0.05)
