"""The day-0 fit of a model to a quote file, as scenario files and `simcal calibrate` ask for it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from simcal.calibration.solver import Solver
from simcal.errors import InputError
from simcal.market.curves import Curve, Market
from simcal.market.pure import pure_quotes, pure_surface
from simcal.market.quotes import Quotes
from simcal.models.base import Model
from simcal.models.bergomi.model import RoughBergomi
from simcal.models.family import Family
from simcal.models.parameters import declared

if TYPE_CHECKING:
    import xarray as xr

# Far wings would drown the rest of a fit, and a scenario's anchor carries what is missed there.
_Z = (-2.5, 1.5)
_FEWEST = 5  # quotes of an expiry that stay, wherever they lie
_PIECES = 16
_NEAR = 0.5  # in z: the width of the bell that weights the quotes which set an expiry's level
_LEAST_VARIANCE = 0.1  # of the coarse curve's, to which quotes that conflict may push a forward variance

Range = tuple[float, float] | None


@dataclass(frozen=True)
class QuoteFit:
    """A model fitted to a chain of quotes, with the market that goes with it."""

    quotes: Quotes
    """Those that were fitted."""
    filter: str
    """How they were chosen, in words."""
    fit: xr.Dataset
    model: Model
    market: Market
    """With the forwards of all the file's expiries and, if it is anchored, the surface of all its quotes."""
    curves: str
    """How the market and the model continue past the quotes."""
    chain: Quotes
    """All the quotes, fitted or not. With cash dividends, these and `quotes` are on the pure spot."""
    fitter: Callable[[Quotes], xr.Dataset]
    """Fits other quotes with the same settings."""

    def net_of(self, with_rates: Any) -> QuoteFit:
        """Fit again to the quotes less what stochastic rates add, so that paths pay the market's prices.

        `with_rates` gives this fit's vols with the rates included. The new `model_vol` includes them too.
        """
        from simcal.calibration.labelled import fitted_model

        quotes, points = self.quotes, (self.quotes.expiry, self.quotes.strike / self.quotes.forward)
        added = np.nan_to_num(with_rates.implied_vol(*points) - self.model.implied_vol(*points))
        for i in np.flatnonzero(added > 0.5 * quotes.vol)[:1]:
            raise InputError(
                f"the stochastic rates alone give most of the quoted vol of {quotes.vol[i]:.2%} at "
                f"{quotes.expiry[i]:.3g} years: lower their vol, or leave out the long expiries"
            )
        fit = self.fitter(
            dataclasses.replace(
                quotes, vol=quotes.vol - added, bid=quotes.bid - added, ask=quotes.ask - added
            )
        )
        model = fitted_model(fit)
        fit = fit.assign({name: fit[name] + added for name in ("vol", "model_vol") if name in fit})
        return dataclasses.replace(
            self, fit=fit, model=model, curves=_continuation(self.chain, self.market, model)
        )

    def columns(self) -> dict[str, np.ndarray]:
        """Tabulate each quote of the chain with its fitted vols. The model's is NaN if it was left out."""
        chain = self.chain
        surface = self.market.surface and pure_surface(self.market)
        model_vol = np.full(len(self.chain), np.nan)
        keys, fitted = (each.expiry + 1j * each.strike for each in (chain, self.quotes))
        chosen = np.isin(keys, fitted)
        model_vol[chosen] = self.fit["model_vol"].values[fitted.searchsorted(keys[chosen])]
        return {
            "expiry": chain.expiry,
            "strike": chain.strike,
            "moneyness": chain.strike / chain.forward,
            "vol": chain.vol,
            "bid_vol": chain.bid,
            "ask_vol": chain.ask,
            "model_vol": model_vol,
            "surface_vol": np.full(len(chain), np.nan) if surface is None else surface.fitted,
        }


def fit_quotes(
    quotes: Quotes,
    model: type[Model] = RoughBergomi,
    *,
    expiries: Range = None,
    z: Range = None,
    all_quotes: bool = False,
    rate: float | Curve | None = None,
    anchor: bool = True,
    **solver: Any,
) -> QuoteFit:
    """Fit a scenario model to one day's quotes, as a scenario file does, and return it with its market.

    The quotes are those within `expiries` and `z`, and `solver` holds further options of `Solver`.
    By default that is every expiry near the money, weighted evenly in sqrt(time). Quotes that the caller
    selects weigh the same. Mean reversion is fitted unless it is fixed, or the quotes are too few.

    The ranges are (low, high), and `all_quotes` takes the far strikes too. `model` is the class to fit.
    `rate` and `anchor` are passed to `Quotes.market`.
    """
    from simcal.calibration.labelled import fitted_model

    market = quotes.market(rate, anchor=anchor)
    quotes = pure_quotes(quotes, market)
    chosen, stated = quotes.select(expiries=expiries, z=z), []
    if z is None and not all_quotes:
        chosen = chosen.where(_near_the_money(chosen), f"z outside [{_Z[0]:g}, {_Z[1]:g}]")
        stated = [f"z {_Z[0]:g} to {_Z[1]:g}, or else an expiry's {_FEWEST} nearest quotes (the default)"]
    stated += [
        f"{name} {ends[0]:g} to {ends[1]:g}" for name, ends in (("expiries", expiries), ("z", z)) if ends
    ]
    if solver.get("weights") is None and not (expiries or z or all_quotes):
        solver["weights"] = _even_in_root_time(chosen)
    held = {**(solver.get("fixed") or {}), **(solver.get("bounds") or {})}
    about, optional = declared(model)
    if "beta" in optional and "beta" not in held and len(chosen.expiries) > 2 and len(chosen) >= 3 * _FEWEST:
        solver["bounds"] = {**(solver.get("bounds") or {}), "beta": (about["beta"].low, about["beta"].high)}
    follows_expiries = solver.get("curve") is None and Family.of(model).has_curve
    solver["curve"] = _PIECES if follows_expiries else solver.get("curve") or "flat"
    levels = follows_expiries and not any(name.startswith(next(iter(about))) for name in held)
    fitter = functools.partial(_fit, model, solver, levels)
    fit = fitter(chosen)
    fitted = fitted_model(fit)
    return QuoteFit(
        chosen,
        ", ".join(stated) or "none",
        fit,
        fitted,
        market,
        _continuation(quotes, market, fitted),
        quotes,
        fitter,
    )


def _fit(model: type[Model], solver: dict[str, Any], levels: bool, quotes: Quotes) -> xr.Dataset:
    from simcal.calibration.labelled import fitted_model

    fit = Solver(model, **solver).calibrate(quotes)
    return _with_piece_per_expiry(fit, fitted_model(fit), quotes, solver.get("weights")) if levels else fit


def _near_the_money(quotes: Quotes) -> np.ndarray:
    z = quotes.z
    distances = np.maximum(z / _Z[0], z / _Z[1])
    ranks = np.concatenate([distances[rows].argsort().argsort() for rows in quotes.smiles()])
    return (distances <= 1) | (ranks < _FEWEST)


def _even_in_root_time(quotes: Quotes) -> np.ndarray:
    """Weight the quotes so that each expiry counts as much as the stretch of sqrt(time) nearest to it."""
    expiries, rows, counts = np.unique(quotes.expiry, return_inverse=True, return_counts=True)
    return ((np.gradient(np.sqrt(expiries)) if len(expiries) > 1 else 1) / counts)[rows]


def _with_piece_per_expiry(fit: xr.Dataset, model: Any, quotes: Quotes, weights: Any) -> xr.Dataset:
    """Give the fit a piece of forward variance per expiry, set so that each is met at the money.

    The paths then pay what the market charges across every event, which a few long pieces smear.
    """
    from scipy.optimize import isotonic_regression

    from simcal.calibration.objective import Objective

    expiries, rows = np.unique(quotes.expiry, return_inverse=True)
    moneyness, bell = quotes.strike / quotes.forward, np.exp(-0.5 * (quotes.z / _NEAR) ** 2) + 1e-9
    stem = Family.of(type(model)).stems[0]
    lengths, totals = np.diff(expiries, prepend=0), getattr(model, stem).integral(expiries)
    floors, vols = np.cumsum(_LEAST_VARIANCE * np.diff(totals, prepend=0)), fit["model_vol"].values
    for _ in range(4):
        misses = np.bincount(rows, bell * np.log(quotes.vol / vols)) / np.bincount(rows, bell)
        totals = floors + isotonic_regression(totals * np.exp(2 * misses) - floors).x.clip(0)
        curve = Curve(expiries, np.diff(totals, prepend=0) / lengths)
        model = dataclasses.replace(model, **{stem: curve})
        vols = model.implied_vol(quotes.expiry, moneyness)
    names = [f"{stem}_{i + 1}" for i in range(len(expiries))] + fit["param"].values[
        len(fit.pieces) :
    ].tolist()
    params = np.append(curve.values, fit["params"].values[len(fit.pieces) :])
    error = Objective.on_quotes(quotes, weights).fit_error(quotes.padded(vols)[None])[0]
    attrs = fit["params"].attrs | {"pieces": expiries.tolist()}
    changed = {"params": ("param", params, attrs), "model_vol": ("quote", vols), "fit_error": error}
    return (
        fit.drop_dims("param")
        .assign(changed)
        .assign_coords(param=names)
        .assign_attrs(pieces=expiries.tolist())
    )


def _continuation(quotes: Quotes, market: Market, model: Model) -> str:
    """Say in words how the curves continue past the last quote, for `QuoteFit.curves`."""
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
