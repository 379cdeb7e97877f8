"""Fits the regressions of a book's trades that need a model, in batches that any worker can take."""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, MutableMapping
from dataclasses import replace
from typing import Any

import numpy as np

from simcal.pricing.regression.contracts import (
    ContractValuer,
    rate_regressions,
    simulated_day0,
    vega_regressions,
)
from simcal.pricing.regression.rate_slopes import Slopes
from simcal.pricing.regression.vega import VegaRegressions
from simcal.pricing.valuer import MarketState
from simcal.pricing.valuers import viewpoint
from simcal.simulation.book import Book
from simcal.simulation.identity import digest
from simcal.state.fits import Fits
from simcal.state.pilot import Need, Pilot
from simcal.state.scatter import ScatteringRecalibration
from simcal.state.shifted_fits import ShiftedPilot
from simcal.trades.portfolio import Pricing

Arrays = dict[str, np.ndarray]
Batch = tuple[int, ...]
"""The rows of some trades that share inner paths."""
Regressions = dict[Batch, Arrays]
Run = Callable[[Callable[[Any, Any], Any], list[Any]], Iterable[Any]]
"""`run(task, items)` gives `task(book, item)` for each item in order, wherever it computes them."""
_BATCH = 16  # trades that one task prepares


def batches(book: Book, workers: int = 1) -> list[Batch]:
    """The trades that need a model, largest batch first."""
    groups = defaultdict(list)
    for row, trade in book.trades_to_value:
        if trade.needs_model:
            grid, currency = book.calibration.grid_for(trade.end), book.denominations.trades[row]
            groups[book.underlyings[row], grid, currency, trade.composite].append(row)
    size = min(_BATCH, math.ceil(sum(map(len, groups.values())) / workers))
    found = [part for each in groups.values() for part in np.array_split(each, math.ceil(len(each) / size))]
    return sorted((tuple(part.tolist()) for part in found), key=len, reverse=True)


def fit_batches(book: Book, run: Run, workers: int, saved: MutableMapping[str, Arrays]) -> Regressions:
    """Fit through `run` all that is not `saved` already, and add it to that."""
    keys = {batch: digest(batch) for batch in batches(book, workers)}
    found = {batch: arrays for batch, key in keys.items() if (arrays := saved.get(key))}
    missing = [batch for batch in keys if batch not in found]
    record = _scattered_pairs if book.scatters_pilot else _pilot
    tasks = list(pilot_of(book, missing, run, record).items())
    for batch, arrays in zip(missing, run(fit_batch, tasks), strict=True):
        found[batch] = saved[keys[batch]] = arrays
    return {batch: found[batch] for batch in keys}


def fit_vega_batches(book: Book, rows: Collection[int], run: Run, workers: int) -> dict[int, VegaRegressions]:
    """By row. Without a calibrator no model follows the vols, and there are none."""
    chosen = _batches_of(book, rows, workers) if book.calibrator is not None else []
    record = functools.partial(_pilot, shifted=True)
    return _by_row(chosen, run(_fit_vega_batch, list(pilot_of(book, chosen, run, record).items())))


def fit_rate_batches(book: Book, rows: Collection[int], run: Run, workers: int) -> dict[int, Slopes]:
    """By row, for those of `rows` that need a model."""
    chosen = _batches_of(book, rows, workers)
    return _by_row(chosen, run(_fit_rate_batch, list(pilot_of(book, chosen, run).items())))


SLOPES: dict[str, Callable[..., dict[int, Any]]] = {"vega": fit_vega_batches, "rate_delta": fit_rate_batches}
"""The Greeks that need regressions of their own."""


def fit_wide_batches(book: Book, rows: Collection[int], run: Run, workers: int) -> dict[int, Any]:
    """By row, regressions that also hold for surfaces that no node has."""
    chosen = _batches_of(book, rows, workers)
    return _by_row(chosen, run(_fit_wide_batch, list(pilot_of(book, chosen, run, _scattered_pairs).items())))


def _batches_of(book: Book, rows: Collection[int], workers: int) -> list[Batch]:
    parts = (tuple(row for row in batch if row in rows) for batch in batches(book, workers))
    return list(filter(None, parts))


def _by_row(chosen: list[Batch], found: Iterable[list[Any]]) -> dict[int, Any]:
    return dict(zip(itertools.chain(*chosen), itertools.chain(*found), strict=True))


def _pilot(book: Book, needs: set[Need], shifted: bool = False) -> Pilot:
    return book.pilot(needs, shifted)


def _scattered_pairs(book: Book, needs: set[Need]) -> Pilot:
    """The nodes with their own models, and as partners those of their scattered surfaces."""
    plain, scattered = copy.copy(book), copy.copy(book)
    plain.scatters_pilot, scattered.scatters_pilot = False, True
    return replace(plain.pilot(needs), shifted=scattered.pilot(needs).tracks)


def pilot_of(
    book: Book, chosen: list[Batch], run: Run, record: Callable[..., Pilot] = _pilot
) -> dict[Batch, Pilot]:
    """For each batch, the pilot of its underlyings. Each of those is recorded once."""
    needs = defaultdict[str, set[Need]](set)
    for row in (row for batch in chosen for row in batch):
        for name in book.underlyings[row]:
            needs[name].add((name, book.portfolio.trades[row].end))
    pilots = dict(zip(needs, run(record, list(needs.values())), strict=True))
    return {batch: Pilot.joined([pilots[name] for name in book.underlyings[batch[0]]]) for batch in chosen}


def _settings(book: Book, batch: Batch) -> tuple[MarketState, np.ndarray, Any, Pricing, int, bool]:
    """The arguments of `ContractValuer.prepare` that follow the pilot."""
    today, own_dates = viewpoint(book, batch)(book.today()), book.netting.own_dates(np.array(batch))
    return today, own_dates, book.correlations, book.portfolio.pricing, book.seed, book.every_date


def _fit_vega_batch(book: Book, task: tuple[Batch, Pilot]) -> list[VegaRegressions]:
    batch, pilot = task
    return vega_regressions([book.portfolio.trades[row] for row in batch], pilot, *_settings(book, batch))


def _fit_rate_batch(book: Book, task: tuple[Batch, Pilot]) -> list[Slopes]:
    batch, pilot = task
    return rate_regressions([book.portfolio.trades[row] for row in batch], pilot, *_settings(book, batch))


def _fit_wide_batch(book: Book, task: tuple[Batch, Pilot]) -> list[Any]:
    batch, pilot = task
    trades = [book.portfolio.trades[row] for row in batch]
    valuer = ContractValuer.prepare(trades, np.array(batch), pilot, *_settings(book, batch))
    return [each.regressions for each in valuer.prepared]


def fit_batch(book: Book, task: tuple[Batch, Pilot]) -> Arrays:
    """The regressions, and as "figures" day 0's value, its gap to the scenario model's, and their errors."""
    (batch, pilot), pricing = task, book.portfolio.pricing
    trades, view = [book.portfolio.trades[row] for row in batch], viewpoint(book, batch)
    valuer = ContractValuer.prepare(trades, np.array(batch), pilot, *_settings(book, batch))
    true = np.full((2, len(batch)), np.nan)
    if book.calibrator is not None and not book.hosted and not book.scatters_pilot:
        unfitted = replace(book.calibration, calibrator=None, starts={})
        world = unfitted.on_day_0(book.observed_today()).market()
        true = simulated_day0(trades, view(world), book.correlations, pricing, book.seed)
    figures = valuer.day0, valuer.day0_error, valuer.day0 - true[0], np.hypot(valuer.day0_error, true[1])
    return valuer.to_arrays() | {"figures": np.array(figures)}


def record_pilot(book: Book, states: Iterator[MarketState], needs: set[Need], shifted: bool) -> Pilot:
    """From the pilot paths' observed `states` on the dates that every book has."""
    calibration = book.calibration
    keys = {(name, calibration.grid_for(expiry)) for name, expiry in needs}
    until, starts = {key: end for key, end in calibration.until.items() if key in keys}, calibration.starts
    if book.scatters_pilot:
        starts = {key: ScatteringRecalibration(each, book.seed, key[0]) for key, each in starts.items()}
    fits = Fits(replace(calibration, until=until, starts=starts))
    partners = ShiftedPilot(book, needs) if shifted else None

    def fitted() -> Iterator[MarketState]:
        yield book.today()
        for observed in states if book.portfolio.pricing.pilot_paths else ():
            models = fits.step(observed)
            if partners and observed.index and book.is_shared[observed.index]:
                partners.add(models, observed.time)
            if observed.index:
                yield models.market()

    pilot = Pilot.record(fitted(), book.netting.dates, book.is_shared, needs)
    return partners.attached(pilot) if partners else pilot
