"""One time step of the spot under a Bergomi model, with what the variance does inside the step.

A rough variance moves about as much within a day as over the rest of the month, so freezing it loses skew at
any practical step. Let z be the step's normal of the variance driver, y a normal independent of it, and V the
step's variance as expected at its start. The log return is

    sqrt(V) (p z + p c z^2 + s exp(b z - b^2) y), less what makes the spot an exact martingale.

Over the step, half of eta Y loads on z by a on average, and U is the variance of eta Y that no step's normal
explains. Then p = rho exp(-a^2 / 2 - U / 8) gives the return its exact covariance with the driver, and s
gives it the variance V. To first order in eta, c = b = a matches the return's skew and its variance's
response to z. The factors on a below carry that to large eta; their constants are fitted to the pricer.
"""

import math

import numpy as np

from simcal.kernels import vmath
from simcal.kernels.simd import Pack

CONSTANTS = 6


def step_constants(eta: Pack, rho: Pack, hurst: Pack, beta: Pack, length: Pack) -> list[Pack]:
    """Return the step's p, c, s and b, and the weights of the spot's and the second driver in z."""
    size, decay = eta * vmath.exp(hurst * vmath.log(length)), beta * length
    a = 0.5 * size * (2 * hurst).sqrt() / ((hurst + 0.5) * (hurst + 1.5) * (1 + decay / (hurst + 2.5)))
    unexplained = (size * size / ((2 * hurst + 1) * (1 + decay * (2 / 3))) - 4 * a * a).at_least(0)
    p = rho * vmath.exp(-0.5 * a * a - 0.125 * unexplained)
    c = a * (2 - 1 / (1 + 3 * a * a + 0.1 * unexplained))
    c = c.at_most((0.5 * (1 - p * p) / (p * p + 1e-12)).sqrt())  # where s reaches 0
    s = (1 - p * p * (1 + 2 * c * c)).at_least(1e-12).sqrt()
    whole = (p * p + s * s).sqrt()
    return [p, c, s, a * (2 - 1 / (1 + a * a)), p / whole, s / whole]


def variance_normal(constants: list[Pack], spot_normal: Pack, own_normal: Pack) -> Pack:
    """Combine the step's two normals into z, the one that moves the variance."""
    return constants[4] * spot_normal + constants[5] * own_normal


def log_return(constants: list[Pack], deviation: Pack, spot_normal: Pack, own_normal: Pack) -> Pack:
    """Return the spot's log return over a step whose `deviation` is sqrt(V).

    Since rho <= 0, the quadratic's exponential always has a mean.
    """
    p, c, s, b, along, across = constants
    z, y = variance_normal(constants, spot_normal, own_normal), across * spot_normal - along * own_normal
    linear, rest = deviation * p, deviation * s * vmath.exp(b * (z - b))
    linear *= 1 - c * linear  # keeps the mean log return at -V / 2, up to terms in V^2
    width = 1 - 2 * c * linear
    log_mean = 0.5 * (linear * linear / width - vmath.log(width))
    return linear * z * (1 + c * z) - log_mean + rest * (y - 0.5 * rest)


def projections(constants: np.ndarray) -> tuple[float, np.ndarray]:
    """Expand the log return over sqrt(V) to second order in the step's two normals.

    Returns its loading on the spot's normal, and the matrix of its quadratic part.
    """
    p, c, s, b, along, across = constants.tolist()
    z, y, rest = np.array([along, across]), np.array([across, -along]), s * math.exp(-0.5 * b * b)
    quadratic = p * c * np.outer(z, z) + 0.5 * rest * b * (np.outer(z, y) + np.outer(y, z))
    return p * along + rest * across, quadratic
