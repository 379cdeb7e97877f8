"""Reads European prices from each node's own smiles, in float32 vector kernels.

Log total variance is interpolated by cubics: between expiries at fixed grid strikes, in the logarithm of a
clock, and then across strikes. Before the first expiry, variance is proportional to the clock. Beyond the
strikes, total variance keeps its slope and curvature at first and ends up linear and not falling, as Lee's
moment formula has it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from simcal.kernels import vmath
from simcal.kernels.dense import gather
from simcal.kernels.jit import helper, kernel
from simcal.kernels.simd import LANES, Cell, Pack, View, blank_rows, lanewise, padded, span, when
from simcal.lazy import lazy
from simcal.market.grid import Grid

_REACH, _MOST_BEND = 0.8, 0.2
"""A wing keeps bending for 0.8 standard deviations, by at most 0.2 of its slope at the edge, since models'
wings soon straighten. tests/pricing/test_vanillas.py checks prices beyond a grid's strikes."""
_STEEPEST = 1.0
"""A wing's greatest slope, in total variance per log strike. From 2 on, the log contract is infinite."""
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


class _StrikeViews(Protocol):
    """Describes a `_StrikeAxis` as a lanewise function sees it."""

    strikes: View
    atm: Pack
    firsts: View
    stencils: View
    wings: View
    bends: View


class ExpiryAxis(NamedTuple):
    """Holds the cubics in the log clock between the expiries of a table."""

    log_clocks: np.ndarray
    rows: np.ndarray
    """(expiry, 4): the rows that make the cubic from this expiry to the next."""
    powers: np.ndarray
    """(expiry, 4, 4): each row's weight, as a polynomial in the log clock since that expiry."""

    @classmethod
    def through(cls, clocks: np.ndarray, kinks: Sequence[int] = (), ends: Sequence[int] = ()) -> ExpiryAxis:
        """Fit the cubics. None reaches across a row among `kinks`, nor forwards across one among `ends`."""
        log_clocks, count = np.log(clocks), len(clocks)
        logs, rows, sizes = log_clocks.tolist(), np.full((count, 4), count - 1), np.ones(count, int)
        for i in range(count - 1):
            low = max([0, *(kink for kink in kinks if kink <= i)])
            high = min([count - 1, *(end for end in (*kinks, *ends) if end > i)])
            # On uneven expiries a cubic swings: leave out an outer one that is close to the next inwards.
            chosen = [
                j
                for j in range(max(min(i - 1, high - 3), low), high + 1)[:4]
                if j in (i, i + 1)
                or abs(logs[j] - logs[j + 1 if j < i else j - 1]) > 0.2 * (logs[i + 1] - logs[i])
            ]
            rows[i], sizes[i] = (chosen * 2)[:4], len(chosen)
        is_used = np.maximum.outer(np.arange(4), np.arange(4)) < sizes[:, None, None]
        terms = (log_clocks[rows] - log_clocks[:, None])[..., None] ** np.arange(4)
        powers = np.linalg.inv(np.where(is_used, terms, np.eye(4))).swapaxes(1, 2) * is_used
        return cls(log_clocks, rows, np.ascontiguousarray(powers))


class _Table(NamedTuple):
    logs: np.ndarray
    """(tile, expiry, 2 x strike, LANES): ln(total variance / clock) and its slope, at each strike in turn."""
    strikes: _StrikeAxis
    expiries: ExpiryAxis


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
def _tabulate(vols: View, first: Pack, scale: Pack, axis: _StrikeViews, smile: View) -> None:
    """Write ln(total variance / clock) at strike j to smile[2 j], and its slope to smile[2 j + 1]."""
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
def _tabulated(vols: np.ndarray, scales: np.ndarray, axis: _StrikeAxis) -> np.ndarray:
    """Return `_Table.logs` for `vols` (path, expiry x strike)."""
    tiles, count = (len(vols) + LANES - 1) // LANES, len(axis.strikes)
    table = blank_rows(2 * tiles * vols.shape[1]).reshape(tiles, len(scales), 2 * count, LANES)
    lanes = blank_rows(vols.shape[1])
    for tile in range(tiles):
        gather(vols, tile * LANES, lanes)
        for expiry in range(len(scales)):
            _tabulate(lanes, expiry * count, scales[expiry], axis, table[tile, expiry])
    return table


@helper
def locate(times: ExpiryAxis, log_clock: float, rows: np.ndarray, weights: np.ndarray, at: int) -> None:
    """Note `at` a place the four rows that make the smile at a time, their weights, and the log clock."""
    below = max(int(np.searchsorted(times.log_clocks, log_clock, side="right")) - 1, 0)
    t, powers = max(log_clock - times.log_clocks[below], 0.0), times.powers
    for i in range(4):
        weight = powers[below, i, 3]
        for power in (2, 1, 0):
            weight = weight * t + powers[below, i, power]
        rows[at, i], weights[at, i] = times.rows[below, i], weight
    weights[at, 4] = log_clock


@lanewise
def blend(
    logs: View, axis: _StrikeViews, tile: Pack, rows: View, weights: View, at: Pack, smile: View
) -> None:
    """Write a tile's smile at a located time. Its last row is the factor from log strikes to the grid's."""
    sources, log_clock = [(rows[at, i], weights[at, i]) for i in range(4)], weights[at, 4]
    for j in span(logs.shape[2], 2):
        for row, start in ((j, log_clock), (j + 1, 0.0)):
            smile[row, 0:] = sum((weight * logs[tile, i, row, 0:] for i, weight in sources), start)
    per_deviation = vmath.exp(-0.5 * smile[2 * axis.atm.at_least(0), 0:])
    smile[logs.shape[2], 0:] = (axis.atm >= 0).select(per_deviation, 1)


def _wing(smile: View, axis: _StrikeViews, unit: Pack, beyond: Pack) -> tuple[Pack, Pack]:
    """Return the total variance and its slope, `beyond` the first or last strike."""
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


def look_up(smile: View, axis: _StrikeViews, k: Pack, anchor: Sequence[Pack], found: View, at: Pack) -> None:
    """Write to found[at]: k, the log total variance there, its slope in k, and 1 beyond the strikes."""
    strikes, last = axis.strikes, axis.strikes.shape[0] - 1
    per_unit = smile[smile.shape[0] - 1, 0:]
    wanted = k * per_unit
    x = wanted.at_least(strikes[0]).at_most(strikes[last])
    # Each lane keeps the ends of the last interval that starts at or below it.
    ends = [Cell(x.like(each)) for each in (x, x + 1, smile[0, 0:], 0, smile[0, 0:], 0)]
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
    found[at, 0, 0:], found[at, 1, 0:] = k, level.value + anchor[0]
    found[at, 2, 0:], found[at, 3, 0:] = slope.value + anchor[1], outside.select(x.like(1), 0)


def black(
    found: View, at: Pack, shift: Pack, sign: Pack, forward: Pack | float, strike: Pack
) -> tuple[Pack, ...]:
    """Return the undiscounted price, the probability of exercise with the skew's part, and the deviation."""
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
def _read_pack(
    smile: View,
    axis: _StrikeViews,
    given: View,
    row: Pack,
    lane: Pack,
    shift: Pack,
    sign: Pack,
    found: View,
    out: View,
) -> None:
    k, at = given[0, row, lane:], row * 0
    look_up(smile, axis, k, (given[1, row, lane:], given[2, row, lane:]), found, at)
    price, exercised, deviation = black(found, at, shift, sign, 1.0, vmath.exp(k))
    for i, each in enumerate((price, exercised, deviation * deviation, found[at, 3, 0:])):
        out[i, row, lane:] = each


@kernel
def _read(table: _Table, log_clock: float, given: np.ndarray, shift: float, sign: float) -> np.ndarray:
    out = np.empty((4, given.shape[1], given.shape[2]), np.float32)
    smile, found = blank_rows(table.logs.shape[2] + 1), blank_rows(4).reshape(1, 4, LANES)
    rows, weights = np.empty((1, 4), np.int64), np.empty((1, 5), np.float32)
    locate(table.expiries, log_clock, rows, weights, 0)
    for tile in range(len(table.logs)):
        blend(table.logs, table.strikes, tile, rows, weights, 0, smile)
        for row in range(given.shape[1]):
            _read_pack(smile, table.strikes, given, row, tile * LANES, shift, sign, found, out)
    return out


def path_sums(rows: np.ndarray) -> np.ndarray:
    """Sum over the first axis, in one order whatever the number of paths."""
    return np.cumsum(rows, axis=0)[-1]


class Smiles:
    """Holds complete surfaces on a grid, in `bands` (path, expiry, strike). Times are readings of a clock.

    The clock is the calendar, in years from the surfaces' date, unless a `SmileGrid` gives its `times`.
    """

    def __init__(self, bands: Sequence[np.ndarray], grid: Grid, times: ExpiryAxis | None = None) -> None:
        self._bands, self._count, self._expiries = bands, len(bands[0]), times or _calendar_axis(grid)
        self._strikes = _strike_axis(tuple(grid.arrays[1][0].tolist()), grid.arrays[2], noisy=times is None)
        self._scales = (np.log(grid.arrays[0]) - self._expiries.log_clocks).astype(np.float32)
        self._is_read = False

    def _table_of(self, bands: Sequence[np.ndarray], scales: np.ndarray, expiries: ExpiryAxis) -> _Table:
        vols = np.concatenate(bands, axis=1) if len(bands) > 1 else bands[0]
        flat = np.ascontiguousarray(vols, np.float32).reshape(self._count, -1)
        return _Table(_tabulated(flat, scales, self._strikes), self._strikes, expiries)

    @lazy
    def table(self) -> _Table:
        self._is_read = True
        return self._table_of(self._bands, self._scales, self._expiries)

    def _table_around(self, log_clock: float) -> _Table:
        """Return a table. The first read may be the only one, so it gets just the expiries that it needs."""
        if self._is_read:
            return self.table
        self._is_read, axis = True, self._expiries
        below = max(int(axis.log_clocks.searchsorted(log_clock, "right")) - 1, 0)
        rows, places = np.unique(axis.rows[below], return_inverse=True)
        smiles = [band[:, i, None] for band in self._bands for i in range(band.shape[1])]
        own = axis._replace(rows=np.tile(places, (len(axis.rows), 1)))
        return self._table_of([smiles[row] for row in rows], self._scales[rows], own)

    def read(
        self,
        clock: float,
        log_strikes: ArrayLike,
        sign: float = 1.0,
        anchor: Sequence[ArrayLike] = (0, 0),
        shift: float = 0.0,
    ) -> np.ndarray:
        """Read a call (sign 1) or a put (-1) at ln(strike / forward), shaped (path,) or (strike, path).

        The rows are the undiscounted price per unit of forward, the probability of exercise, the total
        variance, and 1 beyond the grid's strikes. `anchor` adds to the log variance and its slope, and
        `shift` to the deviation.
        """
        shape = np.shape(log_strikes)[:-1]
        given = np.zeros((3, math.prod(shape), padded(self._count)), np.float32)
        for rows, each in zip(given, (log_strikes, *anchor), strict=True):
            rows[:, : self._count] = each
        log_clock = math.log(clock)
        found = _read(self._table_around(log_clock), log_clock, given, float(shift), float(sign))
        return found[..., : self._count].astype(float).reshape(4, *shape, -1)

    def vols_on(self, grid: Grid) -> np.ndarray:
        """Return the vols (path, expiry, strike) on a z grid. The clock must be the calendar."""
        z, smiles = np.array(grid.strikes)[:, None], []
        for expiry in grid.expiries:
            at_the_money = self.read(expiry, 0.0)[2]
            smiles.append(self.read(expiry, z * np.sqrt(at_the_money))[2] / expiry)
        return np.sqrt(smiles).transpose(2, 0, 1).astype(np.float32, "C")

    def _strip(self, clock: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return log strikes, their terms of the log contract, and 1 beyond the grid: each (strike, path)."""
        unit, parts = np.sqrt(self.read(clock, 0.0)[2]), []
        for sign in (-1.0, 1.0):
            k = sign * np.minimum(_DEPTHS[:, None] * unit, 60)
            prices, _, _, beyond = self.read(clock, k, sign)
            parts.append((k, 2 * unit * prices * np.exp(-k) * _WIDTHS[:, None], beyond))
        return tuple(np.concatenate(parts, axis=1))

    def log_contract(self, clock: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the fair total variance -2 E ln(spot / forward), and its share from beyond the strikes."""
        _, terms, beyond = self._strip(clock)
        return path_sums(terms), path_sums(terms * beyond) / path_sums(terms)

    def squared_return_share(self, clock: float) -> np.ndarray:
        """Return E ln(spot / forward)^2 over the fair total variance."""
        k, terms, _ = self._strip(clock)
        return path_sums(terms * (1 - k)) / path_sums(terms)
