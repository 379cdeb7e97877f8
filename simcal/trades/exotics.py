"""Options on the path, on averages and with early exercise."""

from __future__ import annotations

import dataclasses
import datetime
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from simcal.errors import InputError, number, one_of
from simcal.scenarios.timeline import SAME_TIME, merged
from simcal.trades.events import Risk
from simcal.trades.expressions import Expression, ExpressionArray, Known, clip, operand
from simcal.trades.script import Script, intrinsic
from simcal.trades.supervisory import Position
from simcal.trades.trades import Schedule, Scheduled, When
from simcal.trades.vanillas import Option

_LEAST_EXERCISES = _EXERCISES_PER_YEAR = 100
"""An American's even exercise dates. They cost its holder a quarter of the interest on the strike from one to
the next: about 0.1% of a put's value at a rate of 5%. tests/pricing/test_americans.py checks this."""
_JUST_BEFORE = 1e-4
"""The years before an ex-date at which a call may be exercised: under an hour, yet a time of its own."""


@dataclass(frozen=True, kw_only=True)
class ForwardStart(Option, Scheduled):
    """An option whose strike is `strike` times the spot at `start`. From then on it is a European."""

    start: When = field()
    strike: float = 1.0
    fixings: int | Sequence[When] = 1

    def _check(self) -> None:
        super()._check()
        if self.fixings not in (1, (self.expiry,)):
            raise InputError("a forward start has one fixing after its start, at the expiry")
        if self.strike > 10:
            raise InputError(f"strike is a share of the spot at the start (1 is 100%), not {self.strike:g}")

    @property
    def risk(self) -> Risk:
        return super().risk._replace(strike=0.0)  # its own is a share of the spot

    def positions(self) -> list[Position]:
        return [super().positions()[0]._replace(start=self.schedule[0])]

    def terms(self, c: Script) -> None:
        c.pay_option(self.strike * (1.0 if self.basket else c.spot(c.start)), self.option)


@dataclass(frozen=True, kw_only=True)
class Bermudan(Option, Scheduled):
    """An option that its holder may exercise at each of the `fixings` after day 0, and at the expiry."""

    fixings: int | Sequence[When] | None = field()
    fixes_at_start = False
    fixes_at_expiry = True
    style = "bermudan"
    exercisable = True

    def _in_years(self, today: datetime.date | None) -> dict[str, Any]:
        found = super()._in_years(today)
        return found | {"fixings": tuple(t for t in found["fixings"] if t > SAME_TIME) or (found["expiry"],)}

    def terms(self, c: Script) -> None:
        for date in c.dates[:-1]:
            c.holder_may_end(date, intrinsic(c.level(date), self.strike, self.option))
        c.pay_option(self.strike, self.option)


@dataclass(frozen=True, kw_only=True)
class American(Bermudan):
    """An option that its holder may exercise at any time from `start` on.

    It is valued with 100 even exercise dates a year and at least 100, or else with its `fixings`. A run adds
    one at each ex-date: just before it for a call, and just after it for a put.
    """

    fixings: int | Sequence[When] | None = None
    style = "american"

    def _usual_fixings(self, start: float, expiry: float, today: datetime.date | None) -> np.ndarray:
        start = max(start, 0.0)
        count = max(_LEAST_EXERCISES, math.ceil((expiry - start) * _EXERCISES_PER_YEAR))
        times = np.linspace(start, expiry, count + 1)
        return times[times > start] if self.basket else times

    @property
    def exercisable_from(self) -> float:
        return float(self.start)  # type: ignore[arg-type]

    def with_ex_dates(self, ex_dates: Sequence[float]) -> Self:
        times = np.array([time for time in ex_dates if time <= self.end + SAME_TIME])
        times -= _JUST_BEFORE * (self.option == "call")
        times = times[times > max(self.exercisable_from, 0.0) + SAME_TIME]
        fixings = merged(np.array(self.dates), times).tolist()
        return dataclasses.replace(self, fixings=fixings) if len(times) else self


@dataclass(frozen=True, kw_only=True)
class Asian(Option, Scheduled):
    """An option on the "arithmetic" or "geometric" `average` of the fixings. `start` is not one of them."""

    fixings: int | Sequence[When] = field()
    average: str = "arithmetic"
    accrues = True
    fixes_at_start = False

    def _check(self) -> None:
        super()._check()
        one_of("average", self.average, ("arithmetic", "geometric"))

    def positions(self) -> list[Position]:
        return [super().positions()[0]._replace(average=self.average)]

    def terms(self, c: Script) -> None:
        levels = [c.level(date) for date in c.dates]
        if self.average == "geometric":
            mean = np.exp(sum(np.log(level / self.strike) for level in levels) / len(levels)) * self.strike
        else:
            mean = sum(levels) / len(levels)
        c.pay(c.expiry, intrinsic(mean, self.strike, self.option))


@dataclass(frozen=True, kw_only=True)
class Cliquet(Scheduled):
    """Pays clip(the sum of clip(return, local_floor, local_cap), global_floor, global_cap) at the expiry.

    Each return is from one fixing to the next.
    """

    fixings: int | Sequence[When] = field()
    local_floor: Schedule | None = None
    local_cap: Schedule | None = None
    global_floor: float | None = None
    global_cap: float | None = None
    restrikes = True

    @property
    def risk(self) -> Risk:
        return super().risk._replace(size=self.quantity)

    def _check(self) -> None:
        super()._check()
        for scope, check, most in (("local", self._schedule, 1), ("global", self._number, 10)):
            floors, caps = (self._limits(f"{scope}_{side}", check, most) for side in ("floor", "cap"))
            # A single number goes with each entry of a schedule.
            pairs = zip(floors, caps, strict=True) if len(floors) == len(caps) else ()
            for floor, cap in itertools.product(floors, caps) if 1 in (len(floors), len(caps)) else pairs:
                number(f"{scope}_cap", cap, floor)

    def positions(self) -> list[Position]:
        """Only the period under way moves with the spot: a call at its floor, less one at its cap."""
        found, limits = [], (self.by_date(name, self.dates) for name in ("local_floor", "local_cap"))
        for i, (start, end, floor, cap) in enumerate(zip(self.schedule, self.dates, *limits, strict=False)):
            since = start if i else -math.inf
            whole = Position(self.quantity, end, self.pay_time, start=start, in_units=False, since=since)
            found.append(whole if floor is None else whole._replace(side=1, strike=1 + floor))
            if cap is not None:
                found.append(whole._replace(amount=-self.quantity, side=1, strike=1 + cap, notional_share=0))
        return found

    def _limits(self, name: str, check: Callable[[str, float], None], most: int) -> list[float]:
        """Return the checked numbers of a floor or a cap. There are none if it is not given."""
        if getattr(self, name) is None:
            return []
        check(name, -math.inf)
        limits = np.ravel(getattr(self, name)).tolist()
        for limit in limits:
            if abs(limit) >= most and limit != -1:
                raise InputError(f"{name} is a return (0.05 is 5%) below {most} in size, not {limit:g}")
        return limits

    def terms(self, c: Script) -> None:
        levels = itertools.pairwise(c.level(time) for time in (c.start, *c.dates))
        limits = zip(self.by_date("local_floor", c.dates), self.by_date("local_cap", c.dates), strict=True)
        total = sum(clip(b / a - 1, *each) for (a, b), each in zip(levels, limits, strict=True))
        c.pay(c.expiry, clip(total, self.global_floor, self.global_cap))


@dataclass(frozen=True, kw_only=True)
class Payoff(Scheduled):
    """A user's own payoff, paid at the expiry: `payoff(spots)` maps spots (path, fixing) to (path,).

    The first column is the spot at `start`. A function made of arithmetic, comparisons, slices, sums, means
    and extremes is turned into a contract. Any other is valued by an inner simulation at every node.
    `summary` is accepted and not needed.
    """

    fixings: int | Sequence[When] = field()
    payoff: Callable[[np.ndarray], Any]
    summary: Callable[[np.ndarray], Any] | None = None
    holds_function = True

    def _check(self) -> None:
        super()._check()
        if not (callable(self.payoff) and (self.summary is None or callable(self.summary))):
            raise InputError("payoff and summary must be functions")

    def terms(self, c: Script) -> None:
        levels = [operand(c.level(time)) for time in (c.start, *c.dates)]
        symbols = np.empty((1, len(levels)), object)
        symbols[0] = [Known(each) if type(each) is float else each for each in levels]
        try:
            (amount,) = np.asarray(self.payoff(symbols.view(ExpressionArray)), object)
            amount = operand(amount.item() if isinstance(amount, np.ndarray) and not amount.ndim else amount)
        except Exception:  # it needs real numbers, on which a true error will show
            amount = Expression("python", tuple(levels), detail=self._amounts)
        c.pay(c.expiry, amount)

    def _amounts(self, levels: list[Any]) -> np.ndarray:
        spots = np.array(np.broadcast_arrays(*map(np.atleast_1d, levels)), float).T
        amounts = np.asarray(self.payoff(spots))
        if amounts.shape != spots.shape[:1]:
            raise InputError(f"trade {self.id!r}: payoff must give one number a path, not {amounts.shape}")
        return amounts
