"""A valuation in a slightly moved market. It prepares only what the move changes, and borrows the rest."""

from __future__ import annotations

import collections
import copy
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from simcal.pricing.quanto import Viewed
from simcal.pricing.regression import corrections
from simcal.pricing.regression.batches import Batch, fit_batch, pilot_of
from simcal.pricing.valuers import contract_valuer, vanilla_valuers, viewpoint
from simcal.scenarios.scenario import Scenario
from simcal.simulation.valuation import Valuation
from simcal.trades.portfolio import Portfolio

Map = Callable[..., Iterable[Any]]


@dataclass(frozen=True, eq=False)
class Move:
    """One small change of a valuation's inputs, and how far it reaches."""

    scenario: Callable[[], Scenario]
    names: Collection[str] = ()
    """The underlyings whose paths or curves change."""
    portfolio: Callable[[], Portfolio] | None = None
    spot_factor: float = 1.0
    """If not 1, it multiplies one spot on all dates, and that is the whole move."""
    model_until: float = 0.0
    """Before this time, the scenario model of one of `names` differs."""
    rates_until: float = 0.0
    """Before this time, a forward rate differs."""
    pair: Collection[str] = ()
    """The two underlyings whose correlation differs."""


class Moved:
    """`base` after a `move`. Its `plan` values the trades that are `reached`, and no others."""

    def __init__(self, base: Valuation, move: Move) -> None:
        self.move, self._base = move, base
        self.is_whole = bool(base.margins.sets) or any(link.credit.jump for link in base.wrong_way.links)
        """Initial margin and a jump at default need all of a netting set's trades, in yet other markets."""
        self.names = [name for name in base.names if self.is_whole or name in move.names]
        everywhere = self.is_whole or move.rates_until > 0
        self.reached = np.array([everywhere or any(n in move.names for n in each) for each in base.reads])
        self.plan = plan = self._plan() if move.spot_factor == 1 else copy.copy(base)
        contracts = {batch: self._contracts(batch) for batch in base.contracts if self.reached[batch[0]]}
        plan.take_valuers(base, vanilla_valuers(plan, np.flatnonzero(self.reached).tolist()), contracts)
        if move.spot_factor != 1:  # only now, since the trades' terms and day 0's fixings stay
            (name,) = move.names
            plan.given, plan.wrong_way = move.scenario(), base.wrong_way.with_spot(name, move.spot_factor)

    def _plan(self) -> Valuation:
        base, move = self._base, self.move
        portfolio = move.portfolio() if move.portfolio else base.booked
        plan = Valuation(portfolio, move.scenario(), base.calibrator, pilot=False)
        margins, plan.every_date = plan.margins, base.every_date
        plan.adopt(base)
        if move.names:
            plan.margins = margins
            margins.draw(plan)
        self._has_new_states = self._moves_own_pricing and bool(base.contracts) and self._states_differ(plan)
        if self._moves_own_pricing and not self._has_new_states:
            today = base.today().underlyings
            described_by = {name: today[name].model(0)[0] for name in move.names}
            plan.calibration = replace(plan.calibration, described_by=described_by)
        return plan

    @property
    def _moves_own_pricing(self) -> bool:
        """Whether a scenario model changes that values the trades itself."""
        return self.move.model_until > 0 and self._base.calibrator is None

    def _states_differ(self, plan: Valuation) -> bool:
        """Whether more than the spots differ at the nodes. A Bergomi model's factors ignore its curve."""
        names = self.move.names
        ours, theirs = (
            collections.deque(each.given.steps(16, names=names), 1)[0] for each in (plan, self._base)
        )
        return any((ours[name].state != theirs[name].state)[:, 1:].any() for name in names)

    def _contracts(self, batch: Batch) -> Viewed:
        plan, view = self.plan, viewpoint(self.plan, batch)
        return Viewed(self._base.contracts[batch].moved(view(plan.today()), plan.correlations), view)

    def _reads_model(self, batch: Batch) -> bool:
        return self.move.model_until > 0 and any(n in self.move.names for n in self._base.reads[batch[0]])

    def fit_again(self) -> None:
        """Where the nodes' states are new, a correction would have no base."""
        if self.move.model_until and self._has_new_states:
            plan, chosen = self.plan, list(filter(self._reads_model, self.plan.contracts))
            for batch, pilot in pilot_of(plan, chosen, _run_on(plan, map)).items():
                plan.contracts[batch] = contract_valuer(plan, batch, fit_batch(plan, (batch, pilot)))

    def corrected_until(self, batch: Batch) -> float | None:
        """Before this time, and on day 0, a batch's regressions need correcting. None if they never do.

        Fitted models are features of the regressions, except on day 0, where all starts have the same.
        """
        move = self.move
        if self._reads_model(batch) and not self._has_new_states:
            return move.model_until if self._moves_own_pricing else 0.0
        if move.pair and set(move.pair) <= set(self._base.reads[batch[0]]):
            return np.inf
        return move.rates_until or None

    def value_today(self, before: np.ndarray) -> None:
        """Day 0's values move by as much as the valuers' own, which were `before`."""
        after = self.plan.changes_today().unmoved[:, 0] if self.reached.any() else before
        day0 = self._base.day0
        self.plan.day0 = day0._replace(value=day0.value + np.where(self.reached, after - before, 0))


def _run_on(plan: Valuation, map: Map) -> Any:
    return lambda task, items: map(functools.partial(task, plan), items)


def prepared(base: Valuation, moves: Sequence[Move], map: Map = map) -> list[Moved]:
    before = base.changes_today().unmoved[:, 0]
    found = [Moved(base, move) for move in moves]
    list(map(Moved.fit_again, found))
    _correct_regressions(base, found, map)
    for each in found:
        each.value_today(before)
    return found


def _correct_regressions(base: Valuation, moved: Sequence[Moved], map: Map) -> None:
    wanted = collections.defaultdict(list)
    for each in moved if base.portfolio.pricing.pilot_paths else ():
        for batch, valuer in each.plan.contracts.items():
            if (until := each.corrected_until(batch)) is not None:
                wanted[batch].append(corrections.Moved(valuer.prepared, until))
    light = copy.copy(base)
    pricing = replace(base.portfolio.pricing, pilot_paths=corrections.PILOT_PATHS)
    light.portfolio = replace(base.portfolio, pricing=pricing)
    pilots = pilot_of(light, list(wanted), _run_on(light, map))

    def correct(batch: Batch) -> None:
        own_dates = base.netting.own_dates(np.array(batch))
        found = corrections.correct(base.contracts[batch].prepared, wanted[batch], pilots[batch], own_dates)
        for move, regressions in zip(wanted[batch], found, strict=True):
            for contract, corrected in zip(move.contracts, regressions, strict=True):
                contract.regressions.update(corrected)

    list(map(correct, wanted))
