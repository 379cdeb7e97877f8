"""Calibration by bounded Levenberg-Marquardt, on an exact pricer or a surrogate."""

from __future__ import annotations

import dataclasses
import math
import os
from typing import Any

import numpy as np

from simcal.calibration.objective import Objective
from simcal.calibration.pricers import GridPricer
from simcal.calibration.protocol import Fit
from simcal.calibration.recalibration import checked_start
from simcal.calibration.search import GRID_NET, BestFits
from simcal.calibration.settings import BuiltInCalibrator, check_net
from simcal.calibration.space import Space
from simcal.errors import InputError, whole_number
from simcal.market.grid import Grid
from simcal.market.quotes import Quotes
from simcal.models.base import Model
from simcal.nets.network import Network
from simcal.nets.storage import load_net

_SPARE_STARTS = 2  # tried only while the best fit is missing or on a bound
_QUOTE_STARTS = 6
_BLOCK = 2**17  # quotes times starts whose working arrays are held at once


class Solver(BuiltInCalibrator):
    """The weighted best fit, by Levenberg-Marquardt.

    `pricer` is "exact", "surrogate" (the default where the exact pricer is slow), or a surrogate net from
    `train`, or its file. The best of `starts` searches is kept; the first is warm where a start is given.

    `curve` is "flat", "piecewise" for a forward variance per expiry (up to 12), or a number of pieces.
    `weights` are "equal", "atm", "vega", "bid-ask" or an array. `fixed` maps names to values, and `bounds` to
    (low, high). An optional parameter is fitted if either names it.

    `model` is the class to fit, such as `Heston`.

    >>> import simcal as sc
    >>> vols = sc.Heston(0.04, 1.5, 0.06, 0.5, -0.7).surface()
    >>> Solver(sc.Heston).fit(vols[None], sc.Grid.of("default")).params.round(4).tolist()
    [[0.04, 1.5, 0.06, 0.5, -0.7]]
    """

    def __init__(
        self,
        model: type[Model],
        *,
        pricer: str | os.PathLike[str] | Network | None = None,
        starts: int = 1,
        **options: Any,
    ) -> None:
        super().__init__(model, **options)
        self.starts = whole_number("starts", starts, 1, 256)
        pricer = pricer or ("surrogate" if model.numerics.slow_reference else "exact")
        if not (isinstance(pricer, Network) or pricer in ("exact", "surrogate") or os.path.isfile(pricer)):
            raise InputError(f"pricer must be 'exact', 'surrogate' or a surrogate net's file, not {pricer!r}")
        self.pricer = (
            pricer if isinstance(pricer, Network) or pricer in ("exact", "surrogate") else load_net(pricer)
        )

    def _own_options(self) -> dict[str, Any]:
        return {"pricer": self.pricer, "starts": self.starts}

    def fit(self, vols: np.ndarray, grid: Grid, start: np.ndarray | None = None) -> Fit:
        return self.fit_from(vols, Grid.of(grid), start, self.starts)

    def fit_from(self, vols: np.ndarray, grid: Grid, start: np.ndarray | None, starts: int) -> Fit:
        """Fit as `fit` does, with `starts` searches for each surface."""
        space = self.space(grid.expiries)
        if isinstance(self.pricer, Network):
            space = _trained_box(self.pricer, space, grid)
        fits, vols = [], grid.check(vols)
        start = checked_start(start, len(vols), space.family)
        size = max(_BLOCK // (starts * math.prod(grid.shape)), 1)
        for first in range(0, max(len(vols), 1), size):
            rows = slice(first, first + size)
            objective = Objective.on_grid(vols[rows], grid, self.weights)
            fits.append(self.solve(objective, space, None if start is None else start[rows], starts))
        return Fit(*map(np.concatenate, zip(*fits, strict=True)))

    def fit_quotes(self, quotes: Quotes) -> Fit:
        """Fit one day's quotes, and return a `Fit` of one row.

        This is done once in a run, so it gets several searches and a tighter tolerance.
        """
        if isinstance(self.pricer, Network):
            raise InputError(
                "a surrogate net serves only its own grid: fit quotes with pricer='exact' or 'surrogate'"
            )
        objective, space = Objective.on_quotes(quotes, self.weights), self.space(quotes.expiries)
        return self.solve(objective, space, None, max(self.starts, _QUOTE_STARTS), 1e-10)

    def solve(
        self,
        objective: Objective,
        space: Space,
        warm: np.ndarray | None,
        starts: int,
        tolerance: float = 1e-6,
    ) -> Fit:
        """Fit an objective's surfaces. Each row of `warm` that is not NaN is that surface's first start."""
        level = space.levels(objective)
        points = space.starts(objective, level, starts + _SPARE_STARTS * isinstance(self.pricer, str))
        if warm is not None:
            first = np.where(np.isnan(warm), points[:, 0], warm)
            points = np.concatenate([first[:, None], points[:, :-1]], axis=1)
        points[np.isnan(level)] = np.nan
        best = BestFits(objective, space, level)
        if isinstance(self.pricer, Network):
            best.improve(GridPricer(self.pricer.layers), points, starts, tuning=GRID_NET)
        else:
            best.solve(points, starts, self.pricer == "exact", tolerance)
        return space.fit(objective, best.params, best.errors, best.limited)


def _trained_box(net: Network, space: Space, grid: Grid) -> Space:
    """Narrow the bounds to a surrogate net's training range, after checking that it is for this job."""
    check_net(net, "surrogate", space.family, grid)
    lower, upper = np.maximum(space.lower, net.arrays["lower"]), np.minimum(space.upper, net.arrays["upper"])
    for i in np.flatnonzero(lower > upper)[:1]:
        low, high = net.arrays["lower"][i], net.arrays["upper"][i]
        raise InputError(f"this surrogate net knows {space.family.names[i]} only from {low:g} to {high:g}")
    return dataclasses.replace(space, lower=lower, upper=upper)
