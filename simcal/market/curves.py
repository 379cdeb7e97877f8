"""Term structures, and the market of one underlying."""

from __future__ import annotations

import datetime
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from simcal.errors import InputError, floats, increasing, number
from simcal.lazy import lazy
from simcal.market.dates import as_date, years
from simcal.market.surface import VolSurface


@dataclass(frozen=True, init=False)
class Curve:
    """An instantaneous rate, hazard rate or forward variance that is flat between `times` (years).

    `values[i]` holds on (times[i - 1], times[i]]. The last value continues for ever.

    >>> round(float(Curve([1, 2], [0.01, 0.03]).integral(3)), 12)
    0.07
    """

    times: tuple[float, ...]
    values: tuple[float, ...]

    def __init__(self, times: ArrayLike, values: ArrayLike) -> None:
        ends = increasing("a curve's times", times, 0, above=True)
        levels = np.atleast_1d(floats("a curve's values", values))
        if levels.shape != ends.shape or not np.isfinite(levels).all():
            raise InputError(f"a curve needs one finite value for each of its {len(ends)} times")
        object.__setattr__(self, "times", tuple(ends.tolist()))
        object.__setattr__(self, "values", tuple(levels.tolist()))

    @classmethod
    def from_averages(cls, times: ArrayLike, averages: ArrayLike) -> Curve:
        """Build a curve from its averages over [0, time], such as continuous zero rates."""
        given = cls(times, averages)
        totals = np.multiply(given.times, given.values)
        return cls(times, np.diff(totals, prepend=0) / np.diff(given.times, prepend=0))

    @classmethod
    def of(cls, name: str, value: Any, low: float, high: float, *, above: bool = False) -> Curve:
        """Turn a number or a curve into a curve, and refuse values outside the limits."""
        if not isinstance(value, Curve):
            return cls([1.0], [number(name, value, low, high, above=above)])
        for level in value.values:
            number(f"each value of {name}", level, low, high, above=above)
        return value

    @lazy
    def _arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each piece's start, its value, and the integral up to its start."""
        starts, values = np.array((0.0, *self.times[:-1])), np.asarray(self.values)
        return starts, values, np.concatenate([[0], np.cumsum(np.diff(starts) * values[:-1])])

    def _piece(self, time: ArrayLike) -> np.ndarray:
        return self._arrays[0][1:].searchsorted(np.asarray(time))

    def __call__(self, time: ArrayLike) -> np.ndarray:
        return self._arrays[1][self._piece(time)]

    def integral(self, time: ArrayLike) -> np.ndarray:
        """Integrate the curve from day 0 to each `time`, in years."""
        starts, values, before = self._arrays
        piece = self._piece(time)
        return before[piece] + values[piece] * (np.asarray(time) - starts[piece])


def currency_code(name: str, given: Any) -> str | None:
    """Check a currency code such as "EUR", which may be None. Case counts, since GBp is not GBP."""
    if given is None or (isinstance(given, str) and given.isalnum()):
        return given
    raise InputError(f"{name} must be the code of a currency, such as 'EUR', not {given!r}")


class _Unstated(float):
    """A curve that nobody gave. It is 0, but XVA and swaps refuse it as a currency's."""


@dataclass(frozen=True)
class Market:
    """The spot and the day-0 curves of one underlying. Rates are continuous and in decimals.

    `drift` is the spot's expected growth rate in the real world; without it the spot grows at rate -
    dividend. `date` is day 0, and is needed only for calendar dates. Scenarios are anchored to `surface`,
    today's vols by strike / forward, where there is one.

    The spot is in `currency`, whose curve is `rate`. A `rate_model` (`HullWhite`) makes that stochastic.
    With `foreign`, the underlying is an FX rate: the spot is the price of one unit of that currency,
    `dividend` is its curve, and `foreign_rate_model` its model.

    `cash_dividends` maps ex-dates to amounts. The spot is then a `pure` spot, which the model moves, plus the
    value of the dividends to come (Buehler, "Volatility and dividends", 2010). It stays positive.
    """

    spot: float = 100.0
    rate: float | Curve = _Unstated()  # noqa: RUF009
    dividend: float | Curve = _Unstated()  # noqa: RUF009
    drift: float | Curve | None = None
    date: datetime.date | None = None
    surface: VolSurface | None = None
    currency: str | None = None
    rate_model: Any = None
    foreign: str | None = None
    foreign_rate_model: Any = None
    cash_dividends: Any = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "spot", number("spot", self.spot, 0, above=True))
        object.__setattr__(self, "date", self.date and as_date(self.date))
        for name in ("rate", "dividend", "drift")[: 2 if self.drift is None else 3]:
            self.curve(name)
        if not (self.surface is None or isinstance(self.surface, VolSurface)):
            raise InputError(
                f"surface must be a VolSurface, from VolSurface.fit(quotes), not {self.surface!r:.60}"
            )
        for name in ("currency", "foreign"):
            object.__setattr__(self, name, currency_code(name, getattr(self, name)))
        for name in ("rate_model", "foreign_rate_model"):
            if not ((model := getattr(self, name)) is None or hasattr(model, "log_bond_shift")):
                raise InputError(f"{name} must be a HullWhite(reversion, vol), not {model!r}")
        if self.foreign and self.currency in (None, self.foreign):
            raise InputError(f"an FX rate needs the `currency` that the price of {self.foreign} is in")
        if self.foreign_rate_model and not self.foreign:
            raise InputError("a foreign_rate_model needs the `foreign` currency of an FX rate")
        object.__setattr__(self, "cash_dividends", _cash_dividends(self.cash_dividends, self.date))
        if self.cash_dividends:
            if self.foreign:
                raise InputError("an FX rate pays no cash_dividends")
            if (worth := float(self.dividends_ahead(0))) >= self.spot:
                raise InputError(
                    f"the cash_dividends are worth {worth:.6g} today, which the spot of {self.spot:g} cannot "
                    "carry: the forward would not stay positive. Give distant ones as a `dividend` yield"
                )

    @property
    def has_rate(self) -> bool:
        return not isinstance(self.rate, _Unstated)

    @property
    def has_dividend(self) -> bool:
        return not isinstance(self.dividend, _Unstated)

    def curve(self, name: str) -> Curve:
        """Return the market's "rate", "dividend" or "drift" as a `Curve`."""
        kept = self.__dict__.setdefault("_curves", {})
        if name not in kept:
            kept[name] = self._checked_curve(name)
        return kept[name]

    def _checked_curve(self, name: str) -> Curve:
        # A number of 1 or more is a percentage; a curve implied from quotes may be steep for a few days.
        given = getattr(self, name)
        if isinstance(given, Curve) and (last := given.times[-1]) >= 0.5:
            number(f"the mean of {name} (0.02 is 2%)", float(given.integral(last)) / last, -0.999, 0.999)
        limit = 50 if isinstance(given, Curve) else 0.999
        return Curve.of(f"{name} (0.02 is 2%)", given, -limit, limit)

    def discount(self, time: ArrayLike) -> np.ndarray:
        return np.exp(-self.curve("rate").integral(time))

    def _growth(self, time: ArrayLike) -> np.ndarray:
        return np.exp(self.curve("rate").integral(time) - self.curve("dividend").integral(time))

    def dividends_ahead(self, time: ArrayLike) -> np.ndarray:
        """Value the cash dividends after `time`, as of that time and on the day-0 curves.

        A dividend no longer counts on its ex-date.
        """
        if not self.cash_dividends:
            return np.zeros(np.shape(time))
        dates, amounts = np.transpose(self.cash_dividends)
        left = np.append(np.cumsum((amounts / self._growth(dates))[::-1])[::-1], 0)
        return left[dates.searchsorted(np.add(time, 1e-9), "right")] * self._growth(time)

    @property
    def pure(self) -> Market:
        """The market of the spot less `dividends_ahead`."""
        if not self.cash_dividends:
            return self
        return replace(self, spot=self.spot - float(self.dividends_ahead(0)), cash_dividends=())

    def forward(self, time: ArrayLike) -> np.ndarray:
        """Return the day-0 forward for each `time`, in years.

        With D = `dividends_ahead`, it is (spot - D(0)) x exp(the integral of rate - dividend) + D(time).
        """
        if not self.cash_dividends:
            return self.spot * self._growth(time)
        return (self.spot - self.dividends_ahead(0)) * self._growth(time) + self.dividends_ahead(time)

    def expected_spot(self, time: ArrayLike) -> np.ndarray:
        """Return the simulated spot's mean at `time`, under deterministic rates in its own currency."""
        if self.drift is None:
            return self.forward(time)
        growth = np.exp(self.curve("drift").integral(time))
        return (self.spot - self.dividends_ahead(0)) * growth + self.dividends_ahead(time)


def day0_of(markets: Mapping[str, Market]) -> datetime.date | None:
    """Return the date of the first market that has one."""
    return next((market.date for market in markets.values() if market.date), None)


def _cash_dividends(given: Any, today: datetime.date | None) -> tuple[tuple[float, float], ...]:
    """Return the dividends after day 0 as sorted pairs of (years, amount)."""
    try:
        pairs = [
            (when, amount) for when, amount in (given.items() if isinstance(given, Mapping) else given or ())
        ]
    except (TypeError, ValueError):
        raise InputError(
            f"cash_dividends must map ex-dates to amounts, as in {{0.5: 2.0}}, not {given!r}"
        ) from None
    checked = [
        (number("an ex-date", years("an ex-date", [when], today)[0]), number("a cash dividend", amount, 0))
        for when, amount in pairs
    ]
    return tuple(sorted(pair for pair in checked if pair[0] > 1e-9 and pair[1] > 0))


def tenor_shares(years: np.ndarray, tenors: ArrayLike) -> np.ndarray:
    """Split each of `years` linearly between the two nearest tenors, along a new last axis.

    A time beyond the tenors goes wholly to the nearest.
    """
    knots = np.asarray(tenors, float)
    return np.stack([np.interp(years, knots, hat) for hat in np.eye(len(knots))], axis=-1)
