"""Adds up the changes that a move makes to the trades' values."""

from __future__ import annotations

import numpy as np

from simcal.kernels.jit import kernel


def netted_changes(after: np.ndarray, before: np.ndarray, places: np.ndarray, count: int) -> np.ndarray:
    """Return (place, path): the sum of after - before over each place's trades. Place -1 is left out."""
    totals = np.zeros((count, 1, after.shape[1]))
    add_changes(totals, places, np.ones((len(places), 1)), after, before)
    return totals[:, 0]


@kernel
def add_changes(
    totals: np.ndarray, places: np.ndarray, shares: np.ndarray, after: np.ndarray, before: np.ndarray
) -> None:
    """Add shares[trade, k] x (after - before) to `totals` (place, k, path), at each trade's place.

    A trade whose place is negative is left out.
    """
    for trade in range(len(places)):
        new, old = after[trade], before[trade]
        for k in range(shares.shape[1] if places[trade] >= 0 else 0):
            total, share = totals[places[trade], k], shares[trade, k]
            for path in range(len(total) if share != 0 else 0):
                total[path] += share * (new[path] - old[path])
