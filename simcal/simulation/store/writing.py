"""Writing a run to its store block by block, so that an interrupted run resumes."""

from __future__ import annotations

import contextlib
import json
import time
import warnings
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import dask.array as da
import xarray as xr
import zarr
from zarr.storage import MemoryStore

from simcal.errors import InputError, one_of
from simcal.files import WriteError
from simcal.risk.sums import Sums, merged
from simcal.simulation import sizes
from simcal.simulation.executor import Executor, Progress
from simcal.simulation.job import SUMS, Job
from simcal.simulation.store import netted, replacing
from simcal.simulation.store.blocks import BlockTask, Permit, Rows, Saved, checksums_of, encoding
from simcal.simulation.store.folder import (
    BLOCKS,
    CHECKSUMS,
    COSTS,
    FORMAT,
    HEADER,
    NETTED,
    ORIGIN,
    OVERWRITE,
    REPLACEMENT,
    ROOT,
    WHOLE_REPLACEMENT,
    CheckedFiles,
    StoreLike,
    is_of_another_version,
    last_spots,
    opened,
    place_of,
    read_header,
    reading,
    stored_version,
)
from simcal.simulation.store.place import LOCK, Place
from simcal.simulation.store.recipe import versions

_SUMS = "sums"
_SAVING_SHARE = 20  # the sums are saved as often as takes this small a part of the time


class _Order(NamedTuple):
    """What is to be computed. The fields are as in `save`."""

    job: Job
    inputs: Mapping[str, xr.Variable]
    kept: list[str]
    with_rows: bool
    progress: Progress | None
    conclusions: Callable[[xr.Dataset], xr.Dataset] | None


def save(
    job: Job,
    store: StoreLike,
    extras: Callable[[], xr.Dataset] = xr.Dataset,
    *,
    inputs: Mapping[str, xr.Variable] | None = None,
    keep: Collection[str] | None = None,
    chunk_size: int | None = None,
    overwrite: bool = False,
    what_if: bool = True,
    progress: Progress | None = None,
    conclusions: Callable[[xr.Dataset], xr.Dataset] | None = None,
    extras_recipe: Mapping[str, Any] | None = None,
) -> xr.Dataset:
    """Compute what the store lacks, and open it. `inputs` are a host's arrays, with the paths first.

    `extras` makes small results to keep with the run, and `conclusions` draws more from the computed run,
    before it replaces any earlier one. `extras_recipe` is what else those depend on.
    """
    place, inputs = place_of(store), inputs or {}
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
    with reading(place):
        if not place.has(ROOT):
            place.check_room(needed, remedy)
        elif overwrite:
            remedy += "delete the earlier run, which otherwise stays until the new one is whole, "
            place.below(REPLACEMENT).check_room(needed, remedy)
        first_path = job.fingerprint(Rows.of(range(1), inputs).read())
        recipe = job.recipe | {"keep": kept, "results of the first path": first_path, **(extras_recipe or {})}
        if place.has(WHOLE_REPLACEMENT):
            with _writing_to(place):
                pass
        if _is_finished(place, recipe, overwrite):
            if progress:
                progress(job.paths * len(job.times), job.paths * len(job.times))
            return opened(place, verify=True)
    summary = extras()
    with _writing_to(place) as held:
        if not _is_finished(held, recipe, overwrite):
            with _started(held, recipe, size) as target:
                if not target.has(ROOT):
                    _fill(_Order(job, inputs, kept, bool(rows), progress, conclusions), target, summary)
    return opened(place, verify=False)


@contextlib.contextmanager
def _writing_to(place: Place) -> Iterator[Place]:
    """Hold the store's lock, finish an interrupted replacement, and say what to do about a failed write."""
    try:
        with place.locked() as held:
            replacing.finish_replacement(held)
            yield held
    except (OSError, WriteError) as error:
        if isinstance(error, OSError) and not str(error.filename).startswith(place.address):
            raise
        failure = f"cannot write {error.filename}: {error.strerror}" if isinstance(error, OSError) else error
        raise InputError(
            f"{failure}. What is done is kept: put that right and start the same run again, and it resumes"
        ) from None


@contextlib.contextmanager
def _started(place: Place, recipe: dict[str, Any], size: int) -> Iterator[Place]:
    """Give the place to fill. An earlier run stays as it is until the block has ended without an error."""
    in_place = not replacing.holds_run(place) or (_is_of(place, recipe) and not place.has(ROOT))
    target = place if in_place else place.below(REPLACEMENT)
    if not in_place and not _is_sound_start(target, recipe):
        place.remove(REPLACEMENT)
    is_new = not target.has(HEADER)
    try:
        if is_new:
            header = {"format": FORMAT, "recipe": recipe, "chunk_size": size}
            target.write({HEADER: json.dumps(header, indent=1).encode()}, whole=True)
        yield target
    except BaseException:
        with contextlib.suppress(OSError):
            # Nothing was computed, and the header alone would have the corrected input refused.
            if is_new and not any(map(target.names, target.entries() - {HEADER, LOCK})):
                place.delete([HEADER if in_place else f"{REPLACEMENT}/{HEADER}"])
        raise
    if not in_place:
        replacing.commit_replacement(place)


def _is_finished(place: Place, recipe: dict[str, Any], overwrite: bool) -> bool:
    """Say whether `place` holds this run, finished. A place that holds anything else is refused."""
    if not replacing.holds_run(place) or overwrite:
        return False
    stored = read_header(place)["recipe"]
    for key in (key for key in recipe if stored.get(key) != recipe[key]):
        raise InputError(f"{place} holds another run, which differs in {key}: {OVERWRITE}")
    if not place.has(ROOT):
        return False
    # The recipe's fingerprint covers paths and fits, but not the methods behind exposure.
    if recipe.get("portfolio") and is_of_another_version(run := opened(place, verify=False)):
        raise InputError(
            f"{place} holds this run as simcal {stored_version(run)} valued it, and figures may have "
            f"moved since. `open_run` and `simcal report` still read it. To run again, {OVERWRITE}"
        )
    return True


def _is_of(place: Place, recipe: dict[str, Any]) -> bool:
    with contextlib.suppress(InputError):
        header = read_header(place)
        return (header["format"], header["recipe"]) == (FORMAT, recipe)
    return False


def _is_sound_start(replacement: Place, recipe: dict[str, Any]) -> bool:
    """Say whether an interrupted replacement is of this run, and undamaged if it was finished."""
    with contextlib.suppress(InputError):
        return _is_of(replacement, recipe) and (
            not replacement.has(ROOT) or not is_of_another_version(opened(replacement, verify=True))
        )
    return False


def _fill(order: _Order, place: Place, summary: xr.Dataset) -> None:
    job, size = order.job, read_header(place)["chunk_size"]
    header = zlib.crc32(place.read(HEADER) or b"")
    if not order.with_rows:  # an interrupted run may have had them
        replacing.clear(place, [NETTED])
    checksums, total = _compute_blocks(order, Saved(place, header), size)
    checksums = {HEADER: header} | checksums
    if total:
        summary = summary.merge(job.results(total), combine_attrs="no_conflicts")
    files = _skeleton(order, size, summary)
    if order.conclusions:
        drawn = order.conclusions(CheckedFiles(place, checksums, files).dataset())
        files = _skeleton(order, size, summary.merge(drawn, combine_attrs="no_conflicts"))
    checksums |= checksums_of(files)
    root = files.pop(ROOT)
    # The list comes first, since it tells which files are the run's own.
    place.write({CHECKSUMS: json.dumps(checksums).encode()})
    place.write(files)
    place.write({ROOT: root}, whole=True)
    replacing.clear(place, [BLOCKS])


def _compute_blocks(order: _Order, saved: Saved, size: int) -> tuple[dict[str, int], Sums | None]:
    """Compute the blocks that are missing. Return the checksums of all blocks' files, and all their sums."""
    job, blocks = order.job, sizes.blocks(order.job.paths, size)
    job.prepare(saved)
    stored, markers = saved.get(_SUMS), saved.place.names(BLOCKS)
    total, waiting = Sums.from_arrays(stored) if stored else None, list[Sums | None]()
    counted = {block for block in blocks if SUMS not in job.outputs or (total and total.holds(block))}
    written = {
        block: saved.sound_block(number, order.with_rows)
        if block in counted and f"{BLOCKS}/{number}.zst" in markers
        else None
        for number, block in enumerate(blocks)
    }
    missing = [Rows.of(block, order.inputs) for block in blocks if written[block] is None]
    executor, wants, due = Executor(), job.wants(order.kept), 0.0
    if missing and (wants.vega_rows or wants.rate_rows):
        count = executor.workers
        job.with_shares(executor.map(Job.fit_share, job, [(wants, i, count) for i in range(count)]))
    with Permit.given(saved, executor.is_remote) as permit:
        task = BlockTask(order.kept, order.with_rows, size, permit)
        with executor.streamed(task, job, missing, (job.paths, len(job.times)), order.progress) as results:
            for block in (each.paths for each in missing):
                sums, checksums, files = next(results)
                written[block] = (
                    saved.write_block(block.start // size, files) if checksums is None else checksums
                )
                waiting += [] if block in counted else [sums]
                del files, sums
                if waiting and block != missing[-1].paths and (start := time.monotonic()) >= due:
                    total, waiting = merged([*waiting, total]), []
                    saved[_SUMS] = total.to_arrays()
                    due = start + _SAVING_SHARE * (time.monotonic() - start)
    every = {name: checksum for each in written.values() for name, checksum in (each or {}).items()}
    return every, merged([*waiting, total])


def _skeleton(order: _Order, size: int, summary: xr.Dataset) -> dict[str, bytes]:
    """Return every file of the finished run except its header, its checksums and its blocks' files."""
    job, kept = order.job, order.kept
    timings = summary[[name for name in summary if "calibrator" in summary[name].dims]].drop_attrs()
    unwritten = {
        name: da.empty(job.shape(name, job.paths), dtype=job.variables[name].dtype, chunks=-1)
        for name in kept
    }
    run = job.dataset(unwritten)
    run = run.merge(summary.drop_dims(timings.dims), compat="equals", combine_attrs="no_conflicts")
    recipe = json.dumps(job.recipe)
    run.attrs |= {"recipe": recipe, "simcal_format": FORMAT, "versions": json.dumps(versions())}
    if job.layout.exposure:
        run.attrs["last_spots"] = json.dumps(last_spots(job.setup.source))
    for name in [name for name, variable in run.variables.items() if variable.dtype.kind == "U"]:
        run[name] = run[name].astype(object)  # Zarr 3 specifies only strings of variable length
    memory, encodings = dict[str, Any](), {name: encoding(job, name, size) for name in kept}
    with warnings.catch_warnings(action="ignore", category=zarr.errors.ZarrUserWarning):
        run.to_zarr(
            MemoryStore(memory), encoding=encodings, compute=False, safe_chunks=False, consolidated=True
        )
    files = {name: data.to_bytes() for name, data in memory.items()}
    files[COSTS] = json.dumps(timings.to_dict()).encode()
    if order.with_rows:
        files[ORIGIN] = json.dumps({"recipe": zlib.crc32(recipe.encode()), "chunk_size": size}).encode()
    return files
