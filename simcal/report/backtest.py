"""Tables and plots of `backtest_history`, which its command and the report share."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from simcal.analyses.backtest.scores import CONFIDENCE, LIGHTS
from simcal.errors import InputError, one_of
from simcal.report.numbers import amount

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Table = tuple[str, dict[str, list[str]]]
"""A caption, and the cells by column."""
_SHOWN_EXPIRIES = (0.1, 0.3, 1.2)  # years: the short end, the belly and the long end of a surface


def _methods(result: xr.Dataset) -> dict[str, xr.Dataset]:
    """Return the figures of each pair of a scenario and a smile, by its name."""
    if not (isinstance(result, xr.Dataset) and {"total_rate", "realised"} <= {*result}):
        raise InputError("this needs the result of sc.backtest_history")
    return {
        f"{scenario}, {smile}": result.sel(scenario=scenario, smile=smile)
        for scenario in result["scenario"].values.tolist()
        for smile in result["smile"].values.tolist()
    }


def _rate(figures: xr.Dataset, name: str) -> str:
    rate, low, high = (100 * figures[name + end].item() for end in ("", "_low", "_high"))
    return f"{rate:.2f} ({low:.2f} to {high:.2f})"


def _ratio(own: xr.DataArray, other: xr.DataArray | float = 1.0) -> str:
    """Return the median over the positions of one figure over another."""
    ratios = np.ravel((own / other).values)
    return f"{np.median(ratios[np.isfinite(ratios)]):.2f}" if np.isfinite(ratios).any() else ""


def backtest_text(result: xr.Dataset) -> str:
    """Say in a few sentences what was tested, and what was left out or assumed."""
    first, last = result["date"].values[[0, -1]].astype("datetime64[D]")
    about = (
        f"The {100 * result.attrs['quantile']:g}% quantile of the gain over {result.attrs['days']} days, "
        f"from {result.sizes['date']:,} dates between {first} and {last}. Intervals hold {CONFIDENCE:.0%}."
    )
    return " ".join([about, *result.attrs["notes"]])


def backtest_tables(result: xr.Dataset) -> list[Table]:
    """Return a table of the methods, one of the first method's positions, and one of the moves."""
    methods = _methods(result)
    name, first = next(iter(methods.items()))
    overall = {
        "scenario, smile": list(methods),
        "exceeded, %": [_rate(each, "total_rate") for each in methods.values()],
        "worst position, %": [f"{100 * each['rate'].max().item():.1f}" for each in methods.values()],
        ", ".join(LIGHTS): [
            ", ".join(str(np.sum(each["light"].values == light)) for light in LIGHTS)
            for each in methods.values()
        ],
        "width": [_ratio(each["width"], first["width"]) for each in methods.values()],
        "quantile loss": [_ratio(each["quantile_loss"], first["quantile_loss"]) for each in methods.values()],
        "exposure / realised": [_ratio(each["exposure_ratio"]) for each in methods.values()],
    }
    rows = [first.isel(position=i) for i in range(result.sizes["position"])]
    positions = {
        "position": result["position"].values.tolist(),
        "exceeded, %": [_rate(each, "rate") for each in rows],
        "light": first["light"].values.tolist(),
        "width": [amount(each["width"].item()) for each in rows],
        "quantile loss": [amount(each["quantile_loss"].item()) for each in rows],
        "exposure / realised": [_ratio(each["exposure_ratio"]) for each in rows],
    }
    caption = "Methods. Widths and losses are against the first row; ratios are medians over the positions"
    return [(caption, overall), (f"Positions under {name}", positions), _moves_table(result)]


def _moves_table(result: xr.Dataset) -> Table:
    expiries = result["expiry"].values
    shown = result.isel(expiry=np.unique(abs(expiries - np.array(_SHOWN_EXPIRIES)[:, None]).argmin(axis=1)))
    columns = {"moves of": result["source"].values.tolist()}
    for title, name, scale, digits in (
        ("deviation of log ATM vol, %", "vol_deviation", 100, 1),
        ("its skewness", "vol_skewness", 1, 1),
        ("its correlation with the spot", "spot_vol_correlation", 1, 2),
        ("principal components, %", "component_share", 100, 1),
    ):
        columns[title] = [", ".join(f"{scale * x:.{digits}f}" for x in row) for row in shown[name].values]
    years = ", ".join(f"{each:.2g}" for each in shown["expiry"].values)
    return f"Moves over {result.attrs['days']} days, at {years} years", columns


def plot_exceedances(result: xr.Dataset, ax: Axes | None = None) -> Axes:
    """Plot each method's share of exceedances with its interval, and a dot for each position.

    `result` is from `backtest_history`. The plot is drawn on `ax`, or on new axes.
    """
    from simcal.report.plots import labelled_axes

    methods, ax = _methods(result), labelled_axes(ax, "exceeded (%)", "")
    for row, each in enumerate(methods.values()):
        rate, low, high = (100 * each[f"total_rate{end}"].item() for end in ("", "_low", "_high"))
        ax.plot(100 * each["rate"].values, np.full(each["rate"].size, row), ".", color="C7", alpha=0.5)
        ax.errorbar(rate, row, xerr=[[rate - low], [high - rate]], fmt="o", color="C0", capsize=4)
    ax.axvline(100 * (1 - result.attrs["quantile"]), color="C3", linewidth=1)
    ax.set_yticks(range(len(methods)), list(methods))
    ax.set_xscale("symlog", linthresh=2)
    ax.xaxis.set_major_formatter("{x:g}")
    ax.set_xticks([0, 1, 2, 5, 10, 20, 50])
    ax.set(xlim=(-0.05, None), ylim=(len(methods) - 0.5, -0.5))
    return ax


def plot_forecasts(result: xr.Dataset, ax: Axes | None = None, *, position: str | None = None) -> Axes:
    """Plot a position's realised gains, by default the first's, under each scenario's first quantile.

    `result` is from `backtest_history`. The plot is drawn on `ax`, or on new axes.
    """
    from simcal.report.plots import labelled_axes, legend_above

    methods, names = _methods(result), result["position"].values.tolist()
    position = one_of("position", names[0] if position is None else position, names)
    dates, realised = result["date"].values, result["realised"].sel(position=position).values
    ax = labelled_axes(ax, "start of the window", f"gain of {position}")
    ax.plot(dates, realised, ".", color="C7", markersize=3, label="realised")
    for i, (name, each) in enumerate(list(methods.items())[:: result.sizes["smile"]]):
        forecast = each["forecast"].sel(position=position).values
        ax.plot(dates, forecast, color=f"C{i}", linewidth=1, label=name)
        ax.plot(dates[realised > forecast], realised[realised > forecast], "x+"[i], color=f"C{i}")
    return legend_above(ax)
