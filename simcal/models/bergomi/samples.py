"""Random Bergomi smiles from the reference pricer, for training the surrogate."""

import numpy as np

from simcal.models.bergomi import montecarlo, volterra
from simcal.models.bergomi.montecarlo import Shape
from simcal.models.bergomi.surrogate import CELLS
from simcal.models.surrogate_training import log_uniform

# Each smile takes a few batches of paths from a pool, which eight seeds share.
_POOL, _BATCHES, _PATHS = 48, 4, 1024
# Each smile has one strike in each band of z. Its ATM strike comes on top.
_BANDS = np.arcsinh([-110, -30, -11, -5.5, -3.2, -2.2, -1.4, -0.7, 0, 0.5, 0.9, 1.3, 1.7, 2.3, 4, 9, 25, 66])


def _random_model(random: np.random.Generator) -> tuple[float, float, float, float, float]:
    """Draw eta, rho, hurst, beta and an expiry, from a little more than the surrogate's domain."""
    kind = random.random()
    hurst = 0.5 if kind < 0.27 else min(0.018 + 0.5 * random.random() ** 1.6, 0.5)
    beta = 0.0 if kind > 0.45 else 12.5 * random.random() ** 1.5
    rho = -random.random() if random.random() < 0.5 else min(random.random() ** 2 - 1, 0)
    eta = random.uniform(0, 5.2) if random.random() < 0.6 else random.uniform(0.8, 3)
    expiry = log_uniform(random, 0.02, 10.5) if random.random() < 0.7 else random.uniform(0.5, 10.5)
    return eta, rho, hurst, beta, expiry


def _log_curve(
    random: np.random.Generator, eta: float, hurst: float, beta: float, expiry: float
) -> np.ndarray:
    """Draw the log of a forward variance curve.

    It is a node's, a stepped one, their product, or now and then a flat or a ragged one.
    """
    edges = montecarlo.edges(CELLS)
    middles, logs = 0.5 * (edges[1:] + edges[:-1]), np.zeros(CELLS)
    if random.random() < 0.55:
        step = log_uniform(random, 1 / 2500, 1 / 50)
        rates, weights = volterra.exponentials(hurst, beta, step)
        ages = np.concatenate([[0], np.geomspace(step, log_uniform(random, 0.05, 30), 24)])
        reach = np.diff(ages[:, None] * volterra.average_decay(ages[:, None] * rates), axis=0)
        loadings = (reach / np.sqrt(np.diff(ages))[:, None] * weights) @ np.exp(
            -rates[:, None] * middles * expiry
        )
        moves = random.uniform(0.8, 1.4) * random.standard_normal(24) @ loadings
        logs += np.clip(eta * moves - 0.5 * eta**2 * (loadings**2).sum(axis=0), -60, 60)
    if random.random() < 0.55:
        ends = np.sort(random.random(random.integers(1, 12)) ** random.choice([1, 2]))
        jumps = random.standard_normal(len(ends) + 1) * log_uniform(random, 0.1, 3)
        logs += (0.6 * np.cumsum(jumps) if random.random() < 0.4 else jumps)[np.searchsorted(ends, middles)]
    return np.maximum(logs - logs.max(), -14)


def sample_smiles(count: int, seed: int) -> dict[str, np.ndarray]:
    """Price random smiles, and return their params, log strikes, deviations and errors.

    A row of params holds CELLS forward variances, then a `Shape`.
    """
    random, lengths = np.random.default_rng(seed), np.diff(montecarlo.edges(CELLS))
    rows: list[tuple[np.ndarray, ...]] = []
    while len(rows) < count:
        eta, rho, hurst, beta, expiry = _random_model(random)
        shape = Shape(eta * expiry**hurst, rho, hurst, beta * expiry)
        if shape.strength > 1.05 * montecarlo.MAX_STRENGTH:
            continue
        curve = np.exp(_log_curve(random, eta, hurst, beta, expiry))
        level = log_uniform(
            random, *((0.04, 1.5), (0.0005, 0.1), (1, 22))[random.choice(3, p=[0.7, 0.15, 0.15])]
        )
        curve *= level**2 / (curve @ lengths)
        steps = CELLS * (2 if shape.beta > 15 else 1)
        pool, first = montecarlo.draws(steps, _PATHS, seed // 8, _POOL), random.integers(_POOL - _BATCHES + 1)
        numbers = montecarlo.Draws(*(part[first : first + _BATCHES] for part in pool))
        levels = np.repeat(curve, steps // CELLS)
        totals = np.array([levels, np.sqrt(levels)]) * np.diff(montecarlo.edges(steps))
        z = np.sinh(random.uniform(_BANDS[:-1], _BANDS[1:]))
        # Far strikes cost a simulation each, so half of them are left out.
        z[(abs(z + 0.5) > 3) & (random.random(len(z)) < 0.5)] = np.nan
        rough_guess = montecarlo.Draws(*(part[:2, : part.shape[1] // 8].copy() for part in numbers))
        strikes = np.append(0, z * montecarlo.smile(shape, totals, np.zeros(1), rough_guess)[0, 0])
        found, wanted = np.full((2, len(strikes)), np.nan), abs(strikes) < 45
        found[:, wanted] = montecarlo.smile(shape, totals, strikes[wanted], numbers)
        if found[0, 0] < 11:
            rows.append((np.append(curve, shape), strikes, *found))
    names = ("params", "log_strikes", "deviations", "errors")
    return {
        name: np.array(column, np.float32)
        for name, column in zip(names, zip(*rows, strict=True), strict=True)
    }
