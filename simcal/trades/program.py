"""A contract's graph as vector operations in time order, and the one kernel that runs any such list.

Each operation runs as early as its inputs are known. What is then still needed later is the trade's state, so
an author declares none.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from simcal.errors import InputError
from simcal.kernels import vmath
from simcal.kernels.jit import kernel
from simcal.kernels.simd import LANES, Pack, View, lanewise, span, when
from simcal.lazy import lazy
from simcal.scenarios.timeline import SAME_TIME
from simcal.trades.expressions import KINKS, Expression, operand
from simcal.trades.ranges import ranges_of
from simcal.trades.replication import Replicable, Replication, replicate
from simcal.trades.script import SMOOTH, Script
from simcal.trades.trades import Trade

_FUNCTIONS = {
    "add": lambda a, b, c: a + b,
    "subtract": lambda a, b, c: a - b,
    "multiply": lambda a, b, c: a * b,
    "divide": lambda a, b, c: a / b,
    "max": lambda a, b, c: (a >= b).select(a, (a < b).select(b, a + b)),
    "min": lambda a, b, c: (a <= b).select(a, (a > b).select(b, a + b)),
    "less": lambda a, b, c: (a < b).select(a.like(1), 0),
    "at_most": lambda a, b, c: (a <= b).select(a.like(1), 0),
    "where": lambda a, b, c: (a > 0).select(b, c),
    "log": lambda a, b, c: vmath.log(a),
    "exp": lambda a, b, c: vmath.exp(a),
    "sqrt": lambda a, b, c: a.sqrt(),
}
_CODES = {
    name: code for code, name in enumerate((*_FUNCTIONS, "spot", "emit", "decide", "python", "interest"))
}
_SPOT, _EMIT = _CODES["spot"], _CODES["emit"]
SCRATCH = 3  # the first registers hold an operation's constant arguments
_MANY_FIXINGS, _WEEKEND = 100, 4 / 365
_CHUNK = 512  # paths, whose registers stay in the cache
CASH, OPTION, VANILLA, GAP, REPLICATED = range(5)
"""What an output is: a payment, the part of the script's option that is paid, that option's whole payoff, the
difference between the two sides of a bend, or a payment that the surface prices and no regression sees."""


class Bend(NamedTuple):
    """Where the payoff bends or jumps: at a `level` times a `divisor`, or else where an `output` is 0."""

    position: int
    time: float
    level: float
    divisor: Expression | None
    output: int


class State(NamedTuple):
    """The registers that matter at one position of a program."""

    alive: int
    """Where this is 0, nothing more is paid. It is -1 if there is no such register."""
    conditions: list[int]
    numbers: list[int]
    """Without what follows from the present spots, and without yesterday's level among many daily ones."""


class Program:
    """A dated trade's terms in day-0 `markets`, each with a `spot` and a `discount` function.

    A *position* counts the operations that have run. What is `replicable` is set apart, as `strips`.
    """

    def __init__(
        self, trade: Trade, markets: Mapping[str, Any], replicable: Replicable | None = None
    ) -> None:
        self.trade = trade
        try:
            script = Script(trade, markets)
            trade.terms(script)
            self.references = [operand(each) for each in script.references()]
            split = replicate(script, replicable)
            nodes = _needed(self._outputs(script, split))
        except InputError as error:
            raise InputError(f"trade {trade.id!r}: {error}") from None
        self.names, self.vanilla, self.strips = script.names, split.vanilla, split.strips
        self.only_exercise = script.only_exercise
        self._nodes, self._alive = nodes, script.alive
        self.times = [node.known[0] for node in nodes]
        self._assemble(nodes)
        self._exercises = sorted(map(self.position_of, script.exercise_amounts))
        self._later_cash = _later_cash(nodes)
        self.decisions = [position for position in self.pauses if nodes[position].op == "decide"]
        self.calls_python = any(nodes[position].op == "python" for position in self.pauses)
        later = self.kinds[self.outputs_between(self.position_after(0.0), len(nodes))]
        self.needs_model = bool((later <= OPTION).any())
        """Whether a payment is unknown on day 0, beyond those that the surface prices."""

    def _outputs(self, script: Script, split: Replication) -> list[Expression]:
        """Return an "emit" node for each output, with its kind, pay time and place in `script.alive`."""
        places = {id(alive): place for place, alive in enumerate(script.alive)}
        found = [
            (each.amount * each.alive, OPTION if each.is_option else CASH, each.time, places[id(each.alive)])
            for each in split.payments
        ]
        found += [(amount, REPLICATED, time, 0) for time, amount in split.amounts]
        if vanilla := split.vanilla:
            found.append((vanilla.payoff, VANILLA, self.trade.pay_time, len(places)))
        return [Expression("emit", (operand(amount), 0.0), detail=rest) for amount, *rest in found]

    def _assemble(self, nodes: list[Expression]) -> None:
        """Give each operation a register, reusing freed ones, and build the kernel's tables."""
        self._position = {node.number: i for i, node in enumerate(nodes)}
        self._last_use = {
            arg.number: i for i, node in enumerate(nodes) for arg in node.args if type(arg) is Expression
        }
        # A strike is read from the surface, and a basket's references by the regression, until the end.
        for kept in (*self.references, self.vanilla and self.vanilla.strike):
            if type(kept) is Expression and kept.number in self._position:
                self._last_use[kept.number] = len(nodes)
        self._registers: dict[int, int] = {}
        self._holders: list[tuple[list[int], list[Expression]]] = [([], []) for _ in range(SCRATCH)]
        free: list[int] = []
        codes, constants, outputs = [], [], list[Any]()
        fixings = sorted({node.known[0] for node in nodes if node.op == "spot"})
        self.fixing_times = np.array(fixings)
        self._first_reads = [bisect.bisect_left(self.times, time) for time in fixings]
        # A floating rate that fixes at the same time may pause the run before a spot is read.
        self._last_reads = [*{node.known[0]: i for i, node in enumerate(nodes) if node.op == "spot"}.values()]
        self.bends: list[Bend] = []
        self.pauses: list[int] = []
        """The positions of decisions, floating rates and Python calls, which the kernel does not run."""
        for i, node in enumerate(nodes):
            args = [self._registers[a.number] if type(a) is Expression else -1 for a in node.args]
            numbers = [0.0 if type(a) is Expression else a for a in node.args]
            if node.op == "emit":
                target = len(outputs)
                outputs.append((i, *node.detail))
                if node.detail[0] == GAP:
                    self.bends.append(Bend(i, node.known[0], math.nan, None, target))
            else:
                target = self._registers[node.number] = free.pop() if free else len(self._holders)
                if target == len(self._holders):
                    self._holders.append(([], []))
                self._holders[target][0].append(i)
                self._holders[target][1].append(node)
            if node.op == "spot":
                args = [node.detail, bisect.bisect_left(fixings, node.known[0])]
            elif node.op in ("decide", "python", "interest"):
                self.pauses.append(i)
            elif level := _bend_level(node):
                self.bends.append(Bend(i, node.known[0], *level, -1))
            for number in dict.fromkeys(a.number for a in node.args if type(a) is Expression):
                if self._last_use[number] == i:
                    free.append(self._registers[number])
            codes.append((_CODES[node.op], target, *(*args, -1, -1, -1)[:3]))
            constants.append((*numbers, 0.0, 0.0, 0.0)[:3])
        self.codes = np.array(codes, np.int64).reshape(-1, 5)
        self.constants = np.array(constants, np.float32).reshape(-1, 3)
        positions, self.kinds, self.pay_times, places = np.array(outputs).reshape(-1, 4).T
        self.kinds, self.output_positions = self.kinds.astype(int), positions.astype(int).tolist()
        # The earliest step of `alive` that each output and all later ones depend on.
        gates = np.where(self.kinds <= OPTION, places, len(self._alive))
        self._gates = [*np.minimum.accumulate(gates[::-1])[::-1].astype(int).tolist(), len(self._alive)]
        self._alive_positions = np.maximum.accumulate([self.position_of(x) for x in self._alive]).tolist()

    @property
    def registers(self) -> int:
        return len(self._holders)

    def is_option_on_rates(self) -> bool:
        """Tell whether a payment bends with a floating rate or a bond, or a right depends on rates alone."""
        of_rates = set[int]()
        for node in self._nodes:
            if node.op == "interest" or any(
                type(x) is Expression and x.number in of_rates for x in node.args
            ):
                if node.op in KINKS:
                    return True
                of_rates.add(node.number)
        return bool(self.decisions) and not len(self.fixing_times)

    def longest_rate(self) -> float:
        """Return the last maturity of the floating rates and bonds that it observes, or 0."""
        return max((node.detail[1] for node in self._nodes if node.op == "interest"), default=0.0)

    def position_after(self, time: float) -> int:
        """Return the position once everything that is known at `time` has been computed."""
        return bisect.bisect_right(self.times, time + SAME_TIME)

    def position_of(self, value: Any) -> float:
        """Return the position that makes `value`: -1 for a number, and infinity if nothing needs it."""
        return self._position.get(value.number, math.inf) if type(value) is Expression else -1

    def outputs_between(self, start: int, stop: int) -> slice:
        """Return the outputs that the operations from `start` to `stop` produce."""
        return slice(*(bisect.bisect_left(self.output_positions, each) for each in (start, stop)))

    def register_of(self, value: Expression, position: int) -> int:
        """Return where `value` is held at a position, or -1 if it is not yet known or no longer needed."""
        held = self.position_of(value) < position <= self._last_use.get(value.number, -1)
        return self._registers[value.number] if held else -1

    def read(self, value: Any, registers: np.ndarray) -> Any:
        return registers[self._registers[value.number]] if type(value) is Expression else np.float32(value)

    def node(self, position: int) -> Expression:
        return self._nodes[position]

    def pauses_between(self, start: int, stop: int) -> list[int]:
        return self.pauses[bisect.bisect_left(self.pauses, start) : bisect.bisect_left(self.pauses, stop)]

    def pause_times(self, start: int, stop: int) -> np.ndarray:
        return np.unique([self.times[position] for position in self.pauses_between(start, stop)])

    def alive_register(self, position: int) -> int:
        """Return the register of the condition that all later payments depend on, or -1 if there is none."""
        known = bisect.bisect_left(self._alive_positions, position) - 1
        gate = self._alive[min(self._gates[self.outputs_between(0, position).stop], known)]
        return self.register_of(gate, position) if type(gate) is Expression else -1

    def state(self, position: int, time: float, jumps: bool = False) -> State:
        """Return what a path must remember at a position, for regressions of its value at `time`.

        If the spot `jumps`, yesterday's level may be far from today's.
        """
        alive = self.alive_register(position)
        state, daily = State(alive, [], []), len(self.fixing_times) > _MANY_FIXINGS and not jumps
        for register, node in self.held_at(position).items():
            last = self._last_use[node.number]
            until = self.times[last] if last < len(self.times) else math.inf
            moment = _WEEKEND if daily and (node.line or node.detail is SMOOTH) else SAME_TIME
            if register != alive and (node.earliest < time - moment or until > time + moment):
                (state.conditions if node.is_condition else state.numbers).append(register)
        return state

    @lazy
    def most_state(self) -> int:
        """The most numbers and conditions that are kept at any fixing, besides a basket's references."""
        references = sum(type(each) is Expression for each in self.references)
        states = (self.state(self.position_after(time), time) for time in self.fixing_times.tolist())
        return max((len(each.conditions) + len(each.numbers) - references for each in states), default=0)

    @lazy
    def _resets(self) -> set[int]:
        divisors = (node.line.divisor for node in self._nodes if node.line)
        return {each.number for each in divisors if each is not None and each.line}

    def resets_at(self, position: int) -> set[int]:
        """Return the registers that hold a past level from which a later return is measured."""
        return {register for register, node in self.held_at(position).items() if node.number in self._resets}

    def held_at(self, position: int) -> dict[int, Expression]:
        """Return what has been computed and is still needed, by register."""
        latest = (
            (register, holders[i - 1])
            for register, (positions, holders) in enumerate(self._holders)
            if (i := bisect.bisect_left(positions, position))
        )
        return {register: node for register, node in latest if self._last_use[node.number] >= position}

    def fixings_between(self, start: int, stop: int) -> tuple[int, int]:
        """Return the range of `fixing_times` that these operations read."""
        return bisect.bisect_left(self._last_reads, start), bisect.bisect_left(self._first_reads, stop)

    def cash_sign(self, position: int) -> int:
        """Return 1 if no later payment can be negative, -1 if none can be positive, and otherwise 0."""
        cash = self._cash_from(position)
        return 1 if cash.least >= 0 else -1 if cash.most <= 0 else 0

    def cash_limit(self, position: int) -> tuple[float, float] | None:
        """Return the largest size of all later cash and its pay time, if it has a limit and one such time."""
        least, most, pay_time = self._cash_from(position)
        size = max(most, -least)
        return (size, pay_time) if math.isfinite(size + pay_time) else None

    def _cash_from(self, position: int) -> _Cash:
        return self._later_cash[bisect.bisect_left(self.output_positions, position)]

    def exercise_value(self, position: int, registers: np.ndarray, spots: np.ndarray) -> np.ndarray:
        """Return what the holder's next chance to exercise would pay at these `spots` (underlying, path)."""
        amount = int(self._exercises[bisect.bisect_left(self._exercises, position)])
        first, stop = self.fixings_between(position, amount + 1)
        registers, fixings = registers.copy(), spots[:, None].repeat(stop - first, axis=1)
        nothing = np.empty((0, 0), np.float32)
        self.run(
            position, amount + 1, registers, fixings, first, np.full(len(self.kinds), -1), nothing, nothing
        )
        return self.read(self._nodes[amount], registers)

    def run(
        self,
        start: int,
        stop: int,
        registers: np.ndarray,
        spots: np.ndarray,
        first_fixing: int,
        rows: np.ndarray,
        weights: np.ndarray,
        out: np.ndarray,
        log_bond: Callable[[float, float], np.ndarray] | None = None,
    ) -> None:
        """Run the operations from `start` to `stop` on float32 `registers` (register, path).

        `spots` (underlying, fixing, path) begin with number `first_fixing` of `fixing_times`. Output i is
        added to `out[rows[i]]` unless that is -1, times weights[i]. A decision is taken as "go on".
        `log_bond(time, maturity)` says how far the log of each path's bond lies above its day-0 forward.
        """
        for pause in (*self.pauses_between(start, stop), stop):
            if pause > start:
                codes, constants = self.codes[start:pause], self.constants[start:pause]
                _run(codes, constants, registers, spots, first_fixing, rows, weights, out)
            if pause < stop:
                node = self._nodes[pause]
                given = [self.read(each, registers) for each in node.args]
                found = node.detail(given) if node.op == "python" else 0
                if node.op == "interest":
                    begins, ends, log_growth = node.detail
                    found = np.expm1(log_growth - (log_bond(begins, ends) if log_bond else 0))
                registers[self.codes[pause, 1]] = found
            start = pause + 1


def _bend_level(node: Expression) -> tuple[float, Expression | None] | None:
    """Return the level and its divisor, if `node` compares a fixing's level with a number."""
    if node.op not in KINKS:
        return None
    for moving, fixed in (node.args, node.args[::-1]):
        if type(fixed) is float and (line := moving.line) and line.slope:
            return (fixed - line.offset) / line.slope, line.divisor
    return None


class _Cash(NamedTuple):
    """What some cash payments can add up to, and their pay time if they share one, or else NaN."""

    least: float
    most: float
    pay_time: float


def _later_cash(nodes: list[Expression]) -> list[_Cash]:
    """Describe, for each output and for the end, the cash that it and all later outputs pay."""
    ranges, found, times = ranges_of(nodes), [_Cash(0.0, 0.0, math.nan)], set[float]()
    for node in (each for each in reversed(nodes) if each.op == "emit"):
        (least, most, pay_time), (low, high) = found[-1], ranges[node.number]
        if node.detail[0] == CASH:
            times.add(node.detail[1])
            least, most = least + min(low, 0), most + max(high, 0)
            pay_time = node.detail[1] if len(times) == 1 else math.nan
        found.append(_Cash(least, most, pay_time))
    return found[::-1]


def _needed(outputs: list[Expression]) -> list[Expression]:
    """Return what the outputs depend on, in time order, with a GAP output for each bend at no level."""
    found, waiting = {node.number: node for node in outputs}, list(outputs)
    while waiting:
        node = waiting.pop()
        more = [arg for arg in node.args if type(arg) is Expression]
        bends = node.op in KINKS and not node.detail and not all(arg.is_condition for arg in more)
        if bends and not _bend_level(node):
            more.append(Expression("emit", node.args, detail=(GAP, node.known[0], 0)))
        for each in more:
            if each.number not in found:
                found[each.number] = each
                waiting += [each] * (each.op != "emit")
    return sorted(found.values(), key=lambda node: (node.known, node.number))


@lanewise
def _operate(
    codes: View, constants: View, i: Pack, registers: View, spots: View, tables: Any, first: Pack, count: Pack
) -> None:
    """Run operation i on `count` paths from `first` on.

    A row of `codes` is the operation, its target and three source registers, where -1 means a constant.
    """
    first_fixing, rows, weights, out = tables
    code, target = codes[i, 0], codes[i, 1]
    places = []
    for slot in range(SCRATCH):
        source = codes[i, 2 + slot]
        registers[slot, 0:] = constants[i, slot]
        places.append(
            ((source < 0).select(source.like(slot), source), (source < 0).select(source.like(0), 1))
        )

    def arguments(at: Pack) -> list[Pack]:
        return [registers[row, at * stride :] for row, stride in places]

    for name, function in _FUNCTIONS.items():
        with when(code.equals(_CODES[name])):
            for at in span(count, LANES):
                registers[target, first + at :] = function(*arguments(first + at))
    with when(code.equals(_SPOT)):
        for at in span(count, LANES):
            registers[target, first + at :] = spots[codes[i, 2], codes[i, 3] - first_fixing, first + at :]
    with when(code.equals(_EMIT)), when(rows[target] >= 0):
        for at in span(count, LANES):
            a, b, _ = arguments(first + at)
            out[rows[target], first + at :] += (a - b) * weights[target]


@kernel
def _run(
    codes: np.ndarray,
    constants: np.ndarray,
    registers: np.ndarray,
    spots: np.ndarray,
    first_fixing: int,
    rows: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
) -> None:
    tables = first_fixing, rows, weights, out
    for first in range(0, registers.shape[1], _CHUNK):
        for i in range(len(codes)):
            _operate(
                codes, constants, i, registers, spots, tables, first, min(_CHUNK, registers.shape[1] - first)
            )
