"""Scatters the pilot's surfaces before they are fitted, so that regressions give vegas.

A world's own nodes have about four factors, and a change of the vols at one expiry leads away from them. A
regression says nothing about that direction unless its training points vary along it. So each point is
repeated with a scattered surface, and the pairs are fitted together. Scattered points alone would leave the
slope too rough to say how an exercise boundary moves.
"""

from __future__ import annotations

import numpy as np

from simcal.market.grid import Grid, at_the_money
from simcal.state.pilot import generator

# These are wide enough to swamp a fit's noise, and narrow enough for a slope.
# examples/benchmarks/portfolio_sensitivities.py checks the resulting vegas against bumps.
_FADING = np.array([1e-3, 1.0, 6.0])  # per year of expiry: how fast each move of the forward vols fades
_FORWARD_VOLS, _SMILES = 0.15, 0.05  # standard deviations of the logarithms


def scattered(vols: np.ndarray, grid: Grid, seed: int, name: str) -> np.ndarray:
    """Give each path's surface its own smooth moves of the forward vols, and its own power of the smiles."""
    expiries = grid.times[:, None]
    normals = generator(seed, name, "scatter").standard_normal((len(vols), 1, 1 + len(_FADING)))
    shares = -np.expm1(-_FADING * expiries) / (_FADING * expiries)
    levels = np.exp(_FORWARD_VOLS * (shares * normals[..., 1:]).sum(axis=2, keepdims=True))
    atm = at_the_money(grid.log_strikes(vols), vols)[..., None]
    return (levels * atm * (vols / atm) ** np.exp(_SMILES * normals[..., :1])).astype(vols.dtype)
