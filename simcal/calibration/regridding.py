"""A direct net's answer for surfaces that are not on its grid, or that have holes.

A net's whitening is also a Gaussian model of log vols on its grid: a mean, plus principal components with
unit variance. Interpolated to a surface's own points, the leading components are fitted by ridge regression.
That completes the surface on the net's grid, and tells whether it is of a kind that the net knows.
"""

import math
from typing import NamedTuple

import numpy as np

from simcal.calibration.objective import Objective
from simcal.kernels.jit import kernel
from simcal.kernels.levenberg import eliminate, weighted_products
from simcal.kernels.simd import LANES, Pack, View, aligned_copy, lanewise, pack_rows
from simcal.market.grid import Grid
from simcal.nets.network import Network

_COMPONENTS = 11
_NOISE = 0.015  # of a log vol around the components
_REACH = 2.0  # quotes further than this many columns beyond the net's strikes are not used


class Regridding(NamedTuple):
    basis: np.ndarray
    """(component, point on the net's grid), with the mean first."""
    at_expiries: np.ndarray
    """The same at the surfaces' expiries: (expiry, the net's strike, LANES), with the mean in lane 0."""
    trust: np.ndarray
    """By expiry. It falls beyond the net's own."""
    strikes: np.ndarray
    """The net's, evenly spaced in z. Empty if the surfaces are on its own grid."""

    @staticmethod
    def of(net: Network, grid: Grid) -> "Regridding":
        own, whitening = Grid(**net.about["grid"]), net.arrays["whitening"].astype(float)
        directions = whitening.T / (whitening**2).sum(axis=0)[:, None]
        basis = np.zeros((LANES, len(whitening)))
        basis[0] = -(net.arrays["offset"][:, None] * directions).sum(axis=0)
        basis[1 : 1 + min(_COMPONENTS, len(directions))] = directions[:_COMPONENTS]
        wanted, known = np.log(grid.expiries), np.log(own.expiries)
        columns = basis.reshape(LANES, *own.shape).transpose(2, 0, 1)
        table = np.array([[np.interp(wanted, known, each) for each in column] for column in columns])
        beyond = abs(wanted - wanted.clip(known[0], known[-1]))
        return Regridding(
            basis[: 1 + _COMPONENTS].astype(np.float32),
            aligned_copy(table.transpose(2, 0, 1)),
            1 / (1 + (4 * beyond) ** 2),
            np.array(() if own.matches(grid) else own.strikes, float),
        )

    def __call__(self, objective: Objective, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Complete the surfaces on the net's grid, flat and in float32, and measure how unusual each is.

        There are two measures, shaped (surface, 2).

        These are the sum of squares of its components, and the root mean square of the log vols' residuals.
        """
        with np.errstate(all="ignore"):
            logs, figures = _completed(self, np.log(objective.vols, dtype=np.float32), z)
            return np.exp(logs), figures


@lanewise
def _interpolate(table: View, expiry: Pack, column: Pack, share: Pack, rows: View, row: Pack) -> None:
    left = table[expiry, column, 0:]
    rows[row, 0:] = left + (table[expiry, (column + 1).at_most(table.shape[1] - 1), 0:] - left) * share


@kernel
def _completed(regridding: Regridding, logs: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Estimate each surface's components from its log vols by ridge regression, and rebuild it."""
    (count, expiries, strikes), knots, basis = logs.shape, regridding.strikes, regridding.basis
    found, figures = np.empty((count, basis.shape[1]), np.float32), np.empty((count, 2))
    rows, weights = pack_rows(expiries * strikes), np.empty(expiries * strikes)
    normal, work = np.empty((LANES, LANES)), np.empty((_COMPONENTS + 1, _COMPONENTS + 1))
    components, last = np.empty(_COMPONENTS), regridding.at_expiries.shape[1] - 1
    for surface in range(count):
        used, total = 0, 0.0
        for e in range(expiries):
            for k in range(strikes):
                place = (z[surface, e, k] - knots[0]) * (last / (knots[-1] - knots[0])) if len(knots) else k
                beyond = max(-place, place - last, 0.0)
                if math.isnan(z[surface, e, k]) or beyond > _REACH:
                    continue
                column = min(max(int(place), 0), max(last - 1, 0))
                _interpolate(regridding.at_expiries, e, column, place - column, rows, used)
                rows[used, 0] = logs[surface, e, k] - rows[used, 0]
                weights[used] = regridding.trust[e] / (1 + 4 * beyond * beyond)
                used, total = used + 1, total + weights[used]
        weighted_products(rows[:used], weights, _COMPONENTS + 1, normal)
        for i in range(_COMPONENTS):
            work[i, _COMPONENTS] = normal[0, i + 1]
            for j in range(_COMPONENTS):
                work[i, j] = normal[i + 1, j + 1]
            work[i, i] += _NOISE**2
        eliminate(work, components)
        size, left, out = 0.0, normal[0, 0], found[surface]
        for point in range(len(out)):
            out[point] = basis[0, point]
        for i in range(_COMPONENTS):
            size += components[i] ** 2
            left -= components[i] * normal[0, i + 1]
            component, direction = np.float32(components[i]), basis[i + 1]
            for point in range(len(out)):
                out[point] += component * direction[point]
        figures[surface, 0], figures[surface, 1] = size, math.sqrt(abs(left - _NOISE**2 * size) / total)
    return found, figures
