"""Nets many variants of each netting set at once, for the mixed differences of the correlation pass.

A *case* is a netting set whose value is the sum of four rows of a table: its own, and up to three changes.
There is one for each pair of underlyings, so a case must cost little. It is followed on the set's default
dates alone, where margin is called too, and nothing is bridged between them.
"""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import numpy as np

from simcal.kernels.jit import kernel
from simcal.risk.exposure.netting import ALLOCATED, Group, Netting, Terms
from simcal.scenarios.timeline import SAME_TIME


class Tables(NamedTuple):
    """One date of a block of paths. Amounts are discounted to day 0."""

    time: float
    values: np.ndarray
    """(row, path)."""
    paid: np.ndarray
    """(row, path): all payments since day 0."""
    units: np.ndarray
    """(netting set, path): the price of a unit of collateral."""
    deposits: np.ndarray
    """(netting set, path): the value of a deposit of collateral."""
    default_weights: np.ndarray
    """(netting set, path)."""


class CaseAccount:
    """Follows the cases of one `group` on some `paths`.

    `sets` are the cases' netting sets, by their position in the group, and `rows` are (case, 4).
    """

    def __init__(
        self, netting: Netting, group: Group, sets: np.ndarray, rows: np.ndarray, paths: int
    ) -> None:
        self._group, self._sets, self._costs = group, sets, _date_costs(netting, group)
        self._kept, places = np.unique(rows, return_inverse=True)
        self._rows = places.reshape(rows.shape)
        self.adjustments = np.zeros((len(sets), len(ALLOCATED), paths))
        self._balances = np.nan_to_num(group.opening_balance)[sets].repeat(paths, axis=1)
        self._to_come = deque(range(np.flatnonzero(self._costs.any(axis=(0, 1))).max(initial=-1) + 1))
        self._open = deque[tuple[int, Tables]]()

    def add(self, date: Tables) -> None:
        """Take in the run's next date, which need not be one of the group's."""
        group = self._group
        if self._to_come and date.time >= group.times[self._to_come[0]] - SAME_TIME:
            self._open.append((self._to_come.popleft(), self._own(date)))
        while self._open and date.time >= group.close_outs[self._open[0][0]] - SAME_TIME:
            place, default = self._open.popleft()
            terms = group.terms, group.independent_amount[:, 0].copy(), self._costs[..., place].copy()
            cases = self._sets, self._rows, self._balances, self.adjustments
            _close_out(default, self._own(date), *terms, *cases)

    def _own(self, date: Tables) -> Tables:
        by_set = (each[self._group.sets] for each in date[3:])
        return Tables(date.time, date.values[self._kept], date.paid[self._kept], *by_set)


def _date_costs(netting: Netting, group: Group) -> np.ndarray:
    """Return what a unit of exposure on each default date costs: (adjustment, set, date).

    A date's exposure stands until the mean time at which trades end before the next date, or else half way.
    """
    times, sets = group.times, np.arange(len(group.sets))[:, None]
    is_running = times < group.stops[:, None] - SAME_TIME
    if not group.bridged:
        return netting.date_costs[:, group.sets] * is_running
    ends = np.minimum(group.members.ends, group.stops[group.set_of])
    counts, totals = np.zeros((2, len(sets), len(times) + 1))
    for sums, terms in ((counts, 1), (totals, ends)):
        np.add.at(sums, (group.set_of, times.searchsorted(ends - SAME_TIME)), terms)
    spans, counts, totals = np.minimum(times, group.stops[:, None]), counts[:, 1:-1], totals[:, 1:-1]
    switches = np.where(counts, totals / np.maximum(counts, 1), (spans[:, :-1] + spans[:, 1:]) / 2)
    edges = np.hstack([spans[:, :1], switches, spans[:, -1:]])
    return group.costs(sets, edges[:, :-1], edges[:, 1:]) * is_running


@kernel
def _close_out(
    default: Tables,
    closed: Tables,
    terms: Terms,
    independent_amounts: np.ndarray,
    costs: np.ndarray,
    sets: np.ndarray,
    rows: np.ndarray,
    balances: np.ndarray,
    adjustments: np.ndarray,
) -> None:
    """Make each case's margin call, and add the cost of the claim that the collateral leaves open."""
    values, growth = default.values, closed.deposits / default.deposits
    withheld = closed.paid - default.paid
    for case, s in enumerate(sets):
        a, b, c, d = rows[case, 0], rows[case, 1], rows[case, 2], rows[case, 3]
        high, low, minimum = terms.threshold[s], -terms.own_threshold[s], terms.minimum_transfer[s]
        cover, own_cover, on_top = terms.cover[s], terms.own_cover[s], independent_amounts[s]
        claims = closed.values[a] + closed.values[b] + closed.values[c] + closed.values[d]
        if terms.margined[s]:
            balance, unit, grown, share = balances[case], default.units[s], growth[s], 1.0 - terms.paid[s]
            for p in range(len(claims)):
                value = (values[a, p] + values[b, p] + values[c, p] + values[d, p]) / unit[p]
                due = value - min(max(value, low), high)
                balance[p] = due if abs(due - balance[p]) >= minimum else balance[p]
                held = balance[p] * (cover if balance[p] > 0 else own_cover) + on_top
                claims[p] += share * (withheld[a, p] + withheld[b, p] + withheld[c, p] + withheld[d, p])
                claims[p] -= held * unit[p] * grown[p]
        totals, weights = adjustments[case], default.default_weights[s]
        cva, dva, fca, fba = costs[0, s], costs[1, s], costs[2, s], costs[3, s]
        for p in range(len(claims)):
            owed, owing = max(claims[p], 0.0), max(-claims[p], 0.0)
            totals[0, p] += cva * weights[p] * owed
            totals[1, p] += dva * owing
            totals[2, p] += fca * owed - fba * owing
