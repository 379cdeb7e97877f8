"""The valuer of all that a surface prices: forwards, Europeans, digitals, variance swaps and pricers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from simcal.errors import InputError
from simcal.pricing.analytic.columns import Columns, Forwards, Options
from simcal.pricing.analytic.variance_swaps import Accrual
from simcal.pricing.valuer import Flow, MoveRegressions, Revaluation, Sheet, ValuerBlock, blank_sheet
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.market import MarketState
from simcal.trades.trades import Trade


class VanillaValuer:
    """This values dated `trades` that need no model, whose rows in the portfolio are `positions`.

    A trade's value depends on its own terms and the market, and on nothing else in the book.
    """

    def __init__(self, trades: Sequence[Any], positions: Sequence[int], today: MarketState) -> None:
        self.positions = np.asarray(positions, np.int64)
        self.columns: list[tuple[str, Columns, list[int]]] = []
        """Each with its underlying and its rows."""
        self.accruals: dict[int, Accrual] = {}
        """The variance swaps on day 0, by row."""
        self.singles: list[tuple[int, str, Any]] = []
        """The row, underlying and terms of each variance swap and pricer."""
        groups: dict[tuple[str, bool], list[int]] = defaultdict(list)
        for i, (trade, row) in enumerate(zip(trades, self.positions.tolist(), strict=True)):
            name = next(iter(trade.underlyings or today.underlyings))
            if trade.formula == "variance_swap":
                self.accruals[row] = Accrual.on_day_0(trade, today.underlyings[name])
            if trade.formula in ("variance_swap", "pricer"):
                self.singles.append((row, name, trade))
            else:
                groups[name, trade.formula == "forward"].append(i)
        for (name, linear), members in groups.items():
            rows, kind = self.positions[members], Forwards if linear else Options
            columns = kind([trades[i] for i in members], rows, today.underlyings[name])
            self.columns.append((name, columns, rows.tolist()))
        sheet = blank_sheet(self.positions)
        self.block(range(1)).step(today, sheet)
        self.day0 = sheet.values[self.positions, 0]
        self.day0_outside = None if sheet.outside is None else sheet.outside[:, self.positions, 0]

    def block(self, paths: range) -> VanillaBlock:
        return VanillaBlock(len(paths), 0.0, self.columns, self.singles, dict(self.accruals), [])


@dataclass(eq=False)
class VanillaBlock(ValuerBlock):
    """The trades of a `VanillaValuer` after the date `_time`. The rows of those that have paid stay 0."""

    _paths: int
    _time: float
    _columns: list[tuple[str, Columns, list[int]]]
    _singles: list[tuple[int, str, Any]]
    _accruals: dict[int, Accrual]
    _owed: list[tuple[str, Flow]]
    """Payments that are fixed and not yet due, with their underlying."""

    def branch(self, chosen: np.ndarray, regressions: MoveRegressions) -> VanillaBlock:
        columns = [each for each in self._columns if chosen[each[2]].any()]
        singles = [each for each in self._singles if chosen[each[0]]]
        return VanillaBlock(self._paths, self._time, columns, singles, dict(self._accruals), list(self._owed))

    def step(self, market: MarketState, sheet: Sheet) -> list[Flow]:
        self._fix(market)
        paid = [flow for _, flow in self._owed if flow.time <= market.time + SAME_TIME]
        self._owed = [each for each in self._owed if each[1].time > market.time + SAME_TIME]
        if sheet.outside is None and any(each.on_grid for each in market.underlyings.values()):
            sheet.outside = np.zeros((2, *sheet.values.shape), np.float32)
        self._write(market, sheet, sheet.outside)
        return paid

    def revalue(self, market: MarketState, sheet: Sheet, request: Revaluation) -> None:
        self._write(market, sheet, None)

    def _fix(self, market: MarketState) -> None:
        """Take in the fixings since the previous date, and note what the trades that expired will pay."""
        for name, columns, _ in self._columns:
            if fixed := columns.payoffs(market.underlyings[name], self._time):
                rows, times, amounts = fixed
                flows = map(Flow, rows.tolist(), times.tolist(), amounts)
                self._owed += [(name, flow) for flow in flows]
        for row, name, trade in self._singles:
            snapshot = market.underlyings[name]
            if row in self._accruals:
                self._accruals[row] = self._accruals[row].advanced(snapshot)
            if trade.end <= market.time + SAME_TIME:
                if row in self._accruals:
                    payoff = self._accruals.pop(row).expected_payoff(trade, snapshot)
                else:
                    payoff = trade.payoff(snapshot.spots_at(np.array([trade.end]))[0])
                amount = self._times_quantity(trade, payoff, f"payment a path at time {trade.end:g}")
                self._owed.append((name, Flow(row, trade.pay_time, amount)))
        self._singles = [each for each in self._singles if each[2].end > market.time + SAME_TIME]
        self._time = market.time

    def _write(self, market: MarketState, sheet: Sheet, outside: np.ndarray | None) -> None:
        values = sheet.values
        for name, columns, _ in self._columns:
            columns.value(market.underlyings[name], sheet.chosen, values, outside)
        for row, name, trade in (each for each in self._singles if sheet.chosen[each[0]]):
            snapshot = market.underlyings[name]
            snapshot.outside[:] = 0
            if row in self._accruals:
                unit = snapshot.discount(trade.pay_time) * self._accruals[row].expected_payoff(
                    trade, snapshot
                )
            else:
                unit = trade.price(snapshot)
            values[row] = self._times_quantity(trade, unit, f"value a path at time {market.time:g}")
            if outside is not None:
                outside[:, row] = snapshot.outside
        for name, flow in self._owed:
            values[flow.trade] = market.underlyings[name].discount(flow.time) * flow.amount

    def _times_quantity(self, trade: Trade, unit: Any, what: str) -> np.ndarray:
        """Return quantity x `unit` on every path, after checking what a user's pricer gave."""
        unit, count = np.asarray(unit), self._paths
        if (
            unit.dtype.kind not in "biuf"
            or unit.shape not in ((), (1,), (count,))
            or not np.isfinite(unit).all()
        ):
            raise InputError(f"trade {trade.id!r} needs one finite {what}")
        return np.broadcast_to(trade.quantity * unit.astype(float), count)
