"""The vols of many parameter vectors, each at its own strikes."""

from typing import Any

import numpy as np

from simcal.calibration.objective import Objective
from simcal.calibration.protocol import Fit, Status
from simcal.calibration.space import Space
from simcal.errors import InputError, floats
from simcal.market.grid import Grid
from simcal.models.base import Model
from simcal.models.family import Family
from simcal.models.surrogate import surrogate_vols


def reference_vols(
    family: Family, params: np.ndarray, expiries: np.ndarray, log_strikes: np.ndarray
) -> np.ndarray:
    """Price as `model_vols` does, but with the reference pricer. Beyond its limits a vol is NaN."""
    params, log_strikes, expiries = (np.array(x, float, order="C") for x in (params, log_strikes, expiries))
    return family.reference_vols(params, expiries, log_strikes)


def model_vols(
    family: Family, params: np.ndarray, expiries: np.ndarray, log_strikes: np.ndarray
) -> np.ndarray:
    """Price `params` (row, parameter) to vols (row, expiry, strike), by the surrogate wherever it holds.

    A NaN strike or parameter gives NaN.
    """
    if (surrogate := family.surrogate(tuple(np.asarray(expiries, float).tolist()))) is None:
        return reference_vols(family, params, expiries, log_strikes)
    strikes = np.ascontiguousarray(log_strikes, np.float32)
    vols, rows = np.empty_like(strikes), (len(params), strikes.shape[1] * strikes.shape[2])
    surrogate_vols(
        surrogate, np.ascontiguousarray(params, np.float32), strikes.reshape(rows), False, vols.reshape(rows)
    )
    if np.isnan(vols.sum()):
        missing = np.isnan(vols) & np.isfinite(strikes) & np.isfinite(params).all(axis=1)[:, None, None]
        if (some := missing.any(axis=(1, 2))).any():
            wanted = np.where(missing[some], strikes[some], np.nan)
            vols[missing] = reference_vols(family, params[some], expiries, wanted)[missing[some]]
    return vols


def measure_fit(
    model: type[Model] | Family,
    params: np.ndarray,
    vols: np.ndarray,
    grid: Grid,
    weights: Any = None,
    status: Status = Status.GOOD,
) -> Fit:
    """Reprice `params` (surface, parameter) under the class `model`, and return their `Fit`.

    The error is measured against `vols` (surface, expiry, strike) on `grid`, with `weights` as in `Solver`.
    Each row gets `status`, unless it cannot be priced and so fails.
    """
    grid = Grid.of(grid)
    params, objective = floats("params", params).copy(), Objective.on_grid(vols, grid, weights)
    family = model if isinstance(model, Family) else Family.of(model, None, grid.expiries)
    if params.shape[1:] != (len(family.names),) and family.has_curve and family is not model:
        # A model class does not say which curve the parameters have, but their number does.
        family = Family.of(model, "piecewise", grid.expiries)
    if params.shape != (len(vols), len(family.names)):
        raise InputError(
            f"each of {len(vols):,} surfaces needs {', '.join(family.names)}, not shape {params.shape}"
        )
    params[~Space.of(family, None, None).admits(params)] = np.nan
    errors = objective.fit_error(model_vols(family, params, objective.expiries, objective.log_strikes))
    params[np.isnan(errors)] = np.nan
    return Fit(params, errors, np.where(np.isnan(errors), Status.FAILED, status).astype(np.uint8))
