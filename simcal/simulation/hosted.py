"""A job on a host engine's own scenarios, handed in as a Dataset."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from simcal.calibration.labelled import grid_of
from simcal.calibration.protocol import Calibrator
from simcal.errors import InputError, increasing, one_of
from simcal.market.curves import Market
from simcal.market.dates import years
from simcal.market.grid import Grid
from simcal.scenarios.scenario import DEFAULT_NAME
from simcal.simulation.graph import lazy_run
from simcal.simulation.job import SUMS, Date, Job

if TYPE_CHECKING:
    from simcal.trades.portfolio import Portfolio

_SAME_TIME = 1e-5  # years: five minutes, and more than float32 rounds a date by


def evaluate(
    scenarios: xr.Dataset,
    *,
    calibrator: Calibrator | None = None,
    portfolio: Portfolio | None = None,
    market: Market | Mapping[str, Market] | None = None,
    times: Any = None,
    seed: int = 0,
    chunk_size: int | None = None,
) -> xr.Dataset:
    """Parameters, values and exposure on a host's scenarios, lazily and with the names that `simulate` gives.

        implied_vol       (path, time, expiry, z or moneyness); `time` is in years or dates
        spot              (path, time), for a portfolio
        discount          (time) or (path, time), to day 0; optional, as are the rest
        bonds, forwards   (path, time, expiry): each node's discount factors and forwards
        fixings           (path, fixing_time): spots on contract dates that `time` lacks

    Several underlyings have the dimension `underlying`. The day-0 surface is the one at time 0, or else
    `day0_implied_vol`. A portfolio needs that and the day-0 `market`, whose curves stand in for what is left
    out. `times` are the output dates, where `time` also has close-out dates or fixings. With path-dependent
    trades, the pilot paths are read and valued now.
    """
    if calibrator is None and portfolio is None:
        raise InputError("evaluate needs a calibrator, a portfolio or both")
    if not (isinstance(scenarios, xr.Dataset) and "implied_vol" in scenarios and "time" in scenarios.coords):
        raise InputError("scenarios must be a Dataset with implied_vol and a time coordinate")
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
        from simcal.simulation.host import Host

        if market is None or (len(names) > 1 and not isinstance(market, Mapping)) or today[names[0]] is None:
            raise InputError(
                "a portfolio needs each underlying's `market`, and its surface at time 0 or day0_implied_vol"
            )
        plan = Host(
            portfolio, outputs, market=markets, today=today, calibrator=calibrator, grid=grid, seed=seed
        )
    inputs = _inputs(scenarios, grid, plan, outputs)
    job = HostJob(len(inputs["implied_vol"]), outputs, date, grid, today, named, calibrator, plan)
    job.inputs = inputs
    chunks = inputs["implied_vol"].chunks
    run = lazy_run(job, chunk_size or (chunks[0][0] if chunks and len(chunks[0]) > 1 else None), inputs)
    if plan:
        given = inputs["discount"][:, plan.outputs] if "discount" in inputs else None
        run["discount"] = ("time", markets[names[0]].discount(outputs)) if given is None else given
    return run.assign_coords(path=scenarios.path) if "path" in scenarios.coords else run


def _today(scenarios: xr.Dataset, grid: Grid) -> dict[str, Any]:
    names, vols = scenarios.underlying.values.tolist(), scenarios.get("day0_implied_vol")
    if vols is None and scenarios.time[0] < _SAME_TIME:
        vols = scenarios.implied_vol.isel(time=0, path=0, missing_dims="ignore")
    if vols is None:
        return dict.fromkeys(names)
    return dict(zip(names, _ordered(vols, "underlying", "expiry", grid.axis).values, strict=True))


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
    for name, dims in (("discount", ("path", "time")), ("bonds", ("path", "time", "expiry"))):
        if name in dated:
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


class HostJob(Job):
    inputs: dict[str, xr.Variable]
    """Of all paths. `prepare` lets go of them, so that they do not travel with the job."""

    def working_bytes_per_path(self) -> int:
        return (
            super().working_bytes_per_path() + sum(each.nbytes for each in self.inputs.values()) // self.paths
        )

    def prepare(self) -> None:
        """The first block to be valued fits the regressions."""
        inputs, self.inputs, plan = self.inputs, {}, self.plan
        if plan and plan.modelled and (pilot := min(plan.portfolio.pricing.pilot_paths, self.paths)):
            first = xr.Dataset(inputs).isel(path=slice(pilot)).compute()
            self.block(range(pilot), [SUMS], {name: first[name].values for name in inputs})

    def dates(
        self, paths: range, fitting: bool, book: Any, inputs: Mapping[str, np.ndarray]
    ) -> Iterator[Date]:
        drivers, fixed = self.fresh_recalibrations(), 0
        for date in range(inputs["implied_vol"].shape[1]):
            now: dict[str, Any] = {
                name: array[:, date] for name, array in inputs.items() if name != "fixings"
            }
            if book and (count := len(self.plan.fixings_before(date))):
                now["fixings"], fixed = (
                    inputs["fixings"][:, fixed : fixed + count].swapaxes(1, 2),
                    fixed + count,
                )
            for name in now.keys() - {"discount", "bonds"}:
                now[name] = dict(zip(self.today, now[name].swapaxes(0, 1), strict=True))
            if book:
                values = book.step(**now).values
                yield Date({}, book.fits, values)
            else:
                yield Date(
                    {}, {name: each.step(now["implied_vol"][name]) for name, each in drivers.items()}, None
                )
