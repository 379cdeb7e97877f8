"""Gives one date's market the shapes that the regressions' kernels read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from simcal.kernels.simd import padded
from simcal.pricing.quanto import Quanto
from simcal.pricing.regression.description import WIDTH
from simcal.pricing.regression.inner import Models, horizons
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.market import MarketState
from simcal.state.snapshot import Snapshot


class PaddedMarket:
    """One date's market as padded float32 arrays, each made once for all trades."""

    def __init__(
        self, market: MarketState, fixing_times: Mapping[str, np.ndarray] | None = None, since: float = 0.0
    ) -> None:
        """`fixing_times` are by underlying, and `since` is the previous date."""
        self.market, self.count = market, len(market.paths)
        self._fixing_times, self._since = fixing_times or {}, since
        self._cache: dict[Any, Any] = {}

    def _padded(self, rows: Any) -> np.ndarray:
        rows = np.asarray(rows)
        out = np.empty((*rows.shape[:-1], padded(self.count, WIDTH)), np.float32)
        out[..., : self.count], out[..., self.count :] = rows, rows[..., :1]
        return np.maximum(out, 1e-30, out=out)

    def spots(self, names: tuple[str, ...]) -> np.ndarray:
        if names not in self._cache:
            self._cache[names] = np.array([self._spot(self.market.underlyings[name]) for name in names])
        return self._cache[names]

    def _spot(self, snapshot: Snapshot) -> np.ndarray:
        if "padded spot" not in snapshot.derived:
            snapshot.derived["padded spot"] = self._padded(snapshot.spot)
        return snapshot.derived["padded spot"]

    def fixings(self, names: tuple[str, ...], times: np.ndarray) -> np.ndarray:
        """Return the spots (underlying, time, path) at some of the fixing times since the previous date."""
        out = np.empty((len(names), len(times), padded(self.count, WIDTH)), np.float32)
        for name, rows in zip(names, out, strict=True) if len(times) else ():
            due, spots = self._due(name)
            spots.take(due.searchsorted(times), axis=0, out=rows, mode="clip")
        return out

    def _due(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return an underlying's fixing times since the previous date, and its spots then."""
        if name not in self._cache:
            times = self._fixing_times[name]
            due = times[
                slice(*times.searchsorted(np.add([self._since, self.market.time], SAME_TIME), "right"))
            ]
            self._cache[name] = due, self._padded(self.market.underlyings[name].spots_at(due))
        return self._cache[name]

    def priced(self, name: str, quanto: Quanto | None) -> Snapshot:
        """Return the snapshot that prices options on an underlying, which may be a `quanto`."""
        own = self.market.underlyings[name]
        if quanto and quanto not in self._cache:
            self._cache[quanto] = own.changed(**quanto.changes(self.market))
        return self._cache[quanto] if quanto else own

    def models(self, name: str, expiry: float) -> Models:
        nodes = self.market.underlyings[name]
        known = nodes.from_models
        if (key := (nodes.model, expiry)) not in known:
            if id(model := nodes.model(expiry)) not in known:
                known[id(model)] = Models([model[0]], [model[1]], self.market.time), model
            known[key] = known[id(model)][0]
        return known[key]

    def features(self, names: tuple[str, ...], expiry: float, remaining: float) -> np.ndarray:
        """Return `Models.features` (underlying, feature, path). Spare lanes may hold any paths' figures."""
        if len(names) == 1:
            return self.models(names[0], expiry).features(remaining)
        models = [self.models(name, expiry) for name in names]
        if (key := (*models, horizons(remaining))) not in self._cache:
            tables = [each.features(remaining)[0] for each in models]
            table = np.zeros((len(tables), max(map(len, tables)), padded(self.count, WIDTH)), np.float32)
            for target, source in zip(table, tables, strict=True):
                target[: len(source)] = source
            self._cache[key] = table
        return self._cache[key]
