"""The error for bad input, and the checks that raise it."""

import math
import numbers
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np


class InputError(ValueError):
    """Input that simcal refuses. The message names the cause; the command line shows it alone."""


def number(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, above: bool = False
) -> float:
    """Return `value` as a finite float from `low` (or above it) to `high`."""
    if type(value) is float and low < value < high:
        return value
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        value = math.inf if value > 0 else -math.inf
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
    if is_real and low <= value <= high and not (above and value == low):
        return float(value)
    limits = [f"{'above' if above else 'at least'} {low:g}"] * math.isfinite(low)
    limits += [f"at most {high:g}"] * math.isfinite(high)
    raise InputError(f"{name} must be a finite number {' and '.join(limits)}".strip() + f", not {value!r}")


def whole_number(name: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, int | np.integer) and not isinstance(value, bool) and low <= value <= high:
        return int(value)
    raise InputError(f"{name} must be a whole number from {low:,} to {high:,}, not {value!r}")


def one_of(name: str, value: Any, allowed: Iterable[Any]) -> Any:
    allowed = list(allowed)
    if value not in allowed:
        raise InputError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
    return value


def floats(name: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values)
        if array.dtype.kind in "mM":
            raise TypeError("give time spans in years")
        return array.astype(float, copy=False)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{name} must be numbers: {error}") from None


def together(names: str, *arrays: np.ndarray) -> tuple[int, ...]:
    """Return the shape that arrays broadcast to."""
    try:
        return np.broadcast(*arrays).shape
    except ValueError:
        raise InputError(f"the shapes of {names} do not match: {[array.shape for array in arrays]}") from None


def increasing(
    name: str, values: Any, low: float = -math.inf, high: float = math.inf, *, above: bool = False
) -> np.ndarray:
    """Return a non-empty, strictly increasing list of numbers within the limits of `number`."""
    array = np.atleast_1d(floats(name, values))
    if array.ndim != 1 or not len(array):
        raise InputError(f"{name} must be a non-empty, flat list of increasing numbers")
    for extreme in (array.min(), array.max()):
        number(f"each of {name}", float(extreme), low, high, above=above)
    for i in np.flatnonzero(np.diff(array) <= 0)[:1]:
        raise InputError(f"{name} must be strictly increasing, but {array[i + 1]:g} follows {array[i]:g}")
    return array
