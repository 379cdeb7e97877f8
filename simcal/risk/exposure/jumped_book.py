"""Follows some netting sets from a default at which an underlying jumps, until their close-out."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter

import numpy as np

from simcal.pricing.date import Date
from simcal.risk.exposure.jumps import AFTER, BEFORE, CLAIM, GAIN, Jumps
from simcal.risk.exposure.netting import Group
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.market import MarketState
from simcal.state.moves import Move


class JumpedBook:
    """Holds the sets of a `group` that default on a `date`, each with its power of the spot in `fx_powers`.

    The spot of the underlying `name` has the first of the `factors` just before the default, and the second
    from then on. Otherwise each of the `paths` goes on as it does without the default.
    """

    def __init__(
        self,
        date: Date,
        paths: range,
        group: Group,
        fx_powers: dict[int, int],
        name: str,
        factors: np.ndarray,
    ) -> None:
        self.time, self._fx_powers, self._name, self._factors = date.time, fx_powers, name, factors
        self._close_out = group.close_outs[group.times.searchsorted(date.time - SAME_TIME)]
        ranks = np.isin(group.sets, list(fx_powers))[group.set_of]
        self._rows, self._is_paid = group.members.trades[ranks], group.terms.paid[group.set_of[ranks]]
        self._places = {row: place for place, row in enumerate(self._rows.tolist())}
        self._chosen = np.isin(np.arange(len(group.portfolio.trades)), self._rows)
        self._amounts = amounts = np.zeros((CLAIM + 1, len(self._rows), len(paths)))
        for side, factor in zip((BEFORE, AFTER), factors, strict=True):
            moved = date.revalue(Move(spots={name: factor}), self._chosen)
            amounts[side] = (moved[self._rows] - date.unmoved[self._rows]) * date.discount
        self._book = None if self.is_closed(date) else date.branch(self._chosen, paths)
        if self._book:
            amounts[GAIN] = -date.sheet.values[self._rows] * date.discount - amounts[AFTER]
        else:
            amounts[CLAIM] = amounts[AFTER]

    def is_closed(self, date: Date) -> bool:
        return bool(date.time >= self._close_out - SAME_TIME)

    def step(self, date: Date) -> None:
        """Take in the run's next date."""
        assert self._book
        amounts, is_closed = self._amounts, self.is_closed(date)
        sheet = self._book.blank_sheet(date.time, self._chosen & is_closed)
        market_on = functools.cache(lambda grid: self._jumped(date.market_on(grid)))
        jumped = self._book.advance(market_on, self._jumped(date.models.observed), sheet)
        for flows, sign in (jumped, 1), (date.flows, -1):
            for flow in (each for each in flows if each.trade in self._places):
                place = self._places[flow.trade]
                amounts[GAIN, place] += (sign > 0) * flow.amount
                amounts[CLAIM, place] += 0 if self._is_paid[place] else sign * flow.amount
        if is_closed:
            amounts[GAIN] += sheet.values[self._rows] * date.discount
            amounts[CLAIM] += (sheet.values[self._rows] - date.sheet.values[self._rows]) * date.discount

    def _jumped(self, market: MarketState) -> MarketState:
        own, factor = market.underlyings[self._name], self._factors[AFTER]
        moved = own.changed(spot=own.spot * factor, spots_at=lambda times: own.spots_at(times) * factor)
        underlyings = {**market.underlyings, self._name: moved}
        # Fallbacks in a moved market are not counted.
        return dataclasses.replace(market, underlyings=underlyings, counts=Counter())

    def write(self, jumps: Jumps) -> None:
        """Write its sets' part of a whole book's `jumps`, once it is closed out."""
        jumps.amounts[:, self._rows] = self._amounts
        for each, power in self._fx_powers.items():
            jumps.fx[:, each], jumps.has_jump[each] = self._factors**power, True
