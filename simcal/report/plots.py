"""Plots of a run. Each draws on the axes given, or on new ones, and returns them.

A run with several underlyings is plotted one at a time, as in `plot_spot(run, underlying="SPX")`.
"""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes

from simcal.calibration.labelled import grid_of
from simcal.calibration.protocol import Status
from simcal.calibration.repricing import model_vols
from simcal.errors import InputError, one_of, whole_number
from simcal.models.catalogue import family_named
from simcal.models.family import Family
from simcal.report.numbers import amount
from simcal.simulation.results import exposure_of

MAX_PATHS = 10_000
_MAX_NODES = 2**21
_SMILES = 6
_TICKS = "{x:,.10g}"  # in full: a common factor above the axis would run into the legend
_YEARS, _VOL, _MONEYNESS = "years from day 0", "implied vol (%)", "strike / forward"
_STATUS_COLOURS = {"GOOD": "C0", "REPAIRED": "C1", "AT_BOUND": "C4", "FAILED": "C3", "FROZEN": "C7"}


def first_paths(values: Any) -> Any:
    """Select the paths that quantiles are taken from. Any first paths are a fair sample of a run."""
    return values.isel(path=slice(min(MAX_PATHS, _MAX_NODES // values.sizes["time"])))


def _variable(run: xr.Dataset, name: str, underlying: str | None) -> xr.DataArray:
    if name not in run:
        raise InputError(f"this run has no `{name}`; it has {', '.join(map(str, run))}")
    if "underlying" not in run[name].dims:
        return run[name]
    return run[name].sel(underlying=_chosen("underlying", underlying, run["underlying"]))


def _chosen(kind: str, name: str | None, names: Any) -> str:
    """Check a name against the known ones. It may be left out where there is only one."""
    known = list(dict.fromkeys(names.values.tolist()))
    return one_of(kind, known[0] if name is None and len(known) == 1 else name, known)


def labelled_axes(ax: Axes | None, x: str, y: str) -> Axes:
    """Return `ax`, or new axes, with these labels and a grid."""
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(layout="constrained")[1]
    ax.set_xlabel(x, parse_math=False)
    ax.set_ylabel(y, parse_math=False)
    ax.yaxis.set_major_formatter(_TICKS)
    ax.set_axisbelow(True)
    ax.grid(alpha=0.25)
    return ax


def legend_above(ax: Axes) -> Axes:
    """Put the legend above the axes, where it hides nothing."""
    spacing = {"borderaxespad": 0.1, "borderpad": 0.1, "columnspacing": 1, "handlelength": 1.2}
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, fontsize="small", **spacing)
    return ax


def _few_with_colours(values: np.ndarray) -> list[tuple[Any, Any]]:
    """Pick a few of the values from first to last, each with a colour."""
    chosen = values[np.unique(np.linspace(0, len(values) - 1, _SMILES).round().astype(int))]
    return list(zip(chosen, colormaps["viridis"](np.linspace(0, 0.85, len(chosen))), strict=True))


def plot_fan(
    values: xr.DataArray, ax: Axes | None = None, *, label: str | None = None, today: Any = None
) -> Axes:
    """Plot the median and the 25% to 75% and 5% to 95% bands of `values` (path, time).

    `label` titles the vertical axis, and `today` is the value on day 0. Like every plot, it draws on the
    matplotlib axes `ax`, or on new ones, and returns them.
    """
    if set(values.dims) != {"path", "time"}:
        raise InputError(f"a fan needs the dimensions path and time, not {values.dims}")
    times, sample = values["time"].values, first_paths(values).transpose("path", "time").values
    with warnings.catch_warnings(action="ignore"):  # about dates on which every fit failed
        bands = np.nanquantile(sample, [0.05, 0.25, 0.5, 0.75, 0.95], axis=0)
    if today is not None and times[0] > 0:
        times, bands = np.append(0, times), np.insert(bands, 0, float(today), axis=1)
    ax = labelled_axes(ax, _YEARS, label or str(values.name))
    ax.plot(times, bands[2], color="C0", marker="." if len(times) < 15 else "", label="median")
    for low, alpha, name in ((1, 0.35, "25% to 75%"), (0, 0.15, "5% to 95%")):
        if len(times) > 1:
            ax.fill_between(times, bands[low], bands[4 - low], color="C0", alpha=alpha, lw=0, label=name)
        else:
            ax.vlines(times, bands[low], bands[4 - low], color="C0", alpha=alpha, lw=20, label=name)
    return legend_above(ax)


def _fan(run: xr.Dataset, name: str, ax: Axes | None, underlying: str | None, label: str, pick: Any) -> Axes:
    today = pick(_variable(run, f"day0_{name}", underlying)) if f"day0_{name}" in run else None
    return plot_fan(pick(_variable(run, name, underlying)), ax, label=label, today=today)


def plot_spot(run: xr.Dataset, ax: Axes | None = None, *, underlying: str | None = None) -> Axes:
    """Plot the spot's median and quantile bands by date, on `ax` or on new axes.

    Name the `underlying` if the run has several.
    """
    return _fan(run, "spot", ax, underlying, "spot (currency units)", lambda spot: spot)


_AT_THE_MONEY = {"z": 0.0, "moneyness": 1.0, "delta": 0.5}


def near_the_money(vols: xr.DataArray, expiry: float) -> xr.DataArray:
    """Select the grid point nearest to the forward and to `expiry`, and keep its dimensions."""
    axis = next(name for name in _AT_THE_MONEY if name in vols.dims)
    nearest = int(abs(abs(vols[axis].values) - _AT_THE_MONEY[axis]).argmin())
    return vols.sel(expiry=[expiry], method="nearest").isel({axis: [nearest]})


def plot_atm_vol(
    run: xr.Dataset, ax: Axes | None = None, *, expiry: float = 1.0, underlying: str | None = None
) -> Axes:
    """Plot the at-the-money vol's median and quantile bands by date, in percent, on `ax` or on new axes.

    The vol is that of the grid's expiry nearest to `expiry` years. Name the `underlying` if the run has
    several.
    """
    point = near_the_money(_variable(run, "implied_vol", underlying), expiry)
    moneyness = point["moneyness"].item() if "moneyness" in point.dims else 1
    label = (
        f"{point['expiry'].item():.3g}-year {'ATM' if moneyness == 1 else f'{moneyness:.0%}-strike'} vol (%)"
    )
    axes = [dim for dim in point.dims if dim not in ("path", "time")]
    return _fan(
        run, "implied_vol", ax, underlying, label, lambda v: 100 * near_the_money(v, expiry).squeeze(axes)
    )


def plot_param(run: xr.Dataset, ax: Axes | None = None, *, param: str, underlying: str | None = None) -> Axes:
    """Plot the median and quantile bands of the calibrated parameter `param`, on `ax` or on new axes.

    Name the `underlying` if the run has several.
    """
    one_of("param", param, _variable(run, "params", underlying)["param"].values.tolist())
    units = dict.fromkeys(["v0", "theta", "xi"], "variance per year")
    units |= dict.fromkeys(["kappa", "beta"], "per year")
    units |= dict.fromkeys(["sigma", "eta"], "vol of variance") | {"rho": "correlation", "hurst": "exponent"}
    label = f"{param} ({unit})" if (unit := units.get(param.split("_")[0])) else param
    return _fan(run, "params", ax, underlying, label, lambda params: params.sel(param=param))


def plot_fit_error(run: xr.Dataset, ax: Axes | None = None, *, underlying: str | None = None) -> Axes:
    """Plot the fit error's median and quantile bands by date, in bp of vol, on `ax` or on new axes.

    Name the `underlying` if the run has several.
    """
    ax = _fan(run, "fit_error", ax, underlying, "fit error (bp of vol)", lambda error: 1e4 * error)
    ax.set_ylim(bottom=0)
    return ax


def status_counts(status: xr.DataArray) -> xr.DataArray:
    """Count the paths with each status `code`, lazily if `status` is lazy."""
    return (status == xr.DataArray(np.arange(len(Status), dtype=np.uint8), dims="code")).sum("path")


def plot_status(run: xr.Dataset, ax: Axes | None = None, *, underlying: str | None = None) -> Axes:
    """Plot the share of all paths with each status by date, on `ax` or on new axes.

    The scale is logarithmic, so that rare ones show. Name the `underlying` if the run has several.
    """
    if "status_counts" in run:
        counts = _variable(run, "status_counts", underlying)
    else:
        counts = status_counts(_variable(run, "status", underlying)).compute()
    ax = labelled_axes(ax, _YEARS, "share of paths (%)")
    shares = (100 * counts / counts.sum("code")).transpose("code", "time").values
    for status, share in zip(Status, shares, strict=True):
        if share.any():
            colour, name = _STATUS_COLOURS.get(status.name, "k"), status.name.lower().replace("_", " ")
            ax.plot(counts["time"], np.where(share, share, np.nan), ".-", color=colour, label=name)
    ax.set(yscale="log", ylim=(min(0.5, shares[shares > 0].min() / 2), 150))
    ax.yaxis.set_major_formatter(_TICKS)
    ax.tick_params(which="minor", labelleft=False)
    return legend_above(ax)


def plot_backtest(run: xr.Dataset, ax: Axes | None = None, *, underlying: str | None = None) -> Axes:
    """Plot the mean and largest excess error by date, in bp of vol, on `ax` or on new axes.

    `run` is a result of `backtest`, or a run with a monitor. Name the `underlying` if it has several.
    """
    ax = labelled_axes(ax, _YEARS, "excess error (bp of vol)")
    for name, label in (("excess_error", "mean"), ("max_excess_error", "largest")):
        ax.plot(run["time"], _variable(run, name, underlying), ".-", label=label)
    ax.set_ylim(top=max(ax.get_ylim()[1], 0.1))
    return legend_above(ax)


def plot_smiles(
    run: xr.Dataset,
    ax: Axes | None = None,
    *,
    path: int = 0,
    expiry: float = 1.0,
    underlying: str | None = None,
) -> Axes:
    """Plot the smile of path number `path` on several dates, on `ax` or on new axes.

    It is that of the grid's expiry nearest to `expiry` years. Name the `underlying` if the run has several.
    """
    vols = _variable(run, "implied_vol", underlying)
    vols = vols.isel(path=whole_number("path", path, 0, vols.sizes["path"] - 1))
    vols = vols.sel(expiry=[expiry], method="nearest").compute()
    ax, grid = labelled_axes(ax, _MONEYNESS, f"{vols['expiry'].item():.3g}-year {_VOL}"), grid_of(vols)
    for time, colour in _few_with_colours(vols["time"].values):
        smile = vols.sel(time=time).values
        ax.plot(
            np.exp(grid.log_strikes(smile))[0], 100 * smile[0], ".-", color=colour, label=f"year {time:.3g}"
        )
    return legend_above(ax)


def _plot_points(
    ax: Axes | None, expiry: Any, moneyness: Any, vol: Any, model_vol: Any, *, points: str = "quotes"
) -> Axes:
    ax = labelled_axes(ax, f"{_MONEYNESS} (points: {points}, lines: fit)", _VOL)
    for each, colour in _few_with_colours(np.unique(expiry)):
        rows = expiry == each
        ax.plot(
            moneyness[rows], 100 * vol[rows], "o", color=colour, alpha=0.5, ms=2 if rows.sum() > 40 else 4
        )
        ax.plot(moneyness[rows], 100 * model_vol[rows], color=colour, lw=1.2, label=f"{each:.3g}-year")
    return legend_above(ax)


def plot_quote_fit(fit: xr.Dataset, ax: Axes | None = None, *, underlying: str | None = None) -> Axes:
    """Plot quoted vols against their model's, on `ax` or on new axes.

    `fit` is from `calibrate` on quotes, or is a run whose model was fitted to a file. Name the `underlying`
    if it has several.
    """
    names = ("expiry", "moneyness", "vol", "model_vol")
    if "model_vol" in fit:
        return _plot_points(ax, *(fit[name].values for name in names))
    owners = _variable(fit, "quote_underlying", None)
    rows = owners.values == _chosen("underlying", underlying, owners)
    rows &= np.isfinite(fit["quote_model_vol"].values)
    return _plot_points(ax, *(fit[f"quote_{name}"].values[rows] for name in names))


def calibrated_family(run: xr.Dataset) -> Family | None:
    """Return the family whose parameters the run holds, or None if its model is not defined here."""
    labelled = next((run[name] for name in ("params", "day0_params") if name in run), run)
    attrs = {"pieces": labelled.attrs.get("pieces", ())} | ({} if labelled is run else labelled.attrs)
    try:
        return family_named(run["param"].values.tolist(), attrs)
    except InputError:
        return None


def plot_day0_fit(run: xr.Dataset, ax: Axes | None = None, *, underlying: str | None = None) -> Axes:
    """Plot the calibrator's fit against the scenario's day-0 surface, on `ax` or on new axes.

    Name the `underlying` if the run has several.
    """
    vols, params = (_variable(run, f"day0_{name}", underlying) for name in ("implied_vol", "params"))
    if (family := calibrated_family(run)) is None:
        raise InputError("the day-0 fit needs its model: import or install it first")
    grid = grid_of(vols)
    expiries, log_strikes = grid.times, grid.log_strikes(vols.values)
    fitted = model_vols(family, params.values[None], expiries, log_strikes[None])[0]
    return _plot_points(
        ax,
        np.broadcast_to(expiries[:, None], grid.shape),
        np.exp(log_strikes),
        vols.values,
        fitted,
        points="day-0 surface",
    )


def plot_cost(costs: xr.Dataset, ax: Axes | None = None) -> Axes:
    """Plot the time that each calibrator takes for one date on one core, on `ax` or on new axes.

    `costs` is a stored run, or a result of `compare`.
    """
    seconds = _variable(costs, "seconds_per_step", None).dropna("calibrator")
    ax, positions = labelled_axes(ax, "time per step on one core (ms)", "calibrator"), range(len(seconds))
    ax.bar_label(
        ax.barh(positions, 1e3 * seconds.values, 0.5), [amount(1e3 * s) for s in seconds.values], padding=4
    )
    ax.set_yticks(positions, seconds["calibrator"].values, parse_math=False)
    ax.set(xlim=(0, 1250 * seconds.values.max()), ylim=(len(seconds) - 0.2, -0.8))
    return ax


def _exposure(run: Any) -> xr.Dataset:
    exposure = run if isinstance(run, xr.Dataset) else run.to_dataset()
    return exposure_of(exposure) if "epe" not in exposure or "exposure_time" in exposure.dims else exposure


def plot_limits(run: Any, ax: Axes | None = None, *, counterparty: str | None = None) -> Axes:
    """Plot a counterparty's PFE, its peak in each bucket and its limits, on `ax` or on new axes.

    `run` is a run, an `Exposure` or its Dataset. Name the `counterparty` if it has several.
    """
    if "counterparty_bucket_pfe" not in (exposure := _exposure(run)):
        raise InputError("this run has no counterparty with limits or `pfe_buckets`")
    one = exposure.sel(counterparty=_chosen("counterparty", counterparty, exposure["counterparty"]))
    ax, times = labelled_axes(ax, _YEARS, "exposure (currency units)"), one["time"].values
    ax.plot(times, one["counterparty_pfe"], ".:", color="C0", label=f"PFE {100 * one.attrs['quantile']:g}%")
    peaks = one["counterparty_bucket_pfe_time"], one["counterparty_bucket_pfe"]
    ax.plot(*peaks, "o", color="C0", label="peak in bucket")
    if "limit" in one and one["limit"].notnull().any():
        edges = np.append(0, one["bucket_end"]).clip(max=times[-1])
        shown = np.count_nonzero(np.diff(edges))
        ax.stairs(one["limit"][:shown], edges[: shown + 1], baseline=None, color="C3", lw=1.5, label="limit")
    ax.set_ylim(bottom=0)
    return legend_above(ax)


def plot_exposure(run: Any, ax: Axes | None = None, *, netting_set: str | None = None) -> Axes:
    """Plot EPE, ENE and PFE by date with two standard errors, on `ax` or on new axes.

    `run` is a run, an `Exposure` or its Dataset. Name the `netting_set` if it has several.
    """
    exposure = _exposure(run)
    one = exposure.sel(netting_set=_chosen("netting_set", netting_set, exposure["netting_set"]))
    ax = labelled_axes(ax, _YEARS, "exposure (currency units)")
    labels = {
        "pfe": f"PFE {100 * one.attrs['quantile']:g}%",
        "epe": "EPE, discounted",
        "ene": "ENE, discounted",
    }
    if "initial_margin" in one and one["initial_margin"].any():
        labels["initial_margin"] = "initial margin held"
    if "ead" in one:
        labels["ead"] = "SA-CCR EAD"
    for (name, label), colour in zip(labels.items(), ("C3", "C0", "C2", "C7", "C4"), strict=False):
        ax.plot(one["time"], one[name], color=colour, label=label)
        margin = 2 * one[f"{name}_error"]
        ax.fill_between(one["time"], one[name] - margin, one[name] + margin, color=colour, alpha=0.2, lw=0)
    return legend_above(ax)
