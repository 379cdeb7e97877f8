"""The work for each trade on one date: netting, allocation and means. Values are (trade, path)."""

from __future__ import annotations

import numpy as np

from simcal.kernels.jit import kernel
from simcal.risk.blends import add_product
from simcal.risk.netting import Members
from simcal.risk.sums import accumulate

VALUE, SIZE, GAIN, GAIN_SQUARE, TRADE_SUMS = range(5)


@kernel
def netted(values: np.ndarray, members: Members, time: float) -> np.ndarray:
    """(set, path). Trades that ended by `time` are worth 0, and are not read."""
    nets = np.zeros((len(members.starts) - 1, values.shape[1]))
    for s in range(len(nets)):
        net = nets[s]
        for trade in members.trades[members.starts[s] : members.starts[s + 1]]:
            row = values[trade]
            for p in range(len(net) if members.ends[trade] > time else 0):
                net[p] += row[p]
    return nets


@kernel
def add_rows(totals: np.ndarray, places: np.ndarray, rows: np.ndarray) -> None:
    for i in range(len(rows)):
        total, row = totals[places[i]], rows[i]
        for p in range(len(row)):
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
    """Add `amounts[rows[i]]` x `slopes[figure, sets[i]]`, summed over paths, to `totals[trades[i], figure]`."""
    share = np.empty(amounts.shape[1])
    for i in range(len(rows)):
        for figure in range(len(slopes)):
            share.fill(0)
            add_product(share, slopes[figure, sets[i]], amounts[rows[i]])
            accumulate(totals[trades[i], figure], share)


@kernel
def add_means(
    values: np.ndarray, discount: np.ndarray, paid: np.ndarray, trades: np.ndarray, totals: np.ndarray
) -> None:
    """Fill `totals` (trade, TRADE_SUMS, limb) for some `trades`. A gain is the value plus what was `paid`."""
    terms = np.empty((TRADE_SUMS, len(discount)))
    value, size, gain, square = terms[VALUE], terms[SIZE], terms[GAIN], terms[GAIN_SQUARE]
    for trade in trades:
        value.fill(0)
        add_product(value, discount, values[trade])
        so_far = paid[trade]
        for p in range(len(value)):
            size[p], gain[p] = abs(value[p]), value[p] + so_far[p]
        for p in range(len(value)):
            square[p] = gain[p] * gain[p]
        for figure in range(TRADE_SUMS):
            accumulate(totals[trade, figure], terms[figure])
