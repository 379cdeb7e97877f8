"""Why XVA moved from one day's run to another's: the inputs are changed one kind at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from simcal.analyses.paired import outcome, stored_noise
from simcal.analyses.shifts import Inputs, Replacement
from simcal.analyses.stored import StoredRun
from simcal.errors import InputError
from simcal.market.currencies import Currencies
from simcal.market.dates import DAYS_PER_YEAR
from simcal.scenarios.scenario import Scenario
from simcal.simulation.executor import Progress
from simcal.simulation.replicates import regression_error
from simcal.simulation.simulated import ScenarioJob
from simcal.simulation.store.recipe import plain
from simcal.trades.portfolio import Portfolio
from simcal.trades.roll import aged, same_contract, with_rates_of

ADJUSTMENTS = ("cva", "dva", "fva", "mva")
_READ = [*ADJUSTMENTS, "xva_noise", "mark_gap"]
PARTS = ("time", "spot", "trades", "vol", "rates", "credit", "other")
_SETTINGS = (
    "times",
    "seed",
    "steps_per_year",
    "grid",
    "currency",
    "correlation",
    "driver_correlation",
    "vol_correlation",
    "rate_correlation",
)
_CURVES = ("rate", "dividend", "drift", "cash_dividends", "rate_model", "foreign_rate_model")


class _Xva(NamedTuple):
    """Holds one run's adjustments, or a change in them. Arrays start with (adjustment, netting set)."""

    figures: np.ndarray
    scrambles: np.ndarray
    """Their `xva_noise`."""
    replicates: np.ndarray
    """Their `Outcome.noise`, which has no paths where nothing is regressed."""

    @classmethod
    def zeros(cls, sets: int, scrambles: int, paths: int) -> _Xva:
        return cls(*(np.zeros((len(ADJUSTMENTS), sets, *more)) for more in ((), (scrambles,), (paths,))))

    def plus(self, other: _Xva, sign: int = 1) -> _Xva:
        parts = [each for each in (self.replicates, sign * other.replicates) if each.size] or [
            self.replicates
        ]
        scrambles = self.scrambles + sign * other.scrambles
        return _Xva(self.figures + sign * other.figures, scrambles, np.sum(parts, axis=0))

    def errors(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the standard errors by netting set, and those of the sets' total."""
        by_set = [each * np.isfinite(self.figures)[..., None] for each in (self.scrambles, self.replicates)]
        own, total = (
            np.hypot(np.linalg.norm(scrambles, axis=-1), regression_error(replicates))
            for scrambles, replicates in (by_set, [each.sum(axis=1) for each in by_set])
        )
        return own + 0 * self.figures, total


def _inputs_of(run: Any) -> Inputs:
    """Take a scenario file's inputs with every setting, since each day's scenario is built afresh."""
    if not isinstance(getattr(run, "portfolio", None), Portfolio):
        raise InputError("explain needs two scenario files, each with a [portfolio]")
    settings = {name: getattr(run.scenario, name) for name in _SETTINGS}
    return replace(Inputs.of(run.scenario, run.portfolio), settings=settings)


def _recipe(inputs: Inputs, calibrator: object) -> object:
    return plain([inputs.models, inputs.markets, inputs.book, inputs.settings, calibrator])


def _steps(old: Inputs, new: Inputs, days: int, ended: Any) -> Iterator[tuple[str, Inputs]]:
    """Yield each part, and the inputs once it has changed."""
    if gone := old.markets.keys() - new.markets.keys():
        raise InputError(f"the new scenario lacks the underlying {min(gone)!r}, which the old one has")
    today = next((each.date for each in old.markets.values() if each.date), None)
    markets = {name: old.markets.get(name) or replace(each, date=today) for name, each in new.markets.items()}
    settings = {**new.settings, "times": (old if days else new).settings["times"]}
    now = Inputs(new.origin, {**new.models, **old.models}, markets, old.book, settings)
    yield "other", now

    twins = {trade.id: trade for trade in new.book["trades"]}
    twins = {t.id: twins[t.id] for t in old.book["trades"] if t.id in twins and same_contract(t, twins[t.id])}
    if days:
        markets = {}
        for name, each in now.markets.items():
            ahead = {
                round(time * DAYS_PER_YEAR - days, 6) / DAYS_PER_YEAR: x for time, x in each.cash_dividends
            }
            ahead = {time: amount for time, amount in ahead.items() if time > 1e-9}
            markets[name] = replace(each, date=new.markets[name].date, cash_dividends=ahead)
        currencies = Currencies(markets, new.settings["currency"])
        older = (aged(trade, markets, currencies, days) for trade in old.book["trades"])
        now = replace(now, settings=new.settings, markets=markets).with_book(trades=list(filter(None, older)))
        yield "time", now

    twins = {t.id: with_rates_of(twins[t.id], t) for t in now.book["trades"] if t.id in twins}
    fixed = [
        twins.get(each.id, each) for each in now.book["trades"] if each.id in twins or each.id not in ended
    ]
    yield "spot", (now := Replacement(new, ["spot"]).apply(now).with_book(trades=fixed))

    credits = {each.id: each.counterparty for each in old.book["netting_sets"]}
    sets = [
        replace(each, counterparty=credits.get(each.id, each.counterparty))
        for each in new.book["netting_sets"]
    ]
    booked = [twins.get(each.id, each) for each in new.book["trades"]]
    yield "trades", (now := now.with_book(trades=booked, netting_sets=sets))
    yield "vol", (now := Replacement(new, ["surface"], models=True).apply(now))
    yield "rates", (now := Replacement(new, _CURVES).apply(now).with_book(trades=new.book["trades"]))
    yield "credit", now.with_book(netting_sets=new.book["netting_sets"])


def explain(
    old: Any,
    new: Any,
    paths: int | None = None,
    *,
    old_run: xr.Dataset | None = None,
    new_run: xr.Dataset | None = None,
    progress: Callable[[str], Progress] | None = None,
) -> xr.Dataset:
    """Explain the change in XVA between two results of `read_scenario`, on the new one's number of paths.

    `change` (part, netting_set) adds up to `new_cva` - `old_cva`, and a part whose input is the same is 0.
    DVA, FVA and MVA have the same variables under their own names, such as `old_dva`, `dva_change` and
    `total_dva_change`. They are NaN where their inputs were not given.
    The parts are taken in this order, each with those before it already changed:

    time: day 0 moves on, while spots, curves and smiles stay, and fixings in between are at the old spots.
    spot: the spots, and what the real fixings did to the trades that stay. trades: new, amended and unwound
    trades, and margin terms. vol: the scenario models and surfaces. rates: curves, dividends, rate models
    and swaps' real fixings. credit: counterparties. other: correlations, marks, the calibrator and the rest.

    `old_run` and `new_run` are finished runs of the two files. Only their regressions' noise is found again.
    `progress(part)` gives the callback (done, total) for each run.
    """
    first, last, count = _inputs_of(old), _inputs_of(new), paths or new.paths
    days = (new.scenario.date - old.scenario.date).days if old.scenario.date and new.scenario.date else 0
    if days < 0:
        raise InputError(f"the new scenario's date, {new.scenario.date}, is before the old one's")
    names = list(dict.fromkeys(each.id for inputs in (last, first) for each in inputs.book["netting_sets"]))
    gaps: dict[str, float] = {}
    marked = any(trade.mark is not None for inputs in (first, last) for trade in inputs.book["trades"])
    old_stored, new_stored = (
        None
        if run is None
        else StoredRun(run, file.scenario, file.portfolio, file.calibrator).reused(count, _READ)
        for file, run in ((old, old_run), (new, new_run))
    )

    def xva(label: str, inputs: Inputs, own_marks: bool, run: xr.Dataset | None) -> _Xva:
        """Run the book with some inputs, unless a `run` has its figures already."""
        if not (trades := inputs.book["trades"]):
            return nothing
        job_on = functools.partial(
            ScenarioJob,
            Scenario(inputs.models, market=inputs.markets, **inputs.settings),
            calibrator=(old if inputs is first else new).calibrator,
            portfolio=inputs.portfolio(),
        )
        if run is None:
            held = None if own_marks else np.array([gaps.get(trade.id, np.nan) for trade in trades])
            shown = progress(label) if progress else None
            run, _, noise = outcome(
                job_on(count), shown, held_gaps=held, adjustments=ADJUSTMENTS, all_paths=False
            )
        else:
            noise = stored_noise(job_on, count, ADJUSTMENTS)
        if label == "old":
            gaps.update(zip(run["trade"].values.tolist(), run["mark_gap"].values, strict=True))
        rows = [names.index(name) for name in run["netting_set"].values.tolist()]
        found = _Xva.zeros(len(names), new.scenario.scrambles, noise.shape[-1])
        found.figures[:, rows] = [run[name].values for name in ADJUSTMENTS]
        found.scrambles[:, rows] = run["xva_noise"].sel(adjustment=list(ADJUSTMENTS)).values
        found.replicates[:, rows] = noise
        return found

    nothing = _Xva.zeros(len(names), new.scenario.scrambles, 0)
    start = before = xva("old", first, True, old_stored)
    changes = dict.fromkeys(PARTS, start.plus(start, -1))
    seen, final = _recipe(first, old.calibrator), _recipe(last, new.calibrator)
    for part, inputs in (*_steps(first, last, days, new.events), ("other", last)):
        recipe, own_marks = _recipe(inputs, new.calibrator), inputs is last
        if recipe != seen or (own_marks and marked and before is not start):
            is_final = recipe == final and (own_marks or not marked)
            after = xva(part, inputs, own_marks, new_stored if is_final else None)
            changes[part] = changes[part].plus(after).plus(before, -1)
            before, seen = after, recipe
    figures, errors, total_errors = (
        np.array(each) for each in zip(*((c.figures, *c.errors()) for c in changes.values()), strict=True)
    )
    variables, by_set = dict[str, Any](), ("part", "netting_set")
    for i, name in enumerate(ADJUSTMENTS):
        change = "change" if name == "cva" else f"{name}_change"
        variables |= {
            f"old_{name}": ("netting_set", start.figures[i]),
            f"new_{name}": ("netting_set", before.figures[i]),
            change: (by_set, figures[:, i]),
            f"{change}_error": (by_set, errors[:, i]),
            f"total_{change}": ("part", np.nansum(figures[:, i], axis=1)),
            f"total_{change}_error": ("part", total_errors[:, i]),
        }
    return xr.Dataset(variables, {"part": list(PARTS), "netting_set": names}, {"paths": count})
