"""The valuer of caps, floors and swaptions: Hull-White's formulas, on each node's own curve.

An option's value is stated as the values of the bonds that replicate it, which gives its rate deltas too.
"""

from __future__ import annotations

import dataclasses
import datetime
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from simcal.errors import InputError
from simcal.market.currencies import Currency
from simcal.market.curves import tenor_shares
from simcal.market.rates import HullWhite, quadrature
from simcal.pricing.analytic.swap_rights import LEAST_VARIANCE, SwapRights
from simcal.pricing.analytic.swaps import RunningPeriods, SwapBlock, SwapValuer, Terms
from simcal.pricing.valuer import Flow, MoveRegressions, Revaluation, Sheet, ValuerBlock, blank_sheet
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.market import MarketState
from simcal.state.smiles import path_sums
from simcal.trades.rate_options import Cap, Swaption
from simcal.trades.trades import Trade

Bonds = tuple[np.ndarray, np.ndarray]
"""Some maturities, and what is held of each bond: (bond, path), in money."""
_NOT_EXERCISED = -1


@dataclass(frozen=True, eq=False)
class _CapState:
    """A cap or a floor on a block of paths. Each period is Black's option on its index's growth."""

    trade: Cap
    row: int
    model: HullWhite
    notionals: np.ndarray
    strikes: np.ndarray
    running: RunningPeriods

    @classmethod
    def of(
        cls, trade: Cap, row: int, currency: Currency, today: MarketState, date: datetime.date | None
    ) -> _CapState:
        assert currency.model
        periods, strikes = trade.caplets(date)
        terms = Terms([(row, *periods[2:])])
        running = RunningPeriods(terms, periods.index_name, trade.currency, None, None)
        running.advance(today, -1.0)
        return cls(trade, row, currency.model, periods.amounts[:, None], strikes[:, None], running)

    def branch(self, paths: int = 1) -> _CapState:
        """Return a copy, in which each path is repeated `paths` times."""
        running = self.running.branch()
        running.spread(paths)
        return dataclasses.replace(self, running=running)

    def advance(self, market: MarketState, since: float) -> list[Flow]:
        paid, growth = self.running.advance(market, since)
        if not len(paid):
            return []
        amounts = self.notionals[paid] * np.maximum(self.trade.side * (growth - self.strikes[paid]), 0)
        return list(map(Flow, [self.row] * len(paid), self.running.terms.keys[paid, 2].tolist(), amounts))

    def _variances(self, time: float, periods: np.ndarray) -> np.ndarray:
        """Return the variance that is left in each period's log growth."""
        model, (starts, ends, _) = self.model, self.running.terms.keys[periods].T
        starts = np.maximum(starts, time)
        decays = np.exp(-2 * model.reversion * (starts - time))
        until_start = model.state_variance(starts) - decays * model.state_variance(time)
        found = model.loading(ends - starts) ** 2 * until_start
        for i in np.flatnonzero(ends > starts + SAME_TIME) if self.trade.floating == "overnight" else ():
            times, weights = quadrature(starts[i], ends[i], model)
            found[i] += (weights * model.bond_vol(times, ends[i]) ** 2).sum()
        return np.maximum(found, LEAST_VARIANCE)

    def bonds(self, market: MarketState) -> Iterator[Bonds]:
        from scipy.special import ndtr

        curve, terms, side = (
            market.currencies[self.trade.currency].discount,
            self.running.terms,
            self.trade.side,
        )
        count = len(market.paths)
        for each in (*self.running.prices(market, count), *terms.ahead(curve, market.time, count)):
            paid, notionals = terms.keys[each.columns, 2], side * self.notionals[each.columns]
            fixed = self.strikes[each.columns] * curve(paid)
            deviations = np.sqrt(self._variances(market.time, each.columns))[:, None]
            with np.errstate(divide="ignore"):  # a strike below -100% is always passed
                upper = np.log(each.prices / np.maximum(fixed, 0)) / deviations + deviations / 2
            floating = notionals * each.prices * ndtr(side * upper)
            yield paid, -notionals * fixed * ndtr(side * (upper - deviations))
            # While a period accrues, its growth so far is cash, and the bonds' powers add up to 0.
            cash = np.full(len(paid), market.time), 1 - sum(powers for _, powers in each.bonds)
            for maturities, powers in (*each.bonds, cash):
                if np.any(powers):
                    yield maturities, np.reshape(powers, (-1, 1)) * floating

    def write(self, market: MarketState, sheet: Sheet) -> None:
        sheet.values[self.row] = sum(path_sums(values) for _, values in self.bonds(market))

    def rate_deltas(self, market: MarketState, tenors: np.ndarray) -> np.ndarray:
        return _rate_deltas(self.bonds(market), market, self.trade.currency, tenors)


@dataclass(eq=False)
class _SwaptionState:
    """A swaption on a block of paths. `swaps` has a row for each exercise, unless that pays cash."""

    trade: Swaption
    row: int
    rights: SwapRights
    swaps: SwapValuer | None
    delivered: SwapBlock | None = None
    """The swaps, from the first exercise on."""
    passed: int = 0
    """The number of exercise dates that are over."""
    exercised: np.ndarray = dataclasses.field(default_factory=lambda: np.full(1, _NOT_EXERCISED))
    """On each path, which of them was used."""

    @classmethod
    def of(
        cls, trade: Swaption, row: int, currency: Currency, today: MarketState, date: datetime.date | None
    ) -> _SwaptionState:
        assert currency.model
        swaps = [trade.swap_from(time) for time in trade.exercise_times]
        legs = [each.legs(date) for each in swaps]
        rights = SwapRights(trade.exercise_times, legs, trade.side, currency.model, currency.rate)
        return cls(
            trade,
            row,
            rights,
            None if trade.cash_settled else SwapValuer(swaps, range(len(swaps)), today, {}, date),
        )

    def branch(self, paths: int = 1) -> _SwaptionState:
        """Return a copy, in which each path is repeated `paths` times."""
        delivered = self.delivered and self.delivered.branch(np.ones(1, bool), MoveRegressions())
        return dataclasses.replace(self, delivered=delivered, exercised=self.exercised.repeat(paths))

    def _blank(self, market: MarketState) -> Sheet:
        shape = len(self.rights.times), len(market.paths)
        return Sheet(np.zeros(shape), np.ones(shape, bool))

    def advance(self, market: MarketState, since: float) -> list[Flow]:
        times, paid = self.rights.times, dict[float, np.ndarray]()
        for k in range(self.passed, times.searchsorted(market.time + SAME_TIME, "right")):
            maturities = self.rights.maturities(k)
            read = market.currencies[self.trade.currency].log_bonds_at
            is_worth_it, value = self.rights.exercise(k, read(np.full(len(maturities), times[k]), maturities))
            is_used = is_worth_it & (self.exercised == _NOT_EXERCISED)
            self.exercised[is_used], self.passed = k, k + 1
            if not self.swaps:
                paid[float(times[k])] = value * is_used
        if self.swaps and self.passed:
            self.delivered = self.delivered or self.swaps.block(market.paths)
            for k, time, amount in self.delivered.step(market, self._blank(market)):
                paid[time] = paid.get(time, 0) + amount * (self.exercised == k)
        return [Flow(self.row, time, self.trade.quantity * amount) for time, amount in paid.items()]

    def bonds(self, market: MarketState) -> Iterator[Bonds]:
        """Yield those of the rights that are left."""
        if self.passed < len(self.rights.times):
            maturities = self.rights.maturities(self.passed)
            logs = market.currencies[self.trade.currency].discount.log(maturities)
            held = self.rights.holdings(self.passed, market.time, logs)
            yield maturities, held * np.exp(logs) * (self.trade.quantity * (self.exercised == _NOT_EXERCISED))

    def _of_own_swap(self, by_swap: np.ndarray) -> np.ndarray:
        """Pick each path's own from figures (exercise, ..., path)."""
        own = by_swap[self.exercised, ..., np.arange(len(self.exercised))].T
        return own * (self.trade.quantity * (self.exercised != _NOT_EXERCISED))

    def write(self, market: MarketState, sheet: Sheet) -> None:
        sheet.values[self.row] = sum(path_sums(values) for _, values in self.bonds(market))
        if self.delivered:
            self.delivered.write(market, values := self._blank(market).values)
            sheet.values[self.row] += self._of_own_swap(values)
        has_rights = self.passed < len(self.rights.times)
        sheet.alive[self.row] &= np.where(self.exercised == _NOT_EXERCISED, has_rights, bool(self.swaps))

    def rate_deltas(self, market: MarketState, tenors: np.ndarray) -> np.ndarray:
        found = _rate_deltas(self.bonds(market), market, self.trade.currency, tenors)
        if self.delivered:
            by_swap = np.zeros((len(self.rights.times), *found.shape))
            self.delivered.add_rate_deltas(
                market, tenors, np.arange(len(by_swap)), {self.trade.currency: by_swap}
            )
            found += self._of_own_swap(by_swap)
        return found


def _rate_deltas(
    bonds: Iterator[Bonds], market: MarketState, currency: str | None, tenors: np.ndarray
) -> np.ndarray:
    """Return the bonds' derivatives (tenor, path) by the zero rates at `tenors`, in the base currency."""
    found = np.zeros((len(tenors), len(market.paths)))
    for maturities, values in bonds:
        years = maturities - market.time
        for total, shares in zip(found, tenor_shares(years, tenors).T, strict=True):
            if len(near := np.flatnonzero(shares)):
                total -= path_sums((years * shares)[near, None] * values[near])
    return found * market.fx(currency)


_STATES: dict[str | None, Callable[..., _CapState | _SwaptionState]] = {
    "caplets": _CapState.of,
    "swaption": _SwaptionState.of,
}


class RateOptionValuer:
    """This values dated `trades`, whose rows in the portfolio are `positions`, each in its own currency."""

    day0_outside = None

    def __init__(
        self,
        trades: Sequence[Trade],
        positions: Sequence[int],
        today: MarketState,
        currencies: Mapping[str | None, Currency],
        date: datetime.date | None,
    ) -> None:
        self.positions, self._today = np.asarray(positions, np.int64), list[_CapState | _SwaptionState]()
        for trade, row in zip(trades, self.positions.tolist(), strict=True):
            currency = currencies[trade.currency]
            try:
                if not currency.model:
                    raise InputError(
                        f"it needs the vols of rates: give {currency.name or 'the market'} a `rate_model`"
                    )
                self._today.append(_STATES[trade.formula](trade, row, currency, today, date))
            except InputError as error:
                raise InputError(f"trade {trade.id!r}: {error}") from None
        sheet = blank_sheet(self.positions)
        self.block(range(1)).write(today, sheet)
        self.day0 = sheet.values[self.positions, 0]

    def block(self, paths: range) -> RateOptionBlock:
        return RateOptionBlock([each.branch(len(paths)) for each in self._today], 0.0)


class RateOptionBlock(ValuerBlock):
    def __init__(self, states: list[_CapState | _SwaptionState], time: float) -> None:
        self._states, self._time = states, time

    def branch(self, chosen: np.ndarray, regressions: MoveRegressions) -> RateOptionBlock:
        return RateOptionBlock([each.branch() for each in self._states if chosen[each.row]], self._time)

    def step(self, market: MarketState, sheet: Sheet) -> list[Flow]:
        flows = [flow for each in self._states for flow in each.advance(market, self._time)]
        self._time = market.time
        self.write(market, sheet)
        return flows

    def write(self, market: MarketState, sheet: Sheet) -> None:
        for each in self._states:
            each.write(market, sheet)

    def revalue(self, market: MarketState, sheet: Sheet, request: Revaluation) -> None:
        for each in (each for each in self._states if request.chosen[each.row]):
            each.write(market, sheet)

    def add_rate_deltas(
        self,
        market: MarketState,
        tenors: np.ndarray,
        places: np.ndarray,
        totals: Mapping[str | None, np.ndarray],
    ) -> None:
        for each in self._states:
            totals[each.trade.currency][places[each.row]] += each.rate_deltas(market, tenors)
