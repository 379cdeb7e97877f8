"""Heston prices and implied vols by Fourier inversion, in float64, with analytic derivatives.

With M(p) = E[(S / F)^p] and k = ln(K / F), the integral of M(p) exp((1 - p) k) / (p (p - 1)) / (2 pi i)
along a contour that crosses the real axis right of 1 is the call, and left of 0 the put. The contour
crosses near the saddle point, which keeps the relative error small in the wings (Lord and Kahl, 2007), and
bends towards the side where the integrand decays (Andersen and Lake, 2018). On a sinh-shaped contour the
trapezoid rule converges geometrically (Boyarchenko and Levendorskii, 2019). Strikes share a contour
unless their error estimate asks for their own.

`params` is (v0, kappa, theta, sigma, rho) throughout.
"""

import math
from typing import Any

import numpy as np

from simcal.kernels import vmath
from simcal.kernels.algebra import Complex, Dual, expm1, log1p, value_of, where
from simcal.kernels.black import invert
from simcal.kernels.jit import helper, kernel
from simcal.kernels.simd import LANES64, Cell, Pack, View, lanewise, span, when

_TILT = 0.35  # radians from the vertical; the integrand decays up to pi / 4
_STRIP = 0.33  # half-width, in the contour's parameter, of the strip where the integrand stays tame
_RISE = 4.0  # how far the integrand's logarithm may rise above the saddle inside that strip
# Rows of each strike's sums.
_SUM, _SIZE, _GRADIENT, _ROWS = 0, 1, 2, 7
_NODE_ROWS = 6 + 2 * 5


def _exponents(p: Complex, beta: Any, sigma2: Any, expiry: Pack) -> tuple[Any, Any]:
    """Return A and B of ln M(p) = kappa theta A + v0 B, without cancellation as sigma or kappa go to 0.

    With beta = kappa - rho sigma p, d = sqrt(beta^2 - sigma^2 p (p - 1)) and T the expiry,

        root = (beta - d) / sigma^2,   elapsed = (1 - exp(-d T)) / d,   y = sigma^2 root elapsed / 2,
        A = root (T - elapsed ln(1 + y) / y),   B = p (p - 1) elapsed / (2 (1 + y)).
    """
    m = p * (p - 1)
    d = (beta * beta - sigma2 * m).sqrt()
    forward = value_of(beta).real >= 0
    root = where(forward, m + 0 * beta, beta - d) / where(forward, beta + d, sigma2 + 0 * beta)
    elapsed = -expm1(d * -expiry) / d
    y = 0.5 * sigma2 * root * elapsed
    return root * (expiry - elapsed * log1p(y) / y), 0.5 * m * elapsed / (1 + y)


def _unpacked(params: View, p: Complex) -> tuple[Pack, Pack, Pack, Pack, Pack, Complex]:
    """Return the five parameters as packs, and beta = kappa - rho sigma p."""
    v0, kappa, theta, sigma, rho = (p.real.like(params[i]) for i in range(5))
    sigma = sigma.at_least(1e-20)
    return v0, kappa, theta, sigma, rho, kappa - p * (rho * sigma)


def log_moment(params: View, expiry: Pack, p: Complex) -> tuple[Complex, Pack]:
    """Return ln M(p) and, for a real p, whether that moment is finite."""
    v0, kappa, theta, sigma, _, beta = _unpacked(params, p)
    a, b = _exponents(p, beta, sigma * sigma, expiry)
    m = p.real * (p.real - 1)
    discriminant = beta.real * beta.real - sigma * sigma * m
    root = abs(discriminant).sqrt()
    finite = (discriminant < 0).select(root * expiry < 2 * vmath.atan2(root, -beta.real), b.real * m > 0)
    return a * (kappa * theta) + b * v0, finite


@lanewise
def _heights(params: View, expiry: Pack, log_strike: Pack, ladder: View) -> None:
    """Set ladder[1] to the log of the integrand at the real points ladder[0].

    It is infinite where the moment has exploded.
    """
    p = ladder[0, 0:]
    value, finite = log_moment(params, expiry, Complex(p, p.like(0)))
    height = value.real + (1 - p) * log_strike - vmath.log(abs(p * (p - 1)))
    ladder[1, 0:] = (finite & (height < math.inf)).select(height, math.inf)


@helper
def _crossing(
    params: np.ndarray, expiry: float, log_strike: float, variance: float, ladder: np.ndarray
) -> tuple[float, float, float]:
    """Choose where the contour crosses the real axis, near the integrand's saddle point.

    The result is that point, the room on each side of it, and the integrand's log there.
    """
    pole, side = (1.0, 1.0) if log_strike >= 0 else (0.0, -1.0)
    low, high = 0.0, abs(log_strike) / variance + 5 / math.sqrt(variance)
    bounded = False
    for _ in range(40):
        spacing = (high - low) / (LANES64 + 1)
        for i in range(LANES64):
            ladder[0, i] = pole + side * (low + (i + 1) * spacing)
        _heights(params, expiry, log_strike, ladder)
        best = 0
        for i in range(LANES64):
            if ladder[1, i] < ladder[1, best]:
                best = i
        first = last = best
        while first > 0 and ladder[1, first - 1] < ladder[1, best] + _RISE:
            first -= 1
        while last < LANES64 - 1 and ladder[1, last + 1] < ladder[1, best] + _RISE:
            last += 1
        if best == LANES64 - 1 and not bounded:
            high *= 3
        elif last - first >= 3:
            centre = 0.5 * (ladder[0, first] + ladder[0, last])
            return centre, 0.5 * (last - first) * spacing, ladder[1, best]
        else:
            low, high, bounded = low + first * spacing, low + (last + 2) * spacing, True
            if high < 0.05:
                break
    # Moments explode right next to the pole, so cross between the poles.
    return 0.5, min(0.4, 2 / math.sqrt(variance)), 0.5 * log_strike - variance / 8


@lanewise
def _nodes(params: View, expiry: Pack, contour: Any, block: Pack, slopes: Pack, nodes: View) -> None:
    """Fill one pack of quadrature nodes with 1 - p, ln M(p) and the weight.

    With `slopes`, the gradient of ln M follows.
    """
    centre, reach, step, lean = contour
    position = nodes[0, 0:].lane_numbers() + block * LANES64
    grown = vmath.exp(position * step)
    sinh, cosh = 0.5 * (grown - 1 / grown), 0.5 * (grown + 1 / grown)
    across, along = reach * lean * math.sin(_TILT), reach * math.cos(_TILT)
    p = Complex(centre + across * (cosh - 1), along * sinh)
    weight = Complex(along * cosh, -across * sinh) / (p * (p - 1))
    weight = weight * ((position > 0).select(step, 0.5 * step) * (1 / math.pi))
    v0, kappa, theta, sigma, rho, beta = _unpacked(params, p)

    def keep(row: int, *values: Complex) -> None:
        for i, value in enumerate(values):
            nodes[row + 2 * i, 0:], nodes[row + 2 * i + 1, 0:] = value.real, value.imag

    a, b = _exponents(p, beta, sigma * sigma, expiry)
    keep(0, 1 - p, a * (kappa * theta) + b * v0, weight)
    with when(slopes):
        zero, one = Complex(v0.like(0), v0.like(0)), Complex(v0.like(1), v0.like(0))
        by_beta, by_sigma2 = (
            da.slope * (kappa * theta) + db.slope * v0
            for da, db in (
                _exponents(p, Dual(beta, one), Dual(sigma * sigma, v0.like(0)), expiry),
                _exponents(p, Dual(beta, zero), Dual(sigma * sigma, v0.like(1)), expiry),
            )
        )
        tilted = by_beta * -p
        keep(6, b, a * theta + by_beta, a * kappa, tilted * rho + by_sigma2 * (2 * sigma), tilted * sigma)


@lanewise
def _accumulate(nodes: View, members: View, count: Pack, slopes: Pack, tolerance: Pack, sums: View) -> Pack:
    """Add a pack of nodes to each member's sums. Returns whether any of them still matters."""
    power, moment, weight, *gradient = (
        Complex(nodes[row, 0:], nodes[row + 1, 0:]) for row in range(0, _NODE_ROWS, 2)
    )
    matters = Cell(power.real.like(0))
    for i in span(count):
        term = (power * members[0, i] + moment - members[1, i]).exp() * weight
        size = abs(term.real) + abs(term.imag)
        sums[i, _SUM, 0:] += term.real
        sums[i, _SIZE, 0:] += size
        matters.value = matters.value.at_least(size - tolerance * sums[i, _SIZE, 0])
        with when(slopes):
            for j, slope in enumerate(gradient):
                sums[i, _GRADIENT + j, 0:] += term.real_of_product(slope)
    return ((matters.value > 0) & (power.real.lane_numbers() > LANES64 - 2)).any()


@lanewise
def _total(sums: View, member: Pack, row: Pack, odd_sign: Pack) -> Pack:
    """Add up one of a strike's sums over its nodes.

    With `odd_sign` -1, the result is what a rule with half the nodes would miss.
    """
    lanes = sums[member, row, 0:]
    return (lanes * (lanes.like([0, 1] * (LANES64 // 2)) > 0).select(odd_sign, 1)).sum()


@helper
def mean_variance(params: np.ndarray, expiry: float) -> float:
    """Return the expected variance per year up to `expiry`."""
    v0, kappa, theta = params[0], params[1], params[2]
    decay = kappa * expiry
    share = -math.expm1(-decay) / decay if decay > 0 else 1.0
    return v0 * share + theta * (1 - share)


@kernel
def log_prices(
    params: np.ndarray,
    expiry: float,
    log_strikes: np.ndarray,
    tolerance: float,
    out: np.ndarray,
    gradient: np.ndarray,
) -> None:
    """Fill `out` with one expiry's log out-of-the-money prices, to a relative `tolerance`.

    `gradient` is (strike, 5), or empty to skip it. A NaN strike gives NaN.
    """
    count, slopes = len(log_strikes), len(gradient) > 0
    work = np.empty((count * _ROWS + _NODE_ROWS + 2, LANES64))
    ladder, nodes = work[:2], work[2 : 2 + _NODE_ROWS]
    sums = work[2 + _NODE_ROWS :].reshape(count, _ROWS, LANES64)
    # For the strikes on the current contour: log strike, log scale and position. For all: key and tries.
    members = np.empty((5, count))
    keys, tries = members[3], members[4]
    variance = mean_variance(params, expiry) * expiry
    v0, kappa, theta, sigma, rho = params[0], params[1], params[2], params[3], params[4]
    drift = rho * (v0 + kappa * theta * expiry) / max(sigma, 1e-20)  # the contour bends by its sum with k
    # Strikes with the same key share a contour: same side, same bend, similar distance. -1 means done.
    for i in range(count):
        k = log_strikes[i]
        out[i], tries[i] = np.nan, 0
        far = math.floor(math.log2(max(k * k / (16 * variance), 1.0)) * 0.7)
        keys[i] = (k >= 0) + 2 * (k + drift > 0) + 4 * far if math.isfinite(k) and variance > 0 else -1.0
    leader = 0
    while leader < count:
        key = keys[leader]
        if key < 0:
            leader += 1
            continue
        size, lowest, highest = 0, np.inf, -np.inf
        for i in range(leader, leader + 1 if tries[leader] else count):
            if keys[i] == key and tries[i] == tries[leader]:
                members[0, size], members[2, size] = log_strikes[i], i
                lowest, highest = min(lowest, log_strikes[i]), max(highest, log_strikes[i])
                size += 1
        middle = 0.5 * (lowest + highest)
        centre, room, height = _crossing(params, expiry, middle, variance, ladder)
        step = 2 * math.pi * _STRIP / (_RISE - math.log(tolerance)) * 0.6 ** tries[leader]
        contour = (centre, room / _STRIP, step, 1.0 if middle + drift > 0 else -1.0)
        for j in range(size):
            members[1, j] = height + (1 - centre) * (members[0, j] - middle)
        sums[:size].fill(0.0)
        for block in range(int(45 / step) // LANES64):
            _nodes(params, expiry, contour, block, slopes, nodes)
            if not _accumulate(nodes, members, size, slopes, 0.1 * tolerance, sums):
                break
        for j in range(size):
            i, k = int(members[2, j]), members[0, j]
            total, mass = _total(sums, j, _SUM, 1.0), _total(sums, j, _SIZE, 1.0)
            coarse_error = _total(sums, j, _SUM, -1.0)
            if centre == 0.5:
                total += math.exp(min(k, 0.0) - members[1, j])
            # Halving the step squares the relative error.
            if coarse_error * coarse_error < tolerance * mass * total or tries[i] == 4:
                keys[i] = -1.0
                out[i] = members[1, j] + math.log(total)
                for column in range(5 if slopes else 0):
                    gradient[i, column] = _total(sums, j, _GRADIENT + column, 1.0) / total
            else:
                tries[i] += 1


@kernel
def implied_vols(
    params: np.ndarray,
    expiries: np.ndarray,
    log_strikes: np.ndarray,
    tolerance: float,
    vols: np.ndarray,
    jacobian: np.ndarray,
) -> None:
    """Fill `vols` (expiry, strike), and `jacobian` (expiry x strike, 5) unless it is empty."""
    rows, count = log_strikes.shape
    work = np.full((4, (rows * count + LANES64 - 1) // LANES64 * LANES64), np.nan)
    for row in range(rows):
        part = slice(row * count, (row + 1) * count)
        log_prices(params, expiries[row], log_strikes[row], tolerance, work[1][part], jacobian[part])
        for i in range(count):
            work[0, row * count + i] = log_strikes[row, i]
    invert(work[0], work[1], work[2], work[3])
    for row in range(rows):
        scale = 1 / math.sqrt(expiries[row])
        for i in range(count):
            at = row * count + i
            vols[row, i] = work[2, at] * scale
            for column in range(5 if len(jacobian) else 0):
                jacobian[at, column] *= scale / work[3, at]
