"""How the spot moves on from each node: under its calibrated model, or under the scenario model itself."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from simcal.calibration.repricing import model_vols
from simcal.kernels.jit import kernel
from simcal.kernels.simd import LANES, pack_rows
from simcal.lazy import lazy
from simcal.market.grid import Grid
from simcal.models.base import Family, Model
from simcal.models.heston import paths as heston
from simcal.models.heston.model import Heston
from simcal.pricing.smiles import Smiles
from simcal.scenarios.nodes import Nodes
from simcal.scenarios.timeline import step_times

Advance = Callable[[range, np.ndarray, np.ndarray, int, np.ndarray], None]
"""`Process.advance` without its first argument, the state."""
_SOON = 1 / 12
_TINY = 1e-8


class Dynamics(abc.ABC):
    """Times are years from the nodes' date."""

    def steps(self, fixings: np.ndarray, steps_per_year: int) -> np.ndarray:
        """Step times from 0 that hit `fixings`."""
        return step_times(fixings, steps_per_year)

    @abc.abstractmethod
    def start(self, nodes: np.ndarray, tiles: int, times: np.ndarray) -> Advance:
        """Put `tiles` tiles of paths at each of `nodes`, one node after the other."""

    def vol(self, expiry: float) -> np.ndarray:
        """A typical vol of each node to `expiry`."""
        raise NotImplementedError

    def shape(self, expiry: float) -> list[np.ndarray]:
        """With `vol` now and to `expiry`, what tells the nodes' models apart."""
        raise NotImplementedError

    def features(self, expiry: float) -> list[np.ndarray]:
        vol = self.vol(expiry)
        return [vol, np.log(vol), np.log(self.vol(min(_SOON, 0.5 * expiry)) / vol), *self.shape(expiry)]

    def named_params(self) -> dict[str, np.ndarray]:
        return {}


class Fixed(Dynamics):
    """One model from its own day 0, on steps of its own."""

    def __init__(self, model: Model, steps_per_year: int) -> None:
        self._model, self._steps_per_year = model, steps_per_year

    def steps(self, fixings: np.ndarray, steps_per_year: int) -> np.ndarray:
        return super().steps(fixings, self._steps_per_year)

    def start(self, nodes: np.ndarray, tiles: int, times: np.ndarray) -> Advance:
        process = _process(self._model, times.tobytes())
        return functools.partial(process.advance, process.start(len(nodes) * tiles))


@functools.lru_cache(4)
def _process(model: Model, times: bytes) -> Any:
    return model.process(np.frombuffer(times).copy())


class Restarted(Dynamics):
    """The scenario's own process, from each node's state."""

    def __init__(self, nodes: Nodes) -> None:
        self._nodes, self._process = nodes, nodes.process

    def steps(self, fixings: np.ndarray, steps_per_year: int) -> np.ndarray:
        return super().steps(fixings, self._nodes.scenario.steps_per_year)

    def start(self, nodes: np.ndarray, tiles: int, times: np.ndarray) -> Advance:
        rows = self._nodes.state[nodes // LANES, :, nodes % LANES]
        state = np.repeat(np.repeat(rows, tiles, axis=0)[..., None], LANES, axis=2)
        state[:, 0] = 0
        return functools.partial(
            self._process.branch(self._nodes.step, self._nodes.time + times).advance, state
        )

    @lazy
    def _smiles(self) -> Smiles:
        return Smiles(self._nodes.implied_vol, self._nodes.scenario.grid)

    def vol(self, expiry: float) -> np.ndarray:
        return np.sqrt(self._smiles.read(expiry, 0.0)[2] / expiry)

    def shape(self, expiry: float) -> list[np.ndarray]:
        return [self.vol(0.5 * expiry)]


class Calibrated(Dynamics):
    """A model of `family` per node, from `params` (node, parameter)."""

    def __init__(self, family: Family, params: np.ndarray) -> None:
        self.family, self.params = family, params

    def named_params(self) -> dict[str, np.ndarray]:
        return dict(zip(self.family.names, self.params.T, strict=True))

    def surfaces(self, grid: Grid, nodes: Any = slice(None)) -> np.ndarray:
        params, expiries = self.params[nodes], grid.arrays[0]
        atm = model_vols(self.family, params, expiries, np.zeros((len(params), len(expiries), 1)))
        return model_vols(self.family, params, expiries, grid.log_strikes(atm.repeat(grid.shape[1], axis=2)))

    def start(self, nodes: np.ndarray, tiles: int, times: np.ndarray) -> Advance:
        params = self.params[nodes]
        if self.family.model is Heston:
            state = pack_rows(len(nodes) * tiles * heston.ROWS).reshape(-1, heston.ROWS, LANES)
            state[:, 1] = np.repeat(params[:, 0], tiles)[:, None]
            return lambda steps, *rest: _advance_hestons(
                params, times[steps.start : steps.stop + 1], state, *rest
            )
        processes = [_process(self.family.build(row), times.tobytes()) for row in params]
        states = [process.start(tiles) for process in processes]

        def advance(
            steps: range, spot: np.ndarray, own: np.ndarray, skipped: int, record: np.ndarray
        ) -> None:
            for i, (process, state) in enumerate(zip(processes, states, strict=True)):
                part = slice(i * tiles, (i + 1) * tiles)
                process.advance(state, steps, spot[part], own[part], skipped, record[part])

        return advance

    def vol(self, expiry: float) -> np.ndarray:
        if self.family.model is Heston:
            v0, kappa, theta = self.params.T[:3]
            decay = np.maximum(kappa * expiry, _TINY)
            variance = theta - (v0 - theta) * np.expm1(-decay) / decay
        else:
            lengths = np.diff(np.minimum([0, *self.family.pieces[:-1], np.inf], expiry))
            variance = sum(length / expiry * xi for length, xi in zip(lengths, self.params.T, strict=False))
        return np.sqrt(np.maximum(variance, _TINY))

    def shape(self, expiry: float) -> list[np.ndarray]:
        if self.family.model is Heston:
            _, kappa, _, sigma, rho = self.params.T
            # The vol of the mean variance to expiry, relative to its level, sets the smile.
            damping = 1 / (1 + 0.5 * kappa * expiry)
            return [np.log1p(sigma * damping * np.sqrt(expiry) / self.vol(expiry)), damping, rho]
        return [self.vol(0.5 * expiry), *self.params.T[len(self.family.pieces) or 1 :]]


@kernel
def _advance_hestons(
    params: np.ndarray,
    times: np.ndarray,
    state: np.ndarray,
    spot_normals: np.ndarray,
    own_normals: np.ndarray,
    skipped: int,
    record: np.ndarray,
) -> None:
    tiles = len(state) // len(params)
    for node in range(len(params)):
        part, table = slice(node * tiles, (node + 1) * tiles), heston.step_table(params[node], times)
        heston.advance(state[part], table, spot_normals[part], own_normals[part], skipped, record[part])
