"""The valuer of all that a surface prices: forwards, Europeans, digitals, variance swaps and pricers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from simcal.errors import InputError
from simcal.kernels.jit import kernel
from simcal.kernels.simd import padded
from simcal.pricing.smiles import Options
from simcal.pricing.snapshot import Snapshot
from simcal.pricing.valuer import Flow, MarketState
from simcal.pricing.variance_swaps import Accrual
from simcal.scenarios.timeline import SAME_TIME
from simcal.trades.portfolio import Pricing
from simcal.trades.trades import Digital, European, Forward, Pricer, Trade, VarianceSwap

_NOWHERE = np.empty((0, 0), np.float32)


def handles(trade: Trade) -> bool:
    kinds = Forward | European | Digital | VarianceSwap | Pricer
    return isinstance(trade, kinds) and not getattr(trade, "needs_model", False)


def _pay_time(trade: Trade) -> float:
    return getattr(trade, "pay_time", trade.end)


class _Columns:
    """Forwards, or else Europeans and digitals, on one underlying. They are sorted by expiry."""

    def __init__(self, trades: Sequence[Any], rows: np.ndarray, today: Snapshot) -> None:
        self.linear, self._reference = isinstance(trades[0], Forward), float(today.spot[0])
        dates, group = np.unique(
            [(trade.end, _pay_time(trade)) for trade in trades], axis=0, return_inverse=True
        )
        order = np.argsort(group.ravel(), kind="stable")
        trades, self.rows, self._group = [trades[i] for i in order], rows[order], group.ravel()[order]
        self._ends, self._pay_times = dates.T.copy()
        self._starts = self._group.searchsorted(np.arange(len(dates) + 1))
        self._strikes, self._quantities = np.array(
            [(each.strike, each.quantity) for each in trades], float
        ).T.copy()
        if not self.linear:
            self._signs = np.array([1.0 if trade.option == "call" else -1.0 for trade in trades])
            self._digital = np.array([isinstance(trade, Digital) for trade in trades])
            log_strikes, anchor = np.log(self._strikes / self._reference), np.zeros((2, len(trades)))
            columns = self._strikes, log_strikes, self._signs, self._quantities, self._digital, *anchor
            self._terms = np.column_stack(columns).astype(np.float32)

    def _fixed_by(self, time: float) -> int:
        return int(self._ends.searchsorted(time + SAME_TIME, "right"))

    def payoffs(self, market: Snapshot, since: float) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """The rows, pay times and amounts (trade, path) of those that fixed after `since`."""
        first, last = self._fixed_by(since), self._fixed_by(market.time)
        if first == last:
            return None
        due = slice(self._starts[first], self._starts[last])
        group = self._group[due]
        amounts = market.spots_at(self._ends[first:last])[group - first] - self._strikes[due, None]
        if not self.linear:
            amounts = np.maximum(amounts * self._signs[due, None], 0)
            amounts[self._digital[due]] = amounts[self._digital[due]] > 0
        return self.rows[due], self._pay_times[group], amounts * self._quantities[due, None]

    def value(self, market: Snapshot, values: np.ndarray, outside: np.ndarray | None) -> None:
        """Write the rows of those that are still open, and 0 in the others."""
        first = self._fixed_by(market.time)
        start, ends = self._starts[first], self._ends[first:]
        _clear(values, self.rows[:start])
        if not len(ends):
            return
        rows, group = self.rows[start:], self._group[start:] - first
        log_growth, discount = market.growth.log(ends), market.discount(self._pay_times[first:])
        if self.linear:
            terms = rows, group, self._strikes[start:], self._quantities[start:]
            _value_forwards(
                *terms, np.ascontiguousarray(market.spot, float), np.exp(log_growth), discount, values
            )
            return
        count, width = len(market.paths), max(log_growth.shape[1], discount.shape[1])
        spots, curves = (
            np.empty((2, padded(count)), np.float32),
            np.empty((3, len(ends), padded(width)), np.float32),
        )
        for target, source in zip(spots, (market.spot, np.log(market.spot / self._reference)), strict=True):
            target[:count], target[count:] = source, source[-1]
        for target, source in zip(curves, (log_growth, np.exp(log_growth), discount), strict=True):
            target[:, :width], target[:, width:] = source, source[:, -1:]
        smiles, options = market.smiles_to(ends[-1]), Options(group, rows, self._terms[start:])
        beyond = _NOWHERE if outside is None else outside[0]
        smiles.value(options, market.clock(ends), market.deviation_shift(ends), spots, curves, values, beyond)
        if outside is not None:
            outside[1, rows[market.below_grid(ends)[group]]] = 1


@kernel
def _clear(values: np.ndarray, rows: np.ndarray) -> None:
    for row in rows:
        for path in range(values.shape[1]):
            values[row, path] = 0


@kernel
def _value_forwards(
    rows: np.ndarray,
    group: np.ndarray,
    strikes: np.ndarray,
    quantities: np.ndarray,
    spot: np.ndarray,
    growth: np.ndarray,
    discount: np.ndarray,
    values: np.ndarray,
) -> None:
    """In float64, since the forward and the strike cancel. Curves are (expiry, path or 1)."""
    forward, factor = np.empty(len(spot)), np.empty(len(spot))
    for i in range(len(rows)):
        if i == 0 or group[i] != group[i - 1]:
            for path in range(len(spot)):
                forward[path] = spot[path] * growth[group[i], min(path, growth.shape[1] - 1)]
                factor[path] = discount[group[i], min(path, discount.shape[1] - 1)]
        row, strike, quantity = values[rows[i]], strikes[i], quantities[i]
        for path in range(len(spot)):
            row[path] = quantity * factor[path] * (forward[path] - strike)


class VanillaValuer:
    """Dated `trades` that `handles` accepts, whose rows in the portfolio are `positions`.

    A trade's value depends on its own terms and the market, and on nothing else in the book.
    """

    def __init__(self, trades: Sequence[Trade], positions: Any, today: MarketState, pricing: Pricing) -> None:
        self.positions = np.asarray(positions, np.int64)
        self.columns: list[tuple[str, _Columns]] = []
        self.accruals: dict[int, Accrual] = {}
        """The variance swaps on day 0, by row."""
        self.singles: list[tuple[int, str, Any]] = []
        """The row, underlying and terms of each variance swap and pricer."""
        groups: dict[tuple[str, bool], list[int]] = defaultdict(list)
        for i, (trade, row) in enumerate(zip(trades, self.positions.tolist(), strict=True)):
            name = _underlying(trade, today)
            if isinstance(trade, VarianceSwap):
                self.accruals[row] = Accrual.on_day_0(trade, float(today.underlyings[name].spot[0]))
            if isinstance(trade, VarianceSwap | Pricer):
                self.singles.append((row, name, trade))
            else:
                groups[name, isinstance(trade, Forward)].append(i)
        for (name, _), members in groups.items():
            chosen = [trades[i] for i in members]
            self.columns.append((name, _Columns(chosen, self.positions[members], today.underlyings[name])))
        block, values = self.block(range(1)), np.zeros((self.positions.max(initial=-1) + 1, 1))
        block.step(today, values)
        self.day0, self.day0_error = values[self.positions, 0], np.zeros(len(trades))
        self.day0_outside = np.zeros((2, len(trades))) if block.outside is None else block.outside[..., 0]

    def block(self, paths: range) -> VanillaBlock:
        return VanillaBlock(self, paths)


def _underlying(trade: Trade, today: MarketState) -> str:
    name = getattr(trade, "underlyings", (trade.underlying,))
    return name[0] if name and name[0] is not None else next(iter(today.underlyings))


class VanillaBlock:
    def __init__(self, valuer: VanillaValuer, paths: range) -> None:
        self._valuer, self._paths, self._time = valuer, paths, 0.0
        self._accruals, self._singles = dict(valuer.accruals), list(valuer.singles)
        self._owed: list[tuple[str, Flow]] = []
        """Payments that are fixed and not yet due, with their underlying."""
        self.outside: np.ndarray | None = None
        """On a host's surfaces, (2, trade, path) in the order of the valuer's positions: the shares of the
        latest values that were read beyond the strikes, and below the shortest expiry."""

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
        """Write the values of the latest step's date again, in a bumped market. Past fixings stay."""
        self._write(market, values, None)

    def _fix(self, market: MarketState) -> None:
        for name, columns in self._valuer.columns:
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
                amount = self._whole(trade, payoff, f"payment a path at time {trade.end:g}")
                self._owed.append((name, Flow(row, _pay_time(trade), amount)))
        self._singles = [each for each in self._singles if each[2].end > market.time + SAME_TIME]
        self._time = market.time

    def _write(self, market: MarketState, values: np.ndarray, outside: np.ndarray | None) -> None:
        for name, columns in self._valuer.columns:
            columns.value(market.underlyings[name], values, outside)
        values[[row for row, *_ in self._valuer.singles]] = 0
        for row, name, trade in self._singles:
            snapshot = market.underlyings[name]
            snapshot.outside[:] = 0
            if row in self._accruals:
                unit = snapshot.discount(_pay_time(trade)) * self._accruals[row].expected_payoff(snapshot)
            else:
                unit = trade.price(snapshot)
            values[row] = self._whole(trade, unit, f"value a path at time {market.time:g}")
            if outside is not None:
                outside[:, row] = snapshot.outside
        for name, flow in self._owed:
            values[flow.trade] = market.underlyings[name].discount(flow.time) * flow.amount

    def _whole(self, trade: Trade, unit: Any, what: str) -> np.ndarray:
        """For the trade's whole quantity, and on every path."""
        unit, count = np.asarray(unit), len(self._paths)
        if (
            unit.dtype.kind not in "biuf"
            or unit.shape not in ((), (1,), (count,))
            or not np.isfinite(unit).all()
        ):
            raise InputError(f"trade {trade.id!r} needs one finite {what}")
        return np.broadcast_to(trade.quantity * unit.astype(float), count)
