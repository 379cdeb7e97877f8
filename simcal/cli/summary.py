"""Runs and comparisons as tables for a terminal."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from simcal.calibration.protocol import Status
from simcal.cli.calibrate import print_fit
from simcal.cli.terminal import duration, figure, money, print_table
from simcal.scenarios.scenario import DEFAULT_NAME
from simcal.simulation.results import exposure_of

if TYPE_CHECKING:
    from simcal.formats.scenario import ScenarioFile

_DATES, _PATHS = 6, 10_000  # that the table by date shows, and takes its quantiles from
_FALLBACKS = {
    "previous_fit_nodes": "nodes whose fit failed were valued with their path's previous parameters",
    "filled_surface_nodes": "surfaces had missing vols filled in from the node's model",
    "inner_simulation_nodes": "values came from the node's own inner simulation, not the regression",
}


def print_setup(file: ScenarioFile) -> None:
    for name, model in file.scenario.models.items():
        if name in file.fits:
            print_fit(
                file.fits[name],
                None if name == DEFAULT_NAME else name,
                "expiries, z or all_quotes under [quotes]",
            )
        else:
            print(f"{'Scenario model' if name == DEFAULT_NAME else name}: {model}")


def print_run(run: xr.Dataset, seconds: float) -> None:
    paths, dates = run.sizes["path"], run.sizes["time"]
    nodes = paths * dates * run.sizes.get("underlying", 1)
    print(f"\n{paths:,} paths x {dates:,} dates: {nodes:,} nodes, in {duration(seconds)}")
    if "status" in run:
        counts = np.asarray(np.bincount(run.status.data.ravel(), minlength=len(Status)))
        named = (f"{counts[each]:,} {each.name.lower().replace('_', ' ')}" for each in Status if counts[each])
        print(f"Status: {', '.join(named)}")
    if "seconds_per_node" in run:
        each = zip(run.calibrator.values, run.seconds_per_node.values, strict=True)
        print(f"Calibration time per node, on one core: {', '.join(f'{n} {duration(t)}' for n, t in each)}")
    if "excess_error" in run:
        mean, worst = run.excess_error.mean().values, run.max_excess_error.max().values
        print(
            f"Back-test: the excess error over the best fit is {mean:.2f} bp on average, {worst:.2f} at most"
        )
    shown = np.unique(np.linspace(-1, dates - 1, _DATES).round().clip(0).astype(int))
    sample = run[[name for name in ("spot", "params", "fit_error") if name in run]]
    if sample.data_vars:
        sample = sample.isel(path=slice(_PATHS), time=shown).compute()
        for name in sample.underlying.values if "underlying" in sample.dims else [None]:
            _print_dates(sample if name is None else sample.sel(underlying=name), name)
    if "exposure_time" in run.dims:
        exposure = exposure_of(run)
        print_exposure(exposure, "PFE and EEPE are not discounted, the rest is")
        _print_valuation_checks(exposure)


def _print_dates(sample: xr.Dataset, underlying: str | None) -> None:
    columns = {"years": [figure(time, ".3g") for time in sample.time.values]}

    def add(title: str, values: Any, quantile: float = 0.5, spec: str = ".4g") -> None:
        with warnings.catch_warnings(action="ignore"):  # about dates on which every fit failed
            columns[title] = [figure(each, spec) for each in np.nanquantile(values, quantile, axis=0)]

    for title, quantile in (("spot 5%", 0.05), ("spot", 0.5), ("spot 95%", 0.95)) * ("spot" in sample):
        add(title, sample.spot.values, quantile, ".5g")
    for name in sample.param.values if "params" in sample else ():
        if name == "xi_1" or not name.startswith("xi_"):
            add(name, sample.params.sel(param=name).values, spec=".3g")
    if "fit_error" in sample:
        add("fit error bp", 1e4 * sample.fit_error.values, spec=".1f")
    title = f"Medians over {sample.sizes['path']:,} paths" + (f" of {underlying}" if underlying else "")
    print_table(title, list(columns), zip(*columns.values(), strict=True))


def print_exposure(exposure: xr.Dataset, discounting: str) -> None:
    columns = {
        "netting set": exposure.netting_set.values,
        "peak EPE": map(money, exposure.epe.max("time").values),
        f"peak PFE {100 * exposure.attrs['quantile']:g}%": map(money, exposure.pfe.max("time").values),
        "EEPE": map(money, exposure.basel_eepe.values),
    }
    for name in ("cva", "dva", "fva"):
        if exposure[name].notnull().any():
            columns[name.upper()] = map(money, exposure[name].values, exposure[f"{name}_error"].values)
    title = f"Exposure ({discounting}; +- is a standard error)"
    print_table(title, list(columns), zip(*columns.values(), strict=True))


def _print_valuation_checks(exposure: xr.Dataset) -> None:
    strikes, expiries = float(exposure.total_outside_strikes), float(exposure.total_outside_expiries)
    print(
        f"Exposure valued beyond the grid's strikes: {strikes:.1%}; below its first expiry: {expiries:.1%}."
    )
    if exposure.day0_gap.notnull().any():
        worst = exposure.isel(trade=int(np.nanargmax(abs(exposure.day0_gap.values))))
        gap = money(worst.day0_gap.item(), worst.day0_gap_error.item() or np.nan)
        print(f"Largest day-0 gap between the pricing model and the market: {gap}, on {worst.trade.item()}.")
    for name, text in _FALLBACKS.items():
        if count := int(exposure[name]):
            print(f"{count:,} {text}.")


def print_comparison(table: xr.Dataset, run_paths: int, dates: int) -> None:
    paths, fitted = table.attrs["paths"], table.dropna("calibrator", subset=["seconds_per_node"])
    columns = {
        "calibrator": fitted.calibrator.values,
        "time per node": map(duration, fitted.seconds_per_node.values),
        "per time step": map(duration, fitted.seconds_per_step.values * run_paths / paths),
        "mean fit error bp": [figure(1e4 * each, ".2f") for each in fitted.fit_error.values],
        "repaired": [figure(each, ".2%") for each in fitted.repaired.values],
        "failed": [figure(each, ".2%") for each in fitted.failed.values],
    }
    title = f"On the same {paths:,} paths x {dates:,} dates; times on one core; {run_paths:,} paths a step"
    print_table(title, list(columns), zip(*columns.values(), strict=True))
    for name in table.netting_set.values if "netting_set" in table.dims else ():
        each = table.sel(netting_set=name)
        cva, pfe = map(money, each.cva.values, each.cva_error.values), map(money, each.peak_pfe.values)
        rows = zip(table.calibrator.values, cva, pfe, strict=True)
        print_table(
            f"Netting set {name}", ["valued under", "CVA (discounted)", "peak PFE (not discounted)"], rows
        )
