"""Inner simulations: the mean of each trade's discounted payments on paths that start at a node.

Paths come in antithetic pairs, and their random numbers are keyed by the node's own path number. Draws count
back from the last step, so that a date and its close-out date share their noise.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from simcal.errors import InputError
from simcal.kernels import vmath
from simcal.kernels.jit import kernel
from simcal.kernels.random import fill_tile
from simcal.kernels.simd import LANES, Pack, View, lanewise, pack_rows, padded
from simcal.pricing.snapshot import Snapshot
from simcal.scenarios.timeline import MAX_STEPS, SAME_TIME
from simcal.trades.ledger import Ledger

_BATCH, _SLAB = 2**13, 48  # paths and steps at a time, which stay in the cache
_WIDEST = 4096
_RUINED = 1e-30  # a spot that float32 would round to 0, from which no return can be taken


class Estimates(NamedTuple):
    """Per unit of each trade: (trade, node)."""

    mean: np.ndarray
    variance: np.ndarray
    """Of the mean."""
    lowest: np.ndarray
    highest: np.ndarray


@lanewise
def _negate(source: View, row: Pack, target: View) -> None:
    target[row, 0:] = -source[row, 0:]


@kernel
def _antithetic(out: np.ndarray, seed: int, streams: np.ndarray, firsts: np.ndarray, draw: int) -> None:
    half = len(out) // len(streams) // 2
    for node in range(len(streams)):
        for i in range(half):
            tile, twin = out[2 * half * node + i], out[2 * half * node + half + i]
            fill_tile(tile, seed, streams[node], firsts[node] + i * LANES, draw)
            for row in range(len(tile)):
                _negate(tile, row, twin)


@lanewise
def _grow(record: View, tile: Pack, step: Pack, mean: Pack, out: View, row: Pack) -> None:
    out[row, tile * LANES :] = (vmath.exp(record[tile, step, 0:]) * mean).at_least(_RUINED)


@kernel
def _fill_spots(record: np.ndarray, steps: np.ndarray, means: np.ndarray, out: np.ndarray) -> None:
    """(fixing, node x path) from log spots (tile, step, LANES) and their `means` (fixing, node)."""
    tiles = len(record) // means.shape[1]
    for row in range(len(steps)):
        for node in range(means.shape[1]):
            for tile in range(node * tiles, (node + 1) * tiles):
                _grow(record, tile, steps[row], means[row, node], out, row)


class Inner:
    """Simulations from one snapshot for the trades in `ledgers`. `key` is the number of the date."""

    def __init__(self, market: Snapshot, ledgers: Sequence[Ledger], seed: int, key: int, steps_per_year: int):
        self.market, self.ledgers, self._seed, self._key = market, ledgers, seed, key
        self._dynamics: Any = market.dynamics
        self._steps_per_year = steps_per_year

    def estimates(self, nodes: np.ndarray, paths: int, trades: Sequence[int] | None = None) -> Estimates:
        """With about `paths` paths from each of `nodes`, for some positions in `ledgers` or all of them."""
        ledgers = self.ledgers if trades is None else [self.ledgers[i] for i in trades]
        fixings = np.unique(np.concatenate([each.trade.fixing_times[each.seen :] for each in self.ledgers]))
        fixings = fixings[np.diff(fixings, prepend=-1) > SAME_TIME]
        times = self._dynamics.steps(fixings - self.market.time, self._steps_per_year)
        rounds = -(-paths // _WIDEST)
        width = padded(-(-paths // rounds), 2 * LANES)
        starts, firsts = np.repeat(nodes, rounds), np.tile(np.arange(rounds) * width, len(nodes))
        found = np.empty((4, len(ledgers), len(starts)))
        buffers = pack_rows(4 * min(_BATCH, len(starts) * width) // LANES * _SLAB).reshape(4, -1)
        for first in range(0, len(starts), _BATCH // width):
            batch = slice(first, first + _BATCH // width)
            totals = self._payments(ledgers, starts[batch], firsts[batch], width, fixings, times, buffers)
            for i, total in enumerate(totals):
                pairs = 0.5 * (total[:, : width // 2] + total[:, width // 2 :]).astype(float)
                found[:, i, batch] = (
                    pairs.mean(1),
                    pairs.var(1) / (width // 2 - 1),
                    total.min(1),
                    total.max(1),
                )
        for i in np.flatnonzero(~np.isfinite(found).all(axis=(0, 2)))[:1]:
            raise InputError(
                f"trade {ledgers[i].trade.id!r} pays an amount that is not finite on an inner path"
            )
        mean, variance, lowest, highest = found.reshape(4, len(ledgers), len(nodes), rounds)
        return Estimates(mean.mean(2), variance.mean(2) / rounds, lowest.min(2), highest.max(2))

    def _payments(
        self,
        ledgers: Sequence[Ledger],
        nodes: np.ndarray,
        firsts: np.ndarray,
        width: int,
        fixings: np.ndarray,
        times: np.ndarray,
        buffers: np.ndarray,
    ) -> np.ndarray:
        """Discounted payments (trade, node, path)."""
        market, tiles = self.market, len(nodes) * width // LANES

        def at_nodes(values: np.ndarray) -> np.ndarray:
            chosen = values if values.shape[-1] == 1 else values[..., nodes]
            return chosen.astype(np.float32) if chosen.dtype.kind == "f" else chosen

        ledgers = [each._replace(state=tuple(at_nodes(x)[:, None] for x in each.state)) for each in ledgers]
        advance = self._dynamics.start(nodes, width // LANES, times)
        streams = (market.paths.start + nodes + 1 << 32) + 2 * self._key
        fixing_steps = times.searchsorted(fixings - market.time - SAME_TIME).clip(1)
        means = np.ascontiguousarray(at_nodes(market.growth(fixings)) * market.spot[nodes], np.float32)
        totals = np.zeros((len(ledgers), len(nodes), width), np.float32)
        last_fixing = max(each.trade.fixing_times[-1] for each in ledgers)
        last, offset = fixing_steps[fixings.searchsorted(last_fixing - SAME_TIME)], MAX_STEPS + 1 - len(times)
        for start in range(-(offset % 4), last, _SLAB):
            steps = range(max(start, 0), min(start + _SLAB, last))
            draws = padded(steps.stop - start, 4)
            *normals, record = (
                buffer[: tiles * rows * LANES].reshape(tiles, rows, LANES)
                for buffer, rows in zip(buffers[:3], (draws, draws, len(steps)), strict=True)
            )
            for i, out in enumerate(normals):
                _antithetic(out, self._seed, streams + i, firsts, offset + start)
            advance(steps, normals[0], normals[1], steps.start - start, record)
            due = slice(*fixing_steps.searchsorted([steps.start, steps.stop], "right"))
            if due.start == due.stop:
                continue
            spots = buffers[3, : (due.stop - due.start) * tiles * LANES].reshape(-1, len(nodes), width)
            _fill_spots(
                record, fixing_steps[due] - steps.start - 1, means[due], spots.reshape(len(spots), -1)
            )
            for i, ledger in enumerate(ledgers):
                until = fixings[due.stop - 1]
                done = until >= ledger.trade.fixing_times[-1] - SAME_TIME
                ledger, flows = ledger.advanced(np.inf if done else until, fixings[due], spots)
                # The next steps write over these spots.
                kept = (x.copy() if np.may_share_memory(x, spots) else x for x in ledger.state)
                ledgers[i] = ledger._replace(state=tuple(kept))
                for time, amount in flows:
                    totals[i] += at_nodes(market.discount(time))[:, None] * amount
        return totals
