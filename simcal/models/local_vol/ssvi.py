"""The SSVI surface (Gatheral and Jacquier, "Arbitrage-free SVI volatility surfaces", 2014).

At log strike k, with theta the ATM total variance of the expiry, the total variance is

    w = theta (1 + rho x + sqrt((x + rho)^2 + 1 - rho^2)) / 2,   x = phi k,
    1 / phi^2 = theta^(2 gamma) / eta^2 + c theta (1 + c theta),   c = (1 + |rho|) / 4.

phi is the power law eta theta^-gamma, bent so that c theta phi < 1 and c theta phi^2 < 1. Those rule out
butterfly arbitrage. theta phi grows, and no faster than theta, which rules out calendar arbitrage. So every
eta >= 0 and gamma in [0, 1] is free of arbitrage.

The functions take arrays, packs or dual numbers, given the elementary `functions` for them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from simcal.kernels import algebra
from simcal.kernels.dense import Layers, read, stored
from simcal.kernels.simd import Cell, Pack, View, lanewise, span
from simcal.models.surrogate import smile_jets


class Functions(NamedTuple):
    power: Callable[[Any, Any], Any]
    sqrt: Callable[[Any], Any]
    absolute: Callable[[Any], Any]


NUMPY = Functions(np.power, np.sqrt, np.abs)
TRACED = Functions(
    lambda base, exponent: algebra.exp(exponent * algebra.log(base)),
    lambda x: x.sqrt(),
    lambda x: algebra.where(algebra.value_of(x) < 0, -x, x),
)


def curvature(theta: Any, eta: Any, rho: Any, gamma: Any, functions: Functions = TRACED) -> tuple[Any, Any]:
    """Return SSVI's phi at `theta`, and its `fall`, which is -d ln phi / d ln theta."""
    law, bend = functions.power(theta, 2 * gamma), 0.25 * (1 + functions.absolute(rho)) * theta
    total = law + eta * eta * bend * (1 + bend)
    return eta / functions.sqrt(total), (gamma * law + eta * eta * bend * (0.5 + bend)) / total


def smile(x: Any, rho: Any, functions: Functions = TRACED) -> tuple[Any, Any]:
    """Return w / theta at x = phi k, and the square root in its formula."""
    root = functions.sqrt((x + rho) * (x + rho) + (1 - rho) * (1 + rho))
    return 0.5 * (1 + rho * x + root), root


def smile_terms(
    k: Any, theta: Any, phi: Any, rho: Any, functions: Functions = TRACED
) -> tuple[Any, Any, Any]:
    """Return w / theta, its derivative by x, and Gatheral's g(k).

    That is the density over Black's at the strike's vol.
    """
    x = phi * k
    f, root = smile(x, rho, functions)
    inverse = 1 / root
    slope, bow = 0.5 * (rho + (x + rho) * inverse), 0.5 * (1 - rho) * (1 + rho) * inverse * inverse * inverse
    relative = slope / f
    lean = 1 - 0.5 * x * relative
    return (
        f,
        slope,
        lean * lean + 0.5 * theta * phi * phi * (bow - 0.5 * slope * (relative + 0.25 * theta * slope)),
    )


def local_rate(k: Any, theta: Any, phi: Any, fall: Any, rho: Any, functions: Functions = TRACED) -> Any:
    """Return Dupire's local variance over the ATM forward variance, which is dw / dtheta over g(k)."""
    f, slope, g = smile_terms(k, theta, phi, rho, functions)
    return (f - fall * phi * k * slope) / g


@lanewise
def _smiles(surrogate: Any, params: View, on_z: Pack, vols: View, count: Pack, jets: Any) -> None:
    pieces = surrogate.spans.shape[1]
    eta, rho, gamma = (read(params[pieces + row, 0:], jets) for row in range(3))
    for expiry in span(surrogate.expiries.shape[0]):
        total = Cell(params[0, 0:].like(0))
        for piece in span(pieces):
            total.value += params[piece, 0:] * surrogate.spans[expiry, piece]
        theta = read(total.value, jets)
        phi, level = curvature(theta, eta, rho, gamma)[0], theta * (1 / surrogate.expiries[expiry])
        phi = algebra.where(on_z, phi * theta.sqrt(), phi)
        for i in span(count):
            at = expiry * count + i
            vols[at, 0:] = stored((level * smile(phi * vols[at, 0:], rho)[0]).sqrt())


class _Arrays(NamedTuple):
    layers: Layers
    expiries: np.ndarray
    spans: np.ndarray
    """(expiry, piece): the years of each piece of the curve before each expiry."""


class SsviPricer(_Arrays):
    """The formula in float32, where other models have a net. Params are the curve, eta, rho and gamma."""

    jets = staticmethod(smile_jets)

    @staticmethod
    def evaluate(surrogate: Any, params: Any, on_z: Any, vols: Any, work: Any, jets: Any) -> None:
        _smiles(surrogate, params, on_z, vols, len(vols) // len(surrogate.expiries), jets)
