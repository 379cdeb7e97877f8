"""Readers of ORE's forwards, and of its options with one expiry. Each serves both equities and FX rates."""

from __future__ import annotations

from typing import Any, NamedTuple

from simcal.errors import InputError
from simcal.formats.ore import payoffs
from simcal.formats.ore.booking import Booking, Underlying, currency_of
from simcal.formats.ore.nodes import Node
from simcal.formats.ore.payoffs import Trigger
from simcal.formats.ore.schedules import schedule_of, shifted
from simcal.trades.barriers import Barrier, Touch
from simcal.trades.contract import Contract
from simcal.trades.exotics import American, Asian
from simcal.trades.vanillas import Digital, European, Forward

OPTIONS = {"Call": "call", "Put": "put", "C": "call", "P": "put"}
_OPPOSITE = {"call": "put", "put": "call"}
# Days. An option on an inverted pair is restated in the other currency, which moves its value by the gap
# between the two rates over its payment lag: at most 0.1% for a gap of 5%.
_SHORT_LAG = 7
# Whether each is above the spot, and whether it knocks in.
BARRIERS = {
    f"{way}{joint}{effect}": (way == "Up", effect == "In")
    for joint in ("And", "")
    for way in ("Up", "Down")
    for effect in ("In", "Out")
}


class Exchange(NamedTuple):
    """`quantity` units of an underlying against `strike` each, in `currency`."""

    underlying: Underlying
    strike: float
    quantity: float
    currency: str
    composite: bool = False

    @property
    def fields(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in ("strike", "quantity", "currency", "composite")}
        return fields | {"underlying": self.underlying.name}


def _currency_exchange(booking: Booking, bought: str, sold: str, amounts: tuple[float, float]) -> Exchange:
    pair = booking.pair(bought, sold)
    foreign, domestic = amounts[::-1] if pair.inverted else amounts
    return Exchange(pair, domestic / foreign, foreign, str(pair.currency))


def _exchange(booking: Booking, may_convert: bool = False) -> Exchange:
    """Read what a forward or an option delivers. On an inverted pair, buying it sells simcal's underlying.

    Only an equity option that `may_convert` can be a quanto or a composite, as its strike's currency says.
    """
    data = booking.data
    if data.has("BoughtCurrency"):
        data.skip("FXIndex")
        bought, sold = currency_of(data, "BoughtCurrency"), currency_of(data, "SoldCurrency")
        amounts = data.positive("BoughtAmount"), data.positive("SoldAmount")
        return _currency_exchange(booking, bought, sold, amounts)
    equity, currency = booking.underlying(), currency_of(data, "Currency")
    strike, struck_in = booking.strike()
    if not (may_convert and struck_in):
        if len(currencies := {currency, struck_in or currency, equity.currency or currency}) > 1:
            raise InputError(f"its payment, strike and equity are in {' and '.join(sorted(currencies))}")
    elif struck_in == currency and equity.currency is None:
        raise InputError(
            f"it is a composite unless {equity.name} is priced in {currency}: "
            "give a `market` with the equity's `currency`"
        )
    elif struck_in not in (currency, equity.currency or struck_in):
        raise InputError(f"its strike is in {struck_in}, which is neither its currency nor its equity's")
    is_composite = may_convert and currency == struck_in != equity.currency
    return Exchange(equity, strike, data.number("Quantity"), currency, is_composite)


def _call_or_put(booking: Booking, underlying: Underlying) -> str:
    option = booking.data.choice("OptionData/OptionType", OPTIONS)
    return _OPPOSITE[option] if underlying.inverted else option


def _option(booking: Booking, may_convert: bool = False) -> tuple[Underlying, dict[str, Any]]:
    """Read the fields of a call or a put."""
    exchange = _exchange(booking, may_convert)
    fields = exchange.fields | booking.option_fields(exchange.currency)
    if exchange.underlying.inverted and fields["payment_lag_days"] > _SHORT_LAG:
        raise InputError(
            f"it pays in the first currency of {exchange.underlying.name}, over a week after its expiry"
        )
    fields["quantity"] *= booking.side()
    return exchange.underlying, fields | {"option": _call_or_put(booking, exchange.underlying)}


def _is_european(booking: Booking) -> None:
    booking.data.accept("OptionData/Style", "European")
    booking.data.accept("OptionData/PayOffAtExpiry", True, False)  # it matters only with early exercise


def _is_cash_settled(booking: Booking) -> bool:
    return booking.data.choice("Settlement", {"Physical": False, "Cash": True}, "Physical")


def forward(booking: Booking) -> None:
    data, exchange = booking.data, _exchange(booking)
    is_fx = exchange.underlying.foreign is not None
    fields, expiry = exchange.fields, data.date("ValueDate" if is_fx else "Maturity")
    paid = expiry
    if data.has("SettlementData"):
        settlement = data.child("SettlementData")
        if settlement.has("Date"):
            paid = settlement.date("Date")
            settlement.skip("Rules")  # the date overrules them
        elif settlement.has("Rules") or settlement.has("FXIndex"):
            rules = settlement.child("Rules")
            rules.text("PaymentLag")  # ORE would take a missing one from its conventions
            (paid,) = shifted((expiry,), rules, "PaymentLag PaymentCalendar PaymentConvention")
    if is_fx:
        data.skip("SettlementData/FXIndex")
        paid_in = currency_of(data, "SettlementData/Currency", data.text("SoldCurrency"))
        if paid_in not in (exchange.currency, exchange.underlying.foreign):
            raise InputError(f"it settles in {paid_in}, which is neither of its currencies")
        fields["cash_settled"] = _is_cash_settled(booking)
        if not fields["cash_settled"]:
            expiry = paid
        elif paid > expiry:
            fields["currency"] = paid_in
        fields["quantity"] *= -1 if exchange.underlying.inverted else 1
    else:
        fields["quantity"] *= booking.side("LongShort")
    booking.add(Forward, expiry=expiry, payment_lag_days=(paid - expiry).days, **fields)


def fx_swap(booking: Booking) -> None:
    data, settlement = booking.data, {"cash_settled": _is_cash_settled(booking)}
    currencies = currency_of(data, "NearBoughtCurrency"), currency_of(data, "NearSoldCurrency")
    for leg, (bought, sold) in (("Far", currencies[::-1]), ("Near", currencies)):
        amounts = data.positive(f"{leg}BoughtAmount"), data.positive(f"{leg}SoldAmount")
        exchange, day = _currency_exchange(booking, bought, sold, amounts), data.date(f"{leg}Date")
        if leg == "Far" or not booking.is_past(day):
            quantity = -exchange.quantity if exchange.underlying.inverted else exchange.quantity
            booking.add(
                Forward, leg.lower(), expiry=day, **exchange.fields | settlement | {"quantity": quantity}
            )


def vanilla(booking: Booking) -> None:
    if is_american := booking.data.choice("OptionData/Style", {"European": False, "American": True}):
        booking.data.accept("OptionData/PayOffAtExpiry", False)
    else:
        _is_european(booking)
    fields = _option(booking, may_convert=True)[1]
    if is_american and fields["payment_lag_days"]:
        raise InputError("it is an American with a payment date")
    booking.add(American if is_american else European, **fields)
    booking.add_other_premiums()


def _trigger(node: Node, underlying: Underlying) -> tuple[Trigger, bool]:
    """Read a single barrier on simcal's underlying, and whether it knocks in."""
    upwards, knocks_in = node.choice("Type", BARRIERS)
    trigger = Trigger(node.positive("Levels/Level"), upwards)
    return trigger.reciprocal() if underlying.inverted else trigger, knocks_in


def _watch(booking: Booking) -> dict[str, Any]:
    """Read when a continuous barrier is watched. ORE watches from day 0, or from an earlier StartDate."""
    data = booking.data
    data.skip("Calendar", "EQIndex", "FXIndex")  # they say where the past closes come from
    for node in data.all("BarrierData") + data.all("Barriers/BarrierData"):
        node.accept("Style", "American")
        node.accept("StrictComparison", 0, 1)  # a continuous path that touches a level crosses it
    if not data.has("StartDate"):
        return {}
    if booking.today is None:
        raise InputError("its StartDate counts only if it has passed: give a `market` with a `date`")
    return {"start": start} if (start := data.date("StartDate")) < booking.today else {}


def _barrier(triggers: list[Trigger], knocks_in: bool) -> dict[str, Any]:
    """Return the fields of a continuous barrier, which is a double one if there are two triggers."""
    low, *high = sorted(triggers)
    way = "double" if high else "up-and" if low.upwards else "down-and"
    fields = {"barrier": low.level, "kind": f"{way}-{'in' if knocks_in else 'out'}", "continuous": True}
    return fields | {"upper_barrier": high[0].level if high else None}


def _watched_barrier(booking: Booking, underlying: Underlying) -> dict[str, Any]:
    node = booking.data.child("BarrierData")
    if len(levels := node.numbers("Levels/Level")) != 2:
        trigger, knocks_in = _trigger(node, underlying)
        if len(levels) > 2:
            raise InputError(f"its barrier has {len(levels)} levels")
        return _watch(booking) | _barrier([trigger], knocks_in)
    if not 0 < levels[0] < levels[1]:
        raise InputError("its barrier's two levels must be above 0, and the lower must come first")
    triggers = [Trigger(levels[0], False), Trigger(levels[1], True)]
    triggers = [each.reciprocal() if underlying.inverted else each for each in triggers]
    return _watch(booking) | _barrier(triggers, node.choice("Type", {"KnockIn": True, "KnockOut": False}))


def _rebate(booking: Booking, underlying: Underlying, fields: dict[str, Any]) -> float:
    """Read the rebate for one unit. ORE states it for the whole trade."""
    rebate = booking.data.number("BarrierData/Rebate", 0)
    if rebate and underlying.inverted:
        raise InputError(f"its rebate is in the first currency of {underlying.name}")
    return rebate / abs(fields["quantity"]) if rebate and fields["quantity"] else 0.0


def barrier(booking: Booking) -> None:
    _is_european(booking)
    underlying, fields = _option(booking)
    fields |= _watched_barrier(booking, underlying)
    if fields["upper_barrier"]:
        booking.data.accept("BarrierData/Rebate", 0)  # ORE gives it no value
    booking.add(Barrier, rebate=_rebate(booking, underlying, fields), **fields)
    booking.add_other_premiums()


def knock_in_knock_out(booking: Booking) -> None:
    """Book the knock-out, less the option that either barrier knocks out."""
    _is_european(booking)
    (underlying, fields), nodes = _option(booking), booking.data.all("Barriers/BarrierData")
    triggers = {knocks_in: each for each, knocks_in in (_trigger(node, underlying) for node in nodes)}
    if not len(triggers) == len(nodes) == 2:
        raise InputError("it needs one barrier that knocks in, and one that knocks out")
    for node in nodes:
        node.accept("Rebate", 0)
    fields |= _watch(booking)
    booking.add(Barrier, **fields, **_barrier([triggers[False]], False))
    low, high = either = sorted(triggers.values())
    if low.upwards == high.upwards:
        either = [low if low.upwards else high]
    elif low.upwards:
        raise InputError("its upper barrier is below its lower one")
    fields |= {"quantity": -fields["quantity"], "premium": 0.0, "premium_date": None}
    booking.add(Barrier, "not knocked in", **fields, **_barrier(either, False))
    booking.add_other_premiums()


def expiry_barrier(booking: Booking) -> None:
    _is_european(booking)
    (underlying, fields), node = _option(booking), booking.data.child("BarrierData")
    node.accept("Style", "European")
    if underlying.foreign:
        node.accept("Rebate", 0)  # ORE takes this one, unlike all others, for each unit
    trigger, knocks_in = _trigger(node, underlying)
    terms = {name: fields.pop(name) for name in ("expiry", "strike", "option")}
    rebate = _rebate(booking, underlying, fields)
    script = payoffs.ExpiryBarrier(trigger=trigger, knocks_in=knocks_in, rebate=rebate, **terms)
    booking.add_contract(script, (), **fields)
    booking.add_other_premiums()


def _cash_payment(booking: Booking) -> tuple[Underlying, dict[str, Any]]:
    """Read the fields of a digital or a touch, which pays a fixed amount."""
    data, quantity = booking.data, booking.side() * booking.data.number("PayoffAmount")
    if data.has("ForeignCurrency"):
        foreign, domestic = currency_of(data, "ForeignCurrency"), currency_of(data, "DomesticCurrency")
        underlying, currency = booking.pair(foreign, domestic), currency_of(data, "PayoffCurrency", domestic)
    else:
        underlying, currency = booking.underlying(), currency_of(data, "PayoffCurrency")
    return underlying, booking.option_fields(currency) | {"underlying": underlying.name, "quantity": quantity}


def _digital(booking: Booking) -> tuple[Underlying, dict[str, Any]]:
    _is_european(booking)
    (underlying, fields), strike = _cash_payment(booking), booking.data.positive("Strike")
    fields["strike"] = 1 / strike if underlying.inverted else strike
    return underlying, fields | {"option": _call_or_put(booking, underlying)}


def digital(booking: Booking) -> None:
    underlying, fields = _digital(booking)
    if underlying.foreign is None:
        fields["quantity"] *= booking.data.number("Quantity")
    booking.add(Digital, **fields)
    booking.add_other_premiums()


def digital_barrier(booking: Booking) -> None:
    (underlying, fields), node = _digital(booking), booking.data.child("BarrierData")
    node.accept("Rebate", 0)
    trigger, knocks_in = _trigger(node, underlying)
    terms = {name: fields.pop(name) for name in ("strike", "option")}
    script = payoffs.DigitalBarrier(expiry=fields["expiry"], trigger=trigger, knocks_in=knocks_in, **terms)
    booking.add(Contract, script=script, fixings=None, **fields, **_watch(booking))
    booking.add_other_premiums()


def touch(booking: Booking) -> None:
    data = booking.data
    data.skip("OptionData/OptionType")  # the barrier's type says which way it goes
    data.accept("OptionData/Style", "European", "American")
    data.accept("BarrierData/Rebate", 0)
    underlying, fields = _cash_payment(booking)
    fields |= _watched_barrier(booking, underlying)
    at_hit = not data.flag("OptionData/PayOffAtExpiry", True)
    if at_hit and (fields["upper_barrier"] or fields["payment_lag_days"]):
        raise InputError("it pays when it is hit, and has two barriers or a payment date")
    booking.add(Touch, pay_at_hit=at_hit, **fields)
    booking.add_other_premiums()


def asian(booking: Booking) -> None:
    data, underlying, (strike, struck_in) = booking.data, booking.underlying(), booking.strike()
    _is_european(booking)
    quoted_in = underlying.foreign if underlying.inverted else underlying.currency
    currency, days = currency_of(data, "Currency", struck_in), schedule_of(data.child("ObservationDates"))
    if struck_in not in (None, quoted_in or currency):
        raise InputError(f"its strike is in {struck_in}, which is not the currency of its underlying")
    fields = booking.option_fields(currency)
    fields["underlying"] = underlying.name
    fields["quantity"] = booking.side() * data.number("Quantity")
    if data.has("Settlement"):
        fields["payment_lag_days"] = (data.date("Settlement") - fields["expiry"]).days
    if days[-1] > fields["expiry"]:
        raise InputError("it has an observation after its expiry")
    option = data.choice("OptionData/OptionType", OPTIONS)
    average = data.choice(
        "OptionData/PayoffType2", {n: n.lower() for n in ("Arithmetic", "Geometric")}, "Arithmetic"
    )
    has_strike = data.choice("OptionData/PayoffType", {"Asian": True, "AverageStrike": False})
    if has_strike and not underlying.inverted and currency != underlying.foreign:
        booking.add(Asian, fixings=days, strike=strike, option=option, average=average, **fields)
    else:
        script = payoffs.AverageOption(
            expiry=fields.pop("expiry"),
            inverted=underlying.inverted,
            days=days,
            geometric=average == "geometric",
            strike=strike if has_strike else None,
            option=option,
        )
        booking.add_contract(script, days, **fields)
    booking.add_other_premiums()
