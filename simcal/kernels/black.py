"""Black's formula and its inverse, on logarithms of out-of-the-money prices.

Prices are undiscounted and per unit of forward. `log_strike` is ln(K / F), and `deviation` is
vol x sqrt(expiry). Logarithms keep far wings usable where the price itself underflows.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from simcal.errors import InputError
from simcal.kernels import vmath
from simcal.kernels.jit import kernel
from simcal.kernels.simd import LANES64, Cell, Pack, View, lanewise, padded, span, when


def _log_price(distance: Pack, deviation: Pack) -> tuple[Pack, Pack]:
    """Return ln(price / sqrt(F K)) and its derivative by the deviation.

    The form is from Jaeckel, "Let's be rational", 2015.
    """
    h, t = distance / deviation, 0.5 * deviation
    exponent = -0.5 * (h * h + t * t)
    near = Cell(vmath.erfcx(abs(h - t) * math.sqrt(0.5)))
    with when((h < t).any()):
        near.value = (h < t).select(2 * vmath.exp(0.5 * (h - t) * (h - t)) - near.value, near.value)
    gap = near.value - vmath.erfcx((h + t) * math.sqrt(0.5))
    return exponent + vmath.log(0.5 * gap), math.sqrt(2 / math.pi) / gap


@lanewise
def _first_guess(log_strikes: View, log_prices: View, deviations: View, i: Pack) -> None:
    # A fit to Bachelier's inverse, within about 10% for deviations up to 1.
    distance, target = abs(log_strikes[i:]), log_prices[i:] - 0.5 * log_strikes[i:]
    scaled = vmath.exp(target)
    depth = (target > -300).select(vmath.log(1 + 0.07 * distance / scaled), -1.35 * target)
    guess = math.sqrt(2 * math.pi) * scaled + distance / (0.64 + 1.45 * depth).sqrt()
    deviations[i:] = (target < -0.5 * distance).select(guess, math.nan)


@lanewise
def _improve(
    log_strikes: View, log_prices: View, deviations: View, slopes: View, open_lanes: View, i: Pack
) -> None:
    """Take one Householder step of order four. Converged lanes stop, whatever their neighbours do."""
    active = open_lanes[i:] > 0
    with when(active.any()):
        distance, s = abs(log_strikes[i:]), deviations[i:]
        value, slope = _log_price(distance, s)
        newton = (log_prices[i:] - 0.5 * log_strikes[i:] - value) / slope
        inverse = 1 / s
        curvature = distance * distance * inverse * inverse * inverse
        bend = curvature - 0.25 * s
        second = bend - slope
        third = second * (second - slope) - 3 * curvature * inverse - 0.25
        factor = (1 + 0.5 * second * newton) / (1 + newton * (second + third * newton * (1 / 6)))
        step = (newton * ((factor > 0.2) & (factor < 5)).select(factor, 1)).at_least(-0.7 * s)
        deviations[i:] = active.select(s + step, s)
        slopes[i:] = active.select(slope * (1 + second * step), slopes[i:])
        open_lanes[i:] = (active & (abs(step) > 2e-4 * s.at_most(1))).select(s.like(1), 0)


@lanewise
def _any_open(open_lanes: View, count: Pack) -> Pack:
    total = Cell(open_lanes[0:])
    for i in span(count, LANES64):
        total.value += open_lanes[i:]
    return total.value.sum()


@kernel
def invert(
    log_strikes: np.ndarray, log_prices: np.ndarray, deviations: np.ndarray, slopes: np.ndarray
) -> None:
    """Fill in deviations, and the derivative of the log price by them. Lengths are whole packs."""
    open_lanes = np.empty(128)
    for start in range(0, len(log_strikes), 128):
        count = min(128, len(log_strikes) - start)
        strikes, prices = log_strikes[start:], log_prices[start:]
        found, steepness = deviations[start:], slopes[start:]
        for i in range(0, count, LANES64):
            _first_guess(strikes, prices, found, i)
        for i in range(count):
            open_lanes[i] = 1.0 if found[i] > 0 else 0.0
        for _ in range(60):
            for i in range(0, count, LANES64):
                _improve(strikes, prices, found, steepness, open_lanes, i)
            if _any_open(open_lanes, count) == 0:
                break
        for i in range(count):
            # Past a deviation of 16, float64 cannot tell a price from its upper bound.
            if open_lanes[i] or found[i] > 16:
                found[i] = np.nan


@lanewise
def _log_prices(log_strikes: View, deviations: View, out: View) -> None:
    for i in span(out.shape[0], LANES64):
        # Past a deviation of 60 the price equals its upper bound in float64.
        value = _log_price(abs(log_strikes[i:]), deviations[i:].at_most(60))[0] + 0.5 * log_strikes[i:]
        worthless = (deviations[i:] >= 0) & (deviations[i:] <= 1e-7 * abs(log_strikes[i:]))
        out[i:] = worthless.select(-math.inf, value)


@kernel
def _fill_log_prices(log_strikes: np.ndarray, deviations: np.ndarray, out: np.ndarray) -> None:
    _log_prices(log_strikes, deviations, out)


def _flat(*arrays: ArrayLike) -> tuple[tuple[int, ...], int, list[np.ndarray]]:
    shape = np.broadcast_shapes(*map(np.shape, arrays))
    size = math.prod(shape)
    flat = [np.empty(padded(size, LANES64)) for _ in arrays]
    for target, source in zip(flat, arrays, strict=True):
        target[:size].reshape(shape)[...] = source
        target[size:] = np.nan
    return shape, size, flat


def log_otm_price(log_strike: ArrayLike, deviation: ArrayLike) -> np.ndarray:
    shape, size, (strikes, deviations) = _flat(log_strike, deviation)
    _fill_log_prices(strikes, deviations, deviations)
    return deviations[:size].reshape(shape)


def deviation_of(log_strike: ArrayLike, log_price: ArrayLike) -> np.ndarray:
    """Invert `log_otm_price` to vol x sqrt(expiry). It is NaN where no vol gives the price."""
    shape, size, (strikes, prices) = _flat(log_strike, log_price)
    deviations = np.empty_like(strikes)
    invert(strikes, prices, deviations, np.empty_like(strikes))
    return deviations[:size].reshape(shape)


def black_price(
    vol: ArrayLike, forward: ArrayLike, strike: ArrayLike, expiry: ArrayLike, call: ArrayLike = True
) -> np.ndarray:
    """Return Black's undiscounted price of a call or, where `call` is false, of a put.

    `vol` is a decimal and `expiry` is in years. The price is in the unit of `forward` and `strike`. All
    arguments broadcast.
    """
    log_price = log_otm_price(np.log(np.divide(strike, forward)), np.multiply(vol, np.sqrt(expiry)))
    return np.exp(log_price) * forward + intrinsic_value(forward, strike, call)


def intrinsic_value(forward: ArrayLike, strike: ArrayLike, call: ArrayLike) -> np.ndarray:
    flags = np.asarray(call)
    if flags.dtype != bool and not (flags.dtype.kind in "iuf" and np.isin(flags, (0, 1)).all()):
        raise InputError(f"call must be True, or False for a put, not {call!r:.40}")
    return np.maximum(np.subtract(forward, strike) * (2.0 * flags - 1), 0)


def implied_vol(
    price: ArrayLike, forward: ArrayLike, strike: ArrayLike, expiry: ArrayLike, call: ArrayLike = True
) -> np.ndarray:
    """Find the vol at which `black_price` gives an undiscounted `price`.

    The other arguments are that function's, and all broadcast.

    It is 0 at the intrinsic value, and NaN below that or from the upper bound on.

    >>> round(float(implied_vol(7.965567455405804, 100, 100, 1.0)), 12)
    0.2
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        log_price = np.log((price - intrinsic_value(forward, strike, call)) / forward)
        return deviation_of(np.log(np.divide(strike, forward)), log_price) / np.sqrt(expiry)
