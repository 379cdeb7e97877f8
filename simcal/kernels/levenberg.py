"""Bounded Levenberg-Marquardt on a batch of small weighted least-squares problems.

A pricer is a named tuple whose class has a static method `jets(pricer, params, strikes, values, rows)`. It
fills float64 `values`, and lane j + 1 of the float32 `rows` with their derivatives by parameter j. A point
where a value is NaN is rejected. The search runs in x = ln(param / scale + shift), where one damping suits
all.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.extending import overload

from simcal.kernels.jit import OPTIONS, helper, kernel
from simcal.kernels.simd import F64, LANES, LANES64, Cell, Pack, View, lanewise, pack_rows, span

_MAX_EVALUATIONS = 300
_LONGEST_STEP = 1.5


class Search(NamedTuple):
    lower: np.ndarray
    upper: np.ndarray
    shift: np.ndarray
    tolerance: float
    """A search ends when it expects to gain less than this share of the mean square error,"""
    resolution: float
    """or less than the square of this share of the values."""
    damping: float
    """At the first step."""
    sure_starts: int
    """Later starts are tried only while the best fit is missing or on a bound."""


def _jets(pricer: Any, params: Any, strikes: Any, values: Any, rows: Any) -> Any:
    return pricer.instance_class.jets


overload(_jets, jit_options=OPTIONS, strict=False)(_jets)


@lanewise
def _products(rows: View, weights: View, size: Pack, out: View) -> None:
    """The first `size` rows of rows' W rows, summed in float64."""
    for first in span(size, 4):
        sums = [Cell(rows[0, 0:].astype(F64).like(0)) for _ in range(4)]
        for m in span(rows.shape[0]):
            weighted = rows[m, 0:].astype(F64) * weights[m]
            for j, total in enumerate(sums):
                total.value += weighted * rows[m, first + j]
        for j, total in enumerate(sums):
            for half in (0, LANES64):
                out[first + j, half:] = total.value.shuffle(list(range(half, half + LANES64)))


@helper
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
        for i in range(size):
            for j in range(i + 1, size):
                factor = work[j, i] / work[i, i]
                for k in range(i + 1, size + 1):
                    work[j, k] -= factor * work[i, k]
        worst, overshoot = -1, 1.0
        for i in range(size - 1, -1, -1):
            for j in range(i + 1, size):
                work[i, size] -= work[i, j] * step[j]
            step[i] = work[i, size] / work[i, i]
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


@helper
def _descend(
    pricer: Any,
    search: Search,
    targets: np.ndarray,
    strikes: np.ndarray,
    weights: np.ndarray,
    scale: np.ndarray,
    params: np.ndarray,
    normal: np.ndarray,
) -> float:
    """Move `params` to a local minimum, leave its normal equations in `normal`, and return its cost."""
    size, count = len(params), len(targets)
    rows, values, fresh = pack_rows(count), np.empty(count), np.empty((LANES, LANES))
    trial, step, room, work = (
        params.copy(),
        np.zeros(size),
        np.empty((2, size)),
        np.empty((size + 1, size + 1)),
    )
    best, promised, damping, growth, floor, curvature = np.inf, 1.0, search.damping, 3.0, 0.0, 0.0
    for m in range(count):
        floor += weights[m] * (search.resolution * targets[m]) ** 2 if weights[m] > 0 else 0.0
    for _ in range(_MAX_EVALUATIONS):
        _jets(pricer, trial, strikes, values, rows)
        cost = 0.0
        for m in range(count):
            if weights[m] > 0:
                rows[m, 0] = values[m] - targets[m]
                cost += weights[m] * (values[m] - targets[m]) ** 2
            else:
                for lane in range(LANES):
                    rows[m, lane] = 0
        improved = cost < best
        if improved:
            _products(rows, weights, size + 1, fresh)
            for i in range(size):
                improved &= fresh[i + 1, i + 1] < np.inf
        if improved:
            if best < np.inf:
                damping *= max(0.1, 1 - (2 * min((best - cost) / promised, 1.0) - 1) ** 3)
            best, growth, curvature = cost, 3.0, 1e-300
            for i in range(size):
                params[i], base = trial[i], trial[i] + scale[i] * search.shift[i]
                room[0, i] = math.log1p((search.lower[i] - trial[i]) / base)
                room[1, i] = math.log1p((search.upper[i] - trial[i]) / base)
                normal[0, i + 1] = fresh[0, i + 1] * base
                for j in range(size):
                    normal[i + 1, j + 1] = (
                        fresh[i + 1, j + 1] * base * (trial[j] + scale[j] * search.shift[j])
                    )
                curvature += normal[i + 1, i + 1]
        elif best == np.inf:
            return np.nan
        else:
            damping, growth = max(damping * growth, 1e-12), 2 * growth
        enough = search.tolerance * best + floor
        promised = _damped_step(normal, damping * curvature, room, step, work)
        # Damping alone can make a step look pointless.
        while improved and 0 <= promised <= enough and damping > 1e-13:
            damping *= 0.03
            promised = _damped_step(normal, damping * curvature, room, step, work)
        while damping < 1e9 and not (promised >= 0 and max(step.max(), -step.min()) <= _LONGEST_STEP):
            damping *= 3
            promised = _damped_step(normal, damping * curvature, room, step, work)
        if not promised > enough:
            break
        for i in range(size):
            trial[i] = params[i] + (params[i] + scale[i] * search.shift[i]) * math.expm1(step[i])
            if step[i] <= room[0, i] or trial[i] < search.lower[i]:
                trial[i] = search.lower[i]
            elif step[i] >= room[1, i] or trial[i] > search.upper[i]:
                trial[i] = search.upper[i]
    return best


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
    """For each row of `targets`, the best of its `starts` (row, start, param), which lie within the bounds.

    `params` and `costs` hold the best so far, or NaN, and change only for a better one. `curvatures`
    (row, 1 + param, param) receives r'WJ above J'WJ, in x.
    """
    size, normal = params.shape[1], np.zeros((LANES, LANES))
    for row in range(len(targets)):
        settled = False
        for attempt in range(starts.shape[1]):
            point = starts[row, attempt].copy()
            if (settled and attempt >= search.sure_starts) or math.isnan(point.sum()):
                continue
            cost = _descend(
                pricer, search, targets[row], strikes[row], weights[row], scales[row], point, normal
            )
            if cost >= 0 and not cost >= costs[row]:
                costs[row], settled = cost, True
                for i in range(size):
                    params[row, i] = point[i]
                    settled &= (point[i] == search.lower[i]) == (point[i] == search.upper[i])
                    for j in range(size + 1):
                        curvatures[row, j, i] = normal[j, i + 1]
