"""Greeks at every node, by valuing a date again in bumped markets.

A spot bump moves the smiles along and leaves past fixings alone. A vol bump is added at fixed moneyness to
one of the grid's expiries, fades linearly to its neighbours, and is followed by a new fit.

Trades that need a model get their total vega from `twins`, and it is put at their remaining life.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from simcal.lazy import lazy
from simcal.market.grid import Grid
from simcal.risk.columns import add_rows
from simcal.simulation.fits import Models
from simcal.trades.portfolio import Portfolio

SPOT_BUMP, VOL_BUMP = 0.01, 0.0005
CONTRACT_BUMPS = -0.05, 0.1  # shares of day 0's vol, wide enough to drown the regressions' noise
GREEKS = ("delta", "gamma", "vega")


class Changes:
    """One date's valuer `blocks`, each with the grid of its fits, valued again. Values are (trade, path).

    The first `vanillas` blocks are those of trades that need no model.
    """

    def __init__(
        self, models: Models, blocks: Sequence[tuple[Grid, Any]], shape: tuple[int, ...], vanillas: int
    ) -> None:
        self._models, self._blocks, self.shape, self._vanillas = models, blocks, shape, vanillas
        self.markets = {grid: models.market(grid) for grid in dict(blocks)}
        self.market = next(iter(self.markets.values()))

    def values(self, spots: Mapping[str, Any], vols: Mapping[str, np.ndarray]) -> np.ndarray:
        """With `spots` multiplied, or, for vanillas alone, with `vols` added at the grid's expiries."""
        values, markets = np.zeros(self.shape), {}
        refitted = self._models.refitted(vols) if vols else None
        for grid, block in self._blocks[: self._vanillas if vols else None]:
            if grid not in markets:
                market = self.markets[grid]
                moved = {name: market.underlyings[name].bumped(spot=factor) for name, factor in spots.items()}
                moved |= {name: refitted.shifted(market.underlyings[name], name, grid) for name in vols}  # type: ignore[union-attr]
                # Fallbacks in a bumped market are not counted.
                markets[grid] = dataclasses.replace(
                    market, underlyings={**market.underlyings, **moved}, counts=Counter()
                )
            block.revalue(markets[grid], values)
        return values

    @lazy
    def unmoved(self) -> np.ndarray:
        return self.values({}, {})

    def __call__(self, name: str, factor: Any) -> np.ndarray:
        """The change when one spot is multiplied."""
        return self.values({name: factor}, {}) - self.unmoved


class Greeks(NamedTuple):
    """Of each netting set's value on one date, not discounted. Arrays are (path, underlying, netting set)."""

    delta: np.ndarray
    """Per unit of spot."""
    gamma: np.ndarray
    vega: np.ndarray | None
    """Per unit of vol, with a last axis for the grid's expiries. NaN where a trade's model is not fitted."""


class Difference(NamedTuple):
    """Values (trade, path) where the vols of one group of underlyings are lower, and higher by `widths`."""

    widths: Mapping[str, float]
    low: np.ndarray
    high: np.ndarray


class Bumps:
    """Underlyings that share no trade are bumped together, and each trade's change goes to its own.

    `reads` are the underlyings that each trade's value depends on, out of `names`.
    """

    def __init__(
        self, portfolio: Portfolio, names: Sequence[str], reads: Sequence[Collection[str]], fitted: bool
    ) -> None:
        self._names, self._sets = list(names), len(portfolio.netting_sets)
        homes, neighbours = np.empty(len(reads), np.int64), {name: set[str]() for name in names}
        for i, members in enumerate(portfolio.members):
            homes[members] = i
        for together in set(map(frozenset, reads)):
            for name in together:
                neighbours[name] |= together
        groups: list[list[str]] = []
        for name in (name for name in names if neighbours[name]):
            free = [group for group in groups if not neighbours[name].intersection(group)]
            if free:
                free[0].append(name)
            else:
                groups.append([name])
        self._ends = np.array([trade.end for trade in portfolio.trades])
        self.groups = []
        for group in groups:
            owners = np.array(
                [max((self._names.index(n) for n in each if n in group), default=-1) for each in reads]
            )
            self.groups.append((group, np.where(owners < 0, -1, owners * self._sets + homes)))
        self._unknown = np.zeros((len(names), self._sets), bool)
        for trade, each, home in zip(portfolio.trades, reads, homes, strict=True):
            if trade.needs_model and not fitted:
                self._unknown[[self._names.index(name) for name in each], home] = True

    def _netted(self, changes: np.ndarray, places: np.ndarray) -> np.ndarray:
        totals = np.zeros((len(self._names), self._sets, changes.shape[1]))
        add_rows(totals.reshape(-1, changes.shape[1]), places, changes)
        return totals.transpose(2, 0, 1)

    def greeks(self, changes: Changes, twins: Sequence[Difference] | None) -> Greeks:
        """Delta and gamma are central differences. Vega is found if `twins` are given."""
        paths, market = changes.shape[1], changes.market
        delta, gamma = np.zeros((2, paths, len(self._names), self._sets))
        times = next(iter(market.underlyings.values())).grid.times
        expiries = len(times)
        vega = np.zeros((*delta.shape, expiries)) if twins is not None else None
        for group, places in self.groups:
            down, up = (
                self._netted(changes.values(dict.fromkeys(group, 1 + step), {}) - changes.unmoved, places)
                for step in (-SPOT_BUMP, SPOT_BUMP)
            )
            for name in group:
                i, width = self._names.index(name), SPOT_BUMP * market.underlyings[name].spot[:, None]
                delta[:, i], gamma[:, i] = (up - down)[:, i] / (2 * width), (up + down)[:, i] / width**2
            if vega is not None:
                # A solver moves on a little from its own answer, so the base is fitted again too.
                base = changes.values({}, dict.fromkeys(group, np.zeros(expiries)))
                for expiry, shift in enumerate(VOL_BUMP * np.eye(expiries)):
                    moved = changes.values({}, dict.fromkeys(group, shift))
                    vega[..., expiry] += self._netted(moved - base, places) / VOL_BUMP
        if vega is not None:
            for widths, low, high in twins or ():
                places = next(places for group, places in self.groups if widths.keys() & group)
                # A right may have been used in one of these markets and not in another.
                alive = (changes.unmoved != 0) & (low != 0) & (high != 0) & np.isfinite(low)
                slopes = np.where(alive, high - low, 0)
                for expiry, hat in enumerate(np.eye(expiries)):
                    shares = np.interp(self._ends - market.time, times, hat)
                    moves = self._netted(slopes * shares[:, None], np.where(shares > 0, places, -1))
                    vega[..., expiry] += moves / np.array([[widths.get(name, 1.0)] for name in self._names])
            vega[:, self._unknown] = np.nan
        return Greeks(delta, gamma, vega)
