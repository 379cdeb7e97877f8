"""A check that authors of plug-ins can run on their calibrator."""

from typing import Any

import cloudpickle
import numpy as np

from simcal.calibration.objective import BP, Objective
from simcal.calibration.protocol import Fit, Recalibration, Status, family_of
from simcal.calibration.repricing import measure_fit
from simcal.market.grid import Grid
from simcal.models.catalogue import SAMPLE_WORLD
from simcal.scenarios.scenario import Scenario

_TOLERANCE = 2  # bp, between a reported fit error and repricing


def check_calibrator(calibrator: Any, grid: Grid | str = "default") -> None:
    """Raise an AssertionError that lists each rule of the `Calibrator` protocol that is broken.

    It fits a few rough Bergomi nodes. How good the fits are is a question for `backtest`.
    """
    grid, world = Grid.of(grid), SAMPLE_WORLD
    vols = next(Scenario(world, [0.25], grid=grid).steps(6)).implied_vol
    day0 = Recalibration(calibrator, grid, world.surface(grid)).day0
    assert day0 is not None
    start = np.repeat(day0.params, len(vols), axis=0)

    def fit(surfaces: np.ndarray, rows: Any = slice(None)) -> Fit:
        return Fit(*map(np.asarray, calibrator.fit(surfaces[rows].copy(), grid, start[rows].copy())))

    def same(first: Any, second: Any) -> bool:
        return all(np.array_equal(a, b, equal_nan=True) for a, b in zip(first, second, strict=True))

    def leaves_input_alone() -> bool:
        given = vols.copy(), start.copy()
        calibrator.fit(given[0], grid, given[1])
        return same(given, (vols, start))

    def reports_true_error() -> bool:
        true = measure_fit(
            family_of(calibrator, grid), whole.params, vols, grid, getattr(calibrator, "weights", None)
        ).fit_error
        gaps = Objective.on_grid(vols, grid).in_bp(abs(true - whole.fit_error))
        return bool((gaps <= _TOLERANCE + 0.01 * true / BP)[whole.status != Status.UNCHECKED].all())

    def isolates_an_empty_surface() -> bool:
        result = fit(np.concatenate([np.full_like(vols[:1], np.nan), vols[1:]]))
        flagged = result.status[0] in (Status.FAILED, Status.UNCHECKED)
        return flagged and same([part[1:] for part in result], [part[1:] for part in whole])

    whole, broken = fit(vols), []
    rules = {
        "each status is a computed `Status`": lambda: np.isin(whole.status, list(Status)[1:]).all(),
        "ordinary surfaces do not fail": lambda: (whole.status != Status.FAILED).all(),
        "`fit` leaves its arguments unchanged": leaves_input_alone,
        "the parameters are admissible, and `fit_error` is their repricing error": reports_true_error,
        "results do not depend on the order of the rows": lambda: same(
            fit(vols, slice(None, None, -1)), [p[::-1] for p in whole]
        ),
        "results do not depend on the other rows": lambda: same(
            fit(vols, slice(2, 3)), [p[2:3] for p in whole]
        ),
        "a surface without quotes fails, and spoils no other": isolates_an_empty_surface,
        "it can be pickled, for dask's workers": lambda: bool(cloudpickle.dumps(calibrator)),
    }
    for rule, holds in rules.items():
        try:
            broken += [] if holds() else [rule]
        except Exception as error:
            broken.append(f"{rule} ({type(error).__name__}: {error})")
    if broken:
        raise AssertionError(f"{type(calibrator).__name__} breaks these rules:\n- " + "\n- ".join(broken))
