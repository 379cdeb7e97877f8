"""Daily margin calls between two default dates, under a minimum transfer.

A call is skipped while it is below the minimum, so the balance on a date depends on the days before it. There
the set's gain G (its discounted value plus its payments) is drawn as a Brownian bridge through its known
values. Each path takes its variance from its own known moves: (sum of their squares) / (years).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simcal.kernels.jit import kernel
from simcal.kernels.random import by_path, normals
from simcal.market.dates import DAYS_PER_YEAR
from simcal.scenarios.timeline import SAME_TIME, merged

# The days before a date on which margin is called. The balance forgets early calls, so they can be fewer.
_DAYS_BEFORE = np.unique(np.rint(1.15 ** np.arange(64)))
_SEED, _STREAM = 0x6D617267696E, 2**40  # any numbers that no scenario uses
_DRAWS = 128  # set aside for each gap


class Known(NamedTuple):
    """Netting sets on one valuation date. Arrays are (set, path)."""

    time: float
    net: np.ndarray
    """The discounted value."""
    unit: np.ndarray
    """The discounted price of a unit of collateral."""


class CallTerms(NamedTuple):
    """By set."""

    threshold: np.ndarray
    own_threshold: np.ndarray
    minimum: np.ndarray


def call_between(
    balance: np.ndarray,
    terms: CallTerms,
    known: Sequence[Known],
    payments: tuple[np.ndarray, np.ndarray, np.ndarray],
    paths: range,
    gap: int,
) -> None:
    """Update `balance` (set, path) for the calls after the first `known` date and before the last.

    `payments` are the sets, times and discounted amounts (payment, path) of those between the two. The random
    numbers depend on the `paths` and on the number of the `gap` alone.
    """
    times = np.array([each.time for each in known])
    days = times[-1] - _DAYS_BEFORE / DAYS_PER_YEAR
    calls = merged(times, days[days > times[0] + 0.5 / DAYS_PER_YEAR])
    if len(calls) > 2:
        tiles, _ = normals(_SEED, _STREAM, paths, range(_DRAWS * gap, _DRAWS * gap + len(calls)))
        nets, units = np.array([each.net for each in known]), np.array([each.unit for each in known])
        noise = np.ascontiguousarray(by_path(tiles, len(paths)))
        _call(balance, terms, times, nets, units, *payments, calls, noise)


@kernel
def _call(
    balance: np.ndarray,
    terms: CallTerms,
    times: np.ndarray,
    nets: np.ndarray,
    units: np.ndarray,
    payers: np.ndarray,
    pay_times: np.ndarray,
    amounts: np.ndarray,
    calls: np.ndarray,
    noise: np.ndarray,
) -> None:
    paths = balance.shape[1]
    gains, paid = np.empty((len(times), paths)), np.empty((len(calls), paths))
    end, variance = np.empty(paths), np.empty(paths)
    for s in np.flatnonzero(terms.minimum):
        # On a path where no trade is left, the bridge ends with the last payment.
        paid.fill(0)
        end.fill(0)
        for i in np.flatnonzero(payers == s):
            row = paid[np.searchsorted(calls, pay_times[i] - SAME_TIME)]
            for p in range(paths):
                row[p] += amounts[i, p]
                end[p] = max(end[p], pay_times[i]) if amounts[i, p] != 0 else end[p]
        for p in range(paths):
            end[p] = end[p] if end[p] > 0 and nets[-1, s, p] == 0 else times[-1]
        for j in range(1, len(calls)):
            for p in range(paths):
                paid[j, p] += paid[j - 1, p]

        variance.fill(0)
        for k in range(len(times)):
            so_far = paid[np.searchsorted(calls, times[k])]
            for p in range(paths):
                gains[k, p] = nets[k, s, p] + so_far[p]
            for p in range(paths if k else 0):
                variance[p] += (gains[k, p] - gains[k - 1, p]) ** 2 / (end[p] - times[0])

        gain, held = gains[0].copy(), balance[s]
        high, low, minimum = terms.threshold[s], -terms.own_threshold[s], terms.minimum[s]
        for j in range(1, len(calls) - 1):
            k, step = np.searchsorted(times, calls[j]), calls[j] - calls[j - 1]
            before, time, passed = (
                calls[j - 1],
                times[k],
                (calls[j] - times[k - 1]) / (times[k] - times[k - 1]),
            )
            target, early, late, draws, so_far = gains[k], units[k - 1, s], units[k, s], noise[j], paid[j]
            for p in range(paths):
                share = step / max(min(time, end[p]) - before, step)
                gain[p] += (
                    share * (target[p] - gain[p]) + np.sqrt(variance[p] * step * (1 - share)) * draws[p]
                )
                value = (gain[p] - so_far[p]) / (early[p] + passed * (late[p] - early[p]))
                due = value - min(max(value, low), high)
                held[p] = due if abs(due - held[p]) >= minimum else held[p]
