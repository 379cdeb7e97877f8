"""What a backward sweep fits on each date: a list of targets, which share one design and one solve."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from simcal.errors import InputError
from simcal.pricing.regression.description import LEVEL, describe
from simcal.pricing.regression.design import choose_terms, lay_out
from simcal.pricing.regression.labels import Step
from simcal.pricing.regression.prepared import Regressions, part_count
from simcal.pricing.regression.training_set import TrainingSet
from simcal.pricing.regression.value_function import Design, Regression, rate_discount, trusted_range
from simcal.scenarios.timeline import SAME_TIME
from simcal.trades.program import VANILLA

# examples/benchmarks/portfolio_nested.py checks the first three, and portfolio_greeks.py the last.
_VOL_FACTORS = 5  # combinations of the models' features: as many as Heston has parameters
_FEATURE_SLACK = 0.02  # of a log vol, so that points which all have one model still cover its neighbours
_DRIFT_SLACK = 0.002  # a year; about what that much of both vols moves a large quanto drift
_TRUSTED_RATES = 3.5  # standard deviations, a little inside what the training points cover


class Target(Protocol):
    """Something to regress on each date of a sweep, from the last date back."""

    def labels(self, step: Step) -> list[np.ndarray]:
        """Return one block (output, point) for each regression that is wanted on this date."""

    def keep(self, step: Step, fitted: list[Regression]) -> None:
        """Take those regressions. It is not called on a date without any."""


def point_weights(description: np.ndarray) -> np.ndarray:
    """Weigh down high spots: labels' noise grows with the level, and a few must not decide the fit."""
    return 1 / (1 + (description[LEVEL] / (2 * description[LEVEL].mean())) ** 2)


def new_design(step: Step, vol_factors: int = _VOL_FACTORS) -> Design:
    """Choose the terms from what lies ahead in the contract, and from how the training points vary."""
    contract, date, (state, spots, *_) = step.contract, step.date, step.sample
    program, sides = contract.program, len(contract.sides)
    _, features, registers = zip(*map(step.described, contract.sides), strict=True)
    contract.outlook.back_to(date.position)
    typical = spots.mean(axis=1), float(np.exp(features[0][:, 0].mean()))
    dividends = contract.points.basket.curves[0].dividends
    layout, edges = lay_out(
        program, contract.outlook, *date[:2], state.numbers, contract.has_rates, *typical, dividends
    )
    descriptions = [describe(layout, spots, *each) for each in zip(features, registers, strict=True)]
    if not all(np.isfinite(each).all() for each in (*(x.means for x in step.labels), *descriptions)):
        raise InputError(
            f"trade {program.trade.id!r} pays or keeps what is not finite after year {date.time:g}"
        )
    weights = point_weights(descriptions[0])
    described = np.hstack(descriptions), np.tile(contract.gaps(step.sample), sides), np.tile(weights, sides)
    terms, degrees = choose_terms(layout, edges, features[0].shape[1], *described, vol_factors)
    signs = np.array([program.cash_sign(date.position), 1, 1][: part_count(program)], np.int64)
    if len(signs) > VANILLA and program.only_exercise:
        signs[:VANILLA] = 0  # exercise makes both parts jump, so their fits err, but not that of their sum
    payments = np.array([each.payments for each in step.labels])
    blank = Regression(
        layout,
        terms,
        np.empty(0),
        state.alive,
        np.array(state.conditions, np.int64),
        signs,
        trusted_range(np.concatenate(features, axis=2), _FEATURE_SLACK),
        _rate_limits(contract, np.hstack(registers)[program.registers :]),
        np.array([payments.min(axis=0)[0], payments.max(axis=0)[1]]),
        int(date in contract.chain),
    )
    return Design(blank, degrees, descriptions, weights, rate_discount(layout, np.hstack(registers)))


def _rate_limits(contract: TrainingSet, registers: np.ndarray) -> np.ndarray:
    """Return the trusted range of `Basket.rate_registers`: what the models give, and a host's spread."""
    basket, flat = contract.points.basket, contract.points.flat_shifts(contract.rate_spread, contract.count)
    moving = registers.copy() if contract.has_rates else np.zeros_like(flat)
    moving[: len(flat)] -= np.tile(flat, moving.shape[1] // contract.count)
    slack = np.full(len(moving), _FEATURE_SLACK, np.float32)
    slack[: len(flat)] = _TRUSTED_RATES * contract.rate_spread + np.where(
        [False, *basket.quantos], _DRIFT_SLACK, 1e-6
    )
    return trusted_range(moving, slack)


class FittedValues:
    """The target that is a contract's value. Where the points have partners, it fits the pairs."""

    day0: np.ndarray
    """The parts of the value on day 0."""

    def __init__(self) -> None:
        self.regressions: Regressions = {}
        self.residuals = np.zeros(())
        """(part, path): discounted sums along the paths of day 0's model. Their mean is day 0's error."""

    def labels(self, step: Step) -> list[np.ndarray]:
        return [np.hstack([each.means for each in step.labels])]

    def keep(self, step: Step, fitted: list[Regression]) -> None:
        contract, time, (*_, registers, survivors, _) = step.contract, step.date.time, step.sample
        points, self.regressions[step.date] = contract.points, (regression := fitted[0])
        if step.date not in contract.chain:
            return
        own, is_day0 = (
            regression.choose(step.labels[0].means, registers),
            points.is_day0[: contract.count] & ~contract.has_jumped,
        )
        if time <= SAME_TIME:
            at_day0 = (
                is_day0 if contract.rate_spread else ~(points.is_wide[: contract.count] | contract.has_jumped)
            )
            self.day0 = own[:, at_day0].mean(axis=1, dtype=float)
        residuals = (own - regression.parts(*step.described(points))) * (time > SAME_TIME)
        if regression.alive >= 0:
            residuals[:VANILLA] *= survivors
        self.residuals = self.residuals + points.basket.curves[0].discount(time) * residuals[:, is_day0]
