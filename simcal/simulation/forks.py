"""Copies of valuer blocks, which may be stepped or changed without a trace in the run."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from simcal.pricing.analytic.swaps import RunningPeriods
from simcal.pricing.analytic.vanillas import VanillaBlock
from simcal.pricing.regression.contract_state import Ledger
from simcal.pricing.regression.contracts import ContractBlock


def forked_for(block: Any, rows: Collection[int], wider: Mapping[int, Any] | None = None) -> Any:
    """A fork that need value only the trades in `rows`. `wider` gives some of them `Ledger.wider`."""
    fork = _forked(block)
    if isinstance(inner := innermost(fork), ContractBlock):
        kept = [each for each in zip(inner.rows, inner.ledgers, strict=True) if each[0] in rows]
        inner.rows, inner.ledgers = [row for row, _ in kept], [ledger for _, ledger in kept]
        for row, ledger in kept:
            ledger.wider = (wider or {}).get(row)
    elif isinstance(inner, VanillaBlock):
        inner.keep(rows)
    return fork


def _forked(part: Any) -> Any:
    """A block with a state of its own. What was prepared for it is immutable, and so is shared."""
    if type(part) is list:
        return [_forked(each) for each in part]
    if isinstance(part, dict | np.ndarray):
        return part.copy()
    if not (hasattr(type(part), "revalue") or isinstance(part, Ledger | RunningPeriods)):
        return part
    fork = object.__new__(type(part))
    vars(fork).update({name: _forked(each) for name, each in vars(part).items()})
    return fork


def around(wrapped: Any, block: Any) -> Any:
    """`block` inside the wrappers that change the currency of another."""
    if not hasattr(wrapped, "inner"):
        return block
    outer = copy.copy(wrapped)
    outer.inner = around(wrapped.inner, block)
    return outer


def innermost(wrapped: Any) -> Any:
    """A valuer or a block without the wrappers that change its currency."""
    return innermost(wrapped.inner) if hasattr(wrapped, "inner") else wrapped
