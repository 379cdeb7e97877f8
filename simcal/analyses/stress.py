"""Stresses: the same book and the same random numbers in a market that has moved."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from simcal.analyses import shifts
from simcal.analyses.paired import outcome, stored_noise
from simcal.analyses.stored import StoredRun
from simcal.calibration.protocol import Calibrator
from simcal.errors import InputError, number, one_of
from simcal.scenarios.scenario import Scenario
from simcal.simulation.executor import Progress
from simcal.simulation.replicates import regression_error
from simcal.simulation.results import error_of
from simcal.simulation.simulated import ScenarioJob
from simcal.trades.portfolio import Portfolio
from simcal.trades.roll import struck, watching_from_tomorrow

BASE = "base"
_FIGURES = ["cva", "dva", "fva", "mva", "peak_pfe"]
_READ = [*_FIGURES, "xva_noise", "mark_gap", "trade_value", "trade_netting_set"]
Size = float | Mapping[str, float]
_LIMITS = {
    "spot": ("-0.2 is a fall of 20%", -0.999, 10),
    "vol": ("0.05 is five points", -1, 1),
    "skew": ("it is added to rho", -2, 2),
    "rates": ("0.01 is 100 bp", -0.25, 0.25),
    "credit": ("0.01 is 100 bp of spread", -0.5, 0.5),
    "correlation": ("it is added to each pair's", -2, 2),
}


@dataclass(frozen=True, kw_only=True)
class Stress:
    """A change of today's market. Each shift is one number, or a mapping that names what it applies to.

    By underlying: `spot` is a share, `vol` is added to the root of the scenario model's forward variance, and
    `skew` to its `rho`. By currency, `rates` is added to the curve. By netting set, `credit` is added to the
    counterparty's spread, which is its CDS quotes if it has any. `correlation` is added to that of each pair.
    """

    spot: Size = 0.0
    vol: Size = 0.0
    skew: Size = 0.0
    rates: Size = 0.0
    credit: Size = 0.0
    correlation: float = 0.0

    def __post_init__(self) -> None:
        for name, (hint, low, high) in _LIMITS.items():
            given = getattr(self, name)
            for each in given.values() if isinstance(given, Mapping) and name != "correlation" else [given]:
                number(f"{name} ({hint})", each, low, high)

    def _by_name(self, field: str, names: Collection[Any]) -> dict[Any, float]:
        """Return the sizes that are not 0."""
        given = getattr(self, field)
        sizes = given if isinstance(given, Mapping) else dict.fromkeys(names, given)
        for name in (name for name in sizes if name not in names):
            one_of(f"each name in {field}", name, names)
        return {name: size for name, size in sizes.items() if size}

    def _shifts(self, scenario: Scenario, portfolio: Portfolio) -> list[shifts.Shift]:
        spots, vols, skews = (self._by_name(field, scenario.names) for field in ("spot", "vol", "skew"))
        by_size = defaultdict[float, set[str]](set)
        for id, size in self._by_name(
            "credit", dict.fromkeys(each.id for each in portfolio.netting_sets)
        ).items():
            by_size[size].add(id)
        return [
            *(
                shifts.SpotShift(name, scenario.markets[name].spot * (1 + size))
                for name, size in spots.items()
            ),
            *(shifts.VolShift(*each) for each in vols.items()),
            *(shifts.SkewShift(*each) for each in skews.items()),
            *(shifts.RateShift(*each) for each in self._by_name("rates", list(scenario.currencies)).items()),
            *(shifts.CreditShift(frozenset(sets), size) for size, sets in by_size.items()),
            *[shifts.CorrelationShift(self.correlation)]
            * (bool(self.correlation) and len(scenario.names) > 1),
        ]

    def applied(self, scenario: Scenario, portfolio: Portfolio) -> tuple[Scenario, Portfolio]:
        """Return both after this stress.

        Anchored smiles move with the spot, and by as much as the model's do. Day 0's fixings are taken from
        the unstressed scenario, so that no contract is struck again.
        """
        inputs = shifts.Inputs.of(scenario, portfolio).shifted(self._shifts(scenario, portfolio))
        stressed = inputs.scenario()
        trades = [struck(trade, scenario.markets, scenario.currencies) for trade in portfolio.trades]
        trades = [watching_from_tomorrow(trade, scenario.markets, stressed.markets) for trade in trades]
        return stressed, inputs.with_book(trades=trades).portfolio()


def stress(
    scenario: Scenario,
    paths: int,
    stresses: Mapping[str, Stress],
    *,
    portfolio: Portfolio,
    calibrator: Calibrator | None = None,
    run: xr.Dataset | None = None,
    progress: Callable[[str], Progress] | None = None,
) -> xr.Dataset:
    """Run each stress, and return a table along `stress`, with "base" first, and `netting_set`.

    It has the day-0 `value`, `cva`, `dva`, `fva`, `mva` and `peak_pfe`, and `cva_change` from the base with
    its standard error on the same paths, which holds the regressions' noise. A marked trade keeps the gap to
    its mark, and so its value moves.

    `stresses` maps names to `Stress` objects. Each run values `portfolio` on the first `paths` of `scenario`,
    with `calibrator` as in `simulate`. `progress(name)` gives the callback (done, total) for each run.
    A finished `run` of the same inputs gives the base. Only its regressions' noise is then found again.
    """
    named = isinstance(stresses, Mapping) and all(isinstance(each, Stress) for each in stresses.values())
    if not named or not stresses or BASE in stresses:
        raise InputError(
            f"stresses must map names other than {BASE!r} to stresses, as {{'crash': sc.Stress(spot=-0.3)}}"
        )
    if not isinstance(portfolio, Portfolio):
        raise InputError(f"portfolio must be a Portfolio, not {portfolio!r}")
    base = None if run is None else StoredRun(run, scenario, portfolio, calibrator).reused(paths, _READ)
    jobs = {BASE: ScenarioJob(scenario, paths, calibrator, portfolio)} if base is None else {}
    for name, each in stresses.items():
        try:
            stressed, book = each.applied(scenario, portfolio)
            jobs[name] = ScenarioJob(stressed, paths, calibrator, book)
        except InputError as error:
            raise InputError(f"stress {name!r}: {error}") from None
    runs = []
    if base is not None:
        job_on = functools.partial(ScenarioJob, scenario, calibrator=calibrator, portfolio=portfolio)
        runs.append((base, stored_noise(job_on, paths, ("cva",))))
    for name in list(jobs):
        gaps, shown = runs[0][0]["mark_gap"].values if runs else None, progress(name) if progress else None
        found = outcome(jobs.pop(name), shown, held_gaps=gaps, adjustments=("cva",), all_paths=False)
        runs.append((found.exposure[_READ], found.noise))
    rows = [_row(each, runs[0][0], regression_error(noise - runs[0][1])[0]) for each, noise in runs]
    table = xr.concat(rows, pd.Index([BASE, *stresses], name="stress", dtype=object), data_vars="all")
    return table.drop_attrs(deep=False).assign_attrs(paths=paths, quantile=portfolio.quantile)


def _row(run: xr.Dataset, base: xr.Dataset, regressions: np.ndarray) -> xr.Dataset:
    """Return one run's figures by netting set. `regressions` are their share in the change's error."""
    homes = run["netting_set"].to_index().get_indexer(run["trade_netting_set"].values)
    change, noise = run["cva"] - base["cva"], run["xva_noise"] - base["xva_noise"]
    return run[_FIGURES].assign(
        value=("netting_set", np.bincount(homes, run["trade_value"].values[:, 0])),
        cva_change=change,
        cva_change_error=0 * change + np.hypot(error_of(noise.sel(adjustment="cva", drop=True)), regressions),
    )
