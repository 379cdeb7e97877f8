"""The kernels that turn a node's description into regression terms, and terms into values.

*Factors* are linear in the description, and may be squashed. A *term* is a Chebyshev polynomial of one factor
times another factor. So terms are sharp where the payoff is, at each node's own vol, and bounded far away.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from simcal.kernels.jit import helper, kernel
from simcal.kernels.simd import LANES, Cell, Pack, View, blank_rows, lanewise, span, when
from simcal.pricing.regression.description import Layout, Views, describe_into, described_rows, squashed

WIDTH = 4 * LANES
"""Paths that are worked on together. Arrays hold a multiple of it."""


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


_PACKS = range(0, WIDTH, LANES)


@lanewise
def _expand(terms: Views, rows: View, described: Pack) -> None:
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
                cell.value = squashed(cell.value, terms.squashes[factor])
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
def _write_terms(terms: Views, rows: View, out: View, at: Pack) -> None:
    term = Cell(at.like(0))
    for run in span(terms.runs.shape[0]):
        for i in span(terms.runs[run, 1]):
            for lane in _PACKS:
                out[term.value, at + lane :] = (
                    rows[terms.runs[run, 0] + i, lane:] * rows[terms.runs[run, 2], lane:]
                )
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
def _weigh(terms: Views, rows: View, weights: View, output: Pack, out: View, at: Pack) -> None:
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
    """Sum the terms with each row of `weights`, into float32 (output, path)."""
    described, out = described_rows(layout, features), np.zeros((len(weights), spots.shape[1]), np.float32)
    rows, own = _work_rows(terms, described), blank_rows(4 * len(spots))
    used = [output for output in range(len(weights)) if weights[output].any()]
    for at in range(0, spots.shape[1], WIDTH):
        describe_into(layout, spots, features, registers, at, np.int64(WIDTH), rows, own)
        _expand(terms, rows, described)
        for output in used:
            _weigh(terms, rows, weights, output, out, at)
    return out
