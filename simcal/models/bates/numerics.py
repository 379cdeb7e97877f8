"""Bates's fast pricers, and the parameters that its nets learn from."""

from functools import partial
from pathlib import Path

import numpy as np

from simcal.models.bates.fourier import smile_vols
from simcal.models.bates.jumps import BatesDynamics
from simcal.models.bates.surrogate import BatesSurrogate
from simcal.models.dynamics import Dynamics, lanes_of
from simcal.models.family import Family, TrainingSize
from simcal.models.smile_labels import labelled_smiles
from simcal.models.surrogate_training import UNTRAINED, log_uniform, mixture, root_variances, train_smiles
from simcal.nets.network import Network
from simcal.nets.storage import shipped


class BatesNumerics(Family):
    slow_exact_fits = True
    surrogate_name = "bates"

    def reference_vols(self, params: np.ndarray, expiries: np.ndarray, log_strikes: np.ndarray) -> np.ndarray:
        smiles = params.repeat(len(expiries), axis=0), np.tile(expiries, len(params))
        return smile_vols(*smiles, log_strikes.reshape(-1, log_strikes.shape[2])).reshape(log_strikes.shape)

    def make_surrogate(self, expiries: np.ndarray) -> BatesSurrogate:
        return BatesSurrogate(shipped("bates").layers, expiries.astype(np.float32))

    def dynamics(self, params: np.ndarray) -> tuple[Dynamics, np.ndarray]:
        return BatesDynamics(), lanes_of(params)

    def towards_edge(self, params: np.ndarray) -> np.ndarray:
        return params * [0.97, 1.02, 0.97, 1.03, 1, 1.02, 1.02, 1.02]

    @property
    def training_size(self) -> TrainingSize:
        return TrainingSize(70_000, 25_000, 96, refining=12_000)

    def random_params(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Draw parameters whose jumps carry a small to a large share of the variance.

        They range from rare crashes to frequent small steps.
        """
        either = partial(mixture, random)
        level = np.clip(np.exp(random.normal(np.log(0.18), 0.8, count)), 0.008, 2)
        v0 = np.exp(either(0.75, random.normal(-0.5, 0.5, count), random.normal(-2, 1.8, count)))
        kappa = either(0.8, np.exp(random.normal(0.4, 0.9, count)), log_uniform(random, 1e-3, 100, count))
        theta = np.exp(random.normal(-0.3, 0.9, count)) * (1 + 0.5 / kappa)
        rho = either(0.75, random.uniform(-0.97, -0.4, count), random.uniform(-0.999, 0.8, count))
        rho = either(0.96, rho, -1 + log_uniform(random, 1e-3, 0.03, count))
        sigma = (1 + 0.3 * kappa) * either(
            0.85, np.exp(random.normal(0.7, 0.6, count)), random.uniform(0, 1, count)
        )
        intensity = either(0.9, log_uniform(random, 0.004, 21, count), random.uniform(15, 21, count))
        variance = either(0.8, np.exp(random.normal(-1.7, 0.7, count)), log_uniform(random, 1e-3, 2, count))
        size = np.sqrt(variance / intensity) * np.maximum(0.1 / intensity, 1) ** 0.4 * level
        angle = (
            either(0.75, random.uniform(0, 0.55, count), random.uniform(-0.15, 1.1, count).clip(0, 1)) * np.pi
        )
        jumps = np.clip(-size * np.cos(angle), -2, 1), np.minimum(size * np.sin(angle), 2)
        return np.column_stack(
            [v0 * level**2, kappa, theta * level**2, sigma * level, rho, intensity, *jumps]
        )

    def train_surrogate(self, work: Path) -> Network:
        random, count = np.random.default_rng(0), 400_000
        short = log_uniform(random, 0.004, 11, count)
        expiries = np.where(random.random(count) < 0.5, short, log_uniform(random, 0.08, 2.2, count))
        # Rates and variances per expiry make each expiry 1.
        params = self.random_params(count, random) * expiries[:, None] ** np.array([1, 1, 1, 1, 0, 1, 0, 0])
        surrogate = BatesSurrogate(UNTRAINED, np.ones(1, np.float32))
        params = params[np.isfinite(root_variances(surrogate, params))]
        ones = np.ones(len(params))
        smiles = labelled_smiles(params, lambda strikes: smile_vols(params, ones, strikes, 1e-9), random)
        settings = {"steps": 50_000, "seed": 0, "rate": 6e-3, "decay": 0.002}
        return train_smiles(
            surrogate, smiles, root_variances(surrogate, smiles["params"]), (72, 72, 72), **settings
        )
