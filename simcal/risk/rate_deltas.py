"""Each node's derivatives by the zero rates of each currency, at SIMM's tenors.

A zero rate's move fades linearly to its neighbours. Spots and dividend yields stay, so forwards move. Swaps
have exact derivatives. Any other trade is valued on curves that are all a little lower and higher, and the
difference is put at its remaining life.
"""

from __future__ import annotations

import numpy as np

from simcal.market.curves import tenor_shares
from simcal.pricing.date import Date
from simcal.pricing.setup import Setup
from simcal.risk.changes import add_changes
from simcal.risk.simm import TENORS
from simcal.state.moves import Move
from simcal.state.snapshot import Factors

RATE_TENORS = tuple(TENORS.values())
# Of the zero rates, and well above the rounding of float32 values. tests/risk/test_rate_deltas.py checks it.
_BUMP = 0.001


def rate_deltas(setup: Setup, date: Date, chosen: np.ndarray, places: np.ndarray, count: int) -> np.ndarray:
    """Return (path, currency, place, tenor) in the base currency, for the places of the `chosen` trades."""
    book, currencies, tenors = setup.book, setup.source.currencies, np.array(RATE_TENORS)
    # Exact deltas come for whole groups of trades, so place -1 is a spare one.
    totals = np.zeros((len(currencies), count + 1, len(tenors), len(date.paths)))
    date.add_exact_rate_deltas(chosen, tenors, places, dict(zip(currencies, totals, strict=True)))
    shares = np.zeros((len(chosen), len(tenors)))
    shares[chosen] = tenor_shares(book.portfolio.last_payments[chosen] - date.time, tenors) / (2 * _BUMP)
    times = date.time + np.array([0.0, 1.0])
    for name, total in zip(currencies, totals, strict=True):
        moves = (Move(rates={name: Factors(times, np.array([[0.0], [-bump]]))}) for bump in (-_BUMP, _BUMP))
        moved = chosen & book.reads_forwards[name]
        lower, higher = (date.revalue(move, moved) for move in moves)
        add_changes(total, np.where(moved, places, -1), shares, higher, lower)
    return totals[:, :count].transpose(3, 0, 1, 2)
