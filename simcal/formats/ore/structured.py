"""Readers of ORE's products with a schedule: variance and basket swaps, cliquets, TARFs, accumulators."""

from __future__ import annotations

import bisect
import datetime
import itertools
import math
from typing import Any

from simcal.errors import InputError, whole_number
from simcal.formats.ore import payoffs
from simcal.formats.ore.booking import Booking, currency_of
from simcal.formats.ore.nodes import Node
from simcal.formats.ore.options import OPTIONS
from simcal.formats.ore.payoffs import Range, SwapPeriod, Trigger
from simcal.formats.ore.schedules import Dates, calendar_of, moved, schedule_of, shifted
from simcal.market.calendars import schedule, year_fraction
from simcal.market.dates import tenor
from simcal.trades.exotics import Cliquet
from simcal.trades.trades import MAX_FIXINGS, TRADING_DAYS
from simcal.trades.vanillas import VarianceSwap

_SETTLEMENT = "SettlementLag SettlementCalendar SettlementConvention"
_VOL_POINTS = 100  # in a vol of 1. ORE's notional is the gain for one of them
_DAY_COUNTS = {
    "A360 Actual/360 ACT/360": "ACT/360",
    "A365 A365F ACT/365 ACT/365.FIXED": "ACT/365",
    "30/360": "30/360",
    "30E/360": "30E/360",
}
_DAY_COUNT_OF = {name: ours for names, ours in _DAY_COUNTS.items() for name in names.split()}
_DAY_COUNT_OF["Actual/365 (Fixed)"] = "ACT/365"


def variance_swap(booking: Booking) -> None:
    data = booking.data
    data.accept("AddPastDividends", False)
    calendar, end = calendar_of(data, "Calendar") or "weekends", data.date("EndDate")
    (start,) = moved([data.date("StartDate")], calendar, "following")
    days = tuple(day for day in schedule(start, end, "1D", calendar=calendar, roll="following") if day <= end)
    strike, notional = data.positive("Strike"), booking.side("LongShort") * data.number("Notional")
    fields = {"underlying": booking.underlying().name, "currency": currency_of(data, "Currency")}
    if not days:
        raise InputError("it has no business day after its start")
    dates = {"expiry": days[-1], "payment_lag_days": (end - days[-1]).days}
    if data.choice("MomentType", {"Variance": True, "Volatility": False}, "Variance"):
        terms = {"strike": strike, "quantity": _VOL_POINTS * notional / (2 * strike), "fixings": days}
        booking.add(VarianceSwap, start=start, periods_per_year=TRADING_DAYS, **terms, **dates, **fields)
    else:
        script = payoffs.VolatilitySwap(expiry=days[-1], strike=strike)
        booking.add_contract(script, (start, *days), quantity=_VOL_POINTS * notional, **dates, **fields)


def cliquet(booking: Booking) -> None:
    data, node = booking.data, booking.data.child("ScheduleData")
    if len(days := schedule_of(node)) < 2:
        raise InputError("its schedule needs at least two dates")
    if data.number("Premium", 0) and not booking.is_past(data.date("PremiumPaymentDate")):
        raise InputError(
            "ORE has the buyer receive its premium, which counts unless the `market`'s date is later"
        )
    data.skip("PremiumPaymentDate", "PremiumCurrency")
    lag = whole_number("SettlementDays", round(data.number("SettlementDays", 0)), 0, 250)
    (paid,) = moved(days[-1:], calendar_of(node, "*/Calendar"), "following", lag)
    fields = {
        "underlying": booking.equity(data.child("Underlying")).name,
        "currency": currency_of(data, "Currency"),
        "quantity": booking.side("LongShort") * data.number("Notional"),
        "payment_lag_days": (paid - days[-1]).days,
    }
    names = ("LocalFloor", "LocalCap", "GlobalFloor", "GlobalCap")
    local_floor, local_cap, floor, cap = (data.number(name) if data.has(name) else None for name in names)
    side, moneyness = 1 if data.choice("OptionType", OPTIONS) == "call" else -1, data.number("Moneyness")
    if side == moneyness == 1:
        limits = {
            "local_floor": local_floor,
            "local_cap": local_cap,
            "global_floor": floor,
            "global_cap": cap,
        }
        booking.add(Cliquet, start=days[0], fixings=days[1:], expiry=days[-1], **limits, **fields)
    else:
        script = payoffs.StruckCliquet(
            expiry=days[-1],
            side=side,
            moneyness=moneyness,
            local_limits=(local_floor, local_cap),
            global_limits=(floor, cap),
        )
        booking.add_contract(script, days, **fields)


def _ranges(booking: Booking, sign: float = 1.0) -> tuple[Range, ...]:
    data = booking.data
    strike = booking.strike()[0] if data.has("Strike") or data.has("StrikeData") else None
    ranges = []
    for node in data.child("RangeBounds").all("RangeBound"):
        own = (
            node.number("Strike")
            if node.has("Strike") or strike is None
            else strike + node.number("StrikeAdjustment", 0)
        )
        bounds = node.number("RangeFrom", 0), node.number("RangeTo", math.inf)
        ranges.append(Range(*bounds, sign * node.number("Leverage", 1), own))
    return tuple(ranges)


def _barriers(data: Node, *types: str) -> dict[str, Node]:
    """Return the barriers by their type. A second one of a type stays unread, and so is refused."""
    nodes = reversed(data.all("Barriers/BarrierData"))
    return {node.choice("Type", {name: name for name in types}): node for node in nodes}


def _ranged_fields(booking: Booking) -> tuple[bool, dict[str, Any]]:
    """Read whether a TARF or an accumulator is on an inverted pair, and the fields of its contract."""
    data, underlying = booking.data, booking.underlying()
    quantity = booking.side() * data.positive("FixingAmount")
    fields = {"underlying": underlying.name, "currency": currency_of(data, "Currency"), "quantity": quantity}
    return underlying.inverted, fields


def tarf(booking: Booking) -> None:
    data, (inverted, fields) = booking.data, _ranged_fields(booking)
    barriers = _barriers(data, "CumulatedProfitCap", "CumulatedProfitCapPoints", "FixingCap")
    caps = {name: node.positive("Levels/Level") for name, node in barriers.items()}
    for node in barriers.values():
        node.accept("Style", "European")
    if (in_points := "CumulatedProfitCapPoints" in caps) and len(caps) > 1:
        raise InputError("it has another barrier beside its CumulatedProfitCapPoints")
    days, size = schedule_of(data.child("ScheduleData")), data.number("FixingAmount")
    pay_days = shifted(days, data, _SETTLEMENT, "F")
    endings = {"TargetFull": "full", "TargetExact": "exact", "TargetTruncated": "none"}
    script = payoffs.TargetForward(
        expiry=pay_days[-1],
        inverted=inverted,
        days=days,
        pay_days=pay_days,
        ranges=_ranges(booking),
        gain_cap=caps["CumulatedProfitCapPoints"] if in_points else caps.get("CumulatedProfitCap", 0) / size,
        count_cap=caps.get("FixingCap", 0),
        target=data.number("TargetAmount") / size
        if data.has("TargetAmount")
        else data.number("TargetPoints", 0),
        last_gain=data.choice("OptionData/PayoffType", endings),
        in_points=in_points,
    )
    booking.add_contract(script, days, **fields)


def accumulator(booking: Booking) -> None:
    data, (inverted, fields) = booking.data, _ranged_fields(booking)
    barriers = _barriers(data, "UpAndOut", "DownAndOut", "FixingFloor")
    floor = barriers.pop("FixingFloor", None)
    trigger, continuous = None, False
    for name, node in list(barriers.items())[:1]:
        trigger = Trigger(node.positive("Levels/Level"), name == "UpAndOut")
        continuous = node.choice("Style", {"American": True, "European": False}, "American")
        node.accept("StrictComparison", 0)
    days = schedule_of(data.child("ObservationDates"))
    ends = schedule_of(data.child("PricingDates")) if data.has("PricingDates") else days
    pay_days = shifted(ends, data, _SETTLEMENT, "F")
    if data.has("SettlementDates"):
        pay_days = schedule_of(data.child("SettlementDates"))
    if len(pay_days) != len(ends) or ends[-1] < days[-1]:
        raise InputError("it needs a settlement date for each period, and a period for each observation")
    sign = data.choice("OptionData/PayoffType", {"Accumulator": 1.0, "Decumulator": -1.0})
    terms: dict[str, Any] = {
        "inverted": inverted,
        "days": days,
        "pay_days": pay_days,
        "ranges": _ranges(booking, sign),
        "trigger": trigger,
        "naked": data.flag("NakedOption"),
        "guaranteed": whole_number(
            "FixingFloor", round(floor.number("Levels/Level")) if floor else 0, 0, len(ends)
        ),
    }
    if data.has("PricingDates"):
        _accumulate_by_period(booking, ends, terms, fields)
    else:
        _accumulate_by_fixing(booking, continuous, terms, fields)


def _accumulate_by_period(
    booking: Booking, ends: Dates, terms: dict[str, Any], fields: dict[str, Any]
) -> None:
    data, days = booking.data, terms["days"]
    data.skip("StartDate")  # its barrier is looked at on the observation dates alone
    data.accept("DailyFixingAmount", False)
    data.accept("KnockOutFixingAtKOSettlement", False)
    if any(each.strike != booking.strike()[0] for each in terms["ranges"]):
        raise InputError("it has pricing dates, and a range with a strike of its own")
    if terms["guaranteed"] and ends[terms["guaranteed"] - 1] >= days[-1]:
        raise InputError("all its periods are guaranteed, which ORE takes to mean that none is")
    early = shifted(days, data, _SETTLEMENT, "F")
    if data.flag("KnockOutSettlementAtPeriodEnd"):
        early = tuple(ends[bisect.bisect_left(ends, day)] for day in days)
    expiry = max(terms["pay_days"][-1], early[-1])
    script = payoffs.PeriodAccumulator(expiry=expiry, period_ends=ends, knock_out_pay_days=early, **terms)
    booking.add_contract(script, days, **fields)


def _accumulate_by_fixing(
    booking: Booking, continuous: bool, terms: dict[str, Any], fields: dict[str, Any]
) -> None:
    data, days = booking.data, terms["days"]
    sizes, expiry = (1,) * len(days), terms["pay_days"][-1]
    if data.flag("DailyFixingAmount"):
        sizes = tuple((b - a).days for a, b in itertools.pairwise([data.date("StartDate"), *days]))
    if continuous:
        if (start := data.date("StartDate")) > days[0]:
            raise InputError("it has an observation before its StartDate")
        if (days[-1] - start).days > MAX_FIXINGS:
            raise InputError(f"its barrier is watched on more than {MAX_FIXINGS:,} days")
        days = (start, *days, *schedule(start, expiry, "1D")[:-1])
        if all(day.weekday() < 5 for day in days[1:]):
            fields["fixings"] = None  # every weekday, so that the daily roll knows to bridge holidays
    data.skip("StartDate")
    script = payoffs.FixingAccumulator(expiry=expiry, sizes=sizes, continuous=continuous, **terms)
    booking.add_contract(script, days, **fields)


def _swap_schedule(data: Node, name: str, default: str | None = None, depth: int = 0) -> Dates:
    """Read one of a basket swap's schedules, which may be another one shifted."""
    if default and not data.has(name):
        return _swap_schedule(data, default)
    if not data.has(f"{name}/DerivedSchedule"):
        return schedule_of(data.child(name))
    derived = data.child(f"{name}/DerivedSchedule")
    if not (base := derived.text("BaseSchedule")).isalpha() or depth > 8:
        raise InputError(f"its {name} is not derived from a schedule of dates or rules")
    return shifted(_swap_schedule(data, base, depth=depth + 1), derived, "Shift Calendar Convention")


def _swap_periods(data: Node, bounds: Dates) -> tuple[SwapPeriod, ...]:
    count = len(bounds) - 1

    def by_period(name: str, default: str | None) -> Dates:
        if not 0 <= len(days := _swap_schedule(data, name, default)) - count <= 1:
            raise InputError(f"its {name} has {len(days)} dates for {count} periods")
        return days[-count:]

    coupon_levels = data.numbers("FixedTriggerLevels/FixedTriggerLevel")
    knock_out_levels = data.numbers("KnockOutLevels/KnockOutLevel")
    if not count or len(coupon_levels) < count or len(knock_out_levels) < count - 1:
        raise InputError(
            "it needs a FixedTriggerLevel for each period, and a KnockOutLevel for all but the last"
        )
    # simcal has one curve for each currency, so the index gives only its term. An overnight one compounds.
    currency, *_, term = data.text("FloatingIndex").split("-") * 2
    if currency != data.text("Currency"):
        raise InputError(f"its FloatingIndex is not in {data.text('Currency')}")
    for name, usual in (("FloatingRateCutoff", 0), ("IsAveraged", False), ("IncludeSpread", False)):
        data.accept(name, usual)
    data.accept("FloatingLookback", "0D")
    length = None if term.upper() == "1D" else tenor(term)
    resets = _swap_schedule(data, "FloatingFixingSchedule", "FloatingPeriodSchedule")
    day_count, spread = (
        data.choice("FloatingDayCountFraction", _DAY_COUNT_OF),
        data.number("FloatingSpread", 0),
    )
    if len(resets) < count:
        raise InputError(f"its FloatingFixingSchedule has {len(resets)} dates for {count} periods")
    pay_days = by_period("FloatingPayDates", None), by_period("FixedPayDates", "FloatingPayDates")
    coupon_days, knock_out_days = (
        by_period(f"{name}DeterminationSchedule", "FloatingPeriodSchedule") for name in ("Fixed", "KnockOut")
    )
    periods = []
    for i, (start, end) in enumerate(itertools.pairwise(bounds)):
        rate_days = (resets[i], resets[i] + length) if length else (start, end)
        accrual, rate_accrual = year_fraction(start, end, day_count), year_fraction(*rate_days, day_count)
        floating = (
            *rate_days,
            rate_accrual if length else None,
            accrual / rate_accrual,
            spread * accrual,
            pay_days[0][i],
        )
        coupon = coupon_days[i], coupon_levels[i], pay_days[1][i]
        knock_out = knock_out_days[i], knock_out_levels[i] if i < count - 1 else None
        periods.append(SwapPeriod(*floating, *coupon, *knock_out))
    return tuple(periods)


def worst_of_swap(booking: Booking) -> None:
    data = booking.data
    data.accept("AccruingFixedCoupons", False)
    data.skip("FixedAccrualSchedule")  # only accruing coupons use it
    underlyings = [booking.underlying(node) for node in data.child("Underlyings").all("Underlying")]
    prices, bounds = (
        data.numbers("InitialPrices/InitialPrice"),
        _swap_schedule(data, "FloatingPeriodSchedule"),
    )
    if len(prices) != len(underlyings) or min(prices, default=0) <= 0:
        raise InputError("it needs an InitialPrice above 0 for each underlying")
    periods, pay_days = _swap_periods(data, bounds), _swap_schedule(data, "FloatingPayDates")
    watched = _swap_schedule(data, "KnockInDeterminationSchedule", "FloatingPeriodSchedule")
    knock_in_days = (*(watched if data.flag("BermudanKnockIn") else ()), bounds[-1])

    def pay_day(name: str, usual: datetime.date) -> datetime.date:
        return data.date(name) if data.has(name) else usual

    initial, final = pay_day("InitialFixedPayDate", pay_days[0]), pay_day("KnockInPayDate", pay_days[-1])
    script = payoffs.WorstOfSwap(
        expiry=max(initial, final, pay_days[-1], periods[-1].coupon_pay_day),
        initial_prices=prices,
        inversions=tuple(each.inverted for each in underlyings),
        periods=periods,
        coupon=data.number("FixedRate"),
        memory=data.flag("AccumulatingFixedCoupons"),
        initial_coupon=data.number("InitialFixedRate", 0),
        initial_pay_day=initial,
        strike=data.number("Strike", 1),
        knock_in_level=data.number("KnockInLevel", 1),
        knock_in_days=knock_in_days,
        final_day=bounds[-1],
        put_pay_day=final,
    )
    days = [
        *knock_in_days,
        *(each.coupon_day for each in periods),
        *(each.knock_out_day for each in periods[:-1]),
    ]
    booking.add_contract(
        script,
        days,
        underlying=[each.name for each in underlyings],
        currency=currency_of(data, "Currency"),
        quantity=booking.side("LongShort") * data.number("Quantity"),
    )
