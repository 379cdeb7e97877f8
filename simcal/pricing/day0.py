"""A book's values on day 0, their errors, and their gaps to the market and to the marks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simcal.pricing.bookings import Bookings
from simcal.pricing.conversion import Converted
from simcal.pricing.setup import Setup
from simcal.pricing.valuers import AnalyticKind, Regressions, analytic_valuer


class Day0(NamedTuple):
    """Day 0's figures by trade, with the standard errors of regressions and inner simulations."""

    value: np.ndarray
    value_error: np.ndarray
    gap: np.ndarray
    """The value under the calibrated model less the market's: the surface's, or else the scenario model's."""
    gap_error: np.ndarray
    mark_gap: np.ndarray


def value_day0(
    setup: Setup, analytic: Iterable[Converted], regressions: Regressions, held_gaps: np.ndarray | None
) -> tuple[Bookings, Day0]:
    """Value day 0 in the base currency. `held_gaps` are gaps to the marks from another market."""
    book = setup.book
    figures = np.zeros((4, len(book.trades)))  # the value and its error, and the model's gap and its error
    figures[2] = _analytic_gaps(setup)
    figures[3] = 0 * figures[2]
    for group in analytic:
        figures[0, group.valuer.positions] = group.valuer.day0
    for batch, arrays in regressions.items():
        figures[:, batch] = arrays["figures"]
    today, currencies = setup.source.today(), book.denominations.trades
    rates = {name: float(np.squeeze(today.fx(name))) for name in set(currencies)}
    figures *= [rates[name] for name in currencies]
    bookings = Bookings(book.trades, figures[0], today, currencies, held_gaps)
    return bookings, Day0(bookings.day0, figures[1], figures[2], figures[3], bookings.gaps)


def _analytic_gaps(setup: Setup) -> np.ndarray:
    """Return the day-0 values from the calibrated models' vols, less those from the surfaces."""
    book, calibration, groups = setup.book, setup.calibration, defaultdict(list)
    gaps = np.full(len(book.trades), np.nan)
    starts = calibration.starts if book.valued else {}
    fitted = {key for key in starts if np.isfinite(calibration.params_today(key)).all()}
    for row in book.valued if fitted else ():
        if (trade := book.trades[row]).needs.bonds:
            gaps[row] = 0
        elif not trade.needs.model:
            grid = calibration.grid_for(trade.end * trade.needs.vols)
            if (book.underlyings[row][0], grid) in fitted:
                groups[grid, AnalyticKind.of(setup, row)].append(row)
    models = replace(calibration, vanillas_read_model=False).on_day_0(setup.source.today())
    for (grid, _), rows in groups.items():
        model, market = (
            analytic_valuer(setup, rows, grid, models.market(grid, from_model)).valuer.day0
            for from_model in (True, False)
        )
        gaps[rows] = model - market
    return gaps
