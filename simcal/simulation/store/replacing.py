"""The replacement of one stored run by the next.

Only files that simcal wrote are ever deleted. A user may keep others anywhere in a store.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Iterable

from simcal.errors import InputError
from simcal.simulation.store.folder import (
    BLOCKS,
    CHECKSUMS,
    COSTS,
    HEADER,
    NETTED,
    REPLACEMENT,
    ROOT,
    WHOLE_REPLACEMENT,
    parsed,
    read_json,
)
from simcal.simulation.store.place import LOCK, Place

# The names that simcal gives to files in a store's subfolders. Release 0.3.0 left drafts that end in ".part".
_OWN_NAME = re.compile(
    r"([^/]+/(zarr\.json|c(/\d+)*)|netted/(\d+|index|run\.json)|blocks/[^/]+\.zst)(\.part)?"
)


def holds_run(place: Place) -> bool:
    """Say whether a run was started in `place`. One that holds anything else is refused."""
    # A run with a damaged header is known by its list of files.
    if b'"recipe"' in (place.read(HEADER) or b"") or HEADER in (parsed(place.read(CHECKSUMS)) or {}):
        return True
    if place.entries() - {LOCK, f"{HEADER}.part"}:
        raise InputError(f"{place} exists and is not a simcal run, so it is left alone: choose another place")
    return False


def clear(place: Place, subfolders: Collection[str]) -> None:
    """Delete simcal's own files in some subfolders of a store, and any drafts that a killed run left."""
    place.drop_drafts()
    place.delete(_files_in(place, subfolders))


def commit_replacement(place: Place) -> None:
    """Make the finished replacement the store's run, in one step, and then move its files into place."""
    new = read_json(waiting := place.below(REPLACEMENT), CHECKSUMS)
    subfolders, earlier = _subfolders(new), _files_of_run(place, new)
    in_the_way = set(filter(place.has, subfolders & place.entries())) | _files_in(place, subfolders)
    for name in sorted(in_the_way - earlier):
        raise InputError(
            f"{place}/{name} is not part of the stored run, and the new run needs its name: "
            "move it, and start the same run again, which is finished and takes no time"
        )
    waiting.sync([*new, CHECKSUMS])  # else a power cut could lose both runs
    place.write({WHOLE_REPLACEMENT: b"The run in replacement.part is whole.\n"})
    place.sync([WHOLE_REPLACEMENT])
    finish_replacement(place)


def finish_replacement(place: Place) -> None:
    """Move up the files of a committed replacement, if there is one. An interruption does no harm."""
    if not place.has(WHOLE_REPLACEMENT):
        return
    if (waiting := place.below(REPLACEMENT)).has(ROOT):
        new = read_json(place, CHECKSUMS)
        place.delete([ROOT])  # no other Zarr reader may see a mixture of the two runs
        place.delete(_files_of_run(place, new) - new.keys())
        place.move_up(REPLACEMENT, _files_in(waiting, _subfolders(new)))
        for name in filter(waiting.has, (COSTS, HEADER, CHECKSUMS, ROOT)):
            place.move_up(REPLACEMENT, [name])
    place.remove(REPLACEMENT)
    place.delete([WHOLE_REPLACEMENT])


def _files_of_run(place: Place, new: Collection[str]) -> set[str]:
    """Return the files that the run in `place` wrote in subfolders, whether or not it was finished."""
    subfolders, header, listed = {BLOCKS, NETTED}, parsed(place.read(HEADER)), parsed(place.read(CHECKSUMS))
    with contextlib.suppress(LookupError, TypeError):
        subfolders |= set((header or {})["recipe"]["keep"])
    # Without the list, arrays that have the new run's names count as its own.
    return _files_in(place, subfolders | _subfolders(new if listed is None else listed))


def _subfolders(names: Iterable[str]) -> set[str]:
    return {name.partition("/")[0] for name in names if "/" in name}


def _files_in(place: Place, subfolders: Collection[str]) -> set[str]:
    """Return the files in these subfolders whose names are of simcal's making."""
    names = (name for each in place.entries() & set(subfolders) for name in place.names(each))
    return set(filter(_OWN_NAME.fullmatch, names))
