"""The value cubes of the Open Source Risk Engine (ORE)."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TextIO

import numpy as np
import pandas as pd

from simcal.errors import InputError, floats
from simcal.files import PathLike, user_path, whole_file, whole_files
from simcal.formats.cells import key
from simcal.formats.ore import engine_cube
from simcal.formats.ore.portfolio import netting_sets_of_trades
from simcal.formats.sheets import read_bytes
from simcal.formats.table import MAX_BULK_BYTES, Column, Table, read_table, write_csv
from simcal.simulation.sizes import check_memory

_TITLES = ("#Id", "NettingSet", "DateIndex", "Date", "Sample", "Depth", "Value")
_NUMERAIRE = 2  # its type among the keys of ORE's scenario data


@dataclass(frozen=True, eq=False, repr=False)
class Cube:
    """`values` (trade, date, path), discounted to day 0, which is the first of `dates`.

    `trades` maps each id to its netting set, or to None if that is unknown. In a cube of netting sets, those
    are empty. `close_outs` are the values one margin period after each date, if ORE ran with a close-out lag.
    They are not discounted.
    """

    values: np.ndarray
    dates: np.ndarray
    trades: Mapping[str, str | None]
    close_outs: np.ndarray | None = None

    def __post_init__(self) -> None:
        values = floats("a cube's values", self.values)
        try:
            dates = np.array(self.dates, "datetime64[D]", ndmin=1)
        except (TypeError, ValueError) as error:
            raise InputError(f"a cube's dates must be dates: {error}") from None
        if len(dates) < 2 or not (np.diff(dates) > np.timedelta64(0, "D")).all():
            raise InputError("a cube needs day 0 and later dates, in order and at least a day apart")
        if values.ndim != 3 or values.shape[:2] != (len(self.trades), len(dates)) or not values.size:
            shape = f"({len(self.trades)} trades, {len(dates)} dates, path)"
            raise InputError(f"a cube's values must be shaped {shape}, not {values.shape}")
        if not np.isfinite(values).all() or not np.allclose(values[:, 0], values[:, 0, :1], 1e-6, 0):
            raise InputError("a cube's values must be finite, and the same on every path on day 0")
        if self.close_outs is not None:
            object.__setattr__(self, "close_outs", late := floats("a cube's close_outs", self.close_outs))
            if late.shape != values.shape or not np.isfinite(late).all():
                raise InputError(f"a cube's close_outs must be finite, and shaped {values.shape}")
        object.__setattr__(self, "values", values)
        object.__setattr__(self, "dates", dates)

    def __repr__(self) -> str:
        ids, dates, paths = self.values.shape
        return f"Cube({ids:,} ids x {dates:,} dates x {paths:,} paths, {self.dates[0]} to {self.dates[-1]})"

    @classmethod
    def of_run(cls, run: Any) -> Cube:
        """Make a cube from the Dataset of a run with a portfolio, whose market has a date."""
        if "value" not in run or "day0_date" not in run.attrs:
            raise InputError("a cube needs a run that has kept `value`, and a market with a `date`")
        check_memory(3 * run["value"].nbytes, "the cube", "use fewer paths, dates or trades")
        run = run[["value", "discount", "trade_value", "trade_netting_set"]].compute()
        later = (run["value"] * run["discount"]).transpose("trade", "time", "path").values
        today = np.broadcast_to(run["trade_value"].values[:, :1, None], later[:, :1].shape)
        start, skipped = np.datetime64(run.attrs["day0_date"]), int(run["time"][0] == 0)
        return cls(
            np.concatenate([today, later[:, skipped:]], axis=1),
            np.append(start, run["date"].values[skipped:]),
            dict(zip(run["trade"].values.tolist(), run["trade_netting_set"].values.tolist(), strict=True)),
        )

    def netted(self) -> Cube:
        """Return the sum over each netting set: ORE's netcube if there is no margin agreement."""
        positions, names = pd.factorize(np.array([name or id for id, name in self._sets().items()], object))

        def summed(by_trade: np.ndarray) -> np.ndarray:
            totals = np.zeros((len(names), *by_trade.shape[1:]))
            for position, values in zip(positions, by_trade, strict=True):
                totals[position] += values
            return totals

        close_outs = None if self.close_outs is None else summed(self.close_outs)
        return Cube(summed(self.values), self.dates, dict.fromkeys(names, ""), close_outs)

    def _sets(self) -> Mapping[str, str | None]:
        if None in self.trades.values():
            raise InputError(
                "ORE's own cube does not say which trades net: use the run's rawcube file, or "
                "give ORE's portfolio XML as `portfolio` (--portfolio on the command line)"
            )
        return self.trades

    def _records(self) -> Iterator[tuple[str, np.ndarray, np.ndarray, np.ndarray]]:
        """Yield each id in order, with its date indices, samples from 1, and values.

        Day 0 is one row, sample 0.
        """
        _, dates, paths = self.values.shape
        index = np.append(0, np.repeat(np.arange(1, dates), paths))
        sample = np.append(0, np.tile(np.arange(1, paths + 1), dates - 1))
        for id, i in sorted((id, i) for i, id in enumerate(self.trades)):
            yield id, index, sample, np.append(self.values[i, 0, 0], self.values[i, 1:])


def read_cube(path: PathLike, portfolio: PathLike | None = None) -> Cube:
    """Read a rawcube, a netcube, or the cube that ORE's simulation saves (cube.csv.gz).

    A netcube holds values after collateral. ORE's own cube has no netting sets: they come from its
    `portfolio` XML.
    """
    data = read_bytes(path, MAX_BULK_BYTES)
    if engine_cube.is_engine_cube(data):
        cube = Cube(*engine_cube.parse(data, str(path)))
    else:
        del data
        cube = _read_report(path)
    if portfolio is None:
        return cube
    sets = netting_sets_of_trades(portfolio)
    for id in cube.trades:
        if id not in sets:
            raise InputError(f"{portfolio} has no trade {id!r}, which {path} holds")
    return replace(cube, trades={id: sets[id] for id in cube.trades})


def _read_report(path: PathLike) -> Cube:
    table = read_table(
        path, lambda row: {"sample", "value"} <= {*map(key, row)}, ",".join(_TITLES), limit=MAX_BULK_BYTES
    )
    depths = _counts(depth) if (depth := table.find("depth")) else np.zeros(1)
    if depths.min() > 0 or depths.max() == 0:
        return _cube_of(table, path)
    cube = _cube_of(table[depths == 0], path)
    # Depth 1 holds close-out values if ORE ran with a lag. Stored cash flows take two further depths.
    if depths.max() not in (1, 3):
        return cube
    late = _cube_of(table[(depths == 1) | (_counts(table.need("Sample")) == 0)], path)
    if list(late.trades) != list(cube.trades) or not np.array_equal(late.dates, cube.dates):
        raise InputError(f"{path} has other ids or dates at depth 1 than at depth 0")
    return Cube(cube.values, cube.dates, cube.trades, late.values)


def read_numeraire(path: PathLike, cube: Cube) -> np.ndarray:
    """Return the numeraire (date, path) of a cube, from the same ORE run's aggregation scenario data."""
    try:
        lines = pd.read_csv(user_path(path), names=["date", "sample", "key", "value"], dtype=str, skiprows=2)
        keys = lines["date"][lines["date"].str.fullmatch(r"# \d+")].tolist()
        rows = lines[~lines["date"].str.startswith("#")].astype(float)
        rows = rows[rows["key"] == keys.index(f"# {_NUMERAIRE}")]
        found = rows.pivot(index="date", columns="sample", values="value")
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path} is not ORE's scenario data with a numeraire: {error}") from None
    numeraire = np.vstack([np.ones(found.shape[1]), found])
    if numeraire.shape != cube.values.shape[1:] or not (numeraire > 0).all():
        raise InputError(f"{path} does not hold a positive numeraire for each date and path of {cube}")
    return numeraire


def _cube_of(table: Table, path: PathLike) -> Cube:
    id, sample, value, day = (table.need(name) for name in ("Id", "Sample", "Value", "Date"))
    id.require(id.cells != "", "must name a trade or a netting set")
    trade, ids = pd.factorize(id.cells)
    date, dates = pd.factorize(day.dates(), sort=True)
    samples, numbers, homes = _counts(sample), value.numbers(), np.full(len(ids), "", object)
    value.require(np.isfinite(numbers), "is not a number")
    sample.require((samples == 0) == (date == 0), "must be 0 on day 0, and count from 1 on later dates")
    if index := table.find("DateIndex"):
        index.require(_counts(index) == date, "is not the position of its date among the file's")
    homes[trade] = (home := table.need("NettingSet")).cells
    home.require(homes[trade] == home.cells, "is not the netting set on the trade's other rows")
    shape = len(ids), len(dates), max(int(samples.max()), 1)
    if len(table) < (needed := shape[0] * (1 + (shape[1] - 1) * shape[2])):
        raise InputError(
            f"{path} is incomplete: {shape[0]:,} ids, {shape[1]:,} dates and {shape[2]:,} samples "
            f"need {needed:,} rows, and it has {len(table):,}"
        )
    cells = np.ravel_multi_index((trade, date, np.maximum(samples - 1, 0)), shape)
    id.require(~pd.Index(cells).duplicated(), "has a second value for this date and sample")
    values = np.empty(shape)
    values.flat[cells] = numbers
    values[:, 0] = values[:, 0, :1]
    return Cube(values, dates, dict(zip(ids, homes, strict=True)))


def _counts(column: Column) -> np.ndarray:
    numbers = column.map(column.spelling.number, float)
    column.require((numbers >= 0) & (numbers < 2**31) & (numbers % 1 == 0), "must be a whole number from 0")
    return numbers.astype(np.int64)


def write_cube(cube: Cube, path: PathLike) -> None:
    """Write a rawcube file or, given `cube.netted()`, a netcube file. Values keep all their digits."""
    sets = cube._sets()
    with whole_file(path) as draft:
        for i, (id, index, sample, values) in enumerate(cube._records()):
            names = [pd.Categorical([name]).repeat(len(index)) for name in (id, sets[id])]
            dates = pd.Categorical.from_codes(index, cube.dates.astype(str))
            frame = pd.DataFrame(dict(zip(_TITLES, (*names, index, dates, sample, 0, values), strict=True)))
            write_csv(frame, draft, mode="a" if i else "w", header=not i)


def write_engine_cube(cube: Cube, folder: PathLike) -> None:
    """Write cube.csv, scenariodata.csv and grid.xml, from which ORE's XVA analytic starts.

    The values are discounted already, so the numeraire is 1.
    """
    for id in filter(re.compile("[,;\t\r\n]").search, cube.trades):
        raise InputError(f"ORE cannot read the id {id!r}, which has a separator in it")
    _, dates, paths = cube.values.shape

    days = ",".join(f"{count}D" for count in (cube.dates[1:] - cube.dates[0]).astype(int))
    settings = {"Grid": days, "Calendar": "NullCalendar", "Sequence": "Sobol", "Seed": 1, "Samples": paths}
    grid = "".join(f"<{tag}>{value}</{tag}>" for tag, value in settings.items())

    with whole_files() as draft_of:

        def opened(name: str) -> TextIO:
            return open(draft_of(user_path(folder) / name), "w", encoding="utf-8", newline="\n")

        with opened("grid.xml") as file:
            file.write(f"<Simulation><Parameters>{grid}</Parameters></Simulation>\n")
        engine_cube.write(draft_of(user_path(folder) / "cube.csv"), cube)
        with opened("scenariodata.csv") as file:
            file.write(engine_cube.heading(f"{_NUMERAIRE},", dimDates=dates - 1, dimSamples=paths, keys=1))
            file.write(2 * "#date,sample,key,value\n")  # ORE skips two lines of titles
            file.writelines(f"{date},{each},0,1\n" for date in range(1, dates) for each in range(paths))
