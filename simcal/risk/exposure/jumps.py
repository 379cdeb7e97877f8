"""The effect of an underlying's jump at default, on the default dates and between two of them.

A value after the jump is no martingale in the time of default: the later the jump, the fewer fixings it
reaches. So it cannot be bridged as a gain is. Exposure is found from each of the two dates, and the two are
mixed in proportion to time.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from simcal.kernels.jit import helper
from simcal.risk.exposure.batches import Trades
from simcal.risk.exposure.blends import LATE, add_multiple, add_product
from simcal.risk.exposure.netting import Group
from simcal.scenarios.timeline import SAME_TIME

BEFORE, AFTER, VALUE = range(3)
"""What the drift until default adds to a value, what it adds with the jump, and the value without either."""


class Jumps(NamedTuple):
    """Holds the jumps' effects on one default date, for a whole book or for one group by rank."""

    changes: np.ndarray
    """(BEFORE or AFTER, trade, path): what is added to each value, not discounted."""
    fx: np.ndarray
    """(BEFORE or AFTER, netting set, path): the factor on the price of collateral."""
    has_jump: np.ndarray
    """By netting set."""

    @staticmethod
    def nothing(trades: int, sets: int, paths: int) -> Jumps:
        return Jumps(np.zeros((2, trades, paths)), np.ones((2, sets, paths)), np.zeros(sets, bool))

    @staticmethod
    def of_group(jumps: Jumps | None, group: Group) -> Jumps:
        """Return a group's part of a book's jumps. It has no paths if none of its sets has a jump."""
        if jumps is None or not jumps.has_jump[group.sets].any():
            return Jumps.nothing(0, len(group.sets), 0)
        changes, fx = jumps.changes.take(group.members.trades, axis=1), jumps.fx.take(group.sets, axis=1)
        return Jumps(changes, fx, jumps.has_jump[group.sets])


@helper
def _add_trade(trades: Trades, jumps: tuple[Jumps, ...], rank: int, end: int, total: np.ndarray) -> None:
    """Add a trade's discounted amounts at a (`end` 0) or at b (1) to `total` (BEFORE to VALUE, path)."""
    discount = trades.discounts[LATE * end]
    add_product(total[BEFORE], discount, jumps[end].changes[BEFORE, rank])
    add_product(total[AFTER], discount, jumps[end].changes[AFTER, rank])
    add_product(total[VALUE], discount, trades.values[LATE * end][trades.members.rows[rank]])


@helper
def _paid_by(trades: Trades, rank: int, time: float) -> int:
    """Count a trade's payments from a up to `time`."""
    payments, count = trades.payments, 0
    for i in range(payments.starts[rank], payments.starts[rank + 1]):
        count += 1 if payments.times[i] <= time + SAME_TIME else 0
    return count


@helper
def sum_without_payers(trades: Trades, jumps: tuple[Jumps, ...], s: int, sums: np.ndarray) -> None:
    """Write `sums` (a or b, BEFORE to VALUE, path) of set s's trades that pay nothing between a and b."""
    sums.fill(0)
    for rank in range(trades.members.starts[s], trades.members.starts[s + 1]):
        if not _paid_by(trades, rank, trades.times[LATE]):
            for end in range(2):
                _add_trade(trades, jumps, rank, end, sums[end])


@helper
def add_payers(trades: Trades, jumps: tuple[Jumps, ...], s: int, time: float, sums: np.ndarray) -> None:
    """Add the trades that do pay to both ends of those `sums`, for a default at `time`.

    Only a tells what the jump does to a payment that is still to come, and only b what is left after it. So
    such a trade moves from a to b as it pays, or all at once if it ends.
    """
    own, b = np.empty((VALUE + 1, sums.shape[2])), trades.times[LATE]
    for rank in range(trades.members.starts[s], trades.members.starts[s + 1]):
        made, due = _paid_by(trades, rank, time), _paid_by(trades, rank, b)
        if due == 0:
            continue
        later = 0.0 if made < due and trades.members.ends[rank] <= b + SAME_TIME else made / due
        for end in range(2):
            own.fill(0)
            _add_trade(trades, jumps, rank, end, own)
            weight = later if end else 1 - later
            for row in range(VALUE + 1):
                add_multiple(sums[0, row], weight, own[row])
                add_multiple(sums[1, row], weight, own[row])


@helper
def jump_size(trades: Trades, jumps: tuple[Jumps, ...], s: int, size: np.ndarray) -> None:
    """Write the jump's effect at a as a share of the set's value, up to 1.

    That share of the bridged value gives way to the dates' own. So a jump that takes all of a value leaves
    none of the bridge's noise as exposure, and a faint one changes nothing. It is known at a, and so cannot
    bias the mean.
    """
    size.fill(0)
    for rank in range(trades.members.starts[s], trades.members.starts[s + 1]):
        add_product(size, trades.discounts[0], jumps[0].changes[AFTER, rank])
    for p in range(len(size)):
        effect, value = abs(size[p]), abs(trades.nets[0][s, p])
        size[p] = effect / max(effect, value) if effect else 0.0
