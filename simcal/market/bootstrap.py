"""Rate and hazard curves from the market's quotes. Each is flat between maturities, and meets every quote.

Quotes map a maturity to a number. A maturity is in years, a tenor such as "6M", or a date.
"""

import datetime
from collections.abc import Callable, Sequence
from itertools import pairwise
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from dateutil.relativedelta import relativedelta

from simcal.errors import InputError, number, one_of
from simcal.market import calendars
from simcal.market.curves import Curve, Market
from simcal.market.dates import DAYS_PER_YEAR, as_date, tenor, tenor_years, years

MAX_HAZARD = 10.0
_MAX_YEARS = 100
_MAX_QUOTES = 500  # of swaps or CDS, whose bootstrap takes quadratic time
_PERIODS_A_YEAR = {"annual": 1, "semiannual": 2, "quarterly": 4, "monthly": 12}
_ACT_360 = DAYS_PER_YEAR / 360


class _Quote(NamedTuple):
    time: float
    label: Any
    value: float


class ParSwap(NamedTuple):
    """The fixed leg of a quoted swap."""

    maturity: Any
    times: np.ndarray
    """Its start and its payments, in years."""
    accruals: np.ndarray


def _pairs(name: str, quotes: Any) -> list[tuple[Any, Any]]:
    try:
        pairs = [(label, value) for label, value in (quotes.items() if hasattr(quotes, "items") else quotes)]
    except (TypeError, ValueError):
        pairs = []
    if not pairs:
        raise InputError(f"give each {name} by maturity, as in {{'1Y': 0.03, '5Y': 0.035}}, not {quotes!r}")
    return pairs


def needs_date(quotes: Any) -> bool:
    """Tell whether any maturity is a calendar date, which needs day 0."""
    return any(not (isinstance(label, Real) or tenor(label)) for label, _ in _pairs("quote", quotes))


def _in_order(
    name: str,
    quotes: Any,
    today: datetime.date | None,
    limits: tuple[float, float],
    length: Callable[[relativedelta, datetime.date | None], float] = tenor_years,
) -> list[_Quote]:
    """Check the quotes and sort them by time. `length` converts a tenor to years."""
    found = []
    for label, value in _pairs(name, quotes):
        period = tenor(label)
        time = years(f"the maturity of a {name}", label, today) if period is None else length(period, today)
        time = number(f"the maturity {label} in years", time, 0, _MAX_YEARS)
        found.append(_Quote(time, label, number(f"the {name} at {label}", value, *limits)))
    found.sort(key=lambda quote: quote.time)
    for early, late in pairwise(found):
        if early.time == late.time:
            raise InputError(f"{early.label} and {late.label} are the same maturity: give one {name} for it")
    return found


def zero_curve(rates: Any, date: Any = None, *, compounding: str = "continuous") -> Curve:
    """Build a `Curve` from zero rates, Actual/365.

    `rates` maps maturities to decimals. A maturity is in years, a tenor such as "6M", or a date. `date` is
    day 0. `compounding` is "continuous", "simple", "annual", "semiannual", "quarterly" or "monthly".

    >>> round(float(zero_curve({"1Y": 0.02, "2Y": 0.03})(1.5)), 12)
    0.04
    """
    quotes = _in_order("zero rate (0.02 is 2%)", rates, date and as_date(date), (-0.5, 0.999))
    times, zeros = np.array([(quote.time, quote.value) for quote in quotes]).T
    if one_of("compounding", compounding, ("continuous", "simple", *_PERIODS_A_YEAR)) != "continuous":
        period = times if compounding == "simple" else 1 / _PERIODS_A_YEAR[compounding]
        with np.errstate(invalid="ignore", divide="ignore"):
            zeros = np.log1p(zeros * period) / period
    return Curve.from_averages(times[times > 0], zeros[times > 0])


def discount_curve(factors: Any, date: Any = None) -> Curve:
    """Build a `Curve` of rates from discount factors, interpolated log-linearly.

    `factors` maps maturities (years, tenors or dates) to discount factors. `date` is day 0.
    """
    quotes = _in_order("discount factor", factors, date and as_date(date), (1e-12, 3))
    times, values = np.array([(quote.time, quote.value) for quote in quotes]).T
    if times[0] == 0 and values[0] != 1:
        raise InputError(f"the discount factor on day 0 must be 1, not {values[0]:g}")
    return Curve.from_averages(times[times > 0], -np.log(values[times > 0]) / times[times > 0])


def _bootstrap(
    quotes: list[_Quote], value: Callable[[Curve, int], float], low: float, high: float, what: str
) -> Curve:
    """Solve for a curve piece by piece, so that `value` is 0 for each quote.

    `value` must rise with the last piece.
    """
    from scipy.optimize import brentq

    if len(quotes) > _MAX_QUOTES:
        raise InputError(f"a curve is built from at most {_MAX_QUOTES} quotes, not {len(quotes):,}")
    times, levels = [quote.time for quote in quotes], list[float]()

    def last_value(level: float) -> float:
        return value(Curve(times[: len(levels) + 1], [*levels, level]), len(levels))

    for quote in quotes:
        at_low = last_value(low)
        if at_low > 1e-14 or last_value(high) < 0:
            side = "negative" if low == 0 and at_low > 0 else "implausible"
            since = f"after {quotes[len(levels) - 1].label}" if levels else "from day 0"
            raise InputError(f"the quote {quote.value:g} at {quote.label} implies a {side} {what} {since}")
        levels.append(low if at_low >= 0 else brentq(last_value, low, high, xtol=1e-14))
    return Curve(times, levels)


def _backward(end: float, step: float) -> np.ndarray:
    """Return times from 0 to `end`, counted back from `end`, so that only the first step may be short."""
    return np.append(0, np.arange(end, 1e-9, -step)[::-1])


def swap_curve(
    rates: Any,
    date: Any = None,
    *,
    every: str = "1Y",
    day_count: str = "ACT/365",
    calendar: str = "weekends",
    roll: str = "none",
    lag: int = 0,
    end_of_month: bool = True,
) -> Curve:
    """Bootstrap a `Curve` from the par rates of swaps, such as overnight index swaps.

    `rates` maps maturities (years, tenors or dates) to decimals. The floating leg earns the curve itself.
    `day_count` is the fixed leg's, as in `year_fraction`, and `calendar` and `roll` are as in `schedule`.

    Each rate is (P(start) - P(end)) / sum(accrual x P(payment)). The fixed leg pays `every` period, and
    starts `lag` business days after `date`. Without a date there are no holidays, rolls or lags.
    With a `roll` and `end_of_month`, a swap that starts on a month's last business day pays on such days.
    """
    today, step = date and as_date(date), calendars.period("every", every)
    day_count = one_of("day_count", str(day_count).upper(), calendars.DAY_COUNTS)
    if not today and (calendar, roll, lag) != ("weekends", "none", 0):
        raise InputError("a swap curve with a calendar, a roll or a lag needs day 0: give its `date`")

    def fixed_leg(quote: _Quote) -> tuple[np.ndarray, np.ndarray]:
        """Return a swap's start and payment times in years, and the accruals between them."""
        if not today or isinstance(quote.label, Real):
            times = _backward(quote.time, tenor_years(step, None))
            return times, np.diff(times) * (_ACT_360 if day_count == "ACT/360" else 1)
        (start,) = calendars.rolled([today], calendar, "none", lag)
        to_month_end = end_of_month and roll != "none"
        ends = calendars.schedule(
            start, quote.label, every, calendar=calendar, roll=roll, end_of_month=to_month_end
        )
        dates = [start, *ends]
        accruals = [calendars.year_fraction(*pair, day_count) for pair in pairwise(dates)]
        return years("a swap's dates", dates, today), np.array(accruals)

    quotes = _in_order("swap rate (0.02 is 2%)", rates, today, (-0.5, 0.999))
    legs = [fixed_leg(quote) for quote in quotes]

    def payer_value(curve: Curve, i: int) -> float:
        times, accruals = legs[i]
        discounts = np.exp(-curve.integral(times))
        return discounts[0] - discounts[-1] - quotes[i].value * (accruals @ discounts[1:])

    paid = [quote._replace(time=times[-1]) for quote, (times, _) in zip(quotes, legs, strict=True)]
    curve = _bootstrap(paid, payer_value, -0.5, 2.0, "forward rate")
    # These are no field, since curves with the same rates are equal however they were made.
    vars(curve)["swaps"] = [ParSwap(quote.label, *leg) for quote, leg in zip(quotes, legs, strict=True)]
    return curve


def par_swaps(curve: Curve, maturities: Sequence[float]) -> list[ParSwap]:
    """Return the swaps that a `swap_curve` meets or, for any other curve, yearly ones of these maturities."""
    yearly = (_backward(each, 1.0) for each in maturities)
    return vars(curve).get("swaps") or [ParSwap(float(x[-1]), x, np.diff(x)) for x in yearly]


def _standard_cds_years(period: relativedelta, today: datetime.date | None) -> float:
    """Return the years to the maturity of the standard CDS with this tenor.

    Standard contracts roll on 20 March and 20 September, and mature a tenor after the next IMM date.
    """
    if today is None:
        return tenor_years(period, None)
    rolls = [datetime.date(year, month, 20) for year in (today.year - 1, today.year) for month in (3, 9)]
    last_roll = max(day for day in rolls if day <= today)
    return (last_roll + relativedelta(months=3) + period - today).days / DAYS_PER_YEAR


def _premium_dates(quote: _Quote, today: datetime.date | None) -> tuple[np.ndarray, np.ndarray, float]:
    """Return a CDS's accrual edges, its payment times, and when past accrual is settled, in years."""
    if today is None or isinstance(quote.label, Real):
        edges = _backward(quote.time, 0.25)
        return edges, edges[1:], 0.0
    end = today + datetime.timedelta(round(quote.time * DAYS_PER_YEAR))
    dates = calendars.schedule(today - relativedelta(months=4), end, "3M", roll="following")
    payments = years("a CDS's dates", dates, today)
    payments = payments[np.searchsorted(payments, 0, "right") - 1 :]
    # A period ends on the eve of its payment, but the last one includes the maturity.
    edges = np.append(payments[:-1] - 1 / DAYS_PER_YEAR, quote.time)
    (settlement,) = calendars.rolled([today], roll="none", lag=3)
    return edges, payments[1:], (settlement - today).days / DAYS_PER_YEAR


def cds_maturities(spreads: Any, date: datetime.date | None) -> dict[Any, float]:
    """Return the years to each quote's maturity, by the label that `hazard_curve` takes."""
    quotes = _in_order("CDS spread (0.01 is 100 bp)", spreads, date, (0, 0.999), _standard_cds_years)
    return {quote.label: quote.time for quote in quotes}


def hazard_curve(
    spreads: Any, recovery: float, rate: float | Curve = 0.0, date: Any = None, *, coupon: Any = None
) -> Curve:
    """Bootstrap a `Curve` of default intensities per year from CDS par spreads.

    `spreads` maps maturities (years, tenors or dates) to decimals, and `recovery` is the share recovered.
    Premiums are quarterly, Actual/360, and the accrued premium is due at default.

    Each spread is (1 - recovery) E[P(default)] / E[sum(accrual x P(payment)) + accrued x P(default)], where
    P discounts at `rate`. With a `date`, a tenor such as "5Y" is the standard contract, which ends on
    20 June or 20 December.

    With a `coupon`, one number or one by maturity, the quotes are upfronts: the shares of the notional that
    the buyer pays for protection at that running coupon, without the accrued premium.

    >>> round(hazard_curve({5: 0.012}, recovery=0.4).values[0], 5)  # 0.012 / 0.6, for 365 days in 360
    0.02028
    """
    return _CdsQuotes(spreads, recovery, rate, date, coupon).hazards()


def par_spreads(
    upfronts: Any, coupon: Any, recovery: float, rate: float | Curve, date: Any
) -> dict[Any, float]:
    """Return the par spreads that give the same `hazard_curve` as these upfronts."""
    quotes = _CdsQuotes(upfronts, recovery, rate, date, coupon)
    curve = quotes.hazards()
    legs = {quote.label: quotes.legs(curve, i) for i, quote in enumerate(quotes.quotes)}
    return {label: protection / annuity for label, (protection, annuity) in legs.items()}


def cds_legs(maturities: Sequence[Any], hazard: Curve, recovery: float, rate: Any, date: Any) -> np.ndarray:
    """Return the values of protection, and of premiums at a coupon of 1, for some rising `maturities`."""
    contracts = _CdsQuotes(dict.fromkeys(maturities, 0.0), recovery, rate, date, None)
    return np.transpose([contracts.legs(hazard, i) for i in range(len(maturities))])


class _CdsQuotes:
    """Par spreads or, with a `coupon`, upfronts, and the contracts that they quote."""

    def __init__(self, given: Any, recovery: float, rate: float | Curve, date: Any, coupon: Any) -> None:
        self.loss = 1 - number("recovery (0.4 is 40%)", recovery, 0, 0.999)
        today, self.market = date and as_date(date), Market(rate=rate)
        name, lowest = (
            ("CDS spread (0.01 is 100 bp)", 0) if coupon is None else ("CDS upfront (0.02 is 2%)", -0.999)
        )
        self.quotes = _in_order(name, given, today, (lowest, 0.999), _standard_cds_years)
        number("the first maturity of a CDS, in years", self.quotes[0].time, 0, above=True)
        self.premiums = [_premium_dates(quote, today) for quote in self.quotes]
        self.terms = [(quote.value, 0.0) for quote in self.quotes]
        if coupon is not None:
            coupons = [coupon.get(each.label) if hasattr(coupon, "get") else coupon for each in self.quotes]
            self.terms = [
                (number(f"the coupon (0.01 is 100 bp) at {quote.label}", each, 0, 0.2), quote.value)
                for quote, each in zip(self.quotes, coupons, strict=True)
            ]

    def legs(self, curve: Curve, i: int) -> tuple[float, float]:
        """Return the values of one contract's protection, and of its premiums at a coupon of 1."""
        (edges, payments, settlement), discount = self.premiums[i], self.market.discount
        # Default is placed at the middle of steps of at most two days.
        cuts = np.union1d(edges[1:], np.arange(0, edges[-1], 2 / DAYS_PER_YEAR))
        middles = 0.5 * (cuts[1:] + cuts[:-1])
        defaults = -np.diff(np.exp(-curve.integral(cuts))) * discount(middles)
        # The premium accrues to the end of the day of default, half a day later on average.
        accrued = middles + 0.5 / DAYS_PER_YEAR - edges[np.searchsorted(edges, middles) - 1]
        paid = np.diff(edges) @ (np.exp(-curve.integral(edges[1:])) * discount(payments))
        rebate = -edges[0] * discount(settlement)  # the first coupon is paid in full
        return float(self.loss * defaults.sum()), float(_ACT_360 * (paid + accrued @ defaults - rebate))

    def hazards(self) -> Curve:
        def buyer_value(curve: Curve, i: int) -> float:
            (protection, annuity), (coupon, upfront) = self.legs(curve, i), self.terms[i]
            return protection - coupon * annuity - upfront * float(self.market.discount(self.premiums[i][2]))

        return _bootstrap(self.quotes, buyer_value, 0.0, MAX_HAZARD, "hazard rate")
