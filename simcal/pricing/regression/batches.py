"""Fits the regressions of a book's trades that need a model, in batches that any worker can take."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

import numpy as np

from simcal.pricing.regression.contracts import ContractValuer, simulated_day0
from simcal.pricing.regression.prepared import PreparedContract, RegressionDate
from simcal.pricing.regression.sweep import fit_rate_slopes, fit_values, fit_vega
from simcal.pricing.regression.value_function import Regression
from simcal.pricing.setup import Setup
from simcal.pricing.valuer import MoveRegressions
from simcal.pricing.valuers import Batch, Regressions, payment_currency_view, traced_contracts
from simcal.state.pilot import Need, Pilot

S = TypeVar("S")
T = TypeVar("T")
R = TypeVar("R")
Arrays = dict[str, np.ndarray]
Recording = Callable[[Setup, set[Need]], Pilot]
# Trades that one task prepares: enough to share inner paths, and few enough to keep the workers even.
# examples/benchmarks/portfolio_bank.py checks the time.
_BATCH_TRADES = 16


class Executor(Protocol):
    @property
    def workers(self) -> int: ...

    def map(self, task: Callable[[S, T], R], shared: S, items: Sequence[T], stage: str = "") -> Iterable[R]:
        """Yield `task(shared, item)` for each item in order, wherever it is computed."""

    def map_after(
        self,
        first: Callable[[S, Any], Any],
        sources: Sequence[Any],
        task: Callable[[S, tuple[T, list[Any]]], R],
        shared: S,
        items: Sequence[tuple[T, list[int]]],
        stages: tuple[str, str],
    ) -> Iterable[R]:
        """Map `first` over `sources`, and then `task` over `items`, which name the results that they need."""


class Saved(Protocol):
    """Sets of arrays by name, which outlast an interrupted run."""

    def get(self, name: str, /) -> Arrays | None: ...

    def __setitem__(self, name: str, arrays: Arrays, /) -> None: ...


@dataclass(frozen=True)
class Wants:
    """What a measure needs of a run, beyond the trades' values."""

    vega_rows: frozenset[int] = frozenset()
    """The trades that are valued when the vols move."""
    rate_rows: frozenset[int] = frozenset()
    """The trades that are valued when the rates move."""
    later_rows: frozenset[int] = frozenset()
    """The trades that are valued in markets that may follow a date."""
    all_underlyings: bool = False
    """Whether it reads underlyings that no trade needs."""

    def __or__(self, other: Wants) -> Wants:
        return Wants(
            self.vega_rows | other.vega_rows,
            self.rate_rows | other.rate_rows,
            self.later_rows | other.later_rows,
            self.all_underlyings or other.all_underlyings,
        )


def batches(setup: Setup, workers: int = 1, among: Collection[int] | None = None) -> list[Batch]:
    """Group the trades that need a model, or those `among` them, with the largest batch first."""
    book, groups = setup.book, defaultdict(list)
    for row in (row for row in book.modelled if among is None or row in among):
        trade = book.trades[row]
        grid = tuple(setup.calibration.model_key(name, trade.end) for name in book.assets(row))
        steps = setup.inner_steps_per_year(row)
        groups[book.underlyings[row], grid, steps, book.currency(row), trade.composite].append(row)
    size = min(_BATCH_TRADES, math.ceil(sum(map(len, groups.values())) / workers))
    found = [part for each in groups.values() for part in np.array_split(each, math.ceil(len(each) / size))]
    return sorted((tuple(part.tolist()) for part in found), key=len, reverse=True)


def traced_by_row(setup: Setup, rows: Collection[int]) -> dict[int, PreparedContract]:
    """Trace those of the `rows` that need a model."""
    found: dict[int, PreparedContract] = {}
    for batch in batches(setup, among=set(rows)):
        today = payment_currency_view(setup, batch)(setup.today())
        found.update(zip(batch, traced_contracts(setup, batch, today), strict=True))
    return found


def record_pilot(
    setup: Setup, needs: set[Need], shifted: bool = False, scattered: bool = False, paths: int | None = None
) -> Pilot:
    """Record one underlying's nodes, by default on as many paths as the portfolio asks for."""
    source, paths = setup.source, setup.book.portfolio.pricing.pilot_paths if paths is None else paths
    calibration = replace(setup.calibration, scatter_seed=source.seed) if scattered else setup.calibration
    return source.pilot(setup.timeline, calibration, needs, paths, shifted)


def _scattered_pairs(setup: Setup, needs: set[Need]) -> Pilot:
    """Record the nodes with their own models, and as partners the models of their scattered surfaces."""
    return replace(record_pilot(setup, needs), shifted=record_pilot(setup, needs, scattered=True).tracks)


def _on_pilots(
    task: Callable[[Setup, tuple[Batch, Pilot]], R],
    setup: Setup,
    chosen: Sequence[Batch],
    executor: Executor,
    record: Recording,
    stage: str = "",
) -> Iterable[R]:
    """Run a task on each batch with the pilot of its underlyings. Each of those is recorded once."""
    book, needs = setup.book, defaultdict[str, set[Need]](set)
    for row in itertools.chain(*chosen):
        for name in book.assets(row):
            needs[name].add((name, book.trades[row].end))
    places = {name: place for place, name in enumerate(needs)}
    items = [(batch, [places[name] for name in book.assets(batch[0])]) for batch in chosen]
    joined, stages = functools.partial(_joined, task), ("Recording pilot paths", stage)
    return executor.map_after(record, list(needs.values()), joined, setup, items, stages)


def _joined(
    task: Callable[[Setup, tuple[Batch, Pilot]], R], setup: Setup, item: tuple[Batch, list[Pilot]]
) -> R:
    return task(setup, (item[0], Pilot.joined(item[1])))


def pilots_of(
    setup: Setup, chosen: Sequence[Batch], executor: Executor, record: Recording = record_pilot
) -> list[tuple[Batch, Pilot]]:
    """Pair each batch with the pilot of its underlyings."""
    return list(_on_pilots(lambda _, pair: pair, setup, chosen, executor, record))


def fit_value_regressions(
    setup: Setup, executor: Executor, saved: Saved, scattered: bool, with_errors: bool = False
) -> Regressions:
    """Fit all that is not `saved` already, and add it to that.

    If `scattered`, the regressions also hold for surfaces that no node has. `with_errors` bootstraps them.
    """
    names = {batch: "contracts-" + "-".join(map(str, batch)) for batch in batches(setup, executor.workers)}
    found = {batch: arrays for batch, name in names.items() if (arrays := saved.get(name))}
    missing = [batch for batch in names if batch not in found]
    fit, record = (
        functools.partial(fit_batch, with_errors=with_errors),
        _scattered_pairs if scattered else record_pilot,
    )
    fitted = _on_pilots(fit, setup, missing, executor, record, "Fitting regressions")
    for batch, arrays in zip(missing, fitted, strict=True):
        found[batch] = saved[names[batch]] = arrays
    return {batch: found[batch] for batch in names}


def fit_batch(setup: Setup, task: tuple[Batch, Pilot], with_errors: bool = False) -> Arrays:
    """Return the regressions and, as "figures", day 0's value, its gap to the world's, and their errors."""
    (batch, pilot), rows, source = task, np.array(task[0]), setup.source
    view = payment_currency_view(setup, batch)
    today, true = view(setup.today()), np.full((2, len(batch)), np.nan)
    contracts = [each._replace(with_errors=with_errors) for each in traced_contracts(setup, batch, today)]
    valuer = ContractValuer.fit(contracts, rows, pilot, setup.date_roles(rows), today)
    compares = setup.calibration.calibrator is not None and not pilot.shifted
    if compares and (world := source.world_today(setup.calibration)):
        true = simulated_day0(valuer.prepared, view(world))
    figures = valuer.day0, valuer.day0_error, valuer.day0 - true[0], np.hypot(valuer.day0_error, true[1])
    return valuer.to_arrays() | {"figures": np.array(figures)}


def fit_move_regressions(
    setup: Setup,
    wants: Wants,
    known: MoveRegressions,
    executor: Executor,
    among: Collection[int] | None = None,
) -> MoveRegressions:
    """Fit those that are wanted and not yet `known`, for all trades or for those `among` them."""
    rows = set(setup.book.modelled if among is None else among)

    def by_row(fit: Callable[..., list[R]], wanted: set[int], record: Recording) -> dict[int, R]:
        chosen = batches(setup, executor.workers, wanted) if wanted else []
        task = functools.partial(_swept, fit)
        found = _on_pilots(task, setup, chosen, executor, record, "Fitting regressions for moves")
        return dict(zip(itertools.chain(*chosen), itertools.chain(*found), strict=True))

    # Without a calibrator no model follows the vols.
    vega_rows = rows & wants.vega_rows if setup.calibration.calibrator is not None else set()
    short_rows = frozenset(filter(setup.has_short_fit, rows & wants.later_rows))
    wide_rows = set(filter(setup.keeps_parameters, rows & wants.later_rows)) | short_rows
    return MoveRegressions(
        by_row(fit_vega, vega_rows - known.vega.keys(), functools.partial(record_pilot, shifted=True)),
        by_row(fit_rate_slopes, (rows & wants.rate_rows) - known.rates.keys(), record_pilot),
        by_row(_fit_wide, wide_rows - known.wide.keys(), _scattered_pairs),
        short_rows,
    )


def _swept(fit: Callable[..., list[R]], setup: Setup, task: tuple[Batch, Pilot]) -> list[R]:
    batch, pilot = task
    contracts = traced_contracts(setup, batch, payment_currency_view(setup, batch)(setup.today()))
    return fit(contracts, pilot, setup.date_roles(np.array(batch)))


def _fit_wide(
    contracts: Sequence[PreparedContract], pilot: Pilot, roles: np.ndarray
) -> list[dict[RegressionDate, Regression]]:
    return [each.regressions if each else {} for each in fit_values(contracts, pilot, roles)]
