"""Variance swaps: the squared log returns so far, and the expectation of those to come."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from simcal.errors import InputError
from simcal.pricing.snapshot import Snapshot
from simcal.scenarios.timeline import SAME_TIME
from simcal.trades.trades import VarianceSwap


class Accrual(NamedTuple):
    """A swap after its first `seen` fixings. Arrays are over paths, or hold one number for all."""

    swap: VarianceSwap
    seen: int
    last: np.ndarray
    """The latest fixing."""
    squares: np.ndarray

    @classmethod
    def on_day_0(cls, swap: VarianceSwap, spot: float) -> Accrual:
        past = list(swap.past_fixings)
        before, due = swap.fixing_times.searchsorted([-SAME_TIME, SAME_TIME])
        if not before <= len(past) <= due:
            raise InputError(
                f"trade {swap.id!r} has {before} fixings before day 0, but its past_fixings has {len(past)}"
            )
        spots = np.array(past + [spot] * (due - len(past)))[:, None]
        return cls(swap, 0, np.ones(1), np.zeros(1))._after(spots)

    def _after(self, spots: np.ndarray) -> Accrual:
        if not len(spots):
            return self
        earlier = np.broadcast_to(self.last, spots[:1].shape) if self.seen else spots[:1]
        returns = np.log(spots / np.concatenate([earlier, spots[:-1]]))
        # A running sum adds in one order, whatever the number of paths.
        return Accrual(
            self.swap, self.seen + len(spots), spots[-1], self.squares + np.cumsum(returns**2, 0)[-1]
        )

    def advanced(self, market: Snapshot) -> Accrual:
        times = self.swap.fixing_times
        due = times[self.seen : times.searchsorted(market.time + SAME_TIME, "right")]
        return self._after(market.spots_at(due)) if len(due) else self

    def expected_payoff(self, market: Snapshot) -> np.ndarray:
        """Per unit of variance notional. After the last fixing it is the payoff."""
        swap, times = self.swap, self.swap.fixing_times
        squares = self.squares + (self._to_come(market) if self.seen < len(times) else 0)
        length = (len(times) - 1) / swap.periods_per_year if swap.periods_per_year else times[-1] - times[0]
        return squares / length - swap.strike**2

    def _to_come(self, market: Snapshot) -> np.ndarray:
        """The sum over periods of the return's variance and its squared mean."""
        ahead = self.swap.fixing_times[self.seen :]
        begins = market.time if self.seen else float(ahead[0])
        variance = market.total_variance(ahead[-1]) - (0 if self.seen else market.total_variance(begins))
        drift = np.log(market.forward(ahead[-1]) / market.forward(begins)) - 0.5 * variance
        shares = np.diff(ahead, prepend=begins) / (ahead[-1] - begins)
        so_far = np.log(market.spot / self.last) if self.seen else 0.0
        return variance + so_far * (so_far + 2 * drift * shares[0]) + drift**2 * np.sum(shares**2)
