"""The search for best fits, including those at the edge of a surrogate's domain."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from simcal.calibration.objective import Objective
from simcal.calibration.pricers import FourierPricer, GridPricer, surrogate_of
from simcal.calibration.repricing import model_vols, reference_vols
from simcal.calibration.space import Space
from simcal.kernels.levenberg import Search, minimise
from simcal.models.bergomi.model import Bergomi
from simcal.models.bergomi.montecarlo import MAX_STRENGTH, Shape
from simcal.models.heston.model import Heston
from simcal.models.surrogate import surrogate_vols

# Resolution and first damping. The Fourier pricer is float64, and mostly starts next to its answer.
_TUNING: dict[type, tuple[float, float]] = {FourierPricer: (1e-9, 1e-7), GridPricer: (3e-6, 1e-4)}
_CORRECTIONS = 2
_STAIRS = 16
_NEAR_LIMIT = 0.97


@dataclass(eq=False)
class Best:
    """The best fit so far to each surface of an objective. NaN where there is none."""

    objective: Objective
    space: Space
    level: np.ndarray

    def __post_init__(self) -> None:
        count, size = len(self.objective), len(self.space.lower)
        self.params, self.errors = np.full((count, size), np.nan), np.full(count, np.nan)
        self.curvatures = np.zeros((count, size + 1, size))
        self.limited = np.zeros(count, bool)
        """Where the model's domain holds the fit back."""

    def improve(
        self,
        pricer: Any,
        starts: np.ndarray,
        sure: int,
        rows: Any = slice(None),
        tolerance: float = 1e-5,
        box: Any = None,
    ) -> None:
        """Search from `starts` (row, start, parameter). See `kernels.levenberg.minimise`."""
        objective, (lower, upper) = self.objective[rows], box or (self.space.lower, self.space.upper)
        resolution, damping = _TUNING.get(type(pricer), (3e-6, 1e-3))
        settings = Search(lower, upper, self.space.shift, tolerance, resolution, damping, sure)
        points = (_flat(part) for part in (objective.vols, objective.log_strikes, objective.weights))
        found = self.params[rows], self.errors[rows] ** 2, self.curvatures[rows]
        scales = self.space.scales(self.level[rows])
        minimise(
            pricer, settings, *points, scales, np.ascontiguousarray(np.clip(starts, lower, upper)), *found
        )
        self.params[rows], self.errors[rows], self.curvatures[rows] = found[0], np.sqrt(found[1]), found[2]

    def solve(self, starts: np.ndarray, sure: int, exact: bool, tolerance: float = 1e-6) -> Best:
        """On the model's surrogate, and then on its reference pricer if `exact` or where needed."""
        surrogate = surrogate_of(self.space.family, tuple(self.objective.expiries.tolist()))
        self.improve(surrogate, starts, sure)
        if self.space.family.model is Heston:
            rows = np.flatnonzero(np.isfinite(self.level) & (exact or self._near_edge(surrogate)))
            if len(rows):
                later = np.where(np.isnan(self.errors[rows, None, None]), starts[rows], np.nan)
                starts = np.concatenate([self.params[rows, None], later], axis=1)
                self.params[rows] = self.errors[rows] = np.nan
                self.improve(FourierPricer(self.objective.expiries), starts, sure + 1, rows, tolerance)
            return self
        self._follow_limit(surrogate, starts[:, :1])
        if exact:
            self._correct(surrogate)
        return self

    def _near_edge(self, surrogate: Any) -> np.ndarray:
        """Whether a Heston fit is missing, or so near the surrogate's edge that it may be stuck there."""
        pushed, strikes = self.params * [0.97, 1.02, 0.97, 1.03, 1], _flat(self.objective.log_strikes)
        vols = (1.02 * strikes).astype(np.float32)
        surrogate_vols(surrogate, pushed.astype(np.float32), vols, False, vols)
        return (np.isnan(vols) & ~np.isnan(strikes)).any(axis=1)

    def _largest_eta(self, last: Any) -> Any:
        """For a Bergomi model's last parameter, which is hurst or beta."""
        expiry = self.objective.expiries[-1]
        hurst, beta = (0.5, last) if self.space.family.model is Bergomi else (last, 0.0)
        return MAX_STRENGTH / Shape(expiry**hurst, 0, hurst, beta * expiry).strength

    def _follow_limit(self, surrogate: Any, first: np.ndarray) -> None:
        """The limit on eta is curved, and a search stalls on it. A staircase of boxes below it does not."""
        space, falls = self.space, self.space.family.model is not Bergomi
        stuck = ~(self.params[:, -3] < _NEAR_LIMIT * self._largest_eta(self.params[:, -1]))
        rows = np.flatnonzero(stuck & np.isfinite(self.level))
        if not len(rows):
            return
        low, high, shift = space.lower[-1], space.upper[-1], space.shift[-1]
        ends = np.clip(np.geomspace(low + shift, high + shift, 200) - shift, low, high)
        ends = ends[self._largest_eta(ends) < space.upper[-3] / _NEAR_LIMIT]
        for end in np.unique(ends[np.linspace(0, len(ends) - 1, min(_STAIRS, len(ends))).astype(int)]):
            lower, upper = space.lower.copy(), space.upper.copy()
            (upper if falls else lower)[-1], upper[-3] = end, min(upper[-3], self._largest_eta(end))
            if lower[-3] <= upper[-3]:
                starts = np.concatenate([self.params[rows, None], first[rows]], axis=1)
                self.improve(surrogate, starts, 1, rows, box=(lower, upper))
        self.improve(surrogate, self.params[rows, None], 1, rows)
        self.limited = self.params[:, -3] >= _NEAR_LIMIT * self._largest_eta(self.params[:, -1])

    def _correct(self, surrogate: Any) -> None:
        """The Monte Carlo pricer's gap to the surrogate moves the targets, round after round."""
        objective, family = self.objective, self.space.family
        points = objective.expiries, objective.log_strikes
        for _ in range(_CORRECTIONS):
            gap = reference_vols(family, self.params, *points) - model_vols(family, self.params, *points)
            moved = Best(dataclasses.replace(objective, vols=objective.vols - gap), self.space, self.level)
            moved.improve(surrogate, self.params[:, None], 1)
            self.params = moved.params
        self.errors = objective.fit_error(reference_vols(family, self.params, *points))


def _flat(surfaces: np.ndarray) -> np.ndarray:
    return surfaces.reshape(len(surfaces), surfaces.shape[1] * surfaces.shape[2])
