"""Options and payments that a barrier knocks in or out."""

from __future__ import annotations

import datetime
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from simcal.errors import InputError, one_of
from simcal.scenarios.timeline import SAME_TIME
from simcal.trades.events import PER_DIGITAL, Risk
from simcal.trades.script import Script
from simcal.trades.seasoned import Knockable
from simcal.trades.supervisory import Position
from simcal.trades.trades import TRADING_DAYS
from simcal.trades.vanillas import Option

BARRIER_KINDS = ("down-and-out", "down-and-in", "up-and-out", "up-and-in", "double-out", "double-in")
_LONGEST_LOOK = 5.5 / 365  # the longest gap between two looks at a continuous barrier
_LEAST_LOOKS = 128  # at a continuous barrier, whose error falls as one over their number


@dataclass(frozen=True, kw_only=True)
class Watched(Knockable):
    """A trade with a barrier that is watched at its fixings and its expiry or, if `continuous`, all the time.

    `kind` is "down-and-out", "down-and-in", "up-and-out" or "up-and-in"; or "double-out" or "double-in", with
    `barrier` below and `upper_barrier` above. Touching counts. `knocked` says whether it was hit before day
    0, and must be stated if it was watched then and the trade is not rolled.
    """

    barrier: float
    kind: str
    upper_barrier: float | None = None
    continuous: bool = False
    fixes_at_start = False
    fixes_at_expiry = True
    reads_extremes = True

    def _check(self) -> None:
        super()._check()
        self._level("barrier")
        one_of("kind", self.kind, BARRIER_KINDS)
        self._flag("continuous")
        if self.kind.startswith("double") != (self.upper_barrier is not None):
            raise InputError("upper_barrier goes with the kinds 'double-out' and 'double-in', and only those")
        if self.upper_barrier is not None:
            self._level("upper_barrier")
            self._number("upper_barrier", self.barrier, above=True)

    def _usual_fixings(self, start: float, expiry: float, today: datetime.date | None) -> np.ndarray:
        if not self.continuous or expiry <= SAME_TIME:
            return super()._usual_fixings(start, expiry, today)
        first = max(start, 0.0)
        looks = np.linspace(first, expiry, max(_LEAST_LOOKS, round((expiry - first) * TRADING_DAYS)) + 1)
        return looks[looks > start] if self.basket else looks

    def _in_years(self, today: datetime.date | None) -> dict[str, Any]:
        found = super()._in_years(today)
        looks = np.array([found["start"], *found["fixings"], found["expiry"]]).clip(0)
        if self.continuous and np.diff(looks).max() > _LONGEST_LOOK:
            raise InputError(
                "a continuous barrier needs no `fixings`, or else ones that are at most 5 days apart"
            )
        return found

    def _dates(self) -> list[float]:
        """Past looks are left out unless `past_fixings` has them, since `knocked` says what they saw."""
        least = bool(self.basket) + (self.end < -SAME_TIME)
        told = len(self.past_fixings) > least * max(len(self.underlyings), 1)
        return [time for time in super()._dates() if told or time > -SAME_TIME or time == self.end]

    @property
    def _has_unseen_looks(self) -> bool:
        was_watched = self.continuous and float(self.start) < -SAME_TIME  # type: ignore[arg-type]
        return was_watched or len(self.dates) < len(super()._dates())

    @property
    def knocks_in(self) -> bool:
        return self.kind.endswith("in")

    def is_hit(self, low: Any, high: Any) -> Any:
        """Tell whether a level that ranged from `low` to `high` hit the barrier."""
        if self.kind.startswith("double"):
            return (low <= self.barrier) | (high >= self.upper_barrier)
        return high >= self.barrier if self.kind.startswith("up") else low <= self.barrier

    def hits(self, c: Script) -> Iterator[tuple[float, Any]]:
        """Yield each fixing, and the condition that the barrier is hit at it."""
        yield -np.inf, bool(self.knocked)  # too long ago for any payment to be due
        before = c.start if self.basket and c.start > -SAME_TIME else c.dates[0]
        for date in c.dates:
            between = self.continuous and before < date
            low, high = (c.reach(before, date, up) if between else c.level(date) for up in (False, True))
            yield date, self.is_hit(low, high)
            before = date


@dataclass(frozen=True, kw_only=True)
class Barrier(Option, Watched):
    """A European that a barrier knocks in or out: see `Watched` for the barrier's fields.

    A knock-out pays `rebate` when it is hit, and a knock-in at the expiry if it was never hit.
    """

    rebate: float = 0.0

    def _check(self) -> None:
        super()._check()
        self._number("rebate", 0)

    def positions(self) -> list[Position]:
        return [] if self.knocked and not self.knocks_in else super().positions()

    def terms(self, c: Script) -> None:
        # A knock-in is the European less the knock-out, so the two add up whatever the model.
        if self.knocks_in:
            c.pay_option(self.strike, self.option)
        for date, hit in self.hits(c):
            if self.rebate and not self.knocks_in:
                c.pay(date, self.rebate * hit)
            c.end(hit)
        c.pay_option(self.strike, self.option, -1.0 if self.knocks_in else 1.0)
        c.pay(c.expiry, self.rebate * self.knocks_in)


@dataclass(frozen=True, kw_only=True)
class Touch(Watched):
    """Pays 1 at the expiry if a barrier was hit (an "in" kind) or was not (an "out" kind).

    With `pay_at_hit`, an "in" kind pays when it is hit. See `Watched` for the barrier's fields.
    """

    pay_at_hit: bool = False
    in_foreign_currency = "units"

    @property
    def risk(self) -> Risk:
        return super().risk._replace(size=PER_DIGITAL * self.quantity)

    def _check(self) -> None:
        super()._check()
        self._flag("pay_at_hit")
        if self.pay_at_hit and not self.knocks_in:
            raise InputError("pay_at_hit needs a kind that knocks in")

    def positions(self) -> list[Position]:
        """It is a digital at each barrier, bought if it knocks in."""
        amount = 0 if self.knocked else self.quantity if self.knocks_in else -self.quantity
        sides = {1 if self.kind.startswith("up") else -1: self.barrier}
        sides |= {1: self.upper_barrier} if self.upper_barrier else {}
        digitals = (Position(amount, self.end, self.pay_time, *each) for each in sides.items())
        return [part for each in digitals for part in each.as_digital()]

    def terms(self, c: Script) -> None:
        late = self.knocks_in and not self.pay_at_hit
        c.pay(c.expiry, late)  # and is taken back below if there is no hit
        for date, hit in self.hits(c):
            if self.pay_at_hit:
                c.pay(date, hit)
            c.end(hit)
        c.pay(c.expiry, (not self.knocks_in) - late)
