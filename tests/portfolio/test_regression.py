import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from simcal.pricing.matrices import inverse_cholesky, product
from simcal.pricing.regression import Regression


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 60))
def test_matrices_against_numpy(rows, depth, columns):
    random = np.random.default_rng(0)
    left, right = random.standard_normal((rows, depth)), random.standard_normal((depth, columns))
    assert_allclose(product(left, right), left @ right, atol=1e-12)
    matrix = right @ right.T + np.eye(depth)
    expected = np.linalg.solve(np.linalg.cholesky(matrix), right)
    assert_allclose(product(inverse_cholesky(matrix), right, lower=True), expected, atol=1e-8)


def bent(features):
    return np.logaddexp(0, 6 * (features[0] - features[1])) / 6


def test_a_sharp_bend_is_found_among_idle_features_and_far_nodes_are_refused():
    random = np.random.default_rng(0)
    features, fresh = random.standard_normal((2, 8, 2000))
    features[7] = fresh[7] = 3
    values = bent(features) + 0.1 * random.standard_normal(2000)
    regression = Regression.fit(features, values, np.full(2000, 0.01), (0, np.inf))
    found = regression.predict(fresh)
    assert np.isnan(found).mean() < 0.02
    assert np.nanmean((found - bent(fresh)) ** 2) ** 0.5 < 0.02
    assert np.nanmin(found) >= 0
    fresh[0, 0], fresh[7, 1] = -12, 3.1
    assert np.isnan(regression.predict(fresh[:, :2])).all()


@given(st.integers(0, 2**32), st.integers(48, 300), st.integers(1, 300), st.floats(0, 4), st.floats(0, 1))
def test_repeated_nodes_outliers_and_rare_payments_break_nothing(seed, nodes, distinct, wildness, share):
    random = np.random.default_rng(seed)
    features = random.lognormal(0, wildness, (4, distinct))[:, random.integers(distinct, size=nodes)]
    values = features[0] * (random.random(nodes) < share)
    if regression := Regression.fit(features, values, values**2 * (1 - share), (0, values.max())):
        assert np.isfinite(regression.predict(features)).mean() > 0.9


def test_a_constant_without_noise():
    features = np.random.default_rng(0).standard_normal((3, 100))
    for value in (0.0, 1.5):
        regression = Regression.fit(features, np.full(100, value), np.zeros(100), (-np.inf, np.inf))
        assert_allclose(regression.predict(features), value, atol=1e-9)
