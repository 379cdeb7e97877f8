"""The loop that every entry point runs: market, fits, values and measures, one date at a time."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from simcal.calibration.protocol import Fit
from simcal.errors import InputError
from simcal.market.grid import Grid
from simcal.pricing.valuer import Flow, MarketState
from simcal.risk.contract_vega import ContractVega
from simcal.risk.exposure.tally import Tally, Values
from simcal.risk.exposure.wrong_way import WrongWayBlock
from simcal.risk.greeks import Changes, Greeks, Valued
from simcal.risk.rate_deltas import rate_deltas
from simcal.risk.simm import Sensitivity
from simcal.risk.sums import Sums
from simcal.scenarios.timeline import SAME_TIME
from simcal.simulation.plan import Plan
from simcal.state.fits import Fits, Models


class Block:
    """A plan on one block of paths. `run_paths` is the size of the whole run, if that is known.

    With `vega`, its `greeks` include that.
    """

    def __init__(
        self,
        plan: Plan,
        paths: range,
        run_paths: int | None = None,
        vega: bool = False,
        *,
        tally: Tally | None = None,
        fits: Any = None,
    ) -> None:
        self.plan, self.paths, self.date = plan, paths, 0
        self.tally, self._fits = (
            tally or Tally(plan.netting, paths, run_paths),
            fits or Fits(plan.calibration),
        )
        valuers, self._bookings = plan.prepared
        self._valuers = [Valued(grid, valuer.positions, valuer.block(paths)) for grid, valuer in valuers]
        self._previous: tuple[float, Any, Any] = 0.0, 1.0, plan.source.rates.day0[None]
        """The latest date's time, discount factor and discount curve."""
        self._wrong_way = WrongWayBlock(plan.wrong_way, len(paths))
        self._contract_vega = ContractVega(plan) if vega or plan.margins.simm_trades else None
        self._changes: Changes | None = None
        self._greeks: Greeks | None = None
        self.tally.add(self._today())

    def _today(self) -> Values:
        count, outside = len(self.paths), None
        for _, valuer in self.plan.vanillas:
            if self.plan.hosted:
                outside = np.zeros((2, len(self.plan.underlyings), count)) if outside is None else outside
                outside[:, valuer.positions] = valuer.day0_outside[..., None]
        today = Values(0.0, 1.0, self.plan.day0.value[:, None].repeat(count, axis=1), (), outside)
        today.jumps, today.collateral_fx = (
            None if each is None else each.repeat(count, axis=-1) for each in self.plan.links_today
        )
        if self.plan.margins.sets:
            today.initial_margin = self._margin(self.plan.day0.value[:, None].copy()).repeat(count, axis=2)
        return today

    def _latest(self) -> Changes:
        """Day 0 has one path."""
        self._changes = self._changes or self.plan.changes_today()
        return self._changes

    def _found(self) -> Greeks:
        """By home, and without rate deltas."""
        if self._greeks is None:
            changes = self._latest()
            self._greeks = self.plan.bumps.greeks(changes, self._contract_vega)
        return self._greeks

    def greek(self, name: str) -> Any:
        """One field of `greeks`."""
        if name == "rate_delta":
            found = rate_deltas(self.plan, self._latest(), range(len(self.plan.underlyings)))
        elif (found := getattr(self._found(), name)) is None:
            return None
        elif name == "vega":
            found = self.plan.bumps.by_expiry(found)
        return self.plan.bumps.by_set(np.broadcast_to(found, (len(self.paths), *found.shape[1:])))

    def greeks(self, rates: bool = False) -> Greeks:
        """Of the latest date, for which the book is valued again. With `rates` they include `rate_delta`."""
        return Greeks(*(self.greek(name) for name in Greeks._fields if rates or name != "rate_delta"))

    def simm_rows(self) -> dict[int, list[Sensitivity]]:
        """The latest date's sensitivities of each netting set under SIMM, by its position."""
        plan, changes = self.plan, self._latest()
        if not plan.margins.simm_trades:
            return {}
        greeks = self._found()._replace(rate_delta=rate_deltas(plan, changes, plan.margins.simm_trades))
        return plan.margins.simm_rows(changes.market, greeks, plan.bumps)

    def _margin(self, values: np.ndarray) -> np.ndarray:
        """(received or posted, netting set, path), not discounted, where the trades are worth `values`."""
        plan, sets = self.plan, self.plan.portfolio.netting_sets
        found = np.zeros((2, len(sets), values.shape[1]))
        for i, rows in self.simm_rows().items():
            found[0, i], found[1, i] = sets[i].initial_margin.margin(rows)
        for ladder in plan.margins.ladders:
            ladder.add_margins(plan, self._latest(), values, found)
        return found

    @property
    def time(self) -> float:
        """The date that the next step must be for."""
        if self.date == len(self.plan.times):
            raise InputError(f"this block has already had all of its {self.date} dates")
        return float(self.plan.times[self.date])

    def market(self, grid: Grid) -> MarketState:
        """The latest date after day 0 as its valuers saw it, with the smiles that they have computed."""
        assert self._changes
        return self._changes.markets[grid]

    def sums(self) -> Sums:
        """After the last date: this block's part of the exposure."""
        return self.tally.sums(self.plan.identity)

    def advance(
        self, observed: MarketState, fitting: Collection[str] = (), given: Mapping[str, Fit] | None = None
    ) -> tuple[Values, Models]:
        """Take the next date. The underlyings in `fitting` are fitted even if no trade needs that."""
        models = self._fits.step(observed, fitting, given)
        self.date += 1
        if observed.time <= SAME_TIME:
            return self._today(), models
        values, flows, outside = np.zeros((len(self.plan.underlyings), len(self.paths))), [], None
        self._changes = changes = Changes(models, self._valuers, self._bookings, values.shape)
        self._greeks = None
        for grid, positions, valuer in self._valuers:
            flows += valuer.step(changes.markets[grid], values)
            if (shares := getattr(valuer, "outside", None)) is not None:
                outside = np.zeros((2, *values.shape), np.float32) if outside is None else outside
                outside[:, positions] = shares
        flows += self._bookings.add(observed, self._previous[0], values)
        flows, changes.unmoved = self._discounted(flows, observed), values
        date = Values(observed.time, observed.discount, values, flows, outside, observed.counts)
        date.default_weight, date.jumps = self._wrong_way.step(observed, changes)
        date.collateral_fx = self.plan.denominations.collateral_fx(observed)
        if self.plan.margins.sets and self.plan.netting.needs_initial_margin[observed.index]:
            date.initial_margin = self._margin(values)
        self.tally.add(date)
        return date, models

    def _discounted(self, flows: list[Flow], market: MarketState) -> list[Flow]:
        """Discount each payment by its path's bank account.

        A host has none between its dates. There the previous date's curve stands in, scaled to match this
        date's discount factor.
        """
        (before, earlier, curve), factors = self._previous, {}
        self._previous = market.time, market.discount, market.currencies[None].discount
        if flows:
            times = np.unique([flow.time for flow in flows])
            if self.plan.hosted:
                logs = np.log(earlier) + curve.log(np.append(times, market.time))
                shares = (times[:, None] - before) / (market.time - before)
                found = np.exp(logs[:-1] + shares * (np.log(market.discount) - logs[-1]))
            else:
                found = np.exp(-market.currencies[None].log_account_at(times))
            factors = dict(zip(times.tolist(), found, strict=True))
        return [Flow(trade, time, amount * factors[time]) for trade, time, amount in flows]
