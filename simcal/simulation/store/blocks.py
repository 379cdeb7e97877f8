"""One block of a stored run: how it is encoded, and who writes it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec
from zarr.storage import MemoryStore

from simcal.files import WriteError
from simcal.risk.sums import Sums
from simcal.simulation.job import SUMS, Job
from simcal.simulation.store import netted
from simcal.simulation.store.folder import BLOCKS, INDEX, NETTED, ROOT, packed, unpacked
from simcal.simulation.store.place import Files, Place
from simcal.state.source import Arrays

_COMPRESSED = ("forward", "params", "fit_error", "status")  # constants, or mostly of float32's precision
_PERMIT = f"{BLOCKS}/permit.zst"
_out_of_reach: set[bytes] = set()
"""The permits that this worker could not use. Each further try might wait for a network's timeout."""


def checksums_of(files: Files) -> dict[str, int]:
    return {name: zlib.crc32(content) for name, content in files.items()}


def encoding(job: Job, name: str, size: int) -> dict[str, Any]:
    # A lost chunk reads as NaN, or as the status "not computed".
    blank = np.nan if np.dtype(job.variables[name].dtype).kind == "f" else 0
    codecs = [BloscCodec(cname="lz4", clevel=5, shuffle="shuffle")] if name in _COMPRESSED else []
    return {"chunks": job.shape(name, size), "compressors": [*codecs, Crc32cCodec()], "fill_value": blank}


@dataclasses.dataclass(frozen=True)
class Saved:
    """Sets of arrays under `blocks`. One that is damaged, or of a run with another `header`, is not there."""

    place: Place
    header: int

    def get(self, name: str) -> dict[str, np.ndarray] | None:
        content = self.place.read(f"{BLOCKS}/{name}.zst")
        with contextlib.suppress(OSError, ValueError, KeyError):
            if content and (arrays := unpacked(content)).pop("header") == self.header:
                return arrays
        return None

    def __setitem__(self, name: str, arrays: dict[str, Any]) -> None:
        self.place.write({f"{BLOCKS}/{name}.zst": packed({"header": self.header, **arrays})})

    def write_block(self, number: int, files: Files) -> dict[str, int]:
        """Write a block's files, and return their checksums. They count only once those are written too."""
        self.place.write(files)
        self[str(number)] = {"checksums": np.array(json.dumps(checksums := checksums_of(files)))}
        return checksums

    def sound_block(self, number: int, with_rows: bool) -> dict[str, int] | None:
        """Return a finished block's checksums, or None if a power cut or the like has damaged it."""
        if not (marker := self.get(str(number))):
            return None
        checksums = json.loads(marker["checksums"].item())
        if with_rows and f"{NETTED}/{number}" not in checksums:
            return None
        if not with_rows:  # an interrupted run may have had them
            checksums = {name: each for name, each in checksums.items() if not name.startswith(f"{NETTED}/")}
        contents = ((self.place.read(name), checksum) for name, checksum in checksums.items())
        return checksums if all(x is not None and zlib.crc32(x) == crc for x, crc in contents) else None


class Permit(NamedTuple):
    """A worker may write to a store while it finds this `token` there.

    That proves that it reaches the caller's own store, and not another of the same name. It also stops the
    tasks of an interrupted run from writing into a later one.
    """

    saved: Saved
    token: bytes

    @classmethod
    @contextlib.contextmanager
    def given(cls, saved: Saved, is_wanted: bool) -> Iterator[Permit | None]:
        if not is_wanted or not (shared := saved.place.for_workers()):
            yield None
            return
        saved.place.write({_PERMIT: (token := uuid.uuid4().bytes)})
        try:
            yield cls(Saved(shared, saved.header), token)
        finally:
            with contextlib.suppress(OSError):
                saved.place.delete([_PERMIT])

    def write_block(self, number: int, files: Files) -> dict[str, int] | None:
        """Return the checksums, or None if the caller must write the files."""
        with contextlib.suppress(OSError, WriteError):
            if self.token not in _out_of_reach and self.saved.place.read(_PERMIT) == self.token:
                return self.saved.write_block(number, files)
        _out_of_reach.add(self.token)
        return None


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """Some `paths`, with their rows of a host's arrays. Lazy arrays are read where the block is computed."""

    paths: range
    inputs: Mapping[str, xr.Variable]

    @classmethod
    def of(cls, paths: range, inputs: Mapping[str, xr.Variable]) -> Rows:
        return cls(paths, {name: each[paths.start : paths.stop] for name, each in inputs.items()})

    def __len__(self) -> int:
        return len(self.paths)

    def read(self) -> Arrays:
        return {str(name): each.values for name, each in xr.Dataset(self.inputs).compute().items()}


class Computed(NamedTuple):
    """A block's sums, with the `checksums` of its files if they are written, or else the `files`."""

    sums: Sums | None
    checksums: dict[str, int] | None
    files: Files


@dataclasses.dataclass(frozen=True)
class BlockTask:
    """This computes the `kept` variables of a block of up to `size` paths."""

    kept: list[str]
    with_rows: bool
    size: int
    permit: Permit | None

    def __call__(self, job: Job, block: Rows, each_date: Callable[[], None]) -> Computed:
        paths, number, exposure = block.paths, block.paths.start // self.size, job.layout.exposure
        wanted, files = [name for name in job.outputs if name in (*self.kept, SUMS)], dict[str, Any]()
        rows = [netted.NettedRows(exposure.netting)] if self.with_rows and exposure else []
        arrays = job.block(paths, wanted, block.read(), each_date=each_date, measures=rows)
        if rows:
            files[f"{NETTED}/{number}"] = arrays["pages"].tobytes()
        if rows and not number:
            files[INDEX] = packed({name: arrays[f"entries.{name}"] for name in netted.Entries._fields})
        for name in self.kept:
            values, memory = arrays.pop(name), dict[str, Any]()
            array = zarr.create_array(
                MemoryStore(memory),
                shape=job.shape(name, job.paths),
                dtype=values.dtype,
                config={"write_empty_chunks": True},
                **encoding(job, name, self.size),
            )
            array[paths.start : paths.stop] = values
            files |= {f"{name}/{key}": data.to_bytes() for key, data in memory.items() if key != ROOT}
        checksums = self.permit.write_block(number, files) if self.permit else None
        return Computed(arrays.get(SUMS), checksums, files if checksums is None else {})
