"""A run's answer and its checks, as plain data. The terminal, the JSON and the report all show these."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from simcal.analyses.comparison import SCENARIO_MODEL
from simcal.calibration.objective import BP
from simcal.calibration.protocol import Status
from simcal.market.surface import meets
from simcal.report.limits import limit_checks
from simcal.report.numbers import amount, duration, share, title_of, with_error
from simcal.scenarios.sobol import SCRAMBLES

ADJUSTMENTS = ("cva", "dva", "fva", "mva", "colva", "kva")
CAPITAL = {"ead": "EAD", "ba_cva": "BA-CVA", "capital": "capital"}
"""The titles of the regulatory figures, which are shown for day 0."""
SET_ASIDE = "Trades set aside, which no figure includes"
# A check asks for attention above these.
MAX_DRIFT = 0.02  # of a trade's size, beyond its Monte Carlo noise
MAX_NOISE = 0.05  # a standard error, as a share of the book's CVA
MAX_RARE = 0.01  # repaired fits, and exposure that rests on extrapolation
MAX_EXCESS_BP = 1.0
MIN_MET = 0.9  # of the quotes; this one asks for attention below
_FALSE_ALARMS = 0.01  # the chance that noise alone makes any trade seem to drift on a date
_NAMED_TRADES = 3  # in one check's result
_DATES, _PATHS = 6, 10_000  # that the table by date shows, and takes its quantiles from
_FALLBACKS = {
    "previous_fit_nodes": "Nodes valued with their path's previous fit",
    "filled_surface_nodes": "Surfaces with missing vols filled in from the model",
    "inner_simulation_nodes": "Values from a node's own inner simulation",
    "beyond_pilot_nodes": "Values at nodes beyond the regression's pilot",
}


class Check(NamedTuple):
    name: str
    result: str
    advice: str = ""
    """What to do about it. Empty if it needs no attention."""


def recipe_of(run: xr.Dataset) -> dict[str, Any]:
    return json.loads(run.attrs.get("recipe", "{}"))


def set_aside_of(run: xr.Dataset | pd.DataFrame) -> list[dict[str, Any]]:
    """Return a record of each trade that a run, or another result, left out."""
    return json.loads(run.attrs.get("set_aside", "[]"))


def set_aside_columns(records: list[dict[str, Any]]) -> dict[str, list[str]]:
    """Format such records as columns of text."""
    return {
        "trade": [each["id"] or "-" for each in records],
        "netting set": [each["netting_set"] or "-" for each in records],
        "file": [each["file"] + f", row {each['row']}" * bool(each["row"]) for each in records],
        "reason": [each["reason"].removeprefix(f"trade {each['id']!r}: ") for each in records],
    }


def currency_of(run: xr.Dataset) -> str | None:
    """Return the currency of the figures, or None if the run names none."""
    return run.attrs.get("currency") or None


def node_count(run: xr.Dataset) -> int:
    return run.sizes["path"] * run.sizes["time"] * run.sizes.get("underlying", 1)


def missing_exposure(run: xr.Dataset) -> list[str]:
    """Return the variables of a run's exposure that a selection from it has left out."""
    return [name for name in run.attrs.get("exposure_variables", "").split() if name not in run]


def sample_of(run: xr.Dataset) -> xr.Dataset:
    """Select the spots and fits of the first paths on a few dates, without computing them."""
    names = [name for name in ("spot", "params", "fit_error") if name in run]
    if not names or not {"path", "time"} <= {*run.dims}:
        return xr.Dataset()
    shown = np.unique(np.linspace(-1, run.sizes["time"] - 1, _DATES).round().clip(0).astype(int))
    return run[names].isel(path=slice(_PATHS), time=shown)


def median_fit_error(sample: xr.Dataset) -> str:
    """Return the median as text, which is empty if the sample has no fits."""
    if "fit_error" not in sample or sample["fit_error"].isnull().all():
        return ""
    return f"{float(sample['fit_error'].median()) / BP:.1f} bp"


def table_by_date(sample: xr.Dataset, underlying: str | None) -> tuple[str, dict[str, list[str]]]:
    """Return the caption and columns of a table of one underlying's spots and fits, from `sample_of`."""
    sample = sample if underlying is None else sample.sel(underlying=underlying)
    columns = {"years": [amount(time, 3) for time in sample.time.values]}

    def add(title: str, values: np.ndarray, quantile: float = 0.5, digits: int = 3) -> None:
        with warnings.catch_warnings(action="ignore"):  # about dates on which every fit failed
            columns[title] = [amount(each, digits) for each in np.nanquantile(values, quantile, axis=0)]

    for title, quantile in (("spot 5%", 0.05), ("spot", 0.5), ("spot 95%", 0.95)) * ("spot" in sample):
        add(title, sample.spot.values, quantile, 4)
    for name in sample.param.values if "params" in sample else ():
        if name == "xi_1" or not name.startswith("xi_"):
            add(name, sample.params.sel(param=name).values)
    if "fit_error" in sample:
        add("fit error bp", sample.fit_error.values / BP)
    return f"Medians over {sample.sizes['path']:,} paths" + (
        f" of {underlying}" if underlying else ""
    ), columns


def netting_set_figures(exposure: xr.Dataset) -> xr.Dataset:
    """Collect each netting set's day-0 value, its peaks, and each adjustment whose inputs were given."""
    homes = exposure["netting_set"].to_index().get_indexer(exposure["trade_netting_set"].values)
    values = np.bincount(homes, exposure["trade_value"].isel(time=0).values, exposure.sizes["netting_set"])
    figures = xr.Dataset({"value": ("netting_set", values), "peak_epe": exposure["epe"].max("time")})
    figures["peak_pfe"] = exposure["peak_pfe"] if "peak_pfe" in exposure else exposure["pfe"].max("time")
    figures["eepe"] = exposure["basel_eepe"]
    figures.update({name: exposure[name].isel(time=0, drop=True) for name in CAPITAL if name in exposure})
    given = [name for name in ADJUSTMENTS if name in exposure and exposure[name].notnull().any()]
    return figures.merge(exposure[[each for name in given for each in (name, f"{name}_error")]])


def book_totals(exposure: xr.Dataset) -> dict[str, float]:
    """Add up the book's figures. Each error is the run's own or else, as a bound, the sum of the sets'."""
    figures = netting_set_figures(exposure).drop_vars(["peak_epe", "peak_pfe", "eepe"])
    today = exposure.isel(time=0)
    return {str(name): float(today.get(f"total_{name}", figures[name].sum())) for name in figures}


def netting_set_columns(figures: xr.Dataset, quantile: float, sign: str) -> dict[str, list[str]]:
    """Format `netting_set_figures` as columns of text."""
    columns = {"netting set": figures["netting_set"].values.tolist()}
    columns["value"] = [amount(each) for each in figures["value"].values]
    for name in (name for name in ADJUSTMENTS if name in figures):
        pairs = zip(figures[name].values, figures[f"{name}_error"].values, strict=True)
        columns[title_of(name)] = [with_error(*pair, sign) for pair in pairs]
    titles = {"peak_epe": "peak EPE", "peak_pfe": f"peak PFE {100 * quantile:g}%", "eepe": "EEPE"}
    titles |= {name: title for name, title in CAPITAL.items() if name in figures}
    return columns | {
        title: [amount(each) for each in figures[name].values] for name, title in titles.items()
    }


def real_world_figures(run: xr.Dataset) -> xr.Dataset:
    """Return the peak PFE and initial margin of a run's real world by `netting_set`, if it has one."""
    if "real_world_peak_pfe" not in run:
        return xr.Dataset()
    margin = run["real_world_initial_margin"].max("exposure_time")
    return xr.Dataset({"peak_pfe": run["real_world_peak_pfe"], "peak_initial_margin": margin}).compute()


def real_world_columns(figures: xr.Dataset, quantile: float) -> dict[str, list[str]]:
    """Return `real_world_figures` as columns of text."""
    columns = {"netting set": figures["netting_set"].values.tolist()}
    columns[f"peak PFE {100 * quantile:g}%"] = [amount(each) for each in figures["peak_pfe"].values]
    if (figures["peak_initial_margin"] > 0).any():
        columns["peak expected initial margin"] = [
            amount(each) for each in figures["peak_initial_margin"].values
        ]
    return columns


def comparison_tables(table: xr.Dataset, sign: str, limit: int) -> Iterator[tuple[str, dict[str, list[str]]]]:
    """Yield `compare`'s result as captions and columns of text.

    The book comes first, and then the `limit` netting sets with the largest errors.
    """
    if table.sizes.get("netting_set", 0) > limit:
        table = table.sortby(-abs(table["cva_gap"]).max("calibrator")).head(netting_set=limit)
    rows = [table.sel(calibrator=name) for name in table["calibrator"].values]

    def gap(row: xr.Dataset, name: str) -> str:
        size, exact = row[f"{name}_gap"].item(), (row[name] - row[f"{name}_gap"]).item()
        if row["calibrator"].item() == SCENARIO_MODEL or np.isnan(size):
            return "-"
        return with_error(size, row[f"{name}_gap_error"], sign) + (
            f" ({size / exact:+z.1%})" if exact else ""
        )

    columns = {"calibrator": table["calibrator"].values.tolist()}
    if "total_cva" in table:
        columns["CVA"] = [with_error(row["total_cva"], row["total_cva_error"], sign) for row in rows]
        columns["error in CVA"] = [gap(row, "total_cva") for row in rows]
    columns["time a node"] = [duration(row["seconds_per_node"].item()) for row in rows]
    columns["time a step"] = [duration(row["seconds_per_step"].item()) for row in rows]
    columns["fit error bp"] = [amount(row["fit_error"] / BP, 3) for row in rows]
    for name in ("repaired", "failed"):
        if table[name].max() > 0:
            columns[name] = [share(row[name].item()) for row in rows]
    yield "The book", columns
    for name in table["netting_set"].values.tolist() if "netting_set" in table.dims else ():
        valued = [row.sel(netting_set=name) for row in rows if row["peak_pfe"].notnull().any()]
        exact = table["peak_pfe"].sel(calibrator=SCENARIO_MODEL, netting_set=name).item()
        pfes = [row["peak_pfe"].item() for row in valued]
        columns = {"calibrator": [row["calibrator"].item() for row in valued]}
        columns["CVA"] = [with_error(row["cva"], row["cva_error"], sign) for row in valued]
        columns["error in CVA"] = [gap(row, "cva") for row in valued]
        columns["peak PFE"] = [amount(pfe) for pfe in pfes]
        columns["error in PFE"] = [
            f"{pfe / exact - 1:+z.1%}" if exact and calibrator != SCENARIO_MODEL else "-"
            for calibrator, pfe in zip(columns["calibrator"], pfes, strict=True)
        ]
        yield f"Netting set {name}", columns


def checks(run: xr.Dataset, exposure: xr.Dataset | None, status_counts: np.ndarray | None) -> list[Check]:
    """List every check of how far the figures can be trusted. `status_counts` is by `Status`."""
    valuation = [] if exposure is None else list(_valuation_checks(exposure))
    if exposure is None and "exposure_time" in run.dims:
        lacking = f"left out, since this selection from the run lacks {', '.join(missing_exposure(run)[:5])}"
        valuation = [Check("Exposure and XVA", lacking, "Report the whole run.")]
    return [*_completeness(run), *_quote_checks(run), *_fit_checks(run, status_counts), *valuation]


def _completeness(run: xr.Dataset) -> Iterator[Check]:
    if names := [each["id"] or f"row {each['row']}" for each in set_aside_of(run)]:
        named = ", ".join(names[:_NAMED_TRADES]) + ", ..." * (len(names) > _NAMED_TRADES)
        advice = "Their netting sets' figures are incomplete. Mend the trades, and run again."
        yield Check("Trades set aside", f"{len(names):,}: {named}", advice)


def _quote_checks(run: xr.Dataset) -> Iterator[Check]:
    if "quote_surface_vol" not in run:
        return
    for name, quotes in (
        run[[n for n in run if str(n).startswith("quote_")]].compute().groupby("quote_underlying")
    ):
        if quotes["quote_surface_vol"].notnull().any():
            met = meets(
                *(quotes[f"quote_{each}"].values for each in ("surface_vol", "vol", "bid_vol", "ask_vol"))
            )
            advice = "The rest hold arbitrage or are stale: `surface.missed` lists them."
            result = f"{met.sum():,} of {len(met):,}"
            yield Check(
                f"Quotes of {name} that the day-0 surface meets", result, advice * bool(met.mean() < MIN_MET)
            )


def _fit_checks(run: xr.Dataset, counts: np.ndarray | None) -> Iterator[Check]:
    if counts is not None:
        failed, repaired = counts[[Status.FAILED, Status.REPAIRED]]
        advice = "Their parameters are NaN. Look at `status` and the surfaces there, or try the solver."
        yield Check("Fits that failed", f"{failed:,} of {counts.sum():,}", advice * bool(failed))
        advice = (
            "The net is often out of its depth: train one on this scenario with `simcal train --scenario`."
        )
        often = bool(repaired > MAX_RARE * counts.sum())
        yield Check("Fits repaired by the solver", f"{repaired:,} of {counts.sum():,}", advice * often)
    if "excess_error" in run:
        mean, worst = float(run["excess_error"].mean()), float(run["max_excess_error"].max())
        advice = "The calibrator misses the best fit: compare it with the solver." * (mean > MAX_EXCESS_BP)
        yield Check(
            "Back-test: error above the best fit", f"{mean:.2f} bp on average, {worst:.2f} at most", advice
        )


def quote_error_bp(run: xr.Dataset, name: str, underlying: str | None = None) -> float:
    """Return the root mean square of the fitted vol `name` less the quoted one, in bp."""
    gaps = (run[name] - run["quote_vol"]).values
    gaps = gaps if underlying is None else gaps[run["quote_underlying"].values == underlying]
    gaps = gaps[np.isfinite(gaps)]
    return float(np.sqrt(np.mean(gaps**2)) / BP) if len(gaps) else np.nan


def trade_sizes(exposure: xr.Dataset) -> xr.DataArray:
    """Return what each trade's errors are measured against: the most it is worth, or adds to exposure."""
    exposed = abs(exposure["trade_epe"]) + abs(exposure["trade_ene"])
    return exposed.clip(min=abs(exposure["trade_value"])).max("time")


def _allowance(errors: xr.DataArray, sizes: xr.DataArray) -> xr.DataArray:
    """Return the gap that each trade's noise and size allow."""
    from scipy.special import stdtrit

    # Among many trades some lie far out by chance. The errors come from a few groups of paths.
    noise = -stdtrit(SCRAMBLES - 1, _FALSE_ALARMS / (2 * len(sizes))) * errors.fillna(0)
    # A nearly worthless option may pay on no path, and then shows no error.
    return noise + MAX_DRIFT * sizes.clip(min=0.1 * sizes.mean())


def _model_risk(exposure: xr.Dataset) -> Iterator[Check]:
    """Name the trades that the pricing model values furthest from the scenario model."""
    gaps, errors, sizes = exposure["day0_gap"], exposure["day0_gap_error"], trade_sizes(exposure)
    # Only a simulated gap has an error. A vanilla's gap is no part of its value, which is the surface's.
    if not (simulated := (errors > 0).values).any():
        return
    excess = np.where(simulated, abs(gaps) - _allowance(errors, sizes), -np.inf)
    count, named = int((excess > 0).sum()), list[str]()
    for row in np.argsort(-excess)[: min(max(count, 1), _NAMED_TRADES)]:
        gap, value = gaps.values[row], exposure["trade_value"].isel(time=0).values[row]
        part = f" ({gap / abs(value - gap):+.0%})" if abs(value - gap) > abs(gap) else ""
        size = amount(gap) if named else with_error(gap, errors.values[row], "+-")
        named.append(f"{size}{part} on {gaps['trade'].values[row]}")
    if count > len(named):
        named.append(f"and {count - len(named):,} more")
    advice = (
        "The two models disagree on what vanillas do not settle, such as forward skew, and the trade's XVA "
        "moves with it. Try a calibrator of the scenario's model."
    )
    title = "Day-0 value under the pricing model less that under the scenario model"
    yield Check(title, "; ".join(named), advice * bool(count))


def _drift(exposure: xr.Dataset) -> Check:
    """Name the trade that drifts furthest, against what noise and its size allow."""
    sizes, exposure = trade_sizes(exposure), exposure.isel(time=slice(1, None))
    shares = (abs(exposure["drift"]) / _allowance(exposure["drift_error"], sizes)).fillna(0)
    worst = exposure[["drift", "drift_error"]].isel(shares.argmax(shares.dims))
    result = f"{with_error(worst['drift'], worst['drift_error'], '+-')} on {worst['trade'].item()}"
    if count := int((shares > 1).any("time").sum()):
        result += f"; {count:,} of {len(sizes):,} trades are beyond noise plus {MAX_DRIFT:.0%} of their size"
    advice = "The paths do not pay what the pricing model charges: that is model risk, or a real-world drift."
    return Check("Drift of mean value plus paid flows from day 0's value", result, advice * bool(count))


def _valuation_checks(exposure: xr.Dataset) -> Iterator[Check]:
    yield from map(Check._make, limit_checks(exposure))
    totals = book_totals(exposure)
    if totals.get("cva"):
        noise = totals["cva_error"] / totals["cva"]
        yield Check(
            "Monte Carlo error of the book's CVA", share(noise), "Use more paths." * (noise > MAX_NOISE)
        )
    yield _drift(exposure)
    yield from _model_risk(exposure)
    if (gaps := exposure["day0_gap"].where(exposure["day0_gap_error"] == 0)).notnull().any():
        gap = gaps.isel(abs(gaps).argmax(["trade"]))
        result = f"{amount(gap)} on {gap['trade'].item()}"
        yield Check("Largest gap between the pricing model's day-0 value and the surface's", result)
    if "mark_gap" in exposure and (marked := exposure["mark_gap"].notnull()).any():
        shares = abs(exposure["mark_gap"]) / trade_sizes(exposure)
        worst = exposure[["mark_gap"]].isel(shares.fillna(-1).argmax(["trade"]))
        result = (
            f"{amount(worst['mark_gap'])} on {worst['trade'].item()}, of {int(marked.sum()):,} marked trades"
        )
        advice = "Check the trade's terms and its market." * bool(shares.max() > MAX_DRIFT)
        yield Check("Largest gap between a mark and the day-0 value", result, advice)
    for name, where in (
        ("strikes", "beyond the grid's strikes"),
        ("expiries", "below the grid's first expiry"),
    ):
        part = float(exposure[f"total_outside_{name}"])
        yield Check(f"Exposure valued {where}", share(part), "Widen the grid." * (part > MAX_RARE))
    for name, title in _FALLBACKS.items():
        if name in exposure:
            yield Check(title, f"{int(exposure[name]):,}")
