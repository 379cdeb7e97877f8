"""Surfaces as three coordinates an expiry, and the way back from any coordinates to a sound surface.

Each smile is an SSVI slice (Hendriks and Martini, "The extended SSVI volatility surface", 2019). With
y = (vol / ATM vol)^2 at the standardised strike z, that is

    y (y - 1) = skew y z + (curvature z)^2,

and its coordinates are the log ATM vol, the skew and the curvature. In log strike, a slice is its ATM total
variance and the slopes of total variance far to the left and to the right. There is no arbitrage if all three
grow with the expiry, and the sum of the slopes stays below 2 and below sqrt(2 variance), and grows no faster
than the variance (Mingone, "No arbitrage global parametrization for the eSSVI volatility surface", 2022).
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from simcal.kernels import vmath
from simcal.kernels.dense import scatter
from simcal.kernels.jit import helper, kernel
from simcal.kernels.simd import LANES, Cell, Pack, View, blank_rows, lanewise, span
from simcal.market.grid import Grid, at_the_money
from simcal.models.local_vol.ssvi import NUMPY, smile

FIRST_FACTOR = 2
"""The row of a state at which the factors start."""
_FIT_WIDTH = 1.4  # in z: the deviation of the bell that weights a smile's quotes, where most risk lies
_LEAST_CURVATURE = 0.03  # keeps the vols of far calls above 0
_LEAST_FORWARD = 0.05  # a forward variance's least share of the mean variance before it
_STEEPEST = 1.9  # the largest sum of the wings' slopes; at 2 a variance swap is worth infinitely much


def standardised(vols: np.ndarray, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Return the ATM vol (surface, expiry, 1) of each smile of `vols`, and the z of each point."""
    log_strikes = grid.log_strikes(vols)
    atm = at_the_money(log_strikes, vols)[..., None]
    return atm, log_strikes / (atm * np.sqrt(grid.times)[:, None])


def coordinates(vols: np.ndarray, grid: Grid) -> np.ndarray:
    """Fit each smile of `vols` (surface, expiry, strike), and return (surface, coordinate, expiry)."""
    atm, z = standardised(vols, grid)
    z, y = np.nan_to_num(z), np.nan_to_num((vols / atm) ** 2, nan=1.0)
    bell = np.isfinite(vols) * np.exp(-0.5 * (z / _FIT_WIDTH) ** 2)
    terms, weights = np.stack([y * z, z * z], axis=-1), bell / y**2
    # The slice's equation is linear in the skew and the squared curvature. The weights turn its residual
    # into the relative error of the vol, and settle in a few rounds.
    for _ in range(3):
        gram = np.einsum("...si,...s,...sj->...ij", terms, weights, terms) + 1e-12 * np.eye(2)
        solved = np.linalg.solve(gram, np.einsum("...si,...s->...i", terms, weights * y * (y - 1))[..., None])
        skew, square = solved[..., 0, :], np.maximum(solved[..., 1, :], _LEAST_CURVATURE**2)
        weights = bell / (y**2 * ((1 + skew * z) ** 2 + 4 * square * z * z))
    return np.stack([np.log(atm), skew, np.sqrt(square)], axis=1)[..., 0]


class Slices(NamedTuple):
    """The slices of many surfaces at some expiries. The three arrays have the same shape."""

    variance: np.ndarray
    """The total variance at the money."""
    left: np.ndarray
    right: np.ndarray

    def total_variance(self, log_strike: np.ndarray) -> np.ndarray:
        """Return vol^2 x expiry at ln(strike / forward)."""
        slopes = self.left + self.right
        ratio, _ = smile(log_strike * slopes / self.variance, (self.right - self.left) / slopes, NUMPY)
        return self.variance * ratio

    def fair_variance(self) -> np.ndarray:
        """Return the total variance that a strip of options replicates.

        It is the mean of the implied total variance over N(d2), which for these slices has a closed form.
        """
        product, room = self.left * self.right, (1 - 0.5 * self.left) * (1 + 0.5 * self.right)
        return (self.variance + product) / room + 0.5 * ((self.right - self.left - product) / room) ** 2


class FactorSurfaces:
    """Surfaces whose coordinates at the expiries `knots` are `centre` plus factors times `loadings`.

    Slices are linear in time between the knots. Outside them, the nearest keeps its ATM vol and shape in z.
    """

    def __init__(self, knots: np.ndarray, centre: np.ndarray, loadings: np.ndarray) -> None:
        self._knots = knots
        # (knot, coordinate, 1 + factor), with the centre first.
        self._weights = np.ascontiguousarray(np.concatenate([centre[None], loadings]).T, np.float32)
        least_growth = 1 + _LEAST_FORWARD * np.diff(knots, prepend=knots[0]) / np.append(1, knots[:-1])
        self._by_knot = np.column_stack([knots, least_growth]).astype(np.float32)

    def _tables(self, expiries: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the kernels' constants, with each expiry's two knots, share of the later and stretch."""
        knots = self._knots
        places, inside = np.interp(expiries, knots, np.arange(len(knots))), expiries.clip(knots[0], knots[-1])
        rows = np.column_stack([np.floor(places), np.ceil(places)]).astype(np.int64)
        shares = np.column_stack([places % 1, expiries / inside, 1 / expiries]).astype(np.float32)
        return self._weights, self._by_knot, rows, shares

    def slices(self, state: np.ndarray, expiries: np.ndarray) -> Slices:
        """Return the slices (expiry, tile, LANES) of the paths of a state."""
        return Slices(*_slices(state, *self._tables(expiries)).transpose(2, 1, 0, 3).astype(float))

    def vols(self, state: np.ndarray, count: int, grid: Grid) -> np.ndarray:
        """Return the first `count` paths' vols as float32 (path, expiry, strike)."""
        expiries, strikes, atm = grid.arrays
        vols = np.empty((count, strikes.size), np.float32)
        _vols(state, *self._tables(expiries), strikes[0].astype(np.float32), atm, vols)
        return vols.reshape(count, *grid.shape)


def _coordinate(state: View, weights: View, knot: Pack, kind: int) -> Pack:
    total = Cell(state[0, 0:].like(weights[knot, kind, 0]))
    for factor in span(weights.shape[2] - 1):
        total.value += weights[knot, kind, factor + 1] * state[FIRST_FACTOR + factor, 0:]
    return total.value


@lanewise
def _slices_at_knots(state: View, weights: View, by_knot: View, out: View) -> None:
    """Fill (knot, 3, LANES). Each slice is held inside the limits that the one before it sets."""
    before = [Cell(state[0, 0:].like(0)) for _ in range(3)]
    for knot in span(by_knot.shape[0]):
        level, skew, curvature = (_coordinate(state, weights, knot, kind) for kind in range(3))
        last_variance, last_left, last_right = (each.value for each in before)
        variance = (vmath.exp(2 * level) * by_knot[knot, 0]).at_least(last_variance * by_knot[knot, 1])
        curvature, half_deviation = curvature.at_least(_LEAST_CURVATURE), 0.5 * variance.sqrt()
        width = (skew * skew + 4 * curvature * curvature).sqrt()
        more_left = ((width - skew) * half_deviation - last_left).at_least(0)
        more_right = ((width + skew) * half_deviation - last_right).at_least(0)
        last_sum, most = last_left + last_right, (2 * variance).sqrt().at_most(_STEEPEST)
        most = (knot > 0).select(most.at_most(last_sum * variance / last_variance), most)
        share = ((most - last_sum) / (more_left + more_right + 1e-20)).at_least(0).at_most(1)
        found = variance, last_left + share * more_left, last_right + share * more_right
        for row, value in enumerate(found):
            out[knot, row, 0:] = before[row].value = value


@lanewise
def _slices_between(at_knots: View, rows: View, shares: View, out: View) -> None:
    for i in span(rows.shape[0]):
        share, stretch = shares[i, 0], shares[i, 1]
        variance, left, right = (
            (1 - share) * at_knots[rows[i, 0], row, 0:] + share * at_knots[rows[i, 1], row, 0:]
            for row in range(3)
        )
        scale = (_STEEPEST / (left + right)).at_most(left.like(stretch.sqrt()))
        out[i, 0, 0:], out[i, 1, 0:], out[i, 2, 0:] = variance * stretch, left * scale, right * scale


@lanewise
def _smiles(slices: View, shares: View, strikes: View, atm: Pack, out: View) -> None:
    for i in span(slices.shape[0]):
        variance, left, right = (slices[i, row, 0:] for row in range(3))
        per_strike = (left + right) / (atm >= 0).select(variance.sqrt(), variance)
        rho, yearly = (right - left) / (left + right), variance * shares[i, 2]
        for j in span(strikes.shape[0]):
            out[i * strikes.shape[0] + j, 0:] = (yearly * smile(per_strike * strikes[j], rho)[0]).sqrt()


@helper
def _blank_slices(count: int) -> np.ndarray:
    return blank_rows(3 * count).reshape(count, 3, LANES)


@kernel
def _slices(
    state: np.ndarray, weights: np.ndarray, by_knot: np.ndarray, rows: np.ndarray, shares: np.ndarray
) -> np.ndarray:
    at_knots = _blank_slices(len(by_knot))
    out = _blank_slices(len(state) * len(rows)).reshape(len(state), len(rows), 3, LANES)
    for tile in range(len(state)):
        _slices_at_knots(state[tile], weights, by_knot, at_knots)
        _slices_between(at_knots, rows, shares, out[tile])
    return out


@kernel
def _vols(
    state: np.ndarray,
    weights: np.ndarray,
    by_knot: np.ndarray,
    rows: np.ndarray,
    shares: np.ndarray,
    strikes: np.ndarray,
    atm: int,
    out: np.ndarray,
) -> None:
    at_knots, slices, vols = _blank_slices(len(by_knot)), _blank_slices(len(rows)), blank_rows(out.shape[1])
    for first in range(0, len(out), LANES):
        _slices_at_knots(state[first // LANES], weights, by_knot, at_knots)
        _slices_between(at_knots, rows, shares, slices)
        _smiles(slices, shares, strikes, atm, vols)
        scatter(vols, out, first)
