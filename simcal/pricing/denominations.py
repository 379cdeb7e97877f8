"""Which currency each trade and margin agreement is in, and the FX rates that a run needs for them."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from simcal.errors import InputError
from simcal.market.currencies import Currencies
from simcal.market.curves import Market
from simcal.pricing.valuer import MarketState
from simcal.trades.barriers import Touch
from simcal.trades.portfolio import Portfolio
from simcal.trades.swaps import CrossCurrencySwap, Legs, TotalReturnSwap
from simcal.trades.trades import Contract, Trade
from simcal.trades.vanillas import Digital, European, Forward, Pricer, VarianceSwap

_PAY_UNITS = Digital, Touch, Contract, VarianceSwap  # and not differences of prices


class Denominations:
    """Of a dated portfolio, whose trades are on `underlyings`."""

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
        """Here a swap always names its currency, and any other trade only if it is a quanto."""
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

    def _add(self, trade: Trade, names: tuple[str, ...]) -> Trade:
        currencies, who = self._currencies, f"trade {trade.id!r}"
        homes = {currencies.of[name] for name in names}
        currency = currencies.named(trade.currency or (next(iter(homes)) if len(homes) == 1 else None), who)
        self.trades.append(None if currency == currencies.base else currency)
        abroad, others = bool(homes - {currency}), homes - {currency}
        if isinstance(trade, CrossCurrencySwap):
            if currencies.named(trade.foreign, f"the foreign leg of {who}") == currency:
                raise InputError(f"both legs of {who} are in {currency}")
            others = {trade.foreign}
        for each in ({currency} | others) - currencies.with_curves:
            if isinstance(trade, Legs) or currency != currencies.base or abroad:
                raise InputError(
                    f"{who} needs the curve of {each or 'its currency'}, and no market gives it: "
                    "state it as a `rate`, or as the `dividend` of its FX rate"
                )
        if isinstance(trade, TotalReturnSwap):
            dates = np.array([time for time, _ in self._markets[names[0]].cash_dividends])
            self.fixing_times[names[0]].append(dates[dates <= trade.end])
        if abroad and isinstance(trade, TotalReturnSwap | Pricer):
            raise InputError(f"{who} must be in its underlying's currency, {currencies.of[names[0]]}")
        if abroad and not trade.basket and currencies.pairs.get(names[0], [None])[0] == currency:
            if isinstance(trade, Forward | European) and trade.needs_model:  # it has expired, and is not paid
                fixing = trade.past_fixings[-1] if trade.past_fixings else self._markets[names[0]].spot
                trade = dataclasses.replace(trade, quantity=trade.quantity / fixing)
            elif isinstance(trade, Forward | European):
                abroad = False
                self.settled_abroad.add(len(self.trades) - 1)
            elif not isinstance(trade, _PAY_UNITS):
                raise InputError(
                    f"{who} is on {names[0]}, and only forwards and Europeans settle in {currency}: "
                    f"book it in {currencies.of[names[0]]}, or write a Contract"
                )
        if getattr(trade, "composite", False):
            if not abroad or len(names) > 1 or names[0] in currencies.pairs:
                raise InputError(
                    f"{who} is a composite, so it needs one share that is not priced in {currency}"
                )
            if currencies[currency].model or currencies[currencies.of[names[0]]].model:
                raise InputError(
                    f"{who} is a composite, which is not valued with a rate model in either currency"
                )
            route = currencies.route(currencies.of[names[0]], currency)
            past = [(level, *[1.0] * len(route)) for level in trade.past_fixings]
            changes: dict[str, Any] = {"composite": tuple(route.values()), "past_fixings": past}
            trade = dataclasses.replace(trade, underlying=(*names, *route), **changes)
        if others or self.trades[-1]:
            payments = trade.payment_times if isinstance(trade, Legs) else [trade.pay_time]
            if trade.needs_model:  # it may pay at any fixing
                payments = np.append(payments, trade.fixing_times + (trade.pay_time - trade.end))
            payments = np.append(payments, trade.premium_time)
            for each in (currency, *others):
                self._needs(each, payments if each == currency or not abroad else np.empty(0))
        wanted = currency if abroad or isinstance(trade, Legs) else None
        return trade if trade.currency == wanted else dataclasses.replace(trade, currency=wanted)

    def collateral_fx(self, market: MarketState) -> np.ndarray | None:
        """`Values.collateral_fx`."""
        if not self._margins:
            return None
        found = np.ones((2, self._sets, len(market.paths)))
        for name, sets in self._margins.items():
            account = np.exp(market.currencies[name].log_account_at(np.array([market.time]))[0])
            found[0, sets] = market.fx(name)
            found[1, sets] = market.fx(name) * account * market.discount
        return found
