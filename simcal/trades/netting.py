"""Netting sets, their collateral terms, and credit and funding inputs."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from simcal.errors import InputError, number, one_of
from simcal.lazy import lazy
from simcal.market.bootstrap import MAX_HAZARD, hazard_curve, needs_date
from simcal.market.curves import Curve, Market, currency_code
from simcal.market.dates import DAYS_PER_YEAR


@dataclass(frozen=True, kw_only=True)
class Credit:
    """A default intensity per year (a number or a curve) and the share that is recovered.

    In place of `hazard`, `cds` maps maturities to par spreads, as `hazard_curve` takes them. A run finds
    their hazards with its own date and discount curve; outside a run the rate is 0.

    For wrong-way risk, a counterparty's hazard is proportional to the spot of `underlying` to the power
    `elasticity`, and that spot moves by the share `jump` at its default. The survival curve is kept.

    >>> round(float(Credit(hazard=0.02, recovery=0.4).survival(1.0)), 4)
    0.9802
    """

    hazard: float | Curve | None = None
    cds: Any = None
    recovery: float
    underlying: str | None = None
    elasticity: float = 0.0
    jump: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "elasticity", number("elasticity", self.elasticity, -20, 20))
        object.__setattr__(
            self, "jump", number("jump (-0.3 is a fall of 30%)", self.jump, -1, 10, above=True)
        )
        if not (self.underlying is None or isinstance(self.underlying, str)):
            raise InputError(f"a credit's underlying must be one name, not {self.underlying!r}")
        object.__setattr__(self, "recovery", number("recovery (0.4 is 40%)", self.recovery, 0, 1))
        if (self.hazard is None) == (self.cds is None):
            raise InputError("a Credit needs either a `hazard` rate or `cds` spreads")
        if hasattr(self.cds, "items"):
            object.__setattr__(self, "cds", tuple(self.cds.items()))
        if self.cds is None or not needs_date(self.cds):
            self.curve  # noqa: B018 (checks the input)

    @property
    def is_dependent(self) -> bool:
        """Whether the default depends on the market, which is wrong-way risk."""
        return bool(self.elasticity or self.jump)

    @lazy
    def curve(self) -> Curve:
        """The hazard rate by time."""
        if self.cds is None:
            return Curve.of("hazard (0.02 is 2% a year)", self.hazard, 0, MAX_HAZARD)
        return hazard_curve(self.cds, self.recovery)

    def on(self, market: Market) -> Credit:
        """With CDS spreads turned into hazard rates in this market."""
        if self.cds is None:
            return self
        return replace(self, hazard=hazard_curve(self.cds, self.recovery, market.rate, market.date), cds=None)

    def survival(self, time: ArrayLike) -> np.ndarray:
        """The probability of no default by `time`: exp(-the integral of the hazard rate)."""
        return np.exp(-self.curve.integral(time))


@dataclass(frozen=True, kw_only=True)
class Funding:
    """Spreads over the discount rate (numbers or curves) at which exposure is funded and cash is lent."""

    borrowing: float | Curve
    lending: float | Curve

    def __post_init__(self) -> None:
        self.curves()

    def curves(self) -> list[Curve]:
        return [Curve.of(f"{n} (0.01 is 1%)", getattr(self, n), -0.5, 0.5) for n in ("borrowing", "lending")]


@dataclass(frozen=True)
class VarMargin:
    """Initial margin that covers this `quantile` of a netting set's change over the margin period.

    Each side posts only what lies above `threshold`, which is in the collateral's currency.
    """

    quantile: float = 0.99
    threshold: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "quantile", number("quantile (0.99 is 99%)", self.quantile, 0.5, 0.999))
        object.__setattr__(self, "threshold", number("the initial margin's threshold", self.threshold, 0))


@dataclass(frozen=True, kw_only=True)
class Collateral:
    """A margin agreement in cash.

    The counterparty posts what it owes above `threshold`, and we post above `own_threshold` (the same unless
    given; infinite for a one-way agreement). Calls below `minimum_transfer` are skipped. We hold
    `independent_amount` on top (post it, if negative). After a default, collateral stops moving and the
    trades are closed out `margin_period_days` calendar days later. Cash flows due in between are "withheld",
    and so join the claim, or "paid". `balance` is the variation margin that we hold on day 0 (negative if
    posted), before that day's call. Without it, day 0's call has been met.

    `initial_margin`, a `VarMargin` or a `Simm`, is posted by both sides and is kept apart.

    These amounts and the cash are in `currency`, by default the base currency, and earn its overnight rate.
    """

    threshold: float = 0.0
    own_threshold: float | None = None
    minimum_transfer: float = 0.0
    independent_amount: float = 0.0
    margin_period_days: float = 14.0
    flows: str = "withheld"
    balance: float | None = None
    currency: str | None = None
    initial_margin: Any = None

    def __post_init__(self) -> None:
        if self.own_threshold is None:
            object.__setattr__(self, "own_threshold", self.threshold)
        for name in ("threshold", "own_threshold"):
            if getattr(self, name) != math.inf:
                number(name, getattr(self, name), 0)
        number("minimum_transfer", self.minimum_transfer, 0)
        number("independent_amount", self.independent_amount)
        if self.balance is not None:
            number("balance", self.balance)
        if self.margin_period_days != 0:
            number("margin_period_days (0, or else days and not years)", self.margin_period_days, 0.5, 366)
        currency_code("currency", self.currency)
        if not hasattr(self.initial_margin, "sensitivities") or isinstance(self.initial_margin, type):
            check_kind("initial_margin (if not a Simm)", self.initial_margin, VarMargin)
        if isinstance(self.initial_margin, VarMargin) and not self.margin_period_days:
            raise InputError("a VarMargin covers the margin period, so margin_period_days must be above 0")
        one_of("flows", self.flows, ("withheld", "paid"))

    def required(self, value: np.ndarray) -> np.ndarray:
        """The variation margin that we are due at a value V: V - clip(V, -own_threshold, threshold)."""
        return value - np.clip(value, -self.own_threshold, self.threshold)  # type: ignore[operator]


@dataclass(frozen=True)
class NettingSet:
    """The terms of the trades that name this `id`. CVA needs the `counterparty`'s credit."""

    id: str
    counterparty: Credit | None = None
    collateral: Collateral | None = None

    def __post_init__(self) -> None:
        check_kind(f"the counterparty of netting set {self.id!r}", self.counterparty, Credit)
        check_kind(f"the collateral of netting set {self.id!r}", self.collateral, Collateral)

    @property
    def initial_margin(self) -> Any:
        return self.collateral and self.collateral.initial_margin

    @property
    def margin_period(self) -> float:
        """In years."""
        return self.collateral.margin_period_days / DAYS_PER_YEAR if self.collateral else 0.0


def check_kind(name: str, value: object, kind: type) -> None:
    if not (value is None or isinstance(value, kind)):
        raise InputError(f"{name} must be a {kind.__name__}, not {value!r}")
