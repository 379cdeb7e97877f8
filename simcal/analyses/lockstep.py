"""Steps a run and many shifted ones through each date together, so that they share its work.

A shifted run steps only the underlyings that it changes, fits only the surfaces that differ from the base
run's, and values only the trades that it reaches. Their netting sets are then netted in full, so a path that
the shift takes across a barrier or a threshold counts as it would in a run of its own.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np

from simcal.analyses.shifted import Shifted
from simcal.calibration.protocol import Fit
from simcal.kernels.jit import kernel
from simcal.lazy import lazy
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
        twins = [each.block for each in twin._followers] if twin else [None] * len(self._followers)
        tasks = [each.advance for each in others]
        tasks += [functools.partial(a.advance, twin=b) for a, b in zip(self._followers, twins, strict=True)]
        for date in self.base.dates():
            if twin:
                twin.base.advance_beside(date)
            list(executor.map(lambda observed, task: task(observed), date.models.observed, tasks))
            each_date()

    def changes(self) -> list[np.ndarray]:
        """Return, after the run, what each shift adds to each of ALLOCATED: (name, set, path)."""
        before = self.base.arrays()["adjustments"]
        return [each.changes(before) for each in self._followers]


def _adjustments(plan: Plan) -> list[Measure]:
    assert plan.layout.exposure
    return [dataclasses.replace(plan.layout.exposure, by_path=ALLOCATED, with_sums=False)]


class _Follower:
    """A shifted run on the paths of a `base` block."""

    def __init__(self, shifted: Shifted, base: Block) -> None:
        plan, self._shifted, self._base = shifted.plan, shifted, base
        setup, exposure = plan.setup, plan.layout.exposure
        assert exposure
        self._netting, self._is_borrowed = (
            exposure.netting,
            ~shifted.reached & (exposure.netting.group_of >= 0),
        )
        self._names = [name for name in setup.book.names if shifted.is_whole or name in shifted.reach.names]
        fits = None if shifted.is_whole else _BorrowingFits(setup.calibration, shifted, self._names, base)
        self.block = Block(plan, base.paths, _adjustments(plan), fill=self._filled, fits=fits)

    @lazy
    def _states(self) -> Iterator[MarketState]:
        setup = self._shifted.plan.setup
        return setup.source.states(setup.timeline, self._base.paths, self._names, {})

    def advance(self, base: MarketState, twin: Block | None = None) -> None:
        has_own_paths = self._names and self.block.latest.time <= self._shifted.until + SAME_TIME
        own = next(self._states) if has_own_paths else base
        underlyings = {**base.underlyings, **own.underlyings}
        date = self.block.advance(dataclasses.replace(own, underlyings=underlyings, counts=Counter()))
        if twin:
            twin.advance_beside(date)

    def changes(self, before: np.ndarray) -> np.ndarray:
        after, changes = self.block.arrays()["adjustments"], np.zeros_like(before)
        for sets in (group.sets for group in self._netting.groups):
            changes[:, sets] = after[:, sets] - before[:, sets]
        return changes

    def _filled(self, date: Date) -> Date:
        """Take the other trades of its netting sets from the base run's latest date."""
        base, reached = self._base.latest, self._shifted.reached
        if reached.all():
            return date
        sheet = base.sheet
        if reached.any():
            sheet, is_running = date.sheet, self._netting.ends > date.time - SAME_TIME
            rows = np.flatnonzero(self._is_borrowed & is_running & sheet.chosen)
            _copy_rows(base.sheet.values, sheet.values, rows)
            _copy_rows(base.sheet.alive, sheet.alive, rows)
        flows = [flow for flow in date.flows if reached[flow.trade]]
        return date.changed(sheet, flows + [flow for flow in base.flows if self._is_borrowed[flow.trade]])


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
