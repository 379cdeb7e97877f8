"""The [portfolio] of a scenario file: its trades, their past closes, and the terms of its netting sets."""

from __future__ import annotations

import datetime
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

import simcal
from simcal.errors import InputError
from simcal.files import PathLike
from simcal.formats.bad_trades import TradeLog, described
from simcal.formats.cells import listed
from simcal.formats.faults import Faults
from simcal.formats.fixings import read_fixings, under_names
from simcal.formats.scenario import schema
from simcal.formats.scenario.agreements import Agreements, when
from simcal.formats.scenario.capital import read_capital
from simcal.formats.scenario.values import built, credit, file_and_options, file_in, showing_options

if TYPE_CHECKING:
    from simcal.market.curves import Curve, Market
    from simcal.scenarios.scenario import Scenario
    from simcal.trades.netting import NettingSet
    from simcal.trades.portfolio import Portfolio
    from simcal.trades.roll import Rolled
    from simcal.trades.trades import Trade

Events = dict[str, str]
Filled = Mapping[str, list[datetime.date]]


@dataclass(frozen=True)
class Book:
    """Reads a [portfolio]. Without the `markets`, as when they have faults, it can only `check`."""

    section: schema.PortfolioSection
    folder: Path
    today: datetime.date | None
    underlyings: Sequence[str]
    markets: Mapping[str, Market] = field(default_factory=dict)
    rate: float | Curve = 0.0
    """The base currency's, which turns CDS upfronts into spreads."""
    currency: str | None = None
    """The base currency."""
    log: TradeLog = field(default_factory=TradeLog)
    """It takes the trades that cannot be read or rolled, and `portfolio` goes on without them."""
    terms: list[NettingSet] | None = None
    """The netting sets, if they have been read already."""
    only: Collection[str] | None = None
    """If given, the netting sets whose trades are wanted."""

    @classmethod
    def in_scenario(cls, section: schema.PortfolioSection, folder: Path, scenario: Scenario) -> Book:
        base = scenario.currencies[scenario.currencies.base]
        return cls(section, folder, scenario.date, scenario.names, scenario.markets, base.rate, base.name)

    def check(self) -> None:
        """Refuse all the faults that can be found without the markets."""
        self._parts()

    def portfolio(self) -> tuple[Portfolio | None, Events, Filled]:
        """Return the portfolio on day 0, what past fixings did to its trades, and the days without one.

        There is no portfolio if every live trade is bad.
        """
        trades, closes, netting_sets, settings = self._parts()
        if not trades and not self.log.bad:
            raise InputError("needs a file of trades, or [[portfolio.trades]]")
        trades, events = rolled = self._rolled(trades, closes)
        if not trades and not self.log.bad:
            raise InputError(f"every trade has ended by {self.today}")
        portfolio = simcal.Portfolio(trades, netting_sets, **settings) if trades else None
        return portfolio, events, dict(rolled.filled)

    def further_trades(self, path: PathLike) -> tuple[list[Trade], Events]:
        """Read and roll another file of trades. It has the columns of the book's own."""
        from simcal.formats.portfolio import read_trades

        options = {name: each for name, each in self._layout.items() if name not in ("sheet", "row")}
        context = self._context(self.netting_sets())
        trades = read_trades(path, market=self.markets, **options, **context, log=self.log)
        rolled = self._rolled(trades, self._closes())
        Faults(described(self.log.bad)).refuse()
        return rolled

    def netting_sets(self) -> list[NettingSet]:
        """Return the terms of all the netting sets, those without trades too."""
        return self.terms or Agreements(self.section, self.folder, self.today, self.rate).netting_sets()

    @property
    def _layout(self) -> dict[str, Any]:
        return self.section.model_dump(
            include={*schema.TableSection.model_fields, "ignore"}, exclude_none=True
        )

    def _context(self, netting_sets: Sequence[NettingSet]) -> dict[str, Any]:
        return {
            "today": self.today,
            "underlyings": self.underlyings,
            "netting_sets": [each.id for each in netting_sets],
            "may_have_expired": bool(self.section.fixings) or not (self.markets or self.today),
        }

    def _parts(self) -> tuple[list[Trade], pd.DataFrame | None, list[NettingSet], dict[str, Any]]:
        """Return the trades, the closes, the netting sets and the keywords of `Portfolio`."""
        from simcal.formats.portfolio import read_trades
        from simcal.formats.trade_rows import trades_from_rows

        section, faults, trades, closes, netting_sets = self.section, Faults(), list["Trade"](), None, []
        of_terms = Faults()
        with of_terms.noting():
            netting_sets = self.netting_sets()
        if of_terms.found and not (section.agreements or section.counterparties or section.limits):
            netting_sets = list(
                map(simcal.NettingSet, section.netting_sets)
            )  # their names can still be checked
        context: dict[str, Any] = self._context(netting_sets) | {"log": self.log}
        with faults.noting():
            if section.file:
                trades += read_trades(
                    file_in(self.folder, section.file),
                    market=self.markets,
                    only=self.only,
                    **self._layout,
                    **context,
                )
        with faults.noting():
            trades += trades_from_rows(section.trades, **context)
        with faults.noting("fixings"):
            closes = self._closes()
        faults.found += of_terms.found
        given = {name: each for name, each in section if name not in schema.BookSection.model_fields}
        settings = self._terms(given, faults)
        if not self.markets and not self.today:  # the quotes that could not be read may have day 0
            faults.found = [each for each in faults.found if "day 0" not in each]
            self.log.bad[:] = [each for each in self.log.bad if "day 0" not in each.reason]
        faults.refuse()
        trades = [each for each in trades if self.only is None or each.netting_set in self.only]
        return trades, closes, netting_sets, settings

    def _terms(self, given: dict[str, Any], faults: Faults) -> dict[str, Any]:
        """Return the keys that are given, with their tables built into objects."""
        found = {}
        for name, value in given.items():
            with faults.noting(name):
                if value is None:
                    continue
                if name == "pfe_buckets":
                    value = list(map(when, value))
                elif name == "own_credit":
                    value = credit(value, self.folder, self.today, self.rate)
                elif name in ("funding", "pricing"):
                    value = built(getattr(simcal, name.title()), value, self.folder, self.today)
                elif name == "capital":
                    value = read_capital(value, self._context(()))
                found[name] = value
        return found

    def _closes(self) -> pd.DataFrame | None:
        """Return the closes of all the files of fixings, under the scenario's names."""
        given, faults, tables = self.section.fixings, Faults(), []
        for each in given if isinstance(given, list) else [given] * bool(given):
            with faults.noting(), showing_options(each):
                path, options = file_and_options(each, self.folder, "underlying")
                tables.append(under_names(read_fixings(path, **options), self.underlyings))
        faults.refuse()
        closes = pd.concat(tables, axis=1, sort=True) if tables else None
        if closes is not None and closes.columns.has_duplicates:
            raise InputError(
                f"two files have closes of {closes.columns[closes.columns.duplicated()][0]}: give each its "
                'own, as in { file = "spx.csv", underlying = "SPX" }'
            )
        return closes

    def _rolled(self, trades: list[Trade], closes: pd.DataFrame | None) -> Rolled:
        from simcal.trades.roll import Rolled

        if closes is None:
            return Rolled(trades, {})
        try:
            return self._all_rolled(trades, closes)
        except InputError:
            self._all_rolled([], closes)  # a fault of the closes or the calendars is no trade's
        with warnings.catch_warnings(action="ignore"):  # of filled days, which the last roll tells
            sound = self._that_roll(trades, closes)
        return self._all_rolled(sound, closes)

    def _that_roll(self, trades: list[Trade], closes: pd.DataFrame) -> list[Trade]:
        """Return the trades that can be rolled, and log the others. They are found by halving."""
        try:
            self._all_rolled(trades, closes)
        except InputError as error:
            if half := len(trades) // 2:
                return self._that_roll(trades[:half], closes) + self._that_roll(trades[half:], closes)
            self.log.reject(trades[0].id, trades[0].netting_set, str(error))
            return []
        return trades

    def _all_rolled(self, trades: list[Trade], closes: pd.DataFrame) -> Rolled:
        try:
            return simcal.roll(
                trades, closes, self.markets, calendars=self.section.calendars, currency=self.currency
            )
        except InputError as error:
            if not any(f" {name} " in str(error) for name in {*self.underlyings} - {*closes.columns}):
                raise
            raise InputError(
                f"{error}. The fixings are those of {listed(closes.columns)}: to say what a file holds, "
                'write fixings = { file = "FILE", underlying = "NAME" }'
            ) from None
