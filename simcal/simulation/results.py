"""The exposure of a run, taken out of its Dataset."""

from __future__ import annotations

import xarray as xr

from simcal.errors import InputError


def exposure_of(run: xr.Dataset) -> xr.Dataset:
    """A run's exposure and XVA, computed and labelled as by `Exposure.to_dataset`: `time` starts at 0."""
    if "exposure_time" not in run.dims:
        raise InputError("this run has no portfolio, and so no exposure")
    exposure = run[run.attrs["exposure_variables"].split()].compute()
    exposure = exposure.rename(exposure_time="time", exposure_discount="discount")
    return exposure.drop_attrs(deep=False).assign_attrs(
        paths=run.attrs["paths"], quantile=run.attrs["quantile"]
    )
