"""The rough Heston surrogate's features and domain.

The log moments are linear in the forward variance curve, with weights that are smooth except near the expiry.
So the curve enters through its total and five weighted averages.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from simcal.kernels import vmath
from simcal.kernels.algebra import exp, log, log1p, value_of, where
from simcal.kernels.dense import Layers
from simcal.kernels.simd import Cell, Pack, View, span
from simcal.models.surrogate import smile_jets

MIN_HURST, MAX_RHO, MAX_SHARPNESS, MAX_DECAY = 0.01, 0.995, 100.0, 100.0
DOMAIN = (
    f"hurst from {MIN_HURST:g}, |rho| to {MAX_RHO:g}, kappa T^(H + 1/2) to {MAX_DECAY:g}, "
    "ATM vol x sqrt(T) to 10 and z from -12 to 7"
)
EDGES = np.sin(np.linspace(0, np.pi / 2, 65)) ** 2
"""The cells on which a curve is held, as shares of the expiry."""
_SLACK = 1.0001  # so that a parameter on its limit stays inside after rounding


def _averages() -> np.ndarray:
    """Build the weights (cell, average) of the curve's averages.

    Each has a mean of 1, and depends on the share of the expiry that is left.
    """
    left = 1 - 0.5 * (EDGES[1:] + EDGES[:-1])
    weights = np.array([left**0, left**0.5, left, left**2, 1 / (left + 0.06), (left + 0.003) ** -0.7]).T
    return weights / (np.diff(EDGES)[:, None] * weights).sum(axis=0)


_AVERAGES = _averages()


class _Arrays(NamedTuple):
    layers: Layers
    expiries: np.ndarray
    moments: np.ndarray
    """(expiry, basis function, average)."""


class RoughHestonSurrogate(_Arrays):
    """Params are the weights of the curve's basis, sigma, rho, hurst, and kappa unless it is 0."""

    Z_RANGE = (-12.0, 7.0)
    FOCUS = (0.25, 1.3)
    TERMS = 23
    FEATURES = 15
    jets = staticmethod(smile_jets)

    @classmethod
    def of(cls, layers: Layers, expiries: np.ndarray, totals: np.ndarray) -> "RoughHestonSurrogate":
        """Make the surrogate for curves whose basis functions have `totals` (expiry, function, cell)."""
        moments = np.einsum("ebc,ca->eba", totals, _AVERAGES)
        return cls(layers, expiries.astype(np.float32), np.ascontiguousarray(moments, np.float32))

    def features(
        self: Any, params: View, index: Pack, read: Callable[[Pack], Any]
    ) -> tuple[list[Any], Any, Pack]:
        """Return the net's inputs, the deviation that scales its output, and whether it is in its domain.

        The inputs are Heston's with `clock` = T^(H + 1/2) in place of T, and the curve's averages over its
        total.
        """
        size, cells = self.moments.shape[1], [Cell(params[0, 0:].like(0)) for _ in _AVERAGES.T]
        for i in span(size):
            for j, cell in enumerate(cells):
                cell.value += params[i, 0:] * self.moments[index, i, j]
        total, *averages = (read(cell.value) for cell in cells)
        sigma, rho, hurst, last = (
            read(params[row, 0:]) for row in (size, size + 1, size + 2, params.shape[0] - 1)
        )
        kappa = where(params.shape[0] > size + 3, last, last * 0)
        clock = exp((hurst + 0.5) * vmath.log(self.expiries[index]))
        deviation, decay = total.sqrt(), kappa * clock
        strength, across = sigma * clock / (deviation * (1 + 0.6 * decay)), (1.001 - rho * rho).sqrt()
        sharpness = strength / across
        features = [strength / (1 + strength), log1p(strength), log1p(sharpness), rho, across, hurst]
        features += [log(0.53 - hurst), log1p(decay), 1 / (1 + decay), log1p(deviation)]
        features += [log(average / total + 0.03) for average in averages]
        inside = (value_of(hurst) >= MIN_HURST / _SLACK) & (abs(value_of(rho)) <= MAX_RHO * _SLACK)
        for number, limit in ((sharpness, MAX_SHARPNESS), (decay, MAX_DECAY), (deviation, 30)):
            inside &= value_of(number) <= limit
        return features, deviation, inside
