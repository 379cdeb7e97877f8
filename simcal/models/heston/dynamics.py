"""Heston's inner paths, each with parameters of its own or all with the scenario's."""

from __future__ import annotations

import copy

import numpy as np

from simcal.kernels import vmath
from simcal.kernels.jit import helper, kernel
from simcal.kernels.simd import LANES, Pack, View, blank_rows, lanewise, span, when
from simcal.models.dynamics import Dynamics, lanes_of
from simcal.models.heston.paths import CONSTANTS, ROWS, quadratic_exponential, step_constants

_TOGETHER = 4  # a step waits on the one before, so several tiles take turns
_TINY = 1e-8
_EVERY_TILE = 2**40  # more tiles than any state has, so all paths share one model
_TERMS = 5  # of the features, which depend on the parameters alone


class HestonDynamics(Dynamics):
    """A state's rows are the log spot, the variance, kappa, theta, sigma and rho.

    If all paths `share` one model's parameters, the state needs only the first two.
    """

    def __init__(self, share: np.ndarray | None = None) -> None:
        self._shared = None if share is None else lanes_of(share[None])
        self._tiles = 0 if share is None else _EVERY_TILE
        """How many tiles in a row have the parameters of each lane of `_shared`, or 0 without it."""

    def _params(self, state: np.ndarray) -> np.ndarray:
        return state if self._shared is None else self._shared

    def repeated(self, nodes: np.ndarray, tiles: int) -> tuple[Dynamics, np.ndarray]:
        if self._tiles == _EVERY_TILE:
            return super().repeated(nodes, tiles)
        by_node = copy.copy(self)
        by_node._shared, by_node._tiles = lanes_of(nodes[:, 1:]), tiles
        return by_node, super().repeated(nodes[:, :ROWS], tiles)[1]

    def advance(self, state: np.ndarray, times: np.ndarray, normals: np.ndarray, record: np.ndarray) -> None:
        _advance(state, self._params(state), self._tiles, np.diff(times).astype(np.float32), normals, record)

    def mean_variance(self, state: np.ndarray, time: float, horizon: float) -> np.ndarray:
        return _features(state, self._params(state), self._tiles, np.float32(horizon), 1)[0]

    def shape(self, state: np.ndarray, time: float, horizon: float) -> list[np.ndarray]:
        if self._tiles == _EVERY_TILE:  # the variance alone tells paths apart
            return []
        return list(_features(state, self._params(state), self._tiles, np.float32(horizon), 4)[1:])


@helper
def _source(tile: int, tiles: int) -> tuple[int, int]:
    """Return the tile that holds a tile's parameters, and the lane of all its paths or else -1."""
    node = tile // max(tiles, 1)
    return (node // LANES, node % LANES) if tiles else (tile, -1)


@lanewise
def _take(rows: View, lane: Pack, out: View, slot: Pack) -> None:
    """Copy `rows` to `out` from a `slot` on. Unless `lane` is -1, that one fills all lanes."""
    for row in span(rows.shape[0]):
        out[slot + row, 0:] = (lane < 0).select(rows[row, 0:], rows[row, lane.at_least(0)])


@lanewise
def _prepare(params: View, tile: Pack, length: Pack, constants: View) -> None:
    kappa, theta, sigma, rho = (params[tile, row, 0:] for row in range(2, 6))
    for row, constant in enumerate(step_constants(kappa, theta, sigma, rho, length)):
        constants[row, 0:] = constant


@lanewise
def _step(state: View, constants: View, slot: Pack, normals: View, tile: Pack, i: Pack, record: View) -> None:
    own = [constants[slot + row, 0:] for row in range(CONSTANTS)]
    move, state[tile, 1, 0:] = quadratic_exponential(
        own, state[tile, 1, 0:], normals[0, tile, i, 0:], normals[1, tile, i, 0:]
    )
    record[tile, i, 0:] = state[tile, 0, 0:] = state[tile, 0, 0:] + move


@kernel
def _advance(
    state: np.ndarray,
    params: np.ndarray,
    tiles: int,
    lengths: np.ndarray,
    normals: np.ndarray,
    record: np.ndarray,
) -> None:
    constants, prepared, latest = (
        blank_rows(_TOGETHER * CONSTANTS),
        blank_rows(CONSTANTS),
        (-1, np.float32(0)),
    )
    for first in range(0, len(state), _TOGETHER):
        stop = min(first + _TOGETHER, len(state))
        for i in range(len(lengths)):
            for tile in range(first, stop if i == 0 or lengths[i] != lengths[i - 1] else first):
                source, lane = _source(tile, tiles)
                if source != latest[0] or lengths[i] != latest[1]:
                    _prepare(params, source, lengths[i], prepared)
                    latest = source, lengths[i]
                _take(prepared, lane, constants, (tile - first) * CONSTANTS)
            for tile in range(first, stop):
                _step(state, constants, (tile - first) * CONSTANTS, normals, tile, i, record)


@lanewise
def _fill_terms(params: View, tile: Pack, horizon: Pack, terms: View) -> None:
    kappa, theta, sigma, rho = (params[tile, row, 0:] for row in range(2, 6))
    # The mean variance is v kept + theta (1 - kept), with kept = (1 - exp(-kappa T)) / (kappa T).
    decay = (kappa * horizon).at_least(_TINY)
    kept, damping = -vmath.expm1(-decay) / decay, 1 / (1 + 0.5 * decay)
    gained = (decay < 0.02).select(decay * (1 / 2 - decay * (1 / 6)), 1 - kept)
    for row, term in enumerate((kept, theta * gained, sigma * damping, rho, damping)):
        terms[row, 0:] = term


@lanewise
def _fill_features(state: View, tile: Pack, terms: View, horizon: Pack, out: View) -> None:
    kept, gained, vol_of_mean, rho, damping = (terms[row, 0:] for row in range(_TERMS))
    out[0, tile, 0:] = mean = state[tile, 1, 0:] * kept + gained
    with when(out.shape[0] > 1):
        # The vol of the mean variance, relative to its level, sets the smile.
        out[1, tile, 0:] = vmath.log(1 + vol_of_mean * (horizon / mean.at_least(_TINY)).sqrt())
        out[2, tile, 0:], out[3, tile, 0:] = rho, damping


@kernel
def _features(state: np.ndarray, params: np.ndarray, tiles: int, horizon: float, rows: int) -> np.ndarray:
    """Compute the mean variance, and with 4 `rows` the smile's shape too, as (row, tile, LANES)."""
    out = blank_rows(rows * len(state)).reshape(rows, len(state), LANES)
    prepared, terms, latest = blank_rows(_TERMS), blank_rows(_TERMS), -1
    for tile in range(len(state)):
        source, lane = _source(tile, tiles)
        if source != latest:
            _fill_terms(params, source, horizon, prepared)
            latest = source
        _take(prepared, lane, terms, 0)
        _fill_features(state, tile, terms, horizon, out)
    return out
