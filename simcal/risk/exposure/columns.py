"""These kernels net, allocate and average the trades' values (trade, path) on one date."""

from __future__ import annotations

import numpy as np

from simcal.kernels.jit import kernel
from simcal.risk.exposure.netting import Members
from simcal.risk.sums import accumulate, accumulate_groups

VALUE, GAIN = range(2)
_TILE = 1024  # paths whose terms stay in the fastest cache


@kernel
def netted(values: np.ndarray, members: Members, time: float) -> np.ndarray:
    """Return the net values (set, path). Trades that ended by `time` are worth 0, and are not read."""
    nets = np.zeros((len(members.starts) - 1, values.shape[1]))
    for s in range(len(nets)):
        net = nets[s]
        for rank in range(members.starts[s], members.starts[s + 1]):
            row = values[members.rows[rank]]
            for p in range(len(net) if members.ends[rank] > time else 0):
                net[p] += row[p]
    return nets


@kernel
def add_rows(totals: np.ndarray, places: np.ndarray, rows: np.ndarray) -> None:
    """Add each row to the total at its place, unless that is negative."""
    for i in range(len(rows)):
        total, row = totals[places[i]], rows[i]
        for p in range(len(row) if places[i] >= 0 else 0):
            total[p] += row[p]


@kernel
def allocate(
    amounts: np.ndarray,
    rows: np.ndarray,
    trades: np.ndarray,
    sets: np.ndarray,
    slopes: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Add the sum over paths of `amounts[rows[i]]` x `slopes[f, sets[i]]` to `totals[trades[i], f]`."""
    terms = np.empty(_TILE)
    for i in range(len(rows)):
        for first in range(0, amounts.shape[1], _TILE):
            amount = amounts[rows[i], first : first + _TILE]
            for figure in range(len(slopes)):
                slope = slopes[figure, sets[i], first:]
                for p in range(len(amount)):
                    terms[p] = slope[p] * amount[p]
                accumulate(totals[trades[i], figure], terms[: len(amount)])


@kernel
def add_means(
    values: np.ndarray,
    discount: np.ndarray,
    paid: np.ndarray,
    trades: np.ndarray,
    first_path: int,
    totals: np.ndarray,
) -> None:
    """Fill `totals` (trade, sum, limb) for some `trades`: VALUE, and from GAIN on the gain's `moments`.

    A gain is the value plus what was `paid`.
    """
    value, gain, spare, groups = np.empty(_TILE), np.empty(_TILE), np.empty(_TILE), totals.shape[1] - GAIN - 1
    for trade in trades:
        for first in range(0, len(discount), _TILE):
            row, factor, so_far = values[trade, first : first + _TILE], discount[first:], paid[trade, first:]
            for p in range(len(row)):
                value[p] = factor[p] * row[p]
            for p in range(len(row)):
                gain[p] = value[p] + so_far[p]
            accumulate(totals[trade, VALUE], value[: len(row)])
            accumulate_groups(totals[trade, GAIN:], gain[: len(row)], first_path + first, groups, spare)
