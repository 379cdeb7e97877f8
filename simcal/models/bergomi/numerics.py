"""The Bergomi family's fast pricers, their limit on eta, and the worlds that nets learn from."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from simcal.errors import InputError
from simcal.market.curves import Curve
from simcal.models.bergomi.fitted import fitted_dynamics
from simcal.models.bergomi.montecarlo import MAX_STRENGTH, Shape, cell_totals, edges
from simcal.models.bergomi.samples import sample_smiles
from simcal.models.bergomi.surrogate import CELLS, DOMAIN, MAX_EXPIRY, BergomiSurrogate, moment_weights
from simcal.models.dynamics import Dynamics
from simcal.models.family import Family
from simcal.models.surrogate_training import UNTRAINED, kept_smiles, log_uniform, train_smiles
from simcal.nets.network import Network
from simcal.nets.storage import shipped

_STAIRS = 16  # boxes along the limit on eta
_NEAR_LIMIT = 0.97  # a fit whose eta is above this share of its limit is held back by it
_SHARDS, _SHARD_SIZE = 48, 5000


class BergomiNumerics(Family):
    slow_reference = True
    surrogate_name = "bergomi"
    domain = DOMAIN

    def accurate_vols(self, model: Any, expiry: np.ndarray, moneyness: np.ndarray) -> np.ndarray:
        return model.monte_carlo(expiry, moneyness).vol

    def dynamics(self, params: np.ndarray) -> tuple[Dynamics, np.ndarray]:
        return fitted_dynamics(self, params)

    def make_surrogate(self, expiries: np.ndarray) -> BergomiSurrogate:
        if expiries[-1] > MAX_EXPIRY * 1.0001:
            raise InputError(
                f"Bergomi models are fitted on expiries up to {MAX_EXPIRY:g} years, not {expiries[-1]:g}"
            )
        ends, ones = self.pieces or (1.0,), np.ones((len(expiries), CELLS, 1))
        pieces = [cell_totals(Curve(ends, unit), 0, expiries, CELLS) for unit in np.eye(len(ends))]
        moments = np.concatenate([moment_weights(totals, ones) for totals in pieces], axis=1)
        # Empty cells hold a tiny positive total, whose products would be slow subnormal numbers.
        moments[moments < 1e-20] = 0
        given = [np.nan if name in self.names else getattr(self.model, name) for name in ("hurst", "beta")]
        layers = shipped("bergomi").layers
        return BergomiSurrogate(layers, expiries.astype(np.float32), moments, np.array(given, np.float32))

    def _largest_eta(self, params: np.ndarray, expiry: float) -> Any:
        """Return the eta at which each row's `Shape.strength` at `expiry` reaches Monte Carlo's limit."""
        hurst, beta = self.column(params, "hurst"), self.column(params, "beta")
        return MAX_STRENGTH / Shape(expiry**hurst, 0, hurst, beta * expiry).strength

    def at_limit(self, params: np.ndarray, expiry: float) -> np.ndarray:
        return self.column(params, "eta") >= _NEAR_LIMIT * self._largest_eta(params, expiry)

    def boxes_inside_limit(
        self, lower: np.ndarray, upper: np.ndarray, expiry: float
    ) -> Iterator[tuple[Any, Any]]:
        # The limit falls as hurst grows and rises with beta. The stairs run along hurst if it is fitted.
        rough = "hurst" in self.names
        eta, along = self.names.index("eta"), self.names.index("hurst" if rough else "beta")
        low, high, shift = lower[along], upper[along], self.parameters[along].shift
        corners = np.tile(lower, (200, 1))
        corners[:, along] = np.clip(np.geomspace(low + shift, high + shift, 200) - shift, low, high)
        corners = corners[self._largest_eta(corners, expiry) < upper[eta] / _NEAR_LIMIT]
        picks = np.linspace(0, len(corners) - 1, min(_STAIRS, len(corners))).astype(int)
        for corner in np.unique(corners[picks], axis=0):
            floor, cap = lower.copy(), upper.copy()
            (cap if rough else floor)[along] = corner[along]
            cap[eta] = min(upper[eta], self._largest_eta(corner, expiry))
            if floor[eta] <= cap[eta]:
                yield floor, cap

    def random_params(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Draw parameters from the ranges of Roeder and Dimitroff's data sets, at any level of vol."""
        params = np.column_stack([random.uniform(p.typical[0], p.typical[1], count) for p in self.parameters])
        curve = params[:, : self.names.index("eta")]
        curve[:] = curve[:, :1] * (curve / curve[:, :1]) ** np.minimum(random.uniform(0, 1.6, (count, 1)), 1)
        curve *= np.exp(random.normal(0, 0.7, (count, 1)))
        return params

    def random_world(self, random: np.random.Generator) -> Any:
        times = np.geomspace(0.05, 12, 12) * random.uniform(0.7, 1.3)
        slope = random.normal(0, 0.5) * np.exp(-times / log_uniform(random, 0.2, 4))
        logs = (slope + random.normal(0, 0.12 * random.random(), 12)) * (random.random() < 0.6)
        xi = Curve(times, np.exp(random.normal(math.log(0.045), 0.7) + logs))
        rho = -0.99 + 0.97 * random.random() ** 1.7
        if "hurst" not in self.names:
            return self.model(xi, random.uniform(0.5, 4.2), rho, float(log_uniform(random, 0.3, 11)))
        hurst, beta = 0.025 + 0.425 * random.random() ** 1.3, random.uniform(0, 4) * (random.random() < 0.12)
        return self.model(xi, random.uniform(0.6, 2.9), rho, hurst, beta)

    def train_surrogate(self, work: Path) -> Network:
        shards = [
            kept_smiles(work / f"bergomi-smiles-{seed}.npz", partial(sample_smiles, _SHARD_SIZE, seed))
            for seed in range(_SHARDS)
        ]
        smiles = {name: np.concatenate([shard[name] for shard in shards]) for name in shards[0]}
        lengths = np.diff(edges(CELLS))
        moments = moment_weights(np.array([[lengths], [lengths]]), np.eye(CELLS)[None])
        free = np.full(2, np.nan, np.float32)
        surrogate = BergomiSurrogate(UNTRAINED, np.ones(1, np.float32), moments, free)
        roots = np.sqrt(smiles["params"][:, :CELLS] @ lengths)
        settings = {"steps": 30_000, "seed": 0, "batch": 1024, "rate": 6e-3, "decay": 0.005}
        return train_smiles(surrogate, smiles, roots, (80, 80, 80), **settings)
