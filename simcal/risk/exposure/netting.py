"""Lays out a portfolio's netting sets as arrays, with the dates on which each is followed."""

from __future__ import annotations

import copy
import datetime
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from simcal.lazy import lazy
from simcal.market.curves import Curve
from simcal.risk.exposure.dates import SetDates
from simcal.scenarios.timeline import SAME_TIME, merged
from simcal.state.market import DateRole
from simcal.trades.limits import LATER, Buckets
from simcal.trades.netting import Collateral, NettingSet
from simcal.trades.portfolio import Portfolio

SIDES = {"cva": 1, "dva": -1, "fca": 1, "fba": -1}  # the sign of the exposure that each adjustment weighs
ALLOCATED = ("cva", "dva", "fva")
_NO_TERMS = Collateral(threshold=np.inf, margin_period_days=0)
_NO_RATE = Curve([1], [0])


def asked(portfolio: Portfolio, terms: NettingSet) -> list[str]:
    """Return the adjustments for which a netting set has the inputs."""
    inputs = terms.counterparty, portfolio.own_credit, portfolio.funding, portfolio.funding
    return [name for name, given in zip(SIDES, inputs, strict=True) if given]


def stops_of(portfolio: Portfolio, today: datetime.date | None) -> np.ndarray:
    """Return when each netting set's exposure ends: with its last payment, or on its break date."""
    pairs = zip(portfolio.netting_sets, portfolio.members, strict=True)
    return np.array(
        [min(portfolio.last_payments[rows].max(), terms.break_time(today)) for terms, rows in pairs]
    )


class Members(NamedTuple):
    """Lists a group's trades for kernels. Arrays are by *rank*, a trade's position in the group.

    The trades of set s have the ranks `starts[s] : starts[s + 1]`.
    """

    starts: np.ndarray
    trades: np.ndarray
    """The positions in the portfolio."""
    rows: np.ndarray
    """The rows in the values that the group keeps."""
    ends: np.ndarray
    """When each makes its last payment."""


class Terms(NamedTuple):
    """Holds a group's margin period in years, and its agreements by set, for kernels."""

    period: float
    margined: np.ndarray
    paid: np.ndarray
    """Whether flows in the margin period are paid, and not withheld."""
    threshold: np.ndarray
    own_threshold: np.ndarray
    minimum_transfer: np.ndarray
    cover: np.ndarray
    own_cover: np.ndarray
    """What each side posts for a unit of margin: 1 / (1 - haircut)."""


class Group:
    """Holds netting sets with the same default dates and the same margin period. Arrays are by set.

    `shared` are the default dates of every set, which are among the group's own `dates`. `stops` are the
    times at which the sets' exposures end. Unless it is `bridged`, only the dates' own exposures count.
    """

    def __init__(
        self,
        portfolio: Portfolio,
        sets: np.ndarray,
        dates: SetDates,
        shared: np.ndarray,
        stops: np.ndarray,
        bridged: bool,
    ) -> None:
        self.portfolio, self.sets, self.stops, self.bridged = portfolio, sets, stops, bridged
        self.times, self.averaged = dates
        self.shared_places = np.full(len(self.times), -1)
        """Each date's position among the shared ones, or -1."""
        self.shared_places[self.times.searchsorted(shared)] = np.arange(len(shared))
        terms, members = [portfolio.netting_sets[i] for i in sets], [portfolio.members[i] for i in sets]
        trades, starts = np.concatenate(members), np.cumsum([0, *map(len, members)])
        self.has_own_dates = len(self.times) > len(shared)
        """It then keeps its own trades' values alone, since many groups would hold on to many dates."""
        rows = np.arange(len(trades)) if self.has_own_dates else trades
        self.members = Members(starts, trades, rows, portfolio.last_payments[trades])
        self.set_of = np.repeat(np.arange(len(sets)), np.diff(starts))
        """The set of each rank."""
        self.runs_off = np.array([portfolio.trades[i].runs_off for i in trades.tolist()])
        self.maturities = np.maximum.reduceat(self.members.ends, starts[:-1])
        self.breaks = np.flatnonzero(stops < self.maturities)
        """The sets that stop before their trades do."""
        self.period = terms[0].margin_period
        self.close_outs = self.times + self.period * (self.times < self.maturities.max() - SAME_TIME)
        agreements = [each.collateral or _NO_TERMS for each in terms]

        def column(name: str) -> np.ndarray:
            return np.array([getattr(each, name) for each in agreements], float)

        self.terms = Terms(
            self.period,
            np.array([each.collateral is not None for each in terms]),
            np.array([each.flows == "paid" for each in agreements]),
            *map(column, ("threshold", "own_threshold", "minimum_transfer")),
            *(1 / (1 - column(name)) for name in ("haircut", "own_haircut")),
        )
        self._has_haircuts = any(each.haircut or each.own_haircut for each in agreements)
        self.spreads = np.array([column("spread"), column("own_spread")])[..., None]
        self.independent_amount = column("independent_amount")[:, None]
        self.opening_balance = column("balance")[:, None]
        """NaN where none is given."""
        credits = [each.counterparty for each in terms]
        self._losses = np.array([1 - each.recovery if each else 0 for each in credits])
        self._hazards = _pieces([each.curve if each else _NO_RATE for each in credits])
        self.intervals: dict[float, Any] = {}
        """What `instants.interval_of` has found, by the interval's start."""

    def due(self, values: np.ndarray) -> np.ndarray:
        """Return R(V), the variation margin that we are due against `values` (set, path), in its currency."""
        return values - np.clip(values, -self.terms.own_threshold[:, None], self.terms.threshold[:, None])

    def worth(self, margins: np.ndarray) -> np.ndarray:
        """Return what is posted to meet `margins` (set, path), since a haircut is taken off it."""
        if not self._has_haircuts:
            return margins
        return margins * np.where(margins > 0, self.terms.cover[:, None], self.terms.own_cover[:, None])

    def survivals(self, sets: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return the counterparties' survival and ours, on a new first axis."""
        (begins, lengths, rates), own = self._hazards[:, sets], self.portfolio.own_credit
        theirs = np.exp(-(rates * np.clip(times[..., None] - begins, 0, lengths)).sum(axis=-1))
        return np.array([theirs, own.survival(times) if own else np.ones_like(times)])

    def costs(
        self, sets: np.ndarray, start: np.ndarray, stop: np.ndarray, growth: np.ndarray | float = 1.0
    ) -> np.ndarray:
        """Return what a unit of discounted exposure costs from `start` to `stop`, by adjustment in SIDES.

        With their survival S and loss given default L, and our S' and L':

            CVA: L (S(start) - S(stop)), times S' with `first_to_default`
            DVA: L' (S'(start) - S'(stop)), times S with `first_to_default`
            FCA and FBA: S S' x the integral of the spread

        A survival with no time is the mean of both ends'. ORE's sums take it at the start, and fund at
        `growth` x (exp(that integral) - 1), where `growth` is P(start) / P(stop) on day 0's curve.
        """
        portfolio, times = self.portfolio, np.array([start, stop])
        own, at_end = portfolio.own_credit, portfolio.integration == "end-of-period"
        theirs, ours = self.survivals(sets, times)
        they_live, we_live = (each[0] if at_end else each.mean(axis=0) for each in (theirs, ours))
        costs = np.zeros((len(SIDES), *theirs.shape[1:]))
        costs[0] = self._losses[sets] * (theirs[0] - theirs[1])
        costs[1] = (1 - own.recovery if own else 0) * (ours[0] - ours[1])
        if portfolio.first_to_default:
            costs[0] *= we_live
            costs[1] *= they_live
        for cost, curve in zip(
            costs[2:], portfolio.funding.curves() if portfolio.funding else (), strict=False
        ):
            spread = curve.integral(stop) - curve.integral(start)
            cost[:] = they_live * we_live * (growth * np.expm1(spread) if at_end else spread)
        return costs


def _pieces(curves: Sequence[Curve]) -> np.ndarray:
    """Return the start, length and rate of each piece, padded with empty ones: (3, curve, piece)."""
    pieces = np.zeros((3, len(curves), max(len(curve.times) for curve in curves)))
    for i, curve in enumerate(curves):
        edges = np.array([0, *curve.times[:-1], np.inf])
        pieces[:, i, : len(curve.times)] = edges[:-1], np.diff(edges), curve.values
    return pieces


class Netting:
    """Holds a dated `portfolio` and its shared default dates `times`, which hold 0 and `output_times`.

    `set_dates` are each netting set's, where some have more. `discounts` are the day-0 curve's factors at
    `times`. `knows_flows` says, for all sets or for each, whether all its payments will be told. If not, as
    for a cube of values, exposure between two dates is their average.
    Path p is in the independent group p % `scrambles`.
    """

    def __init__(
        self,
        portfolio: Portfolio,
        times: np.ndarray,
        output_times: np.ndarray,
        discounts: np.ndarray,
        *,
        set_dates: Sequence[SetDates] = (),
        scrambles: int = 1,
        knows_flows: bool | Sequence[bool] = True,
        today: datetime.date | None = None,
    ) -> None:
        self.portfolio, self.times, self.scrambles, self.today = portfolio, times, scrambles, today
        self.outputs = times.searchsorted(output_times - SAME_TIME)
        """The positions in `times` of day 0 and the output dates."""
        self.ends, self.stops = portfolio.last_payments, stops_of(portfolio, today)
        self._lay_out_limits()
        set_dates = set_dates or [SetDates(times, np.zeros(len(times) - 1, bool))] * len(portfolio.members)
        self.at_end = portfolio.integration == "end-of-period"
        self.bridged_sets = np.full(len(set_dates), knows_flows) & (not self.at_end)
        """Which sets are followed between their dates."""
        self._set_dates, self._parts = set_dates, dict[bytes, Netting]()
        self._follow(range(len(set_dates)))
        self.dates = times
        """All default dates and their close-out dates."""
        # A trade's values on the shared dates and their close-outs must not move by rounding with the rest.
        for more in (
            [group.close_outs[group.shared_places >= 0] for group in self.groups],
            [np.append(group.times, group.close_outs) for group in self.groups],
        ):
            self.dates = merged(self.dates, np.concatenate(more))
        self.date_costs = np.zeros((len(SIDES), len(set_dates), len(times)))
        """(adjustment, set, date): the costs of the shared dates' exposures, where nothing between counts."""
        for group in self.groups:
            self.date_costs[:, group.sets] = self._costs_on(group, times, discounts[:-1] / discounts[1:])

    def _follow(self, sets: Iterable[int]) -> None:
        """Put some netting sets into `groups`."""
        alike = defaultdict(list)
        for i in sets:
            dates, period = self._set_dates[i], self.portfolio.netting_sets[i].margin_period
            alike[bool(self.bridged_sets[i]), period, dates.times.tobytes(), dates.averaged.tobytes()].append(
                i
            )
        self.groups = [
            Group(
                self.portfolio, np.array(own), self._set_dates[own[0]], self.times, self.stops[own], bridged
            )
            for (bridged, *_), own in alike.items()
        ]
        self.group_of, self.rank_of = np.full((2, len(self.ends)), -1)
        """Each trade's group, and its rank there. Both are -1 if its set is not followed."""
        for i, group in enumerate(self.groups):
            self.group_of[group.members.trades] = i
            self.rank_of[group.members.trades] = np.arange(len(group.set_of))

    def around(self, trades: np.ndarray) -> Netting:
        """Return a netting on the same dates that follows only the sets of the `trades` in a mask."""
        sets = np.flatnonzero([trades[rows].any() for rows in self.portfolio.members])
        if sets.tobytes() not in self._parts:
            part = copy.copy(self)
            part._follow(sets.tolist())
            self._parts[sets.tobytes()] = part
        return self._parts[sets.tobytes()]

    def _costs_on(self, group: Group, times: np.ndarray, growth: np.ndarray | float = 1.0) -> np.ndarray:
        spans, sets = np.minimum(times, group.stops[:, None]), np.arange(len(group.sets))[:, None]
        costs = group.costs(sets, spans[:, :-1], spans[:, 1:], growth)
        found = np.zeros((*costs.shape[:2], len(times)))
        # A set keeps its exposure until it stops, so the 0 after that has no part in the average.
        is_last = (times[1:] >= group.stops[:, None] - SAME_TIME) & (not group.period and not group.bridged)
        later = 1.0 if self.at_end else np.where(is_last, 0, 0.5)
        found[..., 1:] = costs * later
        found[..., :-1] += costs * (1 - later)
        return found

    def own_date_costs(self, group: Group) -> np.ndarray:
        """Return `date_costs` for a group's sets, on all of its default dates."""
        return self._costs_on(group, group.times) if group.has_own_dates else self.date_costs[:, group.sets]

    def _lay_out_limits(self) -> None:
        """Exposure has a *row* for each netting set, and then one for each of `Portfolio.joint_sets`."""
        portfolio, count = self.portfolio, len(self.stops)
        joint = {sets: count + i for i, sets in enumerate(portfolio.joint_sets)}
        self.counterparty_rows = np.array(
            [joint.get(s, s[0]) for s in portfolio.counterparties.values()], int
        )
        self.row_stops = np.append(self.stops, [self.stops[list(sets)].max() for sets in joint])
        tenors = [end for firm in portfolio.counterparties for end, _ in firm.limits]
        ends: list[Any] = [*tenors, *portfolio.pfe_buckets]
        last = self.stops.max() if tenors else min(self.stops.max(), self.times[-1])
        if (ends or portfolio.pfe_quantiles) and last > Buckets.of(ends, self.today).ends.max(
            initial=0
        ) + SAME_TIME:
            ends.append(LATER)
        self.buckets = Buckets.of(ends, self.today)
        limits = [self.buckets.limits(f"counterparty {f.name!r}", f.limits) for f in portfolio.counterparties]
        self.limits = np.array(limits) if tenors else None
        """(counterparty, bucket), if any counterparty has limits."""

    @lazy
    def margin_costs(self) -> np.ndarray:
        """The weights (set, date) of posted initial margin in MVA.

        A date's margin is funded until the mean time at which the set's trades end before the next date, or
        else half way there. From then on the next date's is.
        """
        costs, times = self.date_costs[2].copy(), self.times
        for group in (each for each in self.groups if each.bridged):
            ends = np.minimum(group.members.ends, group.stops[group.set_of])
            after = times.searchsorted(ends - SAME_TIME)
            counts, totals = np.zeros((2, len(group.sets), len(times) + 1))
            np.add.at(counts, (group.set_of, after), 1)
            np.add.at(totals, (group.set_of, after), ends)
            spans = np.minimum(times, group.stops[:, None])
            start, stop, counts = spans[:, :-1], spans[:, 1:], counts[:, 1:-1]
            switch = np.where(counts, totals[:, 1:-1] / np.maximum(counts, 1), (start + stop) / 2)
            sets = np.arange(len(group.sets))[:, None]
            costs[group.sets] = np.pad(group.costs(sets, start, switch)[2], [(0, 0), (0, 1)])
            costs[group.sets, 1:] += group.costs(sets, switch, stop)[2]
        return costs

    @lazy
    def needs_initial_margin(self) -> np.ndarray:
        """Which `dates` are shared default dates, or those of a netting set with initial margin."""
        needed, terms = np.isin(self.dates, self.times), self.portfolio.netting_sets
        for group in self.groups:
            if any(terms[i].initial_margin for i in group.sets):
                needed[self._places(group.times)] = True
        return needed

    def dates_of_groups(self) -> np.ndarray:
        """Return which of `dates` each group has, as (date, group)."""
        has = np.zeros((len(self.dates), len(self.groups)), bool)
        for column, group in zip(has.T, self.groups, strict=True):
            column[self._places(np.concatenate([self.times, group.times, group.close_outs]))] = True
        return has

    def own_dates(self, trades: np.ndarray) -> np.ndarray:
        """Return what each of `dates` is to each of `trades`, as a `DateRole`: (trade, date)."""
        usual = np.full(len(self.dates), DateRole.NONE, np.int8)
        for group in self.groups:
            usual[self._places(group.close_outs[group.shared_places >= 0])] = DateRole.OTHER_SET
        roles = np.tile(usual, (len(trades), 1))
        for own, trade in zip(roles, trades, strict=True):
            group = self.groups[self.group_of[trade]]
            close_outs = self._places(group.close_outs)
            own[self._places(group.times)] = own[close_outs] = DateRole.ADDED
            in_any_book = (group.shared_places >= 0) & (group.times < self.ends[trade] - SAME_TIME)
            own[self._places(self.times)] = own[close_outs[in_any_book]] = DateRole.FIXED
        return roles

    def _places(self, times: np.ndarray) -> np.ndarray:
        return self.dates.searchsorted(times - SAME_TIME)
