"""The trades that a host values itself. Their values and payments join simcal's before any netting."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from simcal.errors import InputError, floats, number, one_of
from simcal.pricing.book import Book
from simcal.pricing.date import Date
from simcal.pricing.valuer import Flow
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.recorded_source import RECORDED_TOLERANCE
from simcal.trades.portfolio import Portfolio


def valued_by_host(portfolio: Portfolio | None, ids: Collection[str]) -> Collection[str]:
    """Check and return the `ids` of the trades that a host values."""
    if not isinstance(portfolio, Portfolio):
        if ids:
            raise InputError("the host's values need a `portfolio`, which has their netting sets")
        return ids
    trades = {trade.id: trade for trade in portfolio.trades}
    sets = {trades[one_of("each trade that the host values", id, trades)].netting_set for id in ids}
    if ids and portfolio.capital:
        raise InputError(
            "capital needs each trade's delta, which the host's values do not give: leave it out"
        )
    for terms in (each for each in portfolio.netting_sets if each.id in sets):
        if terms.initial_margin or (terms.counterparty and terms.counterparty.jump):
            raise InputError(
                f"netting set {terms.id!r} has trades that the host values, and simcal cannot value those "
                "in a moved market: leave out its initial margin and its counterparty's `jump`"
            )
    return ids


class HostTrades:
    """A `Fill` for one block of paths. `today` has the day-0 values by id, and `take` the later ones.

    `pays` says whether the host tells the trades' payments.
    """

    def __init__(self, book: Book, today: Mapping[str, float], paths: int, pays: bool) -> None:
        self._book, self._paths, self._pays, self._flows = book, paths, pays, list[Flow]()
        self._rows = {book.trades[row].id: row for row in book.unvalued.tolist()}
        self._today = np.array([[number(f"the day-0 value of {id!r}", today[id])] for id in self._rows])
        self._values, self._time = self._today, 0.0

    def take(self, time: float, discount: Any, values: Any, payments: Any) -> None:
        """Take the host's next date: mappings by id of the values, and of what was paid since the last."""
        book, previous, flows = self._book, self._time, []
        values, payments = self._arrays("host_value", values), self._arrays("host_payment", payments)
        if payments and not self._pays:
            raise InputError("host_payment needs a Host with host_pays=True")
        if time <= SAME_TIME:
            return
        ends = book.portfolio.last_payments
        found = np.zeros((len(self._rows), self._paths))
        for place, (id, row) in enumerate(self._rows.items()):
            if ends[row] > time + RECORDED_TOLERANCE:
                if id not in values:
                    raise InputError(f"host_value lacks trade {id!r} at time {time:g}")
                found[place] = values[id]
            elif id in values and values[id].any():
                raise InputError(
                    f"trade {id!r} ends at time {ends[row]:g}, but has a host_value at {time:g}: give it "
                    "a later expiry, or give the values after each date's own payments"
                )
            if id in payments and ends[row] > previous + SAME_TIME:
                # The trade's own schedule tells when, if it has a payment in this period.
                due = book.trades[row].payment_times
                due = due[(due > previous + SAME_TIME) & (due <= time + SAME_TIME)]
                flows.append(Flow(row, float(due.max()) if len(due) else time, payments[id] * discount))
            elif id in payments and payments[id].any():
                raise InputError(
                    f"trade {id!r} ends at time {ends[row]:g}, but has a host_payment at {time:g}"
                )
        self._values, self._time, self._flows = found, time, self._flows + flows

    def _arrays(self, what: str, given: Any) -> dict[str, np.ndarray]:
        if not isinstance(given, Mapping | None):
            raise InputError(f"{what} must map the id of each of the host's trades to an array (path,)")
        found = {
            one_of(f"each id of {what}", id, self._rows): floats(what, each)
            for id, each in (given or {}).items()
        }
        for id, array in found.items():
            if array.shape != (self._paths,) or not np.isfinite(array).all():
                raise InputError(
                    f"the {what} of {id!r} must be {self._paths} finite numbers, one for each path"
                )
        return found

    def __call__(self, date: Date) -> Date:
        if not (self._rows and len(date.sheet.values)):
            return date
        rows, sheet, is_today = self._book.unvalued, date.sheet, date.time <= SAME_TIME
        sheet.values[rows] = self._today if is_today else self._values
        # A host tells that a trade has ended early only by its value of 0.
        due = self._book.portfolio.last_payments[rows] > date.time + SAME_TIME
        sheet.alive[rows] = due[:, None] & ((sheet.values[rows] != 0) | is_today)
        theirs, flows, self._flows = set(self._rows.values()), self._flows, []
        return date.changed(flows=[*(flow for flow in date.flows if flow.trade not in theirs), *flows])
