"""What SIMM needs of cross-currency swaps besides their Greeks: the exempt principal, and the basis risk."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from simcal.market.curves import tenor_shares
from simcal.risk.rate_deltas import RATE_TENORS
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.market import MarketState
from simcal.trades.swaps import Cash, Growth

_BASIS_PERIOD = 0.25
"""The years between the payments of a quoted basis swap."""
_CHUNK = 256  # payments that are priced at once, which bounds the memory


class Payments:
    """Holds some `legs` in one `currency`. Each row pays amount x the rate's growth from start to end."""

    def __init__(self, currency: str | None, legs: Iterable[Cash | Growth]) -> None:
        rows = np.hstack(
            [[leg.times] * 3 + [leg.amounts] if isinstance(leg, Cash) else leg[2:] for leg in legs]
        )
        self._currency, (self._times, places) = currency, np.unique(rows[:3].T, axis=0, return_inverse=True)
        self._amounts = np.bincount(places.ravel(), rows[3])

    def _prices(self, market: MarketState) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield the years to some payments, and (payment, path) their zero rates and base-currency values.

        A period that has begun is taken to grow at the zero rate to its payment.
        """
        curve, now = market.currencies[self._currency].discount, market.time
        fx = market.fx(self._currency) * np.ones(len(market.paths))
        due = np.flatnonzero(self._times[:, 2] > now + SAME_TIME)
        for chunk in (due[first : first + _CHUNK] for first in range(0, len(due), _CHUNK)):
            starts, ends, paid = self._times[chunk].T
            logs, years = curve.log(paid), paid - now
            rates = -logs / years[:, None]
            ahead = curve.log(np.maximum(starts, now)) - curve.log(np.maximum(ends, now))
            growth = np.where((starts < now)[:, None], rates * (ends - starts)[:, None], ahead)
            yield years, rates, self._amounts[chunk, None] * np.exp(logs + growth) * fx

    def value_and_deltas(self, market: MarketState) -> tuple[np.ndarray, np.ndarray]:
        """Return the value (path,) of known amounts, and its derivatives (path, tenor) by the zero rates."""
        value, deltas = np.zeros(len(market.paths)), np.zeros((len(market.paths), len(RATE_TENORS)))
        for years, _, prices in self._prices(market):
            for price, slopes in zip(prices, -years[:, None] * tenor_shares(years, RATE_TENORS), strict=True):
                value += price
                deltas += price[:, None] * slopes
        return value, deltas

    def basis_delta(self, market: MarketState) -> np.ndarray:
        """Return the derivative (path,) by the currency's basis spread, per year of Actual/365.

        The spread moves the discounting and leaves the floating rates. It is simple interest over each
        period of the basis swap, so at the zero rate z it moves that rate by exp(-z x period) of itself.
        """
        total = np.zeros(len(market.paths))
        for years, rates, prices in self._prices(market):
            # sum() would add in another order for a block of one path.
            total -= (years[:, None] * prices * np.exp(-_BASIS_PERIOD * rates)).cumsum(axis=0)[-1]
        return total


def by_currency(legs: Iterable[Cash | Growth]) -> dict[str | None, Payments]:
    found = defaultdict(list)
    for leg in legs:
        found[leg.currency].append(leg)
    return {currency: Payments(currency, own) for currency, own in found.items()}
