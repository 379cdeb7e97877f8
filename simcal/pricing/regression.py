"""A smooth function through noisy inner estimates, which knows where it cannot be trusted.

It is a Gaussian process with a linear trend, reduced to the kernels at a few of the nodes. Each pass
stretches the features along the directions in which the previous fit changes most, so idle features drop out
and sharp bends get room, and weighs the nodes by their smoothed noise. Nothing in it is random or searched,
so two calibrators that nearly agree get regressions that nearly agree.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from simcal.pricing.matrices import inverse_cholesky, matern, product

FEWEST = 48  # nodes
_CENTRES, _PASSES = 128, 3
_REACH = 1.25  # the kernel's length, in units of the nodes' spread
_IDLE = 0.005  # the least slope that a direction is credited with, as a share of the steepest one's
_EVEN = 0.5  # of the mean noise is added to each node's, so that no node weighs too much
_TOLERANCE = 0.03  # the largest standard error that is trusted, relative to the value and the typical value
_MISFIT = 0.03  # of the typical value: more than this beyond the noise means that a feature is missing
_TRUSTED = 0.999  # of the pilot's nodes at least, since a node's own simulation is noisy too
_AT_ONCE = 264  # nodes, whose kernels stay in the cache


@dataclass(frozen=True, eq=False)
class Regression:
    origin: np.ndarray
    spread: np.ndarray
    metric: np.ndarray
    centres: np.ndarray
    weights: np.ndarray
    whitener: np.ndarray
    """Maps a node's basis to numbers whose squares add up to the variance of its prediction."""
    size: float
    """The mean square of the values."""
    tolerance: float
    limits: tuple[float, float]
    """The lowest and highest payment on any inner path."""

    @classmethod
    def fit(
        cls, features: np.ndarray, values: np.ndarray, noise: np.ndarray, limits: tuple[float, float]
    ) -> Regression | None:
        """From `features` (feature, node), and `values` with the variances `noise`, if they explain them."""
        (count, nodes), origin = features.shape, features.mean(axis=1, keepdims=True)
        spread = features.std(axis=1, keepdims=True) + 1e-4 * abs(origin) + 1e-9
        points, size = (features - origin) / spread, float(np.mean(values**2)) + 1e-60
        kept, typical, least = min(_CENTRES, nodes // 3), noise.mean(), 1e-9 * size
        metric, variances = np.eye(count) / (np.sqrt(count) * _REACH), np.full(nodes, typical + least)
        targets = np.column_stack([values, np.sqrt(noise)])
        for remaining in reversed(range(_PASSES)):
            centres = product(metric, points[:, :kept])
            parts = [
                (part, *_basis(points[:, part], metric, centres, remaining > 0)) for part in _parts(nodes)
            ]
            # The normal equations start from the prior. Their last two columns are the right-hand sides.
            normal = np.diag([0] + [1] * count + [1e-7] * kept + [0, 0])[:-2]
            normal[-kept:, -kept - 2 : -2] += matern(centres, centres)[0]
            normal /= values.var() + least
            for part, basis, _ in parts:
                normal += product(basis, np.hstack([basis.T, targets[part]]) / variances[part, None])
            whitener = inverse_cholesky(normal[:, :-2].copy())
            weights = product(product(whitener, normal[:, -2:]).T, whitener)
            fitted, deviations = np.hstack([product(weights, basis) for _, basis, _ in parts])
            if remaining:
                masses = np.vstack([np.ones(kept), centres]) * weights[0, -kept:]
                pulls = np.hstack([product(masses, slopes[0]) for _, _, slopes in parts])
                gradients = product(metric.T, product(metric, points) * pulls[0] - pulls[1:])
                gradients += weights[0, 1:-kept, None]
                metric = _metric(gradients, points)
                variances = (deviations.clip(0) ** 2 + _EVEN * typical) / (1 + _EVEN) + least
                variances *= max(1, np.mean((values - fitted) ** 2 / variances))
        if not np.mean((values - fitted) ** 2) <= 2 * typical + _MISFIT**2 * size:
            return None
        doubts = np.hstack([_variances(whitener, basis) for _, basis, _ in parts]) / (fitted**2 + size)
        tolerance = max(_TOLERANCE**2, float(np.quantile(doubts, _TRUSTED)))
        return cls(origin, spread, metric, centres, weights[:1], whitener, size, tolerance, limits)

    def predict(self, features: np.ndarray) -> np.ndarray:
        """The value at each node, or NaN where the pilot had too few nodes like it."""
        found = np.empty(features.shape[1])
        for part in _parts(len(found)):
            basis, _ = _basis(
                (features[:, part] - self.origin) / self.spread, self.metric, self.centres, False
            )
            values = product(self.weights, basis)[0]
            trusted = _variances(self.whitener, basis) <= self.tolerance * (values**2 + self.size)
            found[part] = np.where(trusted, values.clip(*self.limits), np.nan)
        return found


def _parts(nodes: int) -> list[slice]:
    return [slice(first, first + _AT_ONCE) for first in range(0, nodes, _AT_ONCE)]


def _basis(
    points: np.ndarray, metric: np.ndarray, centres: np.ndarray, slopes: bool
) -> tuple[np.ndarray, np.ndarray]:
    kernels = matern(centres, product(metric, points), slopes)
    return np.vstack([np.ones(points.shape[1]), points, kernels[0]]), kernels[1:]


def _variances(whitener: np.ndarray, basis: np.ndarray) -> np.ndarray:
    return product(np.ones((1, len(basis))), product(whitener, basis, lower=True) ** 2)[0]


def _metric(gradients: np.ndarray, points: np.ndarray) -> np.ndarray:
    steepness, directions = np.linalg.eigh(product(gradients, gradients.T))
    metric = (directions * (abs(steepness) / (steepness[-1] or 1) + _IDLE**2) ** 0.25).T
    return metric / (_REACH * np.sqrt(product(metric, points).var(axis=1).sum() + 1e-6))
