"""The rungs of a *basket*, the underlyings that one trade reads, and the draws' weights on them.

On a joint rung every underlying moves as it does in one draw, stretched so that the rungs reach into the
tails. So all baskets share the rungs, which lie where the correlations put the draws. Vols take the nearest
of their levels, whose fits are there already.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simcal.risk.var_margin import Bounded, Rungs

P = dict(stretch=1.4, per=32, white=0.5, vol=0.3, quad=1.0, ridge=1e-3, det=1.0, power=3, nth=8)
_MOST = 512


def rung_count(underlyings: int) -> int:
    return min(P["per"] * (underlyings + 1), _MOST)


class JointRungs(NamedTuple):
    spots: np.ndarray
    levels: np.ndarray
    detours: np.ndarray

    @classmethod
    def of(cls, own: Rungs) -> JointRungs:
        spots, common, detours = P["stretch"] * own.draws[:, :_MOST]
        return cls(spots, abs(common[:, None] - own.levels).argmin(axis=1), detours)


def joint_weights(basket: Sequence[Rungs]) -> np.ndarray:
    count = rung_count(len(basket))
    tables = []
    for own in basket:
        j = JointRungs.of(own)
        rungs = np.array([j.spots, own.levels[j.levels], j.detours])[:, :count]
        tables.append(np.column_stack([[own.spots[0], own.levels[0], 0], rungs, own.draws]))
    spots, vols, detours = np.transpose(tables, (1, 2, 0))
    first = count + 1
    sizes, axes = np.linalg.eigh(np.cov(spots[first:].T))
    scale = axes * np.maximum(sizes, 1e-3) ** (-P["white"] / 2)
    vols = vols - spots * (spots * vols)[first:].sum(axis=0) / (spots**2)[first:].sum(axis=0)
    places = np.hstack([spots @ scale, P["vol"] * vols])
    plain = _spline(places[:first], places[first:])[1:]
    far = np.hstack([places, P["det"] * detours @ scale])
    near = np.hstack([places, 0 * detours])
    by_detour = _spline(np.vstack([near[:first], far[1:first]]), far[first:])[first:]
    if P.get("one"):
        plain = by_detour = _spline(far[:first], far[first:])[1:]
    return np.array([plain, by_detour], np.float32)


def bounded(loads: np.ndarray, weights: np.ndarray) -> Bounded:
    ordered = np.sort(np.vstack([0 * loads[0, :1], *loads.cumsum(axis=0)[-1:]]), axis=0)
    low, high = 2 * ordered[[0, -1]] - ordered[[P["nth"], -1 - P["nth"]]]
    return Bounded(loads.reshape(-1, loads.shape[-1]), weights[: len(loads)].reshape(-1, weights.shape[-1]), low, high)


def _spline(points: np.ndarray, draws: np.ndarray) -> np.ndarray:
    from scipy.spatial.distance import cdist

    both = np.vstack([points, draws])
    kernel = cdist(points, both) ** P["power"] * (1 if P["power"] > 2 else -1) + P["quad"] * (points @ both.T) ** 2
    linear = np.vstack([np.ones(len(both)), both.T])
    n = len(points)
    system = np.block([[kernel[:, :n] + P["ridge"] * np.eye(n), linear[:, :n].T], [linear[:, :n], -1e-9 * np.eye(len(linear))]])
    return np.linalg.solve(system, np.vstack([kernel, linear])[:, n:])[:n]
