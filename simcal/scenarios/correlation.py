"""Correlation between underlyings: from what a user measures to the drivers that produce it.

Underlying i has a spot driver B_i and a second driver N_i, and its variance follows
r_i B_i + sqrt(1 - r_i^2) N_i. The B have the correlation matrix C and the N have D. Every B is independent of
every N, so any two valid matrices hold with any r. Unless the vols' correlation is given, D = C.

Random vols make returns less correlated than their drivers. So each entry of C is solved for, as in
Dimitroff, Lorenz and Szimayer, "A parsimonious multi-asset Heston model" (2011). Here that is done by
simulation, so it holds for any model.
"""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.polynomial.polynomial import polyvander

from simcal.errors import InputError
from simcal.kernels.simd import LANES
from simcal.models.process import Process
from simcal.scenarios.correlation_forms import Correlation, as_array, checked, is_valid
from simcal.scenarios.drivers import Drivers
from simcal.scenarios.mixing import common_factors, factor_matrix
from simcal.scenarios.timeline import step_times
from simcal.scenarios.walk import Walk

_DAYS, _PATHS = 252, 512
_MOST_STEPS = 8 * _DAYS  # finer steps hardly change daily returns
_SPOT_LEVELS, _SECOND_LEVELS = np.array([0, 0.4, 0.75, 0.93, 1]), np.array([-1, 0, 0.7, 1])
_TOLERANCE = 0.01
# tests/scenarios/test_wide.py checks the returns' correlations that these give.
_MOST_MODELS = 32  # that are measured against each other; any further one is a blend of those
_FEW_PATHS = 64  # on which the blends are found
_NEARLY = 0.004  # by which a driver's correlation may move so that few factors serve: the sampling error
# More drivers than this cost too much without factors. Theirs may move by this RMS, and one pair's by this.
_MANY, _LOOSELY = 128, (0.008, 0.05)
_TRIALS = 101  # drivers' correlations, between which each pair's is interpolated

_STEP = 0.01  # of a driver's correlation, over which a slope is taken
Rows = Callable[[np.ndarray, int], np.ndarray]
"""It gives row i of a matrix, from row i of C or from a column of values for all of that row."""


def as_given(names: tuple[str, ...], *given: Correlation) -> list[np.ndarray | None]:
    """Return a scenario's `correlation`, `driver_correlation` and `vol_correlation` as numbers."""
    labels = "correlation", "driver_correlation", "vol_correlation"
    return [x if x is None else as_array(label, x, names) for label, x in zip(labels, given, strict=True)]


def driver_matrices(
    processes: Mapping[str, Process],
    steps_per_year: int,
    returns: Correlation,
    drivers: Correlation,
    vols: Correlation,
) -> tuple[np.ndarray, np.ndarray]:
    """Return C and D, from a scenario's `correlation`, `driver_correlation` and `vol_correlation`."""
    names = tuple(processes)
    if returns is not None and drivers is not None:
        raise InputError("give correlation (of returns) or driver_correlation, not both")
    if returns is None and drivers is None:
        if len(names) > 1:
            raise InputError(
                f"{len(names)} underlyings need a correlation: one number, a table with their names, or a "
                f"matrix in the order {', '.join(names)[:200]}"
            )
        drivers = [[1.0]]
    drivers = None if drivers is None else as_array("driver_correlation", drivers, names)
    if vols is None and np.shape(drivers)[:-2] == (2,):
        return checked("driver_correlation", drivers[0], names), checked(
            "driver_correlation", drivers[1], names
        )
    vols = None if vols is None else checked("vol_correlation", vols, names)
    second = _second_drivers(processes, vols)
    if returns is None:
        spots = checked("driver_correlation", drivers, names)
    else:
        target = checked("correlation", returns, names)
        independent = vols is None and (target == np.eye(len(names))).all()
        spots, tied = target, vols is not None
        if not independent:
            levels = _levels(tied or target.min() < 0)
            realised = _realised(processes, steps_per_year, levels, second if tied else None)
            spots = _solved(names, target, levels[0], realised, second, tied)
    try:
        seconds = np.array([second(row, i) for i, row in enumerate(spots)])
        return spots, spots if vols is None else checked("correlation", seconds, names)
    except InputError as error:
        raise InputError(
            "vol_correlation is out of reach, since each vol also follows its own spot. "
            f"For the drivers that are left, {error}"
        ) from None


def driver_slopes(
    processes: Mapping[str, Process],
    steps_per_year: int,
    spots: np.ndarray,
    returns: np.ndarray | None,
    drivers: np.ndarray | None,
    vols: np.ndarray | None,
) -> np.ndarray:
    """Return what a unit of each pair's given correlation adds to C and to D: (2, underlying, underlying).

    `spots` is C, and the three arguments after it are `as_given`.
    """
    second = _second_drivers(processes, vols)

    def slopes(rows: Rows) -> np.ndarray:
        return np.array([rows(x + _STEP, i) - rows(x - _STEP, i) for i, x in enumerate(spots)]) / (2 * _STEP)

    first = np.ones_like(spots)
    if returns is not None:
        levels = _levels(vols is not None or returns.min() < 0)
        first /= slopes(_realised(processes, steps_per_year, levels, None if vols is None else second))
    has_own_second = drivers is not None and drivers.ndim == 3
    return np.array([first, first * slopes(second).round(9) * (not has_own_second)])


def _second_drivers(processes: Mapping[str, Process], vols: np.ndarray | None) -> Rows:
    """Return what gives the rows of D. They may lie outside -1 to 1."""
    if vols is None:
        return lambda spots, _: spots
    leverage = np.array([process.leverage for process in processes.values()])
    rest, places = np.sqrt(1 - leverage**2), np.arange(len(leverage))

    def second(spots: np.ndarray, i: int) -> np.ndarray:
        found = (vols[i] - leverage[i] * leverage * spots) / np.maximum(rest[i] * rest, 1e-9)
        return np.where(places == i, 1, found.round(12))

    return second


class _Brownian:
    """A process with constant vol. Its known correlation takes the sampling error out of the others'."""

    jump_variance = 0.0

    def __init__(self, times: np.ndarray) -> None:
        self.times, self._root = times, np.float32(np.sqrt(times[1]))

    def start(self, tiles: int) -> np.ndarray:
        return np.zeros((tiles, 1, LANES), np.float32)

    def advance(
        self, state: np.ndarray, steps: range, normals: np.ndarray, _: Any, skipped: int, __: Any
    ) -> None:
        state[:, 0] += self._root * normals[:, skipped : skipped + len(steps)].sum(axis=1)

    def mean_variance(self, state: np.ndarray, step: int, horizon: float) -> np.ndarray:
        return np.ones_like(state[:, 0])


def _daily_returns(
    processes: Mapping[Any, Any], spot: float, second: float, paths: int = _PATHS
) -> np.ndarray:
    """Return (process, day x path), standardised by path. Drivers have these correlations with fixed ones."""
    mixing = np.array([[[level, np.sqrt(1 - level**2)]] * len(processes) for level in (spot, second)])
    walk = Walk(processes, Drivers(0, mixing, next(iter(processes.values())).times, np.empty(0, int)), {})
    start = walk.start(range(paths), tuple(processes))
    logs = walk.first_rows(start, np.arange(_DAYS + 1) / _DAYS, walk.cells(start))
    returns = np.diff(np.concatenate(list(logs.values())), axis=1).astype(float)
    returns -= returns.mean(axis=1, keepdims=True)
    returns /= np.sqrt(np.einsum("udp,udp->up", returns, returns) * paths + 1e-300)[:, None]
    return returns.reshape(len(processes), -1)


def _blends(year: list[Process]) -> tuple[list[int], np.ndarray]:
    """Choose some processes, and write each one's daily returns as a blend (process, chosen) of theirs.

    On the same drivers, the returns of similar models are nearly alike. Each next choice is the process that
    the earlier ones explain worst.
    """
    if len(year) <= _MOST_MODELS:
        return list(range(len(year))), np.eye(len(year))
    parts = (dict(enumerate(year[i : i + _MOST_MODELS])) for i in range(0, len(year), _MOST_MODELS))
    returns = np.vstack([_daily_returns(each, 1, 1, _FEW_PATHS) for each in parts])
    chosen, shares = list[int](), np.empty((len(year), 0))
    while len(chosen) < _MOST_MODELS and (left := (1 - (shares**2).sum(axis=1)).round(9)).max() > 1e-4:
        chosen.append(worst := int(left.argmax()))
        more = (returns @ returns[worst] - shares @ shares[worst]) / np.sqrt(left[worst])
        shares = np.column_stack([shares, more])
    return chosen, np.linalg.solve(shares[chosen].T, shares.T).T


def _measured(
    processes: Mapping[str, Process], steps_per_year: int, pairs: list[tuple[float, float]]
) -> np.ndarray:
    """Return the mean sample correlation (pair, underlying, underlying) under pairs of entries of C and D."""
    steps = min(steps_per_year, _MOST_STEPS)
    # Steps of about a day are taken as whole days, which need no bridge.
    times = step_times(np.ones(1), _DAYS if abs(steps / _DAYS - 1) < 0.1 else steps)
    every = [process.model.process(times) for process in processes.values()]
    chosen, blends = _blends(every)
    year: dict[int | None, Any] = {i: every[i] for i in chosen} | {None: _Brownian(times)}
    fixed, found = _daily_returns(year, 1, 1), np.zeros((len(pairs), len(every), len(every)))
    for table, (spot, second) in zip(found, pairs, strict=True):
        if spot or second:
            means = fixed @ (fixed if spot == second == 1 else _daily_returns(year, spot, second)).T
            table[:] = blends @ (0.5 * (means + means.T)[:-1, :-1] - (means[-1, -1] - spot)) @ blends.T
    return found.round(6, found)  # the last bits of a matrix product depend on the number of threads


def _levels(has_negative: bool) -> np.ndarray:
    return np.union1d(_SPOT_LEVELS, -_SPOT_LEVELS) if has_negative else _SPOT_LEVELS


def _realised(
    processes: Mapping[str, Process], steps_per_year: int, levels: np.ndarray, second: Rows | None
) -> Rows:
    """Return what gives the rows of the returns' matrix. It is measured at some `levels` of C.

    `second` gives D, where that is not C.
    """
    pairs = list(itertools.product(levels, _SECOND_LEVELS) if second else zip(levels, levels, strict=True))
    table = _measured(processes, steps_per_year, pairs).reshape(len(levels), -1, *[len(processes)] * 2)

    def realised(spots: np.ndarray, i: int) -> np.ndarray:
        along = np.einsum("...a,ab...->...b", _lagrange(levels, spots), table[:, :, i])
        return (along * _lagrange(_SECOND_LEVELS, second(spots, i))).sum(axis=-1) if second else along[..., 0]

    return realised


def _solved(
    names: tuple[str, ...], target: np.ndarray, lowest: float, realised: Rows, second: Rows, tied: bool
) -> np.ndarray:
    """Return the C that gives returns the correlation `target`. If `tied`, vol_correlation was given."""
    size = len(names)
    trials, spots = np.linspace(lowest, 1, _TRIALS)[:, None], np.eye(size)
    for i in range(size - 1):
        later = slice(i + 1, None)
        usable = np.broadcast_to(abs(second(trials, i)) <= 1, (_TRIALS, size))[:, later]
        for j in i + 1 + np.flatnonzero(~usable.any(axis=0))[:1]:
            raise InputError(
                f"the vol_correlation of {names[i]} and {names[j]} is out of reach, "
                "since each vol follows its own spot"
            )
        curves = np.maximum.accumulate(np.where(usable, realised(trials, i)[:, later], -2))
        found, reached = _inverted(trials[:, 0], curves, usable, target[i, later])
        for at in np.flatnonzero(abs(reached - target[i, later]) > _TOLERANCE)[:1]:
            j = i + 1 + at
            raise InputError(
                f"the daily returns of {names[i]} and {names[j]} cannot have the correlation "
                f"{target[i, j]:g}: with their models{' and vol_correlation' * tied}, the "
                f"{'highest' if target[i, j] > reached[at] else 'lowest'} is {reached[at]:.2f}. To set the "
                "correlation of the Brownian motions instead, give driver_correlation"
            )
        spots[i, later] = spots[later, i] = found.round(5)
    if (loadings := common_factors(spots, *(_LOOSELY if size > _MANY else (_NEARLY, _NEARLY)))) is not None:
        return factor_matrix(loadings * (1 - 1e-7))  # rounding must not leave a negative variance
    if not is_valid(spots):
        values, vectors = np.linalg.eigh(spots)
        spots = np.einsum("ik,k,jk->ij", vectors, np.maximum(values, 0), vectors)
        spots /= np.sqrt(np.outer(np.diag(spots), np.diag(spots)))
        found = np.array([realised(row, i) for i, row in enumerate(spots)])
        i, j = divmod(int(np.triu(abs(found - target), 1).argmax()), size)
        if abs(found[i, j] - target[i, j]) > 1.5 * _TOLERANCE:
            raise InputError(
                "each pair's correlation can be reached, but not all at once: the nearest valid drivers give "
                f"{names[i]} and {names[j]} {found[i, j]:.2f} instead of {target[i, j]:g}"
            )
    return spots


def _inverted(
    trials: np.ndarray, curves: np.ndarray, usable: np.ndarray, wanted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return where each rising curve (trial, pair) comes nearest to what is `wanted`, and its value there."""
    pairs, first, last = np.arange(len(wanted)), usable.argmax(axis=0), _TRIALS - 1 - usable[::-1].argmax(0)
    below = ((curves <= wanted).sum(axis=0) - 1).clip(first, last)
    above = np.minimum(below + 1, last)
    low, rise = curves[below, pairs], curves[above, pairs] - curves[below, pairs]
    share = np.divide(wanted - low, rise, np.zeros(len(wanted)), where=rise > 0).clip(0, 1)
    return trials[below] + share * (trials[above] - trials[below]), low + share * rise


def _lagrange(knots: np.ndarray, at: np.ndarray) -> np.ndarray:
    """Return the weights (..., knot) of polynomial interpolation."""
    degree = len(knots) - 1
    return np.einsum("...k,kj->...j", polyvander(at, degree), np.linalg.inv(polyvander(knots, degree)))
