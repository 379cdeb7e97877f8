"""Valuers that put another valuer's figures into another currency."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from simcal.pricing.valuer import Flow, MarketState, Valuer
from simcal.scenarios.timeline import SAME_TIME
from simcal.trades.trades import Trade


class InBaseCurrency:
    """`currencies` are those of all the portfolio's trades, with None for the base currency."""

    def __init__(self, valuer: Valuer, currencies: Sequence[str | None], today: MarketState) -> None:
        self.inner, self.positions, self.currencies = valuer, valuer.positions, currencies
        held = [currencies[row] for row in self.positions]
        self.rows = {name: self.positions[[each == name for each in held]] for name in set(held) - {None}}
        rates = {name: float(np.squeeze(today.fx(name))) for name in set(held)}
        factors = np.array([rates[name] for name in held])
        self.day0, self.day0_error = valuer.day0 * factors, valuer.day0_error * factors

    def block(self, paths: range) -> _InBaseBlock:
        return _InBaseBlock(self, self.inner.block(paths))


class _InBaseBlock:
    def __init__(self, valuer: InBaseCurrency, inner: Any) -> None:
        self._valuer, self.inner = valuer, inner

    @property
    def outside(self) -> np.ndarray | None:
        return getattr(self.inner, "outside", None)

    def step(self, market: MarketState, values: np.ndarray) -> list[Flow]:
        flows = self.inner.step(market, values)
        self._convert(market, values)
        return in_base(flows, self._valuer.currencies, market)

    def revalue(self, market: MarketState, values: np.ndarray) -> None:
        self.inner.revalue(market, values)
        self._convert(market, values)

    def _convert(self, market: MarketState, values: np.ndarray) -> None:
        for name, rows in self._valuer.rows.items():
            fx = market.fx(name)
            for row in rows.tolist():
                values[row] *= fx


def in_base(flows: list[Flow], currencies: Sequence[str | None], market: MarketState) -> list[Flow]:
    """Payments since the previous date, each at the FX rate of its own time."""
    rates = {}
    for name in {currencies[flow.trade] for flow in flows} - {None}:
        times = np.unique([flow.time for flow in flows if currencies[flow.trade] == name])
        rates[name] = dict(zip(times.tolist(), market.fx(name, times=times), strict=True))
    return [
        flow._replace(amount=flow.amount * rates[name][flow.time])
        if (name := currencies[flow.trade])
        else flow
        for flow in flows
    ]


class ForeignSettlement:
    """Forwards and options on the FX rate `pair` that pay payoff / spot, in its `foreign` currency.

    Until the expiry that is worth what the payoff is. `valuer_of` values trades that are settled as usual.
    """

    def __init__(
        self,
        trades: Sequence[Trade],
        pair: str,
        foreign: str | None,
        today: MarketState,
        valuer_of: Callable[[list[Trade]], Any],
    ) -> None:
        usual = [dataclasses.replace(each, payment_lag_days=0.0) for each in trades]
        self.inner, self.pair, self.foreign = valuer_of(usual), pair, foreign
        self.positions, self.day0_outside = self.inner.positions, self.inner.day0_outside
        self.trades = dict(zip(self.positions.tolist(), trades, strict=True))
        values = np.zeros((self.positions.max() + 1, 1))
        self.block(range(1)).revalue(today, values)
        self.day0, self.day0_error = values[self.positions, 0], self.inner.day0_error

    def block(self, paths: range) -> _ForeignBlock:
        return _ForeignBlock(self, self.inner.block(paths))


class _ForeignBlock:
    def __init__(self, valuer: ForeignSettlement, inner: Any) -> None:
        self._valuer, self.inner = valuer, inner
        self._owed: list[Flow] = []

    @property
    def outside(self) -> np.ndarray | None:
        return self.inner.outside

    def step(self, market: MarketState, values: np.ndarray) -> list[Flow]:
        if fixed := self.inner.step(market, values):
            spots = market.underlyings[self._valuer.pair].spots_at(np.array([flow.time for flow in fixed]))
            for (row, _, amount), spot in zip(fixed, spots, strict=True):
                self._owed.append(Flow(row, self._valuer.trades[row].pay_time, amount / spot))
        paid = [flow for flow in self._owed if flow.time <= market.time + SAME_TIME]
        self._owed = [flow for flow in self._owed if flow.time > market.time + SAME_TIME]
        self._convert(market, values)
        return paid

    def revalue(self, market: MarketState, values: np.ndarray) -> None:
        self.inner.revalue(market, values)
        self._convert(market, values)

    def _convert(self, market: MarketState, values: np.ndarray) -> None:
        spot, bond = (
            market.underlyings[self._valuer.pair].spot,
            market.currencies[self._valuer.foreign].discount,
        )
        for row, trade in self._valuer.trades.items():
            if trade.end > market.time + SAME_TIME:
                values[row] /= (
                    spot * bond(trade.end) / bond(trade.pay_time) if trade.payment_lag_days else spot
                )
        for row, time, amount in self._owed:
            values[row] = amount * bond(time)
