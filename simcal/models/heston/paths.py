"""Andersen's quadratic-exponential scheme with martingale correction.

See "Efficient simulation of the Heston stochastic volatility model" (2008). The next variance has the exact
conditional mean and variance. With psi = variance / mean^2, it is the square of a shifted normal up to
psi = 1.5, and beyond that 0 or an exponential. The log return is `loading` times the variance's surprise,
plus an independent normal, less what makes the spot a martingale. The terms are arranged so that float32
holds up as sigma goes to 0.
"""

import numpy as np

from simcal.kernels import vmath
from simcal.kernels.jit import kernel
from simcal.kernels.simd import Cell, Pack, View, lanewise, when
from simcal.models.process import keep_log_spot

ROWS = 2  # of a state: log spot, variance
CONSTANTS = 8  # of a step


def step_constants(kappa: Pack, theta: Pack, sigma: Pack, rho: Pack, dt: Pack) -> list[Pack]:
    """Compute what `quadratic_exponential` needs for a step of length `dt`."""
    sigma, decay = sigma.at_least(1e-7), (kappa * dt).at_least(1e-20)
    pull = -vmath.expm1(-decay)
    spread, rest = sigma * sigma * dt * (pull / decay), (1 - rho * rho).at_least(0)
    loading = rho / sigma * (1 + 0.5 * decay) - 0.25 * rho * rho * dt
    per_variance, base = spread * (1 - pull), 0.5 * spread * theta * pull
    return [pull, theta, per_variance, base, loading, 0.5 * dt * rest, rho, rest.sqrt()]


@lanewise
def _fill_row(params: View, dt: Pack, row: View) -> None:
    for j, constant in enumerate(step_constants(params[1], params[2], params[3], params[4], dt)):
        row[j] = constant


@kernel
def step_table(params: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Tabulate the constants of each step between `times`."""
    table = np.empty((len(times) - 1, CONSTANTS), np.float32)
    for i in range(len(table)):
        _fill_row(params, times[i + 1] - times[i], table[i])
    return table


def quadratic_exponential(constants: list[Pack], v: Pack, whole: Pack, own: Pack) -> tuple[Pack, Pack]:
    """Take one step from the variance `v`, and return the spot's log return and the new variance.

    The normal `whole` drives the whole spot, and `own` the part of the variance that is independent of it.
    """
    pull, theta, per_variance, base, loading, half_step, rho, rest = constants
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
    # The exponential branch, where the variance survives with probability `alive`.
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
    return a.value * change.value - log_mean - 0.5 * gaussian + gaussian.sqrt() * across, new.value


@lanewise
def _step(
    state: View, table: View, spot_normals: View, own_normals: View, tile: Pack, i: Pack, draw: Pack
) -> None:
    constants, v = [table[i, j] for j in range(CONSTANTS)], state[tile, 1, 0:]
    move, v = quadratic_exponential(constants, v, spot_normals[tile, draw, 0:], own_normals[tile, draw, 0:])
    state[tile, 0, 0:] += move
    state[tile, 1, 0:] = v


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
