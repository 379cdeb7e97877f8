"""The contract language: what a trade's terms may observe, pay and decide."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from simcal.errors import InputError, number, one_of
from simcal.lazy import lazy
from simcal.market.dates import DAYS_PER_YEAR
from simcal.scenarios.timeline import SAME_TIME
from simcal.trades import expressions
from simcal.trades.expressions import Expression, Known, Line, operand

_OVERSHOOT = 0.655
"""Between two fixings a path overshoots them by 0.5826 standard deviations of a step (Broadie, Glasserman and
Kou, 1997). This share of the smaller of two steps in a row has that mean at a Brownian path's maximum. It
needs no vol, and leaves out a jump or a dividend. tests/pricing/test_continuous_barriers.py checks it."""
SMOOTH = "smooth"


class Payment(NamedTuple):
    time: float
    amount: Any
    alive: Any
    """The condition that the trade had not ended when the script came to this payment."""
    is_option: bool = False
    """The amount is a share of the script's `option`."""


class Vanilla(NamedTuple):
    """The European that a contract may turn into."""

    strike: Any
    option: str
    payoff: Any
    quantity: float = 0.0
    """The number of options that are paid only where the trade has not ended."""
    held: float = 0.0
    """The number that are paid on every path."""


class Period(NamedTuple):
    """A floating period, with the year fraction by which its fixing accrues."""

    start: float
    end: float
    accrual: float

    @property
    def is_past(self) -> bool:
        """Whether it fixed before day 0."""
        return self.start < -SAME_TIME


class Script:
    """What a contract's function gets. Times are years from day 0, and amounts are per unit of the trade.

    The function runs once, from the trade's start to its end. Spots are symbols, and any Python variable that
    holds something made from them is the trade's state. Past spots work alike, and in `if` too.
    """

    def __init__(self, trade: Any, markets: Mapping[str, Any]) -> None:
        expressions.allowance.renew()
        trade.check_past()
        self.trade, self.start, self.expiry = trade, float(trade.start), trade.end
        self.dates: list[float] = list(getattr(trade, "dates", [trade.end]))
        """The trade's fixings after its start."""
        names = trade.underlyings or [None]
        self.names: list[str] = [
            one_of("its underlying", name, markets) if name or len(markets) > 1 else next(iter(markets))
            for name in names
        ]
        self._markets = [markets[name] for name in self.names]
        self._has_rates = bool(trade.stated_rates)
        self._times = set(trade.fixing_times.tolist())
        self._spots: dict[tuple[int, float], Any] = trade.known_fixings(
            [np.asarray(each.spot).item() for each in self._markets]
        )
        self._levels: dict[float, Any] = {}
        self._vols: dict[float, Any] = {}
        """By its end: the size of each step that `reach` has seen, over the root of its length."""
        self._overshoots: dict[tuple[float, float], Any] = {}
        self._decided, self._last_fixed = 0, 0.0
        self.payments: list[Payment] = []
        self.alive: list[Any] = [1.0]
        """The condition that the trade has not ended, after each step that may end it."""
        self.vanilla: Vanilla | None = None
        self.exercise_amounts: list[Any] = []
        """What exercise pays: at each of the holder's rights, and for an option at the expiry."""
        self.only_exercise = True
        """Whether the terms so far are just an option and its holder's rights."""

    def _fixing_time(self, time: float) -> float:
        if time in self._times:
            return float(time)
        times = self.trade.fixing_times
        nearest = float(times[abs(times - number("a fixing's time", time)).argmin()])
        if abs(nearest - time) > SAME_TIME:
            raise InputError(f"it observes a spot at {time:g} years, which is not among its fixings")
        return nearest

    def spot(self, time: float, underlying: str | None = None) -> Any:
        """Return the fixing of an underlying, which need not be named if the trade has only one."""
        if underlying is None and self.trade.composite:
            return self._converted(self._fixing_time(time))
        if underlying is None and len(self.names) > 1:
            raise InputError(f"it has several underlyings, so `spot` needs one of {self.names}")
        asset = self.names.index(one_of("underlying", underlying, self.names)) if underlying else 0
        key = asset, self._fixing_time(time)
        if key not in self._spots:
            if time < 0:
                raise InputError(f"its past_fixings lack the fixing at {time:g} years, before day 0")
            node = self._spots[key] = Expression("spot", (), detail=asset)
            node.known, node.earliest = (key[1], 0), key[1]
            node.line = Line() if len(self.names) == 1 and not self.trade.basket else None
        return self._spots[key]

    def _converted(self, time: float) -> Any:
        """Return a composite's fixing: the spot times the FX rates that lead to the trade's currency."""
        if time not in self._levels:
            price = self.spot(time, self.names[0])
            for name, power in zip(self.names[1:], self.trade.composite, strict=True):
                price = price * self.spot(time, name) if power > 0 else price / self.spot(time, name)
            self._levels[time] = _as_level(price)
        return self._levels[time]

    def references(self) -> list[Any]:
        """Return what each underlying's spot is divided by in the trade's `level`."""
        return [self.spot(self.start, name) if self.trade.basket else 1.0 for name in self.names]

    def level(self, time: float) -> Any:
        """Return the spot or, for a `basket`, the worst, best or average of spot / spot at the start."""
        if not self.trade.basket:
            return self.spot(time)
        if time not in self._levels:
            shares = [
                self.spot(time, n) / first for n, first in zip(self.names, self.references(), strict=True)
            ]
            if self.trade.basket == "average":
                level = sum(shares) / len(shares)
            else:
                level = functools.reduce(self._pick, shares)
            self._levels[time] = _as_level(level)
        return self._levels[time]

    def _pick(self, a: Any, b: Any) -> Any:
        return _smooth((np.minimum if self.trade.basket == "worst" else np.maximum)(a, b))

    def performance(self, time: float) -> Any:
        """Return the level as a share of that at the start."""
        return self.level(time) if self.trade.basket else self.spot(time) / self.spot(self.start)

    def reach(self, before: float, time: float, upwards: bool) -> Any:
        """Return how high or low the level went between two close fixings, for a continuous barrier."""
        first, last = self.level(before), self.level(time)
        high, low = _smooth(np.maximum(first, last)), _smooth(np.minimum(first, last))
        if (before, time) not in self._overshoots:
            root = math.sqrt(max(time - before, SAME_TIME))
            self._vols[time] = vol = _smooth(np.log(high / low) * (1 / root))
            if before in self._vols:
                vol = _smooth(np.minimum(vol, self._vols[before]))
            self._overshoots[before, time] = np.exp(_OVERSHOOT * root * vol)
        overshoot = self._overshoots[before, time]
        extreme = high * overshoot if upwards else low / overshoot
        return _as_level(extreme)

    def interest(self, start: float, end: float, accrual: float | None = None) -> Any:
        """Return what a unit earns at the floating rate, fixed at `start`.

        A period that began before day 0 earns its fixing times `accrual`, by default `end` - `start`. The
        trade's `current_rate` lists those fixings that a payment to come depends on, oldest first.
        """
        start, end = (number("each end of an interest period, in years,", each) for each in (start, end))
        accrual = end - start if accrual is None else number("an accrual", accrual, 0, above=True)
        if start < -SAME_TIME or (start <= SAME_TIME and self._has_rates):
            # Two ways to work out one time must give one period.
            return self._fixed_interest(Period(round(start, 12), round(end, 12), round(accrual, 12)))
        return self._curve_interest(start, end)

    def _fixed_interest(self, period: Period) -> Any:
        if period in self._past_rates:
            return self._past_rates[period] * period.accrual
        # Nothing to come depends on a past period that has no fixing here.
        return 0.0 if period.is_past else self._curve_interest(period.start, period.end)

    @lazy
    def _past_rates(self) -> dict[Period, float]:
        left, rates = expressions.allowance.left, self.trade.stated_rates or []
        probe = RateProbe(self.trade, dict(zip(self.names, self._markets, strict=True)))
        expressions.allowance.left = left
        periods, past = probe.periods, [each for each in probe.periods if each.is_past]
        if len(rates) < len(past) or (len(rates) > len(periods) and not probe.has_ended):
            starts = ", ".join(f"{each.start:.4g}" for each in past)
            raise InputError(
                f"it has {len(past)} unpaid floating period(s) that began before day 0"
                + f" (at {starts} years)" * bool(past)
                + f", but {len(rates)} in current_rate"
                + ": give their fixings, or roll it on a table that has them" * (len(rates) < len(past))
            )
        return dict(zip(periods, rates, strict=False))

    def _curve_interest(self, start: float, end: float) -> Any:
        discount, first = self._markets[0].discount, max(start, 0.0)
        growth = np.asarray(discount(first) / discount(first + end - start)).item()
        if start <= SAME_TIME:
            return growth - 1
        node = Expression("interest", (), detail=(start, end, math.log(growth)))
        node.known, node.earliest = (start, 0), start
        return node

    def bond(self, time: float, maturity: float) -> Any:
        """Return the price at `time` of a unit that is paid at `maturity`, in the trade's currency."""
        if (
            not -SAME_TIME
            <= number("a bond's time", time)
            <= min(number("a bond's maturity", maturity), self.expiry + SAME_TIME)
        ):
            raise InputError(
                f"it observes a bond at {time:g} years that matures at {maturity:g}: "
                "observe it between day 0 and the trade's expiry, and no later than it matures"
            )
        return 1 / (1 + self._curve_interest(float(time), float(maturity)))

    def pay(self, time: float, amount: Any) -> None:
        """Receive `amount` (pay it, if negative) at `time` plus the lag, unless the trade has ended."""
        self.only_exercise = False
        self._pay(time, amount, False)

    def _pay(self, time: float, amount: Any, is_option: bool) -> None:
        amount, alive = operand(amount), self.alive[-1]
        if time != -math.inf:  # which stands for long ago
            time = number("a payment's time in years", float(time) if type(time) is Known else time)
        if time > self.expiry + SAME_TIME:
            raise InputError(f"it pays at {time:g} years, after its expiry")
        for part in (amount, alive):
            if type(part) is Expression and part.known[0] > time + SAME_TIME:
                raise InputError(f"its payment at {time:g} years depends on a fixing at {part.known[0]:g}")
        paid = time + self.trade.payment_lag_days / DAYS_PER_YEAR
        if paid > SAME_TIME and not any(type(part) is float and part == 0 for part in (amount, alive)):
            expressions.allowance.spend()
            self.payments.append(Payment(paid, amount, alive, is_option))
            fixed = [part.known[0] for part in (amount, alive) if type(part) is Expression]
            self._last_fixed = max([self._last_fixed, *fixed])

    def pay_option(self, strike: Any, option: str, quantity: float = 1.0) -> None:
        """Receive a European's payoff on the level at the expiry, unless the trade has ended.

        It is `pay`, but is valued in line with the node's surface, and not with its model alone.
        """
        strike, level = operand(strike), self.level(self.expiry)
        if type(strike) is Expression:
            # As a ratio, the strike is seen to be a level at which the value bends.
            payoff = strike * intrinsic(level / strike, 1.0, option)
        else:
            payoff = intrinsic(level, strike, option)
        self.exercise_amounts.append(payoff)
        vanilla = self.vanilla or Vanilla(strike, option, payoff)
        certain = type(self.alive[-1]) is float and type(strike) is float
        numbers = type(strike) is type(vanilla.strike) is float
        same = vanilla.option == option and (
            vanilla.strike == strike if numbers else vanilla.strike is strike
        )
        if (
            len(self.names) > 1
            or self.trade.basket
            or self.expiry <= SAME_TIME
            or not same
            or (vanilla.quantity and not certain)
        ):
            self.pay(self.expiry, quantity * payoff)
        elif certain:
            self.vanilla = vanilla._replace(held=vanilla.held + quantity * self.alive[-1])
        elif type(self.alive[-1]) is Expression or self.alive[-1]:
            self.vanilla = vanilla._replace(quantity=quantity)
            self._pay(self.expiry, vanilla.payoff, True)

    def end(self, condition: Any) -> None:
        """End the trade where the condition holds: what the function pays from here on is not paid."""
        self.only_exercise = False
        self._end(condition)

    def _end(self, condition: Any) -> None:
        expressions.allowance.spend()
        self.alive.append(operand(expressions.both(self.alive[-1], expressions.negate(condition))))

    def holder_may_end(self, time: float, amount: Any) -> None:
        """The holder may end the trade at a fixing for `amount`, and does where that is worth more."""
        self.exercise_amounts.append(amount)
        self._right(time, amount, 1.0)

    def issuer_may_end(self, time: float, amount: Any) -> None:
        """The issuer may end the trade at a fixing by paying `amount`, and does where that costs less."""
        self.only_exercise = False
        self._right(time, amount, -1.0)

    def _right(self, time: float, amount: Any, side: float) -> None:
        """Add a right to end the trade for `amount`. `side` is 1 for the holder, and -1 for the issuer."""
        if time <= SAME_TIME or (type(self.alive[-1]) is float and not self.alive[-1]):
            return  # a trade that is still in the book was not ended in the past
        time, self._decided = self._fixing_time(time), self._decided + 1
        used = Expression("decide", (operand(amount), self.alive[-1]), True, side)
        if used.known[0] > time + SAME_TIME:
            raise InputError(f"its right at {time:g} years depends on a fixing at {used.known[0]:g}")
        if self._last_fixed > time + SAME_TIME:
            raise InputError(
                f"it pays an amount that fixes at {self._last_fixed:g} years before it gives a right at "
                f"{time:g}: state the terms in the order of time, or book that payment as a trade of its own"
            )
        used.known, used.earliest = (time, self._decided), -math.inf
        self._pay(time, used * amount, False)
        self._end(used)


class RateProbe(Script):
    """Runs a dated trade's terms with symbols for the fixed rates, to find the `periods` that still count.

    Dates alone cannot tell: a contract may pay a period's interest long after it has ended.
    """

    def __init__(self, trade: Any, markets: Mapping[str, Any]) -> None:
        super().__init__(trade, markets)
        trade.terms(self)
        self.has_ended = type(self.alive[-1]) is float and not self.alive[-1]
        """Whether the fixings up to day 0 have ended the trade."""
        waiting = [part for each in self.payments for part in (each.amount, each.alive)]
        waiting.append(self.vanilla and self.vanilla.payoff)
        seen: dict[int, Expression] = {}
        while waiting:
            if type(node := waiting.pop()) is Expression and node.number not in seen:
                seen[node.number] = node
                waiting += node.args
        self.periods: list[Period] = sorted({node.detail for node in seen.values() if node.op == "fixed"})
        """Those that `current_rate` stands for."""

    def _fixed_interest(self, period: Period) -> Any:
        return Expression("fixed", (), detail=period)


def _as_level(level: Any) -> Any:
    """Marks what stands for the trade's level at one fixing."""
    if type(level) is Expression:
        level.line = Line()
    return level


def _smooth(extreme: Any) -> Any:
    """Mark a part of a level, for which a regression needs neither a bend nor a memory of its own."""
    if type(extreme) is Expression:
        extreme.detail = SMOOTH
    return extreme


def intrinsic(level: Any, strike: Any, option: str) -> Any:
    """Return max(level - strike, 0) for a call, and max(strike - level, 0) for a put."""
    call = one_of("option", option, ("call", "put")) == "call"
    return np.maximum(level - strike if call else strike - level, 0.0)
