"""The exposure of a run as a Dataset."""

from __future__ import annotations

import numpy as np
import xarray as xr

from simcal.errors import InputError
from simcal.risk.exposure.tally import ADJUSTMENTS
from simcal.risk.sums import Sums, as_float, scramble_sizes

_FURTHER_TOTALS = {"colva": "colva", "kva": "kva by set"}
"""The adjustments that only some runs have, with the names of their sums, which start with the sets'."""


def exposure_of(run: xr.Dataset) -> xr.Dataset:
    """Compute a run's exposure and XVA, labelled as by `Exposure.to_dataset`: `time` starts at 0."""
    if "exposure_time" not in run.dims:
        raise InputError("this run has no portfolio, and so no exposure")
    exposure = run[run.attrs["exposure_variables"].split()].compute()
    exposure = exposure.rename(exposure_time="time", exposure_discount="discount")
    exposure = exposure.rename(exposure_date="date") if "exposure_date" in exposure.coords else exposure
    return exposure.drop_attrs(deep=False).assign_attrs(
        paths=run.attrs["paths"], quantile=run.attrs["quantile"]
    )


def xva_noise(sums: Sums | None, sets: int, scrambles: int) -> xr.DataArray:
    """Return how far each scramble's share of each adjustment lies from the mean, or else zeros.

    The length of this vector is the standard error of the paths. So is that of a difference between two runs
    on the same paths, which is how a what-if knows its error without the stored run's values by path.
    """
    names = [*ADJUSTMENTS, *_FURTHER_TOTALS]
    noise = np.zeros((len(names), sets, scrambles))
    if sums:
        totals, sizes = noise.copy(), scramble_sizes(sums.ranges, scrambles)
        totals[: len(ADJUSTMENTS)] = as_float(sums.totals["adjustments"][..., :-1, :])
        for name, key in _FURTHER_TOTALS.items():
            if key in sums.totals:
                totals[names.index(name)] = as_float(sums.totals[key][..., :-1, :]).reshape(-1, scrambles)[
                    :sets
                ]
        used = np.count_nonzero(sizes)
        noise = (totals - sizes * totals.sum(axis=-1, keepdims=True) / sums.paths) / sums.paths
        noise *= np.sqrt(used / (used - 1 or np.nan))
    attrs = {"long_name": "each independent group of paths' part of the standard error"}
    return xr.DataArray(noise, {"adjustment": names}, ("adjustment", "netting_set", "scramble"), attrs=attrs)


def error_of(noise: xr.DataArray) -> xr.DataArray:
    """Return the standard error of any sum or difference of runs' `xva_noise`."""
    return (noise**2).sum("scramble", skipna=False) ** 0.5
