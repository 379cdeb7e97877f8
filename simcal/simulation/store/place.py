"""The folder that a run is written to: its lock, and the replacement of one run by the next.

Only files that simcal wrote are ever deleted. A user may keep others anywhere in a store.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import filelock

from simcal.errors import InputError
from simcal.files import DRAFTS, sync_to_disk
from simcal.simulation.store.folder import (
    BLOCKS,
    CHECKSUMS,
    COSTS,
    HEADER,
    LOCK,
    NETTED,
    REPLACEMENT,
    ROOT,
    WHOLE_REPLACEMENT,
    read_json,
)

# The names that simcal gives to files in a store's subfolders. Release 0.3.0 left drafts that end in ".part".
_OWN_NAME = re.compile(
    r"([^/]+/(zarr\.json|c(/\d+)*)|netted/(\d+|index|run\.json)|blocks/[^/]+\.zst)(\.part)?"
)
_NO_LOCKS = errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP


def holds_run(folder: Path) -> bool:
    """Say whether a run was started in `folder`. A place that holds anything else is refused."""
    if (folder / HEADER).is_file() and b'"recipe"' in (folder / HEADER).read_bytes():
        return True
    with contextlib.suppress(InputError, NotADirectoryError):
        if HEADER in read_json(folder, CHECKSUMS):  # a run with a damaged header
            return True
    ours = {folder / LOCK, folder / f"{HEADER}.part", *folder.glob(DRAFTS)}
    if folder.is_file() or (folder.is_dir() and set(folder.iterdir()) - ours):
        raise InputError(
            f"{folder} exists and is not a simcal run, so it is left alone: choose another place"
        )
    return False


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"another run is writing {folder}: wait for it, or choose another place") from None
    except (NotImplementedError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in _NO_LOCKS:
            raise
        raise InputError(
            f"the file system of {folder} has no locks, which keep two runs from writing there at once: "
            "store the run on a local disk, and copy it over when it is finished"
        ) from None
    with held:
        yield


def clear(folder: Path, subfolders: Collection[str]) -> None:
    """Delete simcal's own files in some subfolders of a store, and any drafts that a killed run left."""
    for draft in [*folder.glob(DRAFTS), *folder.glob(f"*/**/{DRAFTS}")]:
        shutil.rmtree(draft, ignore_errors=True)
    _delete(folder, _files_in(folder, subfolders))


def commit_replacement(folder: Path) -> None:
    """Make the finished replacement the store's run, in one step, and then move its files into place."""
    new = read_json(folder / REPLACEMENT, CHECKSUMS)
    subfolders, earlier = _subfolders(new), _files_of_run(folder, new)
    in_the_way = {name for name in subfolders if (folder / name).is_file()} | _files_in(folder, subfolders)
    for name in sorted(in_the_way - earlier):
        raise InputError(
            f"{folder / name} is not part of the stored run, and the new run needs its name: "
            "move it, and start the same run again, which is finished and takes no time"
        )
    for name in (*new, CHECKSUMS):  # else a power cut could lose both runs
        sync_to_disk(folder / REPLACEMENT / name)
    os.replace(folder / REPLACEMENT, folder / WHOLE_REPLACEMENT)
    finish_replacement(folder)


def finish_replacement(folder: Path) -> None:
    """Move up the files of a committed replacement, if there is one. An interruption does no harm."""
    waiting = folder / WHOLE_REPLACEMENT
    if (waiting / ROOT).exists():
        new = read_json(folder, CHECKSUMS)
        (folder / ROOT).unlink(missing_ok=True)  # no other Zarr reader may see a mixture of the two runs
        _delete(folder, _files_of_run(folder, new) - new.keys())
        for name in (*_files_in(waiting, _subfolders(new)), COSTS, HEADER, CHECKSUMS, ROOT):
            if (waiting / name).exists():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                os.replace(waiting / name, folder / name)
    shutil.rmtree(waiting, ignore_errors=True)


def _files_of_run(folder: Path, new: Collection[str]) -> set[str]:
    """Return the files that the run in `folder` wrote in subfolders, whether or not it was finished."""
    subfolders = {BLOCKS, NETTED}
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        subfolders |= set(json.loads((folder / HEADER).read_bytes())["recipe"]["keep"])
    try:
        listed = json.loads((folder / CHECKSUMS).read_bytes())
    except (OSError, ValueError):  # without the list, arrays that have the new run's names count as its own
        return _files_in(folder, subfolders | _subfolders(new))
    return _files_in(folder, subfolders | _subfolders(listed))


def _subfolders(names: Iterable[str]) -> set[str]:
    return {name.partition("/")[0] for name in names if "/" in name}


def _files_in(folder: Path, subfolders: Collection[str]) -> set[str]:
    """Return the files in these subfolders whose names are of simcal's making."""
    files = (file for each in folder.iterdir() if each.name in subfolders for file in each.rglob("*"))
    names = (file.relative_to(folder).as_posix() for file in files if file.is_file())
    return set(filter(_OWN_NAME.fullmatch, names))


def _delete(folder: Path, names: Iterable[str]) -> None:
    """Delete files, and the subfolders that this leaves empty."""
    for name in names:
        (folder / name).unlink()
        with contextlib.suppress(OSError):
            for parent in Path(name).parents[:-1]:
                (folder / parent).rmdir()
