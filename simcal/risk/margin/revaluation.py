"""Values netting sets one margin period after a date, on the points that `VarMargin` needs.

Each point is a step of the run's own valuers, to a market with new fits. So time passes, options expire, and
fixings and rights inside the period count, and a trade that needs a model reads its close-out regression.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from simcal.pricing.date import Date
from simcal.pricing.setup import Setup
from simcal.risk.changes import netted_changes
from simcal.risk.greeks import independent_groups
from simcal.risk.margin import var_margin
from simcal.risk.margin.close_out import CloseOut, Draws
from simcal.risk.margin.joint_points import JointPoints, bounded, joint_weights, point_count
from simcal.risk.margin.jump_points import GRID_POINTS, Jumps, basket_points, extreme_detours, may_jump
from simcal.risk.margin.parts import Basket, Parts
from simcal.risk.margin.var_margin import CROSSED, DETOURED, DRAWS, SHAPES, SIDES, SPOT_DRAWS, VOL_MOVES
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.later import SmileMoves, atm_and_smiles, forward_variances
from simcal.state.moves import Underlyings
from simcal.trades.trades import TRADING_DAYS

CHANGES = len(VOL_MOVES) + len(DETOURED) * len(SIDES)
"""The number of value changes that one underlying has."""
# examples/benchmarks/portfolio_margin.py checks the coverage that these give.
_SPREAD_OUT = 0.5  # years after which the nodes differ enough to show how smiles follow the ATM vols
_DAILY = 2 / 3  # the share of a period's trading days with a fixing, from which a barrier counts as daily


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
        days = np.linspace(0, period, math.ceil(period * TRADING_DAYS) + 1)[1:]
        extreme = extreme_detours(np.log(few[name].spots_at(days) - now.dividends(days)) / deviation)
        moves[name] = Draws(points, JointPoints.of(points), follow, extreme)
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
    jumping = [len(each) for _, each in {keys[row] for row in keys if may_jump(book.trades[row])}]
    points = (2 * point_count(max(sizes, default=0))) * len(sizes) + GRID_POINTS * jumping.count(1)
    return 4 * (points + basket_points(max(jumping, default=0)) * (len(jumping) - jumping.count(1)))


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
        self._single, self._joint = Parts(single, trades), Parts(joint, trades)
        self._weights = {
            basket: joint_weights([self._moves[name].points for name in basket])
            for basket in self._joint.reads
        }
        self._baskets = {row: basket for row, (_, basket) in keys.items()}
        self._jumps = Jumps(setup, single, joint, self._moves)
        self._fixings = _Fixings.of(setup, self._baskets)
        self._watched_until = np.array([each.end * each.reads_extremes for each in book.trades])
        groups = (
            {row: (place, name) for row, (place, own) in joint.items() for name in own if name in group}
            for group in independent_groups(list(setup.source.markets), book.reads)
        )
        self._groups = [Parts(each, trades) for each in groups if each]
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
            CloseOut(self._setup, today, self._period, rows, moves),
            np.where(rows, self._places, -1),
        )
        fixing = rows & book.mask(self._fixings.between(today.time, date.time))
        # A fixing on the close-out date needs no detour, but makes a jump like any other.
        reached = book.mask(self._fixings.between(today.time, date.time + 2 * SAME_TIME))
        jumping = rows & self._jumps.rows & reached
        centre, sets = date.claims({}), len(self._positions)
        at_centre = netted_changes(centre, values, places, sets)
        single, shapes, jump_shapes, levels = self._own_changes(date, centre, fixing, jumping)
        joint = self._joint_changes(date, centre, fixing, rows & ~jumping, levels)
        jumps = self._jumps.changes(date, centre, jumping, levels, jump_shapes, self._daily(today.time))
        smooth = self._joint.of_rows(rows & ~jumping)
        by_rate = np.empty((len(self._rates), len(SIDES), sets, paths))
        for (i, currency), (j, side) in itertools.product(enumerate(self._rates), enumerate(SIDES)):
            by_rate[i, j] = netted_changes(
                date.claims({}, shifts=date.rate_shift(currency, side)), centre, places, sets
            )
        crossed = list(self._cross_changes(date))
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
            terms += [
                (changes[i, None], var_margin.cross_weights(self._moves[name].points, self._rates[currency]))
                for currency, parts, changes in crossed
                for name, i in parts.of_set[place]
            ]
            nothing = np.empty((0, paths)), np.empty((0, DRAWS))
            table, weights = map(np.vstack, zip(nothing, *terms, strict=True))
            baskets = [
                bounded(joint[:, : point_count(len(basket)), i], self._weights[basket])
                for basket, i in self._joint.of_set[place]
                if i in smooth
            ]
            quantile = portfolio.netting_sets[position].initial_margin.quantile
            others: list[var_margin.Part] = [*baskets, *jumps[place]]
            margins[:, position] = var_margin.margin(at_centre[place], table, weights, others, quantile)

    def _daily(self, time: float) -> np.ndarray:
        """Return the mask of the barriers that are watched about daily through the period after a time."""
        end = time + self._period + SAME_TIME
        looks = np.bincount(self._fixings.between(time, end + SAME_TIME), minlength=len(self._places))
        return (looks >= _DAILY * TRADING_DAYS * self._period) & (self._watched_until > end - 2 * SAME_TIME)

    def _own_changes(
        self, date: CloseOut, centre: np.ndarray, fixing: np.ndarray, jumping: np.ndarray
    ) -> tuple[np.ndarray, list[np.ndarray], np.ndarray, list[Underlyings]]:
        """Return the value changes (change, part, path) on each underlying's own points.

        They are those of the trades on one underlying, each group's `SHAPES`, and the `SHAPES` of the
        `jumping` trades on one underlying, which take no other points here. Last come the fits of each level
        of the vols, if other points need them. A detour changes only trades with a `fixing` in the period.
        """
        single, paths, levels = self._single, centre.shape[1], list[Underlyings]()
        changes = np.zeros((CHANGES, single.count, paths), np.float32)
        by_detour = changes[len(VOL_MOVES) :].reshape(len(DETOURED), len(SIDES), *changes.shape[1:])
        shapes = [np.zeros((len(VOL_MOVES[SHAPES]), each.count, paths), np.float32) for each in self._groups]
        alone, groups = single.rows & date.rows & ~jumping, [each.rows & date.rows for each in self._groups]
        jumps = self._jumps.single
        jump_shapes = np.zeros((len(VOL_MOVES[SHAPES]), jumps.count, paths), np.float32)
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
            changes[point] = single.netted(claims, centre, alone & ~jumping)
            if point >= SHAPES.start and jumps.count:
                jump_shapes[point - SHAPES.start] = jumps.netted(claims, centre, jumping)
            if point in DETOURED and (rows := alone & fixing).any():
                for side, change in zip(SIDES, by_detour[DETOURED.index(point)], strict=True):
                    detoured = date.claims(date.at(point, fitted, single.reads, side), rows)
                    change[:] = single.netted(detoured, claims, rows)
        return changes, shapes, jump_shapes, levels

    def _cross_changes(self, date: CloseOut) -> Iterator[tuple[str | None, Parts[str], np.ndarray]]:
        """Yield a currency, some parts, and what its rate adds to their changes in the spot: (part, path)."""
        for parts in (self._single, *self._groups) if self._rates else ():
            if not (rows := parts.rows & date.rows).any():
                continue
            moved = [date.at(point, date.centre_fits, parts.reads) for point in reversed(CROSSED)]
            shifts = [{}, *(date.rate_shift(currency, SIDES[1]) for currency in self._rates)]
            alone, *crossed = (
                parts.netted(date.claims(moved[0], rows, shift), date.claims(moved[1], rows, shift), rows)
                for shift in shifts
            )
            yield from ((key, parts, each - alone) for key, each in zip(self._rates, crossed, strict=True))

    def _joint_changes(
        self,
        date: CloseOut,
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
