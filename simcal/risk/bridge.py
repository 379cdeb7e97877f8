"""Exposure between two default dates a and b, with its integrals and each trade's share of them.

Amounts are discounted to day 0. A trade's gain, its value plus its payments since a, is a martingale that is
known at four times: a, a's close-out, b and b's close-out. At a default time t in between, the gain is a
blend of these four whose weights give it the right mean and, for Brownian motion, the right law. Payments are
then taken off at their own times. docs/methods.md has the formulas.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from simcal.kernels.jit import helper, kernel
from simcal.risk.instants import Events, Instants
from simcal.risk.netting import Members
from simcal.risk.sums import accumulate
from simcal.scenarios.timeline import SAME_TIME

# A netting set's amounts are added up in batches. Batch 0 has the trades that go on, and batch k those that
# are gone after the set's k-th payment time. These are the rows of a batch; PAID is all that is paid then.
EARLY, EARLY_CLOSE, LATE, LATE_CLOSE, PAID, ROWS = range(6)


class Interval(NamedTuple):
    """The netting sets of one margin period, at the four times."""

    times: np.ndarray
    period: float
    values: tuple[np.ndarray, ...]
    """Four of (trade, path), not discounted."""
    nets: tuple[np.ndarray, ...]
    """Four of (set, path)."""
    discounts: np.ndarray
    """(4, path)."""
    extras: tuple[np.ndarray, ...]
    """At a and at b, (side, set, path): what is held beyond the required margin, against EPE and ENE."""
    tilts: tuple[np.ndarray, ...]
    """At a and at b, (set, path): the counterparty's default density relative to its mean."""
    fx: tuple[np.ndarray, ...]
    """At a and at b, (set, path): the price of a unit of collateral."""
    jumps: np.ndarray
    """(set, path): what an underlying's jump adds to the exposure of CVA."""


class Terms(NamedTuple):
    """By set."""

    margined: np.ndarray
    threshold: np.ndarray
    own_threshold: np.ndarray
    paid: np.ndarray


class Payments(NamedTuple):
    """From a to b's close-out. Those of the group's r-th trade are at `starts[r] : starts[r + 1]`, in order."""

    starts: np.ndarray
    times: np.ndarray
    amounts: np.ndarray
    """(payment, path)."""


@helper
def _add_multiple(total: np.ndarray, factor: float, row: np.ndarray) -> None:
    for p in range(len(total) if factor != 0 else 0):
        total[p] += factor * row[p]


@helper
def add_product(total: np.ndarray, first: np.ndarray, second: np.ndarray) -> None:
    for p in range(len(total)):
        total[p] += first[p] * second[p]


@helper
def _going_on(a: float, b: float, t: float, late: bool, claim: np.ndarray, value: np.ndarray) -> None:
    """Weights for a trade that goes on. Its move in the margin period is that of the nearer date."""
    share = np.sqrt(max(t - a, 0) / (b - a))
    if late:
        value[EARLY], value[LATE] = 1 - share, share
        claim[EARLY], claim[LATE], claim[LATE_CLOSE] = 1 - share, share - 1, 1
    else:
        claim[EARLY_CLOSE], claim[LATE_CLOSE] = 1 - share, share
        value[EARLY], value[EARLY_CLOSE], value[LATE_CLOSE] = 1, -share, share


@helper
def _ending(
    known: np.ndarray, period: float, t: float, end: float, paid: bool, claim: np.ndarray, value: np.ndarray
) -> None:
    """Weights for a trade whose gain stops at `end`, after t. Its margin period is cut short there."""
    a, elapsed, left = known[EARLY], max(t - known[EARLY], 0), max(end - t, 0)
    if left > period + SAME_TIME:
        share = np.sqrt(elapsed / (end - period - a))
        claim[EARLY_CLOSE], claim[LATE_CLOSE] = 1 - share, share
        value[EARLY], value[EARLY_CLOSE], value[LATE_CLOSE] = 1, -share, share
        return
    claim[LATE_CLOSE] = 1
    if paid:  # nothing is left to claim, so only the value at t counts
        share = np.sqrt(elapsed / (end - a))
        value[EARLY], value[LATE_CLOSE] = 1 - share, share
        return
    since = EARLY  # the trade's last move is scaled to the time that is left
    for row in (EARLY_CLOSE, LATE):
        if known[since] < known[row] <= end - period / 2:
            since = row
    share = np.sqrt(left / (end - known[since])) if period else 0.0
    value[since], value[LATE_CLOSE] = share, 1 - share


@helper
def _weights(
    interval: Interval,
    ends: np.ndarray,
    t: float,
    middle: float,
    paid: bool,
    claim: np.ndarray,
    value: np.ndarray,
) -> None:
    """The weights (batch, row) of the claim and of the value, for a default at t."""
    known, period = interval.times, interval.period
    claim.fill(0)
    value.fill(0)
    late = t > (known[EARLY] + known[LATE]) / 2
    _going_on(known[EARLY], known[LATE], t, late, claim[0], value[0])
    for k in range(1, len(claim)):
        end = ends[k - 1]
        settled = paid and end <= middle + period
        if end <= middle:
            claim[k, LATE_CLOSE] = value[k, LATE_CLOSE] = 1
            value[k, PAID] = -1
        else:
            _ending(known, period, t, end, settled, claim[k], value[k])
        claim[k, PAID] = -1 if end <= middle or settled else 0
    for k in range(len(claim) if period == 0 else 0):  # a date is then its own close-out
        for row in (EARLY, LATE):
            claim[k, row] += claim[k, row + 1]
            value[k, row] += value[k, row + 1]
            claim[k, row + 1] = value[k, row + 1] = 0


@helper
def _follow(
    interval: Interval,
    trade: int,
    payments: Payments,
    rank: int,
    events: Events,
    gains: np.ndarray,
    batch: np.ndarray,
) -> None:
    """A paying trade's gains (4, path) and, where it is gone, the batch of its last payment."""
    first, stop = payments.starts[rank], payments.starts[rank + 1]
    for row in range(PAID):
        gains[row].fill(0)
        add_product(gains[row], interval.discounts[row], interval.values[row][trade])
        for i in range(first, stop):
            due = payments.times[i] <= interval.times[row] + SAME_TIME
            _add_multiple(gains[row], 1.0 if due else 0.0, payments.amounts[i])
    batch.fill(events.of_flow[stop - 1] + 1)
    for i in range(first, stop):
        for p in range(len(batch)):
            batch[p] = events.of_flow[i] + 1 if payments.amounts[i, p] != 0 else batch[p]
    last = interval.values[LATE_CLOSE][trade]
    for p in range(len(batch)):
        batch[p] = batch[p] if last[p] == 0 else 0


@helper
def _blend(total: np.ndarray, weights: np.ndarray, rows: np.ndarray) -> None:
    total.fill(0)
    for k in range(len(rows) - 1, -1, -1):  # what is gone cancels first, and so exactly
        for row in range(ROWS):
            _add_multiple(total, weights[k, row], rows[k, row])


@kernel
def integrate(
    interval: Interval,
    members: Members,
    terms: Terms,
    payments: Payments,
    events: Events,
    instants: Instants,
    exposures: np.ndarray,
    adjustments: np.ndarray,
    shares: np.ndarray,
) -> None:
    """Write `exposures` (discounted or not, instant, path), and add the interval's part to `adjustments`
    (adjustment, set, path) and to the totals `shares` (trade, CVA or DVA or FVA, limb)."""
    paths, most = interval.discounts.shape[1], np.diff(events.starts).max() + 1
    all_rows, all_slopes = np.empty((most, ROWS, paths)), np.empty((3, most, ROWS, paths))
    all_claims, all_values = np.empty((most, ROWS)), np.empty((most, ROWS))
    claim, value, covered = np.empty(paths), np.empty(paths), np.empty(paths)
    slope, margined_slope, share = np.empty(paths), np.empty(paths), np.empty(paths)
    gains, batch, negative = np.empty((PAID, paths)), np.empty(paths, np.int64), -interval.discounts
    a, b, stride = interval.times[EARLY], interval.times[LATE], 1 if interval.period else 2
    for s in range(len(terms.paid)):
        first, stop = instants.starts[s], instants.starts[s + 1]
        if first == stop:
            continue
        ends = events.times[events.starts[s] : events.starts[s + 1]]
        rows, claims, values = (
            all_rows[: len(ends) + 1],
            all_claims[: len(ends) + 1],
            all_values[: len(ends) + 1],
        )
        rows.fill(0)
        for row in range(0, PAID, stride):
            _add_multiple(rows[0, row], 1.0, interval.nets[row][s])
        for rank in range(members.starts[s], members.starts[s + 1]):
            if payments.starts[rank] < payments.starts[rank + 1]:
                trade = members.trades[rank]
                _follow(interval, trade, payments, rank, events, gains, batch)
                for row in range(0, PAID, stride):
                    share.fill(0)
                    add_product(share, negative[row], interval.values[row][trade])
                    _add_multiple(rows[0, row], 1.0, share)
                    for p in range(paths):
                        rows[batch[p], row, p] += gains[row, p]
                for i in range(payments.starts[rank], payments.starts[rank + 1]):
                    _add_multiple(rows[events.of_flow[i] + 1, PAID], 1.0, payments.amounts[i])

        # slopes[figure, batch, row] is the derivative of CVA, DVA or FVA by that row.
        masses = instants.masses[:, first:stop]
        wanted = (masses[0].any(), masses[1].any(), masses[2:].any())
        for figure in range(3):
            if wanted[figure]:
                all_slopes[figure, : len(rows)].fill(0)
        for q in range(first, stop):
            t, margined = instants.times[q], terms.margined[s]
            _weights(interval, ends, t, instants.middles[q], terms.paid[s], claims, values)
            _blend(claim, claims, rows)
            elapsed, discount = (t - a) / (b - a), exposures[1, q]
            nearer = 1 if elapsed > 0.5 else 0
            extra, tilt = interval.extras[nearer], interval.tilts[nearer][s]
            for p in range(paths):
                early = interval.discounts[EARLY, p]
                discount[p] = early + elapsed * (interval.discounts[LATE, p] - early)
            if margined:
                _blend(value, values, rows)
                high, low = terms.threshold[s], -terms.own_threshold[s]
                fx = interval.fx[nearer][s]
                for p in range(paths):
                    unit = discount[p] * fx[p]
                    margin = value[p] - min(max(value[p], low * unit), high * unit)
                    covered[p] = margin / value[p] if margin != 0 else 0.0
                    claim[p] -= margin
            for j in range(4):
                mass, side, figure = instants.masses[j, q], j % 2, min(j, 2)
                if mass == 0:
                    continue
                sign, held, total = 1.0 - 2 * side, extra[side, s], adjustments[j, s]
                jump = interval.jumps[s]
                for p in range(paths):
                    cost = sign * mass * (tilt[p] if j == 0 else 1.0)
                    exposure = claim[p] - held[p] + (jump[p] if j == 0 else 0.0)
                    slope[p] = cost if sign * exposure > 0 else 0.0
                    total[p] += slope[p] * exposure
                for p in range(paths if margined else 0):
                    margined_slope[p] = -slope[p] * covered[p]
                counts = -1.0 if j == 3 else 1.0  # FVA is FCA - FBA
                for k in range(len(rows)):
                    for row in range(ROWS):
                        _add_multiple(all_slopes[figure, k, row], counts * claims[k, row], slope)
                        if margined:
                            _add_multiple(all_slopes[figure, k, row], counts * values[k, row], margined_slope)
            for p in range(paths):
                exposures[0, q, p] = max(claim[p] - extra[0, s, p], 0.0)
                discount[p] = exposures[0, q, p] / discount[p]

        for rank in range(members.starts[s], members.starts[s + 1]):
            if payments.starts[rank] < payments.starts[rank + 1]:
                trade = members.trades[rank]
                _follow(interval, trade, payments, rank, events, gains, batch)
                for figure in range(3):
                    if wanted[figure]:
                        share.fill(0)
                        for row in range(0, PAID, stride):
                            for p in range(paths):
                                share[p] += all_slopes[figure, batch[p], row, p] * gains[row, p]
                        for i in range(payments.starts[rank], payments.starts[rank + 1]):
                            add_product(
                                share, all_slopes[figure, events.of_flow[i] + 1, PAID], payments.amounts[i]
                            )
                        accumulate(shares[trade, figure], share)
        for figure in range(3):
            for row in range(0, PAID if wanted[figure] else 0, stride):
                for p in range(paths):
                    all_slopes[figure, 0, row, p] *= interval.discounts[row, p]
        for rank in range(members.starts[s], members.starts[s + 1]):
            trade = members.trades[rank]
            if payments.starts[rank] == payments.starts[rank + 1] and members.ends[trade] > a:
                for figure in range(3):
                    if wanted[figure]:
                        share.fill(0)
                        for row in range(0, PAID, stride):
                            add_product(share, all_slopes[figure, 0, row], interval.values[row][trade])
                        accumulate(shares[trade, figure], share)
