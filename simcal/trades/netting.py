"""Netting sets, their counterparties and collateral terms, and credit and funding inputs."""

from __future__ import annotations

import datetime
import math
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from simcal.errors import InputError, number, one_of
from simcal.lazy import lazy
from simcal.market.bootstrap import MAX_HAZARD, hazard_curve, needs_date
from simcal.market.curves import Curve, Market, currency_code
from simcal.market.dates import DAYS_PER_YEAR, as_date, tenor, years
from simcal.trades.limits import checked_limits

MAX_LEVELS = 20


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
        """Return this credit with its CDS spreads turned into hazard rates in a market."""
        if self.cds is None:
            return self
        return replace(self, hazard=hazard_curve(self.cds, self.recovery, market.rate, market.date), cds=None)

    def survival(self, time: ArrayLike) -> np.ndarray:
        """Return the probability of no default by `time`: exp(-the integral of the hazard rate)."""
        return np.exp(-self.curve.integral(time))


@dataclass(frozen=True, kw_only=True)
class Funding:
    """Spreads over the discount rate (numbers or curves) at which exposure is funded and cash is lent.

    `borrowing` applies to positive exposure, and `lending` to negative. Both are decimals a year.
    """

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

    What the counterparty posts counts at 1 - `haircut` of its worth, so it posts more. We pay `spread` over
    the overnight rate on what we hold, which gives ColVA. `own_haircut` and `own_spread` are those of what we
    post, and the same unless given.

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
    haircut: float = 0.0
    own_haircut: float | None = None
    spread: float = 0.0
    own_spread: float | None = None

    def __post_init__(self) -> None:
        for name in ("threshold", "haircut", "spread"):
            if getattr(self, f"own_{name}") is None:
                object.__setattr__(self, f"own_{name}", getattr(self, name))
        for side in ("", "own_"):
            number(f"{side}haircut (0.02 is 2%)", getattr(self, f"{side}haircut"), 0, 0.9)
            number(f"{side}spread (0.001 is 10 bp)", getattr(self, f"{side}spread"), -0.1, 0.1)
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

    @property
    def leaves_value(self) -> bool:
        """Whether exposure depends on the value itself, and not only on its change until the close-out."""
        return bool(self.threshold or self.own_threshold or self.haircut or self.own_haircut)

    def required(self, value: np.ndarray) -> np.ndarray:
        """Return the variation margin due to us at a value V: V - clip(V, -own_threshold, threshold)."""
        return value - np.clip(value, -self.own_threshold, self.threshold)  # type: ignore[operator]


@dataclass(frozen=True)
class Counterparty:
    """A firm that holds netting sets, or the `parent` of such firms. Its exposure is the sum of them all.

    `limits` maps tenors to the highest PFE that is allowed from the tenor before up to that one. `credit`
    gives its own netting sets their CVA.

    A firm without a parent heads a group, whose netting sets share one threshold of initial margin. With
    `shares_threshold=False` on that firm, each set has its threshold to itself.

    >>> group = Counterparty("Group", limits={"1Y": 5e6, "5Y": 2e6})
    >>> [each.name for each in Counterparty("Bank", parent=group).lineage]
    ['Group', 'Bank']
    """

    name: str
    parent: Counterparty | None = None
    limits: Any = None
    _: KW_ONLY
    credit: Credit | None = None
    shares_threshold: bool = True

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.strip()):
            raise InputError(f"a counterparty's name must be text, not {self.name!r}")
        whose = f"counterparty {self.name!r}"
        check_kind(f"the parent of {whose}", self.parent, Counterparty)
        check_kind(f"the credit of {whose}", self.credit, Credit)
        if not one_of("shares_threshold", self.shares_threshold, (True, False)) and self.parent:
            raise InputError(
                f"give shares_threshold to {self.lineage[0].name!r}, which heads the group of {whose}"
            )
        if len(self.lineage) > MAX_LEVELS:
            raise InputError(f"{whose} is more than {MAX_LEVELS} levels deep in its group")
        object.__setattr__(self, "limits", checked_limits(whose, self.limits))

    @property
    def lineage(self) -> tuple[Counterparty, ...]:
        """The firms from the head of its group down to itself."""
        return (*(self.parent.lineage if self.parent else ()), self)


@dataclass(frozen=True)
class NettingSet:
    """The terms of the trades that name this `id`. CVA needs the `counterparty`'s credit.

    That is a `Credit`, or a `Counterparty`, which is then kept as `firm` while its credit takes its place.
    On a mandatory `break_date`, in years or as a tenor or a date, all trades are settled at their value.

    `collateral` is the trades' margin agreement, if they have one.
    """

    id: str
    counterparty: Credit | None = None
    collateral: Collateral | None = None
    _: KW_ONLY
    break_date: float | datetime.date | str | None = None
    firm: Counterparty | None = None

    def __post_init__(self) -> None:
        if isinstance(firm := self.counterparty, Counterparty):
            object.__setattr__(self, "firm", firm)
            object.__setattr__(self, "counterparty", firm.credit)
        check_kind(f"the firm of netting set {self.id!r}", self.firm, Counterparty)
        check_kind(
            f"the counterparty of netting set {self.id!r}, if no Counterparty,", self.counterparty, Credit
        )
        if isinstance(self.break_date, Real) or tenor(self.break_date):
            self.break_time(None)
        elif self.break_date is not None:
            object.__setattr__(self, "break_date", as_date(self.break_date))
        check_kind(f"the collateral of netting set {self.id!r}", self.collateral, Collateral)

    def break_time(self, today: datetime.date | None) -> float:
        """Return the years to the break date, or infinity if there is none."""
        if self.break_date is None:
            return math.inf
        name = f"the break_date of netting set {self.id!r}"
        if (time := number(name, years(name, self.break_date, today))) <= 0:
            raise InputError(
                f"{name}, {self.break_date}, has passed: take out its trades, or give the next one"
            )
        return time

    @property
    def head(self) -> str | None:
        """The name of the firm that heads its group of counterparties, if it names one."""
        return self.firm.lineage[0].name if self.firm else None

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
