"""The figures of a whole ORE project, which a store of `simcal ore` holds beside those of simcal's trades."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from simcal.report.numbers import amount
from simcal.report.plots import labelled_axes, legend_above

TEXT = (
    "These are ORE's figures for the whole project, under its own collateral and credit, and all are "
    "discounted. The rest of this page is about the trades that simcal valued: it nets those alone, without "
    "collateral or credit."
)


def tables(run: xr.Dataset, most_trades: int) -> list[tuple[str, dict[str, Any]]]:
    """Return the captions and columns of a table by netting set, and of one by trade."""
    sets: dict[str, Any] = {"netting set": run["ore_netting_set"].values}
    sets |= _by_run("CVA", run["ore_cva"]) | _by_run("peak PFE", run["ore_peak_pfe"])
    shown = run.isel(ore_trade=np.argsort(run["ore_valued_by"].values == "ORE", kind="stable")[:most_trades])
    trades: dict[str, Any] = {"trade": shown["ore_trade"].values, "valued by": shown["ore_valued_by"].values}
    trades |= _by_run("day-0 value", shown["ore_day0_value"]) | _by_run("own CVA", shown["ore_trade_cva"])
    count = run.sizes["ore_trade"]
    caption = "Who valued each trade" + f" ({most_trades} of {count:,})" * (count > most_trades)
    return [("Netting sets", sets), (caption, trades | {"why ORE": shown["ore_reason"].values})]


def _by_run(title: str, figures: xr.DataArray) -> dict[str, list[str]]:
    names = figures["ore_run"].values.tolist()
    return {f"{title}, {name}": [amount(x) for x in figures.sel(ore_run=name).values] for name in names}


def plotted_sets(run: xr.Dataset) -> list[str]:
    """Return the netting sets whose profiles the project asked for, with the largest PFE first."""
    peaks = run["ore_peak_pfe"].max("ore_run").dropna("ore_netting_set")
    return peaks.sortby(-peaks)["ore_netting_set"].values.tolist()


def plot_profiles(run: xr.Dataset, ax: Axes | None = None, *, netting_set: str) -> Axes:
    """Plot a netting set's EPE and PFE from ORE alone, and with simcal."""
    ax = labelled_axes(ax, "years from day 0", "discounted exposure (currency units)")
    for figure, colour in (("pfe", "C3"), ("epe", "C0")):
        for name, style in zip(run["ore_run"].values.tolist(), ("--", "-"), strict=True):
            profile = run[f"ore_{figure}"].sel(ore_run=name, ore_netting_set=netting_set)
            ax.plot(run["ore_time"], profile, style, color=colour, label=f"{figure.upper()}, {name}")
    return legend_above(ax)
