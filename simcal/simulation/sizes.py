"""How a run is cut into blocks of paths, and the refusal of runs that cannot fit."""

from __future__ import annotations

import math
import shutil
from collections.abc import Collection
from pathlib import Path

import numpy as np
import psutil
from dask.utils import format_bytes

from simcal.errors import InputError, whole_number
from simcal.kernels.simd import padded
from simcal.scenarios.scenario import MAX_PATHS
from simcal.simulation.executor import Executor, active_client, local_threads
from simcal.simulation.job import Job
from simcal.simulation.layout import Layout

MAX_BLOCKS = 200_000
# Below the first, Python's cost per date shows. Above the second, a date's arrays leave the cache.
_SMALL, _LARGE = 256, 4096
_BLOCK_BYTES = 2**26
_BOOK_BYTES = 2**30  # a block's Python cost grows with the book, so a book's blocks may be larger
_ANY_CONTAINER_BYTES = 2**28
# The rest are estimates, which examples/benchmarks/portfolio_bank.py checks against the peak memory.
# These are of a path, while a date is worked on.
_BYTES_PER_VOL, _BYTES_PER_TRADE, _BYTES_PER_SET, _BYTES_PER_FIXING = 32, 64, 400, 16
_BYTES_PER_TRADE_DATE, _BYTES_PER_SET_DATE = 192, 2048  # of a block's sums
_BYTES_PER_REGRESSION, _BYTES_PER_PILOT_NODE = 2**14, 128


def working_bytes_per_path(job: Job) -> int:
    setup, exposure = job.setup, job.layout.exposure
    surfaces = _BYTES_PER_VOL * len(job.names) * math.prod(setup.source.grid.shape)
    if not exposure:
        return surfaces + job.input_bytes_per_path()
    portfolio, timeline, netting = setup.book.portfolio, setup.timeline, exposure.netting
    fixings = sum(np.diff(each.searchsorted(timeline.dates)).max() for each in timeline.fixing_times.values())
    # A margin period holds the values of every default date inside it.
    times, period = netting.times, max(each.period for each in netting.groups)
    held = (times.searchsorted(times + period) - np.arange(len(times))).max()
    trades = (_BYTES_PER_TRADE + 8 * max(held - 2, 0)) * len(portfolio.trades)
    book = trades + _BYTES_PER_SET * len(portfolio.netting_sets) + _BYTES_PER_FIXING * fixings
    book += job.layout.capital.bytes_per_path if job.layout.capital else 0
    return int(surfaces + exposure.margin.bytes_per_path(surfaces) + book + job.input_bytes_per_path())


def sums_bytes(job: Job, paths: int) -> int:
    """Return the size of the merged sums of `paths`, with the tails that PFE needs."""
    if not job.layout.exposure:
        return 0
    portfolio, netting = job.setup.book.portfolio, job.layout.exposure.netting
    trades, sets = len(portfolio.trades), len(portfolio.netting_sets)
    tail = min(paths, math.ceil(job.paths * (1 - portfolio.quantile) + math.sqrt(job.paths)))
    payments = min(sum(len(each.schedule) for each in portfolio.trades), 12 * sets * len(netting.times))
    added = sum(len(each.sets) * (len(each.times) - len(netting.times)) for each in netting.groups)
    means = (_BYTES_PER_TRADE_DATE * trades + _BYTES_PER_SET_DATE * sets) * len(netting.outputs)
    return means + 8 * tail * (sets * len(netting.times) + payments + added)


def regression_bytes(layout: Layout) -> int:
    """Return roughly the size of the regressions, which every process holds."""
    book, count = layout.setup.book, 0
    for row, netting in ((row, layout.exposure.netting) for row in book.modelled if layout.exposure):
        group = netting.groups[netting.group_of[row]]
        count += int(np.union1d(group.times, group.close_outs).searchsorted(book.trades[row].end)) + 1
    return _BYTES_PER_REGRESSION * count


def _pilot_bytes(layout: Layout) -> int:
    book, dates = layout.setup.book, int(layout.setup.timeline.is_shared.sum())
    nodes = book.portfolio.pricing.pilot_paths * dates * len(book.names)
    return _BYTES_PER_PILOT_NODE * nodes * bool(book.modelled)


def useful_workers(job: Job) -> int:
    """Return among how many workers it pays to divide the paths.

    A book's block holds the GIL for about as long as _SMALL paths take. So n threads need the time of
    n x _SMALL + paths / n paths, which is least where n^2 = paths / _SMALL.
    examples/benchmarks/runs_threads.py measures a block's fixed cost.
    """
    executor = Executor()
    if executor.is_remote or not job.layout.exposure:
        return executor.workers
    return min(executor.workers, max(math.isqrt(job.paths // _SMALL), 1))


def block_size(job: Job, kept: Collection[str], chunk_size: int | None = None) -> int:
    """Return the user's chunk size, or one that is cheap and keeps the workers evenly busy."""
    paths, bytes_per_path = job.paths, job.bytes_per_path(kept)
    if chunk_size is None:
        budget = min(_BLOCK_BYTES + 8 * sums_bytes(job, 0), _BOOK_BYTES)
        affordable = budget // (bytes_per_path + working_bytes_per_path(job))
        count = math.ceil(paths / max(min(affordable, _LARGE), 1))
        count = max(count, min(padded(count, useful_workers(job)), paths // _SMALL))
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
    """Refuse a run that cannot fit. A block is held as arrays and as files, and one more waits."""
    threads = 1 if active_client() else min(local_threads(), math.ceil(job.paths / size))
    per_path = 3 * job.bytes_per_path(kept) + working_bytes_per_path(job) + more_per_path
    block = size * per_path + sums_bytes(job, size)
    check_memory(
        max((threads + 1) * block + 3 * sums_bytes(job, job.paths), _pilot_bytes(job.layout))
        + 2 * regression_bytes(job.layout),
        f"this run, in chunks of {size:,} paths,",
        "use a smaller chunk_size, or fewer dates, trades or paths",
    )


def check_disk(needed: float, folder: Path, remedy: str = "") -> None:
    """Refuse a run that the disk cannot hold. What `folder` holds already is reused or replaced."""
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
