"""The normals of inner paths, against Brownian motion's own law."""

import numpy as np
import pytest
from scipy.stats import norm

from simcal.pricing.regression.inner import stratified_normals


@pytest.mark.parametrize("seed", range(3))
def test_a_long_period_hits_a_barrier_as_often_as_brownian_motion(seed):
    steps, barrier = 1000, -0.8
    normals = stratified_normals(
        seed, np.random.default_rng(seed), 1024, (2, 1), np.linspace(0, 1, steps + 1)
    )
    lowest = normals.cumsum(axis=3).min(axis=3) / np.sqrt(steps)
    # Broadie, Glasserman and Kou's shift of a barrier that is watched at steps.
    exact = 2 * norm.cdf(barrier - 0.5826 / np.sqrt(steps))
    assert (lowest < barrier).mean(axis=(1, 2, 3)) == pytest.approx([exact, exact], abs=0.008)
    halves = normals[:, 0, :, : steps // 2].sum(axis=2).reshape(2, -1) / np.sqrt(steps / 2)
    assert np.cov(halves) == pytest.approx(np.eye(2), abs=0.03)
