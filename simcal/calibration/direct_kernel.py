"""The direct net and its check, LANES surfaces at a time.

Log vols are rotated to their whitened principal components. The net sees the leading ones and the size of the
rest, and gives the parameters and the error that the best fit leaves. Repricing then tells whether the
parameters reach that error.
"""

from typing import Any, NamedTuple

import numpy as np

from simcal.calibration.protocol import Status
from simcal.calibration.space import Space
from simcal.kernels import dense, vmath
from simcal.kernels.jit import kernel
from simcal.kernels.simd import LANES, Cell, Pack, View, lanewise, pack_rows, span, when
from simcal.market.grid import Grid
from simcal.models.surrogate import evaluate
from simcal.nets.network import Network

ERROR_FLOOR = 5e-4  # the net's last output is ln(best error / level + ERROR_FLOOR)
REST_FLOOR = 1e-3  # and its last input ln(mean square of the other components + REST_FLOOR)
# Verdicts other than a status: the check failed, or the surface is unlike those trained on.
MISSED, UNFAMILIAR = 100, 101
_GOOD, _AT_BOUND = Status.GOOD.value, Status.AT_BOUND.value


class Direct(NamedTuple):
    whitening: dense.Layers
    layers: dense.Layers
    box: np.ndarray
    """Lower bounds, upper bounds, powers and shifts, as in `Space`."""
    limits: np.ndarray
    """The largest familiar sums of squares of the leading and of the other components, and the largest
    usual one of the leading."""
    strikes: np.ndarray
    """Log strikes, or else a and b in log strike = (a + b vol) vol, as (2, point)."""
    atm: np.ndarray
    """The position of that vol for each strike, or -1."""
    pooled: np.ndarray
    """As in `Space`."""


def _total(count: Pack, term: Any) -> Pack:
    total = Cell(term(count.like(0)).like(0))
    for i in span(count):
        total.value += term(i)
    return total.value


@lanewise
def _logs(direct: Any, vols: View, logs: View, strikes: View, kept: View) -> None:
    for i in span(vols.shape[0]):
        logs[i, 0:], strikes[i, 0:] = vmath.log(vols[i, 0:]), direct.strikes[0, i]
        with when(direct.atm[i] >= 0):
            vol = vols[direct.atm[i], 0:]
            strikes[i, 0:] = (strikes[i, 0:] + direct.strikes[1, i] * vol) * vol
    kept[0, 0:] = vmath.exp(_total(vols.shape[0], lambda i: logs[i, 0:]) / vols.shape[0])


@lanewise
def _level(vols: View, kept: View) -> None:
    kept[0, 0:] = vmath.exp(_total(vols.shape[0], lambda i: vmath.log(vols[i, 0:])) / vols.shape[0])


@lanewise
def _summarise(direct: Any, components: View, kept: View) -> None:
    leading = direct.layers.plan[0, 1] - 1
    others = direct.atm.shape[0] - leading
    near = _total(leading, lambda i: components[i, 0:] * components[i, 0:])
    rest = _total(others, lambda i: components[leading + i, 0:] * components[leading + i, 0:])
    components[leading, 0:] = vmath.log(rest / others + REST_FLOOR)
    kept[1, 0:] = ((near <= direct.limits[0]) & (rest <= direct.limits[1])).select(
        near.like(_GOOD), UNFAMILIAR
    )
    kept[3, 0:] = (near > direct.limits[2]).select(near.like(1), 0)


@lanewise
def _parameters(direct: Any, outputs: View, kept: View, params: View) -> None:
    level = kept[0, 0:]
    for i in span(params.shape[0]):
        low, high, power, shift = (direct.box[row, i] for row in range(4))
        scale = (power > 0).select(level * (power > 1).select(level, 1), 1)
        params[i, 0:] = scale * (vmath.exp(outputs[i, 0:]) - shift)
        with when(direct.pooled[i] >= 0):
            params[i, 0:] *= 1 + 1 / params[direct.pooled[i], 0:]
        held = ((params[i, 0:] <= low) | (params[i, 0:] >= high)) & (low < high).broadcast(LANES)
        kept[1, 0:] = (held & kept[1, 0:].equals(_GOOD)).select(_AT_BOUND, kept[1, 0:])
        params[i, 0:] = params[i, 0:].at_least(low).at_most(high)
    kept[2, 0:] = level * (vmath.exp(outputs[params.shape[0], 0:]) - ERROR_FLOOR).at_least(0)


@lanewise
def _judge(vols: View, model_vols: View, weights: View, kept: View) -> None:
    def square(i: Pack) -> Pack:
        gap, weight = model_vols[i, 0:] - vols[i, 0:], weights[i, 0:]
        return (weight > 0).select(weight * gap * gap, 0)

    error, best, bp = _total(vols.shape[0], square).sqrt(), kept[2, 0:], 1e-4 * (5 * kept[0, 0:]).at_least(1)
    # The allowance covers the net's error in `best`, and stays well inside 10 bp.
    passed = error <= best + (2.5 * bp + 0.04 * best).at_most(6 * bp)
    # On an unusual surface that the model fits exactly, the net can expect an error as large as its own.
    passed &= ~((kept[3, 0:] > 0) & (error > 8 * bp) & (error < 25 * bp))
    # A bound costs nothing where the fit is as good as exact.
    kept[1, 0:] = (kept[1, 0:].equals(_AT_BOUND) & (error <= 3 * bp)).select(_GOOD, kept[1, 0:])
    kept[1, 0:] = (passed | kept[1, 0:].equals(UNFAMILIAR)).select(kept[1, 0:], MISSED)
    kept[2, 0:] = error


@kernel
def fit_surfaces(
    direct: Direct, surrogate: Any, vols: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Parameters, fit errors, verdicts and how many need repair, for float32 `vols` (surface, point).

    `weights` has a row for each surface, or one for all. Without a `surrogate` there is no check, and the
    errors are the net's estimates of the best.
    """
    (count, points), size = vols.shape, direct.box.shape[1]
    params, errors, verdicts = np.empty((count, size)), np.empty(count), np.empty(count, np.uint8)
    given, priced, shares, found, kept = (
        pack_rows(points),
        pack_rows(points),
        pack_rows(points),
        pack_rows(size),
        pack_rows(4),
    )
    logs, work = pack_rows(points), dense.workspace(direct.layers, points + 8)
    if surrogate is not None:
        more = dense.workspace(surrogate.layers)
    repairs = 0
    for first in range(0, count, LANES):
        dense.gather(vols, first, given)
        _logs(direct, given, logs, priced, kept)
        dense.apply_layer(direct.whitening, 0, logs, work[0], None)
        _summarise(direct, work[0], kept)
        _parameters(direct, dense.forward(direct.layers, work, None), kept, found)
        if surrogate is not None:
            if first < len(weights):
                dense.gather(weights, first, shares)
            evaluate(surrogate, found, False, priced, more, None)
            _judge(given, priced, shares, kept)
        for lane in range(min(LANES, count - first)):
            errors[first + lane] = kept[2, lane]
            verdicts[first + lane] = kept[1, lane]
            repairs += kept[1, lane] >= MISSED
            for i in range(size):
                params[first + lane, i] = found[i, lane]
    return params, errors, verdicts, repairs


@kernel
def judge(
    vols: np.ndarray, model_vols: np.ndarray, weights: np.ndarray, errors: np.ndarray, verdicts: np.ndarray
) -> None:
    """The check of `fit_surfaces`, on its unchecked results and their float32 `model_vols`, in place."""
    points = vols.shape[1]
    given, priced, shares, kept = pack_rows(points), pack_rows(points), pack_rows(points), pack_rows(4)
    for first in range(0, len(vols), LANES):
        dense.gather(vols, first, given)
        dense.gather(model_vols, first, priced)
        if first < len(weights):
            dense.gather(weights, first, shares)
        lanes = min(LANES, len(vols) - first)
        for lane in range(lanes):
            kept[1, lane], kept[2, lane] = verdicts[first + lane], errors[first + lane]
        _level(given, kept)
        _judge(given, priced, shares, kept)
        for lane in range(lanes):
            verdicts[first + lane], errors[first + lane] = kept[1, lane], kept[2, lane]


@kernel
def confine(params: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> None:
    """np.clip in place, which is slow on short rows."""
    for row in range(len(params)):
        for i in range(len(lower)):
            value = params[row, i]
            params[row, i] = lower[i] if value < lower[i] else upper[i] if value > upper[i] else value


def direct_kernel(net: Network, space: Space, grid: Grid, usual: float = np.inf) -> Direct:
    whitening = dense.stacked([net.arrays["whitening"]], [net.arrays["offset"]], ["linear"])
    box = np.array([space.lower, space.upper, space.power, space.shift], np.float32)
    strikes, roots = np.zeros((2, *grid.shape), np.float32), np.sqrt(grid.times)[:, None]
    positions = np.arange(strikes[0].size).reshape(grid.shape)
    if grid.axis == "delta":
        strikes[0], strikes[1] = -grid.d1 * roots, 0.5 * roots**2
    elif grid.axis == "z":
        strikes[0], positions[:] = grid.strikes * roots, positions[:, [grid.strikes.index(0)]]
    else:
        strikes[0], positions[:] = np.log(grid.strikes), -1
    limits = np.append(net.arrays["limits"], usual).astype(np.float32)
    return Direct(whitening, net.layers, box, limits, strikes.reshape(2, -1), positions.ravel(), space.pooled)
