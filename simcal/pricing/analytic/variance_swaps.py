"""Variance swaps: the squared log returns so far, and the expectation of those to come."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from simcal.errors import InputError
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.smiles import path_sums
from simcal.state.snapshot import Snapshot
from simcal.trades.vanillas import VarianceSwap

_DAILY = 1.6 / 365  # the longest mean period of a swap that is valued as if it fixed continuously
_MOST_DATES = 25  # at which the forward variance is read


class Accrual(NamedTuple):
    """The squared log returns between `times`, after `seen` of them. Arrays are over paths, or one number."""

    times: np.ndarray
    seen: int
    last: np.ndarray
    """The latest fixing."""
    squares: np.ndarray

    @classmethod
    def on_day_0(cls, swap: VarianceSwap, today: Snapshot) -> Accrual:
        if today.dividends(max(swap.fixing_times[0], 0)).any():
            raise InputError(
                f"variance swap {swap.id!r} is on a spot with cash dividends, which no formula covers: "
                "state its `cap`, and it is simulated"
            )
        past, spot = list(swap.past_fixings), float(today.spot[0])
        before, due = swap.fixing_times.searchsorted([-SAME_TIME, SAME_TIME])
        if not before <= len(past) <= due:
            raise InputError(
                f"trade {swap.id!r} has {before} fixings before day 0, but its past_fixings has {len(past)}"
            )
        spots = np.array(past + [spot] * (due - len(past)))[:, None]
        return cls.starting(swap.fixing_times)._after(spots)

    @classmethod
    def starting(cls, times: np.ndarray, first_level: float | None = None) -> Accrual:
        """Return the state before any return. The `first_level` is given if it has been fixed."""
        return cls(times, int(first_level is not None), np.full(1, first_level or 1.0), np.zeros(1))

    def _after(self, spots: np.ndarray) -> Accrual:
        if not len(spots):
            return self
        earlier = np.broadcast_to(self.last, spots[:1].shape) if self.seen else spots[:1]
        returns = np.log(spots / np.concatenate([earlier, spots[:-1]]))
        return Accrual(self.times, self.seen + len(spots), spots[-1], self.squares + path_sums(returns**2))

    def advanced(self, market: Snapshot) -> Accrual:
        due = self.times[self.seen : self.times.searchsorted(market.time + SAME_TIME, "right")]
        return self._after(market.spots_at(due)) if len(due) else self

    def expected(self, market: Snapshot) -> np.ndarray:
        """Return the expected sum of all the squares, past and to come."""
        return self.squares + (self._to_come(market) if self.seen < len(self.times) else 0)

    def expected_payoff(self, swap: VarianceSwap, market: Snapshot) -> np.ndarray:
        """Return E[realised variance] - strike^2, per unit of variance notional and not discounted."""
        return swap.realised_variance(self.expected(market)) - swap.strike**2

    def _to_come(self, market: Snapshot) -> np.ndarray:
        """A period's log return is a + m + x: `a` has accrued, `m` is the carry, and x has the mean -V / 2.

        So its expected square is (a + m)^2 - (a + m) V + V + excess, for a fair total variance V.
        """
        times, running = self.times, int(self.seen > 0)
        edges = np.append([market.time] * running, times[self.seen :])
        daily, lengths = times[-1] - times[0] <= _DAILY * (len(times) - 1), np.diff(edges)[:, None]
        # Between these dates, variance and carry are taken to be evenly spread.
        known = edges[
            np.unique(np.linspace(0, len(lengths), 2 if daily else _MOST_DATES).round()).astype(int)
        ]
        totals = np.zeros((len(known), len(market.paths)))
        totals[running:] = market.total_variances(known[running:], max(float(times[0]), 0.0))
        variances, carries = (
            np.diff(each, axis=0) / np.diff(known)[:, None] for each in (totals, market.growth.log(known))
        )
        accrued = np.log(market.spot / self.last) if running else 0.0
        first = accrued * (accrued + (2 * carries[0] - variances[0]) * lengths[0])
        if daily:
            means = (carries[0] - 0.5 * variances[0]) ** 2 * np.sum(lengths**2)
            return first + means + (totals[1] - totals[0]) * (1 + _daily_excess(market))
        spans = known.searchsorted(edges[1:]) - 1
        variances, carries = np.maximum(variances[spans], 0) * lengths, carries[spans] * lengths
        return first + path_sums(variances * (1 - carries) + carries**2 + _excess(market, edges, variances))


def _by_smile(market: Snapshot, length: float) -> np.ndarray:
    """Return E x^2 / V - 1 for a period of this length, from the smile that the node has for that expiry."""
    horizon = market.time + length
    return market.smiles_to(horizon).squared_return_share(float(market.clock(horizon))) - 1


def _excess(market: Snapshot, edges: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return E x^2 - V for each period. With a skew, large returns are mostly falls, so it is above 0."""
    model = market.own_nodes.scenario.models[market.own_nodes.name] if market.own_nodes else None
    known = None if model is None else model.squared_return_excess(edges - market.time, variances)
    return variances * _by_smile(market, np.diff(edges).max()) if known is None else known


def _daily_excess(market: Snapshot) -> np.ndarray | float:
    """Return E x^2 / V - 1 for daily fixings. They count as continuous, so it is 0 for a built-in model.

    A user's model states the variance of the log contract, which its jumps may set apart.
    """
    nodes = market.own_nodes
    return _by_smile(market, _DAILY) if nodes and not nodes.scenario.models[nodes.name].is_built_in() else 0.0
