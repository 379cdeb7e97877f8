"""Copies of valuer blocks, which may be stepped or changed without a trace in the run."""

from __future__ import annotations

from typing import Any

import numpy as np

from simcal.pricing.ledger import Ledger
from simcal.pricing.swaps import RunningPeriods


def forked(part: Any) -> Any:
    """A block with a state of its own. What was prepared for it is immutable, and so is shared."""
    if type(part) is list:
        return [forked(each) for each in part]
    if isinstance(part, dict | np.ndarray):
        return part.copy()
    if not (hasattr(type(part), "revalue") or isinstance(part, Ledger | RunningPeriods)):
        return part
    fork = object.__new__(type(part))
    vars(fork).update({name: forked(each) for name, each in vars(part).items()})
    return fork


def innermost(wrapped: Any) -> Any:
    """A valuer or a block without the wrappers that change its currency."""
    return innermost(wrapped.inner) if hasattr(wrapped, "inner") else wrapped
