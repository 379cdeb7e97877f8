"""Correlations in each form, and scenarios that are wide enough to rest on common factors."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import simcal as sc
from simcal.scenarios import sobol
from simcal.scenarios.mixing import mixing_of

FLAT, NAMES = sc.Heston(0.04, 1, 0.04, 0, 0), ["a", "b", "c"]
MATRIX = np.array([[1, 0.5, 0.3], [0.5, 1, 0.15], [0.3, 0.15, 1]])
TABLE = pd.DataFrame(MATRIX, NAMES, NAMES)


def three(correlation):
    return sc.Scenario(dict.fromkeys(NAMES, FLAT), [0.1], driver_correlation=correlation)


@pytest.mark.parametrize(
    "correlation",
    [
        TABLE.loc[["c", "a", "b"], ["b", "c", "a"]],
        TABLE.where(np.tri(3, k=-1, dtype=bool)).reindex(index=["x", *NAMES], columns=[*NAMES, "x"]),
        TABLE.iloc[::-1, ::-1].reset_index(drop=True),
        xr.DataArray(TABLE.iloc[::-1]),
        {"c": {"a": 0.3, "b": 0.15}, "a": {"b": 0.5}},
        sc.FactorCorrelation({"c": [0.3, 0], "b": [0.5, 0.2], "a": [1, 0], "x": [1, 1]}),
        sc.FactorCorrelation(pd.DataFrame({"market": [0.3, 0.5, 1]}, index=NAMES[::-1])),
        sc.FactorCorrelation([1, 0.5, 0.3]),
    ],
)
def test_each_form_gives_the_matrix_in_the_order_of_the_models(correlation):
    np.testing.assert_allclose(three(correlation).return_correlation, MATRIX)


@pytest.mark.parametrize(
    ("correlation", "message"),
    [
        (-0.6, "not positive semi-definite"),
        (40, "must lie from -1 to 1"),
        (TABLE.drop(columns="b"), "b cannot be found among a, c"),
        (TABLE.iloc[[0, 1, 2, 1]], "'b' comes twice"),
        ({"a": {"b": 0.5, "c": 0.3}}, "lacks that of b with c"),
        ({"a": 0.5}, "must be written as"),
        (sc.FactorCorrelation([1.2, 0.5, 0.3]), "loadings of a add up to 1.44"),
        (sc.FactorCorrelation([0.5, 0.3]), "a row for each of the 3"),
        (sc.FactorCorrelation({"a": [0.5], "b": [0.1, 0.2], "c": [0.1]}), "as many for each"),
    ],
)
def test_what_is_no_correlation_is_refused(correlation, message):
    with pytest.raises(sc.InputError, match=message):
        three(correlation)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(25, 60), st.integers(0, 40), st.floats(0.1, 1), st.integers(0, 99))
def test_the_mixing_is_a_root_of_any_matrix(size, factors, largest, seed):
    loadings = np.random.default_rng(seed).normal(size=(size, factors))
    loadings *= largest / np.linalg.norm(loadings, axis=1).max(initial=1e-9)
    matrix = sc.FactorCorrelation(loadings).matrix(range(size))
    for root, wanted in zip(mixing_of(np.array([matrix, np.eye(size)])), (matrix, np.eye(size)), strict=True):
        np.testing.assert_allclose(root @ root.T, wanted, atol=3e-6)
        if factors <= 2:
            assert np.count_nonzero(root, axis=1).max() <= factors + 1


@pytest.mark.slow
def test_a_wide_books_returns_have_the_given_correlations():
    random, count, days = np.random.default_rng(0), 130, np.arange(253) / 252
    models = {
        f"U{i}": sc.Heston(0.04, 1.5, 0.04, random.uniform(0.1, 0.7), random.uniform(-0.8, 0))
        for i in range(count)
    }
    sectors = 0.45 * np.eye(3)[np.arange(count) % 3]
    factors = sc.FactorCorrelation(np.column_stack([random.uniform(0.3, 0.6, count), sectors]))
    scenario = sc.Scenario(models, [1], correlation=factors, steps_per_year=252)
    assert np.count_nonzero(scenario.mixing[0], axis=1).max() <= 9
    step = next(scenario.steps(256))
    returns = np.diff(np.log([step[name].spots_at(days) for name in models]), axis=1)
    found = np.mean([np.corrcoef(path) for path in returns.transpose(2, 0, 1)], axis=0)
    misses = found - factors.matrix(models)
    assert abs(misses).max() < 0.05
    assert np.sqrt(np.mean(misses**2)) < 0.01
    alone = next(scenario.steps(range(16, 48), names="U37"))
    np.testing.assert_array_equal(alone.spot, step["U37"].spot[16:48])


@pytest.mark.slow
def test_motions_beyond_sobols_dimensions_are_independent_normals():
    motions = np.arange(22_000, 22_040)
    drawn = sobol.skeletons(1, range(4096), 30_000, np.eye(1, dtype=np.float32), motions)
    drawn = drawn.swapaxes(0, 1).reshape(len(motions), -1)
    assert abs(drawn.mean(axis=1)).max() < 0.005  # a third of plain Monte Carlo's error
    assert np.sqrt(np.mean((np.cov(drawn) - np.eye(len(motions))) ** 2)) < 0.03
