"""Today's implied vols of one underlying, at any expiry and strike."""

from __future__ import annotations

import functools
import hashlib
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from simcal.errors import InputError, floats, together
from simcal.kernels.black import log_otm_price
from simcal.kernels.jit import kernel
from simcal.market.grid import MAX_EXPIRY, Grid

if TYPE_CHECKING:
    import pandas as pd

MID_TOLERANCE = 1e-3  # of vol: within this, a quote without a spread is met


@functools.cache
def _strip_points() -> tuple[np.ndarray, np.ndarray]:
    return np.polynomial.legendre.leggauss(64)


def meets(fitted: np.ndarray, vol: np.ndarray, bid: np.ndarray, ask: np.ndarray) -> np.ndarray:
    """Tell whether each `fitted` vol is inside its quote's spread or, without one, within MID_TOLERANCE."""
    return np.where(ask > bid, (bid <= fitted) & (fitted <= ask), abs(fitted - vol) <= MID_TOLERANCE)


class VolSurface:
    """An arbitrage-free surface through a chain of quotes. Make one with `VolSurface.fit`.

    Total variance is a cubic spline in ln(strike / forward) at each of `expiries`, and linear in time between
    them. Before the first, the smile keeps its shape in z.

    >>> import simcal as sc
    >>> quotes = sc.Quotes(expiry=1, strike=[80, 100, 120], forward=100, vol=[0.25, 0.2, 0.18])
    >>> VolSurface.fit(quotes).implied_vol(1.0, [0.8, 1.0, 1.2]).round(4).tolist()
    [0.25, 0.2, 0.18]
    """

    def __init__(
        self, expiries: np.ndarray, knots: np.ndarray, coefficients: np.ndarray, quotes: Any
    ) -> None:
        self.expiries, self._knots, self._coefficients = expiries, knots, coefficients
        self.quotes = quotes
        """The `Quotes` that it was fitted to."""

    @classmethod
    def fit(cls, quotes: Any) -> VolSurface:
        """Fit a surface to `Quotes`: inside their spreads where they have any, or else near their vols."""
        from simcal.market.surface_fit import fit_splines  # SciPy's solvers take a while to load

        if not hasattr(quotes, "smiles"):
            raise InputError(f"VolSurface.fit takes Quotes, such as read_quotes gives, not {quotes!r:.60}")
        return cls(*fit_splines(quotes), quotes)

    def __repr__(self) -> str:
        quotes, met = self.quotes, int(self.met.sum())
        return f"VolSurface({len(quotes.expiries)} expiries; {met:,} of {len(quotes):,} quotes met)"

    def describe(self) -> dict[str, Any]:
        """Return what tells this surface from another in a run's recipe."""
        quotes = self.quotes
        columns = np.array([quotes.expiry, quotes.log_strike, quotes.vol, quotes.bid, quotes.ask], np.float32)
        return {"quotes": len(quotes), "hash": hashlib.sha256(np.nan_to_num(columns).tobytes()).hexdigest()}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, VolSurface) and (self is other or self.describe() == other.describe())

    def __hash__(self) -> int:
        return len(self.quotes)

    def total_variance(self, expiry: ArrayLike, log_strike: ArrayLike) -> np.ndarray:
        """Return vol^2 x expiry at ln(strike / forward), with NumPy broadcasting and without checks."""
        times, strikes = np.broadcast_arrays(np.asarray(expiry, float), np.asarray(log_strike, float))
        found = _total_variance(
            self.expiries, self._knots, self._coefficients, times.flatten(), strikes.flatten()
        )
        return found.reshape(times.shape)

    def implied_vol(self, expiry: ArrayLike, moneyness: ArrayLike) -> np.ndarray:
        """Return Black vols at expiries in years and moneyness = strike / forward, which broadcast."""
        expiry, moneyness = floats("expiry", expiry), floats("moneyness", moneyness)
        together("expiry and moneyness", expiry, moneyness)
        if not ((expiry > 0) & (expiry <= MAX_EXPIRY)).all():
            raise InputError(f"expiry must be in years, above 0 and at most {MAX_EXPIRY:g}")
        if not ((moneyness > 0) & np.isfinite(moneyness)).all():
            raise InputError("moneyness (strike / forward) must be a finite number above 0")
        return np.sqrt(self.total_variance(expiry, np.log(moneyness)) / expiry)[()]

    def surface(self, grid: Grid | str = "default") -> np.ndarray:
        """Return the implied vols on a grid, shaped (expiry, strike)."""
        return Grid.of(grid).sample(self._surface)

    def _surface(self, grid: Grid) -> np.ndarray:
        expiries = grid.times[:, None]
        atm = np.broadcast_to(self.implied_vol(expiries, 1.0), grid.shape)
        return np.sqrt(self.total_variance(expiries, grid.log_strikes(atm)) / expiries)

    def fair_variance(self, expiry: float) -> float:
        """Return the variance per year up to `expiry` that a strip of the surface's options replicates.

        It is 2 / expiry times the integral over K of the out-of-the-money price / K^2, on a forward of 1.
        """
        unit = float(self.implied_vol(expiry, 1.0)) * np.sqrt(expiry)
        points, weights = _strip_points()
        reach = np.arcsinh(self._knots[-1] / unit)
        places = np.outer([-0.5, 0.5], reach * (1 + points))
        k = unit * np.sinh(places)
        prices = np.exp(log_otm_price(k, np.sqrt(self.total_variance(expiry, k))) - k)
        return float(np.sum(prices * np.cosh(places) * weights) * unit * reach / expiry)

    @property
    def fitted(self) -> np.ndarray:
        """The surface's vol at each quote."""
        return np.sqrt(self.total_variance(self.quotes.expiry, self.quotes.log_strike) / self.quotes.expiry)

    @property
    def met(self) -> np.ndarray:
        """Whether each quote's spread holds the surface. Without a spread, whether it is within 10 bp."""
        return meets(self.fitted, self.quotes.vol, self.quotes.bid, self.quotes.ask)

    @property
    def missed(self) -> pd.DataFrame:
        """The quotes that could not be met, with the surface's vol beside theirs."""
        import pandas as pd

        columns = {name: getattr(self.quotes, name) for name in ("expiry", "strike", "bid", "ask", "vol")}
        return pd.DataFrame(columns | {"surface_vol": self.fitted})[~self.met]


@kernel
def _total_variance(
    expiries: np.ndarray, knots: np.ndarray, coefficients: np.ndarray, times: np.ndarray, strikes: np.ndarray
) -> np.ndarray:
    """Evaluate the spline at each (time, log strike), with its coefficients blended between expiries."""
    found, points = np.empty(len(times)), np.empty(4)
    later, piece = 0, 3
    for i, time in enumerate(times):
        if i == 0 or time != times[i - 1]:
            later = min(np.searchsorted(expiries, time), len(expiries) - 1)
        earlier, share, scale = max(later - 1, 0), 1.0, min(time / expiries[0], 1.0)
        if later:
            share = (time - expiries[earlier]) / (expiries[later] - expiries[earlier])
        k = min(max(strikes[i] / np.sqrt(scale), knots[0]), knots[-1])
        if not knots[piece] <= k < knots[piece + 1]:
            piece = min(np.searchsorted(knots, k, side="right") - 1, coefficients.shape[1] - 1)
        for j in range(4):
            column = piece - 3 + j
            points[j] = (1 - share) * coefficients[earlier, column] + share * coefficients[later, column]
        # De Boor's recursion.
        for level in range(1, 4):
            for j in range(3, level - 1, -1):
                start = knots[piece - 3 + j]
                points[j] += (points[j - 1] - points[j]) * (
                    1 - (k - start) / (knots[piece + 1 + j - level] - start)
                )
        found[i] = scale * points[3]
    return found
