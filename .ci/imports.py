"""Check that no files import each other in a circle, and that libraries' internals each stay in one file."""

import ast
import graphlib
import sys
from pathlib import Path

import grimp

# Nothing public serves for these. The tests of each file cover them, and CI runs the lowest versions too.
INTERNALS = {
    "numba.core.cgutils": "simcal/kernels/simd.py",
    "numba.core.types": "simcal/kernels/simd.py",
    "numba.core.event": "simcal/cli/terminal.py",
    "numba.core": "simcal/kernels/jit.py",
    "dask.base": "simcal/simulation/executor.py",
    "dask.highlevelgraph": "simcal/simulation/graph.py",
    "dask.task_spec": "simcal/simulation/graph.py",
    "dask._": None,
    "zarr.core": None,
}


def circles() -> list[str]:
    graph = grimp.build_graph("simcal", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return [f"These import each other in a circle: {' -> '.join(reversed(error.args[1]))}"]
    return []


def stray_internals(file: Path) -> list[str]:
    names = [
        f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
        for node in ast.walk(ast.parse(file.read_text("utf-8")))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    ]
    here = file.as_posix()
    homes = {
        name: next((INTERNALS[key] for key in INTERNALS if name.startswith(key)), here) for name in names
    }
    return [
        f"{here} imports {name}, which belongs in {home or 'no file'}"
        for name, home in homes.items()
        if home != here
    ]


faults = circles() + [fault for file in Path("simcal").rglob("*.py") for fault in stray_internals(file)]
sys.exit("\n".join(faults) or 0)
