"""Reads correlations from a table: a matrix with the underlyings' names, or their loadings on factors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

import numpy as np
import pandas as pd

from simcal.errors import InputError
from simcal.files import PathLike
from simcal.formats.cells import listed
from simcal.formats.column import Column
from simcal.formats.layout import Layout, TableOptions
from simcal.formats.table import Table, read_table
from simcal.scenarios.correlation_forms import FactorCorrelation


def read_correlation(path: PathLike, names: Sequence[str], **options: Unpack[TableOptions]) -> pd.DataFrame:
    """Read the correlations of some underlyings, from a table with their `names` on top and on the left.

    It may hold other underlyings too, in any order, and one triangle may be empty. `options` are those of
    every table, and `unit` is that of the correlations.
    """
    known, layout = set(map(str.casefold, names)), Layout.of(options, ["correlation"], "correlation")
    table = read_table(
        path,
        lambda row: len(known.intersection(each.strip().casefold() for each in row)),
        f"the underlyings' names as titles, such as {listed(names, 3)}",
        layout=layout,
    )
    titles = [each.title for each in table.columns]
    columns, rows = _places(titles, names, f"{path} has", "column"), _rows(table, names)[1]
    numbers = [_numbers(layout.decoded("correlation", table.columns[i])[rows]) for i in columns]
    return pd.DataFrame(np.column_stack(numbers), index=list(names), columns=list(names))


def read_loadings(path: PathLike, names: Sequence[str], **options: Unpack[TableOptions]) -> FactorCorrelation:
    """Read a factor model: the underlyings' `names` on the left, and a titled column for each factor.

    An empty cell is a loading of 0. `options` are those of every table, and `unit` is that of the loadings.
    """
    known, layout = set(map(str.casefold, names)), Layout.of(options, ["loading"], "loading")

    def is_header(row: list[str]) -> int:
        titles = [each.strip() for each in row[1:] if each.strip()]
        return bool(titles) and known.isdisjoint(each.strip().casefold() for each in row)

    table = read_table(path, is_header, "a title for each factor, above the loadings", layout=layout)
    labels, rows = _rows(table, names)
    factors = [each for each in table.columns if each.is_numeric and each is not labels]
    if not factors:
        raise InputError(f"{path} needs a column of loadings; it has {table.header}")
    columns = [layout.decoded("loading", each)[rows] for each in factors]
    loadings = np.column_stack(list(map(_numbers, columns)))
    for column, numbers in zip(columns, loadings.T, strict=True):
        column.require(np.isfinite(numbers) | (column.cells == ""), "is no loading: give 0 if there is none")
    return FactorCorrelation(dict(zip(names, np.nan_to_num(loadings).tolist(), strict=True)))


def _rows(table: Table, names: Sequence[str]) -> tuple[Column, list[int]]:
    """Return the column that holds the most of the names, and the row of each."""
    known = set(map(str.casefold, names))
    labels = max(table.columns, key=lambda each: len(known.intersection(map(str.casefold, each.cells))))
    return labels, _places(labels.cells.tolist(), names, f"{table.source} has", "row")


def _places(labels: Sequence[str], names: Sequence[str], where: str, what: str) -> list[int]:
    """Return where each name is among the labels: as it is written, or else in any letter case."""
    exact, folded = dict[str, list[int]](), dict[str, list[int]]()
    for i, label in enumerate(labels):
        exact.setdefault(label, []).append(i)
        folded.setdefault(label.casefold(), []).append(i)
    own = set(names)
    found = {
        name: exact.get(name) or [i for i in folded.get(name.casefold(), []) if labels[i] not in own]
        for name in names
    }
    if missing := [name for name, places in found.items() if not places]:
        raise InputError(f"{where} no {what} for {listed(missing, 8)}, only for {listed(labels, 8)}")
    for name in (name for name, places in found.items() if len(places) > 1):
        raise InputError(f"{where} more than one {what} for {name}: keep one")
    return [places[0] for places in found.values()]


def _numbers(column: Column) -> np.ndarray:
    numbers = column.numbers()
    column.require(~(abs(numbers) > 1 + 1e-12), 'is not from -1 to 1: for percentages, give `unit` as "%"')
    return numbers
