"""Pricers for the solver other than a model's own kernels: a net on one grid, and any function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from simcal.kernels import dense
from simcal.kernels.bumping import bumped_points, step_bumped
from simcal.kernels.levenberg import Descents, Search, descents, keep_best
from simcal.models.family import Family
from simcal.models.surrogate import surrogate_vols

# In the search's coordinates. Each is about the square root of a pricer's relative noise.
_BUMPS: dict[type, float] = {np.float32: 2e-3, np.float64: 1e-6}


class GridPricer(NamedTuple):
    """A net from parameters to the vols of one moneyness grid, as in the paper's two-step method."""

    layers: dense.Layers

    @staticmethod
    def jets(pricer: Any, params: Any, strikes: Any, values: Any, rows: Any) -> None:
        work = dense.workspace(pricer.layers)
        dense.copy_rows(dense.seeded(params), work[0], len(params))
        dense.copy_rows(dense.forward(pricer.layers, work, True), rows, len(rows))
        for i in range(len(rows)):
            values[i] = rows[i, 0]


class Bumped(NamedTuple):
    """A pricer without derivatives, for any number of parameters. All rows are searched in step."""

    price: Callable[[np.ndarray, np.ndarray], np.ndarray]
    """Vols (row, point) from parameters (row, parameter) and log strikes (row, point)."""
    precision: type
    """Of its arguments and results."""

    def minimise(
        self,
        search: Search,
        targets: np.ndarray,
        strikes: np.ndarray,
        weights: np.ndarray,
        scales: np.ndarray,
        starts: np.ndarray,
        *found: np.ndarray,
    ) -> None:
        """As `kernels.levenberg.minimise`."""
        settled, usable = np.zeros(len(targets), bool), np.isfinite(starts).all(axis=2)
        # The sure starts run together, which saves rounds, and each later one on its own.
        for stop in range(min(search.sure_starts, starts.shape[1]), starts.shape[1] + 1):
            first = stop - 1 if stop > search.sure_starts else 0
            rows, attempts = np.nonzero(usable[:, first:stop] & ~settled[:, None])
            if len(rows):
                own = targets[rows], weights[rows]
                state = descents(search, starts[rows, first + attempts], scales[rows], *own)
                self.descend(search, state, own[0], strikes[rows], own[1])
                keep_best(search, state, rows.copy(), *found, settled)

    def descend(
        self, search: Search, state: Descents, targets: np.ndarray, strikes: np.ndarray, weights: np.ndarray
    ) -> None:
        """Run the searches of `state` to their ends."""
        rows, roots = np.arange(len(targets)), np.sqrt(weights)
        strikes = np.ascontiguousarray(strikes, self.precision)
        while len(rows):
            points, repeated = bumped_points(search, state, rows, _BUMPS[self.precision], strikes)
            values = self.price(points, repeated).reshape(repeated.shape)
            rows = step_bumped(search, state, rows, points, values, targets, roots)


def bumped_surrogate(surrogate: Any) -> Bumped:
    def price(params: np.ndarray, strikes: np.ndarray) -> np.ndarray:
        surrogate_vols(surrogate, params, strikes, False, strikes)
        return strikes

    return Bumped(price, np.float32)


def bumped_reference(family: Family, expiries: np.ndarray) -> Bumped:
    def price(params: np.ndarray, strikes: np.ndarray) -> np.ndarray:
        return family.reference_vols(params, expiries, strikes.reshape(len(params), len(expiries), -1))

    return Bumped(price, np.float64)
