"""Calibration of xarray surfaces and of quotes."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr

from simcal.calibration.objective import MAX_MEAN_VOL
from simcal.calibration.recalibration import STATUS_ATTRS, Recalibration, Status, family_for, family_of
from simcal.errors import InputError
from simcal.market.grid import AXES, Grid
from simcal.market.quotes import Quotes
from simcal.models.base import Model
from simcal.models.catalogue import family_named
from simcal.models.family import Family


def grid_of(vols: xr.DataArray) -> Grid:
    """Read the grid from surfaces with the dimensions `expiry`, and `z`, `moneyness` or `delta`."""
    axis = next((name for name in AXES if name in vols.dims), "z")
    if not all(name in vols.dims and name in vols.coords for name in ("expiry", axis)):
        raise InputError(
            f"surfaces need the dimensions expiry and z, moneyness or delta, with labels, not {vols.dims}"
        )
    return Grid(vols["expiry"].values, **{axis: vols[axis].values})


def calibrate(calibrator: Any, vols: xr.DataArray | Quotes) -> xr.Dataset:
    """Fit surfaces or quotes with a `calibrator`, and return `params`, `fit_error` and `status`.

    `vols` is a DataArray (..., expiry, z or moneyness or delta), or `Quotes`. The results have its leading
    dimensions, and `params` has `param` too. The error is in vol.

    Surfaces are fitted independently, and lazily if they are lazy. A fit to quotes also has their `vol` and
    the `model_vol`.
    """
    if isinstance(vols, Quotes):
        return _calibrate_quotes(calibrator, vols)
    if not isinstance(vols, xr.DataArray):
        raise InputError(
            f"calibrate takes a DataArray (..., expiry, z or moneyness) or Quotes, not "
            f"{type(vols).__name__}; for NumPy arrays use fit(vols, grid)"
        )
    for name in ("expiry", "z", "moneyness"):
        index = vols.indexes.get(name)
        if index is not None and index.dtype.kind in "fiu" and not index.is_monotonic_increasing:
            if isinstance(getattr(calibrator, "weights", None), np.ndarray):
                raise InputError(f"with an array of weights, {name} must be increasing")
            vols = vols.sortby(name)
    grid = grid_of(vols)
    if getattr(calibrator, "keeps_start", False) and vols.ndim > 2:
        raise InputError(
            "Frozen keeps a day-0 fit, which separate surfaces lack: use it in simulate or evaluate"
        )
    family = family_of(calibrator, grid)

    def fit_block(block: np.ndarray) -> tuple[np.ndarray, ...]:
        fit = Recalibration(calibrator, grid).step(block.reshape(-1, *grid.shape))
        return tuple(part.reshape(block.shape[:-2] + part.shape[1:]) for part in fit)

    parts = xr.apply_ufunc(
        fit_block,
        vols.chunk({"expiry": -1, grid.axis: -1}) if vols.chunks else vols,
        input_core_dims=[["expiry", grid.axis]],
        output_core_dims=[["param"], [], []],
        dask="parallelized",
        output_dtypes=[float, float, np.uint8],
        dask_gufunc_kwargs={"output_sizes": {"param": len(family.names)}},
        keep_attrs=False,
    )
    return _dataset(family, *parts)


def _dataset(family: Family, params: Any, fit_error: Any, status: Any) -> xr.Dataset:
    fit = xr.Dataset(
        {"params": params, "fit_error": fit_error, "status": status}, {"param": list(family.names)}
    )
    fit["status"].attrs.update(STATUS_ATTRS)
    fit["params"].attrs.update(family.attrs)
    return fit.assign_attrs(model=family.model.name, pieces=list(family.pieces))


def _calibrate_quotes(calibrator: Any, quotes: Quotes) -> xr.Dataset:
    if not hasattr(calibrator, "fit_quotes"):
        raise InputError(
            f"{type(calibrator).__name__} fits only surfaces on a grid: fit quotes with sc.Solver"
        )
    family = family_for(calibrator, quotes.expiries)
    params, fit_error, status = (part[0] for part in calibrator.fit_quotes(quotes))
    if status == Status.FAILED:
        limits = family.domain and f", and the model's domain is {family.domain}"
        raise InputError(
            f"{family.model.name} cannot be fitted to these {len(quotes):,} quotes: it needs one for each "
            f"free parameter and a mean vol below {MAX_MEAN_VOL:.0%}{limits}"
        )
    moneyness, model = quotes.strike / quotes.forward, family.build(params)
    model_vol = np.asarray(model.implied_vol(quotes.expiry, moneyness))
    fit = _dataset(family, ("param", params), fit_error, status)
    fit = fit.assign(vol=("quote", quotes.vol), model_vol=("quote", model_vol))
    return fit.assign_coords(
        expiry=("quote", quotes.expiry), strike=("quote", quotes.strike), moneyness=("quote", moneyness)
    )


def fitted_model(fit: xr.Dataset) -> Model:
    """Build the model from one `fit`: a result of `calibrate`, or a run, selected down to one node."""
    if fit["params"].ndim != 1:
        raise InputError(f"select one fit first: params has the dimensions {fit['params'].dims}")
    return family_named(fit["param"].values.tolist(), fit["params"].attrs).build(fit["params"].values)
