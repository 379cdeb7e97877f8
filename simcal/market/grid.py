"""The expiries and strikes of a vol surface."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from simcal.errors import InputError, floats, increasing, one_of
from simcal.kernels.jit import kernel
from simcal.market.dates import tenor, tenor_years

MAX_EXPIRY = 50.0
MAX_POINTS = 20_000
AXES = ("z", "moneyness", "delta")


@dataclass(frozen=True, init=False)
class Grid:
    """Expiries (years from the surface's date) by strikes, given as `z`, `moneyness` or `delta`.

    An expiry may be a tenor such as "3M". Moneyness is strike / forward. z is ln(moneyness) / (ATM vol x
    sqrt(expiry)), with each surface's own ATM-forward vol, so a z grid contains 0. Delta is Black's forward
    delta at each quote's own vol: N(d1) for a call, and N(d1) - 1 for a put. Deltas are listed by rising or
    by falling strike.

    >>> Grid([0.5, 1.0], z=[-1, 0, 1]).shape
    (2, 3)
    """

    expiries: tuple[float, ...]
    axis: str
    strikes: tuple[float, ...]

    def __init__(
        self,
        expiries: ArrayLike,
        *,
        z: ArrayLike | None = None,
        moneyness: ArrayLike | None = None,
        delta: ArrayLike | None = None,
    ):
        given = [axis for axis, values in zip(AXES, (z, moneyness, delta), strict=True) if values is not None]
        if len(given) != 1:
            raise InputError("a grid needs its strikes as z, as moneyness or as delta, and only one of them")
        if moneyness is not None:
            strikes = increasing("moneyness", moneyness, 0, 1e4, above=True)
            if len(strikes) > 1 and strikes[0] > 5:
                raise InputError(
                    f"moneyness is strike / forward (1 is 100%), but the lowest is {strikes[0]:g}"
                )
        elif delta is not None:
            strikes = _checked_deltas(delta)
        else:
            strikes = increasing("z", z, -100, 100)
            strikes = np.where(abs(strikes) < 1e-12, 0.0, strikes)
            if 0 not in strikes:
                raise InputError("a z grid must contain 0, whose vol sets the other strikes")
        years = increasing("expiries", _in_years(expiries), 0, MAX_EXPIRY, above=True)
        if len(years) * len(strikes) > MAX_POINTS:
            raise InputError(f"a grid has at most {MAX_POINTS:,} points, not {len(years) * len(strikes):,}")
        object.__setattr__(self, "expiries", tuple(years.tolist()))
        object.__setattr__(self, "axis", given[0])
        object.__setattr__(self, "strikes", tuple(strikes.tolist()))

    @classmethod
    def of(cls, grid: Grid | str) -> Grid:
        """Return a grid as it is, or the one named "default", "long" or "paper"."""
        return grid if isinstance(grid, Grid) else NAMED[one_of("grid", grid, NAMED)]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.expiries), len(self.strikes)

    @functools.cached_property
    def times(self) -> np.ndarray:
        return np.array(self.expiries)

    @functools.cached_property
    def d1(self) -> np.ndarray:
        """Black's d1 at each strike of a delta grid."""
        return np.array([NormalDist().inv_cdf(delta % 1) for delta in self.strikes])

    @functools.cached_property
    def arrays(self) -> tuple[np.ndarray, np.ndarray, int]:
        """For kernels: expiries, (expiry, strike) of z or log moneyness, and the column of z = 0 or else
        -1."""
        if self.axis == "delta":
            raise InputError("surfaces by delta can be simulated and fitted, but this needs z or moneyness")
        on_z = self.axis == "z"
        strikes = np.array(self.strikes) if on_z else np.log(self.strikes)
        atm = self.strikes.index(0) if on_z else -1
        return np.array(self.expiries), np.tile(strikes, (len(self.expiries), 1)), atm

    def log_strikes(self, vols: np.ndarray) -> np.ndarray:
        """Return ln(strike / forward) at each point of the surfaces `vols` (..., expiry, strike).

        On a z grid, a missing ATM vol is interpolated from its smile.
        """
        vols = np.asarray(vols)
        if self.axis == "delta":
            deviations = vols * np.sqrt(self.times)[:, None]
            return deviations * (0.5 * deviations - self.d1)
        expiries, strikes, atm = self.arrays
        if atm < 0:
            return np.broadcast_to(strikes, vols.shape)
        levels = np.array(vols[..., atm])
        if (gaps := np.isnan(levels)).any():
            levels[gaps] = at_the_money(strikes[:1], vols[gaps])
        return strikes * levels[..., None] * np.sqrt(expiries)[:, None]

    def check(self, vols: Any) -> np.ndarray:
        """Check the shape of surfaces on this grid, and return a plain array with NaN for masked vols."""
        if not (type(vols) is np.ndarray and vols.dtype.kind == "f"):
            vols = unmasked("surfaces", vols, np.nan)
        if vols.shape[1:] != self.shape:
            raise InputError(f"surfaces on this grid are shaped (surface, *{self.shape}), not {vols.shape}")
        return vols

    def sample(self, surfaces: Callable[[Grid], np.ndarray]) -> np.ndarray:
        """Get vols (..., expiry, strike) from `surfaces(grid)`, a function that takes no delta grid.

        Vols by delta are interpolated from a fine z grid, by cubics in d1.
        """
        if self.axis != "delta":
            return surfaces(self)
        found = self._by_delta(surfaces, _FINE_Z[(_FINE_Z > -7) & (_FINE_Z < 4.5)])
        if np.isnan(found).any():
            found = np.where(np.isnan(found), self._by_delta(surfaces, _FINE_Z), found)
        return found

    def _by_delta(self, surfaces: Callable[[Grid], np.ndarray], z: np.ndarray) -> np.ndarray:
        vols = surfaces(fine := Grid(self.expiries, z=z))
        deviations = vols * np.sqrt(self.times)[:, None]
        d1 = 0.5 * deviations - fine.log_strikes(vols) / deviations
        found = _by_d1(*(np.reshape(each, (-1, len(z))).astype(float) for each in (vols, d1)), self.d1)
        return found.reshape(*vols.shape[:-1], -1).astype(vols.dtype)

    def matches(self, other: Grid) -> bool:
        """Tell whether two grids are equal up to rounding."""
        return (self.axis, self.shape) == (other.axis, other.shape) and np.allclose(
            self.expiries + self.strikes, other.expiries + other.strikes, rtol=1e-6, atol=0
        )


def at_the_money(strikes: np.ndarray, vols: np.ndarray) -> np.ndarray:
    """Interpolate each smile's vol at log strike 0.

    It is linear between the nearest quotes, or is the nearest quote if all are on one side.
    """
    strikes, vols = np.broadcast_arrays(strikes, vols)
    rows = (
        np.array(each, float, copy=None, order="C").reshape(-1, vols.shape[-1]) for each in (strikes, vols)
    )
    return _at_the_money(*(np.require(each, requirements="W") for each in rows)).reshape(vols.shape[:-1])


@kernel
def _at_the_money(strikes: np.ndarray, vols: np.ndarray) -> np.ndarray:
    found = np.empty(len(vols))
    for row in range(len(vols)):
        left, right, left_vol, right_vol = np.inf, np.inf, 0.0, 0.0
        for i in range(vols.shape[1]):
            strike, vol = strikes[row, i], vols[row, i]
            if not math.isnan(vol) and 0 <= -strike < left:
                left, left_vol = -strike, vol
            if not math.isnan(vol) and 0 <= strike < right:
                right, right_vol = strike, vol
        left_pull, right_pull = 1 / (left + 1e-100), 1 / (right + 1e-100)
        found[row] = (left_pull * left_vol + right_pull * right_vol) / (left_pull + right_pull)
    return found


@kernel
def _by_d1(vols: np.ndarray, d1: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Interpolate smiles (row, strike) to other values of d1, which falls with the strike.

    The result is NaN beyond a smile's ends.
    """
    found, count = np.full((len(vols), len(wanted)), np.nan), vols.shape[1]
    for row in range(len(vols)):
        for column, target in enumerate(wanted):
            # From the money outwards: a smile formula may fail in its far wings.
            i = count // 2
            while i > 0 and d1[row, i] < target:
                i -= 1
            while i < count - 2 and d1[row, i + 1] > target:
                i += 1
            if d1[row, i] >= target >= d1[row, i + 1]:
                first, total = min(max(i - 1, 0), count - 4), 0.0
                for j in range(first, first + 4):
                    above, below = vols[row, j], 1.0
                    for other in range(first, first + 4):
                        if other != j:
                            above *= target - d1[row, other]
                            below *= d1[row, j] - d1[row, other]
                    total += above / below
                found[row, column] = total
    return found


def unmasked(name: str, values: Any, blank: float) -> np.ndarray:
    """Convert numbers to a float array, with `blank` where they are masked."""
    if isinstance(values, np.ma.MaskedArray | list | tuple):
        with contextlib.suppress(TypeError, ValueError):  # `floats` names the fault
            values = np.ma.asarray(values, float).filled(blank)
    return floats(name, values)


def _in_years(expiries: Any) -> Any:
    if isinstance(expiries, str):
        if (period := tenor(expiries)) is None:
            raise InputError(f"an expiry must be in years, or a tenor such as 2W or 3M, not {expiries!r}")
        return tenor_years(period, None)
    listed = isinstance(expiries, list | tuple) or (
        np.asarray(expiries).dtype.kind in "UO" and np.ndim(expiries)
    )
    return [_in_years(each) for each in expiries] if listed else expiries


def _checked_deltas(delta: Any) -> np.ndarray:
    deltas = np.atleast_1d(floats("delta", delta))
    if deltas.ndim != 1 or not len(deltas) or not ((abs(deltas) >= 1e-4) & (abs(deltas) <= 1 - 1e-4)).all():
        raise InputError("each delta must be between 0.0001 and 0.9999 in size, and negative for a put")
    steps = np.diff(deltas % 1)
    if not ((steps > 1e-9).all() or (steps < -1e-9).all()):
        raise InputError("deltas must be in order of strike, as in [-0.1, -0.25, 0.5, 0.25, 0.1]")
    return deltas


_EXPIRIES = (0.1, 0.3, 0.6, 0.9, 1.2, 1.5, 1.8, 2.0)
_Z = np.arange(-5, 4) / 2
_FINE_Z = 1.2 * np.sinh(np.arange(-45, 38) / 10)
NAMED = {
    "default": Grid(_EXPIRIES, z=_Z),
    "long": Grid((1 / 12, 0.25, 0.5, 1, 2, 3, 5, 7, 10), z=_Z),
    "paper": Grid(_EXPIRIES, moneyness=np.arange(5, 16) / 10),
}
