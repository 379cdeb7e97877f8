"""Paths under Dupire's local vol of an SSVI surface.

Time runs in theta, the ATM total variance. A step's log return is a Z + b Z^2 less its exact compensator. The
local variance at the middle of the step, on both sides of a path, sets a and b so that the return's variance
and skew are right to second order. At theta = 0 the local vol is singular, so the first step draws from the
surface's own distribution.
"""

import math
from typing import Any

import numpy as np

from simcal.kernels import vmath
from simcal.kernels.jit import kernel
from simcal.kernels.simd import I64, Cell, Pack, View, blank_rows, lanewise, span, when
from simcal.models.dynamics import Dynamics, curve_integral, lanes_of
from simcal.models.local_vol.ssvi import curvature, local_rate, smile, smile_terms
from simcal.models.process import keep_log_spot

# A state's rows are the log spot and these, with the curve's pieces from _CURVE on. The surface stays as it
# was fitted, so a path keeps its log moneyness on it, its years since the fit, and theta there.
_MONEYNESS, _AGE, _THETA, _ETA, _RHO, _GAMMA, _CURVE = range(1, 8)
_TOGETHER = 4  # a step waits on the one before, so several tiles take turns
_ITERATIONS = 5
_LONG = 0.008  # years. A longer step is taken in two halves, with the second driver as their bridge.
_HALF = math.sqrt(0.5)
_TINY = 1e-14


def _curve_total(state: View, tile: Pack, edges: View, start: Pack, length: Pack) -> Pack:
    """Integrate each path's own curve over `length` years from `start`."""
    return curve_integral(lambda piece: state[tile, piece + _CURVE, 0:], edges, start, length)


def _shape(state: View, tile: Pack) -> list[Pack]:
    return [state[tile, row, 0:] for row in (_ETA, _RHO, _GAMMA)]


def _quantile(z: Pack, theta: Pack, eta: Pack, rho: Pack, gamma: Pack) -> Pack:
    """Find the log moneyness at `theta` that has the normal z's probability, by Newton on the log tail."""
    phi, side = curvature(theta, eta, rho, gamma)[0], (z < 0).select(z.like(-1), 1)
    wanted, k = vmath.normal_cdf(-abs(z)), Cell(z * theta.sqrt() - 0.5 * theta)
    for _ in range(2):
        w = theta * smile(phi * k.value, rho)[0]
        k.value = z * w.sqrt() - 0.5 * w
    for _ in span(Pack(z.builder, I64(_ITERATIONS))):
        f, slope, g = smile_terms(k.value, theta, phi, rho)
        deviation = (theta * f).sqrt()
        y = k.value / deviation + 0.5 * deviation
        bell = vmath.exp(-0.5 * y * y) * (1 / math.sqrt(2 * math.pi)) / deviation
        tail = vmath.normal_cdf(-side * y) - side * bell * 0.5 * theta * phi * slope
        change = side * vmath.log(tail / wanted) * tail / (bell * g)
        k.value += change.at_most(deviation).at_least(-deviation)
    return k.value


@lanewise
def _step(state: View, tile: Pack, edges: View, length: Pack, normals: View, i: Pack, mix: Any) -> None:
    """Move a tile by one step, whose normal is the two drivers weighted by `mix`."""
    k, age, theta = (state[tile, row, 0:] for row in (_MONEYNESS, _AGE, _THETA))
    eta, rho, gamma = _shape(state, tile)
    gained = _curve_total(state, tile, edges, age, length).at_least(_TINY)
    middle = theta + 0.5 * gained
    phi, fall = curvature(middle, eta, rho, gamma)
    here = gained * local_rate(k, middle, phi, fall, rho)
    reach = (0.5 * here).sqrt()
    down, up = (
        gained * local_rate(k - 0.25 * here + side, middle, phi, fall, rho) for side in (-reach, reach)
    )
    variance = 0.5 * (down + up)
    # exp(b Z^2) has a mean only for b < 1/2.
    b = ((up - down) / (8 * reach)).at_most(0.2)
    b = b.at_most(0.5 * variance.sqrt()).at_least(-0.5 * variance.sqrt())
    a2 = (variance - 2 * b * b) / (1 + 2 * b).at_least(0.5)
    z = normals[0, tile, i, 0:] * mix[0] + normals[1, tile, i, 0:] * mix[1]
    move = Cell(z * (a2.sqrt() + b * z) + 0.5 * (vmath.log1p(-2 * b) - a2 / (1 - 2 * b)))
    with when(theta.equals(0).any()):
        move.value = theta.equals(0).select(_quantile(z, gained, eta, rho, gamma), move.value)
    state[tile, 0, 0:] += move.value
    state[tile, _MONEYNESS, 0:], state[tile, _AGE, 0:] = k + move.value, age + length
    state[tile, _THETA, 0:] = theta + gained


@kernel
def _advance(
    state: np.ndarray, edges: np.ndarray, lengths: np.ndarray, normals: np.ndarray, record: np.ndarray
) -> None:
    for first in range(0, len(state), _TOGETHER):
        for i in range(len(lengths)):
            parts = 2 if lengths[i] > _LONG else 1
            for part in range(parts):
                mix = (_HALF, _HALF * (1 - 2 * part)) if parts == 2 else (1.0, 0.0)
                for tile in range(first, min(first + _TOGETHER, len(state))):
                    _step(state, tile, edges, np.float32(lengths[i] / parts), normals, i, mix)
                    keep_log_spot(state, record, tile, i)


@lanewise
def _fill_features(state: View, tile: Pack, edges: View, horizon: Pack, out: View) -> None:
    k, age, theta = (state[tile, row, 0:] for row in (_MONEYNESS, _AGE, _THETA))
    eta, rho, gamma = _shape(state, tile)
    gained = _curve_total(state, tile, edges, age, horizon).at_least(_TINY)
    middle = theta + 0.5 * gained
    phi, fall = curvature(middle, eta, rho, gamma)
    reach = (0.5 * gained * local_rate(k, middle, phi, fall, rho)).sqrt()
    down, up = (local_rate(k + side, middle, phi, fall, rho) for side in (-reach, reach))
    out[0, tile, 0:], out[1, tile, 0:] = 0.5 * (down + up) * gained / horizon, (up - down) / (up + down)
    out[2, tile, 0:], out[3, tile, 0:] = phi * middle.sqrt(), rho


@kernel
def _features(state: np.ndarray, edges: np.ndarray, horizon: float) -> np.ndarray:
    """Compute the mean variance, the local skew, the smile's curvature and rho, as (4, tile, LANES)."""
    out = blank_rows(4 * len(state)).reshape(4, len(state), -1)
    for tile in range(len(state)):
        _fill_features(state, tile, edges, horizon, out)
    return out


def starting_state(xi: np.ndarray, eta: np.ndarray, rho: np.ndarray, gamma: np.ndarray) -> np.ndarray:
    """Make the state of paths that are at the money on the day of their fit.

    `xi` is (path, piece), and the others are (path,).
    """
    moneyness = age = theta = np.zeros(len(xi))
    return lanes_of(np.column_stack([moneyness, age, theta, eta, rho, gamma, xi]))


class LocalVolDynamics(Dynamics):
    def __init__(self, pieces: tuple[float, ...]) -> None:
        self._edges = np.array([0, *pieces[:-1], 1e30], np.float32)  # the last piece goes on for ever

    def advance(self, state: np.ndarray, times: np.ndarray, normals: np.ndarray, record: np.ndarray) -> None:
        _advance(state, self._edges, np.diff(times).astype(np.float32), normals, record)

    def mean_variance(self, state: np.ndarray, time: float, horizon: float) -> np.ndarray:
        """Estimate each path's mean variance over `horizon`.

        The estimate is the local variance halfway there, averaged over where the path may be.
        """
        return _features(state, self._edges, np.float32(max(horizon, 1e-6)))[0]

    def shape(self, state: np.ndarray, time: float, horizon: float) -> list[np.ndarray]:
        return list(_features(state, self._edges, np.float32(max(horizon, 1e-6)))[1:])
