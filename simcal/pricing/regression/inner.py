"""Holds several underlyings' pricing models on many inner paths, and draws their normals."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri

from simcal.kernels.jit import kernel
from simcal.kernels.simd import LANES, Cell, Pack, View, aligned_copy, blank_rows, lanewise, padded, span
from simcal.models.dynamics import Dynamics
from simcal.pricing.regression.description import WIDTH
from simcal.pricing.regression.inner_kernels import write_log_vols

# Normals are drawn once, and each step goes through them in a random order. These many take 3 MB.
# examples/benchmarks/portfolio_nested.py checks the values against those from fresh normals.
_POOL_TILES, _STRATA_TILES, _STRATA_TABLES = 2**14, 2**12, 8


class Models:
    """Some underlyings' pricing models on many paths at one time. `advance` moves them in place."""

    def __init__(self, dynamics: Sequence[Dynamics], states: Sequence[np.ndarray], time: float) -> None:
        self.dynamics, self.states, self.time = dynamics, states, time
        self._features: dict[float, np.ndarray] = {}

    @classmethod
    def repeated(
        cls, dynamics: Sequence[Dynamics], rows: Sequence[np.ndarray], tiles: int, time: float
    ) -> Models:
        """Start whole tiles of paths from each of some nodes, whose states are (node, row)."""
        own, states = zip(
            *(x.repeated(nodes, tiles) for x, nodes in zip(dynamics, rows, strict=True)), strict=True
        )
        return cls(own, states, time)

    @classmethod
    def side_by_side(cls, dynamics: Sequence[Dynamics], rows: Sequence[np.ndarray], time: float) -> Models:
        """Start one path from each node. Their number is a multiple of LANES."""
        tiles = [nodes.reshape(-1, LANES, nodes.shape[1]).transpose(0, 2, 1) for nodes in rows]
        return cls(dynamics, [aligned_copy(each) for each in tiles], time)

    @property
    def drivers(self) -> int:
        return max(each.drivers for each in self.dynamics)

    def advance(self, times: np.ndarray, normals: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Step on, and return how ln(spot / forward) has moved after `steps`: (underlying, step, path).

        `normals` are (underlying, driver, tile, step, LANES). Step -1 is the start.
        """
        tiles = len(self.states[0])
        moves = np.zeros((len(self.states), len(steps), tiles, LANES), np.float32)
        record = blank_rows(tiles * (len(times) - 1)).reshape(tiles, len(times) - 1, LANES)
        for move, dynamics, state, own in zip(moves, self.dynamics, self.states, normals, strict=True):
            if len(times) > 1:
                before = state[:, 0].copy()
                dynamics.advance(state, times, own[: dynamics.drivers], record)
                for row in np.flatnonzero(steps >= 0):
                    np.subtract(record[:, steps[row]], before, out=move[row])
        self.time, self._features = float(times[-1]), {}
        return moves.reshape(len(moves), len(steps), tiles * LANES)

    def features(self, remaining: float) -> np.ndarray:
        """Return float32 (underlying, feature, path): ln vol to each of the `horizons`, then the shape.

        Trades with about as many years `remaining` share them. Paths are padded to a multiple of WIDTH.
        """
        long, middle, short = horizons(remaining)
        if long not in self._features:
            pairs, count = list(zip(self.dynamics, self.states, strict=True)), self.states[0][:, 0].size
            shapes = [dynamics.shape(state, self.time, long) for dynamics, state in pairs]
            size = len(pairs), 3 + max(map(len, shapes)), padded(count, WIDTH)
            table = blank_rows(math.prod(size) // LANES).reshape(size)
            for rows, shape, (dynamics, state) in zip(table, shapes, pairs, strict=True):
                tiles = rows[:, :count].reshape(len(rows), -1, LANES)
                for row, horizon in enumerate((long, middle, short)):
                    variances = np.require(
                        dynamics.mean_variance(state, self.time, horizon), "f4", ["C", "W"]
                    )
                    write_log_vols(variances.reshape(count), rows[row])
                for row in range(3, len(tiles)):
                    tiles[row] = shape[row - 3] if row - 3 < len(shape) else 0
            table[..., count:] = table[..., :1]
            self._features[long] = table
        return self._features[long]

    def short_vols(self) -> np.ndarray:
        """Return each path's vol over the next three weeks, as (underlying, path)."""
        return np.exp(self.features(0.25)[:, 2])


def horizons(remaining: float) -> tuple[float, float, float]:
    """Return the long, middle and short horizon of a trade's vol features."""
    long = 2.0 ** round(math.log2(max(remaining, 1 / 64)))
    short = min(1 / 16, long / 4)
    return long, math.sqrt(long * short), short


@functools.lru_cache(2)
def _pools(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Draw tiles of antithetic normals: plain ones, and tables with one in each sixteenth of the law."""
    random, half = np.random.default_rng([seed, LANES]), LANES // 2
    plain = random.standard_normal((_POOL_TILES, half), np.float32)
    plain -= plain.mean(axis=0, dtype=float)  # or else any two steps would be slightly correlated
    plain /= np.sqrt(np.mean(plain**2, dtype=float))
    shape = _STRATA_TABLES, _STRATA_TILES, half
    within = (random.permuted(np.indices(shape)[1], axis=1) + 0.5) / _STRATA_TILES
    depths = ndtri((np.arange(half) + within) / LANES)
    strata = random.permuted(depths / np.sqrt(np.mean(depths**2)), axis=2) * random.choice([-1, 1], shape)
    return np.concatenate([plain, -plain], -1), np.concatenate([strata, -strata], -1, dtype=np.float32)


@lanewise
def _spread_total(
    plain: View, orders: View, total: View, row: Pack, weights: View, out: View, tile: Pack
) -> None:
    """Write normals for the steps that have a given weighted sum, by a Brownian bridge."""
    excess = Cell(total[row, 0:])
    for step in span(weights.shape[0]):
        out[tile, step, 0:] = normals = plain[
            (orders[step, 0] + tile * orders[step, 1]) & (_POOL_TILES - 1), 0:
        ]
        excess.value -= normals * weights[step]
    for step in span(weights.shape[0]):
        out[tile, step, 0:] += excess.value * weights[step]


@lanewise
def _copy_total(total: View, row: Pack, out: View, tile: Pack) -> None:
    out[tile, 0, 0:] = total[row, 0:]


@kernel
def _fill_stratified(
    plain: np.ndarray, strata: np.ndarray, orders: np.ndarray, weights: np.ndarray, out: np.ndarray
) -> None:
    """`orders` (stream, step and then the total, 2) are the first tile to take, and the stride."""
    for stream in range(len(out)):
        table, own, (first, stride) = strata[stream % len(strata)], out[stream], orders[stream, -1]
        for tile in range(len(own)):
            row = (first + tile * stride) & (_STRATA_TILES - 1)
            if len(weights) > 1:
                _spread_total(plain, orders[stream], table, row, weights, own, tile)
            else:
                _copy_total(table, row, own, tile)


def stratified_normals(
    seed: int, random: np.random.Generator, tiles: int, shape: tuple[int, int], times: np.ndarray
) -> np.ndarray:
    """Draw the normals of inner paths, as (*shape, tile, step, LANES).

    In a tile, each driver's total move is stratified and symmetric. So the mean of a smooth function over a
    tile is nearly a quadrature. Steps do not take the pool's normals in a row, since a long period would then
    have only a few hundred shapes of path between its ends, for all training points together.
    """
    lengths, streams = np.diff(times), math.prod(shape)
    out = blank_rows(streams * tiles * len(lengths)).reshape(streams, tiles, len(lengths), LANES)
    if len(lengths):
        weights = np.sqrt(lengths / lengths.sum()).astype(np.float32)
        orders = random.integers(0, _POOL_TILES, (streams, len(lengths) + 1, 2)) | [0, 1]
        _fill_stratified(*_pools(seed), orders, weights, out)
    return out.reshape(*shape, tiles, len(lengths), LANES)
