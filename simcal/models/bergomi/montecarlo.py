"""The reference pricer of the Bergomi family, one smile at a time, in units where the expiry is 1.

Variance is frozen over each step, and driven by the kernel's exact averages over earlier steps. What moves
inside a step averages out of the variance, but lowers its correlation with the spot by a known factor. The
remaining error falls about as the step to the power H + 1/2, and two grids remove it by extrapolation.
Normals are scrambled Sobol points on a Brownian bridge; independent scrambles give the standard error.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from simcal.kernels.black import deviation_of
from simcal.kernels.dense import blocked
from simcal.kernels.simd import LANES
from simcal.market.curves import Curve
from simcal.models.bergomi import conditional, volterra

BATCHES = 8
MAX_STRENGTH = 6.0  # the largest `Shape.strength` that is priced
_SPREAD = 1.4  # of the bridge's first normal, which is weighted back: more paths reach the wings


class Shape(NamedTuple):
    """All that a smile depends on, apart from the curve."""

    eta: float
    """eta T^H."""
    rho: float
    hurst: float
    beta: float
    """beta T."""

    @property
    def strength(self) -> float:
        """About the standard deviation of ln v at expiry. Monte Carlo stops converging as it grows."""
        return self.eta / (1 + 2 * self.beta) ** self.hurst


class Draws(NamedTuple):
    fine: np.ndarray
    """Normals (batch, tile, step, LANES)."""
    coarse: np.ndarray
    """The same Brownian paths on half the steps."""
    log_weights: np.ndarray


def edges(steps: int) -> np.ndarray:
    """Return the steps' times from 0 to 1. Steps are short at first, where a node's curve is steep."""
    return np.linspace(0, 1, steps + 1) ** 2


def cell_totals(curve: Curve, start: float, expiries: np.ndarray, steps: int) -> np.ndarray:
    """Integrate xi and sqrt(xi T) / T over each step after `start`, as (2, expiry, step)."""
    times = start + expiries[:, None] * edges(steps)
    roots = np.diff(Curve(curve.times, np.sqrt(curve.values)).integral(times)) / np.sqrt(expiries)[:, None]
    return np.maximum([np.diff(curve.integral(times)), roots], 1e-30)


@functools.lru_cache(4)
def draws(steps: int, paths: int, seed: int, batches: int = BATCHES) -> Draws:
    """Draw the normals of `batches` independent scrambles.

    `steps` and `paths` (per batch) are powers of two.
    """
    from scipy.special import ndtri
    from scipy.stats import qmc

    times, random = edges(steps), np.random.default_rng(seed)
    fine, coarse = (np.empty((batches, paths // LANES, n, LANES), np.float32) for n in (steps, steps // 2))
    log_weights = np.empty((batches, paths))
    for batch in range(batches):
        normals = iter(ndtri(qmc.Sobol(steps, rng=random).random(paths).T + 2.0**-31))
        motion, first = np.zeros((steps + 1, paths)), next(normals)
        motion[-1] = _SPREAD * first
        log_weights[batch] = math.log(_SPREAD) - 0.5 * (_SPREAD**2 - 1) * first**2
        for gap in steps >> np.arange(1, steps.bit_length()):
            for i in range(steps - gap, 0, -2 * gap):
                before, after = times[i] - times[i - gap], times[i + gap] - times[i]
                motion[i] = (after * motion[i - gap] + before * motion[i + gap]) / (before + after)
                motion[i] += math.sqrt(before * after / (before + after)) * next(normals)
        for target, stride in ((fine, 1), (coarse, 2)):
            moves = np.diff(motion[::stride], axis=0) / np.sqrt(np.diff(times[::stride]))[:, None]
            target[batch] = moves.reshape(len(moves), -1, LANES).transpose(1, 0, 2)
    return Draws(fine, coarse, log_weights)


def _schemes(shape: Shape, totals: np.ndarray) -> list[conditional.Scheme]:
    """Build the fine and the coarse scheme from the `cell_totals` of one expiry."""
    times = edges(totals.shape[1])
    lags = times - times[:, None]
    integrals = np.zeros_like(lags)
    integrals[lags > 0] = volterra.integral(lags[lags > 0], shape.hurst, shape.beta)
    exact, both = volterra.variance(times[:-1], shape.hurst, shape.beta), []
    for stride in (1, 2):
        lengths = np.diff(times[::stride])
        loadings = -np.diff(integrals[::stride, :-1:stride], axis=0) / np.sqrt(lengths)[:, None]
        resolved = (loadings**2).sum(axis=0)
        variances, roots = totals.reshape(2, -1, stride).sum(axis=2)
        evenness = np.minimum(roots / np.sqrt(variances * lengths), 1)
        rhos = shape.rho * evenness * np.exp(-(shape.eta**2) / 8 * np.maximum(exact[::stride] - resolved, 0))
        matrix, levels = 0.5 * shape.eta * loadings, 0.5 * np.log(variances) - shape.eta**2 / 4 * resolved
        both.append(conditional.Scheme(matrix, blocked(matrix, 0 * levels), levels, rhos))
    return both


def smile(shape: Shape, totals: np.ndarray, log_strikes: np.ndarray, numbers: Draws) -> np.ndarray:
    """Estimate vol x sqrt(expiry) and its standard error, shaped (2, strike).

    Both are NaN at a strike that no path reaches.
    """
    order = np.argsort(log_strikes)
    strikes = log_strikes[order]
    results = [
        conditional.log_prices(scheme, normals, numbers.log_weights, strikes)
        for scheme, normals in zip(_schemes(shape, totals), numbers[:2], strict=True)
    ]
    logs, batches = np.array([result[0] for result in results]), len(numbers.log_weights)
    with np.errstate(all="ignore"):
        top = logs.max(axis=2, keepdims=True)
        shares = np.exp(logs - top)
        # The estimate from all batches, then those that leave one out (the jackknife).
        others = (shares[..., None] * (1 - np.eye(batches))).sum(axis=2) / (batches - 1)
        means = np.concatenate([shares.mean(axis=2, keepdims=True), others], axis=2)
        fine, coarse = deviation_of(strikes[:, None], top + np.log(means))
        # Richardson's extrapolation in ln(vol), for an error of order H + 1/2.
        deviations = fine * (fine / coarse) ** (1 / (2 ** (shape.hurst + 0.5) - 1))
        found = np.array([deviations[:, 0], deviations[:, 1:].std(axis=1) * math.sqrt(batches - 1)])
    found[:, ~np.isfinite(results[0][1] + results[1][1] + found[1])] = np.nan
    return found[:, np.argsort(order)]
