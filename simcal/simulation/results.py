"""The exposure of a run: merged from its blocks, and taken out of its Dataset."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import xarray as xr

from simcal.errors import InputError


def merged(parts: Iterable[Any]) -> Any:
    """The total of blocks' sums, or None if they have none.

    Parts of like size are added first: a running total would sort PFE's whole tail again for every block.
    """
    stack: list[Any] = []
    for part in filter(None, parts):
        while stack and stack[-1].paths <= part.paths:
            part = stack.pop() + part
        stack.append(part)
    return functools.reduce(lambda total, part: total + part, reversed(stack)) if stack else None


def exposure_of(run: xr.Dataset) -> xr.Dataset:
    """A run's exposure and XVA, computed and labelled as by `Exposure.to_dataset`: `time` starts at 0."""
    if "exposure_time" not in run.dims:
        raise InputError("this run has no portfolio, and so no exposure")
    exposure = run[run.attrs["exposure_variables"].split()].compute()
    exposure = exposure.rename(exposure_time="time", exposure_discount="discount")
    return exposure.drop_attrs(deep=False).assign_attrs(
        paths=run.attrs["paths"], quantile=run.attrs["quantile"]
    )
