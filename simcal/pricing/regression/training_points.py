"""Lays out the training points, from which a backward sweep simulates each period.

A value function must be right at the run's nodes, and also wherever an earlier node's own model takes the
spot and the variance. So of every eight training points, four are the pilot's nodes. Three are *wide*: they
carry the model of an earlier node, with a spot that is spread more widely, so that no fit extrapolates. One
follows the model of day 0 throughout, and the residuals along these paths measure the error of day 0's value.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from simcal.kernels.simd import LANES, padded
from simcal.models.dynamics import Dynamics
from simcal.pricing.regression.basket import Basket, PathRates
from simcal.pricing.regression.inner import Models, stratified_normals
from simcal.pricing.regression.least_squares import GRAM_PATHS
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.pilot import Pilot, Track, by_path, generator

# examples/benchmarks/portfolio_nested.py checks the first three, and portfolio_greeks.py the others.
_WIDER = 1.3  # times its model's own moves, so that the wide points surround the nodes
_LATE_STEP = 1 / 12  # years between regressions past the run's last date, so that periods stay short
SAME_VOL = 2e-3  # standard deviation of log vols, below which the differences are a calibration's noise
MOST_JITTER = 1 / 24  # years of spot moves: enough to part a fixing from the spot, and keep it plausible
_RATE_REACH = 4.0  # standard deviations of the nodes' rates, so that hardly any node lies beyond
_RATE_STEP = 0.005  # a year; spreads of rates are rounded up to this, so that trades share inner paths
# examples/benchmarks/joint_paths.py checks it against what the scenarios' own paths pay.
_RATE_SCATTER = 0.25  # years of a rate's moves that wide points start with, so that day 0 has a slope too


class Period(NamedTuple):
    """LANES inner paths from each training point, over the time between two regression dates."""

    times: np.ndarray
    """The fixings, and then the end unless it is one of them."""
    growth: np.ndarray
    """(underlying, time, path): the pure spot over its first value."""
    dividends: np.ndarray
    """(underlying, time): the value of the later cash dividends at those times."""
    models: Models
    """The pricing models at the period's end."""
    rates: PathRates
    rate_states: np.ndarray
    """(rate, path): the Hull-White states at the period's end."""
    discount: np.ndarray
    """(path,): from the end to the start."""


class _Slice(NamedTuple):
    """The training points at one time. Each field is by underlying, asset or rate, and then by point."""

    log_spots: np.ndarray
    states: list[np.ndarray]
    short_vols: np.ndarray
    vol_shifts: np.ndarray
    rate_states: np.ndarray


@dataclass(frozen=True, eq=False)
class TrainingPoints:
    """The points that all trades on one basket train on. What one trade simulates is kept for the others."""

    basket: Basket
    seed: int
    dynamics: Sequence[Dynamics]
    tracks: Sequence[Track]
    times: np.ndarray
    """The times of `slices`. Spots in between are bridged."""
    is_wide: np.ndarray
    is_day0: np.ndarray
    slices: list[_Slice] = field(default_factory=list)
    _flat_shifts: dict[tuple[float, int], np.ndarray] = field(default_factory=dict, init=False)
    _spots: dict[tuple[bytes, int], np.ndarray] = field(default_factory=dict, init=False)
    _models: dict[tuple[float, int, int], Models] = field(default_factory=dict, init=False)
    _periods: dict[tuple[object, ...], Period] = field(default_factory=dict, init=False)

    @classmethod
    def lay_out(
        cls, pilot: Pilot, tracks: Sequence[Track], basket: Basket, until: float, paths: int, seed: int
    ) -> TrainingPoints:
        """Place 2 x `paths` points around the pilot's `tracks`, on each date up to the time `until`."""
        kind, dynamics = np.arange(padded(2 * paths, GRAM_PATHS)) % 8, [track.dynamics for track in tracks]
        late = pilot.times[-1] + _LATE_STEP * np.arange(1, (until - pilot.times[-1]) / _LATE_STEP + 2)
        times = np.concatenate([pilot.times, late])
        times = times[: times.searchsorted(until - SAME_TIME) + 1]
        points = cls(basket, seed, dynamics, tracks, times, (kind >= 4) & (kind < 7), kind == 7)
        points._walk(np.flatnonzero(kind < 4))
        return points

    @property
    def count(self) -> int:
        return len(self.is_wide)

    def _random(self, *keys: str | float) -> np.random.Generator:
        return generator(self.seed, *self.basket.names, *keys)

    def _walk(self, at_nodes: np.ndarray) -> None:
        """Fill `slices`. The points numbered `at_nodes` become the pilot's nodes on each of its dates."""
        random, tracks, basket, count = self._random("starts"), self.tracks, self.basket, self.count
        states = [track.states[0][np.arange(count) % len(track.states[0])] for track in tracks]
        shifts = np.array([np.resize(track.vol_shifts[0], count) for track in tracks], np.float32)
        models = Models.side_by_side(self.dynamics, states, 0.0)
        years, vols = 0.25 ** random.uniform(1, 3.5, count) * self.is_wide, models.short_vols()
        names, wider = len(basket.names), np.where(self.is_wide, _WIDER, 1)
        scatter = basket.mixed(random.standard_normal((names, 1, count), np.float32))[:, 0]
        logs = np.array([track.log_spots[0] for track in tracks[:names]]) + scatter * vols[:names] * np.sqrt(
            years
        )
        rates = np.zeros((len(basket.rates), count), np.float32)
        sizes = np.sqrt([model.state_variance(_RATE_SCATTER) for model in basket.rates.values()])
        offsets = sizes[:, None] * random.standard_normal(rates.shape) * self.is_wide
        self.slices.append(_Slice(logs.astype(np.float32), states, vols, shifts, offsets.astype(np.float32)))
        for date, (before, time) in enumerate(zip(self.times, self.times[1:], strict=False), 1):
            draw = functools.partial(_plain_normals, self._random(float(time)), count // LANES)
            moves, _, rates = basket.simulate(models, rates, np.array([time]), draw)
            logs = (
                self.slices[-1].log_spots
                + moves[:, 0] * wider
                + basket.log_growth(before, np.array([time]))[:, 0]
            )
            states, shifts = [by_path(state) for state in models.states], shifts.copy()
            if date < len(tracks[0].states):
                # Some wide points take a new node's model, so that their models' ages stay spread evenly.
                chance = self._random("age", float(time)).random(count)
                renewed = np.flatnonzero(self.is_wide & (chance < (time - before) / time))
                for asset, track in enumerate(tracks):
                    nodes = np.append(np.arange(len(at_nodes)), renewed) % len(track.states[date])
                    if asset < names:
                        logs[asset, at_nodes] = track.log_spots[date][nodes[: len(at_nodes)]]
                    states[asset][np.append(at_nodes, renewed)] = track.states[date][nodes]
                    shifts[asset, np.append(at_nodes, renewed)] = track.vol_shifts[date][nodes]
                models = Models.side_by_side(self.dynamics, states, float(time))
            spread = (rates * wider + offsets).astype(np.float32)
            self.slices.append(_Slice(logs.astype(np.float32), states, models.short_vols(), shifts, spread))

    def moved(self, basket: Basket, models: Sequence[tuple[Dynamics, np.ndarray]]) -> TrainingPoints:
        """Return the same points in another market, with each asset's dynamics and state on day 0."""
        today = self.slices[0]._replace(states=[by_path(x)[:1].repeat(self.count, axis=0) for _, x in models])
        return replace(self, basket=basket, dynamics=[x for x, _ in models], slices=[today, *self.slices[1:]])

    def _index(self, time: float) -> int:
        return int(self.times.searchsorted(time - SAME_TIME))

    def vols_vary(self, until: float) -> np.ndarray:
        """Tell, by asset, whether the points' vols differ up to a time. Under Black-Scholes they do not."""
        slices = self.slices[: self._index(until) + 1]
        return np.max([np.log(each.short_vols).std(axis=1) for each in slices], axis=0) >= SAME_VOL

    def rate_spread(self, until: float) -> float:
        """Return the largest spread up to a time of the rates that no model explains, rounded up."""
        seen = max(spread for track in self.tracks for spread in track.rate_spreads[: self._index(until) + 1])
        return _RATE_STEP * math.ceil(seen / _RATE_STEP - 1e-6)

    def flat_shifts(self, spread: float, count: int) -> np.ndarray:
        """Return shifts (1 + underlying, point) of the interest and growth rates that never move."""
        if (spread, count) not in self._flat_shifts:
            random, shape = self._random("rates"), (1 + len(self.basket.names), self.count)
            wide = random.uniform(-_RATE_REACH, _RATE_REACH, shape)
            shifts = np.where(self.is_wide, wide, random.standard_normal(shape)).astype(np.float32)
            # Most often, growth rates move with the interest rate.
            shifts[1:, ::2] = shifts[0, ::2] + 0.2 * shifts[1:, ::2]
            shifts *= ~self.is_day0 * np.float32(spread)
            self._flat_shifts[spread, count] = shifts[:, :count]
        return self._flat_shifts[spread, count]

    def rate_states(self, time: float, count: int) -> np.ndarray:
        """Return the points' Hull-White states (rate, point). They are linear between the slices."""
        index = max(self._index(time), 1)
        (start, end), (before, after) = self.times[index - 1 : index + 1], self.slices[index - 1 : index + 1]
        share = np.float32((time - start) / (end - start))
        return (before.rate_states + share * (after.rate_states - before.rate_states))[:, :count]

    def vol_shifts(self, time: float, count: int) -> np.ndarray:
        """Return what was added to the vols that the points' models were fitted to: (underlying, point)."""
        return self.slices[self._index(time)].vol_shifts[: len(self.basket.names), :count]

    def forget(self) -> None:
        """Free the spots, models and inner paths that were kept for the trades to share."""
        for kept in (self._spots, self._models, self._periods):
            kept.clear()

    def spots(self, times: np.ndarray, count: int) -> np.ndarray:
        """Return the first `count` points' spots at increasing `times`, as (underlying, time, point)."""
        dates, parts = self.times.searchsorted(times - SAME_TIME), []
        for date in np.unique(dates):
            inside = times[dates == date]
            if (key := (inside.tobytes(), count)) not in self._spots:
                self._spots[key] = np.exp(self._bridge(date, inside, count)) + self.basket.dividends(inside)
            parts.append(self._spots[key])
        return np.concatenate(parts, axis=1)

    def jitter_fixings(self, fixings: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Perturb the wide points' `fixings`, so that a regression can tell them from the current spot.

        On a fixing's own day the two are otherwise equal, while a delta moves the spot alone.
        """
        wide = np.flatnonzero(self.is_wide[: fixings.shape[2]])
        dates = self.times.searchsorted(times - SAME_TIME)
        years = np.minimum(np.diff(times, append=np.inf) / 2, MOST_JITTER).astype(np.float32)[:, None]
        normals = self._random("fixings").standard_normal((*fixings.shape[:2], len(wide)), np.float32)
        vols = np.array([each.short_vols[: len(fixings), wide] for each in self.slices])[dates].swapaxes(0, 1)
        fixings = fixings.copy()
        fixings[:, :, wide] *= np.exp(normals * vols * np.sqrt(years))
        return fixings

    def _bridge(self, date: int, times: np.ndarray, count: int) -> np.ndarray:
        """Return log spots at `times` up to slice number `date`, by a Brownian bridge from the one before."""
        end, last = self.times[date], self.slices[date].log_spots[:, None, :count]
        if times[0] >= end - SAME_TIME:
            return last.repeat(len(times), axis=1)
        start, first = self.times[date - 1], self.slices[date - 1].log_spots[:, None, :count]
        gaps = np.diff([start, *times, end]).clip(0).astype(np.float32)[:, None]
        shape = len(last), 1, len(gaps), count
        normals = self._random("bridge", float(end)).standard_normal(shape, np.float32)
        walk = np.cumsum(self.basket.mixed(normals)[:, 0] * np.sqrt(gaps), axis=1)
        walk *= self.slices[date].short_vols[: len(last), None, :count]
        shares = ((times - start) / (end - start)).astype(np.float32)[:, None]
        return first + walk[:, :-1] + shares * (last - first - walk[:, -1:])

    def _states(self, time: float, count: int) -> list[np.ndarray]:
        return [states[:count] for states in self.slices[self._index(time)].states]

    def models(self, time: float, count: int, origin: float) -> Models:
        """Return the pricing models that the first `count` points have at the `origin`, as of a `time`."""
        if (key := (time, count, self._index(origin))) not in self._models:
            self._models[key] = Models.side_by_side(self.dynamics, self._states(origin, count), time)
        return self._models[key]

    def period(
        self,
        start: float,
        end: float,
        fixings: np.ndarray,
        pauses: np.ndarray,
        count: int,
        spread: float,
        origin: float,
    ) -> Period:
        """Simulate inner paths through some `fixings` and `pauses`.

        They start from the first `count` points, with the models and rates that these have at the `origin`.
        """
        basket, pauses = self.basket, pauses[: len(pauses) * bool(self.basket.rates)].clip(start, end)
        marks = np.array([min(max(each, start), end) for each in fixings.tolist()])
        marks = marks if len(marks) and marks[-1] == end else np.append(marks, end)
        source = origin if basket.rates else self._index(origin)
        if (key := (start, marks.tobytes(), pauses.tobytes(), count, spread, source)) not in self._periods:
            models = Models.repeated(self.dynamics, self._states(origin, count), 1, start)
            draw = functools.partial(stratified_normals, self.seed, self._random(start, end), count)
            states = self.rate_states(origin, count).repeat(LANES, axis=1)
            logs, rates, states = basket.simulate(models, states, marks, draw, pauses)
            logs += basket.log_growth(start, marks)
            if spread:
                shifts = self.flat_shifts(spread, count)[1:, None].repeat(LANES, axis=2)
                logs += shifts * (marks - start).astype(np.float32)[:, None]
            ends = models, rates, states, basket.discount(rates, end, logs.shape[2])
            self._periods[key] = Period(marks, np.exp(logs, out=logs), basket.dividends(marks)[..., 0], *ends)
        return self._periods[key]


def _plain_normals(
    random: np.random.Generator, tiles: int, shape: tuple[int, int], times: np.ndarray
) -> np.ndarray:
    return random.standard_normal((*shape, tiles, len(times) - 1, LANES), np.float32)
