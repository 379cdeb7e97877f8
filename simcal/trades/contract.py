"""A trade whose terms a user writes in the contract language."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from simcal.errors import InputError
from simcal.trades.script import Script
from simcal.trades.seasoned import Floating
from simcal.trades.trades import When


@dataclass(frozen=True, kw_only=True)
class Contract(Floating):
    """A user's own trade: `script(c)` states its terms on a `Script`, and may observe its start and fixings.

    `current_rate` has the past fixings of the floating periods that still count: see `Script.interest`.

    >>> def ladder(c):  # locks in 10 for each fixing above 110, and pays it at the expiry
    ...     c.pay(c.expiry, sum(10 * (c.spot(date) > 110) for date in c.dates))
    >>> Contract("ladder", expiry=1, fixings=4, script=ladder).needs_model
    True
    """

    script: Callable[[Script], None]
    fixings: int | Sequence[When] = 1
    fixes_at_expiry = True
    names_its_underlyings = True
    pays_at_fixings = True
    in_foreign_currency = "units"
    holds_function = True

    def _check(self) -> None:
        super()._check()
        if not callable(self.script):
            raise InputError("script must be a function")

    def terms(self, c: Script) -> None:
        self.script(c)
