"""What is settled about a run before any regression: its source, book, dates and day-0 fits."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from simcal.calibration.protocol import Calibrator
from simcal.calibration.settings import BuiltInCalibrator
from simcal.errors import InputError
from simcal.market.grid import Grid
from simcal.pricing.book import Book
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.fits import Calibration, Key, Models
from simcal.state.market import MarketState, Timeline
from simcal.state.short_fits import LEAST_STEPS, short_grid
from simcal.state.source import Source

# By the most years that a trade lasts, the factor on the inner steps. Weekly steps lose so much of SPX's skew
# that a one-month Asian call comes out 17% cheap. tests/pricing/test_anchoring.py checks it.
_FINER_STEPS = {0.35: 5.0, 0.7: 2.5, math.inf: 1.0}


@dataclass(frozen=True, eq=False)
class Setup:
    """Valuers and measures are prepared from this."""

    source: Source
    book: Book
    timeline: Timeline
    calibration: Calibration
    date_roles: Callable[[np.ndarray], np.ndarray] = np.zeros_like
    """For some rows, the `DateRole` (trade, date) of each valuation date."""
    readers: tuple[np.ndarray, np.ndarray] | None = None
    """Which groups of netting sets read their trades' values (date, group), and each trade's group. Without
    it, all values are read on all dates."""

    def read_on(self, index: int) -> np.ndarray | None:
        """Return a mask of the trades whose values are read on a valuation date, or None for all."""
        if self.readers is None:
            return None
        reads, group_of = self.readers
        return reads[index, group_of]

    def models_today(self) -> Models:
        return self.calibration.on_day_0(self.source.today())

    def today(self, grid: Grid | None = None) -> MarketState:
        """Return day 0 with its models. Pricers read the fits on `grid`."""
        return self.models_today().market(grid)

    def inner_steps_per_year(self, row: int) -> int:
        """Return the portfolio's number, or more for a short trade."""
        end = self.book.trades[row].end
        needed = (math.ceil(LEAST_STEPS / grid.expiries[-1]) for grid in self._short_grids(row))
        factor = next(factor for years, factor in _FINER_STEPS.items() if end <= years)
        return max([math.ceil(factor * self.book.portfolio.pricing.inner_steps_per_year), *needed])

    def has_short_fit(self, row: int) -> bool:
        """Return whether a trade's model is fitted to its own short life."""
        return bool(self._short_grids(row))

    def _short_grids(self, row: int) -> list[Grid]:
        """Return the grids of those of a trade's models that are fitted to its own short life."""
        calibration, end = self.calibration, self.book.trades[row].end
        keys = (calibration.model_key(name, end) for name in self.book.assets(row))
        return [key[1] for key in keys if key in calibration.short_fits]

    def keeps_parameters(self, row: int) -> bool:
        """Return whether the nodes' fits for a trade differ in their state alone, as in the model's world."""
        calibrator = self.calibration.calibrator
        if calibrator is None or self.calibration.is_frozen:
            return False
        return any(self.source.follows(calibrator.model, name) for name in self.book.assets(row))


def _with_short_grids(calibration: Calibration, source: Source, book: Book) -> Calibration:
    """Let short trades have grids of their own, where they need them and the calibrator can."""
    calibrator = calibration.calibrator
    if not isinstance(calibrator, BuiltInCalibrator) or not (short := calibrator.for_short_trades()):
        return calibration
    rows = (row for row in book.valued if book.trades[row].needs.model and short_grid(book.trades[row].end))
    names = {name for row in rows for name in book.assets(row)}
    names = {name for name in names if source.needs_short_fits(name, calibration)}
    return replace(calibration, short_names=names, short_calibrator=short)


def calibrated(source: Source, book: Book, timeline: Timeline, calibrator: Calibrator | None) -> Calibration:
    """Fit day 0 on the run's grid, and on any other that the trades need."""
    grid, outputs = source.grid, timeline.dates[timeline.dates.searchsorted(timeline.outputs - SAME_TIME)]
    blank = Calibration(
        calibrator, grid, source.long_grid, outputs, {}, {}, {}, rate_variances=source.rate_variances
    )
    blank = replace(blank, own_grids=dict(source.own_grids))
    # An engine that does not recalibrate has no surface at a node either, so its vanillas read the model.
    from_model = book.portfolio.pricing.vanillas == "model" or blank.is_frozen
    blank = blank if from_model else _with_short_grids(blank, source, book)
    keys: dict[Key, None] = {(name, grid): None for name in source.markets}
    until = defaultdict[Key, float](float)
    has_model = calibrator is not None or not book.valued or source.world_today(blank) is not None
    for row in book.valued:
        trade, names = book.trades[row], book.underlyings[row]
        needs, own_grid = trade.needs, blank.grid_for(trade.end)
        if (needs.model or from_model) and not has_model:
            raise InputError(f"trade {trade.id!r} is valued under a model, so this run needs a calibrator")
        if source.driver_correlations is None and (len(trade.underlyings) > 1 or needs.quanto):
            raise InputError(
                f"trade {trade.id!r} depends on several underlyings, so the host needs a `correlation`"
            )
        is_fitted = calibrator is not None and needs.vols
        reach = own_grid.expiries[-1] if is_fitted and needs.model else source.vol_reach
        if names and needs.vols and trade.end > reach + SAME_TIME:
            raise InputError(
                f"trade {trade.id!r} runs for {trade.end:g} years, but the grid's longest expiry is "
                f"{reach:g}: use a grid that covers it ('long' reaches 10 years)"
            )
        if is_fitted and needs.model:
            wanted = [blank.model_key(name, trade.end) for name in book.assets(row)]
        else:
            wanted = [(name, own_grid) for name in names if is_fitted]
        for key in wanted:
            keys[key] = None
            if needs.model or needs.fit or from_model:
                until[key] = max(until[key], trade.end)
    if calibrator is None and not book.trades:
        return blank
    calibration = replace(
        blank,
        until=dict(until),
        fills_gaps=bool(book.trades),
        vanillas_read_model=from_model and calibrator is not None,
    ).fitted_today([key for key in keys if not blank.is_short(key[1])], source.surfaces_today)
    if short := [key for key in keys if blank.is_short(key[1])]:
        # The other fits come first, since they fill any gaps in a host's surfaces.
        models = calibration.on_day_0(source.today())
        calibration = calibration.fitted_today(short, lambda each: [models.surfaces_on(*x)[0] for x in each])
    for key in (key for key in until if not np.isfinite(calibration.params_today(key)).all()):
        raise InputError(f"the calibration of {key[0]} failed on day 0, so its trades have no model")
    return calibration
