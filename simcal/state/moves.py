"""A change of one date's market on the same paths. Greeks, margin and jumps at default are all made of it."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from simcal.market.grid import Grid
from simcal.state.curves import NodeCurves
from simcal.state.fits import Models
from simcal.state.later import later_market
from simcal.state.market import MarketState
from simcal.state.snapshot import Factors, Snapshot

Underlyings = Mapping[Grid, Mapping[str, Snapshot]]
"""Snapshots by name, for each grid of fits."""


class Later(NamedTuple):
    """The underlyings as they may be at a later time, with their fits."""

    time: float
    underlyings: Underlyings


@dataclass(frozen=True, kw_only=True, eq=False)
class Move:
    """What differs from a date's own market. Past fixings always stay."""

    spots: Mapping[str, float | np.ndarray] = field(default_factory=dict)
    """By underlying, a factor on the spot: a number, or one a path. The smiles move along."""
    vols: Mapping[str, np.ndarray] = field(default_factory=dict)
    """By underlying, what is added at fixed moneyness to each of the grid's expiries. The fits follow."""
    rates: Mapping[str | None, Factors] = field(default_factory=dict)
    """By currency, what multiplies the bonds. Spots and dividend yields stay, so forwards move."""
    later: Later | None = None
    """If given, time passes: options expire, and fixings and rights count."""


class MovedMarkets:
    """A date's `markets` after a move, by the grid of the fits. Each is made on first use."""

    def __init__(
        self, move: Move, models: Models, markets: Mapping[Grid, MarketState], curves: NodeCurves
    ) -> None:
        self._move, self._markets, self._curves = move, markets, curves
        # Most calibrators move on a little from their own answer, so even a shift of 0 needs a new fit.
        refits = any(each.any() for each in move.vols.values()) or (move.vols and not models.repeats)
        self._refitted = models.refitted(move.vols) if refits else None
        self._moved: dict[Grid, MarketState] = {}

    def __getitem__(self, grid: Grid) -> MarketState:
        if grid not in self._moved:
            self._moved[grid] = self._make(grid)
        return self._moved[grid]

    def _make(self, grid: Grid) -> MarketState:
        move, market = self._move, self._markets[grid]
        if move.later:
            time, by_grid = move.later
            market = later_market(market, time, by_grid.get(grid) or next(iter(by_grid.values())), move.rates)
        underlyings = dict(market.underlyings)
        for name in move.vols if self._refitted else ():
            underlyings[name] = self._refitted.shifted(underlyings[name], name, grid)  # type: ignore[union-attr]
        for name, factor in move.spots.items():
            underlyings[name] = underlyings[name].bumped(spot=factor)
        # Fallbacks in a moved market are not counted.
        market = dataclasses.replace(market, underlyings=underlyings, counts=Counter())
        return self._curves.shifted(market, move.rates) if move.rates else market
