"""The currencies that a set of markets names: the curve of each, and the FX rates that lead to the base."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from simcal.errors import InputError
from simcal.market.curves import Curve, Market
from simcal.market.rates import HullWhite

_SAME_RATE = 1e-9


class Currency(NamedTuple):
    name: str | None
    """None where no market names one."""
    rate: Curve
    model: HullWhite | None
    route: tuple[tuple[str, int], ...]
    """FX underlyings and their powers, 1 or -1. The product is the price of one unit in the base currency."""


class Currencies(dict[str | None, Currency]):
    """By name, with the `base` first. It is the first market's currency, unless it is given.

    A market without a currency is in the base currency. Markets that share a currency must agree on its curve
    up to `horizon`, and any one of them may bring its rate model.
    """

    def __init__(self, markets: Mapping[str, Market], base: str | None = None, horizon: float = 60.0) -> None:
        named = [market.currency for market in markets.values() if market.currency]
        self.base = base = base or next(iter(named), None)
        self.of = {name: market.currency or base for name, market in markets.items()}
        """The currency of each underlying."""
        self.pairs = {name: (m.foreign, m.currency) for name, m in markets.items() if m.foreign}
        """The foreign and the domestic currency of each FX underlying."""
        self.with_curves = {self.of[name] for name, market in markets.items() if market.has_rate}
        """Those whose curve some market gives. That of the others is 0."""
        self.with_curves |= {m.foreign for m in markets.values() if m.foreign and m.has_dividend}
        stated: dict[str | None, list[tuple[str, Curve, Any]]] = {}
        for name, market in markets.items():
            stated.setdefault(self.of[name], []).append((name, market.curve("rate"), market.rate_model))
            if market.foreign:
                theirs = name, market.curve("dividend"), market.foreign_rate_model
                stated.setdefault(market.foreign, []).append(theirs)
        if base not in stated:
            raise InputError(f"the base currency {base} has no curve: no market is in it, or is its FX rate")
        routes = self._routes()
        for currency in stated.keys() - routes.keys():
            raise InputError(
                f"{currency}, which {stated[currency][0][0]} names, has no FX rate to the base, {base}: "
                f"add an underlying whose market has currency={base!r} and foreign={currency!r}"
            )
        for currency, route in routes.items():
            self[currency] = Currency(currency, *_agreed(currency, stated[currency], horizon), route)

    def _routes(self) -> dict[str | None, tuple[tuple[str, int], ...]]:
        """Find each currency's `route`, by following the FX rates outwards from the base currency."""
        routes: dict[str | None, tuple[tuple[str, int], ...]] = {self.base: ()}
        left = dict(self.pairs)
        while name := next((name for name, pair in left.items() if routes.keys() & pair), None):
            foreign, domestic = left.pop(name)
            if foreign in routes and domestic in routes:
                raise InputError(
                    f"{name} is a cross that the other FX rates already fix: leave it out, or one of them"
                )
            new, known, power = (foreign, domestic, 1) if domestic in routes else (domestic, foreign, -1)
            routes[new] = (*routes[known], (name, power))
        return routes

    def route(self, currency: str | None, into: str | None) -> dict[str, int]:
        """Return the FX underlyings, with powers, whose product is the price of `currency` in `into`."""
        powers = Counter(dict(self[currency].route))
        powers.subtract(dict(self[into].route))
        return {name: power for name, power in powers.items() if power}

    def named(self, name: str | None, user: str) -> str | None:
        """Look up the currency that `user` asks for, and refuse an unknown one. None means the base."""
        if name is not None and name not in self:
            known = f"the markets have {', '.join(map(str, self))}" if self.base else "no market names one"
            raise InputError(
                f"{user} is in {name}, which has no curve and no FX rate ({known}): "
                f"give a market currency={name!r}, or add an FX underlying with foreign={name!r}"
            )
        return name or self.base


def _agreed(
    currency: str | None, stated: list[tuple[str, Curve, Any]], horizon: float
) -> tuple[Curve, HullWhite | None]:
    """Return a currency's curve and rate model, and refuse markets that disagree on them.

    `stated` has a (market, curve, model) for each market that states them.
    """
    first, curve, _ = stated[0]
    for name, other, _ in stated[1:]:
        times = np.minimum([*curve.times, *other.times, horizon], horizon)
        if abs(curve.integral(times) - other.integral(times)).max() > _SAME_RATE:
            raise InputError(
                f"{name} and {first} have different rates for {currency or 'their one currency'}: "
                "give them the same curve (an FX rate's `dividend` is one), or each its `currency`"
            )
    models = {model: name for name, _, model in stated if model is not None}
    if len(models) > 1:
        names = " and ".join(models.values())
        raise InputError(f"{names} have different rate models for {currency or 'their one currency'}")
    return curve, next(iter(models), None)
