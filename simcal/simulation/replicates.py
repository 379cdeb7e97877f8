"""Measures what the regressions' own noise adds to the error of any mean over paths.

All paths read the same regressions, so the spread between scrambles does not show that noise. The first paths
are therefore run once more under a `replicated` plan, in which each scramble reads a bootstrap replicate of
its own. How far the scrambles' means then move is the noise. The figures themselves never see a replicate.
"""

from __future__ import annotations

import collections
import math
from dataclasses import dataclass, replace

import numpy as np

from simcal.kernels.simd import LANES
from simcal.pricing.conversion import Converted
from simcal.pricing.regression.batches import Arrays, fit_value_regressions
from simcal.pricing.regression.bootstrap import Replicates
from simcal.pricing.regression.contract_state import ContractState
from simcal.pricing.regression.contracts import ContractValuer
from simcal.pricing.regression.padded_market import PaddedMarket
from simcal.pricing.regression.prepared import PreparedContract, RegressionDate
from simcal.pricing.setup import Setup
from simcal.pricing.valuer import Flow, MoveRegressions, Revaluation, Sheet, ValuerBlock
from simcal.pricing.valuers import converted_contracts
from simcal.risk.measure import Measure
from simcal.risk.sums import moments, shared_variance
from simcal.simulation.block import Block
from simcal.simulation.executor import Executor
from simcal.simulation.plan import Plan
from simcal.state.market import MarketState

# examples/benchmarks/portfolio_errors.py checks the errors against the spread over seeds.
_PATHS = 64 * LANES  # that are run again; with fewer, their own noise would hide the regressions'
_TAIL_PATHS = 16 * LANES  # the same for those in a tail, which lie close together and so need fewer
_AT_ONCE = 1e-6  # years after day 0


def bootstrapped(setup: Setup, executor: Executor, scattered: bool = False) -> dict[str, Arrays]:
    """Fit the value regressions with their errors. Hand the result to `make_plan` as `saved`."""
    saved: dict[str, Arrays] = {}
    fit_value_regressions(setup, executor, saved, scattered, with_errors=True)
    return saved


def replicated_paths(setup: Setup, paths: int, share: float = 1.0) -> range:
    """Return those of a run's paths that are to be run again, for a figure that rests on a `share` of them.

    Without regressions there are none.
    """
    is_regressed = setup.book.modelled and setup.book.portfolio.pricing.pilot_paths
    return range(min(paths, max(_PATHS, math.ceil(_TAIL_PATHS / share))) if is_regressed else 0)


def replicated(plan: Plan) -> Plan:
    """Return a `bootstrapped` plan in which path p reads replicate p % LANES, which is its scramble's.

    Its blocks must start at multiples of LANES.
    """
    groups = [each for group in plan.valuers.groups for each in _replicated(group, plan.setup)]
    return replace(plan, valuers=replace(plan.valuers, groups=groups))


def replicated_arrays(plan: Plan, paths: range, again: range, measure: Measure) -> Arrays:
    """Return a measure's arrays under the `replicated` plan, on those of a block's paths that run `again`."""
    if not (own := range(paths.start, min(paths.stop, again.stop))):
        return {}
    block = Block(replicated(plan), own, [measure])
    collections.deque(block.dates(), 0)
    return block.arrays()


def regression_error(changes: np.ndarray, among: np.ndarray | None = None) -> np.ndarray:
    """Return the regressions' share of a mean's error, from the `changes` (..., path) under replicates.

    The mean is over all paths, or over those in the mask `among`.
    """
    if not (paths := changes.shape[-1]):
        return np.zeros(changes.shape[:-1])
    among = np.ones(paths, bool) if among is None else among
    totals = moments(np.nan_to_num(changes) * among, range(paths), LANES)
    return np.sqrt(shared_variance(totals, np.bincount(np.flatnonzero(among) % LANES)))


def _replicated(group: Converted, setup: Setup) -> list[Converted]:
    if not isinstance(valuer := group.valuer, ContractValuer):
        return [group]
    # Exercise keeps its rule: a slightly other one changes single paths, but hardly a mean.
    replicates = [
        {date: fit if date.decides else Replicates(*fit) for date, fit in each.regressions.items()}
        for each in valuer.prepared
    ]
    today, errors = setup.today(), {}
    for row, contract in zip(valuer.positions.tolist(), valuer.prepared, strict=True):
        errors[row] = _day0_errors(contract, group.seen(today)) * today.fx(group.currencies[row])
    return [
        converted_contracts(setup, valuer.with_regressions(replicates)),
        Converted(_Day0Errors(errors), group.grid, group.currencies, None),
    ]


def _day0_errors(contract: PreparedContract, today: MarketState) -> np.ndarray:
    """Return how far each replicate's value lies from the contract's on day 0."""
    date = RegressionDate(contract.program.position_after(0.0), 0.0)
    if (fit := contract.regressions.get(date)) is None:
        return np.zeros(LANES)
    state, nodes = ContractState.on_day_0(contract, range(1)), PaddedMarket(today)
    own, *others = (
        state.value(
            nodes, state.parts(nodes, {date: fit._replace(weights=weights)}, nested=np.zeros(1, bool))
        )
        for weights in (fit.weights, *(fit.weights + fit.errors[..., lane] for lane in range(LANES)))
    )
    return np.concatenate(others) - own


@dataclass(frozen=True, eq=False)
class _Day0Errors:
    """Day 0 has one value for all paths. So each replicate pays its own error on that day back at once.

    Gains since day 0, which are what collateral and value at risk see, are then those of the replicate.
    """

    errors: dict[int, np.ndarray]
    """By row: (replicate,), in the base currency."""

    positions, day0, day0_outside = np.empty(0, int), np.empty(0), None

    def block(self, paths: range) -> _Payments:
        return _Payments(
            [Flow(row, _AT_ONCE, -np.resize(each, len(paths))) for row, each in self.errors.items()]
        )


class _Payments(ValuerBlock):
    """Some flows that are paid by the first date, and have no value before it."""

    def __init__(self, flows: list[Flow]) -> None:
        self._flows = flows

    def step(self, market: MarketState, sheet: Sheet) -> list[Flow]:
        flows, self._flows = self._flows, []
        return flows

    def revalue(self, market: MarketState, sheet: Sheet, request: Revaluation) -> None:
        pass

    def branch(self, chosen: np.ndarray, regressions: MoveRegressions) -> _Payments:
        return _Payments([])
