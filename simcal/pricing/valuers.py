"""Builds the valuers of a book's trades."""

from __future__ import annotations

import functools
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from simcal.lazy import lazy
from simcal.market.grid import Grid
from simcal.pricing.analytic.rate_options import RateOptionValuer
from simcal.pricing.analytic.swaps import SwapValuer
from simcal.pricing.analytic.vanillas import VanillaValuer
from simcal.pricing.conversion import Converted, ForeignSettlement
from simcal.pricing.quanto import PaymentCurrencyView, Quanto
from simcal.pricing.regression.basket import Basket
from simcal.pricing.regression.contracts import ContractValuer, traced
from simcal.pricing.regression.prepared import PreparedContract
from simcal.pricing.setup import Setup
from simcal.pricing.valuer import Valuer
from simcal.state.market import MarketState

Batch = tuple[int, ...]
"""The rows of some trades that share inner paths."""
Regressions = Mapping[Batch, Mapping[str, np.ndarray]]
"""The value regressions of each batch, as `ContractValuer.to_arrays` gives them."""


class BookValuers:
    """The valuers of a whole book. Each process builds them for itself, from arrays."""

    def __init__(self, setup: Setup, regressions: Regressions) -> None:
        self._setup, self._regressions, self._lock = setup, regressions, threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[Setup, Regressions]]:
        return BookValuers, (self._setup, self._regressions)

    @lazy
    def analytic(self) -> list[Converted]:
        return analytic_valuers(self._setup, self._setup.book.valued)

    @lazy
    def _contracts(self) -> list[Converted]:
        return [contract_valuer(self._setup, *each) for each in self._regressions.items()]

    def __iter__(self) -> Iterator[Converted]:
        with self._lock:  # or else each thread would build them all
            return iter(self.analytic + self._contracts)


class AnalyticKind(NamedTuple):
    """Trades that need no model share a valuer if this is the same."""

    is_swap: bool
    reads_rate_vols: bool
    settling_pair: str | None
    """The FX rate in whose foreign currency the trade settles."""
    quanto_currency: str | None
    reads_one_vol: bool
    """Whether its value depends on the vols at its own expiry alone, so that one bump gives its vega."""

    @classmethod
    def of(cls, setup: Setup, row: int) -> AnalyticKind:
        book, trade = setup.book, setup.book.trades[row]
        pair = book.underlyings[row][0] if row in book.denominations.settled_abroad else None
        needs = trade.needs
        return cls(
            needs.bonds, needs.rate_vols, pair, trade.currency if needs.quanto else None, needs.one_vol
        )


def analytic_valuers(setup: Setup, among: Iterable[int]) -> list[Converted]:
    """Return the valuers of those of some trades that need no model."""
    calibration, groups = setup.calibration, defaultdict(list)
    for row in among:
        if not (needs := (trade := setup.book.trades[row]).needs).model:
            reads_fit = (calibration.vanillas_read_model or needs.fit) and needs.vols
            groups[calibration.grid_for(trade.end * reads_fit), AnalyticKind.of(setup, row)].append(row)
    return [analytic_valuer(setup, rows, grid, setup.today(grid)) for (grid, _), rows in groups.items()]


def analytic_valuer(setup: Setup, rows: list[int], grid: Grid, today: MarketState) -> Converted:
    """Return the valuer of some trades of one `AnalyticKind`, which read the fits on `grid`."""
    book, markets, kind = setup.book, setup.source.markets, AnalyticKind.of(setup, rows[0])
    trades, view = [book.trades[row] for row in rows], None
    valuer: Valuer
    if kind.reads_rate_vols:
        valuer = RateOptionValuer(trades, rows, today, setup.source.currencies, setup.source.date)
    elif kind.is_swap:
        valuer = SwapValuer(trades, rows, today, markets, setup.source.date)  # type: ignore[arg-type]
    elif kind.quanto_currency:
        view = payment_currency_view(setup, rows)
        valuer = VanillaValuer(trades, rows, view(today))
    elif pair := kind.settling_pair:
        usual = functools.partial(VanillaValuer, positions=rows, today=today)
        valuer = ForeignSettlement(trades, pair, markets[pair].foreign, today, usual)
    else:
        valuer = VanillaValuer(trades, rows, today)
    return Converted(valuer, grid, book.denominations.trades, view)


def traced_contracts(setup: Setup, rows: Sequence[int], today: MarketState) -> list[PreparedContract]:
    """Trace a batch of trades into their programs, in the market `today` as their currency sees it."""
    book, source, pricing = setup.book, setup.source, setup.book.portfolio.pricing
    trades, names, currency = (
        [book.trades[row] for row in rows],
        book.underlyings[rows[0]],
        book.currency(rows[0]),
    )
    basket = Basket.of(
        names, currency, today.underlyings, source.economy, setup.inner_steps_per_year(rows[0])
    )
    if trades[0].composite:  # the product grows at the interest rate
        basket = basket._replace(quantos=np.zeros_like(basket.quantos))
    quanto = (
        Quanto(source, names[0], currency, max(each.end for each in trades)) if basket.quantos[0] else None
    )
    contracts = traced(trades, today, basket, quanto, pricing, source.seed)
    return [each._replace(jumps=book.jumps(row)) for each, row in zip(contracts, rows, strict=True)]


def contract_valuer(setup: Setup, rows: Batch, arrays: Mapping[str, np.ndarray]) -> Converted:
    """Return the valuer of a batch of trades that need a model, from the `arrays` of their regressions."""
    contracts = traced_contracts(setup, rows, payment_currency_view(setup, rows)(setup.today()))
    return converted_contracts(setup, ContractValuer.from_arrays(arrays, contracts, np.array(rows)))


def converted_contracts(setup: Setup, valuer: ContractValuer) -> Converted:
    view = payment_currency_view(setup, valuer.positions.tolist())
    return Converted(valuer, setup.source.grid, setup.book.denominations.trades, view)


def payment_currency_view(setup: Setup, rows: Sequence[int]) -> PaymentCurrencyView:
    """Return what restates the market in the currency that these trades pay in."""
    book, source = setup.book, setup.source
    currency, until = book.currency(rows[0]), max(book.trades[row].end for row in rows)
    names = dict.fromkeys(name for row in rows for name in book.underlyings[row])
    abroad = tuple(name for name in names if source.currencies.of[name] != currency)
    restated = () if book.trades[rows[0]].needs.model else abroad
    return PaymentCurrencyView(
        currency, abroad, {name: Quanto(source, name, currency, until) for name in restated}
    )
