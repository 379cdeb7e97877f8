"""Processes and their drivers on one list of steps: moving a block of paths on, and looking between steps."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from simcal.kernels.simd import LANES, aligned_copy, padded
from simcal.market.curves import Curve
from simcal.scenarios.drivers import Cells, Drivers, Noise
from simcal.scenarios.rates import Rate
from simcal.scenarios.timeline import locate

_WIDEST = 8192  # paths that move together
_BATCH = 2**17  # normals of one driver that are drawn at once, so that they stay in the cache
_DIGITS = 2**12  # one over a width of log spots: far below a step's moves, and far above their rounding
_BRANCHES = weakref.WeakKeyDictionary[Any, dict[tuple[int, bytes], Any]]()


def branch(process: Any, step: int, times: np.ndarray) -> Any:
    """Return `Process.branch`, made once for all blocks and for all scenarios that share the process."""
    known = _BRANCHES.setdefault(process, {})
    if (key := (step, times.tobytes())) not in known:
        known[key] = process.branch(step, times)
    return known[key]


def _variance_shares(process: Any, steps: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Return the share of each step's expected variance that comes in a fraction of its time.

    The two differ where a model's forward variance curve changes inside the step, as it does at earnings.
    """
    curve = getattr(getattr(process, "model", None), "curve", None)
    if not isinstance(curve, Curve) or len(curve.times) == 1:
        return fractions
    starts, ends = process.times[steps], process.times[steps + 1]
    before, now, after = curve.integral(np.array([starts, starts + fractions * (ends - starts), ends]))
    shares = ((now - before) / np.maximum(after - before, 1e-300)).clip(0, 1 - 1e-9)
    return np.where(abs(shares - fractions) > 1e-6, shares, fractions)


class Position(NamedTuple):
    """A block of paths at one of the steps. Nothing changes it."""

    step: int
    states: dict[Any, np.ndarray]
    noise: Noise

    def copy(self) -> Position:
        states = {key: aligned_copy(state) for key, state in self.states.items()}
        return Position(self.step, states, self.noise.copy())

    def only(self, keys: Iterable[Any]) -> Position:
        return self._replace(states={key: self.states[key] for key in keys})


class Walk:
    """Keys are names of underlyings or `Rate`s. The `drivers` have a row for each, in order.

    `drifts` are as `Economy.drifts`, and a key comes after those that give it a drift.
    """

    def __init__(
        self, processes: Mapping[Any, Any], drivers: Drivers, drifts: Mapping[Any, list[tuple[str, float]]]
    ) -> None:
        self.processes, self.times = processes, next(iter(processes.values())).times
        self._drivers, self._drifts = drivers, drifts
        self._rows = {key: row for row, key in enumerate(processes)}

    def start(self, paths: range, keys: Iterable[Any], skeletons: np.ndarray | None = None) -> Position:
        states = {key: self.processes[key].start(padded(len(paths)) // LANES) for key in keys}
        return Position(0, states, self._drivers.start(paths, skeletons, [self._rows[key] for key in states]))

    def _take(
        self,
        processes: Mapping[Any, Any],
        states: dict[Any, np.ndarray],
        steps: range,
        normals: np.ndarray,
        skipped: int,
        stops: Container[int],
    ) -> Iterator[tuple[Any, int]]:
        """Move `states` over `steps` in place, one after the other. Yield (key, step) at each of `stops`."""
        loadings = {fx: np.zeros_like(normals[0, 0]) for key in states for fx, _ in self._drifts.get(key, ())}
        few = [step for step in steps[1:] if step in stops]
        record = np.empty((normals.shape[2], 0, LANES), np.float32)
        for (key, state), first, second in zip(states.items(), normals[0], normals[1], strict=True):
            process, drifts = processes[key], dict(self._drifts.get(key, ()))
            own = np.float32(drifts.pop(key, 0))
            for fx, weight in drifts.items():
                first += np.float32(weight) * loadings[fx]
            for low, high in itertools.pairwise(
                [steps.start, *(steps[1:] if key in loadings else few), steps.stop]
            ):
                draw = skipped + low - steps.start
                if key in loadings:
                    loadings[key][:, draw] = process.spot_loading(state, low)
                    if own:
                        first[:, draw] += own * loadings[key][:, draw]
                process.advance(state, range(low, high), first, second, draw, record)
                if high in stops:
                    yield key, high

    def _visits(self, position: Position, stops: np.ndarray) -> Iterator[tuple[Any, slice, int]]:
        """Move `position`'s arrays on in place. Yield (key, tiles, i) as those reach stops[i]."""
        rows, steps = [self._rows[key] for key in position.states], range(position.step, stops[-1])
        width = min(padded(len(position.noise.paths)), _WIDEST)
        length, places = (
            padded(_BATCH // width // len(rows) + 1, 4),
            dict(zip(stops.tolist(), itertools.count())),
        )
        cuts = [steps.start, *range(steps.start // 4 * 4 + length, steps.stop, length), steps.stop]
        for first in range(0, len(position.noise.paths), width):
            noise, tiles = position.noise.part(first, width), slice(first // LANES, (first + width) // LANES)
            states = {key: state[tiles] for key, state in position.states.items()}
            if steps.start in places:
                yield from ((key, tiles, 0) for key in states)
            for part in itertools.starmap(range, itertools.pairwise(cuts if steps else ())):
                normals, skipped = self._drivers.normals(rows, noise, part)
                for key, step in self._take(self.processes, states, part, normals, skipped, places):
                    yield key, tiles, places[step]

    def moved(self, position: Position, step: int) -> Position:
        if step == position.step:
            return position
        position = position.copy()
        for _ in self._visits(position, np.array([step])):
            pass
        return position._replace(step=step)

    def cells(self, position: Position, kind: int = 0) -> Cells:
        return Cells(kind, [self._rows[key] for key in position.states], position.noise.paths, {})

    def first_rows(self, position: Position, times: np.ndarray, cells: Cells) -> dict[Any, np.ndarray]:
        """Return float32 (row, time, path) at times from `position` on, by walking there again.

        An underlying has its log spot, and a rate its state and that state's integral. After the share f of
        the variance of a step from x0 to x1, row 0 is x0 + f (x1 - x0) + sqrt(V) b(f), where V is the step's
        expected variance and b the driver's bridge. That is exact if the vol is constant over the step. Under
        any model, the parts of a step's return are uncorrelated and have their share of its variance. A
        step's jumps are left out of that, and come at one instant in it.
        """
        steps, fractions = locate(self.times, times)
        inside, count = np.flatnonzero(fractions), len(position.noise.paths)
        bridged, position = set(steps[inside].tolist()), position.copy()
        stops = np.array(sorted({*steps.tolist(), *(step + 1 for step in bridged)}))
        shape = len(stops), padded(count) // LANES, LANES
        ends = {key: np.empty((1 + isinstance(key, Rate), *shape), np.float32) for key in position.states}
        variances = {key: np.empty(shape, np.float32) for key in position.states}
        jumps = {key: np.empty(shape, np.float32) for key in ends if self.processes[key].jump_variance}
        for key, tiles, i in self._visits(position, stops):
            state, step = position.states[key][tiles], int(stops[i])
            ends[key][:, i, tiles] = state[:, : len(ends[key])].swapaxes(0, 1)
            if key in jumps:
                jumps[key][i, tiles] = state[:, -1]
            if step in bridged:
                process, length = self.processes[key], float(self.times[step + 1] - self.times[step])
                diffusive = process.mean_variance(state, step, length) - process.jump_variance
                variances[key][i, tiles] = length * np.maximum(diffusive, 0)
        places = np.searchsorted(stops, steps)
        found = {key: each[:, places] for key, each in ends.items()}
        if len(inside):
            rows, at, steps = [self._rows[key] for key in found], places[inside], steps[inside]
            bridges = self._drivers.bridges(cells, rows, steps, fractions[inside])
            lengths = (self.times[steps + 1] - self.times[steps]).astype(np.float32)[:, None, None]
            for key, row, bridge in zip(found, rows, bridges, strict=True):
                shares = _variance_shares(self.processes[key], steps, fractions[inside])
                if (uneven := shares != fractions[inside]).any():
                    bridge[uneven] = self._drivers.bridges(cells, [row], steps[uneven], shares[uneven])[0]
                share = shares.astype(np.float32)[:, None, None]
                moves = share * (ends[key][:, at + 1] - ends[key][:, at])
                if isinstance(key, Rate):  # the integral of a straight line is a parabola
                    moves[1] -= 0.5 * (1 - share) * lengths * moves[0]
                if key in jumps:  # the low digits of the step's end are as good as a uniform number
                    has_jumped = ends[key][0, at + 1] * _DIGITS % 1 < share
                    moves[0] += (has_jumped - share) * (jumps[key][at + 1] - jumps[key][at])
                moves[0] += np.sqrt(variances[key][at]) * bridge
                found[key][:, inside] += moves
        return {key: each.reshape(len(each), len(times), -1)[..., :count] for key, each in found.items()}

    def fine_normals(self, name: str, paths: range, key: int) -> np.ndarray:
        return self._drivers.fine_normals(self._rows[name], paths, key)

    def within(self, position: Position, time: float) -> tuple[dict[Any, Any], dict[Any, np.ndarray]]:
        """Processes whose only step ends at a time inside the next step, and the states there.

        They take a shorter step, on the drivers' bridges. The paths themselves go on from `position`.
        """
        step, rows = position.step, [self._rows[key] for key in position.states]
        steps, fractions = locate(self.times, np.array([time]))
        whole, skipped = self._drivers.normals(rows, position.noise.copy(), range(step, step + 1))
        cells, share = [self.cells(position, kind) for kind in range(2)], np.float32(fractions[0])
        bridges = np.array([self._drivers.bridges(each, rows, steps, fractions)[:, 0] for each in cells])
        normals = np.ascontiguousarray((share * whole[:, :, :, skipped] + bridges) / np.sqrt(share))[
            :, :, :, None
        ]
        ends, states = np.array([self.times[step], time]), position.copy().states
        processes = {key: branch(self.processes[key], step, ends) for key in states}
        for _ in self._take(processes, states, range(1), normals, 0, ()):
            pass
        for key, found in self.first_rows(position, np.array([time]), cells[0]).items():
            for row, values in enumerate(found):
                states[key][:, row].flat[: values.size] = values
        return processes, states
