"""Correlation between underlyings.

The user's matrix is that of the whole spot drivers B. Each variance driver is rho B + sqrt(1 - rho^2) N with
an N of its own, independent of all else, so any valid matrix holds with any rho.
"""

import numpy as np
from numpy.typing import ArrayLike

from simcal.errors import InputError, floats


def mixing_matrix(correlation: ArrayLike | None, names: tuple[str, ...]) -> np.ndarray:
    """A lower triangular float32 L with L L' = correlation, which may be singular."""
    size = len(names)
    if correlation is None:
        if size > 1:
            raise InputError(f"{size} underlyings need a correlation matrix, in the order {', '.join(names)}")
        correlation = [[1.0]]
    matrix = floats("correlation", correlation)
    if matrix.shape != (size, size):
        raise InputError(f"correlation must be a {size} x {size} matrix, not of shape {matrix.shape}")
    for wrong, rule in (
        (~(abs(matrix) <= 1 + 1e-12), "must lie from -1 to 1"),
        (np.diag(abs(np.diag(matrix) - 1) > 1e-12), "must be 1"),
        (abs(matrix - matrix.T) > 1e-12, "must equal its mirror image, since the matrix is symmetric"),
    ):
        for i, j in np.argwhere(wrong)[:1]:
            raise InputError(f"the correlation of {names[i]} with {names[j]} is {matrix[i, j]:g}, but {rule}")
    values, vectors = np.linalg.eigh(matrix)
    if values[0] < -1e-10:
        involved = ", ".join(
            name for name, weight in zip(names, vectors[:, 0], strict=True) if abs(weight) > 0.1
        )
        raise InputError(
            "the correlation matrix is not positive semi-definite: a portfolio of "
            f"{involved} would have the negative variance {values[0]:.3g}"
        )
    return np.linalg.cholesky((matrix + 1e-9 * np.eye(size)) / (1 + 1e-9)).astype(np.float32)
