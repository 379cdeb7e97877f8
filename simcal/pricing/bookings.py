"""What a booking adds to a contract's value: its premium, and the gap to the front office's mark."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from simcal.pricing.conversion import in_base
from simcal.pricing.valuer import Flow, Sheet
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.market import MarketState
from simcal.trades.trades import Trade


class Bookings:
    """These are the bookings of dated `trades` whose contracts are worth `day0` in the base currency.

    `currencies` are the trades' own, with None for the base. A premium due by day 0 counts as paid.

    The gap to a mark, discounted, runs off in a straight line until the expiry, and ends with the trade.
    `gaps` stand in for those that the marks give.
    """

    def __init__(
        self,
        trades: Sequence[Trade],
        day0: np.ndarray,
        today: MarketState,
        currencies: Sequence[str | None],
        gaps: np.ndarray | None = None,
    ) -> None:
        self._currencies = currencies
        self._premiums = [
            Flow(i, trade.premium_time, np.array(-trade.premium))
            for i, trade in enumerate(trades)
            if trade.premium_time > SAME_TIME
        ]
        self._marked: list[tuple[int, float]] = []
        unmarked = day0[:, None].copy()
        self.add(today, 0.0, Sheet(unmarked, np.ones(unmarked.shape, bool)))
        rates = {name: float(np.squeeze(today.fx(name))) for name in set(currencies)}
        marks = np.array([each.mark for each in trades], float) * [rates[name] for name in currencies]
        marks = marks if gaps is None else unmarked[:, 0] + gaps
        self.gaps = marks - unmarked[:, 0] if gaps is None else gaps
        """NaN for a trade without a mark."""
        marked = np.flatnonzero(np.isfinite(self.gaps)).tolist()
        self._marked = [(i, trades[i].end) for i in marked]
        self.day0 = unmarked[:, 0]
        self.day0[marked] = marks[marked]

    def add(self, market: MarketState, previous: float, sheet: Sheet) -> list[Flow]:
        """Add to the contracts' values, and return the premiums paid since `previous`."""
        values = sheet.values
        for row, end in self._marked:
            if market.time < end - SAME_TIME:
                gap = self.gaps[row] * (1 - market.time / end) / market.discount
                values[row] += gap * sheet.alive[row]
        paid = []
        for flow in self._premiums:
            if flow.time > market.time + SAME_TIME:
                name, sheet.alive[flow.trade] = self._currencies[flow.trade], True
                values[flow.trade] += (
                    flow.amount * market.currencies[name].discount(flow.time) * market.fx(name)
                )
            elif flow.time > previous + SAME_TIME:
                paid.append(flow._replace(amount=np.full(values.shape[1], flow.amount)))
        return in_base(paid, self._currencies, market)
