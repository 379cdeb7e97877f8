"""Valuers that put another valuer's figures into another currency."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from simcal.market.grid import Grid
from simcal.pricing.analytic.vanillas import VanillaBlock, VanillaValuer
from simcal.pricing.quanto import PaymentCurrencyView
from simcal.pricing.valuer import Flow, MoveRegressions, Revaluation, Sheet, Valuer, ValuerBlock, blank_sheet
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.market import MarketState
from simcal.trades.trades import Trade


class Converted:
    """A valuer as the run holds it: it sees the market through its `view`, and gives the base currency.

    Its pricers and vanillas read the fits on `grid`. `currencies` are those of all the portfolio's trades,
    with None for the base currency.
    """

    def __init__(
        self, valuer: Valuer, grid: Grid, currencies: Sequence[str | None], view: PaymentCurrencyView | None
    ) -> None:
        self.valuer, self.grid, self.currencies = valuer, grid, currencies
        self._view = view if view and (view.currency or view.abroad) else None
        held = [currencies[row] for row in valuer.positions]
        self.foreign_rows = {
            name: valuer.positions[[each == name for each in held]].tolist() for name in set(held) - {None}
        }

    def seen(self, market: MarketState) -> MarketState:
        return self._view(market) if self._view else market

    def block(self, paths: range) -> ConvertedBlock:
        return ConvertedBlock(self, self.valuer.block(paths))


class ConvertedBlock(ValuerBlock):
    def __init__(self, group: Converted, own: ValuerBlock) -> None:
        self._group, self._own = group, own
        self.grid, self.positions = group.grid, group.valuer.positions

    def step(self, market: MarketState, sheet: Sheet) -> list[Flow]:
        flows = self._own.step(self._group.seen(market), sheet)
        self._convert(market, sheet)
        return in_base(flows, self._group.currencies, market) if self._group.foreign_rows else flows

    def revalue(self, market: MarketState, sheet: Sheet, request: Revaluation) -> None:
        if request.move.rates:  # only then is the date's own market read
            request = request._replace(origin=self._group.seen(request.origin))
        self._own.revalue(self._group.seen(market), sheet, request)
        self._convert(market, sheet)

    def branch(self, chosen: np.ndarray, regressions: MoveRegressions) -> ConvertedBlock:
        return ConvertedBlock(self._group, self._own.branch(chosen, regressions))

    def add_rate_deltas(
        self,
        market: MarketState,
        tenors: np.ndarray,
        places: np.ndarray,
        totals: Mapping[str | None, np.ndarray],
    ) -> None:
        self._own.add_rate_deltas(market, tenors, places, totals)

    def write_vega_horizons(
        self, market: MarketState, request: Revaluation, horizons: np.ndarray, uncovered: np.ndarray
    ) -> None:
        self._own.write_vega_horizons(self._group.seen(market), request, horizons, uncovered)

    def _convert(self, market: MarketState, sheet: Sheet) -> None:
        for name, rows in self._group.foreign_rows.items():
            fx = market.fx(name)
            for row in rows:
                sheet.values[row] *= fx


def in_base(flows: list[Flow], currencies: Sequence[str | None], market: MarketState) -> list[Flow]:
    """Convert the payments since the previous date, each at the FX rate of its own time."""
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
    """This values forwards, options and digitals on an FX `pair` that settle in its `foreign` currency.

    Each pays the payoff of its `in_domestic_currency` twin / spot, and until the expiry is worth as much.
    `valuer_of` values trades that are settled as usual.
    """

    def __init__(
        self,
        trades: Sequence[Trade],
        pair: str,
        foreign: str | None,
        today: MarketState,
        valuer_of: Callable[[list[Trade]], VanillaValuer],
    ) -> None:
        usual = [dataclasses.replace(each.in_domestic_currency(), payment_lag_days=0.0) for each in trades]
        self.usual, self.pair, self.foreign = valuer_of(usual), pair, foreign
        self.positions, self.day0_outside = self.usual.positions, self.usual.day0_outside
        self.trades = dict(zip(self.positions.tolist(), trades, strict=True))
        sheet = blank_sheet(self.positions)
        self.block(range(1)).step(today, sheet)
        self.day0 = sheet.values[self.positions, 0]

    def block(self, paths: range) -> _ForeignBlock:
        return _ForeignBlock(self, self.usual.block(paths), [])


class _ForeignBlock(ValuerBlock):
    def __init__(self, valuer: ForeignSettlement, usual: VanillaBlock, owed: list[Flow]) -> None:
        self._valuer, self._usual, self._owed = valuer, usual, owed

    def branch(self, chosen: np.ndarray, regressions: MoveRegressions) -> _ForeignBlock:
        return _ForeignBlock(self._valuer, self._usual.branch(chosen, regressions), list(self._owed))

    def step(self, market: MarketState, sheet: Sheet) -> list[Flow]:
        if fixed := self._usual.step(market, sheet):
            spots = market.underlyings[self._valuer.pair].spots_at(np.array([flow.time for flow in fixed]))
            for (row, _, amount), spot in zip(fixed, spots, strict=True):
                self._owed.append(Flow(row, self._valuer.trades[row].pay_time, amount / spot))
        paid = [flow for flow in self._owed if flow.time <= market.time + SAME_TIME]
        self._owed = [flow for flow in self._owed if flow.time > market.time + SAME_TIME]
        self._convert(market, sheet.values)
        return paid

    def revalue(self, market: MarketState, sheet: Sheet, request: Revaluation) -> None:
        self._usual.revalue(market, sheet, request)
        self._convert(market, sheet.values)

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
