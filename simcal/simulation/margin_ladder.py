"""Values netting sets one margin period after a date, on the rungs that `VarMargin` needs.

Each rung is a step of the run's own valuers, to a market with new fits. So time passes, options expire, and
fixings and rights inside the period count, and a trade that needs a model reads its close-out regression.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from simcal.market.grid import Grid
from simcal.pricing.snapshot import Factors, Snapshot
from simcal.pricing.valuer import MarketState
from simcal.risk import var_margin
from simcal.risk.var_margin import BENDS, DETOURED, DRAWS, SIDES, SPOT_DRAWS, VOL_MOVES, forward_variances
from simcal.scenarios.timeline import SAME_TIME
from simcal.simulation.forks import forked_for
from simcal.simulation.greeks import Changes, add_changes
from simcal.simulation.later import LaterUnderlying, SmileMoves, atm_and_smiles, later_market, standing

LOADS = len(VOL_MOVES) + len(DETOURED) * len(SIDES)
"""Of one underlying."""
_SPREAD_OUT = 0.5  # years after which the nodes differ enough to show how smiles follow the ATM vols
_MATURITIES = np.append(0, np.geomspace(0.25, 64, 17))  # the knots of a rate's move
Underlyings = Mapping[Grid, Mapping[str, Snapshot]]
"""By name, for each grid of fits."""


class Moves(NamedTuple):
    """Of one underlying over the margin period."""

    rungs: var_margin.Rungs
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
        moves[name] = Moves(
            var_margin.rungs(np.log(many[name].pure_spot) / deviation, half - whole / 2, *variances),
            SmileMoves.fit(grid, np.log(after / before), smiles[3] - smiles[2]),
        )
    return moves, {currency: var_margin.rate_weights(each.state) for currency, each in few.rates.items()}


class MarginLadder:
    """Of the netting sets in `names`, which gives the underlyings of each. They share the margin `period`."""

    def __init__(self, plan: Any, period: float, names: Mapping[int, Sequence[str]]) -> None:
        self._period, self._names, reads = period, names, plan.reads
        read = {name for each in names.values() for name in each}
        self._moves, self._rates = _drawn(plan, period, [name for name in plan.names if name in read])
        self._homes = np.full(len(reads), -1)
        """Each trade's place among these netting sets, or -1."""
        for home, position in enumerate(names):
            self._homes[plan.portfolio.members[position]] = home
        pairs = ((home, name) for home, own in enumerate(names.values()) for name in own)
        self._pairs = {pair: i for i, pair in enumerate(pairs)}
        """A place for each underlying of each netting set."""
        self._groups = []
        """Underlyings that share no trade and so move together, with each trade's place among `_pairs`."""
        for group in ([name for name in each if name in read] for each, _ in plan.bumps.groups):
            places = [
                max((self._pairs.get((home, name), -1) for name in own if name in group), default=-1)
                for home, own in zip(self._homes.tolist(), reads, strict=True)
            ]
            self._groups += [(group, np.array(places))] * bool(group)

    def add_margins(self, plan: Any, changes: Changes, values: np.ndarray, margins: np.ndarray) -> None:
        """Fill these sets' part of `margins` (received or posted, set, path), for trades worth `values`.

        A set that has ended, or for which this is no default date, is left alone.
        """
        time = changes.market.time
        groups = (each for each in plan.netting.groups if abs(each.times - time).min() <= SAME_TIME)
        due = self._names.keys() & {
            i for each in groups for i in each.sets[each.maturities > time + SAME_TIME]
        }
        if not (rows := {row for position in due for row in plan.portfolio.members[position].tolist()}):
            return
        date, paths = _CloseOut(plan, changes, self._period, rows, self._moves), values.shape[1]
        centre, sets = date.claims({}), len(self._names)
        at_centre = _netted(centre, values, self._homes, sets)
        by_spot, by_rate = (
            self._spot_loads(date, centre),
            np.empty((len(self._rates), len(SIDES), sets, paths)),
        )
        for (i, currency), (j, side) in itertools.product(enumerate(self._rates), enumerate(SIDES)):
            by_rate[i, j] = _netted(
                date.claims({}, date.rate_shift(currency, side)), centre, self._homes, sets
            )
        for home, (position, names) in enumerate(self._names.items()):
            if position not in due:
                continue
            loads = [*(by_spot[:, self._pairs[home, name]] for name in names), *by_rate[:, :, home]]
            weights = [*(self._moves[name].rungs.weights for name in names), *self._rates.values()]
            table = np.vstack([np.empty((0, paths)), *loads]), np.vstack([np.empty((0, DRAWS)), *weights])
            quantile = plan.portfolio.netting_sets[position].initial_margin.quantile
            margins[:, position] = var_margin.margin(at_centre[home], *table, quantile)

    def _spot_loads(self, date: _CloseOut, centre: np.ndarray) -> np.ndarray:
        """(load, pair, path), in the order of `Rungs.weights`."""
        loads, count = np.zeros((LOADS, len(self._pairs), centre.shape[1]), np.float32), len(self._pairs)
        by_detour = loads[len(VOL_MOVES) :].reshape(len(DETOURED), len(SIDES), *loads.shape[1:])
        for rung, fitted in date.rungs():
            for group, places in self._groups:
                claims = date.claims(date.at(rung, fitted, group)) if rung else centre
                loads[rung] += _netted(claims, centre, places, count)
                if rung in DETOURED and date.fixing.intersection(group):
                    for side, load in zip(SIDES, by_detour[DETOURED.index(rung)], strict=True):
                        load += _netted(
                            date.claims(date.at(rung, fitted, group, side)), claims, places, count
                        )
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
        self._plan, self._changes, self._rows, self._moves = plan, changes, rows, moves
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

    def rate_shift(self, currency: str | None, deviations: float) -> dict[Any, Factors]:
        """What multiplies the bonds when a Hull-White state moves by x: exp(-B x)."""
        model, times = self._plan.currencies[currency].model, np.array([self._now.time, self._time])
        before, after = model.state_variance(times)
        variance = max(after - before * np.exp(-2 * model.reversion * (times[1] - times[0])), 0.0)
        slopes = model.loading(_MATURITIES)[:, None] * np.sqrt(variance)
        shift = Factors(self._time + _MATURITIES, -slopes * deviations)
        return dict.fromkeys([currency, *[None] * (currency == self._plan.currencies.base)], shift)

    def claims(self, moved: Underlyings, shifts: Mapping[Any, Factors] | None = None) -> np.ndarray:
        """(trade, path): the values and the payments since the date, discounted to that date.

        What is not `moved` is at the centre.
        """
        values, flows, markets = np.zeros(self._changes.shape), [], dict[Grid, MarketState]()
        for grid, centre in self._centre.items():
            market = later_market(self._now, self._time, {**centre, **moved.get(grid, {})}, shifts or {})
            markets[grid] = self._plan.source.rates.shifted(market, shifts) if shifts else market
        for grid, _, block in self._blocks:
            flows += forked_for(block, self._rows).step(markets[grid], values)
        flows += self._changes.bookings.add(markets[grid], self._now.time, values)
        discount = self._now.currencies[None].discount
        values *= discount(self._time)
        for row, time, amount in flows:
            values[row] += discount(time) * amount
        return values
