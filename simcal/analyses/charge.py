"""What a change of a netting set costs in value adjustments: upfront, a year, and as a running spread."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import xarray as xr

from simcal.analyses.change import Change
from simcal.market.curves import Market
from simcal.scenarios.scenario import Scenario
from simcal.simulation.results import error_of
from simcal.trades.netting import NettingSet
from simcal.trades.trades import Trade

SIGNS = {"cva": 1.0, "dva": -1.0, "fva": 1.0, "mva": 1.0, "colva": 1.0, "kva": 1.0}
"""How each adjustment counts in a charge."""
_STEPS = 2000  # of the annuity's midpoint rule, which leave it exact to 1e-6 over 50 years


def charges(change: Change, scenario: Scenario, moves: xr.Dataset) -> xr.Dataset:
    """Return the charge by netting set, from the `moves` of the adjustments and of their `xva_noise`.

    An adjustment without inputs counts as 0.
    """
    names = [name for name in SIGNS if name in moves]
    adjustments, noise = moves[names].to_dataarray("adjustment"), moves["xva_noise"].sel(adjustment=names)
    signs = adjustments.notnull() * xr.DataArray([SIGNS[name] for name in names], {"adjustment": names})
    annuities, notionals = np.array([_running_terms(change, id, scenario) for id in change.shown]).T
    found = xr.Dataset({"charge": (signs * adjustments).sum("adjustment")})
    found["charge_error"] = error_of((signs * noise).sum("adjustment", skipna=False))
    found["running_charge"] = found["charge"] / annuities
    found["notional"] = "netting_set", notionals
    found["running_spread"] = found["running_charge"] / found["notional"]
    for name in names:
        own = error_of(noise.sel(adjustment=name, drop=True))
        found[f"{name}_change_error"] = own.where(moves[name].notnull())
    return found


def last_payment(trades: Sequence[Trade], terms: NettingSet, scenario: Scenario) -> float:
    """Return when the last of some trades pays, or else is settled on its netting set's break date."""
    dated = (each.dated(scenario.date) for each in trades)
    end = max((max(each.pay_time, each.premium_time) for each in dated), default=0.0)
    return min(end, terms.break_time(scenario.date))


def _running_terms(change: Change, id: str, scenario: Scenario) -> tuple[float, float]:
    """Return the annuity and the notional of a set's new trades, or else its unwound ones, or else of all."""
    new, gone = ([each for each in trades if each.netting_set == id] for trades in (change.new, change.gone))
    trades, terms = new or gone or change.new or change.gone, change.terms[id]
    market = Market(rate=scenario.currencies[scenario.currencies.base].rate, date=scenario.date)
    years = last_payment(trades, terms, scenario)
    times = (np.arange(_STEPS) + 0.5) * years / _STEPS
    survival = terms.counterparty.on(market).survival(times) if terms.counterparty else 1.0
    annuity = years * np.mean(market.discount(times) * survival)
    return annuity, sum(_notional(each.dated(scenario.date), scenario) for each in trades) or math.nan


def _notional(trade: Trade, scenario: Scenario) -> float:
    """Return a trade's size in the base currency: its quantity, at today's spot if that counts units."""
    risk, currencies = trade.risk, scenario.currencies
    name = (trade.underlyings or scenario.names)[0]
    currency = currencies.of[name] if trade.on_underlying else currencies.base
    if risk.in_units:
        size = risk.size * scenario.markets[name].spot
    else:
        size, currency = (math.nan if math.isnan(risk.size) else trade.quantity), trade.currency or currency
    route = currencies[currency].route
    return abs(size) * math.prod(scenario.markets[pair].spot ** power for pair, power in route)
