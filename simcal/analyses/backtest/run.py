"""`backtest_history`: forecasts from each date of a history, set against what happened next."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from simcal.analyses.backtest import scores
from simcal.analyses.backtest.books import Books, books_of, standard_books
from simcal.analyses.backtest.forecasts import SMILES, Forecaster, Forecasts, risk_neutral_models
from simcal.analyses.backtest.surfaces import Surfaces
from simcal.calibration.protocol import Calibrator
from simcal.errors import InputError, number, one_of, whole_number
from simcal.market.curves import Market
from simcal.market.dates import DAYS_PER_YEAR, as_date
from simcal.market.grid import Grid
from simcal.market.history import History
from simcal.models.base import Model
from simcal.models.bergomi.model import RoughBergomi
from simcal.models.historical.model import fit_together
from simcal.trades.portfolio import Portfolio

if TYPE_CHECKING:
    from simcal.market.history import Day, Splits

SCENARIOS = ("historical", "risk-neutral")
_FIRST_FIT = 2 * DAYS_PER_YEAR  # days of history that the first of the yearly fits gets
_FEWEST_WINDOWS = 10
_SLACK = 2  # days by which the end of a window may miss its date, as on a weekend
_MOST_PATHS = 2**17


def backtest_history(
    history: xr.Dataset,
    *,
    portfolio: Portfolio | None = None,
    market: Market | None = None,
    scenarios: Sequence[str] = SCENARIOS,
    smiles: Sequence[str] = SMILES,
    model: type[Model] = RoughBergomi,
    calibrator: Calibrator | None = None,
    fit_until: Day | None = None,
    days: int = 14,
    quantile: float = 0.99,
    every: int = 5,
    paths: int = 2048,
    seed: int = 0,
    splits: Splits | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> xr.Dataset:
    """Test the `quantile` of books' gains over some calendar `days`, from `every` nth date of a history.

    The books are six standard ones, or the netting sets of a `portfolio` of Europeans and forwards that was
    struck on `market`. Each is tested long and short. docs/history.md describes the result.

    A "historical" scenario is fitted to the dates up to `fit_until`, and tested on the later ones. By default
    it is fitted again each year to all earlier dates. A "risk-neutral" one is `model`, fitted to each date.

    At the end of a window, "recalibrated" smiles are the scenario's own, or a `calibrator`'s fit to those.
    "frozen" ones are the first day's by moneyness and time to expiry, and "sticky-strike" keeps each vol.

    `scenarios` and `smiles` choose among these. Each forecast has so many `paths`, from `seed`. `splits` maps
    the dates of stock splits to their ratios. `progress(done, total)` is told how far the test is.
    """
    scenarios, smiles = _chosen("scenarios", scenarios, SCENARIOS), _chosen("smiles", smiles, SMILES)
    days, every = whole_number("days", days, 1, 3660), whole_number("every", every, 1, 10_000)
    quantile = number("quantile (0.99 is 99%)", quantile, 0.5, 0.9999)
    fewest = round(2 / (1 - quantile))
    paths = whole_number(f"paths (at a quantile of {quantile:g})", paths, fewest, _MOST_PATHS)
    checked = History.of(history, splits=splits)
    if checked.vols is None:
        raise InputError("a back-test needs a history with surfaces, and this one has closes alone")
    surfaces = Surfaces.of(checked)
    has_money = np.isfinite(surfaces.vols[..., max(surfaces.grid.arrays[2], 0)]).all(axis=1)
    checked, surfaces = checked.without(~has_money, "with a smile that misses the money"), surfaces[has_money]
    first_fit = checked.dates[0] + (_FIRST_FIT if "historical" in scenarios else -1)
    first_fit = first_fit if fit_until is None else np.datetime64(as_date(fit_until))
    checked, starts, ends = _windows(checked, first_fit, days, every)
    before, after, grid = surfaces[starts], surfaces[ends], _fitting_grid(surfaces.grid)
    books = _books(portfolio, market, before)
    seed = whole_number("seed", seed, 0, 2**63 - 1)
    forecaster = Forecaster(
        books, before, grid, days / DAYS_PER_YEAR, quantile, smiles, calibrator, paths, seed
    )

    done, forecasts = itertools.count(1), dict[str, Forecasts]()

    def each_date() -> None:
        if progress:
            progress(next(done), len(scenarios) * len(starts))

    for name in scenarios:
        if name == "historical":
            models = _historical_models(checked, surfaces, starts, first_fit, yearly=fit_until is None)
        else:
            models = risk_neutral_models(model, before.on(grid), grid, checked.dates[starts])
        forecasts[name] = forecaster.forecast(models, each_date)

    growth = checked.spots[ends] / checked.spots[starts]
    windows_in_one = days / np.median(np.diff(checked.dates[starts]).astype(int))
    result = _scored(_realised(forecaster, after, growth), list(forecasts.values()), quantile, windows_in_one)
    moves = {"history": (np.log(growth), np.log(after.on(grid) / before.on(grid)))}
    moves |= {name: (each.returns, each.moves) for name, each in forecasts.items()}
    labels = {"scenario": scenarios, "smile": smiles, "position": books.positions}
    notes = [*checked.notes, *_remarks(forecaster)]
    return (
        result.merge(_moves(moves, grid))
        .assign_coords(labels | {"date": checked.dates[starts].astype("datetime64[ns]")})
        .assign_attrs(days=days, quantile=quantile, paths=paths, model=model.name, notes=notes)
    )


def _chosen(name: str, given: Sequence[str], known: Sequence[str]) -> list[str]:
    listed = [given] if isinstance(given, str) else list(given)
    return [one_of(f"each of {name}", each, known) for each in dict.fromkeys(listed or [""])]


def _windows(
    history: History, after: np.datetime64, days: int, every: int
) -> tuple[History, np.ndarray, np.ndarray]:
    """Return the history with a note on windows that end in a gap, and the others' first and last rows."""
    dates = history.dates
    starts = np.flatnonzero((dates > after) & (dates + days <= dates[-1]))[::every]
    targets = dates[starts] + days
    later = dates.searchsorted(targets)
    ends = later - ((targets - dates[later - 1] < dates[later] - targets) & (later - 1 > starts))
    whole = abs(dates[ends] - targets).astype(int) <= _SLACK
    if whole.sum() < _FEWEST_WINDOWS:
        raise InputError(
            f"the history is too short to test: it has {whole.sum()} windows of {days} days after {after}, "
            f"and needs {_FEWEST_WINDOWS}. A historical scenario is fitted to the dates up to `fit_until`, "
            "or else to the first two years"
        )
    if not whole.all():
        history = history.noting(f"Windows that end in a gap are left out: {np.sum(~whole)} of {len(whole)}.")
    return history, starts[whole], ends[whole]


def _fitting_grid(own: Grid) -> Grid:
    """Return the default grid if the history reaches as far, or else its strikes on history's expiries."""
    usual = Grid.of("default")
    return usual if own.expiries[-1] >= 0.95 * usual.expiries[-1] else Grid(own.times, z=usual.strikes)


def _books(portfolio: Portfolio | None, market: Market | None, surfaces: Surfaces) -> Books:
    if portfolio is None:
        books = standard_books(surfaces)
    elif isinstance(portfolio, Portfolio) and isinstance(market, Market):
        books = books_of(portfolio, market, len(surfaces.vols))
    else:
        raise InputError("to test a book, give a Portfolio and the `market` whose spot its strikes refer to")
    if (longest := books.expiries.max()) > 1.05 * (reach := surfaces.grid.expiries[-1]):
        raise InputError(
            f"the history's expiries reach {reach:.3g} years, so it cannot value an option of {longest:.3g}: "
            "test a portfolio of shorter ones"
        )
    return books


def _historical_models(
    history: History, surfaces: Surfaces, starts: np.ndarray, first_fit: np.datetime64, yearly: bool
) -> list[Model]:
    """Return a model for each start, fitted to earlier dates alone."""
    year = (history.dates[starts] - first_fit - 1).astype(int) // DAYS_PER_YEAR * yearly
    models = list[Model]()
    for each in np.unique(year).tolist():
        known = history.without(history.dates > first_fit + each * DAYS_PER_YEAR, "that are tested")
        (world,) = fit_together([known], None, {}).values()
        models += world.started_from_each(surfaces[starts[year == each]].on)
    return models


def _realised(forecaster: Forecaster, after: Surfaces, growth: np.ndarray) -> np.ndarray:
    """Return the gains (position, date) that history brought."""
    books = forecaster.books
    today = forecaster.surfaces.at(books.expiries, books.log_strikes)
    later = after.at(forecaster.remaining, books.log_strikes - np.log(growth))
    return np.hstack(
        [
            books.gains(i, today[:, i], later[:, [i]], growth[[i]], forecaster.lapse)
            for i in range(len(growth))
        ]
    )


def _remarks(forecaster: Forecaster) -> list[str]:
    """Say which options are valued beyond what the history quotes."""
    books, grid, notes = forecaster.books, forecaster.surfaces.grid, []
    if count := np.sum(books.expiries <= forecaster.lapse):
        notes.append(f"Options that expire inside a window pay on the spot at its end: {count} of them.")
    if count := np.sum((books.expiries > forecaster.lapse) & (forecaster.remaining < grid.expiries[0])):
        notes.append(f"Options below the history's first expiry take that smile: {count} of them.")
    vols = forecaster.surfaces.vols
    quoted = np.where(np.isfinite(vols), grid.log_strikes(vols), np.nan)
    nearest = quoted[:, abs(np.log(books.expiries[:, None] / grid.times)).argmin(axis=1)]
    strikes = books.log_strikes.T
    if share := np.mean((strikes < np.nanmin(nearest, axis=2)) | (strikes > np.nanmax(nearest, axis=2))):
        notes.append(f"Smiles are continued past the history's strikes for {share:.1%} of the options.")
    return notes


def _scored(
    realised: np.ndarray, forecasts: list[Forecasts], quantile: float, windows_in_one: float
) -> xr.Dataset:
    quantiles = np.array([each.quantiles for each in forecasts])
    exposures = np.array([each.exposures for each in forecasts])
    exceeded, method = realised > quantiles, ("scenario", "smile")
    low, high = scores.rate_interval(exceeded[..., None, :], quantile, windows_in_one)
    total_low, total_high = scores.rate_interval(exceeded, quantile, windows_in_one)
    with np.errstate(invalid="ignore", divide="ignore"):  # a position may never have gained
        ratios = exposures.mean(axis=-1) / realised.clip(0).mean(axis=-1)
    by_position = {
        "exceedances": exceeded.sum(axis=-1),
        "rate": exceeded.mean(axis=-1),
        "rate_low": low,
        "rate_high": high,
        "light": scores.traffic_light(exceeded, quantile, windows_in_one),
        "quantile_loss": scores.quantile_loss(realised, quantiles, quantile),
        "width": quantiles.mean(axis=-1),
        "exposure_ratio": ratios,
    }
    totals = {
        "total_rate": exceeded.mean(axis=(-2, -1)),
        "total_rate_low": total_low,
        "total_rate_high": total_high,
    }
    by_date = {"forecast": quantiles, "expected_exposure": exposures}
    return xr.Dataset(
        {name: (method, each) for name, each in totals.items()}
        | {name: ((*method, "position"), each) for name, each in by_position.items()}
        | {name: ((*method, "position", "date"), each) for name, each in by_date.items()}
        | {"realised": (("position", "date"), realised)}
    )


def _moves(moves: dict[str, tuple[np.ndarray, np.ndarray]], grid: Grid) -> xr.Dataset:
    rows = [scores.move_statistics(*each, grid.arrays[2]) for each in moves.values()]
    variables = {
        name: (
            ("source", "component" if name == "component_share" else "expiry"),
            [row[name] for row in rows],
        )
        for name in rows[0]
    }
    return xr.Dataset(variables, {"source": list(moves), "expiry": grid.times, "component": [1, 2, 3]})
