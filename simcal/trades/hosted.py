"""A trade that a host engine values itself."""

from __future__ import annotations

from dataclasses import dataclass

from simcal.trades.events import Event
from simcal.trades.trades import Trade


@dataclass(frozen=True, kw_only=True)
class HostTrade(Trade):
    """This stands in a portfolio for one or many of the host's own trades, which end by `expiry`.

    The host hands in the values, so simcal needs no other terms.
    """

    on_underlying = False
    needs_vols = False
    has_no_terms = True

    @property
    def events(self) -> list[Event]:
        return []
