"""A history of closes and surfaces, checked for gaps, duplicates, splits and stale stretches."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from simcal.errors import InputError, floats, number
from simcal.market.dates import as_date
from simcal.market.grid import AXES, Grid

if TYPE_CHECKING:
    import datetime

    import xarray as xr

    Day = datetime.date | str
    Splits = Mapping[Day, float]

_LONGEST_BREAK = 5  # calendar days from one close to the next: a weekend with two holidays
_FEWEST_STRIKES = 3  # a smile has a level, a slope and a curvature
_MOST_MISSING = 0.1  # the share of dates that may lack an expiry before the expiry is left out instead
_STALE_CLOSES = 3  # unchanged closes in a row; one or two happen by chance
_HIGHEST_VOL = 5.0  # a median above this is in percent
# A move is taken for a split if it passes both limits. A five-for-four split is a log return of -0.22.
_SPLIT_RETURN, _SPLIT_DEVIATIONS = 0.2, 10.0


@dataclass(frozen=True, eq=False)
class History:
    """One underlying's usable dates in order, with `notes` on those that were left out.

    `vols` are (date, expiry, strike) on `grid`, with NaN for a missing quote. Both are None for closes alone.
    """

    name: str
    dates: np.ndarray
    spots: np.ndarray
    vols: np.ndarray | None
    grid: Grid | None
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, dataset: xr.Dataset, name: str = "the history", splits: Splits | None = None) -> History:
        """Check a Dataset such as `read_history` gives. `splits` maps ex-dates to new shares per old one."""
        history = without_duplicates(_unpacked(dataset, name))
        history = history.without(~(history.spots > 0), "without a close")
        history = _without_stale(_with_whole_smiles(history))
        if len(history.dates) < 2:
            raise InputError(" ".join([f"{name} has fewer than two usable dates.", *history.notes]))
        return _adjusted_for_splits(history, splits or {})

    def without(self, dropped: np.ndarray, reason: str) -> History:
        """Leave out the dates where `dropped` is set, and note why."""
        if not dropped.any():
            return self
        return dataclasses.replace(
            self.noting(f"Left out {listed(self.dates[dropped], 'date')} {reason}."),
            dates=self.dates[~dropped],
            spots=self.spots[~dropped],
            vols=None if self.vols is None else self.vols[~dropped],
        )

    def noting(self, note: str) -> History:
        """Add a sentence to the notes."""
        return dataclasses.replace(self, notes=(*self.notes, note))

    @property
    def one_day(self) -> np.ndarray:
        """Tell, for each date but the last, whether the next one follows without a gap."""
        return np.diff(self.dates).astype(int) <= _LONGEST_BREAK


def on_common_dates(histories: Sequence[History]) -> list[History]:
    """Keep the dates that all the histories have."""
    dates, counts = np.unique(np.concatenate([each.dates for each in histories]), return_counts=True)
    common = dates[counts == len(histories)]
    return [each.without(~np.isin(each.dates, common), "that another underlying lacks") for each in histories]


def listed(dates: np.ndarray, noun: str) -> str:
    """Count some dates and name the first, as in "2 gaps (2020-01-02, 2020-03-04)"."""
    shown = ", ".join(map(str, dates[:3])) + ", ..." * (len(dates) > 3)
    return f"{len(dates):,} {noun}{'s' * (len(dates) > 1)} ({shown})"


def _unpacked(dataset: xr.Dataset, name: str) -> History:
    if "spot" not in getattr(dataset, "data_vars", ()) or dataset["spot"].dims != ("date",):
        raise InputError(f"{name} must be a Dataset with spot (date), such as sc.read_history gives")
    labels = dataset["date"].values
    dates = np.array(
        labels if labels.dtype.kind == "M" else [*map(as_date, labels.tolist())], "datetime64[D]"
    )
    if np.isnat(dates).any():
        raise InputError(f"{name} has a row without a date")
    order, spots = np.argsort(dates, kind="stable"), floats("spot", dataset["spot"].values)
    for i in np.flatnonzero((spots < 0) | np.isinf(spots))[:1]:
        raise InputError(f"the close of {name} on {dates[i]} is {spots[i]:g}, but must be finite and above 0")
    if "implied_vol" not in dataset or dataset["implied_vol"].isnull().all():
        return History(name, dates[order], spots[order], None, None)
    given = dataset["implied_vol"]
    axis = next((each for each in AXES if each in given.dims), "z")
    if set(given.dims) != {"date", "expiry", axis} or not set(given.dims) <= set(given.coords):
        raise InputError(
            f"implied_vol of {name} needs the coordinates date, expiry, and z, moneyness or delta"
        )
    vols = floats("implied_vol", given.transpose("date", "expiry", axis).values)[order]
    if np.nanmedian(vols) > _HIGHEST_VOL:
        raise InputError(f"implied_vol of {name} must be in decimals (0.2 is 20%)")
    for i in np.flatnonzero(((vols <= 0) | (vols > 2 * _HIGHEST_VOL)).any(axis=(1, 2)))[:1]:
        raise InputError(
            f"{name} has a vol on {dates[order][i]} that is not above 0 and at most {2 * _HIGHEST_VOL:g}: "
            "write NaN for a missing one"
        )
    grid = Grid(given["expiry"].values, **{axis: given[axis].values})
    return History(name, dates[order], spots[order], vols, grid)


def _unchanged(values: np.ndarray) -> np.ndarray:
    """Tell whether each row equals the one before it. The first does not."""
    same = (values[1:] == values[:-1]) | (np.isnan(values[1:]) & np.isnan(values[:-1]))
    return np.append(False, same.all(axis=tuple(range(1, values.ndim))))[: len(values)]


def without_duplicates(history: History) -> History:
    """Keep a date once that is given twice alike, and refuse one that is not. The dates must be in order."""
    repeated = _unchanged(history.dates)
    same = _unchanged(history.spots) & (history.vols is None or _unchanged(history.vols))
    for date in history.dates[repeated & ~same][:1]:
        raise InputError(f"{history.name} has {date} twice, with different values: keep one of them")
    return history.without(repeated, "given twice with the same values")


def _with_whole_smiles(history: History) -> History:
    """Leave out the expiries that are often missing, and then the dates that lack one of the others."""
    if history.vols is None or history.grid is None or not len(history.dates):
        return history
    grid, missing = history.grid, np.isfinite(history.vols).sum(axis=2) < _FEWEST_STRIKES
    quoted = ~missing.all(axis=1)
    kept = missing[quoted].sum(axis=0) <= _MOST_MISSING * quoted.sum()
    if not (quoted.any() and kept.any()):
        raise InputError(
            f"{history.name} needs an expiry with at least {_FEWEST_STRIKES} strikes on nearly all its dates"
        )
    if not kept.all():
        years = ", ".join(f"{each:.3g}" for each in grid.times[~kept])
        history = dataclasses.replace(
            history.noting(
                f"Left out the expiries that over {_MOST_MISSING:.0%} of dates lack: {years} years."
            ),
            vols=history.vols[:, kept],
            grid=Grid(grid.times[kept], **{grid.axis: grid.strikes}),
        )
    return history.without(missing[:, kept].any(axis=1), f"with under {_FEWEST_STRIKES} vols at an expiry")


def _without_stale(history: History) -> History:
    same_close = _unchanged(history.spots)
    stretches = np.cumsum(~same_close)
    stale = same_close & (np.bincount(stretches)[stretches] > _STALE_CLOSES)
    if history.vols is not None:
        stale |= _unchanged(history.vols)
    return history.without(stale, "as stale, since the surface or a run of closes repeats the date before")


def _adjusted_for_splits(history: History, splits: Splits) -> History:
    if not isinstance(splits, Mapping):
        raise InputError("splits must map ex-dates to new shares per old one, as in {'2020-08-31': 4}")
    spots, explained = history.spots.copy(), np.zeros(len(history.dates) + 1, bool)
    for day, ratio in splits.items():
        first = history.dates.searchsorted(np.datetime64(as_date(day)))
        spots[:first] /= number(f"the split on {day}", ratio, 0, above=True)
        explained[first] = ratio == 1
        if ratio != 1:
            history = history.noting(f"Closes before {as_date(day)} are divided by {ratio:g}, for a split.")
    returns = np.diff(np.log(spots))
    usual = 1.48 * np.median(abs(returns))  # the standard deviation, were the returns normal
    jumps = abs(returns) > max(_SPLIT_RETURN, _SPLIT_DEVIATIONS * usual)
    for i in np.flatnonzero(jumps & history.one_day & ~explained[1:-1])[:1]:
        date, ratio = history.dates[i + 1], spots[i] / spots[i + 1]
        raise InputError(
            f"the close of {history.name} goes from {spots[i]:g} to {spots[i + 1]:g} on {date}, which looks "
            f"like a split. Give its ratio, as in splits={{'{date}': {ratio:.2g}}}, or a ratio of 1 if the "
            "move is real"
        )
    return dataclasses.replace(history, spots=spots)
