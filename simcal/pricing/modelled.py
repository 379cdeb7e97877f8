"""Values the path-dependent trades on one underlying at one date."""

from __future__ import annotations

from typing import Any

import numpy as np

from simcal.errors import InputError
from simcal.pricing.inner import Inner
from simcal.pricing.regression import FEWEST, Regression
from simcal.pricing.snapshot import Snapshot
from simcal.trades.exotics import Exotic
from simcal.trades.ledger import Ledger
from simcal.trades.portfolio import Pricing

Regressions = dict[int, Regression | None]
_OWN_SIMULATION = 8  # times the inner paths, for a node that the regression does not cover


class Modelled:
    """The `ledgers` (by the trade's position) that still have a fixing ahead and may need the model."""

    def __init__(self, market: Snapshot, ledgers: dict[int, Ledger], pricing: Pricing, seed: int, key: int):
        self.market, self.ledgers, self.pricing = market, ledgers, pricing
        self.inner = Inner(market, list(ledgers.values()), seed, key, pricing.inner_steps_per_year)

    def _features(self, ledger: Ledger, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(feature, node), and the scale of the value."""
        market, trade = self.market, ledger.trade
        assert market.dynamics
        assert isinstance(trade, Exotic)
        rows = [
            *trade.features(ledger.state, ledger.seen, market),
            *market.dynamics.features(trade.fixing_times[-1] - market.time),
            *(log for each in (market.discount, market.growth) if len(log := each.log(trade.end)) > 1),
        ]
        features = np.array(np.broadcast_arrays(*rows), float)[:, nodes]
        if not np.isfinite(features).all():
            raise InputError(f"the state of trade {trade.id!r} is not finite at time {market.time:g}")
        return features, trade.scale(market)[nodes]

    def open_nodes(self, ledger: Ledger) -> np.ndarray:
        return np.flatnonzero(np.broadcast_to(is_open(ledger), len(self.market.paths)))

    def fit(self) -> Regressions:
        """Regress on the first `pilot_paths` nodes. Fewer nodes get more inner paths each."""
        pricing, regressions = self.pricing, {}
        size = min(pricing.pilot_paths, len(self.market.paths))
        opened = [nodes[nodes < size] for nodes in map(self.open_nodes, self.ledgers.values())]
        if max(map(len, opened)) < FEWEST:
            return {}
        used = np.unique(np.concatenate(opened))
        found = self.inner.estimates(used, pricing.inner_paths * pricing.pilot_paths // len(used))
        for i, ((position, ledger), nodes) in enumerate(zip(self.ledgers.items(), opened, strict=True)):
            if len(nodes) >= FEWEST:
                mean, noise, lowest, highest = (each[i, used.searchsorted(nodes)] for each in found)
                features, scale = self._features(ledger, nodes)
                limits = np.min(lowest / scale), np.max(highest / scale)
                regressions[position] = Regression.fit(features, mean / scale, noise / scale**2, limits)
        return regressions

    def fill(self, values: np.ndarray, regressions: Regressions) -> int:
        """Write the open nodes' unit values into (trade, path), and count those simulated on their own."""
        strays = np.zeros((len(self.ledgers), values.shape[1]), bool)
        for stray, (position, ledger) in zip(strays, self.ledgers.items(), strict=True):
            nodes = self.open_nodes(ledger)
            values[position, nodes] = np.nan
            if len(nodes) and (regression := regressions.get(position)):
                features, scale = self._features(ledger, nodes)
                values[position, nodes] = scale * regression.predict(features)
            stray[nodes] = np.isnan(values[position, nodes])
        nodes, trades = np.flatnonzero(strays.any(axis=0)), np.flatnonzero(strays.any(axis=1))
        if len(nodes):
            paths = self.pricing.inner_paths * (_OWN_SIMULATION if self.pricing.pilot_paths else 1)
            means = self.inner.estimates(nodes, paths, trades.tolist()).mean
            for mean, stray, position in zip(
                means, strays[trades], np.array(list(self.ledgers))[trades], strict=True
            ):
                values[position, stray] = mean[stray[nodes]]
        return len(nodes)


def is_open(ledger: Ledger) -> Any:
    """Where a trade needs the model: a mask, or one bool that holds on every path of every block."""
    trade = ledger.trade
    return isinstance(trade, Exotic) and not ledger.ended and trade.is_open(ledger.state, ledger.seen)
