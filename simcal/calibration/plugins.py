"""Further calibrators, and finding any by name."""

from __future__ import annotations

import contextlib
import importlib.metadata
from collections.abc import Callable
from typing import Any

import numpy as np

from simcal.calibration.objective import BP, Objective
from simcal.calibration.protocol import Calibrator, Fit, Status, family_of
from simcal.calibration.recalibration import checked_start
from simcal.calibration.repricing import measure_fit
from simcal.calibration.settings import BuiltInCalibrator
from simcal.calibration.solver import Solver
from simcal.calibration.space import Space
from simcal.errors import InputError, one_of
from simcal.market.grid import Grid
from simcal.market.quotes import Quotes
from simcal.models.base import Model
from simcal.nets.keras_models import from_keras

ENTRY_POINTS = "simcal.calibrators"
_BUILT_IN = {
    "direct": "simcal.calibration.direct:DirectNet",
    "solver": "simcal.calibration.solver:Solver",
    "frozen": "simcal.calibration.plugins:Frozen",
    "scipy": "simcal.calibration.plugins:LeastSquares",
}


def find_calibrator(name: str, model: type[Model], **options: Any) -> Calibrator:
    """Make the calibrator called `name` for the class `model`, with the given options.

    The name is a built-in one, or one that a package lists under the entry points `simcal.calibrators`.
    """
    points = {
        key: importlib.metadata.EntryPoint(key, value, ENTRY_POINTS) for key, value in _BUILT_IN.items()
    }
    if name not in points:
        points |= {point.name: point for point in importlib.metadata.entry_points(group=ENTRY_POINTS)}
    factory = points[one_of("calibrator", name, points)].load()
    try:
        return factory(model, **options)
    except TypeError as error:
        raise InputError(
            f"the calibrator {name!r} cannot be made with {options or 'no options'}: {error}"
        ) from None


class Frozen(Solver):
    """This calibrator keeps the solver's day-0 fit at every later node, as most risk engines do.

    It takes the arguments of `Solver`. In a run, vanillas are read from the frozen model too.
    """

    keeps_start = True

    def fit(self, vols: np.ndarray, grid: Grid, start: np.ndarray | None = None) -> Fit:
        if start is None:
            return super().fit(vols, grid)
        return measure_fit(family_of(self, Grid.of(grid)), start, vols, grid, self.weights, Status.FROZEN)


class _NoValue(Exception):
    """A pricer gave NaN, which fails that surface alone."""


class LeastSquares(BuiltInCalibrator):
    """SciPy's `least_squares`, one surface at a time, around any Python pricer.

    `pricer(params, expiry, moneyness)` returns vols for flat arrays of points. The default is the model's
    own. The other options are those of `Solver`.
    """

    def __init__(
        self, model: type[Model], *, pricer: Callable[..., np.ndarray] | None = None, **options: Any
    ):
        super().__init__(model, **options)
        if not (pricer is None or callable(pricer)):
            raise InputError(f"pricer must be a function (params, expiry, moneyness), not {pricer!r}")
        self.pricer = pricer

    def _own_options(self) -> dict[str, Any]:
        return {"pricer": self.pricer}

    def fit(self, vols: np.ndarray, grid: Grid, start: np.ndarray | None = None) -> Fit:
        return self._fit(Objective.on_grid(vols, Grid.of(grid), self.weights), start)

    def fit_quotes(self, quotes: Quotes) -> Fit:
        return self._fit(Objective.on_quotes(quotes, self.weights), None)

    def _fit(self, objective: Objective, start: np.ndarray | None) -> Fit:
        space = self.space(objective.expiries)
        level = space.levels(objective)
        params, errors = space.starts(objective, level, 1)[:, 0], np.full(len(objective), np.nan)
        if (start := checked_start(start, len(objective), space.family)) is not None:
            params = np.where(np.isnan(start), params, np.clip(start, space.lower, space.upper))
        for row in np.flatnonzero(np.isfinite(level)):
            with contextlib.suppress(_NoValue):
                errors[row] = self._minimise(objective[row], space, params[row])
        return space.fit(objective, params, errors)

    def _minimise(self, surface: Objective, space: Space, params: np.ndarray) -> float:
        from scipy.optimize import least_squares

        used, free = surface.weights > 0, space.lower < space.upper
        points = surface.expiries[np.nonzero(used)[0]], np.exp(surface.log_strikes[used])

        def residuals(values: np.ndarray) -> np.ndarray:
            params[free] = values
            vols = (
                self.pricer(params.copy(), *points)
                if self.pricer
                else space.family.build(params).implied_vol(*points)
            )
            if np.shape(vols) != points[0].shape:
                raise InputError(f"the pricer must return one vol a point, not shape {np.shape(vols)}")
            if not np.isfinite(vols).all():
                raise _NoValue
            return np.sqrt(surface.weights[used]) * (vols - surface.vols[used]) / BP

        # The difference step suits float32 pricers too.
        bounds = space.lower[free], space.upper[free]
        found = least_squares(residuals, params[free], bounds=bounds, x_scale="jac", diff_step=1e-4)
        params[free] = np.select([found.active_mask < 0, found.active_mask > 0], bounds, found.x)
        return float(np.linalg.norm(found.fun)) * BP


class KerasCalibrator(BuiltInCalibrator):
    """A user's own Keras model from flat surfaces (surface, expiry x strike) on `grid` to parameters.

    A plain stack of dense layers is copied, and runs without TensorFlow. `before` and `after` transform its
    inputs and outputs. Its answers are measured by repricing, and are not repaired.

    `keras_model` is the net, and `model` the class whose parameters it gives. `curve` and `weights` are as
    for `Solver`.
    """

    def __init__(
        self,
        model: type[Model],
        keras_model: Any,
        *,
        grid: Grid | str = "default",
        before: Callable[[np.ndarray], np.ndarray] = np.asarray,
        after: Callable[[np.ndarray], np.ndarray] = np.asarray,
        curve: str | int | None = None,
        weights: Any = None,
    ) -> None:
        super().__init__(model, curve=curve, weights=weights)
        self.grid, self.before, self.after, self.net = Grid.of(grid), before, after, from_keras(keras_model)

    def _own_options(self) -> dict[str, Any]:
        return {"net": self.net, "before": self.before, "after": self.after}

    def fit(self, vols: np.ndarray, grid: Grid, start: np.ndarray | None = None) -> Fit:
        if not (grid := Grid.of(grid)).matches(self.grid):
            raise InputError(f"this Keras model takes surfaces on {self.grid}, not on {grid}")
        inputs = self.before(grid.check(vols).reshape((len(vols), grid.shape[0] * grid.shape[1])))
        return measure_fit(
            family_of(self, grid), self.after(np.asarray(self.net(inputs), float)), vols, grid, self.weights
        )
