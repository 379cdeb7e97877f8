"""The expiries and strikes of a vol surface."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from simcal.errors import InputError, increasing, one_of

MAX_EXPIRY = 50.0
MAX_POINTS = 20_000


@dataclass(frozen=True, init=False)
class Grid:
    """Expiries (years from the surface's date) by strikes, given as `z` or as `moneyness`.

    Moneyness is strike / forward. z is ln(moneyness) / (ATM vol x sqrt(expiry)), with each surface's own
    ATM-forward vol, so a z grid contains 0.

    >>> Grid([0.5, 1.0], z=[-1, 0, 1]).shape
    (2, 3)
    """

    expiries: tuple[float, ...]
    axis: str
    strikes: tuple[float, ...]

    def __init__(
        self, expiries: ArrayLike, *, z: ArrayLike | None = None, moneyness: ArrayLike | None = None
    ):
        if (z is None) == (moneyness is None):
            raise InputError("a grid needs its strikes as z or as moneyness, and not both")
        if z is None:
            strikes = increasing("moneyness", moneyness, 0, 1e4, above=True)
        else:
            strikes = increasing("z", z, -100, 100)
            strikes = np.where(abs(strikes) < 1e-12, 0.0, strikes)
            if 0 not in strikes:
                raise InputError("a z grid must contain 0, whose vol sets the other strikes")
        years = increasing("expiries", expiries, 0, MAX_EXPIRY, above=True)
        if len(years) * len(strikes) > MAX_POINTS:
            raise InputError(f"a grid has at most {MAX_POINTS:,} points, not {len(years) * len(strikes):,}")
        object.__setattr__(self, "expiries", tuple(years.tolist()))
        object.__setattr__(self, "axis", "moneyness" if z is None else "z")
        object.__setattr__(self, "strikes", tuple(strikes.tolist()))

    @classmethod
    def of(cls, grid: Grid | str) -> Grid:
        """A grid, or the name of one: "default", "long" or "paper"."""
        return grid if isinstance(grid, Grid) else NAMED[one_of("grid", grid, NAMED)]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.expiries), len(self.strikes)

    @functools.cached_property
    def arrays(self) -> tuple[np.ndarray, np.ndarray, int]:
        """For kernels: expiries, (expiry, strike) of z or log moneyness, and the column of z = 0 or else
        -1."""
        on_z = self.axis == "z"
        strikes = np.array(self.strikes) if on_z else np.log(self.strikes)
        atm = self.strikes.index(0) if on_z else -1
        return np.array(self.expiries), np.tile(strikes, (len(self.expiries), 1)), atm

    def log_strikes(self, vols: np.ndarray) -> np.ndarray:
        """ln(strike / forward) of surfaces (..., expiry, strike). A missing ATM vol comes from its smile."""
        expiries, strikes, atm = self.arrays
        if atm < 0:
            return np.broadcast_to(strikes, vols.shape)
        levels = np.array(vols[..., atm])
        if (gaps := np.isnan(levels)).any():
            levels[gaps] = at_the_money(strikes[:1], vols[gaps])
        return strikes * levels[..., None] * np.sqrt(expiries)[:, None]

    def check(self, vols: np.ndarray) -> None:
        if vols.shape[1:] != self.shape:
            raise InputError(f"surfaces on this grid are shaped (surface, *{self.shape}), not {vols.shape}")

    def matches(self, other: Grid) -> bool:
        """Equal up to rounding."""
        return (self.axis, self.shape) == (other.axis, other.shape) and np.allclose(
            self.expiries + self.strikes, other.expiries + other.strikes, rtol=1e-6, atol=0
        )


def at_the_money(strikes: np.ndarray, vols: np.ndarray) -> np.ndarray:
    """Each smile's vol at strike 0: linear between the nearest quotes, or the nearest if all are on one
    side."""
    distances = np.array(
        [np.where((sign * strikes >= 0) & ~np.isnan(vols), abs(strikes), np.inf) for sign in (-1, 1)]
    )
    nearest = distances.argmin(axis=-1)[..., None]
    pulls = 1 / (np.take_along_axis(distances, nearest, -1) + 1e-100)
    with np.errstate(all="ignore"):
        pulled = np.where(pulls > 0, pulls * np.take_along_axis(vols[None], nearest, -1), 0)
        return (pulled.sum(axis=0) / pulls.sum(axis=0))[..., 0]


_EXPIRIES = (0.1, 0.3, 0.6, 0.9, 1.2, 1.5, 1.8, 2.0)
_Z = np.arange(-5, 4) / 2
NAMED = {
    "default": Grid(_EXPIRIES, z=_Z),
    "long": Grid((1 / 12, 0.25, 0.5, 1, 2, 3, 5, 7, 10), z=_Z),
    "paper": Grid(_EXPIRIES, moneyness=np.arange(5, 16) / 10),
}
