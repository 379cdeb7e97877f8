"""One time grid's Monte Carlo estimate of out-of-the-money prices, given the variance driver's normals.

Given those normals the spot is lognormal, so each path pays Black's price (Romano and Touzi, 1997). Strikes
that few paths reach are priced again with the normals shifted to the most likely way of reaching them
(Glasserman, Heidelberger and Shahabuddin, 1999).

With s the spot's deviation over a step and x the step's normal, Black's formula gets

    ln(forward) = sum of rho s (x - rho s / 2),   variance = sum of (1 - rho^2) s^2.

A payoff's "rarity" is its mean square over its squared mean: about one path in that many pays.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from simcal.kernels import vmath
from simcal.kernels.dense import BLOCK, products
from simcal.kernels.jit import helper, kernel
from simcal.kernels.simd import LANES, LANES64, Cell, Pack, View, lanewise, span

_RARE = 25.0  # the rarity above which a shift is tried
# A payoff is a F N(b d1) + c K N(d d2), with these (a, b, c, d). _LESSER pays min(spot, strike).
_CALL, _PUT, _LESSER = (1.0, 1.0, -1.0, 1.0), (-1.0, -1.0, 1.0, -1.0), (1.0, -1.0, 1.0, 1.0)


class Scheme(NamedTuple):
    """The spot's deviation over step i is exp(levels[i] + sum over j < i of matrix[j, i] x[j])."""

    matrix: np.ndarray
    blocks: np.ndarray
    """The matrix as `kernels.dense.blocked` lays it out."""
    levels: np.ndarray
    rhos: np.ndarray


@lanewise
def _simulate_tile(blocks: View, table: View, normals: View, tile: Pack, out: View) -> None:
    """Fill `out` with each path's log forward, remaining deviation, and sum of shift x normal.

    `table` is (level, rho, shift) by step.
    """
    steps, zero = normals.shape[1], normals[tile, 0, 0:].like(0)
    log_forward, remaining, moved = Cell(zero), Cell(zero), Cell(zero)
    for first in span(steps, BLOCK):
        drivers = products(blocks, first * (steps + 1), lambda j: normals[tile, j, 0:], first + BLOCK, zero)
        for j, driver in enumerate(drivers):
            level, rho, shift = (table[row, first + j] for row in range(3))
            deviation, x = vmath.exp((driver + level).at_most(8)), normals[tile, first + j, 0:]
            log_forward.value += rho * deviation * (x + shift - 0.5 * rho * deviation)
            remaining.value += (1 - rho * rho) * deviation * deviation
            moved.value += shift * x
    out[0, 0:], out[1, 0:], out[2, 0:] = log_forward.value, remaining.value.sqrt(), moved.value


@helper
def _simulate(
    scheme: Scheme, normals: np.ndarray, log_weights: np.ndarray, shift: np.ndarray, paths: np.ndarray
) -> None:
    """Fill paths (batch, 3, path) with the log forward, remaining deviation and log weight."""
    table, out, cost = np.empty((3, len(shift)), np.float32), np.empty((3, LANES), np.float32), 0.0
    for i in range(len(shift)):
        level = scheme.levels[i]
        for j in range(i):
            level += scheme.matrix[j, i] * shift[j]
        table[0, i], table[1, i], table[2, i] = level, scheme.rhos[i], shift[i]
        cost += 0.5 * shift[i] ** 2
    for batch in range(len(paths)):
        own = normals[batch]
        for first in range(0, paths.shape[2], LANES):
            _simulate_tile(scheme.blocks, table, own, first // LANES, out)
            for lane in range(LANES):
                paths[batch, 0, first + lane] = out[0, lane]
                paths[batch, 1, first + lane] = max(out[1, lane], 1e-14)
                paths[batch, 2, first + lane] = log_weights[batch, first + lane] - out[2, lane] - cost


@lanewise
def _normalise(paths: View) -> None:
    """Make the weights and the forward average exactly 1, so that put-call parity holds."""
    for row in (2, 0):
        total = Cell(paths[0, 0:].like(0))
        for i in span(paths.shape[1], LANES64):
            total.value += vmath.exp(paths[2, i:] + paths[0, i:] if row == 0 else paths[2, i:])
        correction = vmath.log(total.value.sum() / paths.shape[1])
        for i in span(paths.shape[1], LANES64):
            paths[row, i:] -= correction


@lanewise
def _add_payoffs(paths: View, log_strike: Pack, payoff: Any, scale: Pack, squares: View) -> Pack:
    """Return the paths' mean payoff over exp(scale), and add its mean square to squares[0]."""
    total, square = Cell(paths[0, 0:].like(0)), Cell(paths[0, 0:].like(0))
    for i in span(paths.shape[1], LANES64):
        log_forward, deviation, weight = paths[0, i:], paths[1, i:], paths[2, i:] - scale
        lower = (log_forward - log_strike) / deviation - 0.5 * deviation
        density, value = 0.5 * vmath.exp(weight + log_strike - 0.5 * lower * lower), 0.0
        for sign, side, d, size in (
            (*payoff[:2], lower + deviation, log_forward),
            (*payoff[2:], lower, log_strike),
        ):
            tail = density * vmath.erfcx(abs(d).at_most(1e17) * math.sqrt(0.5))
            value += sign * (side * d > 0).select(vmath.exp(weight + size) - tail, tail)
        total.value += value
        square.value += value * value
    squares[0] += square.value.sum() / paths.shape[1]
    return total.value.sum() / paths.shape[1]


@helper
def _estimate(paths: np.ndarray, log_strike: float, payoff: Any, scale: float, out: np.ndarray) -> float:
    """Fill `out` with each batch's log price, and return the payoff's rarity."""
    squares, mean = np.zeros(1), 0.0
    for batch in range(len(paths)):
        value = _add_payoffs(paths[batch], log_strike, payoff, scale, squares)
        mean += value / len(paths)
        out[batch] = math.log(max(value, 1e-300)) + scale
        if payoff[0] == payoff[2]:
            out[batch] = min(log_strike, 0.0) + math.log1p(-math.exp(out[batch] - min(log_strike, 0.0)))
    return squares[0] / len(paths) / (mean * mean) if 1e-140 < mean < 1e140 else np.inf


@helper
def _d2_and_gradient(scheme: Scheme, shift: np.ndarray, log_strike: float, gradient: np.ndarray) -> float:
    """Return Black's d2 on the path whose normals are `shift`, and fill in its `gradient`."""
    sizes, log_forward, variance = scheme.levels.copy(), 0.0, 0.0
    for i in range(len(shift)):
        sizes[i], rho = math.exp(min(sizes[i], 8.0)), scheme.rhos[i]
        log_forward += rho * sizes[i] * (shift[i] - 0.5 * rho * sizes[i])
        variance += max(1 - rho * rho, 1e-3) * sizes[i] ** 2
        later, row = sizes[i + 1 :], scheme.matrix[i, i + 1 :]
        for j in range(len(later)):
            later[j] += row[j] * shift[i]
    deviation = math.sqrt(variance)
    by_variance = -((log_forward - log_strike) / variance + 0.5)
    for i in range(len(shift) - 1, -1, -1):
        size, rho = sizes[i], scheme.rhos[i]
        total = rho * size
        for j in range(i + 1, len(shift)):
            total += scheme.matrix[i, j] * sizes[j]
        gradient[i] = total / deviation
        sizes[i] = size * (rho * (shift[i] - rho * size) + by_variance * max(1 - rho * rho, 1e-3) * size)
    return (log_forward - log_strike) / deviation - 0.5 * deviation


@helper
def _most_likely_shift(scheme: Scheme, shift: np.ndarray, log_strike: float) -> float:
    """Move `shift` to minimise |shift|^2 + d2^2 by damped Gauss-Newton steps, and return the minimum."""
    gradient, direction, trial = np.empty(len(shift)), np.zeros(len(shift)), shift.copy()
    best, length = np.inf, 1.0
    for _ in range(150):
        d2 = _d2_and_gradient(scheme, trial, log_strike, gradient)
        cost, along, steepness = d2 * d2, 0.0, 1.0
        for i in range(len(shift)):
            cost, along = cost + trial[i] ** 2, along + gradient[i] * trial[i]
            steepness += gradient[i] ** 2
        if cost < best:
            gain, best, length = best - cost, cost, min(2 * length, 1.0)
            for i in range(len(shift)):
                shift[i], direction[i] = trial[i], gradient[i] * (along - d2) / steepness - trial[i]
            if gain < 0.02 * length:
                break
        else:
            length *= 0.3
            if length < 1e-4:
                break
        for i in range(len(shift)):
            trial[i] = shift[i] + length * direction[i]
    return best


@kernel
def log_prices(scheme: Scheme, normals: np.ndarray, log_weights: np.ndarray, log_strikes: np.ndarray) -> Any:
    """Estimate log prices (strike, batch) and each strike's rarity.

    The normals are shaped (batch, tile, step, LANES).

    `log_strikes` are in increasing order.
    """
    (batches, count), steps = log_weights.shape, len(scheme.levels)
    plain, shifted = np.empty((batches, 3, count)), np.empty((batches, 3, count // 4))
    _simulate(scheme, normals, log_weights, np.zeros(steps), plain)
    for batch in range(batches):
        _normalise(plain[batch])
    out, rarities = np.empty((len(log_strikes), batches)), np.empty(len(log_strikes))
    second, puts = np.empty(batches), np.searchsorted(log_strikes, 0.0)
    for start, stop, way in ((puts - 1, -1, -1), (puts, len(log_strikes), 1)):
        shift, used, rarity = np.zeros(steps), np.full(steps, np.inf), 0.0
        for i in range(start, stop, way):
            k, payoff = log_strikes[i], _CALL if way > 0 else _PUT
            # Once hardly any path reaches a strike, none reaches the next.
            if rarity < 0.1 * batches * count:
                rarity = _estimate(plain, k, payoff, 0.0, out[i])
                if out[i, 0] > min(k, 0.0) - 0.3:  # near its upper bound, what a price lacks is the rare part
                    payoff = _LESSER
                    rarity = _estimate(plain, k, payoff, 0.0, out[i])
            else:
                rarity = np.inf
            rarities[i] = rarity
            if rarity < _RARE:
                continue
            scale, apart = k - 0.5 * _most_likely_shift(scheme, shift, k), 0.0
            for j in range(steps):
                apart += (shift[j] - used[j]) ** 2
            if apart > 0.25:
                used = shift.copy()
                _simulate(scheme, normals, log_weights, shift, shifted)
            tried = 4 * _estimate(shifted, k, payoff, scale, second)
            if tried < rarity or rarity > 0.1 * batches * count:
                rarities[i] = tried
                for batch in range(batches):
                    out[i, batch] = second[batch]
    return out, rarities
