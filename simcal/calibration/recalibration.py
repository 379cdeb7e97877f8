"""What a calibrator returns, and how a run drives one from date to date."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

import numpy as np

from simcal.errors import InputError, floats
from simcal.market.grid import Grid
from simcal.models.family import Family

# What a calibrator fits, as opposed to how: a net and the solver that checks it must agree on these.
FIT_OPTIONS = ("curve", "weights", "fixed", "bounds")


class Status(enum.IntEnum):
    """These codes say how each surface's fit was found. A run holds them in its variable `status`."""

    NOT_COMPUTED = 0
    """Nothing was written."""
    GOOD = 1
    """The calibrator's own answer, accepted."""
    REPAIRED = 2
    """The direct net was out of its depth, and a search's fit stands in."""
    AT_BOUND = 3
    """An accepted or repaired fit with a parameter on one of its bounds."""
    FAILED = 4
    """No fit. The parameters and the fit error are NaN."""
    FROZEN = 5
    """Parameters that were carried over, not fitted."""
    UNCHECKED = 6
    """A direct net's answer with its check turned off. The fit error is NaN."""


STATUS_ATTRS = {
    "flag_values": [int(status) for status in Status],
    "flag_meanings": " ".join(status.name.lower() for status in Status),
}


class Fit(NamedTuple):
    """This is a calibrator's answer, with one row for each surface that it was given."""

    params: np.ndarray
    """Float64 (surface, parameter), in the order of the family's names."""
    fit_error: np.ndarray
    """(surface,): the weighted root mean square of model vol - surface vol."""
    status: np.ndarray
    """Uint8 (surface,) of `Status`."""


def family_of(calibrator: Any, grid: Grid) -> Family:
    """Return the `Family` that names a calibrator's parameters on a grid, and refuse a non-calibrator."""
    if isinstance(calibrator, type) or not (hasattr(calibrator, "model") and hasattr(calibrator, "fit")):
        raise InputError(
            "a calibrator is an object with a `model` and a `fit` method, such as "
            f"sc.DirectNet(sc.Heston) or sc.Solver(sc.Heston), not {calibrator!r}"
        )
    return family_for(calibrator, grid.expiries)


def family_for(calibrator: Any, expiries: Any) -> Family:
    """Return the `Family` that names a calibrator's parameters for surfaces with these expiries."""
    named = [name for option in ("fixed", "bounds") for name in getattr(calibrator, option, None) or ()]
    return Family.of(calibrator.model, getattr(calibrator, "curve", None), expiries, named)


def checked_start(start: Any, count: int, family: Family) -> Any:
    """Check that `start` is None or shaped (surface, parameter), and return it as floats."""
    if start is not None and (start := floats("start", start)).shape != (count, len(family.names)):
        raise InputError(
            f"start needs {', '.join(family.names)} for each of {count:,} surfaces, not shape {start.shape}"
        )
    return start


class Recalibration:
    """This fits one block of paths date by date, in NumPy, starting from each path's latest fit.

    `calibrator` makes the fits, to surfaces on `grid`. `today` is the day-0 surface (expiry, strike). Its
    fit, `day0`, starts every path.
    """

    def __init__(self, calibrator: Any, grid: Grid | str = "default", today: np.ndarray | None = None):
        self.calibrator, self.grid = calibrator, Grid.of(grid)
        self.family = family_of(calibrator, self.grid)
        self._size = len(self.family.names)
        self.day0 = None if today is None else self._checked(self.grid.check([today]), None)
        self.latest: np.ndarray | None = None
        """Each path's most recent parameters that did not fail, or else day 0's."""

    def __repr__(self) -> str:
        progress = "before its first step" if self.latest is None else f"on {len(self.latest):,} paths"
        return f"Recalibration({self.calibrator!r}, {progress})"

    def step(self, vols: np.ndarray) -> Fit:
        """Fit the next date's surfaces (path, expiry, strike)."""
        vols = self.grid.check(vols)
        if self.latest is None and self.day0 is not None:
            self.latest = np.repeat(self.day0.params, len(vols), axis=0)
        if self.latest is None:
            fit = self._checked(vols, None)
            self.latest = fit.params.copy()
            return fit
        if len(vols) != len(self.latest):
            raise InputError(f"each step needs the same {len(self.latest):,} paths, not {len(vols):,}")
        fit = self._isolated(vols, self.latest)
        self.latest = np.where((fit.status == Status.FAILED.value)[:, None], self.latest, fit.params)
        return fit

    def _checked(self, vols: np.ndarray, start: np.ndarray | None) -> Fit:
        """Call the calibrator and check its shapes. A row whose parameters are not finite fails."""
        params, fit_error, status = self.calibrator.fit(vols, self.grid, start)
        fit = Fit(np.asarray(params, float), np.asarray(fit_error, float), np.asarray(status, np.uint8))
        shapes = (len(vols), self._size), (len(vols),), (len(vols),)
        if (found := (fit.params.shape, fit.fit_error.shape, fit.status.shape)) != shapes:
            raise InputError(f"{type(self.calibrator).__name__}.fit must return shapes {shapes}, not {found}")
        if np.isfinite(fit.params).all():
            return fit
        failed = ~np.isfinite(fit.params).all(axis=1)
        return Fit(
            np.where(failed[:, None], np.nan, fit.params),
            np.where(failed, np.nan, fit.fit_error),
            np.where(failed, np.uint8(Status.FAILED), fit.status),
        )

    def _isolated(self, vols: np.ndarray, start: np.ndarray) -> Fit:
        """Fit a block, halving it until a plug-in's numerical error fails only the node that caused it.

        An error in the first fit is raised, since it more likely means that the plug-in is broken.
        """
        try:
            return self._checked(vols, start)
        except InputError:
            raise
        except (ArithmeticError, ValueError, RuntimeError):
            if (count := len(vols)) <= 1:
                failed = np.full(count, Status.FAILED, np.uint8)
                return Fit(np.full_like(start, np.nan), np.full(count, np.nan), failed)
        half = len(vols) // 2
        halves = self._isolated(vols[:half], start[:half]), self._isolated(vols[half:], start[half:])
        return Fit(*map(np.concatenate, zip(*halves, strict=True)))
