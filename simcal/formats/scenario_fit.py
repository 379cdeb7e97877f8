"""The day-0 fit of a model to a quote file, as scenario files and `simcal calibrate` ask for it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import simcal
from simcal.market.curves import Curve, Market
from simcal.market.quotes import Quotes
from simcal.models.base import Model
from simcal.models.catalogue import find_model

if TYPE_CHECKING:
    import xarray as xr

# A listed chain is mostly weekly options and far wings, which would drown the rest of an equally weighted
# fit. A short file is somebody's own selection. The window is the default grid's, with a margin.
FULL_CHAIN = 500
WINDOW = {"expiries": (0.08, 2.1), "z": (-2.5, 1.5)}

Range = tuple[float, float] | None


def model_class(name: str) -> type[Model]:
    return find_model(name)


@dataclass(frozen=True)
class QuoteFit:
    quotes: Quotes
    """Those that were fitted."""
    filter: str
    fit: xr.Dataset
    model: Model
    market: Market
    """With the forwards of all the file's expiries."""
    curves: str
    """How the market and the model continue past the quotes."""


def fit_quotes(
    quotes: Quotes,
    model: type[Model],
    *,
    expiries: Range = None,
    z: Range = None,
    all_quotes: bool = False,
    rate: float | Curve | None = None,
    **solver: Any,
) -> QuoteFit:
    """Fit the quotes within `expiries` and `z`. For a full chain these default to `WINDOW`."""
    from simcal.calibration.labelled import fitted_model

    windowed = len(quotes) > FULL_CHAIN and not all_quotes
    given = {name: limits for name, limits in (("expiries", expiries), ("z", z)) if limits is not None}
    ranges = (WINDOW if windowed else {}) | given
    stated = ", ".join(f"{name} {low:g} to {high:g}" for name, (low, high) in ranges.items()) or "none"
    if windowed and len(given) < len(WINDOW):
        stated += f" (the default for more than {FULL_CHAIN} quotes)"
    elif not ranges and not all_quotes:
        stated += f" (the default for up to {FULL_CHAIN} quotes)"
    chosen = quotes.select(**ranges)
    fit = simcal.Solver(model, **solver).calibrate(chosen)
    fitted, market = fitted_model(fit), quotes.market(rate)
    return QuoteFit(chosen, stated, fit, fitted, market, _continuation(quotes, market, fitted))


def _continuation(quotes: Quotes, market: Market, model: Model) -> str:
    last = quotes.expiry[-1]
    rate, dividend = (Curve.of("a rate", each, -50, 50)(last + 1) for each in (market.rate, market.dividend))
    text = (
        f"Forwards match the file at every expiry. Past the last ({last:.3g} years) they grow at "
        f"{rate - dividend:.2%} a year, their average over the second half of the quoted range, "
        + (
            f"and the rate stays at {rate:.2%}."
            if market.has_rate
            else "and the rate, which is not given, is 0."
        )
    )
    if quotes.spot is None:
        text += " The file has no spot, so the first forward stands in."
    if isinstance(xi := getattr(model, "xi", None), Curve):
        text += f" Past {xi.times[-1]:.3g} years the forward variance stays at {xi.values[-1]:.4g}."
    elif xi is not None:
        text += " The forward variance is flat; a piecewise `curve` would follow the term structure."
    return text
