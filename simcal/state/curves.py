"""Each date's curves: those of day 0, moved by Hull-White states or replaced by a host's bonds."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from simcal.market.currencies import Currencies, Currency
from simcal.market.curves import Curve, Market
from simcal.state.currencies import CurrencyState, NodeFactors
from simcal.state.market import MarketState
from simcal.state.snapshot import Factors, MovedFactors

Name = str | None


class NodeCurves:
    def __init__(self, markets: Mapping[str, Market], currencies: Currencies) -> None:
        self.currencies = currencies
        self.day0 = self._with_base({name: _factors(each.rate) for name, each in currencies.items()})
        """The discount factors of each currency."""
        self._own = {}
        for name, market in markets.items():
            rate, dividend = market.curve("rate"), market.curve("dividend")
            discount, lost = _factors(rate, dividend), _factors(dividend, rate)
            self._own[name] = discount, Factors(discount.times, lost.logs - discount.logs)

    def _with_base(self, by_name: dict[Name, Any]) -> dict[Name, Any]:
        return by_name | {None: by_name[self.currencies.base]}

    def forward_curves(self, name: str, time: float) -> tuple[Factors, Factors]:
        """Return an underlying's discount and growth factors from `time` on that the day-0 market implies."""
        return self._own[name][0].since(time), self._own[name][1].since(time)

    def _powers(self, name: str) -> list[tuple[int, Name]]:
        """Return the currencies whose bonds an underlying's growth factor holds."""
        foreign = self.currencies.pairs.get(name, ())[:1]
        return [(-1, self.currencies.of[name]), *((1, each) for each in foreign)]

    def shifted(self, market: MarketState, shifts: Mapping[Name, Factors]) -> MarketState:
        """Multiply some currencies' bonds by factors. Spots and dividend yields stay."""

        def moved(factors: Factors, powers: Any) -> Factors:
            for power, shift in ((power, shifts[name]) for power, name in powers if name in shifts):
                factors = MovedFactors(shift.times, power * shift.logs, factors)
            return factors

        underlyings = {
            name: each.changed(
                discount=moved(each.discount, [(1, self.currencies.of[name])]),
                growth=moved(each.growth, self._powers(name)),
            )
            for name, each in market.underlyings.items()
        }
        states = {
            name: dataclasses.replace(state, discount=moved(state.discount, [(1, name)]))
            for name, state in ((name, market.currencies[name]) for name in self.currencies)
        }
        return dataclasses.replace(market, underlyings=underlyings, currencies=self._with_base(states))

    # On simcal's scenarios. `rates` are a step's, for each currency that has a model.

    def _moved(self, factors: Factors, time: float, rates: Mapping[Name, Any], powers: Any) -> Factors:
        moves: Any = tuple(
            (n, self.currencies[name].model, rates[name].state) for n, name in powers if name in rates
        )
        return NodeFactors(factors.times, factors.logs, time, moves) if moves and time else factors

    def curves(self, name: str, time: float, rates: Mapping[Name, Any]) -> tuple[Factors, Factors]:
        discount, growth = self.forward_curves(name, time)
        discount = self._moved(discount, time, rates, [(1, self.currencies.of[name])])
        return discount, self._moved(growth, time, rates, self._powers(name))

    def states(self, time: float, rates: Mapping[Name, Any]) -> dict[Name, CurrencyState]:
        found = {}
        for name, currency in self.currencies.items():
            discount = self._moved(self.day0[name].since(time), time, rates, [(1, name)])
            reads = (functools.partial(read, currency, rates.get(name)) for read in (_bonds, _account))
            found[name] = CurrencyState(discount, currency.route, *reads)
        return self._with_base(found)

    # On a host's. `bonds` are its curves from this date on, and `accounts` the logs of its bank accounts.

    def host_curves(self, name: str, time: float, bonds: Mapping[Name, Factors]) -> tuple[Factors, Factors]:
        """Return the discount and growth factors. The dividend yield stays, so forwards move with rates."""
        discount, growth = self.forward_curves(name, time)
        if not (moves := [(power, each) for power, each in self._powers(name) if each in bonds]):
            return discount, growth
        ends = bonds[moves[0][1]].times
        logs = growth.log(ends)
        for power, each in moves:
            logs = logs + power * (bonds[each].logs - self.day0[each].since(time).log(ends))
        return bonds.get(self.currencies.of[name], discount), Factors(ends, logs)

    def host_states(
        self, time: float, bonds: Mapping[Name, Factors], accounts: Mapping[Name, np.ndarray]
    ) -> dict[Name, CurrencyState]:
        found = {}
        for name, currency in self.currencies.items():
            forward = self.day0[name].since(time)
            host = _HostRates(currency, time, forward, bonds.get(name, forward), accounts.get(name))
            found[name] = CurrencyState(host.curve, currency.route, host.log_bonds_at, host.log_account_at)
        return self._with_base(found)


def _bonds(currency: Currency, rates: Any, times: np.ndarray, maturities: np.ndarray) -> np.ndarray:
    logs = (currency.rate.integral(times) - currency.rate.integral(maturities))[:, None]
    if rates is None or currency.model is None:
        return logs
    return logs + currency.model.log_bond_shift(times, maturities, rates.at(times)[0])


def _account(currency: Currency, rates: Any, times: np.ndarray) -> np.ndarray:
    logs = currency.rate.integral(times)[:, None]
    return logs if rates is None else logs + rates.at(times)[1]


class _HostRates:
    """Between a host's dates, rates are as far from their day-0 forwards as they are on the next date."""

    def __init__(
        self, currency: Currency, time: float, forward: Factors, curve: Factors, account: Any
    ) -> None:
        self._currency, self._time, self._forward, self.curve = currency, time, forward, curve
        self._account = currency.rate.integral(time) if account is None else account

    def log_bonds_at(self, times: np.ndarray, maturities: np.ndarray) -> np.ndarray:
        ends = self._time + maturities - times
        return (
            _bonds(self._currency, None, times, maturities) + self.curve.log(ends) - self._forward.log(ends)
        )

    def log_account_at(self, times: np.ndarray) -> np.ndarray:
        return self._account + self.log_bonds_at(times, np.full(len(times), self._time))


def _factors(rate: Curve, *others: Curve) -> Factors:
    """Return exp(-integral of `rate`), with a point wherever any of the curves has one."""
    ends = [time for curve in (rate, *others) for time in curve.times]
    times = np.unique([0, *ends, max(ends) + 1])
    return Factors(times, -rate.integral(times)[:, None])
