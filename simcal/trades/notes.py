"""Structured products that pay along the way and may end early."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from simcal.errors import InputError, one_of
from simcal.lazy import lazy
from simcal.scenarios.timeline import SAME_TIME
from simcal.trades.events import Risk
from simcal.trades.expressions import Known
from simcal.trades.script import Script
from simcal.trades.seasoned import Floating, Knockable
from simcal.trades.supervisory import SIDES, Position
from simcal.trades.trades import Schedule, Scheduled, When

_MOST_LEVEL = 10.0


@dataclass(frozen=True, kw_only=True)
class Autocallable(Floating, Knockable):
    """A note on a notional of `quantity`. Levels are shares of the spot at `start`, and may be schedules.

    At each fixing it pays `coupon` from `coupon_level` (by default `call_level`) up, with those missed before
    if it has `memory`, and is repaid from `call_level` up. With `issuer_call`, the issuer may repay it there.

    It is knocked in below `protection_level`: at the "expiry" or, with `knock_in="daily"`, on any day.
    `knocked` says whether this happened before day 0. It must be stated if the note was watched between its
    past fixings and is not rolled. At the expiry, always a fixing, a note that is knocked in repays
    performance / `strike` if that is less than 1, and any other repays in full.

    With a `funding_spread` it is a swap: there is no principal, and the holder pays the loss, and the
    floating rate plus that spread for as long as the swap runs. A period that began before day 0 and is not
    yet paid needs its `current_rate`: the fixing, without the spread.
    """

    fixings: int | Sequence[When] = field()
    coupon: Schedule
    protection_level: float
    call_level: Schedule | None = 1.0
    coupon_level: Schedule | None = None
    memory: bool = False
    strike: float = 1.0
    knock_in: str | Sequence[When] = "expiry"
    issuer_call: bool = False
    funding_spread: float | None = None
    fixes_at_expiry = True
    pays_at_fixings = True

    @property
    def risk(self) -> Risk:
        return super().risk._replace(size=self.quantity)

    def _check(self) -> None:
        super()._check()
        if self.coupon_level is None:
            self._set("coupon_level", 0.0 if self.call_level is None else self.call_level)
        self._schedule("coupon", 0, 1)
        for name in ("coupon_level", "call_level")[: 1 if self.call_level is None else 2]:
            self._schedule(name, 0, _MOST_LEVEL)
        self._number("protection_level", 0, _MOST_LEVEL)
        self._number("strike", 0, _MOST_LEVEL, above=True)
        for name in ("memory", "issuer_call"):
            self._flag(name)
        if isinstance(self.knock_in, Sequence | np.ndarray) and not isinstance(self.knock_in, str):
            self._set("knock_in", tuple(self.knock_in))
        else:
            one_of("knock_in (if it is not a list of times or dates)", self.knock_in, ("expiry", "daily"))
        if self.funding_spread is not None:
            self._number("funding_spread", -0.5, 0.5)
        elif self.current_rate != ():
            raise InputError("a note without a funding_spread has no current_rate")

    @property
    def stated_rates(self) -> list[float] | None:
        return None if self.funding_spread is None else super().stated_rates

    def _in_years(self, today: datetime.date | None) -> dict[str, Any]:
        found = super()._in_years(today)
        if self.knock_in != "expiry":
            found["knock_in"] = self.days(today, None if self.knock_in == "daily" else self.knock_in)
        return found

    def positions(self) -> list[Position]:
        """Its holder has sold the put that it may knock in."""
        put = Position(-self.quantity / self.strike, self.end, self.pay_time, -1, self.strike)
        return [put._replace(start=self.schedule[0], in_units=False, notional_share=self.strike)]

    @lazy
    def fixing_times(self) -> np.ndarray:
        return np.union1d(self.schedule, self._watched)

    @lazy
    def _watched(self) -> list[float]:
        """The days on which it may knock in: those to come, and past fixings. A fixing keeps its own time."""
        times = np.array([self.end] if self.knock_in == "expiry" else self.knock_in)
        places = self.schedule.searchsorted(times - SAME_TIME).clip(max=len(self.schedule) - 1)
        nearest = self.schedule[places]
        is_fixing = abs(nearest - times) <= SAME_TIME
        return np.where(is_fixing, nearest, times)[is_fixing | (times > -SAME_TIME)].tolist()

    @property
    def _has_unseen_looks(self) -> bool:
        return self.knock_in != "expiry" and len(self._watched) < len(self.knock_in)

    def terms(self, c: Script) -> None:
        principal = 1.0 if self.funding_spread is None else 0.0
        knocked: Any = Known(bool(self.knocked))
        for day in self._watched:
            knocked = knocked | (c.performance(day) < self.protection_level)
        schedules = (self.by_date(name, c.dates) for name in ("coupon", "coupon_level", "call_level"))
        missed = 0.0
        for before, date, coupon, coupon_level, call_level in zip(
            [c.start, *c.dates], c.dates, *schedules, strict=False
        ):
            performance, owed = c.performance(date), missed + coupon
            due = performance >= coupon_level if coupon_level else Known(True)
            c.pay(date, owed * due)
            missed = owed * ~due if self.memory else 0.0
            if self.funding_spread is not None:
                c.pay(date, -c.interest(before, date) - self.funding_spread * (date - before))
            called = Known(False) if call_level is None else performance >= call_level
            c.pay(date, principal * called)
            c.end(called)
            if self.issuer_call and date < c.expiry:
                c.issuer_may_end(date, principal)
        c.pay(c.expiry, principal - knocked * np.maximum(1 - c.performance(c.expiry) / self.strike, 0.0))


@dataclass(frozen=True, kw_only=True)
class ReverseConvertible(Autocallable):
    """A barrier reverse convertible.

    It is an `Autocallable` that is never called by itself, pays each coupon whatever the spot, and is watched
    daily.
    """

    call_level: Schedule | None = None
    knock_in: str | Sequence[When] = "daily"


@dataclass(frozen=True, kw_only=True)
class _Geared(Scheduled):
    """Forwards at each fixing, on `gearing` times the amount where they lose. A "put" sells at the strike."""

    strike: Schedule
    option: str = "call"
    gearing: float = 2.0
    fixes_at_start = False
    pays_at_fixings = accrues = True

    @property
    def risk(self) -> Risk:
        units, strike = self.quantity * len(self.dates) / 2, float(np.ravel(self.strike)[0])
        return super().risk._replace(size=units, strike=strike, in_units=not self.basket)

    def _check(self) -> None:
        super()._check()
        self._schedule("strike", 0, _MOST_LEVEL if self.basket else np.inf)
        one_of("option", self.option, ("call", "put"))
        self._number("gearing", 0, 100)

    def positions(self) -> list[Position]:
        """Each fixing is an option bought, and `gearing` of the opposite kind sold."""
        found, side, lag = [], SIDES[self.option], self.pay_time - self.end
        for date, strike in zip(self.dates, self.by_date("strike", self.dates), strict=True):
            gain = Position(self.quantity, date, date + lag, side, strike)
            found += [gain, gain._replace(amount=-self.gearing * self.quantity, side=-side, notional_share=0)]
        return found

    def gains_and_losses(self, c: Script) -> list[tuple[float, Any, Any]]:
        """Yield each fixing's time, the forward's gain (0 or more), and its geared loss (0 or less)."""
        side = 1.0 if self.option == "call" else -1.0
        strikes = zip(c.dates, self.by_date("strike", c.dates), strict=True)
        moves = [(date, side * (c.level(date) - strike)) for date, strike in strikes]
        return [(date, np.maximum(x, 0.0), self.gearing * np.minimum(x, 0.0)) for date, x in moves]


@dataclass(frozen=True, kw_only=True)
class Accumulator(_Geared):
    """Buys one unit at `strike` at each fixing, and `gearing` units if the spot is below it, settled in cash.

    It ends, with no purchase, at the first fixing at or above `barrier`. With `option="put"` it sells, and
    ends at or below the barrier.
    """

    barrier: Schedule

    def _check(self) -> None:
        super()._check()
        self._schedule("barrier", 0, _MOST_LEVEL if self.basket else np.inf)

    def terms(self, c: Script) -> None:
        for (date, gain, loss), barrier in zip(
            self.gains_and_losses(c), self.by_date("barrier", c.dates), strict=True
        ):
            c.end(c.level(date) >= barrier if self.option == "call" else c.level(date) <= barrier)
            c.pay(date, gain + loss)


@dataclass(frozen=True, kw_only=True)
class Tarf(_Geared):
    """A target redemption forward: pays spot - `strike` at each fixing, `gearing` times where that is a loss.

    It ends once its gains add up to `target`. By `last_gain`, the gain that reaches it is paid "capped" at
    the target, in "full", or not at all ("none"). With `option="put"` it pays strike - spot.
    """

    fixings: int | Sequence[When] = field()
    target: float
    last_gain: str = "capped"

    def _check(self) -> None:
        super()._check()
        self._number("target", 0, above=True)
        one_of("last_gain", self.last_gain, ("capped", "full", "none"))

    def terms(self, c: Script) -> None:
        room: Any = Known(self.target)
        for date, gain, loss in self.gains_and_losses(c):
            reached = gain >= room
            last = {"capped": room, "full": gain, "none": 0.0}[self.last_gain]
            c.pay(date, np.where(reached, last, gain) + loss)
            c.end(reached)
            room = room - gain
