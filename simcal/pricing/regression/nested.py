"""Values a contract by nested Monte Carlo, on whole inner paths that start at a node.

It serves the few nodes that no regression covers, and checks the regressions. Paths come in antithetic pairs,
keyed by the node's path number. Draws count back from the last step, so neighbouring dates share their noise.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from simcal.errors import InputError
from simcal.kernels import random
from simcal.kernels.simd import LANES, padded
from simcal.models.dynamics import Dynamics
from simcal.pricing.regression.basket import Basket
from simcal.pricing.regression.inner import Models
from simcal.pricing.regression.labels import paid
from simcal.state.pilot import SHORTEST_RATE
from simcal.state.snapshot import Factors
from simcal.trades.program import Program

_AT_ONCE = 2**19  # paths x steps, which bounds the memory of one batch to a few MB a driver
_FIRST_STREAM = 1 << 32  # the random streams below this one belong to the scenario
_CURVE_PIECES = 16  # on which a node's forward rates are flat; tests/pricing/test_joint_paths.py checks it


def curve_times(program: Program, time: float) -> np.ndarray:
    """Return the times at which nested paths read a node's curves."""
    return np.linspace(time, max(program.pay_times.max(), time + SHORTEST_RATE), _CURVE_PIECES + 1)


def _antithetic_normals(
    seed: int, tasks: Sequence[tuple[int, int]], width: int, shape: tuple[int, int], times: np.ndarray
) -> np.ndarray:
    """Draw `width` paths for each task, which is a node's path number and one of its pieces."""
    steps = len(times) - 1
    normals = np.empty((math.prod(shape), len(tasks), 2, width // LANES // 2, steps, LANES), np.float32)
    for driver, task in np.ndindex(normals.shape[:2]):
        number, piece = tasks[task]
        own = range(piece * width // 2, (piece + 1) * width // 2)
        draws = random.normals(seed, (number + 1) * _FIRST_STREAM + driver, own, range(steps))[0]
        normals[driver, task, 0] = draws[:, :steps][:, ::-1]
    np.negative(normals[:, :, 0], out=normals[:, :, 1])
    return normals.reshape(*shape, len(tasks) * width // LANES, steps, LANES)


def simulated_parts(
    program: Program,
    basket: Basket,
    position: int,
    time: float,
    registers: np.ndarray,
    spots: np.ndarray,
    curves: np.ndarray | None,
    dynamics: Sequence[Dynamics],
    states: Sequence[np.ndarray],
    numbers: Sequence[int],
    paths: int,
    seed: int,
    rounds: int = 1,
) -> np.ndarray:
    """Return a value's parts (round, part, node), from `rounds` independent sets of about `paths` paths.

    `registers` are (register, node), `spots` (underlying, node), `states` (node, row) for each asset, and
    `numbers` are the nodes' path numbers. `curves` (1 + underlying, time, node) say what the nodes' interest
    and growth rates add up to beyond day 0's, by each of `curve_times`. None stands for 0.
    """
    first, stop = program.fixings_between(position, end := len(program.times))
    marks, pauses = program.fixing_times[first:stop], program.pause_times(position, end)
    count = len(basket.step_times(time, np.union1d(marks, pauses) if basket.rates else marks)[0])
    width = min(padded(paths, 2 * LANES), padded(_AT_ONCE // count, 2 * LANES))
    pieces, size, means = -(-paths // width), max(_AT_ONCE // (width * count), 1), []
    tasks = [(node, piece) for node in range(len(numbers)) for piece in range(rounds * pieces)]
    if curves is not None:
        # The rates start from the state 0, so they need only what the nodes' curves add to that state's.
        ends, zero = curve_times(program, time), np.zeros((len(basket.rates), 1), np.float32)
        curves = curves - np.stack(
            [basket.model_shifts(zero, time, each) * (each - time) for each in ends], 1
        )
    for batch in (tasks[i : i + size] for i in range(0, len(tasks), size)):
        nodes = [node for node, _ in batch]
        models = Models.repeated(dynamics, [rows[nodes] for rows in states], width // LANES, time)
        draw = functools.partial(
            _antithetic_normals, seed, [(numbers[node], piece) for node, piece in batch], width
        )
        zero = np.zeros((len(basket.rates), len(batch) * width), np.float32)
        logs, rates, _ = basket.simulate(models, zero, marks, draw, pauses)
        logs += basket.log_growth(time, marks)
        if curves is not None:
            interest, *growths = (Factors(ends, each[:, nodes].repeat(width, axis=1)).log for each in curves)
            rates, logs = (
                rates._replace(spread=interest),
                logs + np.array([each(marks) for each in growths], "f4"),
            )
        pure = basket.pure(spots, time)[:, None, nodes].repeat(width, axis=2)
        fixings = np.maximum(np.exp(logs, out=logs) * pure + basket.dividends(marks), 1e-30)
        parts = paid(
            program, basket, position, end, registers[:, nodes].repeat(width, axis=1), fixings, rates
        )
        means.append(parts.reshape(len(parts), len(batch), width).mean(axis=2, dtype=float))
    found = np.concatenate(means, axis=1).reshape(-1, len(numbers), rounds, pieces).mean(axis=3)
    if not np.isfinite(found).all():
        raise InputError(f"trade {program.trade.id!r} pays an amount that is not finite on an inner path")
    return found.transpose(2, 0, 1)
