"""ORE's scenario dump, as a Dataset of the shape that `evaluate` takes, and back again."""

from __future__ import annotations

import datetime
import io
import re

import numpy as np
import pandas as pd
import xarray as xr

from simcal.errors import InputError, increasing
from simcal.files import PathLike, whole_file
from simcal.formats.ore.nodes import Node
from simcal.formats.sheets import read_bytes
from simcal.formats.table import MAX_BULK_BYTES
from simcal.market.calendars import period
from simcal.market.dates import as_date, tenor_years

_TITLES = ["Date", "Scenario", "Numeraire"]
_SPOT = re.compile(r"(?:EquitySpot|FXSpot)/(.+)/0")
_BOND = re.compile(r"DiscountCurve/(\w+)/\d+")


def read_ore_scenarios(path: PathLike, simulation: PathLike, date: datetime.date | str) -> xr.Dataset:
    """Read the `scenariodump` of ORE's simulation. `simulation` is its XML, and `date` is day 0.

        spot       (path, time, underlying): equities, and FX rates such as USDEUR
        discount   (path, time): one over the numeraire
        bonds      (path, time, currency, tenor): each node's discount factors, by years to maturity
        factors    (path, time, factor): all other risk factors, under ORE's names

    `time` holds dates, the close-out dates among them, and does not have day 0.
    """
    keys, dates, values = _table(path)
    if dates[0] <= np.datetime64(as_date(date)):
        raise InputError(f"{path} starts on {dates[0]}, which is not after day 0, {date}")
    if not (values[..., 0] > 0).all():
        raise InputError(f"{path} has a numeraire that is not above 0")
    columns = {key: place for place, key in enumerate(keys)}

    def take(names: list[str]) -> np.ndarray:
        return values[..., [columns.pop(name) for name in names]]

    found = xr.Dataset(
        {"discount": (("path", "time"), 1 / take(["Numeraire"])[..., 0])},
        {"time": dates.astype("datetime64[ns]")},
    )
    if spots := {key: match[1] for key in keys if (match := _SPOT.fullmatch(key))}:
        found["spot"] = ("path", "time", "underlying"), take(list(spots))
        found = found.assign_coords(underlying=list(spots.values()), ore_key=("underlying", list(spots)))
    if bonds := {key: match[1] for key in keys if (match := _BOND.fullmatch(key))}:
        currencies = list(dict.fromkeys(bonds.values()))
        tenors = _tenors(simulation, currencies, as_date(date))
        if bonds.keys() != set(names := _bond_keys(currencies, len(tenors))):
            raise InputError(
                f"the discount curves of {path} do not have the {len(tenors)} tenors of {simulation}: "
                "give the simulation file of the same run"
            )
        shape = *values.shape[:2], len(currencies), len(tenors)
        found["bonds"] = ("path", "time", "currency", "tenor"), take(names).reshape(shape)
        found = found.assign_coords(currency=currencies, tenor=tenors)
    others = list(columns)
    return found.assign(factors=(("path", "time", "factor"), take(others))).assign_coords(factor=others)


def write_ore_scenarios(scenarios: xr.Dataset, path: PathLike) -> None:
    """Write scenarios from `read_ore_scenarios`, changed or not, as ORE's `scenarioFile`."""
    if not {"discount", "factors"} <= set(scenarios) or (
        "spot" in scenarios and "ore_key" not in scenarios.coords
    ):
        raise InputError("give the Dataset of read_ore_scenarios, with all its variables and coordinates")
    parts = [(["Numeraire"], 1 / scenarios["discount"])]
    if "bonds" in scenarios:
        keys = _bond_keys(scenarios["currency"].values.tolist(), scenarios.sizes["tenor"])
        parts.append((keys, scenarios["bonds"].transpose(..., "currency", "tenor")))
    if "spot" in scenarios:
        parts.append((scenarios["ore_key"].values.tolist(), scenarios["spot"]))
    parts.append((scenarios["factor"].values.tolist(), scenarios["factors"]))
    paths, dates = scenarios.sizes["path"], scenarios["time"].values.astype("datetime64[D]").astype(str)
    values = np.hstack(
        [
            array.transpose("path", "time", ...).values.reshape(paths * len(dates), len(keys))
            for keys, array in parts
        ]
    )
    table = pd.DataFrame(values, columns=[key for keys, _ in parts for key in keys])
    for key in table.columns[~np.isfinite(values).all(axis=0)]:
        raise InputError(f"the scenarios of {key} are not all finite numbers")
    table.insert(0, "Scenario", np.repeat(np.arange(1, paths + 1), len(dates)))
    table.insert(0, "Date", np.tile(dates, paths))
    with whole_file(path) as draft:
        table.to_csv(draft, index=False, lineterminator="\n")


def _bond_keys(currencies: list[str], tenors: int) -> list[str]:
    return [f"DiscountCurve/{currency}/{place}" for currency in currencies for place in range(tenors)]


def _table(path: PathLike) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Return the keys from Numeraire on, the dates, and the values (path, date, key)."""
    data = read_bytes(path, MAX_BULK_BYTES)
    try:
        table = pd.read_csv(io.BytesIO(data))
        if [title.lstrip("#") for title in table.columns[:3]] != _TITLES or table.empty:
            raise ValueError(f"it needs the columns {', '.join(_TITLES)} first, and rows below them")
        if not data.endswith(b"\n"):
            raise ValueError("its last line is cut off")
        days = pd.to_datetime(table.iloc[:, 0].astype(str), format="%Y-%m-%d").to_numpy("datetime64[D]")
        values = table.iloc[:, 2:].to_numpy(float)
    except ValueError as error:
        raise InputError(
            f"{path} is not a scenario dump as ORE writes it: {str(error).splitlines()[0]}"
        ) from None
    for row, column in np.argwhere(~np.isfinite(values))[:1]:
        raise InputError(f"{path}, row {row + 2:,} has no number for {table.columns[column + 2]}")
    date, dates = pd.factorize(days, sort=True, use_na_sentinel=False)
    sample, samples = pd.factorize(table.iloc[:, 1], use_na_sentinel=False)
    cells = sample * len(dates) + date
    if len(table) != len(samples) * len(dates) or pd.Index(cells).has_duplicates:
        raise InputError(
            f"{path} needs one row for each of its {len(samples):,} scenarios and {len(dates):,} dates, "
            f"and has {len(np.unique(cells)):,} of them in {len(table):,} rows"
        )
    return list(table.columns[2:]), dates, values[np.argsort(cells)].reshape(len(samples), len(dates), -1)


def _tenors(simulation: PathLike, currencies: list[str], today: datetime.date) -> np.ndarray:
    """Return the years to the discount curves' points. ORE measures them once, from day 0."""
    nodes = Node.of_file(simulation, "Simulation").all("Market/YieldCurves/Configuration")
    listed = {node.element.get("curve", ""): node.text("Tenors", "").replace(" ", "") for node in nodes}
    texts = {listed.get(currency) or listed.get("", "") for currency in currencies}
    if len(texts) > 1 or not all(texts):
        raise InputError(f"{simulation} must give all its currencies the same Market/YieldCurves tenors")
    times = [tenor_years(period("each tenor", each), today) for each in texts.pop().split(",")]
    return increasing(f"the tenors in {simulation}", times, 0, above=True)
