"""Random surfaces of the kind that equity markets show, and that no pricing model makes.

A market's skew in z hardly fades with the expiry, and its term structure, skew and curvature move apart. The
ranges are wider than those of SPX from 1996 to 2012. `examples/benchmarks/history.py nets`
measures what the nets make of them.
"""

import math
from functools import partial

import numpy as np

from simcal.market.grid import Grid
from simcal.models.dynamics import lanes_of
from simcal.models.historical.smiles import FactorSurfaces
from simcal.models.surrogate_training import log_uniform

_KNOTS = np.array([1 / 52, 1 / 12, 1 / 6, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5, 7, 10])
_GROUP = 64  # surfaces that share their knots
_LEAST_SHARE = 0.2  # of the ATM vol. A formula's call wing that sinks below it is no market's.


def market_surfaces(count: int, grid: Grid, random: np.random.Generator) -> np.ndarray:
    """Draw about `count` flat surfaces: half of SSVI slices, and half linear in a few shapes."""
    parts = [_ssvi_surfaces(grid, random) for _ in range(count // (2 * _GROUP) + 1)]
    parts.append(_linear_surfaces(count // 2 + 1, grid, random))
    vols = np.concatenate(parts).reshape(-1, math.prod(grid.shape))
    return vols[np.isfinite(vols).all(axis=1)]


def _atm_vols(count: int, expiries: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Draw term structures (surface, expiry) that run from a short vol to a long one."""
    long = np.exp(random.normal(np.log(0.21), 0.35, (count, 1)))
    short = long * np.exp(random.normal(-0.12, 0.5, (count, 1)))
    time = 0.25 * np.exp(random.normal(0, 0.6, (count, 1)))
    power = np.exp(random.normal(np.log(0.55), 0.2, (count, 1)))
    return long + (short - long) * np.exp(-((expiries / time) ** power))


def _ssvi_surfaces(grid: Grid, random: np.random.Generator) -> np.ndarray:
    """Draw a group of surfaces as a `Historical` makes them, with the limits that keep out arbitrage."""
    knots = _KNOTS[random.integers(2) : random.integers(7, len(_KNOTS) + 1)]
    places = np.log(knots / 0.6) / 2  # about -1 at a month, and 1 at five years

    def curve(mean: float, *deviations: float) -> np.ndarray:
        return mean + random.normal(0, deviations, (_GROUP, 3)) @ places ** np.arange(3)[:, None]

    log_vols = np.log(_atm_vols(_GROUP, knots, random)) + curve(0, 0, 0.02, 0.02)
    skews = curve(-0.45, 0.13, 0.06, 0.02) - 0.015 * places
    curvatures = curve(0.24, 0.07, 0.06, 0.02) - 0.06 * places
    factors = np.hstack([np.zeros((_GROUP, 1)), log_vols, skews, curvatures])
    each_alone = np.eye(3 * len(knots)).reshape(-1, 3, len(knots))
    surfaces = FactorSurfaces(knots, np.zeros((3, len(knots))), each_alone)
    return grid.sample(partial(surfaces.vols, lanes_of(factors), _GROUP))


def _linear_surfaces(count: int, grid: Grid, random: np.random.Generator) -> np.ndarray:
    """Draw surfaces whose smiles add a slope, a bowl and a call wing to the ATM vol, or NaN for unsound ones.

    The shapes are those of Francois, Galarneau-Vincent, Gauthier and Godin (2022), in the moneyness
    m = ln(forward / strike) / sqrt(expiry). Here their widths, and the expiry at which bowl and wing fade,
    are random too.
    """
    atm = _atm_vols(count, grid.times, random)[..., None]
    slope, bowl, wing, fade, bowl_width, wing_width = random.standard_normal((6, count, 1, 1))
    # Some surfaces keep their shape beyond a last quoted expiry.
    last = np.where(random.random(count) < 0.3, log_uniform(random, 2, 10, count), np.inf)[:, None, None]
    youth = np.log(5 / np.minimum(grid.times[:, None], last)) + 0.3 * fade

    def on(points: Grid) -> np.ndarray:
        m = -points.log_strikes(np.broadcast_to(atm, (count, *points.shape))) / np.sqrt(grid.times)[:, None]
        calls = np.minimum(m, 0)
        vols = atm + (0.225 + 0.06 * slope) * (m - calls + np.tanh(calls))
        vols += (
            youth * (0.005 + 0.018 * slope + 0.028 * bowl) * np.expm1(-((m * (1 + 0.15 * bowl_width)) ** 2))
        )
        vols -= youth * (0.022 + 0.022 * wing) * np.expm1((calls * (3 + 0.5 * wing_width)) ** 3)
        return np.where(vols > _LEAST_SHARE * atm, vols, np.nan)

    return grid.sample(on)
