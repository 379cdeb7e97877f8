"""Random Heston smiles from the Fourier pricer, for training the surrogate."""

from functools import partial

import numpy as np

from simcal.models.heston.surfaces import surface
from simcal.models.heston.surrogate import HestonSurrogate, WideHestonSurrogate
from simcal.models.surrogate_training import log_uniform, mixture

# Each smile has one strike in each band of z. Its ATM strike comes on top.
_BANDS = np.arcsinh(
    [-12.2, -8, -5, -3.2, -2.2, -1.4, -0.7, -0.3, 0, 0.3, 0.6, 0.9, 1.3, 1.7, 2.3, 3.3, 5, 7.1]
)
_WIDE_BANDS = np.arcsinh(
    [-408, -120, -45, -20, -10, -5, -3, -1.8, -0.9, -0.3, 0, 0.3, 0.6, 1, 1.5, 2.2, 3.3, 6, 12, 25, 70, 255]
)


def sample_smiles(count: int, seed: int, wide: bool = False) -> dict[str, np.ndarray]:
    """Price random smiles at expiry 1, and return their params, log strikes, deviations and zero errors.

    They are drawn in the terms of `HestonSurrogate.features`, so that they fill its domain.
    """
    random = np.random.default_rng(seed)
    either = partial(mixture, random)

    def uniform(low: float = 0, high: float = 1) -> np.ndarray:
        return random.uniform(low, high, count)

    decay = either(0.8, log_uniform(random, 0.05, 40, count), log_uniform(random, 1e-3, 1100, count))
    strength = either(0.6, uniform(0, 3), log_uniform(random, 0.02, 13, count))
    deviation = either(0.8, log_uniform(random, 0.02, 1.5, count), log_uniform(random, 1e-3, 11, count))
    rho = 0.9992 * either(0.5, np.sin(uniform(-np.pi / 2, 0)), np.sin(uniform(-np.pi / 2, np.pi / 2)))
    # Fits to Bergomi nodes gather at strong skews.
    skewed = random.random(count) < 0.2
    rho[skewed] = uniform(-0.97, -0.6)[skewed]
    top = 1.05 * HestonSurrogate.MAX_SHARPNESS * np.sqrt(1 - rho**2)
    strength = np.where(skewed | (strength > top), top * uniform(), strength)
    if wide:
        rho *= 0.983
        top = 1.05 * WideHestonSurrogate.MAX_SHARPNESS * np.sqrt(1 - rho**2)
        strength = either(0.6, strength, 2 * (top / 2) ** uniform())
        deviation = either(0.6, deviation, log_uniform(random, 2e-3, 0.1, count))
    kept, ratio = -np.expm1(-decay) / decay, np.exp(2 * random.standard_normal(count))
    share = either(0.5, kept * ratio / (kept * ratio + 1 - kept), np.sin(uniform(0, np.pi / 2)) ** 2)
    v0, theta = deviation**2 * share / kept, deviation**2 * (1 - share) / (1 - kept)
    params = np.column_stack([v0, decay, theta, strength * deviation * (1 + 0.5 * decay), rho])
    bands = _WIDE_BANDS if wide else _BANDS
    z = np.insert(np.sinh(random.uniform(bands[:-1], bands[1:], (count, len(bands) - 1))), 0, 0, axis=1)
    z[abs(z) * deviation[:, None] > 300] = np.nan  # far beyond the largest log strike
    vols = np.array([surface(p, np.ones(1), row[None], 0)[0] for p, row in zip(params, z, strict=True)])
    columns = {"params": params, "log_strikes": z * vols[:, :1], "deviations": vols, "errors": 0 * vols}
    return {name: column[vols[:, 0] > 0].astype(np.float32) for name, column in columns.items()}
