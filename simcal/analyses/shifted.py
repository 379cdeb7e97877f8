"""The plan of a run after a small shift. It prepares only what the shift changes, and borrows the rest."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simcal.analyses.shifts import Inputs, Reach, Shift, acting_beyond_trades
from simcal.lazy import lazy
from simcal.pricing.conversion import Converted
from simcal.pricing.date import Valuers
from simcal.pricing.regression import corrections
from simcal.pricing.regression.batches import fit_batch, pilots_of, record_pilot
from simcal.pricing.regression.contracts import ContractValuer
from simcal.pricing.setup import Setup
from simcal.pricing.valuers import (
    Batch,
    analytic_valuers,
    contract_valuer,
    converted_contracts,
    payment_currency_view,
    traced_contracts,
)
from simcal.scenarios.drivers import Draws
from simcal.scenarios.scenario import Scenario
from simcal.simulation.executor import Executor
from simcal.simulation.layout import Layout, lay_out
from simcal.simulation.plan import SERIAL, Plan
from simcal.state.fits import Calibration
from simcal.state.market import MarketState
from simcal.state.pilot import Pilot
from simcal.state.scenario_source import ScenarioSource


class Base(NamedTuple):
    """The run that is shifted."""

    plan: Plan
    scenario: Scenario
    scattered: bool
    """Whether its regressions also hold for the surfaces around the nodes' own."""

    @property
    def contract_groups(self) -> list[Converted]:
        return [each for each in self.plan.valuers.groups if isinstance(each.valuer, ContractValuer)]

    @property
    def contracts(self) -> dict[Batch, ContractValuer]:
        valuers = (each.valuer for each in self.plan.valuers.groups)
        return {tuple(each.positions.tolist()): each for each in valuers if isinstance(each, ContractValuer)}


class Shifted(NamedTuple):
    """A run after a shift. Its `plan` values the `reached` trades alone, and follows the sets that change."""

    plan: Plan
    reach: Reach
    reached: np.ndarray
    is_whole: bool
    """Initial margin and a jump at default need all of a netting set's trades, in yet other markets."""
    until: float
    """From this time on, nothing reads its own paths."""


class _Source(ScenarioSource):
    """A shifted scenario, whose day 0 is made once for all the valuers that ask for it."""

    @lazy
    def _today(self) -> MarketState:
        return super().today()

    def today(self) -> MarketState:
        return self._today


def _refitted(calibration: Calibration, source: ScenarioSource, names: Collection[str]) -> Calibration:
    """Fit day 0 of some underlyings again, and keep the other fits."""
    keys = [key for key in calibration.today if key[0] in names]
    return replace(calibration, rate_variances=source.rate_variances).fitted_today(
        keys, source.surfaces_today
    )


class _Draft:
    """A shifted run before its regressions are corrected."""

    def __init__(self, base: Base, shift: Shift, draws: Draws) -> None:
        setup, exposure = base.plan.setup, base.plan.layout.exposure
        assert exposure
        self._base, self.reach, book = base, shift.reach(base.scenario), setup.book
        self._is_whole = bool(exposure.margin.positions) or any(
            each.credit.jump for each in exposure.wrong_way.links
        )
        everywhere = self._is_whole or self.reach.rates_until > 0
        names, pair = set(self.reach.names), set(self.reach.pair)
        self._reached = np.array(
            [
                everywhere or not names.isdisjoint(each) or (bool(pair) and pair <= {*each})
                for each in book.reads
            ]
        )
        self._moves_values_alone = (
            bool(names) and not everywhere and names.isdisjoint(acting_beyond_trades(base.scenario, book))
        )
        inputs = shift.apply(Inputs.of(base.scenario, book.booked))
        source, self._has_new_states = _Source(inputs.scenario()), False
        source.scenario.draws = draws
        if self.reach.spot_factor == 1:
            self._layout = self._laid_out(source, inputs)
            self._terms = self._layout.setup
        else:  # the trades' terms and day 0's fixings stay
            wrong_way = exposure.wrong_way.with_spot(next(iter(self.reach.names)), self.reach.spot_factor)
            self._layout = Layout(replace(setup, source=source), replace(exposure, wrong_way=wrong_way))
            self._terms = setup
        self.contracts = {
            batch: self._traced_again(batch, valuer)
            for batch, valuer in base.contracts.items()
            if self._reached[batch[0]]
        }

    def _laid_out(self, source: ScenarioSource, inputs: Inputs) -> Layout:
        base, reach, exposure = self._base.plan, self.reach, self._base.plan.layout.exposure
        assert exposure
        if (reach.model_until or reach.pair) and not (
            reach.rates_until or self._is_whole or exposure.wrong_way.links
        ):
            # The book, its dates and its hazards stay.
            calibration = _refitted(base.setup.calibration, source, reach.names)
            setup = replace(base.setup, source=source, calibration=calibration)
        else:
            layout = lay_out(source, inputs.portfolio(), base.setup.calibration.calibrator)
            assert layout.exposure
            setup = replace(layout.setup, date_roles=base.setup.date_roles)
            margin = layout.exposure.margin.drawn() if reach.names else exposure.margin
            exposure = replace(layout.exposure, margin=margin)
        if self._shifts_own_pricing:
            self._has_new_states = bool(self._base.contracts) and self._states_differ(source.scenario)
            if not self._has_new_states:
                today = base.setup.today().underlyings
                described_by = {name: today[name].model(0)[0] for name in self.reach.names}
                setup = replace(setup, calibration=replace(setup.calibration, described_by=described_by))
        return Layout(setup, exposure)

    @property
    def _shifts_own_pricing(self) -> bool:
        """Whether a scenario model changes that values the trades itself."""
        return self.reach.model_until > 0 and self._base.plan.setup.calibration.calibrator is None

    def _states_differ(self, scenario: Scenario) -> bool:
        """Return whether more than the spots differ at the nodes. Bergomi's factors ignore its curve."""
        names = self.reach.names
        ours, theirs = (
            collections.deque(each.steps(16, names=names), 1)[0] for each in (scenario, self._base.scenario)
        )
        return any((ours[name].state != theirs[name].state)[:, 1:].any() for name in names)

    def _traced_again(self, batch: Batch, valuer: ContractValuer) -> ContractValuer:
        today = payment_currency_view(self._terms, batch)(self._terms.today())
        traced = replace(valuer, prepared=traced_contracts(self._terms, batch, today))
        return traced.with_regressions([each.regressions for each in valuer.prepared])

    def _reads_model(self, batch: Batch) -> bool:
        return self.reach.model_until > 0 and any(
            n in self.reach.names for n in self._terms.book.reads[batch[0]]
        )

    def corrected_until(self, batch: Batch) -> float | None:
        """Return the time before which a batch's regressions need correcting, or None if they never do.

        Fitted models are features of the regressions, except on day 0, where all training points share one.
        """
        reach = self.reach
        if self._reads_model(batch):
            return None if self._has_new_states else reach.model_until if self._shifts_own_pricing else 0.0
        if reach.pair and set(reach.pair) <= set(self._terms.book.reads[batch[0]]):
            return np.inf
        return reach.rates_until or None

    def finished(self, corrected: dict[Batch, ContractValuer], before: np.ndarray) -> Shifted:
        """Make the plan. Day 0's values move by as much as the valuers' own, which were `before`."""
        base, setup, contracts = self._base.plan, self._terms, self.contracts | corrected
        groups = {batch: converted_contracts(setup, each) for batch, each in contracts.items()}
        # Where the nodes' states are new, a correction would have no base.
        for task in pilots_of(setup, list(filter(self._reads_model, groups)) * self._has_new_states, SERIAL):
            groups[task[0]] = contract_valuer(setup, task[0], fit_batch(setup, task, with_errors=True))
        analytic = analytic_valuers(setup, np.flatnonzero(self._reached).tolist())
        valuers = Valuers(
            self._layout.setup, [*analytic, *groups.values()], base.valuers.bookings, base.valuers.regressions
        )
        after = valuers.today(base.day0.value).unmoved[:, 0] if self._reached.any() else before
        day0 = base.day0._replace(value=base.day0.value + np.where(self._reached, after - before, 0))
        layout, until = self._layout, np.inf
        if self._moves_values_alone and (exposure := layout.exposure):
            layout = Layout(layout.setup, replace(exposure, netting=exposure.netting.around(self._reached)))
            until = setup.book.portfolio.last_payments[self._reached].max(initial=0)
        return Shifted(Plan(layout, valuers, day0), self.reach, self._reached, self._is_whole, until)


def shifted_runs(
    base: Base,
    shifts: Sequence[Shift],
    executor: Executor = SERIAL,
    each_shift: Callable[[], None] = lambda: None,
    uncounted: Sequence[Shift] = (),
) -> list[Shifted]:
    """Prepare a run for each shift, and then for the `uncounted` ones, of which `each_shift` is not told.

    All of them share the solves that correct their regressions.
    """
    setup, contracts, drafts, draws = base.plan.setup, base.contracts, [], Draws()
    for shift in shifts:
        drafts.append(_Draft(base, shift, draws))
        each_shift()
    drafts += [_Draft(base, shift, draws) for shift in uncounted]
    wanted = collections.defaultdict[Batch, dict[int, corrections.Moved]](dict)
    for i, draft in enumerate(drafts if setup.book.portfolio.pricing.pilot_paths else ()):
        for batch, valuer in draft.contracts.items():
            if (until := draft.corrected_until(batch)) is not None:
                wanted[batch][i] = corrections.Moved(valuer.prepared, until)

    def correct(setup: Setup, task: tuple[Batch, Pilot]) -> list[ContractValuer]:
        batch, pilot = task
        roles = setup.date_roles(np.array(batch))
        found = corrections.correct(contracts[batch].prepared, list(wanted[batch].values()), pilot, roles)
        return [
            drafts[i].contracts[batch].with_regressions(each)
            for i, each in zip(wanted[batch], found, strict=True)
        ]

    record = functools.partial(record_pilot, scattered=base.scattered, paths=corrections.PILOT_PATHS)
    corrected: list[dict[Batch, ContractValuer]] = [{} for _ in drafts]
    for batch, found in zip(
        wanted, executor.map(correct, setup, pilots_of(setup, list(wanted), executor, record)), strict=True
    ):
        for i, valuer in zip(wanted[batch], found, strict=True):
            corrected[i][batch] = valuer
    before = base.plan.today().unmoved[:, 0]
    return list(
        executor.map(lambda before, i: drafts[i].finished(corrected[i], before), before, range(len(drafts)))
    )
