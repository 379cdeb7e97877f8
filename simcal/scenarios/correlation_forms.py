"""The forms in which a user gives correlations, and the checks that make a valid matrix of each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from simcal.errors import InputError, floats
from simcal.scenarios.mixing import factor_matrix

_ROUNDING = 1e-12
_MOST_NAMED = 12  # underlyings in one message


@dataclass(frozen=True, eq=False)
class FactorCorrelation:
    """Correlations from common factors: that of two underlyings is the sum of their loadings' products.

    `loadings` has a number for each factor, by underlying: a mapping, a DataFrame with a row for each, or an
    array in the order of the models. The factors are independent, and each row's squares add up to at most 1.

    >>> FactorCorrelation({"A": [0.6, 0.4], "B": [0.5, -0.25]}).matrix(("A", "B")).round(2).tolist()
    [[1.0, 0.2], [0.2, 1.0]]
    """

    loadings: Any

    def matrix(self, names: Sequence[str]) -> np.ndarray:
        """Return the correlations of these underlyings."""
        given = self.loadings
        if hasattr(given, "columns"):
            given = given.to_numpy()[_places("the loadings", list(given.index), names)]
        elif hasattr(given, "items"):
            labels, rows = zip(*given.items(), strict=True) if len(given) else ((), ())
            given = [rows[i] for i in _places("the loadings", labels, names)]
        loadings = floats("the loadings, as many for each underlying,", given)
        if loadings.ndim not in (1, 2) or len(loadings) != len(names):
            raise InputError(
                f"the loadings need a row for each of the {len(names):,} underlyings, "
                f"and not the shape {loadings.shape}"
            )
        loadings = loadings.reshape(len(names), -1)
        squares = (loadings**2).sum(axis=1)
        for i in np.flatnonzero(~(squares <= 1 + _ROUNDING))[:1]:
            raise InputError(
                f"the squares of the loadings of {names[i]} add up to {squares[i]:g}, but must be at most 1: "
                "give its correlation with each factor, and not its beta"
            )
        return factor_matrix(loadings)


Correlation = Any
"""A matrix in the order of the models, a table with labels, one number, or a `FactorCorrelation`."""


def _places(label: str, labels: Sequence[object], names: Sequence[str]) -> list[int]:
    """Return where each name is among a table's labels. The table may hold other underlyings too."""
    places = dict[object, int]()
    for i, each in enumerate(labels):
        if places.setdefault(each, i) != i:
            raise InputError(f"{each!r} comes twice in {label}: keep one")
    if missing := [name for name in names if name not in places]:
        raise InputError(
            f"{label} must name every underlying, but {_listed(missing)} cannot be found among "
            f"{_listed(labels)}"
        )
    return [places[name] for name in names]


def _listed(names: Sequence[object]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(map(str, names[:_MOST_NAMED])) + f" and {more:,} more" * (more > 0)


def _from_table(label: str, given: Any, names: Sequence[str]) -> np.ndarray:
    """Order a DataFrame, or a mapping of mappings. An empty cell takes its mirror image, or else 1."""
    import pandas as pd

    if isinstance(given, Mapping):
        if not all(isinstance(each, Mapping) for each in given.values()):
            raise InputError(f'a {label} by name must be written as {{"A": {{"B": 0.5}}}}')
        every = list(dict.fromkeys([*given, *(name for row in given.values() for name in row)]))
        given = pd.DataFrame(given, index=every, columns=every)
    rows, columns = (_places(f"the {label} table", list(axis), names) for axis in given.axes)
    matrix = floats(label, given.iloc[rows, columns])
    matrix = np.where(np.isnan(matrix), np.where(np.eye(len(names), dtype=bool), 1, matrix.T), matrix)
    for i, j in np.argwhere(np.isnan(matrix))[:1]:
        raise InputError(f"the {label} table lacks that of {names[i]} with {names[j]}: give 0 if it is none")
    return matrix


def as_array(label: str, given: Correlation, names: Sequence[str]) -> np.ndarray:
    """Return correlations as numbers in the order of `names`, not yet checked."""
    if isinstance(given, FactorCorrelation):
        return given.matrix(names)
    if hasattr(given, "to_pandas") and given.ndim == len(given.indexes) == 2:  # a DataArray with labels
        given = given.to_pandas()
    if isinstance(given, Mapping):
        return _from_table(label, given, names)
    if any(isinstance(each, str) for each in getattr(given, "columns", ())):
        # Rows that are only numbered follow the columns.
        is_numbered = given.index.dtype.kind == "i" and len(given) == len(given.columns)
        return _from_table(label, given.set_axis(given.columns) if is_numbered else given, names)
    array = floats(label, given)
    return array if array.ndim else np.where(np.eye(len(names), dtype=bool), 1, array)


def is_valid(matrix: np.ndarray) -> bool:
    """Tell whether a symmetric matrix is positive semi-definite, but for rounding."""
    try:
        np.linalg.cholesky(matrix + 1e-10 * np.eye(len(matrix)))
    except np.linalg.LinAlgError:
        return False
    return True


def checked(label: str, given: Correlation, names: Sequence[str]) -> np.ndarray:
    """Return the correlation matrix in the order of `names`, or refuse one that no underlyings can have."""
    size, matrix = len(names), as_array(label, given, names)
    if matrix.shape != (size, size):
        raise InputError(f"{label} must be a {size} x {size} matrix, not of shape {matrix.shape}")
    for wrong, rule in (
        (~(abs(matrix) <= 1 + _ROUNDING), "must lie from -1 to 1"),
        (np.diag(abs(np.diag(matrix) - 1) > _ROUNDING), "must be 1"),
        (abs(matrix - matrix.T) > _ROUNDING, "must equal its mirror image, since the matrix is symmetric"),
    ):
        for i, j in np.argwhere(wrong)[:1]:
            raise InputError(f"the {label} of {names[i]} with {names[j]} is {matrix[i, j]:g}, but {rule}")
    if not is_valid(matrix):
        values, vectors = np.linalg.eigh(matrix)
        weights = abs(vectors[:, 0])
        involved = [names[i] for i in np.flatnonzero(weights > min(0.1, weights.max() / 2)).tolist()]
        raise InputError(
            f"the {label} matrix is not positive semi-definite: a portfolio of "
            f"{_listed(involved)} would have the negative variance {values[0]:.3g}"
        )
    return matrix
