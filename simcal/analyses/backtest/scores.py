"""How well forecasts of a quantile did, on windows that may overlap."""

from __future__ import annotations

import numpy as np
from scipy.special import betainc, betaincinv, ndtri, owens_t

LIGHTS = ("green", "yellow", "red")
CONFIDENCE = 0.95
# The Basel Committee's zones start where a right model would have no more exceedances with this probability.
_ZONES = (0.95, 0.9999)


def overlap_factor(quantile: float, windows_in_one: float) -> float:
    """Return by how much overlap multiplies the variance of a right model's count of exceedances.

    A window lasts `windows_in_one` times as long as the wait for the next. Moves are taken to be normal.
    """
    shared = 1 - np.arange(1, np.ceil(windows_in_one)) / windows_in_one
    both = 1 - quantile - 2 * owens_t(ndtri(quantile), np.sqrt((1 - shared) / (1 + shared)))
    return float(1 + 2 * np.sum(both - (1 - quantile) ** 2) / (quantile * (1 - quantile)))


def traffic_light(exceeded: np.ndarray, quantile: float, windows_in_one: float) -> np.ndarray:
    """Return the Basel zone for flags (..., window), with the counts scaled to independent windows."""
    factor = overlap_factor(quantile, windows_in_one)
    count, windows = exceeded.sum(axis=-1) / factor, exceeded.shape[-1] / factor
    no_more = 1 - betainc(count + 1, np.maximum(windows - count, 1e-9), 1 - quantile)
    too_many = count > (1 - quantile) * windows
    return np.array(LIGHTS)[np.searchsorted(_ZONES, no_more, "right") * too_many]


def rate_interval(
    exceeded: np.ndarray, quantile: float, windows_in_one: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return Clopper and Pearson's interval for the share of flags (..., position, window) that are set.

    The cases count for as many independent ones as give the same variance. That is measured across positions
    and overlapping windows, but is at least what overlap alone would give.
    """
    by_window, cases = exceeded.mean(axis=-2), exceeded.shape[-2] * exceeded.shape[-1]
    rate = by_window.mean(axis=-1)
    gaps = by_window - rate[..., None]
    lags = range(1, int(np.ceil(windows_in_one)))
    squares = (gaps**2).sum(axis=-1) + 2 * sum((gaps[..., j:] * gaps[..., :-j]).sum(axis=-1) for j in lags)
    measured = squares / gaps.shape[-1] ** 2 / np.maximum(rate * (1 - rate) / cases, 1e-300)
    independent = cases / np.maximum(measured, overlap_factor(quantile, windows_in_one))
    hits, misses, tail = rate * independent, (1 - rate) * independent, (1 - CONFIDENCE) / 2
    low = np.where(rate > 0, betaincinv(hits, misses + 1, tail), 0.0)
    return low, np.where(rate < 1, betaincinv(hits + 1, misses, 1 - tail), 1.0)


def quantile_loss(realised: np.ndarray, forecast: np.ndarray, quantile: float) -> np.ndarray:
    """Return the mean over the last axis of the loss that the true quantile minimises."""
    return np.mean((realised - forecast) * (quantile - (realised < forecast)), axis=-1)


def move_statistics(returns: np.ndarray, moves: np.ndarray, atm: int) -> dict[str, np.ndarray]:
    """Describe log `returns` (case,) and `moves` (case, expiry, z) of log vols, with z = 0 at `atm`."""
    levels = moves[..., atm] - moves[..., atm].mean(axis=0)
    deviations, sizes = levels.std(axis=0), np.linalg.eigvalsh(np.cov(moves.reshape(len(moves), -1).T))[::-1]
    with np.errstate(invalid="ignore", divide="ignore"):  # a model's vols may stand still
        return {
            "vol_deviation": deviations,
            "vol_skewness": np.mean(levels**3, axis=0) / deviations**3,
            "spot_vol_correlation": returns @ levels / (len(returns) * returns.std() * deviations),
            "component_share": sizes[:3] / sizes.sum(),
        }
