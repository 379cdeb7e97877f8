"""Follows the prices that size supervisory positions, and the levels that their strikes are compared with."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from simcal.scenarios.timeline import SAME_TIME
from simcal.state.market import MarketState
from simcal.state.smiles import path_sums


class Level(NamedTuple):
    """Describes what some positions are on. Without `names`, that is one unit of the `currency`."""

    currency: str | None
    names: tuple[str, ...] = ()
    powers: tuple[int, ...] = ()
    """For a composite: those of the FX rates that follow the share in `names`."""
    basket: str | None = None
    is_relative: bool = False
    """The level is a share of that at the first of `times`."""
    in_units: bool = True
    average: str | None = None
    times: tuple[float, ...] = ()
    """The fixings that it remembers: the start if it is relative, and then those of an average."""
    past: tuple[tuple[float, ...], ...] = ()
    """The spots (fixing, name) of those up to day 0."""
    variance_until: float | None = None
    """If given, the price is the fair variance up to this time."""

    @property
    def members(self) -> tuple[str, ...]:
        """The underlyings that share its risk, each with a row of prices."""
        return self.names if self.basket else self.names[:1]


class Follower:
    """Follows one `Level` on a block of paths. Arrays end in (member, path)."""

    def __init__(self, level: Level) -> None:
        self._level, self._seen = level, 0
        self._first: np.ndarray | None = None
        self._total: np.ndarray | float = 0.0
        """The sum of the averaged fixings so far, or of their logarithms."""
        if level.past:
            self._take(np.array(level.past)[..., None])

    @property
    def next_time(self) -> float:
        """The time of the next fixing that it must `see`."""
        return self._level.times[self._seen] if self._seen < len(self._level.times) else np.inf

    def see(self, market: MarketState) -> None:
        """Take in the fixings since the previous valuation date."""
        due = np.array(self._level.times[self._seen :])
        due = due[due <= market.time + SAME_TIME]
        self._take(np.stack([market.underlyings[name].spots_at(due) for name in self._level.names], axis=1))

    def _take(self, spots: np.ndarray) -> None:
        prices = self._prices(spots)
        if self._level.is_relative and not self._seen:
            self._first, prices = prices[0], prices[1:]
        self._seen += len(spots)
        if len(prices):
            self._total = self._total + path_sums(self._term(self._combined(self._performances(prices))))

    def _prices(self, spots: np.ndarray) -> np.ndarray:
        """Convert a composite's share into its currency."""
        prices = spots if self._level.basket else spots[..., :1, :]
        for i, power in enumerate(self._level.powers, 1):
            prices = prices * spots[..., i, None, :] if power > 0 else prices / spots[..., i, None, :]
        return prices

    def _performances(self, prices: np.ndarray) -> np.ndarray:
        return (
            prices / (prices if self._first is None else self._first) if self._level.is_relative else prices
        )

    def _combined(self, performances: np.ndarray) -> np.ndarray:
        if self._level.basket == "average":
            return performances.cumsum(axis=-2)[..., -1, :] / performances.shape[-2]
        return performances.max(axis=-2) if self._level.basket == "best" else performances.min(axis=-2)

    def _term(self, level: np.ndarray) -> np.ndarray:
        return np.log(level) if self._level.average == "geometric" else level

    def read(self, market: MarketState) -> tuple[np.ndarray, np.ndarray | float]:
        """Return each member's part of a unit's price in the base currency, and the level's logarithm.

        The worst or the best member of a basket carries all of it. An average takes the current level for
        its fixings to come.
        """
        level, fx = self._level, market.fx(self._level.currency)
        if not level.names:
            return fx, 0.0
        if level.variance_until is not None:
            variances = [_fair_variance(market, name, level.variance_until) for name in level.members]
            return np.array(variances) * fx / len(variances), 0.0
        prices = self._prices(np.array([market.underlyings[name].spot for name in level.names]))
        performances = self._performances(prices)
        now, parts = self._combined(performances), prices if level.in_units else performances
        if level.basket:
            carries = (performances == now) | (level.basket == "average")
            parts = parts * carries / carries.sum(axis=0)
        if level.average:
            count = len(level.times) - level.is_relative
            now = (self._total + min(len(level.times) - self._seen, count) * self._term(now)) / count
        return parts * fx, now if level.average == "geometric" else np.log(now)


def _fair_variance(market: MarketState, name: str, expiry: float) -> np.ndarray:
    """Return the yearly variance up to `expiry`, or to the nearest end of the grid's expiries."""
    underlying = market.underlyings[name]
    years = float(np.clip(expiry - market.time, underlying.grid.expiries[0], underlying.grid.expiries[-1]))
    return underlying.total_variance(market.time + years) / years
