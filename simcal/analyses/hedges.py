"""Restates the risk to credit and to rates by the quotes of the CDS and the swaps that hedge it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from simcal.analyses.factors import CREDIT_BUMP, Factor
from simcal.analyses.shifts import CreditShift, QuoteShift, Shift
from simcal.market.bootstrap import cds_legs, cds_maturities, par_swaps
from simcal.pricing.book import Book
from simcal.scenarios.scenario import Scenario
from simcal.scenarios.timeline import SAME_TIME
from simcal.trades.netting import Credit

HEDGE_KINDS = {"credit": "cds", "rate": "swap"}
"""The instruments that hedge each kind of factor."""
BOOK = -1
"""The place of the whole book, after the netting sets."""
_STEP = 1e-6  # of a forward rate, for the slopes of par rates


class Hedge(NamedTuple):
    """One instrument. The sensitivity to its quote is that of a `factor`, for the netting set at `place`."""

    factor: Factor
    place: int
    name: str
    maturity: object
    annuity: float
    """What a unit of its notional gains, in the base currency, per unit of its quote."""


def hedges_of(scenario: Scenario, book: Book, factors: Sequence[Factor]) -> list[Hedge]:
    """List the CDS for each netting set's counterparty, and the swaps of each currency."""
    credit = [each for each in factors if (each.kind, each.name) == ("credit", "counterparty")]
    found = [*_quoted_cds(scenario, book), *_implied_cds(scenario, book, credit)]
    found.sort(key=lambda each: each.place)
    for currency in scenario.currencies:
        own = [each for each in factors if (each.kind, each.name) == ("rate", currency or "base")]
        found += _swaps(scenario, book, currency, own)
    return found


def _combined(kind: str, factors: Sequence[Factor], shares: np.ndarray) -> Factor:
    """Return the sum of `factors` times their `shares`, each of which may be a column by netting set."""
    weights: dict[Shift, float | np.ndarray] = {}
    for factor, share in zip(factors, shares, strict=True):
        weights |= {shift: weight * share for shift, weight in factor.weights.items()}
    return Factor(kind, "", np.nan, weights)


def _credits(book: Book, quoted: bool) -> dict[int, Credit]:
    """Return, by netting set, the counterparties that can cause a loss, and have CDS quotes or have none."""
    credits = enumerate(each.counterparty for each in book.booked.netting_sets)
    return {i: each for i, each in credits if each and each.recovery < 1 and quoted == (each.cds is not None)}


def _quoted_cds(scenario: Scenario, book: Book) -> Iterator[Hedge]:
    """Yield each quoted CDS up to the first that outlasts the netting set. Later ones do not count."""
    credits, portfolio = _credits(book, quoted=True), book.portfolio
    ids = frozenset(portfolio.netting_sets[i].id for i in credits)

    @functools.cache
    def factor(place: int) -> Factor:
        return Factor("cds", "", np.nan, {QuoteShift(ids, CREDIT_BUMP, place=place): 1 / CREDIT_BUMP})

    for i, credit in credits.items():
        years, terms = cds_maturities(credit.cds, scenario.date), portfolio.netting_sets[i]
        end = portfolio.last_payments[portfolio.members[i]].max()
        labels = list(years)[: 1 + sum(time < end - SAME_TIME for time in years.values())]
        assert terms.counterparty
        legs = cds_legs(
            labels, terms.counterparty.curve, credit.recovery, book.base_market.rate, scenario.date
        )
        for place, (label, annuity) in enumerate(zip(labels, legs[1].tolist(), strict=True)):
            yield Hedge(factor(place), i, terms.id, label, annuity)


def _implied_cds(scenario: Scenario, book: Book, factors: Sequence[Factor]) -> Iterator[Hedge]:
    """Yield a CDS for each of the credit `factors`, at the par spread that a given hazard rate implies."""
    shifts = [each for factor in factors for each in factor.weights if isinstance(each, CreditShift)]
    tenors, sets = [each.tenor for each in factors], book.booked.netting_sets

    @functools.cache
    def contracts(credit: Credit) -> tuple[np.ndarray, np.ndarray]:
        """Return the shares (contract, factor) in each contract's risk, and the annuities."""
        own, *wider = (
            cds_legs(tenors, each.curve, credit.recovery, book.base_market.rate, scenario.date)
            for each in (credit, *(shift.widened(credit, scenario) for shift in shifts))
        )
        return np.linalg.inv([(np.divide(*each) - np.divide(*own)) / CREDIT_BUMP for each in wider]), own[1]

    credits, shares = _credits(book, quoted=False), np.zeros((len(factors), len(factors), len(sets), 1))
    for i, credit in credits.items():
        shares[..., i, 0] = contracts(credit)[0]
    for place, own in enumerate(shares):
        factor = _combined("cds", factors, own)
        for i, credit in credits.items():
            yield Hedge(factor, i, sets[i].id, tenors[place], float(contracts(credit)[1][place]))


def _swaps(
    scenario: Scenario, book: Book, currency: str | None, factors: Sequence[Factor]
) -> Iterator[Hedge]:
    """Yield the swaps that a currency's curve was built from, or else one for each of the `factors`.

    Between two of their maturities the forward rate moves as one. Within a factor's period, its risk is taken
    as evenly spread, up to the book's last payment.
    """
    curve, route = scenario.currencies[currency].rate, scenario.currencies[currency].route
    swaps = par_swaps(curve, [each.tenor for each in factors])
    edges = np.array([0, *(each.times[-1] for each in swaps[:-1]), np.inf])

    def overlaps(times: np.ndarray) -> np.ndarray:
        """Return the years (piece, time) that each piece of the curve has before each time."""
        return times.clip(edges[:-1, None], edges[1:, None]) - edges[:-1, None]

    slopes, annuities = [], []
    for _, times, accruals in swaps:
        moves = np.vstack([0 * times, _STEP * overlaps(times)])
        discounts = np.exp(-curve.integral(times) - moves)
        rates = (discounts[:, 0] - discounts[:, -1]) / (discounts[:, 1:] @ accruals)
        slopes.append((rates[1:] - rates[0]) / _STEP)
        annuities.append(discounts[0, 1:] @ accruals)
    periods = np.minimum([0, *(each.tenor for each in factors)], book.portfolio.last_payments.max())
    spread = np.diff(overlaps(periods)) / np.diff(periods).clip(_STEP)
    fx = np.prod([scenario.markets[name].spot ** power for name, power in route])
    for swap, shares, annuity in zip(
        swaps, np.linalg.solve(np.transpose(slopes), spread), annuities, strict=True
    ):
        if abs(shares).max() > _STEP:  # a swap beyond the book has no risk
            yield Hedge(
                _combined("swap", factors, shares), BOOK, factors[0].name, swap.maturity, annuity * fx
            )
