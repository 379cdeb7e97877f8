"""ORE's generic barrier option and its double digital: their terms, and their readers."""

from __future__ import annotations

import datetime
import functools
import math
import operator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from simcal.errors import InputError
from simcal.formats.ore.booking import Booking, currency_of
from simcal.formats.ore.nodes import Node
from simcal.formats.ore.options import BARRIERS, OPTIONS
from simcal.formats.ore.payoffs import Amount, Terms, Trigger
from simcal.formats.ore.schedules import Dates, schedule_of, shifted
from simcal.trades.script import Script, intrinsic

# Whether a knock-out counts before the option has knocked in, and after.
_KNOCK_OUT_TIMES = {"KoAlways": (1, 1), "KoBeforeKi": (1, 0), "KoAfterKi": (0, 1)}


class Level(NamedTuple):
    """One of a generic option's barriers. As in ORE, a touch knocks in, but only a crossing knocks out."""

    trigger: Trigger
    knocks_in: bool
    rebate: float
    pays_at_hit: bool

    def is_hit(self, spot: Amount) -> Amount:
        level, upwards = self.trigger
        if self.knocks_in:
            return self.trigger.is_hit(spot)
        return spot > level if upwards else spot < level


@dataclass(frozen=True, kw_only=True)
class GenericBarrier(Terms):
    """An option on `last_day`, which is paid at the `expiry`. Without a `strike`, it pays `size` in cash.

    The `levels` are looked at in turn on each of the `days`, and the `final` one on `last_day` alone.
    """

    days: Dates
    last_day: datetime.date
    levels: tuple[Level, ...]
    knock_out_times: tuple[int, int]
    final: Level | None
    size: float
    strike: float | None
    option: str

    def __call__(self, c: Script) -> None:
        must_knock_in = any(each.knocks_in for each in self.levels)
        before, after = self.knock_out_times
        is_in: Amount = 0.0 if must_knock_in else 1.0
        survives: Amount = 1.0
        rebate: Amount = 0.0
        for day in self.days:
            spot = self.fixing(c, day)
            for level in self.levels:
                if level.knocks_in:
                    is_in = np.where(level.is_hit(spot), 1.0, is_in)
                    continue
                ends = (
                    survives
                    * level.is_hit(spot)
                    * (before + (after - before) * is_in if after != before else 1)
                )
                survives = survives - ends
                if level.rebate and level.pays_at_hit:
                    c.pay(self.time(c, day), level.rebate * ends)
                elif level.rebate and not must_knock_in:
                    rebate = rebate + level.rebate * ends
        if must_knock_in:  # then all levels have one rebate, for whatever leaves the option void
            rebate = self.levels[0].rebate * (1 - is_in * survives)
        spot = self.fixing(c, self.last_day)
        payoff: Amount = self.size * (1 if self.strike is None else intrinsic(spot, self.strike, self.option))
        if self.final:
            outcomes = (payoff, self.final.rebate)[:: 1 if self.final.knocks_in else -1]
            payoff = np.where(self.final.is_hit(spot), *outcomes)
        c.pay(c.expiry, is_in * survives * payoff + rebate)


def _level(node: Node, currency: str) -> Level:
    upwards, knocks_in = node.choice("Type", BARRIERS)
    node.accept("StrictComparison", 0)
    node.accept("RebateCurrency", currency)
    at_hit = node.choice("RebatePayTime", {"atHit": True, "atExpiry": False}, "atExpiry")
    return Level(Trigger(node.positive("Levels/Level"), upwards), knocks_in, node.number("Rebate", 0), at_hit)


def generic_barrier(booking: Booking) -> None:
    data, underlying, currency = booking.data, booking.underlying(), currency_of(booking.data, "PayCurrency")
    fields, days = booking.option_fields(currency), schedule_of(data.child("Barriers/ScheduleData"))
    data.accept("OptionData/Style", "European")
    if fields.pop("payment_lag_days") or days[-1] > (last_day := fields.pop("expiry")):
        raise InputError("it has PaymentData, or a barrier that is watched after its expiry")
    if data.has("SettlementDate"):
        paid = data.date("SettlementDate")
    else:
        # ORE would take a missing calendar from its market. Without a lag, the last look's own day will do.
        if data.has("SettlementLag") or days[-1] != last_day:
            data.text("SettlementCalendar")
        (paid,) = shifted((last_day,), data, "SettlementLag SettlementCalendar SettlementConvention", "F")
    if paid < last_day:
        raise InputError("it settles before its expiry")
    levels = tuple(_level(node, currency) for node in data.all("Barriers/BarrierData"))
    if any(x.knocks_in for x in levels) and {(x.rebate, x.pays_at_hit) for x in levels} != {
        (levels[0].rebate, False)
    }:
        raise InputError("it knocks in, and its rebates differ or are paid at the hit")
    final = next((_level(node, currency) for node in data.all("TransatlanticBarrier/BarrierData")[:1]), None)
    if final and final.rebate and (booking.side() < 0 or final.pays_at_hit):
        raise InputError("ORE always has us receive the rebate of a TransatlanticBarrier, at the settlement")
    kind = data.choice(
        "OptionData/PayoffType", {x: x for x in ("Vanilla", "AssetOrNothing", "CashOrNothing")}
    )
    option = data.choice("OptionData/OptionType", OPTIONS, "Call")
    script = GenericBarrier(
        expiry=paid,
        inverted=underlying.inverted,
        days=days,
        last_day=last_day,
        levels=levels,
        knock_out_times=data.choice("Barriers/KikoType", _KNOCK_OUT_TIMES, "KoAlways"),
        final=final,
        size=data.number("Amount" if kind == "CashOrNothing" else "Quantity"),
        strike=data.number("Strike") if kind == "Vanilla" else 0.0 if kind == "AssetOrNothing" else None,
        option=option,
    )
    booking.add_contract(
        script, (*days, last_day), underlying=underlying.name, quantity=booking.side(), **fields
    )
    booking.add_other_premiums()


@dataclass(frozen=True, kw_only=True)
class DoubleDigital(Terms):
    """Pays 1 if each underlying lies within its bounds on `last_day`."""

    last_day: datetime.date
    bounds: tuple[tuple[float, float], ...]

    def __call__(self, c: Script) -> None:
        spots = (c.spot(self.time(c, self.last_day), name) for name in c.names)
        inside = []
        for spot, (low, high) in zip(spots, self.bounds, strict=True):
            inside += [*([spot >= low] if low else []), *([spot <= high] if high < math.inf else [])]
        c.pay(c.expiry, 1.0 * functools.reduce(operator.and_, inside))


def double_digital(booking: Booking) -> None:
    data, bounds = booking.data, {}
    for place in "12":
        underlying = booking.underlying(data.child(f"Underlying{place}"))
        kind = data.choice(f"Type{place}", {x: x for x in ("Call", "Put", "Collar")})
        low, high = (level := data.positive(f"BinaryLevel{place}")), math.inf
        if kind != "Call":
            low, high = (0.0, level) if kind == "Put" else (level, data.positive(f"BinaryLevelUpper{place}"))
        bounds[underlying.name] = (
            (1 / high, 1 / low if low else math.inf) if underlying.inverted else (low, high)
        )
    last_day, paid = data.date("Expiry"), data.date("Settlement")
    if len(bounds) < 2 or paid < last_day:
        raise InputError("it has one underlying twice, or settles before its expiry")
    booking.add_contract(
        DoubleDigital(expiry=paid, last_day=last_day, bounds=tuple(bounds.values())),
        [last_day],
        underlying=list(bounds),
        currency=currency_of(data, "PayCcy"),
        quantity=booking.side("Position") * data.number("BinaryPayout"),
    )
