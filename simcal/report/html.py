"""A run as one self-contained HTML page."""

from __future__ import annotations

import base64
import io
import json
from collections.abc import Callable, Iterable, Iterator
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
from simcal.files import PathLike, user_path, write_whole
from simcal.report import backtest, findings, ore, plots
from simcal.report.limits import limit_tables, with_real_world
from simcal.report.numbers import amount, share, title_of, with_error
from simcal.report.studies import Study, loaded, study_section
from simcal.report.terms import as_constructor, terms_tables
from simcal.simulation.results import exposure_of
from simcal.simulation.store.folder import StoreLike, open_run, place_of

MAX_SECTIONS = 12
"""Underlyings, and netting sets, that get plots."""
MAX_TRADES = 500
_GREEK_SETS = 3
_GREEKS = {"delta": "per unit of spot", "gamma": "per unit of spot squared", "vega": "per unit of vol"}
_LISTED_MODELS = 3  # at the top of the page; more get a table
_GENERATOR = "simcal report, format 1"


@dataclass
class _Section:
    title: str
    text: str = ""
    link: str | None = None
    """Its name in the page's menu, if that is not the title. Empty to leave it out."""
    figures: list[tuple[str, str]] = field(default_factory=list)
    tables: list[tuple[str, dict[str, Any]]] = field(default_factory=list)

    def draw(self, caption: str, plot: Callable[..., Any], data: Any, **options: Any) -> None:
        figure, image = Figure(figsize=(4.8, 3.4), layout="constrained"), io.BytesIO()
        plot(data, figure.subplots(), **options).spines[["top", "right"]].set_visible(False)
        with matplotlib.rc_context({"svg.hashsalt": "simcal"}):  # the same run gives the same page
            figure.savefig(image, format="svg", metadata={"Date": None})
        self.figures.append((caption, base64.b64encode(image.getvalue()).decode()))


def write_report(
    run: xr.Dataset | StoreLike,
    out: PathLike,
    *,
    include: Iterable[Study] = (),
) -> Path:
    """Write the report of a run, or of its store. It replaces an earlier report, and no other file.

    Whatever the run lacks is left out. Fans use the first paths; status and exposure use all.
    `include` takes results of `compare`, `stress` and the like, or files of their commands' JSON.
    """
    out = user_path(out)
    if out.exists() and not _is_report(out):
        raise InputError(f"{out} exists and is not a simcal report, so it is left alone: choose another name")
    studies = [_study(each) for each in include]
    if isinstance(run, xr.Dataset):  # a lazy run's Greeks cost several runs
        run = run.drop_vars([name for name in _GREEKS if name in run.data_vars and run[name].chunks])
    title = "Simulation report"
    if not isinstance(run, xr.Dataset):
        title, run = f"{title}: {place_of(run).name}", open_run(run, verify=False)
    if "time" not in run.dims and "exposure_time" not in run.dims:
        raise InputError("a report needs the Dataset of a run, which has the dimension `time`")
    names = run["underlying"].values.tolist() if "underlying" in run.dims else [None]
    small = _page_data(run)
    has_exposure = "exposure_time" in run.dims and not findings.missing_exposure(run)
    exposure = with_real_world(exposure_of(small["all"]), small["all"]) if has_exposure else None
    sections = [_ore_project(small["all"])] if "ore_cva" in run else []
    sections += [] if exposure is None else [_totals(run, exposure)]
    if left_out := findings.set_aside_of(run):
        sections += [
            _Section(
                findings.SET_ASIDE, link="Set aside", tables=[("", findings.set_aside_columns(left_out))]
            )
        ]
    if real := findings.real_world_figures(small["all"]):
        table = "", findings.real_world_columns(real, run.attrs["quantile"])
        sections += [
            _Section(
                "Real world",
                "These and any limits are in the real world. The rest is risk-neutral.",
                tables=[table],
            )
        ]
    sections += [_validation(small["all"], exposure)]
    sections += studies
    sections += (
        [] if exposure is None else [_limits(exposure), _netting_sets(run, exposure), _trades(exposure)]
    )
    sections += _models(run)
    sections += [each for name in names[:MAX_SECTIONS] for each in _underlying_sections(small, name)]
    sections += _cost(small["all"])
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("simcal.report", ""), autoescape=True, trim_blocks=True
    )
    page = pages.get_template("page.html").render(
        title=title,
        generator=_GENERATOR,
        facts=_facts(run, small["sample"]),
        sections=[each for each in sections if each.figures or each.tables],
        settings=_settings(run),
    )
    return write_whole(out, page)


def _study(study: Study) -> _Section:
    found = loaded(study)
    if not (isinstance(found, xr.Dataset) and "total_rate" in found):
        heading, text, tables = study_section(found)
        if left_out := findings.set_aside_of(found):
            tables.append((findings.SET_ASIDE, findings.set_aside_columns(left_out)))
        return _Section(heading, text, tables=tables)
    section = _Section(
        "Back-test on history", backtest.backtest_text(found), tables=[*backtest.backtest_tables(found)]
    )
    section.draw("Exceedances by method, with a dot for each position", backtest.plot_exceedances, found)
    section.draw("The first position's gains, and their forecast quantiles", backtest.plot_forecasts, found)
    return section


def _ore_project(run: xr.Dataset) -> _Section:
    section = _Section("ORE project", ore.TEXT, tables=ore.tables(run, MAX_TRADES))
    for name in ore.plotted_sets(run)[:MAX_SECTIONS]:
        section.draw(name, ore.plot_profiles, run, netting_set=name)
    return section


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(300)
    return not start or b'content="simcal report' in start


def _page_data(run: xr.Dataset) -> dict[str, xr.Dataset]:
    """Compute all that the page shows in one pass: figures of all paths, of the first ones, and of path 0."""
    fixed = run.drop_dims("path", errors="ignore")
    parts = {
        "all": fixed.assign(status_counts=plots.status_counts(run["status"])) if "status" in run else fixed
    }
    parts["sample"] = findings.sample_of(run)
    run = run.isel(underlying=slice(MAX_SECTIONS), missing_dims="ignore")  # only the checks need the rest
    if "path" in run.dims and "time" in run.dims:
        fans = [name for name in ("spot", "params", "fit_error") if name in run]
        parts["fans"] = plots.first_paths(run)[fans + [f"day0_{n}" for n in fans if f"day0_{n}" in run]]
    if kept := [name for name in _GREEKS if name in run.data_vars]:
        greeks = plots.first_paths(run)[kept].isel(netting_set=slice(_GREEK_SETS))
        parts["greeks"] = (
            greeks.assign(vega=greeks["vega"].sum("expiry", skipna=False)) if "vega" in kept else greeks
        )
    if "implied_vol" in run:
        vols = plots.first_paths(run)[[name for name in ("implied_vol", "day0_implied_vol") if name in run]]
        parts["atm"] = vols.map(plots.near_the_money, expiry=1.0)
        parts["path"] = vols.isel(path=[0])
    return dict(zip(parts, dask.compute(*parts.values()), strict=True))


def _facts(run: xr.Dataset, sample: xr.Dataset) -> dict[str, str]:
    recipe = findings.recipe_of(run)
    facts = {
        "Day 0": run.attrs.get("day0_date"),
        "Currency": findings.currency_of(run),
        "Seed": recipe.get("seed"),
    }
    if "time" in run.dims:
        last = f"{run['time'].values[-1]:.4g} years"
        last = str(run["date"].values[-1].astype("datetime64[D]")) if "date" in run.coords else last
        facts["Dates"] = f"{run.sizes['time']:,}, to {last}"
    if paths := run.sizes.get("path") or run.attrs.get("paths"):
        facts["Paths"] = f"{paths:,}"
    if "path" in run.dims and "time" in run.dims:
        facts["Nodes"] = f"{findings.node_count(run):,}"
    if error := findings.median_fit_error(sample):
        facts["Median fit error"] = error
    for name, model in models.items() if len(models := recipe.get("models", {})) <= _LISTED_MODELS else ():
        facts["Scenario model" + f" of {name}" * ("underlying" in run.dims)] = as_constructor(model)
    if calibrator := recipe.get("calibrator"):
        facts["Calibrator"] = as_constructor(
            {n: calibrator[n] for n in ("class", "model", "weights") if calibrator.get(n)}
        )
    if run.sizes.get("underlying", 0) > MAX_SECTIONS:
        facts["Underlyings"] = f"{run.sizes['underlying']:,}, of which the first {MAX_SECTIONS} are plotted"
    facts |= json.loads(run.attrs.get("notes", "{}"))
    return {name: str(value) for name, value in facts.items() if value is not None}


def _settings(run: xr.Dataset) -> str:
    settings = {name: json.loads(run.attrs[name]) for name in ("recipe", "versions") if name in run.attrs}
    portfolio = settings.get("recipe", {}).get("portfolio") or {}
    if (count := len(portfolio.get("trades", ()))) > MAX_TRADES:
        portfolio["trades"] = f"{count:,} trades, whose terms are in the run's attribute `recipe`"
    return json.dumps(settings, indent=1)


def _models(run: xr.Dataset) -> Iterator[_Section]:
    if len(models := findings.recipe_of(run).get("models", {})) > _LISTED_MODELS:
        columns = {"underlying": list(models), "model": [as_constructor(model) for model in models.values()]}
        yield _Section("Scenario models", tables=[("", columns)])


def _underlying_sections(parts: dict[str, xr.Dataset], name: str | None) -> Iterator[_Section]:
    whole, fans = parts["all"], parts.get("fans", xr.Dataset())
    of, own = f": {name}" * (name is not None), {"underlying": name}
    first = _Section(f"Day-0 fit{of}", link=name)
    if "quote_vol" in whole and (name is None or name in whole["quote_underlying"].values):
        if "quote_surface_vol" in whole and np.isfinite(
            error := findings.quote_error_bp(whole, "quote_surface_vol", name)
        ):
            surface = whole.assign(quote_model_vol=whole["quote_surface_vol"])
            first.draw(
                f"Day-0 surface against the quotes: {error:.1f} bp", plots.plot_quote_fit, surface, **own
            )
        error = findings.quote_error_bp(whole, "quote_model_vol", name)
        caption = f"Scenario model against the quotes: {error:.1f} bp"
        first.draw(caption, plots.plot_quote_fit, whole, **own)
    if {"day0_params", "day0_implied_vol", "day0_fit_error"} <= {*whole}:
        today = whole if name is None else whole.sel(own)
        if plots.calibrated_family(whole):
            error = 1e4 * today["day0_fit_error"].item()
            caption = f"Pricing model against the day-0 surface: {error:.1f} bp"
            first.draw(caption, plots.plot_day0_fit, whole, **own)
        values = zip(today["param"].values, today["day0_params"].values, strict=True)
        first.tables.append(("The pricing model on day 0", {n: [amount(value)] for n, value in values}))
    yield first

    used = max(part.sizes.get("path", 0) for key, part in parts.items() if key != "sample")
    scenarios = _Section(f"Scenarios{of}", f"Fans are quantiles over the first {used:,} paths.")
    scenarios.link = name and ""
    if "spot" in fans:
        scenarios.draw("Spot", plots.plot_spot, fans, **own)
    if "atm" in parts:
        scenarios.draw("At-the-money vol", plots.plot_atm_vol, parts["atm"], **own)
        scenarios.draw("Smiles along the first path", plots.plot_smiles, parts["path"], **own)
    if (sample := parts["sample"]).data_vars:
        scenarios.tables.append(findings.table_by_date(sample, name))
    yield scenarios

    fits = _Section(f"Recalibration{of}", scenarios.text + " Status counts every path.", scenarios.link)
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
    if "greeks" in parts:
        yield _greeks(parts["greeks"], name)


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


def _totals(run: xr.Dataset, exposure: xr.Dataset) -> _Section:
    totals = findings.book_totals(exposure)
    columns = {
        f"{name}s": [f"{exposure.sizes[name.replace(' ', '_')]:,}"] for name in ("netting set", "trade")
    }
    columns["value"] = [amount(totals["value"])]
    for name in filter(totals.__contains__, findings.ADJUSTMENTS):
        columns[title_of(name)] = [with_error(totals[name], totals[f"{name}_error"])]
    columns |= {title: [amount(totals[name])] for name, title in findings.CAPITAL.items() if name in totals}
    caption = f"In {findings.currency_of(run) or 'the currency of the spot'}"
    return _Section("Totals", "Discounted to day 0. ± is a standard error.", tables=[(caption, columns)])


def _validation(run: xr.Dataset, exposure: xr.Dataset | None) -> _Section:
    counts = run["status_counts"].values.reshape(-1, len(Status)).sum(0) if "status_counts" in run else None
    checks = sorted(findings.checks(run, exposure, counts), key=lambda check: not check.advice)
    urgent = sum(bool(check.advice) for check in checks)
    section = _Section("Validation", f"Checks that need attention: {urgent} of {len(checks)}.")
    if checks:
        names, results, advice = zip(*checks, strict=True)
        results = tuple(each.replace(" +- ", " ± ", 1) for each in results)
        section.tables.append(("", {"check": names, "result": results, "attention": advice}))
    return section


def _greeks(greeks: xr.Dataset, name: str | None) -> _Section:
    """Draw fans of the Greeks that the run has kept, for its first netting sets."""
    section = _Section("Greeks" + f": {name}" * (name is not None), link=name and "")
    section.text = f"Quantiles over the first paths, for up to {_GREEK_SETS} netting sets. Not discounted."
    for netting_set in greeks["netting_set"].values.tolist():
        own = greeks.sel({"netting_set": netting_set} | ({} if name is None else {"underlying": name}))
        for kind, values in own.items():
            if values.fillna(0).any():
                section.draw(f"{netting_set}: {kind}", plots.plot_fan, values, label=_GREEKS[str(kind)])
    return section


def _limits(exposure: xr.Dataset) -> _Section:
    section = _Section(
        "Counterparties and limits" if "counterparty" in exposure.dims else "PFE by tenor",
        "A bucket runs from the tenor before it, and its peak may lie between the run's dates. "
        "A counterparty's exposure is that of its netting sets, added path by path. PFE is not discounted.",
        tables=list(limit_tables(exposure, "±", MAX_TRADES)),
    )
    if "limit_usage" in exposure:
        usage = exposure["limit_usage"].fillna(0).max("bucket")[exposure["limit"].notnull().any("bucket")]
        for name in usage.sortby(-usage)["counterparty"].values.tolist()[:MAX_SECTIONS]:
            section.draw(name, plots.plot_limits, exposure, counterparty=name)
    return section


def _netting_sets(run: xr.Dataset, exposure: xr.Dataset) -> _Section:
    section = _Section(
        "Netting sets",
        "PFE and Basel EEPE are not discounted; the rest is. Peak PFE may lie between the plotted dates. "
        "A band is two standard errors.",
    )
    figures = findings.netting_set_figures(exposure)
    figures = figures.sortby(-figures["cva" if "cva" in figures else "peak_pfe"])
    columns = findings.netting_set_columns(figures, exposure.attrs["quantile"], "±")
    section.tables.append(("Largest first. A dash is an adjustment whose inputs were not given.", columns))
    if portfolio := findings.recipe_of(run).get("portfolio"):
        section.tables += terms_tables(portfolio, columns["netting set"])
    for name in columns["netting set"][:MAX_SECTIONS]:
        section.draw(name, plots.plot_exposure, exposure, netting_set=name)
    if figures.sizes["netting_set"] > MAX_SECTIONS:
        section.text += f" The largest {MAX_SECTIONS} are plotted."
    return section


def _trades(exposure: xr.Dataset) -> _Section:
    count = exposure.sizes["trade"]
    trades = exposure.isel(trade=np.sort(np.argsort(-findings.trade_sizes(exposure).values)[:MAX_TRADES]))
    worst, last = trades.isel(time=abs(trades["drift"]).argmax("time")), trades.isel(time=-1)
    has_marks = "mark_gap" in trades and bool(trades["mark_gap"].notnull().any())
    ended = last["trade_value"] == 0
    columns = {
        "trade": trades["trade"].values,
        "netting set": trades["trade_netting_set"].values,
        "day-0 value": _amounts(trades["trade_value"].isel(time=0)),
        **{name.upper(): _amounts(trades[f"trade_{name}"]) for name in ("cva", "dva", "fva")},
        **({"mark less value": _amounts(trades["mark_gap"])} if has_marks else {}),
        "model gap": _amounts(trades["day0_gap"], trades["day0_gap_error"]),
        "mean payoff less value": _amounts(last["drift"].where(ended), last["drift_error"]),
        "largest drift": _amounts(worst["drift"], worst["drift_error"]),
    }
    for name, title in (("strikes", "beyond the strikes"), ("expiries", "below the expiries")):
        if trades[f"outside_{name}"].any():
            columns[title] = [share(each) for each in trades[f"outside_{name}"].values]
    return _Section(
        "Trades",
        "XVA is each trade's share of its netting set's. The model gap is the day-0 value under the pricing "
        "model, less that on the day-0 surface or, for a path-dependent trade, under the scenario model. "
        "Drift is the mean discounted value plus paid flows, less the day-0 value; once a trade has ended, "
        "that compares the paths' mean payoff with it. Any percentages are the shares of exposure valued "
        "outside the grid.",
        tables=[(f"The largest {MAX_TRADES} of {count:,}" if count > MAX_TRADES else "All trades", columns)],
    )


def _amounts(values: xr.DataArray, errors: xr.DataArray | None = None) -> list[str]:
    spreads = np.zeros(len(values)) if errors is None else errors.values
    return [with_error(*pair) for pair in zip(values.values, spreads, strict=True)]
