"""Calibration by bounded Levenberg-Marquardt, on an exact pricer or a surrogate."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

import numpy as np

from simcal.calibration.objective import Objective
from simcal.calibration.pricers import FourierPricer, GridPricer, surrogate_of
from simcal.calibration.protocol import Fit
from simcal.calibration.repricing import model_vols, reference_vols
from simcal.calibration.settings import Configured, check_net
from simcal.calibration.space import Space
from simcal.errors import InputError, whole_number
from simcal.kernels.levenberg import Search, minimise
from simcal.market.grid import Grid
from simcal.market.quotes import Quotes
from simcal.models.base import Family, Model
from simcal.models.heston.model import Heston
from simcal.models.surrogate import surrogate_vols
from simcal.nets.network import Network
from simcal.nets.storage import load_net

_SPARE_STARTS = 2
_QUOTE_STARTS = 6
_CORRECTIONS = 2
_BLOCK = 1024  # surfaces whose working arrays are held at once


class Solver(Configured):
    """The weighted best fit, from analytic Jacobians.

    `pricer` is "exact" (Heston's default), "surrogate" (the Bergomi models' default), or a surrogate net from
    `train`, or its file. The best of `starts` searches is kept; the first is warm where a start is given.
    For the other options see `Configured`.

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
        pricer = pricer or ("exact" if model is Heston else "surrogate")
        if not (isinstance(pricer, Network) or pricer in ("exact", "surrogate") or os.path.isfile(pricer)):
            raise InputError(f"pricer must be 'exact', 'surrogate' or a surrogate net's file, not {pricer!r}")
        self.pricer = (
            pricer if isinstance(pricer, Network) or pricer in ("exact", "surrogate") else load_net(pricer)
        )

    def _own_options(self) -> dict[str, Any]:
        return {"pricer": self.pricer, "starts": self.starts}

    def fit(self, vols: np.ndarray, grid: Grid, start: np.ndarray | None = None) -> Fit:
        return self.fit_from(vols, grid, start, self.starts)

    def fit_from(self, vols: np.ndarray, grid: Grid, start: np.ndarray | None, starts: int) -> Fit:
        space = self.space(grid.expiries)
        if isinstance(self.pricer, Network):
            space = _trained_box(self.pricer, space, grid)
        fits = []
        for first in range(0, max(len(vols), 1), _BLOCK):
            rows = slice(first, first + _BLOCK)
            objective = Objective.on_grid(vols[rows], grid, self.weights)
            fits.append(self.solve(objective, space, None if start is None else start[rows], starts))
        return Fit(*map(np.concatenate, zip(*fits, strict=True)))

    def fit_quotes(self, quotes: Quotes) -> Fit:
        """One row. A day-0 fit is made once, so it gets several starts and a tighter tolerance."""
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
        level = space.levels(objective)
        points = space.starts(objective, level, starts + _SPARE_STARTS * isinstance(self.pricer, str))
        if warm is not None:
            points = np.concatenate(
                [np.clip(warm, space.lower, space.upper)[:, None], points[:, :-1]], axis=1
            )
        points[np.isnan(level)] = np.nan
        if isinstance(self.pricer, Network):
            pricer = GridPricer(self.pricer.layers)
        else:
            pricer = surrogate_of(space.family, tuple(objective.expiries.tolist()))
        params, errors = search(pricer, objective, space, level, points, starts)
        if self.pricer == "exact" and self.model is not Heston:
            params, errors = _corrected(pricer, objective, space, level, params)
        elif self.model is Heston and not isinstance(self.pricer, Network):
            # The surrogate finds the basin. The exact pricer finishes, or takes over at the domain's edge.
            rows = np.flatnonzero(
                np.isfinite(level) & (self.pricer == "exact" or _stopped_short(objective, params))
            )
            if len(rows):
                found = np.isfinite(params[rows]).all(axis=1)[:, None, None]
                points = np.concatenate([params[rows, None], np.where(found, np.nan, points[rows])], axis=1)
                exact = FourierPricer(objective.expiries)
                params[rows], errors[rows] = search(
                    exact, objective[rows], space, level[rows], points, starts + 1, tolerance
                )
        return space.fit(params, errors)


def search(
    pricer: Any,
    objective: Objective,
    space: Space,
    level: np.ndarray,
    starts: np.ndarray,
    sure_starts: int,
    tolerance: float = 1e-5,
    curvatures: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Parameters and fit errors from one pricer. See `kernels.levenberg.minimise`."""
    resolution, damping = (1e-9, 1e-7) if isinstance(pricer, FourierPricer) else (3e-6, 1e-3)
    settings = Search(space.lower, space.upper, space.shift, tolerance, resolution, damping, sure_starts)
    shape = len(objective), objective.vols.shape[1] * objective.vols.shape[2]
    rows = (part.reshape(shape) for part in (objective.vols, objective.log_strikes, objective.weights))
    params, costs = np.full((len(objective), len(space.lower)), np.nan), np.full(len(objective), np.nan)
    curvatures = np.empty((0, 0, 0)) if curvatures is None else curvatures
    minimise(
        pricer, settings, *rows, space.scales(level), np.ascontiguousarray(starts), params, costs, curvatures
    )
    return params, np.sqrt(costs)


def _stopped_short(objective: Objective, params: np.ndarray) -> np.ndarray:
    """Whether a Heston fit on the surrogate is missing, or so near its domain's edge that it may be stuck."""
    surrogate = surrogate_of(Family(Heston), tuple(objective.expiries.tolist()))
    pushed, strikes = params * [0.97, 1.02, 0.97, 1.03, 1], objective.log_strikes.reshape(len(params), -1)
    vols = (1.02 * strikes).astype(np.float32)
    surrogate_vols(surrogate, pushed.astype(np.float32), vols, False, vols)
    return (np.isnan(vols) & ~np.isnan(strikes)).any(axis=1)


def _corrected(
    surrogate: Any, objective: Objective, space: Space, level: np.ndarray, params: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The fit under the Monte Carlo pricer: its gap to the surrogate moves the targets, round after round."""
    arguments = objective.expiries, objective.log_strikes
    for _ in range(_CORRECTIONS):
        gap = reference_vols(space.family, params, *arguments) - model_vols(space.family, params, *arguments)
        moved = dataclasses.replace(objective, vols=objective.vols - gap)
        params = search(surrogate, moved, space, level, params[:, None], 1)[0]
    return params, objective.fit_error(reference_vols(space.family, params, *arguments))


def _trained_box(net: Network, space: Space, grid: Grid) -> Space:
    """The space within a surrogate net's training range, after checking that the net is for this job."""
    check_net(net, "surrogate", space.family, grid)
    lower, upper = np.maximum(space.lower, net.arrays["lower"]), np.minimum(space.upper, net.arrays["upper"])
    for i in np.flatnonzero(lower > upper)[:1]:
        low, high = net.arrays["lower"][i], net.arrays["upper"][i]
        raise InputError(f"this surrogate net knows {space.family.names[i]} only from {low:g} to {high:g}")
    return dataclasses.replace(space, lower=lower, upper=upper)
