"""The valuer of trades that need a model: it prepares their regressions, and follows them along paths."""

from __future__ import annotations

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
from simcal.pricing.quanto import Quanto
from simcal.pricing.regression.basket import Basket
from simcal.pricing.regression.contract_state import ContractState
from simcal.pricing.regression.padded_market import PaddedMarket
from simcal.pricing.regression.prepared import MOST_STATE, PreparedContract, RegressionDate
from simcal.pricing.regression.rate_slopes import RateLine
from simcal.pricing.regression.sweep import FittedValues, fit_values
from simcal.pricing.regression.value_function import Regression
from simcal.pricing.valuer import Flow, MoveRegressions, Revaluation, Sheet, ValuerBlock
from simcal.state.market import MarketState
from simcal.state.pilot import Pilot
from simcal.trades.portfolio import Pricing
from simcal.trades.program import Program
from simcal.trades.replication import Replicable
from simcal.trades.trades import Trade

# examples/benchmarks/portfolio_nested.py checks day 0's values and errors.
# Independent rounds whose spread gives the error, and a limit on the inner paths of all of them.
_DAY0_ROUNDS, _MOST_DAY0_PATHS = 16, 2**22
_VALUE_NODES, _CHECK_NODES = 2048, 64  # day 0 gets the inner paths of this many nodes


@dataclass(frozen=True, eq=False)
class ContractValuer:
    """This values contracts by regression. A trade's values do not depend on the trades beside it."""

    prepared: list[PreparedContract]
    positions: np.ndarray
    day0: np.ndarray
    day0_error: np.ndarray

    day0_outside = None

    @classmethod
    def fit(
        cls,
        contracts: Sequence[PreparedContract],
        positions: np.ndarray,
        pilot: Pilot,
        roles: np.ndarray,
        today: MarketState,
    ) -> ContractValuer:
        """Fit the regressions of `traced` contracts. `roles` (trade, date) are the dates' `DateRole`s."""
        prepared, values = list(contracts), np.zeros((2, len(contracts)))
        for i, fitted in enumerate(fit_values(contracts, pilot, roles)):
            if fitted:
                prepared[i] = prepared[i]._replace(regressions=fitted.regressions)
                values[:, i] = _induced_today(prepared[i], fitted, today)
            else:
                values[:, i] = _simulated_today(prepared[i], today, _VALUE_NODES)
        return cls(prepared, positions, *values)

    def with_regressions(self, regressions: Sequence[dict[RegressionDate, Regression]]) -> ContractValuer:
        pairs = zip(self.prepared, regressions, strict=True)
        return dataclasses.replace(self, prepared=[each._replace(regressions=own) for each, own in pairs])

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
        states = [ContractState.on_day_0(each, paths) for each in self.prepared]
        return ContractBlock(
            dict(zip(self.positions.tolist(), states, strict=True)), self.fixing_times, 0.0, {}
        )

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return all that `fit` found, in a few flat arrays. What neighbouring dates share is kept once."""
        places = [(i, *place) for i, each in enumerate(self.prepared) for place in each.regressions]
        items = [x for each in self.prepared for fit in each.regressions.values() for x in fit.arrays()]
        keys = [id(x) if x.ndim else (x.dtype, x.item()) for x in items]
        distinct = dict(zip(keys, items, strict=True))
        numbers = {key: number for number, key in enumerate(distinct)}
        shapes = [(_KINDS.index(x.dtype), x.ndim, *(*x.shape, 0, 0, 0)[:3]) for x in distinct.values()]
        return {
            "day0": np.array([self.day0, self.day0_error]),
            "places": np.array(places, float).reshape(-1, 4),
            "fields": np.array([numbers[key] for key in keys], np.int32),
            "shapes": np.array(shapes, np.int32).reshape(-1, 5),
            "numbers": np.concatenate(
                [np.empty(0), *(x.ravel() for x in distinct.values())], dtype=np.float32
            ),
        }

    @classmethod
    def from_arrays(
        cls, arrays: Mapping[str, np.ndarray], prepared: list[PreparedContract], positions: np.ndarray
    ) -> ContractValuer:
        """Give `traced` contracts the regressions of `to_arrays`."""
        # A read-only array would make the kernels compile again.
        items, done, numbers = [], 0, np.require(arrays["numbers"], np.float32, ["C", "W"])
        for kind, dimensions, *sizes in arrays["shapes"].tolist():
            size = math.prod(sizes[:dimensions])
            found = numbers[done : done + size].reshape(sizes[:dimensions]).astype(_KINDS[kind], copy=False)
            items.append(found if dimensions else found.item())
            done += size
        places = arrays["places"].tolist()
        for (trade, position, time, decides), fields in zip(
            places, arrays["fields"].reshape(len(places), -1).tolist() if places else (), strict=True
        ):
            regression = Regression.from_fields([items[number] for number in fields])
            prepared[int(trade)].regressions[RegressionDate(int(position), time, bool(decides))] = regression
        return cls(prepared, positions, *arrays["day0"])


_KINDS = [np.dtype(kind) for kind in (np.float32, np.float64, np.int64)]


def traced(
    trades: Sequence[Trade],
    today: MarketState,
    basket: Basket,
    quanto: Quanto | None,
    pricing: Pricing,
    seed: int,
) -> list[PreparedContract]:
    """Trace each trade on one `basket` into its program, with no regressions yet."""
    markets = {
        name: SimpleNamespace(spot=each.spot[:1], discount=each.discount)
        for name, each in today.underlyings.items()
    }
    plain = [name for name in basket.names if not today.underlyings[name].dividends]
    prepared = []
    for trade in trades:
        # Only the first underlying has smiles in the currency that the trade pays in.
        has_smiles = not (trade.composite or basket.quantos[1:].any())
        program = Program(trade, markets, Replicable(not basket.rates, plain) if has_smiles else None)
        own = {name: markets[name] for name in program.names}
        models = [today.underlyings[name].model(trade.end) for name in basket.assets]
        prepared.append(PreparedContract(program, basket, quanto, own, models, pricing, seed, {}))
        if program.decisions and not prepared[-1].is_regressed:
            raise InputError(
                f"trade {trade.id!r} has a right to end it, and so needs regressions: `pilot_paths` above 0, "
                f"and a state of at most {MOST_STATE} numbers"
            )
    return prepared


def _induced_today(
    prepared: PreparedContract, fitted: FittedValues, today: MarketState
) -> tuple[float, float]:
    """Return the value, and its error: the mean and the noise of the residuals along day 0's paths."""
    nodes = PaddedMarket(today)
    state, parts = ContractState.on_day_0(prepared, range(1)), fitted.day0[:, None]
    value = state.value(nodes, parts)[0]
    batches = fitted.residuals.reshape(len(parts), _DAY0_ROUNDS, -1).mean(axis=2).T
    errors = (
        np.array([state.value(nodes, parts + 0.01 * each[:, None])[0] - value for each in batches]) / 0.01
    )
    noise = errors.var(ddof=1) / len(errors)
    # Five times as many starts as these average the labels' noise away where day 0's paths go.
    return value, float(np.sqrt(max(errors.mean() ** 2 - noise, 0) + noise / 5))


def _simulated_today(prepared: PreparedContract, today: MarketState, size: int) -> tuple[float, float]:
    """Return the day-0 value and its error by plain Monte Carlo, on the inner paths of `size` nodes."""
    nodes = PaddedMarket(today)
    state = ContractState.on_day_0(prepared, range(1))
    if not prepared.program.needs_model:
        return state.value(nodes, state.parts(nodes))[0], 0.0
    paths = min(size * prepared.pricing.inner_paths, _MOST_DAY0_PATHS) // _DAY0_ROUNDS
    rounds = state.simulated(nodes, np.zeros(1, int), paths, _DAY0_ROUNDS)
    spread = np.std([state.value(nodes, parts)[0] for parts in rounds], ddof=1)
    return state.value(nodes, rounds.mean(axis=0))[0], float(spread / np.sqrt(len(rounds)))


def simulated_day0(contracts: Sequence[PreparedContract], today: MarketState) -> np.ndarray:
    """Return values and their errors (2, trade) by plain Monte Carlo. A trade with rights gets NaN."""
    found = [
        (np.nan, np.nan) if each.program.decisions else _simulated_today(each, today, _CHECK_NODES)
        for each in contracts
    ]
    return np.array(found).reshape(-1, 2).T


class ContractBlock(ValuerBlock):
    """Contracts on a block of paths after the date `time`, with a state for each row.

    `wider` are regressions to try on the nodes that a trade's own do not cover, before nested Monte Carlo.
    The rows in `always_wide` read them on all nodes.
    """

    def __init__(
        self,
        states: dict[int, ContractState],
        fixing_times: Mapping[str, np.ndarray],
        time: float,
        wider: Mapping[int, dict[RegressionDate, Regression]],
        always_wide: frozenset[int] = frozenset(),
    ) -> None:
        self._states, self._fixing_times, self._time, self._wider = states, fixing_times, time, wider
        self._always_wide = always_wide
        self._rate_lines: dict[int, tuple[RateLine, np.ndarray] | None] = {}

    def _chosen(self, chosen: np.ndarray) -> list[tuple[int, ContractState]]:
        return [each for each in self._states.items() if chosen[each[0]]]

    def branch(self, chosen: np.ndarray, regressions: MoveRegressions) -> ContractBlock:
        states = {row: state.branch() for row, state in self._chosen(chosen)}
        return ContractBlock(
            states, self._fixing_times, self._time, regressions.wide, regressions.always_wide
        )

    def step(self, market: MarketState, sheet: Sheet) -> list[Flow]:
        nodes, flows = PaddedMarket(market, self._fixing_times, self._time), []
        for row, state in self._states.items():
            if state.is_finished:
                sheet.alive[row] = False
                continue
            flows += [Flow(row, *payment) for payment in state.advance(nodes)]
            if sheet.chosen[row]:
                wider, is_wide = self._wider.get(row), row in self._always_wide
                parts = state.parts(nodes, wider or None) if is_wide else state.parts(nodes, wider=wider)
                sheet.values[row] = state.value(nodes, parts)
                sheet.alive[row] = state.exists()
        self._time, self._rate_lines = market.time, {}
        return flows

    def revalue(self, market: MarketState, sheet: Sheet, request: Revaluation) -> None:
        """Read the regressions that suit the move: the slopes for rates, and the vega's for vols."""
        nodes, origin, move = PaddedMarket(market), PaddedMarket(request.origin), request.move
        for row, state in self._chosen(request.chosen):
            nested = None if request.nested is None else request.nested[row]
            if move.rates:
                if row not in self._rate_lines:
                    self._rate_lines[row] = state.rate_line(origin, request.regressions.rates[row])
                line, state = self._rate_lines[row], state.branch()  # the curves leave their mark on a state
                parts = state.parts(nodes, line=line[0], nested=line[1]) if line else state.parts(nodes)
            else:
                regressions = request.regressions.vega[row].values if move.vols else None
                parts = state.parts(nodes, regressions, nested=nested)
            sheet.values[row], sheet.alive[row] = state.value(nodes, parts), state.exists()

    def write_vega_horizons(
        self, market: MarketState, request: Revaluation, horizons: np.ndarray, uncovered: np.ndarray
    ) -> None:
        nodes = PaddedMarket(market)
        for row, state in self._chosen(request.chosen):
            regressions = request.regressions.vega[row]
            horizons[row] = state.vega_horizon(nodes, regressions.timings)
            uncovered[row] = state.uncovered(nodes, regressions.values) & (not state.program.decisions)
