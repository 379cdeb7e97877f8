"""Models that are fitted to surfaces whose vols are all shifted, for the vega of trades that need a model."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

import numpy as np

from simcal.scenarios.timeline import SAME_TIME
from simcal.state.fits import Calibration, Key, Models
from simcal.state.pilot import Need, Pilot, by_path, generator

# examples/benchmarks/portfolio_greeks.py checks the vegas that these shifts give.
_KINDS = 61  # of shift among the pilot's paths: a prime, as Sobol paths repeat themselves in powers of 2
_LOG_SIZES = 0.02, 0.25  # wide ones take many inner paths across a barrier, and narrow ones fix the slope
_OPPOSED = 0.2  # the chance that an underlying's shift goes against the common one


def _level(vols: np.ndarray) -> np.ndarray:
    """Return each surface's harmonic mean, which leans towards its lowest vols."""
    known = vols > 0
    inverses = np.divide(1, vols, np.zeros(vols.shape), where=known).sum(axis=(1, 2))
    return np.divide(known.sum(axis=(1, 2)), inverses, np.ones(len(vols)), where=inverses > 0)


class ShiftedPilot:
    """This gives each node of a pilot a second model. A path's shift is a fixed share of its surface's level.

    A frozen model follows no node's vols, so its shifts are made on day 0, and kept.
    """

    def __init__(self, calibration: Calibration, needs: Collection[Need], seed: int) -> None:
        self._calibration, self._seed, self._until = calibration, seed, dict[Key, float]()
        for name, expiry in sorted(needs):
            self._until[calibration.model_key(name, expiry)] = expiry
        self._dates: dict[Key, list[tuple[np.ndarray, np.ndarray]]] = {}
        """The shifts (path,) and the states (path, row) on each date so far."""
        for key in self._until:
            today = np.asarray(calibration.today[key])[None]
            shifts = self._shares(key[0], _KINDS) * _level(today)
            state = calibration.dynamics(key, calibration.shifted_params_today(key, shifts[:, None]), 0.0)[1]
            self._dates[key] = [(shifts, by_path(state)[:_KINDS])]

    def _shares(self, name: str, paths: int) -> np.ndarray:
        common, own = generator(self._seed, "vega"), generator(self._seed, "vega", name)
        signs = common.permutation(np.arange(_KINDS) % 2 * 2 - 1)
        signs *= np.where(own.random(_KINDS) < _OPPOSED, -1, 1)
        return np.resize(np.expm1(signs * own.uniform(*_LOG_SIZES, _KINDS)), paths)

    def add(self, models: Models, time: float, keys: Collection[Key] | None = None) -> None:
        """Take in the pilot's next date, for some fits or for all."""
        for key, until in [each for each in self._until.items() if keys is None or each[0] in keys]:
            name, dates, vols = key[0], self._dates[key], models.surfaces(key)
            if self._calibration.is_frozen:
                kinds = np.arange(len(vols)) % _KINDS
                dates.append((dates[0][0][kinds], dates[0][1][kinds]))
            else:
                shifts = self._shares(name, len(vols)) * _level(vols)
                state = models.refitted({name: shifts[:, None]}).dynamics(key)[1]
                dates.append((shifts, by_path(state)[: len(vols)]))
            if time >= until - SAME_TIME:
                del self._until[key]

    def attached(self, pilot: Pilot) -> Pilot:
        """Return `pilot` with its `shifted` tracks. The last date stands for any that were not added."""
        shifted = {}
        for (name, expiry), track in pilot.tracks.items():
            dates = self._dates[self._calibration.model_key(name, expiry)]
            shifts, states = zip(*(dates + dates[-1:] * len(track.states))[: len(track.states)], strict=True)
            shifted[name, expiry] = track._replace(states=list(states), vol_shifts=list(shifts))
        return dataclasses.replace(pilot, shifted=shifted)
