"""The netting sets that have initial margin, and the SIMM sensitivities of those under SIMM."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from simcal.errors import InputError
from simcal.market.currencies import Currencies
from simcal.pricing.valuer import MarketState
from simcal.risk.greeks import Bumps
from simcal.risk.margin.revaluation import MarginLadder
from simcal.risk.simm import Sensitivity, Simm
from simcal.trades.portfolio import Portfolio
from simcal.trades.swaps import Legs


class Margins:
    """`reads` are the underlyings that each trade depends on."""

    def __init__(
        self, portfolio: Portfolio, reads: Sequence[Collection[str]], fitted: bool, currencies: Currencies
    ) -> None:
        self._currencies, base = currencies, currencies.base
        self.sets: list[tuple[int, Any, list[str]]] = []
        """Each one's position, terms and underlyings."""
        self.simm_trades: set[int] = set()
        """The rows of the trades under SIMM."""
        self.stepped_trades: set[int] = set()
        """The rows of those under a `VarMargin`."""
        self.ladders: list[MarginLadder] = []
        """One for each margin period of a `VarMargin`, once they are drawn."""
        for i, (terms, members) in enumerate(zip(portfolio.netting_sets, portfolio.members, strict=True)):
            if (model := terms.initial_margin) is None:
                continue
            whose = f"the initial margin of netting set {terms.id!r}"
            for trade in (portfolio.trades[j] for j in members):
                if trade.needs_model and not fitted:
                    raise InputError(f"{whose} needs a calibrator, to value trade {trade.id!r} at other vols")
            if isinstance(model, Simm) and base not in (None, model.currency):
                raise InputError(
                    f"{whose} is in {model.currency}, and the book in {base}: give Simm "
                    f"currency={base!r}, and as `usd` the value of a US dollar in it"
                )
            (self.simm_trades if isinstance(model, Simm) else self.stepped_trades).update(members.tolist())
            read = {name for j in members for name in reads[j]}
            self.sets.append((i, terms, [name for name in currencies.of if name in read]))

    def draw(self, plan: Any) -> None:
        """Sample the moves that `VarMargin` needs."""
        by_period = defaultdict[float, list[int]](list)
        for i, terms, _ in self.sets:
            if not isinstance(terms.initial_margin, Simm):
                by_period[terms.margin_period].append(i)
                if plan.hosted:
                    _check_rate_models(plan, i)
        self.ladders = [MarginLadder(plan, *each) for each in by_period.items()]

    def simm_rows(self, market: MarketState, greeks: Any, bumps: Bumps) -> dict[int, list[Sensitivity]]:
        """By position, the sensitivities of each netting set under SIMM, from `Greeks` by home."""
        found, second_homes = dict[int, list[Sensitivity]](), bumps.second_homes
        for i, terms, names in (each for each in self.sets if each[0] in second_homes):
            simm, rows = terms.initial_margin, []
            for product, home in (("Equity", i), ("RatesFX", second_homes[i])):
                for name in names:
                    nodes, at = market.underlyings[name], list(self._currencies.of).index(name)
                    delta, vega = nodes.spot * greeks.delta[:, at, home], greeks.vega[:, at, home]
                    pair = "".join(map(str, self._currencies.pairs.get(name, ())))
                    rows += simm.sensitivities(name, delta, vega, bumps.vega_times, pair, product)
                for at, currency in enumerate(self._currencies):
                    deltas, bonds = (
                        greeks.rate_delta[:, at, home],
                        functools.partial(_bonds, market, currency),
                    )
                    rows += simm.rate_sensitivities(currency or simm.currency, deltas, bonds, product)
            found[i] = [row for row in rows if row.amount.any()]
        return found


def _check_rate_models(plan: Any, position: int) -> None:
    """A host's rates may move without a model, and the margin of its swaps would then miss that."""
    for trade in (plan.portfolio.trades[row] for row in plan.portfolio.members[position]):
        for name in (
            (trade.currency, getattr(trade, "foreign", trade.currency)) if isinstance(trade, Legs) else ()
        ):
            if plan.currencies[name or plan.currencies.base].model is None:
                raise InputError(
                    f"the VarMargin of swap {trade.id!r} must know how the host's rates move: give "
                    f"{name or 'the market'} a `rate_model`"
                )


def _bonds(market: MarketState, currency: str | None, years: np.ndarray) -> np.ndarray:
    return market.currencies[currency].discount(market.time + years)
