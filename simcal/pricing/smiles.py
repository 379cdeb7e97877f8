"""European prices read from each node's own smiles, in float32 vector kernels.

Log total variance is interpolated by cubics: between expiries at fixed grid strikes, in the logarithm of a
clock, and then across strikes. Before the first expiry, variance is proportional to the clock. Beyond the
strikes, total variance keeps its slope and curvature at first and ends up linear and not falling, as Lee's
moment formula has it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from simcal.kernels import vmath
from simcal.kernels.dense import gather
from simcal.kernels.jit import helper, kernel
from simcal.kernels.simd import LANES, Cell, Pack, View, blank_rows, lanewise, padded, span, when
from simcal.market.grid import Grid

_REACH = 0.8  # standard deviations over which a wing keeps bending
_MOST_BEND = 0.2  # of its slope at the edge
_STEEPEST = 1.0  # total variance per log strike; from 2 on, the log contract would be infinite
_CHUNK = 32  # options that share a pass over the table
# Gauss-Legendre points for the log contract on each side of the forward, in ATM standard deviations.
_POINTS, _WEIGHTS = np.polynomial.legendre.leggauss(12)
_DEPTHS, _WIDTHS = 2 * (1 + _POINTS) / (1 - _POINTS), 4 * _WEIGHTS / (1 - _POINTS) ** 2


class _StrikeAxis(NamedTuple):
    strikes: np.ndarray
    atm: int
    firsts: np.ndarray
    """For each strike, the first of the neighbours that give the slope there."""
    stencils: np.ndarray
    """Their weights."""
    wings: np.ndarray
    """(side, 3): strikes from the edge inwards."""
    bends: np.ndarray
    """(side, 2, 3): their weights in the outward slope and the curvature at the edge."""


class ExpiryAxis(NamedTuple):
    """Cubics in the log clock between the rows of a table."""

    knots: np.ndarray
    rows: np.ndarray
    """(knot, 4): the rows that make the cubic from this knot to the next."""
    powers: np.ndarray
    """(knot, 4, 4): each row's weight, as a polynomial in the distance from the knot."""

    @classmethod
    def through(cls, clocks: np.ndarray, kinks: Sequence[int] = (), ends: Sequence[int] = ()) -> ExpiryAxis:
        """No cubic reaches across a row among `kinks`, nor forwards across one among `ends`."""
        knots, count = np.log(clocks), len(clocks)
        rows, powers = np.zeros((count, 4), np.int64), np.zeros((count, 4, 4))
        rows[-1], powers[-1, 0, 0] = count - 1, 1
        for i in range(count - 1):
            low = max([0, *(kink for kink in kinks if kink <= i)])
            high = min([count - 1, *(end for end in (*kinks, *ends) if end > i)])
            chosen = np.arange(max(min(i - 1, high - 3), low), high + 1)[:4]
            # On uneven knots a cubic swings: leave out a point that is close to its neighbour.
            gaps, length = np.diff(knots[chosen]), knots[i + 1] - knots[i]
            close = gaps < 0.2 * length
            chosen = chosen[~np.where(chosen < i, np.append(close, False), np.append(False, close))]
            size = len(chosen)
            rows[i] = np.resize(chosen, 4)
            powers[i, :size, :size] = np.linalg.inv((knots[chosen, None] - knots[i]) ** np.arange(size)).T
        return cls(knots, rows, powers)


class Options(NamedTuple):
    """Calls, puts and digitals as columns, sorted by expiry."""

    expiry: np.ndarray
    """The position among the distinct expiries."""
    row: np.ndarray
    """Where the value goes."""
    terms: np.ndarray
    """Float32 (option, 7), in the order of the constants below."""


# LOG_STRIKE is relative to a reference spot. SIGN is 1 for a call. ANCHOR adds to the log variance, and
# ANCHOR_SLOPE is its derivative by the log strike.
STRIKE, LOG_STRIKE, SIGN, QUANTITY, DIGITAL, ANCHOR, ANCHOR_SLOPE = range(7)


@functools.lru_cache(64)
def _strike_axis(points: tuple[float, ...], atm: int, noisy: bool) -> _StrikeAxis:
    strikes = np.array(points)
    wings, bends = np.zeros((2, 3), np.int64), np.zeros((2, 2, 3), np.float32)
    for side, sign in enumerate((-1, 1)):
        # Strikes that lie far apart keep noise in the vols from being magnified.
        stride = max((int(np.sum(sign * strikes > 0)) - 1) // 2, 1) if noisy else 1
        chosen = np.arange(len(strikes))[:: -sign * stride][:3]
        wings[side], distances = np.resize(chosen, 3), sign * (strikes[chosen] - strikes[chosen[0]])
        powers = np.linalg.inv(distances[:, None] ** np.arange(len(chosen)))
        bends[side, : len(chosen) - 1, : len(chosen)] = powers[1:] * np.arange(1, len(chosen))[:, None]
    width = min(5, len(strikes))
    firsts = (np.arange(len(strikes)) - width // 2).clip(0, len(strikes) - width)
    offsets = strikes[firsts[:, None] + np.arange(width)] - strikes[:, None]
    stencils = np.linalg.inv(offsets[..., None] ** np.arange(width))[:, 1] if width > 1 else offsets
    return _StrikeAxis(strikes.astype(np.float32), atm, firsts, stencils.astype(np.float32), wings, bends)


@functools.lru_cache(64)
def _calendar_axis(grid: Grid) -> ExpiryAxis:
    return ExpiryAxis.through(grid.arrays[0])


@lanewise
def _tabulate(vols: View, first: Pack, scale: Pack, axis: Any, smile: View) -> None:
    """smile[2 j] = ln(total variance / clock) at strike j, and smile[2 j + 1] = its slope."""
    count, centre = axis.strikes.shape[0], axis.atm.at_least(0)
    for j in span(count):
        smile[2 * j, 0:] = 2 * vmath.log(vols[first + j, 0:]) + scale
    # A model has no vol at a strike that its spot cannot reach: the next one inwards stands in.
    for step, steps in ((1, count - 1 - centre), (-1, centre)):
        for i in span(steps):
            inner = 2 * (centre + step * i)
            outer = smile[inner + 2 * step, 0:]
            smile[inner + 2 * step, 0:] = (abs(outer) < math.inf).select(outer, smile[inner, 0:])
    for j in span(count):
        slope = Cell(smile[0, 0:].like(0))
        for i in span(axis.stencils.shape[1]):
            slope.value += axis.stencils[j, i] * smile[2 * (axis.firsts[j] + i), 0:]
        smile[2 * j + 1, 0:] = slope.value


@kernel
def _table(vols: np.ndarray, scales: np.ndarray, axis: Any) -> np.ndarray:
    """(tile, expiry, 2 x strike, LANES) from `vols` (path, expiry x strike)."""
    tiles, count = (len(vols) + LANES - 1) // LANES, len(axis.strikes)
    table = blank_rows(2 * tiles * vols.shape[1]).reshape(tiles, len(scales), 2 * count, LANES)
    lanes = blank_rows(vols.shape[1])
    for tile in range(tiles):
        gather(vols, tile * LANES, lanes)
        for expiry in range(len(scales)):
            _tabulate(lanes, expiry * count, scales[expiry], axis, table[tile, expiry])
    return table


@helper
def _locate(times: Any, log_clock: float, rows: np.ndarray, weights: np.ndarray) -> None:
    """The four rows that make the smile at a time, their weights, and last the log clock."""
    knot = max(np.searchsorted(times.knots, log_clock, side="right") - 1, 0)
    t = max(log_clock - times.knots[knot], 0.0)
    for i in range(4):
        powers = times.powers[knot, i]
        rows[i], weights[i] = (
            times.rows[knot, i],
            powers[0] + t * (powers[1] + t * (powers[2] + t * powers[3])),
        )
    weights[4] = log_clock


@lanewise
def _blend(table: View, tile: Pack, rows: View, weights: View, at: Pack, smile: View) -> None:
    sources = [(rows[at, i], weights[at, i]) for i in range(4)]
    for j in span(smile.shape[0], 2):
        for row, start in ((j, weights[at, 4]), (j + 1, 0.0)):
            smile[row, 0:] = sum((weight * table[tile, i, row, 0:] for i, weight in sources), start)


def _wing(smile: View, axis: Any, unit: Pack, beyond: Pack) -> tuple[Pack, Pack]:
    """The total variance and its slope, `beyond` the first or last strike."""
    right = beyond > 0
    points = [
        vmath.exp(right.select(*(smile[2 * axis.wings[side, i], 0:] for side in (1, 0)))) for i in range(3)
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


def _look_up(smile: View, axis: Any, k: Pack, anchor: Any, anchor_slope: Any, found: View, at: Pack) -> None:
    """found[at] = k, the deviation there, d ln(variance) / dk, and the distance beyond the strikes."""
    strikes, last = axis.strikes, axis.strikes.shape[0] - 1
    per_unit = (axis.atm >= 0).select(vmath.exp(-0.5 * smile[2 * axis.atm.at_least(0), 0:]), 1)
    wanted = k * per_unit
    x = wanted.at_least(strikes[0]).at_most(strikes[last])
    # Each lane keeps the ends of the last interval that starts at or below it.
    level = smile[0, 0:]
    ends = [Cell(x.like(each)) for each in (x, x + 1, level, 0, level, 0)]
    for j in span(last):
        inside = x >= strikes[j]
        candidates = strikes[j], strikes[j + 1], *(smile[2 * j + i, 0:] for i in range(4))
        for cell, value in zip(ends, candidates, strict=True):
            cell.value = inside.select(x.like(value), cell.value)
    low, high, left, leaving, right, arriving = (cell.value for cell in ends)
    inverse = 1 / (high - low)
    t, chord = (x - low) * inverse, (right - left) * inverse
    square, cube = 3 * chord - 2 * leaving - arriving, leaving + arriving - 2 * chord
    level = Cell(left + (x - low) * (leaving + t * (square + t * cube)))
    slope = Cell((leaving + t * (2 * square + 3 * t * cube)) * per_unit)
    outside = abs(wanted - x) > 0
    with when(outside.any()):
        unit = 1 / per_unit
        variance, rise = _wing(smile, axis, unit, (wanted - x) * unit)
        level.value = outside.select(vmath.log(variance), level.value)
        slope.value = outside.select(rise / variance, slope.value)
    found[at, 0, 0:], found[at, 1, 0:] = k, level.value + anchor
    found[at, 2, 0:], found[at, 3, 0:] = slope.value + anchor_slope, outside.select(x.like(1), 0)


def _black(found: View, at: Pack, shift: Pack, sign: Pack, forward: Any, strike: Pack) -> tuple[Pack, ...]:
    """The undiscounted price, the probability of exercise with the skew's part, and the deviation."""
    unshifted = vmath.exp(0.5 * found[at, 1, 0:])
    deviation = (unshifted + shift).at_least(0.01 * unshifted)
    lower = -found[at, 0, 0:] / deviation - 0.5 * deviation
    upper, bell = lower + deviation, 0.5 * vmath.exp(-0.5 * lower * lower)
    # F phi(upper) = K phi(lower), so one exponential serves both tails.
    far, near = (bell * vmath.erfcx(abs(d).at_most(1e6) * math.sqrt(0.5)) for d in (upper, lower))
    exercised = (sign * lower < 0).select(near, 1 - near)
    received = (sign * upper < 0).select(strike * far, forward - strike * far)
    skew = bell * found[at, 2, 0:] * unshifted * (sign * (1 / math.sqrt(2 * math.pi)))
    price = (sign * (received - strike * exercised)).at_least(0)
    return price, (exercised - skew).at_least(0).at_most(1), deviation


@lanewise
def _look_up_option(
    smile: View,
    axis: Any,
    options: Any,
    i: Pack,
    spots: View,
    curves: View,
    lane: Pack,
    found: View,
    at: Pack,
) -> None:
    terms, column = options.terms, lane.at_most(curves.shape[2] - LANES)
    k = terms[i, LOG_STRIKE] - spots[1, lane:] - curves[0, options.expiry[i], column:]
    _look_up(smile, axis, k, terms[i, ANCHOR], terms[i, ANCHOR_SLOPE], found, at)


@lanewise
def _price_option(
    options: Any,
    i: Pack,
    spots: View,
    curves: View,
    shifts: View,
    lane: Pack,
    found: View,
    at: Pack,
    out: View,
) -> None:
    terms, expiry, column = options.terms, options.expiry[i], lane.at_most(curves.shape[2] - LANES)
    forward = spots[0, lane:] * curves[1, expiry, column:]
    price, exercised, _ = _black(found, at, shifts[expiry], terms[i, SIGN], forward, terms[i, STRIKE])
    unit = (terms[i, DIGITAL] > 0).select(exercised, price)
    out[0, at, lane:] = unit * curves[2, expiry, column:] * terms[i, QUANTITY]
    out[1, at, lane:] = found[at, 3, 0:]


@kernel
def _value_options(
    table: np.ndarray,
    axis: Any,
    times: Any,
    options: Any,
    log_clocks: np.ndarray,
    shifts: np.ndarray,
    spots: np.ndarray,
    curves: np.ndarray,
    values: np.ndarray,
    outside: np.ndarray,
) -> None:
    smile, found = blank_rows(table.shape[2]), blank_rows(4 * _CHUNK).reshape(_CHUNK, 4, LANES)
    out = blank_rows(2 * _CHUNK * len(table)).reshape(2, _CHUNK, len(table) * LANES)
    rows, weights = np.empty((_CHUNK, 4), np.int64), np.empty((_CHUNK, 5), np.float32)
    expiry = options.expiry
    for first in range(0, len(expiry), _CHUNK):
        count = min(_CHUNK, len(expiry) - first)
        for at in range(count):
            if at == 0 or expiry[first + at] != expiry[first + at - 1]:
                _locate(times, log_clocks[expiry[first + at]], rows[at], weights[at])
        for tile in range(len(table)):
            for at in range(count):
                if at == 0 or expiry[first + at] != expiry[first + at - 1]:
                    _blend(table, tile, rows, weights, at, smile)
                _look_up_option(smile, axis, options, first + at, spots, curves, tile * LANES, found, at)
            for at in range(count):
                _price_option(options, first + at, spots, curves, shifts, tile * LANES, found, at, out)
        for at in range(count):
            row = options.row[first + at]
            for path in range(values.shape[1]):
                values[row, path] = out[0, at, path]
            for path in range(outside.shape[1]):
                outside[row, path] = out[1, at, path]


@lanewise
def _read_pack(
    smile: View,
    axis: Any,
    given: View,
    row: Pack,
    lane: Pack,
    shift: Pack,
    sign: Pack,
    found: View,
    out: View,
) -> None:
    k, at = given[0, row, lane:], row * 0
    _look_up(smile, axis, k, given[1, row, lane:], given[2, row, lane:], found, at)
    price, exercised, deviation = _black(found, at, shift, sign, 1.0, vmath.exp(k))
    for i, each in enumerate((price, exercised, deviation * deviation, found[at, 3, 0:])):
        out[i, row, lane:] = each


@kernel
def _read(
    table: np.ndarray, axis: Any, times: Any, log_clock: float, given: np.ndarray, shift: float, sign: float
) -> np.ndarray:
    out = np.empty((4, given.shape[1], given.shape[2]), np.float32)
    smile, found = blank_rows(table.shape[2]), blank_rows(4).reshape(1, 4, LANES)
    rows, weights = np.empty((1, 4), np.int64), np.empty((1, 5), np.float32)
    _locate(times, log_clock, rows[0], weights[0])
    for tile in range(len(table)):
        _blend(table, tile, rows, weights, 0, smile)
        for row in range(given.shape[1]):
            _read_pack(smile, axis, given, row, tile * LANES, shift, sign, found, out)
    return out


class Smiles:
    """Complete surfaces `vols` (path, expiry, strike) on a grid. Times are readings of a clock.

    The clock is the calendar, in years from the surfaces' date, unless a model's ladder gives its `times`.
    """

    def __init__(self, vols: np.ndarray, grid: Grid, times: ExpiryAxis | None = None) -> None:
        self._count, self._times = len(vols), times or _calendar_axis(grid)
        self._axis = _strike_axis(tuple(grid.arrays[1][0].tolist()), grid.arrays[2], noisy=times is None)
        scales = (np.log(grid.arrays[0]) - self._times.knots).astype(np.float32)
        self._table = _table(
            np.ascontiguousarray(vols, np.float32).reshape(len(vols), -1), scales, self._axis
        )

    def read(
        self, clock: float, log_strikes: Any, sign: float = 1.0, anchor: Any = (0, 0), shift: float = 0.0
    ) -> np.ndarray:
        """At ln(strike / forward), shaped (path,) or (strike, path), for a call (sign 1) or a put (-1):

        the undiscounted price per unit of forward, the probability of exercise, the total variance, and 1
        beyond the grid's strikes. `anchor` is as in `Options`, and `shift` adds to the deviation.
        """
        shape = np.shape(log_strikes)[:-1]
        given = np.zeros((3, math.prod(shape), padded(self._count)), np.float32)
        for rows, each in zip(given, (log_strikes, *anchor), strict=True):
            rows[:, : self._count] = each
        found = _read(self._table, self._axis, self._times, math.log(clock), given, shift, sign)
        return found[..., : self._count].astype(float).reshape(4, *shape, -1)

    def value(
        self,
        options: Options,
        clocks: np.ndarray,
        shifts: np.ndarray,
        spots: np.ndarray,
        curves: np.ndarray,
        values: np.ndarray,
        outside: np.ndarray,
    ) -> None:
        """Write the options' rows of `values` and, unless it has no columns, `outside`.

        `clocks` and `shifts` are by expiry. `spots` (2, padded paths) holds the spot and its logarithm
        relative to the options' reference. `curves` (3, expiry, LANES or padded paths) holds the log growth,
        the growth and the discount factor.
        """
        fixed = self._table, self._axis, self._times, options
        _value_options(*fixed, np.log(clocks), shifts.astype(np.float32), spots, curves, values, outside)

    def log_contract(self, clock: float) -> tuple[np.ndarray, np.ndarray]:
        """The fair total variance -2 E ln(spot / forward), and the share of it from beyond the strikes."""
        unit = np.sqrt(self.read(clock, 0.0)[2])
        total, outside = np.zeros((2, self._count))
        for sign in (-1.0, 1.0):
            log_strikes = sign * np.minimum(_DEPTHS[:, None] * unit, 60)
            prices, _, _, beyond = self.read(clock, log_strikes, sign)
            terms = prices * np.exp(-log_strikes) * _WIDTHS[:, None]
            total, outside = total + sum(terms), outside + sum(terms * beyond)
        return 2 * unit * total, outside / total
