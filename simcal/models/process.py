"""A model's paths on a list of time steps, as scenarios use them."""

import abc
from typing import Any

import numpy as np

from simcal.kernels.simd import Pack, View, lanewise, when
from simcal.market.grid import Grid
from simcal.models.dynamics import Dynamics


class Process(abc.ABC):
    """A model on a fixed list of step `times`, which starts at 0 unless the process is a `branch`.

    A state is float32 (tile, row, LANES), for LANES paths a tile. Row 0 is ln(spot / its mean).
    """

    model: Any
    times: np.ndarray
    dynamics: Dynamics
    """Steps inner paths under this same model, from copies of the nodes' states with row 0 set to 0."""
    smiles_follow_spot = False
    """Whether a node's surface is the same whatever its row 0."""
    jump_variance = 0.0
    """The part of `mean_variance` that jumps make. Unless it is 0, a state's last row is the jumps' sum."""

    @abc.abstractmethod
    def start(self, tiles: int) -> np.ndarray:
        """The state on day 0."""

    @property
    def leverage(self) -> float:
        """The correlation of the spot's normals with those that move the variance."""
        return float(getattr(self.model, "rho", 0))

    def branch(self, step: int, times: np.ndarray) -> "Process":
        """A process that takes the states of `step` on over other `times`, the first of which is times[step].

        Override it if the rows of a state, or a step's constants, depend on the other steps.
        """
        return self.model.process(times)

    @abc.abstractmethod
    def advance(
        self,
        state: np.ndarray,
        steps: range,
        spot_normals: np.ndarray,
        own_normals: np.ndarray,
        skipped: int,
        record: np.ndarray,
    ) -> None:
        """Take `steps` in place. Unless `record` (tile, step, LANES) is empty, it gets row 0 after each.

        Normals are (tile, draw, LANES), and the first step uses draw `skipped`. `spot_normals` drive the
        whole spot, and `own_normals` the part of the variance that is independent of it.
        """

    @abc.abstractmethod
    def variance(self, state: np.ndarray, step: int, normals: np.ndarray) -> np.ndarray:
        """The instantaneous variance (tile, LANES) at times[step].

        `normals` draw the part of it that moves too fast for the steps to resolve, if there is any.
        """

    def spot_loading(self, state: np.ndarray, step: int) -> np.ndarray:
        """The covariance (tile, LANES) of the next step's log return with the normal that drives the spot."""
        variance = self.variance(state, step, np.zeros_like(state[:, 0]))
        return np.sqrt(variance * float(self.times[step + 1] - self.times[step]))

    @property
    def spot_curvature(self) -> np.ndarray:
        """A step's log return over `spot_loading` is the first normal, plus this quadratic form of both."""
        return np.zeros((2, 2))

    def mean_variance(self, state: np.ndarray, step: int, horizon: float) -> np.ndarray:
        """Each path's expected variance per year (tile, LANES) over the `horizon` years after times[step]."""
        return self.dynamics.mean_variance(state, float(self.times[step]), horizon)

    @abc.abstractmethod
    def model_at(self, state: np.ndarray, step: int, path: int) -> Any:
        """The model as seen from one node: its day 0 is the node's date."""

    @abc.abstractmethod
    def surfaces(self, state: np.ndarray, step: int, count: int, grid: Grid) -> np.ndarray:
        """The conditional implied vols of the first `count` paths, as float32 (path, expiry, strike)."""

    def surrogate_surfaces(self, state: np.ndarray, step: int, count: int, grid: Grid) -> np.ndarray:
        """As `surfaces`, but NaN is allowed where a vol would need a slow pricer."""
        return self.surfaces(state, step, count, grid)


@lanewise
def keep_log_spot(state: View, record: View, tile: Pack, step: Pack) -> None:
    """Copy a tile's log spot to `record`, unless that is empty."""
    with when(record.shape[1] > 0):
        record[tile, step, 0:] = state[tile, 0, 0:]
