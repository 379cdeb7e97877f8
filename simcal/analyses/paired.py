"""Runs that are compared on the same paths, so that the noise in their difference is small and known."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from simcal.risk.sums import Sums, mean_and_error, merged, moments
from simcal.simulation import sizes
from simcal.simulation.executor import Executor, Progress
from simcal.simulation.job import SUMS
from simcal.simulation.replicates import bootstrapped, regression_error, replicated_arrays, replicated_paths
from simcal.simulation.simulated import ScenarioJob

_REPLICATED = "replicated adjustments"


class Outcome(NamedTuple):
    exposure: xr.Dataset
    """The figures. It is empty without a portfolio."""
    by_path: np.ndarray
    """The adjustments that were asked for, as (adjustment, netting set, path)."""
    noise: np.ndarray
    """What the regressions' replicates add to those on the first paths, for `path_mean`."""


def outcome(
    job: ScenarioJob,
    progress: Progress | None = None,
    variables: Sequence[str] = (),
    each_block: Callable[[dict[str, Any]], None] = lambda _: None,
    held_gaps: np.ndarray | None = None,
    adjustments: tuple[str, ...] = (),
    all_paths: bool = True,
) -> Outcome:
    """Run a job on dask's workers. `each_block` sees each block's `variables`.

    `held_gaps` are the trades' gaps to their marks in another market, which this run keeps. Without
    `all_paths`, the `adjustments` are kept only on the paths that their `noise` has.
    """
    size = sizes.block_size(job, variables)
    again = replicated_paths(job.setup, job.paths if adjustments else 0)
    sets = len(job.portfolio.netting_sets) if job.portfolio else 0
    shape = len(adjustments), sets, job.paths if all_paths else len(again)
    sizes.check_memory(3 * 8 * math.prod(shape), "this comparison", "use fewer paths")
    by_path = np.empty(shape)
    job.prepare(bootstrapped(job.setup, Executor()) if again else None, held_gaps)
    noise = np.empty((*shape[:2], len(again)))
    blocks = sizes.blocks(job.paths, size)

    def counted(paths: range, block: dict[str, Any]) -> Sums | None:
        each_block(block)
        if (kept := by_path[..., paths.start : paths.stop]).size:
            kept[:] = block["adjustments"][..., : kept.shape[-1]]
        if (others := block.get(_REPLICATED)) is not None:
            places = np.s_[..., paths.start : paths.start + others.shape[-1]]
            noise[places] = others - by_path[places]
        return block.get(SUMS)

    task = functools.partial(_block, variables, adjustments, again)
    with Executor().streamed(task, job, blocks, (job.paths, len(job.times)), progress) as results:
        return Outcome(job.results(merged(map(counted, blocks, results))), by_path, noise)


def stored_noise(
    job_on: Callable[[int], ScenarioJob], paths: int, adjustments: tuple[str, ...]
) -> np.ndarray:
    """Return the `Outcome.noise` that a stored run lacks. `job_on` gives its job on any number of paths."""
    job = job_on(paths)
    if again := replicated_paths(job.setup, paths):
        return outcome(job if len(again) == paths else job_on(len(again)), adjustments=adjustments).noise
    return np.empty((len(adjustments), len(job.setup.book.portfolio.netting_sets), 0))


def _block(
    wanted: Sequence[str],
    by_path: tuple[str, ...],
    again: range,
    job: ScenarioJob,
    paths: range,
    each_date: Callable[[], None],
) -> dict[str, Any]:
    exposure = job.plan.layout.exposure
    measures = [dataclasses.replace(exposure, by_path=by_path)] if exposure else []
    found = job.block(paths, wanted, each_date=each_date, measures=measures)
    for measure in measures:
        if others := replicated_arrays(job.plan, paths, again, dataclasses.replace(measure, with_sums=False)):
            found[_REPLICATED] = others["adjustments"]
    return found


def path_mean(
    values: np.ndarray, scrambles: int, noise: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean over the last axis, which has a run's paths in order, and its standard error.

    `noise` is the same sum or difference of some runs' noise as `values` are of their `by_path`.
    """
    paths = values.shape[-1]
    totals = moments(np.nan_to_num(values), range(paths), scrambles)
    mean, error = mean_and_error(totals, np.array([[0, paths]]))
    return mean, error if noise is None else np.hypot(error, regression_error(noise))
