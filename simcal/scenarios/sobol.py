"""Quasi-random Brownian motions on a few dates, keyed by path number.

Path p is point p // SCRAMBLES of scramble p % SCRAMBLES. Each scramble is a Sobol sequence under a nested
uniform scrambling of its own (Owen, 1995), done by hashing as in Burley, "Practical hash-based Owen
scrambling", 2020. So every path has the exact law, and paths of different scrambles are independent.
"""

import functools
import math
from statistics import NormalDist

import numpy as np

from simcal.kernels import vmath
from simcal.kernels.jit import kernel
from simcal.kernels.random import philox
from simcal.kernels.simd import F32, I32, LANES, Cell, Pack, View, blank_rows, lanewise, padded, span
from simcal.kernels.sobol_points import MOST_DIMENSIONS, direction_numbers

SCRAMBLES = 16
KNOTS = 16
_BITS = 12  # after 2^_BITS points, a scramble starts again under a new key
_ROUND = SCRAMBLES << _BITS
_STREAM = 2**31 - 1  # of the keys, apart from every stream of normals


def knot_steps(times: np.ndarray, dates: np.ndarray) -> np.ndarray:
    """Up to KNOTS positions in `times` after the first: the dates if they are few, and more of them early."""
    kept = dates[dates > 0] if np.count_nonzero(dates) <= KNOTS else dates[-1:]
    spread = times[-1] * np.linspace(0, 1, KNOTS - len(kept) + 2)[1:-1] ** 1.5
    return np.setdiff1d(np.searchsorted(times, np.append(kept, spread)), 0)


def principal_moves(knots: np.ndarray) -> np.ndarray:
    """Return how each principal component moves a Brownian motion, as (interval to a knot, component)."""
    sizes, shapes = np.linalg.eigh(np.minimum.outer(knots, knots))
    levels = shapes * np.copysign(np.sqrt(np.maximum(sizes, 0)), shapes[-1:])
    return np.diff(levels[:, ::-1], axis=0, prepend=0).astype(np.float32)


@functools.cache
def _directions(dimensions: int) -> np.ndarray:
    """Return direction numbers (dimension, bit), with the first binary digit in the lowest bit.

    They are Sobol's. Any beyond those are random, which still spreads each dimension's own points evenly.
    """
    if dimensions > MOST_DIMENSIONS:
        leading = 1 << np.arange(_BITS)
        drawn = np.random.default_rng(0).integers(2**_BITS, size=(dimensions - MOST_DIMENSIONS, _BITS))
        return np.vstack([_directions(MOST_DIMENSIONS), leading + drawn % leading], dtype=np.int32)
    digits = (direction_numbers(dimensions, _BITS) * 2**_BITS).astype(int)
    return np.ascontiguousarray(sum((digits >> (_BITS - 1 - k) & 1) << k for k in range(_BITS)), np.int32)


def _reversed_bits(word: Pack) -> Pack:
    for shift, mask in ((1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F), (8, 0x00FF00FF), (16, 0xFFFF)):
        word = (word >> shift) & mask | (word & mask) << shift
    return word


def _normal_quantile(word: Pack) -> Pack:
    """Return the normal quantile of the uniform number whose binary digits are `word`, to 1e-6."""
    upper = word < 0
    tail = (upper.select(~word, word).astype(F32) + 0.5) * 2.0**-32
    # The quantile over r = sqrt(-2 ln tail) is a smooth function of ln r^2.
    low, high = math.log(2 * math.log(2)), math.log(66 * math.log(2))
    squares = np.exp(0.5 * (high + low + (high - low) * (places := np.cos(np.linspace(0, np.pi, 60)))))
    ratios = [-NormalDist().inv_cdf(math.exp(-0.5 * square)) / math.sqrt(square) for square in squares]
    square = -2 * vmath.log(tail)
    place = vmath.log(square) * (2 / (high - low)) - (high + low) / (high - low)
    size = square.sqrt() * vmath.polynomial(place, np.polyfit(places, ratios, 7).round(9).tolist())
    return upper.select(size, -size)


@lanewise
def _draw_keys(keys: View, dimensions: View, seed: Pack, first_path: Pack) -> None:
    """Draw the keys (4 x dimension, LANES). They are the same for all tiles of a round."""
    paths = first_path.astype(I32).broadcast(LANES).lane_numbers() + first_path
    scrambles = paths & (SCRAMBLES - 1 - _ROUND)
    for row in span(dimensions.shape[0]):
        counter = [scrambles, paths.like(4 * dimensions[row]), paths.like(_STREAM), paths.like(0)]
        for i, word in enumerate(philox(counter, [seed, seed >> 32])):
            keys[4 * row + i, 0:] = word


@lanewise
def _draw_normals(normals: View, directions: View, keys: View, first_path: Pack) -> None:
    paths = first_path.astype(I32).broadcast(LANES).lane_numbers() + first_path
    bits = [(paths & (SCRAMBLES << k)) > 0 for k in range(_BITS)]
    for row in span(normals.shape[0]):
        word = paths.like(0)
        for k, bit in enumerate(bits):
            word = bit.select(word ^ directions[row, k], word)
        # Sums and products carry upwards, so each digit is flipped by a hash of those before it.
        for i in (0, 2):
            word = (word + keys[4 * row + i, 0:]) * (keys[4 * row + i + 1, 0:] | 1)
            word ^= word * word * 4 ^ word * (0x2C1B3C6E, 0, 0x297A2D3A)[i]
        normals[row, 0:] = _normal_quantile(_reversed_bits(word))


@lanewise
def _combine(moves: View, normals: View, out: View) -> None:
    """Add up each motion's principal components, whose `normals` are (component x motion, LANES)."""
    for motion in span(out.shape[0]):
        for knot in span(moves.shape[0]):
            total = Cell(normals[0, 0:].like(0))
            for component in span(moves.shape[1]):
                total.value += moves[knot, component] * normals[component * out.shape[0] + motion, 0:]
            out[motion, knot, 0:] = total.value


@kernel
def _fill(
    out: np.ndarray,
    moves: np.ndarray,
    dimensions: np.ndarray,
    directions: np.ndarray,
    seed: int,
    first_path: int,
) -> None:
    normals, keys = blank_rows(len(directions)), np.empty((4 * len(directions), LANES), np.int32)
    for tile in range(len(out)):
        first = first_path + tile * LANES
        if tile == 0 or (first + LANES - 1) // _ROUND != (first - LANES) // _ROUND:
            _draw_keys(keys, dimensions, seed, first)
        _draw_normals(normals, directions, keys, first)
        _combine(moves, normals, out[tile])


def skeletons(
    seed: int, paths: range, leading: int, moves: np.ndarray, motions: np.ndarray | None = None
) -> np.ndarray:
    """Return the moves of independent Brownian motions from knot to knot: (tile, motion, knot, LANES).

    `motions` are their numbers, by default those of all the `leading` ones. Early dimensions are the most
    even, so they go to the first component of every leading motion. Further motions come after all those.
    """
    motions, components = np.arange(leading) if motions is None else motions, np.arange(len(moves))[:, None]
    dimensions = np.where(
        motions < leading, components * leading + motions, motions * len(moves) + components
    )
    shape = padded(len(paths)) // LANES, len(motions), len(moves)
    out = blank_rows(math.prod(shape)).reshape(*shape, LANES)
    if dimensions.size:
        directions = _directions(1 << int(dimensions.max()).bit_length())[dimensions.ravel()]
        _fill(out, moves, dimensions.ravel(), directions, seed, paths.start)
    return out
