"""Solves a regression's normal equations by a blocked Cholesky factorisation, without LAPACK."""

from __future__ import annotations

import numpy as np

from simcal.kernels.jit import helper, kernel
from simcal.kernels.simd import LANES64, Cell, Pack, View, lanewise, span

_ROWS = 4  # rows that are reduced together, so that each earlier row is read once for all of them


@lanewise
def _reduce_rows(root: View, top: Pack) -> None:
    """Take the rows before `top` out of the next _ROWS rows."""
    first = top - (top & (LANES64 - 1))
    for offset in span(root.shape[1] - first, LANES64):
        at = first + offset
        sums = [Cell(root[top + i, at:]) for i in range(_ROWS)]
        for earlier in span(top):
            pack = root[earlier, at:]
            for i, cell in enumerate(sums):
                cell.value -= pack * root[earlier, top + i]
        for i, cell in enumerate(sums):
            root[top + i, at:] = cell.value


@lanewise
def _subtract_row(root: View, row: Pack, earlier: Pack) -> None:
    first, share = row - (row & (LANES64 - 1)), root[earlier, row]
    for offset in span(root.shape[1] - first, LANES64):
        root[row, first + offset :] -= root[earlier, first + offset :] * share


@helper
def _factorise(products: np.ndarray, penalties: np.ndarray, factor: float, root: np.ndarray) -> bool:
    """Write the factor into the upper triangle of `root`. Return False if rounding has spoilt it."""
    size = len(products)
    root.fill(0)
    for i in range(size):
        for j in range(i, size):
            root[i, j] = products[j, i]
        root[i, i] += factor * penalties[i]
    for i in range(size):
        top = i - i % _ROWS
        if i == top:
            _reduce_rows(root, top)
        for earlier in range(top, i):
            _subtract_row(root, i, earlier)
        if not root[i, i] > 0.5 * factor * penalties[i]:
            return False
        scale, tail = 1 / np.sqrt(root[i, i]), root[i, i:]
        for j in range(len(tail)):
            tail[j] *= scale
    return True


@kernel
def ridge_root(products: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """Return the upper triangular U with U'U = `products` + diag(`penalties`), for `substitute`.

    Only the lower triangle of `products` is read, and only the upper one of the result has a meaning.
    """
    size = -(-len(products) // LANES64) * LANES64
    root, factor = np.empty((size, size)), 1.0
    # Rounding may outweigh the penalties of terms that the others explain.
    while not _factorise(products, penalties, factor, root) and factor < 1e9:
        factor *= 8
    return root


@lanewise
def _substitute_pack(root: View, columns: View) -> None:
    size = columns.shape[0]
    for i in span(size):
        columns[i, 0:] = found = columns[i, 0:] / root[i, i]
        for j in span(size - i - 1):
            columns[i + 1 + j, 0:] -= found * root[i, i + 1 + j]
    for back in span(size):
        i = size - 1 - back
        rest = Cell(columns[i, 0:])
        for j in span(back):
            rest.value -= columns[i + 1 + j, 0:] * root[i, i + 1 + j]
        columns[i, 0:] = rest.value / root[i, i]


@kernel
def substitute(root: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Solve U'U x = b for each row b of `sides`."""
    found, columns = np.empty(sides.shape), np.zeros((sides.shape[1], LANES64))
    for first in range(0, len(sides), LANES64):
        count = min(LANES64, len(sides) - first)
        for lane in range(count):
            for i in range(len(columns)):
                columns[i, lane] = sides[first + lane, i]
        _substitute_pack(root, columns)
        for lane in range(count):
            for i in range(len(columns)):
                found[first + lane, i] = columns[i, lane]
    return found
