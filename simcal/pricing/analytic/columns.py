"""Forwards, Europeans and digitals on one underlying, held as columns and valued in vector kernels."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from simcal.kernels.jit import kernel
from simcal.kernels.simd import LANES, Pack, View, blank_rows, lanewise, padded, when
from simcal.scenarios.timeline import SAME_TIME
from simcal.state import smiles
from simcal.state.quanto_smile import ATM_VARIANCE, change
from simcal.state.snapshot import NEAR_ZERO, Snapshot

_CHUNK = 32  # options that share a pass over the smiles
_NOWHERE = np.empty((0, 0), np.float32)


class Columns(abc.ABC):
    """Trades sorted by expiry. Those with the same expiry and payment date form a group."""

    def __init__(self, trades: Sequence[Any], rows: np.ndarray, today: Snapshot) -> None:
        dates = [(trade.end, trade.pay_time) for trade in trades]
        distinct, group = np.unique(dates, axis=0, return_inverse=True)
        self._order = np.argsort(group.ravel(), kind="stable")
        self._rows, self._group = rows[self._order], group.ravel()[self._order]
        self._ends, self._pay_times = distinct.T.copy()
        self._starts = self._group.searchsorted(np.arange(len(distinct) + 1))
        self._strikes = self._sorted([trade.strike for trade in trades])
        self._pure_strikes = self._strikes - today.dividends(self._ends)[self._group, 0]
        self._quantities = self._sorted([trade.quantity for trade in trades])

    def _sorted(self, column: list[Any]) -> np.ndarray:
        return np.array(column, float)[self._order]

    def _fixed_by(self, time: float) -> int:
        return int(self._ends.searchsorted(time + SAME_TIME, "right"))

    def payoffs(self, market: Snapshot, since: float) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """Return the rows, pay times and amounts (trade, path) of those that fixed after `since`."""
        first, last = self._fixed_by(since), self._fixed_by(market.time)
        if first == last:
            return None
        due = slice(self._starts[first], self._starts[last])
        group = self._group[due]
        gains = market.spots_at(self._ends[first:last])[group - first] - self._strikes[due, None]
        return self._rows[due], self._pay_times[group], self._payoff(gains, due) * self._quantities[due, None]

    def value(
        self, market: Snapshot, chosen: np.ndarray, values: np.ndarray, outside: np.ndarray | None
    ) -> None:
        """Write the `chosen` rows of `values`, and of `outside` (2, trade, path), but for fixed trades."""
        first = self._fixed_by(market.time)
        start = self._starts[first]
        trades = start + chosen[self._rows[start:]].nonzero()[0]
        if len(trades):
            self._value(market, slice(first, self._group[trades[-1]] + 1), trades, values, outside)

    @abc.abstractmethod
    def _payoff(self, gains: np.ndarray, trades: slice) -> np.ndarray:
        """Return a unit's payoff, from spot - strike."""

    @abc.abstractmethod
    def _value(
        self, market: Snapshot, groups: slice, trades: np.ndarray, values: np.ndarray, outside: Any
    ) -> None: ...


class Forwards(Columns):
    def _payoff(self, gains: np.ndarray, trades: slice) -> np.ndarray:
        return gains

    def _value(
        self, market: Snapshot, groups: slice, trades: np.ndarray, values: np.ndarray, outside: Any
    ) -> None:
        terms = (
            self._rows[trades],
            self._group[trades] - groups.start,
            self._pure_strikes[trades],
            self._quantities[trades],
        )
        curves = market.growth(self._ends[groups]), market.discount(self._pay_times[groups])
        _value_forwards(*terms, market.pure_spot, *curves, values)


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
    """Value in float64, since the forward and the strike cancel. Curves are (group, path or 1)."""
    forward, factor = np.empty(len(spot)), np.empty(len(spot))
    for i in range(len(rows)):
        if i == 0 or group[i] != group[i - 1]:
            for path in range(len(spot)):
                forward[path] = spot[path] * growth[group[i], min(path, growth.shape[1] - 1)]
                factor[path] = discount[group[i], min(path, discount.shape[1] - 1)]
        row, strike, quantity = values[rows[i]], strikes[i], quantities[i]
        for path in range(len(spot)):
            row[path] = quantity * factor[path] * (forward[path] - strike)


# The columns of an option's terms. From _ANCHOR on they are `MarketRatios.terms`, and in the kernel
# `MarketRatios.on_date`.
_STRIKE, _LOG_STRIKE, _SIGN, _EUROPEANS, _DIGITALS, _ANCHOR = range(6)
# Those of a group: what is added to the deviation, and `QuantoSmile.locate`'s share.
_SHIFT, _QUANTO_SHARE = range(2)
_NO_QUANTO = np.empty((0, 0, 0), np.float32)


class _Book(NamedTuple):
    """Floats are float32, and logarithms of spots and strikes are relative to day 0's spot."""

    rows: np.ndarray
    group: np.ndarray
    terms: np.ndarray
    group_terms: np.ndarray
    spots: np.ndarray
    """(2, padded paths): the pure spot and its logarithm."""
    curves: np.ndarray
    """(3, group, LANES or padded paths): the log growth, the growth and the discount factor."""
    quanto: np.ndarray
    """`QuantoSmile.terms` with padded paths, or empty."""
    quanto_rows: np.ndarray


def _padded(*arrays: np.ndarray) -> np.ndarray:
    """Stacked as float32, with the last path in the spare lanes."""
    count = max(each.shape[-1] for each in arrays)
    stack = np.empty((len(arrays), *arrays[0].shape[:-1], padded(count)), np.float32)
    for target, source in zip(stack, arrays, strict=True):
        target[..., :count], target[..., count:] = source, source[..., -1:]
    return stack


class Options(Columns):
    """Europeans and digitals."""

    def __init__(self, trades: Sequence[Any], rows: np.ndarray, today: Snapshot) -> None:
        super().__init__(trades, rows, today)
        self._signs = self._sorted([1 if trade.option == "call" else -1 for trade in trades])
        self._pays = self._sorted([trade.pays for trade in trades]).T
        self._spot, anchors = float(today.spot[0]), np.zeros((4, len(trades)))
        positive = np.maximum(self._pure_strikes, NEAR_ZERO * self._strikes)
        if ratios := today.ratios:
            for expiry, members in zip(self._ends, map(slice, self._starts, self._starts[1:]), strict=True):
                anchors[:, members] = ratios.terms(expiry, positive[members])
        strikes = self._pure_strikes, np.log(positive / self._spot)
        columns = *strikes, self._signs, *(self._quantities * self._pays), *anchors
        self._terms = np.column_stack(columns).astype(np.float32)

    def _payoff(self, gains: np.ndarray, trades: slice) -> np.ndarray:
        gains = gains * self._signs[trades, None]
        return self._pays[0, trades, None] * np.maximum(gains, 0) + self._pays[1, trades, None] * (gains > 0)

    def _value(
        self, market: Snapshot, groups: slice, trades: np.ndarray, values: np.ndarray, outside: Any
    ) -> None:
        ends, rows, group = self._ends[groups], self._rows[trades], self._group[trades] - groups.start
        group_terms, terms = np.zeros((2, len(ends)), np.float32), self._terms[trades]
        group_terms[_SHIFT] = market.deviation_shift(ends)
        if market.ratios:
            terms[:, _ANCHOR : _ANCHOR + 2] = market.ratios.on_date(
                market.time, ends, group, terms[:, _ANCHOR:]
            )
        quanto, quanto_rows = _NO_QUANTO, group
        if market.quanto:
            quanto = _padded(*market.quanto.terms)
            quanto_rows, group_terms[_QUANTO_SHARE] = market.quanto.locate(ends)
        log_growth = market.growth.log(ends)
        curves = _padded(log_growth, np.exp(log_growth), market.discount(self._pay_times[groups]))
        spots = _padded(market.pure_spot, np.log(market.pure_spot / self._spot))
        book = _Book(rows, group, terms, group_terms, spots, curves, quanto, quanto_rows)
        table, log_clocks = market.smiles_to(ends[-1]).table, np.log(market.clock(ends))
        _value_options(table, book, log_clocks, values, _NOWHERE if outside is None else outside[0])
        if outside is not None:
            outside[1, rows[market.below_grid(ends)[group]]] = 1


@lanewise
def _look_up(smile: View, axis: Any, book: Any, i: Pack, lane: Pack, found: View, at: Pack) -> None:
    terms, group, column = book.terms, book.group[i], lane.at_most(book.curves.shape[2] - LANES)
    k = terms[i, _LOG_STRIKE] - book.spots[1, lane:] - book.curves[0, group, column:]
    anchor = [terms[i, _ANCHOR + j] for j in range(2)]
    smiles.look_up(smile, axis, k, anchor, found, at)
    with when(book.quanto.shape[0] > 0):
        row, share = book.quanto_rows[group], book.group_terms[_QUANTO_SHARE, group]
        ends = ((book.quanto[row, j, lane:], book.quanto[row + 1, j, lane:]) for j in range(ATM_VARIANCE + 1))
        level, slope = change(k, [near + (far - near) * share for near, far in ends], Pack.sqrt)
        found[at, 1, 0:] += level
        found[at, 2, 0:] += slope


@lanewise
def _price(book: Any, i: Pack, lane: Pack, found: View, at: Pack, out: View) -> None:
    terms, group, column = book.terms, book.group[i], lane.at_most(book.curves.shape[2] - LANES)
    forward, shift = book.spots[0, lane:] * book.curves[1, group, column:], book.group_terms[_SHIFT, group]
    price, exercised, _ = smiles.black(found, at, shift, terms[i, _SIGN], forward, terms[i, _STRIKE])
    discount = book.curves[2, group, column:]
    out[0, at, lane:] = price * discount * terms[i, _EUROPEANS] + exercised * discount * terms[i, _DIGITALS]
    out[1, at, lane:] = found[at, 3, 0:]


@kernel
def _value_options(
    table: Any, book: Any, log_clocks: np.ndarray, values: np.ndarray, beyond: np.ndarray
) -> None:
    logs, axis, group, tiles = table.logs, table.strikes, book.group, len(table.logs)
    smile, found = blank_rows(logs.shape[2] + 1), blank_rows(4 * _CHUNK).reshape(_CHUNK, 4, LANES)
    out = blank_rows(2 * _CHUNK * tiles).reshape(2, _CHUNK, tiles * LANES)
    rows, weights = np.empty((_CHUNK, 4), np.int64), np.empty((_CHUNK, 5), np.float32)
    for first in range(0, len(group), _CHUNK):
        count = min(_CHUNK, len(group) - first)
        for at in range(count):
            if at == 0 or group[first + at] != group[first + at - 1]:
                smiles.locate(table.expiries, log_clocks[group[first + at]], rows, weights, at)
        for tile in range(tiles):
            # Two short loops overlap their rounds, where one long one waits on its own results.
            for at in range(count):
                if at == 0 or group[first + at] != group[first + at - 1]:
                    smiles.blend(logs, axis, tile, rows, weights, at, smile)
                _look_up(smile, axis, book, first + at, tile * LANES, found, at)
            for at in range(count):
                _price(book, first + at, tile * LANES, found, at, out)
        for at in range(count):
            row = book.rows[first + at]
            for path in range(values.shape[1]):
                values[row, path] = out[0, at, path]
            for path in range(beyond.shape[1]):
                beyond[row, path] = out[1, at, path]
