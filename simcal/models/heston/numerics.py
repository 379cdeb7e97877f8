"""Heston's fast pricers, and the parameters that its nets learn from."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from simcal.models.dynamics import Dynamics, lanes_of
from simcal.models.family import Family, TrainingSize
from simcal.models.heston.dynamics import HestonDynamics
from simcal.models.heston.fourier import implied_vols, mean_variance
from simcal.models.heston.samples import sample_smiles
from simcal.models.heston.surfaces import many_surfaces
from simcal.models.heston.surrogate import HestonSurrogate, WideHestonSurrogate
from simcal.models.surrogate_training import UNTRAINED, log_uniform, train_smiles
from simcal.nets.network import Network
from simcal.nets.storage import shipped

_SOLVER_TOLERANCE = 1e-8  # of prices; vols come out several digits better


class FourierPricer(NamedTuple):
    """The reference pricer with its analytic derivatives, as `kernels.levenberg` takes it."""

    expiries: np.ndarray

    @staticmethod
    def jets(pricer: Any, params: Any, strikes: Any, values: Any, rows: Any) -> None:
        shape = (len(pricer.expiries), len(strikes) // len(pricer.expiries))
        jacobian = np.empty((len(rows), 5))
        implied_vols(
            params,
            pricer.expiries,
            strikes.reshape(shape),
            _SOLVER_TOLERANCE,
            values.reshape(shape),
            jacobian,
        )
        for i in range(len(rows)):
            for j in range(5):
                rows[i, j + 1] = jacobian[i, j]


class HestonNumerics(Family):
    def reference_vols(self, params: np.ndarray, expiries: np.ndarray, log_strikes: np.ndarray) -> np.ndarray:
        return many_surfaces(params, expiries, log_strikes)

    def exact_pricer(self, expiries: np.ndarray) -> FourierPricer:
        return FourierPricer(expiries)

    def make_surrogate(self, expiries: np.ndarray) -> HestonSurrogate:
        return HestonSurrogate(shipped("heston").layers, expiries.astype(np.float32))

    def dynamics(self, params: np.ndarray) -> tuple[Dynamics, np.ndarray]:
        return HestonDynamics(), lanes_of(params)

    def wide_surrogate(self, expiries: np.ndarray) -> WideHestonSurrogate:
        return WideHestonSurrogate(shipped("heston-wide").layers, expiries.astype(np.float32))

    def towards_edge(self, params: np.ndarray) -> np.ndarray:
        return params * [0.97, 1.02, 0.97, 1.03, 1]

    @property
    def training_size(self) -> TrainingSize:
        return TrainingSize(150_000, 20_000, 96)

    def random_params(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Draw parameters like those of fits and of nodes, some with a v0 near 0."""
        theta, kappa = log_uniform(random, 0.06, 0.7, count) ** 2, log_uniform(random, 0.08, 25, count)
        v0 = theta * np.exp(random.normal(-0.7, 1.8, count)) * (random.random(count) > 0.08) + 1e-8
        rho = np.where(
            random.random(count) < 0.75, random.uniform(-0.98, -0.1, count), random.uniform(-0.3, 0.9, count)
        )
        sigma = (
            np.sqrt((theta + v0 / (1 + kappa)) * (1 - rho**2))
            * (1 + kappa / 2)
            * random.uniform(0.15, 3, count) ** 2
        )
        return np.column_stack([v0, kappa, theta, sigma, rho])

    def surrogate_recipes(self) -> dict[str, Callable[[Path], Network]]:
        return {"heston": self.train_surrogate, "heston-wide": partial(self.train_surrogate, wide=True)}

    def train_surrogate(self, work: Path, wide: bool = False) -> Network:
        smiles = sample_smiles(300_000, 0, wide)
        roots = np.sqrt([mean_variance.py_func(params, 1.0) for params in smiles["params"].astype(float)])
        blank = (WideHestonSurrogate if wide else HestonSurrogate)(UNTRAINED, np.ones(1, np.float32))
        width, fading, steps = (56, 0.3, 100_000) if wide else (40, 2, 50_000)
        return train_smiles(
            blank, smiles, roots, (width,) * 3, fading, steps=steps, seed=0, rate=6e-3, decay=0.002
        )
