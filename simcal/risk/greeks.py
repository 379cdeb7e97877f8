"""Greeks at every node, by valuing a date again in bumped markets.

A spot bump moves the smiles along and leaves past fixings alone. A vol bump is added at fixed moneyness to
one of the grid's expiries, fades linearly to its neighbours, and is followed by a new fit. Trades that read
one vol are bumped at all expiries at once, and that same fading splits their vega.

Trades that need a model get their vega from `contract_vega`.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from simcal.kernels.jit import kernel
from simcal.lazy import lazy
from simcal.market.curves import tenor_shares
from simcal.market.grid import Grid
from simcal.pricing.bookings import Bookings
from simcal.pricing.valuer import MarketState
from simcal.risk.simm import TENORS, Simm
from simcal.state.fits import Models
from simcal.state.snapshot import Snapshot
from simcal.trades.portfolio import Portfolio
from simcal.trades.trades import Trade
from simcal.trades.vanillas import Digital, European, Forward

SPOT_BUMP, VOL_BUMP = 0.01, 0.0005
GREEKS = ("delta", "gamma", "vega", "rate_delta")


class Valued(NamedTuple):
    """A valuer's block, with the grid of the fits that it reads and the rows of its trades."""

    grid: Grid
    rows: np.ndarray
    block: Any


def reads_one_vol(trade: Trade) -> bool:
    """Whether a trade is read from the surface at its own expiry alone. A quanto's drift reads other vols."""
    return isinstance(trade, Forward | European | Digital) and not (trade.needs_model or trade.currency)


class Changes:
    """One date's valuer `blocks` and bookings, valued again. Values are (trade, path)."""

    def __init__(
        self, models: Models, blocks: Sequence[Valued], bookings: Bookings, shape: tuple[int, ...]
    ) -> None:
        self.models, self.blocks, self.bookings, self.shape = models, blocks, bookings, shape
        self.markets = {grid: models.market(grid) for grid in dict.fromkeys(each.grid for each in blocks)}

    @property
    def market(self) -> MarketState:
        return self.markets[self.blocks[0].grid]

    def revalued(
        self, blocks: Sequence[Valued], move: Callable[[MarketState, Grid], MarketState]
    ) -> np.ndarray:
        """The values of some blocks' trades, in the markets that `move` makes of this date's."""
        values, markets = np.zeros(self.shape), {}
        for grid in dict.fromkeys(each.grid for each in (*blocks, self.blocks[0])):
            # Fallbacks in a bumped market are not counted.
            markets[grid] = dataclasses.replace(move(self.markets[grid], grid), counts=Counter())
        for grid, _, block in blocks:
            block.revalue(markets[grid], values)
        self.bookings.add(markets[self.blocks[0].grid], self.market.time, values)
        return values

    def with_spots(self, factors: Mapping[str, Any]) -> np.ndarray:
        def move(market: MarketState, _: Grid) -> MarketState:
            return _replaced(market, {n: market.underlyings[n].bumped(spot=f) for n, f in factors.items()})

        return self.revalued(self.blocks, move)

    def with_vols(self, shifts: Mapping[str, np.ndarray], chosen: np.ndarray) -> np.ndarray:
        """Of the `chosen` trades, with `shifts` added at the grid's expiries. Fits follow, if read."""
        refitted = self.models.refitted(shifts)

        def move(market: MarketState, grid: Grid) -> MarketState:
            return _replaced(market, {n: refitted.shifted(market.underlyings[n], n, grid) for n in shifts})

        return self.revalued([each for each in self.blocks if chosen[each.rows].any()], move)

    @lazy
    def unmoved(self) -> np.ndarray:
        return self.with_spots({})

    def __call__(self, name: str, factor: Any) -> np.ndarray:
        """The change when one spot is multiplied."""
        return self.with_spots({name: factor}) - self.unmoved


def _replaced(market: MarketState, moved: Mapping[str, Snapshot]) -> MarketState:
    return dataclasses.replace(market, underlyings={**market.underlyings, **moved})


@kernel
def add_changes(
    totals: np.ndarray, places: np.ndarray, shares: np.ndarray, after: np.ndarray, before: np.ndarray
) -> None:
    """Add shares[trade, k] x (after - before) to totals[places[trade], k], unless that place is negative."""
    for trade in range(len(places)):
        new, old = after[trade], before[trade]
        for k in range(shares.shape[1] if places[trade] >= 0 else 0):
            total, share = totals[places[trade], k], shares[trade, k]
            for path in range(len(total) if share != 0 else 0):
                total[path] += share * (new[path] - old[path])


class Greeks(NamedTuple):
    """Of each netting set's value on one date, not discounted. Arrays are (path, underlying, netting set)."""

    delta: np.ndarray
    """Per unit of spot."""
    gamma: np.ndarray
    vega: np.ndarray | None
    """Per unit of vol, with a last axis for the grid's expiries. NaN where a trade's model is not fitted."""
    rate_delta: np.ndarray | None = None
    """(path, currency, netting set, rate tenor): per unit of the continuously compounded zero rate."""


class Bumps:
    """Underlyings that share no trade are bumped together, and each trade's change goes to its own.

    `reads` are the underlyings that each trade's value depends on, out of `names`. Trades add up in *homes*.
    The first are the netting sets, and a set under SIMM has one more, for those that are not `on_equity`.
    """

    def __init__(
        self,
        portfolio: Portfolio,
        names: Sequence[str],
        reads: Sequence[Collection[str]],
        on_equity: np.ndarray,
        fitted: bool,
        vanillas_read_model: bool,
        expiries: np.ndarray,
    ) -> None:
        self._names, self._sets, self._expiries = list(names), len(portfolio.netting_sets), expiries
        homes, neighbours = np.empty(len(reads), np.int64), {name: set[str]() for name in names}
        self.second_homes: dict[int, int] = {}
        """By the position of each netting set under SIMM."""
        for i, (terms, members) in enumerate(zip(portfolio.netting_sets, portfolio.members, strict=True)):
            homes[members] = i
            if isinstance(terms.initial_margin, Simm):
                homes[members] = np.where(on_equity[members], i, self._sets)
                self.second_homes[i], self._sets = self._sets, self._sets + 1
        self.homes, self.home_count = homes, self._sets
        self._one_vol = np.array(
            [reads_one_vol(each) and not vanillas_read_model for each in portfolio.trades]
        )
        on_surface = np.array([each.needs_vols and not each.needs_model for each in portfolio.trades])
        self._one_vol, self._many_vols = on_surface & self._one_vol, on_surface & ~self._one_vol
        for together in set(map(frozenset, reads)):
            for name in together:
                neighbours[name] |= together
        groups: list[list[str]] = []
        for name in (name for name in names if neighbours[name]):
            free = [group for group in groups if not neighbours[name].intersection(group)]
            if free:
                free[0].append(name)
            else:
                groups.append([name])
        self._ends = np.array([trade.end for trade in portfolio.trades])
        tenors = np.array(list(TENORS.values()) if self.second_homes else [])
        self.vega_times = np.union1d(expiries, tenors[: tenors.searchsorted(self._ends.max()) + 1])
        """The grid's `expiries` and any of SIMM's tenors, so that a split between these is exact for both."""
        self.groups = []
        for group in groups:
            owners = np.array(
                [max((self._names.index(n) for n in each if n in group), default=-1) for each in reads]
            )
            self.groups.append((group, np.where(owners < 0, -1, owners * self._sets + homes)))
        self._unknown = np.zeros((len(names), self._sets), bool)
        for trade, each, home in zip(portfolio.trades, reads, homes, strict=True):
            if trade.needs_model and not fitted:
                self._unknown[[self._names.index(name) for name in each], home] = True

    def netted_changes(
        self, after: np.ndarray, before: np.ndarray, places: np.ndarray, shares: np.ndarray | None = None
    ) -> np.ndarray:
        """(path, underlying, home, k): each trade's change, times its `shares` (trade, k) or else 1."""
        shares = np.ones((len(places), 1)) if shares is None else shares
        totals = np.zeros((len(self._names), self._sets, shares.shape[1], after.shape[1]))
        add_changes(totals.reshape(-1, *totals.shape[2:]), places, shares, after, before)
        return totals.transpose(3, 0, 1, 2)

    def by_set(self, greek: np.ndarray) -> np.ndarray:
        """From homes to netting sets, on the third axis."""
        found = greek[:, :, : self._sets - len(self.second_homes)].copy()
        found[:, :, list(self.second_homes)] += greek[:, :, list(self.second_homes.values())]
        return found

    def by_expiry(self, vega: np.ndarray) -> Any:
        """From `vega_times` to the grid's expiries, on the last axis."""
        if len(self.vega_times) == len(self._expiries):
            return vega
        shares = tenor_shares(self.vega_times, self._expiries)
        return sum(vega[..., i, None] * each for i, each in enumerate(shares))

    def _add_surface_vega(self, vega: np.ndarray, changes: Changes, group: list[str], places: Any) -> None:
        """Of the trades that need no model."""
        times, lives = self._expiries, self._ends - changes.market.time
        if (chosen := self._one_vol & (places >= 0)).any():
            moved = changes.with_vols(dict.fromkeys(group, VOL_BUMP + 0 * times), chosen)
            shares = tenor_shares(lives, self.vega_times) / VOL_BUMP
            vega += self.netted_changes(moved, changes.unmoved, np.where(chosen, places, -1), shares)
        if (chosen := self._many_vols & (places >= 0)).any():
            # A solver moves on a little from its own answer, so the base is fitted again too.
            base, own = (
                changes.with_vols(dict.fromkeys(group, 0 * times), chosen),
                np.where(chosen, places, -1),
            )
            # The bumps at the ends of the grid reach beyond it.
            horizons = [np.minimum(times[0], lives), *times[1:-1], np.maximum(times[-1], lives)]
            for years, shift in zip(horizons, VOL_BUMP * np.eye(len(times)), strict=False):
                moved = changes.with_vols(dict.fromkeys(group, shift), chosen)
                shares = tenor_shares(years + 0 * lives, self.vega_times) / VOL_BUMP
                vega += self.netted_changes(moved, base, own, shares)

    def greeks(self, changes: Changes, contracts: Callable[..., None] | None) -> Greeks:
        """By home and `vega_times`. Delta and gamma are central differences. Vega needs a `ContractVega`."""
        paths, market = changes.shape[1], changes.market
        delta, gamma = np.zeros((2, paths, len(self._names), self._sets))
        expiries = len(self.vega_times)
        vega = np.zeros((*delta.shape, expiries)) if contracts else None
        for group, places in self.groups:
            moved = (changes.with_spots(dict.fromkeys(group, 1 + step)) for step in (-SPOT_BUMP, SPOT_BUMP))
            down, up = (self.netted_changes(each, changes.unmoved, places)[..., 0] for each in moved)
            for name in group:
                i, width = self._names.index(name), SPOT_BUMP * market.underlyings[name].spot[:, None]
                delta[:, i], gamma[:, i] = (up - down)[:, i] / (2 * width), (up + down)[:, i] / width**2
            if vega is not None and contracts:
                self._add_surface_vega(vega, changes, group, places)
                by_place = np.zeros((len(self._names) * self._sets, expiries, paths))
                contracts(by_place, changes, group, places)
                vega += by_place.reshape(*delta.shape[1:], expiries, paths).transpose(3, 0, 1, 2)
        if vega is not None:
            vega[:, self._unknown] = np.nan
        return Greeks(delta, gamma, vega)
