"""The [real_world] of a scenario file: the paths that PFE, margin and value at risk are taken from."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import simcal
from simcal.errors import InputError, one_of
from simcal.formats.faults import at
from simcal.formats.scenario import schema
from simcal.formats.scenario.values import date_of, file_in, level
from simcal.market.curves import Market
from simcal.models.base import Model
from simcal.models.historical.model import FEWEST_STEPS, Historical
from simcal.scenarios.scenario import Scenario

if TYPE_CHECKING:
    pass

_SOURCES = ("history", "closes", "model")


def is_asked(top: schema.ScenarioSection) -> bool:
    """Tell whether the file has a real world."""
    return any(each.real_world for each in (top, *top.underlyings.values()))


def keys_of(top: schema.ScenarioSection, name: str) -> dict[str, Any]:
    """Return an underlying's keys: its own, and else those at the top."""
    shared, own = (
        section.real_world.model_dump(exclude_none=True) if section and section.real_world else {}
        for section in (top, top.underlyings.get(name))
    )
    if own.keys() & _SOURCES:  # a file of its own has a layout of its own
        shared = {key: shared[key] for key in shared.keys() & {"drift", "period"}}
    return shared | own


def has_history(top: schema.ScenarioSection, name: str) -> bool:
    """Tell whether an underlying's real world is a `Historical`."""
    return bool(keys_of(top, name).keys() & _SOURCES)


def reading_options(top: schema.ScenarioSection, name: str, folder: Path) -> dict[str, Any]:
    """Return the keywords of `read_history` for an underlying."""
    keys = keys_of(top, name)
    options = {
        key: keys[key] for key in keys.keys() & {*schema.ConventionsSection.model_fields, "underlying"}
    }
    if keys.get("closes"):
        options["closes"] = file_in(folder, keys["closes"])
    if paid := keys.get("cash_dividends"):
        options["cash_dividends"] = {date_of(day): amount for day, amount in paid.items()}
    return ({"underlying": name} if top.underlyings or top.underlying else {}) | options


def splits_of(top: schema.ScenarioSection, name: str) -> dict[Any, float]:
    """Return an underlying's splits by date."""
    return {date_of(day): ratio for day, ratio in keys_of(top, name).get("splits", {}).items()}


def historical_models(top: schema.ScenarioSection, names: Collection[str], folder: Path) -> dict[str, Model]:
    """Load or fit a model for each of these underlyings."""
    keys = {name: keys_of(top, name) for name in names}
    with at("real_world"):
        for name in (name for name in names if not has_history(top, name)):
            raise InputError(f"{name} needs a `history`, `closes` or a saved `model`, as the others have")
        if any("model" in each for each in keys.values()):
            return {name: _loaded(name, each, folder) for name, each in keys.items()}
        histories = {}
        for name, each in keys.items():
            options = reading_options(top, name, folder)
            path = file_in(folder, each["history"]) if "history" in each else options.pop("closes")
            histories[name] = simcal.read_history(path, **options)
        if len(periods := {each.get("period") for each in keys.values()}) > 1:
            raise InputError("all underlyings replay the same days, so give one `period`, at the top")
        return dict(
            Historical.fit(
                histories,
                period=periods.pop(),
                borrow={name: each["borrow"] for name, each in keys.items() if "borrow" in each},
                splits={name: splits_of(top, name) for name in names},
            )
        )


def _loaded(name: str, keys: Mapping[str, Any], folder: Path) -> Model:
    if "model" not in keys or keys.keys() - {"model", "drift", "underlying"}:
        raise InputError(f"a saved `model` is already fitted: give {name} that and at most a `drift`")
    saved = Historical.load(file_in(folder, keys["model"]))
    if isinstance(saved, Historical):
        return saved
    wanted = next(iter(saved)) if len(saved) == 1 else keys.get("underlying", name)
    return saved[one_of(f"the underlying in {keys['model']}", wanted, saved)]


def with_drifts(
    top: schema.ScenarioSection, markets: Mapping[str, Market], folder: Path
) -> dict[str, Market]:
    """Return the markets with their real-world drifts."""
    found = dict(markets)
    for name, market in markets.items():
        if "drift" in (keys := keys_of(top, name)):
            with at("real_world.drift"):
                found[name] = dataclasses.replace(market, drift=level(keys["drift"], folder, market.date))
    return found


def real_scenario(top: schema.ScenarioSection, neutral: Scenario, folder: Path) -> Scenario:
    """Return the real world that goes with a risk-neutral scenario. History brings its own correlations."""
    changes: dict[str, Any] = {"market": with_drifts(top, neutral.markets, folder)}
    if any(has_history(top, name) for name in neutral.names):
        pairs = (neutral.rate_correlation or {}).items()
        changes["model"] = historical_models(top, neutral.names, folder)
        changes["rate_correlation"] = {pair: x for pair, x in pairs if not {*pair} & {*neutral.names}} or None
        changes["steps_per_year"] = max(neutral.steps_per_year, FEWEST_STEPS)
    with at("real_world"):
        return neutral.varied(**changes)
