"""Forecasts how far a point's path will end from a bend that lies at no fixed level, to place terms there."""

from __future__ import annotations

import math

import numpy as np

from simcal.pricing.regression.cholesky import ridge_root, substitute
from simcal.pricing.regression.description import LEVEL_VOL, ONE, VOL
from simcal.pricing.regression.least_squares import centred_covariance

# examples/benchmarks/portfolio_nested.py checks it against nested Monte Carlo.
_BOUND = 0.98  # the expectile of a gap that stands for the most that it can be; a higher one is too noisy


class Forecast:
    """The best linear forecast of the last of some `rows` from the others. `centred` lacks their `means`."""

    def __init__(self, rows: list[int], centred: np.ndarray, means: np.ndarray, covariance: np.ndarray):
        self.rows, self.centred, self.means = rows, centred, means
        self.spread = math.sqrt(covariance[-1, -1])
        root = ridge_root(covariance[:-1, :-1].copy(), 1e-5 * covariance.diagonal())
        (self._slopes,) = substitute(root, covariance[-1:, :-1].copy())

    def errors(self) -> np.ndarray:
        return np.einsum("r,rp->p", np.append(-self._slopes, 1).astype(np.float32), self.centred)

    def entries(self, width: float) -> dict[int, float]:
        """Return the entries of the factor forecast / width."""
        entries = dict(zip(self.rows, (self._slopes / width).tolist(), strict=False))
        return entries | {ONE: float(self.means[-1] - (self._slopes * self.means[:-1]).sum()) / width}


def error_width(forecast: Forecast, description: np.ndarray, weights: np.ndarray) -> tuple[float, int]:
    """Find the row that a forecast's error grows with. Return the deviation per unit of that row, and it."""
    sizes, shares = abs(forecast.errors()) + np.float32(1e-3 * forecast.spread), weights / weights.sum()
    candidates = np.maximum(description[[VOL, LEVEL_VOL]], 1e-12)
    scales = (sizes * shares / candidates).sum(axis=1)
    likeliest = int((np.log(scales) + (np.log(candidates) * shares).sum(axis=1)).argmin())
    return math.sqrt(math.pi / 2) * float(scales[likeliest]), (VOL, LEVEL_VOL)[likeliest]


def short_tail(forecast: Forecast, vols: np.ndarray, weights: np.ndarray) -> Forecast:
    """Forecast an extreme expectile, on the side away from the skew, by reweighted least squares.

    It uses up the `forecast` that it starts from.
    """
    scaled = (forecast.errors() / vols).astype(float)
    long_side = np.float32(np.sign((scaled * scaled * scaled).sum()))
    for _ in range(3):
        uneven = np.where(forecast.errors() * long_side < 0, np.float32(_BOUND), np.float32(1 - _BOUND))
        shifts, covariance = centred_covariance(forecast.centred, uneven * weights)
        forecast = Forecast(forecast.rows, forecast.centred, forecast.means + shifts, covariance)
    return forecast
