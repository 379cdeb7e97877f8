"""Quotes on a spot with cash dividends, as quotes on the pure spot that a model moves.

An option on spot = pure spot + D is one on the pure spot at strike - D, where D is the value at its expiry of
the later dividends.
"""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

from simcal.kernels.black import deviation_of, log_otm_price
from simcal.market.curves import Market
from simcal.market.quotes import Quotes
from simcal.market.surface import VolSurface


def pure_quotes(quotes: Quotes, market: Market) -> Quotes:
    """Restate the quotes on the pure spot, with the vols that keep each option's price."""
    if not market.cash_dividends:
        return quotes
    ahead = quotes.forward * market.dividends_ahead(quotes.expiry) / market.forward(quotes.expiry)
    strike, forward, root = quotes.strike - ahead, quotes.forward - ahead, np.sqrt(quotes.expiry)
    with np.errstate(all="ignore"):
        k, scale = np.log(strike / forward), np.log(quotes.forward / forward)
        vol, bid, ask = (
            deviation_of(k, log_otm_price(quotes.log_strike, each * root) + scale) / root
            for each in (quotes.vol, quotes.bid, quotes.ask)
        )
    kept = vol > 0
    columns = {"strike": strike, "forward": forward, "vol": vol, "bid": bid, "ask": ask}
    return dataclasses.replace(
        quotes.where(kept, "worth more than the cash dividends leave room for"),
        **{name: column[kept] for name, column in columns.items()},
    )


@functools.lru_cache(64)
def pure_surface(market: Market) -> VolSurface:
    """Return the surface of the pure spot. The market must have a surface."""
    assert market.surface
    return pure_quotes(market.surface.quotes, market).surface if market.cash_dividends else market.surface
