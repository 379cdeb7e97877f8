"""Dynamic initial margin on each default date, from that date's Greeks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from simcal.errors import InputError
from simcal.market.currencies import Currencies
from simcal.market.curves import Market
from simcal.pricing.valuer import MarketState
from simcal.risk import var_margin
from simcal.risk.simm import Sensitivity, Simm
from simcal.scenarios.scenario import Scenario
from simcal.simulation.greeks import Greeks
from simcal.trades.netting import VarMargin
from simcal.trades.portfolio import Portfolio
from simcal.trades.swaps import Legs


class Margins:
    """The netting sets that have initial margin. `reads` are the underlyings that each trade depends on."""

    def __init__(
        self,
        portfolio: Portfolio,
        markets: Mapping[str, Market],
        reads: Sequence[Collection[str]],
        fitted: bool,
        currencies: Currencies,
    ) -> None:
        self._currencies, currency = currencies, currencies.base
        self.simm_trades: set[int] = set()
        """The rows of the trades under SIMM."""
        self._markets, self._count = markets, len(portfolio.netting_sets)
        self.sets: list[tuple[int, Any, list[str]]] = []
        """Each one's position, terms and underlyings."""
        self._draws: dict[float, dict[str, np.ndarray]] = {}
        for i, (terms, members) in enumerate(zip(portfolio.netting_sets, portfolio.members, strict=True)):
            if terms.initial_margin is None:
                continue
            trades, whose = (
                [portfolio.trades[j] for j in members],
                f"the initial margin of netting set {terms.id!r}",
            )
            if isinstance(terms.initial_margin, Simm):
                self.simm_trades.update(members.tolist())
            elif any(each.model for each in currencies.values()) or any(
                isinstance(each, Legs) for each in trades
            ):
                raise InputError(
                    f"{whose} has no rate deltas, so it is refused with swaps or stochastic rates"
                )
            for trade in (each for each in trades if each.needs_model and not fitted):
                raise InputError(f"{whose} needs a calibrator, for the vega of trade {trade.id!r}")
            if isinstance(simm := terms.initial_margin, Simm) and currency not in (None, simm.currency):
                raise InputError(
                    f"{whose} is in {simm.currency}, and the book in {currency}: give Simm "
                    f"currency={currency!r}, and as `usd` the value of a US dollar in it"
                )
            read = {name for j in members for name in reads[j]}
            self.sets.append((i, terms, [name for name in markets if name in read]))

    def draw(self, scenario_to: Callable[[float], Scenario]) -> None:
        """Sample the moves that `VarMargin` needs, from the scenario whose one date is a margin period."""
        chosen = [
            (terms.margin_period, names)
            for _, terms, names in self.sets
            if isinstance(terms.initial_margin, VarMargin)
        ]
        for period in {period for period, _ in chosen}:
            names = sorted({name for each, names in chosen if each == period for name in names})
            self._draws[period] = var_margin.draws(scenario_to(period), names)

    def simm_rows(
        self, market: MarketState, greeks: Any, second_homes: Mapping[int, int]
    ) -> dict[int, list[Sensitivity]]:
        """By position, the sensitivities of each netting set under SIMM, from `Greeks` by home."""
        found: dict[int, list[Sensitivity]] = {}
        for i, terms, names in (each for each in self.sets if each[0] in second_homes):
            simm, rows = terms.initial_margin, found.setdefault(i, [])
            for product, home in (("Equity", i), ("RatesFX", second_homes[i])):
                for name in names:
                    nodes, own, at = (
                        market.underlyings[name],
                        self._markets[name],
                        list(self._markets).index(name),
                    )
                    delta, vega = nodes.spot * greeks.delta[:, at, home], greeks.vega[:, at, home]
                    pair = own.foreign and f"{own.foreign}{own.currency}"
                    rows += simm.sensitivities(name, delta, vega, nodes.grid.times, pair, product)
                for at, currency in enumerate(self._currencies):
                    bonds = functools.partial(_bonds, market, currency)
                    deltas = greeks.rate_delta[:, at, home]
                    rows += simm.rate_sensitivities(currency or simm.currency, deltas, bonds, product)
            found[i] = [row for row in rows if row.amount.any()]
        return found

    def _own(self, greeks: Greeks, name: str, position: int) -> list[np.ndarray]:
        return [each[:, list(self._markets).index(name), position] for each in greeks[:3]]  # type: ignore[index]

    def amounts(self, market: MarketState, greeks: Greeks, rows: Any) -> np.ndarray:
        """(received or posted, netting set, path), not discounted."""
        found, atm = np.zeros((2, self._count, len(market.paths))), {}
        for i, terms, names in self.sets:
            model, parts = terms.initial_margin, []
            if isinstance(model, Simm):
                found[0, i], found[1, i] = model.margin(rows[i])
                continue
            for name in names:
                nodes, (delta, gamma, vega) = market.underlyings[name], self._own(greeks, name, i)
                if name not in atm:
                    atm[name] = var_margin.atm_vols(nodes.surfaces(), nodes.grid)
                parts.append(
                    var_margin.loadings(nodes.spot, atm[name], delta, gamma, vega, terms.margin_period)
                )
            factors = np.vstack([self._draws[terms.margin_period][name] for name in names])
            found[:, i] = var_margin.margin(np.hstack(parts), factors, model.quantile)
        return found


def _bonds(market: MarketState, currency: str | None, years: np.ndarray) -> np.ndarray:
    return market.currencies[currency].discount(market.time + years)
