"""Keeps the mean value of each anchored option at today's price as time passes.

A node's smile is the scenario model's, times day 0's ratio Q of the market's variance to the model's. But the
paths are levered, and the leverage that is still to come changes from date to date. So ln Q gets a change, by
date, expiry and strike. It is found on the sample that the leverage was fitted to, as what gives that
sample's nodes a mean value of today's price.
"""

from __future__ import annotations

import functools
import threading

import numpy as np

from simcal.kernels.black import log_otm_price
from simcal.kernels.jit import kernel
from simcal.scenarios.leverage_fit import Leverage, shared
from simcal.scenarios.particles import Sample
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.smile_grid import smile_grid_of
from simcal.state.smiles import Smiles

# examples/benchmarks/anchored_paths.py checks these.
_Z = -8, -5.5, -3.8, -2.6, -1.7, -1, -0.4, 0.1, 0.6, 1.1, 1.6, 2.1
"""The strikes at which changes are fitted, in ATM deviations. Beyond them a change stays as it is."""
_FINE_STEP = 0.1  # in z, of the table that options read
_FINE_Z = np.linspace(_Z[0], _Z[-1], round((_Z[-1] - _Z[0]) / _FINE_STEP) + 1)
_LEAST_RESPONSE = 0.04
"""Where ln(mean value) moves by less than this times ln Q, as just before expiry, a change is damped."""
_MOST_CHANGE = 0.5  # of ln Q in each of two rounds
_SMALL_CHANGE = 0.1  # of ln Q, after which one round is enough
_MOST_UNPRICED = 0.01
"""With a greater share of nodes whose smile needs a slow pricer, the ratios stay as they were."""


@functools.cache
def _spline() -> np.ndarray:
    """Return the weights (strike, fine strike, 2) of the level and slope of a spline with flat ends."""
    from scipy.interpolate import CubicSpline

    spline = CubicSpline(_Z, np.eye(len(_Z)), bc_type="clamped")
    return np.stack([spline(_FINE_Z).T, spline(_FINE_Z, 1).T], axis=2)


class Ageing:
    """Holds the changes of ln Q on the sample's dates, for options that expire at the periods' ends."""

    def __init__(self, leverage: Leverage) -> None:
        self._leverage, self._targets, self._expiries = leverage, leverage.targets, leverage.ends
        self._times, self._lock = np.append(0, leverage.sample_times), threading.RLock()
        self._changes: dict[int, np.ndarray] = {0: np.zeros((len(self._expiries), len(_Z)))}
        self._day0 = functools.cache(self._day0_ratios)
        self._today = functools.cache(self._smiles_today)
        self._table = functools.lru_cache(256)(self._table_at)

    def changes(
        self, time: float, expiries: np.ndarray, groups: np.ndarray, places: np.ndarray
    ) -> np.ndarray:
        """Return the changes of ln Q and of its slope in ln(strike), as (option, 2).

        The options end at `expiries[groups]`, and `places` (option, 2) hold their z and its slope.
        """
        rows = np.interp(expiries, self._expiries, np.arange(len(self._expiries)))
        table = self._table(time, int(np.ceil(rows.max())) + 1)
        return _looked_up(table, rows, groups.astype(np.int64), np.ascontiguousarray(places, np.float32))

    def _table_at(self, time: float, count: int) -> np.ndarray:
        """Return (expiry, fine strike, 2) for the first `count` expiries."""
        place = float(np.interp(time - SAME_TIME, self._times, np.arange(len(self._times))))
        later = max(int(np.ceil(place)), 1)
        with self._lock:
            first, second = (self._on_sample_date(each, count)[:count] for each in (later - 1, later))
        # It is the total variance that moves smoothly, so each date counts by the time left from it.
        left = np.maximum(self._expiries[:count, None] - self._times[later - 1 : later + 1], 0)
        weights = left * [later - place, 1 - later + place] + [1e-12, 0]
        changes = first + weights[:, 1:] / weights.sum(axis=1, keepdims=True) * (second - first)
        return np.einsum("es,sfk->efk", changes, _spline()).astype(np.float32)

    def _on_sample_date(self, index: int, count: int) -> np.ndarray:
        """Return (expiry, strike) for `count` expiries or more. Those that have passed keep their last."""
        if len(self._changes.get(index, ())) >= count:
            return self._changes[index]
        time, sample = float(self._times[index]), self._leverage.sample(index - 1)
        passed = int(self._expiries.searchsorted(time + SAME_TIME))
        # The next expiry stands in for the two that have just passed, which are read until this date.
        count, grid = (
            min(max(count, passed + 1), len(self._expiries)),
            smile_grid_of(self._targets.model, time),
        )
        if count == passed:
            return self._on_sample_date(index - 1, count)
        surfaces = functools.partial(
            sample.process.surrogate_surfaces, sample.state, sample.step, len(sample.levels)
        )
        smiles = grid.smiles(surfaces, grid.bands_to(self._expiries[count - 1] - time))
        changes = np.zeros((count, len(_Z)))
        for i in range(passed, count):
            changes[i] = self._fitted(sample, smiles, float(grid.clock(self._expiries[i] - time)), i)
        changes[:passed] = changes[passed]
        self._changes[index] = changes
        return changes

    def _smiles_today(self, bands: int) -> Smiles:
        model = self._targets.model
        return smile_grid_of(model, 0.0).smiles(lambda grid: model.surface(grid)[None], bands)

    def _day0_ratios(self, row: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return an expiry's log strikes, its prices over the forward, and day 0's ln Q."""
        expiry, grid = float(self._expiries[row]), smile_grid_of(self._targets.model, 0.0)
        logs, variances = self._targets.smile(expiry, _Z)
        own = self._today(grid.bands_to(expiry)).read(float(grid.clock(np.array(expiry))), logs[:, None])[
            2, :, 0
        ]
        return logs, np.exp(log_otm_price(logs, np.sqrt(variances))), np.log(variances / own)

    def _fitted(self, sample: Sample, smiles: Smiles, clock: float, row: int) -> np.ndarray:
        """Return the change at each strike of one expiry, by two steps of Newton's method."""
        logs, prices, ratios = self._day0(row)
        k = logs[:, None].astype(np.float32) - np.log(np.maximum(sample.levels, 1e-30))
        changes, weights = np.zeros(len(_Z)), sample.levels * sample.weights
        payoffs = np.maximum(np.where(logs[:, None] < 0, np.expm1(k), -np.expm1(k)), 0)
        for _ in range(2):
            anchor = (ratios + changes)[:, None]
            found = np.concatenate(
                [
                    smiles.read(clock, k[side], sign, (anchor[side], 0))
                    for sign, side in ((-1, logs < 0), (1, logs >= 0))
                ],
                axis=1,
                dtype=np.float32,
            )
            is_priced = np.isfinite(found[2])
            if 1 - is_priced.mean() > _MOST_UNPRICED:
                return np.zeros(len(_Z))
            deviations = np.sqrt(np.where(is_priced, found[2], 1e-12))
            vegas = deviations * np.exp(-0.5 * (k / deviations - 0.5 * deviations) ** 2) / (8 * np.pi) ** 0.5
            values = np.where(is_priced, found[0], payoffs)
            mean, slope = (np.einsum("sp,p->s", each, weights) for each in (values, vegas))
            mean = np.maximum(mean, 1e-30)
            response, miss = np.maximum(slope, 0) / mean, np.log(np.maximum(prices, 1e-30) / mean)
            steps = miss * response / (response**2 + _LEAST_RESPONSE**2)
            changes += steps.clip(-_MOST_CHANGE, _MOST_CHANGE)
            if abs(steps).max() < _SMALL_CHANGE:
                break
        return np.nan_to_num(changes)


@kernel
def _looked_up(table: np.ndarray, rows: np.ndarray, groups: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Interpolate `table` linearly, at each option's fractional row and its z."""
    found, last = np.empty((len(groups), 2), np.float32), table.shape[1] - 1
    for i, group in enumerate(groups):
        column = min(max((places[i, 0] - _Z[0]) / _FINE_STEP, 0.0), last)
        row, left = int(rows[group]), min(int(column), last - 1)
        later, right, next_row = rows[group] - row, column - left, min(row + 1, len(table) - 1)
        for j in range(2):
            near = table[row, left, j] + right * (table[row, left + 1, j] - table[row, left, j])
            far = table[next_row, left, j] + right * (table[next_row, left + 1, j] - table[next_row, left, j])
            found[i, j] = near + later * (far - near)
        found[i, 1] *= places[i, 1]
    return found


ageing_of = shared(Ageing)
