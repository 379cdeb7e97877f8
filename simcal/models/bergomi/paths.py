"""Bergomi paths from a sum of exponentials, at a cost per step that does not grow with the path's length.

Each factor is the Brownian motion filtered by one exponential, given the steps' increments (after Roemer,
"Hybrid multifactor scheme for stochastic Volterra equations", 2022). The variance of a step is normalised by
the scheme's own covariance, so its mean is the forward variance exactly, and the spot is an exact martingale.
What moves within a step is treated as in the Monte Carlo pricer.

A state's rows are the log spot and the factors.
"""

import math

import numpy as np

from simcal.kernels import vmath
from simcal.kernels.jit import helper, kernel
from simcal.kernels.simd import Cell, Pack, View, lanewise, span
from simcal.models.process import keep_log_spot

_TOGETHER = 4
CHECKPOINT = 32  # steps between stored covariances


@helper
def _filter(rate: float, dt: float) -> tuple[float, float]:
    """A factor's decay over a step, and its loading on the step's normal."""
    x = max(rate * dt, 1e-300)
    return math.exp(-x), -math.expm1(-x) / x * math.sqrt(dt)


@kernel
def propagate(
    covariance: np.ndarray, rates: np.ndarray, weights: np.ndarray, lengths: np.ndarray
) -> np.ndarray:
    """Carry the factors' covariance over steps in place. Returns the variance of Y before each step."""
    variances, filters = np.zeros(len(lengths)), np.empty((len(rates), 2))
    for i in range(len(lengths)):
        for k in range(len(rates)):
            filters[k, 0], filters[k, 1] = _filter(rates[k], lengths[i])
        for k in range(len(rates)):
            for j in range(len(rates)):
                variances[i] += weights[k] * covariance[k, j] * weights[j]
                covariance[k, j] = (
                    filters[k, 0] * covariance[k, j] * filters[j, 0] + filters[k, 1] * filters[j, 1]
                )
    return variances


@lanewise
def _step(
    state: View,
    table: View,
    weights: View,
    spot_normals: View,
    own_normals: View,
    first: Pack,
    i: Pack,
    draw: Pack,
) -> None:
    """For _TOGETHER tiles, which share the table's loads. The last tile stands in for missing ones."""
    level, rho, rest = (table[i, j] for j in range(3))
    tiles = [(first + j).at_most(state.shape[0] - 1) for j in range(_TOGETHER)]
    wholes, logs = ([rows[tile, at, 0:] for tile in tiles] for rows, at in ((spot_normals, draw), (state, 0)))
    drivers = [
        rho * whole + rest * own_normals[tile, draw, 0:] for tile, whole in zip(tiles, wholes, strict=True)
    ]
    exponents = [Cell(whole.like(level)) for whole in wholes]
    for k in span(weights.shape[0]):
        factors = [state[tile, 1 + k, 0:] for tile in tiles]
        weight, decay, loading = weights[k], table[i, 3 + 2 * k], table[i, 4 + 2 * k]
        for tile, factor, driver, exponent in zip(tiles, factors, drivers, exponents, strict=True):
            exponent.value += weight * factor
            state[tile, 1 + k, 0:] = decay * factor + loading * driver
    for tile, log, whole, exponent in zip(tiles, logs, wholes, exponents, strict=True):
        deviation = vmath.exp(exponent.value)
        state[tile, 0, 0:] = log + deviation * (whole - 0.5 * deviation)


@kernel
def advance(
    state: np.ndarray,
    steps: np.ndarray,
    rates: np.ndarray,
    weights: np.ndarray,
    spot_normals: np.ndarray,
    own_normals: np.ndarray,
    skipped: int,
    record: np.ndarray,
) -> None:
    """Take one step per row of `steps`: its length, log deviation at Y = 0, and correlation.

    `weights` turn the factors into half of eta Y. See `Process.advance`.
    """
    table = np.empty((len(steps), 3 + 2 * len(rates)), np.float32)
    for i in range(len(steps)):
        length, table[i, 0], table[i, 1] = steps[i, 0], steps[i, 1], steps[i, 2]
        table[i, 2] = math.sqrt(1 - steps[i, 2] ** 2)
        for k in range(len(rates)):
            table[i, 3 + 2 * k], table[i, 4 + 2 * k] = _filter(rates[k], length)
    for first in range(0, len(state), _TOGETHER):
        for i in range(len(steps)):
            _step(state, table, weights, spot_normals, own_normals, first, i, skipped + i)
            for tile in range(first, min(first + _TOGETHER, len(state))):
                keep_log_spot(state, record, tile, i)
