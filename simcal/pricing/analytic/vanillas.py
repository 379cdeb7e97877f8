"""The valuer of all that a surface prices: forwards, Europeans, digitals, variance swaps and pricers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from simcal.errors import InputError
from simcal.pricing.analytic.columns import Columns, Forwards, Options
from simcal.pricing.analytic.variance_swaps import Accrual
from simcal.pricing.valuer import Flow, MarketState
from simcal.scenarios.timeline import SAME_TIME
from simcal.trades.portfolio import Pricing
from simcal.trades.trades import Trade


class VanillaValuer:
    """Dated `trades` that need no model, whose rows in the portfolio are `positions`.

    A trade's value depends on its own terms and the market, and on nothing else in the book.
    """

    def __init__(self, trades: Sequence[Any], positions: Any, today: MarketState, pricing: Pricing) -> None:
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
        block, values = self.block(range(1)), np.zeros((self.positions.max(initial=-1) + 1, 1))
        block.step(today, values)
        self.day0, self.day0_error = values[self.positions, 0], np.zeros(len(trades))
        self.day0_outside = np.zeros((2, len(trades))) if block.outside is None else block.outside[..., 0]

    def block(self, paths: range) -> VanillaBlock:
        return VanillaBlock(self, paths)


class VanillaBlock:
    """A `ValuerBlock` for the trades of a `VanillaValuer`."""

    def __init__(self, valuer: VanillaValuer, paths: range) -> None:
        self._valuer, self._paths, self._time = valuer, paths, 0.0
        self._accruals, self._singles = dict(valuer.accruals), list(valuer.singles)
        self._columns = valuer.columns
        self._owed: list[tuple[str, Flow]] = []
        """Payments that are fixed and not yet due, with their underlying."""
        self.outside: np.ndarray | None = None
        """On a host's surfaces, (2, trade, path) in the order of the valuer's positions: the shares of the
        latest values that were read beyond the strikes, and below the shortest expiry."""

    def keep(self, rows: Collection[int]) -> None:
        """From now on, only the trades in `rows` need be valued."""
        self._columns = [each for each in self._columns if any(row in rows for row in each[2])]
        self._singles = [each for each in self._singles if each[0] in rows]

    def step(self, market: MarketState, values: np.ndarray) -> list[Flow]:
        self._fix(market)
        paid = [flow for _, flow in self._owed if flow.time <= market.time + SAME_TIME]
        self._owed = [each for each in self._owed if each[1].time > market.time + SAME_TIME]
        hosted = any(each.on_grid for each in market.underlyings.values())
        outside = np.zeros((2, *values.shape), np.float32) if hosted else None
        self._write(market, values, outside)
        self.outside = None if outside is None else outside[:, self._valuer.positions]
        return paid

    def revalue(self, market: MarketState, values: np.ndarray) -> None:
        """Write the values of the latest step's date again, in a bumped market. Past fixings stay.

        As in `step`, the rows of trades that have paid are left alone.
        """
        self._write(market, values, None)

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
                    payoff = self._accruals.pop(row).expected_payoff(snapshot)
                else:
                    payoff = trade.payoff(snapshot.spots_at(np.array([trade.end]))[0])
                amount = self._times_quantity(trade, payoff, f"payment a path at time {trade.end:g}")
                self._owed.append((name, Flow(row, trade.pay_time, amount)))
        self._singles = [each for each in self._singles if each[2].end > market.time + SAME_TIME]
        self._time = market.time

    def _write(self, market: MarketState, values: np.ndarray, outside: np.ndarray | None) -> None:
        for name, columns, _ in self._columns:
            columns.value(market.underlyings[name], values, outside)
        for row, name, trade in self._singles:
            snapshot = market.underlyings[name]
            snapshot.outside[:] = 0
            if row in self._accruals:
                unit = snapshot.discount(trade.pay_time) * self._accruals[row].expected_payoff(snapshot)
            else:
                unit = trade.price(snapshot)
            values[row] = self._times_quantity(trade, unit, f"value a path at time {market.time:g}")
            if outside is not None:
                outside[:, row] = snapshot.outside
        for name, flow in self._owed:
            values[flow.trade] = market.underlyings[name].discount(flow.time) * flow.amount

    def _times_quantity(self, trade: Trade, unit: Any, what: str) -> np.ndarray:
        """quantity x `unit` on every path. A user's pricer may give anything, so `unit` is checked."""
        unit, count = np.asarray(unit), len(self._paths)
        if (
            unit.dtype.kind not in "biuf"
            or unit.shape not in ((), (1,), (count,))
            or not np.isfinite(unit).all()
        ):
            raise InputError(f"trade {trade.id!r} needs one finite {what}")
        return np.broadcast_to(trade.quantity * unit.astype(float), count)
