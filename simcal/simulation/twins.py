"""The trades that need a model, prepared and followed again in markets whose vols are all lower or higher.

A regression knows values only for the models that the nodes have, so it gives no vega. Twins do.
"""

from __future__ import annotations

import dataclasses
import threading
from collections import Counter
from typing import Any

import numpy as np

from simcal.pricing.valuer import MarketState
from simcal.scenarios.timeline import SAME_TIME
from simcal.simulation.fits import Fits
from simcal.simulation.greeks import Difference

_PREPARING = threading.Lock()


class TwinsBlock:
    """Follows a plan's `twins`, which come in pairs, on a block of paths."""

    def __init__(self, plan: Any, paths: range) -> None:
        with _PREPARING:  # a run without initial margin leaves them until a block asks for vega
            valuers = [[valuer for _, valuer in twin.prepared.valuers] for twin in plan.twins]
        self._shifts = [twin.calibration.shifts for twin in plan.twins]
        self._fits = [Fits(twin.calibration) for twin in plan.twins]
        self._blocks = [[valuer.block(paths) for valuer in each] for each in valuers]
        self._values = np.zeros((len(valuers), len(plan.underlyings), 1))
        for values, each in zip(self._values, valuers, strict=True):
            for valuer in each:
                values[valuer.positions, 0] = valuer.day0

    def advance(self, observed: MarketState) -> None:
        markets = [fits.step(dataclasses.replace(observed, counts=Counter())).market() for fits in self._fits]
        if observed.time > SAME_TIME:
            self._values = np.zeros((*self._values.shape[:2], len(observed.paths)))
            for market, blocks, values in zip(markets, self._blocks, self._values, strict=True):
                for block in blocks:
                    block.step(market, values)

    def differences(self) -> list[Difference]:
        """On the latest date."""
        pairs = zip(self._shifts[::2], self._shifts[1::2], self._values[::2], self._values[1::2], strict=True)
        return [
            Difference({name: up[name] - down[name] for name in up}, *values) for down, up, *values in pairs
        ]
