"""What the readers of ORE's trade types share: the underlying, the side, the dates and the premiums."""

from __future__ import annotations

import datetime
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from simcal.errors import InputError
from simcal.formats.ore.nodes import Node
from simcal.formats.ore.payoffs import Terms
from simcal.formats.ore.schedules import shifted
from simcal.market.curves import Market
from simcal.trades.contract import Contract
from simcal.trades.swaps import Leg
from simcal.trades.trades import Trade

Markets = Market | Mapping[str, Market] | None

_SIDES = {"Long": 1.0, "L": 1.0, "Short": -1.0, "S": -1.0}
_MINOR_CURRENCIES = {"GBX", "ILA", "ILX", "ZAC", "ZAX"}  # others, such as GBp, have a small letter
# The market quotes a pair with the earlier of these first. Any other currency stands before the yen.
_PAIR_ORDER = ("XAU", "XAG", "EUR", "GBP", "AUD", "NZD", "USD", "CAD", "CHF", "NOK", "SEK")


class Underlying(NamedTuple):
    """An equity, or an FX rate as simcal quotes it: the price of `foreign` in `currency`."""

    name: str
    currency: str | None
    foreign: str | None = None
    inverted: bool = False
    """Whether ORE's trade is on the reciprocal of this rate."""


def currency_of(node: Node, path: str, default: str | None = None) -> str:
    code = node.text(path, default)
    if not re.fullmatch("[A-Z]{3}", code) or code in _MINOR_CURRENCIES:
        raise InputError(f"{path} {code[:20]!r} is not the code of a major currency, such as GBP")
    return code


class Booking:
    """One of ORE's trades on its way to becoming `trades`: usually one, and more if it has several parts.

    `data` is the element that holds its terms, and `market` is day 0's, if the user gave it.
    """

    def __init__(self, id: str, netting_set: str, data: Node, market: Markets) -> None:
        self.id, self.netting_set, self.data, self._market = id, netting_set, data, market
        self.trades: list[Trade] = []

    @functools.cached_property
    def today(self) -> datetime.date | None:
        markets = self._market.values() if isinstance(self._market, Mapping) else [self._market]
        return next((each.date for each in markets if each and each.date), None)

    def is_past(self, day: datetime.date) -> bool:
        """Tell whether day 0 is known, and a payment on this day has been made by then."""
        return self.today is not None and day <= self.today

    def add(self, kind: type[Trade], part: str = "", /, **fields: Any) -> None:
        """Book a trade. The first has ORE's id, and any other has the name of its `part` after that."""
        id = f"{self.id}/{part}" if self.trades else self.id
        self.trades.append(kind(id, netting_set=self.netting_set, **fields))

    def add_contract(self, terms: Terms, days: Iterable[datetime.date], **fields: Any) -> None:
        """Book a contract that looks at its underlyings on these days."""
        first, *later = sorted({*days, terms.expiry})
        dates = {"start": first, "fixings": tuple(later)} if later else {}
        self.add(Contract, script=terms, **dates | fields | {"expiry": terms.expiry})

    def side(self, path: str = "OptionData/LongShort") -> float:
        return self.data.choice(path, _SIDES)

    def equity(self, node: Node) -> Underlying:
        """Read an equity from a `Name`, or from an `Underlying` whose fields ORE joins into a name."""
        name, currency = node.text("Name"), None
        if node.element.tag.startswith("Underlying"):
            node.accept("Type", "Equity")
            node.accept("Weight", 1)
            currency = currency_of(node, "Currency") if node.has("Currency") else None
            if scheme := node.text("IdentifierType", ""):
                name = ":".join([scheme, name, currency or "", node.text("Exchange", "")]).rstrip(":")
        if isinstance(self._market, Mapping) and name not in self._market:
            raise InputError(f"the market has no underlying {name!r}")
        market = self._market[name] if isinstance(self._market, Mapping) else self._market
        return Underlying(name, (market and market.currency) or currency)

    def pair(self, foreign: str, domestic: str) -> Underlying:
        """Find the market's FX rate between two currencies or, without a market, name the usual one."""
        if foreign == domestic:
            raise InputError(f"both of its currencies are {foreign}")
        if isinstance(self._market, Mapping):
            for name, market in self._market.items():
                if {market.foreign, market.currency} == {foreign, domestic}:
                    return Underlying(name, market.currency, market.foreign, market.foreign != foreign)
            raise InputError(f"the market has no FX rate between {foreign} and {domestic}")
        first, second = usual_pair(foreign, domestic)
        if self._market and {self._market.foreign, self._market.currency} == {first, second}:
            first, second = str(self._market.foreign), str(self._market.currency)
        return Underlying(first + second, second, first, first != foreign)

    def underlying(self, node: Node | None = None) -> Underlying:
        """Read an equity, or an FX index such as ECB-EUR-USD. By default it is the trade's only one."""
        node = node or (self.data.child("Underlying") if self.data.has("Underlying") else self.data)
        if node is self.data or not node.choice("Type", {"Equity": False, "FX": True}):
            return self.equity(node)
        node.accept("Weight", 1)
        if not (found := re.fullmatch(".+-([A-Z]{3})-([A-Z]{3})", name := node.text("Name"))):
            raise InputError(f"the FX index {name[:40]!r} is not of the form ECB-EUR-USD")
        return self.pair(found[1], found[2])

    def strike(self) -> tuple[float, str | None]:
        """Read the strike and, if it is stated, its currency."""
        for path in ("StrikeData/StrikePrice", "StrikeData"):
            if self.data.has(path):
                node = self.data.child(path)
                return node.number("Value"), currency_of(node, "Currency") if node.has("Currency") else None
        stated = self.data.has("StrikeCurrency")
        return self.data.number("Strike"), currency_of(self.data, "StrikeCurrency") if stated else None

    def expiry(self) -> datetime.date:
        return self.data.date("OptionData/ExerciseDates/ExerciseDate")

    def option_fields(self, currency: str) -> dict[str, Any]:
        """Read an option's expiry, payment lag and premium. `currency` is the one that it is booked in."""
        option, expiry = self.data.child("OptionData"), self.expiry()
        option.accept("Settlement", "Cash", "Physical")
        option.accept("AutomaticExercise", True, False)
        paid = expiry
        if option.has("PaymentData/Dates"):
            paid = option.date("PaymentData/Dates/Date")
        elif option.has("PaymentData/Rules"):
            rules = option.child("PaymentData/Rules")
            rules.accept("RelativeTo", "Expiry")
            (paid,) = shifted((expiry,), rules, "Lag Calendar Convention")
        if paid != expiry and option.text("Settlement", "").casefold() == "physical":
            raise InputError("it delivers after its expiry, which makes it an option on a forward")
        fields: dict[str, Any] = {"expiry": expiry, "payment_lag_days": (paid - expiry).days}
        for amount, code, day in self._premiums[:1]:
            if code == currency:
                fields |= {"premium": amount, "premium_date": day}
                del self._premiums[0]
        return fields | {"currency": currency}

    @functools.cached_property
    def _premiums(self) -> list[tuple[float, str, datetime.date]]:
        """The amount that we pay, the currency and the date of each premium that is still to be booked."""
        option = self.data.child("OptionData")
        listed = [(each, "") for each in option.all("Premiums/Premium")]
        if option.number("PremiumAmount", 0):
            listed.append((option, "Premium"))
        else:
            option.skip("PremiumCurrency", "PremiumPayDate")
        found = [
            (
                self.side() * node.number(f"{old}Amount"),
                currency_of(node, f"{old}Currency"),
                node.date(f"{old}PayDate"),
            )
            for node, old in listed
        ]
        return [premium for premium in found if premium[0] and not self.is_past(premium[2])]

    def add_other_premiums(self) -> None:
        """Book as payments the premiums that the option cannot hold, such as one in another currency."""
        for count, (amount, currency, day) in enumerate(self._premiums, 1):
            payment = {"fixings": 1, "fixed_rate": 0.0, "exchange": "final"}
            self.add(Leg, f"premium {count}", expiry=day, quantity=-amount, currency=currency, **payment)


def usual_pair(*codes: str) -> list[str]:
    """Return two currencies in the order in which the market quotes them."""
    return sorted(codes, key=_place_in_pair)


def _place_in_pair(code: str) -> tuple[bool, int, str]:
    return code == "JPY", _PAIR_ORDER.index(code) if code in _PAIR_ORDER else len(_PAIR_ORDER), code
