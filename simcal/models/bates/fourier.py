"""Bates vols from the moments: Heston's, times those of compensated compound Poisson jumps.

With m = jump_mean and s = jump_vol (Bates, "Jumps and stochastic volatility", 1996),

    ln M(p) = Heston's + intensity T (exp(p m + p^2 s^2 / 2) - 1 - p (exp(m + s^2 / 2) - 1)).

A row of `params` is (v0, kappa, theta, sigma, rho, intensity, jump_mean, jump_vol).
"""

import math

import numpy as np

from simcal.kernels import vmath
from simcal.kernels.algebra import Complex
from simcal.kernels.jit import kernel
from simcal.kernels.simd import LANES64, Pack, View, lanewise
from simcal.models.characteristic import ORDER, deviations
from simcal.models.heston.fourier import log_moment


@lanewise
def _add_jumps(params: View, expiry: Pack, work: View, first: Pack) -> None:
    """Replace a pack of p, whose parts are the rows of `work`, by ln M(p)."""
    p = Complex(work[0, first:], work[1, first:])
    diffusion, finite = log_moment(params, expiry, p)
    intensity, mean, vol = (params[row] for row in range(5, 8))
    count, half_variance = intensity * expiry, 0.5 * vol * vol
    power = p * (p * half_variance + mean)
    jumps = (power.expm1() - p * vmath.expm1(mean + half_variance)) * count
    real, imag = ((count > 0).select(part, 0) for part in (jumps.real, jumps.imag))
    work[0, first:] = (finite | (abs(p.imag) > 0)).select(diffusion.real + real, math.inf)
    work[1, first:] = diffusion.imag + imag


@kernel
def _log_moments(params: np.ndarray, expiries: np.ndarray, smiles: np.ndarray, p: np.ndarray) -> np.ndarray:
    out, work = np.empty_like(p), np.empty((2, ORDER))
    for i, smile in enumerate(smiles):
        for j in range(ORDER):
            work[0, j], work[1, j] = p[i, j].real, p[i, j].imag
        for first in range(0, ORDER, LANES64):
            _add_jumps(params[smile], expiries[smile], work, first)
        for j in range(ORDER):
            out[i, j] = complex(work[0, j], work[1, j])
    return out


def smile_vols(
    params: np.ndarray, expiries: np.ndarray, log_strikes: np.ndarray, tolerance: float = 1e-10
) -> np.ndarray:
    """Price vols (smile, strike), with a row of `params` and an expiry for each smile."""
    params, expiries = np.array(params, float, order="C"), np.array(expiries, float)
    found = deviations(lambda *at: _log_moments(params, expiries, *at), log_strikes, tolerance=tolerance)
    return found / np.sqrt(expiries)[:, None]
