"""Adds up the changes that a move makes to the trades' values."""

from __future__ import annotations

import numpy as np

from simcal.kernels.jit import kernel


def netted_changes(
    after: np.ndarray, before: np.ndarray, places: np.ndarray, count: int, shares: np.ndarray | None = None
) -> np.ndarray:
    """Return (place, k, path): the sum of shares[trade, k] x (after - before) over each place's trades.

    A trade whose place is negative is left out. Without `shares`, there is one k, and each share is 1.
    """
    shares = np.ones((len(places), 1)) if shares is None else shares
    totals = np.zeros((count, shares.shape[1], after.shape[1]))
    _add_changes(totals, places, shares, after, before)
    return totals


@kernel
def _add_changes(
    totals: np.ndarray, places: np.ndarray, shares: np.ndarray, after: np.ndarray, before: np.ndarray
) -> None:
    for trade in range(len(places)):
        new, old = after[trade], before[trade]
        for k in range(shares.shape[1] if places[trade] >= 0 else 0):
            total, share = totals[places[trade], k], shares[trade, k]
            for path in range(len(total) if share != 0 else 0):
                total[path] += share * (new[path] - old[path])
