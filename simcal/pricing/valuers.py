"""Builds the valuers of a book's trades, each in its own currency."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from simcal.market.grid import Grid
from simcal.pricing.analytic.swaps import SwapValuer
from simcal.pricing.analytic.vanillas import VanillaValuer
from simcal.pricing.conversion import ForeignSettlement
from simcal.pricing.quanto import Viewed, Viewpoint
from simcal.pricing.regression.contracts import ContractValuer
from simcal.pricing.valuer import MarketState
from simcal.risk.greeks import reads_one_vol
from simcal.simulation.book import Book
from simcal.trades.swaps import Legs
from simcal.trades.vanillas import Pricer


class VanillaKind(NamedTuple):
    """Trades that need no model share a valuer if this is the same."""

    is_swap: bool
    settling_pair: str | None
    """The FX rate in whose foreign currency the trade settles."""
    quanto_currency: str | None
    reads_one_vol: bool
    """Whether its value depends on the vols at its own expiry alone, so that one bump gives its vega."""

    @classmethod
    def of(cls, book: Book, row: int) -> VanillaKind:
        trade = book.portfolio.trades[row]
        pair = book.underlyings[row][0] if row in book.denominations.settled_abroad else None
        is_swap = isinstance(trade, Legs)
        return cls(is_swap, pair, None if is_swap else trade.currency, reads_one_vol(trade))


def vanilla_valuers(book: Book, among: Iterable[int]) -> list[tuple[Grid, Any]]:
    """Of those of some trades that need no model, each with the grid of the fits that it reads."""
    calibration, groups = book.calibration, defaultdict(list)
    for row in among:
        if not (trade := book.portfolio.trades[row]).needs_model:
            reads_fit = calibration.vanillas_read_model or isinstance(trade, Pricer)
            grid = calibration.grid_for(trade.end * reads_fit * trade.needs_vols)
            groups[grid, VanillaKind.of(book, row)].append(row)
    return [(grid, vanilla_valuer(book, rows, book.today(grid))) for (grid, _), rows in groups.items()]


def vanilla_valuer(book: Book, rows: list[int], today: MarketState) -> Any:
    """Of some trades of one `VanillaKind`."""
    trades: list[Any] = [book.portfolio.trades[row] for row in rows]
    kind, pricing = VanillaKind.of(book, rows[0]), book.portfolio.pricing
    if kind.is_swap:
        return SwapValuer(trades, rows, today, book.markets, book.netting.today)
    if kind.quanto_currency:
        view = viewpoint(book, rows)
        return Viewed(VanillaValuer(trades, rows, view(today), pricing), view)
    usual = functools.partial(VanillaValuer, positions=rows, today=today, pricing=pricing)
    if pair := kind.settling_pair:
        return ForeignSettlement(trades, pair, book.markets[pair].foreign, today, usual)
    return usual(trades)


def contract_valuer(book: Book, rows: Sequence[int], arrays: Mapping[str, np.ndarray]) -> Viewed:
    """Of a batch of trades that need a model, from the `arrays` of their regressions."""
    trades, view = [book.portfolio.trades[row] for row in rows], viewpoint(book, rows)
    shared = view(book.today()), book.correlations, book.portfolio.pricing, book.seed
    return Viewed(ContractValuer.from_arrays(arrays, trades, rows, *shared), view)


def viewpoint(book: Book, rows: Sequence[int]) -> Viewpoint:
    """Of some trades in one currency."""
    names = tuple(dict.fromkeys(name for row in rows for name in book.underlyings[row]))
    currency = book.denominations.trades[rows[0]] or book.currencies.base
    until = max(book.portfolio.trades[row].end for row in rows)
    composite = bool(book.portfolio.trades[rows[0]].composite)
    return Viewpoint(currency, names, until, composite, book.currencies, book.return_correlations)
