"""Writing a run to its store block by block, so that an interrupted run resumes."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import shutil
import time
import warnings
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec
from zarr.storage import MemoryStore

from simcal.errors import InputError, one_of
from simcal.files import PathLike, WriteError, user_path, whole_file
from simcal.risk.sums import Sums, merged
from simcal.simulation import sizes
from simcal.simulation.executor import Executor, Progress
from simcal.simulation.job import SUMS
from simcal.simulation.simulated import ScenarioJob
from simcal.simulation.store import netted, place
from simcal.simulation.store.folder import (
    BLOCKS,
    CHECKSUMS,
    COSTS,
    FORMAT,
    HEADER,
    INDEX,
    LOCK,
    NETTED,
    ORIGIN,
    OVERWRITE,
    REPLACEMENT,
    ROOT,
    WHOLE_REPLACEMENT,
    changed_files,
    is_of_another_version,
    last_spots,
    open_run,
    packed,
    read_header,
    stored_version,
    unpacked,
)
from simcal.simulation.store.recipe import versions

_SUMS = "sums"
_COMPRESSED = ("forward", "params", "fit_error", "status")  # constants, or mostly of float32's precision
_SAVING_SHARE = 20  # the sums are saved as often as takes this small a part of the time


def save(
    job: ScenarioJob,
    store: PathLike,
    extras: Callable[[], xr.Dataset],
    *,
    keep: Collection[str] | None = None,
    chunk_size: int | None = None,
    overwrite: bool = False,
    what_if: bool = True,
    progress: Progress | None = None,
    extras_recipe: Mapping[str, Any] | None = None,
) -> xr.Dataset:
    """Compute what the store lacks, and open it.

    `extras` makes small results to keep with the run, and `extras_recipe` is what else those depend on.
    """
    folder = user_path(store)
    asked = job.usual if keep is None else [keep] if isinstance(keep, str) else keep
    names = {one_of("each of keep", name, [*job.variables, "all"]) for name in asked}
    names |= {"discount"} & job.variables.keys()
    if "all" in names:  # Greeks cost further runs, so they are kept only by name
        names = names - {"all"} | {*job.usual, *{"value"} & job.variables.keys()}
    kept = sorted(names)
    size = sizes.block_size(job, kept, chunk_size)
    rows = netted.bytes_per_path(exposure.netting) if (exposure := job.layout.exposure) and what_if else 0
    sizes.check_memory_to_stream(job, kept, size, rows)
    needed = (job.bytes_per_path(kept) + rows) * (job.paths + size) + 2 * sizes.sums_bytes(job, job.paths)
    needed += sizes.regression_bytes(job.layout)
    remedy = "turn `what_if` off, " * bool(rows)
    if not (folder / ROOT).exists():
        sizes.check_disk(needed, folder, remedy)
    elif overwrite:
        remedy += "delete the earlier run, which otherwise stays until the new one is whole, "
        sizes.check_disk(needed, folder / REPLACEMENT, remedy)
    recipe = job.recipe | {"keep": kept, "results of the first path": job.fingerprint()}
    recipe |= extras_recipe or {}
    if (folder / WHOLE_REPLACEMENT).exists():
        with _writing_to(folder):
            place.finish_replacement(folder)
    if _is_finished(folder, recipe, overwrite):
        if progress:
            progress(job.paths * len(job.times), job.paths * len(job.times))
        return open_run(folder)
    summary = extras()
    with _writing_to(folder):
        if not _is_finished(folder, recipe, overwrite):
            with _started(folder, recipe, size) as target:
                if not (target / ROOT).exists():
                    _fill(job, target, kept, bool(rows), read_header(target)["chunk_size"], summary, progress)
    return open_run(folder, verify=False)


@contextlib.contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    """Hold the store's lock, and say what to do about a write that fails."""
    try:
        with place.locked(folder):
            yield
    except (OSError, WriteError) as error:
        if isinstance(error, OSError) and not str(error.filename).startswith(str(folder)):
            raise
        failure = f"cannot write {error.filename}: {error.strerror}" if isinstance(error, OSError) else error
        raise InputError(
            f"{failure}. What is done is kept: put that right and start the same run again, and it resumes"
        ) from None


@contextlib.contextmanager
def _started(folder: Path, recipe: dict[str, Any], size: int) -> Iterator[Path]:
    """Give the folder to fill. An earlier run stays as it is until the block has ended without an error."""
    in_place = not place.holds_run(folder) or (_is_of(folder, recipe) and not (folder / ROOT).exists())
    target = folder if in_place else folder / REPLACEMENT
    if not in_place and target.exists() and not _is_sound_start(target, recipe):
        shutil.rmtree(target)
    is_new = not (target / HEADER).exists()
    try:
        if is_new:
            header = {"format": FORMAT, "recipe": recipe, "chunk_size": size}
            _write(target, {HEADER: json.dumps(header, indent=1).encode()})
        yield target
    except BaseException:
        with contextlib.suppress(OSError):
            # Nothing was computed, and the header alone would have the corrected input refused.
            if is_new and set(os.listdir(target)) <= {HEADER, LOCK}:
                (target / HEADER).unlink(missing_ok=True)
                target.rmdir()
        raise
    if not in_place:
        place.commit_replacement(folder)


def _is_finished(folder: Path, recipe: dict[str, Any], overwrite: bool) -> bool:
    """Say whether `folder` holds this run, finished. A place that holds anything else is refused."""
    if not place.holds_run(folder) or overwrite:
        return False
    stored = read_header(folder)["recipe"]
    for key in (key for key in recipe if stored.get(key) != recipe[key]):
        raise InputError(f"{folder} holds another run, which differs in {key}: {OVERWRITE}")
    if not (folder / ROOT).exists():
        return False
    # The recipe's fingerprint covers paths and fits, but not the methods behind exposure.
    if recipe.get("portfolio") and is_of_another_version(run := open_run(folder, verify=False)):
        raise InputError(
            f"{folder} holds this run as simcal {stored_version(run)} valued it, and figures may have "
            f"moved since. `open_run` and `simcal report` still read it. To run again, {OVERWRITE}"
        )
    return True


def _is_of(folder: Path, recipe: dict[str, Any]) -> bool:
    with contextlib.suppress(InputError):
        header = read_header(folder)
        return (header["format"], header["recipe"]) == (FORMAT, recipe)
    return False


def _is_sound_start(replacement: Path, recipe: dict[str, Any]) -> bool:
    """Say whether an interrupted replacement is of this run, and undamaged if it was finished."""
    with contextlib.suppress(InputError):
        is_whole = not (replacement / ROOT).exists() or not is_of_another_version(open_run(replacement))
        return is_whole and _is_of(replacement, recipe)
    return False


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
    checksums = {HEADER: zlib.crc32((folder / HEADER).read_bytes())}
    saved = _Saved(folder, checksums[HEADER])
    if not with_rows and (folder / NETTED).exists():  # an interrupted run had them
        place.clear(folder, [NETTED])
    job.prepare(saved)
    stored = saved.get(_SUMS)
    total, waiting = Sums.from_arrays(stored) if stored else None, list[Sums | None]()
    counted = {block for block in blocks if SUMS not in job.outputs or (total and total.holds(block))}
    missing = [
        block for block in blocks if block not in counted or not saved.is_done(block.start // size, with_rows)
    ]
    executor, wants, due = Executor(), job.wants(kept), 0.0
    if missing and (wants.vega or wants.rate_rows):
        count = executor.workers
        job.with_shares(executor.map(ScenarioJob.fit_share, job, [(wants, i, count) for i in range(count)]))
    task = functools.partial(_encoded, kept, with_rows, size)
    with executor.streamed(task, job, missing, (job.paths, len(job.times)), progress) as results:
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
        summary = summary.merge(job.results(total), combine_attrs="no_conflicts")
    timings = summary[[name for name in summary if "calibrator" in summary[name].dims]].drop_attrs()
    files = _skeleton(job, kept, size, summary.drop_dims(timings.dims))
    files[COSTS] = json.dumps(timings.to_dict()).encode()
    if with_rows:
        recipe = zlib.crc32(json.dumps(job.recipe).encode())
        files[ORIGIN] = json.dumps({"recipe": recipe, "chunk_size": size}).encode()
    checksums |= {name: zlib.crc32(data) for name, data in files.items()}
    root = files.pop(ROOT)
    # The list comes first, since it tells which files are the run's own.
    _write(folder, {CHECKSUMS: json.dumps(checksums).encode()} | files | {ROOT: root})
    place.clear(folder, [BLOCKS])


def _encoded(
    kept: list[str], with_rows: bool, size: int, job: ScenarioJob, block: range, each_date: Callable[[], None]
) -> tuple[dict[str, Any], Sums | None]:
    """Return one block's chunk files, and its sums."""
    wanted, files = [name for name in job.outputs if name in (*kept, SUMS)], dict[str, Any]()
    rows = [netted.NettedRows(job.layout.exposure.netting)] if with_rows and job.layout.exposure else []
    arrays = job.block(block, wanted, each_date=each_date, measures=rows)
    if rows:
        files[f"{NETTED}/{block.start // size}"] = arrays["pages"]
        files[INDEX] = packed({name: arrays[f"entries.{name}"] for name in netted.Entries._fields})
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
        files |= {f"{name}/{key}": data.as_numpy_array() for key, data in memory.items() if key != ROOT}
    return files, arrays.get(SUMS)


def _encoding(job: ScenarioJob, name: str, size: int) -> dict[str, Any]:
    # A lost chunk reads as NaN, or as the status "not computed".
    blank = np.nan if np.dtype(job.variables[name].dtype).kind == "f" else 0
    codecs = [BloscCodec(cname="lz4", clevel=5, shuffle="shuffle")] if name in _COMPRESSED else []
    return {"chunks": job.shape(name, size), "compressors": [*codecs, Crc32cCodec()], "fill_value": blank}


def _skeleton(job: ScenarioJob, kept: list[str], size: int, summary: xr.Dataset) -> dict[str, bytes]:
    """Return every file of the store except the chunks of the kept variables."""
    encoding = {name: _encoding(job, name, size) for name in kept}
    unwritten = {
        name: da.empty(job.shape(name, job.paths), dtype=job.variables[name].dtype, chunks=-1)
        for name in kept
    }
    run = job.dataset(unwritten).merge(summary, compat="equals", combine_attrs="no_conflicts")
    run.attrs |= {"simcal_format": FORMAT, "versions": json.dumps(versions())}
    if job.layout.exposure:
        run.attrs["last_spots"] = json.dumps(last_spots(job.scenario))
    for name in [name for name, variable in run.variables.items() if variable.dtype.kind == "U"]:
        run[name] = run[name].astype(object)  # Zarr 3 specifies only strings of variable length
    memory: dict[str, Any] = {}
    with warnings.catch_warnings(action="ignore", category=zarr.errors.ZarrUserWarning):
        run.to_zarr(
            MemoryStore(memory), encoding=encoding, compute=False, safe_chunks=False, consolidated=True
        )
    return {name: data.to_bytes() for name, data in memory.items()}


def _write(folder: Path, files: dict[str, Any]) -> dict[str, int]:
    """Write the files in order, and return their checksums."""
    for name, data in files.items():
        file = folder / name
        if name in (HEADER, ROOT) or file.exists():
            with whole_file(file, sync=False) as draft:
                draft.write_bytes(data)
            continue
        try:  # it needs no draft: there is nothing to lose, and it counts only once its checksum is written
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
        except OSError as error:
            raise WriteError(f"cannot write {file}: {error.strerror}") from error
    return {name: zlib.crc32(data) for name, data in files.items()}


class _Saved:
    """Sets of arrays under `blocks`. One that is damaged, or of a run with another `header`, is not there."""

    def __init__(self, folder: Path, header: int) -> None:
        self._folder, self._header = folder, header

    def get(self, name: str) -> dict[str, np.ndarray] | None:
        try:
            arrays = unpacked((self._folder / BLOCKS / f"{name}.zst").read_bytes())
            return arrays if arrays.pop("header") == self._header else None
        except (OSError, ValueError, KeyError):
            return None

    def __setitem__(self, name: str, arrays: dict[str, Any]) -> None:
        _write(self._folder, {f"{BLOCKS}/{name}.zst": packed({"header": self._header, **arrays})})

    def checksums(self, block: int) -> dict[str, int] | None:
        marker = self.get(str(block))
        return marker and json.loads(marker["checksums"].item())  # type: ignore[return-value]

    def is_done(self, block: int, with_rows: bool) -> bool:
        """A block whose files were damaged, as by a power cut, is computed again."""
        checksums = self.checksums(block)
        if checksums is None or (with_rows and INDEX not in checksums):
            return False
        return not any(changed_files(self._folder, checksums))
