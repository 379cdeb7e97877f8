"""Training sets: a file of parameters, and a file with the surface of each row."""

import re
from typing import NamedTuple

import numpy as np

from simcal.errors import InputError
from simcal.files import PathLike
from simcal.formats.table import MAX_BULK_BYTES, Table, read_table
from simcal.market.grid import Grid

_NUMBER = r"(-?\d+(?:[.,]\d+)?(?:e-?\d+)?)"
_POINT = re.compile(
    rf"(?:maturity|expiry)[ _]?{_NUMBER}[ _]*(strike|moneyness|z)[ _]?{_NUMBER}$", re.IGNORECASE
)


class TrainingSet(NamedTuple):
    names: tuple[str, ...]
    """The titles of the parameters, without TeX marks, in the file's order."""
    params: np.ndarray
    """(surface, parameter)"""
    vols: np.ndarray
    """(surface, expiry, strike), with NaN for an empty cell."""
    grid: Grid


def read_training_set(parameters_path: PathLike, vols_path: PathLike) -> TrainingSet:
    """Read two CSV files (or .csv.gz, or .xlsx) whose rows match.

    Vols have titles such as `volatility_maturity0.1_strike0.9`, where the strike is a moneyness, or
    `expiry0.1_z-1.5`. They may come in any order.
    """
    parameters = read_table(parameters_path, _names_only, "the parameters' names", limit=MAX_BULK_BYTES)
    surfaces = read_table(
        vols_path,
        lambda row: any(_POINT.search(title) for title in row),
        "titles such as volatility_maturity0.1_strike0.9",
        limit=MAX_BULK_BYTES,
    )
    if len(parameters) != len(surfaces):
        raise InputError(
            f"{parameters_path} has {len(parameters):,} rows, but {vols_path} has {len(surfaces):,}"
        )
    named = [column for column in parameters.columns if column.title]
    params = np.column_stack([column.numbers() for column in named])
    for column, values in zip(named, params.T, strict=True):
        column.require(np.isfinite(values), "is not a number")
    return TrainingSet(tuple(re.sub(r"[$\\{}]", "", c.title) for c in named), params, *_on_grid(surfaces))


def _names_only(row: list[str]) -> bool:
    titles = [title for title in row if title]
    return len(titles) > 1 and all(re.fullmatch(r"[$\\]*[^\W\d][\w$\\{} ()%-]*", title) for title in titles)


def _on_grid(table: Table) -> tuple[np.ndarray, Grid]:
    found = [(match, column) for column in table.columns if (match := _POINT.search(column.title))]
    points = {(float(m[1].replace(",", ".")), float(m[3].replace(",", "."))): column for m, column in found}
    expiries, strikes = (sorted(set(values)) for values in zip(*points, strict=True))
    axes = {"z" if match[2].lower() == "z" else "moneyness" for match, _ in found}
    if len(axes) > 1 or not len(found) == len(points) == len(expiries) * len(strikes):
        raise InputError(
            f"{table.source} needs one column for each of {len(expiries)} expiries x {len(strikes)} strikes "
            f"of one kind, but has {len(found)}"
        )
    grid = Grid(expiries, **{axes.pop(): strikes})
    vols = np.column_stack([points[point].numbers() for point in sorted(points)])
    return vols.reshape(-1, *grid.shape), grid
