"""Tells one run from another, so that only sums of the same run merge."""

import hashlib
from typing import Any

import numpy as np

from simcal.simulation.book import Book


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def run_identity(book: Book, day0_values: np.ndarray, scenarios: Any) -> str:
    """`scenarios` is what tells this run's paths from another's."""
    portfolio = book.portfolio
    trades = [(each.id, each.netting_set, each.quantity, each.end) for each in portfolio.trades]
    terms = [getattr(portfolio, name) for name in portfolio.__dataclass_fields__ if name != "trades"]
    markets = [each.forward(book.times).tobytes() for each in book.markets.values()]
    numbers = book.times.tobytes(), book.profile_times.tobytes(), day0_values.astype("f4").tobytes()
    return digest(trades, terms, markets, book.currencies, numbers, type(book.calibrator).__name__, scenarios)
