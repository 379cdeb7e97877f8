"""Follows one contract along a block of paths: its state, its payments, its exercise and its value."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import starmap

import numpy as np

from simcal.errors import InputError
from simcal.kernels.simd import LANES, padded
from simcal.market.dates import DAYS_PER_YEAR
from simcal.pricing.analytic.strips import Markets, Strips
from simcal.pricing.regression.description import WIDTH
from simcal.pricing.regression.inner import Models
from simcal.pricing.regression.nested import curve_times, simulated_parts
from simcal.pricing.regression.padded_market import PaddedMarket
from simcal.pricing.regression.prepared import PreparedContract, RegressionDate, part_count
from simcal.pricing.regression.rate_slopes import RateLine, Slopes, basket_shares
from simcal.pricing.regression.screening import beyond_training, mark_impossible
from simcal.pricing.regression.value_function import Regression, continuation_value, is_exercised
from simcal.pricing.regression.vega import vega_horizon
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.market import MarketState
from simcal.state.pilot import by_path, rate_shifts
from simcal.state.snapshot import Factors, Snapshot
from simcal.trades.expressions import Expression
from simcal.trades.program import CASH, OPTION, VANILLA, Program
from simcal.trades.replication import VARIANCE

# Times the inner paths for a node that no regression covers, since its noise is not averaged away.
# examples/benchmarks/portfolio_nested.py checks the exposures.
_OWN_SIMULATION = 8
_NO_SPOTS = np.empty((0, 0, 0), np.float32)
Regressions = dict[RegressionDate, Regression]


def _has_curves_of(node: Snapshot, today: Snapshot) -> bool:
    """Tell whether a node's curves are those that day 0 implied."""
    discount, growth = node.discount, node.growth
    is_plain = type(discount) is Factors and type(growth) is Factors
    return is_plain and discount.times is today.discount.times and growth.times is today.growth.times


@dataclass(eq=False)
class ContractState:
    """One contract on one block of paths. Call `advance` on each date in turn, and then read its value."""

    _prepared: PreparedContract
    _paths: range
    _registers: np.ndarray
    """The program's registers, and then `Basket.rate_registers`."""
    _weights: np.ndarray
    """Of each of the program's outputs in a payment."""
    _owed: list[tuple[float, np.ndarray]]
    """Payments per unit that are fixed and not yet due."""
    _strips: Strips
    _position: int = 0
    _alive: int = -1
    """`Program.alive_register` at that position."""
    _shifted: bool = False
    """Whether the nodes' rates have ever differed from those that day 0 implied."""
    _earlier: PaddedMarket | None = None
    """The latest date that the trade would have in any book, or None for day 0."""

    def __post_init__(self) -> None:
        self.program: Program = self._prepared.program
        self._basket, self._trade = self._prepared.basket, self.program.trade
        self._names, self._is_quanto = self._basket.names, bool(self._basket.quantos.any())

    @classmethod
    def on_day_0(cls, prepared: PreparedContract, paths: range) -> ContractState:
        program, vanilla = prepared.program, prepared.program.vanilla
        registers = np.zeros(
            (program.registers + 1 + len(prepared.basket.assets), padded(len(paths), WIDTH)), "f4"
        )
        sizes = np.array([1.0, vanilla.quantity if vanilla else 0, vanilla.held if vanilla else 0, 0, 1])
        weights = sizes[program.kinds].astype("f4")
        state = cls(prepared, paths, registers, weights, [], Strips.on_day_0(program.strips))
        state._run(program.position_after(0.0), None)
        return state

    def branch(self) -> ContractState:
        """Return a copy that can be advanced without a trace here."""
        return replace(self, _registers=self._registers.copy(), _owed=list(self._owed))

    @property
    def is_settled(self) -> bool:
        """Whether every payment is known."""
        return self._position == len(self.program.times)

    @property
    def is_finished(self) -> bool:
        """Whether every payment has been made."""
        return self.is_settled and not self._owed

    def _run(self, stop: int, nodes: PaddedMarket | None) -> None:
        program, start = self.program, self._position
        if stop <= start:
            return
        first, last = program.fixings_between(start, stop)
        spots = nodes.fixings(self._names, program.fixing_times[first:last]) if nodes else _NO_SPOTS
        outputs, places = program.outputs_between(start, stop), dict[float, int]()
        rows = np.full(len(program.kinds), -1)
        for output in range(outputs.start, outputs.stop):
            if self._weights[output]:
                rows[output] = places.setdefault(float(program.pay_times[output]), len(places))
        amounts = np.zeros((len(places), self._registers.shape[1]), np.float32)
        program.run(start, stop, self._registers, spots, first, rows, self._weights, amounts)
        if places and not np.isfinite(amounts[:, : len(self._paths)]).all():
            raise InputError(
                f"trade {self._trade.id!r} needs one finite payment a path at time {min(places):g}"
            )
        self._owed += zip(places, amounts[:, : len(self._paths)], strict=True)
        self._move_to(stop)

    def _move_to(self, position: int) -> None:
        self._position, self._alive = position, self.program.alive_register(position)

    def advance(self, nodes: PaddedMarket) -> list[tuple[float, np.ndarray]]:
        """Move on to the date of `nodes`, and return the payments made since the previous one."""
        program, time = self.program, nodes.market.time
        stop = program.position_after(time)
        regression = program.decisions and self._prepared.regressions.get(RegressionDate(stop, time))
        is_own = bool(regression and regression.in_chain)
        for position in program.pauses_between(self._position, stop):
            self._run(position, nodes)
            if (node := program.node(position)).op == "decide":
                self._decide(position, nodes, is_own)
            elif node.op == "interest":
                (bond,) = nodes.market.currencies[None].log_bonds_at(*np.array(node.detail)[:2, None])
                self._registers[program.codes[position, 1], : len(self._paths)] = np.expm1(-bond)
                self._move_to(position + 1)
        self._run(stop, nodes)
        if self._strips:
            underlyings = nodes.market.underlyings
            self._strips = self._strips.advanced(time, lambda asset: underlyings[self._names[asset]])
        self._earlier = nodes if is_own else self._earlier
        if not self._owed:
            return []
        due = sorted((each for each in self._owed if each[0] <= time + SAME_TIME), key=lambda each: each[0])
        self._owed = [each for each in self._owed if each[0] > time + SAME_TIME]
        return [(when, np.multiply(amount, self._trade.quantity, dtype=float)) for when, amount in due]

    def _decide(self, position: int, nodes: PaddedMarket, is_own_date: bool) -> None:
        """Use a right on the paths where that pays."""
        program, registers = self.program, self._registers
        node, time = program.node(position), program.times[position]
        regression = self._prepared.regressions[RegressionDate(position, time, True)]
        spots = nodes.fixings(self._names, np.array([time]))[:, 0]
        if is_own_date and time >= nodes.market.time - SAME_TIME:
            self._set_rate_shifts(nodes)
            features = self._features(nodes)
        else:
            features = self._moved_models(self._earlier, spots, time).features(program.times[-1] - time)
            # The Hull-White states are known at this very time. Anything else is as on the earlier date.
            shifts = self._basket.bond_shifts(nodes.market, time, self._trade.end)
            if earlier := self._earlier and self._earlier.market:
                shifts += self._curve_shifts(earlier) - self._basket.bond_shifts(
                    earlier, earlier.time, self._trade.end
                )
            self._rate_registers[:] = self._basket.rate_registers(shifts, features)
            self._shifted |= bool(shifts.any())
        parts = regression.parts(spots, features[: len(spots)], registers)
        discount = self._basket.curves[0].discount.since(time)
        amount = program.read(node.args[0], registers) * discount(
            time + self._trade.payment_lag_days / DAYS_PER_YEAR
        )
        used = is_exercised(node.detail, amount, continuation_value(program, regression.signed(parts)))
        registers[program.codes[position, 1]] = used
        self._move_to(position + 1)

    def _moved_models(self, earlier: PaddedMarket | None, spots: np.ndarray, time: float) -> Models:
        """Return, between two dates, the earlier date's models, driven along a straight line to `spots`.

        The later date's models would let the holder see ahead, and the earlier ones as they are would miss
        that vols rise as spots fall.
        """
        prepared, count = self._prepared, spots.shape[1]
        if earlier is None:
            start, before = 0.0, np.array([prepared.today[name].spot for name in self._names], np.float32)
            states = [state[:1, :, 0] for _, state in prepared.models]
        else:
            start, before = earlier.market.time, earlier.spots(self._names)
            states = [
                by_path(earlier.models(name, self._trade.end).states[0]) for name in self._basket.assets
            ]
        rows = [state[np.arange(count) % len(state)] for state in states]
        models = Models.side_by_side([dynamics for dynamics, _ in prepared.models], rows, start)
        times, last = prepared.basket.step_times(start, np.array([time]))
        moves = np.log(prepared.basket.pure(spots, time) / prepared.basket.pure(before, start))
        moves -= prepared.basket.log_growth(start, times[-1:])[:, 0]
        slopes = moves * np.exp(-models.features(0.25)[: len(spots), 2])
        slopes /= np.float32(np.sqrt((time - start) * (len(times) - 1)))
        normals = np.zeros((len(rows), models.drivers, count // LANES, len(times) - 1, LANES), np.float32)
        normals[: len(spots), 0] = (3 * np.tanh(slopes / 3)).reshape(len(spots), -1, 1, LANES)
        models.advance(times, normals, last[:0])
        return models

    def value(self, nodes: PaddedMarket, parts: np.ndarray | None) -> np.ndarray:
        """Return quantity x (the payments that are fixed and not due + the strips + the value of `parts`)."""
        market = nodes.market.underlyings[self._names[0]]
        total = np.zeros(nodes.count)
        for time, amount in self._owed:
            total += market.discount(time) * amount
        if not self.is_settled:
            if parts is None:
                return np.zeros(nodes.count)
            total += self._on_surface(parts, nodes) if self.program.vanilla else parts[CASH]
            for _, value in self._strips.values(self._markets(nodes)) if self._strips else ():
                total += value
            if market.time >= self._trade.exercisable_from - SAME_TIME:
                total = np.maximum(total, self._exercised_now(nodes))
        return total * self._trade.quantity

    def _exercised_now(self, nodes: PaddedMarket) -> np.ndarray:
        """Return what exercise on this very date is worth, or 0 where the trade has ended."""
        market, trade = nodes.market.underlyings[self._names[0]], self._trade
        amounts = self.program.exercise_value(self._position, self._registers, nodes.spots(self._names))
        paid = market.time + (trade.pay_time - trade.end)
        return amounts[: nodes.count] * self._goes_on() * market.discount(paid)

    def _markets(self, nodes: PaddedMarket) -> Markets:
        return lambda asset: nodes.priced(self._names[asset], None if asset else self._prepared.quanto)

    def _on_surface(self, parts: np.ndarray, nodes: PaddedMarket) -> np.ndarray:
        """Return the value with the contract's option priced by the node's surface.

        The model says which share of the option will be paid, and the surface gives its `price`:

            CASH + (quantity x OPTION / VANILLA + held) x price

        For an option with exercise rights, the model says what those rights add:

            alive x (continuation value - quantity x VANILLA + quantity x price) + held x price
        """
        program = self.program
        assert program.vanilla
        strike, option, _, quantity, held = program.vanilla
        if option == VARIANCE:
            capped = self._strips.capped_squares(self._markets(nodes), strike, parts[OPTION], parts[VANILLA])
            return parts[CASH] + quantity * capped
        if type(strike) is Expression and program.register_of(strike, self._position) < 0:
            return continuation_value(program, parts)
        strikes = (
            program.read(strike, self._registers)[: len(self._paths)]
            if type(strike) is Expression
            else strike
        )
        market = nodes.priced(self._names[0], self._prepared.quanto)
        price = market.option(strikes, self._trade.end, option)
        if self._trade.payment_lag_days:
            price = price * market.discount(self._trade.pay_time) / market.discount(self._trade.end)
        if not quantity:
            return parts[CASH] + held * price
        if program.only_exercise and program.decisions:
            alive = self._goes_on()
            rights = continuation_value(program, parts) - quantity * parts[VANILLA]
            return alive * (rights + quantity * price) + held * price
        with np.errstate(all="ignore"):
            share = np.where(parts[OPTION] != 0, parts[OPTION] / parts[VANILLA], 0).clip(0, 1)
        return parts[CASH] + (quantity * share + held) * price

    def exists(self) -> np.ndarray | bool:
        """Return where the trade may still pay: it goes on, holds an option, or owes an amount."""
        holds_option = bool(self._strips or (self.program.vanilla and self.program.vanilla.held))
        exists = not self.is_settled and (holds_option or self._goes_on() != 0)
        for _, amount in self._owed:
            exists = exists | (amount != 0)
        return exists

    def _goes_on(self) -> np.ndarray | float:
        """Return 1 on the paths where the trade has not ended early, and otherwise 0."""
        return self._registers[self._alive, : len(self._paths)] if self._alive >= 0 else 1.0

    def parts(
        self,
        nodes: PaddedMarket,
        regressions: Regressions | None = None,
        *,
        wider: Regressions | None = None,
        line: RateLine | None = None,
        nested: np.ndarray | None = None,
    ) -> np.ndarray | None:
        """Return the value's parts (part, path), or None if it is settled or this date has no regression.

        They are read from the trade's own `regressions` unless others are given, or else along a rate `line`.
        The nodes in the mask `nested`, by default the `uncovered` ones and any with an impossible value, are
        read from the `wider` regressions if there are any, and are otherwise simulated.
        """
        program, prepared, count = self.program, self._prepared, nodes.count
        if self.is_settled:
            return None
        if not program.needs_model:
            return np.zeros((1, count))
        self._set_rate_shifts(nodes)
        regressions = prepared.regressions if regressions is None else regressions
        if not prepared.is_regressed:
            parts, paths = np.zeros((part_count(program), count)), prepared.pricing.inner_paths
            nested = self.uncovered(nodes, regressions) if nested is None else nested
        elif regression := regressions.get(self._regression_date(nodes)):
            features, paths = self._features(nodes), prepared.pricing.inner_paths * _OWN_SIMULATION
            parts = line.at(self._rate_shifts) if line else self._read(regression, nodes, features)
            regression.signed(parts[:1])
            if nested is None:
                nested = self._beyond(regression, features)
                mark_impossible(parts, regression.possible, nested)
            if regression.signs[CASH] and (limit := program.cash_limit(self._position)):
                # A fit overshoots where a payment is almost sure, and a margin would take that for a gain.
                most = limit[0] * nodes.market.underlyings[self._names[0]].discount(limit[1])
                np.clip(parts[CASH], -most, most, out=parts[CASH])
        else:
            return None
        (chosen,) = nested.nonzero()
        if len(chosen) and wider:
            parts[:, chosen] = np.asarray(self.parts(nodes, wider))[:, chosen]
            return parts
        nodes.market.counts["beyond_pilot" if program.decisions else "inner_simulation"] += len(chosen)
        if len(chosen) and not program.decisions:
            parts[:, chosen] = self.simulated(nodes, chosen, paths)[0]
        return parts

    def _regression_date(self, nodes: PaddedMarket) -> RegressionDate:
        return RegressionDate(self._position, nodes.market.time)

    def _features(self, nodes: PaddedMarket) -> np.ndarray:
        """Return `PaddedMarket.features` of the trade's own underlyings."""
        return self._all_features(nodes)[: len(self._names)]

    def _all_features(self, nodes: PaddedMarket) -> np.ndarray:
        return nodes.features(
            self._basket.assets, self._trade.end, self.program.times[-1] - nodes.market.time
        )

    def _read(self, regression: Regression, nodes: PaddedMarket, features: np.ndarray) -> np.ndarray:
        parts = regression.parts(nodes.spots(self._names), features, self._registers)
        if regression.alive >= 0:
            parts[:VANILLA] *= self._registers[regression.alive]
        return parts[:, : nodes.count]

    def rate_line(self, nodes: PaddedMarket, slopes: Slopes) -> tuple[RateLine, np.ndarray] | None:
        """Return how other curves move this date's parts, and the `uncovered` nodes."""
        if (place := self._regression_date(nodes)) not in slopes:
            return None
        self._set_rate_shifts(nodes)
        regression, features = self._prepared.regressions[place], self._features(nodes)
        parts, *by_rate = (self._read(each, nodes, features) for each in (regression, *slopes[place]))
        if len(by_rate) <= len(self._names):
            described = nodes.spots(self._names), features, self._registers
            by_rate[1:] = basket_shares(regression, *described)[..., : nodes.count] * by_rate[1]
        line = RateLine(self._rate_shifts.copy(), parts, np.array(by_rate))
        return line, self.uncovered(nodes, self._prepared.regressions)

    def uncovered(self, nodes: PaddedMarket, regressions: Regressions) -> np.ndarray:
        """Return a mask of the nodes where the trade goes on, and no regression is to be trusted."""
        if self.is_settled or not self.program.needs_model:
            return np.zeros(nodes.count, bool)
        if regression := regressions.get(self._regression_date(nodes)):
            return self._beyond(regression, self._features(nodes))
        return np.full(nodes.count, not self._prepared.is_regressed) & (self._goes_on() != 0)

    def _beyond(self, regression: Regression, features: np.ndarray) -> np.ndarray:
        rates = self._registers[self.program.registers :][: None if self._shifted else 0]
        limits = features, regression.limits, rates, regression.rate_limits
        return beyond_training(*limits, self._registers, self._alive, len(self._paths))

    def vega_horizon(self, nodes: PaddedMarket, timings: Regressions) -> np.ndarray | float:
        """Return the years to the expiry at which the vega counts: without a timing, the remaining life."""
        time, fixings = nodes.market.time, self.program.fixing_times
        if timing := timings.get(self._regression_date(nodes)):
            self._set_rate_shifts(nodes)
        elif self.program.needs_model or not self._strips:
            return self._trade.end - time
        sums = self._read(timing, nodes, self._features(nodes)) if timing else np.zeros((3, nodes.count))
        for fixing, vega in self._strips.vegas(self._markets(nodes)):
            sums[:2] += [vega, vega * (fixing - time) / 2]
        soonest = min(fixings[fixings > time + SAME_TIME], default=self._trade.end)
        return vega_horizon(sums, soonest - time, self._trade.end - time)

    @property
    def _rate_registers(self) -> np.ndarray:
        return self._registers[self.program.registers :, : len(self._paths)]

    @property
    def _rate_shifts(self) -> np.ndarray:
        return self._rate_registers[: 1 + len(self._names)]

    def _set_rate_shifts(self, nodes: PaddedMarket) -> None:
        shifts = self._curve_shifts(nodes.market)
        self._shifted |= self._is_quanto
        if self._shifted:
            shifts = np.broadcast_to(shifts, self._rate_shifts.shape)
            self._rate_registers[:] = self._basket.rate_registers(shifts, self._all_features(nodes))

    def _curve_shifts(self, market: MarketState, end: float | None = None) -> np.ndarray | float:
        """Return how far the nodes' mean rates (1 + underlying, path) up to `end` lie above day 0's.

        The end is the trade's unless it is given.
        """
        pairs = list(
            zip([market.underlyings[name] for name in self._names], self._basket.curves, strict=True)
        )
        if all(starmap(_has_curves_of, pairs)):
            return 0.0
        self._shifted, shifts = True, np.empty((1 + len(pairs), len(market.paths)))
        for asset, pair in reversed(list(enumerate(pairs))):
            shifts[0], shifts[1 + asset] = rate_shifts(*pair, self._trade.end if end is None else end)
        return shifts

    def simulated(self, nodes: PaddedMarket, chosen: np.ndarray, paths: int, rounds: int = 1) -> np.ndarray:
        """Return the parts (round, part, node) of some nodes, by nested Monte Carlo."""
        prepared, market = self._prepared, nodes.market
        models, curves = [nodes.models(name, self._trade.end) for name in self._basket.assets], None
        if self._shifted and np.ndim(self._curve_shifts(market)):
            ends = curve_times(self.program, market.time).tolist()
            shifts = (
                np.asarray(self._curve_shifts(market, end))[:, chosen] * (end - market.time) for end in ends
            )
            curves = np.stack(list(shifts), axis=1)
        return simulated_parts(
            self.program,
            prepared.basket,
            self._position,
            market.time,
            self._registers[: self.program.registers, chosen],
            nodes.spots(self._names)[:, chosen],
            curves,
            [each.dynamics[0] for each in models],
            [by_path(each.states[0])[chosen] for each in models],
            (market.paths.start + chosen).tolist(),
            paths,
            prepared.seed,
            rounds,
        )
