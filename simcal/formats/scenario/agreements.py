"""The netting sets of a scenario file, with their counterparties and limits, typed in or from tables."""

from __future__ import annotations

import dataclasses
import datetime
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from simcal.errors import InputError
from simcal.formats import counterparties as tables
from simcal.formats.cells import Spelling
from simcal.formats.faults import Faults, at
from simcal.formats.scenario import schema
from simcal.formats.scenario.values import (
    built,
    credit,
    file_and_options,
    initial_margin,
    is_file,
    lowered,
    numbers,
    showing_options,
)
from simcal.market.curves import Curve
from simcal.trades.netting import Collateral, Counterparty, NettingSet


def when(given: Any) -> Any:
    """Read a time that may be text: years, a tenor or a date."""
    try:
        return tables.when_of(given, Spelling([])) if isinstance(given, str) else given
    except InputError as error:
        raise InputError(f"{given!r} {error}") from None


@dataclass(frozen=True)
class Agreements:
    """Reads those keys of a [portfolio]. `rate` is the base currency's."""

    section: schema.PortfolioSection
    folder: Path
    today: datetime.date | None
    rate: float | Curve

    def netting_sets(self) -> list[NettingSet]:
        """Return them all, even without trades. A counterparty that none names holds one of its own name."""
        faults, firms, found = Faults(), dict[str, Counterparty](), dict[str, NettingSet]()
        with faults.noting():
            firms = self._counterparties()
        with faults.noting("agreements"):
            if given := self.section.agreements:
                found = {each.id: each for each in self._read(tables.read_netting_sets, given, firms, "simm")}
        for id, typed in self.section.netting_sets.items():
            if id in found:
                faults.found.append(f"netting_sets.{id}: it is in the agreements too: keep one of them")
            found[id] = self._netting_set(id, typed, firms, faults)
        faults.refuse()
        named = {each.firm.name for each in found.values() if each.firm}
        for name in (name for name in firms if name not in named):
            terms = found.get(name, NettingSet(name))
            if not terms.firm:
                own = terms.counterparty or firms[name].credit
                found[name] = dataclasses.replace(terms, firm=firms[name], counterparty=own)
        return list(found.values())

    def _read(self, read: Callable[..., Any], given: Any, first: Any = None, *further: str) -> Any:
        with showing_options(given):
            path, options = file_and_options(given, self.folder, "ignore", *further)
            if "simm" in options:
                table = options["simm"] if isinstance(options["simm"], dict) else {"simm": options["simm"]}
                table = {"simm" if name == "file" else name: each for name, each in lowered(table).items()}
                options["simm"] = initial_margin(table, self.folder)
            return read(path, *[first] * (first is not None), **options)

    def _counterparties(self) -> dict[str, Counterparty]:
        section, faults, limits, found = self.section, Faults(), tables.Limits(), {}
        with faults.noting("limits"):
            limits = self._read(tables.read_limits, section.limits) if section.limits else {}
        with faults.noting("counterparties"):
            if is_file(given := section.counterparties or {name: {} for name in limits}):
                found = self._read(tables.read_counterparties, given, limits)
            else:
                lowered(given)  # refuses what is no table
                found = tables.with_parents(
                    {name: self._keywords(name, given[name]) for name in given}, limits
                )
        faults.refuse()
        return found

    def _keywords(self, name: str, table: Any) -> dict[str, Any]:
        with at(name):
            terms = lowered(table, ("parent", "limits", "credit", "shares_threshold"))
            if "credit" in terms:
                terms["credit"] = credit(terms["credit"], self.folder, self.today, self.rate)
            if isinstance(limits := numbers(terms.get("limits")), dict):
                limits = [(when(end), numbers(size)) for end, size in limits.items()]
        return terms | ({} if limits is None else {"limits": limits})

    def _netting_set(
        self, id: str, given: schema.NettingSetSection, firms: dict[str, Counterparty], faults: Faults
    ) -> NettingSet:
        terms, place = NettingSet(id), f"netting_sets.{id}."
        with faults.noting(place + "counterparty"):
            if isinstance(given.counterparty, str):
                firm = tables.counterparty_named(given.counterparty, firms)
                terms = NettingSet(id, firm.credit, firm=firm)
            elif given.counterparty is not None:
                terms = NettingSet(id, credit(given.counterparty, self.folder, self.today, self.rate))
        with faults.noting(place + "collateral"):
            if given.collateral is not None:
                terms = dataclasses.replace(
                    terms, collateral=built(Collateral, given.collateral, self.folder, self.today)
                )
        with faults.noting(place + "break_date"):
            terms = dataclasses.replace(terms, break_date=when(given.break_date))
        return terms
