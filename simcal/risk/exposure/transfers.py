"""Makes the daily margin calls between two default dates, under a minimum transfer.

A call is skipped while it is below the minimum, so the balance on a date depends on the days before it. There
the set's gain G (its discounted value plus its payments) is drawn as a Brownian bridge through its known
values. Each path takes its variance from its own known moves: (sum of their squares) / (years).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simcal.kernels.jit import helper, kernel
from simcal.kernels.random import by_path, normals
from simcal.market.dates import DAYS_PER_YEAR
from simcal.risk.exposure.blends import add_multiple
from simcal.risk.exposure.netting import Terms
from simcal.scenarios.timeline import SAME_TIME, merged

_DAYS_BEFORE = np.unique(np.rint(1.15 ** np.arange(64)))
"""The days before a date on which margin is called. The balance forgets early calls, so they can be fewer.
The minimum transfer in examples/benchmarks/portfolio_dates.py checks this against a call on every day."""
_SEED, _STREAM = 0x6D617267696E, 2**40  # any numbers that no scenario uses
_DRAWS = 128  # the random numbers that are set aside for each gap, which has fewer calls


class NetValue(NamedTuple):
    """Holds the netting sets' values on one date. Arrays are (set, path)."""

    time: float
    net: np.ndarray
    """The discounted value."""
    unit: np.ndarray
    """The discounted price of a unit of collateral: (path,) if all sets have the base currency."""
    alive: np.ndarray | None = None
    """Whether any of a set's trades still exists. Only a minimum transfer needs it."""


def call_between(
    balance: np.ndarray,
    terms: Terms,
    known: Sequence[NetValue],
    payments: tuple[np.ndarray, np.ndarray, np.ndarray],
    paths: range,
    gap: int,
) -> None:
    """Update `balance` (set, path) for the calls after the first `known` date and before the last.

    `payments` are the sets, times and discounted amounts (payment, path) of those up to the last. The random
    numbers depend on the `paths` and on the number of the `gap` alone.
    """
    times = np.array([each.time for each in known])
    days = times[-1] - _DAYS_BEFORE / DAYS_PER_YEAR
    calls = merged(times, days[days > times[0] + 0.5 / DAYS_PER_YEAR])
    if len(calls) > 2:
        tiles, _ = normals(_SEED, _STREAM, paths, range(_DRAWS * gap, _DRAWS * gap + len(calls)))
        nets, units = (
            np.array([each.net for each in known]),
            np.array([np.broadcast_to(each.unit, balance.shape) for each in known]),
        )
        noise = np.ascontiguousarray(by_path(tiles, len(paths)))
        _call(balance, terms, times, nets, units, known[-1].alive, payments, calls, noise)


@kernel
def _call(
    balance: np.ndarray,
    terms: Terms,
    times: np.ndarray,
    nets: np.ndarray,
    units: np.ndarray,
    alive: np.ndarray,
    payments: tuple[np.ndarray, np.ndarray, np.ndarray],
    calls: np.ndarray,
    noise: np.ndarray,
) -> None:
    """Make the `calls`. `nets` and `units` are (known time, set, path), and `noise` is (call, path).

    From one call to the next,

    G += share x (the next known G - G) + sqrt(variance x step x (1 - share)) x noise,

    where `share` is the step's part of the time left until that G is known.
    """
    for s in np.flatnonzero(terms.minimum_transfer):
        paid, end = _paid_by(calls, payments, s, alive[s])
        gains, variance = nets[:, s] + paid[np.searchsorted(calls, times)], np.zeros(len(end))
        for k in range(1, len(times)):
            variance += (gains[k] - gains[k - 1]) ** 2 / (end - times[0])
        gain, held = gains[0].copy(), balance[s]
        high, low, minimum = terms.threshold[s], -terms.own_threshold[s], terms.minimum_transfer[s]
        for j in range(1, len(calls) - 1):
            k, before, step = np.searchsorted(times, calls[j]), calls[j - 1], calls[j] - calls[j - 1]
            time, passed = times[k], (calls[j] - times[k - 1]) / (times[k] - times[k - 1])
            target, early, late, draws, so_far = gains[k], units[k - 1, s], units[k, s], noise[j], paid[j]
            for p in range(len(gain)):
                share = step / max(min(time, end[p]) - before, step)
                spread = np.sqrt(variance[p] * step * (1 - share))
                gain[p] += share * (target[p] - gain[p]) + spread * draws[p]
                value = (gain[p] - so_far[p]) / (early[p] + passed * (late[p] - early[p]))
                due = value - min(max(value, low), high)
                held[p] = due if abs(due - held[p]) >= minimum else held[p]


@helper
def _paid_by(
    calls: np.ndarray, payments: tuple[np.ndarray, np.ndarray, np.ndarray], s: int, alive: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return what set s has paid since the first call (call, path), and the time until which its gain moves.

    On a path where no trade is left, that is the time of the last payment.
    """
    payers, times, amounts = payments
    paid, end = np.zeros((len(calls), len(alive))), np.zeros(len(alive))
    for i in np.flatnonzero((payers == s) & (times > calls[0] + SAME_TIME)):
        row = paid[np.searchsorted(calls[:-1], times[i] - SAME_TIME)]
        for p in range(len(end)):
            row[p] += amounts[i, p]
            end[p] = max(end[p], times[i]) if amounts[i, p] != 0 else end[p]
    for j in range(1, len(calls)):
        add_multiple(paid[j], 1.0, paid[j - 1])
    for p in range(len(end)):
        end[p] = end[p] if end[p] > 0 and not alive[p] else calls[-1]
    return paid, end
