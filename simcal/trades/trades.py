"""What a trade is, and the trades that a vol surface prices."""

from __future__ import annotations

import dataclasses
import datetime
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np

from simcal.errors import InputError, floats, increasing, number, one_of, whole_number
from simcal.lazy import lazy
from simcal.market.dates import DAYS_PER_YEAR, as_date, years
from simcal.scenarios.timeline import MAX_HORIZON, SAME_TIME

When = float | datetime.date | str
State = tuple[Any, ...]
TRADING_DAYS = 252
MAX_FIXINGS = 20_000
DEFAULT_SET = "default"
_ANY_DAY = datetime.date(2000, 1, 1)


@dataclass(frozen=True, kw_only=True)
class Trade:
    """`quantity` units (negative if sold) of a contract on one underlying.

    Times are years from day 0, or dates. `underlying` may be left out where there is only one.

    A trade is a small machine. Its state, a tuple of arrays over paths, starts as `begin()`, takes in the
    spots on its `fixing_times` through `observe`, and yields a cash flow per unit at each of its `pay_times`
    through `settle`. The same code follows a scenario's paths and the inner simulations.
    """

    id: str = field(kw_only=False)
    expiry: When
    quantity: float = 1.0
    underlying: str | None = None
    netting_set: str = DEFAULT_SET
    needs_vols: ClassVar[bool] = True

    def __post_init__(self) -> None:
        try:
            for name in ("id", "netting_set"):
                if not (isinstance(text := getattr(self, name), str) and text.strip()):
                    raise InputError(f"{name} must be text, not {text!r}")
            self._number("quantity", -1e15, 1e15)
            if years("expiry", self.expiry, _ANY_DAY).ndim:
                raise InputError("expiry must be one time or date")
            self._check()
        except InputError as error:
            raise InputError(f"trade {self.id!r}: {error}") from None

    def _check(self) -> None:
        """Validate the fields of a subclass."""

    def _number(self, name: str, low: float = -math.inf, high: float = math.inf, above: bool = False) -> None:
        object.__setattr__(self, name, number(name, getattr(self, name), low, high, above=above))

    def dated(self, today: datetime.date | None) -> Self:
        """This trade with every time in years. The members below need that."""
        try:
            changes = self._in_years(today)
        except InputError as error:
            raise InputError(f"trade {self.id!r}: {error}") from None
        return dataclasses.replace(self, **changes)

    def _in_years(self, today: datetime.date | None) -> dict[str, Any]:
        expiry = years("expiry", self.expiry, today)
        return {"expiry": number("expiry (in years from day 0)", expiry, SAME_TIME, MAX_HORIZON, above=True)}

    @property
    def end(self) -> float:
        """The expiry in years."""
        return float(self.expiry)  # type: ignore[arg-type]

    @lazy
    def fixing_times(self) -> np.ndarray:
        return np.array([self.end])

    @lazy
    def pay_times(self) -> np.ndarray:
        return np.array([self.end])

    def begin(self) -> State:
        return ()

    def observe(self, state: State, first: int, spots: list[np.ndarray]) -> State:
        """Take in the spots of some fixings, from number `first` on."""
        return (spots[-1],)

    def settle(self, state: State, payment: int) -> tuple[State, Any]:
        return state, self.payout(state)

    def payout(self, state: State) -> Any:
        """The one payment of most trades."""
        raise NotImplementedError

    def value(self, state: State, seen: int, market: Any) -> Any:
        """The value of a unit after `seen` fixings, on the paths that need no inner simulation."""
        return 0.0


@dataclass(frozen=True, kw_only=True)
class Forward(Trade):
    """Pays spot - strike."""

    strike: float
    needs_vols: ClassVar[bool] = False

    def _check(self) -> None:
        self._number("strike", 0)

    def payout(self, state: State) -> Any:
        return state[0] - self.strike

    def value(self, state: State, seen: int, market: Any) -> Any:
        return market.discount(self.end) * (market.forward(self.end) - self.strike)


@dataclass(frozen=True, kw_only=True)
class Option(Trade):
    """The fields that calls and puts share. `option` is "call" or "put"."""

    strike: float
    option: str
    exercise: str = "european"

    def _check(self) -> None:
        super()._check()
        self._number("strike", 0, above=True)
        one_of("option", self.option, ("call", "put"))
        if self.exercise != "european":
            raise InputError(
                f"early exercise is not modelled: exercise must be 'european', not {self.exercise!r}"
            )

    def intrinsic(self, level: Any, strike: Any) -> Any:
        return np.maximum(level - strike if self.option == "call" else strike - level, 0)


@dataclass(frozen=True, kw_only=True)
class European(Option):
    """A call or a put.

    >>> European("hedge", expiry="2030-06-21", strike=95, option="put", quantity=-100).quantity
    -100.0
    """

    def payout(self, state: State) -> Any:
        return self.intrinsic(state[0], self.strike)

    def value(self, state: State, seen: int, market: Any) -> Any:
        return market.option(self.strike, self.end, self.option)


@dataclass(frozen=True, kw_only=True)
class Digital(Option):
    """Pays 1 if the option ends in the money."""

    def payout(self, state: State) -> Any:
        return 1.0 * (self.intrinsic(state[0], self.strike) > 0)

    def value(self, state: State, seen: int, market: Any) -> Any:
        return market.digital(self.strike, self.end, self.option)


@dataclass(frozen=True, kw_only=True)
class Pricer(Trade):
    """A user's own vectorised pricer.

    `price(market)` gives the value of a unit on each path from a `Snapshot`, and `payoff(spot)` its payment.
    """

    price: Callable[[Any], Any]
    payoff: Callable[[np.ndarray], Any]

    def _check(self) -> None:
        if not (callable(self.price) and callable(self.payoff)):
            raise InputError("price and payoff must be functions")

    def payout(self, state: State) -> Any:
        return self.payoff(state[0])

    def value(self, state: State, seen: int, market: Any) -> Any:
        return self.price(market)


@dataclass(frozen=True, kw_only=True)
class Scheduled(Trade):
    """A trade with fixings after `start`: a list, a number of equal periods up to the expiry, or else daily.

    Daily means weekdays if the expiry is a date, and otherwise 252 a year. A seasoned trade brings
    `past_fixings`: the spot at each fixing before day 0, oldest first, `start` included if the trade fixes
    there. A fixing on day 0 is the market's spot, unless the list holds it too.
    """

    start: When = 0.0
    fixings: int | Sequence[When] | None = None
    past_fixings: Sequence[float] = ()
    fixes_at_start: ClassVar[bool] = True
    fixes_at_expiry: ClassVar[bool] = False

    def _check(self) -> None:
        super()._check()
        if years("start", self.start, _ANY_DAY).ndim:
            raise InputError("start must be one time or date")
        if isinstance(self.fixings, Sequence | np.ndarray) and not isinstance(self.fixings, str):
            whole_number("the number of fixings", len(self.fixings), 1, MAX_FIXINGS)
            object.__setattr__(self, "fixings", tuple(self.fixings))
        elif self.fixings is not None:
            whole_number("fixings (if it is not a list of times or dates)", self.fixings, 1, MAX_FIXINGS)
        past = floats("past_fixings", self.past_fixings).ravel().tolist()
        object.__setattr__(
            self, "past_fixings", tuple(number("a past fixing", x, 0, above=True) for x in past)
        )

    def _in_years(self, today: datetime.date | None) -> dict[str, Any]:
        expiry = super()._in_years(today)["expiry"]
        start = number("start (in years from day 0)", years("start", self.start, today), -MAX_HORIZON)
        if start >= expiry:
            raise InputError(f"start ({self.start}) must be before the expiry ({self.expiry})")
        if isinstance(self.fixings, tuple):
            times = years("fixings", self.fixings, today)
            name, first = ("after start, ", start) if self.fixes_at_start else ("", -MAX_HORIZON)
            increasing(
                f"fixings (in years, {name}up to the expiry)", times, first, expiry + SAME_TIME, above=True
            )
        elif self.fixings is not None:
            times = np.linspace(start, expiry, self.fixings + 1)[1:]  # type: ignore[operator]
        else:
            times = _daily(start, expiry, today if np.asarray(self.expiry).dtype.kind in "MOU" else None)
        return {"expiry": expiry, "start": start, "fixings": tuple(np.minimum(times, expiry).tolist())}

    @lazy
    def fixing_times(self) -> np.ndarray:
        times: np.ndarray = np.array([self.start] * self.fixes_at_start + list(self.fixings))  # type: ignore[arg-type]
        return np.append(times[times < self.end - SAME_TIME], self.end) if self.fixes_at_expiry else times


def _daily(start: float, expiry: float, today: datetime.date | None) -> np.ndarray:
    per_year = DAYS_PER_YEAR if today else TRADING_DAYS
    days = np.arange(math.floor(start * per_year + 1e-6) + 1, math.ceil(expiry * per_year - 1e-6))
    if today:
        days = days[np.is_busday(np.datetime64(as_date(today)) + days)]
    return np.append(days / per_year, expiry)


@dataclass(frozen=True, kw_only=True)
class VarianceSwap(Scheduled):
    """Pays realised variance - strike^2, so `quantity` is the variance notional and `strike` a vol.

    Realised variance is the sum of squared log returns over the years from `start` to the last fixing or,
    given `periods_per_year` (such as 252), their mean times that.
    """

    strike: float
    periods_per_year: float | None = None

    def _check(self) -> None:
        super()._check()
        object.__setattr__(self, "strike", number("strike (a vol: 0.2 is 20%)", self.strike, 0, 5))
        if self.periods_per_year is not None:
            self._number("periods_per_year", 0, above=True)

    def begin(self) -> State:
        return 1.0, 0.0

    def observe(self, state: State, first: int, spots: list[np.ndarray]) -> State:
        last, squares = state
        for i, spot in enumerate(spots, first):
            last, squares = spot, squares + (np.log(spot / last) ** 2 if i else 0)
        return last, squares

    def payout(self, state: State) -> Any:
        times = self.fixing_times
        length = (len(times) - 1) / self.periods_per_year if self.periods_per_year else times[-1] - times[0]
        return state[1] / length - self.strike**2

    def value(self, state: State, seen: int, market: Any) -> Any:
        last, squares = state
        if len(ahead := self.fixing_times[seen:]):
            # Each squared return is its variance, which the log contract prices, plus its squared mean.
            begins = market.time if seen else float(ahead[0])
            variance = market.total_variance(ahead[-1]) - (0 if seen else market.total_variance(begins))
            drift = np.log(market.forward(ahead[-1]) / market.forward(begins)) - 0.5 * variance
            shares = np.diff(ahead, prepend=begins) / (ahead[-1] - begins)
            so_far = np.log(market.spot / last) if seen else 0.0
            means = so_far * (so_far + 2 * drift * shares[0]) + drift**2 * np.sum(shares**2)
            squares = squares + variance + means
        return market.discount(self.end) * self.payout((last, squares))
