"""A portfolio's netting sets as arrays, with the dates on which each is followed."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from simcal.lazy import lazy
from simcal.market.curves import Curve
from simcal.scenarios.timeline import SAME_TIME, merged
from simcal.trades.netting import Collateral, NettingSet
from simcal.trades.portfolio import Portfolio

SIDES = {"cva": 1, "dva": -1, "fca": 1, "fba": -1}  # the sign of the exposure that each adjustment weighs
ALLOCATED = ("cva", "dva", "fva")
_NO_TERMS = Collateral(threshold=np.inf, margin_period_days=0)
_NO_RATE = Curve([1], [0])


def asked(portfolio: Portfolio, terms: NettingSet) -> list[str]:
    """The adjustments for which there are inputs."""
    inputs = terms.counterparty, portfolio.own_credit, portfolio.funding, portfolio.funding
    return [name for name, given in zip(SIDES, inputs, strict=True) if given]


class Members(NamedTuple):
    """For kernels: the trades of set s are `trades[starts[s] : starts[s + 1]]`."""

    trades: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    """When each of the portfolio's trades makes its last payment."""


class Group:
    """The netting sets that share a margin period, and so their close-out dates. Arrays are by set."""

    def __init__(self, portfolio: Portfolio, sets: np.ndarray, ends: np.ndarray, times: np.ndarray) -> None:
        self.portfolio, self.sets = portfolio, sets
        terms, members = [portfolio.netting_sets[i] for i in sets], [portfolio.members[i] for i in sets]
        self.members = Members(np.concatenate(members), np.cumsum([0, *map(len, members)]), ends)
        self.ranks = np.full(len(ends), -1)
        """Each trade's place in `members.trades`, or -1."""
        self.ranks[self.members.trades] = np.arange(len(self.members.trades))
        self.homes = np.repeat(np.arange(len(sets)), np.diff(self.members.starts))
        """The set of each of `members.trades`."""
        self.maturities = np.array([ends[each].max() for each in members])
        self.period = terms[0].margin_period
        self.close_outs = times + self.period * (times < self.maturities.max() - SAME_TIME)
        agreements = [each.collateral or _NO_TERMS for each in terms]

        def column(name: str) -> np.ndarray:
            return np.array([[getattr(each, name)] for each in agreements], float)

        self.margined = np.array([each.collateral is not None for each in terms])
        self.threshold, self.own_threshold = column("threshold"), column("own_threshold")
        self.minimum_transfer, self.independent = column("minimum_transfer"), column("independent_amount")
        self.balance = column("balance")
        """NaN where none is given."""
        self.paid = np.array([each.flows == "paid" for each in agreements])
        credits = [each.counterparty for each in terms]
        self._losses = np.array([1 - each.recovery if each else 0 for each in credits])
        self._hazards = _pieces([each.curve if each else _NO_RATE for each in credits])

    def due(self, values: np.ndarray) -> np.ndarray:
        """The variation margin that we are due to hold against `values` (set, path), in its own currency."""
        return values - np.clip(values, -self.own_threshold, self.threshold)

    def masses(self, sets: Any, start: np.ndarray, stop: np.ndarray, growth: Any = 1.0) -> np.ndarray:
        """What a unit of discounted exposure costs from `start` to `stop`, for each adjustment in SIDES.

        CVA is (1 - R) (S(start) - S(stop)), and funding is spread x time while both sides survive. `growth`
        is P(start) / P(stop), which ORE's funding takes.
        """
        portfolio, times = self.portfolio, np.array([start, stop])
        own, at_end = portfolio.own_credit, portfolio.integration == "end-of-period"
        begins, lengths, rates = self._hazards[:, sets]
        theirs = np.exp(-(rates * np.clip(times[..., None] - begins, 0, lengths)).sum(axis=-1))
        ours = own.survival(times) if own else np.ones_like(times)
        they_live, we_live = (each[0] if at_end else each.mean(axis=0) for each in (theirs, ours))
        masses = np.zeros((len(SIDES), *theirs.shape[1:]))
        masses[0] = self._losses[sets] * (theirs[0] - theirs[1])
        masses[1] = (1 - own.recovery if own else 0) * (ours[0] - ours[1])
        if portfolio.first_to_default:
            masses[0] *= we_live
            masses[1] *= they_live
        for mass, curve in zip(
            masses[2:], portfolio.funding.curves() if portfolio.funding else (), strict=False
        ):
            spread = curve.integral(stop) - curve.integral(start)
            mass[:] = they_live * we_live * (growth * np.expm1(spread) if at_end else spread)
        return masses


def _pieces(curves: Sequence[Curve]) -> np.ndarray:
    """The start, length and rate of each piece, padded with empty ones: (3, curve, piece)."""
    pieces = np.zeros((3, len(curves), max(len(curve.times) for curve in curves)))
    for i, curve in enumerate(curves):
        knots = np.array([0, *curve.times[:-1], np.inf])
        pieces[:, i, : len(curve.times)] = knots[:-1], np.diff(knots), curve.values
    return pieces


class Netting:
    """A dated `portfolio` with its default dates `times`, which start at 0 and hold the `output_times`.

    `discounts` are the day-0 curve's factors at `times`. Without `knows_flows`, as for a cube of values,
    exposure between two dates is their average. Path p is in the independent group p % `scrambles`.
    """

    def __init__(
        self,
        portfolio: Portfolio,
        times: np.ndarray,
        output_times: np.ndarray,
        discounts: np.ndarray,
        *,
        scrambles: int = 1,
        knows_flows: bool = True,
        today: datetime.date | None = None,
    ) -> None:
        self.portfolio, self.times, self.scrambles, self.today = portfolio, times, scrambles, today
        self.outputs = times.searchsorted(output_times - SAME_TIME)
        """The positions in `times` of day 0 and the output dates."""
        self.ends = portfolio.last_payments
        periods = np.array([each.margin_period for each in portfolio.netting_sets])
        self.groups = [
            Group(portfolio, np.flatnonzero(periods == period), self.ends, times)
            for period in np.unique(periods)
        ]
        self.dates = merged(times, np.concatenate([group.close_outs for group in self.groups]))
        """The default dates and their close-out dates."""
        at_end = portfolio.integration == "end-of-period"
        self.bridged = knows_flows and not at_end
        self.date_masses = np.zeros((len(SIDES), len(periods), len(times)))
        """The weights of the default dates in each adjustment, where nothing between them counts."""
        for group in self.groups:
            spans = np.minimum(times, group.maturities[:, None])
            sets, growth = np.arange(len(group.sets))[:, None], discounts[:-1] / discounts[1:]
            masses = group.masses(sets, spans[:, :-1], spans[:, 1:], growth)
            self.date_masses[:, group.sets, 1:] = masses if at_end else masses / 2
            self.date_masses[:, group.sets, :-1] += 0 if at_end else masses / 2

    @lazy
    def margin_masses(self) -> np.ndarray:
        """(set, date): the weights of posted initial margin in MVA. A date's holds until its trades end."""
        masses, times = self.date_masses[2].copy(), self.times
        for group in self.groups if self.bridged else ():
            ends, after = (
                self.ends[group.members.trades],
                times.searchsorted(self.ends[group.members.trades] - SAME_TIME),
            )
            counts, totals = np.zeros((2, len(group.sets), len(times) + 1))
            np.add.at(counts, (group.homes, after), 1)
            np.add.at(totals, (group.homes, after), ends)
            spans = np.minimum(times, group.maturities[:, None])
            start, stop, counts = spans[:, :-1], spans[:, 1:], counts[:, 1:-1]
            switch = np.where(counts, totals[:, 1:-1] / np.maximum(counts, 1), (start + stop) / 2)
            sets = np.arange(len(group.sets))[:, None]
            masses[group.sets] = np.pad(group.masses(sets, start, switch)[2], [(0, 0), (0, 1)])
            masses[group.sets, 1:] += group.masses(sets, switch, stop)[2]
        return masses

    def own_dates(self, trades: np.ndarray) -> np.ndarray:
        """(trade, date): which `dates` each of `trades` would have in any book."""
        own = np.zeros((len(trades), len(self.dates)), bool)
        own[:, self.dates.searchsorted(self.times - SAME_TIME)] = True
        for group in self.groups:
            close_outs = self.dates.searchsorted(group.close_outs - SAME_TIME)
            for i in np.flatnonzero(group.ranks[trades] >= 0):
                own[i, close_outs[self.times < self.ends[trades[i]] - SAME_TIME]] = True
        return own
