"""Calibration by one pass through a net, checked by repricing and repaired by the solver."""

from __future__ import annotations

import copy
import os
import time
import warnings
from typing import Any, NamedTuple

import numpy as np

from simcal.calibration.direct_kernel import (
    MISSED,
    UNFAMILIAR,
    DirectArrays,
    confine,
    direct_arrays,
    fit_surfaces,
    judge,
)
from simcal.calibration.objective import Objective
from simcal.calibration.polish import Polisher
from simcal.calibration.protocol import Fit, Status
from simcal.calibration.recalibration import checked_start
from simcal.calibration.repricing import measure_fit
from simcal.calibration.settings import BuiltInCalibrator, check_net
from simcal.calibration.solver import Solver
from simcal.calibration.space import Space
from simcal.errors import InputError
from simcal.market.grid import NAMED, Grid
from simcal.market.quotes import Quotes
from simcal.models.base import Model
from simcal.models.family import POINTS_AT_ONCE, Family
from simcal.models.learned import surrogate_in
from simcal.nets.network import Network
from simcal.nets.storage import SHIPPED, load_net, shipped

SHIPPED_GRIDS = ("default", "long")
_LONG = 3.0  # years; a grid that goes further starts from the long grid's net
_USUAL = 24.0  # the sum of squares of the leading components that 99% of nodes stay below
_NEAR, _FAR = 0.00125, 0.004  # a fit error's gap to the net's estimate of the best, over the vol level
_SLOW_SHARE = 0.03  # if the solver must take more of the surfaces than this, a warning gives the cost
_TIMED = 8  # surfaces on which that cost is measured
_STARTS = {MISSED: 2, UNFAMILIAR: 8}  # the solver's starts, by the net's verdict
_PLAIN_ALLOWANCE = 10  # bp. A net without an estimate of the best error must fit this well.


def shipped_name(family: Family, grid_name: str) -> str:
    return f"direct-{family.model.name}{'-piecewise' * bool(family.pieces)}-{grid_name}"


class _Job(NamedTuple):
    """All that a `DirectNet` prepares once for a grid."""

    net: Network
    space: Space
    kernel: DirectArrays | None
    """None unless the net was trained for this very grid, curve and weights."""
    surrogate: Any
    weights: np.ndarray | None
    """One row for all surfaces, where the weights do not depend on them."""
    polisher: Polisher | None
    """None for a plain net, from vols straight to parameters."""


class DirectNet(BuiltInCalibrator):
    """A net that approximates the weighted best fit.

    On the default and long grids with equal weights, a shipped net answers in one pass. For any other job it
    starts a few Gauss-Newton steps on the surface's own quotes. `net` is one from `train` for the job, or its
    file. `check=False` skips the check and the repairs. `curve`, `weights`, `fixed` and `bounds` are as for
    `Solver`.

    `model` is the class to fit, such as `Heston`.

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
        learned = self.net and surrogate_in(self.net)
        slow = learned or model.numerics.slow_exact_fits
        self._solver = Solver(model, pricer="surrogate" if slow else None, **options)
        self._learned = self._solver._learned = learned
        self._warned = self._trusts_steps = False
        self._prepared: dict[Grid, _Job] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_prepared": {}, "_warned": False}

    def _own_options(self) -> dict[str, Any]:
        return {"net": self.net, "check": self.check}

    def for_short_trades(self) -> DirectNet | None:
        """Return a copy that takes more Gauss-Newton steps, and keeps where they end unless they fail.

        A net finds most surfaces of a few days unfamiliar. The solver then takes ten times as long, and gains
        under 3 bp on average.
        """
        trusting = copy.copy(self)
        trusting._trusts_steps = True
        return trusting if super().for_short_trades() else None

    def _prepare(self, grid: Grid) -> _Job:
        space = self.space(grid.expiries)
        if self.net is None:
            net, family = _shipped_net(space.family, grid)
            same_job = family == space.family and self.weights is None and not self.fixed
            same_job = same_job and Grid(**net.about["grid"]).matches(grid)
        else:
            net, family, same_job = self.net, space.family, "whitening" in self.net.arrays
            check_net(net, "direct", family, grid, self.weights)
            trained = Space.of(family, net.about.get("fixed"), net.about.get("bounds"))
            held = {name: net.about[name] for name in ("fixed", "bounds") if net.about.get(name)}
            if held and ((space.lower < trained.lower).any() or (space.upper > trained.upper).any()):
                raise InputError(f"this net was trained with {held}: give the calibrator the same")
        surrogate = space.family.surrogate(grid.expiries)
        self._prepared[grid] = _Job(
            net,
            space,
            direct_arrays(net, space, grid, np.inf if self.net else _USUAL) if same_job else None,
            surrogate,
            None if isinstance(self.weights, str) else self._weights(np.ones((1, *grid.shape)), grid),
            Polisher(net, family, space, grid, surrogate, self._trusts_steps)
            if "whitening" in net.arrays
            else None,
        )
        return self._prepared[grid]

    def _weights(self, vols: np.ndarray, grid: Grid) -> np.ndarray:
        return Objective.on_grid(vols, grid, self.weights).weights.reshape(len(vols), -1).astype(np.float32)

    def fit(self, vols: np.ndarray, grid: Grid, start: np.ndarray | None = None) -> Fit:
        grid = Grid.of(grid)
        job, vols = self._prepared.get(grid) or self._prepare(grid), grid.check(vols)
        checked_start(start, len(vols), job.space.family)
        rows = np.ascontiguousarray(vols, np.float32).reshape(len(vols), grid.shape[0] * grid.shape[1])
        if job.polisher is None:
            fit, repairs = self._plain_fit(job.net(rows), vols, grid, job.space), self.check
        elif job.kernel is None:
            fit, repairs = job.polisher.fit(vols, self.weights), self.check
            if self._trusts_steps:
                fit.status[(fit.status >= MISSED) & np.isfinite(fit.fit_error)] = Status.REPAIRED
        else:
            fit, repairs = self._one_pass(job, rows, vols, grid)
        if not self.check:
            fit.fit_error[:], fit.status[:] = np.nan, Status.UNCHECKED
        if repairs:
            self._solve_the_rest(fit, vols, grid)
        return fit

    def _solve_the_rest(self, fit: Fit, vols: np.ndarray, grid: Grid) -> None:
        """Replace, in place, each fit whose status is still MISSED or UNFAMILIAR by the solver's."""
        left = np.flatnonzero(fit.status >= MISSED)
        verdicts, begun = fit.status[left], fit.params[left]

        def solve(some: slice) -> None:
            for verdict, starts in _STARTS.items():
                if (chosen := verdicts[some] == verdict).any():
                    nodes, start = left[some][chosen], begun[some][chosen]
                    _put(fit, nodes, _as_repair(self._solver.fit_from(vols[nodes], grid, start, starts)))

        if self._warned or len(left) < max(_SLOW_SHARE * len(vols), 2 * _TIMED):
            return solve(slice(None))
        self._warned = True
        solve(slice(_TIMED))  # which may compile
        clock = time.thread_time()
        solve(slice(_TIMED, 2 * _TIMED))
        seconds = (time.thread_time() - clock) / _TIMED * len(left) / len(vols)
        warnings.warn(
            f"{len(left) / len(vols):.0%} of the surfaces are beyond the net for {self.model.__name__} "
            f"and go to the solver: expect about {1e6 * seconds:,.0f} s per million nodes on one core",
            stacklevel=3,
        )
        solve(slice(2 * _TIMED, None))

    def _one_pass(self, job: _Job, rows: np.ndarray, vols: np.ndarray, grid: Grid) -> tuple[Fit, bool]:
        """Return the net's checked answers, and whether any surface is left for the solver."""
        weights = self._weights(vols, grid) if job.weights is None else job.weights
        params, errors, verdicts, doubts = fit_surfaces(
            job.kernel, job.surrogate if self.check else None, rows, weights
        )
        fit = Fit(params, errors, verdicts)
        confine(params, job.space.lower, job.space.upper)  # float32 rounded them
        if self.check and job.surrogate is None:
            priced, size = np.empty(vols.shape, np.float32), max(POINTS_AT_ONCE // rows.shape[1], 1)
            for part in (slice(first, first + size) for first in range(0, len(rows), size)):
                strikes = np.ascontiguousarray(grid.log_strikes(vols[part]), float)
                priced[part] = job.space.family.reference_vols(params[part], grid.times, strikes)
            judge(rows, priced.reshape(rows.shape), weights, errors, verdicts)
        elif not (self.check and doubts):
            return fit, False
        nodes = np.flatnonzero(verdicts >= MISSED)
        whole = ~np.isnan(rows[nodes]).any(axis=1)
        assert job.polisher
        if len(holed := nodes[~whole]):
            _put(fit, holed, job.polisher.fit(vols[holed], self.weights))
        # What a user's own net for a built-in model misses goes straight to the solver.
        if len(missed := nodes[whole]) and (self.net is None or not self.model.is_built_in()):
            polished = _as_repair(job.polisher.fit(vols[missed], self.weights, verdicts[missed]))
            # A fit that is still far above the net's estimate may lie in the wrong basin.
            expected = fit_surfaces(job.kernel, None, rows[missed], weights)[1]
            gap, level = polished.fit_error - expected, np.maximum(rows[missed].mean(axis=1), 0.2)
            far = gap > _FAR * level
            # A search that ran out of rounds in a flat valley is done if it has reached that estimate.
            near = gap < _NEAR * level
            polished.status[near & (polished.status == MISSED)] = Status.REPAIRED
            polished.status[far & (polished.status != UNFAMILIAR)] = MISSED
            _put(fit, missed, polished)
        return fit, True

    def _plain_fit(self, params: np.ndarray, vols: np.ndarray, grid: Grid, space: Space) -> Fit:
        """Check the answers of a net that does not estimate the best error, such as the paper's."""
        confine(params, space.lower, space.upper)
        if not self.check:
            return Fit(params, np.empty(len(vols)), np.empty(len(vols), np.uint8))
        fit = measure_fit(space.family, params, vols, grid, self.weights)
        fit.status[~(Objective.on_grid(vols, grid).in_bp(fit.fit_error) <= _PLAIN_ALLOWANCE)] = UNFAMILIAR
        return fit

    def fit_quotes(self, quotes: Quotes) -> Fit:
        """Fit quotes with the solver, since they lie on no grid."""
        return _as_repair(Solver(self.model, **self.options()).fit_quotes(quotes))


def _as_repair(fit: Fit) -> Fit:
    fit.status[fit.status == Status.GOOD] = Status.REPAIRED
    return fit


def _put(fit: Fit, nodes: np.ndarray, new: Fit) -> None:
    fit.params[nodes], fit.fit_error[nodes], fit.status[nodes] = new


def _shipped_net(family: Family, grid: Grid) -> tuple[Network, Family]:
    """Choose the shipped net whose expiries suit the grid best, and return it with its own family."""
    for name in SHIPPED_GRIDS[:: 1 if grid.expiries[-1] <= _LONG else -1]:
        own = Family(family.model, NAMED[name].expiries if family.pieces else ())
        if family.model.is_built_in() and (SHIPPED / f"{shipped_name(own, name)}.safetensors").exists():
            return shipped(shipped_name(own, name)), own
    raise InputError(f"no direct net is shipped for {family.model.__name__}: use sc.Solver, or sc.train one")
