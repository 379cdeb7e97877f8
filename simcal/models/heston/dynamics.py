"""Heston's inner paths, each with parameters of its own or all with the scenario's."""

import numpy as np

from simcal.kernels import vmath
from simcal.kernels.jit import kernel
from simcal.kernels.simd import LANES, Pack, View, blank_rows, lanewise, when
from simcal.models.dynamics import Dynamics, lanes_of
from simcal.models.heston.paths import CONSTANTS, quadratic_exponential, step_constants

_TOGETHER = 4  # a step waits on the one before, so several tiles take turns
_TINY = 1e-8


class HestonDynamics(Dynamics):
    """A state's rows are the log spot, the variance, kappa, theta, sigma and rho.

    If all paths `share` one model's parameters, the state needs only the first two.
    """

    def __init__(self, share: np.ndarray | None = None) -> None:
        self._shared = None if share is None else lanes_of(share[None])

    def _params(self, state: np.ndarray) -> np.ndarray:
        return state if self._shared is None else self._shared

    def advance(self, state: np.ndarray, times: np.ndarray, normals: np.ndarray, record: np.ndarray) -> None:
        _advance(state, self._params(state), np.diff(times).astype(np.float32), normals, record)

    def mean_variance(self, state: np.ndarray, time: float, horizon: float) -> np.ndarray:
        return _features(state, self._params(state), np.float32(horizon), 1)[0]

    def shape(self, state: np.ndarray, time: float, horizon: float) -> list[np.ndarray]:
        features = _features(state, self._params(state), np.float32(horizon), 4)
        # With shared parameters, the variance alone tells paths apart.
        return list(features[1:]) if self._shared is None else []


@lanewise
def _prepare(params: View, tile: Pack, length: Pack, constants: View, slot: Pack) -> None:
    kappa, theta, sigma, rho = (params[tile, row, 0:] for row in range(2, 6))
    for row, constant in enumerate(step_constants(kappa, theta, sigma, rho, length)):
        constants[slot + row, 0:] = constant


@lanewise
def _step(state: View, constants: View, slot: Pack, normals: View, tile: Pack, i: Pack, record: View) -> None:
    own = [constants[slot + row, 0:] for row in range(CONSTANTS)]
    move, state[tile, 1, 0:] = quadratic_exponential(
        own, state[tile, 1, 0:], normals[0, tile, i, 0:], normals[1, tile, i, 0:]
    )
    record[tile, i, 0:] = state[tile, 0, 0:] = state[tile, 0, 0:] + move


@kernel
def _advance(
    state: np.ndarray, params: np.ndarray, lengths: np.ndarray, normals: np.ndarray, record: np.ndarray
) -> None:
    constants = blank_rows(_TOGETHER * CONSTANTS)
    for first in range(0, len(state), _TOGETHER):
        for i in range(len(lengths)):
            for tile in range(first, min(first + _TOGETHER, len(state))):
                slot = (tile - first) * CONSTANTS
                if i == 0 or lengths[i] != lengths[i - 1]:
                    _prepare(params, min(tile, len(params) - 1), lengths[i], constants, slot)
                _step(state, constants, slot, normals, tile, i, record)


@lanewise
def _fill_features(state: View, params: View, tile: Pack, source: Pack, horizon: Pack, out: View) -> None:
    kappa, theta, sigma, rho = (params[source, row, 0:] for row in range(2, 6))
    # The mean variance is v kept + theta (1 - kept), with kept = (1 - exp(-kappa T)) / (kappa T).
    decay = (kappa * horizon).at_least(_TINY)
    kept = -vmath.expm1(-decay) / decay
    gained = (decay < 0.02).select(decay * (1 / 2 - decay * (1 / 6)), 1 - kept)
    out[0, tile, 0:] = mean = state[tile, 1, 0:] * kept + theta * gained
    with when(out.shape[0] > 1):
        # The vol of the mean variance, relative to its level, sets the smile.
        damping = 1 / (1 + 0.5 * decay)
        out[1, tile, 0:] = vmath.log(1 + sigma * damping * (horizon / mean.at_least(_TINY)).sqrt())
        out[2, tile, 0:], out[3, tile, 0:] = rho, damping


@kernel
def _features(state: np.ndarray, params: np.ndarray, horizon: float, rows: int) -> np.ndarray:
    """Compute the mean variance, and with 4 `rows` the smile's shape too, as (row, tile, LANES)."""
    out = blank_rows(rows * len(state)).reshape(rows, len(state), LANES)
    for tile in range(len(state)):
        _fill_features(state, params, tile, min(tile, len(params) - 1), horizon, out)
    return out
