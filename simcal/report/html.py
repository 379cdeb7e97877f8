"""A run as one self-contained HTML page."""

from __future__ import annotations

import base64
import io
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import dask
import jinja2
import matplotlib
import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from simcal.calibration.protocol import Status
from simcal.errors import InputError
from simcal.report import plots
from simcal.simulation.results import exposure_of
from simcal.simulation.store import open_run

MAX_SECTIONS = 12
"""Underlyings, and netting sets, that get plots."""
MAX_TRADES = 500
_GENERATOR = "simcal report, format 1"


@dataclass
class _Section:
    title: str
    text: str = ""
    figures: list[tuple[str, str]] = field(default_factory=list)
    tables: list[tuple[str, dict[str, Any]]] = field(default_factory=list)

    def draw(self, caption: str, plot: Callable[..., Any], data: Any, **options: Any) -> None:
        figure, image = Figure(figsize=(4.8, 3.4), layout="constrained"), io.BytesIO()
        plot(data, figure.subplots(), **options).spines[["top", "right"]].set_visible(False)
        with matplotlib.rc_context({"svg.hashsalt": "simcal"}):  # the same run gives the same page
            figure.savefig(image, format="svg", metadata={"Date": None})
        self.figures.append((caption, base64.b64encode(image.getvalue()).decode()))


def write_report(run: xr.Dataset | str | os.PathLike[str], out: str | os.PathLike[str]) -> Path:
    """Write the report of a run, or of its store. It replaces an earlier report, and no other file.

    Whatever the run lacks is left out. Fans use the first paths; status and exposure use all.
    """
    out = Path(out)
    if out.exists() and not _is_report(out):
        raise InputError(f"{out} exists and is not a simcal report, so it is left alone: choose another name")
    title = "Simulation report" if isinstance(run, xr.Dataset) else f"Simulation report: {Path(run).name}"
    run = run if isinstance(run, xr.Dataset) else open_run(run)
    if "time" not in run.dims and "exposure_time" not in run.dims:
        raise InputError("a report needs the Dataset of a run, which has the dimension `time`")
    names = run["underlying"].values.tolist() if "underlying" in run.dims else [None]
    small = _reduced(run.isel(underlying=slice(MAX_SECTIONS), missing_dims="ignore"))
    sections = [*_exposure(small["all"])]
    sections += [each for name in names[:MAX_SECTIONS] for each in _market(small, name)]
    sections += _cost(small["all"])
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("simcal.report", ""), autoescape=True, trim_blocks=True
    )
    page = pages.get_template("page.html").render(
        title=title,
        generator=_GENERATOR,
        facts=_facts(run),
        sections=[each for each in sections if each.figures or each.tables],
        settings=json.dumps(
            {n: json.loads(run.attrs[n]) for n in ("recipe", "versions") if n in run.attrs}, indent=1
        ),
    )
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(page, "utf-8")
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from None
    return out


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(300)
    return not start or b'content="simcal report' in start


def _reduced(run: xr.Dataset) -> dict[str, xr.Dataset]:
    """All that the page shows, from one pass over the run: of all paths, of the first ones, and of path 0."""
    fixed = run.drop_dims("path", errors="ignore")
    parts = {
        "all": fixed.assign(status_counts=plots.status_counts(run["status"])) if "status" in run else fixed
    }
    if "path" in run.dims and "time" in run.dims:
        fans = [name for name in ("spot", "params", "fit_error") if name in run]
        parts["fans"] = plots.first_paths(run)[fans + [f"day0_{n}" for n in fans if f"day0_{n}" in run]]
    if "implied_vol" in run:
        vols = plots.first_paths(run)[[name for name in ("implied_vol", "day0_implied_vol") if name in run]]
        parts["atm"] = vols.map(plots.near_the_money, expiry=1.0)
        parts["path"] = vols.isel(path=[0])
    return dict(zip(parts, dask.compute(*parts.values()), strict=True))


def _facts(run: xr.Dataset) -> dict[str, str]:
    recipe = json.loads(run.attrs.get("recipe", "{}"))
    facts = {"Day 0": run.attrs.get("day0_date"), "Seed": recipe.get("seed")}
    if "time" in run.dims:
        facts["Dates"] = f"{run.sizes['time']:,}, to {run['time'].values[-1]:.4g} years"
    if paths := run.sizes.get("path") or run.attrs.get("paths"):
        facts["Paths"] = f"{paths:,}"
    for name, model in recipe.get("models", {}).items():
        facts["Scenario model" + f" of {name}" * ("underlying" in run.dims)] = _call(model)
    if calibrator := recipe.get("calibrator"):
        facts["Calibrator"] = _call(
            {n: calibrator[n] for n in ("class", "model", "weights") if calibrator.get(n)}
        )
    if run.sizes.get("underlying", 0) > MAX_SECTIONS:
        facts["Underlyings"] = f"{run.sizes['underlying']:,}, of which the first {MAX_SECTIONS} are plotted"
    return {name: str(value) for name, value in facts.items() if value is not None}


def _call(settings: dict[str, Any]) -> str:
    shown = {float: plots.amount, dict: lambda _: "curve", list: lambda _: "array"}
    values = (f"{n}={shown.get(type(v), str)(v)}" for n, v in settings.items() if n != "class")
    return f"{settings.get('class')}({', '.join(values)})"


def _market(parts: dict[str, xr.Dataset], name: str | None) -> Iterator[_Section]:
    whole, fans = parts["all"], parts.get("fans", xr.Dataset())
    of, own = f": {name}" * (name is not None), {"underlying": name}
    first = _Section(f"Day-0 fit{of}")
    if "quote_vol" in whole and (name is None or name in whole["quote_underlying"].values):
        gaps = (whole["quote_model_vol"] - whole["quote_vol"]).values
        gaps = gaps if name is None else gaps[whole["quote_underlying"].values == name]
        caption = f"Scenario model, {len(gaps):,} quotes: error {1e4 * np.sqrt(np.mean(gaps**2)):.1f} bp"
        first.draw(caption, plots.plot_quote_fit, whole, **own)
    if {"day0_params", "day0_implied_vol", "day0_fit_error"} <= {*whole}:
        today = whole if name is None else whole.sel(own)
        if plots.calibrated_family(whole):
            error = 1e4 * today["day0_fit_error"].item()
            caption = f"Pricing model, day-0 surface: error {error:.1f} bp"
            first.draw(caption, plots.plot_day0_fit, whole, **own)
        values = zip(today["param"].values, today["day0_params"].values, strict=True)
        first.tables.append(("The pricing model on day 0", {n: [plots.amount(value)] for n, value in values}))
    yield first

    used = max(part.sizes.get("path", 0) for part in parts.values())
    scenarios = _Section(f"Scenarios{of}", f"Fans are quantiles over the first {used:,} paths.")
    if "spot" in fans:
        scenarios.draw("Spot", plots.plot_spot, fans, **own)
    if "atm" in parts:
        scenarios.draw("At-the-money vol", plots.plot_atm_vol, parts["atm"], **own)
        scenarios.draw("Smiles along the first path", plots.plot_smiles, parts["path"], **own)
    yield scenarios

    fits = _Section(f"Recalibration{of}", scenarios.text + " Status counts every path.")
    if "fit_error" in fans:
        fits.draw("Fit error by date", plots.plot_fit_error, fans, **own)
    if "status_counts" in whole:
        fits.draw("Status by date", plots.plot_status, whole, **own)
        counts = (whole if name is None else whole.sel(own))["status_counts"].sum("time").values
        fits.tables.append(
            ("Nodes by status", {s.name.lower().replace("_", " "): [f"{counts[s]:,}"] for s in Status})
        )
    if "max_excess_error" in whole:
        fits.draw("Back-test against the best fit, on a sample of paths", plots.plot_backtest, whole, **own)
    for param in fans["param"].values.tolist() if "params" in fans else ():
        fits.draw(param, plots.plot_param, fans, param=param, **own)
    yield fits


def _cost(run: xr.Dataset) -> Iterator[_Section]:
    if "seconds_per_step" in run:
        section = _Section(
            "Cost", "A step recalibrates every path at one date. Timed on a sample of the run's nodes."
        )
        section.draw("Cost per step by calibrator", plots.plot_cost, run)
        times = {
            "per node (µs)": 1e6 * run["seconds_per_node"],
            "per step (ms)": 1e3 * run["seconds_per_step"],
        }
        columns = {title: _amounts(values) for title, values in times.items()}
        section.tables.append(("Time on one core", {"calibrator": run["calibrator"].values} | columns))
        yield section


def _exposure(run: xr.Dataset) -> Iterator[_Section]:
    needed = run.attrs.get("exposure_variables", "").split()
    if not needed or not {*needed, "discount"} <= {*run}:
        return
    exposure = exposure_of(run)
    section = _Section(
        "Exposure and XVA",
        "PFE and Basel EEPE are not discounted; the rest is. ± is a standard error, and a band is two.",
    )
    peaks = exposure["pfe"].max("time")
    columns = {
        "netting set": exposure["netting_set"].values,
        "peak EPE": _amounts(exposure["epe"].max("time")),
        f"peak PFE {100 * exposure.attrs['quantile']:g}%": _amounts(peaks),
        "Basel EEPE": _amounts(exposure["basel_eepe"]),
    }
    adjustments = ("cva", "dva", "fva")
    columns |= {name.upper(): _amounts(exposure[name], exposure[f"{name}_error"]) for name in adjustments}
    section.tables.append(("Netting sets. An adjustment whose inputs were not given is a dash.", columns))
    for name in peaks["netting_set"].values[np.argsort(-peaks.values, kind="stable")[:MAX_SECTIONS]].tolist():
        section.draw(name, plots.plot_exposure, exposure, netting_set=name)
    if len(peaks) > MAX_SECTIONS:
        section.text += f" The {MAX_SECTIONS} netting sets with the highest PFE are plotted."
    yield section

    count = exposure.sizes["trade"]
    trades = exposure.isel(
        trade=np.sort(np.argsort(-abs(exposure["trade_epe"]).max("time").values)[:MAX_TRADES])
    )
    worst = trades.isel(time=abs(trades["drift"]).argmax("time"))
    columns = {
        "trade": trades["trade"].values,
        "netting set": trades["trade_netting_set"].values,
        "day-0 value": _amounts(trades["trade_value"].isel(time=0)),
        **{name.upper(): _amounts(trades[f"trade_{name}"]) for name in adjustments},
        "day-0 gap": _amounts(trades["day0_gap"], trades["day0_gap_error"]),
        "largest drift": _amounts(worst["drift"], worst["drift_error"]),
        "beyond the strikes": [f"{share:.1%}" for share in trades["outside_strikes"].values],
        "below the expiries": [f"{share:.1%}" for share in trades["outside_expiries"].values],
    }
    fallbacks = {
        str(n)[:-6].replace("_", " "): [f"{int(exposure[n]):,}"]
        for n in exposure
        if str(n).endswith("_nodes")
    }
    yield _Section(
        "Trades",
        "XVA is each trade's share of its netting set's. The gap is the pricing model's value less "
        "the market's. Drift is the expected discounted value plus paid flows, less the day-0 value. "
        "The last two columns are the shares of exposure valued outside the grid.",
        tables=[
            (
                f"The {MAX_TRADES} of {count:,} with the largest EPE" if count > MAX_TRADES else "All trades",
                columns,
            ),
            ("Nodes valued by a fallback", fallbacks),
        ],
    )


def _amounts(values: xr.DataArray, errors: xr.DataArray | None = None) -> list[str]:
    spreads = np.zeros(len(values)) if errors is None else errors.values
    return [
        plots.amount(value) + (f" ± {plots.amount(float(f'{error:.2g}'))}" if error > 0 else "")
        for value, error in zip(values.values, spreads, strict=True)
    ]
