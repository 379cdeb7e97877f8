"""The calibration stage: it gives each date's market the models that are fitted to it.

A path's fit starts from its fit on the latest output date. Other dates leave no trace, since which of them
there are depends on the book.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from simcal.calibration.protocol import Calibrator, Fit, Recalibration
from simcal.calibration.repricing import model_vols
from simcal.errors import InputError
from simcal.market.grid import Grid
from simcal.models.dynamics import Dynamics
from simcal.pricing.regression.corrections import DescribedAs
from simcal.pricing.valuer import MarketState
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.snapshot import Snapshot
from simcal.state.source import constant

Key = tuple[str, Grid]
"""An underlying, and a grid on which its model is fitted."""


@dataclasses.dataclass(frozen=True, eq=False)
class Calibration:
    """What the fits of all blocks start from. A trade that outlasts `grid` is fitted on `long_grid`."""

    calibrator: Calibrator | None
    grid: Grid
    long_grid: Grid
    outputs: np.ndarray
    today: Mapping[str, Any]
    """The day-0 surfaces on `grid`, or None."""
    starts: Mapping[Key, Recalibration]
    until: Mapping[Key, float]
    """How long trades need each fit."""
    vanillas_read_model: bool = False
    described_by: Mapping[str, Dynamics] = dataclasses.field(default_factory=dict)
    """Without a calibrator: the model whose regression features stand in for an underlying's own."""

    @classmethod
    def alone(cls, calibrator: Any, grid: Grid, outputs: np.ndarray, today: Mapping[str, Any]) -> Calibration:
        """For a run without trades."""
        names = () if calibrator is None else today
        starts = {(name, grid): Recalibration(calibrator, grid, today[name]) for name in names}
        return cls(calibrator, grid, grid, outputs, today, starts, {})

    def grid_for(self, expiry: float) -> Grid:
        return self.grid if expiry <= self.grid.expiries[-1] + SAME_TIME else self.long_grid

    def is_output(self, time: float) -> bool:
        return bool((abs(self.outputs - time) <= SAME_TIME).any())

    def on_day_0(self, market: MarketState) -> Models:
        known = {key: start.day0 for key, start in self.starts.items() if start.day0}
        return Models(self, market, self.starts, known, self.today)


def surfaces_on(grid: Grid, snapshot: Snapshot) -> np.ndarray:
    return (
        snapshot.surfaces()
        if grid == snapshot.grid or not snapshot.nodes
        else snapshot.nodes.market_surface(grid)
    )


def shifted_vols(vols: np.ndarray, grid: Grid, shifts: np.ndarray) -> np.ndarray:
    """With `shifts` (expiry,) or (path, 1) added at fixed moneyness. A vol that they take to 0 is missing."""
    moved = vols.astype(float) + shifts[..., None]
    if grid.axis != "moneyness" and grid.shape[1] > 1:  # the grid's strikes move with the vols
        strikes = grid.log_strikes(vols.astype(float))
        slopes = np.nan_to_num(np.gradient(vols, axis=2) / np.gradient(strikes, axis=2))
        moved += slopes * (grid.log_strikes(moved) - strikes)
    return np.where(moved > 0, moved, np.nan)


class Fits:
    """The fits of one block of paths, date by date."""

    def __init__(self, calibration: Calibration) -> None:
        self._calibration, self._drivers = calibration, dict(calibration.starts)
        self._surfaces = calibration.today

    def step(
        self,
        market: MarketState,
        names: Collection[str] = (),
        given: Mapping[str, Fit] | None = None,
        valuing: bool = True,
    ) -> Models:
        """Fit `names` on the run's grid and, if `valuing`, all that live trades need but what is `given`."""
        calibration = self._calibration
        known = {(name, calibration.grid): fit for name, fit in (given or {}).items()}
        models = Models(calibration, market, self._drivers, known, self._surfaces, valuing)
        live = [
            key for key, until in calibration.until.items() if valuing and market.time <= until + SAME_TIME
        ]
        for key in dict.fromkeys([*live, *known, *((name, calibration.grid) for name in names)]):
            if key in self._drivers and key[0] in market.underlyings:
                failed = ~np.isfinite(models.fit(key).params).all(axis=1)
                market.counts["previous_fit"] += int(failed.sum()) * (key in live)
        if calibration.is_output(market.time):
            self._drivers, self._surfaces = self._drivers | models.drivers, models.completed
        return models


class Models:
    """One date's fits, each made on first use."""

    def __init__(
        self,
        calibration: Calibration,
        market: MarketState,
        drivers: Mapping[Key, Recalibration],
        given: Mapping[Key, Fit],
        surfaces: Mapping[str, Any],
        valuing: bool = True,
    ) -> None:
        self._calibration, self._before, self._given = calibration, drivers, given
        self._market, self._observed = market, market.underlyings
        self._vols: dict[Key, np.ndarray] = {}
        self._shifts: Mapping[str, Any] = {}
        self._fits: dict[Key, Fit] = {}
        self._dynamics: dict[Any, Any] = {}
        self.drivers: dict[Key, Recalibration] = {}
        """After this date's fits."""
        self.completed = {}
        """A host's surfaces, without gaps."""
        for name, snapshot in market.underlyings.items():
            if valuing and snapshot.nodes is None:
                self.completed[name] = self._complete(name, surfaces[name], market)

    def fit(self, key: Key) -> Fit:
        if key not in self._fits:
            driver, snapshot = copy.copy(self._before[key]), self._observed[key[0]]
            if key in self._given:
                fit = _checked(self._given[key], (len(snapshot.paths), len(driver.family.names)))
                last = driver.latest if driver.latest is not None else driver.day0 and driver.day0.params
                driver.latest = np.where(np.isfinite(fit.params).all(axis=1)[:, None], fit.params, last)  # type: ignore[arg-type]
            else:
                fit = driver.step(self._to_fit(*key))
            self._fits[key], self.drivers[key] = fit, driver
        return self._fits[key]

    @property
    def has_given_fits(self) -> bool:
        return bool(self._given)

    def surfaces(self, key: Key) -> np.ndarray:
        """As they were observed."""
        if key not in self._vols:
            self._vols[key] = surfaces_on(key[1], self._observed[key[0]])
        return self._vols[key]

    def _to_fit(self, name: str, grid: Grid) -> np.ndarray:
        if (shifts := self._shifts.get(name)) is None:
            return self.surfaces((name, grid))
        if shifts.ndim == 1:
            shifts = np.interp(grid.times, self._calibration.grid.times, shifts)
        return shifted_vols(self.surfaces((name, grid)), grid, shifts)

    def refitted(self, shifts: Mapping[str, np.ndarray]) -> Models:
        """Fitted again from these fits, with some underlyings' vols shifted.

        A shift is given for each of the run's grid's expiries, or else as (path, 1).
        """
        again = self.following(self._market)
        again.completed, again._vols, again._shifts = self.completed, self._vols, shifts
        return again

    def following(self, market: MarketState) -> Models:
        """The fits of another complete `market` of these paths, which start from these."""
        return Models(self._calibration, market, {**self._before, **self.drivers}, {}, {}, False)

    def shifted(self, snapshot: Snapshot, name: str, grid: Grid) -> Snapshot:
        """The `snapshot` of the models that these were refitted from, with its shift and these fits."""
        own = self._snapshot(name, grid, False)
        # A frozen model follows no vols, so its own are shifted.
        if own.model_surfaces and not getattr(self._calibration.calibrator, "keeps_start", False):
            return own
        moved = snapshot.bumped(vol=self._shifts[name])
        moved.model, moved.named_params = own.model, own.named_params
        return moved

    def _model(self, key: Key) -> tuple[Any, Any]:
        """The family, and each node's parameters: its own or, where that fit failed, its path's last good."""
        self.fit(key)
        return self.drivers[key].family, self.drivers[key].latest

    def dynamics(self, key: Key) -> Any:
        """The `Dynamics` of the fitted model, or else of the scenario model, and its state at these nodes."""
        if key not in self._dynamics and self._calibration.calibrator is not None:
            family, params = self._model(key)
            self._dynamics[key] = family.dynamics(params)
        elif key not in self._dynamics:
            dynamics, state = self._observed[key[0]].nodes.dynamics()  # type: ignore[union-attr]
            other = self._calibration.described_by.get(key[0])
            self._dynamics[key] = DescribedAs(dynamics, other) if other else dynamics, state
        return self._dynamics[key]

    def _dynamics_for(self, name: str, expiry: float) -> Any:
        fitted = self._calibration.calibrator is not None
        return self.dynamics((name, self._calibration.grid_for(expiry * fitted)))

    def _named_params(self, key: Key) -> dict[str, np.ndarray]:
        family, params = self._model(key)
        return dict(zip(family.names, params.T, strict=True))

    def _model_surfaces(self, key: Key, grid: Grid, nodes: Any = slice(None)) -> np.ndarray:
        family, params = self._model(key)
        if (
            self._observed[key[0]].time == 0
        ):  # the reference pricer, for the gap between the model and the market
            return family.build(params[0]).surface(grid)[None].repeat(len(params), axis=0)[nodes]
        params, expiries = params[nodes], grid.arrays[0]
        atm = model_vols(family, params, expiries, np.zeros((len(params), len(expiries), 1)))
        return model_vols(family, params, expiries, grid.log_strikes(atm.repeat(grid.shape[1], axis=2)))

    def _complete(self, name: str, earlier: np.ndarray, market: MarketState) -> np.ndarray:
        """Take missing vols from the node's model, or else its path's last surface, moved to its level."""
        snapshot = self._observed[name]
        vols = snapshot.surfaces()
        if not len(nodes := np.flatnonzero(np.isnan(vols).any(axis=(1, 2)))):
            return vols
        vols, known = vols.copy(), ~np.isnan(vols[nodes])
        if (key := (name, snapshot.grid)) in self._before:
            stand_in = self._model_surfaces(key, snapshot.grid, nodes)
        else:
            stand_in = np.broadcast_to(earlier, vols.shape)[nodes]
            moves = np.where(known, np.log(vols[nodes] / stand_in), 0).reshape(len(nodes), -1)
            stand_in = stand_in * np.exp(moves.sum(axis=1) / known.sum(axis=(1, 2)).clip(1))[:, None, None]
        vols[nodes] = np.where(known, vols[nodes], stand_in)
        if np.isnan(vols).any():
            raise InputError(
                f"the surface of {name} at time {market.time:g} lacks vols that nothing can fill in"
            )
        market.counts["filled_surface"] += len(nodes)
        return vols

    def market(self, grid: Grid | None = None, from_model: bool = False) -> MarketState:
        """This date with its models. Pricers, and vanillas if `from_model`, read the fits on `grid`."""
        grid = grid or self._calibration.grid
        underlyings = {name: self._snapshot(name, grid, from_model) for name in self._observed}
        return dataclasses.replace(self._market, underlyings=underlyings)

    def _snapshot(self, name: str, grid: Grid, from_model: bool) -> Snapshot:
        changes: dict[str, Any] = {"model": functools.partial(self._dynamics_for, name)}
        if name in self.completed:
            changes["surfaces"] = constant(self.completed[name])
        if (key := (name, grid)) in self._before:
            changes["named_params"] = functools.partial(self._named_params, key)
            if from_model or self._calibration.vanillas_read_model:
                changes["model_surfaces"] = functools.partial(self._model_surfaces, key)
        return dataclasses.replace(self._observed[name], **changes)


def _checked(fit: Any, shape: tuple[int, int]) -> Fit:
    if not isinstance(fit, Fit) or np.shape(fit.params) != shape:
        raise InputError(
            f"each fit must be a Fit with params shaped {shape}: a row for each of the block's paths"
        )
    return fit._replace(params=np.asarray(fit.params, float))


class OutputRecalibration(Recalibration):
    """Fits every valuation date in turn as a run does. `outputs` says which of them are output dates."""

    def __init__(self, start: Recalibration, outputs: Iterable[bool]) -> None:
        self.__dict__.update(start.__dict__)
        self._outputs = tuple(outputs)

    def step(self, vols: np.ndarray) -> Fit:
        latest, fit = self.latest, super().step(vols)
        if self._outputs and not self._outputs[0]:
            self.latest = latest
        self._outputs = self._outputs[1:]
        return fit
