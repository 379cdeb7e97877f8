"""Calibration by one pass through a net, checked by repricing and repaired by the solver."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import numpy as np

from simcal.calibration.direct_kernel import MISSED, UNFAMILIAR, Direct, confine, fit_surfaces
from simcal.calibration.objective import Objective
from simcal.calibration.protocol import Fit, Status
from simcal.calibration.repricing import measure_fit
from simcal.calibration.settings import Configured, check_net, training_command
from simcal.calibration.solver import Solver
from simcal.calibration.space import Space
from simcal.errors import InputError
from simcal.kernels import dense
from simcal.market.grid import NAMED, Grid
from simcal.market.quotes import Quotes
from simcal.models.base import Family, Model
from simcal.nets.network import Network
from simcal.nets.storage import load_net, shipped

SHIPPED_GRIDS = ("default", "long")
_STARTS = {MISSED: 2, UNFAMILIAR: 8}
_PLAIN_ALLOWANCE = (
    10  # bp. A net that does not estimate the best error is trusted only where it fits this well.
)


def shipped_name(family: Family, grid_name: str) -> str:
    return f"direct-{family.model.name}{'-piecewise' * bool(family.pieces)}-{grid_name}"


class _Prepared(NamedTuple):
    net: Network
    space: Space
    kernel: Direct | None
    surrogate: Any
    weights: np.ndarray | None
    """One row for all surfaces, where the weights do not depend on them."""


class DirectNet(Configured):
    """A net that approximates the weighted best fit.

    Nets for the default and long grids with equal weights are shipped; `net` is another from `train`, or its
    file. `check=False` skips the check and the repairs. For the other options see `Configured`.

    >>> import simcal as sc
    >>> vols = sc.RoughBergomi(xi=0.04, eta=1.9, rho=-0.9, hurst=0.07).surface()
    >>> sc.Status(DirectNet(sc.Heston).fit(vols[None], sc.Grid.of("default")).status[0]).name
    'GOOD'
    """

    def __init__(
        self,
        model: type[Model],
        *,
        net: Network | str | os.PathLike[str] | None = None,
        check: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(model, **options)
        self.net, self.check = net if net is None or isinstance(net, Network) else load_net(net), bool(check)
        self._solver = Solver(model, **options)
        self._prepared: dict[Grid, _Prepared] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_prepared": {}}

    def _own_options(self) -> dict[str, Any]:
        return {"net": self.net, "check": self.check}

    def _prepare(self, grid: Grid) -> _Prepared:
        space, net = self.space(grid.expiries), self.net
        if net is None and not self.model.is_built_in():
            raise InputError(
                f"no direct net is shipped for {self.model.__name__}: use sc.Solver, or sc.train one"
            )
        if net is None:
            name = next((name for name in SHIPPED_GRIDS if NAMED[name].matches(grid)), None)
            if name is None:
                raise InputError(
                    "direct nets are shipped only for the default and long grids. Use the solver, or make "
                    f"a net with: {training_command('direct', space.family, grid, self.weights)}"
                )
            net = shipped(shipped_name(space.family, name))
        check_net(net, "direct", space.family, grid, self.weights)
        trained = Space.of(space.family, net.about.get("fixed"), net.about.get("bounds"))
        held = {name: net.about[name] for name in ("fixed", "bounds") if net.about.get(name)}
        if held and ((space.lower < trained.lower).any() or (space.upper > trained.upper).any()):
            raise InputError(f"this net was trained with {held}: give the calibrator the same")
        kernel = direct_kernel(net, space, grid) if "whitening" in net.arrays else None
        weights = None if isinstance(self.weights, str) else self._weights(np.ones((1, *grid.shape)), grid)
        self._prepared[grid] = _Prepared(net, space, kernel, space.family.surrogate(grid.expiries), weights)
        return self._prepared[grid]

    def _weights(self, vols: np.ndarray, grid: Grid) -> np.ndarray:
        return Objective.on_grid(vols, grid, self.weights).weights.reshape(len(vols), -1).astype(np.float32)

    def fit(self, vols: np.ndarray, grid: Grid, start: np.ndarray | None = None) -> Fit:
        grid = Grid.of(grid)
        net, space, kernel, surrogate, weights = self._prepared.get(grid) or self._prepare(grid)
        grid.check(vols)
        rows = np.ascontiguousarray(vols, np.float32).reshape(len(vols), grid.shape[0] * grid.shape[1])
        if kernel is None:
            fit, repairs = (
                self._plain_fit(net(rows), vols, grid, space),
                self.check,
            )
        else:
            weights = self._weights(vols, grid) if weights is None else weights
            params, errors, verdicts, repairs = fit_surfaces(kernel, surrogate, rows, weights, self.check)
            fit = Fit(params, errors, verdicts)
        if self.fixed or self.bounds:
            confine(fit.params, space.lower, space.upper)  # float32 rounded them
        for verdict, starts in _STARTS.items() if repairs else ():
            if len(nodes := np.flatnonzero(fit.status == verdict)):
                repaired = _as_repair(self._solver.fit_from(vols[nodes], grid, fit.params[nodes], starts))
                fit.params[nodes], fit.fit_error[nodes], fit.status[nodes] = repaired
        return fit

    def _plain_fit(self, params: np.ndarray, vols: np.ndarray, grid: Grid, space: Space) -> Fit:
        """For a net from vols straight to parameters, such as the paper's."""
        confine(params, space.lower, space.upper)
        if not self.check:
            return Fit(params, np.full(len(vols), np.nan), np.full(len(vols), Status.UNCHECKED, np.uint8))
        fit = measure_fit(space.family, params, vols, grid, self.weights)
        fit.status[~(Objective.on_grid(vols, grid).in_bp(fit.fit_error) <= _PLAIN_ALLOWANCE)] = UNFAMILIAR
        return fit

    def fit_quotes(self, quotes: Quotes) -> Fit:
        """Quotes lie on no grid, so the solver fits them."""
        return _as_repair(self._solver.fit_quotes(quotes))


def _as_repair(fit: Fit) -> Fit:
    fit.status[fit.status == Status.GOOD] = Status.REPAIRED
    return fit


def direct_kernel(net: Network, space: Space, grid: Grid) -> Direct:
    expiries, strikes, atm = grid.arrays
    whitening = dense.stacked([net.arrays["whitening"]], [net.arrays["offset"]], ["linear"])
    box = np.array([space.lower, space.upper, space.power, space.shift], np.float32)
    positions = np.repeat(np.arange(len(expiries)) * grid.shape[1] + atm, grid.shape[1])
    scaled = (strikes * np.sqrt(expiries)[:, None] if atm >= 0 else strikes).astype(np.float32).ravel()
    limits, pooled = net.arrays["limits"].astype(np.float32), space.pooled
    return Direct(whitening, net.layers, box, limits, scaled, np.where(atm >= 0, positions, -1), pooled)
