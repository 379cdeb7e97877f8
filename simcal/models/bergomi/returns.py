"""The expected square of a period's log return, which a variance swap with sparse fixings pays.

For a period with integrated variance V and return x = M - V / 2, E x^2 - E V = E V^2 / 4 - E V M. With
C(s, d) = Cov(Y(s), Y(s + d)) and xi flat over the period, both are integrals over pairs of its times:

    E V^2 = 2 xi^2 integral of exp(eta^2 C(s, d))
    E V M = rho eta xi^(3/2) integral of K(d) exp(eta^2 (C(s, d) / 2 - C(s, 0) / 8))
"""

import functools

import numpy as np

from simcal.models.bergomi import volterra

_LAGS = np.linspace(0, 1, 13) ** 3  # cells of d, as shares of the period, finest where K is steep
_PAST = np.linspace(0, 1, 41) ** 6  # cells of the time before s, as shares of s
_POINTS, _WEIGHTS = np.polynomial.legendre.leggauss(3)


@functools.lru_cache(1024)
def _integrals(edges: bytes, eta: float, hurst: float, beta: float) -> tuple[np.ndarray, np.ndarray]:
    """Compute each period's two integrals, divided by its length to the powers 2 and 3/2."""
    times = np.frombuffer(edges)
    lengths = np.diff(times)[:, None, None]
    cells = lengths * _LAGS[:, None]
    d = 0.5 * (cells[:, 1:] + cells[:, :-1])
    s, areas = times[:-1, None, None] + (lengths - d) * (1 + _POINTS) / 2, (lengths - d) * _WEIGHTS / 2
    past = s[..., None] * _PAST
    near, far = (np.diff(volterra.integral(past + lag, hurst, beta)) for lag in (0, d[..., None]))
    covariance = eta**2 * (near * far / np.diff(past)).sum(axis=-1)
    squares = 2 * np.exp(covariance) * np.diff(cells, axis=1) * areas / lengths**2
    bends = np.exp(covariance / 2 - eta**2 / 8 * volterra.variance(s, hurst, beta))
    crosses = bends * np.diff(volterra.integral(cells, hurst, beta), axis=1) * areas / lengths**1.5
    return squares.sum(axis=(1, 2))[:, None], crosses.sum(axis=(1, 2))[:, None]


def excess(
    edges: np.ndarray, variances: np.ndarray, eta: float, rho: float, hurst: float, beta: float
) -> np.ndarray:
    """Return `Model.squared_return_excess` for a Bergomi model."""
    squares, crosses = _integrals(edges.tobytes(), eta, hurst, beta)
    return variances * (0.25 * squares * variances - rho * eta * crosses * np.sqrt(variances))
