"""The equity and FX trades in a portfolio file of ORE's. docs/ore.md lists the types that are read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from simcal.errors import InputError
from simcal.files import PathLike
from simcal.formats.ore import generic, options, structured
from simcal.formats.ore.booking import Booking, Markets
from simcal.formats.ore.netting import netting_set_id
from simcal.formats.ore.nodes import Node
from simcal.trades.netting import NettingSet
from simcal.trades.portfolio import MAX_TRADES, Portfolio
from simcal.trades.trades import DEFAULT_SET, Trade

Reader = Callable[[Booking], None]

_FOR_BOTH: dict[str, Reader] = {
    "Forward": options.forward,
    "Option": options.vanilla,
    "DigitalOption": options.digital,
    "BarrierOption": options.barrier,
    "DoubleBarrierOption": options.barrier,
    "EuropeanBarrierOption": options.expiry_barrier,
    "GenericBarrierOption": generic.generic_barrier,
    "TouchOption": options.touch,
    "DoubleTouchOption": options.touch,
    "AsianOption": options.asian,
    "VarianceSwap": structured.variance_swap,
    "Accumulator": structured.accumulator,
    "TaRF": structured.tarf,
    "WorstOfBasketSwap": structured.worst_of_swap,
}
READERS: dict[str, Reader] = {
    **{asset + name: reader for asset in ("Equity", "Fx") for name, reader in _FOR_BOTH.items()},
    "EquityCliquetOption": structured.cliquet,
    "DoubleDigitalOption": generic.double_digital,
    "FxSwap": options.fx_swap,
    "FxKIKOBarrierOption": options.knock_in_knock_out,
    "FxDigitalBarrierOption": options.digital_barrier,
}
"""By ORE's TradeType."""
# The additional fields that ORE values a trade by. All others are remarks.
_PRICING_FIELDS = ("discount_curve", "security_spread")
_REASONS_SHOWN = 5


class OreTrades(NamedTuple):
    """A portfolio of ORE's, split into what simcal values and what it leaves to ORE."""

    read: dict[str, list[Trade]]
    """By ORE's id: the trade, and any further parts of it, such as a premium in another currency."""
    left_to_ore: dict[str, str]
    """By ORE's id: the reason why the trade was not read."""

    @property
    def trades(self) -> list[Trade]:
        return [trade for parts in self.read.values() for trade in parts]


def read_ore_portfolio(
    path: PathLike, netting_sets: Sequence[NettingSet] = (), *, market: Markets = None, **settings: Any
) -> Portfolio:
    """Read ORE's portfolio XML, and refuse it if simcal cannot value all its trades.

    `market` is as in `read_ore_trades`, and `settings` are the keywords of `Portfolio`.
    """
    found = read_ore_trades(path, market=market)
    if left := list(found.left_to_ore.items()):
        reasons = "".join(f"\n  {id}: {reason}" for id, reason in left[:_REASONS_SHOWN])
        raise InputError(
            f"{path}: simcal cannot take {len(left):,} of its {len(left) + len(found.read):,} trades. "
            "Take them out, or use simcal.formats.ore.read_ore_trades, which gives the others too." + reasons
        )
    return Portfolio(found.trades, netting_sets, **settings)


def read_ore_trades(path: PathLike, *, market: Markets = None) -> OreTrades:
    """Read the trades that simcal can value, and say why each of the others is left to ORE.

    An equity has ORE's name, and an FX rate the usual one, such as EURUSD, whichever way a trade is booked.
    `market` is day 0's, or maps names to those. It gives the date, the equities' currencies, and the names
    and directions of the FX rates. Pass seasoned trades through `roll`, which adds their past.
    """
    found = OreTrades({}, {})
    for id, (node, netting_set) in _trades_in(path).items():
        try:
            found.read[id] = _booked(id, netting_set, node, market)
        except InputError as error:
            found.left_to_ore[id] = str(error).removeprefix(f"trade {id!r}: ")
    return found


def netting_sets_of_trades(path: PathLike) -> dict[str, str]:
    """Return the netting set of every trade in ORE's portfolio XML, of whatever type."""
    return {id: netting_set for id, (_, netting_set) in _trades_in(path).items()}


def _trades_in(path: PathLike) -> dict[str, tuple[Node, str]]:
    """Return each trade's element and netting set. A trade without a set nets within its counterparty."""
    nodes = Node.of_file(path, "Portfolio").all("Trade")
    if not 0 < len(nodes) <= MAX_TRADES:
        raise InputError(f"{path} has {len(nodes):,} <Trade> elements, and needs from 1 to {MAX_TRADES:,}")
    trades: dict[str, tuple[Node, str]] = {}
    counterparties: dict[str, str] = {}
    for place, node in enumerate(nodes, 1):
        if not (id := node.element.get("id", "").strip()) or id in trades:
            raise InputError(f"{path}: trade {place:,} needs an id of its own, not {id!r}")
        party = node.text("Envelope/CounterParty", "")
        name = "".join(map(netting_set_id, node.all("Envelope")[:1])) or party or DEFAULT_SET
        if party and counterparties.setdefault(name, party) != party:
            raise InputError(
                f"{path}: the netting set {name!r} has two counterparties, {counterparties[name]} and {party}"
            )
        trades[id] = node, name
    return trades


def _booked(id: str, netting_set: str, node: Node, market: Markets) -> list[Trade]:
    if (kind := node.text("TradeType")) not in READERS:
        raise InputError(f"simcal does not read the type {kind[:60]}")
    for name in _PRICING_FIELDS:
        if node.has(f"Envelope/AdditionalFields/{name}"):
            raise InputError(f"it has a {name} of its own")
    for envelope in node.element.findall("Envelope"):
        node.element.remove(envelope)
    booking = Booking(id, netting_set, node.child(f"{kind}Data"), market)
    READERS[kind](booking)
    node.check_all_read()
    return booking.trades
