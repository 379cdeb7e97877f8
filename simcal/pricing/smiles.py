"""European prices read from each node's own surface.

Log total variance is interpolated by cubics, in log expiry at fixed grid strikes and then across strikes.
Below the shortest expiry the vols stay as they are there. Beyond the strikes, total variance keeps its slope
and curvature at first and ends up linear and not falling, as Lee's moment formula has it.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from simcal.kernels import vmath
from simcal.kernels.jit import kernel
from simcal.kernels.simd import LANES64, Cell, Pack, View, lanewise, padded, span, when
from simcal.market.grid import Grid

_REACH = 0.8  # standard deviations over which a wing keeps bending
_MOST_BEND = 0.2  # of its slope at the edge
_STEEPEST = 1.0  # total variance per log strike; from 2 on, the log contract would be infinite
# Gauss-Legendre points for the log contract on each side of the forward, in ATM standard deviations.
_POINTS, _WEIGHTS = np.polynomial.legendre.leggauss(12)
_DEPTHS, _WIDTHS = 2 * (1 + _POINTS) / (1 - _POINTS), 4 * _WEIGHTS / (1 - _POINTS) ** 2


@functools.lru_cache(64)
def _stencils(knots: tuple[float, ...], width: int) -> tuple[np.ndarray, np.ndarray]:
    """For each knot, the first of its `width` neighbours and their weights in the slope there."""
    width, points = min(width, len(knots)), np.array(knots)
    firsts = (np.arange(len(knots)) - width // 2).clip(0, len(knots) - width)
    offsets = points[firsts[:, None] + np.arange(width)] - points[:, None]
    inverses = np.linalg.inv(offsets[..., None] ** np.arange(width))
    return firsts, inverses[:, 1].copy() if width > 1 else offsets


class _Axis(NamedTuple):
    strikes: np.ndarray
    atm: int
    firsts: np.ndarray
    stencils: np.ndarray
    wings: np.ndarray
    """(side, 3): strikes from the edge inwards."""
    bends: np.ndarray
    """(side, 2, 3): their weights in the outward slope and the curvature at the edge."""


@functools.lru_cache(64)
def _axis(grid: Grid) -> _Axis:
    strikes, atm = grid.arrays[1][0], grid.arrays[2]
    wings, bends = np.zeros((2, 3), np.int64), np.zeros((2, 2, 3))
    for side, sign in enumerate((-1, 1)):
        # Strikes that lie far apart keep noise in the vols from being magnified.
        stride = max((int(np.sum(sign * strikes > 0)) - 1) // 2, 1)
        chosen = np.arange(len(strikes))[:: -sign * stride][:3]
        wings[side], distances = np.resize(chosen, 3), sign * (strikes[chosen] - strikes[chosen[0]])
        powers = np.linalg.inv(distances[:, None] ** np.arange(len(chosen)))
        bends[side, : len(chosen) - 1, : len(chosen)] = powers[1:] * np.arange(1, len(chosen))[:, None]
    return _Axis(strikes, atm, *_stencils(tuple(strikes), 5), wings, bends)


def _hermite(t: Any, length: Any, left: Any, right: Any, leaving: Any, arriving: Any) -> tuple[Any, Any]:
    """The cubic with these end values and slopes, and its slope, a share `t` along."""
    chord = (right - left) / length
    square, cube = 3 * chord - 2 * leaving - arriving, leaving + arriving - 2 * chord
    return left + length * t * (leaving + t * (square + t * cube)), leaving + t * (2 * square + 3 * t * cube)


@functools.lru_cache(2**14)
def _expiry_weights(expiries: tuple[float, ...], expiry: float) -> tuple[np.ndarray, np.ndarray]:
    """The rows that make the log variance at `expiry`, and their weights."""
    if expiry <= expiries[0] or len(expiries) == 1:
        return np.zeros(1, np.int64), np.ones(1)
    knots, units = np.log(expiries), np.eye(len(expiries))
    i = min(int(np.searchsorted(expiries, expiry)), len(expiries) - 1) - 1
    firsts, stencils = _stencils(tuple(knots), 3)
    slopes = (sum(w * units[firsts[j] + k] for k, w in enumerate(stencils[j])) for j in (i, i + 1))
    length = knots[i + 1] - knots[i]
    weights, _ = _hermite((math.log(expiry) - knots[i]) / length, length, units[i], units[i + 1], *slopes)
    return np.flatnonzero(weights), weights[weights != 0]


@lanewise
def _smile(table: View, tile: Pack, blend: Any, axis: Any, work: View) -> None:
    """work[0] = log total variance at the grid's strikes, and work[1] = its slope."""
    (rows, weights, log_expiry), (strikes, _, firsts, stencils, *_) = blend, axis
    blank = table[tile, 0, 0, 0:]
    for j in span(strikes.shape[0]):
        total = Cell(blank.like(log_expiry))
        for i in span(rows.shape[0]):
            total.value += weights[i] * table[tile, rows[i], j, 0:]
        work[0, j, 0:] = total.value
    for j in span(strikes.shape[0]):
        total = Cell(blank.like(0))
        for i in span(stencils.shape[1]):
            total.value += stencils[j, i] * work[0, firsts[j] + i, 0:]
        work[1, j, 0:] = total.value


def _wing(work: View, axis: Any, unit: Pack, beyond: Pack) -> tuple[Pack, Pack]:
    """The total variance and its slope, `beyond` the first or last strike."""
    right = beyond > 0
    points = [
        right.select(*(vmath.exp(work[0, axis.wings[side, i], 0:]) for side in (1, 0))) for i in range(3)
    ]
    outward, bend = (
        sum(
            point * right.select(*(unit.like(axis.bends[side, order, i]) for side in (1, 0)))
            for i, point in enumerate(points)
        )
        / scale
        for order, scale in enumerate((unit, unit * unit))
    )
    start = outward.at_most(_STEEPEST)
    reach = _REACH * points[0].sqrt()
    reach = (start < 0).select(reach.at_most(points[0] / (-8 * start)), reach)
    change = (bend * reach).at_least(-_MOST_BEND * abs(start)).at_most(_MOST_BEND * abs(start))
    final = (start + change).at_least(0).at_most(_STEEPEST)
    fading = 1 / (1 + abs(beyond) / (2 * reach))
    slope = final + (start - final) * fading * fading
    return points[0] + abs(beyond) * (final + (start - final) * fading), right.select(slope, -slope)


@lanewise
def _price(work: View, axis: Any, log_strikes: View, row: Pack, at: Pack, sign: Pack, out: View) -> None:
    strikes, atm, k = axis.strikes, axis.atm, log_strikes[row, at:]
    unit = (atm >= 0).select(vmath.exp(0.5 * work[0, atm.at_least(0), 0:]), 1)
    wanted = k / unit
    x = wanted.at_least(strikes[0]).at_most(strikes[strikes.shape[0] - 1])
    level, tilt = Cell(work[0, 0, 0:]), Cell(x.like(0))
    for j in span(strikes.shape[0] - 1):
        length = strikes[j + 1] - strikes[j]
        ends = work[0, j, 0:], work[0, j + 1, 0:], work[1, j, 0:], work[1, j + 1, 0:]
        for cell, value in zip(
            (level, tilt), _hermite((x - strikes[j]) * (1 / length), length, *ends), strict=True
        ):
            cell.value = (x >= strikes[j]).select(value, cell.value)
    variance, beyond = Cell(vmath.exp(level.value)), (wanted - x) * unit
    slope = Cell(variance.value * tilt.value / unit)
    with when((abs(beyond) > 0).any()):
        for cell, value in zip((variance, slope), _wing(work, axis, unit, beyond), strict=True):
            cell.value = (abs(beyond) > 0).select(value, cell.value)
    deviation = variance.value.sqrt()
    lower = -k / deviation - 0.5 * deviation
    exercised = vmath.normal_cdf(sign * lower)
    density = vmath.exp(-0.5 * lower * lower) * (1 / math.sqrt(2 * math.pi))
    out[0, row, at:] = sign * (vmath.normal_cdf(sign * (lower + deviation)) - vmath.exp(k) * exercised)
    out[1, row, at:] = (exercised - sign * density * slope.value / (2 * deviation)).at_least(0).at_most(1)
    out[2, row, at:], out[3, row, at:] = variance.value, beyond


@kernel
def _read(table: np.ndarray, blend: Any, axis: Any, log_strikes: np.ndarray, sign: float) -> np.ndarray:
    out, work = np.empty((4, len(log_strikes), log_strikes.shape[1])), np.empty((2, table.shape[2], LANES64))
    for tile in range(len(table)):
        _smile(table, tile, blend, axis, work)
        for row in range(len(log_strikes)):
            _price(work, axis, log_strikes, row, tile * LANES64, sign, out)
    return out


class Smiles:
    """Complete surfaces (path, expiry, strike) on a grid. Expiries are years from their date."""

    def __init__(self, vols: np.ndarray, grid: Grid) -> None:
        self._expiries, self._count = grid.expiries, len(vols)
        self._axis = _axis(grid)
        logs = np.zeros((padded(len(vols), LANES64), *grid.shape))
        logs[: len(vols)] = 2 * np.log(vols, dtype=float)
        self._table = np.ascontiguousarray(logs.reshape(-1, LANES64, *grid.shape).transpose(0, 2, 3, 1))

    def read(self, expiry: float, log_strikes: Any, sign: float = 1.0) -> np.ndarray:
        """At ln(strike / forward), shaped (path,) or (strike, path), for a call (sign 1) or a put (-1):

        the undiscounted price per unit of forward, the probability of exercise, the total variance, and the
        distance beyond the grid's strikes.
        """
        shape = np.shape(log_strikes)[:-1]
        strikes = np.zeros((math.prod(shape), len(self._table) * LANES64))
        strikes[:, : self._count] = log_strikes
        blend = *_expiry_weights(self._expiries, expiry), math.log(expiry)
        return _read(self._table, blend, self._axis, strikes, sign)[..., : self._count].reshape(4, *shape, -1)

    def log_contract(self, expiry: float) -> tuple[np.ndarray, np.ndarray]:
        """The fair total variance -2 E ln(spot / forward), and the share of it from beyond the strikes."""
        unit = np.sqrt(self.read(expiry, 0.0)[2])
        total, outside = np.zeros((2, self._count))
        for sign in (-1.0, 1.0):
            log_strikes = sign * np.minimum(_DEPTHS[:, None] * unit, 300)
            prices, _, _, beyond = self.read(expiry, log_strikes, sign)
            terms = prices * np.exp(-log_strikes) * _WIDTHS[:, None]
            total, outside = total + sum(terms), outside + sum(terms * (beyond != 0))
        return 2 * unit * total, outside / total
