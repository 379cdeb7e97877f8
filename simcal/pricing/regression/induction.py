"""Backward induction: a contract's value under each node's own model, one period at a time.

With a node's parameters p held fixed, and x for its spots, variance and the trade's state,

    V(t, x, p) = E[payments up to the next knot + discount x V(next knot, X, p)],

and at a right to end the trade V is the better of that and the amount, for whoever holds the right. The mean
is taken over LANES inner paths from each start, and is then regressed on the start (after Tsitsiklis and Van
Roy, 2001). Values on neighbouring dates agree by construction, which collateral needs.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simcal.errors import InputError
from simcal.kernels.jit import kernel
from simcal.kernels.simd import LANES, Pack, View, lanewise, padded, span
from simcal.market.dates import DAYS_PER_YEAR
from simcal.pricing.regression.description import LEVEL, describe
from simcal.pricing.regression.design import Outlook, choose_terms, lay_out
from simcal.pricing.regression.inner import Basket
from simcal.pricing.regression.least_squares import GRAM_PATHS
from simcal.pricing.regression.prepared import RegressionDate, part_count
from simcal.pricing.regression.training_points import Period, Starts
from simcal.pricing.regression.value_function import (
    MOST_CONDITIONS,
    Regression,
    continuation_value,
    fit_weights,
    is_exercised,
    rate_discount,
    trusted_range,
)
from simcal.scenarios.timeline import SAME_TIME
from simcal.trades.program import CASH, VANILLA, Program, State

_TRUSTED_RATES = 3.5  # standard deviations, a little inside what the starts cover
_QUANTO_SPREAD = 0.015  # a quanto's growth rate moves with each node's vols
_DENSE = 8 / 365  # years between fixings, below which a barrier cannot be passed by much


class Arrival(NamedTuple):
    """The inner paths of one period at its end. Arrays are (..., path)."""

    spots: np.ndarray
    features: np.ndarray
    registers: np.ndarray
    survival: np.ndarray
    """The period's `discount` factor where the trade goes on, and otherwise 0."""
    discount: np.ndarray | np.float32

    def discounted(self, parts: np.ndarray) -> np.ndarray:
        """What some parts at the period's end are worth at its start, in place."""
        parts[:VANILLA] *= self.survival
        parts[VANILLA:] *= self.discount
        return parts

    def worth(self, regression: Regression) -> np.ndarray:
        return self.discounted(regression.parts(self.spots, self.features, self.registers))


class Sample(NamedTuple):
    """What one knot's regression is fitted to."""

    descriptions: list[np.ndarray]
    labels: list[np.ndarray]
    """(output, start). Both are for the starts, and then for their partners if they have any."""
    weights: np.ndarray
    reached: list[np.ndarray | None]
    arrivals: list[Arrival | None]
    """Both are for each combination of the conditions. The last period has None."""
    degrees: np.ndarray
    rate_discount: np.ndarray

    def solve(
        self, blank: Regression, labels: np.ndarray, weights: list[np.ndarray], paired: bool = False
    ) -> np.ndarray:
        description = np.hstack(self.descriptions)
        return fit_weights(
            blank.terms, self.degrees, description, labels / self.rate_discount, weights, paired
        )


def start_weights(description: np.ndarray) -> np.ndarray:
    """Labels' noise and a call's value grow with the level, and a few huge spots must not decide the fit."""
    return 1 / (1 + (description[LEVEL] / (2 * description[LEVEL].mean())) ** 2)


def output_table(program: Program, basket: Basket, time: float) -> tuple[np.ndarray, np.ndarray]:
    """The `rows` and `weights` with which `Program.run` adds up a value's parts, discounted to `time`."""
    discount = basket.curves[0].discount
    factors = np.exp(discount.log(program.pay_times) - discount.log(time))[:, 0]
    rows = np.where(program.kinds < part_count(program), program.kinds, -1)
    return rows, np.column_stack([factors, program.pay_times - time]).astype(np.float32)


@lanewise
def _tile_means(values: View, row: Pack, out: View) -> None:
    for tile in span(out.shape[1]):
        out[row, tile] = values[row, tile * LANES :].sum() * (1 / LANES)


@kernel
def tile_means(values: np.ndarray) -> np.ndarray:
    out = np.empty((len(values), values.shape[1] // LANES), np.float32)
    for row in range(len(values)):
        _tile_means(values, row, out)
    return out


@lanewise
def _grow(pure_spots: View, growth: View, dividend: Pack, asset: Pack, time: Pack, out: View) -> None:
    for start in span(pure_spots.shape[1]):
        spots = growth[asset, time, start * LANES :] * pure_spots[asset, start] + dividend
        out[asset, time, start * LANES :] = spots.at_least(1e-30)


@kernel
def _inner_spots(pure_spots: np.ndarray, growth: np.ndarray, dividends: np.ndarray) -> np.ndarray:
    out = np.empty_like(growth)
    for asset in range(len(growth)):
        for time in range(growth.shape[1]):
            _grow(pure_spots, growth, dividends[asset, time], asset, time, out)
    return out


class Induction:
    """One trade. Its `own` dates form the chain. Each `other` date gets a fit that nothing rests on."""

    _vol_factors = 5

    def __init__(self, program: Program, sides: Sequence[Starts], own: np.ndarray, other: np.ndarray) -> None:
        """`sides` are the starts, and then any partners: the same starts with other models."""
        starts, self._sides = sides[0], sides
        self.program, self._starts, self._parts = program, starts, part_count(program)
        end = len(program.times)
        self._rate_spread = max(
            starts.rate_spread(program.times[-1]),
            _QUANTO_SPREAD * bool(program.trade.currency and not program.trade.composite),
        )
        times = np.concatenate([own, starts.times[starts.times > own[-1] + SAME_TIME]])
        chain = {RegressionDate(program.position_after(time), time) for time in times.tolist()}
        chain |= {RegressionDate(position, program.times[position], True) for position in program.decisions}
        self._chain = {knot for knot in chain if knot.position < end}
        others = {RegressionDate(program.position_after(time), time) for time in other.tolist()}
        self.waiting = sorted(self._chain | {knot for knot in others if knot.position < end})
        """The knots that are still to be fitted."""
        self._states = {knot: self._state(knot) for knot in self.waiting}
        numbers = max(len(self._states[knot].numbers) for knot in self._chain)
        # With one vol, one underlying and few fixings, there are few terms and little noise in the labels.
        sparse = len(program.fixing_times) * _DENSE < program.times[-1]
        one_vol = len(program.names) == 1 and all(each.alike(program.times[-1]) for each in self._sides)
        simple = sparse and one_vol and not self._rate_spread
        self._count = padded(starts.count // ((2 if numbers else 4) if simple else 1), GRAM_PATHS)
        self._follow_starts()
        self._outlook, self._later = Outlook(program), RegressionDate(end, program.times[-1])
        self.regressions: dict[RegressionDate, Regression] = {}
        self.day0 = np.zeros(self._parts)
        self.residuals = np.zeros((self._parts, self._count))[:, starts.is_day0[: self._count]]
        """Discounted and summed along the paths that follow day 0's model. Their mean is day 0's error."""

    def _state(self, knot: RegressionDate) -> State:
        alive, conditions, numbers = self.program.state(knot.position, knot.time)
        first = self.program.registers
        extra = range(first, first + (1 + len(self.program.names)) * bool(self._rate_spread))
        return State(alive, conditions[:MOST_CONDITIONS], [*extra, *numbers, *conditions[MOST_CONDITIONS:]])

    def _follow_starts(self) -> None:
        """Each start's spots and state at each knot, and its gaps at the bends that they look at."""
        program, count = self.program, self._count
        times = np.union1d(program.fixing_times, [knot.time for knot in self._chain])
        path = self._starts.spots(times, count)
        fixings = np.ascontiguousarray(path[:, times.searchsorted(program.fixing_times)])
        if any(each < program.registers for knot in self._chain for each in self._states[knot].numbers):
            fixings = self._starts.loosened(fixings, program.fixing_times)
        outlook, wanted = Outlook(program), set[int]()
        for knot in reversed(self.waiting):
            outlook.back_to(knot.position)
            wanted |= {bend.output for bend in outlook.gaps()}
        self._gap_rows = np.full(len(program.kinds), -1)
        self._gap_rows[sorted(wanted)] = range(len(wanted))
        self._gaps = np.zeros((len(wanted), count), np.float32)
        registers = np.zeros((program.registers, count), np.float32)
        if self._rate_spread:
            registers = np.concatenate([registers, self._starts.rate_shifts(self._rate_spread, count)])
        ones, position = np.ones((len(program.kinds), 2), np.float32), 0
        survivors, self._survivors = np.ones(count, np.float32), dict[RegressionDate, np.ndarray]()
        self._nodes: dict[RegressionDate, tuple[np.ndarray, np.ndarray]] = {}
        for knot in (*self.waiting, RegressionDate(len(program.times), times[-1])):
            program.run(position, knot.position, registers, fixings, 0, self._gap_rows, ones, self._gaps)
            later = min(int(times.searchsorted(knot.time - SAME_TIME)), len(times) - 1)
            spots, position = path[:, later].copy(), knot.position
            if times[later] > knot.time + SAME_TIME:
                share = (times[later] - knot.time) / (times[later] - times[later - 1])
                spots += np.float32(share) * (path[:, later - 1] - spots)
            if knot in self._chain and (alive := self._states[knot].alive) >= 0:
                self._survivors[knot] = survivors = survivors * registers[alive]
                self._revive(knot, registers)
            self._nodes[knot] = spots, registers.copy()

    def _revive(self, knot: RegressionDate, registers: np.ndarray) -> None:
        """Give the starts on which the trade has ended the running totals of others, which nodes can have."""
        state, held = self._states[knot], self.program.held_at(knot.position)
        totals = [
            each
            for each in state.numbers
            if each in held and not (held[each].line or held[each].op == "spot")
        ]
        ended, living = (np.flatnonzero((registers[state.alive] > 0) == truth) for truth in (False, True))
        if totals and len(living):
            for row in (*totals, state.alive):
                registers[row, ended] = registers[row, living[ended % len(living)]]

    def fit_next(self) -> None:
        """Fit the latest knot that is waiting."""
        program, knot, count = self.program, self.waiting.pop(), self._count
        state, (spots, registers) = self._states[knot], self._nodes[knot]
        features = [
            each.models(knot.time, count).features(program.times[-1] - knot.time) for each in self._sides
        ]
        self._outlook.back_to(knot.position)
        dividends = self._starts.basket.curves[0].dividends
        typical, vol = spots.mean(axis=1), float(np.exp(features[0][:, 0].mean()))
        layout, edges = lay_out(
            program, self._outlook, knot.position, knot.time, state.numbers, typical, vol, dividends
        )
        descriptions = [describe(layout, spots, each, registers) for each in features]
        weights = start_weights(descriptions[0])
        gaps = self._gaps[self._gap_rows[[bend.output for bend in self._outlook.gaps()]]]
        labels, reached, arrivals = self._labels(self._starts, knot, state, spots, registers)
        all_labels = [
            labels,
            *(self._labels(each, knot, state, spots, registers)[0] for each in self._sides[1:]),
        ]
        if not all(np.isfinite(each).all() for each in (*all_labels, *descriptions)):
            raise InputError(
                f"trade {program.trade.id!r} pays or keeps what is not finite after year {knot.time:g}"
            )
        sides = len(self._sides)
        gaps = np.tile(np.nan_to_num(gaps, nan=0, posinf=0, neginf=0), sides)
        described = np.hstack(descriptions), gaps, np.tile(weights, sides)
        terms, degrees = choose_terms(layout, edges, features[0].shape[1], *described, self._vol_factors)
        blank = Regression(
            layout,
            terms,
            np.empty(0),
            state.alive,
            np.array(state.conditions, np.int64),
            np.array([program.cash_sign(knot.position), 1, 1][: self._parts], np.int64),
            trusted_range(np.concatenate(features, axis=2)),
            float(np.float32(_TRUSTED_RATES * self._rate_spread + 1e-6)),
            int(knot in self._chain),
        )
        discount = np.tile(rate_discount(layout, registers), sides if layout.rate_register >= 0 else 1)
        sample = Sample(descriptions, all_labels, weights, reached, arrivals, degrees, discount)
        self.regressions[knot] = regression = self._fit(knot, blank, sample)
        del self._states[knot], self._nodes[knot]
        if knot in self._chain:
            self._later = knot
            self._measure(knot, regression, labels, spots, features[0], registers)

    def _fit(self, knot: RegressionDate, blank: Regression, sample: Sample) -> Regression:
        """`blank` with its weights."""
        weights = self.output_weights(sample.weights, sample.reached)
        return blank._replace(weights=sample.solve(blank, sample.labels[0], weights))

    def output_weights(self, weights: np.ndarray, reached: list[np.ndarray | None]) -> list[np.ndarray]:
        """The starts' weights for each output. Outputs with the same weights get the same array."""
        each = [weights if mask is None else weights * mask for mask in reached]
        return [one for one in each for _ in range(min(self._parts, VANILLA))] + [weights] * (
            self._parts > VANILLA
        )

    def _labels(
        self,
        starts: Starts,
        knot: RegressionDate,
        state: State,
        spots: np.ndarray,
        registers: np.ndarray,
        bump: np.ndarray | None = None,
    ) -> tuple[np.ndarray, list[np.ndarray | None], list[Arrival | None]]:
        """(output, start), and for each combination of the conditions: the starts that can really have it,
        and where its inner paths arrive.

        A `bump` (1 + underlying, start) is added to the interest and growth rates, in this period alone.
        """
        program, later = self.program, self._later
        first, stop = program.fixings_between(knot.position, later.position)
        period = starts.period(
            knot.time, later.time, program.fixing_times[first:stop], self._count, self._rate_spread
        )
        growth, shift = period.growth, registers[program.registers] if self._rate_spread else None
        if bump is not None:
            years = (np.append(program.fixing_times[first:stop], later.time) - knot.time).astype(np.float32)
            growth = growth * np.exp(bump[1:, None] * years[:, None]).repeat(LANES, axis=2)
            shift = bump[0] if shift is None else shift + bump[0]
        shift = None if shift is None else shift.repeat(LANES)
        fixings = _inner_spots(starts.basket.pure(spots, knot.time), growth, period.dividends)
        is_own = starts is self._starts and bump is None
        dense = is_own and (stop - first) * _DENSE > later.time - knot.time > 0
        table, labels, reached, arrivals = output_table(program, starts.basket, knot.time), [], [], []
        for truths in itertools.product((0.0, 1.0), repeat=len(state.conditions)):
            given = dict(zip(state.conditions, truths, strict=True)) | {state.alive: 1.0}
            given.pop(-1, None)
            inner: np.ndarray = np.empty((len(registers), self._count, LANES), np.float32)
            for register in (*program.held_at(knot.position), *range(program.registers, len(registers))):
                inner[register] = given[register] if register in given else registers[register, :, None]
            inner = inner.reshape(len(inner), -1)
            parts, arrival = np.zeros((self._parts, inner.shape[1]), np.float32), None
            program.run(knot.position, later.position, inner, fixings, first, *table, parts, shift)
            if later in self.regressions:
                arrival = self._add_value_at_end(parts, knot, period, fixings, inner, shift)
            labels.append(tile_means(parts))
            reached.append(self._reached(given, registers, inner) if dense and given else None)
            arrivals.append(arrival)
        return self._outputs(labels), reached, arrivals

    @staticmethod
    def _outputs(parts: list[np.ndarray]) -> np.ndarray:
        """A regression's outputs, from the parts for each combination of the conditions."""
        return np.concatenate([*(each[:VANILLA] for each in parts), parts[0][VANILLA:]])

    def _add_value_at_end(
        self,
        total: np.ndarray,
        knot: RegressionDate,
        period: Period,
        fixings: np.ndarray,
        inner: np.ndarray,
        shift: np.ndarray | None,
    ) -> Arrival:
        program, later, curve = self.program, self._later, self._starts.basket.curves[0].discount
        regression, spots = self.regressions[later], np.ascontiguousarray(fixings[:, -1])
        features = period.models.features(program.times[-1] - later.time)
        parts = regression.parts(spots, features, inner)
        discount = np.float32(np.exp(curve.log(later.time) - curve.log(knot.time))[0])
        if shift is not None:
            discount = discount * np.exp(shift * np.float32(knot.time - later.time))
        alive = inner[regression.alive] if regression.alive >= 0 else np.float32(1)
        survival = np.broadcast_to(alive * discount, inner.shape[1])
        if later.decides:
            node, lag = program.node(later.position), program.trade.payment_lag_days / DAYS_PER_YEAR
            amount = program.read(node.args[0], inner) * np.float32(
                curve.since(later.time)(later.time + lag)[0]
            )
            continuation = continuation_value(program, regression.signed(parts.copy()))
            used = is_exercised(node.detail, amount, continuation)
            total[CASH] += np.where(used, amount * survival, 0)
            survival = survival * ~used
        arrival = Arrival(spots, features, inner, survival, discount)
        total += arrival.discounted(parts)
        return arrival

    def _reached(
        self, given: dict[int, float], registers: np.ndarray, inner: np.ndarray
    ) -> np.ndarray | None:
        """Where a barrier is watched closely, no node lies far beyond it and has not hit it."""
        later = self.regressions.get(self._later)
        after = [] if later is None else [*later.conditions.tolist(), *[later.alive] * (later.alive >= 0)]
        if len(after) != len(given):
            return None
        # Registers change over a period, so only the number of true conditions can be compared.
        kept = (inner[after].sum(axis=0) == sum(given.values())).astype(np.float32)
        natural = np.all([registers[register] == truth for register, truth in given.items()], axis=0)
        reached = natural | (tile_means(kept[None])[0] > 0)
        return None if reached.all() else np.where(reached, np.float32(1), np.float32(1e-3))

    def _measure(
        self,
        knot: RegressionDate,
        regression: Regression,
        labels: np.ndarray,
        spots: np.ndarray,
        features: np.ndarray,
        registers: np.ndarray,
    ) -> None:
        own = regression.choose(labels, registers)
        if knot.time <= SAME_TIME:
            at_day0 = self._starts.is_day0 if self._rate_spread else ~self._starts.is_wide
            self.day0 = own[:, at_day0[: self._count]].mean(axis=1, dtype=float)
            return
        residuals = own - regression.parts(spots, features, registers)
        if regression.alive >= 0:
            residuals[:VANILLA] *= self._survivors.pop(knot)
        discount = self._starts.basket.curves[0].discount(knot.time)
        self.residuals += discount * residuals[:, self._starts.is_day0[: self._count]]
