"""Static arbitrage in quotes and in surfaces."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from simcal.errors import InputError, floats, number
from simcal.kernels.black import black_price, implied_vol
from simcal.market.grid import AXES, Grid
from simcal.market.quotes import Quotes

_BLOCK = 2**16  # vols checked at once, which bounds the memory


class Arbitrage(NamedTuple):
    """By how much each vol is too high, beyond the tolerance. It is 0 where there is no arbitrage."""

    calendar: np.ndarray
    """Against the next expiry's total variance at the same strike / forward."""
    butterfly: np.ndarray
    """Against the neighbouring strikes. Call and put spreads count too."""

    def __repr__(self) -> str:
        return "\n".join(
            f"{name} arbitrage at {np.count_nonzero(sizes):,} of {sizes.size:,} vols"
            + (f", the largest {sizes.max() * 1e4:,.1f} bp of vol" if sizes.any() else "")
            for name, sizes in self._asdict().items()
        )


def check_arbitrage(vols: Any, grid: Grid | str | None = None, *, tolerance: float = 1e-4) -> Any:
    """Find the arbitrage that is left after moving every vol by up to `tolerance`.

    `vols` is one of these, in which NaN is a missing quote:

    - `Quotes`, sold at the bid and bought at the ask where they have those. The result is by quote.
    - An array (..., expiry, strike) on `grid`. The result is an `Arbitrage` of that shape.
    - A DataArray with the axes expiry and z, moneyness or delta. The result is a Dataset, lazy if it is.

    >>> check_arbitrage([[0.3, 0.3], [0.1, 0.1]], Grid([1, 4], moneyness=[0.9, 1]), tolerance=0)
    calendar arbitrage at 2 of 4 vols, the largest 1,000.0 bp of vol
    butterfly arbitrage at 0 of 4 vols
    """
    tolerance = number("tolerance", tolerance, 0, 1)
    if isinstance(vols, Quotes):
        return _of_quotes(vols, tolerance)
    if hasattr(vols, "dims"):
        return _of_labelled(vols, tolerance)
    if grid is None:
        raise InputError("an array of vols needs its `grid`")
    return _of_surfaces(floats("vols", vols), Grid.of(grid), tolerance)


def _of_quotes(quotes: Quotes, tolerance: float) -> Arbitrage:
    bid, ask = (np.where(np.isnan(side), quotes.vol, side) for side in (quotes.bid, quotes.ask))
    log_strikes = quotes.padded(quotes.log_strike)
    sizes = _sizes(
        quotes.expiries, log_strikes, quotes.padded(bid) - tolerance, quotes.padded(ask) + tolerance
    )
    return Arbitrage(*sizes[:, ~np.isnan(log_strikes)])


def _of_labelled(vols: Any, tolerance: float) -> Any:
    import xarray as xr

    axis = next((name for name in AXES if name in vols.dims), "z")
    if not (isinstance(vols, xr.DataArray) and {"expiry", axis} <= set(vols.dims) & set(vols.coords)):
        raise InputError("vols must be a DataArray with the coordinates expiry, and z, moneyness or delta")
    grid, core = Grid(vols.expiry.values, **{axis: vols[axis].values}), ["expiry", axis]
    sizes = xr.apply_ufunc(
        lambda block: tuple(_of_surfaces(block, grid, tolerance)),
        vols.chunk(dict.fromkeys(core, -1)) if vols.chunks else vols,
        input_core_dims=[core],
        output_core_dims=[core, core],
        output_dtypes=[np.float32, np.float32],
        dask="parallelized",
        keep_attrs=False,
    )
    return xr.Dataset(dict(zip(Arbitrage._fields, sizes, strict=True)))


def _of_surfaces(vols: np.ndarray, grid: Grid, tolerance: float) -> Arbitrage:
    if vols.shape[-2:] != grid.shape:
        raise InputError(f"surfaces on this grid are shaped (..., *{grid.shape}), not {vols.shape}")
    if (vols <= 0).any() or np.isinf(vols).any():
        raise InputError("vols must be finite and above 0, or NaN where missing")
    flat = vols.reshape(-1, *grid.shape)
    sizes, step = np.empty((2, *flat.shape), np.float32), max(_BLOCK // math.prod(grid.shape), 1)
    for start in range(0, len(flat), step):
        block = flat[start : start + step].astype(float)
        log_strikes = np.where(np.isnan(block), np.nan, grid.log_strikes(block))
        order = np.argsort(log_strikes, axis=-1)  # moves the holes to the end of each smile
        log_strikes, block = _at(log_strikes, order), _at(block, order)
        found = _sizes(grid.times, log_strikes, block - tolerance, block + tolerance)
        np.put_along_axis(sizes[:, start : start + step], order[None], found, -1)
    return Arbitrage(*sizes.reshape(2, *vols.shape))


def _at(values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return np.take_along_axis(values, positions, -1)


def _sizes(expiries: np.ndarray, log_strikes: np.ndarray, sold: np.ndarray, bought: np.ndarray) -> np.ndarray:
    """Measure how far each vol that can be `sold` lies above the ceilings that the `bought` vols set.

    The result is (kind, ..., expiry, strike). Smiles have increasing strikes, and NaN after their end.
    """
    times = expiries[:, None]
    with np.errstate(all="ignore"):
        ceilings = (
            _calendar_ceiling(times, log_strikes, bought),
            _butterfly_ceiling(times, log_strikes, bought),
        )
        return np.fmax(sold - np.array(ceilings), 0)


def _calendar_ceiling(times: np.ndarray, log_strikes: np.ndarray, vols: np.ndarray) -> np.ndarray:
    """Find the highest vols at which total variance does not fall to the next expiry.

    The next smile's total variance is linear between its strikes, and unknown outside them.
    """
    own, later, variance = log_strikes[..., :-1, :], log_strikes[..., 1:, :], (vols**2 * times)[..., 1:, :]
    count = own.shape[-1]
    ranks = np.argsort(np.argsort(np.concatenate([later, own], -1), -1, kind="stable"), -1)
    above = ranks[..., count:] - np.arange(count)  # searchsorted, smile by smile
    left, right = np.clip(above - 1, 0, count - 1), np.minimum(above, count - 1)
    offset, gap = own - _at(later, left), _at(later, right) - _at(later, left)
    rise = np.where(gap > 0, offset / gap * (_at(variance, right) - _at(variance, left)), np.nan)
    ceiling = np.full(vols.shape, np.nan)
    ceiling[..., :-1, :] = np.sqrt(
        (_at(variance, left) + np.where(abs(offset) < 1e-12, 0, rise)) / times[:-1]
    )
    return ceiling


def _butterfly_ceiling(times: np.ndarray, log_strikes: np.ndarray, vols: np.ndarray) -> np.ndarray:
    """Find the vol at which each option costs as much as the two neighbours that cover it."""
    strikes, call = np.exp(log_strikes), log_strikes > 0
    edge = np.zeros_like(strikes[..., :1])
    # A strike of 0 stands before the first. After the last, an infinite one leaves a call spread.
    lower = np.concatenate([edge, strikes[..., :-1]], -1)
    upper = np.concatenate([strikes[..., 1:], edge + np.nan], -1)
    time_value = black_price(vols, 1.0, strikes, times, call)
    lower_price = np.concatenate([edge, time_value[..., :-1]], -1)
    lower_price += np.maximum((1 - lower) * (2 * call - 1), 0)
    upper_price = np.roll(time_value, -1, -1) + np.maximum((1 - upper) * (2 * call - 1), 0)
    share = (strikes - lower) / (upper - lower)
    cover = np.where(
        np.isnan(upper),
        lower_price + ~call * (strikes - lower),
        (1 - share) * lower_price + share * upper_price,
    )
    return np.where(cover > 1e-300, implied_vol(cover, 1.0, strikes, times, call), np.nan)
