"""Surfaces to train direct nets on: nodes of all the models, their blends, bumps and noise."""

import math

import numpy as np

from simcal.calibration.pricers import surrogate_of
from simcal.calibration.repricing import model_vols, reference_vols
from simcal.calibration.space import Space
from simcal.errors import InputError
from simcal.market.curves import Curve
from simcal.market.grid import Grid
from simcal.models.base import Family
from simcal.models.bergomi.model import Bergomi, BergomiFamily, RoughBergomi
from simcal.models.bergomi.process import BergomiProcess
from simcal.models.heston.model import Heston
from simcal.models.surrogate import surrogate_vols
from simcal.nets.training import Progress
from simcal.scenarios.scenario import Scenario

# The ranges of Roeder and Dimitroff's data sets.
BERGOMI_RANGES = {"xi": (0.01, 0.16), "eta": (0.3, 4), "rho": (-1, 0), "hurst": (0.025, 0.5), "beta": (0, 10)}
HESTON_RANGES = {
    "v0": (1e-4, 0.04),
    "kappa": (1, 10),
    "theta": (0.01, 0.2),
    "sigma": (0.01, 1),
    "rho": (-0.95, -0.1),
}
_NODES_PER_DATE = 16
_BLOCK = 10_000


def _log_uniform(random: np.random.Generator, low: float, high: float, size: int | None = None) -> np.ndarray:
    return np.exp(random.uniform(math.log(low), math.log(high), size))


def surrogate_surfaces(family: Family, params: np.ndarray, grid: Grid) -> np.ndarray:
    """Flat surfaces (row, point) of `params`, with NaN outside the surrogate's domain."""
    _, strikes, atm = grid.arrays
    vols, row = np.empty((len(params), strikes.size), np.float32), strikes.reshape(1, -1).astype(np.float32)
    surrogate_vols(surrogate_of(family, grid.expiries), params.astype(np.float32, "C"), row, atm >= 0, vols)
    return vols


def random_params(family: Family, count: int, random: np.random.Generator) -> np.ndarray:
    """Heston parameters as fits and nodes have them, or Bergomi ones in the paper's ranges at any level."""
    if family.model is Heston:
        theta, kappa = _log_uniform(random, 0.06, 0.7, count) ** 2, _log_uniform(random, 0.08, 25, count)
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
    params = np.column_stack(
        [random.uniform(*BERGOMI_RANGES[name.split("_")[0]], count) for name in family.names]
    )
    curve = params[:, :-3]
    curve[:] = curve[:, :1] * (curve / curve[:, :1]) ** np.minimum(random.uniform(0, 1.6, (count, 1)), 1)
    curve *= np.exp(random.normal(0, 0.7, (count, 1)))
    return params


def _random_world(random: np.random.Generator, rough: bool) -> BergomiFamily:
    times = np.geomspace(0.05, 12, 12) * random.uniform(0.7, 1.3)
    slope = random.normal(0, 0.5) * np.exp(-times / _log_uniform(random, 0.2, 4))
    logs = (slope + random.normal(0, 0.12 * random.random(), 12)) * (random.random() < 0.6)
    xi = Curve(times, np.exp(random.normal(math.log(0.045), 0.7) + logs))
    rho = -0.99 + 0.97 * random.random() ** 1.7
    if rough:
        hurst, beta = 0.025 + 0.425 * random.random() ** 1.3, random.uniform(0, 4) * (random.random() < 0.12)
        return RoughBergomi(xi, random.uniform(0.6, 2.9), rho, hurst, beta)
    return Bergomi(xi, random.uniform(0.5, 4.2), rho, float(_log_uniform(random, 0.3, 11)))


def _bergomi_nodes(count: int, grid: Grid, random: np.random.Generator, rough: bool) -> np.ndarray:
    found = []
    for _ in range(count // (3 * _NODES_PER_DATE) + 1):
        times = np.cumsum(np.ceil(_log_uniform(random, 2, 1500, 3))) / 250
        scenario = Scenario(_random_world(random, rough), times, seed=int(random.integers(2**62)))
        for step in scenario.steps(_NODES_PER_DATE):
            [nodes], [process] = step.nodes.values(), scenario.processes.values()
            assert isinstance(process, BergomiProcess)
            found.append(process.surrogate_surfaces(nodes.state, nodes.step, _NODES_PER_DATE, grid))
    return np.concatenate(found).reshape(-1, math.prod(grid.shape))


def surfaces(
    family: Family,
    grid: Grid,
    count: int,
    scenario: Scenario | None,
    random: np.random.Generator,
    progress: Progress,
) -> np.ndarray:
    """About `count` flat surfaces in random order, half of them from `scenario` on paths of their own."""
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


def own_surfaces(
    space: Space, grid: Grid, count: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Parameters drawn evenly from the user's bounds, or else the paper's ranges, and their surfaces."""
    family, default = space.family, Space.of(space.family, None, None)
    ranges = HESTON_RANGES if family.model is Heston else BERGOMI_RANGES
    low, high = np.array([ranges[name.split("_")[0]] for name in family.names]).T
    given = (space.lower != default.lower) | (space.upper != default.upper)
    params = random.uniform(
        np.where(given, space.lower, low), np.where(given, space.upper, high), (count, len(low))
    )
    pricer, expiries = reference_vols if family.model is Heston else model_vols, grid.arrays[0]
    atm = pricer(family, params, expiries, np.zeros((count, len(expiries), 1)))
    vols = pricer(family, params, expiries, grid.log_strikes(np.broadcast_to(atm, (count, *grid.shape))))
    priced = np.isfinite(vols).all(axis=(1, 2))
    return params[priced], vols[priced]


def mixed_surfaces(family: Family, grid: Grid, count: int, random: np.random.Generator) -> np.ndarray:
    """About `count` flat surfaces from all the models, with extra ones from `family`."""
    heston = Family(Heston)
    vols = np.concatenate(
        [
            _bergomi_nodes(int(0.42 * count), grid, random, True),
            _bergomi_nodes(int(0.13 * count), grid, random, False),
            surrogate_surfaces(heston, random_params(heston, int(0.23 * count), random), grid),
            surrogate_surfaces(family, random_params(family, int(0.22 * count), random), grid),
        ]
    )
    vols = random.permutation(vols[np.isfinite(vols).all(axis=1)])
    # Market smiles lie between the models', so some surfaces lean towards another one's shape.
    logs = np.log(vols).reshape(len(vols), *grid.shape)
    shapes = logs - logs.mean(axis=2, keepdims=True)
    lean = random.uniform(-0.2, 0.6, len(vols)) * (random.random(len(vols)) < 0.12)
    return np.exp(logs + lean[:, None, None] * (np.roll(shapes, 1, axis=0) - shapes)).reshape(vols.shape)


def disturbed(vols: np.ndarray, grid: Grid, random: np.random.Generator) -> np.ndarray:
    """Flat surfaces of which some have smooth bumps, a shift for each expiry, or noise in each vol."""
    count, (rows, columns) = len(vols), grid.shape

    def sizes(share: float, low: float, high: float) -> np.ndarray:
        return (_log_uniform(random, low, high, count) * (random.random(count) < share))[:, None, None]

    waves = [
        np.cos(np.outer(np.arange(5), np.linspace(0, np.pi, n))) / np.arange(1, 6)[:, None]
        for n in grid.shape
    ]
    bumps = sizes(0.25, 0.003, 0.04) * (waves[0].T @ random.standard_normal((count, 5, 5)) @ waves[1])
    bumps += sizes(0.1, 0.002, 0.02) * random.standard_normal((count, rows, 1))
    bumps += sizes(0.35, 0.001, 0.012) * random.standard_normal((count, rows, columns))
    return (vols * np.exp(bumps.reshape(vols.shape))).astype(np.float32)
