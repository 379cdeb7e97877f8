"""Fits and reads a contract's value on one regression date, as a function of the node."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from simcal.pricing.regression import basis
from simcal.pricing.regression.basis import Terms
from simcal.pricing.regression.description import Layout
from simcal.pricing.regression.least_squares import LeastSquares
from simcal.trades.program import CASH, OPTION, VANILLA, Program

MOST_CONDITIONS = 2
"""Each combination of this many conditions gets its own regression. Any further ones count as numbers."""
# examples/benchmarks/portfolio_nested.py checks the first, and portfolio_greeks.py the last.
_MARGIN = 0.5  # of a feature's range over the training points; terms are bounded, and hold that far beyond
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
    possible: np.ndarray
    """(2, part, 1): the limits beyond which a part is a fit's failure, and no mean of payments."""
    in_chain: int
    """1 if earlier regressions rest on this one. Its date is then one that the trade has in any book."""
    errors: np.ndarray = np.empty(0, np.float32)
    """(output, term, replicate): errors that the weights may have by chance, if a `Bootstrap` drew any."""

    def parts(self, spots: np.ndarray, features: np.ndarray, registers: np.ndarray) -> np.ndarray:
        """Return float32 (part, path), as if the trade were alive on every path."""
        return self.choose(self.outputs(spots, features, registers), registers)

    def outputs(self, spots: np.ndarray, features: np.ndarray, registers: np.ndarray) -> np.ndarray:
        """Return the parts for all combinations of the conditions, as (output, path)."""
        weights = np.ascontiguousarray(self.weights)
        outputs = basis.evaluate(self.layout, self.terms, weights, spots, features, registers)
        if self.layout.rate_register >= 0:
            basis.discount(self.layout, registers, outputs)
        return outputs

    def choose(self, outputs: np.ndarray, registers: np.ndarray) -> np.ndarray:
        """Pick each path's parts from the `outputs`, by its conditions."""
        if not len(self.conditions):
            return outputs
        return basis.choose(outputs, len(self.signs), self.conditions, registers)

    def signed(self, parts: np.ndarray) -> np.ndarray:
        """Set a part to 0, in place, where the fit gives it a sign that its payments cannot have."""
        for part, sign in zip(parts, self.signs.tolist(), strict=False):
            if sign:
                (np.maximum if sign > 0 else np.minimum)(part, 0, out=part)
        return parts

    def arrays(self) -> list[np.ndarray]:
        """Return every field as an array, in the order that `from_fields` takes."""
        return [np.asarray(each) for each in (*self.layout, *self.terms, *self[2:])]

    @classmethod
    def from_fields(cls, items: Sequence[Any]) -> Regression:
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


class Solver:
    """The least-squares problems of one design: one for each distinct weighting of its points."""

    def __init__(self, design: Design, reached: list[np.ndarray | None]) -> None:
        """`reached` scales the points' weights, for each combination of the conditions."""
        descriptions = np.array(design.descriptions)
        weights = np.array([design.weights, design.weights * _DIFFERENCES][: len(descriptions)], np.float32)
        problem = functools.partial(LeastSquares, design.blank.terms, design.degrees, descriptions)
        self._sides, self._size, self._common = len(descriptions), len(design.degrees), problem(weights)
        self._own = [self._common if mask is None else problem(weights * mask) for mask in reached]

    def coefficients(self, blocks: list[np.ndarray]) -> list[np.ndarray]:
        """Regress each block of labels (output, point). Any partners come after all the points."""
        problems: list[LeastSquares] = []
        for block in blocks:
            own = [each for each in self._own for _ in range(min(len(block) // len(self._own), VANILLA))]
            problems += own + [self._common] * (len(block) - len(own))
        labels = np.concatenate(blocks, dtype=np.float32).reshape(len(problems), self._sides, -1)
        found, is_used = np.zeros((len(labels), self._size), np.float32), np.ravel(labels.any(axis=(1, 2)))
        for problem in dict.fromkeys(problems):
            if rows := [i for i, each in enumerate(problems) if each is problem and is_used[i]]:
                found[rows] = problem.solve(labels[rows])
        return in_blocks(found, blocks)


def in_blocks(rows: np.ndarray, blocks: list[np.ndarray]) -> list[np.ndarray]:
    """Split `rows` into blocks that are as long as those given."""
    ends = itertools.accumulate(map(len, blocks), initial=0)
    return [rows[start:stop] for start, stop in itertools.pairwise(ends)]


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
