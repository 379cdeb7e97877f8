"""Finds the part of a contract that bonds, forwards, Europeans, digitals and variance swaps replicate.

Each payment is taken apart into a sum of terms. Those that are straight pieces in one fixing, and sums of
squared log returns, are priced from the node's surface. Only the rest is left to the pricing model.
"""

from __future__ import annotations

import functools
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from simcal.market.dates import DAYS_PER_YEAR
from simcal.scenarios.timeline import SAME_TIME
from simcal.trades.expressions import Expression, minimum, operand
from simcal.trades.piecewise import Piecewise, combined
from simcal.trades.script import Payment, Script, Vanilla

MOST_STRIKES = 100
"""A contract with more is left to the model, since a regression is then many times cheaper at a node."""
_MOST_STEPS = 200_000  # operations that are looked at in one contract, which take about half a second
VARIANCE = "variance"
"""The `Vanilla.option` that pays the last `VarianceStrip`'s sum of squares up to its strike."""
Fixing = tuple[int, float]
"""The number of an underlying among the trade's, and a time."""
Sum = dict[Expression, float]


class Replicable(NamedTuple):
    """What a market's surfaces price, beyond options that are paid when they fix."""

    late_payments: bool
    """Options that are paid later. Under stochastic rates they have a convexity of their own."""
    variance: Collection[str]
    """Variance swaps on these underlyings. Cash dividends rule them out."""


class OptionStrip(NamedTuple):
    """A payment that is a `payoff` of one fixing."""

    asset: int
    time: float
    pay_time: float
    payoff: Piecewise


class VarianceStrip(NamedTuple):
    """A payment of `weight` x the sum of the squared log returns between `times`."""

    asset: int
    times: tuple[float, ...]
    pay_time: float
    weight: float
    first_level: float | None
    """What the first return is measured from, if that is known on day 0."""


class Replication(NamedTuple):
    """A contract's payments, split into the `strips` and the rest."""

    strips: list[OptionStrip | VarianceStrip]
    amounts: list[tuple[float, Expression]]
    """When each strip is paid, and how much."""
    payments: list[Payment]
    vanilla: Vanilla | None
    """This and the `payments` are as a script's."""


class _Term(NamedTuple):
    strip: OptionStrip | VarianceStrip
    parts: Sum


class _Split(NamedTuple):
    """One payment: a `constant`, the `terms` that could be replicated, and the `rest`."""

    constant: float
    terms: list[_Term]
    rest: Sum


class _TooLarge(Exception):
    pass


def replicate(script: Script, market: Replicable | None) -> Replication:
    """Split a script that has run. Without a `market`, nothing is replicated."""
    try:
        if market:
            return _Reader(script, market).replication()
    except _TooLarge:
        pass
    return Replication([], [], script.payments, script.vanilla)


def _total(parts: Sum, constant: float = 0.0) -> Expression | float:
    """Add up in the order of time, so that one running total is all that a path must remember."""
    ordered = sorted(parts, key=lambda node: (node.known, node.number))
    return operand(sum(parts[node] * node for node in ordered) + constant)


class _Reader:
    """Reads one script's graph. Parts are keyed by the node itself, whose hash is unique."""

    def __init__(self, script: Script, market: Replicable) -> None:
        self._script, self._market, self._steps = script, market, 0
        self._period = functools.cache(self._read_period)
        self._lag = script.trade.payment_lag_days / DAYS_PER_YEAR

    def replication(self) -> Replication:
        script, vanilla = self._script, self._script.vanilla
        sizes = [vanilla.quantity if vanilla and each.is_option else 1.0 for each in script.payments]
        splits = [self._split(*pair) for pair in zip(script.payments, sizes, strict=True)]
        # A jump in the rest may undo one in a strip, as where a note is repaid now or else later. If the
        # surface priced one side and the model the other, their chances would not add up to 1.
        rests = [node for each in splits for node in each.rest]
        tested = functools.cache(lambda: {n.known[0] for n in self._below(rests) if n.is_condition})
        terms, payments, capped = list[_Term](), list[Payment](), None
        for payment, (constant, own, rest) in zip(script.payments, splits, strict=True):
            chosen = [each for each in own if self._is_apart(each.strip, bool(rests), tested)]
            rest = _merged([rest, *(each.parts for each in own if all(each is not x for x in chosen))])
            if len(rest) == 1 and not (vanilla or capped) and (capped := self._capped(payment, rest)):
                constant, rest = constant + capped[0], {}
            elif not chosen or (payment.is_option and rest):
                payments.append(payment)
                continue
            terms += chosen
            if rest or constant:
                payments.append(Payment(payment.time, _total(rest, constant), script.alive[0]))
            if vanilla and payment.is_option:
                vanilla = vanilla._replace(quantity=0.0)
        if vanilla and not vanilla.quantity:
            held = Payment(script.trade.pay_time, vanilla.payoff, 1.0)
            constant, own, _ = self._split(held, vanilla.held)
            terms, vanilla = terms + own, None
            payments += [held._replace(amount=constant)] * bool(constant)
        if capped:
            _, term, vanilla = capped
            terms.append(term)
            if vanilla:
                bounded = minimum(vanilla.payoff, vanilla.strike)
                payments.append(Payment(term.strip.pay_time, bounded, script.alive[0], True))
        strips = [each.strip for each in terms]
        if sum(len(x.payoff.knots) or 1 for x in strips if isinstance(x, OptionStrip)) > MOST_STRIKES:
            raise _TooLarge
        amounts = [(each.strip.pay_time, _total(each.parts)) for each in terms]
        return Replication(strips, [x for x in amounts if isinstance(x[1], Expression)], payments, vanilla)  # type: ignore[misc]

    @staticmethod
    def _is_apart(
        strip: OptionStrip | VarianceStrip, has_rest: bool, tested: Callable[[], set[float]]
    ) -> bool:
        """Tell whether a strip is better priced by itself. Beside a rest, a mere forward is not."""
        if isinstance(strip, VarianceStrip) or not has_rest:
            return True
        return bool(strip.payoff.knots) and strip.time not in tested()

    def _step(self, count: int = 1) -> None:
        self._steps += count
        if self._steps > _MOST_STEPS:
            raise _TooLarge

    def _below(self, nodes: Iterable[Expression]) -> list[Expression]:
        """Return some nodes and all that they depend on, each after its arguments."""
        found = {node.number: node for node in nodes}
        waiting = list(found.values())
        while waiting:
            self._step()
            for arg in waiting.pop().args:
                if type(arg) is Expression and arg.number not in found:
                    found[arg.number] = arg
                    waiting.append(arg)
        return [found[number] for number in sorted(found)]

    def _expanded(self, value: Expression | float, factor: float = 1.0) -> tuple[float, Sum]:
        """Write factor x `value` as a constant and a weighted sum of nodes that are no sums themselves."""
        constant, parts, weights, waiting = 0.0, Sum(), Sum(), list[tuple[int, Expression]]()

        def add(each: Expression | float, weight: float) -> None:
            nonlocal constant
            if not isinstance(each, Expression):
                constant += weight * each
            elif each in weights:
                weights[each] += weight
            else:
                weights[each] = weight
                heapq.heappush(waiting, (-each.number, each))

        add(value, factor)
        while waiting:  # the latest node comes first, so all its uses have been counted
            self._step()
            node = heapq.heappop(waiting)[1]
            weight, scaled = weights[node], len(node.args) == 2 and type(node.args[1]) is float
            if node.op in ("add", "subtract"):
                add(node.args[0], weight)
                add(node.args[1], weight if node.op == "add" else -weight)
            elif node.op in ("multiply", "divide") and scaled and node.args[1]:
                add(node.args[0], weight * node.args[1] if node.op == "multiply" else weight / node.args[1])
            elif weight:
                parts[node] = weight
        return constant, parts

    def _split(self, payment: Payment, size: float) -> _Split:
        constant, parts = self._expanded(operand(payment.amount * payment.alive), size)
        by_fixing, payoffs = defaultdict[Fixing, Sum](dict), dict[Fixing, Piecewise]()
        squares, rest = Sum(), Sum()
        for node, weight in parts.items():
            found = self._payoff(node) if self._may_pay(node.known[0], payment.time) else None
            if found:
                fixing, payoff = found[0], combined("multiply", [found[1], Piecewise.line(weight)])
                total = payoff and combined("add", [payoff, payoffs.get(fixing, Piecewise.line(0.0))])
                if not total or len(total.knots) > MOST_STRIKES:
                    raise _TooLarge
                by_fixing[fixing][node], payoffs[fixing] = weight, total
            else:
                (squares if self._period(node) else rest)[node] = weight
        terms = [_Term(OptionStrip(*at, payment.time, payoffs[at]), own) for at, own in by_fixing.items()]
        for run in self._runs(squares):
            if strip := self._variance(run, payment.time):
                terms.append(_Term(strip, run))
            else:
                rest |= run
        return _Split(constant, terms, rest)

    def _may_pay(self, fixing: float, paid: float) -> bool:
        return self._market.late_payments or paid <= fixing + self._lag + SAME_TIME

    def _payoff(self, node: Expression) -> tuple[Fixing, Piecewise] | None:
        """Read a node as straight pieces in one fixing, if it is that."""
        if node.earliest != node.known[0]:
            return None
        nodes, found = self._below([node]), dict[Expression, Piecewise]()
        if len(spots := [each for each in nodes if each.op == "spot"]) != 1:
            return None
        for each in nodes:
            args = [found[arg] if type(arg) is Expression else Piecewise.line(arg) for arg in each.args]
            self._step(sum(len(arg.knots) for arg in args))
            if not (payoff := Piecewise.line(0.0, 1.0) if each.op == "spot" else combined(each.op, args)):
                return None
            found[each] = payoff
        return (spots[0].detail, node.known[0]), found[node]

    def _log_return(self, value: Expression | float) -> tuple[float, dict[Fixing, float]] | None:
        """Read a value as a constant plus a weighted sum of log fixings, if it is that."""
        constant, parts = self._expanded(value)
        if len(parts) > 2 or any(node.op != "log" for node in parts):
            return None
        powers, waiting = defaultdict[Fixing, float](float), [(n.args[0], w) for n, w in parts.items()]
        while waiting:
            self._step()
            node, power = waiting.pop()
            if type(node) is float and node > 0:
                constant += power * math.log(node)
            elif type(node) is Expression and node.op == "spot":
                powers[node.detail, node.known[0]] += power
            elif type(node) is Expression and node.op in ("multiply", "divide"):
                waiting += [(node.args[0], power), (node.args[1], -power if node.op == "divide" else power)]
            else:
                return None
        return constant, {fixing: power for fixing, power in powers.items() if power}

    def _read_period(self, node: Expression) -> VarianceStrip | None:
        """Read a node as a multiple of one squared log return, if it is that."""
        forms = [self._log_return(arg) for arg in node.args] if node.op == "multiply" else [None]
        if not (forms[0] and forms[0] == forms[1] and 1 <= len(forms[0][1]) <= 2):
            return None
        constant, powers = forms[0]
        *earlier, ((asset, end), power) = sorted(powers.items())
        if not earlier:
            level = math.exp(-constant / power) if abs(constant) < 700 * abs(power) else 0.0
            return VarianceStrip(asset, (0.0, end), end, power**2, level) if level else None
        (other, start), other_power = earlier[0]
        is_return = other == asset and other_power == -power and abs(constant) < 1e-12
        return VarianceStrip(asset, (start, end), end, power**2, None) if is_return else None

    def _periods(self, squares: Sum) -> list[tuple[VarianceStrip, Expression]]:
        """Return the periods of some squared returns in order, each with its whole weight."""
        found = [(period, node) for node in squares if (period := self._period(node))]
        weighted = [(period._replace(weight=period.weight * squares[node]), node) for period, node in found]
        return sorted(weighted, key=lambda each: each[0][:2])

    def _runs(self, squares: Sum) -> list[Sum]:
        """Group squared returns into runs of periods that follow one another and weigh the same."""
        runs, last = list[Sum](), None
        for period, node in self._periods(squares):
            follows = last and (last.asset, last.times[1]) == (period.asset, period.times[0])
            if not (last and follows and math.isclose(last.weight, period.weight)):
                runs.append({})
            runs[-1][node], last = squares[node], period
        if len(runs) > MOST_STRIKES:
            raise _TooLarge
        return runs

    def _variance(self, run: Sum, paid: float) -> VarianceStrip | None:
        periods = [period for period, _ in self._periods(run)]
        first, times = periods[0], (periods[0].times[0], *(each.times[1] for each in periods))
        is_priced = self._script.names[first.asset] in self._market.variance and self._may_pay(
            times[-1], paid
        )
        return first._replace(times=times, pay_time=paid) if is_priced else None

    def _capped(self, payment: Payment, rest: Sum) -> tuple[float, _Term, Vanilla | None] | None:
        """Read a cap or a floor on realised variance as a constant, a variance swap and a capped one."""
        ((node, size),) = rest.items()
        is_last = abs(payment.time - self._script.trade.pay_time) <= SAME_TIME
        if node.op not in ("max", "min") or type(node.args[1]) is not float or not is_last:
            return None
        past, squares = self._expanded(node.args[0])
        if not all(map(self._period, squares)) or len(self._runs(squares)) != 1:
            return None
        if not (strip := self._variance(squares, payment.time)):
            return None
        if not (
            payoff := combined(node.op, [Piecewise.line(past, strip.weight), Piecewise.line(node.args[1])])
        ):
            return None
        constant, slope, capped = payoff.pieces[0][0], payoff.pieces[-1][1], None
        total = (node.args[0] - past) / strip.weight
        for strike, bend, _ in payoff.changes():
            capped = Vanilla(strike, VARIANCE, total, -size * bend)
        return size * constant, _Term(strip._replace(weight=size * slope), {total: size * slope}), capped


def _merged(sums: Iterable[Sum]) -> Sum:
    return dict(itertools.chain.from_iterable(each.items() for each in sums))
