"""Rough Heston on a list of steps: its paths, and each node's forward variance curve and surface."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from typing import Any

import numpy as np

from simcal.errors import InputError
from simcal.kernels.random import by_path, normals
from simcal.kernels.simd import LANES, pack_rows
from simcal.market.curves import Curve
from simcal.market.grid import MAX_EXPIRY, Grid
from simcal.models.process import Process
from simcal.models.rough_heston.curves import basis_totals, cell_lags
from simcal.models.rough_heston.paths import FACTORS, RoughHestonDynamics, exponentials, starting_state
from simcal.models.rough_heston.surrogate import RoughHestonSurrogate
from simcal.models.surrogate import surrogate_vols
from simcal.nets.storage import shipped

_DAY = 1 / 250
_PILOT_PATHS, _PILOT_STEPS = 2048, 300
_MOST_ADDED = 0.015  # of the total variance: 15 bp of a vol of 20%
_LEVELS = np.geomspace(1e-5, 10, 256)
_FLOOR = 1e-6  # of the day-0 curve. A variance that has stayed at 0 leaves a curve that rounds below it.


class RoughHestonProcess(Process):
    """A state's rows are the log spot and the factors of `paths`."""

    dynamics: RoughHestonDynamics

    def __init__(self, model: Any, times: np.ndarray) -> None:
        self.model, self.times = model, times
        self._rates = exponentials(np.array([model.hurst]), np.array([model.kappa]))[0][0]
        self.dynamics = RoughHestonDynamics((model.sigma, model.rho, model.hurst, model.kappa), model.curve)

    def branch(self, step: int, times: np.ndarray) -> RoughHestonProcess:
        return RoughHestonProcess(self.model, times)

    def check_curve(self) -> None:
        """Refuse a curve that falls too fast.

        A variance near 0 cannot follow a fall, and is held at 0, so the paths would have more variance than
        the curve. A pilot run measures how much.
        """
        curve, tiles = self.model.curve, _PILOT_PATHS // LANES
        if not any(np.diff(curve.values) < 0):
            return
        times = np.unique(np.append(self.times[:: len(self.times) // _PILOT_STEPS + 1], self.times[-1]))
        state, record, added = self.start(tiles), np.empty((tiles, 0, LANES), np.float32), 0.0
        for step, (start, end) in enumerate(itertools.pairwise(times)):
            shortfall = np.minimum(self.dynamics.signed_mean(state, start, end - start), 0)
            added -= shortfall.mean() * (end - start)
            if added > _MOST_ADDED * curve.integral(end):
                raise InputError(
                    f"before {end:.3g} years, xi falls faster than a rough Heston variance with sigma "
                    f"{self.model.sigma:.3g} can, so paths would not reprice the model's vols: use a flat or "
                    "smoother xi, a lower sigma, or a higher kappa"
                )
            draws = range(_PILOT_PATHS), range(step, step + 1)
            (spot, skipped), (own, _) = normals(0, 0, *draws), normals(0, 1, *draws)
            self.dynamics.take_steps(state, times[step : step + 2], spot, own, skipped, record)

    def start(self, tiles: int) -> np.ndarray:
        return pack_rows(tiles * (1 + FACTORS)).reshape(tiles, 1 + FACTORS, LANES)

    def advance(self, state: np.ndarray, steps: range, *draws: Any) -> None:
        self.dynamics.take_steps(state, self.times[steps.start : steps.stop + 1], *draws)

    def variance(self, state: np.ndarray, step: int, normals: np.ndarray) -> np.ndarray:
        """Average the node's curve over the next day, since a rough variance has no usable value itself."""
        return self.mean_variance(state, step, _DAY)

    def spot_loading(self, state: np.ndarray, step: int) -> np.ndarray:
        length, model = float(self.times[step + 1] - self.times[step]), self.model
        variance = self.mean_variance(state, step, length)
        shares = _loading_shares((model.sigma, model.rho, model.hurst, model.kappa), round(length, 9))
        share = np.interp(np.log(variance), np.log(_LEVELS), shares).astype(np.float32)
        return np.sqrt(variance * length) * share

    def model_at(self, state: np.ndarray, step: int, path: int) -> Any:
        base, time = self.model.curve, self.times[step]
        ends = np.union1d(
            np.geomspace(_DAY, MAX_EXPIRY, 300), [end - time for end in base.times if end > time + _DAY]
        )
        ends = ends[np.diff(ends, prepend=0) > 1e-6]
        lags = np.append(0, ends)
        totals = basis_totals(base, time, self._rates, lags)
        own = totals[0] + (state[path // LANES, 1:, path % LANES, None] * totals[1:]).sum(axis=0)
        xi = Curve(ends, np.maximum(own, _FLOOR * totals[0]) / np.diff(lags))
        return dataclasses.replace(self.model, xi=xi)

    def surfaces(self, state: np.ndarray, step: int, count: int, grid: Grid) -> np.ndarray:
        vols = self.surrogate_surfaces(state, step, count, grid)
        if np.isnan(vols.min()):
            for path in np.flatnonzero(np.isnan(vols).any(axis=(1, 2))):
                vols[path] = self.model_at(state, step, int(path)).surface(grid)
        return vols

    def surrogate_surfaces(self, state: np.ndarray, step: int, count: int, grid: Grid) -> np.ndarray:
        model, (expiries, strikes, atm) = self.model, grid.arrays
        totals = basis_totals(model.curve, self.times[step], self._rates, cell_lags(expiries))
        surrogate = RoughHestonSurrogate.of(shipped("rough-heston").layers, expiries, totals)
        params, vols = np.empty((count, FACTORS + 5), np.float32), np.empty((count, strikes.size), np.float32)
        # A node's curve is the day-0 curve with weight 1, plus each factor's exponential.
        params[:, 0], params[:, 1 : 1 + FACTORS] = 1, by_path(state[:, 1:], count).T
        params[:, 1 + FACTORS :] = model.sigma, model.rho, model.hurst, model.kappa
        surrogate_vols(surrogate, params, strikes.reshape(1, -1).astype(np.float32), atm >= 0, vols)
        return vols.reshape(count, *grid.shape)


@functools.lru_cache(64)
def _loading_shares(shape: tuple[float, ...], length: float) -> np.ndarray:
    """Compute a step's correlation with the spot's normal, at each of the variances `_LEVELS`.

    It is below 1, since the step is skewed, and most where the variance is low.
    """
    points, weights = np.polynomial.hermite_e.hermegauss(LANES)
    spot, own = np.meshgrid(points, points)
    normals = np.tile(np.array([spot, own], np.float32)[:, :, None], (1, len(_LEVELS), 1, 1))
    ladder = starting_state(np.column_stack([_LEVELS, np.tile(shape, (len(_LEVELS), 1))]))
    state = by_path(ladder, len(_LEVELS)).T.repeat(LANES, axis=0)[..., None].repeat(LANES, axis=2)
    RoughHestonDynamics().advance(state, np.array([0, length]), normals, np.empty_like(normals[0]))
    moves = state[:, 0].reshape(-1, LANES, LANES)
    # Gauss-Hermite quadrature over both normals, whose weights add up to 2 pi.
    sums = (moves * spot * np.outer(weights, weights)).sum(axis=(1, 2))
    return sums / (2 * np.pi * np.sqrt(_LEVELS * length))
