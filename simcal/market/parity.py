"""Forwards and discount factors from put-call parity: call - put = discount x (forward - strike)."""

import numpy as np
import pandas as pd

from simcal.errors import InputError

_PAIRS = 30  # nearest the money, where early exercise and stale prices matter least
_GOOD_RATE = 0.0025  # the standard error up to which an expiry keeps its own rate


def implied_forwards(options: pd.DataFrame) -> pd.DataFrame:
    """`forward` and `discount` by expiry, for the expiries that have a call and a put at one strike.

    `options` has the columns expiry, strike, side (1 or -1), price, and discount (NaN to imply it).
    Medians keep a few stale prices from mattering. A short expiry says little about the rate, so it takes
    the average of all the rates, weighted by their precision.
    """
    prices = options.groupby(["expiry", "strike", "side"]).price.median().unstack().reindex(columns=[1, -1])
    gaps = (prices[1] - prices[-1]).dropna()
    nearest = {
        expiry: smile.droplevel(0).sort_values(key=abs, kind="stable").iloc[:_PAIRS]
        for expiry, smile in gaps.groupby(level=0)
    }
    discount = options.groupby("expiry").discount.median().reindex(list(nearest))
    if discount.isna().any():
        rate, error = np.array([_rate(expiry, gap) for expiry, gap in nearest.items()]).T
        if not (known := np.isfinite(error)).any():
            raise InputError(
                "put-call parity gives no discount factor for these prices: give `rate` (--rate)"
            )
        rate = np.where(error <= _GOOD_RATE, rate, np.average(rate[known], weights=error[known] ** -2))
        discount = discount.fillna(pd.Series(np.exp(-rate * discount.index), discount.index))
    forward = [np.median(gap.index + gap / discount[expiry]) for expiry, gap in nearest.items()]
    return pd.DataFrame({"forward": forward, "discount": discount}, discount.index, dtype=float)


def _rate(expiry: float, gap: pd.Series) -> tuple[float, float]:
    """The rate and its standard error, which is infinite if there is no sensible one."""
    from scipy.stats import siegelslopes

    if len(gap) < 2:
        return np.nan, np.inf
    strikes = gap.index.to_numpy()
    slope, intercept = siegelslopes(gap.to_numpy(), strikes)
    rate = -np.log(-slope) / expiry if slope < 0 else np.inf
    # Few pairs can lie on a line by chance, so prices are never trusted beyond a millionth of the strike.
    noise = max(np.std(gap - intercept - slope * strikes), 1e-6 * strikes.mean())
    return rate, noise / (np.std(strikes) * np.sqrt(len(gap)) * expiry) if abs(rate) < 1 else np.inf
