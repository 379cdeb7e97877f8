"""What calibrators cost in time, on a scenario's own surfaces."""

from __future__ import annotations

import copy
import time
from collections.abc import Mapping

import numpy as np
import xarray as xr

from simcal.calibration.protocol import Calibrator, Recalibration
from simcal.scenarios.scenario import Scenario

# Limits on the sample: paths, vols in memory, and seconds. Each is enough for a time to within a few percent.
_TIMED_PATHS, _TIMED_VOLS, _TIMED_SECONDS = 1024, 2**23, 0.2


def costs(scenario: Scenario, paths: int, calibrators: Mapping[str, Calibrator]) -> xr.Dataset:
    """Measure each calibrator's time on one core, on the first paths of the first underlying."""
    if not calibrators:
        return xr.Dataset()
    name = scenario.names[0]
    today = scenario.today()[name].implied_vol[0]
    timed = min(paths, _TIMED_PATHS, _TIMED_VOLS // (len(scenario.times) * today.size) + 1)
    surfaces = np.array([step[name].implied_vol for step in scenario.steps(timed, names=[name])])
    drivers = (Recalibration(each, scenario.grid, today) for each in calibrators.values())
    per_node = np.array([_seconds_per_node(driver, surfaces) for driver in drivers])
    per_step = per_node * paths * len(scenario.names)
    return xr.Dataset(
        {"seconds_per_node": ("calibrator", per_node), "seconds_per_step": ("calibrator", per_step)},
        {"calibrator": list(calibrators)},
    )


def _seconds_per_node(day0: Recalibration, surfaces: np.ndarray) -> float:
    """Time the fits of `surfaces` (time, path, expiry, strike), on as many paths as time allows."""
    copy.copy(day0).step(surfaces[0, :1])  # the first call may compile
    paths = 1
    while True:
        recalibration, start = copy.copy(day0), time.perf_counter()
        for vols in surfaces[:, :paths]:
            recalibration.step(vols)
        per_path = (time.perf_counter() - start) / paths
        affordable = min(int(_TIMED_SECONDS / per_path), surfaces.shape[1])
        if affordable < 2 * paths:
            return per_path / len(surfaces)
        paths = affordable
