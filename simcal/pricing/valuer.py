"""What a run's loop hands to the code that values trades, and what it expects back."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from simcal.state.currencies import CurrencyState
from simcal.state.snapshot import Snapshot


@dataclass(eq=False)
class MarketState:
    """One date of a block of paths, from simcal's scenarios or a host's. Day 0 is a block of one path."""

    index: int
    """The position among the run's valuation dates, which start with day 0."""
    time: float
    paths: range
    discount: Any
    """From this date to day 0: a number, or (path,)."""
    underlyings: Mapping[str, Snapshot]
    counts: Counter[str] = field(default_factory=Counter)
    """Nodes that took a fallback, by its name. Valuers add to it."""
    currencies: Mapping[str | None, CurrencyState] = field(default_factory=dict)
    """By name. The key None is the base currency."""

    def fx(self, currency: str | None, into: str | None = None, times: np.ndarray | None = None) -> Any:
        """The price of one unit on each path: now, or (time, path) at `times` since the previous date."""
        powers, price = Counter(dict(self.currencies[currency].route)), 1.0
        powers.subtract(dict(self.currencies[into].route))
        for name, power in powers.items():
            if power:
                pair = self.underlyings[name]
                spots = pair.spot if times is None else pair.spots_at(times)
                price = price * spots if power > 0 else price / spots
        return price


class DateRole(enum.IntEnum):
    """What a valuation date is to a trade that needs regressions."""

    NONE = -1
    """Only other netting sets need it, for their own trades' sake. The trade is not valued there."""
    OTHER_SET = 0
    """The close-out date of a shared date, under another netting set's margin period."""
    FIXED = 1
    """The trade has it in any book, so its values on earlier dates may rest on this one's."""
    ADDED = 2
    """The trade's netting set needs it."""


class Flow(NamedTuple):
    trade: int
    """Its position in the portfolio."""
    time: float
    amount: np.ndarray
    """(path,), for the trade's whole quantity, in money of the time when it is paid."""


class ValuerBlock(Protocol):
    def step(self, market: MarketState, values: np.ndarray) -> list[Flow]:
        """Write this valuer's rows of `values` (trade, path), and return the payments since the last date.

        It is called for each valuation date after day 0, in order. Values are for whole quantities, are not
        discounted to day 0, and leave out the date's own payments.
        """

    def revalue(self, market: MarketState, values: np.ndarray) -> None:
        """Write the values of the latest date again, in a bumped market. Past fixings stay."""


class Valuer(Protocol):
    """Some of a portfolio's trades, prepared once for a run. It is immutable and can be pickled."""

    positions: np.ndarray
    """The rows of its trades in the portfolio."""
    day0: np.ndarray
    """Their values on day 0."""
    day0_error: np.ndarray
    """The standard errors of those values, which also measure the error of later ones."""

    def block(self, paths: range) -> ValuerBlock: ...
