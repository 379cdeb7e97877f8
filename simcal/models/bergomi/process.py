"""A Bergomi model on a list of steps: its paths, and each node's forward variance curve and surface."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from simcal.kernels import dense
from simcal.kernels.algebra import exp
from simcal.kernels.jit import kernel
from simcal.kernels.simd import LANES, Pack, View, lanewise, pack_rows, span
from simcal.market.curves import Curve
from simcal.market.grid import MAX_EXPIRY, Grid
from simcal.models.base import Process
from simcal.models.bergomi import montecarlo, paths, volterra
from simcal.models.bergomi.paths import BergomiDynamics, Factors
from simcal.models.bergomi.surrogate import CELLS, BergomiSurrogate, moment_weights
from simcal.models.surrogate import evaluate
from simcal.nets.storage import shipped

_LAGS = 40  # at which a node's curve is computed; cubics in ln(lag + step / 4) fill in the rest


class BergomiProcess(Process):
    def __init__(self, model: Any, times: np.ndarray, parent: BergomiDynamics | None = None) -> None:
        self.model, self.times = model, times
        if parent is None:
            lengths = np.diff(times)
            factors = Factors.of(
                model, float(np.sort(lengths)[len(lengths) // 2]) if len(lengths) else 1 / 250
            )
            covariance = np.zeros((len(factors.rates),) * 2)
        else:
            factors, covariance = parent.factors, parent.covariance(times[0])
        self.dynamics: BergomiDynamics = BergomiDynamics(model, factors, times, covariance)
        self._factors, self._step = factors, factors.step
        self._pricers: dict[tuple[int, Grid], tuple[dense.Layers, np.ndarray]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_pricers": {}}

    def start(self, tiles: int) -> np.ndarray:
        return np.zeros((tiles, 1 + len(self._factors.rates), LANES), np.float32)

    @property
    def leverage(self) -> float:
        return float(paths.constants(self._factors.shape, self._step)[4])

    def branch(self, step: int, times: np.ndarray) -> BergomiProcess:
        return BergomiProcess(self.model, times, self.dynamics)

    def advance(self, state: np.ndarray, steps: range, *draws: Any) -> None:
        paths.advance(state, self.dynamics.steps[steps.start : steps.stop], self._factors, *draws)

    def variance(self, state: np.ndarray, step: int, normals: np.ndarray) -> np.ndarray:
        model, time, (matrix, bias) = self.model, self.times[step], self._bend(step, np.zeros(1))
        fine = max(model.eta**2 * volterra.variance(time, model.hurst, model.beta) + 2 * bias[0], 0)
        resolved = sum(weight * state[:, k] for k, weight in enumerate(matrix[:, 0])) + bias[0]
        return model.curve(time) * np.exp(resolved + np.sqrt(fine) * normals - 0.5 * fine)

    def mean_variance(self, state: np.ndarray, step: int, horizon: float) -> np.ndarray:
        steps = self.dynamics.steps
        if step < len(steps) and horizon == steps[step, 0]:  # what the next step itself uses
            level = steps[step, 1:] - math.log(horizon)
            return paths.variances(state, self._factors, np.array([0, horizon]), level)
        return super().mean_variance(state, step, horizon)

    def _bend(self, step: int, lags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The matrix and bias that turn a state into ln(its forward variance / day 0's) at `lags`."""
        covariance = self.dynamics.covariance(self.times[step])
        loadings = self._factors.weights[:, None] * np.exp(-self._factors.rates[:, None] * lags)
        variances = (np.einsum("kj,jl->kl", covariance, loadings) * loadings).sum(axis=0)
        return np.vstack([0 * lags, loadings]), -0.5 * variances

    def model_at(self, state: np.ndarray, step: int, path: int) -> Any:
        base, time = self.model.curve, self.times[step]
        ends = np.geomspace(self._step / 50, MAX_EXPIRY, 800)
        ends = np.union1d(ends, [end - time for end in base.times if end > time + 1e-9])
        middles = ends - 0.5 * np.diff(ends, prepend=0)
        matrix, bias = self._bend(step, middles)
        bend = (state[path // LANES, :, path % LANES, None] * matrix).sum(axis=0) + bias
        return dataclasses.replace(self.model, xi=Curve(ends, base(time + middles) * np.exp(bend)))

    def surfaces(self, state: np.ndarray, step: int, count: int, grid: Grid) -> np.ndarray:
        vols = self.surrogate_surfaces(state, step, count, grid)
        if np.isnan(vols.min()):
            for path in np.flatnonzero(np.isnan(vols).any(axis=(1, 2))):
                vols[path] = self.model_at(state, step, int(path)).surface(grid)
        return vols

    def surrogate_surfaces(self, state: np.ndarray, step: int, count: int, grid: Grid) -> np.ndarray:
        """As `surfaces`, with NaN outside the surrogate's domain."""
        expiries, strikes, atm = grid.arrays
        if (step, grid) not in self._pricers:
            lags, basis = _interpolation(grid.expiries, self._step)
            totals = montecarlo.cell_totals(self.model.curve, self.times[step], expiries, CELLS)
            matrix, bias = self._bend(step, lags)
            self._pricers[step, grid] = (
                dense.stacked([matrix], [bias], ["linear"]),
                moment_weights(totals, basis),
            )
        bend, moments = self._pricers[step, grid]
        model, out = self.model, np.empty((count, strikes.size), np.float32)
        given = np.array([np.nan, model.beta], np.float32)
        surrogate = BergomiSurrogate(shipped("bergomi").layers, expiries.astype(np.float32), moments, given)
        shape = np.array([model.eta, model.rho, model.hurst], np.float32)
        _node_vols(surrogate, bend, state, shape, strikes.astype(np.float32).ravel(), atm >= 0, out)
        return out.reshape(count, *grid.shape)


@functools.lru_cache(32)
def _interpolation(expiries: tuple[float, ...], step: float) -> tuple[np.ndarray, np.ndarray]:
    """The lags, and their Lagrange weights (expiry, cell, lag) at the middle of each cell."""
    shift, edges = step / 4, montecarlo.edges(CELLS)
    spacing = np.log1p(expiries[-1] / shift) / (_LAGS - 1)
    position = np.log1p(np.outer(expiries, 0.5 * (edges[1:] + edges[:-1])) / shift)[..., None] / spacing
    first, lag = np.clip(np.floor(position) - 1, 0, _LAGS - 4), np.arange(_LAGS)
    weights = 1.0 * ((lag >= first) & (lag < first + 4))
    for other in (first + i for i in range(4)):
        weights *= np.divide(position - other, lag - other, out=np.ones_like(weights), where=lag != other)
    return shift * np.expm1(lag * spacing), weights


@lanewise
def _exponentiate(rows: View, count: Pack) -> None:
    for i in span(count):
        rows[i, 0:] = exp(rows[i, 0:])


@kernel
def _node_vols(
    surrogate: BergomiSurrogate,
    bend: dense.Layers,
    state: np.ndarray,
    shape: np.ndarray,
    strikes: np.ndarray,
    on_z: bool,
    out: np.ndarray,
) -> None:
    work, params, vols = dense.workspace(surrogate.layers), pack_rows(_LAGS + 3), pack_rows(len(strikes))
    for row in range(3):
        params[_LAGS + row].fill(shape[row])
    for first in range(0, len(out), LANES):
        dense.apply_layer(bend, 0, state[first // LANES], params, None)
        _exponentiate(params, _LAGS)
        for i in range(len(strikes)):
            for lane in range(LANES):
                vols[i, lane] = strikes[i]
        evaluate(surrogate, params, on_z, vols, work, None)
        dense.scatter(vols, out, first)
