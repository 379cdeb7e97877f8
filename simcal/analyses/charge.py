"""What a change of a netting set costs in value adjustments, upfront and as a running amount."""

from __future__ import annotations

import numpy as np
import xarray as xr

from simcal.market.curves import Market
from simcal.trades.netting import NettingSet

SIGNS = {"cva": 1.0, "dva": -1.0, "fva": 1.0, "mva": 1.0}
"""How each adjustment counts in a charge."""
_STEPS = 2000  # of the annuity's midpoint rule, which leave it exact to 1e-6 over 50 years


def risky_annuity(terms: NettingSet, market: Market, years: float) -> float:
    """Return the value of 1 a year, paid evenly for so many `years` while the counterparty survives."""
    times = (np.arange(_STEPS) + 0.5) * years / _STEPS
    survival = terms.counterparty.on(market).survival(times) if terms.counterparty else 1.0
    return float(years * np.mean(market.discount(times) * survival))


def charges(change: xr.Dataset, noise: xr.DataArray, annuities: xr.DataArray) -> xr.Dataset:
    """Return the charge by netting set, from each adjustment's `change` and that change's `xva_noise`.

    An adjustment without inputs counts as 0.
    """
    known = xr.concat([change[name].notnull() for name in SIGNS], xr.Variable("adjustment", list(SIGNS)))
    signs = known * xr.DataArray(list(SIGNS.values()), {"adjustment": list(SIGNS)})
    charge = sum(sign * change[name].fillna(0) for name, sign in SIGNS.items())
    found = xr.Dataset({"charge": charge, "running_charge": charge / annuities})
    found["charge_error"] = _length((signs * noise).sum("adjustment", skipna=False))
    for name in SIGNS:
        own = _length(noise.sel(adjustment=name, drop=True))
        found[f"{name}_change_error"] = own.where(change[name].notnull())
    return found


def _length(noise: xr.DataArray) -> xr.DataArray:
    return (noise**2).sum("scramble", skipna=False) ** 0.5
