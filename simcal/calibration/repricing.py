"""The vols of many parameter vectors, each at its own strikes."""

import contextlib
from typing import Any

import numpy as np

from simcal.calibration.objective import Objective
from simcal.calibration.pricers import surrogate_of
from simcal.calibration.protocol import Fit, Status
from simcal.calibration.space import Space
from simcal.errors import InputError
from simcal.market.grid import Grid
from simcal.models.base import Family, Model
from simcal.models.bergomi.model import BergomiFamily
from simcal.models.heston.model import Heston
from simcal.models.heston.surfaces import many_surfaces
from simcal.models.surrogate import surrogate_vols


def reference_vols(
    family: Family, params: np.ndarray, expiries: np.ndarray, log_strikes: np.ndarray
) -> np.ndarray:
    """As `model_vols`, from the Fourier or the Monte Carlo pricer. NaN beyond even their limits."""
    params, log_strikes, expiries = (np.array(x, float, order="C") for x in (params, log_strikes, expiries))
    if family.model is Heston:
        return many_surfaces(params, expiries, log_strikes)
    vols, times = (
        np.full(log_strikes.shape, np.nan),
        np.broadcast_to(expiries[:, None], log_strikes.shape[1:]),
    )
    for row, wanted in enumerate(np.isfinite(log_strikes)):
        with contextlib.suppress(InputError):
            model = family.build(params[row])
            assert isinstance(model, BergomiFamily)
            vols[row][wanted] = model.monte_carlo(times[wanted], np.exp(log_strikes[row][wanted])).vol
    return vols


def model_vols(
    family: Family, params: np.ndarray, expiries: np.ndarray, log_strikes: np.ndarray
) -> np.ndarray:
    """Vols (row, expiry, strike) of `params` (row, parameter), from the surrogate wherever it holds.

    A NaN strike or parameter gives NaN.
    """
    strikes = np.ascontiguousarray(log_strikes, np.float32)
    vols, rows = np.empty_like(strikes), (len(params), strikes.shape[1] * strikes.shape[2])
    surrogate = surrogate_of(family, tuple(np.asarray(expiries, float).tolist()))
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
    model: type[Model],
    params: np.ndarray,
    vols: np.ndarray,
    grid: Grid,
    weights: Any = None,
    status: Status = Status.GOOD,
) -> Fit:
    """The `Fit` of given parameters (surface, parameter), by repricing. Those that cannot be priced fail."""
    params, objective = np.array(params, float), Objective.on_grid(vols, grid, weights)
    family = Family.of(model)
    if params.shape[1:] != (len(family.names),) and model is not Heston:
        family = Family.of(model, "piecewise", grid.expiries)
    if params.shape != (len(vols), len(family.names)):
        raise InputError(
            f"each of {len(vols):,} surfaces needs {', '.join(family.names)}, not shape {params.shape}"
        )
    params[~Space.of(family, None, None).admits(params)] = np.nan
    errors = objective.fit_error(model_vols(family, params, objective.expiries, objective.log_strikes))
    params[np.isnan(errors)] = np.nan
    return Fit(params, errors, np.where(np.isnan(errors), Status.FAILED, status).astype(np.uint8))
