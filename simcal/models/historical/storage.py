"""Files of fitted histories: JSON with a format version, in which floats keep every bit."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simcal.errors import InputError, floats
from simcal.files import PathLike, user_path, write_whole
from simcal.models.historical.estimation import Moves

FORMAT_VERSION = 1
_KEY = "simcal_historical"
_MAX_BYTES = 2**29  # 300 underlyings of 50 years each take under 400 MB


class Entry(NamedTuple):
    """One underlying's name, if it has one, and the arguments of its `Historical`."""

    name: str | None
    moves: Moves
    factors: np.ndarray
    shift: np.ndarray
    notes: tuple[str, ...]


def save(path: PathLike, entries: Sequence[Entry]) -> None:
    """Write some models. The file appears whole or not at all."""
    models = [each._asdict() | {"moves": dataclasses.asdict(each.moves)} for each in entries]
    write_whole(path, json.dumps({_KEY: FORMAT_VERSION, "models": models}, default=np.ndarray.tolist))


def load(path: PathLike) -> list[Entry]:
    """Read what `save` wrote. A damaged file or another format is refused."""
    file = user_path(path)
    try:
        if file.stat().st_size > _MAX_BYTES:
            raise InputError(f"it has over {_MAX_BYTES:,} bytes")
        content = json.loads(file.read_bytes())
        if content[_KEY] != FORMAT_VERSION:
            raise InputError(f"it has format {content[_KEY]!r:.20}, and this simcal reads {FORMAT_VERSION}")
        first, *others = content["models"]
        return [_entry(**each) for each in (first, *others)]
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"cannot load {path}: {error}") from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise InputError(f"{path} is damaged, or is no file that Historical.save wrote") from None


def _entry(
    name: str | None, moves: dict[str, object], factors: object, shift: object, notes: Sequence[str]
) -> Entry:
    arrays = {key: floats(key, each) for key, each in moves.items()}
    days, days_per_year = arrays.pop("days").astype(np.int64), float(arrays.pop("days_per_year"))
    loaded = Moves(days=days, days_per_year=days_per_year, **arrays)
    return Entry(name, loaded, floats("factors", factors), floats("shift", shift), tuple(map(str, notes)))
