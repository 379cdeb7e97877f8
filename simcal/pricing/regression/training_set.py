"""Follows one contract forwards along the training points, to find their states on its regression dates."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from simcal.kernels.simd import padded
from simcal.pricing.regression.basket import Basket
from simcal.pricing.regression.design import Outlook, outlooks
from simcal.pricing.regression.inner import Models
from simcal.pricing.regression.least_squares import GRAM_PATHS
from simcal.pricing.regression.prepared import PreparedContract, RegressionDate
from simcal.pricing.regression.training_points import TrainingPoints
from simcal.pricing.regression.value_function import MOST_CONDITIONS
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.market import DateRole
from simcal.state.pilot import generator
from simcal.trades.expressions import Expression
from simcal.trades.program import State

# examples/benchmarks/portfolio_nested.py checks it against nested Monte Carlo.
DENSE_FIXINGS = 8 / 365  # years between fixings, below which a barrier cannot be passed by much
# tests/pricing/test_jump_at_default.py checks it.
_LATEST_JUMP = 1.5  # times the trade's life, so that on its last date a third of the jumps are still fresh


class Sample(NamedTuple):
    """The training points on one regression date. Arrays end in `point`."""

    state: State
    spots: np.ndarray
    registers: np.ndarray
    survivors: np.ndarray
    """1 where the trade has never ended along the point's path, and otherwise 0."""
    gaps: np.ndarray
    """How far each point's own path ends from the payoff's bends. Rows are shared among dates."""
    outlook: Outlook
    held: dict[int, Expression]
    """What the registers hold."""
    time: float
    """The points have the models and rates of this time."""


class TrainingSet:
    """One contract's regression dates, and its samples on them.

    The dates that the trade has in any book form the `chain`: each one's labels rest on the next one's
    regression. Nothing rests on the regression of any other date, so values do not depend on the book.
    """

    def __init__(
        self,
        contract: PreparedContract,
        sides: Sequence[TrainingPoints],
        times: np.ndarray,
        roles: np.ndarray,
    ) -> None:
        """`sides` are the points, and then any partners: the same points with other models.

        `roles` gives the `DateRole` of each of the run's `times`.
        """
        program, self._jumps = contract.program, contract.jumps
        self.program, self.sides, self.points = program, sides, sides[0]
        self.end = self._later = end = RegressionDate(len(program.times), program.times[-1])
        self.rate_spread, basket = self.points.rate_spread(end.time), self.points.basket
        varies, count = np.any([each.vols_vary(end.time) for each in sides], axis=0), len(basket.names)
        self._rate_rows = [
            *_distinct_rates(basket, self.rate_spread),
            *1 + count + np.flatnonzero(varies[count:]),
        ]
        self.has_rates = bool(self._rate_rows or basket.quantos.any())
        """Whether the interest rate or a growth rate may differ between nodes."""
        fixed = times[roles == DateRole.FIXED]
        self.chain = self._dates(np.append(fixed, sides[0].times[sides[0].times > fixed[-1] + SAME_TIME]))
        self.chain |= {RegressionDate(at, program.times[at], True) for at in program.decisions}
        dates = sorted(self.chain | self._dates(times[roles == DateRole.ADDED]))
        states = {date: self._state(date) for date in dates}
        numbers = [each for date in self.chain for each in states[date].numbers]
        # With one vol, one underlying and few fixings, there are few terms and little noise in the labels.
        sparse = len(program.fixing_times) * DENSE_FIXINGS < end.time
        simple = sparse and count == 1 and not (varies.any() or self.has_rates)
        self.count = padded(self.points.count // ((2 if numbers else 4) if simple else 1), GRAM_PATHS)
        # Where nodes come twice, they jump in one place and not in the other.
        blocks = np.arange(self.count) // 8 + np.arange(self.count) // (self.points.count // 2)
        self.has_jumped = (blocks % 2 == 1) & (self._jumps is not None)
        """A mask of the points whose spots are as they would be after the counterparty's default."""
        self._samples: dict[RegressionDate, Sample] = {}
        self._follow(states, jitter=any(each < program.registers for each in numbers))

    def _dates(self, times: np.ndarray) -> set[RegressionDate]:
        dates = (RegressionDate(self.program.position_after(time), time) for time in times.tolist())
        return {date for date in dates if date.position < self.end.position}

    def _state(self, date: RegressionDate) -> State:
        """Return the registers that a regression reads: the program's state, and any rate shifts."""
        (alive, conditions, numbers), first = (
            self.program.state(*date[:2], self._jumps is not None),
            self.program.registers,
        )
        rates = [first + row for row in self._rate_rows]
        return State(alive, conditions[:MOST_CONDITIONS], [*rates, *numbers, *conditions[MOST_CONDITIONS:]])

    def _follow(self, states: dict[RegressionDate, State], jitter: bool) -> None:
        """Run the program along each point's path, for its samples and its gaps at the payoff's bends."""
        program, count = self.program, self.count
        times = np.union1d(program.fixing_times, [date.time for date in self.chain])
        path = self.points.spots(times, count)
        fixings = np.ascontiguousarray(path[:, times.searchsorted(program.fixing_times)])
        fixings = self.points.jitter_fixings(fixings, program.fixing_times) if jitter else fixings
        bends = outlooks(program, (date.position for date in states))
        wanted = {bend.output for each in bends.values() for bend in each.gaps}
        self._gap_rows, gaps = np.full(len(program.kinds), -1), np.zeros((len(wanted), count), np.float32)
        self._gap_rows[sorted(wanted)] = range(len(wanted))
        registers, outputs = (
            np.zeros((program.registers, count), "f4"),
            (self._gap_rows, np.ones(len(program.kinds), "f4")),
        )
        survivors, position, ahead = np.ones(count, np.float32), 0, fixings
        if self._jumps is not None:
            # The spots have jumped on every date, and the fixings since a random time. So some points are
            # nodes at their default, and the others are where those nodes' inner paths go later.
            factors = np.where(self.has_jumped, self._jumps[:, None, None], np.float32(1))
            since = generator(0, "jumps").uniform(0, _LATEST_JUMP * self.end.time, count)
            path, ahead = path * factors, fixings * factors
            fixings = np.where(program.fixing_times[:, None] > since, ahead, fixings)
        for date, state in states.items():
            program.run(position, date.position, registers, fixings, 0, *outputs, gaps, self._log_bond)
            later = min(int(times.searchsorted(date.time - SAME_TIME)), len(times) - 1)
            spots, position = path[:, later].copy(), date.position
            if times[later] > date.time + SAME_TIME:
                share = (times[later] - date.time) / (times[later] - times[later - 1])
                spots += np.float32(share) * (path[:, later - 1] - spots)
            held = program.held_at(position)
            if date in self.chain and state.alive >= 0:
                survivors = survivors * registers[state.alive]
                _revive(held, state, registers)
            own = gaps if ahead is fixings else np.zeros_like(gaps)
            if own is not gaps and wanted:
                program.run(
                    position, self.end.position, registers.copy(), ahead, 0, *outputs, own, self._log_bond
                )
            self._samples[date] = Sample(
                state, spots, registers.copy(), survivors, own, bends[position], held, date.time
            )
        program.run(position, self.end.position, registers, fixings, 0, *outputs, gaps, self._log_bond)

    def _log_bond(self, time: float, maturity: float) -> np.ndarray:
        """Return how far the log of each point's bond lies above its day-0 forward."""
        shifts = self.points.basket.model_shifts(self.points.rate_states(time, self.count), time, maturity)
        return (shifts + self.points.flat_shifts(self.rate_spread, self.count))[0] * (time - maturity)

    def described(
        self, basket: Basket, models: Models, rate_states: np.ndarray, registers: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the features and the registers that a regression reads, on the points or their inner paths.

        The last registers are `Basket.rate_registers`, as at the nodes.
        """
        features = models.features(self.end.time - models.time)
        if self.has_rates:
            shifts = basket.model_shifts(rate_states, models.time, self.program.trade.end)
            shifts += self.points.flat_shifts(self.rate_spread, self.count).repeat(
                shifts.shape[1] // self.count, axis=1
            )
            registers = np.concatenate([registers, basket.rate_registers(shifts, features)])
        return features[: len(basket.names)], registers

    def back_to(self, time: float) -> Iterator[tuple[RegressionDate, RegressionDate, Sample]]:
        """Use up the dates from `time` on. Yield each with the chain's next date and its sample.

        The chain's dates come latest first. Each is followed by the other dates of its period.
        """
        others = []
        while self._samples and next(reversed(self._samples)).time >= time:
            date, sample = self._samples.popitem()
            others.append((date, self._later, sample))
            if date in self.chain:
                yield from reversed(others)
                self._later, others = date, []
        yield from others

    def gaps(self, sample: Sample) -> np.ndarray:
        """Return how far each point's own path ends from the bends ahead, as (bend, point)."""
        gaps = sample.gaps[self._gap_rows[[bend.output for bend in sample.outlook.gaps]]]
        return np.nan_to_num(gaps, nan=0, posinf=0, neginf=0)


def _revive(held: dict[int, Expression], state: State, registers: np.ndarray) -> None:
    """Give the points on which the trade has ended the running totals of others, which nodes can have."""
    totals = [i for i in state.numbers if i in held and not (held[i].line or held[i].op == "spot")]
    if totals:
        ended, living = (np.flatnonzero((registers[state.alive] > 0) == truth) for truth in (False, True))
        for row in (*totals, state.alive) if len(living) else ():
            registers[row, ended] = registers[row, living[ended % len(living)]]


def _distinct_rates(basket: Basket, spread: float) -> list[int]:
    """Return those of the interest rate (0) and the growth rates that the earlier ones do not determine."""
    causes = np.column_stack([basket.signs, spread * np.eye(len(basket.signs))])
    ranks = [0, *(np.linalg.matrix_rank(causes[: row + 1]) for row in range(len(causes)))]
    return np.flatnonzero(np.diff(ranks)).tolist()
