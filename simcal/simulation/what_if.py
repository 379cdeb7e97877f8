"""The effect of new or unwound trades on a finished run."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from dataclasses import replace

import pandas as pd
import xarray as xr

from simcal.calibration.protocol import Calibrator
from simcal.errors import InputError
from simcal.scenarios.scenario import Scenario
from simcal.simulation.paired import outcome
from simcal.simulation.results import exposure_of
from simcal.simulation.simulated import ScenarioJob, recipe_of
from simcal.simulation.workers import Progress
from simcal.trades.netting import NettingSet
from simcal.trades.portfolio import Portfolio
from simcal.trades.trades import Trade

FIGURES = ["cva", "dva", "fva", "mva", "peak_pfe", "basel_eepe"]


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
    """FIGURES along `case` ("before", "after" and "change"), for the netting sets that change.

    `scenario`, `portfolio` and `calibrator` are those of `run`. Each of `trades` is added, or replaces the
    one with its id, and the ids in `unwind` are taken out. `netting_sets` give new terms to the sets that
    change. No other netting set is valued again.
    """
    before, stored = exposure_of(run)[FIGURES], json.loads(run.attrs.get("recipe", "{}"))
    for key, given in recipe_of(scenario, before.attrs["paths"], calibrator, portfolio).items():
        if stored.get(key) != given:
            raise InputError(f"the run differs from this scenario in {key}: give the one that made it")
    old, ended = (
        {trade.id: trade for trade in portfolio.trades},
        {unwind} if isinstance(unwind, str) else set(unwind),
    )
    for id in ended - old.keys():
        raise InputError(f"the run has no trade {id!r} to unwind")
    new = list(Portfolio(trades).trades) if trades else []
    ended |= {trade.id for trade in new} & old.keys()
    changed = list(dict.fromkeys(trade.netting_set for trade in (*new, *(old[id] for id in sorted(ended)))))
    if not changed:
        raise InputError("give new trades, or some to unwind")
    before = before.reindex(netting_set=changed, fill_value=0.0)
    after = 0 * before
    if kept := [each for each in old.values() if each.netting_set in changed and each.id not in ended] + new:
        terms = {each.id: each for each in (*portfolio.netting_sets, *netting_sets)}
        for id in set(changed) - terms.keys():
            raise InputError(f"netting set {id!r} is new, so it needs its terms in `netting_sets`")
        job = ScenarioJob(
            scenario,
            before.attrs["paths"],
            calibrator,
            replace(portfolio, trades=kept, netting_sets=list(terms.values())),
        )
        after = outcome(job, progress).exposure[FIGURES].reindex(netting_set=changed, fill_value=0.0)
    cases = pd.Index(["before", "after", "change"], name="case", dtype=object)
    return xr.concat([before, after, after - before], cases, data_vars="all")
