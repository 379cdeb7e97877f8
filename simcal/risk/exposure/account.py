"""Follows netting sets on a block of paths: defaults, close-outs, and integrals over the default time."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from simcal.errors import InputError
from simcal.risk.exposure import bridge
from simcal.risk.exposure.batches import Payments, Trades
from simcal.risk.exposure.collateral import SIGNS, Balances, Held, jumped_collateral
from simcal.risk.exposure.columns import add_rows, allocate, netted
from simcal.risk.exposure.instants import Instants, both_ends, interval_of
from simcal.risk.exposure.interest import spread_cost, spread_cost_between
from simcal.risk.exposure.jumps import BEFORE, CLAIM, Jumps
from simcal.risk.exposure.netting import SIDES, Group, Netting
from simcal.risk.exposure.transfers import NetValue
from simcal.scenarios.timeline import SAME_TIME


class Flows(NamedTuple):
    """Holds payments as columns."""

    ranks: np.ndarray
    """The paying trades' positions in their group."""
    times: np.ndarray
    amounts: np.ndarray
    """(payment, path), discounted to day 0."""

    def where(self, chosen: np.ndarray) -> Flows:
        return Flows(self.ranks[chosen], self.times[chosen], self.amounts[chosen])


class Date(NamedTuple):
    """Holds the book on one date, with fields as in `Values`."""

    time: float
    discount: np.ndarray
    values: np.ndarray
    alive: np.ndarray
    initial_margin: np.ndarray | None
    default_weight: np.ndarray | None
    jumps: Mapping[float, Jumps]
    collateral_fx: np.ndarray | None


class Default(NamedTuple):
    """Describes a default on one date. Arrays end in (set, path), and amounts are discounted."""

    place: int
    """Its position among the group's default dates."""
    date: Date
    value: NetValue
    held: Held
    default_weight: np.ndarray

    @property
    def net(self) -> np.ndarray:
        return self.value.net


class CloseOut(NamedTuple):
    """Describes the end of a default's margin period."""

    default: Default
    date: Date
    net: np.ndarray
    withheld: Flows
    collateral: np.ndarray
    """(side, set, path): what was held at the default, as it has grown since."""
    exposure: np.ndarray
    """(side, set, path): net + withheld payments - collateral."""
    jump: np.ndarray
    """What an underlying's jump adds to the exposure, for CVA alone."""
    jumps: Jumps


class Between(NamedTuple):
    """Holds the exposure at the instants since the previous default date."""

    instants: Instants
    exposures: np.ndarray
    """(discounted or not, instant, path): the positive part."""


class Account:
    """Follows the netting sets of one `Group` on a block of `paths`.

    It adds each trade's share of the adjustments to the totals `shares`, unless that has no rows.
    """

    def __init__(self, netting: Netting, group: Group, paths: range, shares: np.ndarray) -> None:
        self.netting, self.group, self._shares = netting, group, shares
        self.adjustments = np.zeros((len(SIDES), len(group.sets), len(paths)))
        self.colva = np.zeros(self.adjustments.shape[1:]) if group.spreads.any() else None
        self._balances = Balances(group, paths, daily=group.bridged)
        self._date_costs = None if group.bridged else netting.own_date_costs(group)
        self._flows = Flows(np.empty(0, np.int64), np.empty(0), np.empty((0, len(paths))))
        """The payments since the latest default that is closed out."""
        self._ones = np.ones((len(group.sets), len(paths)))
        # Nothing is left to follow after the first date without trades.
        last = group.times.searchsorted(group.maturities.max() - SAME_TIME)
        self._to_come = deque(enumerate(group.times[: last + 1].tolist()))
        self.last_place = len(self._to_come) - 1
        self._open = deque[Default]()
        self._jumps: dict[float, Jumps] = {}
        """By default time. A default after the last payment is settled at once, but waits for its turn."""
        self._previous: CloseOut | None = None

    @property
    def next_time(self) -> float:
        """The next date that it must `step` to, or infinity after the last."""
        return min(self._next_default, self._next_close_out)

    @property
    def _next_default(self) -> float:
        return self._to_come[0][1] if self._to_come else np.inf

    @property
    def _next_close_out(self) -> float:
        return self.group.close_outs[self._open[0].place] if self._open else np.inf

    def receive(self, flows: Flows) -> None:
        """Take in its trades' payments, before the step to the date that they come with."""
        if self.next_time < np.inf:
            self._flows = Flows(*map(np.concatenate, zip(self._flows, flows, strict=True)))

    def step(self, date: Date) -> Iterator[tuple[CloseOut, Between | None]]:
        """Take in the date at `next_time`, and yield what is closed out on it."""
        group = self.group
        for time, jumps in date.jumps.items():
            if jumps.has_jump[group.sets].any():
                self._jumps[time] = jumps.of_group(group)
        date = date._replace(jumps={})  # so that the whole book's are freed
        if group.has_own_dates:
            date = date._replace(
                values=date.values[group.members.trades], alive=date.alive[group.members.trades]
            )
        unit = date.discount if date.collateral_fx is None else date.discount * self._fx(date)
        value = NetValue(date.time, self._net(date), unit, self._any_alive(date))
        self._balances.see(value)
        if date.time >= self._next_default - SAME_TIME:
            self._open.append(self._default(self._to_come.popleft()[0], date, value))
        while date.time >= self._next_close_out - SAME_TIME:
            default, earlier, between = self._open.popleft(), self._previous, None
            self._previous = closed = self._close(default, date, value.net)
            if self._date_costs is not None:
                self._add_costs(closed, self._date_costs[..., default.place])
            elif earlier:
                between = (self._average if group.averaged[default.place - 1] else self._bridge)(
                    earlier, closed
                )
            if earlier and self.colva is not None:
                self.colva += self._spread_cost(earlier.default, default)
            self._flows = self._flows.where(self._flows.times > default.date.time + SAME_TIME)
            if self.next_time == np.inf:
                self._previous = None
            yield closed, between

    def _net(self, date: Date) -> np.ndarray:
        """Return each set's discounted net value, and name the trade if one is not finite."""
        members = self.group.members
        net = netted(date.values, members, date.time - SAME_TIME) * date.discount
        if not np.isfinite(net).all():
            rank = np.isfinite(date.values[members.rows]).all(axis=1).argmin()
            trade = self.group.portfolio.trades[members.trades[rank]]
            raise InputError(f"trade {trade.id!r} needs one finite value a path at time {date.time:g}")
        return net

    def _any_alive(self, date: Date) -> np.ndarray | None:
        members, is_needed = self.group.members, self.group.terms.minimum_transfer.any()
        return np.logical_or.reduceat(date.alive[members.rows], members.starts[:-1]) if is_needed else None

    def _fx(self, date: Date) -> np.ndarray:
        return self._ones if date.collateral_fx is None else date.collateral_fx[0, self.group.sets]

    def _deposits(self, date: Date) -> np.ndarray:
        return self._ones if date.collateral_fx is None else date.collateral_fx[1, self.group.sets]

    def _default(self, place: int, date: Date, value: NetValue) -> Default:
        """Make the date's margin call, and note what is held if the counterparty defaults then."""
        group, flows = self.group, self._flows
        initial = None if date.initial_margin is None else date.initial_margin[:, group.sets] / self._fx(date)
        held = self._balances.call(value, initial, (group.set_of[flows.ranks], flows.times, flows.amounts))
        default_weight = self._ones if date.default_weight is None else date.default_weight[group.sets]
        return Default(place, date, value, held, default_weight)

    def _close(self, default: Default, date: Date, net: np.ndarray) -> CloseOut:
        """Settle a default: the claim is the net value and the withheld payments, less the collateral."""
        group, flows, claim, collateral = self.group, self._flows, net, default.held.total
        is_paid = group.terms.paid[group.set_of[flows.ranks]]
        withheld = flows.where((flows.times > default.date.time + SAME_TIME) & ~is_paid)
        if len(withheld.times):
            claim = net.copy()
            add_rows(claim, group.set_of[withheld.ranks], withheld.amounts)
        growth = 1.0
        if date.collateral_fx is not None:
            growth = self._deposits(date) / self._deposits(default.date)
            collateral = collateral * growth
        exposure, jump = claim - collateral, np.zeros_like(net)
        jumps = self._jumps.pop(default.date.time, None) or Jumps.nothing(0, len(group.sets), 0)
        if jumps.has_jump.any():
            before, more = np.add.reduceat(jumps.amounts[[BEFORE, CLAIM]], group.members.starts[:-1], axis=1)
            jump = more - growth * jumped_collateral(group, default.value, default.held, before, jumps.fx)
        if len(broken := group.breaks[group.stops[group.breaks] <= default.date.time + SAME_TIME]):
            exposure[:, broken] = jump[broken] = 0
        return CloseOut(default, date, net, withheld, collateral, exposure, jump, jumps)

    def _spread_cost(self, a: Default, b: Default) -> np.ndarray:
        """Return the ColVA between two default dates. ORE's sums take the collateral at the later one."""
        group, paid = self.group, self._flows.where(self._flows.times <= b.date.time + SAME_TIME)
        if self.netting.portfolio.integration != "end-of-period":
            return spread_cost_between(group, (a.value, b.value), a.held, paid)
        start, stop = (np.full(len(group.sets), each.date.time) for each in (a, b))
        return spread_cost(group, start, stop, b.held.due + b.held.spare)

    def allocate(self, closed: CloseOut, slopes: np.ndarray, totals: np.ndarray) -> None:
        """Add each trade's marginal (Euler) share of figures whose derivatives by the exposure are `slopes`:

        slope x (its value at the close-out + its withheld payments - R(V) / V x its value at the default)
        """
        group, default, withheld = self.group, closed.default, closed.withheld
        rows, trades, set_of = group.members.rows, group.members.trades, group.set_of
        live = group.members.ends > default.date.time
        by_value = slopes * closed.date.discount
        allocate(closed.date.values, rows[live], trades[live], set_of[live], by_value, totals)
        if (live := live & group.terms.margined[set_of]).any():
            due = default.held.due
            covered = np.divide(due, default.net, out=np.zeros_like(due), where=due != 0)
            by_value = -slopes * covered * default.date.discount
            allocate(default.date.values, rows[live], trades[live], set_of[live], by_value, totals)
        if len(payers := withheld.ranks):
            allocate(withheld.amounts, np.arange(len(payers)), trades[payers], set_of[payers], slopes, totals)

    def _add_costs(self, closed: CloseOut, costs: np.ndarray) -> None:
        """Add cost x max(+-exposure, 0) to each adjustment, for the `costs` (adjustment, set) of one date."""
        if costs.any():
            signs, exposure = np.concatenate([SIGNS] * 2), np.concatenate([closed.exposure] * 2)
            exposure[bridge.CVA] += closed.jump
            slopes = costs[..., None] * signs * (signs * exposure > 0)
            slopes[bridge.CVA] *= closed.default.default_weight
            self.adjustments += slopes * exposure
            if len(self._shares):
                slopes[bridge.FVA] = slopes[bridge.FCA] - slopes[bridge.FBA]
                self.allocate(closed, slopes[: bridge.FVA + 1], self._shares)

    def _average(self, early: CloseOut, late: CloseOut) -> Between:
        """Integrate between two default dates by the trapezoid rule."""
        instants = both_ends(self.group, early.default.date.time, late.default.date.time)
        exposures = np.empty((2, len(instants.times), self._ones.shape[1]))
        for end, closed in enumerate((early, late)):
            self._add_costs(closed, instants.costs[:, end::2])
            exposures[0, end::2] = positive = np.maximum(closed.exposure[0], 0)
            exposures[1, end::2] = positive / closed.default.date.discount
        return Between(instants, exposures)

    def _bridge(self, early: CloseOut, late: CloseOut) -> Between:
        """Integrate between two default dates by bridging each trade's gain."""
        group, a, b = self.group, early.default, late.default
        dates = a.date, early.date, b.date, late.date
        flows = self._flows.where(np.lexsort((self._flows.times, self._flows.ranks)))
        known = np.array([date.time for date in dates])
        events, places, instants = interval_of(group, known, flows.ranks, flows.times)
        starts = flows.ranks.searchsorted(np.arange(len(group.set_of) + 1))
        trades = Trades(
            group.members,
            Payments(starts, flows.times, flows.amounts, places + 1),
            times=known,
            stride=1 if group.period else 2,
            values=tuple(date.values for date in dates),
            alive=late.date.alive,
            nets=(a.net, early.net, b.net, late.net),
            discounts=np.array([date.discount for date in dates]),
        )
        links = bridge.Links(
            # Another layout would compile the largest kernel again.
            excess=(np.ascontiguousarray(a.held.excess), np.ascontiguousarray(b.held.excess)),
            default_weights=(a.default_weight, b.default_weight),
            fx=(self._fx(a.date), self._fx(b.date)),
            deposits=tuple(map(self._deposits, dates)),
            jumps=(early.jumps, late.jumps),
        )
        exposures = np.empty((2, len(instants.times) if len(self._shares) else 0, self._ones.shape[1]))
        bridge.integrate(
            trades, links, group.terms, events, instants, exposures, self.adjustments, self._shares
        )
        return Between(instants, exposures)
