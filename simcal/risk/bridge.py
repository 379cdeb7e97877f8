"""Exposure between two default dates a and b, with its integrals and each trade's share of them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from simcal.kernels.jit import helper, kernel
from simcal.risk.blends import (
    EARLY,
    LATE,
    LATE_CLOSE,
    PAID,
    ROWS,
    add_multiple,
    add_product,
    blend,
    is_late,
    move,
    weigh,
    window,
)
from simcal.risk.instants import Events, Instants
from simcal.risk.netting import Members
from simcal.risk.sums import accumulate
from simcal.scenarios.timeline import SAME_TIME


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
    deposits: tuple[np.ndarray, ...]
    """Four of (set, path): the discounted value of a deposit of collateral: 1 in the base currency."""
    jumps: np.ndarray
    """(set, path): what an underlying's jump adds to the exposure of CVA."""


class Terms(NamedTuple):
    """By set."""

    margined: np.ndarray
    threshold: np.ndarray
    own_threshold: np.ndarray
    paid: np.ndarray


class Payments(NamedTuple):
    """From a to b's close-out. The group's r-th trade has those at `starts[r] : starts[r + 1]`, in order."""

    starts: np.ndarray
    times: np.ndarray
    amounts: np.ndarray
    """(payment, path)."""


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
            add_multiple(gains[row], 1.0 if due else 0.0, payments.amounts[i])
    batch.fill(events.of_flow[stop - 1] + 1)
    for i in range(first, stop):
        for p in range(len(batch)):
            batch[p] = events.of_flow[i] + 1 if payments.amounts[i, p] != 0 else batch[p]
    last = interval.values[LATE_CLOSE][trade]
    for p in range(len(batch)):
        batch[p] = batch[p] if last[p] == 0 else 0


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
    (adjustment, set, path) and to the totals `shares` (trade, CVA or DVA or FVA, limb). Without any
    `shares`, only the adjustments are found."""
    in_full = len(shares) > 0
    paths, most = interval.discounts.shape[1], np.diff(events.starts).max() + 1
    all_rows, all_slopes = np.empty((most, ROWS, paths)), np.empty((3, most, ROWS, paths))
    all_claims, all_values = np.empty((most, ROWS)), np.empty((most, ROWS))
    sizes, move_slopes = np.empty((2, most)), np.empty((most, paths))
    claim, value, covered = np.empty(paths), np.empty(paths), np.empty(paths)
    slope, margined_slope, share = np.empty(paths), np.empty(paths), np.empty(paths)
    gains, batch, negative = np.empty((PAID, paths)), np.empty(paths, np.int64), -interval.discounts
    grown = np.empty(paths)  # what a unit of collateral becomes in the margin period
    a, b, stride = interval.times[EARLY], interval.times[LATE], 1 if interval.period else 2
    for s in range(len(terms.paid)):
        first, stop = instants.starts[s], instants.starts[s + 1]
        if first == stop or not (in_full or instants.masses[:, first:stop].any()):
            continue
        ends = events.times[events.starts[s] : events.starts[s + 1]]
        rows, claims, values = (
            all_rows[: len(ends) + 1],
            all_claims[: len(ends) + 1],
            all_values[: len(ends) + 1],
        )
        rows.fill(0)
        for row in range(0, PAID, stride):
            add_multiple(rows[0, row], 1.0, interval.nets[row][s])
        for rank in range(members.starts[s], members.starts[s + 1]):
            if payments.starts[rank] < payments.starts[rank + 1]:
                trade = members.rows[rank]
                _follow(interval, trade, payments, rank, events, gains, batch)
                for row in range(0, PAID, stride):
                    share.fill(0)
                    add_product(share, negative[row], interval.values[row][trade])
                    add_multiple(rows[0, row], 1.0, share)
                    for p in range(paths):
                        rows[batch[p], row, p] += gains[row, p]
                for i in range(payments.starts[rank], payments.starts[rank + 1]):
                    add_multiple(rows[events.of_flow[i] + 1, PAID], 1.0, payments.amounts[i])

        # slopes[figure, batch, row] is the derivative of CVA, DVA or FVA by that row.
        masses = instants.masses[:, first:stop]
        wanted = (in_full and masses[0].any(), in_full and masses[1].any(), in_full and masses[2:].any())
        for figure in range(3):
            if wanted[figure]:
                all_slopes[figure, : len(rows)].fill(0)
        for q in range(first, stop):
            if not (in_full or instants.lengths[q]):
                continue
            t, margined = instants.times[q], terms.margined[s]
            middle, moving = instants.middles[q], 0
            weigh(interval.times, interval.period, ends, t, middle, terms.paid[s], claims, values)
            blend(claim, claims, rows)
            elapsed, discount = (t - a) / (b - a), exposures[1, q * in_full]
            nearer = 1 if elapsed > 0.5 else 0
            # Initial margin covers the trades of its own date, so it goes with the margin period's move.
            extra = interval.extras[1 if is_late(interval.times, ends, t, middle) else 0]
            tilt = interval.tilts[nearer][s]
            for p in range(paths):
                early = interval.discounts[EARLY, p]
                discount[p] = early + elapsed * (interval.discounts[LATE, p] - early)
            grown.fill(1)
            if margined:
                blend(value, values, rows)
                if interval.period:
                    moving = window(interval.times, interval.period, ends, t, middle, terms.paid[s], sizes)
                    move(rows, moving, sizes, share, move_slopes)
                    add_multiple(value, -1.0, share)
                    before, after = interval.deposits[moving][s], interval.deposits[moving + 1][s]
                    for p in range(paths):
                        grown[p] = 1 + sizes[1, 0] * (after[p] / before[p] - 1)
                high, low = terms.threshold[s], -terms.own_threshold[s]
                fx = interval.fx[nearer][s]
                for p in range(paths):
                    unit = discount[p] * fx[p]
                    margin = value[p] - min(max(value[p], low * unit), high * unit)
                    covered[p] = margin / value[p] if margin != 0 else 0.0
                    claim[p] -= margin * grown[p]
            for j in range(4):
                mass, side, figure = instants.masses[j, q], j % 2, min(j, 2)
                if mass == 0:
                    continue
                sign, held, total = 1.0 - 2 * side, extra[side, s], adjustments[j, s]
                jump = interval.jumps[s]
                for p in range(paths):
                    cost = sign * mass * (tilt[p] if j == 0 else 1.0)
                    exposure = claim[p] - held[p] * grown[p] + (jump[p] if j == 0 else 0.0)
                    slope[p] = cost if sign * exposure > 0 else 0.0
                    total[p] += slope[p] * exposure
                if not in_full:
                    continue
                for p in range(paths if margined else 0):
                    margined_slope[p] = -slope[p] * covered[p]
                counts = -1.0 if j == 3 else 1.0  # FVA is FCA - FBA
                for k in range(len(rows)):
                    for row in range(ROWS):
                        add_multiple(all_slopes[figure, k, row], counts * claims[k, row], slope)
                        if margined:
                            add_multiple(all_slopes[figure, k, row], counts * values[k, row], margined_slope)
                    if margined and interval.period:
                        share.fill(0)
                        add_product(share, margined_slope, move_slopes[k])
                        add_multiple(all_slopes[figure, k, moving], counts, share)
                        add_multiple(all_slopes[figure, k, moving + 1], -counts, share)
            for p in range(paths if in_full else 0):
                exposures[0, q, p] = max(claim[p] - extra[0, s, p] * grown[p], 0.0)
                discount[p] = exposures[0, q, p] / discount[p]

        if not in_full:
            continue
        for rank in range(members.starts[s], members.starts[s + 1]):
            if payments.starts[rank] < payments.starts[rank + 1]:
                trade = members.rows[rank]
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
                        accumulate(shares[members.trades[rank], figure], share)
        for figure in range(3):
            for row in range(0, PAID if wanted[figure] else 0, stride):
                for p in range(paths):
                    all_slopes[figure, 0, row, p] *= interval.discounts[row, p]
        for rank in range(members.starts[s], members.starts[s + 1]):
            trade = members.rows[rank]
            if payments.starts[rank] == payments.starts[rank + 1] and members.ends[rank] > a:
                for figure in range(3):
                    if wanted[figure]:
                        share.fill(0)
                        for row in range(0, PAID, stride):
                            add_product(share, all_slopes[figure, 0, row], interval.values[row][trade])
                        accumulate(shares[members.trades[rank], figure], share)
