"""The kernels that turn a node's description into regression terms, and terms into values.

*Factors* are linear in the description, and may be squashed. A *term* is a Chebyshev polynomial of one factor
times another factor. So terms are sharp where the payoff is, at each node's own vol, and bounded far away.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from simcal.kernels import vmath
from simcal.kernels.jit import helper, kernel
from simcal.kernels.simd import LANES, Cell, Pack, View, blank_rows, lanewise, pack_rows, span, when
from simcal.pricing.regression.description import (
    WIDTH,
    Layout,
    Views,
    describe_into,
    described_rows,
    room_to_describe,
    squashed,
)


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

    def degrees(self, described: int) -> np.ndarray:
        """Return each term's degree in its polynomial, or 0, given the number of `described` rows."""
        first, counts, _ = self.runs.T
        places = np.arange(1, counts.sum() + 1) - (counts.cumsum() - counts).repeat(counts)
        return places * (first >= described + len(self.factor_rows)).repeat(counts)


@lanewise
def _expand(terms: Views, rows: View, described: Pack) -> None:
    begin, halves, rows = Cell(described.like(0)), rows.by(WIDTH // 2), rows.by(WIDTH)
    for factor in span(terms.factor_rows.shape[0]):
        end, divisor, multiplier = (terms.factor_rows[factor, i] for i in range(3))
        total = Cell(rows[0, 0:].like(0))
        for i in span(end - begin.value):
            total.value += rows[terms.entry_rows[begin.value + i], 0:] * terms.entries[begin.value + i]
        begin.value = end
        with when(divisor > 0):
            total.value /= rows[divisor, 0:].at_least(1e-12)
        with when(terms.squashes[factor] > 0):
            total.value = squashed(total.value, terms.squashes[factor])
        rows[described + factor, 0:] = total.value * rows[multiplier, 0:]
    row = Cell(described + terms.factor_rows.shape[0])
    for family in span(terms.polynomials.shape[0]):
        degree = terms.polynomials[family, 1]
        for lane in (0, WIDTH // 2):  # all of the paths would not fit the registers
            x = halves[terms.polynomials[family, 0], lane:]
            before, now = Cell(x.like(1)), Cell(x)
            for i in span(degree):
                halves[row.value + i, lane:] = now.value
                before.value, now.value = now.value, (x + x) * now.value - before.value
        row.value += degree


@helper
def _work_rows(terms: Terms, described: int) -> np.ndarray:
    count = described + len(terms.factor_rows)
    for family in range(len(terms.polynomials)):
        count += terms.polynomials[family, 1]
    return blank_rows(count * (WIDTH // LANES)).reshape(count, WIDTH)


@lanewise
def _write_terms(terms: Views, rows: View, centres: View, out: View, at: Pack) -> None:
    term, rows, out = Cell(at.like(0)), rows.by(WIDTH), out.by(WIDTH)
    for run in span(terms.runs.shape[0]):
        first, factor = terms.runs[run, 0], rows[terms.runs[run, 2], 0:]
        for i in span(terms.runs[run, 1]):
            out[term.value, at:] = rows[first + i, 0:] * factor - centres[term.value]
            term.value += 1


@lanewise
def _copy_in(description: View, at: Pack, rows: View) -> None:
    for row in span(description.shape[0]):
        rows.by(WIDTH)[row, 0:] = description.by(WIDTH)[row, at:]


@kernel
def fill_terms(
    terms: Terms, description: np.ndarray, start: int, stop: int, centres: np.ndarray, out: np.ndarray
) -> None:
    """Write the terms of some points, less their `centres`, into the first rows and columns of `out`."""
    rows = _work_rows(terms, len(description))
    for at in range(start, stop, WIDTH):
        _copy_in(description, at, rows)
        _expand(terms, rows, len(description))
        _write_terms(terms, rows, centres, out, at - start)


@lanewise
def _weigh(terms: Views, rows: View, weights: View, output: Pack, out: View, at: Pack) -> None:
    term = Cell(at.like(0))

    def weight(i: Pack | int) -> Pack:
        own = weights[(output, term.value + i, slice(0, None))[: len(weights.shape)]]
        return own.shuffle(list(range(LANES)) * (WIDTH // LANES)) if own.width else own

    rows, out, last = rows.by(WIDTH), out.by(WIDTH), terms.runs.shape[0] - 1
    total = Cell(rows[0, 0:].like(0))
    for run in span(last + 1):
        first, count, factor = (terms.runs[run, i] for i in range(3))
        for i in span(count):
            total.value += rows[first + i, 0:] * weight(i)
        term.value += count
        # Runs in a row often have one factor, which then multiplies their sum.
        with when(run.equals(last) | ~terms.runs[(run + 1).at_most(last), 2].equals(factor)):
            out[output, at:] += total.value * rows[factor, 0:]
            total.value = total.value.like(0)


@kernel
def evaluate(
    layout: Layout,
    terms: Terms,
    weights: np.ndarray,
    spots: np.ndarray,
    features: np.ndarray,
    registers: np.ndarray,
) -> np.ndarray:
    """Sum the terms with each row of `weights`, into float32 (output, path).

    The weights are (output, term), or (output, term, LANES) if path p is to have those of lane p % LANES.
    """
    described, count = described_rows(layout, features), spots.shape[1]
    out = pack_rows(len(weights) * count // LANES).reshape(len(weights), count)
    rows, own = _work_rows(terms, described), room_to_describe(spots)
    used = [output for output in range(len(weights)) if weights[output].any()]
    for at in range(0, count, WIDTH):
        describe_into(layout, spots, features, registers, at, np.int64(WIDTH), rows, own)
        _expand(terms, rows, described)
        for output in used:
            _weigh(terms, rows, weights, output, out, at)
    return out


@lanewise
def _discount(layout: Views, registers: View, outputs: View) -> None:
    for at in span(outputs.shape[1], LANES):
        factor = vmath.exp(registers[layout.rate_register, at:] * -layout.years)
        for output in span(outputs.shape[0]):
            outputs[output, at:] *= factor


@lanewise
def _choose(outputs: View, own: Pack, conditions: View, registers: View, part: Pack, parts: View) -> None:
    """Pick a part that each combination of the conditions has `own` of."""
    for at in span(outputs.shape[1], LANES):
        combination, found = Cell(outputs[0, at:].like(0)), Cell(outputs[part, at:])
        for i in span(conditions.shape[0]):
            is_true = (registers[conditions[i], at:] > 0).select(found.value.like(1), 0)
            combination.value = 2 * combination.value + is_true
        for i in span(own.like(1) << conditions.shape[0]):
            found.value = combination.value.equals(i).select(outputs[i * own + part, at:], found.value)
        parts[part, at:] = found.value


@kernel
def choose(outputs: np.ndarray, count: int, conditions: np.ndarray, registers: np.ndarray) -> np.ndarray:
    """Pick each path's `count` parts from the `outputs`, by the registers that hold its `conditions`.

    An output that is left over after all combinations is the last part on every path.
    """
    parts = blank_rows(count * outputs.shape[1] // LANES).reshape(count, outputs.shape[1])
    own = len(outputs) >> len(conditions)
    for part in range(own):
        _choose(outputs, own, conditions, registers, part, parts)
    for at in range(outputs.shape[1] * (own < count)):
        parts[own, at] = outputs[len(outputs) - 1, at]
    return parts


@kernel
def discount(layout: Layout, registers: np.ndarray, outputs: np.ndarray) -> None:
    """Multiply `outputs` by exp(-the node's rate shift x years to the trade's end). Fits are without it."""
    _discount(layout, registers, outputs)
