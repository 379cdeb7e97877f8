"""Each node's derivatives by the zero rates of each currency, at SIMM's tenors.

A zero rate's move fades linearly to its neighbours. Spots and dividend yields stay, so forwards move. Swaps
have exact derivatives. Any other trade is valued on curves that are all a little lower and higher, and the
difference is put at its remaining life. Where it needs a model, the slopes of `pricing.rho` move its value.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Collection
from typing import Any

import numpy as np

from simcal.market.curves import tenor_shares
from simcal.market.grid import Grid
from simcal.pricing.analytic.swaps import SwapBlock
from simcal.pricing.regression.contracts import ContractBlock, RateBlock
from simcal.pricing.valuer import MarketState
from simcal.risk.greeks import Changes, Valued, add_changes
from simcal.risk.simm import TENORS
from simcal.simulation.forks import around, forked_for, innermost
from simcal.simulation.plan import Plan
from simcal.state.snapshot import Factors

RATE_TENORS = tuple(TENORS.values())
_BUMP = 0.001  # well above the rounding of float32 values
_FITTING = threading.Lock()


def rate_deltas(plan: Plan, changes: Changes, rows: Collection[int]) -> np.ndarray:
    """(path, currency, home, tenor), in the base currency. Only the homes of the trades in `rows` count."""
    market, homes, tenors = changes.market, plan.bumps.homes, np.array(RATE_TENORS)
    totals = np.zeros((len(plan.currencies), plan.bumps.home_count, len(tenors), changes.shape[1]))
    by_currency, bumped = dict(zip(plan.currencies, totals, strict=True)), []
    for each in changes.blocks:
        if not any(row in rows for row in each.rows.tolist()):
            continue
        if isinstance(block := innermost(each.block), SwapBlock):
            block.add_rate_deltas(market, tenors, homes, by_currency)
        elif isinstance(block, ContractBlock):
            bumped.append(_open_to_rates(plan, changes, each, rows))
        else:
            bumped.append(each)
    shares = tenor_shares(plan.netting.ends - market.time, tenors) / (2 * _BUMP)
    for name, total in by_currency.items():
        blocks = [each for each in bumped if name in _currencies(plan, each.rows)]
        lower, higher = (
            changes.revalued(blocks, functools.partial(_shifted, plan, name, bump))
            for bump in (-_BUMP, _BUMP)
        )
        add_changes(total, homes, shares, higher, lower)
    return totals.transpose(3, 0, 1, 2)


def _open_to_rates(plan: Plan, changes: Changes, valued: Valued, rows: Collection[int]) -> Valued:
    """A stand-in for a block of contracts, in which the trades in `rows` can be valued on other curves."""
    with _FITTING:  # a run without SIMM leaves them until a block asks for rate deltas
        slopes = plan.fit_slopes("rate_delta", rows)
    fork = forked_for(valued.block, rows)
    opened = valued._replace(block=around(fork, RateBlock(innermost(fork), slopes)))
    changes.revalued([opened], lambda market, _: market)
    return opened


def _currencies(plan: Plan, rows: np.ndarray) -> set[Any]:
    """Those whose curves some trades may read."""
    known, names = plan.currencies, {name for row in rows.tolist() for name in plan.underlyings[row]}
    paid = {plan.denominations.trades[row] or known.base for row in rows.tolist()}
    return paid | {each for name in names for each in (known.of[name], *known.pairs.get(name, ()))}


def _shifted(plan: Plan, currency: str | None, bump: float, market: MarketState, _: Grid) -> MarketState:
    shift = Factors(market.time + np.array([0.0, 1.0]), np.array([[0.0], [-bump]]))
    return plan.source.rates.shifted(market, {currency: shift})
