"""An ORE project's figures with smiles, beside those of ORE alone."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from simcal.errors import InputError
from simcal.formats.ore_cube import Cube

_RUNS = ["ORE alone", "with simcal"]
_MOST_DRIFT, _MOST_ERRORS = 0.02, 3.0  # of a trade's peak, and in standard errors
_NAMED = 5  # trades, in one message


def drifts(alone: Cube, new: Cube, ids: Collection[str]) -> dict[str, float]:
    """Return the trades among `ids` whose mean value the new spots move, with that move over their peak.

    The mean of a discounted value follows from today's prices, and so should be the same on any spots.
    """
    found = {}
    for row, id in enumerate(alone.trades):
        if id in ids:
            gaps, peak = new.values[row] - alone.values[row], abs(alone.values[row]).mean(axis=1).max()
            means, errors = gaps.mean(axis=1), gaps.std(axis=1) / np.sqrt(gaps.shape[1])
            excess = abs(means) - _MOST_ERRORS * errors - _MOST_DRIFT * peak
            if peak and excess.max() > 0:
                found[id] = float(means[excess.argmax()] / peak)
    return found


def check_means(alone: Cube, new: Cube, reasons: Mapping[str, str]) -> None:
    """Refuse the `new` cube if a trade that ORE values drifts in it. `reasons` says why ORE values each."""
    if not (found := drifts(alone, new, reasons)):
        return
    worst = sorted(found, key=lambda id: -abs(found[id]))
    lines = [
        f"  {id!r}: {found[id]:+.0%} of its peak. It is ORE's since {reasons[id]}" for id in worst[:_NAMED]
    ]
    lines += [f"  and {len(worst) - _NAMED:,} more"] * (len(worst) > _NAMED)
    options = " ".join(
        f"--leave-set {shlex.quote(str(id))}" for id in dict.fromkeys(map(alone.trades.get, worst))
    )
    raise InputError(
        "ORE values these trades with its own vols, which do not fit spots with a smile. Their mean values "
        "drift, so their netting sets' figures would be wrong:\n" + "\n".join(lines) + "\n"
        "Let simcal value them, or keep the figures of ORE alone for those sets: run again with "
        f"{options} --overwrite"
    )


def compared(cubes: tuple[Cube, Cube], folders: tuple[Path, Path], reasons: Mapping[str, str]) -> xr.Dataset:
    """Collect the figures of both runs from their cubes and their folders of reports.

    `reasons` says why each trade that stayed ORE's did so.
    """
    runs = [_figures(cube, folder) for cube, folder in zip(cubes, folders, strict=True)]
    found = xr.concat(runs, "ore_run", join="outer").assign_coords(ore_run=_RUNS)
    ids = found["ore_trade"].values.tolist()
    return found.assign(
        ore_trade_netting_set=("ore_trade", [cubes[0].trades[id] for id in ids]),
        ore_valued_by=("ore_trade", ["ORE" if id in reasons else "simcal" for id in ids]),
        ore_reason=("ore_trade", [reasons.get(id, "") for id in ids]),
    )


def _figures(cube: Cube, folder: Path) -> xr.Dataset:
    xva, ids = _report(folder / "xva.csv"), list(cube.trades)
    of_sets, of_trades = xva[xva["#TradeId"] == ""], xva[xva["#TradeId"] != ""].set_index("#TradeId")
    found = xr.Dataset(
        {
            "ore_day0_value": ("ore_trade", cube.values[:, 0, 0].round(2)),
            "ore_trade_cva": ("ore_trade", of_trades["CVA"].reindex(ids).to_numpy(float)),
            "ore_cva": ("ore_netting_set", of_sets["CVA"].to_numpy(float)),
        },
        {"ore_trade": ids, "ore_netting_set": of_sets["NettingSetId"].tolist()},
    )
    # A project need not ask for exposure profiles.
    if not (profiles := [_report(each) for each in sorted(folder.glob("exposure_nettingset_*.csv"))]):
        return found.assign(ore_peak_pfe=xr.full_like(found["ore_cva"], float("nan")))
    labels = {"ore_netting_set": [each["#NettingSet"][0] for each in profiles]}
    labels["ore_time"] = profiles[0]["Time"].tolist()
    for name in ("EPE", "PFE"):
        found[f"ore_{name.lower()}"] = xr.DataArray([each[name].to_numpy(float) for each in profiles], labels)
    return found.assign(ore_peak_pfe=found["ore_pfe"][:, 1:].max("ore_time"))


def _report(path: Path) -> pd.DataFrame:
    """Read one of ORE's reports. Its ids stay text, even if they look like numbers."""
    ids = dict.fromkeys(("#TradeId", "NettingSetId", "#NettingSet"), str)
    return pd.read_csv(path, dtype=ids, keep_default_na=False, na_values="#N/A")


def trade_table(figures: xr.Dataset) -> pd.DataFrame:
    """Return who valued each trade, with its day-0 value and its CVA alone, beside ORE's own."""
    columns = {"Trade": "ore_trade", "NettingSet": "ore_trade_netting_set", "ValuedBy": "ore_valued_by"}
    return _table(
        figures, columns | {"Day0": "ore_day0_value", "CVA": "ore_trade_cva", "Reason": "ore_reason"}
    )


def netting_set_table(figures: xr.Dataset) -> pd.DataFrame:
    return _table(figures, {"NettingSet": "ore_netting_set", "CVA": "ore_cva", "PeakPFE": "ore_peak_pfe"})


def _table(figures: xr.Dataset, names: Mapping[str, str]) -> pd.DataFrame:
    columns = {}
    for title, name in names.items():
        if "ore_run" in figures[name].dims:
            columns[f"{title}OreAlone"], columns[title] = figures[name].values
        else:
            columns[title] = figures[name].values
    return pd.DataFrame(columns)
