"""Surfaces to train direct nets on: nodes of all the models, their blends, bumps and noise."""

import math
from functools import partial

import numpy as np

from simcal.calibration.space import Space
from simcal.calibration.training.market_surfaces import market_surfaces
from simcal.errors import InputError
from simcal.market.grid import Grid
from simcal.models.catalogue import TRAINING_MIX
from simcal.models.family import Family
from simcal.models.surrogate_training import log_uniform
from simcal.nets.training import Progress
from simcal.scenarios.scenario import Scenario

_NODES_PER_DATE = 16
_BLOCK = 10_000


def _world_surfaces(family: Family, count: int, grid: Grid, random: np.random.Generator) -> np.ndarray:
    """Simulate about `count` flat surfaces of nodes, in random worlds of a model."""
    if family.random_world(np.random.default_rng(0)) is None:
        return family.surrogate_surfaces(family.random_params(count, random), grid)
    found = []
    for _ in range(count // (3 * _NODES_PER_DATE) + 1):
        times = np.cumsum(np.ceil(log_uniform(random, 2, 1500, 3))) / 250
        scenario = Scenario(family.random_world(random), times, seed=int(random.integers(2**62)))
        for step in scenario.steps(_NODES_PER_DATE):
            [nodes], [process] = step.nodes.values(), scenario.processes.values()
            found.append(
                grid.sample(partial(process.surrogate_surfaces, nodes.state, nodes.step, _NODES_PER_DATE))
            )
    return np.concatenate(found).reshape(-1, math.prod(grid.shape))


def surfaces(
    family: Family,
    grid: Grid,
    count: int,
    scenario: Scenario | None,
    random: np.random.Generator,
    progress: Progress,
) -> np.ndarray:
    """Generate about `count` flat training surfaces in random order.

    With a `scenario`, half of them are its nodes, on paths of their own.
    """
    parts = []
    if scenario is not None:
        count //= 2
        for model in scenario.models.values():
            own = Scenario(
                model,
                scenario.times,
                seed=int(random.integers(2**62)),
                grid=grid,
                steps_per_year=scenario.steps_per_year,
            )
            paths = count // (len(own.times) * len(scenario.models)) + 1
            parts += [step.implied_vol.reshape(paths, -1) for step in own.steps(paths)]
    for first in range(0, count, _BLOCK):
        parts.append(mixed_surfaces(family, grid, min(_BLOCK, count - first), random))
        progress("Making surfaces", min((first + _BLOCK) / count, 1))
    vols = np.concatenate(parts)
    if len(vols := vols[np.isfinite(vols).all(axis=1)]) < count // 10:
        raise InputError("too few surfaces on this grid lie in the surrogates' domain to train on")
    return disturbed(random.permutation(vols), grid, random)


def surfaces_with_markets(
    family: Family, grid: Grid, count: int, share: float, random: np.random.Generator, progress: Progress
) -> np.ndarray:
    """Generate about `count` flat surfaces of nodes, shuffled with `share` times as many like a market's."""
    nodes = surfaces(family, grid, count, None, random, progress)
    markets = disturbed(market_surfaces(int(share * count), grid, random), grid, random)
    return random.permutation(np.concatenate([nodes, markets]))


def own_surfaces(
    space: Space, grid: Grid, count: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draw parameters evenly from the user's bounds, or else the typical ranges, and price them."""
    family, default = space.family, Space.of(space.family, None, None)
    low, high = np.array([each.typical for each in family.parameters]).T
    given = (space.lower != default.lower) | (space.upper != default.upper)
    params = random.uniform(
        np.where(given, space.lower, low), np.where(given, space.upper, high), (count, len(low))
    )
    vols = np.full((count, *grid.shape), np.nan)
    if family.slow_reference:
        vols[:] = family.surrogate_surfaces(params, grid).reshape(vols.shape)
    if len(rows := np.flatnonzero(np.isnan(vols).any(axis=(1, 2)))):
        vols[rows] = family.reference_surfaces(params[rows], grid)
    priced = np.isfinite(vols).all(axis=(1, 2))
    return params[priced], vols[priced]


def mixed_surfaces(family: Family, grid: Grid, count: int, random: np.random.Generator) -> np.ndarray:
    """Generate about `count` flat surfaces from all the models, with extra ones from `family`."""
    parts = [
        _world_surfaces(Family(model), int(share * count), grid, random) for model, share in TRAINING_MIX
    ]
    own = round((1 - sum(share for _, share in TRAINING_MIX)) * count)
    vols = np.concatenate([*parts, family.surrogate_surfaces(family.random_params(own, random), grid)])
    vols = random.permutation(vols[np.isfinite(vols).all(axis=1)])
    # Market smiles lie between the models', so some surfaces lean towards another one's shape.
    logs = np.log(vols).reshape(len(vols), *grid.shape)
    shapes = logs - logs.mean(axis=2, keepdims=True)
    lean = random.uniform(-0.2, 0.6, len(vols)) * (random.random(len(vols)) < 0.12)
    return np.exp(logs + lean[:, None, None] * (np.roll(shapes, 1, axis=0) - shapes)).reshape(vols.shape)


def disturbed(vols: np.ndarray, grid: Grid, random: np.random.Generator) -> np.ndarray:
    """Add smooth bumps, a shift for each expiry, or noise in each vol to some of the flat surfaces."""
    count, (rows, columns) = len(vols), grid.shape

    def sizes(share: float, low: float, high: float) -> np.ndarray:
        return (log_uniform(random, low, high, count) * (random.random(count) < share))[:, None, None]

    waves = [
        np.cos(np.outer(np.arange(5), np.linspace(0, np.pi, n))) / np.arange(1, 6)[:, None]
        for n in grid.shape
    ]
    bumps = sizes(0.25, 0.003, 0.04) * (waves[0].T @ random.standard_normal((count, 5, 5)) @ waves[1])
    bumps += sizes(0.1, 0.002, 0.02) * random.standard_normal((count, rows, 1))
    bumps += sizes(0.35, 0.001, 0.012) * random.standard_normal((count, rows, columns))
    return (vols * np.exp(bumps.reshape(vols.shape))).astype(np.float32)
