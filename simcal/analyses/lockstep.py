"""Steps a run and many shifted ones through each date together, so that they share its work.

A shifted run steps only the underlyings that it changes, fits only the surfaces that differ from the base
run's, and values only the trades that it reaches. Netting and collateral then run in full, so a path that
the shift takes across a barrier or a threshold counts as it would in a run of its own.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np

from simcal.analyses.shifted import Shifted
from simcal.calibration.protocol import Fit
from simcal.kernels.jit import kernel
from simcal.market.grid import Grid
from simcal.pricing.date import Date
from simcal.risk.exposure.netting import ALLOCATED
from simcal.risk.measure import Measure
from simcal.scenarios.timeline import SAME_TIME
from simcal.simulation.block import Block
from simcal.simulation.executor import Executor
from simcal.simulation.plan import Plan
from simcal.state.fits import Calibration, Fits, Models
from simcal.state.market import MarketState
from simcal.state.snapshot import Snapshot

_OF_THE_PATHS = "spot", "spots_at", "nodes", "discount", "growth", "dividends"  # a snapshot's fields


class Follower(Protocol):
    """Something that is stepped after the base run on each date."""

    def advance(self, base: MarketState) -> None: ...


class Lockstep:
    """The `base` run and some `shifted` ones on a block of `paths`."""

    def __init__(self, base: Plan, shifted: Sequence[Shifted], paths: range) -> None:
        self.base = Block(base, paths, _adjustments(base))
        self._followers = [_Follower(each, self.base) for each in shifted]

    def run(
        self,
        executor: Executor,
        each_date: Callable[[], None],
        others: Sequence[Follower] = (),
        twin: Lockstep | None = None,
    ) -> None:
        """Step through the dates. A `twin` has the same shifts under other valuers, in the same markets."""
        for date in self.base.dates():
            followers: list[Follower] = [*others, *self._followers]
            list(executor.map(lambda observed, each: each.advance(observed), date.models.observed, followers))
            if twin:
                twin.base.advance_beside(date)
                pairs = list(zip(twin._followers, self._followers, strict=True))
                list(
                    executor.map(
                        lambda _, pair: pair[0].block.advance_beside(pair[1].block.latest), None, pairs
                    )
                )
            each_date()

    def changes(self) -> list[np.ndarray]:
        """Return, after the run, what each shift adds to each of ALLOCATED: (name, set, path)."""
        before = self.base.arrays()["adjustments"]
        return [each.block.arrays()["adjustments"] - before for each in self._followers]


def _adjustments(plan: Plan) -> list[Measure]:
    assert plan.layout.exposure
    return [dataclasses.replace(plan.layout.exposure, by_path=ALLOCATED, with_sums=False)]


class _Follower:
    """A shifted run on the paths of a `base` block."""

    def __init__(self, shifted: Shifted, base: Block) -> None:
        plan, setup, self._base, self._reached = shifted.plan, shifted.plan.setup, base, shifted.reached
        self._ends = setup.book.portfolio.last_payments
        names = [name for name in setup.book.names if shifted.is_whole or name in shifted.reach.names]
        fits = None if shifted.is_whole else _BorrowingFits(setup.calibration, shifted, names, base)
        self.block = Block(plan, base.paths, _adjustments(plan), fill=self._filled, fits=fits)
        self._states = setup.source.states(setup.timeline, base.paths, names, {}) if names else None

    def advance(self, base: MarketState) -> None:
        own = next(self._states) if self._states else base
        underlyings = {**base.underlyings, **own.underlyings}
        self.block.advance(dataclasses.replace(own, underlyings=underlyings, counts=Counter()))

    def _filled(self, date: Date) -> Date:
        """Take the trades that the shift does not reach from the base run's latest date."""
        base, reached = self._base.latest, self._reached
        if reached.all():
            return date
        sheet = base.sheet
        if reached.any():
            sheet, is_running = date.sheet, self._ends > date.time - SAME_TIME
            rows = np.flatnonzero(~reached & is_running & sheet.chosen)
            _copy_rows(base.sheet.values, sheet.values, rows)
            _copy_rows(base.sheet.alive, sheet.alive, rows)
        flows = [flow for flow in date.flows if reached[flow.trade]]
        return date.changed(sheet, flows + [flow for flow in base.flows if not reached[flow.trade]])


@kernel
def _copy_rows(source: np.ndarray, target: np.ndarray, rows: np.ndarray) -> None:
    for row in rows:
        theirs, ours = source[row], target[row]
        for path in range(len(ours)):
            ours[path] = theirs[path]


class _BorrowingFits(Fits):
    """This fits the surfaces that a shift changes, and borrows the other fits and smiles from the base."""

    def __init__(self, calibration: Calibration, shifted: Shifted, names: list[str], base: Block) -> None:
        super().__init__(calibration)
        self._until, self._names, self._base = shifted.reach.model_until, names, base

    def step(self, market: MarketState, given: Mapping[str, Fit] | None = None) -> Models:
        own, base = {name: market.underlyings[name] for name in self._names}, self._base.latest
        differing = {name: each for name, each in own.items() if not self._has_base_surfaces(name, each)}
        fitted = super().step(dataclasses.replace(market, underlyings=differing))
        return _BorrowedModels(self._calibration, market, self._names, fitted, base)

    def _has_base_surfaces(self, name: str, snapshot: Snapshot) -> bool:
        ours, theirs = snapshot.nodes, self._base.latest.models.observed.underlyings[name].nodes
        if snapshot.time < self._until - SAME_TIME or not (ours and theirs):
            return False
        first = int(ours.process.smiles_follow_spot and name not in ours.scenario.anchors)
        return np.array_equal(ours.state[:, first:], theirs.state[:, first:])


class _BorrowedModels(Models):
    def __init__(
        self, calibration: Calibration, market: MarketState, names: list[str], fitted: Models, base: Date
    ) -> None:
        super().__init__(calibration, market, {}, {}, {})
        self._names, self._fitted, self._base = names, fitted, base

    def market(self, grid: Grid | None = None, from_model: bool = False) -> MarketState:
        underlyings = dict(self._base.market_on(grid or self._calibration.grid).underlyings)
        fitted = self._fitted.market(grid).underlyings
        for name in self._names:
            paths = {key: getattr(self.observed.underlyings[name], key) for key in _OF_THE_PATHS}
            underlyings[name] = fitted.get(name) or underlyings[name].changed(**paths)
        return dataclasses.replace(self.observed, underlyings=underlyings)
