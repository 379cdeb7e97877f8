"""The fits of short trades, which run on a business clock and reach only as far as the trade does.

Over a few weeks, earnings and weekends make variance arrive unevenly, and no model with constant parameters
can hold that. So the model runs on a clock that ticks in step with day 0's at-the-money variance: a day of
earnings lasts weeks on it, and a Sunday hours. A surface is smooth on that clock, and inner paths get each
event's variance on its own day.

Heston's model looks the same in any unit of time. So the rest of a trade's life is stretched to the default
grid, where a shipped net fits it in one pass, and the parameters are then scaled back.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from simcal.calibration.protocol import Calibrator, Fit
from simcal.calibration.repricing import model_vols
from simcal.calibration.settings import BuiltInCalibrator
from simcal.market.dates import DAYS_PER_YEAR
from simcal.market.grid import Grid
from simcal.models.dynamics import Dynamics
from simcal.models.family import Family
from simcal.models.heston.model import Heston
from simcal.scenarios.timeline import SAME_TIME

# examples/benchmarks/short_trades.py checks these.
_REACHES = np.array([*range(1, 37), 42, 49, 56, 63, 73, 83, 95])
"""In days: how far the fits reach. One that is 50% longer than its trade misses a one-touch by 8%. Fits up to
a year bring prices closer to a rough world's too, but their regressions are too noisy for `VarMargin`."""
_SHARES = np.array([0.25, 0.5, 0.75, 1])
"""The expiries of a fit that is not stretched, as shares of its reach."""
_LEAST_PACE = 0.02  # of the mean variance so far: the clock runs on where a surface has calendar arbitrage
_SOONEST = 1 / DAYS_PER_YEAR  # the least life that is taken to be left
LEAST_STEPS = 8
"""Of an inner path over a fit's reach. A single step makes a put 5% too dear."""
# How Heston's v0, kappa, theta, sigma and rho scale with the level of the vols, and with the unit of time.
_POWERS_OF_VOL, _POWERS_OF_TIME = np.array([2, 0, 2, 1, 0]), np.array([1, 1, 1, 1, 0])
_MET = [2, -1]
"""The default grid's expiries whose at-the-money vols a fit meets: about an average's, and the last."""
_DEFAULT = Grid.of("default")
CLOCK_GRID = Grid(np.r_[1:100, 105:400:7] / DAYS_PER_YEAR, z=[0])
"""Where day 0's at-the-money vols set the clock."""


@functools.cache
def _grid_reaching(days: int) -> Grid:
    return Grid(_SHARES * days / DAYS_PER_YEAR, z=_DEFAULT.strikes)


def short_grid(expiry: float) -> Grid | None:
    """Return the grid that names the fit of a trade with this expiry, or None if the trade is not short."""
    days = math.ceil((expiry - SAME_TIME) * DAYS_PER_YEAR)
    return _grid_reaching(int(_REACHES[_REACHES.searchsorted(days)])) if 0 < days <= _REACHES[-1] else None


class Clock(NamedTuple):
    """Holds the business time at some calendar `times`, both in years. It is linear between them."""

    times: np.ndarray
    readings: np.ndarray

    @classmethod
    def of(cls, vols: np.ndarray, reach: float) -> Clock:
        """Build it from day 0's `vols` on `CLOCK_GRID`, so that it agrees with the calendar at `reach`."""
        times, means = np.append(0, CLOCK_GRID.times), vols.ravel().astype(float) ** 2
        rates = np.maximum(np.diff(means * times[1:], prepend=0) / np.diff(times), _LEAST_PACE * means)
        times, rates = np.append(times, 100.0), np.append(rates, means[-1])
        totals = np.append(0, np.cumsum(rates * np.diff(times)))
        return cls(times, totals * (reach / np.interp(reach, times, totals)))

    def __call__(self, times: float | np.ndarray) -> np.ndarray:
        return np.interp(times, self.times, self.readings)


class OnClock(Dynamics):
    """Steps a model in business time, for trades that end by the time `reach`."""

    def __init__(self, model: Dynamics, clock: Clock, reach: float) -> None:
        self._model, self._clock, self._reach, self.drivers = model, clock, reach, model.drivers

    def advance(self, state: np.ndarray, times: np.ndarray, normals: np.ndarray, record: np.ndarray) -> None:
        self._model.advance(state, self._clock(times), normals, record)

    def spot_loading(self, state: np.ndarray, time: float, length: float) -> np.ndarray:
        start, stop = self._clock(np.array([time, time + length])).tolist()
        return self._model.spot_loading(state, start, stop - start)

    def _pace(self, time: float) -> tuple[float, float]:
        """Return the business time, and its mean pace over what is left of the trades.

        Regressions' features take that pace for all horizons, so they tell the variance that is left,
        wherever an event falls. They also hold in a shifted market, whose clock differs a little.
        """
        years = max(self._reach - time, _SOONEST)
        start, stop = self._clock(np.array([time, time + years])).tolist()
        return start, (stop - start) / years

    def mean_variance(self, state: np.ndarray, time: float, horizon: float) -> np.ndarray:
        start, pace = self._pace(time)
        return self._model.mean_variance(state, start, pace * horizon) * np.float32(pace)

    def shape(self, state: np.ndarray, time: float, horizon: float) -> list[np.ndarray]:
        start, pace = self._pace(time)
        return self._model.shape(state, start, pace * horizon)


class ExactAtTheMoney(Calibrator):
    """Adjusts another calibrator's Heston fits on the default grid, to meet two at-the-money vols.

    A best fit misses these by up to 2%, and misses more of a shift's effect on them. All vols are scaled to
    meet the last. Then v0 and theta move apart to meet the earlier one, in a way that keeps the last.
    """

    def __init__(self, calibrator: Calibrator) -> None:
        self.model, self._calibrator = calibrator.model, calibrator

    def fit(self, vols: np.ndarray, grid: Grid, start: np.ndarray | None = None) -> Fit:
        fit, expiries = self._calibrator.fit(vols, grid, start), grid.times[_MET]
        own = model_vols(Family.of(self.model), fit.params, expiries, np.zeros((len(vols), len(_MET), 1)))
        ratios = vols[:, _MET, grid.strikes.index(0)] / own[..., 0]
        early, last = np.where(ratios > 0, ratios, 1).T
        v0, kappa, theta, sigma, rho = (fit.params * last[:, None] ** _POWERS_OF_VOL).T
        soon, late = (-np.expm1(-kappa * each) / (kappa * each) for each in expiries)  # v0's shares
        more = ((early / last) ** 2 - 1) * (v0 * soon + theta * (1 - soon)) / (soon - late)
        more = more.clip(-v0 / 2 / (1 - late), theta / 2 / late)  # neither may lose over half
        return fit._replace(
            params=np.column_stack([v0 + more * (1 - late), kappa, theta - more * late, sigma, rho])
        )


class ShortFit(NamedTuple):
    """Says how one underlying is fitted for the trades that end by the last expiry of a `short_grid`."""

    grid: Grid
    clock: Clock
    is_stretched: bool
    """Whether the model is Heston's, with no parameter that the user has fixed or bounded in years."""
    calibrator: Calibrator

    @classmethod
    def of(cls, grid: Grid, vols: np.ndarray, calibrator: BuiltInCalibrator | None) -> ShortFit:
        """Set one up from day 0's `vols` on `CLOCK_GRID`."""
        assert calibrator
        clock = Clock.of(vols, grid.expiries[-1])
        if calibrator.model is Heston and not (calibrator.fixed or calibrator.bounds):
            return cls(grid, clock, True, ExactAtTheMoney(calibrator))
        return cls(grid, clock, False, calibrator)

    @property
    def model_grid(self) -> Grid:
        """The grid that the calibrator sees."""
        return _DEFAULT if self.is_stretched else self.grid

    def _unit(self, time: float) -> float:
        """Return the business time that stands for one of the calibrator's years on a date."""
        if not self.is_stretched:
            return 1.0
        left = max(self.grid.expiries[-1] - float(self.clock(time)), _SOONEST)
        return left / _DEFAULT.expiries[-1]

    def _expiries(self, time: float) -> np.ndarray:
        readings = self.clock(time) + self._unit(time) * self.model_grid.times
        return np.interp(readings, self.clock.readings, self.clock.times) - time

    def market_grid(self, time: float) -> Grid:
        """Return the grid in calendar years on which a date's surfaces are read."""
        return Grid(self._expiries(time), z=self.grid.strikes)

    def restated(self, vols: np.ndarray, time: float) -> np.ndarray:
        """Move `vols` from the `market_grid` to the `model_grid`. Total variances stay, and so does z."""
        return vols * np.sqrt(self._expiries(time) / self.model_grid.times).astype(vols.dtype)[:, None]

    def in_years(self, params: np.ndarray, time: float) -> np.ndarray:
        """Return fitted parameters in years of business time."""
        return params / self._unit(time) ** _POWERS_OF_TIME if self.is_stretched else params
