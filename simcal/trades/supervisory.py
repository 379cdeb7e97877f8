"""How a trade describes itself to SA-CCR: as forwards, European options and swaps (Basel's CRE52)."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import numpy as np

SIDES = {"call": 1, "put": -1}
_COLLAR = 0.05
"""A digital stands for two options, struck this share below and above it (CRE52.42)."""


class Position(NamedTuple):
    """One plain part of a dated trade. It counts from `since` to its `expiry`, where the trade is alive."""

    amount: float
    """Units of the underlying if `in_units`, and otherwise a notional. It is negative if sold."""
    expiry: float
    paid: float
    """When it is settled, which gives its maturity."""
    side: int = 0
    """1 for a call, -1 for a put, and 0 if it is linear."""
    strike: float = 0.0
    driver: Literal["level", "variance", "rate", "currency"] = "level"
    """What it gains from: the trade's level or variance, its currency's rates, or the `foreign` one."""
    start: float | None = None
    """For rates, when interest starts. Otherwise, if given, the strike is a share of the level then."""
    in_units: bool = True
    since: float = -math.inf
    average: str | None = None
    """The kind of average over the trade's fixings that the strike is compared with."""
    foreign: str | None = None
    """The amount's currency. It is bought with the trade's own at the strike, or else with the base."""
    periods: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None
    """The starts, the ends and the shares of an amount that changes."""
    notional_share: float = 1.0
    """The share of the amount that weighs its maturity, so that a trade of several parts counts once."""

    def as_digital(self) -> list[Position]:
        """Return the two options that pay this one's amount where it ends well in the money."""
        units = self.side * self.amount / (2 * _COLLAR * self.strike)
        return [
            self._replace(
                amount=sign * units, strike=self.strike * (1 - sign * _COLLAR), notional_share=_COLLAR
            )
            for sign in (1, -1)
        ]
