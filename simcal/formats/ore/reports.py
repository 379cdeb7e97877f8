"""ORE's exposure and xva reports, with ORE's conventions."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import pandas as pd

from simcal.errors import InputError, one_of
from simcal.files import PathLike, user_path, whole_files
from simcal.formats.ore_cube import Cube, read_cube, read_numeraire, write_cube
from simcal.formats.table import write_csv
from simcal.market.curves import Curve, Market
from simcal.market.dates import DAYS_PER_YEAR, basel_year
from simcal.risk.exposure.cube import exposure_from_cube
from simcal.risk.exposure.figures import Exposure
from simcal.trades.netting import Collateral, Credit, Funding, NettingSet, check_kind

_BASEL = ["BaselEE", "BaselEEE", "TimeWeightedBaselEPE", "TimeWeightedBaselEEPE"]
_SET_COLUMNS = ["#NettingSet", "Date", "Time", "EPE", "ENE", "PFE", "ExpectedCollateral", *_BASEL]
_TRADE_COLUMNS = ["#TradeId", "Date", "Time", "EPE", "ENE", "AllocatedEPE", "AllocatedENE", "PFE", *_BASEL]
_XVA_COLUMNS = (
    "#TradeId,NettingSetId,CVA,DVA,FBA,FCA,FBAexOwnSP,FCAexOwnSP,FBAexAllSP,FCAexAllSP,COLVA,MVA,OurKVACCR,"
    "TheirKVACCR,OurKVACVA,TheirKVACVA,CollateralFloor,AllocatedCVA,AllocatedDVA,AllocationMethod,BaselEPE,"
    "BaselEEPE"
)


def write_reports(
    cube: Cube | PathLike,
    out: PathLike,
    *,
    quantile: float = 0.95,
    rate: float | Curve | None = None,
    counterparty: Credit | Mapping[str, Credit] | None = None,
    own_credit: Credit | None = None,
    funding: Funding | None = None,
    collateral: Collateral | Mapping[str, Collateral] | None = None,
    scenario_data: PathLike | None = None,
    portfolio: PathLike | None = None,
    overwrite: bool = False,
) -> Exposure:
    """Write exposure_nettingset_ID.csv, exposure_trade_ID.csv, xva.csv and netcube.csv into the folder `out`.

    `cube` is a `Cube`, or a file that `read_cube` takes with `portfolio`.

    The Basel figures need the discount `rate`, CVA the `counterparty` (one for all, or by netting set),
    DVA `own_credit`, and FCA and FBA `funding` and `rate`.
    What lacks its input is #N/A. `collateral` applies to a rawcube with close-out values, and needs ORE's
    `scenario_data` file. As in ORE, PFE is discounted, integrals take each period's end, and a trade's
    figures are those that it would have alone. Returns the netting sets' figures, all discounted.
    """
    cube = cube if isinstance(cube, Cube) else read_cube(cube, portfolio)
    net, folder, is_raw = cube.netted(), user_path(out), any(cube.trades.values())
    market = Market(rate=0.0 if rate is None else rate, date=cube.dates[0])
    credit = {id: each.on(market) for id, each in _by_set("counterparty", counterparty, Credit, net).items()}
    check_kind("own_credit", own_credit, Credit)
    check_kind("funding", funding, Funding)
    own_credit, times = own_credit and own_credit.on(market), _times(cube)
    discount = np.nan if rate is None else market.discount(times)
    funding = None if rate is None or not funding else _compounded(funding, times, market)
    held = np.zeros(net.values.shape[:2]) if is_raw else np.full(net.values.shape[:2], np.nan)
    if agreements := _by_set("collateral", collateral, Collateral, net):
        if not is_raw:
            raise InputError(
                "a netcube is after collateral already: leave `collateral` out, or give the rawcube"
            )
        net, held = _after_collateral(net, agreements, scenario_data)
    held[:, 0] = net.values[:, 0, 0]  # as ORE prints it
    tables, xva, results = {}, [], []
    for part in [net, cube][: 1 + is_raw]:
        homes = {id: name or id for id, name in part.trades.items()}
        found = exposure_from_cube(
            part.values,
            times,
            {id: id for id in homes},
            [NettingSet(id, credit.get(name)) for id, name in homes.items()],
            discount=1,
            quantile=quantile,
            own_credit=own_credit,
            funding=funding,
            integration="end-of-period",
        )
        results.append(found)
        kind, columns = ("nettingset", _SET_COLUMNS) if part is net else ("trade", _TRADE_COLUMNS)
        for i, (id, name) in enumerate(homes.items()):
            profile, basel = _profile(found, i, part, discount)
            profile[columns[0]] = id
            if part is net:
                profile["ExpectedCollateral"] = held[i]
            tables[f"exposure_{kind}_{quote(id, safe=' ')}.csv"] = profile.reindex(
                columns=columns, fill_value=0.0
            )
            row = {each.upper(): getattr(found, each)[i] for each in ("cva", "dva", "fba", "fca")}
            row |= {f"Allocated{each}": row[each] * (part is net) for each in ("CVA", "DVA")}
            ids = {"#TradeId": "" if part is net else id, "NettingSetId": name, "AllocationMethod": "None"}
            xva.append(row | ids | basel)
    by_set = pd.DataFrame(xva, columns=_XVA_COLUMNS.split(","))
    tables["xva.csv"] = by_set.sort_values(["NettingSetId", "#TradeId"])
    _write(folder, tables, net if is_raw else None, overwrite)
    return results[0]


def _times(cube: Cube) -> np.ndarray:
    return (cube.dates - cube.dates[0]).astype(float) / DAYS_PER_YEAR


def _by_set(name: str, given: Any, kind: type, net: Cube) -> dict[str, Any]:
    """Return an input that was given once for all, or by netting set."""
    by_set = given if isinstance(given, Mapping) else dict.fromkeys(net.trades, given)
    for id, each in by_set.items():
        one_of(f"the netting set of each {name}", id, net.trades)
        check_kind(name, each, kind)
    return {id: each for id, each in by_set.items() if each is not None}


def _compounded(funding: Funding, times: np.ndarray, market: Market) -> Funding:
    """Spreads that cost, on values that are discounted already, what ORE charges for each period.

    That is the growth on the funding curve less the growth on the discount curve: G (exp(spread x dt) - 1).
    """
    growth = market.discount(times[:-1]) / market.discount(times[1:])
    borrowing, lending = (
        Curve(times[1:], np.log1p(growth * np.expm1(np.diff(spread.integral(times)))) / np.diff(times))
        for spread in funding.curves()
    )
    return Funding(borrowing=borrowing, lending=lending)


def _after_collateral(
    net: Cube, agreements: Mapping[str, Collateral], scenario_data: PathLike | None
) -> tuple[Cube, np.ndarray]:
    """Return ORE's netcube under its NoLag rule, and the mean collateral (netting set, date).

    It is the close-out value over the default date's numeraire, less the margin on that date's discounted
    value. The independent amount counts towards the threshold.
    """
    if any(each.initial_margin or each.balance is not None or each.currency for each in agreements.values()):
        raise InputError("initial_margin, balance and currency cannot be applied to a cube of values")
    claims = net.values
    if any(terms.margin_period_days for terms in agreements.values()):
        if net.close_outs is None:
            raise InputError(
                "this cube has no close-out values, which ORE writes if its grid has a CloseOutLag: "
                "give ORE's netcube, which is after collateral, and leave `collateral` out"
            )
        if scenario_data is None:
            raise InputError(
                "close-out values are not discounted: give ORE's aggregation scenario data, which holds "
                "the numeraire, as --scenario-data (scenario_data=)"
            )
        claims = net.close_outs / read_numeraire(scenario_data, net)
    exposures, held = net.values.copy(), np.zeros(net.values.shape[:2])
    for i, id in enumerate(net.trades):
        if terms := agreements.get(id):
            balances = terms.required(net.values[i] + terms.independent_amount)
            for before, balance in pairwise([0 * balances[0], *balances]):
                np.copyto(balance, before, where=abs(balance - before) < terms.minimum_transfer)
            exposures[i, 1:] = ((claims if terms.margin_period_days else net.values)[i] - balances)[1:]
            held[i] = balances.mean(axis=1)
    return Cube(exposures, net.dates, net.trades), held


def _profile(
    found: Exposure, i: int, cube: Cube, discount: np.ndarray | float
) -> tuple[pd.DataFrame, dict[str, float]]:
    """Return one id's figures by date, and its Basel averages over the first year or its shorter life."""
    dates = pd.DatetimeIndex(cube.dates)
    years = (dates.year + (dates.day_of_year - 1) / (365 + dates.is_leap_year)).to_numpy()  # Actual/Actual
    years = years - years[0]
    last = max([1, *np.flatnonzero(cube.values[i].any(axis=1))])
    first_year = np.searchsorted(_times(cube), basel_year(cube.dates[0].item()), "right") - 1
    columns = {"Date": cube.dates.astype(str), "Time": years}
    columns |= {name.upper(): getattr(found, name)[i] for name in ("epe", "ene", "pfe")}
    basel, ee = {}, found.epe[i] / discount
    for name, figures in (("E", ee), ("EE", np.maximum.accumulate(ee))):
        mean = np.append(figures[0], np.cumsum(figures[1:] * np.diff(years)) / years[1:])
        columns[f"Basel{name}E"] = figures
        columns[f"TimeWeightedBasel{name}PE"] = mean * (np.arange(len(mean)) <= last)
        basel[f"Basel{name}PE"] = mean[np.clip(first_year, 1, last)]
    return pd.DataFrame(columns), basel


def _write(folder: Path, tables: dict[str, pd.DataFrame], net: Cube | None, overwrite: bool) -> None:
    name, count = Counter(map(str.casefold, tables)).most_common(1)[0]
    if count > 1:
        raise InputError(f"ids that differ only in case would share the file {name}")
    for name in (*tables, *["netcube.csv"] * (net is not None)):
        if os.path.exists(folder / name) and not overwrite:
            raise InputError(
                f"{folder / name} exists: choose another folder, or give --overwrite (overwrite=True)"
            )
    with whole_files() as draft_of:
        for name, table in tables.items():
            write_csv(table, draft_of(folder / name), na_rep="#N/A", float_format="%.12g")
        if net is not None:
            write_cube(net, draft_of(folder / "netcube.csv"))
