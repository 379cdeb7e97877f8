"""The trades that a vol surface prices, unless they are on a basket."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import numpy as np

from simcal.errors import InputError, number, one_of
from simcal.trades.events import PER_DIGITAL, PER_VARIANCE, UNHEDGED, Risk
from simcal.trades.script import Script, intrinsic
from simcal.trades.supervisory import SIDES, Position
from simcal.trades.trades import Scheduled, Trade

_OPTION_FACTORS = {"call": {"spot": 0.5, "gamma": 0.5}, "put": {"spot": -0.5, "gamma": 0.5}}


@dataclass(frozen=True, kw_only=True)
class Forward(Trade):
    """Pays spot - strike. On an FX rate it delivers the currencies, unless it is `cash_settled`.

    That changes no value, but a forward that delivers is exempt from SIMM.
    """

    strike: float
    cash_settled: bool = False
    needs_vols = False
    formula = "forward"
    in_foreign_currency = "converted"
    linear = True

    @property
    def risk(self) -> Risk:
        return Risk(self.quantity, {"spot": 1.0}, 0.0, self.strike, in_units=not self.basket)

    def positions(self) -> list[Position]:
        return [Position(self.quantity, self.end, self.pay_time, strike=self.strike)]

    def _check(self) -> None:
        self._number("strike", 0, 10 if self.basket else np.inf)
        self._flag("cash_settled")

    def terms(self, c: Script) -> None:
        c.pay(c.expiry, c.level(c.expiry) - self.strike)


@dataclass(frozen=True, kw_only=True)
class Option(Trade):
    """The fields that calls and puts share. `option` is "call" or "put"."""

    strike: float
    option: str
    exercise: str | None = None
    """A check, for files that have such a column."""
    style: ClassVar[str] = "european"

    def _check(self) -> None:
        super()._check()
        self._level("strike")
        one_of("option", self.option, ("call", "put"))
        if self.exercise not in (None, self.style):
            raise InputError(
                f"exercise is {self.exercise!r}, but this type's is {self.style!r}: "
                "early exercise has the types American and Bermudan"
            )

    @property
    def pays(self) -> tuple[float, float]:
        """Return how many Europeans and how many digitals at this strike make up the payoff of a unit."""
        return 1.0, 0.0

    @property
    def risk(self) -> Risk:
        return Risk(self.quantity, _OPTION_FACTORS[self.option], UNHEDGED, self.strike, not self.basket)

    def positions(self) -> list[Position]:
        return [Position(self.quantity, self.end, self.pay_time, SIDES[self.option], self.strike)]


@dataclass(frozen=True, kw_only=True)
class European(Option):
    """A call or a put.

    >>> European("hedge", expiry="2030-06-21", strike=95, option="put", quantity=-100).quantity
    -100.0
    """

    formula = "option"
    in_foreign_currency = "converted"

    def terms(self, c: Script) -> None:
        c.pay_option(self.strike, self.option)


@dataclass(frozen=True, kw_only=True)
class Digital(Option):
    """A digital option pays 1 a unit if it ends in the money: above `strike` for a call, below for a put."""

    formula = "digital"
    in_foreign_currency = "units"

    @property
    def pays(self) -> tuple[float, float]:
        return 0.0, 1.0

    def in_domestic_currency(self) -> Trade:
        return _AssetOrNothing(**{each.name: getattr(self, each.name) for each in fields(self) if each.init})

    @property
    def risk(self) -> Risk:
        return super().risk._replace(size=PER_DIGITAL * self.quantity, in_units=False)

    def positions(self) -> list[Position]:
        return super().positions()[0].as_digital()

    def terms(self, c: Script) -> None:
        c.pay(c.expiry, intrinsic(c.level(c.expiry), self.strike, self.option) > 0)


class _AssetOrNothing(Digital):
    """Pays the spot if the option ends in the money: on an FX rate, one unit of its foreign currency."""

    @property
    def pays(self) -> tuple[float, float]:
        return 1.0 if self.option == "call" else -1.0, self.strike


@dataclass(frozen=True, kw_only=True)
class Pricer(Trade):
    """A user's own vectorised pricer.

    `price(market)` gives the value of a unit on each path from a `Snapshot`, and `payoff(spot)` its payment.
    """

    price: Callable[[Any], Any]
    payoff: Callable[[np.ndarray], Any]
    formula = "pricer"
    may_be_quanto = False
    holds_function = True

    def _check(self) -> None:
        if not (callable(self.price) and callable(self.payoff)):
            raise InputError("price and payoff must be functions")
        if self.basket or self.composite:
            raise InputError("a Pricer has one underlying: for a basket or a composite, write a Contract")


@dataclass(frozen=True, kw_only=True)
class VarianceSwap(Scheduled):
    """Pays realised variance - strike^2, so `quantity` is the variance notional and `strike` a vol.

    Realised variance is the sum of squared log returns over the years from `start` to the last fixing or,
    given `periods_per_year` (such as 252), their mean times that. It counts up to `cap`^2, if that is given.
    """

    strike: float
    periods_per_year: float | None = None
    cap: float | None = None
    formula = "variance_swap"
    in_foreign_currency = "units"
    accrues = True

    def _check(self) -> None:
        super()._check()
        self._set("strike", number("strike (a vol: 0.2 is 20%)", self.strike, 0, 5))
        if self.periods_per_year is not None:
            self._number("periods_per_year", 0, above=True)
        if self.cap is not None:
            name = "cap (a vol above the strike: 2.5 times a strike of 0.2 is 0.5)"
            self._set("cap", number(name, self.cap, self.strike, 2, above=True))

    @property
    def needs_model(self) -> bool:
        return super().needs_model or self.cap is not None

    @property
    def risk(self) -> Risk:
        return super().risk._replace(size=PER_VARIANCE * self.quantity * self.strike**2 or np.nan)

    def positions(self) -> list[Position]:
        return [Position(self.quantity, self.end, self.pay_time, driver="variance")]

    def realised_variance(self, squares: Any) -> Any:
        """Return the realised variance, from the sum of squared log returns."""
        times = self.schedule
        length = (len(times) - 1) / self.periods_per_year if self.periods_per_year else times[-1] - times[0]
        return squares / length

    def terms(self, c: Script) -> None:
        levels = [c.level(time) for time in (c.start, *c.dates)]
        variance = self.realised_variance(sum(np.log(b / a) ** 2 for a, b in itertools.pairwise(levels)))
        c.pay(
            c.expiry, (variance if self.cap is None else np.minimum(variance, self.cap**2)) - self.strike**2
        )
