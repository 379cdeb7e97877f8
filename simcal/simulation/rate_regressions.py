"""Regressions that know how a trade's value moves with rates, for its rate deltas.

Where the nodes' rates are all alike, a trade's own regressions know no other rates. It then gets a second
set, on the same starts with their rates spread out. Its values and its exercise still come from the first.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from simcal.pricing.contracts import ContractValuer
from simcal.simulation.book import Book
from simcal.simulation.forks import forked_for, innermost
from simcal.simulation.regressions import Batch, Run
from simcal.simulation.valuers import viewpoint

_SPREAD = 0.02  # the standard deviation of the starts' rates: less is noisy, and more biases long trades
_FITTING = threading.Lock()


def fit_rate_regressions(plan: Any, rows: Collection[int], run: Run) -> None:
    """Add to `plan.rate_regressions` what the trades in `rows` lack."""
    batches = []
    for valuer in (innermost(each) for _, each in plan.prepared.valuers):
        if isinstance(valuer, ContractValuer):
            trades = zip(valuer.positions.tolist(), valuer.prepared, strict=True)
            batch = tuple(
                row
                for row, each in trades
                if row in rows
                and row not in plan.rate_regressions
                and any(fit.layout.rate_register < 0 for fit in each.regressions.values())
            )
            batches += [batch] * bool(batch)
    for found in run(_fit_batch, batches):
        plan.rate_regressions.update(found)


def _fit_batch(book: Book, batch: Batch) -> dict[int, Any]:
    trades, rows, names = (
        [book.portfolio.trades[row] for row in batch],
        np.array(batch),
        book.underlyings[batch[0]],
    )
    pilots = [book.pilot({(name, trade.end) for trade in trades}) for name in names]
    tracks = {need: track for each in pilots for need, track in each.tracks.items()}
    for track in tracks.values():
        track.rate_spreads[0] = _SPREAD
    today, own_dates = viewpoint(book, batch)(book.today()), book.netting.own_dates(rows)
    shared = today, own_dates, book.correlations, book.portfolio.pricing, book.seed
    valuer = ContractValuer.prepare(trades, rows, replace(pilots[0], tracks=tracks), *shared, book.every_date)
    return {row: each.regressions for row, each in zip(batch, valuer.prepared, strict=True)}


def open_to_rates(plan: Any, rows: Collection[int], block: Any) -> Any:
    """A fork of a valuer's block, in which the trades in `rows` can be valued on other curves."""
    with _FITTING:
        fit_rate_regressions(plan, rows, lambda task, items: map(functools.partial(task, plan), items))
    contracts = innermost(fork := forked_for(block, rows))
    for row, ledger in zip(contracts.rows, contracts.ledgers, strict=True):
        if row in plan.rate_regressions:
            ledger.use(plan.rate_regressions[row])
    return fork
