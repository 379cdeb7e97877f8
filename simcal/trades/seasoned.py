"""What a seasoned trade states beside its past spots: a barrier's hit, and the rates that have fixed."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from simcal.errors import InputError
from simcal.trades.trades import MAX_RATE, Scheduled


@dataclass(frozen=True, kw_only=True)
class Knockable(Scheduled):
    """A trade with a barrier. `knocked` says whether that was hit before day 0.

    It must be stated if the barrier was watched on a past day that `past_fixings` does not have.
    """

    knocked: bool | None = None

    def _check(self) -> None:
        super()._check()
        if self.knocked is not None:
            self._flag("knocked")

    @property
    def _has_unseen_looks(self) -> bool:
        """Whether the barrier was watched before day 0 at a time that has no past fixing."""
        raise NotImplementedError

    def check_past(self) -> None:
        if self.knocked is None and self._has_unseen_looks:
            raise InputError(
                "its barrier may have been hit before day 0: state `knocked` as true or false, or roll it "
                "on the past closes (`fixings` under [portfolio] in a scenario file)"
            )

    def describe(self) -> dict[str, Any]:
        """Return its fields for a run's recipe. An unstated `knocked` is false, as in stores of 0.3.0."""
        fields = {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}
        return fields | {"knocked": bool(self.knocked)}


@dataclass(frozen=True, kw_only=True)
class Floating(Scheduled):
    """A trade whose terms may read floating rates.

    `current_rate` has the fixing of each period that began before day 0 and that a payment to come depends
    on, oldest first. Those of the periods that begin on day 0 may follow. They are decimals a year.
    """

    current_rate: float | Sequence[float] = ()

    def _check(self) -> None:
        super()._check()
        self._schedule("current_rate", -MAX_RATE, MAX_RATE)

    @property
    def stated_rates(self) -> list[float] | None:
        return np.ravel(self.current_rate).tolist()
