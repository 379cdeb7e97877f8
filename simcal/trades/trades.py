"""What every trade has: its dates, its underlyings and its past fixings."""

from __future__ import annotations

import dataclasses
import datetime
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

import numpy as np

from simcal.errors import InputError, floats, increasing, number, one_of, whole_number
from simcal.lazy import lazy
from simcal.market.curves import Market, currency_code
from simcal.market.dates import DAYS_PER_YEAR, as_date, years
from simcal.scenarios.timeline import MAX_HORIZON, SAME_TIME
from simcal.trades.events import SPARSE_FIXINGS, Event, Risk
from simcal.trades.expressions import Known
from simcal.trades.needs import Formula, Needs, needs_of
from simcal.trades.script import Script
from simcal.trades.supervisory import Position

When = float | datetime.date | str
Schedule = float | Sequence[float]
"""One number for all of a trade's fixings, or one for each."""
TRADING_DAYS = 252
MAX_FIXINGS = 20_000
MAX_BASKET = 20
MAX_RATE = 0.999
DEFAULT_SET = "default"
BASKETS = ("worst", "best", "average")
_ANY_DAY = datetime.date(2000, 1, 1)


@dataclass(frozen=True, kw_only=True)
class Trade:
    """`quantity` units (negative if sold) of a contract. Times are years from day 0, or dates.

    `underlying` may be left out where there is only one. With a `basket`, it is a list of names, and the
    trade is on their "worst", "best" or "average" of spot / spot at `start`.

    A seasoned trade brings `past_fixings`: the spot at each fixing before day 0, oldest first, `start`
    included if the trade fixes there. With several underlyings, each fixing is a list in their order. A
    fixing on day 0 is the market's spot, unless the list holds it too.

    Each payment is made `payment_lag_days` calendar days late. We pay `premium` (or receive it, if negative)
    on `premium_date`. `mark` is the front office's day-0 value. Both are for the whole quantity.

    All its amounts are in `currency`: by default the one that its underlyings share, or else the base
    currency. In another currency than an underlying's it is a quanto, which pays the same numbers in that
    one. But a forward or European on an FX rate, in the rate's foreign currency, pays its usual payoff /
    spot. A `composite` is on its underlying's price in `currency`, and so are its strikes and past fixings.

    `id` names the trade in the results, and `netting_set` is the id of its `NettingSet`.
    """

    id: str = field(kw_only=False)
    expiry: When
    quantity: float = 1.0
    underlying: str | Sequence[str] | None = None
    netting_set: str = DEFAULT_SET
    basket: str | None = None
    start: When = 0.0
    past_fixings: Sequence[float] = ()
    payment_lag_days: float = 0.0
    premium: float = 0.0
    premium_date: When | None = None
    mark: float | None = None
    currency: str | None = None
    composite: bool = False
    on_underlying: ClassVar[bool] = True
    """False for a trade on rates alone."""
    needs_vols: ClassVar[bool] = True
    formula: ClassVar[Formula | None] = None
    """The formula that values it from a node's curves and vols, if there is one."""
    holds_function: ClassVar[bool] = False
    """Whether one of its fields is a user's function."""
    has_no_terms: ClassVar[bool] = False
    """Whether only a host can value it."""
    names_its_underlyings: ClassVar[bool] = False
    """Whether its terms read several underlyings by name, and so need no `basket`."""
    may_be_quanto: ClassVar[bool] = True
    in_foreign_currency: ClassVar[Literal["converted", "units", "refused"]] = "refused"
    """On an FX rate, and booked in its foreign currency: its payoff is converted at the fixing, or it is a
    number of units that any currency can pay."""
    linear: ClassVar[bool] = False
    """Whether it has no optionality."""
    exercisable: ClassVar[bool] = False
    """Whether it is an option that its holder may exercise early."""
    reads_extremes: ClassVar[bool] = False
    """Whether its fixings before the expiry count only through their lowest or their highest."""

    def __post_init__(self) -> None:
        try:
            for name in ("id", "netting_set"):
                if not (isinstance(text := getattr(self, name), str) and text.strip()):
                    raise InputError(f"{name} must be text, not {text!r}")
            self._number("quantity", -1e15, 1e15)
            self._number("payment_lag_days", 0, 366)
            self._number("premium")
            currency_code("currency", self.currency)
            if self.mark is not None:
                self._number("mark")
            if self.premium and self.premium_date is None:
                raise InputError("a premium needs its premium_date")
            for name in ("expiry", "start", "premium_date"):
                when = getattr(self, name)
                if type(when) is not float and when is not None and years(name, when, _ANY_DAY).ndim:
                    raise InputError(f"{name} must be one time or date")
            self._check_underlyings()
            self._check()
        except InputError as error:
            raise InputError(f"trade {self.id!r}: {error}") from None

    def _check_underlyings(self) -> None:
        if not (self.underlying is None or isinstance(self.underlying, str)):
            names = tuple(self.underlying) if np.ndim(self.underlying) == 1 else ()
            if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
                raise InputError(
                    f"underlying must be a name or a list of different names, not {self.underlying!r}"
                )
            whole_number("the number of underlyings", len(names), 1, MAX_BASKET)
            self._set("underlying", names if len(names) > 1 else names[0])
        # A run adds the FX rates to a composite's underlyings, and puts their powers in place of the flag.
        if not isinstance(self.composite, tuple):
            self._flag("composite")
            if self.composite and (self.basket or not self.on_underlying):
                raise InputError("a composite is on one underlying, with no basket")
        if self.basket or (len(self.underlyings) > 1 and not (self.names_its_underlyings or self.composite)):
            one_of("basket", self.basket, BASKETS)
        past: Any = self.past_fixings
        if isinstance(past, Mapping):
            past = floats("past_fixings", [past[one_of("each name", n, past)] for n in self.underlyings]).T
        if type(past) is not tuple or past:
            spots = floats("past_fixings", past).ravel().tolist()
            self._set("past_fixings", tuple(number("a past fixing", x, 0, above=True) for x in spots))

    def _check(self) -> None:
        """Validate the fields of a subclass."""

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _number(self, name: str, low: float = -math.inf, high: float = math.inf, above: bool = False) -> None:
        self._set(name, number(name, getattr(self, name), low, high, above=above))

    def _flag(self, name: str) -> None:
        self._set(name, bool(one_of(name, getattr(self, name), (True, False))))

    def _level(self, name: str) -> None:
        """Check a strike or a barrier, which is a price or, on a basket, a share."""
        self._number(name, 0, above=True)
        if self.basket and getattr(self, name) > 10:
            raise InputError(
                f"on a basket, {name} is a share of the start (1 is 100%), not {getattr(self, name):g}"
            )

    def dated(self, today: datetime.date | None) -> Self:
        """Return this trade with every time in years. The members below need that."""
        try:
            changes = self._in_years(today)
        except InputError as error:
            raise InputError(f"trade {self.id!r}: {error}") from None
        same = all(
            type(old := getattr(self, name)) is type(new) and old == new for name, new in changes.items()
        )
        return self if same else dataclasses.replace(self, **changes)

    def _years(self, name: str, today: datetime.date | None, low: float, above: bool = False) -> float:
        given = getattr(self, name)
        when = given if type(given) is float else years(name, given, today)
        if name == "expiry" and isinstance(given, datetime.date) and when <= low:
            raise InputError(
                f"its expiry, {given}, is not after day 0, {today}: take it out, or roll it with past fixings"
            )
        return number(f"{name} (in years from day 0)", when, low, MAX_HORIZON, above=above)

    def _in_years(self, today: datetime.date | None) -> dict[str, Any]:
        # A trade stays in the book until its last payment is made.
        times = {
            "expiry": self._years("expiry", today, SAME_TIME - self.payment_lag_days / DAYS_PER_YEAR, True)
        }
        times["start"] = self._years("start", today, -MAX_HORIZON)
        if times["start"] >= times["expiry"] and (self.basket or isinstance(self, Scheduled)):
            raise InputError(f"start ({self.start}) must be before the expiry ({self.expiry})")
        if self.premium_date is not None:
            times["premium_date"] = self._years("premium_date", today, -MAX_HORIZON)
        return times

    @property
    def underlyings(self) -> tuple[str, ...]:
        """Their names. There is none if the trade is on the only underlying there is."""
        return (self.underlying,) if isinstance(self.underlying, str) else tuple(self.underlying or ())

    @property
    def needs_model(self) -> bool:
        """Whether it is valued as a contract, since no surface gives its price."""
        expired = type(self.expiry) is float and self.expiry <= SAME_TIME
        return not self.formula or self.basket is not None or expired or bool(self.composite)

    @lazy
    def needs(self) -> Needs:
        """What a run must provide to value this trade."""
        return needs_of(
            None if self.needs_model else self.formula,
            self.needs_vols,
            bool(self.currency),
            self._other_currencies(),
            self.holds_function or not type(self).__module__.startswith("simcal."),
            bool(self.premium),
        )

    def _other_currencies(self) -> tuple[str, ...]:
        return ()

    @property
    def risk(self) -> Risk:
        """Its rough size, and which other trades hedge it: by default, those of its own type."""
        return Risk(math.nan, {type(self).__name__: math.sqrt(0.5)})

    @property
    def events(self) -> list[Event]:
        """The times to come at which its risk changes at once, and by about how much."""
        return [Event(self.end, 1.0, True, self.linear)] if self.end > SAME_TIME else []

    @property
    def runs_off(self) -> bool:
        """Whether its risk steps down at each payment, so that little is left when it ends."""
        return False

    def positions(self) -> list[Position] | None:
        """Return the plain parts that SA-CCR sees in it, or None if its terms do not tell."""
        return None

    @property
    def payment_times(self) -> np.ndarray:
        """The times of its scheduled payments. An exercise or a rebate may come at any fixing besides."""
        return np.array([self.pay_time])

    @property
    def exercisable_from(self) -> float:
        """The time from which its holder may exercise it at any moment, and not only at its fixings."""
        return math.inf

    def with_ex_dates(self, ex_dates: Sequence[float]) -> Self:
        """Return it with any fixings that the cash dividends of its underlyings call for."""
        return self

    def reinvestment_times(self, market: Market) -> np.ndarray | None:
        """Return the times at which it needs its underlying's spot to reinvest dividends, if it does."""
        return None

    @property
    def end(self) -> float:
        """The expiry in years."""
        return float(self.expiry)  # type: ignore[arg-type]

    @property
    def pay_time(self) -> float:
        """The time of the contract's last payment."""
        return self.end + self.payment_lag_days / DAYS_PER_YEAR

    @property
    def premium_time(self) -> float:
        """When the premium is due, or 0 if there is none."""
        return float(self.premium_date) if self.premium else 0.0  # type: ignore[arg-type]

    @lazy
    def schedule(self) -> np.ndarray:
        """The fixings that `past_fixings` stand for."""
        return np.array([self.start] * bool(self.basket) + [self.end])

    @lazy
    def fixing_times(self) -> np.ndarray:
        """Every time at which the trade looks at a spot."""
        return self.schedule

    def days(self, today: datetime.date | None, fixings: Any = None) -> tuple[float, ...]:
        """Return `fixings` in years or, without any, every trading day of the trade's life."""
        life = {"start": self.start, "expiry": self.expiry, "payment_lag_days": self.payment_lag_days}
        return Scheduled(self.id, fixings=fixings, **life)._in_years(today)["fixings"]  # type: ignore[arg-type]

    def check_past(self) -> None:
        """Refuse a dated trade that leaves open what happened between its past fixings."""

    def known_fixings(self, spots: Sequence[float]) -> dict[tuple[int, float], Any]:
        """Return the fixings up to day 0, by (the underlying's position, time).

        `spots` are those of day 0.
        """
        count, times = len(spots), self.schedule
        before, due = times.searchsorted([-SAME_TIME, SAME_TIME])
        if len(self.past_fixings) % count or not before <= len(self.past_fixings) // count <= due:
            each = f" for each of {count} underlyings" * (count > 1)
            raise InputError(
                f"it has {before} fixings before day 0{each}, "
                f"but its past_fixings has {len(self.past_fixings)}"
            )
        today = self.fixing_times[abs(self.fixing_times) <= SAME_TIME].tolist()
        rows = dict.fromkeys(today, np.array(spots, float))
        rows |= zip(times.tolist(), np.reshape(self.past_fixings, (-1, count)), strict=False)
        return {(asset, time): Known(spot) for time, row in rows.items() for asset, spot in enumerate(row)}

    @property
    def stated_rates(self) -> list[float] | None:
        """The past fixings of the floating periods in its `terms`, or None if it can have none."""
        return None

    def as_quanto(self, market: Market, today: datetime.date | None) -> Trade:
        """Return it as it is valued where it pays in another currency than its underlying's `market`."""
        return self

    def in_domestic_currency(self) -> Trade:
        """Return, for a trade that settles in its FX rate's foreign currency, one that pays spot x that."""
        return self

    def terms(self, c: Script) -> None:
        """Write what a unit pays, in the contract language."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Scheduled(Trade):
    """A trade with `fixings` after `start`: a list, a number of equal periods to the expiry, or daily.

    Daily means weekdays if the expiry is a date, or else 252 a year.
    """

    fixings: int | Sequence[When] | None = None
    fixes_at_start: ClassVar[bool] = True
    fixes_at_expiry: ClassVar[bool] = False
    pays_at_fixings: ClassVar[bool] = False
    accrues: ClassVar[bool] = False
    """Whether each fixing settles only its own part of the risk, as in an average."""
    restrikes: ClassVar[bool] = False
    """Whether each fixing sets a new strike."""

    def _check(self) -> None:
        super()._check()
        if isinstance(self.fixings, Sequence | np.ndarray) and not isinstance(self.fixings, str):
            whole_number("the number of fixings", len(self.fixings), 1, MAX_FIXINGS)
            self._set("fixings", tuple(self.fixings))
        elif self.fixings is not None:
            whole_number("fixings (if it is not a list of times or dates)", self.fixings, 1, MAX_FIXINGS)

    def _schedule(self, name: str, low: float, high: float = math.inf) -> None:
        given = getattr(self, name)
        if np.ndim(given) == 1:
            self._set(name, tuple(number(f"each {name}", x, low, high) for x in list(given)))
        else:
            self._number(name, low, high)

    def by_date(self, name: str, dates: Sequence[float]) -> list[Any]:
        """Return a field that is a `Schedule`, with one entry for each date."""
        given = getattr(self, name)
        if isinstance(given, tuple) and len(given) not in (1, len(dates)):
            raise InputError(f"{name} has {len(given)} numbers, but there are {len(dates)} fixings")
        return np.broadcast_to(given, len(dates)).tolist()

    def _in_years(self, today: datetime.date | None) -> dict[str, Any]:
        found = super()._in_years(today)
        start, expiry = found["start"], found["expiry"]
        if isinstance(self.fixings, tuple):
            times = years("fixings", self.fixings, today)
            name, first = ("after start, ", start) if self._fixes_at_start else ("", -MAX_HORIZON)
            increasing(
                f"fixings (in years, {name}up to the expiry)", times, first, expiry + SAME_TIME, above=True
            )
        elif self.fixings is not None:
            times = np.linspace(start, expiry, self.fixings + 1)[1:]  # type: ignore[operator]
        else:
            times = self._usual_fixings(start, expiry, today)
        return found | {"fixings": tuple(np.minimum(times, expiry).tolist())}

    def _usual_fixings(self, start: float, expiry: float, today: datetime.date | None) -> np.ndarray:
        return daily(start, expiry, today if np.asarray(self.expiry).dtype.kind in "MOU" else None)

    @property
    def _fixes_at_start(self) -> bool:
        return self.fixes_at_start or self.basket is not None

    @lazy
    def dates(self) -> list[float]:
        """The fixings without the start."""
        return self._dates()

    def _dates(self) -> list[float]:
        times: list[Any] = list(self.fixings)  # type: ignore[arg-type]
        return [t for t in times if t < self.end - SAME_TIME] + [self.end] if self.fixes_at_expiry else times

    @lazy
    def schedule(self) -> np.ndarray:
        return np.array([self.start] * self._fixes_at_start + self.dates)

    @property
    def events(self) -> list[Event]:
        times = self.schedule
        gaps = np.diff(times, prepend=-np.inf, append=np.inf)
        sparse = times[(np.minimum(gaps[:-1], gaps[1:]) >= SPARSE_FIXINGS) & (times > SAME_TIME)]
        # A trade that accrues has half of its parts left, on average.
        share = min(2 / len(times), 1.0) if self.accrues else 1.0
        fixings = [
            Event(time, share, restrikes=self.restrikes) for time in sparse[sparse < self.end].tolist()
        ]
        return super().events + fixings

    @property
    def payment_times(self) -> np.ndarray:
        return np.append(
            (self.schedule + (self.pay_time - self.end)) if self.pays_at_fixings else (), self.pay_time
        )


def daily(start: float, expiry: float, today: datetime.date | None) -> np.ndarray:
    """Return the times after `start` up to `expiry`: weekdays if `today` is known, or else 252 a year."""
    per_year = DAYS_PER_YEAR if today else TRADING_DAYS
    days = np.arange(math.floor(start * per_year + 1e-6) + 1, math.ceil(expiry * per_year - 1e-6))
    if today:
        days = days[np.is_busday(np.datetime64(as_date(today)) + days)]
    return np.append(days / per_year, expiry)
