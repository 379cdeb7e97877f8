"""Follows a trade along paths: the fixings that it has seen and the payments that it has made."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from simcal.errors import InputError
from simcal.scenarios.timeline import SAME_TIME
from simcal.trades.trades import State, Trade


class Ledger(NamedTuple):
    trade: Trade
    state: State
    seen: int = 0
    paid: int = 0

    @classmethod
    def on_day_0(cls, trade: Trade, spot: float) -> Ledger:
        """After the past fixings and day 0's, on one path."""
        times, past = trade.fixing_times, list(getattr(trade, "past_fixings", ()))
        before, due = times.searchsorted([-SAME_TIME, SAME_TIME])
        if not before <= len(past) <= due:
            raise InputError(
                f"trade {trade.id!r} has {before} fixings before day 0, but its past_fixings has {len(past)}"
            )
        spots = np.array(past + [spot] * (due - len(past)))[:, None]
        return cls(trade, trade.begin()).advanced(0.0, times[:due], spots)[0].spread(1)

    @property
    def ended(self) -> bool:
        return self.paid == len(self.trade.pay_times)

    def spread(self, paths: int) -> Ledger:
        """With one entry per path in each part of the state."""
        return self._replace(state=tuple(np.broadcast_to(part, paths) for part in self.state))

    def advanced(
        self, until: float, times: np.ndarray, spots: np.ndarray
    ) -> tuple[Ledger, list[tuple[float, Any]]]:
        """Move on to `until`, given `spots` (time, ...) at `times`. Also gives the payments per unit."""
        trade, state, seen, paid = self
        flows = []
        while paid < len(trade.pay_times):
            pay_time = float(trade.pay_times[paid])
            stop = int(trade.fixing_times.searchsorted(min(pay_time, until) + SAME_TIME, "right"))
            if stop > seen:
                rows = times.searchsorted(trade.fixing_times[seen:stop] - SAME_TIME)
                state = trade.observe(state, seen, [spots[row] for row in rows.tolist()])
                seen = stop
            if pay_time > until + SAME_TIME:
                break
            state, amount = trade.settle(state, paid)
            flows.append((pay_time, amount))
            paid += 1
        return Ledger(trade, state, seen, paid), flows
