"""From a checked history to factors of its surfaces, their speeds, and each day's shocks.

The factors span the principal components of the surfaces' moves over two weeks. Within that span they are
turned until they are uncorrelated both in level and in those moves. Each then reverts at a speed of its own,
and together they have history's covariance both over two weeks and in the long run.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np

from simcal.errors import InputError
from simcal.lazy import lazy
from simcal.market.dates import DAYS_PER_YEAR
from simcal.market.grid import Grid
from simcal.market.history import History, listed
from simcal.models.historical.smiles import coordinates, standardised

# The tuned constants are checked by examples/benchmarks/history.py.
FEWEST_DAYS = 240  # a year of trading days, less a few gaps
FULL_PULL = 2.0
"""Standard deviations of a factor, beyond which the pull to its mean grows no stronger.

History says little of what happens out there. A pull in proportion would take a market that has left a calm
history's range back so fast that its margins would vanish.
"""
_MOST_FACTORS = 6
_LEAST_SHARE = 1e-4  # of the two-week variance; a smaller component holds only rounding
_MOST_KNOTS = 12
_FARTHEST_Z = 4  # quotes beyond it have almost no weight in the coordinates
_MATCHED_DAYS = 14  # calendar days: the usual margin period, over which the factors' speeds are measured
_RUN_DAYS = 28  # calendar days that are replayed in a row, so that most margin periods lie inside one run
_SLOWEST = 0.1  # a year: a history whose vols only trend still reverts, with a half-life of 7 years
_LEAST_KEPT = 0.02  # the share of a factor that is left after two weeks, if it is pure noise
_SHORT_EXPIRY = 1 / 12  # years: returns are measured in units of the ATM vol nearest to this
_SCALES = np.array([1.0, 0.6, 0.4])[:, None]  # about how far each coordinate moves log vols near the money
_ROUNDED = ("centre", "loadings", "kept", "shocks", "leverage", "levers")
_LONG_RUN = 5  # years of history, below which the speeds of reversion are too uncertain to pass unremarked


@dataclass(frozen=True, eq=False)
class Moves:
    """What a history says of one underlying. Coordinates are those of `smiles.coordinates`."""

    knots: np.ndarray
    """(expiry,): in years."""
    centre: np.ndarray
    """(coordinate, expiry): the surface to which the factors revert."""
    loadings: np.ndarray
    """(factor, coordinate, expiry)."""
    kept: np.ndarray
    """(factor,): the share of each factor that is left after a day."""
    days: np.ndarray
    """(day,): the date on which each move ended, in days from 1970."""
    shocks: np.ndarray
    """(day, 1 + factor): the log return over the short ATM vol, and what was added to each factor."""
    days_per_year: float
    leverage: np.ndarray
    """(factor,): what a factor gains on top of its shock, per unit of the day's lever times the stress.

    A path's stress is how far the log of its short ATM vol lies above the centre, from 0 to `most_stress`.
    """
    levers: np.ndarray
    """(day,): the return shocks of the underlying whose surfaces these are, which may be a lender."""
    z: np.ndarray
    """(strike,): about where history's smiles were quoted. A fit to other strikes has other coordinates."""

    def __post_init__(self) -> None:
        # Kernels check no bounds, and these arrays may come from a file.
        expiries, factors, days = self.knots.size, self.kept.size, self.days.size
        shapes = [
            (self.knots, (expiries,)),
            (self.centre, (3, expiries)),
            (self.loadings, (factors, 3, expiries)),
            (self.kept, (factors,)),
            (self.days, (days,)),
            (self.shocks, (days, 1 + factors)),
            (self.leverage, (factors,)),
            (self.levers, (days,)),
            (self.z, (self.z.size,)),
        ]
        sound = all(array.shape == shape and np.isfinite(array).all() for array, shape in shapes)
        if not (sound and factors and days and 50 <= self.days_per_year <= 400):
            raise InputError("the arrays of a Historical do not fit together: make one with Historical.fit")
        Grid(self.knots, z=self.z)

    @property
    def short(self) -> int:
        """Return the position of the expiry whose ATM vol scales the returns."""
        return _short(self.knots)

    @property
    def most_stress(self) -> float:
        """Return how far above its centre the log of the short ATM vol still raises the leverage."""
        return FULL_PULL * float(np.linalg.norm(self.loadings[:, 0, self.short]))

    @property
    def run_length(self) -> int:
        """Return the number of history's days that a path replays in a row."""
        return round(_RUN_DAYS / DAYS_PER_YEAR * self.days_per_year)

    @lazy
    def run_variance(self) -> float:
        """Return the variance per day of a run's return shocks, which autocorrelation sets apart."""
        return float(self.runs(self.shocks[:, 0]).sum(axis=0).var() / self.run_length)

    def runs(self, by_day: np.ndarray) -> np.ndarray:
        """Return (day of the run, first day, ...). The first day of the history follows its last."""
        return np.array([np.roll(by_day, -day, axis=0) for day in range(self.run_length)])

    def factors_of(self, surfaces: np.ndarray) -> np.ndarray:
        """Return the factors (surface, factor) nearest to coordinates (surface, coordinate, expiry)."""
        basis = (self.loadings * _SCALES).reshape(len(self.kept), -1)
        targets = ((surfaces - self.centre) * _SCALES).reshape(len(surfaces), -1)
        # Rounded, since the last bits of a matrix product depend on the number of threads.
        return (targets @ np.linalg.pinv(basis)).round(7)


def _short(knots: np.ndarray) -> int:
    return int(abs(np.log(knots / _SHORT_EXPIRY)).argmin())


def surface_coordinates(history: History) -> tuple[Grid, np.ndarray]:
    """Return the modelled expiries with their usual z, and the coordinates (date, coordinate, expiry)."""
    assert history.grid is not None
    assert history.vols is not None
    expiries = history.grid.times
    wanted = np.geomspace(expiries[0], expiries[-1], _MOST_KNOTS)
    chosen = np.unique(abs(np.log(expiries / wanted[:, None])).argmin(axis=1))
    chosen = chosen if len(expiries) > _MOST_KNOTS else np.arange(len(expiries))
    grid = Grid(expiries[chosen], **{history.grid.axis: history.grid.strikes})
    vols = history.vols[:, chosen]
    z = np.where(np.isnan(vols), np.nan, standardised(vols, grid)[1])
    low, high = np.median(np.nanmin(z, axis=2)), np.median(np.nanmax(z, axis=2))
    # Every half deviation within what a usual smile covers, and at least from -1 to 1.
    halves = np.arange(round(2 * low.clip(-_FARTHEST_Z, -1)), round(2 * high.clip(1, _FARTHEST_Z)) + 1)
    return Grid(grid.times, z=halves / 2), coordinates(vols, grid)


def checked_days(history: History, period: tuple[np.datetime64, np.datetime64] | None) -> np.ndarray:
    """Tell which moves from one date to the next are replayed, or refuse a history with too few."""
    spacing = np.median(np.diff(history.dates).astype(int)) if len(history.dates) > 1 else 1
    if spacing > 1:
        problem = f"{history.name} must be daily, but its usable dates are about {spacing:g} days apart."
        raise InputError(" ".join([problem, *history.notes]))
    chosen, within = history.one_day, ""
    if period is not None:
        chosen &= (history.dates[1:] >= period[0]) & (history.dates[1:] <= period[1])
        within = f" from {period[0]} to {period[1]}"
    if chosen.sum() < FEWEST_DAYS:
        problem = (
            f"{history.name} is too short to fit: it has {chosen.sum()} usable daily moves{within}, "
            f"and needs {FEWEST_DAYS}, which is about a year."
        )
        raise InputError(" ".join([problem, *history.notes]))
    return chosen


def remarks(history: History, knots: np.ndarray) -> list[str]:
    """Say where the fit skips a gap or goes beyond what the history shows."""
    notes = [f"Expiries outside {knots[0]:.3g} to {knots[-1]:.3g} years move as the nearest of those does."]
    if not history.one_day.all():
        notes.append(f"The moves across {listed(history.dates[:-1][~history.one_day], 'gap')} are not used.")
    if np.ptp(history.dates).astype(int) / DAYS_PER_YEAR < _LONG_RUN:
        notes.append(
            f"With under {_LONG_RUN:g} years of history, vols are likely to revert too fast over years."
        )
    return notes


def estimate(
    history: History, lender: History, grid: Grid, surfaces: np.ndarray, chosen: np.ndarray
) -> Moves:
    """Estimate the factors on all of `surfaces`, and the shocks and the centre on the `chosen` moves.

    The surfaces are the `lender`'s, which is the history itself unless that has closes alone.
    """
    one_day, short = history.one_day, _short(grid.times)
    days_per_year = float(DAYS_PER_YEAR / np.diff(history.dates).astype(int)[one_day].mean())
    loadings, factors, kept = _factors(history, surfaces, days_per_year)
    returns, levers = np.diff(np.log([history.spots, lender.spots])) / np.exp(surfaces[:-1, 0, short])
    shocks = np.column_stack([returns, factors[1:] - _reverted(factors[:-1], kept)])[chosen]
    moves = Moves(
        knots=grid.times,
        centre=surfaces[1:][chosen].mean(axis=0),
        loadings=loadings,
        kept=kept,
        days=history.dates[1:][chosen].astype(np.int64),
        shocks=shocks - shocks.mean(axis=0),
        days_per_year=days_per_year,
        leverage=0 * kept,
        levers=levers[chosen] - levers[chosen].mean(),
        z=np.array(grid.strikes),
    )
    moves = _without_drift(_with_leverage(moves, surfaces[:-1, 0, short][chosen]))
    # Rounded, since the last bits of a matrix product depend on the number of threads.
    rounded = {name: getattr(moves, name).round(8) for name in _ROUNDED}
    return dataclasses.replace(moves, **rounded)


def _reverted(factors: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Return what a day leaves of some factors, before its shocks."""
    return factors - (1 - kept) * factors.clip(-FULL_PULL, FULL_PULL)


def _factors(
    history: History, surfaces: np.ndarray, days_per_year: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the loadings, each date's factors with unit variance, and the share that a day keeps of each."""
    lag, gaps = (
        round(_MATCHED_DAYS / DAYS_PER_YEAR * days_per_year),
        np.append(0, np.cumsum(~history.one_day)),
    )
    levels = ((surfaces - surfaces.mean(axis=0)) * _SCALES).reshape(len(surfaces), -1)
    changes = (levels[lag:] - levels[:-lag])[gaps[lag:] == gaps[:-lag]]
    if len(changes) < FEWEST_DAYS / 2:
        raise InputError(
            f"{history.name} has so many gaps that only {len(changes)} whole fortnights are left"
        )
    sizes, components = np.linalg.eigh(changes.T @ changes)
    components = components[:, sizes > _LEAST_SHARE * sizes.sum()][:, -_MOST_FACTORS:]
    root = np.linalg.cholesky(np.atleast_2d(np.cov((levels @ components).T)))
    whitening = components @ np.linalg.inv(root).T
    squares, turn = np.linalg.eigh((changes @ whitening).T @ (changes @ whitening) / len(changes))
    loadings = (components @ root @ turn).T.reshape(len(turn), *surfaces.shape[1:]) / _SCALES
    signs = np.where(loadings[:, 0].sum(axis=1) < 0, -1, 1)
    # A factor of unit variance that keeps the share a changes with the variance 2 (1 - a).
    kept = np.maximum(1 - squares / 2, _LEAST_KEPT) ** (1 / lag)
    factors = levels @ whitening @ turn * signs
    return loadings * signs[:, None, None], factors, np.minimum(kept, np.exp(-_SLOWEST / days_per_year))


def _with_leverage(moves: Moves, log_vols: np.ndarray) -> Moves:
    """Measure how much harder returns moved the factors on days that began with higher short `log_vols`.

    Paths apply this only above the centre. Weakening calm paths too would match history's moves as well, but
    their margins were then exceeded 1.5% of the time, against 1.1%.
    """
    above = (log_vols - moves.centre[0, moves.short]).clip(-moves.most_stress, moves.most_stress)
    terms = np.column_stack([moves.levers, moves.levers * above])
    leverage = np.linalg.lstsq(terms, moves.shocks[:, 1:])[0][1]
    return dataclasses.replace(moves, leverage=leverage)


def _without_drift(moves: Moves) -> Moves:
    """Shift the return shocks so that a run leaves the spot's mean where it was.

    A mean shock of 0 is not enough: rebounds follow falls, and so come when the vol is high.
    """
    factors, vols = np.zeros_like(moves.shocks[:, 1:]), []
    runs = moves.runs(moves.shocks)
    for shocks, levers in zip(runs, moves.runs(moves.levers), strict=True):
        above = factors @ moves.loadings[:, 0, moves.short]
        vols.append(np.exp(moves.centre[0, moves.short] + above))
        extra = np.outer(levers * above.clip(0, moves.most_stress), moves.leverage)
        factors = _reverted(factors, moves.kept) + shocks[:, 1:] + extra
    growth = np.exp(np.sum(vols * runs[..., 0] - 0.5 * moves.run_variance * np.square(vols), axis=0))
    shocks = moves.shocks.copy()
    shocks[:, 0] -= (growth.mean() - 1) / np.mean(growth * np.sum(vols, axis=0))
    return dataclasses.replace(moves, shocks=shocks)
