"""Steps a valuation and many moved ones through each date together, so that they share its work.

A moved market steps only the underlyings that it changes, fits only the surfaces that differ from the base
market's, and values only the trades that it reaches. Netting and collateral then run in full, so a path that
the move takes across a barrier or a threshold counts as it would in a run of its own.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from simcal.analyses.shifted import Map, Moved
from simcal.market.grid import Grid
from simcal.pricing.valuer import MarketState
from simcal.risk.exposure.netting import ALLOCATED
from simcal.risk.exposure.tally import Tally, Values
from simcal.scenarios.timeline import SAME_TIME
from simcal.simulation.block import Block
from simcal.simulation.valuation import Valuation
from simcal.state.fits import Fits
from simcal.state.snapshot import Snapshot

_OF_THE_PATHS = "spot", "spots_at", "nodes", "discount", "growth", "dividends"  # a snapshot's fields


def changes_by_path(
    base: Valuation, moved: Sequence[Moved], paths: range, map: Map, each_date: Callable[[], None]
) -> np.ndarray:
    """What each move adds to each of ALLOCATED: (move, adjustment, netting set, path)."""
    tally = _BaseTally(base, paths)
    block = Block(base, paths, tally=tally)
    followers = [_Follower(each, block, tally) for each in moved]
    for observed in base.states(paths, base.times, base.names):
        block.advance(observed)
        list(map(functools.partial(_Follower.advance, base=observed), followers))
        each_date()
    return np.array([each.tally.adjustments() for each in followers]) - tally.adjustments()


class _BaseTally(Tally):
    def __init__(self, plan: Valuation, paths: range) -> None:
        super().__init__(plan.netting, paths, by_path_only=True)

    def add(self, today: Values) -> None:
        self.latest = today
        super().add(today)

    def adjustments(self) -> np.ndarray:
        return np.array([self.by_path(name) for name in ALLOCATED])


class _MovedTally(_BaseTally):
    """Takes the trades that the move does not reach from the base market's latest date."""

    def __init__(self, moved: Moved, base: _BaseTally) -> None:
        super().__init__(moved.plan, base.paths)
        self._base, self._reached = base, moved.reached

    def add(self, today: Values) -> None:
        base, reached = self._base.latest, self._reached
        if not reached.any():
            today.values = base.values
        elif not reached.all():
            own, today.values = today.values, base.values.copy()
            today.values[reached] = own[reached]
        flows = [flow for flow in today.flows if reached[flow.trade]]
        today.flows = flows + [flow for flow in base.flows if not reached[flow.trade]]
        super().add(today)


class _Follower:
    """A moved market on the paths of a `base` block."""

    def __init__(self, moved: Moved, base: Block, base_tally: _BaseTally) -> None:
        plan, paths = moved.plan, base.paths
        self.tally = _MovedTally(moved, base_tally)
        self._fits = _BorrowedFits(moved, base)
        self._block = Block(plan, paths, tally=self.tally, fits=None if moved.is_whole else self._fits)
        self._states = plan.states(paths, plan.times, moved.names) if moved.names else None

    def advance(self, base: MarketState) -> None:
        own = next(self._states) if self._states else base
        self._fits.base = base
        underlyings = {**base.underlyings, **own.underlyings}
        self._block.advance(dataclasses.replace(own, underlyings=underlyings, counts=Counter()))


class _BorrowedFits:
    """Stands in for a block's `Fits`, and for the `Models` that they give."""

    base: MarketState
    """The base market on the date that comes next."""

    def __init__(self, moved: Moved, base_block: Block) -> None:
        self._moved, self._base_block, self._fits = moved, base_block, Fits(moved.plan.calibration)

    def step(self, observed: MarketState, *_: Any) -> _BorrowedFits:
        own = {name: observed.underlyings[name] for name in self._moved.names}
        differing = {name: each for name, each in own.items() if not self._has_base_surfaces(name, each)}
        self._observed = observed
        self._models = self._fits.step(dataclasses.replace(observed, underlyings=differing))
        return self

    def _has_base_surfaces(self, name: str, snapshot: Snapshot) -> bool:
        ours: Any = snapshot.nodes
        theirs: Any = self.base.underlyings[name].nodes
        if snapshot.time < self._moved.move.model_until - SAME_TIME:
            return False
        first = int(ours.process.smiles_follow_spot and name not in ours.scenario.anchors)
        return np.array_equal(ours.state[:, first:], theirs.state[:, first:])

    def market(self, grid: Grid) -> MarketState:
        underlyings, fitted = dict(self._base_block.market(grid).underlyings), self._models.market(grid)
        for name in self._moved.names:
            paths = {key: getattr(self._observed.underlyings[name], key) for key in _OF_THE_PATHS}
            underlyings[name] = fitted.underlyings.get(name) or underlyings[name].changed(**paths)
        return dataclasses.replace(self._observed, underlyings=underlyings)
