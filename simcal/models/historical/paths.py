"""Paths that replay runs of consecutive days of a history.

Runs keep what single days lose: calm and wild days come in clusters, and closes are partly undone.
"""

import numpy as np

from simcal.kernels import vmath
from simcal.kernels.jit import kernel
from simcal.kernels.simd import LANES, Cell, Pack, View, blank_rows, lanewise, span
from simcal.models.historical.smiles import FIRST_FACTOR
from simcal.models.process import keep_log_spot


@lanewise
def _pick_run(state: View, normals: View, draw: Pack, days: Pack) -> None:
    state[1, 0:] = vmath.normal_cdf(normals[draw, 0:]) * days


@lanewise
def _take_day(state: View, constants: View, shocks: View) -> None:
    """Move a state by one day's `shocks`: the return, the factors', and last the lever of `Moves`."""
    above = Cell(state[0, 0:].like(0))
    for factor in span(constants.shape[1] - 1):
        above.value += constants[1, factor + 1] * state[FIRST_FACTOR + factor, 0:]
    lever = shocks[shocks.shape[0] - 1, 0:] * above.value.at_least(0).at_most(constants[3, 0])
    for factor in span(constants.shape[1] - 1):
        value, extra = state[FIRST_FACTOR + factor, 0:], constants[3, factor + 1] * lever
        pull = constants[0, factor + 1] * value.at_least(-constants[2, 0]).at_most(constants[2, 0])
        state[FIRST_FACTOR + factor, 0:] = value - pull + shocks[factor + 1, 0:] + extra
    vol = vmath.exp(above.value + constants[1, 0])
    state[0, 0:] += vol * (shocks[0, 0:] - constants[0, 0] * vol)


@kernel
def advance(
    state: np.ndarray,
    constants: np.ndarray,
    shocks: np.ndarray,
    days: np.ndarray,
    run_length: int,
    normals: np.ndarray,
    skipped: int,
    record: np.ndarray,
) -> None:
    """Take the days from days[i] to days[i + 1] in step i."""
    count, width = shocks.shape
    drawn = blank_rows(width)
    for tile in range(len(state)):
        own = state[tile]
        for step in range(len(days) - 1):
            for day in range(days[step], days[step + 1]):
                into_run = day % run_length
                if into_run == 0:
                    _pick_run(own, normals[tile], skipped + step, count)
                for lane in range(LANES):
                    row = np.uint32(own[1, lane]) + np.uint32(into_run)
                    if row >= count:
                        row %= np.uint32(count)
                    for column in range(width):
                        drawn[column, lane] = shocks[row, column]
                _take_day(own, constants, drawn)
            keep_log_spot(state, record, tile, step)
