"""Roots of correlation matrices, which mix independent motions into correlated drivers.

A triangular root gives driver i a weight on i motions, so its cost grows with the square of their number.
Wide matrices are mostly those of a few common factors, F F' + a diagonal. A driver then needs only the
factors' motions and one of its own, however many drivers there are.
"""

from __future__ import annotations

import math

import numpy as np

# examples/benchmarks/portfolio_wide.py checks the time that these give.
NARROW = 24  # drivers, up to which a triangular root costs little beside their surfaces
_RANKS = (1, 2, 4, 8, 16, 32, 64)  # the numbers of factors that are tried
_SLOTS = 8  # factors' motions come in multiples of this, so that a stress keeps each driver's own
_ROUNDS = 40  # each cuts the error by about the number of drivers to a factor
_EXACT = 1e-6  # of a correlation: what float32 weights can tell


def mixing_matrix(matrix: np.ndarray) -> np.ndarray:
    """Return a lower triangular L with L L' = matrix. If that is singular, rows share sources exactly."""
    lower = np.zeros_like(matrix)
    for j in range(len(matrix)):
        rest = matrix[j:, j] - np.einsum("ik,k->i", lower[j:, :j], lower[j, :j])
        if rest[0] > 1e-9:
            lower[j:, j] = rest / np.sqrt(rest[0])
    return lower / np.linalg.norm(lower, axis=1, keepdims=True)


def mixing_near(mixing: np.ndarray, row: int, correlations: np.ndarray) -> np.ndarray:
    """Return `mixing` with one row turned as little as gives it these `correlations` with the others."""
    others, wanted = np.delete(mixing, row, axis=0), np.delete(correlations, row)
    inverse, moved = np.linalg.pinv(others, 1e-6), mixing.copy()
    shared, free = inverse @ wanted, np.eye(mixing.shape[1]) - inverse @ others
    own = free @ mixing[row]
    if np.linalg.norm(own) < 1e-6:  # the other rows explain it all, so any unused source will do
        own = free[free.diagonal().argmax()]
    moved[row] = shared + own / np.linalg.norm(own) * np.sqrt(max(1 - shared @ shared, 0))
    return moved.round(9)  # the last bits of a matrix product depend on the number of threads


def common_factors(matrix: np.ndarray, tolerance: float = _EXACT, worst: float = _EXACT) -> np.ndarray | None:
    """Return few loadings F (driver, factor) whose F F' is near the matrix off the diagonal, or None.

    The misses are at most `tolerance` as a root mean square, and at most `worst` for any one pair.

    This is the method of principal factors: the diagonal is replaced by that of F F', again and again, while
    a subspace iteration follows the leading eigenvectors.
    """
    size = len(matrix)
    if size <= NARROW:
        return None
    off_diagonal, random = matrix - np.eye(size), np.random.default_rng(0)
    if abs(off_diagonal).max() <= tolerance:
        return np.zeros((size, 0))
    for rank in (each for each in _RANKS if 3 * each <= size):
        shared, product = abs(off_diagonal).max(axis=1), random.standard_normal((size, rank + 4))
        for _ in range(_ROUNDS):
            basis = np.linalg.qr(product)[0]
            product = off_diagonal @ basis + shared[:, None] * basis
            values, vectors = np.linalg.eigh(basis.T @ product)
            loadings = (basis @ vectors * np.sqrt(values.clip(0)))[:, : -rank - 1 : -1]
            shared, before = (loadings**2).sum(axis=1), shared
            is_too_few = values[-rank - 1] > 1 + tolerance * size  # no diagonal makes up for the next factor
            if is_too_few or abs(shared - before).max() < 1e-3 * tolerance:
                break
        loadings = loadings[:, abs(loadings).max(axis=0) ** 2 > 1e-3 * tolerance]
        loadings /= np.sqrt(np.maximum(shared, 1))[:, None]
        misses = abs(factor_matrix(loadings) - matrix)
        if misses.max() <= worst and np.linalg.norm(misses) <= tolerance * size:
            # The last bits of a matrix product depend on the number of threads.
            return (loadings * np.copysign(1, np.linspace(1, 2, size) @ loadings)).round(8)
    return None


def factor_matrix(loadings: np.ndarray) -> np.ndarray:
    """Return the correlations that some loadings (driver, factor) give."""
    matrix = np.einsum("if,jf->ij", loadings, loadings)
    np.fill_diagonal(matrix, 1)
    return matrix


def mixing_of(matrices: np.ndarray) -> np.ndarray:
    """Return the weights (kind, driver, source) that give each kind of driver its correlation matrix.

    The first sources are any common factors, and one for each driver follows.
    """
    is_same, size = np.array_equal(*matrices), matrices.shape[1]
    found = [common_factors(each) for each in matrices[: 2 - is_same]]
    ranks = [max(each.shape[1], 1) for each in found if each is not None]
    slots = _SLOTS * math.ceil(max(ranks, default=0) / _SLOTS)
    mixing = np.zeros((len(found), size, slots + size))
    for weights, matrix, loadings in zip(mixing, matrices, found, strict=False):
        if loadings is None:
            weights[:, slots:] = mixing_matrix(matrix)
        else:
            own = 1 - (loadings**2).sum(axis=1)
            weights[:, : loadings.shape[1]] = loadings
            np.fill_diagonal(weights[:, slots:], np.sqrt(own * (own > _EXACT)))
    return mixing.repeat(1 + is_same, axis=0)
