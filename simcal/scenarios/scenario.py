"""Stepping a block of paths from date to date, in plain NumPy."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from simcal.errors import InputError, increasing, one_of, whole_number
from simcal.kernels.random import by_path, normals
from simcal.kernels.simd import LANES, aligned_copy, padded
from simcal.lazy import lazy
from simcal.market.curves import Market
from simcal.market.dates import years
from simcal.market.grid import Grid
from simcal.models.base import Model, Process
from simcal.scenarios.correlation import mixing_matrix
from simcal.scenarios.timeline import MAX_HORIZON, SAME_TIME, step_times

MAX_PATHS = 2**31 - 1
DEFAULT_NAME = "underlying"
_BATCH = 2**17  # normals per stream that are drawn at once, so that they stay in the cache
# Random streams of underlying i are _STREAMS i + these.
_SPOT, _OWN, _FINE, _STREAMS = range(4)


@dataclass(eq=False, repr=False)
class Nodes:
    """One underlying at one date, on a block of paths. Arrays have the paths on their first axis."""

    scenario: Scenario
    name: str
    time: float
    paths: range
    step: int
    """The position of `time` in `scenario.step_times`."""
    state: np.ndarray
    fixing_times: np.ndarray
    """The scenario's fixing times after the previous date, up to and including this one."""
    fixings: np.ndarray
    """The spot at those times, shaped (path, fixing)."""

    @property
    def forward(self) -> float:
        """The day-0 forward for this date."""
        return float(self.scenario.markets[self.name].forward(self.time))

    @lazy
    def spot(self) -> np.ndarray:
        mean = self.scenario.expected_spots[self.name][self.step]
        return mean * np.exp(self.state[:, 0].ravel()[: len(self.paths)], dtype=float)

    @lazy
    def variance(self) -> np.ndarray:
        stream = _STREAMS * self.scenario.names.index(self.name) + _FINE
        fine, row = normals(self.scenario.seed, stream, self.paths, range(self.step, self.step + 1))
        variance = self.scenario.processes[self.name].variance(self.state, self.step, fine[:, row])
        return variance.ravel()[: len(self.paths)].astype(float)

    @lazy
    def implied_vol(self) -> np.ndarray:
        """Float32 (path, expiry, strike) on the scenario's grid. It is computed on first use."""
        process = self.scenario.processes[self.name]
        return process.surfaces(self.state, self.step, len(self.paths), self.scenario.grid)

    def model(self, row: int) -> Model:
        """The scenario model as seen from one of these nodes, with its own variance or curve."""
        row = whole_number("row", row, 0, len(self.paths) - 1)
        return self.scenario.processes[self.name].model_at(self.state, self.step, row)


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


class Scenario:
    """Models, markets and dates. A path depends on these, the seed and its own number, and nothing else.

    `model` and `market` are one each, or mappings by the name of the underlying. `correlation` is the matrix
    of the spot drivers in that order. `times` and `fixings` are in years or are dates; both are hit exactly.
    Fixings outside (0, the last time] are never reached.

    >>> import simcal as sc
    >>> scenario = Scenario(sc.Heston(0.04, 1.5, 0.04, 0.5, -0.7), [0.5, 1.0], seed=1)
    >>> [step.implied_vol.shape for step in scenario.steps(100)]
    [(100, 8, 9), (100, 8, 9)]
    """

    def __init__(
        self,
        model: Model | Mapping[str, Model],
        times: Any,
        *,
        seed: int = 0,
        market: Market | Mapping[str, Market] | None = None,
        correlation: ArrayLike | None = None,
        steps_per_year: int = 250,
        grid: Grid | str = "default",
        fixings: Any = (),
    ) -> None:
        self.models = dict(model) if isinstance(model, Mapping) else {DEFAULT_NAME: model}
        self.names = tuple(self.models)
        if not self.models or not all(isinstance(each, Model) for each in self.models.values()):
            raise InputError(
                f"model must be a model with its parameters, such as sc.Heston(...), not {model!r}"
            )
        markets = market if isinstance(market, Mapping) else dict.fromkeys(self.names, market or Market())
        if set(markets) != set(self.names) or not all(isinstance(m, Market) for m in markets.values()):
            raise InputError(f"market must be a Market, or map each of {list(self.names)} to one")
        self.markets = {name: markets[name] for name in self.names}
        dates = {each.date for each in self.markets.values()} - {None}
        if len(dates) > 1:
            raise InputError(f"the markets must share one date, not {sorted(map(str, dates))}")
        self.date = next(iter(dates), None)
        self.times = increasing("times", years("times", times, self.date), 0, MAX_HORIZON)
        self.seed = whole_number("seed", seed, 0, 2**63 - 1)
        self.steps_per_year = whole_number("steps_per_year", steps_per_year, 1, 1_000_000)
        self.grid = Grid.of(grid)
        self.mixing = mixing_matrix(correlation, self.names)
        self.correlation = None if correlation is None else np.asarray(correlation, float)
        wanted = np.unique(years("fixings", fixings, self.date))
        if not np.isfinite(wanted).all():
            raise InputError("fixings must be finite times or dates")
        self.fixing_times = wanted[(wanted > 0) & (wanted <= self.times[-1] + SAME_TIME)]
        self.step_times, self._date_steps, self._fixing_steps = step_times(
            self.times, self.fixing_times, self.steps_per_year
        )
        self.expected_spots = {name: m.expected_spot(self.step_times) for name, m in self.markets.items()}
        self.discounts = self.markets[self.names[0]].discount(self.times)
        for name, each in self.markets.items():
            if not np.allclose(each.discount(self.times), self.discounts, rtol=1e-9, atol=0):
                raise InputError(
                    f"{name} and {self.names[0]} have different rates, but there is one currency "
                    "(quanto is not modelled): give every market the same rate"
                )
        self.processes: dict[str, Process] = {n: m.process(self.step_times) for n, m in self.models.items()}

    def __repr__(self) -> str:
        models = ", ".join(f"{name}: {model}" for name, model in self.models.items())
        return f"Scenario({models}; {len(self.times)} dates to {self.times[-1]:g} years; seed {self.seed})"

    def today(self, paths: int | range = 1) -> Step:
        """Day 0, with index -1."""
        block = path_range(paths)
        nodes = {
            name: Nodes(self, name, 0.0, block, 0, state, np.empty(0), np.empty((len(block), 0)))
            for name, state in self._start(block).items()
        }
        return Step(-1, 0.0, 1.0, nodes)

    def _start(self, paths: range) -> dict[str, np.ndarray]:
        return {name: process.start(padded(len(paths)) // LANES) for name, process in self.processes.items()}

    def steps(self, paths: int | range) -> Iterator[Step]:
        """Each date in turn, for a number of paths or a range of path numbers."""
        block = path_range(paths)
        states, done, fixed = self._start(block), 0, 0
        for index, (time, stop) in enumerate(
            zip(self.times.tolist(), self._date_steps.tolist(), strict=True)
        ):
            due = slice(fixed, int(np.searchsorted(self._fixing_steps, stop, "right")))
            states = {name: aligned_copy(state) for name, state in states.items()}
            fixings = self._advance(states, block, range(done, stop), self._fixing_steps[due])
            nodes = {
                name: Nodes(self, name, time, block, stop, state, self.fixing_times[due], fixings[name])
                for name, state in states.items()
            }
            yield Step(index, time, float(self.discounts[index]), nodes)
            done, fixed = stop, due.stop

    def _advance(
        self, states: dict[str, np.ndarray], paths: range, steps: range, fixing_steps: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Move `states` on, and return the spots (path, fixing) at `fixing_steps`."""
        logs = {name: np.zeros((len(fixing_steps), len(paths))) for name in self.names}
        width = min(padded(len(paths)), 4096)
        length = _BATCH // width // 4 * 4
        for first in range(0, len(paths), width):
            block, tiles = paths[first : first + width], slice(first // LANES, (first + width) // LANES)
            for start in range(0, len(steps), length):
                part = steps[start : start + length]
                due = np.flatnonzero((fixing_steps > part.start) & (fixing_steps <= part.stop))
                drivers = []
                for i, name in enumerate(self.names):
                    drivers.append(normals(self.seed, _STREAMS * i + _SPOT, block, part)[0])
                    own, skipped = normals(self.seed, _STREAMS * i + _OWN, block, part)
                    mixed: Any = (
                        sum(w * d for w, d in zip(self.mixing[i], drivers, strict=False)) if i else drivers[0]
                    )
                    record = np.empty((len(own), len(part) if len(due) else 0, LANES), np.float32)
                    self.processes[name].advance(states[name][tiles], part, mixed, own, skipped, record)
                    if len(due):
                        rows = record[:, fixing_steps[due] - part.start - 1]
                        logs[name][due, first : first + width] = by_path(rows, len(block))
        return {name: np.exp(logs[name].T) * self.expected_spots[name][fixing_steps] for name in self.names}


def path_range(paths: int | range) -> range:
    if not isinstance(paths, range):
        return range(whole_number("paths", paths, 1, MAX_PATHS))
    if paths.step != 1 or not 0 <= paths.start < paths.stop <= MAX_PATHS:
        raise InputError(f"paths must be a non-empty range of consecutive numbers below {MAX_PATHS:,}")
    return paths
