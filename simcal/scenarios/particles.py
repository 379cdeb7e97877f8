"""Holds a weighted sample of a model's paths, which is dense in the tails on every date.

Before each period, paths whose Brownian motions lie far out are split, and others are thinned. They are also
sorted by those motions, so that neighbours get evenly spread Sobol points. Neither step looks at the model,
so the sample moves smoothly with the model's parameters. After each period, the weights are adjusted so that
the sample pays the model's own prices. That takes out most of the noise of anything that is like those
payoffs.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from simcal.kernels.black import log_otm_price
from simcal.kernels.simd import LANES, aligned_copy, blank_rows
from simcal.models.base import Model
from simcal.models.process import Process
from simcal.scenarios.drivers import Drivers
from simcal.scenarios.leverage import to_returns

# examples/benchmarks/anchored_paths.py checks these.
PARTICLES = 2**14
_THINNING = 8  # one path in so many is kept as a node
_SEED = 2**40  # and upwards, far from the seeds that people choose for scenarios
_WIDENING = 0.25, 0.1
"""A path's chance to be kept grows as exp(this x z^2), for the z of the spot's motion and of the second."""
_FURTHEST = 3.5  # deviations, beyond which that chance grows no more
_BANDS = 32  # of the spot's motion, within each of which paths are sorted by the second
_Z = np.array([-3.8, -2.6, -1.7, -1, -0.45, 0, 0.4, 0.8, 1.2, 1.6, 2.1])
"""The strikes at which the sample pays the model's prices, in its ATM deviations."""
_MOST_VOL = 6.0  # times the mean, so that one wild path does not upset the nodes' weights
_RIDGE = 1e-5, 0.3
"""Each term's square is raised by the first share, and by the second over the number of paths that have the
term. That keeps the weights calm where terms are much alike, or rest on few paths."""
_PART = 1024  # paths whose normals are drawn at once, so that they stay in the cache


class Sample(NamedTuple):
    """Holds a few weighted nodes on one date, which is at `step` of the model's `process`."""

    process: Process
    step: int
    state: np.ndarray
    levels: np.ndarray
    weights: np.ndarray


class Particles:
    """Holds the sample at the end of the latest period."""

    def __init__(self, model: Model, steps_per_year: int) -> None:
        self._model, self._process = model, model.process(np.arange(2) / steps_per_year)
        self._state, self._step, self._seed = self._process.start(PARTICLES // LANES), 0, _SEED
        self._motions, self._shares = np.zeros((2, PARTICLES)), np.full(PARTICLES, 1 / PARTICLES)
        self.weights = self._shares
        """Each path's share of the probability, adjusted to the model's prices."""

    def advance(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Go through a period. Return each path's parent, and its simple returns (tile, step, LANES)."""
        parents = self._resample(times[0]) if times[0] else np.arange(PARTICLES)
        self._process, self._step = self._process.branch(self._step, times), len(times) - 1
        self._seed += 1
        drivers = Drivers(self._seed, np.ones((2, 1, 1)), times - times[0], np.array([self._step]))
        steps, noise = range(self._step), drivers.start(range(PARTICLES))
        before = aligned_copy(self._state[:, 0])
        record = blank_rows(len(before) * self._step).reshape(len(before), -1, LANES)
        for first in range(0, PARTICLES, _PART):
            tiles = slice(first // LANES, (first + _PART) // LANES)
            normals, skipped = drivers.normals([0], noise.part(first, _PART), steps)
            self._process.advance(
                self._state[tiles], steps, normals[0, 0], normals[1, 0], skipped, record[tiles]
            )
            to_returns(before[tiles], record[tiles])
        self._motions += noise.skeletons[:, :, 0].swapaxes(0, 1).reshape(2, -1)
        self.weights = self._repriced(float(times[-1]))
        return parents, record

    def _resample(self, time: float) -> np.ndarray:
        """Split and thin the paths, and return the parent of each that goes on."""
        z = self._motions / np.sqrt(time)
        held = z.clip(-_FURTHEST, _FURTHEST)
        chances = np.exp(_WIDENING[0] * held[0] ** 2 + _WIDENING[1] * held[1] ** 2)
        bands = np.floor(z[0] * (_BANDS / (2 * _FURTHEST)))
        order = np.argsort(bands + np.tanh(np.where(bands % 2, z[1], -z[1]) / 4) / 2)
        totals = np.cumsum((self._shares * chances)[order])
        parents = order[totals.searchsorted((np.arange(PARTICLES) + 0.5) * (totals[-1] / PARTICLES))]
        self._shares = 1 / chances[parents]
        self._shares /= self._shares.sum()
        self._state, self._motions = _chosen(self._state, parents), self._motions[:, parents]
        return parents

    def _repriced(self, time: float) -> np.ndarray:
        """Return weights under which the paths pay the model's forward, and its options at `time`."""
        spots = np.exp(self._state[:, 0].ravel())
        logs = _Z * min(np.sum(abs(spots - 1) * self._shares) * np.sqrt(np.pi / 2), 1.0)  # as under Black
        deviations = self._model.implied_vol(time, np.exp(logs)) * time**0.5
        logs, deviations = logs[deviations > 0], deviations[deviations > 0]  # a strike out of reach has none
        signs = np.where(logs < 0, -1, 1)[:, None].astype(np.float32)
        payoffs = np.maximum(signs * (spots - np.exp(logs)[:, None].astype(np.float32)), 0)
        terms = np.vstack([np.ones_like(spots), spots - 1, payoffs])
        return _adjusted(self._shares, terms, np.append([1, 0], np.exp(log_otm_price(logs, deviations))))

    def thinned(self, levels: np.ndarray, strikes: np.ndarray) -> Sample:
        """Return some of the paths as nodes, whose spots are taken from `levels`.

        Around each of the `strikes`, they have the whole sample's probability, and its moments of the vol.
        """
        horizon = 0.5 * float(self._process.times[self._step])
        vols = np.sqrt(
            np.maximum(self._process.mean_variance(self._state, self._step, horizon).ravel(), 1e-12)
        )
        vols = np.minimum(vols / np.sum(vols * self._shares), _MOST_VOL)
        powers, kept = np.array([np.ones_like(vols), vols, vols**2]), np.arange(0, PARTICLES, _THINNING)
        hats = np.array([np.interp(levels[kept], strikes, each) for each in np.eye(len(strikes))])
        terms = np.vstack([*(powers[:, None, kept] * hats), np.maximum(levels[kept] - strikes[-1], 0)])
        beyond = np.sum(np.maximum(levels - strikes[-1], 0) * self.weights)
        wanted = np.append(hat_sums(strikes, levels, powers * self.weights), beyond)
        weights = _adjusted(self._shares[kept] * _THINNING, terms, wanted)
        return Sample(self._process, self._step, _chosen(self._state, kept), levels[kept], weights)


def _adjusted(weights: np.ndarray, terms: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return the nearest weights that give `terms` (term, path) about the `wanted` sums.

    This is the regression estimator of survey sampling, which treats each term as a control variate.
    """
    weighted, counts = terms * weights, np.count_nonzero(terms, axis=1)
    products = np.einsum("ap,bp->ab", weighted, terms.astype(float))  # a matrix product's bits would vary
    ridges = np.where(counts, np.diag(products) * (_RIDGE[0] + _RIDGE[1] / (counts + 1e-9)) + 1e-30, 1)
    shifts = np.linalg.solve(products + np.diag(ridges), wanted - weighted.sum(axis=1))
    return weights + np.einsum("a,ap->p", shifts, weighted)


def hat_sums(strikes: np.ndarray, levels: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    """Share each path's `amounts` (row, path) between the two strikes around its level, and add them up."""
    places = np.interp(levels.ravel(), strikes, np.arange(len(strikes)))
    below = np.minimum(places.astype(np.intp), len(strikes) - 2)
    sums, above = np.zeros((len(amounts), len(strikes))), places - below
    for total, row in zip(sums, amounts.reshape(len(amounts), -1), strict=True):
        upper = np.bincount(below, row * above, len(strikes) - 1)
        total[:-1] = np.bincount(below, row, len(strikes) - 1) - upper
        total[1:] += upper
    return sums


def _chosen(state: np.ndarray, paths: np.ndarray) -> np.ndarray:
    """Return the state of some paths, whose number is a multiple of LANES."""
    rows = state.transpose(0, 2, 1).reshape(-1, state.shape[1]).take(paths, axis=0)
    return aligned_copy(rows.reshape(-1, LANES, state.shape[1]).transpose(0, 2, 1))
