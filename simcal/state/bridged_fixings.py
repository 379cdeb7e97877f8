"""The fixings that a host with its own surfaces leaves out, drawn on Brownian bridges between its spots."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from simcal.kernels.random import by_path, normals
from simcal.market.curves import Market
from simcal.market.grid import Grid, at_the_money
from simcal.state.market import MarketState

_STREAM = 2**28  # and upwards: apart from the streams of `Drivers`


class Ends(NamedTuple):
    """What a bridge needs of one of the host's dates, by underlying."""

    time: float
    spots: Mapping[str, np.ndarray]
    surfaces: Mapping[str, np.ndarray]

    @classmethod
    def of(cls, market: MarketState) -> Ends:
        each = market.underlyings.items()
        return cls(market.time, {name: x.spot for name, x in each}, {name: x.surfaces() for name, x in each})


def bridge_normals(seed: int, mixing: np.ndarray, paths: range, draws: range) -> np.ndarray:
    """Return normals (underlying, draw, path), with the correlations that `mixing` gives."""
    mixed = np.zeros((len(mixing), len(draws), len(paths)))
    for source, weights in enumerate(mixing.T):  # a matrix product's bits would vary with the block
        tiles, first = normals(seed, _STREAM + source, paths, draws)
        mixed += weights[:, None, None] * by_path(tiles, len(paths))[first : first + len(draws)]
    return mixed


def short_variance(grid: Grid, today: np.ndarray, *surfaces: np.ndarray) -> np.ndarray:
    """Return each path's mean ATM variance at the shortest expiry. Day 0's stands in for a missing one."""
    usual, *found = (
        at_the_money(grid.log_strikes(each), each)[:, 0] ** 2 for each in (today[None], *surfaces)
    )
    # Day 0 has one surface for all paths.
    return np.mean(np.broadcast_arrays(*(np.where(np.isnan(each), usual, each) for each in found)), axis=0)


def realised_variance(market: Market, times: np.ndarray, spots: np.ndarray) -> np.ndarray:
    """Return each path's own variance from the first of `times` to the last, for want of a surface."""
    ends = times[[0, -1]]
    logs = np.log(
        (spots[[0, -1]] - market.dividends_ahead(ends)[:, None]) / market.pure.forward(ends)[:, None]
    )
    return (logs[1] - logs[0]) ** 2 / (ends[1] - ends[0])


def bridged(
    market: Market, times: np.ndarray, spots: np.ndarray, variance: np.ndarray, draws: np.ndarray
) -> np.ndarray:
    """Return `spots` (time, path) with its rows of NaN filled in. The first and the last are known.

    `draws` are normals for the steps between `times`.
    """
    cash, means = market.dividends_ahead(times)[:, None], market.pure.forward(times)[:, None]
    walk = np.vstack([0 * draws[:1], (np.sqrt(np.diff(times)[:, None] * variance) * draws).cumsum(axis=0)])
    missing = np.isnan(spots).all(axis=1)
    known, gaps = np.flatnonzero(~missing), np.log((spots - cash) / means) - walk
    places = known.searchsorted(np.flatnonzero(missing))
    before, after = known[places - 1], known[places]
    shares = ((times[missing] - times[before]) / (times[after] - times[before]))[:, None]
    logs = walk[missing] + (1 - shares) * gaps[before] + shares * gaps[after]
    spots = spots.copy()
    spots[missing] = means[missing] * np.exp(logs) + cash[missing]
    return spots
