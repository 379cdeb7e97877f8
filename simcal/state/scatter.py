"""Scatters the pilot's surfaces before they are fitted, so that regressions give vegas.

A world's own nodes have about four factors, and a change of the vols at one expiry leads away from them. A
regression says nothing about that direction unless its starts vary along it. So each start gets a partner
with a scattered surface, and the pairs are fitted as in `pricing.vega`. Scattered starts alone would leave
the slope too rough to say how an exercise boundary moves.
"""

from __future__ import annotations

import numpy as np

from simcal.calibration.protocol import Fit, Recalibration
from simcal.market.grid import at_the_money
from simcal.state.pilot import generator

_FADING = np.array([1e-3, 1.0, 6.0])  # per year of expiry: how fast each move of the forward vols fades
_FORWARD_VOLS, _SMILES = 0.15, 0.05  # standard deviations of the logarithms


class ScatteringRecalibration(Recalibration):
    """Gives each path its own smooth moves of the forward vols, and its own power of the smiles."""

    def __init__(self, start: Recalibration, seed: int, name: str) -> None:
        self.__dict__.update(start.__dict__)
        self._key = seed, name, "scatter"

    def step(self, vols: np.ndarray) -> Fit:
        grid, expiries = self.grid, self.grid.times[:, None]
        normals = generator(*self._key).standard_normal((len(vols), 1, 1 + len(_FADING)))
        shares = -np.expm1(-_FADING * expiries) / (_FADING * expiries)
        levels = np.exp(_FORWARD_VOLS * (shares * normals[..., 1:]).sum(axis=2, keepdims=True))
        atm = at_the_money(grid.log_strikes(vols), vols)[..., None]
        scattered = levels * atm * (vols / atm) ** np.exp(_SMILES * normals[..., :1])
        return super().step(scattered.astype(vols.dtype))
