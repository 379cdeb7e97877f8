"""A job on a host engine's own scenarios, handed in as a Dataset."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from simcal.calibration.labelled import grid_of
from simcal.calibration.protocol import Calibrator
from simcal.errors import InputError, increasing, one_of
from simcal.market.curves import Market
from simcal.market.dates import years
from simcal.market.grid import Grid
from simcal.pricing.regression.batches import Saved
from simcal.risk.exposure.wrong_way import SAMPLE_PATHS
from simcal.risk.measure import Measure
from simcal.scenarios.scenario import DEFAULT_NAME
from simcal.scenarios.timeline import SAME_TIME
from simcal.simulation.executor import Executor
from simcal.simulation.graph import lazy_run
from simcal.simulation.host import with_host_hazards
from simcal.simulation.job import Job
from simcal.simulation.layout import Layout, lay_out
from simcal.simulation.plan import make_plan
from simcal.state.host_source import SAME_SPOT
from simcal.state.market import Timeline
from simcal.state.recorded_source import RECORDED_TOLERANCE, RecordedSource
from simcal.state.source import Arrays
from simcal.trades.portfolio import Portfolio

_FEWEST = 128  # paths that a pilot needs, as `Pricing` has it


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
    measures: Sequence[Measure] = (),
    chunk_size: int | None = None,
) -> xr.Dataset:
    """Find parameters, values and exposure on a host's scenarios, lazily and under `simulate`'s names.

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
    if calibrator is None and portfolio is None and not measures:
        raise InputError("evaluate needs a calibrator, a portfolio or measures")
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
    today, needs_spots = (
        _today(scenarios, grid),
        portfolio is not None or bool(measures and "spot" in scenarios),
    )
    lacks_market = market is None or (len(names) > 1 and not isinstance(market, Mapping))
    if portfolio is not None and (lacks_market or today[names[0]] is None):
        raise InputError(
            "a portfolio needs each underlying's `market`, and its surface at time 0 or day0_implied_vol"
        )
    recorded = functools.partial(
        RecordedSource,
        scenarios.time.values,
        scenarios.currency.values.tolist() if "currency" in scenarios.dims else [],
        _with_spots(scenarios, markets) if needs_spots else markets,
        today,
        grid,
        outputs,
        seed=seed,
        correlation=correlation,
        currency=currency,
        bond_tenors=scenarios.tenor.values if "tenor" in scenarios.coords else None,
    )
    layout = lay_out(source := recorded(), portfolio, calibrator, measures)
    inputs = _inputs(scenarios, grid, layout.setup.timeline, needs_spots)
    chunks, job = inputs["implied_vol"].chunks, HostJob(layout, named, inputs, recorded)
    run = lazy_run(job, chunk_size or (chunks[0][0] if chunks and len(chunks[0]) > 1 else None), inputs)
    if portfolio is not None:
        given = inputs["discount"][:, job.output_steps] if "discount" in inputs else None
        run["discount"] = ("time", source.curves.day0[None](outputs)[:, 0]) if given is None else given
    return run.assign_coords(path=scenarios.path) if "path" in scenarios.coords else run


def _today(scenarios: xr.Dataset, grid: Grid) -> dict[str, Any]:
    names, vols = scenarios.underlying.values.tolist(), scenarios.get("day0_implied_vol")
    if vols is None and scenarios.time[0] < RECORDED_TOLERANCE:
        vols = scenarios.implied_vol.isel(time=0, path=0, missing_dims="ignore")
    if vols is None:
        return dict.fromkeys(names)
    return dict(zip(names, _ordered(vols, "underlying", "expiry", grid.axis).values, strict=True))


def _with_spots(scenarios: xr.Dataset, markets: dict[str, Market]) -> dict[str, Market]:
    """Take the Dataset's day-0 spots, where it has them. A market that names another one is refused."""
    spots = scenarios.get("day0_spot")
    if "spot" in scenarios and scenarios.time[0] < RECORDED_TOLERANCE:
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


def _inputs(
    scenarios: xr.Dataset, grid: Grid, timeline: Timeline, needs_spots: bool
) -> dict[str, xr.Variable]:
    """Return what blocks read, with the paths first and only the dates that are stepped."""
    advice = "the output dates are `times`, and a margin period needs a close-out date after each"
    dated = _at(scenarios, "time", timeline.steps, advice)
    inputs = {"implied_vol": _ordered(dated.implied_vol, "path", "time", "underlying", "expiry", grid.axis)}
    if not needs_spots:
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
    between = np.concatenate([timeline.fixings_before(time) for time in timeline.steps])
    if len(between):
        spots = scenarios.fixings if "fixings" in scenarios else scenarios.spot.rename(time="fixing_time")
        spots = _at(
            spots, "fixing_time", between, "a trade fixes then, so give `fixings` (path, fixing_time)"
        )
        inputs["fixings"] = _ordered(spots, "path", "fixing_time", "underlying")
    return inputs


def _at(data: Any, axis: str, times: np.ndarray, advice: str) -> Any:
    positions = data.indexes[axis].get_indexer(times, method="nearest", tolerance=RECORDED_TOLERANCE)
    for time in times[positions < 0][:1]:
        raise InputError(f"the scenarios lack the time {time:.6g} (in years): {advice}")
    return data if np.array_equal(positions, range(data.sizes[axis])) else data.isel({axis: positions})


def _ordered(array: xr.DataArray, *dims: str) -> xr.Variable:
    if set(array.dims) != set(dims):
        found, wanted = ([dim for dim in each if dim != "underlying"] for each in (array.dims, dims))
        raise InputError(f"{array.name} must have the dimensions {wanted}, not {found}")
    return array.variable.transpose(*dims)


class HostJob(Job):
    """`inputs` are of all paths, and `recorded` makes the layout's source again, with its first paths.

    `prepare` lets go of the inputs, so that they do not travel with the job.
    """

    def __init__(
        self,
        layout: Layout,
        named: bool,
        inputs: dict[str, xr.Variable],
        recorded: Callable[..., RecordedSource],
    ) -> None:
        super().__init__(layout, len(inputs["implied_vol"]), named)
        self._inputs, self._recorded, timeline = inputs, recorded, layout.setup.timeline
        self.output_steps = timeline.steps.searchsorted(timeline.outputs - SAME_TIME)

    def input_bytes_per_path(self) -> int:
        return sum(each.nbytes for each in self._inputs.values()) // self.paths

    def prepare(self, saved: Saved | None = None, held_gaps: np.ndarray | None = None) -> None:
        inputs, self._inputs, layout, book = self._inputs, {}, self.layout, self.setup.book
        count, first_paths = min(book.portfolio.pricing.pilot_paths, self.paths), None
        if book.modelled and count >= _FEWEST:
            first = xr.Dataset(inputs).isel(path=slice(count)).compute()
            first_paths = {name: first[name].values for name in inputs}
        source = self._recorded(first_paths=first_paths)
        if layout.exposure and (names := layout.exposure.wrong_way.unfitted):
            spots = {name: inputs["spot"][:SAMPLE_PATHS, :, self.names.index(name)].values for name in names}
            layout = with_host_hazards(layout, source, spots)
        self._adopt(make_plan(layout, Executor(), saved=saved, pilot_source=source, held_gaps=held_gaps))

    def inputs_for(self, timeline: Timeline, inputs: Arrays) -> Arrays:
        if timeline is self.plan.setup.timeline:
            return inputs
        return {"implied_vol": inputs["implied_vol"][:, self.output_steps]}
