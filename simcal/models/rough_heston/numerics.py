"""Rough Heston's fast pricers, and the parameters that its nets learn from."""

from pathlib import Path
from typing import Any

import numpy as np

from simcal.errors import InputError
from simcal.market.curves import Curve
from simcal.models.dynamics import Dynamics
from simcal.models.family import Family, TrainingSize
from simcal.models.rough_heston.curves import cell_lags, curve_totals
from simcal.models.rough_heston.paths import RoughHestonDynamics, starting_state
from simcal.models.rough_heston.samples import sample_smiles
from simcal.models.rough_heston.surrogate import DOMAIN, EDGES, RoughHestonSurrogate
from simcal.models.surrogate_training import UNTRAINED, kept_smiles, log_uniform, train_smiles
from simcal.nets.network import Network
from simcal.nets.storage import shipped


class RoughHestonNumerics(Family):
    slow_reference = True
    surrogate_name = "rough-heston"
    domain = DOMAIN

    def make_surrogate(self, expiries: np.ndarray) -> RoughHestonSurrogate:
        ends, lags = self.pieces or (1.0,), cell_lags(expiries)
        totals = np.stack([curve_totals(Curve(ends, unit), 0, lags) for unit in np.eye(len(ends))], axis=1)
        return RoughHestonSurrogate.of(shipped("rough-heston").layers, expiries, totals)

    def dynamics(self, params: np.ndarray) -> tuple[Dynamics, np.ndarray]:
        if self.pieces:
            raise InputError(
                "to value path-dependent trades, RoughHeston needs a flat curve: a fitted piecewise one may "
                "fall faster than its variance can, and then no paths reprice its vols"
            )
        names = "xi", "sigma", "rho", "hurst", "kappa"
        columns = [np.broadcast_to(self.column(params, name), len(params)) for name in names]
        return RoughHestonDynamics(), starting_state(np.column_stack(columns))

    @property
    def training_size(self) -> TrainingSize:
        return TrainingSize(70_000, 15_000, 96) if self.pieces else TrainingSize(60_000, 10_000, 80)

    def random_params(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Draw parameters from the typical ranges at any level of vol, with a vol of vol in proportion."""
        params = np.column_stack([random.uniform(p.typical[0], p.typical[1], count) for p in self.parameters])
        sigma, level = self.names.index("sigma"), log_uniform(random, 0.05, 0.8, count)[:, None]
        bends = np.cumsum(random.standard_normal((count, sigma)), axis=1) * random.uniform(0, 0.4, (count, 1))
        params[:, :sigma] = level**2 * np.exp(bends)
        params[:, sigma] = level[:, 0] * random.uniform(0.4, 2.2, count) ** 2
        return params

    def random_world(self, random: np.random.Generator) -> Any:
        level, kappa = log_uniform(random, 0.1, 0.4), random.uniform(0, 3) * (random.random() < 0.5)
        hurst = 0.02 + 0.3 * random.random() ** 1.5
        return self.model(level**2, level * random.uniform(0.6, 3), random.uniform(-0.9, -0.3), hurst, kappa)

    def train_surrogate(self, work: Path) -> Network:
        smiles = kept_smiles(work / "rough-heston-smiles.npz", lambda: sample_smiles(150_000, seed=0))
        surrogate = RoughHestonSurrogate.of(UNTRAINED, np.ones(1), np.eye(len(EDGES) - 1)[None])
        roots = np.sqrt(smiles["params"][:, : len(EDGES) - 1].sum(axis=1, dtype=float))
        settings = {"steps": 45_000, "seed": 0, "rate": 6e-3, "decay": 0.002}
        return train_smiles(surrogate, smiles, roots, (56, 56, 56), **settings)
