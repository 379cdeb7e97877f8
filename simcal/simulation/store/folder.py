"""A stored run: its format, which is a Zarr store, and how it is read.

simcal.json        the format version, the recipe and the chunk size; written first
lock               held by the one process that directs the writing
NAME/c/...         chunks, written by the workers that reach the store, or else by that process
netted/N           block N's rows of netted values, for `what_if`
netted/index       what those rows hold
netted/run.json    which run they are of
blocks/N.zst       block N's checksums; written after its chunks
blocks/*.zst       the trades' regressions, and the sums of the blocks so far: plain arrays, for a resume
checksums.json     of every file of the finished run
zarr.json          written last, so that no Zarr reader opens an unfinished store
replacement.part/  a run that is being written, and will replace this one
replacement.whole  says that it is finished. Its files then count first, while they are moved up

Format 1 has no `netted`, and compresses nothing.
"""

from __future__ import annotations

import asyncio
import contextlib
import io
import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from typing import Any

import numpy as np
import xarray as xr
from fsspec import url_to_fs
from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, Store
from zarr.buffer import cpu
from zarr.storage import FsspecStore, LocalStore, MemoryStore

from simcal.errors import InputError
from simcal.files import PathLike, user_path, without_password
from simcal.scenarios.scenario import Scenario
from simcal.simulation.store import netted
from simcal.simulation.store.pages import ZSTD, decompressed, read_rows
from simcal.simulation.store.place import Folder, Place
from simcal.simulation.store.remote import FsspecKeys, Remote, ZarrKeys
from simcal.state.scenario_source import ScenarioSource
from simcal.state.source import Source

StoreLike = PathLike | Store
"""A folder, an fsspec URL or a Zarr store."""

FORMAT = 2
HEADER, BLOCKS, CHECKSUMS, ROOT = "simcal.json", "blocks", "checksums.json", "zarr.json"
COSTS = "costs.json"  # outside the arrays, whose bits are the same in every repeat
NETTED, INDEX, ORIGIN = "netted", "netted/index", "netted/run.json"
REPLACEMENT, WHOLE_REPLACEMENT = "replacement.part", "replacement.whole"
OVERWRITE = "choose another place, or replace it with --overwrite (overwrite=True in Python)"
_SAME_SPOT = 1e-4  # paths are float32, and their last bits depend on the machine


def place_of(store: StoreLike) -> Place:
    """Return the place that a user means. However a folder is named, it has the same lock."""
    if isinstance(store, LocalStore) and not store.read_only:
        return Folder(store.root)
    if isinstance(store, Store):
        path = getattr(store, "path", None) or getattr(store, "root", "")
        keys = FsspecKeys.of(store) if isinstance(store, FsspecStore) else ZarrKeys(store)
        return Remote(keys, without_password(f"{type(store).__name__}({path})"), is_read_only=store.read_only)
    if not (isinstance(store, str) and "://" in store):
        return Folder(user_path(store))
    if store.startswith(("file://", "local://")):
        return Folder(user_path(url_to_fs(store)[1]))
    return Remote(FsspecKeys(store), without_password(store).rstrip("/"))


@contextlib.contextmanager
def reading(place: Place) -> Iterator[None]:
    """Say why a place cannot be read."""
    try:
        yield
    except OSError as error:
        if not str(error.filename).startswith(place.address):
            raise
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None


def open_run(store: StoreLike, *, verify: bool = True) -> xr.Dataset:
    """Open a finished run as a lazy Dataset. Each file is checked against its checksum when it is read.

    `store` is a folder, an fsspec URL or a Zarr store. `verify` also checks every file at once, which reads
    the whole store.
    """
    return opened(place_of(store), verify)


def opened(place: Place, verify: bool) -> xr.Dataset:
    with reading(place):
        read_header(place)
        if not located(place, ROOT).has(ROOT):
            raise InputError(f"{place} is unfinished: start the same run again, and it resumes")
        files = CheckedFiles(place, read_json(place, CHECKSUMS))
    for name in files.checksums if verify else (HEADER, ROOT):
        files.read(name)
    return files.dataset()


class CheckedFiles(MemoryStore):
    """A run's files, as Zarr reads them. One that was changed or lost raises an InputError.

    The `unwritten` ones are not in the place yet.
    """

    def __init__(
        self, place: Place, checksums: Mapping[str, int], unwritten: Mapping[str, bytes] | None = None
    ) -> None:
        super().__init__(read_only=True)
        self.place, self.checksums, self._unwritten = place, checksums, unwritten or {}

    def dataset(self) -> xr.Dataset:
        run = xr.open_zarr(self, consolidated=True)
        run = run.merge(xr.Dataset.from_dict(json.loads(self.read(COSTS))), combine_attrs="override")
        run.encoding |= {"source": self.place.address, "place": self.place}
        return run

    def read(self, name: str) -> bytes:
        if name in self._unwritten:
            return self._unwritten[name]
        with reading(place := self.place):
            for content in (each.read(name) for each in (place, place.below(REPLACEMENT))):
                if content is not None and zlib.crc32(content) == self.checksums.get(name):
                    return content
            if not place.entries():
                raise InputError(f"the run in {place} is gone, or a worker that reads it cannot reach it")
            if read_json(place, CHECKSUMS) != self.checksums:
                raise InputError(f"the run in {place} was replaced after it was opened: open it again")
        raise damaged(place, name)

    def get_sync(
        self, key: str, *, prototype: BufferPrototype | None = None, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        if byte_range is not None:
            raise NotImplementedError("a checksum is of a whole file, and a run has no shards")
        if key not in self.checksums and key not in self._unwritten:
            # Zarr writes no chunk that holds only its fill value. A file that is there means a damaged list.
            with reading(self.place):
                if not self.place.has(key) or self.place.has(WHOLE_REPLACEMENT):
                    return None
        return (prototype or cpu.buffer_prototype).buffer.from_bytes(self.read(key))

    async def get(
        self, key: str, prototype: BufferPrototype | None = None, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        return await asyncio.to_thread(self.get_sync, key, prototype=prototype, byte_range=byte_range)


class StoredRows:
    """The netted rows of a finished run, in blocks of `size` paths."""

    def __init__(self, files: CheckedFiles, size: int, paths: int) -> None:
        self._place, self._size, self._paths = files.place, size, paths
        self.entries = netted.Entries(**unpacked(files.read(INDEX)))

    @classmethod
    def of(cls, run: xr.Dataset) -> StoredRows | None:
        """Return None unless the store that `run` was opened from has rows, and still holds that run."""
        if not (place := run.encoding.get("place")):
            return None
        with reading(place):
            if not located(place, ORIGIN).has(ORIGIN):
                return None
            files = CheckedFiles(place, read_json(place, CHECKSUMS))
        origin = json.loads(files.read(ORIGIN))
        if origin["recipe"] != zlib.crc32(run.attrs["recipe"].encode()):
            return None
        return cls(files, origin["chunk_size"], run.attrs["paths"])

    def read(self, rows: np.ndarray, paths: range) -> np.ndarray:
        """Return some increasing `rows` as (row, path). Their pages carry checksums of their own."""
        parts = []
        for first in range(paths.start // self._size * self._size, paths.stop, self._size):
            name = f"{NETTED}/{first // self._size}"
            with reading(self._place):
                place = located(self._place, name)
                file = place.open(name) if place.has(name) else io.BytesIO()
            try:
                with file:
                    block = read_rows(file, rows, min(self._size, self._paths - first))
            except (OSError, ValueError, IndexError):
                raise damaged(self._place, name) from None
            parts.append(block[:, max(paths.start - first, 0) : paths.stop - first])
        return np.concatenate(parts, axis=1, dtype=float)


def is_outdated(run: xr.Dataset, scenario: Scenario) -> bool:
    """Return whether another version of simcal stored `run`, or `scenario` now has other paths."""
    if "simcal_format" not in run.attrs:
        return False
    if is_of_another_version(run):
        return True
    then, now = json.loads(run.attrs["last_spots"]), last_spots(ScenarioSource(scenario))
    return len(then) != len(now) or not np.allclose(then, now, rtol=_SAME_SPOT, atol=0)


def stored_version(run: xr.Dataset) -> str:
    return json.loads(run.attrs["versions"])["simcal"]


def is_of_another_version(run: xr.Dataset) -> bool:
    return (run.attrs["simcal_format"], stored_version(run)) != (FORMAT, version("simcal"))


def last_spots(source: Source) -> list[float]:
    """Return each underlying's spot at the end of the first path, if the source draws its own paths."""
    dates = source.sample_spots(source.outputs[-1:], source.markets, 1) or ()
    return [float(spots[0]) for date in dates for spots in date.values()]


def read_header(place: Place) -> dict[str, Any]:
    if not located(place, HEADER).has(HEADER):
        raise InputError(f"{place} is not a simcal run" if place.entries() else f"there is no run at {place}")
    header = read_json(place, HEADER)
    if header.get("format") not in range(1, FORMAT + 1):
        raise InputError(
            f"{place} has format {header.get('format')!r}, and this simcal reads formats up to {FORMAT}"
        )
    if not (isinstance(header.get("recipe"), dict) and isinstance(header.get("chunk_size"), int)):
        raise damaged(place, HEADER)
    return header


def packed(arrays: dict[str, Any]) -> bytes:
    content = io.BytesIO()
    np.savez(content, **arrays)
    return ZSTD.encode(content.getbuffer())


def unpacked(content: bytes) -> dict[str, np.ndarray]:
    """Return the arrays that `packed` was given. Raises ValueError if the content is damaged."""
    try:
        with np.load(io.BytesIO(decompressed(content)), allow_pickle=False) as archive:
            return dict(archive)
    except (EOFError, NotImplementedError, zipfile.BadZipFile) as error:
        raise ValueError(str(error)) from None


def located(place: Place, name: str) -> Place:
    """Return where a file lies, also if a replacement was interrupted while its files were moved."""
    waiting = place.below(REPLACEMENT)
    return waiting if place.has(WHOLE_REPLACEMENT) and waiting.has(name) else place


def parsed(content: bytes | None) -> dict[str, Any] | None:
    """Return a JSON file's mapping, or None if it is missing or damaged."""
    with contextlib.suppress(ValueError):
        if isinstance(found := json.loads(content or b""), dict):
            return found
    return None


def read_json(place: Place, name: str) -> dict[str, Any]:
    if (found := parsed(located(place, name).read(name))) is None:
        raise damaged(place, name)
    return found


def damaged(place: Place, name: str) -> InputError:
    return InputError(
        f"{place} is damaged: {name} is missing, truncated or altered. Repeat the run: {OVERWRITE}"
    )
