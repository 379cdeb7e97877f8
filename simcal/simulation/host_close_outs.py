"""The close-out dates that a host's Dataset lacks, bridged between the dates that it has.

A Brownian bridge is the straight line between two dates, plus a second, independent move of the same law.
The path's own move over the next period serves as that, with a random sign. So spots, vols, rates and the
host's values keep their local variances and all their correlations, and no model of the host is needed.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from simcal.errors import InputError
from simcal.kernels.random import by_path, normals
from simcal.market.dates import DAYS_PER_YEAR
from simcal.market.grid import at_the_money
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.host_source import HIGHEST_VOL
from simcal.state.recorded_source import RECORDED_TOLERANCE, RecordedDates
from simcal.state.source import Arrays, Source
from simcal.trades.portfolio import FEWEST_PILOT_PATHS

_STREAM = 2**28 - 1  # apart from the streams of `Drivers`, and of the bridged fixings
_ACCUMULATED = ("discount", "accounts")  # integrals of the rates, which are smooth between two dates
_STILL = 1e-3  # a period in which a number moves by less than this share of the bridged one's tells nothing
_MOST_DAYS = 10
"""Longer moves understate the correlation of a spot with its vols. On monthly dates, the positions of
examples/benchmarks/host_close_outs.py would have an EPE up to 13% too high, and a PFE 22%."""
_PATHS_PER_TERM, _FAR = 10, 3.0  # of the regression of a host's values, whose slopes are flat beyond 3 sigma


class Gap(NamedTuple):
    """A missing date. Period p runs from the host's date p to p + 1, and date 0 is day 0."""

    start: int
    """The host's last date before it."""
    period: int
    """The period that it lies in. After the host's last date, this is the last period."""
    donor: int
    """The period that gives the second move."""
    share: float
    """The time since `start`, over the length of `period`."""

    @property
    def is_inside(self) -> bool:
        return self.start == self.period


class Law(NamedTuple):
    """Some numbers' mean moves over a gap's two periods, and their deviations."""

    mean: np.ndarray
    deviation: np.ndarray
    donor_mean: np.ndarray
    donor_deviation: np.ndarray

    @classmethod
    def of(cls, own: np.ndarray, donor: np.ndarray) -> Law:
        moves = map(np.ma.masked_invalid, (own, donor))
        return cls(*(np.ma.filled(x, 0.0) for each in moves for x in (each.mean(axis=0), each.std(axis=0))))

    def moved(self, gap: Gap, own: np.ndarray, donor: np.ndarray, signs: np.ndarray) -> np.ndarray:
        """Return the move from the gap's `start` to its date, from the moves over its two periods."""
        own, donor, share = own - self.mean, donor - self.donor_mean, gap.share
        is_telling = self.donor_deviation > _STILL * self.deviation
        scale = self.deviation / np.where(is_telling, self.donor_deviation, 1)
        second = np.where(is_telling & ~np.isnan(donor), donor * scale, own) * _along_paths(signs, own)
        if not gap.is_inside:
            return share * self.mean + np.sqrt(share) * second
        return share * (self.mean + own) + np.sqrt(share * (1 - share)) * second


class CloseOuts:
    """The `steps` of a run that are not among a host's `times`. `seed` is the run's."""

    def __init__(self, times: np.ndarray, steps: np.ndarray, seed: int) -> None:
        is_missing = (steps > SAME_TIME) & ~RecordedDates(times, times).has_times(steps)
        self.missing, self._seed = steps[is_missing], seed
        self.given, self.times = times, np.sort(np.append(times, self.missing))
        """The host's dates, without and with the missing ones."""
        self.has_day_0 = bool(times[0] < RECORDED_TOLERANCE)
        self.dates = np.append(0, times[int(self.has_day_0) :])
        """The host's dates from day 0 on."""
        self._order, last = np.argsort(np.append(times, self.missing)), len(self.dates) - 2
        self.gaps = []
        for time, start in zip(self.missing, self.dates.searchsorted(self.missing) - 1, strict=True):
            period = min(start, last)
            donor = period + 1 if period < last else 0  # the furthest back has least to do with the state
            share = (time - self.dates[start]) / (self.dates[period + 1] - self.dates[period])
            self.gaps.append(Gap(start, period, donor, share))

    def __bool__(self) -> bool:
        return bool(self.gaps)

    def lack(self, advice: str) -> InputError:
        return InputError(
            f"the scenarios lack the close-out date {self.missing[0]:.6g} (in years), which {advice}. A "
            "margin period has one after day 0 and after each output date, and those are `times`"
        )

    def check_sample(self, paths: int) -> None:
        if paths < FEWEST_PILOT_PATHS:
            raise self.lack(f"is bridged only on {FEWEST_PILOT_PATHS} paths or more")

    def signs(self, paths: range) -> np.ndarray:
        """Return +1 or -1 for each (gap, path). Gaps that follow the same date share them."""
        tiles, first = normals(self._seed, _STREAM, paths, range(len(self.dates)))
        return np.where(by_path(tiles, len(paths))[[first + gap.start for gap in self.gaps]] < 0, -1.0, 1.0)

    def from_day_0(self, array: np.ndarray, today: np.ndarray) -> np.ndarray:
        """Return (path, time, ...) on `dates`."""
        first = np.broadcast_to(today, array[:, 0].shape)[:, None]
        return np.concatenate([first, array[:, int(self.has_day_0) :]], axis=1, dtype=float)

    def merged(self, known: np.ndarray, missing: list[np.ndarray]) -> np.ndarray:
        """Return (path, time, ...) on `times`."""
        return np.concatenate([known, np.stack(missing, axis=1).astype(known.dtype)], axis=1)[:, self._order]


def _moves(levels: np.ndarray, gap: Gap) -> tuple[np.ndarray, np.ndarray]:
    """Return the moves of `levels` (path, date, ...) over a gap's period and over its donor."""
    return levels[:, gap.period + 1] - levels[:, gap.period], levels[:, gap.donor + 1] - levels[:, gap.donor]


def _along_paths(numbers: np.ndarray, like: np.ndarray) -> np.ndarray:
    return numbers.reshape(-1, *[1] * (like.ndim - 1))


class BridgedMarket:
    """This fills in the market of a host with its own surfaces.

    `sample` has its first paths' inputs, and `until` is the last payment of a trade under a margin period.
    """

    def __init__(
        self, close_outs: CloseOuts, source: Source, today: Arrays, sample: Arrays, until: float
    ) -> None:
        self._close_outs, self._today, markets = close_outs, today, source.markets.values()
        times = np.append(close_outs.dates, close_outs.missing)
        self._cash = np.transpose([each.dividends_ahead(times) for each in markets])
        self._means = np.transpose([each.pure.forward(times) for each in markets])
        close_outs.check_sample(len(sample["spot"]))
        self._grid = source.grid
        self._laws = {
            name: [Law.of(*self._moves(name, logs, sample, gap)) for gap in close_outs.gaps]
            for name, logs in ((name, self._logs(name, sample)) for name in today)
        }
        for gap, law, time in zip(
            close_outs.gaps, self._laws["implied_vol"], close_outs.missing, strict=True
        ):
            days = round(np.diff(close_outs.dates)[gap.period] * DAYS_PER_YEAR)
            if law.deviation.max() <= _STILL:
                continue
            if days > _MOST_DAYS:
                raise InputError(
                    f"the scenarios lack the close-out date {time:.6g} (in years), and their dates there are "
                    f"{days} days apart. Moving vols are bridged over at most {_MOST_DAYS} days: give "
                    "weekly dates, or a close-out date after day 0 and after each output date in `times`"
                )
            # A move with a random sign has no skew. With nothing else to go on, a PFE would be 35% off.
            if not gap.is_inside and until > close_outs.dates[-1] + RECORDED_TOLERANCE:
                raise InputError(
                    f"the scenarios lack the close-out date {time:.6g} (in years), and moving vols cannot be "
                    f"bridged past their last date, {close_outs.dates[-1]:.6g}: give output dates as `times` "
                    "that end a margin period before that, or give later scenarios"
                )

    def spots(self, paths: range, inputs: Arrays) -> np.ndarray:
        """Return the spots (path, time, underlying) on day 0, the host's later dates and the missing ones."""
        known = self._close_outs.from_day_0(inputs["spot"], self._today["spot"])
        return np.concatenate([known, np.stack(self._filled("spot", paths, inputs), axis=1)], axis=1)

    def _moves(self, name: str, logs: np.ndarray, inputs: Arrays, gap: Gap) -> tuple[np.ndarray, np.ndarray]:
        """Return `_moves`, with a spot's second move brought from the vol of its own time to the gap's."""
        own, donor = _moves(logs, gap)
        if name != "spot":
            return own, donor
        now, first, last = (self._short_variances(inputs, x) for x in (gap.start, gap.donor, gap.donor + 1))
        return own, donor * np.sqrt(np.nan_to_num(2 * now / (first + last), nan=1.0))

    def _short_variances(self, inputs: Arrays, date: int) -> np.ndarray:
        """Return the ATM variances (path, underlying) of the shortest expiry, or NaN where one is missing."""
        place = date - 1 + self._close_outs.has_day_0
        vols = inputs["implied_vol"][:, place] if date else self._today["implied_vol"][None]
        vols = np.where((vols > 0) & (vols <= HIGHEST_VOL), vols, np.nan)
        flat = vols.reshape(-1, *self._grid.shape)
        return at_the_money(self._grid.log_strikes(flat), flat)[:, 0].reshape(vols.shape[:2]) ** 2

    def _logs(self, name: str, inputs: Arrays) -> np.ndarray:
        """Return the logarithms that are bridged. Spots lose their cash dividends and their known growth."""
        levels, known = (
            self._close_outs.from_day_0(inputs[name], self._today[name]),
            len(self._close_outs.dates),
        )
        if name == "spot":
            levels = (levels - self._cash[:known]) / self._means[:known]
        is_usable = (levels > 0) & (levels <= (HIGHEST_VOL if name == "implied_vol" else np.inf))
        return np.log(np.where(is_usable, levels, np.nan))

    def _filled(self, name: str, paths: range, inputs: Arrays) -> list[np.ndarray]:
        """Return one of the `inputs` on each missing date."""
        close_outs, logs, filled = self._close_outs, self._logs(name, inputs), []
        dates = zip(close_outs.gaps, self._laws[name], close_outs.signs(paths), strict=True)
        for place, (gap, law, signs) in enumerate(dates, len(close_outs.dates)):
            own, donor = self._moves(name, logs, inputs, gap)
            move = gap.share * own if name in _ACCUMULATED else law.moved(gap, own, donor, signs)
            level = np.exp(logs[:, gap.start] + move)
            filled.append(level * self._means[place] + self._cash[place] if name == "spot" else level)
        return filled

    def __call__(self, paths: range, inputs: Arrays) -> dict[str, np.ndarray]:
        """Return a block's `inputs` on the host's dates and the missing ones."""
        filled = {name: self._filled(name, paths, inputs) for name in self._laws}
        return {**inputs, **{name: self._close_outs.merged(inputs[name], x) for name, x in filled.items()}}


class BridgedValues:
    """This fills in the values of a host's trades, which are worth `today` (trade,) and end at `ends`.

    The `spots` of a missing date are known by then, as in `BridgedMarket.spots`. The values follow those, by
    slopes that are regressed on the `sample`. Only what the spots leave unexplained is bridged.
    """

    def __init__(
        self,
        close_outs: CloseOuts,
        today: np.ndarray,
        ends: np.ndarray,
        sample: Arrays,
        spots: np.ndarray,
    ) -> None:
        if "host_payment" not in sample:
            raise close_outs.lack("is bridged only if `host_payment` tells a payment from a change of value")
        close_outs.check_sample(len(sample["host_value"]))
        self._close_outs, self._today, self._ends = close_outs, today, ends
        gains, logs = self._gains(sample), np.log(spots)
        periods = {period for gap in close_outs.gaps for period in (gap.period, gap.donor)}
        self._slopes = {period: _Slopes(logs, gains, period) for period in periods}
        self._laws = [Law.of(*self._unexplained(gains, logs, gap)) for gap in close_outs.gaps]

    def _gains(self, inputs: Arrays) -> np.ndarray:
        """Return the values plus all payments so far."""
        values = self._close_outs.from_day_0(inputs["host_value"], self._today)
        return values + self._close_outs.from_day_0(inputs["host_payment"], np.zeros(1)).cumsum(axis=1)

    def _unexplained(self, gains: np.ndarray, logs: np.ndarray, gap: Gap) -> tuple[np.ndarray, np.ndarray]:
        own, donor = (
            gain - self._slopes[period].gain(logs[:, period], move)
            for period, gain, move in zip(gap[1:3], _moves(gains, gap), _moves(logs, gap), strict=True)
        )
        return own, donor

    def __call__(self, paths: range, inputs: Arrays, spots: np.ndarray) -> dict[str, np.ndarray]:
        """Return `host_value` and `host_payment` on the host's dates and the missing ones."""
        close_outs, gains, logs = self._close_outs, self._gains(inputs), np.log(spots)
        levels, values = close_outs.from_day_0(inputs["host_value"], self._today), []
        dates = zip(close_outs.gaps, self._laws, close_outs.signs(paths), close_outs.missing, strict=True)
        for i, (gap, law, signs, time) in enumerate(dates, len(close_outs.dates)):
            move = law.moved(gap, *self._unexplained(gains, logs, gap), signs)
            move += self._slopes[gap.period].gain(logs[:, gap.start], logs[:, i] - logs[:, gap.start])
            # A trade that stays at 0 has ended on that path.
            has_ended = (levels[:, gap.start] == 0) & (_moves(gains, gap)[0] == 0 if gap.is_inside else True)
            values.append(
                np.where(
                    has_ended | (self._ends <= time + RECORDED_TOLERANCE), 0, levels[:, gap.start] + move
                )
            )
        paid = close_outs.merged(
            inputs["host_payment"].astype(float), [np.zeros_like(each) for each in values]
        )
        return {
            "host_value": close_outs.merged(inputs["host_value"].astype(float), values),
            "host_payment": self.paid_by_end(paid),
        }

    def paid_by_end(self, paid: np.ndarray) -> np.ndarray:
        """Move the last payment (path, time, trade) of a trade that ends by a missing date to that date."""
        times = self._close_outs.times
        for trade, end in enumerate(self._ends.tolist()):
            first = int(times.searchsorted(end - RECORDED_TOLERANCE))
            later = self._close_outs.dates[self._close_outs.dates >= end - RECORDED_TOLERANCE]
            if len(later) and (told := int(times.searchsorted(later[0] - SAME_TIME))) != first:
                paid[:, [first, told], trade] = paid[:, [told, first], trade]
        return paid


class _Slopes:
    """How trades' gains over a `period` follow the log spots. Each slope is a parabola in its own spot."""

    def __init__(self, logs: np.ndarray, gains: np.ndarray, period: int) -> None:
        levels, moves = logs[:, period], logs[:, period + 1] - logs[:, period]
        self._centre, self._spread = levels.mean(axis=0), np.maximum(levels.std(axis=0), 1e-6)
        self._powers = 3 if 3 * _PATHS_PER_TERM * levels.shape[1] <= len(levels) else 1
        terms = np.column_stack([np.ones(len(levels)), *self._terms(levels, moves)])
        self._weights = np.linalg.lstsq(terms, gains[:, period + 1] - gains[:, period], 1e-6)[0][1:]

    def _terms(self, levels: np.ndarray, moves: np.ndarray) -> list[np.ndarray]:
        scores = ((levels - self._centre) / self._spread).clip(-_FAR, _FAR)
        return [term for power in range(self._powers) for term in (moves * scores**power).T]

    def gain(self, levels: np.ndarray, moves: np.ndarray) -> np.ndarray:
        """Return the gains (path, trade) that the `moves` of the log spots from these `levels` explain."""
        found = np.zeros((len(levels), self._weights.shape[1]))
        for term, weights in zip(self._terms(levels, moves), self._weights, strict=True):
            found += term[:, None] * weights  # a matrix product's bits would vary with the block
        return found


def market_today(source: Source, labels: list[str], tenors: np.ndarray, inputs: Mapping[str, int]) -> Arrays:
    """Return day 0's row of each of the market's `inputs`, which have these numbers of dimensions."""
    markets, curves = source.markets.values(), source.curves.day0
    surfaces = source.today().underlyings.values()
    bonds = [curves[code](tenors)[:, 0] for code in (labels if inputs.get("bonds") == 4 else [None])]
    rows = {
        "spot": np.array([each.spot for each in markets]),
        "implied_vol": np.array([each.surfaces()[0] for each in surfaces]),
        "forwards": np.array([each.forward(source.grid.times) for each in markets]),
        "bonds": np.array(bonds if inputs.get("bonds") == 4 else bonds[0]),
        **dict.fromkeys(_ACCUMULATED, np.ones(())),
    }
    return {name: rows[name] for name in inputs if name in rows}
