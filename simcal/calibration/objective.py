"""What a fit minimises: surfaces with their strikes and weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from simcal.errors import InputError, one_of
from simcal.market.grid import Grid, at_the_money, unmasked
from simcal.market.quotes import Quotes

MAX_MEAN_VOL = 9.0  # a surface above this is taken to be in percent, and fails
BP = 1e-4


def checked_weights(weights: Any) -> str | np.ndarray | None:
    """Check the option `weights`, and return None for equal ones, a rule's name, or an array."""
    if weights is None or isinstance(weights, str):
        rule = one_of("weights", weights or "equal", ("equal", "atm", "vega", "bid-ask"))
        return None if rule == "equal" else rule
    array = unmasked("weights", weights, 0)
    if not (np.isfinite(array).all() and (array >= 0).all() and array.any()):
        raise InputError("weights must be finite numbers of at least 0, and not all 0")
    return array


@dataclass(frozen=True)
class Objective:
    """Arrays are float64 (surface, expiry, strike). A missing quote has weight 0 and a NaN strike.

    Each surface's weights add up to 1, or to 0 if it cannot be fitted.
    """

    expiries: np.ndarray
    log_strikes: np.ndarray
    vols: np.ndarray
    weights: np.ndarray

    @classmethod
    def on_grid(cls, vols: np.ndarray, grid: Grid, weights: Any = None) -> Objective:
        vols = np.ascontiguousarray(grid.check(vols), float)
        return cls.weighted(grid.times, grid.log_strikes(vols), vols, weights)

    @classmethod
    def on_quotes(cls, quotes: Quotes, weights: Any = None) -> Objective:
        if isinstance(weights, str) and weights == "bid-ask":
            if not ((spreads := quotes.ask - quotes.bid) > 0).all():
                raise InputError(
                    f"bid-ask weights need an ask above a bid, which {(~(spreads > 0)).sum():,} quotes lack"
                )
            weights = spreads**-2.0
        if isinstance(weights, np.ndarray):
            if weights.shape != quotes.vol.shape:
                raise InputError(
                    f"these {len(quotes):,} quotes need one weight each, not shape {weights.shape}"
                )
            weights = quotes.padded(weights)
        return cls.weighted(
            quotes.expiries, quotes.padded(quotes.log_strike)[None], quotes.padded(quotes.vol)[None], weights
        )

    @classmethod
    def weighted(
        cls, expiries: np.ndarray, log_strikes: np.ndarray, vols: np.ndarray, rule: Any
    ) -> Objective:
        """Build the objective of some surfaces, with weights that add up to 1 on each.

        `rule` is None for equal weights, an array, "atm" for exp(-z^2 / 2), or "vega" for Black's vega.

        A surface with a vol of 0 or less, or a mean vol above MAX_MEAN_VOL, gets no weight at all.
        """
        roots, present = np.sqrt(expiries)[:, None], ~np.isnan(vols)
        with np.errstate(all="ignore"):
            if not isinstance(rule, str):
                weights = 1.0 if rule is None else rule
                sizes = zip(np.shape(weights)[::-1], vols.shape[:0:-1], strict=False)
                if np.ndim(weights) > 2 or any(given not in (1, wanted) for given, wanted in sizes):
                    raise InputError(
                        f"weights must broadcast to the grid's {vols.shape[1:]}, not {np.shape(weights)}"
                    )
            elif rule == "atm":
                weights = np.exp(
                    -0.5 * (log_strikes / (at_the_money(log_strikes, vols)[..., None] * roots)) ** 2
                )
            elif rule == "vega":
                weights = roots * np.exp(-0.5 * (log_strikes / (vols * roots) - 0.5 * vols * roots) ** 2)
            else:
                raise InputError(
                    "bid-ask weights need quotes with bids and asks, which a surface does not have"
                )
            weights = np.where(present, weights, 0.0)
            weights /= weights.sum(axis=(1, 2), keepdims=True)
            total = np.sum(vols, axis=(1, 2), where=present)
            sound = ~(vols <= 0).any(axis=(1, 2)) & (total <= MAX_MEAN_VOL * present.sum(axis=(1, 2)))
        weights[~(sound & np.isfinite(weights).all(axis=(1, 2)))] = 0
        return cls(expiries, np.where(weights > 0, log_strikes, np.nan), vols, weights)

    def __len__(self) -> int:
        return len(self.vols)

    def __getitem__(self, rows: Any) -> Objective:
        return Objective(self.expiries, self.log_strikes[rows], self.vols[rows], self.weights[rows])

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Average `values` over each surface with its weights. One with no weight gives NaN."""
        total = (np.where(self.weights > 0, values, 0) * self.weights).sum(axis=(1, 2))
        return np.where(self.weights.any(axis=(1, 2)), total, np.nan)

    def fit_error(self, model_vols: np.ndarray) -> np.ndarray:
        """Return each surface's weighted root mean square of model vol - vol."""
        return np.sqrt(self.mean((model_vols - self.vols) ** 2))

    def in_bp(self, errors: np.ndarray) -> np.ndarray:
        """Convert errors to bp of vol, scaled down where the surface's mean ATM vol is above 20%."""
        atm = at_the_money(self.log_strikes, self.vols)
        with np.errstate(all="ignore"):
            return errors / BP * np.minimum(1, 0.2 * np.isfinite(atm).sum(axis=1) / np.nansum(atm, axis=1))
