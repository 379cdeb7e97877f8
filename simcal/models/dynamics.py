"""How the spot moves on from many nodes at once, each under a model of its own."""

from __future__ import annotations

import abc
from collections.abc import Callable

import numpy as np

from simcal.kernels.simd import LANES, Cell, Pack, View, blank_rows, pack_rows, padded, span


class Dynamics(abc.ABC):
    """The steps of inner simulations, which value path-dependent trades.

    A state is float32 (tile, row, LANES), one path a lane. Row 0 is ln(spot / its forward), counted from the
    node. The other rows hold all else that a path needs: its variance, its own parameters, and the years
    since its node where those matter. So lanes may be copied, reordered and mixed between dates.

    Times are years from day 0. Where the parameters belong to a node, only differences of time count.
    """

    drivers: int = 2
    """Normals per path and step. The first drives the whole spot, and the second is independent of it."""

    def repeated(self, nodes: np.ndarray, tiles: int) -> tuple[Dynamics, np.ndarray]:
        """Start so many `tiles` of paths from each of some `nodes` (node, row). Return their steps and state.

        A model may override it, to work out once for a node what all of its paths have in common. The
        steps then suit this state alone, with its tiles in this order.
        """
        state = blank_rows(nodes.size * tiles).reshape(len(nodes), tiles, -1, LANES)
        state[...] = nodes[:, None, :, None]
        return self, state.reshape(len(nodes) * tiles, -1, LANES)

    @abc.abstractmethod
    def advance(self, state: np.ndarray, times: np.ndarray, normals: np.ndarray, record: np.ndarray) -> None:
        """Step in place from `times[0]` through the later `times`, which may be a week apart and uneven.

        `normals` are float32 (driver, tile, step, LANES). Row 0 after each step goes to `record`
        (tile, step, LANES). exp(row 0) must be a martingale.
        """

    @abc.abstractmethod
    def mean_variance(self, state: np.ndarray, time: float, horizon: float) -> np.ndarray:
        """Return each path's expected variance per year (tile, LANES) over `horizon` years from `time`.

        It is called on every inner path, so it must be cheap: a few nanoseconds a path.
        """

    def spot_loading(self, state: np.ndarray, time: float, length: float) -> np.ndarray:
        """Return the covariance (tile, LANES) of a step's log return with the normal that drives the spot."""
        return np.sqrt(np.maximum(self.mean_variance(state, time, length), 0) * np.float32(length))

    @abc.abstractmethod
    def shape(self, state: np.ndarray, time: float, horizon: float) -> list[np.ndarray]:
        """Return up to four regression features (tile, LANES) that describe each smile at `horizon`.

        They are smooth, bounded or logarithmic, and the most important comes first. With the mean variance
        to a few horizons, they tell the paths' models apart.
        """


def lanes_of(columns: np.ndarray) -> np.ndarray:
    """Pack `columns` (path, column) into a state, below a row of zeros. The last path fills spare lanes."""
    count, rows = padded(len(columns)), 1 + columns.shape[1]
    state = pack_rows(count // LANES * rows).reshape(-1, rows, LANES)
    filled = columns[np.minimum(np.arange(count), len(columns) - 1)]
    state[:, 1:] = filled.reshape(len(state), LANES, rows - 1).transpose(0, 2, 1)
    return state


def curve_integral(level: Callable[[Pack], Pack], edges: View, start: Pack, length: Pack) -> Pack:
    """Integrate a curve that is flat between `edges` over `length` years from `start`, inside a kernel.

    `level(i)` gives each lane's value on piece i.
    """
    total = Cell(start.like(0))
    for piece in span(edges.shape[0] - 1):
        overlap = (edges[piece + 1] - start).at_most(length) - (edges[piece] - start).at_least(0)
        total.value += level(piece) * overlap.at_least(0)
    return total.value
