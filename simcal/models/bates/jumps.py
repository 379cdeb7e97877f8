"""Compensated jumps, added to Heston's paths.

A step's jumps are exact: a Poisson count, and a normal sum. Their random numbers are a hash (SplitMix64) of
the step's time and the bits of its own normal, so they are keyed by path, and need no third driver.
"""

import math

import numpy as np

from simcal.kernels.jit import helper, kernel
from simcal.kernels.simd import LANES
from simcal.models.dynamics import Dynamics
from simcal.models.heston.dynamics import HestonDynamics

_INTENSITY, _MEAN, _VOL = 6, 7, 8  # rows of a state that holds its own parameters


@helper
def _splitmix(word: np.uint64) -> np.uint64:
    word += np.uint64(0x9E3779B97F4A7C15)
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@helper
def _uniform(word: np.uint64) -> float:
    """Turn a word's top 52 bits into a number strictly between 0 and 1."""
    return (np.int64(word >> np.uint64(12)) + 0.5) * 2.0**-52


@helper
def _jump(word: np.uint64, expected: float, mean: float, vol: float) -> float:
    """Draw the sum of a step's log jumps. There are none if the uniform of `word` is `expected` or more."""
    # Arrivals are an exponential time apart.
    count, clock = 0, -math.log1p(-_uniform(word))
    while clock < expected:
        word = _splitmix(word)
        count, clock = count + 1, clock - math.log(_uniform(word))
    word = _splitmix(word)
    normal = math.sqrt(-2 * math.log(_uniform(word))) * math.cos(2 * math.pi * _uniform(_splitmix(word)))
    return count * mean + math.sqrt(count) * vol * normal


@kernel
def add_jumps(
    state: np.ndarray,
    params: np.ndarray,
    times: np.ndarray,
    bits: np.ndarray,
    skipped: int,
    record: np.ndarray,
) -> None:
    """Add the jumps between `times` to row 0 of `state`, and to `record` unless it is empty.

    `params` is a state with parameters, of one tile if all share them. `bits` are the own normals, as uint32.
    """
    drifts, keys = np.empty(LANES), np.empty(len(times) - 1, np.uint64)
    for i in range(len(keys)):
        keys[i] = _splitmix(np.uint64(times[i] * 2.0**24 + 0.5))
    for tile in range(len(state)):
        own = params[min(tile, len(params) - 1)]
        for lane in range(LANES if tile < len(params) else 0):
            drifts[lane] = -own[_INTENSITY, lane] * math.expm1(own[_MEAN, lane] + 0.5 * own[_VOL, lane] ** 2)
        for lane in range(LANES):
            intensity, total = own[_INTENSITY, lane], 0.0
            for i in range(len(keys)):
                length = times[i + 1] - times[i]
                word = _splitmix(keys[i] ^ np.uint64(bits[tile, skipped + i, lane]))
                total += drifts[lane] * length
                if _uniform(word) < intensity * length:
                    total += _jump(word, intensity * length, own[_MEAN, lane], own[_VOL, lane])
                if record.shape[1]:
                    record[tile, i, lane] += total
            state[tile, 0, lane] += total


class BatesDynamics(HestonDynamics):
    """Heston's steps with jumps added. In a state, intensity, jump_mean and jump_vol follow Heston's rows."""

    repeated = Dynamics.repeated  # the jumps read their parameters lane by lane

    def advance(self, state: np.ndarray, times: np.ndarray, normals: np.ndarray, record: np.ndarray) -> None:
        super().advance(state, times, normals, record)
        add_jumps(state, self._params(state), times, normals[1].view(np.uint32), 0, record)

    def _jump_variance(self, state: np.ndarray) -> np.ndarray:
        """Return the variance that jumps add in a year: intensity (jump_mean^2 + jump_vol^2)."""
        params = self._params(state)
        return params[:, _INTENSITY] * (params[:, _MEAN] ** 2 + params[:, _VOL] ** 2)

    def mean_variance(self, state: np.ndarray, time: float, horizon: float) -> np.ndarray:
        return super().mean_variance(state, time, horizon) + self._jump_variance(state)

    def shape(self, state: np.ndarray, time: float, horizon: float) -> list[np.ndarray]:
        features = super().shape(state, time, horizon)
        if features:
            total = self.mean_variance(state, time, horizon) + np.float32(1e-12)
            features.insert(1, self._jump_variance(state) / total)
        return features
