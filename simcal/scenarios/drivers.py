"""The Brownian motions that drive a scenario, at its steps and at any time between them.

Each underlying has two: the whole spot's, and a second that is independent of all spots. They are mixed from
independent motions. Those are quasi-random on a few knots (`sobol`), and pseudo-random Brownian bridges
between the knots and within each step. Every number is keyed by the seed, the motion, the path and the step.
"""

from typing import NamedTuple

import numpy as np

from simcal.kernels.jit import kernel
from simcal.kernels.random import fill_tile
from simcal.kernels.simd import LANES, Cell, Pack, View, blank_rows, lanewise, pack_rows, padded, span, when
from simcal.scenarios import sobol

_FINEST = 1 / 2000  # years; the longest cell of a step's bridge
FINE_STREAMS = 2**30  # and upwards are free for what a process draws beside its drivers


class Noise(NamedTuple):
    """What the motions of some paths carry from step to step."""

    paths: range
    skeletons: np.ndarray
    to_go: np.ndarray
    """Each motion's move until the next knot, (tile, motion, LANES). Drawing updates it."""

    def copy(self) -> "Noise":
        return self._replace(to_go=self.to_go.copy())

    def part(self, first: int, count: int) -> "Noise":
        tiles = slice(first // LANES, (first + count) // LANES)
        return Noise(self.paths[first : first + count], self.skeletons[tiles], self.to_go[tiles])


class Drivers:
    """`mixing` is (2, underlying, source): the weights of independent motions in both kinds of driver.

    Source j of kind k is motion 2 j + k.
    """

    def __init__(self, seed: int, mixing: np.ndarray, times: np.ndarray, knots: np.ndarray) -> None:
        self._seed, self._mixing, self._lengths = seed, mixing.astype(np.float32), np.diff(times)
        self._moves = sobol.principal_moves(times[knots]) if len(knots) else np.empty((0, 0), np.float32)
        steps = np.arange(len(self._lengths))
        interval = np.searchsorted(knots, steps, "right")
        left = np.append(times[knots], np.inf)[interval] - times[:-1]
        starts = np.where(np.isin(steps, [0, *knots]) & (interval < len(knots)), interval, -1)
        roots = np.sqrt(self._lengths)
        columns = [starts, roots / left, np.sqrt(np.maximum(1 - self._lengths / left, 0)), roots]
        self._table = np.column_stack(columns).astype(np.float32)

    def start(self, paths: range) -> Noise:
        motions = 2 * self._mixing.shape[2]
        skeletons = sobol.skeletons(self._seed, paths, motions, self._moves)
        return Noise(paths, skeletons, np.zeros((len(skeletons), motions, LANES), np.float32))

    def _weights(self, rows: list[int]) -> np.ndarray:
        """Without the last sources, where these rows do not need them."""
        weights = self._mixing[:, rows]
        return np.ascontiguousarray(weights[..., : np.flatnonzero(weights.any(axis=(0, 1)))[-1] + 1])

    def normals(self, rows: list[int], noise: Noise, steps: range) -> tuple[np.ndarray, int]:
        """Float32 (2, row, tile, draw, LANES), and the draw at which `steps` start. `noise` moves on."""
        skipped = steps.start % 4
        out = _blank(2, len(rows), len(noise.to_go), padded(skipped + len(steps), 4))
        table, first = self._table[steps.start : steps.stop], (noise.paths.start, steps.start - skipped)
        _normals(out, self._weights(rows), table, noise.skeletons, noise.to_go, self._seed, *first, skipped)
        return out, skipped

    def bridges(
        self, kinds: int, rows: list[int], paths: range, steps: np.ndarray, fractions: np.ndarray
    ) -> np.ndarray:
        """Each step's standard Brownian bridge at a fraction of the step: (kind, row, tile, time, LANES).

        Levy's construction halves the step again and again, each time with a normal that belongs to the cell,
        so a time's value never depends on which others are asked for. One draw of four normals serves two
        halvings. The last cells have one normal each, so two times in the same one move together.
        """
        rounds = np.maximum(np.ceil(0.5 * np.log2(2 * self._lengths[steps] / _FINEST) - 1e-6), 2)[:, None]
        depth = np.arange(rounds.max(), dtype=int)
        cells, x = np.divmod(fractions[:, None] * 4**depth, 1)
        later, y = np.divmod(2 * x, 1)
        inner = np.where(depth == rounds - 1, np.sqrt(y * (1 - y)), np.minimum(y, 1 - y)) / np.sqrt(2)
        hats = np.stack([np.minimum(x, 1 - x), inner * (1 - later), inner * later], axis=2)
        hats *= ((depth < rounds) / 2**depth)[..., None]
        out = _blank(kinds, len(rows), padded(len(paths)) // LANES, len(steps))
        keys = (4**depth + cells.astype(int)) << 32
        _bridges(out, self._weights(rows), steps, keys, hats.astype(np.float32), self._seed, paths.start)
        return out


def _blank(*shape: int) -> np.ndarray:
    return blank_rows(int(np.prod(shape))).reshape(*shape, LANES)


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
def _mix(sources: View, weights: View, out: View, tile: Pack) -> None:
    """Four draws at a time; `sources` (source, draw, LANES) is padded to suit."""
    for row in span(weights.shape[0]):
        for draw in span(out.shape[2], 4):
            totals = [Cell(sources[0, 0, 0:].like(0)) for _ in range(4)]
            for source in span(weights.shape[1]):
                for i, total in enumerate(totals):
                    total.value += weights[row, source] * sources[source, draw + i, 0:]
            for i, total in enumerate(totals):
                with when(draw + i < out.shape[2]):
                    out[row, tile, draw + i, 0:] = total.value


@kernel
def _normals(
    out: np.ndarray,
    weights: np.ndarray,
    table: np.ndarray,
    skeletons: np.ndarray,
    to_go: np.ndarray,
    seed: int,
    first_path: int,
    first_draw: int,
    skipped: int,
) -> None:
    count, draws = weights.shape[2], out.shape[3]
    sources = blank_rows(count * draws).reshape(count, draws, LANES)
    for tile in range(len(to_go)):
        for kind in range(2):
            for source in range(count):
                motion = 2 * source + kind
                fill_tile(sources[source], seed, motion, first_path + tile * LANES, first_draw)
                _tie(sources[source], table, skeletons[tile, motion], to_go[tile, motion], skipped)
            _mix(sources, weights[kind], out[kind], tile)


@lanewise
def _add_hats(total: View, normals: View, hats: View) -> None:
    total[0:] += sum(hats[i] * normals[i, 0:] for i in range(3))


@kernel
def _bridges(
    out: np.ndarray,
    weights: np.ndarray,
    steps: np.ndarray,
    keys: np.ndarray,
    hats: np.ndarray,
    seed: int,
    first_path: int,
) -> None:
    count, times, normals = weights.shape[2], (len(steps) + 3) // 4 * 4, blank_rows(4)
    sources = pack_rows(count * times).reshape(count, times, LANES)
    for tile in range(out.shape[2]):
        for kind in range(len(out)):
            sources.fill(0)
            for source in range(count):
                for i in range(len(steps)):
                    for depth in range(keys.shape[1]):
                        stream = keys[i, depth] + 2 * source + kind
                        fill_tile(normals, seed, stream, first_path + tile * LANES, 4 * steps[i])
                        _add_hats(sources[source, i], normals, hats[i, depth])
            _mix(sources, weights[kind], out[kind], tile)
