"""Heston surfaces from the Fourier pricer.

With fixed parameters a node's surface depends only on its variance v, so it is tabulated once over
ln(v + shift) and interpolated by cubics. Beyond the table it is priced directly.
"""

import math

import numpy as np

from simcal.kernels.black import invert
from simcal.kernels.jit import kernel
from simcal.kernels.simd import LANES64
from simcal.market.grid import MAX_EXPIRY
from simcal.models.heston.fourier import implied_vols, log_prices, mean_variance

TOLERANCE = 1e-10  # relative, of prices
_SPACING = 0.08  # of the table, in ln(v + shift)
TOP = 16.0  # the largest tabulated variance


@kernel
def vols_at(params: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Price implied vols at `points` = (expiries, moneyness), in any order.

    The result is empty if a point is out of range.
    """
    count = points.shape[1]
    for i in range(count):
        if not (0 < points[0, i] <= MAX_EXPIRY and 0 < points[1, i] <= 1e300):
            return np.empty(0)
    order = np.arange(count)
    for i in range(1, count):
        if points[0, i] < points[0, i - 1]:
            order = np.argsort(points[0], kind="mergesort")
            break
    work = np.full((4, (count + LANES64 - 1) // LANES64 * LANES64), np.nan)
    for i in range(count):
        work[0, i] = math.log(points[1, order[i]])
    first, no_gradient = 0, np.empty((0, 5))
    for i in range(1, count + 1):
        expiry = points[0, order[first]]
        if i == count or i - first == 256 or points[0, order[i]] != expiry:
            log_prices(params, expiry, work[0][first:i], TOLERANCE, work[1][first:i], no_gradient)
            first = i
    invert(work[0], work[1], work[2], work[3])
    vols = np.empty(count)
    for i in range(count):
        vols[order[i]] = work[2, i] / math.sqrt(points[0, order[i]])
    return vols


@kernel
def surface(params: np.ndarray, expiries: np.ndarray, strikes: np.ndarray, atm: int) -> np.ndarray:
    """Price one model's vols (expiry, strike), on a grid given as `Grid.arrays`."""
    log_strikes, vols, no_jacobian = strikes.copy(), np.empty(strikes.shape), np.empty((0, 5))
    if atm >= 0:
        level = np.zeros((len(expiries), 1))
        implied_vols(params, expiries, level.copy(), TOLERANCE, level, no_jacobian)
        for row, column in np.ndindex(strikes.shape):
            log_strikes[row, column] *= level[row, 0] * math.sqrt(expiries[row])
    implied_vols(params, expiries, log_strikes, TOLERANCE, vols, no_jacobian)
    return vols


@kernel
def tabulated_variances(params: np.ndarray, first_expiry: float) -> tuple[np.ndarray, float]:
    """Choose the variances at which surfaces are tabulated, and return them with their shift.

    They are evenly spaced in ln(variance + shift).
    """
    node = params.copy()
    node[0] = 0.0
    shift = max(0.5 * mean_variance(node, first_expiry), 1e-9)
    variances = np.empty(int(math.log1p(TOP / shift) / _SPACING) + 4)
    for i in range(len(variances)):
        variances[i] = max(shift * math.expm1(i * _SPACING), 1e-6 * shift)
    return variances, shift


@kernel
def tabulate(
    params: np.ndarray, expiries: np.ndarray, strikes: np.ndarray, atm: int
) -> tuple[np.ndarray, float]:
    """Price the flat surface at each of `tabulated_variances`, and return the table and the shift."""
    node, (variances, shift) = params.copy(), tabulated_variances(params, expiries[0])
    table = np.empty((len(variances), strikes.size), np.float32)
    for i in range(len(table)):
        node[0] = variances[i]
        for j, vol in enumerate(surface(node, expiries, strikes, atm).flat):
            table[i, j] = vol
    return table, shift


@kernel
def interpolate(
    params: np.ndarray,
    variances: np.ndarray,
    table: np.ndarray,
    shift: float,
    expiries: np.ndarray,
    strikes: np.ndarray,
    atm: int,
) -> np.ndarray:
    """Interpolate surfaces (path, expiry, strike) at `variances`, by cubics through rows of `table`."""
    out, node = np.empty((len(variances), strikes.size), np.float32), params.copy()
    for path, variance in enumerate(variances):
        position = math.log1p(variance / shift) / _SPACING
        if not position < len(table) - 2:
            node[0] = variance
            for j, vol in enumerate(surface(node, expiries, strikes, atm).flat):
                out[path, j] = vol
            continue
        i = max(int(position) - 1, 0)
        t = position - i
        a, b = np.float32((1 - t) * (t - 2) * (t - 3) / 6), np.float32(t * (t - 2) * (t - 3) / 2)
        c, d = np.float32(t * (1 - t) * (t - 3) / 2), np.float32(t * (t - 1) * (t - 2) / 6)
        for j in range(strikes.size):
            out[path, j] = a * table[i, j] + b * table[i + 1, j] + c * table[i + 2, j] + d * table[i + 3, j]
    return out.reshape(len(variances), len(expiries), strikes.shape[1])


@kernel
def many_surfaces(params: np.ndarray, expiries: np.ndarray, log_strikes: np.ndarray) -> np.ndarray:
    """Price vols (row, expiry, strike), with each row's own parameters and strikes."""
    vols, no_jacobian = np.empty(log_strikes.shape), np.empty((0, 5))
    for row in range(len(params)):
        implied_vols(params[row], expiries, log_strikes[row], TOLERANCE, vols[row], no_jacobian)
    return vols
