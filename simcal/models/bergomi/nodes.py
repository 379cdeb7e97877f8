"""The surfaces of one date's nodes, each from the surrogate on its own forward variance curve."""

import math
from typing import Any, NamedTuple

import numpy as np

from simcal.kernels import dense, vmath
from simcal.kernels.jit import kernel
from simcal.kernels.simd import LANES, Cell, Pack, View, aligned_copy, lanewise, pack_rows, span
from simcal.market.curves import Curve
from simcal.market.grid import Grid
from simcal.models.bergomi import montecarlo
from simcal.models.bergomi.paths import Factors
from simcal.models.bergomi.surrogate import CELLS, HATS, BergomiSurrogate
from simcal.models.surrogate import evaluate
from simcal.nets.storage import shipped

LAGS = 40  # at which a node's curve is computed; cubics in ln(lag + step / 4) fill in the rest
_LOWEST = -35.0  # of ln(a node's forward variance / day 0's)
_WING_Z = (0.0, -25.0, -99.0, 15.0, 59.0)  # the ATM point, then an inner and an outer one on each side


class NodePricer(NamedTuple):
    surrogate: BergomiSurrogate
    bend: dense.Layers
    """From a state to ln(its forward variance / day 0's) at the lags."""
    shape: np.ndarray
    """eta, rho and hurst."""
    strikes: np.ndarray
    on_z: bool

    @staticmethod
    def of(curve: Curve, time: float, factors: Factors, bend: dense.Layers, grid: Grid) -> "NodePricer":
        """Price nodes that see day 0's `curve` from a `time` on."""
        (expiries, strikes, atm), (eta, rho, hurst, beta) = grid.arrays, factors.shape
        (shift, spacing), edges = _lag_scale(factors, grid), montecarlo.edges(CELLS)
        places = np.log1p(np.outer(expiries, 0.5 * (edges[1:] + edges[:-1])) / shift) / spacing
        moments = _moments(montecarlo.cell_totals(curve, time, expiries, CELLS), *HATS, places)
        given = np.array([np.nan, beta], np.float32)
        return NodePricer(
            BergomiSurrogate(shipped("bergomi").layers, expiries.astype(np.float32), moments, given),
            bend,
            np.array([eta, rho, hurst], np.float32),
            strikes[0].astype(np.float32),
            atm >= 0,
        )

    def vols(self, state: np.ndarray, count: int) -> np.ndarray:
        """Price float32 vols (path, expiry, strike), with NaN outside the surrogate's domain."""
        out = np.empty((count, len(self.surrogate.expiries), len(self.strikes)), np.float32)
        _node_vols(self, state, out.reshape(count, -1))
        return out

    def with_wings(self, state: np.ndarray, count: int) -> np.ndarray:
        """Price as `vols` does, and continue each smile beyond the surrogate's range of z.

        Fixed strikes are thousands of deviations away from a node whose vol has collapsed. With w the total
        variance at log strike k, f = |k| / sqrt(w) - sqrt(w) / 2 counts the normal deviations by which the
        strike is out of reach. It never falls with |k| (Fukasawa, "The normalizing transformation of the
        implied volatility smile", 2012), and under a lognormal vol it grows as ln |k|. So it does here.
        """
        vols = self.vols(state, count)
        if np.isnan(vols.min()):
            rows = np.flatnonzero(np.isnan(vols).any(axis=(1, 2)))
            edge = self._replace(strikes=np.array(_WING_Z, np.float32), on_z=True)
            edges = edge.vols(lanes(state, rows), len(rows))
            _continue_wings(vols, rows, edges, self.surrogate.expiries, self.strikes, self.on_z)
        return vols


def _lag_scale(factors: Factors, grid: Grid) -> tuple[float, float]:
    """Return the shift and the spacing that put lag i at shift x (exp(i x spacing) - 1)."""
    shift = factors.step / 4
    return shift, math.log1p(grid.expiries[-1] / shift) / (LAGS - 1)


def bend_of(factors: Factors, covariance: np.ndarray, grid: Grid) -> dense.Layers:
    """Return `NodePricer.bend`."""
    shift, spacing = _lag_scale(factors, grid)
    matrix, bias = factors.bend(covariance, shift * np.expm1(np.arange(LAGS) * spacing))
    return dense.stacked([matrix], [bias], ["linear"])


def lanes(state: np.ndarray, paths: np.ndarray) -> np.ndarray:
    """Gather some of the paths into a state of their own."""
    paths = np.resize(paths, (-(-len(paths) // LANES), LANES))
    return aligned_copy(state[paths // LANES, :, paths % LANES].swapaxes(1, 2))


@kernel
def _moments(totals: np.ndarray, hats: np.ndarray, root_hats: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Compute `surrogate.moment_weights` for a curve that is cubic between the lags.

    The cells' middles lie at `places` among the lags.
    """
    moments = np.zeros((len(places), LAGS, len(hats) + len(root_hats)), np.float32)
    for expiry, cell in np.ndindex(places.shape):
        first = min(max(int(places[expiry, cell]) - 1, 0), LAGS - 4)
        for i in range(4):
            weight, row = 1.0, moments[expiry, first + i]
            for j in range(4):
                if j != i:
                    weight *= (places[expiry, cell] - first - j) / (i - j)
            for j in range(len(hats)):
                row[j] += weight * hats[j, cell] * totals[0, expiry, cell]
            for j in range(len(root_hats)):
                row[len(hats) + j] += weight * root_hats[j, cell] * totals[1, expiry, cell]
    return moments


@lanewise
def exponentiate(rows: View, count: Pack) -> None:
    for i in span(count):
        rows[i, 0:] = vmath.exp(rows[i, 0:])


@lanewise
def _lift(logs: View, scale: View) -> None:
    """Raise curves that would underflow, and keep the factor on their vols. It changes no smile in z."""
    top = Cell(logs[0, 0:])
    for i in range(1, LAGS):
        top.value = top.value.at_least(logs[i, 0:])
    lift = (_LOWEST - top.value).at_least(0)
    for i in range(LAGS):
        logs[i, 0:] += lift
    scale[0:] = vmath.exp(0.5 * lift)


@lanewise
def _rescale(rows: View, scale: View, down: Pack) -> None:
    factor = down.select(1 / scale[0:], scale[0:])
    for i in span(rows.shape[0]):
        rows[i, 0:] *= factor


@kernel
def _node_vols(pricer: Any, state: np.ndarray, out: np.ndarray) -> None:
    work, params = dense.workspace(pricer.surrogate.layers), pack_rows(LAGS + 3)
    vols, scale = pack_rows(out.shape[1]), pack_rows(1)[0]
    for row in range(3):
        params[LAGS + row].fill(pricer.shape[row])
    for first in range(0, len(out), LANES):
        dense.apply_layer(pricer.bend, 0, state[first // LANES], params, None)
        _lift(params, scale)
        exponentiate(params, LAGS)
        for i in range(len(vols)):
            vols[i].fill(pricer.strikes[i % len(pricer.strikes)])
        if not pricer.on_z:
            _rescale(vols, scale, False)
        evaluate(pricer.surrogate, params, pricer.on_z, vols, work, None)
        _rescale(vols, scale, True)
        dense.scatter(vols, out, first)


@kernel
def _continue_wings(
    vols: np.ndarray,
    rows: np.ndarray,
    edges: np.ndarray,
    expiries: np.ndarray,
    strikes: np.ndarray,
    on_z: bool,
) -> None:
    for i, expiry in np.ndindex(edges.shape[:2]):
        root, smile, edge = math.sqrt(float(expiries[expiry])), vols[rows[i], expiry], edges[i, expiry]
        atm = edge[0] * root
        for j in range(len(strikes)):
            z = strikes[j] if on_z else strikes[j] / atm
            inner = 1 if z < 0 else 3
            if math.isnan(smile[j]) and z / _WING_Z[inner + 1] > 1:
                near, far = edge[inner] * root, edge[inner + 1] * root
                low = abs(_WING_Z[inner]) * atm / near - 0.5 * near
                high = abs(_WING_Z[inner + 1]) * atm / far - 0.5 * far
                slope = max(high - low, 0.0) / math.log(_WING_Z[inner + 1] / _WING_Z[inner])
                f, size = high + slope * math.log(z / _WING_Z[inner + 1]), 2 * abs(z) * atm
                smile[j] = size / (f + math.sqrt(f * f + size)) / root
