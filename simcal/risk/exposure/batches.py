"""Adds up a netting set's gains between two default dates in batches, and shares results among its trades.

Batch 0 has the trades that go on, and batch k those that are gone after the set's k-th payment time. A trade
that may end early is in different batches on different paths. A batch has the ROWS of `blends`.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from simcal.kernels.jit import helper
from simcal.risk.exposure.blends import EARLY, PAID, add_multiple, add_product
from simcal.risk.exposure.netting import Members
from simcal.risk.sums import accumulate
from simcal.scenarios.timeline import SAME_TIME


class Payments(NamedTuple):
    """Holds the payments from default date a to the close-out of the next one, b.

    The trade of rank r has those at `starts[r] : starts[r + 1]`, in order.
    """

    starts: np.ndarray
    times: np.ndarray
    amounts: np.ndarray
    """(payment, path), discounted."""
    batches: np.ndarray
    """The batch of each one's time."""


class Trades(NamedTuple):
    """Holds a group's trades at the four known `times`: a, a's close-out, b and b's close-out."""

    members: Members
    payments: Payments
    times: np.ndarray
    stride: int
    """From one distinct time to the next: 2 if each date is its own close-out, and otherwise 1."""
    values: tuple[np.ndarray, ...]
    """Four of (row, path), not discounted."""
    alive: np.ndarray
    """(row, path): whether each trade still exists at the last of those times."""
    nets: tuple[np.ndarray, ...]
    """Four of (set, path), discounted."""
    discounts: np.ndarray
    """(4, path)."""


@helper
def _follow(trades: Trades, rank: int, gains: np.ndarray, batch: np.ndarray) -> None:
    """Write a paying trade's `gains` (4, path), and its `batch` on each path."""
    payments, own = trades.payments, trades.members.rows[rank]
    first, stop = payments.starts[rank], payments.starts[rank + 1]
    for row in range(PAID):
        gains[row].fill(0)
        add_product(gains[row], trades.discounts[row], trades.values[row][own])
        for i in range(first, stop):
            due = payments.times[i] <= trades.times[row] + SAME_TIME
            add_multiple(gains[row], 1.0 if due else 0.0, payments.amounts[i])
    batch.fill(payments.batches[stop - 1])
    for i in range(first, stop):
        for p in range(len(batch)):
            batch[p] = payments.batches[i] if payments.amounts[i, p] != 0 else batch[p]
    goes_on = trades.alive[own]
    for p in range(len(batch)):
        batch[p] = 0 if goes_on[p] else batch[p]


@helper
def collect(trades: Trades, s: int, rows: np.ndarray) -> None:
    """Write set s's `rows` (batch, row, path). Only the trades that pay are taken out of its net value."""
    members, payments, paths = trades.members, trades.payments, rows.shape[2]
    gains, batch, value = np.empty((PAID, paths)), np.empty(paths, np.int64), np.empty(paths)
    rows.fill(0)
    for row in range(0, PAID, trades.stride):
        add_multiple(rows[0, row], 1.0, trades.nets[row][s])
    for rank in range(members.starts[s], members.starts[s + 1]):
        if payments.starts[rank] == payments.starts[rank + 1]:
            continue
        _follow(trades, rank, gains, batch)
        for row in range(0, PAID, trades.stride):
            value.fill(0)
            add_product(value, trades.discounts[row], trades.values[row][members.rows[rank]])
            add_multiple(rows[0, row], -1.0, value)
            for p in range(paths):
                rows[batch[p], row, p] += gains[row, p]
        for i in range(payments.starts[rank], payments.starts[rank + 1]):
            add_multiple(rows[payments.batches[i], PAID], 1.0, payments.amounts[i])


@helper
def share_out(trades: Trades, s: int, slopes: np.ndarray, figures: np.ndarray, shares: np.ndarray) -> None:
    """Add the Euler shares of set s's trades in some `figures` to the totals `shares` (trade, figure, limb).

    `slopes` (figure, batch, row, path) are the figures' derivatives by the rows. A trade's share is the sum
    of slope x what the trade added to that row.
    """
    members, payments, paths = trades.members, trades.payments, slopes.shape[3]
    gains, batch, share = np.empty((PAID, paths)), np.empty(paths, np.int64), np.empty(paths)
    by_value = np.zeros((len(slopes), PAID, paths))  # for the trades that do not pay, which are in batch 0
    for figure in figures:
        for row in range(0, PAID, trades.stride):
            add_product(by_value[figure, row], slopes[figure, 0, row], trades.discounts[row])
    for rank in range(members.starts[s], members.starts[s + 1]):
        first, stop = payments.starts[rank], payments.starts[rank + 1]
        if first < stop:
            _follow(trades, rank, gains, batch)
        elif members.ends[rank] <= trades.times[EARLY]:
            continue
        for figure in figures:
            share.fill(0)
            for row in range(0, PAID, trades.stride):
                if first == stop:
                    add_product(share, by_value[figure, row], trades.values[row][members.rows[rank]])
                else:
                    for p in range(paths):
                        share[p] += slopes[figure, batch[p], row, p] * gains[row, p]
            for i in range(first, stop):
                add_product(share, slopes[figure, payments.batches[i], PAID], payments.amounts[i])
            accumulate(shares[members.trades[rank], figure], share)
