"""Many dates of quotes or surfaces, from one file or a folder, on one grid of expiries and z."""

from __future__ import annotations

import contextlib
import datetime
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from simcal.errors import InputError, number
from simcal.files import PathLike, user_path
from simcal.formats.fixings import read_fixings
from simcal.formats.layout import Layout, TableOptions
from simcal.formats.quotes import axes, reader, selection
from simcal.formats.quotes import rows as quote_rows
from simcal.formats.quotes.titles import EXPIRIES, NAMES, VALUES, Columns
from simcal.market.chain import Chain
from simcal.market.curves import Curve, Market
from simcal.market.dates import DAYS_PER_YEAR, as_date
from simcal.market.grid import Grid
from simcal.market.history import History, without_duplicates
from simcal.market.resampling import Z, between_expiries, smiles_at

_EXPIRIES = np.array([1 / 12, 1 / 6, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5, 7, 10])
_MOST_LABELS = 40  # expiries or values of z; a history with more has no grid of its own
_MOST_UNREAD = 0.1  # the share of dates that may be unreadable before the layout itself is in doubt
_MOST_FILES = 50_000
_APART = 1e-12  # years between the expiries of two dates in one chain: under a second in a century of dates
_DATE_IN_NAME = re.compile(r"(?<!\d)((?:19|20)\d\d)[-_.]?(\d\d)[-_.]?(\d\d)(?!\d)")
# Telling American prices from European ones takes most of a date's time, so it is done on every 20th date.
# A mere guess of European does not hold, since stating it would turn off the check for cash dividends.
_STYLE, _STYLE_HOLDS = re.compile(r"Prices are read as (American|European(?!:))"), 20
# With any of these, a date's quotes need its own forwards from parity, or its own calendar.
_BY_DATE = {*VALUES, "root", "am_settlement", "us_listed", "unit", "time", "fx", "futures"}
_BY_DATE -= {"vol", "bid_vol", "ask_vol"}


class _Part(NamedTuple):
    """Some dates with their spots, and their quotes."""

    dates: np.ndarray
    spots: np.ndarray
    quotes: np.ndarray
    """(4, quote): the position of its date, its expiry, its log strike and its vol."""


def read_history(
    path: PathLike | pd.DataFrame,
    *,
    underlying: str | None = None,
    closes: PathLike | None = None,
    expiries: ArrayLike | None = None,
    rate: float | Curve | None = None,
    dividend: float | Curve | None = None,
    cash_dividends: Mapping[datetime.date | str, float] | None = None,
    exercise: str | None = None,
    delta: str | None = None,
    atm: str | None = None,
    butterfly: str | None = None,
    **options: Unpack[TableOptions],
) -> xr.Dataset:
    """Read one underlying's quotes on many dates as `spot` (date) and `implied_vol` (date, expiry, z).

    `path` is a table with a column of dates, or a folder of files that each state a date or have it in their
    name. Layouts and options are those of `read_quotes`. A file of closes alone gives only `spot`, and one
    under `closes` supplies the spots. Vols are interpolated to `expiries`, by default those that the dates
    share or else usual ones, and are NaN where no quotes surround them. `attrs["notes"]` says what was left
    out or assumed.

    `rate`, `dividend`, `exercise`, `delta`, `atm` and `butterfly` apply to every date. `cash_dividends` are
    the amounts by ex-date, from the first date to the last expiry.
    """
    Market(100, rate or 0.0, dividend or 0.0)  # checks the two
    stated = {"exercise": exercise, "delta": delta, "atm": atm, "butterfly": butterfly}
    known = _closes(closes, underlying, {"day_first": options.get("day_first")}) if closes else pd.Series()
    reading = _Reading(
        Layout.of(options, NAMES), underlying, stated, rate, dividend, _by_ex_date(cash_dividends), known
    )
    source = "the DataFrame" if isinstance(path, pd.DataFrame) else str(path)
    if isinstance(path, pd.DataFrame) or not user_path(path).is_dir():
        try:
            found, name = reader.columns_in(path, reading.layout, underlying, None, reading.notes)
        except InputError:
            with contextlib.suppress(InputError):
                spots = _closes(path, underlying, options)
                return xr.Dataset({"spot": ("date", spots.to_numpy())}, {"date": spots.index}, {"notes": []})
            raise
        reading.add(found, name, "" if isinstance(path, pd.DataFrame) else Path(path).name)
    else:
        for file in _files(user_path(path)):
            with reading.passing_over():
                reading.add(
                    *reader.columns_in(file, reading.layout, underlying, None, reading.notes), file.name
                )
    history = without_duplicates(reading.history(source, expiries))
    assert history.grid is not None
    return xr.Dataset(
        {"spot": ("date", history.spots), "implied_vol": (("date", "expiry", "z"), history.vols)},
        {
            "date": history.dates.astype("M8[ns]"),
            "expiry": history.grid.times,
            "z": list(history.grid.strikes),
        },
        {"notes": list(history.notes)},
    )


def _by_ex_date(given: Any) -> dict[datetime.date, float]:
    if not isinstance(given, Mapping | None):
        raise InputError(f"cash_dividends must map ex-dates to amounts, not {given!r:.80}")
    return {as_date(day): number("a cash dividend", amount, 0) for day, amount in (given or {}).items()}


def _closes(path: PathLike, underlying: str | None, options: Any) -> pd.Series:
    return read_fixings(path, underlying or "the underlying", **options).iloc[:, 0]


def _files(folder: Path) -> list[Path]:
    """Return the files in and under a folder, but for hidden ones and those that a spreadsheet has locked."""
    files = []
    for file in folder.rglob("*"):
        if file.is_file() and not any(part[0] in ".~" for part in file.relative_to(folder).parts):
            files.append(file)
        if len(files) > _MOST_FILES:
            raise InputError(f"{folder} has over {_MOST_FILES:,} files: give a folder with one file a date")
    if not files:
        raise InputError(f"the folder {folder} has no files")
    return sorted(files)


@dataclass(eq=False)
class _Reading:
    """The user's options, and what has been read so far."""

    layout: Layout
    underlying: str | None
    stated: dict[str, Any]
    rate: float | Curve | None
    dividend: float | Curve | None
    cash_dividends: dict[datetime.date, float]
    closes: pd.Series
    parts: list[_Part] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    errors: list[InputError] = field(default_factory=list)
    left_out: dict[str, int] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)
    styles: list[str] = field(default_factory=list)
    z: set[float] = field(default_factory=set)

    @contextlib.contextmanager
    def passing_over(self) -> Iterator[None]:
        """Keep the error of one date or file, so that it does not cost all the others."""
        try:
            yield
        except InputError as error:
            self.errors.append(error)

    def add(self, found: Columns, name: str | None, file_name: str) -> None:
        """Read one file's rows."""
        self.names |= {name.upper()} if name else set()
        if "z" in found:
            with contextlib.suppress(InputError):  # a label such as ATM
                self.z |= {each for each in np.unique(found["z"].numbers()).tolist() if np.isfinite(each)}
        if "date" not in found or not found["date"].cells.any():
            found, today = selection.one_date(found, None, self.notes)
            return self._add_date(today or _date_in(file_name, found), found, name)
        is_option = found["skip"].cells == ""
        is_plain = not (found.keys() & _BY_DATE or self.cash_dividends)
        if is_plain and is_option.any() and self._add_vols(found, is_option, name):
            return
        dates = found["date"].dates()
        for date, rows in pd.Series(dates).groupby(dates).indices.items():
            with self.passing_over():
                self._add_date(pd.Timestamp(date).date(), selection.rows_where(found, rows), name)

    def _add_date(self, today: datetime.date, found: Columns, name: str | None) -> None:
        own = quote_rows.spot_of(selection.last_snapshot(found)[0])
        close = self.closes.get(pd.Timestamp(today))
        given = None if own else close
        stated = self.stated | ({"exercise": self.styles[-1]} if len(self.styles) % _STYLE_HOLDS else {})

        def dividends_to(expiry: float) -> dict[datetime.date, float]:
            """Decades of later dividends may be worth more than this date's spot."""
            days = expiry * DAYS_PER_YEAR + 1
            return {day: x for day, x in self.cash_dividends.items() if 0 < (day - today).days <= days}

        try:
            quotes = reader.quotes_on(
                today, found, name, stated, [], given, self.rate, self.dividend, dividends_to
            )
        except InputError as error:
            raise InputError(f"on {today}, {error}") from None
        table = np.array([0 * quotes.vol, quotes.expiry, quotes.log_strike, quotes.vol])
        self.parts.append(_Part(np.array([today], "M8[D]"), np.array([close or own or np.nan]), table))
        self._count(quotes.left_out, quotes.notes)
        if styles := [read[1] for note in quotes.notes if (read := _STYLE.match(note))]:
            self.styles.append(styles[0])

    def _add_vols(self, found: Columns, is_option: np.ndarray, name: str | None) -> bool:
        """Convert plain vols on all dates at once, and tell whether they were plain.

        One chain holds them all, in units of each date's spot and with each date's expiries a moment apart.
        """
        found, notes = selection.rows_where(found, is_option), list[str]()
        dates, days = np.unique(found["date"].dates(), return_inverse=True)
        closes, spots = (
            self.closes.reindex(pd.DatetimeIndex(dates)).to_numpy(float),
            np.full(len(dates), np.nan),
        )
        if "spot" in found:
            given = pd.Series(found["spot"].numbers()).where(lambda each: each != 0).groupby(days)
            spots = given.median().to_numpy()
            if ((given.max() > 1.02 * given.min()) | (given.min() < 0)).any():
                return False
        spots = np.where(np.isnan(spots), closes, spots)
        kind = next(each for each in EXPIRIES if each in found)
        if found[kind].is_dated:
            years = (found[kind].dates() - dates[days]).astype(int) / DAYS_PER_YEAR
        else:
            years = axes.expiries(found[kind], kind, None, notes)
        distinct, places = np.unique(np.where(years > 0, years + _APART * days, 0), return_inverse=True)
        found["years"] = found[kind].holding(np.char.mod("%.16e", distinct)[places], "years")
        level = float(np.nanmedian(spots)) if np.isfinite(spots).any() else None
        with np.errstate(all="ignore"):
            rows = quote_rows.rows_of(
                found, None, level, reader.given_curves(self.rate, self.dividend), notes
            )
            if level is None or rows.kind.isin(["risk reversal", "butterfly"]).any():
                return False
            for date in dates[_given_twice(rows, days)][:1]:
                raise InputError(f"{found[kind].source} has {date} twice, with different vols: keep one")
            rows["strike"] /= np.where(rows.kind == "strike", spots[days], 1)
            rows = rows.assign(forward=rows.forward / spots[days], day=days)[np.isfinite(spots[days])].copy()
            chain = Chain(rows, 1.0, reader.conventions_of(found, rows, name, self.stated))
            try:
                chain.to_vols()
            except InputError:
                return False  # date by date, the message has the file's own numbers
        rows = chain.rows
        table = np.array(
            [rows.day, rows.expiry - _APART * rows.day, np.log(rows.strike / rows.forward), rows.mid]
        )
        self.parts.append(_Part(dates, closes if len(self.closes) else spots, table))
        self._count(chain.left_out | {"not an option": int((~is_option).sum())}, (*notes, *chain.notes))
        return True

    def _count(self, left_out: dict[str, int], notes: tuple[str, ...]) -> None:
        self.notes += notes
        for reason, count in left_out.items():
            self.left_out[reason] = self.left_out.get(reason, 0) + count

    def history(self, source: str, expiries: ArrayLike | None) -> History:
        """Put all the dates in order on one grid."""
        if len(self.errors) > _MOST_UNREAD * (len(self.errors) + sum(len(each.dates) for each in self.parts)):
            raise self.errors[0]
        if len(self.names) > 1:
            raise InputError(f"{source} has the underlyings {sorted(self.names)[:20]}: give `underlying`")
        dates, spots = (np.concatenate(each) for each in list(zip(*self.parts, strict=True))[:2])
        if np.isnan(spots).all():
            raise InputError(f"{source} has no spots: add a column named spot, or give a file of `closes`")
        firsts = np.cumsum([0, *(len(each.dates) for each in self.parts[:-1])])
        days, years, log_strikes, vols = np.hstack([each.quotes for each in self.parts])
        days += firsts.repeat([each.quotes.shape[1] for each in self.parts])
        smiles, places = np.unique(days + 1j * years.round(9), return_inverse=True)
        z = np.array(sorted({0.0, *self.z})) if 0 < len(self.z) <= _MOST_LABELS else Z
        grid = Grid(_shared(smiles.imag, len(dates)) if expiries is None else expiries, z=z)
        on_z = smiles_at(places, smiles.imag, log_strikes, vols, z)
        surfaces = between_expiries(smiles.real.astype(int), smiles.imag, on_z, len(dates), grid.times)
        quoted = np.isfinite(surfaces).any(axis=(0, 2))
        if not quoted.any():
            raise InputError(f"{source} has no smiles around the money at the `expiries` {grid.expiries}")
        if expiries is None:
            grid, surfaces = Grid(grid.times[quoted], z=z), surfaces[:, quoted]
        order = np.argsort(dates, kind="stable")
        return History(source, dates[order], spots[order], surfaces[order], grid, self._summary())

    def _summary(self) -> tuple[str, ...]:
        """Return the notes, with the first of those that differ only in their numbers."""
        notes = {re.sub(r"[-\d.,]+", "", note): note for note in reversed(self.notes)}
        counts = [f"Left out {count:,} quotes: {reason}." for reason, count in self.left_out.items() if count]
        unread = [
            f"Left out {len(self.errors)} unreadable dates or files. First: {each}"
            for each in self.errors[:1]
        ]
        return (*unread, *counts, *reversed(notes.values()))


def _given_twice(rows: pd.DataFrame, days: np.ndarray) -> np.ndarray:
    """Tell for each date whether most of its contracts come again with another vol.

    Where that is so on every date, a call's vol and a put's share a strike in a table without their type.
    """
    contract = ["expiry", "kind", "strike", "side"]
    clashes = rows.duplicated(contract) & ~rows.duplicated([*contract, "mid"]) & (rows.expiry > 0)
    twice = clashes.groupby(days).mean().to_numpy() > 1 / 3
    return twice & ~twice.all()


def _shared(expiries: np.ndarray, dates: int) -> np.ndarray:
    """Return the smiles' own expiries if most dates have each, and else the usual ones."""
    distinct, counts = np.unique(expiries, return_counts=True)
    return distinct if len(distinct) <= _MOST_LABELS and np.median(counts) > dates / 2 else _EXPIRIES


def _date_in(file_name: str, found: Columns) -> datetime.date:
    """Return the one date in a file's name."""
    with contextlib.suppress(ValueError):
        ((year, month, day),) = _DATE_IN_NAME.findall(file_name)
        return datetime.date(int(year), int(month), int(day))
    raise InputError(
        f"{found['skip'].source} has no date: add a column named date, or put YYYY-MM-DD in the file's name"
    )
