"""Reads a host's Dataset: its day 0, the arrays that blocks of paths need, and the trades that it values."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import dask
import numpy as np
import xarray as xr

from simcal.errors import InputError, one_of
from simcal.market.curves import Market
from simcal.market.grid import Grid
from simcal.simulation.host_close_outs import CloseOuts
from simcal.state.host_source import SAME_SPOT
from simcal.state.market import Timeline
from simcal.state.recorded_source import RECORDED_TOLERANCE
from simcal.state.source import Arrays
from simcal.trades.hosted import HostTrade
from simcal.trades.portfolio import FEWEST_PILOT_PATHS, Portfolio

Inputs = dict[str, xr.Variable]
"""Arrays with the paths first."""
_MEASURED_NUMBERS = 2**25  # of a host's arrays that are loaded at once to measure its law: 256 MB


def currencies_of(scenarios: xr.Dataset) -> list[str]:
    return scenarios.currency.values.tolist() if "currency" in scenarios.dims else []


def first_paths_of(inputs: Inputs, count: int) -> Arrays:
    first = xr.Dataset(inputs).isel(path=slice(count)).compute()
    return {name: first[name].values for name in inputs}


def sample_of(inputs: Inputs) -> Arrays:
    """Load as many of the first paths as serve to measure a host's law."""
    count = _MEASURED_NUMBERS // sum(each[0].size for each in inputs.values())
    return first_paths_of(inputs, max(count, FEWEST_PILOT_PATHS))


def digest_of(scenarios: xr.Dataset) -> str:
    """Return a hash of all that a Dataset holds, whatever its chunks. Lazy arrays are read on the workers."""
    parts = {}
    for name, each in sorted(scenarios.variables.items(), key=str):
        if "path" in each.dims and each.dtype.kind == "f":
            others = sorted(set(each.dims) - {"path"}, key=str)
            each = each.transpose("path", *others)
            if each.chunks:
                rows = each.chunk(dict.fromkeys(others, -1)).data
                parts[name] = rows.map_blocks(_row_checksums, drop_axis=range(1, each.ndim), dtype=np.uint32)
            else:
                parts[name] = _row_checksums(each.values)
        else:
            parts[name] = each.values
    (parts,) = dask.compute(parts)
    return hashlib.sha256(repr({name: each.tolist() for name, each in parts.items()}).encode()).hexdigest()


def _row_checksums(rows: np.ndarray) -> np.ndarray:
    return np.array([zlib.crc32(row.tobytes()) for row in rows], np.uint32)


def surfaces_today(scenarios: xr.Dataset, grid: Grid) -> dict[str, Any]:
    names, vols = scenarios.underlying.values.tolist(), scenarios.get("day0_implied_vol")
    if vols is None and scenarios.time[0] < RECORDED_TOLERANCE:
        vols = scenarios.implied_vol.isel(time=0, path=0, missing_dims="ignore")
    if vols is None:
        return dict.fromkeys(names)
    return dict(zip(names, _ordered(vols, "underlying", "expiry", grid.axis).values, strict=True))


def with_spots(scenarios: xr.Dataset, markets: dict[str, Market]) -> dict[str, Market]:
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


def surface_inputs(
    scenarios: xr.Dataset, grid: Grid, timeline: Timeline, needs_spots: bool, close_outs: CloseOuts
) -> Inputs:
    """Return what blocks read of a host with its own surfaces.

    That is on the dates that are stepped or, if some must be bridged, on all of the host's.
    """
    if close_outs and "fixings" in scenarios:
        raise close_outs.lack("a bridge would not match with the host's `fixings`: give it, or drop those")
    dated = (
        scenarios if close_outs else _on_times(scenarios, "time", timeline.steps, "it is a valuation date")
    )
    inputs = {"implied_vol": _ordered(dated.implied_vol, "path", "time", "underlying", "expiry", grid.axis)}
    if not needs_spots:
        return inputs
    inputs |= spots_and_rates(dated)
    if "forwards" in dated:
        inputs["forwards"] = _ordered(dated.forwards, "path", "time", "underlying", "expiry")
    between = np.concatenate([timeline.fixings_before(time) for time in timeline.steps])
    if len(between) and "fixings" in scenarios:
        spots = _on_times(
            scenarios.fixings, "fixing_time", between, "a trade fixes then, and `fixings` must have it"
        )
        inputs["fixings"] = _ordered(spots, "path", "fixing_time", "underlying")
    elif len(between):  # those that are not among the host's dates are NaN, and are bridged
        spots = scenarios.spot.reindex(time=between, method="nearest", tolerance=RECORDED_TOLERANCE)
        inputs["fixings"] = _ordered(spots.rename(time="fixing_time"), "path", "fixing_time", "underlying")
    return inputs


def spots_and_rates(scenarios: xr.Dataset) -> Inputs:
    if "spot" not in scenarios:
        raise InputError("a portfolio or a model needs `spot` (path, time) in the scenarios")
    inputs = {"spot": _ordered(scenarios.spot, "path", "time", "underlying")}
    tenor = "tenor" if "tenor" in scenarios.coords else "expiry"
    for name, last in (("discount", ()), ("bonds", (tenor,)), ("accounts", ())):
        if name in scenarios:
            by_currency = name == "accounts" or (name == "bonds" and "currency" in scenarios[name].dims)
            dims = "path", "time", *["currency"] * by_currency, *last
            common = scenarios[name].isel(underlying=0, missing_dims="ignore")
            inputs[name] = _ordered(
                common if "path" in common.dims else common.expand_dims(path=scenarios.sizes["path"]), *dims
            )
    return inputs


def check_outputs(scenarios: xr.Dataset, outputs: np.ndarray) -> None:
    _on_times(scenarios.time, "time", outputs, "each of `times` must be one of the host's dates")


def _on_times(data: Any, axis: str, times: np.ndarray, advice: str) -> Any:
    positions = data.indexes[axis].get_indexer(times, method="nearest", tolerance=RECORDED_TOLERANCE)
    for time in times[positions < 0][:1]:
        raise InputError(f"the scenarios lack the time {time:.6g} (in years): {advice}")
    return data if np.array_equal(positions, range(data.sizes[axis])) else data.isel({axis: positions})


def _ordered(array: xr.DataArray, *dims: str) -> xr.Variable:
    if set(array.dims) != set(dims):
        found, wanted = ([dim for dim in each if dim != "underlying"] for each in (array.dims, dims))
        raise InputError(f"{array.name} must have the dimensions {wanted}, not {found}")
    return array.variable.transpose(*dims)


class HostBook(NamedTuple):
    """A portfolio with the trades that a host values, whose day-0 values `today` has by id."""

    portfolio: Portfolio | None
    today: Mapping[str, float]
    inputs: Inputs
    """`host_value` and, if there is any, `host_payment`: (path, time, trade), on all of the host's dates."""
    pays: np.ndarray
    """(time, trade): whether any path has a payment. Blocks must agree on that."""

    @classmethod
    def of(cls, scenarios: xr.Dataset, portfolio: Portfolio | None) -> HostBook:
        if "host_value" not in scenarios:
            if "host_payment" in scenarios:
                raise InputError("host_payment needs `host_value`")
            return cls(portfolio, {}, {}, np.empty((0, 0), bool))
        axis, times = (
            "trade" if "trade" in scenarios.host_value.dims else "netting_set",
            scenarios.time.values,
        )
        scenarios = scenarios.isel(underlying=0)
        given = [name for name in ("host_value", "host_payment") if name in scenarios]
        inputs = {name: _ordered(scenarios[name], "path", "time", axis) for name in given}
        if axis not in scenarios.coords or not scenarios.indexes[axis].is_unique:
            raise InputError(f"host_value needs the coordinate `{axis}`, with each id once")
        ids, first = scenarios[axis].values.tolist(), scenarios.get("day0_host_value")
        if times[0] < RECORDED_TOLERANCE:
            first = scenarios.host_value.isel(time=0, path=0)
        if first is None:
            raise InputError(f"host_value needs day 0: give the time 0, or `day0_host_value` ({axis})")
        has_value, *pays = ((each != 0).any("path").values for each in inputs.values())
        pays = pays or [np.zeros_like(has_value)]
        if axis == "netting_set" and isinstance(portfolio, Portfolio):
            # A set's trades have ended by the date after their last value, if the Dataset has one.
            later = np.append(times, times[-1] + 1)
            ends = np.maximum(
                (has_value * later[1:, None]).max(axis=0), (pays[0] * times[:, None]).max(axis=0)
            )
            sets, advice = [each.id for each in portfolio.netting_sets], " (or give it a HostTrade)"
            ends = np.maximum(ends, times[times > RECORDED_TOLERANCE][0])
            if "host_payment" not in inputs:
                # Nothing tells when they ended since their last value, and the middle is unbiased.
                margined = [each.id for each in portfolio.netting_sets if each.margin_period]
                before = np.append(0, times)[times.searchsorted(ends)]
                ends = np.where(np.isin(ids, margined), ends, (before + ends) / 2)
            held = [
                HostTrade(
                    f"{name} (host)",
                    expiry=float(end),
                    netting_set=one_of(f"each netting_set of host_value{advice}", name, sets),
                )
                for name, end in zip(ids, ends, strict=True)
            ]
            portfolio, ids = (
                dataclasses.replace(portfolio, trades=[*portfolio.trades, *held]),
                [each.id for each in held],
            )
        return cls(
            portfolio, dict(zip(ids, _ordered(first, axis).values.tolist(), strict=True)), inputs, pays[0]
        )
