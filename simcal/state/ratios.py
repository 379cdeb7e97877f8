"""Anchors each option to today's surface by the ratio of the market's variance to the model's at its strike.

A fixed ratio Q would let an option's mean value drift at once, since the paths realise the model's variance.
Under Black's model, ln Q offsets that if it starts to grow by 1 - 1 / Q over the option's life. The wings are
where Q is furthest from 1 and the drift a large share of the premium. So after a share x of that life,

    ln Q(x) = ln Q + x (1 - x) max(1 - Q_atm / Q, -1)
"""

from __future__ import annotations

import functools

import numpy as np
from numpy.typing import ArrayLike

from simcal.market.curves import Market
from simcal.scenarios.anchor import Anchor
from simcal.state.smile_grid import smile_grid_of
from simcal.state.smiles import Smiles

# examples/benchmarks/anchoring.py checks the prices that these give.
_STEP = 0.02
"""A slope's half step in ATM deviations: small beside a smile's bend, and large beside float32's rounding."""
_Z = np.sinh(np.linspace(-4.2, 3.2, 371))
"""The table for strikes that differ by path, in ATM deviations: from -33 to 12, and finest at the money."""


class MarketRatios:
    """Gives one underlying's ratios. Strikes and vols are those of the pure spot.

    The model's variance is read from its smile grid, as at the nodes, so day 0 is exactly the market's.
    """

    def __init__(self, anchor: Anchor, market: Market) -> None:
        self._surface, self._model, self._market = anchor.surface, anchor.model, market.pure
        self._priced, self._smile_grid = anchor.priced, smile_grid_of(anchor.model, 0.0)
        self._smiles = functools.cache(self._smiles_in)
        self._table = functools.lru_cache(4096)(self._table_at)
        self.of_variance = functools.lru_cache(4096)(self._of_variance)

    def _smiles_in(self, bands: int) -> Smiles:
        return self._smile_grid.smiles(lambda grid: self._priced.surface(grid)[None], bands)

    def terms(self, expiry: float, strikes: np.ndarray) -> np.ndarray:
        """Return (4, strike): ln Q and its slope in ln(strike), and what `ageing` times adds to each."""
        step = _STEP * np.sqrt(self._surface.total_variance(expiry, 0.0))
        k = np.append(0, np.log(strikes / self._market.forward(expiry))) + step * np.arange(-1, 2)[:, None]
        smiles, clock = (
            self._smiles(self._smile_grid.bands_to(expiry)),
            self._smile_grid.clock(np.array(expiry)),
        )
        variances = smiles.read(float(clock), k.reshape(-1, 1))[2].reshape(k.shape)
        logs = np.log(self._surface.total_variance(expiry, k) / variances)
        both = np.array([logs, np.maximum(1 - np.exp(logs[1, 0] - logs), -1)])[..., 1:]
        return np.stack([both[:, 1], (both[:, 2] - both[:, 0]) / (2 * step)], axis=1).reshape(4, -1)

    def ageing(self, time: float, expiries: ArrayLike) -> np.ndarray:
        """Return x (1 - x), where x is the share of each option's life that has passed, in model variance."""
        clocks = self._smile_grid.clock(np.append(time, expiries))
        lived = clocks[0] / clocks[1:]
        return lived * (1 - lived)

    def on_date(self, time: float, expiries: np.ndarray, groups: np.ndarray, terms: np.ndarray) -> np.ndarray:
        """Return ln Q and its slope (option, 2), from `terms` (option, 4) that end at `expiries[groups]`."""
        return terms[:, :2] + self.ageing(time, expiries)[groups, None] * terms[:, 2:]

    def _table_at(self, expiry: float) -> tuple[np.ndarray, np.ndarray]:
        k = _Z * min(np.sqrt(self._surface.total_variance(expiry, 0.0)), 1.0)
        strikes = self._market.forward(expiry) * np.exp(k)
        return strikes, self.terms(expiry, strikes)

    def at(self, time: float, expiry: float, strikes: np.ndarray) -> list[np.ndarray]:
        """Return ln Q and its slope at `time`, for strikes of any shape, from a fine table."""
        known, terms = self._table(expiry)
        return [np.interp(strikes, known, row) for row in terms[:2] + self.ageing(time, expiry) * terms[2:]]

    def _of_variance(self, start: float, end: float) -> float:
        """Return the market's fair variance between two times over the model's."""
        process = self._model.process(np.array([0.0, end]))
        state, totals = process.start(1), np.zeros(2)
        for sign, time in ((1, end), (-1, start))[: 1 + (start > 0)]:
            # What stochastic rates add to the options' variance is no part of the spot's returns.
            rates = self._priced.implied_vol(time, 1.0) ** 2 - self._model.implied_vol(time, 1.0) ** 2
            means = self._surface.fair_variance(time) - rates, process.mean_variance(state, 0, time)[0, 0]
            totals += sign * time * np.array(means)
        return float(totals[0] / totals[1])


@functools.lru_cache(256)
def ratios_of(anchor: Anchor, market: Market) -> MarketRatios:
    return MarketRatios(anchor, market)
