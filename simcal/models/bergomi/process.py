"""A Bergomi model on a list of steps: its paths, and each node's forward variance curve and surface."""

from __future__ import annotations

import dataclasses
import math
import warnings
from typing import Any

import numpy as np

from simcal.kernels import dense
from simcal.kernels.simd import LANES
from simcal.market.curves import Curve
from simcal.market.grid import MAX_EXPIRY, Grid
from simcal.models.bergomi import paths, reduced, scheme, volterra
from simcal.models.bergomi.nodes import NodePricer, bend_of
from simcal.models.bergomi.paths import BergomiDynamics, Factors
from simcal.models.bergomi.surrogate import DOMAIN
from simcal.models.process import Process

_SMALL_SAMPLE = {"paths": 2048, "steps": 64}
_SECONDS_A_SMILE = 0.02
_MOST_KEPT = 1024  # polynomials, at about 50 kB each
# Dates within this ratio of ages share their made-up nodes, which are spread widely enough for all of them.
# Before the given year the nodes lie on a thin sheet, which moves.
# `nodes` in examples/benchmarks/accuracy.py checks both.
_AGE_RATIO, _SPREAD_OUT = 1.4, 0.5
_Fitted = tuple[NodePricer, reduced.Polynomial | None]


class BergomiProcess(Process):
    smiles_follow_spot = True

    def __init__(self, model: Any, times: np.ndarray, parent: BergomiProcess | None = None) -> None:
        self.model, self.times = model, times
        if parent is None:
            lengths = np.diff(times)
            step = float(np.sort(lengths)[len(lengths) // 2]) if len(lengths) else 1 / 250
            factors = Factors.of((model.eta, model.rho, model.hurst, model.beta), step)
            covariance = np.zeros((len(factors.rates),) * 2)
        else:
            factors, covariance = parent.dynamics.factors, parent.dynamics.covariance(times[0])
        self.dynamics: BergomiDynamics = BergomiDynamics(model, factors, times, covariance)
        self._factors, self._step = factors, factors.step
        self._fitted: dict[tuple[float, float, Grid], _Fitted] = {} if parent is None else parent._fitted
        self._bends: dict[tuple[int, Grid], dense.Layers] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_fitted": {}, "_bends": {}}

    def start(self, tiles: int) -> np.ndarray:
        return np.zeros((tiles, 1 + len(self._factors.rates), LANES), np.float32)

    @property
    def leverage(self) -> float:
        return float(paths.constants(self._factors.shape, self._step)[4])

    def branch(self, step: int, times: np.ndarray) -> BergomiProcess:
        return BergomiProcess(self.model, times, self)

    def advance(self, state: np.ndarray, steps: range, *draws: Any) -> None:
        paths.advance(state, self.dynamics.steps[steps.start : steps.stop], self._factors, *draws)

    def variance(self, state: np.ndarray, step: int, normals: np.ndarray) -> np.ndarray:
        model = self.model
        time = self.times[step]
        matrix, bias = self._factors.bend(self.dynamics.covariance(time), np.zeros(1))
        # The variance of eta Y that the factors lack, since it comes from moves faster than a step.
        fine = max(model.eta**2 * volterra.variance(time, model.hurst, model.beta) + 2 * bias[0], 0)
        resolved = sum(weight * state[:, k] for k, weight in enumerate(matrix[:, 0])) + bias[0]
        return model.curve(time) * np.exp(resolved + np.sqrt(fine) * normals - 0.5 * fine)

    def spot_loading(self, state: np.ndarray, step: int) -> np.ndarray:
        length = float(self.dynamics.steps[step, 0])
        linear = scheme.projections(paths.constants(self._factors.shape, length))[0]
        return linear * np.sqrt(length * self.mean_variance(state, step, length))

    @property
    def spot_curvature(self) -> np.ndarray:
        linear, quadratic = scheme.projections(paths.constants(self._factors.shape, self._step))
        return quadratic / linear

    def mean_variance(self, state: np.ndarray, step: int, horizon: float) -> np.ndarray:
        steps = self.dynamics.steps
        if step < len(steps) and horizon == steps[step, 0]:  # what the next step itself uses
            level = steps[step, 1:] - math.log(horizon)
            return paths.variances(state, self._factors, np.array([0, horizon]), level)
        return super().mean_variance(state, step, horizon)

    def model_at(self, state: np.ndarray, step: int, path: int) -> Any:
        base, time = self.model.curve, self.times[step]
        ends = np.geomspace(self._step / 50, MAX_EXPIRY, 800)
        ends = np.union1d(ends, [end - time for end in base.times if end > time + 1e-9])
        middles = ends - 0.5 * np.diff(ends, prepend=0)
        matrix, bias = self._factors.bend(self.dynamics.covariance(time), middles)
        bend = (state[path // LANES, :, path % LANES, None] * matrix).sum(axis=0) + bias
        return dataclasses.replace(self.model, xi=Curve(ends, base(time + middles) * np.exp(bend)))

    def _pricer(self, time: float, grid: Grid) -> NodePricer:
        return NodePricer.of(self.model.curve, time, self._factors, self._bend(time, grid), grid)

    def _bend(self, time: float, grid: Grid) -> dense.Layers:
        return bend_of(self._factors, self.dynamics.covariance(time), grid)

    def _with_polynomial(self, step: int, grid: Grid) -> _Fitted:
        """Return a date's pricer and polynomial. Dates of like age with one curve ahead share them."""
        time, factors, curve = float(self.times[step]), self._factors, self.model.curve
        age = _AGE_RATIO ** round(math.log(time, _AGE_RATIO)) if time >= _SPREAD_OUT else time
        seen_from = min(time, (0.0, *curve.times)[-2])
        if (fitted := self._fitted.get((age, seen_from, grid))) is None:
            state, usual_bend = reduced.made_up_nodes(tuple(factors.shape.tolist()), factors.step, age, grid)
            pricer = NodePricer.of(curve, seen_from, factors, usual_bend, grid)
            fitted = pricer, reduced.fit(pricer, state) if pricer.on_z else None
            if len(self._fitted) < _MOST_KEPT:
                self._fitted[age, seen_from, grid] = fitted
        if (bend := self._bends.get((step, grid))) is None:
            bend = self._bend(time, grid)
            if len(self._bends) < _MOST_KEPT:
                self._bends[step, grid] = bend
        return fitted[0]._replace(bend=bend), fitted[1]

    def surfaces(self, state: np.ndarray, step: int, count: int, grid: Grid) -> np.ndarray:
        time = self.times[step]
        if time == 0 or self.model.eta == 0:  # all nodes are alike
            vols = self._pricer(time, grid).with_wings(state, 1)
            return self._completed(vols, state, step, grid).repeat(count, axis=0)
        pricer, polynomial = self._with_polynomial(step, grid)
        vols = (
            pricer.with_wings(state, count) if polynomial is None else polynomial.vols(pricer, state, count)
        )
        return self._completed(vols, state, step, grid)

    def _completed(self, vols: np.ndarray, state: np.ndarray, step: int, grid: Grid) -> np.ndarray:
        """Fill in by Monte Carlo the smiles that lie outside the surrogate's domain.

        If the model itself lies inside, these are rare nodes whose vol has exploded or whose curve spans many
        orders of magnitude, and a small sample serves.
        """
        if not np.isnan(vols.min()):
            return vols
        covered = ~np.isnan(self._pricer(0.0, grid).with_wings(self.start(1), 1)[0]).any(axis=1)
        if not covered.all():
            seconds = np.sum(~covered) * _SECONDS_A_SMILE * (2 if grid.axis == "z" else 1)
            warnings.warn(
                f"the surfaces of {self.model.name} need Monte Carlo: expect {seconds:.2g} s a node, or "
                f"{seconds * 1000 * 60 / 3600:.2g} CPU hours for 1,000 paths x 60 dates. The fast pricer "
                f"covers {DOMAIN}",
                RuntimeWarning,
                stacklevel=1,
            )
        for path in np.flatnonzero(np.isnan(vols).any(axis=(1, 2))):
            model = self.model_at(state, step, int(path))
            for row in np.flatnonzero(np.isnan(vols[path]).any(axis=1)):
                _fill_smile(vols[path, row], model, grid, int(row), _SMALL_SAMPLE if covered[row] else {})
        return vols

    def surrogate_surfaces(self, state: np.ndarray, step: int, count: int, grid: Grid) -> np.ndarray:
        return self._pricer(self.times[step], grid).with_wings(state, count)


def _fill_smile(smile: np.ndarray, model: Any, grid: Grid, row: int, effort: dict[str, int]) -> None:
    """Fill in one smile's missing vols by Monte Carlo.

    A vol stays NaN where vol x sqrt(expiry) is so large that its price cannot be told from the bound.
    """
    expiry, strikes, atm = grid.expiries[row], grid.arrays[1][row], grid.arrays[2]
    if atm >= 0:
        if np.isnan(smile[atm]):
            smile[atm] = model.monte_carlo(expiry, 1, **effort).vol
        strikes = strikes * smile[atm] * math.sqrt(expiry)
    if (missing := np.isnan(smile) & (abs(strikes) < 600)).any():
        smile[missing] = model.monte_carlo(expiry, np.exp(strikes[missing]), **effort).vol
