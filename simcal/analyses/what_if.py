"""The effect of new or unwound trades on a finished run."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from simcal.analyses.charge import charges, risky_annuity
from simcal.analyses.paired import outcome
from simcal.analyses.replay import ReplayJob
from simcal.calibration.protocol import Calibrator
from simcal.errors import InputError
from simcal.market.curves import Market
from simcal.risk.exposure.netting import asked
from simcal.scenarios.scenario import Scenario
from simcal.scenarios.timeline import SAME_TIME
from simcal.simulation.executor import Progress, in_this_process
from simcal.simulation.results import xva_noise
from simcal.simulation.simulated import ScenarioJob, recipe_of
from simcal.simulation.store.folder import StoredRows, is_outdated
from simcal.simulation.store.netted import is_recordable
from simcal.simulation.store.recipe import plain
from simcal.trades.netting import NettingSet
from simcal.trades.portfolio import Portfolio, linked_sets
from simcal.trades.trades import Trade

FIGURES = ["cva", "dva", "fva", "mva", "peak_pfe", "basel_eepe"]
_KEPT = [*FIGURES, "xva_noise"]
_MOST_UNWOUND = 100  # times the size of what is kept, which the rows' rounding would otherwise blur
_SAME_VALUE = 1e-7
_LINKED = "it shares its dates and margin threshold with another set of its group"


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
    attribute `revalued` lists the sets whose other trades had to be valued again, and `reasons` says why.

    By netting set, `charge` is the change in CVA - DVA + FVA + MVA, and `running_charge` the amount a year
    that is worth as much, until those trades end. `charge_error` and NAME_change_error are standard errors.
    """
    if "exposure_time" not in run.dims:
        raise InputError("this run has no portfolio, and so no exposure")
    old, paths = {trade.id: trade for trade in portfolio.trades}, run.attrs["paths"]
    unwound = {unwind} if isinstance(unwind, str) else set(unwind)
    new = list(Portfolio(trades).trades) if trades else []
    gone = {id: old[id] for id in sorted((unwound | {trade.id for trade in new}) & old.keys())}
    changed = list(dict.fromkeys(trade.netting_set for trade in (*new, *gone.values())))
    links = _links(portfolio, [each for each in netting_sets if each.id in changed])
    changed = list(_with_linked(dict.fromkeys(changed, ""), links))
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

    last_payments = _last_payments([*new, *gone.values()], scenario)
    with_xva = {id for id in changed if asked(portfolio, terms[id])}
    horizon = max((_last_payments(new, scenario).get(id, 0.0) for id in with_xva), default=0.0)

    def book_after(sets: Collection[str]) -> Portfolio:
        chosen = [each for each in (*kept.values(), *new) if each.netting_set in sets]
        return replace(portfolio, trades=chosen, netting_sets=list(terms.values()), capital=None)

    def revalued(book: Portfolio) -> xr.Dataset:
        return outcome(ScenarioJob(scenario, paths, calibrator, book, horizon=horizon), progress).exposure[
            _KEPT
        ]

    # By netting set, why its figures before the change would not be the run's if they were found now.
    stale = (
        dict.fromkeys(changed, "another version of simcal, or of a plug-in, made the run") if outdated else {}
    )
    if horizon > (end := scenario.times[-1] + SAME_TIME):
        ends = _last_payments([each for each in old.values() if each.netting_set in changed], scenario)
        stale |= {id: "its trades outlast the run, which had to go further" for id in ends if ends[id] > end}
    rows, after = StoredRows.of(run) if staying - stale.keys() else None, list[xr.Dataset]()
    reasons = (
        _unserved(run, rows, portfolio, terms, staying, list(kept.values()), list(gone.values())) | stale
    )
    # A linked set that is new, or keeps no trade, cannot be replayed with the others.
    reasons |= {id: _LINKED for ids in links for id in ids if id in changed and id not in staying}
    stale, reasons = _with_linked(stale, links), _with_linked(reasons, links)
    while rows and (served := staying - reasons.keys()) and not after:
        job = ReplayJob(
            scenario, paths, calibrator, book_after(served), kept.keys(), portfolio, rows, horizon
        )
        if moved := job.kept.sets_on_other_dates():
            reasons |= dict.fromkeys(moved, "the change moves its default dates")
        elif repriced := _valued_otherwise(run, job.unwinding):
            stale |= dict.fromkeys(repriced, "an unwound trade's value today is not the run's")
            reasons |= stale
        else:
            job.prepare()
            with in_this_process():  # a cluster's workers need not see the store
                after.append(outcome(job, progress).exposure[_KEPT])
        stale, reasons = _with_linked(stale, links), _with_linked(reasons, links)
    if others := (staying | {each.netting_set for each in new}) - (staying - reasons.keys()):
        after.append(revalued(book_after(others)))

    before = [] if outdated else [_stored(run, scenario).drop_sel(netting_set=list(stale))]
    if again := [each for each in portfolio.trades if each.netting_set in stale]:
        before.append(revalued(replace(portfolio, trades=again, capital=None)))
    market = Market(rate=scenario.currencies[scenario.currencies.base].rate, date=scenario.date)
    annuities = [
        risky_annuity(terms[id], market, last_payments.get(id, max(last_payments.values()))) for id in changed
    ]
    valued = [id for id in changed if id in staying and id in reasons]
    return _table(before, after, xr.DataArray(annuities, {"netting_set": changed})).assign_attrs(
        paths=paths, quantile=portfolio.quantile, revalued=valued, reasons=[reasons[id] for id in valued]
    )


def _links(portfolio: Portfolio, new_terms: Sequence[NettingSet]) -> list[list[str]]:
    """Return the ids of the netting sets that depend on each other, before the change or after it."""
    after = list({each.id: each for each in (*portfolio.netting_sets, *new_terms)}.values())
    return [
        [sets[i].id for i in linked]
        for sets in (portfolio.netting_sets, after)
        for linked in linked_sets(sets)
    ]


def _with_linked(reasons: dict[str, str], links: list[list[str]]) -> dict[str, str]:
    """Add to the `reasons`, which are by netting set, one for each set that is linked to those."""
    more = {id: _LINKED for ids in links if reasons.keys() & ids for id in ids if id not in reasons}
    return _with_linked(reasons | more, links) if more else reasons


def _last_payments(trades: Sequence[Trade], scenario: Scenario) -> dict[str, float]:
    """Return, by netting set, when the last of these trades makes its last payment."""
    found: dict[str, float] = {}
    for trade in (each.dated(scenario.date) for each in trades):
        found[trade.netting_set] = max(found.get(trade.netting_set, 0), trade.pay_time, trade.premium_time)
    return found


def _stored(run: xr.Dataset, scenario: Scenario) -> xr.Dataset:
    """Return the run's own figures. Without its `xva_noise`, no change has a known error."""
    # Left to choose, dask would take a third of a second to import distributed.
    found = run[[name for name in _KEPT if name in run]].compute(scheduler="sync")
    unknown = np.nan * xva_noise(None, run.sizes["netting_set"], scenario.scrambles)
    return found if "xva_noise" in found else found.assign(xva_noise=unknown)


def _unserved(
    run: xr.Dataset,
    rows: StoredRows | None,
    portfolio: Portfolio,
    terms: dict[str, NettingSet],
    sets: set[str],
    kept: list[Trade],
    gone: list[Trade],
) -> dict[str, str]:
    """Return, for those of the `sets` that the stored rows cannot serve under their new `terms`, why not."""
    if rows is None:
        return dict.fromkeys(sets, "the run has no stored netted values")
    found = dict.fromkeys(_dwarfed(run, kept, gone), "what is unwound dwarfs what stays")
    for old, new in ((each, terms[each.id]) for each in portfolio.netting_sets if each.id in sets):
        if not (is_recordable(old) and is_recordable(new)):
            found[old.id] = "its terms need the trades' values in other markets too"
        elif old.margin_period != new.margin_period:
            found[old.id] = "its margin period changes"
    return found


def _table(before: list[xr.Dataset], after: list[xr.Dataset], annuities: xr.DataArray) -> xr.Dataset:
    """Join the figures of some netting sets each. A set without trades has 0."""
    blank, sets = 0 * [*before, *after][0], annuities["netting_set"].values
    old, new = (
        xr.concat(parts or [blank], "netting_set").reindex(netting_set=sets, fill_value=0.0)
        for parts in (before, after)
    )
    change, cases = new - old, pd.Index(["before", "after", "change"], name="case", dtype=object)
    table = xr.concat([each[FIGURES] for each in (old, new, change)], cases, data_vars="all")
    return table.merge(charges(change, change["xva_noise"], annuities)).drop_attrs(deep=False)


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
    for each in (book, given):
        each.pop("capital", None)  # none of the FIGURES depends on it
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
    """Return two parts of recipes, but for the fields that only one version of simcal has."""
    if isinstance(old, dict) and isinstance(new, dict):
        shared = old.keys() & new.keys()
        return ("class" in old or old.keys() == new.keys()) and all(_agree(old[k], new[k]) for k in shared)
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_agree, old, new))
    return bool(old == new) or (isinstance(old, str) and new is None)  # a word that is no longer a default


def _dwarfed(run: xr.Dataset, kept: list[Trade], gone: list[Trade]) -> set[str]:
    """Return the netting sets that lose nearly all their size. A trade's is its largest mean plus spread."""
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
    """Return the sets with an unwound trade whose day-0 value is not the run's, as after a new pricer."""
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
