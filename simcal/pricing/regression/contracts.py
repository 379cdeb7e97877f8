"""The valuer of trades that need a model: it prepares their regressions, and follows them along paths."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from simcal.errors import InputError
from simcal.lazy import lazy
from simcal.pricing.regression.contract_state import Ledger, PaddedMarket
from simcal.pricing.regression.inner import Basket
from simcal.pricing.regression.prepared import MOST_STATE, PreparedContract, RegressionDate
from simcal.pricing.regression.rate_slopes import Slopes
from simcal.pricing.regression.sweep import FittedValues, fit_rate_slopes, fit_values, fit_vega
from simcal.pricing.regression.value_function import Regression
from simcal.pricing.regression.vega import VegaRegressions
from simcal.pricing.valuer import DateRole, Flow, MarketState
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.pilot import Pilot
from simcal.trades.portfolio import Pricing
from simcal.trades.program import Program
from simcal.trades.trades import Trade

_DAY0_ROUNDS, _MOST_DAY0_PATHS = 16, 2**22
_VALUE_NODES, _CHECK_NODES = 2048, 64  # day 0 gets the inner paths of this many nodes


@dataclass(frozen=True, eq=False)
class ContractValuer:
    """A `Valuer`. A trade's values depend on its own terms and dates, and not on the trades beside it."""

    prepared: list[PreparedContract]
    positions: np.ndarray
    day0: np.ndarray
    day0_error: np.ndarray

    @classmethod
    def prepare(
        cls,
        trades: Sequence[Trade],
        positions: Any,
        pilot: Pilot,
        today: MarketState,
        own_dates: np.ndarray,
        correlations: Any,
        pricing: Pricing,
        seed: int,
        every_date: bool = True,
    ) -> ContractValuer:
        """`own_dates` (trade, date) gives the `DateRole` of each valuation date.

        Without `every_date` a trade is worth 0 on other sets' close-out dates, which saves their regressions.
        `correlations` are those of the spots' drivers and of the second drivers, in the order of
        `today.underlyings`.
        """
        prepared = _unfitted(trades, today, correlations, pricing, seed)
        values = np.zeros((2, len(trades)))
        for i, each in enumerate(prepared):
            if not each.is_regressed:
                values[:, i] = _simulated_today(each, today, _VALUE_NODES)
        for i, fitted in enumerate(fit_values(prepared, pilot, _roles(own_dates, every_date))):
            if fitted:
                prepared[i] = prepared[i]._replace(regressions=fitted.regressions)
                values[:, i] = _induced_today(prepared[i], fitted, today)
        return cls(prepared, np.asarray(positions), *values)

    def moved(self, today: MarketState, correlations: Any) -> ContractValuer:
        """The same trades traced in another market. They start with these regressions and day-0 values."""
        first, trades = self.prepared[0], [each.program.trade for each in self.prepared]
        prepared = _unfitted(trades, today, correlations, first.pricing, first.seed)
        for new, old in zip(prepared, self.prepared, strict=True):
            new.regressions.update(old.regressions)
        return dataclasses.replace(self, prepared=prepared)

    @lazy
    def fixing_times(self) -> dict[str, np.ndarray]:
        """By underlying, the times at which the trades read its spot."""
        times = defaultdict[str, list[Any]](list)
        for each in self.prepared:
            for name in each.basket.names:
                times[name] += [
                    each.program.fixing_times,
                    [each.program.times[i] for i in each.program.decisions],
                ]
        return {name: np.unique(np.concatenate(parts)) for name, parts in times.items()}

    def block(self, paths: range) -> ContractBlock:
        return ContractBlock(self, paths)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """All that `prepare` found, in four flat arrays."""
        knots = [(i, *knot) for i, each in enumerate(self.prepared) for knot in each.regressions]
        items = [x for each in self.prepared for fit in each.regressions.values() for x in fit.arrays()]
        shapes = [(_KINDS.index(x.dtype), x.ndim, *(*x.shape, 0, 0, 0)[:3]) for x in items]
        return {
            "day0": np.array([self.day0, self.day0_error]),
            "knots": np.array(knots, float).reshape(-1, 4),
            "shapes": np.array(shapes, np.int32).reshape(-1, 5),
            "numbers": np.concatenate([np.empty(0), *(x.ravel() for x in items)], dtype=np.float32),
        }

    @classmethod
    def from_arrays(
        cls,
        arrays: Mapping[str, np.ndarray],
        trades: Sequence[Trade],
        positions: Any,
        today: MarketState,
        correlations: Any,
        pricing: Pricing,
        seed: int,
    ) -> ContractValuer:
        prepared, items, done = _unfitted(trades, today, correlations, pricing, seed), [], 0
        for kind, dimensions, *sizes in arrays["shapes"].tolist():
            size = math.prod(sizes[:dimensions])
            items.append(
                arrays["numbers"][done : done + size].astype(_KINDS[kind]).reshape(sizes[:dimensions])
            )
            done += size
        each = len(items) // max(len(arrays["knots"]), 1)
        for i, (trade, position, time, decides) in enumerate(arrays["knots"].tolist()):
            regression = Regression.from_arrays(items[i * each : (i + 1) * each])
            prepared[int(trade)].regressions[RegressionDate(int(position), time, bool(decides))] = regression
        return cls(prepared, np.asarray(positions), *arrays["day0"])

    def __getstate__(self) -> dict[str, Any]:
        """A graph of expressions is too deep to pickle, so programs are traced again."""
        return self.__dict__ | {"prepared": [(each.program.trade, *each[1:]) for each in self.prepared]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        prepared = [PreparedContract(Program(trade, rest[1]), *rest) for trade, *rest in state["prepared"]]
        self.__dict__.update(state, prepared=prepared)


_KINDS = [np.dtype(kind) for kind in (np.float32, np.float64, np.int64)]


def _unfitted(
    trades: Sequence[Trade], today: MarketState, correlations: Any, pricing: Pricing, seed: int
) -> list[PreparedContract]:
    """Each trade traced into its program, with no regressions yet."""
    markets = {
        name: SimpleNamespace(spot=each.spot[:1], discount=each.discount)
        for name, each in today.underlyings.items()
    }
    prepared = []
    for trade in trades:
        program = Program(trade, markets)
        basket = Basket.of(program.names, today.underlyings, correlations, pricing.inner_steps_per_year)
        if isinstance(trade.composite, tuple):
            basket = basket._replace(powers=trade.composite)
        own = {name: markets[name] for name in program.names}
        models = [today.underlyings[name].model(trade.end) for name in program.names]
        prepared.append(PreparedContract(program, basket, own, models, pricing, seed, {}))
        if program.decisions and not prepared[-1].is_regressed:
            raise InputError(
                f"trade {trade.id!r} has a right to end it, and so needs regressions: `pilot_paths` above 0, "
                f"and a state of at most {MOST_STATE} numbers"
            )
    return prepared


def _roles(own_dates: np.ndarray, every_date: bool) -> np.ndarray:
    return np.where((own_dates == DateRole.OTHER_SET) & every_date, DateRole.ADDED, own_dates)


def vega_regressions(
    trades: Sequence[Trade],
    pilot: Pilot,
    today: MarketState,
    own_dates: np.ndarray,
    correlations: Any,
    pricing: Pricing,
    seed: int,
    every_date: bool,
) -> list[VegaRegressions]:
    """From a pilot with `shifted` tracks. The other arguments are those of `ContractValuer.prepare`."""
    prepared = _unfitted(trades, today, correlations, pricing, seed)
    return fit_vega(prepared, pilot, _roles(own_dates, every_date))


def rate_regressions(
    trades: Sequence[Trade],
    pilot: Pilot,
    today: MarketState,
    own_dates: np.ndarray,
    correlations: Any,
    pricing: Pricing,
    seed: int,
    every_date: bool,
) -> list[Slopes]:
    """The arguments are those of `ContractValuer.prepare`."""
    prepared = _unfitted(trades, today, correlations, pricing, seed)
    return fit_rate_slopes(prepared, pilot, _roles(own_dates, every_date))


def _induced_today(
    prepared: PreparedContract, fitted: FittedValues, today: MarketState
) -> tuple[float, float]:
    """The value, and its error: the mean and the noise of the residuals along day 0's paths."""
    nodes = PaddedMarket(today)
    ledger, parts = Ledger(prepared, range(1)), fitted.day0[:, None]
    value = ledger.value(nodes, parts)[0]
    batches = fitted.residuals.reshape(len(parts), _DAY0_ROUNDS, -1).mean(axis=2).T
    errors = (
        np.array([ledger.value(nodes, parts + 0.01 * each[:, None])[0] - value for each in batches]) / 0.01
    )
    noise = errors.var(ddof=1) / len(errors)
    # Five times as many starts as these average the labels' noise away where day 0's paths go.
    return value, float(np.sqrt(max(errors.mean() ** 2 - noise, 0) + noise / 5))


def _simulated_today(prepared: PreparedContract, today: MarketState, size: int) -> tuple[float, float]:
    """The day-0 value and its standard error by plain Monte Carlo, on the inner paths of `size` nodes."""
    nodes = PaddedMarket(today)
    ledger = Ledger(prepared, range(1))
    if not prepared.program.needs_model:
        return ledger.value(nodes)[0], 0.0
    paths = min(size * prepared.pricing.inner_paths, _MOST_DAY0_PATHS) // _DAY0_ROUNDS
    rounds = ledger.simulated(nodes, np.zeros(1, int), paths, _DAY0_ROUNDS)
    spread = np.std([ledger.value(nodes, parts)[0] for parts in rounds], ddof=1)
    return ledger.value(nodes, rounds.mean(axis=0))[0], float(spread / np.sqrt(len(rounds)))


def simulated_day0(
    trades: Sequence[Trade], today: MarketState, correlations: Any, pricing: Pricing, seed: int
) -> np.ndarray:
    """Values and their standard errors (2, trade) by plain Monte Carlo. A trade with rights gets NaN."""
    regressed = dataclasses.replace(pricing, pilot_paths=pricing.pilot_paths or Pricing().pilot_paths)
    found = [
        (np.nan, np.nan) if each.program.decisions else _simulated_today(each, today, _CHECK_NODES)
        for each in _unfitted(trades, today, correlations, regressed, seed)
    ]
    return np.array(found).reshape(-1, 2).T


class ContractBlock:
    """A `ValuerBlock` with one ledger for each contract."""

    def __init__(self, valuer: ContractValuer, paths: range) -> None:
        self.rows, self._times = valuer.positions.tolist(), valuer.fixing_times
        self.ledgers = [Ledger(each, paths) for each in valuer.prepared]
        self._time = 0.0

    def step(self, market: MarketState, values: np.ndarray) -> list[Flow]:
        limits = np.array([self._time, market.time]) + SAME_TIME
        due = {
            name: times[slice(*times.searchsorted(limits, "right"))] for name, times in self._times.items()
        }
        nodes, flows = PaddedMarket(market, due), []
        for row, ledger in zip(self.rows, self.ledgers, strict=True):
            flows += [Flow(row, *payment) for payment in ledger.advance(nodes)]
            values[row] = ledger.value(nodes)
        self._time = market.time
        return flows

    def revalue(self, market: MarketState, values: np.ndarray) -> None:
        """Write the values of the latest step's date again, in a bumped market. Past fixings stay."""
        nodes = PaddedMarket(market)
        for row, ledger in zip(self.rows, self.ledgers, strict=True):
            values[row] = ledger.value(nodes)


class VegaBlock:
    """Stands in for a `ContractBlock` on its latest date, and values its trades by their vega regressions.

    The first market that it is given fills its rows of `horizons` and `uncovered` (trade, path). No node is
    simulated until `simulates` is set, and then those that were uncovered in that first market are.
    """

    def __init__(
        self,
        block: ContractBlock,
        regressions: Mapping[int, VegaRegressions],
        horizons: np.ndarray,
        uncovered: np.ndarray,
    ) -> None:
        self._ledgers = {row: copy.copy(each) for row, each in zip(block.rows, block.ledgers, strict=True)}
        for row, ledger in self._ledgers.items():
            ledger.use(regressions[row].values)
        self._regressions, self._horizons, self._uncovered = regressions, horizons, uncovered
        self.simulates, self._is_first = False, True

    def revalue(self, market: MarketState, values: np.ndarray) -> None:
        nodes = PaddedMarket(market)
        for row, ledger in self._ledgers.items():
            ledger.simulated_nodes = self._uncovered[row] & self.simulates
            values[row] = ledger.value(nodes)
            if self._is_first:
                self._horizons[row] = ledger.vega_horizon(nodes, self._regressions[row].timings)
                self._uncovered[row] = ledger.uncovered(nodes) & (not ledger.program.decisions)
        self._is_first = False


class RateBlock:
    """Stands in for a `ContractBlock` on its latest date, and values its trades on bumped curves.

    The first market that it is given must be the date's own, and gets no values.
    """

    def __init__(self, block: ContractBlock, slopes: Mapping[int, Slopes]) -> None:
        """`block` is a fork, since its ledgers are changed."""
        self._block, self._slopes, self._is_first = block, slopes, True

    def revalue(self, market: MarketState, values: np.ndarray) -> None:
        if not self._is_first:
            return self._block.revalue(market, values)
        nodes, self._is_first = PaddedMarket(market), False
        for row, ledger in zip(self._block.rows, self._block.ledgers, strict=True):
            ledger.follow_rates(nodes, self._slopes[row])
