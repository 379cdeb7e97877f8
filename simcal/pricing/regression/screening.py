"""Kernels that find the nodes at which a regression is not to be trusted."""

from __future__ import annotations

import numpy as np

from simcal.kernels.jit import helper, kernel


@helper
def _mark_outside(row: np.ndarray, low: float, high: float, marks: np.ndarray) -> None:
    for path in range(len(marks)):
        marks[path] |= (row[path] < low) | (row[path] > high)


@kernel
def beyond_training(
    features: np.ndarray,
    limits: np.ndarray,
    rates: np.ndarray,
    rate_limits: np.ndarray,
    registers: np.ndarray,
    alive: int,
    paths: int,
) -> np.ndarray:
    """Return a mask of the paths whose `features` or `rates` lie beyond a regression's limits.

    A path is left out if its register `alive` is 0. There is no such register if that is negative.
    """
    marks = np.zeros(paths, np.bool_)
    for underlying in range(limits.shape[1]):
        for i in range(limits.shape[2]):
            _mark_outside(features[underlying, i], limits[0, underlying, i], limits[1, underlying, i], marks)
    for i in range(len(rates)):
        _mark_outside(rates[i], rate_limits[0, i], rate_limits[1, i], marks)
    goes_on = registers[alive]
    for path in range(paths if alive >= 0 else 0):
        marks[path] &= goes_on[path] != 0
    return marks


@kernel
def mark_impossible(parts: np.ndarray, possible: np.ndarray, marks: np.ndarray) -> None:
    """Add to `marks` the paths on which a part lies beyond the limits `possible` (2, part, 1)."""
    for i in range(len(parts)):
        _mark_outside(parts[i], possible[0, i, 0], possible[1, i, 0], marks)
