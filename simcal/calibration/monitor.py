"""The back-test: how far a run's fits are from the best that the model can do."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr

from simcal.calibration.labelled import grid_of
from simcal.calibration.objective import Objective
from simcal.calibration.protocol import FIT_OPTIONS, family_of
from simcal.calibration.repricing import model_vols, reference_vols
from simcal.calibration.solver import Solver
from simcal.errors import InputError, whole_number
from simcal.market.grid import Grid

_STARTS = 4


def excess_errors(
    calibrator: Any, vols: np.ndarray, grid: Grid, params: np.ndarray, *, exact: bool = True
) -> dict[str, np.ndarray]:
    """Measure how far each surface's `params` are from its best fit, in scaled bp.

    `excess_error` is their fit error less the `best_error`, and `distance` the root mean square gap between
    the two model surfaces. Prices come from the reference pricer if `exact`, and else from the surrogate.
    """
    options = {name: getattr(calibrator, name) for name in FIT_OPTIONS if hasattr(calibrator, name)}
    solver = Solver(calibrator.model, pricer="exact" if exact else "surrogate", starts=_STARTS, **options)
    objective, family = Objective.on_grid(vols, grid, solver.weights), solver.space(grid.expiries).family
    given, best = (
        (reference_vols if exact else model_vols)(family, each, objective.expiries, objective.log_strikes)
        for each in (params, solver.fit(vols, grid, params).params)
    )
    errors = (
        objective.fit_error(given),
        objective.fit_error(best),
        np.sqrt(objective.mean((given - best) ** 2)),
    )
    figures = {"excess_error": errors[0] - errors[1], "distance": errors[2], "best_error": errors[1]}
    return {name: objective.in_bp(figure) for name, figure in figures.items()}


def backtest(run: xr.Dataset, calibrator: Any, *, nodes: int = 16, seed: int = 0) -> xr.Dataset:
    """Fit a sample of a run's nodes again with the reference solver, and compare the fits by date.

    `calibrator` is the one that made `run`. The sample has `nodes` paths, chosen by `seed`.

    The Dataset holds the mean and largest excess error, the mean distance to the best fit's surface, the mean
    best error, and how many sampled nodes had no fit to compare. Errors are in bp of vol, scaled down where a
    surface's mean ATM vol is above 20%.
    """
    if missing := {"implied_vol", "params"} - set(run):
        raise InputError(f"a back-test needs the run's {' and '.join(sorted(missing))}")
    grid = grid_of(run["implied_vol"])
    names = family_of(calibrator, grid).names
    if "path" not in run.dims or names != tuple(run["param"].values.tolist()):
        raise InputError(f"a back-test needs a run over paths, with this calibrator's parameters {names}")
    seed = whole_number("seed", seed, 0, 2**63 - 1)
    count = min(whole_number("nodes", nodes, 1, 10**6), run.sizes["path"])
    paths = np.sort(np.random.default_rng(seed).choice(run.sizes["path"], count, replace=False))
    sample = run[["implied_vol", "params"]].isel(path=paths).compute()
    template = sample["params"].isel(param=0, drop=True)
    vols = (
        sample["implied_vol"].transpose(*template.dims, "expiry", grid.axis).values.reshape(-1, *grid.shape)
    )
    params = sample["params"].transpose(*template.dims, "param").values.reshape(len(vols), -1)
    figures = xr.Dataset(
        {
            name: (template.dims, values.reshape(template.shape))
            for name, values in excess_errors(calibrator, vols, grid, params).items()
        },
        template.coords,
    )
    excess = figures["excess_error"]
    report = figures.mean("path").assign(max_excess_error=excess.max("path"))
    for variable in report.values():
        variable.attrs["units"] = "bp"
    return report.assign(not_compared=excess.isnull().sum("path")).assign_attrs(nodes=count, seed=seed)
