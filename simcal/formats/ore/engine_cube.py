"""The cube that ORE's simulation saves and its XVA analytic loads: a heading, and a row for each value."""

from __future__ import annotations

import io
import itertools
import json
import re
from collections.abc import Mapping
from typing import Protocol

import numpy as np
import pandas as pd

from simcal.errors import InputError
from simcal.files import PathLike, whole_file
from simcal.simulation.sizes import check_memory

_TITLES = "#id,date,sample,depth,value"
# ORE passes over the line of titles, so simcal's own cubes keep their netting sets at the end of it.
_SETS = " # netting sets: "

CubeFields = tuple[np.ndarray, np.ndarray, dict[str, str | None], np.ndarray | None]


class Cube(Protocol):
    """What is read of an `ore_cube.Cube`, whose file imports this one."""

    @property
    def values(self) -> np.ndarray: ...
    @property
    def dates(self) -> np.ndarray: ...
    @property
    def trades(self) -> Mapping[str, str | None]: ...
    @property
    def close_outs(self) -> np.ndarray | None: ...


def is_engine_cube(data: bytes) -> bool:
    return data.startswith(b"# asof")


def heading(*lines: object, **tags: object) -> str:
    """Return lines of a heading. ORE reads each tag's value from a fixed column."""
    return "".join(f"# {line}\n" for line in (*(f"{t:<11}: {v}" for t, v in tags.items()), *lines))


def write(path: PathLike, cube: Cube, grid: str | None = None) -> None:
    """Write a cube. With `grid`, the XML of ORE's dates and lag, it has its close-out values too."""
    ids, (_, dates, paths) = sorted(cube.trades), cube.values.shape
    depths = [cube.values, cube.close_outs] if grid and cube.close_outs is not None else [cube.values]
    sizes = {"numIds": len(ids), "numDates": dates - 1, "samples": paths, "depth": len(depths)}
    places = {id: place for place, id in enumerate(cube.trades)}
    with whole_file(path) as draft, open(draft, "w", encoding="utf-8", newline="\n") as file:
        file.write(heading(*cube.dates[1:], asof=cube.dates[0], **sizes, usesDblPrc="true", dates=""))
        file.write(
            heading(*ids, ids="")
            + (heading(scenGenDta=grid, storeFlows="false", storeCrSt=0) if grid else "")
        )
        file.write(f"{_TITLES}{_SETS}{json.dumps([cube.trades[id] for id in ids])}\n")
        for i, id in enumerate(ids):
            file.write(f"{i},0,0,0,{cube.values[places[id], 0, 0].item()!r}\n")
            for (depth, values), date in itertools.product(enumerate(depths), range(1, dates)):
                row = enumerate(values[places[id], date].tolist())
                file.writelines(f"{i},{date},{sample},{depth},{value!r}\n" for sample, value in row)


def grid_of(path: PathLike) -> str:
    """Return the XML of the dates and the close-out lag, from a cube that ORE saved as text."""
    with open(path, encoding="utf-8") as file:
        return next(line.partition(":")[2].strip() for line in file if line.startswith("# scenGenDta"))


def parse(data: bytes, source: str) -> CubeFields:
    """Return the fields of a `Cube`. ORE leaves out the values that are 0."""
    try:
        return _parse(data)
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        cause = f"its heading lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{source} is not a whole cube of ORE's: {cause}. Save it again") from None


def _parse(data: bytes) -> CubeFields:
    if not (last := re.search(rb"^" + _TITLES.encode() + rb"(.*)\n", data, re.MULTILINE)):
        raise ValueError(f"it has no line {_TITLES}")
    if not data.endswith(b"\n") or last.end() == len(data):
        raise ValueError("its last line is cut off")
    lines = [line[2:].rstrip("\r") for line in data[: last.start()].decode().split("\n")]
    tags = {name.strip(): text.strip() for name, _, text in (line.partition(":") for line in reversed(lines))}
    count, later, paths, depth = (int(tags[name]) for name in ("numIds", "numDates", "samples", "depth"))
    start = next((i for i, line in enumerate(lines, 1) if line.startswith("dates")), 0)
    dates, ids = [tags["asof"], *lines[start : start + later]], lines[start + later + 1 :][:count]
    if min(count, later, paths, depth) < 1 or len(set(ids) - {""}) != count:
        raise ValueError(f"its heading does not list {count:,} ids and {later:,} dates")
    # Depth 1 holds close-out values if ORE ran with a lag. Stored cash flows take two further depths.
    has_lag = (
        bool(re.search("<CloseOutLag>[1-9]", tags["scenGenDta"])) if "scenGenDta" in tags else depth in (2, 4)
    )
    shape = count, later + 1, paths, 1 + (has_lag and depth > 1)
    check_memory(
        16 * count * (later + 1) * paths * shape[3], "the cube", "use fewer samples, dates or trades"
    )

    (stream := io.BytesIO(data)).seek(last.end())
    rows = np.loadtxt(stream, [("place", np.int64, 4), ("value", float)], delimiter=",", ndmin=1)
    places = rows["place"]
    if ((places < 0) | (places >= (*shape[:3], depth))).any():
        raise ValueError("a row lies outside the sizes in its heading")
    if len(np.unique(places[places[:, 1] == 0, 0])) < count:
        raise ValueError("an id has no row for day 0")
    kept = places[:, 3] < shape[3]
    if pd.Index(cells := np.ravel_multi_index(tuple(places[kept].T), shape)).has_duplicates:
        raise ValueError("it has two values for one id, date and sample")
    values = np.zeros(shape)
    values.flat[cells] = rows["value"][kept]
    values[:, 0] = values[:, 0, :1, :1]
    noted = last[1].decode().partition(_SETS)[2]
    sets = [name and str(name) for name in json.loads(noted)] if noted else [None] * count
    return (
        values[..., 0],
        np.array(dates),
        dict(zip(ids, sets, strict=True)),
        values[..., 1] if shape[3] > 1 else None,
    )
