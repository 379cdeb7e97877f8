"""What anchors each option to today's surface: the market's variance over the model's, at its strike.

A fixed ratio R would let an option's mean value drift at once, since the paths realise the model's variance:
ln R must start to grow at the rate ln R / T to offset that. In the wings, where R is furthest from 1 and
the drift is a large share of the premium, it does. After a share x of the option's life,

    ln R = ln R_atm + (1 + x (1 - x)) (ln R_strike - ln R_atm)
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from simcal.market.curves import Market
from simcal.pricing.ladder import ladder_of
from simcal.pricing.smiles import Smiles
from simcal.scenarios.anchor import Anchor

_STEP = 0.02  # of a slope, in ATM deviations
_Z = np.sinh(np.linspace(-4.2, 3.2, 371))  # where the ratio is tabulated for strikes that differ by path


class MarketRatios:
    """The model's variance is read from the ladder, as at the nodes, so day 0 is exactly the market's.

    Strikes and vols are those of the pure spot.
    """

    def __init__(self, anchor: Anchor, market: Market) -> None:
        self._surface, self._model, self._market = anchor.surface, anchor.model, market.pure
        self._priced, self._ladder = anchor.priced, ladder_of(anchor.model, 0.0)
        self._smiles = functools.cache(self._smiles_in)
        self._table = functools.lru_cache(4096)(self._table_at)
        self.of_variance = functools.lru_cache(4096)(self._of_variance)

    def _smiles_in(self, bands: int) -> Smiles:
        return self._ladder.smiles(lambda grid: self._priced.surface(grid)[None], bands)

    def on_day_0(self, expiry: float, strikes: np.ndarray) -> tuple[float, np.ndarray]:
        """The log ratio of variances at the money, and as (2, strike) with its slope in ln(strike)."""
        step = _STEP * np.sqrt(self._surface.total_variance(expiry, 0.0))
        k = np.append(0, np.log(strikes / self._market.forward(expiry))) + step * np.arange(-1, 2)[:, None]
        smiles, clock = self._smiles(self._ladder.bands_to(expiry)), self._ladder.clock(np.array(expiry))
        variances = smiles.read(float(clock), k.reshape(-1, 1))[2].reshape(k.shape)
        below, at, above = np.log(self._surface.total_variance(expiry, k) / variances)
        return at[0], np.array([at, (above - below) / (2 * step)])[:, 1:]

    def ageing(self, time: float, expiries: Any, at_the_money: Any) -> tuple[np.ndarray, np.ndarray]:
        """The factor on day 0's log ratios at `time`, and what is added to them."""
        clocks = self._ladder.clock(np.append(time, expiries))
        lived = clocks[0] / clocks[1:]
        return 1 + lived * (1 - lived), -lived * (1 - lived) * at_the_money

    def _table_at(self, expiry: float) -> tuple[np.ndarray, float, np.ndarray]:
        k = _Z * min(np.sqrt(self._surface.total_variance(expiry, 0.0)), 1.0)
        strikes = self._market.forward(expiry) * np.exp(k)
        return strikes, *self.on_day_0(expiry, strikes)

    def at(self, time: float, expiry: float, strikes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log ratio and its slope at `time`, for strikes of any shape, from a fine table."""
        known, at_the_money, rows = self._table(expiry)
        factor, added = self.ageing(time, expiry, at_the_money)
        logs, slopes = (factor * np.interp(strikes, known, row) for row in rows)
        return logs + added, slopes

    def _of_variance(self, start: float, end: float) -> float:
        """The market's fair variance between two times over the model's."""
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
