"""How much of their limits some counterparties use, before and after a change."""

from __future__ import annotations

import datetime
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from simcal.analyses.change import Change
from simcal.trades.limits import LATER, Buckets
from simcal.trades.netting import Counterparty, NettingSet

NEEDED = ["counterparty_bucket_pfe", "counterparty_bucket_pfe_error", "limit_usage"]
"""The variables of a run that this reads."""


def buckets_of(change: Change, today: datetime.date | None) -> Buckets:
    """Return the buckets of the involved limits. They end where some of the whole book's do."""
    ends: list[Any] = [*change.portfolio.pfe_buckets, *change.tenors(change.terms)]
    book = Buckets.of(ends, today)
    places = {end: book.places[end] for end in change.tenors(change.involved)}
    chosen = sorted(set(places.values()))
    return Buckets(
        [book.labels[i] for i in chosen],
        book.ends[chosen],
        {end: chosen.index(i) for end, i in places.items()},
    )


def limit_usage(
    change: Change, buckets: Buckets, before: Sequence[xr.Dataset], after: Sequence[xr.Dataset]
) -> xr.Dataset:
    """Return the figures by (case, counterparty, bucket), for the firms with limits above a changed set.

    In each case, the last of the runs that has a counterparty gives its figures.
    """
    old, new = (_limited(terms, change.shown) for terms in (change.old_terms, change.terms))
    firms = old | new
    found = np.zeros((len(NEEDED) + 1, 3, len(firms), len(buckets.ends)))
    for case, (runs, own) in enumerate([(before, firms | old), (after, firms)]):
        for i, name in enumerate(firms):
            found[-1, case, i] = buckets.limits(f"counterparty {name!r}", own[name].limits)
            for run in (each for each in runs if "limit_usage" in each):
                if name in run["counterparty"].values:
                    found[:-1, case, i] = _by_bucket(run.sel(counterparty=name), buckets)
    with np.errstate(invalid="ignore"):  # a usage is infinite where nothing is allowed
        found[:, 2] = found[:, 1] - found[:, 0]
    found[1, 2] = np.nan  # the two peaks share their paths, so their errors do not tell the change's
    dims = "case", "counterparty", "bucket"
    table = xr.Dataset(
        {name: (dims, each) for name, each in zip([*NEEDED, "limit"], found, strict=True)},
        {"counterparty": list(firms), "bucket": buckets.labels},
    )
    is_needed = (found[[0, -1], :2, :, -1] != 0).any()
    return table if is_needed else table.drop_sel(bucket=LATER)


def _limited(terms: Mapping[str, NettingSet], sets: Sequence[str]) -> dict[str, Counterparty]:
    """Return, by name, the firms with limits that hold any of some netting sets. Parents come first."""
    holders = (terms[id].firm for id in sets if id in terms)
    return {each.name: each for firm in holders if firm for each in firm.lineage if each.limits}


def _by_bucket(run: xr.Dataset, buckets: Buckets) -> np.ndarray:
    """Return one counterparty's NEEDED figures in `buckets`, each of which spans some of the run's own."""
    figures, found = (
        np.array([run[name].values for name in NEEDED]),
        np.zeros((len(NEEDED), len(buckets.ends))),
    )
    places = buckets.ends.searchsorted(run["bucket_end"].values)
    for place in np.unique(places):
        own = figures[:, places == place]
        found[:, place] = own[:, np.nan_to_num(own[0], nan=-1).argmax()]
        if np.isnan(own[-1]).any() and not found[-1, place] > 1:  # the run ends too early to tell
            found[-1, place] = np.nan
    return found
