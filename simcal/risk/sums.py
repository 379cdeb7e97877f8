"""Adds over paths so that the bits do not depend on how the paths are cut into blocks or ordered.

A number is split into whole multiples of fixed powers of two, and these are added as integers. A total keeps
the three highest powers that any of its terms reached, so each term counts to within 2^-56 of the largest.
This is the binned summation of Demmel and Nguyen, "Parallel reproducible summation" (2015).
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from simcal.errors import InputError
from simcal.kernels.jit import helper, kernel

LIMBS = 4  # a total is its level, and its multiples of the units of that level and of the two below
_WIDTH = 28  # bits from one unit to the next, which leaves room for 2^36 terms
_LOWEST, _HIGHEST = 4, 70  # the levels whose units and rounders float64 can hold
_UNITS = np.ldexp(1.0, _WIDTH * np.arange(_HIGHEST + 1) - 1022)
_ROUNDERS = 1.5 * 2.0**52 * _UNITS  # adding one rounds to whole units, and the sum's low bits count them
_MAGNITUDE = 2**63 - 1
_TAG = 15  # the last bits of a tail's value, which hold the number of its scramble


@helper
def _add(total: np.ndarray, level: int, high: int, middle: int, low: int) -> None:
    """Add the multiples of a `level`'s three units to a total, which keeps the higher of the two levels."""
    for _ in range(min(level - total[0], 3)):
        total[1], total[2], total[3] = 0, total[1], total[2]
    for _ in range(min(total[0] - level, 3)):
        high, middle, low = 0, high, middle
    total[0] = max(total[0], level)
    total[1] += high
    total[2] += middle
    total[3] += low


@helper
def accumulate(total: np.ndarray, values: np.ndarray) -> None:
    """Add the contiguous float64 `values` to one total."""
    largest = np.int64(0)
    for i in range(len(values)):
        largest = max(largest, np.float64(values[i]).view(np.int64) & _MAGNITUDE)
    level = max(int(largest >> 52) // _WIDTH, _LOWEST)
    if level > _HIGHEST:  # not finite, which `as_float` reports
        total[0] = level
    if level > _HIGHEST or largest == 0:
        return
    first, second, third = _ROUNDERS[level], _ROUNDERS[level - 1], _ROUNDERS[level - 2]
    high = middle = low = np.int64(0)
    for i in range(len(values)):
        rounded = values[i] + first
        high += np.float64(rounded).view(np.int64) - np.float64(first).view(np.int64)
        rest = values[i] - (rounded - first)
        rounded = rest + second
        middle += np.float64(rounded).view(np.int64) - np.float64(second).view(np.int64)
        rest -= rounded - second
        low += np.float64(rest + third).view(np.int64) - np.float64(third).view(np.int64)
    _add(total, level, int(high), int(middle), int(low))


@helper
def accumulate_groups(
    totals: np.ndarray, values: np.ndarray, first_path: int, groups: int, terms: np.ndarray
) -> None:
    """Add some paths' `values` to `totals` (group, limb). A row beyond the groups takes the squares.

    `terms` is room to work in.
    """
    for group in range(groups):
        start = (group - first_path) % groups
        count = (len(values) - start + groups - 1) // groups
        for i in range(count if groups > 1 else 0):
            terms[i] = values[start + i * groups]
        accumulate(totals[group], terms[:count] if groups > 1 else values)
    if len(totals) > groups:
        for i in range(len(values)):
            terms[i] = values[i] * values[i]
        accumulate(totals[groups], terms[: len(values)])


@kernel
def _sum_groups(rows: np.ndarray, first_path: int, groups: int, totals: np.ndarray) -> None:
    terms = np.empty(rows.shape[1])
    for row in range(len(rows)):
        accumulate_groups(totals[row], rows[row], first_path, groups, terms)


@kernel
def _merge(totals: np.ndarray, more: np.ndarray) -> None:
    for i in range(len(totals)):
        if more[i, 0]:
            _add(totals[i], more[i, 0], more[i, 1], more[i, 2], more[i, 3])


def blank(*shape: int) -> np.ndarray:
    """Return totals of nothing."""
    return np.zeros((*shape, LIMBS), np.int64)


def _summed(values: np.ndarray, first_path: int, groups: int, columns: int) -> np.ndarray:
    totals, rows = blank(*values.shape[:-1], columns), np.require(values, float, ["C", "W"])
    _sum_groups(rows.reshape(-1, values.shape[-1]), first_path, groups, totals.reshape(-1, columns, LIMBS))
    return totals


def exact_sum(values: np.ndarray) -> np.ndarray:
    """Return the totals (..., LIMBS) over the last axis, to be `added` and then read by `as_float`."""
    return _summed(values, 0, 1, 1)[..., 0, :]


def moments(values: np.ndarray, paths: range, scrambles: int) -> np.ndarray:
    """Return totals (..., scrambles + 1, LIMBS) of each scramble and of the squares, for a mean's error."""
    return _summed(values, paths.start, scrambles, scrambles + 1)


def added(totals: np.ndarray, more: np.ndarray) -> np.ndarray:
    both = totals.copy()
    _merge(both.reshape(-1, LIMBS), np.ascontiguousarray(more).reshape(-1, LIMBS))
    return both


def as_float(totals: np.ndarray) -> np.ndarray:
    levels = totals[..., 0]
    if levels.max(initial=0) > _HIGHEST:
        raise InputError("values must be finite numbers below 1e140")
    step = 2.0**-_WIDTH
    return _UNITS[levels] * (totals[..., 1] + step * (totals[..., 2] + step * totals[..., 3]))


def scramble_sizes(ranges: np.ndarray, scrambles: int) -> np.ndarray:
    """Count the paths in `ranges` (range, start and stop) that belong to each scramble."""
    below = (ranges[..., None] - np.arange(scrambles) + scrambles - 1) // scrambles
    return (below[:, 1] - below[:, 0]).sum(axis=0)


def mean_and_error(totals: np.ndarray, ranges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and its standard error from the `moments` of the paths in `ranges`. One path has none.

    The paths of a scramble are not independent, so the error comes from the spread between scrambles.
    """
    sums, squares = as_float(totals[..., :-1, :]), as_float(totals[..., -1, :])
    sizes = scramble_sizes(ranges, sums.shape[-1])
    paths, used = sizes.sum(), np.count_nonzero(sizes)
    mean = sums.sum(axis=-1) / paths
    if used > 1:
        variance = ((sums - sizes * mean[..., None]) ** 2).sum(axis=-1) / paths**2 * used / (used - 1)
    else:
        variance = (squares / paths - mean * mean) / (paths - 1 or np.nan)
    return mean, np.sqrt(np.where(variance * paths <= 1e-15 * mean * mean, 0, variance))


def shared_variance(totals: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the mean square of what each scramble's paths have in common, from their `moments` and counts.

    It is the mean product of two different paths of one scramble, to which a path's own noise adds nothing.
    """
    sums, squares = as_float(totals[..., :-1, :]), as_float(totals[..., -1, :])
    if not (pairs := (sizes * (sizes - 1)).sum()):
        return squares / max(sizes.sum(), 1)
    return np.maximum((sums**2).sum(axis=-1) - squares, 0) / pairs


@dataclass(frozen=True, eq=False, repr=False)
class Sums:
    """Holds what a block of paths adds to an `Exposure`. Blocks of one run merge with `+`, in any order."""

    run: str
    """A digest of all that the figures depend on, but for the paths."""
    ranges: np.ndarray
    """(range, start and stop): the path numbers."""
    keep: int
    totals: dict[str, np.ndarray]
    tails: dict[str, np.ndarray]
    """The largest exposures (..., rank), in no order: at most `keep`, which PFE needs. They are `tagged`."""
    labels: dict[str, np.ndarray]
    """What is the same in every block."""

    @property
    def paths(self) -> int:
        return int(np.diff(self.ranges).sum())

    def __repr__(self) -> str:
        return f"Sums({self.paths:,} paths of run {self.run[:8]})"

    def holds(self, paths: range) -> bool:
        return bool(((self.ranges[:, 0] <= paths.start) & (paths.stop <= self.ranges[:, 1])).any())

    def __add__(self, other: Sums) -> Sums:
        if self.run != other.run:
            raise InputError("these sums are of different runs: portfolio, dates, markets or models differ")
        ranges = np.concatenate([self.ranges, other.ranges])
        starts, stops = ranges[ranges[:, 0].argsort()].T
        for path in starts[1:][starts[1:] < stops[:-1]][:1]:
            raise InputError(f"both sums hold path {path:,}: give each block its own range of path numbers")
        apart = starts[1:] > stops[:-1]
        ranges = np.column_stack([starts[np.append(True, apart)], stops[np.append(apart, True)]])
        keep = min(self.keep, other.keep)
        totals = {name: added(each, other.totals[name]) for name, each in self.totals.items()}
        tails = {
            name: largest(np.concatenate([each, other.tails[name]], axis=-1), keep)
            for name, each in self.tails.items()
        }
        return Sums(self.run, ranges, keep, totals, tails, self.labels)

    def to_arrays(self) -> dict[str, Any]:
        parts = {"totals": self.totals, "tails": self.tails, "labels": self.labels}
        arrays = {f"{part}.{name}": each for part, named in parts.items() for name, each in named.items()}
        return {"run": self.run, "ranges": self.ranges, "keep": self.keep, **arrays}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Sums:
        parts = (
            {name.removeprefix(part): arrays[name] for name in arrays if name.startswith(part)}
            for part in ("totals.", "tails.", "labels.")
        )
        return cls(str(arrays["run"]), arrays["ranges"], int(arrays["keep"]), *parts)


def merged(parts: Iterable[Sums | None]) -> Any:
    """Return the total of blocks' sums, or None if they have none.

    Small parts are added to each other first: a running total would sort PFE's whole tail for every block.
    """
    stack: list[Sums] = []
    for part in filter(None, parts):
        while stack and min(stack[-1].paths, part.keep) <= part.paths:
            part = stack.pop() + part
        stack.append(part)
    return functools.reduce(lambda total, part: total + part, reversed(stack)) if stack else None


def tagged(values: np.ndarray, paths: range, scrambles: int) -> np.ndarray:
    """Write each path's scramble into the last four bits of its `values`, so that it survives any sorting."""
    bits = values.view(f"i{values.itemsize}") & ~_TAG
    bits |= (np.arange(paths.start, paths.stop) % scrambles).astype(bits.dtype)
    return bits.view(values.dtype)


def untagged(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `tagged` values without their last bits, and their scrambles."""
    bits = values.view(f"i{values.itemsize}")
    return (bits & ~_TAG).view(values.dtype), bits & _TAG


def largest(values: np.ndarray, count: int) -> np.ndarray:
    """Return the `count` largest values along the last axis, in no order."""
    return values if values.shape[-1] <= count else np.partition(values, -count)[..., -count:].copy()
