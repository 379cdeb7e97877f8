"""Values netting sets one margin period after a date, on the rungs that `VarMargin` needs.

Each rung is a step of the run's own valuers, to a market with new fits. So time passes, options expire, and
fixings and rights inside the period count, and a trade that needs a model reads its close-out regression.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from simcal.market.grid import Grid
from simcal.pricing.valuer import MarketState
from simcal.risk.greeks import Changes, add_changes
from simcal.risk.margin import var_margin
from simcal.risk.margin.joint_points import JointRungs, bounded, joint_weights, rung_count
from simcal.risk.margin.var_margin import (
    BENDS,
    DETOURED,
    DRAWS,
    SHAPES,
    SIDES,
    SPOT_DRAWS,
    VOL_MOVES,
    forward_variances,
)
from simcal.scenarios.timeline import SAME_TIME
from simcal.simulation.forks import forked_for
from simcal.state.later import LaterUnderlying, SmileMoves, atm_and_smiles, later_market, standing
from simcal.state.snapshot import Factors, Snapshot
from simcal.trades.netting import VarMargin

LOADS = len(VOL_MOVES) + len(DETOURED) * len(SIDES)
"""Of one underlying."""
_SPREAD_OUT = 0.5  # years after which the nodes differ enough to show how smiles follow the ATM vols
_MATURITIES = np.append(0, np.geomspace(0.25, 64, 17))  # the knots of a rate's move
Underlyings = Mapping[Grid, Mapping[str, Snapshot]]
"""By name, for each grid of fits."""
Basket = tuple[str, ...]


class Moves(NamedTuple):
    """Of one underlying over the margin period."""

    rungs: var_margin.Rungs
    joint: JointRungs
    smiles: SmileMoves


def _drawn(plan: Any, period: float, names: list[str]) -> tuple[dict[str, Moves], dict[Any, np.ndarray]]:
    """The underlyings' moves, and the weights of each stochastic rate."""
    scenario, grid, today = plan.scenario_to(period), plan.calibration.long_grid, plan.today()
    later, asked = _SPREAD_OUT + period * np.array([1, 2]), names or plan.names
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
        rungs = var_margin.rungs(np.log(many[name].pure_spot) / deviation, half - whole / 2, *variances)
        follow = SmileMoves.fit(grid, np.log(after / before), smiles[3] - smiles[2])
        moves[name] = Moves(rungs, JointRungs.of(rungs), follow)
    return moves, {currency: var_margin.rate_weights(each.state) for currency, each in few.rates.items()}


def _basket(plan: Any, row: int) -> Basket:
    """The underlyings that a trade reads: its own, and the FX rates between its currencies and the base."""
    currencies, own = plan.currencies, plan.underlyings[row]
    paid = plan.denominations.trades[row] or currencies.base
    others = getattr(plan.portfolio.trades[row], "foreign", None) or paid, *map(currencies.of.get, own)
    routes = currencies.route(paid, currencies.base), *(currencies.route(each, paid) for each in others)
    return tuple(sorted({*own}.union(*routes)))


def joint_bytes(plan: Any) -> int:
    """What the loads on the joint rungs take for one path, at most."""
    sets = (
        plan.portfolio.members[i]
        for i, terms, _ in plan.margins.sets
        if isinstance(terms.initial_margin, VarMargin)
    )
    sizes = [len(each) for rows in sets for each in {_basket(plan, row) for row in rows} if len(each) > 1]
    return 8 * rung_count(max(sizes, default=0)) * len(sizes)


class _Parts:
    """Some trades' changes add up in *parts*: one for each netting set and underlying, or basket.

    By row, `keys` have the place of the trade's netting set, and that underlying or basket.
    """

    def __init__(self, keys: Mapping[int, tuple[int, Any]], trades: int) -> None:
        parts = {key: i for i, key in enumerate(dict.fromkeys(keys.values()))}
        self.count, self.rows, self._places = len(parts), set(keys), np.full(trades, -1)
        self._places[list(keys)] = [parts[key] for key in keys.values()]
        self.reads = sorted({read for _, read in parts})
        self.of_home = defaultdict[int, list[tuple[Any, int]]](list)
        """What each of a netting set's parts reads, and its place."""
        for (home, read), part in sorted(parts.items()):
            self.of_home[home].append((read, part))

    def netted(self, after: np.ndarray, before: np.ndarray, rows: set[int] | None = None) -> np.ndarray:
        """(part, path): the change of the trades in `rows`, or else of all."""
        places = self._places
        if rows is not None:
            places = np.where(np.isin(np.arange(len(places)), list(rows)), places, -1)
        return _netted(after, before, places, self.count)


class MarginLadder:
    """Of the netting sets at `positions`, which share the margin `period`."""

    def __init__(self, plan: Any, period: float, positions: Sequence[int]) -> None:
        self._period, self._positions, trades = period, positions, len(plan.underlyings)
        self._homes = np.full(trades, -1)
        """Each trade's place among these netting sets, or -1."""
        for home, position in enumerate(positions):
            self._homes[plan.portfolio.members[position]] = home
        keys = {row: (home, _basket(plan, row)) for row, home in enumerate(self._homes.tolist()) if home >= 0}
        read = {name for _, basket in keys.values() for name in basket}
        self._moves, self._rates = _drawn(plan, period, [name for name in plan.names if name in read])
        single = {row: (home, own[0]) for row, (home, own) in keys.items() if len(own) == 1}
        joint = {row: (home, own) for row, (home, own) in keys.items() if len(own) > 1}
        self._single, self._joint = _Parts(single, trades), _Parts(joint, trades)
        self._weights = {
            basket: joint_weights([self._moves[name].rungs for name in basket])
            for basket in self._joint.reads
        }
        self._baskets = {row: basket for row, (_, basket) in joint.items()}
        groups = (
            {row: (home, name) for row, (home, own) in joint.items() for name in own if name in group}
            for group, _ in plan.bumps.groups
        )
        self._groups = [_Parts(each, trades) for each in groups if each]
        """For the twists and bends in baskets: underlyings that share no trade move together."""

    def add_margins(self, plan: Any, changes: Changes, values: np.ndarray, margins: np.ndarray) -> None:
        """Fill these sets' part of `margins` (received or posted, set, path), for trades worth `values`.

        A set that has ended, or for which this is no default date, is left alone.
        """
        time = changes.market.time
        groups = (each for each in plan.netting.groups if abs(each.times - time).min() <= SAME_TIME)
        due = set(self._positions) & {
            i for each in groups for i in each.sets[each.maturities > time + SAME_TIME]
        }
        if not (rows := {row for position in due for row in plan.portfolio.members[position].tolist()}):
            return
        date, paths = _CloseOut(plan, changes, self._period, rows, self._moves), values.shape[1]
        centre, sets = date.claims({}), len(self._positions)
        at_centre = _netted(centre, values, self._homes, sets)
        single, shapes, levels = self._own_loads(date, centre)
        joint = self._joint_loads(date, centre, levels)
        by_rate = np.empty((len(self._rates), len(SIDES), sets, paths))
        for (i, currency), (j, side) in itertools.product(enumerate(self._rates), enumerate(SIDES)):
            by_rate[i, j] = _netted(
                date.claims({}, shifts=date.rate_shift(currency, side)), centre, self._homes, sets
            )
        for home, position in enumerate(self._positions):
            if position not in due:
                continue
            alone = {name: single[:, i] for name, i in self._single.of_home[home]}
            shaped = {
                name: loads[:, i]
                for group, loads in zip(self._groups, shapes, strict=True)
                for name, i in group.of_home[home]
            }
            terms = [
                (loads[name], moves.rungs.weights[rungs])
                for loads, rungs in ((alone, slice(None)), (shaped, SHAPES))
                for name, moves in self._moves.items()
                if name in loads
            ]
            terms += zip(by_rate[:, :, home], self._rates.values(), strict=True)
            nothing = np.empty((0, paths)), np.empty((0, DRAWS))
            table, weights = map(np.vstack, zip(nothing, *terms, strict=True))
            baskets = [
                bounded(joint[:, : rung_count(len(basket)), i], self._weights[basket])
                for basket, i in self._joint.of_home[home]
            ]
            quantile = plan.portfolio.netting_sets[position].initial_margin.quantile
            margins[:, position] = var_margin.margin(at_centre[home], table, weights, baskets, quantile)

    def _own_loads(
        self, date: _CloseOut, centre: np.ndarray
    ) -> tuple[np.ndarray, list[np.ndarray], list[Underlyings]]:
        """On each underlying's own rungs. Loads are (load, part, path), in the order of `Rungs.weights`.

        They are those of the trades on one underlying, and each group's `SHAPES`. Last come the fits of each
        level of the vols, if baskets need them.
        """
        single, paths, levels = self._single, centre.shape[1], list[Underlyings]()
        loads = np.zeros((LOADS, single.count, paths), np.float32)
        by_detour = loads[len(VOL_MOVES) :].reshape(len(DETOURED), len(SIDES), *loads.shape[1:])
        shapes = [np.zeros((len(VOL_MOVES[SHAPES]), each.count, paths), np.float32) for each in self._groups]
        for rung, fitted in date.rungs():
            if rung >= SHAPES.start:
                for group, own in zip(self._groups, shapes, strict=True):
                    claims = date.claims(date.at(rung, fitted, group.reads), group.rows)
                    own[rung - SHAPES.start] = group.netted(claims, centre)
            elif self._groups and VOL_MOVES[rung] == len(levels):
                levels.append(fitted)
            if not single.rows:
                continue
            claims = date.claims(date.at(rung, fitted, single.reads), single.rows) if rung else centre
            loads[rung] = single.netted(claims, centre)
            if rung in DETOURED and date.fixing.intersection(single.reads):
                for side, load in zip(SIDES, by_detour[DETOURED.index(rung)], strict=True):
                    detoured = date.claims(date.at(rung, fitted, single.reads, side), single.rows)
                    load[:] = single.netted(detoured, claims)
        return loads, shapes, levels

    def _joint_loads(self, date: _CloseOut, centre: np.ndarray, levels: list[Underlyings]) -> np.ndarray:
        """(kind, rung, part, path). The second kind, if there are fixings, is what the detours add."""
        baskets = {row: own for row, own in self._baskets.items() if row in date.rows}
        counts = {row: rung_count(len(own)) for row, own in baskets.items()}
        fixing = {row for row, own in baskets.items() if date.fixing.intersection(own)}
        shape = 1 + bool(fixing), max(counts.values(), default=0), self._joint.count, centre.shape[1]
        loads = np.zeros(shape, np.float32)
        for rung in range(shape[1]):
            rows, before = {row for row, count in counts.items() if rung < count}, centre
            for kind, valued in enumerate(filter(None, (rows, rows & fixing))):
                names = {name for row in valued for name in baskets[row]}
                claims = date.claims(date.jointly_at(rung, levels, names, bool(kind)), valued)
                loads[kind, rung], before = self._joint.netted(claims, before, valued), claims
        return loads


def _netted(after: np.ndarray, before: np.ndarray, places: np.ndarray, count: int) -> np.ndarray:
    totals = np.zeros((count, 1, after.shape[1]))
    add_changes(totals, places, np.ones((len(places), 1)), after, before)
    return totals[:, 0]


class _CloseOut:
    """The close-out date of the date of `changes`, for the trades in `rows`."""

    def __init__(
        self, plan: Any, changes: Changes, period: float, rows: set[int], moves: Mapping[str, Moves]
    ) -> None:
        self._plan, self._changes, self.rows, self._moves = plan, changes, rows, moves
        self._now, dates = changes.market, plan.netting.dates
        self._time = float(dates[dates.searchsorted(self._now.time + period - SAME_TIME)])
        self._blocks = [each for each in changes.blocks if not rows.isdisjoint(each.rows.tolist())]
        self._underlyings = {
            name: LaterUnderlying(self._now.underlyings[name], self._time, moves[name].smiles)
            for name in moves
        }
        self._centre_fits = self._fitted(0)
        moved = self.at(0, self._centre_fits, list(moves))
        self._centre = {grid: {**each, **moved[grid]} for grid, each in self._centre_fits.items()}
        self.fixing = {
            name
            for name, times in plan.source.fixing_times.items()
            if ((times > self._now.time + SAME_TIME) & (times < self._time - SAME_TIME)).any()
        }
        """The underlyings with a fixing inside the period. A detour changes nothing for the others."""

    def _fitted(self, move: int) -> Underlyings:
        moved = {name: standing(each, self._time) for name, each in self._now.underlyings.items()} | {
            name: each.with_vols(self._moves[name].rungs.vols[move], BENDS[move])
            for name, each in self._underlyings.items()
        }
        models = self._changes.models.following(later_market(self._now, self._time, moved, {}))
        return {grid: models.market(grid).underlyings for grid in {each.grid for each in self._blocks}}

    def rungs(self) -> Iterator[tuple[int, Underlyings]]:
        """Each rung, with the snapshots that have its vols and their fits."""
        for move in range(len(BENDS)):
            fitted = self._fitted(move) if move else self._centre_fits
            yield from ((rung, fitted) for rung in np.flatnonzero(move == VOL_MOVES).tolist())

    def at(self, rung: int, fitted: Underlyings, names: list[str], side: float = 0.0) -> Underlyings:
        """Some of the snapshots `fitted` at a rung's spots, with a detour of `side` standard deviations."""

        def moved(name: str, snapshot: Snapshot) -> Snapshot:
            own = self._moves[name].rungs
            detour = side and side * own.detours[rung]
            return self._underlyings[name].with_spot(snapshot, own.spots[rung], own.spot_variance, detour)

        return {grid: {name: moved(name, each[name]) for name in names} for grid, each in fitted.items()}

    def jointly_at(
        self, rung: int, levels: list[Underlyings], names: set[str], detoured: bool
    ) -> Underlyings:
        """Some snapshots on a joint rung, from those that are fitted on each of the vols' `levels`."""

        def moved(name: str, grid: Grid) -> Snapshot:
            spot, level, detour = (each[rung] for each in self._moves[name].joint)
            variance = self._moves[name].rungs.spot_variance
            return self._underlyings[name].with_spot(
                levels[level][grid][name], spot, variance, detour * detoured
            )

        return {grid: {name: moved(name, grid) for name in names} for grid in self._centre}

    def rate_shift(self, currency: str | None, deviations: float) -> dict[Any, Factors]:
        """What multiplies the bonds when a Hull-White state moves by x: exp(-B x)."""
        model, times = self._plan.currencies[currency].model, np.array([self._now.time, self._time])
        before, after = model.state_variance(times)
        variance = max(after - before * np.exp(-2 * model.reversion * (times[1] - times[0])), 0.0)
        slopes = model.loading(_MATURITIES)[:, None] * np.sqrt(variance)
        shift = Factors(self._time + _MATURITIES, -slopes * deviations)
        return dict.fromkeys([currency, *[None] * (currency == self._plan.currencies.base)], shift)

    def claims(
        self, moved: Underlyings, rows: set[int] | None = None, shifts: Mapping[Any, Factors] | None = None
    ) -> np.ndarray:
        """(trade, path): the values and the payments since the date, discounted to that date.

        What is not `moved` is at the centre. If `rows` are given, no others need be valued.
        """
        rows = self.rows if rows is None else rows & self.rows
        values, flows, markets = np.zeros(self._changes.shape), [], dict[Grid, MarketState]()
        for grid, centre in self._centre.items():
            market = later_market(self._now, self._time, {**centre, **moved.get(grid, {})}, shifts or {})
            markets[grid] = self._plan.source.rates.shifted(market, shifts) if shifts else market
        for grid, own, block in self._blocks:
            if not rows.isdisjoint(own.tolist()):
                flows += forked_for(block, rows, self._plan.wide_regressions).step(markets[grid], values)
        flows += self._changes.bookings.add(markets[grid], self._now.time, values)
        discount = self._now.currencies[None].discount
        values *= discount(self._time)
        for row, time, amount in flows:
            values[row] += discount(time) * amount
        return values
