"""All that is settled about a run before its paths: a layout, with its valuers and day 0."""

from __future__ import annotations

import functools
import hashlib
import operator
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from simcal.errors import InputError
from simcal.lazy import lazy
from simcal.pricing.date import Date, Valuers
from simcal.pricing.day0 import Day0, value_day0
from simcal.pricing.regression.batches import Saved, Wants, fit_move_regressions, fit_value_regressions
from simcal.pricing.setup import Setup
from simcal.pricing.valuer import MoveRegressions
from simcal.pricing.valuers import BookValuers
from simcal.risk.exposure.figures import Exposure
from simcal.risk.exposure.summary import summarise
from simcal.risk.measure import Figure, Measure, blank_figures, finished
from simcal.risk.sums import Sums
from simcal.simulation.executor import Executor, thread_pool
from simcal.simulation.layout import Layout
from simcal.state.source import Source

SERIAL = Executor(map)


@dataclass(frozen=True, eq=False)
class Plan:
    layout: Layout
    valuers: Valuers
    day0: Day0

    @property
    def setup(self) -> Setup:
        return self.layout.setup

    def today(self) -> Date:
        return self.valuers.today(self.day0.value)

    def with_regressions(self, more: MoveRegressions) -> Plan:
        return replace(self, valuers=replace(self.valuers, regressions=self.valuers.regressions | more))

    @lazy
    def blank_figures(self) -> dict[str, Figure]:
        """The names and shapes of the users' figures."""
        measures = self.layout.user_measures
        return blank_figures(measures, self.setup, self.today()) if measures else {}

    @lazy
    def identity(self) -> str:
        """A digest of all that the figures depend on, but for the paths. Only sums that share it merge."""
        source, portfolio, timeline = self.setup.source, self.setup.book.portfolio, self.setup.timeline
        trades = [(each.id, each.netting_set, each.quantity, each.end) for each in portfolio.trades]
        terms = [getattr(portfolio, name) for name in portfolio.__dataclass_fields__ if name != "trades"]
        forwards = [each.forward(timeline.steps) for each in source.markets.values()]
        numbers = [
            each.tobytes()
            for each in (*forwards, timeline.steps, timeline.outputs, self.day0.value.astype("f4"))
        ]
        calibrator = type(self.setup.calibration.calibrator).__name__
        parts = (
            trades,
            terms,
            numbers,
            source.currencies,
            calibrator,
            source.describe(),
            list(self.blank_figures),
        )
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]

    def figures(self, sums: Sums) -> dict[str, Figure]:
        """Return the users' figures, from the merged sums of all blocks."""
        if sums.run != self.identity:
            raise InputError("these sums are of another run: portfolio, dates, markets or models differ")
        return finished(self.blank_figures, sums)

    def exposure(self, sums: Sums) -> Exposure:
        """Return the exposure with those figures."""
        assert self.layout.exposure
        figures = self.figures(sums)
        exposure = replace(summarise(self.layout.exposure.netting, sums, self.day0), measures=figures)
        return self.layout.capital.added_to(exposure, sums) if self.layout.capital else exposure


def wants_of(measures: Iterable[Measure], setup: Setup) -> Wants:
    return functools.reduce(operator.or_, (each.wants(setup) for each in measures), Wants())


def make_plan(
    layout: Layout,
    executor: Executor = SERIAL,
    *,
    saved: Saved | None = None,
    pilot_source: Source | None = None,
    held_gaps: np.ndarray | None = None,
    scattered: bool = False,
) -> Plan:
    """Fit the regressions that the layout's measures want, but for those `saved` already, and value day 0.

    A `pilot_source` stands in for the layout's while the regressions are fitted. `held_gaps` are gaps to the
    marks from another market. If `scattered`, the values also hold for surfaces that no node has.
    """
    if exposure := layout.exposure:
        layout = replace(layout, exposure=replace(exposure, margin=exposure.margin.drawn()))
    setup, wants = layout.setup, wants_of(layout.measures, layout.setup)
    fitting = replace(setup, source=pilot_source or setup.source)
    wants = replace(wants, later_rows=frozenset()) if scattered else wants
    values = functools.partial(
        fit_value_regressions, fitting, executor, {} if saved is None else saved, scattered
    )
    moves = functools.partial(fit_move_regressions, fitting, known=MoveRegressions(), executor=executor)
    if wants.vega_rows and len(setup.book.modelled) < executor.workers:
        # One kind of regression at a time would leave workers idle, as in a what-if under SIMM.
        with thread_pool() as pool:
            kinds = Wants(wants.vega_rows), replace(wants, vega_rows=frozenset())
            vega, others = (pool.submit(moves, each) for each in kinds)
            regressions, more = values(), vega.result() | others.result()
    else:
        regressions, more = values(), moves(wants)
    groups = BookValuers(setup, regressions)
    bookings, day0 = value_day0(setup, groups.analytic, regressions, held_gaps)
    return Plan(layout, Valuers(setup, groups, bookings, more), day0)


class Planner:
    """This makes a layout's plan on first use, and keeps each further regression that is asked of it."""

    def __init__(self, layout: Layout, plan: Plan | None = None) -> None:
        self.layout, self._plan, self._lock = layout, plan, threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[Layout, Plan | None]]:
        return Planner, (self.layout, self._plan)

    @property
    def has_plan(self) -> bool:
        return self._plan is not None

    def changed(self, change: Callable[[Layout], Layout]) -> Planner:
        """Return a planner whose layout has a `change` that leaves the valuers as they are."""
        return Planner(
            change(self.layout), self._plan and replace(self._plan, layout=change(self._plan.layout))
        )

    def plan(self, wants: Wants | None = None, executor: Executor = SERIAL) -> Plan:
        with self._lock:
            plan = self._plan = self._plan or make_plan(self.layout, executor)
            if wants and (wants.vega_rows or wants.rate_rows):
                more = fit_move_regressions(plan.setup, wants, plan.valuers.regressions, executor)
                self._plan = plan = plan.with_regressions(more) if more.vega or more.rates else plan
            return plan
