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
    jump_excess = 0.0
    """How much of `jump_variance` a strip of options does not replicate. It is above 0 if jumps are falls."""

    @abc.abstractmethod
    def start(self, tiles: int) -> np.ndarray:
        """Return the state of `tiles` tiles of paths on day 0."""

    @property
    def leverage(self) -> float:
        """The correlation of the spot's normals with those that move the variance."""
        return float(getattr(self.model, "rho", 0))

    def branch(self, step: int, times: np.ndarray) -> "Process":
        """Return a process that continues the states of `step` over other `times`, from times[step] on.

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
        """Return the instantaneous variance (tile, LANES) at times[step].

        `normals` draw the part of it that moves too fast for the steps to resolve, if there is any.
        """

    def spot_loading(self, state: np.ndarray, step: int) -> np.ndarray:
        """Return the covariance (tile, LANES) of the next step's log return with the spot's normal."""
        variance = self.variance(state, step, np.zeros_like(state[:, 0]))
        return np.sqrt(variance * float(self.times[step + 1] - self.times[step]))

    @property
    def spot_curvature(self) -> np.ndarray:
        """A step's log return over `spot_loading` is the first normal, plus this quadratic form of both."""
        return np.zeros((2, 2))

    def mean_variance(self, state: np.ndarray, step: int, horizon: float) -> np.ndarray:
        """Return each path's expected variance per year (tile, LANES), for `horizon` years from `step`."""
        return self.dynamics.mean_variance(state, float(self.times[step]), horizon)

    @abc.abstractmethod
    def model_at(self, state: np.ndarray, step: int, path: int) -> Any:
        """Return the model as it is seen from one node, whose date is that model's day 0."""

    @abc.abstractmethod
    def surfaces(self, state: np.ndarray, step: int, count: int, grid: Grid) -> np.ndarray:
        """Price the implied vols at the first `count` paths' nodes, as float32 (path, expiry, strike)."""

    def surrogate_surfaces(self, state: np.ndarray, step: int, count: int, grid: Grid) -> np.ndarray:
        """Price as `surfaces` does, except that a vol may be NaN where it would need a slow pricer."""
        return self.surfaces(state, step, count, grid)


@lanewise
def keep_log_spot(state: View, record: View, tile: Pack, step: Pack) -> None:
    """Copy a tile's log spot to `record`, unless that is empty."""
    with when(record.shape[1] > 0):
        record[tile, step, 0:] = state[tile, 0, 0:]
