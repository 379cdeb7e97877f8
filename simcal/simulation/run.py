"""The entry point of a run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import xarray as xr
from numpy.typing import ArrayLike

from simcal.calibration.protocol import Calibrator
from simcal.market.curves import Market
from simcal.market.grid import Grid
from simcal.models.base import Model
from simcal.scenarios.scenario import Scenario
from simcal.simulation import sizes
from simcal.simulation.graph import lazy_arrays
from simcal.simulation.job import Job
from simcal.simulation.workers import worker_count


def simulate(
    model: Model | Mapping[str, Model],
    times: Any,
    paths: int,
    *,
    seed: int = 0,
    market: Market | Mapping[str, Market] | None = None,
    correlation: ArrayLike | None = None,
    calibrator: Calibrator | None = None,
    steps_per_year: int = 250,
    grid: Grid | str = "default",
    chunk_size: int | None = None,
) -> xr.Dataset:
    """Paths, a surface at every node and, with a `calibrator`, its fit there, as a lazy Dataset."""
    scenario = Scenario(
        model,
        times,
        seed=seed,
        market=market,
        correlation=correlation,
        steps_per_year=steps_per_year,
        grid=grid,
    )
    job = Job(scenario, paths, calibrator, named=isinstance(model, Mapping))
    size = sizes.block_size(job.paths, chunk_size, job.bytes_per_path(job.variables), worker_count())
    return job.dataset(lazy_arrays(job, sizes.blocks(job.paths, size)))
