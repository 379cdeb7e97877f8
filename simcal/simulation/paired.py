"""Runs that are compared on the same paths, so that the noise in their difference is small and known."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from simcal.risk.sums import merged
from simcal.simulation import sizes
from simcal.simulation.job import PATH_CVA, SUMS
from simcal.simulation.simulated import ScenarioJob
from simcal.simulation.workers import Progress, streamed, worker_count


class Outcome(NamedTuple):
    exposure: Any
    """The Dataset of figures, or None without a portfolio."""
    groups: np.ndarray
    """The mean CVA (netting set, group) of each independent group of paths."""


def outcome(
    job: ScenarioJob,
    progress: Progress | None = None,
    variables: Sequence[str] = (),
    each_block: Callable[[dict[str, Any]], None] = lambda _: None,
) -> Outcome:
    """Run a job on dask's workers. `each_block` sees each block's `variables`."""
    size = sizes.block_size(job, variables, None, worker_count())
    job.prepare()
    groups = min(job.given.scrambles, job.paths)
    totals = np.zeros((groups, len(job.portfolio.netting_sets) if job.portfolio else 0))
    wanted = [*variables, *[SUMS, PATH_CVA] * bool(job.portfolio)]

    def counted(block: dict[str, Any]) -> Any:
        each_block(block)
        if PATH_CVA in block:
            np.add.at(totals, np.array(block["paths"]) % groups, block[PATH_CVA].T)
        return block.get(SUMS)

    with streamed(_Task(wanted), job, sizes.blocks(job.paths, size), progress) as blocks:
        sums = merged(map(counted, blocks))
    means = totals.T / [len(range(group, job.paths, groups)) for group in range(groups)]
    return Outcome(None if sums is None else job.exposure(sums), means)


class _Task(NamedTuple):
    wanted: list[str]

    def __call__(self, job: ScenarioJob, paths: range, each_date: Callable[[], None]) -> dict[str, Any]:
        return job.block(paths, self.wanted, each_date=each_date) | {"paths": paths}


def standard_error(groups: np.ndarray) -> np.ndarray:
    """Of the mean over the last axis. One group has none."""
    count = groups.shape[-1]
    return np.sqrt(groups.var(axis=-1) / (count - 1 or np.nan))
