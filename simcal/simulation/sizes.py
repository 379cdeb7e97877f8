"""How a run is cut into blocks of paths, and the refusal of runs that cannot fit."""

from __future__ import annotations

import math
import shutil
from collections.abc import Collection
from pathlib import Path

import psutil
from dask.utils import format_bytes

from simcal.errors import InputError, whole_number
from simcal.kernels.simd import padded
from simcal.scenarios.scenario import MAX_PATHS
from simcal.simulation.executor import active_client, local_threads
from simcal.simulation.job import Job

MAX_BLOCKS = 200_000
# Below the first, Python's cost per date shows. Above the second, a date's arrays leave the cache.
_SMALL, _LARGE = 256, 4096
_BLOCK_BYTES = 2**26
_BOOK_BYTES = 2**30  # a block's Python cost grows with the book, so a book's blocks may be larger
_ANY_CONTAINER_BYTES = 2**28


def block_size(job: Job, kept: Collection[str], chunk_size: int | None, workers: int) -> int:
    """The user's chunk size, or one that is cheap in time and memory and keeps the workers evenly busy."""
    paths, bytes_per_path = job.paths, job.bytes_per_path(kept)
    if chunk_size is None:
        budget = min(_BLOCK_BYTES + 8 * job.sums_bytes(0), _BOOK_BYTES)
        affordable = budget // (bytes_per_path + job.working_bytes_per_path())
        count = math.ceil(paths / max(min(affordable, _LARGE), 1))
        count = max(count, min(padded(count, workers), paths // _SMALL))
        chunk_size = padded(math.ceil(paths / count))
    size = min(whole_number("chunk_size", chunk_size, 1, MAX_PATHS), paths)
    if paths > size * MAX_BLOCKS:
        raise InputError(
            f"{paths:,} paths ({format_bytes(paths * bytes_per_path)}) in chunks of {size:,} are more than "
            f"the limit of {MAX_BLOCKS:,} chunks: use fewer paths or a larger chunk_size"
        )
    return size


def blocks(paths: int, size: int) -> list[range]:
    return [range(first, min(first + size, paths)) for first in range(0, paths, size)]


def check_memory(needed: float, purpose: str, remedy: str) -> None:
    free = psutil.virtual_memory().available
    if needed > _ANY_CONTAINER_BYTES:  # a small job is spared this slow import
        from distributed.system import memory_limit

        free = min(free, max(memory_limit() - psutil.Process().memory_info().rss, 0))
    _check(needed, free, "memory", purpose, remedy)


def check_memory_to_stream(job: Job, kept: Collection[str], size: int, more_per_path: int = 0) -> None:
    """A block is held as arrays and as files, and one more waits to be written."""
    threads = 1 if active_client() else min(local_threads(), math.ceil(job.paths / size))
    per_path = 3 * job.bytes_per_path(kept) + job.working_bytes_per_path() + more_per_path
    block = size * per_path + job.sums_bytes(size)
    check_memory(
        max((threads + 1) * block + 3 * job.sums_bytes(job.paths), job.pilot_bytes())
        + 2 * job.prepared_bytes(),
        f"this run, in chunks of {size:,} paths,",
        "use a smaller chunk_size, or fewer dates, trades or paths",
    )


def check_disk(needed: float, folder: Path, remedy: str = "") -> None:
    """What `folder` holds already is reused or replaced."""
    existing = next(parent for parent in (folder, *folder.absolute().parents) if parent.exists())
    held = sum(file.stat().st_size for files in ("*/c/**/0", "netted/*") for file in folder.glob(files))
    remedy += "keep fewer variables, use fewer paths, or free some space"
    _check(needed, shutil.disk_usage(existing).free + held, "disk", str(folder), remedy)


def _check(needed: float, free: int, resource: str, purpose: str, remedy: str) -> None:
    if needed > free:
        raise InputError(
            f"{purpose} would need {format_bytes(int(needed))} of {resource}, "
            f"and {format_bytes(free)} are free: {remedy}"
        )
