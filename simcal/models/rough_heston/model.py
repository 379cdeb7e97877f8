"""The rough Heston model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from simcal.market.curves import Curve
from simcal.models.base import checked_points
from simcal.models.characteristic import by_smile
from simcal.models.curve_model import CurveModel
from simcal.models.family import Family
from simcal.models.parameters import parameter, variance_parameter
from simcal.models.rough_heston.curves import curve_totals
from simcal.models.rough_heston.numerics import RoughHestonNumerics
from simcal.models.rough_heston.process import RoughHestonProcess
from simcal.models.rough_heston.riccati import smile_deviations
from simcal.models.rough_heston.surrogate import MAX_RHO, MIN_HURST


@dataclass(frozen=True)
class RoughHeston(CurveModel):
    """v(t) = xi(t) + the integral of K(t - s) (kappa (xi - v) ds + sigma sqrt(v) dW).

    K(t) = t^(H - 1/2) / Gamma(H + 1/2), and W has correlation rho with the spot's driver. The forward
    variance `xi` is a number or a `Curve`. A number gives El Euch and Rosenbaum's model with v0 = theta = xi.

    >>> RoughHeston(xi=0.04, sigma=0.3, rho=-0.7, hurst=0.1).implied_vol(1.0, [0.8, 1.0]).round(4).tolist()
    [0.2338, 0.1666]
    """

    xi: float | Curve = variance_parameter(1.2, curve=True, typical=(0.01, 0.16))
    sigma: float = parameter(
        1e-6, 20, 1.8, limits=(0, 20), power=1, shift=0.3, spread=(0.4, 6), typical=(0.05, 1)
    )
    rho: float = parameter(
        -MAX_RHO, MAX_RHO, -0.65, limits=(-1, 1), shift=2, spread=(-0.95, 0.6), typical=(-0.95, -0.1)
    )
    hurst: float = parameter(
        MIN_HURST,
        0.5,
        0.12,
        limits=(0.001, 0.5),
        shift=0.2,
        spread=(0.03, 0.48),
        typical=(0.025, 0.5),
        aliases=("h",),
    )
    kappa: float = parameter(
        0, 20, 0.5, default=0.0, limits=(0, 100), shift=0.3, spread=(0.1, 8), typical=(0, 3)
    )
    broadcasts: ClassVar[bool] = False
    numerics: ClassVar[type[Family]] = RoughHestonNumerics

    def implied_vol(self, expiry: ArrayLike, moneyness: ArrayLike) -> np.ndarray:
        return by_smile(self._smiles, *checked_points(expiry, moneyness)[:2])

    def _smiles(self, expiries: np.ndarray, log_strikes: np.ndarray) -> np.ndarray:
        curve, clock, times = self.curve, expiries ** (self.hurst + 0.5), expiries[:, None]
        lags = np.minimum([0, *curve.times[:-1], np.inf], times)
        shapes = np.column_stack([self.sigma * clock, np.full(len(clock), self.rho), self.kappa * clock])
        totals = curve_totals(curve, 0, lags)
        return smile_deviations(self.hurst, shapes, lags / times, totals, log_strikes) / np.sqrt(times)

    def process(self, times: np.ndarray) -> RoughHestonProcess:
        process = RoughHestonProcess(self, times)
        process.check_curve()
        return process
