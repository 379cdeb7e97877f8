"""Of all the rows of a quote table, those of one underlying at one time."""

import contextlib
import datetime
import re
from typing import Any

import numpy as np
import pandas as pd

from simcal.errors import InputError
from simcal.formats.cells import MISSING
from simcal.formats.column import Column
from simcal.formats.quotes.titles import EXPIRIES, STRIKES, VALUES, Columns

# The roots of US index options, which are European, with the endings of their weekly and other series.
INDEX_ROOT = re.compile(r"^(SPX|NDX|RUT|VIX|XSP|DJX|XEO|XND|MRUT|MXEA|MXEF)(?:W|P|PM|Q)?$")
_REPEATED = 1 / 3  # the share of repeats that two snapshots reach, if one is half the size of the other
_SNAPSHOT = 5  # the fewest rows of a snapshot
_CLOCK = re.compile(r"(\d\d?):(\d\d)(?::(\d\d(?:\.\d+)?))? ?([AP]M)?", re.IGNORECASE)


def rows_where(columns: Columns, keep: np.ndarray) -> Columns:
    return {name: column[keep] for name, column in columns.items()}


def with_skips(columns: Columns) -> Columns:
    """Add the column `skip`, which says why a row is no option on the underlying itself."""
    strike = next(columns[name] for name in (*STRIKES, "label") if name in columns)
    skips = columns.get("skip", strike.holding("")).cells
    is_blank = np.all([columns[name].cells == "" for name in columns.keys() & {*EXPIRIES, *VALUES}], axis=0)
    skips = np.where(
        is_blank | strike.map(lambda cell: cell.lower() in MISSING, bool), "not an option", skips
    )
    if "root" in columns:
        # After a split or a merger, a contract gets a digit on its root and delivers something else.
        roots = columns["root"].map(lambda root: INDEX_ROOT.sub(r"\1", root))
        plain = columns["root"].holding(roots).map(lambda root: root.rstrip("0123456789"))
        is_adjusted = (plain != roots) & pd.Series(plain).isin(set(roots)).to_numpy()
        skips = np.where(is_adjusted & (skips == ""), "adjusted or mini contract", skips)
        if "underlying" not in columns and len(set(plain[skips == ""])) > 1:
            columns["underlying"] = columns["root"].holding(plain)
    for name in columns.keys() & {"date", "underlying"}:  # these may stand only on the first row of a group
        cells = pd.Series(columns[name].cells, dtype=object)
        columns[name] = columns[name].holding(cells.mask(cells == "").ffill().bfill().fillna(""))
    return columns | {"skip": strike.holding(skips)}


def _pick(columns: Columns, name: str, values: np.ndarray, wanted: Any, shown: Any) -> Columns:
    """Keep the rows with the wanted value. If none is asked for, all rows must have the same."""
    distinct, first = np.unique(values, return_index=True)
    if (len(distinct) > 1) if wanted is None else (wanted not in distinct):
        options = ", ".join(str(each)[:30] for each in shown[first[:20]]) + ", ..." * (len(first) > 20)
        problem = f"more than one {name}" if wanted is None else f"no quotes for the {name} {wanted}"
        raise InputError(
            f"{columns[name].source} has {problem}: give `{name}` (--{name}) as one of {options}"
        )
    return rows_where(columns, values == (distinct[0] if wanted is None else wanted))


def one_underlying(columns: Columns, wanted: str | None) -> tuple[Columns, str | None]:
    if "underlying" not in columns or not (names := columns["underlying"].cells).any():
        return columns, wanted
    if len(names) > 1 and len(set(names)) == len(names) and wanted not in names and "unit" not in columns:
        return columns, wanted  # these name the contracts

    def plain(name: str) -> str:
        return re.sub("[/^]", "", name.upper())

    columns = _pick(columns, "underlying", columns["underlying"].map(plain), wanted and plain(wanted), names)
    if currency := columns.get("currency"):
        currency.require(
            currency.cells == currency.cells[0], f"is not {currency.cells[0]}: quanto is not modelled"
        )
    return columns, columns["underlying"].cells[0] or wanted


def one_date(
    columns: Columns, wanted: datetime.date | None, notes: list[str]
) -> tuple[Columns, datetime.date | None]:
    if "date" in columns and columns["date"].cells.any():
        if wanted:
            columns["date"].spelling.learn_order(columns["date"].cells, wanted)
        dates = columns["date"].dates()
        if len(set(dates)) > 1 and "expiry" not in columns and (start := _start(columns, "date")):
            notes.append("The column of dates is read as the expiries.")
            return columns, wanted or start
        columns = _pick(columns, "date", dates, wanted and np.datetime64(wanted), dates)
        return columns, wanted or dates[0].item()
    if wanted is None and "stated_date" in columns:
        wanted = columns["stated_date"][:1].dates()[0].item()
        title = columns["stated_date"].title
        where = (
            f"the column {title}"
            if "last_trade" in columns and "outside" not in title
            else "outside the table"
        )
        notes.append(f"The date, {wanted}, is taken from {where}.")
    if wanted is None and "last_trade" in columns and (traded := columns["last_trade"].cells != "").any():
        wanted = columns["last_trade"][traded].dates().max().item()
        notes.append(f"The date is that of the latest trade, {wanted}.")
    return columns, wanted or _start(columns, "expiry")


def _start(columns: Columns, name: str) -> datetime.date | None:
    """Work out day 0 as the dates under `name` less a column of years or days, if all rows agree on it."""
    for unit, lengths in (("years", (365, 365.25)), ("days", (1,))):
        if name in columns and unit in columns:
            with contextlib.suppress(InputError):  # the dates are not needed, so they need not be readable
                dates, times = columns[name].dates().astype(int), columns[unit].numbers()
                for start in (dates - length * times for length in lengths):
                    if (abs(start - start[0].round()) < 0.05).all() and 0 < start[0] < 8e4:
                        return np.datetime64(round(start[0]), "D").item()
    return None


def last_snapshot(columns: Columns) -> tuple[Columns, int]:
    """Return the rows since the last time whose quotes were replaced, and how many came before."""
    names = ["expiry"] if "expiry" in columns else [name for name in EXPIRIES if name in columns]
    names += [name for name in (*STRIKES[:5], "label") if name in columns][:1] or [*STRIKES[5:]]
    names += ["type", "root", "am_settlement"]
    is_option = columns["skip"].cells == ""
    contracts = pd.DataFrame({name: columns[name].cells for name in names if name in columns})
    if "unit" in columns or not (repeats := contracts[is_option].duplicated()).any():
        return columns, 0
    contract = contracts.groupby(list(contracts)).ngroup().where(is_option)
    for column in filter(None, map(columns.get, ("time", "date"))):
        times = pd.Series(_times_of_day(column))
        is_replaced = times < times.groupby(contract).transform("max")
        # A few repeats among rows that each have their own time are last trades, and no snapshots.
        if is_replaced.any() and (repeats.mean() > _REPEATED or times.nunique() * _SNAPSHOT <= len(times)):
            keep = (times > times[is_replaced].max()).to_numpy()
            return rows_where(columns, keep), int((~keep).sum())
    # Without a type, a call's vol and a put's may share a strike.
    telling = [*VALUES, "spot"] if "type" in columns else ["spot"]
    quotes = contracts.assign(**{name: columns[name].cells for name in telling if name in columns})
    if (repeats & ~quotes[is_option].duplicated()).mean() > _REPEATED:
        raise InputError(
            f"{columns['skip'].source} has most contracts more than once, as several snapshots or exchanges "
            'would give: pick one with `row`, as in {"TITLE": "VALUE"} (--row), or name the column of the '
            'time of day, as in `columns` {"time": "TITLE"} (--column)'
        )
    return columns, 0


def _times_of_day(column: Column) -> np.ndarray:
    """Return numbers in the order of the times, with NaN for a cell that holds none."""

    def seconds(cell: str) -> float:
        if clock := _CLOCK.search(cell):
            hour = int(clock[1]) % 12 + 12 * (clock[4].upper() == "PM") if clock[4] else int(clock[1])
            return 3600 * hour + 60 * int(clock[2]) + float(clock[3] or 0)
        with contextlib.suppress(InputError):
            return column.spelling.number(cell)
        return np.nan

    return column.map(seconds, float)
