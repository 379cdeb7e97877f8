"""Simulates the labels of a regression: what a contract is worth from each training point, over one period.

With a node's parameters p held fixed, and x for its spots, its variances and the trade's state,

    V(t, x, p) = E[payments up to the next regression date + discount x V(that date, X, p)],

and at a right to end the trade V is the better of that and the amount, for whoever holds the right. A label
is that mean over LANES inner paths (after Tsitsiklis and Van Roy, 2001). Values on neighbouring dates then
agree by construction, which collateral needs.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from simcal.kernels.simd import LANES
from simcal.lazy import lazy
from simcal.market.dates import DAYS_PER_YEAR
from simcal.pricing.regression.basket import Basket, PathRates
from simcal.pricing.regression.inner_kernels import inner_registers, inner_spots, period_means, tile_means
from simcal.pricing.regression.prepared import RegressionDate, Regressions, part_count
from simcal.pricing.regression.training_points import Period, TrainingPoints
from simcal.pricing.regression.training_set import DENSE_FIXINGS, Sample, TrainingSet
from simcal.pricing.regression.value_function import (
    Design,
    Regression,
    Solver,
    continuation_value,
    is_exercised,
)
from simcal.trades.program import CASH, VANILLA, Program

# It is not 0, so that the solve stays well posed. examples/benchmarks/portfolio_nested.py checks it.
_UNREACHED = np.float32(1e-3)  # the share of its weight that a point keeps in a state that it cannot have


class Described(NamedTuple):
    """Some training points, as a regression reads them."""

    spots: np.ndarray
    features: np.ndarray
    registers: np.ndarray


class Arrival(NamedTuple):
    """The inner paths of one period at its end. Arrays end in `path`."""

    spots: np.ndarray
    features: np.ndarray
    registers: np.ndarray
    survival: np.ndarray
    """The period's `discount` factor where the trade goes on, and otherwise 0."""
    discount: np.ndarray

    def discounted(self, parts: np.ndarray) -> np.ndarray:
        """Turn parts at the period's end into their worth at its start, in place."""
        parts[:VANILLA] *= self.survival
        parts[VANILLA:] *= self.discount
        return parts


class Labels(NamedTuple):
    """One period's result. The lists have an entry for each combination of the state's conditions."""

    means: np.ndarray
    """(output, point), with the outputs of `Regression.weights`."""
    reached: list[np.ndarray | None]
    """Factors on the points' weights, which are small where a point cannot have that combination."""
    arrivals: list[Arrival]
    """The last period has none."""
    payments: np.ndarray
    """As in `Regression`."""


@dataclass(frozen=True, eq=False)
class Step:
    """The period of one contract from a regression `date` to the `later` one that its labels rest on."""

    contract: TrainingSet
    date: RegressionDate
    later: RegressionDate
    sample: Sample
    values: Regressions
    """The contract's value from `later` on."""
    designer: Designer

    @lazy
    def design(self) -> Design:
        return self.designer(self)

    @lazy
    def labels(self) -> list[Labels]:
        """Return the labels of the points, and then those of any partners."""
        return [self.simulate(each, self.contract.program, self.values) for each in self.contract.sides]

    @lazy
    def solver(self) -> Solver:
        return Solver(self.design, self.labels[0].reached)

    @lazy
    def sides(self) -> list[Described]:
        """Return the points, and then any partners."""
        return [self.described(each) for each in self.contract.sides]

    def described(self, points: TrainingPoints) -> Described:
        sample, count = self.sample, self.contract.count
        own = points.models(self.date.time, count, sample.time), points.rate_states(sample.time, count)
        return Described(sample.spots, *self.contract.described(points.basket, *own, sample.registers))

    def fit(self, labels: list[np.ndarray]) -> list[Regression]:
        """Regress each block of labels (output, point)."""
        found = self.coefficients([each / self.design.discount for each in labels])
        return [self.design.blank._replace(weights=each) for each in found]

    def coefficients(self, labels: list[np.ndarray]) -> list[np.ndarray]:
        return self.solver.coefficients(labels)

    def simulate(
        self, points: TrainingPoints, program: Program, values: Regressions, bump: np.ndarray | None = None
    ) -> Labels:
        """Find labels in the market of `points`, which `program` and `values` belong to.

        A `bump` (1 + underlying, point) is added to the interest and growth rates, in this period alone.
        """
        date, later, count, spread = self.date, self.later, self.contract.count, self.contract.rate_spread
        state, spots, registers, *_ = self.sample
        first, stop = program.fixings_between(date.position, later.position)
        times = program.fixing_times[first:stop]
        pauses = program.pause_times(date.position, later.position) if points.basket.rates else times[:0]
        period = points.period(date.time, later.time, times, pauses, count, spread, self.sample.time)
        growth, rates, shift = period.growth, period.rates, points.flat_shifts(spread, count)[0]
        if bump is not None:
            years = (period.times - date.time).astype(np.float32)
            growth = growth * np.exp(bump[1:, None] * years[:, None]).repeat(LANES, axis=2)
            shift = shift + bump[0]
        if spread or bump is not None:
            flat = shift.repeat(LANES)
            rates = rates._replace(spread=lambda time: flat * np.float32(time - date.time))
        fixings = inner_spots(points.basket.pure(spots, date.time), growth, period.dividends)
        is_own = points is self.contract.points and bump is None
        is_dense = is_own and (stop - first) * DENSE_FIXINGS > later.time - date.time > 0
        discount = (
            period.discount
            if rates is period.rates
            else points.basket.discount(rates, later.time, count * LANES)
        )
        regression = values.get(later)
        ending = regression and _Ending(self, regression, points.basket, period, fixings, discount)
        means, reached, arrivals, payments = [], [], [], np.zeros((2, part_count(program)), np.float32)
        for truths in itertools.product((0.0, 1.0), repeat=len(state.conditions)):
            given = dict(zip(state.conditions, truths, strict=True)) | {state.alive: 1.0}
            given.pop(-1, None)
            starts = np.array([(each, given.get(each, -1)) for each in self.sample.held], np.int64)
            inner = inner_registers(registers, starts.reshape(-1, 2))
            parts = paid(program, points.basket, date.position, later.position, inner, fixings, rates)
            if ending:
                found, extremes, arrival = ending.settled(program, parts, inner)
                arrivals.append(arrival)
            else:
                found, extremes = tile_means(parts), np.array([parts.min(axis=1), parts.max(axis=1)])
            np.minimum(payments[0], extremes[0], out=payments[0])
            np.maximum(payments[1], extremes[1], out=payments[1])
            means.append(found)
            reached.append(self._reached(given, inner) if is_dense and given else None)
        return Labels(as_outputs(means), reached, arrivals, payments)

    def _reached(self, given: dict[int, float], inner: np.ndarray) -> np.ndarray | None:
        """Weigh down the points that cannot have the `given` conditions, or return None if all can.

        Where a barrier is watched closely, no node lies far beyond it and has not hit it.
        """
        later, registers = self.values.get(self.later), self.sample.registers
        after = [] if later is None else [*later.conditions.tolist(), *[later.alive] * (later.alive >= 0)]
        if len(after) != len(given):
            return None
        # Registers change over a period, so only the number of true conditions can be compared.
        kept = (inner[after].sum(axis=0) == sum(given.values())).astype(np.float32)
        natural = np.all([registers[register] == truth for register, truth in given.items()], axis=0)
        reached = natural | (tile_means(kept[None])[0] > 0)
        return None if reached.all() else np.where(reached, np.float32(1), _UNREACHED)


class _Ending:
    """The end of one period's inner paths, where the `regression` of the later date takes over."""

    def __init__(
        self,
        step: Step,
        regression: Regression,
        basket: Basket,
        period: Period,
        fixings: np.ndarray,
        discount: np.ndarray,
    ) -> None:
        self._step, self._regression, self._basket, self._period = step, regression, basket, period
        self._spots, self._discount = np.ascontiguousarray(fixings[:, -1]), discount
        self._last_read: tuple[np.ndarray, np.ndarray] | None = None

    def _parts(self, features: np.ndarray, registers: np.ndarray) -> np.ndarray:
        """Read the regression, but only once for all combinations of conditions that leave the same state."""
        regression, layout = self._regression, self._regression.layout
        rows = [*layout.reference_registers, *layout.numbers[:, 0], *layout.edge_rows[:, 1]]
        last = self._last_read
        if not (last and all(np.array_equal(last[0][row], registers[row]) for row in rows if row >= 0)):
            last = self._last_read = registers, regression.outputs(self._spots, features, registers)
        return regression.choose(last[1], registers)

    def settled(
        self, program: Program, parts: np.ndarray, inner: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Arrival]:
        """Add what remains to the `parts` that the period paid. Return the means and the payments' range."""
        regression, period, later, discount = self._regression, self._period, self._step.later, self._discount
        features, inner = self._step.contract.described(
            self._basket, period.models, period.rate_states, inner
        )
        survival = inner[regression.alive] * discount if regression.alive >= 0 else discount
        # A lone point's inner paths go where no other point is. Unchecked, the fit's error there would
        # become that point's label, and could grow on each date.
        rest, limits = self._parts(features, inner), regression.possible
        if later.decides:
            node, lag = program.node(later.position), program.trade.payment_lag_days / DAYS_PER_YEAR
            delay = np.float32(self._basket.curves[0].discount.since(later.time)(later.time + lag)[0])
            amount = program.read(node.args[0], inner) * delay
            continuation = continuation_value(program, regression.signed(rest.clip(*limits)))
            used = is_exercised(node.detail, amount, continuation)
            parts[CASH] += np.where(used, amount * survival, 0)
            survival = survival * ~used
        means, extremes = period_means(parts, rest, limits, regression.payments, survival, discount)
        return means, extremes, Arrival(self._spots, features, inner, survival, discount)


Designer = Callable[[Step], Design]


def as_outputs(parts: list[np.ndarray]) -> np.ndarray:
    """Stack the parts for each combination of the conditions into a regression's outputs."""
    return np.concatenate([*(each[:VANILLA] for each in parts), parts[0][VANILLA:]])


def paid(
    program: Program,
    basket: Basket,
    start: int,
    stop: int,
    registers: np.ndarray,
    fixings: np.ndarray,
    rates: PathRates,
) -> np.ndarray:
    """Run a program between two positions. Return the parts (part, path), discounted to the paths' start."""
    curve, first = basket.curves[0].discount, program.fixings_between(start, stop)[0]
    logs = curve.log(np.append(program.pay_times, rates.times[0]))[:, 0]
    weights = np.exp(logs[:-1] - logs[-1]).astype(np.float32)
    parts = np.zeros((part_count(program), registers.shape[1]), np.float32)
    rows = np.where(program.kinds < len(parts), program.kinds, -1)
    if not (rates.model or rates.spread):
        program.run(start, stop, registers, fixings, first, rows, weights, parts)
        return parts
    # Each time of payment has its own discount factor on each path.
    outputs, places = program.outputs_between(start, stop), dict[tuple[int, float], int]()
    for i in outputs.start + np.flatnonzero(rows[outputs] >= 0):
        rows[i] = places.setdefault((program.kinds[i], program.pay_times[i]), len(places))
    amounts = np.zeros((len(places), registers.shape[1]), np.float32)
    program.run(start, stop, registers, fixings, first, rows, weights, amounts, rates.log_bond)
    for (kind, time), amount in zip(places, amounts, strict=True):
        parts[kind] += amount * rates.discount(time)
    return parts
