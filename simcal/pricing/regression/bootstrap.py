"""The target of a sweep that finds how far a contract's regressions may be off by chance.

It is a wild bootstrap (Wu, 1986). A *replicate* regresses the fit's residuals with random signs, which gives
an error such as other training points and inner paths would have given. It also inherits its own error on
the next date:

    error(t) = the regression of sign x residual + discount x error(next date, X).

A point keeps its sign on all dates and in all trades, since these share their points and inner paths. There
are LANES replicates, and each reads one of a point's inner paths, so all of them cost one more pass.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from simcal.kernels.simd import LANES
from simcal.pricing.regression import basis
from simcal.pricing.regression.labels import Labels, Step, as_outputs
from simcal.pricing.regression.prepared import Regressions
from simcal.pricing.regression.training_points import TrainingPoints
from simcal.pricing.regression.value_function import Regression, Solver
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.pilot import generator
from simcal.trades.program import Program

# examples/benchmarks/portfolio_errors.py checks both against the spread over seeds.
_USUAL_ERRORS = 0.98  # the share of inner paths on which an inherited error counts in full
_MOST_LEVERAGE = 0.7  # beyond it, the estimate's own noise would decide the size of a residual


class Bootstrap:
    """The target that gives each of some `values` its `errors`. It comes after the one that fits them."""

    def __init__(self, values: Regressions) -> None:
        self._values = values
        self._scaled: tuple[Solver, np.ndarray] | None = None

    def labels(self, step: Step) -> list[np.ndarray]:
        fit, later, count = self._values[step.date], self._values.get(step.later), step.contract.count
        signs = _signs(step.contract.points.basket.names, count)
        if self._scaled is None or self._scaled[0] is not step.solver:
            self._scaled = step.solver, np.tile(signs / (1 - _leverages(step, signs)), len(step.sides))
        pairs = zip(step.sides, step.labels, strict=True)
        residuals = np.hstack([labels.means - fit.outputs(*points) for points, labels in pairs])
        found = self._scaled[1] * residuals
        return list(found + np.concatenate(_inherited(later, step.labels), axis=2) if later else found)

    def keep(self, step: Step, fitted: list[Regression]) -> None:
        errors = np.stack([each.weights for each in fitted], axis=-1)
        self._values[step.date] = self._values[step.date]._replace(errors=errors)


@functools.lru_cache(8)
def _signs(names: tuple[str, ...], count: int) -> np.ndarray:
    """Return (replicate, 1, point). Fewer points have the first of the same signs."""
    draws = generator(0, *names, "signs").random((count, LANES)).T[:, None]
    return np.ascontiguousarray(np.where(draws < 0.5, np.float32(-1), np.float32(1)))


def _leverages(step: Step, signs: np.ndarray) -> np.ndarray:
    """Estimate how much of its own label each point's fit holds, from fits of the signs (Hutchinson, 1989).

    A lone point pulls the fit towards itself, and its residual is too small by that share.
    """
    weights = np.concatenate(step.solver.coefficients(list(np.tile(signs, len(step.sides)))))
    fitted = basis.evaluate(*step.design.blank[:2], weights, *step.sides[0])
    return (fitted * signs[:, 0]).mean(axis=0).clip(0, _MOST_LEVERAGE)


def _inherited(later: Regression, sides: Sequence[Labels]) -> list[np.ndarray]:
    """Return the errors of a `later` regression on each side's inner paths, as (replicate, output, point).

    A label averages its inner paths, and a replicate reads just one. So a rare path that goes where the error
    is huge would count LANES times too much, and that would grow on each date. Errors are therefore capped.
    """
    errors = later._replace(weights=later.errors)
    found = [
        as_outputs([each.discounted(errors.parts(*each[:3])) for each in side.arrivals]) for side in sides
    ]
    sample = abs(found[0][:, :: LANES + 1])
    rank = int(_USUAL_ERRORS * sample.shape[1])
    cap = np.partition(sample, rank)[:, rank, None]
    return [each.clip(-cap, cap).reshape(len(each), -1, LANES).transpose(2, 0, 1) for each in found]


def corrected_errors(step: Step, points: TrainingPoints, program: Program, values: Regressions) -> np.ndarray:
    """Return the `errors` of a step's regression once it is corrected for a moved market.

    A correction on day 0 takes out that regression's own error away from day 0's model, so the replicates
    must do the same. Other corrections leave the errors as they are.
    """
    base, later = step.values[step.date], values.get(step.later)
    if step.date.time > SAME_TIME or not base.errors.size:
        return base.errors
    by_replicate = base.errors.transpose(2, 0, 1)
    flat = base._replace(weights=by_replicate.reshape(-1, by_replicate.shape[2]))
    before, after = (flat.outputs(*each) for each in (step.sides[0], step.described(points)))
    labels = (before - after).reshape(LANES, len(base.weights), -1)
    if later:
        own, other = _inherited(later, [step.labels[0], step.simulate(points, program, values)])
        labels += other - own
    return base.errors + np.stack(step.coefficients(list(labels)), axis=-1)


class Replicates(Regression):
    """A regression that gives path p of a block the value of replicate p % LANES."""

    __slots__ = ()

    def outputs(self, spots: np.ndarray, features: np.ndarray, registers: np.ndarray) -> np.ndarray:
        by_lane = self._replace(weights=self.weights[..., None] + self.errors)
        return Regression.outputs(by_lane, spots, features, registers)
