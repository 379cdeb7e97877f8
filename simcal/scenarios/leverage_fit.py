"""Fits the leverage function of an anchored underlying, one period after the other.

A period's L is set so that a fixed sample of paths pays the market's prices at the period's end: those of
options at L's strikes, and that of a variance swap, which sets L in the far puts. The periods end at the
quoted expiries, and the sample has a seed of its own. So L depends on neither a scenario's dates, its seed,
nor the book.
"""

from __future__ import annotations

import functools
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from simcal.kernels.black import log_otm_price
from simcal.kernels.jit import kernel
from simcal.kernels.simd import LANES, Cell, Pack, View, aligned_copy, blank_rows, lanewise, pack_rows, span
from simcal.market.grid import MAX_EXPIRY
from simcal.scenarios.leverage import LEAST_SHARE, NO_SUMS, scale, table
from simcal.scenarios.particles import PARTICLES, Particles, Sample, hat_sums
from simcal.scenarios.targets import Targets
from simcal.scenarios.timeline import SAME_TIME

# examples/benchmarks/anchored_paths.py checks these.
_Z = -6, -3.7, -2.55, -1.9, -1.35, -0.85, -0.4, 0, 0.3, 0.6, 0.9, 1.2, 1.55, 2.1
"""L's strikes in ATM deviations. The first belongs to the variance swap."""
_ATM = _Z.index(0)
_DAYS = 250  # steps a year, at most
_SOON = 0.06  # years. Periods are measured in ln(time + this), so that the first ones take a few days
_SHORTEST, _LONGEST = 0.09, 0.22  # of a period, in that measure
_SECOND_END = 4  # steps, at least. The first step is a period of its own, since it starts at the money
_SAMPLE_GAP = 0.33  # in that measure, after which nodes are kept again
_MOST_STEPS = 64  # of a period, so that long ones take steps of several days
_ROUNDS = 4  # of improving a period's L; the next period makes up for what they leave
_RANGE = 0.2, 4.0  # of L, over the one number that would give a period the market's ATM variance
_FEW_PATHS = 20  # with this many of the sample beyond a strike, its price counts half
_LEAST_WING = 0.02  # the far puts' share of a period's variance, below which they cannot mend it
_WORST = 1024  # paths with the largest falls, on which that drift is measured
_MOST_DRIFT = 2e-4  # a year, that `LEAST_SHARE` may add to the mean spot near one strike

_REMEMBERED = 32  # fits that outlive their scenarios, at up to 3 MB each
_T = TypeVar("_T")


class _Fitted(NamedTuple):
    """Holds the fit of the first few periods."""

    tables: np.ndarray
    samples: tuple[Sample, ...]


class Leverage:
    """Holds the function L of one underlying, which is fitted as far as it is asked for."""

    def __init__(self, targets: Targets, steps_per_year: int) -> None:
        self.targets, self._steps_per_year = targets, steps_per_year
        quoted, known = targets.surface.quotes.expiries, targets.surface.expiries
        self.ends = _period_ends(np.append(quoted, known[known > quoted[-1]]), steps_per_year)
        """The periods' ends in years. The last period's L serves all later times."""
        self._sampled = _sampled_periods(self.ends, np.round(quoted * steps_per_year) / steps_per_year)
        self.sample_times = self.ends[self._sampled]
        self._fitted = _Fitted(np.empty((0, 2, len(_Z) + 1), np.float32), ())
        self._lock, self._fits = threading.Lock(), self._fit_periods()

    def __reduce__(self) -> tuple[Callable[..., Leverage], tuple[Targets, int], _Fitted]:
        """What has been fitted travels to other processes, and joins what they have."""
        return leverage_of, (self.targets, self._steps_per_year), self._fitted

    def __setstate__(self, fitted: _Fitted) -> None:
        with self._lock:
            self._fitted = max(self._fitted, fitted, key=lambda each: len(each.tables))

    def _through(self, period: int) -> _Fitted:
        if period >= len(self._fitted.tables):
            with self._lock:
                while period >= len(self._fitted.tables):
                    try:
                        self._fitted = max(self._fitted, next(self._fits), key=lambda each: len(each.tables))
                    except BaseException:  # an interrupted generator cannot go on
                        self._fits = self._fit_periods()
                        raise
        return self._fitted

    def tables(self, times: np.ndarray) -> np.ndarray:
        """Return the `leverage.table` for each step along some rising times."""
        periods = self.ends[:-1].searchsorted(0.5 * (times[:-1] + times[1:]) - SAME_TIME)
        return self._through(periods[-1]).tables[periods]

    def sample(self, index: int) -> Sample:
        """Return nodes that stand for all the paths at one of the `sample_times`."""
        return self._through(self._sampled[index]).samples[index]

    def _fit_periods(self) -> Iterator[_Fitted]:
        targets, particles = self.targets, Particles(self.targets.model, self._steps_per_year)
        levels, shape, has_jumps = np.ones(PARTICLES, np.float32), np.ones(len(_Z)), targets.has_jumps
        own_squares, squares = np.zeros((2, PARTICLES))
        tables, samples = list[np.ndarray](), list[Sample]()
        for start, end in itertools.pairwise([0.0, *self.ends.tolist()]):
            steps = min(round((end - start) * self._steps_per_year), _MOST_STEPS)
            parents, returns = particles.advance(np.linspace(start, end, steps + 1))
            (logs, variances), weights = targets.smile(end, _Z), particles.weights
            period = _Period(levels[parents], returns, weights, end - start, np.exp(logs))
            own_squares, squares = own_squares[parents] + period.own_squares(has_jumps), squares[parents]
            # The model's own variance is known, so it shows the sample's noise, and what long steps add.
            fair = targets.fair_total(end) * np.sum(own_squares * weights) / targets.model_total(end)
            prices = np.exp(log_otm_price(logs, np.sqrt(variances)))
            if start:  # a strike's L is partly noise, or makes up for an earlier miss, so half of it is kept
                factors = period.fit(prices, fair - np.sum(squares * weights), np.sqrt(shape))
            else:
                factors = period.fit_first(prices)
            levels, added = period.paid(factors)
            squares, shape = squares + added, factors / factors[_ATM]
            tables.append(table(np.exp(logs), factors))
            if end in self.sample_times:
                samples.append(particles.thinned(levels, np.exp(logs)))
            del period, returns  # megabytes, which would wait here for the next call
            yield _Fitted(np.array(tables), tuple(samples))


def _period_ends(kinks: np.ndarray, steps_per_year: int) -> np.ndarray:
    """Return the expiries at which the surface has `kinks`, thinned and filled in to `MAX_EXPIRY`."""
    ends = [MAX_EXPIRY]
    for expiry in [*kinks[::-1].tolist(), 0.0]:
        length = math.log((ends[-1] + _SOON) / (expiry + _SOON))
        if length >= _SHORTEST:
            parts = np.geomspace(ends[-1] + _SOON, expiry + _SOON, math.ceil(length / _LONGEST) + 1)
            ends += [*(parts[1:-1] - _SOON), expiry]
    # On whole steps, as a scenario's own nearly are, so that a short period's L serves as long as it should.
    steps = np.unique(np.round(np.multiply(ends, steps_per_year)))
    return np.append(1, steps[steps >= _SECOND_END]) / steps_per_year


def _sampled_periods(ends: np.ndarray, quoted: np.ndarray) -> np.ndarray:
    """Return the periods at whose ends nodes are kept.

    L changes most at a `quoted` expiry that comes long after the one before, so each of those is among them.
    """
    lone = quoted[1:][np.diff(np.log(quoted + _SOON)) > _LONGEST]
    logs, chosen = np.log(ends + _SOON), [0, 1]
    for period in range(2, len(ends)):
        if ends[period] in lone or logs[period] - logs[chosen[-1]] > _SAMPLE_GAP:
            chosen.append(period)
    return np.array(chosen)


def shared(make: Callable[..., _T]) -> Callable[..., _T]:
    """Cache what `make` gives for as long as it is in use, and its latest few results for longer."""
    in_use = weakref.WeakValueDictionary[Hashable, _T]()
    return functools.lru_cache(_REMEMBERED)(lambda *key: in_use.setdefault(key, make(*key)))


_shared_leverage = shared(Leverage)


def leverage_of(targets: Targets, steps_per_year: int) -> Leverage:
    """Return the leverage function. Scenarios with equal models and surfaces share it."""
    return _shared_leverage(targets, min(steps_per_year, _DAYS))


@lanewise
def _add_payoffs(levels: View, weights: View, strikes: View, signs: View, out: View, j: Pack) -> None:
    price, share = Cell(levels[0, 0:].like(0)), Cell(levels[0, 0:].like(0))
    for tile in span(levels.shape[0]):
        gain = signs[j] * (levels[tile, 0:] - strikes[j])
        price.value += weights[tile, 0:] * gain.at_least(0)
        share.value += (gain > 0).select(gain.like(1), 0)
    out[0, j, 0:], out[1, j, 0:] = price.value, share.value


@kernel
def _payoffs(levels: np.ndarray, weights: np.ndarray, strikes: np.ndarray, signs: np.ndarray) -> np.ndarray:
    out = blank_rows(2 * len(strikes)).reshape(2, len(strikes), LANES)
    for j in range(len(strikes)):
        _add_payoffs(levels, weights, strikes, signs, out, j)
    return out


class _Period:
    """Holds the sample's levels before one period, and the model's returns in it."""

    def __init__(
        self, levels: np.ndarray, returns: np.ndarray, weights: np.ndarray, years: float, strikes: np.ndarray
    ) -> None:
        self._weights = weights.astype(np.float32).reshape(-1, LANES)
        self._levels, self._returns = self._centred(levels.reshape(-1, LANES)), returns
        self._years, self._strikes = years, strikes

    def _centred(self, levels: np.ndarray) -> np.ndarray:
        """Take out the sampling error of the forward."""
        return levels / np.sum(levels * self._weights)

    def _prices(self, levels: np.ndarray) -> np.ndarray:
        """Return the out-of-the-money prices that the levels pay, and how many lie beyond each strike."""
        strikes, signs = (
            self._strikes.astype(np.float32),
            np.where(self._strikes < 1, -1, 1).astype(np.float32),
        )
        return _payoffs(levels.reshape(-1, LANES), self._weights, strikes, signs).sum(axis=2, dtype=float)

    def _moved(self, factors: np.ndarray, sums: np.ndarray = NO_SUMS) -> np.ndarray:
        levels, steps = aligned_copy(self._levels), self._returns.shape[1]
        scale(levels, self._returns, table(self._strikes, factors)[None].repeat(steps, axis=0), sums)
        return self._centred(levels)

    def _blank_sums(self) -> np.ndarray:
        return pack_rows(3 * len(self._levels)).reshape(-1, 3, LANES)

    def own_squares(self, has_jumps: bool) -> np.ndarray:
        """Return each path's sum of the model's squared log returns, less what the skew adds to daily ones.

        A model's variance leaves that out, unless it comes from jumps. It grows as the root of a step.
        """
        self._moved(np.ones(len(_Z)), sums := self._blank_sums())
        daily = 0 if has_jumps else math.sqrt(self._returns.shape[1] / self._years / _DAYS)
        return (sums[:, 1] - daily * (sums[:, 1] - sums[:, 2])).ravel()

    def paid(self, factors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each path's level at the period's end, and its sum of squared log returns on the way."""
        sums = self._blank_sums()
        return self._moved(factors, sums).ravel(), sums[:, 1].ravel()

    def _highest(self) -> np.ndarray:
        """Return the greatest L, by strike, at which the largest falls hardly ever meet `LEAST_SHARE`."""
        falls = -functools.reduce(np.minimum, self._returns.swapaxes(0, 1)).ravel()  # faster than min()
        worst = np.flatnonzero(falls > np.partition(falls, -_WORST)[-_WORST])
        falls, levels, weights = (each.ravel()[worst] for each in (falls, self._levels, self._weights))
        trials = np.geomspace(1, 64, 13)
        gains = np.maximum(LEAST_SHARE * (1 - falls) - (1 - trials[:, None] * falls), 0)
        drifts = hat_sums(self._strikes, levels, gains * levels * abs(weights)) / self._years
        return np.array([np.interp(_MOST_DRIFT, each, trials) for each in drifts.T])

    def fit_first(self, prices: np.ndarray) -> np.ndarray:
        """Return L for the first step. The ATM price is then proportional to it."""
        ones = np.ones(len(_Z))
        return ones * prices[_ATM] / self._prices(self._moved(ones))[0, _ATM]

    def fit(self, prices: np.ndarray, variance: float, shape: np.ndarray) -> np.ndarray:
        """Return L at the strikes, starting from a multiple of `shape`.

        What a period adds to an option's price grows about as L squared at its strike. So does the part of
        the variance that is realised near each strike.
        """
        before = self._prices(self._levels)[0]

        def shortfalls(levels: np.ndarray) -> np.ndarray:
            paid, hits = self._prices(levels)
            logs = np.log(np.maximum(prices - before, 1e-12) / np.maximum(paid - before, 1e-12))
            return logs * hits / (hits + _FEW_PATHS)

        middle = np.exp(0.5 * shortfalls(self._moved(shape))[_ATM].clip(-6, 6))
        limits = np.minimum(np.multiply(_RANGE, middle)[:, None], self._highest())
        factors = (shape * middle).clip(*limits)
        for i in range(_ROUNDS):
            if i % 2:
                levels = self._moved(factors)
            else:  # the squares cost half as much again, and can be foreseen for a round
                levels, squares = self.paid(factors)
                places = np.sqrt(levels * self._levels.ravel())
                parts = hat_sums(self._strikes, places, squares[None] * self._weights.ravel())[0] / factors**2
            factors = factors * np.exp(0.5 * shortfalls(levels).clip(-1, 1) * (np.arange(len(_Z)) > 0))
            factors = factors.clip(*limits)
            now = parts * factors**2
            short = (variance - now.sum()) / (now[0] + _LEAST_WING * now.sum() + 1e-30)
            factors[0] *= np.sqrt(1 + short.clip(-0.6, 1.5))
            factors = factors.clip(*limits)
        return factors
