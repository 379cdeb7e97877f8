"""The mixture of lognormals that is closest to one smile. Its prices are free of butterfly arbitrage.

Prices are linear in the mixture's weights, so non-negative least squares finds these. A deviation is
vol x sqrt(expiry), w its square, and k the log strike.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from simcal.kernels.black import deviation_of, log_otm_price

_TAIL = 5.0  # standard normal deviations to which a mixture is fitted on each side
_CENTRE, _FOCUS = 0.8, 1.5  # lognormals are evenly spaced in asinh((z - centre) / focus)
_COARSE, _FINE = 0.085, 0.055  # that spacing; vols without spreads leave no room, and get the fine one
_SPARE = 4  # lognormals beyond each end of the fitted range
_LEAST = 0.03  # of Black's density; with it, smiles between expiries keep a positive density too
_INNER = 0.6  # the share of a spread that the fit aims for
_SLACK = 0.02  # the sketch may be missed by this share of itself, and a mid by this share of its tolerance
_ROUNDS = 6


class Smile(NamedTuple):
    """One expiry's quotes, by rising k."""

    k: np.ndarray
    deviation: np.ndarray
    half_spread: np.ndarray
    two_sided: np.ndarray

    def scaled(self, factors: np.ndarray) -> Smile:
        return self._replace(deviation=self.deviation * factors)

    def nearest(self, deviations: np.ndarray) -> np.ndarray:
        """Move `deviations` as little as possible, so that they lie well inside the spreads."""
        room = _INNER * self.half_spread * self.two_sided
        return deviations.clip(self.deviation - room, self.deviation + room)

    def trust(self, misses: np.ndarray) -> np.ndarray:
        """Return each quote's weight in a robust fit, given its miss. A stale quote gets almost none."""
        return 1 / (1 + (misses / (self.half_spread * np.where(self.two_sided, 4, 8))) ** 2)


NO_QUOTES = Smile(np.empty(0), np.empty(0), np.empty(0), np.empty(0, bool))


def _density(k: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    """Return the density of the standardised log spot under Black's model. It equals vega / strike."""
    return np.exp(-0.5 * np.minimum((k / deviation + 0.5 * deviation) ** 2, 600)) / np.sqrt(2 * np.pi)


class _Lognormals:
    """The parts of a mixture that covers the strikes `k`, each with about the weight that Black gives it."""

    def __init__(self, k: np.ndarray, deviations: np.ndarray, spacing: float) -> None:
        unit = np.interp(0, k, deviations)
        low, high = np.arcsinh((k[[0, -1]] / unit - _CENTRE) / _FOCUS)
        places = np.arange(low - _SPARE * spacing, high + (_SPARE + 1) * spacing, spacing)
        centres, gaps = unit * (_CENTRE + _FOCUS * np.sinh(places)), unit * _FOCUS * spacing * np.cosh(places)
        local = np.interp(centres, k, deviations)
        self.widths, self.weights = 0.9 * gaps, _density(centres, local) * gaps / local
        self.log_means = centres + 0.5 * self.widths**2

    def prices(self, k: np.ndarray) -> np.ndarray:
        """Price puts below the forward, and calls above, under each lognormal: (strike, part)."""
        time_value = np.exp(log_otm_price(k[:, None] - self.log_means, self.widths) + self.log_means)
        payoffs = (np.exp(self.log_means) - np.exp(k)[:, None]) * np.where(k > 0, 1, -1)[:, None]
        return (time_value + np.maximum(payoffs, 0)) * self.weights

    def solve(self, rows: np.ndarray, targets: np.ndarray, least: float) -> np.ndarray:
        """Fit smooth factors on the weights, none below `least`, that keep the mass and the mean at 1."""
        count, exact = len(self.weights), 1e10
        moments = exact * self.weights * np.exp(np.outer([0, 1], self.log_means))
        matrix = np.vstack([moments, rows, 0.05 * np.diff(np.eye(count), 2, axis=0)])
        targets = np.concatenate([[exact, exact], targets, np.zeros(count - 2)]) - least * matrix.sum(axis=1)
        square = np.asarray(np.linalg.qr(np.column_stack([matrix, targets]), "r"))
        return least + nnls(square[:, :-1], square[:, -1], maxiter=50 * count)[0]


def closest_mixture(k: np.ndarray, sketch: np.ndarray, smile: Smile, caution: int) -> np.ndarray:
    """Fit a mixture of lognormals to a smile, and return its total variances at the log strikes `k`.

    The mixture meets the quotes, and elsewhere follows the total variances `sketch`.

    `k` has 0 in its middle. The result is NaN in the far wings, where options are worth next to nothing.
    Each step of `caution` makes the lognormals wider and the least density higher.
    """
    middle, deviations = len(k) // 2, np.sqrt(sketch)
    remote = np.flatnonzero(abs(k) / deviations - 0.5 * deviations > _TAIL)
    near = slice(max(remote[remote < middle], default=0), min(remote[remote > middle], default=len(k)) + 1)
    w, k, deviations = np.full(len(k), np.nan), k[near], deviations[near]
    smile = Smile(*(column[(smile.k > k[0]) & (smile.k < k[-1])] for column in smile))
    spacing = _COARSE if smile.two_sided.any() or not len(smile.k) else _FINE
    parts, least = _Lognormals(k, deviations, spacing * 1.35**caution), _LEAST * 2.0**caution
    prices, quoted = parts.prices(k), parts.prices(smile.k)

    found = np.interp(smile.k, k, deviations)
    weights, boost, guide = smile.trust(found - smile.deviation), np.ones(len(found)), deviations[::2]
    if len(found):
        guide = guide * np.interp(k[::2], smile.k, (smile.nearest(found) / found) ** weights**2)
    # Each row is a price over its vega, so that it measures a miss in the deviation.
    loose = 1 / (_SLACK * guide * np.exp(k[::2]) * _density(k[::2], guide))
    guides = prices[::2] * loose[:, None], np.exp(log_otm_price(k[::2], guide)) * loose
    # A vol without a spread is met closely, unless it lies so far from the sketch that it must be stale.
    tight = np.where(smile.two_sided | (caution > 1) | (weights < 0.2), 1, 1 / _SLACK)
    tight = tight / (smile.half_spread * np.exp(smile.k) * _density(smile.k, found))
    for _ in range(_ROUNDS):
        scales, aims = tight * weights * boost, np.exp(log_otm_price(smile.k, smile.nearest(found)))
        rows, targets = np.vstack([guides[0], quoted * scales[:, None]]), np.append(guides[1], aims * scales)
        factors = parts.solve(rows, targets, least)
        found = np.nan_to_num(deviation_of(smile.k, np.log(quoted @ factors)), nan=1e-6)
        misses = abs(found - smile.deviation) / smile.half_spread
        if (misses < 0.95).all():
            break
        boost *= np.where(smile.two_sided & (misses > 0.9) & (misses < 3), 1.8, 1)
        weights = smile.trust(found - smile.deviation)
    w[near] = deviation_of(k, np.log(prices @ factors)) ** 2
    return w
