"""Day 0: each trade's value, and the gap between the calibrated model and the market."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from simcal.pricing.dynamics import Calibrated, Dynamics
from simcal.pricing.modelled import is_open
from simcal.pricing.snapshot import Snapshot, completed
from simcal.risk.exposure import Day0

if TYPE_CHECKING:
    from simcal.simulation.plan import Plan

_NODES, _MOST_PATHS = 2048, 2**22  # day 0 gets the inner paths of this many nodes, up to a limit


def value_day0(
    plan: Plan,
    surfaces: Mapping[str, np.ndarray],
    fitted: Mapping[str, Calibrated],
    worlds: Mapping[str, Dynamics],
) -> Day0:
    """`worlds` are the models that made the `surfaces`, where these are known."""
    pricing, grid, dynamics = plan.portfolio.pricing, plan.grid, {**worlds, **fitted}
    quoted = {name: completed(vols[None], grid, fitted.get(name))[0] for name, vols in surfaces.items()}
    implied = {name: fit.family.build(fit.params[0]).surface(grid)[None] for name, fit in fitted.items()}
    model, model_outside = plan.known_values(plan.ledgers, _snapshots(plan, quoted | implied, dynamics))
    market, outside = plan.known_values(plan.ledgers, _snapshots(plan, quoted, dynamics))
    opened = np.array([np.all(is_open(ledger)) for ledger in plan.ledgers])
    paths = min(_NODES * pricing.inner_paths, _MOST_PATHS)
    priced, error = np.where(opened, _simulated(plan, quoted, dynamics, paths), 0)
    true, true_error = np.where(opened, _simulated(plan, quoted, worlds if fitted else {}, paths // 4), 0)
    model, market = np.where(opened, priced, model[:, 0]), np.where(opened, true, market[:, 0])
    by_model = opened | (pricing.vanillas == "model")
    compared = np.where([name in fitted for name in plan.underlyings], plan.quantities, np.nan)
    return Day0(
        np.where(by_model, model, market) * plan.quantities,
        error * abs(plan.quantities),
        (model - market) * compared,
        np.hypot(error, true_error) * abs(compared),
        np.where(by_model[:, None], model_outside, outside),
    )


def _snapshots(
    plan: Plan, surfaces: Mapping[str, np.ndarray], dynamics: Mapping[str, Dynamics]
) -> dict[str, Snapshot]:
    spots = {name: np.array([market.spot]) for name, market in plan.markets.items()}
    return {
        name: Snapshot(
            0.0, range(1), spots[name], *plan.curves(name, 0.0), plan.grid, vols.copy, dynamics.get(name)
        )
        for name, vols in surfaces.items()
    }


def _simulated(
    plan: Plan, surfaces: Mapping[str, np.ndarray], dynamics: Mapping[str, Dynamics], paths: int
) -> np.ndarray:
    """Unit values and their standard errors, (2, trade). NaN for a trade that was not simulated."""
    found = np.full((2, len(plan.ledgers)), np.nan)
    for name, market in _snapshots(plan, surfaces, dynamics).items():
        if name in dynamics and (trades := plan.open_trades(name, market, plan.ledgers, key=0)):
            mean, variance, *_ = trades.inner.estimates(np.zeros(1, int), paths)
            found[:, list(trades.ledgers)] = mean[:, 0], np.sqrt(variance[:, 0])
    return found
