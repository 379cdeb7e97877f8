"""Value at risk and expected shortfall, with the book revalued in full at every node."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from simcal.analyses.paired import path_mean
from simcal.calibration.protocol import Calibrator
from simcal.errors import InputError, number, whole_number
from simcal.market.dates import DAYS_PER_YEAR
from simcal.pricing.date import Date
from simcal.pricing.regression.batches import Wants
from simcal.pricing.setup import Setup
from simcal.risk.measure import ByPath, Measure
from simcal.scenarios.scenario import Scenario
from simcal.simulation import sizes
from simcal.simulation.executor import Executor, Progress
from simcal.simulation.replicates import bootstrapped, regression_error, replicated_arrays, replicated_paths
from simcal.simulation.simulated import ScenarioJob
from simcal.trades.portfolio import Portfolio

_MOST_GAINS = 2**28  # paths x netting sets, all of which are kept


def value_at_risk(
    scenario: Scenario,
    paths: int,
    *,
    portfolio: Portfolio,
    calibrator: Calibrator | None = None,
    days: float = 14,
    quantile: float = 0.99,
    progress: Progress | None = None,
) -> xr.Dataset:
    """Find the value at risk over so many calendar `days`.

    The loss is today's value, less the later value and the payments received.

    `var` is the loss's `quantile`, and `es` its mean from there up, by netting set. `total_var` and
    `total_es` are the book's, and each NAME_error is a standard error, with the regressions' noise. The
    scenario's own dates, and collateral, play no part. Spots grow at their market's `drift`, if it has one.

    `portfolio` is valued on the first `paths` of `scenario`, with `calibrator` as in `simulate`. Amounts are
    in the base currency. `progress(done, total)` is told how far the run is.
    """
    if not (isinstance(portfolio, Portfolio) and isinstance(scenario, Scenario)):
        raise InputError("value at risk needs a Scenario and a Portfolio")
    horizon = number("days", days, 0.5, 50 * DAYS_PER_YEAR) / DAYS_PER_YEAR
    quantile = number("quantile (0.99 is 99%)", quantile, 0.5, 1 - 1e-6)
    book = Portfolio(portfolio.trades, pricing=portfolio.pricing, integration="end-of-period")
    fewest = int(np.ceil(1 / (1 - quantile) - 1e-6))
    whole_number(
        f"paths (at a quantile of {quantile:g})", paths, fewest, _MOST_GAINS // len(book.netting_sets)
    )
    job = ScenarioJob(scenario.varied(times=[horizon]), paths, calibrator, book)
    blocks = sizes.blocks(paths, sizes.block_size(job, ()))
    job.prepare(bootstrapped(job.setup, Executor()))
    again = replicated_paths(job.setup, paths, 1 - quantile)
    with Executor().streamed(functools.partial(_losses, again), job, blocks, (paths, 1), progress) as results:
        losses, changes = (np.concatenate(each, axis=1) for each in zip(*results, strict=True))
    scrambles, variables = scenario.scrambles, dict[str, Any]()
    by_set = [_figures(*each, quantile, scrambles) for each in zip(losses, changes, strict=True)]
    for name, total in _figures(losses.sum(axis=0), changes.sum(axis=0), quantile, scrambles).items():
        variables |= {name: ("netting_set", [each[name] for each in by_set]), f"total_{name}": total}
    names = [each.id for each in book.netting_sets]
    return xr.Dataset(variables, {"netting_set": names}, {"paths": paths, "days": days, "quantile": quantile})


class _Loss(Measure):
    """The loss of each netting set since day 0, on a run's first date. Payments earn interest until then."""

    def __init__(self, day0: np.ndarray, members: list[np.ndarray]) -> None:
        self._day0, self._members = day0, members

    def wants(self, setup: Setup) -> Wants:
        return Wants()

    def at(self, date: Date) -> dict[str, np.ndarray]:
        losses = self._day0[:, None] - date.values
        for flow in date.flows:
            losses[flow.trade] -= flow.amount / date.discount
        return {"loss": np.array([losses[members].sum(axis=0) for members in self._members])}


def _losses(
    again: range, job: ScenarioJob, paths: range, each_date: Callable[[], None]
) -> tuple[np.ndarray, np.ndarray]:
    """Return (netting set, path), and what the regressions' replicates add on the paths that run `again`."""
    loss = ByPath(_Loss(job.plan.day0.value, job.setup.book.portfolio.members))
    losses = job.block(paths, (), each_date=each_date, measures=[loss])["loss"][:, 0].T
    others = replicated_arrays(job.plan, paths, again, loss)
    return losses, others["loss"][:, 0].T - losses[:, : len(others["loss"])] if others else losses[:, :0]


def _figures(losses: np.ndarray, changes: np.ndarray, quantile: float, scrambles: int) -> dict[str, float]:
    def error(samples: np.ndarray) -> float:
        return float(path_mean(samples.astype(float), scrambles)[1])

    def noise(least: float, most: float) -> float:
        """Return the regressions' error in the mean of the losses between two quantiles."""
        low, high = np.quantile(losses, [least, most])
        return float(regression_error(changes, ((losses >= low) & (losses <= high))[: len(changes)]))

    var, tail = float(np.quantile(losses, quantile)), 1 - quantile
    spread, excess = error(losses > var), np.maximum(losses - var, 0) / tail
    low, high = np.quantile(losses, [max(quantile - spread, 0), min(quantile + spread, 1)])
    return {
        "var": var,
        "var_error": math.hypot((high - low) / 2, noise(quantile - tail, quantile + 0.8 * tail)),
        "es": var + excess.mean(),
        "es_error": math.hypot(error(excess), noise(quantile, 1)),
    }
