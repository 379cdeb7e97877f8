"""The vega of the trades that need a model.

All of a node's vols are raised, its model is fitted again, and the vega regressions are read under both
models with the run's own state of each trade. The difference is put at the trade's vega horizon. A node that
no regression covers is simulated instead, on the same paths under lower and higher vols.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from simcal.kernels.jit import kernel
from simcal.pricing.date import Date
from simcal.state.moves import Move

# Both are vols. examples/benchmarks/portfolio_greeks.py checks the result against nested Monte Carlo.
_BUMP = 0.002  # well above the rounding of float32 values, and the tolerance of a fit
_SIMULATED_BUMP = 0.005  # each way, since a narrow bump takes too few inner paths across a barrier


def add_contract_vega(
    vega: np.ndarray,
    date: Date,
    direction: Mapping[str, np.ndarray],
    places: np.ndarray,
    expiries: np.ndarray,
) -> None:
    """Add to `vega` (place, expiry, path) the slope in a `direction` of the vols. Place -1 is left out."""
    chosen = places >= 0

    def move(size: float) -> Move:
        return Move(vols={name: size * each for name, each in direction.items()})

    horizons, uncovered = date.vega_horizons(none := move(0.0), chosen)
    base, higher = (
        date.revalue(each, chosen, np.zeros(uncovered.shape, bool)) for each in (none, move(_BUMP))
    )
    slopes = (higher[chosen] - base[chosen]) / _BUMP
    if uncovered.any():
        down, up = (
            date.revalue(move(size), chosen, uncovered) for size in (-_SIMULATED_BUMP, _SIMULATED_BUMP)
        )
        slopes = np.where(uncovered[chosen], (up[chosen] - down[chosen]) / (2 * _SIMULATED_BUMP), slopes)
    _add_at_horizons(vega, np.flatnonzero(chosen), places, slopes, horizons, expiries)


@kernel
def _add_at_horizons(
    vega: np.ndarray,
    rows: np.ndarray,
    places: np.ndarray,
    slopes: np.ndarray,
    horizons: np.ndarray,
    expiries: np.ndarray,
) -> None:
    """Split the `slopes` of some `rows` between the two expiries around each horizon, or the end one."""
    for i, row in enumerate(rows):
        for path in range(slopes.shape[1]):
            after, years = 0, horizons[row, path]
            while after < len(expiries) - 1 and expiries[after] < years:
                after += 1
            before = max(after - 1, 0)
            share = max(expiries[after] - years, 0.0) / (expiries[after] - expiries[before]) if after else 0.0
            vega[places[row], before, path] += share * slopes[i, path]
            vega[places[row], after, path] += (1 - share) * slopes[i, path]
