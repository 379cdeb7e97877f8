"""Histories from a model whose moves are known in closed form."""

import numpy as np
import pandas as pd
import xarray as xr

EXPIRIES, Z = np.array([1 / 12, 0.25, 0.5, 1, 2]), np.arange(-6, 5) / 2
DAYS_PER_YEAR = 365 * 5 / 7
# Log ATM vols are ln 0.2 + level + slope x exp(-2 T). Those two and the skew are Ornstein-Uhlenbeck.
SPEEDS, VOLS, LEVERAGE = np.array([1.5, 8.0, 5.0]), np.array([0.4, 0.6, 0.15]), -0.7
WEIGHTS = np.array([np.ones(len(EXPIRIES)), np.exp(-2 * EXPIRIES)])


def normals(days, seed):
    return np.random.default_rng(seed).standard_normal((days, 4))


def history(shocks, scale=1.0, stress=0.0):
    """Columns of `shocks` drive the spot, the rest of the level, the slope and the skew.

    The level's loading on the spot's shock changes by `stress` per unit of the log one-month vol.
    """
    step, factors = 1 / DAYS_PER_YEAR, np.zeros((len(shocks), 3))
    own = np.column_stack([LEVERAGE * shocks[:, 0] + np.sqrt(1 - LEVERAGE**2) * shocks[:, 1], shocks[:, 2:]])
    for day in range(1, len(shocks)):
        own[day, 0] += stress * shocks[day, 0] * (factors[day - 1, :2] @ WEIGHTS[:, 0])
        factors[day] = factors[day - 1] * np.exp(-SPEEDS * step) + VOLS * np.sqrt(step) * own[day]
    atm = scale * 0.2 * np.exp(factors[:, :2] @ WEIGHTS)
    line = 1 + (factors[:, 2, None, None] - 0.4) * Z
    vols = atm[..., None] * np.sqrt(0.5 * (line + np.sqrt(line**2 + 0.3 * Z**2)))
    deviations = atm[:-1, 0] * np.sqrt(step)
    spots = 100 * np.exp(np.append(0, np.cumsum(deviations * shocks[1:, 0] - 0.5 * deviations**2)))
    coords = {"date": pd.bdate_range("2001-01-01", periods=len(shocks)), "expiry": EXPIRIES, "z": Z}
    return xr.Dataset({"spot": ("date", spots), "implied_vol": (("date", "expiry", "z"), vols)}, coords)


def deviations_from_today(years):
    """Of the log ATM vols at EXPIRIES."""
    variances = VOLS**2 * -np.expm1(-2 * SPEEDS * years) / (2 * SPEEDS)
    return np.sqrt(variances[:2] @ WEIGHTS**2)
