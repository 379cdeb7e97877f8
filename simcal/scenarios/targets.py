"""Gives the prices that an anchored underlying's own returns must pay."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from simcal.lazy import lazy
from simcal.market.surface import VolSurface
from simcal.models.base import Model
from simcal.models.process import Process
from simcal.scenarios.rate_variance import RateVariance

_RATES_REACH = -2.5, 1.5  # the z within which the rates' part of a variance is measured
_LEAST_OWN = 0.1  # the share of the market's variance that is left to the spot, whatever the rates add


@dataclass(frozen=True)
class Targets:
    """Holds today's `surface`, less what stochastic `rates` add to the variance of the `model`'s options."""

    surface: VolSurface
    model: Model
    rates: RateVariance | None

    def _from_rates(self, expiry: float, z: np.ndarray) -> np.ndarray:
        """Return the total variance that the rates add at fixed z."""
        if self.rates is None:
            return 0 * z
        plain, both = (
            each.implied_vol(
                expiry, np.exp(z.clip(*_RATES_REACH) * each.implied_vol(expiry, 1.0) * expiry**0.5)
            )
            for each in (self.model, self.rates)
        )
        return expiry * np.nan_to_num(both**2 - plain**2)

    def smile(self, expiry: float, z: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Return the log strikes at some `z`, and the total variances there."""
        points = np.array([0, *z])
        logs = points * unit(self.surface, expiry)
        market = self.surface.total_variance(expiry, logs)
        own = np.maximum(market - self._from_rates(expiry, points), _LEAST_OWN * market)
        return logs[1:] * np.sqrt(own[0] / market[0]), own[1:]

    def fair_total(self, expiry: float) -> float:
        """Return the expected sum of squared returns from day 0."""
        if expiry == 0:
            return 0.0
        market = expiry * self.surface.fair_variance(expiry)
        strip = max(market - float(self._from_rates(expiry, np.zeros(1))[0]), _LEAST_OWN * market)
        # The model says what jumps add to a strip of options.
        return strip / (1 - self._process.jump_excess * expiry / self.model_total(expiry))

    def model_total(self, expiry: float) -> float:
        """Return what `fair_total` is under the model alone."""
        if expiry == 0:
            return 0.0
        return expiry * float(self._process.mean_variance(self._process.start(1), 0, expiry)[0, 0])

    @property
    def has_jumps(self) -> bool:
        return bool(self._process.jump_variance)

    @lazy
    def _process(self) -> Process:
        return self.model.process(np.array([0.0, 1.0]))


def unit(surface: VolSurface, expiry: float) -> float:
    """Return the log strike at z = 1: the ATM deviation, but at most 1, so that far strikes stay in range."""
    return min(float(np.sqrt(surface.total_variance(expiry, 0.0))), 1.0)
