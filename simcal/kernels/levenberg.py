"""Bounded Levenberg-Marquardt on a batch of small weighted least-squares problems.

A pricer is a named tuple whose class has a static method `jets(pricer, params, strikes, values, rows)`. It
fills float64 `values`, and lane j + 1 of the float32 `rows` with their derivatives by parameter j. A point
where a value is NaN is rejected. With `Search.last_step`, `rows` may be empty.

With r the values less their targets, W the weights and J = dr / dx, the cost is r'Wr and a step solves

    (J'WJ + damping trace(J'WJ) I) step = -J'Wr,   in x = ln(param / scale + shift).

In these coordinates one damping suits all parameters. It follows the share of its promised gain that a step
achieves (Madsen, Nielsen and Tingleff, "Methods for non-linear least squares problems", 2004).
"""

import math
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.extending import overload

from simcal.kernels.jit import OPTIONS, kernel
from simcal.kernels.simd import F64, LANES, LANES64, Cell, Pack, View, lanewise, pack_rows, span

_LONGEST_STEP = 1.5  # in any one coordinate
_LEFT = 0.03  # a last step may leave this share of `Search.last_step` still to gain
# A helper that allocates nothing need not count references to its arrays, which would double its time.
uncounted: Any = numba.njit(**OPTIONS | {"no_cpython_wrapper": True, "_nrt": False})


class Search(NamedTuple):
    """The bounds and coordinates of a search, and the rules that end it."""

    lower: np.ndarray
    upper: np.ndarray
    shift: np.ndarray
    tolerance: float
    """A search ends when it expects to gain less than this share of the mean square error,"""
    resolution: float
    """or less than the square of this share of the values."""
    damping: float
    """The damping of the first step."""
    sure_starts: int
    """This many starts are always tried. Later ones only while the best fit is missing or on a bound."""
    last_step: float = 0.0
    """A step that promises to lower the error by less than this share of the values is checked without
    derivatives, and is the last if it keeps its promise."""
    trusted_step: float = 0.0
    """A step this short that leaves no error is taken unpriced: it is wrong by about its square."""
    rounds: int = 300


class Descents(NamedTuple):
    """Searches under way, one a row. The caller prices the `trials`, and `advance` moves them."""

    params: np.ndarray
    """The best so far."""
    trials: np.ndarray
    scales: np.ndarray
    normals: np.ndarray
    """The normal equations at `params`, in x."""
    rooms: np.ndarray
    """How far x may move down and up."""
    figures: np.ndarray
    """Each search's running numbers, in the columns named below."""
    work: np.ndarray
    """This and the next two are scratch space, shared by all rows."""
    step: np.ndarray
    spare: np.ndarray


# The columns of `Descents.figures`. The cost is infinite until a trial has been priced.
# BLOCKED is the latest round whose trial had no price, and LAST whether the trial is a last step.
# _PROMISED is the fall in cost that the trial should bring, _GROWTH the damping's factor if it brings none,
# _SQUARE the weighted sum of the squared targets, and _CURVATURE the trace of J'WJ.
COST, ROUNDS, BLOCKED, LAST, _PROMISED, _DAMPING, _GROWTH, _SQUARE, _CURVATURE, _FIGURES = range(10)


def _jets(pricer: Any, params: Any, strikes: Any, values: Any, rows: Any) -> Any:
    """Let a kernel call the static method `jets` of its pricer's class."""
    return pricer.instance_class.jets


overload(_jets, jit_options=OPTIONS, strict=False)(_jets)


@lanewise
def weighted_products(rows: View, weights: View, size: Pack, out: View) -> None:
    """Set out[i, j] to the sum over m of weights[m] rows[m, i] rows[m, j], in float64, for i below `size`."""
    for first in span(size, 4):
        sums = [Cell(rows[0, 0:].astype(F64).like(0)) for _ in range(4)]
        for m in span(rows.shape[0]):
            weighted = rows[m, 0:].astype(F64) * weights[m]
            for j, total in enumerate(sums):
                total.value += weighted * rows[m, first + j]
        for j, total in enumerate(sums):
            for half in (0, LANES64):
                out[first + j, half:] = total.value.shuffle(list(range(half, half + LANES64)))


@uncounted
def eliminate(work: np.ndarray, solution: np.ndarray) -> None:
    """Solve the equations in `work` (row, column + right side) by Gauss's method, without pivoting."""
    size = len(solution)
    for i in range(size):
        work[i, i] = 1 / work[i, i]
        for j in range(i + 1, size):
            factor = work[j, i] * work[i, i]
            for k in range(np.uint64(i + 1), np.uint64(size + 1)):
                work[j, k] -= factor * work[i, k]
    for i in range(size - 1, -1, -1):
        rest = work[i, size]
        for j in range(i + 1, size):
            rest -= work[i, j] * solution[j]
        solution[i] = rest * work[i, i]


@uncounted
def _damped_step(
    normal: np.ndarray, damping: float, room: np.ndarray, step: np.ndarray, work: np.ndarray
) -> float:
    """Fill `step` within `room` (down, up), and return the fall in cost that it promises.

    normal[0, 1:] is the gradient and normal[1:, 1:] the curvature. A coordinate that would cross its bound is
    held there, and the others are solved again.
    """
    size, held = len(step), work[-1]
    for i in range(size):
        step[i], slope = 0.0, normal[0, i + 1]
        held[i] = (room[0, i] == 0 and slope >= 0) or (room[1, i] == 0 and slope <= 0)
    for _ in range(size):
        for i in range(size):
            work[i, size] = step[i] if held[i] else -normal[0, i + 1]
            for j in range(size):
                work[i, j] = 0.0 if held[i] else normal[i + 1, j + 1]
            work[i, i] += 1.0 if held[i] else damping
        eliminate(work, step)
        worst, overshoot = -1, 1.0
        for i in range(size - 1, -1, -1):
            if not held[i] and abs(step[i]) > overshoot * abs(room[int(step[i] > 0), i]):
                worst, overshoot = i, min(abs(step[i] / room[int(step[i] > 0), i]), 1e300)
        if worst < 0:
            break
        held[worst], step[worst] = 1.0, room[int(step[worst] > 0), worst]
    gain = 0.0
    for i in range(size):
        gain -= 2 * step[i] * normal[0, i + 1]
        for j in range(size):
            gain -= step[i] * normal[i + 1, j + 1] * step[j]
    return gain


@kernel
def descents(
    search: Search, starts: np.ndarray, scales: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> Descents:
    """Set up searches whose next move is to price their `starts`."""
    count, size = starts.shape
    state = Descents(
        starts.copy(),
        starts.copy(),
        scales.copy(),
        np.zeros((count, size + 1, size + 1)),
        np.empty((count, 2, size)),
        np.zeros((count, _FIGURES)),
        np.empty((size + 1, size + 1)),
        np.zeros(size),
        np.zeros(size),
    )
    for row in range(count):
        square = 0.0
        for m in range(targets.shape[1]):
            square += weights[row, m] * targets[row, m] ** 2 if weights[row, m] > 0 else 0.0
        figures = state.figures[row]
        figures[COST], figures[BLOCKED], figures[_SQUARE] = np.inf, -np.inf, square
        figures[_PROMISED], figures[_DAMPING], figures[_GROWTH] = 1.0, search.damping, 3.0
    return state


@uncounted
def _longest(step: np.ndarray) -> float:
    longest = 0.0
    for each in step:
        longest = max(longest, abs(each))
    return longest


@uncounted
def _end_at_trial(state: Descents, row: int, cost: float) -> bool:
    """Accept the trial as the answer. Returns False, as `advance` does when a search is over."""
    state.figures[row, COST] = cost
    for i in range(state.params.shape[1]):
        state.params[row, i] = state.trials[row, i]
    return False


@uncounted
def advance(search: Search, state: Descents, row: int, cost: float, fresh: np.ndarray) -> bool:
    """Take in the `cost` of the row's trial, and set its next trial. Returns whether there is one.

    `fresh` holds r'WJ in [0, 1:] and J'WJ in [1:, 1:], by parameter. It is read only if the cost fell.
    """
    params, trial, scale = state.params[row], state.trials[row], state.scales[row]
    normal, room, figures = state.normals[row], state.rooms[row], state.figures[row]
    size, best, damping, step = len(params), figures[COST], figures[_DAMPING], state.step
    if figures[LAST]:
        figures[LAST] = False
        # Along the step, a gain of `kept` times the promise leaves (kept - 1)^2 / (2 - kept) of it to gain.
        kept = (best - cost) / figures[_PROMISED]
        left = (math.sqrt(best) - math.sqrt(cost)) * (kept - 1) ** 2 / (kept * (2 - kept))
        if not (0 < kept < 2 and left < _LEFT * search.last_step * math.sqrt(figures[_SQUARE])):
            return True  # the same trial, with derivatives
        return _end_at_trial(state, row, cost)
    figures[ROUNDS] += 1
    improved = cost < best
    for i in range(size):
        improved = improved and fresh[i + 1, i + 1] < np.inf
    if math.isnan(cost) or (cost < best and not improved):
        figures[BLOCKED] = figures[ROUNDS]
    if improved:
        if best < np.inf:
            damping *= max(0.1, 1 - (2 * min((best - cost) / figures[_PROMISED], 1.0) - 1) ** 3)
        figures[COST], figures[_GROWTH], figures[_CURVATURE] = cost, 3.0, 1e-300
        for i in range(size):
            params[i], base = trial[i], trial[i] + scale[i] * search.shift[i]
            room[0, i] = math.log((search.lower[i] + scale[i] * search.shift[i]) / base)
            room[1, i] = math.log((search.upper[i] + scale[i] * search.shift[i]) / base)
            normal[0, i + 1] = fresh[0, i + 1] * base
            for j in range(size):
                normal[i + 1, j + 1] = fresh[i + 1, j + 1] * base * (trial[j] + scale[j] * search.shift[j])
            figures[_CURVATURE] += normal[i + 1, i + 1]
    elif best == np.inf:
        return False
    else:
        damping, figures[_GROWTH] = max(damping * figures[_GROWTH], 1e-12), 2 * figures[_GROWTH]
    enough = search.tolerance * figures[COST] + search.resolution**2 * figures[_SQUARE]
    curvature = figures[_CURVATURE]
    promised = _damped_step(normal, damping * curvature, room, step, state.work)
    # Damping alone can make a step look pointless.
    while improved and 0 <= promised <= enough and damping > 1e-13:
        damping *= 0.03
        promised = _damped_step(normal, damping * curvature, room, step, state.work)
    while damping < 1e9 and not (promised >= 0 and _longest(step) <= _LONGEST_STEP):
        damping *= 3
        promised = _damped_step(normal, damping * curvature, room, step, state.work)
    figures[_DAMPING], figures[_PROMISED] = damping, promised
    if not promised > enough or figures[ROUNDS] >= search.rounds:
        return False
    fall = math.sqrt(figures[COST]) - math.sqrt(max(figures[COST] - promised, 0.0))
    # A search that is heading for no error at all gains many digits from one more round.
    is_exact = search.trusted_step > 0 and promised > 0.5 * figures[COST]
    if improved and not is_exact and fall < search.last_step * math.sqrt(figures[_SQUARE]):
        # Damping must not be what makes the promise small.
        figures[LAST] = (
            _damped_step(normal, 0.03 * damping * curvature, room, state.spare, state.work) < 1.2 * promised
        )
    for i in range(size):
        trial[i] = params[i] + (params[i] + scale[i] * search.shift[i]) * math.expm1(step[i])
        if step[i] <= room[0, i] or trial[i] < search.lower[i]:
            trial[i] = search.lower[i]
        elif step[i] >= room[1, i] or trial[i] > search.upper[i]:
            trial[i] = search.upper[i]
    if improved and figures[COST] - promised <= enough and _longest(step) < search.trusted_step:
        return _end_at_trial(state, row, max(figures[COST] - promised, 0.0))
    return True


@kernel
def keep_best(
    search: Search,
    state: Descents,
    rows: np.ndarray,
    params: np.ndarray,
    costs: np.ndarray,
    curvatures: np.ndarray,
    settled: np.ndarray,
) -> None:
    """Copy each finished search to its row of the results, if it beats what is there.

    A row is `settled` if its best fit has no free parameter on a bound.
    """
    for at, row in enumerate(rows):
        cost, point = state.figures[at, COST], state.params[at]
        if cost < np.inf and not cost >= costs[row]:
            costs[row], settled[row] = cost, True
            for i in range(len(point)):
                params[row, i] = point[i]
                settled[row] &= (point[i] == search.lower[i]) == (point[i] == search.upper[i])
                for j in range(len(point) + 1):
                    curvatures[row, j, i] = state.normals[at, j, i + 1]


@kernel
def minimise(
    pricer: Any,
    search: Search,
    targets: np.ndarray,
    strikes: np.ndarray,
    weights: np.ndarray,
    scales: np.ndarray,
    starts: np.ndarray,
    params: np.ndarray,
    costs: np.ndarray,
    curvatures: np.ndarray,
) -> None:
    """Search from each of a target's `starts` (row, start, param), and keep the best result.

    The starts lie within the bounds.

    `params` and `costs` hold the best so far, or NaN, and change only for a better one. `curvatures`
    (row, 1 + param, param) receives r'WJ above J'WJ, in x.
    """
    size, count, settled = params.shape[1], targets.shape[1], np.zeros(len(targets), np.bool_)
    rows, values, fresh = pack_rows(count), np.empty(count), np.empty((LANES, LANES))
    for row in range(len(targets)):
        own = slice(row, row + 1)
        for attempt in range(starts.shape[1]):
            point = starts[row, attempt : attempt + 1]
            if (settled[row] and attempt >= search.sure_starts) or math.isnan(point.sum()):
                continue
            state, going = descents(search, point, scales[own], targets[own], weights[own]), True
            while going:
                # Without rows, a pricer may skip the derivatives.
                _jets(
                    pricer,
                    state.trials[0],
                    strikes[row],
                    values,
                    rows[: 0 if state.figures[0, LAST] else count],
                )
                cost = 0.0
                for m in range(count):
                    if weights[row, m] > 0:
                        rows[m, 0] = values[m] - targets[row, m]
                        cost += weights[row, m] * (values[m] - targets[row, m]) ** 2
                    else:
                        for lane in range(LANES):
                            rows[m, lane] = 0
                if cost < state.figures[0, COST] and not state.figures[0, LAST]:
                    weighted_products(rows, weights[row], size + 1, fresh)
                going = advance(search, state, 0, cost, fresh)
            keep_best(search, state, np.full(1, row), params, costs, curvatures, settled)
