"""The sensitivities to all pairs' correlations, from one further market.

In that *turned* market, each underlying's driver B becomes c B + s W, where c^2 + s^2 = 1 and W is one new
Brownian motion for all of them. An underlying keeps its own law. Two whose drivers have the correlation r get
c r if one of them is turned, and c^2 r + s^2 if both are. So for any figure f of the paths,

    E[f(both turned) - f(the first) - f(the second) + f(neither)] = (s^2 + r (1 - c)^2) x dE[f] / dr,

but for terms in s^4. A trade on one underlying is valued once more, whatever the number of pairs, and only
the netting is by pair. A basket is also valued with each of its underlyings turned, and with each two.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from simcal.analyses.pair_netting import CaseAccount, Tables
from simcal.analyses.shifted import Base, Shifted
from simcal.analyses.shifts import BasketShift, Pair
from simcal.calibration.protocol import Fit
from simcal.market.grid import Grid
from simcal.pricing.date import Date
from simcal.pricing.valuers import analytic_valuers
from simcal.risk.changes import netted_changes
from simcal.risk.exposure.measure import ExposureRecorder
from simcal.scenarios.timeline import SAME_TIME
from simcal.simulation.block import Block
from simcal.simulation.plan import Plan
from simcal.state.fits import Fits, Models
from simcal.state.market import MarketState
from simcal.state.scenario_source import ScenarioSource

_BYTES_PER_CASE, _BYTES_PER_TRADE = (
    64,
    16,
)  # on a path: a case's totals and differences, and a variant's values
_Key = tuple[int | str, ...]
"""A netting set's position, and the underlyings that are turned."""


class Turn(NamedTuple):
    """How one pair's sensitivity comes from the pass."""

    pair: Pair
    size: float
    """s^2, which is the same for all pairs."""
    slopes: tuple[float, float]
    """What a unit of the given correlation adds to those of the first drivers and of the second."""


class _Variant(NamedTuple):
    """Some trades, which are valued with the underlyings `names` turned."""

    plan: Plan
    names: Collection[str]
    terms: list[tuple[np.ndarray, int]]
    """Each has the table's row that each trade's change counts in, or -1, and the sign with which it does."""


class CorrelationPass:
    """All that is settled about the pass before its paths.

    The table has a row of zeros, each netting set's value, its change with each of its underlyings turned,
    and what its baskets add to the changes of two.
    """

    def __init__(self, base: Base, turns: Sequence[Turn]) -> None:
        self.base, self.turns, book = base, turns, base.plan.setup.book
        pairs, economy = {turn.pair: i for i, turn in enumerate(turns)}, base.scenario.economy
        self._names = {name for pair in pairs for name in pair}
        order = {name: i for i, name in enumerate(base.scenario.names)}
        reads = [sorted(self._names.intersection(each), key=order.__getitem__) for each in book.reads]
        self.set_of = np.empty(len(reads), int)
        self._rows: dict[_Key, int] = {(s,): 1 + s for s in range(len(book.portfolio.members))}
        cases: dict[_Key, list[int]] = {}
        self._baskets, meetings = defaultdict[tuple[str, ...], list[int]](list), []
        """The baskets that read each underlying, and each pair."""
        for s, members in enumerate(book.portfolio.members):
            self.set_of[members], cases[s,] = s, [s, 1 + s, 0, 0, 0]
            for row in (row for row in members.tolist() if len(reads[row]) > 1):
                for names in (*zip(reads[row]), *itertools.combinations(reads[row], 2)):
                    self._baskets[names].append(row)
                    self._row(s, *names)
            held = sorted({name for row in members for name in reads[row]}, key=order.__getitem__)
            cases |= {(s, name): [s, 1 + s, self._row(s, name), 0, 0] for name in held}
            for a, b in filter(pairs.__contains__, itertools.combinations(held, 2)):
                cases[s, a, b] = [s, 1 + s, self._row(s, a), self._row(s, b), self._rows.get((s, a, b), 0)]
                meetings.append((s, a, b))
        places = {key: i for i, key in enumerate(cases)}
        self.cases = np.array(list(cases.values()))
        """(case, 5): the netting set, and its rows."""
        self.corners = np.array(
            [[places[x] for x in ((s, a, b), (s, a), (s, b), (s,))] for s, a, b in meetings]
        )
        """(meeting, 4): the cases of a mixed difference. A *meeting* is a pair in one netting set."""
        self.meetings = np.array([(pairs[a, b], s) for s, a, b in meetings]).T
        """The turn and the netting set of each."""
        self._singles = {row: names[0] for row, names in enumerate(reads) if len(names) == 1}
        lost = (1 - math.sqrt(1 - turns[0].size)) ** 2
        moves = [turn.size + lost * economy.correlation(*turn.pair) for turn in turns]
        self.scales = np.array([turn.slopes[0] / move for turn, move in zip(turns, moves, strict=True)])
        self.shifts = [
            BasketShift(turn.pair, (move, move * bool(turn.slopes[1])))
            for turn, move in zip(turns, moves, strict=True)
            if turn.pair in self._baskets
        ]
        """These give the baskets' regressions with both of a pair turned."""
        self.row_count = 1 + len(self._rows)

    def _row(self, *key: int | str) -> int:
        return self._rows.setdefault(key, 1 + len(self._rows))

    @property
    def bytes_per_path(self) -> int:
        return _BYTES_PER_CASE * len(self.cases) + _BYTES_PER_TRADE * len(self.set_of) * (
            1 + len(self._baskets)
        )

    def _places(self, names: Mapping[int, tuple[str, ...]]) -> np.ndarray:
        """Return the rows of the table for some trades, each with one underlying or two turned."""
        places = np.full(len(self.set_of), -1)
        places[list(names)] = [self._rows[self.set_of[row], *each] for row, each in names.items()]
        return places

    def _plan(self, rows: Iterable[int]) -> Plan:
        """Return the base run's plan for some trades alone."""
        plan, rows = self.base.plan, set(rows)
        contracts = [each for each in self.base.contract_groups if each.valuer.positions[0] in rows]
        groups = [*analytic_valuers(plan.setup, sorted(rows)), *contracts]
        return dataclasses.replace(plan, valuers=dataclasses.replace(plan.valuers, groups=groups))

    def variants(self, shifted: Sequence[Shifted]) -> list[_Variant]:
        """List what is valued, given the runs of the `shifts`. The first has all underlyings turned."""
        singles = self._places({row: (name,) for row, name in self._singles.items()})
        found, crosses = [_Variant(self._plan(self._singles), self._names, [(singles, 1)])], {}
        for shift, run in zip(self.shifts, shifted, strict=True):
            crosses[shift.pair] = self._places(dict.fromkeys(self._baskets[shift.pair], shift.pair))
            found.append(_Variant(run.plan, shift.pair, [(crosses[shift.pair], 1)]))
        for names, rows in self._baskets.items():
            if len(names) == 1:
                less = [(places, -1) for pair, places in crosses.items() if names[0] in pair]
                own = self._places(dict.fromkeys(rows, names))
                found.append(_Variant(self._plan(rows), names, [(own, 1), *less]))
        return found

    def source(self) -> ScenarioSource:
        """Return the turned market. The second drivers turn too, where their correlation follows."""
        scenario, (_, size, slopes) = self.base.scenario.varied(), self.turns[0]
        is_turned = np.outer([True, bool(slopes[1])], [key in self._names for key in scenario.economy.keys])
        squares = size * is_turned[..., None]
        scenario.mixing = np.concatenate(
            [self.base.scenario.mixing * np.sqrt(1 - squares), np.sqrt(squares)], 2
        )
        return ScenarioSource(scenario)


class PassFollower:
    """The pass on the paths of a `base` block, which is still on day 0."""

    def __init__(
        self, plan: CorrelationPass, source: ScenarioSource, variants: Sequence[_Variant], base: Block
    ) -> None:
        self._plan, self._variants, self._base, paths = plan, variants, base, base.paths
        setup, exposure = base.plan.setup, base.plan.layout.exposure
        assert exposure
        self._states = source.states(setup.timeline, paths, setup.book.names, {})
        turned = Block(variants[0].plan, paths, [])
        self._blocks = [turned] + [
            Block(each.plan, paths, [], fits=_MixedFits(base, turned, each.names)) for each in variants[1:]
        ]
        self._accounts = []
        for group in exposure.netting.groups:
            own = np.flatnonzero(np.isin(plan.cases[:, 0], group.sets))
            sets = group.sets.searchsorted(plan.cases[own, 0])
            self._accounts.append(
                (own, CaseAccount(exposure.netting, group, sets, plan.cases[own, 1:], len(paths)))
            )
        self._paid = np.zeros((plan.row_count, len(paths)))
        self._weights = np.ones((len(setup.book.portfolio.members), len(paths)))
        self._net()

    def advance(self, base: MarketState) -> None:
        self._blocks[0].advance(next(self._states))
        for block in self._blocks[1:]:
            block.advance(dataclasses.replace(base, counts=Counter()))
        if base.time > SAME_TIME:
            self._net()

    def _net(self) -> None:
        """Fill in the latest date's table, and hand it to the accounts."""
        plan, date, (recorder,) = self._plan, self._base.latest, self._base.recorders
        assert isinstance(recorder, ExposureRecorder)
        before, own_rows = date.sheet.values, 1 + plan.set_of
        values = np.zeros((plan.row_count, before.shape[1]))
        values[1 : 1 + len(self._weights)] = date.net_values
        self._pay(date, own_rows, 1)
        for variant, block in zip(self._variants, self._blocks, strict=True):
            for places, sign in variant.terms:
                rows, local = np.unique(np.append(-1, places), return_inverse=True)
                changes = netted_changes(block.latest.sheet.values, before, local[1:] - 1, len(rows) - 1)
                values[rows[1:]] += sign * changes
                self._pay(block.latest, places, sign)
                self._pay(date, places, -sign)
        latest, ones = recorder.latest, np.ones_like(self._weights)
        self._weights = self._weights if latest.default_weight is None else latest.default_weight
        fx, deposits = (ones, ones) if latest.collateral_fx is None else latest.collateral_fx
        values = np.broadcast_to(values * date.discount, self._paid.shape)  # day 0 has one path
        tables = Tables(date.time, values, self._paid, fx * date.discount, deposits, self._weights)
        for _, account in self._accounts:
            account.add(tables)

    def _pay(self, date: Date, places: np.ndarray, sign: int) -> None:
        for flow in date.flows:
            if places[flow.trade] >= 0:
                self._paid[places[flow.trade]] += sign * flow.amount

    def totals(self) -> np.ndarray:
        """Return, after the last date, (case, CVA or DVA or FVA, path)."""
        totals = np.empty((len(self._plan.cases), *self._accounts[0][1].adjustments.shape[1:]))
        for own, account in self._accounts:
            totals[own] = account.adjustments
        return totals

    def slopes(self) -> np.ndarray:
        """Return the same for each meeting, per unit of its correlation."""
        plan, totals = self._plan, self.totals()
        both, first, second, neither = plan.corners.T
        mixed = (totals[both] - totals[first]) - (totals[second] - totals[neither])
        return mixed * plan.scales[plan.meetings[0], None, None]


class _MixedFits(Fits):
    """This fits nothing: it takes some underlyings from the `turned` block, and the others from the base."""

    def __init__(self, base: Block, turned: Block, names: Collection[str]) -> None:
        super().__init__(base.plan.setup.calibration)
        self._base, self._turned, self._names = base, turned, names

    def step(self, market: MarketState, given: Mapping[str, Fit] | None = None) -> Models:
        models = _MixedModels(self._calibration, market, {}, {}, {})
        models.dates, models.names = (self._base.latest, self._turned.latest), self._names
        return models


class _MixedModels(Models):
    dates: tuple[Date, Date]
    names: Collection[str]

    def market(self, grid: Grid | None = None, from_model: bool = False) -> MarketState:
        base, turned = (each.market_on(grid or self._calibration.grid).underlyings for each in self.dates)
        return dataclasses.replace(self.observed, underlyings={**base, **{n: turned[n] for n in self.names}})
