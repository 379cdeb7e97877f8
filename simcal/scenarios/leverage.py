"""Scales a scenario model's returns by a leverage function, so that its paths pay today's prices.

Each step's simple return is multiplied by L(time, level), where the level is the spot over its mean. That
keeps the spot a martingale under any model. L is constant over a period, straight between a few strikes, and
flat beyond them. `leverage_fit` finds it.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from simcal.kernels import vmath
from simcal.kernels.jit import kernel
from simcal.kernels.simd import LANES, Cell, Pack, View, aligned_copy, blank_rows, lanewise, span, when
from simcal.models.dynamics import Dynamics
from simcal.models.process import Process
from simcal.scenarios.walk import branch

Tables = Callable[[np.ndarray], np.ndarray]
"""Gives the `table` for each step along some rising times."""

LEAST_SHARE = 0.25
"""A scaled return could pass -100%, so a step keeps at least this share of what the model's own leaves."""
WEEKS = 48  # a year: the steps that inner paths take by default
_TOGETHER = 8  # tiles that take turns, since each step waits on the one before
_LEVEL, _OWN = 1, 2
"""The rows of a levered state after its log spot: the level, and the first row of the model's own state."""
NO_SUMS = np.empty((0, 0, LANES), np.float32)


def table(strikes: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Return float32 rows of strikes and weights. L is the sum of weight x min(level, strike)."""
    slopes = np.zeros(len(strikes) + 1)
    slopes[1:-1] = (factors[1:] - factors[:-1]) / (strikes[1:] - strikes[:-1])
    weights = slopes[:-1] - slopes[1:]
    # Every level is above the first of these strikes, so its term is a constant.
    constant = factors[-1] - np.sum(weights * strikes)
    return np.array([[-1, *strikes], [-constant, *weights]], np.float32)


def _factor(level: Pack, tables: View, step: Pack) -> Pack:
    factor = Cell(level.like(0))
    for j in span(tables.shape[2]):
        factor.value += tables[step, 1, j] * level.at_most(tables[step, 0, j])
    return factor.value


@lanewise
def _set_factor(levels: View, tables: View, tile: Pack) -> None:
    levels[tile, 0:] = _factor(levels[tile, 0:], tables, tile * 0)


@kernel
def _replace_by_factors(levels: np.ndarray, tables: np.ndarray) -> np.ndarray:
    """Replace each level by L there."""
    for tile in range(len(levels)):
        _set_factor(levels, tables, tile)
    return levels


@lanewise
def _set_returns(before: View, record: View, tile: Pack) -> None:
    last = Cell(before[tile, 0:])
    for step in span(record.shape[1]):
        log = record[tile, step, 0:]
        record[tile, step, 0:] = vmath.expm1(log - last.value)
        last.value = log


@kernel
def to_returns(before: np.ndarray, record: np.ndarray) -> None:
    """Replace the log spots in `record` (tile, step, LANES) by simple returns. `before` has the first."""
    for tile in range(len(record)):
        _set_returns(before, record, tile)


@lanewise
def _scale_step(levels: View, returns: View, tables: View, sums: View, tile: Pack, step: Pack) -> None:
    level, own = levels[tile, 0:], returns[tile, step, 0:]
    growth = (1 + _factor(level, tables, step) * own).at_least(LEAST_SHARE * (1 + own))
    levels[tile, 0:] = level * growth
    with when(sums.shape[1] > 0):
        log = vmath.log(growth.at_least(1e-30))
        sums[tile, 0, 0:] += log
        with when(sums.shape[1] == 1):
            returns[tile, step, 0:] = sums[tile, 0, 0:]
        with when(sums.shape[1] > 1):
            sums[tile, 1, 0:] += log * log
            sums[tile, 2, 0:] += 2 * (growth - 1 - log)


@kernel
def scale(levels: np.ndarray, returns: np.ndarray, tables: np.ndarray, sums: np.ndarray) -> None:
    """Move `levels` (tile, LANES) in place, by `returns` (tile, step, LANES) times each step's L.

    `sums` (tile, row, LANES) may have no rows. With one, it adds up the log returns, and each step's total
    replaces its return. With three, it adds up the log returns, their squares and the log contract.
    """
    for first in range(0, len(levels), _TOGETHER):
        for step in range(len(tables)):
            for tile in range(first, min(first + _TOGETHER, len(levels))):
                _scale_step(levels, returns, tables, sums, tile, step)


def own_state(state: np.ndarray) -> np.ndarray:
    """Return a copy of the model's own rows of a levered state."""
    return aligned_copy(state[:, _OWN:])


def start_inner(state: np.ndarray) -> None:
    """Prepare some nodes' levered state in place, for inner paths to start from."""
    state[:, _LEVEL] = np.exp(state[:, 0])  # between two steps, only row 0 is on the path's bridge
    state[:, _OWN] = 0


def _follow(
    state: np.ndarray, own: np.ndarray, record: np.ndarray, tables: np.ndarray, sums: np.ndarray
) -> None:
    """Take in the model's `own` state after some steps, whose log spots are in `record`."""
    levels = aligned_copy(state[:, _LEVEL])
    to_returns(aligned_copy(state[:, _OWN]), record)
    scale(levels, record, tables, sums)
    state[:, _LEVEL], state[:, _OWN:] = levels, own


def _leverage_at(state: np.ndarray, tables: np.ndarray) -> np.ndarray:
    return _replace_by_factors(aligned_copy(state[:, _LEVEL]), tables)


class LeveredProcess:
    """Stands in for a `Process` in a walk, and scales its returns."""

    def __init__(self, process: Process, tables: Tables, weekly: Tables) -> None:
        """The `weekly` tables are fitted to steps as long as inner paths take."""
        self.process, self._tables, self._weekly = process, tables, weekly
        self.model, self.times, self.jump_variance = process.model, process.times, process.jump_variance
        self.dynamics = LeveredDynamics(process.dynamics, tables, weekly)

    def start(self, tiles: int) -> np.ndarray:
        own = self.process.start(tiles)
        return aligned_copy(
            np.concatenate([np.zeros_like(own[:, :1]), np.ones_like(own[:, :1]), own], axis=1)
        )

    def branch(self, step: int, times: np.ndarray) -> LeveredProcess:
        return LeveredProcess(branch(self.process, step, times), self._tables, self._weekly)

    def advance(
        self, state: np.ndarray, steps: range, first: np.ndarray, second: np.ndarray, skipped: int, _: object
    ) -> None:
        own, record = own_state(state), blank_rows(len(state) * len(steps)).reshape(len(state), -1, LANES)
        self.process.advance(own, steps, first, second, skipped, record)
        _follow(state, own, record, self._tables(self.times[steps.start : steps.stop + 1]), NO_SUMS)
        state[:, 0] = np.log(np.maximum(state[:, _LEVEL], 1e-37))

    def _factors(self, state: np.ndarray, step: int) -> np.ndarray:
        """Return L (tile, LANES) for the step from `times[step]`, or at the last time."""
        return _leverage_at(state, self._tables(self.times[[step, min(step + 1, len(self.times) - 1)]]))

    def spot_loading(self, state: np.ndarray, step: int) -> np.ndarray:
        return self._factors(state, step) * self.process.spot_loading(own_state(state), step)

    def mean_variance(self, state: np.ndarray, step: int, horizon: float) -> np.ndarray:
        """Return the expected variance per year within one step. Its part from jumps is left as it is."""
        diffusive = self.process.mean_variance(own_state(state), step, horizon) - self.jump_variance
        return self._factors(state, step) ** 2 * diffusive + self.jump_variance

    def variance(self, state: np.ndarray, step: int, normals: np.ndarray) -> np.ndarray:
        return self._factors(state, step) ** 2 * self.process.variance(own_state(state), step, normals)


class LeveredDynamics(Dynamics):
    """Takes the inner steps of a levered model. Its regression features are the model's, and the level."""

    def __init__(self, dynamics: Dynamics, daily: Tables, weekly: Tables) -> None:
        self._dynamics, self._daily, self._weekly, self.drivers = dynamics, daily, weekly, dynamics.drivers

    def _tables(self, times: np.ndarray) -> np.ndarray:
        """L is held over a step, so a long step makes less skew of it, and needs an L of its own."""
        is_weekly = np.sum(np.diff(times) ** 2) > 0.5 / WEEKS * (times[-1] - times[0])
        return (self._weekly if is_weekly else self._daily)(times)

    def advance(self, state: np.ndarray, times: np.ndarray, normals: np.ndarray, record: np.ndarray) -> None:
        own, logs = own_state(state), aligned_copy(state[:, :1])
        self._dynamics.advance(own, times, normals, record)
        _follow(state, own, record, self._tables(times), logs)
        state[:, :1] = logs

    def mean_variance(self, state: np.ndarray, time: float, horizon: float) -> np.ndarray:
        return self._dynamics.mean_variance(own_state(state), time, horizon)

    def spot_loading(self, state: np.ndarray, time: float, length: float) -> np.ndarray:
        factors = _leverage_at(state, self._tables(np.array([time, time + length])))
        return factors * self._dynamics.spot_loading(own_state(state), time, length)

    def shape(self, state: np.ndarray, time: float, horizon: float) -> list[np.ndarray]:
        # The scale is about two deviations of an index, so that the feature is bounded but seldom flat.
        place = np.tanh(
            np.log(np.maximum(state[:, _LEVEL], 1e-30)) / np.float32(0.4 * np.sqrt(time + horizon))
        )
        return [place, *self._dynamics.shape(own_state(state), time, horizon)][:4]
