"""The initial margin of a book's netting sets at every node, under SIMM or as a quantile."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from simcal.errors import InputError
from simcal.lazy import lazy
from simcal.pricing.date import Date
from simcal.pricing.regression.batches import Wants, traced_by_row
from simcal.pricing.setup import Setup
from simcal.risk.exposure.netting import Netting
from simcal.risk.greeks import SPOT_BUMP, Bumps
from simcal.risk.margin.currency_swaps import Payments, by_currency
from simcal.risk.margin.revaluation import CHANGES, PeriodMargin, further_bytes
from simcal.risk.measure import Measure
from simcal.risk.rate_deltas import RATE_TENORS
from simcal.risk.simm import Sensitivity, Simm
from simcal.scenarios.timeline import SAME_TIME
from simcal.trades.exemptions import currency_swap_legs

_NEAR_YEARS = 1.0  # how far past its end a contract under SIMM may observe a rate


class Threshold(NamedTuple):
    sets: list[int]
    """The positions of the netting sets that share it."""
    amount: float
    currency: str | None


def _thresholds(setup: Setup) -> list[Threshold]:
    """Return one for each group of counterparties that shares its threshold, and each other set's own."""
    found: dict[int | str, Threshold] = {}
    for i, terms in enumerate(sets := setup.book.portfolio.netting_sets):
        if not (terms.collateral and terms.initial_margin and terms.initial_margin.threshold):
            continue
        head = terms.firm and terms.firm.lineage[0]
        own = Threshold(
            [], terms.initial_margin.threshold, terms.collateral.currency or setup.source.currencies.base
        )
        shared = found.setdefault(head.name if head and head.shares_threshold else i, own)
        if head and shared[1:] != own[1:]:
            raise InputError(
                f"netting sets {sets[shared.sets[0]].id!r} and {terms.id!r} share the initial margin "
                f"threshold of the group {head.name!r}, but state different amounts or currencies. Give both "
                f"the whole threshold or, if each has its own part, give {head.name!r} shares_threshold=False"
            )
        shared.sets.append(i)
    return list(found.values())


def _check_simm_rates(setup: Setup, rows: list[int], whose: str) -> None:
    """Refuse options on rates, be they built in or contracts, and contracts that observe long rates."""
    trades, has_models = setup.book.trades, bool(setup.source.economy.models)
    traced = traced_by_row(setup, [row for row in rows if has_models or trades[row].stated_rates is not None])
    advice = "use VarMargin, or put the trade in a netting set without SIMM"
    for row in rows:
        trade, each = trades[row], traced.get(row)
        if trade.needs.rate_vols or (each and each.basket.rates and each.program.is_option_on_rates()):
            raise InputError(
                f"{whose} is SIMM, which needs the rate vega of trade {trade.id!r}, and a run has none: "
                f"{advice}"
            )
        if each and (maturity := each.program.longest_rate()) > trade.end + _NEAR_YEARS + SAME_TIME:
            raise InputError(
                f"{whose} is SIMM, which needs rate deltas by tenor, but trade {trade.id!r} observes a rate "
                f"to {maturity:g} years and has its whole delta at its end, {trade.end:g}: {advice}"
            )


@dataclass(frozen=True, eq=False, repr=False)
class InitialMargin(Measure):
    """It gives "initial_margin" (received or posted, netting set, path), not discounted, once `drawn`.

    That is what is exchanged, which is the part above the threshold.
    """

    setup: Setup
    netting: Netting
    positions: dict[int, list[str]]
    """The netting sets that have initial margin, with the underlyings that their trades read."""
    bumps: Bumps | None
    """For SIMM, if any set is under it."""
    thresholds: list[Threshold]
    periods: tuple[PeriodMargin, ...] = ()
    """One for each margin period of a `VarMargin`."""

    @classmethod
    def of(cls, setup: Setup, netting: Netting) -> InitialMargin:
        book, base, positions = setup.book, setup.source.currencies.base, {}
        sets = book.portfolio.netting_sets
        for i, (terms, members) in enumerate(zip(sets, book.portfolio.members, strict=True)):
            if (model := terms.initial_margin) is None:
                continue
            whose = f"the initial margin of netting set {terms.id!r}"
            for trade in (book.trades[row] for row in members):
                if trade.needs.model and setup.calibration.calibrator is None:
                    raise InputError(f"{whose} needs a calibrator, to value trade {trade.id!r} at other vols")
            if isinstance(model, Simm):
                _check_simm_rates(setup, members.tolist(), whose)
            if isinstance(model, Simm) and base not in (None, model.currency):
                raise InputError(
                    f"{whose} is in {model.currency}, and the book in {base}: give Simm "
                    f"currency={base!r}, and as `usd` the value of a US dollar in it"
                )
            read = {name for row in np.setdiff1d(members, book.unvalued) for name in book.reads[row]}
            positions[i] = [name for name in setup.source.markets if name in read]
        simm = [i for i, each in enumerate(sets) if isinstance(each.initial_margin, Simm)]
        return cls(setup, netting, positions, Bumps(setup, simm) if simm else None, _thresholds(setup))

    def _sets(self, simm: bool) -> list[int]:
        sets = self.setup.book.portfolio.netting_sets
        return [i for i in self.positions if isinstance(sets[i].initial_margin, Simm) == simm]

    def _rows(self, simm: bool) -> frozenset[int]:
        return frozenset(
            row for i in self._sets(simm) for row in self.setup.book.portfolio.members[i].tolist()
        )

    def drawn(self) -> InitialMargin:
        """Return this measure with the sample of moves that each `VarMargin` needs."""
        by_period = defaultdict[float, list[int]](list)
        for i in self._sets(simm=False):
            by_period[self.setup.book.portfolio.netting_sets[i].margin_period].append(i)
        periods = tuple(PeriodMargin(self.setup, *each) for each in by_period.items())
        return dataclasses.replace(self, periods=periods)

    def wants(self, setup: Setup) -> Wants:
        return Wants(self._rows(simm=True), self._rows(simm=True), self._rows(simm=False))

    def bytes_per_path(self, surface_bytes: int) -> int:
        """Return roughly what a date's work takes, where all surfaces of a path take `surface_bytes`."""
        source, found = self.setup.source, 4 * CHANGES * sum(map(len, self.positions.values()))
        if further := further_bytes(self.setup, self._sets(simm=False)):
            found += further + 4 * surface_bytes  # with four more levels of the vols
        if self.bumps:
            greeks = (source.grid.shape[0] + 2) * len(source.markets) + len(RATE_TENORS) * len(
                source.currencies
            )
            found += 32 * greeks * self.bumps.subset_count
        return found

    def _due(self, time: float) -> set[int]:
        """Return the netting sets that still have trades, and for which this is a default date."""
        groups = (each for each in self.netting.groups if abs(each.times - time).min() <= SAME_TIME)
        return {i for each in groups for i in each.sets[each.maturities > time + SAME_TIME].tolist()}

    def exchanged(self, date: Date) -> np.ndarray:
        """Return the array that `at` gives, which is found once for all the measures that read it."""
        return date.once(self, lambda: self.at(date)["initial_margin"])

    def at(self, date: Date) -> dict[str, np.ndarray]:
        """Return 0 for the sets that are not due, so that each set costs only on its own dates."""
        sets = self.setup.book.portfolio.netting_sets
        found = np.zeros((2, len(sets), len(date.paths)))
        for i, rows in self.simm_rows(date).items():
            found[0, i], found[1, i] = sets[i].initial_margin.margin(rows)
        for period in self.periods:
            period.add_margins(date, self._due(date.time), found)
        self._take_thresholds(date, found)
        return {"initial_margin": found}

    def _take_thresholds(self, date: Date, margins: np.ndarray) -> None:
        """Leave each set its share of what its group's margins exceed their threshold by."""
        for sets, threshold, currency in self.thresholds:
            own, has_stopped = margins[:, sets], date.time >= self.netting.stops[sets, None] - SAME_TIME
            # The first date after a set's break still stands for the days before it, for that set alone.
            total = (own * ~has_stopped).cumsum(axis=1)[:, -1:] + own * has_stopped
            excess = np.maximum(total - threshold * date.market.fx(currency), 0)
            margins[:, sets] = excess * np.divide(own, total, out=np.zeros_like(own), where=total > 0)

    @lazy
    def _currency_swaps(self) -> dict[int, tuple[dict[str | None, Payments], dict[str | None, Payments]]]:
        """By SIMM set and currency: its cross-currency swaps' payments that count, and the exempt ones."""
        portfolio, found = self.setup.book.portfolio, {}
        for i in self._sets(simm=True):
            valued = np.setdiff1d(portfolio.members[i], self.setup.book.unvalued)
            trades = (portfolio.trades[row] for row in valued)
            legs, principal = currency_swap_legs(trades, self.setup.source.date)
            exempt = principal if portfolio.netting_sets[i].initial_margin.exempt_principal else []
            counted = [*legs, *(each._replace(amounts=-each.amounts) for each in exempt)]
            found[i] = by_currency(counted), by_currency(exempt)
        return found

    def simm_rows(self, date: Date) -> dict[int, list[Sensitivity]]:
        """Return the sensitivities of each netting set under SIMM that is due, by its position."""
        return date.once("simm rows", lambda: self._simm_rows(date))

    def _simm_rows(self, date: Date) -> dict[int, list[Sensitivity]]:
        bumps, book, currencies = self.bumps, self.setup.book, self.setup.source.currencies
        if bumps is None or not (due := sorted(self._due(date.time) & bumps.simm_subsets.keys())):
            return {}
        chosen = book.mask(np.concatenate([book.portfolio.members[i] for i in due]))
        chosen[book.unvalued] = False
        delta, vega, rate_delta = (
            bumps.spot_greeks(date, chosen)[0],
            bumps.vega(date, chosen),
            bumps.rate_deltas(date, chosen),
        )
        found, columns = {}, {name: i for i, name in enumerate(self.setup.source.markets)}
        for i in due:
            simm, rows = self.setup.book.portfolio.netting_sets[i].initial_margin, []
            (counted, exempt), (first, second) = self._currency_swaps[i], bumps.simm_subsets[i]
            for product, subset, left_out in (("Equity", first, {}), ("RatesFX", second, exempt)):
                exempt_spot, exempt_rates = _deltas(date, left_out)
                for name in self.positions[i]:
                    at, pair = columns[name], "".join(map(str, currencies.pairs.get(name, ())))
                    cash_delta, own = date.underlying(name).spot * delta[:, at, subset], vega[:, at, subset]
                    cash_delta = cash_delta - exempt_spot.get(name, 0.0)
                    rows += simm.sensitivities(name, cash_delta, own, bumps.vega_times, pair, product)
                for at, currency in enumerate(currencies):
                    deltas = rate_delta[:, at, subset] - exempt_rates.get(currency, 0.0)
                    bonds = functools.partial(_bonds, date, currency)
                    rows += simm.rate_sensitivities(currency or simm.currency, deltas, bonds, product)
            for currency, payments in counted.items():
                if currency and currency != "USD":  # each basis is quoted against the dollar
                    rows.append(simm.basis_sensitivity(currency, payments.basis_delta(date.market)))
            found[i] = [row for row in rows if row.amount.any()]
        return found


def _deltas(
    date: Date, payments: dict[str | None, Payments]
) -> tuple[dict[str, np.ndarray], dict[str | None, np.ndarray]]:
    """Return the cash deltas of known `payments` by FX rate, as `Bumps` finds them, and their rate deltas."""
    by_spot, by_rate = dict[str, np.ndarray](), {}
    for currency, each in payments.items():
        value, by_rate[currency] = each.value_and_deltas(date.market)
        for pair, power in date.market.currencies[currency].route:
            slope = ((1 + SPOT_BUMP) ** power - (1 - SPOT_BUMP) ** power) / (2 * SPOT_BUMP)
            by_spot[pair] = by_spot.get(pair, 0.0) + slope * value
    return by_spot, by_rate


def _bonds(date: Date, currency: str | None, years: np.ndarray) -> np.ndarray:
    return date.market.currencies[currency].discount(date.time + years)
