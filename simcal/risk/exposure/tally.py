"""Reduces trade values, a date at a time, to sums that merge across blocks of paths."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from simcal.errors import InputError
from simcal.pricing.valuer import Flow
from simcal.risk.exposure.account import Account, Between, CloseOut, Date, Flows
from simcal.risk.exposure.collateral import SIGNS
from simcal.risk.exposure.columns import GAIN, add_means, add_rows
from simcal.risk.exposure.counterparties import JointExposure, Samples
from simcal.risk.exposure.dates import BASEL_YEAR
from simcal.risk.exposure.instants import Instants
from simcal.risk.exposure.jumps import Jumps
from simcal.risk.exposure.netting import ALLOCATED, SIDES, Netting
from simcal.risk.sums import Sums, added, blank, exact_sum, largest, moments, tagged
from simcal.scenarios.timeline import SAME_TIME

# What is counted per node. A node whose fit failed keeps its path's latest good parameters, or else day 0's.
COUNTS = ("previous_fit", "filled_surface", "inner_simulation", "beyond_pilot")
ADJUSTMENTS = (*SIDES, "fva", "mva")
_MISSED = 1e-6
"""The years by which a date is surely a later one, and no rounding of the date that is due."""
_MOST_DRIFTS = 2**16  # trades x dates, whose sums by scramble then take 38 MB in each block
_JUST_BEFORE = 100 * SAME_TIME
"""The years by which the exposure before a jump is dated earlier than that after it."""


@dataclass(eq=False)
class Values:
    """Holds a portfolio's values on one date, on a block of paths."""

    time: float
    discount: np.ndarray | float
    """From this date to day 0: a number, or (path,)."""
    values: np.ndarray
    """(trade, path), not discounted, after the date's own payments."""
    flows: Sequence[Flow] = ()
    """The payments after the previous date, up to and including this one, discounted to day 0."""
    outside: np.ndarray | None = None
    """(2, trade, path): the share of a value read beyond a host's strikes, and below its first expiry."""
    counts: dict[str, int] = field(default_factory=dict)
    initial_margin: np.ndarray | None = None
    """(received or posted, netting set, path), not discounted."""
    default_weight: np.ndarray | None = None
    """(netting set, path): the counterparty's default density on the path, relative to its mean."""
    jumps: Mapping[float, Jumps] = field(default_factory=dict)
    """What a jump at default does, by the time of each default that is closed out on this date."""
    collateral_fx: np.ndarray | None = None
    """(2, netting set, path): the price of a unit of collateral, and the discounted value of a deposit."""
    alive: np.ndarray | None = None
    """(trade, path): whether each trade still exists. Without it, each does until its last payment."""


def pfe_ranks(paths: int, quantile: float) -> tuple[int, int, int]:
    """Return PFE's place among the sorted exposures (ORE's rule), between those a standard error away."""
    rank = math.floor(quantile * (paths - 1) + 0.5)
    spread = math.ceil(math.sqrt(paths * quantile * (1 - quantile)))
    return max(rank - spread, 0), rank, min(rank + spread, paths - 1)


def drift_groups(netting: Netting) -> int:
    """Return the groups of paths whose spread gives the error of `drift`. With one, paths count singly."""
    is_small = len(netting.portfolio.trades) * len(netting.outputs) <= _MOST_DRIFTS
    return netting.scrambles if is_small else 1


def _sided_times(instants: Instants) -> np.ndarray:
    return instants.times - _JUST_BEFORE * ((instants.lengths == 0) & (instants.times > instants.middles))


class Tally:
    """Takes in each of `netting.dates` in order, for a block of `paths`.

    `run_paths`, the size of the whole run, lets it drop the exposures that PFE cannot need. With
    `by_path_only` it serves `by_path` alone, with the same bits, and skips the work for `sums`.
    """

    def __init__(
        self, netting: Netting, paths: range, run_paths: int | None = None, *, by_path_only: bool = False
    ) -> None:
        self.netting, self.paths, portfolio = netting, paths, netting.portfolio
        quantiles = portfolio.quantile, *portfolio.pfe_quantiles
        self._keep = run_paths - min(pfe_ranks(run_paths, q)[0] for q in quantiles) if run_paths else 2**31
        sets, trades = len(portfolio.netting_sets), len(portfolio.trades)
        outputs, defaults = len(netting.outputs), len(netting.times)
        self._by_path_only = by_path_only
        if by_path_only:
            trades = outputs = defaults = 0
        self._totals = {
            "exposure": blank(2, sets, outputs, netting.scrambles + 1),
            "collateral": blank(sets, outputs),
            "initial_margin": blank(sets, outputs, netting.scrambles + 1),
            # The paths whose exposure moves with the value: it is positive, and no margin is due.
            "exposed": blank(2, sets, defaults),
            "discount": blank(defaults),
            "trades": blank(outputs, trades, GAIN + drift_groups(netting) + 1),
            "trade_exposure": blank(outputs, trades, 2),
            "trade_adjustments": blank(trades, len(ALLOCATED)),
            "outside": blank(3, trades),
        }
        shares = self._totals["trade_adjustments"]
        self.accounts = [Account(netting, group, paths, shares) for group in netting.groups]
        self._waiting = [(np.inf, -1), *((0.0, position) for position in range(len(self.accounts)))]
        """A heap of each account's next date."""
        heapq.heapify(self._waiting)
        self._latest: list[np.ndarray | None] = [None] * 2
        self._columns = {int(index): column for column, index in enumerate(netting.outputs)}
        self._tails = np.zeros((len(netting.row_stops), defaults, min(len(paths), self._keep)))
        self._paid, self._mva = np.zeros((trades, len(paths))), np.zeros((sets, len(paths)))
        self._counts, self._defaults = np.zeros(len(COUNTS)), 0
        self._peaks: list[tuple[np.ndarray, ...]] = []
        """Rows, times and tails, for where PFE may peak besides the shared default dates."""
        self._joint: dict[int, list[tuple[int, JointExposure]]] = defaultdict(list)
        """By netting set, the sums that it is in, with their rows."""
        for row, members in enumerate(portfolio.joint_sets, sets):
            joint = JointExposure(netting, members, len(paths))
            for i in members:
                self._joint[i].append((row, joint))
        self._first_year: list[tuple[np.ndarray, ...]] = []

    def add(self, today: Values) -> None:
        """Take in the next date."""
        discount = np.full(len(self.paths), today.discount, float)
        values = np.require(today.values, float, ["C", "W"])
        # What is given on the shared default dates alone holds until the next of them.
        given = today.initial_margin, today.default_weight
        self._latest = [old if new is None else new for old, new in zip(self._latest, given, strict=True)]
        (initial_margin, default_weight), jumps = self._latest, today.jumps
        alive = today.alive
        if alive is None:
            alive = (self.netting.ends > today.time + SAME_TIME)[:, None].repeat(len(self.paths), axis=1)
        date = Date(
            today.time, discount, values, alive, initial_margin, default_weight, jumps, today.collateral_fx
        )
        if today.flows:
            self._pay(today.flows)
        self._counts += [today.counts.get(name, 0) for name in COUNTS]
        self._step_accounts(date)
        times = self.netting.times
        if self._defaults < len(times) and today.time >= times[self._defaults] - SAME_TIME:
            if date.initial_margin is not None:
                costs = self.netting.margin_costs[:, self._defaults, None]
                self._mva += costs * date.initial_margin[1] * discount
            if not self._by_path_only:
                self._add_means(date, today.outside)
            self._defaults += 1

    def _step_accounts(self, date: Date) -> None:
        due = []
        while self._waiting[0][0] <= date.time + SAME_TIME:
            time, position = heapq.heappop(self._waiting)
            if time < date.time - _MISSED:
                raise InputError(f"exposure needs the values at time {time:g} before those at {date.time:g}")
            due.append(position)
        for position in sorted(due):
            account = self.accounts[position]
            for closed, between in account.step(date):
                if not self._by_path_only:
                    self._add_close_out(account, closed)
                    if between:
                        self._add_between(account, *between)
                    if self._joint:
                        self._add_to_counterparties(account, closed, between)
            heapq.heappush(self._waiting, (account.next_time, position))

    def _pay(self, flows: Sequence[Flow]) -> None:
        trades = np.array([flow.trade for flow in flows], np.int64)
        times = np.array([flow.time for flow in flows], float)
        amounts = np.array([flow.amount for flow in flows], float)
        if not self._by_path_only:
            add_rows(self._paid, trades, amounts)
        ranked, groups = Flows(self.netting.rank_of[trades], times, amounts), self.netting.group_of[trades]
        for position in np.unique(groups):
            self.accounts[position].receive(ranked.where(groups == position))

    def _add_means(self, date: Date, outside: np.ndarray | None) -> None:
        """Add the sums of a shared default date."""
        totals, index, netting = self._totals, self._defaults, self.netting
        totals["discount"][index] = exact_sum(date.discount)
        if (column := self._columns.get(index)) is None:
            return
        if not column:
            self._paid -= date.values  # so that gains are counted from day 0
        earlier = netting.times[netting.outputs[column - 1]] if column else 0
        changed = netting.ends > earlier - SAME_TIME
        add_means(
            date.values,
            date.discount,
            self._paid,
            np.flatnonzero(changed),
            self.paths.start,
            totals["trades"][column],
        )
        totals["trades"][column, ~changed, GAIN:] = totals["trades"][column - 1, ~changed, GAIN:]
        if outside is not None:
            sizes = abs(date.values * date.discount)
            totals["outside"] = added(totals["outside"], exact_sum(np.array([sizes, *(sizes * outside)])))
        if date.initial_margin is not None:
            running = date.time < netting.stops[:, None] - SAME_TIME
            totals["initial_margin"][:, column] = self._moments(date.initial_margin[0] * running)

    def _moments(self, values: np.ndarray) -> np.ndarray:
        return moments(values, self.paths, self.netting.scrambles)

    def _largest(self, exposures: np.ndarray, kind: type) -> np.ndarray:
        """Return the tail that PFE needs of some `exposures` (..., path)."""
        return largest(tagged(np.asarray(exposures, kind), self.paths, self.netting.scrambles), self._keep)

    def _add_close_out(self, account: Account, closed: CloseOut) -> None:
        totals, sets, default = self._totals, account.group.sets, closed.default
        exposures = closed.exposure[0] / default.date.discount
        if (index := account.group.shared_places[default.place]) < 0:
            self._peaks.append(
                (sets, np.full(len(sets), default.date.time), self._largest(exposures, np.float32))
            )
            return
        slopes = SIGNS * (SIGNS * closed.exposure > 0)  # of EPE and ENE, by the exposure
        totals["exposed"][:, sets, index] = exact_sum(abs(slopes) * (default.held.due == 0))
        self._tails[sets, index] = self._largest(exposures, float)
        if (column := self._columns.get(index)) is not None:
            totals["exposure"][:, sets, column] = self._moments(slopes * closed.exposure)
            totals["collateral"][sets, column] = exact_sum(closed.collateral[0])
            account.allocate(closed, slopes, totals["trade_exposure"][column])

    def _add_between(self, account: Account, instants: Instants, exposures: np.ndarray) -> None:
        """Keep what peak PFE and the Basel averages need from between two dates."""
        sets, jumps = account.group.sets[instants.sets], instants.lengths == 0
        if jumps.any():
            tails = self._largest(exposures[1, jumps], np.float32)
            self._peaks.append((sets[jumps], _sided_times(instants)[jumps], tails))
        if (early := instants.middles < BASEL_YEAR).any():
            labels = sets[early], instants.times[early], instants.lengths[early]
            self._first_year.append((*labels, self._moments(exposures[0, early])))

    def _add_to_counterparties(self, account: Account, closed: CloseOut, between: Between | None) -> None:
        """Hand each set's exposures to the sums that it is in, and keep the tails of those that are whole."""
        date, touched = closed.default.date, dict[int, JointExposure]()
        known_until = np.inf if closed.default.place == account.last_place else date.time
        times = _sided_times(between.instants) if between else np.empty(0)
        for s, position in enumerate(account.group.sets.tolist()):
            if position not in self._joint:
                continue
            exposure = np.maximum(closed.exposure[0, s, None], 0) / date.discount
            parts = [Samples(np.array([date.time]), exposure, np.array([True]))]
            if between:
                own = slice(*between.instants.starts[s : s + 2])
                parts.append(
                    Samples(times[own], between.exposures[1, own], between.instants.lengths[own] == 0)
                )
            for (row, joint), samples in itertools.product(self._joint[position], parts):
                touched[row] = joint
                joint.add(position, samples, known_until)
        for row, joint in touched.items():
            if found := joint.take():
                times, exposures, shared = found[0], found[1], self.netting.times
                places = shared[:-1].searchsorted(times - SAME_TIME)
                is_own = abs(shared[places] - times) > SAME_TIME
                self._tails[row, places[~is_own]] = self._largest(exposures[~is_own], float)
                self._peaks.append(
                    (np.full(is_own.sum(), row), times[is_own], self._largest(exposures[is_own], np.float32))
                )

    def by_path(self, name: str) -> np.ndarray:
        """Return one of the ADJUSTMENTS on each path: (netting set, path)."""
        if name in ("fva", "mva"):
            return self.by_path("fca") - self.by_path("fba") if name == "fva" else self._mva
        found = np.zeros_like(self._mva)
        for account in self.accounts:
            found[account.group.sets] = account.adjustments[list(SIDES).index(name)]
        return found

    def sums(self, run: str = "") -> Sums:
        """Return the block's sums, after the last date. Only sums with the same `run` merge."""
        if self._by_path_only:
            raise InputError("a tally that is `by_path_only` keeps no sums")
        if self._waiting[0][0] < np.inf or self._defaults < len(self.netting.times):
            raise InputError(
                "exposure needs every output date and close-out date, and some are still to come"
            )
        adjustments = np.array([self.by_path(name) for name in ADJUSTMENTS])
        totals = self._totals | {"counts": exact_sum(self._counts[:, None])}
        totals["adjustments"] = self._moments(adjustments)
        # sum() would add the sets in another order for a block of one path.
        totals["book"] = self._moments(adjustments.cumsum(axis=1)[:, -1])
        if with_spreads := [each for each in self.accounts if each.colva is not None]:
            colva = np.zeros_like(self._mva)
            for account in with_spreads:
                colva[account.group.sets] = account.colva
            totals["colva"] = self._moments(np.vstack([colva, colva.cumsum(axis=0)[-1]]))
        tails, labels = {"dates": self._tails}, {}
        if self._peaks:
            peaks = map(np.concatenate, zip(*self._peaks, strict=True))
            labels["peak_sets"], labels["peak_times"], tails["peaks"] = peaks
        if self._first_year:
            *columns, totals["first_year"] = map(np.concatenate, zip(*self._first_year, strict=True))
            labels |= zip(("sets", "times", "lengths"), columns, strict=True)
        return Sums(run, np.array([[self.paths.start, self.paths.stop]]), self._keep, totals, tails, labels)
