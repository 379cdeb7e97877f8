"""Solves least squares without BLAS, whose bits change with the number of threads."""

from __future__ import annotations

import numpy as np

from simcal.kernels.dense import HAS_AVX512
from simcal.kernels.jit import helper, kernel
from simcal.kernels.simd import LANES, Cell, Pack, View, blank_rows, lanewise, span

GRAM_PATHS = 512
"""`gram` takes a multiple of this."""
# The sums of a block must fit the registers. The bits are the same either way.
_TALL, _WIDE = (4, 4) if HAS_AVX512 else (3, 2)


@lanewise
def _centre_row(rows: View, row: Pack, count: Pack) -> Pack:
    total = Cell(rows[row, 0:].like(0))
    for at in span(count, LANES):
        total.value += rows[row, at:] - rows[row, 0]
    mean = rows[row, 0] + total.value.sum() / count
    for at in span(count, LANES):
        rows[row, at:] -= mean
    return mean


@kernel
def centre(rows: np.ndarray, count: int) -> np.ndarray:
    """Centre each row but the first over `count` columns, so that float32 resolves what varies."""
    means = np.zeros(len(rows))
    for row in range(1, len(rows)):
        means[row] = _centre_row(rows, row, count)
    return means


@lanewise
def _pair_up(rows: View, row: Pack, pairs: Pack) -> None:
    for at in span(pairs, LANES):
        first, second = rows[row, at:], rows[row, pairs + at :]
        rows[row, at:], rows[row, pairs + at :] = (first + second) * 0.5, second - first


@kernel
def to_means_and_differences(rows: np.ndarray, pairs: int) -> None:
    """Replace the columns i and `pairs` + i by their mean and their difference."""
    for row in range(len(rows)):
        _pair_up(rows, row, pairs)


@lanewise
def _weigh(rows: View, weights: View, top: Pack, first: Pack, weighted: View) -> None:
    for i in range(_TALL):
        row = (top + i).at_most(rows.shape[0] - 1)
        for at in span(first.like(GRAM_PATHS), LANES):
            weighted[i, at:] = rows[row, first + at :] * weights[first + at :]


@lanewise
def _gram_block(rows: View, weighted: View, top: Pack, left: Pack, first: Pack, out: View) -> None:
    columns = [(left + j).at_most(rows.shape[0] - 1) for j in range(_WIDE)]
    sums = [[Cell(weighted[0, 0:].like(0)) for _ in columns] for _ in range(_TALL)]
    for at in span(first.like(GRAM_PATHS), LANES):
        packs = [rows[j, first + at :] for j in columns]
        for i, cells in enumerate(sums):
            own = weighted[i, at:]
            for cell, pack in zip(cells, packs, strict=True):
                cell.value += own * pack
    for i, cells in enumerate(sums):
        for j, cell in enumerate(cells):
            out[top + i, left + j] += cell.value.sum()


@kernel
def gram(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Sum the weighted products of all pairs of rows over the paths, in float64."""
    size = len(rows)
    out = np.zeros((size + _TALL, size + _WIDE))
    weighted = blank_rows(_TALL * GRAM_PATHS // LANES).reshape(_TALL, GRAM_PATHS)
    for first in range(0, len(weights), GRAM_PATHS):
        for top in range(0, size, _TALL):
            _weigh(rows, weights, top, first, weighted)
            for left in range(top, size, _WIDE):
                _gram_block(rows, weighted, top, left, first, out)
    whole = np.empty((size, size))
    for i in range(size):
        for j in range(i, size):
            whole[i, j] = whole[j, i] = out[i, j]
    return whole


@helper
def _eliminate(upper: np.ndarray, penalties: np.ndarray, factor: float) -> bool:
    for i in range(len(upper)):
        upper[i, i] += factor * penalties[i]
    for i in range(len(upper)):
        if not upper[i, i] > 0.5 * factor * penalties[i]:
            return False
        for j in range(i + 1, len(upper)):
            share, tail, along = upper[i, j] / upper[i, i], upper[j, j:], upper[i, j:]
            for k in range(len(tail)):
                tail[k] -= share * along[k]
    return True


@kernel
def ridge_solve(products: np.ndarray, size: int, penalties: np.ndarray) -> np.ndarray:
    """Solve for the weights (label, term), from the `gram` of `size` terms and then some labels."""
    upper, factor = products[:size].copy(), 1.0
    # Rounding may outweigh the penalties of terms that the others explain.
    while not _eliminate(upper, penalties, factor) and factor < 1e9:
        upper, factor = products[:size].copy(), 8 * factor
    weights = np.zeros((len(products) - size, size))
    for label in range(len(weights)):
        for i in range(size - 1, -1, -1):
            rest = upper[i, size + label]
            for j in range(i + 1, size):
                rest -= upper[i, j] * weights[label, j]
            weights[label, i] = rest / upper[i, i]
    return weights
