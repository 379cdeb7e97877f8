"""Values a contract by nested Monte Carlo, on whole inner paths that start at a node.

It serves the few nodes that no regression covers, and checks the regressions. Paths come in antithetic pairs,
keyed by the node's path number. Draws count back from the last step, so neighbouring dates share their noise.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from simcal.errors import InputError
from simcal.kernels import random
from simcal.kernels.simd import LANES, padded
from simcal.models.dynamics import Dynamics
from simcal.pricing.regression.inner import Basket, Models
from simcal.pricing.regression.labels import output_table
from simcal.pricing.regression.prepared import part_count
from simcal.trades.program import Program

_AT_ONCE = 2**19  # paths x steps, which bounds the memory of one batch to a few MB a driver
_FIRST_STREAM = 1 << 32  # the random streams below this one belong to the scenario


def simulated_parts(
    program: Program,
    basket: Basket,
    position: int,
    time: float,
    registers: np.ndarray,
    spots: np.ndarray,
    dynamics: Sequence[Dynamics],
    states: Sequence[np.ndarray],
    numbers: Sequence[int],
    paths: int,
    seed: int,
    rounds: int = 1,
) -> np.ndarray:
    """Return a value's parts (round, part, node), from `rounds` independent sets of about `paths` paths.

    `registers` (register, node) may end with the rate shifts. `spots` are (underlying, node), `states` are
    (node, row) for each underlying, and `numbers` are the nodes' path numbers.
    """
    first, stop = program.fixings_between(position, len(program.times))
    marks = program.fixing_times[first:stop]
    times, steps = basket.step_times(time, marks)
    width = min(padded(paths, 2 * LANES), padded(_AT_ONCE // len(times), 2 * LANES))
    pieces, drivers = -(-paths // width), max(each.drivers for each in dynamics)
    tasks = [(node, piece) for node in range(len(numbers)) for piece in range(rounds * pieces)]
    size, table, means = max(_AT_ONCE // (width * len(times)), 1), output_table(program, basket, time), []
    for batch in (tasks[i : i + size] for i in range(0, len(tasks), size)):
        nodes = [node for node, _ in batch]
        shape = len(states), drivers, len(batch), 2, width // LANES // 2, len(times) - 1, LANES
        normals = np.empty(shape, np.float32)
        for asset, driver, task in np.ndindex(shape[:3]):
            node, piece = batch[task]
            stream = (numbers[node] + 1) * _FIRST_STREAM + asset * drivers + driver
            own = range(piece * width // 2, (piece + 1) * width // 2)
            draws = random.normals(seed, stream, own, range(len(times) - 1))[0]
            normals[asset, driver, task, 0] = draws[:, : len(times) - 1][:, ::-1]
        np.negative(normals[:, :, :, 0], out=normals[:, :, :, 1])
        models = Models.repeated(dynamics, [rows[nodes] for rows in states], width // LANES, time)
        logs = models.advance(times, basket.mixed(normals.reshape(*shape[:2], -1, *shape[-2:])), steps)
        logs = basket.balance(logs, width) + basket.log_growth(time, marks)
        inner, shift = registers[:, nodes].repeat(width, axis=1), None
        if len(inner) > program.registers:
            shift = inner[program.registers]
            logs += inner[program.registers + 1 :, None] * (marks - time).astype(np.float32)[:, None]
        pure = basket.pure(spots, time)[:, None, nodes].repeat(width, axis=2)
        fixings = np.maximum(np.exp(logs, out=logs) * pure + basket.dividends(marks), 1e-30)
        parts = np.zeros((part_count(program), inner.shape[1]), np.float32)
        program.run(position, len(program.times), inner, fixings, first, *table, parts, shift)
        means.append(parts.reshape(len(parts), len(batch), width).mean(axis=2, dtype=float))
    found = np.concatenate(means, axis=1).reshape(-1, len(numbers), rounds, pieces).mean(axis=3)
    if not np.isfinite(found).all():
        raise InputError(f"trade {program.trade.id!r} pays an amount that is not finite on an inner path")
    return found.transpose(2, 0, 1)
