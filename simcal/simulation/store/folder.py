"""A run on disk: a Zarr store that is written block by block, and resumes.

simcal.json     the format version, the recipe and the chunk size; written first
NAME/c/...      chunks, encoded by the workers and written by the one process that holds `lock`
netted/N        block N's rows of netted values, for `what_if`
netted/index    what those rows hold
netted/run.json which run they are of
blocks/N.zst    block N's checksums; written after its chunks
blocks/*.zst    the trades' regressions, and the sums of the blocks so far: plain arrays, for a resume
checksums.json  of every file of the finished run
zarr.json       written last, so that no Zarr reader opens an unfinished store

Format 1 has no `netted`, and compresses nothing.
"""

from __future__ import annotations

import contextlib
import functools
import io
import json
import os
import shutil
import time
import warnings
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import dask.array as da
import filelock
import numpy as np
import xarray as xr
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec
from zarr.storage import MemoryStore

from simcal.errors import InputError, one_of
from simcal.pricing.regression.batches import SLOPES
from simcal.risk.sums import Sums, merged
from simcal.scenarios.scenario import Scenario
from simcal.simulation import sizes
from simcal.simulation.executor import Progress, mapped, streamed, worker_count
from simcal.simulation.job import SUMS
from simcal.simulation.simulated import ScenarioJob
from simcal.simulation.store import netted
from simcal.simulation.store.pages import ZSTD, decompressed, read_rows
from simcal.simulation.store.recipe import versions

FORMAT = 2
_HEADER, _BLOCKS, _CHECKSUMS, _ROOT, _LOCK = "simcal.json", "blocks", "checksums.json", "zarr.json", "lock"
_COSTS = "costs.json"  # outside the arrays, whose bits are the same in every repeat
_NETTED, _INDEX, _ORIGIN = "netted", "netted/index", "netted/run.json"
_SUMS = "sums"
_COMPRESSED = ("forward", "params", "fit_error", "status")  # constants, or mostly of float32's precision
_SAME_SPOT = 1e-4  # paths are float32, and their last bits depend on the machine
_SAVING_SHARE = 20  # the sums are saved as often as takes this small a part of the time
_OVERWRITE = "choose another place, or replace it with --overwrite (overwrite=True in Python)"


def save(
    job: ScenarioJob,
    store: str | os.PathLike[str],
    extras: Callable[[], xr.Dataset],
    *,
    keep: Collection[str] | None = None,
    chunk_size: int | None = None,
    overwrite: bool = False,
    what_if: bool = True,
    progress: Progress | None = None,
) -> xr.Dataset:
    """Compute what the store lacks, and open it. `extras` makes small results to keep with the run."""
    folder = Path(store)
    asked = job.usual if keep is None else [keep] if isinstance(keep, str) else keep
    names = {one_of("each of keep", name, [*job.variables, "all"]) for name in asked}
    names |= {"discount"} & job.variables.keys()
    if "all" in names:  # Greeks cost further runs, so they are kept only by name
        names = names - {"all"} | {*job.usual, *{"value"} & job.variables.keys()}
    kept = sorted(names)
    size = sizes.block_size(job, kept, chunk_size, worker_count())
    rows = netted.bytes_per_path(job.plan.netting) if job.plan and what_if else 0
    sizes.check_memory_to_stream(job, kept, size, rows)
    if overwrite or not (folder / _ROOT).exists():
        needed = (job.bytes_per_path(kept) + rows) * (job.paths + size) + 2 * job.sums_bytes(job.paths)
        sizes.check_disk(needed + job.prepared_bytes(), folder, "turn `what_if` off, " * bool(rows))
    recipe = job.recipe | {"keep": kept, "results of the first path": job.fingerprint()}
    if _is_finished(folder, recipe, overwrite):
        if progress:
            progress(job.paths * len(job.times), job.paths * len(job.times))
        return open_run(folder)
    summary = extras()
    try:
        with _locked(folder):
            if not _is_finished(folder, recipe, overwrite):
                if not _can_resume(folder, recipe):
                    _start(folder, {"format": FORMAT, "recipe": recipe, "chunk_size": size})
                _fill(job, folder, kept, bool(rows), _header(folder)["chunk_size"], summary, progress)
    except OSError as error:
        if not str(error.filename).startswith(str(folder)):
            raise
        raise InputError(
            f"cannot write {error.filename}: {error.strerror}. "
            "What is done is kept: put that right and start the same run again, and it resumes"
        ) from None
    return open_run(folder, verify=False)


def open_run(store: str | os.PathLike[str], *, verify: bool = True) -> xr.Dataset:
    """A finished run as a lazy Dataset. `verify` first checks that no file has changed, by reading all."""
    folder = Path(store)
    _header(folder)
    if not (folder / _ROOT).exists():
        raise InputError(f"{folder} is unfinished: start the same run again, and it resumes")
    if verify:
        for name in _changed(folder, _read_json(folder, _CHECKSUMS)):
            raise _damaged(folder, name)
    run = xr.open_zarr(folder, consolidated=True)
    run = run.merge(xr.Dataset.from_dict(_read_json(folder, _COSTS)), combine_attrs="override")
    run.encoding["source"] = str(folder.absolute())
    return run


class StoredRows:
    """The netted rows of a finished run, in blocks of `size` paths."""

    def __init__(self, folder: Path, size: int, paths: int) -> None:
        self._folder, self._size, self._paths = folder, size, paths
        try:
            self.entries = netted.Entries(**_unpacked((folder / _INDEX).read_bytes()))
        except (OSError, ValueError, TypeError):
            raise _damaged(folder, _INDEX) from None

    @classmethod
    def of(cls, run: xr.Dataset) -> StoredRows | None:
        """None unless the store that `run` was opened from has rows, and still holds that run."""
        if "source" not in run.encoding or not ((folder := Path(run.encoding["source"])) / _ORIGIN).is_file():
            return None
        origin = _read_json(folder, _ORIGIN)
        if any(_changed(folder, {_ORIGIN: _read_json(folder, _CHECKSUMS).get(_ORIGIN)})):
            raise _damaged(folder, _ORIGIN)
        if origin["recipe"] != zlib.crc32(run.attrs["recipe"].encode()):
            return None
        return cls(folder, origin["chunk_size"], run.attrs["paths"])

    def read(self, rows: np.ndarray, paths: range) -> np.ndarray:
        """(row, path), for increasing `rows`."""
        parts = []
        for first in range(paths.start // self._size * self._size, paths.stop, self._size):
            name = f"{_NETTED}/{first // self._size}"
            try:
                block = read_rows(self._folder / name, rows, min(self._size, self._paths - first))
            except (OSError, ValueError, IndexError):
                raise _damaged(self._folder, name) from None
            parts.append(block[:, max(paths.start - first, 0) : paths.stop - first])
        return np.concatenate(parts, axis=1, dtype=float)


def is_outdated(run: xr.Dataset, scenario: Scenario) -> bool:
    """Whether another version of simcal stored `run`, or `scenario` now has other paths, as after a change
    to a plug-in."""
    if "simcal_format" not in run.attrs:
        return False
    if _is_of_another_version(run):
        return True
    then, now = json.loads(run.attrs["last_spots"]), _last_spots(scenario)
    return len(then) != len(now) or not np.allclose(then, now, rtol=_SAME_SPOT, atol=0)


def _version(run: xr.Dataset) -> str:
    return json.loads(run.attrs["versions"])["simcal"]


def _is_of_another_version(run: xr.Dataset) -> bool:
    return (run.attrs["simcal_format"], _version(run)) != (FORMAT, version("simcal"))


def _last_spots(scenario: Scenario) -> list[float]:
    """Of the first path."""
    *_, last = scenario.steps(1)
    return [float(nodes.spot[0]) for nodes in last.nodes.values()]


def _header(folder: Path) -> dict[str, Any]:
    if not (folder / _HEADER).is_file():
        raise InputError(
            f"{folder} is not a simcal run" if folder.exists() else f"there is no run at {folder}"
        )
    header = _read_json(folder, _HEADER)
    if header.get("format") not in range(1, FORMAT + 1):
        raise InputError(
            f"{folder} has format {header.get('format')!r}, and this simcal reads formats up to {FORMAT}"
        )
    if not (isinstance(header.get("recipe"), dict) and isinstance(header.get("chunk_size"), int)):
        raise _damaged(folder, _HEADER)
    return header


def _is_finished(folder: Path, recipe: dict[str, Any], overwrite: bool) -> bool:
    """Refuses a place that holds anything but this run."""
    if not ((folder / _HEADER).is_file() and b'"recipe"' in (folder / _HEADER).read_bytes()):
        if folder.is_file() or (folder.is_dir() and set(os.listdir(folder)) - {_LOCK, f"{_HEADER}.part"}):
            raise InputError(
                f"{folder} exists and is not a simcal run, so it is left alone: choose another place"
            )
        return False
    if overwrite:
        return False
    stored = _header(folder)["recipe"]
    for key in (key for key in recipe if stored.get(key) != recipe[key]):
        raise InputError(f"{folder} holds another run, which differs in {key}: {_OVERWRITE}")
    if not (folder / _ROOT).exists():
        return False
    # The recipe's fingerprint covers paths and fits, but not the methods behind exposure.
    if recipe.get("portfolio") and _is_of_another_version(run := open_run(folder, verify=False)):
        raise InputError(
            f"{folder} holds this run as simcal {_version(run)} valued it, and figures may have moved since. "
            f"`open_run` and `simcal report` still read it. To run again, {_OVERWRITE}"
        )
    return True


def _can_resume(folder: Path, recipe: dict[str, Any]) -> bool:
    with contextlib.suppress(InputError):
        header = _header(folder)
        return (header["format"], header["recipe"]) == (FORMAT, recipe) and not (folder / _ROOT).exists()
    return False


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder / _LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"another run is writing {folder}: wait for it, or choose another place") from None
    with held:
        yield


def _start(folder: Path, header: dict[str, Any]) -> None:
    """Remove an earlier run's arrays, and leave the files that the user has put among them."""
    for name in (_ROOT, _CHECKSUMS, _COSTS):  # the root first: an interruption leaves an unfinished run
        (folder / name).unlink(missing_ok=True)
    for entry in list(folder.iterdir()):
        if entry.name in (_BLOCKS, _NETTED) or (entry.is_dir() and set(os.listdir(entry)) <= {"c", _ROOT}):
            shutil.rmtree(entry)
    _write(folder, {_HEADER: json.dumps(header, indent=1).encode()})


def _fill(
    job: ScenarioJob,
    folder: Path,
    kept: list[str],
    with_rows: bool,
    size: int,
    summary: xr.Dataset,
    progress: Progress | None,
) -> None:
    blocks = sizes.blocks(job.paths, size)
    checksums = {_HEADER: zlib.crc32((folder / _HEADER).read_bytes())}
    saved = _Saved(folder, checksums[_HEADER])
    if not with_rows:  # an interrupted run may have had them
        shutil.rmtree(folder / _NETTED, ignore_errors=True)
    job.prepare(saved)
    stored = saved.get(_SUMS)
    total, waiting = Sums.from_arrays(stored) if stored else None, list[Sums]()
    counted = {block for block in blocks if not job.plan or (total and total.holds(block))}
    missing = [
        block for block in blocks if block not in counted or not saved.is_done(block.start // size, with_rows)
    ]
    if missing and SLOPES.keys() & kept:
        count = worker_count()
        job.with_shares(mapped(ScenarioJob.fit_share, job, [(kept, i, count) for i in range(count)]))
    due = 0.0
    with streamed(functools.partial(_encoded, kept, with_rows, size), job, missing, progress) as results:
        for block in missing:
            files, sums = next(results)
            saved[str(block.start // size)] = {"checksums": np.array(json.dumps(_write(folder, files)))}
            waiting += [] if block in counted else [sums]
            del files, sums
            if waiting and block != missing[-1] and (start := time.monotonic()) >= due:
                total, waiting = merged([*waiting, total]), []
                saved[_SUMS] = total.to_arrays()
                due = start + _SAVING_SHARE * (time.monotonic() - start)
    for number in range(len(blocks)):
        checksums |= saved.checksums(number) or {}
    if total := merged([*waiting, total]):
        summary = summary.merge(job.exposure(total), combine_attrs="no_conflicts")
    timings = summary[[name for name in summary if "calibrator" in summary[name].dims]].drop_attrs()
    files = _skeleton(job, kept, size, summary.drop_dims(timings.dims))
    files[_COSTS] = json.dumps(timings.to_dict()).encode()
    if with_rows:
        recipe = zlib.crc32(json.dumps(job.recipe).encode())
        files[_ORIGIN] = json.dumps({"recipe": recipe, "chunk_size": size}).encode()
    checksums |= {name: zlib.crc32(data) for name, data in files.items()}
    root = files.pop(_ROOT)
    _write(folder, files | {_CHECKSUMS: json.dumps(checksums).encode(), _ROOT: root})
    shutil.rmtree(folder / _BLOCKS)


def _encoded(
    kept: list[str], with_rows: bool, size: int, job: ScenarioJob, block: range, each_date: Callable[[], None]
) -> tuple[dict[str, Any], Sums | None]:
    """One block's chunk files, and its sums."""
    wanted, files = [name for name in job.outputs if name in (*kept, SUMS)], dict[str, Any]()
    recorder = netted.Recorder(job.plan.netting, block, job.paths) if with_rows else None
    arrays = job.block(block, wanted, each_date=each_date, tally=recorder)
    if recorder:
        rows, entries = recorder.finish()
        files |= {f"{_NETTED}/{block.start // size}": rows, _INDEX: _packed(entries._asdict())}
    for name in kept:
        values, memory = arrays.pop(name), dict[str, Any]()
        array = zarr.create_array(
            MemoryStore(memory),
            shape=job.shape(name, job.paths),
            dtype=values.dtype,
            config={"write_empty_chunks": True},
            **_encoding(job, name, size),
        )
        array[block.start : block.stop] = values
        files |= {f"{name}/{key}": data.as_numpy_array() for key, data in memory.items() if key != _ROOT}
    return files, arrays.get(SUMS)


def _encoding(job: ScenarioJob, name: str, size: int) -> dict[str, Any]:
    # A lost chunk reads as NaN, or as the status "not computed".
    blank = np.nan if np.dtype(job.variables[name].dtype).kind == "f" else 0
    codecs = [BloscCodec(cname="lz4", clevel=5, shuffle="shuffle")] if name in _COMPRESSED else []
    return {"chunks": job.shape(name, size), "compressors": [*codecs, Crc32cCodec()], "fill_value": blank}


def _skeleton(job: ScenarioJob, kept: list[str], size: int, summary: xr.Dataset) -> dict[str, bytes]:
    """Every file of the store except the chunks of the kept variables."""
    encoding = {name: _encoding(job, name, size) for name in kept}
    unwritten = {
        name: da.empty(job.shape(name, job.paths), dtype=job.variables[name].dtype, chunks=-1)
        for name in kept
    }
    run = job.dataset(unwritten).merge(summary, compat="equals", combine_attrs="no_conflicts")
    run.attrs |= {"simcal_format": FORMAT, "versions": json.dumps(versions())}
    if job.plan:
        run.attrs["last_spots"] = json.dumps(_last_spots(job.given))
    for name in [name for name, variable in run.variables.items() if variable.dtype.kind == "U"]:
        run[name] = run[name].astype(object)  # Zarr 3 specifies only strings of variable length
    memory: dict[str, Any] = {}
    with warnings.catch_warnings(action="ignore", category=zarr.errors.ZarrUserWarning):
        run.to_zarr(
            MemoryStore(memory), encoding=encoding, compute=False, safe_chunks=False, consolidated=True
        )
    return {name: data.to_bytes() for name, data in memory.items()}


def _write(folder: Path, files: dict[str, Any]) -> dict[str, int]:
    """Write each file whole or not at all, in order, and return the checksums."""
    for name, data in files.items():
        file, part = folder / name, folder / f"{name}.part"
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            part.write_bytes(data)
            part.replace(file)
        except OSError as error:
            part.unlink(missing_ok=True)
            raise OSError(error.errno, error.strerror, str(file)) from None
    return {name: zlib.crc32(data) for name, data in files.items()}


class _Saved:
    """Sets of arrays under `blocks`. One that is damaged, or of a run with another `header`, is not there."""

    def __init__(self, folder: Path, header: int) -> None:
        self._folder, self._header = folder, header

    def get(self, name: str) -> dict[str, np.ndarray] | None:
        try:
            arrays = _unpacked((self._folder / _BLOCKS / f"{name}.zst").read_bytes())
            return arrays if arrays.pop("header") == self._header else None
        except (OSError, ValueError, KeyError):
            return None

    def __setitem__(self, name: str, arrays: dict[str, Any]) -> None:
        _write(self._folder, {f"{_BLOCKS}/{name}.zst": _packed({"header": self._header, **arrays})})

    def checksums(self, block: int) -> dict[str, int] | None:
        marker = self.get(str(block))
        return marker and json.loads(marker["checksums"].item())  # type: ignore[return-value]

    def is_done(self, block: int, with_rows: bool) -> bool:
        """A block whose files were damaged, as by a power cut, is computed again."""
        checksums = self.checksums(block)
        if checksums is None or (with_rows and _INDEX not in checksums):
            return False
        return not any(_changed(self._folder, checksums))


def _packed(arrays: dict[str, Any]) -> bytes:
    content = io.BytesIO()
    np.savez(content, **arrays)
    return ZSTD.encode(content.getbuffer())


def _unpacked(content: bytes) -> dict[str, np.ndarray]:
    """Raises ValueError if it is damaged."""
    try:
        with np.load(io.BytesIO(decompressed(content)), allow_pickle=False) as archive:
            return dict(archive)
    except (EOFError, NotImplementedError, zipfile.BadZipFile) as error:
        raise ValueError(str(error)) from None


def _changed(folder: Path, checksums: dict[str, Any]) -> Iterator[str]:
    for name, checksum in checksums.items():
        if not (folder / name).is_file() or zlib.crc32((folder / name).read_bytes()) != checksum:
            yield name


def _read_json(folder: Path, name: str) -> dict[str, Any]:
    with contextlib.suppress(FileNotFoundError, ValueError):
        if isinstance(content := json.loads((folder / name).read_bytes()), dict):
            return content
    raise _damaged(folder, name)


def _damaged(folder: Path, name: str) -> InputError:
    return InputError(
        f"{folder} is damaged: {name} is missing, truncated or altered. Repeat the run: {_OVERWRITE}"
    )
