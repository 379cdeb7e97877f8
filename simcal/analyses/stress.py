"""Stresses: the same book and the same random numbers in a market that has moved."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from simcal.analyses.paired import outcome, path_mean
from simcal.calibration.protocol import Calibrator
from simcal.errors import InputError, number, one_of
from simcal.market.curves import Curve, Market
from simcal.models.parameters import with_vol_shift
from simcal.scenarios.scenario import Scenario
from simcal.simulation.executor import Progress
from simcal.simulation.simulated import ScenarioJob
from simcal.trades.netting import Credit
from simcal.trades.portfolio import Portfolio
from simcal.trades.roll import struck, watching_from_tomorrow

BASE = "base"
Shift = float | Mapping[str, float]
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
    """A move of today's market. Each shift is one number, or a mapping that names what it applies to.

    By underlying: `spot` is a share, `vol` is added to the root of the scenario model's forward variance, and
    `skew` to its `rho`. By currency, `rates` is added to the curve. By netting set, `credit` is added to the
    counterparty's spread. `correlation` is added to that of each pair of underlyings.
    """

    spot: Shift = 0.0
    vol: Shift = 0.0
    skew: Shift = 0.0
    rates: Shift = 0.0
    credit: Shift = 0.0
    correlation: float = 0.0

    def __post_init__(self) -> None:
        for name, (hint, low, high) in _LIMITS.items():
            given = getattr(self, name)
            for each in given.values() if isinstance(given, Mapping) and name != "correlation" else [given]:
                number(f"{name} ({hint})", each, low, high)

    def _by_name(self, field: str, names: Any) -> dict[Any, float]:
        if not isinstance(given := getattr(self, field), Mapping):
            return dict.fromkeys(names, given)
        return dict.fromkeys(names, 0.0) | {
            one_of(f"each name in {field}", n, names): x for n, x in given.items()
        }

    def scenario(self, base: Scenario) -> Scenario:
        """Anchored smiles move with the spot, and by as much as the model's do."""
        spots, vols, skews = (self._by_name(field, base.names) for field in ("spot", "vol", "skew"))
        rates, models, markets = self._by_name("rates", list(base.currencies)), dict[str, Any](), {}
        for name, market in base.markets.items():
            models[name] = with_vol_shift(base.models[name], vols[name]) if vols[name] else base.models[name]
            if skews[name]:
                if not hasattr(models[name], "rho"):
                    raise InputError(f"skew is added to rho, which the model of {name} lacks")
                models[name] = replace(models[name], rho=models[name].rho + skews[name])
            changes = _shifted(market, "rate", rates[base.currencies.of[name]])
            changes |= _shifted(market, "dividend", rates[market.foreign] if market.foreign else 0)
            markets[name] = replace(market, spot=market.spot * (1 + spots[name]), **changes)
        return base.varied(model=models, market=markets, **self._correlations(base))

    def _correlations(self, base: Scenario) -> dict[str, Any]:
        if not self.correlation or len(base.names) == 1:
            return {}
        key = "driver_correlation" if base.correlation is None else "correlation"
        moved = np.asarray(base.return_correlation) + self.correlation * (1 - np.eye(len(base.names)))
        return {key: moved, "vol_correlation": base.vol_correlation}

    def portfolio(self, base: Portfolio, scenario: Scenario, stressed: Scenario) -> Portfolio:
        """With day 0's fixings taken from the unstressed `scenario`, so that no contract is struck again."""
        spreads = self._by_name("credit", [each.id for each in base.netting_sets])
        sets = [
            replace(each, counterparty=_widened(each.counterparty, spreads[each.id]))
            for each in base.netting_sets
        ]
        trades = [struck(trade, scenario.markets, scenario.currencies) for trade in base.trades]
        trades = [watching_from_tomorrow(trade, scenario.markets, stressed.markets) for trade in trades]
        return replace(base, trades=trades, netting_sets=sets)


def _shifted(market: Market, name: str, shift: float) -> dict[str, Any]:
    return {name: _plus(market.curve(name), shift)} if shift else {}


def _plus(curve: Curve, shift: float) -> Curve:
    return Curve(curve.times, np.add(curve.values, shift))


def _widened(credit: Credit | None, spread: float) -> Credit | None:
    if credit is None or not spread or credit.recovery == 1:
        return credit
    if credit.cds is not None:
        return replace(credit, cds={maturity: quote + spread for maturity, quote in credit.cds})
    return replace(credit, hazard=_plus(credit.curve, spread / (1 - credit.recovery)))


def stress(
    scenario: Scenario,
    paths: int,
    stresses: Mapping[str, Stress],
    *,
    portfolio: Portfolio,
    calibrator: Calibrator | None = None,
    progress: Callable[[str], Progress] | None = None,
) -> xr.Dataset:
    """A table along `stress`, with "base" first, and `netting_set`.

    It has the day-0 `value`, `cva`, `dva`, `fva`, `mva` and `peak_pfe`, and `cva_change` from the base with
    its standard error on the same paths. A marked trade keeps the gap to its mark, and so its value moves.
    """
    named = isinstance(stresses, Mapping) and all(isinstance(each, Stress) for each in stresses.values())
    if not named or not stresses or BASE in stresses:
        raise InputError(
            f"stresses must map names other than {BASE!r} to stresses, as {{'crash': sc.Stress(spot=-0.3)}}"
        )
    if not isinstance(portfolio, Portfolio):
        raise InputError(f"portfolio must be a Portfolio, not {portfolio!r}")
    jobs = {BASE: ScenarioJob(scenario, paths, calibrator, portfolio)}
    for name, each in stresses.items():
        try:
            moved = each.scenario(scenario)
            jobs[name] = ScenarioJob(moved, paths, calibrator, each.portfolio(portfolio, scenario, moved))
        except InputError as error:
            raise InputError(f"stress {name!r}: {error}") from None
    rows, gaps, base = [], None, None
    for name in list(jobs):
        job = jobs.pop(name)
        job.plan.held_gaps = gaps
        found = outcome(job, progress(name) if progress else None)
        gaps, base = job.plan.day0.mark_gap if base is None else gaps, base or found
        row = found.exposure[["cva", "dva", "fva", "mva", "peak_pfe"]]
        values = [job.plan.day0.value[members].sum() for members in job.plan.portfolio.members]
        errors = path_mean(found.by_path - base.by_path, scenario.scrambles)[1]
        change = row["cva"] - base.exposure["cva"]
        rows.append(
            row.assign(value=("netting_set", values), cva_change=change, cva_change_error=0 * change + errors)
        )
    table = xr.concat(rows, pd.Index([BASE, *stresses], name="stress", dtype=object), data_vars="all")
    return table.assign_attrs(paths=paths)
