"""What a host's rates and spots have beyond the paths that they drive, and how it is put back.

The driven paths have rate models that follow the host's, and so are random between the host's dates as they
should be. The small gap to the host's own figures is linear in time there, and exact on its dates.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from simcal.scenarios.timeline import SAME_TIME
from simcal.state.curves import NodeCurves
from simcal.state.host_returns import HostDate, rates_of
from simcal.state.market import MarketState
from simcal.state.snapshot import Factors, Snapshot

Part = tuple[str, str | None]
"""One of "spot", "account", "bonds" and "discount", with the name of its underlying or currency."""
_DISCOUNT: Part = ("discount", None)


class Gaps(NamedTuple):
    """The logs of the host's figures over the driven paths' on one date. A part that is missing is 0."""

    time: float
    logs: Mapping[Part, np.ndarray]
    """(path,), but for bonds: (tenor 0 and the host's tenors, path)."""

    @classmethod
    def on(
        cls,
        date: HostDate,
        accounts: Mapping[str | None, np.ndarray],
        driven: MarketState,
        curves: NodeCurves,
        kept: Collection[str],
    ) -> Gaps:
        """Compare the `driven` market with the host's. Only the `kept` underlyings have the host's spots."""
        currencies, now, logs = curves.currencies, np.array([date.time]), dict[Part, np.ndarray]()
        for name, currency in currencies.items():
            state = driven.currencies[name]
            if name in date.bonds:
                shifts = date.bonds[name] - state.discount.log(date.time + date.tenors)
                logs["bonds", name] = np.vstack([0 * shifts[:1], shifts])
            if name in (*date.bonds, *date.accounts) or (
                name == currencies.base and date.discount is not None
            ):
                account = accounts[name] + currency.rate.integral(date.time)
                logs["account", name] = account - state.log_account_at(now)[0]
        if date.discount is not None:
            logs[_DISCOUNT] = date.discount - np.log(driven.discount)
        elif ("account", currencies.base) in logs:
            logs[_DISCOUNT] = -logs["account", currencies.base]
        for underlying, snapshot in driven.underlyings.items():
            rates = [(("account", name), sign) for name, sign in rates_of(currencies, underlying)]
            if underlying in kept:
                logs["spot", underlying] = date.spots[underlying] - np.log(snapshot.pure_spot)
            elif earned := [sign * logs[part] for part, sign in rates if part in logs]:
                logs["spot", underlying] = np.sum(earned, axis=0)
        return cls(date.time, logs)


class GapsBetween:
    """The gaps from one of the host's dates to the next. Past its last, `before` and `after` are the same."""

    def __init__(self, before: Gaps, after: Gaps, tenors: np.ndarray) -> None:
        self._before, self._after, self._tenors = before, after, np.append(0, tenors)
        self._parts = before.logs.keys() | after.logs.keys()

    def _at(
        self, part: Part, times: np.ndarray | float, read: Callable[..., np.ndarray] = np.asarray
    ) -> np.ndarray:
        """Return a part at a time or, by row, at several. `read` picks from each end's logs."""
        length = max(self._after.time - self._before.time, SAME_TIME)
        shares = np.clip(np.subtract(times, self._before.time) / length, 0, 1)[..., None]
        first, last = (
            read(each.logs[part]) if part in each.logs else 0.0 for each in (self._before, self._after)
        )
        return (1 - shares) * first + shares * last

    def closed(self, market: MarketState, curves: NodeCurves) -> MarketState:
        """Return a driven market of this period, with the gaps added."""
        if not self._parts:
            return market
        time, parts = market.time, self._parts
        bonds = [name for kind, name in parts if kind == "bonds"]
        market = curves.shifted(
            market, {name: Factors(time + self._tenors, self._at(("bonds", name), time)) for name in bonds}
        )
        currencies = {}
        for key, state in market.currencies.items():
            name = curves.currencies.base if key is None else key
            if ("bonds", name) in parts:
                state = dataclasses.replace(
                    state, log_bonds_at=functools.partial(self._bonds, name, state.log_bonds_at)
                )
            if ("account", name) in parts:
                state = dataclasses.replace(
                    state, log_account_at=functools.partial(self._account, name, state.log_account_at)
                )
            currencies[key] = state
        underlyings = {
            name: self._snapshot(name, each) if ("spot", name) in parts else each
            for name, each in market.underlyings.items()
        }
        discount = (
            market.discount * np.exp(self._at(_DISCOUNT, time)) if _DISCOUNT in parts else market.discount
        )
        return dataclasses.replace(market, discount=discount, underlyings=underlyings, currencies=currencies)

    def _bonds(
        self, name: str | None, driven: Callable[..., np.ndarray], times: np.ndarray, maturities: np.ndarray
    ) -> np.ndarray:
        gaps = self._at(
            ("bonds", name), times, lambda logs: Factors(self._tenors, logs).log(maturities - times)
        )
        return driven(times, maturities) + gaps

    def _account(self, name: str | None, driven: Callable[..., np.ndarray], times: np.ndarray) -> np.ndarray:
        return driven(times) + self._at(("account", name), times)

    def _snapshot(self, name: str, driven: Snapshot) -> Snapshot:
        def grown(spots: np.ndarray, times: np.ndarray | float) -> np.ndarray:
            cash = driven.dividends(times)
            return (spots - cash) * np.exp(self._at(("spot", name), times)) + cash

        return driven.changed(
            spot=grown(driven.spot, driven.time), spots_at=lambda times: grown(driven.spots_at(times), times)
        )


def joined(markets: Sequence[MarketState]) -> MarketState:
    """Return the last of some markets in a row, which then knows the paths since the one before the first."""
    *earlier, last = markets
    if not earlier:
        return last
    ends = np.array([each.time for each in earlier])

    def piecewise(
        reads: Sequence[Callable[..., np.ndarray]], times: np.ndarray, *more: np.ndarray
    ) -> np.ndarray:
        times = np.asarray(times)
        pieces, found = ends.searchsorted(times - SAME_TIME), np.empty((len(times), len(last.paths)))
        for piece in np.unique(pieces):
            found[pieces == piece] = reads[piece](*(each[pieces == piece] for each in (times, *more)))
        return found

    underlyings = {
        name: own.changed(
            spots_at=functools.partial(piecewise, [each.underlyings[name].spots_at for each in markets])
        )
        for name, own in last.underlyings.items()
    }
    currencies = {
        name: dataclasses.replace(
            own,
            log_bonds_at=functools.partial(
                piecewise, [each.currencies[name].log_bonds_at for each in markets]
            ),
            log_account_at=functools.partial(
                piecewise, [each.currencies[name].log_account_at for each in markets]
            ),
        )
        for name, own in last.currencies.items()
    }
    return dataclasses.replace(last, underlyings=underlyings, currencies=currencies)
