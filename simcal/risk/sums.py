"""Sums over paths whose bits do not depend on how the paths are cut into blocks or ordered.

A number is split into whole multiples of fixed powers of two, and these are added as integers. That is exact
down to 2^-93 for up to 2^31 paths.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from simcal.errors import InputError
from simcal.kernels.jit import kernel

_UNITS = 2.0 ** (31 * np.arange(4, -4, -1))
LIMBS = len(_UNITS)


@kernel
def _split(rows: np.ndarray, units: np.ndarray, largest: float, out: np.ndarray) -> None:
    rest = np.empty(rows.shape[1])
    for row in range(len(rows)):
        for i in range(len(rest)):
            rest[i] = rows[row, i]
        for limb in range(len(units)):
            unit, inverse, total = units[limb], 1 / units[limb], np.int64(0)
            for i in range(len(rest) if largest >= 0.5 * unit else 0):
                whole = np.rint(rest[i] * inverse)
                rest[i] -= whole * unit
                total += np.int64(whole)
            out[row, limb] = total


def exact_sum(values: np.ndarray) -> np.ndarray:
    """The sums over the last axis as integers (..., LIMBS), to be added up and then read by `as_float`."""
    rows = np.ascontiguousarray(values, float).reshape(-1, values.shape[-1])
    largest = max(rows.max(initial=0), -rows.min(initial=0))
    if not largest < 2.0**154:
        raise InputError("values must be finite numbers below 1e23")
    out = np.empty((len(rows), LIMBS), np.int64)
    _split(rows, _UNITS, largest, out)
    return out.reshape(*values.shape[:-1], LIMBS)


def as_float(limbs: np.ndarray) -> np.ndarray:
    return np.asarray(sum(limbs[..., i] * unit for i, unit in enumerate(_UNITS)))


def moments(values: np.ndarray) -> np.ndarray:
    """Exact sums of the values and of their squares: (..., 2, LIMBS)."""
    return np.stack([exact_sum(values), exact_sum(values * values)], axis=-2)


def mean_and_error(limbs: np.ndarray, paths: int) -> tuple[np.ndarray, np.ndarray]:
    """From `moments`. One path has no standard error."""
    mean, square = np.moveaxis(as_float(limbs) / paths, -1, 0)
    spread = square - mean * mean
    spread = np.where(spread > 1e-15 * square, spread, 0)
    return mean, np.sqrt(spread / (paths - 1 or np.nan))


@dataclass(frozen=True, eq=False)
class Sums:
    """What a block of paths contributes to an `Exposure`. Blocks merge with `+`, in any order."""

    paths: int
    totals: dict[str, np.ndarray]
    """Integers, which add."""
    tails: np.ndarray
    """The largest exposures (netting set, time, rank), in no order: at most `keep`, which PFE needs."""
    keep: int

    def __add__(self, other: Sums) -> Sums:
        totals = {name: total + other.totals[name] for name, total in self.totals.items()}
        keep = min(self.keep, other.keep)
        tails = largest(np.concatenate([self.tails, other.tails], axis=-1), keep)
        return Sums(self.paths + other.paths, totals, tails, keep)


def largest(values: np.ndarray, count: int) -> np.ndarray:
    return values if values.shape[-1] <= count else np.partition(values, -count)[..., -count:].copy()
