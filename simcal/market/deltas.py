"""Strikes from deltas, and smiles from risk reversals and butterflies.

The conventions are those of Reiswich and Wystup, "A guide to FX options quoting conventions" (2010).
Strikes are ln(strike / forward), and `deviation` is vol x sqrt(expiry).
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_ndtr, ndtri

from simcal.errors import InputError
from simcal.kernels.black import black_price

DELTAS = ("spot", "forward", "spot-premium-adjusted", "forward-premium-adjusted")


def delta_strike(delta: ArrayLike, deviation: ArrayLike, adjusted: ArrayLike) -> np.ndarray:
    """Find the log strike with this forward delta, or NaN if none has it. A put's delta is negative.

    The delta is sign N(sign d1) or, adjusted for the premium, sign exp(log strike) N(sign d2). Two calls
    have each adjusted delta, and the market means the higher strike.
    """
    sign, size, deviation = np.sign(delta), np.abs(delta), np.asarray(deviation)
    with np.errstate(all="ignore"):
        strike = plain = deviation * (deviation / 2 - sign * ndtri(size))
        if not np.any(adjusted):
            return plain
        # The log of the delta is concave in the log strike, so Newton's method keeps to its side of the peak.
        strike = np.where(size < 1, plain, 0.0)
        for _ in range(30):
            lower = -sign * (strike / deviation + deviation / 2)
            miss = strike + log_ndtr(lower) - np.log(size)
            slope = 1 - sign * np.exp(-(lower**2) / 2 - log_ndtr(lower)) / (deviation * np.sqrt(2 * np.pi))
            strike = strike - miss / slope
        return np.where(adjusted, np.where(abs(miss) < 1e-10, strike, np.nan), plain)


def neutral_strike(deviation: ArrayLike, adjusted: ArrayLike) -> np.ndarray:
    """Return the log strike at which a straddle has no delta."""
    return np.where(adjusted, -0.5, 0.5) * np.square(deviation)


def smile_butterfly(
    atm_strike: float, atm: float, reversal: float, broker: float, delta: float, adjusted: bool
) -> float:
    """Convert a broker's butterfly to a smile butterfly: the mean of the two wings less `atm`.

    Vols are given and returned as deviations, vol x sqrt(expiry).

    A broker quotes a strangle whose strikes and price both come from the one vol `atm + broker`. The smile,
    a parabola in the log strike through its three points, must give that strangle the same price.
    """
    from scipy.optimize import brentq

    signs = np.array([-1.0, 1.0])
    strikes = delta_strike(signs * delta, atm + broker, adjusted)

    def strangle(deviations: ArrayLike) -> float:
        return float(black_price(deviations, 1, np.exp(strikes), 1, signs > 0).sum())

    def excess(butterfly: float) -> float:
        wings = atm + butterfly + signs * reversal / 2
        points = np.append(delta_strike(signs * delta, wings, adjusted), atm_strike)
        parabola = np.linalg.solve(np.vander(points), [*wings, atm])
        return strangle(np.maximum(np.polyval(parabola, strikes), 0)) - strangle(atm + broker)

    try:
        return brentq(excess, broker - atm / 8, broker + atm / 3, xtol=1e-14)
    except ValueError:
        raise InputError(
            "no smile gives a broker's butterfly its price: if the butterflies are averages of the wings, "
            'give butterfly="smile" (--butterfly smile)'
        ) from None
