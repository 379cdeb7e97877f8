"""Random rough Heston smiles from the reference pricer, for training the surrogate."""

import functools

import numpy as np

from simcal.market.curves import Curve
from simcal.models.rough_heston.curves import basis_totals, cell_lags
from simcal.models.rough_heston.paths import FACTORS, RoughHestonDynamics, exponentials, starting_state
from simcal.models.rough_heston.riccati import smile_deviations
from simcal.models.rough_heston.surrogate import EDGES, MAX_DECAY, MAX_RHO, MAX_SHARPNESS
from simcal.models.smile_labels import labelled_smiles
from simcal.models.surrogate_training import log_uniform, mixture

_GROUP = 128  # smiles that share a Hurst exponent, and so the pricer's weights
_STEPS = 100


def _node_curves(hurst: float, random: np.random.Generator) -> np.ndarray:
    """Simulate the cell totals of nodes' curves, on young and old, calm and wild paths."""
    ones, flat = np.ones(_GROUP), Curve([1], [1])
    kappa = np.where(random.random(_GROUP) < 0.6, 0, log_uniform(random, 0.1, 8, _GROUP))
    sigma = log_uniform(random, 0.7, 5, _GROUP)
    state = starting_state(np.column_stack([ones, sigma, 0 * ones, hurst * ones, kappa]))
    normals = random.standard_normal((2, len(state), _STEPS, state.shape[2]), np.float32)
    times = np.linspace(0, log_uniform(random, 0.1, 8), _STEPS + 1)
    RoughHestonDynamics().advance(state, times, normals, np.empty_like(normals[0]))
    factors = state[:, 1 : 1 + FACTORS].transpose(0, 2, 1).reshape(_GROUP, FACTORS)
    rows = zip(
        factors,
        exponentials(hurst * ones, kappa)[0],
        cell_lags(log_uniform(random, 0.05, 5, _GROUP)),
        strict=True,
    )
    return np.array([np.append(1, own) @ basis_totals(flat, 0, rates, lags) for own, rates, lags in rows])


def _curves(hurst: float, random: np.random.Generator) -> np.ndarray:
    """Draw cell totals that add up to 1: flat, a node's, stepped, or a node's on a stepped curve."""
    lengths, middles = np.diff(EDGES), 0.5 * (EDGES[1:] + EDGES[:-1])
    nodes = _node_curves(hurst, random)
    usable = (random.random(_GROUP) < 0.55) & (nodes.sum(axis=1) > 0.8 * abs(nodes).sum(axis=1))
    totals = np.where(usable[:, None], np.maximum(nodes, 0), lengths)
    for row in np.flatnonzero(random.random(_GROUP) < 0.35):
        ends = np.sort(random.random(random.integers(1, 10)))
        logs = random.standard_normal(len(ends) + 1) * log_uniform(random, 0.1, 2)
        levels = np.exp(np.cumsum(0.6 * logs) if random.random() < 0.5 else logs)
        totals[row] *= levels[np.searchsorted(ends, middles)]
    return totals / totals.sum(axis=1, keepdims=True)


def _group(random: np.random.Generator) -> dict[str, np.ndarray]:
    """Price random smiles with one Hurst exponent, drawn in the terms of `RoughHestonSurrogate.features`."""
    either = functools.partial(mixture, random)
    draw = functools.partial(log_uniform, random, size=_GROUP)
    hurst = float(np.clip(-0.005 + 0.54 * random.random() ** 1.5, 0.008, 0.5))
    rho = (
        1.001
        * MAX_RHO
        * either(0.8, np.sin(random.uniform(-np.pi / 2, -0.1, _GROUP)), random.uniform(-1, 1, _GROUP))
    )
    rho = either(0.7, rho, random.uniform(-0.9, -0.5, _GROUP))
    top = 1.05 * MAX_SHARPNESS * np.sqrt(1.001 - rho**2)
    strength = either(0.55, random.uniform(0, 3, _GROUP), 0.5 * (2 * top) ** random.random(_GROUP))
    decay = either(0.55, np.zeros(_GROUP), either(0.8, draw(0.05, 10), draw(5, 1.1 * MAX_DECAY)))
    deviation = either(0.8, draw(0.01, 1.5), draw(1e-3, 12))
    shapes = np.column_stack([strength * deviation * (1 + 0.6 * decay), rho, decay])
    totals = _curves(hurst, random) * deviation[:, None] ** 2
    params = np.column_stack([totals, shapes[:, :2], np.full(_GROUP, hurst), decay])
    price = functools.partial(smile_deviations, hurst, shapes, EDGES[None], totals, tolerance=1e-8)
    return labelled_smiles(params, price, random)


def sample_smiles(count: int, seed: int) -> dict[str, np.ndarray]:
    """Price about `count` random smiles of expiry 1.

    Their params are the cells' totals, sigma, rho, hurst and kappa.
    """
    random = np.random.default_rng(seed)
    groups = [_group(random) for _ in range(-(-count // _GROUP))]
    return {name: np.concatenate([group[name] for group in groups]) for name in groups[0]}
