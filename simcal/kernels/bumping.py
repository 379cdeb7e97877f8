"""Levenberg-Marquardt by finite differences: each round prices the trials of many searches at once."""

import numpy as np

from simcal.kernels.jit import kernel
from simcal.kernels.levenberg import LAST, Descents, Search, advance, uncounted
from simcal.kernels.simd import LANES64, Cell, Pack, View, lanewise, span


@kernel
def bumped_points(
    search: Search, state: Descents, rows: np.ndarray, bump: float, strikes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Lay out the parameters and strikes to price for the searches in `rows`, in the type of `strikes`.

    Each trial is followed by a copy for each free parameter, moved by `bump` in the search's coordinates.
    """
    free = np.flatnonzero(search.lower < search.upper)
    count = len(rows) * (1 + len(free))
    points = np.empty((count, len(search.lower)), strikes.dtype)
    repeated = np.empty((count, strikes.shape[1]), strikes.dtype)
    count = _fill_points(search, state, rows, free, bump, strikes, points, repeated)
    return points[:count], repeated[:count]


@uncounted
def _fill_points(
    search: Search,
    state: Descents,
    rows: np.ndarray,
    free: np.ndarray,
    bump: float,
    strikes: np.ndarray,
    points: np.ndarray,
    repeated: np.ndarray,
) -> int:
    """Fill the arrays of `bumped_points`, and return how many rows are used. A last step needs no bumps."""
    at = 0
    for row in rows:
        trial, own = state.trials[row], strikes[row]
        for job in range(1 if state.figures[row, LAST] else 1 + len(free)):
            for i in range(len(trial)):
                points[at, i] = trial[i]
            for m in range(len(own)):
                repeated[at, m] = own[m]
            if job:
                # Towards the farther bound, so that the model is never asked for a parameter outside them.
                i = free[job - 1]
                move = bump * (trial[i] + state.scales[row, i] * search.shift[i])
                above, below = search.upper[i] - trial[i], trial[i] - search.lower[i]
                points[at, i] += min(move, 0.5 * above) if above > below else -min(move, 0.5 * below)
            at += 1
    return at


@lanewise
def _dot(terms: View, first: Pack, second: Pack) -> Pack:
    total = Cell(terms[0, 0:].like(0))
    for m in span(terms.shape[1], LANES64):
        total.value += terms[first, m:] * terms[second, m:]
    return total.value.sum()


@uncounted
def _normal_equations(
    free: np.ndarray,
    points: np.ndarray,
    values: np.ndarray,
    at: int,
    jobs: int,
    targets: np.ndarray,
    roots: np.ndarray,
    row: int,
    terms: np.ndarray,
    fresh: np.ndarray,
) -> None:
    """Fill `fresh` as `advance` takes it, with the cost in [0, 0].

    Row `at` of `points` and `values` is the trial, and the next `jobs` - 1 rows are its bumped copies.
    """
    for m in range(targets.shape[1]):
        term = (values[at, m] - targets[row, m]) * roots[row, m]
        terms[0, m] = term if roots[row, m] > 0 else 0.0
    fresh[0, 0] = _dot(terms, 0, 0)
    for job in range(1, jobs):
        i = free[job - 1]
        scale = 1.0 / (points[at + job, i] - points[at, i])
        scale = scale if abs(scale) < np.inf else 0.0  # bounds closer than the pricer resolves
        for m in range(targets.shape[1]):
            term = (values[at + job, m] - values[at, m]) * roots[row, m] * scale
            terms[job, m] = term if roots[row, m] > 0 else 0.0
        for other in range(job + 1):
            j = free[other - 1] + 1 if other else 0
            fresh[j, i + 1] = fresh[i + 1, j] = _dot(terms, job, other)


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
        _normal_equations(free, points, values, at, jobs, targets, roots, row, terms, fresh)
        going[position] = advance(search, state, row, fresh[0, 0], fresh)
        at += jobs
    return rows[going]
