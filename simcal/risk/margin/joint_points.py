"""The points of a *basket*, the underlyings that one trade reads, and the weights of the draws on them.

On a joint point every underlying moves as it does in one of the draws, stretched so as to reach the tails. So
the points lie where the correlations put the draws, and all baskets share them. Vols take the nearest of
their levels, which need no further fits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simcal.risk.margin.var_margin import Bounded, RevaluationPoints, spline

_PER_UNDERLYING, _MOST_POINTS = 32, 512
_STRETCH = 1.4
# For the spline: a standard deviation of the vols and a deviation of the detour, beside one of the return.
_VOL_DISTANCE, _DETOUR_DISTANCE = 0.3, 2.0
_LEAST_SPREAD = 1e-3  # of the widest direction's: the draws do not move in narrower ones
_SMOOTHING = 1e-3  # for points that almost meet
_OUTERMOST = 8  # points on each side, whose values show whether a basket's value levels off


def point_count(underlyings: int) -> int:
    return min(_PER_UNDERLYING * (underlyings + 1), _MOST_POINTS)


class JointPoints(NamedTuple):
    """One underlying's place on each joint point, in the units of `RevaluationPoints`."""

    spots: np.ndarray
    levels: np.ndarray
    """The row of `RevaluationPoints.vols`."""
    detours: np.ndarray

    @classmethod
    def of(cls, own: RevaluationPoints) -> JointPoints:
        spots, common, detours = _STRETCH * own.draws[:, :_MOST_POINTS]
        return cls(spots, abs(common[:, None] - own.levels).argmin(axis=1), detours)


def joint_weights(basket: Sequence[RevaluationPoints]) -> np.ndarray:
    """Return the weights (kind, point, draw) of the changes without detours, and of what the detours add."""
    first = 1 + point_count(len(basket))
    spots, vols, detours = np.transpose([places(own, first - 1) for own in basket], (1, 2, 0))
    # An average bends along its underlyings' common move, and a worst-of on the scale of each principal
    # component's own spread. So distances are half whitened.
    variances, axes = np.linalg.eigh(np.cov(spots[first:].T))
    scale = axes * variances.clip(_LEAST_SPREAD) ** -0.25
    vols = vols - spots * (spots * vols)[first:].sum(axis=0) / (spots**2)[first:].sum(axis=0)
    straight = np.hstack([spots @ scale, _VOL_DISTANCE * vols, 0 * detours])
    detoured = np.hstack([spots @ scale, _VOL_DISTANCE * vols, _DETOUR_DISTANCE * detours @ scale])
    # The centre has no change, and a detour of 0 adds nothing.
    plain = spanned_weights(straight[:first], straight[first:])[1:]
    added = spanned_weights(np.vstack([straight[:first], detoured[1:first]]), detoured[first:])[first:]
    return np.array([plain, added], np.float32, order="C")


def bounded(changes: np.ndarray, weights: np.ndarray) -> Bounded:
    """Bound a basket's change, from its `changes` (kind, point, path) and its `joint_weights`.

    A spline overshoots where a value levels off, as a note's does. So the change may pass that of the highest
    point only by the range of the highest few, which is 0 under a ceiling. The same holds for the lowest.
    """
    ordered = np.sort(np.vstack([0 * changes[0, 0], changes.sum(axis=0)]), axis=0)
    low, high = 2 * ordered[[0, -1]] - ordered[[_OUTERMOST, -1 - _OUTERMOST]]
    return Bounded(np.vstack(list(changes)), weights[: len(changes)].reshape(-1, weights.shape[2]), low, high)


def places(own: RevaluationPoints, count: int) -> np.ndarray:
    """Return, laid out as `RevaluationPoints.draws`, the centre, `count` joint points, and then the draws."""
    joint = JointPoints.of(own)
    points = np.array([joint.spots, own.levels[joint.levels], joint.detours])[:, :count]
    return np.column_stack([[own.spots[0], own.levels[0], 0], points, own.draws])


def spanned_weights(points: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Return a spline's weights in the directions that `points` span, which may be few."""
    _, spreads, axes = np.linalg.svd(points - points.mean(axis=0), full_matrices=False)
    # Some points must be left over when the spline's linear part is settled.
    axes = axes[spreads > _LEAST_SPREAD * spreads[0]][: len(points) // 2].T
    return spline(points @ axes, draws @ axes, 1, _SMOOTHING)
