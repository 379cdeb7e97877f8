"""What a trade asks of a run. The engine reads this, and never a trade's type."""

from __future__ import annotations

import functools
from typing import Literal, NamedTuple

Formula = Literal["forward", "option", "digital", "variance_swap", "pricer", "legs", "caplets", "swaption"]
"""The ways to value a trade from a node's curves and surface, with no paths."""


class Needs(NamedTuple):
    """The needs of a dated trade, once a run has restated its currency with `denominate`."""

    formula: Formula | None
    """How it is valued, or None if it needs a model."""
    model: bool
    """It is valued as a contract, on inner paths of the node's fitted model."""
    vols: bool
    """Its value depends on implied vols."""
    fit: bool
    """Its formula reads the node's fitted parameters."""
    one_vol: bool
    """It is read from the surface at its own expiry alone. A quanto is not: its drift reads other vols."""
    bonds: bool
    """It is valued from its currencies' bonds up to its end."""
    rate_vols: bool
    """Its value depends on the vols of its currency's rates."""
    other_currencies: tuple[str, ...]
    """The currencies that it pays in besides its own."""
    quanto: bool
    """It pays in another currency than one of its underlyings is priced in."""
    python: bool
    """It runs a user's code, so its fields do not tell all about it."""
    one_payment: bool
    """It pays once, at its `pay_time`, on every path."""


@functools.cache  # a large book has few different needs
def needs_of(
    formula: Formula | None,
    vols: bool,
    has_currency: bool,
    other_currencies: tuple[str, ...],
    python: bool,
    has_premium: bool,
) -> Needs:
    """Work out all of a trade's needs from the few terms that decide them."""
    rate_vols = formula in ("caplets", "swaption")
    model, bonds = formula is None, formula == "legs" or rate_vols
    return Needs(
        formula=formula,
        model=model,
        vols=vols,
        fit=formula == "pricer",
        one_vol=formula in ("forward", "option", "digital") and not has_currency,
        bonds=bonds,
        rate_vols=rate_vols,
        other_currencies=other_currencies,
        quanto=has_currency and not bonds,
        python=python,
        one_payment=not (model or bonds or has_premium),
    )
