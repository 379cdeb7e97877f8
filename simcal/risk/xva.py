"""One netting set on a block of paths: collateral, exposure, and its integrals over time.

Amounts are discounted to day 0. Between two dates the exposure is a blend of two estimates. The later one is
the later date's value plus the flows still to come. The earlier one is the earlier date's value, in which a
trade that has paid since is replaced by its later estimate. Each trade has the right mean in both, so a
bought option's CVA is exact wherever it expires.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from simcal.scenarios.timeline import SAME_TIME
from simcal.trades.netting import NettingSet
from simcal.trades.portfolio import Portfolio

SIDES = {"cva": 1, "dva": -1, "fca": 1, "fba": -1}  # the sign of the exposure that each adjustment weighs


class Flow(NamedTuple):
    trade: int
    """Its position."""
    time: float
    amount: np.ndarray
    """(path,), discounted to day 0."""


@dataclass(eq=False)
class Default:
    """A default on one output date. Arrays are (trade, path) or (path,)."""

    index: int
    time: float
    discount: Any
    values: np.ndarray
    flows: list[Flow]
    """Those since the previous output date."""
    extra_collateral: Any
    """What is held beyond the required margin: the independent amount, and calls too small to make."""
    late_flows: list[Flow]
    """Those inside the margin period."""
    claims: np.ndarray
    """Each trade's part of the close-out amount."""


class _Piece(NamedTuple):
    """Amounts of some trades that count during the parts `first` to `stop` of an interval."""

    trades: Any
    values: np.ndarray
    claims: np.ndarray
    first: int
    stop: int


def asked(portfolio: Portfolio, terms: NettingSet) -> list[str]:
    """The adjustments for which there are inputs."""
    inputs = terms.counterparty, portfolio.own_credit, portfolio.funding, portfolio.funding
    return [name for name, given in zip(SIDES, inputs, strict=True) if given]


class Account:
    """Follows one netting set from date to date."""

    def __init__(
        self, portfolio: Portfolio, position: int, times: np.ndarray, close_outs: np.ndarray, paths: int
    ):
        self.portfolio, self.terms = portfolio, portfolio.netting_sets[position]
        self._times, self._close_outs = times, close_outs
        self._end = portfolio.maturities[position] - SAME_TIME
        self.adjustments = {name: np.zeros(paths) for name in asked(portfolio, self.terms)}
        self.shares = {name: np.zeros((len(portfolio.members[position]), paths)) for name in self.adjustments}
        self._balance: Any = None
        self._flows: list[Flow] = []
        self._open: list[Default] = []
        self._previous: Default | None = None
        self.outputs = 0

    @property
    def finished(self) -> bool:
        return self.outputs == len(self._times) and not self._open

    def step(self, time: float, discount: Any, values: np.ndarray, flows: list[Flow]) -> list[Default]:
        """Take in a date, and return the defaults that are closed out on it."""
        self._flows += flows
        for default in self._open:
            default.late_flows += flows
        if self.outputs < len(self._times) and abs(time - self._times[self.outputs]) <= SAME_TIME:
            extra = self._call_margin(sum(values) / discount) * discount
            self._open.append(Default(self.outputs, time, discount, values, self._flows, extra, [], values))
            self._flows, self.outputs = [], self.outputs + 1
        closed = []
        while self._open and time >= self._close_outs[self._open[0].index] - SAME_TIME:
            closed.append(default := self._open.pop(0))
            if default.time < time:
                default.claims = values.copy()
                withheld = self.terms.collateral and self.terms.collateral.flows == "withheld"
                for flow in default.late_flows if withheld else ():
                    default.claims[flow.trade] += flow.amount
            if self._previous and self.adjustments:
                self._integrate(self._previous, default)
            if default.time >= self._end:
                default.extra_collateral = 0.0  # it goes back with the last trade
            self._previous = default
        return closed

    def _call_margin(self, value: np.ndarray) -> Any:
        if not (terms := self.terms.collateral):
            return 0.0
        required = terms.required(value)
        held = 0.0 if self._balance is None else self._balance
        self._balance = np.where(abs(required - held) >= terms.minimum_transfer, required, held)
        return self._balance - required + terms.independent_amount

    def exposure(self, default: Default, value: Any, claim: Any) -> tuple[np.ndarray, Any, Any]:
        """The claim less collateral, the collateral, and the share of the value that margin covers."""
        if not (terms := self.terms.collateral):
            return claim, np.zeros_like(claim), 0.0
        margin = terms.required(value / default.discount) * default.discount
        covered = np.divide(margin, value, out=np.zeros_like(value), where=value != 0)
        return claim - margin - default.extra_collateral, margin + default.extra_collateral, covered

    def _masses(self, cuts: np.ndarray) -> dict[str, np.ndarray]:
        """What a unit of exposure costs between each two cuts."""
        masses, alive = {}, np.ones(len(cuts) - 1)
        at_end = self.portfolio.integration == "end-of-period"
        for name, credit in (("cva", self.terms.counterparty), ("dva", self.portfolio.own_credit)):
            if credit:
                survival = credit.survival(cuts)
                masses[name] = (credit.recovery - 1) * np.diff(survival)
                alive *= survival[:-1] if at_end else 0.5 * (survival[:-1] + survival[1:])
        if self.portfolio.funding:
            masses["fca"], masses["fba"] = (
                alive * (np.expm1 if at_end else np.positive)(np.diff(c.integral(cuts)))
                for c in self.portfolio.funding.curves()
            )
        return masses

    def _integrate(self, early: Default, late: Default) -> None:
        at_end = self.portfolio.integration == "end-of-period"
        flows = [] if at_end else late.flows
        cuts = np.unique([early.time, late.time, *(min(flow.time, late.time) for flow in flows)])
        parts = len(cuts) - 1
        ends = [min(int(np.searchsorted(cuts, flow.time)), parts) for flow in flows]
        lateness = np.ones(1) if at_end else (0.5 * (cuts[1:] + cuts[:-1]) - cuts[0]) / (cuts[-1] - cuts[0])
        if self.terms.margin_period and not at_end:
            # The later margin period misses the risk of a trade that has paid before it is over.
            lateness[: parts if late.late_flows else max(ends, default=0)] = 0
        first_paid = {flow.trade: end for flow, end in reversed(list(zip(flows, ends, strict=True)))}
        quiet = np.setdiff1d(np.arange(len(early.values)), list(first_paid)) if flows else slice(None)
        earlier = [_Piece(quiet, early.values[quiet], early.claims[quiet], 0, parts)]
        later = [_Piece(slice(None), late.values, late.claims, 0, parts)]
        for trade, end in first_paid.items():
            row = slice(trade, trade + 1)
            earlier.append(_Piece(row, early.values[row], early.claims[row], 0, end))
            earlier.append(_Piece(row, late.values[row], late.claims[row], end, parts))
        for flow, end in zip(flows, ends, strict=True):
            later.append(
                _Piece(slice(flow.trade, flow.trade + 1), flow.amount[None], flow.amount[None], 0, end)
            )
            earlier.append(later[-1]._replace(first=first_paid[flow.trade]))
        masses = self._masses(cuts)
        running = cuts[:-1] < self._end
        for default, pieces, weights in ((early, earlier, 1 - lateness), (late, later, lateness)):
            if weights.any():
                weighed = {name: mass * weights * running for name, mass in masses.items()}
                self._add(default, [piece for piece in pieces if piece.first < piece.stop], parts, weighed)

    def _add(self, default: Default, pieces: list[_Piece], parts: int, masses: dict[str, np.ndarray]) -> None:
        """Add one estimate's integrals, and each trade's marginal (Euler) share of them."""
        changes = np.zeros((2, parts + 1, default.values.shape[1]))
        for piece in pieces:
            for change, amount in zip(changes, (sum(piece.values), sum(piece.claims)), strict=True):
                change[piece.first] += amount
                change[piece.stop] -= amount
        exposure, _, covered = self.exposure(default, *changes[:, :-1].cumsum(axis=1))
        for name, mass in masses.items():
            weights = (SIDES[name] * exposure > 0) * (SIDES[name] * mass[:, None])
            self.adjustments[name] += sum(weights * exposure)
            whole, margined = (np.vstack([0 * w[:1], w]).cumsum(axis=0) for w in (weights, weights * covered))
            for trades, values, claims, first, stop in pieces:
                share = claims * (whole[stop] - whole[first])
                if self.terms.collateral:
                    share -= values * (margined[stop] - margined[first])
                self.shares[name][trades] += share
