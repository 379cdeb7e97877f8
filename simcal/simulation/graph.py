"""A job as dask arrays.

A task per stage would hold a block's surfaces for all dates between two tasks. So a block is one task, and it
learns which variables to keep when dask culls the graph, as a table reader learns its columns.
"""

from __future__ import annotations

import uuid
from collections import defaultdict
from collections.abc import Collection, Iterator
from operator import getitem
from typing import Any

import dask.array as da
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.task_spec import Alias, DataNode, Task, TaskRef

from simcal.simulation import sizes
from simcal.simulation.job import Job
from simcal.simulation.workers import active_client


class _Blocks(Layer):
    """The keys (name, variable, block number). Unculled, each computes its block alone."""

    has_legacy_tasks = False

    def __init__(self, job: Job, blocks: list[range]) -> None:
        super().__init__()
        self.job, self.blocks = job, blocks
        self.name = f"simcal-{uuid.uuid4().hex}"

    def __iter__(self) -> Iterator[Any]:
        yield self.name
        for variable in self.job.variables:
            yield from ((self.name, variable, i) for i in range(len(self.blocks)))

    def __len__(self) -> int:
        return 1 + len(self.job.variables) * len(self.blocks)

    def __contains__(self, key: Any) -> bool:
        return key == self.name or (isinstance(key, tuple) and key[0] == self.name)

    def __getitem__(self, key: Any) -> Any:
        if key not in self:
            raise KeyError(key)
        if key == self.name:
            return DataNode(key, self.job)
        return Task(key, getitem, self._block(None, key[2], (key[1],)), key[1])

    def _block(self, key: Any, i: int, wanted: tuple[str, ...]) -> Task:
        return Task(key, Job.block, TaskRef(self.name), self.blocks[i], wanted)

    def is_materialized(self) -> bool:
        return False

    def get_output_keys(self) -> Any:
        return self.keys()

    def cull(self, keys: set[Any], all_hlg_keys: Collection[Any]) -> tuple[Layer, dict[Any, set[Any]]]:
        wanted = defaultdict(list)
        for key in keys:
            if key in self and key != self.name:
                wanted[key[2]].append(key[1])
        tasks: dict[Any, Any] = {self.name: self[self.name]} if wanted else {}
        for i, variables in wanted.items():
            variables.sort()
            together = (f"block-{'-'.join(variables)}-{self.name}", i)
            tasks[together] = self._block(together, i, tuple(variables))
            for variable in variables:
                key = (self.name, variable, i)
                tasks[key] = Task(key, getitem, TaskRef(together), variable)
        return MaterializedLayer(tasks, self.annotations), {key: set() for key in tasks}


class _Array(da.Array):
    """Refuses to be loaded whole where it cannot fit. Slices and reductions of it are plain arrays."""

    def __dask_postcompute__(self) -> Any:
        if active_client() is None:
            sizes.check_memory(
                2 * self.nbytes,  # the chunks and their concatenation
                f"loading {self.name.split('-')[0]} whole",
                "select or reduce it first, or write the run to a store",
            )
        return super().__dask_postcompute__()


def lazy_arrays(job: Job, blocks: list[range]) -> dict[str, da.Array]:
    shared, arrays = _Blocks(job, blocks), dict[str, da.Array]()
    for variable, (dims, dtype, _) in job.variables.items():
        name, rest = f"{variable}-{shared.name}", (0,) * (1 + len(dims))
        keys: list[Any] = [(name, i, *rest) for i in range(len(blocks))]
        layer = {key: Alias(key, (shared.name, variable, key[1])) for key in keys}
        graph = HighLevelGraph({shared.name: shared, name: layer}, {shared.name: set(), name: {shared.name}})
        chunks = tuple(map(len, blocks)), *((size,) for size in job.shape(variable, 1)[1:])
        arrays[variable] = _Array(graph, name, chunks, dtype)
    return arrays
