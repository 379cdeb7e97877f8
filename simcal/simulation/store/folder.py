"""A run on disk: its format, which is a Zarr store, and how it is read.

simcal.json        the format version, the recipe and the chunk size; written first
NAME/c/...         chunks, encoded by the workers and written by the one process that holds `lock`
netted/N           block N's rows of netted values, for `what_if`
netted/index       what those rows hold
netted/run.json    which run they are of
blocks/N.zst       block N's checksums; written after its chunks
blocks/*.zst       the trades' regressions, and the sums of the blocks so far: plain arrays, for a resume
checksums.json     of every file of the finished run
zarr.json          written last, so that no Zarr reader opens an unfinished store
replacement.part/  a run that is being written, and will replace this one
replacement.whole/ the same once it is finished, while its files are moved up. They count first

Format 1 has no `netted`, and compresses nothing.
"""

from __future__ import annotations

import asyncio
import contextlib
import io
import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest
from zarr.buffer import cpu
from zarr.storage import LocalStore

from simcal.errors import InputError
from simcal.files import PathLike, user_path
from simcal.scenarios.scenario import Scenario
from simcal.simulation.store import netted
from simcal.simulation.store.pages import ZSTD, decompressed, read_rows

FORMAT = 2
HEADER, BLOCKS, CHECKSUMS, ROOT, LOCK = "simcal.json", "blocks", "checksums.json", "zarr.json", "lock"
COSTS = "costs.json"  # outside the arrays, whose bits are the same in every repeat
NETTED, INDEX, ORIGIN = "netted", "netted/index", "netted/run.json"
REPLACEMENT, WHOLE_REPLACEMENT = "replacement.part", "replacement.whole"
OVERWRITE = "choose another place, or replace it with --overwrite (overwrite=True in Python)"
_SAME_SPOT = 1e-4  # paths are float32, and their last bits depend on the machine


def open_run(store: PathLike, *, verify: bool = True) -> xr.Dataset:
    """Open a finished run as a lazy Dataset. Each file is checked against its checksum when it is read.

    `verify` also checks every file at once, which reads the whole store.
    """
    folder = user_path(store)
    read_header(folder)
    if not _located(folder, ROOT).exists():
        raise InputError(f"{folder} is unfinished: start the same run again, and it resumes")
    files = _CheckedFiles(folder.absolute())
    for name in changed_files(folder, files.checksums) if verify else ():
        raise damaged(folder, name)
    for name in (HEADER, ROOT):
        files.read(name)
    run = xr.open_zarr(files, consolidated=True)
    run = run.merge(xr.Dataset.from_dict(json.loads(files.read(COSTS))), combine_attrs="override")
    run.encoding["source"] = str(folder.absolute())
    return run


class _CheckedFiles(LocalStore):
    """A finished run's files, as Zarr reads them. One that was changed or lost raises an InputError."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, read_only=True)
        self.checksums = read_json(folder, CHECKSUMS)

    def read(self, name: str) -> bytes:
        with contextlib.suppress(FileNotFoundError):
            content = _located(self.root, name).read_bytes()
            if zlib.crc32(content) == self.checksums.get(name):
                return content
        if read_json(self.root, CHECKSUMS) != self.checksums:
            raise InputError(f"the run in {self.root} was replaced after it was opened: open it again")
        raise damaged(self.root, name)

    def get_sync(
        self, key: str, *, prototype: BufferPrototype | None = None, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        if byte_range is not None:
            raise NotImplementedError("a checksum is of a whole file, and a run has no shards")
        if key not in self.checksums and not _located(self.root, key).is_file():
            return None  # Zarr writes no chunk that holds only its fill value
        return (prototype or cpu.buffer_prototype).buffer.from_bytes(self.read(key))

    async def get(
        self, key: str, prototype: BufferPrototype | None = None, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        return await asyncio.to_thread(self.get_sync, key, prototype=prototype, byte_range=byte_range)


class StoredRows:
    """The netted rows of a finished run, in blocks of `size` paths."""

    def __init__(self, files: _CheckedFiles, size: int, paths: int) -> None:
        self._folder, self._size, self._paths = files.root, size, paths
        self.entries = netted.Entries(**unpacked(files.read(INDEX)))

    @classmethod
    def of(cls, run: xr.Dataset) -> StoredRows | None:
        """Return None unless the store that `run` was opened from has rows, and still holds that run."""
        folder = Path(run.encoding.get("source", ""))
        if "source" not in run.encoding or not _located(folder, ORIGIN).is_file():
            return None
        files = _CheckedFiles(folder)
        origin = json.loads(files.read(ORIGIN))
        if origin["recipe"] != zlib.crc32(run.attrs["recipe"].encode()):
            return None
        return cls(files, origin["chunk_size"], run.attrs["paths"])

    def read(self, rows: np.ndarray, paths: range) -> np.ndarray:
        """Return some increasing `rows` as (row, path). Their pages carry checksums of their own."""
        parts = []
        for first in range(paths.start // self._size * self._size, paths.stop, self._size):
            name = f"{NETTED}/{first // self._size}"
            try:
                block = read_rows(_located(self._folder, name), rows, min(self._size, self._paths - first))
            except (OSError, ValueError, IndexError):
                raise damaged(self._folder, name) from None
            parts.append(block[:, max(paths.start - first, 0) : paths.stop - first])
        return np.concatenate(parts, axis=1, dtype=float)


def is_outdated(run: xr.Dataset, scenario: Scenario) -> bool:
    """Return whether another version of simcal stored `run`, or `scenario` now has other paths."""
    if "simcal_format" not in run.attrs:
        return False
    if is_of_another_version(run):
        return True
    then, now = json.loads(run.attrs["last_spots"]), last_spots(scenario)
    return len(then) != len(now) or not np.allclose(then, now, rtol=_SAME_SPOT, atol=0)


def stored_version(run: xr.Dataset) -> str:
    return json.loads(run.attrs["versions"])["simcal"]


def is_of_another_version(run: xr.Dataset) -> bool:
    return (run.attrs["simcal_format"], stored_version(run)) != (FORMAT, version("simcal"))


def last_spots(scenario: Scenario) -> list[float]:
    """Return each underlying's spot at the end of the first path."""
    *_, last = scenario.steps(1)
    return [float(nodes.spot[0]) for nodes in last.nodes.values()]


def read_header(folder: Path) -> dict[str, Any]:
    if not _located(folder, HEADER).is_file():
        raise InputError(
            f"{folder} is not a simcal run" if folder.exists() else f"there is no run at {folder}"
        )
    header = read_json(folder, HEADER)
    if header.get("format") not in range(1, FORMAT + 1):
        raise InputError(
            f"{folder} has format {header.get('format')!r}, and this simcal reads formats up to {FORMAT}"
        )
    if not (isinstance(header.get("recipe"), dict) and isinstance(header.get("chunk_size"), int)):
        raise damaged(folder, HEADER)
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


def changed_files(folder: Path, checksums: Mapping[str, int]) -> Iterator[str]:
    for name, checksum in checksums.items():
        if not (file := _located(folder, name)).is_file() or zlib.crc32(file.read_bytes()) != checksum:
            yield name


def _located(folder: Path, name: str) -> Path:
    """Return where a file lies, also if a replacement was interrupted while its files were moved."""
    waiting = folder / WHOLE_REPLACEMENT / name
    return waiting if os.path.isfile(waiting) else folder / name


def read_json(folder: Path, name: str) -> dict[str, Any]:
    with contextlib.suppress(FileNotFoundError, ValueError):
        if isinstance(content := json.loads(_located(folder, name).read_bytes()), dict):
            return content
    raise damaged(folder, name)


def damaged(folder: Path, name: str) -> InputError:
    return InputError(
        f"{folder} is damaged: {name} is missing, truncated or altered. Repeat the run: {OVERWRITE}"
    )
