"""Inner Bergomi paths, each with parameters of its own. The scheme is that of `paths`."""

import functools
from typing import Any

import numpy as np

from simcal.kernels import vmath
from simcal.kernels.jit import kernel
from simcal.kernels.simd import LANES, Cell, Pack, View, blank_rows, lanewise, span
from simcal.models.bergomi import scheme, volterra
from simcal.models.bergomi.scheme import CONSTANTS
from simcal.models.dynamics import Dynamics, curve_integral, lanes_of

# After these rows of a state come each factor's rate, weight and value, the lower triangle of the factors'
# covariance, and the pieces of the curve.
_AGE, _ETA, _RHO, _HURST, _BETA, _FACTORS = range(1, 7)
# Every lane carries its covariance, so the factors are few. They follow the kernel from a day to ten years.
_RATIO, _STEP, _MEMORY = 4.5, 1 / 150, 12.0
_RATES = _RATIO ** np.arange(-2.0, 6)
_HORIZON_CUTS = np.array(
    [0, 0.03, 0.15, 0.45, 1]
)  # a mean variance is summed over these shares of its horizon


@functools.cache
def _weight_table() -> tuple[np.ndarray, np.ndarray]:
    hursts = np.linspace(0.001, 0.5, 100)
    return hursts, np.array([volterra.rough_weights(h, _RATES, _STEP, _MEMORY) / h**0.5 for h in hursts]).T


def _exponentials(
    hurst: np.ndarray, beta: np.ndarray, rough: bool, reverts: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Approximate each path's kernel by exponentials, and return their rates and weights (path, factor)."""
    if not rough:
        return beta[:, None], np.ones((len(beta), 1))
    hursts, table = _weight_table()
    # The rough kernel is a power, so scaling the rates scales the weights.
    scale = volterra.rate_scale(beta, _RATIO)[:, None]
    weights = np.column_stack([np.interp(hurst, hursts, row) for row in table])
    weights *= np.sqrt(hurst[:, None]) * scale ** (0.5 - hurst[:, None])
    rates = _RATES * scale
    return volterra.reverting(rates, weights, beta[:, None]) if reverts else (rates, weights)


def fitted_dynamics(family: Any, params: np.ndarray) -> tuple[Dynamics, np.ndarray]:
    """Return the Bergomi family's inner paths and their state, in which each path's factors are 0."""
    zeros = np.zeros(len(params))
    eta, rho, hurst, beta = (zeros + family.column(params, name) for name in ("eta", "rho", "hurst", "beta"))
    rates, weights = _exponentials(hurst, beta, "hurst" in family.names, "beta" in family.names)
    count = rates.shape[1]
    factors = np.stack([rates, eta[:, None] * weights, 0 * rates], axis=2).reshape(len(params), -1)
    covariance = np.zeros((len(params), count * (count + 1) // 2))
    curve = params[:, : family.names.index("eta")]
    state = lanes_of(np.column_stack([zeros, eta, rho, hurst, beta, factors, covariance, curve]))
    return FittedDynamics(count, family.pieces), state


class FittedDynamics(Dynamics):
    def __init__(self, factors: int, pieces: tuple[float, ...]) -> None:
        self._count, self._knots = factors, np.array([0, *pieces[:-1], np.inf], np.float32)

    def advance(self, state: np.ndarray, times: np.ndarray, normals: np.ndarray, record: np.ndarray) -> None:
        _advance(state, self._count, self._knots, np.diff(times).astype(np.float32), normals, record)

    def mean_variance(self, state: np.ndarray, time: float, horizon: float) -> np.ndarray:
        edges = (horizon * _HORIZON_CUTS).astype(np.float32)
        return _total_variance(state, self._count, self._knots, edges) / np.float32(horizon)

    def shape(self, state: np.ndarray, time: float, horizon: float) -> list[np.ndarray]:
        eta, rho, hurst, beta = (state[:, row] for row in (_ETA, _RHO, _HURST, _BETA))
        damping = 1 / (1 + np.float32(2 * horizon) * beta)
        strength = eta * (np.float32(horizon) * damping) ** hurst
        return [np.log1p(strength), rho.copy(), hurst.copy() if self._count > 1 else damping]


def _factor(state: View, k: Pack) -> list[Pack]:
    """Read factor k's rate, weight and value from the state."""
    return [state[3 * k + (_FACTORS + j), 0:] for j in range(3)]


def _covariance_row(count: Pack, k: Pack) -> Pack:
    """Return the state's row at which row k of the covariance's lower triangle begins.

    The state has `count` factors.
    """
    return 3 * count + _FACTORS + ((k * (k + 1)) >> 1)


def _expected_variance(state: View, count: Pack, knots: View, filters: View, lag: Any, length: Pack) -> Pack:
    """Return the total variance that is expected over a period that starts `lag` from now.

    With y the factors, C their covariance and w their weights in that period, it is the fitted curve's total
    times exp(w'y - w'Cw / 2).
    """
    start, curve = state[_AGE, 0:] + lag, _covariance_row(count, count)
    total = curve_integral(lambda piece: state[curve + piece, 0:], knots, start, length)
    exponent = Cell(start.like(0))
    for k in span(count):
        row, loading = _covariance_row(count, k), filters[3 * k, 0:]
        centred = Cell(_factor(state, k)[2] - 0.5 * loading * state[row + k, 0:])
        for j in span(k):
            centred.value -= filters[3 * j, 0:] * state[row + j, 0:]
        exponent.value += loading * centred.value
    return total * vmath.exp(exponent.value)


@lanewise
def _prepare(state: View, count: Pack, lag: Pack, length: Pack, filters: View) -> None:
    """Store each factor's weight in a period's variance, its decay, and its loading on the normal."""
    for k in span(count):
        rate, weight, _ = _factor(state, k)
        x = (rate * length).at_least(1e-20)
        lost = -vmath.expm1(-x)
        filters[3 * k, 0:] = weight * vmath.exp(-(rate * lag).at_most(40)) * (lost / x)
        filters[3 * k + 1, 0:], filters[3 * k + 2, 0:] = 1 - lost, lost / x * length.sqrt()


@lanewise
def _set_constants(state: View, length: Pack, constants: View) -> None:
    eta, rho, hurst, beta = (state[row, 0:] for row in (_ETA, _RHO, _HURST, _BETA))
    for i, constant in enumerate(scheme.step_constants(eta, rho, hurst, beta, eta.like(length))):
        constants[i, 0:] = constant


@lanewise
def _step(
    state: View, count: Pack, knots: View, filters: View, constants: View, length: Pack, spot: View, own: View
) -> None:
    fixed, normals = [constants[i, 0:] for i in range(CONSTANTS)], (spot[0:], own[0:])
    deviation = _expected_variance(state, count, knots, filters, 0, length).sqrt()
    state[0, 0:] += scheme.log_return(fixed, deviation, *normals)
    state[_AGE, 0:] += length
    driver = scheme.variance_normal(fixed, *normals)
    for k in span(count):
        row, decay, loading = _covariance_row(count, k), filters[3 * k + 1, 0:], filters[3 * k + 2, 0:]
        state[3 * k + (_FACTORS + 2), 0:] = decay * _factor(state, k)[2] + loading * driver
        for j in span(k + 1):
            kept = decay * filters[3 * j + 1, 0:] * state[row + j, 0:]
            state[row + j, 0:] = kept + loading * filters[3 * j + 2, 0:]


@kernel
def _advance(
    state: np.ndarray,
    count: int,
    knots: np.ndarray,
    lengths: np.ndarray,
    normals: np.ndarray,
    record: np.ndarray,
) -> None:
    filters, constants = blank_rows(3 * count), blank_rows(CONSTANTS)
    for tile in range(len(state)):
        own = state[tile]
        for i, length in enumerate(lengths):
            if i == 0 or length != lengths[i - 1]:
                _prepare(own, count, np.float32(0), length, filters)
                _set_constants(own, length, constants)
            _step(own, count, knots, filters, constants, length, normals[0, tile, i], normals[1, tile, i])
            for lane in range(LANES):
                record[tile, i, lane] = own[0, lane]


@lanewise
def _add_variance(
    state: View, count: Pack, knots: View, filters: View, lag: Pack, length: Pack, out: View
) -> None:
    out[0:] += _expected_variance(state, count, knots, filters, lag, length)


@kernel
def _total_variance(state: np.ndarray, count: int, knots: np.ndarray, edges: np.ndarray) -> np.ndarray:
    filters, out = blank_rows(3 * count), np.zeros((len(state), LANES), np.float32)
    for tile in range(len(state)):
        own = state[tile]
        for i in range(len(edges) - 1):
            length = edges[i + 1] - edges[i]
            _prepare(own, count, edges[i], length, filters)
            _add_variance(own, count, knots, filters, edges[i], length, out[tile])
    return out
