"""Float64 linear algebra without BLAS. A column's bits depend on that column alone."""

from __future__ import annotations

import math

import numpy as np

from simcal.kernels import vmath
from simcal.kernels.jit import kernel
from simcal.kernels.simd import LANES64, Cell, Pack, View, lanewise, span, when

_ROWS, _PACKS = 4, 3  # of sums that stay in registers
_COLUMNS = _PACKS * LANES64
_JITTER = 1e-12  # of the diagonal, which outweighs the rounding in a nearly singular matrix


def _at_least(matrix: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Contiguous, and filled up with zeros to a least shape."""
    if len(matrix) >= rows and matrix.shape[1] >= columns:
        return np.ascontiguousarray(matrix)
    whole = np.zeros((max(len(matrix), rows), max(matrix.shape[1], columns)))
    whole[: len(matrix), : matrix.shape[1]] = matrix
    return whole


@lanewise
def _tile(left: View, right: View, row: Pack, column: Pack, depth: Pack, out: View) -> None:
    columns = [column + j * LANES64 for j in range(_PACKS)]
    sums = [[Cell(out[row, column:].like(0)) for _ in columns] for _ in range(_ROWS)]
    for k in span(depth):
        packs = [right[k, at:] for at in columns]
        for i, cells in enumerate(sums):
            for cell, pack in zip(cells, packs, strict=True):
                cell.value += pack * left[row + i, k]
    for i, cells in enumerate(sums):
        for cell, at in zip(cells, columns, strict=True):
            out[row + i, at:] = cell.value


@kernel
def _product(left: np.ndarray, right: np.ndarray, lower: bool) -> np.ndarray:
    out = np.empty((len(left), right.shape[1]))
    # The last tiles overlap their neighbours, and write the same bits again.
    for first in range(0, right.shape[1], _COLUMNS):
        for top in range(0, len(left), _ROWS):
            row, column = min(top, len(left) - _ROWS), min(first, right.shape[1] - _COLUMNS)
            _tile(left, right, row, column, min(row + _ROWS, len(right)) if lower else len(right), out)
    return out


def product(left: np.ndarray, right: np.ndarray, lower: bool = False) -> np.ndarray:
    """left @ right. `lower` says that `left` is lower triangular."""
    return _product(_at_least(left, _ROWS, 1), _at_least(right, 1, _COLUMNS), lower)[
        : len(left), : right.shape[1]
    ]


@kernel
def inverse_cholesky(matrix: np.ndarray) -> np.ndarray:
    """The lower triangular W with W' W = the inverse of a positive definite `matrix`."""
    size = len(matrix)
    rest, out = matrix.copy(), np.zeros((size, size))
    for i in range(size):
        out[i, i] = 1.0
        scale = 1 / math.sqrt(rest[i, i] + _JITTER * matrix[i, i])
        pivot, done = rest[i][i:], out[i][: i + 1]
        for k in range(len(done)):
            done[k] *= scale
        for j in range(i + 1, size):
            factor, tail, head = rest[i, j] * scale, rest[j][j:], out[j]
            along = pivot[j - i :]
            for k in range(len(tail)):
                tail[k] -= factor * scale * along[k]
            for k in range(len(done)):
                head[k] -= factor * done[k]
    return out


@lanewise
def _matern_pack(centres: View, points: View, centre: Pack, at: Pack, slopes: Pack, out: View) -> None:
    square = Cell(points[0, at:].like(0))
    for k in span(points.shape[0]):
        gap = points[k, at:] - centres[k, centre]
        square.value += gap * gap
    distance = square.value.sqrt()
    decay = vmath.exp(-distance)
    out[0, centre, at:] = (1 + distance + square.value * (1 / 3)) * decay
    with when(slopes):
        out[1, centre, at:] = (1 + distance) * decay * (-1 / 3)


@kernel
def _matern(centres: np.ndarray, points: np.ndarray, slopes: bool) -> np.ndarray:
    out = np.empty((1 + slopes, centres.shape[1], points.shape[1]))
    for centre in range(centres.shape[1]):
        for at in range(0, points.shape[1], LANES64):
            _matern_pack(centres, points, centre, min(at, points.shape[1] - LANES64), slopes, out)
    return out


def matern(centres: np.ndarray, points: np.ndarray, slopes: bool = False) -> np.ndarray:
    """The Matern 5/2 kernel (1, centre, point) of (dimension, ...) arrays, and its slope / distance."""
    return _matern(np.ascontiguousarray(centres), _at_least(points, 1, LANES64), slopes)[
        ..., : points.shape[1]
    ]
