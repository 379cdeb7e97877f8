"""The best fit on any grid: a direct net's answer as the start, then Gauss-Newton steps on the quotes."""

from typing import Any

import numpy as np

from simcal.calibration.direct_kernel import MISSED, UNFAMILIAR, confine, direct_arrays, fit_surfaces
from simcal.calibration.objective import Objective
from simcal.calibration.pricers import BumpedPricer, bumped_reference, bumped_surrogate
from simcal.calibration.recalibration import Fit, Status
from simcal.calibration.regridding import Regridding
from simcal.calibration.space import Space
from simcal.kernels.levenberg import BLOCKED, COST, ROUNDS, Search, descents
from simcal.market.grid import Grid, at_the_money
from simcal.models.family import Family
from simcal.nets.network import Network

_BLOCK = 2**15  # quotes whose working arrays are held at once
# At 20% vol: a search ends 0.1% of its error, or 0.04 bp, from the best, or with a step worth under 8 bp.
_TUNING: dict[str, Any] = {
    "tolerance": 2e-3,
    "resolution": 2e-5,
    "damping": 1e-5,
    "last_step": 4e-3,
    "rounds": 40,
}
_REPAIR: dict[str, Any] = {"tolerance": 1e-4, "last_step": 5e-4}  # rare, so it may take longer
# The smiles of a few days hardly tell parameters apart, and an early stop shows as noise in a vega.
_FINE: dict[str, Any] = {"tolerance": 1e-5, "last_step": 5e-5, "resolution": 2e-6}
_AS_GOOD_AS_EXACT = 3e-4  # a bound then costs nothing, as in the net's own check
_RECENT = 4  # rounds. A search that met the surrogate's edge this close to its end may be stuck there.
_EXACT_ENOUGH = 5  # bp. No other start could do much better than this.
# A surface with larger components, or with more left beyond them, may have better fits far from the net's.
_FAMILIAR = np.array([60, 0.05])
_QUOTES_PER_PARAMETER = 2
_HIGH_VOL = 3.0  # above this, bounds on variances make basins of their own


class Polisher:
    """Fits surfaces on `grid` within `space`, starting from a net whose own parameters are `family`'s."""

    def __init__(
        self, net: Network, family: Family, space: Space, grid: Grid, surrogate: Any, fine: bool = False
    ) -> None:
        self.space, self.grid = space, grid
        self._regridding = Regridding.of(net, grid)
        self._net = direct_arrays(net, Space.of(family, None, None), Grid(**net.about["grid"]))
        self._transfer = _transfer(family, space.family)
        self._search = Search(
            space.lower, space.upper, space.shift, sure_starts=1, **_TUNING | (_FINE if fine else {})
        )
        wide = space.family.wide_surrogate(grid.times)
        # Tried in turn, each with the range of z beyond which it leaves a surface to the next.
        self._pricers: list[tuple[BumpedPricer, Any]] = [(bumped_reference(space.family, grid.times), None)]
        if surrogate is not None:
            self._pricers = [(bumped_surrogate(surrogate), wide and surrogate.Z_RANGE)]
            self._pricers += [(bumped_surrogate(wide), None)] if wide else []

    def fit(self, vols: np.ndarray, weights: Any, verdicts: np.ndarray | None = None) -> Fit:
        """Fit surfaces, with the status MISSED or UNFAMILIAR where the solver should look further.

        Surfaces that a net's own check has rejected come with its `verdicts`.
        """
        size, fits = max(_BLOCK // (self.grid.shape[0] * self.grid.shape[1]), 1), []
        search = self._search if verdicts is None else self._search._replace(**_REPAIR)
        for rows in (slice(first, first + size) for first in range(0, max(len(vols), 1), size)):
            known = verdicts is None or verdicts[rows] != UNFAMILIAR
            fits.append(self._fit(Objective.on_grid(vols[rows], self.grid, weights), search, known))
        return Fit(*map(np.concatenate, zip(*fits, strict=True)))

    def _starts(self, objective: Objective) -> tuple[np.ndarray, Any, np.ndarray]:
        """Return the net's first guesses, whether each surface is familiar to it, and each quote's z."""
        atm = at_the_money(objective.log_strikes, objective.vols) * np.sqrt(objective.expiries)
        with np.errstate(all="ignore"):
            z = objective.log_strikes * (1 / atm)[..., None]
        surfaces, figures = self._regridding(objective, z)
        own = fit_surfaces(self._net, None, surfaces, surfaces)[0]
        params = np.tile(self._transfer[-1], (len(own), 1))
        for i, j in zip(*np.nonzero(self._transfer[:-1]), strict=True):
            params[:, j] += self._transfer[i, j] * own[:, i]
        confine(params, self.space.lower, self.space.upper)
        return params, (figures <= _FAMILIAR).all(axis=1), z

    def _fit(self, objective: Objective, search: Search, known: Any) -> Fit:
        """Improve the net's guesses for one block of surfaces by Gauss-Newton steps.

        `known` is False for surfaces that a net's own check has found unfamiliar.
        """
        space, level = self.space, self.space.levels(objective)
        params, familiar, z = self._starts(objective)
        errors, waiting = np.full(len(level), np.nan), np.isfinite(level) & np.isfinite(params).all(axis=1)
        targets, strikes, weights, z = (
            part.reshape(len(level), self.grid.shape[0] * self.grid.shape[1])
            for part in (objective.vols, objective.log_strikes, objective.weights, z)
        )
        scales = space.scales(level)
        for pricer, reach in self._pricers:
            # The model's own ATM vol may be lower than the surface's, and its z further out.
            inside = ~((z < 0.85 * reach[0]) | (z > 0.85 * reach[1])).any(axis=1) if reach else True
            if not len(rows := np.flatnonzero(waiting & inside)):
                continue
            own = targets[rows], weights[rows]
            state = descents(search, params[rows], scales[rows], *own)
            pricer.descend(search, state, own[0], strikes[rows], own[1])
            cost, rounds, blocked = (state.figures[:, column] for column in (COST, ROUNDS, BLOCKED))
            params[rows], errors[rows] = state.params, np.sqrt(cost)
            waiting[rows] = (rounds - blocked <= _RECENT) | (rounds >= search.rounds)
        free = (space.lower < space.upper).sum()
        familiar &= known & ((weights > 0).sum(axis=1) >= _QUOTES_PER_PARAMETER * free)
        familiar &= level < _HIGH_VOL
        fit = space.fit(objective, params, errors)
        exact = errors < _EXACT_ENOUGH * 1e-4 * np.maximum(level / 0.25, 1)
        fit.status[(fit.status == Status.AT_BOUND) & (errors <= _AS_GOOD_AS_EXACT)] = Status.GOOD
        fit.status[waiting & ~exact] = MISSED
        fit.status[np.isfinite(level) & ~(familiar | exact)] = UNFAMILIAR
        return fit


def _transfer(source: Family, target: Family) -> np.ndarray:
    """Build the matrix that maps one family's parameters to another's of the same model.

    It acts on the parameters with a 1 after them.
    """
    matrix = np.zeros((len(source.names) + 1, len(target.names)))
    for j, name in list(enumerate(target.names))[len(target.pieces) :]:
        if name in source.names:
            matrix[source.names.index(name), j] = 1
        else:
            matrix[-1, j] = getattr(target.model, name)
    if target.pieces:
        # Each piece is the mean of the source's curve over its time.
        ends = np.array([0, *target.pieces])
        covered = np.diff(np.minimum(np.array([0, *source.pieces[:-1], np.inf])[:, None], ends), axis=0)
        matrix[: len(source.pieces), : len(target.pieces)] = np.diff(covered, axis=1) / np.diff(ends)
    return matrix
