"""A run for the terminal: the answer first, then what needs attention, then the fits."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from simcal.calibration.objective import BP
from simcal.calibration.protocol import Status
from simcal.cli.calibrate import fit_facts, print_fit
from simcal.cli.terminal import print_table
from simcal.formats.results import tables_of
from simcal.report import findings
from simcal.report.limits import limit_tables, limits_as_dict, with_real_world
from simcal.report.numbers import amount, duration, title_of, with_error
from simcal.scenarios.scenario import DEFAULT_NAME
from simcal.simulation.results import exposure_of

if TYPE_CHECKING:
    from simcal.formats.scenario.reader import ScenarioFile

_NETTING_SETS = 15


def records(table: xr.Dataset, dim: str) -> dict[str, dict[str, Any]]:
    """Turn a Dataset along one dimension into a dict by label, and then by variable."""
    return table.reset_coords(drop=True).to_dataframe([dim]).to_dict("index")


def xva_as_dict(exposure: xr.Dataset) -> dict[str, Any]:
    by_set = records(findings.netting_set_figures(exposure), "netting_set")
    return {
        "total": findings.book_totals(exposure),
        "quantile": exposure.attrs["quantile"],
        "netting_sets": by_set,
        **limits_as_dict(exposure),
    }


def print_xva(exposure: xr.Dataset, currency: str | None, discounting: str, limit: int | None = None) -> None:
    """Print the book's totals, and then up to `limit` netting sets."""
    totals, figures = findings.book_totals(exposure), findings.netting_set_figures(exposure)
    parts = [
        f"{title_of(name)} {with_error(totals[name], totals[f'{name}_error'], '+-')}"
        for name in findings.ADJUSTMENTS
        if name in totals
    ]
    parts += [f"{title} {amount(totals[name])}" for name, title in findings.CAPITAL.items() if name in totals]
    parts.append(f"value {amount(totals['value'])}")
    print(f"Book{f' in {currency}' if currency else ''}: {', '.join(parts)}")
    title = f"By netting set ({discounting}; +- is a standard error)"
    if limit and (count := figures.sizes["netting_set"]) > limit:
        key = "cva" if "cva" in figures else "peak_pfe"
        figures = figures.sortby(-figures[key]).head(netting_set=limit)
        title += f". These are the largest {limit} of {count:,}: --verbose shows all"
    print_table(title, findings.netting_set_columns(figures, exposure.attrs["quantile"], "+-"))
    for table in limit_tables(exposure, "+-", limit):
        print_table(*table)


class Summary:
    def __init__(self, file: ScenarioFile, run: xr.Dataset, seconds: float) -> None:
        self.file, self.run, self.seconds = file, run, seconds
        self.exposure = with_real_world(exposure_of(run), run) if "exposure_time" in run.dims else None
        self.real_world = findings.real_world_figures(run)
        self.paths, self.dates = run.sizes["path"], run.sizes["time"]
        self.nodes = findings.node_count(run)
        counts = None
        if "status" in run:
            counts = np.asarray(np.bincount(run.status.data.ravel(), minlength=len(Status)))
        self.status = {} if counts is None else {s.name.lower(): counts[s] for s in Status if counts[s]}
        self.checks = findings.checks(run, self.exposure, counts)
        self.sample = findings.sample_of(run).compute()

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return every figure that is not by path, and the checks."""
        real = self.real_world.rename({name: f"real_world_{name}" for name in self.real_world})
        figures = {} if self.exposure is None else tables_of(self.exposure.merge(real))
        return figures | {"checks": pd.DataFrame(self.checks, columns=findings.Check._fields)}

    def as_dict(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"currency": findings.currency_of(self.run)}
        facts |= {} if self.exposure is None else xva_as_dict(self.exposure)
        facts |= {"real_world": records(self.real_world, "netting_set")} if self.real_world else {}
        facts |= {"paths": self.paths, "dates": self.dates, "nodes": self.nodes, "seconds": self.seconds}
        facts |= {"checks": [check._asdict() for check in self.checks], "status": self.status}
        facts["events"] = self.file.events
        facts["filled"] = {name: list(map(str, days)) for name, days in self.file.filled.items()}
        if "seconds_per_node" in self.run:
            facts["seconds_per_node"] = self.run.seconds_per_node.to_series().to_dict()
        return facts | {"fits": {name: fit_facts(fit) for name, fit in self.file.fits.items()}}

    def print(self, verbose: bool) -> None:
        if self.exposure is not None:
            discounting = "PFE and EEPE are not discounted"
            print_xva(
                self.exposure, findings.currency_of(self.run), discounting, None if verbose else _NETTING_SETS
            )
            if self.real_world:
                largest = self.real_world.sortby(-self.real_world["peak_pfe"])
                shown = self.real_world if verbose else largest.head(netting_set=_NETTING_SETS)
                print_table(
                    "In the real world", findings.real_world_columns(shown, self.run.attrs["quantile"])
                )
            print()
        if urgent := [check for check in self.checks if check.advice]:
            print(
                "Needs attention",
                *(f"{c.name}: {c.result}.\n    {c.advice}" for c in urgent),
                sep="\n  ",
                end="\n\n",
            )
        print(
            f"{self.paths:,} paths x {self.dates:,} dates: {self.nodes:,} nodes, in {duration(self.seconds)}."
        )
        for title, text in self.file.notes.items():
            print(f"{title}: {text}.")
        self._print_recalibration()
        self._print_scenario_models(verbose)
        if (verbose or self.exposure is None) and self.sample.data_vars:
            for name in self.sample.underlying.values if "underlying" in self.sample.dims else [None]:
                print_table(*findings.table_by_date(self.sample, name))
        if verbose and self.checks:
            names, results, _ = zip(*self.checks, strict=True)
            print_table("Checks", {"check": names, "result": results})

    def _print_recalibration(self) -> None:
        parts = [f"{count:,} {name.replace('_', ' ')}" for name, count in self.status.items()]
        if error := findings.median_fit_error(self.sample):
            parts.append(f"median fit error {error}")
        if "seconds_per_node" in self.run:
            costs = self.run.seconds_per_node.to_series().items()
            parts.append("a node takes " + ", or ".join(f"{duration(t)} ({name})" for name, t in costs))
        if parts:
            print(f"Recalibration: {'; '.join(parts)}.")

    def _print_scenario_models(self, verbose: bool) -> None:
        for name, model in self.file.scenario.models.items():
            title = "Scenario model" + f" of {name}" * (name != DEFAULT_NAME)
            if model.real_world:
                print(f"{title}: {model}")
            elif name not in self.file.fits:
                print(f"{title}: {model if verbose else model.name}.")
            elif verbose:
                print_fit(self.file.fits[name], None if name == DEFAULT_NAME else name, "keys under [quotes]")
            else:
                facts = fit_facts(self.file.fits[name])
                fit = f"{facts['fit_error'] / BP:.1f} bp from {facts['quotes']:,} quotes"
                if left_out := sum(facts["left_out"].values()):
                    fit += f"; {left_out:,} were left out (--verbose says why)"
                print(f"{title}: {facts['model']}, {fit}.")
        real = self.file.real_world if self.real_world else None
        for name, model in real.scenario.models.items() if real and real.scenario.real_world else ():
            print(f"Real world{f' of {name}' * (name != DEFAULT_NAME)}: {model}")
