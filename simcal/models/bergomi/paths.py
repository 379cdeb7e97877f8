"""Paths of one Bergomi model, at a cost per step that does not grow with the path's length.

The kernel is a sum of exponentials. Each factor is the Brownian motion filtered by one of them, given the
steps' increments (after Roemer, "Hybrid multifactor scheme for stochastic Volterra equations", 2022). A
step's variance comes from the factors' mean over the step. It is normalised by the scheme's own covariance,
so its mean is the forward variance exactly.

A state's rows are the log spot and the factors.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from simcal.kernels import vmath
from simcal.kernels.jit import helper, kernel
from simcal.kernels.simd import Cell, Pack, View, blank_rows, lanewise, span
from simcal.lazy import lazy
from simcal.models.bergomi import scheme, volterra
from simcal.models.bergomi.scheme import CONSTANTS
from simcal.models.dynamics import Dynamics
from simcal.models.process import keep_log_spot

_TOGETHER = 4  # tiles that are stepped at once
_CHECKPOINT = 32  # steps between stored covariances
_CELL_GROWTH = 0.3  # of ln(lag + step), over each cell of a forward variance integral


class Factors(NamedTuple):
    """eta Y is the weighted sum of the factors."""

    rates: np.ndarray
    weights: np.ndarray
    shape: np.ndarray
    """eta, rho, hurst and beta."""
    step: float
    """The length of step that the rates suit."""

    @staticmethod
    @functools.lru_cache(2**12)
    def of(shape: tuple[float, ...], step: float) -> Factors:
        eta, _, hurst, beta = shape
        rates, weights = volterra.exponentials(hurst, beta, step)
        return Factors(rates, eta * weights, np.array(shape), step)

    def usual_covariance(self, time: float) -> np.ndarray:
        """Return the factors' covariance after even steps from day 0 to `time`."""
        count, covariance = math.ceil(time / self.step), np.zeros((len(self.rates),) * 2)
        _propagate(covariance, self, np.full(count, time / count))
        return covariance

    def bend(self, covariance: np.ndarray, lags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the matrix and bias that turn a state into ln(forward variance / day 0's) at `lags`."""
        loadings = self.weights[:, None] * np.exp(-self.rates[:, None] * lags)
        spreads = (np.einsum("kj,jl->kl", covariance, loadings) * loadings).sum(axis=0)
        return np.vstack([0 * lags, loadings]), -0.5 * spreads


class BergomiDynamics(Dynamics):
    """One model's steps. States are taken to have come along `times`, with `covariance` at the first."""

    def __init__(self, model: Any, factors: Factors, times: np.ndarray, covariance: np.ndarray) -> None:
        self.curve, self.factors, self._times = model.curve, factors, times
        self._first_covariance = covariance

    @lazy
    def _propagated(self) -> tuple[list[np.ndarray], np.ndarray]:
        """The covariance at each checkpoint, and the `steps`. A wide scenario may never step this model."""
        covariance, lengths = self._first_covariance.copy(), np.diff(self._times)
        checkpoints, spreads = [], []
        for first in range(0, len(self._times), _CHECKPOINT):
            checkpoints.append(covariance.copy())
            spreads.append(_propagate(covariance, self.factors, lengths[first : first + _CHECKPOINT]))
        return checkpoints, self._steps(self._times, np.concatenate(spreads))

    @property
    def steps(self) -> np.ndarray:
        """For each step along `times`, its length and ln(its variance) where the factors are 0."""
        return self._propagated[1]

    def _steps(self, times: np.ndarray, spreads: np.ndarray) -> np.ndarray:
        totals = np.maximum(np.diff(self.curve.integral(times)), 1e-300)
        return np.column_stack([np.diff(times), np.log(totals) - 0.5 * spreads])

    def covariance(self, time: float) -> np.ndarray:
        """Return the factors' covariance at `time`.

        Past the end of `times`, steps go on at their usual length.
        """
        step = max(int(np.searchsorted(self._times, time + 1e-9, "right")) - 1, 0)
        checkpoint, rest = step // _CHECKPOINT, max(time - self._times[step], 0)
        count = math.ceil(rest / self.factors.step - 1e-6) if step == len(self.steps) else int(rest > 1e-9)
        lengths = np.append(
            self.steps[checkpoint * _CHECKPOINT : step, 0], np.full(count, rest / max(count, 1))
        )
        covariance = self._propagated[0][checkpoint].copy()
        _propagate(covariance, self.factors, lengths)
        return covariance

    def advance(self, state: np.ndarray, times: np.ndarray, normals: np.ndarray, record: np.ndarray) -> None:
        steps = self._steps(times, _propagate(self.covariance(times[0]), self.factors, np.diff(times)))
        advance(state, steps, self.factors, normals[0], normals[1], 0, record)

    def mean_variance(self, state: np.ndarray, time: float, horizon: float) -> np.ndarray:
        reach = math.log1p(horizon / self.factors.step)
        edges = self.factors.step * np.expm1(np.linspace(0, reach, math.ceil(reach / _CELL_GROWTH) + 1))
        edges = np.union1d(edges, [end - time for end in self.curve.times[:-1] if 0 < end - time < horizon])
        shares = np.maximum(np.diff(self.curve.integral(time + edges)) / horizon, 1e-300)
        levels = np.log(shares) - 0.5 * _spreads(self.covariance(time), self.factors, edges)
        return variances(state, self.factors, edges, levels)

    def shape(self, state: np.ndarray, time: float, horizon: float) -> list[np.ndarray]:
        """Return no features: all paths share their parameters, so mean variances tell them apart."""
        return []


@helper
def _mean_decay(x: float) -> float:
    """Return the mean of exp(-t) over [0, x], which is (1 - exp(-x)) / x."""
    return -math.expm1(-x) / x if x > 0 else 1.0


@helper
def _loadings(factors: Factors, lag: float, length: float) -> np.ndarray:
    """Return the weights of today's factors in the mean of eta Y over a later period."""
    loadings = np.empty(len(factors.rates))
    for k, rate in enumerate(factors.rates):
        loadings[k] = factors.weights[k] * math.exp(-rate * lag) * _mean_decay(rate * length)
    return loadings


@helper
def _spread(covariance: np.ndarray, loadings: np.ndarray) -> float:
    """Return the variance of the factors' sum with these `loadings`."""
    total = 0.0
    for k, j in np.ndindex(covariance.shape):
        total += loadings[k] * covariance[k, j] * loadings[j]
    return total


@kernel
def _spreads(covariance: np.ndarray, factors: Factors, edges: np.ndarray) -> np.ndarray:
    """Return the variance of the expected mean of eta Y, for each period between the lags `edges`."""
    spreads = np.empty(len(edges) - 1)
    for i in range(len(spreads)):
        spreads[i] = _spread(covariance, _loadings(factors, edges[i], edges[i + 1] - edges[i]))
    return spreads


@kernel
def _propagate(covariance: np.ndarray, factors: Factors, lengths: np.ndarray) -> np.ndarray:
    """Carry the factors' covariance over steps in place. Returns each step's spread, as `_spreads` would."""
    spreads, filters = np.zeros(len(lengths)), np.empty((3, len(factors.rates)))
    for i, length in enumerate(lengths):
        for k, rate in enumerate(factors.rates):
            mean = _mean_decay(rate * length)
            filters[0, k], filters[1, k] = 1 - mean * rate * length, mean * math.sqrt(length)
            filters[2, k] = mean * factors.weights[k]
        spreads[i] = _spread(covariance, filters[2])
        for k, j in np.ndindex(covariance.shape):
            covariance[k, j] = (
                filters[0, k] * covariance[k, j] * filters[0, j] + filters[1, k] * filters[1, j]
            )
    return spreads


@lanewise
def _sum_exponentials(state: View, table: View, out: View, tile: Pack) -> None:
    total = Cell(state[tile, 0, 0:].like(0))
    for i in span(table.shape[0]):
        exponent = Cell(total.value.like(table[i, 0]))
        for k in span(table.shape[1] - 1):
            exponent.value += table[i, 1 + k] * state[tile, 1 + k, 0:]
        total.value += vmath.exp(exponent.value)
    out[tile, 0:] = total.value


@kernel
def variances(state: np.ndarray, factors: Factors, edges: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Sum exp(level + the expected mean of eta Y) over the periods, as (tile, LANES)."""
    table, out = np.empty((len(levels), state.shape[1]), np.float32), blank_rows(len(state))
    for i in range(len(levels)):
        table[i, 0] = levels[i]
        for k, loading in enumerate(_loadings(factors, edges[i], edges[i + 1] - edges[i])):
            table[i, 1 + k] = loading
    for tile in range(len(state)):
        _sum_exponentials(state, table, out, tile)
    return out


@lanewise
def _set_constants(row: View, shape: View, length: Pack) -> None:
    for i, constant in enumerate(scheme.step_constants(shape[0], shape[1], shape[2], shape[3], length)):
        row[i] = constant


@kernel
def constants(shape: np.ndarray, length: float) -> np.ndarray:
    """Evaluate `scheme.step_constants` for one model and step length, as plain numbers."""
    row = np.empty(CONSTANTS)
    _set_constants(row, shape, length)
    return row


@lanewise
def _step(
    state: View, row: View, spot_normals: View, own_normals: View, first: Pack, draw: Pack, count: Pack
) -> None:
    """Move _TOGETHER tiles, from `first` on, by one step. The last tile stands in for missing ones.

    `row` holds the step's constants, its log deviation where the factors are 0, and each factor's weight,
    decay and loading on the normal.
    """
    fixed = [row[j] for j in range(CONSTANTS)]
    tiles = [(first + j).at_most(state.shape[0] - 1) for j in range(_TOGETHER)]
    normals = [(spot_normals[tile, draw, 0:], own_normals[tile, draw, 0:]) for tile in tiles]
    drivers = [scheme.variance_normal(fixed, *pair) for pair in normals]
    exponents = [Cell(driver.like(row[CONSTANTS])) for driver in drivers]
    for k in span(count):
        factors = [state[tile, 1 + k, 0:] for tile in tiles]
        weight, decay, loading = (row[3 * k + (CONSTANTS + j)] for j in (1, 2, 3))
        for tile, factor, driver, exponent in zip(tiles, factors, drivers, exponents, strict=True):
            exponent.value += weight * factor
            state[tile, 1 + k, 0:] = decay * factor + loading * driver
    logs = [
        state[tile, 0, 0:] + scheme.log_return(fixed, vmath.exp(exponent.value), *pair)
        for tile, exponent, pair in zip(tiles, exponents, normals, strict=True)
    ]
    for tile, log in zip(tiles, logs, strict=True):
        state[tile, 0, 0:] = log


@kernel
def advance(
    state: np.ndarray,
    steps: np.ndarray,
    factors: Factors,
    spot_normals: np.ndarray,
    own_normals: np.ndarray,
    skipped: int,
    record: np.ndarray,
) -> None:
    """Take one step per row of `steps`, which is as `BergomiDynamics.steps`. See `Process.advance`."""
    count = len(factors.rates)
    table = np.empty((len(steps), CONSTANTS + 1 + 3 * count), np.float32)
    for i, row in enumerate(table):
        length = steps[i, 0]
        _set_constants(row, factors.shape, length)
        row[CONSTANTS] = 0.5 * steps[i, 1]
        for k, rate in enumerate(factors.rates):
            mean, at = _mean_decay(rate * length), CONSTANTS + 1 + 3 * k
            row[at], row[at + 1] = 0.5 * factors.weights[k] * mean, 1 - mean * rate * length
            row[at + 2] = mean * math.sqrt(length)
    for first in range(0, len(state), _TOGETHER):
        for i in range(len(steps)):
            _step(state, table[i], spot_normals, own_normals, first, skipped + i, count)
            for tile in range(first, min(first + _TOGETHER, len(state))):
                keep_log_spot(state, record, tile, i)
