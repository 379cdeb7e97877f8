"""Values netting sets one margin period after a date, on the points that `VarMargin` needs.

Each point is a step of the run's own valuers, to a market with new fits. So time passes, options expire, and
fixings and rights inside the period count, and a trade that needs a model reads its close-out regression.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from simcal.market.grid import Grid
from simcal.pricing.date import Date
from simcal.pricing.setup import Setup
from simcal.risk.changes import netted_changes
from simcal.risk.greeks import independent_groups
from simcal.risk.margin import var_margin
from simcal.risk.margin.joint_points import JointPoints, bounded, joint_weights, point_count
from simcal.risk.margin.jump_points import (
    GRID_POINTS,
    Jumping,
    Neighbours,
    SpotGrid,
    basket_points,
    can_jump,
    needs_tracing,
)
from simcal.risk.margin.var_margin import BENDS, DETOURED, DRAWS, SHAPES, SIDES, SPOT_DRAWS, VOL_MOVES
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.later import (
    LaterUnderlying,
    SmileMoves,
    atm_and_smiles,
    forward_variances,
    later_market,
    standing,
)
from simcal.state.moves import Later, Move, Underlyings
from simcal.state.snapshot import Factors, Snapshot

CHANGES = len(VOL_MOVES) + len(DETOURED) * len(SIDES)
"""The number of value changes that one underlying has."""
# examples/benchmarks/portfolio_margin.py checks the coverage that these give.
_SPREAD_OUT = 0.5  # years after which the nodes differ enough to show how smiles follow the ATM vols
_MATURITIES = np.append(0, np.geomspace(0.25, 64, 17))  # the years at which a rate's move is given
Basket = tuple[str, ...]


class Draws(NamedTuple):
    """How one underlying may move over the margin period."""

    points: var_margin.RevaluationPoints
    joint: JointPoints
    smiles: SmileMoves


def _drawn(
    setup: Setup, period: float, names: list[str], curves: set[str | None]
) -> tuple[dict[str, Draws], dict[str | None, np.ndarray]]:
    """Return the underlyings' moves, and the weights of each stochastic rate."""
    scenario, today = setup.source.scenario_to(period, setup.calibration, curves), setup.today()
    grid, later, asked = (
        setup.source.long_grid,
        _SPREAD_OUT + period * np.array([1, 2]),
        names or setup.book.names,
    )
    few, *pair = scenario.steps(DRAWS, at=later, names=asked)
    many, moves = next(scenario.steps(SPOT_DRAWS, names=asked)), {}
    for name in names:
        surfaces = (step[name].market_surface(grid) for step in (scenario.today(), few, *pair))
        (start, end, before, after), smiles = zip(
            *(atm_and_smiles(each, grid) for each in surfaces), strict=True
        )
        now, times = today.underlyings[name], period * np.array([0.5, 1])
        deviation = np.sqrt(now.atm_variance(period))
        half, whole = np.log(few[name].spots_at(times) - now.dividends(times)) / deviation
        variances = forward_variances(start, grid.times, period), forward_variances(end, grid.times, 0.0)
        points = var_margin.revaluation_points(
            np.log(many[name].pure_spot) / deviation, half - whole / 2, *variances
        )
        follow = SmileMoves.fit(grid, np.log(after / before), smiles[3] - smiles[2])
        moves[name] = Draws(points, JointPoints.of(points), follow)
    return moves, {currency: var_margin.rate_weights(each.state) for currency, each in few.rates.items()}


def _basket(setup: Setup, row: int) -> Basket:
    """Return the underlyings that a trade reads: its own, and the FX rates that convert it."""
    currencies, own, paid = setup.source.currencies, setup.book.underlyings[row], setup.book.currency(row)
    others = *setup.book.payment_currencies(row), *map(currencies.of.get, own)
    routes = currencies.route(paid, currencies.base), *(currencies.route(each, paid) for each in others)
    return tuple(sorted({*own}.union(*routes)))


def further_bytes(setup: Setup, positions: Sequence[int]) -> int:
    """Return the most that some netting sets' changes on the joint and jump points take for one path."""
    book = setup.book
    keys = {row: (i, _basket(setup, row)) for i in positions for row in book.portfolio.members[i].tolist()}
    sizes = [len(basket) for _, basket in set(keys.values()) if len(basket) > 1]
    jumping = [len(each) for _, each in {keys[row] for row in keys if needs_tracing(book.trades[row])}]
    points = (2 * point_count(max(sizes, default=0))) * len(sizes) + GRID_POINTS * jumping.count(1)
    return 4 * (points + basket_points(max(jumping, default=0)) * (len(jumping) - jumping.count(1)))


def _jumping_rows(setup: Setup, rows: Iterable[int]) -> list[int]:
    """Return those of the `rows` whose value can jump at a fixing."""
    today = setup.source.today().underlyings
    markets = {name: SimpleNamespace(spot=x.spot[:1], discount=x.discount) for name, x in today.items()}
    return [row for row in rows if can_jump(setup.book.trades[row], markets)]


Read = TypeVar("Read", str, Basket)


class _Parts(Generic[Read]):
    """Some trades' changes add up in *parts*: one for each netting set and underlying, or basket.

    By row, `keys` have the place of the trade's netting set, and that underlying or basket.
    """

    def __init__(self, keys: Mapping[int, tuple[int, Read]], trades: int) -> None:
        parts = {key: i for i, key in enumerate(dict.fromkeys(keys.values()))}
        self.count, self._places = len(parts), np.full(trades, -1)
        self._places[list(keys)] = [parts[key] for key in keys.values()]
        self.rows = self._places >= 0
        self.reads: list[Read] = sorted({read for _, read in parts})
        self.of_set: dict[int, list[tuple[Read, int]]] = defaultdict(list)
        """What each of a netting set's parts reads, and its place."""
        for (place, read), part in sorted(parts.items()):
            self.of_set[place].append((read, part))

    def netted(self, after: np.ndarray, before: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return (part, path): the change of the trades in the mask `rows`."""
        return _netted(after, before, np.where(rows, self._places, -1), self.count)

    def by_row(self, numbers: np.ndarray) -> np.ndarray:
        """Return each trade's entry of the parts' `numbers`, or 0 if it is in no part."""
        return np.where(self.rows, numbers[self._places], 0)

    def of_rows(self, rows: np.ndarray) -> set[int]:
        """Return the parts that have a trade in the mask `rows`."""
        return set(self._places[rows & self.rows].tolist())


class _Fixings(NamedTuple):
    """The rising `times` at which the trades of some `rows` may read a spot."""

    times: np.ndarray
    rows: np.ndarray

    @classmethod
    def of(cls, setup: Setup, baskets: Mapping[int, Basket]) -> _Fixings:
        book, shared = setup.book, setup.book.denominations.fixing_times
        converted = {name: np.unique(np.concatenate([[], *each])) for name, each in shared.items()}
        own = [
            np.concatenate([book.trades[row].fixing_times, *(converted.get(name, ()) for name in basket)])
            for row, basket in baskets.items()
        ]
        times, rows = np.concatenate(own), np.repeat(list(baskets), list(map(len, own)))
        return cls(times[order := times.argsort()], rows[order])

    def between(self, start: float, stop: float) -> np.ndarray:
        """Return the rows with a fixing strictly between two times."""
        return self.rows[slice(*self.times.searchsorted([start + SAME_TIME, stop - SAME_TIME]))]


class PeriodMargin:
    """The `VarMargin` of the netting sets at `positions`, which share the margin `period`."""

    def __init__(self, setup: Setup, period: float, positions: Sequence[int]) -> None:
        self._setup, self._period, self._positions = setup, period, positions
        book, trades = setup.book, len(setup.book.trades)
        self._places = np.full(trades, -1)
        """Each trade's place among these netting sets, or -1."""
        for place, position in enumerate(positions):
            self._places[book.portfolio.members[position]] = place
        keys = {
            row: (place, _basket(setup, row)) for row, place in enumerate(self._places.tolist()) if place >= 0
        }
        read = {name for _, basket in keys.values() for name in basket}
        curves = set[str | None]()
        for position in positions:
            swaps = (row for row in book.portfolio.members[position] if book.trades[row].needs.bonds)
            of_set = {each for row in swaps for each in book.payment_currencies(row)}
            setup.source.check_joint_rates(of_set)
            curves |= of_set
        self._moves, self._rates = _drawn(
            setup, period, [name for name in book.names if name in read], curves
        )
        single = {row: (place, own[0]) for row, (place, own) in keys.items() if len(own) == 1}
        joint = {row: (place, own) for row, (place, own) in keys.items() if len(own) > 1}
        self._single, self._joint = _Parts(single, trades), _Parts(joint, trades)
        self._weights = {
            basket: joint_weights([self._moves[name].points for name in basket])
            for basket in self._joint.reads
        }
        rows = _jumping_rows(setup, (row for row, (_, own) in keys.items() if own))
        self._can_jump = book.mask(rows)
        self._single_jumps = _Parts({row: single[row] for row in rows if row in single}, trades)
        self._joint_jumps = _Parts({row: joint[row] for row in rows if row in joint}, trades)
        self._grids = {name: SpotGrid.of(self._moves[name].points) for name in self._single_jumps.reads}
        self._neighbours = {
            basket: Neighbours.of([self._moves[name].points for name in basket])
            for basket in self._joint_jumps.reads
        }
        self._baskets = {row: basket for row, (_, basket) in keys.items()}
        self._fixings = _Fixings.of(setup, self._baskets)
        groups = (
            {row: (place, name) for row, (place, own) in joint.items() for name in own if name in group}
            for group in independent_groups(list(setup.source.markets), book.reads)
        )
        self._groups = [_Parts(each, trades) for each in groups if each]
        """For the twists and bends in baskets: underlyings that share no trade move together."""

    def add_margins(self, today: Date, due: set[int], margins: np.ndarray) -> None:
        """Fill in `margins` (received or posted, set, path) for those of these sets that are `due`."""
        book, values, due = self._setup.book, today.sheet.values, due & set(self._positions)
        portfolio, paths = book.portfolio, values.shape[1]
        rows = book.mask(row for position in due for row in portfolio.members[position].tolist())
        if not (rows := rows & (portfolio.last_payments > today.time + SAME_TIME)).any():
            return
        read = {name for row in np.flatnonzero(rows).tolist() for name in self._baskets[row]}
        moves = {name: each for name, each in self._moves.items() if name in read}
        date, places = (
            _CloseOut(self._setup, today, self._period, rows, moves),
            np.where(rows, self._places, -1),
        )
        fixing = rows & book.mask(self._fixings.between(today.time, date.time))
        # A fixing on the close-out date needs no detour, but makes a jump like any other.
        reached = book.mask(self._fixings.between(today.time, date.time + 2 * SAME_TIME))
        jumping = rows & self._can_jump & reached
        centre, sets = date.claims({}), len(self._positions)
        at_centre = _netted(centre, values, places, sets)
        single, shapes, levels = self._own_changes(date, centre, fixing, jumping)
        joint = self._joint_changes(date, centre, fixing, rows & ~jumping, levels)
        jumps, shared = defaultdict[int, list[Jumping]](list), (date, centre, jumping, levels)
        on_grids = {name: each.points for name, each in self._grids.items()}
        for place, part in itertools.chain(
            self._jump_changes(*shared, self._single_jumps, self._grids, on_grids),
            self._jump_changes(*shared, self._joint_jumps, self._neighbours, date.joint),
        ):
            jumps[place].append(part)
        smooth = self._joint.of_rows(rows & ~jumping)
        by_rate = np.empty((len(self._rates), len(SIDES), sets, paths))
        for (i, currency), (j, side) in itertools.product(enumerate(self._rates), enumerate(SIDES)):
            by_rate[i, j] = _netted(
                date.claims({}, shifts=date.rate_shift(currency, side)), centre, places, sets
            )
        for place, position in enumerate(self._positions):
            if position not in due:
                continue
            alone = {name: single[:, i] for name, i in self._single.of_set[place]}
            shaped = {
                name: changes[:, i]
                for group, changes in zip(self._groups, shapes, strict=True)
                for name, i in group.of_set[place]
            }
            terms = [
                (changes[name], self._moves[name].points.weights[points])
                for changes, points in ((alone, slice(None)), (shaped, SHAPES))
                for name in changes
            ]
            terms += zip(by_rate[:, :, place], self._rates.values(), strict=True)
            nothing = np.empty((0, paths)), np.empty((0, DRAWS))
            table, weights = map(np.vstack, zip(nothing, *terms, strict=True))
            baskets = [
                bounded(joint[:, : point_count(len(basket)), i], self._weights[basket])
                for basket, i in self._joint.of_set[place]
                if i in smooth
            ]
            quantile = portfolio.netting_sets[position].initial_margin.quantile
            parts: list[var_margin.Part] = [*baskets, *jumps[place]]
            margins[:, position] = var_margin.margin(at_centre[place], table, weights, parts, quantile)

    def _own_changes(
        self, date: _CloseOut, centre: np.ndarray, fixing: np.ndarray, jumping: np.ndarray
    ) -> tuple[np.ndarray, list[np.ndarray], list[Underlyings]]:
        """Return the value changes (change, part, path) on each underlying's own points.

        They are those of the trades on one underlying, and each group's `SHAPES`. Last come the fits of each
        level of the vols, if other points need them. A detour changes only trades with a `fixing` in the
        period. The `jumping` trades take only the `SHAPES` here.
        """
        single, paths, levels = self._single, centre.shape[1], list[Underlyings]()
        changes = np.zeros((CHANGES, single.count, paths), np.float32)
        by_detour = changes[len(VOL_MOVES) :].reshape(len(DETOURED), len(SIDES), *changes.shape[1:])
        shapes = [np.zeros((len(VOL_MOVES[SHAPES]), each.count, paths), np.float32) for each in self._groups]
        alone, groups = single.rows & date.rows & ~jumping, [each.rows & date.rows for each in self._groups]
        keeps_levels = self._groups or jumping.any()
        for point, fitted in date.points():
            if point >= SHAPES.start:
                alone = single.rows & date.rows
                for group, rows, own in zip(self._groups, groups, shapes, strict=True):
                    if rows.any():
                        claims = date.claims(date.at(point, fitted, group.reads), rows)
                        own[point - SHAPES.start] = group.netted(claims, centre, rows)
            elif keeps_levels and VOL_MOVES[point] == len(levels):
                levels.append(fitted)
            if not alone.any():
                continue
            claims = date.claims(date.at(point, fitted, single.reads), alone) if point else centre
            changes[point] = single.netted(claims, centre, alone)
            if point in DETOURED and (rows := alone & fixing).any():
                for side, change in zip(SIDES, by_detour[DETOURED.index(point)], strict=True):
                    detoured = date.claims(date.at(point, fitted, single.reads, side), rows)
                    change[:] = single.netted(detoured, claims, rows)
        return changes, shapes, levels

    def _joint_changes(
        self,
        date: _CloseOut,
        centre: np.ndarray,
        fixing: np.ndarray,
        chosen: np.ndarray,
        levels: list[Underlyings],
    ) -> np.ndarray:
        """Return (kind, point, part, path) of the `chosen`. With fixings, a second kind is the detours'."""
        counts = np.zeros(len(fixing), int)
        for row in np.flatnonzero(self._joint.rows & chosen).tolist():
            counts[row] = point_count(len(self._baskets[row]))
        shape = 1 + int(counts[fixing].any()), int(counts.max()), self._joint.count, centre.shape[1]
        changes = np.zeros(shape, np.float32)
        for point in range(shape[1]):
            rows, before = point < counts, centre
            for kind, valued in enumerate(filter(np.any, (rows, rows & fixing))):
                names = {name for row in np.flatnonzero(valued).tolist() for name in self._baskets[row]}
                places = {name: date.joint[name] for name in names}
                claims = date.claims(date.jointly_at(point, levels, places, bool(kind)), valued)
                changes[kind, point], before = self._joint.netted(claims, before, valued), claims
        return changes

    def _jump_changes(
        self,
        date: _CloseOut,
        centre: np.ndarray,
        jumping: np.ndarray,
        levels: list[Underlyings],
        parts: _Parts[Read],
        readers: Mapping[Read, SpotGrid | Neighbours],
        points: Mapping[str, JointPoints],
    ) -> Iterator[tuple[int, Jumping]]:
        """Yield the changes of the `jumping` trades' `parts`, each with the place of its netting set."""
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
            yield from ((place, Jumping(changes[:, i], readers[read])) for read, i in own if i in live)


def _netted(after: np.ndarray, before: np.ndarray, places: np.ndarray, count: int) -> np.ndarray:
    return netted_changes(after, before, places, count)


class _CloseOut:
    """The close-out date of a `date`, for the trades in the mask `rows`, which the `moves` cover."""

    def __init__(
        self, setup: Setup, date: Date, period: float, rows: np.ndarray, moves: Mapping[str, Draws]
    ) -> None:
        self._setup, self._date, self.rows, self._moves = setup, date, rows, moves
        self._now, timeline = date.market, setup.timeline
        self.time = float(timeline.dates[timeline.index(date.time + period)])
        self._grids, self.joint = date.grids(rows), {name: each.joint for name, each in moves.items()}
        self._underlyings = {
            name: LaterUnderlying(self._now.underlyings[name], self.time, moves[name].smiles)
            for name in moves
        }
        self._centre_fits = self._fitted(0)
        moved = self.at(0, self._centre_fits, list(moves))
        self._centre = {grid: {**each, **moved[grid]} for grid, each in self._centre_fits.items()}

    def _fitted(self, move: int) -> Underlyings:
        moved = {name: standing(each, self.time) for name, each in self._now.underlyings.items()} | {
            name: each.with_vols(self._moves[name].points.vols[move], BENDS[move])
            for name, each in self._underlyings.items()
        }
        models = self._date.models.following(later_market(self._now, self.time, moved, {}))
        return {grid: models.market(grid).underlyings for grid in self._grids}

    def points(self) -> Iterator[tuple[int, Underlyings]]:
        """Yield each point, with the snapshots that have its vols and their fits."""
        for move in range(len(BENDS)):
            fitted = self._fitted(move) if move else self._centre_fits
            yield from ((point, fitted) for point in np.flatnonzero(move == VOL_MOVES).tolist())

    def at(self, point: int, fitted: Underlyings, names: list[str], side: float = 0.0) -> Underlyings:
        """Move some of the snapshots `fitted` to a point's spots, with a detour of `side` deviations."""

        def moved(name: str, snapshot: Snapshot) -> Snapshot:
            own = self._moves[name].points
            detour = side and side * own.detours[point]
            return self._underlyings[name].with_spot(snapshot, own.spots[point], own.spot_variance, detour)

        names = [name for name in names if name in self._moves]
        return {grid: {name: moved(name, each[name]) for name in names} for grid, each in fitted.items()}

    def jointly_at(
        self, point: int, levels: list[Underlyings], places: Mapping[str, JointPoints], detoured: bool
    ) -> Underlyings:
        """Return snapshots on a point of their `places`, from those fitted on each of the vols' `levels`."""

        def moved(name: str, grid: Grid) -> Snapshot:
            spot, level, detour = (each[point] for each in places[name])
            variance = self._moves[name].points.spot_variance
            return self._underlyings[name].with_spot(
                levels[level][grid][name], spot, variance, detour * detoured
            )

        return {grid: {name: moved(name, grid) for name in places} for grid in self._centre}

    def rate_shift(self, currency: str | None, deviations: float) -> dict[str | None, Factors]:
        """Return what multiplies the bonds when a Hull-White state moves by x: exp(-B x)."""
        currencies, times = self._setup.source.currencies, np.array([self._now.time, self.time])
        model = currencies[currency].model
        assert model
        before, after = model.state_variance(times)
        variance = max(after - before * np.exp(-2 * model.reversion * (times[1] - times[0])), 0.0)
        slopes = model.loading(_MATURITIES)[:, None] * np.sqrt(variance)
        shift = Factors(self.time + _MATURITIES, -slopes * deviations)
        return dict.fromkeys([currency, *[None] * (currency == currencies.base)], shift)

    def claims(
        self,
        moved: Underlyings,
        rows: np.ndarray | None = None,
        shifts: Mapping[str | None, Factors] | None = None,
    ) -> np.ndarray:
        """Return (trade, path): the values and the payments since the date, discounted to that date.

        What is not `moved` is at the centre. If `rows` are given, no others need be valued.
        """
        chosen = self.rows if rows is None else rows
        underlyings = {grid: {**centre, **moved.get(grid, {})} for grid, centre in self._centre.items()}
        return self._date.revalue(Move(later=Later(self.time, underlyings), rates=shifts or {}), chosen)
