"""A book with what is prepared once for a run: its regressions, its valuers and day 0."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Collection, Iterable, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from simcal.errors import InputError
from simcal.lazy import lazy
from simcal.market.grid import Grid
from simcal.pricing.bookings import Bookings
from simcal.pricing.conversion import InBaseCurrency
from simcal.pricing.day0 import value_day0
from simcal.pricing.quanto import Viewed
from simcal.pricing.regression.batches import (
    SLOPES,
    Arrays,
    Batch,
    Regressions,
    Run,
    fit_batches,
    fit_wide_batches,
)
from simcal.pricing.valuer import Valuer
from simcal.pricing.valuers import contract_valuer, vanilla_valuers
from simcal.risk.exposure.figures import Exposure
from simcal.risk.exposure.summary import Day0, summarise
from simcal.risk.greeks import Changes, Valued
from simcal.risk.sums import Sums
from simcal.scenarios.scenario import Scenario
from simcal.simulation.book import Book
from simcal.simulation.identity import run_identity


class Prepared(NamedTuple):
    valuers: list[tuple[Grid, Valuer]]
    """Each with the grid of the fits that its pricers and vanillas read."""
    bookings: Bookings


class Plan(Book):
    """A book with its valuers. `Valuation` and `Host` add where the scenarios come from."""

    held_gaps: np.ndarray | None = None
    """The gaps to the marks in another market, which a moved market keeps. Set it before any value is
    read."""
    wide_regressions: dict[int, Any] | None = None
    """By row, for the rungs of a `VarMargin` that a trade's own regressions do not cover."""
    _regressions: Regressions | None = None

    @abc.abstractmethod
    def scenario_to(self, time: float) -> Scenario:
        """How the markets move from day 0, with `time` as the only date."""

    # Preparation

    def fit_regressions(self, map: Callable[..., Iterable[Any]] = map) -> None:
        """Prepare the trades that need a model. `map` may be that of a pool of threads."""
        self.prepare(lambda task, items: map(functools.partial(task, self), items))

    def prepare(self, run: Run, workers: int = 1, saved: MutableMapping[str, Arrays] | None = None) -> None:
        """Do the costly work through `run`, but for what is `saved` already. What is new is added to that."""
        saved = {} if saved is None else saved
        self.margins.draw(self)
        self._regressions = fit_batches(self, run, workers, saved)
        if not self.scatters_pilot and (
            rows := set(filter(self.keeps_parameters, self.margins.stepped_trades))
        ):
            self.wide_regressions = fit_wide_batches(self, rows, run, workers)
        if self.margins.simm_trades:
            self.fit_slopes("vega", range(len(self.underlyings)), run, workers)
            self.fit_slopes("rate_delta", self.margins.simm_trades, run, workers)

    def fit_slopes(
        self, greek: str, rows: Collection[int], run: Run | None = None, workers: int = 1
    ) -> dict[int, Any]:
        """By row, the regressions behind one of `SLOPES`. Those that `rows` lack are fitted now."""
        known, trades = self.slopes[greek], self.portfolio.trades
        if lacking := {row for row in rows if row not in known and trades[row].needs_model}:
            known.update(SLOPES[greek](self, lacking, run or self._run_here, workers))
        return known

    def _run_here(self, task: Callable[[Any, Any], Any], items: list[Any]) -> list[Any]:
        return [task(self, each) for each in items]

    @property
    def is_prepared(self) -> bool:
        return self._regressions is not None

    def adopt(self, other: Plan) -> None:
        """Take the regressions of a prepared plan that has the same trades, dates and markets."""
        self._regressions, self.margins = other._regressions, other.margins
        self.slopes, self.wide_regressions = other.slopes, other.wide_regressions

    @lazy
    def vanillas(self) -> list[tuple[Grid, Any]]:
        """The valuers of the trades that need no model, by the grid of the fits that they read."""
        return vanilla_valuers(self, (row for row, _ in self.trades_to_value))

    @lazy
    def contracts(self) -> dict[Batch, Viewed]:
        """The valuers of the trades that need a model."""
        if not self.is_prepared:
            self.fit_regressions()
        return {
            batch: contract_valuer(self, batch, each) for batch, each in (self._regressions or {}).items()
        }

    def take_valuers(
        self, base: Plan, vanillas: list[tuple[Grid, Any]], contracts: dict[Batch, Viewed]
    ) -> None:
        """Value only the trades that these do, with the premiums and marks of `base`."""
        for name in ("prepared", "links_today"):
            self.__dict__.pop(name, None)
        self.vanillas, self.contracts, self._booked = vanillas, contracts, base._booked

    @lazy
    def day0(self) -> Day0:
        return self._booked[1]

    @lazy
    def _booked(self) -> tuple[Bookings, Day0]:
        if not self.is_prepared:
            self.fit_regressions()
        vanillas = (valuer for _, valuer in self.vanillas)
        return value_day0(self, vanillas, self._regressions or {}, self.held_gaps)

    @lazy
    def prepared(self) -> Prepared:
        """Each process builds this for itself, from arrays."""
        bookings = self._booked[0]
        valuers = [*self.vanillas, *((self.grid, each) for each in self.contracts.values())]
        if any(currencies := self.denominations.trades):
            today = self.today()
            valuers = [(grid, InBaseCurrency(valuer, currencies, today)) for grid, valuer in valuers]
        return Prepared(valuers, bookings)

    def changes_today(self) -> Changes:
        valuers, bookings = self.prepared
        blocks = [Valued(grid, valuer.positions, valuer.block(range(1))) for grid, valuer in valuers]
        models = self.calibration.on_day_0(self.observed_today())
        return Changes(models, blocks, bookings, (len(self.underlyings), 1))

    @lazy
    def slopes(self) -> dict[str, dict[int, Any]]:
        """By Greek and row, the regressions that have been fitted so far."""
        return {greek: {} for greek in SLOPES}

    @lazy
    def links_today(self) -> tuple[np.ndarray | None, np.ndarray | None]:
        """`Values.jumps` and `Values.collateral_fx` on day 0, for one path."""
        links = self.wrong_way.links
        jumps = self.wrong_way.jumps(0, [1.0] * len(links), self.changes_today()) if links else None
        return jumps, self.denominations.collateral_fx(self.observed_today())

    def __getstate__(self) -> dict[str, Any]:
        valuers = "prepared", "vanillas", "contracts"
        return {name: each for name, each in self.__dict__.items() if name not in valuers}

    # Results

    @lazy
    def identity(self) -> str:
        """Sums merge only if this is the same."""
        return run_identity(self, self.day0.value, self._describe())

    def _describe(self) -> Any:
        """What else tells this run's scenarios from another's."""
        return self.seed

    def exposure(self, sums: Sums) -> Exposure:
        """The figures from the merged sums of all blocks."""
        if sums.run != self.identity:
            raise InputError("these sums are of another run: portfolio, dates, markets or models differ")
        return summarise(self.netting, sums, self.day0)


def by_pair(names: Sequence[str], matrix: Any) -> dict[tuple[Any, Any], float]:
    return {(a, b): float(matrix[i][j]) for i, a in enumerate(names) for j, b in enumerate(names)}
