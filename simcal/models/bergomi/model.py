"""The Bergomi family: v(t) = xi(t) exp(eta Y(t) - eta^2 Var Y(t) / 2), with the kernel of `volterra`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from simcal.errors import InputError, number, one_of, whole_number
from simcal.interrupts import interruptible
from simcal.market.curves import Curve
from simcal.models.base import checked_points
from simcal.models.bergomi import montecarlo, returns
from simcal.models.bergomi.numerics import BergomiNumerics
from simcal.models.bergomi.process import BergomiProcess
from simcal.models.bergomi.surrogate import (
    CELLS,
    MAX_BETA,
    MAX_ETA,
    MIN_HURST,
    BergomiSurrogate,
    moment_weights,
)
from simcal.models.curve_model import CurveModel
from simcal.models.family import Family
from simcal.models.parameters import parameter, variance_parameter
from simcal.models.surrogate import surrogate_vols
from simcal.nets.storage import shipped

_MAX_DRAWS = 2**28  # paths x steps, at 6 bytes each


class MonteCarloVols(NamedTuple):
    vol: np.ndarray
    standard_error: np.ndarray


@dataclass(frozen=True, repr=False)
class BergomiFamily(CurveModel):
    """`xi` is the forward variance, `eta` the vol of variance, and `rho` its correlation with the spot."""

    xi: float | Curve = variance_parameter(1.1, curve=True, typical=(0.01, 0.16))
    eta: float = parameter(0, MAX_ETA, 1.5, shift=0.5, spread=(0.3, 3.5), typical=(0.3, 4), aliases=("nu",))
    rho: float = parameter(-0.999, 0, -0.65, limits=(-1, 0), shift=2, spread=(-0.95, -0.1), typical=(-1, 0))
    broadcasts: ClassVar[bool] = False
    numerics: ClassVar[type[Family]] = BergomiNumerics
    _highest_xi: ClassVar[float] = np.inf  # a node's curve may have exploded
    if TYPE_CHECKING:
        hurst = 0.5
        beta = 0.0

    def __post_init__(self) -> None:
        # Monte Carlo prices a wider range than the surrogate, whose limits the parameters declare for fits.
        if not isinstance(self.xi, Curve):
            object.__setattr__(self, "xi", number("xi (a variance)", self.xi, 0, 100, above=True))
        self.curve  # noqa: B018 (checks the curve)
        rho = "rho (the spot is not a martingale above 0)"
        limits = {
            "eta": ("eta", 0, 20),
            "rho": (rho, -1, 0),
            "hurst": ("hurst", 0.001, 0.5),
            "beta": ("beta", 0, 100),
        }
        for name, (label, low, high) in limits.items():
            object.__setattr__(self, name, number(label, getattr(self, name), low, high))

    def squared_return_excess(self, edges: np.ndarray, variances: np.ndarray) -> np.ndarray:
        return returns.excess(edges, variances, self.eta, self.rho, self.hurst, self.beta)

    def process(self, times: np.ndarray) -> BergomiProcess:
        return BergomiProcess(self, times)

    def implied_vol(self, expiry: ArrayLike, moneyness: ArrayLike) -> np.ndarray:
        """Return Black vols from the surrogate, or from `monte_carlo` outside its domain.

        Expiries are in years, moneyness is strike / forward, and the two broadcast.
        """
        expiries, log_strikes = np.broadcast_arrays(*checked_points(expiry, moneyness)[:2])
        vols, given = np.empty(expiries.size), np.array([self.hurst, self.beta], np.float32)
        params = np.array([[1, self.eta, self.rho, 0]], np.float32)
        times, smiles = _smiles(expiries)
        totals = montecarlo.cell_totals(self.curve, 0, times, CELLS)
        moments = moment_weights(totals, np.ones((len(times), CELLS, 1)))
        for i, points in enumerate(smiles):
            strikes = log_strikes.flat[points][None].astype(np.float32)
            surrogate = BergomiSurrogate(
                shipped("bergomi").layers, times[i : i + 1].astype(np.float32), moments[i : i + 1], given
            )
            surrogate_vols(surrogate, params, strikes, False, strikes)
            vols[points] = strikes[0]
        if (outside := np.isnan(vols)).any():
            vols[outside] = self.monte_carlo(
                expiries.ravel()[outside], np.exp(log_strikes.ravel()[outside])
            ).vol
        return vols.reshape(expiries.shape)[()]

    def monte_carlo(
        self, expiry: ArrayLike, moneyness: ArrayLike, *, paths: int = 2**15, steps: int = 256, seed: int = 0
    ) -> MonteCarloVols:
        """Estimate Black vols and their standard errors by Monte Carlo, with `steps` to each expiry.

        `paths` is rounded up to a power of two. A vol is NaN at a strike that the spot cannot reach.
        """
        expiries, log_strikes = np.broadcast_arrays(*checked_points(expiry, moneyness)[:2])
        one_of("steps", steps, [2**n for n in range(5, 13)])
        paths = whole_number("paths", paths, 1024, _MAX_DRAWS // steps)
        batch = 1 << (paths // montecarlo.BATCHES - 1).bit_length()
        found = np.empty((2, expiries.size))
        for time, points in zip(*_smiles(expiries), strict=True):
            shape = montecarlo.Shape(self.eta * time**self.hurst, self.rho, self.hurst, self.beta * time)
            if shape.strength > montecarlo.MAX_STRENGTH * 1.001:
                raise InputError(
                    f"at expiry {time:g}, eta T^H / (1 + 2 beta T)^H is {shape.strength:.3g}; Monte Carlo "
                    f"converges, and so simcal prices, only up to {montecarlo.MAX_STRENGTH:g}"
                )
            totals = montecarlo.cell_totals(self.curve, 0, np.array([time]), steps)[:, 0]
            numbers = montecarlo.draws(steps, batch, whole_number("seed", seed, 0, 2**63 - 1))
            found[:, points] = interruptible(
                montecarlo.smile, shape, totals, log_strikes.flat[points], numbers
            )
            found[:, points] /= np.sqrt(time)
        return MonteCarloVols(*found.reshape(2, *expiries.shape))


def _smiles(expiries: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Group points by expiry, and return the distinct expiries and the flat positions of each."""
    order = np.argsort(expiries, axis=None, kind="stable")
    distinct, starts = np.unique(expiries.flat[order], return_index=True)
    return distinct, np.split(order, starts[1:])


@dataclass(frozen=True)
class RoughBergomi(BergomiFamily):
    """Rough Bergomi (Bayer, Friz and Gatheral, "Pricing under rough volatility", 2016).

    v(t) = xi(t) exp(eta Y(t) - eta^2 Var Y(t) / 2), where Y(t) is the integral of sqrt(2H) (t - s)^(H - 1/2)
    dW(s), H is `hurst`, and W has correlation `rho` with the spot's driver. With `beta` above 0, Y reverts
    to 0 at that rate. The forward variance `xi` is a number or a `Curve`.
    """

    hurst: float = parameter(
        MIN_HURST, 0.5, 0.15, shift=0.1, spread=(0.03, 0.48), typical=(0.025, 0.5), aliases=("h",)
    )
    beta: float = parameter(0, MAX_BETA, 0.3, default=0.0, shift=0.5, spread=(0, 4), typical=(0, 4))


@dataclass(frozen=True)
class Bergomi(BergomiFamily):
    """Bergomi's one-factor model ("Smile dynamics II", 2005).

    v(t) = xi(t) exp(eta Y(t) - eta^2 Var Y(t) / 2), where dY = -beta Y dt + dW, and W has correlation `rho`
    with the spot's driver. The forward variance `xi` is a number or a `Curve`.
    """

    beta: float = parameter(0, MAX_BETA, 2, shift=0.5, spread=(0.2, 11), typical=(0, 10))
    hurst: ClassVar[float] = 0.5  # type: ignore[misc]
