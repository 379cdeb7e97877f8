"""The Bates model and its process."""

from __future__ import annotations

import functools
from dataclasses import astuple, dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from simcal.errors import number
from simcal.kernels.simd import LANES
from simcal.market.grid import Grid
from simcal.models.base import Model, checked_points
from simcal.models.bates.fourier import smile_vols
from simcal.models.bates.jumps import BatesDynamics, add_jumps
from simcal.models.bates.numerics import BatesNumerics
from simcal.models.characteristic import by_smile
from simcal.models.dynamics import lanes_of
from simcal.models.family import Family
from simcal.models.heston import surfaces
from simcal.models.heston.model import Heston, HestonProcess
from simcal.models.parameters import parameter, variance_parameter


@dataclass(frozen=True)
class Bates(Model):
    """`Heston` with `intensity` jumps a year, whose logarithms are normal(jump_mean, jump_vol).

    The drift makes up for the jumps, so the spot keeps its forward.

    `v0`, `kappa`, `theta`, `sigma` and `rho` describe the variance between jumps, as in `Heston`.

    >>> crashes = Bates(0.04, 1.5, 0.04, 0.5, -0.7, intensity=0.5, jump_mean=-0.1, jump_vol=0.15)
    >>> crashes.implied_vol(0.1, [0.8, 1.0]).round(3).tolist()
    [0.356, 0.215]
    """

    v0: float = variance_parameter(0.8, expiry=0, typical=(1e-3, 0.09))
    kappa: float = parameter(1e-3, 100, 2, limits=(0, 1000), shift=0.05, spread=(0.1, 20), typical=(0.5, 8))
    theta: float = variance_parameter(0.8, expiry=-1, shift=0.02, typical=(0.01, 0.16), pooled_with="kappa")
    sigma: float = parameter(
        1e-6, 50, 3, limits=(0, 50), power=1, shift=0.3, spread=(0.5, 12), typical=(0.1, 1)
    )
    rho: float = parameter(
        -0.96, 0.96, -0.6, limits=(-1, 1), shift=2, spread=(-0.95, 0.5), typical=(-0.95, -0.1)
    )
    # Rarer or more frequent jumps are barely told apart by a smile, and give a fit many optima.
    intensity: float = parameter(0.1, 5, 0.5, limits=(0, 100), shift=0.03, spread=(0.1, 5), typical=(0.1, 2))
    jump_mean: float = parameter(
        -2, 1, -0.4, limits=(-2, 1), power=1, shift=5, spread=(-1.5, 0.3), typical=(-0.3, 0.05)
    )
    jump_vol: float = parameter(0, 2, 0.4, power=1, shift=0.1, spread=(0.1, 1.2), typical=(0.02, 0.3))
    broadcasts: ClassVar[bool] = False
    numerics: ClassVar[type[Family]] = BatesNumerics

    def __post_init__(self) -> None:
        super().__post_init__()
        number("v0 + kappa theta", self.v0 + self.kappa * self.theta, 0, above=True)

    @property
    def params(self) -> np.ndarray:
        return np.array(astuple(self))

    @property
    def _diffusion(self) -> Heston:
        return Heston(self.v0, self.kappa, self.theta, self.sigma, self.rho)

    def implied_vol(self, expiry: ArrayLike, moneyness: ArrayLike) -> np.ndarray:
        def price(expiries: np.ndarray, log_strikes: np.ndarray) -> np.ndarray:
            return smile_vols(np.tile(self.params, (len(expiries), 1)), expiries, log_strikes)

        return by_smile(price, *checked_points(expiry, moneyness)[:2])

    def squared_return_excess(self, edges: np.ndarray, variances: np.ndarray) -> np.ndarray:
        """Add to Heston's excess for the diffusion what the compensated jumps add to the squared mean."""
        counts, mean, spread = self.intensity * np.diff(edges)[:, None], self.jump_mean, self.jump_vol**2
        diffusive = np.maximum(variances - counts * (mean**2 + spread), 0)
        drift = counts * (mean - np.expm1(mean + spread / 2))
        return self._diffusion.squared_return_excess(edges, diffusive) + drift * (drift - diffusive)

    def process(self, times: np.ndarray) -> BatesProcess:
        return BatesProcess(self, times)


class BatesProcess(HestonProcess):
    """Heston's state, steps and table of surfaces over the variance, with the jumps added.

    A state's last row is the sum of its jumps.
    """

    def __init__(self, model: Bates, times: np.ndarray) -> None:
        super().__init__(model._diffusion, times)
        self.model, self.dynamics = model, BatesDynamics(model.params)
        self._params = lanes_of(model.params[None])
        self.jump_variance = model.intensity * (model.jump_mean**2 + model.jump_vol**2)
        self._drift = -model.intensity * np.expm1(model.jump_mean + 0.5 * model.jump_vol**2)
        self.jump_excess = self.jump_variance + 2 * (self._drift + model.intensity * model.jump_mean)

    def start(self, tiles: int) -> np.ndarray:
        return np.pad(super().start(tiles), [(0, 0), (0, 1), (0, 0)])

    def advance(
        self,
        state: np.ndarray,
        steps: range,
        spot_normals: np.ndarray,
        own_normals: np.ndarray,
        skipped: int,
        record: np.ndarray,
    ) -> None:
        # One step at a time, so that rounding does not depend on how many steps are taken at once.
        nowhere = np.empty((len(state), 0, LANES), np.float32)
        for i, step in enumerate(steps):
            super().advance(state, range(step, step + 1), spot_normals, own_normals, skipped + i, nowhere)
            times, before = self.times[step : step + 2], state[:, 0].copy()
            add_jumps(state, self._params, times, own_normals.view(np.uint32), skipped + i, nowhere)
            state[:, -1] += state[:, 0] - before - np.float32(self._drift * (times[1] - times[0]))
            if record.shape[1]:
                record[:, i] = state[:, 0]

    def surfaces(self, state: np.ndarray, step: int, count: int, grid: Grid) -> np.ndarray:
        variances = state[:, 1].ravel()[:count].astype(float)
        tabulated = np.minimum(variances, surfaces.TOP)
        vols = surfaces.interpolate(self.model.params, tabulated, *_table(self.model, grid), *grid.arrays)
        if (beyond := variances > surfaces.TOP).any():
            vols[beyond] = _surfaces(self.model, variances[beyond], grid)
        return vols


def _surfaces(model: Bates, variances: np.ndarray, grid: Grid) -> np.ndarray:
    """Price the model's surface with v0 set to each of `variances`."""
    params = np.tile(model.params, (len(variances), 1))
    params[:, 0] = variances
    return Family(Bates).reference_surfaces(params, grid)


@functools.lru_cache(32)
def _table(model: Bates, grid: Grid) -> tuple[np.ndarray, float]:
    variances, shift = surfaces.tabulated_variances(model.params, grid.expiries[0])
    return _surfaces(model, variances, grid).reshape(len(variances), -1).astype(np.float32), shift
