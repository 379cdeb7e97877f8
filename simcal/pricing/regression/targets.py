"""What a backward sweep fits on each date: a list of targets, which share one design and one solve."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from simcal.errors import InputError
from simcal.pricing.regression.basis import Terms
from simcal.pricing.regression.description import LEVEL, Layout, describe
from simcal.pricing.regression.design import choose_terms, lay_out
from simcal.pricing.regression.labels import Step
from simcal.pricing.regression.prepared import Regressions, part_count
from simcal.pricing.regression.training_set import TrainingSet
from simcal.pricing.regression.value_function import Design, Regression, rate_discount, trusted_range
from simcal.scenarios.timeline import SAME_TIME
from simcal.trades.program import VANILLA

# examples/benchmarks/portfolio_nested.py checks the first four, and portfolio_greeks.py the last.
_VOL_FACTORS = 5  # combinations of the models' features: as many as Heston has parameters
_FEATURE_SLACK = 0.02  # of a log vol, so that points which all have one model still cover its neighbours
_DRIFT_SLACK = 0.002  # a year; about what that much of both vols moves a large quanto drift
_OVERSHOOT = 0.25  # of the payments' range; a fit's usual errors stay within it, and so still average out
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
    contract, date, sample = step.contract, step.date, step.sample
    program, sides, (_, features, by_side) = contract.program, len(step.sides), zip(*step.sides, strict=True)
    typical = sample.spots.mean(axis=1), float(np.exp(features[0][:, 0].mean()))
    dividends, registers = contract.points.basket.curves[0].dividends, np.hstack(by_side)
    layout, edges = lay_out(
        program, sample.outlook, *date[:2], sample.state.numbers, contract.has_rates, *typical, dividends
    )
    descriptions = [describe(layout, *each) for each in step.sides]
    _check_finite(step, descriptions)
    weights = point_weights(descriptions[0])
    described = np.hstack(descriptions), np.tile(contract.gaps(sample), sides), np.tile(weights, sides)
    terms = choose_terms(layout, edges, features[0].shape[1], *described, vol_factors)
    limits = trusted_range(np.concatenate(features, axis=2), _FEATURE_SLACK)
    blank = dated(step, layout, terms, limits, _rate_limits(contract, registers[program.registers :]))
    return Design(
        blank, terms.degrees(len(descriptions[0])), descriptions, weights, rate_discount(layout, registers)
    )


def dated(
    step: Step, layout: Layout, terms: Terms, limits: np.ndarray, rate_limits: np.ndarray
) -> Regression:
    """Return a regression on some terms for this step's date, without its weights."""
    program, date, state = step.contract.program, step.date, step.sample.state
    _check_finite(step, [each.means for each in step.labels])
    signs = np.array([program.cash_sign(date.position), 1, 1][: part_count(program)], np.int64)
    if len(signs) > VANILLA and program.only_exercise:
        signs[:VANILLA] = 0  # exercise makes both parts jump, so their fits err, but not that of their sum
    own, other = step.labels[0].payments, step.labels[-1].payments
    payments = np.array([np.minimum(own[0], other[0]), np.maximum(own[1], other[1])])
    return Regression(
        layout,
        terms,
        np.empty(0),
        state.alive,
        np.array(state.conditions, np.int64),
        signs,
        limits,
        rate_limits,
        payments,
        (payments + np.float32(_OVERSHOOT) * (payments - payments[::-1]))[..., None],
        int(date in step.contract.chain),
    )


def _check_finite(step: Step, arrays: list[np.ndarray]) -> None:
    if not all(np.isfinite(each).all() for each in arrays):
        trade, time = step.contract.program.trade, step.date.time
        raise InputError(f"trade {trade.id!r} pays or keeps what is not finite after year {time:g}")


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
        return [np.concatenate([each.means for each in step.labels], axis=1)]

    def keep(self, step: Step, fitted: list[Regression]) -> None:
        contract, time, (_, _, registers, survivors, *_) = step.contract, step.date.time, step.sample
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
            residuals = own - self.day0[:, None]
        else:
            residuals = own - regression.parts(*step.sides[0])
        if regression.alive >= 0:
            residuals[:VANILLA] *= survivors
        self.residuals = self.residuals + points.basket.curves[0].discount(time) * residuals[:, is_day0]
