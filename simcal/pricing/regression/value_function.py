"""Fits and reads a contract's value on one regression date, as a function of the node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from simcal.pricing.regression import basis
from simcal.pricing.regression.basis import Terms
from simcal.pricing.regression.description import Layout
from simcal.pricing.regression.least_squares import centre, gram, ridge_solve, to_means_and_differences
from simcal.trades.program import CASH, OPTION, VANILLA, Program

MOST_CONDITIONS = 2
"""Each combination of this many conditions gets its own regression. Any further ones count as numbers."""
# examples/benchmarks/portfolio_nested.py checks the first four, and portfolio_greeks.py the last.
_ROUNDING = 1e-6  # a penalty, as a share of a term's sum of squares, that outweighs float32's rounding
_PRIOR = 2e-5  # a penalty per squared degree, in points of unit weight, that keeps unseen regions smooth
_MARGIN = 0.5  # of a feature's range over the training points; terms are bounded, and hold that far beyond
_OVERSHOOT = 0.25  # of the payments' range; a fit's usual errors stay within it, and so still average out
_DIFFERENCES = 16.0  # times the weight of a pair's mean, since most noise cancels in its difference


class Regression(NamedTuple):
    """A regression gives the *parts* of a trade's value per unit, without the amounts already fixed.

    CASH is the value of its plain payments. A trade that pays a European on some paths has two more parts:
    OPTION, that European's value on those paths alone, and VANILLA, its value on all paths.
    """

    layout: Layout
    terms: Terms
    weights: np.ndarray
    """(output, term): the parts but VANILLA for each combination of the conditions, and then VANILLA."""
    alive: int
    conditions: np.ndarray
    """These are registers, as in `State`."""
    signs: np.ndarray
    """By part: 1 if it cannot be negative, -1 if it cannot be positive, and otherwise 0."""
    limits: np.ndarray
    """(2, underlying, feature): the range that is trusted."""
    rate_limits: np.ndarray
    """(2, 1 + asset): the same for `Basket.rate_registers`."""
    payments: np.ndarray
    """(2, part): the least and the most that inner paths were paid from here on, with 0 between them."""
    in_chain: int
    """1 if earlier regressions rest on this one. Its date is then one that the trade has in any book."""

    def parts(self, spots: np.ndarray, features: np.ndarray, registers: np.ndarray) -> np.ndarray:
        """Return float32 (part, path), as if the trade were alive on every path."""
        outputs = basis.evaluate(self.layout, self.terms, self.weights, spots, features, registers)
        if self.layout.rate_register >= 0:
            outputs *= rate_discount(self.layout, registers)
        return self.choose(outputs, registers)

    def choose(self, outputs: np.ndarray, registers: np.ndarray) -> np.ndarray:
        """Pick each path's parts from the `outputs`, by its conditions."""
        if not len(self.conditions):
            return outputs
        common = len(self.signs) > VANILLA
        own = outputs[: len(outputs) - common]
        for register in self.conditions:
            own = np.where(registers[register] > 0, own[len(own) // 2 :], own[: len(own) // 2])
        return np.concatenate([own, outputs[-1:]]) if common else own

    def signed(self, parts: np.ndarray) -> np.ndarray:
        """Set a part to 0, in place, where the fit gives it a sign that its payments cannot have."""
        for part, sign in zip(parts, self.signs.tolist(), strict=False):
            if sign:
                (np.maximum if sign > 0 else np.minimum)(part, 0, out=part)
        return parts

    def possible(self) -> np.ndarray:
        """Return the limits (2, part, 1) beyond which a part is a fit's failure, and no mean of payments."""
        low, high = self.payments[..., None]
        return np.array([low - _OVERSHOOT * (high - low), high + _OVERSHOOT * (high - low)])

    def arrays(self) -> list[np.ndarray]:
        """Return every field as an array, in the order that `from_arrays` takes."""
        return [np.asarray(each) for each in (*self.layout, *self.terms, *self[2:])]

    @classmethod
    def from_arrays(cls, arrays: Sequence[np.ndarray]) -> Regression:
        items: list[Any] = [each if each.ndim else each.item() for each in arrays]
        layout, rest = len(Layout._fields), len(Layout._fields) + len(Terms._fields)
        return cls(Layout(*items[:layout]), Terms(*items[layout:rest]), *items[rest:])


class Design(NamedTuple):
    """The terms of one date's regressions, and the training points as these see them."""

    blank: Regression
    """A regression with those terms, whose weights are to be replaced."""
    degrees: np.ndarray
    """Each term's degree, which its penalty grows with."""
    descriptions: list[np.ndarray]
    """Those of the points, and then of any partners."""
    weights: np.ndarray
    discount: np.ndarray | np.float32
    """What the labels are divided by before the fit."""

    def fit(self, labels: list[np.ndarray], reached: list[np.ndarray | None]) -> list[Regression]:
        """Regress each block of `labels` (output, point). `reached` scales the weights by conditions."""
        sides, by_output = len(self.descriptions), []
        common = np.concatenate([self.weights, self.weights * _DIFFERENCES][:sides])
        own = [common if mask is None else common * np.tile(mask, sides) for mask in reached]
        for block in labels:  # outputs that get the same array of weights share a solve
            rows = [weights for weights in own for _ in range(min(len(block) // len(own), VANILLA))]
            by_output += rows + [common] * (len(block) - len(rows))
        data = np.hstack(self.descriptions), np.concatenate(labels) / self.discount
        found = fit_weights(self.blank.terms, self.degrees, *data, by_output, paired=sides > 1)
        blocks = np.split(found, np.cumsum([len(block) for block in labels[:-1]], dtype=int))
        return [self.blank._replace(weights=block) for block in blocks]


def rate_discount(layout: Layout, registers: np.ndarray) -> np.ndarray | np.float32:
    """Return exp(-the node's rate shift x years to the trade's end). Labels are fitted without it."""
    if layout.rate_register < 0:
        return np.float32(1)
    return np.exp(registers[layout.rate_register] * np.float32(-layout.years))


def trusted_range(features: np.ndarray, slack: float | np.ndarray) -> np.ndarray:
    """Return the limits (2, ...) of `features` (..., point), beyond which no node is trusted."""
    low, high = features.min(axis=-1), features.max(axis=-1)
    margin = _MARGIN * (high - low) + slack
    return np.array([low - margin, high + margin])


def fit_weights(
    terms: Terms,
    degrees: np.ndarray,
    description: np.ndarray,
    labels: np.ndarray,
    weights: Sequence[np.ndarray],
    paired: bool = False,
) -> np.ndarray:
    """Fit each row of `labels` by penalised least squares, with its own `weights` of the points.

    If `paired`, the second half of the points are partners of the first. The first half of the weights are
    then those of the pairs' means, and the second those of their differences.
    """
    size, count = len(degrees), description.shape[1]
    # Rows a power of two apart would fight over the same lines of the cache.
    table = np.empty((size + len(labels), count + 48), np.float32)
    basis.fill_terms(terms, description, table)
    table[size:, :count] = labels
    means = centre(table, count)
    if paired:
        to_means_and_differences(table, count // 2)
    found, solved = np.zeros((len(labels), size)), dict[int, np.ndarray]()
    for output in np.flatnonzero(table[size:, :count].any(axis=1)).tolist():
        if (key := id(weights[output])) not in solved:
            products = gram(table, weights[output])
            penalties = _ROUNDING * products.diagonal()[:size] + _PRIOR * (0.1 + degrees**2)
            solved[key] = ridge_solve(products, size, penalties)
        found[output] = solved[key][output]
    found = found.astype(np.float32)
    found[:, 0] += means[size:] - (found[:, 1:] * means[1:size]).sum(axis=1)
    return found


def continuation_value(program: Program, parts: np.ndarray) -> np.ndarray:
    """Return the model's value of a trade if a right to end it is not used: CASH + quantity x OPTION.

    An option with exercise rights is worth at least the European, quantity x VANILLA.
    """
    if len(parts) == 1:
        return parts[CASH]
    assert program.vanilla
    value = parts[CASH] + program.vanilla.quantity * parts[OPTION]
    return np.maximum(value, program.vanilla.quantity * parts[VANILLA]) if program.only_exercise else value


def is_exercised(side: float, amount: np.ndarray, continuation: np.ndarray) -> np.ndarray:
    """The holder (`side` 1) ends the trade if `amount` is worth more, and the issuer (-1) if it is less."""
    return amount > continuation if side > 0 else amount < continuation
