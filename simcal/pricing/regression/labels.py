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

from simcal.kernels.jit import kernel
from simcal.kernels.simd import LANES, Pack, View, lanewise, span
from simcal.lazy import lazy
from simcal.market.dates import DAYS_PER_YEAR
from simcal.pricing.regression.basket import Basket, PathRates
from simcal.pricing.regression.prepared import RegressionDate, Regressions, part_count
from simcal.pricing.regression.training_points import TrainingPoints
from simcal.pricing.regression.training_set import DENSE_FIXINGS, Sample, TrainingSet
from simcal.pricing.regression.value_function import Design, continuation_value, is_exercised
from simcal.trades.program import CASH, VANILLA, Program

# It is not 0, so that the solve stays well posed. examples/benchmarks/portfolio_nested.py checks it.
_UNREACHED = np.float32(1e-3)  # the share of its weight that a point keeps in a state that it cannot have


class Arrival(NamedTuple):
    """The inner paths of one period at its end. Arrays end in `path`."""

    spots: np.ndarray
    features: np.ndarray
    registers: np.ndarray
    survival: np.ndarray
    """The period's `discount` factor where the trade goes on, and otherwise 0."""
    discount: np.ndarray | np.float32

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

    def described(self, points: TrainingPoints) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the spots, features and registers of some points, as a regression reads them."""
        (_, spots, registers, *_), where = self.sample, (self.date.time, self.contract.count)
        own = points.basket, points.models(*where), points.rate_states(*where)
        return spots, *self.contract.described(*own, registers)

    def simulate(
        self, points: TrainingPoints, program: Program, values: Regressions, bump: np.ndarray | None = None
    ) -> Labels:
        """Find labels in the market of `points`, which `program` and `values` belong to.

        A `bump` (1 + underlying, point) is added to the interest and growth rates, in this period alone.
        """
        date, later, count, spread = self.date, self.later, self.contract.count, self.contract.rate_spread
        state, spots, registers, *_ = self.sample
        first, stop = program.fixings_between(date.position, later.position)
        times, pauses = program.fixing_times[first:stop], program.pause_times(date.position, later.position)
        period = points.period(date.time, later.time, times, pauses, count, spread)
        growth, rates, shift = period.growth, period.rates, points.flat_shifts(spread, count)[0]
        if bump is not None:
            years = (np.append(times, later.time) - date.time).astype(np.float32)
            growth = growth * np.exp(bump[1:, None] * years[:, None]).repeat(LANES, axis=2)
            shift = shift + bump[0]
        if shift.any():
            flat = shift.repeat(LANES)
            rates = rates._replace(spread=lambda time: flat * np.float32(time - date.time))
        fixings = _inner_spots(points.basket.pure(spots, date.time), growth, period.dividends)
        is_own = points is self.contract.points and bump is None
        is_dense = is_own and (stop - first) * DENSE_FIXINGS > later.time - date.time > 0
        curve = points.basket.curves[0].discount
        discount = np.float32(np.exp(curve.log(later.time) - curve.log(date.time))[0])
        discount = discount * rates.discount(later.time)
        means, reached, arrivals, payments = [], [], [], np.zeros((2, part_count(program)), np.float32)
        for truths in itertools.product((0.0, 1.0), repeat=len(state.conditions)):
            given = dict(zip(state.conditions, truths, strict=True)) | {state.alive: 1.0}
            given.pop(-1, None)
            inner: np.ndarray = np.empty((len(registers), count, LANES), np.float32)
            for register in program.held_at(date.position):
                inner[register] = given[register] if register in given else registers[register, :, None]
            inner = inner.reshape(len(inner), -1)
            parts = paid(program, points.basket, date.position, later.position, inner, fixings, rates)
            if regression := values.get(later):
                ends = np.ascontiguousarray(fixings[:, -1])
                features, inner = self.contract.described(
                    points.basket, period.models, period.rate_states, inner
                )
                alive = inner[regression.alive] if regression.alive >= 0 else np.float32(1)
                survival = np.broadcast_to(alive * discount, inner.shape[1])
                # A lone point's inner paths go where no other point is. Unchecked, the fit's error there
                # would become that point's label, and could grow on each date.
                rest = regression.parts(ends, features, inner).clip(*regression.possible())
                if later.decides:
                    node, lag = program.node(later.position), program.trade.payment_lag_days / DAYS_PER_YEAR
                    delay = np.float32(curve.since(later.time)(later.time + lag)[0])
                    amount = program.read(node.args[0], inner) * delay
                    continuation = continuation_value(program, regression.signed(rest.copy()))
                    used = is_exercised(node.detail, amount, continuation)
                    parts[CASH] += np.where(used, amount * survival, 0)
                    survival = survival * ~used
                arrivals.append(Arrival(ends, features, inner, survival, discount))
            ahead = regression.payments * np.max(discount) if regression else np.zeros_like(payments)
            payments[0] = np.minimum(payments[0], parts.min(axis=1) + ahead[0])
            payments[1] = np.maximum(payments[1], parts.max(axis=1) + ahead[1])
            if regression:
                parts += arrivals[-1].discounted(rest)
            means.append(tile_means(parts))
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
    weights = np.exp(curve.log(program.pay_times) - curve.log(rates.times[0]))[:, 0].astype(np.float32)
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


@lanewise
def _tile_means(values: View, row: Pack, out: View) -> None:
    for tile in span(out.shape[1]):
        out[row, tile] = values[row, tile * LANES :].sum() * (1 / LANES)


@kernel
def tile_means(values: np.ndarray) -> np.ndarray:
    """Average (row, path) over each training point's inner paths."""
    out = np.empty((len(values), values.shape[1] // LANES), np.float32)
    for row in range(len(values)):
        _tile_means(values, row, out)
    return out


@lanewise
def _grow(pure_spots: View, growth: View, dividend: Pack, asset: Pack, time: Pack, out: View) -> None:
    for point in span(pure_spots.shape[1]):
        spots = growth[asset, time, point * LANES :] * pure_spots[asset, point] + dividend
        out[asset, time, point * LANES :] = spots.at_least(1e-30)


@kernel
def _inner_spots(pure_spots: np.ndarray, growth: np.ndarray, dividends: np.ndarray) -> np.ndarray:
    out = np.empty_like(growth)
    for asset in range(len(growth)):
        for time in range(growth.shape[1]):
            _grow(pure_spots, growth, dividends[asset, time], asset, time, out)
    return out
