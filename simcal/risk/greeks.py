"""Greeks at every node, from valuing a date again after small moves.

A spot bump moves the smiles along and leaves past fixings alone. A vol bump is added at fixed moneyness to
one of the grid's expiries, fades linearly to its neighbours, and is followed by a new fit. Trades that read
one vol are bumped at all expiries at once, and that same fading splits their vega.

Trades that need a model get their vega from `contract_vega`.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from simcal.market.curves import tenor_shares
from simcal.pricing.date import Date
from simcal.pricing.regression.batches import Wants
from simcal.pricing.setup import Setup
from simcal.risk.changes import add_changes, netted_changes
from simcal.risk.contract_vega import add_contract_vega
from simcal.risk.measure import Measure
from simcal.risk.rate_deltas import rate_deltas
from simcal.risk.simm import TENORS, Simm
from simcal.state.moves import Move
from simcal.trades.exemptions import delivers_currency

# A share of the spot, as SIMM asks, and a vol that is well above float32's rounding of a price.
# examples/benchmarks/portfolio_greeks.py checks both against nested Monte Carlo.
SPOT_BUMP, VOL_BUMP = 0.01, 0.0005


class Greeks(NamedTuple):
    """The derivatives of each netting set's value on one date. Arrays are (path, underlying, netting set)."""

    delta: np.ndarray
    """Per unit of spot."""
    gamma: np.ndarray
    vega: np.ndarray | None
    """Per unit of vol, with a last axis for the grid's expiries. NaN where a trade's model is not fitted."""
    rate_delta: np.ndarray | None = None
    """(path, currency, netting set, rate tenor): per unit of the continuously compounded zero rate."""


def independent_groups(names: Sequence[str], reads: Sequence[Collection[str]]) -> list[list[str]]:
    """Group the underlyings that some trade `reads`, so that no trade reads two of one group."""
    neighbours, groups = {name: set[str]() for name in names}, list[list[str]]()
    for together in set(map(frozenset, reads)):
        for name in together:
            neighbours[name] |= together
    for name in (name for name in names if neighbours[name]):
        if free := next((group for group in groups if not neighbours[name].intersection(group)), None):
            free.append(name)
        else:
            groups.append([name])
    return groups


class Bumps:
    """This bumps underlyings that share no trade together, and gives each trade's change to its own.

    Trades add up in *subsets*. The first are the netting `sets`, by default all. A set under SIMM has a
    second, for its trades that are on no equity, since they are of another product class, and may have a
    third for exempt trades.
    """

    def __init__(self, setup: Setup, sets: Sequence[int] | None = None) -> None:
        book, portfolio, calibration = setup.book, setup.book.portfolio, setup.calibration
        self._setup, self._names, self._expiries = setup, list(setup.source.markets), setup.source.grid.times
        pairs = setup.source.currencies.pairs.keys()
        on_equity = np.array([bool(set(names) - pairs) for names in book.underlyings])
        sets = range(len(portfolio.netting_sets)) if sets is None else sets
        self._subsets, self._sets = np.full(len(book.trades), -1), len(sets)
        self._set_of = list(range(self._sets))
        """The first subset of each subset's netting set."""
        self.simm_subsets: dict[int, tuple[int, int]] = {}
        """The first and the second, by the position of each netting set under SIMM."""
        for first, position in enumerate(sets):
            terms, members = portfolio.netting_sets[position], portfolio.members[position]
            self._subsets[members] = first
            if isinstance(terms.initial_margin, Simm):
                second = self._add_subset(first, members[~on_equity[members]].tolist())
                self.simm_subsets[position] = first, second
                exempt = [
                    row
                    for row in members.tolist()
                    if delivers_currency(book.trades[row], book.underlyings[row], pairs)
                    and row not in book.denominations.settled_abroad
                ]
                if exempt and terms.initial_margin.exempt_principal:
                    self._add_subset(first, exempt)
        self.subset_count = len(self._set_of)
        self._modelled = book.mask(book.modelled)
        on_surface = np.array([each.needs.vols and not each.needs.model for each in book.trades])
        one_vol = np.array(
            [each.needs.one_vol and not calibration.vanillas_read_model for each in book.trades]
        )
        self._one_vol, self._many_vols = on_surface & one_vol, on_surface & ~one_vol
        self._ends = np.array([trade.end for trade in book.trades])
        tenors = np.array(list(TENORS.values()) if self.simm_subsets else [])
        self.vega_times = np.union1d(self._expiries, tenors[: tenors.searchsorted(self._ends.max()) + 1])
        """The grid's expiries and any of SIMM's tenors, so that a split between these is exact for both."""
        # An unvalued trade does not move, and its underlyings may not be simulated.
        counted = book.mask(book.valued) & (self._subsets >= 0)
        self._reads = [each * bool(counts) for each, counts in zip(book.reads, counted, strict=True)]
        self._groups = [(each, self._places(each)) for each in independent_groups(self._names, self._reads)]
        self._unknown = np.zeros((len(self._names), self.subset_count), bool)
        for row in np.flatnonzero(self._modelled & counted) if calibration.calibrator is None else ():
            self._unknown[[self._names.index(name) for name in book.reads[row]], self._subsets[row]] = True

    def _add_subset(self, first: int, rows: list[int]) -> int:
        self._subsets[rows] = len(self._set_of)
        self._set_of.append(first)
        return len(self._set_of) - 1

    def _places(self, group: list[str]) -> np.ndarray:
        """Return each trade's place among (underlying, subset), or -1 if it reads none of the `group`."""
        positions = {name: self._names.index(name) for name in group}
        owners = np.array([max((positions.get(n, -1) for n in each), default=-1) for each in self._reads])
        return np.where(owners < 0, -1, owners * self.subset_count + self._subsets)

    def by_set(self, greek: np.ndarray) -> np.ndarray:
        """Add up the subsets of each netting set, on the third axis."""
        found = greek[:, :, : self._sets].copy()
        for subset in range(self._sets, self.subset_count):
            found[:, :, self._set_of[subset]] += greek[:, :, subset]
        return found

    def by_expiry(self, vega: np.ndarray) -> np.ndarray:
        """Move vega from `vega_times` to the grid's expiries, on the last axis."""
        if len(self.vega_times) == len(self._expiries):
            return vega
        shares = tenor_shares(self.vega_times, self._expiries)
        return np.asarray(sum(vega[..., i, None] * each for i, each in enumerate(shares)))

    def _by_subset(self, totals: np.ndarray) -> np.ndarray:
        """Rearrange (place, k, path) as (path, underlying, subset, k)."""
        return totals.reshape(len(self._names), self.subset_count, *totals.shape[1:]).transpose(3, 0, 1, 2)

    def _reaching(self, chosen: np.ndarray) -> list[tuple[list[str], np.ndarray]]:
        """Return the groups that some of the `chosen` trades read, with those trades' places."""
        groups = ((group, np.where(chosen, places, -1)) for group, places in self._groups)
        return [each for each in groups if (each[1] >= 0).any()]

    def spot_greeks(self, date: Date, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the `chosen` trades' delta and gamma (path, underlying, subset), by central differences."""

        def find() -> tuple[np.ndarray, np.ndarray]:
            delta, gamma = np.zeros((2, len(date.paths), len(self._names), self.subset_count))
            for group, places in self._reaching(chosen):
                # Only the places that these trades reach are added up, since a book may have very many.
                reached = np.unique(places[places >= 0])
                ranks = np.where(places >= 0, reached.searchsorted(places), -1)
                moves = (Move(spots=dict.fromkeys(group, 1 + step)) for step in (-SPOT_BUMP, SPOT_BUMP))
                down, up = (
                    netted_changes(date.revalue(move, places >= 0), date.unmoved, ranks, len(reached))
                    for move in moves
                )
                owners, subsets = np.divmod(reached, self.subset_count)
                widths = SPOT_BUMP * np.array([date.underlying(self._names[i]).spot for i in owners])
                delta[:, owners, subsets] = ((up - down) / (2 * widths)).T
                gamma[:, owners, subsets] = ((up + down) / widths**2).T
            return delta, gamma

        return date.once(("spot greeks", self._sets, chosen.tobytes()), find)

    def vega(self, date: Date, chosen: np.ndarray) -> np.ndarray:
        """Return the `chosen` trades' vega (path, underlying, subset, `vega_times`)."""

        def find() -> np.ndarray:
            totals = np.zeros((self._unknown.size, len(self.vega_times), len(date.paths)))
            for group, places in self._reaching(chosen):
                self._add_surface_vega(totals, date, group, places)
                modelled = self._modelled & (places >= 0)
                if modelled.any() and self._setup.calibration.calibrator is not None:
                    flat = dict.fromkeys(group, np.ones(len(self._expiries)))
                    add_contract_vega(totals, date, flat, np.where(modelled, places, -1), self.vega_times)
            totals[self._unknown.ravel()] = np.nan
            return self._by_subset(totals)

        return date.once(("vega", self._sets, chosen.tobytes()), find)

    def _add_surface_vega(self, totals: np.ndarray, date: Date, group: list[str], places: np.ndarray) -> None:
        """Add the vega of the trades that need no model."""
        times, lives = self._expiries, self._ends - date.time

        def add(shift: np.ndarray, base: np.ndarray, years: np.ndarray) -> None:
            moved = date.revalue(Move(vols=dict.fromkeys(group, shift)), chosen)
            shares = np.zeros((len(years), len(self.vega_times)))
            shares[chosen] = tenor_shares(years[chosen], self.vega_times)
            add_changes(totals, np.where(chosen, places, -1), shares / VOL_BUMP, moved, base)

        if (chosen := self._one_vol & (places >= 0)).any():
            add(VOL_BUMP + 0 * times, date.unmoved, lives)
        if (chosen := self._many_vols & (places >= 0)).any():
            base = date.revalue(Move(vols=dict.fromkeys(group, 0 * times)), chosen)
            # The bumps at the ends of the grid reach beyond it.
            horizons = [np.minimum(times[0], lives), *times[1:-1], np.maximum(times[-1], lives)]
            for years, shift in zip(horizons, VOL_BUMP * np.eye(len(times)), strict=False):
                add(shift, base, years + 0 * lives)

    def rate_deltas(self, date: Date, chosen: np.ndarray) -> np.ndarray:
        """Return (path, currency, subset, tenor). Only the subsets of the `chosen` trades count."""
        return rate_deltas(self._setup, date, chosen, self._subsets, self.subset_count)


class NodeGreeks(Measure):
    """Some of the fields of `Greeks`, with the paths on the last axis."""

    def __init__(self, bumps: Bumps, names: Collection[str], trades: int) -> None:
        self._bumps, self._names, self._rows = bumps, names, frozenset(range(trades))

    def wants(self, setup: Setup) -> Wants:
        vega, rates = (self._rows if name in self._names else frozenset() for name in ("vega", "rate_delta"))
        return Wants(vega, rates)

    def at(self, date: Date) -> dict[str, np.ndarray]:
        bumps, chosen, found = self._bumps, np.ones(len(self._rows), bool), {}
        for name in self._names:
            if name == "rate_delta":
                greek = bumps.rate_deltas(date.distinct, chosen)
            elif name == "vega":
                greek = bumps.by_expiry(bumps.vega(date.distinct, chosen))
            else:
                greek = bumps.spot_greeks(date.distinct, chosen)[name == "gamma"]
            found[name] = np.moveaxis(bumps.by_set(greek), 0, -1)
        return found
