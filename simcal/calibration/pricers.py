"""Pricers for the solver other than a model's own kernels: a net on one grid, and any function."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from simcal.kernels import dense
from simcal.kernels.bumping import bumped_points, step_bumped
from simcal.kernels.jit import kernel
from simcal.kernels.levenberg import Descents, Search, descents, keep_best
from simcal.models.family import Family
from simcal.models.surrogate import surrogate_vols

# In the search's coordinates. Each is about the square root of a pricer's relative noise.
_SINGLE_BUMP, _DOUBLE_BUMP = 2e-3, 1e-6
_UNDER_WAY = 96  # searches at a time, whose arrays stay in the cache


class GridPricer(NamedTuple):
    """A net from parameters to the vols of one moneyness grid, as in the paper's two-step method."""

    layers: dense.Layers

    @staticmethod
    def jets(pricer: Any, params: Any, strikes: Any, values: Any, rows: Any) -> None:
        work = dense.workspace(pricer.layers)
        dense.copy_rows(dense.as_jets(params), work[0], len(params))
        dense.copy_rows(dense.forward(pricer.layers, work, True), rows, len(rows))
        for i in range(len(rows)):
            values[i] = rows[i, 0]


class BumpedPricer(NamedTuple):
    """A pricer without derivatives, for any number of parameters. All rows are searched in step."""

    descend: Callable[[Search, Descents, np.ndarray, np.ndarray, np.ndarray], None]
    """Runs searches to their ends, given their targets, log strikes and weights (row, point)."""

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
        """Do the work of `kernels.levenberg.minimise`, with derivatives by finite differences."""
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


@kernel
def _descend_surrogate(
    surrogate: Any,
    search: Search,
    state: Descents,
    targets: np.ndarray,
    strikes: np.ndarray,
    weights: np.ndarray,
) -> None:
    rows, begun, roots, strikes = np.arange(0), 0, np.sqrt(weights), strikes.astype(np.float32)
    while len(rows) or begun < len(targets):
        joining = min(_UNDER_WAY - len(rows), len(targets) - begun)
        rows, begun = np.append(rows, np.arange(begun, begun + joining)), begun + joining
        points, vols = bumped_points(search, state, rows, _SINGLE_BUMP, strikes)
        surrogate_vols(surrogate, points, vols, np.bool_(False), vols)
        rows = step_bumped(search, state, rows, points, vols, targets, roots)


def bumped_surrogate(surrogate: Any) -> BumpedPricer:
    return BumpedPricer(functools.partial(_descend_surrogate, surrogate))


def bumped_reference(family: Family, expiries: np.ndarray) -> BumpedPricer:
    def descend(search: Search, state: Descents, targets: Any, strikes: Any, weights: Any) -> None:
        rows, roots = np.arange(len(targets)), np.sqrt(weights)
        while len(rows):
            points, repeated = bumped_points(search, state, rows, _DOUBLE_BUMP, strikes)
            vols = family.reference_vols(points, expiries, repeated.reshape(len(points), len(expiries), -1))
            rows = step_bumped(search, state, rows, points, vols.reshape(repeated.shape), targets, roots)

    return BumpedPricer(descend)
