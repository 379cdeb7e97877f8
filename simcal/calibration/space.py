"""Where a fit may look: bounds, coordinates and starting points."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from simcal.calibration.objective import BP, Objective
from simcal.calibration.protocol import Fit, Status
from simcal.errors import InputError, number, one_of
from simcal.market.grid import at_the_money
from simcal.models.base import Family
from simcal.models.bergomi import surrogate
from simcal.models.heston.model import Heston


class Parameter(NamedTuple):
    """The search runs in ln(parameter / level^power + shift), where level is the surface's mean vol."""

    low: float
    high: float
    power: float
    shift: float
    usual: float
    """The first start, over level^power. Variances start from the surface's ATM vols, times this."""
    spread: tuple[float, float]
    """The range of further starts."""


_VARIANCE = Parameter(1e-8, 100, 2, 0.05, 1, (0.3, 2))
_HESTON = {
    "v0": _VARIANCE,
    "kappa": Parameter(1e-3, 100, 0, 0.05, 2, (0.1, 40)),
    "theta": _VARIANCE._replace(shift=0.02),
    "sigma": Parameter(1e-6, 50, 1, 0.3, 3, (0.5, 25)),
    "rho": Parameter(-0.999, 0.999, 0, 2, -0.6, (-0.95, 0.9)),
}
_BERGOMI = {
    "xi": _VARIANCE._replace(usual=1.1),
    "eta": Parameter(0, surrogate.MAX_ETA, 0, 0.5, 1.5, (0.3, 3.5)),
    "rho": Parameter(-0.999, 0, 0, 2, -0.65, (-0.95, -0.1)),
    "hurst": Parameter(surrogate.MIN_HURST, 0.5, 0, 0.1, 0.15, (0.03, 0.48)),
    "beta": Parameter(0, surrogate.MAX_BETA, 0, 0.5, 2, (0.2, 11)),
}


@dataclass(frozen=True, eq=False)
class Space:
    family: Family
    parameters: tuple[Parameter, ...]
    lower: np.ndarray
    upper: np.ndarray
    """Equal to `lower` for a fixed parameter."""
    power: np.ndarray
    shift: np.ndarray

    @classmethod
    def of(cls, family: Family, fixed: Mapping[str, float] | None, bounds: Mapping[str, Any] | None) -> Space:
        """The name "xi" stands for every piece of a curve. Bounds lie within the default ones."""
        table, names = _HESTON if family.model is Heston else _BERGOMI, family.names
        stems = [name.split("_")[0] for name in names]
        parameters = tuple(table[stem] for stem in stems)
        lower, upper, power, shift = np.array([p[:4] for p in parameters], float).T.copy()
        limits = list(map(_admissible, parameters))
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
                    if stems[i] == "xi":
                        lower[i] = max(lower[i], _VARIANCE.low)
        return cls(family, parameters, lower, upper, power, shift)

    def admits(self, params: np.ndarray) -> np.ndarray:
        """Whether each row is within the limits that bounds may take."""
        low, high = np.array([_admissible(parameter) for parameter in self.parameters]).T
        return ((params >= low) & (params <= high)).all(axis=1)

    def fit(self, objective: Objective, params: np.ndarray, errors: np.ndarray, limited: Any = False) -> Fit:
        """A solver's results with their status. Pieces past the last quote continue the one before."""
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
        """Each surface's mean vol, or NaN if it has fewer quotes than there are free parameters."""
        enough = (objective.weights > 0).sum(axis=(1, 2)) >= (self.lower < self.upper).sum()
        return np.where(enough, objective.mean(objective.vols), np.nan)

    def scales(self, level: np.ndarray) -> np.ndarray:
        return np.where(self.power == 0, 1.0, np.where(self.power == 1, level[:, None], level[:, None] ** 2))

    def starts(self, objective: Objective, level: np.ndarray, count: int) -> np.ndarray:
        """(surface, start, parameter): the usual start, then a fixed, evenly spread sequence."""
        usual, (low, high) = (
            np.array([p.usual for p in self.parameters]),
            np.array([p.spread for p in self.parameters]).T,
        )
        # Multiples of square roots of primes fill the cube evenly. All pieces of a curve move together.
        axes = np.maximum(np.arange(len(usual)) - max(len(self.family.pieces) - 1, 0), 0)
        places = (np.arange(1, count)[:, None] * np.sqrt([13, 2, 11, 3, 7])[axes]) % 1
        spread = (low + self.shift) * ((high + self.shift) / (low + self.shift)) ** places - self.shift
        scales = self.scales(level)
        variances = np.nan_to_num(at_the_money(objective.log_strikes, objective.vols)) ** 2
        variances = np.where(variances > 0, variances, level[:, None] ** 2)
        if self.family.model is Heston:
            scales[:, [0, 2]] = variances[:, [0, -1]]
        elif pieces := self.family.pieces:
            levels = variances[:, np.searchsorted(objective.expiries, pieces)]
            forward = np.diff(levels * pieces, prepend=0) / np.diff(pieces, prepend=0)
            scales[:, : len(pieces)] = np.maximum(forward, 0.1 * levels)
        return np.clip(scales[:, None] * np.vstack([usual, spread]), self.lower, self.upper)


def _admissible(parameter: Parameter) -> tuple[float, float]:
    """The default bounds, rounded outwards to the model's own limits of 0 and -1 or 1."""
    low = math.floor(parameter.low) if parameter.low < 0.01 else parameter.low
    return low, math.ceil(parameter.high) if parameter.high > 0.9 else parameter.high
