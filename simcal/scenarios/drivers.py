"""The Brownian motions that drive a scenario, at its steps and at any time between them.

Each underlying has two: the whole spot's, and a second that is independent of all spots. They are mixed from
independent motions. Those are quasi-random on a few knots (`sobol`), and pseudo-random Brownian bridges
between the knots and within each step. Every number is keyed by the seed, the motion, the path and the step.
"""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from simcal.kernels.jit import kernel
from simcal.kernels.random import fill_tile, normals
from simcal.kernels.simd import (
    LANES,
    Cell,
    Pack,
    View,
    aligned_copy,
    blank_rows,
    lanewise,
    padded,
    span,
    when,
)
from simcal.lazy import lazy
from simcal.scenarios import sobol

_FINEST = 1 / 2000  # years; the longest cell of a step's bridge
_KEPT = 2**23  # cells x underlyings x paths, at 12 bytes each
_FINE_STREAMS = 2**30  # and upwards, far from those of the motions
_SHARED_DRAWS = 64  # of about 1 MB: what a few threads' underlyings draw between two dates


class Noise(NamedTuple):
    """What the motions of some paths carry from step to step."""

    paths: range
    sources: np.ndarray
    """The numbers of those that it holds, in order. Each has two motions."""
    skeletons: np.ndarray
    to_go: np.ndarray
    """Each motion's move until the next knot, (tile, motion, LANES). Drawing updates it."""

    def copy(self) -> "Noise":
        return self._replace(to_go=self.to_go.copy())

    def part(self, first: int, count: int) -> "Noise":
        tiles = slice(first // LANES, (first + count) // LANES)
        return Noise(
            self.paths[first : first + count], self.sources, self.skeletons[tiles], self.to_go[tiles]
        )


class Cells(NamedTuple):
    """Where one kind of driver keeps the normals of its bridges' cells.

    Correlated underlyings need the same sources, so a cell is drawn for all `rows` when one of them asks.
    """

    kind: int
    rows: list[int]
    paths: range
    kept: dict[tuple[int, int], np.ndarray]


class _Weights(NamedTuple):
    """Lists the weights of some rows that are not 0."""

    sources: np.ndarray
    """The numbers of all that these rows need, in order."""
    starts: np.ndarray
    """(kind, row + 1): where each row's terms start."""
    places: np.ndarray
    """Each term's position among the `sources`."""
    values: np.ndarray

    @classmethod
    def of(cls, mixing: np.ndarray) -> "_Weights":
        kinds, rows, columns = np.nonzero(mixing)
        (sources, places), count = np.unique(columns, return_inverse=True), mixing.shape[1]
        starts = (kinds * count + rows).searchsorted(np.arange(count + 1) + np.array([[0], [count]]))
        return cls(sources, starts, places, mixing[kinds, rows, columns].astype(np.float32))


class Drivers:
    """`mixing` is (2, underlying, source): the weights of independent motions in both kinds of driver.

    Source j of kind k is motion 2 j + k. A further source changes no other, once each row has one.
    """

    def __init__(self, seed: int, mixing: np.ndarray, times: np.ndarray, knots: np.ndarray) -> None:
        self._seed, self._mixing, self._lengths = seed, mixing, np.diff(times)
        self._chosen: dict[tuple[int, ...], _Weights] = {}
        self._knot_times = times[knots]
        steps = np.arange(len(self._lengths))
        interval = np.searchsorted(knots, steps, "right")
        left = np.append(times[knots], np.inf)[interval] - times[:-1]
        starts = np.where(np.isin(steps, [0, *knots]) & (interval < len(knots)), interval, -1)
        roots = np.sqrt(self._lengths)
        columns = [starts, roots / left, np.sqrt(np.maximum(1 - self._lengths / left, 0)), roots]
        self._table = np.column_stack(columns).astype(np.float32)

    @lazy
    def _moves(self) -> np.ndarray:
        knots = self._knot_times
        return sobol.principal_moves(knots) if len(knots) else np.empty((0, 0), np.float32)

    def start(
        self, paths: range, skeletons: np.ndarray | None = None, rows: list[int] | None = None
    ) -> Noise:
        """Start some paths, for the drivers of some `rows` or else of all.

        `skeletons` stand in for those that `sobol.skeletons` gives all motions, and are not copied.
        """
        _, count, width = self._mixing.shape
        sources = self._weights(rows).sources if rows and skeletons is None else np.arange(width)
        if skeletons is None:
            motions = (2 * sources[:, None] + np.arange(2)).ravel()
            skeletons = sobol.skeletons(self._seed, paths, 2 * min(count, width), self._moves, motions)
        assert skeletons.shape[1] == 2 * len(sources)
        return Noise(paths, sources, skeletons, np.zeros((*skeletons.shape[:2], LANES), np.float32))

    def _weights(self, rows: list[int]) -> _Weights:
        if (key := tuple(rows)) not in self._chosen:
            self._chosen[key] = _Weights.of(self._mixing[:, rows])
        return self._chosen[key]

    def normals(self, rows: list[int], noise: Noise, steps: range) -> tuple[np.ndarray, int]:
        """Return float32 (2, row, tile, draw, LANES), and the draw at which `steps` start.

        `noise` moves on.
        """
        skipped = steps.start % 4
        out = _blank(2, len(rows), len(noise.to_go), padded(skipped + len(steps), 4))
        table, first = self._table[steps.start : steps.stop], (noise.paths.start, steps.start - skipped)
        weights = self._weights(rows)
        held = noise.sources.searchsorted(weights.sources)
        _normals(out, weights, held, table, noise.skeletons, noise.to_go, self._seed, *first, skipped)
        return out, skipped

    def fine_normals(self, row: int, paths: range, key: int) -> np.ndarray:
        """Draw normals (tile, LANES) for what moves faster than the steps, correlated as second drivers."""
        weights, first = self._mixing[1, row].astype(np.float32), (key << 32) + _FINE_STREAMS
        sources = np.flatnonzero(weights).tolist()
        return np.sum(
            [weights[j] * normals(self._seed, first + j, paths, range(1))[0][:, 0] for j in sources], axis=0
        )

    def bridges(self, cells: Cells, rows: list[int], steps: np.ndarray, fractions: np.ndarray) -> np.ndarray:
        """Return each step's standard Brownian bridge at a fraction of the step, as (row, time, tile, LANES).

        Levy's construction halves the step again and again, each time with a normal that belongs to the cell,
        so a time's value never depends on which others are asked for. A cell's three normals serve two
        halvings. The last cells have one normal each, so two times in the same one move together.
        """
        rounds = np.maximum(np.ceil(0.5 * np.log2(2 * self._lengths[steps] / _FINEST) - 1e-6), 2)[:, None]
        depth = np.arange(rounds.max(), dtype=int)
        places, x = np.divmod(fractions[:, None] * 4**depth, 1)
        later, y = np.divmod(2 * x, 1)
        inner = np.where(depth == rounds - 1, np.sqrt(y * (1 - y)), np.minimum(y, 1 - y)) / np.sqrt(2)
        hats = np.stack([np.minimum(x, 1 - x), inner * (1 - later), inner * later], axis=2)
        hats, numbers = (hats / 2 ** depth[:, None]).astype(np.float32), 4**depth + places.astype(int)
        out = np.zeros((len(rows), len(steps), padded(len(cells.paths)) // LANES, LANES), np.float32)
        shared = np.array([cells.rows.index(row) for row in rows])
        for i, level in np.argwhere(depth < rounds).tolist():
            key = int(steps[i]), int(numbers[i, level])
            if key not in cells.kept and len(cells.kept) * len(cells.rows) * len(cells.paths) < _KEPT:
                cells.kept[key] = self._cell(cells, cells.rows, *key)
            if key in cells.kept:
                _add_hats(out, i, cells.kept[key], shared, hats[i, level])
            else:
                _add_hats(out, i, self._cell(cells, rows, *key), np.arange(len(rows)), hats[i, level])
        return out

    def _cell(self, cells: Cells, rows: list[int], step: int, number: int) -> np.ndarray:
        out, stream = _blank(len(rows), padded(len(cells.paths)) // LANES, 3), (number << 32) + cells.kind
        _cell_normals(out, self._weights(rows), cells.kind, self._seed, stream, cells.paths.start, 4 * step)
        return out


class Draws:
    """Keeps the latest numbers that were drawn, for scenarios with one seed and one list of steps."""

    def __init__(self) -> None:
        self._slot: Callable[[Hashable], list[Any]] = functools.lru_cache(_SHARED_DRAWS)(lambda key: [])

    def once(self, key: Hashable, draw: Callable[[], Any]) -> Any:
        if not (slot := self._slot(key)):
            slot.append(draw())
        return slot[0]


class SharedDrivers(Drivers):
    """Drivers that take from `draws` whatever another scenario has just drawn with the same weights."""

    def __init__(self, draws: Draws, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._draws = draws

    def _once(self, rows: list[int], key: Hashable, draw: Callable[[], Any]) -> Any:
        return self._draws.once((self._mixing[:, rows].tobytes(), key), draw)

    def start(
        self, paths: range, skeletons: np.ndarray | None = None, rows: list[int] | None = None
    ) -> Noise:
        if rows is None or skeletons is not None:
            return super().start(paths, skeletons, rows)
        return self._once(rows, paths, functools.partial(super().start, paths, None, rows)).copy()

    def normals(self, rows: list[int], noise: Noise, steps: range) -> tuple[np.ndarray, int]:
        def draw() -> tuple[np.ndarray, int, np.ndarray]:
            return *Drivers.normals(self, rows, noise, steps), noise.to_go.copy()

        found, skipped, noise.to_go[:] = self._once(rows, (noise.paths, steps, noise.sources.tobytes()), draw)
        return aligned_copy(found), skipped

    def bridges(self, cells: Cells, rows: list[int], steps: np.ndarray, fractions: np.ndarray) -> np.ndarray:
        key = cells.kind, cells.paths, steps.tobytes(), fractions.tobytes()
        return self._once(rows, key, functools.partial(super().bridges, cells, rows, steps, fractions)).copy()


def _blank(*shape: int) -> np.ndarray:
    return blank_rows(math.prod(shape)).reshape(*shape, LANES)


@lanewise
def _tie(normals: View, table: View, skeleton: View, to_go: View, skipped: Pack) -> None:
    """Turn independent normals into the steps of a motion that hits its knots."""
    left = Cell(to_go[0:])
    for i in span(table.shape[0]):
        interval, pull, freedom, root = (table[i, j] for j in range(4))
        with when(interval >= 0):
            left.value = skeleton[interval, 0:]
        normals[skipped + i, 0:] = normal = pull * left.value + freedom * normals[skipped + i, 0:]
        left.value -= root * normal
    to_go[0:] = left.value


@lanewise
def _mix(sources: View, starts: View, places: View, values: View, out: View, tile: Pack) -> None:
    """Mix four draws at a time. `sources` (source, draw, LANES) is padded to suit."""
    for row in span(out.shape[0]):
        for draw in span(out.shape[2], 4):
            totals = [Cell(sources[0, 0, 0:].like(0)) for _ in range(4)]
            for term in span(starts[row + 1] - starts[row]):
                weight, source = values[starts[row] + term], places[starts[row] + term]
                for i, total in enumerate(totals):
                    total.value += weight * sources[source, draw + i, 0:]
            for i, total in enumerate(totals):
                with when(draw + i < out.shape[2]):
                    out[row, tile, draw + i, 0:] = total.value


@kernel
def _normals(
    out: np.ndarray,
    weights: _Weights,
    held: np.ndarray,
    table: np.ndarray,
    skeletons: np.ndarray,
    to_go: np.ndarray,
    seed: int,
    first_path: int,
    first_draw: int,
    skipped: int,
) -> None:
    """Draw the steps' normals. `held` are the positions of the weights' sources in the two noise arrays."""
    count, draws = len(held), out.shape[3]
    sources = blank_rows(count * draws).reshape(count, draws, LANES)
    for tile in range(len(to_go)):
        for kind in range(2):
            for source in range(count):
                motion, at = 2 * weights.sources[source] + kind, 2 * held[source] + kind
                fill_tile(sources[source], seed, motion, first_path + tile * LANES, first_draw)
                _tie(sources[source], table, skeletons[tile, at], to_go[tile, at], skipped)
            _mix(sources, weights.starts[kind], weights.places, weights.values, out[kind], tile)


@kernel
def _cell_normals(
    out: np.ndarray, weights: _Weights, kind: int, seed: int, stream: int, first_path: int, first_draw: int
) -> None:
    sources = blank_rows(4 * len(weights.sources)).reshape(-1, 4, LANES)
    for tile in range(out.shape[1]):
        for source in range(len(sources)):
            own = stream + 2 * weights.sources[source]
            fill_tile(sources[source], seed, own, first_path + tile * LANES, first_draw)
        _mix(sources, weights.starts[kind], weights.places, weights.values, out, tile)


@lanewise
def _add_row(total: View, normals: View, hats: View) -> None:
    for tile in span(total.shape[0]):
        total[tile, 0:] += sum(hats[i] * normals[tile, i, 0:] for i in range(3))


@kernel
def _add_hats(out: np.ndarray, time: int, normals: np.ndarray, rows: np.ndarray, hats: np.ndarray) -> None:
    for i in range(len(rows)):
        _add_row(out[i, time], normals[rows[i]], hats)
