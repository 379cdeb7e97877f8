"""Estimates a netting set's gains at a default time t from those at the dates a and b on either side.

Amounts are discounted to day 0. A trade's gain, its value plus its payments since a, is a martingale that is
known at four times: a, a's close-out, b and b's close-out. At t it is taken as a blend of these whose weights
give it the right mean and, for Brownian motion, the right law. docs/methods.md has the formulas.
"""

from __future__ import annotations

import numpy as np

from simcal.kernels.jit import helper
from simcal.scenarios.timeline import SAME_TIME

# The rows of one of the `batches`: its gains at the four known times, and all that is paid at its own time.
# That is `ends[k - 1]` for batch k.
EARLY, EARLY_CLOSE, LATE, LATE_CLOSE, PAID, ROWS = range(6)


@helper
def add_multiple(total: np.ndarray, factor: float, row: np.ndarray) -> None:
    for p in range(len(total) if factor != 0 else 0):
        total[p] += factor * row[p]


@helper
def add_product(total: np.ndarray, first: np.ndarray, second: np.ndarray) -> None:
    for p in range(len(total)):
        total[p] += first[p] * second[p]


@helper
def blend(total: np.ndarray, weights: np.ndarray, rows: np.ndarray) -> None:
    """Set `total` (path,) to the sum of `rows` (batch, row, path) times their `weights`."""
    total.fill(0)
    for k in range(len(rows) - 1, -1, -1):  # what is gone cancels first, and so exactly
        for row in range(ROWS):
            add_multiple(total, weights[k, row], rows[k, row])


@helper
def _weigh_neighbours(known: np.ndarray, end: float, time: float, weights: np.ndarray) -> None:
    """Set the weights for the gain at a `time` after a's close-out, from the known ones on either side:

    G(time) = G(u) + sqrt((time - u) / (v - u)) (G(v) - G(u)), where v is the batch's `end` at the latest.
    """
    before, after = EARLY_CLOSE, LATE_CLOSE
    if known[EARLY_CLOSE] < known[LATE] < end - SAME_TIME:
        before, after = (EARLY_CLOSE, LATE) if time < known[LATE] else (LATE, LATE_CLOSE)
    passed, length = max(time - known[before], 0), min(known[after], end) - known[before]
    share = np.sqrt(passed / length) if passed < length - SAME_TIME else 1.0
    weights[before], weights[after] = 1 - share, share


@helper
def set_weights(
    known: np.ndarray,
    period: float,
    ends: np.ndarray,
    t: float,
    middle: float,
    late: bool,
    paid: bool,
    claims: np.ndarray,
    values: np.ndarray,
) -> None:
    """Set the weights (batch, row) of the close-out amount, and of the value before the period's gain is off.

    `middle` is a time near t that lies on its side of every payment. If `late`, b's margin period serves.
    """
    a, b, elapsed = known[EARLY], known[LATE], max(t - known[EARLY], 0)
    share = np.sqrt(elapsed / (b - a))
    claims.fill(0)
    if late:
        claims[0, EARLY], claims[0, LATE], claims[0, LATE_CLOSE] = 1 - share, share - 1, 1
    else:
        _weigh_neighbours(known, np.inf, t + period, claims[0])
    for k in range(1, len(claims)):
        end = ends[k - 1]
        _weigh_neighbours(known, end, t + period if end > middle else np.inf, claims[k])
        claims[k, PAID] = -1 if end <= middle else 0
    for k in range(len(claims)):
        for row in range(ROWS):
            values[k, row] = claims[k, row]
        if k and paid and middle < ends[k - 1] <= middle + period:  # nothing is left to claim
            share = np.sqrt(elapsed / (ends[k - 1] - a))
            values[k].fill(0)
            values[k, EARLY], values[k, LATE_CLOSE] = 1 - share, share
            claims[k, PAID] = -1
        for row in range(EARLY, 0 if period else PAID, 2):  # a date is then its own close-out
            claims[k, row] += claims[k, row + 1]
            values[k, row] += values[k, row + 1]
            claims[k, row + 1] = values[k, row + 1] = 0


@helper
def choose_window(
    known: np.ndarray,
    period: float,
    ends: np.ndarray,
    t: float,
    middle: float,
    late: bool,
    paid: bool,
    sizes: np.ndarray,
) -> int:
    """Return the row whose window, up to the next row, stands in for the margin period after t.

    It is the nearest such window in which every trade that is alive at t has a gain. `sizes` (2, batch) get
    the share of the window that each batch needs, and the factor that scales its gain to that length.
    """
    a, b, gone = known[EARLY], known[LATE], middle + period * paid
    row = LATE if late else EARLY
    if row == EARLY and t > a + (b - a) / 4 and period / 2 <= b - known[EARLY_CLOSE] <= 2 * period:
        row = EARLY_CLOSE
        for end in ends:
            if end > gone and end - known[EARLY_CLOSE] < min(end - t, period) / 2 + SAME_TIME:
                row = EARLY
    length = b - known[row] if row == EARLY_CLOSE else period
    sizes[1] = np.sqrt(period / length)
    for k in range(1, len(ends) + 1):
        end, sizes[0, k] = ends[k - 1], 0
        if end > gone and not (late and end <= b + SAME_TIME):
            needed = min(max(end - t, 0) / period, 1) / min((end - known[row]) / length, 1)
            sizes[0, k] = min(needed, 1)
            sizes[1, k] *= np.sqrt(max(needed, 1))
    return row


@helper
def period_gain(rows: np.ndarray, row: int, sizes: np.ndarray, total: np.ndarray, parts: np.ndarray) -> None:
    """Write the set's gain in the margin period, and to `parts` (batch, path) each w_s N_s.

    The period is cut where batches end. Part s has the share w_s of it, and the batches that live then have
    the net gain N_s. The parts are independent, so a hedge counts for as long as both of its legs live:

        gain = sqrt(sum of w_s N_s^2), with the sign of the sum of w_s N_s
    """
    net, signed, longer = np.empty(len(total)), np.zeros(len(total)), 1.0
    total.fill(0)
    for p in range(len(net)):
        net[p] = sizes[1, 0] * (rows[0, row + 1, p] - rows[0, row, p])
    for k in range(len(rows) - 1, -1, -1):
        life, part = min(sizes[0, k], longer) if k else 0.0, parts[k]
        for p in range(len(net)):
            weighted = (longer - life) * net[p]
            signed[p] += weighted
            total[p] += weighted * net[p]
            part[p] = weighted
        for p in range(len(net) if life else 0):
            net[p] += sizes[1, k] * (rows[k, row + 1, p] - rows[k, row, p])
        longer = life
    for p in range(len(total)):
        total[p] = np.sqrt(total[p]) if signed[p] >= 0 else -np.sqrt(total[p])


@helper
def finish_slopes(sizes: np.ndarray, total: np.ndarray, slopes: np.ndarray) -> None:
    """Turn the parts of `period_gain`, in place, into the derivatives of its `total` by each batch's gain."""
    # Row k holds the part that follows the end of batch k, and batch k was in all earlier ones.
    signed = np.zeros(len(total))
    for k in range(len(slopes)):
        for p in range(len(total)):
            earlier, signed[p] = signed[p], signed[p] + slopes[k, p]
            slopes[k, p] = sizes[1, k] * earlier / total[p] if total[p] != 0 else 0.0
    for p in range(len(total)):
        slopes[0, p] = sizes[1, 0] * (signed[p] / total[p] if total[p] != 0 else 1.0)
