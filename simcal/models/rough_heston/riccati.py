"""Rough Heston vols from the fractional Riccati equation (El Euch and Rosenbaum, 2019).

With alpha = H + 1/2 and time in units of the expiry,

    ln M(p) = the integral of xi(1 - t) g(t) dt,   g = p (p - 1) / 2 + rho sigma p h + sigma^2 h^2 / 2,
    h(t) = the integral of (t - s)^(alpha - 1) (g(s) - kappa h(s)) ds / Gamma(alpha).

g is smooth in u = t^alpha, with a layer near 0 that narrows as p grows. So the equation is solved by the
implicit product trapezoid rule in u, on a grid that is geometric near 0, and extrapolated from two step
sizes. An implicit step is the root of a quadratic, and is stable however large p is.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from simcal.kernels.algebra import Complex
from simcal.kernels.jit import kernel
from simcal.kernels.simd import LANES64, Cell, Pack, View, lanewise, span
from simcal.models.characteristic import ORDER, deviations

_EVEN = 5.0  # the grid is even in ln(1 + u / layer) + _EVEN u
_SPACING = 0.6  # of the coarser grid, in that coordinate
_THINNEST = 16  # the layer is at least 4^-16
_GAUSS = np.array(np.polynomial.legendre.leggauss(5))


class _Grid(NamedTuple):
    layer: float
    length: float
    roots: np.ndarray
    """u on the finer grid."""
    speeds: np.ndarray
    """du / d(coordinate) on the coarser one."""
    antiderivatives: Any
    """The integrals of the coarser grid's cardinal splines, as functions of the coordinate."""


@functools.cache
def _grid(depth: int) -> _Grid:
    from scipy.interpolate import make_interp_spline
    from scipy.special import wrightomega

    layer = 4.0**-depth
    length = math.log1p(1 / layer) + _EVEN
    places = np.linspace(0, length, 2 * math.ceil(length / _SPACING) + 1)
    roots = wrightomega(places + _EVEN * layer + math.log(_EVEN * layer)) / _EVEN - layer
    roots[0], roots[-1] = 0, 1
    splines = make_interp_spline(places[::2], np.eye(len(places[::2])), k=5)
    return _Grid(layer, length, roots, 1 / (1 / (layer + roots[::2]) + _EVEN), splines.antiderivative())


@kernel
def _trapezoid(roots: np.ndarray, alpha: float) -> np.ndarray:
    """Build the weights (i, j) of the value at time node j in the fractional integral at node i."""
    times, weights = roots ** (1 / alpha), np.zeros((len(roots), len(roots)))
    scale = 1 / math.gamma(alpha)
    for j in range(len(roots) - 1):
        width, rise = times[j + 1] - times[j], roots[j + 1] - roots[j]
        # Near H = 1/2 the rule leaves stiff oscillations undamped. This term, of second order, damps them.
        damping = (2 * alpha - 1) ** 2 / 16 * width * times[j + 1] ** (alpha - 1)
        weights[j + 1, j] -= damping
        weights[j + 1, j + 1] += damping
        for point, weight in _GAUSS.T:
            x, weight = 0.5 * (1 + point), 0.5 * weight * scale
            # The kernel is singular at the end of the last cell. The lag width x^(2 / alpha) removes that.
            later = ((times[j + 1] - width * x ** (2 / alpha)) ** alpha - roots[j]) / rise
            mass = weight * 2 * x * width**alpha / alpha
            weights[j + 1, j] += mass * (1 - later)
            weights[j + 1, j + 1] += mass * later
            time = times[j] + x * width
            later = (time**alpha - roots[j]) / rise
            for i in range(j + 2, len(roots)):
                mass = weight * width * (times[i] - time) ** (alpha - 1)
                weights[i, j] += mass * (1 - later)
                weights[i, j + 1] += mass * later
    return weights


@functools.lru_cache(64)
def _weights(depth: int, alpha: float) -> tuple[np.ndarray, np.ndarray]:
    roots = _grid(depth).roots
    return _trapezoid(roots[::2].copy(), alpha), _trapezoid(roots, alpha)


@lanewise
def _march(
    shape: View, weights: View, stride: Pack, totals: View, points: View, past: View, out: View
) -> None:
    """Solve the equation for ORDER values of p, given as `points` (real or imaginary part, value).

    `out` gets the sum of g times `totals` over every `stride`-th node. `past` holds g - kappa h at the nodes
    solved so far. A real p whose moment has exploded gives NaN.
    """
    sigma, rho, kappa = shape[0], shape[1], shape[2]
    packs = range(0, ORDER, LANES64)
    powers = [Complex(points[0, at:], points[1, at:]) for at in packs]
    levels, slopes = [p * (p - 1) * 0.5 for p in powers], [p * (rho * sigma) - kappa for p in powers]
    for at, level in zip(packs, levels, strict=True):
        past[0, 0, at:], past[0, 1, at:] = level.real, level.imag
        out[0, at:], out[1, at:] = level.real * totals[0], level.imag * totals[0]
    for before in span(weights.shape[0] - 1):
        i = before + 1
        sums = [[Cell(points[0, 0:].like(0)) for _ in range(2)] for _ in packs]
        for j in span(i):
            for at, cells in zip(packs, sums, strict=True):
                for part, cell in enumerate(cells):
                    cell.value += past[j, part, at:] * weights[i, j]
        own, total = weights[i, i], (i & (stride - 1)).equals(0).select(totals[i >> (stride - 1)], 0)
        for at, p, level, slope, cells in zip(packs, powers, levels, slopes, sums, strict=True):
            known = Complex(cells[0].value, cells[1].value)
            constant, linear = known + level * own, 1 - slope * own
            discriminant = linear * linear - constant * (2 * own * sigma * sigma)
            h = constant * 2 / (linear + discriminant.sqrt())
            rate = (h - known) * (1 / own)
            exploded = p.imag.equals(0) & ((discriminant.real < 0) | (linear.real < 0) & (level.real > 0))
            past[i, 0, at:], past[i, 1, at:] = exploded.select(math.nan, rate.real), rate.imag
            out[0, at:] += (past[i, 0, at:] + h.real * kappa) * total
            out[1, at:] += (rate.imag + h.imag * kappa) * total


@kernel
def _log_moments(
    coarse: np.ndarray,
    fine: np.ndarray,
    shapes: np.ndarray,
    totals: np.ndarray,
    smiles: np.ndarray,
    p: np.ndarray,
) -> np.ndarray:
    """Solve for ln M(p) on both grids, and extrapolate by Richardson's rule for a second-order error."""
    out, work, past = np.empty_like(p), np.empty((3, 2, ORDER)), np.empty((len(fine), 2, ORDER))
    for i, smile in enumerate(smiles):
        for j in range(ORDER):
            work[0, 0, j], work[0, 1, j] = p[i, j].real, p[i, j].imag
        for stride in (1, 2):
            weights = coarse if stride == 1 else fine
            _march(shapes[smile], weights, stride, totals[smile], work[0], past, work[stride])
        for j in range(ORDER):
            rough, finer = complex(work[1, 0, j], work[1, 1, j]), complex(work[2, 0, j], work[2, 1, j])
            out[i, j] = finer + (finer - rough) / 3
    return out


def smile_deviations(
    hurst: float,
    shapes: np.ndarray,
    edges: np.ndarray,
    totals: np.ndarray,
    log_strikes: np.ndarray,
    tolerance: float = 1e-8,
) -> np.ndarray:
    """Price vol x sqrt(expiry) at `log_strikes` (smile, strike).

    `shapes` (smile, 3) are sigma T^alpha, rho and kappa T^alpha. The forward variance is flat between `edges`
    (smile or 1, cell + 1), which are shares of the expiry, and adds up to `totals` (smile, cell) there.
    """
    alpha, variances = hurst + 0.5, totals.sum(axis=1)
    found = np.full(log_strikes.shape, np.nan)
    with np.errstate(all="ignore"):
        # The layer's width is 1 / (sigma p), at the largest p that matters.
        strengths = shapes[:, 0] / np.sqrt(variances)
        stiffness = 8 * strengths * (1 + strengths / np.sqrt(1.01 - shapes[:, 1] ** 2)) + 4 * shapes[:, 2]
        stiffness *= 1 + 4000 * hurst**4  # smoother kernels forgive less
        depths = np.clip(np.ceil(0.5 * np.log2(stiffness)), 5, _THINNEST)
        levels = np.where(np.diff(edges) > 0, totals / np.diff(edges), 0)
    for depth in np.unique(depths[variances > 0]).astype(int).tolist():
        rows, grid = np.flatnonzero((depths == depth) & (variances > 0)), _grid(depth)
        roots = np.maximum(1 - (edges[rows] if len(edges) > 1 else edges), 0) ** alpha
        areas = -np.diff(grid.antiderivatives(np.log1p(roots / grid.layer) + _EVEN * roots), axis=1)
        weights = (
            np.einsum("sc,scn->sn", levels[rows], areas) * grid.speeds * grid.roots[::2] ** (1 / alpha - 1)
        )
        # With the exact total, the limit of no vol of vol is exact.
        weights *= (variances[rows] / weights.sum(axis=1))[:, None]
        moments = functools.partial(_log_moments, *_weights(depth, alpha), shapes[rows], weights)
        found[rows] = deviations(moments, log_strikes[rows], tolerance=tolerance)
    return found
