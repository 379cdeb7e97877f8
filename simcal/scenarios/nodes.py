"""What a scenario shows of a block of paths on one date."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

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
from simcal.scenarios.leverage import LeveredProcess, own_state, start_inner
from simcal.scenarios.rates import Economy, Rate
from simcal.scenarios.timeline import SAME_TIME
from simcal.scenarios.walk import Position, Walk


class Stretch(NamedTuple):
    """A block of paths from the previous date to this one."""

    walk: Walk
    economy: Economy
    start: Position
    cells: Cells
    previous_time: float
    time: float
    states: dict[Any, np.ndarray]
    """On this date."""

    def now(self, key: Any, row: int) -> np.ndarray:
        return self.states[key][:, row].ravel()[: len(self.start.noise.paths)]

    def checked(self, times: ArrayLike) -> np.ndarray:
        times = floats("times", times).ravel()
        if not ((times >= self.previous_time - SAME_TIME) & (times <= self.time + SAME_TIME)).all():
            raise InputError(
                f"this date knows the paths from year {self.previous_time:g} to {self.time:g} only"
            )
        return np.where(times < self.time - SAME_TIME, np.maximum(times, self.previous_time), self.time)

    def first_rows(self, key: Any, times: np.ndarray) -> dict[Any, np.ndarray]:
        """Return `Walk.first_rows` for a key and for those that it depends on."""
        keys = self.economy.needed([key])
        if (times < self.time).any():
            return self.walk.first_rows(self.start.only(keys), times, self.cells)
        rows = {
            each: np.array([self.now(each, row) for row in range(1 + isinstance(each, Rate))])
            for each in keys
        }
        return {each: values[:, None].repeat(len(times), axis=1) for each, values in rows.items()}


@dataclass(eq=False, repr=False)
class RateNodes:
    """One currency's Hull-White state x at one date: its short rate less the day-0 forward rate."""

    _rate: Rate
    _stretch: Stretch

    @lazy
    def state(self) -> np.ndarray:
        return self._stretch.now(self._rate, 0).astype(float)

    def at(self, times: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return x and its integral from day 0, each (time, path), at any times since the previous date."""
        rows = self._stretch.first_rows(self._rate, self._stretch.checked(times))[self._rate].astype(float)
        return rows[0], rows[1]


@dataclass(eq=False, repr=False)
class Nodes:
    """One underlying at one date, on a block of paths. Arrays have the paths on their first axis.

    With cash dividends, the model, its variance and its surfaces are those of `pure_spot`.
    """

    scenario: Any
    name: str
    time: float
    paths: range
    _walker: Process | LeveredProcess
    step: int
    """The position of `time` in `process.times`."""
    _walked: np.ndarray
    _mean_pure_spot: float
    _dividends: float
    _stretch: Stretch

    def __repr__(self) -> str:
        return f"Nodes({self.name} at time {self.time:g} on {len(self.paths):,} paths)"

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in ("dynamics", "process", "state", "step")]

    @property
    def process(self) -> Process:
        """The scenario model's own steps."""
        return self._walker.process if isinstance(self._walker, LeveredProcess) else self._walker

    @lazy
    def state(self) -> np.ndarray:
        """The scenario model's own state."""
        return own_state(self._walked) if isinstance(self._walker, LeveredProcess) else self._walked

    @property
    def previous_time(self) -> float:
        return self._stretch.previous_time

    @property
    def forward(self) -> float:
        """The day-0 forward for this date."""
        return float(self.scenario.markets[self.name].forward(self.time))

    def _by_path(self, tiles: np.ndarray) -> np.ndarray:
        return tiles.ravel()[: len(self.paths)]

    def _growth(self, times: np.ndarray) -> np.ndarray:
        rows = self._stretch.first_rows(self.name, times)
        logs = rows[self.name][0].astype(float)
        for rate, sign in self._stretch.economy.accounts(self.name):
            logs += sign * rows[rate][1]
        return np.exp(logs, out=logs)

    @lazy
    def pure_spot(self) -> np.ndarray:
        """The spot less the value of the cash dividends to come."""
        return self._mean_pure_spot * self._growth(np.array([self.time]))[0]

    @lazy
    def spot(self) -> np.ndarray:
        return self.pure_spot + self._dividends if self._dividends else self.pure_spot

    def spots_at(self, times: ArrayLike) -> np.ndarray:
        """Return the spots (time, path) at any times from the previous date to this one.

        What a time gets does not depend on the others. Each call walks these steps again, so ask once.
        """
        times, market = self._stretch.checked(times), self.scenario.markets[self.name]
        spots, earlier = np.empty((len(times), len(self.paths))), times < self.time
        spots[~earlier] = self.spot
        if earlier.any():
            found = self._growth(times[earlier])
            found *= market.pure.expected_spot(times[earlier])[:, None]
            found += market.dividends_ahead(times[earlier])[:, None]
            spots[earlier] = found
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
        fine = self._stretch.walk.fine_normals(self.name, self.paths, moment)
        return self._by_path(self._walker.variance(self._walked, self.step, fine)).astype(float)

    def mean_variance(self, horizon: ArrayLike) -> np.ndarray:
        """Return the model's expected variance per year over `horizon` years, as (*horizon's shape, path)."""
        horizons = floats("horizon", horizon)
        if not ((horizons > 0) & (horizons <= MAX_EXPIRY)).all():
            raise InputError(f"horizon must be in years, above 0 and at most {MAX_EXPIRY:g}")
        means = [self._by_path(self.process.mean_variance(self.state, self.step, h)) for h in horizons.flat]
        return np.array(means, float).reshape(*horizons.shape, len(self.paths))

    def surface(self, grid: Grid | str) -> np.ndarray:
        """Return the model's float32 vols (path, expiry, strike) on any grid, with what rates add."""
        plain = functools.partial(self.process.surfaces, self.state, self.step, len(self.paths))
        rates = self.scenario.rate_variances.get(self.name)
        return Grid.of(grid).sample(plain if rates is None else lambda on: rates.added(plain, on, self.time))

    @lazy
    def implied_vol(self) -> np.ndarray:
        """Float32 (path, expiry, strike) on the scenario's grid, anchored if the market has a surface."""
        return self.market_surface(self.scenario.grid)

    def market_surface(self, grid: Grid) -> np.ndarray:
        """Return `implied_vol` on any grid."""
        if grid.axis == "delta":
            return grid.sample(self.market_surface)
        anchor, vols = self.scenario.anchors.get(self.name), self.surface(grid)
        if anchor is None:
            return vols
        return anchor.carried(
            vols, grid, self.time, np.log(self.pure_spot / (self.forward - self._dividends))
        )

    def model(self, row: int) -> Model:
        """Return the scenario model as seen from one of these nodes, with its own variance or curve."""
        return self.process.model_at(self.state, self.step, whole_number("row", row, 0, len(self.paths) - 1))

    def dynamics(self) -> tuple[Dynamics, np.ndarray]:
        """Return the scenario model's inner steps, and a starting state with a lane for each node."""
        process, state = self._stretch.walk.processes[self.name], aligned_copy(self._walked)
        if isinstance(process, LeveredProcess):
            start_inner(state)
        state[:, 0] = 0
        return process.dynamics, state


@dataclass(eq=False)
class Step:
    """One date. `step[name]` is an underlying; with only one, its arrays are attributes of the step."""

    index: int
    time: float
    discount: Any
    """In the base currency: a number, or one a path if its rate is stochastic."""
    nodes: dict[str, Nodes] = field(repr=False)
    rates: dict[str | None, RateNodes] = field(default_factory=dict, repr=False)
    """For each currency that has a rate model."""

    def __getitem__(self, name: str) -> Nodes:
        is_known = isinstance(name, str) and name in self.nodes  # `one_of` would list every name
        return self.nodes[name if is_known else one_of("underlying", name, self.nodes)]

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
