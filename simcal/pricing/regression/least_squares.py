"""Solves least squares without BLAS, whose bits change with the number of threads."""

from __future__ import annotations

import numpy as np

from simcal.kernels.dense import HAS_AVX512
from simcal.kernels.jit import helper, kernel
from simcal.kernels.simd import LANES, Cell, Pack, View, blank_rows, lanewise, span
from simcal.pricing.regression.basis import Terms, fill_terms
from simcal.pricing.regression.cholesky import ridge_root, substitute

GRAM_PATHS = 512
"""The points that are worked on together. Arrays hold a multiple of it."""
# The sums of a block must fit the registers. The bits are the same either way.
_TALL, _WIDE = (4, 4) if HAS_AVX512 else (3, 2)
_ROW = GRAM_PATHS + LANES  # rows a power of two apart would fight over the same lines of the cache
# examples/benchmarks/portfolio_nested.py checks both.
_ROUNDING = 1e-6  # a penalty, as a share of a term's sum of squares, that outweighs float32's rounding
_PRIOR = 2e-5  # a penalty per squared degree, in points of unit weight, that keeps unseen regions smooth


class LeastSquares:
    """Penalised least squares on one set of terms, points and weights. It is factorised once for all labels.

    `descriptions` are (side, row, point). With two sides, the second has partners of the first one's points.
    The `weights` (side, point) are then those of the pairs' means, and of their differences.
    """

    def __init__(
        self, terms: Terms, degrees: np.ndarray, descriptions: np.ndarray, weights: np.ndarray
    ) -> None:
        self._terms, self._degrees, self._descriptions, self._weights = terms, degrees, descriptions, weights
        self._root: np.ndarray | None = None

    def solve(self, labels: np.ndarray) -> np.ndarray:
        """Return the terms' coefficients (label, term), for float32 `labels` (label, side, point)."""
        size = len(self._degrees)
        points = self._terms, self._descriptions, self._weights
        products, means = _products(*points, labels, size, 0 if self._root is None else size)
        if self._root is None:
            penalties = _ROUNDING * products.diagonal() + _PRIOR * (0.1 + self._degrees**2)
            self._root = ridge_root(products[:size], penalties)
        found = substitute(self._root, products[-len(labels) :]).astype(np.float32)
        found[:, 0] += means[size:] - (found * means[:size]).sum(axis=1)
        return found


@lanewise
def _copy_labels(labels: View, side: Pack, first: Pack, centres: View, rows: View) -> None:
    for label in span(labels.shape[0]):
        row = rows.shape[0] - labels.shape[0] + label
        for at in span(first.like(GRAM_PATHS), LANES):
            rows[row, at:] = labels[label, side, first + at :] - centres[row]


@lanewise
def _pair_up(table: View) -> None:
    """Replace the two sides by their mean and their difference."""
    for row in span(table.shape[1]):
        for at in span(row.like(GRAM_PATHS), LANES):
            first, second = table[0, row, at:], table[1, row, at:]
            table[0, row, at:], table[1, row, at:] = (first + second) * 0.5, second - first


@kernel
def _products(
    terms: Terms, descriptions: np.ndarray, weights: np.ndarray, labels: np.ndarray, size: int, top: int
) -> tuple[np.ndarray, np.ndarray]:
    """Sum the products of the `size` terms with the rows from `top` on, which are terms and then labels.

    Also return what was taken off each row, so that float32 resolves what varies. The terms are made anew
    for a few points at a time, which is quicker than to read them from memory.
    """
    sides, count = len(descriptions), size + len(labels)
    table = blank_rows(sides * count * _ROW // LANES).reshape(sides, count, _ROW)
    out, centres = np.zeros((count - top + _TALL, size + _WIDE)), np.zeros(count, np.float32)
    even = np.full(GRAM_PATHS, 1 / GRAM_PATHS, np.float32)
    for piece in range(-1, weights.shape[1] // GRAM_PATHS):
        first = max(piece, 0) * GRAM_PATHS
        for side in range(sides):
            fill_terms(terms, descriptions[side], first, first + GRAM_PATHS, centres, table[side])
            _copy_labels(labels, side, first, centres, table[side])
        if piece < 0:  # a trial, which finds the centres
            for row in range(1, count):
                centres[row] = table[0, row, 0] + _offset_sum(table[0], row, 0, even)
            continue
        if sides > 1:
            _pair_up(table)
        for side in range(sides):
            _add_products(table[side], np.int64(0), weights[side, first:], top, size, out)
    return out[: count - top, :size].copy(), centres.astype(np.float64)


@lanewise
def _weigh(rows: View, first: Pack, weights: View, top: Pack, weighted: View) -> None:
    for i in range(_TALL):
        row = (top + i).at_most(rows.shape[0] - 1)
        for at in span(first.like(GRAM_PATHS), LANES):
            weighted[i, at:] = rows[row, first + at :] * weights[at:]


@lanewise
def _add_block(rows: View, first: Pack, weighted: View, left: Pack, out: View, top: Pack) -> None:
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


@helper
def _add_products(
    rows: np.ndarray, first: int, weights: np.ndarray, start: int, size: int, out: np.ndarray
) -> None:
    """Add the products of each row from `start` on with the first `size` rows, up to the diagonal."""
    weighted = blank_rows(_TALL * GRAM_PATHS // LANES).reshape(_TALL, GRAM_PATHS)
    for top in range(start, len(rows), _TALL):
        _weigh(rows, first, weights, top, weighted)
        for left in range(0, min(top + _TALL, size), _WIDE):
            _add_block(rows, first, weighted, left, out, top - start)


@lanewise
def _offset_sum(rows: View, row: Pack, first: Pack, weights: View) -> Pack:
    """Return the weighted sum of a piece of a row, less its first entry so that a constant stays exact."""
    total = Cell(weights[0:].like(0))
    for at in span(first.like(GRAM_PATHS), LANES):
        total.value += (rows[row, first + at :] - rows[row, 0]) * weights[first + at :]
    return total.value.sum()


@kernel
def centred_covariance(rows: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Take their weighted means off `rows` (row, point). Return these, and the covariance matrix."""
    size, total = len(rows), 0.0
    for weight in weights:
        total += weight
    means, out = np.zeros(size), np.zeros((size + _TALL, size + _WIDE))
    for row in range(size):
        for first in range(0, len(weights), GRAM_PATHS):
            means[row] += _offset_sum(rows, row, first, weights) / total
        means[row] += rows[row, 0]
        own, mean = rows[row], np.float32(means[row])
        for i in range(len(own)):
            own[i] -= mean
    for first in range(0, len(weights), GRAM_PATHS):
        _add_products(rows, first, weights[first:], np.int64(0), size, out)
    covariance = np.empty((size, size))
    for i in range(size):
        for j in range(i + 1):
            covariance[i, j] = covariance[j, i] = out[i, j] / total
    return means, covariance
