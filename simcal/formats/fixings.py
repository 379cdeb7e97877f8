"""A file of past closes."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from simcal.errors import InputError
from simcal.formats.sheets import PathLike
from simcal.formats.table import key, read_table

_DATES = "date fixing_date day"
_NAMES = "underlying name ticker symbol"
_CLOSES = "fixing close spot price value"


def read_fixings(path: PathLike, *, sheet: str | None = None) -> pd.DataFrame:
    """Closes with a row per date and a column per underlying, from CSV, Excel or Parquet.

    The file has a `date` column, and either a column for each underlying, or `underlying` and `fixing`.
    """
    titles = set(map(key, _DATES.split()))
    table = read_table(
        path, lambda row: bool(titles & set(map(key, row))), "a column named 'date'", sheet=sheet
    )
    dates = table.need(_DATES)
    if (names := table.find(_NAMES)) is not None:
        columns: list[tuple[Any, Any]] = [(names.cells, table.need(_CLOSES))]
    else:
        columns = [
            (each.title, each)
            for each in table.columns
            if each is not dates and each.title and each.is_numeric
        ]
    parts = []
    for name, column in columns:
        closes = column.numbers()
        column.require(~(closes <= 0) & ~np.isinf(closes), "must be a number above 0")
        parts.append(pd.DataFrame({"date": dates.dates(), "underlying": name, "close": closes}))
    if not parts:
        raise InputError(f"{path} needs a column of closes beside its dates")
    rows = pd.concat(parts).dropna().drop_duplicates()
    for date, name, _ in rows[rows.duplicated(["date", "underlying"])].to_numpy()[:1]:
        raise InputError(f"{path} has two different fixings of {name} on {date:%Y-%m-%d}")
    return rows.pivot(index="date", columns="underlying", values="close")
