"""Levenberg-Marquardt by finite differences: each round prices the trials of many searches at once."""

import numpy as np

from simcal.kernels.jit import kernel
from simcal.kernels.levenberg import LAST, Descents, Search, advance
from simcal.kernels.simd import LANES64, Cell, Pack, View, lanewise, span


@kernel
def bumped_points(
    search: Search, state: Descents, rows: np.ndarray, bump: float, strikes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """What to price for the searches in `rows`: parameters and strikes, both of the type of `strikes`.

    Each trial is followed by a copy for each free parameter, moved by `bump` in the search's coordinates.
    """
    free, size = np.flatnonzero(search.lower < search.upper), len(search.lower)
    count = len(rows) * (1 + len(free))
    points, repeated = (
        np.empty((count, size), strikes.dtype),
        np.empty((count, strikes.shape[1]), strikes.dtype),
    )
    at = 0
    for row in rows:
        trial, own = state.trials[row], strikes[row]
        for job in range(1 if state.figures[row, LAST] else 1 + len(free)):
            for i in range(size):
                points[at, i] = trial[i]
            copy = repeated[at]
            for m in range(len(own)):
                copy[m] = own[m]
            if job:
                # Towards the farther bound, so that the model is never asked for a parameter outside them.
                i = free[job - 1]
                move = bump * (trial[i] + state.scales[row, i] * search.shift[i])
                above, below = search.upper[i] - trial[i], trial[i] - search.lower[i]
                points[at, i] += min(move, 0.5 * above) if above > below else -min(move, 0.5 * below)
            at += 1
    return points[:at], repeated[:at]


@lanewise
def _dot(terms: View, first: Pack, second: Pack) -> Pack:
    total = Cell(terms[0, 0:].like(0))
    for m in span(terms.shape[1], LANES64):
        total.value += terms[first, m:] * terms[second, m:]
    return total.value.sum()


@kernel
def step_bumped(
    search: Search,
    state: Descents,
    rows: np.ndarray,
    points: np.ndarray,
    values: np.ndarray,
    targets: np.ndarray,
    roots: np.ndarray,
) -> np.ndarray:
    """Advance the searches in `rows` with the `values` of their `bumped_points`, and return those that go on.

    `roots` are the square roots of the weights.
    """
    free, size, count = np.flatnonzero(search.lower < search.upper), len(search.lower), targets.shape[1]
    going, fresh, at = np.zeros(len(rows), np.bool_), np.zeros((size + 1, size + 1)), 0
    terms = np.zeros((1 + len(free), (count + LANES64 - 1) // LANES64 * LANES64))
    for position, row in enumerate(rows):
        jobs = 1 if state.figures[row, LAST] else 1 + len(free)
        base, target, root, term = values[at], targets[row], roots[row], terms[0]
        for m in range(count):
            term[m] = (base[m] - target[m]) * root[m] if root[m] > 0 else 0.0
        for job in range(1, jobs):
            i, moved, term = free[job - 1], values[at + job], terms[job]
            scale = 1 / np.float64(points[at + job, i] - points[at, i])
            scale = scale if abs(scale) < np.inf else 0.0  # bounds closer than the pricer resolves
            for m in range(count):
                term[m] = (moved[m] - base[m]) * root[m] * scale if root[m] > 0 else 0.0
            for other in range(job + 1):
                j = free[other - 1] + 1 if other else 0
                fresh[j, i + 1] = fresh[i + 1, j] = _dot(terms, job, other)
        going[position] = advance(search, state, row, _dot(terms, 0, 0), fresh)
        at += jobs
    return rows[going]
