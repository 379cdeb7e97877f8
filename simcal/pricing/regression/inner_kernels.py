"""The kernels that start a period's inner paths from the training points, and average them into labels."""

from __future__ import annotations

import numpy as np

from simcal.kernels import vmath
from simcal.kernels.jit import kernel
from simcal.kernels.simd import LANES, Cell, Pack, View, blank_rows, lanewise, span
from simcal.trades.program import VANILLA

_LEAST_VARIANCE = 1e-6  # a year; it keeps the log of a vol finite


@lanewise
def _mix(matrix: View, normals: View, kind: Pack, own: View) -> None:
    for at in span(normals.shape[2], LANES):
        for factor in span(matrix.shape[0]):
            own[factor, 0:] = normals[factor, kind, at:]
        for driver in span(matrix.shape[0]):
            total = Cell(own[0, 0:].like(0))
            for factor in span(matrix.shape[0]):
                total.value += own[factor, 0:] * matrix[driver, factor]
            normals[driver, kind, at:] = total.value


@kernel
def mix(matrix: np.ndarray, normals: np.ndarray, kind: int) -> None:
    """Multiply one `kind` of the `normals` (driver, kind, draw) by a matrix, in place."""
    _mix(matrix, normals, kind, blank_rows(len(matrix)))


@lanewise
def _log_vols(variances: View, out: View) -> None:
    for at in span(variances.shape[0], LANES):
        out[at:] = 0.5 * vmath.log(variances[at:].at_least(_LEAST_VARIANCE))


@kernel
def write_log_vols(variances: np.ndarray, out: np.ndarray) -> None:
    """Write the logs of the vols of some `variances` to the start of `out`."""
    _log_vols(variances, out)


@lanewise
def _grow(pure_spots: View, growth: View, dividend: Pack, asset: Pack, time: Pack, out: View) -> None:
    for point in span(pure_spots.shape[1]):
        spots = growth[asset, time, point * LANES :] * pure_spots[asset, point] + dividend
        out[asset, time, point * LANES :] = spots.at_least(1e-30)


@kernel
def inner_spots(pure_spots: np.ndarray, growth: np.ndarray, dividends: np.ndarray) -> np.ndarray:
    """Return the spots (underlying, time, path), from the points' pure spots and their paths' `growth`."""
    out = blank_rows(growth.size // LANES).reshape(growth.shape)
    for asset in range(len(growth)):
        for time in range(growth.shape[1]):
            _grow(pure_spots, growth, dividends[asset, time], asset, time, out)
    return out


@lanewise
def _repeat(registers: View, row: Pack, truth: Pack, out: View) -> None:
    for point in span(registers.shape[1]):
        out[row, point * LANES :] = (truth < 0).select(registers[row, point], truth)


@kernel
def inner_registers(registers: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Give the inner paths some of their points' registers, and leave the others unset.

    A row of `starts` is a register, and either the truth that it is to hold (0 or 1) or -1.
    """
    out = blank_rows(registers.size).reshape(len(registers), registers.shape[1] * LANES)
    for i in range(len(starts)):
        _repeat(registers, starts[i, 0], starts[i, 1], out)
    return out


@lanewise
def _tile_means(values: View, row: Pack, out: View) -> None:
    for tile in span(out.shape[1]):
        out[row, tile] = values[row, tile * LANES :].sum() * (1 / LANES)


@kernel
def tile_means(values: np.ndarray) -> np.ndarray:
    """Average (row, path) over each training point's inner paths."""
    out = np.empty((len(values), values.shape[1] // LANES), np.float32)
    for row in range(len(values)):
        _tile_means(values, row, out)
    return out


@lanewise
def _settle(paid: View, rest: View, limits: View, part: Pack, factors: View, out: View, seen: View) -> None:
    """Write one part's means. `seen` gets each lane's least and most payment, and its largest factor."""
    low, high, largest = Cell(paid[part, 0:]), Cell(paid[part, 0:]), Cell(factors[0:])
    for tile in span(out.shape[1]):
        own, factor = paid[part, tile * LANES :], factors[tile * LANES :]
        later = rest[part, tile * LANES :].at_least(limits[0, part, 0]).at_most(limits[1, part, 0])
        out[part, tile] = (own + later * factor).sum() * (1 / LANES)
        low.value, high.value = low.value.at_most(own), high.value.at_least(own)
        largest.value = largest.value.at_least(factor)
    seen[0, 0:], seen[1, 0:], seen[2, 0:] = -low.value, high.value, largest.value


@kernel
def period_means(
    paid: np.ndarray,
    rest: np.ndarray,
    limits: np.ndarray,
    payments: np.ndarray,
    survival: np.ndarray,
    discount: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Average what is `paid` in a period and the discounted `rest`, both (part, path), for each point.

    The rest is kept within its `limits`. Also return the least and the most (2, part) that a path can be paid
    in all, given that range for the later `payments`.
    """
    means, seen = np.empty((len(paid), paid.shape[1] // LANES), np.float32), blank_rows(3)
    extremes = np.empty((2, len(paid)), np.float32)
    for part in range(len(paid)):
        _settle(paid, rest, limits, part, survival if part < VANILLA else discount, means, seen)
        for row in range(3):
            for lane in range(1, LANES):
                seen[row, 0] = max(seen[row, 0], seen[row, lane])
        extremes[0, part] = payments[0, part] * seen[2, 0] - seen[0, 0]
        extremes[1, part] = payments[1, part] * seen[2, 0] + seen[1, 0]
    return means, extremes
