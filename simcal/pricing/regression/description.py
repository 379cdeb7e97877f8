"""Describes each node by a few plain numbers, for a contract's regression.

They are its level, its vols, the trade's state, and its distance from each *edge*, a level at which the
payoff bends. A distance is in the node's own standard deviations, and is squashed into (-1, 1).
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from simcal.kernels import vmath
from simcal.kernels.jit import helper, kernel
from simcal.kernels.simd import LANES, Cell, Pack, View, blank_rows, lanewise, span, when

ONE, LOG_LEVEL, LEVEL, VOL, VARIANCE, LEVEL_VOL, FEATURES = range(7)
"""The first rows of a description. Then come the models' features, the state, each underlying's log level if
there are several (for their worst or best, the last two say how near the others are), and two rows for each
edge: the squashed distance, and how many underlyings are near it or else the smoothed |log distance|."""
# examples/benchmarks/portfolio_nested.py checks the first two against nested Monte Carlo.
EDGE_WIDTH = 1.5  # standard deviations, at which a distance is squashed to 0.71; values curve within it
_SOFTNESS = 1.8  # of the worst of several distances: it gives the mean of three at a correlation of a half
_ROUNDED = (0.8 / EDGE_WIDTH) ** 2  # the mean size of a standard normal, in edge widths and squared
_TINY = 1e-30
WIDTH = 4 * LANES
"""Paths that are worked on together. Arrays hold a multiple of it."""


class Layout(NamedTuple):
    """A layout says how the nodes of one regression date are described."""

    side: float
    """1 for the worst of the underlyings, -1 for the best, and 0 for their average or the only one."""
    reference_registers: np.ndarray
    references: np.ndarray
    """A spot counts relative to its reference times that register, if there is one (not -1)."""
    powers: np.ndarray
    """For a composite, whose level is the product of the underlyings to these powers. Otherwise empty."""
    numbers: np.ndarray
    """(number, 2): a register of the state, and whether it is described as level / register."""
    edge_rows: np.ndarray
    """(edge, 2): the feature that is its vol, and the register of its divisor or -1."""
    edges: np.ndarray
    """(edge, 3): its log level, 1 / (EDGE_WIDTH sqrt(years to it)), and those years."""
    rate_register: int
    """If rates vary by node: the register of the interest rate's shift, which each growth rate's follows."""
    years: float
    """The years to the trade's last fixing."""


Views = Any
"""A `Layout` or `Terms` in a `lanewise` function, where arrays are `View`s and its numbers `Pack`s."""


def squashed(x: Pack, squash: Pack | float = 1.0) -> Pack:
    return x / (x * x * squash + 1).sqrt()


def _distance(
    layout: Views, edge: Pack, registers: View, at: Pack, log_level: Pack, log_vol: Pack, growth: Pack
) -> Pack:
    shift = Cell(layout.edges[edge, 0] - growth * layout.edges[edge, 2])
    with when(layout.edge_rows[edge, 1] >= 0):
        shift.value += vmath.log(registers[layout.edge_rows[edge, 1], at:].at_least(_TINY))
    return (log_level - shift.value) * vmath.quick_exp(-log_vol) * layout.edges[edge, 1]


def _extreme_level(
    layout: Views, features: View, at: Pack, own: View, blank: Pack
) -> tuple[Pack, Pack, Pack]:
    """Estimate the log of the worst or best level to be expected.

    Also return how much of that is owed to the others being near, and how far the underlyings that are
    nearest to the first edge lie from it.
    """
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
    return soft * layout.side, mean.value / total.value - soft, squashed(near.value * layout.side - soft)


def _product_level(
    layout: Views, features: View, at: Pack, own: View, rows: View, row: Pack, lane: Pack
) -> Pack:
    """Return a composite's log level. Weigh each underlying by its variance, and write its vol to a row."""
    assets, log_level, total = features.shape[0], Cell(own[0, 0:].like(0)), Cell(own[0, 0:].like(0))
    for asset in span(assets):
        log_level.value += own[asset, 0:] * layout.powers[asset]
        rows[row + asset, lane:] = features[asset, 0, at:]
        own[assets + asset, 0:] = vmath.quick_exp(2 * features[asset, 0, at:])
        total.value += own[assets + asset, 0:]
    for asset in span(assets):
        own[assets + asset, 0:] = own[assets + asset, 0:] / total.value
    return log_level.value


@lanewise
def _describe_pack(
    layout: Views, spots: View, features: View, registers: View, at: Pack, rows: View, lane: Pack, own: View
) -> None:
    """Describe WIDTH nodes. `own` has four rows an underlying: log level, weight, spare and growth."""
    spots, features, registers, rows, own = (x.by(WIDTH) for x in (spots, features, registers, rows, own))
    assets, count, blank = spots.shape[0], features.shape[1], spots[0, at:]
    first_edge = FEATURES + count + layout.numbers.shape[0] + (assets > 1).select(assets, 0)
    total = Cell(blank.like(0))
    for asset in span(assets):
        share = Cell(spots[asset, at:].at_least(_TINY) / layout.references[asset])
        with when(layout.reference_registers[asset] >= 0):
            share.value /= registers[layout.reference_registers[asset], at:].at_least(_TINY)
        own[asset, 0:], own[assets + asset, 0:] = vmath.log(share.value), share.value
        total.value += share.value
        own[3 * assets + asset, 0:] = 0
        with when(layout.rate_register >= 0):
            own[3 * assets + asset, 0:] = registers[layout.rate_register + 1 + asset, at:]
    several = abs(layout.side) > 0
    with when(several):
        # The first edge comes last, so that its weights are those that stay.
        for back in span(layout.edges.shape[0]):
            edge, nearest = layout.edges.shape[0] - 1 - back, Cell(blank.like(math.inf))
            for asset in span(assets):
                log_vol = features[asset, layout.edge_rows[edge, 0], at:]
                own_growth = own[3 * assets + asset, 0:]
                distance = (
                    _distance(layout, edge, registers, at, own[asset, 0:], log_vol, own_growth) * layout.side
                )
                own[2 * assets + asset, 0:], nearest.value = distance, nearest.value.at_most(distance)
            total.value, squares = blank.like(0), Cell(blank.like(0))
            for asset in span(assets):
                weight = vmath.quick_exp(
                    (nearest.value - own[2 * assets + asset, 0:]) * (_SOFTNESS * EDGE_WIDTH)
                )
                own[assets + asset, 0:] = weight
                total.value += weight
                squares.value += weight * weight
            soft = nearest.value - vmath.log(total.value) * (1 / (_SOFTNESS * EDGE_WIDTH))
            rows[first_edge + 2 * edge, lane:] = squashed(soft * layout.side)
            rows[first_edge + 2 * edge + 1, lane:] = 1 - squares.value / (total.value * total.value)
    scale, log_level, level = 1 / total.value, Cell(own[0, 0:]), Cell(total.value / assets)
    for asset in span(assets):
        own[assets + asset, 0:] = own[assets + asset, 0:] * scale
    with when(assets > 1):
        log_level.value = vmath.log(level.value)
        for asset in span(assets):
            rows[first_edge - assets + asset, lane:] = own[asset, 0:]
    composite = layout.powers.shape[0] > 0
    with when(composite):
        log_level.value = _product_level(layout, features, at, own, rows, first_edge - assets, lane)
        level.value = vmath.exp(log_level.value)
    with when(several):
        log_level.value, crowding, gap = _extreme_level(
            layout, features, at, own, rows[first_edge + 1, lane:]
        )
        level.value = vmath.exp(log_level.value)
        rows[first_edge - 2, lane:], rows[first_edge - 1, lane:] = crowding * level.value, gap
    for feature in span(count):
        mean = Cell(blank.like(0))
        for asset in span(assets):
            mean.value += own[assets + asset, 0:] * features[asset, feature, at:]
        rows[FEATURES + feature, lane:] = mean.value
    vol, growth, forward = vmath.exp(rows[FEATURES, lane:]), Cell(blank.like(0)), Cell(level.value)
    with when(layout.rate_register >= 0):
        for asset in span(assets):
            part = Cell(own[assets + asset, 0:])
            with when(composite):
                part.value = layout.powers[asset]
            growth.value += part.value * own[3 * assets + asset, 0:]
        forward.value *= vmath.exp(growth.value * layout.years)
    for row, value in enumerate((1, log_level.value, forward.value, vol, vol * vol, forward.value * vol)):
        rows[row, lane:] = value
    for i in span(layout.numbers.shape[0]):
        number = Cell(registers[layout.numbers[i, 0], at:])
        with when(layout.numbers[i, 1] > 0):
            number.value = level.value / number.value.at_least(_TINY)
        rows[FEATURES + count + i, lane:] = number.value
    with when(~several):
        for edge in span(layout.edges.shape[0]):
            log_vol = rows[FEATURES + layout.edge_rows[edge, 0], lane:]
            distance = _distance(layout, edge, registers, at, log_level.value, log_vol, growth.value)
            width = vmath.quick_exp(log_vol) / layout.edges[edge, 1]
            rows[first_edge + 2 * edge, lane:] = squashed(distance)
            rows[first_edge + 2 * edge + 1, lane:] = width * (distance * distance + _ROUNDED).sqrt()


@helper
def described_rows(layout: Layout, features: np.ndarray) -> int:
    assets, count = features.shape[:2]
    return FEATURES + count + len(layout.numbers) + (assets if assets > 1 else 0) + 2 * len(layout.edges)


@helper
def room_to_describe(spots: np.ndarray) -> np.ndarray:
    return blank_rows(4 * len(spots) * WIDTH // LANES).reshape(-1, WIDTH)


@kernel
def describe_into(
    layout: Layout,
    spots: np.ndarray,
    features: np.ndarray,
    registers: np.ndarray,
    first: int,
    count: int,
    rows: np.ndarray,
    own: np.ndarray,
) -> None:
    for lane in range(0, count, WIDTH):
        _describe_pack(layout, spots, features, registers, first + lane, rows, lane, own)


@kernel
def describe(layout: Layout, spots: np.ndarray, features: np.ndarray, registers: np.ndarray) -> np.ndarray:
    """Describe nodes as float32 (row, path), from their spots, `Models.features` and registers.

    Their number is a multiple of WIDTH.
    """
    rows = np.empty((described_rows(layout, features), spots.shape[1]), np.float32)
    describe_into(
        layout, spots, features, registers, np.int64(0), spots.shape[1], rows, room_to_describe(spots)
    )
    return rows
