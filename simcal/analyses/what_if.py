"""The effect of new or unwound trades on a finished run."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from simcal.analyses.paired import outcome
from simcal.analyses.replay import ReplayJob
from simcal.calibration.protocol import Calibrator
from simcal.errors import InputError
from simcal.scenarios.scenario import Scenario
from simcal.simulation.executor import Progress, in_this_process
from simcal.simulation.simulated import ScenarioJob, recipe_of
from simcal.simulation.store.folder import StoredRows, is_outdated
from simcal.simulation.store.netted import is_recordable
from simcal.simulation.store.recipe import plain
from simcal.trades.netting import NettingSet
from simcal.trades.portfolio import Portfolio
from simcal.trades.trades import Trade

FIGURES = ["cva", "dva", "fva", "mva", "peak_pfe", "basel_eepe"]
_MOST_UNWOUND = 100  # times the size of what is kept, which the rows' rounding would otherwise blur
_SAME_VALUE = 1e-7


def what_if(
    run: xr.Dataset,
    scenario: Scenario,
    trades: Sequence[Trade] = (),
    *,
    portfolio: Portfolio,
    calibrator: Calibrator | None = None,
    netting_sets: Sequence[NettingSet] = (),
    unwind: Collection[str] = (),
    progress: Progress | None = None,
) -> xr.Dataset:
    """Return FIGURES along `case` ("before", "after" and "change"), for the netting sets that change.

    `scenario`, `portfolio` and `calibrator` are those of `run`. Each of `trades` is added, or replaces the
    one with its id, and the ids in `unwind` are taken out. `netting_sets` give new terms to the sets that
    change. Only those trades are valued, if `run` is from a store whose netted values can serve. The
    attribute `revalued` lists the sets whose other trades had to be valued again.
    """
    if "exposure_time" not in run.dims:
        raise InputError("this run has no portfolio, and so no exposure")
    old, paths = {trade.id: trade for trade in portfolio.trades}, run.attrs["paths"]
    unwound = {unwind} if isinstance(unwind, str) else set(unwind)
    new = list(Portfolio(trades).trades) if trades else []
    gone = {id: old[id] for id in sorted((unwound | {trade.id for trade in new}) & old.keys())}
    changed = list(dict.fromkeys(trade.netting_set for trade in (*new, *gone.values())))
    outdated = is_outdated(run, scenario)
    _check_is_of(run, recipe_of(scenario, paths, calibrator, None), portfolio, set(changed), outdated)
    for id in unwound - old.keys():
        raise InputError(f"the run has no trade {id!r} to unwind")
    if not changed:
        raise InputError("give new trades, or some to unwind")
    known = {*changed, *(each.id for each in portfolio.netting_sets)}
    for id in (each.id for each in netting_sets if each.id not in known):
        raise InputError(f"`netting_sets` gives terms to {id!r}, which neither the run nor a new trade has")
    terms = {each.id: each for each in (*portfolio.netting_sets, *netting_sets)}
    for id in set(changed) - terms.keys():
        raise InputError(f"netting set {id!r} is new, so it needs its terms in `netting_sets`")
    kept = {id: each for id, each in old.items() if each.netting_set in changed and id not in gone}
    staying = {each.netting_set for each in kept.values()}

    def book_after(sets: Collection[str]) -> Portfolio:
        chosen = [each for each in (*kept.values(), *new) if each.netting_set in sets]
        return replace(portfolio, trades=chosen, netting_sets=list(terms.values()))

    def revalued(book: Portfolio) -> xr.Dataset:
        return outcome(ScenarioJob(scenario, paths, calibrator, book), progress).exposure[FIGURES]

    # The sets whose figures before the change would not be the run's if they were found now.
    stale = set(changed) if outdated else set()
    served = {each.id for each in portfolio.netting_sets if _serves(each, terms[each.id])} & (staying - stale)
    rows, after = StoredRows.of(run) if served else None, list[xr.Dataset]()
    served = served - _dwarfed(run, list(kept.values()), list(gone.values())) if rows else set()
    while rows and served and not after:
        job = ReplayJob(scenario, paths, calibrator, book_after(served), kept.keys(), portfolio, rows)
        if moved := job.kept.sets_on_other_dates():
            served -= moved
        elif repriced := _valued_otherwise(run, job.unwinding):
            served, stale = served - repriced, stale | repriced
        else:
            job.prepare()
            with in_this_process():  # a cluster's workers need not see the store
                after.append(outcome(job, progress).exposure[FIGURES])
    if others := (staying | {each.netting_set for each in new}) - served:
        after.append(revalued(book_after(others)))

    # Left to choose, dask would take a third of a second to import distributed.
    before = [] if outdated else [run[FIGURES].compute(scheduler="sync").drop_sel(netting_set=list(stale))]
    if again := [each for each in portfolio.trades if each.netting_set in stale]:
        before.append(revalued(replace(portfolio, trades=again)))
    return _table(before, after, changed).assign_attrs(
        paths=paths, quantile=portfolio.quantile, revalued=[id for id in changed if id in staying - served]
    )


def _table(before: list[xr.Dataset], after: list[xr.Dataset], sets: list[str]) -> xr.Dataset:
    """From the figures of some netting sets each. A set without trades has 0."""
    blank = 0 * [*before, *after][0]
    old, new = (
        xr.concat(parts or [blank], "netting_set").reindex(netting_set=sets, fill_value=0.0)
        for parts in (before, after)
    )
    cases = pd.Index(["before", "after", "change"], name="case", dtype=object)
    return xr.concat([old, new, new - old], cases, data_vars="all").drop_attrs(deep=False)


def _check_is_of(
    run: xr.Dataset, recipe: dict[str, Any], portfolio: Portfolio, sets: set[str], outdated: bool
) -> None:
    """Of the trades outside `sets`, only the ids and netting sets can matter."""
    stored = json.loads(run.attrs.get("recipe", "{}"))
    book = stored.get("portfolio") or {"trades": []}
    book["trades"] = [
        each if each["netting_set"] in sets else f"{each['id']} in {each['netting_set']}"
        for each in book["trades"]
    ]
    given = {field.name: getattr(portfolio, field.name) for field in fields(portfolio)}
    given["trades"] = [
        each if each.netting_set in sets else f"{each.id} in {each.netting_set}" for each in portfolio.trades
    ]
    recipe = recipe | {"portfolio": {"class": type(portfolio).__name__} | plain(given)}
    if outdated:
        recipe.pop("nets")
    for key, setting in recipe.items():
        if not (_agree(stored.get(key, setting), setting) if outdated else stored.get(key) == setting):
            raise InputError(f"the run differs from this scenario in {key}: give the one that made it")


def _agree(old: Any, new: Any) -> bool:
    """Two parts of recipes, but for the fields that only one version of simcal has."""
    if isinstance(old, dict) and isinstance(new, dict):
        shared = old.keys() & new.keys()
        return ("class" in old or old.keys() == new.keys()) and all(_agree(old[k], new[k]) for k in shared)
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_agree, old, new))
    return bool(old == new) or (isinstance(old, str) and new is None)  # a word that is no longer a default


def _serves(old: NettingSet, new: NettingSet) -> bool:
    """Whether rows were stored under the `old` terms, and are all that the `new` ones need."""
    return is_recordable(old) and is_recordable(new) and old.margin_period == new.margin_period


def _dwarfed(run: xr.Dataset, kept: list[Trade], gone: list[Trade]) -> set[str]:
    """The netting sets that lose nearly all of their size. A trade's is its largest mean plus spread."""
    if not (kept and gone):
        return set()
    spreads = np.nan_to_num(run["drift_error"].values) * np.sqrt(run.attrs["paths"])
    sizes = pd.Series((abs(run["trade_value"].values) + spreads).max(axis=1), run["trade"].values)
    stays, goes = (
        sizes[[each.id for each in trades]].groupby([each.netting_set for each in trades]).sum()
        for trades in (kept, gone)
    )
    return {id for id in stays.index if goes.get(id, 0) > _MOST_UNWOUND * stays[id]}


def _valued_otherwise(run: xr.Dataset, unwinding: ScenarioJob | None) -> set[str]:
    """The netting sets with an unwound trade whose day-0 value is not the run's, as after a new pricer."""
    if unwinding is None:
        return set()
    unwinding.prepare()
    then = dict(zip(run["trade"].values.tolist(), run["trade_value"][:, 0].values, strict=True))
    now, book = unwinding.plan.day0.value, unwinding.setup.book
    trades = ((book.trades[row], now[row]) for row in book.valued)
    return {
        each.netting_set
        for each, value in trades
        if abs(value - then[each.id]) > _SAME_VALUE * abs(then[each.id])
    }
