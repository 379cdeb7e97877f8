"""The effect of new or unwound trades on a finished run."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from simcal.analyses import limit_usage as limits
from simcal.analyses.change import Change
from simcal.analyses.charge import charges, last_payment
from simcal.analyses.paired import outcome
from simcal.analyses.replay import CapitalJob, ReplayJob
from simcal.analyses.stored import OUTDATED, StoredRun
from simcal.calibration.protocol import Calibrator
from simcal.errors import InputError
from simcal.risk.exposure.netting import asked
from simcal.scenarios.scenario import Scenario
from simcal.scenarios.timeline import SAME_TIME
from simcal.simulation.executor import Progress, in_this_process
from simcal.simulation.simulated import ScenarioJob
from simcal.simulation.store.folder import StoredRows
from simcal.simulation.store.netted import is_recordable
from simcal.simulation.store.recipe import plain
from simcal.trades.netting import NettingSet
from simcal.trades.portfolio import Portfolio
from simcal.trades.trades import Trade

FIGURES = ["cva", "dva", "fva", "mva", "peak_pfe", "basel_eepe"]
_IF_ASKED = ["colva", "kva", "ead"]
_BY_SET = [*FIGURES, *_IF_ASKED, "xva_noise"]
_MOST_UNWOUND = 100  # times the size of what is kept, which the rows' rounding would otherwise blur
_SAME_VALUE = 1e-7
Reasons = dict[str, str]
"""By netting set, why all its trades must be valued again."""


def what_if(
    run: xr.Dataset,
    scenario: Scenario,
    trades: Sequence[Trade] = (),
    *,
    portfolio: Portfolio,
    calibrator: Calibrator | None = None,
    netting_sets: Sequence[NettingSet] = (),
    unwind: Collection[str] = (),
    real_world: Scenario | None = None,
    progress: Progress | None = None,
) -> xr.Dataset:
    """Return XVA, peak PFE and EEPE along `case` ("before", "after", "change"), for the sets that change.

    `scenario`, `portfolio` and `calibrator` are those of `run`, though the portfolio may lack the groups of
    counterparties that do not change. Each of `trades` is added, or replaces the one with its id, and the ids
    in `unwind` are taken out. `netting_sets` give new terms to the sets that change.

    Only those trades are valued, if `run` is from a store whose netted values can serve. The attribute
    `revalued` lists the sets whose other trades had to be valued again, and `reasons` says why.

    By netting set, `charge` is the change in CVA - DVA + FVA + MVA + ColVA + KVA. `running_charge` is the
    amount a year that is worth as much, and `running_spread` is that as a share of the trades' `notional`.
    `charge_error` and NAME_change_error are standard errors.

    Counterparties with limits get `counterparty_bucket_pfe`, `limit` and `limit_usage` in each case. If the
    run checked its limits on other paths, `real_world` is their scenario.
    """
    if not isinstance(portfolio, Portfolio):
        raise InputError(f"portfolio must be the run's Portfolio, not {portfolio!r}")
    change = Change(portfolio, trades, unwind, netting_sets)
    stored = StoredRun(run, scenario, portfolio, calibrator, change)
    if change.limited and real_world is None and "real_world_limit_usage" in run:
        raise InputError(
            "this run checks its limits in the real world: give real_world=file.real_world.scenario"
        )
    runs = _Runs(change, stored, scenario, calibrator, progress)
    after = runs.after()
    before = runs.before()
    table, reasons = _table(change, scenario, before, after), runs.reasons
    if change.limited:
        if real_world:
            before, after = runs.in_real_world(real_world)
            reasons = dict.fromkeys(change.limited, "its limits are checked in the real world") | reasons
        buckets = limits.buckets_of(change, scenario.date)
        table = table.merge(limits.limit_usage(change, buckets, before, after))
    valued = [id for id in change.involved if id in reasons and id in runs.staying]
    return table.assign_attrs(
        paths=stored.paths,
        quantile=portfolio.quantile,
        revalued=valued,
        reasons=[reasons[id] for id in valued],
    )


class _Runs:
    """Finds the involved netting sets' figures after a `change`, and then before it, valuing what it must."""

    def __init__(
        self,
        change: Change,
        stored: StoredRun,
        scenario: Scenario,
        calibrator: Calibrator | None,
        progress: Progress | None,
    ) -> None:
        self._change, self._stored, self._scenario = change, stored, scenario
        self._calibrator, self._progress = calibrator, progress
        self.staying = {each.netting_set for each in change.kept}
        """The netting sets that keep a trade."""
        capital = change.portfolio.capital
        whole_lives = [
            id
            for id in change.involved
            if asked(change.portfolio, change.terms[id]) or id in change.limited or (capital and capital.cost)
        ]
        self._horizon = max((self._last_payment(change.new, id) for id in whole_lives), default=0.0)
        self.reasons: Reasons = {}
        self._stale: set[str] = set()
        """The sets whose figures before the change would not be the run's if they were found now."""
        self._add_stale(self._stale_at_first())

    def _last_payment(self, trades: Sequence[Trade], id: str) -> float:
        own = [each for each in trades if each.netting_set == id]
        return last_payment(own, self._change.terms[id], self._scenario)

    def _stale_at_first(self) -> Reasons:
        change, run, end = self._change, self._stored.run, self._scenario.times[-1] + SAME_TIME
        if self._stored.is_outdated:
            return dict.fromkeys(change.involved, OUTDATED)
        if not _has_same_capital(change, self._stored.capital):
            return dict.fromkeys(change.involved, "the terms of capital are not the run's")
        found = {
            id: "its trades outlast the run, which had to go further"
            for id in (change.involved if self._horizon > end else ())
            if self._last_payment(change.portfolio.trades, id) > end
        }
        if held := change.limited & change.old_terms.keys():
            ends = limits.buckets_of(change, self._scenario.date).ends[:-1]
            if "limit_usage" not in run or not np.isin(ends, run["bucket_end"].values).all():
                found |= dict.fromkeys(held, "the run lacks a tenor of the limits")
        return found

    def _add_stale(self, reasons: Reasons) -> None:
        linked = self._change.with_linked(reasons)
        self._stale.update(linked)
        shared = "it shares a margin threshold or limits with a set that had to be"
        self.reasons |= {id: reasons.get(id, shared) for id in linked}

    def after(self) -> list[xr.Dataset]:
        change, stored = self._change, self._stored
        if not (book := change.after(change.involved)):
            return []
        rows = StoredRows.of(stored.run) if self.staying - self._stale else None
        self.reasons = _unserved(change, stored.run, rows) | self.reasons
        while rows and (served := self.staying - self.reasons.keys()):
            job = ReplayJob(self._scenario, stored, self._calibrator, change, served, rows, self._horizon)
            if moved := job.kept.sets_on_other_dates():
                self.reasons |= dict.fromkeys(moved, "the change moves its default dates")
            elif repriced := _valued_otherwise(stored.run, job.unwinding):
                self._add_stale(dict.fromkeys(repriced, "an unwound trade's value today is not the run's"))
            else:
                job.prepare()
                with in_this_process():  # a cluster's workers need not see the store
                    return [outcome(job, self._progress).exposure]
        return self._valued(book, self._scenario)

    def before(self) -> list[xr.Dataset]:
        """Return runs of which the later ones count."""
        names = [*_BY_SET, *limits.NEEDED * bool(self._change.limited)]
        held = [] if self._stale >= {*self._change.involved} else [self._stored.figures(names)]
        return held + self._valued(self._change.before(self._stale), self._scenario)

    def in_real_world(self, scenario: Scenario) -> tuple[list[xr.Dataset], list[xr.Dataset]]:
        """Return the runs before and after the change, for the sets under limits. No store has their rows."""
        books = self._change.before(self._change.limited), self._change.after(self._change.limited)
        before, after = (self._valued(each and each.without_prices(), scenario) for each in books)
        return before, after

    def _valued(self, book: Portfolio | None, scenario: Scenario) -> list[xr.Dataset]:
        if book is None:
            return []
        job = CapitalJob(scenario, self._stored.paths, self._calibrator, book, horizon=self._horizon)
        return [outcome(job, self._progress).exposure]


def _has_same_capital(change: Change, stored: dict[str, Any] | None) -> bool:
    """Compare the terms of capital with the run's, but for what they say of new trades and clients."""
    if not (stored and (given := plain(change.portfolio.capital))):
        return not (stored or change.portfolio.capital)
    portfolio = change.portfolio
    holders = {*change.old_terms, *(each.name for each in portfolio.counterparties)}
    names = {"equivalents": {each.id for each in change.kept + change.gone}}
    names |= {"risk_weight": holders, "cva_risk_weight": holders}

    def of_the_run(terms: dict[str, Any]) -> dict[str, Any]:
        tables = (name for name in names if isinstance(terms[name], dict))
        return terms | {n: {key: terms[n][key] for key in terms[n].keys() & names[n]} for n in tables}

    return of_the_run(given) == of_the_run(stored)


def _unserved(change: Change, run: xr.Dataset, rows: StoredRows | None) -> Reasons:
    """Return the involved sets that the stored rows cannot serve under their new terms."""
    if rows is None:
        return dict.fromkeys(change.involved, "the run has no stored netted values")
    found = dict.fromkeys(_dwarfed(run, change.kept, change.gone), "what is unwound dwarfs what stays")
    for id in change.old_terms.keys() & change.involved:
        old, new = change.old_terms[id], change.terms[id]
        if not (is_recordable(old) and is_recordable(new)):
            found[id] = "its terms need the trades' values in other markets too"
        elif old.margin_period != new.margin_period:
            found[id] = "its margin period changes"
        elif new.initial_margin and _simm_terms(old) != _simm_terms(new):
            found[id] = "its SIMM changes in more than the threshold"
    return found


def _simm_terms(terms: NettingSet) -> dict[str, object]:
    return (plain(terms.initial_margin) or {}) | {"threshold": None}


def _table(
    change: Change, scenario: Scenario, before: list[xr.Dataset], after: list[xr.Dataset]
) -> xr.Dataset:
    """Join the figures of the netting sets that are shown. A set without trades has 0."""
    parts = [[_by_set(each) for each in runs] for runs in (before, after)]
    blank = 0 * [*parts[0], *parts[1]][0].isel(netting_set=[0])
    old, new = (
        xr.concat(each or [blank], "netting_set")
        .drop_duplicates("netting_set", keep="last")
        .reindex(netting_set=change.shown, fill_value=0.0)
        for each in parts
    )
    names = FIGURES + [name for name in _IF_ASKED if any(each[name].fillna(0).any() for each in (old, new))]
    moves, cases = new - old, pd.Index(["before", "after", "change"], name="case", dtype=object)
    table = xr.concat([each[names] for each in (old, new, moves)], cases, data_vars="all")
    return table.merge(charges(change, scenario, moves[[*names, "xva_noise"]])).drop_attrs(deep=False)


def _by_set(run: xr.Dataset) -> xr.Dataset:
    """Return a run's figures by netting set, with day 0's EAD, and 0 for those that it does not ask for."""
    found = run[[name for name in _BY_SET if name in run]]
    found = found.isel(exposure_time=0, drop=True, missing_dims="ignore").reset_coords(drop=True)
    return found.assign({name: xr.zeros_like(found["peak_pfe"]) for name in _IF_ASKED if name not in found})


def _dwarfed(run: xr.Dataset, kept: list[Trade], gone: list[Trade]) -> set[str]:
    """Return the netting sets that lose nearly all their size. That is of values, exposure and noise."""
    if not (kept and gone):
        return set()
    spreads = np.nan_to_num(run["drift_error"].values) * np.sqrt(run.attrs["paths"])
    means = sum(abs(run[f"trade_{name}"].values) for name in ("value", "epe", "ene"))
    sizes = pd.Series((means + spreads).max(axis=1), run["trade"].values)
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
