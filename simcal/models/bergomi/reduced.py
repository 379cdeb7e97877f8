"""The surfaces of nodes as a polynomial, for a twentieth of the surrogate's work.

In one world at one date, a node's surface is set by its total variances to the grid's expiries, and those
have few principal components. So ln(vol / root of total variance) is fitted as a polynomial in them, on
made-up nodes that are spread wider than real ones. The fit uses no path, so no path depends on another.
"""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from simcal.kernels import dense, vmath
from simcal.kernels.jit import helper, kernel
from simcal.kernels.simd import LANES, LANES64, Cell, Pack, View, lanewise, pack_rows, span
from simcal.kernels.sobol_points import scrambled_points
from simcal.market.grid import Grid
from simcal.models.bergomi.nodes import LAGS, NodePricer, bend_of, exponentiate, lanes
from simcal.models.bergomi.paths import Factors
from simcal.models.bergomi.surrogate import HATS
from simcal.models.dynamics import lanes_of

_NODES, _WIDER = 224, 1.5
# A term is used if its powers of the components, at these costs, fit the budget.
_COSTS, _BUDGET = (1, 1.5, 2, 3, 4, 5), 6
_TOLERANCE = 6e-4  # RMS of ln(vol) near the money, which is 1.2 bp at 20%
_WIDTH = 4 * LANES64  # columns that are projected together
_LEAST_SPREAD = 1e-4  # of a component; less is rounding


class Polynomial(NamedTuple):
    totals: dense.Layers
    """From the curve at the lags to the total variances."""
    components: dense.Layers
    """From their logarithms to the components, each from -1 to 1 over the made-up nodes."""
    products: np.ndarray
    """Each term after the constant is an earlier term times a component."""
    logs: dense.Layers
    """From the terms, and then the log total variances, to the log vols."""

    def vols(self, pricer: NodePricer, state: np.ndarray, count: int) -> np.ndarray:
        """Evaluate the nodes' surfaces. Those beyond the made-up nodes go to `pricer.with_wings`."""
        out = np.empty((count, len(pricer.surrogate.expiries), len(pricer.strikes)), np.float32)
        beyond = _evaluate(self, pricer.bend, state, out.reshape(count, -1))
        if len(beyond):
            out[beyond] = pricer.with_wings(lanes(state, beyond), len(beyond))
        return out


@functools.lru_cache(2**10)  # of about 15 kB each
def made_up_nodes(
    shape: tuple[float, ...], step: float, age: float, grid: Grid
) -> tuple[np.ndarray, dense.Layers]:
    """Return their state and `NodePricer.bend`. Neither depends on the model's curve."""
    factors = Factors.of(shape, step)
    covariance, expiries = factors.usual_covariance(age), grid.times.astype(np.float32).astype(float)
    values, vectors = np.linalg.eigh(covariance)
    roots = vectors * np.sqrt(np.maximum(values, 0))
    # The most even dimensions of the design go to the directions that move the total variances most.
    loadings = np.einsum("ek,kj->ej", factors.weights / (1 + np.outer(expiries, factors.rates)), roots)
    turned = np.einsum("ki,ji->kj", roots, np.linalg.svd(loadings)[2])
    state = lanes_of(np.einsum("nj,kj->nk", _design(len(covariance))[0], turned))
    return state, bend_of(factors, covariance, grid)


def fit(pricer: NodePricer, state: np.ndarray) -> Polynomial | None:
    """Fit a polynomial to the pricer on a `state` of made-up nodes. Return None if it is not accurate."""
    expiries, weights = pricer.surrogate.expiries, _design(state.shape[1] - 1)[1]
    hats = pricer.surrogate.moments[:, :, : len(HATS[0])]
    # The early parts of the first expiry describe its curve's shape. They count for less.
    matrix = np.vstack([hats.sum(axis=2), hats[0, :, :2].sum(axis=1), hats[0, :, :4].sum(axis=1)]).T
    totals = dense.stacked([matrix], [np.zeros(len(expiries) + 2)], ["linear"])
    importance = np.append(np.ones(len(expiries)), [0.15, 0.3])
    levels, logs = (
        _log_totals(pricer.bend, totals, state, len(importance)),
        np.log(pricer.vols(state, _NODES)),
    )
    if not np.isfinite(logs.sum() + levels.sum()):
        return None
    centred = (levels - levels.mean(axis=0)) * importance
    values, vectors = np.linalg.eigh(np.einsum("ne,nf->ef", centred, centred) / _NODES)
    vectors = (importance[:, None] * vectors[:, ::-1])[
        :, : np.clip(np.sum(values > _LEAST_SPREAD**2), 1, len(_COSTS))
    ]
    found = np.einsum("ne,ec->nc", levels, vectors)
    middle, reach = 0.5 * (found.max(axis=0) + found.min(axis=0)), 0.5 * np.ptp(found, axis=0) + _LEAST_SPREAD
    products, wanted = _products(len(reach)), (logs - 0.5 * levels[:, :-2, None]).reshape(_NODES, -1)
    coefficients, errors = _least_squares((found - middle) / reach, products, wanted, weights)
    if (
        np.sqrt(np.average(errors, weights=np.tile(1 / (1 + (pricer.strikes / 3) ** 4), len(expiries))))
        > _TOLERANCE
    ):
        return None
    halves = 0.5 * np.eye(len(importance), len(expiries)).repeat(len(pricer.strikes), axis=1)
    return Polynomial(
        totals,
        dense.stacked([vectors / reach], [-middle / reach], ["linear"]),
        products,
        dense.stacked([np.vstack([coefficients, halves])], [np.zeros(len(errors))], ["linear"]),
    )


@functools.cache
def _design(factors: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the made-up nodes' widened normals (node, factor), and weights that favour the usual nodes."""
    from scipy.special import ndtri

    normals = _WIDER * ndtri(scrambled_points(factors, 256)[:_NODES])
    return normals, np.exp(-0.07 * (normals[:, :2] ** 2).sum(axis=1))


@functools.cache
def _products(components: int) -> np.ndarray:
    costs = _COSTS[:components]
    powers = itertools.product(*(range(int(_BUDGET / cost) + 1) for cost in costs))
    terms = sorted((each for each in powers if np.dot(each, costs) <= _BUDGET), key=sum)
    firsts = [int(np.flatnonzero(term)[0]) for term in terms[1:]]
    earlier = (
        tuple(term - np.eye(components, dtype=int)[i]) for term, i in zip(terms[1:], firsts, strict=True)
    )
    return np.column_stack([[terms.index(term) for term in earlier], firsts])


@kernel
def _least_squares(
    components: np.ndarray, products: np.ndarray, wanted: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Solve for coefficients (term, point) by modified Gram-Schmidt.

    Each point's weighted mean square error is returned with them.

    A term that the earlier ones all but explain is left out.
    """
    size, points = len(products) + 1, wanted.shape[1]
    rows, upper = np.zeros((len(wanted), size + points + _WIDTH)), np.zeros((size, size + points + _WIDTH))
    for n in range(len(rows)):
        rows[n, 0] = weights[n]
        for i in range(size - 1):
            rows[n, i + 1] = rows[n, products[i, 0]] * components[n, products[i, 1]]
        for j in range(points):
            rows[n, size + j] = weights[n] * wanted[n, j]
    sizes = _column_squares(rows)
    for i in range(size):
        square = 0.0
        for n in range(len(rows)):
            square += rows[n, i] ** 2
        if square > 1e-7 * sizes[i]:
            _project(rows, i, square, upper)
    for i in range(size - 1, -1, -1):
        for j in range(i + 1, size):
            for point in range(size, size + points):
                upper[i, point] -= upper[i, j] * upper[j, point]
    errors = _column_squares(rows)[size : size + points] / sizes[0] * len(rows) / (len(rows) - size)
    return upper[:, size : size + points], errors


@lanewise
def _project(rows: View, column: Pack, square: Pack, upper: View) -> None:
    """Take the share of one column out of all later ones, and keep those shares in `upper`."""
    for offset in span(rows.shape[1] - column - _WIDTH, _WIDTH):
        places = [column + offset + (1 + j) for j in range(0, _WIDTH, LANES64)]
        sums = [Cell(rows[0, 0:].like(0)) for _ in places]
        for n in span(rows.shape[0]):
            for at, total in zip(places, sums, strict=True):
                total.value += rows[n, column] * rows[n, at:]
        shares = [total.value / square for total in sums]
        for n in span(rows.shape[0]):
            own = rows[n, column]
            for at, share in zip(places, shares, strict=True):
                rows[n, at:] -= own * share
        for at, share in zip(places, shares, strict=True):
            upper[column, at:] = share


@helper
def _column_squares(rows: np.ndarray) -> np.ndarray:
    squares = np.zeros(rows.shape[1])
    for n in range(len(rows)):
        for j in range(len(squares)):
            squares[j] += rows[n, j] ** 2
    return squares


@lanewise
def _take_logs(rows: View, count: Pack) -> None:
    for i in span(count):
        rows[i, 0:] = vmath.log(rows[i, 0:])


@helper
def _tile_log_totals(bend: Any, totals: Any, tile: np.ndarray, curve: np.ndarray, out: np.ndarray) -> None:
    dense.apply_layer(bend, 0, tile, curve, None)
    exponentiate(curve, LAGS)
    dense.apply_layer(totals, 0, curve, out, None)
    _take_logs(out, totals.plan[0, 2])


@kernel
def _log_totals(bend: Any, totals: Any, state: np.ndarray, expiries: int) -> np.ndarray:
    curve, levels = pack_rows(LAGS), pack_rows(totals.plan[0, 2])
    out = np.empty((len(state) * LANES, expiries))
    for tile in range(len(state)):
        _tile_log_totals(bend, totals, state[tile], curve, levels)
        dense.scatter(levels, out, tile * LANES)
    return out


@lanewise
def _fill_terms(terms: View, components: View, products: View, reach: View) -> None:
    """Fill in the polynomial's terms, and set `reach` above 1 for nodes outside the made-up ones' box."""
    reach[0:] = 0
    for i in span(components.shape[0]):
        size = abs(components[i, 0:])
        reach[0:] = (size <= 1).select(reach[0:], 2)
    terms[0, 0:] = 1
    for i in span(products.shape[0]):
        terms[i + 1, 0:] = terms[products[i, 0], 0:] * components[products[i, 1], 0:]


@kernel
def _evaluate(polynomial: Any, bend: Any, state: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Fill `out` (path, point), and return the paths that lie beyond the fit."""
    size, beyond, found = len(polynomial.products) + 1, np.empty(len(out), np.int64), 0
    curve, terms = pack_rows(LAGS), pack_rows(size + polynomial.totals.plan[0, 2])
    components, vols = pack_rows(dense.BLOCK), pack_rows(polynomial.logs.plan[0, 2] + LANES)
    reach = pack_rows(1)[0]
    for first in range(0, len(out), LANES):
        _tile_log_totals(bend, polynomial.totals, state[first // LANES], curve, terms[size:])
        dense.apply_layer(polynomial.components, 0, terms[size:], components, None)
        _fill_terms(terms, components, polynomial.products, reach)
        dense.apply_layer(polynomial.logs, 0, terms, vols, None)
        exponentiate(vols, out.shape[1])
        dense.scatter(vols, out, first)
        for lane in range(min(LANES, len(out) - first)):
            if reach[lane] > 1:
                beyond[found] = first + lane
                found += 1
    return beyond[:found]
