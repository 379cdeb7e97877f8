"""Where a fit may look: bounds, coordinates and starting points."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from simcal.calibration.objective import BP, Objective
from simcal.calibration.protocol import Fit, Status
from simcal.errors import InputError, number, one_of
from simcal.market.grid import at_the_money
from simcal.models.family import Family


@dataclass(frozen=True, eq=False)
class Space:
    """A family's bounds, and the coordinates ln(param / level^power + shift) that searches and nets use."""

    family: Family
    lower: np.ndarray
    upper: np.ndarray
    """Equal to `lower` for a fixed parameter."""
    power: np.ndarray
    shift: np.ndarray

    @classmethod
    def of(cls, family: Family, fixed: Mapping[str, float] | None, bounds: Mapping[str, Any] | None) -> Space:
        """Apply `fixed` and `bounds` to a family's default bounds, within each parameter's limits.

        A curve's name stands for all its pieces.
        """
        names, stems = family.names, family.stems
        columns = [(each.low, each.high, each.power, each.shift) for each in family.parameters]
        lower, upper, power, shift = np.array(columns, float).T.copy()
        limits = [each.limits for each in family.parameters]
        for kind, given in (("bounds", bounds or {}), ("fixed", fixed or {})):
            for name in sorted(given):
                one_of(f"each name in {kind}", name, dict.fromkeys([*stems, *names]))
                ends: Any = (given[name],) * 2 if kind == "fixed" else given[name]
                if np.shape(ends) != (2,):
                    raise InputError(f"the bounds of {name} must be (low, high), not {ends!r}")
                for i in (i for i in range(len(names)) if name in (names[i], stems[i])):
                    low, high = limits[i]
                    lower[i] = number(f"{name} in {kind}", ends[0], low, high)
                    upper[i] = number(f"{name} in {kind}", ends[1], lower[i], high)
                    if kind == "bounds" and name == names[i]:
                        limits[i] = lower[i], upper[i]
                    if family.parameters[i].curve:
                        lower[i] = max(lower[i], family.parameters[i].low)
        return cls(family, lower, upper, power, shift)

    @property
    def pooled(self) -> np.ndarray:
        """For each parameter, the position of its `pooled_with`, or -1."""
        partners = [each.pooled_with for each in self.family.parameters]
        return np.array([-1 if name is None else self.family.names.index(name) for name in partners])

    def admits(self, params: np.ndarray) -> np.ndarray:
        """Tell whether each row lies within the widest bounds that are allowed."""
        low, high = np.array([each.limits for each in self.family.parameters]).T
        return ((params >= low) & (params <= high)).all(axis=1)

    def fit(self, objective: Objective, params: np.ndarray, errors: np.ndarray, limited: Any = False) -> Fit:
        """Turn a search's results into a `Fit`. Pieces past the last quote continue the one before."""
        quoted = np.where(objective.weights.any(axis=2), objective.expiries, 0).max(axis=1)
        for i, start in enumerate(self.family.pieces[:-1], 1):
            params[:, i] = np.where(
                quoted > start, params[:, i], params[:, i - 1].clip(self.lower[i], self.upper[i])
            )
        failed, at_bound = np.isnan(errors), ((params == self.lower) != (params == self.upper)).any(axis=1)
        status = np.select(
            [failed, (at_bound | limited) & (errors > 0.1 * BP)],
            [Status.FAILED, Status.AT_BOUND],
            Status.GOOD,
        )
        return Fit(np.where(failed[:, None], np.nan, params), errors, status.astype(np.uint8))

    def levels(self, objective: Objective) -> np.ndarray:
        """Return each surface's mean vol, or NaN if it has fewer quotes than there are free parameters."""
        enough = (objective.weights > 0).sum(axis=(1, 2)) >= (self.lower < self.upper).sum()
        return np.where(enough, objective.mean(objective.vols), np.nan)

    def scales(self, level: np.ndarray) -> np.ndarray:
        """Return the units (surface, parameter) of a search: `level` to each parameter's power."""
        scales = np.where(self.power == 1, level[:, None], level[:, None] ** 2)
        # A search reaches down to -shift x scale, which must lie below a negative upper bound.
        least = -2 * self.upper / np.where(self.power == 0, 1, self.shift)
        return np.where(self.power == 0, 1.0, np.maximum(scales, least))

    def starts(self, objective: Objective, level: np.ndarray, count: int) -> np.ndarray:
        """Choose where searches begin, as (surface, start, parameter).

        The first is the usual start, and the rest are a fixed, evenly spread sequence.
        """
        parameters = self.family.parameters
        usual = np.array([p.start for p in parameters])
        low, high = np.array([p.spread for p in parameters]).T
        # Multiples of square roots of primes fill the cube evenly. All pieces of a curve move together.
        axes = np.maximum(np.arange(len(usual)) - max(len(self.family.pieces) - 1, 0), 0)
        places = (np.arange(1, count)[:, None] * np.sqrt(_primes(len(usual)))[axes]) % 1
        spread = (low + self.shift) * ((high + self.shift) / (low + self.shift)) ** places - self.shift
        scales = self.scales(level)
        variances = np.nan_to_num(at_the_money(objective.log_strikes, objective.vols)) ** 2
        variances = np.where(variances > 0, variances, level[:, None] ** 2)
        for i, each in enumerate(parameters):
            if each.expiry is not None:
                scales[:, i] = variances[:, each.expiry] ** (each.power / 2)
        if pieces := self.family.pieces:  # each starts from its ATM forward variance
            levels = variances[:, np.searchsorted(objective.expiries, pieces)]
            forward = np.diff(levels * pieces, prepend=0) / np.diff(pieces, prepend=0)
            scales[:, : len(pieces)] = np.maximum(forward, 0.1 * levels)
        return np.clip(scales[:, None] * np.vstack([usual, spread]), self.lower, self.upper)


def _primes(count: int) -> list[int]:
    """List at least `count` different primes, one for each axis of the starts."""
    primes = [13, 2, 11, 3, 7, 5]
    for candidate in itertools.count(17):
        if len(primes) >= count:
            break
        if all(candidate % prime for prime in primes):
            primes.append(candidate)
    return primes
