"""The Heston model and its process."""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from simcal.errors import floats, number, together
from simcal.kernels.simd import LANES
from simcal.market.grid import Grid
from simcal.models.base import Model, checked_points
from simcal.models.family import Family
from simcal.models.heston import paths, returns, surfaces
from simcal.models.heston.dynamics import HestonDynamics
from simcal.models.heston.numerics import HestonNumerics
from simcal.models.parameters import parameter, variance_parameter
from simcal.models.process import Process


@dataclass(frozen=True)
class Heston(Model):
    """Heston's model has the variance dv = kappa (theta - v) dt + sigma sqrt(v) dW.

    `v0` is today's variance per year, so 0.04 is a vol of 20%. It reverts to `theta` at the rate `kappa` a
    year. `sigma` is its vol, and `rho` the correlation of W with the spot's driver (Heston, "A closed-form
    solution for options with stochastic volatility", 1993).

    >>> round(float(Heston(v0=0.04, kappa=1.5, theta=0.04, sigma=0, rho=-0.7).implied_vol(1.0, 1.2)), 8)
    0.2
    """

    v0: float = variance_parameter(expiry=0, typical=(1e-4, 0.04), aliases=("xi0",))
    kappa: float = parameter(1e-3, 100, 2, limits=(0, 1000), shift=0.05, spread=(0.1, 40), typical=(1, 10))
    theta: float = variance_parameter(expiry=-1, shift=0.02, typical=(0.01, 0.2), pooled_with="kappa")
    sigma: float = parameter(
        1e-6, 50, 3, limits=(0, 50), power=1, shift=0.3, spread=(0.5, 25), typical=(0.01, 1)
    )
    rho: float = parameter(
        -0.999, 0.999, -0.6, limits=(-1, 1), shift=2, spread=(-0.95, 0.9), typical=(-0.95, -0.1)
    )
    broadcasts: ClassVar[bool] = False
    numerics: ClassVar[type[Family]] = HestonNumerics

    def __post_init__(self) -> None:
        super().__post_init__()
        number("v0 + kappa theta", self.v0 + self.kappa * self.theta, 0, above=True)

    @property
    def params(self) -> np.ndarray:
        return np.array([self.v0, self.kappa, self.theta, self.sigma, self.rho])

    def implied_vol(self, expiry: ArrayLike, moneyness: ArrayLike) -> np.ndarray:
        expiries, strikes = floats("expiry", expiry), floats("moneyness", moneyness)
        points = np.empty((2, *together("expiry and moneyness", expiries, strikes)))
        points[0], points[1] = expiries, strikes
        if not len(vols := surfaces.vols_at(self.params, points.reshape(2, -1))):
            checked_points(expiry, moneyness)  # which names the fault
        return vols.reshape(points.shape[1:])[()]

    def squared_return_excess(self, edges: np.ndarray, variances: np.ndarray) -> np.ndarray:
        return returns.excess(edges, variances, self.params)

    def process(self, times: np.ndarray) -> HestonProcess:
        return HestonProcess(self, times)


class HestonProcess(Process):
    """A state's rows are the log spot and the variance."""

    def __init__(self, model: Heston, times: np.ndarray) -> None:
        self.model, self.times = model, times
        self._table = paths.step_table(model.params, times)
        self.dynamics = HestonDynamics(model.params)

    def start(self, tiles: int) -> np.ndarray:
        state = np.zeros((tiles, paths.ROWS, LANES), np.float32)
        state[:, 1] = self.model.v0
        return state

    def advance(self, state: np.ndarray, steps: range, *draws: Any) -> None:
        paths.advance(state, self._table[steps.start : steps.stop], *draws)

    def variance(self, state: np.ndarray, step: int, normals: np.ndarray) -> np.ndarray:
        return state[:, 1]

    def model_at(self, state: np.ndarray, step: int, path: int) -> Heston:
        return replace(self.model, v0=float(state[path // LANES, 1, path % LANES]))

    def surfaces(self, state: np.ndarray, step: int, count: int, grid: Grid) -> np.ndarray:
        variances, tables = state[:, 1].ravel()[:count].astype(float), _TABLES.setdefault(self.model, {})
        if grid not in tables:
            tables[grid] = _tabulated(replace(self.model, v0=1.0), grid)  # a table covers every variance
        return surfaces.interpolate(self.model.params, variances, *tables[grid], *grid.arrays)


_TABLES = weakref.WeakKeyDictionary[Heston, dict[Grid, tuple[np.ndarray, float]]]()
"""Each model keeps its tables for as long as it lives, since a wide book has more than any cache holds."""


@functools.lru_cache(512)
def _tabulated(model: Heston, grid: Grid) -> tuple[np.ndarray, float]:
    return surfaces.tabulate(model.params, *grid.arrays)
