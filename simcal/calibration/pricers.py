"""Pricers for the solver other than a model's own kernels: a net on one grid, and any function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from simcal.kernels import dense
from simcal.kernels.levenberg import Descents, Search, descents, keep_best, step_bumped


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
    bump: float
    """In the search's coordinates: about the square root of the pricer's relative noise."""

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
        settled = np.zeros(len(targets), bool)
        for attempt in range(starts.shape[1]):
            usable = np.isfinite(starts[:, attempt]).all(axis=1)
            rows = np.flatnonzero(usable & ~(settled & (attempt >= search.sure_starts)))
            if len(rows):
                state = descents(search, starts[rows, attempt], scales[rows], targets[rows], weights[rows])
                self.descend(search, state, targets[rows], strikes[rows], weights[rows])
                keep_best(search, state, rows, *found, settled)

    def descend(
        self, search: Search, state: Descents, targets: np.ndarray, strikes: np.ndarray, weights: np.ndarray
    ) -> None:
        """Run the searches of `state` to their ends."""
        free, rows = np.flatnonzero(search.lower < search.upper), np.arange(len(targets))
        while len(rows):
            trials = state.trials[rows]
            bumps = self.bump * (trials + state.scales[rows] * search.shift)
            # Towards the farther bound, so that the model is never asked for a parameter outside them.
            above, below = search.upper - trials, trials - search.lower
            bumps = np.where(above > below, np.minimum(bumps, above), -np.minimum(bumps, below))[:, free]
            points = trials[:, None].repeat(1 + len(free), axis=1)
            points[:, 1 + np.arange(len(free)), free] += bumps
            vols = self.price(
                points.reshape(-1, trials.shape[1]), strikes[rows].repeat(1 + len(free), axis=0)
            )
            vols = np.ascontiguousarray(vols, float).reshape(len(rows), 1 + len(free), -1)
            rows = step_bumped(search, state, rows, free, np.ascontiguousarray(bumps), vols, targets, weights)
