"""The market as a trade in one currency sees it, so that no valuer needs to know of quantos."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from simcal.market.currencies import Currencies
from simcal.market.rates import quadrature
from simcal.state.market import MarketState
from simcal.state.snapshot import Factors, MovedFactors, Snapshot

_TENORS = np.array([0.25, 1, 2, 3, 5, 7, 10, 15, 20, 30, 50])


@dataclass(frozen=True, eq=False)
class PaymentCurrencyView:
    """This restates a market for trades that pay in `currency`, are on `names`, and end by the time `until`.

    A payment in d on an underlying S that is priced in c is discounted on d's curve, and has the forward

        F exp(-Cov(ln S(T), ln X(T))),   where X is the price of c in d.

    The covariance comes from each node's ATM vols, the correlation of returns and the rates' own vols. Like
    a node's fitted parameters, it is held fixed within the node.
    """

    currency: str | None
    names: tuple[str, ...]
    until: float
    is_composite: bool
    """Then the trades convert prices themselves, and the forwards stay."""
    currencies: Currencies
    correlations: Mapping[tuple[object, object], float]
    """Between two underlyings' returns or currencies' rates. A rate is named as a 1-tuple."""

    def __call__(self, market: MarketState) -> MarketState:
        if self.currency == self.currencies.base and not self._abroad:
            return market
        paying = market.currencies[self.currency]
        underlyings = dict(market.underlyings)
        for name in self._abroad:
            stays = market.time >= self.until or self.is_composite
            growth = underlyings[name].growth if stays else self._growth(name, market)
            underlyings[name] = underlyings[name].changed(discount=paying.discount, growth=growth)
        return dataclasses.replace(market, underlyings=underlyings, currencies={None: paying})

    @functools.cached_property
    def _abroad(self) -> list[str]:
        return [name for name in self.names if self.currencies.of[name] != self.currency]

    def _growth(self, name: str, market: MarketState) -> Factors:
        own, time = market.underlyings[name], market.time
        route = self.currencies.route(self.currencies.of[name], self.currency)
        parts = [own, *(market.underlyings[pair] for pair in route)]
        reach = min(each.grid.expiries[-1] if each.on_grid else _TENORS[-1] for each in parts)
        tenors = np.unique(_TENORS[: _TENORS.searchsorted(self.until - time) + 1].clip(max=reach))
        logs = np.zeros((1 + len(tenors), len(own.paths)))
        # The longest comes first, since its smiles serve the others.
        for row, tenor in reversed(list(enumerate(tenors.tolist(), 1))):
            if (
                key := (self.currency, tenor, *(each for each in parts if each is not own))
            ) not in own.derived:
                rates = self._rate_integrals(time, time + tenor)
                ours = self._loadings(name, own, tenor, rates)
                theirs = {
                    pair: self._loadings(pair, market.underlyings[pair], tenor, rates) for pair in route
                }
                own.derived[key] = sum(
                    n * self._covariance(ours, theirs[pair], tenor, rates) for pair, n in route.items()
                )
            logs[row] = -own.derived[key]
        return MovedFactors(time + np.append(0, tenors), logs, own.growth)

    def _rate_integrals(self, start: float, end: float) -> dict[Any, float]:
        """Time integrals of each bond's vol, keyed by its rate, and of two vols' product, keyed by both."""
        models = {(name,): each.model for name, each in self.currencies.items() if each.model}
        if not models:
            return {}
        times, weights = quadrature(start, end, *models.values())
        vols = {rate: model.bond_vol(times, end) for rate, model in models.items()}
        products = {(a, b): float((weights * vols[a] * vols[b]).sum()) for a in vols for b in vols}
        return products | {rate: float((weights * vol).sum()) for rate, vol in vols.items()}

    def _loadings(self, name: str, nodes: Snapshot, tenor: float, rates: dict[Any, float]) -> dict[Any, Any]:
        """What moves an underlying's forward: its own vol, and bonds with their signs."""
        signs = Counter({(self.currencies.of[name],): 1})
        signs.subtract((foreign,) for foreign in self.currencies.pairs.get(name, ())[:1])
        bonds = {rate: sign for rate, sign in signs.items() if rate in rates}
        if tenor not in nodes.derived:
            nodes.derived[tenor] = nodes.atm_variance(nodes.time + tenor)
        total = nodes.derived[tenor]
        # total = vol^2 tenor + 2 vol cross + the bonds' own variance
        cross = self._covariance({name: 1.0}, bonds, tenor, rates)
        rest = np.maximum(cross**2 + tenor * (total - self._covariance(bonds, bonds, tenor, rates)), cross**2)
        return {name: (np.sqrt(rest) - cross) / tenor, **bonds}

    def _covariance(self, first: Any, second: Any, tenor: float, rates: dict[Any, float]) -> Any:
        return sum(
            x * y * self.correlations[a, b] * rates.get((a, b), rates.get(a, rates.get(b, tenor)))
            for a, x in first.items()
            for b, y in second.items()
        )
