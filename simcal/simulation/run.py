"""The entry point of a run."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import xarray as xr
from numpy.typing import ArrayLike

from simcal.calibration.protocol import Calibrator
from simcal.calibration.timing import costs
from simcal.errors import InputError
from simcal.market.curves import Market
from simcal.market.grid import Grid
from simcal.models.base import Model
from simcal.risk.measure import Measure
from simcal.scenarios.scenario import Scenario
from simcal.simulation.graph import lazy_run
from simcal.simulation.simulated import ScenarioJob

if TYPE_CHECKING:
    from simcal.simulation.store.folder import StoreLike
    from simcal.trades.portfolio import Portfolio


def simulate(
    model: Model | Mapping[str, Model],
    times: Any,
    paths: int,
    *,
    seed: int = 0,
    market: Market | Mapping[str, Market] | None = None,
    correlation: ArrayLike | None = None,
    driver_correlation: ArrayLike | None = None,
    vol_correlation: ArrayLike | None = None,
    currency: str | None = None,
    rate_correlation: Mapping[tuple[str, str], float] | None = None,
    calibrator: Calibrator | None = None,
    portfolio: Portfolio | None = None,
    measures: Sequence[Measure] = (),
    steps_per_year: int = 250,
    grid: Grid | str = "default",
    chunk_size: int | None = None,
    store: StoreLike | None = None,
    keep: Collection[str] | None = None,
    overwrite: bool = False,
    what_if: bool = True,
) -> xr.Dataset:
    """Simulate paths, a surface at every node and a calibrator's fit to it, as a lazy Dataset.

        spot, forward, variance    (path, time)
        implied_vol                (path, time, expiry, z or moneyness)
        discount, bonds, accounts  (path, time, ...), with stochastic rates
        params                     (path, time, param), with a `calibrator`
        fit_error, status          (path, time), with a `calibrator`
        value                      (path, time, trade), with a `portfolio`
        epe, pfe, cva, ...         (netting_set, exposure_time) and the like, with a `portfolio`
        NAME, NAME_error           (time, ...), for each figure of the `measures`

    A mapping of models, with their `correlation`, adds the dimension `underlying` after `time`. Each access
    computes again, so select what you need and compute that once. With `store`, the run is computed now into
    that folder, fsspec URL or Zarr store, or resumed there; `keep` names the variables to hold (by default,
    all but `value` and the Greeks). With `what_if`, it also holds the netted values that make `sc.what_if`
    quick.

    `times` are the output dates, in years or as dates, and `paths` is the number of paths. `model`, `seed`,
    `market`, `currency`, `steps_per_year`, `grid` and the four correlations are those of `Scenario`.
    `chunk_size` is the number of paths in one task, and changes no result. `overwrite` lets the run replace
    another in `store`.

    >>> import simcal as sc
    >>> run = simulate(sc.Heston(0.04, 1.5, 0.04, 0.5, -0.7), times=[0.5, 1.0], paths=1000, seed=1)
    >>> run[["spot", "implied_vol"]].compute().implied_vol.shape
    (1000, 2, 8, 9)
    """
    if store is None and (keep is not None or overwrite):
        raise InputError("keep and overwrite need a `store`; without one, select variables from the result")
    scenario = Scenario(
        model,
        times,
        seed=seed,
        market=market,
        correlation=correlation,
        driver_correlation=driver_correlation,
        vol_correlation=vol_correlation,
        currency=currency,
        rate_correlation=rate_correlation,
        steps_per_year=steps_per_year,
        grid=grid,
    )
    job = ScenarioJob(scenario, paths, calibrator, portfolio, measures, named=isinstance(model, Mapping))
    if store is None:
        return lazy_run(job, chunk_size)
    from simcal.simulation.store.writing import save

    timed = {} if calibrator is None else {type(calibrator).__name__: calibrator}
    return save(
        job,
        store,
        lambda: costs(scenario, paths, timed),
        keep=keep,
        chunk_size=chunk_size,
        overwrite=overwrite,
        what_if=what_if,
    )
