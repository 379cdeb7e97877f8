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
from simcal.risk.exposure.blends import EARLY, LATE, LATE_CLOSE, add_multiple
from simcal.risk.exposure.netting import Group, Terms
from simcal.scenarios.timeline import SAME_TIME

BEFORE, AFTER, GAIN, CLAIM = range(4)
"""What the drift until default adds to a value; what it adds with the jump; the gain in the margin period
that follows the jump, with its payments; and what all of that adds to the close-out amount."""
VALUE = CLAIM
"""The row of the value without a jump, in sums between two dates. Those have no use for the claim."""


class Jumps(NamedTuple):
    """Holds the jumps' effects on one default's close-out, for a whole book or for one group by rank."""

    amounts: np.ndarray
    """(BEFORE to CLAIM, trade, path), discounted."""
    fx: np.ndarray
    """(BEFORE or AFTER, netting set, path): the factor on the price of collateral."""
    has_jump: np.ndarray
    """By netting set."""

    @staticmethod
    def nothing(trades: int, sets: int, paths: int) -> Jumps:
        return Jumps(np.zeros((CLAIM + 1, trades, paths)), np.ones((2, sets, paths)), np.zeros(sets, bool))

    def of_group(self, group: Group) -> Jumps:
        """Return a group's part of a book's jumps."""
        amounts, fx = self.amounts.take(group.members.trades, axis=1), self.fx.take(group.sets, axis=1)
        return Jumps(amounts, fx, self.has_jump[group.sets])


@helper
def _add_trade(
    trades: Trades, jumps: tuple[Jumps, ...], rank: int, end: int, weight: float, total: np.ndarray
) -> None:
    """Add a trade's amounts at a (`end` 0) or at b (1) to the rows BEFORE, AFTER and VALUE of `total`."""
    add_multiple(total[BEFORE], weight, jumps[end].amounts[BEFORE, rank])
    add_multiple(total[AFTER], weight, jumps[end].amounts[AFTER, rank])
    values, discount = trades.values[LATE * end][trades.members.rows[rank]], trades.discounts[LATE * end]
    for p in range(len(values) if weight else 0):
        total[VALUE, p] += weight * discount[p] * values[p]


@helper
def _paid_by(trades: Trades, rank: int, time: float) -> int:
    """Count a trade's payments from a up to `time`."""
    payments, count = trades.payments, 0
    for i in range(payments.starts[rank], payments.starts[rank + 1]):
        count += 1 if payments.times[i] <= time + SAME_TIME else 0
    return count


@helper
def _ends_soon(trades: Trades, rank: int) -> bool:
    """Tell whether a trade's last payment comes by b's close-out."""
    return trades.members.ends[rank] <= trades.times[LATE_CLOSE] + SAME_TIME


@helper
def sum_steady(trades: Trades, jumps: tuple[Jumps, ...], s: int, sums: np.ndarray) -> None:
    """Write `sums` (a or b, BEFORE to VALUE, path) of what holds for set s at any time between a and b."""
    sums.fill(0)
    for rank in range(trades.members.starts[s], trades.members.starts[s + 1]):
        for end in range(0 if _ends_soon(trades, rank) else 2):
            add_multiple(sums[end, GAIN], 1.0, jumps[end].amounts[GAIN, rank])
            if not _paid_by(trades, rank, trades.times[LATE]):
                _add_trade(trades, jumps, rank, end, 1.0, sums[end])


@helper
def add_payers(
    trades: Trades,
    jumps: tuple[Jumps, ...],
    terms: Terms,
    s: int,
    t: float,
    middle: float,
    sums: np.ndarray,
) -> None:
    """Add the rest to both ends of those `sums`, for a default at t. `middle` is as in `blends`.

    Only a tells what the jump does to a payment that is still to come, and only b what is left after it. So
    a trade that pays moves from a to b as it does, or all at once if it ends. The gain of a trade that ends
    is a's, scaled to the part of the margin period that it lives through.
    """
    a, b, period = trades.times[EARLY], trades.times[LATE], terms.period
    for rank in range(trades.members.starts[s], trades.members.starts[s + 1]):
        made, due, last = _paid_by(trades, rank, middle), _paid_by(trades, rank, b), trades.members.ends[rank]
        if last <= middle or not (due or _ends_soon(trades, rank)):
            continue
        is_claimed = not (terms.paid[s] and last <= middle + period)
        for end in range(2):
            later = 0.0 if made < due and last <= b + SAME_TIME else made / due if due else float(end)
            _add_trade(trades, jumps, rank, 0, 1 - later, sums[end])
            _add_trade(trades, jumps, rank, 1, later, sums[end])
            if not is_claimed:
                add_multiple(sums[end, AFTER], later - 1, jumps[0].amounts[AFTER, rank])
                add_multiple(sums[end, AFTER], -later, jumps[1].amounts[AFTER, rank])
            elif period and _ends_soon(trades, rank):
                share = min(max(last - t, 0), period) / min(last - a, period)
                add_multiple(sums[end, GAIN], np.sqrt(share), jumps[0].amounts[GAIN, rank])


@helper
def jump_size(trades: Trades, jumps: tuple[Jumps, ...], s: int, size: np.ndarray) -> None:
    """Write the jump's effect at a as a share of the set's value, up to 1.

    That share of the bridged value gives way to the dates' own. So a jump that takes all of a value leaves
    none of the bridge's noise as exposure, and a faint one changes nothing. It is known at a, and so cannot
    bias the mean.
    """
    size.fill(0)
    for rank in range(trades.members.starts[s], trades.members.starts[s + 1]):
        add_multiple(size, 1.0, jumps[0].amounts[AFTER, rank])
    for p in range(len(size)):
        effect, value = abs(size[p]), abs(trades.nets[0][s, p])
        size[p] = effect / max(effect, value) if effect else 0.0
