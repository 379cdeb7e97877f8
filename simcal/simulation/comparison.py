"""What calibrators cost, in time, in fit and in money, on the same paths."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from simcal.calibration.protocol import Calibrator, Recalibration, Status
from simcal.errors import InputError
from simcal.scenarios.scenario import Scenario
from simcal.simulation import sizes
from simcal.simulation.job import SUMS
from simcal.simulation.results import merged
from simcal.simulation.simulated import ScenarioJob
from simcal.simulation.workers import Progress, streamed, worker_count

if TYPE_CHECKING:
    from simcal.trades.portfolio import Portfolio

SCENARIO_MODEL = "scenario model"
_TIMED_PATHS, _TIMED_VOLS = 1024, 2**23
_FITS = ("fit_error", "status")


def compare(
    scenario: Scenario,
    paths: int,
    calibrators: Mapping[str, Calibrator],
    *,
    portfolio: Portfolio | None = None,
    progress: Callable[[str], Progress] | None = None,
) -> xr.Dataset:
    """A table along `calibrator`: `seconds_per_node` and `seconds_per_step` on one core, the mean
    `fit_error`, and the shares of nodes `repaired` and `failed`.

    A portfolio adds `cva`, `cva_error` and `peak_pfe` by netting set, and a last row in which the scenario
    model itself values the trades. `progress(name)` gives the callback for each row.
    """
    if not (isinstance(calibrators, Mapping) and calibrators):
        raise InputError("calibrators must map names to calibrators, as in {'solver': sc.Solver(sc.Heston)}")
    entrants: dict[str, Any] = {**calibrators, **({SCENARIO_MODEL: None} if portfolio else {})}
    rows = []
    for name, calibrator in entrants.items():
        report = progress and progress(name)
        job = ScenarioJob(scenario, paths, calibrator, portfolio)
        row = _outcome(job, report or None).expand_dims(calibrator=[name])
        rows.append(row if calibrator is None else row.merge(costs(job, {name: calibrator}, seconds=1)))
    return xr.concat(rows, "calibrator", data_vars="all").assign_attrs(paths=paths)


def _outcome(job: ScenarioJob, progress: Progress | None) -> xr.Dataset:
    row, errors, counts = xr.Dataset(), [], np.zeros(len(Status))
    size = sizes.block_size(job, [name for name in _FITS if name in job.variables], None, worker_count())
    job.prepare()

    def counted(block: dict[str, Any]) -> Any:
        if "status" in block:
            errors.append(np.nansum(block["fit_error"]))
            counts[:] += np.bincount(block["status"].ravel(), minlength=len(Status))
        return block.get(SUMS)

    with streamed(_block, job, sizes.blocks(job.paths, size), progress) as blocks:
        sums = merged(map(counted, blocks))
    if errors:
        row["fit_error"] = sum(errors) / (counts.sum() - counts[Status.FAILED] or np.nan)
        row["repaired"], row["failed"] = counts[[Status.REPAIRED, Status.FAILED]] / counts.sum()
    if sums is not None:
        exposure = job.exposure(sums)
        row = row.assign(
            cva=exposure.cva, cva_error=exposure.cva_error, peak_pfe=exposure.pfe.max("exposure_time")
        )
    return row


def _block(job: ScenarioJob, paths: range, each_date: Callable[[], None]) -> dict[str, Any]:
    return job.block(paths, [name for name in (*_FITS, SUMS) if name in job.outputs], each_date=each_date)


def costs(job: ScenarioJob, calibrators: Mapping[str, Calibrator], seconds: float = 0.2) -> xr.Dataset:
    """Each calibrator's time on one core, measured on as many of the job's first paths as take `seconds`."""
    if not calibrators:
        return xr.Dataset()
    scenario, name = job.scenario, job.scenario.names[0]
    paths = min(job.paths, _TIMED_PATHS, _TIMED_VOLS // (len(scenario.times) * job.today[name].size) + 1)
    surfaces = np.array([step[name].implied_vol for step in scenario.steps(paths)])
    per_node = np.array(
        [
            _seconds_per_node(Recalibration(each, scenario.grid, job.today[name]), surfaces, seconds)
            for each in calibrators.values()
        ]
    )
    per_step = per_node * job.paths * len(scenario.names)
    return xr.Dataset(
        {"seconds_per_node": ("calibrator", per_node), "seconds_per_step": ("calibrator", per_step)},
        {"calibrator": list(calibrators)},
    )


def _seconds_per_node(day0: Recalibration, surfaces: np.ndarray, seconds: float) -> float:
    """`surfaces` are (time, path, expiry, strike). The batch grows for as long as there is time."""
    copy.copy(day0).step(surfaces[0, :1])  # the first call may compile
    paths = 1
    while True:
        recalibration, start = copy.copy(day0), time.perf_counter()
        for vols in surfaces[:, :paths]:
            recalibration.step(vols)
        per_path = (time.perf_counter() - start) / paths
        affordable = min(int(seconds / per_path), surfaces.shape[1])
        if affordable < 2 * paths:
            return per_path / len(surfaces)
        paths = affordable
