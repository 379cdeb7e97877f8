"""One-factor Hull-White rates, written as a shift of the day-0 curve, so that they fit any curve exactly."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from simcal.errors import InputError, number, one_of
from simcal.lazy import lazy
from simcal.market.calendars import DAY_COUNTS
from simcal.market.curves import Curve
from simcal.market.dates import tenor, tenor_years

MAX_VOL = 0.1
_PIECE = 4.0  # years; 16 Gauss points on such a piece are exact to rounding for any reversion allowed
_POINTS, _WEIGHTS = np.polynomial.legendre.leggauss(16)


@dataclass(frozen=True)
class HullWhite:
    """The short rate is the day-0 forward rate plus a state x. `vol` is absolute: 0.01 is 100 bp a year.

    With a = `reversion`, in the currency's own risk-neutral measure (Andersen and Piterbarg, 2010, 10.1.2):

        dx = (y(t) - a x) dt + vol(t) dW,    x(0) = 0,    y(t) = the variance of x(t)
        P(t, T) = P(0, T) / P(0, t) exp(-B x - B^2 y / 2),    B = (1 - exp(-a (T - t))) / a

    >>> round(float(HullWhite(reversion=0.03, vol=0.01).loading(10)), 4)
    8.6394
    """

    reversion: float
    vol: float | Curve

    def __post_init__(self) -> None:
        object.__setattr__(self, "reversion", number("reversion", self.reversion, -0.1, 2))
        curve = Curve.of("the vol of rates (0.01 is 100 bp)", self.vol, 0, MAX_VOL)
        object.__setattr__(self, "vol", curve if isinstance(self.vol, Curve) else curve.values[0])

    @lazy
    def vol_curve(self) -> Curve:
        return self.vol if isinstance(self.vol, Curve) else Curve([1.0], [self.vol])

    def loading(self, years: ArrayLike) -> np.ndarray:
        """Return B: how far the log of a bond with `years` to go falls for each unit of the state."""
        return _decayed(self.reversion, np.asarray(years, float))

    def state_variance(self, time: ArrayLike) -> np.ndarray:
        """Return y(time), the integral of vol(s)^2 exp(-2 a (time - s)) up to `time`."""
        time = np.asarray(time, float)[..., None]
        ends, vols = (self.vol.times[:-1], self.vol.values) if isinstance(self.vol, Curve) else ((), self.vol)
        starts, stops = np.minimum([0, *ends], time), np.minimum([*ends, np.inf], time)
        pieces = _decayed(2 * self.reversion, stops - starts) * np.exp(2 * self.reversion * (stops - time))
        return (np.square(vols) * pieces).sum(axis=-1)

    def log_bond_shift(self, time: ArrayLike, maturity: ArrayLike, state: np.ndarray) -> np.ndarray:
        """Return ln P(time, maturity) less its day-0 forward. The last axis is the paths of `state`."""
        level, slope = self.bond_terms(time, maturity)
        return level + slope * state

    def bond_terms(self, time: ArrayLike, maturity: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the intercept and the slope of `log_bond_shift`, which is linear in the state."""
        loading = self.loading(np.subtract(maturity, time))[..., None]
        return -0.5 * loading**2 * self.state_variance(time)[..., None], -loading

    def bond_vol(self, time: ArrayLike, maturity: ArrayLike) -> np.ndarray:
        """Return the vol at `time` of the bond due at `maturity`. The bond falls as the driver rises."""
        return self.vol_curve(time) * self.loading(np.subtract(maturity, time))

    def swaption_vol(self, rate: float | Curve, expiry: float, years: float, every: float = 1.0) -> float:
        """Return the normal vol of an at-the-money option on a swap from `expiry` that runs for `years`.

        The fixed leg pays `every` so many years. The price is Jamshidian's (1989): a sum of bond options.
        """
        from scipy.optimize import brentq
        from scipy.special import ndtr

        ends = expiry + years - every * np.arange(math.ceil(years / every - 1e-6))[::-1]
        curve, accruals = Curve.of("rate", rate, -50, 50), np.diff(ends, prepend=expiry)
        bonds = np.exp(curve.integral(expiry) - curve.integral(ends))
        annuity = accruals @ bonds
        coupons = accruals * bonds * (1 - bonds[-1]) / annuity
        coupons[-1] += bonds[-1]
        spreads = self.loading(ends - expiry) * np.sqrt(self.state_variance(expiry))
        if spreads[-1] < 1e-12:
            return 0.0
        edge = brentq(lambda z: coupons @ np.exp(-spreads * z - 0.5 * spreads**2) - 1, -40, 40)
        price = ndtr(-edge) - coupons @ ndtr(-edge - spreads)
        return float(price / annuity * math.sqrt(2 * math.pi / expiry))

    @classmethod
    def fit(
        cls,
        swaption_vols: Mapping[tuple[Any, Any], float],
        rate: float | Curve,
        *,
        reversion: float,
        piecewise: bool = True,
        every: float = 1.0,
        day_count: str = "ACT/365",
    ) -> HullWhite:
        """Fit the vol to at-the-money swaptions, on the curve `rate` and with the given `reversion`.

        `swaption_vols` maps (expiry, length of the swap), each in years or a tenor, to normal vols.

        A piecewise vol has a piece for each expiry, and meets that expiry's quotes on average, so a single
        quote exactly. A constant vol meets all of them on average. `day_count` is the fixed leg's.

        >>> model = HullWhite.fit({("1Y", "9Y"): 0.009, ("5Y", "5Y"): 0.008}, 0.03, reversion=0.03)
        >>> round(model.swaption_vol(0.03, 5, 5), 10)
        0.008
        """
        from scipy.optimize import brentq

        every = number("every (in years)", every, 1 / 12, 1)
        # A price is the annuity times the vol, and the annuity is larger by Actual/360.
        scale = 365 / 360 if one_of("day_count", str(day_count).upper(), DAY_COUNTS) == "ACT/360" else 1.0
        quotes = [(start, years, scale * vol) for start, years, vol in _swaptions(swaption_vols)]
        expiries = sorted({quote[0] for quote in quotes}) if piecewise else [math.inf]
        vols: list[float] = []

        def model(*vols: float) -> HullWhite:
            return cls(reversion, Curve(expiries[: len(vols)], vols) if piecewise else vols[0])

        def miss(vol: float, last: float) -> float:
            trial, due = model(*vols, vol), [q for q in quotes if q[0] == last or not piecewise]
            return sum(trial.swaption_vol(rate, start, years, every) - given for start, years, given in due)

        for expiry in expiries:
            which = f"the swaption vols{f' at {expiry:g} years' if piecewise else ''}"
            if miss(0.0, expiry) > 0:
                raise InputError(
                    f"{which} are too low after the earlier ones: raise the reversion, or fit a constant vol"
                )
            if miss(MAX_VOL, expiry) < 0:
                raise InputError(f"{which} need a vol of rates above {MAX_VOL:g}: lower the reversion")
            vols.append(brentq(miss, 0, MAX_VOL, args=(expiry,), xtol=1e-14))
        return model(*vols)


def quadrature(start: float, end: float, *models: HullWhite) -> tuple[np.ndarray, np.ndarray]:
    """Return times and weights that integrate products of the models' vols, loadings and decays exactly.

    The variance that rates add to a forward is `weights @ model.bond_vol(times, end) ** 2`, for example.
    """
    breaks = [time for model in models for time in model.vol_curve.times[:-1] if start < time < end]
    edges = np.unique([*np.arange(start, end, _PIECE), *breaks, end])
    halves = 0.5 * np.diff(edges)[:, None]
    return (edges[:-1, None] + halves * (1 + _POINTS)).ravel(), (halves * _WEIGHTS).ravel()


def _decayed(rate: float, years: np.ndarray) -> np.ndarray:
    """Return (1 - exp(-rate years)) / rate, which is `years` at a rate of 0."""
    return -np.expm1(-rate * years) / rate if abs(rate) > 1e-12 else years


def _swaptions(vols: Any) -> list[tuple[float, float, float]]:
    def length(name: str, given: Any) -> float:
        period = tenor(given)
        return number(name, given if period is None else tenor_years(period, None), 0, 60, above=True)

    if not (isinstance(vols, Mapping) and vols and all(type(k) is tuple and len(k) == 2 for k in vols)):
        raise InputError('swaption vols must map (expiry, length) to a vol, as in {("5Y", "10Y"): 0.009}')
    return [
        (
            length("a swaption's expiry", expiry),
            length("the length of a swaption's swap", years),
            number("a swaption's normal vol (0.01 is 100 bp)", vol, 0, MAX_VOL / 2, above=True),
        )
        for (expiry, years), vol in vols.items()
    ]
