"""What a run hands to the code that values trades, and what it expects back.

A trade's position in the portfolio is its *row*.
"""

from __future__ import annotations

import abc
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, Self

import numpy as np

from simcal.lazy import lazy
from simcal.pricing.regression.prepared import RegressionDate
from simcal.pricing.regression.rate_slopes import Slopes
from simcal.pricing.regression.value_function import Regression
from simcal.pricing.regression.vega import VegaRegressions
from simcal.state.market import MarketState
from simcal.state.moves import Move


class Flow(NamedTuple):
    trade: int
    """Its position in the portfolio."""
    time: float
    amount: np.ndarray
    """(path,), for the trade's whole quantity, in money of the time when it is paid."""


@dataclass(eq=False)
class Sheet:
    """One date's figures, of which each valuer writes its own rows."""

    values: np.ndarray
    """(trade, path), for whole quantities, not discounted to day 0, and without the date's own payments."""
    alive: np.ndarray
    """(trade, path): whether a trade still exists. It starts as true until the last payment that is due."""
    outside: np.ndarray | None = None
    """(2, trade, path): the share of a value read beyond a host's strikes, and below its first expiry."""
    only: np.ndarray | None = None
    """A mask of the trades whose rows will be read, unless all will."""

    @lazy
    def chosen(self) -> np.ndarray:
        """A mask of the rows that valuers must write. They may skip the others."""
        return np.ones(len(self.values), bool) if self.only is None else self.only


@dataclass(frozen=True, eq=False)
class MoveRegressions:
    """By row, the further regressions that value contracts after a `Move`."""

    vega: Mapping[int, VegaRegressions] = field(default_factory=dict)
    rates: Mapping[int, Slopes] = field(default_factory=dict)
    wide: Mapping[int, dict[RegressionDate, Regression]] = field(default_factory=dict)
    """These also hold for surfaces that no node has, as at the end of a margin period."""
    always_wide: frozenset[int] = frozenset()
    """The rows that read `wide` at every moved node. Moved vols lead a short fit away from all nodes' fits.
    Other rows keep their own regressions where they can, which suit closely correlated baskets better."""

    def __or__(self, other: MoveRegressions) -> MoveRegressions:
        return MoveRegressions(
            {**self.vega, **other.vega},
            {**self.rates, **other.rates},
            {**self.wide, **other.wide},
            self.always_wide | other.always_wide,
        )


class Revaluation(NamedTuple):
    """A request to value the latest date again."""

    move: Move
    origin: MarketState
    """The date's own market."""
    chosen: np.ndarray
    """A mask of the trades whose values are wanted."""
    regressions: MoveRegressions
    nested: np.ndarray | None
    """If given, the nodes (trade, path) to value by nested Monte Carlo, in place of those not covered."""


class ValuerBlock(abc.ABC):
    """A valuer's trades on one block of paths, with all that they remember from date to date."""

    @abc.abstractmethod
    def step(self, market: MarketState, sheet: Sheet) -> list[Flow]:
        """Move on to the next valuation date, write its values, and return the payments since the last."""

    @abc.abstractmethod
    def revalue(self, market: MarketState, sheet: Sheet, request: Revaluation) -> None:
        """Write the latest date's values in a moved `market`, and remember nothing of it."""

    @abc.abstractmethod
    def branch(self, chosen: np.ndarray, regressions: MoveRegressions) -> Self:
        """Return a copy that can be stepped without a trace here. It need value only the `chosen` trades."""

    def add_rate_deltas(  # noqa: B027
        self,
        market: MarketState,
        tenors: np.ndarray,
        places: np.ndarray,
        totals: Mapping[str | None, np.ndarray],
    ) -> None:
        """Add any exact derivatives by the zero rates at `tenors` to `totals` (place, tenor, path)."""

    def write_vega_horizons(  # noqa: B027
        self, market: MarketState, request: Revaluation, horizons: np.ndarray, uncovered: np.ndarray
    ) -> None:
        """Write when each regressed trade's vega lies, and the nodes that its vega regressions miss."""


class Valuer(Protocol):
    """Some of a portfolio's trades in their own currencies, prepared once for a run. It is immutable."""

    @property
    def positions(self) -> np.ndarray:
        """The rows of its trades."""

    @property
    def day0(self) -> np.ndarray:
        """Their values on day 0."""

    @property
    def day0_outside(self) -> np.ndarray | None:
        """Their `Sheet.outside` on day 0, as (2, trade)."""

    def block(self, paths: range) -> ValuerBlock: ...


def blank_sheet(positions: np.ndarray) -> Sheet:
    """Return a sheet of one path that reaches these rows."""
    shape = positions.max(initial=-1) + 1, 1
    return Sheet(np.zeros(shape), np.ones(shape, bool))
