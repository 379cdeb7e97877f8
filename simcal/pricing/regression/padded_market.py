"""Gives one date's market the shapes that the regressions' kernels read."""

from __future__ import annotations

from typing import Any

import numpy as np

from simcal.kernels.simd import padded
from simcal.pricing.quanto import Quanto
from simcal.pricing.regression.basis import WIDTH
from simcal.pricing.regression.inner import Models, horizons
from simcal.state.market import MarketState
from simcal.state.snapshot import Snapshot


class PaddedMarket:
    """One date's market as padded float32 arrays, each made once for all trades."""

    def __init__(self, market: MarketState, due: dict[str, np.ndarray] | None = None) -> None:
        """`due` are the times of each underlying's fixings since the previous date."""
        self.market, self.count, self._due = market, len(market.paths), due or {}
        self._cache: dict[Any, Any] = {}

    def _padded(self, rows: Any) -> np.ndarray:
        rows = np.asarray(rows)
        out = np.empty((*rows.shape[:-1], padded(self.count, WIDTH)), np.float32)
        out[..., : self.count], out[..., self.count :] = rows, rows[..., :1]
        return np.maximum(out, 1e-30, out=out)

    def spots(self, names: tuple[str, ...]) -> np.ndarray:
        if names not in self._cache:
            self._cache[names] = self._padded([self.market.underlyings[name].spot for name in names])
        return self._cache[names]

    def fixings(self, names: tuple[str, ...], times: np.ndarray) -> np.ndarray:
        """Return the spots (underlying, time, path) at some of the `due` times."""
        out = np.empty((len(names), len(times), padded(self.count, WIDTH)), np.float32)
        for name, rows in zip(names, out, strict=True):
            if name not in self._cache:
                self._cache[name] = self._padded(self.market.underlyings[name].spots_at(self._due[name]))
            self._cache[name].take(self._due[name].searchsorted(times), axis=0, out=rows, mode="clip")
        return out

    def priced(self, name: str, quanto: Quanto | None) -> Snapshot:
        """Return the snapshot that prices options on an underlying, which may be a `quanto`."""
        own = self.market.underlyings[name]
        if quanto and quanto not in self._cache:
            self._cache[quanto] = own.changed(**quanto.changes(self.market))
        return self._cache[quanto] if quanto else own

    def models(self, name: str, expiry: float) -> Models:
        nodes = self.market.underlyings[name]
        if id(model := nodes.model(expiry)) not in nodes.from_models:
            nodes.from_models[id(model)] = Models([model[0]], [model[1]], self.market.time), model
        return nodes.from_models[id(model)][0]

    def features(
        self, names: tuple[str, ...], expiry: float, remaining: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `Models.features`, and their lowest and highest values (2, underlying, feature)."""
        models = [self.models(name, expiry) for name in names]
        known = self.market.underlyings[names[0]].from_models if len(names) == 1 else self._cache
        if (key := (*models, horizons(remaining))) not in known:
            tables = [each.features(remaining)[0] for each in models]
            table = np.zeros((len(tables), max(map(len, tables)), padded(self.count, WIDTH)), np.float32)
            for target, source in zip(table, tables, strict=True):
                target[: len(source), : self.count] = source[:, : self.count]
            table[..., self.count :] = table[..., :1]
            known[key] = table, np.array([table.min(axis=2), table.max(axis=2)])
        return known[key]
