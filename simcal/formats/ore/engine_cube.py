"""The cube that ORE's simulation saves and its XVA analytic loads: a heading, and a row for each value."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Mapping

import numpy as np
import pandas as pd

from simcal.errors import InputError
from simcal.simulation.sizes import check_memory

_TITLES = "#id,date,sample,depth,value"
# ORE passes over the line of titles, so simcal's own cubes keep their netting sets at the end of it.
_SETS = " # netting sets: "

CubeFields = tuple[np.ndarray, np.ndarray, dict[str, str | None], np.ndarray | None]


def is_engine_cube(data: bytes) -> bool:
    return data.startswith(b"# asof")


def titles(netting_sets: Mapping[str, str | None]) -> str:
    """Return the line that ends the heading."""
    return f"{_TITLES}{_SETS}{json.dumps([netting_sets[id] for id in sorted(netting_sets)])}\n"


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
