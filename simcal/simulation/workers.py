"""Streaming a job's blocks from threads or from a dask cluster, in order and with bounded memory."""

from __future__ import annotations

import collections
import contextlib
import copy
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

import dask.config
import dask.system
from dask.base import get_scheduler

from simcal.simulation.job import Job

Progress = Callable[[int, int], None]
"""Called with the nodes done and the nodes in all, possibly from another thread."""


def active_client() -> Any:
    """The dask.distributed Client that `compute` would use, if any."""
    if "distributed" not in sys.modules:  # dask would import it to look
        return None
    owner = getattr(get_scheduler(), "__self__", None)
    return owner if hasattr(owner, "nthreads") else None


def local_threads() -> int:
    """What dask's own settings ask for."""
    if dask.config.get("scheduler", None) in ("sync", "synchronous", "single-threaded"):
        return 1
    return dask.config.get("num_workers", None) or dask.system.CPU_COUNT


def worker_count() -> int:
    client = active_client()
    return max(sum(client.nthreads().values()), 1) if client else local_threads()


@contextlib.contextmanager
def thread_pool() -> Iterator[ThreadPoolExecutor]:
    """After an error or an interrupt, the tasks that have not started never do."""
    pool = ThreadPoolExecutor(local_threads(), "simcal")
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def streamed(
    task: Callable[..., Any], job: Job, blocks: list[range], progress: Progress | None
) -> Iterator[Iterator[Any]]:
    """`task(job, block, each_date)` for each block. Leaving the context stops the work within a date."""
    dates, lock, stop = len(job.times), threading.Lock(), threading.Event()
    done = (job.paths - sum(map(len, blocks))) * dates

    def advance(nodes: int) -> None:
        nonlocal done
        if stop.is_set():
            raise CancelledError
        if progress:
            with lock:
                done += nodes
                progress(done, job.paths * dates)

    def results() -> Iterator[Any]:
        waiting = iter(blocks)
        for block in blocks:
            room = worker_count() * (2 if client else 1) + 1 - len(running)
            running.extend(map(submit, itertools.islice(waiting, max(room, 0))))
            running[0].result()
            advance(len(block) * dates if client else 0)
            yield running.popleft().result()

    def submit(block: range) -> Any:
        if client:
            return client.submit(task, shared, block, _nothing, pure=False, priority=-block.start)
        return pool.submit(task, job, block, lambda: advance(len(block)))

    client, running = active_client(), collections.deque[Any]()
    # As the result of a task, and not scattered data, the job outlives the workers that hold it.
    shared = client and client.submit(copy.copy, job, pure=False)
    advance(0)
    with thread_pool() as pool:
        try:
            yield results()
        finally:
            stop.set()
            for future in running:
                future.cancel()


def _nothing() -> None:
    pass
