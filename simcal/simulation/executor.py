"""Streaming a job's blocks from threads or from a dask cluster, in order and with bounded memory."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

import dask.config
import dask.system
from dask.base import get_scheduler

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


def in_this_process() -> contextlib.AbstractContextManager[Any]:
    """Inside it, work goes to local threads even if there is a cluster."""
    return dask.config.set(scheduler="threads") if active_client() else contextlib.nullcontext()


@contextlib.contextmanager
def thread_pool() -> Iterator[ThreadPoolExecutor]:
    """After an error or an interrupt, the tasks that have not started never do."""
    pool = ThreadPoolExecutor(local_threads(), "simcal")
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def mapped(task: Callable[[Any, Any], Any], shared: Any, items: Sequence[Any]) -> Iterator[Any]:
    """`task(shared, item)` for each item, in order. Closing this cancels what has not started."""
    if not items:
        return
    client, running, waiting = active_client(), collections.deque[Any](), iter(items)
    # As the result of a task, and not scattered data, it outlives the workers that hold it.
    sent = client.submit(_itself, _Sealed(shared), pure=False) if client else shared

    def submit(place: int, item: Any) -> Any:
        if client:
            return client.submit(_unsealed, task, sent, _Sealed(item), pure=False, priority=-place)
        return pool.submit(task, shared, item)

    with thread_pool() as pool:
        try:
            for done in range(len(items)):
                room = worker_count() * (2 if client else 1) + 1 - len(running)
                for item in itertools.islice(waiting, max(room, 0)):
                    running.append(submit(done + len(running), item))
                running[0].result()  # while this waits, it stays among those that an interrupt cancels
                yield running.popleft().result()
        finally:
            for future in running:
                future.cancel()


class _Sealed:
    """Keeps dask from searching a large argument for tasks."""

    def __init__(self, content: Any) -> None:
        self.content = content


def _itself(sealed: _Sealed) -> Any:
    return sealed.content


def _unsealed(task: Callable[[Any, Any], Any], shared: Any, item: _Sealed) -> Any:
    return task(shared, item.content)


@contextlib.contextmanager
def streamed(
    task: Callable[..., Any], job: Any, blocks: list[range], progress: Progress | None
) -> Iterator[Iterator[Any]]:
    """`task(job, block, each_date)` for each block. Leaving the context stops the work within a date."""
    dates, lock, stop, remote = len(job.times), threading.Lock(), threading.Event(), bool(active_client())
    done = (job.paths - sum(map(len, blocks))) * dates

    def advance(nodes: int) -> None:
        nonlocal done
        if stop.is_set():
            raise CancelledError
        if progress:
            with lock:
                done += nodes
                progress(done, job.paths * dates)

    def local(job: Any, block: range) -> Any:
        return task(job, block, lambda: advance(len(block)))

    def results() -> Iterator[Any]:
        for block, result in zip(blocks, found, strict=True):
            advance(len(block) * dates if remote else 0)
            yield result

    advance(0)
    found: Any = mapped(functools.partial(_silent, task) if remote else local, job, blocks)
    try:
        yield results()
    finally:
        stop.set()
        found.close()


def _silent(task: Callable[..., Any], job: Any, block: range) -> Any:
    return task(job, block, lambda: None)
