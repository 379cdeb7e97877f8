"""A host's moves from date to date, and the normal law that turns them into Brownian drivers.

A spot's move is the log return of its pure spot, less what its day-0 mean and the host's rates explain. A
rate's move is the change of its Hull-White state x, less the reversion. The state is read off the shortest
bond. Moves are keyed as the processes of a `Scenario` are: by an underlying's name, or by a `Rate`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from simcal.errors import InputError
from simcal.market.currencies import Currencies
from simcal.market.curves import Curve, Market
from simcal.market.rates import MAX_VOL, HullWhite
from simcal.scenarios.rates import Rate
from simcal.scenarios.timeline import SAME_TIME

Key = str | Rate
Moves = dict[Key, np.ndarray]

FEWEST_PATHS = 32
"""With fewer, a host's vol cannot be measured to an eighth."""
_CONSTANT = HullWhite(0, 0)
_STILL = 1e-6  # a log's spread over the paths that is only rounding, even of float32
_RATE_PIECES = (1, 2, 3, 5, 7, 10, 15, 20, 30)  # years; few, since each adds to the cost of every surface
_SAME_RATE_VOL = 0.05  # relative; pieces that agree so well make one constant vol
# A sample is refused if it misses its law by so many standard errors, and by a margin besides.
_ERRORS = 6
_VOL_MARGIN, _KURTOSIS_MARGIN, _CORRELATION_MARGIN = 0.03, 0.3, 0.1
_SHARPE_MARGIN = 0.01  # a driver's drift a year: 0.2% of the spot at a vol of 20%
_DRIFT_MARGIN = 0.25  # a year: more than any real-world drift


class HostDate(NamedTuple):
    """What a host gives on one of its dates, as logarithms with the paths last. Rates are by currency."""

    time: float
    spots: Mapping[str, np.ndarray]
    """Without the value of cash dividends."""
    discount: np.ndarray | None
    tenors: np.ndarray
    bonds: Mapping[str | None, np.ndarray]
    accounts: Mapping[str | None, np.ndarray]

    def bond_shifts(self, currencies: Currencies, name: str | None) -> np.ndarray:
        """Return the log bonds (tenor, path) less the day-0 market's forwards."""
        rate = currencies[name].rate
        return self.bonds[name] + (rate.integral(self.time + self.tenors) - rate.integral(self.time))[:, None]


def rates_of(currencies: Currencies, name: str) -> list[tuple[str | None, int]]:
    """Return the currencies at whose rates an underlying grows, with their signs."""
    return [(currencies.of[name], 1), *((foreign, -1) for foreign in currencies.pairs.get(name, ())[:1])]


def is_random(logs: np.ndarray) -> bool:
    return bool(np.ptp(logs, axis=-1).max() > _STILL)


class HostMoves:
    """This follows one block of a host's paths from date to date."""

    def __init__(self, markets: Mapping[str, Market], currencies: Currencies, paths: int) -> None:
        self._markets, self._currencies, self._time = markets, currencies, 0.0
        self._levels: Moves = dict.fromkeys([*markets, *map(Rate, currencies)], np.zeros(paths))
        self.accounts = dict.fromkeys(currencies, np.zeros(paths))
        """The log of each bank account, less the day-0 curve's."""
        self.density = np.zeros(paths)
        """The log density of the risk-neutral measure. It is 0 if the host discounts by the bank account."""

    def to(self, date: HostDate) -> Moves:
        """Go on to the next date, and return the moves there."""
        currencies, before, levels, length = self._currencies, self._levels, {}, date.time - self._time
        moves, accounts = Moves(), dict(self.accounts)
        for name, currency in currencies.items():
            model, key, day0 = currency.model or _CONSTANT, Rate(name), currency.rate.integral(date.time)
            if name in date.bonds:
                level, slope = model.bond_terms(date.time, date.time + date.tenors[0])
                levels[key] = state = (date.bond_shifts(currencies, name)[0] - level) / slope
                moves[key] = state - math.exp(-model.reversion * length) * before[key]
                accounts[name] = accounts[name] + 0.5 * length * (state + before[key])
            if name in date.accounts:
                accounts[name] = date.accounts[name] - day0
            if name == currencies.base and date.discount is not None:
                if name not in date.bonds and name not in date.accounts:
                    accounts[name] = -date.discount - day0
                self.density = date.discount + day0 + accounts[name]
        spots = Moves()
        for underlying, market in self._markets.items():
            earned = sum(sign * accounts[name] for name, sign in rates_of(currencies, underlying))
            spots[underlying] = date.spots[underlying] - np.log(market.pure.expected_spot(date.time)) - earned
            moves[underlying] = spots[underlying] - before[underlying]
        self._levels = dict(itertools.chain(before.items(), levels.items(), spots.items()))
        self.accounts, self._time = accounts, date.time
        return moves


@dataclass(frozen=True, eq=False)
class HostLaw:
    """The risk-neutral means and deviations of the moves to each of `times`, which are after day 0."""

    times: np.ndarray
    means: Moves
    deviations: Moves
    correlations: Mapping[tuple[Key, Key], float]
    """Those that were measured."""

    @classmethod
    def of_vols(
        cls,
        times: np.ndarray,
        deviations: Mapping[str, np.ndarray],
        currencies: Currencies,
        correlations: Mapping[tuple[Key, Key], float],
    ) -> HostLaw:
        """Work out the law of lognormal spots with these `deviations`, and of the currencies' rate models."""
        edges, sizes, means = np.append(0, times), Moves(deviations.items()), Moves()
        means |= {name: -0.5 * each**2 for name, each in deviations.items()}
        for name, model in ((name, each.model) for name, each in currencies.items() if each.model):
            variances, lengths = model.state_variance(edges), np.diff(edges)
            added = variances[1:] - np.exp(-2 * model.reversion * lengths) * variances[:-1]
            sizes[Rate(name)] = np.sqrt(added.clip(0))
            means[Rate(name)] = 0.5 * (variances[1:] + variances[:-1]) * model.loading(lengths)
        for key in means:  # what is foreign drifts by its covariance with the price of its currency
            for pair, power in currencies[
                key.currency if isinstance(key, Rate) else currencies.of[key]
            ].route:
                means[key] = means[key] - power * correlations.get((key, pair), 0) * sizes[key] * sizes[pair]
        return cls(times, means, sizes, {})

    @classmethod
    def measured(
        cls, dates: Sequence[HostDate], markets: Mapping[str, Market], currencies: Currencies
    ) -> HostLaw:
        """Measure the law on a sample of paths. The rates keep their models' law, so that they follow it."""
        times, count = np.array([date.time for date in dates]), len(dates[0].spots[next(iter(markets))])
        if count < FEWEST_PATHS:
            raise InputError(
                f"{count} paths are too few to measure the host's vols: give at least {FEWEST_PATHS}, "
                "or state `host_vol`"
            )
        keys: list[Key] = [*markets, *(Rate(name) for name, each in currencies.items() if each.model)]
        means, deviations = np.empty((2, len(keys), len(times)))
        host, products = HostMoves(markets, currencies, count), np.zeros((len(keys), len(keys)))
        for i, date in enumerate(dates):
            density, found = host.density, host.to(date)
            moves = np.array([found[key] for key in keys])
            centred, deviations[:, i] = moves - moves.mean(axis=1, keepdims=True), moves.std(axis=1)
            # By Girsanov's theorem, a change of measure adds the covariance with its log density.
            means[:, i] = moves.mean(axis=1) + (centred * (host.density - density)).mean(axis=1)
            scores = centred / np.maximum(deviations[:, i, None], 1e-300) * (deviations[:, i, None] > 1e-12)
            products += np.einsum("ap,bp->ab", scores, scores)
        sizes = np.sqrt(np.maximum(np.diag(products), 1e-300))
        matrix = np.where(np.eye(len(keys), dtype=bool), 1, (products / np.outer(sizes, sizes)).clip(-1, 1))
        pairs = itertools.product(enumerate(keys), repeat=2)
        correlations = {(a, b): float(matrix[i, j]) for (i, a), (j, b) in pairs}
        stated = cls.of_vols(times, dict(zip(markets, deviations, strict=False)), currencies, correlations)
        for name, own in zip(markets, means, strict=False):
            _check_drift(name, markets[name], times, own - stated.means[name], stated.deviations[name], count)
            stated.means[name] = own
        return cls(times, stated.means, stated.deviations, correlations)

    def scores(self, moves: Moves, place: int) -> Moves:
        """Return the moves to `times[place]` as standard normals."""
        return {
            key: (moves[key] - self.means[key][place]) * (1 / size[place] if size[place] > 1e-12 else 0)
            for key, size in self.deviations.items()
        }


def _check_drift(
    name: str, market: Market, times: np.ndarray, gaps: np.ndarray, deviations: np.ndarray, paths: int
) -> None:
    """A measured mean is taken out of the returns, which would hide a market with another spot."""
    allowed = _ERRORS * deviations / math.sqrt(paths) + _DRIFT_MARGIN * np.diff(times, prepend=0) + _STILL
    if abs(gaps[0]) > allowed[0]:
        raise InputError(
            f"the market of {name} has the spot {market.spot:g}, but the spots at time {times[0]:g} are "
            f"{math.exp(gaps[0]):.3g} times its forward: give the market the host's day-0 spot"
        )


class NormalityCheck:
    """This refuses a block of paths whose scores are clearly not the normals that the model needs."""

    def __init__(self, names: Sequence[str], correlation: np.ndarray) -> None:
        self._names, self._correlation, self._count = names, correlation, 0
        self._products, self._fourths = np.zeros_like(correlation), np.zeros(len(names))
        self._motions, self._time = np.zeros((len(names), 1)), 0.0

    def add(self, time: float, scores: Moves, density: np.ndarray) -> None:
        """Take the scores of the moves to `time`. `density` is that of `HostMoves` there."""
        if not self._names:
            return
        normals = np.array([scores[name] for name in self._names])
        self._motions, self._time = self._motions + math.sqrt(time - self._time) * normals, time
        self._products += normals @ normals.T
        self._fourths += np.square(np.square(normals)).sum(axis=1)
        self._count += normals.shape[1]
        if self._count < FEWEST_PATHS:
            return
        noise, sizes = _ERRORS / math.sqrt(self._count), np.sqrt(np.diag(self._products) / self._count)
        for name, size, fourth in zip(self._names, sizes, self._fourths / self._count, strict=True):
            if abs(size - 1) > _VOL_MARGIN + noise / math.sqrt(2):
                raise InputError(
                    f"the host's returns of {name} are {size:.3g} times as wide as its `host_vol` says: "
                    "give the vol that the host simulates with, and the market its day-0 spot"
                )
            # A sample's kurtosis has a long right tail, so its errors count twice.
            if abs(fourth / size**4 - 3) > _KURTOSIS_MARGIN + 2 * noise * math.sqrt(24):
                raise InputError(
                    f"the host's returns of {name} have the kurtosis {fourth / size**4:.3g}, so they are not "
                    "normal and cannot drive a `model`: give lognormal spots, or the host's own `implied_vol`"
                )
        self._check_means(np.exp(density) * self._motions)
        found = self._products / self._count / np.outer(sizes, sizes)
        for i, j in np.argwhere(abs(found - self._correlation) > _CORRELATION_MARGIN + noise)[:1]:
            raise InputError(
                f"the host's returns of {self._names[i]} and {self._names[j]} have the correlation "
                f"{found[i, j]:.2f}, and not {self._correlation[i, j]:.2f}: give the host's own `correlation`"
            )

    def _check_means(self, motions: np.ndarray) -> None:
        """A driver that drifts would make every value drift."""
        paths = motions.shape[1]
        for name, each in zip(self._names, motions, strict=True) if paths >= FEWEST_PATHS else ():
            if abs(each.mean()) > _ERRORS * each.std() / math.sqrt(paths) + _SHARPE_MARGIN * self._time:
                side = "above" if each.mean() > 0 else "below"
                raise InputError(
                    f"by time {self._time:g}, the host's spots of {name} lie {side} "
                    "its market's forwards: give the market the host's spot, rate, `dividend` and any `drift`"
                )


def measured_rate_model(dates: Iterable[HostDate], name: str | None) -> HullWhite | None:
    """Return the Hull-White model that moves as a currency's bonds do, or None if they are not random.

    The reversion gives the middle tenor's moves beside the shortest's, as nearly as its limits allow.
    """
    dates = [date for date in dates if date.time > SAME_TIME and name in date.bonds]
    if not any(is_random(date.bonds[name]) for date in dates):
        return None
    tenors, times = dates[0].tenors, np.array([date.time for date in dates])
    middle, lengths = len(tenors) // 2, np.diff(times, prepend=0)
    short, long = (
        np.array([date.bonds[name][i] - date.bonds[name][i].mean() for date in dates]) for i in (0, middle)
    )
    reversion = 0.0
    if middle:
        trials = np.linspace(2, -0.1, 421)
        loadings = np.array([HullWhite(each, 0).loading(tenors[[0, middle]]) for each in trials])
        reversion = float(np.interp(long.std() / short.std(), loadings[:, 1] / loadings[:, 0], trials))
    states = short / HullWhite(reversion, 0).loading(tenors[0])
    moves = states - np.exp(-reversion * lengths)[:, None] * np.vstack([0 * states[:1], states[:-1]])
    weights = -np.expm1(-2 * reversion * lengths) / (2 * reversion) if reversion else lengths
    ends, pieces = np.unique(np.searchsorted(_RATE_PIECES, times - 0.5 * lengths), return_inverse=True)
    variances = moves.var(axis=1, ddof=1)
    vols = np.sqrt(np.bincount(pieces, variances) / np.bincount(pieces, weights))
    if vols.max() > MAX_VOL:
        raise InputError(
            f"the host's `bonds`{f' in {name}' if name else ''} move with a vol of {vols.max():.3g}, "
            f"above the limit of {MAX_VOL:g}: they must be discount factors, by years to maturity"
        )
    mean, noise = (
        math.sqrt(variances.sum() / weights.sum()),
        np.sqrt(2 / np.bincount(pieces) / states.shape[1]),
    )
    if (abs(vols / mean - 1) <= _SAME_RATE_VOL + noise).all():
        return HullWhite(reversion, mean)
    return HullWhite(reversion, Curve(np.append(_RATE_PIECES, 2 * _RATE_PIECES[-1])[ends], vols))
