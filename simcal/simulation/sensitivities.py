"""CVA delta and vega, by central differences on common random numbers."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from simcal.errors import InputError, number
from simcal.market.curves import Curve
from simcal.models.base import Model
from simcal.risk.sums import added, mean_and_error, moments
from simcal.simulation.valuation import Valuation


class Sensitivities(NamedTuple):
    """Arrays are (underlying, netting set), discounted, and NaN for a netting set without a counterparty."""

    underlying: tuple[str, ...]
    netting_set: tuple[str, ...]
    delta: np.ndarray
    """Per unit of spot."""
    delta_error: np.ndarray
    vega: np.ndarray
    """Per unit of vol, so a vol point is a hundredth of it."""
    vega_error: np.ndarray


def cva_sensitivities(
    valuation: Valuation,
    paths: int,
    *,
    spot_bump: float = 0.01,
    vol_bump: float = 0.005,
    map: Callable[..., Iterable[Any]] = map,
) -> Sensitivities:
    """Bump each spot by a share of itself, and each scenario model's vol level, up and down.

    The vol level is the square root of the whole forward variance curve. Strikes, barriers and day 0's
    fixings stay. Regressions and blocks of paths go through `map`, which may be that of a thread pool.
    """
    number("spot_bump", spot_bump, 0, 0.5, above=True)
    number("vol_bump", vol_bump, 0, 0.5, above=True)
    scenario, sets = valuation.given, valuation.portfolio.netting_sets
    known = np.array([1.0 if terms.counterparty else np.nan for terms in sets])
    if np.isnan(known).all():
        raise InputError("CVA sensitivities need a netting set with a counterparty")

    def slope(down: Valuation, up: Valuation, width: float) -> np.ndarray:
        def change(block: range) -> np.ndarray:
            low, high = (each.valued(block, paths).tally.by_path("cva") for each in (down, up))
            return moments((high - low) / width, block, scenario.scrambles)

        totals = functools.reduce(added, map(change, valuation.blocks(paths)))
        return np.array(mean_and_error(totals, np.array([[0, paths]]))) * known

    found = []
    for name, market in scenario.markets.items():
        down, up = (_with_spot(valuation, name, market.spot * (1 + s * spot_bump)) for s in (-1, 1))
        delta = slope(down, up, 2 * spot_bump * market.spot)
        models = (scenario.models | {name: _shifted(scenario.models[name], s * vol_bump)} for s in (-1, 1))
        down, up = (
            Valuation(
                valuation.portfolio,
                scenario.varied(model=each),
                valuation.calibrator,
                map=map,
            )
            for each in models
        )
        found.append([*delta, *slope(down, up, 2 * vol_bump)])
    return Sensitivities(scenario.names, tuple(terms.id for terms in sets), *np.swapaxes(found, 0, 1))


def _with_spot(valuation: Valuation, name: str, spot: float) -> Valuation:
    """The trades' day-0 state and the regressions stay: a value is the same function of the spot."""
    bumped = copy.copy(valuation)
    markets = valuation.markets | {name: dataclasses.replace(valuation.markets[name], spot=spot)}
    bumped.given, bumped.prepared = valuation.given.varied(market=markets), valuation.prepared
    values = np.zeros((2, len(valuation.underlyings), 1))
    for plan, each in zip((valuation, bumped), values, strict=True):
        for grid, valuer in valuation.prepared.valuers:
            valuer.block(range(1)).revalue(plan.today(grid), each)
    bumped.day0 = valuation.day0._replace(value=valuation.day0.value + (values[1] - values[0])[:, 0])
    return bumped


def _shifted(model: Model, bump: float) -> Model:
    changes: dict[str, Any] = {}
    for name in {"v0", "theta", "xi"} & {field.name for field in dataclasses.fields(model)}:
        level = getattr(model, name)
        vols = np.sqrt(level.values if isinstance(level, Curve) else level) + bump
        if vols.min() < 0:
            raise InputError(f"vol_bump must be below the square root of {name}")
        changes[name] = Curve(level.times, vols**2) if isinstance(level, Curve) else float(vols**2)
    return dataclasses.replace(model, **changes)
