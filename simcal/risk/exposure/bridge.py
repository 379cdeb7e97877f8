"""Integrates exposure between two default dates a and b, and finds each trade's share of the integrals.

At a default time t, `blends` gives the close-out amount K and the value V. With the margin R(V) that is due,
the `excess` that is held beyond it, and the growth g of collateral over the margin period, exposure is

    X = K - g (R(V) + excess).

An adjustment is the sum over instants of cost x max(X, 0), or of cost x max(-X, 0) for what we owe. Amounts
are discounted to day 0.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from simcal.kernels.jit import helper, kernel
from simcal.risk.exposure import blends
from simcal.risk.exposure.batches import Trades, collect, share_out
from simcal.risk.exposure.blends import EARLY, LATE, ROWS, add_multiple, add_product, blend
from simcal.risk.exposure.instants import Events, Instants
from simcal.risk.exposure.jumps import AFTER, BEFORE, GAIN, VALUE, Jumps, add_payers, jump_size, sum_steady
from simcal.risk.exposure.netting import Terms

CVA, DVA, FCA, FBA = range(4)  # as in SIDES
FVA = 2  # as in ALLOCATED


class Links(NamedTuple):
    """Holds what exposure depends on besides the trades. Arrays end in (set, path)."""

    excess: tuple[np.ndarray, ...]
    """At a and at b, (side, ...)."""
    default_weights: tuple[np.ndarray, ...]
    """At a and at b: the counterparty's default density relative to its mean."""
    fx: tuple[np.ndarray, ...]
    """At a and at b: the price of a unit of collateral."""
    deposits: tuple[np.ndarray, ...]
    """At the four known times: the discounted value of a deposit of collateral, 1 in the base currency."""
    jumps: tuple[Jumps, ...]
    """At a and at b: what an underlying's jump does, for CVA alone."""


class _Instant(NamedTuple):
    """Holds the working arrays for one set at one default time."""

    claim_weights: np.ndarray
    value_weights: np.ndarray
    """(batch, row): K is the rows' sum with the first, and V + the period's gain that with the second."""
    sizes: np.ndarray
    """(2, batch), from `blends.choose_window`."""
    gain_slopes: np.ndarray
    """(batch, path): the derivatives of the period's gain by each batch's."""
    uncovered: np.ndarray
    """K - g R(V). This and the rest are (path,)."""
    value: np.ndarray
    """V, if the set is margined."""
    gain: np.ndarray
    """In the margin period."""
    covered: np.ndarray
    """R(V) / V."""
    growth: np.ndarray
    discount: np.ndarray
    slope: np.ndarray
    """An adjustment's derivative by X."""
    spare: np.ndarray
    """Two rows."""


@kernel
def integrate(
    trades: Trades,
    links: Links,
    terms: Terms,
    events: Events,
    instants: Instants,
    exposures: np.ndarray,
    adjustments: np.ndarray,
    shares: np.ndarray,
) -> None:
    """Add the interval's part to `adjustments` (adjustment, set, path).

    Unless the totals `shares` (trade, CVA or DVA or FVA, limb) have no rows, add to those too, and write
    `exposures` (discounted or not, instant, path).
    """
    paths, most, in_full = adjustments.shape[2], np.diff(events.starts).max() + 1, len(shares) > 0
    all_rows, slopes = np.empty((most, ROWS, paths)), np.empty((FVA + 1, most, ROWS, paths))
    for s in range(len(terms.paid)):
        first, stop = instants.starts[s], instants.starts[s + 1]
        costs = instants.costs[:, first:stop]
        figures = np.flatnonzero(np.array([costs[CVA].any(), costs[DVA].any(), costs[FCA:].any()]))
        if first == stop or not (in_full or len(figures)):
            continue
        ends = events.times[events.starts[s] : events.starts[s + 1]]
        rows, now = all_rows[: len(ends) + 1], _room(len(ends) + 1, paths)
        collect(trades, s, rows)
        has_jump = links.jumps[0].has_jump[s]
        steady, size = np.empty((2, VALUE + 1, paths * has_jump)), np.empty(paths * has_jump)
        if has_jump:
            sum_steady(trades, links.jumps, s, steady)
            jump_size(trades, links.jumps, s, size)
        for figure in figures if in_full else figures[:0]:
            slopes[figure, : len(rows)].fill(0)
        for q in range(first, stop):
            if not (in_full or instants.lengths[q]):
                continue
            t, middle = instants.times[q], instants.middles[q]
            late = middle > events.switches[s]
            nearer = _set_claim(now, trades.times, trades.discounts, terms, s, rows, ends, t, middle, late)
            window = -1
            if terms.margined[s]:
                window = _take_margin(now, trades.times, links, terms, s, rows, ends, t, middle, late, nearer)
            if in_full and window >= 0:
                blends.finish_slopes(now.sizes, now.gain, now.gain_slopes)
            # Initial margin covers the trades of its own date, so it goes with the margin period's window.
            excess = links.excess[1 if late else 0]
            for kind in range(FBA + 1):
                cost = instants.costs[kind, q]
                if cost:
                    weight, total = links.default_weights[nearer][s], adjustments[kind, s]
                    if kind == CVA and has_jump:
                        sums, times = steady.copy(), trades.times
                        add_payers(trades, links.jumps, terms, s, t, middle, sums)
                        elapsed = (t - times[EARLY]) / (times[LATE] - times[EARLY])
                        now.slope.fill(0)
                        for end in range(2):
                            _jump(now, links, terms, s, end, nearer, sums[end], size, excess[0, s])
                            _add_jumped_cost(now, cost * (elapsed if end else 1 - elapsed), weight, total)
                    else:
                        _add_cost(now, kind, cost, excess[kind % 2, s], weight, total)
                    if in_full:
                        sign = -1.0 if kind == FBA else 1.0  # FVA is FCA - FBA
                        _add_slopes(now, sign, terms.margined[s], window, slopes[min(kind, FVA)])
            for p in range(paths if in_full else 0):
                exposures[0, q, p] = max(now.uncovered[p] - excess[0, s, p] * now.growth[p], 0.0)
                exposures[1, q, p] = exposures[0, q, p] / now.discount[p]
        if in_full:
            share_out(trades, s, slopes, figures, shares)


@helper
def _room(batches: int, paths: int) -> _Instant:
    weights, sizes, slopes = np.empty((2, batches, ROWS)), np.empty((2, batches)), np.empty((batches, paths))
    r = np.zeros((9, paths))
    return _Instant(weights[0], weights[1], sizes, slopes, r[0], r[1], r[2], r[3], r[4], r[5], r[6], r[7:])


@helper
def _set_claim(
    now: _Instant,
    known: np.ndarray,
    discounts: np.ndarray,
    terms: Terms,
    s: int,
    rows: np.ndarray,
    ends: np.ndarray,
    t: float,
    middle: float,
    late: bool,
) -> int:
    """Fill in `now` as if there were no margin. Return 0 if a is the nearer date, and 1 if b is."""
    blends.set_weights(
        known, terms.period, ends, t, middle, late, terms.paid[s], now.claim_weights, now.value_weights
    )
    blend(now.uncovered, now.claim_weights, rows)
    elapsed, at_a, at_b = (
        (t - known[EARLY]) / (known[LATE] - known[EARLY]),
        discounts[EARLY],
        discounts[LATE],
    )
    for p in range(len(at_a)):
        now.discount[p] = at_a[p] + elapsed * (at_b[p] - at_a[p])
    now.growth.fill(1)
    return 1 if elapsed > 0.5 else 0


@helper
def _take_margin(
    now: _Instant,
    known: np.ndarray,
    links: Links,
    terms: Terms,
    s: int,
    rows: np.ndarray,
    ends: np.ndarray,
    t: float,
    middle: float,
    late: bool,
    nearer: int,
) -> int:
    """Take g R(V) off the claim, where R(V) = (V - clip(V, -own threshold, threshold)) / (1 - haircut).

    Return the first row of the window that stood in for the margin period, or -1 if there is no period.
    """
    value, gain, window = now.value, now.gain, -1
    blend(value, now.value_weights, rows)
    if terms.period:
        window = blends.choose_window(known, terms.period, ends, t, middle, late, terms.paid[s], now.sizes)
        blends.period_gain(rows, window, now.sizes, gain, now.gain_slopes)
        add_multiple(value, -1.0, gain)
        before, after, scale = links.deposits[window][s], links.deposits[window + 1][s], now.sizes[1, 0]
        for p in range(len(value)):
            now.growth[p] = 1 + scale * (after[p] / before[p] - 1)
    high, low, fx = terms.threshold[s], -terms.own_threshold[s], links.fx[nearer][s]
    cover, own_cover = terms.cover[s], terms.own_cover[s]
    for p in range(len(value)):
        unit = now.discount[p] * fx[p]
        margin = _margin(value[p], low * unit, high * unit, cover, own_cover)
        now.covered[p] = margin / value[p] if margin != 0 else 0.0
        now.uncovered[p] -= margin * now.growth[p]
    return window


@helper
def _margin(value: float, low: float, high: float, cover: float, own_cover: float) -> float:
    margin = value - min(max(value, low), high)
    return margin * (cover if margin > 0 else own_cover)


@helper
def _jump(
    now: _Instant,
    links: Links,
    terms: Terms,
    s: int,
    end: int,
    nearer: int,
    sums: np.ndarray,
    size: np.ndarray,
    excess: np.ndarray,
) -> None:
    """Write X after the jump to `now.spare[0]`, from the `sums` at one `end`. Margin is called before it."""
    exposure, fx = now.spare[0], links.jumps[end].fx
    high, low, prices = terms.threshold[s], -terms.own_threshold[s], links.fx[nearer][s]
    for p in range(len(exposure)):
        value = now.value[p] if terms.margined[s] else now.uncovered[p]
        to_date = size[p] * (sums[VALUE, p] - value)
        exposure[p] = now.uncovered[p] + to_date + sums[AFTER, p] + sums[GAIN, p] - now.gain[p]
        if terms.margined[s]:
            unit, called_on = now.discount[p] * prices[p], value + to_date + sums[BEFORE, p]
            called = _margin(
                called_on / fx[BEFORE, s, p], low * unit, high * unit, terms.cover[s], terms.own_cover[s]
            )
            exposure[p] += now.growth[p] * (now.covered[p] * value - fx[AFTER, s, p] * (called + excess[p]))


@helper
def _add_jumped_cost(now: _Instant, cost: float, default_weight: np.ndarray, total: np.ndarray) -> None:
    """Add cost x max(X, 0) to CVA's `total` for the X of `_jump`, and its derivative to `now.slope`."""
    exposure = now.spare[0]
    for p in range(len(total)):
        slope = cost * default_weight[p] if exposure[p] > 0 else 0.0
        now.slope[p] += slope
        total[p] += slope * exposure[p]


@helper
def _add_cost(
    now: _Instant,
    kind: int,
    cost: float,
    excess: np.ndarray,
    default_weight: np.ndarray,
    total: np.ndarray,
) -> None:
    """Add cost x max(+-X, 0) to one adjustment's `total`. CVA alone has wrong-way risk."""
    sign = 1.0 - 2 * (kind % 2)
    for p in range(len(total)):
        slope = sign * cost * (default_weight[p] if kind == CVA else 1.0)
        exposure = now.uncovered[p] - excess[p] * now.growth[p]
        now.slope[p] = slope if sign * exposure > 0 else 0.0
        total[p] += now.slope[p] * exposure


@helper
def _add_slopes(now: _Instant, sign: float, margined: bool, window: int, slopes: np.ndarray) -> None:
    """Add the latest cost's derivatives by the rows to `slopes` (batch, row, path).

    The share of the value that margin covers is held fixed, so dX = dK - covered x dV.
    """
    by_value, by_gain = now.spare[0], now.spare[1]
    for p in range(len(by_value) if margined else 0):
        by_value[p] = -now.slope[p] * now.covered[p]
    for k in range(len(now.claim_weights)):
        for row in range(ROWS):
            add_multiple(slopes[k, row], sign * now.claim_weights[k, row], now.slope)
            if margined:
                add_multiple(slopes[k, row], sign * now.value_weights[k, row], by_value)
        if window >= 0:  # V lacks the period's gain, which is the window's end less its start
            by_gain.fill(0)
            add_product(by_gain, by_value, now.gain_slopes[k])
            add_multiple(slopes[k, window], sign, by_gain)
            add_multiple(slopes[k, window + 1], -sign, by_gain)
