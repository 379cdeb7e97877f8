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
from simcal.simulation.simulated import ScenarioJob


class Outcome(NamedTuple):
    exposure: xr.Dataset
    """The figures. It is empty without a portfolio."""
    by_path: np.ndarray
    """The adjustments that were asked for, as (adjustment, netting set, path)."""


def outcome(
    job: ScenarioJob,
    progress: Progress | None = None,
    variables: Sequence[str] = (),
    each_block: Callable[[dict[str, Any]], None] = lambda _: None,
    held_gaps: np.ndarray | None = None,
    adjustments: tuple[str, ...] = (),
) -> Outcome:
    """Run a job on dask's workers. `each_block` sees each block's `variables`.

    `held_gaps` are the trades' gaps to their marks in another market, which this run keeps.
    """
    size = sizes.block_size(job, variables)
    shape = len(adjustments), len(job.portfolio.netting_sets) if job.portfolio else 0, job.paths
    sizes.check_memory(3 * 8 * math.prod(shape), "this comparison", "use fewer paths")
    by_path = np.empty(shape)
    job.prepare(held_gaps=held_gaps)
    blocks = sizes.blocks(job.paths, size)

    def counted(paths: range, block: dict[str, Any]) -> Sums | None:
        each_block(block)
        if by_path.size:
            by_path[..., paths.start : paths.stop] = block["adjustments"]
        return block.get(SUMS)

    task = functools.partial(_block, variables, adjustments)
    with Executor().streamed(task, job, blocks, (job.paths, len(job.times)), progress) as results:
        return Outcome(job.results(merged(map(counted, blocks, results))), by_path)


def _block(
    wanted: Sequence[str],
    by_path: tuple[str, ...],
    job: ScenarioJob,
    paths: range,
    each_date: Callable[[], None],
) -> dict[str, Any]:
    exposure = job.plan.layout.exposure
    measures = [dataclasses.replace(exposure, by_path=by_path)] if exposure else []
    return job.block(paths, wanted, each_date=each_date, measures=measures)


def path_mean(values: np.ndarray, scrambles: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean over the last axis, which has a run's paths in order, and its standard error."""
    paths = values.shape[-1]
    return mean_and_error(moments(np.nan_to_num(values), range(paths), scrambles), np.array([[0, paths]]))
