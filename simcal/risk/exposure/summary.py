"""Turns a run's merged sums into its figures and their standard errors."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from simcal.market.dates import basel_year
from simcal.pricing.day0 import Day0
from simcal.risk.exposure.columns import GAIN, VALUE
from simcal.risk.exposure.figures import Exposure
from simcal.risk.exposure.netting import ALLOCATED, SIDES, Netting, asked
from simcal.risk.exposure.peaks import Figures, add_pfe
from simcal.risk.exposure.tally import ADJUSTMENTS, COUNTS
from simcal.risk.sums import Sums, as_float, mean_and_error
from simcal.scenarios.timeline import SAME_TIME


def summarise(netting: Netting, sums: Sums, day0: Day0 | None = None) -> Exposure:
    """Return the figures of a whole run."""
    portfolio, totals, times = netting.portfolio, sums.totals, netting.times[netting.outputs]
    if day0 is None:
        unknown = np.full(len(portfolio.trades), np.nan)
        day0 = Day0(unknown, np.zeros_like(unknown), unknown, unknown, unknown)
    discounts = as_float(totals["discount"]) / sums.paths
    figures: Figures = {"day0_gap": day0.gap, "mark_gap": day0.mark_gap}
    errors: Figures = {"day0_gap": day0.gap_error}
    figures["discount"] = discounts[netting.outputs]
    figures["collateral"] = as_float(totals["collateral"]) / sums.paths
    for names, total in (
        (("epe", "ene"), totals["exposure"]),
        (ADJUSTMENTS, totals["adjustments"]),
        (["initial_margin"], totals["initial_margin"][None]),
    ):
        for table, found in zip((figures, errors), mean_and_error(total, sums.ranges), strict=True):
            table |= zip(names, found, strict=True)
    if "colva" in totals:
        for table, found in zip((figures, errors), mean_and_error(totals["colva"], sums.ranges), strict=True):
            table["colva"], table["total_colva"] = found[:-1], found[-1]
    add_pfe(netting, sums, figures, errors)
    shifts = _add_valuation_errors(netting, sums, day0.value_error, errors)
    _add_basel(netting, sums, discounts, figures, errors)
    for i, terms in enumerate(portfolio.netting_sets):
        wanted = asked(portfolio, terms)
        wanted += ["fva", *["mva"] * bool(terms.initial_margin)] * ("fca" in wanted)
        for name in set(ADJUSTMENTS) - set(wanted):
            figures[name][i] = errors[name][i] = np.nan
    for name, mean, error in zip(ADJUSTMENTS, *mean_and_error(totals["book"], sums.ranges), strict=True):
        if name in ALLOCATED:
            known = 1 if np.isfinite(figures[name]).any() else np.nan
            figures[f"total_{name}"] = mean * known
            errors[f"total_{name}"] = np.hypot(error, np.linalg.norm(shifts[name])) * known
    _add_trades(netting, sums, figures, errors)
    errors["drift"] = np.hypot(errors["drift"], day0.value_error[:, None] * (times > 0))
    counts = dict(zip(COUNTS, map(round, as_float(totals["counts"]).tolist()), strict=True))
    fields: dict[str, Any] = {"paths": sums.paths, "errors": errors, "counts": counts, **figures}
    return replace(Exposure.blank(netting), **fields)


def _add_valuation_errors(
    netting: Netting, sums: Sums, value_errors: np.ndarray, errors: Figures
) -> dict[str, np.ndarray]:
    """Take each trade's day-0 error as an independent shift of its value for as long as it lives.

    It moves any exposure that margin does not cover. Under margin only its change over the margin period
    counts, which is that of a random walk that ends with the trade. Returns what that adds to each
    adjustment's error.
    """
    portfolio, outputs = netting.portfolio, netting.outputs
    alive = (value_errors**2)[:, None] * (netting.times < netting.ends[:, None] - SAME_TIME)
    shift = np.sqrt([alive[members].sum(axis=0) for members in portfolio.members])
    exposed = as_float(sums.totals["exposed"]) / sums.paths
    moved = shift * exposed
    periods = np.array([[terms.margin_period] for terms in portfolio.netting_sets])
    by_year = alive / np.maximum(netting.ends, SAME_TIME)[:, None]
    walk = np.sqrt([by_year[members].sum(axis=0) for members in portfolio.members] * periods)
    walk = np.minimum(walk, shift)
    # About half of the paths have an exposure of each sign. Periods that do not overlap are independent.
    margined = walk * np.maximum(0.5 - exposed, 0)
    overlaps = np.sqrt(np.maximum(periods / np.gradient(netting.times), 1))
    costs = abs(netting.date_costs)
    parts = (costs * np.tile(moved, (2, 1, 1))).sum(axis=-1)
    parts = np.hypot(parts, np.linalg.norm(costs * np.tile(margined * overlaps, (2, 1, 1)), axis=-1))
    shifts, moved = dict(zip(SIDES, parts, strict=True)), np.hypot(moved, margined)
    shifts |= {"fva": shifts["fca"] + shifts["fba"], "epe": moved[0][:, outputs], "ene": moved[1][:, outputs]}
    shift = np.where([[terms.collateral is None] for terms in portfolio.netting_sets], shift, walk)
    levels = {"": shift}
    if firms := portfolio.counterparties.values():
        levels["counterparty_"] = np.array([np.linalg.norm(shift[list(sets)], axis=0) for sets in firms])
    for prefix, each in levels.items():
        shifts |= {f"{prefix}pfe": each[:, outputs], f"{prefix}peak_pfe": each[:, 0]}
        at_starts = each[:, netting.times[:-1].searchsorted(np.append(0, netting.buckets.ends)[:-1])]
        buckets = {f"{prefix}bucket_pfe": at_starts, f"{prefix}bucket_pfe_by_quantile": at_starts[..., None]}
        shifts |= {name: buckets[name] for name in buckets.keys() & errors.keys()}
    for name, each in shifts.items():
        errors[name] = np.hypot(errors[name], each)
    return shifts


def _add_basel(
    netting: Netting, sums: Sums, discounts: np.ndarray, figures: Figures, errors: Figures
) -> None:
    """Add Basel's figures.

    EE = EPE / discount factor, and effective EE is its highest value so far. Basel's EPE and EEPE are their
    averages over the first year.

    An average of errors is an upper bound: it is reached when the dates move together.
    """
    portfolio, times = netting.portfolio, netting.times[netting.outputs]
    dated = np.array([figures["epe"], errors["epe"]]) / figures["discount"]
    figures["basel_ee"], errors["basel_ee"] = dated
    figures["basel_eee"], errors["basel_eee"] = np.stack(
        [_running_peak(each) for each in dated.swapaxes(0, 1)], 1
    )
    if netting.bridged_sets.any():
        labels = sums.labels
        between = np.array(mean_and_error(sums.totals["first_year"], sums.ranges))
        between /= np.exp(np.interp(labels["times"], netting.times, np.log(discounts)))
        chosen = np.split(labels["sets"].argsort(kind="stable"), np.bincount(labels["sets"]).cumsum()[:-1])
    averages = np.empty((2, 2, len(portfolio.netting_sets)))
    for i, stop in enumerate(netting.stops):
        if netting.bridged_sets[i]:
            order = np.append(times, labels["times"][chosen[i]]).argsort(kind="stable")
            ee = np.hstack([dated[:, i], between[:, chosen[i]]])[:, order]
            weights = np.append(0 * times, labels["lengths"][chosen[i]])[order]
        else:  # ORE's rule
            horizon = max(min(stop, basel_year(netting.today)), times[1])
            ee, weights = dated[:, i], np.diff(times, prepend=0) * (times <= horizon + SAME_TIME)
        averages[:, :, i] = (np.array([ee, _running_peak(ee)]) * weights).sum(axis=-1) / weights.sum()
    (figures["basel_epe"], errors["basel_epe"]), (figures["basel_eepe"], errors["basel_eepe"]) = averages


def _running_peak(ee: np.ndarray) -> np.ndarray:
    """Return the highest value so far, and its error, from `ee` (value or error, time)."""
    return ee[:, np.maximum.accumulate(np.arange(ee.shape[1]) * (ee[0] == np.maximum.accumulate(ee[0])))]


def _add_trades(netting: Netting, sums: Sums, figures: Figures, errors: Figures) -> None:
    """Add each trade's mean value, its drift and its shares of its set's figures."""
    totals = sums.totals
    figures["trade_value"] = as_float(totals["trades"][:, :, VALUE]).T / sums.paths
    figures["drift"], errors["drift"] = (
        each.T for each in mean_and_error(totals["trades"][:, :, GAIN:], sums.ranges)
    )
    for names, total in ((("epe", "ene"), "trade_exposure"), (ALLOCATED, "trade_adjustments")):
        for name, shares in zip(names, as_float(totals[total]).T / sums.paths, strict=True):
            figures[f"trade_{name}"] = _allocated(netting, shares, figures[name])
    size, *outside = as_float(totals["outside"])
    for name, part in zip(("outside_strikes", "outside_expiries"), outside, strict=True):
        figures[name], figures[f"total_{name}"] = (
            part / np.where(size, size, 1),
            part.sum() / (size.sum() or 1),
        )


def _allocated(netting: Netting, shares: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Make the trades' `shares` add up to their sets' `totals`.

    Initial margin and skipped calls belong to no trade, so they follow the shares' sizes.
    """
    for members, total in zip(netting.portfolio.members, totals, strict=True):
        sizes = abs(shares[members])
        sizes += ~sizes.any(axis=0)
        shares[members] += (total - shares[members].sum(axis=0)) * sizes / sizes.sum(axis=0)
    return shares
