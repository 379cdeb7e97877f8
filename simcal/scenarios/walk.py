"""Processes and their drivers on one list of steps: moving a block of paths on, and looking between steps."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from simcal.kernels.simd import LANES, aligned_copy, padded
from simcal.models.process import Process
from simcal.scenarios.drivers import Cells, Drivers, Noise
from simcal.scenarios.timeline import locate

_WIDEST = 8192  # paths that move together
_BATCH = 2**17  # normals of one driver that are drawn at once, so that they stay in the cache
_NO_RECORD = np.empty((_WIDEST // LANES, 0, LANES), np.float32)


class Position(NamedTuple):
    """A block of paths at one of the steps. Nothing changes it."""

    step: int
    states: dict[str, np.ndarray]
    noise: Noise

    def copy(self) -> Position:
        states = {name: aligned_copy(state) for name, state in self.states.items()}
        return Position(self.step, states, self.noise.copy())

    def only(self, name: str) -> Position:
        return self._replace(states={name: self.states[name]})


class Walk:
    """`mixing` is as for `Drivers`, with a row for each process in order."""

    def __init__(
        self, processes: Mapping[str, Process], mixing: np.ndarray, seed: int, knots: np.ndarray
    ) -> None:
        self.processes, self.times = processes, next(iter(processes.values())).times
        self._drivers = Drivers(seed, mixing, self.times, knots)
        self._rows = {name: row for row, name in enumerate(processes)}
        self._parts: dict[tuple[str, float], Process] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_parts": {}}

    def start(self, paths: range, names: tuple[str, ...]) -> Position:
        states = {name: self.processes[name].start(padded(len(paths)) // LANES) for name in names}
        return Position(0, states, self._drivers.start(paths))

    def _visits(self, position: Position, stops: np.ndarray) -> Iterator[tuple[str, slice, int]]:
        """Move `position`'s arrays on in place. Yield (name, tiles, i) as those reach stops[i]."""
        rows, steps = [self._rows[name] for name in position.states], range(position.step, stops[-1])
        width, places = (
            min(padded(len(position.noise.paths)), _WIDEST),
            dict(zip(stops.tolist(), itertools.count())),
        )
        length = padded(_BATCH // width // len(rows) + 1, 4)
        cuts = [steps.start, *range(steps.start // 4 * 4 + length, steps.stop, length), steps.stop]
        for first in range(0, len(position.noise.paths), width):
            noise, tiles = position.noise.part(first, width), slice(first // LANES, (first + width) // LANES)
            record = _NO_RECORD[: len(noise.to_go)]
            if steps.start in places:
                yield from ((name, tiles, 0) for name in position.states)
            for start, stop in itertools.pairwise(cuts if steps else ()):
                normals, skipped = self._drivers.normals(rows, noise, range(start, stop))
                ends = [start, *(step for step in range(start + 1, stop) if step in places), stop]
                for row, (name, state) in enumerate(position.states.items()):
                    for low, high in itertools.pairwise(ends):
                        draws = normals[0, row], normals[1, row], skipped + low - start
                        self.processes[name].advance(state[tiles], range(low, high), *draws, record)
                        if high in places:
                            yield name, tiles, places[high]

    def moved(self, position: Position, step: int) -> Position:
        if step == position.step:
            return position
        position = position.copy()
        for _ in self._visits(position, np.array([step])):
            pass
        return position._replace(step=step)

    def cells(self, position: Position, kind: int = 0) -> Cells:
        return Cells(kind, [self._rows[name] for name in position.states], position.noise.paths, {})

    def log_spots(self, position: Position, times: np.ndarray, cells: Cells) -> dict[str, np.ndarray]:
        """ln(spot / its mean) as float32 (time, path), at times from `position` on, by walking there again.

        A fraction f into a step from x0 to x1, it is x0 + f (x1 - x0) + sqrt(V) b(f), where V is the step's
        expected variance and b the spot driver's bridge. That is exact if the vol is constant over the step.
        Under any model, the parts of a step's return are uncorrelated and have their share of its variance.
        """
        steps, fractions = locate(self.times, times)
        inside, paths = np.flatnonzero(fractions), position.noise.paths
        stops, position = np.union1d(steps, steps[inside] + 1), position.copy()
        bridged = np.isin(stops, steps[inside])
        found = {
            name: np.empty((2, len(stops), *s[:, 0].shape), np.float32) for name, s in position.states.items()
        }
        for name, tiles, i in self._visits(position, stops):
            state, step = position.states[name][tiles], int(stops[i])
            found[name][0, i, tiles] = state[:, 0]
            if bridged[i]:
                length = float(self.times[step + 1] - self.times[step])
                found[name][1, i, tiles] = length * self.processes[name].mean_variance(state, step, length)
        places = np.searchsorted(stops, steps)
        logs = {name: each[0, places] for name, each in found.items()}
        if len(inside):
            rows, at, share = [self._rows[name] for name in found], places[inside], fractions[inside]
            bridges = self._drivers.bridges(cells, rows, steps[inside], share)
            for (name, (ends, variances)), bridge in zip(found.items(), bridges, strict=True):
                drift = share.astype(np.float32)[:, None, None] * (ends[at + 1] - ends[at])
                logs[name][inside] += drift + np.sqrt(variances[at]) * bridge
        return {name: each.reshape(len(times), -1)[:, : len(paths)] for name, each in logs.items()}

    def fine_normals(self, name: str, paths: range, key: int) -> np.ndarray:
        return self._drivers.fine_normals(self._rows[name], paths, key)

    def within(self, position: Position, time: float) -> dict[str, tuple[Process, np.ndarray]]:
        """The states at a time inside the next step, each with a process whose only step ends there.

        They take a shorter step, on the drivers' bridges. The paths themselves go on from `position`.
        """
        step, rows = position.step, [self._rows[name] for name in position.states]
        steps, fractions = locate(self.times, np.array([time]))
        whole, skipped = self._drivers.normals(rows, position.noise.copy(), range(step, step + 1))
        cells, share = [self.cells(position, kind) for kind in range(2)], np.float32(fractions[0])
        bridges = np.array([self._drivers.bridges(each, rows, steps, fractions)[:, 0] for each in cells])
        normals = ((share * whole[:, :, :, skipped] + bridges) / np.sqrt(share))[:, :, :, None]
        found, logs = {}, self.log_spots(position, np.array([time]), cells[0])
        for row, (name, start) in enumerate(position.states.items()):
            if (name, time) not in self._parts:
                self._parts[name, time] = self.processes[name].branch(
                    step, np.array([self.times[step], time])
                )
            process, state = self._parts[name, time], aligned_copy(start)
            record = np.empty((len(state), 0, LANES), np.float32)
            process.advance(state, range(1), normals[0, row], normals[1, row], 0, record)
            state[:, 0].flat[: logs[name].size] = logs[name]
            found[name] = process, state
        return found
