"""What an analysis takes from a finished run, once that is known to be of the same inputs."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

import xarray as xr

from simcal.analyses.change import Change
from simcal.calibration.protocol import Calibrator
from simcal.errors import InputError
from simcal.scenarios.scenario import Scenario
from simcal.simulation.simulated import recipe_of
from simcal.simulation.store.folder import is_outdated
from simcal.simulation.store.recipe import plain
from simcal.trades.portfolio import Portfolio

OUTDATED = "another version of simcal, or of a plug-in, made the run"


class StoredRun:
    """A `run`, which is refused unless it was made from this `scenario`, `portfolio` and `calibrator`.

    For a `change`, the portfolio may lack whole netting sets that have no part in it. Of the trades in other
    such sets, only the ids are compared.
    """

    def __init__(
        self,
        run: xr.Dataset,
        scenario: Scenario,
        portfolio: Portfolio,
        calibrator: Calibrator | None,
        change: Change | None = None,
    ) -> None:
        if not (isinstance(run, xr.Dataset) and "exposure_time" in run.dims):
            raise InputError("this run has no portfolio, and so no exposure")
        self.run, self.paths = run, int(run.attrs["paths"])
        self.is_outdated = is_outdated(run, scenario) or "xva_noise" not in run
        """Whether its figures may not be those that the same inputs would give now."""
        stored = json.loads(run.attrs.get("recipe", "{}"))
        book = stored.get("portfolio") or {"trades": []}
        self.capital: dict[str, Any] | None = book.pop("capital", None)
        """The recipe of the run's terms of capital, which are not compared."""
        given = {each.name: getattr(portfolio, each.name) for each in fields(portfolio)}
        del given["capital"]
        self.trades: list[str] = [each["id"] for each in book["trades"]]
        self.netting_sets: list[str] = [each["id"] for each in book.get("netting_sets", ())]
        if change:
            involved, compared = set(change.involved), _needed(book, change) | change.old_terms.keys()
            book["netting_sets"] = [each for each in book.get("netting_sets", ()) if each["id"] in compared]
            book["trades"] = [
                each if each["netting_set"] in involved else f"{each['id']} in {each['netting_set']}"
                for each in book["trades"]
                if each["netting_set"] in compared
            ]
            given["trades"] = [
                each if each.netting_set in involved else f"{each.id} in {each.netting_set}"
                for each in portfolio.trades
            ]
        recipe = recipe_of(scenario, self.paths, calibrator, None)
        recipe["portfolio"] = {"class": type(portfolio).__name__} | plain(given)
        if self.is_outdated:
            del recipe["nets"]
        for key, now in recipe.items():
            if not (_agree(stored.get(key, now), now) if self.is_outdated else stored.get(key) == now):
                raise InputError(f"the run differs from this scenario in {key}: give the one that made it")

    def reused(self, paths: int, names: Iterable[str]) -> xr.Dataset | None:
        """Return the figures in place of a new run on so many `paths`, unless they are outdated."""
        if paths != self.paths:
            raise InputError(f"the run has {self.paths:,} paths, and so cannot stand for one of {paths:,}")
        return None if self.is_outdated else self.figures(names)

    def figures(self, names: Iterable[str]) -> xr.Dataset:
        """Return those of some variables that the run has."""
        # Left to choose, dask would take a third of a second to import distributed.
        return self.run[[name for name in names if name in self.run]].compute(scheduler="sync")


def _needed(book: dict[str, Any], change: Change) -> set[str]:
    """Return the netting sets of a run's `book` that a change touches, or whose group it touches."""
    ids, heads = {each.id for each in change.new}, {change.terms[id].head for id in change.involved}
    found = {*change.involved, *(each["netting_set"] for each in book["trades"] if each["id"] in ids)}
    for terms in book.get("netting_sets", ()):
        firm = terms.get("firm")
        while firm and firm["parent"]:
            firm = firm["parent"]
        if firm and firm["name"] in heads:
            found.add(terms["id"])
    return found


def _agree(old: object, new: object) -> bool:
    """Compare two parts of recipes, but for the fields that only one version of simcal has."""
    if isinstance(old, dict) and isinstance(new, dict):
        shared = old.keys() & new.keys()
        return ("class" in old or old.keys() == new.keys()) and all(_agree(old[k], new[k]) for k in shared)
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_agree, old, new))
    return bool(old == new) or (isinstance(old, str) and new is None)  # a word that is no longer a default
