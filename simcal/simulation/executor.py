"""Where tasks run: through a caller's `map`, on local threads, or on a dask cluster.

dask is imported only when its settings are asked for, so that the step interfaces can do without it.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import itertools
import pickle
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from simcal.lazy import lazy
from simcal.simulation.workers import check_workers

S = TypeVar("S")
T = TypeVar("T")
R = TypeVar("R")
B = TypeVar("B", bound=Sized)
_CHECK_SECONDS = 2.0  # between two looks at a cluster's workers, each of which asks the scheduler
Progress = Callable[[int, int], None]
"""Called with the nodes done and the nodes in all, possibly from another thread."""
_STAGES = contextvars.ContextVar[Callable[[str], Progress] | None]("stages", default=None)


@contextlib.contextmanager
def showing_stages(add_bar: Callable[[str], Progress]) -> Iterator[None]:
    """Inside it, each named stage of this thread's work reports its tasks to `add_bar(name)`."""
    token = _STAGES.set(add_bar)
    try:
        yield
    finally:
        _STAGES.reset(token)


def active_client() -> Any:
    """Return the dask.distributed Client that `compute` would use, if any."""
    if "distributed" not in sys.modules:  # dask would import it to look
        return None
    from dask.base import get_scheduler

    owner = getattr(get_scheduler(), "__self__", None)
    return owner if hasattr(owner, "nthreads") else None


def local_threads() -> int:
    """Return the number that dask's own settings ask for."""
    import dask.config
    import dask.system

    if dask.config.get("scheduler", None) in ("sync", "synchronous", "single-threaded"):
        return 1
    return dask.config.get("num_workers", None) or dask.system.CPU_COUNT


def in_this_process() -> contextlib.AbstractContextManager[Any]:
    """Inside it, work goes to local threads even if there is a cluster."""
    import dask.config

    return dask.config.set(scheduler="threads") if active_client() else contextlib.nullcontext()


@contextlib.contextmanager
def thread_pool() -> Iterator[ThreadPoolExecutor]:
    """Give a pool. After an error or an interrupt, the tasks that have not started never do."""
    pool = ThreadPoolExecutor(local_threads(), "simcal")
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


class Executor:
    """This runs tasks through `map` if one is given, and otherwise wherever dask's `compute` would."""

    def __init__(self, map: Callable[..., Iterable[Any]] | None = None) -> None:
        self._map, self._client = map, None if map else active_client()
        if self._client:
            check_workers(self._client)

    @property
    def is_remote(self) -> bool:
        return self._client is not None

    @property
    def workers(self) -> int:
        if self._client:
            return max(sum(self._client.nthreads().values()), 1)
        return 1 if self._map else local_threads()

    def map(
        self, task: Callable[[S, T], R], shared: S, items: Sequence[T], stage: str = ""
    ) -> Generator[R, None, None]:
        """Yield `task(shared, item)` for each item in order. Closing this cancels what has not started.

        Work that has a `stage`, which is its name for users, shows its progress inside `showing_stages`.
        """
        return _shown(self._results(task, shared, items), len(items), stage)

    def map_after(
        self,
        first: Callable[[S, Any], Any],
        sources: Sequence[Any],
        task: Callable[[S, tuple[T, list[Any]]], R],
        shared: S,
        items: Sequence[tuple[T, list[int]]],
        stages: tuple[str, str],
    ) -> Generator[R, None, None]:
        """Map `first` over `sources`, and then `task` over `items`, which name the results that they need.

        On a cluster those results go from worker to worker, and never through this process.
        """
        made = list(_shown(self._results(first, shared, sources, fetch=False), len(sources), stages[0]))
        fed = [_Fed(item, [made[i] for i in places]) for item, places in items]
        # All results are kept anyway, so no worker need wait for a slow task ahead of it.
        return _shown(self._results(task, shared, fed, ahead=len(fed)), len(fed), stages[1])

    def _results(
        self, task: Callable[[S, T], R], shared: S, items: Sequence[T], fetch: bool = True, ahead: int = 1
    ) -> Generator[R, None, None]:
        yield from (
            self._map(functools.partial(task, shared), items)
            if self._map
            else self._ahead(task, shared, items, fetch, ahead)
        )

    def _ahead(
        self, task: Callable[[S, T], R], shared: S, items: Sequence[T], fetch: bool, ahead: int
    ) -> Iterator[R]:
        """Keep the workers busy with at most `ahead` further tasks, which bounds the memory.

        Unless it is to `fetch` them, a cluster's results are given as futures.
        """
        client, running, waiting = self._client, collections.deque[Any](), iter(items)
        if client and not client.nthreads():  # a task calls up an adaptive cluster's first worker
            client.submit(int, pure=False).result()
            check_workers(client)
        # As the result of a task, and not scattered data, it outlives the workers that hold it.
        sent = _submit(client, Packed, None, _pickled(shared)) if client else shared

        def submit(place: int, item: T) -> Any:
            if client and isinstance(item, _Fed):
                given = task, sent, _Sealed(item.item), *item.inputs
                return _submit(client, _fed, *given, priority=-place)
            if client:
                return _submit(client, _unsealed, task, sent, _Sealed(item), priority=-place)
            return pool.submit(task, shared, item)

        with thread_pool() as pool:
            try:
                for done in range(len(items)):
                    room = self.workers * (2 if client else 1) + ahead - len(running)
                    for item in itertools.islice(waiting, max(room, 0)):
                        running.append(submit(done + len(running), item))
                    self._wait(running[0])  # meanwhile it stays among those that an interrupt cancels
                    future = running.popleft()
                    yield future.result() if fetch or not client or future.status != "finished" else future
            finally:
                for future in running:
                    future.cancel()

    def _wait(self, future: Any) -> None:
        """Wait for a task. A worker of another version that joins meanwhile would never finish it."""
        while True:
            with contextlib.suppress(TimeoutError):
                future.exception(timeout=_CHECK_SECONDS)
            if self._client:
                check_workers(self._client)
            if future.done():
                return

    @contextlib.contextmanager
    def streamed(
        self,
        task: Callable[[S, B, Callable[[], None]], R],
        shared: S,
        blocks: Sequence[B],
        size: tuple[int, int],
        progress: Progress | None,
    ) -> Iterator[Iterator[R]]:
        """Give `task(shared, block, each_date)` for some blocks of a run whose `size` is (paths, dates).

        Leaving the context stops the work within a date.
        """
        (paths, dates), lock, stop = size, threading.Lock(), threading.Event()
        done = (paths - sum(map(len, blocks))) * dates

        def advance(nodes: int) -> None:
            nonlocal done
            if stop.is_set():
                raise CancelledError
            if progress:
                with lock:
                    done += nodes
                    progress(done, paths * dates)

        def local(shared: S, block: B) -> R:
            return task(shared, block, lambda: advance(len(block)))

        def results() -> Iterator[R]:
            for block, result in zip(blocks, found, strict=True):
                advance(len(block) * dates if self.is_remote else 0)
                yield result

        advance(0)
        found = self.map(functools.partial(_silent, task) if self.is_remote else local, shared, blocks)
        try:
            yield results()
        finally:
            stop.set()
            found.close()


def _shown(results: Generator[R, None, None], count: int, stage: str) -> Generator[R, None, None]:
    """Pass on `count` results, and report each to the progress of their `stage`."""
    if not count:
        return
    add_bar = _STAGES.get()
    progress = add_bar(stage) if add_bar and stage else lambda done, total: None
    progress(0, count)
    with contextlib.closing(results):
        for done, result in enumerate(results, 1):
            progress(done, count)
            yield result


class _Fed(NamedTuple):
    """An item with the results of earlier tasks that it needs, which on a cluster are futures."""

    item: Any
    inputs: list[Any]


class _Sealed:
    """This keeps dask from searching a large argument for tasks."""

    def __init__(self, content: Any) -> None:
        self.content = content


def _submit(client: Any, *task: Any, priority: int = 0) -> Any:
    """Submit a task without dask's warning about large graphs, since nothing here is sent twice."""
    import dask.config

    with dask.config.set({"distributed.admin.large-graph-warning-threshold": sys.maxsize}):
        return client.submit(*task, pure=False, priority=priority)


def _pickled(shared: object) -> bytes:
    import cloudpickle

    return cloudpickle.dumps(shared)


class Packed:
    """What all tasks share. Once sent it stays bytes too, since a worker's tasks fill the object's caches.

    Pickling the object itself for the next worker could meet a cache that is changing.
    """

    def __init__(self, content: object, pickled: bytes | None = None) -> None:
        self._content, self._pickled = content, pickled

    def __reduce__(self) -> tuple[type, tuple[None, bytes]]:
        return Packed, (None, self._pickled or _pickled(self._content))

    @lazy
    def content(self) -> Any:
        return pickle.loads(self._pickled) if self._pickled else self._content

    def replaced(self, content: object) -> Packed:
        """Pack another object. On a worker it becomes bytes at once, before any task uses it."""
        return Packed(None, _pickled(content)) if self._pickled else Packed(content)


def _unsealed(task: Callable[[Any, Any], R], shared: Packed, item: _Sealed) -> R:
    return task(shared.content, item.content)


def _fed(task: Callable[[Any, Any], R], shared: Packed, item: _Sealed, *inputs: Any) -> R:
    return _unsealed(task, shared, _Sealed(_Fed(item.content, list(inputs))))


def _silent(task: Callable[[S, B, Callable[[], None]], R], shared: S, block: B) -> R:
    return task(shared, block, lambda: None)
