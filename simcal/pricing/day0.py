"""A book's values on day 0, their errors, and their gaps to the market and to the marks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from simcal.pricing.bookings import Bookings
from simcal.pricing.regression.batches import Regressions
from simcal.pricing.valuer import Valuer
from simcal.pricing.valuers import VanillaKind, vanilla_valuer
from simcal.risk.exposure.summary import Day0
from simcal.simulation.book import Book
from simcal.trades.swaps import Legs


def value_day0(
    book: Book, vanillas: Iterable[Valuer], regressions: Regressions, held_gaps: np.ndarray | None
) -> tuple[Bookings, Day0]:
    """In the base currency. `held_gaps` are gaps to the marks that were found in another market."""
    figures = np.zeros((4, len(book.portfolio.trades)))  # the value, the model's gap, and the error of each
    figures[2] = _vanilla_gaps(book)
    figures[3] = 0 * figures[2]
    for valuer in vanillas:
        figures[0, valuer.positions] = valuer.day0
    for batch, arrays in regressions.items():
        figures[:, batch] = arrays["figures"]
    today, currencies = book.today(), book.denominations.trades
    rates = {name: float(np.squeeze(today.fx(name))) for name in set(currencies)}
    figures *= [rates[name] for name in currencies]
    bookings = Bookings(book.portfolio.trades, figures[0], today, currencies, held_gaps)
    return bookings, Day0(bookings.day0, *figures[1:], bookings.gaps)  # type: ignore[call-arg]


def _vanilla_gaps(book: Book) -> np.ndarray:
    """Day-0 values from the calibrated models' vols, less those from the surfaces."""
    calibration, groups = book.calibration, defaultdict(list)
    gaps = np.full(len(book.portfolio.trades), np.nan)
    fitted = {key for key, each in calibration.starts.items() if np.isfinite(each.day0.params).all()}  # type: ignore[union-attr]
    for row, trade in book.trades_to_value if fitted else ():
        if isinstance(trade, Legs):
            gaps[row] = 0
        elif not trade.needs_model:
            grid = calibration.grid_for(trade.end * trade.needs_vols)
            if (book.underlyings[row][0], grid) in fitted:
                groups[grid, VanillaKind.of(book, row)].append(row)
    models = replace(calibration, vanillas_read_model=False).on_day_0(book.observed_today())
    for (grid, _), rows in groups.items():
        model, market = (vanilla_valuer(book, rows, models.market(grid, flag)).day0 for flag in (True, False))
        gaps[rows] = model - market
    return gaps
