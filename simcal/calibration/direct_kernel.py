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
# Rows of a tile's `summary`: the geometric mean of the vols, the status or verdict, the fit error (until the
# check, the net's estimate of the best one), and 1 if the leading components are larger than usual.
_LEVEL, _VERDICT, _ERROR, _UNUSUAL = range(4)


class DirectArrays(NamedTuple):
    """A direct net, its bounds and its grid, as the kernels take them."""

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
def _fill_logs_and_strikes(direct: Any, vols: View, logs: View, strikes: View, summary: View) -> None:
    for i in span(vols.shape[0]):
        logs[i, 0:], strikes[i, 0:] = vmath.log(vols[i, 0:]), direct.strikes[0, i]
        with when(direct.atm[i] >= 0):
            vol = vols[direct.atm[i], 0:]
            strikes[i, 0:] = (strikes[i, 0:] + direct.strikes[1, i] * vol) * vol
    summary[_LEVEL, 0:] = vmath.exp(_total(vols.shape[0], lambda i: logs[i, 0:]) / vols.shape[0])


@lanewise
def _fill_level(vols: View, summary: View) -> None:
    summary[_LEVEL, 0:] = vmath.exp(_total(vols.shape[0], lambda i: vmath.log(vols[i, 0:])) / vols.shape[0])


@lanewise
def _fill_inputs(direct: Any, components: View, summary: View) -> None:
    """Turn whitened `components` into the net's inputs, and note whether they are familiar and usual."""
    leading = direct.layers.plan[0, 1] - 1
    others = direct.atm.shape[0] - leading
    near = _total(leading, lambda i: components[i, 0:] * components[i, 0:])
    rest = _total(others, lambda i: components[leading + i, 0:] * components[leading + i, 0:])
    components[leading, 0:] = vmath.log(rest / others + REST_FLOOR)
    familiar = (near <= direct.limits[0]) & (rest <= direct.limits[1])
    summary[_VERDICT, 0:] = familiar.select(near.like(_GOOD), UNFAMILIAR)
    summary[_UNUSUAL, 0:] = (near > direct.limits[2]).select(near.like(1), 0)


@lanewise
def _fill_parameters(direct: Any, outputs: View, summary: View, params: View) -> None:
    """Convert the net's outputs to parameters within their bounds, and to its estimate of the error.

    Each parameter is level^power (exp(output) - shift), with any pooling undone.
    """
    level = summary[_LEVEL, 0:]
    for i in span(params.shape[0]):
        low, high, power, shift = (direct.box[row, i] for row in range(4))
        scale = (power > 0).select(level * (power > 1).select(level, 1), 1)
        params[i, 0:] = scale * (vmath.exp(outputs[i, 0:]) - shift)
        with when(direct.pooled[i] >= 0):
            params[i, 0:] *= 1 + 1 / params[direct.pooled[i], 0:]
        held = ((params[i, 0:] <= low) | (params[i, 0:] >= high)) & (low < high).broadcast(LANES)
        verdict = summary[_VERDICT, 0:]
        summary[_VERDICT, 0:] = (held & verdict.equals(_GOOD)).select(_AT_BOUND, verdict)
        params[i, 0:] = params[i, 0:].at_least(low).at_most(high)
    summary[_ERROR, 0:] = level * (vmath.exp(outputs[params.shape[0], 0:]) - ERROR_FLOOR).at_least(0)


@lanewise
def _judge(vols: View, model_vols: View, weights: View, summary: View) -> None:
    """Measure the fit error, and mark as MISSED where it is too far above the net's estimate of the best.

    A bp grows with the vol level above 20%.
    """

    def square(i: Pack) -> Pack:
        gap, weight = model_vols[i, 0:] - vols[i, 0:], weights[i, 0:]
        return (weight > 0).select(weight * gap * gap, 0)

    error, best = _total(vols.shape[0], square).sqrt(), summary[_ERROR, 0:]
    bp = 1e-4 * (5 * summary[_LEVEL, 0:]).at_least(1)
    # The allowance covers the net's error in `best`, and stays well inside 10 bp.
    passed = error <= best + (2.5 * bp + 0.04 * best).at_most(6 * bp)
    # On an unusual surface that the model fits exactly, the net can expect an error as large as its own.
    passed &= ~((summary[_UNUSUAL, 0:] > 0) & (error > 8 * bp) & (error < 25 * bp))
    # A bound costs nothing where the fit is as good as exact.
    verdict = summary[_VERDICT, 0:]
    verdict = (verdict.equals(_AT_BOUND) & (error <= 3 * bp)).select(_GOOD, verdict)
    summary[_VERDICT, 0:] = (passed | verdict.equals(UNFAMILIAR)).select(verdict, MISSED)
    summary[_ERROR, 0:] = error


@kernel
def fit_surfaces(
    direct: DirectArrays, surrogate: Any, vols: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Run the net and its check on float32 `vols` (surface, point).

    The result is the parameters, the fit errors, the verdicts, and how many need repair.

    `weights` has a row for each surface, or one for all. Without a `surrogate` there is no check, and the
    errors are the net's estimates of the best.
    """
    (count, points), size = vols.shape, direct.box.shape[1]
    params, errors, verdicts = np.empty((count, size)), np.empty(count), np.empty(count, np.uint8)
    given, priced, shares = pack_rows(points), pack_rows(points), pack_rows(points)
    found, summary = pack_rows(size), pack_rows(_UNUSUAL + 1)
    logs, work = pack_rows(points), dense.workspace(direct.layers, points + 8)
    if surrogate is not None:
        surrogate_work = dense.workspace(surrogate.layers)
    repairs = 0
    for first in range(0, count, LANES):
        dense.gather(vols, first, given)
        _fill_logs_and_strikes(direct, given, logs, priced, summary)
        dense.apply_layer(direct.whitening, 0, logs, work[0], None)
        _fill_inputs(direct, work[0], summary)
        _fill_parameters(direct, dense.forward(direct.layers, work, None), summary, found)
        if surrogate is not None:
            if first < len(weights):
                dense.gather(weights, first, shares)
            evaluate(surrogate, found, False, priced, surrogate_work, None)
            _judge(given, priced, shares, summary)
        for lane in range(min(LANES, count - first)):
            errors[first + lane] = summary[_ERROR, lane]
            verdicts[first + lane] = summary[_VERDICT, lane]
            repairs += summary[_VERDICT, lane] >= MISSED
            for i in range(size):
                params[first + lane, i] = found[i, lane]
    return params, errors, verdicts, repairs


@kernel
def judge(
    vols: np.ndarray, model_vols: np.ndarray, weights: np.ndarray, errors: np.ndarray, verdicts: np.ndarray
) -> None:
    """Apply the check of `fit_surfaces` to its unchecked results in place, given their `model_vols`.

    The vols are float32.
    """
    points = vols.shape[1]
    given, priced, shares = pack_rows(points), pack_rows(points), pack_rows(points)
    summary = pack_rows(_UNUSUAL + 1)
    for first in range(0, len(vols), LANES):
        dense.gather(vols, first, given)
        dense.gather(model_vols, first, priced)
        if first < len(weights):
            dense.gather(weights, first, shares)
        lanes = min(LANES, len(vols) - first)
        for lane in range(lanes):
            summary[_VERDICT, lane], summary[_ERROR, lane] = verdicts[first + lane], errors[first + lane]
        _fill_level(given, summary)
        _judge(given, priced, shares, summary)
        for lane in range(lanes):
            verdicts[first + lane], errors[first + lane] = summary[_VERDICT, lane], summary[_ERROR, lane]


@kernel
def confine(params: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> None:
    """Clip the parameters to their bounds in place. np.clip is slow on short rows."""
    for row in range(len(params)):
        for i in range(len(lower)):
            value = params[row, i]
            params[row, i] = lower[i] if value < lower[i] else upper[i] if value > upper[i] else value


def direct_arrays(net: Network, space: Space, grid: Grid, usual: float = np.inf) -> DirectArrays:
    """Pack a net, its bounds and its grid as the kernel takes them.

    `usual` is the largest sum of squares of the leading components at which the check stays lenient.
    """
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
    return DirectArrays(
        whitening, net.layers, box, limits, strikes.reshape(2, -1), positions.ravel(), space.pooled
    )
