"""Finds PFE and its peaks, for netting sets and counterparties, and compares them with their limits.

A *row* is a netting set or, after those, one of `Portfolio.joint_sets`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from simcal.errors import InputError
from simcal.market.dates import DAYS_PER_YEAR, calendar_dates
from simcal.risk.exposure.netting import Netting
from simcal.risk.exposure.tally import pfe_ranks
from simcal.risk.sums import Sums, scramble_sizes, untagged
from simcal.scenarios.timeline import SAME_TIME

Figures = dict[str, np.ndarray]
"""Figures, or their standard errors, by the names in `Exposure`."""
_LEAP_DAYS = 8 / DAYS_PER_YEAR
"""A run to 30 years stops this far short of the tenor 30Y at most, and still counts as covering it."""


class _Profiles(NamedTuple):
    """Holds PFE and its standard error, on the first axis, at one quantile."""

    dated: np.ndarray
    """(2, row, shared default date)."""
    rows: np.ndarray
    times: np.ndarray
    points: np.ndarray
    """(2, point): at those `rows` and `times`, which are all the dates and both sides of each jump."""


def _profiles(netting: Netting, sums: Sums, quantile: float) -> _Profiles:
    sizes = scramble_sizes(sums.ranges, netting.scrambles)

    def quantiles(tails: np.ndarray) -> np.ndarray:
        """Return (value or error, ...).

        For independent paths the error is half the range of the ranks a standard error away.
        """
        places = np.array(pfe_ranks(sums.paths, quantile)) - (sums.paths - tails.shape[-1])
        if places[0] < 0:
            raise InputError(
                f"these blocks hold {sums.paths:,} paths, more than the run that they were made for"
            )
        values, scrambles = untagged(tails)
        low, pfe, high = np.moveaxis(np.maximum(np.partition(values, places)[..., places], 0), -1, 0)
        share = _share_of_plain_error(values > pfe[..., None], scrambles, sizes)
        return np.array([pfe + 0.0, 0.5 * (high - low) * share], float)

    dated = quantiles(sums.tails["dates"])
    points, rows = dated.reshape(2, -1), np.arange(dated.shape[1]).repeat(dated.shape[2])
    times = np.tile(netting.times, dated.shape[1])
    if "peaks" in sums.tails:
        points = np.hstack([points, quantiles(sums.tails["peaks"])])
        rows, times = np.append(rows, sums.labels["peak_sets"]), np.append(times, sums.labels["peak_times"])
    return _Profiles(dated, rows, times, points)


def _share_of_plain_error(beyond: np.ndarray, scrambles: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the error of the number of paths `beyond` a quantile, over that for independent paths.

    It comes from the spread of that number between the scrambles, which have so many paths each (`sizes`).
    """
    shape, paths, used = beyond.shape[:-1], sizes.sum(), np.count_nonzero(sizes)
    places = np.arange(math.prod(shape)).reshape(*shape, 1) * len(sizes) + scrambles
    counts = np.bincount(places[beyond], minlength=math.prod(shape) * len(sizes)).reshape(*shape, len(sizes))
    total = counts.sum(axis=-1)
    # Each scramble may count the same by chance, so its count is taken as at least as unsure as a rounding.
    squares = np.maximum(((counts - sizes * total[..., None] / paths) ** 2).sum(axis=-1), used / 12)
    plain = total * (1 - total / paths) * (used - 1) / used
    return np.sqrt(np.divide(squares, plain, out=np.ones(shape), where=plain > 1))


def add_pfe(netting: Netting, sums: Sums, figures: Figures, errors: Figures) -> None:
    """Add PFE on the output dates, its peaks over all dates and instants, and the usage of limits."""
    portfolio = netting.portfolio
    profiles = _profiles(netting, sums, portfolio.quantile)
    highest = np.lexsort((profiles.points[0], profiles.rows))[np.bincount(profiles.rows).cumsum() - 1]
    by_row = {"pfe": profiles.dated[:, :, netting.outputs], "peak_pfe": profiles.points[:, highest]}
    if netting.buckets.labels:
        peaks = _bucket_peaks(netting, profiles)
        by_row |= {"bucket_pfe": peaks[:2], "bucket_pfe_time": peaks[2:]}
        if netting.today:
            days = calendar_dates(netting.today, np.nan_to_num(peaks[2:]))
            by_row["bucket_pfe_date"] = np.where(np.isnan(peaks[2:]), np.datetime64("NaT", "ns"), days)
        if portfolio.pfe_quantiles:
            more = (_bucket_peaks(netting, _profiles(netting, sums, q))[:2] for q in portfolio.pfe_quantiles)
            by_row["bucket_pfe_by_quantile"] = np.stack(list(more), axis=-1)
    levels = {"": np.arange(len(portfolio.netting_sets))}
    if portfolio.counterparties:
        levels["counterparty_"] = netting.counterparty_rows
    for prefix, rows in levels.items():
        for name, found in by_row.items():
            for table, part in zip((figures, errors), found[:, rows], strict=False):
                table[prefix + name] = part
    if netting.limits is not None:
        figures["limit"] = netting.limits
        figures["limit_usage"] = _usage(netting, figures["counterparty_bucket_pfe"], netting.limits)


def _bucket_peaks(netting: Netting, profiles: _Profiles) -> np.ndarray:
    """Return (peak or error or time, row, bucket). It is NaN where a row outlasts the run, beyond that.

    At a bucket's end PFE is interpolated in the root of time, in which it first grows along a line.
    """
    horizon, edges = netting.times[-1], np.append(0, netting.buckets.ends)
    found = np.empty((3, len(netting.row_stops), len(edges) - 1))
    order = np.lexsort((profiles.times, profiles.rows))
    for row, own in enumerate(np.split(order, np.bincount(profiles.rows).cumsum()[:-1])):
        stop = netting.row_stops[row]
        own = own[profiles.times[own] < stop - SAME_TIME]
        points = np.vstack([profiles.points[:, own], profiles.times[own]])
        if stop <= horizon + SAME_TIME:
            points = np.column_stack([points, [0, 0, stop]])
        ends = np.minimum(edges, horizon)
        at_ends = np.array([*(np.interp(ends**0.5, points[2] ** 0.5, each) for each in points[:2]), ends])
        for bucket in range(len(edges) - 1):
            inside = points[:, (points[2] >= edges[bucket]) & (points[2] <= edges[bucket + 1])]
            inside = np.column_stack([at_ends[:, bucket], inside, at_ends[:, bucket + 1]])
            found[:, row, bucket] = inside[:, inside[0].argmax()]
        found[2, row, found[0, row] == 0] = np.nan
        found[:, row, (edges[:-1] >= horizon - SAME_TIME) & (stop > horizon + SAME_TIME)] = np.nan
        found[:2, row, edges[:-1] >= stop - SAME_TIME] = 0
    return found


def _usage(netting: Netting, peaks: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Return peak / limit. Where the run stops too early to rule out a breach, that is NaN."""
    with np.errstate(divide="ignore", invalid="ignore"):
        usage = np.where(peaks == 0, 0 * limits, peaks / limits)
    stops, ends = netting.row_stops[netting.counterparty_rows, None], netting.buckets.ends
    is_cut_short = np.minimum(stops, ends - _LEAP_DAYS) > netting.times[-1] + SAME_TIME
    return np.where(
        is_cut_short & (np.append(0, ends[:-1]) < stops - SAME_TIME) & (usage <= 1), np.nan, usage
    )
