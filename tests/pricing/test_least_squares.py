import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from simcal.pricing.regression.cholesky import ridge_root, substitute


@settings(max_examples=25, deadline=None, derandomize=True)
@given(size=st.integers(1, 70), sides=st.integers(1, 20), rank=st.integers(1, 90))
def test_the_blocked_solve_agrees_with_lapack(size, sides, rank):
    random = np.random.default_rng([size, sides, rank])
    terms, labels = random.standard_normal((size, rank)), random.standard_normal((sides, size))
    products, penalties = terms @ terms.T, random.uniform(0.01, 1, size)
    found = substitute(ridge_root(np.tril(products), penalties), labels)
    expected = np.linalg.solve(products + np.diag(penalties), labels.T).T
    np.testing.assert_allclose(found, expected, atol=1e-9)


def test_a_matrix_that_rounding_has_spoilt_gets_a_larger_penalty():
    products = np.array([[1, 1 + 1e-6], [1 + 1e-6, 1]])
    (found,) = substitute(ridge_root(products, np.full(2, 1e-9)), np.ones((1, 2)))
    np.testing.assert_allclose(found, 0.5, rtol=1e-4)
