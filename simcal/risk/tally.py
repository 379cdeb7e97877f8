"""Reduces trade values, a date at a time, to sums that merge across blocks of paths."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from simcal.errors import InputError
from simcal.risk.sums import LIMBS, Sums, exact_sum, largest, moments
from simcal.risk.xva import SIDES, Account, Default, Flow
from simcal.trades.portfolio import Portfolio

# What is counted per node. A node whose fit failed keeps its path's latest good parameters, or else day 0's.
COUNTS = ("previous_fit", "filled_surface", "inner_simulation")
_ADJUSTMENTS = (*SIDES, "fva")


@dataclass(eq=False)
class Values:
    """A portfolio on one date, on a block of paths."""

    time: float
    discount: Any
    """From this date to day 0: a number, or (path,)."""
    values: np.ndarray
    """(trade, path), not discounted, after the date's own payments."""
    flows: Sequence[Flow] = ()
    """The payments after the previous date, up to and including this one, in order per trade."""
    outside: np.ndarray | None = None
    """(2, trade, path): the share of a value read beyond the grid's strikes, and below its first expiry."""
    counts: dict[str, int] = field(default_factory=dict)


def pfe_ranks(paths: int, quantile: float) -> tuple[int, int, int]:
    """PFE's place among the sorted exposures (ORE's rule), between those a standard error either side."""
    rank = math.floor(quantile * (paths - 1) + 0.5)
    spread = math.ceil(math.sqrt(paths * quantile * (1 - quantile)))
    return max(rank - spread, 0), rank, min(rank + spread, paths - 1)


class Tally:
    """Takes in day 0, each of the output `times` and each close-out date, in order, for a block of `paths`.

    `portfolio` is dated, and `times` starts at 0. `run_paths`, the size of the whole run, lets it drop the
    exposures that PFE cannot need.
    """

    def __init__(self, portfolio: Portfolio, times: np.ndarray, paths: int, run_paths: int | None = None):
        self.portfolio, self.times, self.paths = portfolio, times, paths
        self._keep = run_paths - pfe_ranks(run_paths, portfolio.quantile)[0] if run_paths else 2**31
        close_outs = portfolio.close_outs(times)
        self.accounts = [Account(portfolio, i, times, each, paths) for i, each in enumerate(close_outs)]
        self._homes = {int(t): (i, j) for i, each in enumerate(portfolio.members) for j, t in enumerate(each)}
        sets, trades = (len(self.accounts), len(times)), (len(portfolio.trades), len(times))
        shapes = {"epe": (*sets, 2), "ene": (*sets, 2), "collateral": sets, "discount": (len(times),)}
        shapes |= {"value": trades, "gain": (*trades, 2), "trade_epe": trades, "trade_ene": trades}
        self._totals = {name: np.zeros((*shape, LIMBS), np.int64) for name, shape in shapes.items()}
        self._totals["counts"] = np.zeros(len(COUNTS), np.int64)
        self._tails = np.zeros((*sets, min(paths, self._keep)))
        self._gains, self._sizes = (
            np.zeros((trades[0], paths)),
            np.zeros((3, trades[0], paths)),
        )
        self._outputs = 0

    def add(self, date: Values) -> None:
        values, totals = date.values * date.discount, self._totals
        flows: list[list[Flow]] = [[] for _ in self.accounts]
        for flow in date.flows:
            self._gains[flow.trade] += flow.amount
            position, member = self._homes[flow.trade]
            flows[position].append(flow._replace(trade=member))
        totals["counts"] += [date.counts.get(name, 0) for name in COUNTS]
        for i, (account, members) in enumerate(zip(self.accounts, self.portfolio.members, strict=True)):
            own = values if len(self.accounts) == 1 else values[members]
            for default in account.step(date.time, date.discount, own, flows[i]):
                self._close(i, default)
        if self.accounts[0].outputs > self._outputs:
            self._report(date, values)

    def _report(self, date: Values, values: np.ndarray) -> None:
        at, totals = self._outputs, self._totals
        if not at:
            self._gains -= values
        totals["value"][:, at], totals["gain"][:, at] = exact_sum(values), moments(values + self._gains)
        totals["discount"][at] = exact_sum(np.broadcast_to(date.discount, self.paths))
        sizes = abs(values)
        self._sizes[0] += sizes
        if date.outside is not None:
            self._sizes[1:] += sizes * date.outside
        self._outputs += 1

    def _close(self, position: int, default: Default) -> None:
        totals, at = self._totals, (position, default.index)
        exposure, collateral, covered = self.accounts[position].exposure(
            default, sum(default.values), sum(default.claims)
        )
        totals["collateral"][at] = exact_sum(collateral)
        self._tails[at] = largest(exposure / default.discount, self._keep)
        shares = default.claims - covered * default.values if np.ndim(covered) else default.claims
        for name, sign in (("epe", 1.0), ("ene", -1.0)):
            weight = sign * (sign * exposure > 0)
            totals[name][at] = moments(weight * exposure)
            totals[f"trade_{name}"][self.portfolio.members[position], default.index] = exact_sum(
                weight * shares
            )

    def by_path(self, name: str) -> np.ndarray:
        """An adjustment ("cva", "dva", "fca", "fba" or "fva") on each path: (netting set, path)."""
        if name == "fva":
            return self.by_path("fca") - self.by_path("fba")
        return np.array([account.adjustments.get(name, np.zeros(self.paths)) for account in self.accounts])

    def sums(self) -> Sums:
        if not all(account.finished for account in self.accounts):
            raise InputError(
                "exposure needs every output date and close-out date, and some are still to come"
            )
        totals = self._totals | {name: moments(self.by_path(name)) for name in _ADJUSTMENTS}
        totals["sizes"] = exact_sum(self._sizes)
        for name in SIDES:
            totals[f"trade_{name}"] = shares = np.zeros((len(self.portfolio.trades), LIMBS), np.int64)
            for account, members in zip(self.accounts, self.portfolio.members, strict=True):
                if name in account.shares:
                    shares[members] = exact_sum(account.shares[name])
        return Sums(self.paths, totals, self._tails, self._keep)
