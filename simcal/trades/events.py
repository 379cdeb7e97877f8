"""How a trade describes its risk, and the times at which that risk changes at once.

These are heuristics that only choose a netting set's default dates, so a factor of 2 hardly matters. They
come from the terms alone, so a bumped or stressed run has the same dates. The constants are checked by
examples/benchmarks/portfolio_dates.py, which compares the figures with those of daily dates.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from simcal.market.dates import DAYS_PER_YEAR

SPARSE_FIXINGS = 10 / DAYS_PER_YEAR
"""In years. Fixings that are closer than this change the risk gradually, and are no events."""
UNHEDGED = 0.3
"""The share of an option's size that no other option hedges, since strikes and expiries differ."""
PER_DIGITAL, PER_VARIANCE, PER_SWAP_YEAR = 10.0, 5.0, 0.05
"""The notional of shares that moves as much in two weeks as a digital that pays 1, as a variance swap whose
fixed leg pays 1, and as a year of an interest rate swap on a notional of 1."""


class Risk(NamedTuple):
    """A trade's risk, as signed amounts on independent factors."""

    size: float
    """The notional of shares that moves about as much, or NaN if the terms do not tell."""
    factors: Mapping[str, float]
    """The share of the size on each factor. Trades on the same underlyings hedge each other on these."""
    unhedged: float = UNHEDGED
    """The share of the size that no other trade hedges."""
    strike: float = 0.0
    """A level of the underlying that the terms name, or 0. On a basket it is a share, and is not used."""
    in_units: bool = False
    """The size counts units of the underlying, and is still to be multiplied by their price."""


class Event(NamedTuple):
    """A time after day 0 at which a trade expires or fixes."""

    time: float
    share: float
    """The share of the trade's risk that changes then."""
    expires: bool = False
    linear: bool = False
    """The trade has no optionality, so its risk does not grow as the time nears."""
    restrikes: bool = False
    """The trade sets a new strike then."""
