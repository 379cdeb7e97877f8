"""The kernel K of Y(t) = integral of K(t - s) dW(s).

K(t) = sqrt(2H) t^(H - 1/2) 1F1(1; H + 1/2; -beta t) is the rough kernel minus beta times its convolution with
exp(-beta t). It is the rough kernel at beta = 0, and exp(-beta t) at H = 1/2.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

_MEMORY = 120.0  # years over which the exponentials follow the kernel
_RATIO = 3.0  # between neighbouring rates


def _damping(order: float, decay: np.ndarray) -> np.ndarray:
    """Return 1F1(1; order; -decay), the factor by which mean reversion damps a power of time."""
    if order == 1:
        return np.exp(-decay)
    if order == 2:
        return average_decay(decay)
    from scipy.special import hyp1f1

    return hyp1f1(1, order, -decay)


def average_decay(x: np.ndarray) -> np.ndarray:
    """Return the mean of exp(-t) over [0, x], which is (1 - exp(-x)) / x."""
    x = np.maximum(x, 1e-300)
    return -np.expm1(-x) / x


def integral(time: np.ndarray, hurst: float, beta: float) -> np.ndarray:
    """Integrate K from 0 to `time`."""
    order = hurst + 0.5
    rough = math.sqrt(2 * hurst) / order * time**order
    return rough * _damping(order + 1, beta * time) if beta else rough


def variance(time: np.ndarray, hurst: float, beta: float) -> np.ndarray:
    """Return Var Y(time), which is the integral of K^2."""
    if beta < 1e-12:
        return time ** (2 * hurst)
    if hurst == 0.5:
        return time * average_decay(2 * beta * time)
    edges = np.concatenate([[0], np.geomspace(1e-5, 1e3, 400)]) / beta
    squares = _damping(hurst + 0.5, beta * np.sqrt(edges[1:] * edges[:-1])) ** 2
    clock = edges ** (2 * hurst)
    return np.interp(time ** (2 * hurst), clock, np.cumsum([0, *(squares * np.diff(clock))]))


def rough_weights(hurst: float, rates: np.ndarray, step: float, memory: float) -> np.ndarray:
    """Fit weights w so that the sum of w exp(-rate t) has the rough kernel's averages, up to `memory`."""
    edges = np.concatenate([[0], np.geomspace(0.5 * step, memory, 4 * len(rates))])
    wanted = np.diff(integral(edges, hurst, 0))
    design = np.diff(edges[:, None] * average_decay(edges[:, None] * rates), axis=0) / wanted[:, None]
    scale = np.linalg.norm(design, axis=0)
    return np.linalg.lstsq(design / scale, np.ones(len(wanted)))[0] / scale


def rate_scale(beta: ArrayLike, ratio: float) -> np.ndarray:
    """Return a factor near 1 on the powers of `ratio` that puts beta midway between two of them.

    `reverting` needs beta to stay clear of the rates.
    """
    place = np.log(np.maximum(beta, 1e-12)) / math.log(ratio)
    return ratio ** (place % 1 - 0.5)


def reverting(rates: np.ndarray, weights: np.ndarray, beta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Add mean reversion at `beta` (..., 1) to the rough kernel's exponentials (..., factor)."""
    shares = weights / (rates - beta)
    return (
        np.concatenate([rates, beta], axis=-1),
        np.concatenate([shares * rates, -beta * shares.sum(axis=-1, keepdims=True)], axis=-1),
    )


def exponentials(hurst: float, beta: float, step: float) -> tuple[np.ndarray, np.ndarray]:
    """Find rates r and weights w so that the sum of w exp(-r t) has K's averages over such steps."""
    if hurst == 0.5:
        return np.array([float(beta)]), np.ones(1)
    scale = rate_scale(beta or 1.0, _RATIO)
    slowest, fastest = (round(math.log(rate / scale, _RATIO)) for rate in (0.3 / _MEMORY, 10 / step))
    rates = scale * _RATIO ** np.arange(slowest, fastest + 1)
    weights = rough_weights(hurst, rates, step, _MEMORY)
    return reverting(rates, weights, np.array([float(beta)])) if beta else (rates, weights)
