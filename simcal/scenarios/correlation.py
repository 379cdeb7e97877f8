"""Correlation between underlyings: from what a user measures to the drivers that produce it.

Underlying i has a spot driver B_i and a second driver N_i, and its variance follows
r_i B_i + sqrt(1 - r_i^2) N_i. The B have the correlation matrix C and the N have D. Every B is independent of
every N, so any two valid matrices hold with any r. Unless the vols' correlation is given, D = C.

Random vols make returns less correlated than their drivers. So each entry of C is solved for, as in
Dimitroff, Lorenz and Szimayer, "A parsimonious multi-asset Heston model" (2011). Here that is done by
simulation, so it holds for any model.
"""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.polynomial.polynomial import polyvander
from numpy.typing import ArrayLike

from simcal.errors import InputError, floats
from simcal.kernels.simd import LANES
from simcal.models.process import Process
from simcal.scenarios.timeline import step_times
from simcal.scenarios.walk import Walk

_DAYS, _PATHS = 252, 512
_MOST_STEPS = 8 * _DAYS  # finer steps hardly change daily returns
_SPOT_LEVELS, _SECOND_LEVELS = np.array([0, 0.4, 0.75, 0.93, 1]), np.array([-1, 0, 0.7, 1])
_TOLERANCE = 0.01


def checked(label: str, given: ArrayLike, names: tuple[str, ...]) -> np.ndarray:
    size = len(names)
    matrix = floats(label, given)
    if matrix.shape != (size, size):
        raise InputError(f"{label} must be a {size} x {size} matrix, not of shape {matrix.shape}")
    for wrong, rule in (
        (~(abs(matrix) <= 1 + 1e-12), "must lie from -1 to 1"),
        (np.diag(abs(np.diag(matrix) - 1) > 1e-12), "must be 1"),
        (abs(matrix - matrix.T) > 1e-12, "must equal its mirror image, since the matrix is symmetric"),
    ):
        for i, j in np.argwhere(wrong)[:1]:
            raise InputError(f"the {label} of {names[i]} with {names[j]} is {matrix[i, j]:g}, but {rule}")
    values, vectors = np.linalg.eigh(matrix)
    if values[0] < -1e-10:
        involved = ", ".join(
            name for name, weight in zip(names, vectors[:, 0], strict=True) if abs(weight) > 0.1
        )
        raise InputError(
            f"the {label} matrix is not positive semi-definite: a portfolio of "
            f"{involved} would have the negative variance {values[0]:.3g}"
        )
    return matrix


def mixing_matrix(matrix: np.ndarray) -> np.ndarray:
    """A lower triangular L with L L' = matrix. If that is singular, rows share their sources exactly."""
    rest, lower = matrix.copy(), np.zeros_like(matrix)
    for j in range(len(matrix)):
        if rest[j, j] > 1e-9:
            lower[j:, j] = rest[j:, j] / np.sqrt(rest[j, j])
            rest -= np.outer(lower[:, j], lower[:, j])
    return lower / np.linalg.norm(lower, axis=1, keepdims=True)


def mixing_near(mixing: np.ndarray, row: int, correlations: np.ndarray) -> np.ndarray:
    """`mixing`, with one row turned as little as gives it these `correlations` with the other rows."""
    others, wanted = np.delete(mixing, row, axis=0), np.delete(correlations, row)
    inverse, moved = np.linalg.pinv(others, 1e-6), mixing.copy()
    shared, free = inverse @ wanted, np.eye(len(mixing)) - inverse @ others
    own = free @ mixing[row]
    if np.linalg.norm(own) < 1e-6:  # the other rows explain it all, so any unused source will do
        own = free[free.diagonal().argmax()]
    moved[row] = shared + own / np.linalg.norm(own) * np.sqrt(max(1 - shared @ shared, 0))
    return moved.round(9)  # the last bits of a matrix product depend on the number of threads


def driver_matrices(
    processes: Mapping[str, Process], steps_per_year: int, returns: Any, drivers: Any, vols: Any
) -> tuple[np.ndarray, np.ndarray]:
    """C and D, from the arguments `correlation`, `driver_correlation` and `vol_correlation` of a scenario."""
    names = tuple(processes)
    if returns is not None and drivers is not None:
        raise InputError("give correlation (of returns) or driver_correlation, not both")
    if returns is None and drivers is None:
        if len(names) > 1:
            raise InputError(
                f"{len(names)} underlyings need a correlation matrix, in the order {', '.join(names)}"
            )
        drivers = [[1.0]]
    if vols is None and floats("driver_correlation", drivers if returns is None else ()).shape[:-2] == (2,):
        return checked("driver_correlation", drivers[0], names), checked(
            "driver_correlation", drivers[1], names
        )
    vols = None if vols is None else checked("vol_correlation", vols, names)
    leverage = np.array([process.leverage for process in processes.values()])

    def second(spots: np.ndarray) -> np.ndarray:
        """D for any C (..., underlying, underlying). It may lie outside -1 to 1."""
        if vols is None:
            return spots
        rest = np.sqrt(1 - leverage**2)
        found = (vols - np.outer(leverage, leverage) * spots) / np.maximum(np.outer(rest, rest), 1e-9)
        return np.where(np.eye(len(names), dtype=bool), 1, found.round(12))

    if returns is None:
        spots = checked("driver_correlation", drivers, names)
    else:
        target = checked("correlation", returns, names)
        independent = vols is None and (target == np.eye(len(names))).all()
        spots = (
            target if independent else _solved(processes, steps_per_year, target, second, vols is not None)
        )
    try:
        return spots, checked("correlation", second(spots), names)
    except InputError as error:
        raise InputError(
            "vol_correlation is out of reach, since each vol also follows its own spot. "
            f"For the drivers that are left, {error}"
        ) from None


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


def _daily_returns(processes: Mapping[Any, Any], spot: float, second: float) -> np.ndarray:
    """(process, day x path), standardised by path. The drivers have these correlations with fixed ones."""
    mixing = np.array([[[level, np.sqrt(1 - level**2)]] * len(processes) for level in (spot, second)])
    walk = Walk(processes, mixing, 0, np.empty(0, int), {})
    start = walk.start(range(_PATHS), tuple(processes))
    logs = walk.first_rows(start, np.arange(_DAYS + 1) / _DAYS, walk.cells(start))
    returns = np.diff(np.concatenate(list(logs.values())), axis=1).astype(float)
    returns -= returns.mean(axis=1, keepdims=True)
    returns /= np.sqrt(np.einsum("udp,udp->up", returns, returns) * _PATHS + 1e-300)[:, None]
    return returns.reshape(len(processes), -1)


def _measured(
    processes: Mapping[str, Process], steps_per_year: int, pairs: list[tuple[float, float]]
) -> np.ndarray:
    """The mean sample correlation (pair, underlying, underlying) under each pair of entries of C and D."""
    steps = min(steps_per_year, _MOST_STEPS)
    # Steps of about a day are taken as whole days, which need no bridge.
    times = step_times(np.ones(1), _DAYS if abs(steps / _DAYS - 1) < 0.1 else steps)
    year: dict[Any, Any] = {name: process.model.process(times) for name, process in processes.items()}
    year[None] = _Brownian(times)
    fixed, found = _daily_returns(year, 1, 1), []
    for spot, second in pairs:
        if spot == second == 0:
            found.append(np.zeros((len(processes),) * 2))
            continue
        means = fixed @ (fixed if spot == second == 1 else _daily_returns(year, spot, second)).T
        found.append(0.5 * (means + means.T)[:-1, :-1] - (means[-1, -1] - spot))
    return np.round(found, 6)  # the last bits of a matrix product depend on the number of threads


def _solved(
    processes: Mapping[str, Process], steps_per_year: int, target: np.ndarray, second: Any, tied: bool
) -> np.ndarray:
    """The C that gives returns the correlation `target`. `tied` says that vol_correlation was given."""
    names, size = tuple(processes), len(target)
    levels = np.union1d(_SPOT_LEVELS, -_SPOT_LEVELS) if tied or target.min() < 0 else _SPOT_LEVELS
    pairs = list(itertools.product(levels, _SECOND_LEVELS) if tied else zip(levels, levels, strict=True))
    table = _measured(processes, steps_per_year, pairs).reshape(len(levels), -1, size, size)

    def realised(spots: np.ndarray) -> np.ndarray:
        across = _lagrange(_SECOND_LEVELS if tied else np.zeros(1), second(spots))
        return np.einsum("...ija,...ijb,abij->...ij", _lagrange(levels, spots), across, table)

    trials = np.linspace(levels[0], 1, 101)
    matrices = trials[:, None, None] * np.ones((size, size))
    curves, valid = realised(matrices), abs(second(matrices)) <= 1
    spots = np.eye(size)
    for i, j in itertools.combinations(range(size), 2):
        pair, usable = f"{names[i]} and {names[j]}", valid[:, i, j]
        if not usable.any():
            raise InputError(
                f"the vol_correlation of {pair} is out of reach, since each vol follows its own spot"
            )
        curve = np.maximum.accumulate(curves[usable, i, j])
        if not curve[0] - _TOLERANCE <= target[i, j] <= curve[-1] + _TOLERANCE:
            end, reach = ("highest", curve[-1]) if target[i, j] > curve[-1] else ("lowest", curve[0])
            raise InputError(
                f"the daily returns of {pair} cannot have the correlation {target[i, j]:g}: with their models"
                f"{' and vol_correlation' * tied}, the {end} is {reach:.2f}. To set the correlation of the "
                "Brownian motions instead, give driver_correlation"
            )
        spots[i, j] = spots[j, i] = np.interp(target[i, j], curve, trials[usable]).round(5)
    values, vectors = np.linalg.eigh(spots)
    if values[0] < -1e-10:
        spots = np.einsum("ik,k,jk->ij", vectors, np.maximum(values, 0), vectors)
        spots /= np.sqrt(np.outer(np.diag(spots), np.diag(spots)))
        found = realised(spots)
        i, j = np.unravel_index(np.triu(abs(found - target), 1).argmax(), target.shape)
        if abs(found[i, j] - target[i, j]) > 1.5 * _TOLERANCE:
            raise InputError(
                "each pair's correlation can be reached, but not all at once: the nearest valid drivers give "
                f"{names[i]} and {names[j]} {found[i, j]:.2f} instead of {target[i, j]:g}"
            )
    return spots


def _lagrange(knots: np.ndarray, at: np.ndarray) -> np.ndarray:
    """The weights (..., knot) of polynomial interpolation."""
    degree = len(knots) - 1
    return np.einsum("...k,kj->...j", polyvander(at, degree), np.linalg.inv(polyvander(knots, degree)))
