"""The terms of ORE's products that no built-in trade has, in the contract language.

Each is a value that a `Contract` takes as its script, so two readings of a trade compare equal.
"""

from __future__ import annotations

import bisect
import datetime
import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from simcal.errors import InputError
from simcal.formats.ore.schedules import Dates
from simcal.market.dates import DAYS_PER_YEAR
from simcal.trades.script import Script, intrinsic
from simcal.trades.trades import TRADING_DAYS

Amount = Any
"""A number or a condition, or an expression of spots that stands for one."""


@dataclass(frozen=True, kw_only=True)
class Terms:
    """What every script here has: the date of its contract's expiry, from which it finds its times."""

    expiry: datetime.date
    inverted: bool = False
    """Whether ORE's trade is on the reciprocal of simcal's FX rate."""

    def time(self, c: Script, day: datetime.date) -> float:
        return (round(c.expiry * DAYS_PER_YEAR) + (day - self.expiry).days) / DAYS_PER_YEAR

    def fixing(self, c: Script, day: datetime.date) -> Amount:
        spot = c.spot(self.time(c, day))
        return 1 / spot if self.inverted else spot

    def __call__(self, c: Script) -> None:
        raise NotImplementedError


class Trigger(NamedTuple):
    """A barrier above or below the spot. Touching it counts."""

    level: float
    upwards: bool

    def is_hit(self, spot: Amount) -> Amount:
        return spot >= self.level if self.upwards else spot <= self.level

    def reciprocal(self) -> Trigger:
        return Trigger(1 / self.level, not self.upwards)

    def is_hit_between(self, c: Script, after: float, until: float) -> Amount:
        """Tell whether a continuous watch sees it hit. As in ORE, the past is judged by its closes."""
        looks = [time for time in (c.start, *c.dates) if after <= time <= until]
        hit = self.is_hit(c.spot(after))
        for before, time in itertools.pairwise(looks):
            hit = hit | self.is_hit(c.reach(before, time, self.upwards) if time > 0 else c.spot(time))
        return hit


@dataclass(frozen=True, kw_only=True)
class ExpiryBarrier(Terms):
    """A European whose barrier is looked at on the expiry alone. Where it is void, it pays `rebate`."""

    strike: float
    option: str
    trigger: Trigger
    knocks_in: bool
    rebate: float

    def __call__(self, c: Script) -> None:
        spot = c.spot(c.expiry)
        outcomes = intrinsic(spot, self.strike, self.option), self.rebate
        c.pay(c.expiry, np.where(self.trigger.is_hit(spot), *outcomes[:: 1 if self.knocks_in else -1]))


@dataclass(frozen=True, kw_only=True)
class DigitalBarrier(Terms):
    """A digital that a continuous barrier knocks in or out."""

    strike: float
    option: str
    trigger: Trigger
    knocks_in: bool

    def __call__(self, c: Script) -> None:
        hit = self.trigger.is_hit_between(c, c.start, c.expiry)
        in_the_money = intrinsic(c.spot(c.expiry), self.strike, self.option) > 0
        c.pay(c.expiry, in_the_money * (hit if self.knocks_in else 1 - hit))


@dataclass(frozen=True, kw_only=True)
class AverageOption(Terms):
    """An option on the average or, without a `strike`, one on the last spot that is struck at the average."""

    days: Dates
    geometric: bool
    strike: float | None
    option: str

    def __call__(self, c: Script) -> None:
        spots = [self.fixing(c, day) for day in self.days]
        mean = np.exp(sum(map(np.log, spots)) / len(spots)) if self.geometric else sum(spots) / len(spots)
        level, strike = (self.fixing(c, self.expiry), mean) if self.strike is None else (mean, self.strike)
        c.pay(c.expiry, intrinsic(level, strike, self.option))


@dataclass(frozen=True, kw_only=True)
class VolatilitySwap(Terms):
    """Pays the realised vol less `strike`."""

    strike: float

    def __call__(self, c: Script) -> None:
        spots = [c.spot(time) for time in (c.start, *c.dates)]
        squares = sum(np.log(b / a) ** 2 for a, b in itertools.pairwise(spots))
        c.pay(c.expiry, np.sqrt(squares * TRADING_DAYS / len(c.dates)) - self.strike)


@dataclass(frozen=True, kw_only=True)
class StruckCliquet(Terms):
    """A cliquet on `side` x (each period's growth - `moneyness`). Its limits are (floor, cap)."""

    side: float
    moneyness: float
    local_limits: tuple[float | None, float | None]
    global_limits: tuple[float | None, float | None]

    def __call__(self, c: Script) -> None:
        spots = itertools.pairwise(c.spot(time) for time in (c.start, *c.dates))
        total = sum(_within(self.side * (b / a - self.moneyness), *self.local_limits) for a, b in spots)
        c.pay(c.expiry, _within(total, *self.global_limits))


def _within(amount: Amount, floor: float | None, cap: float | None) -> Amount:
    amount = amount if floor is None else np.maximum(amount, floor)
    return amount if cap is None else np.minimum(amount, cap)


class Range(NamedTuple):
    """A fixing above `low` and up to `high` buys `leverage` units at `strike`."""

    low: float
    high: float
    leverage: float
    strike: float

    def holds(self, spot: Amount) -> Amount:
        above = spot > self.low if self.low > 0 else 1.0
        return above * (spot <= self.high if self.high < math.inf else 1.0)


@dataclass(frozen=True, kw_only=True)
class Ranged(Terms):
    """Forwards that fix on `days` and are paid on `pay_days`, in amounts that depend on the fixing."""

    days: Dates
    pay_days: Dates
    ranges: tuple[Range, ...]


@dataclass(frozen=True, kw_only=True)
class TargetForward(Ranged):
    """A TARF, which ends when its gains reach `gain_cap` or it has had `count_cap` fixings without a loss.

    The last gain is paid in "full", not at all ("none"), or so that the gains are "exact"ly `target`.
    With `in_points`, gains count without their leverage.
    """

    gain_cap: float
    count_cap: float
    target: float
    last_gain: str
    in_points: bool

    def __call__(self, c: Script) -> None:
        gains: Amount = 0.0
        count: Amount = 0.0
        for day, pay_day in zip(self.days, self.pay_days, strict=True):
            spot = self.fixing(c, day)
            moves = [(each.leverage, each.holds(spot) * (spot - each.strike)) for each in self.ranges]
            counted = profit = sum(leverage * move for leverage, move in moves)
            rest = self.target - gains
            if self.in_points:
                counted = sum(math.copysign(1, leverage) * move for leverage, move in moves)
                rest = rest * sum(abs(each.leverage) * each.holds(spot) for each in self.ranges)
            gains, count = gains + np.maximum(counted, 0.0), count + (profit >= 0)
            caps = [total >= cap for total, cap in ((gains, self.gain_cap), (count, self.count_cap)) if cap]
            ends = functools.reduce(np.logical_or, caps, False)
            last = {"full": profit, "none": 0.0, "exact": rest}[self.last_gain]
            c.pay(self.time(c, pay_day), np.where(ends, last, profit) if caps else profit)
            c.end(ends)


@dataclass(frozen=True, kw_only=True)
class Accumulation(Ranged):
    """What both kinds of accumulator have. A `naked` one never pays a loss."""

    trigger: Trigger | None
    naked: bool

    def profit(self, spot: Amount, bought: Range) -> Amount:
        profit = bought.leverage * (spot - bought.strike)
        return np.maximum(profit, 0.0) if self.naked else profit


@dataclass(frozen=True, kw_only=True)
class FixingAccumulator(Accumulation):
    """Settles each fixing by itself. The first `guaranteed` outlive the barrier, and pay no loss."""

    sizes: tuple[int, ...]
    guaranteed: int
    continuous: bool

    def __call__(self, c: Script) -> None:
        before, hit = c.start, False
        for count, (day, pay_day, size) in enumerate(zip(self.days, self.pay_days, self.sizes, strict=True)):
            spot, time = self.fixing(c, day), self.time(c, day)
            if trigger := self.trigger and (self.trigger.reciprocal() if self.inverted else self.trigger):
                now = (
                    trigger.is_hit_between(c, before, time)
                    if self.continuous
                    else trigger.is_hit(c.spot(time))
                )
                before, hit = time, now | hit
            profits = [each.holds(spot) * self.profit(spot, each) for each in self.ranges]
            if count < self.guaranteed:
                profits = [np.maximum(each, 0.0) for each in profits]
            else:
                c.end(hit)
                hit = False
            c.pay(self.time(c, pay_day), size * sum(profits))


@dataclass(frozen=True, kw_only=True)
class PeriodAccumulator(Accumulation):
    """Counts the days in each range, and settles them at the first fixing on or after their period's end.

    The barrier settles the days so far at once, with the `guaranteed` periods' other days in the first range.
    """

    period_ends: Dates
    knock_out_pay_days: Dates
    guaranteed: int

    def __call__(self, c: Script) -> None:
        ends = self.period_ends
        last_guaranteed = bisect.bisect(self.days, ends[self.guaranteed - 1]) if self.guaranteed else 0
        counts: list[Amount] = [0.0] * len(self.ranges)
        period = 0
        for place, day in enumerate(self.days, 1):
            spot = self.fixing(c, day)
            profits = [self.profit(spot, each) for each in self.ranges]
            if self.trigger:
                hit = self.trigger.is_hit(spot)
                owed = max(last_guaranteed - place, 0) * profits[0] + _dot(counts, profits)
                c.pay(self.time(c, self.knock_out_pay_days[place - 1]), hit * owed)
                c.end(hit)
            counts = [count + each.holds(spot) for count, each in zip(counts, self.ranges, strict=True)]
            if day >= ends[period] or place == len(self.days):
                c.pay(self.time(c, self.pay_days[period]), _dot(counts, profits))
                counts, period = [0.0] * len(counts), period + 1


def _dot(counts: list[Amount], profits: list[Amount]) -> Amount:
    return sum(count * profit for count, profit in zip(counts, profits, strict=True))


class SwapPeriod(NamedTuple):
    """One period of a worst-of basket swap."""

    rate_start: datetime.date
    rate_end: datetime.date
    rate_accrual: float | None
    """The year fraction by which the index's fixing accrues. An overnight index has none."""
    rate_share: float
    """The period's accrual over that of the index."""
    spread: float
    """The spread times the period's accrual."""
    floating_pay_day: datetime.date
    coupon_day: datetime.date
    coupon_level: float
    coupon_pay_day: datetime.date
    knock_out_day: datetime.date
    knock_out_level: float | None


@dataclass(frozen=True, kw_only=True)
class WorstOfSwap(Terms):
    """Pays a floating rate and a knock-in put on the worst performance, and receives conditional coupons."""

    initial_prices: tuple[float, ...]
    inversions: tuple[bool, ...]
    periods: tuple[SwapPeriod, ...]
    coupon: float
    memory: bool
    initial_coupon: float
    initial_pay_day: datetime.date
    strike: float
    knock_in_level: float
    knock_in_days: Dates
    final_day: datetime.date
    put_pay_day: datetime.date

    def __call__(self, c: Script) -> None:
        @functools.cache
        def worst(day: datetime.date) -> Amount:
            spots = [c.spot(self.time(c, day), name) for name in c.names]
            spots = [1 / spot if flag else spot for spot, flag in zip(spots, self.inversions, strict=True)]
            shares = [spot / first for spot, first in zip(spots, self.initial_prices, strict=True)]
            return functools.reduce(np.minimum, shares)

        c.pay(self.time(c, self.initial_pay_day), self.initial_coupon)
        missed: Amount = 0.0
        for each in self.periods:
            start, paid = self.time(c, each.rate_start), self.time(c, each.floating_pay_day)
            if each.rate_accrual is None and start < 0 < paid:
                raise InputError(f"its overnight rate has been compounding since {each.rate_start}")
            interest = c.interest(start, self.time(c, each.rate_end), each.rate_accrual)
            c.pay(paid, -each.rate_share * interest - each.spread)
            due, owed = worst(each.coupon_day) >= each.coupon_level, missed + self.coupon
            c.pay(self.time(c, each.coupon_pay_day), owed * due)
            missed = owed * (1 - due) if self.memory else 0.0
            if each.knock_out_level is not None:
                c.end(worst(each.knock_out_day) >= each.knock_out_level)
        knocked = functools.reduce(
            np.logical_or, [worst(day) < self.knock_in_level for day in self.knock_in_days]
        )
        c.pay(self.time(c, self.put_pay_day), knocked * np.minimum(worst(self.final_day) - self.strike, 0.0))
