"""Scenarios and inner paths of any model that has a method `step`, in NumPy."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from simcal.errors import InputError
from simcal.kernels.simd import LANES
from simcal.market.grid import Grid
from simcal.models.dynamics import Dynamics, lanes_of
from simcal.models.process import Process

_INSTANT = 1e-6  # years
_FEW_DAYS = 0.025
_SMILE_Z = 2 * np.sinh(np.arange(-36, 29) / 12)
_SLOPE_STEP = 1e-4  # of a characteristic function's argument


def with_fields(model: Any, fields: Mapping[str, Any]) -> Any:
    """Make a model of the class `model` whose fields may be arrays."""
    if model.broadcasts:
        return model(**fields)
    # Its own checks may not take arrays.
    made = object.__new__(model)
    made.__dict__.update(fields)
    return made


class SteppedDynamics(Dynamics):
    """A state's rows after the first are the model's fields named in `rows`. The others are `constants`."""

    def __init__(self, model: Any, rows: tuple[str, ...], constants: Mapping[str, Any]) -> None:
        self.model, self.rows, self.constants = model, rows, dict(constants)

    def fields(self, state: np.ndarray) -> dict[str, Any]:
        """Read the model's fields from a state, with an array (tile, LANES) for each that moves."""
        return self.constants | {name: state[:, i].astype(float) for i, name in enumerate(self.rows, 1)}

    def advance(self, state: np.ndarray, times: np.ndarray, normals: Any, record: np.ndarray) -> None:
        for i, length in enumerate(np.diff(times).tolist()):
            draws = (driver[:, i].astype(float) for driver in normals[:2])
            move, moved = with_fields(self.model, self.fields(state)).step(length, *draws)
            state[:, 0] += move
            for name, value in moved.items():
                state[:, 1 + self.rows.index(name)] = value
            if record.shape[1]:
                record[:, i] = state[:, 0]
        if np.isnan(state).any():
            raise InputError(f"{self.model.__name__}.step gave NaN before year {times[-1]:.4g}")

    def variance(self, state: np.ndarray) -> np.ndarray:
        """Measure the instantaneous variance, as the square of the spot's response to its driver."""
        model, zero = with_fields(self.model, self.fields(state)), np.zeros((len(state), LANES))
        up, down = (model.step(_INSTANT, zero + sign, zero)[0] for sign in (1, -1))
        return (up - down) ** 2 / (4 * _INSTANT)

    def spot_loading(self, state: np.ndarray, time: float, length: float) -> np.ndarray:
        """Leave out any jumps, which the mean variance counts."""
        return np.sqrt(self.variance(state) * length)

    def _has_formula(self) -> bool:
        """Tell whether `implied_vol` is the model's own, and prices many paths in one call."""
        return self.model.broadcasts and self.model.defines("implied_vol")

    def mean_variance(self, state: np.ndarray, time: float, horizon: float) -> np.ndarray:
        """Return each path's expected variance per year over `horizon`.

        From a characteristic function it is exact: -2 E ln(spot / forward) / horizon.

        Otherwise the ATM implied variance stands in, or the instantaneous one if the vols take no arrays.
        """
        model, one = with_fields(self.model, self.fields(state)), np.ones((len(state), LANES))
        if self.model.broadcasts and self.model.defines("characteristic_function"):
            mean_log = model.characteristic_function(one * (_SLOPE_STEP + 0j), horizon).imag / _SLOPE_STEP
            variance = -2 * mean_log / horizon
        else:
            variance = (
                (one * model.implied_vol(horizon, one)) ** 2 if self._has_formula() else self.variance(state)
            )
        return variance.astype(np.float32)

    def shape(self, state: np.ndarray, time: float, horizon: float) -> list[np.ndarray]:
        """Return the smile's skew and curvature over one standard deviation, or else the first fields."""
        if not self._has_formula():
            return list(np.arcsinh(state[:, 1:5]).transpose(1, 0, 2))
        model, one = with_fields(self.model, self.fields(state)), np.ones((len(state), LANES))
        atm = one * model.implied_vol(horizon, one)
        reach = np.exp(np.minimum(atm * np.sqrt(horizon), 1))
        with np.errstate(all="ignore"):
            down, up = (
                np.nan_to_num(np.tanh(model.implied_vol(horizon, m) / atm - 1)) for m in (1 / reach, reach)
            )
        return [(down - up).astype(np.float32), (down + up).astype(np.float32)]


def moving_fields(model: Any) -> tuple[str, ...]:
    """Try a model's `step`, check what it returns, and name the fields that it moves."""
    result, fields = model.step(_INSTANT, np.zeros(1), np.zeros(1)), fields_of(model)
    name = type(model).__name__
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise InputError(f"{name}.step must return the log return and a dict of the fields that move")
    for key in result[1]:
        if not isinstance(fields.get(key), float | int):
            raise InputError(f"{name}.step moves {key!r}, which is not a field that holds a number")
    return tuple(result[1])


def fields_of(model: Any) -> dict[str, Any]:
    """Return a model's constructor arguments by name."""
    return {field.name: getattr(model, field.name) for field in dataclasses.fields(model) if field.init}


class SteppedProcess(Process):
    """A scenario driven by a model's `step`. The state holds the fields that it moves."""

    def __init__(self, model: Any, times: np.ndarray) -> None:
        self.model, self.times = model, times
        self.dynamics: SteppedDynamics = SteppedDynamics(type(model), moving_fields(model), fields_of(model))

    def start(self, tiles: int) -> np.ndarray:
        today = [getattr(self.model, name) for name in self.dynamics.rows]
        return lanes_of(np.tile(today, (tiles * LANES, 1)))

    def advance(
        self,
        state: np.ndarray,
        steps: range,
        spot_normals: np.ndarray,
        own_normals: np.ndarray,
        skipped: int,
        record: np.ndarray,
    ) -> None:
        normals = spot_normals[:, skipped:], own_normals[:, skipped:]
        self.dynamics.advance(state, self.times[steps.start : steps.stop + 1], normals, record)

    def variance(self, state: np.ndarray, step: int, normals: np.ndarray) -> np.ndarray:
        return self.dynamics.variance(state)

    def mean_variance(self, state: np.ndarray, step: int, horizon: float) -> np.ndarray:
        """Return each path's fair variance per year over `horizon`.

        Variance swaps are valued by this, so beyond a few days a formula's whole smile is used.

        The fair variance is the mean of the implied variance over N(d2) (Gatheral, "The volatility surface").
        """
        if horizon < _FEW_DAYS or (self.model.broadcasts and self.model.defines("characteristic_function")):
            return super().mean_variance(state, step, horizon)
        from scipy.special import ndtr

        grid = Grid([horizon], z=_SMILE_Z)
        vols = self.surfaces(state, step, len(state) * LANES, grid).astype(float)
        deviations = vols * np.sqrt(horizon)
        below = ndtr(grid.log_strikes(vols) / deviations + 0.5 * deviations)[:, 0]
        # Where a formula fails in a wing, or N(d2) turns back, the smile continues flat.
        total, centre = np.zeros(len(vols)), _SMILE_Z.searchsorted(0)
        for side, end in ((slice(centre, None), 1), (slice(centre, None, -1), 0)):
            squares, masses = vols[:, 0, side] ** 2, np.diff(below[:, side]) * (2 * end - 1)
            sound = np.logical_and.accumulate(masses >= 0, axis=1)
            last = np.arange(len(vols)), sound.sum(axis=1)
            total += np.sum(0.5 * (squares[:, 1:] + squares[:, :-1]) * masses, axis=1, where=sound)
            total += squares[last] * abs(end - below[:, side][last])
        return total.reshape(-1, LANES)

    def model_at(self, state: np.ndarray, step: int, path: int) -> Any:
        values = state[path // LANES, 1:, path % LANES].astype(float)
        moved = dict(zip(self.dynamics.rows, values[:, None], strict=True))
        # Fields that are arrays are not held to the parameters' limits, which a node may pass.
        model = with_fields(type(self.model), self.dynamics.constants | moved)
        model.__dict__.update(zip(self.dynamics.rows, values.tolist(), strict=True))
        return model

    def surfaces(self, state: np.ndarray, step: int, count: int, grid: Grid) -> np.ndarray:
        if not self.model.broadcasts:
            return np.array(
                [self.model_at(state, step, row).surface(grid) for row in range(count)], np.float32
            )
        fields, expiries = self.dynamics.fields(state), grid.arrays[0][:, None]
        fields |= {name: fields[name].reshape(-1, 1, 1)[:count] for name in self.dynamics.rows}
        model, shape = with_fields(type(self.model), fields), (count, *grid.shape)
        atm = np.broadcast_to(model.implied_vol(expiries, np.ones((count, len(expiries), 1))), shape)
        vols = model.implied_vol(expiries, np.exp(grid.log_strikes(atm)))
        return np.broadcast_to(vols, shape).astype(np.float32, "C")
