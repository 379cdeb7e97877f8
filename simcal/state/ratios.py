"""Anchors each option to today's surface by the ratio Q of the market's variance to the model's.

Q is set on day 0, for the option's strike and calendar expiry. Later, `ageing` adds to ln Q what keeps the
option's mean value at today's price.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable

import numpy as np

from simcal.market.curves import Market
from simcal.scenarios.anchor import Anchor
from simcal.scenarios.leverage_fit import Leverage
from simcal.scenarios.targets import Targets, unit
from simcal.state.ageing import ageing_of
from simcal.state.smile_grid import smile_grid_of
from simcal.state.smiles import Smiles

# examples/benchmarks/anchoring.py checks the prices that these give.
_STEP = 0.02
"""A slope's half step in ATM deviations: small beside a smile's bend, and large beside float32's rounding."""
_Z = np.sinh(np.linspace(-4.2, 3.2, 371))
"""The table for strikes that differ by path, in ATM deviations: from -33 to 12, and finest at the money."""
_SHORTEST = 1 / 365
"""The fewest years over which fair variances are compared. Over less, they would drown in rounding."""


class MarketRatios:
    """Gives one underlying's ratios. Strikes and vols are those of the pure spot.

    The model's variance is read from its smile grid, as at the nodes, so day 0 is exactly the market's.
    """

    def __init__(self, targets: Targets, leverage: Leverage | None, market: Market) -> None:
        self._targets, self._surface, self._market = targets, targets.surface, market.pure
        self._priced, self._smile_grid = targets.rates or targets.model, smile_grid_of(targets.model, 0.0)
        self._ageing = ageing_of(leverage) if leverage else None
        self._totals = functools.lru_cache(4096)(self._totals_to)
        self._smiles = functools.cache(self._smiles_in)
        self._table = functools.lru_cache(4096)(self._table_at)

    def _smiles_in(self, bands: int) -> Smiles:
        return self._smile_grid.smiles(lambda grid: self._priced.surface(grid)[None], bands)

    def terms(self, expiry: float, strikes: np.ndarray) -> np.ndarray:
        """Return (4, strike): day 0's ln Q and its slope in ln(strike), z, and the slope of z."""
        step = _STEP * np.sqrt(self._surface.total_variance(expiry, 0.0))
        k = np.log(strikes / self._market.forward(expiry)) + step * np.arange(-1, 2)[:, None]
        smiles = self._smiles(self._smile_grid.bands_to(expiry))
        variances = smiles.read(float(self._smile_grid.clock(np.array(expiry))), k.reshape(-1, 1))[2]
        logs = np.log(self._surface.total_variance(expiry, k) / variances.reshape(k.shape))
        per_unit = np.full(len(strikes), 1 / unit(self._surface, expiry))
        return np.array([logs[1], (logs[2] - logs[0]) / (2 * step), k[1] * per_unit, per_unit])

    def on_date(self, time: float, expiries: np.ndarray, groups: np.ndarray, terms: np.ndarray) -> np.ndarray:
        """Return ln Q and its slope (option, 2), from `terms` (option, 4) that end at `expiries[groups]`."""
        if not (self._ageing and time):
            return terms[:, :2]
        return terms[:, :2] + self._ageing.changes(time, expiries, groups, terms[:, 2:])

    def _table_at(self, expiry: float) -> tuple[np.ndarray, np.ndarray]:
        strikes = self._market.forward(expiry) * np.exp(_Z * unit(self._surface, expiry))
        return strikes, self.terms(expiry, strikes).T

    def at(self, time: float, expiry: float, strikes: np.ndarray) -> list[np.ndarray]:
        """Return ln Q and its slope at `time`, for strikes of any shape, from a fine table."""
        known, terms = self._table(expiry)
        rows = self.on_date(time, np.array([expiry]), np.zeros(len(known), np.int64), terms).T
        return [np.interp(strikes, known, row) for row in rows]

    def _totals_to(self, time: float) -> np.ndarray:
        return np.array([self._targets.fair_total(time), self._targets.model_total(time)])

    def of_variance(self, start: float, end: float) -> float:
        """Return the market's fair variance between two times over the model's."""
        market, model = self._totals(end) - self._totals(max(min(start, end - _SHORTEST), 0.0))
        return max(market, 0.0) / model


_BY_ANCHOR = weakref.WeakKeyDictionary[Anchor, Callable[[Leverage | None, Market], MarketRatios]]()


def ratios_of(anchor: Anchor, leverage: Leverage | None, market: Market) -> MarketRatios:
    """Return the ratios, which are kept for as long as a scenario has the anchor."""
    if anchor not in _BY_ANCHOR:
        _BY_ANCHOR[anchor] = functools.lru_cache(256)(functools.partial(MarketRatios, anchor.targets))
    return _BY_ANCHOR[anchor](leverage, market)
