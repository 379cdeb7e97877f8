"""The search for best fits, including those at the edge of a surrogate's domain."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from simcal.calibration.objective import Objective
from simcal.calibration.pricers import BumpedPricer, bumped_reference, bumped_surrogate
from simcal.calibration.repricing import model_vols, reference_vols
from simcal.calibration.space import Space
from simcal.kernels.levenberg import Search, minimise
from simcal.kernels.simd import LANES
from simcal.models.surrogate import surrogate_vols


class Tuning(NamedTuple):
    """See `kernels.levenberg.Search`."""

    tolerance: float = 1e-5
    resolution: float = 3e-6
    damping: float = 1e-3
    last_step: float = 0.0
    trusted_step: float = 0.0
    rounds: int = 300


_FLOAT32, GRID_NET = Tuning(), Tuning(damping=1e-4)
# Enough to find the right basin, where a float64 pricer will finish.
_BASIN = Tuning(tolerance=1e-4, resolution=5e-5, last_step=5e-4, rounds=30)
# Times the tolerance. The fit error then ends within 0.001 bp of the best, which tests/calibration checks.
_LAST_STEP = 10
_CORRECTIONS = 2  # rounds of `BestFits._correct`


@dataclass(eq=False)
class BestFits:
    """The best fit so far to each surface of an objective. NaN where there is none."""

    objective: Objective
    space: Space
    level: np.ndarray
    """Each surface's mean vol, which scales its vols and variances. See `Space.scales`."""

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
        tuning: Tuning = _FLOAT32,
        box: Any = None,
    ) -> None:
        """Search for the surfaces in `rows` from `starts` (row, start, parameter), and keep what is better.

        The first `sure` starts are always tried. `box` replaces the bounds. See `kernels.levenberg.minimise`.
        """
        objective, (lower, upper) = self.objective[rows], box or (self.space.lower, self.space.upper)
        settings = Search(lower, upper, self.space.shift, sure_starts=sure, **tuning._asdict())
        points = (_flat(part) for part in (objective.vols, objective.log_strikes, objective.weights))
        found = self.params[rows], self.errors[rows] ** 2, self.curvatures[rows]
        scales = self.space.scales(self.level[rows])
        search = pricer.minimise if isinstance(pricer, BumpedPricer) else functools.partial(minimise, pricer)
        search(settings, *points, scales, np.ascontiguousarray(np.clip(starts, lower, upper)), *found)
        self.params[rows], self.errors[rows], self.curvatures[rows] = found[0], np.sqrt(found[1]), found[2]

    def solve(self, starts: np.ndarray, sure: int, exact: bool, tolerance: float = 1e-6) -> BestFits:
        """Search on the model's surrogate, and then on its reference pricer if `exact` or near its edge."""
        family, expiries = self.space.family, self.objective.expiries
        if (surrogate := family.surrogate(tuple(expiries.tolist()))) is None:
            # Poor starts can take long to end, so only the best is followed to the end.
            self.improve(self._reference(), starts, sure, tuning=_BASIN)
            self.improve(self._reference(), self.params[:, None], 1, tuning=Tuning(tolerance, 1e-9, 1e-6))
            return self
        # A pack holds a value and LANES - 1 derivatives.
        fast = (
            surrogate
            if hasattr(surrogate, "jets") and len(family.names) < LANES
            else bumped_surrogate(surrogate)
        )
        if family.slow_reference:
            self.improve(fast, starts, sure)
            self._follow_limit(fast, starts[:, :1])
            if exact:
                self._correct(fast)
            return self
        if exact:
            self.improve(bumped_surrogate(surrogate), starts, sure, tuning=_BASIN)
        else:
            self.improve(fast, starts, sure)
        rows = np.flatnonzero(np.isfinite(self.level) & (exact or self.near_edge(surrogate)))
        lost = rows[np.isnan(self.errors[rows])]
        if len(lost) and (wide := family.wide_surrogate(expiries)):
            self.improve(bumped_surrogate(wide), starts[lost], sure, lost, _BASIN)
        if len(rows):
            later = np.where(np.isnan(self.errors[rows, None, None]), starts[rows], np.nan)
            starts = np.concatenate([self.params[rows, None], later], axis=1)
            self.params[rows] = self.errors[rows] = np.nan
            # It mostly starts next to its answer.
            tuning = Tuning(tolerance, 1e-9, 1e-9, last_step=_LAST_STEP * tolerance, trusted_step=1e-4)
            self.improve(self._reference(), starts, sure + 1, rows, tuning)
        return self

    def _reference(self) -> Any:
        family, expiries = self.space.family, self.objective.expiries
        return family.exact_pricer(expiries) or bumped_reference(family, expiries)

    def near_edge(self, surrogate: Any) -> np.ndarray:
        """Flag the fits that are missing, or so near the surrogate's edge that they may be stuck there."""
        pushed, strikes = self.space.family.towards_edge(self.params), _flat(self.objective.log_strikes)
        vols = (1.02 * strikes).astype(np.float32)
        surrogate_vols(surrogate, pushed.astype(np.float32), vols, False, vols)
        return (np.isnan(vols) & ~np.isnan(strikes)).any(axis=1)

    def _follow_limit(self, surrogate: Any, first: np.ndarray) -> None:
        """Search again in `Family.boxes_inside_limit` where a fit is missing, or has met a curved limit."""
        space, expiry = self.space, self.objective.expiries[-1]
        stuck = np.isnan(self.errors) | space.family.at_limit(self.params, expiry)
        rows = np.flatnonzero(stuck & np.isfinite(self.level))
        if not len(rows):
            return
        for box in space.family.boxes_inside_limit(space.lower, space.upper, expiry):
            starts = np.concatenate([self.params[rows, None], first[rows]], axis=1)
            self.improve(surrogate, starts, 1, rows, box=box)
        self.improve(surrogate, self.params[rows, None], 1, rows)
        self.limited = space.family.at_limit(self.params, expiry)

    def _correct(self, surrogate: Any) -> None:
        """Turn a surrogate's best fit into the reference pricer's, at one reference surface a round.

        The gap between the two pricers changes slowly with the parameters. So the surrogate is fitted again
        to the targets less the gap at the latest fit.
        """
        objective, family = self.objective, self.space.family
        points = objective.expiries, objective.log_strikes
        for _ in range(_CORRECTIONS):
            gap = reference_vols(family, self.params, *points) - model_vols(family, self.params, *points)
            moved = BestFits(
                dataclasses.replace(objective, vols=objective.vols - gap), self.space, self.level
            )
            moved.improve(surrogate, self.params[:, None], 1)
            self.params = moved.params
        self.errors = objective.fit_error(reference_vols(family, self.params, *points))


def _flat(surfaces: np.ndarray) -> np.ndarray:
    return surfaces.reshape(len(surfaces), surfaces.shape[1] * surfaces.shape[2])
