"""Forwards and discount factors from a call and a put at the same strike.

For European options, call - put = discount x (forward - strike). For American ones, the forward and the rate
are those under which the two have the same vol.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from simcal.market.american import CashDividends, american_price, american_vol

_PAIRS = 30  # the most of one expiry that are used
_GOOD_RATE = 0.001  # the standard error up to which an expiry keeps its own rate
_RATE_DRIFT = 0.003  # how far apart the zero rates of expiries a year apart may be
# A run discounts with the implied rate, so past this standard error the rate counts as unknown. So it does
# outside this range, or if expiries differ by more. tests/formats/test_weaker_columns.py tries noisy closes.
_USABLE_RATE = 0.005
_RATES, _RATE_SPREAD = (-0.03, 0.6), 0.1
_FEW_PAIRS = 5  # fewer may lie near a line by chance, so they count as noisy as the other expiries
# Read as a yield, a cash dividend moves the next expiry's vols by 0.3 to 0.5 times the fall that it then
# seems to give the forward, as a share of the spot and over the root of the expiry. This is about 50 bp.
_LARGE_FALL = 0.015
_HIDDEN_DIVIDEND = 1.5  # times that fall, since early exercise hides a part of it


class Pairs(NamedTuple):
    """One expiry's calls and puts, nearest the money first. `forward` and `rate` are NaN unless stated."""

    expiry: float
    strike: np.ndarray
    call: np.ndarray
    put: np.ndarray
    forward: float
    rate: float
    cash: CashDividends

    def take(self, rows: np.ndarray | slice) -> "Pairs":
        return self._replace(strike=self.strike[rows], call=self.call[rows], put=self.put[rows])

    def spread_out(self) -> "Pairs":
        """Sample all the pairs that have some time value, since early exercise shows deep in the money."""
        cheaper = np.minimum(self.call, self.put)
        rows = np.flatnonzero(cheaper >= 0.05 * cheaper[0])
        return self.take(rows[:: -(-len(rows) // _PAIRS)])


class ParityFit(NamedTuple):
    """The forward and the zero rate that one expiry's pairs imply."""

    forward: float
    rate: float
    rate_error: float
    """The standard error, which is infinite if the pairs give no sensible rate."""
    misses: np.ndarray
    """By pair, in units of price."""


class Implied(NamedTuple):
    """What all the pairs imply."""

    by_expiry: pd.DataFrame
    """`forward` and `discount`."""
    rate_error: float
    """The standard error of the mean rate. It is infinite for implausible rates, and 0 for stated ones."""

    @property
    def has_usable_rate(self) -> bool:
        return self.rate_error <= _USABLE_RATE


def pairs_of(options: pd.DataFrame, cash: CashDividends) -> list[Pairs]:
    """Match calls with puts by expiry and strike, with the pairs nearest the money first.

    `options` has the columns expiry, strike, side (1 or -1), price, forward and discount.
    """
    prices = options.groupby(["expiry", "strike", "side"]).price.median().unstack().reindex(columns=[1, -1])
    stated, found = options.groupby("expiry")[["forward", "discount"]].median(), []
    for expiry, smile in prices.dropna().groupby(level=0):
        forward, discount = stated.loc[expiry]
        call, put = smile.to_numpy().T
        strike = smile.index.get_level_values(1).to_numpy()
        pairs = Pairs(expiry, strike, call, put, forward, -np.log(discount) / expiry, cash)
        # The median is not misled by a stale pair far away whose two prices happen to be equal.
        near = np.argsort(abs(call - put), kind="stable")[:5]
        found.append(
            pairs.take(np.argsort(abs(strike - np.median((strike + call - put)[near])), kind="stable"))
        )
    return found


def slope(pairs: Pairs) -> float:
    """Estimate the fall of call - put per unit of strike, by medians that ignore a few stale prices."""
    from scipy.stats import siegelslopes

    gap, strike = (pairs.call - pairs.put)[:_PAIRS], pairs.strike[:_PAIRS]
    if len(gap) == 1:
        return gap[0] / (pairs.forward - strike[0]) if abs(strike[0] / pairs.forward - 1) > 0.01 else np.nan
    return -siegelslopes(gap, strike)[0]


def _noise(pairs: Pairs, misses: np.ndarray) -> float:
    # Few pairs can lie on a line by chance, so prices are never trusted beyond a millionth of the strike.
    return max(float(np.std(misses)), 1e-6 * pairs.strike.mean())


def _european(pairs: Pairs) -> ParityFit:
    """Fit European parity: the rate from the slope of call - put, and the forward as the pairs' median."""
    pairs = pairs.take(slice(_PAIRS))
    rate = -np.log(slope(pairs)) / pairs.expiry if np.isnan(pairs.rate) else pairs.rate
    implied = pairs.strike + (pairs.call - pairs.put) * np.exp(rate * pairs.expiry)
    forward = np.median(implied) if np.isnan(pairs.forward) else pairs.forward
    misses = (implied - forward) * np.exp(-rate * pairs.expiry)
    lever = pairs.strike - (pairs.strike.mean() if len(implied) > 1 else forward)
    error = _noise(pairs, misses) / (np.linalg.norm(lever) * pairs.expiry)
    return ParityFit(forward, rate, error if abs(rate) < 1 else np.inf, misses)


def _american(pairs: Pairs, spot: float | None) -> ParityFit:
    """Fit the forward and rate at which each strike's cheaper option has a vol that reprices the dearer.

    Without a spot, there are no dividends.
    """
    from scipy.optimize import least_squares

    pairs, expiry = pairs.spread_out(), pairs.expiry
    level = abs(np.median((pairs.strike + pairs.call - pairs.put)[:3])) or pairs.strike[0]
    is_call = pairs.call < pairs.put
    cheap, dear = np.minimum(pairs.call, pairs.put), np.maximum(pairs.call, pairs.put)
    values = np.array([np.log(pairs.forward / level), pairs.rate])
    free = np.isnan(values)

    def misses(guess: np.ndarray) -> np.ndarray:
        values[free] = guess
        forward, rate = level * np.exp(values[0]), values[1]
        today = spot or forward * np.exp(-rate * expiry)
        terms = today, pairs.strike, expiry, rate, rate - pairs.cash.growth(today, forward, expiry)
        found = american_price(american_vol(cheap, *terms, is_call, pairs.cash), *terms, ~is_call, pairs.cash)
        return np.nan_to_num((found - dear) / level, nan=0.01).clip(-1, 1)

    start, error = np.array([0.0, 0.03])[free], np.inf
    if free.any():
        settings = {"loss": "soft_l1", "f_scale": 2e-4, "xtol": 1e-6, "ftol": 1e-5, "max_nfev": 20}
        fit = least_squares(misses, start, bounds=(-1, 1), gtol=1e-15, **settings)
        start = fit.x
        if free[1] and len(cheap) >= free.sum() and np.linalg.det(curvature := fit.jac.T @ fit.jac) > 0:
            error = _noise(pairs, fit.fun * level) / level * np.sqrt(np.linalg.inv(curvature)[-1, -1])
    found = misses(start) * level
    return ParityFit(level * np.exp(values[0]), values[1], error if abs(values[1]) < 0.99 else np.inf, found)


def looks_american(expiries: list[Pairs], spot: float | None) -> bool | None:
    """Tell whether the options are American, or return None if the prices do not show it.

    One kind of exercise must explain the pairs at least twice as well as the other.
    """
    # A stated rate that is a little off would favour whichever exercise bends its way.
    expiries = [each._replace(forward=np.nan, rate=np.nan) for each in expiries]
    telling = sorted((each.spread_out() for each in expiries), key=lambda p: len(p.strike) ** 2 * p.expiry)
    telling = [each for each in telling[-3:] if len(each.strike) >= 4]
    if not telling:
        return None
    spot = spot or american_spot(expiries)
    european, american = (
        np.mean([np.mean(abs(fit(each).misses)) / each.strike[0] for each in telling]) + 1e-6
        for fit in (_european, lambda each: _american(each, spot))
    )
    return True if european > 2 * american else False if american > 2 * european else None


def after_cash_dividend(expiries: list[Pairs], by_expiry: pd.DataFrame, spot: float) -> float | None:
    """Return an expiry whose pairs show a large cash dividend since the one before, if there is any.

    This is a heuristic. Where the discounted `forward` falls most, American exercise with such a dividend
    must explain the pairs at least twice as well as either exercise without it.
    """
    expiries = [each for each in expiries if each.expiry in by_expiry.index]
    times = np.array([each.expiry for each in expiries])
    falls = -np.diff((by_expiry.forward * by_expiry.discount).loc[times], prepend=spot)
    sizes = np.nan_to_num(falls / spot / np.sqrt(times))
    if not expiries or sizes[i := int(sizes.argmax())] < _LARGE_FALL:
        return None
    pairs = expiries[i]._replace(forward=np.nan, rate=np.nan).spread_out()
    if len(pairs.strike) <= _FEW_PAIRS:
        return None
    # The ex-date is unknown, so two are tried.
    ex_dates = times[i] - np.array([[0.1], [0.5]]) * np.diff(times, prepend=0)[i]
    paying = (pairs._replace(cash=CashDividends(x, _HIDDEN_DIVIDEND * falls[i : i + 1])) for x in ex_dates)
    with_cash, without = (
        min(np.mean(abs(fit.misses)) for fit in fits) + 1e-6 * spot
        for fits in ([_american(x, spot) for x in paying], [_european(pairs), _american(pairs, spot)])
    )
    return pairs.expiry if without > 2 * with_cash else None


def _pooled(expiries: list[Pairs], fit: Callable[[Pairs], ParityFit]) -> Implied:
    """Find each expiry's `forward` and `discount` with the function `fit`.

    An expiry that says little about its rate takes a mean of all, which favours the precise and the near.
    """
    fits = [fit(each) for each in expiries]
    rates, errors = np.array([(each.rate, each.rate_error) for each in fits]).T
    times, is_open = np.array([each.expiry for each in expiries]), np.isnan([each.rate for each in expiries])
    noises = np.array([_noise(pairs, each.misses) for pairs, each in zip(expiries, fits, strict=True)])
    counts = np.array([len(each.misses) for each in fits])
    if (counts > 2).any():
        usual = np.median(noises[counts >= min(counts.max(), _FEW_PAIRS)])
        errors *= np.where(counts < _FEW_PAIRS, np.maximum(usual / noises, 1), 1)
    known = np.isfinite(errors) & np.isfinite(rates)
    for i in np.flatnonzero(is_open & ~(errors <= _GOOD_RATE)):
        variances = errors**2 + (_RATE_DRIFT * (times - times[i])) ** 2
        rate = np.average(rates[known], weights=1 / variances[known]) if known.any() else 0.0
        fits[i] = fit(expiries[i]._replace(rate=rate))
    used = np.array([each.rate for each in fits])
    found = pd.DataFrame(
        {"forward": [each.forward for each in fits], "discount": np.exp(-used * times)}, times
    )
    if not is_open.any():
        return Implied(found, 0.0)
    # The fits ignore a few stale prices, so their errors are those of the other three quarters.
    bulk = [
        np.quantile(abs(each.misses), 0.75) if len(each.misses) > 2 * _FEW_PAIRS else np.inf for each in fits
    ]
    errors *= np.clip(bulk / noises, 0.1, 1)
    error = np.sum(errors[known] ** -2.0) ** -0.5 if known.any() else np.inf
    room = min(2 * error, 1)
    is_plausible = _RATES[0] - room < used.min() <= used.max() < _RATES[1] + room
    return Implied(found, error if is_plausible and np.ptp(used) < _RATE_SPREAD + room else np.inf)


def european_forwards(expiries: list[Pairs]) -> Implied:
    return _pooled(expiries, _european)


def american_forwards(expiries: list[Pairs], spot: float) -> Implied:
    return _pooled(expiries, lambda pairs: _american(pairs, spot))


def american_spot(expiries: list[Pairs]) -> float:
    """Estimate the spot by running the first forward back to day 0, at its growth up to the last.

    With one expiry, there are taken to be no dividends.
    """
    ends, spot = expiries[:: max(len(expiries) - 1, 1)], None
    for _ in range(3):
        fits = [_american(each, spot) for each in ends]
        growth = fits[0].rate
        if len(ends) > 1:
            growth = np.log(fits[1].forward / fits[0].forward) / (ends[1].expiry - ends[0].expiry)
        spot = float(fits[0].forward * np.exp(-growth * ends[0].expiry))
    return spot or np.nan
