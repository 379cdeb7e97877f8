"""What a scenario shows of a block of paths on one date."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from simcal.errors import InputError, floats, one_of, whole_number
from simcal.kernels.simd import aligned_copy
from simcal.lazy import lazy
from simcal.market.grid import MAX_EXPIRY, Grid
from simcal.models.base import Model
from simcal.models.dynamics import Dynamics
from simcal.models.process import Process
from simcal.scenarios.drivers import Cells
from simcal.scenarios.timeline import SAME_TIME
from simcal.scenarios.walk import Position, Walk


@dataclass(eq=False, repr=False)
class Nodes:
    """One underlying at one date, on a block of paths. Arrays have the paths on their first axis."""

    scenario: Any
    name: str
    time: float
    paths: range
    process: Process
    step: int
    """The position of `time` in `process.times`."""
    state: np.ndarray
    previous_time: float
    _mean_spot: float
    _walk: Walk
    _previous: Position
    _cells: Cells

    @property
    def forward(self) -> float:
        """The day-0 forward for this date."""
        return float(self.scenario.markets[self.name].forward(self.time))

    def _by_path(self, tiles: np.ndarray) -> np.ndarray:
        return tiles.ravel()[: len(self.paths)]

    @lazy
    def spot(self) -> np.ndarray:
        return self._mean_spot * np.exp(self._by_path(self.state[:, 0]), dtype=float)

    def spots_at(self, times: ArrayLike) -> np.ndarray:
        """The spots (time, path) at any times from the previous date to this one.

        What a time gets does not depend on the others. Each call walks these steps again, so ask once.
        """
        times = floats("times", times).ravel()
        if not ((times >= self.previous_time - SAME_TIME) & (times <= self.time + SAME_TIME)).all():
            raise InputError(
                f"these nodes know the spots from year {self.previous_time:g} to {self.time:g} only"
            )
        spots, earlier = np.empty((len(times), len(self.paths))), times < self.time - SAME_TIME
        spots[~earlier] = self.spot
        if earlier.any():
            times = np.maximum(times[earlier], self.previous_time)
            growth = np.exp(self._walk.log_spots(self._previous, times, self._cells)[self.name], dtype=float)
            growth *= self.scenario.markets[self.name].expected_spot(times)[:, None]
            spots[earlier] = growth
        return spots

    @property
    def fixing_times(self) -> np.ndarray:
        """The scenario's fixing times after the previous date, up to and including this one."""
        times = self.scenario.fixing_times
        return times[slice(*times.searchsorted(np.add([self.previous_time, self.time], SAME_TIME), "right"))]

    @lazy
    def fixings(self) -> np.ndarray:
        """The spot at `fixing_times`, shaped (path, fixing)."""
        return self.spots_at(self.fixing_times).T

    @lazy
    def variance(self) -> np.ndarray:
        """The instantaneous variance."""
        moment = round(self.time * 2**25)  # in about seconds
        fine = self._walk.fine_normals(self.name, self.paths, moment)
        return self._by_path(self.process.variance(self.state, self.step, fine)).astype(float)

    def mean_variance(self, horizon: ArrayLike) -> np.ndarray:
        """The expected variance per year over the next `horizon` years, shaped (*horizon's shape, path)."""
        horizons = floats("horizon", horizon)
        if not ((horizons > 0) & (horizons <= MAX_EXPIRY)).all():
            raise InputError(f"horizon must be in years, above 0 and at most {MAX_EXPIRY:g}")
        means = [self._by_path(self.process.mean_variance(self.state, self.step, h)) for h in horizons.flat]
        return np.array(means, float).reshape(*horizons.shape, len(self.paths))

    def surface(self, grid: Grid | str) -> np.ndarray:
        """The scenario model's implied vols on any grid, as float32 (path, expiry, strike)."""
        return Grid.of(grid).sample(
            lambda on: self.process.surfaces(self.state, self.step, len(self.paths), on)
        )

    @lazy
    def implied_vol(self) -> np.ndarray:
        """Float32 (path, expiry, strike) on the scenario's grid, anchored if the market has a surface."""
        return self.market_surface(self.scenario.grid)

    def market_surface(self, grid: Grid) -> np.ndarray:
        """`implied_vol` on any grid."""
        if grid.axis == "delta":
            return grid.sample(self.market_surface)
        anchor, vols = self.scenario.anchors.get(self.name), self.surface(grid)
        return anchor.carried(vols, grid, self.time, np.log(self.spot / self.forward)) if anchor else vols

    def model(self, row: int) -> Model:
        """The scenario model as seen from one of these nodes, with its own variance or curve."""
        return self.process.model_at(self.state, self.step, whole_number("row", row, 0, len(self.paths) - 1))

    def dynamics(self) -> tuple[Dynamics, np.ndarray]:
        """The scenario model's inner steps, and a state with a lane for each of these nodes to start from."""
        state = aligned_copy(self.state)
        state[:, 0] = 0
        return self._walk.processes[self.name].dynamics, state


@dataclass(eq=False)
class Step:
    """One date. `step[name]` is an underlying; with only one, its arrays are attributes of the step."""

    index: int
    time: float
    discount: float
    nodes: dict[str, Nodes] = field(repr=False)

    def __getitem__(self, name: str) -> Nodes:
        return self.nodes[one_of("underlying", name, self.nodes)]

    def _only(self) -> Nodes:
        if len(self.nodes) > 1:
            raise InputError(
                f"there are several underlyings: pick one, as in step[{next(iter(self.nodes))!r}]"
            )
        return next(iter(self.nodes.values()))

    spot = property(lambda self: self._only().spot)
    forward = property(lambda self: self._only().forward)
    variance = property(lambda self: self._only().variance)
    implied_vol = property(lambda self: self._only().implied_vol)
