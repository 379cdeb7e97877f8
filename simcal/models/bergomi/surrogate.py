"""The Bergomi surrogate's features and domain.

The forward variance curve enters through averages of xi and of sqrt(xi) under a few overlapping hats. The
first set its total and its shape; the second how unevenly it is spread, which weakens the skew.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from simcal.kernels.algebra import exp, log, log1p, value_of, where
from simcal.kernels.dense import Layers, stored
from simcal.kernels.simd import Cell, Pack, View, span
from simcal.kernels.vmath import log as plain_log
from simcal.models.bergomi.montecarlo import MAX_STRENGTH, edges
from simcal.models.surrogate import smile_jets

CELLS = 128
MIN_HURST, MAX_ETA, MAX_BETA, MAX_EXPIRY, MAX_DEVIATION = 0.02, 5.0, 12.0, 10.0, 20.0
MIN_EVENNESS = 0.15  # the mean of sqrt(xi) over the root of the mean of xi
_SLACK = 1.0001  # so that a parameter on its limit stays inside after rounding
_LEAST_TRAINED, _TYPICAL_LAG = 0.018, 0.07  # the net's lowest hurst; a lag as a share of the expiry
DOMAIN = (
    f"eta to {MAX_ETA:g}, beta to {MAX_BETA:g}, expiries to {MAX_EXPIRY:g} years, "
    f"eta T^H / (1 + 2 beta T)^H to {MAX_STRENGTH:g}, ATM vol x sqrt(T) to 10 and z from -100 to 60"
)


def _hats(count: int) -> np.ndarray:
    """Build hat functions (hat, cell) that are evenly spaced in sqrt(time), and add up to 1."""
    middles = (np.arange(CELLS) + 0.5) / CELLS * (count - 1)
    return np.maximum(1 - abs(middles - np.arange(count)[:, None]), 0)


HATS = _hats(8), _hats(5)
_AREAS = [(hats * np.diff(edges(CELLS))).sum(axis=1).tolist() for hats in HATS]


def moment_weights(totals: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return each basis function's share of the averages under the hats: (expiry, basis function, hat).

    The curve is one whose `cell_totals` are `totals`, times a weighted sum of `basis` (expiry, cell,
    basis function).
    """
    parts = [
        np.einsum("ehc,ecb->ebh", hats * total[:, None], basis)
        for hats, total in zip(HATS, totals, strict=True)
    ]
    return np.ascontiguousarray(np.concatenate(parts, axis=2), np.float32)


def _with_trained_hurst(eta: Any, rho: Any, hurst: Any, expiry: Pack) -> tuple[Any, Any, Any]:
    """Replace a hurst below the net's training range by parameters that give the same smile.

    Near hurst 0 all kernels have almost one shape, and what is faster than the lags that matter only lowers
    the correlation. So eta keeps the kernel's size at such a lag, and rho keeps the lowered correlation.
    """
    below, lag = value_of(hurst) < _LEAST_TRAINED, plain_log(expiry * _TYPICAL_LAG)
    fast = eta * eta * exp(hurst * (2 * lag))
    matched = fast * hurst * (1 / _LEAST_TRAINED)
    return (
        where(below, eta * (hurst * (1 / _LEAST_TRAINED)).sqrt() * exp((hurst - _LEAST_TRAINED) * lag), eta),
        where(below, rho * exp((matched - fast) * 0.125), rho),
        where(below, hurst * 0 + _LEAST_TRAINED, hurst),
    )


class _Arrays(NamedTuple):
    layers: Layers
    expiries: np.ndarray
    moments: np.ndarray
    """From `moment_weights`."""
    given: np.ndarray
    """Hurst and beta, or NaN for one that is among the params."""


class BergomiSurrogate(_Arrays):
    """Params are the weights of the curve's basis, eta, rho, then hurst and beta where not given."""

    Z_RANGE = (-100.0, 60.0)
    FOCUS = (0.6, 1.0)
    TERMS = 31
    FEATURES = 23
    jets = staticmethod(smile_jets)

    def features(
        self: Any, params: View, index: Pack, read: Callable[[Pack], Any]
    ) -> tuple[list[Any], Any, Pack]:
        size, expiry, full = self.moments.shape[1], self.expiries[index], len(_AREAS[0])
        cells = [Cell(params[0, 0:].like(0)) for _ in _AREAS[0] + _AREAS[1]]
        for i in span(size):
            level, root = params[i, 0:], stored(read(params[i, 0:]).sqrt())
            for j, cell in enumerate(cells):
                cell.value += (level if j < full else root) * self.moments[index, i, j]
        moments = [read(cell.value) for cell in cells]
        eta, rho, third, last = (
            read(params[row, 0:]) for row in (size, size + 1, size + 2, params.shape[0] - 1)
        )
        hurst, beta = (
            where(self.given[i] >= 0, free * 0 + self.given[i], free) for i, free in enumerate((third, last))
        )
        eta, rho, hurst = _with_trained_hurst(eta, rho, hurst, expiry)
        total, decay = sum(moments[1:full], moments[0]), beta * expiry
        deviation, strength = total.sqrt(), eta * exp(hurst * (plain_log(expiry) - log1p(2 * decay)))
        evenness = sum(moments[full + 1 :], moments[full]) / deviation
        features = [strength / (1 + strength), strength, rho, (1.01 - rho * rho).sqrt(), hurst, log(hurst)]
        features += [log1p(decay), 1 / (1 + decay), log1p(deviation), evenness]
        for part, scale, areas, floor in (
            (moments[:full], 1 / total, _AREAS[0], 0.03),
            (moments[full:], 1 / deviation, _AREAS[1], 0.1),
        ):
            features += [log(m * scale * (1 / area) + floor) for m, area in zip(part, areas, strict=True)]
        inside = value_of(evenness) >= MIN_EVENNESS
        for number, limit in (
            (eta * exp(hurst * (plain_log(expiry) - math.log(MAX_EXPIRY))), MAX_ETA),
            (decay, MAX_BETA * MAX_EXPIRY),
            (strength, MAX_STRENGTH),
            (deviation, MAX_DEVIATION),
        ):
            inside &= value_of(number) <= limit * _SLACK
        return features, deviation, inside
