"""A store at an fsspec URL or in a Zarr store, which has neither locks nor folders that can be renamed."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import re
import threading
import time
import uuid
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Protocol

from fsspec import AbstractFileSystem, url_to_fs
from fsspec.asyn import get_loop, sync
from fsspec.implementations.cached import CachingFileSystem
from zarr.buffer import cpu
from zarr.storage import FsspecStore, ObjectStore

from simcal.errors import InputError
from simcal.files import without_password
from simcal.lazy import lazy
from simcal.simulation.store.place import LOCK, Files, Place

if TYPE_CHECKING:
    from zarr.abc.store import Store

RENEWAL_SECONDS, LAPSE_SECONDS = 2.0, 20.0
"""A writer renews its lease at the first interval. One that has not for the second counts as killed."""
_REQUESTS = 16  # at once, since each mostly waits for the network
_ONE_AT_A_TIME = threading.RLock()  # for file systems with a single connection, such as FTP


class Keys(Protocol):
    """The requests that a `Remote` makes. A missing key is a FileNotFoundError."""

    is_copied: bool
    """Whether another process would get a copy of the contents, and not the same keys."""

    def get(self, key: str) -> bytes: ...
    def has(self, key: str) -> bool: ...
    def put(self, key: str, content: bytes, whole: bool) -> None: ...
    def delete(self, key: str) -> None: ...
    def move(self, key: str, new_key: str) -> None: ...
    def list(self, folder: str, deep: bool) -> set[str]:
        """Return names relative to `folder`: of all its files if `deep`, or else of its entries."""


class FsspecKeys:
    """The files below a URL, or below a path of a file `system`.

    Given a URL alone, another process uses its own settings and keys.
    """

    is_copied = False

    def __init__(self, url: str, system: AbstractFileSystem | None = None) -> None:
        self._url, self._system = url, system

    @classmethod
    def of(cls, store: FsspecStore) -> FsspecKeys:
        """Open connections of their own, since the store's belong to Zarr's event loop."""
        system = store.fs
        options = {**system.storage_options, "asynchronous": False}
        return cls(
            store.path, getattr(system, "sync_fs", None) or type(system)(*system.storage_args, **options)
        )

    def __reduce__(self) -> tuple[type, tuple[str, AbstractFileSystem | None]]:
        return FsspecKeys, (self._url, self._system)

    @lazy
    def _located(self) -> tuple[AbstractFileSystem, str]:
        system, path = (self._system, self._url) if self._system else url_to_fs(self._url)
        if isinstance(system, CachingFileSystem):
            raise ValueError("a cache would hide changes to the run, so take that out of the URL")
        if re.search(r"[*?\[]", path):
            raise ValueError("its path has one of * ? [, which would match other files, so take that out")
        return system, path.rstrip("/")

    @contextlib.contextmanager
    def _at(self, key: str) -> Iterator[tuple[AbstractFileSystem, str]]:
        system, root = self._located
        with contextlib.nullcontext() if system.async_impl else _ONE_AT_A_TIME:
            system.invalidate_cache()  # its listings would not show what other processes write
            yield system, f"{root}/{key}".rstrip("/")

    def get(self, key: str) -> bytes:
        with self._at(key) as (system, path):
            return system.cat_file(path)

    def has(self, key: str) -> bool:
        with self._at(key) as (system, path):
            return system.info(path)["type"] == "file"

    def put(self, key: str, content: bytes, whole: bool) -> None:
        if whole:
            self.put(f"{key}.part", content, False)
            return self.move(f"{key}.part", key)
        with self._at(key) as (system, path):
            self._make_parent(path)
            system.pipe_file(path, content)

    def delete(self, key: str) -> None:
        with self._at(key) as (system, path):
            system.rm_file(path)

    def move(self, key: str, new_key: str) -> None:
        with self._at(key) as (system, path), self._at(new_key) as (_, new_path):
            self._make_parent(new_path)
            system.mv(path, new_path)

    def _make_parent(self, path: str) -> None:
        # Object stores need no folders, and would take this as an order to make a mistyped bucket.
        if not (system := self._located[0]).async_impl:
            system.makedirs(path.rpartition("/")[0], exist_ok=True)

    def list(self, folder: str, deep: bool) -> set[str]:
        with self._at(folder) as (system, path):
            found = system.find(path) if deep else system.ls(path, detail=False)
        # A file at `path` lists itself. So may the empty object that stands for a folder, with a slash.
        return {each.removeprefix(f"{path}/").rstrip("/") for each in found} - {""}


class ZarrKeys:
    """The keys of a Zarr store, each of which is set whole or not at all."""

    def __init__(self, store: Store) -> None:
        self._store, self.is_copied = store, not isinstance(store, ObjectStore)

    def get(self, key: str) -> bytes:
        if (found := sync(get_loop(), self._store.get, key, cpu.buffer_prototype)) is None:
            raise FileNotFoundError(key)
        return found.to_bytes()

    def has(self, key: str) -> bool:
        return sync(get_loop(), self._store.exists, key)

    def put(self, key: str, content: bytes, whole: bool) -> None:
        if not self._store.supports_deletes:
            raise ValueError("it can delete nothing, so store the run elsewhere and copy it there")
        sync(get_loop(), self._store.set, key, cpu.Buffer.from_bytes(content))

    def delete(self, key: str) -> None:
        sync(get_loop(), self._store.delete, key)

    def move(self, key: str, new_key: str) -> None:
        self.put(new_key, self.get(key), True)
        self.delete(key)

    def list(self, folder: str, deep: bool) -> set[str]:
        async def gathered(keys: AsyncIterator[str]) -> set[str]:
            return {key.removeprefix(prefix) async for key in keys}

        prefix = f"{folder}/" if folder else ""
        keys = self._store.list_prefix(prefix) if deep else self._store.list_dir(folder)
        return sync(get_loop(), gathered, keys) - {""}


@dataclasses.dataclass(frozen=True, eq=False)
class Remote(Place):
    """Some `keys`, or those in a `subfolder` of them. Nothing is changed once the `lease` is lost."""

    keys: Keys
    address: str
    subfolder: str = ""
    lease: Lease | None = None
    is_read_only: bool = False

    def below(self, subfolder: str) -> Remote:
        return dataclasses.replace(self, address=f"{self}/{subfolder}", subfolder=self._key(subfolder))

    def for_workers(self) -> Remote | None:
        return None if self.keys.is_copied else dataclasses.replace(self, lease=None)

    def _key(self, name: str) -> str:
        return f"{self.subfolder}/{name}".strip("/")

    @contextlib.contextmanager
    def _asking(self, name: str, may_be_missing: bool = True) -> Iterator[str]:
        """Give a name's key. Each client library has errors of its own, which become one kind here."""
        try:
            yield self._key(name)
        except Exception as error:
            is_missing = isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError)
            if not (is_missing and may_be_missing):
                reason = without_password(str(error) or type(error).__name__).rstrip(".")
                raise OSError(errno.EIO, reason, f"{self}/{name}".rstrip("/")) from error

    def read(self, name: str) -> bytes | None:
        with self._asking(name) as key:
            return self.keys.get(key)
        return None

    def has(self, name: str) -> bool:
        with self._asking(name) as key:
            return self.keys.has(key)
        return False

    def entries(self) -> set[str]:
        with self._asking("") as key:
            return self.keys.list(key, deep=False)
        return set()

    def names(self, subfolder: str) -> set[str]:
        with self._asking(subfolder) as key:
            return {f"{subfolder}/{name}" for name in self.keys.list(key, deep=True)}
        return set()

    def write(self, files: Files, *, whole: bool = False) -> None:
        self._change(files, lambda name, key: self.keys.put(key, bytes(files[name]), whole))

    def delete(self, names: Collection[str]) -> None:
        self._change(names, lambda _, key: self.keys.delete(key), may_be_missing=True)

    def move_up(self, subfolder: str, names: Collection[str]) -> None:
        self._change(names, lambda name, key: self.keys.move(self._key(f"{subfolder}/{name}"), key))

    def _change(
        self, names: Collection[str], request: Callable[[str, str], None], may_be_missing: bool = False
    ) -> None:
        def change(name: str) -> None:
            if self.lease:
                self.lease.confirm()
            with self._asking(name, may_be_missing) as key:
                request(name, key)

        with ThreadPoolExecutor(_REQUESTS, "simcal-store") as pool:
            list(pool.map(change, names))

    @contextlib.contextmanager
    def locked(self) -> Iterator[Remote]:
        if self.is_read_only:
            raise InputError(f"cannot write {self}, which is read-only: open it with read_only=False")
        with Lease(self).held() as lease:
            yield dataclasses.replace(self, lease=lease)


class Lease:
    """A writer's claim on a place: a file of its own in `lock`, which it keeps changing.

    No clocks are compared. A later writer watches the file, and takes over if it stays the same.
    """

    def __init__(self, place: Remote) -> None:
        self._place, self._name = place, f"{LOCK}/{uuid.uuid4().hex}"
        self._renewed, self._renewing = 0.0, threading.Lock()

    @contextlib.contextmanager
    def held(self) -> Iterator[Lease]:
        self._outwait_others()
        stop = threading.Event()
        renewer = threading.Thread(target=self._keep, args=(stop,), name="simcal-lease", daemon=True)
        renewer.start()
        try:
            with self._renewing:
                self._write(time.time())
                # Of two writers that start together, at least the later one sees the other's file.
                if self._place.names(LOCK) != {self._name}:
                    raise self._place.in_use()
            yield self
        finally:
            stop.set()
            renewer.join()
            with contextlib.suppress(OSError):  # it then lapses
                self._place.delete([self._name])

    def _outwait_others(self) -> None:
        def claims() -> dict[str, bytes | None]:
            return {name: self._place.read(name) for name in self._place.names(LOCK)}

        first, end = claims(), time.monotonic() + LAPSE_SECONDS
        while first and time.monotonic() < end:
            time.sleep(RENEWAL_SECONDS / 2)
            if not (now := claims()):
                return
            if now != first:
                raise self._place.in_use()
        self._place.delete(first)

    def _write(self, now: float) -> None:
        self._place.write({self._name: uuid.uuid4().hex.encode()})
        self._renewed = now

    def _keep(self, stop: threading.Event) -> None:
        while not stop.wait(RENEWAL_SECONDS):
            with contextlib.suppress(OSError, InputError), self._renewing:  # `confirm` tells the writer
                self._renew()

    def _renew(self) -> None:
        now = time.time()  # unlike the monotonic clock, it counts a laptop's sleep
        if self._place.names(LOCK) != {self._name}:
            raise InputError(
                f"another run has taken over {self._place}, while this one was paused or cut off from it: "
                "wait for that one, or choose another place"
            )
        self._write(now)

    def confirm(self) -> None:
        """Make sure that no other writer can have taken over."""
        if time.time() - self._renewed > LAPSE_SECONDS / 2:
            with self._renewing:
                self._renew()
