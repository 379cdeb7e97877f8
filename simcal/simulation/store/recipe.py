"""What is needed to repeat a run, as JSON, and to tell whether two runs are the same."""

from __future__ import annotations

import dataclasses
import datetime
import enum
import importlib.metadata
import platform
from collections.abc import Mapping
from typing import Any

import numpy as np
from dask.tokenize import tokenize

_LARGEST_TABLE = 2 * 300**2
"""The most numbers that are written out: two matrices of the 300 underlyings that release 0.3.0 allowed."""


def plain(value: Any) -> Any:
    """Return `value` as JSON. An object that cannot describe itself is known by its class and a hash."""
    if isinstance(value, type):
        return value.__name__
    kind = {"class": type(value).__name__}
    if hasattr(value, "describe"):
        return kind | plain(value.describe())
    if dataclasses.is_dataclass(value):
        return kind | {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray) and value.ndim > 1 and value.size > _LARGEST_TABLE:
        return kind | {"hash": tokenize(value)}
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, datetime.date | enum.Enum) or (isinstance(value, float) and not np.isfinite(value)):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    return kind | {"hash": tokenize(value)}


def versions() -> dict[str, str]:
    packages = ("simcal", "numpy", "numba", "scipy", "xarray", "dask", "zarr")
    return {"python": platform.python_version()} | {
        name: importlib.metadata.version(name) for name in packages
    }
