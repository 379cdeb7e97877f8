"""Basel's formulas for a netting set's exposure at default, its BA-CVA, and the capital held for both."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from simcal.risk.capital.add_ons import AddOns
from simcal.risk.exposure.columns import add_rows
from simcal.trades.capital import Capital
from simcal.trades.netting import Collateral, Counterparty
from simcal.trades.portfolio import Portfolio

_NO_TERMS = Collateral(threshold=np.inf)
_WEEKDAYS = 5 / 7
_ASSETS_PER_CAPITAL = 12.5  # a capital charge counts as this many risk-weighted assets (MAR50.1)


class Standing(NamedTuple):
    """Holds where netting sets stand on one date. Arrays broadcast to (set, path), and are not discounted."""

    value: np.ndarray
    initial_margin: np.ndarray
    """What we have received. What we post is kept apart, and so does not count (CRE52.17)."""
    collateral_fx: np.ndarray


class Charges(NamedTuple):
    """Holds arrays (netting set, path)."""

    replacement_cost: np.ndarray
    add_on: np.ndarray
    ead: np.ndarray
    ba_cva: np.ndarray
    """As if the netting set were the bank's only one."""
    capital: np.ndarray


class Rules:
    """Applies a portfolio's `capital` terms to its netting sets."""

    def __init__(self, portfolio: Portfolio, capital: Capital) -> None:
        self._ratio, self._numbers = capital.ratio, capital.numbers
        numbers, sets = self._numbers, portfolio.netting_sets

        def column(name: str) -> np.ndarray:
            return np.array([getattr(each.collateral or _NO_TERMS, name) for each in sets], float)[:, None]

        self._threshold, self._own_threshold = column("threshold"), column("own_threshold")
        self._minimum_transfer, self._independent = column("minimum_transfer"), column("independent_amount")
        self._opening_balance = column("balance")
        is_large = np.array([[len(each) > numbers.large_set_trades] for each in portfolio.members])
        least = np.where(is_large, numbers.large_set_margin_days, numbers.least_margin_days)
        days = np.maximum(_WEEKDAYS * column("margin_period_days"), least)
        self._maturity_factor = numbers.margined_scale * np.sqrt(days / numbers.business_days)
        self._risk_weight, self._cva_risk_weight = (
            np.array(capital.weights(name, sets))[:, None] for name in ("risk_weight", "cva_risk_weight")
        )
        firsts: dict[Counterparty | str, int] = {}
        self._holders = np.array([firsts.setdefault(each.firm or each.id, len(firsts)) for each in sets])
        """Each set's counterparty. A set that names none has one to itself."""

    def charges(self, standing: Standing, add_ons: AddOns, is_day0: bool = False) -> Charges:
        """Return the charges with the date's margin call met, unless day 0 has a balance of its own.

        With the value V, all collateral C, and its part NICA that is no variation margin (CRE52.1 to 52.23):

            EAD = alpha x (RC + multiplier x add-on), on the margined or unmargined basis, whichever is less
            RC = max(V - C, 0), and if margined at least threshold + minimum transfer - NICA
            BA-CVA = scale x weight x EAD / alpha x (1 - exp(-0.05 M)) / 0.05, for the effective maturity M
        """
        numbers, (value, initial_margin, fx) = self._numbers, standing
        independent = self._independent * fx + initial_margin
        uncovered = np.clip(value, -self._own_threshold * fx, self._threshold * fx)
        if is_day0:
            uncovered = np.where(
                np.isnan(self._opening_balance), uncovered, value - self._opening_balance * fx
            )
        uncovered = uncovered - independent
        costs = [np.maximum(uncovered, 0)]
        costs.append(np.maximum(costs[0], (self._threshold + self._minimum_transfer) * fx - independent))
        both = add_ons.unmargined, add_ons.margined * self._maturity_factor
        eads = [cost + self._potential(uncovered, each) for cost, each in zip(costs, both, strict=True)]
        is_margined, least = eads[1] < eads[0], np.minimum(*eads)
        maturity, rate = np.maximum(add_ons.maturity, numbers.least_maturity), numbers.duration_rate
        ba_cva = numbers.cva_scale * self._cva_risk_weight / rate * least * -np.expm1(-rate * maturity)
        ead = numbers.alpha * least
        return Charges(
            np.where(is_margined, costs[1], costs[0]),
            np.where(is_margined, both[1], both[0]),
            ead,
            ba_cva,
            self._ratio * (self._risk_weight * ead + _ASSETS_PER_CAPITAL * ba_cva),
        )

    def within_cap(self, add_ons: AddOns, years_left: np.ndarray) -> AddOns:
        """Return an interval's mean add-ons, where the sets have `years_left` (set, instant).

        In a set's last weeks, the unmargined basis starts to cap the other. A mean of each would hide that.
        """
        least = self._numbers.least_days / self._numbers.business_days
        shares = np.minimum(np.sqrt(np.maximum(years_left, least)) / self._maturity_factor, 1)
        return add_ons._replace(margined=add_ons.margined * shares.mean(axis=1, keepdims=True))

    def _potential(self, uncovered: np.ndarray, add_on: np.ndarray) -> np.ndarray:
        """Return the add-on times floor + (1 - floor) exp((V - C) / (2 (1 - floor) add-on))."""
        floor, power = self._numbers.multiplier_floor, np.zeros_like(add_on)
        np.divide(np.minimum(uncovered, 0), 2 * (1 - floor) * add_on, out=power, where=add_on > 0)
        return add_on * (floor + (1 - floor) * np.exp(power))

    def of_book(self, ba_cva: np.ndarray, capital: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the book's BA-CVA and capital by path, from the netting sets' (MAR50.14).

        BA-CVA = sqrt((rho x the sum over counterparties)^2 + (1 - rho^2) x the sum of their squares)
        """
        by_holder = np.zeros((self._holders.max() + 1, ba_cva.shape[1]))
        add_rows(by_holder, self._holders, ba_cva)
        # sum() would add the sets in another order for a block of one path.
        total, squares, capital = (each.cumsum(axis=0)[-1] for each in (by_holder, by_holder**2, capital))
        rho = self._numbers.cva_correlation
        diversified = np.sqrt((rho * total) ** 2 + (1 - rho**2) * squares)
        return diversified, capital - self._ratio * _ASSETS_PER_CAPITAL * (total - diversified)
