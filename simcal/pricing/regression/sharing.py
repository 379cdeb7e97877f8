"""Lets a regression date train on a neighbour's points, with that date's terms and factorisation.

Two dates are alike if the trade has the same state on both, and the same bends lie ahead at about the same
distance. The borrower then needs only labels of its own: it starts inner paths from the lender's spots and
models, as if these were of its own time. A date in the chain borrows only from a later one in the chain, so
values still do not depend on the book.
"""

from __future__ import annotations

import collections
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from simcal.lazy import lazy
from simcal.pricing.regression import basis
from simcal.pricing.regression.design import SOONEST
from simcal.pricing.regression.inner import horizons
from simcal.pricing.regression.labels import Described, Step
from simcal.pricing.regression.prepared import RegressionDate
from simcal.pricing.regression.targets import dated
from simcal.pricing.regression.training_points import MOST_JITTER
from simcal.pricing.regression.training_set import Sample
from simcal.pricing.regression.value_function import Design, Solver, in_blocks, rate_discount
from simcal.scenarios.timeline import SAME_TIME

# examples/benchmarks/portfolio_nested.py checks these against nested Monte Carlo.
_MOST_BORROWERS = 5  # dates of the chain, so that the luck of one set of points is still averaged away
_NEAREST, _FARTHEST = 0.45, 3.3  # the borrower's years to a bend over the lender's, for which the terms suit
# Soon after day 0 the nodes' models lie on a thin curve, which moves.
# tests/pricing/test_rough_world.py checks it.
_MOST_SPREAD = 1.4  # the ratio of the two times from day 0, within which the points lie where the nodes do
# tests/pricing/test_valuation.py checks it on a host's rates.
_MOST_GROWTH = 0.025  # of a log forward between the dates, by a point's own rates; the terms are blind to it


class _Situation(NamedTuple):
    """What decides a date's terms."""

    kind: tuple[object, ...]
    """What must be the same on both dates."""
    years: list[float]
    """To each bend ahead, and to the trade's end."""

    @classmethod
    def of(cls, step: Step) -> _Situation:
        time, sample = step.date.time, step.sample
        state, (far, near, gaps), end = sample.state, sample.outlook, step.contract.end.time
        flags, curves = [state.alive, *state.conditions], step.contract.points.basket.curves
        kind = (
            (state.alive >= 0, len(state.conditions), state.numbers),
            {register: node.number for register, node in sample.held.items() if register not in flags},
            [[(bend.level, id(bend.divisor)) for bend in each] for each in (far, near)],
            [bend.output for bend in gaps],
            horizons(end - time),
            [
                ex
                for each in curves
                for ex, _ in each.dividends.market.cash_dividends
                if ex > time + SAME_TIME
            ],
        )
        ahead = (end, *(bend.time for bend in (*far, *near, *gaps)))
        return cls(kind, [max(each - time, SOONEST) for each in ahead])

    def suits(self, borrower: _Situation) -> bool:
        pairs = zip(self.years, borrower.years, strict=True)
        return self.kind == borrower.kind and all(_NEAREST <= own / lent <= _FARTHEST for lent, own in pairs)


class _Loan(NamedTuple):
    """All that a date lends."""

    date: RegressionDate
    situation: _Situation
    sample: Sample
    described: list[Described]
    design: Design
    solver: Solver
    rate_reach: float
    """The most that a point's interest or growth rate differs from day 0's."""

    @classmethod
    def of(cls, step: Step, situation: _Situation) -> _Loan:
        (spots, _, registers), first = step.sides[0], step.contract.program.registers
        reach = float(abs(registers[first : first + 1 + len(spots)]).max(initial=0))
        return cls(step.date, situation, step.sample, step.sides, step.design, step.solver, reach)

    def covers(self, date: RegressionDate) -> bool:
        """Tell whether the points lie where that date's nodes do, and their forwards too."""
        early, late = sorted((self.date.time, date.time))
        if (late - early) * self.rate_reach > _MOST_GROWTH:
            return False
        # Beyond the jitter, the spots have moved too far from the latest fixing.
        return late <= _MOST_SPREAD * early and date.time <= self.date.time + MOST_JITTER


@dataclass(frozen=True, eq=False)
class _BorrowingStep(Step):
    loan: _Loan

    @lazy
    def design(self) -> Design:
        lent, old = self.loan.design, self.loan.design.blank
        if old.layout.rate_register >= 0:
            lent = lent._replace(
                discount=np.hstack([rate_discount(old.layout, x.registers) for x in self.sides])
            )
        return lent._replace(blank=dated(self, old.layout, old.terms, old.limits, old.rate_limits))

    @lazy
    def solver(self) -> Solver:
        return self.loan.solver

    def coefficients(self, labels: list[np.ndarray]) -> list[np.ndarray]:
        """Solve twice where the same Hull-White states give slightly other rates on this date."""
        found, first = super().coefficients(labels), self.contract.program.registers
        pairs = list(zip(self.sides, self.loan.described, strict=True))
        if all(np.array_equal(own.registers[first:], lent.registers[first:]) for own, lent in pairs):
            return found
        fit = *self.design.blank[:2], np.concatenate(found)
        gaps = np.hstack([basis.evaluate(*fit, *own) - basis.evaluate(*fit, *lent) for own, lent in pairs])
        return super().coefficients([a - b for a, b in zip(labels, in_blocks(gaps, labels), strict=True)])


class Lenders:
    """The designs that one contract's latest two dates in the chain were fitted on."""

    def __init__(self) -> None:
        self._loans = collections.deque[_Loan](maxlen=2)
        self._borrowers = 0

    def __call__(self, step: Step) -> Step:
        """Return the step on a neighbour's points if one suits, and otherwise as it is."""
        situation, in_chain = _Situation.of(step), step.date in step.contract.chain
        offered = list(self._loans)
        if in_chain:
            offered = offered[-1:] if self._borrowers < _MOST_BORROWERS else []
        for loan in offered:
            if loan.situation.suits(situation) and loan.covers(step.date) and (found := _on_loan(step, loan)):
                if in_chain:
                    self._loans.append(loan)
                    self._borrowers += 1
                return found
        if in_chain:
            self._loans.append(_Loan.of(step, situation))
            self._borrowers = 0
        return step


def _on_loan(step: Step, loan: _Loan) -> Step | None:
    """Move a step to a lender's points. Return None if their models would have other vols on its date."""
    own, lent = step.sample, loan.sample
    registers = lent.registers
    if own.state.conditions != lent.state.conditions:
        registers = registers.copy()
        registers[own.state.conditions] = lent.registers[lent.state.conditions]
    sample = lent._replace(state=own.state, held=own.held, registers=registers)
    found = _BorrowingStep(step.contract, step.date, step.later, sample, step.values, step.designer, loan)
    pairs = zip(found.sides, loan.described, strict=True)
    return found if all(np.array_equal(a.features, b.features) for a, b in pairs) else None
