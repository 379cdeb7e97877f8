"""Chooses a regression's terms from a contract's graph and its training points, so that authors give none."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from simcal.pricing.regression.basis import Terms
from simcal.pricing.regression.description import (
    EDGE_WIDTH,
    FEATURES,
    LEVEL,
    LEVEL_VOL,
    LOG_LEVEL,
    ONE,
    VARIANCE,
    VOL,
    Layout,
)
from simcal.pricing.regression.forecasts import Forecast, error_width, short_tail
from simcal.pricing.regression.inner import horizons
from simcal.pricing.regression.least_squares import centred_covariance
from simcal.pricing.regression.training_points import SAME_VOL
from simcal.state.snapshot import Dividends
from simcal.trades.expressions import Expression
from simcal.trades.program import Bend, Program

# examples/benchmarks/portfolio_nested.py checks these against nested Monte Carlo.
SOONEST = 1 / 365  # years; no edge is taken to be nearer, so that its width stays above 0
_MOST_EDGES = 3  # far edges, and as many near ones; each costs some tens of terms
_APART = 0.4  # standard deviations between two edges, below which one edge's terms serve for both
_NEW = 0.03  # the share of a feature's spread that earlier ones must leave unexplained, to earn a factor
_FAINT = 1e-3  # the least such spread, in the feature's units, since a fit's noise must not become a factor
_GAP_WIDTH = 2.5  # standard deviations, as EDGE_WIDTH, but wider, since the edge is only forecast
_ROOM = 3.0  # standard deviations, towards which a vol factor is squashed, so that no term grows unbounded
# The highest degree of an edge's polynomials beside each other factor: for a far edge, and for a near one.
_DEGREES = {
    "one": (10, 8), "level": (5, 2), "vol": (6, 0), "first": (4, 4), "second": (4, 4), "shape": (3, 1),
    "number": (4, 3), "step": (6, 0), "step and vol": (3, 0), "crowd": (5, 4), "crowd and more": (3, 1),
}  # fmt: skip


class Edge(NamedTuple):
    """A level at which the payoff bends in so many `years`. A far one is on the last date with a bend."""

    log_level: float
    divisor: int
    years: float
    is_far: bool
    is_real: bool = True
    """If not, the payoff has no bend at a known level, and this one only lets the value curve."""


class Outlook(NamedTuple):
    """The bends that lie ahead of one position in a program."""

    far: list[Bend]
    """The bends at a level on the last date with any."""
    near: list[Bend]
    """The next bend at each level."""
    gaps: list[Bend]
    """The last two and the next of the bends that lie at no fixed level."""


def outlooks(program: Program, positions: Iterable[int]) -> dict[int, Outlook]:
    """Return the outlook from each of some positions."""
    waiting, found = list(program.bends), {}
    next_at, last, gaps = dict[tuple[float, int], Bend](), list[Bend](), list[Bend]()
    for position in sorted(set(positions), reverse=True):
        while waiting and waiting[-1].position >= position:
            bend = waiting.pop()
            if bend.output >= 0:
                gaps.append(bend)
            elif 0 < bend.level < math.inf:
                key = bend.level, -1 if bend.divisor is None else bend.divisor.number
                next_at.pop(key, None)
                next_at[key] = bend
                last += [bend] * (not last or last[0].time == bend.time)
        soonest = itertools.islice(reversed(next_at.values()), 4 * _MOST_EDGES)
        # The order in which a script happens to name its levels must not matter.
        far, near = (sorted(each, key=lambda bend: (bend.time, bend.level)) for each in (last, soonest))
        final = [bend for bend in gaps[:2] if bend.time == gaps[0].time]
        found[position] = Outlook(
            far, near, final + [bend for bend in gaps[-1:] if bend.time < final[0].time]
        )
    return found


def lay_out(
    program: Program,
    outlook: Outlook,
    position: int,
    time: float,
    numbers: list[int],
    has_rates: bool,
    spots: np.ndarray,
    vol: float,
    dividends: Dividends,
) -> tuple[Layout, list[Edge]]:
    """Decide how nodes are described at a position of the program, and which edges get terms.

    `spots` (underlying,) and `vol` are typical of the points. `dividends` are the first underlying's.
    """
    trade, remaining = program.trade, max(program.times[-1] - time, SOONEST)
    registers = [
        program.register_of(r, position) if type(r) is Expression else -1 for r in program.references
    ]
    references = [1.0 if type(r) is Expression else r for r in program.references]
    started = all(
        held >= 0 or type(r) is float for held, r in zip(registers, program.references, strict=True)
    )
    if not started or (len(spots) > 1 and not (trade.basket or trade.composite)):
        registers, references = [-1] * len(spots), spots.tolist()
    powers = np.array((1, *trade.composite) if isinstance(trade.composite, tuple) else (), np.float32)
    middle = 0.0 if trade.basket or len(spots) > 1 else math.log(spots[0])
    if len(powers):
        middle = float((powers * np.log(spots)).sum())
    edges: list[Edge] = []
    divisors = program.resets_at(position) if started else set()
    for is_far, bends in zip((True, False), outlook[:2] if started else ([], []), strict=True):
        for bend in bends:
            divisor = -1 if bend.divisor is None else program.register_of(bend.divisor, position)
            if (bend.divisor is None or divisor >= 0) and sum(
                e.is_far == is_far for e in edges
            ) < _MOST_EDGES:
                level = bend.level
                if dividends and divisor < 0 and len(spots) == 1:  # it is reached from higher up
                    level += max(float((dividends(time) - dividends(bend.time))[0]), 0.0) / references[0]
                edge = Edge(math.log(level), divisor, max(bend.time - time, SOONEST), is_far)
                edges += [edge] * all(_differ(edge, other, vol) for other in edges)
                divisors.add(divisor)
        if not edges:
            edges.append(Edge(middle, -1, remaining, False, False))
    lengths = np.log(horizons(remaining))
    kept = [each for each in numbers if each not in registers]
    layout = Layout(
        {"worst": 1.0, "best": -1.0}.get(trade.basket or "", 0.0) * (len(spots) > 1),
        np.array(registers, np.int64),
        np.array(references, np.float32),
        powers,
        np.array([(each, each in divisors) for each in kept], np.int64).reshape(-1, 2),
        np.array([(abs(lengths - math.log(e.years)).argmin(), e.divisor) for e in edges], np.int64),
        np.array([(e.log_level, e.years**-0.5 / EDGE_WIDTH, e.years) for e in edges], np.float32),
        program.registers if has_rates else -1,
        float(np.float32(remaining)),
    )
    return layout, edges


def _differ(a: Edge, b: Edge, vol: float) -> bool:
    near, far = sorted((a.years, b.years))
    return (
        a.divisor != b.divisor or far > 2 * near or abs(a.log_level - b.log_level) > _APART * vol * near**0.5
    )


class _Builder:
    """Collects factors and families of polynomials into `Terms`. A factor is known by its row."""

    def __init__(self, described: int) -> None:
        self._described = described
        self._factors: list[tuple[int, int, int]] = []
        self._squashes: list[float] = []
        self._entries: list[tuple[int, float]] = []
        self._families: list[tuple[int, list[tuple[int, int]]]] = []
        self._plain = [(ONE, ONE)]

    def factor(
        self, entries: dict[int, float], squash: float = 0.0, over: int = ONE, times: int = ONE
    ) -> int:
        self._entries += entries.items()
        self._factors.append((len(self._entries), over, times))
        self._squashes.append(squash)
        return self._described + len(self._factors) - 1

    def product(self, a: int, b: int) -> int:
        return self.factor({a: 1.0}, times=b)

    def plain(self, rows: list[int], factors: Iterable[int] = (ONE,)) -> None:
        """Add each of some `rows` times each of some `factors`."""
        self._plain += itertools.product(factors, rows)

    def family(self, row: int, degrees: list[tuple[int, int]]) -> None:
        """Add polynomials of `row` up to a degree beside each of some factors."""
        self._families.append((row, [(factor, degree) for factor, degree in degrees if degree]))

    def finish(self) -> Terms:
        runs, polynomials, first = list[list[int]](), [], self._described + len(self._factors)
        for factor, row in sorted(self._plain):
            if runs and runs[-1][2] == factor and runs[-1][0] + runs[-1][1] == row:
                runs[-1][1] += 1
            else:
                runs.append([row, 1, factor])
        for row, family in self._families:
            polynomials.append((row, max(degree for _, degree in family)))
            runs += [[first, degree, factor] for factor, degree in family]
            first += polynomials[-1][1]
        runs.sort(key=lambda run: run[2])
        rows, entries = zip(*self._entries, (ONE, 0.0), strict=True)
        return Terms(
            np.array(self._factors, np.int64).reshape(-1, 3),
            np.array(self._squashes, np.float32),
            np.array(rows, np.int64),
            np.array(entries, np.float32),
            np.array(polynomials, np.int64).reshape(-1, 2),
            np.array(runs, np.int64),
        )


def choose_terms(
    layout: Layout,
    edges: list[Edge],
    features: int,
    description: np.ndarray,
    gaps: np.ndarray,
    weights: np.ndarray,
    vol_factors: int,
) -> Terms:
    """Choose terms, for training points with this `description` and these `weights`.

    They use at most `vol_factors` combinations of the models' features.

    `gaps` (bend, point) are how far each point's own path will end from some bends that lie at no fixed
    level, such as an average's from its strike. Their best linear forecast from the description gives further
    edges. The first gap gets one more, where it would be if the path went as far as its short tail lets
    it, as when every later return of a cliquet is capped. That edge does not widen with the vol.
    """
    table = np.concatenate([description, gaps])
    means, covariance = centred_covariance(table, weights)
    spreads = np.sqrt(covariance.diagonal())
    varies = (spreads > 1e-5 * abs(means) + 1e-12).tolist()
    if spreads[FEATURES : FEATURES + 3].max() < SAME_VOL:
        varies[VOL : FEATURES + features] = [False] * (FEATURES + features - VOL)
    build, first_edge = _Builder(len(description)), len(description) - 2 * len(edges)

    def standard(rows: range | list[int]) -> list[int]:
        return [build.factor({r: 1 / spreads[r], ONE: -means[r] / spreads[r]}) for r in rows if varies[r]]

    # Factors that may grow: the level, the vol and the state. A basket's own levels are in its edges.
    level = [build.factor({LEVEL: 1 / means[LEVEL], ONE: -1.0})]
    vol = standard([VOL])
    state_rows = range(FEATURES + features, FEATURES + features + len(layout.numbers))
    numbers = standard([*state_rows, *range(first_edge - 2 if layout.side else state_rows.stop, first_edge)])
    order = [FEATURES + i for i in (0, 2, 3, 1, *range(4, features)) if i < features]
    order = [row for row in order if varies[row] and spreads[row] > SAME_VOL]
    shapes = [build.factor(each, _ROOM**-2) for each in _whitened(order, means, covariance)[:vol_factors]]
    level_edges = [(first_edge + 2 * i, edge.is_far) for i, edge in enumerate(edges)]
    steps = [build.factor({row: 3.0}, 8 / 9) for row, is_far in level_edges if not is_far][:2]
    steps = steps * any(edge.is_far or edge.divisor >= 0 for edge in edges)
    beside = {
        "one": [ONE],
        "level": level,
        "vol": vol,
        "first": shapes[:1],
        "second": shapes[1:2],
        "shape": shapes[2:],
        "number": numbers,
        "step": steps,
        "step and vol": [build.product(step, shape) for step in steps for shape in shapes[:2]],
    }

    def add_edge(row: int, is_far: bool, crowd: list[int]) -> None:
        mixed = [build.product(a, b) for a in crowd for b in crowd + vol]
        kinds = (beside | {"crowd": crowd, "crowd and more": mixed}).items()
        build.family(row, [(factor, _DEGREES[kind][not is_far]) for kind, rows in kinds for factor in rows])
        build.plain(crowd)

    for row, is_far in level_edges:
        add_edge(row, is_far, standard([row + 1] if layout.side else []))
    forecasters = [LOG_LEVEL, LEVEL, VOL, VARIANCE, *range(state_rows.start, first_edge)]
    for (row, _), edge in zip(level_edges, edges, strict=True):
        forecasters += [row, row + 1] if edge.divisor >= 0 else []  # these shape a capped or floored return
    forecasters = [row for row in forecasters if varies[row]]
    for gap in range(len(description), len(table)):
        if varies[gap] and forecasters:
            rows = [*forecasters, gap]
            forecast = Forecast(rows, table[rows], means[rows], covariance[rows][:, rows])
            size, over = error_width(forecast, description, weights)
            add_edge(build.factor(forecast.entries(_GAP_WIDTH * size), 1.0, over), True, [])
            if gap == len(description):
                bound = short_tail(forecast, description[VOL], weights)
                add_edge(build.factor(bound.entries(_GAP_WIDTH * size * means[over]), 1.0), True, [])
    for row in numbers:
        build.family(build.factor({row: 0.5}, 1.0), [(ONE, 4), *((each, 2) for each in level + shapes[:1])])
    for row in shapes[:1]:
        build.family(build.factor({row: 1 / _ROOM}), [(each, 4) for each in (ONE, *level, *shapes[1:])])
    build.plain(level + vol + numbers + shapes[1:] + standard([VARIANCE, LEVEL_VOL]))
    build.plain(numbers + shapes[1:], level)
    build.plain(numbers, vol)
    for i, row in enumerate(numbers):
        build.plain(numbers[: i + 1], [row])
    squares = [build.product(a, b) for i, a in enumerate(shapes[1:], 1) for b in shapes[1 : i + 1]]
    build.plain(squares, [ONE, *(shapes[:1] if edges[0].is_real else level + shapes[:2])])
    return build.finish()


def _whitened(rows: list[int], means: np.ndarray, covariance: np.ndarray) -> list[dict[int, float]]:
    """Return the entries of uncorrelated unit factors, each with what one more of `rows` adds."""
    rest, centres, found = covariance[rows][:, rows].tolist(), means[rows].tolist(), list[dict[int, float]]()
    recipes = np.eye(len(rows)).tolist()
    for i, row in enumerate(rows):
        if (variance := rest[i][i]) > max(_NEW**2 * covariance[row, row], _FAINT**2):
            recipe = [each / math.sqrt(variance) for each in recipes[i]]
            entries = {r: weight for r, weight in zip(rows, recipe, strict=True) if weight}
            found.append(entries | {ONE: -sum(map(operator.mul, recipe, centres))})
            for j in range(i + 1, len(rows)):
                share = rest[j][i] / variance
                for table in (rest, recipes):
                    table[j] = [a - share * b for a, b in zip(table[j], table[i], strict=True)]
    return found
