"""The kernels that turn a node into regression terms, and terms into values.

A node is first *described* by a few plain numbers: its level, its vols, the trade's state, and its distance
from each level at which the payoff bends, in standard deviations and squashed into (-1, 1). *Factors* are
linear in those numbers, and may be squashed too. A *term* is a Chebyshev polynomial of one factor times
another factor. So terms are sharp where the payoff is, at each node's own vol, and are bounded far away.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from simcal.kernels import vmath
from simcal.kernels.jit import helper, kernel
from simcal.kernels.simd import LANES, Cell, Pack, View, blank_rows, lanewise, span, when

WIDTH = 4 * LANES
"""Paths that are worked on together. Arrays hold a multiple of it."""
ONE, LOG_LEVEL, LEVEL, VOL, VARIANCE, LEVEL_VOL, FEATURES = range(7)
"""The first rows of a description. Then come the models' features, the state, each underlying's log level if
there are several (for their worst or best, the last two say how near the others are), and two rows for each edge: the squashed distance, and how many underlyings are near it."""
EDGE_WIDTH = 2.5  # standard deviations, at which a distance is squashed to 0.71
_SOFTNESS = 1.8  # of the worst of several distances: it gives the mean of three at a correlation of a half
_TINY = 1e-30
GRAM_PATHS = 512
"""`gram` takes a multiple of this."""


class Layout(NamedTuple):
    """How nodes are described."""

    side: float
    """1 for the worst of the underlyings, -1 for the best, and 0 for their average or the only one."""
    reference_registers: np.ndarray
    references: np.ndarray
    """A spot counts relative to its reference times that register, if there is one (not -1)."""
    numbers: np.ndarray
    """(number, 2): a register of the state, and whether it is described as level / register."""
    edge_rows: np.ndarray
    """(edge, 2): the feature that is its vol, and the register of its divisor or -1."""
    edges: np.ndarray
    """(edge, 2): its log level, and 1 / (EDGE_WIDTH sqrt(years to it))."""


class Terms(NamedTuple):
    """The rows after the description: factors, and then polynomials."""

    factor_rows: np.ndarray
    """(factor, 3): where its entries end, a row that divides it, and a row that multiplies it."""
    squashes: np.ndarray
    """(factor,): x becomes x / sqrt(1 + squash x^2)."""
    entry_rows: np.ndarray
    entries: np.ndarray
    polynomials: np.ndarray
    """(family, 2): a row, and the highest degree. Degrees from 1 up to it get rows."""
    runs: np.ndarray
    """(run, 3): the first of some consecutive rows, their number, and the row that multiplies them."""


def _squashed(x: Pack, squash: Pack | float = 1.0) -> Pack:
    return x / (x * x * squash + 1).sqrt()


def _distance(layout: Layout, edge: Pack, registers: View, at: Pack, log_level: Pack, log_vol: Pack) -> Pack:
    shift = Cell(log_level.like(layout.edges[edge, 0]))
    with when(layout.edge_rows[edge, 1] >= 0):
        shift.value += vmath.log(registers[layout.edge_rows[edge, 1], at:].at_least(_TINY))
    return (log_level - shift.value) * vmath.quick_exp(-log_vol) * layout.edges[edge, 1]


def _extreme_level(layout: Layout, features: View, at: Pack, own: View, blank: Pack) -> tuple[Pack, Pack, Pack]:
    """Roughly the log of the worst or best level to be expected, how much of that is owed to the others being
    near, and how far the underlyings that are nearest to the first edge lie from it."""
    assets, extreme = features.shape[0], Cell(blank.like(math.inf))
    for asset in span(assets):
        extreme.value = extreme.value.at_most(own[asset, 0:] * layout.side)
    variance, near = Cell(blank.like(0)), Cell(blank.like(0))
    for asset in span(assets):
        variance.value += vmath.quick_exp(2 * features[asset, 0, at:])
        near.value += own[assets + asset, 0:] * own[asset, 0:]
    width = (variance.value / assets).sqrt() / (layout.edges[0, 1] * (_SOFTNESS * EDGE_WIDTH))
    total, mean = Cell(blank.like(0)), Cell(blank.like(0))
    for asset in span(assets):
        weight = vmath.quick_exp((extreme.value - own[asset, 0:] * layout.side) / width)
        total.value += weight
        mean.value += weight * own[asset, 0:] * layout.side
    soft = extreme.value - width * vmath.log(total.value)
    return soft * layout.side, mean.value / total.value - soft, _squashed(near.value * layout.side - soft)


@lanewise
def _describe_pack(
    layout: Layout, spots: View, features: View, registers: View, at: Pack, rows: View, lane: Pack, own: View
) -> None:
    """`own` is (3 x underlying, LANES) for each one's log level, its weight, and a spare row."""
    assets, count, blank = spots.shape[0], features.shape[1], spots[0, at:]
    first_edge = FEATURES + count + layout.numbers.shape[0] + (assets > 1).select(assets, 0)
    total = Cell(blank.like(0))
    for asset in span(assets):
        share = Cell(spots[asset, at:].at_least(_TINY) / layout.references[asset])
        with when(layout.reference_registers[asset] >= 0):
            share.value /= registers[layout.reference_registers[asset], at:].at_least(_TINY)
        own[asset, 0:], own[assets + asset, 0:] = vmath.log(share.value), share.value
        total.value += share.value
    several = abs(layout.side) > 0
    with when(several):
        # The first edge comes last, so that its weights are those that stay.
        for back in span(layout.edges.shape[0]):
            edge, nearest = layout.edges.shape[0] - 1 - back, Cell(blank.like(math.inf))
            for asset in span(assets):
                log_vol = features[asset, layout.edge_rows[edge, 0], at:]
                distance = _distance(layout, edge, registers, at, own[asset, 0:], log_vol) * layout.side
                own[2 * assets + asset, 0:], nearest.value = distance, nearest.value.at_most(distance)
            total.value, squares = blank.like(0), Cell(blank.like(0))
            for asset in span(assets):
                weight = vmath.quick_exp((nearest.value - own[2 * assets + asset, 0:]) * (_SOFTNESS * EDGE_WIDTH))
                own[assets + asset, 0:] = weight
                total.value += weight
                squares.value += weight * weight
            soft = nearest.value - vmath.log(total.value) * (1 / (_SOFTNESS * EDGE_WIDTH))
            rows[first_edge + 2 * edge, lane:] = _squashed(soft * layout.side)
            rows[first_edge + 2 * edge + 1, lane:] = 1 - squares.value / (total.value * total.value)
    scale, log_level, level = 1 / total.value, Cell(own[0, 0:]), Cell(total.value / assets)
    for asset in span(assets):
        own[assets + asset, 0:] = own[assets + asset, 0:] * scale
    with when(assets > 1):
        log_level.value = vmath.log(level.value)
        for asset in span(assets):
            rows[first_edge - assets + asset, lane:] = own[asset, 0:]
    with when(several):
        log_level.value, crowding, gap = _extreme_level(layout, features, at, own, rows[first_edge + 1, lane:])
        level.value = vmath.exp(log_level.value)
        rows[first_edge - 2, lane:], rows[first_edge - 1, lane:] = crowding * level.value, gap
    for feature in span(count):
        mean = Cell(blank.like(0))
        for asset in span(assets):
            mean.value += own[assets + asset, 0:] * features[asset, feature, at:]
        rows[FEATURES + feature, lane:] = mean.value
    vol = vmath.exp(rows[FEATURES, lane:])
    for row, value in enumerate((1, log_level.value, level.value, vol, vol * vol, level.value * vol)):
        rows[row, lane:] = value
    for i in span(layout.numbers.shape[0]):
        number = Cell(registers[layout.numbers[i, 0], at:])
        with when(layout.numbers[i, 1] > 0):
            number.value = level.value / number.value.at_least(_TINY)
        rows[FEATURES + count + i, lane:] = number.value
    with when(~several):
        for edge in span(layout.edges.shape[0]):
            log_vol = rows[FEATURES + layout.edge_rows[edge, 0], lane:]
            distance = _distance(layout, edge, registers, at, log_level.value, log_vol)
            rows[first_edge + 2 * edge, lane:], rows[first_edge + 2 * edge + 1, lane:] = _squashed(distance), 0


@helper
def described_rows(layout: Layout, features: np.ndarray) -> int:
    assets, count = features.shape[:2]
    return FEATURES + count + len(layout.numbers) + (assets if assets > 1 else 0) + 2 * len(layout.edges)


@kernel
def _describe(
    layout: Layout,
    spots: np.ndarray,
    features: np.ndarray,
    registers: np.ndarray,
    first: int,
    count: int,
    rows: np.ndarray,
    own: np.ndarray,
) -> None:
    for lane in range(0, count, LANES):
        _describe_pack(layout, spots, features, registers, first + lane, rows, lane, own)


@kernel
def describe(layout: Layout, spots: np.ndarray, features: np.ndarray, registers: np.ndarray) -> np.ndarray:
    """Float32 (row, path) from `spots` (underlying, path), `Models.features` and a program's registers."""
    rows = np.empty((described_rows(layout, features), spots.shape[1]), np.float32)
    _describe(layout, spots, features, registers, np.int64(0), spots.shape[1], rows, blank_rows(3 * len(spots)))
    return rows


_PACKS = range(0, WIDTH, LANES)


@lanewise
def _expand(terms: Terms, rows: View, described: Pack) -> None:
    begin = Cell(described.like(0))
    for factor in span(terms.factor_rows.shape[0]):
        end, divisor, multiplier = (terms.factor_rows[factor, i] for i in range(3))
        sums = [Cell(rows[0, 0:].like(0)) for _ in _PACKS]
        for i in span(end - begin.value):
            entry = begin.value + i
            for cell, lane in zip(sums, _PACKS, strict=True):
                cell.value += rows[terms.entry_rows[entry], lane:] * terms.entries[entry]
        begin.value = end
        with when(divisor > 0):
            for cell, lane in zip(sums, _PACKS, strict=True):
                cell.value /= rows[divisor, lane:].at_least(1e-12)
        with when(terms.squashes[factor] > 0):
            for cell in sums:
                cell.value = _squashed(cell.value, terms.squashes[factor])
        for cell, lane in zip(sums, _PACKS, strict=True):
            rows[described + factor, lane:] = cell.value * rows[multiplier, lane:]
    row = Cell(described + terms.factor_rows.shape[0])
    for family in span(terms.polynomials.shape[0]):
        xs = [rows[terms.polynomials[family, 0], lane:] for lane in _PACKS]
        earlier, latest = [Cell(x.like(1)) for x in xs], [Cell(x) for x in xs]
        for _ in span(terms.polynomials[family, 1]):
            for x, before, now, lane in zip(xs, earlier, latest, _PACKS, strict=True):
                rows[row.value, lane:] = now.value
                before.value, now.value = now.value, (x + x) * now.value - before.value
            row.value += 1


@helper
def _work_rows(terms: Terms, described: int) -> np.ndarray:
    count = described + len(terms.factor_rows)
    for family in range(len(terms.polynomials)):
        count += terms.polynomials[family, 1]
    return blank_rows(count * (WIDTH // LANES)).reshape(count, WIDTH)


@lanewise
def _write_terms(terms: Terms, rows: View, out: View, at: Pack) -> None:
    term = Cell(at.like(0))
    for run in span(terms.runs.shape[0]):
        for i in span(terms.runs[run, 1]):
            for lane in _PACKS:
                out[term.value, at + lane :] = rows[terms.runs[run, 0] + i, lane:] * rows[terms.runs[run, 2], lane:]
            term.value += 1


@lanewise
def _copy_in(description: View, at: Pack, rows: View) -> None:
    for row in span(description.shape[0]):
        for lane in _PACKS:
            rows[row, lane:] = description[row, at + lane :]


@kernel
def fill_terms(terms: Terms, description: np.ndarray, out: np.ndarray) -> None:
    """Write the terms into the first rows and columns of `out`."""
    rows = _work_rows(terms, len(description))
    for at in range(0, description.shape[1], WIDTH):
        _copy_in(description, at, rows)
        _expand(terms, rows, len(description))
        _write_terms(terms, rows, out, at)


@lanewise
def _weigh(terms: Terms, rows: View, weights: View, output: Pack, out: View, at: Pack) -> None:
    term, totals = Cell(at.like(0)), [Cell(rows[0, 0:].like(0)) for _ in _PACKS]
    for run in span(terms.runs.shape[0]):
        sums, first = [Cell(rows[0, 0:].like(0)) for _ in _PACKS], terms.runs[run, 0]
        for i in span(terms.runs[run, 1]):
            for cell, lane in zip(sums, _PACKS, strict=True):
                cell.value += rows[first + i, lane:] * weights[output, term.value + i]
        term.value += terms.runs[run, 1]
        for total, cell, lane in zip(totals, sums, _PACKS, strict=True):
            total.value += cell.value * rows[terms.runs[run, 2], lane:]
    for total, lane in zip(totals, _PACKS, strict=True):
        out[output, at + lane :] = total.value


@kernel
def evaluate(
    layout: Layout,
    terms: Terms,
    weights: np.ndarray,
    spots: np.ndarray,
    features: np.ndarray,
    registers: np.ndarray,
) -> np.ndarray:
    """The terms' sums with each row of `weights`: float32 (output, path)."""
    described, out = described_rows(layout, features), np.zeros((len(weights), spots.shape[1]), np.float32)
    rows, own = _work_rows(terms, described), blank_rows(3 * len(spots))
    used = [output for output in range(len(weights)) if weights[output].any()]
    for at in range(0, spots.shape[1], WIDTH):
        _describe(layout, spots, features, registers, at, np.int64(WIDTH), rows, own)
        _expand(terms, rows, described)
        for output in used:
            _weigh(terms, rows, weights, output, out, at)
    return out


@lanewise
def _gram_block(rows: View, weights: View, top: Pack, left: Pack, first: Pack, out: View) -> None:
    last = rows.shape[0] - 1
    sides = [[(start + i).at_most(last) for i in range(4)] for start in (top, left)]
    sums = [[Cell(weights[0:].like(0)) for _ in range(4)] for _ in range(4)]
    for at in span(first.like(GRAM_PATHS), LANES):
        packs = [rows[j, first + at :] for j in sides[1]]
        for i, cells in zip(sides[0], sums, strict=True):
            weighted = rows[i, first + at :] * weights[first + at :]
            for cell, pack in zip(cells, packs, strict=True):
                cell.value += weighted * pack
    for i, cells in enumerate(sums):
        for j, cell in enumerate(cells):
            out[top + i, left + j] += cell.value.sum()


@kernel
def gram(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weighted products of all pairs of rows, summed over paths, in float64 and without BLAS."""
    size = len(rows)
    out = np.zeros((size + 3, size + 3))
    for first in range(0, len(weights), GRAM_PATHS):
        for top in range(0, size, 4):
            for left in range(top, size, 4):
                _gram_block(rows, weights, top, left, first, out)
    whole = np.empty((size, size))
    for i in range(size):
        for j in range(i, size):
            whole[i, j] = whole[j, i] = out[i, j]
    return whole


@kernel
def ridge_solve(products: np.ndarray, size: int, penalties: np.ndarray) -> np.ndarray:
    """From `gram` of `size` terms and then some labels: each label's weights (label, term), by elimination."""
    upper = products[:size].copy()
    for i in range(size):
        upper[i, i] += penalties[i]
    for i in range(size):
        # Rounding may leave a term that the earlier ones explain with no pivot. It then gets no weight.
        if not upper[i, i] > 0.01 * penalties[i]:
            upper[i, i] = np.inf
        for j in range(i + 1, size):
            factor, tail, along = upper[i, j] / upper[i, i], upper[j, j:], upper[i, j:]
            for k in range(len(tail)):
                tail[k] -= factor * along[k]
    weights = np.zeros((len(products) - size, size))
    for label in range(len(weights)):
        for i in range(size - 1, -1, -1):
            rest = upper[i, size + label]
            for j in range(i + 1, size):
                rest -= upper[i, j] * weights[label, j]
            weights[label, i] = rest / upper[i, i]
    return weights
