"""Each node's derivatives by the zero rates of each currency, at SIMM's tenors.

A zero rate's move fades linearly to its neighbours. Spots and dividend yields stay, so forwards move. Swaps
have exact derivatives. Any other trade is valued on curves that are all a little lower and higher, and the
difference is put at its remaining life. For a trade that needs a model, `pricing.rho` gives the model's part.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Collection, Iterator

import numpy as np

from simcal.market.curves import tenor_shares
from simcal.pricing.contracts import ContractBlock, RateBlock
from simcal.pricing.swaps import SwapBlock
from simcal.risk.simm import TENORS
from simcal.simulation.forks import around, forked_for, innermost
from simcal.simulation.greeks import Changes, Valued, add_changes
from simcal.simulation.plan import Plan
from simcal.simulation.rate_regressions import currencies_of, fit_rate_regressions, with_rates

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
        else:
            bumped.append(each)
    with _FITTING:  # a run without SIMM leaves them until a block asks
        fit_rate_regressions(plan, rows, lambda task, items: [task(plan, each) for each in items])
    shares = tenor_shares(plan.netting.ends - market.time, tenors) / (2 * _BUMP)
    for name, total in by_currency.items():
        blocks = [each for each in bumped if name in currencies_of(plan, each.rows.tolist())]
        lower, higher = _on_bumped_curves(plan, changes, blocks, rows, name)
        add_changes(total, homes, shares, higher, lower)
    return totals.transpose(3, 0, 1, 2)


def _on_bumped_curves(
    plan: Plan, changes: Changes, blocks: list[Valued], rows: Collection[int], currency: str | None
) -> Iterator[np.ndarray]:
    """The values with one currency's rates lower, and then higher."""
    slopes = {row: each.get(currency, {}) for row, each in plan.rate_regressions.copy().items()}
    contracts = [each for each in blocks if isinstance(innermost(each.block), ContractBlock)]
    others = [each for each in blocks if not isinstance(innermost(each.block), ContractBlock)]
    readers = [RateBlock(innermost(forked_for(each.block, rows)), slopes) for each in contracts]
    contracts = [
        each._replace(block=around(each.block, new)) for each, new in zip(contracts, readers, strict=True)
    ]
    if contracts:
        changes.revalued(contracts, lambda market, _: market)
    for bump in (-_BUMP, _BUMP):
        for each in readers:
            each.bump = bump
        yield changes.revalued(others + contracts, functools.partial(with_rates, plan, currency, bump))
