"""The local vol model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from simcal.market.curves import Curve
from simcal.models.base import checked_points
from simcal.models.curve_model import CurveModel
from simcal.models.dynamics import Dynamics
from simcal.models.family import Family, TrainingSize
from simcal.models.local_vol import ssvi
from simcal.models.local_vol.dynamics import LocalVolDynamics, starting_state
from simcal.models.parameters import parameter, variance_parameter
from simcal.models.surrogate_training import UNTRAINED, log_uniform


def _vols(theta: np.ndarray, shape: ArrayLike, expiry: np.ndarray, log_strike: np.ndarray) -> np.ndarray:
    """Return SSVI's vols, from the ATM total variance `theta` and `shape` = (eta, rho, gamma)."""
    eta, rho, gamma = np.asarray(shape)
    phi = ssvi.curvature(theta, eta, rho, gamma, ssvi.NUMPY)[0]
    return np.sqrt(theta / expiry * ssvi.smile(phi * log_strike, rho, ssvi.NUMPY)[0])


class LocalVolNumerics(Family):
    default_curve = "piecewise"

    def _split(self, params: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Split parameters into the curve (row, piece), and eta, rho and gamma as (3, row)."""
        first = self.names.index("eta")
        return params[:, :first], params.T[first:]

    def _spans(self, expiries: np.ndarray) -> np.ndarray:
        """Return the years of each piece of the curve that lie before each expiry: (expiry, piece)."""
        edges = np.array([0, *self.pieces[:-1], np.inf])
        return np.diff(np.minimum(edges, expiries[:, None]))

    def reference_vols(self, params: np.ndarray, expiries: np.ndarray, log_strikes: np.ndarray) -> np.ndarray:
        xi, shape = self._split(params)
        theta = (xi[:, None] * self._spans(expiries)).sum(axis=2, keepdims=True)
        with np.errstate(all="ignore"):
            return _vols(theta, shape[..., None, None], expiries[:, None], log_strikes)

    def make_surrogate(self, expiries: np.ndarray) -> ssvi.SsviPricer:
        return ssvi.SsviPricer(
            UNTRAINED, expiries.astype(np.float32), self._spans(expiries).astype(np.float32)
        )

    def dynamics(self, params: np.ndarray) -> tuple[Dynamics, np.ndarray]:
        xi, shape = self._split(params)
        return LocalVolDynamics(self.pieces), starting_state(xi, *shape)

    @property
    def training_size(self) -> TrainingSize:
        return TrainingSize(80_000, 15_000, 96)

    def random_params(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Draw curves at any level, with smiles of every strength that is free of arbitrage."""
        steps = random.standard_normal((count, self.names.index("eta"))) * random.uniform(0, 0.4, (count, 1))
        xi = log_uniform(random, 0.06, 0.7, count)[:, None] ** 2 * np.exp(np.cumsum(steps, axis=1))
        gamma, rho = random.uniform(0.1, 0.7, count), 0.6 - 1.55 * np.sqrt(random.random(count))
        eta = log_uniform(random, 0.2, 3, count) * (0.5 * xi.mean(axis=1)) ** (gamma - 0.5)
        return np.column_stack([xi, eta, rho, gamma])


@dataclass(frozen=True)
class LocalVol(CurveModel):
    """An SSVI surface, with the local vol that reprices it. It is free of arbitrage for all its parameters.

    `xi` is the ATM forward variance, a number or a `Curve`: its integral to an expiry is the ATM total
    variance theta. `rho` tilts the smile, and its curvature is about eta theta^-gamma.

    >>> desk = LocalVol(xi=Curve([1, 2], [0.04, 0.06]), eta=1.2, rho=-0.6, gamma=0.4)
    >>> desk.implied_vol(2.0, [0.8, 1.0]).round(4).tolist()
    [0.2629, 0.2236]
    """

    xi: float | Curve = variance_parameter(curve=True, typical=(0.01, 0.16))
    eta: float = parameter(0, 100, 1.3, shift=0.2, spread=(0.3, 6), typical=(0.3, 3))
    rho: float = parameter(
        -0.99, 0.99, -0.6, shift=2, limits=(-0.999, 0.999), spread=(-0.9, 0.6), typical=(-0.9, 0)
    )
    gamma: float = parameter(0, 1, 0.4, shift=1, spread=(0.1, 0.7), typical=(0.2, 0.6))
    broadcasts: ClassVar[bool] = False
    numerics: ClassVar[type[Family]] = LocalVolNumerics

    def implied_vol(self, expiry: ArrayLike, moneyness: ArrayLike) -> np.ndarray:
        expiries, log_strikes, _ = checked_points(expiry, moneyness)
        return _vols(self.curve.integral(expiries), (self.eta, self.rho, self.gamma), expiries, log_strikes)

    def local_vol(self, time: ArrayLike, moneyness: ArrayLike) -> np.ndarray:
        """Return Dupire's vol at `time`, where the spot is `moneyness` times today's forward for then."""
        times, log_strikes, _ = checked_points(time, moneyness)
        theta = self.curve.integral(times)
        phi, fall = ssvi.curvature(theta, self.eta, self.rho, self.gamma, ssvi.NUMPY)
        return np.sqrt(
            self.curve(times) * ssvi.local_rate(log_strikes, theta, phi, fall, self.rho, ssvi.NUMPY)
        )
