"""What calibrators cost, in time, in fit and in money, on the same paths."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from simcal.analyses.paired import Outcome, outcome, path_mean
from simcal.calibration.protocol import Calibrator, Status
from simcal.calibration.timing import costs
from simcal.errors import InputError
from simcal.scenarios.scenario import Scenario
from simcal.simulation.executor import Progress
from simcal.simulation.simulated import ScenarioJob
from simcal.trades.portfolio import Portfolio

SCENARIO_MODEL = "scenario model"
_FITS = ("fit_error", "status")


def compare(
    scenario: Scenario,
    paths: int,
    calibrators: Mapping[str, Calibrator],
    *,
    portfolio: Portfolio | None = None,
    progress: Callable[[str], Progress] | None = None,
    timed_only: Mapping[str, Calibrator] | None = None,
) -> xr.Dataset:
    """Compare calibrators on the same paths, in a table along `calibrator`.

    It has `seconds_per_node` and `seconds_per_step` on one core, the mean
    `fit_error`, and the shares of nodes `repaired` and `failed`.

    A portfolio adds a row in which the scenario model itself values the trades, and by netting set `cva`,
    `peak_pfe` and `cva_gap`, the CVA less the scenario model's on the same paths. `total_cva` and
    `total_cva_gap` are the book's, and each NAME_error is a standard error. Under `Frozen`, vanillas keep
    day 0's smile too. `timed_only` rows have times alone. `progress(name)` gives the callback for each row.
    """
    if not (isinstance(calibrators, Mapping) and calibrators):
        raise InputError("calibrators must map names to calibrators, as in {'solver': sc.Solver(sc.Heston)}")
    entrants: dict[str, Any] = {**calibrators, **({SCENARIO_MODEL: None} if portfolio else {})}
    outcomes = {}
    for name, calibrator in entrants.items():
        job = ScenarioJob(scenario, paths, calibrator, portfolio, named=True)
        outcomes[name] = _outcome(job, progress(name) if progress else None)
    rows = [
        _with_gaps(row, cva, outcomes[SCENARIO_MODEL][1], scenario.scrambles) if portfolio else row
        for row, cva in outcomes.values()
    ]
    table = xr.concat(rows, pd.Index(list(entrants), name="calibrator", dtype=object), data_vars="all")
    times = costs(scenario, paths, {**calibrators, **(timed_only or {})})
    order = list(dict.fromkeys([*times["calibrator"].values.tolist(), *entrants]))
    table = table.reindex(calibrator=order).merge(times.reindex(calibrator=order))
    return table.assign_attrs(paths=paths)


def _outcome(job: ScenarioJob, progress: Progress | None) -> tuple[xr.Dataset, Outcome]:
    """Return one row, and the outcome with its CVA by path."""
    row, errors, counts = xr.Dataset(), [], np.zeros(len(Status))

    def count(block: dict[str, Any]) -> None:
        if "status" in block:
            errors.append(np.nansum(block["fit_error"], axis=(1, 2), dtype=float))
            counts[:] += np.bincount(block["status"].ravel(), minlength=len(Status))

    wanted = [name for name in _FITS if name in job.variables]
    found = outcome(job, progress, wanted, count, adjustments=("cva",))
    if errors:
        row["fit_error"] = math.fsum(np.concatenate(errors)) / (
            counts.sum() - counts[Status.FAILED] or np.nan
        )
        row["repaired"], row["failed"] = counts[[Status.REPAIRED, Status.FAILED]] / counts.sum()
    if job.portfolio:
        row = row.merge(found.exposure[["cva", "cva_error", "total_cva", "total_cva_error", "peak_pfe"]])
    return row.drop_attrs(deep=False), found


def _with_gaps(row: xr.Dataset, own: Outcome, true: Outcome, scrambles: int) -> xr.Dataset:
    """Add the gaps from the scenario model's CVA, in which the paths' noise cancels."""
    known = row["cva"].notnull().values
    by_set = (own.by_path - true.by_path)[0], (own.noise - true.noise)[0]
    for name, (gaps, noise) in (("cva", by_set), ("total_cva", [each[known].sum(axis=0) for each in by_set])):
        found = path_mean(gaps, scrambles, noise)
        for suffix, figure in zip(("gap", "gap_error"), found, strict=True):
            row[f"{name}_{suffix}"] = xr.DataArray(figure, row[name].coords).where(row[name].notnull())
    return row
