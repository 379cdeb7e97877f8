"""Forward variance curves as totals on cells: day-0 curves, and those that a state's factors add."""

import numpy as np

from simcal.market.curves import Curve
from simcal.models.rough_heston.surrogate import EDGES


def curve_totals(curve: Curve, time: float, lags: np.ndarray) -> np.ndarray:
    """Integrate a curve between `lags` (..., cell + 1) after `time`."""
    return np.diff(curve.integral(time + lags))


def basis_totals(curve: Curve, time: float, rates: np.ndarray, lags: np.ndarray) -> np.ndarray:
    """Integrate the curve, and then exp(-rate lag) for each rate, as (..., basis function, cell)."""
    rates, starts = rates[:, None], lags[..., None, :-1]
    decaying = (
        np.exp(-np.minimum(rates * starts, 60)) * -np.expm1(-rates * np.diff(lags)[..., None, :]) / rates
    )
    return np.concatenate([curve_totals(curve, time, lags)[..., None, :], decaying], axis=-2)


def cell_lags(expiries: np.ndarray) -> np.ndarray:
    """Return the surrogate's cell edges (expiry, cell + 1), in years."""
    return np.outer(expiries, EDGES)
