"""A job as dask arrays.

A task per stage would hold a block's surfaces for all dates between two tasks. So a block is one task, and it
learns which variables to keep when dask culls the graph, as a table reader learns its columns.
"""

from __future__ import annotations

import math
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from operator import getitem
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.delayed import Delayed, delayed
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.task_spec import Alias, DataNode, List, Task, TaskRef

from simcal.risk.sums import merged
from simcal.simulation import sizes
from simcal.simulation.executor import Executor, Packed, active_client
from simcal.simulation.job import SUMS, Job

_FAN = 4  # sums that one task merges


class _Blocks(Layer):
    """The keys (name, variable, block number). Unculled, each computes its block alone."""

    has_legacy_tasks = False

    def __init__(self, job: Job, blocks: list[range], inputs: dict[str, Any]) -> None:
        super().__init__()
        self.job, self.blocks, self.inputs = job, blocks, inputs
        self.name, self._workers = f"simcal-{uuid.uuid4().hex}", Executor().workers

    def __iter__(self) -> Iterator[Any]:
        yield self.name
        for variable in self.job.outputs:
            yield from ((self.name, variable, i) for i in range(len(self.blocks)))

    def __len__(self) -> int:
        return 1 + len(self.job.outputs) * len(self.blocks)

    def __contains__(self, key: Any) -> bool:
        return key == self.name or (isinstance(key, tuple) and key[0] == self.name)

    def __getitem__(self, key: Any) -> Any:
        if key not in self:
            raise KeyError(key)
        if key == self.name:
            return DataNode(key, Packed(self.job))
        return Task(key, getitem, self._task(None, self.name, key[2], (key[1],)), key[1])

    def _task(self, key: Any, job: str, i: int, wanted: tuple[str, ...]) -> Task:
        chunks = [TaskRef((each.name, i, *[0] * (each.ndim - 1))) for each in self.inputs.values()]
        return Task(key, _block, TaskRef(job), self.blocks[i], wanted, tuple(self.inputs), *chunks)

    def _job_for(self, wanted: Collection[str], tasks: dict[Any, Any]) -> str:
        """Return the key of the job with the regressions that `wanted` needs, and add what fits them."""
        if not (greeks := tuple(each for each in ("vega", "rate_delta") if each in wanted)):
            return self.name
        key, job, count = f"{'-'.join(greeks)}-fitted-{self.name}", TaskRef(self.name), self._workers
        if key not in tasks:
            wants = self.job.wants(greeks)
            shares = [Task((f"fit-{key}", i), _fit_share, job, (wants, i, count)) for i in range(count)]
            tasks |= {each.key: each for each in shares}
            tasks[key] = Task(key, _with_shares, job, List(*(each.ref() for each in shares)))
        return key

    def is_materialized(self) -> bool:
        return False

    def get_output_keys(self) -> Any:
        return self.keys()

    def cull(self, keys: set[Any], all_hlg_keys: Collection[Any]) -> tuple[Layer, dict[Any, set[Any]]]:
        wanted = defaultdict(list)
        for key in keys:
            if key in self and key != self.name:
                wanted[key[2]].append(key[1])
        tasks: dict[Any, Any] = {self.name: self[self.name]} if wanted or self.name in keys else {}
        for i, variables in wanted.items():
            variables.sort()
            together = (f"block-{'-'.join(variables)}-{self.name}", i)
            tasks[together] = self._task(together, self._job_for(variables, tasks), i, tuple(variables))
            for variable in variables:
                key = (self.name, variable, i)
                tasks[key] = Task(key, getitem, TaskRef(together), variable)
        return MaterializedLayer(tasks, self.annotations), {
            key: set(task.dependencies - tasks.keys()) for key, task in tasks.items()
        }


def _fit_share(job: Packed, share: Any) -> Any:
    return job.content.fit_share(share)


def _with_shares(job: Packed, shares: Any) -> Packed:
    return job.replaced(job.content.with_shares(shares))


def _block(job: Packed, paths: range, wanted: tuple[str, ...], names: tuple[str, ...], *chunks: Any) -> Any:
    return job.content.block(paths, wanted, dict(zip(names, chunks, strict=True)))


def _guarded(array: Any, variable: str) -> da.Array:
    """Refuse to be loaded whole where that cannot fit. Slices and reductions are not affected.

    The hook is set on the instance because xarray will not compute a subclass together with plain arrays.
    """
    finish, needed = array.__dask_postcompute__(), 2 * array.nbytes  # the chunks and their concatenation

    def checked() -> Any:
        if active_client() is None:
            sizes.check_memory(needed, f"loading {variable} whole", "select or reduce it, or use a store")
        return finish

    array.__dask_postcompute__ = checked
    return array


def lazy_run(job: Job, chunk_size: int | None, inputs: dict[str, xr.Variable] | None = None) -> xr.Dataset:
    """Return a job as a lazy Dataset. `inputs` are a host's arrays, which are cut into blocks too."""
    size = sizes.block_size(job, job.usual, chunk_size)
    sizes.check_memory_to_stream(job, (), size)
    job.prepare()
    chunked = {}
    for name, each in (inputs or {}).items():
        shape = (size, *each.shape[1:])
        # An array in memory gets no name, which would be a hash of all of it.
        chunked[name] = (
            each.data.rechunk(shape) if each.chunks else da.from_array(each.values, shape, name=False)
        )
    shared = _Blocks(job, sizes.blocks(job.paths, size), chunked)
    run = job.dataset({variable: _node_array(shared, variable) for variable in job.variables})
    return run.merge(_results(shared), combine_attrs="no_conflicts") if SUMS in job.outputs else run


def _graph(shared: _Blocks, name: str, tasks: Iterable[Any]) -> HighLevelGraph:
    below = HighLevelGraph.from_collections(shared.name, shared, list(shared.inputs.values()))
    layers = {**below.layers, name: {task.key: task for task in tasks}}
    return HighLevelGraph(layers, {**below.dependencies, name: {shared.name}})


def _node_array(shared: _Blocks, variable: str) -> da.Array:
    name, shape = f"{variable}-{shared.name}", shared.job.shape(variable, 1)[1:]
    aliases = (
        Alias((name, i, *[0] * len(shape)), (shared.name, variable, i)) for i in range(len(shared.blocks))
    )
    chunks = tuple(map(len, shared.blocks)), *((size,) for size in shape)
    dtype = shared.job.variables[variable].dtype
    return _guarded(da.Array(_graph(shared, name, aliases), name, chunks, dtype), variable)


def _results(shared: _Blocks) -> xr.Dataset:
    """Return the run's figures, which all come from one tree of sums."""
    name, job = f"exposure-{shared.name}", shared.job
    level, tasks = [TaskRef((shared.name, SUMS, i)) for i in range(len(shared.blocks))], list[Task]()
    while len(level) > 1:
        parents = [
            Task((f"merge-{name}", len(tasks) + i), merged, List(*level[i * _FAN : (i + 1) * _FAN]))
            for i in range(math.ceil(len(level) / _FAN))
        ]
        level, tasks = [task.ref() for task in parents], tasks + parents
    tasks.append(Task(name, _finished, TaskRef(shared.name), level[0]))
    total, exposure = Delayed(name, _graph(shared, name, tasks)), job.results(None)
    for label, figure in exposure.data_vars.items():
        figure.data = da.from_delayed(delayed(_figure)(total, label), figure.shape, figure.dtype)
    return exposure


def _finished(job: Packed, sums: Any) -> xr.Dataset:
    return job.content.results(sums)


def _figure(exposure: xr.Dataset, name: str) -> np.ndarray:
    return exposure[name].values
