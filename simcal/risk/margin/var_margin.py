"""Initial margin as a quantile of a netting set's change over the margin period.

It is a filtered simulation. The scenario's joint moves over one margin period from day 0 are measured in
units of day 0's vols, and apply at each node in units of that node's own. The book is not valued for each of
these draws, but on a few *revaluation points* for each underlying and rate, and a draw lies between those:

    change(draw) = change(centre) + the sum over all points of weight(point, draw) x value change(point)

A *value change* is the change on a point less that at the centre. The weights are those of a spline in the
spot's return and the vols' common move, and of parabolas in the vols' twist and in each rate. A *bend* is the
smiles' move that the ATM vols do not explain: it is normal, independent and linear. A *detour* is how far the
spot leaves the straight line within the period. Its changes are what it adds on a point, through fixings.
A forward moves with the spot and the rates together, so their product has a term too.

Trades that read several underlyings have their changes on `joint_points`, but for the twists and bends.
So do trades whose value can jump inside the period, on `jump_points`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from scipy.special import ndtr, ndtri

from simcal.kernels.jit import kernel
from simcal.risk.exposure.blends import add_multiple

# examples/benchmarks/portfolio_margin.py checks the coverage that these constants give.
DRAWS, SPOT_DRAWS = 2048, 2**16  # 20 draws lie beyond 99%, and the returns' tails come from many more
_NODES = 256  # whose changes are sorted at once
_STILL = 1e-4  # vols whose logs move less than this do not move
_VOL_DISTANCE = 0.5  # of a standard deviation of the vols, beside one of the spot, for the spline
_NOISES = np.random.default_rng(0).permuted(np.tile(ndtri((np.arange(DRAWS) + 0.5) / DRAWS), (2, 1)), axis=1)

# Points are in standard deviations: the levels of the vols, and at each the spots. The first is the centre.
_LEVELS = (0.0, -1.4, 1.4, -2.7, 2.7)
_SPOTS = ((0, -3, -1.5, 1.5, 3), *[(0, -2.6, -1.3, 1.3, 2.6)] * 2, *[(0, -1.6, 1.6)] * 2)
SIDES = (-2.0, 2.0)
"""The points of a twist, a detour or a rate."""
_PLACES = np.array([level for level, spots in enumerate(_SPOTS) for _ in spots])
VOL_MOVES = np.append(_PLACES, len(_LEVELS) + np.arange(3))
"""Each point's row of `RevaluationPoints.vols`: the levels, two twists and a bend. A row needs one fit."""
SHAPES = slice(len(_PLACES), len(VOL_MOVES))
"""The points of the twists and the bend."""
BENDS = (0.0,) * int(VOL_MOVES[-1]) + SIDES[-1:]
"""For each of those rows, how far the smiles bend by themselves."""
DETOURED = (0, 1, 2, 3, 4, 5, 6, 9, 10, 11, 14, 18)
"""The points that are valued with a detour to each side too."""
CROSSED = (2, 3)
"""A fall and a rise of the spot at the central vols, which are valued with each rate's upper side too."""


class RevaluationPoints(NamedTuple):
    """Of one underlying. Returns are logs, in units of the ATM deviation over the margin period."""

    spots: np.ndarray
    """(point,): the return."""
    detours: np.ndarray
    """(point,): the standard deviation of the detour at half time."""
    spot_variance: float
    """Of all returns."""
    vols: np.ndarray
    """(move, expiry): the logs of the factors on the forward variances."""
    weights: np.ndarray
    """(change, draw): of the points, and then of each of `DETOURED` to each of `SIDES`."""
    draws: np.ndarray
    """(3, draw): the return, the vols' common move (0 if they are still) and the detour."""
    levels: np.ndarray
    """The common move in the first rows of `vols`."""


def revaluation_points(
    returns: np.ndarray, detours: np.ndarray, expected: np.ndarray, drawn: np.ndarray
) -> RevaluationPoints:
    """Choose the points from SPOT_DRAWS `returns`, and DRAWS `detours` and variances (expiry, draw).

    Each draw's return takes the quantile of its rank among them all.
    """
    z = np.quantile(returns - returns.mean(), _ranks(returns[:DRAWS]))
    moves, totals = np.log(drawn / expected).T, np.log(drawn.cumsum(axis=0)).T
    still = totals.std(axis=0).max() < _STILL
    totals = (totals - totals.mean(axis=0)) / totals.std(axis=0).clip(_STILL)
    # Without moves of the vols, a stand-in for them staggers the spots.
    common = _standard(z + _NOISES[0] if still else totals.sum(axis=1))
    twist = _standard(np.linalg.svd(_cubic(totals, common)[1], full_matrices=False)[0][:, 0])
    vols, rest = _cubic(moves, common)
    vols = np.vstack([vols, vols[0] + np.outer(SIDES, twist @ rest / DRAWS), vols[0]])
    means, rest = _cubic(z, common)
    # The points stay apart even where the vols' move fixes the spot's.
    spots = means[_PLACES] + _spreads(rest, common)[0].clip(0.1 * z.std())[_PLACES] * np.concatenate(_SPOTS)
    points = np.column_stack([spots, _VOL_DISTANCE * _levels(common)[_PLACES]])
    draws, (widths, scaled) = np.column_stack([z, _VOL_DISTANCE * common]), _spreads(detours, common)
    by_detour = spline(points[list(DETOURED)], draws, 1)[:, None] * _parabola(scaled)
    weights = np.vstack([spline(points, draws, 2), _parabola(twist), _NOISES[1] / BENDS[-1], *by_detour])
    spots = np.append(spots, [spots[0]] * (len(VOL_MOVES) - len(spots)))
    common = 0 * common if still else common
    moved = np.array([z, common, detours - detours.mean()])
    return RevaluationPoints(
        spots, widths[_PLACES], float(returns.var()), vols, weights, moved, _levels(common)
    )


def rate_weights(states: np.ndarray) -> np.ndarray:
    """Return the weights (side, draw) of a rate's states, each at the normal quantile of its rank."""
    return _parabola(ndtri(_ranks(states)))


def cross_weights(own: RevaluationPoints, by_rate: np.ndarray) -> np.ndarray:
    """Return the weights (1, draw) of what a rate's upper side adds to the change between the `CROSSED`.

    They are the return times the rate's move, each in units of its points. `by_rate` are its `rate_weights`.
    """
    fall, rise = own.spots[list(CROSSED)]
    return ((own.draws[0] - own.spots[0]) / (rise - fall) * (by_rate[1] - by_rate[0]))[None]


def _levels(common: np.ndarray) -> np.ndarray:
    return np.quantile(common, ndtr(_LEVELS))


def _cubic(draws: np.ndarray, common: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the least-squares cubic of `draws` in the vols' `common` move: at its levels, and the rest."""
    fitted = np.linalg.lstsq(np.vander(common, 4), draws, rcond=None)[0]
    return np.vander(_levels(common), 4) @ fitted, draws - np.vander(common, 4) @ fitted


def _spreads(draws: np.ndarray, common: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns scatter more where vols have risen: their spread at the levels, and each over its own."""
    growth = np.polyfit(common, np.log(abs(draws) + 1e-3), 1)[0]
    scaled = draws / np.exp(growth * common)
    return np.exp(growth * _levels(common)) * scaled.std(), _standard(scaled)


def spline(points: np.ndarray, draws: np.ndarray, degree: int, smoothing: float = 0.0) -> np.ndarray:
    """Return the weights (point, draw) of a cubic spline that is exact for polynomials of this degree."""
    from scipy.interpolate import RBFInterpolator

    each = np.eye(len(points))
    return RBFInterpolator(points, each, smoothing=smoothing, kernel="cubic", degree=degree)(draws).T


def _parabola(draws: np.ndarray) -> np.ndarray:
    """Return the weights of `SIDES` in the parabola that is 0 at the centre."""
    return np.array([draws * (draws + side) / (2 * side**2) for side in SIDES])


def _ranks(draws: np.ndarray) -> np.ndarray:
    return (draws.argsort(kind="stable").argsort() + 0.5) / len(draws)


def _standard(draws: np.ndarray) -> np.ndarray:
    return (draws - draws.mean()) / (draws.std() or 1)


@kernel
def draw_changes(changes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return (path, draw), from `changes` (path, point) and `weights` (point, draw)."""
    totals = np.zeros((len(changes), weights.shape[1]), np.float32)
    for path in range(len(changes)):
        for point in range(len(weights)):
            add_multiple(totals[path], changes[path, point], weights[point])
    return totals


class Part(Protocol):
    """Some trades' changes, which are no plain weighted sum of those on their points."""

    def on_draws(self, nodes: slice) -> np.ndarray:
        """Return the changes (node, draw)."""


class Bounded(NamedTuple):
    """Value changes and their weights, whose sum stays from `low` to `high` (path,)."""

    changes: np.ndarray
    weights: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def on_draws(self, nodes: slice) -> np.ndarray:
        own = draw_changes(self.changes[:, nodes].T.astype("f4", "C"), self.weights)
        return own.clip(self.low[nodes, None], self.high[nodes, None], out=own)


def margin(
    centre: np.ndarray, changes: np.ndarray, weights: np.ndarray, parts: Sequence[Part], quantile: float
) -> np.ndarray:
    """Return (received or posted, path) with the `quantile` of the rise in value, and of the fall.

    `centre` (path,) is the change there, and `changes` are (change, path). The `parts` add to those.
    """
    place = min(quantile * DRAWS - 0.5, DRAWS - 1.0)
    below, share, found = min(int(place), DRAWS - 2), place - min(int(place), DRAWS - 2), []
    weights = np.ascontiguousarray(weights, np.float32)
    for first in range(0, len(centre), _NODES):
        nodes = slice(first, first + _NODES)
        ordered = draw_changes(changes[:, nodes].T.astype("f4", "C"), weights)
        for each in parts:
            ordered += each.on_draws(nodes)
        ordered.sort()
        sides = np.array([ordered[:, [below, below + 1]], -ordered[:, [-1 - below, -2 - below]]], float)
        found.append((1 - share) * sides[..., 0] + share * sides[..., 1])
    return np.maximum(np.hstack(found) + np.array([centre, -centre]), 0)
