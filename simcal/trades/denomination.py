"""The rules for the currency that a trade pays in: quantos, composites and FX trades that settle abroad."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from simcal.errors import InputError
from simcal.market.currencies import Currencies
from simcal.market.curves import Market, day0_of
from simcal.trades.trades import Trade


class Denominated(NamedTuple):
    """A trade as a run values it."""

    trade: Trade
    """Here a swap always names its currency, and any other trade only if it is a quanto."""
    currency: str | None
    settled_abroad: bool
    """It is on an FX rate, and a formula values what it pays in that rate's foreign currency."""


def payment_currency(trade: Trade, markets: Mapping[str, Market], base: str | None) -> str | None:
    """Return the currency that a trade names, or else the one that its underlyings share, or else `base`."""
    names = (trade.underlyings or markets) if trade.on_underlying else ()
    priced_in = {markets[name].currency or base for name in names if name in markets}
    return trade.currency or (priced_in.pop() if len(priced_in) == 1 else base)


def denominate(
    trade: Trade, names: tuple[str, ...], markets: Mapping[str, Market], currencies: Currencies
) -> Denominated:
    """Find the currency of a dated trade on the underlyings `names`, and refuse what cannot be valued."""
    who, needs, priced_in = f"trade {trade.id!r}", trade.needs, {currencies.of[name] for name in names}
    currency = currencies.named(payment_currency(trade, markets, currencies.base), who)
    quanto, settled_abroad = bool(priced_in - {currency}), False
    for each in needs.other_currencies:
        if currencies.named(each, f"the foreign leg of {who}") == currency:
            raise InputError(f"both legs of {who} are in {currency}")
    if needs.bonds or quanto or currency != currencies.base:
        for each in {currency, *priced_in, *needs.other_currencies} - currencies.with_curves:
            raise InputError(
                f"{who} needs the curve of {each or 'its currency'}, and no market gives it: "
                "state it as a `rate`, or as the `dividend` of its FX rate"
            )
    if quanto and not trade.may_be_quanto:
        raise InputError(f"{who} must be in its underlying's currency, {currencies.of[names[0]]}")
    if quanto:
        trade = trade.as_quanto(markets[names[0]], day0_of(markets))
    if quanto and not trade.basket and currencies.pairs.get(names[0], [None])[0] == currency:
        if trade.in_foreign_currency == "refused":
            raise InputError(
                f"{who} is on {names[0]}, and only forwards and Europeans settle in {currency}: "
                f"book it in {currencies.of[names[0]]}, or write a Contract"
            )
        if trade.in_foreign_currency == "converted" and needs.model:  # it has expired, and is not paid
            fixing = trade.past_fixings[-1] if trade.past_fixings else markets[names[0]].spot
            trade = dataclasses.replace(trade, quantity=trade.quantity / fixing)
        elif trade.in_foreign_currency == "converted" or needs.formula == "digital":
            quanto, settled_abroad = False, True
    if needs.model:
        trade = trade.with_ex_dates([time for name in names for time, _ in markets[name].cash_dividends])
    if trade.composite:
        if not quanto or len(names) > 1 or names[0] in currencies.pairs:
            raise InputError(f"{who} is a composite, so it needs one share that is not priced in {currency}")
        route = currencies.route(currencies.of[names[0]], currency)
        past = [(level, *[1.0] * len(route)) for level in trade.past_fixings]
        changes: dict[str, Any] = {"composite": tuple(route.values()), "past_fixings": past}
        trade = dataclasses.replace(trade, underlying=(*names, *route), **changes)
    if trade.currency != (named := currency if quanto or needs.bonds else None):
        trade = dataclasses.replace(trade, currency=named)
    return Denominated(trade, currency, settled_abroad)
