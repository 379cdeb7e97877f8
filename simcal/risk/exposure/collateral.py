"""Follows the collateral that netting sets hold from one default date to the next."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from simcal.risk.exposure.netting import Group
from simcal.risk.exposure.transfers import NetValue, call_between
from simcal.scenarios.timeline import SAME_TIME

SIGNS = np.array([1.0, -1.0])[:, None, None]  # of the two sides: what we are owed, and what we owe


class Held(NamedTuple):
    """Describes the collateral on one default date. Arrays end in (set, path), and are discounted."""

    due: np.ndarray
    """The variation margin R(V), as it is posted under a haircut."""
    total: np.ndarray
    """(side, ...): all that counts against each side's exposure."""
    excess: np.ndarray
    """(side, ...): how far that exceeds what is due, once this date's call is met."""
    spare: np.ndarray
    """That excess without initial margin."""


class Balances:
    """Keeps the variation margin of a `group` on a block of `paths`, in units of each set's collateral.

    Margin is called on the default dates and, if `daily`, on the days between them.
    """

    def __init__(self, group: Group, paths: range, daily: bool) -> None:
        self._group, self._paths, self._calls = group, paths, 0
        self._balance = np.nan_to_num(group.opening_balance).repeat(len(paths), axis=1)
        # Without a minimum transfer, a call leaves no trace of those before it.
        self._has_memory = daily and group.terms.minimum_transfer.any()
        self._seen: list[NetValue] = []

    def see(self, value: NetValue) -> None:
        """Take note of a default date or a close-out date."""
        if self._has_memory:
            self._seen.append(value)

    def call(
        self,
        value: NetValue,
        initial_margin: np.ndarray | None,
        payments: tuple[np.ndarray, np.ndarray, np.ndarray],
    ) -> Held:
        """Make the calls up to the default date that was seen last.

            B = R(V) if |R(V) - B| is at least the minimum transfer, and otherwise B stays
            total = B + independent amount + initial margin received, or less that posted for our side

        `initial_margin` (side, set, path) is in units of collateral. `payments` are as for `call_between`.
        """
        group, (time, net, unit, _) = self._group, value
        if not group.terms.margined.any():
            nothing = np.zeros((2, *net.shape))
            return Held(nothing[0], nothing, nothing, nothing[0])
        if len(self._seen) > 1:
            call_between(self._balance, group.terms, self._seen, payments, self._paths, self._calls)
        due, minimum = group.due(net / unit), group.terms.minimum_transfer[:, None]
        self._balance = balance = np.where(abs(due - self._balance) >= minimum, due, self._balance)
        on_top = group.independent_amount + SIGNS * (0 if initial_margin is None else initial_margin)
        if not self._calls:  # day 0's call is still open, where the balance is given
            balance = np.where(np.isfinite(group.opening_balance), group.opening_balance, balance)
        self._seen, self._calls = self._seen[-1:], self._calls + 1
        running = time < group.stops[:, None] - SAME_TIME  # all goes back with the last trade
        due = group.worth(due)
        skipped, total = group.worth(self._balance) - due, (group.worth(balance) + on_top) * unit * running
        return Held(due * unit, total, (skipped + on_top) * unit, (skipped + group.independent_amount) * unit)


def jumped_collateral(
    group: Group, value: NetValue, held: Held, before: np.ndarray, fx: np.ndarray
) -> np.ndarray:
    """Return what an underlying's jump at default adds to the worth of the collateral.

    Just before the default the discounted value is higher by `before`, and margin is called on that. Then and
    just after it, collateral is dearer by the factors `fx`:

        fx after x (R(V + before) + excess) - (R(V) + excess)
    """
    called = value.unit * group.worth(group.due((value.net + before) / (value.unit * fx[0])))
    return fx[1] * (called + held.excess[0]) - (held.due + held.excess[0])
