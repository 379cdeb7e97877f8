"""The Heston surrogate's features and domain."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from simcal.kernels.algebra import expm1, log1p, value_of, where
from simcal.kernels.dense import Layers
from simcal.kernels.simd import Pack, View
from simcal.models.surrogate import smile_jets

MAX_DECAY = 1000.0
MAX_DEVIATION = 10.0


class _Arrays(NamedTuple):
    layers: Layers
    expiries: np.ndarray


class HestonSurrogate(_Arrays):
    Z_RANGE = (-12.0, 7.0)
    FOCUS = (0.25, 1.3)
    TERMS = 23
    FEATURES = 10
    MAX_SHARPNESS = 16.0  # the smile has a kink as the vol of vol grows and rho nears -1 or 1
    MAX_RHO = 0.9991
    jets = staticmethod(smile_jets)

    def features(
        self: Any, params: View, index: Pack, read: Callable[[Pack], Any]
    ) -> tuple[list[Any], Any, Pack]:
        """Return the net's inputs, the deviation that scales its output, and whether it is in its domain.

        `decay` is kappa T, and `share` the part of the mean variance that comes from v0.

        `strength` = sigma T / (deviation (1 + kappa T / 2)) is about the vol of the total variance, relative
        to its level. `sharpness` is that over sqrt(1 - rho^2).
        """
        v0, kappa, theta, sigma, rho = (read(params[row, 0:]) for row in range(5))
        expiry = self.expiries[index]
        decay = kappa * expiry + 1e-12
        kept = -expm1(-decay) / decay
        series = decay * (1 / 2 - decay * (1 / 6 - decay * (1 / 24 - decay * (1 / 120))))
        gained = where(value_of(decay) < 0.1, series, 1 - kept)
        mean = v0 * kept + theta * gained
        deviation, share = (mean * expiry).sqrt(), v0 * kept / mean
        strength = sigma * expiry / (deviation * (1 + 0.5 * decay))
        across = (1.0001 - rho * rho).sqrt()
        sharpness = strength / across
        features = [strength / (1 + strength), log1p(strength), log1p(sharpness), rho, across, log1p(decay)]
        features += [kept, share, (share + 0.01).sqrt(), log1p(deviation)]
        limits = zip(
            (sharpness, decay, deviation), (self.MAX_SHARPNESS, MAX_DECAY, MAX_DEVIATION), strict=True
        )
        inside = abs(value_of(rho)) <= self.MAX_RHO
        for number, limit in limits:
            inside &= value_of(number) <= limit
        return features, deviation, inside


class WideHestonSurrogate(HestonSurrogate):
    """A larger net for nodes whose variance is near 0: their smiles are sharp, and fixed strikes far out."""

    Z_RANGE = (-400.0, 250.0)
    TERMS = 31
    MAX_SHARPNESS = 120.0
    MAX_RHO = 0.98
