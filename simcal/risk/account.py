"""Follows netting sets on a block of paths: margin calls, close-outs, and integrals over the default time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from simcal.errors import InputError
from simcal.risk import bridge
from simcal.risk.columns import add_rows, allocate, netted
from simcal.risk.instants import Instants, both_ends, events, instants
from simcal.risk.netting import SIDES, Group, Netting
from simcal.risk.transfers import CallTerms, Known, call_between
from simcal.scenarios.timeline import SAME_TIME

SIGNS = np.array([1.0, -1.0])[:, None, None]  # of the two sides: what we are owed, and what we owe


class Flows(NamedTuple):
    """Payments as columns."""

    ranks: np.ndarray
    """Of the trades, in their group."""
    times: np.ndarray
    amounts: np.ndarray
    """(payment, path), discounted to day 0."""

    def where(self, chosen: np.ndarray) -> Flows:
        return Flows(self.ranks[chosen], self.times[chosen], self.amounts[chosen])


class Date(NamedTuple):
    """The book on one date."""

    time: float
    discount: np.ndarray
    values: np.ndarray
    initial_margin: np.ndarray | None
    tilt: np.ndarray | None
    jumps: np.ndarray | None
    collateral_fx: np.ndarray | None


@dataclass(eq=False)
class Default:
    """A default on one date. Arrays end in (set, path), and amounts are discounted."""

    index: int
    at: Date
    net: np.ndarray
    margin: np.ndarray
    """The variation margin that is due."""
    held: np.ndarray
    """(side, ...): the collateral that counts against each side's exposure."""
    extra: np.ndarray
    """(side, ...): how far that exceeds the margin that is due, once this date's call is met."""
    tilt: np.ndarray
    closed: Date
    closed_net: np.ndarray
    withheld: Flows
    exposure: np.ndarray
    """(side, ...): the close-out amount less `held`."""
    fx: np.ndarray
    """The price of a unit of collateral."""
    jump: np.ndarray
    """What an underlying's jump adds to the exposure, for CVA alone."""


class Account:
    """The netting sets of one `Group` on a block of `paths`.

    It adds each trade's share of the adjustments to the totals `shares`, unless that has no rows.
    """

    def __init__(self, netting: Netting, group: Group, paths: range, shares: np.ndarray) -> None:
        self.netting, self.group, self._paths, self._shares = netting, group, paths, shares
        self.adjustments = np.zeros((len(SIDES), len(group.sets), len(paths)))
        self._none = Flows(np.empty(0, np.int64), np.empty(0), np.empty((0, len(paths))))
        self._flows = self._none
        """Since the latest default that is closed out."""
        self._balance = np.nan_to_num(group.balance).repeat(len(paths), axis=1)
        self._call_terms = CallTerms(
            group.threshold[:, 0], group.own_threshold[:, 0], group.minimum_transfer[:, 0]
        )
        self._known: list[Known] = []
        """Under a minimum transfer: the latest default date and the close-out dates since."""
        self._ones = np.ones((len(group.sets), len(paths)))
        self._open: list[Default] = []
        self._previous: Default | None = None
        self._defaults = 0
        # Nothing is left to follow after the first date without trades.
        self._count = min(
            int(group.times.searchsorted(group.maturities.max() - SAME_TIME)) + 1, len(group.times)
        )

    @property
    def next_time(self) -> float:
        """The next date that it must `step` to, or infinity after the last."""
        return min(self._next_default, self._next_close_out)

    @property
    def _next_default(self) -> float:
        return self.group.times[self._defaults] if self._defaults < self._count else np.inf

    @property
    def _next_close_out(self) -> float:
        return self.group.close_outs[self._open[0].index] if self._open else np.inf

    def receive(self, flows: Flows) -> None:
        """Take in its trades' payments, before the step to the date that they come with."""
        if self.next_time < np.inf:
            self._flows = Flows(*map(np.concatenate, zip(self._flows, flows, strict=True)))

    def step(self, date: Date) -> Iterator[tuple[Default, Instants | None, np.ndarray]]:
        """Take in the date at `next_time`. Yield each default that is closed out on it, with the instants
        since the default before and their exposures (discounted or not, instant, path)."""
        group = self.group
        if group.has_own_dates:
            date = date._replace(values=date.values[group.members.trades])
        net = netted(date.values, group.members, date.time - SAME_TIME) * date.discount
        if not np.isfinite(net).all():
            rank = np.isfinite(date.values[group.members.rows]).all(axis=1).argmin()
            trade = group.portfolio.trades[group.members.trades[rank]]
            raise InputError(f"trade {trade.id!r} needs one finite value a path at time {date.time:g}")
        if self.netting.bridged and group.minimum_transfer.any():
            self._known.append(Known(date.time, net, date.discount * self._fx(date)))
        if date.time >= self._next_default - SAME_TIME:
            self._call_since_last_default()
            self._open.append(self._call_margin(date, net))
            self._defaults += 1
        while date.time >= self._next_close_out - SAME_TIME:
            default, earlier = self._close(self._open.pop(0), date, net), self._previous
            if not self.netting.bridged:
                self._weigh(default, self.netting.date_masses[:, group.sets, default.index])
            if not (earlier and self.netting.bridged):
                yield default, None, np.empty(0)
            elif group.averaged[earlier.index]:
                yield default, *self._average(earlier, default)
            else:
                yield default, *self._integrate(earlier, default)
            self._flows = self._flows.where(self._flows.times > default.at.time + SAME_TIME)
            self._previous = default

    def _call_since_last_default(self) -> None:
        if len(self._known) > 1:
            flows = self._flows.where(self._flows.times > self._known[0].time + SAME_TIME)
            payments = self._homes(flows), flows.times, flows.amounts
            call_between(self._balance, self._call_terms, self._known, payments, self._paths, self._defaults)
        self._known = self._known[-1:]

    def _fx(self, date: Date) -> np.ndarray:
        return self._ones if date.collateral_fx is None else date.collateral_fx[0, self.group.sets]

    def _call_margin(self, date: Date, net: np.ndarray) -> Default:
        group, margin = self.group, np.zeros_like(net)
        held = extra = np.zeros((2, *net.shape))
        fx, jump = self._fx(date), margin
        unit = date.discount if date.collateral_fx is None else date.discount * fx
        if group.margined.any():
            due = group.due(net / unit)
            self._balance = np.where(abs(due - self._balance) >= group.minimum_transfer, due, self._balance)
            on_top = group.independent + 0 * SIGNS
            if date.initial_margin is not None:
                on_top = on_top + SIGNS * date.initial_margin[:, group.sets] / fx
            margin, extra = due * unit, (self._balance - due + on_top) * unit
            # Day 0's call is still open, where the balance is given.
            given = np.isfinite(group.balance) & (self._defaults == 0)
            running = date.time < group.maturities[:, None] - SAME_TIME  # all goes back with the last trade
            held = (np.where(given, group.balance, self._balance) + on_top) * unit * running
        if date.jumps is not None:
            changes, factors = date.jumps[:, :, group.sets]
            before, after = changes * date.discount
            called = unit * group.due((net + before) / (unit * factors[0]))
            jump = after - (factors[1] * (called + extra[0]) - (margin + extra[0]))
        tilt = self._ones if date.tilt is None else date.tilt[group.sets]
        return Default(
            self._defaults, date, net, margin, held, extra, tilt, date, net, self._none, held, fx, jump
        )

    def _close(self, default: Default, date: Date, net: np.ndarray) -> Default:
        claim, flows = net, self._flows
        late = (flows.times > default.at.time + SAME_TIME) & ~self.group.paid[self._homes(flows)]
        if late.any():
            default.withheld, claim = flows.where(late), net.copy()
            add_rows(claim, self._homes(default.withheld), default.withheld.amounts)
        if date.collateral_fx is not None:
            default.held = default.held * (self._deposits(date) / self._deposits(default.at))
        default.closed, default.closed_net, default.exposure = date, net, claim - default.held
        return default

    def _deposits(self, date: Date) -> np.ndarray:
        return self._ones if date.collateral_fx is None else date.collateral_fx[1, self.group.sets]

    def _homes(self, flows: Flows) -> np.ndarray:
        return self.group.homes[flows.ranks]

    def allocate(self, default: Default, slopes: np.ndarray, totals: np.ndarray) -> None:
        """Add each trade's marginal (Euler) share of figures whose derivatives by the exposure are `slopes`.

        A trade adds its claim to the exposure, less the share of its value that margin covers.
        """
        group, at, closed = self.group, default.at, default.closed
        rows, trades, homes = group.members.rows, group.members.trades, group.homes
        live = group.members.ends > at.time
        allocate(closed.values, rows[live], trades[live], homes[live], slopes * closed.discount, totals)
        if group.margined.any():
            covered = np.divide(default.margin, default.net, out=0 * default.net, where=default.margin != 0)
            live &= group.margined[homes]
            allocate(
                at.values, rows[live], trades[live], homes[live], -slopes * covered * at.discount, totals
            )
        if len(payers := trades[default.withheld.ranks]):
            rows, homes = np.arange(len(payers)), self._homes(default.withheld)
            allocate(default.withheld.amounts, rows, payers, homes, slopes, totals)

    def _weigh(self, default: Default, masses: np.ndarray) -> None:
        """Add a default date's exposure to the adjustments, with the `masses` (adjustment, set)."""
        if masses.any():
            signs, exposure = np.tile(SIGNS, (2, 1, 1)), np.tile(default.exposure, (2, 1, 1))
            exposure[0] += default.jump
            slopes = masses[..., None] * signs * (signs * exposure > 0)
            slopes[0] *= default.tilt
            self.adjustments += slopes * exposure
            if len(self._shares):
                self.allocate(default, np.array([*slopes[:2], slopes[2] - slopes[3]]), self._shares)

    def _average(self, early: Default, late: Default) -> tuple[Instants, np.ndarray]:
        between = both_ends(self.group, early.at.time, late.at.time)
        exposures = np.empty((2, len(between.times), len(self._paths)))
        for end, default in enumerate((early, late)):
            self._weigh(default, between.masses[:, end::2])
            exposures[0, end::2] = np.maximum(default.exposure[0], 0)
        return between, exposures

    def _integrate(self, early: Default, late: Default) -> tuple[Instants, np.ndarray]:
        group, dates = self.group, (early.at, early.closed, late.at, late.closed)
        flows = self._flows.where(np.lexsort((self._flows.times, self._flows.ranks)))
        starts = flows.ranks.searchsorted(np.arange(len(group.homes) + 1))
        paying = events(len(group.sets), self._homes(flows), flows.times, early.at.time, late.closed.time)
        between = instants(group, early.at.time, late.at.time, paying)
        exposures = np.empty((2, len(between.times) if len(self._shares) else 1, early.net.shape[1]))
        interval = bridge.Interval(
            np.array([date.time for date in dates]),
            group.period,
            tuple(date.values for date in dates),
            (early.net, early.closed_net, late.net, late.closed_net),
            np.array([date.discount for date in dates]),
            (early.extra, late.extra),
            (early.tilt, late.tilt),
            (early.fx, late.fx),
            tuple(map(self._deposits, dates)),
            early.jump,
        )
        terms = bridge.Terms(group.margined, group.threshold[:, 0], group.own_threshold[:, 0], group.paid)
        payments = bridge.Payments(starts, flows.times, flows.amounts)
        results = exposures, self.adjustments, self._shares
        bridge.integrate(interval, group.members, terms, payments, paying, between, *results)
        return between, exposures
