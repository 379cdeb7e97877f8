"""The expected square of a period's log return, which a variance swap with sparse fixings pays.

For a period of length L with integrated variance V and return x = M - V / 2, E x^2 - E V = E V^2 / 4 - E V M.
With B(t) = (1 - exp(-kappa t)) / kappa, the period's mean variance m and its start s:

    E V M = rho sigma m integral of B
    Var V = sigma^2 m integral of B^2 + B(L)^2 Var v(s)
    Var v(s) = sigma^2 B(s) (E v(s) - theta kappa B(s) / 2)
"""

import numpy as np

_POINTS, _WEIGHTS = np.polynomial.legendre.leggauss(8)


def excess(edges: np.ndarray, variances: np.ndarray, params: np.ndarray) -> np.ndarray:
    """Return `Model.squared_return_excess` for Heston's model."""
    _, kappa, theta, sigma, rho = params
    kappa, lengths = max(kappa, 1e-12), np.diff(edges)[:, None]
    start, whole, inside = (
        -np.expm1(-kappa * time) / kappa for time in (edges[:-1, None], lengths, lengths * (1 + _POINTS) / 2)
    )
    once, twice = ((inside**power * _WEIGHTS / 2).sum(axis=1, keepdims=True) for power in (1, 2))
    unknown = start * np.maximum(variances / lengths - 0.5 * theta * kappa * start, 0)
    spread = sigma**2 * (variances * twice + whole**2 * unknown)
    return 0.25 * (variances**2 + spread) - rho * sigma * variances * once
