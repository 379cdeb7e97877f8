"""Fixed, floating and total return legs, and the swaps that are made of them."""

from __future__ import annotations

import dataclasses
import datetime
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from simcal.errors import InputError, one_of
from simcal.market.calendars import DAY_COUNTS, year_fraction
from simcal.market.curves import currency_code
from simcal.market.dates import DAYS_PER_YEAR, calendar_dates
from simcal.scenarios.timeline import SAME_TIME
from simcal.trades.events import PER_SWAP_YEAR, Event, Risk
from simcal.trades.needs import Formula
from simcal.trades.supervisory import Position
from simcal.trades.trades import MAX_RATE, Schedule, Scheduled, When

FLOATING = ("term", "overnight")
EXCHANGES = ("none", "final", "both")
_MAX_LAG = 10  # days; a longer one would need a convexity adjustment
_SCHEDULES = "floating_fixings", "foreign_fixings"


class Cash(NamedTuple):
    """Known `amounts`, received at `times`."""

    currency: str | None
    times: np.ndarray
    amounts: np.ndarray


class Growth(NamedTuple):
    """Each period pays its amount times the growth of the `index` from its start to its end.

    A "term" index grows by 1 / P(start, end), an "overnight" one as the bank account, and an "equity" one as
    the underlying with its dividends reinvested. No period starts before day 0.
    """

    currency: str | None
    index_name: str
    starts: np.ndarray
    ends: np.ndarray
    times: np.ndarray
    amounts: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Legs(Scheduled):
    """What legs and swaps share. `quantity` is the notional, and `fixings` are the ends of the periods.

    Without `fixings`, periods are yearly. `amortisation` is each period's share of the notional. A "term"
    rate is that of the whole period, fixed at its start. An "overnight" rate is compounded, and the `spread`
    is not.

    A floating period that began before day 0 and is not yet paid needs its `current_rate`, without the
    spread: the term fixing, or the compounded overnight rate so far.

    Rates and spreads are decimals a year, and accrue by `day_count` (see `year_fraction`).
    """

    floating: str = "term"
    spread: Schedule = 0.0
    day_count: str = "ACT/365"
    amortisation: Schedule = 1.0
    current_rate: float | Sequence[float] = ()
    formula: ClassVar[Formula | None] = "legs"
    linear = True
    needs_vols = False
    on_underlying = False
    fixes_at_expiry = True

    def _check(self) -> None:
        super()._check()
        self._number("payment_lag_days", 0, _MAX_LAG)
        self._schedule("amortisation", 0, 100)
        if self.basket or (not self.on_underlying and (self.underlying or self.past_fixings)):
            kinds = "basket" if self.on_underlying else "underlying, basket or past_fixings"
            raise InputError(f"a {type(self).__name__} has no {kinds}")
        for field in dataclasses.fields(self):
            name, given = field.name, getattr(self, field.name)
            if given is None:
                continue
            if name.endswith(("fixed_rate", "spread", "current_rate")):
                self._schedule(name, -MAX_RATE, MAX_RATE)
            elif name.endswith("day_count"):
                self._set(name, one_of(name, str(given).upper(), DAY_COUNTS))
            elif name.endswith("floating"):
                one_of(name, given, FLOATING)
            elif name == "exchange":
                one_of(name, given, EXCHANGES)
            elif name in _SCHEDULES:
                self._set(name, self._with_periods(given).fixings)

    def _with_periods(self, fixings: Any) -> Legs:
        return Legs(self.id, expiry=self.expiry, start=self.start, fixings=fixings)

    def _usual_fixings(self, start: float, expiry: float, today: datetime.date | None) -> np.ndarray:
        # A few days over a whole number of years are leap days or a roll, and no stub.
        if abs(expiry - start - (count := round(expiry - start))) < 0.06 and count:
            return np.linspace(start, expiry, count + 1)[1:]
        return expiry - np.arange(np.ceil(expiry - start))[::-1]

    def _in_years(self, today: datetime.date | None) -> dict[str, Any]:
        found = super()._in_years(today)
        for name in _SCHEDULES:
            if (given := getattr(self, name, None)) is not None:
                found[name] = self._with_periods(given)._in_years(today)["fixings"]
        return found

    @property
    def needs_model(self) -> bool:
        return False

    @property
    def runs_off(self) -> bool:
        return not self.on_underlying

    @property
    def risk(self) -> Risk:
        size = PER_SWAP_YEAR * self.quantity * self.end if self.runs_off else self.quantity
        factor = "spot" if self.on_underlying else " ".join([type(self).__name__, *self._other_currencies()])
        return Risk(size, {factor: 1.0}, unhedged=0.0)

    @property
    def events(self) -> list[Event]:
        if not self.runs_off:
            return super(Scheduled, self).events
        # As a period begins its rate is fixed, and its part of the risk is gone.
        periods = itertools.pairwise(np.unique([self.start, *self._period_ends]).tolist())
        # Half of the risk is left on average. Beyond a year, one step counts ever less in the integrals.
        per_year = 2 / self.end / max(self.end, 1.0) if self.end > SAME_TIME else 0.0
        return [Event(a, min(per_year * (b - a), 1.0), linear=True) for a, b in periods if a > SAME_TIME]

    @property
    def _period_ends(self) -> np.ndarray:
        return np.concatenate([self.dates, *(getattr(self, name, None) or () for name in _SCHEDULES)])

    @property
    def payment_times(self) -> np.ndarray:
        """The start and the payments of all legs."""
        return np.append(self.schedule[0], self._period_ends + self.payment_lag_days / DAYS_PER_YEAR)

    def legs(self, today: datetime.date | None) -> list[Cash | Growth]:
        """Return what a dated trade still receives, for its whole quantity. `today` serves day counts."""
        raise NotImplementedError

    def returns(self, spot: float) -> list[Cash | Growth]:
        """Return the equity leg, if there is one, given the spot on day 0."""
        return []

    def resets(self) -> Iterator[tuple[str, str | None, np.ndarray, np.ndarray]]:
        """Describe each leg that resets: its past's field, its currency, its periods' starts and ends."""
        if isinstance(self, Swap) or getattr(self, "fixed_rate", 0) is None:
            yield "current_rate", self.currency, *self._periods(getattr(self, "floating_fixings", None))[:2]
        if isinstance(self, CrossCurrencySwap) and self.foreign_fixed_rate is None:
            yield "foreign_current_rate", self.foreign, *self._periods(self.foreign_fixings)[:2]
        if self.on_underlying:
            yield "past_fixings", self.currency, *self._periods()[:2]

    def _periods(self, fixings: Any = None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the starts, ends and shares of the notional, on a leg's fixings or else the trade's."""
        ends = (
            self.dates if fixings is None else [t for t in fixings if t < self.end - SAME_TIME] + [self.end]
        )
        starts = np.array([self.start, *ends[:-1]])
        shares = np.array(self.by_date("amortisation", self.dates))
        steps = np.array(self.dates[:-1])[np.diff(shares) != 0]
        if len(steps) and abs(steps[:, None] - starts).min(axis=1).max() > SAME_TIME:
            raise InputError("the notional may change only where the periods of both legs end")
        return starts, np.array(ends), shares[np.searchsorted(self.dates, starts + SAME_TIME)]

    def _rate_position(self, notional: float) -> Position:
        """Return a swap that pays a fixed rate on this notional, and amortises as the trade does."""
        periods = None if self.amortisation == 1 else self._periods()
        return Position(
            notional, self.end, self.pay_time, driver="rate", start=self.schedule[0], periods=periods
        )

    def _leg(
        self,
        today: datetime.date | None,
        notional: float,
        fixed: bool,
        prefix: str = "",
        fixings: Any = None,
        day_count: str | None = None,
    ) -> list[Cash | Growth]:
        """Return a fixed or floating leg, whose terms are the fields that start with `prefix`.

        With N the period's notional, a fixed period pays N x accrual x fixed rate, and a floating one pays
        N x (the index's growth - 1 + accrual x spread). An exchange pays back each fall in N.
        """
        periods, accruals = self._accruing(today, notional, prefix, fixings, day_count)
        rates = self.by_date(prefix + ("fixed_rate" if fixed else "spread"), periods.ends.tolist())
        found: list[Cash | Growth] = [
            Cash(periods.currency, periods.times, periods.amounts * (accruals * rates))
        ]
        found += self._exchanges(periods.currency, notional, fixings)
        return (
            found
            if fixed
            else found + growing(periods, *self._grown_so_far(today, periods, prefix, day_count))
        )

    def _accruing(
        self,
        today: datetime.date | None,
        notional: float,
        prefix: str = "",
        fixings: Any = None,
        day_count: str | None = None,
    ) -> tuple[Growth, np.ndarray]:
        """Return all of a leg's periods with their notionals, and their year fractions."""
        currency, index = (
            getattr(self, "foreign" if prefix else "currency"),
            getattr(self, prefix + "floating"),
        )
        starts, ends, shares = self._periods(fixings)
        paid = ends + self.payment_lag_days / DAYS_PER_YEAR
        accruals = _accruals(starts, ends, day_count or self.day_count, today)
        return Growth(currency, index, starts, ends, paid, notional * shares), accruals

    def _grown_so_far(
        self, today: datetime.date | None, periods: Growth, prefix: str = "", day_count: str | None = None
    ) -> tuple[slice, np.ndarray, np.ndarray]:
        """Return the unpaid floating periods that have begun, their known growth, and when that ends."""
        rates = np.atleast_1d(getattr(self, prefix + "current_rate"))
        begun = begun_periods(prefix + "current_rate", len(rates), periods.starts, periods.times)
        known = periods.ends[begun] if periods.index_name == "term" else np.minimum(periods.ends[begun], 0)
        accruals = _accruals(periods.starts[begun], known, day_count or self.day_count, today)
        return begun, 1 + rates * accruals, known.copy()

    def _exchanges(self, currency: str | None, notional: float, fixings: Any = None) -> list[Cash]:
        """Return one leg's exchanges of principal."""
        if (exchange := getattr(self, "exchange", "none")) == "none":
            return []
        starts, ends, shares = self._periods(fixings)
        paid, notionals = ends + self.payment_lag_days / DAYS_PER_YEAR, notional * shares
        lent = [Cash(currency, starts[:1], -notionals[:1])] * (exchange == "both")
        return [Cash(currency, paid, -np.diff(notionals, append=0)), *lent]

    def _one_leg(self, today: datetime.date | None, notional: float, prefix: str = "", **terms: Any) -> Any:
        """Fixed if it has a fixed rate, and floating otherwise."""
        fixed = getattr(self, prefix + "fixed_rate") is not None
        if fixed and (
            np.any(getattr(self, prefix + "spread")) or getattr(self, prefix + "current_rate") != ()
        ):
            raise InputError(f"a leg with a {prefix}fixed_rate has no {prefix}spread or {prefix}current_rate")
        return self._leg(today, notional, fixed, prefix, **terms)


def _accruals(
    starts: np.ndarray, ends: np.ndarray, day_count: str, today: datetime.date | None
) -> np.ndarray:
    """Return each period's year fraction under the day count."""
    if day_count in ("ACT/365", "ACT/360"):
        return (ends - starts) * DAYS_PER_YEAR / int(day_count[-3:])
    if today is None:
        raise InputError(f"the day count {day_count} needs calendar dates: give the market its `date`")
    periods = zip(calendar_dates(today, starts), calendar_dates(today, ends), strict=True)
    return np.array(list(itertools.starmap(year_fraction, ((*each, day_count) for each in periods))))


def begun_periods(name: str, given: int, starts: np.ndarray, paid: np.ndarray) -> slice:
    """Return the unpaid periods that began before day 0 and, if it has a figure, the one that begins then."""
    first, (before, due) = paid.searchsorted(SAME_TIME, "right"), starts.searchsorted([-SAME_TIME, SAME_TIME])
    if not before <= first + given <= due:
        raise InputError(
            f"it has {before - first} unpaid period(s) that began before day 0, but {given} in {name}"
        )
    return slice(first, first + given)


def growing(periods: Growth, begun: slice, so_far: np.ndarray, known: np.ndarray) -> list[Cash | Growth]:
    """Amount x (growth - 1) for each period, where those that have `begun` grew by `so_far` until `known`."""
    starts, grown = periods.starts.copy(), periods.amounts.copy()
    starts[begun], grown[begun] = known, grown[begun] * so_far
    open_ = (starts < periods.ends - SAME_TIME) & (periods.times > SAME_TIME)
    columns = (each[open_] for each in (starts, periods.ends, periods.times, grown))
    return [
        Cash(periods.currency, periods.times, grown * ~open_ - periods.amounts),
        Growth(periods.currency, periods.index_name, *columns),
    ]


@dataclass(frozen=True, kw_only=True)
class Leg(Legs):
    """A positive quantity receives `fixed_rate` or, without one, the floating rate plus `spread`.

    With `exchange="final"` it gets the notional back too, as a bond does. With "both" it also lends it.
    """

    fixed_rate: Schedule | None = None
    exchange: str = "none"

    def legs(self, today: datetime.date | None) -> list[Cash | Growth]:
        return self._one_leg(today, self.quantity)

    def positions(self) -> list[Position]:
        """Floating coupons gain from higher rates and a principal loses, so two legs add up to their swap."""
        floats, repays = self.fixed_rate is None, self.exchange != "none"
        rate = self._rate_position(self.quantity * (floats - repays))
        principal = rate._replace(amount=self.quantity * repays, driver="currency", foreign=self.currency)
        return [rate, principal._replace(notional_share=floats)]


@dataclass(frozen=True, kw_only=True)
class Swap(Legs):
    """A positive quantity pays `fixed_rate`, and receives the floating rate plus `spread`.

    The floating leg shares the fixed leg's `fixings` and `day_count`, unless it has its own.

    >>> Swap("s", expiry=10, fixings=10, fixed_rate=0.03, quantity=1e6, floating_fixings=40).needs_model
    False
    """

    fixed_rate: Schedule
    floating_fixings: int | Sequence[When] | None = None
    floating_day_count: str | None = None

    def legs(self, today: datetime.date | None) -> list[Cash | Growth]:
        floating = self._leg(today, self.quantity, False, "", self.floating_fixings, self.floating_day_count)
        return self._leg(today, -self.quantity, True) + floating

    def positions(self) -> list[Position] | None:
        return [self._rate_position(self.quantity)]


@dataclass(frozen=True, kw_only=True)
class CrossCurrencySwap(Legs):
    """A positive quantity pays a leg in `currency`, and receives one in `foreign` on quantity / `fx_rate`.

    A leg is fixed if it has a fixed rate, and floating otherwise. The foreign leg has the terms that start
    with `foreign_`, and shares the other's `fixings` and `day_count` unless it has its own. By `exchange`,
    notionals are exchanged at the start and the end ("both"), at the end alone ("final") or never ("none").
    """

    foreign: str
    fx_rate: float
    fixed_rate: Schedule | None = None
    foreign_fixed_rate: Schedule | None = None
    foreign_floating: str = "term"
    foreign_spread: Schedule = 0.0
    foreign_fixings: int | Sequence[When] | None = None
    foreign_day_count: str | None = None
    foreign_current_rate: float | Sequence[float] = ()
    exchange: str = "both"

    def _check(self) -> None:
        super()._check()
        self._number("fx_rate", 0, above=True)
        if currency_code("foreign", self.foreign) in (None, self.currency):
            raise InputError("foreign must be a currency other than the trade's own")

    def _other_currencies(self) -> tuple[str, ...]:
        return (self.foreign,)

    @property
    def runs_off(self) -> bool:
        return self.exchange == "none"

    def legs(self, today: datetime.date | None) -> list[Cash | Growth]:
        terms = {"fixings": self.foreign_fixings, "day_count": self.foreign_day_count}
        foreign = self._one_leg(today, self.quantity / self.fx_rate, "foreign_", **terms)
        return self._one_leg(today, -self.quantity) + foreign

    def principal(self) -> list[Cash]:
        """Return the exchanges of principal that are among the `legs`."""
        foreign = self._exchanges(self.foreign, self.quantity / self.fx_rate, self.foreign_fixings)
        return self._exchanges(self.currency, -self.quantity) + foreign

    def positions(self) -> list[Position]:
        """It is an FX contract, whatever its legs (CRE52.46)."""
        swap = self._rate_position(self.quantity / self.fx_rate)
        return [swap._replace(driver="currency", foreign=self.foreign, strike=self.fx_rate)]
