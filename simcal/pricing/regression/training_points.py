"""The points from which a backward induction simulates each period.

A value function must be right at the run's nodes, and also wherever an earlier node's own model takes the
spot and the variance. So of every eight starts, four are the pilot's nodes. Three carry the model of an
earlier node, with a spot that is spread more widely, so that no fit extrapolates. One follows the model of
day 0 throughout, and the residuals along these paths measure the error of the day-0 value.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from simcal.kernels.simd import LANES, padded
from simcal.pricing.regression.inner import Basket, Models, stratified_normals
from simcal.pricing.regression.least_squares import GRAM_PATHS
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.pilot import Pilot, Track, by_path, generator

_WIDER = 1.3  # times the model's own moves
_BEYOND = 1 / 12  # years between the times that are added past the run's last date
_LOOSEST = 1 / 24  # years of the spot's moves by which a wide start's fixing may differ from its path
_RATE_REACH = 4.0  # standard deviations of the nodes' rates that the starts cover
_RATE_STEP = 0.005
_SAME = 2e-3  # features with a smaller standard deviation tell no nodes apart


class Period(NamedTuple):
    """LANES inner paths from each start."""

    growth: np.ndarray
    """The pure spot / the start's, at the period's fixings and then at its end: (underlying, time, path)."""
    dividends: np.ndarray
    """At those times: (underlying, time)."""
    models: Models
    """At its end."""


class Starts:
    """The starts of all trades on one basket. What one trade simulates from them is kept for the others."""

    def __init__(
        self, pilot: Pilot, tracks: Sequence[Track], basket: Basket, until: float, paths: int, seed: int
    ):
        self.basket, self._seed, self._dynamics = basket, seed, [track.dynamics for track in tracks]
        self.count = padded(2 * paths, GRAM_PATHS)
        kind = np.arange(self.count) % 8
        self.is_wide, self.is_day0 = (kind >= 4) & (kind < 7), kind == 7
        extra = pilot.times[-1] + _BEYOND * np.arange(1, (until - pilot.times[-1]) / _BEYOND + 2)
        times = np.concatenate([pilot.times, extra])
        self.times = times[: times.searchsorted(until - SAME_TIME) + 1]
        """Where the starts are laid out. Those in between are bridged."""
        self._lay_out(tracks, np.flatnonzero(kind < 4))
        self._tracks = tracks
        random, shape = self._random("rates"), (1 + len(tracks), self.count)
        wide = random.uniform(-_RATE_REACH, _RATE_REACH, shape)
        shifts = np.where(self.is_wide, wide, random.standard_normal(shape)).astype(np.float32)
        # Most often, growth rates move with the interest rate.
        shifts[1:] = np.where(kind % 2, shifts[1:], shifts[0] + 0.2 * shifts[1:])
        self._unit_shifts = shifts * ~self.is_day0
        self._cache: dict[Any, Any] = {}

    def _random(self, *keys: Any) -> np.random.Generator:
        return generator(self._seed, *self.basket.names, *keys)

    def _lay_out(self, tracks: Sequence[Track], fresh: np.ndarray) -> None:
        random, shape = self._random("starts"), (len(tracks), self.count)
        rows = [track.states[0][np.arange(self.count) % len(track.states[0])] for track in tracks]
        shifts = np.array([np.resize(track.vol_shifts[0], self.count) for track in tracks], np.float32)
        models = Models.side_by_side(self._dynamics, rows, 0.0)
        self._vols = [np.exp(models.features(0.25)[:, 2])]
        years = 0.25 ** random.uniform(1, 3.5, self.count) * self.is_wide
        scatter = self.basket.mixed(random.standard_normal((len(tracks), 1, self.count), np.float32))[:, 0]
        logs = np.array([track.log_spots[0] for track in tracks]) + scatter * self._vols[0] * np.sqrt(years)
        self._logs, self._rows, self._vol_shifts = [logs.astype(np.float32)], [rows], [shifts]
        for date, (before, time) in enumerate(zip(self.times, self.times[1:], strict=False), 1):
            steps, last = self.basket.step_times(before, np.array([time]))
            draws = len(tracks), models.drivers, self.count // LANES, len(steps) - 1, LANES
            normals = self.basket.mixed(self._random(float(time)).standard_normal(draws, np.float32))
            moves = models.advance(steps, normals, last)[:, 0] * np.where(self.is_wide, _WIDER, 1)
            logs = self._logs[-1] + moves + self.basket.log_growth(before, steps[-1:])[:, 0]
            rows, shifts = [by_path(state) for state in models.states], shifts.copy()
            if date < len(tracks[0].states):
                # Ages stay spread evenly over the time so far.
                chance = self._random("age", float(time)).random(self.count)
                renewed = np.flatnonzero(self.is_wide & (chance < (time - before) / time))
                for asset, track in enumerate(tracks):
                    nodes = np.append(np.arange(len(fresh)), renewed) % len(track.states[date])
                    logs[asset, fresh] = track.log_spots[date][nodes[: len(fresh)]]
                    rows[asset][np.append(fresh, renewed)] = track.states[date][nodes]
                    shifts[asset, np.append(fresh, renewed)] = track.vol_shifts[date][nodes]
                models = Models.side_by_side(self._dynamics, rows, float(time))
            self._logs.append(logs.astype(np.float32).reshape(shape))
            self._rows.append(rows)
            self._vol_shifts.append(shifts)
            self._vols.append(np.exp(models.features(0.25)[:, 2]))

    def moved(self, basket: Basket, models: Sequence[tuple[Any, np.ndarray]]) -> Starts:
        """The same starts in another market, where each underlying has these dynamics and day-0 state."""
        moved = copy.copy(self)
        moved.basket, moved._dynamics, moved._cache = basket, [dynamics for dynamics, _ in models], {}
        moved._rows = [
            [by_path(state)[:1].repeat(self.count, axis=0) for _, state in models],
            *self._rows[1:],
        ]
        return moved

    def alike(self, until: float) -> bool:
        """Whether all starts have the same vols, as under Black-Scholes."""
        last = self.times.searchsorted(until - SAME_TIME)
        return all(np.log(vols).std(axis=1).max() < _SAME for vols in self._vols[: last + 1])

    def rate_spread(self, until: float) -> float:
        """The standard deviation of the starts' rates. It is rounded up, so that trades share periods."""
        stop = self.times.searchsorted(until - SAME_TIME) + 1
        seen = max(spread for track in self._tracks for spread in track.rate_spreads[:stop])
        return _RATE_STEP * math.ceil(seen / _RATE_STEP - 1e-6)

    def rate_shifts(self, spread: float, count: int) -> np.ndarray:
        """Of the interest rate, and of each underlying's growth rate: (1 + underlying, start)."""
        return self._unit_shifts[:, :count] * np.float32(spread)

    def vol_shifts(self, time: float, count: int) -> np.ndarray:
        """Of the surfaces that the starts' models were fitted to: (underlying, start)."""
        return self._vol_shifts[self.times.searchsorted(time - SAME_TIME)][:, :count]

    def forget(self) -> None:
        """Free the inner paths and spots that were kept for the trades to share."""
        self._cache.clear()

    def spots(self, times: np.ndarray, count: int) -> np.ndarray:
        """Of the first `count` starts at increasing `times` from day 0 on: (underlying, time, start)."""
        dates = self.times.searchsorted(times - SAME_TIME)
        parts = []
        for date, inside in zip(
            np.unique(dates), np.split(times, np.flatnonzero(np.diff(dates)) + 1), strict=True
        ):
            key = "spots", inside.tobytes(), count
            if key not in self._cache:
                self._cache[key] = np.exp(self._bridge(date, inside, count)) + self.basket.dividends(inside)
            parts.append(self._cache[key])
        return np.concatenate(parts, axis=1)

    def loosened(self, fixings: np.ndarray, times: np.ndarray) -> np.ndarray:
        """`fixings` (underlying, time, start), with those of the wide starts scattered about their path.

        On a fixing's own day a path's spot is that fixing, so a regression could not tell which of the two
        moves the value. A delta moves the spot alone.
        """
        wide = np.flatnonzero(self.is_wide[: fixings.shape[2]])
        dates = self.times.searchsorted(times - SAME_TIME)
        years = np.minimum(np.diff(times, append=np.inf) / 2, _LOOSEST).astype(np.float32)[:, None]
        normals = self._random("fixings").standard_normal((*fixings.shape[:2], len(wide)), np.float32)
        vols, fixings = np.array([each[:, wide] for each in self._vols])[dates].swapaxes(0, 1), fixings.copy()
        fixings[:, :, wide] *= np.exp(normals * vols * np.sqrt(years))
        return fixings

    def _bridge(self, date: int, times: np.ndarray, count: int) -> np.ndarray:
        end, last = self.times[date], self._logs[date][:, None, :count]
        if times[0] >= end - SAME_TIME:
            return last.repeat(len(times), axis=1)
        start, first = self.times[date - 1], self._logs[date - 1][:, None, :count]
        gaps = np.diff([start, *times, end]).clip(0).astype(np.float32)[:, None]
        normals = self._random("bridge", float(end)).standard_normal(
            (len(last), 1, len(gaps), count), np.float32
        )
        walk = np.cumsum(self.basket.mixed(normals)[:, 0] * np.sqrt(gaps), axis=1)
        walk *= self._vols[date][:, None, :count]
        shares = ((times - start) / (end - start)).astype(np.float32)[:, None]
        return first + walk[:, :-1] + shares * (last - first - walk[:, -1:])

    def _rows_at(self, time: float, count: int) -> list[np.ndarray]:
        return [rows[:count] for rows in self._rows[self.times.searchsorted(time - SAME_TIME)]]

    def models(self, time: float, count: int) -> Models:
        if (key := ("models", time, count)) not in self._cache:
            self._cache[key] = Models.side_by_side(self._dynamics, self._rows_at(time, count), time)
        return self._cache[key]

    def period(self, start: float, end: float, fixings: np.ndarray, count: int, rate_spread: float) -> Period:
        if (key := (start, end, fixings.tobytes(), count, rate_spread)) not in self._cache:
            marks = np.append(fixings, end).clip(start, end)
            times, steps = self.basket.step_times(start, marks)
            models = Models.repeated(self._dynamics, self._rows_at(start, count), 1, start)
            random, names = self._random(start, end), len(self.basket.names)
            normals = stratified_normals(self._seed, random, names, models.drivers, count, times)
            logs = self.basket.balance(models.advance(times, self.basket.mixed(normals), steps), LANES)
            logs += self.basket.log_growth(start, marks)
            if rate_spread:
                shifts = self.rate_shifts(rate_spread, count)[1:, None].repeat(LANES, axis=2)
                logs += shifts * (marks - start).astype(np.float32)[:, None]
            self._cache[key] = Period(np.exp(logs, out=logs), self.basket.dividends(marks)[..., 0], models)
        return self._cache[key]
