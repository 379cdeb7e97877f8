"""The trades by the names that files use."""

from __future__ import annotations

import dataclasses
from typing import Any

from simcal.errors import InputError, one_of
from simcal.trades.barriers import Barrier, Touch
from simcal.trades.exotics import American, Asian, Bermudan, Cliquet, ForwardStart
from simcal.trades.notes import Accumulator, Autocallable, ReverseConvertible, Tarf
from simcal.trades.rate_options import Cap, Floor, Swaption
from simcal.trades.swaps import CrossCurrencySwap, Leg, Swap
from simcal.trades.total_return import TotalReturnSwap
from simcal.trades.trades import Trade
from simcal.trades.vanillas import Digital, European, Forward, VarianceSwap

TRADE_TYPES: dict[str, type[Trade]] = {
    "forward": Forward,
    "european": European,
    "digital": Digital,
    "variance_swap": VarianceSwap,
    "american": American,
    "bermudan": Bermudan,
    "forward_start": ForwardStart,
    "cliquet": Cliquet,
    "barrier": Barrier,
    "touch": Touch,
    "asian": Asian,
    "autocallable": Autocallable,
    "reverse_convertible": ReverseConvertible,
    "accumulator": Accumulator,
    "tarf": Tarf,
    "leg": Leg,
    "swap": Swap,
    "cross_currency_swap": CrossCurrencySwap,
    "total_return_swap": TotalReturnSwap,
    "cap": Cap,
    "floor": Floor,
    "swaption": Swaption,
}


def make_trade(type: str, /, **fields: Any) -> Trade:
    """Make a trade from the name of its type (a key of TRADE_TYPES) and its fields, as a file gives them."""
    kind = TRADE_TYPES[one_of("type", type, TRADE_TYPES)]
    known = {f.name: f for f in dataclasses.fields(kind)}
    if unknown := [name for name in fields if name not in known]:
        raise InputError(f"type {type!r} has no field {unknown[0]!r}; its fields are {', '.join(known)}")
    if missing := [n for n, f in known.items() if f.default is dataclasses.MISSING and n not in fields]:
        raise InputError(f"type {type!r} needs {' and '.join(missing)}")
    return kind(**fields)
