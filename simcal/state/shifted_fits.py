"""Models that are fitted to surfaces whose vols are all shifted, for the vega of trades that need a model."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from simcal.calibration.recalibration import Recalibration
from simcal.scenarios.timeline import SAME_TIME
from simcal.simulation.book import Book
from simcal.state.fits import Key, Models, shifted_vols, surfaces_on
from simcal.state.pilot import Need, Pilot, by_path, generator
from simcal.state.snapshot import Snapshot

_KINDS = 61  # of shift among the pilot's paths: a prime, as Sobol paths repeat themselves in powers of 2
_LOG_SIZES = 0.02, 0.25  # wide ones take many inner paths across a barrier, and narrow ones fix the slope
_OPPOSED = 0.2  # the chance that an underlying's shift goes against the common one


def _is_frozen(book: Book) -> bool:
    return getattr(book.calibrator, "keeps_start", False)


def _params_today(book: Book, key: Key, shifts: np.ndarray) -> np.ndarray:
    """Day 0's fit after each of some `shifts`, or its own where that fails."""
    (name, grid), start = key, book.calibration.starts[key]
    vols = surfaces_on(grid, book.observed_today().underlyings[name]).repeat(len(shifts), axis=0)
    driver = Recalibration(book.calibrator, grid) if _is_frozen(book) else copy.copy(start)
    params = driver.step(shifted_vols(vols, grid, shifts[:, None])).params
    return np.where(np.isfinite(params), params, start.day0.params)  # type: ignore[union-attr]


def _level(vols: np.ndarray) -> np.ndarray:
    """Each surface's harmonic mean, which leans towards its lowest vols."""
    known = vols > 0
    inverses = np.divide(1, vols, np.zeros(vols.shape), where=known).sum(axis=(1, 2))
    return np.divide(known.sum(axis=(1, 2)), inverses, np.ones(len(vols)), where=inverses > 0)


class ShiftedPilot:
    """Gives each node of a pilot a second model. A path's shift is a fixed share of its surface's level.

    A frozen model follows no node's vols, so its shifts are made on day 0, and kept.
    """

    def __init__(self, book: Book, needs: Collection[Need]) -> None:
        self._book, self._until = book, dict[Key, float]()
        for name, expiry in sorted(needs):
            self._until[name, book.calibration.grid_for(expiry)] = expiry
        self._dates: dict[Key, list[tuple[np.ndarray, np.ndarray]]] = {}
        """The shifts (path,) and the states (path, row) on each date so far."""
        for key in self._until:
            today = surfaces_on(key[1], book.observed_today().underlyings[key[0]])
            shifts = self._shares(key[0], _KINDS) * _level(today)
            state = book.calibration.starts[key].family.dynamics(_params_today(book, key, shifts))[1]
            self._dates[key] = [(shifts, by_path(state)[:_KINDS])]

    def _shares(self, name: str, paths: int) -> np.ndarray:
        common, own = generator(self._book.seed, "vega"), generator(self._book.seed, "vega", name)
        signs = common.permutation(np.arange(_KINDS) % 2 * 2 - 1)
        signs *= np.where(own.random(_KINDS) < _OPPOSED, -1, 1)
        return np.resize(np.expm1(signs * own.uniform(*_LOG_SIZES, _KINDS)), paths)

    def add(self, models: Models, time: float) -> None:
        """The pilot's next date."""
        for key, until in list(self._until.items()):
            name, dates, vols = key[0], self._dates[key], models.surfaces(key)
            if _is_frozen(self._book):
                kinds = np.arange(len(vols)) % _KINDS
                dates.append((dates[0][0][kinds], dates[0][1][kinds]))
            else:
                shifts = self._shares(name, len(vols)) * _level(vols)
                state = models.refitted({name: shifts[:, None]}).dynamics(key)[1]
                dates.append((shifts, by_path(state)[: len(vols)]))
            if time >= until - SAME_TIME:
                del self._until[key]

    def attached(self, pilot: Pilot) -> Pilot:
        """`pilot` with its `shifted` tracks. The last date stands for any that were not added."""
        shifted = {}
        for (name, expiry), track in pilot.tracks.items():
            dates = self._dates[name, self._book.calibration.grid_for(expiry)]
            shifts, states = zip(*(dates + dates[-1:] * len(track.states))[: len(track.states)], strict=True)
            shifted[name, expiry] = track._replace(states=list(states), vol_shifts=list(shifts))
        return dataclasses.replace(pilot, shifted=shifted)


class ShiftedNodes:
    """Shifts the markets of a run's nodes, with their models."""

    def __init__(self, book: Book) -> None:
        self._book, self._frozen = book, dict[tuple[Key, float], np.ndarray]()

    def __call__(
        self, models: Models, snapshots: Mapping[str, Snapshot], shift: float
    ) -> dict[str, Snapshot]:
        grid = self._book.grid
        refitted = models.refitted(dict.fromkeys(snapshots, shift + 0 * grid.times))
        moved = {name: refitted.shifted(each, name, grid) for name, each in snapshots.items()}
        for name, each in moved.items() if _is_frozen(self._book) else ():
            each.model = functools.cache(functools.partial(self._frozen_model, name, shift, len(each.paths)))
        return moved

    def _frozen_model(self, name: str, shift: float, paths: int, expiry: float) -> Any:
        key = name, self._book.calibration.grid_for(expiry)
        if (key, shift) not in self._frozen:
            self._frozen[key, shift] = _params_today(self._book, key, np.array([shift]))
        return self._book.calibration.starts[key].family.dynamics(self._frozen[key, shift].repeat(paths, 0))
