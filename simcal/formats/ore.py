"""ORE's exposure and xva reports, with ORE's conventions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pandas as pd

from simcal.errors import InputError, one_of
from simcal.formats.ore_cube import Cube, read_cube, write_cube
from simcal.formats.table import PathLike, write_csv
from simcal.market.curves import Curve, Market
from simcal.market.dates import DAYS_PER_YEAR
from simcal.risk.exposure import Exposure, exposure_from_cube
from simcal.trades.netting import Credit, Funding, NettingSet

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
    overwrite: bool = False,
) -> Exposure:
    """Write exposure_nettingset_ID.csv, exposure_trade_ID.csv, xva.csv and netcube.csv into the folder `out`.

    `cube` is a `Cube`, or a rawcube or netcube file. The Basel figures need the discount `rate`, CVA the
    `counterparty` (one for all, or by netting set), DVA `own_credit`, and FCA and FBA `funding`. What lacks
    its input is #N/A. As in ORE, PFE is discounted, integrals take each period's end, and a trade's figures
    are those that it would have alone. Returns the netting sets' figures, in which everything is discounted.
    """
    cube = cube if isinstance(cube, Cube) else read_cube(cube)
    net, folder = cube.netted(), Path(out)
    credit = counterparty if isinstance(counterparty, Mapping) else dict.fromkeys(net.trades, counterparty)
    for name in credit:
        one_of("each counterparty's netting set", name, net.trades)
    times = (cube.dates - cube.dates[0]).astype(float) / DAYS_PER_YEAR
    discount = np.nan if rate is None else Market(rate=rate).discount(times)
    tables, xva, results = {}, [], []
    for part in [net, cube][: 1 + any(cube.trades.values())]:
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
            tables[f"exposure_{kind}_{quote(id, safe=' ')}.csv"] = profile.reindex(
                columns=columns, fill_value=0.0
            )
            row = {each.upper(): getattr(found, each)[i] for each in ("cva", "dva", "fba", "fca")}
            row |= {f"Allocated{each}": row[each] * (part is net) for each in ("CVA", "DVA")}
            ids = {"#TradeId": "" if part is net else id, "NettingSetId": name, "AllocationMethod": "None"}
            xva.append(row | ids | basel)
    by_set = pd.DataFrame(xva, columns=_XVA_COLUMNS.split(","))
    tables["xva.csv"] = by_set.sort_values(["NettingSetId", "#TradeId"])
    _write(folder, tables, net if len(results) > 1 else None, overwrite)
    return results[0]


def _profile(
    found: Exposure, i: int, cube: Cube, discount: np.ndarray | float
) -> tuple[pd.DataFrame, dict[str, float]]:
    """One id's figures by date, and its Basel averages over the first year or its shorter life."""
    dates = pd.DatetimeIndex(cube.dates)
    years = (dates.year + (dates.day_of_year - 1) / (365 + dates.is_leap_year)).to_numpy()  # Actual/Actual
    years = years - years[0]
    last = max([1, *np.flatnonzero(cube.values[i].any(axis=1))])
    first_year = np.searchsorted(dates, dates[0] + pd.DateOffset(years=1, days=7), "right") - 1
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
    try:
        for name in (*tables, *["netcube.csv"] * (net is not None)):
            if (folder / name).exists() and not overwrite:
                raise InputError(
                    f"{folder / name} exists: choose another folder, or give --overwrite (overwrite=True)"
                )
        folder.mkdir(parents=True, exist_ok=True)
        for name, table in tables.items():
            write_csv(table, folder / name, na_rep="#N/A", float_format="%.12g")
        if net is not None:
            write_cube(net, folder / "netcube.csv")
    except OSError as error:
        raise InputError(f"cannot write {error.filename or folder}: {error.strerror}") from None
