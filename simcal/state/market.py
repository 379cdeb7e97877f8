"""The market of one date on a block of paths, and the dates that a run has."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from simcal.lazy import lazy
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.currencies import CurrencyState
from simcal.state.snapshot import Snapshot


@dataclass(eq=False)
class MarketState:
    """One date of a block of paths, from simcal's scenarios or a host's. Day 0 is a block of one path."""

    index: int
    """The position among the run's valuation dates, which start with day 0."""
    time: float
    paths: range
    discount: Any
    """From this date to day 0: a number, or (path,)."""
    underlyings: Mapping[str, Snapshot]
    counts: Counter[str] = field(default_factory=Counter)
    """Nodes that took a fallback, by its name. Valuers add to it."""
    currencies: Mapping[str | None, CurrencyState] = field(default_factory=dict)
    """By name. The key None is the base currency."""

    def fx(self, currency: str | None, into: str | None = None, times: np.ndarray | None = None) -> Any:
        """Return a unit's price on each path: now, or (time, path) at `times` since the previous date."""
        powers, price = Counter(dict(self.currencies[currency].route)), 1.0
        powers.subtract(dict(self.currencies[into].route))
        for name, power in powers.items():
            if power:
                pair = self.underlyings[name]
                spots = pair.spot if times is None else pair.spots_at(times)
                price = price * spots if power > 0 else price / spots
        return price


@dataclass(frozen=True, eq=False)
class Timeline:
    """The dates of a run, in years from day 0."""

    outputs: np.ndarray
    """The dates that the user asked for."""
    dates: np.ndarray
    """Every valuation date from day 0 on: the outputs, the default dates and their close-out dates."""
    is_shared: np.ndarray
    """Which of `dates` every book has. The others depend on the netting sets and their trades."""
    fixing_times: Mapping[str, np.ndarray] = field(default_factory=dict)
    """By underlying, the times at which trades read its spot."""
    longest_swap: tuple[str, float] | None = None
    """The id and the end of the trade that reads bonds furthest ahead."""
    curve_readers: Mapping[str | None, tuple[str, float]] = field(default_factory=dict)
    """By currency: the id of the last trade whose value moves much with its curve, and until when."""
    rate_options: Mapping[str | None, tuple[str, float]] = field(default_factory=dict)
    """The same for the last contract that is an option on rates, in a host's currency without a model."""

    @classmethod
    def of_outputs(cls, outputs: np.ndarray) -> Timeline:
        """Return the timeline of a run without trades."""
        dates = np.append(0, outputs[outputs > SAME_TIME])
        return cls(outputs, dates, np.ones(len(dates), bool))

    @lazy
    def steps(self) -> np.ndarray:
        """The dates to step through. Day 0 is among them only if it is an output date."""
        return self.dates[int(self.outputs[0] > SAME_TIME) :]

    @lazy
    def all_fixing_times(self) -> np.ndarray:
        return np.unique(np.concatenate([np.empty(0), *self.fixing_times.values()]))

    def index(self, time: float) -> int:
        return int(self.dates.searchsorted(time - SAME_TIME))

    def has(self, time: float) -> bool:
        return bool((abs(self.dates - time) <= SAME_TIME).any())

    def is_output(self, time: float) -> bool:
        return bool((abs(self.outputs - time) <= SAME_TIME).any())

    def fixings_before(self, time: float) -> np.ndarray:
        """Return the fixing times strictly between a valuation date and the one before it."""
        due, before = self.all_fixing_times, self.dates[max(self.index(time) - 1, 0)]
        return due[(due > before + SAME_TIME) & (due < time - SAME_TIME)]


class DateRole(enum.IntEnum):
    """What a valuation date is to a trade that needs regressions."""

    NONE = -1
    """Only other netting sets need it, for their own trades' sake. The trade is not valued there."""
    OTHER_SET = 0
    """The close-out date of a shared date, under another netting set's margin period."""
    FIXED = 1
    """The trade has it in any book, so its values on earlier dates may rest on this one's."""
    ADDED = 2
    """The trade's netting set needs it."""
