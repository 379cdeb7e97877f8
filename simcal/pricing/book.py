"""A portfolio in a run's market: each trade's underlyings and currency, and what the run must simulate."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable

import numpy as np

from simcal.errors import InputError, one_of
from simcal.lazy import lazy
from simcal.market.curves import Market
from simcal.pricing.denominations import Denominations
from simcal.state.source import Source
from simcal.trades.netting import Credit
from simcal.trades.portfolio import Portfolio
from simcal.trades.trades import Trade

# With no more life than this, a trade that reads no rate hardly moves with the curve. At a rate vol of 1% and
# a correlation of 0.4, day 0's curve in place of the node's changes an equity forward's CVA by 0.5%.
_RATE_BLIND_YEARS = 1.0


class _NoTrades(Portfolio):
    """The portfolio of a run that only simulates and fits."""

    def __post_init__(self) -> None:
        pass


class Book:
    """A checked portfolio, or none. Lists are by row.

    The trades with the ids `unvalued` only give the book its dates, since their values come from elsewhere.
    """

    def __init__(self, booked: Portfolio | None, source: Source, unvalued: Collection[str] = ()) -> None:
        if not isinstance(booked, Portfolio | None):
            raise InputError(f"portfolio must be a Portfolio, not {booked!r}")
        self._markets, self._currencies = markets, currencies = source.markets, source.currencies
        self._economy = source.economy
        self.booked = booked or _NoTrades(())
        """The portfolio as it was given."""
        self.base_market = Market(rate=currencies[currencies.base].rate, date=source.date)
        dated = self.booked.dated(source.date).with_hazards(self.base_market)
        self.denominations = Denominations(
            dated, list(map(self._names_of, dated.trades)), markets, currencies
        )
        self.portfolio = self.denominations.portfolio
        """With times in years, hazard rates, and each trade's currency restated."""
        self.trades = self.portfolio.trades
        self.underlyings = list(map(self._names_of, self.trades))
        """These include a composite's FX rates."""
        self.valued = [row for row, trade in enumerate(self.trades) if trade.id not in unvalued]
        self.unvalued = np.flatnonzero(~self.mask(self.valued))
        for trade in (self.trades[row] for row in self.valued if self.trades[row].has_no_terms):
            raise InputError(f"only a host can value trade {trade.id!r}, and no `host_value` is given for it")
        self.credit_underlyings: dict[Credit, str] = {}
        """The underlying of each counterparty with wrong-way risk."""
        for terms in self.portfolio.netting_sets:
            if (credit := terms.counterparty) and credit.is_dependent:
                whose = f"the underlying of the counterparty of netting set {terms.id!r}"
                self.credit_underlyings[credit] = one_of(whose, credit.underlying or self._only, markets)
        self.fixing_times = self._fixing_times()
        """By underlying, when the book reads its spot."""
        self.names = tuple(name for name in markets if name in self.fixing_times) or tuple(markets)[:1]
        """The underlyings that the book needs, and at least one."""

    @property
    def _only(self) -> str | None:
        return next(iter(self._markets)) if len(self._markets) == 1 else None

    def _names_of(self, trade: Trade) -> tuple[str, ...]:
        if not trade.on_underlying:
            return ()
        return tuple(
            name
            if name in self._markets
            else one_of(f"the underlying of trade {trade.id!r}", name, self._markets)
            for name in trade.underlyings or (self._only,)
        )

    def _fixing_times(self) -> dict[str, np.ndarray]:
        times = defaultdict(list, {name: [np.empty(0)] for name in self.credit_underlyings.values()})
        times |= {name: list(each) for name, each in self.denominations.fixing_times.items()}
        # Capital reads the spots of the unvalued trades too.
        for row in range(len(self.trades)) if self.portfolio.capital else self.valued:
            for name in self.underlyings[row]:
                times[name].append(self.trades[row].fixing_times)
        return {name: np.unique(np.concatenate(each)) for name, each in times.items()}

    def mask(self, rows: Iterable[int]) -> np.ndarray:
        chosen = np.zeros(len(self.trades), bool)
        chosen[list(rows)] = True
        return chosen

    def currency(self, row: int) -> str | None:
        """Return the currency that a trade pays in."""
        return self.denominations.trades[row] or self._currencies.base

    def assets(self, row: int) -> tuple[str, ...]:
        """Return the underlyings that a trade's inner paths step: its own, and a quanto's FX rates."""
        return self._economy.moving(self.underlyings[row], self.currency(row))

    def jumps(self, row: int) -> np.ndarray | None:
        """Return the factors on a trade's spots when its counterparty defaults, or None if all are 1."""
        credit = self._counterparties[self.trades[row].netting_set]
        if not (credit and credit.jump and self.credit_underlyings[credit] in self.underlyings[row]):
            return None
        return 1 + np.float32(credit.jump) * (
            np.array(self.underlyings[row]) == self.credit_underlyings[credit]
        )

    @lazy
    def _counterparties(self) -> dict[str, Credit | None]:
        return {terms.id: terms.counterparty for terms in self.portfolio.netting_sets}

    def payment_currencies(self, row: int) -> tuple[str | None, ...]:
        """Return that currency, and any in which its other legs pay."""
        return self.currency(row), *self.trades[row].needs.other_currencies

    def curve_readers(self) -> dict[str | None, tuple[str, float]]:
        """Return `Timeline.curve_readers`."""
        readers: dict[str | None, tuple[str, float]] = {}
        for row in self.valued:
            trade, names = self.trades[row], self.underlyings[row]
            reads_rates = trade.needs.bonds or trade.stated_rates is not None
            until = float(self.portfolio.last_payments[row]) - (0 if reads_rates else _RATE_BLIND_YEARS)
            grown_in = (
                each
                for name in names
                for each in (self._currencies.of[name], *self._currencies.pairs.get(name, ()))
            )
            for currency in (*self.payment_currencies(row), *grown_in):
                if until > readers.get(currency, ("", 0.0))[1]:
                    readers[currency] = trade.id, until
        return readers

    def markets_of(self, rows: Iterable[int]) -> list[str]:
        """Return those that some trades' values come from: underlyings, FX rates and, for swaps, curves."""
        names = set[str]()
        for row in rows:
            names.update(self.assets(row))
            names.update(
                pair for each in self.payment_currencies(row) for pair, _ in self._currencies[each].route
            )
        return [name for name in self._markets if name in names] or list(self._markets)[:1]

    @lazy
    def reads(self) -> list[tuple[str, ...]]:
        """The underlyings that each trade's value may depend on: its own, and FX rates that convert it."""
        pairs = tuple(name for name in self.names if name in self._currencies.pairs)
        rows = zip(self.trades, self.denominations.trades, self.underlyings, strict=True)
        return [names + pairs * bool(trade.currency or currency) for trade, currency, names in rows]

    @lazy
    def pay_times(self) -> np.ndarray:
        return np.array([trade.pay_time for trade in self.trades])

    @lazy
    def modelled(self) -> list[int]:
        """The rows of the valued trades that need a model."""
        return [row for row in self.valued if self.trades[row].needs.model]

    @lazy
    def reads_forwards(self) -> dict[str | None, np.ndarray]:
        """By currency, a mask of the trades whose forwards or discounting depend on its curve, but swaps."""
        known, masks = self._currencies, {name: self.mask(()) for name in self._currencies}
        for row in (row for row in self.valued if not self.trades[row].needs.bonds):
            masks[self.currency(row)][row] = True
            for name in self.underlyings[row]:
                for currency in (known.of[name], *known.pairs.get(name, ())):
                    masks[currency][row] = True
        return masks
