"""The books of a back-test, struck again on each date in units of that date's spot. Carry is 0."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtr

from simcal.analyses.backtest.surfaces import Surfaces
from simcal.errors import InputError
from simcal.kernels.black import black_price
from simcal.market.curves import Market
from simcal.market.dates import years
from simcal.trades.portfolio import Portfolio

_STANDARD_SPOT = 100.0


@dataclass(frozen=True, eq=False)
class Books:
    """Calls and shares. A put is a call less a share, since a fixed amount of cash never gains."""

    names: list[str]
    expiries: np.ndarray
    """(call,): in years."""
    log_strikes: np.ndarray
    """(call, date)."""
    calls: np.ndarray
    """(book, call, date): the amounts held, times the spot."""
    shares: np.ndarray
    """(book, date): likewise."""

    @property
    def positions(self) -> list[str]:
        """Name each book as it is held and as its counterparty holds it."""
        return [f"{side} {name}" for name in self.names for side in ("long", "short")]

    def gains(
        self, date: int, today: np.ndarray, later: np.ndarray, growth: np.ndarray, lapse: float
    ) -> np.ndarray:
        """Return the gains (position, outcome) of the books of one date, `lapse` years later.

        The calls have the vols `today` (call,) and `later` (call, outcome), and the spot has had `growth`.
        """
        strikes, left = np.exp(self.log_strikes[:, date, None]), self.expiries[:, None] - lapse
        before = black_price(today[:, None], 1.0, strikes, self.expiries[:, None], True)
        after = black_price(later, growth, strikes, np.maximum(left, 1e-12), True)
        held = self.calls[..., date] @ (after - before) + self.shares[:, date, None] * (growth - 1)
        return np.stack([held, -held], axis=1).reshape(-1, len(growth))


def standard_books(surfaces: Surfaces) -> Books:
    """Strike six books on a spot of 100: each tests another way in which a surface moves."""
    expiries, zero = np.array([0.25, 1.0, 1.0, 0.25, 0.25]), np.zeros(len(surfaces.vols))
    unit = surfaces.at(expiries[:1], zero[None])[0] * np.sqrt(expiries[0])
    log_strikes = np.array([zero, zero, zero + np.log(0.9), -0.75 * unit, 0.6 * unit])
    deviations = surfaces.at(expiries, log_strikes) * np.sqrt(expiries)[:, None]
    d1 = 0.5 * deviations - log_strikes / deviations
    vegas = np.exp(-0.5 * d1**2) * np.sqrt(expiries)[:, None]
    # With a delta hedge, a put gains as the call at its strike does.
    amounts = {
        "3M straddle": {0: 2},
        "1Y straddle": {1: 2},
        "1Y put": {2: 1},
        "hedged 1Y put": {2: 1},
        "3M risk reversal": {3: -1, 4: vegas[3] / vegas[4]},
        "calendar spread": {0: -2, 1: 2 * vegas[0] / vegas[1]},
    }
    calls = np.array([[zero + book.get(i, 0) for i in range(len(expiries))] for book in amounts.values()])
    shares = -(calls * ndtr(d1)).sum(axis=1)
    shares[list(amounts).index("1Y put")] = -1
    return Books(list(amounts), expiries, log_strikes, _STANDARD_SPOT * calls, _STANDARD_SPOT * shares)


def books_of(portfolio: Portfolio, market: Market, dates: int) -> Books:
    """Take each netting set as a book that keeps its moneyness, its times to expiry and its size in money."""
    trades: Sequence[Any] = portfolio.trades  # with the fields that their formulas read
    for trade in trades:
        if trade.formula not in ("option", "forward") or trade.basket or trade.composite:
            raise InputError(
                f"trade {trade.id!r}: a history of surfaces gives the realised values of Europeans and "
                "forwards alone. Leave the other trades out, or test the standard books (--standard)"
            )
        if trade.currency not in (None, market.currency):
            raise InputError(f"trade {trade.id!r}: a back-test takes trades in the underlying's own currency")
    if len(named := {str(each.underlying) for each in trades if each.underlying}) > 1:
        raise InputError(f"a back-test takes trades on one underlying, not on {', '.join(sorted(named))}")
    names = list(dict.fromkeys(each.netting_set for each in trades))
    options = [each for each in trades if each.formula == "option"]
    calls, shares = np.zeros((len(names), len(options))), np.zeros(len(names))
    for i, option in enumerate(options):
        calls[names.index(option.netting_set), i] = option.quantity * market.spot
    for trade in trades:
        held = -(trade.option == "put") if trade.formula == "option" else 1
        shares[names.index(trade.netting_set)] += held * trade.quantity * market.spot
    expiries = np.array([float(years("expiry", each.expiry, market.date)) for each in options])
    if not options or expiries.min() <= 0:
        raise InputError("a back-test needs a book with options, all of which expire after day 0")
    log_strikes = np.log([each.strike / market.spot for each in options])
    by_date = (
        np.broadcast_to(each[..., None], (*each.shape, dates)) for each in (log_strikes, calls, shares)
    )
    return Books(names, expiries, *by_date)
