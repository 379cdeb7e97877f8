"""The points of trades whose value can jump inside the margin period, as at a barrier or a call level.

A spline blurs a jump and overshoots beside it, and the margin is read just there. So these trades have more
points, each with its detour, and a draw's change stays on one side of any jump between them.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from simcal.kernels.dense import gather, scatter
from simcal.kernels.jit import helper, kernel
from simcal.kernels.simd import LANES, Pack, View, blank_rows, lanewise
from simcal.pricing.regression.batches import traced_by_row
from simcal.pricing.setup import Setup
from simcal.risk.margin.close_out import CloseOut, Draws
from simcal.risk.margin.joint_points import JointPoints, places, point_count, spanned_weights
from simcal.risk.margin.parts import Basket, Parts, Read
from simcal.risk.margin.var_margin import SHAPES, Part, RevaluationPoints, draw_changes
from simcal.state.moves import Underlyings
from simcal.trades.trades import Trade

# examples/benchmarks/portfolio_margin.py --only jumps checks these. The grid is in normal quantiles.
_SPOTS, _DETOURS = np.linspace(-2.9, 2.9, 11), np.linspace(-2.4, 2.4, 5)
_LEVELS = np.array([3, 1, 0, 4])  # rows of `RevaluationPoints.vols`: lowest, low, central and highest vols
GRID_POINTS = len(_LEVELS) * len(_SPOTS) * len(_DETOURS)
_DISTANCES = np.array([1.0, 0.15, 1.4])  # of the return, the vols and the detour: fixings decide a jump
_NEIGHBOURS, _JUMP_SHARE = 12, 0.4  # a gap of this share of the neighbours' range is a jump
_SUDDEN = ("less", "at_most", "python")


def may_jump(trade: Trade) -> bool:
    """Return whether a trade's value may jump, as far as its needs tell without tracing it."""
    return trade.needs.model or trade.needs.formula in ("digital", "pricer")


def _jumping_rows(setup: Setup, rows: Collection[int]) -> list[int]:
    """Return the rows whose terms compare a fixing to come, or run code that simcal cannot see into."""
    trades, traced = setup.book.trades, traced_by_row(setup, rows)

    def can_jump(row: int) -> bool:
        if row not in traced:  # a formula values it, or else it is unvalued and does not move
            return may_jump(trades[row]) and not trades[row].needs.model
        program = traced[row].program
        return any(program.node(i).op in _SUDDEN for i in range(len(program.times)))

    return list(filter(can_jump, rows))


class SpotGrid(NamedTuple):
    """One underlying's points: a grid of `spots` by `detours`, on each of four levels of the vols.

    A draw takes the value of the nearest point, and slopes from there that ignore any jump beside it. No
    jump lies between the levels, so `_level_weights` join them.
    """

    points: JointPoints
    spots: np.ndarray
    detours: np.ndarray
    cells: np.ndarray
    """(draw,): the nearest point of a level."""
    offsets: np.ndarray
    """(draw, 2 + level): the return and the detour beyond that point's, and each level's weight."""
    shape_weights: np.ndarray
    """(point, draw): of the twists and the bend."""

    @classmethod
    def of(cls, own: RevaluationPoints, drawn: np.ndarray) -> SpotGrid:
        """Lay out the grid, for draws with the detours `drawn`. The points do not depend on those."""
        returns, common, usual = own.draws
        spots, detours = np.quantile(returns, ndtr(_SPOTS)), np.quantile(usual, ndtr(_DETOURS))
        i, j = abs(returns[:, None] - spots).argmin(axis=1), abs(drawn[:, None] - detours).argmin(axis=1)
        rows = _LEVELS if common.any() else np.array([0])
        weights = _level_weights(own.levels[rows], common) if common.any() else np.ones(len(common))
        offsets = np.column_stack([returns - spots[i], drawn - detours[j], weights])
        level, spot, detour = (each.ravel() for each in np.meshgrid(rows, spots, detours, indexing="ij"))
        points, shaped = JointPoints(spot, level, detour), own.weights[SHAPES].astype("f4", "C")
        return cls(points, spots, detours, i * len(detours) + j, offsets.astype(np.float32), shaped)

    @property
    def size(self) -> int:
        return len(self.points.spots)

    def on_draws(self, changes: np.ndarray, shapes: np.ndarray) -> np.ndarray:
        """Return (node, draw), from the `changes` (point, node) on the grid and those of the `shapes`."""
        table = changes.T.astype("f4", "C").reshape(changes.shape[1], -1, len(self.spots), len(self.detours))
        shaped = draw_changes(shapes.T.astype("f4", "C"), self.shape_weights)
        return _from_grid(table, self.spots, self.detours, self.cells, self.offsets, shaped)


def _level_weights(levels: np.ndarray, common: np.ndarray) -> np.ndarray:
    """Return (draw, level): a parabola through the upper three rising `levels`, and a line below them.

    A no-touch levels off as vols fall, and its gain's quantile lies there. A parabola would overshoot.
    """
    upper = np.vander(np.maximum(common, levels[1]), 3) @ np.linalg.inv(np.vander(levels[1:]))
    lowest = np.interp(common, levels[:2], [1, 0])[:, None]
    return np.hstack([lowest, upper * (1 - lowest)])


def extreme_detours(logs: np.ndarray) -> np.ndarray:
    """Return the detours with which draws go as far from their start as their paths' `logs` (day, draw).

    A path strays further than the arc through its middle, which misses 30% of a daily barrier's hits.
    The arc with the return r and the detour d reaches r / 2 +- sqrt(r^2 / 4 + d^2).
    """
    logs = logs - logs.mean(axis=1, keepdims=True)
    far = np.take_along_axis(logs, abs(logs).argmax(axis=0)[None], axis=0)[0]
    return np.sign(far) * np.sqrt(far * (far - logs[-1]))


@helper
def _slope(values: np.ndarray, axis: np.ndarray, at: int) -> float:
    """Return van Leer's slope: the harmonic mean of the two chords, which follows the flatter one."""
    i = min(max(at, 1), len(axis) - 2)
    left = (values[i] - values[i - 1]) / (axis[i] - axis[i - 1])
    right = (values[i + 1] - values[i]) / (axis[i + 1] - axis[i])
    return 2 * left * right / (left + right) if left * right > 0 else 0.0


@kernel
def _from_grid(
    changes: np.ndarray,
    spots: np.ndarray,
    detours: np.ndarray,
    cells: np.ndarray,
    offsets: np.ndarray,
    found: np.ndarray,
) -> np.ndarray:
    """Add the grid's changes in place to those of the twists and the bend, `found` (node, draw)."""
    levels = changes.shape[1]
    planes = np.empty((len(spots) * len(detours), levels, 3), np.float32)
    for node in range(len(changes)):
        for level in range(levels):
            values = changes[node, level]
            for i in range(len(spots)):
                for j in range(len(detours)):
                    cell = i * len(detours) + j
                    planes[cell, level, 0] = values[i, j]
                    planes[cell, level, 1] = _slope(values[:, j], spots, i)
                    planes[cell, level, 2] = _slope(values[i], detours, j)
        for draw in range(len(cells)):
            cell, spot, detour = cells[draw], offsets[draw, 0], offsets[draw, 1]
            # A value that the vols' level leaves alone, as after a knock-out, ignores their shape too.
            is_settled = levels > 1 and planes[cell, 0, 0] == planes[cell, levels - 1, 0]
            total = np.float32(0) if is_settled else found[node, draw]
            for level in range(levels):
                plane = (
                    planes[cell, level, 0] + spot * planes[cell, level, 1] + detour * planes[cell, level, 2]
                )
                total += offsets[draw, 2 + level] * plane
            found[node, draw] = total
    return found


def basket_points(underlyings: int) -> int:
    """Return how many joint points a basket takes. With no second run for the detours, twice the usual."""
    return point_count(2 * underlyings + 1)


class Neighbours(NamedTuple):
    """A basket's spline on its joint points with their detours, and each draw's nearest points.

    A draw keeps close to the range of those points' changes, and out of any wide gap between them.
    """

    weights: np.ndarray
    """(point, draw)."""
    nearest: np.ndarray
    """(draw, neighbour)."""

    @classmethod
    def of(cls, basket: Sequence[RevaluationPoints]) -> Neighbours:
        from scipy.spatial import KDTree

        count = basket_points(len(basket))
        scaled = np.vstack([places(own, count) * _DISTANCES[:, None] for own in basket]).T
        points, draws = scaled[1 : 1 + count], scaled[1 + count :]
        weights = np.ascontiguousarray(spanned_weights(points, draws), np.float32)
        return cls(weights, np.ascontiguousarray(KDTree(points).query(draws, _NEIGHBOURS)[1], np.int64))

    @property
    def size(self) -> int:
        return len(self.weights)

    def on_draws(self, changes: np.ndarray) -> np.ndarray:
        """Return (node, draw), from the `changes` (point, node)."""
        table = changes.T.astype("f4", "C")
        return _sharpened(table, self.nearest, draw_changes(table, self.weights))


@lanewise
def _sharpen(changes: View, nearest: View, draw: Pack, found: View) -> None:
    near = [changes[nearest[draw, k], 0:] for k in range(_NEIGHBOURS)]
    for i in (i for last in range(1, _NEIGHBOURS) for i in range(last, 0, -1)):  # an insertion sort
        near[i - 1], near[i] = near[i].at_most(near[i - 1]), near[i].at_least(near[i - 1])
    # The outer three show whether the value levels off.
    change = found[draw, 0:].at_least(2 * near[0] - near[2]).at_most(2 * near[-1] - near[-3])
    jump = _JUMP_SHARE * (near[-1] - near[0])
    for low, high in itertools.pairwise(near):
        sided = (change - low < high - change).select(change.at_most(low), change.at_least(high))
        change = (high - low > jump).select(sided, change)
    found[draw, 0:] = change


@kernel
def _sharpened(changes: np.ndarray, nearest: np.ndarray, found: np.ndarray) -> np.ndarray:
    """Mend the spline's changes `found` (node, draw) in place, from the points' `changes` (node, point)."""
    points, draws = blank_rows(changes.shape[1]), blank_rows(len(nearest))
    for first in range(0, len(found), LANES):
        gather(changes, first, points)
        gather(found, first, draws)
        for draw in range(len(nearest)):
            _sharpen(points, nearest, draw, draws)
        scatter(draws, found, first)
    return found


class OnGrid(NamedTuple):
    """The `changes` (point, path) of trades on one underlying that can jump, and those of their `shapes`."""

    changes: np.ndarray
    shapes: np.ndarray
    grid: SpotGrid

    def on_draws(self, nodes: slice) -> np.ndarray:
        return self.grid.on_draws(self.changes[:, nodes], self.shapes[:, nodes])


class OnNeighbours(NamedTuple):
    """The `changes` (point, path) of trades on one basket that can jump."""

    changes: np.ndarray
    neighbours: Neighbours

    def on_draws(self, nodes: slice) -> np.ndarray:
        return self.neighbours.on_draws(self.changes[:, nodes])


class Jumps:
    """The trades that can jump, among those on a `single` underlying and those on a `joint` basket.

    By row, both have the place of the trade's netting set, and what the trade reads.
    """

    def __init__(
        self,
        setup: Setup,
        single: Mapping[int, tuple[int, str]],
        joint: Mapping[int, tuple[int, Basket]],
        moves: Mapping[str, Draws],
    ) -> None:
        rows, trades = _jumping_rows(setup, sorted([*single, *joint])), len(setup.book.trades)
        self.rows = setup.book.mask(rows)
        self.single = Parts({row: single[row] for row in rows if row in single}, trades)
        self._joint = Parts({row: joint[row] for row in rows if row in joint}, trades)
        self._baskets = {row: joint[row][1] if row in joint else (single[row][1],) for row in rows}
        own = {name: moves[name] for name in self.single.reads}
        self._grids = {name: SpotGrid.of(x.points, x.points.draws[2]) for name, x in own.items()}
        self._extremes = {name: SpotGrid.of(x.points, x.extreme_detours) for name, x in own.items()}
        self._neighbours = {
            basket: Neighbours.of([moves[name].points for name in basket]) for basket in self._joint.reads
        }

    def changes(
        self,
        date: CloseOut,
        centre: np.ndarray,
        jumping: np.ndarray,
        levels: list[Underlyings],
        shapes: np.ndarray,
        daily: np.ndarray,
    ) -> defaultdict[int, list[Part]]:
        """Return the changes from the `centre` of the trades in the mask `jumping`, by netting set's place.

        `levels` are the fits of each level of the vols, and `shapes` (point, part, path) the changes of the
        `single` parts for the twists and the bend. The mask `daily` has the barriers that are watched daily.
        """
        found, shared = defaultdict[int, list[Part]](list), (date, centre, jumping, levels)
        on_grids = {name: each.points for name, each in self._grids.items()}
        # Trades that offset each other must jump on the same draws, so a part has one kind of detour.
        mixed = self.single.of_rows(jumping & ~daily)
        for place, name, part, own in self._changes_of(*shared, self.single, self._grids, on_grids):
            grid = (self._grids if part in mixed else self._extremes)[name]
            found[place].append(OnGrid(own, shapes[:, part], grid))
        for place, basket, _, own in self._changes_of(*shared, self._joint, self._neighbours, date.joint):
            found[place].append(OnNeighbours(own, self._neighbours[basket]))
        return found

    def _changes_of(
        self,
        date: CloseOut,
        centre: np.ndarray,
        jumping: np.ndarray,
        levels: list[Underlyings],
        parts: Parts[Read],
        readers: Mapping[Read, SpotGrid | Neighbours],
        points: Mapping[str, JointPoints],
    ) -> Iterator[tuple[int, Read, int, np.ndarray]]:
        """Yield each `jumping` part's netting set, what it reads, its number and its changes."""
        if not (live := parts.of_rows(jumping)):
            return
        sizes = np.zeros(parts.count, int)
        for read, part in itertools.chain(*parts.of_set.values()):
            sizes[part] = readers[read].size * (part in live)
        counts = parts.by_row(sizes) * jumping
        changes = np.zeros((sizes.max(), parts.count, centre.shape[1]), np.float32)
        for point, change in enumerate(changes):
            rows = point < counts
            places = {
                name: points[name] for row in np.flatnonzero(rows).tolist() for name in self._baskets[row]
            }
            claims = date.claims(date.jointly_at(point, levels, places, True), rows)
            change[:] = parts.netted(claims, centre, rows)
        for place, own in parts.of_set.items():
            yield from ((place, read, i, changes[: sizes[i], i]) for read, i in own if i in live)
