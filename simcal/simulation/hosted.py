"""A job on a host engine's own scenarios, handed in as a Dataset."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from simcal.calibration.labelled import grid_of
from simcal.calibration.protocol import Calibrator
from simcal.errors import InputError, increasing, one_of
from simcal.market.curves import Market
from simcal.market.dates import years
from simcal.market.grid import Grid
from simcal.pricing.regression.batches import batches, record_pilot
from simcal.pricing.valuer import MarketState
from simcal.risk.exposure.dates import default_dates
from simcal.risk.exposure.wrong_way import SAMPLE_PATHS
from simcal.scenarios.scenario import DEFAULT_NAME
from simcal.simulation.graph import lazy_run
from simcal.simulation.host import SAME_SPOT, Host
from simcal.simulation.job import Job
from simcal.state.pilot import Need, Pilot
from simcal.state.source import Source
from simcal.trades.portfolio import Portfolio

_FEWEST = 128  # paths that a pilot needs
_SAME_TIME = 1e-5  # years: five minutes, and more than float32 rounds a date by


def evaluate(
    scenarios: xr.Dataset,
    *,
    calibrator: Calibrator | None = None,
    portfolio: Portfolio | None = None,
    market: Market | Mapping[str, Market] | None = None,
    times: Any = None,
    seed: int = 0,
    correlation: ArrayLike | None = None,
    currency: str | None = None,
    chunk_size: int | None = None,
) -> xr.Dataset:
    """Parameters, values and exposure on a host's scenarios, lazily and with the names that `simulate` gives.

        implied_vol       (path, time, expiry, z or moneyness); `time` is in years or dates
        spot              (path, time), for a portfolio
        discount          (time) or (path, time), to day 0; optional, as are the rest
        bonds, forwards   (path, time, expiry): each node's discount factors and forwards;
                          `bonds` may have the dimension `currency`, and `tenor` in place of `expiry`
        accounts          (path, time, currency): what a unit on day 0 has grown to at the overnight rate
        fixings           (path, fixing_time): spots on contract dates that `time` lacks

    Several underlyings have the dimension `underlying`. The day-0 surface is the one at time 0, or else
    `day0_implied_vol`. A portfolio needs that and the day-0 `market`, whose curves stand in for what is left
    out. The day-0 spot is the one at time 0, or `day0_spot`, or else the market's. `times` are the output
    dates, where `time` also has close-out dates or fixings; its other dates refine the integrals over time.
    `correlation` and `currency` are those of `Host`. With path-dependent trades, the pilot paths are read and
    valued now.
    """
    if calibrator is None and portfolio is None:
        raise InputError("evaluate needs a calibrator, a portfolio or both")
    if not (isinstance(scenarios, xr.Dataset) and "implied_vol" in scenarios and "time" in scenarios.coords):
        raise InputError("scenarios must be a Dataset with implied_vol and a time coordinate")
    if not scenarios.sizes.get("path", 1):
        raise InputError("the scenarios have no paths")
    grid, named = grid_of(scenarios.implied_vol), "underlying" in scenarios.dims
    if not named:
        scenarios = scenarios.expand_dims(
            underlying=list(market)[:1] if isinstance(market, Mapping) else [DEFAULT_NAME]
        )
    names = scenarios.underlying.values.tolist()
    if isinstance(market, Mapping):
        markets = {name: market[one_of("each underlying", name, market)] for name in names}
    else:
        markets = dict.fromkeys(names, market or Market())
    date = next((each.date for each in markets.values() if each.date), None)
    for axis in [axis for axis in ("time", "fixing_time") if axis in scenarios.coords]:
        scenarios = scenarios.assign_coords(
            {axis: increasing(axis, years(axis, scenarios[axis].values, date), 0)}
        )
    outputs = scenarios.time.values if times is None else increasing("times", years("times", times, date), 0)
    today, plan = _today(scenarios, grid), None
    if portfolio is not None:
        if market is None or (len(names) > 1 and not isinstance(market, Mapping)) or today[names[0]] is None:
            raise InputError(
                "a portfolio needs each underlying's `market`, and its surface at time 0 or day0_implied_vol"
            )
        markets = _with_spots(scenarios, markets)
        extra = _extra_times(scenarios.time.values, outputs, portfolio)
        options: dict[str, Any] = {
            "grid": grid,
            "seed": seed,
            "correlation": correlation,
            "extra_times": extra,
            "currency": currency,
            "bond_tenors": scenarios.tenor.values if "tenor" in scenarios.coords else None,
        }
        plan = _Recorded(
            scenarios.time.values,
            portfolio,
            outputs,
            market=markets,
            today=today,
            calibrator=calibrator,
            pilot=False,
            **options,
        )
        plan.given_currencies = scenarios.currency.values.tolist() if "currency" in scenarios.dims else []
    inputs = _inputs(scenarios, grid, plan, outputs)
    job = HostJob(len(inputs["implied_vol"]), outputs, date, grid, today, named, calibrator, plan)
    job.inputs, job.source = inputs, Source(markets, grid, outputs, None, plan.currencies if plan else None)
    chunks = inputs["implied_vol"].chunks
    run = lazy_run(job, chunk_size or (chunks[0][0] if chunks and len(chunks[0]) > 1 else None), inputs)
    if plan:
        given = inputs["discount"][:, plan.outputs] if "discount" in inputs else None
        run["discount"] = ("time", plan.source.rates.day0[None](outputs)[:, 0]) if given is None else given
    return run.assign_coords(path=scenarios.path) if "path" in scenarios.coords else run


def _today(scenarios: xr.Dataset, grid: Grid) -> dict[str, Any]:
    names, vols = scenarios.underlying.values.tolist(), scenarios.get("day0_implied_vol")
    if vols is None and scenarios.time[0] < _SAME_TIME:
        vols = scenarios.implied_vol.isel(time=0, path=0, missing_dims="ignore")
    if vols is None:
        return dict.fromkeys(names)
    return dict(zip(names, _ordered(vols, "underlying", "expiry", grid.axis).values, strict=True))


def _with_spots(scenarios: xr.Dataset, markets: dict[str, Market]) -> dict[str, Market]:
    """With the Dataset's day-0 spots, where it has them. A market that names another one is refused."""
    spots = scenarios.get("day0_spot")
    if "spot" in scenarios and scenarios.time[0] < _SAME_TIME:
        spots = scenarios.spot.isel(time=0, path=0, missing_dims="ignore")
    if spots is None:
        return markets
    found = dict(zip(markets, _ordered(spots, "underlying").values.tolist(), strict=True))
    for name, market in markets.items():
        if math.isclose(market.spot, found[name], rel_tol=SAME_SPOT):
            found[name] = market.spot
        elif market.spot != Market.spot:
            raise InputError(
                f"the market of {name} has the spot {market.spot:g}, "
                f"but the scenarios start at {found[name]:g}"
            )
    return {name: dataclasses.replace(market, spot=found[name]) for name, market in markets.items()}


def _extra_times(times: np.ndarray, outputs: np.ndarray, portfolio: Portfolio) -> np.ndarray:
    """Of the `times` that have their close-outs, those nearest to simcal's own default dates."""
    known = pd.Index(times)
    for period in {each.margin_period for each in getattr(portfolio, "netting_sets", ())}:
        times = times[
            known.get_indexer(pd.Index(times + period), method="nearest", tolerance=_SAME_TIME) >= 0
        ]
    profile = np.union1d(0, outputs)
    wanted = np.setdiff1d(default_dates(profile), profile)
    usable = np.union1d(outputs, times[abs(times[:, None] - outputs).min(axis=1) > _SAME_TIME])
    return np.unique(usable[abs(wanted[:, None] - usable).argmin(axis=1)])


def _inputs(scenarios: xr.Dataset, grid: Grid, plan: Any, outputs: np.ndarray) -> dict[str, xr.Variable]:
    """What blocks read, with the paths first and only the dates that are stepped."""
    advice = "the output dates are `times`, and a margin period needs a close-out date after each"
    dated = _at(scenarios, "time", plan.times if plan else outputs, advice)
    inputs = {"implied_vol": _ordered(dated.implied_vol, "path", "time", "underlying", "expiry", grid.axis)}
    if not plan:
        return inputs
    if "spot" not in dated:
        raise InputError("a portfolio needs `spot` (path, time) in the scenarios")
    inputs["spot"] = _ordered(dated.spot, "path", "time", "underlying")
    if "forwards" in dated:
        inputs["forwards"] = _ordered(dated.forwards, "path", "time", "underlying", "expiry")
    tenor = "tenor" if "tenor" in dated.coords else "expiry"
    for name, last in (("discount", ()), ("bonds", (tenor,)), ("accounts", ())):
        if name in dated:
            by_currency = name == "accounts" or (name == "bonds" and "currency" in dated[name].dims)
            dims = "path", "time", *["currency"] * by_currency, *last
            common = dated[name].isel(underlying=0, missing_dims="ignore")
            inputs[name] = _ordered(
                common if "path" in common.dims else common.expand_dims(path=dated.sizes["path"]), *dims
            )
    between = np.concatenate([plan.fixings_before(date) for date in range(len(plan.times))])
    if len(between):
        spots = scenarios.fixings if "fixings" in scenarios else scenarios.spot.rename(time="fixing_time")
        spots = _at(
            spots, "fixing_time", between, "a trade fixes then, so give `fixings` (path, fixing_time)"
        )
        inputs["fixings"] = _ordered(spots, "path", "fixing_time", "underlying")
    return inputs


def _at(data: Any, axis: str, times: np.ndarray, advice: str) -> Any:
    positions = data.indexes[axis].get_indexer(times, method="nearest", tolerance=_SAME_TIME)
    for time in times[positions < 0][:1]:
        raise InputError(f"the scenarios lack the time {time:.6g} (in years): {advice}")
    return data if np.array_equal(positions, range(data.sizes[axis])) else data.isel({axis: positions})


def _ordered(array: xr.DataArray, *dims: str) -> xr.Variable:
    if set(array.dims) != set(dims):
        found, wanted = ([dim for dim in each if dim != "underlying"] for each in (array.dims, dims))
        raise InputError(f"{array.name} must have the dimensions {wanted}, not {found}")
    return array.variable.transpose(*dims)


def _arrays(
    inputs: Mapping[str, np.ndarray], date: int, names: Collection[str], currencies: list[str], fixed: slice
) -> dict[str, Any]:
    """The arguments of `HostBlock.step`."""
    now: dict[str, Any] = {name: array[:, date] for name, array in inputs.items() if name != "fixings"}
    if fixed.stop > fixed.start:
        now["fixings"] = inputs["fixings"][:, fixed].swapaxes(1, 2)
    for name, array in now.items():
        if name != "discount" and (name != "bonds" or array.ndim == 3):
            labels = currencies if name in ("bonds", "accounts") else names
            now[name] = dict(zip(labels, array.swapaxes(0, 1), strict=True))
    return now


class _Recorded(Host):
    """A host whose paths are all known, so that its pilot is the first of them."""

    first_paths: Mapping[str, np.ndarray] = {}
    given_currencies: list[str]

    def __init__(self, recorded_times: np.ndarray, *arguments: Any, **options: Any) -> None:
        self._recorded_times = pd.Index(recorded_times)
        super().__init__(*arguments, **options)

    def has_times(self, times: np.ndarray) -> np.ndarray:
        return self._recorded_times.get_indexer(pd.Index(times), method="nearest", tolerance=_SAME_TIME) >= 0

    def states(self, inputs: Mapping[str, np.ndarray], paths: range) -> Iterator[MarketState]:
        fixed = slice(0, 0)
        for date in range(len(self.times)):
            fixed = slice(fixed.stop, fixed.stop + len(self.fixings_before(date)))
            yield self.observed(
                date, paths, **_arrays(inputs, date, self.markets, self.given_currencies, fixed)
            )

    def pilot(self, needs: set[Need], shifted: bool = False) -> Pilot:
        if not self.first_paths:
            return super().pilot(needs, shifted)
        states = self.states(self.first_paths, range(len(self.first_paths["spot"])))
        return record_pilot(self, (each for each in states if self.is_shared[each.index]), needs, shifted)


class HostJob(Job):
    source: Source
    inputs: dict[str, xr.Variable]
    """Of all paths. `prepare` lets go of them, so that they do not travel with the job."""

    def working_bytes_per_path(self) -> int:
        return (
            super().working_bytes_per_path() + sum(each.nbytes for each in self.inputs.values()) // self.paths
        )

    def prepare(self, saved: Any = None) -> None:
        inputs, self.inputs, plan = self.inputs, {}, self.plan
        if (
            plan
            and batches(plan)
            and (count := min(plan.portfolio.pricing.pilot_paths, self.paths)) >= _FEWEST
        ):
            first = xr.Dataset(inputs).isel(path=slice(count)).compute()
            plan.first_paths = {name: first[name].values for name in inputs}
        if plan and plan.wrong_way.unfitted:
            spots = inputs["spot"][:SAMPLE_PATHS]
            chosen = [(i, name) for i, name in enumerate(plan.markets) if name in plan.wrong_way.unfitted]
            plan.fit_hazards({name: spots[:, :, i].values for i, name in chosen})
        super().prepare(saved)
        if plan:
            plan.first_paths = {}

    def states(self, paths: range, valuing: bool, inputs: Mapping[str, np.ndarray]) -> Iterator[MarketState]:
        if valuing:
            yield from self.plan.states(inputs, paths)
            return
        spot = dict.fromkeys(self.today, np.ones(len(paths)))  # a fit needs none
        for date, time in zip(
            self.plan.outputs if self.plan else itertools.count(), self.times.tolist(), strict=False
        ):
            vols = dict(zip(self.today, inputs["implied_vol"][:, date].swapaxes(0, 1), strict=True))
            yield self.source.of_arrays(time, paths, self.today, spot, vols)
