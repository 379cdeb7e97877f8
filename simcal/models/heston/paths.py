"""Andersen's quadratic-exponential scheme with martingale correction ("Efficient simulation of the Heston
stochastic volatility model", 2008), arranged so that float32 holds up as sigma goes to 0."""

import math

import numpy as np

from simcal.kernels import vmath
from simcal.kernels.jit import kernel
from simcal.kernels.simd import Cell, Pack, View, lanewise, when
from simcal.models.process import keep_log_spot

ROWS = 2  # of a state: log spot, variance


@kernel
def step_table(params: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The constants of each step between `times`."""
    _, kappa, theta, sigma, rho = params
    sigma = max(sigma, 1e-7)
    table = np.empty((len(times) - 1, 8), np.float32)
    for i, row in enumerate(table):
        dt = times[i + 1] - times[i]
        pull = -math.expm1(-kappa * dt)
        spread = sigma * sigma * (pull / kappa if kappa > 0 else dt)
        row[0], row[1], row[2], row[3] = pull, theta, spread * (1 - pull), 0.5 * spread * theta * pull
        row[4] = rho / sigma * (1 + 0.5 * kappa * dt) - 0.25 * rho * rho * dt
        row[5], row[6], row[7] = 0.5 * dt * (1 - rho * rho), rho, math.sqrt(1 - rho * rho)
    return table


@lanewise
def _step(
    state: View, table: View, spot_normals: View, own_normals: View, tile: Pack, i: Pack, draw: Pack
) -> None:
    pull, theta, per_variance, base, loading, half_step, rho, rest = (table[i, j] for j in range(8))
    v, whole, own = state[tile, 1, 0:], spot_normals[tile, draw, 0:], own_normals[tile, draw, 0:]
    z, across = rho * whole + rest * own, rest * whole - rho * own
    mean, spread = (v + (theta - v) * pull).at_least(1e-18), v * per_variance + base
    psi = spread / (mean * mean)
    half_psi = 0.5 * psi.at_most(1.5)
    stay = (1 - half_psi).sqrt()
    q = half_psi / (1 + stay)
    # E exp(a v) is finite only for small a. Above half that limit, the rest of a's variance becomes Gaussian.
    a = Cell(v.like(loading))
    with when((a.value * mean * q > 0.25).any()):
        a.value = (a.value * mean * q > 0.25).select(0.25 / (mean * q), a.value)
    cross, scaled = (q * stay).sqrt(), a.value * mean
    change = Cell(mean * (2 * cross * z + q * (z * z - 1)))
    new = Cell(mean * (stay + z * (2 * cross + q * z)).at_least(0))
    u = scaled * q
    inside, outside = Cell(-2 * u), Cell(2 * scaled * u * stay / (1 - 2 * u) - u)
    weight = Cell(v.like(-0.5))
    wide = psi > 1.5
    with when(wide.any()):
        alive = 2 / (psi + 1)
        size = mean / alive
        capped = v.like(loading).at_most(0.5 / size)
        drawn = (size * vmath.log(alive / vmath.normal_cdf(-z))).at_least(0)
        for cell, value in (
            (a, capped),
            (new, drawn),
            (change, drawn - mean),
            (inside, capped * mean / (1 - capped * size)),
            (outside, -capped * mean),
            (weight, v.like(1)),
        ):
            cell.value = wide.select(value, cell.value)
    log_mean = outside.value + weight.value * vmath.log1p(inside.value)
    gaussian = half_step * (v + new.value) + (loading - a.value) * (loading + a.value) * spread
    state[tile, 0, 0:] += a.value * change.value - log_mean - 0.5 * gaussian + gaussian.sqrt() * across
    state[tile, 1, 0:] = new.value


@kernel
def advance(
    state: np.ndarray,
    table: np.ndarray,
    spot_normals: np.ndarray,
    own_normals: np.ndarray,
    skipped: int,
    record: np.ndarray,
) -> None:
    """Take one step per row of `table`. See `Process.advance`."""
    # A step waits on the one before, so several tiles take turns.
    for first in range(0, len(state), 4):
        for i in range(len(table)):
            for tile in range(first, min(first + 4, len(state))):
                _step(state, table, spot_normals, own_normals, tile, i, skipped + i)
                keep_log_spot(state, record, tile, i)
