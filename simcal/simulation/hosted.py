"""A job on a host engine's own scenarios, handed in as a Dataset."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from simcal.calibration.labelled import grid_of
from simcal.calibration.protocol import Calibrator
from simcal.errors import InputError, increasing, one_of
from simcal.market.curves import Market, day0_of
from simcal.market.dates import years
from simcal.market.grid import Grid
from simcal.risk.measure import Measure
from simcal.scenarios.scenario import DEFAULT_NAME, Scenario
from simcal.simulation.graph import lazy_run
from simcal.simulation.host import with_vols_checked
from simcal.simulation.host_dataset import (
    HostBook,
    currencies_of,
    digest_of,
    sample_of,
    spots_and_rates,
    surfaces_today,
    with_spots,
)
from simcal.simulation.host_jobs import DatasetJob, DrivenJob, Handed, HostJob
from simcal.simulation.host_trades import valued_by_host
from simcal.simulation.layout import Layout, lay_out
from simcal.state.driven_source import DrivenSource, Grids, Models, RateCorrelation, Vols
from simcal.state.recorded_source import RecordedSource
from simcal.trades.portfolio import Portfolio

if TYPE_CHECKING:
    from simcal.simulation.store.folder import StoreLike


def evaluate(
    scenarios: xr.Dataset,
    *,
    model: Models | None = None,
    calibrator: Calibrator | None = None,
    portfolio: Portfolio | None = None,
    market: Market | Mapping[str, Market] | None = None,
    times: Any = None,
    seed: int = 0,
    correlation: ArrayLike | None = None,
    currency: str | None = None,
    measures: Sequence[Measure] = (),
    chunk_size: int | None = None,
    host_vol: Vols | None = None,
    rate_correlation: RateCorrelation | None = None,
    grid: Grids | None = None,
    store: StoreLike | None = None,
    keep: Collection[str] | None = None,
    overwrite: bool = False,
) -> xr.Dataset:
    """Find parameters, values and exposure on a host's scenarios, lazily and under `simulate`'s names.

        implied_vol       (path, time, expiry, z or moneyness); `time` is in years or dates
        spot              (path, time), for a portfolio
        discount          (time) or (path, time), to day 0; optional, as are the rest
        bonds, forwards   (path, time, expiry): each node's discount factors and forwards;
                          `bonds` may have the dimension `currency`, and `tenor` in place of `expiry`
        accounts          (path, time, currency): what a unit on day 0 has grown to at the overnight rate
        fixings           (path, fixing_time): spots on contract dates that `time` lacks; bridged if left out
        host_value        (path, time, netting_set or trade): the trades that the host values itself
        host_payment      the same: what those have paid since the previous date

    Several underlyings have the dimension `underlying`. The day-0 surface is the one at time 0, or else
    `day0_implied_vol`. A portfolio needs that and the day-0 `market`, whose curves stand in for what is left
    out. The day-0 spot is the one at time 0, or `day0_spot`, or else the market's. `times` are the output
    dates, where `time` also has close-out dates or fixings; its other dates refine the integrals over time.
    Close-out dates that it lacks are bridged. `correlation` and `currency` are those of `Host`. With
    path-dependent trades, the pilot paths are read and valued now. `store`, `keep` and `overwrite` are those
    of `simulate`.

    With a `model`, or one by underlying, the host gives lognormal spots and no `implied_vol`. Its returns
    then drive the model, whose `spot` and `implied_vol` on `grid` are in the result. An underlying without a
    model keeps the host's spots. `host_vol`, `correlation`, `rate_correlation` and the markets' rate models
    describe the host's own model, and are measured on its paths where they are left out. With a `grid` by
    underlying, each one's trades are valued with fits on its own, and the result has `implied_vol_NAME`.
    """
    if store is None and (keep is not None or overwrite):
        raise InputError("keep and overwrite need a `store`; without one, select variables from the result")
    job = dataset_job(
        scenarios,
        model=model,
        calibrator=calibrator,
        portfolio=portfolio,
        market=market,
        times=times,
        seed=seed,
        correlation=correlation,
        currency=currency,
        measures=measures,
        host_vol=host_vol,
        rate_correlation=rate_correlation,
        grid=grid,
    )
    chunks = next(iter(job.inputs.values())).chunks
    size = chunk_size or (chunks[0][0] if chunks and len(chunks[0]) > 1 else None)
    if store is None:
        return lazy_run(job, size, job.inputs)
    return stored(job, scenarios, store, keep=keep, chunk_size=size, overwrite=overwrite)


def stored(
    job: DatasetJob,
    scenarios: xr.Dataset,
    store: StoreLike,
    extras_recipe: Mapping[str, Any] | None = None,
    **options: Any,
) -> xr.Dataset:
    """Compute the `job` of these `scenarios` into a store. The `options` are those of `save`."""
    from simcal.simulation.store.writing import save

    recipe = {"the host's scenarios": digest_of(scenarios), **(extras_recipe or {})}
    return save(job, store, inputs=job.inputs, what_if=False, extras_recipe=recipe, **options)


def dataset_job(
    scenarios: xr.Dataset,
    *,
    model: Models | None,
    calibrator: Calibrator | None,
    portfolio: Portfolio | None,
    market: Market | Mapping[str, Market] | None,
    currency: str | None,
    times: Any = None,
    seed: int = 0,
    correlation: ArrayLike | None = None,
    measures: Sequence[Measure] = (),
    host_vol: Vols | None = None,
    rate_correlation: RateCorrelation | None = None,
    grid: Grids | None = None,
) -> DatasetJob:
    """Check the arguments of `evaluate`, and lay out its run."""
    if model is None and calibrator is None and portfolio is None and not measures:
        raise InputError("evaluate needs a model, a calibrator, a portfolio or measures")
    _check_variables(scenarios, model, host_vol=host_vol, rate_correlation=rate_correlation, grid=grid)
    lacks_market = market is None or (
        scenarios.sizes.get("underlying", 1) > 1 and not isinstance(market, Mapping)
    )
    named = "underlying" in scenarios.dims
    scenarios, markets = _with_names_and_years(scenarios, market)
    outputs = scenarios.time.values
    if times is not None:
        outputs = increasing("times", years("times", times, day0_of(markets)), 0)
    book = HostBook.of(scenarios, portfolio)
    needs_spots = model is not None or portfolio is not None or bool(measures and "spot" in scenarios)
    markets = with_spots(scenarios, markets) if needs_spots else markets
    options: dict[str, Any] = {
        "seed": seed,
        "correlation": correlation,
        "currency": currency,
    }
    of_model: dict[str, Any] = {"host_vol": host_vol, "rate_correlation": rate_correlation}
    settings = {"markets": markets, "times": outputs, "calibrator": calibrator, "portfolio": portfolio}
    settings |= options | of_model | {"grid": grid}
    laid_out = functools.partial(_laid_out, book, calibrator, measures)
    if model is not None:
        if lacks_market:
            raise InputError("a model needs each underlying's `market`")
        options |= of_model | {"adds_dates": not book.today, "grid": grid or "default"}
        source = _driven(scenarios, model, markets, outputs, **options)
        models = {name: model.get(name) if isinstance(model, Mapping) else model for name in markets}
        settings["models"] = {name: each for name, each in models.items() if each}
        return DrivenJob(laid_out(source), Handed(scenarios, named, book, settings))
    own_grid = grid_of(scenarios.implied_vol)
    today = surfaces_today(scenarios, own_grid)
    if portfolio is not None and (lacks_market or next(iter(today.values())) is None):
        raise InputError(
            "a portfolio needs each underlying's `market`, and its surface at time 0 or day0_implied_vol"
        )
    recorded = functools.partial(
        RecordedSource,
        scenarios.time.values,
        currencies_of(scenarios),
        markets,
        today,
        own_grid,
        outputs,
        bond_tenors=scenarios.get("tenor"),
        **options,
    )
    return HostJob(laid_out(recorded()), Handed(scenarios, named, book, settings), recorded, needs_spots)


def driven_scenario(
    scenarios: xr.Dataset, model: Models, *, market: Mapping[str, Market], currency: str | None
) -> Scenario:
    """Return the scenario whose law `evaluate` gives a host's paths, with the measured rate models."""
    scenarios, markets = _with_names_and_years(scenarios, market)
    outputs, grid = scenarios.time.values, Grid.of("default")
    return _driven(scenarios, model, markets, outputs, grid=grid, currency=currency).scenario


def _driven(
    scenarios: xr.Dataset, model: Models, markets: Mapping[str, Market], outputs: np.ndarray, **options: Any
) -> DrivenSource:
    return DrivenSource(
        model,
        markets,
        scenarios.time.values,
        outputs,
        bond_tenors=scenarios.get("tenor", scenarios.get("expiry")),
        first_paths=sample_of(spots_and_rates(scenarios)),
        currency_labels=currencies_of(scenarios),
        **options,
    )


def _check_variables(scenarios: xr.Dataset, model: Models | None, **of_model: object) -> None:
    if not (isinstance(scenarios, xr.Dataset) and "time" in scenarios.coords):
        raise InputError("scenarios must be a Dataset with implied_vol or spot, and a time coordinate")
    if not scenarios.sizes.get("path", 1):
        raise InputError("the scenarios have no paths")
    if model is None:
        if "implied_vol" not in scenarios:
            raise InputError(
                "scenarios must be a Dataset with implied_vol, unless a `model` is to add smiles"
            )
        for name in (name for name, given in of_model.items() if given is not None):
            raise InputError(f"{name} is for a host with a `model`, and not for one with its own implied_vol")
    for name in ("implied_vol", "forwards", "fixings") if model is not None else ():
        if name in scenarios:
            raise InputError(
                f"a `model` gives new spots, which the host's {name} would not match: "
                "drop that from the scenarios, or leave out the model"
            )


def _with_names_and_years(
    scenarios: xr.Dataset, market: Market | Mapping[str, Market] | None
) -> tuple[xr.Dataset, dict[str, Market]]:
    """Return the Dataset with the dimension `underlying` and with times in years, and each one's market."""
    if "underlying" not in scenarios.dims:
        scenarios = scenarios.expand_dims(
            underlying=list(market)[:1] if isinstance(market, Mapping) else [DEFAULT_NAME]
        )
    names = scenarios.underlying.values.tolist()
    if isinstance(market, Mapping):
        markets = {name: market[one_of("each underlying", name, market)] for name in names}
    else:
        markets = dict.fromkeys(names, market or Market())
    for axis in [axis for axis in ("time", "fixing_time") if axis in scenarios.coords]:
        scenarios = scenarios.assign_coords(
            {axis: increasing(axis, years(axis, scenarios[axis].values, day0_of(markets)), 0)}
        )
    return scenarios, markets


def _laid_out(
    book: HostBook,
    calibrator: Calibrator | None,
    measures: Sequence[Measure],
    source: RecordedSource | DrivenSource,
) -> Layout:
    unvalued, knows_flows = (
        valued_by_host(book.portfolio, book.today),
        not book.today or "host_payment" in book.inputs,
    )
    layout = lay_out(source, book.portfolio, calibrator, measures, unvalued=unvalued, knows_flows=knows_flows)
    return with_vols_checked(layout, source)
