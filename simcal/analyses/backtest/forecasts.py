"""What scenarios that start on each date of a history say of the books' gains."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from simcal.analyses.backtest.books import Books
from simcal.analyses.backtest.surfaces import Surfaces
from simcal.calibration.protocol import Calibrator, family_of
from simcal.calibration.repricing import model_vols
from simcal.calibration.solver import Solver
from simcal.errors import InputError
from simcal.market.grid import Grid
from simcal.models.base import Model
from simcal.models.family import Family
from simcal.models.parameters import declared
from simcal.scenarios.scenario import Scenario

SMILES = ("recalibrated", "frozen", "sticky-strike")
_Z = np.arange(-6, 5) / 2  # where nodes are priced
_SAMPLED_PATHS = 64  # of each date, whose moves are pooled to be set beside history's
_MOST_EXPIRIES = 8  # of a book, at which nodes are priced; more are interpolated
_SOONEST = 1 / 365  # years: an option with less time left reads the smile of this expiry


class Forecasts(NamedTuple):
    """Of one kind of scenario."""

    quantiles: np.ndarray
    """(smile, position, date)."""
    exposures: np.ndarray
    """(smile, position, date): the mean of the gain where it is positive."""
    returns: np.ndarray
    """(case,): log returns of some paths of each date."""
    moves: np.ndarray
    """(case, expiry, z): the changes of their log vols."""


def risk_neutral_models(model: type[Model], vols: np.ndarray, grid: Grid, dates: np.ndarray) -> list[Model]:
    """Fit a model to each date's surface, with its curve and its mean reversion where it has those."""
    about, optional = declared(model)
    solver = Solver(
        model,
        curve="piecewise" if Family.of(model).has_curve else None,
        bounds={"beta": (about["beta"].low, about["beta"].high)} if "beta" in optional else None,
        pricer="surrogate" if model.numerics.slow_reference else None,
    )
    params = solver.fit(vols, grid).params
    for date in dates[~np.isfinite(params).all(axis=1)][:1]:
        raise InputError(f"{model.__name__} cannot be fitted to the surface of {date}: leave that date out")
    return [family_of(solver, grid).build(row) for row in params]


@dataclass(frozen=True, eq=False)
class Forecaster:
    """The settings that all scenarios share. `grid` is where fits are made and moves are measured."""

    books: Books
    surfaces: Surfaces
    """Of the dates on which windows start."""
    grid: Grid
    lapse: float
    quantile: float
    smiles: Sequence[str]
    calibrator: Calibrator | None
    paths: int
    seed: int

    @property
    def remaining(self) -> np.ndarray:
        """Return the expiry at which each call reads a surface at the end of a window."""
        return np.maximum(self.books.expiries - self.lapse, _SOONEST)

    def _node_grid(self) -> Grid:
        own = np.unique(self.remaining)
        own = own if len(own) <= _MOST_EXPIRIES else np.geomspace(own[0], own[-1], _MOST_EXPIRIES)
        apart = abs(np.log(own[:, None] / self.grid.times)).min(axis=1) > 0.01
        return Grid(np.union1d(self.grid.times, own[apart]), z=_Z)

    def forecast(self, models: Sequence[Model], each_date: Callable[[], None]) -> Forecasts:
        """Simulate one window from each date, under that date's model."""
        books, node_grid, remaining = self.books, self._node_grid(), self.remaining
        today = self.surfaces.at(books.expiries, books.log_strikes)
        shown = np.ix_(np.isin(node_grid.times, self.grid.times), np.isin(_Z, self.grid.strikes))
        figures, returns, moves = np.empty((2, len(self.smiles), len(books.positions), len(models))), [], []
        for date, model in enumerate(models):
            # Each date has paths of its own, so that sampling errors cancel over the dates.
            scenario = Scenario(model, [self.lapse], seed=(self.seed << 20) % 2**62 + date, grid=node_grid)
            step, start = next(scenario.steps(self.paths)), model.surface(node_grid)[None]
            growth, strikes = step.spot / step.forward, books.log_strikes[:, date, None]
            nodes, moneyness = step.implied_vol, strikes - np.log(growth)
            for i, smile in enumerate(self.smiles):
                if smile == "recalibrated":
                    # As a scenario's anchor does, each option keeps the market's ratio to the model.
                    ratios = today[:, date, None] / self._read(start, node_grid, books.expiries, strikes)
                    later = ratios * self._read(nodes, node_grid, remaining, moneyness)
                elif smile == "frozen":
                    later = self.surfaces[np.full(self.paths, date)].at(remaining, moneyness)
                else:
                    later = today[:, date, None]
                gains = books.gains(date, today[:, date], later, growth, self.lapse)
                figures[:, i, :, date] = np.quantile(gains, self.quantile, axis=1), gains.clip(0).mean(axis=1)
            returns.append(np.log(growth[:_SAMPLED_PATHS]))
            moves.append(np.log(nodes[:_SAMPLED_PATHS] / start)[:, *shown].astype(np.float32))
            each_date()
        return Forecasts(figures[0], figures[1], np.concatenate(returns), np.concatenate(moves))

    def _read(
        self, vols: np.ndarray, grid: Grid, expiries: np.ndarray, log_strikes: np.ndarray
    ) -> np.ndarray:
        """Return the vols (option, node) of the nodes' surfaces, or of the models fitted to those."""
        surfaces = Surfaces(vols, grid)
        if self.calibrator is None:
            return surfaces.at(expiries, log_strikes)
        params = self.calibrator.fit(surfaces.on(self.grid), self.grid).params
        family, found = family_of(self.calibrator, self.grid), np.empty(log_strikes.shape)
        for expiry in np.unique(expiries):
            rows = expiries == expiry
            found[rows] = model_vols(family, params, expiry[None], log_strikes[rows].T[:, None])[:, 0].T
        if np.isnan(found).any():
            raise InputError("the calibrator failed at a node, so the back-test has no value there")
        return found
