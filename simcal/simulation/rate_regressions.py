"""Fits the slopes of contracts' values by each currency's rates, for their rate deltas."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from simcal.pricing.contracts import rate_regressions
from simcal.pricing.pilot import Pilot, rate_shifts
from simcal.pricing.snapshot import Factors
from simcal.pricing.valuer import MarketState
from simcal.simulation.book import Book
from simcal.simulation.regressions import Batch, Run, batches, pilot_of, settings_of
from simcal.simulation.valuers import viewpoint


def currencies_of(book: Book, rows: Collection[int]) -> set[Any]:
    """Those whose curves some trades may read."""
    known, names = book.currencies, {name for row in rows for name in book.underlyings[row]}
    paid = {book.denominations.trades[row] or known.base for row in rows}
    return paid | {each for name in names for each in (known.of[name], *known.pairs.get(name, ()))}


def with_rates(book: Book, currency: str | None, bump: float, market: MarketState, *_: Any) -> MarketState:
    """With `bump` added to all zero rates of one currency."""
    shift = Factors(market.time + np.array([0.0, 1.0]), np.array([[0.0], [-bump]]))
    return book.source.rates.shifted(market, {currency: shift})


def fit_rate_regressions(plan: Any, rows: Collection[int], run: Run, workers: int = 1) -> None:
    """Add to `plan.rate_regressions` what the trades in `rows` lack."""
    lacking = (
        tuple(row for row in batch if row in rows and row not in plan.rate_regressions)
        for batch in batches(plan, workers)
    )
    if chosen := list(filter(None, lacking)):
        for found in run(_fit_batch, list(pilot_of(plan, chosen, run).items())):
            plan.rate_regressions.update(found)


def _fit_batch(book: Book, task: tuple[Batch, Pilot]) -> dict[int, Any]:
    (batch, pilot), trades = task, [book.portfolio.trades[row] for row in task[0]]
    directions = {each: _direction(book, batch, each) for each in book.currencies}
    moving = {currency: each for currency, each in directions.items() if each.any()}
    found = rate_regressions(trades, np.array(list(moving.values())), pilot, *settings_of(book, batch))
    return {row: dict(zip(moving, each, strict=True)) for row, each in zip(batch, found, strict=True)}


def _direction(book: Book, batch: Batch, currency: str | None) -> np.ndarray:
    """What a unit of a currency's rates adds to a batch's interest rate, and to each of its growth rates."""
    view, today = viewpoint(book, batch), book.today()
    before, after = view(today).underlyings, view(with_rates(book, currency, 1.0, today)).underlyings
    shifts = [rate_shifts(after[name], before[name], 1.0) for name in book.underlyings[batch[0]]]
    return np.concatenate([shifts[0][0], *(growth for _, growth in shifts)]).round(6)
