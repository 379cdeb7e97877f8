"""One currency on one date, as trades see it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from simcal.market.rates import HullWhite
from simcal.state.snapshot import Factors


@dataclass(frozen=True, eq=False)
class NodeFactors(Factors):
    """Factors from `time` on, where Hull-White states move the day-0 market's `logs`.

    Each of `moves` is a power, a model and its states (path,). A discount factor holds its currency's bonds
    to the power 1. A growth factor holds them to the power -1 and, for an FX rate, the foreign bonds too.
    """

    time: float
    moves: tuple[tuple[int, HullWhite, np.ndarray], ...]

    def log(self, time: Any) -> np.ndarray:
        logs = super().log(time)
        for power, model, state in self.moves:
            level, slope = model.bond_terms(self.time, time)
            moved = power * slope * state
            logs = np.add(moved, logs + power * level, out=moved)
        return logs

    def since(self, time: float) -> Factors:
        return dataclasses.replace(self, logs=self.logs - self.log(time))


@dataclass(frozen=True, eq=False)
class CurrencyState:
    """The last axis of each array is over a block's paths, or has length 1 where they all agree.

    The functions take times from the previous valuation date up to this one, and give a row for each.
    """

    discount: Factors
    """`discount(time)` is each node's bond that pays 1 at a later time."""
    route: tuple[tuple[str, int], ...]
    """FX underlyings and their powers, whose product is the price of one unit in the base currency."""
    log_bonds_at: Callable[[np.ndarray, np.ndarray], np.ndarray]
    """ln P(times[i], maturities[i]), as the path had it at times[i]."""
    log_account_at: Callable[[np.ndarray], np.ndarray]
    """The integral of the overnight rate from day 0."""
