"""Which currency each trade and margin agreement is in, and the FX rates that a run needs for them."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from simcal.market.currencies import Currencies
from simcal.market.curves import Market
from simcal.state.market import MarketState
from simcal.trades.denomination import denominate
from simcal.trades.portfolio import Portfolio
from simcal.trades.trades import Trade


class Denominations:
    """Holds the currencies of a dated portfolio, whose trades are on `underlyings`."""

    def __init__(
        self,
        portfolio: Portfolio,
        underlyings: Sequence[tuple[str, ...]],
        markets: Mapping[str, Market],
        currencies: Currencies,
    ) -> None:
        self._currencies, self._markets = currencies, markets
        self.trades: list[str | None] = []
        """The currency of each trade, or None for the base currency."""
        self.settled_abroad: set[int] = set()
        """The rows of the FX forwards and options that settle in their foreign currency."""
        self.fixing_times: dict[str, list[np.ndarray]] = defaultdict(list)
        """By underlying: when the book needs its spot to convert a payment or to reinvest a dividend."""
        stated = [self._add(*each) for each in zip(portfolio.trades, underlyings, strict=True)]
        self.portfolio = dataclasses.replace(portfolio, trades=stated)
        """The portfolio with its trades as `denominate` restates them."""
        self._sets, self._margins = len(portfolio.netting_sets), defaultdict(list)
        for i, terms in enumerate(portfolio.netting_sets):
            asked = terms.collateral.currency if terms.collateral else None
            name = currencies.named(asked, f"the collateral of netting set {terms.id!r}")
            if name != currencies.base:
                self._margins[name].append(i)
                self._needs(name, np.empty(0))

    def _needs(self, currency: str | None, times: np.ndarray) -> None:
        for pair, _ in self._currencies[currency].route:
            self.fixing_times[pair].append(times)

    def _add(self, given: Trade, names: tuple[str, ...]) -> Trade:
        """Restate one trade, and note the FX rates and the fixings that its payments need."""
        currencies = self._currencies
        trade, currency, settled_abroad = denominate(given, names, self._markets, currencies)
        if settled_abroad:
            self.settled_abroad.add(len(self.trades))
        self.trades.append(None if currency == currencies.base else currency)
        if names and (times := trade.reinvestment_times(self._markets[names[0]])) is not None:
            self.fixing_times[names[0]].append(times)
        needs = trade.needs
        if self.trades[-1] or needs.quanto or needs.other_currencies or settled_abroad:
            payments = np.append(trade.payment_times, trade.premium_time)
            if needs.model:  # it may pay at any fixing
                payments = np.append(payments, trade.fixing_times + (trade.pay_time - trade.end))
            for each in (currency, *needs.other_currencies):
                self._needs(each, payments)
            for name in names:
                self._needs(currencies.of[name], payments if settled_abroad else np.empty(0))
        return trade

    def collateral_fx(self, market: MarketState) -> np.ndarray | None:
        """Return `Values.collateral_fx` on one date, or None if all collateral is in the base currency."""
        if not self._margins:
            return None
        found = np.ones((2, self._sets, len(market.paths)))
        for name, sets in self._margins.items():
            account = np.exp(market.currencies[name].log_account_at(np.array([market.time]))[0])
            found[0, sets] = market.fx(name)
            found[1, sets] = market.fx(name) * account * market.discount
        return found
