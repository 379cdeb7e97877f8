import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norminvgauss

import simcal as sc
from simcal.models.characteristic import by_smile, deviations


@given(st.floats(1e-3, 3))
def test_blacks_moments_give_a_flat_smile_far_into_the_wings(deviation):
    strikes = deviation * np.array([[-60, -20, -3, 0, 1, 8, 35, np.nan]])
    found = deviations(lambda _, p: 0.5 * deviation**2 * p * (p - 1), strikes)
    assert found[0, :-1] == pytest.approx(deviation, rel=1e-7)
    assert np.isnan(found[0, -1])


@pytest.mark.parametrize("wings", [True, False])
def test_heavy_tails_against_a_density(wings):
    """Normal inverse Gaussian returns, whose moments decay slowly and explode at -6 and 14."""
    a, b, scale = 10.0, -4.0, 0.02

    def unscaled(p):
        return scale * (np.sqrt(a * a - b * b) - np.sqrt(a * a - (b + p) ** 2))

    def log_moments(_, p):
        return np.where(abs(b + p.real) < a, unscaled(p) - p * unscaled(1), np.inf)

    law, strikes = norminvgauss(a * scale, b * scale, -unscaled(1), scale), np.array([-0.3, -0.05, 0.1])
    prices = [
        law.expect(
            lambda x, k=k: abs(np.exp(x) - np.exp(k)),
            lb=k if k > 0 else -6,
            ub=3 if k > 0 else k,
            epsabs=1e-13,
        )
        for k in strikes
    ]
    wanted = sc.implied_vol(prices, 1, np.exp(strikes), 1, strikes > 0)
    assert deviations(log_moments, strikes[None], wings=wings)[0] == pytest.approx(wanted, rel=1e-6)


def test_an_unresolved_price_is_nan():
    found = deviations(lambda _, p: 0.02 * p * (p - 1), np.array([[0.2, 4.0]]), wings=False)
    assert found[0, 0] == pytest.approx(0.2)
    assert np.isnan(found[0, 1])


def test_scattered_points_keep_their_places():
    random = np.random.default_rng(0)
    expiry, strike = random.choice([0.5, 1, 2], (20, 15), p=[0.9, 0.09, 0.01]), random.normal(size=15)
    assert (by_smile(lambda times, k: times[:, None] + k, expiry, strike) == expiry + strike).all()
