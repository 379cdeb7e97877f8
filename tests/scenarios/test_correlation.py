import numpy as np
import pytest

import simcal as sc

ROUGH, HESTON = sc.RoughBergomi(0.04, 1.9, -0.9, 0.07), sc.Heston(0.03075, 1.583, 0.06484, 0.7489, -0.718)
BLACK = sc.Heston(0.04, 1, 0.04, 0, 0)


def matrix(value, size=2):
    return value + (1 - value) * np.eye(size)


def pair(first, second, **settings):
    return sc.Scenario({"a": first, "b": second}, [1], seed=3, **settings)


def measured(scenario):
    step, days = next(scenario.steps(1500)), np.arange(253) / 252
    returns = np.diff(np.log([step[name].spots_at(days) for name in scenario.names]), axis=1)
    return np.mean([np.corrcoef(path) for path in returns.transpose(2, 0, 1)], axis=0)


@pytest.mark.slow
@pytest.mark.parametrize("model", [ROUGH, HESTON])
@pytest.mark.parametrize(("target", "steps"), [(0.3, 252), (0.6, 252), (0.85, 252), (-0.4, 252), (0.6, 12)])
def test_daily_returns_have_the_given_correlation(model, target, steps):
    scenario = pair(model, model, correlation=matrix(target), steps_per_year=steps)
    assert measured(scenario)[0, 1] == pytest.approx(target, abs=0.012)


def test_so_do_unlike_models():
    target = np.array([[1, 0.5, 0.2], [0.5, 1, -0.1], [0.2, -0.1, 1]])
    scenario = sc.Scenario({"a": ROUGH, "b": HESTON, "c": BLACK}, [1], correlation=target)
    assert measured(scenario) == pytest.approx(target, abs=0.02)


def test_constant_vols_need_no_adjustment():
    scenario = pair(BLACK, sc.Heston(0.09, 1, 0.09, 0, 0), correlation=matrix(0.6))
    assert scenario.driver_correlations[0] == pytest.approx(matrix(0.6), abs=2e-5)


@pytest.mark.parametrize("model", [ROUGH, HESTON])
def test_identical_underlyings_at_1_have_identical_paths(model):
    steps = list(pair(model, model, correlation=np.ones((2, 2))).steps(50, at=[0.3331]))
    assert 0.3331 in [step.time for step in steps]
    for step in steps:
        assert (step["a"].spot == step["b"].spot).all()
        assert (step["a"].variance == step["b"].variance).all()


def test_the_vols_correlation_can_be_given():
    scenario = pair(ROUGH, ROUGH, correlation=matrix(0.5), vol_correlation=matrix(0.4))
    step = next(scenario.steps(20_000))
    assert np.corrcoef(np.log([step[name].mean_variance(0.1) for name in "ab"]))[0, 1] == pytest.approx(
        0.4, abs=0.02
    )
    assert measured(scenario)[0, 1] == pytest.approx(0.5, abs=0.015)


def test_the_highest_reachable_correlation_is_named():
    highest = measured(pair(ROUGH, BLACK, driver_correlation=matrix(1), steps_per_year=252))[0, 1]
    with pytest.raises(sc.InputError, match=r"a and b cannot .* the highest is") as error:
        pair(ROUGH, BLACK, correlation=matrix(0.95))
    assert float(str(error.value).split("highest is ")[1][:4]) == pytest.approx(highest, abs=0.012)


def test_a_varied_scenario_keeps_its_drivers():
    scenario = pair(ROUGH, HESTON, correlation=matrix(0.5))
    varied = scenario.varied(model={"a": ROUGH, "b": BLACK})
    assert np.array_equal(varied.driver_correlations, scenario.driver_correlations)
    assert (next(varied.steps(9))["a"].spot == next(scenario.steps(9))["a"].spot).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"correlation": matrix(0.5, 3), "driver_correlation": matrix(0.5, 3)}, "not both"),
        (
            {"driver_correlation": matrix(0.95, 3), "vol_correlation": matrix(-0.4, 3)},
            "vol_correlation is out of",
        ),
        ({"correlation": [[1, 0.7, 0.7], [0.7, 1, 0], [0.7, 0, 1]]}, "not all at once"),
        ({"driver_correlation": matrix(2, 3)}, "driver_correlation of a with b is 2"),
    ],
)
def test_what_cannot_be_met_is_named(settings, message):
    with pytest.raises(sc.InputError, match=message):
        sc.Scenario(dict.fromkeys("abc", ROUGH), [1], **settings)
