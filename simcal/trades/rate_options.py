"""Caps, floors and swaptions. They share the periods and day counts of legs and swaps."""

from __future__ import annotations

import datetime
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from simcal.errors import InputError, increasing, one_of, whole_number
from simcal.market.dates import years
from simcal.scenarios.timeline import MAX_HORIZON, SAME_TIME
from simcal.trades.events import PER_SWAP_YEAR, Event, Risk
from simcal.trades.swaps import Growth, Legs, Swap
from simcal.trades.trades import MAX_RATE, Schedule, When

_SIDES = {"payer": 1, "receiver": -1}
_STYLES = ("european", "bermudan")
_MAX_EXERCISES = 400  # each keeps a table of every later payment


@dataclass(frozen=True, kw_only=True)
class Cap(Legs):
    """Each period pays notional x accrual x max(floating rate + `spread` - `strike`, 0).

    Every period counts, also one that fixes on day 0. To leave the first out, give a later `start`.

    >>> Cap("cap", start=0.25, expiry=5, fixings=19, strike=0.04, quantity=1e6).needs_model
    False
    """

    strike: Schedule
    formula = "caplets"
    linear = False
    side: ClassVar[int] = 1
    """1 if it gains from higher rates, and -1 if from lower ones."""

    def _check(self) -> None:
        super()._check()
        self._schedule("strike", -MAX_RATE, MAX_RATE)

    @property
    def risk(self) -> Risk:
        return _option_risk(self.side * self.quantity, self.end)

    def resets(self) -> Iterator[tuple[str, str | None, np.ndarray, np.ndarray]]:
        yield "current_rate", self.currency, *self._periods()[:2]

    def caplets(self, today: datetime.date | None) -> tuple[Growth, np.ndarray]:
        """Return the unpaid periods, and for each the growth of its index beyond which it pays.

        What a period has grown by day 0 is folded into both. If that is all, it starts and ends on day 0.
        """
        periods, accruals = self._accruing(today, self.quantity)
        begun, so_far, known = self._grown_so_far(today, periods)
        margins = np.subtract(self.by_date("strike", self.dates), self.by_date("spread", self.dates))
        strikes, starts, ends = 1 + accruals * margins, periods.starts, periods.ends
        strikes[begun] /= so_far
        periods.amounts[begun] *= so_far
        starts[begun], ends[begun] = 0.0, np.where(known < ends[begun] - SAME_TIME, ends[begun], 0.0)
        due = periods.times > SAME_TIME
        return Growth(*periods[:2], *(each[due] for each in periods[2:])), strikes[due]


@dataclass(frozen=True, kw_only=True)
class Floor(Cap):
    """Each period pays notional x accrual x max(`strike` - floating rate - `spread`, 0), as for a `Cap`."""

    side = -1


@dataclass(frozen=True, kw_only=True)
class Swaption(Swap):
    """The right to enter the `Swap` with these terms, which runs from `start` to `expiry`.

    The holder of a "payer" `option` pays `fixed_rate`, and that of a "receiver" receives it. `exercise` is
    "european" for the swap's start, "bermudan" for the start of each fixed period, or a list of times or
    dates. Exercise enters the periods that have not begun. If it is `cash_settled`, it pays their value.

    >>> Swaption("5y5y", start=5, expiry=10, fixed_rate=0.03, option="payer").dated(None).exercise_times
    array([5.])
    """

    option: str
    exercise: str | Sequence[When] = "european"
    cash_settled: bool = False
    formula = "swaption"
    linear = False

    def _check(self) -> None:
        super()._check()
        one_of("option", self.option, _SIDES)
        self._flag("cash_settled")
        if isinstance(self.exercise, Sequence | np.ndarray) and not isinstance(self.exercise, str):
            self._set("exercise", tuple(self.exercise))
        else:
            one_of("exercise (if it is not a list of times or dates)", self.exercise, _STYLES)
        if self.current_rate != ():
            raise InputError("a swaption has no current_rate, since it enters no period that has begun")

    def _in_years(self, today: datetime.date | None) -> dict[str, Any]:
        found = super()._in_years(today)
        times = self._all_exercise_times(found["start"], found["fixings"], found["expiry"], today)
        if times[-1] <= SAME_TIME:
            raise InputError(
                "it has no exercise after day 0. Its `start` and `expiry` are those of its swap. If it was "
                "exercised, book that Swap in its place, and if it has lapsed, leave it out"
            )
        whole_number("the number of exercise dates", len(times), 1, _MAX_EXERCISES)
        return found | ({} if isinstance(self.exercise, str) else {"exercise": tuple(times.tolist())})

    def _all_exercise_times(
        self, start: float, ends: Sequence[float], expiry: float, today: datetime.date | None
    ) -> np.ndarray:
        starts = np.array([start, *(end for end in ends if end < expiry - SAME_TIME)])
        if isinstance(self.exercise, str):
            return starts if self.exercise == "bermudan" else starts[:1]
        times = years("exercise", self.exercise, today)
        name = "exercise (in years, up to the start of the last fixed period)"
        increasing(name, times, -MAX_HORIZON, starts[-1] + SAME_TIME)
        return times

    @property
    def side(self) -> int:
        """1 if it gains from higher rates, and -1 if from lower ones."""
        return _SIDES[self.option]

    @property
    def exercise_times(self) -> np.ndarray:
        """The times of the rights that are left."""
        times = self._all_exercise_times(self.schedule[0], self.dates, self.end, None)
        return times[times > SAME_TIME]

    def swap_from(self, time: float) -> Swap:
        """Return the swap that the holder of a dated unit gets by exercise at `time`."""
        (starts, ends, _), (floating_starts, floating_ends, _) = map(
            self._periods, (None, self.floating_fixings)
        )
        first = starts.searchsorted(time - SAME_TIME)
        floating = abs(floating_starts - starts[first]).argmin()
        if abs(floating_starts[floating] - starts[first]) > SAME_TIME:
            raise InputError(f"no floating period starts with its fixed one at {starts[first]:g} years")
        shared = ("currency", "floating", "day_count", "floating_day_count", "payment_lag_days")
        return Swap(
            self.id,
            quantity=self.side,
            start=float(starts[first]),
            expiry=self.end,
            fixings=ends[first:].tolist(),
            floating_fixings=floating_ends[floating:].tolist(),
            fixed_rate=self.by_date("fixed_rate", self.dates)[first:],
            amortisation=self.by_date("amortisation", self.dates)[first:],
            spread=self.by_date("spread", floating_ends.tolist())[floating:],
            **{name: getattr(self, name) for name in shared},
        )

    def has_lapsed(self, today: datetime.date | None) -> bool:
        """Tell whether its last exercise is over by day 0."""
        found = super()._in_years(today)
        return bool(
            self._all_exercise_times(found["start"], found["fixings"], found["expiry"], today)[-1]
            <= SAME_TIME
        )

    def resets(self) -> Iterator[tuple[str, str | None, np.ndarray, np.ndarray]]:
        return iter(())

    def positions(self) -> None:
        return None

    @property
    def runs_off(self) -> bool:
        return not self.cash_settled

    @property
    def pay_time(self) -> float:
        return float(self.exercise_times[-1]) if self.cash_settled else super().pay_time

    @property
    def payment_times(self) -> np.ndarray:
        return self.exercise_times if self.cash_settled else super().payment_times

    @property
    def risk(self) -> Risk:
        return _option_risk(self.side * self.quantity, self.end)

    @property
    def events(self) -> list[Event]:
        times = self.exercise_times.tolist()
        rights = [Event(time, 1 / len(times), self.cash_settled and time == times[-1]) for time in times]
        return rights if self.cash_settled else rights + super().events


def _option_risk(notional: float, years: float) -> Risk:
    """Return the risk of an option on rates, which moves about half as much as a swap."""
    return Risk(PER_SWAP_YEAR * notional * years / 2, {Swap.__name__: 1.0})
