"""The calibration stage: it gives each date's market the models that are fitted to it.

A path's fit starts from its fit on the latest output date. Other dates leave no trace, since which of them
there are depends on the book.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np

from simcal.calibration.direct import DirectNet
from simcal.calibration.protocol import Calibrator, Fit, Recalibration
from simcal.calibration.repricing import model_vols
from simcal.calibration.settings import BuiltInCalibrator
from simcal.errors import InputError
from simcal.market.grid import Grid
from simcal.models.base import Model
from simcal.models.dynamics import Dynamics
from simcal.models.family import Family
from simcal.scenarios.rate_variance import RateVariance
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.market import MarketState
from simcal.state.scatter import scattered
from simcal.state.short_fits import CLOCK_GRID, OnClock, ShortFit, short_grid
from simcal.state.smiles import Smiles
from simcal.state.snapshot import Snapshot

Key = tuple[str, Grid] | tuple[str, Grid, bool]
"""An underlying, and a grid on which its model is fitted. A third entry asks for a fit net of rates."""


@dataclasses.dataclass(frozen=True, eq=False)
class Calibration:
    """What the fits of all blocks start from. A trade that outlasts `grid` is fitted on `long_grid`."""

    calibrator: Calibrator | None
    grid: Grid
    long_grid: Grid
    outputs: np.ndarray
    today: Mapping[Key, np.ndarray | None]
    """The day-0 surfaces, where they are known."""
    starts: Mapping[Key, Recalibration]
    until: Mapping[Key, float]
    """How long trades need each fit."""
    fills_gaps: bool = False
    """Whether trades read the surfaces, so that a host's missing vols must be filled in."""
    vanillas_read_model: bool = False
    described_by: Mapping[str, Dynamics] = dataclasses.field(default_factory=dict)
    """Without a calibrator: the model whose regression features stand in for an underlying's own."""
    scatter_seed: int | None = None
    """If given, each surface after day 0 is `scattered` before it is fitted."""
    rate_variances: Mapping[str, RateVariance] = dataclasses.field(default_factory=dict)
    """What stochastic rates add to the vols of the underlyings that they move."""
    short_names: Collection[str] = ()
    """The underlyings on which a short trade has a grid of its own."""
    short_calibrator: BuiltInCalibrator | None = None
    short_fits: Mapping[Key, ShortFit] = dataclasses.field(default_factory=dict)
    own_grids: Mapping[str, Grid] = dataclasses.field(default_factory=dict)
    """By underlying: the grid that a host has chosen for the trades that it reaches."""
    _frozen_params: dict[tuple[Key, bytes], np.ndarray] = dataclasses.field(default_factory=dict, init=False)

    @property
    def is_frozen(self) -> bool:
        """Whether the calibrator keeps day 0's fit at every node."""
        return getattr(self.calibrator, "keeps_start", False)

    def grid_for(self, expiry: float) -> Grid:
        return self.grid if expiry <= self.grid.expiries[-1] + SAME_TIME else self.long_grid

    def is_short(self, grid: Grid) -> bool:
        return bool(self.short_names) and grid not in (self.grid, self.long_grid, *self.own_grids.values())

    def model_key(self, name: str, expiry: float) -> Key:
        """Return the fit that inner paths follow. They step the rates too, so it is net of rates."""
        grid = (short_grid(expiry) if name in self.short_names else None) or self.grid_for(expiry)
        if (own := self.own_grids.get(name)) and expiry <= own.expiries[-1] + SAME_TIME:
            grid = own
        return (name, grid, True) if name in self.rate_variances else (name, grid)

    def market_grid(self, key: Key, time: float) -> Grid:
        """Return the grid on which a date's surfaces are read for a fit."""
        return self.short_fits[key].market_grid(time) if key in self.short_fits else key[1]

    def target(self, key: Key, vols: np.ndarray, time: float) -> np.ndarray:
        """Return what a key's model is fitted to, from the market's `vols` (path, expiry, strike)."""
        vols = (
            self.rate_variances[key[0]].removed(vols, self.market_grid(key, time), time) if key[2:] else vols
        )
        return self.short_fits[key].restated(vols, time) if key in self.short_fits else vols

    def dynamics(self, key: Key, params: np.ndarray, time: float) -> tuple[Dynamics, np.ndarray]:
        """Return the inner steps of the models that were fitted on a date, and their states."""
        family = self.starts[key].family
        if not (short := self.short_fits.get(key)):
            return family.dynamics(params)
        dynamics, state = family.dynamics(short.in_years(params, time))
        return OnClock(dynamics, short.clock, key[1].expiries[-1]), state

    def fitted_today(
        self, keys: Collection[Key], read: Callable[[Iterable[tuple[str, Grid]]], list[np.ndarray | None]]
    ) -> Calibration:
        """Fit day 0 for some `keys`, and keep the other fits. `read` gives underlyings' surfaces on grids."""
        short = [key for key in keys if self.is_short(key[1])]
        names = list(dict.fromkeys(key[0] for key in short))
        atm = dict(zip(names, read((name, CLOCK_GRID) for name in names) if names else (), strict=True))
        fits = {key: ShortFit.of(key[1], np.asarray(atm[key[0]]), self.short_calibrator) for key in short}
        new, starts = dataclasses.replace(self, short_fits={**self.short_fits, **fits}), dict(self.starts)
        today = dict(zip(keys, read((key[0], new.market_grid(key, 0.0)) for key in keys), strict=True))
        for key, vols in today.items() if self.calibrator is not None else ():
            target = None if vols is None else new.target(key, vols[None], 0.0)[0]
            if key in fits:
                starts[key] = Recalibration(fits[key].calibrator, fits[key].model_grid, target)
            else:
                starts[key] = Recalibration(self.calibrator, key[1], target)
        return dataclasses.replace(new, today={**self.today, **today}, starts=starts)

    def is_output(self, time: float) -> bool:
        return bool((abs(self.outputs - time) <= SAME_TIME).any())

    def on_day_0(self, market: MarketState) -> Models:
        known = {key: start.day0 for key, start in self.starts.items() if start.day0}
        return Models(self, market, self.starts, known, self.surfaces_today)

    @property
    def surfaces_today(self) -> dict[str, np.ndarray | None]:
        return {key[0]: vols for key, vols in self.today.items() if key[1] == self.grid}

    def params_today(self, key: Key) -> np.ndarray:
        """Return day 0's fitted parameters, as one row."""
        fit = self.starts[key].day0
        assert fit
        return fit.params

    def model_today(self, key: Key) -> Model:
        return self.starts[key].family.build(self.params_today(key)[0])

    def shifted_params_today(self, key: Key, shifts: np.ndarray) -> np.ndarray:
        """Fit day 0 after each row of `shifts` (row, expiry or 1). A row that fails keeps day 0's own fit."""
        grid, vols = self.market_grid(key, 0.0), np.asarray(self.today[key])[None].repeat(len(shifts), axis=0)
        driver = Recalibration(self.calibrator, grid) if self.is_frozen else copy.copy(self.starts[key])
        params = driver.step(self.target(key, shifted_vols(vols, grid, shifts), 0.0)).params
        return np.where(np.isfinite(params), params, self.params_today(key))

    def frozen_model(
        self, name: str, shifts: np.ndarray, paths: int, expiry: float
    ) -> tuple[Dynamics, np.ndarray]:
        """Return a frozen model as it would be if day 0's vols had been shifted, by the grid's expiries."""
        key = self.model_key(name, expiry)
        if (key, shifts.tobytes()) not in self._frozen_params:
            by_expiry = np.interp(key[1].times, self.grid.times, shifts)[None]
            self._frozen_params[key, shifts.tobytes()] = self.shifted_params_today(key, by_expiry)
        return self.starts[key].family.dynamics(self._frozen_params[key, shifts.tobytes()].repeat(paths, 0))


def constant(value: np.ndarray) -> Callable[[], np.ndarray]:
    return lambda: value


def surfaces_on(grid: Grid, snapshot: Snapshot) -> np.ndarray:
    return (
        snapshot.surfaces()
        if grid == snapshot.grid or not snapshot.nodes
        else snapshot.nodes.market_surface(grid)
    )


def shifted_vols(vols: np.ndarray, grid: Grid, shifts: np.ndarray) -> np.ndarray:
    """Add `shifts` (expiry,) or (path, 1) at fixed moneyness. A vol that they take to 0 is missing."""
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
        self._surfaces: Mapping[str, np.ndarray | None] = calibration.surfaces_today
        self._output_drivers: Mapping[Key, Recalibration] = {}

    def step(self, market: MarketState, given: Mapping[str, Fit] | None = None) -> Models:
        """Return a date's fits, but for those that are `given`.

        An output date makes the fits that live trades need, since later ones start from them. Any other fit
        is made when it is first read.
        """
        calibration = self._calibration
        # Only now are all the fits of the latest output date known.
        self._drivers, self._output_drivers = {**self._drivers, **self._output_drivers}, {}
        known: dict[Key, Fit] = {(name, calibration.grid): fit for name, fit in (given or {}).items()}
        live = [key for key, until in calibration.until.items() if market.time <= until + SAME_TIME]
        models = Models(calibration, market, self._drivers, known, self._surfaces, set(live))
        is_output = calibration.is_output(market.time)
        for key in [*live * is_output, *known]:
            if key in self._drivers and key[0] in market.underlyings:
                models.fit(key)
        if is_output:
            self._output_drivers, self._surfaces = models.drivers, models.completed
        return models


class Models:
    """One date's fits, each made on first use."""

    def __init__(
        self,
        calibration: Calibration,
        market: MarketState,
        drivers: Mapping[Key, Recalibration],
        given: Mapping[Key, Fit],
        surfaces: Mapping[str, np.ndarray | None],
        counted: Collection[Key] = (),
    ) -> None:
        """Gaps in a host's surfaces are filled for the underlyings that have earlier `surfaces`.

        The market counts the failures among the `counted` fits.
        """
        self._counted = counted
        self._calibration, self._before, self._given = calibration, drivers, given
        self.observed, self._observed = market, market.underlyings
        self._vols: dict[Key, np.ndarray] = {}
        self._shifts: Mapping[str, np.ndarray] = {}
        self._fits: dict[Key, Fit] = {}
        self._dynamics: dict[Key, tuple[Dynamics, np.ndarray]] = {}
        self.drivers: dict[Key, Recalibration] = {}
        """After this date's fits."""
        self.completed: dict[str, np.ndarray] = {}
        """A host's surfaces, without gaps."""
        for name, snapshot in market.underlyings.items():
            if (
                calibration.fills_gaps
                and snapshot.nodes is None
                and (earlier := surfaces.get(name)) is not None
            ):
                self.completed[name] = self._complete(name, earlier, market)

    def fit(self, key: Key) -> Fit:
        if key not in self._fits:
            driver, snapshot = copy.copy(self._before[key]), self._observed[key[0]]
            if key in self._given:
                fit = _checked(self._given[key], (len(snapshot.paths), len(driver.family.names)))
                last = driver.latest if driver.latest is not None else driver.day0 and driver.day0.params
                driver.latest = np.where(np.isfinite(fit.params).all(axis=1)[:, None], fit.params, last)  # type: ignore[arg-type]
            else:
                fit = driver.step(self._to_fit(key, driver.grid))
            self._fits[key], self.drivers[key] = fit, driver
            if key in self._counted and not np.isfinite(fit.params).all():
                self.observed.counts["previous_fit"] += int((~np.isfinite(fit.params).all(axis=1)).sum())
        return self._fits[key]

    @property
    def repeats(self) -> bool:
        """Whether fitting these surfaces again would give exactly these fits."""
        return isinstance(self._calibration.calibrator, DirectNet) and not self._given

    def surfaces(self, key: Key) -> np.ndarray:
        """Return the surfaces as they were observed."""
        return self.surfaces_on(key[0], self._calibration.market_grid(key, self._observed[key[0]].time))

    def surfaces_on(self, name: str, grid: Grid) -> np.ndarray:
        """Return them on a grid. A host's are read on another than its own as its vanillas read them."""
        if (name, grid) not in self._vols:
            snapshot = self._observed[name]
            if snapshot.nodes is None and grid != snapshot.grid:
                vols = self.completed[name] if name in self.completed else snapshot.surfaces()
                self._vols[name, grid] = Smiles([vols], snapshot.grid).vols_on(grid)
            else:
                self._vols[name, grid] = surfaces_on(grid, snapshot)
        return self._vols[name, grid]

    def _to_fit(self, key: Key, model_grid: Grid) -> np.ndarray:
        name, calibration = key[0], self._calibration
        vols, seed, time = self.surfaces(key), calibration.scatter_seed, self._observed[name].time
        if (shifts := self._shifts.get(name)) is not None:
            grid = calibration.market_grid(key, time)
            shifts = np.interp(grid.times, calibration.grid.times, shifts) if shifts.ndim == 1 else shifts
            vols = shifted_vols(vols, grid, shifts)
        vols = calibration.target(key, vols, time)
        return vols if seed is None else scattered(vols, model_grid, seed, name)

    def refitted(self, shifts: Mapping[str, np.ndarray]) -> Models:
        """Fit again from these fits, with some underlyings' vols shifted.

        A shift is given for each of the run's grid's expiries, or else as (path, 1).
        """
        again = self.following(self.observed)
        again.completed, again._vols, again._shifts = self.completed, self._vols, shifts
        return again

    def following(self, market: MarketState) -> Models:
        """Return the fits of another complete `market` of these paths, which start from these."""
        return Models(self._calibration, market, {**self._before, **self.drivers}, {}, {})

    def shifted(self, snapshot: Snapshot, name: str, grid: Grid) -> Snapshot:
        """Give a `snapshot` of the models that these were refitted from its shift, and these fits."""
        own, calibration, shifts = self._snapshot(name, grid, False), self._calibration, self._shifts[name]
        # A frozen model follows no vols, so its own are shifted.
        if own.model_surfaces and not calibration.is_frozen:
            return own
        moved = snapshot.bumped(vol=shifts)
        moved.model, moved.named_params = own.model, own.named_params
        if calibration.is_frozen:
            frozen = functools.partial(calibration.frozen_model, name, shifts, len(moved.paths))
            moved.model = functools.cache(frozen)
        return moved

    def _model(self, key: Key) -> tuple[Family, np.ndarray]:
        """Return the family, and each node's parameters or, where its fit failed, its path's last good."""
        self.fit(key)
        return self.drivers[key].family, np.asarray(self.drivers[key].latest)

    def dynamics(self, key: Key) -> tuple[Dynamics, np.ndarray]:
        """Return the dynamics of the fitted model, or else of the scenario's, and the nodes' states."""
        if key not in self._dynamics and self._calibration.calibrator is not None:
            time = self._observed[key[0]].time
            self._dynamics[key] = self._calibration.dynamics(key, self._model(key)[1], time)
        elif key not in self._dynamics:
            dynamics, state = self._observed[key[0]].nodes.dynamics()  # type: ignore[union-attr]
            other = self._calibration.described_by.get(key[0])
            self._dynamics[key] = DescribedAs(dynamics, other) if other else dynamics, state
        return self._dynamics[key]

    def _dynamics_for(self, name: str, expiry: float) -> tuple[Dynamics, np.ndarray]:
        fitted = self._calibration.calibrator is not None
        return self.dynamics(self._calibration.model_key(name, expiry * fitted))

    def _named_params(self, key: Key) -> dict[str, np.ndarray]:
        family, params = self._model(key)
        return dict(zip(family.names, params.T, strict=True))

    def _model_surfaces(self, key: Key, grid: Grid, nodes: slice | np.ndarray = slice(None)) -> np.ndarray:
        family, params = self._model(key)
        # Day 0 takes the reference pricer, for the gap between the model and the market.
        if self._observed[key[0]].time == 0:
            return family.build(params[0]).surface(grid)[None].repeat(len(params), axis=0)[nodes]
        params, expiries = params[nodes], grid.arrays[0]
        atm = model_vols(family, params, expiries, np.zeros((len(params), len(expiries), 1)))
        return model_vols(family, params, expiries, grid.log_strikes(atm.repeat(grid.shape[1], axis=2)))

    def _complete(self, name: str, earlier: np.ndarray, market: MarketState) -> np.ndarray:
        """Take missing vols from the node's model, or else its path's last surface, moved to its level.

        They are scaled to meet the known vols beside them, since any miss would put a kink in the smile.
        """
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
        vols[nodes] = np.where(known, vols[nodes], stand_in * _ratios(vols[nodes], stand_in, snapshot.grid))
        if np.isnan(vols).any():
            raise InputError(
                f"the surface of {name} at time {market.time:g} lacks vols that nothing can fill in"
            )
        market.counts["filled_surface"] += len(nodes)
        return vols

    def market(self, grid: Grid | None = None, from_model: bool = False) -> MarketState:
        """Return this date with its models. Pricers, and vanillas if `from_model`, read those of `grid`."""
        grid = grid or self._calibration.grid
        underlyings = {name: self._snapshot(name, grid, from_model) for name in self._observed}
        return dataclasses.replace(self.observed, underlyings=underlyings)

    def _snapshot(self, name: str, grid: Grid, from_model: bool) -> Snapshot:
        changes: dict[str, Any] = {"model": functools.partial(self._dynamics_for, name)}
        if name in self.completed:
            changes["surfaces"] = constant(self.completed[name])
        if (key := (name, grid)) in self._before:
            changes["named_params"] = functools.partial(self._named_params, key)
            if from_model or self._calibration.vanillas_read_model:
                changes["model_surfaces"] = functools.partial(self._model_surfaces, key)
        return dataclasses.replace(self._observed[name], **changes)


def _ratios(vols: np.ndarray, stand_in: np.ndarray, grid: Grid) -> np.ndarray:
    """Return vols / stand_in: linear across a smile's gaps, flat in its wings, and 1 for an empty smile."""
    ratios, count = vols / stand_in, grid.shape[1]
    known, places = np.isfinite(ratios), np.arange(count)
    left = np.maximum.accumulate(np.where(known, places, -1), axis=-1)
    right = np.minimum.accumulate(np.where(known, places, count)[..., ::-1], axis=-1)[..., ::-1]
    left = np.where(left < 0, right, left).clip(max=count - 1)
    right = np.where(right == count, left, right)
    strikes = grid.d1 if grid.axis == "delta" else grid.arrays[1][0]
    shares = (strikes - strikes[left]) / np.where(left == right, 1, strikes[right] - strikes[left])
    low, high = (np.take_along_axis(np.where(known, ratios, 1), each, axis=-1) for each in (left, right))
    return low + shares * (high - low)


def _checked(fit: object, shape: tuple[int, int]) -> Fit:
    if not isinstance(fit, Fit) or np.shape(fit.params) != shape:
        raise InputError(
            f"each fit must be a Fit with params shaped {shape}: a row for each of the block's paths"
        )
    return fit._replace(params=np.asarray(fit.params, float))


class DescribedAs(Dynamics):
    """A shifted model with the features of the `base` one, so that the base's regressions cover its nodes."""

    def __init__(self, shifted: Dynamics, base: Dynamics) -> None:
        self._shifted, self._base, self.drivers = shifted, base, shifted.drivers

    def advance(self, state: np.ndarray, times: np.ndarray, normals: np.ndarray, record: np.ndarray) -> None:
        self._shifted.advance(state, times, normals, record)

    def mean_variance(self, state: np.ndarray, time: float, horizon: float) -> np.ndarray:
        return self._base.mean_variance(state, time, horizon)

    def spot_loading(self, state: np.ndarray, time: float, length: float) -> np.ndarray:
        return self._shifted.spot_loading(state, time, length)

    def shape(self, state: np.ndarray, time: float, horizon: float) -> list[np.ndarray]:
        return self._base.shape(state, time, horizon)


class OutputRecalibration(Recalibration):
    """This fits every valuation date in turn as a run does. `outputs` says which are output dates."""

    def __init__(self, start: Recalibration, outputs: Iterable[bool]) -> None:
        super().__init__(start.calibrator, start.grid)
        self.day0, self._outputs = start.day0, tuple(outputs)

    def step(self, vols: np.ndarray) -> Fit:
        latest, fit = self.latest, super().step(vols)
        if self._outputs and not self._outputs[0]:
            self.latest = latest
        self._outputs = self._outputs[1:]
        return fit
