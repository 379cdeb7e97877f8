"""Runs that are compared on the same paths, so that the noise in their difference is small and known."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from simcal.risk.sums import mean_and_error, merged, moments
from simcal.simulation import sizes
from simcal.simulation.executor import Progress, streamed, worker_count
from simcal.simulation.job import PATH_CVA, SUMS
from simcal.simulation.simulated import ScenarioJob


class Outcome(NamedTuple):
    exposure: Any
    """The Dataset of figures, or None without a portfolio."""
    by_path: np.ndarray
    """The CVA (netting set, path)."""


def outcome(
    job: ScenarioJob,
    progress: Progress | None = None,
    variables: Sequence[str] = (),
    each_block: Callable[[dict[str, Any]], None] = lambda _: None,
) -> Outcome:
    """Run a job on dask's workers. `each_block` sees each block's `variables`."""
    size = sizes.block_size(job, variables, None, worker_count())
    shape = len(job.portfolio.netting_sets) if job.portfolio else 0, job.paths
    sizes.check_memory(3 * 8 * math.prod(shape), "this comparison", "use fewer paths")
    by_path = np.empty(shape)
    job.prepare()
    wanted = [*variables, *[SUMS, PATH_CVA] * bool(job.portfolio)]

    def counted(block: dict[str, Any]) -> Any:
        each_block(block)
        if PATH_CVA in block:
            by_path[:, block["paths"].start : block["paths"].stop] = block[PATH_CVA]
        return block.get(SUMS)

    with streamed(functools.partial(_block, wanted), job, sizes.blocks(job.paths, size), progress) as blocks:
        sums = merged(map(counted, blocks))
    return Outcome(None if sums is None else job.exposure(sums), by_path)


def _block(
    wanted: list[str], job: ScenarioJob, paths: range, each_date: Callable[[], None]
) -> dict[str, Any]:
    return job.block(paths, wanted, each_date=each_date) | {"paths": paths}


def path_mean(values: np.ndarray, scrambles: int) -> tuple[np.ndarray, np.ndarray]:
    """The mean over the last axis, which has a run's paths in order, and its standard error."""
    paths = values.shape[-1]
    return mean_and_error(moments(np.nan_to_num(values), range(paths), scrambles), np.array([[0, paths]]))
